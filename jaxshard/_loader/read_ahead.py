"""Cuts one host's future into chunks, shares its memory between blocks and rows, and tells which blocks come again.

The loader and the sampler obey these decisions, and the lab forecasts from them. `residency.py` holds whole blocks for
the chunks; where the open ones do not fit, `horizon.py` holds excerpts of them.
"""

import dataclasses
import functools
import math
import resource
from collections.abc import Iterator, Sequence

import numpy as np

from jaxshard._common.columns import keep_freed_memory
from jaxshard._common.integers import groups
from jaxshard._common.lru import LruCache
from jaxshard._loader import permuted
from jaxshard._loader.chunk import Chunk
from jaxshard._plan.mixture import Blend
from jaxshard._plan.stream import Rows, Stream
from jaxshard._views.footprint import BlockSet, Footprint, cached_bytes, union
from jaxshard._views.view import Stored
from jaxshard.shuffle._stratified import BLOCKS_PER_LANE

# The most that a chunk holds.
_CHUNK_BYTES = 32 << 20
_CHUNK_ROWS = 1 << 18
_CHUNK_STEPS = 256
_CHUNK_EPOCHS = 16  # For any source of a mixture. Planning pays a fixed price for each.
_SINGLE_READS = 1 << 14  # Rows in a chunk of records that are read one by one.
_TRANSFORMED_ROWS = 1 << 10  # Rows in a chunk of records that are transformed one by one.
# Gathering pays a fixed price for each open block, so with many of them a chunk may grow to this much of each.
_BYTES_PER_BLOCK = 64 << 10
_ROWS_PER_BLOCK = 8
_PLANNED_POSITIONS = 1 << 17
_MANY_LANES = 1024
# Under `js.Groups`, a block is kept if it is needed again within at least so many records, and so many steps.
_NEAR_RECORDS = 1 << 19
_NEAR_STEPS = 256
_HELD_WINDOWS = 64  # Of that length, for which the blocks are known.
_UNEVEN = 2  # Records are uneven if those of some block take this many times the average.
_SLOW_START = 8  # Where records are slow to make, a chunk has one step, and one more for every so many before it.
_FIRST_ROWS = 64  # In the first chunk of single reads, which tells what they take.

MADE_BYTES = 128 << 20  # Of finished steps that wait for the consumer, unless the threads need more to stay busy.
_AHEAD_ROWS = 1 << 22  # The most that are planned before work on them begins.
_ROWS_PER_THREAD = 32  # The least that keeps a thread that transforms records busy.
# The most in one task of such a thread. Each task has a fixed price under the GIL, and large rows are slow ones.
_TASK_ROWS = 64
_TASK_BYTES = 5 << 20
_SPARE_TASKS = 1.5  # For each thread. Steps end out of order, and leave only in order.
_SHARING_THREADS = 4  # Where memory is short, chunks get smaller so that this many threads each have one.

# What it takes to hide an object store's latency, with few open blocks.
_REMOTE_BLOCKS = 64
_REMOTE_BYTES = 256 << 20
_REMOTE_READS = 48  # Blocks in flight.
# Lanes start together, and tend to change blocks together. So with many, more blocks are in flight: up to this many.
_MOST_REMOTE_READS = 256


@dataclasses.dataclass(frozen=True)
class ReadAhead:
    chunk_steps: int
    working: int  # Chunks being turned into batches.
    ahead: int  # Chunks whose blocks are fetched and held, the working ones included.
    running: int = 1  # Steps being transformed.
    # How `memory` is spent.
    chunk_bytes: float = math.inf  # On one chunk's rows.
    gathered_bytes: float = math.inf  # On those of all the working chunks.
    made_bytes: float = math.inf  # On the steps that transforms have made.
    reserved: int = 0  # The part for all those, which blocks do not get.
    task_rows: int = _TASK_ROWS  # The most that a thread transforms in one go.


