"""Finding each record's match, with no more than a few million keys in memory at once.

It is a partitioned hash join in three cached passes, each of which leaves a page for every task of the next:

1. For each task, on either side: the keys' hashes, by partition.
2. For each partition: the pairs of ids whose keys are equal, by task of the source.
3. For each run of the source: its records' matches, in order.

Index `keys`, one for each run of blocks on either side of a join, and `pairs`, one for each partition of its keys.
- Table: the pages' bounds and checksums.
- Page, by partition: a key's hash (96 bits) and place in its run (u32). By run: that place, and the match (i64).

Index `join`, one for each run of blocks.
- Table: as for `filter`, with the spans of the other source's blocks that each block needs.
- Page: a base and a width (i64), and each of 4,096 matches less that base; 0 is none.
"""

import dataclasses
import functools
import itertools
import numbers
import struct
import zlib
from typing import Any

import numpy as np
import xxhash

from jaxshard._common.digest import digest
from jaxshard._common.errors import Error
from jaxshard._common.machine import cores
from jaxshard._common.threads import parallel
from jaxshard._indexes import runner
from jaxshard._indexes.index import Index, IndexTask
from jaxshard._indexes.store import CachedIndex, IndexStore, Pages
from jaxshard._views import column, passes
from jaxshard._views.fetch import Request
from jaxshard._views.view import View

# A key is a hash of 96 bits: of ten billion keys, two collide once in a billion joins. `offset` is a record's place
# among those of its task.
ENTRY = np.dtype([("high", "<u8"), ("low", "<u4"), ("offset", "<u4")])
_ODD = np.uint64(0x9E3779B97F4A7C15)  # Multiplying by it spreads integers over the high bits, and keeps them distinct.
NO_MATCH = -1
_VERSION = 1  # The layout of what is cached. It covers these sizes too.
_TASK_RECORDS = 1 << 21
_PAGE_RECORDS = 1 << 12
_MOST_SPANS = 8  # That are noted for one block. Where it needs more, the smallest gaps count as needed too.
_MOST_THREADS = 8  # That match at once. Each takes up to 200 MB.
_PAIR = np.dtype([("offset", "<u4"), ("match", "<i8")])
_PAGE_HEAD = struct.Struct("<qq")  # What is added to each of the page's numbers, and their width. 0 is no match.


