"""Taking nested Arrow types and arrays apart, and putting them together. A *leaf* is a type with none inside it."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def is_list(kind: pa.DataType) -> bool:
    """Maps are lists too: of structs, each with a key and a value."""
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
    """Where each list starts, and the last one stops, among the elements; and those."""
    if pa.types.is_map(array.type):
        offsets = array.offsets.to_numpy().astype(np.int64)
        return offsets - offsets[0], array.values[offsets[0] : offsets[-1]]
    lengths = pc.list_value_length(array).fill_null(0).to_numpy()
    return np.append(0, np.cumsum(lengths, dtype=np.int64)), array.flatten()


def children(array: pa.Array) -> list[pa.Array]:
    """A struct's fields, or a list's elements."""
    array = getattr(array, "storage", array)
    return list(array.flatten()) if pa.types.is_struct(array.type) else [list_parts(array)[1]]


def leaves(array: pa.Array) -> list[pa.Array]:
    """The values of each leaf, laid end to end."""
    if not child_fields(array.type):
        return [array]
    return [leaf for child in children(array) for leaf in leaves(child)]


def nest_like(array: pa.Array, inside: Sequence[pa.Array], kind: pa.DataType) -> pa.Array:
    """An array with the nulls and lengths of `array`, and these children. `kind` names them, and tells a map."""
    nulls = array.is_null() if array.null_count else None
    if pa.types.is_struct(kind):
        return pa.StructArray.from_arrays(inside, kind.names, mask=nulls)
    offsets = pa.array(list_parts(array)[0])
    if pa.types.is_map(kind):
        return pa.MapArray.from_arrays(offsets.cast(pa.int32()), *inside[0].flatten(), mask=nulls)
    return pa.LargeListArray.from_arrays(offsets, inside[0], mask=nulls)


def with_leaves(array: pa.Array, new: Iterator[pa.Array]) -> pa.Array:
    """The reverse of `leaves`: the same nesting around other values."""
    if not child_fields(array.type):
        return next(new)
    array = getattr(array, "storage", array)
    return nest_like(array, [with_leaves(child, new) for child in children(array)], array.type)
