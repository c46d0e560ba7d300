"""`js.IndexSampler`: a schedule as a Grain `Sampler`.

Grain gives host `h` of `H` the sampler's indexes `h::H`, and gives worker `w` of `W` the host's indexes `w::W`. Each
worker makes whole batches, and the workers take turns.

Grain tells a sampler neither `H` nor `W`, and its checkpoints do not hold `H`. So the sampler reads them off the
`DataLoader` that is calling it, and puts the host in its `repr`, which Grain compares on a restore.
"""

import dataclasses
import inspect
import operator
import sys
import threading
import weakref
from typing import Any

import cachetools
import grain
import numpy as np

from jaxshard._common import arguments
from jaxshard._common.errors import Error, OutOfRange, advise
from jaxshard._common.forks import freed_in_child
from jaxshard._common.machine import cores
from jaxshard._loader import advice
from jaxshard._loader.horizon import Horizon
from jaxshard._loader.job import Job
from jaxshard._loader.memory import Allowance, check_memory
from jaxshard._loader.read_ahead import HostPlan
from jaxshard._loader.residency import Residency
from jaxshard._plan.stream import Stream, equal_share
from jaxshard._views.fetch import BlockCache
from jaxshard._views.source import Source, cache_of
from jaxshard._views.user_source import check_draws_anew, indexes_per_epoch
from jaxshard.shuffle import Schedule, _keyed

_PLANNED_ROWS = 4096  # The rows that are planned at a time, where no blocks are held.
_ROWS_IN_FLIGHT = 64  # Grain's threads ask for about this many out of order.


class _DrawnId(int):
    """An id that counts on through the epochs. Grain takes each key modulo the length, which would lose its epoch."""

    def __mod__(self, length: int) -> int:
        return int(self)


