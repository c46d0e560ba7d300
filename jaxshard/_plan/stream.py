"""Maps steps and rows to records, and rows to hosts.

A stream has one *part* for each source: one for a plain source, several for a mixture.
`_loader/devices.py` works out a host's rows from a JAX sharding.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Self

import numpy as np

from jaxshard._common.errors import Error
from jaxshard._common.integers import groups
from jaxshard._plan.mixture import BY_SOURCE, Blend, lanes_on
from jaxshard.shuffle._order import Order
from jaxshard.shuffle._stratified import bit_reverse

if TYPE_CHECKING:
    from jaxshard._plan.bucketed import BucketedStream
    from jaxshard._plan.grouped import GroupedStream

_SAMPLED_ROWS = 1 << 16
_SAMPLED_STEPS = 64


@dataclasses.dataclass(frozen=True)
class Rows:
    """Some rows of consecutive steps, step after step."""

    part: np.ndarray
    ids: np.ndarray  # Within the part. Padding holds the id of the real record that it repeats.
    epoch: np.ndarray  # The part's own.
    lane: np.ndarray
    lane_place: np.ndarray  # The place in the lane.
    real: np.ndarray  # False for padding.

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, where: slice | np.ndarray) -> Self:
        return type(self)(*(values[where] for values in vars(self).values()))

    def steps(self, rows_per_step: int) -> np.ndarray:
        """Returns each row's step, from 0, given how many rows of a step were asked for."""
        return np.arange(len(self)) // rows_per_step

    @property
    def keyless_rows(self) -> list[int]:
        """Returns the rows that must be masked, since `js.Groups` could not tell their keys."""
        return []


