"""Turns a place in a job into a state, which is plain JSON, and back. docs/formats.md gives its layout.

A *plain* state is one without buckets or groups. One with them holds the plain state at its window's or round's start.
`saved.py` reads and checks the sections, `pinning.py` takes from them what was left to a default, and `steering.py`
fits a state to a mixture that has changed.
"""

import dataclasses
import json
import operator
from collections.abc import Collection, Mapping
from typing import Any

from jaxshard._common import migrations
from jaxshard._common.errors import Error, OutOfRange
from jaxshard._common.migrations import STATE_VERSION
from jaxshard._loader import steering
from jaxshard._loader.job import MAX_POSITION, Job
from jaxshard._loader.pinning import check_same_records, pinned
from jaxshard._loader.saved import SavedBuckets, SavedGroups, SavedMixture, SavedSource, get, get_seed
from jaxshard._plan.stream import Stream

STATE_FILE = "jaxshard_state.json"  # In a checkpoint. It is one file for all hosts.
State = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Start:
    """Where an iterator begins. A restored mixture has a stream of its own, which goes on from the saved cursors."""

    job: Job  # After a restore, it has what the state pinned.
    stream: Stream
    position: int = 0
    carried: SavedMixture | None = None  # What later states must repeat, such as the cursors of removed sources.

    @property
    def epoch_end(self) -> int:
        """Returns a position at which an epoch ends."""
        return self.carried.remaining.position if self.carried and self.carried.remaining else 0

    @property
    def has_new_source(self) -> bool:
        return self.carried is not None and any(part.name not in self.carried.sources for part in self.job.parts)

    @property
    def is_detour(self) -> bool:
        """Tells whether the steps from here on are other than those of a fresh run."""
        fresh, position = self.job.stream, self.position
        if fresh.grouped and self.stream.grouped:
            if not self.stream.grouped.follows(fresh.grouped):
                return True
        elif fresh.steps(position) != 0 and fresh.sorting is None and position % fresh.batch_size:
            return True
        if not (fresh.blend and self.stream.blend):
            return False
        same_shares = fresh.blend.phase(position).shares == self.stream.blend.phase(position).shares
        return not same_shares or fresh.cursors(position) != self.stream.cursors(position)


def state_at(start: Start, position: int) -> State:
    """Returns the state of an iterator that began at `start` and has reached `position`."""
    if sorting := start.stream.sorting:
        buckets = SavedBuckets.at(sorting, position, _plain_state_at(start, sorting.bounds(position)[0]))
        return {"version": STATE_VERSION, "position": position, "seed": start.job.seed, "buckets": buckets.to_json()}
    if grouped := start.stream.grouped:
        names = [str(part.name) for part in start.job.parts]
        groups = SavedGroups.at(grouped, position, _plain_state_at(start, grouped.round_at(position).start), names)
        return {"version": STATE_VERSION, "position": position, "seed": start.job.seed, "groups": groups.to_json()}
    return _plain_state_at(start, position)


def _plain_state_at(start: Start, position: int) -> State:
    job = start.job
    state: State = {"version": STATE_VERSION, "position": position, "seed": job.seed}
    if (blend := start.stream.blend) is None:
        return state | SavedSource.of(job.parts[0], position, 1).order_to_json()
    carried = start.carried or SavedMixture(0, 0, {}, blend.layout)
    phase = blend.phase(position)
    sources = {name: dataclasses.replace(source, share=0) for name, source in carried.sources.items()}
    for part, cursor, share in zip(job.parts, start.stream.cursors(position), phase.shares, strict=True):
        name = str(part.name)
        seed = sources[name].seed if name in sources else None
        sources[name] = SavedSource.of(part, cursor, share, seed)
    latest = max(begins for begins, _ in blend.curriculum if begins <= position)
    reweights = [each for each in carried.reweights if each.position >= latest]
    saved = dataclasses.replace(carried, position=position, origin=phase.start, sources=sources, reweights=reweights)
    return state | {"mixture": saved.to_json()}


def reweighted(start: Start, position: int, weights: Any) -> Start:
    """Returns where an iterator at `position` goes on with other weights. It restores a state that has them."""
    if start.job.mixture is None:
        raise Error("reweight changes the weights of a js.Mixture, and this loader has a single source.")
    state = state_at(start, position)
    if (grouped := start.stream.grouped) and grouped.keyed_by_part:
        state = SavedGroups.read(state["groups"], position).as_plain()
    section = state.get("buckets") or state.get("groups")
    plain = section["start"] if section else state
    if section and plain["position"] < position:
        position = grouped.round_at(position).stop if grouped else start.stream.after(position, section["steps_left"])
        if grouped and grouped.end is not None and position >= grouped.end:
            raise Error("Under js.Groups, new weights wait for the epoch's end, and the run ends there.")
    plain["mixture"] = steering.with_weights(start.job, _mixture_in(plain), weights, position).to_json()
    return resume(start.job, state)


