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
from jaxshard._views.packed.layout import Layout, marks
from jaxshard._views.packed.merged import reading_costs
from jaxshard._views.packed.overflow import OVERFLOWS
from jaxshard._views.packed.packer import Packer
from jaxshard._views.packed.tokens import Tokens

MARKS = ("segment_ids", "positions")
SEGMENT = np.dtype([("row", "<i8"), ("record", "<i8"), ("start", "<i4"), ("stop", "<i4")])
_TRACED_SEGMENTS = 1 << 23  # That are remembered, in 192 MiB.
_TOKEN_BYTES = 12  # A token and its two marks. It decides what `shuffle=True` picks, so it leaves out aligned fields.


def _settings(packer: Packer, identity: str) -> str:
    """A digest of the documents, which have this identity, and of how they are packed. Released states depend on it."""
    source = packer.documents.source
    bounds = np.append(source.block_starts, source.records).astype("<i8").tobytes()
    overflow = [] if packer.overflow == "split" else [packer.overflow]
    return digest(identity, bounds, packer.length, packer.mode, packer.documents.end_token, *overflow)


class PackedRows(Stored):
    """A row's *marks* are its `segment_ids` and `positions`. Here it holds their outline, which is far smaller.

    `Marked` makes the marks of that.
    """

    label = "Packed"

    def __init__(self, packer: Packer, first: Columns, version: object, store: IndexStore | None) -> None:
        """`first` is as for `Counts`."""
        self.packer = packer
        self.length = packer.length
        self._segments: LruCache[int, np.ndarray] = LruCache(_TRACED_SEGMENTS, len)

        source = packer.documents.source
        settings = _settings(packer, source.identity)
        self.counts = Counts(packer, first, settings, version, store)
        entries = self.counts.entries
        self.identity = digest(settings, entries.tobytes())
        if source.bare_identity:
            self.bare_identity = digest(_settings(packer, source.bare_identity), entries.tobytes())

        dtypes = dict.fromkeys([packer.documents.token_field, *MARKS], np.dtype(np.int32))
        dtypes |= {name: self.counts.dtype(name) for name in packer.documents.other_fields}
        self.forms = {name: Form(dtype, (self.length,)) for name, dtype in dtypes.items()}
        self.marked_bytes = self.length * sum(dtype.itemsize for dtype in dtypes.values())

        self._source_blocks = used = np.flatnonzero(entries["rows"])
        rows = entries["rows"][used]
        reading, remote = self._reading_costs(store)
        costs = Costs(rows * self._held_bytes(), reading.read_bytes[used], reading.requests[used])
        super().__init__(rows, costs, cached=True, remote=remote)
        self.data_bytes = self.records * self.length * _TOKEN_BYTES

        self.padding_share = 1 - int(entries["tokens"].sum()) / (self.records * self.length) if self.records else 0.0
        reason = OVERFLOWS[packer.overflow]
        shortened = self.counts.tally("shortened")
        self.skipped = {reason: shortened} if reason and shortened else {}
        self.notes = self._notes()
        self.origin = dataclasses.replace(
            source.origin,
            indexes=store,
            notes=[*source.origin.notes, *self.notes],
            settings=digest(source.origin.settings, *source.field_settings()),  # Such as fill_null.
        )

    def _held_bytes(self) -> int:
        """Of a row, with an outline in place of its marks."""
        marks_bytes = len(MARKS) * 4 * self.length
        outline_bytes = 4 + -(-self.length // 8)
        return self.marked_bytes - marks_bytes + outline_bytes

    def _notes(self) -> list[str]:
        notes = [f"Padding is {self.padding_share:.2%} of the packed rows."]
        notes += [f"Skipped {count:,} {reason}." for reason, count in self.skipped.items()]
        if self.packer.documents.tokenize and not self.packer.keep_tokens:
            notes.append("A block is tokenized each time that it is read. With keep_tokens, it would be once.")
        return notes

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
        """All of a block's, as `SEGMENT`s in the order of their rows."""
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
