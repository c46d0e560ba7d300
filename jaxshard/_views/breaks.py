"""Finds the *breaks* inside episodes, at which windows end: gaps that were left, and the ends of recordings.

A *link* joins a record to the one before it in the view, and goes by the later one's id. Its flags say how the two are
stored.

Index `breaks`, one for each run of blocks, under `windows`.
- Table: lists of i64 that the summary names: the records that do not simply follow the one before, and their flags (1
  gap, 2 `frame_index` restarts, 4 file, 8 folder).
"""

import functools
from pathlib import PurePosixPath

import numpy as np

from jaxshard._common.choices import choose
from jaxshard._common.errors import Error
from jaxshard._common.integers import distinct
from jaxshard._indexes.index import Index
from jaxshard._views import column, passes
from jaxshard._views.fetch import Request
from jaxshard._views.subset import Subset
from jaxshard._views.view import Derived, Location, Stored, View

_VERSION = 1  # The layout of what is cached.
_COUNTER = "frame_index"  # LeRobot's number of a frame in its recording.
_GAP = 1  # Records between the two were left out, or they are out of order.
_RESTART = 2  # The counter starts again.
_FILE = 4  # They lie in two files.
_FOLDER = 8  # Those lie in two folders, and no counter tells whether the recording goes on.
_LINKS_AT_ONCE = 1 << 16


def with_breaks(view: View, episodes: np.ndarray, across_gaps: bool | None, across_files: bool | None) -> np.ndarray:
    """Returns the episodes' bounds with the breaks among them. Raises where the data does not tell what is one."""
    ids, flags = _flagged_links(view)
    inside = ~np.isin(ids, episodes)
    ids, flags = ids[inside], flags[inside]
    gap, restart, file, folder = (flags & flag > 0 for flag in (_GAP, _RESTART, _FILE, _FOLDER))
    links = view.records - (len(episodes) - 1)
    is_thinned = across_gaps is None and gap.any() and 2 * gap.sum() >= links
    ends = restart & ~file if across_files else restart
    if not across_gaps and not is_thinned:
        ends = ends | gap
    if across_files is False:
        ends = ends | file

    def refuse_doubts() -> str:
        if is_thinned:
            raise _thinned(view, ids[gap], links)
        if across_files is None and len(doubtful := ids[folder & ~ends]):
            raise _two_folders(view, int(doubtful[0]))
        return "crossed"

    # An older manifest cannot be given the arguments that settle a doubt, so its windows go on there as they did.
    choose("doubtful_breaks", None, refuse_doubts)
    return distinct(np.concatenate([episodes, ids[ends]]))


def _thinned(view: View, gaps: np.ndarray, links: int) -> Error:
    before, after = (view.locate(int(gaps[0]) + step) for step in (-1, 0))
    return Error(
        f"{len(gaps):,} of {links:,} pairs of neighbours were not neighbours when recorded, such as {before} and "
        f"{after}. Call windows() before you select, split or filter; or pass across_gaps=True if the records were "
        "thinned or sorted on purpose, or False to end windows there."
    )


def _two_folders(view: View, link: int) -> Error:
    return Error(
        f"A window would go on from {view.locate(link - 1).file} into {view.locate(link).file}, which lies in another "
        "folder and may be another recording. Pass across_files=False to end windows with each file, or True to let "
        "them go on; or name a field that tells the recordings apart in within=."
    )


def _flagged_links(view: View) -> tuple[np.ndarray, np.ndarray]:
    """Returns the links that have any flag, and their flags. It takes a cached pass, unless there can be none."""
    stored = view
    is_whole = True
    while isinstance(stored, Derived):
        is_whole = is_whole and not isinstance(stored, Subset)
        stored = stored.source
    assert isinstance(stored, Stored)
    if view.records < 2 or (is_whole and not _has_counter(stored) and _is_one_run(stored)):
        return np.empty(0, np.int64), np.empty(0, np.int64)
    name = f"breaks-{passes.name_of(view, _VERSION)}"
    find = functools.partial(_find, view, stored.narrowed([_COUNTER]) if _has_counter(stored) else None)
    indexes = passes.run(view, name, find, passes.store_of(view), "Finding the breaks in")
    return passes.table(indexes, "ids"), passes.table(indexes, "flags")


