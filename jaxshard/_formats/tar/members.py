"""Reading members, given where they are.

An *entry* is three uint32s for one field of one record: its header's offset in units of 512 bytes, its size, and its
lead and check, 16 bits each. A field that the record lacks has ABSENT for the first.

The shards are laid far apart on one line, so that one sort and one merge serve them all. A *place* is on that line: a
shard's number in the high bits, and an offset in it in the low ones.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from jaxshard._formats.tar.scan import UNIT, checks, extent
from jaxshard._storage import bulk
from jaxshard._storage.file import File

ABSENT = 2**32 - 1
_OFFSET_BITS = 42
_OFFSET_MASK = (1 << _OFFSET_BITS) - 1
_SLAB = 2 << 20  # Bytes that are read, checked and cut up in one go, while they are in the processor's cache.


class Stale(Exception):
    """A header is not the one that was indexed."""

    def __init__(self, shard: int) -> None:
        super().__init__(shard)
        self.shard = shard


def read(files: Sequence[File], shards: np.ndarray, entries: np.ndarray) -> np.ndarray:
    """The bytes at each entry (a row of three), or None. Neighbours are read together. Raises `Stale`."""
    values = np.full(len(entries), None, object)
    rows = np.flatnonzero(entries[:, 0] != ABSENT)
    if not len(rows):
        return values
    places = (shards[rows].astype(np.int64) << _OFFSET_BITS) + entries[rows, 0].astype(np.int64) * UNIT
    order = np.argsort(places)
    rows = rows[order]
    places = places[order]
    is_first = np.diff(places, prepend=-1) != 0  # A member is wanted twice if it is linked to, or two epochs meet.
    firsts = rows[is_first]
    for slab, data in _read_slabs(files, places[is_first], entries.take(firsts, 0)):
        values[firsts[slab]] = data
    values[rows[~is_first]] = values[firsts[np.cumsum(is_first)[~is_first] - 1]]
    return values


def _read_slabs(files: Sequence[File], places: np.ndarray, entries: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """The bytes of distinct members, a slab of them at a time. `places` are those of their headers, ascending."""
    sizes = entries[:, 1].astype(np.int64)
    leads = (entries[:, 2] >> 16).astype(np.int64)
    expected_checks = entries[:, 2] & 0xFFFF
    ranges = _Ranges(files, places - leads * UNIT, places + extent(sizes))
    for start, stop in itertools.pairwise([*ranges.slab_starts, len(places)]):
        slab = slice(start, stop)
        data, starts = ranges.read(slab)
        headers = starts + leads[slab] * UNIT
        if (wrong := checks(data, headers) != expected_checks[slab]).any():
            raise Stale(places[start + wrong.argmax()] >> _OFFSET_BITS)
        yield slab, _slices(data, headers + UNIT, sizes[slab])


class _Ranges:
    """The ranges that hold some members, given the places where those start and stop. No range is in two slabs."""

    def __init__(self, files: Sequence[File], starts: np.ndarray, stops: np.ndarray) -> None:
        self._files = files
        shards = starts >> _OFFSET_BITS
        opens_shard = np.diff(shards, prepend=-1) != 0
        for last in np.flatnonzero(np.roll(opens_shard, -1)).tolist():
            if int(stops[last]) & _OFFSET_MASK > files[shards[last]].size:
                raise Stale(shards[last])

        store = files[shards[0]].store
        if store.remote:
            slabs = shards
        else:
            slabs = np.cumsum(stops - starts) // _SLAB + np.cumsum(opens_shard) // bulk.MOST_FILES
        opens_slab = np.diff(slabs, prepend=-1) != 0
        self.slab_starts = np.flatnonzero(opens_slab).tolist()

        opens_range = opens_slab | (starts > np.roll(stops, 1) + store.gap)
        firsts = np.flatnonzero(opens_range)
        lasts = np.append(firsts[1:], len(starts)) - 1
        # By range:
        self._shards = shards[firsts]
        self._offsets = starts[firsts] & _OFFSET_MASK
        self._sizes = stops[lasts] - starts[firsts]
        shifts = np.cumsum(self._sizes) - self._sizes - starts[firsts]
        # By member: its range, and where it starts once all the ranges are joined.
        self._range_of = np.cumsum(opens_range) - 1
        self._joined_starts = starts + shifts[self._range_of]

    def read(self, slab: slice) -> tuple[bytes | memoryview, np.ndarray]:
        """The bytes that hold these members, and where each starts in them."""
        ours = slice(self._range_of[slab.start], self._range_of[slab.stop - 1] + 1)
        data = bulk.read_joined(self._files, self._shards[ours], self._offsets[ours], self._sizes[ours])
        return data, self._joined_starts[slab] - self._joined_starts[slab.start]


def _slices(data: bytes | memoryview, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Ascending pieces of `data`. Arrow cuts them, in a third of Python's time, with the gaps between them as nulls."""
    import pyarrow as pa  # Not at the top, so that indexing starts without it.

    edges = np.repeat(starts, 2)
    edges[1::2] += sizes
    every_other_valid = b"\x55" * (len(starts) // 4 + 1)
    buffers = [pa.py_buffer(part) for part in (every_other_valid, edges, data)]
    pieces = pa.Array.from_buffers(pa.large_binary(), len(edges) - 1, buffers)
    pieces.validate(full=True)
    return np.asarray(pieces.to_numpy(zero_copy_only=False)[::2])
