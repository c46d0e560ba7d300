"""Records as columns. A column is a dense array of numbers, rows first, or a one-dimensional array of objects.

`Lists` may stand in for the latter, but only between a block and the `js.Pad` that asked for it.
"""

import copy
import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxshard._common.casts import exact_cast
from jaxshard._common.errors import Error, unknown

KEY = "__key__"  # The field with a record's name, in formats whose records have one.
Columns = dict[str, np.ndarray]
IMMUTABLE = {bytes, str, int, float, bool, type(None)}
_POOLED_BYTES = 1 << 12


@dataclasses.dataclass(frozen=True)
class Spec:
    """How a field is batched. A source leaves `shape` as None where only the first record can tell it."""

    dtype: np.dtype
    shape: tuple[int, ...] | None = ()
    # A struct is one object a row. These are its fields' specs, which their Python values no longer tell.
    inner: Mapping[str, "Spec"] = dataclasses.field(default_factory=dict, compare=False, repr=False)
    rate: int | None = dataclasses.field(default=None, repr=False)  # The one value of a field that holds a `Rate`.

    @property
    def on_host(self) -> bool:
        return self.dtype.kind == "O"

    def __str__(self) -> str:
        if self.shape is None:
            return f"{self.dtype}[...]"
        return f"{self.dtype}{list(self.shape) or ''}"


HOST = Spec(np.dtype(object))  # The spec of a field that stays on the host, one Python object a row.


