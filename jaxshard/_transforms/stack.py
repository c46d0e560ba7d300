"""`js.Stack`: many columns as one matrix."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import grain
import numpy as np
import numpy.typing as npt

from jaxshard._common import arguments
from jaxshard._common.casts import exact_cast, first_changed
from jaxshard._common.columns import Columns, check_fields, is_exact, is_numeric
from jaxshard._common.errors import Error
from jaxshard._transforms.calls import check_record, columnwise, types_given
from jaxshard._views.gather import side_by_side

_MANY_VALUES = 256  # In each field. With fewer, `np.stack` is as fast.


def _checked_dtype(given: npt.DTypeLike) -> np.dtype:
    import ml_dtypes  # noqa: F401 (it tells NumPy of names such as "bfloat16")

    try:
        if is_numeric(dtype := np.dtype(given)):
            return dtype.newbyteorder("=")
    except TypeError:
        pass
    raise Error(f"Stack's dtype must be a type of numbers, such as 'float32' or 'int32', not {given!r}.")


def _numbers(field: str, value: Any) -> np.ndarray:
    try:
        if is_numeric((array := np.asarray(value)).dtype) and is_exact(value, array):
            return array
    except ValueError:
        pass
    if value is None:
        raise Error(f"the field {field!r} has a null. Use fill_null= or a transform to fill it")
    raise Error(f"the field {field!r} has {repr(value)[:60]}, not numbers. For text, put js.Categories first")


def _cast(field: str, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    rounding = array.dtype.kind not in "biu"
    if (cast := exact_cast(array, dtype, rounding=rounding)) is None:
        value = array[first_changed(array, dtype, rounding=rounding)]
        raise Error(
            f"the field {field!r} has {value}, which {dtype} cannot hold. Give a dtype that does, or stack it apart"
        )
    return cast


class Stack(grain.transforms.Map):
    """Replaces some fields of numbers with one, which has them in order along a new last axis.

    Args:
        fields: They hold a number each, or arrays of one shape.
        into: The name of the new field.
        dtype: By default, NumPy's common type of the fields; after a function of your own, that of Python's numbers. A
            narrower one rounds floats. An integer that would change, or a float that would overflow, is an error.

    Example:
        >>> source = js.ArraySource({"a": np.float32([1, 2]), "b": np.float32([3, 4])})
        >>> js.Loader(source, batch_size=2, transforms=[js.Stack(["a", "b"], "dense")]).read(0)["dense"]
        array([[1., 3.],
               [2., 4.]], dtype=float32)
    """

    def __init__(self, fields: Iterable[str], into: str, *, dtype: npt.DTypeLike | None = None) -> None:
        fields = list(fields) if isinstance(fields, Iterator) else fields
        self.fields = arguments.names("Stack's fields", fields)
        if isinstance(fields, list | tuple) and len(fields) > len(self.fields):
            repeated = next(field for field in self.fields if fields.count(field) > 1)
            raise Error(f"Stack's fields have {repeated!r} more than once. Name each field once.")
        if not self.fields or not isinstance(into, str):
            raise Error(f"Stack takes one or more fields and the name of their matrix, not {fields!r} and {into!r}.")
        self.into = into
        self.dtype = None if dtype is None else _checked_dtype(dtype)

    def __repr__(self) -> str:
        return f"Stack({list(self.fields)}, {self.into!r}, dtype={self.dtype})"

    def map(self, record: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a copy of the record with the new field in place of the others.

        Args:
            record: A dict of fields.

        Example:
            >>> js.Stack(["a", "b"], "x", dtype="int8").map({"a": 1, "b": 2, "label": 0})
            {'label': 0, 'x': array([1, 2], dtype=int8)}
        """
        check_record(record)
        check_fields(self.fields, record)
        rest = dict(record)
        arrays = {field: _numbers(field, rest.pop(field)) for field in self.fields}
        if self.into in rest:
            raise Error(f"{self.into!r} is already a field. Give the matrix another name")
        first = arrays[self.fields[0]]
        for field, array in arrays.items():
            if array.shape != first.shape:
                raise Error(f"the field {field!r} has the shape {array.shape}, but {self.fields[0]!r} {first.shape}")
        dtype = self.dtype or np.result_type(*{array.dtype for array in arrays.values()})
        cast = [_cast(field, array, dtype) for field, array in arrays.items()]
        if first.size < _MANY_VALUES:
            return {**rest, self.into: np.stack(cast, -1)}
        matrix = side_by_side([array.ravel() for array in cast]).view(dtype)
        return {**rest, self.into: matrix.reshape(*first.shape, len(cast))}

    def __call__(self, record: Mapping[str, Any]) -> dict[str, Any]:
        return self.map(record)

    def _columnwise(self, fields: Iterable[str]) -> Callable[[Columns], Columns] | None:
        return self.map if type(self) is Stack else None  # A subclass may have a `map` of its own.


columnwise.register(Stack, Stack._columnwise)  # noqa: SLF001, RUF100 (the class is this module's own)


@types_given.register
def _types_given(stack: Stack, types: Mapping[str, np.dtype]) -> Mapping[str, np.dtype | None]:
    return {stack.into: stack.dtype} if type(stack) is Stack else {}
