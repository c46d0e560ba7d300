"""Arrow types: how they nest, what a file or a user means by one, how they merge, and how a manifest stores them.

A file's types do not depend on what has been imported. A *leaf* is a type with none inside it.
"""

import json
import math
import pickletools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxshard._common.errors import Error

_RAY_TENSORS = (b"ray.data.arrow_tensor", b"ray.data.arrow_tensor_v2")
_TIME_UNITS = ("s", "ms", "us", "ns")
_NUMBERS = "?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"
_DTYPES = {pa.from_numpy_dtype(dtype).id: dtype for dtype in map(np.dtype, _NUMBERS)}  # By the id of a type.


def is_list(kind: pa.DataType) -> bool:
    """Tells whether a type is a list. Maps are lists too: of structs, each with a key and a value."""
    return isinstance(
        kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.ListViewType | pa.LargeListViewType
    ) or pa.types.is_map(kind)


def storage(kind: pa.DataType) -> pa.DataType:
    return getattr(kind, "storage_type", kind)


def child_fields(kind: pa.DataType) -> list[pa.Field]:
    kind = storage(kind)
    return [kind.field(number) for number in range(kind.num_fields)]


def leaf_types(kind: pa.DataType) -> list[pa.DataType]:
    return [leaf for field in child_fields(kind) for leaf in leaf_types(field.type)] or [kind]


def has_list_views(kind: pa.DataType) -> bool:
    is_view = isinstance(kind, pa.ListViewType | pa.LargeListViewType)
    return is_view or any(has_list_views(field.type) for field in child_fields(kind))


def list_parts(array: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Returns where each list starts, and the last one stops, among the elements; and those."""
    if pa.types.is_map(array.type):
        offsets = array.offsets.to_numpy().astype(np.int64)
        return offsets - offsets[0], array.values[offsets[0] : offsets[-1]]
    lengths = pc.list_value_length(array).fill_null(0).to_numpy()
    return np.append(0, np.cumsum(lengths, dtype=np.int64)), array.flatten()


def children(array: pa.Array) -> list[pa.Array]:
    """Returns a struct's fields, or a list's elements."""
    array = getattr(array, "storage", array)
    return list(array.flatten()) if pa.types.is_struct(array.type) else [list_parts(array)[1]]


def leaves(array: pa.Array) -> list[pa.Array]:
    """Returns the values of each leaf, laid end to end."""
    if not child_fields(array.type):
        return [array]
    return [leaf for child in children(array) for leaf in leaves(child)]


def nest_like(array: pa.Array, inside: Sequence[pa.Array], kind: pa.DataType) -> pa.Array:
    """Returns an array with the nulls and lengths of `array`, and these children. `kind` names them and tells a map."""
    nulls = array.is_null() if array.null_count else None
    if pa.types.is_struct(kind):
        return pa.StructArray.from_arrays(inside, kind.names, mask=nulls)
    offsets = pa.array(list_parts(array)[0])
    if pa.types.is_map(kind):
        return pa.MapArray.from_arrays(offsets.cast(pa.int32()), *inside[0].flatten(), mask=nulls)
    return pa.LargeListArray.from_arrays(offsets, inside[0], mask=nulls)


def with_leaves(array: pa.Array, new: Iterator[pa.Array]) -> pa.Array:
    """Reverses `leaves`: puts the same nesting around other values."""
    if not child_fields(array.type):
        return next(new)
    array = getattr(array, "storage", array)
    return nest_like(array, [with_leaves(child, new) for child in children(array)], array.type)


def is_number(kind: pa.DataType) -> bool:
    return kind.id in _DTYPES


def dtype_of(kind: pa.DataType) -> np.dtype:
    """Returns the dtype of a type of numbers. In older releases of pyarrow, its own method for this needs pandas."""
    return _DTYPES[kind.id]


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary())


def nesting(kind: pa.DataType) -> tuple[list[int | None], pa.DataType]:
    """Returns the length of each level of lists, where the type fixes it, and the type inside them."""
    if pa.types.is_dictionary(kind):
        return nesting(kind.value_type)
    if isinstance(kind, pa.FixedShapeTensorType):
        return list(kind.shape), kind.value_type
    if not is_list(kind) or pa.types.is_map(kind):
        return [], kind
    lengths, inner = nesting(kind.value_type)
    return [getattr(kind, "list_size", None), *lengths], inner


def is_array(kind: pa.DataType) -> bool:
    """Tells whether a value is a NumPy array: a tensor, or a list of numbers or of lists of a fixed size."""
    lengths, inner = nesting(kind)
    return bool(lengths) and is_number(inner) and None not in lengths[1:]


def _ray_shape(field: pa.Field) -> list[int] | None:
    """Returns the shape of a Ray tensor. It is in the field's metadata or, once Ray is imported, in its type."""
    if isinstance(field.type, pa.ExtensionType):
        name = field.type.extension_name.encode()
        about = field.type.__arrow_ext_serialize__()
    else:
        name = (field.metadata or {}).get(b"ARROW:extension:name")
        about = (field.metadata or {}).get(b"ARROW:extension:metadata", b"")
    if name not in _RAY_TENSORS:
        return None
    if about.startswith(b"\x80"):  # Some releases pickle it. The numbers are read off, and nothing is run.
        return [value for code, value, _ in pickletools.genops(about) if code.name.startswith("BININT")]  # type: ignore[misc]
    return list(json.loads(about))


def plain(kind: pa.DataType) -> pa.DataType:
    """Returns the type without differences of mere layout, and without other libraries' types."""
    if isinstance(kind, pa.ExtensionType | pa.JsonType):  # The former exist only while their library is imported.
        return plain(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return plain(kind.value_type)
    if pa.types.is_map(kind):
        return pa.map_(plain(kind.key_type), plain(kind.item_type))
    if is_list(kind):
        return pa.list_(pa.field(kind.value_field.name, plain(kind.value_type)), getattr(kind, "list_size", -1))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, plain(field.type)) for field in kind])
    if kind in (pa.large_string(), pa.string_view()):
        return pa.string()
    return pa.binary() if kind in (pa.large_binary(), pa.binary_view()) else kind


