"""A short cut to the same rows, for `Stratified` over many narrow records.

Picking each row out of its block costs more than decoding it. So each block is put in one epoch's order as it is
read, and what a lane gives next is then a slice of it. Most chunks never need their record ids.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxshard._common.columns import Columns
from jaxshard._common.integers import distinct, firsts, groups
from jaxshard._loader.chunk import Chunk
from jaxshard._plan.stream import Stream
from jaxshard._views.fetch import BlockCache, Request, bytes_of_rows
from jaxshard._views.footprint import BlockSet, Footprint
from jaxshard._views.gather import RowMajor, gather
from jaxshard._views.view import Block, Costs, Stored
from jaxshard.shuffle._stratified import StratifiedOrder

_WIDEST_RECORD = 1024  # Bytes.
_LEAST_BLOCK = 4096  # Records.
_MOST_GROWTH = 4  # How many times as large as a stored block a weighted view's may be.


class _Spans(NamedTuple):
    """Some of an epoch's permuted blocks, with a start and a stop in each."""

    stored: Stored
    blocks: np.ndarray
    starts: np.ndarray
    stops: np.ndarray


def chunk_maker(stream: Stream, footprints: Sequence[Footprint]) -> Callable[..., Chunk]:
    """Makes chunks that take this short cut where it is faster, and plain ones elsewhere."""
    order = stream.orders[0]
    view = footprints[0].view
    if stream.blend or not isinstance(order, StratifiedOrder) or not footprints[0].reads_blocks:
        return Chunk
    if view.slow_to_make or view.record_bytes > _WIDEST_RECORD or view.block_sizes.mean() < _LEAST_BLOCK:
        return Chunk
    stored, homes = footprints[0].homes(np.arange(len(view.block_sizes)))
    if view.record_bytes > stored.record_bytes or not _can_stand_in(footprints[0], stored, homes):
        return Chunk
    memory, read_bytes, requests = (cost[homes] for cost in stored.costs)
    costs = Costs(memory * (view.block_sizes / stored.block_sizes[homes]), read_bytes, requests)
    # An epoch lives as long as any of its blocks is planned or held.
    epochs: weakref.WeakValueDictionary[int, _Permuted] = weakref.WeakValueDictionary()

    def permuted(epoch: int) -> _Permuted:
        draw = stream.first_draw + epoch
        return epochs.get(epoch) or epochs.setdefault(epoch, _Permuted(footprints[0], order, epoch, draw, costs))

    return functools.partial(PermutedChunk, order=order, permuted=permuted)


def _can_stand_in(footprint: Footprint, stored: Stored, homes: np.ndarray) -> bool:
    """Returns whether holding the view's blocks takes about the reads and the memory of holding the stored ones."""
    view = footprint.view
    if len(distinct(homes)) < len(homes):
        return False
    if view.redrawn:  # Its blocks hold repeats, which the stored ones do not.
        few_repeats = view.block_sizes.max() <= _MOST_GROWTH * stored.block_sizes.max()
        return bool(len(footprint.used) == 1 and few_repeats and view.records <= stored.records)
    return footprint.stored_count == len(homes)


class _Permuted(Stored):
    """A view's blocks, each in the order in which one epoch gives its records."""

    def __init__(self, footprint: Footprint, order: StratifiedOrder, epoch: int, draw: int, costs: Costs) -> None:
        super().__init__(footprint.view.block_sizes, costs, reads_blocks=True)
        self._view = footprint.view
        self._order = order
        self._epoch = epoch
        self._draw = draw

    def read_block(self, block: int) -> Columns:
        ids = self._order.block_order(self._epoch, block)
        if self._view.redrawn:
            ids += self._draw * self.records
        return Request(self._view, ids, np.broadcast_to(self._epoch, len(ids))).fetch()


