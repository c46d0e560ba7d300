"""A host's future: how far ahead to work, and its chunks."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from jaxshard._plan.chunk import Chunk
from jaxshard._plan.decks import Decks
from jaxshard._plan.footprint import Footprint, Key
from jaxshard._plan.stream import Stream

Kept = dict[int, set[int]]  # By part, the blocks worth keeping. A part that is absent keeps them all.

_CHUNK_BYTES = 32 << 20
_CHUNK_ROWS = 1 << 18
_SINGLE_READS = 1 << 14  # Rows in a chunk of records that are read one by one.
_TRANSFORMED_ROWS = 1 << 10
_AHEAD_ROWS = 1 << 22
_REMOTE_BLOCKS, _REMOTE_BYTES = 64, 256 << 20  # What it takes to hide an object store's latency.
_REMOTE_READS = 48  # Blocks in flight.


@dataclasses.dataclass(frozen=True)
class Pace:
    chunk_steps: int
    working: int  # Chunks being turned into batches.
    ahead: int  # Chunks whose blocks are fetched and held, the working ones included.


@dataclasses.dataclass(frozen=True)
class Share:
    """One host's, or one worker process's, rows of a stream."""

    stream: Stream
    footprints: Sequence[Footprint]
    rows: np.ndarray
    memory: int

    @functools.cached_property
    def decks(self) -> Decks | None:
        return Decks.if_faster(self.stream, self.footprints)

    def open_blocks(self, part: int) -> np.ndarray:
        """The stored blocks of a part that these rows need at once, in the middle of an epoch."""
        footprint, order = self.footprints[part], self.stream.orders[part]
        blocks = order.open_blocks(order.records // 2, self.stream.lanes_of(part, self.rows))
        return footprint.used_blocks if blocks is None else np.unique(footprint.stored_block[blocks])

    def readers(self, threads: int) -> int:
        """How many threads read blocks. The allocator keeps about two blocks for each, so `memory` limits them too."""
        cached = [footprint for footprint in self.footprints if footprint.cached]
        block_bytes = max([1.0, *(footprint.memory_bytes[footprint.used_blocks].mean() for footprint in cached)])
        wanted = max(threads, _REMOTE_READS) if any(footprint.remote for footprint in cached) else threads
        return min(wanted, max(int(self.memory / block_bytes / 4), 2))

    def pace(self, threads: int, transformed_bytes: int | None = None) -> Pace:
        """How far to work ahead. `transformed_bytes` is the size of a row that per-record transforms make."""
        most = float(_CHUNK_ROWS if transformed_bytes is None else _TRANSFORMED_ROWS)
        most = min(most, _CHUNK_BYTES / max(transformed_bytes or 1, 1))
        ahead_rows = 0.0
        working = min(threads, 4) + 1
        for part, footprint in enumerate(self.footprints):
            records = self.stream.orders[part].records
            most = min(
                most, min(_CHUNK_BYTES, self.memory / 8 / working) / max(footprint.record_bytes * footprint.growth, 1)
            )
            if len(self.footprints) == 1:
                most = min(most, records * len(self.rows) / self.stream.batch_size)
            if not footprint.cached:
                most = min(most, _SINGLE_READS)
                continue
            blocks = self.open_blocks(part)
            block_rows = records / len(footprint.used_blocks)
            block_bytes = max(float(footprint.memory_bytes[footprint.used_blocks].mean()), 1)
            spare = max(self.memory / len(self.footprints) / block_bytes - len(blocks), 0)
            # Gathering pays a fixed price for each open block, so take a good part of each, if memory has the room.
            chunk_blocks = max(1, len(blocks) / 4)
            if len(blocks) < len(footprint.used_blocks):
                chunk_blocks = min(chunk_blocks, spare / (working + 1))
            most = min(most, chunk_blocks * block_rows)
            wanted = min(_REMOTE_BLOCKS, max(_REMOTE_BYTES / block_bytes, 4)) if footprint.remote else 0
            ahead_rows += min(max(wanted, min(threads, 16)), spare) * block_rows
        steps = min(max(int(most) // len(self.rows), 1), 256)
        if transformed_bytes is not None:  # Every thread needs a few rows of its own to transform.
            working = max(3, math.ceil(32 * threads / (steps * len(self.rows))) + 1)
        return Pace(steps, working, working + max(1, math.ceil(min(ahead_rows, _AHEAD_ROWS) / steps / len(self.rows))))

    def chunks(self, position: int, steps: int | None, chunk_steps: int) -> Iterator[tuple[Chunk, Kept]]:
        """The chunks of `steps` steps (None: for ever) from `position`, each with what to keep after it."""
        seen = [np.zeros(order.lanes, bool) for order in self.stream.orders]
        while steps is None or steps > 0:
            count = chunk_steps if steps is None else min(chunk_steps, steps)
            chunk = Chunk(self.stream, self.footprints, self.decks, self.rows, position, count)
            if count > 1 and sum(map(self.block_bytes, chunk.blocks)) > self.memory:
                chunk_steps = count // 2
                continue
            for part, lanes in chunk.lanes.items():
                seen[part][lanes] = True
            position = self.stream.after(position, count)
            yield chunk, self._kept(position, seen)
            steps = None if steps is None else steps - count

    def block_bytes(self, key: Key) -> int:
        return int(self.footprints[key.part].memory_bytes[key.block])

    def _kept(self, position: int, seen: list[np.ndarray]) -> Kept:
        kept = {}
        for part, cursor in enumerate(self.stream.cursors(position)):
            footprint = self.footprints[part]
            if footprint.cached and not footprint.scattered:
                blocks = self.stream.orders[part].kept_blocks(cursor, np.flatnonzero(seen[part]))
                if blocks is not None:
                    kept[part] = set(footprint.stored_block[blocks].tolist())
        return kept