def stored_type(field: pa.Field) -> pa.DataType:
    """Returns the type of a file's column."""
    kind = plain(field.type)
    if is_list(kind) and is_number(kind.field(0).type) and (shape := _ray_shape(field)) and math.prod(shape):
        return pa.fixed_shape_tensor(kind.value_type, shape)
    return kind


def named_type(column: str, given: Any) -> pa.DataType:
    """Returns the type meant by a value of `types=`."""
    try:
        if isinstance(given, str):
            return plain(pa.type_for_alias(given))
        if isinstance(given, np.dtype | type):
            return pa.from_numpy_dtype(given)
        if isinstance(given, pa.DataType):
            return plain(given)
    except (pa.ArrowException, ValueError, TypeError):
        pass
    raise Error(
        f"types gives {given!r} for {column!r}. Give a pyarrow or NumPy type, or a name such as 'int32', 'float32', "
        "'string', 'date32' or 'timestamp[us]'."
    )


def with_elements(kind: pa.DataType, element: pa.DataType) -> pa.DataType:
    """Returns `element`, inside whatever lists or tensor `kind` has."""
    if isinstance(kind, pa.FixedShapeTensorType):
        return pa.fixed_shape_tensor(element, kind.shape, permutation=kind.permutation)
    if is_list(kind) and not pa.types.is_map(kind):
        return pa.list_(with_elements(kind.value_type, element), getattr(kind, "list_size", -1))
    return element


