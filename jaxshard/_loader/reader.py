"""Makes one process's rows of each step on threads, ahead of their use.

One thread plans chunks, and holds and drops blocks as a `Residency` decides, or excerpts as a `Horizon` does. One pool
reads blocks, and another gathers each chunk's rows and batches them, by columns or record by record, at the pace that
a `Pacer` sets. The consumer only takes finished steps.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import math
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from jaxshard._common.columns import Columns, merge, records_of
from jaxshard._common.errors import StorageError, log
from jaxshard._common.sizes import memory_of
from jaxshard._common.threads import Stopped, ThreadPool, pause, result, shut_down
from jaxshard._loader.chunk import Chunk
from jaxshard._loader.collate import Collator, Specs
from jaxshard._loader.environment import on_the_cpu
from jaxshard._loader.filler import emptied
from jaxshard._loader.finish import excuses, finish
from jaxshard._loader.horizon import Horizon
from jaxshard._loader.pacer import Paced, Pacer
from jaxshard._loader.probe import probe
from jaxshard._loader.read_ahead import HostPlan, ReadAhead
from jaxshard._loader.residency import Residency
from jaxshard._loader.specs import MASK, RowWriter
from jaxshard._plan.stream import Rows, Stream
from jaxshard._storage.file import Meter
from jaxshard._views.fetch import BlockCache
from jaxshard._views.gather import RowMajor
from jaxshard._views.view import Block, Location

if TYPE_CHECKING:
    from jaxshard._loader.fused import Fusion, PlannedCrops

T = TypeVar("T")
_FIRST_CHUNKS = 5  # At work before any is consumed. More would only delay the first batch.
_MEASURED_BLOCKS = 48
_CLEARLY_LARGER = 1.25  # If the first blocks are this many times their stated size, the read-ahead is planned anew.
_MEASURED = "measured"  # Holds those first blocks in the cache until the first chunk does.
Spare = dict[Block, RowMajor]  # Blocks that an earlier reader has left, which need not be read again.
Fetched = list[tuple[int, np.ndarray, Columns]]  # For each part: its number, its rows, ascending, and their columns.


def span(name: str) -> Any:
    """Marks a stretch of time that shows in JAX's profiler."""
    profiler = sys.modules.get("jax.profiler")
    return profiler.TraceAnnotation(f"jaxshard.{name}") if profiler else contextlib.nullcontext()


@dataclasses.dataclass(slots=True)
class Step:
    """Some rows of one step, with the times at which they had been read and made into a batch."""

    batch: dict[str, Any]
    masked: list[str]
    read_at: float
    made_at: float
    size: int  # The step's rows, over all hosts.

    def log_masked(self) -> None:
        for message in self.masked:
            log.warning("Masked a row. %s", message)


def jpeg_kernel(collator: Collator) -> "Fusion | None":
    """Returns the short cut for JPEGs, if it applies. A run with no image transform does not import it."""
    if collator.by_key:
        return next(filter(None, map(jpeg_kernel, collator.by_key)), None)
    if not collator.has_image_transforms:
        return None
    from jaxshard._loader.fused import fusion_of

    return fusion_of(collator)


Coming = Step | Paced | Future[Step]  # A future holds an error.


def failed(error: BaseException) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_exception(error)
    return future


class _Records(NamedTuple):
    """A part's rows of a chunk, which are yet to be transformed."""

    part: int
    rows: np.ndarray  # In the chunk, ascending.
    stored: Columns
    crops: "PlannedCrops | None"


