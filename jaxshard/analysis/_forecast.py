"""What an epoch will cost in cache and reads. It runs the loader's own `Residency` over the plan, with no I/O."""

import collections
import dataclasses
from typing import Any

import numpy as np

from jaxshard import _arguments
from jaxshard._arguments import show_size
from jaxshard._loader.job import Job
from jaxshard._plan.chunk import Chunk
from jaxshard._plan.footprint import Key
from jaxshard._plan.placement import equal_share
from jaxshard._plan.residency import Residency
from jaxshard._plan.share import Pace, Share
from jaxshard._threads import default_memory, default_threads
from jaxshard.analysis._report import Report
from jaxshard.analysis._sampling import job_of, name_of
from jaxshard.shuffle import Block, Sequential
from jaxshard.shuffle._order import groups
from jaxshard.shuffle._strip import StripOrder

_WHOLE_COST = 1 << 24  # Positions that may be planned to follow hosts through a whole epoch.
_WINDOW_COST = 1 << 19
_STEP_COST = 2048  # Of a chunk, in positions.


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


def _costs(share: Share, chunk: Chunk, fetched: list[Key]) -> np.ndarray:
    costs = np.zeros(3)
    for part, where in groups(chunk.rows.part):
        footprint = share.footprints[part]
        if footprint.cached:
            blocks = [key.block for key in fetched if key.part == part]
            costs += len(blocks), footprint.read_bytes[blocks].sum(), footprint.requests[blocks].sum()
            continue
        ids = np.sort(chunk.stored_ids[where])
        blocks_of = footprint.blocks_of(ids)
        sizes, requests = footprint.stored_sizes[blocks_of], footprint.requests[blocks_of]
        merged = (requests < sizes) & (np.diff(ids, prepend=-2) <= 1)  # Neighbours share a request, if a block can.
        costs += 0, (footprint.read_bytes[blocks_of] / sizes).sum(), ((requests > 0) & ~merged).sum()
    return costs


def trace(share: Share, pace: Pace, first: int, steps: int) -> Trace:
    residency, out, step = Residency(share.memory, pace.ahead, share.block_bytes), Trace(), first
    for chunk, kept in share.chunks(first * share.stream.batch_size, steps, pace.chunk_steps):
        while not residency.has_room(chunk):
            residency.retire()
        fetched = residency.admit(chunk, kept) + [key for key in chunk.blocks if key not in residency.held]
        out.steps.append(step)
        out.held.append(len(residency.held))
        out.costs.append(_costs(share, chunk, fetched))
        for part, where in groups(chunk.rows.part):
            lanes, counts = np.unique(chunk.rows.lane[where], return_counts=True)
            out.lanes.update({(part, lane): count for lane, count in zip(lanes.tolist(), counts.tolist(), strict=True)})
        step += chunk.steps
    out.peak_bytes, out.evictions = residency.peak_bytes, residency.evictions
    return out


def setting(
    job: Job, host: int, hosts: int, memory: int | str | None, read_ahead: int | None, threads: int | None
) -> tuple[Share, Pace]:
    memory = default_memory() if memory is None else _arguments.size("memory", memory)
    share = job.share(job.beginning.stream, equal_share(job.batch_size, host, _arguments.whole("hosts", hosts)), memory)
    if read_ahead is not None:
        return share, Pace(1, 1, _arguments.whole("read_ahead", read_ahead, 0) + 1)
    return share, share.pace(default_threads() if threads is None else _arguments.whole("threads", threads))


