"""Ranges of many files in any order, read with few calls."""

import itertools
from collections.abc import Sequence

import numpy as np

from jaxshard._integers import run_starts
from jaxshard._storage import bulk
from jaxshard._storage.file import File


def read_ranges(
    files: Sequence[File], numbers: np.ndarray, offsets: np.ndarray, sizes: np.ndarray, gap: int = 0
) -> tuple[bytes | memoryview, np.ndarray]:
    """Bytes that hold all the ranges, and where each starts in them. `numbers` says which of `files` each is in.

    Ranges may overlap. Those with at most `gap` bytes between them are read as one.
    """
    places = np.zeros(len(sizes), np.int64)
    wanted = np.flatnonzero(sizes)
    if not len(wanted):
        return b"", places
    # The files are laid far apart on one line, so that one sort and one merge serve them all.
    stride = int((offsets + sizes).max()) + gap + 1
    starts = numbers[wanted] * stride + offsets[wanted]
    order = np.argsort(starts, kind="stable")
    wanted = wanted[order]
    starts = starts[order]
    stops = np.maximum.accumulate(starts + sizes[wanted])

    # Whether each range opens a merged one, and how far each merged one moves when they are laid end to end.
    opens = np.append(True, starts[1:] > stops[:-1] + gap)
    merged_starts = starts[opens]
    merged_sizes = stops[np.roll(opens, -1)] - merged_starts
    shifts = np.cumsum(merged_sizes) - merged_sizes - merged_starts
    places[wanted] = starts + shifts[np.cumsum(opens) - 1]

    merged_numbers, merged_offsets = np.divmod(merged_starts, stride)
    cuts = run_starts(merged_numbers)[:: bulk.MOST_FILES].tolist()
    pieces = [
        bulk.read_joined(files, merged_numbers[start:stop], merged_offsets[start:stop], merged_sizes[start:stop])
        for start, stop in itertools.pairwise([*cuts, len(merged_sizes)])
    ]
    return pieces[0] if len(pieces) == 1 else b"".join(pieces), places
