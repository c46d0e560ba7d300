"""The id of a category, by a hash or a vocabulary. Models are trained on these ids, so they must never change.

A category is text, bytes or an integer. Text is its UTF-8 bytes, and an integer its 64 bits.
"""

import itertools
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from jaxshard._common import arguments
from jaxshard._common.errors import Error
from jaxshard._formats.columnar.values import numbers, zero_filled
from jaxshard._native import hashes, library

_BITS = 2**64 - 1
_PRIMES = 0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5


def is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _key(value: Any) -> bytes | int:
    """Returns what tells a category from others."""
    if isinstance(value, str | bytes):
        return value.encode() if isinstance(value, str) else value
    if is_integer(value) and -(2**63) <= int(value) <= _BITS:
        return int(value) & _BITS
    raise Error(f"{repr(value)[:60]} is not text, bytes or a 64-bit integer. Convert it first, such as with types=")


def _hashes_of_bytes(array: pa.LargeBinaryArray) -> np.ndarray:
    _, offsets, data = (np.frombuffer(buffer or b"", np.uint8) for buffer in array.buffers())
    offsets = offsets[8 * array.offset : 8 * (array.offset + len(array) + 1)].view(np.int64)
    if library.why_not() is None:
        return hashes.xxh64(data, offsets)
    strings = map(data.data.__getitem__, itertools.starmap(slice, itertools.pairwise(offsets.tolist())))
    return np.fromiter(map(xxhash.xxh64_intdigest, strings), np.uint64, len(array))


def _hashes_of_integers(bits: np.ndarray) -> np.ndarray:
    """Returns XXH64 of each integer's 8 bytes, the lowest first."""
    one, two, three, four, five = _PRIMES
    x = bits * np.uint64(two)
    x = (x << 31 | x >> 33) * np.uint64(one) ^ np.uint64(five + 8)
    x = (x << 27 | x >> 37) * np.uint64(one) + np.uint64(four)
    x = (x ^ x >> 33) * np.uint64(two)
    x = (x ^ x >> 29) * np.uint64(three)
    return np.asarray(x ^ x >> 32)


class CategoryIds:
    """Gives a category its id as int32, and a null 0. Each of the ways gives the same."""

    def takes(self, *, integers: bool) -> bool:
        """Tells whether it has ids for integers, or for text and bytes."""
        return True

    def _of_key(self, key: bytes | int) -> int:
        raise NotImplementedError

    def _of_bits(self, bits: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _of_bytes(self, array: pa.LargeBinaryArray) -> np.ndarray:
        raise NotImplementedError

    def _check(self, *, integers: bool) -> None:
        if not self.takes(integers=integers):
            found, listed = ("integers", "text") if integers else ("text", "integers")
            raise Error(f"it holds {found}, but its vocabulary has {listed}. Give them one type")

    def of_value(self, value: Any) -> np.int32:
        if value is None:
            return np.int32(0)
        self._check(integers=isinstance(key := _key(value), int))
        return np.int32(self._of_key(key))

    def of_integers(self, array: np.ndarray) -> np.ndarray:
        self._check(integers=True)
        return self._of_bits(array.astype(np.uint64).ravel()).reshape(array.shape)

    def of_arrow(self, array: pa.Array, null: Any = None) -> np.ndarray:
        """Returns the ids of text, bytes or integers. `null` is the category that stands in for a null, if any."""
        if array.null_count == len(array):
            return np.full(len(array), self.of_value(null))
        if pa.types.is_dictionary(array.type):  # Each entry is looked up once, however many rows have it.
            ids = self.of_arrow(array.dictionary, null).take(zero_filled(array.indices))
        elif pa.types.is_integer(array.type):
            ids = self.of_integers(zero_filled(array))
        else:
            self._check(integers=False)
            ids = self._of_bytes(array.cast(pa.large_binary()))
        return (
            np.where(numbers(array.is_null().cast(pa.uint8())), self.of_value(null), ids) if array.null_count else ids
        )


class Hashed(CategoryIds):
    """An id is 1 plus the remainder of the category's XXH64."""

    def __init__(self, buckets: int) -> None:
        self._divisor = arguments.whole("Categories' buckets", buckets, 2, 2**31) - 1

    def _of_hashes(self, hashed: np.ndarray) -> np.ndarray:
        # NumPy divides faster than it does `%`.
        ids = (hashed - hashed // self._divisor * self._divisor).astype(np.int32)
        ids += 1
        return ids

    def _of_key(self, key: bytes | int) -> int:
        return 1 + xxhash.xxh64_intdigest(key if isinstance(key, bytes) else key.to_bytes(8, "little")) % self._divisor

    def _of_bits(self, bits: np.ndarray) -> np.ndarray:
        return self._of_hashes(_hashes_of_integers(bits))

    def _of_bytes(self, array: pa.LargeBinaryArray) -> np.ndarray:
        return self._of_hashes(_hashes_of_bytes(array))


class Vocabulary(CategoryIds):
    """An id is 1 plus the category's place in a list, or 0 if it has none.

    Entries are found in an ascending array of their bits or hashes. Arrow's own search would index them for each call.
    """

    def __init__(self, entries: Any) -> None:
        if isinstance(entries, str | bytes | Set | Mapping) or not isinstance(entries, Iterable):
            raise Error(f"A vocabulary must be a list of categories, in a fixed order, not {repr(entries)[:60]}.")
        try:
            keys = list(map(_key, entries.to_pylist() if hasattr(entries, "to_pylist") else entries))
        except Error as error:
            raise Error(f"In a vocabulary, {error}.") from None
        if len(set(map(type, keys))) != 1:
            raise Error("A vocabulary needs one or more entries, which are all text or bytes, or all integers.")
        places = dict(zip(keys, itertools.count()))
        if len(places) < len(keys):
            repeated = next(key for place, key in enumerate(keys) if places[key] != place)
            raise Error(f"A vocabulary has {repeated!r} more than once. Leave out its repeats.")
        self._entries = pa.array(keys, pa.large_binary()) if isinstance(keys[0], bytes) else None
        words = np.array(keys, np.uint64) if self._entries is None else _hashes_of_bytes(self._entries)
        self._places = np.argsort(words).astype(np.int32)
        self._words = words[self._places]

    def takes(self, *, integers: bool) -> bool:
        return integers == (self._entries is None)

    def _of_key(self, key: bytes | int) -> int:
        word = np.uint64(key if isinstance(key, int) else xxhash.xxh64_intdigest(key))
        for place in self._places[self._words.searchsorted(word) : self._words.searchsorted(word, "right")].tolist():
            if self._entries is None or self._entries[place].as_py() == key:
                return int(place) + 1
        return 0

    def _of_bits(self, bits: np.ndarray) -> np.ndarray:
        found = self._words.searchsorted(bits)
        return np.where(self._words.take(found, mode="clip") == bits, self._places.take(found, mode="clip") + 1, 0)

    def _of_bytes(self, array: pa.LargeBinaryArray) -> np.ndarray:
        assert self._entries is not None
        ids = self._of_bits(_hashes_of_bytes(array))
        differ = pc.not_equal(array, self._entries.take(np.maximum(ids - 1, 0))).cast(pa.uint8())
        for row in np.flatnonzero(zero_filled(differ) & (ids > 0)).tolist():  # It has only the hash of that entry.
            ids[row] = self._of_key(array[row].as_py())
        return ids
