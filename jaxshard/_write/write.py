"""Leads `js.write` from claiming the folder to finishing it.

Until the end, the plan stands in the place of the first part. It is not Parquet, so any reader of the folder fails.
The first part is written last, and that one step makes the folder whole.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any, Unpack

import pyarrow as pa

from jaxshard._common import arguments, choices, executors
from jaxshard._common.arguments import show_size
from jaxshard._common.errors import Error, log
from jaxshard._common.machine import default_memory, default_threads, most_default_memory
from jaxshard._common.progress import progress
from jaxshard._common.threads import parallel
from jaxshard._formats.parquet.format import ParquetSource
from jaxshard._storage.file import File
from jaxshard._storage.listing import REMOTE_THREADS
from jaxshard._storage.stores import PathLike, RemoteOptions, Stores
from jaxshard._views.mixture import mixture_of
from jaxshard._views.source import view_of
from jaxshard._views.view import View
from jaxshard._write import claims, tables, tasks
from jaxshard._write.folder import (
    Folder,
    is_first_part,
    is_work,
    job_of_claim,
    jobs_of_receipts,
    part_name,
    receipt_name,
    spill_name,
)
from jaxshard._write.plan import TOLERANCE, Job, Plan, digest_with_wide_partitions, make_plan, refined
from jaxshard._write.portions import Sizes


def write(
    source: Any,
    folder: PathLike,
    *,
    shuffle: bool = False,
    seed: int = 0,
    executor: Any = None,
    memory: int | str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **network: Unpack[RemoteOptions],
) -> ParquetSource:
    """Writes a source as Parquet with small row groups and a page index, and opens the result.

    The files are the same for any executor and memory. After a kill, the same call carries on; until it ends, the
    folder does not open. Nothing is overwritten that this write did not make. A folder that an earlier release
    began keeps the records that its defaults gave.

    Parquet's columns keep their types, after `where`, `types` and `fill_null`, and its partitions become columns. Other
    values are written as `source[i]` gives them:

    - Arrays keep their dtype. Those that differ in an axis after the first come back as nested lists.
    - A Python int is an int64, a dict a struct, a tuple a list, and a key that a record lacks a null.
    - Values that no one type holds unchanged, such as ints and floats, are an error. So are complex and bfloat16.
    - INT96 times become microseconds. A dictionary column gets int32 indices, or its values if it is nested.
    - A file's own metadata, such as Hugging Face's features, is not copied.

    Args:
      source: Any source whose records are dicts, but not a `Mixture`.
      folder: A new or empty folder, or the URL of one.
      shuffle: Writes the records in a random order. That takes two passes, and room for one more copy meanwhile.
      seed: With the count of records, it alone decides that order.
      executor: A `concurrent.futures.Executor` or a Dask client whose workers can reach the source and the folder;
        by default, threads. For worker processes, the source must pickle.
      memory: Bounds the records that those default threads hold; by default this process's share of a quarter
        of the RAM. Records are measured as they are read, in whole blocks or 128 at a time after a `map`, so one such
        read can pass it.
      storage_options, network: For a folder in object storage, as in `js.open`.

    Example:
      >>> shuffled = js.write(js.ArraySource({"x": range(5)}), "shuffled", shuffle=True)
      >>> [record["x"] for record in shuffled]
      [0, 1, 2, 4, 3]
    """
    if mixture_of(source):
        raise Error(
            "A Mixture cannot be written, since its records depend on the loader's shuffle and epoch. "
            "Write each of its sources, and mix those."
        )
    view = view_of(source)
    if not view.records:
        raise Error(f"The source is empty, so there is nothing to write: {source!r}. Check its paths and filters.")
    if not isinstance(shuffle, bool):
        raise Error(f"shuffle must be True or False, not {shuffle!r}. Schedules are for js.Loader.")
    executors.check(executor)
    seed = arguments.seed(seed)
    memory = None if memory is None else arguments.size("memory", memory)
    target = Folder(folder, Stores(storage_options, {**network}))

    job = _job_in(target, source, Job.of(view, seed if shuffle else None))
    _Write(job, target, executor, memory).finish()
    written = ParquetSource(target.path, storage_options=storage_options, **network)
    if len(written) != job.view.records:
        raise Error(
            f"{target.name} holds {len(written):,} records instead of {job.view.records:,}, so it was changed after "
            "it was written. Remove it, and write again."
        )
    return written


def _job_in(folder: Folder, source: Any, job: Job) -> Job:
    """Returns the job as the release that began the folder saw it, or `job` if the folder holds no write of it."""
    files = folder.files()
    stored = _stored_plan(files)
    begun = {stored.job} if stored else jobs_of_receipts(files)
    if not begun or job.digest in begun:
        return job

    def as_begun(job: Job) -> Job | None:
        # An unfinished folder cannot go on with parts of another type.
        digests = {job.bare_digest} if stored else {job.bare_digest, digest_with_wide_partitions(job)}
        return job._replace(digest=min(digests & begun)) if digests & begun else None

    if same := as_begun(job):
        return same
    with contextlib.suppress(Error):  # Then the source cannot have been written with the older defaults.
        older = choices.remade(source, {})
        if older is not source and (same := as_begun(Job.of(view_of(older), job.seed))):
            log.info("%s was begun by an older release, so the source keeps that release's defaults.", folder.name)
            return same
    return job


def _stored_plan(files: Mapping[str, File]) -> Plan | None:
    """Returns the plan of an unfinished write in the folder, if there is one."""
    for name, file in files.items():
        if is_first_part(name) and tasks.holds_plan(file):
            try:
                return Plan.decode(file.read(0, file.size))
            except ValueError as error:
                raise Error(
                    f"The plan in {file.name} cannot be read: {error}. Remove the folder, or write to another."
                ) from error
    return None


class _TooLarge(Exception):
    """Some portions take far more than the plan allows for."""

    def __init__(self, measured: Mapping[int, Sizes]) -> None:
        self.measured = measured


class _Write:
    """Carries out one call of `js.write`."""

    def __init__(self, job: Job, folder: Folder, executor: Executor | None, memory: int | None) -> None:
        self._job = job
        self._view = job.view
        self._folder = folder
        self._executor = executor
        self._memory = memory
        self._request_threads = REMOTE_THREADS if folder.store.remote else 1

    def finish(self) -> None:
        """Writes whatever the folder still lacks, and clears the work away."""
        files = self._folder.files()
        if not self._is_finished(files):
            self._write(self._checked_plan(files))
        self._remove(filter(is_work, self._folder.files()))
        self._folder.remove_work_folder()

    def _write(self, stored: Plan | None) -> None:
        """Claims the folder and writes it. It carries on, if the source can be told to be the same as it was."""
        can_resume = self._view.origin.cacheable
        plan = stored if stored and can_resume else self._new_plan()
        self._workers(plan)  # What does not fit in memory is refused before the folder is made.
        self._folder.create()
        with claims.claimed(self._folder, self._job.digest, self._checked_plan):
            files = self._folder.files()  # Another write may have changed them until now.
            stored = self._checked_plan(files)
            if stored:
                self._check_parts(stored, files, [n for n in stored.parts[1:] if part_name(stored, n) in files])
            if stored and can_resume:
                plan = stored
            else:
                if stored:
                    log.warning("Writing %s from the start, since the source has no fingerprint.", self._folder.name)
                self._start_afresh(files, plan)
            self._follow(plan)

    def _new_plan(self) -> Plan:
        return make_plan(self._view, self._job.sample, self._job.seed, self._job.digest)

    def _follow(self, plan: Plan) -> None:
        """Writes the parts, and starts again with a finer plan for as long as some are too large."""
        workers = self._workers(plan)
        while True:
            try:
                return self._write_parts(plan, tables.known_schema(self._view, self._job.sample), workers)
            except _TooLarge as found:
                ours = _names_of(plan)
                plan = refined(plan, found.measured)
            workers = self._workers(plan)
            log.warning(
                "Writing %s again in smaller files, since some records are larger than estimated.", self._folder.name
            )
            self._start_afresh({name for name in self._folder.files() if name in ours or is_work(name)}, plan)

    def _is_finished(self, files: Mapping[str, File]) -> bool:
        return self._view.origin.cacheable and receipt_name(self._job.digest) in files and not _stored_plan(files)

    def _checked_plan(self, files: Mapping[str, File]) -> Plan | None:
        """Returns the stored plan, if any. Raises unless all the files are from an unfinished write of this job."""
        folder = self._folder.name
        stored = _stored_plan(files)
        if stored and stored.job != self._job.digest:
            raise Error(
                f"{folder} holds an unfinished write of other data, fields, shuffle or seed. "
                "Finish that one, remove the folder, or write to another."
            )
        ours = _names_of(stored) if stored else set()
        if others := sorted(name for name in files if name not in ours and not is_work(name)):
            remedy = "Move out what is not part of the unfinished write" if stored else "Give a new or empty folder"
            if not stored and jobs_of_receipts(files):
                remedy += ", or use js.open for what an earlier write left in this one"
            raise Error(f"{folder} already holds files, such as {others[-1]}, and none is overwritten. {remedy}.")
        return stored

    def _check_parts(self, plan: Plan, files: Mapping[str, File], numbers: Iterable[int]) -> None:
        def check(part: int) -> None:
            tasks.check_part(self._written(files, part_name(plan, part)), plan.rows(part))

        parallel(check, numbers, self._request_threads)

    def _written(self, files: Mapping[str, File], name: str) -> File:
        """Returns the file that a task has left, or raises if it is not there."""
        if name not in files:
            raise Error(
                f"{name} was written, but is not in {self._folder.name}. "
                "See that all workers share that folder and that nothing else writes to it, and write again."
            )
        return files[name]

    def _workers(self, plan: Plan) -> Executor | int:
        """Returns the user's executor, or the count of threads that fit in the memory."""
        if self._executor is not None:
            return self._executor
        most = self._memory or most_default_memory()
        if plan.task_memory > most:
            finer = self._view.origin.finer_blocks
            other_way = f" or, if it has large blocks, open it with {finer}" if finer else ""
            raise Error(
                f"Writing this source needs {show_size(plan.task_memory)}, but memory is {show_size(most)}. "
                f"Pass memory='{plan.task_memory // 2**20 + 1}MiB'{other_way}."
            )
        room = (self._memory or default_memory()) // (TOLERANCE * plan.task_memory)
        return min(max(room, 1), default_threads())

    def _start_afresh(self, files: Collection[str], plan: Plan) -> None:
        """Replaces our own `files` with a new plan. The old plan goes last, so that the folder never seems whole."""
        self._remove(name for name in files if not is_first_part(name) and not job_of_claim(name))
        self._folder.put(part_name(plan, 0), [plan.encode()])
        self._remove(name for name in files if is_first_part(name) and name != part_name(plan, 0))

    def _remove(self, names: Iterable[str]) -> None:
        parallel(self._folder.remove, names, self._request_threads)

    def _spill(self, plan: Plan, workers: Executor | int) -> list[File]:
        """Makes the first of two passes, and returns its spills."""
        files = self._folder.files()
        missing = [portion for portion in plan.portions if spill_name(portion) not in files]
        task = functools.partial(tasks.spill_portion, self._view, plan, self._folder)
        _do_tasks(task, missing, f"Reading {plan.records:,} records", workers, spill_name)
        files = self._folder.files()
        return [self._written(files, spill_name(portion)) for portion in plan.portions]

    def _part_writer(self, plan: Plan, schema: pa.Schema | None, workers: Executor | int) -> tasks.PartWriter:
        """Returns the writer of parts, after a first pass if records are shuffled or their types are not yet known."""
        origin: View | list[File] = self._view
        if plan.seed is not None or schema is None:
            origin = self._spill(plan, workers)
            if schema is None:
                schema = tables.common_schema(parallel(tasks.read_schema, origin, self._request_threads))
        format = tables.arrow_format_of(self._view)
        declared = pa.schema(map(format.declared.field, schema.names)) if format else schema
        return tasks.PartWriter(origin, plan, self._folder, schema, declared.serialize().to_pybytes())

    def _write_parts(self, plan: Plan, schema: pa.Schema | None, workers: Executor | int) -> None:
        """Writes the missing parts, part 0 last. `schema` is None if only a pass over the records can tell it."""
        writer = self._part_writer(plan, schema, workers)
        files = self._folder.files()
        name = functools.partial(part_name, plan)
        missing = [part for part in plan.parts[1:] if name(part) not in files]
        _do_tasks(writer.write, missing, f"Writing {len(plan.parts):,} files to {self._folder.name}", workers, name)
        self._check_parts(plan, self._folder.files(), plan.parts[1:])
        self._folder.put(receipt_name(plan.job), [])
        _do_tasks(writer.write, [0], f"Finishing {self._folder.name}", workers, name)


def _names_of(plan: Plan) -> set[str]:
    """Returns the files of a finished folder."""
    return {receipt_name(plan.job), *(part_name(plan, part) for part in plan.parts)}


def _do_tasks(
    task: Callable[[int], Sizes | None],
    numbers: Sequence[int],
    title: str,
    workers: Executor | int,
    name: Callable[[int], str],
) -> None:
    """Calls `task` with each number. `workers` may be a count of threads, and `name` gives the file that it leaves.

    Only once all are done does it raise `_TooLarge`, so that the next plan does not depend on their order.
    """
    if not numbers:
        return
    with progress(title, len(numbers)) as advance:

        def do_here(number: int) -> Sizes | None:
            sizes = task(number)
            advance(1)
            return sizes

        if isinstance(workers, int):
            results = dict(zip(numbers, parallel(do_here, numbers, workers), strict=True))
        else:
            results = executors.run(task, numbers, workers, advance, name)
    if measured := {number: sizes for number, sizes in results.items() if sizes}:
        raise _TooLarge(measured)
