"""A faster way to the same rows, for `Stratified` over many narrow records.

Picking each row out of its block costs more than decoding it. A *deck* is a block put in one epoch's order as it is
read, so that what a lane gives next is a slice of it.
"""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np

from jaxshard._plan.footprint import Footprint, Key
from jaxshard._plan.stream import Rows, Stream
from jaxshard.shuffle._order import groups
from jaxshard.shuffle._stratified import StratifiedOrder

_WIDEST_RECORD, _LEAST_BLOCK = 1024, 4096  # In bytes, and in records.


@dataclasses.dataclass(frozen=True)
class Deal:
    """Lay the spans of decks end to end, and cut that into cells of `cell` rows. The rows are then these `cells`."""

    spans: list[tuple[Key, int, int]]
    cell: int
    cells: np.ndarray
    lanes: np.ndarray


@dataclasses.dataclass(frozen=True)
class Decks:
    order: StratifiedOrder
    footprint: Footprint
    batch_size: int

    @classmethod
    def if_faster(cls, stream: Stream, footprints: Sequence[Footprint]) -> Self | None:
        order, footprint = stream.orders[0], footprints[0]
        if stream.blend or not isinstance(order, StratifiedOrder) or not footprint.cached or footprint.scattered:
            return None
        narrow = footprint.record_bytes <= _WIDEST_RECORD and footprint.block_sizes.mean() >= _LEAST_BLOCK
        return cls(order, footprint, stream.batch_size) if narrow else None

    def picks(self, key: Key) -> np.ndarray:
        """The rows of a stored block that make its deck."""
        assert key.epoch is not None
        ids = self.order.block_order(key.epoch, int(np.argmax(self.footprint.stored_block == key.block)))
        return self.footprint.stored_ids(ids) - self.footprint.stored_starts[key.block]

    def _spans(
        self, epoch: int, lanes: np.ndarray, starts: np.ndarray, counts: np.ndarray
    ) -> list[tuple[Key, int, int]]:
        blocks, first, stop = self.order.spans(epoch, lanes, starts, counts)
        spans = zip(self.footprint.stored_block[blocks].tolist(), first.tolist(), stop.tolist(), strict=True)
        return [(Key(0, block, epoch), start, stop) for block, start, stop in spans]

    def regular(self, position: int, steps: int, rows: np.ndarray) -> Deal | None:
        """The deal, if every lane has the same number of rows in each step and `rows` are those of whole lanes."""
        order, cell = self.order, self.batch_size // self.order.lanes
        if self.batch_size % order.lanes or not order.takes_even_turns(position, steps * self.batch_size):
            return None
        if not np.array_equal(rows, (rows[::cell, None] // cell * cell + np.arange(cell)).ravel()):
            return None
        epoch, lane, rank = order.deal(position + np.arange(order.lanes))
        ours = np.argsort(order.seats[lane])[rows[::cell] // cell]
        spans = self._spans(int(epoch[0]), lane[ours], rank[ours], np.full(len(ours), steps * cell))
        return Deal(spans, cell, np.arange(len(ours) * steps).reshape(-1, steps).T.ravel(), lane[ours])

    def irregular(self, rows: Rows) -> Deal:
        spans, cells, laid = [], np.empty(len(rows), np.int64), 0
        for epoch, where in groups(rows.epoch):
            lane, rank = rows.lane[where], rows.rank[where]
            starts, stops = np.full(self.order.lanes, self.order.records), np.zeros(self.order.lanes, np.int64)
            np.minimum.at(starts, lane, rank)
            np.maximum.at(stops, lane, rank + 1)
            counts = np.maximum(stops - starts, 0)
            cells[where] = (laid + np.cumsum(counts) - counts - starts)[lane] + rank
            used = np.flatnonzero(counts)
            spans += self._spans(epoch, used, starts[used], counts[used])
            laid += counts.sum()
        return Deal(spans, 1, cells, rows.lane)
