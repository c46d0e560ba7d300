"""`Source.split`: disjoint subsets that are spread evenly, and need no memory for their records."""

import dataclasses
import itertools
import math
import numbers
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from jaxshard._common.digest import digest
from jaxshard._common.errors import Error
from jaxshard._common.integers import scaled
from jaxshard._views.subset import Subset, thinned
from jaxshard._views.view import View, check_fixed
from jaxshard.shuffle import _keyed


def split(view: View, shares: Mapping[str, float], seed: int) -> dict[str, Subset]:
    """Returns subsets that hold each record once between them, in the order of `shares`."""
    check_fixed(view)
    sizes = split_sizes(view.records, shares)
    parts = {}
    for name, picks in split_picks(sizes, seed).items():
        counts = np.diff(picks.before(np.cumsum(view.block_sizes)), prepend=0)
        identity = digest(view.identity, "split", seed, name, *itertools.chain.from_iterable(sizes.items()))
        parts[name] = thinned(view, identity, counts, picks.ids)
    return {name: parts[name] for name in shares}


def split_sizes(records: int, shares: Mapping[str, float]) -> dict[str, int]:
    """Returns each split's records, by sorted name. The largest remainders get those left over."""
    _check(shares)
    exact = {name: Fraction(float(shares[name])).limit_denominator(10**9) for name in sorted(shares)}
    exact = {name: share * records / sum(exact.values()) for name, share in exact.items()}
    counts = {name: int(share) for name, share in exact.items()}
    left_over = records - sum(counts.values())
    by_remainder = sorted(exact, key=lambda name: counts[name] - exact[name])
    for name in by_remainder[:left_over]:
        counts[name] += 1
    return counts


def _check(shares: Any) -> None:
    if not isinstance(shares, Mapping) or not all(_is_share(*item) for item in shares.items()):
        raise Error(f"split takes names with shares from 0 to 1, such as {{'train': 0.9, 'valid': 0.1}}, not {shares}.")
    if not math.isclose(sum(shares.values()), 1, abs_tol=1e-6):
        raise Error(f"The shares of a split must add up to 1, but {dict(shares)} add up to {sum(shares.values()):g}.")


def _is_share(name: Any, share: Any) -> bool:
    return isinstance(name, str) and isinstance(share, numbers.Real) and 0 <= float(share) <= 1


def split_picks(counts: Mapping[str, int], seed: int, cuts: "tuple[_Cut, ...]" = ()) -> "dict[str, Picks]":
    """Cuts the records in two, and each side again, until each name has its own. Released splits depend on this."""
    names = list(counts)
    if len(names) == 1:
        return {names[0]: Picks(cuts)}
    middle = len(names) // 2
    halves = [{name: counts[name] for name in half} for half in (names[:middle], names[middle:])]
    small, large = sorted(halves, key=lambda half: sum(half.values()))
    cut = _Cut(sum(counts.values()), sum(small.values()), _keyed.key("split", seed, *names), picked=True)
    rest = dataclasses.replace(cut, picked=False)
    return split_picks(small, seed, (*cuts, cut)) | split_picks(large, seed, (*cuts, rest))


@dataclasses.dataclass(frozen=True)
class Picks:
    """One split's records, ascending: what is left after a series of cuts."""

    cuts: "tuple[_Cut, ...]"

    def ids(self, places: np.ndarray) -> np.ndarray:
        """Maps places in the split to the source's ids."""
        for cut in reversed(self.cuts):
            places = cut.ids(places)
        return places

    def before(self, bounds: np.ndarray) -> np.ndarray:
        """Returns how many of the records have an id below each bound."""
        for cut in self.cuts:
            bounds = cut.before(bounds)
        return bounds


@dataclasses.dataclass(frozen=True)
class _Cut:
    """Cuts range(total) into `cells` equal cells and picks one id in each; or is the ids that this leaves."""

    total: int
    cells: int
    key: int
    picked: bool

    def _pick(self, cell: np.ndarray) -> np.ndarray:
        """Returns the id that is picked in each of these cells."""
        start = scaled(cell, self.total, self.cells)
        return start + _keyed.below(self.key, cell, scaled(cell + 1, self.total, self.cells) - start)

    def ids(self, places: np.ndarray) -> np.ndarray:
        """Maps places among this side's ids to the ids."""
        if not self.cells:
            return places
        if self.picked:
            return self._pick(places)
        cell = scaled(places + 1, self.cells, self.total - self.cells, -1)
        return places + cell + (places + cell >= self._pick(cell))

    def before(self, bounds: np.ndarray) -> np.ndarray:
        """Returns how many of this side's ids are below each bound."""
        picks = np.zeros_like(bounds)
        if self.cells:
            cell = scaled(bounds + 1, self.cells, self.total, -1)
            picks = cell + (self._pick(cell) < bounds)
        return picks if self.picked else bounds - picks