@dataclasses.dataclass(frozen=True)
class Batcher:
    """What the work on every chunk shares."""

    collator: Collator
    specs: Specs
    cache: BlockCache
    pool: ThreadPool
    threads: int
    meter: Meter
    plan: HostPlan
    pacer: Pacer
    size: int  # The rows of a step, over all hosts.

    @functools.cached_property
    def _by_key(self) -> list["Batcher"]:
        """Returns the batchers that do the work under `Groups`, by the key's number."""
        assert self.plan.stream.grouped
        return [
            dataclasses.replace(self, collator=collator, specs=self.specs.by_key[collator.key], size=size)
            for collator, size in zip(self.collator.by_key, self.plan.stream.grouped.sizes, strict=True)
        ]

    @functools.cached_property
    def fusion(self) -> "Fusion | None":
        return jpeg_kernel(self.collator)

    def steps(self, chunk: Chunk) -> list[Coming]:
        places = np.arange(len(chunk))
        try:
            with self.meter, span("gather"):
                fetched = [(part, places[where], request.fetch(self.cache)) for part, where, request in chunk.requests]
        except StorageError as error:
            if chunk.steps == 1:
                return [failed(error)]
        else:
            if self.plan.reads_singly:
                measured = sum(memory_of(columns) for _, _, columns in fetched)
                self.plan.measures.note_rows(self.plan.stated_row_bytes(chunk), measured)
            return self._steps(chunk, fetched)
        # The steps before the one that needs the unreadable bytes are still good.
        steps: list[Coming] = []
        for number in range(chunk.steps):
            steps += self.steps(chunk.step(number))
            if isinstance(steps[-1], Future):
                break
        return steps

    def _columns(self, fetched: Fetched, count: int) -> Columns | None:
        """Returns the rows as conformed columns, or None if they must go record by record."""
        if self.collator.column_steps is None:
            return None
        try:
            pieces = [
                (rows, self.collator.columns(part, stored, len(rows), self.specs)) for part, rows, stored in fetched
            ]
        except Exception:
            return None
        return pieces[0][1] if len(pieces) == 1 else merge(pieces, count)

    def _steps(self, chunk: Chunk, fetched: Fetched) -> list[Coming]:
        read_at = time.monotonic()
        size = len(chunk.host_rows)
        spans = chunk.spans
        real = chunk.real
        fetched = [
            (part, rows, emptied(self.collator.job, part, stored, ~real[rows])) for part, rows, stored in fetched
        ]
        if chunk.stream.grouped:
            return self._paced(chunk, [self._start_with_key(chunk, fetched, where, read_at) for where in spans])
        columns = self._columns(fetched, len(chunk))
        if columns is None:
            parts = [self._records(chunk.rows, *each) for each in fetched]
            return self._paced(
                chunk, [functools.partial(_StepOfRecords, self, chunk.rows, parts, where, read_at) for where in spans]
            )
        if self.collator.batch_transforms or self.collator.grouping or not real.all():
            work = functools.partial(self.pool.submit, self.finish_step)
            return self._paced(
                chunk,
                [functools.partial(work, _sliced(columns, where), chunk.rows[where], {}, read_at) for where in spans],
            )
        if self.collator.id_field:  # Some chunks never work out their rows otherwise.
            columns |= self.collator.id_column(chunk.rows)
        if self.collator.has_mask:
            columns[MASK] = real
        made_at = time.monotonic()
        by_step = {name: list(column.reshape(len(spans), size, *column.shape[1:])) for name, column in columns.items()}
        return [Step(_sliced(by_step, step), [], read_at, made_at, self.size) for step in range(len(spans))]

    def _start_with_key(
        self, chunk: Chunk, fetched: Fetched, where: slice, read_at: float
    ) -> Callable[[Paced], object]:
        """Returns what starts one step under `Groups`. It is made apart from the others, by its key's batcher."""
        rows: Any = chunk.rows[where]
        batcher = self._by_key[rows.key[0]]
        pieces = []
        for part, places, stored in fetched:
            some = slice(*places.searchsorted([where.start, where.stop]))
            if len(places[some]):
                pieces.append((part, places[some] - where.start, _sliced(stored, some)))
        if (columns := batcher._columns(pieces, len(rows))) is not None:  # noqa: SLF001
            return functools.partial(self.pool.submit, batcher.finish_step, columns, rows, {}, read_at)
        parts = [batcher._records(rows, *piece) for piece in pieces]  # noqa: SLF001
        return functools.partial(_StepOfRecords, batcher, rows, parts, slice(0, len(rows)), read_at)

    def _records(self, all_rows: Rows, part: int, rows: np.ndarray, stored: Columns) -> _Records:
        crops = self.fusion.planned(self.specs, part, stored, all_rows[rows]) if self.fusion else None
        return _Records(part, rows, stored, crops)

    def _paced(self, chunk: Chunk, starts: list[Callable[[Paced], object]]) -> list[Coming]:
        """Hands a chunk's steps to the pacer, each as the function that starts it."""
        bounds = [chunk.stream.after(chunk.position, step) for step in range(chunk.steps + 1)]
        steps = [Paced(*span, start) for span, start in zip(itertools.pairwise(bounds), starts, strict=True)]
        self.pacer.add(steps)
        return [*steps]

    def finish_step(self, columns: Columns, rows: Rows, failures: dict[int, Any], read_at: float, paced: Paced) -> None:
        """Makes a step's batch from its rows, or fails the step with the first error that may not be masked."""
        made: Step | BaseException
        size = 0
        try:
            for row, failure in sorted(failures.items()):
                if not excuses(self.collator, rows, row, failure):
                    raise failure
            with span("transform"):
                batch = finish(self.collator, columns, rows, failures, self.specs)
            masked = [str(failures[row]) for row in sorted(failures) if rows.real[row]]
            size = memory_of(batch)
            made = Step(batch, masked, read_at, time.monotonic(), self.size)
        except BaseException as error:
            made = error
        self.pacer.finish(paced, made, size)


