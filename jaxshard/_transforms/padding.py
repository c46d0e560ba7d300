"""Values of varying length as rows of one length. `js.Pad` and `js.Buckets` share it."""

import functools
import numbers
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np

from jaxshard._columns import is_numeric, mask_name
from jaxshard._errors import Error
from jaxshard._views.numbers import is_exact

MAX_LENGTH = 2**31 - 1


class OnlyPadding(np.ndarray):
    """An empty list, padded. It tells neither a type nor further axes, so the loader gives it those of its field."""


def check_mask_is_free(field: str, fields: Container[str]) -> None:
    """Raises if the name of the field's mask is taken."""
    if mask_name(field) in fields:
        raise Error(f"Padding {field!r} adds {mask_name(field)!r}, which is already a field. Rename or drop that one.")


def checked_value(name: str, value: Any) -> Any:
    """A user's pad value, as a Python number."""
    if not isinstance(value, numbers.Real | np.bool_):
        raise Error(f"{name} must be a number, not {value!r}.")
    return value.item() if isinstance(value, np.generic) else value


def checked_flag(name: str, value: Any) -> bool:
    """A user's True or False. Nothing else passes for one."""
    if not isinstance(value, bool | np.bool_):
        raise Error(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def sequence(field: str, value: Any) -> np.ndarray:
    """A value as an array of numbers, whose first axis is its length."""
    if value is None:
        raise Error(f"the field {field!r} has a null. Use fill_null= or a transform to fill it")
    if isinstance(value, str | bytes | Mapping):
        raise Error(f"the field {field!r} holds {type(value).__name__}, not numbers. Decode or tokenize it first")
    try:
        array = np.asarray(value)
    except ValueError:
        raise Error(
            f"the field {field!r} has lists of several lengths inside it. Only its first axis can vary"
        ) from None
    if not array.ndim or not is_numeric(array.dtype):
        raise Error(f"the field {field!r} must be a list or an array of numbers, not {repr(value)[:60]}")
    if not is_exact(value, array):
        raise Error(f"the field {field!r} has {repr(value)[:60]}, whose values no one type holds. Give them one type")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


@functools.lru_cache(256)
def filler(field: str, value: Any, dtype: np.dtype) -> np.ndarray:
    """The pad value in a field's type. A float may be rounded; nothing may wrap round or overflow."""
    with np.errstate(all="ignore"):
        try:
            cast = np.asarray(value).astype(dtype)
            fits = cast.item() == value if dtype.kind in "biu" else np.isfinite(cast) == np.isfinite(float(value))
        except OverflowError:
            fits = False
    if not fits:
        raise Error(f"the field {field!r} has the type {dtype}, which cannot hold the pad value {value!r}")
    return cast


def stacked(arrays: Sequence[np.ndarray], shape: tuple[int, ...], fill: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows of `shape` that start with these arrays, and their masks. No array is longer than a row."""
    rows = np.full((len(arrays), *shape), fill)
    lengths = list(map(len, arrays))
    masks = np.zeros((len(arrays), shape[0]), bool)
    for row, mask, array, length in zip(rows, masks, arrays, lengths, strict=True):
        row[:length] = array
        mask[:length] = True
    return rows, masks
