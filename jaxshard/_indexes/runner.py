"""Runs index tasks: loads the indexes that are cached, and builds the rest.

A *bundle* is one index that holds the summaries and tables of all the indexes of a pass. Passes over a manifest's files
have one, so that a host opens one index instead of thousands.

Index `bundle`, one for each pass over a manifest's files.
- Table: the tables of all the pass's indexes. The summary has their summaries and sizes.
"""

import contextlib
import dataclasses
import functools
import itertools
import json
import random
from collections.abc import Callable, Sequence

from jaxshard._common import executors
from jaxshard._common.choices import is_replaying
from jaxshard._common.digest import digest
from jaxshard._common.errors import StorageError
from jaxshard._common.machine import cores
from jaxshard._common.progress import progress
from jaxshard._common.threads import parallel
from jaxshard._indexes.index import VERSION, Body, Index, IndexTask
from jaxshard._indexes.store import CachedIndex, IndexStore
from jaxshard._storage.file import UNSAMPLED_TAIL, File
from jaxshard._storage.folders import Busy
from jaxshard._storage.listing import REMOTE_THREADS

_MOST_THREADS = 16


def run(
    tasks: Sequence[IndexTask], store: IndexStore | None, title: str, *, remote: bool, threads: int | None = None
) -> list[CachedIndex]:
    """Returns each task's index. It loads the cached ones, and builds the rest in parallel; with no store, all.

    They are built on the store's executor, if it has one, and otherwise on threads. `remote` says that the tasks wait
    on a network rather than on the processor.
    """
    each_alone = functools.partial(_load_or_build, tasks, store, title, remote, threads)
    if tasks and store and store.bundles is not None:
        return _through_bundle(tasks, store, each_alone)
    return each_alone()


def _load_or_build(
    tasks: Sequence[IndexTask], store: IndexStore | None, title: str, remote: bool, threads: int | None
) -> list[CachedIndex]:
    remote = remote or bool(store and store.remote)
    found: list[Index | None]
    found = parallel(store.load, tasks, REMOTE_THREADS if remote else 1) if store else [None] * len(tasks)
    if missing := [number for number, index in enumerate(found) if index is None]:
        with progress(title, len(missing)) as advance:
            # A restore repeats the user's calls later, when their executor may be closed.
            if store and store.executor is not None and not is_replaying():
                built = _build_elsewhere([tasks[number] for number in missing], store, advance)
            else:
                threads = threads or (_MOST_THREADS if remote else min(cores(), _MOST_THREADS))
                built = _build_here([tasks[number] for number in missing], store, advance, threads)
        for number, index in zip(missing, built, strict=True):
            found[number] = index
    return [CachedIndex(store, task, index) for task, index in zip(tasks, found, strict=True) if index]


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


def _build_elsewhere(tasks: Sequence[IndexTask], store: IndexStore, advance: Callable[[float], None]) -> list[Index]:
    """The executor's workers save the indexes, and send back only a digest by which each is known in the store."""
    build = functools.partial(_build_and_mark, tasks, store)
    marks = executors.run(build, range(len(tasks)), store.executor, advance, lambda number: tasks[number].subject)

    def load(number: int) -> Index:
        task = dataclasses.replace(tasks[number], fits=lambda index: _mark(index) == marks[number])
        if (index := store.load(task)) is None:
            raise StorageError(
                f"The index of {task.subject} was built by a worker, but is not in {store.name}. "
                "Pass an index_dir that this process can read and every worker can write, such as a URL."
            )
        return index

    return parallel(load, range(len(tasks)), REMOTE_THREADS if store.remote else 1)


def _build_and_mark(tasks: Sequence[IndexTask], store: IndexStore, number: int) -> str:
    return _mark(store.build(tasks[number]))


def _mark(index: Index) -> str:
    return digest(json.dumps(index.summary), index.table, len(index.body))


def _samples_and_tail(file: File) -> str:
    """Digests a file's samples and its tail, which has gzip's checksum and Arrow's footer, or all of a small file."""
    return digest(file.samples(), file.read(max(file.size - UNSAMPLED_TAIL, 0), UNSAMPLED_TAIL))


