"""The one runner of index tasks."""

import contextlib
import dataclasses
import functools
import json
import random
from collections.abc import Callable, Sequence

from jaxshard import _executors
from jaxshard._digest import digest
from jaxshard._errors import StorageError
from jaxshard._indexes import bundles
from jaxshard._indexes.file import Index
from jaxshard._indexes.store import IndexStore, KeptIndex
from jaxshard._indexes.task import IndexTask
from jaxshard._progress import progress
from jaxshard._storage.folders import Busy
from jaxshard._storage.listing import REMOTE_THREADS
from jaxshard._threads import cores, parallel

_MOST_THREADS = 16


def run(
    tasks: Sequence[IndexTask], store: IndexStore | None, title: str, *, remote: bool, threads: int | None = None
) -> list[KeptIndex]:
    """Each task's index. Loads those that are kept, and builds the rest in parallel; with no store, all of them.

    They are built on the store's executor, if it has one, and otherwise on threads. `remote` says that the tasks wait
    on a network rather than on the processor.
    """
    each_alone = functools.partial(_load_or_build, tasks, store, title, remote, threads)
    if tasks and store and store.bundles is not None:
        return bundles.open_or_run(tasks, store, each_alone)
    return each_alone()


def _load_or_build(
    tasks: Sequence[IndexTask], store: IndexStore | None, title: str, remote: bool, threads: int | None
) -> list[KeptIndex]:
    remote = remote or bool(store and store.remote)
    found: list[Index | None]
    found = parallel(store.load, tasks, REMOTE_THREADS if remote else 1) if store else [None] * len(tasks)
    if missing := [number for number, index in enumerate(found) if index is None]:
        with progress(title, len(missing)) as advance:
            if store and store.executor is not None:
                built = _build_elsewhere([tasks[number] for number in missing], store, advance)
            else:
                threads = threads or (_MOST_THREADS if remote else min(cores(), _MOST_THREADS))
                built = _build_here([tasks[number] for number in missing], store, advance, threads)
        for number, index in zip(missing, built, strict=True):
            found[number] = index
    return [KeptIndex(store, task, index) for task, index in zip(tasks, found, strict=True) if index]


def _build_here(
    tasks: Sequence[IndexTask], store: IndexStore | None, advance: Callable[[float], None], threads: int
) -> list[Index]:
    built: dict[int, Index] = {}
    order = list(range(len(tasks)))
    if store and store.remote:  # An object store has no locks; hosts that go in different orders seldom collide.
        random.SystemRandom().shuffle(order)

    def build(number: int, wait: bool) -> None:
        if number not in built:
            with contextlib.suppress(Busy):
                built[number] = store.build(tasks[number], wait=wait) if store else tasks[number].run()
                advance(1)

    # What others are building is passed over until the end.
    parallel(lambda number: build(number, wait=False), order, threads)
    parallel(lambda number: build(number, wait=True), order, threads)
    return [built[number] for number in range(len(tasks))]


def _mark(index: Index) -> str:
    return digest(json.dumps(index.summary), index.table, len(index.body))


def _build_and_mark(tasks: Sequence[IndexTask], store: IndexStore, number: int) -> str:
    return _mark(store.build(tasks[number]))


def _build_elsewhere(tasks: Sequence[IndexTask], store: IndexStore, advance: Callable[[float], None]) -> list[Index]:
    """The executor's workers save the indexes, and send back only a digest by which each is known in the store."""
    build = functools.partial(_build_and_mark, tasks, store)
    marks = _executors.run(build, range(len(tasks)), store.executor, advance, lambda number: tasks[number].subject)

    def load(number: int) -> Index:
        task = dataclasses.replace(tasks[number], fits=lambda index: _mark(index) == marks[number])
        if (index := store.load(task)) is None:
            raise StorageError(
                f"The index of {task.subject} was built by a worker, but is not in {store.name}. "
                "Pass an index_dir that this process can read and every worker can write, such as a URL."
            )
        return index

    return parallel(load, range(len(tasks)), REMOTE_THREADS if store.remote else 1)
