"""Larger blocks, for sources whose own hold too few documents to fill rows."""

import numpy as np

from jaxshard._fetch.view import Costs, Derived, View
from jaxshard._plan.footprint import Footprint


class MergedBlocks(Derived):
    """Blocks that start among the same `size` records are one. Released orders depend on this rule.

    It is only ever read in whole blocks, for packing. The planner would not see all that one of them needs.
    """

    def __init__(self, source: View, size: int) -> None:
        super().__init__(source)
        self.bare_identity = source.bare_identity
        self.first_blocks = np.flatnonzero(np.diff(source.block_starts // size, prepend=-1))
        self.block_sizes = np.diff(source.block_starts[self.first_blocks], append=source.records)

    def lengths(self, field: str, ids: np.ndarray) -> np.ndarray | None:
        return self.source.lengths(field, ids)


def reading_costs(view: View) -> tuple[Costs, bool]:
    """What it takes to read each of a view's blocks, and whether they are remote."""
    if isinstance(view, MergedBlocks):
        costs, remote = reading_costs(view.source)
        return Costs(*(np.add.reduceat(cost, view.first_blocks) for cost in costs)), remote
    stored, homes = Footprint(view).homes(np.arange(len(view.block_sizes)))
    return Costs(*(cost[homes] for cost in stored.costs)), stored.remote
