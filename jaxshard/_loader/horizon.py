"""Serves a host whose open blocks do not fit in its memory, in the same order.

The *horizon* is as many of the coming steps as memory can hold the rows of. A block that is read leaves only its rows
within the horizon, and is read again when those are used up. So open blocks that take twice the memory are read three
or four times. The horizon is cut into *stages*, and a block leaves an excerpt for each, so that used rows are freed.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxshard._common.integers import distinct, run_starts
from jaxshard._common.threads import ThreadPool, pause
from jaxshard._loader.chunk import Chunk
from jaxshard._loader.read_ahead import HostPlan
from jaxshard._views.excerpts import Excerpts
from jaxshard._views.fetch import BlockCache, bytes_of_rows
from jaxshard._views.footprint import cached_bytes
from jaxshard._views.view import Block, Stored

_STAGES = 16  # In the memory. Two of them are behind the one that is being read for.
_ID_BYTES = 8
_ARRAY_BYTES = 160  # What an excerpt takes for each column, besides its values.
_MOST_POSITIONS = 1 << 20  # That are planned at a time.


@dataclasses.dataclass
class _Stage:
    """Some consecutive steps, and the rows that they need."""

    position: int
    end: int
    steps: int
    bytes: float
    unread: dict[Block, np.ndarray]  # The rows in block for which no read has been planned.
    excerpts: list[Excerpts] = dataclasses.field(default_factory=list)


class Horizon:
    """Holds in `cache` the rows of the steps that follow the one that `move_to` was last given, up to `end`.

    With a pool, it reads a stage ahead. Without one, a block is read when one of its rows is asked for.
    """

    def __init__(
        self, plan: HostPlan, cache: BlockCache, end: int | None, threads: int, pool: ThreadPool | None
    ) -> None:
        self._plan = plan
        self._cache = cache
        self._end = end
        self._threads = threads
        self._pool = pool
        self._stages: collections.deque[_Stage] = collections.deque()
        self.peak_bytes = 0

    def move_to(self, position: int) -> int:
        """Returns how many steps are left of the stage at `position`. Of the stages before it, only the last stays."""
        stages = self._stages
        if stages and not stages[0].position <= position <= stages[-1].end:
            self.release()
        while len(stages) > 1 and stages[1].end <= position:
            self._release(stages.popleft())
        memory = self._plan.excerpt_bytes(self._threads)
        while not stages or stages[-1].end <= position or self._has_room(memory):
            stages.append(self._stage(stages[-1].end if stages else position, memory / _STAGES))
        coming = [stage for stage in stages if stage.end > position]
        for number in range(min(2, len(coming))):
            self._read_for(coming[number:])
        held = sum(
            stage.bytes * len(stage.excerpts) / max(len(stage.excerpts) + len(stage.unread), 1) for stage in stages
        )
        self.peak_bytes = max(self.peak_bytes, int(held))
        return self._plan.stream.steps_between(position, coming[0].end)

    def _has_room(self, memory: float) -> bool:
        """Returns whether there is another stage, and room for one like the last."""
        last = self._stages[-1]
        return self._steps_from(last.end) > 0 and sum(stage.bytes for stage in self._stages) + last.bytes <= memory

    def _steps_from(self, position: int) -> float:
        return math.inf if self._end is None else self._plan.stream.steps_between(position, self._end)

    def _stage(self, position: int, memory: float) -> _Stage:
        """Plans as many steps as about fill `memory`, and at least one."""
        plan = self._plan
        stage = _Stage(position, position, 0, 0, {})
        ids: dict[Stored, list[np.ndarray]] = {}
        count = 1
        while count:
            pause()
            chunk = Chunk(plan.stream, plan.footprints, plan.rows, stage.end, count)
            leaves = [each for _, _, request in chunk.requests for each in request.leaves() if each[0].reads_blocks]
            size = sum(leaf.stored_bytes * plan.measures.block_growth + _ID_BYTES * len(leaf.ids) for _, leaf in leaves)
            size = max(size, _ID_BYTES * len(chunk))
            if count > 1 and stage.bytes + size > 1.5 * memory:  # The records have grown.
                count //= 2
                continue
            for stored, leaf in leaves:
                ids.setdefault(stored, []).append(leaf.ids)
            stage.end = chunk.end
            stage.steps += count
            stage.bytes += size
            room = max((memory - stage.bytes) / size * count, 0)
            count = int(
                min(room, 16 * count, max(_MOST_POSITIONS // plan.stream.batch_size, 1), self._steps_from(stage.end))
            )
        stage.bytes = _ID_BYTES * stage.steps * len(plan.rows)
        for stored, pieces in ids.items():
            self._add_rows(stage, stored, distinct(np.concatenate(pieces)))
        return stage

    def _add_rows(self, stage: _Stage, stored: Stored, ids: np.ndarray) -> None:
        """Adds some distinct, ascending ids to a stage."""
        blocks = stored.blocks_of(ids)
        rows = ids - stored.block_starts[blocks]
        bounds = np.append(run_starts(blocks), len(ids))
        numbers = blocks[bounds[:-1]]
        for number, (start, stop) in zip(numbers.tolist(), itertools.pairwise(bounds.tolist()), strict=True):
            stage.unread[Block(stored, number)] = rows[start:stop]
        stage.bytes += bytes_of_rows(stored, numbers, np.diff(bounds)) * self._plan.measures.block_growth
        stage.bytes += len(numbers) * _excerpt_cost(stored)

    def _read_for(self, stages: list[_Stage]) -> None:
        """Plans the reads that the first of these stages lacks. Each serves the later stages too."""
        for block in list(stages[0].unread):
            served = [stage for stage in stages if block in stage.unread]
            rows = {stage.position: stage.unread.pop(block) for stage in served}
            excerpts = self._cache.hold_excerpts(block, rows, self._pool)
            for stage in served:
                stage.excerpts.append(excerpts)

    def _release(self, stage: _Stage) -> None:
        for excerpts in stage.excerpts:
            self._cache.release_excerpt(excerpts, stage.position)

    def release(self) -> None:
        """Lets go of all its rows."""
        while self._stages:
            self._release(self._stages.popleft())


def times_read(plan: HostPlan, threads: int) -> float:
    """Returns about how often a `Horizon` reads a block each time that it is open."""
    flows = np.array(list(_flows(plan))).reshape(-1, 6)
    if not len(flows):
        return 1.0
    step_bytes, step_rows, open_count, open_steps, block_rows, excerpt_cost = flows.T
    memory = plan.excerpt_bytes(threads)
    stage_steps = max(memory / _STAGES / step_bytes.sum(), 1)
    stage_bytes = stage_steps * step_bytes.sum() + np.minimum(stage_steps * step_rows, open_count) @ excerpt_cost
    horizon_steps = stage_steps * max(memory / stage_bytes - 2, 1)
    reads = np.maximum(np.minimum(np.ceil(open_steps / horizon_steps), block_rows), 1)
    return float(np.average(reads, weights=step_bytes))


class _Flow(NamedTuple):
    """What a host takes from one stored view."""

    step_bytes: float
    step_rows: float
    open_count: int  # Blocks.
    open_steps: float  # For how long a block is open.
    block_rows: float
    excerpt_cost: int


def _excerpt_cost(stored: Stored) -> int:
    """Returns the bytes that an excerpt takes besides its values."""
    return _ARRAY_BYTES * (len(stored.specs) + 1)


def _flows(plan: HostPlan) -> Iterator[_Flow]:
    stream = plan.stream
    shares = np.array([stream.largest_share(part) for part in plan.drawn_parts])
    for part, share in zip(plan.drawn_parts, shares / shares.sum(), strict=True):
        footprint = plan.footprints[part]
        lanes = len(stream.lanes_of(part, plan.rows))
        if not footprint.reads_blocks or not lanes:
            continue
        records = footprint.view.records
        epoch_steps = records / share / stream.batch_size
        our_lanes = lanes / stream.orders[part].lanes
        our_rows = our_lanes if stream.by_source else len(plan.rows) / stream.batch_size
        for stored, numbers in plan.open_blocks(part).items():
            if stored.reads_blocks:
                used = footprint.used[stored]
                share_used = min(records / stored.block_sizes[used].sum(), 1)
                epoch_bytes = cached_bytes({stored: used}).sum() * plan.measures.block_growth * share_used
                yield _Flow(
                    step_bytes=(epoch_bytes + _ID_BYTES * records) * our_rows / epoch_steps,
                    step_rows=records * our_rows / epoch_steps,
                    open_count=len(numbers),
                    open_steps=min(len(numbers) / len(used) / our_lanes, 1) * epoch_steps,
                    block_rows=records / len(used),
                    excerpt_cost=_excerpt_cost(stored),
                )
