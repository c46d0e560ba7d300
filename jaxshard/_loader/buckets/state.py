"""The state under buckets. Inside a window, the records that were delivered are not those before the position.

So the state holds the plain state at the window's start, and a digest of the records that the window has delivered. A
loader may continue from it if its own window has delivered the same. Between windows, any loader may.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from jaxshard._errors import Error
from jaxshard._loader.job import MAX_POSITION
from jaxshard._plan.bucketed import BucketedStream
from jaxshard._plan.stream import Stream

F = TypeVar("F", bound=Callable[..., Any])
VERSION = 1
_NOTHING = f"{0:016x}"


def _window_start(stream: Stream, position: int) -> int:
    return stream.bounds(position)[0] if isinstance(stream, BucketedStream) else position


def _delivered(stream: Stream, position: int) -> str:
    steps = (position - _window_start(stream, position)) // stream.batch_size
    if not steps or not isinstance(stream, BucketedStream):
        return _NOTHING
    return f"{stream.window_at(position).digests[steps]:016x}"


def _settings(stream: BucketedStream) -> dict[str, Any]:
    return {"batch_size": stream.batch_size, "lengths": list(stream.lengths), "window": stream.window}


def facts(stream: Stream) -> dict[str, Any] | None:
    """What hosts must agree on."""
    if not isinstance(stream, BucketedStream):
        return None
    return _settings(stream) | {"origin": stream.origin, "records' lengths": stream.identity}


def saving(plain_state_at: F) -> F:
    """Makes `state_at` give a state with buckets where the stream has them."""

    @functools.wraps(plain_state_at)
    def state_at(job: Any, start: Any, position: int) -> dict[str, Any]:
        stream = start.stream
        plain: dict[str, Any] = plain_state_at(job, start, _window_start(stream, position))
        if not isinstance(stream, BucketedStream):
            return plain
        first, steps = stream.bounds(position)
        ours = {
            "version": VERSION,
            **_settings(stream),
            "origin": stream.origin,
            "steps_left": steps - (position - first) // stream.batch_size,
            "delivered": _delivered(stream, position),
            "start": plain,
        }
        return {"version": plain["version"], "position": position, "seed": plain["seed"], "buckets": ours}

    return cast(F, state_at)


def resuming(plain_resume: F) -> F:
    """Makes `resume` take a state with buckets, and refuse to go on where a record would be lost or repeated."""

    @functools.wraps(plain_resume)
    def resume(job: Any, state: Any, *options: Any) -> Any:
        saved = _saved(state)
        start = plain_resume(job, saved["start"] if saved else state, *options)
        stream = start.stream
        position = state["position"] if saved else start.position
        if isinstance(stream, BucketedStream):
            run_out = start.carried and start.carried.remaining
            epoch_end = run_out.position if run_out else 0
            stream = dataclasses.replace(stream, epoch_end=epoch_end, origin=saved["origin"] if saved else 0)
            if position == start.position != _window_start(stream, position):
                stream = dataclasses.replace(stream, origin=position)
        delivered = saved["delivered"] if saved else _NOTHING
        if _window_start(stream, position) != start.position or _delivered(stream, position) != delivered:
            raise Error(
                f"The state is from the middle of a window of buckets, and {_difference(saved, stream)}, so going on "
                "would lose some records and repeat others. Restore it with the old settings. To change them, first "
                f"take or skip() the {saved['steps_left']:,} steps to the window's end, and get the state there."
            )
        return dataclasses.replace(start, stream=stream, position=position)

    return cast(F, resume)


def _saved(state: Any) -> Any:
    """A state's buckets, checked, or None."""
    if not isinstance(state, Mapping) or "buckets" not in state:
        return None
    saved = state["buckets"]
    version = saved.get("version") if isinstance(saved, Mapping) else None
    if type(version) is int and version > VERSION:
        raise Error(f"The state's buckets have version {version}, from a newer jaxshard. Upgrade it to restore them.")
    kinds = {"batch_size": int, "lengths": list, "window": int, "origin": int, "steps_left": int}
    kinds |= {"delivered": str, "start": Mapping}
    if version != VERSION or not all(isinstance(saved.get(key), kind) for key, kind in kinds.items()):
        raise Error(f"The state is damaged: its 'buckets' is {repr(saved)[:80]}.")
    if type(state.get("position")) is not int or not 0 <= state["position"] <= MAX_POSITION:
        raise Error(f"The state is damaged: its 'position' is {repr(state.get('position'))[:80]}.")
    if not 0 <= saved["origin"] <= state["position"]:
        raise Error("The state is damaged: the 'origin' of its buckets is past its 'position'.")
    return saved


def _difference(saved: Any, stream: Stream) -> str:
    if not isinstance(stream, BucketedStream):
        return "this loader has no buckets"
    for name, value in _settings(stream).items():
        if saved[name] != value:
            return f"had {name}={saved[name]} where this loader has {value}"
    mixture = "the mixture's sources, weights, layout or length, or " if stream.blend else ""
    return f"{mixture}the records' lengths have changed"
