"""Calls the kernel's routines for TFRecords. The structs are examples.c's."""

import ctypes
import functools
from collections.abc import Mapping
from ctypes import c_bool, c_char_p, c_int64, c_void_p
from typing import NamedTuple

import numpy as np

from jaxshard._native import byte_strings, library

_BYTES = 1
_VALUES = {_BYTES: np.dtype((np.int64, 2)), 2: np.dtype(np.float32), 3: np.dtype(np.int64)}  # By kind.
_RECORDS = c_void_p, c_int64, c_void_p, c_void_p  # The data, and the records' count, starts and sizes.
_FOUND = c_void_p, c_int64, c_void_p  # The features, their count and their lists.
_check_records = library.routine("jaxshard_check_records", c_bool, *_RECORDS, c_void_p)
_find_features = library.routine("jaxshard_find_features", c_bool, *_RECORDS, *_FOUND, c_void_p)
_decode_features = library.routine("jaxshard_decode_features", c_bool, c_void_p, c_int64, *_FOUND, c_void_p)


class _Feature(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("name_size", c_int64), ("kind", c_int64))


class FeatureValues(NamedTuple):
    """One feature of some records."""

    values: np.ndarray  # Those of all the records, end to end.
    counts: np.ndarray  # By record. It is -1 where the feature is absent.
    present: int  # The records that have it.
    length: int | None  # The count in each of those, if there is just one.


@functools.lru_cache(64)
def _wanted(kinds: tuple[tuple[str, int], ...]) -> tuple[list[tuple[str, int]], ctypes.Array[_Feature]]:
    """Returns the features in the order in which the kernel searches them, and their structs."""
    ordered = sorted(kinds, key=lambda pair: (len(pair[0].encode()), pair[0].encode()))
    structs = [_Feature(name.encode(), len(name.encode()), kind) for name, kind in ordered]
    return ordered, (_Feature * len(structs))(*structs)


class Records:
    """Records that lie in some bytes."""

    def __init__(self, data: bytes | memoryview, starts: np.ndarray, sizes: np.ndarray) -> None:
        self._data = np.frombuffer(data, np.uint8)
        self._spans = np.array([starts, sizes], np.int64)
        assert self._spans.min() >= 0 and (starts + sizes).max() <= len(self._data)
        self._arguments = self._data.ctypes.data, len(sizes), *(row.ctypes.data for row in self._spans)

    def surely_have(self, checksums: np.ndarray) -> bool:
        """Tells whether the kernel finds that each has its checksum. On some processors it never does."""
        checksums = np.ascontiguousarray(checksums, np.uint32)
        assert checksums.shape == self._spans.shape[1:]
        return bool(_check_records(*self._arguments, checksums.ctypes.data))

    def features(self, kinds: Mapping[str, int]) -> dict[str, FeatureValues] | None:
        """Parses the features with these names, or returns None if a record is unusual.

        A kind is the number of its list in a Feature.
        """
        if len(self._data) >= 2**31:
            return None
        ordered, structs = _wanted(tuple(kinds.items()))
        data, count, *_ = self._arguments
        lists = np.empty((len(ordered), count, 3), np.int32)
        totals = np.empty((len(ordered), 4), np.int64)
        found = structs, len(ordered), lists.ctypes.data
        if not _find_features(*self._arguments, *found, totals.ctypes.data):
            return None
        tallies = totals.tolist()
        outs = [np.empty(tally[0], _VALUES[kind]) for (_, kind), tally in zip(ordered, tallies, strict=True)]
        addresses = np.array([out.ctypes.data for out in outs], np.uintp)
        if not _decode_features(data, count, *found, addresses.ctypes.data):
            return None
        parsed = {}
        for (name, kind), out, counts, tally in zip(ordered, outs, lists[:, :, 2], tallies, strict=True):
            _, present, least, most = tally
            values = byte_strings.cut(self._data.data, *out.T) if kind == _BYTES else out
            parsed[name] = FeatureValues(values, counts, present, least if least == most else None)
        return parsed
