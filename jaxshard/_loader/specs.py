"""Brings values to their field's spec, which is its type and shape in a batch, without changing any value.

`RowWriter` does so a record at a time, and every record that a transform touches goes through it.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxshard._common.casts import exact_cast
from jaxshard._common.columns import (
    HOST,
    Columns,
    OnlyPadding,
    Rate,
    Rates,
    Spec,
    is_numeric,
    objects,
    owned,
    unrounded,
    values_of,
)
from jaxshard._common.errors import Error

MASK = "__mask__"
_TEXT = (str, bytes, bytearray, memoryview, Mapping)
_NO_RANGE = None, 0, 0


class SpecMismatch(Error):
    """A value does not have its field's spec. The caller adds the record."""


class TooNarrow(SpecMismatch):
    """A number that its field's type cannot hold. The record is sound: the type was a guess, from the first one."""


def _numbers(value: Any) -> np.ndarray | None:
    """Returns the value as an array of numbers, or None if it is anything else."""
    if value is None or isinstance(value, _TEXT):
        return None
    try:
        array = np.asarray(value)
    except ValueError:
        return None
    return array if is_numeric(array.dtype) else None


def spec_of(value: Any, declared: Spec | None) -> Spec | None:
    """Returns a field's spec, from its value in the first record, or None if that does not tell."""
    if declared and declared.shape is not None:
        return declared
    if type(value) is Rates:  # The record's own sounds differ, which `conform` then refuses.
        value = Rate(max(filter(None, value)))
    if type(value) is Rate:
        return Spec(np.dtype(np.int64), rate=int(value)) if value else None
    array = _numbers(value)
    if declared:
        return None if array is None else dataclasses.replace(declared, shape=array.shape)
    if array is None:
        return None if value is None else HOST
    exact = unrounded(value, array)
    dtype = array.dtype if exact is None else exact.dtype
    return Spec(dtype if dtype.isnative else dtype.newbyteorder("="), array.shape)


def _shaped_padding(padding: OnlyPadding, spec: Spec) -> Any:
    """Returns what `Pad` made of an empty list, which has no type or further axes of its own, given its field's.

    If the type differs it becomes Python's numbers, which `conform` then casts.
    """
    array = np.asarray(padding)
    if spec.shape and array.shape == spec.shape[:1]:
        array = np.broadcast_to(array, spec.shape[::-1]).T
    return array if array.dtype == spec.dtype else array.tolist()


def _check_rate(field: str, value: Any, rate: int) -> None:
    """Refuses another rate, even where bad records are masked, since that would drop all the sounds that have it."""
    if not np.array_equal(value, rate):
        raise TooNarrow(
            f"the field {field!r} is {value}, but {rate} in the first record, and a batch's sounds need one rate. "
            f"Add js.audio.Resample({field.removesuffix('_rate')!r}, {rate}), or pass ragged=[{field!r}]"
        )


def conform(field: str, value: Any, spec: Spec) -> Any:
    """Returns the value, ready for a row of the field's array. Raises `SpecMismatch` if that would change it."""
    if type(value) is OnlyPadding:
        value = _shaped_padding(value, spec)
    kind = type(value)
    if spec.rate and not (kind is Rate and value in (spec.rate, 0)):
        _check_rate(field, value, spec.rate)
    if kind is np.ndarray and value.dtype == spec.dtype and value.shape == spec.shape:
        return value
    if spec.shape == () and kind is int and spec.dtype == np.int64 and -(2**63) <= value < 2**63:
        return value
    array = _checked_numbers(field, value, spec)
    # A Python float has no width of its own, as in NumPy's arithmetic.
    weak = kind in (float, list) and array.dtype.kind == spec.dtype.kind == "f"
    if (cast := exact_cast(array, spec.dtype, rounding=weak)) is None:
        raise TooNarrow(
            f"the field {field!r} has {array.dtype} values that {spec.dtype}, its type in the first record, cannot "
            "hold. Give it one type in all records, such as with float() in a transform"
        )
    return cast


def _checked_numbers(field: str, value: Any, spec: Spec) -> np.ndarray:
    """Returns the value, unchanged, as an array of the spec's shape. Its type may still differ."""
    remedy = f"pass ragged=[{field!r}] to keep it on the host, one object a row"
    array = _numbers(value)
    if array is None:
        if value is None or (isinstance(value, list | np.ndarray) and any(item is None for item in value)):
            raise SpecMismatch(f"the field {field!r} has a null. Use fill_null= or a transform to fill it, or {remedy}")
        raise SpecMismatch(f"the field {field!r} has {repr(value)[:60]} where {spec} is needed. Mend it, or {remedy}")
    if array.shape != spec.shape:
        raise SpecMismatch(
            f"the field {field!r} has the shape {array.shape}, but {spec.shape} in the first record. "
            f"Give all records one shape, or {remedy}"
        )
    exact = unrounded(value, array)
    if exact is None:
        raise TooNarrow(
            f"the field {field!r} has {repr(value)[:60]}, whose values no one type holds. "
            f"Give them one type, or {remedy}"
        )
    return exact


