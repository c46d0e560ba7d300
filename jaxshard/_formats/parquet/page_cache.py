"""Finds a row group's pages when one of its slices is first read, and caches them.

Index `pages`, one for each Parquet file, its place, row group and leaves.
- No table: the summary has each leaf's start, page offsets, first rows, pages that start inside a row or use the
  dictionary, and codec.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Hashable, Sequence

import numpy as np

from jaxshard._common.errors import StorageError, blame
from jaxshard._common.forks import freed_in_child
from jaxshard._common.lru import LruCache
from jaxshard._common.threads import parallel
from jaxshard._formats.parquet import pages
from jaxshard._formats.parquet.fetched import Fetched
from jaxshard._formats.parquet.footer import Footer
from jaxshard._formats.parquet.footer_cache import FooterHandle
from jaxshard._formats.parquet.pages import ChunkPages
from jaxshard._indexes.index import Index, IndexTask
from jaxshard._indexes.store import IndexStore
from jaxshard._storage.second_try import suspect

_RECENT_BYTES = 64 << 20
_REMOTE_LEAVES = 8  # Walked at once, since each page header of a chunk must wait for the one before.

GroupPages = dict[int, ChunkPages]  # By leaf.


def _weight(found: GroupPages) -> int:
    return sum(1000 + 17 * len(each.offsets) for each in found.values())


# One for the process, so that the bound holds however many sources there are, and outlasts a manifest's shards.
_recent: LruCache[Hashable, GroupPages] = LruCache(_RECENT_BYTES, _weight)
# Threads that want the same row group wait for one to find its pages.
_LOCKS = [freed_in_child(threading.Lock()) for _ in range(1024)]


def _find(footer: Footer, group: int, leaves: Sequence[int]) -> GroupPages:
    """Finds the leaves' pages by their offset indexes or, where those are absent or make no sense, by their headers."""
    chunks = footer.stored_group(group).columns
    rows = footer.rows(group)
    spans = {leaf: span for leaf in leaves if (span := pages.offset_index_span(footer.file, chunks[leaf]))}
    source = Fetched(footer.file, spans.values())
    found = {}
    for leaf, span in spans.items():
        data = bytes(source.between(*span))
        with contextlib.suppress(Exception):
            found[leaf] = pages.from_offset_index(data, chunks[leaf].meta_data, rows)

    def walk(leaf: int) -> ChunkPages:
        place = f"The column {footer.metadata.schema.column(leaf).path!r} in row group {group} of {footer.file.name}"
        with blame(place, StorageError):
            return pages.from_headers(footer, leaf, chunks[leaf].meta_data, rows)

    rest = [leaf for leaf in leaves if leaf not in found]
    return found | dict(zip(rest, parallel(walk, rest, _REMOTE_LEAVES if footer.file.store.remote else 1), strict=True))


def _build(footer: Footer, group: int, leaves: Sequence[int]) -> Index:
    found = _find(footer, group, leaves)
    stored = [[np.asarray(value).tolist() for value in vars(found[leaf]).values()] for leaf in leaves]
    return Index({"stamp": footer.file.stamp, "leaves": stored})


def _from_index(index: Index, leaves: Sequence[int]) -> GroupPages:
    found = {}
    for leaf, (start, offsets, first_rows, inside, users, codec) in zip(leaves, index.summary["leaves"], strict=True):
        found[leaf] = ChunkPages(start, np.array(offsets), np.array(first_rows), np.array(inside), users, codec)
    return found


def _is_costly(footer: Footer, group: int, leaves: Sequence[int]) -> bool:
    """Returns whether finding these pages takes a request for each, or decoding them."""
    chunks = footer.stored_group(group).columns
    walked = [chunks[leaf].meta_data for leaf in leaves if not chunks[leaf].offset_index_length]
    return any(footer.file.store.remote or metadata.num_values != footer.rows(group) for metadata in walked)


@dataclasses.dataclass(frozen=True)
class PageFinder:
    """Finds one file's pages. Those that are costly to find are saved as an index, for other processes and runs."""

    handle: FooterHandle
    store: IndexStore

    def _task(self, footer: Footer, group: int, leaves: Sequence[int]) -> IndexTask:
        return self.handle.task("pages", [group, leaves], functools.partial(_build, footer, group, leaves))

    def find(self, footer: Footer, group: int, leaves: Sequence[int]) -> GroupPages:
        leaves = sorted(leaves)
        file = self.handle.file
        key = self.handle.digest, file.store.endpoint, file.path, file.version, group, *leaves

        def load(_: Hashable) -> GroupPages:
            if not file.version or not _is_costly(footer, group, leaves):
                return _find(footer, group, leaves)
            task = self._task(footer, group, leaves)
            return _from_index(self.store.load(task) or self.store.build(task), leaves)

        def forget() -> None:
            _recent.discard(key)
            if _is_costly(footer, group, leaves):
                self.store.discard(self._task(footer, group, leaves))

        found = _recent.held([key]).get(key)
        if found is None:
            with _LOCKS[hash(key) % len(_LOCKS)]:
                found = _recent.get(key, load)
        suspect(forget)
        return found
