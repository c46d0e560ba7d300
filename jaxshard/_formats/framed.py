"""The base of formats whose records are ranges of bytes: tars, lines, TFRecords and tokens.

A *frame* is one such range. A format says where its frames lie and what their bytes mean. Reading compressed files,
and sorting, merging and cutting up the reads, are done here.
"""

import dataclasses
import functools
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxshard._common.columns import Columns, Spec, merge, take
from jaxshard._common.digest import digest
from jaxshard._common.errors import Error, StorageError, blame
from jaxshard._common.threads import parallel
from jaxshard._formats.catalog import Catalog, Entries, Shard
from jaxshard._formats.format import Blocks, FileFormat, Mismatch
from jaxshard._indexes import pieces
from jaxshard._indexes.content import Content
from jaxshard._indexes.index import Index
from jaxshard._indexes.runner import file_task, index_files
from jaxshard._indexes.store import CachedIndex, IndexStore
from jaxshard._native import byte_strings
from jaxshard._storage import compression
from jaxshard._storage.file import File
from jaxshard._storage.listing import REMOTE_THREADS
from jaxshard._storage.scattered import read_slabs
from jaxshard._views.view import BLOCK_BYTES, Costs

_PIECES = "pieces"
MAX_RECORD = 1 << 30  # Bytes, so that offsets within a block have 32 bits.
# The table of an index of records that lie end to end. A format may add columns. A block's page starts with its
# records' offsets from the first, and then the end of the last.
BLOCK = np.dtype(
    [("start", "<i8"), ("bytes", "<i8"), ("records", "<i8"), ("page_size", "<u4"), ("page_checksum", "<u4")]
)

IndexedBlock = tuple[tuple[int, ...], bytes]  # A row of the table, and a page.


def block_of(starts: np.ndarray, stop: int, more: bytes = b"") -> IndexedBlock:
    """Returns a block of the records that start at these offsets of a file. `more` is added to its page."""
    start = int(starts[0])
    page = (np.append(starts, stop) - start).astype("<u4").tobytes() + more
    return (start, stop - start, len(starts), len(page), zlib.crc32(page)), page


def index_of(blocks: Sequence[IndexedBlock], summary: dict[str, Any], row: np.dtype = BLOCK) -> Index:
    """Returns the index of a file with these blocks. `summary` is JSON of the format's own."""
    return Index(summary, np.array([each for each, _ in blocks], row).tobytes(), b"".join(page for _, page in blocks))


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class FramedShard(Shard):
    plain: File  # The file, or its content if it is compressed.

    @property
    def memory_bytes(self) -> int:
        content = self.plain.store
        return super().memory_bytes + (content.memory_bytes if isinstance(content, Content) else 0)


F = TypeVar("F", bound=FramedShard)


class Frames(NamedTuple):
    """Ranges of bytes, each with the record that it belongs to."""

    blocks: np.ndarray
    rows: np.ndarray
    offsets: np.ndarray  # In the shard.
    sizes: np.ndarray
    entries: np.ndarray  # Whatever else `parse` needs to know of each.

    def mismatch(self, frame: Any) -> Mismatch:
        """Returns what to raise if one of them is not what was indexed."""
        return Mismatch(int(self.blocks[frame]), int(self.rows[frame]), int(self.offsets[frame]))


class Slab(NamedTuple):
    """Distinct frames in storage order, with their bytes: few enough to be parsed in the processor's cache."""

    frames: Frames
    data: bytes | memoryview
    starts: np.ndarray  # Of each frame, in `data`.
    shards: Sequence[Any]  # Those that they are from.

    def values(self) -> list[bytes]:
        """Returns the bytes of each frame."""
        return byte_strings.cut(self.data, self.starts, self.frames.sizes).tolist()  # type: ignore[no-any-return]


