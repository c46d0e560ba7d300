"""A *chunk* is a host's rows of several steps, planned and gathered in one go."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from jaxshard._common.integers import firsts, groups, run_starts
from jaxshard._plan.stream import Rows, Stream
from jaxshard._views.fetch import Request
from jaxshard._views.footprint import BlockSet, Footprint, cached_bytes
from jaxshard._views.view import Stored


@dataclasses.dataclass(frozen=True)
class Chunk:
    """`steps` steps from `position`. Its rows, requests and blocks are worked out on first use."""

    stream: Stream
    footprints: Sequence[Footprint]
    host_rows: np.ndarray
    position: int
    steps: int
    planned: Rows | None = dataclasses.field(default=None, kw_only=True)  # Its rows, if they are known already.

    def __len__(self) -> int:
        return len(self.rows) if self.stream.grouped else self.steps * len(self.host_rows)

    @property
    def spans(self) -> list[slice]:
        """Returns where each step is among its rows."""
        size = len(self.host_rows)
        starts = run_starts(self.rows.steps(size)).tolist() if self.stream.grouped else range(0, len(self), size)
        return [slice(*edges) for edges in itertools.pairwise([*starts, len(self)])]

    def step(self, number: int) -> Self:
        """Returns a chunk of just one of its steps."""
        return dataclasses.replace(self, position=self.stream.after(self.position, number), steps=1, planned=None)

    @property
    def end(self) -> int:
        """Returns the position after it."""
        return self.stream.after(self.position, self.steps)

    @functools.cached_property
    def rows(self) -> Rows:
        return self.planned or self.stream.rows(self.position, self.steps, self.host_rows)

    @property
    def real(self) -> np.ndarray:
        """Returns, for each row, whether it is not padding. Most chunks need no `rows` to tell."""
        padded = self.stream.grouped or self.end < self.position + self.steps * self.stream.batch_size
        return self.rows.real if padded else np.ones(len(self), bool)

    @property
    def lanes(self) -> dict[int, np.ndarray]:
        """Returns, by part, the lanes that the rows come from, with repeats."""
        return {part: self.rows.lane[where] for part, where in groups(self.rows.part)}

    @functools.cached_property
    def requests(self) -> list[tuple[int, Any, Request]]:
        """Returns each part's number, an index of its rows, ascending, and the request for them."""
        rows = self.rows
        return [
            (part, where, Request(self.footprints[part].view, rows.ids[where], rows.epoch[where]))
            for part, where in groups(rows.part)
        ]

    @functools.cached_property
    def blocks(self) -> dict[Stored, np.ndarray]:
        """Returns the numbers of the blocks that must be read whole, each once, in the order of first use."""
        found: dict[Stored, list[np.ndarray]] = {}
        for _, _, request in self.requests:
            for stored, numbers in request.blocks:
                found.setdefault(stored, []).append(numbers)
        return {stored: each[0] if len(each) == 1 else firsts(np.concatenate(each)) for stored, each in found.items()}

    @functools.cached_property
    def block_bytes(self) -> int:
        """Returns the memory of those blocks, by what their files say."""
        return int(cached_bytes(self.blocks).sum())

    def blocks_under(self, part: int, blocks: np.ndarray) -> BlockSet:
        """Returns the stored blocks that later chunks would read for some of a part's own blocks."""
        return self.footprints[part].under(blocks)
