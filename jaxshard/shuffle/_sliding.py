"""The order of `Sliding`: every record gets a time, and a lane is its records sorted by time.

A piece's records, in a random order, get evenly spaced times over a range around the piece's own place in the lane.
The number of records before any time is then a sum of closed forms, so a stretch is found by search and sorted alone.
"""

import numpy as np

from jaxshard._integers import ranges
from jaxshard.shuffle import _keyed
from jaxshard.shuffle._stretches import StretchOrder


class SlidingOrder(StretchOrder):
    def _lane_ids(self, epoch: int, lane: int, start: int, stop: int) -> np.ndarray:
        strip = self.strip(epoch)
        base = int(self.lane_starts[lane])
        length = int(self.lane_sizes[lane])
        # No time is further than half of `size` from its record's own piece, so these bracket the stretch.
        earliest = max(start - self._size, 0)
        latest = min(stop + self._size, length)
        earliest = int(strip.bounds[strip.pieces(base + earliest)]) - base
        latest = int(strip.bounds[strip.pieces(base + latest - 1) + 1]) - base
        # The pieces that may have a record between those two times.
        first = strip.pieces(base + max(earliest - self._size, 0))
        last = strip.pieces(base + min(latest + self._size, length) - 1)
        bounds = strip.bounds[first : last + 2] - base
        first_ids = strip.first_ids[first : last + 1]

        # Each piece's times lie in [low, low + width).
        counts = np.diff(bounds)
        spread = np.maximum(self._size - counts, 0) // 2
        low = np.maximum(bounds[:-1] - spread, 0)
        width = np.minimum(bounds[1:] + spread, length) - low
        keys = _keyed.hashed(_keyed.key("sliding", self.seed, epoch), first_ids)
        phase = _keyed.below(keys, np.zeros_like(width), width)

        def before(time: int) -> np.ndarray:
            """By piece, how many records have an earlier time. Turn k has the time low + (k*width + phase) // count."""
            return np.maximum(-((phase - np.clip(time - low, 0, width) * counts) // width), 0)

        def narrow(rank: int) -> tuple[int, int]:
            """Two close times with at most `rank` records before the first, and at least that many before the last."""
            early, late = earliest, latest
            while late - early > 256:
                middle = (early + late) // 2
                if bounds[0] + before(middle).sum() <= rank:
                    early = middle
                else:
                    late = middle
            return early, late

        # Take a few more records than the stretch holds, sort them by time, and cut the stretch out.
        done = before(narrow(start)[0])
        taken = before(narrow(stop)[1]) - done
        piece = np.repeat(np.arange(len(counts)), taken)
        turn = ranges(done, taken)
        times = low[piece] + (turn * width[piece] + phase[piece]) // counts[piece]
        ids = first_ids[piece] + _keyed.permute(turn, counts[piece], keys[piece])
        ties = _keyed.hashed(_keyed.key("ties", self.seed, epoch), ids) >> np.uint64(40)
        order = np.argsort((times - earliest) << 24 | ties.view(np.int64), kind="stable")
        skipped = int(bounds[0] + done.sum())
        return ids[order[start - skipped : stop - skipped]]

    def _open_blocks(self, epoch: int, lane: np.ndarray, rank: np.ndarray) -> np.ndarray:
        # Ranks run a little ahead of times where the lane's end squeezes the ranges.
        return self._blocks_between(epoch, lane, rank - self._size * 6 // 10, rank + self._size // 2 + 1)

    def seek_cost(self) -> int:
        near = 4 * self._size * len(self.block_sizes) // self.records
        return self.lanes * (self._stretch_length + 4096 + near)
