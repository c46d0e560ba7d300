"""Decides which source of a mixture each position draws from, and how far each source has got.

*Shares* are the weights as whole numbers. Their sum is the *period* in which each is met exactly. A *phase* is a range
of positions with the same shares, and a *place* counts from its start. A source's *cursor* is its own position: the
number of records that it has given.

The layout decides how sources take turns: `interleaved_draws` is `"spread"`, and `draws_by_source` is `"by_source"`.
"""

import dataclasses
import functools
import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from jaxshard._common.integers import groups, scaled
from jaxshard.shuffle import _keyed
from jaxshard.shuffle._order import Order

RESOLUTION = 100_000
_FINE_RESOLUTION = 2**40
Shares = tuple[int, ...]

SPREAD = "spread"
BY_SOURCE = "by_source"
LAYOUTS = (SPREAD, BY_SOURCE)

_TABLE_SWEEPS = 16  # Passes of `_swapped`.
_SEGMENT = 64  # A long period is cut into segments of so many places, which swap only among themselves.
_SEGMENT_SWEEPS = 4
_DRIFT = 2  # The rows by which a lane strays from its place, from step to step.


def shares_of(weights: Sequence[float]) -> Shares:
    """Returns the weights as shares: with a short period if they are simple fractions, and else to 1 in 2**40."""
    total = sum(map(Fraction, weights))
    exact = [Fraction(weight) / total for weight in weights]
    simple = [share.limit_denominator(RESOLUTION) for share in exact]
    period = math.lcm(*(share.denominator for share in simple))
    if (
        period <= RESOLUTION
        and sum(simple) == 1
        and all(abs(a - b) <= a / 10**9 for a, b in zip(exact, simple, strict=True))
    ):
        return tuple(int(share * period) for share in simple)
    return tuple(math.ceil(share * _FINE_RESOLUTION) for share in exact)


def tempered(sizes: Sequence[int], temperature: float) -> list[float]:
    """Returns weights that go as `size ** (1 / temperature)`."""
    return [(size / max(sizes)) ** (1 / temperature) for size in sizes]


