"""Packing one block of documents, and the task that counts a run of blocks."""

import dataclasses
import zlib

import numpy as np

from jaxshard._columns import Columns
from jaxshard._indexes.file import Index
from jaxshard._views.packed import overflow, pages
from jaxshard._views.packed.documents import Documents
from jaxshard._views.packed.layout import MODES, Layout
from jaxshard._views.packed.tokens import Tokens, tokens_of

COUNT = np.dtype([("rows", "<i8"), ("tokens", "<i8"), ("checksum", "<i8")])


@dataclasses.dataclass(frozen=True)
class Packer:
    """The documents, with `js.Packed`'s arguments of these names."""

    documents: Documents
    length: int
    mode: str
    overflow: str
    keep_tokens: bool

    @property
    def fields(self) -> list[str]:
        """Of the rows, but for their marks."""
        return [self.documents.token_field, *self.documents.other_fields]

    def records(self, block: int) -> range:
        """The ids of a block's documents."""
        source = self.documents.source
        start = int(source.block_starts[block])
        return range(start, start + int(source.block_sizes[block]))

    def columns(self, block: int) -> Columns:
        """Reads a block's documents."""
        records = self.records(block)
        return self.documents.columns(records.start, records.stop)

    def tokens(self, block: int, columns: Columns) -> Tokens:
        """What goes into the block's rows. A document that is dropped has no tokens."""
        return self._fitted(block, tokens_of(self.documents, self.records(block).start, columns))

    def _fitted(self, block: int, whole: Tokens) -> Tokens:
        """What `overflow` leaves of the block's documents."""
        start = self.records(block).start
        lengths = overflow.fitted(whole.lengths, self.length, self.overflow, self.documents.source, start)
        return overflow.shortened(whole, lengths)

    def lay_out(self, lengths: np.ndarray) -> Layout:
        """Where documents of these lengths go."""
        return MODES[self.mode](lengths, self.length)

    def entry(self, tokens: Tokens, layout: Layout) -> tuple[int, int, int]:
        """A block's entry among the counts.

        All that a tokenizer gives is part of the identity, and is checked again when it is read.
        """
        checksum = 0
        if self.documents.tokenize:
            for field in self.documents.keys or [self.documents.field]:
                values = tokens.values[field]
                checksum = zlib.crc32(np.ascontiguousarray(values, values.dtype.newbyteorder("<")).data, checksum)
        return layout.rows, int(tokens.lengths.sum()), checksum

    def _to_count(self, block: int) -> Tokens:
        """The block's whole documents. They are not read if their lengths are enough, and the source knows those."""
        documents = self.documents
        records = self.records(block)
        if not (documents.tokenize or documents.aligned or self.keep_tokens):
            lengths = documents.source.lengths(documents.field, np.arange(records.start, records.stop))
            if lengths is not None:
                return Tokens({}, lengths.astype(np.int64) + (documents.end_token is not None))
        return tokens_of(documents, records.start, self.columns(block))

    def count(self, blocks: range, tokenizer: str) -> Index:
        """The task. `tokenizer` is a digest to keep with the counts. docs/formats.md lists what the index holds."""
        entries = []
        kept = []
        notes = _Notes(self.documents)
        for block in blocks:
            whole = self._to_count(block)
            tokens = self._fitted(block, whole)
            layout = self.lay_out(tokens.lengths)
            entries.append(self.entry(tokens, layout))
            notes.add(whole, tokens, layout)
            if self.keep_tokens:
                kept.append(pages.encode(tokens, self.fields))
        summary = {
            "dtypes": {field: sorted(seen) for field, seen in notes.dtypes.items()},
            "tokenizer": tokenizer,
            "shortened": notes.shortened,
            "split": notes.split,
            "all_zero": sorted(notes.all_zero),
            "pages": [[len(page), zlib.crc32(page)] for page in kept],
        }
        return Index(summary, np.array(entries, COUNT).tobytes(), b"".join(kept))


class _Notes:
    """What counting finds out on the way: the aligned fields' types, and what advice needs."""

    def __init__(self, documents: Documents) -> None:
        self._empty_length = int(documents.end_token is not None)
        self.shortened = 0  # Documents.
        self.split = 0
        self.dtypes: dict[str, set[str]] = {field: set() for field in documents.other_fields}
        self.all_zero = set(documents.other_fields)

    def add(self, whole: Tokens, fitted: Tokens, layout: Layout) -> None:
        """Takes in one block."""
        self.shortened += int(np.count_nonzero(fitted.lengths != whole.lengths))
        segments_by_document = np.bincount(layout.documents(fitted.lengths))
        self.split += int(np.count_nonzero(segments_by_document > 1))
        self.all_zero = {field for field in self.all_zero if not fitted.values[field].any()}
        if whole.lengths.max() > self._empty_length:  # Empty lists have no type.
            for field, seen in self.dtypes.items():
                seen.add(whole.values[field].dtype.str)
