"""Orders that are worked out a *stretch* at a time: some consecutive ranks of one lane."""

from typing import Any

import numpy as np

from jaxshard._integers import groups
from jaxshard._lru import LruCache
from jaxshard.shuffle._strip import StripOrder


class StretchOrder(StripOrder):
    """A stretch's length changes the cost of an order, never the order."""

    def __init__(self, block_sizes: Any, seed: int, lanes: int, size: int, *, shuffle_blocks: bool) -> None:
        super().__init__(block_sizes, seed, lanes, shuffle_blocks=shuffle_blocks)
        self._size = size
        self._stretch_length = max(1024, 16384 // lanes)
        self._stretches: LruCache[tuple[int, int, int], np.ndarray] = LruCache(2 * lanes + 2)

    def _epoch_ids(self, epoch: int, lane: np.ndarray, rank: np.ndarray) -> np.ndarray:
        out = np.empty(len(rank), np.int64)
        stretch, offset = np.divmod(rank, self._stretch_length)
        for label, where in groups(stretch * self.lanes + lane):
            out[where] = self._stretches.get((epoch, *divmod(label, self.lanes)), self._stretch)[offset[where]]
        return out

    def _stretch(self, key: tuple[int, int, int]) -> np.ndarray:
        epoch, stretch, lane = key
        start = stretch * self._stretch_length
        return self._lane_ids(epoch, lane, start, min(start + self._stretch_length, int(self.lane_sizes[lane])))

    def _lane_ids(self, epoch: int, lane: int, start: int, stop: int) -> np.ndarray:
        """The records at ranks [start, stop) of a lane."""
        raise NotImplementedError
