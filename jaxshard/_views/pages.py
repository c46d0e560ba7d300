"""What a pass finds out for each record. It is kept in pages, so that memory does not grow with the records."""

import itertools
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxshard._errors import StorageError
from jaxshard._indexes.file import Index
from jaxshard._indexes.store import IndexStore, KeptIndex
from jaxshard._integers import groups
from jaxshard._lru import LruCache
from jaxshard._storage.listing import REMOTE_THREADS
from jaxshard._threads import parallel

_CACHED_PAGES = 4096  # Several for each lane.


def index_of(pages: Sequence[bytes], summary: dict[str, Any] | None = None, **tables: Any) -> Index:
    """An index with these pages for its body. Each of `tables` is a list of integers that opening reads."""
    tables["bounds"] = [0, *itertools.accumulate(map(len, pages))]
    tables["checksums"] = list(map(zlib.crc32, pages))
    arrays = [np.asarray(values, "<i8").ravel() for values in tables.values()]
    spans = itertools.pairwise([0, *itertools.accumulate(map(len, arrays))])
    summary = {**(summary or {}), "tables": dict(zip(tables, spans, strict=True))}
    return Index(summary, np.concatenate(arrays).tobytes(), b"".join(pages))


def _table(index: KeptIndex, name: str) -> np.ndarray:
    return np.frombuffer(index.table, "<i8")[slice(*index.summary["tables"][name])]


def table(indexes: Sequence[KeptIndex], name: str) -> np.ndarray:
    """One table of all the indexes, end to end."""
    return np.concatenate([np.empty(0, np.int64), *(_table(index, name) for index in indexes)])


def read(index: KeptIndex, page: int) -> bytes:
    """One page of an index. A damaged one is made again."""
    start, stop = _table(index, "bounds")[page : page + 2].tolist()
    data = index.page(start, stop - start, int(_table(index, "checksums")[page])) if stop > start else b""
    if data is None:
        raise StorageError(
            "A kept pass over the data was lost or damaged, and gave another result when it ran again. So the data "
            "has changed, or a function of map() or filter() is not pure. Open the data again."
        )
    return data


def threads_for(store: IndexStore | None) -> int:
    """How many pages to read at once."""
    return REMOTE_THREADS if store and store.remote else 1


class PagedIds:
    """A long list of record ids. The table `"page_counts"` says how many each page has."""

    def __init__(
        self, indexes: Sequence[KeptIndex], store: IndexStore | None, look_up: Callable[[bytes, np.ndarray], np.ndarray]
    ) -> None:
        """`look_up` gives the ids at some places of one page."""
        self._indexes = indexes
        self._look_up = look_up
        self._threads = threads_for(store)
        self._first_places = np.append(0, np.cumsum(table(indexes, "page_counts")))  # By page.
        self._first_pages = np.cumsum([0, *(len(_table(index, "checksums")) for index in indexes)])  # By index.
        self._pages: LruCache[int, bytes] = LruCache(_CACHED_PAGES)

    def _read(self, page: int) -> bytes:
        number = int(self._first_pages.searchsorted(page, "right")) - 1
        return read(self._indexes[number], page - int(self._first_pages[number]))

    def __call__(self, places: np.ndarray) -> np.ndarray:
        """The ids at these places of the list."""
        ids = np.empty(len(places), np.int64)

        def fill(group: tuple[int, Any]) -> None:
            page, rows = group
            ids[rows] = self._look_up(self._pages.get(page, self._read), places[rows] - self._first_places[page])

        parallel(fill, groups(self._first_places.searchsorted(places, "right") - 1), self._threads)
        return ids
