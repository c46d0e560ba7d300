"""Index pages in memory, for formats whose local records are read singly. An entry is three uint32s of the format's."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

Page = tuple[np.ndarray, np.ndarray]  # Entries by record and field, and keys as fixed-width bytes.


class PageTable:
    """The pages of recently used blocks in two arrays, so that many records are looked up in one step."""

    def __init__(self, block_sizes: np.ndarray, fields: int, key_width: int, most_bytes: int) -> None:
        self._arguments = block_sizes, fields, key_width, most_bytes
        self._sizes = block_sizes
        self._lock = threading.Lock()
        capacity = min(most_bytes // max(12 * fields + key_width, 1), int(block_sizes.sum()))
        self._entries = np.empty((capacity, fields, 3), np.uint32)  # Memory is taken only as these fill.
        self._keys = np.empty(capacity if key_width else 0, f"S{max(key_width, 1)}")
        self._slots = np.full(len(block_sizes), -1)  # By block, where its page starts in those, or -1.
        self._used = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return PageTable, self._arguments

    def look_up(self, blocks: np.ndarray, ranks: np.ndarray, load: Callable[[int], Page]) -> Page | None:
        """The entries and keys of the given rank in each block. None if those blocks cannot all be held."""
        with self._lock:
            missing = np.unique(blocks[self._slots[blocks] < 0])
            if self._used + self._sizes[missing].sum() > len(self._entries):
                missing = np.unique(blocks)  # There is no room, so it starts afresh with just these.
                if self._sizes[missing].sum() > len(self._entries):
                    return None
                self._slots[:] = -1
                self._used = 0
            for block in missing.tolist():
                entries, keys = load(block)
                self._entries[self._used : self._used + len(entries)] = entries
                if len(self._keys):
                    self._keys[self._used : self._used + len(entries)] = keys
                self._slots[block] = self._used
                self._used = self._used + len(entries)
            slots = self._slots[blocks] + ranks
            return self._entries.take(slots, 0), self._keys[slots] if len(self._keys) else self._keys
