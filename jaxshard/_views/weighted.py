"""`Source.weighted`: records that are drawn anew in each epoch. Released orders depend on these rules.

A record's *share* is how often it comes in an epoch, on average. A *slot* is a place in an epoch's draw.

It is systematic sampling. The shares are laid end to end, and a comb with a tooth for each slot is put over them, at an
offset that moves in each epoch. So a record comes the floor or the ceiling of its share. In storage order, the comb
could fall in step with labels that repeat. So within each *stratum*, which is a block or consecutive blocks with small
shares, each epoch lays the shares in an order of its own.

A block's share is seldom a whole number, so now and then the next block is read for one record. To keep this rare,
blocks are joined in twos on average, and at most in threes.
"""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxshard._common import arguments
from jaxshard._common.digest import digest
from jaxshard._common.errors import Error
from jaxshard._common.integers import groups, ranges, sort_ids
from jaxshard._common.lru import LruCache
from jaxshard._views.functions import Mapped
from jaxshard._views.view import Derived, Need, View, check_fixed
from jaxshard.shuffle import _keyed

BITS = 31  # Shares are whole numbers of 2**-31 records, so that their sums are the same on every machine.
ONE = 1 << BITS
_GOLDEN_STEP = 0x4F1BBCDD  # Of the comb, from epoch to epoch. Any consecutive epochs cover its offsets evenly.
_GOLDEN_64 = 0x9E3779B97F4A7C15
_LIGHT_BLOCK = 2 * ONE  # Neighbouring blocks with shares below this are one stratum,
_JOINED_STRATUM = 256 * ONE  # up to about this share.
_FIRST_DRAWS = 2**21  # Few enough that record ids stay below 2**53, where a float would round them.
_MOST_REPEATS = 16  # An epoch with more slots for each record is not held slot by slot,
_FEW_SLOTS = 2**22  # unless it has at most so many.
_VERSION = 1
_MOST_LENGTH = 2**31 - 1
_ANY_LENGTH = 2**28  # A longer epoch must be in proportion to the source.
_HINT = "To weigh classes, look each record's weight up: weights[labels]."


def weighted(view: View, weights: Any, length: int | None) -> "Weighted":
    """Checks a user's arguments, and gives the view."""
    check_fixed(view)
    array = _as_array(weights, view.records)
    _check_values(array)
    most = min(max(_ANY_LENGTH, 4 * view.records), _MOST_LENGTH)
    length = arguments.whole("length, the records in one epoch,", view.records if length is None else length, 1, most)
    return Weighted(view, shares_of(array, length))


def _as_array(weights: Any, records: int) -> np.ndarray:
    """Returns a number for each record, as float64. A masked one is NaN."""
    given = arguments.listed(weights)
    if isinstance(weights, str | bytes | Mapping | set) or not hasattr(given, "__len__"):
        raise Error(f"weights must be a list with a number for each record, not {type(weights).__name__}. {_HINT}")
    if isinstance(given, np.ma.MaskedArray):
        given = np.ma.filled(given.astype(np.float64), np.nan)
    try:
        array = np.asarray(given)
    except ValueError:
        array = np.fromiter(given, object)
    if array.shape != (records,):
        found = f"{len(array):,} numbers" if array.ndim == 1 else f"the shape {array.shape}"
        raise Error(f"weights has {found}, but the source has {records:,} records, and each needs one. {_HINT}")
    if array.dtype.kind not in "biuf":
        _check_are_numbers(given.tolist() if isinstance(given, np.ndarray) else given)
    return array.astype(np.float64, copy=False)


def _check_are_numbers(weights: Iterable[Any]) -> None:
    for record, weight in enumerate(weights):
        if not hasattr(weight, "__float__") or isinstance(weight, str | bytes | complex):
            raise Error(f"The weight of record {record:,} must be a number, not {weight!r:.60}.")


def _check_values(weights: np.ndarray) -> None:
    is_bad = ~np.isfinite(weights) | (weights < 0)
    if is_bad.any():
        record = int(is_bad.argmax())
        raise Error(f"The weight of record {record:,} is {weights[record]}. It must be finite, and not negative.")
    if not weights.any():
        raise Error(f"None of the {len(weights):,} weights is above 0, so there is nothing to draw.")


