"""Blocks that are counted through all the files of a source."""

from collections.abc import Sequence

import numpy as np


class Numbering:
    """`counts` are the blocks of each file."""

    def __init__(self, counts: Sequence[int]) -> None:
        self.first_blocks = np.cumsum(counts, dtype=np.int64) - counts  # By file.
        self.file_of = np.repeat(np.arange(len(counts)), counts)  # By block.

    def starts_in_file(self, sizes: np.ndarray) -> np.ndarray:
        """For each block, the sum of the sizes of those before it in its file."""
        starts = np.cumsum(sizes, dtype=np.int64) - sizes
        return np.asarray(starts - starts[self.first_blocks[self.file_of]])
