"""The state: a place in a job, as plain JSON. docs/formats.md gives its layout."""

import dataclasses
import operator
from collections.abc import Mapping
from typing import Any

from jaxshard._errors import Error, OutOfRange, log
from jaxshard._loader.buckets import state as bucket_state
from jaxshard._loader.job import MAX_POSITION, Job, Part
from jaxshard._plan.blend import Blend
from jaxshard._plan.stream import Stream
from jaxshard._views.mixture import Mix

VERSION = 1
STATE_FILE = "jaxshard_state.json"  # In a checkpoint.
State = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Start:
    """A stream, continued from a position."""

    stream: Stream
    position: int = 0
    absent: Mapping[str, State] = dataclasses.field(default_factory=dict)  # Sources that a mixture once had.


@bucket_state.saving
def state_at(job: Job, start: Start, position: int) -> State:
    state: State = {"version": VERSION, "position": position, "seed": job.seed}
    known = [{"schedule": repr(part.schedule), "data": dict(part.data)} for part in job.parts]
    if start.stream.blend is None:
        return state | known[0]
    phase = start.stream.blend.phase(position)
    cursors = start.stream.cursors(position)
    sources = {name: {**saved, "share": 0, "data": dict(saved["data"])} for name, saved in start.absent.items()}
    for part, cursor, share, identity in zip(job.parts, cursors, phase.shares, known, strict=True):
        sources[str(part.name)] = {"cursor": cursor, "share": share, **identity}
    return state | {"mixture": {"origin": phase.start, "sources": dict(sorted(sources.items()))}}


def seek(job: Job, step: int, state: State | None) -> tuple[Stream, int]:
    """The stream and the position of a step, counted from a state."""
    start = resume(job, state)
    step = operator.index(step)
    steps = start.stream.steps(start.position)
    if not 0 <= step < (MAX_POSITION // job.batch_size if steps is None else steps):
        count = "" if steps is None else f", and there are {steps:,}"
        raise OutOfRange(f"There is no step {step:,}: steps count from 0{count}.")
    return start.stream, start.stream.after(start.position, step)


@bucket_state.resuming
def resume(job: Job, state: Any) -> Start:
    """Where a state points. None is the beginning."""
    if state is None:
        return Start(job.stream)
    if (version := _get(state, "version", int)) != VERSION:
        if version > VERSION:
            raise Error(f"The state has version {version}, from a newer jaxshard. Upgrade jaxshard to restore it.")
        raise Error(f"The state is damaged: there is no version {version}.")
    position = _get(state, "position", int)
    if (seed := _get(state, "seed", int)) != job.seed:
        raise Error(f"The state has another seed: {seed}, where this loader has {job.seed}. Pass seed={seed}.")
    if "mixture" in state and job.mix is None:
        raise Error("The state is from other data: a Mixture, where this loader has a single source.")
    if job.mix is None:
        _check(job.parts[0], state)
        return Start(job.stream, position)
    if "data" in state:
        raise Error("The state is from other data: a single source, where this loader has a Mixture.")
    return _resume_mixture(job, job.mix, _get(state, "mixture", Mapping), position)


def _get(state: Any, key: str, kind: type) -> Any:
    value = state.get(key) if isinstance(state, Mapping) else None
    if not isinstance(value, kind) or isinstance(value, bool) or (isinstance(value, int) and value < 0):
        found = repr(value)[:80] if value is not None else "missing"
        raise Error(f"The state is damaged, or is not from a jaxshard iterator: its {key!r} is {found}.")
    if key != "seed" and isinstance(value, int) and value > MAX_POSITION:
        raise Error(f"The state is damaged: its {key!r} is {value}.")
    return value


def _check(part: Part, saved: Any) -> None:
    data = _get(saved, "data", Mapping)
    data = {key: _get(data, key, type(value)) for key, value in part.data.items()}
    schedule = _get(saved, "schedule", str)
    if data != part.data and (data["records"] != part.view.records or data != part.view.state_data(bare=True)):
        counts = "{records:,} records in {blocks:,} blocks"
        before = counts.format_map(data)
        now = "{records:,} in {blocks:,}".format_map(part.data)
        if before == counts.format_map(part.data):
            now = "as many, but other content or another order of files"
        raise Error(
            f"The state is from other data: {part.label} had {before}, and now has {now}. "
            "Open the same files, or start a new run without the state."
        )
    if schedule != repr(part.schedule):
        raise Error(
            f"The state has another schedule for {part.label}: {schedule}, where this loader has "
            f"{part.schedule!r}. Pass that one as shuffle=."
        )


def _resume_mixture(job: Job, mix: Mix, state: Mapping[str, Any], position: int) -> Start:
    saved = _get(state, "sources", Mapping)
    origin = _get(state, "origin", int)
    if origin > position:
        raise Error("The state is damaged: its 'origin' is past its 'position'.")
    kinds = {"cursor": int, "share": int, "schedule": str, "data": Mapping}
    saved = {name: {key: _get(entry, key, kind) for key, kind in kinds.items()} for name, entry in saved.items()}
    if sum(entry["cursor"] for entry in saved.values()) != position:
        raise Error("The state is damaged: its cursors do not add up to its 'position'.")
    for part in job.parts:
        if part.name in saved:
            _check(part, saved[part.name])
    before = {name: entry["share"] for name, entry in saved.items() if entry["share"]}
    curriculum = mix.curriculum
    if mix.rounded_sizes and before == dict(zip(mix.names, mix.rounded_sizes, strict=True)):
        curriculum = [(0, mix.rounded_sizes)]  # A run that began with these keeps its order.
    shares = [shares for start, shares in curriculum if start <= position][-1]
    now = {name: share for name, share in zip(mix.names, shares, strict=True) if share}
    if now != before:
        origin = position
        log.warning("At position %s the mixture changes from %s to %s.", f"{position:,}", _show(before), _show(now))
    cursors = [saved[name]["cursor"] if name in saved else 0 for name in mix.names]
    stream = dataclasses.replace(job.stream, blend=Blend(curriculum, position, cursors, origin))
    return Start(stream, position, {name: entry for name, entry in saved.items() if name not in mix.names})


def _show(shares: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {share / sum(shares.values()):.4g}" for name, share in shares.items())
