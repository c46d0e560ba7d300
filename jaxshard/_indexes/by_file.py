"""Indexes that are each about one file, and go on serving it after it is copied."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

from jaxshard._digest import digest
from jaxshard._indexes import runner
from jaxshard._indexes.file import Index
from jaxshard._indexes.store import IndexStore, KeptIndex
from jaxshard._indexes.task import IndexTask
from jaxshard._storage.file import UNSAMPLED_TAIL, File
from jaxshard._storage.listing import REMOTE_THREADS
from jaxshard._threads import parallel


def _build(build: Callable[[File], Index], file: File) -> Index:
    index = build(file)
    marks = {"place": file.place, "stamp": file.stamp, "samples": file.samples()}
    return dataclasses.replace(index, summary=marks | index.summary)


def _fits(file: File, index: Index) -> bool:
    """Where the file was indexed, its version tells. For a copy, or a file with no version, its samples do."""
    if file.version and index.summary["place"] == file.place:
        return bool(index.summary["stamp"] == file.stamp)
    return bool(index.summary["samples"] == file.samples())


def _samples_and_tail(file: File) -> str:
    """The tail has gzip's checksum and Arrow's footer, and is all of a small file."""
    return digest(file.samples(), file.read(max(file.size - UNSAMPLED_TAIL, 0), UNSAMPLED_TAIL))


def index_files(
    kind: str,
    build: Callable[[File], Index],
    files: Sequence[File],
    store: IndexStore,
    plural: str = "files",
    content: Callable[[File], str | bytes] = _samples_and_tail,
) -> list[KeptIndex]:
    """Each file's kept index, with the file's `samples` in its summary.

    A portable index is named for its file's `content`, and any other for the file's place.
    """

    def task(file: File) -> IndexTask:
        name = digest(file.base_name, file.size, content(file)) if store.portable else file.place
        return IndexTask(
            f"{kind}-{name}", functools.partial(_build, build, file), functools.partial(_fits, file), file.name
        )

    remote = any(file.store.remote for file in files)
    tasks = parallel(task, files, REMOTE_THREADS if remote and store.portable else 1)
    return runner.run(tasks, store, f"Indexing {len(files):,} {plural}", remote=remote)
