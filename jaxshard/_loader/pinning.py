"""Makes a job again with what a state has pinned, wherever the program left that to a default."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxshard._common.choices import remade, remade_inside_wrappers, stored_settings
from jaxshard._common.errors import Error, StorageError, UnknownChoice
from jaxshard._loader.job import Job, Part, Pins
from jaxshard._loader.saved import SavedSource
from jaxshard._views.mixture import sources_of, with_sources
from jaxshard._views.source import view_of
from jaxshard._views.view import View
from jaxshard.shuffle._schedules import Schedule, Sequential, from_repr

_COMPARED = 64  # Records.


def pinned(job: Job, saved: Mapping[str | None, SavedSource], layout: str | None = None) -> Job:
    """Returns the job with the blocks, rows, schedules and layout of a state: itself, if it has them already.

    Args:
      saved: What the state says of each part, by its name. A part whose data is another is left as it is.
      layout: That of a mixture's state.
    """
    sources: Mapping[Any, Any] = sources_of(job.source) if job.mixture else {None: job.source}
    changed: dict[Any, Any] = {}
    schedules = {}
    for part in (part for part in job.parts if part.name in saved):
        ours = saved[part.name]
        if ours.has_data_of(part):
            _check_wrappers(part, sources[part.name], ours)
        elif (source := with_data_of(ours, sources[part.name])) is not None:
            changed[part.name] = source
        else:
            continue
        if schedule := _pinned_schedule(part, ours):
            schedules[part.name] = schedule
    same_schedules = all(schedules.get(part.name, part.schedule) == part.schedule for part in job.parts)
    same_layout = not job.mixture or job.mixture.layout or layout in (None, job.layout)
    first_names = {name: each.first_name for name, each in saved.items() if name and each.first_name is not None}
    same_names = all(part.first_name == first_names.get(str(part.name)) for part in job.parts)
    if not changed and same_schedules and same_layout and same_names:
        return job
    source = with_sources(job.source, {**sources, **changed}) if job.mixture else changed.get(None, job.source)
    return job.again(source, Pins(schedules, layout, first_names))


def with_data_of(saved: SavedSource, source: Any) -> Any:
    """Returns the source, made again with a state's choices, if it then has that state's data. Otherwise None."""
    try:
        again = remade(source, saved.choices)
    except (StorageError, UnknownChoice):
        raise
    except Error:  # The user's other arguments fit only today's rows. The state's check names the settings.
        return None
    return again if again is not source and saved.has_data(view_of(again)) else None


def _check_wrappers(part: Part, source: Any, saved: SavedSource) -> None:
    """Refuses a user's wrapper whose records have moved with a default, which its length alone may not show."""
    pairs = remade_inside_wrappers(source, saved.choices)
    if not all(_same_records(view_of(now), view_of(then)) for now, then in pairs):
        raise _other_rows(part, saved, "it is made inside a source of your own, which cannot be made again")


def check_same_records(fresh: Job, restored: Job, consequence: str) -> None:
    """Refuses a restore in which record ids stand for other rows than in the sources that the user holds."""
    by_name = {part.name: part for part in restored.parts}
    for now in fresh.parts:
        then = by_name[now.name]
        if not _same_records(now.view, then.view):
            raise _other_rows(now, SavedSource.of(then, 0, 0), consequence)


def _same_records(one: View, other: View) -> bool:
    """Tells whether two makings of a source number the same records alike, judged by where some of them lie."""
    if one is other or one.records != other.records:
        return one is other
    ids = np.linspace(0, one.records - 1, min(one.records, _COMPARED), dtype=np.int64).tolist()
    return all(one.locate(record) == other.locate(record) for record in ids)


def _other_rows(part: Part, saved: SavedSource, consequence: str) -> Error:
    settings = stored_settings(part.making, saved.choices) or "the settings that the changelog gives for old runs"
    return Error(
        f"The run began under other defaults, with other rows in {part.label}, and {consequence}. "
        f"Pass {settings} where you make the source."
    )


def _pinned_schedule(part: Part, saved: SavedSource) -> Schedule | None:
    """Returns the state's schedule, if the program asked for any shuffle and that is one."""
    if not part.is_default:
        return None
    schedule = from_repr(saved.schedule)
    return None if isinstance(schedule, Sequential) else schedule
