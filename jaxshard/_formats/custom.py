"""`js.Format`, and its adapter onto the seam of formats.

Index `custom`, one for each file in a format of your own.
- No table: the summary holds what `index` gave.
"""

import abc
import dataclasses
import functools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, Unpack

import numpy as np

from jaxshard._common import arguments, fingerprint
from jaxshard._common.choices import remakeable
from jaxshard._common.columns import (
    Columns,
    Spec,
    as_column,
    merge,
    objects,
    spec_of_column,
    take,
)
from jaxshard._common.digest import digest
from jaxshard._common.errors import Error, StorageError, blame, unknown
from jaxshard._common.integers import groups
from jaxshard._common.sizes import memory_of
from jaxshard._formats.catalog import Catalog, Shard
from jaxshard._formats.copies import open_once
from jaxshard._formats.files import FileSource
from jaxshard._formats.format import Blocks, FileFormat, not_stored
from jaxshard._indexes import runner
from jaxshard._indexes.index import Index, IndexTask
from jaxshard._indexes.store import IndexStore
from jaxshard._storage.file import File, for_blocks, for_scanning
from jaxshard._storage.listing import Paths, listing
from jaxshard._storage.stores import Network, PathLike, Stores
from jaxshard._views.view import Costs


class Format(abc.ABC):
    """One kind of file: how to cut it into blocks, and how to read a block. Pass an instance to `js.open`.

    jaxshard adds listing, URLs, retries, cached indexes, caches, `locate`, identity, subsets and every schedule. Both
    methods get a binary file of their own, at offset 0, and are called from many threads.

    Where single records are cheap to read, also define `read_records(file, index, block, rows, fields)`, which is
    `read` for some ascending rows of the block. Local files then need no block in memory.

    The block sizes shape the order, so a state is refused once they change. Any exception becomes a `js.Error` that
    names the file and the block.

    Attributes:
      suffixes: The endings of the files to take from a folder; by default, any.
      version: Change it when a function that the methods call would give another index. A cached index is built again
        when the file, its place, the format's attributes or the source text of its methods change.

    Example:
      >>> class Digits(js.Format):
      ...     def index(self, file):
      ...         return {"block_sizes": [len(file.read())]}
      ...     def read(self, file, index, block, fields):
      ...         return {"digit": [int(digit) for digit in file.read().decode()]}
      >>> _ = open("pi.txt", "w").write("31415")
      >>> js.open("pi.txt", format=Digits())[2]
      {'digit': 4}
    """

    suffixes: Sequence[str] = ()
    version: object = None

    @abc.abstractmethod
    def index(self, file: Any) -> Any:
        """Cuts a file into blocks. It runs once for each file, and the result is cached.

        Returns:
          A dict of JSON values. `"block_sizes"` lists the records in each block; the rest is for `read`. Blocks of
          1 to 64 MiB shuffle best.
        """

    @abc.abstractmethod
    def read(self, file: Any, index: Any, block: int, fields: Any) -> Mapping[str, Any]:
        """Returns one block, as a dict of columns: arrays or lists, with a row for each record.

        Args:
          file: The file. Each `read` of a remote one is a request, so take a block in one call.
          index: What `index` gave for that file.
          block: Its number in the file.
          fields: The names that are wanted, or None for all, which must be the same in every block. It is fine to
            give more.
        """


def _column(field: str, values: Any) -> np.ndarray:
    """Lists stay lists, whether or not those of one block happen to be equally long."""
    is_nested = isinstance(values, list) and any(isinstance(value, list | tuple) for value in values)
    return objects(values) if is_nested else as_column(field, values)


def _columns(given: Any, fields: Sequence[str] | None, count: int) -> Columns:
    """Returns what a user's `read` gave, as columns of `count` rows."""
    if not isinstance(given, Mapping):
        raise Error(f"It must give a dict of columns, not a {type(given).__name__}.")
    columns = {field: _column(field, given[field]) for field in fields or given}
    for field, column in columns.items():
        if len(column) != count:
            raise Error(f"The column {field!r} has {len(column):,} rows where {count:,} are needed.")
    return columns


def _check_fields(given: Mapping[str, Any], fields: Sequence[str], place: str, *, allow_others: bool) -> None:
    if lacking := [field for field in fields if field not in given]:
        raise StorageError(f"{place}: {unknown('field', lacking[0], given)}")
    if not allow_others and (others := given.keys() - set(fields)):
        raise StorageError(f"{place} has a field {others.pop()!r} that the first block lacks. Choose fields=.")


def _fits(file: File, index: Index) -> bool:
    return bool(index.summary["stamp"] == file.stamp and (file.version or index.summary["samples"] == file.samples()))


def _plain(value: Any) -> Any:
    """Returns NumPy's values as JSON can hold them."""
    if not isinstance(value, np.ndarray | np.generic):
        raise Error(f"A format's index must hold JSON values, not a {type(value).__name__}.")
    return value.tolist()


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class CustomShard(Shard):
    @property
    def digest(self) -> str:
        return str(self.index.summary["samples"])