def index_files(
    kind: str,
    build: Callable[[File], Index],
    files: Sequence[File],
    store: IndexStore,
    plural: str = "files",
    content: Callable[[File], str | bytes] = _samples_and_tail,
) -> list[CachedIndex]:
    """Returns each file's index, with the file's `samples` in its summary. It goes on serving a copy of the file.

    A portable index is named for its file's `content`, and any other for the file's place.
    """

    task = functools.partial(file_task, kind, build, store=store, content=content)
    remote = any(file.store.remote for file in files)
    tasks = parallel(task, files, REMOTE_THREADS if remote and store.portable else 1)
    return run(tasks, store, f"Indexing {len(files):,} {plural}", remote=remote)


def file_task(
    kind: str,
    build: Callable[[File], Index],
    file: File,
    store: IndexStore,
    content: Callable[[File], str | bytes] = _samples_and_tail,
) -> IndexTask:
    """Returns the task that `index_files` runs for one file."""
    name = digest(file.base_name, file.size, content(file)) if store.portable else file.place
    return IndexTask(
        f"{kind}-{name}", functools.partial(_build, build, file), functools.partial(_fits, file), file.name
    )


def _build(build: Callable[[File], Index], file: File) -> Index:
    index = build(file)
    marks = {"place": file.place, "stamp": file.stamp, "samples": file.samples()}
    return dataclasses.replace(index, summary=marks | index.summary)


def _fits(file: File, index: Index) -> bool:
    """Tells whether an index serves: by the file's version or, for a copy or a file with none, by its samples."""
    if file.version and index.summary["place"] == file.place:
        return bool(index.summary["stamp"] == file.stamp)
    return bool(index.summary["samples"] == file.samples())


def _through_bundle(
    tasks: Sequence[IndexTask], store: IndexStore, run: Callable[[], list[CachedIndex]]
) -> list[CachedIndex]:
    """Returns the tasks' indexes from their bundle. If none serves, `run` gives them, and they are bundled."""
    assert store.bundles is not None
    # A manifest holds bundles by name, outside any index file, so the name must tell the version.
    name = f"bundle-{digest(VERSION, *(task.name for task in tasks))}"
    bundle = store.bundles.get(name) or store.load(_bundle_task(name, []))
    indexes = _unbundled(bundle, tasks, store) if bundle else []
    if not bundle or not all(task.fits(index) for task, index in zip(tasks, indexes, strict=True)):
        built = run()
        bundle = store.build(_bundle_task(name, built), again=True)
        indexes = [Index(each.summary, each.table, each.body) for each in built]
    store.bundles[name] = bundle
    return [_Member(store, task, index, name) for task, index in zip(tasks, indexes, strict=True)]


@dataclasses.dataclass
class _UnopenedBody:
    """The `Body` of an index whose own file has not been needed yet."""

    store: IndexStore
    task: IndexTask

    @functools.cached_property
    def _body(self) -> bytes | Body:
        index = self.store.load(self.task)
        return index.body if index else b""

    def __len__(self) -> int:
        return len(self._body)

    def __getitem__(self, span: slice) -> bytes:
        return self._body[span]


class _Member(CachedIndex):
    """An index from a bundle. If it is stale, so is the bundle."""

    def __init__(self, store: IndexStore, task: IndexTask, index: Index, bundle: str) -> None:
        super().__init__(store, task, index)
        self._bundle = bundle

    def discard(self) -> None:
        assert self._store and self._store.bundles is not None
        if self._store.bundles.pop(self._bundle, None):
            self._store.discard(_bundle_task(self._bundle, []))
        super().discard()


def _bundle(indexes: Sequence[CachedIndex]) -> Index:
    summary = {"summaries": [each.summary for each in indexes], "table_sizes": [len(each.table) for each in indexes]}
    return Index(summary, b"".join(each.table for each in indexes))


def _bundle_task(name: str, indexes: Sequence[CachedIndex]) -> IndexTask:
    return IndexTask(name, functools.partial(_bundle, indexes))


def _unbundled(bundle: Index, tasks: Sequence[IndexTask], store: IndexStore) -> list[Index]:
    bounds = itertools.pairwise([0, *itertools.accumulate(bundle.summary["table_sizes"])])
    return [
        Index(summary, bundle.table[start:stop], _UnopenedBody(store, task))
        for task, summary, (start, stop) in zip(tasks, bundle.summary["summaries"], bounds, strict=True)
    ]