class Framed(FileFormat[F]):
    """A subclass whose records lie end to end needs `index`, which ends in `index_of`, and `specs` and `parse`.

    `index` gets a compressed file's content, to go through from start to end. Only `reach` tells its size.
    An index's summary may give `"unpacked"`, a compressed file's size when unpacked, and `"cut"`, where it stops short.
    """

    index_name: str  # It starts the names of the index files. Change it when `index` would give another result.
    max_unpacked: int | None = None
    allow_truncated: bool | None = None  # None if the format has no such option.
    block_row = BLOCK  # The type of a row of an index's table.
    shard_type: Any = FramedShard
    slab_bytes = 1 << 20
    seek_bytes = BLOCK_BYTES  # Between the seek points of gzip, which so lie just before the blocks.
    finds_pages = False  # Whether the shard of a compressed file finds its pages in the blocks, so that none is kept.
    row_overhead = 0  # What Python takes for a record besides its bytes.

    def specs(self, catalog: Catalog[F]) -> Mapping[str, Spec | None]:
        """Returns each field's type and shape: `HOST` for bytes and text, or None if only a record can tell."""
        raise NotImplementedError

    def parse(self, catalog: Catalog[F], slab: Slab, fields: Sequence[str]) -> Columns:
        """Returns columns with a row for each frame. Raises `Frames.mismatch` for one that fails its check."""
        raise NotImplementedError

    def open(self, files: Sequence[File], details: Sequence[Any], store: IndexStore) -> list[F]:
        return self.shards_of(files, details, self.grown(self.index_name), store)

    def grown(self, index_name: str) -> str:
        """Returns the name of an index whose blocks have grown, if they have."""
        growth = getattr(self, "growth", 1)
        return index_name if growth == 1 else f"{index_name}-x{growth}"

    def is_compressed(self, file: File) -> bool:
        """A format whose files may be compressed tells them here."""
        return False

    @property
    def _reading(self) -> pieces.Reading:
        return pieces.Reading(self.index, self.seek_bytes, self.max_unpacked, self.allow_truncated)

    def _blamed_index(self, file: File, store: IndexStore | None = None) -> Index:
        """Indexes a file. If it is compressed, the same pass leaves the index of its pieces in the store, if any."""
        with blame(file.name):
            if not self.is_compressed(file):
                return self.index(file)
            if store is None:
                return pieces.index_content(file, self._reading)
            index, found = pieces.build(file, self._reading, store)
            store.build(file_task(_PIECES, lambda _: found, file, store), again=True)
            return dataclasses.replace(index, body=b"") if self.finds_pages else index

    def _pieces(self, file: File, store: IndexStore) -> Index:
        with blame(file.name):
            return pieces.build(file, self._reading, store)[1]

    def shards_of(
        self, files: Sequence[File], details: Sequence[Any], kind: str, store: IndexStore, *naming: Any
    ) -> list[F]:
        """Indexes the files, and refuses those that are cut short. `naming` goes to `index_files`."""
        large = store.with_spare()
        indexes = index_files(kind, functools.partial(self._blamed_index, store=large), files, store, *naming)
        packed = [file for file, index in zip(files, indexes, strict=True) if index.summary.get("unpacked") is not None]
        build = functools.partial(self._pieces, store=large)
        found = dict(zip(packed, index_files(_PIECES, build, packed, large, "compressed files"), strict=True))

        def shard(number: int) -> F:
            file, index = files[number], indexes[number]
            plain = self._content(file, index, found[file], large) if file in found else file
            if self.allow_truncated is False and (cut := index.summary["cut"]):
                offer = "" if details[number] else ", or pass allow_truncated=True to use its whole records"
                raise Error(f"{file.name} is cut short: {cut}. Fetch it again{offer}.")
            table = np.frombuffer(index.table, self.block_row, index.summary.get("blocks", -1))
            known = {"index": index, "table": table, "sizes": table["records"], "details": details[number]}
            return self.shard_type(file=file, plain=plain, **known)  # type: ignore[no-any-return]

        return parallel(shard, range(len(files)), REMOTE_THREADS if packed and store.remote else 1)

    def _content(self, file: File, index: CachedIndex, its_pieces: CachedIndex, store: IndexStore) -> File:
        size = its_pieces.summary["unpacked"]
        if its_pieces.summary["cut"] and not self.allow_truncated:
            raise compression.cut_short(file, size, self.allow_truncated)
        if size != index.summary["unpacked"]:  # One was built on another file, which its samples did not tell apart.
            index.discard()
            its_pieces.discard()
            raise file.changed()
        return Content(file, its_pieces, store).file()

    def describe(self, catalog: Catalog[F], fields: Sequence[str] | None) -> Blocks:
        return self.blocks_with(catalog, digest(self.index_name, *(shard.digest for shard in catalog)))

    def blocks_with(self, catalog: Catalog[F], identity: str, data_bytes: Any = None, **changes: Any) -> Blocks:
        """Returns the usual description, with these changes. Only local, plain files are read by record."""
        data_bytes = catalog.table()["bytes"].astype(np.int64) if data_bytes is None else data_bytes
        remote = any(shard.plain.store.remote for shard in catalog)
        reads_blocks = any(shard.plain.store.reads_blocks for shard in catalog)
        costs = with_compression(catalog, Costs(data_bytes + self.row_overhead * catalog.sizes, data_bytes, 1))
        cuts = [(shard.file.name, shard.index.summary["cut"]) for shard in catalog] if self.allow_truncated else []
        specs = self.specs(catalog)
        notes = [f"{name} is cut short: {cut}." for name, cut in cuts if cut]
        usual = Blocks(identity, specs, data_bytes, costs, reads_blocks, remote, notes=notes, alarming=bool(notes))
        compressed = any(shard.plain.store.compressed for shard in catalog)
        return dataclasses.replace(usual, compressed=compressed, **changes)

    def frames(self, catalog: Catalog[F], blocks: np.ndarray, rows: np.ndarray) -> Frames:
        """Returns each record's frame."""
        starts, values = catalog.look_up(np.tile(blocks, 2), np.append(rows, rows + 1), _bounds)
        first, stop = (starts + values[:, 0].astype(np.int64)).reshape(2, -1)
        return Frames(blocks, rows, first, stop - first, rows)

    def read(self, catalog: Catalog[F], blocks: np.ndarray, rows: np.ndarray, fields: Sequence[str]) -> Columns:
        return self.read_frames(catalog, self.frames(catalog, blocks, rows), fields)

    def read_frames(self, catalog: Catalog[F], frames: Frames, fields: Sequence[str], *, gaps: bool = False) -> Columns:
        """Returns a row for each frame.

        With `gaps`, a slab may also hold the bytes between frames that lie close, and have its frames in any order.
        """
        numbers = catalog.shard_of[frames.blocks]
        if slab := _in_one_request(catalog, numbers, frames, gaps):
            return self._parsed(catalog, slab, fields)
        # The shards are laid on one line, so that one sort serves them all. An empty frame precedes its neighbour.
        places = 2 * (numbers * (int(frames.offsets.max()) + 1) + frames.offsets) + (frames.sizes > 0)
        order = np.argsort(places)
        is_first = np.diff(places[order], prepend=-1) != 0
        has_repeats = not is_first.all()  # Two epochs have met, or a tar has a link.
        firsts = order[is_first] if has_repeats else order
        slabs = self._slabs(catalog, numbers[firsts], Frames(*(each.take(firsts, 0) for each in frames)), gaps)
        # Without repeats, each frame goes straight to its row, which saves a copy.
        rows = np.arange(len(firsts)) if has_repeats else firsts
        columns = merge([(rows[ours], self._parsed(catalog, slab, fields)) for ours, slab in slabs], len(firsts))
        return take(columns, (np.cumsum(is_first) - 1)[np.argsort(order)]) if has_repeats else columns

    def _parsed(self, catalog: Catalog[F], slab: Slab, fields: Sequence[str]) -> Columns:
        try:
            return self.parse(catalog, slab, fields)
        except Mismatch:
            raise
        except Exception:
            first = self.locate(catalog, int(slab.frames.blocks[0]), int(slab.frames.rows[0]))
            with blame(f"One of {len(slab.starts):,} records from {first} on", StorageError):
                raise

    def _slabs(
        self, catalog: Catalog[F], numbers: np.ndarray, frames: Frames, gaps: bool
    ) -> Iterator[tuple[slice, Slab]]:
        """Reads distinct frames in storage order. `numbers` are those of their shards."""
        opens_shard = np.diff(numbers, prepend=-1) != 0
        shards = catalog.shards(numbers[opens_shard].tolist())
        files = [shard.plain for shard in shards]
        which = np.cumsum(opens_shard) - 1
        if (beyond := frames.offsets + frames.sizes > np.array([file.size for file in files])[which]).any():
            raise frames.mismatch(beyond.argmax())
        gap = min(file.store.gap for file in files) if gaps else 0
        for ours, data, starts in read_slabs(files, which, frames.offsets, frames.sizes, gap, self.slab_bytes):
            theirs = shards[which[ours.start] : which[ours.stop - 1] + 1]
            yield ours, Slab(Frames(*(each[ours] for each in frames)), data, starts, theirs)


