"""Finding each record's match, with no more than a few million keys in memory at once.

It is a partitioned hash join in three kept passes, each of which leaves a page for every task of the next:

1. For each run of blocks, on either side: the keys' hashes, by partition.
2. For each partition: the pairs of ids whose keys are equal, by run of the source.
3. For each run of the source: its records' matches, in order.
"""

import dataclasses
import functools
import itertools
import struct
import zlib
from collections.abc import Sequence

import numpy as np

from jaxshard._digest import digest
from jaxshard._errors import Error
from jaxshard._fetch.view import View
from jaxshard._indexes import runner
from jaxshard._indexes.file import Index
from jaxshard._indexes.store import IndexStore, KeptIndex
from jaxshard._indexes.task import IndexTask
from jaxshard._threads import cores, parallel
from jaxshard._views import pages, passes
from jaxshard._views.join.keys import ENTRY, Keys

NO_MATCH = -1
_VERSION = 1  # Of what is kept. It covers these sizes too.
_TASK_RECORDS = 1 << 21
_PAGE_RECORDS = 1 << 12
_MOST_SPANS = 8  # That are noted for one block. Where it needs more, the smallest gaps count as needed too.
_MOST_THREADS = 8  # That match at once. Each takes up to 200 MB.
_PAIR = np.dtype([("rank", "<u4"), ("match", "<i8")])
_PAGE_HEAD = struct.Struct("<qq")  # What is added to each of the page's numbers, and their width. 0 is no match.


@dataclasses.dataclass(frozen=True)
class Matches:
    """What the passes found."""

    name: str  # Tells them from any others that may be kept.
    store: IndexStore | None
    digest: str
    ids: pages.PagedIds  # From the source's ids to the other's.
    missing: np.ndarray  # By block of the source, the records that have no match.
    spans: np.ndarray  # Rows of: a block of the source, and the start and stop of a span of the other's that it needs.


