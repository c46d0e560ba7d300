"""`js.Pad`, and the padding that it shares with `js.Buckets`."""

import contextlib
import functools
import numbers
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from typing import Any, Literal

import grain
import numpy as np

from jaxshard._common import arguments
from jaxshard._common.casts import exact_cast
from jaxshard._common.columns import (
    Columns,
    Lists,
    OnlyPadding,
    check_fields,
    is_exact,
    is_numeric,
    mask_name,
    values_of,
)
from jaxshard._common.errors import Error
from jaxshard._transforms.calls import Call, columnwise, types_given

MAX_LENGTH = 2**31 - 1


def check_mask_is_free(field: str, fields: Container[str]) -> None:
    """Raises if the name of the field's mask is taken."""
    if mask_name(field) in fields:
        raise Error(f"Padding {field!r} adds {mask_name(field)!r}, which is already a field. Rename or drop that one.")


def checked_value(name: str, value: Any) -> Any:
    """Returns a user's pad value, as a Python number."""
    if not isinstance(value, numbers.Real | np.bool_):
        raise Error(f"{name} must be a number, not {value!r}.")
    return value.item() if isinstance(value, np.generic) else value


def sequence(field: str, value: Any) -> np.ndarray:
    """Returns a value as an array of numbers, whose first axis is its length."""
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
    """Returns the pad value in a field's type. A float may be rounded; nothing may wrap round or overflow."""
    cast = None
    with contextlib.suppress(OverflowError):
        number = np.asarray(value if dtype.kind in "biu" else float(value))
        cast = exact_cast(number, dtype, rounding=True) if is_numeric(number.dtype) else None
    if cast is None:
        raise Error(f"the field {field!r} has the type {dtype}, which cannot hold the pad value {value!r}")
    return cast


