"""The blocks of documents that are packed: a source's own, several of those merged, or a sample of them."""

import functools

import numpy as np

from jaxshard._common.digest import digest
from jaxshard._common.integers import run_starts
from jaxshard._views.footprint import Footprint
from jaxshard._views.subset import thinned
from jaxshard._views.view import Costs, Derived, View

_SAMPLED = 8  # Blocks.
_MOST_UNSAMPLED = 64


def sample(view: View) -> View:
    """Returns a few whole blocks, spread evenly; or the view itself, if it has not many more."""
    count = len(view.block_sizes)
    if count <= _MOST_UNSAMPLED:
        return view
    chosen = (2 * np.arange(_SAMPLED) + 1) * count // (2 * _SAMPLED)
    sizes = np.zeros_like(view.block_sizes)
    sizes[chosen] = view.block_sizes[chosen]
    pick = functools.partial(_ids_in, view.block_starts[chosen], np.cumsum(sizes[chosen]) - sizes[chosen])
    return thinned(view, digest(view.identity, "sample", view.block_starts[chosen].tolist()), sizes, pick)


def _ids_in(starts: np.ndarray, first_places: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Maps places in a sample to ids, given each block's first id and first place."""
    blocks = np.searchsorted(first_places, places, "right") - 1
    return np.asarray(starts[blocks] + places - first_places[blocks])


class MergedBlocks(Derived):
    """Blocks that start among the same `size` records are one. Released orders depend on this rule.

    It is only ever read in whole blocks, for packing. The planner would not see all that one of them needs.
    """

    def __init__(self, source: View, size: int) -> None:
        super().__init__(source)
        self.first_blocks = run_starts(source.block_starts // size)
        self.block_sizes = np.diff(source.block_starts[self.first_blocks], append=source.records)


def reading_costs(view: View) -> tuple[Costs, bool]:
    """Returns what it takes to read each of a view's blocks, and whether they are remote."""
    if isinstance(view, MergedBlocks):
        costs, remote = reading_costs(view.source)
        return Costs(*(np.add.reduceat(cost, view.first_blocks) for cost in costs)), remote
    stored, homes = Footprint(view).homes(np.arange(len(view.block_sizes)))
    return Costs(*(cost[homes] for cost in stored.costs)), stored.remote
