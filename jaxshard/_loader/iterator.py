"""Holds a position, and a pipeline that works ahead of it and is built anew after an error or a restore."""

import atexit
import collections
import contextlib
import dataclasses
import errno
import functools
import itertools
import os
import resource
import time
import weakref
from collections.abc import Awaitable, Callable, Generator, Iterable, Mapping
from concurrent.futures import Future
from typing import Any, Self

import grain
import jax

from jaxshard._common import arguments
from jaxshard._common.columns import Columns
from jaxshard._common.errors import Error
from jaxshard._common.threads import Stopped, ThreadPool, deferring_ctrl_c, shut_down
from jaxshard._loader import trees
from jaxshard._loader.collate import Collator, Specs
from jaxshard._loader.devices import Placement
from jaxshard._loader.job import MAX_POSITION, Job
from jaxshard._loader.memory import Allowance
from jaxshard._loader.pinning import check_same_records
from jaxshard._loader.reader import Assignment, Reader, Spare, Step, Usage, jpeg_kernel, span
from jaxshard._loader.state import STATE_FILE, Start, State, read_state_file, resume, reweighted, state_at
from jaxshard._loader.steering import restart_names
from jaxshard._loader.workers import Workers
from jaxshard._plan.stream import Stream

_TRANSFERS_AHEAD = 2
_LEAST_ROWS = 100  # `max_masked` is a share of at least this many, so that one early bad record does not pass it.
_STEPS_BETWEEN_CHECKS = 256  # Memory is checked this often, from the first step on.
_NO_KERNEL = "Python (`jaxshard bench` says why; JAXSHARD_KERNEL=0 on every host makes them alike)"
_running: "weakref.WeakSet[Iterator]" = weakref.WeakSet()


@dataclasses.dataclass
class Settings:
    """A loader's checked arguments."""

    collator: Collator
    placement: Placement
    threads: int
    processes: int
    memory: Allowance
    max_masked: float
    maps: tuple[Callable[[Any], Any], ...] = ()  # From `Loader.map`.
    specs: Specs | None = None  # Cached from one pipeline for the next, so that the first record is probed once.

    def for_job(self, job: Job) -> "Settings":
        """Returns the same settings for the job that a restore has made."""
        if job is self.collator.job:
            return self
        return dataclasses.replace(self, collator=dataclasses.replace(self.collator, job=job), specs=None)

    def assignment(self, stream: Stream, position: int, steps: int | None) -> Assignment:
        """Returns this host's rows of `steps` steps (None: for ever) from `position`."""
        rows = self.placement.rows
        return Assignment(self.collator, stream, position, steps, rows, self.threads, self.memory.share(), self.specs)

    def placed(self, batch: Columns, specs: Specs, x64: bool, locate: Callable[[int], object]) -> Columns:
        """Returns a step's columns on the devices. `locate` names the record in a row, for an error."""
        tree = specs.batch_tree or {field: field for field in batch}
        self.placement.spread_over(tree | {field: field for field in self.collator.own_specs})
        return self.placement.arrays(batch, x64, locate)

    def nested(self, batch: Columns, specs: Specs) -> dict[str, Any]:
        """Returns a step's columns in the tree that its records have."""
        if specs.batch_tree is None:
            return batch
        return dict(trees.built(specs.batch_tree | {field: field for field in self.collator.own_specs}, batch))

    def mapped(self, batch: Any) -> Any:
        try:
            return functools.reduce(lambda value, function: function(value), self.maps, batch)
        except StopIteration as error:  # It would end the user's loop in silence.
            raise Error("A function of Loader.map raised StopIteration.") from error


@contextlib.contextmanager
def _explaining_file_limit() -> Generator[None]:
    try:
        yield
    except OSError as error:
        if error.errno != errno.EMFILE:
            raise
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        raise Error(
            f"The loader cannot open more files: this process may have only {limit:,} open. "
            "Raise that with `ulimit -n`, or use fewer threads or processes."
        ) from error


