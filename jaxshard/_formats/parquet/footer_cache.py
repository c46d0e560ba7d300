"""Caches a source's footers: each is fetched once, saved as an index if remote, and parsed again within a bound.

Index `footer`, one for each remote Parquet file.
- Page: the footer.
"""

import dataclasses
import functools
import operator
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxshard._common.digest import digest
from jaxshard._common.errors import blame
from jaxshard._common.lru import LruCache
from jaxshard._common.threads import parallel
from jaxshard._formats.columnar.table import Table
from jaxshard._formats.parquet import thrift
from jaxshard._formats.parquet.footer import Footer, fetch_footer
from jaxshard._indexes import runner
from jaxshard._indexes.index import Index, IndexTask
from jaxshard._indexes.store import CachedIndex, IndexStore
from jaxshard._storage.file import File, Meter
from jaxshard._storage.listing import REMOTE_THREADS

# These count a footer's bytes. Parsed, it takes several times as much.
HELD_BYTES = 16 << 20
RECENT_BYTES = 4 << 20
PART_BYTES = 8 << 10

_RANGE = np.dtype([(name, np.int64) for name in ("first_group", "offset", "size", "checksum")])


def build_index(file: File) -> Index:
    data = fetch_footer(file)
    Footer(file, data, None)  # What does not parse must not be cached.
    return Index({"stamp": file.stamp, "checksum": zlib.crc32(data)}, body=data)


def _fits(file: File, index: Index) -> bool:
    return bool(file.version and index.summary["stamp"] == file.stamp)


def _bytes_of(file: File, cached: CachedIndex | None) -> bytes:
    with Meter():
        return fetch_footer(file) if cached is None else cached.page(0, None, cached.summary["checksum"]) or b""


@dataclasses.dataclass(frozen=True)
class FooterHandle:
    """Gets a footer again: from the index that caches a remote file's, or else from the file."""

    file: File
    size: int
    digest: str
    cached: CachedIndex | None
    table: Table | None
    faults: dict[int, str] | None = dataclasses.field(default=None, compare=False)  # Known once it has been checked.

    def read(self) -> bytes:
        if digest(data := _bytes_of(self.file, self.cached)) != self.digest:
            raise self.file.changed()
        return data

    def read_range(self, offset: int, size: int, checksum: int) -> bytes:
        with Meter():
            if self.cached:
                data = self.cached.page(offset, size, checksum)
            else:
                data = self.file.read(self.file.size - self.size + offset, size)
        if data is None or zlib.crc32(data) != checksum:
            raise self.file.changed()
        return data

    def parse(self) -> Footer:
        return Footer(self.file, self.read(), self.table, self.faults)

    def task(self, kind: str, settings: Sequence[Any], build: Callable[[], Index]) -> IndexTask:
        """Returns the task for an index of the file, whose summary has the file's `stamp`.

        It serves this version of the file, in this place. Files with the same footer can hold different values, so
        only reading a copy could tell that it is one.
        """
        name = digest(self.digest, self.file.place, self.table, *settings)
        return IndexTask(f"{kind}-{name}", build, functools.partial(_fits, self.file), self.file.name)


def read_footers(
    files: Sequence[File], store: IndexStore | None, tables: Sequence[Table | None]
) -> Iterator[tuple[FooterHandle, bytes]]:
    """Yields each file's footer, in order. Remote ones are fetched concurrently, and cached if there is a store.

    `tables` has the one that each file belongs to.
    """
    remote = [file for file in files if store and file.store.remote and file.version]
    tasks = [
        IndexTask(
            f"footer-{file.place}", functools.partial(build_index, file), functools.partial(_fits, file), file.name
        )
        for file in remote
    ]
    found = runner.run(tasks, store, f"Reading {len(tasks):,} Parquet footers", remote=True, threads=REMOTE_THREADS)
    cached = dict(zip(remote, found, strict=True))
    threads = REMOTE_THREADS if any(file.store.remote for file in files) else 1
    for start in range(0, len(files), 256):
        some = files[start : start + 256]
        contents = parallel(lambda file: _bytes_of(file, cached.get(file)), some, threads)
        for file, data, table in zip(some, contents, tables[start : start + 256], strict=True):
            yield FooterHandle(file, len(data), digest(data), cached.get(file), table), data


