"""The arithmetic of `weighted`: which records each epoch draws. Released orders depend on these rules.

A record's *share* is how often it comes in an epoch, on average. A *slot* is a place in an epoch's draw.

It is systematic sampling. The shares are laid end to end, and a comb with a tooth for each slot is put over them, at an
offset that moves in each epoch. So a record comes the floor or the ceiling of its share. In storage order, the comb
could fall in step with labels that repeat. So within each *page*, which is a block or a run of blocks with small
shares, each epoch lays the shares in an order of its own.
"""

import dataclasses
import math

import numpy as np

from jaxshard._fetch.gather import sort_ids
from jaxshard._integers import groups
from jaxshard._lru import LruCache
from jaxshard.shuffle import _keyed

BITS = 31  # Shares are whole numbers of 2**-31 records, so that their sums are the same on every machine.
ONE = 1 << BITS
_GOLDEN_STEP = 0x4F1BBCDD  # Of the comb, from epoch to epoch. Any run of epochs covers its offsets evenly.
_GOLDEN_64 = 0x9E3779B97F4A7C15
_LIGHT_BLOCK = 2 * ONE  # Neighbouring blocks with shares below this are one page,
_JOINED_PAGE = 256 * ONE  # up to about this share.
_FIRST_DRAWS = 2**21  # Few enough that record ids stay below 2**53, where a float would round them.


def first_draw(seed: int) -> int:
    """The draw that a run has in its first epoch. Each later epoch has the next one.

    Multiples of the golden ratio lie evenly, so runs with neighbouring seeds are far apart, and share no draw.
    """
    fraction = seed * _GOLDEN_64 % 2**64  # In units of 2**-64.
    return (fraction * _FIRST_DRAWS) >> 64


def shares_of(weights: np.ndarray, length: int) -> np.ndarray:
    """Whole numbers that add up to exactly `length * ONE`. Each step, the sum too, is rounded as IEEE 754 says."""
    scaled = weights / weights.max()
    scaled *= length * ONE / math.fsum(scaled.data)
    shares = np.rint(scaled, out=scaled).astype(np.int64)
    # What the rounding lost or gained goes a unit at a time to shares that are not whole anyway.
    missing = length * ONE - int(shares.sum())
    shares[np.flatnonzero(shares % ONE)[: abs(missing)]] += np.sign(missing)
    shares[shares.argmax()] += length * ONE - int(shares.sum())
    return shares


@dataclasses.dataclass(frozen=True)
class _Epoch:
    """One epoch's draw, worked out a page at a time as it is asked for."""

    key: int
    offset: int  # Of the comb.
    page_slots: np.ndarray  # Where each page starts, and the last one ends.
    drawn: np.ndarray  # By slot: the record's id plus 1, or 0 if that is not known yet.


class Draws:
    """The draws of all epochs. `edges` has the sum of the shares before each block, and then that of all."""

    def __init__(self, shares: np.ndarray, block_starts: np.ndarray) -> None:
        self._shares = shares
        block_shares = np.add.reduceat(shares, block_starts)
        self.edges = np.append(0, np.cumsum(block_shares))
        self.length = int(self.edges[-1]) >> BITS
        light = block_shares < _LIGHT_BLOCK
        joined = light[1:] & light[:-1] & (np.diff(self.edges[:-1] // _JOINED_PAGE) == 0)
        firsts = np.flatnonzero(np.append(True, ~joined))
        self._page_ids = np.append(block_starts[firsts], len(shares))
        self._page_edges = np.append(self.edges[firsts], self.edges[-1])
        self._epochs: LruCache[int, _Epoch] = LruCache(3)

    def ids(self, slots: np.ndarray, epochs: np.ndarray) -> np.ndarray:
        """The record that each slot has in its epoch."""
        out = np.empty(len(slots), np.int64)
        for number, where in groups(epochs):
            out[where] = self._look_up(self._epochs.get(number, self._begin), slots[where])
        return out

    def _begin(self, number: int) -> _Epoch:
        offset = (ONE // 2 + number * _GOLDEN_STEP) % ONE
        drawn = np.zeros(self.length, np.min_scalar_type(len(self._shares)))  # It takes memory only as it is filled.
        return _Epoch(_keyed.key("draw", number), offset, (self._page_edges + offset) >> BITS, drawn)

    def _look_up(self, epoch: _Epoch, slots: np.ndarray) -> np.ndarray:
        """The ids in these slots. Pages that are not yet known are drawn first."""
        found = epoch.drawn.take(slots)
        if not found.all():
            unknown = np.sort(slots[found == 0])
            pages = np.searchsorted(epoch.page_slots, unknown, "right") - 1
            for page in pages[np.diff(pages, prepend=-1) > 0].tolist():
                epoch.drawn[slice(*epoch.page_slots[page : page + 2])] = self._draw(epoch, page) + 1
            found = epoch.drawn.take(slots)
        return found - 1

    def _draw(self, epoch: _Epoch, page: int) -> np.ndarray:
        """The ids in a page's slots."""
        start, stop = self._page_ids[page : page + 2]
        counts = self._shares[start:stop] >> BITS
        fractions = self._shares[start:stop] & (ONE - 1)
        unsure = np.flatnonzero(fractions)  # The records that may come once more, if a tooth falls on them.
        if len(unsure):
            noise = _keyed.hashed(epoch.key, start + unsure) >> np.uint64(33)
            unsure = unsure[sort_ids(noise.view(np.int64))[1]]
            phase = (self._page_edges[page] + epoch.offset) % ONE
            counts[unsure] += np.diff((phase + np.cumsum(fractions[unsure])) >> BITS, prepend=0)
        ids = np.arange(start, stop).repeat(counts)
        # A heavy page is gone through several times, so that a schedule that cuts it up finds repeats in each piece.
        rounds = len(ids) // (stop - start)
        if rounds <= 1:
            return ids
        places = np.arange(0, len(ids), rounds) + np.arange(rounds)[:, None]
        return ids[places[places < len(ids)]]