class Pipeline:
    """A reader or its workers, and a thread that puts their steps on the devices ahead of time.

    No thread refers to the iterator, so one that is dropped can be collected, which closes its pipeline.
    """

    def __init__(self, settings: Settings, assignment: Assignment, processes: int, spare: Spare | None = None) -> None:
        self._settings = settings
        self._assignment = assignment
        self.memory = assignment.memory
        self._pid = os.getpid()
        self._x64 = bool(jax.config.jax_enable_x64)
        self._transfers = ThreadPool("transfer", 1) if processes or settings.placement.on_devices else None
        self._step_numbers = itertools.islice(itertools.count(), assignment.steps)
        self._ahead: collections.deque[Future[Step]] = collections.deque()
        with _explaining_file_limit():
            self.reader = Workers(assignment, processes) if processes else Reader(assignment, spare)
        try:
            settings.memory.claim(self, self.memory, assignment.threads)
            for _ in range(_TRANSFERS_AHEAD):
                self._start_transfer()
        except BaseException:
            self.close()
            raise

    @property
    def is_inherited(self) -> bool:
        """Tells whether this is a forked child, which has neither the threads nor the workers."""
        return self._pid != os.getpid()

    def _start_transfer(self) -> None:
        if self._transfers and (number := next(self._step_numbers, None)) is not None:
            self._ahead.append(self._transfers.submit(self._transfer, number))

    def _transfer(self, number: int) -> Step:
        """Returns the reader's next step, on the devices. Its `number` is only for naming a record in an error."""
        step = self.reader.next()
        if self._settings.placement.on_devices:
            assert self.reader.specs
            locate = functools.partial(self._assignment.locate, number)
            with span("transfer"):
                step.batch = self._settings.placed(step.batch, self.reader.specs, self._x64, locate)
        return step

    def next(self) -> Step:
        with _explaining_file_limit():
            step = self.reader.next() if self._transfers is None else self._ahead.popleft().result()
        self._start_transfer()
        assert self.reader.specs
        step.batch = self._settings.nested(step.batch, self.reader.specs)
        return step

    def close(self) -> Spare:
        """Ends the threads and workers, and returns the blocks that were held in this process."""
        spare = None
        if not self.is_inherited:
            if self._transfers:
                self._transfers.stop()
            spare = self.reader.close()
            if self._transfers:  # Only now can its thread end, since it may have been waiting for the reader.
                shut_down(self._transfers)
        self._settings.memory.release(self)
        self._settings.specs = self.reader.specs
        return spare or {}


@dataclasses.dataclass(frozen=True)
class Stats:
    """What this host's iterator has done so far, read-ahead included.

    The three kinds of wait add up to `wait_seconds`, the time that the loop spent inside `next`. `source_records` and
    `source_epochs` are for a mixture, over all hosts and since the start of the run. So is `source_tokens`, for its
    packed sources: their rows times the real tokens in an average row, which is exact at the end of each one's epoch.
    """

    blocks_read: int
    bytes_read: int
    requests: int
    peak_cache_bytes: int
    wait_seconds: float
    read_wait_seconds: float
    transform_wait_seconds: float
    transfer_wait_seconds: float
    masked_records: int
    source_records: dict[str, int]
    source_epochs: dict[str, float]
    source_tokens: dict[str, int]


@atexit.register
def _halt_all() -> None:
    """Stops every pipeline at exit. Grain's finaliser would too, but only once the interpreter is too far gone."""
    for iterator in list(_running):
        iterator._halt()  # noqa: SLF001


