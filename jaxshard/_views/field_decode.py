"""A `decode` that works on each of some fields alone, so that a window decodes only the values that it holds.

As a short cut, the loader may lend it the batch. A window is then stacked in its row there, which saves a copy.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxshard._common.columns import Columns
from jaxshard._common.errors import Error, MissingExtra, StorageError
from jaxshard._views.view import InPlaceDecode

Decoded = Iterable[tuple[int, np.ndarray]]  # Each value's place among those given, and its array, in any order.


@dataclasses.dataclass(frozen=True)
class FieldDecode(InPlaceDecode):
    decoders: Mapping[str, Callable[[Sequence[Any]], Decoded]]
    windowed: frozenset[str] = frozenset()  # The fields that hold a list of values.

    def __call__(self, stored: dict[str, Any], batch: Columns | None = None, row: int = 0) -> dict[str, Any]:
        record = dict(stored)
        for field, decode in self.decoders.items():
            try:
                if field in self.windowed:
                    lent = batch[field][row] if batch and field in batch else None
                    record[field] = _stacked(decode(stored[field]), len(stored[field]), lent)
                else:
                    [(_, value)] = decode([stored[field]])
                    record[field] = np.require(value, requirements=["C", "W"])
            except (StorageError, MissingExtra, MemoryError):
                raise
            except Exception as error:
                raise Error(f"The field {field!r} cannot be decoded: {error}") from error
        return record


def _stacked(decoded: Decoded, count: int, lent: Any) -> np.ndarray:
    """Returns the values as one array, which is `lent` if they fit it."""
    out = None
    for place, value in decoded:
        if out is None:
            shape = (count, *value.shape)
            fits = isinstance(lent, np.ndarray) and (lent.shape, lent.dtype) == (shape, value.dtype)
            out = lent if fits else np.empty(shape, value.dtype)
        if (value.shape, value.dtype) != (out.shape[1:], out.dtype):
            raise Error(f"Its window has both {out.dtype} {out.shape[1:]} and {value.dtype} {value.shape}.")
        out[place] = value  # At once, while it is in the processor's cache.
    assert out is not None
    return out
