"""Calls the kernel's routines that read local files. Each gives None if a file has changed or anything else is amiss.

`files` has the path and then the stamp of each file that `numbers` names, in ascending order of those.
"""

import os
from collections.abc import Iterable
from ctypes import c_bool, c_char_p, c_int64, c_void_p

import numpy as np

from jaxshard._native import byte_strings, library

_read_ranges = library.routine("jaxshard_read_ranges", c_bool, c_char_p, c_int64, *[c_void_p] * 4, c_int64)
_read_members = library.routine("jaxshard_read_members", c_bool, c_char_p, c_int64, *[c_void_p] * 5)


def _joined(files: Iterable[str]) -> bytes:
    return os.fsencode("\0".join(files)) + b"\0"


def ranges(files: Iterable[str], numbers: np.ndarray, offsets: np.ndarray, sizes: np.ndarray) -> memoryview | None:
    """Returns the ranges, end to end. `numbers` ascends."""
    table = np.array([numbers, offsets, sizes], np.int64)
    data = np.empty(max(sizes.sum(), 0), np.uint8)
    rows = (row.ctypes.data for row in table)
    return data.data if _read_ranges(_joined(files), len(sizes), *rows, data.ctypes.data, len(data)) else None


def members(
    files: Iterable[str], numbers: np.ndarray, entries: np.ndarray, multipliers: np.ndarray
) -> tuple[np.ndarray, int, int] | None:
    """Returns the data of some tars' members, as a column; and the bytes and the ranges that were read.

    Args:
      entries: A row of uint32 for each member: its header's offset in units, its size, and its lead and check.
      multipliers: Those of a header's check, as uint64.
    """
    entries = np.ascontiguousarray(entries, np.uint32)
    values, addresses = byte_strings.blank(entries[:, 1])  # In the order of their use, which is under the GIL.
    numbers = np.asarray(numbers, np.int64)
    order = np.argsort(numbers << 32 | entries[:, 0])
    numbers, entries, addresses = (each.take(order, 0) for each in (numbers, entries, addresses))
    totals = np.zeros(2, np.int64)
    arrays = (each.ctypes.data for each in (numbers, entries, multipliers, addresses, totals))
    if not _read_members(_joined(files), len(order), *arrays):
        return None
    return values, int(totals[0]), int(totals[1])
