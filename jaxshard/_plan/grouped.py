"""Deals a stream's records to steps anew for `js.Groups`, so that each step holds one key.

A *round* is an epoch or, for some mixtures and weighted sources, a part of one. It holds the very records that it would
without groups. Each key has its records in the order in which they would have come, and cuts them into steps, of which
only the last is partial. The keys take turns as evenly as their counts of steps allow. A position counts the records
that have been delivered.

So that hosts keep to their lanes, a batch's rows are cut into *bands*, each of which draws from lanes of its own. A
*cell* is one key's records in one band. Unless a round is long, a key's bands are cut where its cells come out even. It
takes from its cells in turn, and one that runs out gets what the others have to spare. None of that depends on the
batch size. Released orders depend on these rules.
"""

import bisect
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxshard._common.digest import digest
from jaxshard._common.errors import Error
from jaxshard._common.integers import groups, ranges, scaled
from jaxshard._common.lru import LruCache
from jaxshard._common.threads import pause
from jaxshard._plan.mixture import Fork, add_counts, deal, huffman
from jaxshard._plan.stream import Rows, Stream, rows_in_step
from jaxshard.shuffle import _keyed
from jaxshard.shuffle._stratified import bit_reverse

KEYLESS = 255  # In place of a key's number, for a bad record whose key cannot be told.
# A *page* is some positions whose keys are looked up together. States count on their size.
_LEAST_PAGE = 1 << 16
_MOST_PAGES = 2048  # In a round.
_LONGEST_COUNTED = 1 << 23  # The most positions in a round that is looked through before its first step.
_SPOT_BITS = 24  # A record's *spot* has its key, and below that these bits for its lane and its time in the lane.
_HELD_BYTES = 64 << 20  # For the latest pages, at two or four bytes a position.
_HELD_ROUNDS = 4
_HELD_TOTALS = 16_384  # Rounds whose counts by key outlast them.
_HELD_STEPS = 4096

# The default bands. With more, the cells' sizes differ more; and a state has a count for each cell.
_LEAST_BANDS = 8
_RECORDS_PER_CELL = 8192
_MOST_CELLS = 1280


class PartKeys(NamedTuple):
    """What is known of one part's keys, which are numbered through all the parts."""

    of: Callable[[np.ndarray, np.ndarray], np.ndarray]  # From ids, and their epochs, to keys.
    counts: np.ndarray  # The records of each key, up to `KEYLESS`. A weighted part has those that it draws from.
    examples: dict[int, list[int]]  # By key, the first few of those.


@dataclasses.dataclass(frozen=True)
class GroupedRows(Rows):
    step: np.ndarray  # It counts from the first that was asked for.
    key: np.ndarray  # The step's.
    keyless: np.ndarray

    def steps(self, rows_per_step: int) -> np.ndarray:
        return self.step

    @property
    def keyless_rows(self) -> list[int]:
        return list(np.flatnonzero(self.keyless).tolist())


class Progress(NamedTuple):
    """How far a round has got. With it, a stream goes on without looking at the records that came before."""

    delivered: list[int]  # By key.
    before: list[int]  # By key, what had been delivered when the batch sizes last changed.
    cuts: list[int]  # By cell, its first spot, if the cells were made even.
    page: int
    tally: list[int]  # By cell, the records in the round's earlier pages.


def _bytes_of(arrays: tuple[np.ndarray, ...]) -> int:
    return sum(array.nbytes for array in arrays) + _LEAST_PAGE // 8  # So that short rounds do not pile up.


