"""ArrayRecord files, and `js.ArrayRecordSource`. They go through array-record's own reader, which needs a disk."""

import contextlib
import dataclasses
import functools
import os
import re
import resource
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self, Unpack

import numpy as np

from jaxshard._common.arguments import show_size
from jaxshard._common.choices import remakeable
from jaxshard._common.columns import HOST, Columns, objects
from jaxshard._common.digest import digest
from jaxshard._common.errors import Error, StorageError, advise
from jaxshard._common.integers import groups
from jaxshard._common.lru import LruCache
from jaxshard._formats.catalog import Catalog, Shard
from jaxshard._formats.files import FileSource, open_paths
from jaxshard._formats.format import Blocks, FileFormat
from jaxshard._indexes import runner
from jaxshard._indexes.index import Index, IndexTask
from jaxshard._indexes.store import CachedIndex, IndexStore
from jaxshard._storage.disk_cache import DiskCache
from jaxshard._storage.file import File, Meter, Missing
from jaxshard._storage.folders import scratch_folder
from jaxshard._storage.listing import Paths
from jaxshard._storage.local import DISK
from jaxshard._storage.remote import PIECE
from jaxshard._storage.second_try import suspect
from jaxshard._storage.stores import Network, PathLike, Stores
from jaxshard._views.view import BLOCK_BYTES, Costs, Location, even_blocks

_LEAST_READERS = 64
_MOST_TABLED = 1 << 27  # Records in open files. A reader holds a table of its file's groups.
_PAGE = 64 << 10  # A file ends with a page of its own that points to the table of chunks before it.
_readers_by_source: "weakref.WeakKeyDictionary[object, int]" = weakref.WeakKeyDictionary()
_library_users: set[int] = set()  # The process that has opened a file. A forked child finds its parent here.


def taken_from(file: File, count: int, details: Sequence[int] | None) -> Sequence[int]:
    """Returns the first record that a split of TFDS takes from a file of `count`, and how many. By default, all."""
    first, taken = details or (0, count)
    if first + taken > count:
        raise Error(f"{file.name} has {count:,} records, but its data set's description needs {first + taken:,}.")
    return first, taken


def _check_not_forked() -> None:
    """Refuses a forked child, which would crash: it reuses the stacks that the library's locks point into."""
    if _library_users and os.getpid() not in _library_users:
        raise Error(
            "ArrayRecord files cannot be read in a process that was forked after one was opened, since their library "
            "does not survive a fork. Start the process with spawn, as with multiprocessing.get_context('spawn')."
        )


def _reader(path: str) -> Any:
    from array_record.python.array_record_module import ArrayRecordReader

    _check_not_forked()
    _library_users.add(os.getpid())
    return ArrayRecordReader(path, "readahead_buffer_size:0,max_parallelism:0")


def _broken(file: File) -> Error:
    return Error(f"{file.name} is cut short, damaged or not an ArrayRecord file. Fetch it again.")


def _check_unchanged(file: File) -> None:
    """Checks a local file, since the reader reads it without our store."""
    try:
        now = DISK.stat(file.path)
    except Missing:
        now = None
    if not now or now.stamp != file.stamp:
        raise file.changed()


def _count(file: File) -> int:
    """Counts a file's records. A remote one is counted in a stand-in that has only its head and its tail."""
    if not file.store.remote:
        if not (reader := _reader(file.path)).ok():
            raise _broken(file)
        return int(reader.num_records())
    with scratch_folder() as folder, open(folder / "stand-in", "wb") as stand_in:
        stand_in.write(file.read(0, 4096, keep=True))
        start = file.size
        tail = 4 * _PAGE
        while start and tail <= 256 << 20:
            stop = start
            start = max(file.size - tail, 0)
            tail *= 4
            stand_in.seek(start)
            stand_in.write(file.read(start, stop - start, keep=True))
            stand_in.flush()
            if (reader := _reader(stand_in.name)).ok():
                return int(reader.num_records())
    raise _broken(file)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class ArrayRecordShard(Shard):
    first: int  # The first record that is taken.

    @property
    def digest(self) -> str:
        return str(self.index.summary["digest"])

    @property
    def stored_records(self) -> int:
        return int(self.index.summary["records"])


