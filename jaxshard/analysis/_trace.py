"""Following one host through its steps. It runs the loader's own `Residency` over the plan, with no I/O.

*Costs* are three figures in one array: blocks, bytes and requests.
"""

import collections
import dataclasses

import numpy as np

from jaxshard import _arguments
from jaxshard._fetch.view import Stored
from jaxshard._loader.job import Job
from jaxshard._plan.chunk import Chunk
from jaxshard._plan.host import HostPlan, ReadAhead
from jaxshard._plan.placement import equal_share
from jaxshard._plan.residency import Residency
from jaxshard._threads import default_memory, default_threads
from jaxshard.shuffle import Block

BLOCKS, BYTES, REQUESTS = range(3)

_WHOLE_COST = 1 << 24  # Positions that may be planned to follow hosts through a whole epoch.
_WINDOW_COST = 1 << 19  # Likewise for one stretch of it.
_STEP_COST = 2048  # Of a chunk, in positions.


@dataclasses.dataclass
class Trace:
    """One host's run over some steps. The lists are by chunk."""

    steps: list[int] = dataclasses.field(default_factory=list)  # Each chunk's first.
    held: list[int] = dataclasses.field(default_factory=list)  # Blocks.
    costs: list[np.ndarray] = dataclasses.field(default_factory=list)
    single_costs: list[np.ndarray] = dataclasses.field(default_factory=list)  # Of those, for records read singly.
    # The rows that came to it, by part and lane.
    lanes: collections.Counter[tuple[int, int]] = dataclasses.field(default_factory=collections.Counter)
    peak_bytes: int = 0
    evictions: int = 0


def costs_of(stored: Stored, blocks: np.ndarray) -> np.ndarray:
    """Of reading each of these blocks whole, one to a row."""
    return np.column_stack([np.ones(len(blocks)), stored.costs.read_bytes[blocks], stored.costs.requests[blocks]])


def _single_costs(chunk: Chunk) -> np.ndarray:
    costs = np.zeros(3)
    for _, _, request in chunk.requests:
        for stored, leaf in request.leaves():
            if not stored.cached:
                ids = np.sort(leaf.ids)
                blocks = stored.blocks_of(ids)
                sizes = stored.block_sizes[blocks]
                requests = stored.costs.requests[blocks]
                merged = (requests < sizes) & (np.diff(ids, prepend=-2) <= 1)  # Neighbours can share a request.
                costs[BYTES] += (stored.costs.read_bytes[blocks] / sizes).sum()
                costs[REQUESTS] += ((requests > 0) & ~merged).sum()
    return costs


def trace(plan: HostPlan, read_ahead: ReadAhead, first: int, steps: int) -> Trace:
    """Follows a host for `steps` steps, from the step `first` and an empty cache."""
    residency = Residency(plan.memory, read_ahead.ahead)
    out = Trace()
    position = first * plan.stream.batch_size
    for chunk, keep in plan.chunks(position, steps, read_ahead.chunk_steps, short_cuts=False):
        fetched = residency.advance(chunk, keep)
        fetched += [block for block in chunk.blocks if block not in residency.held]
        out.steps.append(chunk.position // plan.stream.batch_size)
        out.held.append(len(residency.held))
        out.single_costs.append(_single_costs(chunk))
        costs = out.single_costs[-1].copy()
        for stored, number in fetched:
            costs += 1, stored.costs.read_bytes[number], stored.costs.requests[number]
        out.costs.append(costs)
        for part, lanes in chunk.lanes.items():
            lanes, counts = np.unique(lanes, return_counts=True)
            out.lanes.update({(part, lane): count for lane, count in zip(lanes.tolist(), counts.tolist(), strict=True)})
    out.peak_bytes = residency.peak_bytes
    out.evictions = residency.evictions
    return out


def plan_of(job: Job, host: int, hosts: int, memory: int) -> HostPlan:
    return job.host_plan(job.stream, equal_share(job.batch_size, host, hosts), memory)


def first_host(
    job: Job, hosts: int, memory: int | str | None, steps_ahead: int | None, threads: int | None
) -> tuple[HostPlan, ReadAhead]:
    """Its plan and its read-ahead, from a user's arguments."""
    memory = default_memory() if memory is None else _arguments.size("memory", memory)
    plan = plan_of(job, 0, _arguments.whole("hosts", hosts), memory)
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
