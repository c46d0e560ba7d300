"""Reading members, given where they are.

An *entry* is three uint32s for one field of one record: its header's offset in units of 512 bytes, its size, and its
lead and check, 16 bits each. A field that the record lacks has ABSENT for the first.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from jaxshard._formats.tar.scan import UNIT, checks
from jaxshard._storage import bulk
from jaxshard._storage.file import File

ABSENT = 2**32 - 1
_SLAB = 2 << 20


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