class _HostsRepr(str):
    """The repr of a sampler without `batch_size`, with its host. It also equals what older checkpoints hold."""

    without_host: str

    def __eq__(self, other: object) -> bool:
        return other == self.without_host or str.__eq__(self, other) is True

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def _callers_attribute(sampler: "IndexSampler", name: str) -> Any:
    """Returns an attribute of the part of a `grain.DataLoader` that is calling its sampler, or None if none is."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") == grain.DataLoader.__init__.__module__:
            caller = frame.f_locals.get("self")
            if getattr(caller, "_sampler", None) is sampler and hasattr(caller, name):
                return getattr(caller, name)
    return None


class IndexSampler:
    """Any schedule, for `grain.DataLoader`. It keeps the open blocks in the source's cache, so each is read about once.

    With `batch_size`, each host gets the very rows that `Loader(remainder="drop")` gives it. The DataLoader then needs
    the same `shard_options` and `worker_count`, and `Batch(batch_size // hosts)`.

    Without it, index `i` is position `i`, and Grain deals those to the hosts in turn. Batches then depend on the hosts
    and workers, hosts can take different numbers of steps, and each may read every block. Either way, a restore on
    another host or host count is refused.

    Args:
      source: The one that the DataLoader gets.
      shuffle, seed: As in `Loader`.
      num_epochs: None repeats for ever.
      batch_size: The rows in a global batch.
      shard_options: This host's; by default this JAX process's.
      worker_count: The DataLoader's. Each worker reads all of this host's blocks.
      memory: Bounds this host's blocks; by default as in `Loader`. Without `batch_size` it is each process's, and
        by default a worker gets one core's share.

    Example:
      >>> source = js.ArraySource({"x": range(9)})
      >>> sampler = js.IndexSampler(source, num_epochs=1, batch_size=4, shard_options=grain.sharding.ShardOptions(1, 2))
      >>> loader = grain.DataLoader(data_source=source, sampler=sampler, operations=[grain.transforms.Batch(2)])
      >>> [batch["x"].tolist() for batch in loader]
      [[2, 3], [6, 7]]
    """

    def __init__(
        self,
        source: Any,
        *,
        shuffle: bool | Schedule = False,
        seed: int = 0,
        num_epochs: int | None = None,
        batch_size: int | None = None,
        shard_options: Any = None,
        worker_count: int = 0,
        memory: int | str | None = None,
    ) -> None:
        job = Job(source, shuffle, seed, 1 if batch_size is None else batch_size, num_epochs, pad=False)
        if job.mixture:
            raise Error("An IndexSampler takes one source. Use js.Loader for a Mixture.")
        self._workers = max(arguments.whole("worker_count", worker_count, 0, 1024), 1)
        self._host = 0
        self._hosts = 1
        described = f"{job.parts[0].data}, shuffle={job.parts[0].schedule!r}, seed={job.seed}"
        if batch_size is not None:
            shards = grain.sharding.ShardByJaxProcess() if shard_options is None else shard_options
            if not isinstance(shards, grain.sharding.ShardOptions):
                raise Error(f"shard_options must be a grain.sharding.ShardOptions, not {shards!r}.")
            self._shard_options = shards  # A DataLoader that is given none looks here.
            self._host = shards.shard_index
            self._hosts = shards.shard_count
            described += f", batch_size={batch_size}, host={self._host} of {self._hosts}, workers={worker_count}"
        elif shard_options is not None or worker_count:
            raise Error("An IndexSampler needs batch_size, the global batch, to share it between hosts and workers.")
        self._repr = f"IndexSampler({described})"
        self._key = _keyed.key("sampler", seed)
        self._steps = job.stream.steps(0)
        self._batch_size = job.batch_size
        self._is_batched = batch_size is not None
        part = job.parts[0]
        if num_epochs != 1:
            obstacle = "js.open has wrapped the data set" if isinstance(source, Source) else None
            check_draws_anew(part.view, part.footprint.used, part.label, obstacle)
        self._keys_per_epoch = indexes_per_epoch(part.view)
        self._as_key = _DrawnId if part.view.redrawn or self._keys_per_epoch else int
        self._planner = self._checked_planner(source, job, memory, strict=batch_size is not None or memory is not None)

    def _checked_planner(self, source: Any, job: Job, memory: int | str | None, *, strict: bool) -> "_Planner":
        """Returns the planner. `strict` is whether the user has said how the work is shared, or given `memory`."""
        self._allowance = allowance = Allowance(None if memory is None else arguments.size("memory", memory))
        rows = equal_share(job.batch_size, self._host, self._hosts)
        limit = allowance.share()
        plan = job.host_plan(job.stream, rows, limit // self._workers)
        allowance.register(plan, self._workers)
        _check(job, plan, self._hosts, self._workers, allowance, strict=strict)
        if not job.parts[0].footprint.reads_blocks:
            return _Planner(job.stream, self._host, self._hosts)
        # Where we are not told how many workers there are, there may be one for each core.
        worker_memory = plan.memory if strict else plan.memory // cores()
        return _Planner(job.stream, self._host, self._hosts, plan, cache_of(source), worker_memory)

    def __repr__(self) -> str:
        shards = None if self._is_batched else _callers_attribute(self, "_shard_options")
        if shards is None:
            return self._repr
        text = _HostsRepr(f"{self._repr[:-1]}, host={shards.shard_index} of {shards.shard_count})")
        text.without_host = self._repr
        return text

    def __len__(self) -> int:
        """Counts all hosts. Grain gives all workers equal shares, so the steps are rounded up to a whole turn."""
        if self._is_batched:
            self._check_data_loader()  # A DataLoader asks for the length as it is made.
        return self._length

    @property
    def _length(self) -> int:
        if self._steps is None:
            return sys.maxsize
        return -(-self._steps // self._workers) * self._workers * self._batch_size

    def __getitem__(self, index: int) -> grain.RecordMetadata:
        index = operator.index(index)
        if not 0 <= index < self._length:
            raise OutOfRange(f"There is no position {index:,} in this sampler.")
        count, turn = divmod(index, self._hosts * self._workers)
        worker, host = divmod(turn, self._hosts)
        batch, row = divmod(count, self._batch_size // self._hosts)
        step = batch * self._workers + worker
        if self._steps is not None and step >= self._steps:
            raise StopIteration  # This worker has no step in the last turn.
        record, epoch = self._planner.record(step, host, row)
        bits = np.random.Philox(key=self._key, counter=[0, 0, record, epoch])
        key = self._as_key(record + epoch * self._keys_per_epoch)
        return grain.RecordMetadata(index=index, record_key=key, rng=np.random.Generator(bits))

    def _check_data_loader(self) -> None:
        """Refuses a DataLoader that shares the work otherwise than the sampler was told."""
        shards = _callers_attribute(self, "_shard_options")
        options = _callers_attribute(self, "multiprocessing_options")
        if shards is None or options is None:
            return
        theirs = shards.shard_index, shards.shard_count, options.num_workers or 1
        if theirs != (self._host, self._hosts, self._workers):
            raise Error(
                f"The DataLoader is host {shards.shard_index} of {shards.shard_count} with {options.num_workers} "
                f"workers, but its sampler is {self!r}, so batches would be wrong. "
                "Give both the same shard_options and worker_count."
            )


def _check(job: Job, plan: HostPlan, hosts: int, workers: int, allowance: Allowance, *, strict: bool) -> None:
    """Makes the loader's checks and gives its advice. Unless `strict`, too little memory is only a warning."""
    try:
        check_memory(job, plan, workers, allowance)
    except Error as error:
        if strict:
            raise
        advise(f"Blocks may be read many times. {error}")
    advice.advise_on_mixing(job)
    if hosts > 1:
        advice.advise_on_reading(job, plan.memory, hosts)
    if workers > 1 and job.parts[0].footprint.block_bytes.sum() > advice.MUCH_DATA:
        advise(
            f"Grain's workers each make whole batches, so all {workers} read every block of this host. "
            "Use worker_count=0, or js.Loader(processes=), whose workers keep to their own lanes."
        )