def match(source: Keys, other: Keys) -> Matches:
    """Runs the three passes, or finds them kept."""
    partitions = max(-(-(source.view.records + other.view.records) // _TASK_RECORDS), 1)
    ours = _Side(source, partitions)
    theirs = _Side(other, partitions)
    _check_kinds(ours, theirs)
    name = digest(ours.name, theirs.name)
    store = ours.store if theirs.store else None
    pairs = _run_pairing(ours, theirs, partitions, name, store)
    order = functools.partial(_order, source.view, other.view, ours.runs, pairs, pages.threads_for(store))
    title = "Ordering the matches of"
    indexes = passes.run(source.view, f"join-{name}", order, store, title, most_blocks=ours.most_blocks)
    if store is None:  # Nothing can be damaged, so the earlier passes need not stay in memory for a repair.
        pairs.clear()
    return Matches(
        name,
        store,
        digest(pages.table(indexes, "block_checksums").astype("<i8").tobytes()),
        pages.PagedIds(indexes, store, _look_up),
        pages.table(indexes, "missing"),
        pages.table(indexes, "spans").reshape(-1, 3),
    )


def _pages(entries: np.ndarray, numbers: np.ndarray, count: int) -> list[bytes]:
    """Each entry goes on the page of its number. They keep their order."""
    entries = entries.take(np.argsort(numbers.astype(np.min_scalar_type(count)), kind="stable"))
    bounds = [0, *np.cumsum(np.bincount(numbers, minlength=count)).tolist()]
    return [entries[start:stop].tobytes() for start, stop in itertools.pairwise(bounds)]


def _hash(keys: Keys, partitions: int, blocks: range) -> Index:
    """The first pass."""
    entries, kinds = keys.entries(blocks)
    numbers = ((entries["high"] >> 32) * partitions >> 32).astype(np.int64)
    return pages.index_of(_pages(entries, numbers, partitions), {"kinds": kinds})


class _Side:
    """One source's keys, after the first pass."""

    def __init__(self, keys: Keys, partitions: int) -> None:
        view = keys.view
        self.keys = keys
        self.name = passes.name_of(view, _VERSION, keys.field, partitions)
        self.store = passes.store_of(view)
        self.most_blocks = _TASK_RECORDS * len(view.block_sizes) // max(view.records, 1)
        self.runs = passes.runs_of(view, self.most_blocks)
        self.run_starts = view.block_starts[[blocks.start for blocks in self.runs]]
        build = functools.partial(_hash, keys, partitions)
        title = "Reading the keys of"
        self._indexes = passes.run(view, f"keys-{self.name}", build, self.store, title, most_blocks=self.most_blocks)

    def kind(self) -> str | None:
        """Of all its keys."""
        kinds = {kind: record for index in self._indexes[::-1] for kind, record in index.summary["kinds"].items()}
        if len(kinds) > 1:
            raise self.keys.mixed_kinds(*sorted(kinds.values())[:2])
        return next(iter(kinds), None)

    def partition(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """Its entries in storage order, and the run of each."""
        found = parallel(lambda index: pages.read(index, number), self._indexes, pages.threads_for(self.store))
        counts = np.array([len(page) // ENTRY.itemsize for page in found], np.int64)
        return np.frombuffer(b"".join(found), ENTRY), np.repeat(np.arange(len(found), dtype=np.int32), counts)


def _check_kinds(ours: _Side, theirs: _Side) -> None:
    """Refuses to match, say, integers with text."""
    kinds = ours.kind(), theirs.kind()
    if all(kinds) and kinds[0] != kinds[1]:
        raise Error(
            f"No key can match: {ours.keys.field!r} holds {kinds[0]}, such as {ours.keys.describe(0)}, but the other "
            f"source's {theirs.keys.field!r} holds {kinds[1]}, such as {theirs.keys.describe(0)}. "
            "Convert one of them with map()."
        )


def _run_pairing(ours: _Side, theirs: _Side, partitions: int, name: str, store: IndexStore | None) -> list[KeptIndex]:
    """Runs the second pass, with a task for each partition."""
    source = ours.keys
    other = theirs.keys
    keys = f"the keys {source.field!r} of the {source.view.label} and {other.field!r} of the {other.view.label}"
    tasks = [
        IndexTask(
            f"pairs-{name}-{partition}",
            functools.partial(_pair, ours, theirs, partition),
            subject=f"partition {partition + 1:,} of {partitions:,} of {keys}",
        )
        for partition in range(partitions)
    ]
    threads = min(cores(), _MOST_THREADS)
    return runner.run(tasks, store, f"Matching {source.view.records:,} keys", remote=False, threads=threads)


def _first_with_each_key(*sides: np.ndarray) -> np.ndarray:
    """For each of these entries, laid end to end, the place of the first one that has its key."""
    high = np.concatenate([entries["high"] for entries in sides])
    low = np.concatenate([entries["low"] for entries in sides])
    order = np.lexsort((low, high))  # Equal keys become neighbours, and keep their order.
    is_first = np.ones(len(order), bool)
    is_first[1:] = (np.diff(high[order]) != 0) | (np.diff(low[order]) != 0)
    firsts = np.empty_like(order)
    firsts[order] = order[is_first][np.cumsum(is_first) - 1]
    return firsts


def _duplicate(keys: Keys, first: int, again: int) -> Error:
    return Error(
        f"The other source has a duplicate key: {keys.field!r} is {keys.describe(first)}, and again in "
        f"{keys.view.locate(again)}. Keep one record for each key, such as with select()."
    )


def _pair(ours: _Side, theirs: _Side, partition: int) -> Index:
    """The second pass."""
    others, other_runs = theirs.partition(partition)
    other_ids = theirs.run_starts[other_runs] + others["rank"]
    entries, runs = ours.partition(partition)
    firsts = _first_with_each_key(others, entries)
    repeats = np.flatnonzero(firsts[: len(others)] != np.arange(len(others)))
    if len(repeats):
        raise _duplicate(theirs.keys, int(other_ids[firsts[repeats[0]]]), int(other_ids[repeats[0]]))
    firsts = firsts[len(others) :]
    matched = firsts < len(others)
    pairs = np.empty(np.count_nonzero(matched), _PAIR)
    pairs["rank"] = entries["rank"][matched]
    pairs["match"] = other_ids[firsts[matched]]
    return pages.index_of(_pages(pairs, runs[matched], len(ours.runs)))


def _order(
    view: View, other: View, runs: list[range], paired: Sequence[KeptIndex], threads: int, blocks: range
) -> Index:
    """The third pass."""
    ids = passes.ids_of(view, blocks)
    run = runs.index(blocks)
    pairs = np.frombuffer(b"".join(parallel(lambda index: pages.read(index, run), paired, threads)), _PAIR)
    matches = np.full(len(ids), NO_MATCH, "<i8")
    matches[pairs["rank"]] = pairs["match"]
    by_block = np.split(matches, view.block_starts[blocks[1:]] - ids.start)
    by_page = np.split(matches, range(_PAGE_RECORDS, len(matches), _PAGE_RECORDS))
    return pages.index_of(
        list(map(_page, by_page)),
        page_counts=list(map(len, by_page)),
        missing=[np.count_nonzero(some == NO_MATCH) for some in by_block],
        block_checksums=[zlib.crc32(some.tobytes()) for some in by_block],
        spans=[(block, *span) for block, some in zip(blocks, by_block, strict=True) for span in _spans(other, some)],
    )


def _spans(other: View, matches: np.ndarray) -> list[tuple[int, int]]:
    """The spans of the other's blocks that hold these."""
    needed = np.unique(other.blocks_of(matches[matches != NO_MATCH]))
    gaps = np.diff(needed)
    widest = np.argsort(-gaps, kind="stable")[: _MOST_SPANS - 1]
    spans = np.split(needed, np.sort(widest[gaps[widest] > 1]) + 1)
    return [(int(span[0]), int(span[-1]) + 1) for span in spans if len(span)]


def _page(matches: np.ndarray) -> bytes:
    """Matches as the narrowest numbers that hold them."""
    found = matches != NO_MATCH
    base = int(matches[found].min()) - 1 if found.any() else 0
    numbers = np.where(found, matches - base, 0)
    width = np.min_scalar_type(numbers.max()).itemsize
    return _PAGE_HEAD.pack(base, width) + numbers.astype(f"<u{width}").tobytes()


def _look_up(page: bytes, places: np.ndarray) -> np.ndarray:
    """The matches at some places of a page."""
    base, width = _PAGE_HEAD.unpack_from(page)
    numbers = np.frombuffer(page, f"<u{width}", offset=_PAGE_HEAD.size)[places].astype(np.int64)
    return np.where(numbers > 0, numbers + base, NO_MATCH)
