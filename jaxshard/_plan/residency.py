"""Which blocks a host holds. The loader obeys these decisions, and the lab runs them to make its forecasts."""

import collections
from collections.abc import Callable

from jaxshard._plan.chunk import Chunk
from jaxshard._plan.footprint import Key
from jaxshard._plan.share import Kept


class Residency:
    """Blocks arrive when a planned chunk needs them and leave after their last use, or when `memory` is short."""

    def __init__(self, memory: int, ahead: int, block_bytes: Callable[[Key], int]) -> None:
        self._memory, self._ahead, self._block_bytes = memory, ahead, block_bytes
        self._window: collections.deque[list[Key]] = collections.deque()
        self._uses: dict[Key, int] = {}  # By the chunks in the window.
        self._idle: dict[Key, None] = {}  # Held but not in use, least recently used first.
        self.held: dict[Key, int] = {}
        self.bytes = self.peak_bytes = self.peak_blocks = 0
        self.evictions = 0  # Blocks given up, or never held, for want of memory.

    def has_room(self, chunk: Chunk) -> bool:
        """Whether `chunk` can be admitted without retiring an earlier one first."""
        if not self._window:
            return True
        needed = sum(self._size(key) for key in self._uses.keys() | chunk.blocks)
        return len(self._window) < self._ahead and needed <= self._memory

    def retire(self) -> None:
        """The oldest chunk has been consumed."""
        for key in self._window.popleft():
            self._uses[key] -= 1
            if not self._uses[key]:
                del self._uses[key]
                self._idle[key] = None

    def admit(self, chunk: Chunk, kept: Kept) -> list[Key]:
        """Updates `held`, and gives the blocks to fetch. Blocks of the chunk that stay out are read in passing."""
        keys = list(chunk.blocks)
        passing = 0
        if sum(map(self._size, keys)) > self._memory:
            passing = max(map(self._size, keys))
            keys = self._fitting(sorted(keys, key=lambda key: key not in self.held), self._memory - passing)
            self.evictions += len(chunk.blocks) - len(keys)
        for key in keys:
            self._idle.pop(key, None)
            self._uses[key] = self._uses.get(key, 0) + 1
        self._window.append(keys)

        epoch = min((key.epoch or 0 for key in chunk.blocks), default=0)
        for key in list(self._idle):
            past = key.epoch is not None and key.epoch < epoch
            if past or (key.part in kept and key.block not in kept[key.part]):
                self._drop(key)
        new = {key: self._size(key) for key in keys if key not in self.held}
        self.held.update(new)
        self.bytes += sum(new.values())
        while self.bytes + passing > self._memory and self._idle:
            self._drop(next(iter(self._idle)))
            self.evictions += 1
        self.peak_bytes = max(self.peak_bytes, self.bytes + passing)
        self.peak_blocks = max(self.peak_blocks, len(self.held) + bool(passing))
        return list(new)

    def grow(self, key: Key, size: int) -> None:
        """A block turned out larger than its file said."""
        if size > self.held.get(key, size):
            self.bytes += size - self.held[key]
            self.held[key] = size
            self.peak_bytes = max(self.peak_bytes, self.bytes)

    def _size(self, key: Key) -> int:
        return self.held[key] if key in self.held else self._block_bytes(key)

    def _fitting(self, keys: list[Key], room: int) -> list[Key]:
        for count, key in enumerate(keys):
            room -= self._size(key)
            if room < 0:
                return keys[:count]
        return keys

    def _drop(self, key: Key) -> None:
        del self._idle[key]
        self.bytes -= self.held.pop(key)
