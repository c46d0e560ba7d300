"""`fill_null`, by Parquet's rules: a value must be of its field's kind, and a number for lists fills their elements."""

import contextlib
import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxshard._columns import fresh
from jaxshard._errors import Error
from jaxshard._formats.jsonl.fields import form_of, kinds_of, type_name


@dataclasses.dataclass(frozen=True)
class Filler:
    value: Any
    depth: int = 0  # The levels of lists around the nulls that it stands in for. A null list becomes an empty one.

    def __call__(self, found: Any) -> Any:
        return self._filled(found, self.depth)

    def _filled(self, found: Any, depth: int) -> Any:
        if found is None:
            return [] if depth else fresh(self.value)
        if depth and type(found) is list and (depth > 1 or None in found):
            return [self._filled(each, depth - 1) for each in found]
        return found


def _as_json(field: str, value: Any) -> Any:
    try:
        return json.loads(json.dumps(value, default=lambda array: array.tolist()))
    except (AttributeError, TypeError, ValueError):
        raise Error(f"fill_null gives {value!r} for {field!r}, but JSON has no such value.") from None


def _as_numbers(value: Any, dtype: np.dtype) -> Any:
    """None unless the type holds it exactly."""
    with contextlib.suppress(TypeError, ValueError, OverflowError), np.errstate(invalid="ignore"):
        given = np.array(value)
        cast = given.astype(dtype)
        if given.dtype.kind in "biuf" and np.array_equal(cast.astype(given.dtype), given, equal_nan=True):
            return cast.tolist()
    return None


def settle(field: str, value: Any, kinds: Sequence[str]) -> tuple[Filler, list[str]]:
    """The filler, and the field's kinds with it. Where the sample has only nulls, the filler tells them."""
    value = _as_json(field, value)
    own = kinds_of([{field: value}])[field]
    if not kinds:
        return Filler(value), own
    form = form_of(kinds)
    depth = max(kind.count("[]") for kind in kinds)
    if form.on_host:
        fits = set(own) <= set(kinds) if own else depth > 0  # An empty list has no kind, and fits any lists.
        if fits:
            return Filler(value), list(kinds)
    elif (numbers := _as_numbers(value, form.dtype)) is not None:
        if not isinstance(numbers, list):
            return Filler(numbers, depth), list(kinds)
        if np.ndim(numbers) == depth or (depth and not numbers):
            return Filler(numbers), list(kinds)
    raise Error(f"fill_null gives {value!r} for {field!r}, which holds {type_name(kinds)} values. Give one of those.")
