"""Types and single values as bytes in Arrow's IPC format, which is how a manifest stores them."""

from collections.abc import Mapping

import pyarrow as pa


def of_types(kinds: Mapping[str, pa.DataType]) -> bytes:
    return of_schema(pa.schema(kinds))


def types(data: bytes) -> dict[str, pa.DataType]:
    return {field.name: field.type for field in schema(data)}


def of_schema(fields: pa.Schema) -> bytes:
    return bytes(fields.serialize().to_pybytes())


def schema(data: bytes) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(data))


def of_scalars(values: Mapping[str, pa.Scalar]) -> bytes:
    """As a table of one row."""
    table = pa.table({name: pa.repeat(value, 1) for name, value in values.items()})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue().to_pybytes())


def scalars(data: bytes) -> dict[str, pa.Scalar]:
    table = pa.ipc.open_stream(data).read_all()
    return {name: table[name][0] for name in table.column_names}