@dataclasses.dataclass(frozen=True)
class Stream:
    """A job's steps. Each takes the next `batch_size` positions, and sorts them by seat to make its rows."""

    orders: Sequence[Order]  # By part.
    batch_size: int
    end: int | None  # The number of positions, if it is finite.
    pad: bool = True  # Whether a last, partial step is padded rather than dropped.
    blend: Blend | None = None  # In a mixture.
    redrawn: Sequence[int] = ()  # The weighted parts, whose ids count on from one epoch to the next.
    first_draw: int = 0  # The draw that those parts have in their first epoch.

    @property
    def sorting(self) -> "BucketedStream | None":
        """Returns None, unless records move between the steps of a sort window, as under `js.Buckets`."""
        return None

    @property
    def grouped(self) -> "GroupedStream | None":
        """Returns None, unless each step holds one key. Steps may then differ in their rows, and have filler."""
        return None

    @property
    def by_source(self) -> bool:
        """Returns whether a batch's rows are sorted by part first."""
        return self.blend is not None and self.blend.layout == BY_SOURCE

    @property
    def interleaved(self) -> bool:
        """Returns whether the rows of each pair of neighbouring seats take turns."""
        return any(order.interleaved for order in self.orders)

    def steps(self, position: int) -> int | None:
        """Returns how many steps are left from `position`."""
        if self.end is None:
            return None
        left = max(self.end - position, 0)
        return -(-left // self.batch_size) if self.pad else left // self.batch_size

    def steps_between(self, position: int, stop: int) -> int:
        """Returns how many steps lead from `position` to a later one."""
        return -((position - stop) // self.batch_size)

    def after(self, position: int, steps: int) -> int:
        """Returns the position `steps` steps after `position`. It stops at the end, since padding has no positions."""
        reached = position + steps * self.batch_size
        return reached if self.end is None else max(position, min(reached, self.end))

    def cursors(self, position: int) -> list[int]:
        """Returns each part's own position."""
        return self.blend.phase(position).cursors_at(position).tolist() if self.blend else [position]

    def largest_share(self, part: int) -> float:
        """Returns the largest fraction of the positions that a part gets in any phase."""
        if self.blend is None:
            return 1.0
        return max(shares[part] / sum(shares) for _, shares in self.blend.curriculum)

    def rows(self, position: int, steps: int, rows: np.ndarray) -> Rows:
        """Returns the given rows, ascending, of each of `steps` steps from `position`."""
        # Where rows are sorted by seat, it takes all of a step's positions to tell which fall on the given rows.
        seated = self.by_source or any(order.lanes > 1 for order in self.orders)
        starts = np.arange(steps)[:, None] * self.batch_size
        positions = (position + starts + (np.arange(self.batch_size) if seated else rows)).ravel()
        positions, real = self._padded(positions)
        part, epoch, lane, lane_place, seat = self.deal(positions)
        if seated:
            by_seat = self._by_seat(part, seat, steps)
            ours = (starts + (by_seat if len(rows) == self.batch_size else by_seat[:, rows])).ravel()
            part, epoch, lane, lane_place, real = (values[ours] for values in (part, epoch, lane, lane_place, real))
        return Rows(part, self.ids(part, epoch, lane, lane_place), epoch, lane, lane_place, real)

    def ids(self, part: np.ndarray, epoch: np.ndarray, lane: np.ndarray, lane_place: np.ndarray) -> np.ndarray:
        """Returns the ids of the records at the places that `deal` gave."""
        ids = np.empty(len(lane_place), np.int64)
        for number, where in groups(part):
            ids[where] = self.orders[number].ids(epoch[where], lane[where], lane_place[where])
            if number in self.redrawn:
                ids[where] += (self.first_draw + epoch[where]) * self.orders[number].records
        return ids

    def _padded(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the positions, with those past the end replaced by the ones they repeat, and which are real."""
        if self.end is None or positions[-1] < self.end:
            return positions, np.ones(len(positions), bool)
        # Padding repeats the last record of the lane whose turn it is, so hosts stay on their lanes to the end.
        real = positions < self.end
        turn = self._padding_turn(self.end)
        return np.where(real, positions, self.end - turn + (positions - self.end) % turn), real

    def deal(self, positions: np.ndarray) -> tuple[np.ndarray, ...]:
        """Returns each position's part, epoch, lane, lane place and seat."""
        if self.blend is None:
            epoch, lane, lane_place = self.orders[0].deal(positions)
            return np.zeros(len(positions), np.uint8), epoch, lane, lane_place, self.orders[0].seats[lane]
        part, cursor = self.blend.deal(positions)
        epoch, lane, lane_place, seat = (np.empty_like(positions) for _ in range(4))
        for number, where in groups(part):
            epoch[where], lane[where], lane_place[where] = self.orders[number].deal(cursor[where])
            seat[where] = self._shared_seats(self.orders[number], lane[where], lane_place[where])
        return part, epoch, lane, lane_place, seat

    def _by_seat(self, part: np.ndarray, seat: np.ndarray, steps: int) -> np.ndarray:
        """Returns, by step and row, which of the step's positions the row gets."""
        seat = seat.astype(np.uint16, copy=False).reshape(steps, -1)  # NumPy radix-sorts short integers.
        if self.by_source:
            part = part.astype(np.min_scalar_type(len(self.orders))).reshape(steps, -1)
            by_seat = np.lexsort([seat, part])
        else:
            by_seat = np.argsort(seat, axis=1, kind="stable")
        if not self.interleaved:
            return by_seat
        labels = (part.astype(np.int64) << 16 | seat) if self.by_source else seat
        return _taking_turns(by_seat, np.take_along_axis(labels, by_seat, 1))

    def _padding_turn(self, end: int) -> int:
        """Returns how many of the last positions the padding goes round."""
        if self.blend is None:
            return min(self.orders[0].lanes, end)
        # By source, the last batch needs every source's share too, or rows would move to other hosts.
        return min(self.batch_size, end - self.blend.phase(end - 1).start) if self.by_source else 1

    def _shared_seats(self, order: Order, lane: np.ndarray, lane_place: np.ndarray) -> np.ndarray:
        """Returns seats on the scale of the part with most lanes. One with fewer spreads a lane over several seats."""
        most = max(other.lanes for other in self.orders)
        if order.lanes == most or self.by_source:
            return order.seats[lane]
        # A seat with 16 bits after the point. These come from the place in the lane, to spread its records evenly.
        fraction = order.seats[lane].astype(np.int64) << 16 | bit_reverse(lane_place & 0xFFFF, 16)
        return fraction * most // order.lanes >> 16

    def lanes_of(self, part: int, rows: np.ndarray) -> np.ndarray:
        """Returns the lanes whose seats fall on the given rows, when the lanes share a batch evenly."""
        order = self.orders[part]
        if self.blend and self.by_source:
            return lanes_on(rows, self.batch_size, self.blend.first_shares, part, order)
        seats = order.seats.astype(np.int64)
        width = 2 if order.interleaved else 1
        first = seats // width * width * self.batch_size // order.lanes
        stop = -(-(seats // width + 1) * width * self.batch_size // order.lanes)
        return np.flatnonzero(np.searchsorted(rows, stop) > np.searchsorted(rows, first))


def _taking_turns(values: np.ndarray, seats: np.ndarray) -> np.ndarray:
    """Reorders each row of `values`, whose `seats` ascend, so that those on seats 2k and 2k + 1 alternate.

    The seat with more rows starts, or else the even one. What it has left over comes at the pair's end.
    """
    opens_seat = np.ones(seats.shape, bool)
    opens_seat[:, 1:] = seats[:, 1:] != seats[:, :-1]
    starts = np.flatnonzero(opens_seat)
    counts = np.diff(starts, append=seats.size)
    labels = seats.ravel()[starts]
    # By seat: whether it is the second of a pair, where its pair starts, and how many rows the other seat has.
    is_second = np.append(False, labels[1:] >> 1 == labels[:-1] >> 1) & (starts % seats.shape[1] > 0)
    others = np.where(is_second, np.roll(counts, 1), np.roll(counts * is_second, -1))
    pair_starts = starts - others * is_second
    follows = np.where(counts == others, is_second, counts < others)
    turn = np.arange(seats.size) - starts.repeat(counts)
    places = pair_starts.repeat(counts) + turn + np.minimum(turn + follows.repeat(counts), others.repeat(counts))
    out = np.empty(seats.size, values.dtype)
    out[places] = values.ravel()
    return out.reshape(values.shape)


def equal_share(batch_size: int, index: int, count: int) -> np.ndarray:
    """Returns the index-th of `count` equal ranges of rows."""
    check_divides(batch_size, count, "hosts")
    return np.arange(batch_size).reshape(count, -1)[index]


def rows_in_step(rows: np.ndarray, batch_size: int, size: int) -> np.ndarray:
    """Returns the rows of a step of `size` that lie where these do in one of `batch_size`."""
    is_ours = np.zeros(batch_size, bool)
    is_ours[rows] = True
    return np.flatnonzero(is_ours[np.arange(size) * batch_size // size])


def check_divides(batch_size: int, count: int, what: str, name: str | None = None) -> None:
    if batch_size % count:
        below = batch_size - batch_size % count
        raise Error(
            f"{name or 'batch_size'}={batch_size} is the global batch, and does not divide over {count} {what}. "
            f"Use {f'{below} or ' if below else ''}{below + count}."
        )


def union(batch_size: int, slices: Iterable[slice]) -> np.ndarray:
    """Returns the rows, ascending, that any of a host's devices holds."""
    held = np.zeros(batch_size, bool)
    for rows in slices:
        held[rows] = True
    return np.flatnonzero(held)


def hosts_of_a_lane(stream: Stream, parts: Sequence[int], hosts: int) -> float:
    """Returns how many hosts, at least 1, a lane of these parts comes to in the first steps, averaged over rows."""
    size = stream.batch_size
    steps = min(max(_SAMPLED_ROWS // size, 2), _SAMPLED_STEPS)
    rows = dataclasses.replace(stream, end=None).rows(0, steps, np.arange(size))
    ours = np.isin(rows.part, parts)
    if not ours.any():
        return 1.0
    host = np.tile(np.arange(size) * hosts // size, steps)[ours]
    _, lane = np.unique((rows.part * 2**16 + rows.lane)[ours], return_inverse=True)  # Numbered over all parts.
    visits = np.unique(lane * hosts + host)  # Each pair of a lane and a host, once.
    hosts_by_lane = np.bincount(visits // hosts)
    return float(hosts_by_lane[lane].mean())
