"""Makes columns of `bytes`, with no copying under the GIL."""

import ctypes
import functools
from ctypes import c_bool, c_int64, c_void_p

import numpy as np

from jaxshard._common.columns import keep_freed_memory, objects
from jaxshard._native import library

_PYTHON = "PyBytes_FromStringAndSize", "PyBytes_AsString", "Py_DecRef"  # As in `struct python`.
_blank_bytes = library.routine("jaxshard_blank_bytes", None, c_void_p, c_int64, *[c_void_p] * 3, holds_gil=True)
_fill_bytes = library.routine("jaxshard_fill_bytes", c_bool, c_void_p, c_int64, c_int64, *[c_void_p] * 3)


@functools.cache
def _python() -> ctypes.Array[c_void_p]:
    keep_freed_memory()  # Each chunk's bytes would otherwise get fresh pages, under the GIL.
    return (c_void_p * len(_PYTHON))(*(ctypes.cast(ctypes.pythonapi[name], c_void_p) for name in _PYTHON))


def blank(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns a column of `bytes` that must be filled before any is used, and the address of each one's content."""
    sizes = np.ascontiguousarray(sizes, np.int64)
    column = np.empty(len(sizes), object)
    addresses = np.empty(len(sizes), np.uintp)
    _blank_bytes(_python(), len(sizes), sizes.ctypes.data, column.ctypes.data, addresses.ctypes.data)
    return column, addresses


def cut(data: bytes | memoryview, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Returns a column with these pieces of `data`, with or without the kernel."""
    if not library.why_not():
        whole = np.frombuffer(data, np.uint8)
        starts, sizes = np.array([starts, sizes], np.int64)
        column, addresses = blank(sizes)
        pieces = (each.ctypes.data for each in (starts, sizes, addresses))
        if _fill_bytes(whole.ctypes.data, len(whole), len(sizes), *pieces):
            return column
    return objects(map(bytes(data).__getitem__, map(slice, starts.tolist(), (starts + sizes).tolist())), len(sizes))
