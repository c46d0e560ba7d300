"""Reading members, given where they are.

An *entry* is three uint32s for one field of one record: its header's offset in units of 512 bytes, its size, and its
lead and check, 16 bits each. A field that the record lacks has ABSENT for the first.
"""

import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxshard._formats.tar.scan import UNIT, checks
from jaxshard._storage import bulk
from jaxshard._storage.file import File

ABSENT = 2**32 - 1
_SLAB = 2 << 20
_TABLE_BYTES = 128 << 20
Page = tuple[np.ndarray, np.ndarray]  # Entries by record and field, and keys as fixed-width bytes.


class Stale(Exception):
    """A header is not the one that was indexed."""


def read(files: Sequence[File], shard: np.ndarray, entries: np.ndarray) -> np.ndarray:
    """The bytes at each entry (a row of three), or None. Neighbours are read together. Raises `Stale(shard)`."""
    out = np.full(len(entries), None, object)
    present = np.flatnonzero(entries[:, 0] != ABSENT)
    if not len(present):
        return out
    # Shards are laid far apart on one line, so that one sort and one merge serve them all.
    at = (shard[present].astype(np.int64) << 42) + entries[present, 0].astype(np.int64) * UNIT
    order = np.argsort(at)
    present = present[order]
    at = at[order]
    distinct = np.diff(at, prepend=-1) != 0  # A member is wanted twice if it is linked to, or two epochs meet.
    at = at[distinct]
    ours = present[distinct]
    size = entries[ours, 1].astype(np.int64)
    packed = entries[ours, 2].astype(np.int64)
    start = at - (packed >> 16) * UNIT
    stop = at + UNIT + (size + UNIT - 1) // UNIT * UNIT

    # A *slab* is read, checked and cut up in one go, while it is in the processor's cache.
    number = at >> 42
    store = files[shard[0]].store
    new_file = np.diff(number, prepend=-1) != 0
    slab = number if store.remote else np.cumsum(stop - start) // _SLAB + np.cumsum(new_file) // bulk.MOST_FILES
    new_slab = np.diff(slab, prepend=-1) != 0
    new_range = new_slab | (start > np.roll(stop, 1) + store.gap)
    first = np.flatnonzero(new_range)
    range_file = number[first]
    range_start = start[first]
    range_size = stop[np.append(first[1:], len(at)) - 1] - range_start
    which = np.cumsum(new_range) - 1
    placed = np.cumsum(range_size) - range_size  # Where each range lies once they are joined.
    header = at - range_start[which] + placed[which]
    range_start &= (1 << 42) - 1
    for last in np.flatnonzero(np.roll(new_file, -1)).tolist():
        if int(stop[last]) & (1 << 42) - 1 > files[number[last]].size:
            raise Stale(number[last])

    for a, b in itertools.pairwise([*np.flatnonzero(new_slab).tolist(), len(at)]):
        ranges = slice(which[a], which[b - 1] + 1)
        data = bulk.read_joined(files, range_file[ranges], range_start[ranges], range_size[ranges])
        local = header[a:b] - placed[ranges.start]
        if (wrong := checks(data, local) != packed[a:b] & 0xFFFF).any():
            raise Stale(number[a + wrong.argmax()])
        out[ours[a:b]] = _slices(data, local + UNIT, size[a:b])
    out[present[~distinct]] = out[ours[np.cumsum(distinct)[~distinct] - 1]]
    return out


def _slices(data: bytes | memoryview, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Ascending pieces of `data`. Arrow cuts them, in a third of Python's time, with the gaps between them as nulls."""
    import pyarrow as pa  # Not at the top, so that indexing starts without it.

    edges = np.repeat(starts, 2)
    edges[1::2] += sizes
    buffers = [pa.py_buffer(part) for part in (b"\x55" * (len(starts) // 4 + 1), edges, data)]
    pieces = pa.Array.from_buffers(pa.large_binary(), len(edges) - 1, buffers)
    pieces.validate(full=True)
    return np.asarray(pieces.to_numpy(zero_copy_only=False)[::2])


class PageTable:
    """The pages of recently used blocks in two arrays, so that many records are looked up in one step."""

    def __init__(self, block_sizes: np.ndarray, fields: int, key_width: int) -> None:
        self._arguments = block_sizes, fields, key_width
        self._sizes = block_sizes
        self._lock = threading.Lock()
        capacity = min(_TABLE_BYTES // max(12 * fields + key_width, 1), int(block_sizes.sum()))
        self._entries = np.empty((capacity, fields, 3), np.uint32)  # Memory is taken only as these fill.
        self._keys = np.empty(capacity if key_width else 0, f"S{max(key_width, 1)}")
        self._slots = np.full(len(block_sizes), -1)
        self._used = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return PageTable, self._arguments

    def look_up(self, blocks: np.ndarray, ranks: np.ndarray, load: Callable[[int], Page]) -> Page | None:
        """The entries and keys of the given rank in each block. None if those blocks cannot all be held."""
        with self._lock:
            missing = np.unique(blocks[self._slots[blocks] < 0])
            if self._used + self._sizes[missing].sum() > len(self._entries):
                missing = np.unique(blocks)
                if self._sizes[missing].sum() > len(self._entries):
                    return None
                self._slots[:] = -1
                self._used = 0
            for block in missing.tolist():
                entries, keys = load(block)
                self._entries[self._used : self._used + len(entries)] = entries
                if len(self._keys):
                    self._keys[self._used : self._used + len(entries)] = keys
                self._slots[block] = self._used
                self._used = self._used + len(entries)
            slots = self._slots[blocks] + ranks
            return self._entries.take(slots, 0), self._keys[slots] if len(self._keys) else self._keys
