"""TFRecord shards as records of bytes. A file's `index`, as `read` gets it back, is the number of its first block."""

import copy
import itertools
import re
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from jaxshard._columns import HOST, Columns, merge, objects, take
from jaxshard._digest import digest
from jaxshard._errors import Error, StorageError
from jaxshard._fetch.view import Costs
from jaxshard._formats.format import Contents, FilePin, FullFormat
from jaxshard._formats.numbering import Numbering, joined_tables
from jaxshard._formats.page_table import Page, PageTable
from jaxshard._formats.runs import Runs, checked_runs
from jaxshard._formats.tfrecord import frames
from jaxshard._formats.tfrecord import index as indexing
from jaxshard._formats.tfrecord.slab import Slab, slabs
from jaxshard._indexes.by_file import index_files
from jaxshard._indexes.file import Index
from jaxshard._indexes.store import IndexStore, KeptIndex
from jaxshard._integers import groups
from jaxshard._storage.file import File
from jaxshard._storage.kept import with_second_try
from jaxshard._storage.scattered import read_ranges
from jaxshard._storage.unpacking import unpacked
from jaxshard._threads import cores, parallel

_SHARD = r"-\d+-of-\d+"
_PACKED = r"\.(gz|gzip|zlib|zz|z|deflate|bz2|xz|zst|zstd|lz4)"