class _Parts:
    """A large footer, cut into parts of a few row groups. With the head and the tail, each part is a small footer."""

    def __init__(self, handle: FooterHandle, data: bytes) -> None:
        def checked(first_group: int, start: int, stop: int) -> tuple[int, int, int, int]:
            return first_group, start, stop - start, zlib.crc32(data[start:stop])

        with blame(f"The footer of {handle.file.name}"):
            layout = thrift.footer_layout(data)
        self._handle = handle
        self._ends = np.array([checked(0, *layout.head), checked(len(layout.groups), *layout.tail)], _RANGE)
        least = max(PART_BYTES, self._ends["size"].sum())
        parts = []
        first = 0
        for group, (_, stop) in enumerate(layout.groups):
            start = layout.groups[first][0]
            if stop - start >= least or group == len(layout.groups) - 1:
                parts.append(checked(first, start, stop))
                first = group + 1
        self._parts = np.array(parts, _RANGE)

    def part_of(self, group: int) -> int:
        return int(np.searchsorted(self._parts["first_group"], group, "right")) - 1

    def parse(self, part: int) -> Footer:
        head, tail = self._ends
        ours = self._parts[part]
        following = self._parts[part + 1] if part + 1 < len(self._parts) else tail
        first_group = int(ours["first_group"])
        count = int(following["first_group"]) - first_group
        data = thrift.join_footer(self._read(head), count, self._read(ours), self._read(tail))
        return Footer(self._handle.file, data, self._handle.table, self._handle.faults, first_group)

    def _read(self, row: np.void) -> bytes:
        _, offset, size, checksum = row.item()
        return self._handle.read_range(offset, size, checksum)


class Footers:
    """Holds parsed footers, by the number of their file.

    The first to arrive are held whole. The rest are parsed when needed, and large ones only in part, so that a read
    costs about the same however many files and row groups there are.
    """

    def __init__(self) -> None:
        self._handles: list[FooterHandle] = []
        self._held_numbers: set[int] = set()
        self._held_bytes = 0
        self._held: LruCache[int, Footer] = LruCache(HELD_BYTES, operator.attrgetter("size"))  # It never overflows.
        self._parts: dict[int, _Parts] = {}
        self._recent: LruCache[tuple[int, int], Footer] = LruCache(RECENT_BYTES, operator.attrgetter("size"))

    def add(self, handle: FooterHandle, data: bytes) -> Footer:
        """Takes the next file's footer, and gives it parsed and checked."""
        number = len(self._handles)
        footer = Footer(handle.file, data, handle.table)
        self._handles.append(handle := dataclasses.replace(handle, faults=footer.faults))
        if self._held_bytes + len(data) <= HELD_BYTES:
            self._held_bytes += len(data)
            self._held_numbers.add(number)
            self._held.get(number, lambda _: footer)
        elif len(data) > 4 * PART_BYTES and footer.metadata.num_row_groups > 2:
            self._parts[number] = _Parts(handle, data)
        return footer

    def whole(self, number: int) -> Footer:
        if number in self._held_numbers:
            return self._held.get(number, lambda _: self._handles[number].parse())
        return self._recent.get((number, -1), lambda _: self._handles[number].parse())

    def with_group(self, number: int, group: int) -> Footer:
        """Returns a footer that has at least this row group."""
        parts = self._parts.get(number)
        if parts is None:
            return self.whole(number)
        part = parts.part_of(group)
        return self._recent.get((number, part), lambda _: parts.parse(part))