def match(source: "Keys", other: "Keys") -> "Matches":
    """Runs the three passes, or finds them cached."""
    partitions = max(-(-(source.view.records + other.view.records) // _TASK_RECORDS), 1)
    ours = _Side(source, partitions)
    theirs = _Side(other, partitions)
    _check_kinds(ours, theirs)
    name = digest(ours.name, theirs.name)
    store = ours.store if theirs.store else None
    pairs = _run_pairing(ours, theirs, partitions, name, store)
    order = functools.partial(
        _order, source.view, other.view, ours.tasks, passes.pages_of(pairs), passes.threads_for(store)
    )
    title = "Ordering the matches of"
    indexes = passes.run(source.view, f"join-{name}", order, store, title, most_blocks=ours.most_blocks)
    if store is None:  # Nothing can be damaged, so the earlier passes need not stay in memory for a repair.
        pairs.clear()
    return Matches(
        name,
        store,
        digest(passes.table(indexes, "block_checksums").astype("<i8").tobytes()),
        passes.PagedIds(indexes, store, _look_up),
        passes.table(indexes, "missing"),
        passes.table(indexes, "spans").reshape(-1, 3),
    )


@dataclasses.dataclass(frozen=True)
class Matches:
    """What the passes found."""

    name: str  # Tells them from any others that may be cached.
    store: IndexStore | None
    digest: str
    ids: passes.PagedIds  # From the source's ids to the other's.
    missing: np.ndarray  # By block of the source, the records that have no match.
    spans: np.ndarray  # Rows of: a block of the source, and the start and stop of a span of the other's that it needs.


@dataclasses.dataclass(frozen=True)
class Keys:
    """The field that one side is joined on."""

    view: View  # Narrowed to the field.
    field: str

    def describe(self, record: int) -> str:
        """Returns a record's key and place."""
        key = column.read(Request(self.view, np.array([record])), self.field).tolist()[0]
        return f"{key!r:.100} in {self.view.locate(record)}"

    def entries(self, blocks: range) -> tuple[np.ndarray, dict[str, int]]:
        """Returns an entry for each record in a task's blocks, and a record for each kind of key among them."""
        ids = passes.ids_of(self.view, blocks)
        entries = np.empty(len(ids), ENTRY)
        entries["offset"] = np.arange(len(ids))
        kinds: dict[str, int] = {}
        for request in passes.requests(self.view, blocks):
            first = int(request.ids[0])
            keys = column.read(request, self.field)
            kind = self._kind(keys, first)
            kinds.setdefault(kind, first)
            some = entries[first - ids.start :][: len(keys)]
            some["high"], some["low"] = _of_integers(keys) if kind == "integers" else _of_texts(keys, kind)
        return entries, kinds

    def _kind(self, keys: np.ndarray, first: int) -> str:
        """Returns the one kind of these keys."""
        if keys.dtype.kind in "iu" and keys.ndim == 1:
            return "integers"
        values = keys.tolist()
        types = set(map(type, values))
        if types in ({str}, {bytes}):
            return _kind_of(values[0]) or ""
        kinds = list(map(_kind_of, values))
        for record, (value, kind) in enumerate(zip(values, kinds, strict=True), first):
            if value is None:
                raise Error(
                    f"The key {self.field!r} is null in {self.view.locate(record)}. Leave such records out first, "
                    f"with filter(lambda record: record[{self.field!r}] is not None, version=1)."
                )
            if kind is None:
                raise Error(
                    f"The key {self.field!r} is {self.describe(record)}, but keys must be integers of 64 bits, text "
                    "or bytes. Convert them with map()."
                )
            if kind != kinds[0]:
                raise self.mixed_kinds(first, record)
        return kinds[0] or ""

    def mixed_kinds(self, one: int, another: int) -> Error:
        """Returns the error for two records whose keys are of different kinds."""
        return Error(
            f"The key {self.field!r} is {self.describe(one)} but {self.describe(another)}. Give all keys one type."
        )


def _kind_of(key: Any) -> str | None:
    """Returns "text", "bytes" or "integers", or None for what cannot be a key."""
    if isinstance(key, str | bytes):
        return "text" if isinstance(key, str) else "bytes"
    is_integer = isinstance(key, numbers.Integral) and not isinstance(key, bool)
    return "integers" if is_integer and -(2**63) <= int(key) < 2**64 else None


def _of_integers(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the high and the low bits of integers' hashes. The low ones tell a negative key from a large one."""
    if keys.dtype.kind == "O":  # Python's integers, which may be signed or not.
        bits = np.array([int(key) % 2**64 for key in keys], np.uint64)
    else:
        bits = keys.astype(np.uint64)
    return bits * _ODD, keys < 0


def _of_texts(keys: np.ndarray, kind: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the high and the low bits of the hashes of text or bytes."""
    data = [key.encode(errors="surrogatepass") for key in keys.tolist()] if kind == "text" else keys.tolist()
    hashes = np.frombuffer(b"".join(map(xxhash.xxh3_128_digest, data)), ENTRY)
    return hashes["high"], hashes["low"]


class _Side:
    """One source's keys, after the first pass."""

    def __init__(self, keys: Keys, partitions: int) -> None:
        view = keys.view
        self.keys = keys
        self.name = passes.name_of(view, _VERSION, keys.field, partitions)
        self.store = passes.store_of(view)
        self.most_blocks = _TASK_RECORDS * len(view.block_sizes) // max(view.records, 1)
        self.tasks = passes.task_blocks(view, self.most_blocks)
        self.task_starts = view.block_starts[[blocks.start for blocks in self.tasks]]
        build = functools.partial(_hash, keys, partitions)
        title = "Reading the keys of"
        self._indexes = passes.run(view, f"keys-{self.name}", build, self.store, title, most_blocks=self.most_blocks)
        self._pages = passes.pages_of(self._indexes)
        self._partitions = partitions

    def kind(self) -> str | None:
        """Returns the one kind of all its keys."""
        kinds = {kind: record for index in self._indexes[::-1] for kind, record in index.summary["kinds"].items()}
        if len(kinds) > 1:
            raise self.keys.mixed_kinds(*sorted(kinds.values())[:2])
        return next(iter(kinds), None)

    def partition(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns a partition's entries in storage order, and the task of each."""
        pages = range(number, len(self._pages), self._partitions)
        found = parallel(self._pages.read, pages, passes.threads_for(self.store))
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


def _hash(keys: Keys, partitions: int, blocks: range) -> Index:
    """Runs a task of the first pass."""
    entries, kinds = keys.entries(blocks)
    numbers = ((entries["high"] >> 32) * partitions >> 32).astype(np.int64)
    return passes.index_of(_pages(entries, numbers, partitions), {"kinds": kinds})


def _pages(entries: np.ndarray, numbers: np.ndarray, count: int) -> list[bytes]:
    """Puts each entry on the page of its number. They keep their order."""
    entries = entries.take(np.argsort(numbers.astype(np.min_scalar_type(count)), kind="stable"))
    bounds = [0, *np.cumsum(np.bincount(numbers, minlength=count)).tolist()]
    return [entries[start:stop].tobytes() for start, stop in itertools.pairwise(bounds)]


def _run_pairing(ours: _Side, theirs: _Side, partitions: int, name: str, store: IndexStore | None) -> list[CachedIndex]:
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


def _pair(ours: _Side, theirs: _Side, partition: int) -> Index:
    """Runs a task of the second pass."""
    others, other_tasks = theirs.partition(partition)
    other_ids = theirs.task_starts[other_tasks] + others["offset"]
    entries, tasks = ours.partition(partition)
    firsts = _first_with_each_key(others, entries)
    repeats = np.flatnonzero(firsts[: len(others)] != np.arange(len(others)))
    if len(repeats):
        raise _duplicate(theirs.keys, int(other_ids[firsts[repeats[0]]]), int(other_ids[repeats[0]]))
    firsts = firsts[len(others) :]
    matched = firsts < len(others)
    pairs = np.empty(np.count_nonzero(matched), _PAIR)
    pairs["offset"] = entries["offset"][matched]
    pairs["match"] = other_ids[firsts[matched]]
    return passes.index_of(_pages(pairs, tasks[matched], len(ours.tasks)))


def _first_with_each_key(*sides: np.ndarray) -> np.ndarray:
    """Returns, for each of these entries laid end to end, the place of the first one that has its key."""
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


def _order(view: View, other: View, tasks: list[range], paired: Pages, threads: int, blocks: range) -> Index:
    """Runs a task of the third pass."""
    ids = passes.ids_of(view, blocks)
    pages = range(tasks.index(blocks), len(paired), len(tasks))
    pairs = np.frombuffer(b"".join(parallel(paired.read, pages, threads)), _PAIR)
    matches = np.full(len(ids), NO_MATCH, "<i8")
    matches[pairs["offset"]] = pairs["match"]
    by_block = np.split(matches, view.block_starts[blocks[1:]] - ids.start)
    by_page = np.split(matches, range(_PAGE_RECORDS, len(matches), _PAGE_RECORDS))
    return passes.index_of(
        list(map(_page, by_page)),
        page_counts=list(map(len, by_page)),
        missing=[np.count_nonzero(some == NO_MATCH) for some in by_block],
        block_checksums=[zlib.crc32(some.tobytes()) for some in by_block],
        spans=[(block, *span) for block, some in zip(blocks, by_block, strict=True) for span in _spans(other, some)],
    )


def _spans(other: View, matches: np.ndarray) -> list[tuple[int, int]]:
    """Returns the spans of the other's blocks that hold these."""
    needed = np.unique(other.blocks_of(matches[matches != NO_MATCH]))
    gaps = np.diff(needed)
    widest = np.argsort(-gaps, kind="stable")[: _MOST_SPANS - 1]
    spans = np.split(needed, np.sort(widest[gaps[widest] > 1]) + 1)
    return [(int(span[0]), int(span[-1]) + 1) for span in spans if len(span)]


def _page(matches: np.ndarray) -> bytes:
    """Encodes matches as the narrowest numbers that hold them."""
    found = matches != NO_MATCH
    base = int(matches[found].min()) - 1 if found.any() else 0
    numbers = np.where(found, matches - base, 0)
    width = np.min_scalar_type(numbers.max()).itemsize
    return _PAGE_HEAD.pack(base, width) + numbers.astype(f"<u{width}").tobytes()


def _look_up(page: bytes, places: np.ndarray) -> np.ndarray:
    """Returns the matches at some places of a page."""
    base, width = _PAGE_HEAD.unpack_from(page)
    numbers = np.frombuffer(page, f"<u{width}", offset=_PAGE_HEAD.size)[places].astype(np.int64)
    return np.where(numbers > 0, numbers + base, NO_MATCH)
