"""What the planner knows of a source: how its blocks are stored and what they cost."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Key(NamedTuple):
    """A stored block in the cache."""

    part: int
    block: int
    epoch: int | None = None  # If it is held as a deck.


def _same(ids: np.ndarray) -> np.ndarray:
    return ids


@dataclasses.dataclass(frozen=True)
class Footprint:
    """A subset has blocks of its own for the schedule, but is read through the *stored* blocks of its base."""

    block_sizes: np.ndarray
    stored_block: np.ndarray  # For each of the source's own blocks.
    stored_sizes: np.ndarray  # Records, by stored block, as are the next three.
    memory_bytes: np.ndarray
    read_bytes: np.ndarray
    requests: np.ndarray
    data_bytes: int | None  # Uncompressed, of all fields. None for a user's own source.
    cached: bool  # Whether whole blocks are read and held; otherwise records are read singly.
    remote: bool = False
    growth: float = 1  # A record's bytes once it is gathered, over those in its block.
    stored_ids: Callable[[np.ndarray], np.ndarray] = _same

    @functools.cached_property
    def stored_starts(self) -> np.ndarray:
        return np.cumsum(self.stored_sizes) - self.stored_sizes

    @functools.cached_property
    def used_blocks(self) -> np.ndarray:
        return np.flatnonzero(np.bincount(self.stored_block))

    @property
    def scattered(self) -> bool:
        """Whether the source leaves a stored block and comes back to it, as a `select` in random order does."""
        return len(self.used_blocks) < len(self.stored_block)

    @functools.cached_property
    def record_bytes(self) -> float:
        return float(self.memory_bytes.sum() / self.stored_sizes.sum())

    def blocks_of(self, stored_ids: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.stored_starts, stored_ids, "right") - 1
