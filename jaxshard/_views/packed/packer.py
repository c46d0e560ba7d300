"""Packs one block of documents, and counts it."""

import dataclasses
import functools
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxshard._common.columns import Columns
from jaxshard._views import passes
from jaxshard._views.packed import early, pages
from jaxshard._views.packed.documents import Documents, Tokens, tokens_of
from jaxshard._views.packed.hugging_face import is_encode
from jaxshard._views.packed.labels import IGNORED
from jaxshard._views.packed.layout import MODES, Layout, fitted, shortened
from jaxshard._views.skipping import Faults


class Counted(NamedTuple):
    """What counting finds out about one block."""

    entry: tuple[int, int, int]
    notes: dict[str, Any]  # As in an index's summary.
    page: bytes  # With `keep_tokens=True`, its tokens. Else, with a tokenizer, each document's length and checksum.
    kept: bytes  # The tokens that are kept by default.


@dataclasses.dataclass(frozen=True)
class Packer:
    """The documents, with `js.Packed`'s arguments of these names."""

    documents: Documents
    length: int
    mode: str
    overflow: str
    keep_tokens: bool | None
    skips: bool

    @property
    def fields(self) -> list[str]:
        """Returns the rows' fields, but for their marks."""
        return [self.documents.token_field, *self.documents.other_fields]

    @property
    def makes_on_demand(self) -> bool:
        """Whether documents may be tokenized as their rows are fetched."""
        return bool(self.documents.tokenize) and not self.keep_tokens

    @property
    def may_keep(self) -> bool:
        """Whether tokens may be kept by default, which takes a name that covers all that could change them.

        A user's function may change in ways that no digest shows, so none of its tokens is served unchecked.
        """
        return is_encode(self.documents.tokenize)

    @functools.cached_property
    def _early_name(self) -> str:
        """Returns the name that early counts of these documents would have, or an empty one."""
        documents = self.documents
        if documents.aligned or self.keep_tokens or (documents.tokenize and not self.may_keep):
            return ""
        limit = self.length if self.overflow == "truncate" else None
        return early.Early(documents.field, documents.end_token, limit, documents.tokenize).name()

    def records(self, block: int) -> range:
        """Returns the ids of a block's documents."""
        return passes.ids_of(self.documents.source, range(block, block + 1))

    def tokens(self, ids: Sequence[int], stored: Columns, faults: Faults | None = None) -> Tokens:
        """Returns what goes into the rows, of fetched documents. One that is dropped or skipped has no tokens."""
        return self._fitted(ids, tokens_of(self.documents, ids, stored, faults or Faults(self.skips)))

    def _fitted(self, ids: Sequence[int], whole: Tokens) -> Tokens:
        """Returns what `overflow` leaves of the documents."""
        return shortened(whole, fitted(whole.lengths, self.length, self.overflow, self.documents.source, ids))

    def lay_out(self, lengths: np.ndarray) -> Layout:
        """Decides where documents of these lengths go."""
        return MODES[self.mode](lengths, self.length)

    def entry(self, tokens: Tokens, layout: Layout) -> tuple[int, int, int]:
        """Returns a block's entry among the counts. All that a tokenizer gives is part of the identity."""
        checksum = 0
        if self.documents.tokenize:
            for field in self.documents.keys or [self.documents.field]:
                values = tokens.values[field]
                checksum = zlib.crc32(np.ascontiguousarray(values, values.dtype.newbyteorder("<")).data, checksum)
        return layout.rows, int(tokens.lengths.sum()), checksum

    def _to_count(self, ids: range, faults: Faults) -> Tokens:
        """Returns whole documents. They are not read if their lengths are enough, and the source knows those."""
        documents = self.documents
        if not (documents.tokenize or documents.aligned or self.keep_tokens):
            lengths = documents.source.lengths(documents.field, np.arange(ids.start, ids.stop))
            if lengths is not None:
                return Tokens({}, lengths.astype(np.int64) + (documents.end_token is not None))
        return tokens_of(documents, ids, documents.stored(ids), faults)

    def count(self, block: int, room: int) -> Counted:
        """Counts a block, and keeps up to `room` bytes of its tokens."""
        ids = self.records(block)
        faults = Faults(self.skips)
        if self._early_name and (recalled := early.recall(self.documents, self._early_name, ids, faults)):
            whole = Tokens({}, recalled.lengths)
            tokens = self._fitted(ids, whole)
            layout = self.lay_out(tokens.lengths)
            at_hand = recalled.kept
            checksums = recalled.checksums * (tokens.lengths > 0)
            checksum = early.joined_checksum(checksums, tokens.lengths) if self.documents.tokenize else 0
            entry = layout.rows, int(tokens.lengths.sum()), checksum
        else:
            whole = self._to_count(ids, faults)
            at_hand = tokens = self._fitted(ids, whole)
            layout = self.lay_out(tokens.lengths)
            checksums = pages.checksums(tokens, self.fields) if self.makes_on_demand else tokens.lengths
            entry = self.entry(tokens, layout)
        is_split = np.bincount(layout.documents(tokens.lengths), minlength=len(ids)) > 1
        notes = self._notes(whole, tokens) | {"split": int(is_split.sum())} | faults.summary(self.documents.source)
        if not self.makes_on_demand:
            return Counted(entry, notes, pages.encode(tokens, self.fields) if self.keep_tokens else b"", b"")
        page = pages.of_documents(tokens.lengths, checksums)
        kept = pages.longest(at_hand, np.minimum(at_hand.lengths, tokens.lengths), room)
        notes["kept"] = int(kept.lengths.sum())
        return Counted(entry, notes, page, pages.encode(kept, self.fields) if notes["kept"] else b"")

    def _notes(self, whole: Tokens, fitted: Tokens) -> dict[str, Any]:
        """Returns the aligned fields' types, which of them may be labels, and what advice needs."""
        documents = self.documents
        fields = documents.other_fields
        has_end = documents.end_token is not None
        typed = fields if whole.lengths.max() > has_end else []  # Empty lists have no type.
        ends = np.cumsum(whole.lengths)[whole.lengths > 0] - 1 if has_end else []  # The places of the end tokens.
        values = whole.values

        def is_copy(field: str) -> bool:
            return field not in typed or not np.delete(values[field] != values[documents.token_field], ends).any()

        return {
            "dtypes": {field: [values[field].dtype.str] if typed else [] for field in fields},
            "shortened": int(np.count_nonzero(fitted.lengths != whole.lengths)),
            "lost": int((whole.lengths - fitted.lengths).sum()),
            "all_zero": [field for field in fields if not fitted.values[field].any()],
            "with_ignored": [each for each in typed if values[each].dtype.kind == "i" and IGNORED in values[each]],
            "copies": list(filter(is_copy, fields)),
        }
