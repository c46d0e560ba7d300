"""Calls the kernel's routine that hashes byte strings."""

from ctypes import c_bool, c_int64, c_void_p

import numpy as np

from jaxshard._native import library

_hashes = library.routine("jaxshard_hashes", c_bool, c_void_p, c_int64, c_void_p, c_int64, c_void_p)


def xxh64(data: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Returns the hash of the bytes between each offset and the next."""
    data, offsets = np.ascontiguousarray(data, np.uint8), np.ascontiguousarray(offsets, np.int64)
    out = np.empty(len(offsets[1:]), np.uint64)  # Arrow lets an empty array have no offsets at all.
    if not _hashes(data.ctypes.data, len(data), offsets.ctypes.data, len(out), out.ctypes.data):
        raise ValueError("the offsets of its strings are out of order")
    return out