def _has_counter(stored: Stored) -> bool:
    spec = stored.specs.get(_COUNTER)
    return bool(spec and spec.dtype.kind in "iu" and spec.shape in ((), (1,)))


def _is_one_run(stored: Stored) -> bool:
    """Tells whether all the records lie in one file, with none left out between them."""
    if not stored.is_located:
        return True
    last = stored.records - 1
    return len(stored.origin.files) < 2 and _are_in_step(stored.locate(0), stored.locate(last), last)


def _are_in_step(first: Location, last: Location, distance: int) -> bool:
    return first.file == last.file and last.index - first.index == distance


def _find(view: View, counters: View | None, blocks: range) -> Index:
    """Returns the flagged links of a task's records. `counters` has the stored records' counter alone."""
    records = passes.ids_of(view, blocks)
    ids = [np.empty(0, np.int64)]
    flags = [np.empty(0, np.int64)]
    for start in range(max(records.start, 1), records.stop, _LINKS_AT_ONCE):
        stored, leaf = next(Request(view, np.arange(start - 1, min(start + _LINKS_AT_ONCE, records.stop))).leaves())
        found = _flags(stored, counters, leaf.ids)
        ids.append(start + np.flatnonzero(found))
        flags.append(found[found > 0])
    return passes.index_of([], ids=np.concatenate(ids), flags=np.concatenate(flags))


def _flags(stored: Stored, counters: View | None, ids: np.ndarray) -> np.ndarray:
    """Returns the flags of the link between each of these stored records and the next."""
    ascending, places = np.unique(ids, return_inverse=True)
    files, folders, indexes = _places(stored, ascending)[:, places]
    new_file = np.diff(files) != 0
    new_folder = np.diff(folders) != 0
    gap = (np.diff(ids) != 1) | np.where(new_file, indexes[1:] != 0, np.diff(indexes) != 1)
    restart = np.zeros_like(gap)
    if counters and (counter := _counter(counters, ascending)) is not None:
        steps = np.diff(counter[places])
        restart = (steps <= 0) & (np.diff(ids) > 0) & ((steps < 0) | new_file)
        gap = (gap | (steps != 1)) & ~restart
        new_folder[:] = False
    return np.asarray(_GAP * gap + _RESTART * restart + _FILE * new_file + _FOLDER * new_folder)


def _counter(counters: View, ids: np.ndarray) -> np.ndarray | None:
    """Returns the counter of these records, or None if it has nulls."""
    values = np.array(column.read(Request(counters, ids), _COUNTER).tolist())
    return values.reshape(-1).astype(np.int64) if values.dtype.kind in "iu" else None


def _places(stored: Stored, ids: np.ndarray) -> np.ndarray:
    """Returns three rows for ascending ids: numbers for their files and folders, and their indexes in those files.

    It locates few of them: between two that are in step, all are.
    """
    places = np.stack([np.zeros_like(ids), np.zeros_like(ids), ids])
    if not stored.is_located:
        return places
    numbers: dict[str | PurePosixPath, int] = {}
    locate = functools.cache(lambda place: stored.locate(int(ids[place])))
    spans = [(0, len(ids) - 1)]
    while spans:
        first, last = spans.pop()
        start = locate(first)
        if first == last or _are_in_step(start, locate(last), ids[last] - ids[first]):
            file = start.file or ""
            span = slice(first, last + 1)
            places[0, span] = numbers.setdefault(file, len(numbers))
            places[1, span] = numbers.setdefault(PurePosixPath(file).parent, len(numbers))
            places[2, span] += start.index - ids[first]
        else:
            middle = (first + last) // 2
            spans += [(middle + 1, last), (first, middle)]
    return places
