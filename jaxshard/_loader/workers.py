"""Runs worker processes. Each is a `Reader` of its own share of the rows, as if it were a host.

They are plain child processes, each on a socket. Grain's `mp_prefetch` hangs when a worker exits with status 0, waits
25 seconds for a busy one, and leaves shared memory behind a killed one; here a closed socket tells of any death.
Large arrays come back through `shared_memory.py`, in the slot that the parent has named for that step.

The parent sends each worker whether to probe, and its assignment. Unless the specs are known, the first worker probes
and answers with them. The parent then sends all workers the specs and, for each step, a slot. A worker answers each
slot with its rows of the step and its usage. An answer is a pair: a value and None, or a message and a traceback.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import numpy as np

from jaxshard._common import pickling
from jaxshard._common.errors import Error
from jaxshard._common.threads import Stopped
from jaxshard._loader import shared_memory
from jaxshard._loader.environment import worker_environment
from jaxshard._loader.probe import probe
from jaxshard._loader.reader import Assignment, Reader, Step, Usage
from jaxshard._plan.stream import rows_in_step

_START = "import sys; sys.path[:] = sys.argv[3:]; from jaxshard._loader.workers import serve; serve(*sys.argv[1:3])"
_SLOTS_AHEAD = 2  # Steps that workers may write before the parent takes them.
# Schedulers send these to every process of a job, so that the trainer can save. It needs batches until it has.
_NOTICES = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class _InWorker(Exception):
    """The traceback of an error in a worker."""


def divide(assignment: Assignment, processes: int) -> list[Assignment]:
    """Returns an assignment for each worker, with a share of the rows, the threads and the memory."""
    stream = assignment.stream
    least = -(-stream.batch_size // min(stream.grouped.sizes)) if stream.grouped else 1  # For a row of every step.
    shares = np.array_split(assignment.rows, min(processes, max(len(assignment.rows) // least, 1)))
    threads = max(assignment.threads // len(shares), 1)
    memory = assignment.memory // len(shares)
    return [dataclasses.replace(assignment, rows=rows, threads=threads, memory=memory) for rows in shares]


@contextlib.contextmanager
def _notices_blocked() -> Iterator[None]:
    """A child inherits this thread's blocked signals, so it is safe from them until it has set its handlers."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _NOTICES)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _outlive_notices() -> None:
    for notice in _NOTICES:
        signal.signal(notice, lambda *_: None)  # SIG_IGN would pass on to the programs that a transform starts.
        signal.siginterrupt(notice, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _NOTICES)


def _start_worker(environment: dict[str, str], slots: Sequence[int]) -> tuple[subprocess.Popen[bytes], Connection]:
    ours, theirs = socket.socketpair()
    with ours, theirs, _notices_blocked():
        ours.setblocking(True)  # Whatever `socket.setdefaulttimeout` says.
        theirs.setblocking(True)
        child = subprocess.Popen(
            [sys.executable, "-c", _START, str(theirs.fileno()), str(os.getpid()), *map(str, sys.path)],
            pass_fds=[theirs.fileno(), *slots],
            stdin=subprocess.DEVNULL,
            env=environment,
            process_group=0,  # So that Ctrl-C reaches only the parent.
        )
        return child, Connection(ours.detach())


