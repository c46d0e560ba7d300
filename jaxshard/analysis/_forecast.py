"""Forecasts what an epoch will cost in cache and reads, for all hosts.

It follows some hosts over some steps, by running the loader's own `Residency` over the plan with no I/O, and scales
those *traces* up to the epoch. *Costs* are three figures in one array: blocks, bytes and requests.
"""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxshard._common import arguments
from jaxshard._common.arguments import show_size
from jaxshard._common.machine import default_memory, default_threads
from jaxshard._loader.chunk import Chunk
from jaxshard._loader.horizon import times_read
from jaxshard._loader.job import Job, Part
from jaxshard._loader.read_ahead import HostPlan, ReadAhead
from jaxshard._loader.residency import Residency
from jaxshard._plan import mixture
from jaxshard._plan.stream import equal_share
from jaxshard._views.footprint import BlockSet, cached_bytes, union
from jaxshard._views.view import Stored
from jaxshard.analysis._page import Elements, Report
from jaxshard.analysis._study import STEP_COST, job_of, name_of
from jaxshard.shuffle import Block, Global, Sequential
from jaxshard.shuffle._order import Order
from jaxshard.shuffle._strip import StripOrder

_BLOCKS, _BYTES, _REQUESTS = range(3)

_WHOLE_COST = 1 << 24  # Positions that may be planned to follow hosts through a whole epoch.
_STRETCH_COST = 1 << 19  # Likewise for one stretch of it.
_ENOUGH_BLOCKS = 50  # Read in order, to tell the rate at which they come.
_SAMPLED_VISITS = 256
_NONE = np.empty(0, np.int64)
_LIKE_HOSTS = 2  # To follow, where all do much the same.
_UNLIKE_HOSTS = 8  # Where each has sources of its own.
_AMPLE_MEMORY = 1 << 60


@dataclasses.dataclass
class Trace:
    """Records what one host holds and reads over some steps. The lists are by chunk."""

    steps: list[int] = dataclasses.field(default_factory=list)  # Each chunk's first.
    held: list[int] = dataclasses.field(default_factory=list)  # Blocks.
    costs: list[np.ndarray] = dataclasses.field(default_factory=list)
    single_costs: list[np.ndarray] = dataclasses.field(default_factory=list)  # The part for single reads.
    # The rows that came to it, by part and lane.
    lanes: collections.Counter[tuple[int, int]] = dataclasses.field(default_factory=collections.Counter)
    peak_bytes: int = 0
    evictions: int = 0


def _costs_of(stored: Stored, blocks: np.ndarray) -> np.ndarray:
    """Returns the costs of reading each of these blocks whole, one to a row."""
    return np.column_stack([np.ones(len(blocks)), stored.costs.read_bytes[blocks], stored.costs.requests[blocks]])


def _single_costs(chunk: Chunk) -> np.ndarray:
    costs = np.zeros(3)
    for _, _, request in chunk.requests:
        for stored, leaf in request.leaves():
            if not stored.reads_blocks:
                ids = np.sort(leaf.ids)
                blocks = stored.blocks_of(ids)
                sizes = stored.block_sizes[blocks]
                requests = stored.costs.requests[blocks]
                merged = (requests < sizes) & (np.diff(ids, prepend=-2) <= 1)  # Neighbours can share a request.
                costs[_BYTES] += (stored.costs.read_bytes[blocks] / sizes).sum()
                costs[_REQUESTS] += ((requests > 0) & ~merged).sum()
    return costs


