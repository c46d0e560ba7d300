"""Ranges of many files in any order, read with few calls.

Each `os.pread` gives up the GIL and must win it back, which costs more than a read from the page cache, and far more
when another thread is busy. The kernel makes all the reads in one call. It is only ever a short cut: if it is absent or
anything is amiss, the ranges are read the plain way, which also finds the right error.
"""

import itertools
import sys
from collections.abc import Iterator, Sequence

import numpy as np

from jaxshard._common.integers import groups
from jaxshard._native import library, reads
from jaxshard._storage.file import File, Meter
from jaxshard._storage.local import Disk


def for_kernel(files: Sequence[File]) -> list[str] | None:
    """Returns the files as `reads` takes them, or None if the kernel cannot read them all."""
    if {type(file.store) for file in files} != {Disk} or library.why_not():
        return None
    return [f"{file.path}\0{file.stamp}" for file in files]


def _read_joined(
    files: Sequence[File], numbers: np.ndarray, offsets: np.ndarray, sizes: np.ndarray
) -> bytes | memoryview:
    """Returns the ranges, end to end. `numbers`, ascending, says which of `files` each is in."""
    used = [*numbers[:1].tolist(), *numbers[1:][numbers[1:] != numbers[:-1]].tolist()]
    if (named := for_kernel([files[number] for number in used])) and (
        joined := reads.ranges(named, numbers, offsets, sizes)
    ):
        Meter.count(len(joined), len(sizes))
        return joined
    return b"".join(
        data
        for number, where in groups(numbers)
        for data in files[number].store.read(files[number], offsets[where].tolist(), sizes[where].tolist(), True)
    )


def read_slabs(
    files: Sequence[File], numbers: np.ndarray, offsets: np.ndarray, sizes: np.ndarray, gap: int, slab_bytes: int
) -> Iterator[tuple[slice, bytes | memoryview, np.ndarray]]:
    """Reads ranges that are sorted by file and offset, about `slab_bytes` at a time, or by file where reads are dear.

    Ranges may overlap, and those with at most `gap` bytes between them are read as one. `numbers` says which of `files`
    each is in.

    Yields:
      Some of the ranges, bytes that hold them, and where each starts in those.
    """
    slabs = numbers if files[numbers[0]].store.reads_blocks else (np.cumsum(sizes) - sizes) // slab_bytes
    opens_slab = np.diff(slabs, prepend=-1) != 0
    # The files are laid far apart on one line, so that one merge serves them all.
    starts = numbers * (int((offsets + sizes).max()) + gap + 1) + offsets
    stops = np.maximum.accumulate(starts + sizes)
    opens_read = opens_slab | (starts > np.roll(stops, 1) + gap)
    firsts = np.flatnonzero(opens_read)
    read_sizes = stops[np.roll(opens_read, -1)] - starts[firsts]
    read_of = np.cumsum(opens_read) - 1
    places = starts + (np.cumsum(read_sizes) - read_sizes - starts[firsts])[read_of]  # Once all reads are joined.
    for start, stop in itertools.pairwise([*np.flatnonzero(opens_slab).tolist(), len(sizes)]):
        filled = read_of[start] + np.flatnonzero(read_sizes[read_of[start] : read_of[stop - 1] + 1])
        ours = firsts[filled]
        data = _read_joined(files, numbers[ours], offsets[ours], read_sizes[filled])
        yield slice(start, stop), data, places[start:stop] - places[start]


def read_ranges(
    files: Sequence[File], numbers: np.ndarray, offsets: np.ndarray, sizes: np.ndarray, gap: int = 0
) -> tuple[bytes | memoryview, np.ndarray]:
    """Returns bytes that hold all the ranges, and where each starts. `numbers` says which of `files` each is in.

    It is `read_slabs` for ranges in any order, with all the slabs joined.
    """
    places = np.zeros(len(sizes), np.int64)
    wanted = np.flatnonzero(sizes)
    if not len(wanted):
        return b"", places
    wanted = wanted[np.argsort(numbers[wanted] * (int(offsets.max()) + 1) + offsets[wanted], kind="stable")]
    pieces = []
    size = 0
    for ours, data, starts in read_slabs(files, numbers[wanted], offsets[wanted], sizes[wanted], gap, sys.maxsize):
        places[wanted[ours]] = size + starts
        pieces.append(data)
        size += len(data)
    return pieces[0] if len(pieces) == 1 else b"".join(pieces), places