def _raised_limit(wanted: int) -> int:
    """Returns the process's limit on descriptors, after raising it towards `wanted` as far as the system allows."""
    limit, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if limit != resource.RLIM_INFINITY and limit < wanted:
        with contextlib.suppress(ValueError, OSError):  # macOS has a ceiling below its hard limit.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return wanted
    return limit


def _reader_count(source: object, files: int, records: int) -> int:
    """Returns how many files to keep open, since opening is slow. All sources share half of the descriptors."""
    limit = _raised_limit(2 * (files + sum(_readers_by_source.values())))
    spare = files if limit == resource.RLIM_INFINITY else limit // 2 - sum(_readers_by_source.values())
    count = max(min(files, spare, _MOST_TABLED * files // max(records, 1)), _LEAST_READERS)
    if count < files and spare < files:
        advise(
            f"Only {count:,} of {files:,} ArrayRecord files can stay open, so shuffled reading is much slower. "
            f"Have the hard limit, `ulimit -Hn`, raised to {limit + 2 * (files - spare):,} or more."
        )
    _readers_by_source[source] = min(count, files)
    return count


class _Readers:
    """The open files of one source. `copies` holds the remote ones, whose names there include `identity`."""

    def __init__(self, copies: DiskCache, identity: str, files: int, records: int) -> None:
        self._copies = copies
        self._identity = identity
        self._readers: LruCache[File, Any] = LruCache(_reader_count(self, files, records))

    def _copy_name(self, shard: ArrayRecordShard) -> str:
        """Names a file's copy. The shard's digest stands in for the identity, which a manifest of version 1 lacks."""
        return digest(shard.file.place, shard.file.stamp, self._identity or shard.digest)

    def _open_reader(self, shard: ArrayRecordShard) -> Any:
        file = shard.file
        if not file.store.remote:
            return _reader(file.path)

        def content() -> Iterator[bytes]:
            for start in range(0, file.size, 4 * PIECE):
                yield file.read(start, 4 * PIECE)

        for _ in range(3):  # Another process may evict the copy before we have opened it.
            path = self._copies.file(self._copy_name(shard), file.size, content)
            if path and (reader := _reader(str(path))).ok():
                return reader
            self._copies.discard(self._copy_name(shard))
        raise StorageError(f"The disk cache has no room for a copy of {file.name}. Raise cache_bytes.")

    def _drop_copy(self, shard: ArrayRecordShard) -> None:
        self._copies.discard(self._copy_name(shard))
        self._readers.discard(shard.file)

    def read(self, shard: ArrayRecordShard, places: np.ndarray) -> list[bytes]:
        _check_not_forked()
        file = shard.file
        records = []
        failure = None
        try:
            records = self._readers.get(file, lambda _: self._open_reader(shard)).read(places.tolist())
        except (RuntimeError, ValueError, IndexError) as error:
            failure = error
        if not file.store.remote:
            _check_unchanged(file)
            Meter.count(sum(map(len, records)), len(records))
        if failure and len(places) > 1:  # Find the record.
            return [record for place in places for record in self.read(shard, np.array([place]))]
        if failure:
            if file.store.remote:
                suspect(lambda: self._drop_copy(shard))
            if "open() failed" in str(failure):
                raise StorageError(
                    f"{file.name} cannot be opened ({failure}). If too many files are open, raise `ulimit -n`."
                )
            raise StorageError(f"Record {places[0]} of {file.name} is damaged ({failure}). Fetch the file again.")
        return records


@dataclasses.dataclass(frozen=True)
class ArrayRecord(FileFormat[ArrayRecordShard]):
    """The format of `js.ArrayRecordSource`. Its shards' details, if any, are as in `taken_from`."""

    totals: Sequence[int] = ()  # The source's files, and the records in them.
    identity: str = ""
    growth: int = 1

    label = "ArrayRecordSource"
    plural = "ArrayRecords"
    suffix = re.compile(r"\.array[_-]?record(-\d+-of-\d+)?$", re.IGNORECASE)

    def index(self, file: File) -> Index:
        # The chunk headers at these two places hold hashes of the first records and of the table of chunks.
        head = file.read(0, 4096, keep=True)
        tail = file.read(max(file.size - 2 * _PAGE, 0), 64, keep=True)
        return Index({"records": _count(file), "digest": digest(file.size, head, tail)})

    def open(self, files: Sequence[File], details: Sequence[Any], store: IndexStore) -> list[ArrayRecordShard]:
        remote = [file for file in files if file.store.remote]
        for file in remote:
            if file.size > store.stores.copies().limit // 2:
                raise Error(
                    f"{file.name} has {show_size(file.size)}, and a remote ArrayRecord file is copied whole into the "
                    f"disk cache. Raise cache_bytes to at least {show_size(2 * file.size)}."
                )
        tasks = [
            IndexTask(f"array-record-{file.place}", functools.partial(self.index, file), subject=file.name)
            for file in files
        ]
        # A file has its own index, so nothing is cached.
        indexes = runner.run(tasks, None, f"Counting the records in {len(files):,} files", remote=bool(remote))
        return [_shard(*each, self.growth) for each in zip(files, details, indexes, strict=True)]

    def settle(self, catalog: Catalog[ArrayRecordShard]) -> Self:
        counted = [(shard.stored_records, shard.digest) for shard in catalog]
        taken = [number for shard in catalog for number in (shard.first, int(shard.sizes.sum()))]
        totals = [len(counted), sum(count for count, _ in counted)]
        return dataclasses.replace(self, totals=totals, identity=digest(*counted, *taken))

    def _readers(self, catalog: Catalog[ArrayRecordShard]) -> _Readers:
        return catalog.shared("readers", lambda: _Readers(catalog.store.stores.copies(), self.identity, *self.totals))

    def describe(self, catalog: Catalog[ArrayRecordShard], fields: Sequence[str] | None) -> Blocks:
        self._readers(catalog)  # Now, so that a lack of descriptors is told at opening.
        record_bytes = np.array([shard.file.size / max(shard.stored_records, 1) for shard in catalog])
        data_bytes = catalog.sizes * record_bytes[catalog.shard_of]
        costs = Costs(data_bytes, data_bytes, catalog.sizes)
        remote = any(file.store.remote for file in catalog.files)
        return Blocks(self.identity, {"record": HOST}, data_bytes, costs, reads_blocks=False, remote=remote)

    def read(
        self, catalog: Catalog[ArrayRecordShard], blocks: np.ndarray, rows: np.ndarray, fields: Sequence[str]
    ) -> Columns:
        readers = self._readers(catalog)
        shards, which = catalog.shards_of(blocks)
        places = catalog.first_records[blocks] + rows
        records = np.empty(len(rows), object)
        for number, ours in groups(which):
            records[ours] = objects(readers.read(shards[number], shards[number].first + places[ours]))
        return {"record": records}

    def locate(self, catalog: Catalog[ArrayRecordShard], block: int, row: int) -> Location:
        shard, _ = catalog.find(block)
        return Location(shard.file.name, int(shard.first + catalog.first_records[block] + row))


def _shard(file: File, details: Any, index: CachedIndex, growth: int) -> ArrayRecordShard:
    count = index.summary["records"]
    first, taken = taken_from(file, count, details)
    sizes = even_blocks(taken, max(BLOCK_BYTES * growth * count // file.size, 1))
    return ArrayRecordShard(file=file, sizes=sizes, details=details, index=index, first=int(first))


class ArrayRecordSource(FileSource):
    """ArrayRecord files. A record is `{"record": bytes}`. A remote file is copied to the disk cache on first use.

    A host needs room in `cache_bytes` for the remote files that it is reading at one time. Files stay open, and the
    process's soft limit on descriptors is raised to allow that. Past half of the hard limit, `ulimit -Hn`, they are
    opened again and again, with a warning.

    Args:
      paths: A path, URL, folder, glob or brace range, or a list of them.
      split: Takes the files whose names or folders say `"train"`, `"validation"` or `"test"`, as on the hub; or
        `"all"`. Without it, files of several splits are refused.
      index_dir: Where the passes of its views are cached; by default the user's cache folder. It may be a URL.
      storage_options, network: For object storage, as in `js.open`.

    Example:
      >>> js.ArrayRecordSource("data/records")[3]
      {'record': b'3'}
    """

    @remakeable
    def __init__(
        self,
        paths: Paths,
        *,
        split: str | None = None,
        index_dir: PathLike | None = None,
        storage_options: Mapping[str, Any] | None = None,
        **network: Unpack[Network],
    ) -> None:
        super().__init__(open_paths(ArrayRecord(), paths, split, index_dir, Stores(storage_options, network)))
