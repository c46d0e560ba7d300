"""The one kind of block cache."""

import threading
from collections.abc import Callable, Collection, Hashable
from concurrent.futures import Future
from typing import Any

import cachetools

from jaxshard._columns import Columns
from jaxshard._fetch.view import Block
from jaxshard._sizing import memory_of
from jaxshard._threads import ThreadPool, result


class BlockCache:
    """Loads a block once, however many threads ask for it. It pickles as empty.

    A block that a plan *holds* stays until that plan lets it go. Of the others, the most recently used stay, up to
    `recent_bytes`.
    """

    def __init__(self, recent_bytes: int = 0, load: Callable[[Block], Columns] = Block.load) -> None:
        self._load = load
        self._lock = threading.RLock()  # The garbage collector can end a plan at any moment.
        self._plans: dict[Hashable, Collection[Block]] = {}
        self._loads: dict[Block, Future[Columns]] = {}  # Under way, or held.
        # No block weighs more than the limit, so the latest one is always kept.
        self._recent: cachetools.LRUCache[Block, Columns]
        self._recent = cachetools.LRUCache(recent_bytes, lambda columns: min(memory_of(columns), recent_bytes))
        self._unplanned = 0  # The loads of blocks that no plan held.

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockCache, (self._recent.maxsize, self._load)

    @property
    def evictions(self) -> int:
        """How many blocks that no plan held were loaded, and are gone again."""
        return self._unplanned - len(self._recent)

    def holds(self, block: Block) -> bool:
        """Whether a plan holds the block, loaded or not."""
        return any(block in blocks for blocks in list(self._plans.values()))

    def hold(self, blocks: Collection[Block], plan: Hashable = None) -> None:
        """From now on, `plan` holds these blocks and no others. None is read until it is asked for."""
        with self._lock:
            released = self._plans.pop(plan, frozenset())
            if blocks:
                self._plans[plan] = blocks = frozenset(blocks)
            for block in released:
                if block not in blocks and not self.holds(block):
                    self._loads.pop(block, None)

    def prefetch(self, block: Block, pool: ThreadPool) -> None:
        """Starts to load a held block. If that fails, so does each `get` until the block is let go."""
        with self._lock:
            if block not in self._loads:
                self._loads[block] = pool.submit(self._load, block)

    def get(self, block: Block) -> Columns:
        """The block's columns, which must not be changed."""
        with self._lock:
            if block in self._recent:
                return self._recent[block]
            loading = self._loads.get(block)
            if loading is None:
                ours: Future[Columns] = Future()
                self._loads[block] = ours
        return self._load_now(block, ours) if loading is None else result(loading)

    def _load_now(self, block: Block, future: Future[Columns]) -> Columns:
        """Loads a block on this thread. Other threads that want it meanwhile wait on `future`."""
        try:
            columns = self._load(block)
        except BaseException as error:
            with self._lock:
                self._loads.pop(block, None)
            future.set_exception(error)
            raise
        future.set_result(columns)
        with self._lock:
            if not self.holds(block):
                self._loads.pop(block, None)
                self._unplanned += 1
                if self._recent.maxsize:
                    self._recent[block] = columns
        return columns
