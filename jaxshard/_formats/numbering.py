"""Blocks that are counted through all the files of a source."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def joined_tables(tables: Sequence[np.ndarray], row: np.dtype) -> np.ndarray:
    """The files' tables end to end. For many small ones with named fields, `np.concatenate` is far slower."""
    return np.frombuffer(b"".join([table.tobytes() for table in tables]), row)


class Numbering:
    """Between a block's number among all the files and its own file. `counts` are the blocks of each file."""

    def __init__(self, counts: Sequence[int]) -> None:
        self.first_blocks = np.cumsum(counts, dtype=np.int64) - counts  # By file.
        self.file_of = np.repeat(np.arange(len(counts)), counts)  # By block.

    def starts_in_file(self, sizes: np.ndarray) -> np.ndarray:
        """For each block, the sum of the sizes of those before it in its file."""
        starts = np.cumsum(sizes, dtype=np.int64) - sizes
        return np.asarray(starts - starts[self.first_blocks[self.file_of]])


class ByFile(Sequence[np.ndarray]):
    """An array for each file, held as one: `values` has them end to end, and `counts` their lengths."""

    def __init__(self, values: np.ndarray, counts: np.ndarray) -> None:
        self.values = values
        self.counts = counts
        self._stops = np.cumsum(counts)

    @classmethod
    def of(cls, arrays: Sequence[np.ndarray]) -> "ByFile":
        if isinstance(arrays, ByFile):
            return arrays
        return cls(np.concatenate([np.empty(0, np.int64), *arrays]), np.array(list(map(len, arrays)), np.int64))

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, file: Any) -> Any:
        return self.values[self._stops[file] - self.counts[file] : self._stops[file]]
