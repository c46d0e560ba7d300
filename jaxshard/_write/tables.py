"""A view's records as Arrow tables."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from jaxshard._columns import Form
from jaxshard._errors import Error
from jaxshard._fetch.request import Request
from jaxshard._fetch.view import Stored, View
from jaxshard._formats.columnar.format import Columnar
from jaxshard._formats.columnar.schema import exactly_as
from jaxshard._formats.files import Files
from jaxshard._formats.format import KEY
from jaxshard._formats.tar.format import Tar
from jaxshard._views.subset import Subset
from jaxshard._write.arrays import array_of, array_of_column, common_type


def _files_of(view: View) -> Files | None:
    """The files whose records these are, as they were stored."""
    whole = view.source if isinstance(view, Subset) else view
    return whole if isinstance(whole, Files) else None


def parquet_of(view: View) -> Columnar | None:
    """The format, if these are the stored records of Parquet or Arrow files."""
    files = _files_of(view)
    format = files.format.of_files if files else None
    return format if isinstance(format, Columnar) else None


def known_schema(view: View, sample: pa.Table) -> pa.Schema | None:
    """The schema of all the records, if it can be told without reading them."""
    if parquet_of(view):
        return sample.schema
    if files := _files_of(view):
        fields = [(name, pa.string() if name == KEY else pa.binary()) for name in sample.schema.names]
        return pa.schema(fields) if isinstance(files.format.of_files, Tar) else None
    all_dense = all(form and not form.on_host and form.shape is not None for form in view.forms.values())
    return sample.schema if all_dense and not view.decode and pa.null() not in sample.schema.types else None


def read(view: View, ids: np.ndarray) -> pa.Table:
    """These records, in this order."""
    request = Request(view, ids)
    if parquet_of(view):
        return _read_parquet(*next(request.leaves()))
    arrays = _arrays_of_records(request) if view.decode else _arrays_of_columns(request)
    if not arrays:
        raise Error(f"There are no fields to write in {view.locate(int(ids[0]))}. Choose at least one.")
    forms = view.stored_forms()
    return pa.table({name: _in_stored_type(array, forms.get(name)) for name, array in arrays.items()})


def _arrays_of_columns(request: Request) -> dict[str, pa.Array]:
    arrays = {}
    for name, column in request.fetch().items():
        with _converting(name, request.view, request.ids):
            arrays[name] = array_of_column(column)
    return arrays


def _arrays_of_records(request: Request) -> dict[str, pa.Array]:
    """A field that a record lacks is null."""
    view = request.view
    records = request.records()
    arrays = {}
    for name in _field_names(view, request.ids, records):
        values = [record.get(name) for record in records]
        form = view.forms.get(name)
        with _converting(name, view, request.ids):
            arrays[name] = array_of(_as_floats(values) if form and form.dtype == np.float64 else values)
    return arrays


def _in_stored_type(array: pa.Array, form: Form | None) -> pa.Array:
    """Python's numbers have lost their width. They get it back, unless that would change one."""
    wide = {"i": pa.int64(), "u": pa.int64(), "f": pa.float64()}
    if form and form.shape == () and array.type == wide.get(form.dtype.kind):
        with contextlib.suppress(pa.ArrowException):
            narrow = array.cast(pa.from_numpy_dtype(form.dtype))
            if np.array_equal(narrow.drop_null().to_numpy(), array.drop_null().to_numpy(), equal_nan=True):
                return narrow
    return array


def _as_floats(value: Any) -> Any:
    """In JSON, a field of floats may have integers among them."""
    if type(value) is list:
        return list(map(_as_floats, value))
    return float(value) if type(value) is int and abs(value) <= 2**53 else value


def _read_parquet(files: Stored, request: Request) -> pa.Table:
    """The values stay in Arrow, which keeps their types and is far faster than Python's objects."""
    assert isinstance(files, Files)
    tables = []
    places = []
    for block, rows in request.rows_by_block.items():
        tables.append(files.read_arrow(block.number, request.ids[rows] - files.block_starts[block.number]))
        places.append(np.arange(len(request.ids)) if isinstance(rows, slice) else rows)
    table = pa.concat_tables(tables).combine_chunks()
    order = np.concatenate(places)
    return table if (np.diff(order) > 0).all() else table.take(np.argsort(order))


def _field_names(view: View, ids: np.ndarray, records: Sequence[object]) -> list[str]:
    """Those of all the records, in the order in which they first appear."""
    names: dict[str, object] = {}
    for number, record in zip(ids.tolist(), records, strict=True):
        if not isinstance(record, dict) or not all(isinstance(name, str) for name in record):
            raise Error(
                f"Only dicts with text for keys can be written, but {view.locate(number)} is {record!r:.60}. "
                "Give each record as, say, {'value': record}."
            )
        names |= record
    return list(names)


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


def common_schema(schemas: Sequence[pa.Schema]) -> pa.Schema:
    """The one that holds the values of all."""
    fields = []
    for name in dict.fromkeys(name for schema in schemas for name in schema.names):
        with _converting(name):
            fields.append((name, common_type([schema.field(name).type for schema in schemas if name in schema.names])))
    return pa.schema(fields)


def with_schema(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """A field that the table lacks is null."""
    if table.schema.equals(schema):
        return table
    columns = []
    for field in schema:
        array = table[field.name].combine_chunks() if field.name in table.schema.names else pa.nulls(len(table))
        with _converting(field.name):
            columns.append(exactly_as(array, field.type))
    return pa.table(columns, schema)
