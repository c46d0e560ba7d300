"""A *chunk* is a host's rows of several steps, planned and gathered in one go."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from jaxshard._plan.decks import Deal, Decks
from jaxshard._plan.footprint import Footprint, Key
from jaxshard._plan.stream import Rows, Stream
from jaxshard.shuffle._order import groups


def _sorted(ids: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Both, by id. Sorting one array that holds the two is faster than `argsort`."""
    bits = int(places[-1]).bit_length()
    if int(ids.max()).bit_length() + bits > 63:
        return np.sort(ids), places[np.argsort(ids)]
    both = np.sort(ids << bits | places)
    return both >> bits, both & (1 << bits) - 1


@dataclasses.dataclass(frozen=True)
class Chunk:
    """Each fact is worked out on first use. With decks, most chunks never need their record ids."""

    stream: Stream
    footprints: Sequence[Footprint]
    decks: Decks | None
    host_rows: np.ndarray
    position: int
    steps: int

    def __len__(self) -> int:
        return self.steps * len(self.host_rows)

    def step(self, number: int) -> "Chunk":
        return dataclasses.replace(self, position=self.stream.after(self.position, number), steps=1)

    @functools.cached_property
    def rows(self) -> Rows:
        return self.stream.rows(self.position, self.steps, self.host_rows)

    @functools.cached_property
    def deal(self) -> Deal | None:
        if self.decks is None:
            return None
        return self.decks.regular(self.position, self.steps, self.host_rows) or self.decks.irregular(self.rows)

    @property
    def real(self) -> np.ndarray:
        padded = self.stream.after(self.position, self.steps) < self.position + self.steps * self.stream.batch_size
        return self.rows.real if padded else np.ones(len(self), bool)

    @property
    def lanes(self) -> dict[int, np.ndarray]:
        """By part, the lanes that the rows come from, with repeats."""
        if self.deal:
            return {0: self.deal.lanes}
        return {part: self.rows.lane[where] for part, where in groups(self.rows.part)}

    @functools.cached_property
    def stored_ids(self) -> np.ndarray:
        ids = np.empty_like(self.rows.ids)
        for part, where in groups(self.rows.part):
            ids[where] = self.footprints[part].stored_ids(self.rows.ids[where])
        return ids

    @functools.cached_property
    def rows_by_block(self) -> dict[Key, np.ndarray]:
        """In the order of first use, the rows that each cached block serves, sorted by stored id."""
        places, blocks = np.arange(len(self)), []
        for part, where in groups(self.rows.part):
            if (footprint := self.footprints[part]).cached:
                ids, ours = _sorted(self.stored_ids[where], places[where])
                first, last = footprint.blocks_of(ids[[0, -1]]).tolist()
                numbers = np.arange(first, last + 1) if last - first < len(ids) else np.unique(footprint.blocks_of(ids))
                cuts = np.append(np.searchsorted(ids, footprint.stored_starts[numbers]), len(ids))
                used = np.flatnonzero(np.diff(cuts))
                facts = np.minimum.reduceat(ours, cuts[used]), numbers[used], cuts[used], cuts[used + 1]
                blocks += [(use, Key(part, n), ours[a:b]) for use, n, a, b in np.stack(facts, 1).tolist()]
        return {key: ours for _, key, ours in sorted(blocks)}

    @functools.cached_property
    def blocks(self) -> list[Key]:
        """The cached blocks that the rows need."""
        return list(dict.fromkeys(key for key, _, _ in self.deal.spans) if self.deal else self.rows_by_block)
