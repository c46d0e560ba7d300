"""Holds blocks so that a shuffled gather is cheap, and gathers their rows. It is fancy indexing, with less traffic.

A random pick costs a cache line, however few of its bytes are wanted. So a block's narrow columns of numbers lie side
by side in one *matrix*, a row of bytes for each record. A wide column is a matrix of its own. They come from Arrow's
pool, which gives a dropped block's memory to the next.
"""

import functools
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxshard._common.columns import Columns, allocate, concatenated, merge, pick, take
from jaxshard._common.integers import groups, sort_ids
from jaxshard._common.sizes import memory_of
from jaxshard._native import gather as kernel
from jaxshard._native import library

_WIDE = 128  # Bytes of a column in a row.
_SLAB = 1 << 19  # Bytes of rows that NumPy moves at a time, through the processor's cache.
_FEW_BYTES = 16 << 10  # So little of one matrix NumPy picks sooner than the kernel is called.
_BYTE = np.dtype(np.uint8)


class _Field(NamedTuple):
    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int  # In a row of its matrix.


class _Layout:
    """Which fields share a matrix, and where in a row each lies. Blocks with the same fields share one."""

    def __init__(self, specs: tuple[tuple[str, np.dtype, tuple[int, ...]], ...]) -> None:
        sizes = {name: 0 if dtype.hasobject else dtype.itemsize * math.prod(shape) for name, dtype, shape in specs}
        narrow = [spec for spec in specs if 0 < sizes[spec[0]] < _WIDE]
        wide = [[spec] for spec in specs if sizes[spec[0]] >= _WIDE]
        self.names = list(sizes)
        self.others = [name for name, size in sizes.items() if not size]  # They are in no matrix.
        self.matrices = [
            list(map(_Field, *zip(*inside, strict=True), _offsets([sizes[name] for name, _, _ in inside])))
            for inside in [narrow] * bool(narrow) + wide
        ]
        self.row_types = [_row_type([(field.dtype, field.shape) for field in inside]) for inside in self.matrices]


_layout_of = functools.lru_cache(1024)(_Layout)


def _offsets(sizes: Sequence[int]) -> list[int]:
    return list(itertools.accumulate(sizes[:-1], initial=0))


def _row_type(specs: Sequence[tuple[np.dtype, tuple[int, ...]]]) -> np.dtype:
    """Returns the structured type of a matrix's rows."""
    return np.dtype([("", *spec) for spec in specs])


def _inside(matrix: np.ndarray, row_type: np.dtype) -> Iterator[np.ndarray]:
    """Yields a view of each column in a matrix."""
    return map(matrix.view(row_type)[:, 0].__getitem__, row_type.names or ())


