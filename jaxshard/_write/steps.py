"""One write, from claiming the folder to finishing it.

Until the end, the plan stands in the place of the first part. It is not Parquet, so any reader of the folder fails.
The first part is written last, and that one step makes the folder whole.
"""

import functools
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor

import pyarrow as pa

from jaxshard._arguments import show_size
from jaxshard._errors import Error, log
from jaxshard._fetch.view import View
from jaxshard._storage.file import File
from jaxshard._storage.listing import REMOTE_THREADS
from jaxshard._threads import default_threads, parallel
from jaxshard._write import parts, running, spill, tables
from jaxshard._write.folder import Folder, is_first_part, is_work, part_name, receipt_name, spill_name
from jaxshard._write.plan import Plan, job_digest, make_plan, sample_of
from jaxshard._write.tasks import PartWriter, holds_plan, spill_run


class Write:
    """One call of `js.write`. A `seed` of None keeps the order."""

    def __init__(self, view: View, folder: Folder, seed: int | None, executor: Executor | None, memory: int) -> None:
        self._view = view
        self._folder = folder
        self._seed = seed
        self._executor = executor
        self._memory = memory
        self._request_threads = REMOTE_THREADS if folder.store.remote else 1

    def run(self) -> None:
        """Writes whatever the folder still lacks, and clears the work away."""
        files = self._folder.files()
        sample = sample_of(self._view)
        job = job_digest(self._view, sample, self._seed)
        stored = self._stored_plan(files)
        if stored or not self._is_finished(files, job):
            self._check_folder(files, stored, job)
            self._write(files, stored, sample, job)
        self._remove(filter(is_work, self._folder.files()))
        self._folder.remove_work_folder()

    def _write(self, files: Mapping[str, File], stored: Plan | None, sample: pa.Table, job: str) -> None:
        """It carries on with the stored plan, if the source can be told to be the same as it was."""
        resumed = stored if self._view.origin.lasting else None
        plan = resumed or make_plan(self._view, sample, self._seed, job)
        workers = self._workers(plan)
        self._folder.create()
        if not resumed:
            self._start_afresh(files, plan)
        self._write_parts(plan, tables.known_schema(self._view, sample), workers)

    def _stored_plan(self, files: Mapping[str, File]) -> Plan | None:
        """That of an unfinished write in the folder, if there is one."""
        for name, file in files.items():
            if is_first_part(name) and holds_plan(file):
                try:
                    return Plan.decode(file.read(0, file.size))
                except ValueError as error:
                    raise Error(
                        f"The plan in {file.name} cannot be read: {error}. Remove the folder, or write to another."
                    ) from error
        return None

    def _is_finished(self, files: Mapping[str, File], job: str) -> bool:
        return self._view.origin.lasting and receipt_name(job) in files

    def _check_folder(self, files: Mapping[str, File], stored: Plan | None, job: str) -> None:
        """Raises unless all that the folder holds is from an unfinished write of this job."""
        folder = self._folder.name
        if stored and stored.job != job:
            raise Error(
                f"{folder} holds an unfinished write of other data, fields, shuffle or seed. "
                "Finish that one, remove the folder, or write to another."
            )
        ours = {receipt_name(job), *(part_name(stored, part) for part in stored.parts)} if stored else set()
        if others := sorted(name for name in files if name not in ours and not is_work(name)):
            remedy = "Move out what is not part of the unfinished write" if stored else "Give a new or empty folder"
            raise Error(f"{folder} already holds files, such as {others[-1]}, and none is overwritten. {remedy}.")
        if stored:
            self._check_parts(stored, files, [part for part in stored.parts[1:] if part_name(stored, part) in files])

    def _check_parts(self, plan: Plan, files: Mapping[str, File], numbers: Iterable[int]) -> None:
        def check(part: int) -> None:
            parts.check(self._written(files, part_name(plan, part)), plan.rows(part))

        parallel(check, numbers, self._request_threads)

    def _written(self, files: Mapping[str, File], name: str) -> File:
        """The file that a task has left."""
        if name not in files:
            raise Error(
                f"{name} was written, but is not in {self._folder.name}. "
                "See that all workers share that folder and that nothing else writes to it, and write again."
            )
        return files[name]

    def _workers(self, plan: Plan) -> Executor | int:
        """The user's executor, or as many threads as fit in the memory."""
        if self._executor is not None:
            return self._executor
        if plan.task_memory > self._memory:
            raise Error(
                f"Writing this source needs {show_size(plan.task_memory)}, but memory is {show_size(self._memory)}. "
                f"Pass memory='{plan.task_memory // 2**20 + 1}MiB' or, if it has large row groups, "
                "open it with block_bytes='4MiB'."
            )
        return min(self._memory // plan.task_memory, default_threads())

    def _start_afresh(self, files: Mapping[str, File], plan: Plan) -> None:
        """`files` are ours. The old plan goes last, so that the folder never seems whole."""
        if any(map(is_first_part, files)):
            log.warning("Writing %s from the start, since the source has no fingerprint.", self._folder.name)
        self._remove(name for name in files if not is_first_part(name))
        self._folder.put(part_name(plan, 0), [plan.encode()])
        self._remove(name for name in files if is_first_part(name) and name != part_name(plan, 0))

    def _remove(self, names: Iterable[str]) -> None:
        parallel(self._folder.remove, names, self._request_threads)

    def _spill(self, plan: Plan, workers: Executor | int) -> list[File]:
        """Runs the first of two passes, and gives its files."""
        files = self._folder.files()
        missing = [run for run in plan.runs if spill_name(run) not in files]
        task = functools.partial(spill_run, self._view, plan, self._folder)
        running.run(task, missing, f"Reading {plan.records:,} records", workers, spill_name)
        files = self._folder.files()
        return [self._written(files, spill_name(run)) for run in plan.runs]

    def _part_writer(self, plan: Plan, schema: pa.Schema | None, workers: Executor | int) -> PartWriter:
        """A shuffle needs a first pass. So do records whose types are known only once all have been seen."""
        origin: View | list[File] = self._view
        if plan.seed is not None or schema is None:
            origin = self._spill(plan, workers)
            if schema is None:
                schema = tables.common_schema(parallel(spill.read_schema, origin, self._request_threads))
        parquet = tables.parquet_of(self._view)
        declared = pa.schema(map(parquet.declared_field, schema.names)) if parquet else schema
        return PartWriter(origin, plan, self._folder, schema, declared.serialize().to_pybytes())

    def _write_parts(self, plan: Plan, schema: pa.Schema | None, workers: Executor | int) -> None:
        """`schema` is None if only a pass over the records can tell it."""
        writer = self._part_writer(plan, schema, workers)
        files = self._folder.files()
        name = functools.partial(part_name, plan)
        missing = [part for part in plan.parts[1:] if name(part) not in files]
        running.run(writer.write, missing, f"Writing {len(plan.parts):,} files to {self._folder.name}", workers, name)
        self._check_parts(plan, self._folder.files(), plan.parts[1:])
        self._folder.put(receipt_name(plan.job), [])
        running.run(writer.write, [0], f"Finishing {self._folder.name}", workers, name)
