"""From traces of some hosts over some steps, to the costs of a whole epoch."""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from jaxshard._loader.job import Job, Part
from jaxshard._plan.footprint import BlockSet, cached_bytes, union
from jaxshard.analysis._trace import BLOCKS, Trace, costs_of
from jaxshard.shuffle import Global, Sequential
from jaxshard.shuffle._order import Order
from jaxshard.shuffle._strip import StripOrder

_ENOUGH_BLOCKS = 50  # Read in order, to tell the rate at which they come.
_SAMPLED_VISITS = 256
_NONE = np.empty(0, np.int64)


@dataclasses.dataclass(frozen=True)
class Estimate:
    """Of one host's epoch."""

    costs: np.ndarray
    kept_bytes: np.ndarray  # The memory of each block that it will hold for a later use, by the epoch's end.


def estimate(job: Job, traces: Sequence[Trace], length: int, memory: int) -> Estimate:
    """From one host's traces of `length` steps each."""
    steps = job.stream.steps(0) or 0
    if length == steps:
        return Estimate(np.sum(traces[0].costs, 0), _NONE)

    visits = list(_visits(job, traces, share=length * len(traces) / steps))
    wanted = cached_bytes(union(each.revisited for each in visits))
    held_share = min(memory / max(int(wanted.sum()), 1), 1)
    kept_bytes = wanted[np.cumsum(wanted) <= memory]

    # The second half of each stretch is free of the cost of starting cold.
    late_costs = np.zeros(3)
    late_single_costs = np.zeros(3)
    late_steps = 0
    for each in traces:
        half = len(each.steps) // 2
        late_costs += np.sum(each.costs[half:], 0)
        late_single_costs += np.sum(each.single_costs[half:], 0)
        late_steps += each.steps[0] + length - each.steps[half]
    in_order = isinstance(job.parts[0].schedule, Sequential) and late_costs[BLOCKS] >= _ENOUGH_BLOCKS
    if in_order or any(each.evictions for each in traces):
        return Estimate(late_costs * steps / late_steps, kept_bytes)
    block_costs = sum(each.costs(held_share) for each in visits)
    return Estimate(block_costs + late_single_costs * steps / late_steps, kept_bytes)


class _Visits:
    """A host's visits to the blocks of one part, in an epoch. `by_lane` is the share of each lane that comes to it."""

    def __init__(self, part: Part, order: Order, by_lane: np.ndarray, epochs: float) -> None:
        self._footprint = part.footprint
        self._epochs = epochs
        self._is_stored = part.view in part.footprint.used
        # Then a stored block's uses come together, or every block is open throughout.
        self._reads_once = isinstance(part.schedule, Global) or not order.shuffle_blocks
        self._blocks, self._chances = _blocks_and_chances(part, order, by_lane)
        self._visited = self._blocks[np.random.default_rng(0).random(len(self._blocks)) < self._chances]

    @functools.cached_property
    def revisited(self) -> BlockSet:
        """The stored blocks that the host keeps once it has read them, since several of the view's need them."""
        if self._is_stored or self._reads_once or not len(self._visited):
            return {}
        view = self._footprint.view
        stored, homes = self._footprint.homes(np.arange(len(view.block_sizes)))
        shared = union([{stored: np.flatnonzero(np.bincount(homes) > 1)}, dict(view.shared_blocks)])
        needed = self._footprint.under(self._visited)
        return {stored: np.intersect1d(numbers, shared.get(stored, _NONE)) for stored, numbers in needed.items()}

    def costs(self, held_share: float) -> np.ndarray:
        """Of the blocks that are read whole, on every side of a join. Memory holds that share of the revisited."""
        if self._is_stored:
            [stored] = self._footprint.used
            return np.asarray(self._chances @ costs_of(stored, self._blocks) * self._epochs)
        if not len(self._visited):
            return np.zeros(3)
        if self._reads_once:
            return _total_costs(self._footprint.under(self._visited)) * self._epochs

        sample = np.random.default_rng(0).permutation(self._visited)[:_SAMPLED_VISITS]
        needs = [self._footprint.under(block) for block in sample[:, None]]
        count = self._chances.sum()
        if_none_is_held = count * np.mean([_total_costs(each) for each in needs], 0)
        of_others = count * np.mean([_total_costs(_without(each, self.revisited)) for each in needs], 0)
        if_all_are_held = of_others + _total_costs(self.revisited)
        return np.asarray((held_share * if_all_are_held + (1 - held_share) * if_none_is_held) * self._epochs)


