"""Defines how far some rows are from a perfect mix, and the limit up to which that counts as mixing well.

A *distance* is the total variation between some rows' labels and the data set's. Its size says little alone: with far
more classes than rows it is near 1 for any order. So the limit is not a multiple of a true shuffle's distance, but the
distance of somewhat fewer rows that are drawn at random. A distance is *worth* the random rows that would have it.
"""

import bisect
import dataclasses
import math

import numpy as np

_LEAST_WORTH = 3 / 5  # Of a group's rows. Below it, Fashion-MNIST loses accuracy: see benchmarks/README.md.
_CHANCE = 4  # Standard errors, by which the mean of a few groups may miss what is expected of them.
_SIMULATED_GROUPS = 64
_SIMULATED_ROWS = 1 << 18
_ROUNDING = 1e-9
_NEIGHBOURS_DIFFER = 0.9  # Of as often as under a true shuffle.


def tallies(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the row, value and count of each distinct value in each row."""
    ordered = np.sort(rows, axis=1)
    starts = np.flatnonzero(np.diff(ordered, prepend=-1, axis=1))
    return starts // rows.shape[1], ordered.ravel()[starts], np.diff(starts, append=rows.size)


def distances(classes: np.ndarray, size: int, shares: np.ndarray) -> np.ndarray:
    """Returns the distance of each group of `size` consecutive rows. `shares` are the classes' in the data set."""
    group, label, count = tallies(classes.reshape(-1, size))
    return np.bincount(group, np.maximum(count / size - shares[label], 0))


class RandomRows:
    """Tells what to expect of rows that are drawn independently, from classes with these shares."""

    def __init__(self, shares: np.ndarray) -> None:
        self._shares = shares
        self._distinct, self._times = np.unique(shares[(shares > 0) & (shares < 1)], return_counts=True)
        self._deviations: dict[int, float] = {}

    def distance(self, rows: int) -> float:
        """Returns their mean distance, by de Moivre's formula for the mean absolute deviation of a binomial."""
        share = self._distinct
        above = np.minimum(np.floor(rows * share) + 1, rows)
        counts, which = np.unique(above, return_inverse=True)
        ways = np.array([math.lgamma(rows + 1) - math.lgamma(k) - math.lgamma(rows - k + 1) for k in counts.tolist()])
        terms = np.exp(ways[which] + above * np.log(share) + (rows - above + 1) * np.log1p(-share))
        return float(terms @ self._times / rows)

    def worth(self, distance: float, most: int) -> int:
        """Returns the most rows, from 1 to `most`, whose mean distance is still at least this."""
        return max(bisect.bisect(range(1, most + 1), _ROUNDING - distance, key=lambda rows: -self.distance(rows)), 1)

    def limit(self, rows: int, groups: int) -> float:
        """Returns the limit on the mean distance of some groups. With few, it is raised out of the reach of chance."""
        if rows not in self._deviations:
            count = int(np.clip(_SIMULATED_ROWS // rows, 4, _SIMULATED_GROUPS))
            drawn = np.random.default_rng(0).choice(len(self._shares), count * rows, p=self._shares)
            self._deviations[rows] = float(distances(drawn, rows, self._shares).std(ddof=1))
        by_chance = self.distance(rows) + _CHANCE * self._deviations[rows] / math.sqrt(groups)
        return max(self.distance(max(int(rows * _LEAST_WORTH), 1)), by_chance) + _ROUNDING

    def neighbour_limit(self, pairs: int) -> float:
        """Returns the limit on the share of neighbouring rows that have the same class."""
        same = float(self._shares @ self._shares)
        by_chance = same + _CHANCE * math.sqrt(max(same * (1 - same), 0) / max(pairs, 1))
        return min(max(1 - _NEIGHBOURS_DIFFER * (1 - same), by_chance), 1) + _ROUNDING


@dataclasses.dataclass(frozen=True)
class Check:
    """Holds a figure of which less is better, beside a true shuffle's. Every verdict is this one comparison."""

    figure: float
    true_shuffle: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.figure <= self.limit


def shown(*figures: float) -> list[str]:
    """Returns figures with three decimals, or with as many more as it takes to tell each from the last, a limit."""
    for digits in range(3, 7):
        *texts, limit = (f"{figure:.{digits}f}" for figure in figures)
        if all(text != limit or figure <= figures[-1] for text, figure in zip(texts, figures, strict=False)):
            break
    return [*texts, limit]