class Workers:
    """The parent's side. Like a `Reader`, it has `specs`, `next`, `usage` and `close`."""

    def __init__(self, assignment: Assignment, processes: int) -> None:
        shares = divide(assignment, processes)
        first_rows = itertools.accumulate((len(share.rows) for share in shares), initial=0)
        try:
            self._payloads = [pickling.dumps((share, next(first_rows), assignment.rows)) for share in shares]
        except Exception as error:
            raise Error(
                f"processes={processes} needs the source and the transforms to be picklable: {error}. "
                "Create what cannot be pickled on first use, or use threads."
            ) from error
        self.specs = assignment.specs
        self._closed = False
        self._usages = [Usage()] * len(self._payloads)
        self._receiving = threading.Lock()
        self._coming_slots: collections.deque[int] = collections.deque()  # Named to the workers, and not yet read.
        environment = worker_environment(shares[0].threads)
        self._children: list[tuple[subprocess.Popen[bytes], Connection]] = []
        self._slots = shared_memory.Slots()
        try:
            for _ in shares:
                self._children.append(_start_worker(environment, self._slots.descriptors))
        except BaseException:
            self.close()
            raise

    def usage(self) -> Usage:
        """Returns the sum over the workers. They work at the same time, so their peaks add up too."""
        return Usage(*map(sum, zip(*map(dataclasses.astuple, self._usages), strict=True)))

    def _error_for_death(self, child: subprocess.Popen[bytes]) -> BaseException:
        if self._closed:
            return Stopped()
        status = child.wait(5)
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        hint = " The kernel does that when memory runs out." if status == -9 else ""
        return Error(f"A worker process {how}.{hint} Ask for the batch again to carry on with new workers.")

    def _send(self, worker: int, data: bytes) -> None:
        child, connection = self._children[worker]
        try:
            connection.send_bytes(data)
        except OSError:
            raise self._error_for_death(child) from None

    def _receive(self, worker: int) -> Any:
        """Returns a worker's next answer. It raises what that worker raised, or as soon as any worker has died."""
        child, connection = self._children[worker]
        try:
            while not connection.poll(0.05):
                for other, _ in self._children:
                    if other.poll() is not None:
                        raise self._error_for_death(other)
            data = connection.recv_bytes()
        except (OSError, EOFError):
            raise self._error_for_death(child) from None
        try:
            value, failure = pickle.loads(data)
        except Exception as error:
            raise Error(f"What a worker process made cannot be unpickled: {error!r}. Return plain values.") from error
        if failure:
            raise Error(value) from _InWorker(failure)
        return value

    def _begin(self) -> None:
        """Has the first worker learn the specs, if need be, and tells the others."""
        for worker, payload in enumerate(self._payloads):
            self._send(worker, b"" if worker or self.specs else b"probe")
            self._send(worker, payload)
        self._payloads = []
        self.specs = self.specs or self._receive(0)
        for worker in range(len(self._children)):
            self._send(worker, cloudpickle.dumps(self.specs))
        for _ in range(_SLOTS_AHEAD):
            self._name_a_slot()

    def _name_a_slot(self) -> None:
        """Tells all workers where to write one more step."""
        slot = self._slots.take()
        self._coming_slots.append(slot)
        for worker in range(len(self._children)):
            self._send(worker, b"%d" % slot)

    def _joined(self, batches: Sequence[dict[Any, Any]]) -> dict[Any, Any]:
        """Returns the workers' rows of the next step as one batch."""
        places = _columns_in_slot(batches[0])
        assert all(_columns_in_slot(batch) == places for batch in batches)  # The specs give all the same shapes.
        columns = self._slots.columns(self._coming_slots.popleft(), list(places.values()))
        large = dict(zip(places, columns, strict=True))
        return {
            field: large[field] if field in large else np.concatenate([batch[field] for batch in batches])
            for field in batches[0]
        }

    def next(self) -> Step:
        with self._receiving:
            if self._payloads:
                self._begin()
            answers = [self._receive(worker) for worker in range(len(self._children))]
            steps = [step for step, _ in answers]
            self._usages = [usage for _, usage in answers]
            batch = self._joined([step.batch for step in steps])
            self._name_a_slot()
        masked = [message for step in steps for message in step.masked]
        return Step(batch, masked, max(step.read_at for step in steps), time.monotonic(), steps[0].size)

    def close(self) -> None:
        self._closed = True
        for child, _ in self._children:
            child.kill()
        for child, _ in self._children:
            child.wait()
        # A thread that is receiving must be out before the descriptors can be given to others.
        held = self._receiving.acquire(timeout=1)
        for _, connection in self._children:
            connection.close()
        self._slots.close()
        if held:
            self._receiving.release()


def _columns_in_slot(batch: dict[Any, Any]) -> dict[Any, shared_memory.InSlot]:
    return {field: place for field, place in batch.items() if isinstance(place, shared_memory.InSlot)}


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _pickled(assignment: Assignment, number: int, step: Step, usage: Usage) -> bytes:
    """Returns a worker's answer for its step `number`. If it cannot be pickled, the error names the record at fault."""
    try:
        return bytes(cloudpickle.dumps(((step, usage), None)))
    except Exception:
        for field, column in step.batch.items():
            for row, value in enumerate(() if isinstance(column, shared_memory.InSlot) else column):
                try:
                    cloudpickle.dumps(value)
                except Exception as error:
                    place = assignment.locate(number, row)
                    raise Error(
                        f"Cannot load {place}: its field {field!r} cannot be pickled to leave the worker process "
                        f"({error}). Return plain values, or use threads."
                    ) from error
        raise


def serve(descriptor: str, parent: str) -> None:
    """Runs a worker. It ends only when its parent kills it or is gone."""
    _outlive_notices()
    watcher = threading.Thread(target=_exit_with_parent, args=[int(parent)])
    watcher.start()
    connection = Connection(int(descriptor))
    try:
        probing = connection.recv_bytes()
        assignment, first_row, all_rows = connection.recv()

        @functools.cache
        def place(size: int) -> list[int]:
            """Returns how many of the host's rows come before this worker's in a step of this size, and all of them."""
            return [
                len(rows_in_step(rows, assignment.stream.batch_size, size)) for rows in (all_rows[:first_row], all_rows)
            ]

        if probing:
            connection.send_bytes(cloudpickle.dumps((probe(assignment.collator), None)))
        reader = Reader(dataclasses.replace(assignment, specs=connection.recv()))
        for number in itertools.islice(itertools.count(), assignment.steps):
            step = reader.next()
            step.batch = shared_memory.write(int(connection.recv_bytes()), step.batch, *place(step.size))
            connection.send_bytes(_pickled(assignment, number, step, reader.usage()))
    except BaseException as error:
        message = str(error) if isinstance(error, Error) else f"A worker process failed: {error!r}"
        with contextlib.suppress(OSError):
            connection.send((message, traceback.format_exc()))
    watcher.join()