def _wider_number(a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    wider = pa.from_numpy_dtype(np.promote_types(dtype_of(a), dtype_of(b)))
    rounds = pa.types.is_floating(wider) and any(kind in (pa.int64(), pa.uint64()) for kind in (a, b))
    return None if rounds or pa.bool_() in (a, b) else wider


def _wider_value(a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    """Merges types whose values become Python objects, each as its own file has it."""
    if pa.types.is_decimal(a) and pa.types.is_decimal(b):
        scale = max(a.scale, b.scale)
        digits = scale + max(a.precision - a.scale, b.precision - b.scale)
        return pa.decimal128(digits, scale) if digits <= 38 else pa.decimal256(min(digits, 76), scale)
    if pa.types.is_timestamp(a) and pa.types.is_timestamp(b) and (a.tz is None) != (b.tz is None):
        return None
    if any(test(a) and test(b) for test in (pa.types.is_timestamp, pa.types.is_duration, pa.types.is_time)):
        return max(a, b, key=lambda kind: _TIME_UNITS.index(kind.unit))
    if all(kind == pa.binary() or pa.types.is_fixed_size_binary(kind) for kind in (a, b)):
        return pa.binary()
    return a if pa.types.is_date(a) and pa.types.is_date(b) else None


def _merged_structs(a: pa.StructType, b: pa.StructType) -> pa.DataType | None:
    """Merges two structs. A field that one of them lacks is null there."""
    fields = {field.name: field.type for field in a}
    for field in b:
        fields[field.name] = merged(fields.get(field.name, pa.null()), field.type)
    return None if any(kind is None for kind in fields.values()) else pa.struct(fields)


def merged(a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    """Returns the type that holds the values of two plain types unchanged, or None if they conflict."""
    if a == b or pa.types.is_null(b):
        return a
    if pa.types.is_null(a):
        return b
    if is_number(a) and is_number(b):
        return _wider_number(a, b)
    if pa.types.is_map(a) and pa.types.is_map(b):
        key = merged(a.key_type, b.key_type)
        item = merged(a.item_type, b.item_type)
        return None if key is None or item is None else pa.map_(key, item)
    if is_list(a) and is_list(b) and not pa.types.is_map(a) and not pa.types.is_map(b):
        size = getattr(a, "list_size", -1)
        value = merged(a.value_type, b.value_type)
        return None if value is None else pa.list_(value, size if size == getattr(b, "list_size", -1) else -1)
    if isinstance(a, pa.FixedShapeTensorType) and isinstance(b, pa.FixedShapeTensorType):
        value = merged(a.value_type, b.value_type)
        alike = value is not None and with_elements(a, value) == with_elements(b, value)
        return with_elements(a, value) if alike else None
    if pa.types.is_struct(a) and pa.types.is_struct(b):
        return _merged_structs(a, b)
    return _wider_value(a, b)


def cast(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """Casts an array. It fails where an integer would change, or a time lose digits. Floats are rounded."""
    if plain(array.type) == kind:
        return array
    if pa.types.is_dictionary(array.type):  # It may hold values that no row has.
        array = array.dictionary_decode()
    return getattr(array, "storage", array).cast(storage(kind))


def exactly_as(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """Casts as `cast` does, and also gives the layout of `kind`."""
    if array.type == kind:
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), kind)
    if has_list_views(array.type):  # pyarrow's cast mistakes their offsets.
        array = with_leaves(array, iter(leaves(array)))
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    return getattr(array, "storage", array).cast(storage(kind)).cast(kind)


def of_types(kinds: Mapping[str, pa.DataType]) -> bytes:
    """Serializes types in Arrow's IPC format."""
    return of_schema(pa.schema(kinds))


def types(data: bytes) -> dict[str, pa.DataType]:
    return {field.name: field.type for field in schema(data)}


def of_schema(fields: pa.Schema) -> bytes:
    return bytes(fields.serialize().to_pybytes())


def schema(data: bytes) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(data))


def of_table(rows: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema) as writer:
        writer.write_table(rows)
    return bytes(sink.getvalue().to_pybytes())


def table(data: bytes) -> pa.Table:
    return pa.ipc.open_stream(data).read_all()


def of_scalars(values: Mapping[str, pa.Scalar]) -> bytes:
    """Serializes values as a table of one row."""
    return of_table(pa.table({name: pa.repeat(value, 1) for name, value in values.items()}))


def scalars(data: bytes) -> dict[str, pa.Scalar]:
    row = table(data)
    return {name: row[name][0] for name in row.column_names}