@dataclasses.dataclass(frozen=True)
class Custom(FileFormat[CustomShard]):
    """A user's format. A manifest holds no code, so it stores only the format's name and signature."""

    label: str
    signature: str
    fields: Sequence[str] | None
    format: Format = not_stored()
    # `settle` finds the rest in the first block that holds records.
    known: list[str] | None = None  # Its fields.
    specs: Mapping[str, Spec | None] | None = not_stored()
    expansion: float = not_stored(1.0)  # Its bytes in memory, for each of its bytes in the file.

    @functools.cached_property
    def plural(self) -> str:  # type: ignore[override]
        return f"{self.label} data"

    @functools.cached_property
    def suffix(self) -> re.Pattern[str]:  # type: ignore[override]
        endings = "|".join(map(re.escape, arguments.names("suffixes", self.format.suffixes)))
        return re.compile(f"({endings})$", re.IGNORECASE)

    def index(self, file: File) -> Index:
        with blame(f"{file.name}, as {self.plural},"):
            index = self.format.index(for_scanning(file))
            index = json.loads(json.dumps(index, default=_plain))  # As a later run will get it.
        sizes = index.get("block_sizes") if isinstance(index, dict) else None
        if not isinstance(sizes, list) or not all(type(size) is int and size >= 0 for size in sizes):
            raise Error(f"{self.label}.index must give a dict whose 'block_sizes' lists counts; see {file.name}.")
        return Index({"stamp": file.stamp, "samples": file.samples(), "index": index})

    def open(self, files: Sequence[File], details: Sequence[Any], store: IndexStore) -> list[CustomShard]:
        tasks = [
            IndexTask(
                f"custom-{digest(self.signature, file.place)}",
                functools.partial(self.index, file),
                functools.partial(_fits, file),
                file.name,
            )
            for file in files
        ]
        remote = any(file.store.remote for file in files)
        indexes = runner.run(tasks, store, f"Indexing {len(files):,} files", remote=remote)
        return [
            CustomShard(file=file, index=index, sizes=np.array(index.summary["index"]["block_sizes"], np.int64))
            for file, index in zip(files, indexes, strict=True)
        ]

    def settle(self, catalog: Catalog[CustomShard]) -> Self:
        if not catalog.sizes.any():
            return self
        block = int(np.flatnonzero(catalog.sizes)[0])
        columns = self._read(catalog, block, None, self.fields)
        specs = {field: spec_of_column(column) for field, column in columns.items()}
        expansion = memory_of(columns) / max(_data_bytes(catalog)[block], 1)
        return dataclasses.replace(self, known=list(columns), specs=specs, expansion=expansion)

    def describe(self, catalog: Catalog[CustomShard], fields: Sequence[str] | None) -> Blocks:
        data_bytes = _data_bytes(catalog)
        remote = any(file.store.remote for file in catalog.files)
        return Blocks(
            digest(*(shard.digest for shard in catalog)),
            self.specs or {},
            data_bytes,
            Costs(data_bytes * self.expansion, data_bytes, 1),
            reads_blocks=remote or not hasattr(self.format, "read_records"),
            remote=remote,
            settings=self.signature,
        )

    def _read(
        self, catalog: Catalog[CustomShard], block: int, rows: np.ndarray | None, fields: Sequence[str] | None
    ) -> Columns:
        """Returns a block or, through `read_records`, some ascending rows of it."""
        shard, number = catalog.find(block)
        place = f"Block {number} of {shard.file.name}"
        where = for_blocks(shard.file), shard.index.summary["index"], number
        asked = None if self.fields is None and fields == self.known else fields
        with blame(place, StorageError):
            if rows is None:
                given = self.format.read(*where, asked)
            else:
                read_records = self.format.read_records  # type: ignore[attr-defined]
                given = read_records(*where, rows, asked)
        count = int(shard.sizes[number]) if rows is None else len(rows)
        if isinstance(given, Mapping) and fields:
            _check_fields(given, fields, place, allow_others=asked is not None)
        try:
            return _columns(given, fields, count)
        except Error as error:
            raise StorageError(f"{place} is read wrongly by {self.label}. {error}") from None

    def read_block(self, catalog: Catalog[CustomShard], block: int, fields: Sequence[str]) -> Columns:
        return self._read(catalog, block, None, fields)

    def read(
        self, catalog: Catalog[CustomShard], blocks: np.ndarray, rows: np.ndarray, fields: Sequence[str]
    ) -> Columns:
        pieces = []
        for block, ours in groups(blocks):
            distinct, places = np.unique(rows[ours], return_inverse=True)
            pieces.append((ours, take(self._read(catalog, block, distinct, fields), places)))
        return merge(pieces, len(rows))


def _data_bytes(catalog: Catalog[CustomShard]) -> np.ndarray:
    record_bytes = np.array([shard.file.size / max(shard.sizes.sum(), 1) for shard in catalog])
    return np.asarray(catalog.sizes * record_bytes[catalog.shard_of])


def given_again(stored: Any, format: Format | None) -> Custom:
    """Returns a manifest's `Custom` with the code that the user gave at opening."""
    if format is None:
        raise Error(f"It holds no code, and its files are in a format of your own. Pass format={stored.label}(...).")
    if fingerprint.of_format(format, Format) != stored.signature:
        raise Error(
            f"It was prepared with a {stored.label} whose code or settings differ from this "
            f"{type(format).__name__}'s. Pass that format, or prepare a new manifest."
        )
    return dataclasses.replace(stored, format=format)  # type: ignore[no-any-return]


class CustomSource(FileSource):
    """Files in a user's `js.Format`, which `js.open` gives."""

    @remakeable
    def __init__(
        self,
        paths: Paths,
        *,
        format: Format,
        split: str | None = None,
        fields: Iterable[str] | None = None,
        index_dir: PathLike | None = None,
        storage_options: Mapping[str, Any] | None = None,
        **network: Unpack[Network],
    ) -> None:
        custom = Custom(type(format).__name__, fingerprint.of_format(format, Format), arguments.fields(fields), format)
        stores = Stores(storage_options, network)
        super().__init__(open_once(custom, listing(paths, stores), split, IndexStore(index_dir, stores)))
