"""The one store of indexes: a folder that checks and publishes them."""

import contextlib
import copy
import dataclasses
import functools
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxshard._common.errors import StorageError, log
from jaxshard._indexes.index import VERSION, Index, IndexTask, SavedBody, decode, encode
from jaxshard._storage import eviction
from jaxshard._storage.file import File, Meter, Missing, redact
from jaxshard._storage.folders import TemporaryFile, cache_folder, temporary, unnamed
from jaxshard._storage.remote import Remote
from jaxshard._storage.second_try import with_second_try
from jaxshard._storage.stores import PathLike, Stores, absolute


class IndexStore:
    """Caches indexes in `index_dir`, or the user's cache folder. Where that cannot be written, they stay in memory."""

    def __init__(
        self,
        index_dir: PathLike | None,
        stores: Stores,
        bundles: dict[str, Index] | None = None,
        *,
        portable: bool = False,
    ) -> None:
        self.bundles = bundles  # Under a manifest: those that it holds, by name. New ones are added.
        self.portable = portable or index_dir is not None  # Whether indexes should go on serving copies of files.
        self._cache = cache_folder() if index_dir is None else None  # Only there may indexes be evicted.
        self._folder = absolute(self._cache / eviction.INDEXES if self._cache else index_dir).rstrip("/")
        self._spare: IndexStore | None = None  # It takes what cannot be saved here.
        self.name = redact(self._folder)
        self.stores = stores
        self._store = stores.store(self._folder)
        self.remote = self._store.remote
        self.executor = stores.executor  # It builds what is missing here.
        self._complained = False
        self._shared_cache = eviction.cache_with(self._folder)  # An `index_dir` may be the cache folder's own.

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "executor": None}

    def elsewhere(self, index_dir: PathLike) -> "IndexStore":
        """Returns the store in another folder, with the same credentials and executor."""
        return IndexStore(index_dir, self.stores, self.bundles)

    def for_files(self) -> "IndexStore":
        """Returns the store for the indexes of files that are about to be read: built here, and never bundled."""
        store = copy.copy(self)
        store.bundles = store.executor = None
        return store

    def with_spare(self) -> "IndexStore":
        """Returns the store for what is too large for memory. What its folder refuses goes to the cache folder."""
        store = copy.copy(self)
        with contextlib.suppress(StorageError):  # There may be no cache folder.
            store._spare = None if self._cache else IndexStore(None, self.stores)  # noqa: SLF001
        return store

    def _path(self, task: IndexTask) -> str:
        return f"{self._folder}/{task.name}.v{VERSION}.jsidx"

    def _use(self, path: str, written: int = 0) -> None:
        if self._cache:
            eviction.use(self._cache, os.path.basename(path), written)
        elif self._shared_cache:
            eviction.give_to_user(self._shared_cache, os.path.basename(path))

    def load(self, task: IndexTask) -> Index | None:
        """Returns the task's index, or None if it is absent, damaged or stale."""
        try:
            file = self._store.stat(self._path(task))
            index = decode(file) if file else None
        except StorageError:
            index = None
        if index and task.fits(index):
            self._use(self._path(task))
            return index
        return self._spare.load(task) if self._spare else None

    def discard(self, task: IndexTask) -> None:
        if self._spare:
            self._spare.discard(task)
        with contextlib.suppress(OSError, StorageError):
            if isinstance(self._store, Remote):
                self._store.write(self._path(task), b"stale")  # Whoever could save it can do this, but may not delete.
            else:
                os.unlink(self._path(task))

    def build(self, task: IndexTask, *, wait: bool = True, again: bool = False) -> Index:
        """Builds and saves one index, unless someone else has just done so and it is not wanted `again`.

        Without `wait`, it raises `Busy` if someone else is at work on it.
        """
        path = self._path(task)
        with contextlib.ExitStack() as stack:
            held = self._temporary(path, stack, wait)
            if not again and (index := self.load(task)):
                return index
            index = task.run()
            try:
                saved = self._save(path, index, held)
            except (OSError, StorageError) as error:
                self._complain(error)
                with contextlib.suppress(OSError):  # Closing a temporary file on a full disk fails once more.
                    stack.close()
                saved = None
        if not saved and self._spare:
            return self._spare.build(dataclasses.replace(task, build=lambda: index), again=True)
        if saved and index.body:  # The body need not stay in memory.
            return dataclasses.replace(index, body=SavedBody(saved, len(index.body)))
        return index

    def _temporary(self, path: str, stack: contextlib.ExitStack, wait: bool) -> TemporaryFile | None:
        """Holds other builders off until `stack` closes. Returns None if the folder is remote or cannot be written."""
        try:
            return None if self.remote else stack.enter_context(temporary(Path(path), wait=wait))
        except OSError as error:
            self._complain(error)
            return None

    def _save(self, path: str, index: Index, held: TemporaryFile | None) -> File | None:
        if isinstance(self._store, Remote):
            self._store.write(path, encode(index))
        elif held:
            self._use(path)
            written = held.stream.write(encode(index))
            held.publish()
            self._use(path, written)
        else:
            return None
        return self._store.stat(path)

    def find_file(self, name: str, *, sure: bool = False) -> File | None:
        """Returns a file that `new_file` has made, if it is there. Unless `sure`, a store that fails has none."""
        with contextlib.suppress(Missing if sure else StorageError):
            if file := self._store.stat(f"{self._folder}/{name}"):
                self._use(name)
                return file
        return self._spare.find_file(name) if self._spare else None

    @contextlib.contextmanager
    def new_file(self, subject: str) -> Iterator["NewFile"]:
        """Gives a file to keep beside the indexes. One for an object store is first written in the cache folder."""
        home = self._spare if self._spare and (self.remote or not _is_writable(self._folder)) else self

        def publish(name: str) -> None:
            if isinstance(self._store, Remote):
                held.stream.flush()
                try:
                    return self._store.upload(f"{self._folder}/{name}", str(held.path))
                except StorageError as error:
                    log.warning("%s is kept in %s, for this host alone. %s", subject, home.name, error)
            held.target = held.target.with_name(name)
            written = held.stream.tell()
            home._use(name)  # noqa: SLF001
            held.publish()
            return home._use(name, written)  # noqa: SLF001

        try:
            with unnamed(Path(home._folder)) as held:  # noqa: SLF001
                yield NewFile(held.stream.write, publish)
        except OSError as error:
            raise StorageError(
                f"{subject} cannot be written in {home.name}: {error.strerror}. "
                f"Make room there, or point {'JAXSHARD_CACHE' if home._cache else 'index_dir'} at another folder."  # noqa: SLF001
            ) from error

    def _complain(self, error: Exception) -> None:
        if not self._complained and not self._spare:
            log.warning(
                "Indexes cannot be saved in %s (%s), so each run builds them again. Pass another index_dir.",
                self.name,
                error,
            )
        self._complained = True


