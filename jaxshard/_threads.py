"""Threads that never keep a program from ending, and a cache that they can share."""

import collections
import contextlib
import functools
import math
import os
import queue
import threading
import time
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, Generic, TypeVar

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")
V = TypeVar("V")

_PATIENCE = 1.0  # Seconds to wait for a thread that is stuck in a user's function or on the network.
_current = threading.local()


def cores() -> int:
    """The cores that this process may use, by its affinity and its container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        count = min(count, math.ceil(int(quota) / int(period)))
    return count


@functools.cache
def ram() -> int:
    """The bytes of memory that this process may use, by the machine's size and its container's limit."""
    size = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            size = min(size, int(Path("/sys/fs/cgroup", limit).read_text()))
    return size


def default_threads() -> int:
    return min(cores(), 32)


def default_memory() -> int:
    return ram() // 4


class Stopped(BaseException):
    """Unwinds a thread whose crew has been stopped."""


def pause(seconds: float = 0) -> None:
    """Sleeps, or raises `Stopped` as soon as the calling thread's crew stops."""
    stopped = getattr(_current, "stopped", None)
    if stopped is None:
        time.sleep(seconds)
    elif stopped.is_set() or (seconds and stopped.wait(seconds)):
        raise Stopped


def result(future: Future[T]) -> T:
    """Waits for a future, but not past the stopping of the calling thread's crew."""
    while not future.done():
        pause()
        wait([future], 0.05)
    return future.result()


class Crew:
    """Up to `size` daemon threads that take tasks in order.

    `ThreadPoolExecutor` runs its whole queue before the interpreter may exit, which makes Ctrl-C slow.
    """

    def __init__(self, name: str, size: int) -> None:
        self._name, self._size = f"jaxshard-{name}", size
        self._tasks: queue.SimpleQueue[tuple[Future[Any], Callable[..., Any], tuple[Any, ...]] | None]
        self._tasks = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._lock = threading.RLock()  # The garbage collector can call `stop` from inside `submit`.
        self.stopped = threading.Event()

    def submit(self, function: Callable[..., T], *args: Any) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            if self.stopped.is_set():
                raise Stopped
            self._tasks.put((future, function, args))
            if len(self._threads) < self._size:
                thread = threading.Thread(target=self._work, name=self._name, daemon=True)
                thread.start()
                self._threads.append(thread)
        return future

    def _work(self) -> None:
        _current.stopped = self.stopped
        while task := self._tasks.get():
            self._run(*task)
            del task
        self._tasks.put(None)

    @staticmethod
    def _run(future: Future[T], function: Callable[..., T], args: tuple[Any, ...]) -> None:
        try:
            pause()
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    def stop(self) -> None:
        """Fails the waiting tasks with `Stopped`, and lets the threads end."""
        with self._lock:
            self.stopped.set()
            self._tasks.put(None)


def disband(*crews: Crew) -> None:
    """Stops crews and waits, briefly, for their threads."""
    for crew in crews:
        crew.stop()
    deadline = time.monotonic() + _PATIENCE
    for thread in [thread for crew in crews for thread in crew._threads]:
        if thread is not threading.current_thread():
            thread.join(max(0, deadline - time.monotonic()))


def parallel(function: Callable[[T], V], items: Iterable[T], threads: int) -> list[V]:
    """`function` of each item, in order. The first item's error wins, and the rest of the work is dropped."""
    items = list(items)
    if threads == 1 or len(items) <= 1:
        return [function(item) for item in items]
    crew = Crew("open", threads)
    try:
        return [result(future) for future in [crew.submit(function, item) for item in items]]
    finally:
        disband(crew)


class Recent(Generic[K, V]):
    """The most recently used values of a pure function, up to a total weight. Thread-safe; pickles as empty."""

    def __init__(self, limit: int, weigh: Callable[[V], int] | None = None) -> None:
        self._limit, self._weigh = limit, weigh
        self._values: collections.OrderedDict[K, tuple[V, int]] = collections.OrderedDict()
        self._weight = 0
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Recent, (self._limit, self._weigh)

    def get(self, key: K, make: Callable[[K], V]) -> V:
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
                return self._values[key][0]
        value = make(key)
        weight = self._weigh(value) if self._weigh else 1
        with self._lock:
            if key not in self._values:
                self._values[key] = value, weight
                self._weight += weight
            while self._weight > self._limit and len(self._values) > 1:
                self._weight -= self._values.popitem(last=False)[1][1]
        return value