def with_compression(catalog: Catalog[F], costs: Costs) -> Costs:
    """Returns the costs, with the bytes and requests that the blocks of compressed files really take."""
    if not any(shard.plain.store.compressed for shard in catalog):
        return costs
    memory, read, requests = (np.array(np.broadcast_to(cost, len(catalog.sizes))) for cost in costs)
    for shard, first in zip(catalog, catalog.first_blocks.tolist(), strict=True):
        if isinstance(content := shard.plain.store, Content) and len(shard.table):
            ours = slice(first, first + len(shard.table))
            # Blocks are taken to share the content in proportion. A tar's index does not tell where they lie.
            edges = np.append(0, shard.table["bytes"].cumsum(dtype=np.int64))
            edges = np.rint(edges * (shard.plain.size / edges[-1])).astype(np.int64)
            read[ours], requests[ours] = content.stored_bytes(edges[:-1], edges[1:]), 1
            if content.is_scattered:  # Each member but a record's first is taken to lie in any piece.
                requests[ours] = strays = shard.table["members"] - shard.table["records"] + 1
                share = -np.expm1(strays * (-pieces.FINE_BYTES / edges[-1]))
                read[ours] = read[ours] + share * (content.stored_bytes(edges[:1], edges[-1:]) - read[ours])
    return Costs(memory, read, requests)


def _in_one_request(catalog: Catalog[F], numbers: np.ndarray, frames: Frames, gaps: bool) -> Slab | None:
    """Reads frames that make up one range of a file, as a block's do, with none of the work of merging."""
    if (numbers != numbers[0]).any() or not (shard := catalog[numbers[0]]).plain.store.reads_blocks:
        return None
    file = shard.plain
    starts, stops = frames.offsets, frames.offsets + frames.sizes
    if gaps:
        starts, stops = np.sort(starts), np.sort(stops)
    between = starts[1:] - stops[:-1]
    if stops[-1] > file.size or (between > file.store.gap if gaps else between).any():
        return None
    data = file.read(int(starts[0]), int(stops[-1] - starts[0]), keep=True)
    return Slab(frames, data, frames.offsets - starts[0], [shard])


def _bounds(shard: FramedShard, block: int, page: bytes) -> Entries:
    row = shard.table[block]
    return Entries(int(row["start"]), np.frombuffer(page, "<u4", int(row["records"]) + 1)[:, None])
