"""The one way to fetch: a `Request` works out which blocks some records need, and then makes them from those."""

import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import cachetools
import numpy as np

from jaxshard._common.columns import Columns, records_of, take
from jaxshard._common.errors import Error, StorageError
from jaxshard._common.forks import renew_in_child
from jaxshard._common.integers import firsts, run_starts, sort_ids
from jaxshard._common.threads import ThreadPool, result
from jaxshard._views.excerpts import Excerpts
from jaxshard._views.gather import RowMajor, gather
from jaxshard._views.view import Block, Derived, Stored, View

_SHARED_BYTES = 256 << 20  # Of the blocks that are cached between several needs of one view, where there is no cache.
_RECORDS_AT_ONCE = 1024
_FIRST_ROWS = 100
_ROWS_TO_MEET_A_BLOCK = 32


class _ByBlock(NamedTuple):
    """A leaf's rows by block. Block `numbers[i]` serves `rows[starts[i] : stops[i]]`."""

    numbers: np.ndarray  # In the order of first use.
    starts: np.ndarray
    stops: np.ndarray
    rows: np.ndarray | None  # Sorted by id. None if one block serves them all.


class Request:
    """Some records of a view, in order. Making it, and asking for its blocks, reads none of them."""

    def __init__(
        self,
        view: View,
        ids: np.ndarray,
        epochs: np.ndarray | None = None,
        fields: Sequence[str] | None = None,
        cache: "BlockCache | None" = None,
    ) -> None:
        """The arguments are those of a `Need`."""
        self.view = view
        self.ids = ids
        self._epochs = np.broadcast_to(np.int64(0), len(ids)) if epochs is None else epochs
        self._fields = fields
        self._cache = cache

    @functools.cached_property
    def _needs(self) -> list["Request"]:
        assert isinstance(self.view, Derived)
        return [Request(*need) for need in self.view.needs(self.ids, self._epochs)]

    def leaves(self) -> Iterator[tuple[Stored, "Request"]]:
        """Yields the requests for stored records that this one comes down to. The first has one record for each id."""
        if isinstance(self.view, Stored):
            yield self.view, self
        else:
            for need in self._needs:
                yield from need.leaves()

    @property
    def blocks(self) -> list[tuple[Stored, np.ndarray]]:
        """Returns the numbers of the blocks that must be read whole, leaf by leaf, in the order of first use."""
        return [(stored, leaf.block_numbers) for stored, leaf in self.leaves() if stored.reads_blocks]

    @property
    def stored_bytes(self) -> float:
        """Returns about how much memory the stored records take, by the blocks that they lie in."""
        total = 0.0
        for stored, leaf in self.leaves():
            if stored.record_bytes:
                numbers, starts, stops, _ = leaf.by_block
                total += bytes_of_rows(stored, numbers, stops - starts)
        return total

    @functools.cached_property
    def block_numbers(self) -> np.ndarray:
        """Returns a leaf's blocks, in the order of first use. Under a true shuffle, its first rows meet them all."""
        count = len(self.view.block_sizes)
        sample = _ROWS_TO_MEET_A_BLOCK * count
        if sample < len(self.ids) and len(met := firsts(self.view.blocks_of(self.ids[:sample]))) == count:
            return met
        return self.by_block.numbers

    @functools.cached_property
    def by_block(self) -> _ByBlock:
        stored = self.view
        assert isinstance(stored, Stored)
        first, last = stored.blocks_of([self.ids.min(), self.ids.max()]).tolist()
        if first == last:
            return _ByBlock(np.array([first]), np.array([0]), np.array([len(self.ids)]), None)
        ids, rows = sort_ids(self.ids)
        # The blocks that may be used, and where each one's ids start among the sorted ones.
        if last - first < len(ids):
            numbers = np.arange(first, last + 1)
            cuts = np.searchsorted(ids, stored.block_starts[numbers])
        else:
            blocks = stored.blocks_of(ids)
            cuts = run_starts(blocks)
            numbers = blocks[cuts]
        cuts = np.append(cuts, len(ids))
        used = np.flatnonzero(np.diff(cuts))
        first_uses = np.minimum.reduceat(rows, cuts[used])
        used = used[np.argsort(first_uses)]
        return _ByBlock(numbers[used], cuts[used], cuts[used + 1], rows)

    @property
    def rows_by_block(self) -> dict[Block, Any]:
        """Maps a leaf's blocks to the rows that each serves. Where there are several blocks, rows are sorted by id."""
        stored = self.view
        assert isinstance(stored, Stored)
        numbers, starts, stops, rows = self.by_block
        if rows is None:
            return {Block(stored, int(numbers[0])): slice(None)}
        spans = zip(numbers.tolist(), starts.tolist(), stops.tolist(), strict=True)
        return {Block(stored, number): rows[start:stop] for number, start, stop in spans}

    def fetch(self, cache: "BlockCache | None" = None) -> Columns:
        """Returns the rows, which the caller owns. With no cache, each block is read for this call alone."""
        return self.rows(cache, copy=False)

    def rows(self, cache: "BlockCache | None", copy: bool) -> Columns:
        """Fetches the rows. Without `copy`, they may be a whole block as it was read, which may be read-only."""
        view = self.view
        if self._fields == ():
            return {}
        cache = cache or self._cache
        if isinstance(view, Derived):
            return self._made_from_needs(view, cache, copy)
        assert isinstance(view, Stored)
        return self._picked_from_blocks(view, cache, copy) if view.reads_blocks else view.read_records(self.ids)

    def _made_from_needs(self, view: Derived, cache: "BlockCache | None", copy: bool) -> Columns:
        if not cache and len({need.view for need in self._needs}) < len(self._needs):
            cache = BlockCache(_SHARED_BYTES)
        copy = copy or bool(view.decode)
        return view.make(self.ids, [need.rows(cache, copy) for need in self._needs])

    def _picked_from_blocks(self, stored: Stored, cache: "BlockCache | None", copy: bool) -> Columns:
        if len(self.block_numbers) == 1:
            block = Block(stored, int(self.block_numbers[0]))
            places = self.ids - stored.block_starts[block.number]
            if cache:
                rows_found, places = cache.find(block, places)
                return rows_found.take(places, self._fields)
            whole = not copy and np.array_equal(places, np.arange(stored.block_sizes[block.number]))
            return self._load(block) if whole else take(self._load(block), places)
        ascending = np.sort(self.block_numbers)
        if cache and (held := cache.all_held(stored, ascending)):
            return gather(held, stored.block_starts[ascending], self.ids, self._fields)

        numbers, starts, stops, rows = self.by_block
        assert rows is not None
        by_id = np.argsort(starts)
        places = self.ids[rows] - np.repeat(stored.block_starts[ascending], (stops - starts)[by_id])
        found = []
        for number, start, stop in zip(numbers.tolist(), starts.tolist(), stops.tolist(), strict=True):
            block = Block(stored, number)
            if cache:
                rows_found, places[start:stop] = cache.find_little(block, places[start:stop])
            else:  # Memory may have no room for all of these blocks at once.
                rows_found = RowMajor.of(take(self._load(block), places[start:stop]))
                places[start:stop] = np.arange(stop - start)
            found.append(rows_found)
        first_ids = np.arange(len(found)) * (places.max() + 1)  # Ids for what was found, which may be only excerpts.
        ids = np.empty_like(places)
        ids[rows] = places + np.repeat(first_ids, (stops - starts)[by_id])
        return gather([found[place] for place in by_id.tolist()], first_ids, ids, self._fields)

    def _load(self, block: Block) -> Columns:
        """Reads a block for this request alone, and returns the chosen fields."""
        columns = block.load()
        return {field: columns[field] for field in self._fields} if self._fields else columns

    def records(self, cache: "BlockCache | None" = None) -> list[Any]:
        """Returns the rows as records, decoded."""
        return list(self.each_record(cache))

    def each_record(self, cache: "BlockCache | None" = None) -> Iterator[Any]:
        """Yields `records`, and makes them as they are asked for."""
        columns = self.rows(cache, copy=True) if len(self.ids) else {}
        decode = self.view.decode
        for start in range(0, len(self.ids), _RECORDS_AT_ONCE):
            some = slice(start, start + _RECORDS_AT_ONCE)
            ids = self.ids[some].tolist()
            rows = records_of({name: column[some] for name, column in columns.items()}, len(ids))
            yield from map(self._decoded, ids, rows) if decode else rows

    def _decoded(self, record: int, row: dict[str, Any]) -> Any:
        assert self.view.decode
        try:
            return self.view.decode(row)
        except (StorageError, OSError):
            raise
        except Exception as error:
            reason = str(error) if isinstance(error, Error) else repr(error)
            raise Error(f"Cannot decode {self.view.locate(record)}: {reason}") from error