def trace(plan: HostPlan, read_ahead: ReadAhead, first: int, steps: int) -> Trace:
    """Follows a host for `steps` steps, from the step `first` and an empty cache."""
    residency = Residency(plan, read_ahead)
    out = Trace()
    position = first * plan.stream.batch_size
    for chunk in plan.chunks(position, steps, read_ahead, short_cuts=False):
        change = residency.advance(chunk)
        out.steps.append(chunk.position // plan.stream.batch_size)
        out.held.append(len(residency))
        out.single_costs.append(_single_costs(chunk))
        costs = out.single_costs[-1].copy()
        for stored, number in change.fetched + change.passing:
            costs += 1, stored.costs.read_bytes[number], stored.costs.requests[number]
        out.costs.append(costs)
        for part, lanes in chunk.lanes.items():
            lanes, counts = np.unique(lanes, return_counts=True)
            out.lanes.update({(part, lane): count for lane, count in zip(lanes.tolist(), counts.tolist(), strict=True)})
    out.peak_bytes = residency.peak_bytes
    out.evictions = residency.evictions
    return out


def _plan_of(job: Job, host: int, hosts: int, memory: int) -> HostPlan:
    return job.host_plan(job.stream, equal_share(job.batch_size, host, hosts), memory)


def first_host(
    job: Job, hosts: int, memory: int | str | None, steps_ahead: int | None, threads: int | None
) -> tuple[HostPlan, ReadAhead]:
    """Returns the first host's plan and read-ahead, from a user's arguments."""
    memory = default_memory() if memory is None else arguments.size("memory", memory)
    plan = _plan_of(job, 0, arguments.whole("hosts", hosts), memory)
    if steps_ahead is not None:
        return plan, ReadAhead(1, 1, arguments.whole("read_ahead", steps_ahead, 0) + 1)
    return plan, plan.read_ahead(default_threads() if threads is None else arguments.whole("threads", threads))


def stretches(job: Job, read_ahead: ReadAhead, hosts: int) -> list[tuple[int, int]]:
    """Returns the first step and the length of each stretch to follow: the whole epoch, if `hosts` can afford it."""
    steps = job.stream.steps(0) or 0
    cost = job.batch_size + STEP_COST / read_ahead.chunk_steps
    if steps * cost * hosts <= _WHOLE_COST:
        return [(0, steps)]
    length = min(max(int(_STRETCH_COST / cost), 4), steps)
    firsts = {(steps - length) // 3, (steps - length) * 2 // 3}
    if isinstance(schedule := job.parts[0].schedule, Block):  # Its peak is where two windows meet.
        firsts.add(min(max(schedule.size * schedule.lanes // job.batch_size - length // 2, 0), steps - length))
    return [(first, length) for first in sorted(firsts)]


@dataclasses.dataclass(frozen=True)
class _Estimate:
    """Holds the estimated costs of one host's epoch."""

    costs: np.ndarray
    held_bytes: np.ndarray  # The memory of each block that it will hold for a later use, by the epoch's end.


def _estimate(job: Job, traces: Sequence[Trace], length: int, memory: int) -> _Estimate:
    """Estimates one host's epoch from its traces, which have `length` steps each."""
    steps = job.stream.steps(0) or 0
    if length == steps:
        return _Estimate(np.sum(traces[0].costs, 0), _NONE)

    visits = list(_visits(job, traces, share=length * len(traces) / steps))
    wanted = cached_bytes(union(each.revisited for each in visits))
    held_share = min(memory / max(int(wanted.sum()), 1), 1)
    held_bytes = wanted[np.cumsum(wanted) <= memory]

    # The second half of each stretch is free of the cost of starting cold.
    late_costs = np.zeros(3)
    late_single_costs = np.zeros(3)
    late_steps = 0
    for each in traces:
        half = len(each.steps) // 2
        late_costs += np.sum(each.costs[half:], 0)
        late_single_costs += np.sum(each.single_costs[half:], 0)
        late_steps += each.steps[0] + length - each.steps[half]
    in_order = isinstance(job.parts[0].schedule, Sequential) and late_costs[_BLOCKS] >= _ENOUGH_BLOCKS
    if in_order or any(each.evictions for each in traces):
        return _Estimate(late_costs * steps / late_steps, held_bytes)
    block_costs = sum(each.costs(held_share) for each in visits)
    return _Estimate(block_costs + late_single_costs * steps / late_steps, held_bytes)


class _Visits:
    """Models a host's visits to one part's blocks in an epoch. `by_lane` is the share of each lane that it gets."""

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
        """Returns the stored blocks that the host holds after reading, since several of the view's need them."""
        if self._is_stored or self._reads_once or not len(self._visited):
            return {}
        view = self._footprint.view
        stored, homes = self._footprint.homes(np.arange(len(view.block_sizes)))
        shared = union([{stored: np.flatnonzero(np.bincount(homes) > 1)}, dict(view.shared_blocks)])
        needed = self._footprint.under(self._visited)
        return {stored: np.intersect1d(numbers, shared.get(stored, _NONE)) for stored, numbers in needed.items()}

    def costs(self, held_share: float) -> np.ndarray:
        """Returns the costs of whole blocks, on every side of a join, if memory holds that share of the revisited."""
        if self._is_stored:
            [stored] = self._footprint.used
            return np.asarray(self._chances @ _costs_of(stored, self._blocks) * self._epochs)
        if not len(self._visited):
            return np.zeros(3)
        if self._reads_once:
            return _total_costs(self._footprint.under(self._visited)) * self._epochs

        sample = np.random.default_rng(0).permutation(self._visited)[:_SAMPLED_VISITS]
        needs = [self._footprint.under(block) for block in sample[:, None]]
        count = self._chances.sum()
        if_none_is_held = count * np.mean([_total_costs(each) for each in needs], 0)
        other_costs = count * np.mean([_total_costs(_without(each, self.revisited)) for each in needs], 0)
        if_all_are_held = other_costs + _total_costs(self.revisited)
        return np.asarray((held_share * if_all_are_held + (1 - held_share) * if_none_is_held) * self._epochs)


def _visits(job: Job, traces: Sequence[Trace], share: float) -> Iterator[_Visits]:
    """Yields the visits to each part that has blocks to hold. The traces cover this `share` of the epoch."""
    rows = sum((each.lanes for each in traces), collections.Counter())
    for number, drawn in enumerate(job.stream.cursors(job.epoch_length)):
        part = job.parts[number]
        order = job.stream.orders[number]
        if drawn and part.footprint.reads_blocks:
            taken = np.array([rows[number, lane] for lane in range(order.lanes)])
            by_lane = np.minimum(taken * order.lanes / max(drawn * share, 1), 1)
            yield _Visits(part, order, by_lane, epochs=drawn / order.records)


def _blocks_and_chances(part: Part, order: Order, by_lane: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the block of each visit that a lane makes in an epoch, and the chance that the host needs it."""
    sizes = part.view.block_sizes
    blocks = np.arange(len(sizes))
    record_chances = by_lane
    if isinstance(order, StripOrder):
        strip = order.strip(0)
        by_start = np.argsort(order.lane_starts, kind="stable")
        lanes = by_start[np.searchsorted(order.lane_starts[by_start], strip.bounds[:-1], "right") - 1]
        sizes = np.diff(strip.bounds)
        blocks = strip.blocks
        record_chances = by_lane[lanes]
    return blocks, 1 - (1 - record_chances) ** sizes


def _without(blocks: BlockSet, others: BlockSet) -> BlockSet:
    return {stored: numbers[~np.isin(numbers, others.get(stored, _NONE))] for stored, numbers in blocks.items()}


def _total_costs(blocks: BlockSet) -> np.ndarray:
    """Returns the summed costs of those blocks that are read whole."""
    return sum(
        (_costs_of(stored, numbers).sum(0) for stored, numbers in blocks.items() if stored.reads_blocks), np.zeros(3)
    )


def _bytes_if_read_once(job: Job) -> float:
    """Returns the bytes that an epoch must read. Views that share blocks need them once between them."""
    total = 0.0
    for part, drawn in zip(job.parts, job.stream.cursors(job.epoch_length), strict=True):
        for stored, numbers in part.footprint.used.items():
            if stored.reads_blocks:
                sharing = sum(stored in other.footprint.used for other in job.parts)
                together = union(other.footprint.used for other in job.parts)[stored] if sharing > 1 else numbers
                total += stored.costs.read_bytes[together].sum() / sharing * (drawn / part.view.records)
            else:
                total += stored.costs.read_bytes.sum() * (drawn / stored.records)
    return total


def _for_all_sources(job: Job, traces: Sequence[Trace]) -> np.ndarray:
    """Returns what to multiply the followed hosts' costs by, since their sources may cost more or less than others."""
    per_record = np.zeros((len(job.parts), 3))
    for number, part in enumerate(job.parts):
        for stored, blocks in part.footprint.used.items():
            costs = _costs_of(stored, blocks).sum(0)
            costs[_BLOCKS] *= stored.reads_blocks
            per_record[number] += costs / part.view.records
    followed = np.zeros(len(job.parts))
    for each in traces:
        for (number, _), count in each.lanes.items():
            followed[number] += count
    everyones = np.average(per_record, 0, job.stream.cursors(job.epoch_length))
    theirs = np.average(per_record, 0, followed)
    return np.asarray(np.divide(everyones, theirs, out=np.ones(3), where=theirs > 0))


@dataclasses.dataclass(frozen=True, repr=False)
class Forecast(Report):
    """The peaks are one host's, and the other figures are for all hosts together."""

    schedule: str
    peak_cache_bytes: int
    peak_blocks: int
    blocks_read: int
    bytes_read: int
    requests: int
    read_amplification: float  # Bytes read, over those of reading each needed block once.
    burstiness: float  # The most that is fetched at one time after the start, over the average.
    fits: bool  # Whether `memory` holds the open blocks. If not, the peaks are what holding them would take.
    sampled: bool

    def _page(self) -> Elements:
        rows = [
            ["", "forecast"],
            ["peak cache on a host", f"{show_size(self.peak_cache_bytes)} in {self.peak_blocks:,} blocks"],
            ["fits in memory", "yes" if self.fits else "no"],
            ["read by all hosts", f"{show_size(self.bytes_read)} in {self.requests:,} requests"],
            ["read amplification", f"{self.read_amplification:.2f}"],
            ["burstiness", f"{self.burstiness:.1f}"],
        ]
        return [f"{self.schedule}, {'estimated ' if self.sampled else ''}for one epoch", rows]


def _fullest_host(job: Job, hosts: int, memory: int) -> HostPlan:
    """Returns the plan of the host with the most to hold open, where a batch's rows are sorted by source."""
    assert job.stream.blend
    whole = job.host_plan(job.stream, np.arange(job.batch_size), memory)
    open_bytes = [whole.open_bytes([part]).sum() for part in range(len(job.parts))]
    host = int(mixture.by_host(open_bytes, job.stream.blend.first_shares, hosts).argmax())
    return _plan_of(job, host, hosts, memory)


def _burstiness(traces: Sequence[Trace]) -> float:
    bytes_by_step: dict[int, float] = collections.defaultdict(float)
    for each in traces:
        for step, costs in zip(each.steps[1:], each.costs[1:], strict=True):
            bytes_by_step[step] += costs[_BYTES]
    series = np.array(list(bytes_by_step.values()))
    return float(series.max() / series.mean()) if series.any() else 1.0


def forecast(
    source: Any,
    shuffle: Any = True,
    *,
    batch_size: int,
    hosts: int = 1,
    memory: int | str | None = None,
    read_ahead: int | None = None,
    threads: int | None = None,
    record_bytes: int = 1024,
    seed: int = 0,
) -> Forecast:
    """Forecasts the cache and the reads of a first epoch, with no disk cache. It reads nothing.

    Args:
      source: A source, a mixture or a list of block sizes.
      shuffle, batch_size, seed: As in `Loader`.
      hosts: Count worker processes as hosts.
      memory, threads: Each host's, as in `Loader`; by default this machine's.
      read_ahead: In steps; by default the loader's own.
      record_bytes: The size of a record, when `source` is a list of block sizes.

    Example:
      >>> js.analysis.forecast([100] * 64, js.shuffle.Global(), batch_size=64, hosts=4).read_amplification
      4.0
    """
    return forecast_of(job_of(source, shuffle, batch_size, seed, record_bytes), hosts, memory, read_ahead, threads)


def forecast_of(
    job: Job, hosts: int, memory: int | str | None, read_ahead: int | None = None, threads: int | None = None
) -> Forecast:
    steps = job.stream.steps(0) or 0
    first, ahead = first_host(job, hosts, memory, read_ahead, threads)
    if not first.fits:
        ahead = first_host(job, hosts, _AMPLE_MEMORY, read_ahead, threads)[1]
    can_follow_all = stretches(job, ahead, hosts)[0][1] == steps
    followed = hosts if can_follow_all else min(hosts, _UNLIKE_HOSTS if job.stream.by_source else _LIKE_HOSTS)
    spans = stretches(job, ahead, followed)
    length = spans[0][1]

    plans = [_plan_of(job, (2 * n + 1) * hosts // (2 * followed), hosts, first.memory) for n in range(followed)]
    # A host whose blocks do not fit reads what it would with ample memory, several times over.
    roomy = [plan if plan.fits else job.host_plan(job.stream, plan.rows, _AMPLE_MEMORY) for plan in plans]
    by_host = [[trace(plan, ahead, *span) for span in spans] for plan in roomy]
    traces = [each for host_traces in by_host for each in host_traces]
    estimates = [_estimate(job, each, length, plan.memory) for plan, each in zip(roomy, by_host, strict=True)]
    repeats = [1 if plan.fits else times_read(plan, threads or default_threads()) for plan in plans]
    costs = np.mean([each.costs * times for each, times in zip(estimates, repeats, strict=True)], 0) * hosts
    misses_sources = job.stream.by_source and followed < hosts
    if misses_sources:
        costs *= _for_all_sources(job, traces)
        plans.append(_fullest_host(job, hosts, first.memory))

    open_bytes = [plan.open_bytes(range(len(job.parts))) for plan in plans]
    fits = all(plan.fits for plan in plans)
    peak_bytes = max(each.peak_bytes for each in traces)
    peak_blocks = max(max(each.held) for each in traces)
    if length < steps or misses_sources or not fits:  # Then the traces may not show all that is held.
        all_held = [*open_bytes, *(each.held_bytes for each in estimates)]
        peak_bytes = max(peak_bytes, *(int(each.sum()) for each in all_held))
        peak_blocks = max(peak_blocks, *map(len, all_held))

    once = _bytes_if_read_once(job)
    return Forecast(
        schedule=name_of(job),
        peak_cache_bytes=peak_bytes,
        peak_blocks=peak_blocks,
        blocks_read=round(costs[_BLOCKS]),
        bytes_read=round(costs[_BYTES]),
        requests=round(costs[_REQUESTS]),
        read_amplification=float(costs[_BYTES] / once) if once else 1.0,
        burstiness=_burstiness(traces),
        fits=fits,
        sampled=followed < hosts or length < steps,
    )