def windows(job: Job, pace: Pace, hosts: int) -> list[tuple[int, int]]:
    """The first step and the length of each stretch to follow: the whole epoch, if `hosts` can afford it."""
    stream = job.beginning.stream
    steps, cost = stream.steps(0) or 0, job.batch_size + _STEP_COST / pace.chunk_steps
    if steps * cost * hosts <= _WHOLE_COST:
        return [(0, steps)]
    length = min(max(int(_WINDOW_COST / cost), 4), steps)
    firsts = {(steps - length) // 3, (steps - length) * 2 // 3}
    if isinstance(schedule := job.parts[0].schedule, Block):  # Its peak is where two windows meet.
        firsts.add(min(max(schedule.size * schedule.lanes // job.batch_size - length // 2, 0), steps - length))
    return [(first, length) for first in sorted(firsts)]


def _expected(job: Job, share: Share, traces: list[Trace], followed: int) -> np.ndarray:
    """A host's blocks, bytes and requests in an epoch, from the share of each lane's records that came to it."""
    stream, costs = share.stream, np.zeros(3)
    counts = sum((each.lanes for each in traces), collections.Counter())
    for part, (footprint, order) in enumerate(zip(share.footprints, stream.orders, strict=True)):
        drawn = stream.cursors(job.epoch_length)[part]
        taken = np.array([counts[part, lane] for lane in range(order.lanes)])
        chance = np.minimum(taken * order.lanes / max(drawn * followed / (stream.steps(0) or 1), 1), 1)
        if isinstance(order, StripOrder):
            strip, by_start = order.strip(0), np.argsort(order.lane_starts, kind="stable")
            lane = by_start[np.searchsorted(order.lane_starts[by_start], strip.bounds[:-1], "right") - 1]
            sizes, blocks, chance = np.diff(strip.bounds), footprint.stored_block[strip.blocks], chance[lane]
        else:
            sizes, blocks = footprint.block_sizes, footprint.stored_block
        touched = (1 - (1 - chance) ** sizes) * (drawn / order.records)
        costs += touched.sum(), touched @ footprint.read_bytes[blocks], touched @ footprint.requests[blocks]
    return costs


def _epoch_costs(job: Job, share: Share, traces: list[Trace], length: int) -> np.ndarray:
    steps = share.stream.steps(0) or 0
    if length == steps:
        return np.sum(traces[0].costs, 0)
    # The second half of each stretch is free of the cost of starting cold.
    late = sum(np.sum(each.costs[len(each.costs) // 2 :], 0) for each in traces)
    followed = sum(each.steps[0] + length - each.steps[len(each.costs) // 2] for each in traces)
    in_order = isinstance(job.parts[0].schedule, Sequential) and late[0] >= 50  # type: ignore[index]
    if in_order or any(each.evictions for each in traces) or not all(f.cached for f in share.footprints):
        return np.asarray(late * steps / followed)
    return _expected(job, share, traces, length * len(traces))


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
    """The cache and the reads of a first epoch, with no disk cache. Count worker processes as hosts.

    Args:
      memory, threads: Each host's, as in `Loader`; by default this machine's.
      read_ahead: In steps; by default the loader's own.
      record_bytes: The size of a record, when `source` is a list of block sizes.
    """
    job = job_of(source, shuffle, batch_size, seed, record_bytes)
    share, pace = setting(job, 0, hosts, memory, read_ahead, threads)
    count = hosts if windows(job, pace, hosts)[0][1] == share.stream.steps(0) else min(hosts, 2)
    stretches = windows(job, pace, count)
    costs, peak_bytes, peak_blocks, fits = np.zeros(3), 0, 0, True
    fetched: collections.Counter[int] = collections.Counter()
    for host in range(count):
        share = dataclasses.replace(
            share, rows=equal_share(job.batch_size, (2 * host + 1) * hosts // (2 * count), hosts)
        )
        traces = [trace(share, pace, *stretch) for stretch in stretches]
        costs += _epoch_costs(job, share, traces, stretches[0][1]) * hosts / count
        held = [f.memory_bytes[share.open_blocks(n)] for n, f in enumerate(share.footprints) if f.cached]
        needed = sum(int(sizes.sum()) for sizes in held)
        fits &= needed <= share.memory
        peak_bytes = max(peak_bytes, *(each.peak_bytes for each in traces))
        peak_blocks = max(peak_blocks, *(max(each.held) for each in traces))
        if stretches[0][1] < (share.stream.steps(0) or 0) or not fits:
            peak_bytes, peak_blocks = max(peak_bytes, needed), max(peak_blocks, sum(map(len, held)))
        for each in traces:
            fetched.update({step: cost[1] for step, cost in zip(each.steps[1:], each.costs[1:], strict=True)})

    once = 0.0
    for part, footprint, drawn in zip(job.parts, share.footprints, share.stream.cursors(job.epoch_length), strict=True):
        if footprint.cached:
            once += footprint.read_bytes[footprint.used_blocks].sum() * (drawn / len(part.source))
        else:
            once += footprint.read_bytes.sum() * (drawn / footprint.stored_sizes.sum())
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
        sampled=count < hosts or stretches[0][1] < (share.stream.steps(0) or 0),
    )
