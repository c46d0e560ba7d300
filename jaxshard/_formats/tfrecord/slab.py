"""Many frames end to end in one buffer, which are checked and parsed in one call each rather than one a record.

Between two records lie 16 bytes: the first one's checksum and the second one's length. The index has both, so those
bytes are free to be written over.
"""

import itertools
from collections.abc import Iterator

import google_crc32c
import numpy as np

from jaxshard._formats.tfrecord import frames
from jaxshard._integers import run_starts

_SLAB = 1 << 20
_RESTART = 0x641F6454  # The four bytes that take a CRC-32C's state from 0 to where it starts.


def slabs(sizes: np.ndarray) -> Iterator[slice]:
    """Runs of records that are small enough to be worked on while they are in the processor's cache."""
    cuts = run_starts((np.cumsum(sizes) - sizes) // _SLAB).tolist()
    return itertools.starmap(slice, itertools.pairwise([*cuts, len(sizes)]))


class Slab:
    """`sizes` are those of the records in `data`, of which there is at least one. It may write to `data`."""

    def __init__(self, data: bytes | memoryview, sizes: np.ndarray) -> None:
        self._data = memoryview(bytearray(data) if memoryview(data).readonly else data)
        self._sizes = sizes
        self._stops = np.cumsum(sizes + frames.OVERHEAD) - 4

    def __len__(self) -> int:
        return len(self._sizes)

    def records(self) -> list[bytes]:
        spans = zip((self._stops - self._sizes).tolist(), self._stops.tolist(), strict=True)
        return [self._data[start:stop].tobytes() for start, stop in spans]

    def joined(self, between: bytes | np.ndarray) -> memoryview:
        """The records with 16 bytes between each two: the same for all, or a row for each."""
        gaps = np.ndarray(len(self._data) - frames.OVERHEAD + 1, f"V{frames.OVERHEAD}", self._data, strides=[1])
        gaps[self._stops[:-1]] = np.frombuffer(between, gaps.dtype)
        return self._data[frames.HEAD : -4]

    def first_wrong(self, checksums: np.ndarray) -> int | None:
        """The first record that does not have its checksum.

        A CRC that is fed its own state comes to 0, and zeros leave it there. So if every record is right, the bytes
        after each can bring the state back to the start, and the CRC of all is that of the last.
        """
        plain = frames.unmasked(checksums)
        between = np.zeros((len(self) - 1, 4), "<u4")
        between[:, 0] = ~plain[:-1]
        between[:, 3] = _RESTART
        if google_crc32c.value(self.joined(between)) == plain[-1]:
            return None
        return int(np.flatnonzero(frames.checksums(self.records()) != checksums)[0])
