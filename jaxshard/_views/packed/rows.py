"""Makes each block of documents a block of packed rows, which is held as if it had been stored so."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxshard._common.columns import Columns, Spec, fresh, objects, records_of
from jaxshard._common.digest import digest
from jaxshard._common.errors import StorageError
from jaxshard._common.integers import ranges
from jaxshard._common.lru import LruCache
from jaxshard._common.sizes import memory_of
from jaxshard._indexes.store import IndexStore
from jaxshard._views.packed import blocks, labels, pages
from jaxshard._views.packed.counts import Caching, Counts
from jaxshard._views.packed.documents import Tokens
from jaxshard._views.packed.layout import OVERFLOWS, Layout, marks
from jaxshard._views.packed.packer import Packer
from jaxshard._views.packed.pending import DOCUMENT_BYTES, PENDING, Filling, Held, column_of
from jaxshard._views.skipping import Faults, Skipped
from jaxshard._views.view import Costs, Derived, Location, Packing, Stored

MARKS = ("segment_ids", "positions")
SEGMENT = np.dtype([("row", "<i8"), ("record", "<i8"), ("start", "<i4"), ("stop", "<i4")])
_TRACED_SEGMENTS = 1 << 23  # That are remembered, in 192 MiB.
_TOKEN_BYTES = 12  # A token and its two marks. It decides what `shuffle=True` picks, so it leaves out aligned fields.


class PackedRows(Stored):
    """A row's *marks* are its `segment_ids` and `positions`. Here it holds their outline, which is far smaller.

    `Marked` makes the marks of that.
    """

    label = "Packed"
    is_located = False

    def __init__(self, packer: Packer, caching: Caching, padding: Mapping[str, float]) -> None:
        """`padding` is the user's."""
        store = caching.store
        self.packer = packer
        self.length = packer.length
        self._filling = Filling(self._tokenize)
        self._segments: LruCache[int, np.ndarray] = LruCache(_TRACED_SEGMENTS, len)

        source = packer.documents.source
        settings = _settings(packer, source.identity)
        self.counts = Counts(packer, settings, caching)
        entries = self.counts.entries
        self.identity = digest(settings, entries.tobytes())
        if source.bare_identity:
            self.bare_identity = digest(_settings(packer, source.bare_identity), entries.tobytes())

        dtypes = dict.fromkeys([packer.documents.token_field, *MARKS], np.dtype(np.int32))
        dtypes |= {name: self.counts.dtype(name) for name in packer.documents.other_fields}
        self.specs = {name: Spec(dtype, (self.length,)) for name, dtype in dtypes.items()}
        self._dtypes = dtypes
        self.marked_bytes = self.length * sum(dtype.itemsize for dtype in dtypes.values())
        self.padding: dict[str, float] = dict.fromkeys(dtypes, 0)  # By field.
        self._labels = []
        for name in packer.documents.by_token:
            is_copy = name == "labels" and self.counts.copies_tokens(name)
            if dtypes[name].kind == "i" and (is_copy or self.counts.holds_ignored(name)):
                self.padding[name] = labels.IGNORED
            if dtypes[name].kind in "iu" and (is_copy or min(self.padding[name], padding.get(name, 0)) < 0):
                self._labels.append(name)
        self.padding |= {name: labels.held_by(dtypes[name], name, value) for name, value in padding.items()}

        self._source_blocks = used = np.flatnonzero(entries["rows"])
        rows = entries["rows"][used]
        self.slow_to_make = packer.makes_on_demand
        (memory, read_bytes, requests), remote = self._reading_costs(store)
        costs = Costs(rows * self._held_bytes() + memory[used], read_bytes[used], requests[used])
        super().__init__(rows, costs, reads_blocks=True, remote=remote)
        self.data_bytes = self.records * self.length * _TOKEN_BYTES

        self.padding_share = 1 - int(entries["tokens"].sum()) / (self.records * self.length) if self.records else 0.0
        tokens_per_row = int(entries["tokens"].sum()) / max(self.records, 1)
        has_examples = bool(packer.documents.by_token)
        self.packing = Packing(packer.documents.token_field, self.padding, tokens_per_row, has_examples)
        reason = OVERFLOWS[packer.overflow]
        shortened = self.counts.tally("shortened")
        self.bad = Skipped(source, self.counts.indexes, self._faults)
        self.skipped = {**({reason: shortened} if reason and shortened else {}), **self.bad.counts}
        self.notes = self._notes()
        self.origin = dataclasses.replace(
            source.origin,
            indexes=store,
            notes=[*source.origin.notes, *self.notes],
            settings=digest(source.origin.settings, *source.field_settings(), *self._value_settings()),
        )

    def _value_settings(self) -> list[Any]:
        """Lists what shapes the rows' values and is not in the identity."""
        return [*self._labels, *((name, value) for name, value in self.padding.items() if value)]

    def _held_bytes(self) -> int:
        """Returns the size of a row that has an outline in place of its marks."""
        marks_bytes = len(MARKS) * 4 * self.length
        outline_bytes = 4 + -(-self.length // 8)
        return self.marked_bytes - marks_bytes + outline_bytes

    def _notes(self) -> list[str]:
        notes = [f"Padding is {self.padding_share:.2%} of the packed rows."]
        notes += [f"Skipped {reason}: {count:,}." for reason, count in self.skipped.items()]
        return notes

    def _reading_costs(self, store: IndexStore | None) -> tuple[Costs, bool]:
        """Returns what each block of the documents takes besides its rows, and whether they are read over a network."""
        packer, tokens = self.packer, self.counts.entries["tokens"]
        if packer.keep_tokens:
            sizes = self.counts.page_sizes
            return Costs(np.zeros_like(sizes), sizes, np.ones_like(sizes)), bool(store and store.remote)
        source = packer.documents.source
        (_, read_bytes, requests), remote = blocks.reading_costs(source)
        memory = np.zeros_like(tokens)
        if packer.may_keep and self.counts.tally("kept") == tokens.sum():
            read_bytes = 2 * tokens
        elif packer.makes_on_demand:
            memory = tokens * (self._held_bytes() // self.length) + source.block_sizes * DOCUMENT_BYTES
        return Costs(memory, read_bytes, requests), remote or bool(packer.makes_on_demand and store and store.remote)

    def _changed(self, record: int) -> StorageError:
        self.counts.discard()
        return StorageError(
            f"The documents from {self.packer.documents.source.locate(record)} on give "
            "other tokens than when they were counted, so the data or the tokenizer has changed. "
            "Open it again to count them afresh. A new Packed(version=) does that before a run starts."
        )

    def _all_tokens(self, theirs: int, stored: Columns | None = None) -> tuple[Tokens, Layout]:
        """Returns the tokens of a block of the documents, and their layout. The caller may have `stored` at hand."""
        packer = self.packer
        records = packer.records(theirs)
        if packer.keep_tokens:
            if tokens := self.counts.cached_tokens(theirs):
                return tokens, packer.lay_out(tokens.lengths)
        else:
            tokens = packer.tokens(records, stored or packer.documents.stored(records))
            layout = packer.lay_out(tokens.lengths)
            if packer.entry(tokens, layout) == self.counts.entries[theirs].item():
                return tokens, layout
        raise self._changed(records.start)

    def _with_blanks(self, theirs: int) -> tuple[Tokens, Layout, np.ndarray]:
        """Returns a block's kept tokens with zeros for the rest, their layout, and its `PENDING`.

        It tokenizes none, unless the documents' lengths are not cached.
        """
        packer = self.packer
        kept = self.counts.kept(theirs)
        if kept and kept.lengths.sum() == self.counts.entries[theirs]["tokens"]:
            layout = packer.lay_out(kept.lengths)
            return kept, layout, np.full(layout.rows, None, object)
        if (noted := self.counts.documents(theirs)) is None:
            tokens, layout = self._all_tokens(theirs)
            self.counts.note_documents(theirs, tokens)
            return tokens, layout, np.full(layout.rows, None, object)
        lengths, checksums = noted
        layout = packer.lay_out(lengths)
        starts, owners = np.cumsum(lengths) - lengths, layout.documents(lengths)
        values = {name: np.zeros(lengths.sum(), self._dtypes[name]) for name in packer.fields}
        is_blank = np.ones(len(owners), bool)
        if kept:
            places = ranges(starts, kept.lengths)
            for name, ours in values.items():
                ours[places] = kept.values[name]
            is_blank = kept.lengths[owners] == 0

        def held(rows: np.ndarray) -> tuple[list[Held], int]:
            ids = packer.records(theirs).start + rows
            stored = packer.documents.stored(ids)
            facts = ids.tolist(), records_of(stored, len(ids)), lengths[rows].tolist(), checksums[rows].tolist()
            size = max(memory_of(stored), int(lengths[rows].sum()) * (self._held_bytes() // self.length))
            return list(map(Held, *facts)), size + len(ids) * DOCUMENT_BYTES

        return Tokens(values, lengths), layout, column_of(layout, lengths, is_blank, held)

    def _tokenize(self, documents: Sequence[Held]) -> None:
        """Gives some documents their tokens, which must be those that were counted."""
        rows = [fresh(document.row) for document in documents]
        stored = {name: objects((row[name] for row in rows), len(rows)) for name in rows[0]}
        tokens = self.packer.tokens([document.record for document in documents], stored)
        found = zip(tokens.lengths.tolist(), pages.checksums(tokens, self.packer.fields).tolist(), strict=True)
        for document, (length, checksum) in zip(documents, found, strict=True):
            if (length, checksum) != (document.length, document.checksum):
                raise self._changed(document.record)
        values = self._with_ended_labels(tokens)
        for document, stop in zip(documents, np.cumsum(tokens.lengths).tolist(), strict=True):
            span = slice(stop - document.length, stop)
            document.tokens = {name: each[span].astype(self._dtypes[name]) for name, each in values.items()}
            document.row = {}

    def _with_ended_labels(self, tokens: Tokens) -> Columns:
        values, lengths = tokens
        if (end_token := self.packer.documents.end_token) is not None:
            ids = values[self.packer.documents.token_field]
            for name in self._labels:
                copy = values[name].astype(self._dtypes[name])
                values = values | {name: labels.ended(copy, ids, lengths, end_token, self.padding[name])}
        return values

    def read_block(self, block: int) -> Columns:
        theirs = int(self._source_blocks[block])
        if self.packer.makes_on_demand:
            tokens, layout, column = self._with_blanks(theirs)
            others = {PENDING: column}
        else:
            (tokens, layout), others = self._all_tokens(theirs), {}
        values = self._with_ended_labels(tokens)
        outline = dict(zip(MARKS, layout.outline(), strict=True))
        return others | {
            name: outline[name] if name in MARKS else layout.pack(values[name], dtype, self.padding[name])
            for name, dtype in self._dtypes.items()
        }

    def filled(self, rows: Columns) -> Columns:
        """Fills the blanks of fetched rows, in place, and returns their fields."""
        if PENDING in rows:
            self._filling.fill(rows, rows[PENDING])
        return {name: rows[name] for name in self._dtypes}

    def _faults(self, theirs: int) -> Faults:
        """Tries a block's documents again: all, or those that are known to have no tokens."""
        ids = np.array(self.packer.records(theirs))
        if noted := self.counts.documents(theirs):
            ids = ids[noted[0] == 0]
        self.packer.tokens(ids.tolist(), self.packer.documents.stored(ids), faults := Faults(skips=True))
        return faults

    def documents_in(self, block: int) -> range:
        """Returns the ids of the documents that a block was packed from."""
        return self.packer.records(int(self._source_blocks[block]))

    def segments(self, row: int, columns: Columns | None = None) -> np.ndarray:
        """Returns a row's pieces of documents.

        Where the documents' lengths are not cached, it reads the block, unless `columns` hold it as it is stored.
        """
        segments = self._segments.get(int(self.blocks_of(row)), lambda block: self._block_segments(block, columns))
        return segments[slice(*np.searchsorted(segments["row"], [row, row + 1]))]

    def _block_segments(self, block: int, columns: Columns | None) -> np.ndarray:
        """Returns all of a block's `SEGMENT`s, in the order of their rows."""
        theirs = int(self._source_blocks[block])
        noted = self.counts.documents(theirs)
        lengths = noted[0] if noted else self._all_tokens(theirs, columns)[0].lengths
        layout = self.packer.lay_out(lengths)
        segments = np.empty(len(layout.places), SEGMENT)
        segments["row"] = self.block_starts[block] + layout.places // self.length
        segments["record"] = self.documents_in(block).start + layout.documents(lengths)
        segments["start"] = layout.places % self.length
        segments["stop"] = segments["start"] + layout.sizes
        return segments

    def locate(self, record: int) -> Location:
        """Returns where a row's first document is stored."""
        return self.packer.documents.source.locate(int(self.segments(record)["record"][0]))


def _settings(packer: Packer, identity: str) -> str:
    """Returns a digest of the documents, which have this identity, and of how they are packed.

    Released states depend on it.
    """
    source = packer.documents.source
    bounds = np.append(source.block_starts, source.records).astype("<i8").tobytes()
    overflow = [] if packer.overflow == "split" else [packer.overflow]
    return digest(identity, bounds, packer.length, packer.mode, packer.documents.end_token, *overflow)


class Marked(Derived):
    """Packed rows with their `segment_ids` and `positions`."""

    def __init__(self, rows: PackedRows) -> None:
        super().__init__(rows)
        self._rows = rows
        self.record_bytes = rows.marked_bytes

    def make(self, ids: np.ndarray, needed: list[Columns]) -> Columns:
        used, bits = (needed[0][name] for name in MARKS)
        return self._rows.filled(needed[0]) | dict(zip(MARKS, marks(used, bits, self._rows.length), strict=True))