class Shards(FullFormat):
    """TFDS reads them so, and `TfRecord` adds the parsing of features. Blocks count through all shards."""

    label = "TfRecordSource"
    plural = "TFRecords"
    suffix = re.compile(
        rf"\.(tfr|tfrecs?|tf_?records?|records?)({_SHARD}|-\d+|{_PACKED})*$|^[^.]*{_SHARD}({_PACKED})?$", re.IGNORECASE
    )
    _surveyed = False  # Whether indexing also finds what features the records have.

    # Set by `open`. By shard:
    _files: Sequence[File]
    _plain: list[File]  # The shard, or its unpacked copy.
    _indexes: list[KeptIndex]
    _first_blocks: np.ndarray
    # By block:
    _blocks: np.ndarray  # Of `indexing.BLOCK`.
    _shard_of: np.ndarray
    _offsets: np.ndarray  # Where it starts in its shard, in bytes.
    _first_records: np.ndarray  # And in records.
    _skips: np.ndarray  # Its records that come before the shard's run.
    _sizes: np.ndarray  # Its records that are in the run.
    _pages: PageTable

    def __init__(
        self,
        max_unpacked: int | None = None,
        allow_truncated: bool = False,
        runs: Runs | None = None,
    ) -> None:
        self._max_unpacked = max_unpacked
        self._allow_truncated = allow_truncated
        self._runs = runs

    def index(self, file: File) -> Index:
        return indexing.build(file, self._max_unpacked, self._allow_truncated, self._surveyed)

    def _unpack(self, file: File, index: KeptIndex) -> File:
        size = index.summary["unpacked"]
        return file if size is None else unpacked(file, self._max_unpacked, size, allow_truncated=self._allow_truncated)

    def open(self, files: Sequence[File], root: str, store: IndexStore | None) -> Contents:
        assert store
        kind = "examples" if self._surveyed else "tfrecord"
        self._files = files
        self._indexes = index_files(kind, self.index, files, store, "TFRecord files")
        pairs = list(zip(files, self._indexes, strict=True))
        cuts = [f"{file.name} is cut short: {cut}." for file, index in pairs if (cut := index.summary["cut"])]
        if cuts and not self._allow_truncated:
            offer = "" if self._runs else ", or pass allow_truncated=True to use its whole records"
            raise Error(f"{cuts[0]} Fetch it again{offer}.")
        has_packed = any(index.summary["unpacked"] is not None for index in self._indexes)
        self._plain = parallel(lambda pair: self._unpack(*pair), pairs, cores() if has_packed else 1)

        tables = [np.frombuffer(index.table, indexing.BLOCK) for index in self._indexes]
        self._number_blocks(tables)
        self._choose_records([int(table["records"].sum()) for table in tables])
        self._pages = PageTable(self._sizes, fields=1, key_width=0, most_bytes=self.page_bytes)
        remote = any(file.store.remote for file in self._plain)
        return Contents(
            files,
            self._first_blocks.tolist(),
            np.split(self._sizes, self._first_blocks[1:]),
            self._blocks["bytes"] * self._sizes // self._blocks["records"],
            digest(*(index.summary["digest"] for index in self._indexes), *itertools.chain(*self._runs or ())),
            forms={"record": HOST},
            cached=remote,
            remote=remote,
            notes=cuts,
            alarming=bool(cuts),
        )

    def _number_blocks(self, tables: Sequence[np.ndarray]) -> None:
        """Counts the blocks through all shards, and finds where each starts in its own."""
        self._blocks = joined_tables(tables, indexing.BLOCK)
        numbering = Numbering(list(map(len, tables)))
        self._first_blocks = numbering.first_blocks
        self._shard_of = numbering.file_of
        self._offsets = numbering.starts_in_file(self._blocks["bytes"])
        self._first_records = numbering.starts_in_file(self._blocks["records"])

    def _choose_records(self, counts: Sequence[int]) -> None:
        """Sets how many records of each block are passed over, and how many are then taken."""
        runs = checked_runs(self._runs, self._files, counts)
        first, taken = np.array(runs, np.int64).reshape(-1, 2)[self._shard_of].T
        self._skips = np.clip(first - self._first_records, 0, self._blocks["records"])
        self._sizes = np.clip(first + taken - self._first_records, 0, self._blocks["records"]) - self._skips

    def costs(self, contents: Contents, fields: Sequence[str]) -> Costs:
        return Costs(contents.block_bytes + 32 * self._sizes, contents.block_bytes, np.ones_like(self._sizes))

    def _page(self, block: int) -> Page:
        """For each record that is taken: its frame's offset in the block, its size and its checksum."""
        shard = self._shard_of[block]
        count, _, checksum = self._blocks[block].tolist()
        width = indexing.RECORD.itemsize
        data = self._indexes[shard].page(int(self._first_records[block]) * width, count * width, checksum)
        if data is None:
            raise self._files[shard].changed()
        records = np.frombuffer(data, indexing.RECORD)
        extents = records["size"] + frames.OVERHEAD
        offsets = np.cumsum(extents, dtype=np.uint32) - extents
        entries = np.stack([offsets, records["size"], records["checksum"]], 1)
        taken = entries[self._skips[block] :][: self._sizes[block]]
        return taken[:, None], np.empty(0)  # One field, and no keys.

    def _slab(self, blocks: np.ndarray, ranks: np.ndarray, entries: np.ndarray) -> Slab:
        """Of distinct records in storage order, checked."""
        offsets = self._offsets[blocks] + entries[:, 0]
        sizes = entries[:, 1].astype(np.int64)

        def read() -> Slab:
            data, _ = read_ranges(self._plain, self._shard_of[blocks], offsets, sizes + frames.OVERHEAD)
            slab = Slab(data, sizes)
            if (row := slab.first_wrong(entries[:, 2])) is not None:
                raise _Mismatch(row)
            return slab

        try:
            return with_second_try(read)  # Before the index is blamed.
        except _Mismatch as mismatch:
            row = mismatch.args[0]
            shard = self._shard_of[blocks[row]]
            self._indexes[shard].discard()
            raise StorageError(
                f"Record {self.locate(0, blocks[row], ranks[row])[0]:,} of {self._files[shard].name}, at byte "
                f"{offsets[row]:,}, fails its checksum, so the file was damaged or changed after it was indexed. "
                "Fetch it again, or open the data again to index it afresh."
            ) from None

    def _columns(self, slab: Slab, fields: Sequence[str]) -> Columns:
        return {"record": objects(slab.records(), len(slab))}

    def read(self, file: File, index: int, block: int, fields: Sequence[str]) -> Columns:
        entries = self._page(index + block)[0][:, 0]
        slab = self._slab(np.full(len(entries), index + block), np.arange(len(entries)), entries)
        return self._columns(slab, fields)

    def _entries(self, blocks: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        """Of records in storage order."""
        if page := self._pages.look_up(blocks, ranks, self._page):
            return page[0][:, 0]
        return np.concatenate([self._page(block)[0][ranks[rows], 0] for block, rows in groups(blocks)])

    def read_scattered(
        self, contents: Contents, files: np.ndarray, blocks: np.ndarray, ranks: np.ndarray, fields: Sequence[str]
    ) -> Columns:
        wanted = (self._first_blocks[files] + blocks) << 32 | ranks
        distinct, places = np.unique(wanted, return_inverse=True)
        repeats = len(distinct) < len(wanted)
        # Without repeats, each record goes straight to its row, which saves a copy.
        rows = np.arange(len(distinct)) if repeats else np.argsort(places)
        blocks, ranks = np.divmod(distinct, 1 << 32)
        entries = self._entries(blocks, ranks)
        pieces = [
            (rows[run], self._columns(self._slab(blocks[run], ranks[run], entries[run]), fields))
            for run in slabs(entries[:, 1].astype(np.int64))
        ]
        columns = merge(pieces, len(distinct))
        return take(columns, places) if repeats else columns

    def locate(self, index: int, block: int, rank: int) -> tuple[int, None]:
        return int(self._first_records[index + block] + self._skips[index + block] + rank), None

    def pin_file(self, contents: Contents, number: int) -> FilePin:
        return FilePin(self._indexes[number].summary["digest"], self._runs and self._runs[number])

    def for_file(self, details: Any) -> Self:
        format = copy.copy(self)
        format._runs = details and [details]  # noqa: SLF001
        return format


class _Mismatch(Exception):
    """The record in this row is not the one that was indexed."""