def _sliced(columns: dict[str, Any], where: int | slice | np.ndarray) -> Columns:
    return {name: column[where] for name, column in columns.items()}


def _even_runs(start: int, stop: int, most: int) -> list[slice]:
    """Cuts a range into the fewest runs that have at most so many rows, all of about one length."""
    count = math.ceil((stop - start) / most)
    return [slice(*(start + (stop - start) * edge // count for edge in (run, run + 1))) for run in range(count)]


class _StepOfRecords:
    """One step's records, transformed by many threads. The last task to end finishes the step."""

    def __init__(
        self, batcher: Batcher, rows: Rows, parts: list[_Records], where: slice, read_at: float, paced: Paced
    ) -> None:
        self._batcher = batcher
        self._paced = paced
        self._fusion = batcher.fusion
        self._rows = rows[where]
        self._start = where.start
        self._read_at = read_at
        self._out = RowWriter(batcher.specs.records, len(self._rows))
        self._failures: dict[int, Any] = {}
        self._lock = threading.Lock()
        most = batcher.pacer.task_rows(len(self._rows), batcher.threads)
        tasks = []
        for records in parts:
            first, last = records.rows.searchsorted([where.start, where.stop]).tolist()
            if records.crops and first < last:
                records.crops.aim(slice(first, last), self._out.columns, records.rows[first:last] - where.start)
            tasks += [(records, some) for some in _even_runs(first, last, most)]
        self._tasks_left = len(tasks)
        for task in tasks:
            batcher.pool.submit(self._transform, *task)

    def _transform(self, records: _Records, some: slice) -> None:
        """Transforms some of a part's rows."""
        try:
            with span("transform"):
                if not records.crops:
                    self._fill(records, some)
                elif left := records.crops.run(some):
                    self._fill(records, np.add(left, some.start))
        except BaseException as error:  # Such as a MemoryError. Otherwise the step would never end.
            self._failures[int(records.rows[some.start]) - self._start] = error
        with self._lock:
            self._tasks_left -= 1
            is_last = not self._tasks_left
        if is_last:
            self._batcher.finish_step(self._out.columns, self._rows, self._failures, self._read_at, self._paced)

    def _fill(self, records: _Records, some: slice | np.ndarray) -> None:
        """Transforms rows record by record."""
        batcher = self._batcher
        part = records.part
        places = records.rows[some] - self._start
        epochs = self._rows.epoch[places].tolist()
        ids = self._rows.ids[places].tolist()
        rows = zip(records_of(_sliced(records.stored, some), len(places)), places.tolist(), epochs, ids, strict=True)
        ready = self._fusion.begin(self._out.columns, part, rows) if self._fusion else rows
        for stored, row, epoch, number in ready:
            if batcher.pool.stopped.is_set():
                pause()
            try:
                batcher.collator.fill(self._out, row, batcher.specs, part, stored, epoch, number)
            except BaseException as error:  # Even a KeyboardInterrupt is the transform's, on this thread.
                self._failures[row] = error
                if not excuses(batcher.collator, self._rows, row, error):
                    break


@dataclasses.dataclass(frozen=True)
class Assignment:
    """The rows and steps that a reader is to make, and the threads and memory that it may use."""

    collator: Collator
    stream: Stream
    position: int
    steps: int | None
    rows: np.ndarray
    threads: int
    memory: int
    specs: Specs | None  # If they are known already.

    def locate(self, step: int, row: int) -> Location:
        """Returns where a row's record is stored. `step` and `row` count from the assignment's first."""
        position = self.stream.after(self.position, step)
        return self.collator.job.locate(self.stream.rows(position, 1, self.rows), row)


@dataclasses.dataclass(frozen=True)
class Usage:
    """What a reader has read and held. `+` adds that of a reader that ran later."""

    blocks: int = 0
    bytes: int = 0
    requests: int = 0
    peak_bytes: int = 0
    shortage: int = 0  # If the blocks in use did not fit, the bytes that they take.

    def __add__(self, later: "Usage") -> "Usage":
        return Usage(
            blocks=self.blocks + later.blocks,
            bytes=self.bytes + later.bytes,
            requests=self.requests + later.requests,
            peak_bytes=max(self.peak_bytes, later.peak_bytes),
            shortage=max(self.shortage, later.shortage),
        )


class _Feeder:
    """The planning thread's work: it has each chunk's blocks fetched, starts work on it, and lets the blocks go."""

    def __init__(self, assignment: Assignment, spare: Spare) -> None:
        self._assignment = assignment
        self.spare = spare
        self._plan = assignment.collator.job.host_plan(assignment.stream, assignment.rows, assignment.memory)
        self._read_threads = self._plan.read_threads(assignment.threads)
        self.read_pool = ThreadPool("read", self._read_threads, on_the_cpu)
        self.work_pool = ThreadPool("work", assignment.threads, on_the_cpu)
        self.meter = Meter()
        self._loader = _BlockLoader(self.meter)
        self.cache = BlockCache(load=self._loader.load)
        self._residency: Residency | None = None
        self._horizon: Horizon | None = None
        self._shortage = 0
        self._waiting: collections.deque[Chunk] = collections.deque()  # Fed, but work has not begun.
        self._working: collections.deque[float] = collections.deque()  # The bytes of each chunk that it has begun on.
        self._fed = self._begun = 0  # Chunks.
        # A future for each chunk that work has begun on. The consumer counts those that it has used, and tells.
        self.started: queue.SimpleQueue[Future[list[Coming]]] = queue.SimpleQueue()
        self.consumed = 0
        self.progress = threading.Event()

    def usage(self) -> Usage:
        peak = max((each.peak_bytes for each in (self._residency, self._horizon) if each is not None), default=0)
        return Usage(self._loader.count, self.meter.bytes, self.meter.requests, peak, self._shortage)

    def run(self, specs: Specs) -> None:
        assignment = self._assignment
        plan = self._plan
        plan.measures.awaits_rows = plan.reads_singly
        self._read_ahead = self._plan_read_ahead(specs)
        chunks = plan.chunks(assignment.position, assignment.steps, self._read_ahead)
        first = next(chunks)
        sizes = self._measure_blocks(first)
        if plan.measures.block_growth < _CLEARLY_LARGER:
            chunks = itertools.chain([first], chunks)
        else:
            self._read_ahead = self._plan_read_ahead(specs)
            chunks = plan.chunks(assignment.position, assignment.steps, self._read_ahead)
        del first
        step_bytes = specs.row_bytes * len(assignment.rows)
        self.pacer = Pacer(assignment.position, assignment.steps, self._read_ahead, step_bytes)
        self._batcher = Batcher(
            assignment.collator,
            specs,
            self.cache,
            self.work_pool,
            assignment.threads,
            self.meter,
            plan,
            self.pacer,
            assignment.stream.batch_size,
        )
        self._shortage = 0 if plan.fits else max(plan.needed_bytes, plan.largest_block)
        position = self._feed_blocks(chunks, sizes) if plan.fits else assignment.position
        if position is not None:
            self._await_consumer(self._fed)
            self.cache.clear()
            self.spare.clear()
            self._read_ahead = self._plan_read_ahead(specs)
            self._feed_excerpts(position)
        while self._waiting:
            self._await_consumer(self._begun - len(self._working) + 1)

    def _plan_read_ahead(self, specs: Specs) -> ReadAhead:
        collator = self._assignment.collator
        by_records = any(each.column_steps is None for each in collator.by_key or [collator])
        row_bytes = specs.row_bytes if by_records else None
        by_step = bool(collator.batch_transforms or collator.grouping)
        return self._plan.read_ahead(self._assignment.threads, row_bytes, specs.padded_bytes, by_step=by_step)

    def _measure_blocks(self, chunk: Chunk) -> list[tuple[Block, int]]:
        """Reads a few blocks before a chunk asks for many, since they may be far larger than their files say."""
        for block, rows in self.spare.items():
            self._plan.measures.note_block(block.memory_bytes, rows.memory_bytes)
        if self.spare:
            return []
        blocks = [Block(stored, number) for stored, numbers in chunk.blocks.items() for number in numbers.tolist()]
        count = min(self._read_threads, _MEASURED_BLOCKS)
        if len(blocks) <= count:
            return []
        count = count if self._plan.fits else 1
        blocks = blocks[:: len(blocks) // count][:count]
        self.cache.hold(blocks, plan=_MEASURED)
        for block in blocks:
            self.cache.prefetch(block, self.read_pool)
        for block in blocks:
            with contextlib.suppress(Exception):  # The step that needs the block raises it.
                self.cache.get(block)
        return self._new_sizes()

    def _new_sizes(self) -> list[tuple[Block, int]]:
        """Returns the sizes of the blocks that were read since the last call, and tells the plan of them."""
        sizes = [self._loader.sizes.get() for _ in range(self._loader.sizes.qsize())]
        for block, size in sizes:
            self._plan.measures.note_block(block.memory_bytes, size)
        return sizes

    def _feed_blocks(self, chunks: Iterator[Chunk], sizes: list[tuple[Block, int]]) -> int | None:
        """Feeds chunks from whole blocks. If those turn out not to fit, it returns the position that it has reached."""
        self._residency = residency = Residency(self._plan, self._read_ahead)
        retired = 0
        for chunk in chunks:
            self._start_work()
            while not residency.has_room(chunk):
                retired += 1
                self._await_consumer(retired)
                residency.retire()
            fetched, dropped, _ = residency.admit(chunk)
            if residency.shortage:
                self._shortage = residency.shortage
                return chunk.position
            self.cache.release(dropped)
            self.cache.hold(fetched)
            self.cache.release(plan=_MEASURED)
            sizes += self._use_spare(fetched)
            for block in fetched:
                self.cache.prefetch(block, self.read_pool)
            self._feed(chunk)
            for block, size in sizes + self._new_sizes():
                residency.resize(block, size)
            sizes = []
        return None

    def _use_spare(self, blocks: list[Block]) -> list[tuple[Block, int]]:
        """Puts those of the blocks that are spare in the cache, and returns their sizes. Each other displaces one."""
        found = {block: self.spare.pop(block) for block in blocks if block in self.spare}
        for block, rows in found.items():
            self.cache.put(block, rows)
        for block in list(itertools.islice(self.spare, len(blocks) - len(found))):
            del self.spare[block]
        return [(block, rows.memory_bytes) for block, rows in found.items()]

    def _feed_excerpts(self, position: int) -> None:
        """Feeds the chunks from `position` on, stage by stage."""
        assignment = self._assignment
        stream = assignment.stream
        end = None if assignment.steps is None else stream.after(assignment.position, assignment.steps)
        self._horizon = horizon = Horizon(self._plan, self.cache, end, assignment.threads, self.read_pool)
        before_last = 0  # The chunks of the stages before the last, whose excerpts the next move lets go.
        while end is None or position < end:
            self._await_consumer(before_last)
            before_last = self._fed
            self._new_sizes()
            steps = horizon.move_to(position)
            for chunk in self._plan.chunks(position, steps, self._read_ahead, whole=False):
                self._await_consumer(self._fed - self._read_ahead.working)
                self._feed(chunk)
            position = stream.after(position, steps)

    def _feed(self, chunk: Chunk) -> None:
        self._waiting.append(chunk)
        self._fed += 1
        self._start_work()

    def _start_work(self) -> None:
        """Begins work on as many chunks as there is room for, and always on the one after the consumer's."""
        pause()
        working = self._working
        while len(working) > self._begun - self.consumed:
            working.popleft()
        at_first = 1 if self._plan.starts_slowly else _FIRST_CHUNKS
        while self._waiting and len(working) < min(self._read_ahead.working, at_first + self.consumed):
            size = self._plan.row_bytes(self._waiting[0])
            if len(working) >= 2 and sum(working) + size > self._read_ahead.gathered_bytes:
                return
            self.started.put(steps := self.work_pool.submit(self._batcher.steps, self._waiting.popleft()))
            working.append(size)
            self._begun += 1
            if self._plan.measures.awaits_rows:
                with contextlib.suppress(Exception):  # The consumer raises it.
                    result(steps)

    def _await_consumer(self, chunks: int) -> None:
        """Keeps the threads at work until the consumer has used so many chunks."""
        self._start_work()
        while self.consumed < chunks:
            self.progress.wait()
            self.progress.clear()
            self._start_work()


class _BlockLoader:
    """Reads blocks for the cache, on any thread, and measures them."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._lock = threading.Lock()
        self.count = 0
        self.sizes: queue.SimpleQueue[tuple[Block, int]] = queue.SimpleQueue()

    def load(self, block: Block) -> Columns:
        with self._meter, span("read"):
            columns = block.load()
        with self._lock:
            self.count += 1
        self.sizes.put((block, memory_of(columns)))
        return columns


class Reader:
    """Starts on its assignment as soon as it is made. `next` gives the steps in order."""

    def __init__(self, assignment: Assignment, spare: Spare | None = None) -> None:
        self._collator = assignment.collator
        self.specs = assignment.specs
        self._feeder = _Feeder(assignment, spare or {})
        self._ready: collections.deque[Coming] = collections.deque()  # The rest of the chunk that is being consumed.
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()  # For the consumer.
        self._plan_pool = ThreadPool("plan", 1, on_the_cpu)
        self._plan_pool.submit(self._plan_or_fail)

    def usage(self) -> Usage:
        return self._feeder.usage()

    def _plan_or_fail(self) -> None:
        try:
            with self._feeder.meter:
                self.specs = self.specs or probe(self._collator)
            self._feeder.run(self.specs)
        except BaseException as error:
            self._feeder.started.put(failed(error))

    def _await(self, future: Future[T]) -> T:
        """Returns the future's result, unless another thread closes the reader first."""
        if not future.done():
            wakeups = self._wakeups
            future.add_done_callback(lambda _: wakeups.put(None))
        while not future.done():
            if self._plan_pool.stopped.is_set():
                raise Stopped
            self._wakeups.get()
        return future.result()

    def next(self) -> Step:
        """Returns the next step. After an error, or the last step, it must not be called again."""
        feeder = self._feeder
        if not self._ready:
            self._ready.extend(self._await(feeder.started.get()))
        coming = self._ready.popleft()
        if isinstance(coming, Paced):
            step: Step = self._await(feeder.pacer.demand(coming))
            feeder.pacer.release(coming)
        else:
            step = coming if isinstance(coming, Step) else coming.result()
        if not self._ready:
            feeder.consumed += 1
            feeder.progress.set()
        return step

    def close(self) -> Spare:
        """Ends the threads, and returns the blocks that are now spare."""
        feeder = self._feeder
        self._plan_pool.stop()
        self._wakeups.put(None)
        feeder.progress.set()
        feeder.started.put(failed(Stopped()))
        shut_down(self._plan_pool, feeder.read_pool, feeder.work_pool)
        spare = feeder.spare | feeder.cache.loaded()
        feeder.spare = {}
        feeder.cache.clear()
        return spare