class Measures:
    """How much more memory blocks and rows have been found to take than their files said."""

    def __init__(self) -> None:
        self._stated = self._measured = 0
        self.block_growth = self.row_growth = 1.0
        self.awaits_rows = False  # Whether chunks stay small until `note_rows` is called.

    def note_block(self, stated: int, measured: int) -> None:
        self._stated += stated
        self._measured += max(measured, stated)
        self.block_growth = self._measured / max(self._stated, 1)

    def note_rows(self, stated: float, measured: int) -> None:
        self.row_growth = max(measured / stated, self.row_growth / 2, 1)
        self.awaits_rows = False

    @property
    def growth(self) -> float:
        return max(self.block_growth, self.row_growth)


class _Uses:
    """For some consecutive steps, the first and the last in which a host's rows need each block."""

    def __init__(self, rows: Rows, rows_per_step: int, footprints: Sequence[Footprint]) -> None:
        self._by_part: dict[int, tuple[np.ndarray, np.ndarray, np.ndarray]] = {}  # The blocks, and those steps.
        steps = rows.steps(rows_per_step)
        for part, where in groups(rows.part):
            view = footprints[part].view
            needed = view.blocks_of(rows.ids[where] % view.records)
            blocks, first = np.unique(needed, return_index=True)
            _, last = np.unique(needed[::-1], return_index=True)
            self._by_part[part] = blocks, steps[where][first], steps[where][::-1][last]

    def needed_from(self, step: int) -> dict[int, np.ndarray]:
        """Returns, by part, the blocks that this step, or a later one, needs."""
        return {part: blocks[last >= step] for part, (blocks, _, last) in self._by_part.items()}

    def needed_before(self, step: int) -> dict[int, np.ndarray]:
        return {part: blocks[first < step] for part, (blocks, first, _) in self._by_part.items()}


def _joined(by_part: Sequence[dict[int, np.ndarray]]) -> dict[int, np.ndarray]:
    parts = {part for each in by_part for part in each}
    return {part: np.concatenate([each[part] for each in by_part if part in each]) for part in parts}


