"""Some of a source's records: the view behind `select`, `split` and `filter`.

Index `filter`, one for each run of blocks.
- Table: lists of i64 that the summary names: the pages' bounds and checksums, and counts and checksums by block.
- Page: a first id (i64), and a bit for each of 16,384 records.
"""

import functools
import struct
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxshard._common.digest import digest
from jaxshard._common.integers import distinct, run_starts
from jaxshard._indexes.index import Index
from jaxshard._indexes.store import CachedIndex, IndexStore
from jaxshard._views import passes
from jaxshard._views.view import Derived, Need, View, check_fixed

Pick = Callable[[np.ndarray], np.ndarray]  # From a subset's ids to its source's.
_VERSION = 1  # The layout of what is cached.
_PAGE_RECORDS = 1 << 14
_PAGE_HEAD = struct.Struct("<q")  # The id that the page's first bit stands for.
Test = Callable[[range], np.ndarray]  # For each record in a task's blocks, whether it passes.


class Subset(Derived):
    """Some records of `source`, which is never itself a subset. Each block lies in one of the source's, its home."""

    def __init__(self, source: View, identity: str, block_sizes: np.ndarray, pick: Pick, homes: np.ndarray) -> None:
        super().__init__(source)
        self.label = f"{source.label}.subset"
        self.identity = identity
        self.block_sizes = block_sizes
        self.pick = pick
        self.homes = homes
        used = distinct(homes)
        if source.data_bytes:
            self.data_bytes = source.data_bytes * int(source.block_sizes[used].sum()) // source.records

    def needs(self, ids: np.ndarray, epochs: np.ndarray) -> list[Need]:
        return [Need(self.source, self.pick(ids), epochs)]

    def home_blocks(self, blocks: np.ndarray) -> tuple[View, np.ndarray]:
        return self.source, self.homes[blocks]

    def blocks_under(self, blocks: np.ndarray) -> list[tuple[View, np.ndarray]]:
        return [self.home_blocks(blocks)]


def select(view: View, ids: np.ndarray) -> Subset:
    """Returns the subset of these ids. Consecutive ids from one block are a block of it."""
    whole, pick = _whole(view)
    ids = pick(ids).copy()
    homes = whole.blocks_of(ids)
    starts = run_starts(homes)
    identity = digest(whole.identity, "select", ids.astype("<i8").tobytes())
    return Subset(whole, identity, np.diff(starts, append=len(ids)), ids.take, homes[starts])


def thinned(view: View, identity: str, counts: np.ndarray, pick: Pick) -> Subset:
    """Returns some records of each block, in order: as many as `counts` says. The blocks that keep none vanish."""
    whole, outer = _whole(view)
    used = np.flatnonzero(counts)
    homes = view.homes[used] if isinstance(view, Subset) else used
    return Subset(whole, identity, counts[used], functools.partial(_through, pick, outer), homes)


def _whole(view: View) -> tuple[View, Pick]:
    """Returns the view that is no subset, at or under this one; and the way from this one's ids to its ids."""
    check_fixed(view)
    return (view.source, view.pick) if isinstance(view, Subset) else (view, np.asarray)


def _through(inner: Pick, outer: Pick, ids: np.ndarray) -> np.ndarray:
    return outer(inner(ids))


def passing(view: View, test: Test, name: str, store: IndexStore | None, kind: str) -> Subset:
    """Returns the records that pass a test. `name` is that of the cached pass."""
    return passed(view, tested(view, functools.partial(_build, view, test), name, store), store, kind)


def tested(
    view: View,
    build: Callable[[range], Index],
    name: str,
    store: IndexStore | None,
    fits: Callable[[Index], bool] = bool,
) -> list[CachedIndex]:
    """Runs a pass whose tasks end in `index_of`."""
    return passes.run(view, f"filter-{digest(_VERSION, name)}", build, store, "Filtering", fits)


def passed(view: View, indexes: list[CachedIndex], store: IndexStore | None, kind: str) -> Subset:
    """Returns the records that passed. The identity covers `kind`, and which those are."""
    identity = digest(view.identity, kind, passes.table(indexes, "block_checksums").astype("<i8").tobytes())
    return thinned(view, identity, passes.table(indexes, "block_counts"), passes.PagedIds(indexes, store, _look_up))


def _build(view: View, test: Test, blocks: range) -> Index:
    return index_of(view, blocks, test(blocks), {})


def index_of(view: View, blocks: range, answers: np.ndarray, summary: dict[str, Any]) -> Index:
    """Returns the index of a task's blocks: its answers as pages of bits, and each block's count and checksum."""
    first = passes.ids_of(view, blocks).start
    by_block = np.split(answers, view.block_starts[blocks[1:]] - first)
    by_page = {first + start: answers[start : start + _PAGE_RECORDS] for start in range(0, len(answers), _PAGE_RECORDS)}
    return passes.index_of(
        [_PAGE_HEAD.pack(start) + np.packbits(some).tobytes() for start, some in by_page.items()],
        summary,
        page_counts=list(map(np.count_nonzero, by_page.values())),
        block_counts=list(map(np.count_nonzero, by_block)),
        block_checksums=[zlib.crc32(np.packbits(some).tobytes()) for some in by_block],
    )


def _look_up(page: bytes, places: np.ndarray) -> np.ndarray:
    """Returns the ids of the records that pass, at these places among those of one page."""
    answers = np.unpackbits(np.frombuffer(page, np.uint8, offset=_PAGE_HEAD.size)).view(bool)
    return np.asarray(np.flatnonzero(answers)[places] + _PAGE_HEAD.unpack_from(page)[0])
