"""The format of a manifest's files. It opens each in its own format when it is first read, and checks it then."""

import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxshard._columns import Columns, merge, take
from jaxshard._errors import Error, MissingExtra, StorageError
from jaxshard._fetch.view import Costs, Location
from jaxshard._formats.files import blame
from jaxshard._formats.folder.format import Folder
from jaxshard._formats.format import Contents, FullFormat
from jaxshard._formats.numbering import ByFile
from jaxshard._indexes.store import IndexStore
from jaxshard._integers import groups
from jaxshard._lru import LruCache
from jaxshard._manifest.listing import PinnedListing, short_digest
from jaxshard._storage.file import File, Meter
from jaxshard._storage.kept import with_second_try

_OPEN_BYTES = 256 << 20  # For the files that are held open.
_FILE_BYTES = 128 << 10  # What each takes for its objects and its index's pages, besides its `held_bytes`.
# Threads that want the same file wait for one to open it. Being shared, the locks never have to be pickled.
_LOCKS = [threading.Lock() for _ in range(1024)]


class OpenFile(NamedTuple):
    """One file, opened as if it were a whole source."""

    format: FullFormat
    contents: Contents

    @property
    def file(self) -> File:
        return self.contents.files[0]

    @property
    def index(self) -> Any:
        return self.contents.indexes[0]

    def read_scattered(self, blocks: np.ndarray, ranks: np.ndarray, fields: Sequence[str]) -> Columns:
        if not self.contents.cached:
            return self.format.read_scattered(self.contents, np.zeros_like(blocks), blocks, ranks, fields)
        # As when the data has moved from an object store, and only some of its files are compressed.
        pieces = [
            (rows, take(self.format.read(self.file, self.index, block, fields), ranks[rows]))
            for block, rows in groups(blocks)
        ]
        return merge(pieces, len(ranks))


def _weight(opened: OpenFile) -> int:
    return _FILE_BYTES + opened.format.held_bytes(opened.contents)


class Pinned(FullFormat):
    """A file's `index`, as `read` gets it back, is its number.

    Args:
      format: The files' own, from its pin. It answers whatever is not about one file.
      costs: Of all the fields, by block.
      shares: By field, its share of each of those costs.
    """

    most_open_files: int = _OPEN_BYTES // _FILE_BYTES

    def __init__(
        self,
        format: FullFormat,
        files: PinnedListing,
        block_sizes: ByFile,
        costs: Costs,
        shares: Mapping[str, Sequence[float]],
        store: IndexStore,
    ) -> None:
        self._format = format
        self._files = files
        self._block_sizes = block_sizes
        self._costs = costs
        self._shares = shares
        self._store = store
        self._open_files: LruCache[int, OpenFile] = LruCache(_OPEN_BYTES, _weight)
        self.label = format.label
        self.decode = format.decode

    def index(self, file: File) -> Any:
        raise NotImplementedError

    def open(self, files: Sequence[File], root: str, store: IndexStore | None) -> Contents:
        raise NotImplementedError("The manifest has its contents.")

    def opened(self, number: int) -> OpenFile:
        with _LOCKS[number % len(_LOCKS)]:
            return self._open_files.get(number, self._open_file)

    def first_opened(self) -> OpenFile:
        """The first file that has records. One without may not open alone as it did among the others."""
        first_block = np.argmax(self._block_sizes.values > 0)
        return self.opened(int(np.searchsorted(np.cumsum(self._block_sizes.counts), first_block, "right")))

    def _open_file(self, number: int) -> OpenFile:
        file = self._files[number]
        try:
            with Meter(), blame(file.name):  # Opening is not counted as reading the data.
                return with_second_try(lambda: self._open_and_check(number, file))
        except (StorageError, MissingExtra):
            raise
        except Error as error:  # The file opened when the manifest was prepared. No mask may hide that it has changed.
            raise StorageError(f"{file.name} does not open as when the manifest was prepared. {error}") from error

    def _open_and_check(self, number: int, file: File) -> OpenFile:
        format = self._format.for_file(self._files.details(number))
        format.page_bytes //= min(len(self._files), self.most_open_files)
        present = file if isinstance(format, Folder) else file.as_it_is()  # A folder checks each of its own files.
        contents = format.open([present], "", self._store)
        has_digest = short_digest(format.pin_file(contents, 0)) == self._files.digest(number)
        if not has_digest or not np.array_equal(contents.block_sizes[0], self._block_sizes[number]):
            raise StorageError(
                f"{file.name} is not the file that the manifest was prepared from. "
                "Put it back as it was, or prepare a new manifest."
            )
        return OpenFile(format, contents)

    def costs(self, contents: Contents, fields: Sequence[str]) -> Costs:
        if set(fields) == set(self._shares):
            return self._costs
        shares = np.array([self._shares[field] for field in fields]).reshape(-1, len(Costs()))
        memory, read, _ = np.minimum(shares.sum(0), 1)
        requests = shares[:, 2].max(initial=0)  # Fields that lie together are fetched together.
        return Costs(
            *(np.ceil(cost * share) for cost, share in zip(self._costs, (memory, read, requests), strict=True))
        )

    def read(self, file: File, index: int, block: int, fields: Sequence[str]) -> Columns:
        opened = self.opened(int(index))
        return opened.format.read(opened.file, opened.index, block, fields)

    def read_arrow(self, index: int, block: int, ranks: np.ndarray, fields: Sequence[str]) -> Any:
        opened = self.opened(int(index))
        return opened.format.read_arrow(opened.index, block, ranks, fields)

    def read_scattered(
        self, contents: Contents, files: np.ndarray, blocks: np.ndarray, ranks: np.ndarray, fields: Sequence[str]
    ) -> Columns:
        if not len(files):
            return self.first_opened().read_scattered(blocks, ranks, fields)
        by_file = groups(files)
        pieces = [(rows, self.opened(file).read_scattered(blocks[rows], ranks[rows], fields)) for file, rows in by_file]
        return merge(pieces, len(files))

    def lengths(self, field: str, files: np.ndarray, blocks: np.ndarray, ranks: np.ndarray) -> np.ndarray | None:
        if type(self._format).lengths is FullFormat.lengths:
            return None
        lengths = np.empty(len(files), np.int64)
        for file, rows in groups(files):
            found = self.opened(file).format.lengths(field, 0 * files[rows], blocks[rows], ranks[rows])
            if found is None:
                return None
            lengths[rows] = found
        return lengths

    def locate(self, index: int, block: int, rank: int) -> tuple[int, str | None]:
        opened = self.opened(int(index))
        return opened.format.locate(opened.index, block, rank)

    def location(self, file: File, index: int, block: int, rank: int) -> Location:
        opened = self.opened(int(index))
        return opened.format.location(opened.file, opened.index, block, rank)

    def decoder(self, fields: Sequence[str]) -> Callable[[dict[str, Any]], Any] | None:
        return self._format.decoder(fields)

    def unknown_field(self, field: str, fields: Collection[str]) -> Error:
        return self._format.unknown_field(field, fields)

    def field_settings(self) -> list[str]:
        return self._format.field_settings()

    @property
    def of_files(self) -> FullFormat:
        return self._format
