"""Which blocks a host holds. The loader and the sampler obey these decisions, and the lab forecasts from them."""

import collections

from jaxshard._fetch.view import Block
from jaxshard._plan.chunk import Chunk
from jaxshard._plan.host import Keep


class Residency:
    """Blocks arrive when a planned chunk needs them and leave after their last use, or when `memory` is short.

    A chunk is *admitted* when it is planned, and *retired* when it is consumed. At most `ahead` are in between.
    """

    def __init__(self, memory: int, ahead: int) -> None:
        self._memory = memory
        self._ahead = ahead
        self._admitted: collections.deque[list[Block]] = collections.deque()  # Each chunk's, until it is retired.
        self._uses: dict[Block, int] = {}  # How many admitted chunks need each block.
        self._idle: dict[Block, None] = {}  # Held but not in use, least recently used first.
        self.held: dict[Block, int] = {}  # With their sizes.
        self.bytes = self.peak_bytes = 0
        self.evictions = 0  # Blocks given up, or never held, for want of memory.

    def has_room(self, chunk: Chunk) -> bool:
        """Whether `chunk` can be admitted without retiring an earlier one first."""
        if not self._admitted:
            return True
        needed = sum(map(self._size, self._uses.keys() | chunk.blocks))
        return len(self._admitted) < self._ahead and needed <= self._memory

    def retire(self) -> None:
        """Notes that the oldest chunk has been consumed. Its blocks stay until the next `admit` decides."""
        for block in self._admitted.popleft():
            self._uses[block] -= 1
            if not self._uses[block]:
                del self._uses[block]
                self._idle[block] = None

    def admit(self, chunk: Chunk, keep: Keep) -> list[Block]:
        """Updates `held`, and gives the blocks to fetch.

        If the chunk's blocks do not all fit, the rest are read one at a time and never held. Room is left for that one.
        """
        blocks = list(chunk.blocks)
        room_for_one = 0
        if sum(map(self._size, blocks)) > self._memory:
            room_for_one = max(map(self._size, blocks))
            blocks = self._fitting(
                sorted(blocks, key=lambda block: block not in self.held), self._memory - room_for_one
            )
            self.evictions += len(chunk.blocks) - len(blocks)
        for block in blocks:
            self._idle.pop(block, None)
            self._uses[block] = self._uses.get(block, 0) + 1
        self._admitted.append(blocks)

        for block in list(self._idle):
            if not keep(block):
                self._drop(block)
        new = {block: self._size(block) for block in blocks if block not in self.held}
        self.held.update(new)
        self.bytes += sum(new.values())
        while self.bytes + room_for_one > self._memory and self._idle:
            self._drop(next(iter(self._idle)))
            self.evictions += 1
        self.peak_bytes = max(self.peak_bytes, self.bytes + room_for_one)
        return list(new)

    def advance(self, chunk: Chunk, keep: Keep) -> list[Block]:
        """Retires as many chunks as need be, and admits one. It is for callers that have no consumer to wait for."""
        while not self.has_room(chunk):
            self.retire()
        return self.admit(chunk, keep)

    def grow(self, block: Block, size: int) -> None:
        """Notes a block's size once it is read, if that is more than its file said."""
        if size > self.held.get(block, size):
            self.bytes += size - self.held[block]
            self.held[block] = size
            self.peak_bytes = max(self.peak_bytes, self.bytes)

    def _size(self, block: Block) -> int:
        return self.held.get(block) or block.memory_bytes

    def _fitting(self, blocks: list[Block], room: int) -> list[Block]:
        """As many of the first blocks as fit in `room`."""
        for count, block in enumerate(blocks):
            room -= self._size(block)
            if room < 0:
                return blocks[:count]
        return blocks

    def _drop(self, block: Block) -> None:
        del self._idle[block]
        self.bytes -= self.held.pop(block)
