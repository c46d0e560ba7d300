"""What an epoch will cost in cache and reads. It runs the loader's own `Residency` over the plan, with no I/O."""

import collections
import dataclasses
from typing import Any

import numpy as np

from jaxshard import _arguments
from jaxshard._arguments import show_size
from jaxshard._fetch.view import Block as StoredBlock
from jaxshard._loader.job import Job
from jaxshard._plan import by_source
from jaxshard._plan.chunk import Chunk
from jaxshard._plan.footprint import union
from jaxshard._plan.host import HostPlan, ReadAhead
from jaxshard._plan.placement import equal_share
from jaxshard._plan.residency import Residency
from jaxshard._threads import default_memory, default_threads
from jaxshard.analysis._report import Report
from jaxshard.analysis._sampling import job_of, name_of
from jaxshard.shuffle import Block, Sequential
from jaxshard.shuffle._strip import StripOrder

_WHOLE_COST = 1 << 24  # Positions that may be planned to follow hosts through a whole epoch.
_WINDOW_COST = 1 << 19
_STEP_COST = 2048  # Of a chunk, in positions.
_LIKE_HOSTS = 2  # To follow, where all do much the same.
_UNLIKE_HOSTS = 8  # Where each has sources of its own.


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
    fits: bool  # Whether `memory` holds the open blocks.
    sampled: bool

    def _table(self) -> tuple[str, list[list[str]]]:
        return f"{self.schedule}, {'estimated ' if self.sampled else ''}for one epoch", [
            ["", "forecast"],
            ["peak cache on a host", f"{show_size(self.peak_cache_bytes)} in {self.peak_blocks:,} blocks"],
            ["fits in memory", "yes" if self.fits else "no"],
            ["read by all hosts", f"{show_size(self.bytes_read)} in {self.requests:,} requests"],
            ["read amplification", f"{self.read_amplification:.2f}"],
            ["burstiness", f"{self.burstiness:.1f}"],
        ]


@dataclasses.dataclass
class Trace:
    """One host's run over some steps, a chunk at a time."""

    steps: list[int] = dataclasses.field(default_factory=list)
    held: list[int] = dataclasses.field(default_factory=list)  # Blocks.
    costs: list[np.ndarray] = dataclasses.field(default_factory=list)  # Blocks, bytes and requests.
    lanes: collections.Counter[tuple[int, int]] = dataclasses.field(default_factory=collections.Counter)
    peak_bytes: int = 0
    evictions: int = 0


def _costs(chunk: Chunk, fetched: list[StoredBlock]) -> np.ndarray:
    """The blocks, bytes and requests that a chunk takes."""
    costs = np.zeros(3)
    for stored, number in fetched:
        costs += 1, stored.costs.read_bytes[number], stored.costs.requests[number]
    for _, _, request in chunk.requests:
        for stored, leaf in request.leaves():
            if not stored.cached:
                ids = np.sort(leaf.ids)
                blocks = stored.blocks_of(ids)
                sizes = stored.block_sizes[blocks]
                requests = stored.costs.requests[blocks]
                merged = (requests < sizes) & (np.diff(ids, prepend=-2) <= 1)  # Neighbours can share a request.
                costs += 0, (stored.costs.read_bytes[blocks] / sizes).sum(), ((requests > 0) & ~merged).sum()
    return costs


