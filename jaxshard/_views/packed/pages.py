"""A block's kept tokens, as a page of an index. docs/formats.md gives the layout."""

import struct
from collections.abc import Sequence

import numpy as np

from jaxshard._views.packed.tokens import Tokens

VERSION = 1
_HEAD = struct.Struct("<8sQ")  # Before each array: its dtype as NumPy spells it, and its count of values.
_ALIGNMENT = 8


def _narrowest(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind not in "iu" or values.min(initial=0) < 0:
        return values
    return values.astype(np.min_scalar_type(values.max(initial=0)), copy=False)


def encode(tokens: Tokens, fields: Sequence[str]) -> bytes:
    """The lengths and then each field, in the narrowest types that hold them."""
    pieces = []
    for values in map(_narrowest, [tokens.lengths, *(tokens.values[field] for field in fields)]):
        pieces.append(_HEAD.pack(values.dtype.str.encode(), len(values)))
        pieces.append(values.tobytes())
        pieces.append(bytes(-values.nbytes % _ALIGNMENT))
    return b"".join(pieces)


def decode(page: bytes, fields: Sequence[str]) -> Tokens:
    """The values are read-only, and integers may have a narrower type than they had."""
    arrays = []
    offset = 0
    while offset < len(page):
        dtype, count = _HEAD.unpack_from(page, offset)
        arrays.append(np.frombuffer(page, dtype.rstrip(b"\0").decode(), count, offset + _HEAD.size))
        offset += _HEAD.size + arrays[-1].nbytes
        offset += -offset % _ALIGNMENT
    return Tokens(dict(zip(fields, arrays[1:], strict=True)), arrays[0].astype(np.int64))