class HostPlan:
    """One host's, or one worker process's, rows of a stream."""

    def __init__(self, stream: Stream, footprints: Sequence[Footprint], rows: np.ndarray, memory: int) -> None:
        self.stream = stream
        self.footprints = footprints
        self.rows = rows
        self.memory = memory
        self.measures = Measures()
        self._seen_lanes = [np.zeros(order.lanes, bool) for order in stream.orders]
        self._uses: LruCache[tuple[int, int], _Uses] = LruCache(
            _HELD_WINDOWS if stream.grouped else 1
        )  # By a position, and a count of steps from it.
        self._planned_steps = 0

    def open_blocks(self, part: int) -> BlockSet:
        """Returns the stored blocks of a part that these rows need at once, in the middle of an epoch."""
        order = self.stream.orders[part]
        blocks = order.open_blocks(order.records // 2, self.stream.lanes_of(part, self.rows))
        if blocks is not None and (sorting := self.stream.sorting):
            blocks = np.union1d(blocks, self.footprints[part].view.blocks_of(sorting.typical_ids(part, self.rows)))
        return self.footprints[part].used if blocks is None else self.footprints[part].under(blocks)

    def open_bytes(self, parts: Sequence[int]) -> np.ndarray:
        """Returns the memory of each block that these parts need at once, at the worst. Shared ones count once."""
        by_blocks = [part for part in parts if self.footprints[part].reads_blocks]
        return max((cached_bytes(union(map(plan.open_blocks, by_blocks))) for plan in self._phases), key=np.sum)

    @functools.cached_property
    def drawn_parts(self) -> list[int]:
        return [part for part in range(len(self.footprints)) if self.stream.largest_share(part)]

    @functools.cached_property
    def reads_singly(self) -> bool:
        """Whether any records are read one by one, and so are in no block that could be measured."""
        return any(not stored.reads_blocks for footprint in self.footprints for stored in footprint.used)

    @functools.cached_property
    def starts_slowly(self) -> bool:
        """Whether the first batch would wait for the rows that are gathered with it, or beside it."""
        return any(self.footprints[part].view.slow_to_make for part in self.drawn_parts)

    @functools.cached_property
    def _open(self) -> np.ndarray:
        return self.open_bytes(self.drawn_parts)

    @property
    def needed_bytes(self) -> int:
        """Returns the memory of all the open blocks."""
        return int(self._open.sum() * self.measures.block_growth)

    @property
    def fits(self) -> bool:
        """Whether memory holds the open blocks whole, and the largest block."""
        return max(self.needed_bytes, self.largest_block) <= self.memory

    @functools.cached_property
    def largest_block(self) -> int:
        return max(int(self.footprints[part].block_bytes.max(initial=0)) for part in self.drawn_parts)

    @functools.cached_property
    def _mean_block(self) -> float:
        by_blocks = [footprint for footprint in self.footprints if footprint.reads_blocks]
        return max([1.0, *(float(footprint.block_bytes.mean()) for footprint in by_blocks)])

    @property
    def useful_bytes(self) -> int:
        """Returns about the most memory that blocks would take with no limit."""
        total = cached_bytes(union(self.footprints[part].used for part in self.drawn_parts)).sum()
        revisited = cached_bytes({stored: np.flatnonzero(again) for stored, again in self._revisited.items()}).sum()
        # A short lane also keeps the blocks at its two ends.
        has_short_lanes = any(len(order.block_sizes) < BLOCKS_PER_LANE * order.lanes for order in self.stream.orders)
        in_use = (3 if has_short_lanes else 1.5) * self.needed_bytes
        return int(min(total, in_use + revisited + max(_REMOTE_BYTES, 16 * self._mean_block)))

    def needed_bytes_after(self, chunk: Chunk) -> int:
        """Returns the memory of the blocks that this host's lanes are in the middle of after `chunk`."""
        position, in_window = self._rest_of_window(chunk.end)
        if self.stream.grouped:  # Of the blocks that come later, only those that have been read take room.
            before = self._near(chunk.end, later=False)
            in_window = {
                part: np.intersect1d(blocks, before.get(part, blocks[:0])) for part, blocks in in_window.items()
            }
        sets = []
        for part, cursor in enumerate(self.stream.cursors(position)):
            footprint = self.footprints[part]
            if footprint.reads_blocks and self._seen_lanes[part].any():
                blocks = self.stream.orders[part].open_blocks(cursor, np.flatnonzero(self._seen_lanes[part]))
                later = in_window.get(part, np.empty(0, np.int64))
                sets.append(footprint.used if blocks is None else footprint.under(np.append(blocks, later)))
        return int(cached_bytes(union(sets)).sum() * self.measures.block_growth)

    @functools.cached_property
    def _phases(self) -> list["HostPlan"]:
        """Returns a plan for each set of lanes. By source, a change of weights gives these rows to other lanes."""
        blend = self.stream.blend
        if blend is None or not self.stream.by_source:
            return [self]
        plans = {}
        for shares in blend.shares_ahead:
            stream = dataclasses.replace(self.stream, blend=Blend([(0, shares)], layout=blend.layout))
            lanes = tuple(stream.lanes_of(part, self.rows).tobytes() for part in range(len(shares)))
            plans[lanes] = HostPlan(stream, self.footprints, self.rows, self.memory)
        return list(plans.values())

    def read_threads(self, threads: int) -> int:
        """Returns how many threads read blocks. `memory` limits them, as the allocator keeps two blocks for each."""
        wanted = threads
        if any(footprint.remote for footprint in self.footprints if footprint.reads_blocks):
            spare_blocks = max(self.memory - self.needed_bytes, self.memory / 4) / self._mean_block
            wanted = max(threads, _REMOTE_READS, min(len(self._open), int(spare_blocks / 4), _most_connections()))
        room = int(self.memory / self._mean_block / 4)
        return min(wanted, max(room, 2) if self.fits else max(room // 2, 1))

    def excerpt_bytes(self, threads: int) -> float:
        """Returns the memory for excerpts: what the rows, and the blocks that are being read, leave over."""
        reading = 2 * self.read_threads(threads) * self._mean_block * self.measures.block_growth
        return max(self.memory * 7 / 8 - reading, self.memory / 2)

    def read_ahead(
        self, threads: int, transformed_bytes: int | None = None, padded_bytes: int = 0, *, by_step: bool = False
    ) -> ReadAhead:
        """Returns how far to work ahead.

        `transformed_bytes` is the size of a row that per-record transforms make, and `padded_bytes` of one that is
        made by columns, which can be far larger than it is stored. `by_step` is whether each step is then worked on.
        """
        fits = self.fits
        spare = self.memory - self.needed_bytes
        room = max(min(spare / 2, self.memory / 4), self.memory / 32) if fits else self.memory / 8
        working = min(threads, _SHARING_THREADS) + 1
        chunk_bytes = min(max(_CHUNK_BYTES, _BYTES_PER_BLOCK * len(self._open)), room / 2 / working)
        chunk_rows = float(_CHUNK_ROWS)
        row_bytes = max(1, *(footprint.view.record_bytes for footprint in self.footprints))
        task_rows = min(max(int(_TASK_BYTES / max(row_bytes, padded_bytes, transformed_bytes or 0)), 1), _TASK_ROWS)
        if transformed_bytes is None:
            row_bytes = max(row_bytes, padded_bytes)
        else:  # The chunk holds them as they are stored, and the pacer limits what is made of them.
            chunk_rows = min(max(_TRANSFORMED_ROWS, _ROWS_PER_BLOCK * len(self._open)), _CHUNK_ROWS)
        ahead_rows = 0.0
        chunk_rows = min(chunk_rows, chunk_bytes / row_bytes)
        for part, footprint in enumerate(self.footprints):
            chunk_rows = min(chunk_rows, self._limit_by_epochs(part))
            if not footprint.reads_blocks:
                chunk_rows = min(chunk_rows, _SINGLE_READS)
            elif fits:
                limit, ahead = self._limits_by_blocks(part, threads, working)
                chunk_rows = min(chunk_rows, limit)
                ahead_rows += ahead
        steps = min(max(int(chunk_rows) // len(self.rows), 1), _CHUNK_STEPS)
        step_bytes = len(self.rows) * row_bytes
        if transformed_bytes is None:
            running = max(3, threads + 1)
            working = max(working, min(threads + 1, int(room / 2 / (steps * step_bytes))))
        else:
            thread_rows = max(_ROWS_PER_THREAD, _SPARE_TASKS * min(task_rows, len(self.rows)))
            busy_steps = thread_rows * threads / len(self.rows)
            running = max(3, min(math.ceil(busy_steps) + 1, int(room / 2 / step_bytes)))
            working = max(3, math.ceil(busy_steps / steps) + 1)
        fetching = math.ceil(min(ahead_rows, _AHEAD_ROWS) / steps / len(self.rows))
        made_bytes = room / 2 if by_step or transformed_bytes is not None else 0
        being_made = running * len(self.rows) * (transformed_bytes or 0)
        reserved = min(working * steps * step_bytes, room / 2) + min(made_bytes, max(MADE_BYTES, being_made))
        reserved = int(max(min(reserved, spare), 0))
        ahead = working + max(1, fetching)
        return ReadAhead(steps, working, ahead, running, chunk_bytes, room / 2, made_bytes, reserved, task_rows)

    def _limit_by_epochs(self, part: int) -> float:
        """Returns the most rows in a chunk, so that it holds one epoch of a lone part, or a few of a mixture's."""
        records = self.footprints[part].view.records
        if len(self.footprints) == 1:
            return records * len(self.rows) / self.stream.batch_size
        share = self.stream.largest_share(part)
        if not share:
            return math.inf
        return _CHUNK_EPOCHS * (records / share * len(self.rows) / self.stream.batch_size)

    def _limits_by_blocks(self, part: int, threads: int, working: int) -> tuple[float, float]:
        """Returns the most rows in a chunk, and how many rows ahead to fetch, for a part whose blocks are held."""
        footprint = self.footprints[part]
        block_count = len(footprint.block_bytes)
        block_rows = footprint.view.records / block_count
        block_bytes = max(float(footprint.block_bytes.mean()), 1)
        open_count = len(self.open_bytes([part]))
        spare_blocks = max(self.memory / len(self.footprints) / block_bytes - open_count, 0)

        # Gathering pays a fixed price for each open block, so take a good part of each, if memory has the room.
        chunk_blocks = max(1, open_count / 4)
        if open_count < block_count:
            chunk_blocks = min(chunk_blocks, spare_blocks / (working + 1))

        ahead_blocks: float = min(threads, 16)
        if footprint.remote:
            with_few_lanes = min(_REMOTE_BLOCKS, max(_REMOTE_BYTES / block_bytes, 4))
            ahead_blocks = max(ahead_blocks, with_few_lanes, min(open_count / 4, 2 * _MOST_REMOTE_READS))
        return chunk_blocks * block_rows, min(ahead_blocks, spare_blocks) * block_rows

    def chunks(
        self, position: int, steps: int | None, read_ahead: ReadAhead, *, whole: bool = True, short_cuts: bool = True
    ) -> Iterator[Chunk]:
        """Yields the chunks of `steps` steps (None: for ever) from `position`.

        They get shorter where their rows, or their blocks if those are held `whole`, would take too much memory.
        """
        short_cuts = short_cuts and whole and not self.stream.sorting and not self.stream.grouped
        make_chunk = permuted.chunk_maker(self.stream, self.footprints) if short_cuts else Chunk
        if max(order.lanes for order in self.stream.orders) >= _MANY_LANES:
            keep_freed_memory()  # Fresh pages for its temporary arrays take two thirds of the planner's GIL time.
        most = read_ahead.chunk_steps
        planned: Rows | None = None  # The rows from `position` on, where they are planned further than one chunk.
        while steps is None or steps > 0:
            trusted = max(_FIRST_ROWS / len(self.rows), 1) if self.measures.awaits_rows else math.inf
            trusted = min(trusted, 1 + self._planned_steps // _SLOW_START) if self.starts_slowly else trusted
            count = int(min(most, trusted, math.inf if steps is None else steps))
            size = count * len(self.rows)
            if make_chunk is Chunk and len(planned or ()) < size:
                further = int(min(self._steps_at_once, math.inf if steps is None else steps))
                planned = self.stream.rows(position, further // count * count, self.rows) if further > count else None
            chunk = make_chunk(
                self.stream, self.footprints, self.rows, position, count, planned=planned and planned[:size]
            )
            # Chunks are sized for the average, so half as much again is no reason to plan anew.
            fullness = self.row_bytes(chunk) / (1.5 * read_ahead.chunk_bytes)
            if whole:
                block_bytes = chunk.block_bytes * self.measures.block_growth
                fullness = max(fullness, block_bytes / max(self.memory - read_ahead.reserved, 1))
            if count > 1 and fullness > 1:
                most = max(int(count / max(fullness, 2)), 1)
                continue
            if fullness < 1 / 3:
                most = min(2 * most, read_ahead.chunk_steps)
            for part, lanes in chunk.lanes.items():
                self._seen_lanes[part][lanes] = True
            self._planned_steps += count
            yield chunk
            position = chunk.end
            planned = planned[size:] if planned and len(planned) > size else None
            steps = None if steps is None else steps - count

    @functools.cached_property
    def _steps_at_once(self) -> float:
        """Returns how many steps' rows to work out in one go, however short chunks are. Each go has a fixed price."""
        if self.stream.sorting or self.stream.grouped or not any(order.lanes > 1 for order in self.stream.orders):
            return 1
        by_epochs = min(map(self._limit_by_epochs, self.drawn_parts)) / len(self.rows)
        return min(_PLANNED_POSITIONS / self.stream.batch_size, _CHUNK_STEPS, by_epochs)

    def stated_row_bytes(self, chunk: Chunk) -> float:
        """Returns the memory that a chunk's rows take once they are gathered, by what their files say."""
        total = 0.0
        for part, where, request in chunk.requests:
            count = len(chunk) if isinstance(where, slice) else len(where)
            stated = request.stored_bytes if self._uneven[part] else count * self.footprints[part].view.record_bytes
            total += max(stated, count)
        return total

    def row_bytes(self, chunk: Chunk) -> float:
        """Returns `stated_row_bytes`, corrected by what has been measured."""
        return self.stated_row_bytes(chunk) * self.measures.growth

    @functools.cached_property
    def _uneven(self) -> list[bool]:
        """Returns, by part, whether the average says too little about what its records take."""
        return [any(map(_is_uneven, footprint.used)) for footprint in self.footprints]

    @functools.cached_property
    def _revisited(self) -> dict[Stored, np.ndarray]:
        """Returns, by stored block, whether it recurs in an epoch: in another view, or in a scattered `select`."""
        visits: dict[Stored, np.ndarray] = {}
        if len(self.footprints) == 1 and isinstance(self.footprints[0].view, Stored):
            return {}
        for footprint, order in zip(self.footprints, self.stream.orders, strict=True):
            if not footprint.reads_blocks:
                continue
            stored, homes = footprint.homes(np.arange(len(footprint.view.block_sizes)))
            visits[stored] = visits.get(stored, 0) + np.bincount(homes, minlength=len(stored.block_sizes))
            if order.shuffle_blocks:  # Then a block that several of the view's own share is needed at several times.
                for stored, shared in footprint.view.shared_blocks.items():
                    visits.setdefault(stored, np.zeros(len(stored.block_sizes), np.int64))[shared] += 2
        return {stored: counts > 1 for stored, counts in visits.items()}

    def _rest_of_window(self, position: int) -> tuple[int, dict[int, np.ndarray]]:
        """Returns the end of the sort window at `position` and, by part, the blocks that these rows need until then.

        The orders can tell which blocks are open only between windows. Without sorting they can at any position.
        """
        stream = self.stream
        if stream.grouped:
            return position, self._near(position, later=True)
        if not stream.sorting or stream.steps(position) == 0:
            return position, {}
        start, steps = stream.sorting.bounds(position)
        return stream.after(start, steps), self._uses_in(start, steps).needed_from(
            (position - start) // stream.batch_size
        )

    def _uses_in(self, position: int, steps: int) -> _Uses:
        return self._uses.get(
            (position, steps), lambda key: _Uses(self.stream.rows(*key, self.rows), len(self.rows), self.footprints)
        )

    def _near(self, position: int, *, later: bool) -> dict[int, np.ndarray]:
        """Returns, by part, the blocks that these rows need in many steps from `position` on, or in many before it.

        It is for `js.Groups`, under which a rare key's records come long before or after the others in their blocks.
        """
        grouped = self.stream.grouped
        assert grouped
        if grouped.end is not None and position >= grouped.end:
            return {}
        round_ = grouped.round_at(position)
        step = round_.step_at(position)
        length = max(_NEAR_RECORDS * round_.steps // (round_.stop - round_.start), _NEAR_STEPS)
        here = step - step % length
        found = []
        for window in range(math.ceil(round_.reach / _NEAR_RECORDS) + 1):
            first = here + window * length * (1 if later else -1)
            if 0 <= first < round_.steps:
                uses = self._uses_in(round_.position_of(first), min(length, round_.steps - first))
                found.append(uses.needed_from(step - first) if later else uses.needed_before(step - first))
        return _joined(found)

    def worth_keeping(self, chunk: Chunk, idle: BlockSet) -> list[np.ndarray]:
        """Returns a mask for each of `idle`: the blocks that are still open after `chunk`, or that come up again."""
        whole: set[Stored] = set()  # Views of which any block may come next.
        sets = []
        position, in_window = self._rest_of_window(chunk.end)
        for part, cursor in enumerate(self.stream.cursors(position)):
            if not self.footprints[part].reads_blocks:
                continue
            blocks = self.stream.orders[part].blocks_to_cache(cursor, np.flatnonzero(self._seen_lanes[part]))
            if blocks is None:
                whole.update(self.footprints[part].used)
            else:
                sets.append(
                    chunk.blocks_under(part, np.append(blocks, in_window[part]) if part in in_window else blocks)
                )
        wanted = union(sets)
        masks = []
        for stored, numbers in idle.items():
            mask = np.full(len(numbers), stored in whole)
            if len(open_blocks := wanted.get(stored, ())):
                mask |= np.take(open_blocks, np.searchsorted(open_blocks, numbers), mode="clip") == numbers
            if stored in self._revisited:
                mask |= self._revisited[stored][numbers]
            masks.append(mask)
        return masks


def _most_connections() -> int:
    """Returns how many requests may be in flight. Each has a socket, and may have a file in the disk cache."""
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return _MOST_REMOTE_READS if files == resource.RLIM_INFINITY else min(_MOST_REMOTE_READS, files // 4)


def _is_uneven(stored: Stored) -> bool:
    return bool(
        stored.record_bytes and (stored.costs.memory_bytes / stored.block_sizes).max() > _UNEVEN * stored.record_bytes
    )
