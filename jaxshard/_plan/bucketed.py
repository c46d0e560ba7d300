"""Sorts a stream's steps anew for `js.Buckets`, so that each holds records of like length.

A *sort window*, here the only kind of window, is some consecutive steps that lie wholly in one epoch. A step across an
epoch's end is a window of its own. Records move only within their window, so every epoch keeps its own, and no window
depends on where the run ends. Inside a window, the records that were delivered are not those before the position.

A batch's rows are cut into *bands*, and records move only within their band. So a host whose rows are whole bands
gets the records, and reads the blocks, that it would without buckets. Released orders depend on these rules.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxshard._common.integers import floor_power, groups
from jaxshard._common.lru import LruCache
from jaxshard._plan.stream import Rows, Stream
from jaxshard.shuffle import _keyed

# From a part's record ids, and their epochs, to their buckets, which count from 0.
BucketsOf = Callable[[np.ndarray, np.ndarray], np.ndarray]

RECORDS_PER_BAND = 16_384  # In a window. With fewer, the bands differ more in their lengths, which costs padding.
_LEAST_BANDS = 8
_HELD_WINDOWS = 3


@dataclasses.dataclass(frozen=True)
class BucketedRows(Rows):
    length: np.ndarray  # What the row's step is padded to.


@dataclasses.dataclass(frozen=True)
class SortWindow:
    """One window's rows, once they are sorted into steps."""

    start: int
    steps: int
    rows: BucketedRows  # Those of all hosts.
    least_size: int  # The sum of its rows' lengths, if each were padded only to its own bucket's.

    @functools.cached_property
    def digests(self) -> np.ndarray:
        """Returns, for each count of steps, a digest of the records that they hold between them."""
        rows = self.rows
        hashes = _keyed.hashed(_keyed.hashed(_keyed.hashed(1, rows.part), rows.epoch), rows.ids)
        # Sums, so that the order of the records makes no difference.
        return np.cumsum(np.append(np.uint64(0), hashes.reshape(self.steps, -1).sum(1)))

    def pick(self, steps: range, rows: np.ndarray) -> BucketedRows:
        """Returns the given rows of some of its steps, which count from the window's first."""
        batch_size = len(self.rows) // self.steps
        return self.rows[(np.arange(steps.start, steps.stop)[:, None] * batch_size + rows).ravel()]