class _Planner:
    """Plans the steps around the one that is asked for and, with a `plan`, holds their blocks in the `cache`."""

    def __init__(
        self,
        stream: Stream,
        host: int,
        hosts: int,
        plan: HostPlan | None = None,
        cache: BlockCache | None = None,
        worker_memory: int = 0,
    ) -> None:
        self._stream = stream
        self._host = host
        self._hosts = hosts
        self._plan = plan
        self._cache = cache
        self._worker_memory = worker_memory
        self._rows = stream.batch_size // hosts
        self._read_ahead = plan and plan.read_ahead(1)
        self._chunk_steps = self._read_ahead.chunk_steps if self._read_ahead else -(-_PLANNED_ROWS // self._rows)
        cached = 1 + -(-_ROWS_IN_FLIGHT // (self._chunk_steps * self._rows))
        self._chunks: cachetools.FIFOCache[tuple[int, int], list[tuple[int, int]]] = cachetools.FIFOCache(cached)
        self._residency: Residency | None = None
        self._horizon: Horizon | None = None
        self._stage = range(0)  # The steps for which the horizon need not move.
        self._lock = freed_in_child(threading.Lock())
        if plan and cache and self._read_ahead:
            if plan.fits:
                self._residency = Residency(plan, dataclasses.replace(self._read_ahead, ahead=cached))
                weakref.finalize(self, cache.release, None, id(self))
            else:
                steps = stream.steps(0)
                self._horizon = Horizon(plan, cache, None if steps is None else stream.after(0, steps), 1, None)
                weakref.finalize(self, self._horizon.release)

    def __reduce__(self) -> tuple[Any, ...]:
        """Makes a copy for one of Grain's workers, which starts afresh with that worker's memory."""
        plan = self._plan and HostPlan(self._stream, self._plan.footprints, self._plan.rows, self._worker_memory)
        return _Planner, (self._stream, self._host, self._hosts, plan, self._cache, self._worker_memory)

    def record(self, step: int, host: int, row: int) -> tuple[int, int]:
        """Returns the id and the epoch of one of a host's rows."""
        number, inside = divmod(step, self._chunk_steps)
        with self._lock:
            if self._horizon and host == self._host and step not in self._stage:
                steps = self._horizon.move_to(self._stream.after(0, step))
                late_steps = -(-_ROWS_IN_FLIGHT // self._rows)  # A row that is asked for late is no seek.
                self._stage = range(step - late_steps, step + steps)
            if (host, number) not in self._chunks:
                self._chunks[host, number] = self._plan_chunk(host, number)
            return self._chunks[host, number][inside * self._rows + row]

    def _plan_chunk(self, host: int, number: int) -> list[tuple[int, int]]:
        """Returns the id and the epoch of each row of a host's chunk. Only for our own host are blocks held."""
        position = self._stream.after(0, number * self._chunk_steps)
        steps = min(self._chunk_steps, self._stream.steps(position) or self._chunk_steps)
        if self._plan and self._cache and self._read_ahead and self._residency is not None and host == self._host:
            planned = []
            for chunk in self._plan.chunks(position, steps, self._read_ahead, short_cuts=False):
                fetched, dropped, _ = self._residency.advance(chunk)
                self._cache.release(dropped, id(self))
                self._cache.hold(fetched, id(self))
                planned.append(chunk.rows)
        else:
            planned = [self._stream.rows(position, steps, equal_share(self._stream.batch_size, host, self._hosts))]
        return [pair for rows in planned for pair in zip(rows.ids.tolist(), rows.epoch.tolist(), strict=True)]
