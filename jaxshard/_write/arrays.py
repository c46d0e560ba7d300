"""From columns and Python's values to Arrow arrays, with no value changed."""

import datetime
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from jaxshard._columns import is_numeric, values_of
from jaxshard._formats.columnar import schema


def array_of_column(column: np.ndarray) -> pa.Array:
    """A dense column's further axes become lists of a fixed size."""
    if column.dtype.kind == "O" or not column.size:
        return array_of(values_of(column))
    array = _numbers(column.ravel())
    for length in reversed(column.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, length)
    return array


def array_of(values: Sequence[Any]) -> pa.Array:
    """Raises TypeError where no one type holds all the values. pyarrow alone would turn text into bytes."""
    by_type = {type(value): value for value in values}
    examples = [value for value in by_type.values() if value is not None]
    if not examples:
        return pa.nulls(len(values))
    if all(isinstance(example, Mapping) for example in examples):
        return _structs(values)
    if any(map(_is_array, examples)):
        present = [value for value in values if value is not None]
        if all(map(_is_dense, present)):
            return _lists_of_arrays(values, list(map(np.asarray, present)))
        return array_of([_unpacked(value) if _is_array(value) else value for value in values])
    if all(isinstance(example, list | tuple) for example in examples):
        elements = itertools.chain.from_iterable(value for value in values if value is not None)
        return _lists(values, array_of(list(elements)))
    if any(isinstance(example, datetime.datetime | datetime.timedelta) for example in examples):
        return _times(values)
    kind = common_type([pa.scalar(example).type for example in examples])
    return _one_array(pa.array(values, kind if len(examples) > 1 else None))


def common_type(kinds: Sequence[pa.DataType]) -> pa.DataType:
    """The type that holds the values of all. Raises TypeError if there is none."""
    common = pa.null()
    for kind in kinds:
        if (merged := schema.merged(common, kind)) is None:
            raise TypeError(f"it holds both {common} and {kind}")
        common = merged
    return common


def _one_array(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def _is_array(value: Any) -> bool:
    """NumPy's, JAX's or the like."""
    return hasattr(value, "__array__") and not isinstance(value, np.generic)


def _is_dense(value: Any) -> bool:
    if not _is_array(value) or isinstance(value, np.ma.MaskedArray):
        return False
    array = np.asarray(value)
    return array.ndim > 0 and is_numeric(array.dtype)


def _unpacked(value: Any) -> Any:
    """An array as a scalar or a list of its rows."""
    if isinstance(value, np.ma.MaskedArray):
        return value.tolist()
    array = np.asarray(value)
    return list(array) if array.ndim else array[()]


def _numbers(flat: np.ndarray) -> pa.Array:
    if flat.dtype.kind not in "biuf" or flat.dtype.type.__module__ != "numpy":
        raise TypeError(f"Parquet has no {flat.dtype}")
    return pa.array(flat.astype(flat.dtype.newbyteorder("="), copy=False))


def _times(values: Sequence[Any]) -> pa.Array:
    """pyarrow alone would drop the nanoseconds that pandas has, and give a time zone to times that have none."""
    examples = {(type(value), getattr(value, "tzinfo", None)): value for value in values}.values()
    kind = common_type([pa.scalar(example).type for example in examples])
    if any(getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0) for value in values):
        kind = pa.timestamp("ns", kind.tz) if pa.types.is_timestamp(kind) else pa.duration("ns")
    return pa.array(values, kind)


def _nulls(values: Sequence[Any]) -> pa.Array:
    return pa.array([value is None for value in values], pa.bool_())


def _offsets(lengths: Any) -> pa.Array:
    return pa.array(np.append(0, np.cumsum(lengths, dtype=np.int64)), pa.int32())


def _lists(values: Sequence[Any], elements: pa.Array) -> pa.Array:
    """A list for each value, or a null, from their elements laid end to end."""
    lengths = [0 if value is None else len(value) for value in values]
    return pa.ListArray.from_arrays(_offsets(lengths), elements, mask=_nulls(values))


def _lists_of_arrays(values: Sequence[Any], arrays: Sequence[np.ndarray]) -> pa.Array:
    """An inner axis that is equally long in all of them becomes a list of a fixed size."""
    if len({array.ndim for array in arrays}) > 1:
        raise TypeError("its arrays differ in their number of axes")
    dtypes = dict.fromkeys(array.dtype for array in arrays)
    common_type([_numbers(np.empty(0, dtype)).type for dtype in dtypes])  # It raises where NumPy would change values.
    shapes = np.array([array.shape for array in arrays])
    elements = _numbers(np.concatenate([array.ravel() for array in arrays]))
    for axis in reversed(range(1, shapes.shape[1])):
        lengths = shapes[:, axis]
        if lengths[0] and (lengths == lengths[0]).all():
            elements = pa.FixedSizeListArray.from_arrays(elements, int(lengths[0]))
        else:
            lists_by_array = shapes[:, :axis].prod(axis=1)
            elements = pa.ListArray.from_arrays(_offsets(np.repeat(lengths, lists_by_array)), elements)
    return _lists(values, elements)


def _structs(values: Sequence[Any]) -> pa.Array:
    """A key that a dict lacks is null."""
    names = list(dict.fromkeys(name for value in values if value is not None for name in value))
    if not all(isinstance(name, str) for name in names):
        raise TypeError("the keys of its dicts are not all text")
    fields = [array_of([None if value is None else value.get(name) for value in values]) for name in names]
    if not fields:
        return pa.array(values, pa.struct([]))
    return pa.StructArray.from_arrays(fields, names, mask=_nulls(values))
