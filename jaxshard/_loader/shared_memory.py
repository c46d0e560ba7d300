"""Hands large arrays from worker processes to their parent through shared memory, so that it copies nothing.

A *slot* holds one step. It is a file with no name, so no kill leaves it behind, and it is not in /dev/shm, which a
container may limit to 64 MB. Each worker writes its rows in their place, and the batch is a view of the slot.
"""

import collections
import dataclasses
import math
import mmap
import os
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxshard._common.columns import allocate
from jaxshard._common.machine import unnamed_file

SLOTS = 12  # Those that are never needed take no memory.
# Smaller arrays are pickled. Training loops often keep labels and ids, and each would tie up a slot.
_LEAST_BYTES = 128 << 10
_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork)


@dataclasses.dataclass(frozen=True)
class InSlot:
    """Stands in a batch for a column that lies in the slot. The shape is that of all the workers' rows."""

    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def stop(self) -> int:
        return self.offset + math.prod(self.shape) * self.dtype.itemsize


def write(descriptor: int, batch: dict[Any, np.ndarray], first_row: int, all_rows: int) -> dict[Any, Any]:
    """Moves a worker's rows of the large columns to a slot. Every worker lays the slot out alike."""
    sent: dict[Any, Any] = dict(batch)
    offset = 0
    for field, column in batch.items():
        row_bytes = column.nbytes // len(column)
        if not column.dtype.hasobject and row_bytes * all_rows >= _LEAST_BYTES:
            place = InSlot(offset, (all_rows, *column.shape[1:]), column.dtype)
            sent[field] = place
            _write_all(descriptor, np.ravel(column).view(np.uint8), offset + first_row * row_bytes)
            offset = math.ceil(place.stop / mmap.PAGESIZE) * mmap.PAGESIZE
    return sent


def _write_all(descriptor: int, data: np.ndarray, offset: int) -> None:
    done = 0
    while done < len(data):
        done += os.pwrite(descriptor, data[done:].data, offset + done)


class Slots:
    """The parent's side. A slot is written again only when nothing refers to its last batch."""

    def __init__(self) -> None:
        self.descriptors: list[int] = []
        self._maps: dict[int, mmap.mmap] = {}
        try:
            for _ in range(SLOTS):
                self.descriptors.append(unnamed_file("jaxshard-batch"))
        except OSError:
            self.close()
            raise
        self._free = collections.deque(self.descriptors)

    def take(self) -> int:
        """Returns a slot that may be written. `columns` always leaves one free."""
        return self._free.pop()

    def columns(self, slot: int, places: Sequence[InSlot]) -> list[np.ndarray]:
        """Returns the arrays in a slot, as views of it unless the user's batches hold all the other slots."""
        if not places:
            self._free.append(slot)
            return []
        size = max(place.stop for place in places)
        if len(self._maps.get(slot, b"")) < size:
            self._maps[slot] = mmap.mmap(slot, size)
        data = np.frombuffer(self._maps[slot], np.uint8, size)
        if self._free:
            weakref.finalize(data, _release, self._free, slot, _forks)
        else:
            shared = data
            data = allocate((size,), data.dtype)
            data[:] = shared
            self._free.append(slot)
        return [data[place.offset : place.stop].view(place.dtype).reshape(place.shape) for place in places]

    def close(self) -> None:
        """Batches that are still held stay valid, since each keeps its map alive."""
        self._maps.clear()
        while self.descriptors:
            os.close(self.descriptors.pop())


def _release(free: collections.deque[int], slot: int, forks: int) -> None:
    if forks == _forks:  # Otherwise a forked child may still have the batch.
        free.append(slot)