def seek(job: Job, step: int, state: State | None) -> Start:
    """Returns where a step is, counted from a state."""
    start = resume(job, state)
    step = operator.index(step)
    steps = start.stream.steps(start.position)
    if not 0 <= step < (MAX_POSITION // job.batch_size if steps is None else steps):
        count = "" if steps is None else f", and there are {steps:,}"
        raise OutOfRange(f"There is no step {step:,}: steps count from 0{count}.")
    return dataclasses.replace(start, position=start.stream.after(start.position, step))


def resume(job: Job, state: Any, restart: Collection[str] = ()) -> Start:
    """Returns where a state points. None is the beginning."""
    if state is None:
        return Start(job, job.stream)
    state = migrations.upgraded_state(state)
    _check_version(state)
    position = get(state, "position", int)
    buckets = SavedBuckets.read(get(state, "buckets", Mapping), position) if "buckets" in state else None
    if "groups" in state:
        return _resume_groups(job, SavedGroups.read(get(state, "groups", Mapping), position), restart)
    plain = _resume_plain(job, buckets.start if buckets else state, restart)
    if buckets and position > plain.position:
        return _resume_window(plain, buckets, position)
    return _from(plain, buckets.origin if buckets else 0)


def _from(plain: Start, window_origin: int = 0) -> Start:
    """Returns a plain start at which a sort window or a round begins, since the settings may have changed."""
    stream = plain.stream
    if stream.sorting:
        stream = stream.sorting.resumed(window_origin, plain.epoch_end, plain.position)
    elif stream.grouped:
        stream = dataclasses.replace(stream.grouped, origin=plain.position, epoch_end=plain.epoch_end)
    return dataclasses.replace(plain, stream=stream)


def _resume_window(plain: Start, saved: SavedBuckets, position: int) -> Start:
    stream = plain.stream
    if stream.sorting:
        stream = stream.sorting.resumed(saved.origin, plain.epoch_end, None)
    saved.check_inside_window(stream, position, plain.has_new_source)
    return dataclasses.replace(plain, stream=stream, position=position)


def _resume_groups(job: Job, saved: SavedGroups, restart: Collection[str]) -> Start:
    if saved.sources and (grouped := job.stream.grouped) and grouped.keyed_by_part:
        # Each source has given just the records before its cursor, so a changed mixture can begin a round here.
        _check_plain(job, saved.start, restart)
        then, now = _mixture_in(saved.start), _mixture_in(saved.as_plain())
        ours, names = _pinned_to_mixture(job, now, restart)
        here = _from(_steered(job, ours, now.renamed(names), restart))
        if here.has_new_source or not saved.has_shares_of(here.stream):
            return here
        start = _from(_steered(job, ours, then.renamed(names), restart, quiet=True))
        if not saved.has_records_of(start.stream):
            return here
    else:
        start = _from(_resume_plain(job, saved.start, restart))
    return dataclasses.replace(start, stream=saved.resumed(start.stream, start.has_new_source), position=saved.position)


def _check_version(state: Any) -> None:
    version = get(state, "version", int)
    if version > STATE_VERSION:
        raise Error(f"The state has version {version}, from a newer jaxshard. Upgrade jaxshard to restore it.")
    if not version:
        raise Error("The state is damaged: there is no version 0.")


def _check_plain(job: Job, state: Mapping[str, Any], restart: Collection[str]) -> None:
    _check_version(state)
    if (seed := get_seed(state)) != job.seed:
        raise Error(f"The state has another seed: {seed}, where this loader has {job.seed}. Pass seed={seed}.")
    steering.check_restart(job.mixture, restart)


def _resume_plain(job: Job, state: Mapping[str, Any], restart: Collection[str]) -> Start:
    _check_plain(job, state, restart)
    position = get(state, "position", int)
    if job.mixture is None:
        if "mixture" in state:
            raise Error(
                "The state is from other data: a Mixture, where this loader has a single source. "
                "To go on with one of its sources, make a Mixture of that one, under the same name."
            )
        single = SavedSource.read(state, cursor=position, share=1)
        job = pinned(job, {None: single})
        single.check(job.parts[0])
        return Start(job, job.stream, position)
    if "data" in state:  # It is a single source's.
        single = SavedSource.read(state, cursor=position, share=1, seed=job.seed)
        holders = [part for part in job.parts if single.has_data_of(part)] or job.parts
        ours = pinned(job, {part.name: single for part in holders})
        return _steered(job, ours, steering.as_mixture(ours, single, restart), restart)
    saved = _mixture_in(state)
    ours, names = _pinned_to_mixture(job, saved, restart)
    return _steered(job, ours, saved.renamed(names), restart)


def _mixture_in(state: Mapping[str, Any]) -> SavedMixture:
    return SavedMixture.read(get(state, "mixture", Mapping), get(state, "position", int))


def _pinned_to_mixture(job: Job, saved: SavedMixture, restart: Collection[str]) -> tuple[Job, dict[str, str]]:
    """Returns the job with what a mixture's state has pinned, and the new names of that state's sources."""
    names = steering.new_names(job, saved, restart)
    return pinned(job, dict(saved.renamed(names).sources.items()), saved.layout), names


def _steered(fresh: Job, job: Job, saved: SavedMixture, restart: Collection[str], quiet: bool = False) -> Start:
    """Returns where a mixture goes on. `job` is the `fresh` one with the state's pins."""
    assert job.mixture
    stream, carried = steering.steer(job, job.mixture, saved, restart, quiet)
    if steering.has_other_weights(job.mixture, stream, saved):
        check_same_records(fresh, job, "the weights have changed, maybe only since they come from its length")
    return Start(job, stream, saved.position, carried)


def read_state_file(directory: Any) -> Any:
    """Returns the state in a checkpoint. Grain's handlers write the same one once for each process."""
    path = directory / STATE_FILE
    if not path.exists():
        path = next(iter(directory.glob("process_0-of-*.json")), path)
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        raise Error(f"{directory} has no {STATE_FILE}, so it was not saved from a jaxshard iterator.") from None
    except (ValueError, RecursionError) as error:
        raise Error(f"The state in {path} is damaged: {error}. Restore an earlier checkpoint.") from error
