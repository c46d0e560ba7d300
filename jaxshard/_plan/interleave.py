"""How sources take turns under fixed shares. A *place* counts from where those shares began.

A source stays within one record of its share if each of its draws falls between a *release* and a *deadline*. A short
period is laid out in a table that meets them all. A long one is computed, and is exact at the end of each period.
"""

import functools
import heapq

import numpy as np

from jaxshard._integers import groups, scaled
from jaxshard._plan import forks
from jaxshard._plan.shares import RESOLUTION, Shares
from jaxshard.shuffle import _keyed

_TABLE_SWEEPS = 16  # Passes of `_swapped`.
_SEGMENT = 64  # A long period is cut into segments of so many places, which swap only among themselves.
_SEGMENT_SWEEPS = 4


def draws(shares: Shares, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each place's source, and how many earlier places that source has."""
    period = sum(shares)
    length = _table_length(period)
    laps, places = np.divmod(places, length)
    if period <= RESOLUTION:
        sources, earlier = _table(shares, int(places.max()) + 1)
    else:
        segments, which = np.unique(places // _SEGMENT, return_inverse=True)
        sources, earlier = _segments(shares, segments)
        places = which * _SEGMENT + places % _SEGMENT
    per_lap = np.array(shares) * (length // period)
    return sources[places], laps * per_lap[sources[places]] + earlier[places]


def counts(shares: Shares, place: int) -> np.ndarray:
    """How many places before this one each source has."""
    period = sum(shares)
    periods, rest = divmod(place, period)
    found = periods * np.array(shares)
    if not rest:
        return found
    if period <= RESOLUTION:
        stop = place % _table_length(period)
        sources = _table(shares, stop)[0][stop - rest : stop]
    else:
        segment, inside = divmod(rest, _SEGMENT)
        forks.add_counts(forks.huffman(shares), segment * _SEGMENT, found)
        sources = _segments(shares, np.array([segment]))[0][:inside]
    return found + np.bincount(sources, minlength=len(shares))


def _swapped(
    sources: np.ndarray, releases: np.ndarray, deadlines: np.ndarray, places: np.ndarray, sweeps: int
) -> np.ndarray:
    """An order of the draws in which neighbours have swapped at random, where both stay within their limits.

    Without it, a row of the batch could get the same source at every step.
    """
    order = np.arange(len(places))
    for sweep in range(sweeps):
        left = np.arange(sweep % 2, len(order) - 1, 2)
        left = left[_keyed.below(_keyed.key("blend", sweep), places[left], 2) == 0]
        first = order[left]
        second = order[left + 1]
        allowed = (releases[second] <= places[left]) & (places[left] + 1 < deadlines[first])
        left = left[allowed & (sources[first] != sources[second])]
        order[left], order[left + 1] = order[left + 1], order[left]
    return order


def _table_length(period: int) -> int:
    """The places in a table. It repeats a short period a prime number of times, each time with other swaps."""
    return next((prime * period for prime in (1009, 101, 11) if prime * period <= RESOLUTION), period)


def _table(shares: Shares, needed: int) -> tuple[np.ndarray, np.ndarray]:
    """`draws` for at least the first `needed` places.

    A sweep moves a draw by one place at most, so a slightly longer start of the table gives the same as the whole.
    """
    length = next((size for size in (1 << 10, 1 << 13, 1 << 15) if needed + _TABLE_SWEEPS <= size), RESOLUTION)
    return _lay_out(shares, min(length, _table_length(sum(shares))))


@functools.lru_cache(maxsize=32)
def _lay_out(shares: Shares, length: int) -> tuple[np.ndarray, np.ndarray]:
    """The table's first `length` places.

    Each goes to the released draw with the earliest deadline, a rule that never misses one. Then neighbours swap.
    """
    period = sum(shares)
    waiting = [(0, source, 0) for source, share in enumerate(shares) if share]  # A heap by release.
    ready: list[tuple[int, int, int]] = []  # A heap by deadline.
    chosen = []
    for place in range(min(period, length)):
        while waiting and waiting[0][0] <= place:
            _, source, turn = heapq.heappop(waiting)
            heapq.heappush(ready, (-(-(turn + 1) * period // shares[source]), source, turn))
        deadline, source, turn = heapq.heappop(ready)
        chosen.append((source, turn * period // shares[source], deadline))
        heapq.heappush(waiting, ((turn + 1) * period // shares[source], source, turn + 1))

    places = np.arange(length)
    sources, releases, deadlines = np.array(chosen)[places % period].T
    starts = places - places % period
    sources = sources[_swapped(sources, starts + releases, starts + deadlines, places, _TABLE_SWEEPS)]
    earlier = np.empty(length, np.int64)
    for _, where in groups(sources):
        earlier[where] = np.arange(len(earlier[where]))
    return sources, earlier


def _segments(shares: Shares, segments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`draws` for all places of some segments of a long period."""
    period = sum(shares)
    places = (segments[:, None] * _SEGMENT + np.arange(_SEGMENT)).ravel()
    sources, earlier, releases, deadlines = np.empty((4, len(places)), np.int64)
    for source, where, turns in forks.deal(forks.huffman(shares), places):
        sources[where] = source
        earlier[where] = turns
        releases[where] = scaled(turns, period, shares[source])
        deadlines[where] = scaled(turns + 1, period, shares[source], shares[source] - 1)
    segment_ends = places - places % _SEGMENT + _SEGMENT
    order = _swapped(sources, releases, np.minimum(deadlines, segment_ends), places, _SEGMENT_SWEEPS)
    return sources[order], earlier[order]
