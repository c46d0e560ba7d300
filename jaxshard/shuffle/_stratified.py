"""The order of `Stratified`. docs/shuffles.md describes the algorithm."""

import functools
from typing import Any

import numpy as np

from jaxshard.shuffle import _keyed
from jaxshard.shuffle._order import Dealt, Order
from jaxshard.shuffle._strip import Strip, StripOrder

_LEAST_LANE = 16  # Records.
BLOCKS_PER_LANE = 20  # With fewer, the blocks that lanes split add more than a few percent to the reading.


def bit_reverse(values: np.ndarray, bits: int) -> np.ndarray:
    out = np.zeros_like(values)
    for bit in range(bits):
        out |= (values >> bit & 1) << (bits - 1 - bit)
    return out


class StratifiedOrder(StripOrder):
    def __init__(self, block_sizes: Any, seed: int, lanes: int) -> None:
        records = Order(block_sizes, seed).records
        while lanes > 1 and records < _LEAST_LANE * lanes:
            lanes //= 2
        super().__init__(block_sizes, seed, lanes, shuffle_blocks=True)
        self.seats = bit_reverse(self.seats, lanes.bit_length() - 1)

    @functools.cached_property
    def lane_starts(self) -> np.ndarray:
        stratum = (self.lanes * 382 // 1000 | 1) * np.arange(self.lanes) % self.lanes
        sizes = self.lane_sizes[np.argsort(stratum)]
        return (np.cumsum(sizes) - sizes)[stratum]

    def _dealing_order(self) -> np.ndarray:
        return np.arange(len(self.block_sizes))

    def deal(self, positions: np.ndarray) -> Dealt:
        epoch, turn, rank = super().deal(positions)
        # An epoch that starts on a multiple of `lanes` gets a key for each round. Any other has its rounds cut by the
        # batches, and a change of key inside a batch would push rows onto hosts that do not hold their lanes.
        start = epoch * self.records
        keys = _keyed.hashed(_keyed.key("turns", self.seed), start + rank * (start & (self.lanes - 1) == 0))
        k0, k1, k2, k3 = keys.astype("<u8", copy=False).view("<u2").reshape(-1, 4).T.copy()
        # Sums, odd multiples and xors with even multiples each flip a bit by a function of the bits below it.
        lane = turn.astype(np.uint16) + k0
        lane ^= lane * (k1 << 1)
        lane *= k2 | 1
        lane += k3
        lane ^= lane * 0x6C52
        lane &= self.lanes - 1
        # The last, partial round goes unscrambled to the first lanes, which have one record more.
        return epoch, np.where(rank < self.records // self.lanes, lane, turn), rank

    def _offsets(self, epoch: int, strip: Strip) -> np.ndarray:
        """How far into its first piece each lane starts. It reads the records that it skipped last."""
        first = strip.bounds[strip.pieces(self.lane_starts) + 1] - self.lane_starts
        return _keyed.below(_keyed.key("offsets", self.seed, epoch), np.arange(self.lanes), first)

    def _places(self, epoch: int, strip: Strip, lane: np.ndarray, rank: np.ndarray) -> np.ndarray:
        places = (self.lane_starts + self._offsets(epoch, strip))[lane] + rank
        past = np.flatnonzero(places >= (self.lane_starts + self.lane_sizes)[lane])
        places[past] -= self.lane_sizes[lane[past]]
        return places

    def _epoch_ids(self, epoch: int, lane: np.ndarray, rank: np.ndarray) -> np.ndarray:
        strip = self.strip(epoch)
        places = self._places(epoch, strip, lane, rank)
        piece = strip.pieces(places)
        start, first_id = strip.bounds[piece], strip.first_ids[piece]
        keys = _keyed.hashed(_keyed.key("records", self.seed, epoch), first_id)
        return first_id + _keyed.permute(places - start, strip.bounds[1:][piece] - start, keys)

    def _open_blocks(self, epoch: int, lane: np.ndarray, rank: np.ndarray) -> np.ndarray:
        strip = self.strip(epoch)
        return strip.blocks[strip.pieces(self._places(epoch, strip, lane, rank))]

    def kept_blocks(self, position: int, lanes: np.ndarray) -> np.ndarray | None:
        """With few blocks to a lane, every block that is begun and not finished, to save reading it twice."""
        blocks = len(self.block_sizes)
        if blocks >= BLOCKS_PER_LANE * self.lanes or not len(lanes):
            return self.open_blocks(position, lanes)
        epoch, within = divmod(position, self.records)
        strip = self.strip(epoch)
        start, stop = strip.bounds[:-1], strip.bounds[1:]
        by_start = np.argsort(self.lane_starts)
        lane = by_start[np.searchsorted(self.lane_starts[by_start], start, "right") - 1]
        began = (self.lane_starts + self._offsets(epoch, strip))[lane]
        reached = began + within // self.lanes
        ours = np.isin(lane, lanes)
        begun = strip.blocks[ours & (start <= reached)]
        return np.intersect1d(begun, strip.blocks[ours & ((stop > reached) | (start < began))])
