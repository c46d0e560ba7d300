"""A block's kept tokens, as a page of an index. docs/formats.md gives the layout."""

import io
from collections.abc import Sequence

import numpy as np

from jaxshard._views.packed.documents import Tokens

VERSION = 1


def _narrowest(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind not in "iu" or values.min(initial=0) < 0:
        return values
    return values.astype(np.min_scalar_type(values.max(initial=0)), copy=False)


def encode(tokens: Tokens, fields: Sequence[str]) -> bytes:
    stream = io.BytesIO()
    for values in [tokens.lengths, *(tokens.values[field] for field in fields)]:
        np.lib.format.write_array(stream, _narrowest(values), allow_pickle=False)
    return stream.getvalue()


def decode(page: bytes, fields: Sequence[str]) -> Tokens:
    """Integers may have a narrower type than they had."""
    stream = io.BytesIO(page)
    lengths = np.lib.format.read_array(stream).astype(np.int64)
    return Tokens({field: np.lib.format.read_array(stream) for field in fields}, lengths)
