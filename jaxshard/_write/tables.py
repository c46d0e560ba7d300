"""Turns a view's records, be they columns or Python's values, into Arrow tables with no value changed."""

import contextlib
import datetime
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from jaxshard._common.columns import KEY, Spec, is_numeric, values_of
from jaxshard._common.errors import Error
from jaxshard._formats.columnar.schema import exactly_as, merged
from jaxshard._formats.files import Files
from jaxshard._formats.format import ArrowFormat
from jaxshard._views.fetch import Request
from jaxshard._views.subset import Subset
from jaxshard._views.view import Stored, View


def read(view: View, ids: np.ndarray) -> pa.Table:
    """Returns these records, in this order."""
    request = Request(view, ids)
    if format := arrow_format_of(view):
        return _read_arrow(format, *next(request.leaves()))
    arrays = _arrays_of_records(request) if view.decode else _arrays_of_columns(request)
    if not arrays:
        raise Error(f"There are no fields to write in {view.locate(int(ids[0]))}. Choose at least one.")
    specs = view.stored_specs()
    return pa.table({name: _in_stored_type(array, specs.get(name)) for name, array in arrays.items()})


def known_schema(view: View, sample: pa.Table) -> pa.Schema | None:
    """Returns the schema of all the records, if it can be told without reading them."""
    if arrow_format_of(view):
        return sample.schema
    if files := _files_of(view):
        fields = [(name, pa.string() if name == KEY else pa.binary()) for name in sample.schema.names]
        return pa.schema(fields) if files.format.fields_are_files else None
    all_dense = all(spec and not spec.on_host and spec.shape is not None for spec in view.specs.values())
    return sample.schema if all_dense and not view.decode and pa.null() not in sample.schema.types else None


def common_schema(schemas: Sequence[pa.Schema]) -> pa.Schema:
    """Returns the schema that holds the values of all."""
    fields = []
    for name in dict.fromkeys(name for schema in schemas for name in schema.names):
        with _converting(name):
            fields.append((name, common_type([schema.field(name).type for schema in schemas if name in schema.names])))
    return pa.schema(fields)


