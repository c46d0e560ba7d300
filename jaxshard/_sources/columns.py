"""Records as columns. A column is a dense array of numbers, rows first, or a one-dimensional array of objects."""

import copy
import dataclasses
import itertools
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

Columns = dict[str, np.ndarray]
_IMMUTABLE = {bytes, str, int, float, bool, type(None)}
_WIDE_ROW, _SLAB = 64, 256 << 10  # Bytes. Wide rows are moved a slab at a time, through the processor's cache.


@dataclasses.dataclass(frozen=True)
class Form:
    """How a field is batched. A source leaves `shape` as None where only the first record can tell it."""

    dtype: np.dtype
    shape: tuple[int, ...] | None = ()

    @property
    def on_host(self) -> bool:
        return self.dtype.kind == "O"

    def __str__(self) -> str:
        shape = "[...]" if self.shape is None else str(list(self.shape)) if self.shape else ""
        return f"{self.dtype}{shape}"


HOST = Form(np.dtype(object))


def is_numeric(dtype: np.dtype) -> bool:
    return dtype.kind in "biufc" or dtype.type.__module__ == "ml_dtypes"


def objects(values: Iterable[Any], count: int = -1) -> np.ndarray:
    """One object a row. `np.array` would look inside the values."""
    return np.fromiter(values, object, count)


def values_of(column: np.ndarray) -> list[Any]:
    """A column's rows as they appear in records: Python scalars, arrays and objects."""
    return column.tolist() if column.ndim == 1 else list(column)


def records_of(columns: Columns, count: int) -> list[dict[str, Any]]:
    rows = zip(*map(values_of, columns.values()), strict=True) if columns else [()] * count
    return [dict(zip(columns, row, strict=True)) for row in rows]


def _fresh(value: Any) -> Any:
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if kind is np.ndarray:
        return value.copy()
    if kind is list:
        return list(map(_fresh, value))
    if kind is dict:
        return {key: _fresh(item) for key, item in value.items()}
    return copy.deepcopy(value)


def take(columns: Columns, rows: np.ndarray) -> Columns:
    """Copies of some rows, so that a transform that works in place cannot spoil a block for the next epoch."""
    # `take` would first copy the whole of an array that is not contiguous.
    taken = {name: c.take(rows, 0) if c.flags.c_contiguous else c[rows] for name, c in columns.items()}
    for name, column in taken.items():
        if column.dtype.kind == "O" and not _IMMUTABLE.issuperset(map(type, values := column.tolist())):
            taken[name] = objects(map(_fresh, values), len(values))
    return taken


def gather(pieces: Sequence[tuple[np.ndarray, Columns, np.ndarray]], count: int) -> Columns:
    """`assemble` of each piece's `take`, with less traffic to memory. Ascending picks are the fastest.

    A piece is the rows to fill, some columns, and the picks from them.
    """
    bounds = list(itertools.pairwise([0, *itertools.accumulate(len(rows) for rows, _, _ in pieces)]))
    arrival = np.empty(count, np.intp)
    arrival[np.concatenate([rows for rows, _, _ in pieces])] = np.arange(count)
    out, scratch = {}, np.empty(count * _WIDE_ROW, np.uint8)
    for name, first in pieces[0][1].items():
        columns = [piece[name] for _, piece, _ in pieces]
        if first.dtype.kind == "O" or not _alike(columns) or not all(c.flags.c_contiguous for c in columns):
            out |= assemble([(rows, take({name: piece[name]}, picks)) for rows, piece, picks in pieces], count)
            continue
        shape = count, *first.shape[1:]
        if (row_bytes := first[:1].nbytes) < _WIDE_ROW:
            staged = np.ndarray(shape, first.dtype, scratch)
            for column, (_, _, picks), (start, stop) in zip(columns, pieces, bounds, strict=True):
                column.take(picks, 0, staged[start:stop], "clip")  # With a mode, it writes straight into `staged`.
            out[name] = staged.take(arrival, 0, mode="clip")
            continue
        out[name] = result = np.empty(shape, first.dtype)
        step = -(-_SLAB // row_bytes)
        for column, (rows, _, picks) in zip(columns, pieces, strict=True):
            for start in range(0, len(rows), step):
                result[rows[start : start + step]] = column.take(picks[start : start + step], 0)
    return out


def _alike(columns: Sequence[np.ndarray]) -> bool:
    return len({(column.dtype, column.shape[1:]) for column in columns}) == 1


def assemble(pieces: Sequence[tuple[Any, Columns]], count: int) -> Columns:
    """One set of columns from pieces, each with the rows that it fills."""
    if len(pieces) == 1 and isinstance(pieces[0][0], slice):
        return pieces[0][1]
    out = {}
    for name, first in pieces[0][1].items():
        alike = _alike([piece[name] for _, piece in pieces])
        out[name] = column = np.empty((count, *first.shape[1:]), first.dtype) if alike else np.empty(count, object)
        for rows, piece in pieces:
            column[rows] = piece[name] if alike else objects(values_of(piece[name]))
    return out


def _size(value: Any) -> int:
    if isinstance(value, np.ndarray):
        return 112 + value.nbytes
    inside = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return sys.getsizeof(value) + sum(map(_size, inside))


def memory_of(columns: Columns) -> int:
    """About how many bytes columns take. Objects are sampled, and those that rows share count once."""
    total = 0
    for column in columns.values():
        total += column.nbytes
        if column.dtype.kind == "O" and len(column):
            sample = column[:: max(len(column) // 64, 1)].tolist()
            distinct = {id(value): value for value in sample}
            scale = len(column) / len(sample) if len(distinct) == len(sample) else 1
            total += int(sum(map(_size, distinct.values())) * scale)
    return total