def shares_of(weights: np.ndarray, length: int) -> np.ndarray:
    """Returns integers that add up to exactly `length * ONE`. Each step, the sum too, is rounded as IEEE 754 says."""
    scaled = weights / weights.max()
    scaled *= length * ONE / math.fsum(scaled.data)
    shares = np.rint(scaled, out=scaled).astype(np.int64)
    # What the rounding lost or gained goes a unit at a time to shares that are not whole anyway.
    missing = length * ONE - int(shares.sum())
    shares[np.flatnonzero(shares % ONE)[: abs(missing)]] += np.sign(missing)
    shares[shares.argmax()] += length * ONE - int(shares.sum())
    return shares


class Weighted(Derived):
    """Each epoch is a draw from the source. Ids count on through the draws: `records + 5` is slot 5 of the second."""

    def __init__(self, source: View, shares: np.ndarray) -> None:
        super().__init__(source)
        self._draws = Draws(shares, source.block_starts)
        self.redrawn = True
        self.label = f"{source.label}.weighted"
        blocks = source.block_sizes.astype("<i8").tobytes()
        self.identity = digest(source.identity, "weighted", _VERSION, blocks, shares.astype("<i8").tobytes())
        self.block_sizes = _block_sizes(self._draws.edges)

    def needs(self, ids: np.ndarray, epochs: np.ndarray) -> list[Need]:
        draws = ids // self.records
        slots = ids - draws * self.records
        epochs = np.maximum(draws, epochs)
        return [Need(self.source, self._draws.ids(slots, epochs), epochs)]

    def blocks_under(self, blocks: np.ndarray) -> list[tuple[View, np.ndarray]]:
        """Returns the blocks under its slots' middles. Any other gives one record at most, and is not worth holding."""
        edges = self._draws.edges
        starts = self.block_starts[blocks]
        first = np.searchsorted(edges, starts * ONE + ONE // 2, "right") - 1
        last = np.searchsorted(edges, (starts + self.block_sizes[blocks]) * ONE - ONE // 2, "right") - 1
        between = ranges(first, last + 1 - first)
        return [(self.source, between[edges[between + 1] > edges[between]])]


def _block_sizes(edges: np.ndarray) -> np.ndarray:
    """Returns the slots in each block, which are the same in every epoch.

    Where the edge of a source's block lies inside a slot, that slot draws from either side, and may cost a read of its
    own. The chance is the edge's distance from a whole number. So of each two edges, only the nearer one is a cut.
    """
    edges = np.unique(edges)
    nearest = (edges + ONE // 2) >> BITS
    distances = np.abs(edges - (nearest << BITS))
    is_cut = distances < ONE >> 10
    pairs = distances[: len(edges) // 2 * 2].reshape(-1, 2)
    is_cut[2 * np.arange(len(pairs)) + pairs.argmin(1)] = True
    return np.diff(np.unique(nearest[is_cut]))


def drawn_from(view: View) -> tuple[Weighted, View]:
    """Returns the weighted view under a redrawn one, and what it draws from, with any later `map` applied."""
    if isinstance(view, Mapped):
        draws, source = drawn_from(view.source)
        return draws, view.over(source)
    if not isinstance(view, Weighted):
        raise Error(f"Only map() may come between weighted() and buckets, but the source is a {view.label}.")
    return view, view.source


def first_draw(seed: int) -> int:
    """Returns the draw that a run has in its first epoch. Each later epoch has the next one.

    Multiples of the golden ratio lie evenly, so runs with neighbouring seeds are far apart, and share no draw.
    """
    fraction = seed * _GOLDEN_64 % 2**64  # In units of 2**-64.
    return (fraction * _FIRST_DRAWS) >> 64


class Draws:
    """The draws of all epochs. `edges` has the sum of the shares before each block, and then that of all."""

    def __init__(self, shares: np.ndarray, block_starts: np.ndarray) -> None:
        self._shares = shares
        block_shares = np.add.reduceat(shares, block_starts)
        self.edges = np.append(0, np.cumsum(block_shares))
        self.length = int(self.edges[-1]) >> BITS
        light = block_shares < _LIGHT_BLOCK
        joined = light[1:] & light[:-1] & (np.diff(self.edges[:-1] // _JOINED_STRATUM) == 0)
        firsts = np.flatnonzero(np.append(True, ~joined))
        self._stratum_ids = np.append(block_starts[firsts], len(shares))
        self._stratum_edges = np.append(self.edges[firsts], self.edges[-1])
        self._is_long = self.length > max(_FEW_SLOTS, _MOST_REPEATS * len(shares))
        self._epochs: LruCache[int, _Epoch] = LruCache(3)

    def ids(self, slots: np.ndarray, epochs: np.ndarray) -> np.ndarray:
        """Returns the record that each slot has in its epoch."""
        out = np.empty(len(slots), np.int64)
        look_up = self._search if self._is_long else self._look_up
        for number, where in groups(epochs):
            out[where] = look_up(self._epochs.get(number, self._begin), slots[where])
        return out

    def _begin(self, number: int) -> "_Epoch":
        offset = (ONE // 2 + number * _GOLDEN_STEP) % ONE
        nothing = np.empty(0, np.int64)
        epoch = _Epoch(_keyed.key("draw", number), offset, (self._stratum_edges + offset) >> BITS, nothing, nothing)
        if self._is_long:
            counts = [self._counts(epoch, stratum) for stratum in range(len(self._stratum_ids) - 1)]
            return dataclasses.replace(epoch, ends=np.cumsum(np.concatenate(counts)))
        drawn = np.zeros(self.length, np.min_scalar_type(len(self._shares)))  # It takes memory only as it is filled.
        return dataclasses.replace(epoch, drawn=drawn)

    def _search(self, epoch: "_Epoch", slots: np.ndarray) -> np.ndarray:
        """Returns what `_look_up` would, by undoing the rounds of `_draw` for these slots alone."""
        strata = np.searchsorted(epoch.stratum_slots, slots, "right") - 1
        firsts = epoch.stratum_slots[strata]
        sizes = epoch.stratum_slots[strata + 1] - firsts
        rounds = np.maximum(sizes // (self._stratum_ids[strata + 1] - self._stratum_ids[strata]), 1)
        each, longer = np.divmod(sizes, rounds)  # The first `longer` rounds have one slot more than `each`.
        inside = slots - firsts
        numbers = np.maximum(inside // (each + 1), (inside - longer) // each)
        steps = inside - numbers * each - np.minimum(numbers, longer)
        return np.searchsorted(epoch.ends, firsts + numbers + steps * rounds, "right")

    def _look_up(self, epoch: "_Epoch", slots: np.ndarray) -> np.ndarray:
        """Returns the ids in these slots. Strata that are not yet known are drawn first."""
        found = epoch.drawn.take(slots)
        if not found.all():
            unknown = np.sort(slots[found == 0])
            strata = np.searchsorted(epoch.stratum_slots, unknown, "right") - 1
            for stratum in strata[np.diff(strata, prepend=-1) > 0].tolist():
                epoch.drawn[slice(*epoch.stratum_slots[stratum : stratum + 2])] = self._draw(epoch, stratum) + 1
            found = epoch.drawn.take(slots)
        return found - 1

    def _counts(self, epoch: "_Epoch", stratum: int) -> np.ndarray:
        """Returns how often each of a stratum's records comes."""
        start, stop = self._stratum_ids[stratum : stratum + 2]
        counts = self._shares[start:stop] >> BITS
        fractions = self._shares[start:stop] & (ONE - 1)
        unsure = np.flatnonzero(fractions)  # The records that may come once more, if a tooth falls on them.
        if len(unsure):
            noise = _keyed.hashed(epoch.key, start + unsure) >> np.uint64(33)
            unsure = unsure[sort_ids(noise.view(np.int64))[1]]
            phase = (self._stratum_edges[stratum] + epoch.offset) % ONE
            counts[unsure] += np.diff((phase + np.cumsum(fractions[unsure])) >> BITS, prepend=0)
        return counts

    def _draw(self, epoch: "_Epoch", stratum: int) -> np.ndarray:
        """Returns the ids in a stratum's slots."""
        start, stop = self._stratum_ids[stratum : stratum + 2]
        ids = np.arange(start, stop).repeat(self._counts(epoch, stratum))
        # A heavy stratum is gone through several times, so that a schedule that cuts it up finds repeats in each piece.
        rounds = len(ids) // (stop - start)
        if rounds <= 1:
            return ids
        places = np.arange(0, len(ids), rounds) + np.arange(rounds)[:, None]
        return ids[places[places < len(ids)]]


@dataclasses.dataclass(frozen=True)
class _Epoch:
    """One epoch's draw, worked out a stratum at a time as it is asked for."""

    key: int
    offset: int  # Of the comb.
    stratum_slots: np.ndarray  # Where each stratum starts, and the last one ends.
    drawn: np.ndarray  # By slot: the record's id plus 1, or 0 if that is not known yet.
    ends: np.ndarray  # In a long epoch, in place of that: by record, the sum of the counts up to and with its own.
