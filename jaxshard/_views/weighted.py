"""Records drawn anew in each epoch: the view behind `weighted`. `draws.py` decides which."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxshard import _arguments
from jaxshard._columns import Form
from jaxshard._digest import digest
from jaxshard._errors import Error
from jaxshard._fetch.view import Derived, Need, View
from jaxshard._integers import ranges
from jaxshard._views.draws import BITS, ONE, Draws, shares_of
from jaxshard._views.mapped import Mapped

_VERSION = 1
_MOST_LENGTH = 2**31 - 1
_ANY_LENGTH = 2**28  # An epoch's draw takes 4 bytes a slot. A longer one must be in proportion to the source.
_HINT = "To weigh classes, look each record's weight up: weights[labels]."


class Weighted(Derived):
    """Each epoch is a draw from the source. Ids count on through the draws: `records + 5` is slot 5 of the second."""

    def __init__(self, source: View, shares: np.ndarray) -> None:
        super().__init__(source)
        self._draws = Draws(shares, source.block_starts)
        self.redrawn = True
        self.label = f"{source.label}.weighted"
        blocks = source.block_sizes.astype("<i8").tobytes()
        self.identity = digest(source.identity, "weighted", _VERSION, blocks, shares.astype("<i8").tobytes())
        self.block_sizes = _block_sizes(self._draws.edges)

    def _drawn(self, ids: np.ndarray, epochs: Any) -> tuple[np.ndarray, np.ndarray]:
        """The source's ids, and their epochs."""
        draws = ids // self.records
        slots = ids - draws * self.records
        epochs = np.maximum(draws, epochs)
        return self._draws.ids(slots, epochs), epochs

    def needs(self, ids: np.ndarray, epochs: np.ndarray) -> list[Need]:
        return [Need(self.source, *self._drawn(ids, epochs))]

    def blocks_under(self, blocks: np.ndarray) -> list[tuple[View, np.ndarray]]:
        """Those under the middles of its slots. Any other gives one record at most, and is not worth holding."""
        edges = self._draws.edges
        starts = self.block_starts[blocks]
        first = np.searchsorted(edges, starts * ONE + ONE // 2, "right") - 1
        last = np.searchsorted(edges, (starts + self.block_sizes[blocks]) * ONE - ONE // 2, "right") - 1
        between = ranges(first, last + 1 - first)
        return [(self.source, between[edges[between + 1] > edges[between]])]

    def with_fields(self, fields: Sequence[str]) -> View:
        narrow = copy.copy(self)
        narrow.source = source = self.source.with_fields(fields)
        narrow.forms = source.forms
        narrow.record_bytes = source.record_bytes
        narrow.decode = source.decode
        return narrow

    def stored_forms(self) -> Mapping[str, Form | None]:
        return self.source.stored_forms()

    def lengths(self, field: str, ids: np.ndarray) -> np.ndarray | None:
        return self.source.lengths(field, self._drawn(ids, 0)[0])

    def type_name(self, field: str) -> str:
        return self.source.type_name(field)


def drawn_from(view: View) -> tuple[Weighted, View]:
    """The weighted view under a redrawn one; and the records that it draws from, with any later `map` applied."""
    if isinstance(view, Mapped):
        draws, source = drawn_from(view.source)
        return draws, view.over(source)
    if not isinstance(view, Weighted):
        raise Error(f"Only map() may come between weighted() and buckets, but the source is a {view.label}.")
    return view, view.source


def _block_sizes(edges: np.ndarray) -> np.ndarray:
    """The slots in each block, which are the same in every epoch.

    Where the edge of a source's block lies inside a slot, that slot draws from either side, and may cost a read of its
    own. The chance is the edge's distance from a whole number. So of each two edges, only the nearer one is a cut.
    """
    edges = np.unique(edges)
    nearest = (edges + ONE // 2) >> BITS
    distances = np.abs(edges - (nearest << BITS))
    is_cut = distances < ONE >> 10
    pairs = distances[: len(edges) // 2 * 2].reshape(-1, 2)
    is_cut[2 * np.arange(len(pairs)) + pairs.argmin(1)] = True
    return np.diff(np.unique(nearest[is_cut]))


def _as_array(weights: Any, records: int) -> np.ndarray:
    """A number for each record, as float64. A masked one is NaN."""
    given = _arguments.listed(weights)
    if isinstance(weights, str | bytes | Mapping | set) or not hasattr(given, "__len__"):
        raise Error(f"weights must be a list with a number for each record, not {type(weights).__name__}. {_HINT}")
    if isinstance(given, np.ma.MaskedArray):
        given = np.ma.filled(given.astype(np.float64), np.nan)
    try:
        array = np.asarray(given)
    except ValueError:
        array = np.fromiter(given, object)
    if array.shape != (records,):
        found = f"{len(array):,} numbers" if array.ndim == 1 else f"the shape {array.shape}"
        raise Error(f"weights has {found}, but the source has {records:,} records, and each needs one. {_HINT}")
    if array.dtype.kind not in "biuf":
        _check_are_numbers(given.tolist() if isinstance(given, np.ndarray) else given)
    return array.astype(np.float64, copy=False)


def _check_are_numbers(weights: Iterable[Any]) -> None:
    for record, weight in enumerate(weights):
        if not hasattr(weight, "__float__") or isinstance(weight, str | bytes | complex):
            raise Error(f"The weight of record {record:,} must be a number, not {weight!r:.60}.")


def _check_values(weights: np.ndarray) -> None:
    is_bad = ~np.isfinite(weights) | (weights < 0)
    if is_bad.any():
        record = int(is_bad.argmax())
        raise Error(f"The weight of record {record:,} is {weights[record]}. It must be finite, and not negative.")
    if not weights.any():
        raise Error(f"None of the {len(weights):,} weights is above 0, so there is nothing to draw.")


def weighted(view: View, weights: Any, length: int | None) -> Weighted:
    """Checks a user's arguments, and gives the view."""
    view.check_fixed()
    array = _as_array(weights, view.records)
    _check_values(array)
    most = min(max(_ANY_LENGTH, 4 * view.records), _MOST_LENGTH)
    length = _arguments.whole("length, the records in one epoch,", view.records if length is None else length, 1, most)
    return Weighted(view, shares_of(array, length))
