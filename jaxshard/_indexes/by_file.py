"""Index tasks that are each about one file, and go on serving it after it is copied."""

import functools
from collections.abc import Callable, Sequence

from jaxshard._digest import digest
from jaxshard._indexes.file import Index
from jaxshard._indexes.store import IndexStore
from jaxshard._indexes.task import IndexTask
from jaxshard._storage.file import File
from jaxshard._storage.listing import REMOTE_THREADS
from jaxshard._threads import parallel


def marks(file: File) -> dict[str, str]:
    """What an index's summary must hold, so that it knows its file."""
    return {"place": file.place, "stamp": file.stamp, "samples": file.samples()}


def _fits(file: File, index: Index) -> bool:
    if file.version and index.summary["place"] == file.place:
        return bool(index.summary["stamp"] == file.stamp)
    return bool(index.summary["samples"] == file.samples())


def file_tasks(kind: str, files: Sequence[File], build: Callable[[File], Index], store: IndexStore) -> list[IndexTask]:
    """A portable index is named for its file's content, and any other for the file's place."""

    def task(file: File) -> IndexTask:
        name = digest(file.base_name, file.size, file.samples()) if store.portable else file.place
        return IndexTask(f"{kind}-{name}", functools.partial(build, file), functools.partial(_fits, file), file.name)

    remote = any(file.store.remote for file in files)
    return parallel(task, files, REMOTE_THREADS if remote and store.portable else 1)
