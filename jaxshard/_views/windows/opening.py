"""Making windows: checking the arguments, finding the episodes and cutting the blocks."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxshard import _arguments
from jaxshard._digest import digest
from jaxshard._errors import Error, unknown
from jaxshard._fetch.request import Request
from jaxshard._fetch.view import View
from jaxshard._integers import distinct
from jaxshard._views.windows.episodes import episode_bounds
from jaxshard._views.windows.of_columns import OfColumns
from jaxshard._views.windows.of_records import OfRecords
from jaxshard._views.windows.view import Offsets, Windows, check_fields, reach

_VERSION = 1
_MOST_OFFSETS = 1 << 16  # In one window.
_FARTHEST = 2**31
_JOINED = 6  # Blocks that are read for each one that is read twice. It shapes released orders.


def _block_sizes(source: View, offsets: Offsets, episodes: np.ndarray) -> np.ndarray:
    """The source's blocks, joined where windows cross from one to the next.

    Schedules read blocks in any order, so at a cut inside an episode, a stored block is read for both sides. Such cuts
    are made seldom. Each lies just far enough into a stored block that the records after it never reach the one before.
    """
    back, forward = reach(offsets)
    span = min(back + forward, int(np.diff(episodes).max()) - 1)
    if span <= 0:
        return source.block_sizes
    edges = source.block_starts[1:]
    after = np.searchsorted(episodes, edges, "right")
    cuts = [0, source.records]
    last_edge = 0
    blocks = 0  # Since that edge.
    for edge, start, stop in zip(edges.tolist(), episodes[after - 1].tolist(), episodes[after].tolist(), strict=True):
        blocks += 1
        if edge == start or (blocks >= _JOINED and edge - last_edge >= _JOINED * span):
            cuts.append(edge if edge == start else min(edge + back, stop))
            last_edge = edge
            blocks = 0
    return np.diff(distinct(np.array(cuts)))


def _checked(offsets: Any) -> Offsets:
    example = "such as {'action': range(50), 'image': [-1, 0]}"
    if not isinstance(offsets, Mapping) or not offsets or not all(isinstance(field, str) for field in offsets):
        raise Error(f"offsets must be a dict of lists by field, {example}, not {offsets!r:.60}.")
    checked = {}
    for field in sorted(offsets):  # So that the order of a dict shapes neither the identity nor the records.
        given = _arguments.listed(offsets[field])
        given = given.tolist() if hasattr(given, "tolist") else given
        if not isinstance(given, Sequence) or isinstance(given, str | bytes) or not given:
            raise Error(f"The offsets of {field!r} must be a list of whole numbers, {example}, not {given!r:.60}.")
        if given[_MOST_OFFSETS:]:
            raise Error(f"The window of {field!r} has more offsets than the limit of {_MOST_OFFSETS:,}.")
        name = f"An offset of {field!r}, which counts records and not seconds,"
        checked[field] = tuple(_arguments.whole(name, offset, -_FARTHEST, _FARTHEST) for offset in given)
    return checked


def _known_fields(view: View) -> Mapping[str, Any] | None:
    """Those that the view states, or else those of its first record. None if neither tells."""
    if view.forms:
        return view.forms
    if view.records:
        with contextlib.suppress(Error):  # A bad first record is for the loader to name, or to mask.
            first = Request(view, np.arange(1)).records()[0]
            return first if isinstance(first, Mapping) else {}
    return None


def windows(view: View, offsets: Any, within: str | None) -> Windows:
    """The view behind `Source.windows`, whose arguments these are."""
    view.check_fixed()
    offsets = _checked(offsets)
    if not isinstance(within, str | None):
        raise Error(f"within must be the name of the field that tells a record's episode, not {within!r:.60}.")
    known = _known_fields(view)
    if known is not None:
        check_fields(known, list(offsets))
        if within is not None and within not in known:
            raise Error(unknown("field in within:", within, known))
    episodes = episode_bounds(view, within)
    identity = digest(view.identity, "windows", _VERSION, offsets, episodes.astype("<i8").tobytes())
    kind = OfColumns if view.forms and not view.decode else OfRecords
    return kind(view, offsets, episodes, identity, _block_sizes(view, offsets, episodes))
