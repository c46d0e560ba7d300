"""Calls the kernel's routines that move numbers between columns and row-major rows.

A *matrix* is a contiguous array of bytes, rows first. A row has each column's value in turn, with nothing between.
"""

from collections.abc import Sequence
from ctypes import c_bool, c_int64, c_void_p

import numpy as np

from jaxshard._native import library

_interleave = library.routine("jaxshard_interleave", None, c_void_p, c_int64, c_void_p, c_int64, c_int64)
_gather = library.routine(
    "jaxshard_gather", c_bool, *[c_void_p] * 3, c_int64, c_int64, c_void_p, c_int64, c_void_p, c_int64
)


def _described(columns: Sequence[np.ndarray], offsets: Sequence[int], count: int, width: int) -> np.ndarray:
    """Returns gather.c's `struct column` for each."""
    structs: list[int] = []
    for column, offset in zip(columns, offsets, strict=True):
        size = column.nbytes // count
        assert column.flags.c_contiguous and len(column) == count and 0 <= offset <= width - size
        structs += column.ctypes.data, offset, size
    return np.array(structs, np.int64)


def interleave(columns: Sequence[np.ndarray], offsets: Sequence[int], matrix: np.ndarray) -> None:
    """Fills a matrix from contiguous columns, each at its offset in a row."""
    assert matrix.flags.carray
    count, width = matrix.shape
    structs = _described(columns, offsets, count, width)
    _interleave(structs.ctypes.data, len(columns), matrix.ctypes.data, width, count)


def gather(
    matrices: np.ndarray, width: int, ids: np.ndarray, columns: Sequence[np.ndarray], offsets: Sequence[int]
) -> None:
    """Fills columns from the rows with these ids.

    `matrices` has three rows: each matrix's first id, ascending, its count of rows, and its address.
    """
    matrices, ids = np.ascontiguousarray(matrices, np.int64), np.ascontiguousarray(ids, np.int64)
    structs = _described(columns, offsets, len(ids), width)
    tables = (row.ctypes.data for row in matrices)
    arguments = *tables, matrices.shape[1], width, ids.ctypes.data, len(ids), structs.ctypes.data, len(columns)
    if not _gather(*arguments):
        raise IndexError("A block has fewer rows than its index says.")