@dataclasses.dataclass(frozen=True, kw_only=True)
class BucketedStream(Stream):
    """A stream whose `rows` come from sorted windows. It caches the last few that it has sorted."""

    lengths: tuple[int, ...]  # By bucket, ascending.
    buckets_of: Sequence[BucketsOf]  # By part.
    identity: Sequence[str]  # The digests of the records' lengths.
    window: int  # The most records in a window.
    epoch_length: int
    epoch_end: int = 0  # Any position at which an epoch ends. It is 0 unless a mixture was steered.
    origin: int = 0  # Where these windows began, if a run had others before.

    @property
    def sorting(self) -> "BucketedStream":
        return self

    @property
    def settings(self) -> dict[str, Any]:
        """Returns the settings that a state stores by name."""
        return {"batch_size": self.batch_size, "lengths": list(self.lengths), "window": self.window}

    @property
    def facts(self) -> dict[str, Any]:
        """Returns all that the hosts must agree on."""
        return self.settings | {"origin": self.origin, "records' lengths": self.identity}

    @property
    def window_steps(self) -> int:
        return max(min(self.window, self.epoch_length) // self.batch_size, 1)

    @property
    def lanes(self) -> int:
        """Returns the most lanes of any part. Where rows are sorted by source first, each row counts as a lane.

        A pair of lanes that take turns counts as one.
        """
        if self.by_source:
            return self.batch_size
        return max(order.lanes for order in self.orders) // (2 if self.interleaved else 1)

    @property
    def bands(self) -> int:
        """Returns how many bands a batch's rows are cut into: one a lane, if the window has enough records."""
        affordable = max(self.window_steps * self.batch_size // RECORDS_PER_BAND, _LEAST_BANDS)
        return min(floor_power(affordable), self.lanes, self.batch_size)

    def bounds(self, position: int) -> tuple[int, int]:
        """Returns the first position, and the count of steps, of the window at `position`."""
        within = (position - self.epoch_end) % self.epoch_length
        # The steps that lie wholly in this epoch: before this one, and from this one on.
        before = min(within, position - self.origin) // self.batch_size
        ahead = (self.epoch_length - within) // self.batch_size
        if not ahead:  # The step lies across the epoch's end.
            return position, 1
        # An epoch's windows are of even sizes, so that the last is not a small one.
        steps = before + ahead
        windows = -(-steps // self.window_steps)
        number = ((before + 1) * windows - 1) // steps
        first = number * steps // windows
        stop = (number + 1) * steps // windows
        return position - (before - first) * self.batch_size, stop - first

    def delivered(self, position: int) -> str:
        """Returns a digest of the records that the window at `position` has given before it."""
        steps = (position - self.bounds(position)[0]) // self.batch_size
        return f"{self.window_at(position).digests[steps] if steps else 0:016x}"

    def resumed(self, origin: int, epoch_end: int, window_start: int | None) -> Stream:
        """Returns the stream with a state's windows. If `window_start` is given, one starts there."""
        stream = dataclasses.replace(self, origin=origin, epoch_end=epoch_end)
        if window_start is not None and stream.bounds(window_start)[0] != window_start:
            stream = dataclasses.replace(stream, origin=window_start)
        unchanged = (stream.origin, stream.epoch_end) == (self.origin, self.epoch_end)
        return self if unchanged else stream  # `self` has its sorted windows cached.

    @functools.cached_property
    def _windows(self) -> LruCache[tuple[int, int], SortWindow]:
        return LruCache(_HELD_WINDOWS * self.window_steps + _HELD_WINDOWS, operator.attrgetter("steps"))

    def window_at(self, position: int) -> SortWindow:
        """Returns the window of the step at `position`."""
        return self._windows.get(self.bounds(position), self._sorted)

    def _sorted(self, bounds: tuple[int, int]) -> SortWindow:
        """Plans a window as if there were no buckets, looks up its records' buckets, and moves them between steps."""
        start, steps = bounds
        past_the_end = self.end is not None and start >= self.end  # A state may come from a longer run.
        stream = dataclasses.replace(self, end=None) if past_the_end else self
        plain = Stream.rows(stream, start, steps, np.arange(self.batch_size))
        bucket = np.empty(len(plain), np.uint8)
        for part, where in groups(plain.part):
            bucket[where] = self.buckets_of[part](plain.ids[where], plain.epoch[where])

        places = self._arranged(bucket, steps)
        lengths = np.array(self.lengths, np.int32)[bucket]
        step_lengths = lengths[places].max(1)
        rows = BucketedRows(**vars(plain[places.ravel()]), length=step_lengths.repeat(self.batch_size))
        return SortWindow(start, steps, rows, int(lengths.sum(dtype=np.int64)))

    def _arranged(self, bucket: np.ndarray, steps: int) -> np.ndarray:
        """Returns, by step and row, the place in the unsorted window of the record that goes there."""
        size = self.batch_size
        places = np.arange(len(bucket)).reshape(steps, size)
        for _, rows in groups(np.arange(size) * self.bands // size):
            unsorted = places[:, rows].ravel()
            ours = unsorted[np.argsort(bucket[unsorted], kind="stable")].reshape(steps, -1)
            # Where a band has several lanes, rows keep their seats as far as they can, for hosts that share it.
            seats = ours % size if self.bands < self.lanes else ours
            places[:, rows] = np.take_along_axis(ours, np.argsort(seats, axis=1, kind="stable"), 1)
        # Steps come in the order of their records, which spreads each length over the window, and the reading too.
        return places[np.argsort(places.sum(1), kind="stable")]

    def _rows_by_window(self, position: int, steps: int, rows: np.ndarray) -> Iterator[BucketedRows]:
        while steps:
            window = self.window_at(position)
            first = (position - window.start) // self.batch_size
            count = min(steps, window.steps - first)
            yield window.pick(range(first, first + count), rows)
            position += count * self.batch_size
            steps -= count

    def rows(self, position: int, steps: int, rows: np.ndarray) -> BucketedRows:
        pieces = [vars(piece).values() for piece in self._rows_by_window(position, steps, rows)]
        return BucketedRows(*map(np.concatenate, zip(*pieces, strict=True)))

    def typical_ids(self, part: int, rows: np.ndarray) -> np.ndarray:
        """Returns the records of a part that these rows may get in a window in the middle of an epoch."""
        order = self.orders[part]
        share = self.largest_share(part)
        count = min(int(self.window_steps * self.batch_size * share) + 1, order.records)
        epoch, lane, lane_place = order.deal((order.records - count) // 2 + np.arange(count))
        band = np.arange(self.batch_size) * self.bands // self.batch_size
        rows_of_our_bands = np.flatnonzero(np.isin(band, band[rows]))
        ours = np.isin(lane, self.lanes_of(part, rows_of_our_bands))
        return order.ids(epoch[ours], lane[ours], lane_place[ours])