def with_schema(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Returns the table cast to this schema. A field that it lacks is null."""
    if table.schema.equals(schema):
        return table
    columns = []
    for field in schema:
        array = table[field.name].combine_chunks() if field.name in table.schema.names else pa.nulls(len(table))
        with _converting(field.name):
            columns.append(exactly_as(array, field.type))
    return pa.table(columns, schema)


def arrow_format_of(view: View) -> ArrowFormat | None:
    """Returns the format, if these are the stored records of Parquet or Arrow files."""
    files = _files_of(view)
    return files.format if files and isinstance(files.format, ArrowFormat) else None


def _files_of(view: View) -> Files | None:
    """Returns the files whose records these are, as they were stored."""
    whole = view.source if isinstance(view, Subset) else view
    return whole if isinstance(whole, Files) else None


def _read_arrow(format: ArrowFormat, files: Stored, request: Request) -> pa.Table:
    """Reads records without leaving Arrow, which keeps their types and is far faster than Python's objects."""
    assert isinstance(files, Files)
    tables = []
    places = []
    for block, rows in request.rows_by_block.items():
        read = functools.partial(format.read_arrow, rows=request.ids[rows] - files.block_starts[block.number])
        tables.append(files.in_block(block.number, read))
        places.append(np.arange(len(request.ids)) if isinstance(rows, slice) else rows)
    table = pa.concat_tables(tables).combine_chunks()
    order = np.concatenate(places)
    return table if (np.diff(order) > 0).all() else table.take(np.argsort(order))


def _arrays_of_columns(request: Request) -> dict[str, pa.Array]:
    arrays = {}
    for name, column in request.fetch().items():
        with _converting(name, request.view, request.ids):
            arrays[name] = array_of_column(column)
    return arrays


def _arrays_of_records(request: Request) -> dict[str, pa.Array]:
    """Returns an array for each field of the decoded records. A field that a record lacks is null."""
    view = request.view
    records = request.records()
    arrays = {}
    for name in _field_names(view, request.ids, records):
        values = [record.get(name) for record in records]
        spec = view.specs.get(name)
        with _converting(name, view, request.ids):
            arrays[name] = array_of(_as_floats(values) if spec and spec.dtype == np.float64 else values)
    return arrays


def _field_names(view: View, ids: np.ndarray, records: Sequence[object]) -> list[str]:
    """Returns the fields of all the records, in the order in which they first appear."""
    names: dict[str, object] = {}
    for number, record in zip(ids.tolist(), records, strict=True):
        if not isinstance(record, dict) or not all(isinstance(name, str) for name in record):
            raise Error(
                f"Only dicts with text for keys can be written, but {view.locate(number)} is {record!r:.60}. "
                "Give each record as, say, {'value': record}."
            )
        names |= record
    return list(names)


def _in_stored_type(array: pa.Array, spec: Spec | None) -> pa.Array:
    """Gives Python's numbers their stored width back, unless that would change one."""
    wide = {"i": pa.int64(), "u": pa.int64(), "f": pa.float64()}
    if spec and spec.shape == () and array.type == wide.get(spec.dtype.kind):
        with contextlib.suppress(pa.ArrowException):
            narrow = array.cast(pa.from_numpy_dtype(spec.dtype))
            if np.array_equal(narrow.drop_null().to_numpy(), array.drop_null().to_numpy(), equal_nan=True):
                return narrow
    return array


def _as_floats(value: Any) -> Any:
    """Turns into floats the integers that a field of floats may have in JSON."""
    if type(value) is list:
        return list(map(_as_floats, value))
    return float(value) if type(value) is int and abs(value) <= 2**53 else value


@contextlib.contextmanager
def _converting(field: str, view: View | None = None, ids: Sequence[int] | np.ndarray = ()) -> Iterator[None]:
    """Names the field, and the records if they are given, in what goes wrong with its values."""
    try:
        yield
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        place = f" in the {len(ids):,} records from {view.locate(int(ids[0]))} on" if view else ""
        raise Error(
            f"The field {field!r} cannot be written{place}: {error}. "
            "Give it one type that Parquet has, or leave it out."
        ) from error


def array_of_column(column: np.ndarray) -> pa.Array:
    """Converts a column. A dense one's further axes become lists of a fixed size."""
    if column.dtype.kind == "O" or not column.size:
        return array_of(values_of(column))
    array = _numbers(column.ravel())
    for length in reversed(column.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, length)
    return array


def array_of(values: Sequence[Any]) -> pa.Array:
    """Converts values, or raises TypeError if no one type holds them all. pyarrow alone would turn text into bytes."""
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
    """Returns the type that holds the values of all. Raises TypeError if there is none."""
    common = pa.null()
    for kind in kinds:
        if (wider := merged(common, kind)) is None:
            raise TypeError(f"it holds both {common} and {kind}")
        common = wider
    return common


def _one_array(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def _is_array(value: Any) -> bool:
    """Tells whether it is an array of NumPy, JAX or the like."""
    return hasattr(value, "__array__") and not isinstance(value, np.generic)


def _is_dense(value: Any) -> bool:
    if not _is_array(value) or isinstance(value, np.ma.MaskedArray):
        return False
    array = np.asarray(value)
    return array.ndim > 0 and is_numeric(array.dtype)


def _unpacked(value: Any) -> Any:
    """Returns an array as a scalar or a list of its rows."""
    if isinstance(value, np.ma.MaskedArray):
        return value.tolist()
    array = np.asarray(value)
    return list(array) if array.ndim else array[()]


def _numbers(flat: np.ndarray) -> pa.Array:
    if flat.dtype.kind not in "biuf" or flat.dtype.type.__module__ != "numpy":
        raise TypeError(f"Parquet has no {flat.dtype}")
    return pa.array(flat.astype(flat.dtype.newbyteorder("="), copy=False))


def _times(values: Sequence[Any]) -> pa.Array:
    """Converts times. pyarrow alone would drop pandas's nanoseconds, and give a time zone to times that have none."""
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
    """Returns a list or a null for each value, from their elements laid end to end."""
    lengths = [0 if value is None else len(value) for value in values]
    return pa.ListArray.from_arrays(_offsets(lengths), elements, mask=_nulls(values))


def _lists_of_arrays(values: Sequence[Any], arrays: Sequence[np.ndarray]) -> pa.Array:
    """Converts arrays to lists. An inner axis that is equally long in all of them becomes a list of a fixed size."""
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
    """Converts dicts to structs. A key that a dict lacks is null."""
    names = list(dict.fromkeys(name for value in values if value is not None for name in value))
    if not all(isinstance(name, str) for name in names):
        raise TypeError("the keys of its dicts are not all text")
    fields = [array_of([None if value is None else value.get(name) for value in values]) for name in names]
    if not fields:
        return pa.array(values, pa.struct([]))
    return pa.StructArray.from_arrays(fields, names, mask=_nulls(values))
