"""The order of `Block`: each lane is shuffled within consecutive windows."""

from typing import Any

import numpy as np

from jaxshard.shuffle import _keyed
from jaxshard.shuffle._strip import StripOrder


class BlockOrder(StripOrder):
    def __init__(self, block_sizes: Any, seed: int, lanes: int, size: int, jitter: bool) -> None:
        super().__init__(block_sizes, seed, lanes, shuffle_blocks=True)
        self._size = size
        self._jitter = jitter

    def _boundary(self, keys: np.ndarray, window: np.ndarray) -> np.ndarray:
        """The rank where a jittered window starts.

        Each lane drifts towards a phase of its own, and wobbles around it. Drift and wobble are each at most a quarter
        of `size` a window, and the boundary follows one of them at a time, so no table of windows is needed.
        """
        quarter = self._size // 4
        phase = (keys % np.uint64(self._size)).view(np.int64) - self._size // 2 - quarter // 2
        shift = phase + _keyed.below(keys, window, quarter + 1)
        return window * self._size + np.clip(shift, -window * quarter, window * quarter)

    def _window(self, epoch: int, lane: np.ndarray, rank: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ranks at which the window around each rank starts and stops."""
        window = rank // self._size
        if self._jitter:
            keys = _keyed.hashed(_keyed.key("jitter", self.seed, epoch), lane)
            window = window - (rank < self._boundary(keys, window)) + (rank >= self._boundary(keys, window + 1))
            start = self._boundary(keys, window)
            stop = self._boundary(keys, window + 1)
        else:
            start = window * self._size
            stop = start + self._size
        return start, np.minimum(stop, self.lane_sizes[lane])

    def _epoch_ids(self, epoch: int, lane: np.ndarray, rank: np.ndarray) -> np.ndarray:
        start, stop = self._window(epoch, lane, rank)
        place = self.lane_starts[lane] + start
        keys = _keyed.hashed(_keyed.key("windows", self.seed, epoch), place)
        return self.strip(epoch).ids(place + _keyed.permute(rank - start, stop - start, keys))

    def _open_blocks(self, epoch: int, lane: np.ndarray, rank: np.ndarray) -> np.ndarray:
        return self._blocks_between(epoch, lane, *self._window(epoch, lane, rank))
