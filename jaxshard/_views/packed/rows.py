"""Packed rows. Each block of documents becomes a block of rows, which is held as if it had been stored so."""

import dataclasses

import numpy as np

from jaxshard._columns import Columns, Form
from jaxshard._digest import digest
from jaxshard._errors import StorageError
from jaxshard._fetch.view import Costs, Derived, Location, Stored
from jaxshard._indexes.store import IndexStore
from jaxshard._lru import LruCache
from jaxshard._views.packed.counts import Counts
from jaxshard._views.packed.documents import Tokens
from jaxshard._views.packed.joined import reading_costs
from jaxshard._views.packed.layout import Layout, marks
from jaxshard._views.packed.overflow import OVERFLOWS
from jaxshard._views.packed.packer import Packer

MARKS = ("segment_ids", "positions")
SEGMENT = np.dtype([("row", "<i8"), ("record", "<i8"), ("start", "<i4"), ("stop", "<i4")])
_TRACED_SEGMENTS = 1 << 23  # That are remembered, in 192 MiB.


class PackedRows(Stored):
    """In place of its marks, a row holds their outline, which is far smaller. `Marked` makes the marks of it."""

    label = "Packed"

    def __init__(self, packer: Packer, first: Columns, version: object, store: IndexStore | None) -> None:
        """`first` is as for `Counts`."""
        documents = packer.documents
        source = documents.source
        self.packer = packer
        self.length = length = packer.length
        self._segments: LruCache[int, np.ndarray] = LruCache(_TRACED_SEGMENTS, len)

        bounds = np.append(source.block_starts, source.records)
        packing = [bounds.astype("<i8").tobytes(), length, packer.mode, documents.end_token]
        packing += [] if packer.overflow == "split" else [packer.overflow]
        settings = digest(source.identity, *packing)
        self.counts = Counts(packer, first, settings, version, store)
        entries = self.counts.entries
        self.identity = digest(settings, entries.tobytes())
        self.bare_identity = source.bare_identity and digest(digest(source.bare_identity, *packing), entries.tobytes())

        dtypes = dict.fromkeys([documents.token_field, *MARKS], np.dtype(np.int32))
        dtypes |= {name: self.counts.dtype(name) for name in documents.other_fields}
        self.forms = {name: Form(dtype, (length,)) for name, dtype in dtypes.items()}
        self.marked_bytes = length * sum(dtype.itemsize for dtype in dtypes.values())
        held_bytes = self.marked_bytes - 8 * length + 4 + -(-length // 8)
        self._source_blocks = used = np.flatnonzero(entries["rows"])
        rows = entries["rows"][used]
        reading, remote = self._reading_costs(store)
        costs = Costs(rows * held_bytes, reading.read_bytes[used], reading.requests[used])
        super().__init__(rows, costs, cached=True, remote=remote)
        self.data_bytes = self.records * length * 12

        self.padding_share = 1 - int(entries["tokens"].sum()) / (self.records * length) if self.records else 0.0
        reason = OVERFLOWS[packer.overflow]
        self.skipped = {reason: count} if reason and (count := self.counts.tally("shortened")) else {}
        self.notes = [f"Padding is {self.padding_share:.2%} of the packed rows."]
        self.notes += [f"Skipped {count:,} {reason}." for reason, count in self.skipped.items()]
        if documents.tokenize and not packer.keep_tokens:
            self.notes.append("A block is tokenized each time that it is read. With keep_tokens, it would be once.")
        self.origin = dataclasses.replace(source.origin, indexes=store, notes=[*source.origin.notes, *self.notes])

    def _reading_costs(self, store: IndexStore | None) -> tuple[Costs, bool]:
        """By block of the documents; and whether they are read over a network."""
        if not self.packer.keep_tokens:
            return reading_costs(self.packer.documents.source)
        sizes = np.array([page.size for page in self.counts.pages], np.int64)
        return Costs(0, sizes, np.ones_like(sizes)), bool(store and store.remote)

    def _lay_out(self, block: int, columns: Columns | None = None) -> tuple[Tokens, Layout]:
        """`columns` are the block's documents, if the caller has read them."""
        theirs = int(self._source_blocks[block])
        if self.packer.keep_tokens:
            if tokens := self.counts.kept_tokens(theirs):
                return tokens, self.packer.lay_out(tokens.lengths)
        else:
            tokens = self.packer.tokens(theirs, columns or self.packer.columns(theirs))
            layout = self.packer.lay_out(tokens.lengths)
            if self.packer.entry(tokens, layout) == self.counts.entries[theirs].item():
                return tokens, layout
        self.counts.discard()
        raise StorageError(
            f"The documents from {self.packer.documents.source.locate(self.packer.records(theirs).start)} on give "
            "other tokens than when they were counted, so the data or the tokenizer has changed. "
            "Open it again to count them afresh. A new Packed(version=) does that before a run starts."
        )

    def read_block(self, block: int) -> Columns:
        (values, _), layout = self._lay_out(block)
        outline = dict(zip(MARKS, layout.outline(), strict=True))
        return {
            name: outline[name] if name in MARKS else layout.pack(values[name], form.dtype)
            for name, form in self.forms.items()
            if form
        }

    def documents_in(self, block: int) -> range:
        """The ids of the documents that a block was packed from."""
        return self.packer.records(int(self._source_blocks[block]))

    def segments(self, row: int, columns: Columns | None = None) -> np.ndarray:
        """A row's pieces of documents. The first row of a block to be asked for reads it, unless `columns` hold it."""
        segments = self._segments.get(int(self.blocks_of(row)), lambda block: self._block_segments(block, columns))
        return segments[slice(*np.searchsorted(segments["row"], [row, row + 1]))]

    def _block_segments(self, block: int, columns: Columns | None) -> np.ndarray:
        (_, lengths), layout = self._lay_out(block, columns)
        segments = np.empty(len(layout.places), SEGMENT)
        segments["row"] = self.block_starts[block] + layout.places // self.length
        segments["record"] = self.documents_in(block).start + layout.documents(lengths)
        segments["start"] = layout.places % self.length
        segments["stop"] = segments["start"] + layout.sizes
        return segments

    def locate(self, record: int) -> Location:
        """A row is where its first document is."""
        return self.packer.documents.source.locate(int(self.segments(record)["record"][0]))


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
