"""Counts documents *early*, in the pass that indexes their file, so that packing need not read the file again.

Neither the blocks of rows nor the records of a subset are known by then. So each document gets its own length and
checksum, and a block's count is put together from those. It is a short cut: what it lacks is counted the plain way.

Index `early`, one for each 32 blocks of a JSON file that a config packs.
- Page: their places, as for `packed` in `pages.py`, with checksums that cover each block's offset and XXH3. Then by
  block, as for `tokens`: the kept lengths and tokens, and each document's length, checksum and fault (1 broken, 2 null,
  3 untokenizable).
"""

import dataclasses
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxshard._common import fingerprint
from jaxshard._common.columns import HOST, objects
from jaxshard._common.digest import digest
from jaxshard._common.integers import groups, ranges
from jaxshard._views.packed import hugging_face, pages
from jaxshard._views.packed.documents import NULL, UNTOKENIZABLE, Documents, Tokenize, Tokens, tokens_of
from jaxshard._views.packed.layout import shortened
from jaxshard._views.skipping import BROKEN, Faults
from jaxshard._views.view import Stored, View

_VERSION = 1
_REASONS = ("", BROKEN, NULL, UNTOKENIZABLE)  # By their numbers in a page.
_ARRAYS = ("tokens", "lengths", "checksums", "reasons")  # Of a page. Its own lengths are those of the kept tokens.
_ONES = 0xFFFFFFFF


@dataclasses.dataclass(frozen=True)
class Early:
    """All that decides a document's tokens, where there is no aligned field and no function of the user's."""

    field: str
    end_token: int | None
    limit: int | None  # The length that documents are truncated to.
    encode: Tokenize | None
    keeps: bool = True  # Whether any tokens are kept.

    def name(self) -> str:
        tokenizer: list[Any] = []
        if self.encode:
            plain_specials = getattr(self.encode.__self__, "encode_special_tokens", False)  # type: ignore[attr-defined]
            vocabulary = fingerprint.vocabularies(self.encode, caches=False)
            tokenizer = [*vocabulary, plain_specials, hugging_face.library_version()]
        return f"early-{digest(_VERSION, self.field, self.end_token, self.limit, *tokenizer)}"

    def page(self, records: Sequence[dict[str, Any] | None], room: int) -> bytes:
        """Counts a block's records, which are None if broken, and keeps up to `room` bytes of their tokens."""
        source = View()
        source.specs = {self.field: HOST}
        column = objects(((record or {}).get(self.field) for record in records), len(records))
        documents = Documents(source, self.field, (), self.end_token, self.encode)
        whole = tokens_of(documents, range(len(records)), {self.field: column}, faults := Faults(skips=True))
        reasons = np.zeros(len(records), np.uint8)
        for row, (reason, _) in faults.found.items():
            reasons[row] = _REASONS.index(BROKEN if records[row] is None else reason)
        tokens = shortened(whole, np.minimum(whole.lengths, self.limit)) if self.limit else whole
        kept = pages.longest(tokens, tokens.lengths * (self.keeps and bool(self.encode)), room)
        arrays = kept.values[self.field], whole.lengths, pages.checksums(tokens, [self.field]), reasons
        return pages.encode(Tokens(dict(zip(_ARRAYS, arrays, strict=True)), kept.lengths), _ARRAYS)


class Recalled(NamedTuple):
    """What was found out early about some documents."""

    lengths: np.ndarray  # Before any is truncated or dropped.
    checksums: np.ndarray
    kept: Tokens


def recall(documents: Documents, name: str, ids: range, faults: Faults) -> Recalled | None:
    """Returns None if any of the documents was not counted early, or is bad and may not be skipped."""
    if documents.source.unchanged_from() is None:
        return None
    stored, theirs, *_ = documents.source.need_of(np.array(ids), [documents.field])
    assert isinstance(stored, Stored)
    if (np.diff(theirs) < 0).any():
        return None
    found = []
    for block, where in groups(stored.blocks_of(theirs)):
        if not (page := stored.early_page(name, block)):
            return None
        arrays, sizes = pages.decode(page, _ARRAYS)
        rows = theirs[where] - stored.block_starts[block]
        tokens = arrays["tokens"][ranges((np.cumsum(sizes) - sizes)[rows], sizes[rows])]
        found.append([sizes[rows], tokens, *(arrays[each][rows] for each in _ARRAYS[1:])])
    sizes, tokens, lengths, checksums, reasons = map(np.concatenate, zip(*found, strict=True))
    if reasons.any() and not faults.skips:
        return None
    faults.found |= {ids[row]: (_REASONS[reasons[row]], "") for row in np.flatnonzero(reasons).tolist()}
    return Recalled(lengths.astype(np.int64), checksums, Tokens({documents.field: tokens}, sizes))


def joined_checksum(checksums: np.ndarray, lengths: np.ndarray) -> int:
    """Returns the CRC of some documents' tokens, from each one's. Running a CRC over zeros moves it past so many."""
    zeros = memoryview(bytes(4 * int(lengths.max())))
    joined = 0
    for checksum, length in zip(checksums.tolist(), lengths.tolist(), strict=True):
        joined = zlib.crc32(zeros[: 4 * length], joined ^ _ONES) ^ _ONES ^ checksum
    return joined