class Lists:
    """A column of lists of numbers, as offsets and values. It acts as a column of objects, each an array, but has none.

    Arrow holds each row's values as one string of bytes, which it moves at once, and without the GIL.
    """

    dtype = np.dtype(object)
    ndim = 1

    def __init__(self, strings: Any, item: np.dtype) -> None:
        self.strings = strings  # A `LargeBinaryArray` with buffers of its own.
        self.item = item
        self.shape = (len(strings),)
        self.nbytes = int(strings.get_total_buffer_size())

    @classmethod
    def of(cls, lengths: np.ndarray, values: np.ndarray) -> "Lists":
        import pyarrow as pa  # Not at the top, so that the lab runs on NumPy alone.

        offsets = np.append(0, np.cumsum(lengths, dtype=np.int64)) * values.itemsize
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(np.ascontiguousarray(values).view(np.uint8))]
        return cls(pa.Array.from_buffers(pa.large_binary(), len(lengths), buffers), values.dtype)

    @classmethod
    def joined(cls, columns: Sequence["Lists"]) -> "Lists":
        import pyarrow as pa

        return cls(pa.concat_arrays([column.strings for column in columns]), columns[0].item)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice | np.ndarray) -> "Lists":
        """Returns a copy of some rows."""
        return Lists(
            self.strings.take(np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows), self.item
        )

    def parts(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the bounds of the rows among the values; and those, which must not be changed."""
        _, offsets, data = self.strings.buffers()
        bounds = np.frombuffer(offsets, np.int64, len(self) + 1) // self.item.itemsize
        return bounds, np.frombuffer(data or b"", self.item, bounds[-1])

    def tolist(self) -> list[np.ndarray]:
        bounds, values = self.parts()
        return [values[start:stop].copy() for start, stop in itertools.pairwise(bounds.tolist())]


def is_numeric(dtype: np.dtype) -> bool:
    return dtype.kind in "biufc" or dtype.type.__module__ == "ml_dtypes"


def objects(values: Iterable[Any], count: int = -1) -> np.ndarray:
    """Returns a column with one object a row. `np.array` would look inside the values."""
    return np.fromiter(values, object, count)


def as_column(name: str, values: Any) -> np.ndarray:
    """Returns a user's array or list as a column, with no value changed. An array of numbers is not copied."""
    is_scalar = not hasattr(values, "__len__") or getattr(values, "shape", None) == ()
    if is_scalar or isinstance(values, str | bytes | Mapping):
        raise Error(f"The column {name!r} must be an array or a list, not {type(values).__name__}.")
    if isinstance(values, np.ma.MaskedArray) or getattr(values, "null_count", None):
        return objects(values.tolist())
    if isinstance(values, Sequence) and any(isinstance(value, str | bytes) for value in values):
        return objects(values)  # NumPy's own strings lose trailing NULs.
    try:
        array = np.asarray(values)
    except ValueError:
        return objects(values)
    if isinstance(values, Sequence) and array.dtype.kind in "SU":  # NumPy would turn the numbers among text into text.
        return objects(values)
    if not is_numeric(array.dtype):
        return objects(array.tolist() if array.dtype.kind in "OSUT" else array)
    exact = unrounded(values, array)
    if exact is None:
        return objects(values)
    return exact if exact.dtype.isnative else exact.astype(exact.dtype.newbyteorder("="))


def unrounded(values: Any, array: np.ndarray) -> np.ndarray | None:
    """Returns `array`, which NumPy made of `values`, with no integer rounded. None if no one type holds them all.

    NumPy makes floats of a list that has integers on both sides of 2**63, as 64-bit hashes are, or any float.
    """
    if array.dtype != np.float64 or not isinstance(values, Sequence):
        return array
    large = np.abs(array) >= 2**53
    if not large.any():
        return array
    exact = np.array(values, object)
    if all(isinstance(value, int) and 0 <= value < 2**64 for value in exact.flat):
        return exact.astype(np.uint64)
    return None if (exact[large] != array[large].astype(object)).any() else array


def spec_of_column(column: np.ndarray) -> Spec | None:
    """Returns a column's spec, or None for objects other than text, which may yet turn out to be arrays."""
    if column.dtype.kind != "O":
        return Spec(column.dtype, column.shape[1:])
    return HOST if all(isinstance(value, str | bytes) for value in column[:1]) else None


def keep_freed_memory() -> None:
    """Frees an array so large that glibc stops handing smaller ones back to the system, only to fault them in again."""
    np.empty(16 << 20, np.uint8)


def allocate(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Allocates numbers from Arrow's pool, which reuses its memory. glibc hands large sizes back to the kernel."""
    if (size := math.prod(shape) * dtype.itemsize) < _POOLED_BYTES:
        return np.empty(shape, dtype)
    import pyarrow as pa  # Not at the top, so that the lab runs on NumPy alone.

    return np.ndarray(shape, dtype, pa.allocate_buffer(size))


def pick(column: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Returns a copy of some rows, which must exist."""
    # `take` would first copy all that is not contiguous.
    if len(rows) == 1 or column.dtype.kind == "O" or not column.flags.c_contiguous:
        return column[rows]
    # In its default mode, `take` writes to a buffer first. Of the modes that do not, "wrap" is the faster.
    return column.take(rows, 0, allocate((len(rows), *column.shape[1:]), column.dtype), "wrap")


def values_of(column: np.ndarray) -> list[Any]:
    """Returns a column's rows as they appear in records: Python scalars, arrays and objects."""
    return column.tolist() if column.ndim == 1 else list(column)


def records_of(columns: Columns, count: int) -> list[dict[str, Any]]:
    rows = zip(*map(values_of, columns.values()), strict=True) if columns else [()] * count
    return list(map(dict, map(zip, itertools.repeat(tuple(columns)), rows)))


def fresh(value: Any, other: Callable[[Any], Any] = copy.deepcopy) -> Any:
    """Returns a copy of a value's arrays, lists and dicts. `other` copies whatever else can be changed."""
    kind = type(value)
    if kind in IMMUTABLE:
        return value
    if isinstance(value, np.ndarray | np.void):
        return value.copy()
    if kind is list or kind is tuple:
        return kind([fresh(item, other) for item in value])
    if isinstance(value, tuple) and hasattr(value, "_make"):  # A namedtuple.
        return kind(*[fresh(item, other) for item in value])
    if kind is dict:
        return {key: fresh(item, other) for key, item in value.items()}
    return other(value)


def owned(value: Any) -> Any:
    """Returns what a user's function returned, with its arrays copied, since the function may reuse them."""
    return fresh(value, other=lambda value: value)


def take(columns: Columns, rows: np.ndarray) -> Columns:
    """Copies some rows, so that a transform that works in place cannot spoil a block for the next epoch."""
    taken = {name: pick(column, rows) for name, column in columns.items()}
    for name, column in taken.items():
        values = column.tolist() if column.dtype.kind == "O" and not isinstance(column, Lists) else []
        if not IMMUTABLE.issuperset(map(type, values)):
            taken[name] = objects(map(fresh, values), len(values))
    return taken


def _alike(columns: Sequence[np.ndarray]) -> bool:
    """Tells whether these columns have one spec."""
    return len({(column.dtype, column.shape[1:]) for column in columns}) == 1


def _are_lists(columns: Sequence[Any]) -> bool:
    """Tells whether these are all `Lists`, with one type of values."""
    return all(isinstance(each, Lists) for each in columns) and len({each.item for each in columns}) == 1


def _as_array(column: Any) -> np.ndarray:
    return objects(column.tolist(), len(column)) if isinstance(column, Lists) else column  # type: ignore[no-any-return]


def concatenated(columns: Sequence[Any]) -> Any:
    """Returns columns of one spec, end to end."""
    return (
        Lists.joined(columns)
        if _are_lists(columns)
        else np.concatenate(list(map(_as_array, columns)), dtype=columns[0].dtype)
    )


def merge(pieces: Sequence[tuple[Any, Columns]], count: int) -> Columns:
    """Merges pieces of columns, each with the rows that it fills. A field whose specs differ holds objects."""
    if len(pieces) == 1 and isinstance(pieces[0][0], slice):
        return pieces[0][1]
    out = {}
    for name, first in pieces[0][1].items():
        if _are_lists(columns := [piece[name] for _, piece in pieces]):
            out[name] = concatenated(columns)[np.argsort(np.concatenate([rows for rows, _ in pieces]))]
            continue
        alike = _alike(columns)
        out[name] = np.empty((count, *first.shape[1:]), first.dtype) if alike else np.empty(count, object)
        for rows, piece in pieces:
            out[name][rows] = _as_array(piece[name]) if alike else objects(values_of(piece[name]))
    return out


class OnlyPadding(np.ndarray):
    """An empty list, padded. It tells neither a type nor further axes, so the loader gives it those of its field."""


class Rate(int):
    """A sound's samples a second, or 0 where there is no sound. The loader refuses a field that has several."""


class Rates(list[Any]):
    """The rate of each sound in a list, where they differ."""


def mask_name(field: str) -> str:
    """Returns the name of the field that tells which values of a window, or of a padded field, are real."""
    return f"{field}_mask"


def check_fields(fields: Iterable[str], known: Collection[str]) -> None:
    for field in fields:
        if field not in known:
            raise Error(unknown("field", field, known))


_BOOLEANS = {bool, np.bool_}


def stacked(values: list[Any], spec: Spec | None = None) -> Any:
    """Returns an array of numbers of one shape, and any other list as it is. `spec` describes one value."""
    if (spec and spec.on_host) or as_column("", values[:1]).dtype.kind == "O":
        return values
    column = exact_column(values)
    return in_stored_type(column, spec) if is_numeric(column.dtype) else values


def exact_column(values: list[Any]) -> np.ndarray:
    """Returns a dense column if these are numbers of one shape that one type holds, and otherwise one of objects."""
    column = as_column("", values)
    is_dense = column.dtype.kind != "O" and is_exact(values, column)
    return column if is_dense else objects(values, len(values))


def is_exact(values: Any, array: np.ndarray) -> bool:
    """Tells whether NumPy made this array of nested lists with no integer rounded and no Boolean made a number."""
    if not isinstance(values, list) or array.dtype.kind not in "iuf":
        return True
    values, kinds = _innermost(values)
    if not kinds.isdisjoint(_BOOLEANS):
        return False
    if int not in kinds or array.dtype.kind != "f" or np.abs(array).max() < 2**53:
        return True
    return all(float(value) == value for value in values if type(value) is int)


def in_stored_type(array: np.ndarray, spec: Spec | None) -> np.ndarray:
    """Casts numbers to their field's type, which Python's have lost, unless that would change any of them."""
    if spec is None or spec.dtype.kind == "b" or not is_numeric(spec.dtype) or array.dtype.kind not in "iuf":
        return array
    # A Python float has no width of its own, as in the loader.
    cast = exact_cast(array, spec.dtype, rounding=array.dtype.kind == spec.dtype.kind == "f")
    return array if cast is None else cast


def types_inside(values: list[Any]) -> set[type]:
    """Returns the types of the values in nested lists."""
    return _innermost(values)[1]


def _innermost(values: list[Any]) -> tuple[list[Any], set[type]]:
    """Returns the values in nested lists, at the first depth that has anything but lists; and their types."""
    while (kinds := set(map(type, values))) == {list}:
        values = list(itertools.chain.from_iterable(values))
    return values, kinds