def trace(plan: HostPlan, read_ahead: ReadAhead, first: int, steps: int) -> Trace:
    residency = Residency(plan.memory, read_ahead.ahead)
    out = Trace()
    position = first * plan.stream.batch_size
    for chunk, keep in plan.chunks(position, steps, read_ahead.chunk_steps, short_cuts=False):
        fetched = residency.advance(chunk, keep)
        fetched += [block for block in chunk.blocks if block not in residency.held]
        out.steps.append(chunk.position // plan.stream.batch_size)
        out.held.append(len(residency.held))
        out.costs.append(_costs(chunk, fetched))
        for part, lanes in chunk.lanes.items():
            lanes, counts = np.unique(lanes, return_counts=True)
            out.lanes.update({(part, lane): count for lane, count in zip(lanes.tolist(), counts.tolist(), strict=True)})
    out.peak_bytes = residency.peak_bytes
    out.evictions = residency.evictions
    return out


def first_host(
    job: Job, hosts: int, memory: int | str | None, steps_ahead: int | None, threads: int | None
) -> tuple[HostPlan, ReadAhead]:
    memory = default_memory() if memory is None else _arguments.size("memory", memory)
    plan = job.host_plan(job.stream, equal_share(job.batch_size, 0, _arguments.whole("hosts", hosts)), memory)
    if steps_ahead is not None:
        return plan, ReadAhead(1, 1, _arguments.whole("read_ahead", steps_ahead, 0) + 1)
    return plan, plan.read_ahead(default_threads() if threads is None else _arguments.whole("threads", threads))


def stretches(job: Job, read_ahead: ReadAhead, hosts: int) -> list[tuple[int, int]]:
    """The first step and the length of each stretch to follow: the whole epoch, if `hosts` can afford it."""
    steps = job.stream.steps(0) or 0
    cost = job.batch_size + _STEP_COST / read_ahead.chunk_steps
    if steps * cost * hosts <= _WHOLE_COST:
        return [(0, steps)]
    length = min(max(int(_WINDOW_COST / cost), 4), steps)
    firsts = {(steps - length) // 3, (steps - length) * 2 // 3}
    if isinstance(schedule := job.parts[0].schedule, Block):  # Its peak is where two windows meet.
        firsts.add(min(max(schedule.size * schedule.lanes // job.batch_size - length // 2, 0), steps - length))
    return [(first, length) for first in sorted(firsts)]


def _expected(job: Job, traces: list[Trace], followed: int) -> np.ndarray:
    """A host's blocks, bytes and requests in an epoch, from the share of each lane's records that came to it."""
    stream = job.stream
    costs = np.zeros(3)
    counts = sum((each.lanes for each in traces), collections.Counter())
    for number, (part, order) in enumerate(zip(job.parts, stream.orders, strict=True)):
        drawn = stream.cursors(job.epoch_length)[number]
        taken = np.array([counts[number, lane] for lane in range(order.lanes)])
        chance = np.minimum(taken * order.lanes / max(drawn * followed / (stream.steps(0) or 1), 1), 1)
        sizes = part.view.block_sizes
        blocks = np.arange(len(sizes))
        if isinstance(order, StripOrder):
            strip = order.strip(0)
            by_start = np.argsort(order.lane_starts, kind="stable")
            chance = chance[by_start[np.searchsorted(order.lane_starts[by_start], strip.bounds[:-1], "right") - 1]]
            sizes = np.diff(strip.bounds)
            blocks = strip.blocks
        stored, homes = part.footprint.homes(blocks)
        touched = (1 - (1 - chance) ** sizes) * (drawn / order.records)
        costs += touched.sum(), touched @ stored.costs.read_bytes[homes], touched @ stored.costs.requests[homes]
    return costs


def _epoch_costs(job: Job, traces: list[Trace], length: int) -> np.ndarray:
    steps = job.stream.steps(0) or 0
    if length == steps:
        return np.sum(traces[0].costs, 0)
    # The second half of each stretch is free of the cost of starting cold.
    late = sum(np.sum(each.costs[len(each.costs) // 2 :], 0) for each in traces)
    followed = sum(each.steps[0] + length - each.steps[len(each.costs) // 2] for each in traces)
    in_order = isinstance(job.parts[0].schedule, Sequential) and late[0] >= 50  # type: ignore[index]
    if in_order or any(each.evictions for each in traces) or not all(part.footprint.cached for part in job.parts):
        return np.asarray(late * steps / followed)
    return _expected(job, traces, length * len(traces))


def _bytes_if_read_once(job: Job) -> float:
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


def _for_all_sources(job: Job, traces: list[Trace]) -> np.ndarray:
    """What to multiply the followed hosts' costs by, since their sources may cost more or less than the others."""
    per_record = np.zeros((len(job.parts), 3))
    for number, part in enumerate(job.parts):
        for stored, blocks in part.footprint.used.items():
            costs = (
                len(blocks) * stored.cached,
                stored.costs.read_bytes[blocks].sum(),
                stored.costs.requests[blocks].sum(),
            )
            per_record[number] += np.array(costs) / part.view.records
    followed = np.zeros(len(job.parts))
    for each in traces:
        for (number, _), count in each.lanes.items():
            followed[number] += count
    everyones = np.average(per_record, 0, job.stream.cursors(job.epoch_length))
    theirs = np.average(per_record, 0, followed)
    return np.asarray(np.divide(everyones, theirs, out=np.ones(3), where=theirs > 0))


def _fullest_host(job: Job, hosts: int, memory: int) -> HostPlan:
    """The one with the most to keep open, where a batch's rows are sorted by source."""
    assert job.stream.blend
    whole = job.host_plan(job.stream, np.arange(job.batch_size), memory)
    open_bytes = [whole.open_bytes([part]).sum() for part in range(len(job.parts))]
    host = int(by_source.by_host(open_bytes, job.stream.blend.first_shares, hosts).argmax())
    return job.host_plan(job.stream, equal_share(job.batch_size, host, hosts), memory)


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
    """The cache and the reads of a first epoch, with no disk cache. It reads nothing.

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
    job = job_of(source, shuffle, batch_size, seed, record_bytes)
    steps = job.stream.steps(0) or 0
    plan, ahead = first_host(job, hosts, memory, read_ahead, threads)
    sample = _UNLIKE_HOSTS if job.stream.by_source else _LIKE_HOSTS
    followed = hosts if stretches(job, ahead, hosts)[0][1] == steps else min(hosts, sample)
    spans = stretches(job, ahead, followed)
    length = spans[0][1]
    costs = np.zeros(3)
    peak_bytes = peak_blocks = 0
    fits = True
    fetched: collections.Counter[int] = collections.Counter()  # Bytes, by step.
    all_traces = []
    for number in range(followed):
        host = (2 * number + 1) * hosts // (2 * followed)
        plan = job.host_plan(job.stream, equal_share(job.batch_size, host, hosts), plan.memory)
        traces = [trace(plan, ahead, *span) for span in spans]
        all_traces += traces
        costs += _epoch_costs(job, traces, length) * hosts / followed
        open_bytes = plan.open_bytes(range(len(job.parts)))
        fits &= int(open_bytes.sum()) <= plan.memory
        peak_bytes = max(peak_bytes, *(each.peak_bytes for each in traces))
        peak_blocks = max(peak_blocks, *(max(each.held) for each in traces))
        if length < steps or not fits:
            peak_bytes = max(peak_bytes, int(open_bytes.sum()))
            peak_blocks = max(peak_blocks, len(open_bytes))
        for each in traces:
            fetched.update({step: cost[1] for step, cost in zip(each.steps[1:], each.costs[1:], strict=True)})
    if job.stream.by_source and followed < hosts:
        costs *= _for_all_sources(job, all_traces)
        open_bytes = _fullest_host(job, hosts, plan.memory).open_bytes(range(len(job.parts)))
        fits &= int(open_bytes.sum()) <= plan.memory
        peak_bytes = max(peak_bytes, int(open_bytes.sum()))
        peak_blocks = max(peak_blocks, len(open_bytes))

    once = _bytes_if_read_once(job)
    series = np.array(list(fetched.values()))
    return Forecast(
        schedule=name_of(job),
        peak_cache_bytes=peak_bytes,
        peak_blocks=peak_blocks,
        blocks_read=round(costs[0]),
        bytes_read=round(costs[1]),
        requests=round(costs[2]),
        read_amplification=float(costs[1] / once) if once else 1.0,
        burstiness=float(series.max() / series.mean()) if series.any() else 1.0,
        fits=fits,
        sampled=followed < hosts or length < steps,
    )
