"""The state: a place in a job, as plain JSON. docs/formats.md gives its layout."""

import dataclasses
import operator
from collections.abc import Collection, Mapping
from typing import Any

from jaxshard._errors import Error, OutOfRange
from jaxshard._loader import steering
from jaxshard._loader.buckets import state as bucket_state
from jaxshard._loader.job import MAX_POSITION, Job
from jaxshard._loader.saved import SavedMixture, SavedSource, get, get_seed
from jaxshard._plan.stream import Stream

VERSION = 2  # The newest. A state is written in the oldest that can hold it.
STATE_FILE = "jaxshard_state.json"  # In a checkpoint.
State = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Start:
    """A stream, continued from a position."""

    stream: Stream
    position: int = 0
    carried: SavedMixture | None = None  # What a mixture's states keep from the one that was restored.


@bucket_state.saving
def state_at(job: Job, start: Start, position: int) -> State:
    state: State = {"version": 1, "position": position, "seed": job.seed}
    if (blend := start.stream.blend) is None:
        return state | {"schedule": repr(job.parts[0].schedule), "data": dict(job.parts[0].data)}
    carried = start.carried or SavedMixture(0, 0, {}, blend.layout)
    phase = blend.phase(position)
    sources = {name: dataclasses.replace(source, share=0) for name, source in carried.sources.items()}
    for part, cursor, share in zip(job.parts, start.stream.cursors(position), phase.shares, strict=True):
        name = str(part.name)
        seed = sources[name].seed if name in sources else None
        sources[name] = SavedSource(cursor, share, repr(part.schedule), part.data, seed)
    saved = dataclasses.replace(carried, position=position, origin=phase.start, sources=sources)
    return state | {"version": saved.version, "mixture": saved.to_json()}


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
def resume(job: Job, state: Any, restart: Collection[str] = ()) -> Start:
    """Where a state points. None is the beginning."""
    if state is None:
        return Start(job.stream)
    version = get(state, "version", int)
    if version > VERSION:
        raise Error(f"The state has version {version}, from a newer jaxshard. Upgrade jaxshard to restore it.")
    if not version:
        raise Error("The state is damaged: there is no version 0.")
    position = get(state, "position", int)
    if (seed := get_seed(state)) != job.seed:
        raise Error(f"The state has another seed: {seed}, where this loader has {job.seed}. Pass seed={seed}.")
    steering.check_restart(job.mix, restart)
    if job.mix is None:
        if "mixture" in state:
            raise Error(
                "The state is from other data: a Mixture, where this loader has a single source. "
                "To go on with one of its sources, make a Mixture of that one, under the same name."
            )
        SavedSource.read(state, position, 1).check(job.parts[0])
        return Start(job.stream, position)
    if "data" in state:
        saved = steering.adopted(job, SavedSource.read(state, position, 1, seed), restart)
    else:
        saved = SavedMixture.read(get(state, "mixture", Mapping), position, version)
    stream, carried = steering.carry_on(job, job.mix, saved, restart)
    return Start(stream, position, carried)
