"""Some of a source's records: the view behind `select`, `split` and `filter`."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from jaxshard._columns import Form
from jaxshard._digest import digest
from jaxshard._fetch.view import Derived, Need, View
from jaxshard._integers import distinct
from jaxshard._views import split as splitting

Pick = Callable[[np.ndarray], np.ndarray]  # From a subset's ids to its source's.


class Subset(Derived):
    """Each of its blocks lies in one block of `source`, its home. That source is never itself a subset."""

    def __init__(self, source: View, identity: str, block_sizes: np.ndarray, pick: Pick, homes: np.ndarray) -> None:
        super().__init__(source)
        self.label = f"{source.label}.subset"
        self.identity = identity
        self.block_sizes = block_sizes
        self.pick = pick
        self.homes = homes
        used = distinct(homes)
        if source.data_bytes:
            self.data_bytes = source.data_bytes * int(source.block_sizes[used].sum()) // source.records

    def needs(self, ids: np.ndarray, epochs: np.ndarray) -> list[Need]:
        return [Need(self.source, self.pick(ids), epochs)]

    def home_blocks(self, blocks: np.ndarray) -> tuple[View, np.ndarray]:
        return self.source, self.homes[blocks]

    def blocks_under(self, blocks: np.ndarray) -> list[tuple[View, np.ndarray]]:
        return [self.home_blocks(blocks)]

    def with_fields(self, fields: Sequence[str]) -> View:
        return Subset(self.source.with_fields(fields), self.identity, self.block_sizes, self.pick, self.homes)

    def stored_forms(self) -> Mapping[str, Form | None]:
        return self.source.stored_forms()

    def need_of(self, ids: np.ndarray, fields: Sequence[str]) -> Need:
        return self.source.need_of(self.pick(ids), fields)

    def lengths(self, field: str, ids: np.ndarray) -> np.ndarray | None:
        return self.source.lengths(field, self.pick(ids))

    def type_name(self, field: str) -> str:
        return self.source.type_name(field)


def _whole(view: View) -> tuple[View, Pick]:
    """The view that is no subset, at or under this one; and the way from this one's ids to its ids."""
    view.check_fixed()
    return (view.source, view.pick) if isinstance(view, Subset) else (view, np.asarray)


def select(view: View, ids: np.ndarray) -> Subset:
    """Each run of ids from one block is a block of the selection."""
    whole, pick = _whole(view)
    ids = pick(ids).copy()
    homes = whole.blocks_of(ids)
    starts = np.flatnonzero(np.diff(homes, prepend=-1))
    identity = digest(whole.identity, "select", ids.astype("<i8").tobytes())
    return Subset(whole, identity, np.diff(starts, append=len(ids)), ids.take, homes[starts])


def _through(inner: Pick, outer: Pick, ids: np.ndarray) -> np.ndarray:
    return outer(inner(ids))


def thinned(view: View, identity: str, counts: np.ndarray, pick: Pick) -> Subset:
    """Some records of each block, in order: as many as `counts` says. The blocks that keep none vanish."""
    whole, outer = _whole(view)
    used = np.flatnonzero(counts)
    homes = view.homes[used] if isinstance(view, Subset) else used
    return Subset(whole, identity, counts[used], functools.partial(_through, pick, outer), homes)


def split(view: View, shares: Mapping[str, float], seed: int) -> dict[str, Subset]:
    """Subsets that hold each record once between them, in the order of `shares`."""
    view.check_fixed()
    sizes = splitting.sizes(view.records, shares)
    parts = {}
    for name, picks in splitting.split(sizes, seed).items():
        counts = np.diff(picks.before(np.cumsum(view.block_sizes)), prepend=0)
        identity = digest(view.identity, "split", seed, name, *itertools.chain.from_iterable(sizes.items()))
        parts[name] = thinned(view, identity, counts, picks.ids)
    return {name: parts[name] for name in shares}
