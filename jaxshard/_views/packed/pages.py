"""What is cached of each block's documents beside its count.

Index `packed`, one for each run of blocks.
- Table, by block: rows, tokens, checksum of all that `tokenize` gives (i64). The summary has digests of the tokenizer
  and the function, counts what is split, lost, kept or skipped, and names the aligned fields that are labels.
- Page: with `tokenize`, first each page's offset, size and checksum (u64), which covers the block's row of the table
  too. Then by block, laid out as in `tokens`: the documents' lengths and checksums.

Index `kept`, one for each run of blocks whose tokens are kept by default.
- Page: their places, as for `packed`. Then as for `tokens`; a document that is not kept has the length 0.

Index `documents`, one for each block whose `packed` index has no page.
- Page: that one page, after its place.

Index `tokens`, one for each run of blocks, with `keep_tokens=True`.
- Table: as for `packed`. The summary has each page's size and checksum.
- Page, by block: the documents' lengths, the tokens, then each aligned field. Each is its NumPy dtype (8 bytes of
  text), its count (u64) and its values, padded to 8 bytes.
"""

import itertools
import struct
import zlib
from collections.abc import Iterable, Sequence

import numpy as np

from jaxshard._indexes.index import Body
from jaxshard._views.packed.documents import Tokens
from jaxshard._views.packed.layout import shortened

_HEAD = struct.Struct("<8sQ")  # Before each array: its dtype as NumPy spells it, and its count of values.
_ALIGNMENT = 8
_LEAST_KEPT = 1 / 8  # Of the tokens that are worth keeping. Fewer would not pay for their requests.
_PLACE = struct.Struct("<QQQ")  # Of a page in a body: its offset, its size and its checksum.


def encode(tokens: Tokens, fields: Sequence[str]) -> bytes:
    """Encodes the lengths and then each field as a page, in the narrowest types."""
    pieces = []
    for given in [tokens.lengths, *(tokens.values[field] for field in fields)]:
        values = given.astype(_narrowest_type(given), copy=False)
        pieces.append(_HEAD.pack(values.dtype.str.encode(), len(values)))
        pieces.append(values.tobytes())
        pieces.append(bytes(-values.nbytes % _ALIGNMENT))
    return b"".join(pieces)


def decode(page: bytes, fields: Sequence[str]) -> Tokens:
    """Decodes a page. The values are read-only, and integers may have a narrower type than they had."""
    arrays = []
    offset = 0
    while offset < len(page):
        dtype, count = _HEAD.unpack_from(page, offset)
        arrays.append(np.frombuffer(page, dtype.rstrip(b"\0").decode(), count, offset + _HEAD.size))
        offset += _HEAD.size + arrays[-1].nbytes
        offset += -offset % _ALIGNMENT
    return Tokens(dict(zip(fields, arrays[1:], strict=True)), arrays[0].astype(np.int64))


def of_documents(lengths: np.ndarray, checksums: np.ndarray) -> bytes:
    """Returns the page that tells each document's length and checksum."""
    return encode(Tokens({"checksums": checksums}, lengths), ["checksums"])


def documents_in(page: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Returns the lengths and the checksums in such a page."""
    values, lengths = decode(page, ["checksums"])
    return lengths, values["checksums"]


def longest(tokens: Tokens, wanted: np.ndarray, room: int) -> Tokens:
    """Returns as many of the documents as `room` bytes hold, by the lengths in `wanted`. Long ones cost a row most."""
    token_bytes = sum(_narrowest_type(values).itemsize for values in tokens.values.values())
    order = np.argsort(-wanted, kind="stable")
    lengths = wanted.copy()
    lengths[order[np.cumsum(wanted[order]) * token_bytes > room]] = 0
    return shortened(tokens, lengths * (lengths.sum() >= _LEAST_KEPT * wanted.sum()))


def _narrowest_type(values: np.ndarray) -> np.dtype:
    if values.dtype.kind not in "iu" or values.min(initial=0) < 0:
        return values.dtype
    return np.min_scalar_type(values.max(initial=0))


def body_of(pages: Sequence[bytes], entries: Iterable[bytes]) -> bytes:
    """Returns a body that starts with its pages' places, so that opening reads none of those.

    A page's checksum covers its block's entry among the counts too, so it serves no other count.
    """
    offsets = itertools.accumulate(map(len, pages), initial=_PLACE.size * len(pages))
    places = (
        _PLACE.pack(offset, len(page), zlib.crc32(page, zlib.crc32(entry)))
        for page, entry, offset in zip(pages, entries, offsets, strict=False)
    )
    return b"".join([*places, *pages])


def page_in(body: bytes | Body, number: int, entry: bytes) -> bytes:
    """Returns a page of such a body. It is empty if the page is lost, damaged or of another count."""
    place = body[number * _PLACE.size : (number + 1) * _PLACE.size]
    offset, size, checksum = _PLACE.unpack(place) if len(place) == _PLACE.size else (0, 0, 0)
    page = body[offset : offset + size] if size and offset + size <= len(body) else b""
    return page if zlib.crc32(page, zlib.crc32(entry)) == checksum else b""


def checksums(tokens: Tokens, fields: Sequence[str]) -> np.ndarray:
    """Returns each document's checksum, which does not depend on the types that its neighbours give a field."""
    found = [0] * len(tokens.lengths)
    bounds = np.append(0, np.cumsum(tokens.lengths)).tolist()
    for field, dtype in zip(fields, itertools.chain(["<i4"], itertools.repeat("<f8")), strict=False):
        values = np.ascontiguousarray(tokens.values[field], dtype).data
        spans = itertools.starmap(slice, itertools.pairwise(bounds))
        found = list(map(zlib.crc32, map(values.__getitem__, spans), found))
    return np.array(found, np.uint32)