def _copy(targets: Sequence[np.ndarray], sources: Sequence[np.ndarray], width: int) -> None:
    """Copies columns into or out of a matrix with rows of `width` bytes."""
    step = -(-_SLAB // width)
    for start in range(0, len(targets[0]), step):
        for target, source in zip(targets, sources, strict=True):
            target[start : start + step] = source[start : start + step]


def side_by_side(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Returns a new matrix of some columns of numbers, which have one length that is not 0."""
    columns = list(map(np.ascontiguousarray, columns))
    sizes = [column.nbytes // len(column) for column in columns]
    matrix = allocate((len(columns[0]), sum(sizes)), _BYTE)
    if library.why_not() is None:
        kernel.interleave(columns, _offsets(sizes), matrix)
    else:
        row_type = _row_type([(column.dtype, column.shape[1:]) for column in columns])
        _copy(list(_inside(matrix, row_type)), columns, sum(sizes))
    return matrix


class RowMajor:
    """Some rows of a block, as they are held. Nothing may change them, and what is gathered from them is a copy."""

    __slots__ = ("layout", "matrices", "others", "table")

    def __init__(self, layout: _Layout, count: int, matrices: list[np.ndarray], others: Columns) -> None:
        self.layout = layout
        self.matrices = matrices
        self.others = others
        # As bytes, those of thousands of blocks are joined at once.
        self.table = np.array([count, *(matrix.ctypes.data for matrix in matrices)], np.int64).tobytes()

    @classmethod
    def of(cls, columns: Columns) -> "RowMajor":
        layout = _layout_of(tuple([(name, column.dtype, column.shape[1:]) for name, column in columns.items()]))
        matrices = [
            side_by_side([columns[field.name] for field in fields])
            if len(fields) > 1 or row_type.itemsize < _WIDE
            else np.ascontiguousarray(columns[fields[0].name]).reshape(-1).view(_BYTE).reshape(-1, row_type.itemsize)
            for fields, row_type in zip(layout.matrices, layout.row_types, strict=True)
        ]
        count = min(map(len, columns.values()), default=0)
        return cls(layout, count, matrices, {name: columns[name] for name in layout.others})

    def __reduce__(self) -> tuple[object, ...]:
        raise TypeError("A block holds addresses, which mean nothing to another process.")

    def excerpt(self, rows: np.ndarray) -> "RowMajor":
        """Returns a copy of some rows."""
        matrices = [pick(matrix, rows) for matrix in self.matrices]
        return RowMajor(self.layout, len(rows), matrices, take(self.others, rows))

    def take(self, rows: np.ndarray, fields: Collection[str] | None = None) -> Columns:
        """Does `gather` for some rows of this block alone."""
        layout = self.layout
        if fields or any(len(rows) * row_type.itemsize > _FEW_BYTES for row_type in layout.row_types):
            return gather([self], np.zeros(1, np.int64), rows, fields)
        out = take(self.others, rows)
        for matrix, inside, row_type in zip(self.matrices, layout.matrices, layout.row_types, strict=True):
            columns = _inside(matrix.take(rows, 0), row_type)
            out.update({field.name: column.copy() for field, column in zip(inside, columns, strict=True)})
        return {name: out[name] for name in layout.names}

    @property
    def memory_bytes(self) -> int:
        return sum(matrix.nbytes for matrix in self.matrices) + memory_of(self.others)


def gather(
    blocks: Sequence[RowMajor],
    starts: np.ndarray,
    ids: np.ndarray,
    fields: Collection[str] | None = None,
    skips: np.ndarray | None = None,
) -> Columns:
    """Returns the rows with some ids, of all fields or of those that are named.

    `blocks[n]` has the ids from `starts[n]` on, and those ascend. They begin at its row `skips[n]`, or at its first.
    """
    skips = np.zeros_like(starts) if skips is None else skips
    layouts = [block.layout for block in blocks]
    if len(kinds := {layout: number for number, layout in enumerate(set(layouts))}) > 1:
        kind_of = np.array([kinds[layout] for layout in layouts])
        pieces = []
        for kind, rows in groups(kind_of[np.searchsorted(starts, ids, "right") - 1]):
            alike = np.flatnonzero(kind_of == kind)
            pieces.append(
                (rows, gather([blocks[n] for n in alike.tolist()], starts[alike], ids[rows], fields, skips[alike]))
            )
        return merge(pieces, len(ids))

    layout = layouts[0]
    out: Columns = {}
    shares = functools.cache(lambda: _Shares(blocks, starts, skips, ids))
    sizes, *addresses = np.frombuffer(b"".join([block.table for block in blocks]), np.int64).reshape(len(blocks), -1).T
    for number, (inside, row_type) in enumerate(zip(layout.matrices, layout.row_types, strict=True)):
        wanted = {place: field for place, field in enumerate(inside) if not fields or field.name in fields}
        columns = [allocate((len(ids), *field.shape), field.dtype) for field in wanted.values()]
        if columns and library.why_not() is None:
            matrices = np.array([starts, sizes - skips, addresses[number] + skips * row_type.itemsize])
            kernel.gather(matrices, row_type.itemsize, ids, columns, [field.offset for field in wanted.values()])
        elif len(inside) == len(columns) == 1:
            shares().fill(number, columns[0].reshape(len(ids), -1).view(_BYTE))
        elif columns:
            shares().fill(number, rows := allocate((len(ids), row_type.itemsize), _BYTE))
            views = list(_inside(rows, row_type))
            _copy(columns, [views[place] for place in wanted], row_type.itemsize)
        out.update(zip((field.name for field in wanted.values()), columns, strict=True))
    for name in layout.others:
        if not fields or name in fields:
            out |= shares().other(name)
    return {name: out[name] for name in fields or layout.names}


class _Shares:
    """Gathers in NumPy: each block's share of the rows in turn, and then all of them into their order."""

    def __init__(self, blocks: Sequence[RowMajor], starts: np.ndarray, skips: np.ndarray, ids: np.ndarray) -> None:
        ids, self._rows = sort_ids(ids)
        cuts = np.append(np.searchsorted(ids, starts), len(ids))
        places = ids - np.repeat(starts - skips, np.diff(cuts))
        spans = itertools.starmap(slice, itertools.pairwise(cuts.tolist()))
        self._shares = [(block, span, places[span]) for block, span in zip(blocks, spans, strict=True)]
        self._arrival = np.empty_like(self._rows)  # Each row's place when the shares are laid end to end.
        self._arrival[self._rows] = np.arange(len(ids))

    def fill(self, matrix: int, out: np.ndarray) -> None:
        rows = out.view(f"V{out.shape[1]}")[:, 0]
        for block, span, places in self._shares:
            rows[self._rows[span]] = block.matrices[matrix].take(places, 0).view(rows.dtype)[:, 0]

    def other(self, name: str) -> Columns:
        laid = concatenated([block.others[name][places] for block, _, places in self._shares])
        return take({name: laid}, self._arrival)