def padded_rows(
    arrays: Sequence[np.ndarray], shape: tuple[int, ...], fill: np.ndarray, left: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Returns rows of `shape` that start with these arrays, or end if `left`, and their masks. None is too long."""
    rows = np.full((len(arrays), *shape), fill)
    lengths = list(map(len, arrays))
    masks = np.zeros((len(arrays), shape[0]), bool)
    for row, mask, array, length in zip(rows, masks, arrays, lengths, strict=True):
        real = slice(shape[0] - length, None) if left else slice(length)
        row[real] = array
        mask[real] = True
    return rows, masks


class Pad(grain.transforms.Map):
    """Pads a field's first axis, and adds `FIELD_mask`, which is true where the values are real.

    Args:
        field: It holds lists or arrays of numbers. An array keeps its type and its other axes. An empty list takes
            them from the first 100 records.
        length: Of the result.
        value: What to pad with.
        cut: Whether a longer value is cut, on the same side. Otherwise it is an error.
        side: Where the padding goes: `"right"` is the end, and `"left"` the start, as prompts need.

    Example:
        >>> record = js.Pad("tokens", 4, value=-1).map({"tokens": [7, 8]})
        >>> record["tokens"].tolist(), record["tokens_mask"].tolist()
        ([7, 8, -1, -1], [True, True, False, False])
    """

    def __init__(
        self, field: str, length: int, *, value: float = 0, cut: bool = False, side: Literal["right", "left"] = "right"
    ) -> None:
        if not isinstance(field, str):
            raise Error(f"Pad's field must be one field's name, not {field!r}. Use one Pad for each field.")
        self._field = field
        self._length = arguments.whole("Pad's length", length, 1, MAX_LENGTH)
        self._value = checked_value("Pad's value", value)
        self._cut = arguments.flag("Pad's cut", cut)
        self._left = arguments.choice("Pad's side", side, ("right", "left")) == "left"

    def __repr__(self) -> str:
        side = ", side='left'" if self._left else ""
        return f"Pad({self._field!r}, {self._length}, value={self._value!r}, cut={self._cut}{side})"

    def _check_fields(self, fields: Collection[str]) -> None:
        check_fields([self._field], fields)
        check_mask_is_free(self._field, fields)

    def _array(self, value: Any) -> np.ndarray:
        """Returns a value as an array that fits in the length, but is not yet padded."""
        if isinstance(value, list | tuple) and not value:  # NumPy would call it float64.
            return np.empty(0, type(self._value))
        array = sequence(self._field, value)
        if len(array) > self._length and not self._cut:
            raise Error(
                f"the field {self._field!r} has the length {len(array):,}, which is more than {self._length:,}. "
                "Raise the length, pass cut=True, or leave such records out with source.filter()"
            )
        return array[-self._length :] if self._left else array[: self._length]

    def _padded_rows(self, arrays: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the padded rows, and their masks."""
        fill = filler(self._field, self._value, arrays[0].dtype)
        return padded_rows(arrays, (self._length, *arrays[0].shape[1:]), fill, self._left)

    def map(self, record: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a copy of the record with the field padded, and with its mask.

        Args:
            record: A dict of fields.

        Example:
            >>> js.Pad("x", 2, cut=True).map({"x": [1, 2, 3]})["x"]
            array([1, 2])
        """
        if not isinstance(record, Mapping):
            raise Error(f"the record must be a dict with the field {self._field!r}, not {type(record).__name__}")
        self._check_fields(record)
        array = self._array(record[self._field])
        rows, masks = self._padded_rows([array])
        padded = rows[0].view(OnlyPadding) if array.shape == (0,) else rows[0]
        return {**record, self._field: padded, mask_name(self._field): masks[0]}

    def __call__(self, record: Mapping[str, Any]) -> dict[str, Any]:
        return self.map(record)

    def _columnwise(self, fields: Iterable[str]) -> Callable[[Columns], Columns] | None:
        return self._map_columns if type(self) is Pad else None  # A subclass may have a `map` of its own.

    def _map_columns(self, columns: Columns) -> Columns:
        self._check_fields(columns)
        column: Any = columns[self._field]
        if column.dtype.kind != "O" and column.dtype.isnative and column.ndim == 2:
            column = Lists.of(np.full(len(column), column.shape[1]), column.ravel())
        rows, masks = self._of_lists(column) if isinstance(column, Lists) else self._of_arrays(column)
        return {**columns, self._field: rows, mask_name(self._field): masks}

    def _of_arrays(self, column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        arrays = list(map(self._array, values_of(column)))
        if len({(array.dtype, array.shape[1:]) for array in arrays}) > 1:
            raise Error(f"The field {self._field!r} has several specs, which only `map` keeps apart.")
        return self._padded_rows(arrays)

    def _of_lists(self, lists: Lists) -> tuple[np.ndarray, np.ndarray]:
        """Pads all the rows at once, by their offsets."""
        bounds, values = lists.parts()
        lengths = np.diff(bounds)
        if lengths.max() > self._length and not self._cut:
            raise Error(f"The field {self._field!r} has a value that is too long, which only `map` can name.")
        places = np.arange(self._length, dtype=np.int32)
        room = np.zeros(self._length, values.dtype)
        # A row is first the values from its start on, or up to its end, of which its neighbours' are then overwritten.
        if self._left:
            extended, starts, places = np.concatenate([room, values]), bounds[1:], places[::-1].copy()
        else:
            extended, starts = np.concatenate([values, room]), bounds[:-1]
        masks = places < np.minimum(lengths, self._length).astype(np.int32)[:, None]
        rows = np.lib.stride_tricks.sliding_window_view(extended, self._length)[starts]
        return np.where(masks, rows, filler(self._field, self._value, values.dtype)), masks


columnwise.register(Pad, Pad._columnwise)  # noqa: SLF001, RUF100 (the class is this module's own)


@types_given.register
def _types_given(pad: Pad, types: Mapping[str, np.dtype]) -> Mapping[str, np.dtype | None]:
    field = padded_field(pad)
    return {field: types[field]} if field in types and type(pad) is Pad else {}


def padded_field(pad: Pad) -> str:
    return pad._field  # noqa: SLF001


def check_pads(transforms: Sequence[Call], batch_transforms: Sequence[Call], fields: Sequence[Collection[str]]) -> None:
    """Checks pads before any reading. `fields` has each source's, which are empty where they are not known."""
    for call in batch_transforms:
        if isinstance(call.transform, Pad):
            raise Error(f"{call.name} takes records. Put it in transforms=, where it works on columns if it can.")
    for call in transforms:
        if type(call.transform) is not Pad:  # Any other transform may make the field.
            return
        for known in filter(None, fields):
            try:
                call.transform._check_fields(known)  # noqa: SLF001
            except Error as error:
                raise Error(f"{call.name}: {error}") from None
