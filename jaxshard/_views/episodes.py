"""Finds where episodes start, in a cached pass. An *episode* is consecutive records with one value in a field."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxshard._common.columns import values_of
from jaxshard._common.digest import digest
from jaxshard._common.errors import Error
from jaxshard._common.integers import distinct
from jaxshard._indexes.index import Index
from jaxshard._views import column, passes
from jaxshard._views.fetch import Request
from jaxshard._views.view import Derived, View

_VERSION = 1
_IDS_AT_ONCE = 1 << 20


class Recorded(Derived):
    """A view whose format knows its episodes. They hold for every view of it, with no field being named."""

    episodes: np.ndarray  # As `episode_bounds` gives them.

    @property
    def separate_fields(self) -> Sequence[str]:
        """Returns the large fields, if each has stored blocks of its own, and `with_fields` shares all blocks."""
        return ()


def views_down_to_recorded(view: View) -> tuple[list[Derived], Recorded | None]:
    """Returns the views above the recorded one that lies under this, and that one."""
    above = []
    while isinstance(view, Derived) and not isinstance(view, Recorded):
        above.append(view)
        view = view.source
    return above, view if isinstance(view, Recorded) else None


def episode_bounds(view: View, field: str | None) -> np.ndarray:
    """Returns the id of each episode's first record, and then the count of records.

    With no field, all are one episode, unless the format knows better.
    """
    if not view.records:
        return np.array([0, 0])
    bounds = _recorded_bounds(view)
    return bounds if field is None else distinct(np.append(bounds, _bounds_by_field(view, field)))


def _recorded_bounds(view: View) -> np.ndarray:
    above, recorded = views_down_to_recorded(view)
    if recorded is view:
        return recorded.episodes
    bounds = [np.array([0, view.records])]
    for start in range(1, view.records if recorded else 0, _IDS_AT_ONCE):
        assert recorded
        ids = np.arange(start - 1, min(start + _IDS_AT_ONCE, view.records))
        for each in above:
            ids = each.needs(ids, np.zeros_like(ids))[0].ids
        bounds.append(start + np.flatnonzero(np.diff(recorded.episodes.searchsorted(ids, "right"))))
    return np.sort(np.concatenate(bounds))


def _bounds_by_field(view: View, field: str) -> np.ndarray:
    store = passes.store_of(view)
    narrow = view.narrowed([field])
    name = passes.name_of(narrow, _VERSION, field)
    find = functools.partial(_find, narrow, field)
    starts = []
    last = None
    for index in passes.run(view, f"episodes-{name}", find, store, "Finding the episodes in"):
        found = np.frombuffer(index.table, "<i8")
        carries_on = index.summary["first"] == last
        starts.append(found[1:] if carries_on else found)
        last = index.summary["last"]
    return np.concatenate([*starts, [view.records]])


def _find(view: View, field: str, blocks: range) -> Index:
    """Returns the starts in some blocks. The first is only a start if the blocks before end in another value."""
    starts: list[tuple[int, Any]] = []
    for block in blocks:
        found = _starts(view, field, block)
        starts += found[1:] if starts and found[0][1] == starts[-1][1] else found
    summary = {"first": digest(repr(starts[0][1])), "last": digest(repr(starts[-1][1]))}
    return Index(summary, np.array([start for start, _ in starts], "<i8").tobytes())


def _starts(view: View, field: str, block: int) -> list[tuple[int, Any]]:
    """Returns the id and the value of a block's first record, and of each whose value differs from the one before."""
    ids = view.block_starts[block] + np.arange(view.block_sizes[block])
    values = column.read(Request(view, ids), field)
    if values.dtype.kind != "O":  # Only the rows that differ become Python's values.
        differs = np.append(True, (values[1:] != values[:-1]).any(tuple(range(1, values.ndim))))
        ids = ids[differs]
        values = values[differs]
    starts: list[tuple[int, Any]] = []
    for record, value in zip(ids.tolist(), map(_plain, values_of(values)), strict=True):
        if value is None:
            raise Error(
                f"The field {field!r} is null or NaN in {view.locate(record)}, so that record is in no episode. "
                "Leave such records out, or use fill_null=."
            )
        if not starts or value != starts[-1][1]:
            starts.append((record, value))
    return starts


def _plain(value: Any) -> Any:
    """Returns a value that `==` and `repr` can compare, or None if it names no episode."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        items = list(map(_plain, value))
        return None if None in items else items
    if isinstance(value, Mapping):
        return sorted((str(key), _plain(item)) for key, item in value.items())
    if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    return value if value == value else None