def _plain_numbers(values: list[Any]) -> list[Any] | None:
    """Returns the values, if they are Python numbers of one type, or lists of such, as in a struct or in JSON."""
    inside = values
    while (kinds := set(map(type, inside))) == {list}:
        inside = list(itertools.chain.from_iterable(inside))
    return values if kinds in ({int}, {float}, {bool}) else None


def conform_column(field: str, column: np.ndarray, spec: Spec) -> np.ndarray:
    """Does `conform` for all rows of a column, at once where that is possible."""
    if column.dtype == spec.dtype and column.shape[1:] == spec.shape:
        return column
    if spec.on_host:
        return objects(values_of(column), len(column))
    out = np.empty((len(column), *(spec.shape or ())), spec.dtype)
    only_widens = column.dtype.kind == spec.dtype.kind and np.can_cast(column.dtype, spec.dtype)
    if only_widens and column.shape[1:] == spec.shape:
        out[:] = column
        return out
    if column.dtype.kind == "O" and (plain := _plain_numbers(column.tolist())) is not None:
        with contextlib.suppress(SpecMismatch):  # Then the rows are taken one by one, to tell which.
            out[:] = conform(field, plain, Spec(spec.dtype, out.shape))
            return out
    for row, value in enumerate(values_of(column) if column.dtype.kind == "O" else column):
        out[row] = conform(field, value, spec)
    return out


def check_names(found: Mapping[str, Any], specs: Mapping[str, Spec]) -> None:
    if found.keys() != specs.keys():
        raise SpecMismatch(
            f"it has the fields {list(found)}, but the first record has {list(specs)}. "
            "Give all records the same, with the source's fields= or in a transform"
        )


def _with_rates(record: Mapping[str, Any], specs: Mapping[str, Spec]) -> Mapping[str, Any]:
    """Returns a record with the rate 0 wherever it has no sound, and so no rate."""
    for field, value in record.items():
        if type(value) in (Rate, Rates) and field not in specs:
            raise TooNarrow(
                f"it has the field {field!r}, which the first record lacks, since that has no sound. Add "
                f"js.audio.Resample, or a transform that sets {field!r} to 0 where there is none"
            )
    return {**{field: Rate(0) for field, spec in specs.items() if spec.rate}, **record}


def blank(value: Any) -> Any:
    """Returns what a masked row holds in a field that stays on the host, given the first record's value."""
    if isinstance(value, np.ndarray) and value.ndim:
        return np.zeros((0, *value.shape[1:]), value.dtype)
    return type(value)() if type(value) in (str, bytes, list, dict, int, float, bool) else None


def common_spec(field: str, specs: Mapping[str | None, Spec]) -> Spec:
    """Returns the one spec of a field in all sources of a mixture. Scalars of one kind take the widest type."""
    distinct = set(specs.values())
    if len({spec.rate for spec in distinct} - {None}) > 1:
        found = ", ".join(f"{spec.rate} in {name!r}" for name, spec in specs.items() if spec.rate)
        raise Error(f"The field {field!r} differs between the sources: {found}. Add js.audio.Resample.")
    if len(distinct) > 1 and (len({spec.dtype.kind for spec in distinct}) > 1 or any(spec.shape for spec in distinct)):
        found = ", ".join(f"{spec} in {name!r}" for name, spec in specs.items())
        raise Error(f"The field {field!r} differs between the sources: {found}. Make them alike, or pass ragged=.")
    return max(distinct, key=lambda spec: (spec.dtype.itemsize, spec.rate or 0))


def empty(specs: Mapping[str, Spec], count: int) -> Columns:
    """Returns columns of these specs, with `count` rows that are yet to be written."""
    return {field: np.empty((count, *(spec.shape or ())), spec.dtype) for field, spec in specs.items()}


@functools.cache
def _safe_range(spec: Spec) -> tuple[Any, float, float]:
    """Returns the type of Python number that a spec surely holds, and the least and the most that it holds."""
    if spec.shape != () or spec.rate:
        return _NO_RANGE
    if spec.dtype.kind == "b":
        return bool, False, True
    if spec.dtype.kind in "iu":
        return int, np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max
    if spec.dtype in (np.float16, np.float32, np.float64):
        return float, float(np.finfo(spec.dtype).min), float(np.finfo(spec.dtype).max)
    return _NO_RANGE


class RowWriter:
    """Fills `columns`. Several threads may each write rows of their own."""

    def __init__(self, specs: Mapping[str, Spec], count: int) -> None:
        self.columns = empty(specs, count)
        self._specs = specs
        self._fields = [(field, self.columns[field], spec, *_safe_range(spec)) for field, spec in specs.items()]

    def write(self, row: int, record: Mapping[str, Any]) -> None:
        """Raises `SpecMismatch` if the record has other fields, or a value that its column would change."""
        if record.keys() != self._specs.keys():
            check_names(record := _with_rates(record, self._specs), self._specs)
        for field, column, spec, kind, least, most in self._fields:
            value = record[field]
            if type(value) is kind and least <= value <= most:  # `conform` would agree, at many times the cost.
                column[row] = value
            elif spec.on_host:
                column[row] = owned(value)
            else:
                column[row] = conform(field, value, spec)