def _visits(job: Job, traces: Sequence[Trace], share: float) -> Iterator[_Visits]:
    """For each part that has blocks to hold. The traces cover this `share` of the epoch."""
    rows = sum((each.lanes for each in traces), collections.Counter())
    for number, drawn in enumerate(job.stream.cursors(job.epoch_length)):
        part = job.parts[number]
        order = job.stream.orders[number]
        if drawn and part.footprint.cached:
            taken = np.array([rows[number, lane] for lane in range(order.lanes)])
            by_lane = np.minimum(taken * order.lanes / max(drawn * share, 1), 1)
            yield _Visits(part, order, by_lane, epochs=drawn / order.records)


def _blocks_and_chances(part: Part, order: Order, by_lane: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The block of each visit that a lane makes in an epoch, and the chance that a record of it comes to the host."""
    sizes = part.view.block_sizes
    blocks = np.arange(len(sizes))
    of_record = by_lane
    if isinstance(order, StripOrder):
        strip = order.strip(0)
        by_start = np.argsort(order.lane_starts, kind="stable")
        lanes = by_start[np.searchsorted(order.lane_starts[by_start], strip.bounds[:-1], "right") - 1]
        sizes = np.diff(strip.bounds)
        blocks = strip.blocks
        of_record = by_lane[lanes]
    return blocks, 1 - (1 - of_record) ** sizes


def _without(blocks: BlockSet, others: BlockSet) -> BlockSet:
    return {stored: numbers[~np.isin(numbers, others.get(stored, _NONE))] for stored, numbers in blocks.items()}


def _total_costs(blocks: BlockSet) -> np.ndarray:
    """Of reading those that are read whole."""
    return sum((costs_of(stored, numbers).sum(0) for stored, numbers in blocks.items() if stored.cached), np.zeros(3))


def bytes_if_read_once(job: Job) -> float:
    """What an epoch must read. Views that share blocks need them once between them."""
    total = 0.0
    for part, drawn in zip(job.parts, job.stream.cursors(job.epoch_length), strict=True):
        for stored, numbers in part.footprint.used.items():
            if stored.cached:
                sharing = sum(stored in other.footprint.used for other in job.parts)
                together = union(other.footprint.used for other in job.parts)[stored] if sharing > 1 else numbers
                total += stored.costs.read_bytes[together].sum() / sharing * (drawn / part.view.records)
            else:
                total += stored.costs.read_bytes.sum() * (drawn / stored.records)
    return total


def for_all_sources(job: Job, traces: Sequence[Trace]) -> np.ndarray:
    """What to multiply the followed hosts' costs by, since their sources may cost more or less than the others."""
    per_record = np.zeros((len(job.parts), 3))
    for number, part in enumerate(job.parts):
        for stored, blocks in part.footprint.used.items():
            costs = costs_of(stored, blocks).sum(0)
            costs[BLOCKS] *= stored.cached
            per_record[number] += costs / part.view.records
    followed = np.zeros(len(job.parts))
    for each in traces:
        for (number, _), count in each.lanes.items():
            followed[number] += count
    everyones = np.average(per_record, 0, job.stream.cursors(job.epoch_length))
    theirs = np.average(per_record, 0, followed)
    return np.asarray(np.divide(everyones, theirs, out=np.ones(3), where=theirs > 0))
