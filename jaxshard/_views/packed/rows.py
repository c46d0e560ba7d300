"""Packed rows. Each block of documents becomes a block of rows, which is held as if it had been stored so."""

import dataclasses
import functools
import zlib

import numpy as np

from jaxshard._columns import Columns, Form
from jaxshard._digest import digest
from jaxshard._errors import Error, StorageError
from jaxshard._fetch.view import Costs, Derived, Location, Stored
from jaxshard._indexes.file import Index
from jaxshard._indexes.store import IndexStore, KeptIndex
from jaxshard._lru import LruCache
from jaxshard._plan.footprint import Footprint
from jaxshard._storage.listing import REMOTE_THREADS
from jaxshard._threads import parallel
from jaxshard._views import passes
from jaxshard._views.packed import tokenizer
from jaxshard._views.packed.documents import Documents
from jaxshard._views.packed.layout import MODES, Layout, marks

MARKS = ("segment_ids", "positions")
_COUNT = np.dtype([("rows", "<i8"), ("tokens", "<i8"), ("checksum", "<i8")])


@dataclasses.dataclass(frozen=True)
class _Packer:
    """Packs one block of the documents."""

    documents: Documents
    length: int
    mode: str

    def lay_out(self, block: int) -> tuple[Columns, np.ndarray, Layout, tuple[int, int, int]]:
        """The block's values, its documents' lengths, where they go, and its entry among the counts."""
        source = self.documents.source
        start = int(source.block_starts[block])
        values, lengths = self.documents.read(start, start + int(source.block_sizes[block]))
        layout = MODES[self.mode](lengths, self.length)
        # Every token that a tokenizer gives is part of the identity, and is checked again when it is read.
        tokens = values[self.documents.field]
        checksum = zlib.crc32(tokens.astype("<i4").tobytes()) if self.documents.tokenize else 0
        return values, lengths, layout, (layout.rows, len(tokens), checksum)

    def count(self, blocks: range, mark: str) -> Index:
        counts = []
        dtypes: dict[str, list[str]] = {name: [] for name in self.documents.aligned}
        for block in blocks:
            values, lengths, _, count = self.lay_out(block)
            counts.append(count)
            if lengths.max() > (self.documents.end_token is not None):
                dtypes = {name: sorted({*seen, values[name].dtype.str}) for name, seen in dtypes.items()}
        return Index({"dtypes": dtypes, "tokenizer": mark}, np.array(counts, _COUNT).tobytes())

    def first_documents(self, block: int) -> np.ndarray:
        """The id of each row's first document."""
        _, lengths, layout, _ = self.lay_out(block)
        origins = layout.origins[layout.places % layout.length == 0]
        return np.asarray(
            self.documents.source.block_starts[block] + np.searchsorted(np.cumsum(lengths), origins, "right")
        )


def _fits(mark: str, index: Index) -> bool:
    return bool(index.summary.get("tokenizer", mark) == mark)


class PackedRows(Stored):
    """In place of its marks, a row holds their outline, which is far smaller. `Marked` makes the marks of it."""

    label = "Packed"

    def __init__(self, documents: Documents, length: int, mode: str, version: object, store: IndexStore | None) -> None:
        source = documents.source
        self.length = length
        self._packer = _Packer(documents, length, mode)
        self._firsts: LruCache[int, np.ndarray] = LruCache(1024)
        bounds = np.append(source.block_starts, source.records)
        packing = bounds.astype("<i8").tobytes(), length, mode, documents.end_token
        settings = digest(source.identity, *packing)
        self._indexes = self._count(settings, version, store)
        counts = np.frombuffer(b"".join(index.table for index in self._indexes), _COUNT)
        self._source_blocks = np.flatnonzero(counts["rows"])
        self._counts = counts[self._source_blocks]
        self.identity = digest(settings, counts.tobytes())
        self.bare_identity = source.bare_identity and digest(digest(source.bare_identity, *packing), counts.tobytes())

        dtypes = dict.fromkeys([documents.field, *MARKS], np.dtype(np.int32))
        dtypes |= {name: self._aligned_type(name) for name in documents.aligned}
        self.forms = {name: Form(dtype, (length,)) for name, dtype in dtypes.items()}
        self.marked_bytes = length * sum(dtype.itemsize for dtype in dtypes.values())
        held_bytes = self.marked_bytes - 8 * length + 4 + -(-length // 8)
        rows = self._counts["rows"]
        stored, blocks = Footprint(source).homes(self._source_blocks)
        costs = Costs(rows * held_bytes, stored.costs.read_bytes[blocks], stored.costs.requests[blocks])
        super().__init__(rows, costs, cached=True, remote=stored.remote)
        self.data_bytes = self.records * length * 12
        self.padding_share = 1 - int(counts["tokens"].sum()) / (self.records * length) if self.records else 0.0
        notes = [*source.origin.notes, f"Padding is {self.padding_share:.2%} of the packed rows."]
        self.origin = dataclasses.replace(source.origin, indexes=store, notes=notes)

    def _count(self, settings: str, version: object, store: IndexStore | None) -> list[KeptIndex]:
        """The counts, in indexes of a few blocks each, so that the pass is parallel and survives a kill."""
        documents = self._packer.documents
        versions = passes.versions(documents.source, store)
        versions += [] if version is None else [f"version {version}"]
        name = digest(settings, documents.field, *documents.aligned, tokenizer.name_mark(documents), *versions)
        mark = tokenizer.finer_mark(documents) if store else ""
        count = functools.partial(self._packer.count, mark=mark)
        fits = functools.partial(_fits, mark)
        return passes.run(documents.source, f"packed-{name}", count, store, "Counting the tokens in", fits)

    def _aligned_type(self, name: str) -> np.dtype:
        dtypes = sorted({dtype for index in self._indexes for dtype in index.summary["dtypes"][name]}) or ["<i4"]
        if len(dtypes) > 1:
            raise Error(f"The aligned field {name!r} has several types: {', '.join(str(np.dtype(d)) for d in dtypes)}.")
        return np.dtype(dtypes[0])

    def read_block(self, block: int) -> Columns:
        values, _, layout, count = self._packer.lay_out(self._source_blocks[block])
        if count != self._counts[block].item():
            parallel(KeptIndex.discard, self._indexes, REMOTE_THREADS)
            source = self._packer.documents.source
            raise StorageError(
                f"The documents from {source.locate(int(source.block_starts[self._source_blocks[block]]))} on give "
                "other tokens than when they were counted, so the data or the tokenizer has changed. "
                "Open it again to count them afresh. A new Packed(version=) does that before a run starts."
            )
        outline = dict(zip(MARKS, layout.outline(), strict=True))
        return {
            name: outline[name] if name in MARKS else layout.pack(values[name].astype(form.dtype, copy=False))
            for name, form in self.forms.items()
            if form
        }

    def locate(self, record: int) -> Location:
        """A row is where its first document is. Finding that reads the block."""
        block = self.blocks_of(record)
        firsts = self._firsts.get(int(self._source_blocks[block]), self._packer.first_documents)
        return self._packer.documents.source.locate(int(firsts[record - self.block_starts[block]]))


class Marked(Derived):
    """Packed rows with their `segment_ids` and `positions`."""

    def __init__(self, rows: PackedRows) -> None:
        super().__init__(rows)
        self._length = rows.length
        self.bare_identity = rows.bare_identity
        self.record_bytes = rows.marked_bytes

    def make(self, ids: np.ndarray, needed: list[Columns]) -> Columns:
        used, bits = (needed[0][name] for name in MARKS)
        return needed[0] | dict(zip(MARKS, marks(used, bits, self._length), strict=True))