def bytes_of_rows(stored: Stored, blocks: np.ndarray, counts: np.ndarray) -> float:
    """Returns about how much memory so many rows of each of these blocks take."""
    return float((stored.costs.memory_bytes[blocks] / stored.block_sizes[blocks] * counts).sum())


def first_rows(view: View) -> Iterator[tuple[int, dict[str, Any], Columns]]:
    """Yields a view's first rows, each with its id and the columns that it is from.

    One is read until more are asked for.
    """
    for ids in (np.arange(min(view.records, 1)), np.arange(1, min(view.records, _FIRST_ROWS))):
        if len(ids):
            columns = Request(view, ids).fetch()
            for number, row in zip(ids.tolist(), records_of(columns, len(ids)), strict=True):
                yield number, row, columns


class BlockCache:
    """Loads a block once, however many threads ask for it. It pickles as empty.

    A block that a plan *holds* stays until that plan lets it go. Of the others, the most recently used stay, up to
    `recent_bytes`. A plan that has no room for whole blocks holds `Excerpts` of them.
    """

    def __init__(self, recent_bytes: int = 0, load: Callable[[Block], Columns] = Block.load) -> None:
        self._load = load
        self._lock = threading.RLock()  # The garbage collector can end a plan at any moment.
        self._plans: dict[Hashable, set[Block]] = {}
        self._holders: dict[Block, int] = {}  # How many plans hold each block.
        self._held: dict[Block, RowMajor] = {}  # Those that are loaded. They are looked up without the lock.
        self._excerpts: dict[Block, tuple[Excerpts, ...]] = {}
        self._loads: dict[Block, Future[RowMajor]] = {}  # Under way, or held.
        # No block weighs more than the limit, so the latest one is always cached.
        self._recent: cachetools.LRUCache[Block, RowMajor]
        self._recent = cachetools.LRUCache(recent_bytes, lambda rows: min(rows.memory_bytes, recent_bytes))
        self._unplanned = 0  # The loads of blocks that no plan held.
        renew_in_child(self, BlockCache._after_fork)

    def _after_fork(self) -> None:
        self._loads = {}  # No thread is left to finish them.
        if not self._lock.acquire(blocking=False):  # The recent blocks may be half changed.
            self._recent = cachetools.LRUCache(self._recent.maxsize, self._recent.getsizeof)
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockCache, (self._recent.maxsize, self._load)

    @property
    def evictions(self) -> int:
        """Returns how many blocks that no plan held were loaded, and are gone again."""
        return self._unplanned - len(self._recent)

    def holds(self, block: Block) -> bool:
        """Tells whether a plan holds the block, loaded or not."""
        return block in self._holders

    def hold(self, blocks: Iterable[Block], plan: Hashable = None) -> None:
        """Has `plan` hold these blocks too. None is read until it is asked for."""
        with self._lock:
            ours = self._plans.setdefault(plan, set())
            for block in set(blocks) - ours:
                ours.add(block)
                self._holders[block] = self._holders.get(block, 0) + 1

    def release(self, blocks: Iterable[Block] | None = None, plan: Hashable = None) -> None:
        """Lets go of some of the blocks that `plan` holds, or of all."""
        with self._lock:
            ours = self._plans.get(plan, set())
            for block in list(ours) if blocks is None else ours.intersection(blocks):
                ours.remove(block)
                self._holders[block] -= 1
                if not self._holders[block]:
                    del self._holders[block]
                    self._loads.pop(block, None)
                    self._held.pop(block, None)
            if not ours:
                self._plans.pop(plan, None)

    def clear(self) -> None:
        """Lets go of all that any plan holds."""
        with self._lock:
            self._excerpts.clear()
            for plan in list(self._plans):
                self.release(plan=plan)

    def loaded(self) -> dict[Block, RowMajor]:
        """Returns the held blocks that have been read."""
        with self._lock:
            done = {block: load for block, load in self._loads.items() if load.done() and not load.cancelled()}
            return {block: load.result() for block, load in done.items() if not load.exception()}

    def put(self, block: Block, rows: RowMajor) -> None:
        """Takes the rows of a held block from whoever has read them already."""
        with self._lock:
            self._loads[block] = Future()
            self._loads[block].set_result(rows)

    def hold_excerpts(self, block: Block, rows: dict[int, np.ndarray], pool: ThreadPool | None) -> Excerpts:
        """Holds only these rows of a block, as in `Excerpts`. With a pool, it starts to read them."""
        excerpts = Excerpts(block, rows, self._read, pool)
        with self._lock:
            self._excerpts[block] = (*self._excerpts.get(block, ()), excerpts)
        return excerpts

    def release_excerpt(self, excerpts: Excerpts, key: int) -> None:
        """Lets go of one of the excerpts."""
        block = excerpts.block
        with self._lock:
            if excerpts.drop(key):
                return
            if others := tuple(each for each in self._excerpts.pop(block, ()) if each is not excerpts):
                self._excerpts[block] = others

    def all_held(self, stored: Stored, numbers: np.ndarray) -> list[RowMajor] | None:
        """Returns these blocks, if plans hold them all. One that is loaded already costs no line of Python."""
        found = list(map(self._held.get, zip(itertools.repeat(stored), numbers.tolist())))  # type: ignore[arg-type]
        if not all(found):
            missing = {place: Block(stored, int(numbers[place])) for place, rows in enumerate(found) if not rows}
            if not all(map(self.holds, missing.values())):
                return None
            for place, block in missing.items():
                found[place] = self.get(block)
        return found  # type: ignore[return-value]

    def find(self, block: Block, rows: np.ndarray) -> tuple[RowMajor, np.ndarray]:
        """Returns what has these rows of a block, and their places there."""
        if block not in self._held:
            for excerpts in self._excerpts.get(block, ()):
                if found := excerpts.find(rows):
                    return found
        return self.get(block), rows

    def find_little(self, block: Block, rows: np.ndarray) -> tuple[RowMajor, np.ndarray]:
        """Does `find`, but of a whole block that no plan holds it returns only these rows, so that the rest can go."""
        found, places = self.find(block, rows)
        is_whole = places is rows
        return (found.excerpt(rows), np.arange(len(rows))) if is_whole and not self.holds(block) else (found, places)

    def prefetch(self, block: Block, pool: ThreadPool) -> None:
        """Starts to load a held block. If that fails, so does each `get` until the block is let go."""
        with self._lock:
            if block not in self._loads:
                self._loads[block] = pool.submit(self._read, block)

    def get(self, block: Block) -> RowMajor:
        """Returns all the rows of a block."""
        if rows := self._held.get(block):
            return rows
        with self._lock:
            if block in self._recent:
                return self._recent[block]
            loading = self._loads.get(block)
            if loading is None:
                ours: Future[RowMajor] = Future()
                self._loads[block] = ours
        rows = self._load_now(block, ours) if loading is None else result(loading)
        with self._lock:
            if self.holds(block):
                self._held[block] = rows
        return rows

    def _read(self, block: Block) -> RowMajor:
        return RowMajor.of(self._load(block))

    def _load_now(self, block: Block, future: Future[RowMajor]) -> RowMajor:
        """Loads a block on this thread. Other threads that want it meanwhile wait on `future`."""
        try:
            rows = self._read(block)
        except BaseException as error:
            with self._lock:
                self._loads.pop(block, None)
            future.set_exception(error)
            raise
        future.set_result(rows)
        with self._lock:
            if not self.holds(block):
                self._loads.pop(block, None)
                self._unplanned += 1
                if self._recent.maxsize:
                    self._recent[block] = rows
        return rows
