"""From traces of some hosts over some steps, to the costs of a whole epoch."""

import collections
from collections.abc import Sequence

import numpy as np

from jaxshard._loader.job import Job, Part
from jaxshard._plan.footprint import BlockSet, union
from jaxshard.analysis._trace import BLOCKS, Trace, costs_of
from jaxshard.shuffle import Global, Sequential
from jaxshard.shuffle._order import Order
from jaxshard.shuffle._strip import StripOrder

_ENOUGH_BLOCKS = 50  # Read in order, to tell the rate at which they come.
_SAMPLED_VISITS = 256
_NONE = np.empty(0, np.int64)


def epoch_costs(job: Job, traces: Sequence[Trace], length: int) -> np.ndarray:
    """One host's, from its traces of `length` steps each."""
    steps = job.stream.steps(0) or 0
    if length == steps:
        return np.sum(traces[0].costs, 0)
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
        return late_costs * steps / late_steps
    return _block_costs(job, traces, length * len(traces) / steps) + late_single_costs * steps / late_steps


def _block_costs(job: Job, traces: Sequence[Trace], share: float) -> np.ndarray:
    """Of the blocks that a host reads whole, from how much of each lane came to it in this `share` of the epoch."""
    costs = np.zeros(3)
    rows = sum((each.lanes for each in traces), collections.Counter())
    for number, drawn in enumerate(job.stream.cursors(job.epoch_length)):
        part = job.parts[number]
        order = job.stream.orders[number]
        if drawn and part.footprint.cached:
            taken = np.array([rows[number, lane] for lane in range(order.lanes)])
            by_lane = np.minimum(taken * order.lanes / max(drawn * share, 1), 1)
            blocks, chances = _visits(part, order, by_lane)
            costs += _visit_costs(part, order, blocks, chances, epochs=drawn / order.records)
    return costs


def _visits(part: Part, order: Order, by_lane: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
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


def _visit_costs(part: Part, order: Order, blocks: np.ndarray, chances: np.ndarray, epochs: float) -> np.ndarray:
    """Of the stored blocks under a view's own, on every side of a join."""
    if part.view in part.footprint.used:  # It is stored itself.
        [stored] = part.footprint.used
        return np.asarray(chances @ costs_of(stored, blocks) * epochs)
    rng = np.random.default_rng(0)
    visited = blocks[rng.random(len(blocks)) < chances]
    if not len(visited):
        return np.zeros(3)
    kept = _kept(part, order)
    once = _split_costs(part.footprint.under(visited), kept)[0]
    sample = rng.permutation(visited)[:_SAMPLED_VISITS]
    each_time = np.mean([_split_costs(part.footprint.under(block), kept)[1] for block in sample[:, None]], 0)
    return np.asarray((once + each_time * chances.sum()) * epochs)


def _kept(part: Part, order: Order) -> BlockSet:
    """The stored blocks that a host with the memory for them reads once, however many of the view's need them."""
    if isinstance(part.schedule, Global) or not order.shuffle_blocks:
        return part.footprint.used
    stored, homes = part.footprint.homes(np.arange(len(part.view.block_sizes)))
    return union([{stored: np.flatnonzero(np.bincount(homes) > 1)}, dict(part.view.shared_blocks)])


def _split_costs(blocks: BlockSet, kept: BlockSet) -> np.ndarray:
    """The costs of those blocks that are kept, and of the others."""
    costs = np.zeros((2, 3))
    for stored, numbers in blocks.items():
        if stored.cached:
            is_kept = np.isin(numbers, kept.get(stored, _NONE))
            costs += np.stack([is_kept, ~is_kept]) @ costs_of(stored, numbers)
    return costs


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
