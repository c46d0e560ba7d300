"""Packing one block of documents, and the task that counts a run of blocks."""

import collections
import dataclasses
import zlib

import numpy as np

from jaxshard._columns import Columns
from jaxshard._indexes.file import Index
from jaxshard._views.packed import overflow, pages
from jaxshard._views.packed.documents import Documents, Tokens
from jaxshard._views.packed.layout import MODES, Layout

COUNT = np.dtype([("rows", "<i8"), ("tokens", "<i8"), ("checksum", "<i8")])


@dataclasses.dataclass(frozen=True)
class Packer:
    documents: Documents
    length: int
    mode: str
    overflow: str
    keep_tokens: bool

    @property
    def fields(self) -> list[str]:
        return [self.documents.token_field, *self.documents.other_fields]

    def records(self, block: int) -> range:
        source = self.documents.source
        start = int(source.block_starts[block])
        return range(start, start + int(source.block_sizes[block]))

    def columns(self, block: int) -> Columns:
        records = self.records(block)
        return self.documents.columns(records.start, records.stop)

    def tokens(self, block: int, columns: Columns) -> Tokens:
        """What goes into the block's rows. A document that is dropped has no tokens."""
        whole = self.documents.tokens(self.records(block).start, columns)
        return overflow.shortened(whole, self._fitted(block, whole.lengths))

    def _fitted(self, block: int, lengths: np.ndarray) -> np.ndarray:
        return overflow.fitted(lengths, self.length, self.overflow, self.documents.source, self.records(block).start)

    def lay_out(self, lengths: np.ndarray) -> Layout:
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
        return documents.read(records.start, records.stop)

    def count(self, blocks: range, mark: str) -> Index:
        """docs/formats.md lists what the index holds."""
        aligned = self.documents.other_fields
        entries = []
        kept = []
        tallies: collections.Counter[str] = collections.Counter()
        dtypes: dict[str, set[str]] = {field: set() for field in aligned}
        all_zero = set(aligned)
        for block in blocks:
            whole = self._to_count(block)
            tokens = overflow.shortened(whole, self._fitted(block, whole.lengths))
            layout = self.lay_out(tokens.lengths)
            entries.append(self.entry(tokens, layout))
            if self.keep_tokens:
                kept.append(pages.encode(tokens, self.fields))
            tallies["shortened"] += int(np.count_nonzero(tokens.lengths != whole.lengths))
            tallies["split"] += int(np.count_nonzero(np.bincount(layout.documents(tokens.lengths)) > 1))
            all_zero = {field for field in all_zero if not tokens.values[field].any()}
            if whole.lengths.max() > (self.documents.end_token is not None):  # Empty lists have no type.
                dtypes = {field: seen | {whole.values[field].dtype.str} for field, seen in dtypes.items()}
        summary = {
            "dtypes": {field: sorted(seen) for field, seen in dtypes.items()},
            "tokenizer": mark,
            **tallies,
            "all_zero": sorted(all_zero),
            "pages": [[len(page), zlib.crc32(page)] for page in kept],
        }
        return Index(summary, np.array(entries, COUNT).tobytes(), b"".join(kept))