@dataclasses.dataclass
class _Slices(Request):
    """A request for slices of permuted blocks.

    It lays the `spans` end to end, cuts that into cells of `cell_rows` rows, and gives the `cells` that are listed, in
    that order.
    """

    spans: list[_Spans]
    cell_rows: int
    cells: np.ndarray
    lanes: np.ndarray
    in_pairs: bool = False  # Whether the rows of every two cells then take turns.

    @property
    def blocks(self) -> list[tuple[Stored, np.ndarray]]:
        return [(stored, firsts(blocks)) for stored, blocks, _, _ in self.spans]

    @property
    def stored_bytes(self) -> float:
        return sum(bytes_of_rows(stored, blocks, stops - starts) for stored, blocks, starts, stops in self.spans)

    def fetch(self, cache: BlockCache | None = None) -> Columns:
        cache = cache or BlockCache()
        found: list[RowMajor] = []
        skips: list[int] = []
        for stored, blocks, starts, stops in self.spans:
            if held := cache.all_held(stored, blocks):
                found += held
                skips += starts.tolist()
                continue
            for number, start, stop in zip(blocks.tolist(), starts.tolist(), stops.tolist(), strict=True):
                rows, places = cache.find_little(Block(stored, number), np.arange(start, stop))
                found.append(rows)
                skips.append(places[0])
        sizes = np.concatenate([each.stops - each.starts for each in self.spans])
        cells = self.cells.reshape(-1, 1, 2 if self.in_pairs else 1)
        ids = cells * self.cell_rows + np.arange(self.cell_rows)[:, None]
        return gather(found, np.cumsum(sizes) - sizes, ids.ravel(), skips=np.array(skips))


@dataclasses.dataclass(frozen=True)
class PermutedChunk(Chunk):
    """A chunk whose one request is for slices. `permuted` gives the blocks of an epoch."""

    order: StratifiedOrder
    permuted: Callable[[int], _Permuted]

    @functools.cached_property
    def _slices(self) -> _Slices:
        return self._by_whole_lanes() or self._row_by_row()

    @property
    def lanes(self) -> dict[int, np.ndarray]:
        return {0: self._slices.lanes}

    @functools.cached_property
    def requests(self) -> list[tuple[int, Any, Request]]:
        return [(0, slice(None), self._slices)]

    def blocks_under(self, part: int, blocks: np.ndarray) -> BlockSet:
        return {self.permuted(self.end // self.order.records): distinct(blocks)}

    def _spans(self, epoch: int, lanes: np.ndarray, lane_places: np.ndarray, counts: np.ndarray) -> list[_Spans]:
        return [_Spans(self.permuted(epoch), *self.order.spans(epoch, lanes, lane_places, counts))]

    def _by_whole_lanes(self) -> _Slices | None:
        """Returns the slices, without working out any row's position.

        None unless every lane has the same number of rows in each step, and this host's rows are those of whole lanes.
        """
        order = self.order
        rows = self.host_rows
        per_lane, uneven = divmod(self.stream.batch_size, order.lanes)
        if uneven or not order.takes_even_turns(self.position, self.steps * self.stream.batch_size):
            return None
        seats = rows[::per_lane] // per_lane
        if not np.array_equal(rows, (seats[:, None] * per_lane + np.arange(per_lane)).ravel()):
            return None
        if order.interleaved and not np.array_equal(seats[::2] | 1, seats[1::2]):
            return None
        epoch, lane, lane_place = order.deal(self.position + np.arange(order.lanes))
        ours = np.argsort(order.seats[lane])[seats]
        spans = self._spans(int(epoch[0]), lane[ours], lane_place[ours], np.full(len(ours), self.steps * per_lane))
        cells = np.arange(len(ours) * self.steps).reshape(-1, self.steps).T.ravel()
        return _Slices(spans, per_lane, cells, lane[ours], order.interleaved)

    def _row_by_row(self) -> _Slices:
        """Returns the slices in any other case: in each lane, from the least place that a row has to the greatest."""
        rows = self.rows
        spans = []
        cells = np.empty(len(rows), np.int64)
        laid = 0
        for epoch, where in groups(rows.epoch):
            lane = rows.lane[where]
            lane_place = rows.lane_place[where]
            starts = np.full(self.order.lanes, self.order.records)
            stops = np.zeros(self.order.lanes, np.int64)
            np.minimum.at(starts, lane, lane_place)
            np.maximum.at(stops, lane, lane_place + 1)
            counts = np.maximum(stops - starts, 0)
            cells[where] = (laid + np.cumsum(counts) - counts - starts)[lane] + lane_place
            used = np.flatnonzero(counts)
            spans += self._spans(epoch, used, starts[used], counts[used])
            laid += counts.sum()
        return _Slices(spans, 1, cells, rows.lane)