class _Tally:
    """Finds where in a round each cell's records are. It counts them page by page, outward from one that it knows."""

    def __init__(self, stream: "GroupedStream", start: int, stop: int, known: Progress | None) -> None:
        self._stream = stream
        self._start = start
        self._stop = stop
        self.page_size = max(-((start - stop) // _MOST_PAGES), _LEAST_PAGE)
        self.pages = -((start - stop) // self.page_size)
        self._cells = len(stream.keys) * stream.bands
        # The counts are known for every page between these. Threads that race only repeat each other's work.
        self._low = self._high = known.page if known else 0
        self.is_evened = stream.bands > 1 and stop - start <= _LONGEST_COUNTED
        if known and self.is_evened:
            self.cuts = np.array(known.cuts)
        self._before = {self._low: np.array(known.tally) if known else np.zeros(self._cells, np.int64)}

    def _bounds(self, page: int) -> tuple[int, int]:
        first = self._start + page * self.page_size
        return first, min(first + self.page_size, self._stop)

    def _spots(self, page: int) -> np.ndarray:
        pause()
        positions = np.arange(*self._bounds(page))
        keys, lanes = self._stream.keys_and_lanes(positions)
        width = self._stream.lane_spots
        times = scaled(positions - self._start, width, self._stop - self._start)
        return np.asarray((keys << _SPOT_BITS) + lanes * width + times, np.uint32)

    def counted(self) -> np.ndarray:
        """Returns the records of each key, by looking at them all."""
        keys = len(self._stream.keys)
        return np.sum([np.bincount(self._spots(page) >> _SPOT_BITS, minlength=keys) for page in range(self.pages)], 0)

    @functools.cached_property
    def cuts(self) -> np.ndarray:
        """Returns each cell's first spot. Cells that are even need no records to spare, which lie in many blocks."""
        stream = self._stream
        firsts = np.arange(len(stream.keys))[:, None] << _SPOT_BITS
        cuts = firsts + np.arange(stream.bands) * (stream.lanes // stream.bands * stream.lane_spots)
        if self.is_evened:
            spots = np.concatenate(list(map(self._spots, range(self.pages))))
            spots.sort()
            starts = spots.searchsorted(firsts.astype(np.uint32))
            totals = np.diff(starts, axis=0, append=len(spots))
            ranks = self._dues(totals).cumsum(1)[:, :-1]
            last = firsts + (1 << _SPOT_BITS) - 1
            cuts[:, 1:] = np.where(ranks < totals, spots.take(starts + ranks, mode="clip"), last)
        return np.asarray(cuts.ravel())

    def _dues(self, total: Any) -> np.ndarray:
        """Returns, by band, how many of a key's records fall to it."""
        bands = self._stream.bands
        return np.asarray((total - np.argsort(self._stream.band_by_turn) + bands - 1) // bands)

    def _sorted(self, page: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns a page's places, sorted by cell, and where each cell's begin among them."""

        def sort(bounds: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
            cells = (self.cuts.searchsorted(self._spots(page), "right") - 1).astype(np.uint16)
            starts = np.append(0, np.bincount(cells, minlength=self._cells).cumsum())
            return np.argsort(cells, kind="stable").astype(np.min_scalar_type(len(cells) - 1)), starts

        return self._stream.sorted_pages.get(self._bounds(page), sort)

    def before(self, page: int) -> np.ndarray:
        """Returns, by cell, the records in the pages before this one."""
        known = self._before
        if self._stream.keyed_by_part and page not in known:
            known[page] = self._stream.drawn(self._start, min(self._start + page * self.page_size, self._stop))
        while page not in known:
            low, high = self._low, self._high
            if page > high:
                known[high + 1] = known[high] + np.diff(self._sorted(high)[1])
                self._high = high + 1
            elif page < low:
                known[low - 1] = known[low] - np.diff(self._sorted(low - 1)[1])
                self._low = low - 1
        return known[page]

    def _page_of(self, cell: int, rank: int) -> int:
        """Returns the page that holds a cell's record of this rank, or `pages` if it has too few."""
        low, high = (0, self.pages) if self._stream.keyed_by_part else (self._low, self._high)
        while self.before(low)[cell] > rank:
            low -= 1
        while high < self.pages and self.before(high)[cell] <= rank:
            high += 1
        return low + bisect.bisect_right(range(low, high + 1), rank, key=lambda page: self.before(page)[cell]) - 1

    def _in_cell(self, cell: int, ranks: np.ndarray) -> np.ndarray:
        """Returns the positions of a cell's records of some ascending ranks, as far as it has them."""
        found = [ranks[:0]]
        while len(ranks) and (page := self._page_of(cell, int(ranks[0]))) < self.pages:
            places, starts = self._sorted(page)
            ours = places[starts[cell] : starts[cell + 1]]
            first = self.before(page)[cell]
            count = ranks.searchsorted(first + len(ours))
            found.append(ours[ranks[:count] - first].astype(np.int64) + (self._start + page * self.page_size))
            ranks = ranks[count:]
        return np.concatenate(found)

    def positions(self, key: int, first: int, stop: int) -> np.ndarray:
        """Returns where a range of a key's records would have come without groups."""
        bands = self._stream.bands
        out = np.empty(stop - first, np.int64)
        for place in range(min(bands, stop - first)):
            band = int(self._stream.band_by_turn[(first + place) % bands])
            ranks = np.arange(first + place, stop, bands) // bands
            own = self._in_cell(key * bands + band, ranks)
            out[place::bands] = own if len(own) == len(ranks) else [*own, *self._spare(key, band, ranks[len(own) :])]
        return out

    def _spare(self, key: int, band: int, ranks: np.ndarray) -> np.ndarray:
        """Returns the positions that stand in for ranks that a cell lacks. They are one run, from few blocks."""
        bands = self._stream.bands
        sizes = self.before(self.pages)[key * bands : (key + 1) * bands]
        dues = self._dues(sizes.sum())
        places = np.maximum(dues - sizes, 0)[:band].sum() + ranks - sizes[band]  # Among all that are to spare.
        ends = np.maximum(sizes - dues, 0).cumsum()
        givers = groups(ends.searchsorted(places, "right"))
        return np.concatenate([self._in_cell(key * bands + n, places[at] - ends[n] + sizes[n]) for n, at in givers])


class Round:
    """The steps of one round, from where the present batch sizes began."""

    def __init__(self, stream: "GroupedStream", start: int, stop: int) -> None:
        self._stream = stream
        self.start = start
        self.stop = stop
        known = stream.progress if start == stream.origin else None
        self._before = np.array(known.before) if known else np.zeros(len(stream.keys), np.int64)
        self._sizes = np.array(stream.sizes)
        self._tally = _Tally(stream, start, stop, known)
        self._step_by_position: LruCache[int, int] = LruCache(_HELD_STEPS)

    @functools.cached_property
    def totals(self) -> np.ndarray:
        """Returns the records of each key."""

        def count(bounds: tuple[int, int]) -> np.ndarray:
            totals = self._stream.stated_totals(*bounds)
            return self._tally.counted() if totals is None else totals

        return self._stream.known_totals.get((self.start, self.stop), count)

    @functools.cached_property
    def steps_by_key(self) -> tuple[int, ...]:
        left = self.totals - self._before
        return tuple((-(-left // self._sizes) if self._stream.pad else left // self._sizes).tolist())

    @functools.cached_property
    def steps(self) -> int:
        return sum(self.steps_by_key)

    @functools.cached_property
    def _turns(self) -> Fork | int:
        return huffman(self.steps_by_key)

    @functools.cached_property
    def _first_turn(self) -> int:
        """Returns where in their cycle the turns begin. Were it fixed, frequent new weights would starve rare keys."""
        return _keyed.key("groups", self._stream.orders[0].seed, self.start) % self.steps

    def _turns_before(self, step: int) -> np.ndarray:
        counts = np.zeros(len(self._sizes), np.int64)
        add_counts(self._turns, self._first_turn + step, counts)
        return counts

    @functools.cached_property
    def _skipped_turns(self) -> np.ndarray:
        return self._turns_before(0)

    def _delivered(self, step: int) -> np.ndarray:
        """Returns, by key, the records that come before a step."""
        if not step:
            return self._before
        taken = self._turns_before(step) - self._skipped_turns
        return np.asarray(np.minimum(self._before + taken * self._sizes, self.totals))

    def position_of(self, step: int) -> int:
        """Returns the position before a step. After the last one, the records that were dropped count too."""
        position = self.stop if step and step == self.steps else self.start + int(self._delivered(step).sum())
        self._step_by_position.get(position, lambda _: step)
        return position

    def step_at(self, position: int) -> int:
        if position == self.start:
            return 0
        search = functools.partial(bisect.bisect_left, range(self.steps), key=self.position_of)
        return self._step_by_position.get(position, search)

    def delivered(self, position: int) -> np.ndarray:
        return self._delivered(self.step_at(position))

    def progress(self, position: int) -> Progress:
        tally = self._tally
        page = (position - self.start) // tally.page_size
        delivered = self.delivered(position).tolist()
        cuts = tally.cuts.tolist() if tally.is_evened else []
        return Progress(delivered, self._before.tolist(), cuts, page, tally.before(page).tolist())

    @property
    def reach(self) -> float:
        """Returns about the most positions by which the records of a key that is not rare come early or late."""
        return 4 * math.sqrt((self.stop - self.start) * self._stream.bands * len(self._sizes))

    def _keys_of(self, steps: range) -> np.ndarray:
        keys = np.empty(len(steps), np.uint8)
        for key, where, _ in deal(self._turns, np.arange(steps.start, steps.stop) + self._first_turn):
            keys[where] = key
        return keys

    def rows(self, steps: range, rows: np.ndarray, numbered_from: int) -> GroupedRows:
        """Returns what `Stream.rows` does, for some of its steps."""
        stream = self._stream
        keys = self._keys_of(steps)
        delivered = self._delivered(steps.start)
        sizes = self._sizes[keys]
        step = np.arange(len(steps)).repeat(sizes)
        positions, turns = np.empty((2, len(step)), np.int64)
        is_ours = np.zeros(len(step), bool)
        for key, where in groups(keys):
            places = ranges((sizes.cumsum() - sizes)[where], sizes[where])
            turns[places] = wanted = delivered[key] + np.arange(len(places))
            # Filler repeats the last record of the lane whose turn it is, so hosts stay on their lanes.
            total = int(self.totals[key])
            lanes = min(stream.lanes, total)
            wanted = np.where(wanted < total, wanted, total - lanes + (wanted - total) % lanes)
            first = int(wanted.min())
            positions[places] = self._tally.positions(key, first, int(wanted.max()) + 1)[wanted - first]
            is_ours[places.reshape(-1, stream.sizes[key])[:, stream.rows_of(key, rows)]] = True
        part, epoch, lane, lane_place, seat = stream.deal(positions)
        by_seat = np.lexsort(
            [seat // (2 if stream.interleaved else 1), stream.band_by_turn[turns % stream.bands], step]
        )
        ours = by_seat[is_ours]
        part, epoch, lane, lane_place, step = (values[ours] for values in (part, epoch, lane, lane_place, step))
        ids = stream.ids(part, epoch, lane, lane_place)
        real = turns[ours] < self.totals[keys[step]]
        keyless = stream.keys_of(part, ids, epoch) == KEYLESS if stream.has_keyless else np.zeros(len(ids), bool)
        return GroupedRows(part, ids, epoch, lane, lane_place, real, step + numbered_from, keys[step], keyless)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupedStream(Stream):
    """A stream whose steps each have their key's number of rows. Rows are asked for on the scale of `batch_size`."""

    keys: tuple[Any, ...]  # As users know them, by number.
    sizes: tuple[int, ...]  # By key, the rows in a step.
    parts: Sequence[PartKeys]
    identity: str  # The digest of the records' keys.
    keyed_by_part: bool  # Whether each part is a key, with the same number.
    epoch_length: int
    pinned_bands: int | None = None
    epoch_end: int = 0  # Any position at which an epoch ends. It is 0 unless a mixture was steered.
    origin: int = 0  # Where a round starts. No earlier position is asked for.
    progress: Progress | None = None  # In that round, if it was restored.

    @property
    def grouped(self) -> "GroupedStream":
        return self

    @property
    def by_source(self) -> bool:
        return False

    @functools.cached_property
    def lanes(self) -> int:
        """Returns the most lanes of any part. A pair of lanes that take turns counts as one."""
        return max(max(order.lanes for order in self.orders) // (2 if self.interleaved else 1), 1)

    @property
    def lane_spots(self) -> int:
        return (1 << _SPOT_BITS) // self.lanes

    @functools.cached_property
    def bands(self) -> int:
        """Returns how many bands a batch has: one a lane, if the cells are then large enough."""
        if self.keyed_by_part:  # A part's lanes take turns exactly, so sorting a step by seat is enough.
            return 1
        cells = min(self.epoch_length // _RECORDS_PER_CELL, _MOST_CELLS)
        most = max(cells // len(self.keys), _LEAST_BANDS)
        return self.pinned_bands or next(count for count in range(most, 0, -1) if not self.lanes % count)

    @functools.cached_property
    def band_by_turn(self) -> np.ndarray:
        """Returns the bands in an order in which any few in a row are spread evenly over the batch."""
        return np.argsort(bit_reverse(np.arange(self.bands), self.bands.bit_length()))

    @functools.cached_property
    def _stated(self) -> np.ndarray:
        """Returns `PartKeys.counts` by part."""
        return np.array([each.counts for each in self.parts])

    @property
    def has_keyless(self) -> bool:
        return bool(self._stated[:, KEYLESS].any())

    @functools.cached_property
    def _stand_in(self) -> int:
        """Returns the key in whose steps the keyless records are masked. It is the commonest."""
        return int(self._stated[:, :KEYLESS].sum(0).argmax())

    def keys_of(self, part: np.ndarray, ids: np.ndarray, epoch: np.ndarray) -> np.ndarray:
        keys = np.empty(len(ids), np.uint8)
        for number, where in groups(part):
            keys[where] = self.parts[number].of(ids[where], epoch[where])
        return keys

    def keys_and_lanes(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the keys of the records that these positions would have without groups, and their lanes by seat."""
        part, epoch, lane, lane_place, seat = self.deal(positions)
        keys = part
        if not self.keyed_by_part:
            keys = self.keys_of(part, self.ids(part, epoch, lane, lane_place), epoch)
            keys[keys == KEYLESS] = self._stand_in
        return keys.astype(np.int64), seat.astype(np.int64) * self.lanes // max(order.lanes for order in self.orders)

    def drawn(self, start: int, stop: int) -> np.ndarray:
        """Returns the records that each part would give between two positions without groups."""
        return np.asarray(np.subtract(Stream.cursors(self, stop), Stream.cursors(self, start)))

    def stated_totals(self, start: int, stop: int) -> np.ndarray | None:
        """Returns each key's records between two positions, unless it takes looking at each position to tell."""
        drawn = self.drawn(start, stop)
        if self.keyed_by_part:
            return drawn
        records = np.array([order.records for order in self.orders])
        partial = (drawn % records > 0) | (np.array(Stream.cursors(self, start)) % records > 0)
        partial[list(self.redrawn)] = True
        if (partial & (drawn > 0)).any():
            return None
        totals = drawn // records @ self._stated
        totals[self._stand_in] += totals[KEYLESS]
        return np.asarray(totals[: len(self.keys)])

    @functools.cached_property
    def known_totals(self) -> LruCache[tuple[int, int], np.ndarray]:
        return LruCache(_HELD_TOTALS)

    @functools.cached_property
    def sorted_pages(self) -> LruCache[tuple[int, int], tuple[np.ndarray, np.ndarray]]:
        return LruCache(_HELD_BYTES, _bytes_of)

    @functools.cached_property
    def _rounds(self) -> LruCache[tuple[int, int], Round]:
        return LruCache(_HELD_ROUNDS)

    @functools.cached_property
    def _phase_starts(self) -> list[int]:
        return [start for start, _ in self.blend.curriculum] if self.blend else [0]

    def _has_whole_epochs(self, position: int) -> bool:
        """Tells whether an epoch of the weights at a position has a count of each key that can be known beforehand."""
        shares = self.blend.phase(position).shares if self.blend else (1,)
        pairs = zip(shares, self.orders, strict=True)
        are_whole = not any(self.epoch_length * share % (sum(shares) * order.records) for share, order in pairs)
        return self.keyed_by_part or (are_whole and not self.redrawn)

    def round_at(self, position: int) -> Round:
        epoch_start = position - (position - self.epoch_end) % self.epoch_length
        phase = bisect.bisect_right(self._phase_starts, position)
        start = max(epoch_start, self._phase_starts[phase - 1], self.origin)
        stop = min([epoch_start + self.epoch_length, *self._phase_starts[phase : phase + 1]])
        if self.epoch_length > _LONGEST_COUNTED and not self._has_whole_epochs(position):
            length = -(-self.epoch_length // -(-self.epoch_length // _LONGEST_COUNTED))
            first = position - (position - epoch_start) % length
            start, stop = max(start, first), min(stop, first + length)
        return self._rounds.get((start, stop), lambda bounds: Round(self, *bounds))

    def _is_like_the_rest(self, round_: Round) -> bool:
        """Tells whether a round is a whole epoch, and all later ones have as many records of each key."""
        length = self.epoch_length
        if round_.stop - round_.start < length or round_.start < self._phase_starts[-1]:
            return False
        if round_.start == self.origin and self.progress:
            return False
        whole_periods = not self.blend or not length % sum(self.blend.phase(round_.start).shares)
        return whole_periods and self.stated_totals(round_.start, round_.stop) is not None

    def _rounds_from(self, position: int) -> Iterator[tuple[Round, int]]:
        """Yields the run's rounds from a position on, each with the first of its steps that is still to come."""
        while self.end is None or position < self.end:
            round_ = self.round_at(position)
            if not round_.steps and round_.stop - round_.position_of(0) == self.epoch_length:
                raise Error(
                    "No key of Groups has a whole batch of records in an epoch, so remainder='drop' leaves no step. "
                    "Pass remainder='pad', or use smaller batches."
                )
            yield round_, round_.step_at(position)
            position = round_.stop

    def steps(self, position: int) -> int | None:
        return None if self.end is None else self.steps_between(position, self.end)

    def steps_between(self, position: int, stop: int) -> int:
        count = 0
        for round_, first in self._rounds_from(position) if position < stop else ():
            if stop < round_.stop:
                return count + round_.step_at(stop) - first
            count += round_.steps - first
            if stop == round_.stop:
                break
            if self._is_like_the_rest(round_):
                epochs = (stop - round_.stop) // self.epoch_length
                return count + epochs * round_.steps + self.round_at(stop).step_at(stop)
        return count

    def after(self, position: int, steps: int) -> int:
        for round_, first in self._rounds_from(position) if steps else ():
            if first + steps <= round_.steps:
                return round_.position_of(first + steps)
            steps -= round_.steps - first
            if self._is_like_the_rest(round_):
                epochs, steps = divmod(steps, round_.steps)
                position = round_.stop + epochs * self.epoch_length
                return self.after(position, steps) if self.end is None or position < self.end else self.end
            position = round_.stop
        return position

    def cursors(self, position: int) -> list[int]:
        """Returns each part's own position. Inside a round that is only near the truth, unless parts are keys."""
        round_ = self.round_at(position)
        if not self.keyed_by_part:
            return super().cursors(position)
        return list((super().cursors(round_.start) + round_.delivered(position)).tolist())

    def rows_of(self, key: int, rows: np.ndarray) -> np.ndarray:
        """Returns the rows of a key's step that these stand for."""
        return rows_in_step(rows, self.batch_size, self.sizes[key])

    def _pieces(self, position: int, steps: int) -> Iterator[tuple[Round, range]]:
        for round_, first in self._rounds_from(position):
            if piece := range(first, min(first + steps, round_.steps)):
                yield round_, piece
            if not (steps := steps - len(piece)):
                return

    def rows(self, position: int, steps: int, rows: np.ndarray) -> GroupedRows:
        pieces = list(self._pieces(position, steps))
        firsts = itertools.accumulate((len(piece) for _, piece in pieces), initial=0)
        columns = [vars(round_.rows(piece, rows, next(firsts))).values() for round_, piece in pieces]
        return GroupedRows(*map(np.concatenate, zip(*columns, strict=True)))

    def restored(self, bands: int, *progress: Any) -> "GroupedStream":
        """Returns the stream with a state's bands, and its `Progress` in the round at `origin`."""
        return dataclasses.replace(self, pinned_bands=bands, progress=Progress(*progress))

    def follows(self, fresh: "GroupedStream") -> bool:
        """Tells whether it was restored into the steps that a fresh stream has, if that has the same weights."""
        has_resized = self.progress and any(self.progress.before)
        return self.bands == fresh.bands and fresh.round_at(self.origin).start == self.origin and not has_resized

    def digests(self, position: int) -> dict[str, str]:
        """Returns digests of what decides the round at a position: the keys, the records, and the steps."""
        round_ = self.round_at(position)
        phase = self.blend and self.blend.phase(round_.start)
        turns = phase and (phase.start, phase.shares, phase.layout, Stream.cursors(self, round_.start))
        return {
            "keys": self.identity,
            "records": digest(round_.stop, turns, [order.seed for order in self.orders]),
            "steps": digest(self.sizes, self.pad),
        }

    @property
    def facts(self) -> dict[str, Any]:
        """Returns all that the hosts must agree on."""
        return {"keys": self.identity, "batch sizes": list(self.sizes), "bands": self.bands, "origin": self.origin}