class NewFile(NamedTuple):
    write: Callable[[bytes], object]
    publish: Callable[[str], None]  # Gives it a name, under which readers see it.


def _is_writable(folder: str) -> bool:
    with contextlib.suppress(OSError):
        os.makedirs(folder, exist_ok=True)
    return os.path.isdir(folder) and os.access(folder, os.W_OK)


class _BadPage(Exception):
    """A page fails its checksum."""


class CachedIndex:
    """Holds a task's result. Damage that shows only when a page is read is repaired by building it again."""

    def __init__(self, store: IndexStore | None, task: IndexTask, index: Index) -> None:
        self._store = store
        self._task = task
        self.body = index.body
        self.summary = index.summary
        self.table = index.table

    @classmethod
    def in_memory(cls, index: Index) -> "CachedIndex":
        """Returns an index that no task can build again."""
        return cls(None, IndexTask("", functools.partial(dataclasses.replace, index)), index)

    @property
    def current(self) -> Index:
        return Index(self.summary, self.table, self.body)

    def renewed(self, serves: Callable[[Index], bool]) -> Index:
        """Returns the index that the store has now, if that `serves`, and otherwise a new one."""
        assert self._store
        fits = self._task.fits
        return self._store.build(dataclasses.replace(self._task, fits=lambda index: fits(index) and serves(index)))

    def page(self, offset: int, size: int | None, checksum: int) -> bytes | None:
        """Returns a piece of the body, or all of it; or None if even a new index lacks it, since the data changed."""
        size = len(self.body) if size is None else size

        def read() -> bytes:
            data = self.body[offset : offset + size]
            if len(data) != size or zlib.crc32(data) != checksum:
                raise _BadPage
            return data

        # From the body at hand; then from the store, where another may have mended it; then from a new index.
        for attempt in range(3):
            if attempt and self._store:
                with Meter():
                    self.body = self._store.build(self._task, again=attempt == 2).body
            with contextlib.suppress(_BadPage):
                return with_second_try(read)  # The disk cache may hold a page that arrived corrupt.
        return None

    def discard(self) -> None:
        """Drops an index that the data has shown to be stale, so that the next opening builds it again."""
        if self._store:
            self._store.discard(self._task)


class Pages:
    """Reads the checked pages of some indexes, numbered through all of them. Pages lie end to end in an index's body.

    Args:
      sizes, checksums: For each index, those of its pages.
      lost: Makes the error for a page that even a new index lacks, which means that the data has changed.
    """

    def __init__(
        self,
        indexes: Sequence[CachedIndex],
        sizes: Sequence[ArrayLike],
        checksums: Sequence[ArrayLike],
        lost: Callable[[], Exception],
    ) -> None:
        by_index = [np.asarray(each, np.int64) for each in sizes]
        self._indexes = indexes
        self._lost = lost
        self._first_pages = np.cumsum([0, *map(len, by_index)])
        self._bounds = np.cumsum(np.concatenate([[0], *by_index]))  # As if all the bodies were one.
        self._checksums = np.concatenate([np.empty(0, np.uint32), *(np.asarray(each, np.uint32) for each in checksums)])

    def __len__(self) -> int:
        return len(self._checksums)

    def read(self, page: int) -> bytes:
        """Returns one page. A damaged one is built again."""
        number = int(self._first_pages.searchsorted(page, "right")) - 1
        start, stop = (self._bounds[page : page + 2] - self._bounds[self._first_pages[number]]).tolist()
        data = self._indexes[number].page(start, stop - start, int(self._checksums[page])) if stop > start else b""
        if data is None:
            raise self._lost()
        return data
