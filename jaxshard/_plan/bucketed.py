"""The order under `js.Buckets`: a stream whose steps are sorted anew, so that each holds records of like length.

A *window* is a run of steps that lie wholly in one epoch. A step across an epoch's end is a window of its own. Records
move only within their window, so every epoch keeps its own, and no window depends on where the run ends.

A batch's rows are cut into *groups*, and records move only within their group. So a host whose rows are whole groups
gets the records, and reads the blocks, that it would without buckets. Released orders depend on these rules.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxshard._integers import groups
from jaxshard._lru import LruCache
from jaxshard._plan.stream import Rows, Stream
from jaxshard.shuffle import _keyed

# From a part's record ids, and their epochs, to their buckets, which count from 0.
BucketsOf = Callable[[np.ndarray, np.ndarray], np.ndarray]

RECORDS_PER_GROUP = 16_384  # In a window. With fewer, the groups differ more in their lengths, which costs padding.
_LEAST_GROUPS = 8
_HELD_WINDOWS = 3


@dataclasses.dataclass(frozen=True)
class BucketedRows(Rows):
    length: np.ndarray  # What the row's step is padded to.

    def __getitem__(self, where: slice | np.ndarray) -> "BucketedRows":
        return BucketedRows(*(values[where] for values in vars(self).values()))


@dataclasses.dataclass(frozen=True)
class Window:
    start: int
    steps: int
    rows: BucketedRows  # Of all hosts.
    least_size: int  # The sum of its rows' lengths, if each were padded only to its own bucket's.

    @functools.cached_property
    def digests(self) -> np.ndarray:
        """For each count of steps, a digest of the records that they hold between them."""
        rows = self.rows
        hashes = _keyed.hashed(_keyed.hashed(_keyed.hashed(1, rows.part), rows.epoch), rows.ids)
        return np.cumsum(np.append(np.uint64(0), hashes.reshape(self.steps, -1).sum(1)))

    def of(self, steps: range, rows: np.ndarray) -> BucketedRows:
        batch_size = len(self.rows) // self.steps
        return self.rows[(np.arange(steps.start, steps.stop)[:, None] * batch_size + rows).ravel()]


@dataclasses.dataclass(frozen=True, kw_only=True)
class BucketedStream(Stream):
    lengths: tuple[int, ...]  # By bucket, ascending.
    buckets_of: Sequence[BucketsOf | None]  # By part. None for one that is never drawn.
    identity: Sequence[str]  # Of the records' lengths.
    window: int  # The most records in a window.
    epoch_length: int
    epoch_end: int = 0  # Any position at which an epoch ends. Only a mixture that was steered has another than 0.
    origin: int = 0  # Where these windows began, if a run had others before.

    @property
    def window_steps(self) -> int:
        return max(min(self.window, self.epoch_length) // self.batch_size, 1)

    @property
    def lanes(self) -> int:
        """Or, where rows are sorted by source first, as many as there are rows."""
        return self.batch_size if self.by_source else max(order.lanes for order in self.orders)

    @property
    def groups(self) -> int:
        """As many as there are lanes, if the window has enough records for each."""
        affordable = max(self.window_steps * self.batch_size // RECORDS_PER_GROUP, _LEAST_GROUPS)
        return min(1 << (affordable.bit_length() - 1), self.lanes, self.batch_size)

    def bounds(self, position: int) -> tuple[int, int]:
        """The first position, and the count of steps, of the window of the step at `position`."""
        within = (position - self.epoch_end) % self.epoch_length
        before = min(within, position - self.origin) // self.batch_size
        ahead = (self.epoch_length - within) // self.batch_size
        if not ahead:
            return position, 1
        # An epoch's windows are of even sizes, so that the last is not a small one.
        steps = before + ahead
        windows = -(-steps // self.window_steps)
        number = ((before + 1) * windows - 1) // steps
        first = number * steps // windows
        return position - (before - first) * self.batch_size, (number + 1) * steps // windows - first

    def with_windows(self, origin: int, epoch_end: int) -> "BucketedStream":
        """If nothing changes it is this one, which holds the windows that it has sorted."""
        if (origin, epoch_end) == (self.origin, self.epoch_end):
            return self
        return dataclasses.replace(self, origin=origin, epoch_end=epoch_end)

    def with_window_from(self, position: int) -> "BucketedStream":
        """One in which a window starts at `position`."""
        return self if self.bounds(position)[0] == position else self.with_windows(position, self.epoch_end)

    @functools.cached_property
    def _windows(self) -> LruCache[tuple[int, int], Window]:
        return LruCache(_HELD_WINDOWS * self.window_steps + _HELD_WINDOWS, _steps_in)

    def window_at(self, position: int) -> Window:
        return self._windows.get(self.bounds(position), self._sorted)

    def _sorted(self, bounds: tuple[int, int]) -> Window:
        start, steps = bounds
        size = self.batch_size
        past_the_end = self.end is not None and start >= self.end  # A state may come from a longer run.
        plain = Stream.rows(
            dataclasses.replace(self, end=None) if past_the_end else self, start, steps, np.arange(size)
        )
        bucket = np.empty(len(plain), np.uint8)
        for part, where in groups(plain.part):
            buckets_of = self.buckets_of[part]
            assert buckets_of
            bucket[where] = buckets_of(plain.ids[where], plain.epoch[where])

        # `places` is by step and row, and holds places in the plain window.
        places = np.arange(len(plain)).reshape(steps, size)
        for _, rows in groups(np.arange(size) * self.groups // size):
            unsorted = places[:, rows].ravel()
            ours = unsorted[np.argsort(bucket[unsorted], kind="stable")].reshape(steps, -1)
            # Where a group has several lanes, rows keep their seats as far as they can, for hosts that share it.
            seats = ours % size if self.groups < self.lanes else ours
            places[:, rows] = np.take_along_axis(ours, np.argsort(seats, axis=1, kind="stable"), 1)
        # Steps come in the order of their records, which spreads each length over the window, and the reading too.
        places = places[np.argsort(places.sum(1), kind="stable")]
        lengths = np.array(self.lengths, np.int32)[bucket]
        arranged = BucketedRows(**vars(plain[places.ravel()]), length=lengths[places].max(1).repeat(size))
        return Window(start, steps, arranged, int(lengths.sum(dtype=np.int64)))

    def _pieces(self, position: int, steps: int, rows: np.ndarray) -> Iterator[BucketedRows]:
        while steps:
            window = self.window_at(position)
            first = (position - window.start) // self.batch_size
            count = min(steps, window.steps - first)
            yield window.of(range(first, first + count), rows)
            position += count * self.batch_size
            steps -= count

    def rows(self, position: int, steps: int, rows: np.ndarray) -> BucketedRows:
        pieces = [vars(piece).values() for piece in self._pieces(position, steps, rows)]
        return BucketedRows(*map(np.concatenate, zip(*pieces, strict=True)))

    def typical_ids(self, part: int, rows: np.ndarray) -> np.ndarray:
        """The records of a part that these rows may get in a window in the middle of an epoch. It needs no lengths."""
        order = self.orders[part]
        curriculum = self.blend.curriculum if self.blend else [(0, (1,))]
        share = max(shares[part] / sum(shares) for _, shares in curriculum)
        count = min(int(self.window_steps * self.batch_size * share) + 1, order.records)
        epoch, lane, rank = order.deal((order.records - count) // 2 + np.arange(count))
        group = np.arange(self.batch_size) * self.groups // self.batch_size
        ours = np.isin(lane, self.lanes_of(part, np.flatnonzero(np.isin(group, group[rows]))))
        return order.ids(epoch[ours], lane[ours], rank[ours])


def _steps_in(window: Window) -> int:
    return window.steps
