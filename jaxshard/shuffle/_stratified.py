"""The order of `Stratified`.

1. Storage order is cut into `K` equal, contiguous strata, one for each lane.
2. Each epoch, a lane reads its stratum's blocks in a random order, and each block's records in a random order. A random
   starting offset keeps the lanes from changing blocks together.
3. Lane `q` reads stratum `a * q mod K`, and rows are sorted by the bit reversal of `q`. So the lanes of any host or
   device lie far apart in storage.
4. Each round of `K` positions visits every lane once, in a keyed order, so that batches smaller than `K` do not always
   pair the same strata.
5. With `interleave`, the rows of the first two lanes take turns, then those of the next two, and so on.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from jaxshard._common import arguments
from jaxshard._common.integers import distinct, ranges
from jaxshard._common.lru import LruCache
from jaxshard.shuffle import _keyed
from jaxshard.shuffle._order import Dealt, Order
from jaxshard.shuffle._strip import StripOrder

LEAST_LANE_RECORDS = 16  # With fewer, the lanes are halved.
BLOCKS_PER_LANE = 20  # With fewer, the blocks that lanes split add more than a few percent to the reading.


def bit_reverse(values: np.ndarray, bits: int) -> np.ndarray:
    """Returns each value with its low `bits` bits in reverse order."""
    out = np.zeros_like(values)
    for bit in range(bits):
        out |= (values >> bit & 1) << (bits - 1 - bit)
    return out


class _Returns(NamedTuple):
    """The pieces of the blocks that lanes leave and come back to in one epoch. Times are lane places."""

    blocks: np.ndarray  # Distinct and ascending.
    block: np.ndarray  # By piece, as are the rest: its block's place in `blocks`.
    lane: np.ndarray
    begins: np.ndarray
    ends: np.ndarray


class StratifiedOrder(StripOrder):
    """Each lane is a *stratum*, one contiguous part of the data, and gives one shuffled piece after another."""

    def __init__(self, block_sizes: Any, seed: int, lanes: int, interleave: bool = False) -> None:
        block_sizes = arguments.listed(block_sizes)
        records = Order(block_sizes, seed).records
        while lanes > 1 and records < LEAST_LANE_RECORDS * lanes:
            lanes //= 2
        super().__init__(block_sizes, seed, lanes, shuffle_blocks=True)
        self.seats = bit_reverse(self.seats, lanes.bit_length() - 1)
        self.interleaved = interleave and lanes > 1
        self._first_places: LruCache[int, np.ndarray] = LruCache(2)
        self._returns: LruCache[int, _Returns] = LruCache(2)

    @functools.cached_property
    def lane_starts(self) -> np.ndarray:
        """Returns where each lane starts. Lane `q` reads the stratum `a * q mod lanes`.

        `a` is odd, so that each stratum has one lane, and near the golden section of `lanes`, so that the lanes of any
        one host lie far apart in storage.
        """
        stride = self.lanes * 382 // 1000 | 1
        stratum = stride * np.arange(self.lanes) % self.lanes
        sizes = self.lane_sizes[np.argsort(stratum)]
        return (np.cumsum(sizes) - sizes)[stratum]

    def _dealing_order(self) -> np.ndarray:
        """Returns storage order, so that each lane is one contiguous stratum."""
        return np.arange(len(self.block_sizes))

    def deal(self, positions: np.ndarray) -> Dealt:
        """Deals in *rounds*: one of `lanes` positions visits each lane once, in a keyed order."""
        epoch, turn, lane_place = super().deal(positions)
        # An epoch that starts on a multiple of `lanes` gets a key for each round. Any other has its rounds cut by the
        # batches, and a change of key inside a batch would push rows onto hosts that do not hold their lanes.
        start = epoch * self.records
        aligned = start & (self.lanes - 1) == 0
        keys = _keyed.hashed(_keyed.key("turns", self.seed), start + lane_place * aligned)
        k0, k1, k2, k3 = keys.astype("<u8", copy=False).view("<u2").reshape(-1, 4).T.copy()
        # Sums, odd multiples and xors with even multiples each flip a bit by a function of the bits below it.
        # So the low bits that remain at the end are a permutation of the turns.
        lane = turn.astype(np.uint16) + k0
        lane ^= lane * (k1 << 1)
        lane *= k2 | 1
        lane += k3
        lane ^= lane * 0x6C52
        lane &= self.lanes - 1
        # The last, partial round goes unscrambled to the first lanes, which have one record more.
        return epoch, np.where(lane_place < self.records // self.lanes, lane, turn), lane_place

    def _find_first_places(self, epoch: int) -> np.ndarray:
        """Returns where in its first piece each lane starts. What it skips comes at the end of its epoch."""
        strip = self.strip(epoch)
        first = strip.bounds[strip.pieces(self.lane_starts) + 1] - self.lane_starts
        return self.lane_starts + _keyed.below(_keyed.key("offsets", self.seed, epoch), np.arange(self.lanes), first)

    def _places(self, epoch: int, lane: np.ndarray, lane_place: np.ndarray) -> np.ndarray:
        """Returns where each lane place lies on the strip. A lane starts at its offset, and wraps round at its end."""
        places = self._first_places.get(epoch, self._find_first_places)[lane] + lane_place
        past = np.flatnonzero(places >= (self.lane_starts + self.lane_sizes)[lane])
        places[past] -= self.lane_sizes[lane[past]]
        return places

    def _epoch_ids(self, epoch: int, lane: np.ndarray, lane_place: np.ndarray) -> np.ndarray:
        strip = self.strip(epoch)
        places = self._places(epoch, lane, lane_place)
        piece = strip.pieces(places)
        start = strip.bounds[piece]
        size = strip.bounds[1:][piece] - start
        first_id = strip.first_ids[piece]
        return first_id + _keyed.permute(places - start, size, self._keys(epoch, first_id))

    def _keys(self, epoch: int, first_ids: np.ndarray) -> np.ndarray:
        """Returns the key that permutes each piece's records."""
        return _keyed.hashed(_keyed.key("records", self.seed, epoch), first_ids)

    def takes_even_turns(self, position: int, count: int) -> bool:
        """Returns whether `count` positions from `position` lie in one epoch, in rounds that visit each lane once."""
        within = position % self.records
        one_key = (position - within) % self.lanes != 0  # For the whole epoch, as `deal` explains.
        whole_rounds = within % self.lanes == 0 or one_key
        return whole_rounds and within + count <= self.records // self.lanes * self.lanes

    def block_order(self, epoch: int, block: int) -> np.ndarray:
        """Returns a block's record ids: its pieces one after another, each in the order in which its lane gives it."""
        strip = self._unshuffled
        pieces = np.arange(*np.searchsorted(strip.blocks, [block, block + 1]))
        first_ids = strip.first_ids[pieces]
        sizes = strip.bounds[pieces + 1] - strip.bounds[pieces]
        facts = zip(first_ids, sizes, self._keys(epoch, first_ids), strict=True)
        return np.concatenate([first + _keyed.permute(np.arange(size), size, key) for first, size, key in facts])

    def spans(self, epoch: int, lane: np.ndarray, lane_place: np.ndarray, count: np.ndarray) -> tuple[np.ndarray, ...]:
        """Returns each lane's next `count` records, as blocks with a start and a stop in their `block_order`."""
        strip = self.strip(epoch)
        # Each lane gives one range of places, and a second if it wraps round to its start.
        start = self._places(epoch, lane, lane_place)
        lane_start = self.lane_starts[lane]
        wrapped = np.maximum(start + count - lane_start - self.lane_sizes[lane], 0)
        starts = np.stack([start, lane_start], 1).ravel()
        stops = np.stack([start + count - wrapped, lane_start + wrapped], 1).ravel()
        not_empty = starts < stops
        starts = starts[not_empty]
        stops = stops[not_empty]

        # Cut the ranges where pieces end.
        first = strip.pieces(starts)
        crossed = strip.pieces(stops - 1) + 1 - first
        piece = ranges(first, crossed)
        starts = np.maximum(np.repeat(starts, crossed), strip.bounds[piece])
        stops = np.minimum(np.repeat(stops, crossed), strip.bounds[piece + 1])

        blocks = strip.blocks[piece]
        into_block = strip.first_ids[piece] - self._block_starts[blocks] - strip.bounds[piece]
        return blocks, starts + into_block, stops + into_block

    @functools.cached_property
    def _block_starts(self) -> np.ndarray:
        return np.cumsum(self.block_sizes) - self.block_sizes

    def _open_blocks(self, epoch: int, lane: np.ndarray, lane_place: np.ndarray) -> np.ndarray:
        strip = self.strip(epoch)
        return strip.blocks[strip.pieces(self._places(epoch, lane, lane_place))]

    def blocks_to_cache(self, position: int, lanes: np.ndarray) -> np.ndarray | None:
        """Returns, if lanes have few blocks, every block that is begun and not finished, to save reading it twice."""
        open_blocks = self.open_blocks(position, lanes)
        if open_blocks is None or len(self.block_sizes) >= BLOCKS_PER_LANE * self.lanes:
            return open_blocks
        epoch, within = divmod(position, self.records)
        reached = within // self.lanes
        returns = self._returns.get(epoch, self._find_returns)
        is_ours = np.zeros(self.lanes, bool)
        is_ours[lanes] = True
        ours = is_ours[returns.lane]
        begun, unfinished = np.zeros((2, len(returns.blocks)), bool)
        begun[returns.block[ours & (returns.begins <= reached)]] = True
        unfinished[returns.block[ours & (returns.ends > reached)]] = True
        return distinct(np.concatenate([open_blocks, returns.blocks[begun & unfinished]]))

    def _find_returns(self, epoch: int) -> _Returns:
        """Finds the blocks that lanes split between them, and those that a lane both starts and ends in."""
        strip = self.strip(epoch)
        visits = np.bincount(strip.blocks, minlength=len(self.block_sizes))
        visits[strip.blocks[strip.pieces(self.lane_starts)]] += 1
        pieces = np.flatnonzero(visits[strip.blocks] > 1)
        start = strip.bounds[pieces]
        by_start = np.argsort(self.lane_starts)
        lane = by_start[np.searchsorted(self.lane_starts[by_start], start, "right") - 1]
        first_place = self._first_places.get(epoch, self._find_first_places)[lane]
        ends = np.where(start < first_place, self.records, strip.bounds[pieces + 1] - first_place)
        blocks, block = np.unique(strip.blocks[pieces], return_inverse=True)
        return _Returns(blocks, block, lane, start - first_place, ends)