class Iterator(grain.DatasetIterator):
    """What `iter(loader)` gives. After an error its state points at the failed batch, and `next` tries that again.

    Example:
      >>> with iter(js.Loader(js.ArraySource({"x": range(4)}), batch_size=2)) as batches:
      ...     next(batches)["x"]
      array([0, 1])
    """

    def __init__(self, settings: Settings, on_detour: Callable[[], None]) -> None:
        super().__init__()
        self._pipeline: Pipeline | None = None
        self._spare: Spare = {}
        self._on_detour = on_detour  # Called once this run's steps are no longer those of a fresh one.
        self._settings = settings
        self._fresh = settings  # Every restore starts from the loader's own.
        self._rows_per_step = len(settings.placement.rows)
        self._usage = Usage()  # That of the pipelines that have ended.
        self._read_wait = self._transform_wait = self._transfer_wait = 0.0
        self._masked_rows = self._delivered_rows = self._delivered_steps = 0
        self._seek(Start(settings.collator.job, settings.collator.job.stream))

    def __str__(self) -> str:
        return f"jaxshard iterator at position {self._position}"

    def _seek(self, start: Start) -> None:
        self._halt()
        self._start = start
        self._job = start.job
        if start.job is not self._settings.collator.job:
            self._settings = self._fresh.for_job(start.job)
        self._position = start.position
        self.__dict__.pop("_steps_left", None)
        self._hosts_agree = False

    @functools.cached_property
    def _steps_left(self) -> int | None:
        """Counts on first use. Under `Groups` that may look through the run's keys, and a restore would repeat it."""
        return self._start.stream.steps(self._position)

    def _halt(self) -> Spare:
        """Ends the pipeline, and returns the blocks that it held."""
        spare, self._spare = self._spare, {}
        if pipeline := self._pipeline:
            with deferring_ctrl_c():
                self._pipeline = None
                spare = pipeline.close()
                self._usage += pipeline.reader.usage()
        return spare

    def start_prefetch(self) -> None:
        """Starts reading now rather than at the first `next`, such as while a model compiles.

        Example:
          >>> batches = iter(js.Loader(js.ArraySource({"x": range(4)}), batch_size=2))
          >>> batches.start_prefetch()
        """
        if self._pipeline and self._pipeline.is_inherited:
            self._halt()
        if self._pipeline is None and self._steps_left != 0 and not self._closed:
            assignment = self._settings.assignment(self._start.stream, self._position, self._steps_left)
            try:
                with deferring_ctrl_c():
                    spare, self._spare = self._spare, {}
                    self._pipeline = Pipeline(self._settings, assignment, self._settings.processes, spare)
                    _running.add(self)
            except BaseException:
                self._halt()
                raise

    def _check_hosts_agree(self) -> None:
        stream = self._start.stream
        kernel = jpeg_kernel(self._settings.collator)  # It differs from Python in the last bits of a pixel.
        self._settings.placement.check_agreement(
            {
                "data": [part.data for part in self._job.parts],
                "seed": self._job.seed,
                "schedule": [repr(part.schedule) for part in self._job.parts],
                "batch size": stream.batch_size,
                "mixture's weights": stream.blend.curriculum if stream.blend else None,
                "mixture's layout": stream.blend.layout if stream.blend else None,
                "sources' seeds": [order.seed for order in stream.orders],
                "position": stream.cursors(self._position),
                "number of steps": self._steps_left,
                "buckets": stream.sorting.facts if stream.sorting else None,
                "groups": stream.grouped.facts if stream.grouped else None,
                "JPEG decoder": kernel.name if kernel else _NO_KERNEL,
            },
            self._check_open,
        )
        self._hosts_agree = True

    def _check_open(self) -> None:
        if self._closed:
            raise Error("The iterator is closed. Call iter(loader) for a new one, and set_state() to continue.")

    def __next__(self) -> Any:
        self._check_open()
        if not self._hosts_agree:
            self._check_hosts_agree()
        if self._steps_left == 0:
            raise StopIteration
        began = time.monotonic()
        try:
            self.start_prefetch()
            assert self._pipeline
            with span("wait"):
                step = self._pipeline.next()
            self._count_waits(step, began)
            batch = self._settings.mapped(step.batch)
            self._count_rows(step)
            self._advise_on_memory(self._pipeline)
            if self._steps_left is not None:
                self._steps_left -= 1
            self._position = self._start.stream.after(self._position, 1)
        except BaseException as error:
            self._halt()
            self.__dict__.pop("_steps_left", None)  # Ctrl-C may come between the two updates.
            if isinstance(error, Stopped):
                raise Error("The iterator was closed while a batch was awaited.") from None
            raise
        if self._steps_left == 0:
            self._halt()
        return batch

    def _count_waits(self, step: Step, began: float) -> None:
        """Splits the time since `began` at the moments when the step had been read, and made into a batch."""
        now = time.monotonic()
        read = min(max(step.read_at, began), now)
        made = min(max(step.made_at, began), now)
        self._read_wait += read - began
        self._transform_wait += made - read
        self._transfer_wait += now - made

    def _count_rows(self, step: Step) -> None:
        """Logs the masked rows, and raises if there have been too many."""
        masked = self._masked_rows + len(step.masked)
        delivered = self._delivered_rows + self._rows_per_step * step.size // self._job.batch_size
        if step.masked and masked > self._settings.max_masked * max(delivered, _LEAST_ROWS):
            raise Error(
                f"{masked:,} of this host's {delivered:,} rows are bad, which passes max_masked="
                f"{self._settings.max_masked}. Mend the data or raise that share. The latest: {step.masked[-1]}"
            )
        step.log_masked()
        self._masked_rows = masked
        self._delivered_rows = delivered
        self._delivered_steps += 1

    def _advise_on_memory(self, pipeline: Pipeline) -> None:
        """Warns of a lack of memory that could not be told before blocks were read."""
        allowance = self._settings.memory
        if allowance.warned or (self._delivered_steps % _STEPS_BETWEEN_CHECKS != 1 and self._steps_left != 1):
            return
        if shortage := pipeline.reader.usage().shortage:
            allowance.advise_on_shortage(shortage, pipeline.memory)

    def skip(self, steps: int) -> None:
        """Moves on as that many calls of `next` would, but at once, and without reading. Call it on every host.

        Args:
          steps: How many batches to leave out. Past the last one, the iterator is at its end.

        Example:
          >>> batches = iter(js.Loader(js.ArraySource({"x": range(6)}), batch_size=2))
          >>> batches.skip(2)
          >>> next(batches)["x"]
          array([4, 5])
        """
        self._check_open()
        steps = arguments.whole("steps", steps, 0)
        if self._steps_left is not None:
            steps = min(steps, self._steps_left)
        position = self._start.stream.after(self._position, steps)
        if position > MAX_POSITION:
            raise Error(f"Skipping {steps:,} steps would pass the last position that there is, {MAX_POSITION:,}.")
        if steps:
            self._seek(dataclasses.replace(self._start, position=position))
            self._on_detour()

    def reweight(self, weights: Mapping[str, float]) -> None:
        """Gives a mixture other weights from the next step on, with nothing repeated. Call it on every host.

        The state has them, so they outlast a restore, unless the program's own weights have changed. They hold until
        the next call, or a curriculum's next phase. With `js.Buckets` they begin where the present window ends, and
        with `js.Groups` where the epoch does, unless its keys are the sources.

        Args:
          weights: By name, for every source. They may be JAX's scalars, and must be the same on all hosts.

        Example:
          >>> mixture = js.Mixture({"a": js.ArraySource({"x": [0, 0]}), "b": js.ArraySource({"x": [1, 1]})})
          >>> batches = iter(js.Loader(mixture, batch_size=4, epochs=None))
          >>> batches.reweight({"a": 0, "b": 1})
          >>> next(batches)["x"]
          array([1, 1, 1, 1])
        """
        self._check_open()
        start = reweighted(self._start, self._position, weights)
        spare = self._halt()
        self._seek(start)
        self._spare = spare
        self._on_detour()

    def get_state(self) -> State:
        """Returns plain JSON for the place after the last batch that was delivered. It is the same on every host.

        Example:
          >>> batches = iter(js.Loader(js.ArraySource({"x": range(4)}), batch_size=2))
          >>> _ = next(batches)
          >>> batches.get_state()["position"]
          2
        """
        return state_at(self._start, self._position)

    def set_state(self, state: State, *, restart: Iterable[str] = ()) -> None:
        """Continues from a state. Nothing is replayed, and the hosts and the batch size may have changed.

        Args:
          state: From `get_state`. What the program left to a default, such as the schedule of `shuffle=True`, is
            taken from it. It is refused if the data, the seed or a given setting differ. A single source's state
            also fits a `Mixture` that holds that data.
          restart: Sources of a `Mixture` that start afresh if their data or schedule has changed, while the others go
            on. One that is unchanged goes on too, unless it also has a new name.

        Example:
          >>> loader = js.Loader(js.ArraySource({"x": range(4)}), batch_size=2)
          >>> before, after = iter(loader), iter(loader)
          >>> _ = next(before)
          >>> after.set_state(before.get_state())
          >>> next(after)["x"]
          array([2, 3])
        """
        fresh = self._fresh.collator
        start = resume(fresh.job, {} if state is None else state, restart_names(restart))
        if fresh.id_field:
            check_same_records(fresh.job, start.job, "so id_field would name other records of `loader.source`")
        self._seek(start)
        if start.is_detour:
            self._on_detour()

    async def save(self, directory: Any) -> Awaitable[None]:
        """Writes the state, for Orbax's v1 API."""
        from orbax.checkpoint import v1  # Its handler knows which hosts are primary.

        return await v1.handlers.JsonHandler(STATE_FILE).save(directory, self.get_state())

    async def load(self, directory: Any) -> Awaitable[None]:
        """Restores the state, for Orbax's v1 API."""

        async def read() -> None:
            self.set_state(read_state_file(directory))

        return read()

    def _total_usage(self) -> Usage:
        pipeline = self._pipeline
        return self._usage + pipeline.reader.usage() if pipeline else self._usage

    def stats(self) -> Stats:
        """Returns what this host has read so far, and where the loop has waited.

        Example:
          >>> iter(js.Loader(js.ArraySource({"x": range(4)}), batch_size=2)).stats().bytes_read
          0
        """
        usage = self._total_usage()
        cursors = zip(self._job.parts, self._start.stream.cursors(self._position), strict=True)
        given = {part.name: (cursor, part.view.records) for part, cursor in cursors if part.name is not None}
        return Stats(
            blocks_read=usage.blocks,
            bytes_read=usage.bytes,
            requests=usage.requests,
            peak_cache_bytes=usage.peak_bytes,
            wait_seconds=self._read_wait + self._transform_wait + self._transfer_wait,
            read_wait_seconds=self._read_wait,
            transform_wait_seconds=self._transform_wait,
            transfer_wait_seconds=self._transfer_wait,
            masked_records=self._masked_rows,
            source_records={name: cursor for name, (cursor, _) in given.items()},
            source_epochs={name: cursor / records for name, (cursor, records) in given.items()},
            source_tokens={
                part.name: round(given[part.name][0] * part.view.packing.tokens_per_row)
                for part in self._job.parts
                if part.name is not None and part.view.packing
            },
        )

    def close(self) -> None:
        """Ends the threads and the worker processes. The state and the statistics stay. `with` calls it."""
        self._closed = True
        self._halt()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
