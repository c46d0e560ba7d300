"""Which source of a mixture each position draws from, and how far each source has got.

A *phase* is a run of positions with the same shares. A source's *cursor* is its own position: the number of records
that it has given.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxshard._integers import groups
from jaxshard._plan import by_source, interleave
from jaxshard._plan.shares import Shares

SPREAD = "spread"
BY_SOURCE = "by_source"
LAYOUTS = {SPREAD: interleave, BY_SOURCE: by_source}  # How the sources take turns in each.


@dataclasses.dataclass(frozen=True)
class Phase:
    """A run of positions with the same shares."""

    start: int
    shares: Shares
    cursors: np.ndarray  # At `start`.
    layout: str

    def cursors_at(self, position: int) -> np.ndarray:
        return self.cursors + _counts(self.layout, self.shares, position - self.start)


def _counts(layout: str, shares: Shares, place: int) -> np.ndarray:
    return np.asarray(LAYOUTS[layout].counts(shares, place))


class Blend:
    """A curriculum of shares, continued from the given cursors at `position`.

    `origin` is where the shares in force at `position` began; it defaults to the start of that phase.
    """

    def __init__(
        self,
        curriculum: Sequence[tuple[int, Shares]],
        position: int = 0,
        cursors: Sequence[int] | None = None,
        origin: int | None = None,
        *,
        layout: str = SPREAD,
    ) -> None:
        self.curriculum = curriculum
        self.layout = layout
        start, shares = [entry for entry in curriculum if entry[0] <= position][-1]
        start = start if origin is None else origin
        at_start = np.array(cursors or [0] * len(shares)) - _counts(layout, shares, position - start)
        self._later = [entry for entry in curriculum if entry[0] > position]
        self._starts = np.array([start, *(later for later, _ in self._later)])
        self._phases = {0: Phase(start, shares, at_start, layout)}  # Each is worked out when it is reached.

    def _phase(self, number: int) -> Phase:
        for known in range(len(self._phases) - 1, number):
            start, shares = self._later[known]
            self._phases[known + 1] = Phase(start, shares, self._phases[known].cursors_at(start), self.layout)
        return self._phases[number]

    @property
    def first_shares(self) -> Shares:
        return self._phases[0].shares

    @property
    def shares_ahead(self) -> list[Shares]:
        """`first_shares` and those of each later phase."""
        return [self.first_shares, *(shares for _, shares in self._later)]

    def phase(self, position: int) -> Phase:
        """The phase that holds `position`."""
        return self._phase(int(np.searchsorted(self._starts, position, "right")) - 1)

    def deal(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each position's source, and its position in that source's own stream."""
        source = np.empty_like(positions)
        cursor = np.empty_like(positions)
        for number, where in groups(np.searchsorted(self._starts, positions, "right") - 1):
            phase = self._phase(number)
            chosen, earlier = LAYOUTS[self.layout].draws(phase.shares, positions[where] - phase.start)
            source[where] = chosen
            cursor[where] = phase.cursors[chosen] + earlier
        return source, cursor