def from_sizes(sizes: Sequence[int], temperature: float) -> Shares:
    """Returns shares for sources that are weighed by size. They are exact at a temperature of 1."""
    if temperature == 1:
        return tuple(size // math.gcd(*sizes) for size in sizes)
    # The last digits of a power may differ between machines.
    return shares_of([float(f"{weight:.10g}") for weight in tempered(sizes, temperature)])


class Fork(NamedTuple):
    """A node of a tree that deals places to sources, and reaches any place without the ones before it.

    `share` of every `total` places go to `left`, as evenly as can be. A branch ends in a source's number.
    """

    share: int
    total: int
    left: "Fork | int"
    right: "Fork | int"


@functools.lru_cache(maxsize=16)
def huffman(shares: Shares) -> Fork | int:
    """Returns the tree that joins the smallest shares first, which keeps each source within two places of its share.

    Each fork is off by half a place at most, and a fork's error shrinks with each fork below it.
    """
    heap: list[tuple[int, int, Fork | int]] = [(share, source, source) for source, share in enumerate(shares) if share]
    heapq.heapify(heap)
    while len(heap) > 1:
        share, tie, light = heapq.heappop(heap)
        other, _, heavy = heapq.heappop(heap)
        heapq.heappush(heap, (share + other, tie, Fork(share, share + other, light, heavy)))
    return heap[0][2]


@functools.lru_cache(maxsize=16)
def in_order(shares: Shares) -> Fork | int:
    """Returns a tree whose forks halve ranges of neighbours, so the sources up to any one keep their joint share."""

    def halve(sources: list[int]) -> Fork | int:
        if len(sources) == 1:
            return sources[0]
        *sums, total = itertools.accumulate(shares[source] for source in sources)
        last = min(range(len(sums)), key=lambda number: abs(2 * sums[number] - total))
        return Fork(sums[last], total, halve(sources[: last + 1]), halve(sources[last + 1 :]))

    return halve([source for source, share in enumerate(shares) if share])


def add_counts(node: Fork | int, place: int, found: np.ndarray) -> None:
    """Adds to `found` how many places before this one each source has."""
    if isinstance(node, int):
        found[node] += place
    else:
        left = (place * node.share + node.total // 2) // node.total
        add_counts(node.left, left, found)
        add_counts(node.right, place - left, found)


def deal(tree: Fork | int, places: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Yields, for each source, its number, an index of its `places`, and how many earlier places it has at each."""
    branches = [(tree, np.arange(len(places)), places)]
    while branches:
        node, where, turns = branches.pop()
        if isinstance(node, int):
            yield node, where, turns
        elif len(where):
            left = scaled(turns, node.share, node.total, node.total // 2)
            is_left = scaled(turns + 1, node.share, node.total, node.total // 2) > left
            branches.append((node.left, where[is_left], left[is_left]))
            branches.append((node.right, where[~is_left], (turns - left)[~is_left]))


def interleaved_draws(shares: Shares, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each place's source, and how many earlier places that source has.

    A source stays within one record of its share if each of its draws falls between a *release* and a *deadline*. A
    short period is laid out in a table that meets them all. A long one is computed, and is exact at each period's end.
    """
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


def interleaved_counts(shares: Shares, place: int) -> np.ndarray:
    """Returns how many places before this one each source has."""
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
        add_counts(huffman(shares), segment * _SEGMENT, found)
        sources = _segments(shares, np.array([segment]))[0][:inside]
    return found + np.bincount(sources, minlength=len(shares))


def _swapped(
    sources: np.ndarray, releases: np.ndarray, deadlines: np.ndarray, places: np.ndarray, sweeps: int
) -> np.ndarray:
    """Returns an order of the draws in which neighbours have swapped at random, where both stay within their limits.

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
    """Returns the places in a table. It repeats a short period a prime number of times, each time with other swaps."""
    return next((prime * period for prime in (1009, 101, 11) if prime * period <= RESOLUTION), period)


def _table(shares: Shares, needed: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns `interleaved_draws` for at least the first `needed` places.

    A sweep moves a draw by one place at most, so a slightly longer start of the table gives the same as the whole.
    """
    length = next((size for size in (1 << 10, 1 << 13, 1 << 15) if needed + _TABLE_SWEEPS <= size), RESOLUTION)
    return _lay_out(shares, min(length, _table_length(sum(shares))))


@functools.lru_cache(maxsize=32)
def _lay_out(shares: Shares, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the table's first `length` places.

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
    """Returns `interleaved_draws` for all places of some segments of a long period."""
    period = sum(shares)
    places = (segments[:, None] * _SEGMENT + np.arange(_SEGMENT)).ravel()
    sources, earlier, releases, deadlines = np.empty((4, len(places)), np.int64)
    for source, where, turns in deal(huffman(shares), places):
        sources[where] = source
        earlier[where] = turns
        releases[where] = scaled(turns, period, shares[source])
        deadlines[where] = scaled(turns + 1, period, shares[source], shares[source] - 1)
    segment_ends = places - places % _SEGMENT + _SEGMENT
    order = _swapped(sources, releases, np.minimum(deadlines, segment_ends), places, _SEGMENT_SWEEPS)
    return sources[order], earlier[order]


def draws_by_source(shares: Shares, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the same as `interleaved_draws`, for batches whose rows are sorted by source, and then by seat.

    Hosts keep to their lanes only while each source starts on nearly the same row at every step. So the sources take
    turns by a tree that holds every range of neighbours to its share.
    """
    periods, places = np.divmod(places, sum(shares))
    sources, earlier = np.empty((2, len(places)), np.int64)
    for source, where, turns in deal(in_order(shares), places):
        sources[where] = source
        earlier[where] = periods[where] * shares[source] + turns
    return sources, earlier


def counts_by_source(shares: Shares, place: int) -> np.ndarray:
    found = np.zeros(len(shares), np.int64)
    add_counts(in_order(shares), place, found)
    return found


def lanes_on(rows: np.ndarray, batch_size: int, shares: Shares, part: int, order: Order) -> np.ndarray:
    """Returns the lanes of one source that come to the given rows, ascending."""
    if not shares[part]:
        return np.arange(0)
    source_start = sum(shares[:part]) / sum(shares) * batch_size
    lane_rows = shares[part] / sum(shares) * batch_size / order.lanes
    width = 2 if order.interleaved else 1
    starts = source_start + order.seats // width * width * lane_rows
    first = np.floor(starts) - _DRIFT
    stop = np.ceil(starts + width * lane_rows) + _DRIFT
    return np.flatnonzero(np.searchsorted(rows, stop) > np.searchsorted(rows, first))


def by_host(amounts: Sequence[float], shares: Shares, hosts: int) -> np.ndarray:
    """Returns what falls to each host, when each source's amount lies evenly on that source's rows."""
    source_bounds = np.cumsum([0, *shares]) / sum(shares)
    totals = np.cumsum([0, *(amount if share else 0 for amount, share in zip(amounts, shares, strict=True))])
    return np.diff(np.interp(np.linspace(0, 1, hosts + 1), source_bounds, totals))


_DRAWS = {SPREAD: interleaved_draws, BY_SOURCE: draws_by_source}
_COUNTS: dict[str, Callable[[Shares, int], np.ndarray]] = {SPREAD: interleaved_counts, BY_SOURCE: counts_by_source}


@dataclasses.dataclass(frozen=True)
class Phase:
    """A range of positions with the same shares."""

    start: int
    shares: Shares
    cursors: np.ndarray  # At `start`.
    layout: str

    def cursors_at(self, position: int) -> np.ndarray:
        return self.cursors + _COUNTS[self.layout](self.shares, position - self.start)


class Blend:
    """A curriculum of shares, continued from the given cursors at `position`.

    `origin` is where the shares in force at `position` began; it defaults to the start of that phase.
    """

    def __init__(
        self,
        curriculum: Sequence[tuple[int, Shares]],
        position: int = 0,
        cursors: Sequence[int] | None = None,
        origin: int | None = None,
        *,
        layout: str = SPREAD,
    ) -> None:
        self.curriculum = curriculum
        self.layout = layout
        start, shares = [entry for entry in curriculum if entry[0] <= position][-1]
        start = start if origin is None else origin
        at_start = np.array(cursors or [0] * len(shares)) - _COUNTS[layout](shares, position - start)
        self._later = [entry for entry in curriculum if entry[0] > position]
        self._starts = np.array([start, *(later for later, _ in self._later)])
        self._phases = {0: Phase(start, shares, at_start, layout)}  # Each is worked out when it is reached.

    def _phase(self, number: int) -> Phase:
        for known in range(len(self._phases) - 1, number):
            start, shares = self._later[known]
            self._phases[known + 1] = Phase(start, shares, self._phases[known].cursors_at(start), self.layout)
        return self._phases[number]

    @property
    def first_shares(self) -> Shares:
        return self._phases[0].shares

    @property
    def shares_ahead(self) -> list[Shares]:
        """Returns `first_shares` and those of each later phase."""
        return [self.first_shares, *(shares for _, shares in self._later)]

    def phase(self, position: int) -> Phase:
        """Returns the phase that holds `position`."""
        return self._phase(int(np.searchsorted(self._starts, position, "right")) - 1)

    def deal(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each position's source, and its position in that source's own stream."""
        source = np.empty_like(positions)
        cursor = np.empty_like(positions)
        for number, where in groups(np.searchsorted(self._starts, positions, "right") - 1):
            phase = self._phase(number)
            chosen, earlier = _DRAWS[self.layout](phase.shares, positions[where] - phase.start)
            source[where] = chosen
            cursor[where] = phase.cursors[chosen] + earlier
        return source, np.maximum(cursor, 0)  # Filler may repeat a position from before the shares were changed.


@dataclasses.dataclass(frozen=True)
class EpochEnd:
    """A position at which all sources finish an epoch at once, as under `weights="remaining"`.

    After it, the shares are the sources' sizes, so that they finish every later epoch together too. States store these
    fields by name.
    """

    position: int
    epochs: int  # How many of the mixture's epochs are over by then.
    cursors: Mapping[str, int]  # By source.

    def next_from(self, position: int, sizes: Mapping[str, int]) -> "EpochEnd":
        """Returns this end or a later epoch's: the first that is not before `position`."""
        length = sum(sizes[name] for name in self.cursors)
        later = max(-(-(position - self.position) // length), 0)
        cursors = {name: cursor + later * sizes[name] for name, cursor in self.cursors.items()}
        return EpochEnd(self.position + later * length, self.epochs + later, cursors)

    def end_of_run(self, epochs: int, length: int) -> int:
        """Returns where a run of so many epochs ends, which is never before this."""
        return self.position + max(epochs - self.epochs, 0) * length


def settle(position: int, cursors: Mapping[str, int], sizes: Mapping[str, int], before: EpochEnd | None) -> EpochEnd:
    """Returns where these sources will finish their present epochs. `before` is where some of them were going to.

    `before` is needed because a cursor alone cannot tell a source that has finished the present epoch from one that has
    yet to begin it.
    """
    finals = {}
    for name, cursor in cursors.items():
        if before and name in before.cursors:
            finals[name] = before.cursors[name]
        else:
            finals[name] = max(-(-cursor // sizes[name]), 1) * sizes[name]
    left = sum(finals.values()) - sum(cursors.values())
    return EpochEnd(position + left, before.epochs if before else 1, finals)
