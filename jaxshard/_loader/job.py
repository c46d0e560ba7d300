"""Everything that decides the order, and the state that records a place in it. It needs neither JAX nor Grain."""

import dataclasses
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxshard import _arguments
from jaxshard._errors import Error, OutOfRange, log
from jaxshard._mixture import Mixture
from jaxshard._plan.blend import Blend
from jaxshard._plan.share import Share
from jaxshard._plan.stream import Rows, Stream
from jaxshard._sources.base import Location, Source
from jaxshard._sources.own import as_source
from jaxshard._storage.file import digest
from jaxshard.shuffle import Schedule, _keyed
from jaxshard.shuffle._schedules import choose, order_of

STATE_VERSION = 1
STATE_FILE = "jaxshard_state.json"  # In a checkpoint.
_MAX_POSITION = 2**62
State = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Part:
    name: str | None  # In a mixture.
    source: Source
    schedule: Schedule
    seed: int
    offset: int  # Of its record ids.
    data: dict[str, Any]  # What a state knows it by.

    def locate(self, record: int) -> Location:
        return dataclasses.replace(self.source.locate(record), source=self.name)

    @property
    def label(self) -> str:
        return "the data" if self.name is None else f"the source {self.name!r}"


@dataclasses.dataclass(frozen=True)
class Start:
    """A stream, continued from a position."""

    stream: Stream
    position: int = 0
    absent: Mapping[str, State] = dataclasses.field(default_factory=dict)  # Sources that a mixture once had.


def _part(name: str | None, source: Source, shuffle: Any, seed: int, offset: int) -> Part:
    footprint = source._footprint
    schedule = choose(shuffle, footprint.data_bytes, len(footprint.used_blocks))
    identity = digest(source._digest, source.block_sizes.astype("<i8").tobytes())
    data = {"records": len(source), "blocks": len(source.block_sizes), "digest": identity}
    return Part(name, source, schedule, seed if name is None else _keyed.key("source", seed, name), offset, data)


def _get(state: Any, key: str, kind: type) -> Any:
    value = state.get(key) if isinstance(state, Mapping) else None
    if not isinstance(value, kind) or isinstance(value, bool) or (isinstance(value, int) and value < 0):
        found = repr(value)[:80] if value is not None else "missing"
        raise Error(f"The state is damaged, or is not from a jaxshard iterator: its {key!r} is {found}.")
    if key != "seed" and isinstance(value, int) and value > _MAX_POSITION:
        raise Error(f"The state is damaged: its {key!r} is {value}.")
    return value


class Job:
    def __init__(self, source: Any, shuffle: Any, seed: int, batch_size: int, epochs: int | None, pad: bool) -> None:
        self.seed = _arguments.seed(seed)
        self.batch_size = _arguments.whole("batch_size", batch_size, 1, 2**26)
        self.mixture = source if isinstance(source, Mixture) else None
        if self.mixture is not None:
            sources, offsets = source._sources, source._offsets
            self.parts = [_part(name, sources[name], shuffle, self.seed, offsets[name]) for name in source._names]
        elif len(source := as_source(source)):
            self.parts = [_part(None, source, shuffle, self.seed, 0)]
        else:
            raise Error(f"The source is empty, so there is nothing to load: {source!r}. Check its paths and filters.")
        self.epoch_length = len(source)
        end = (
            None
            if epochs is None
            else _arguments.whole("epochs", epochs, 1, _MAX_POSITION // len(source)) * len(source)
        )
        orders = [order_of(part.schedule, part.source.block_sizes, part.seed) for part in self.parts]
        blend = None if self.mixture is None else Blend(source._curriculum)
        self.beginning = Start(Stream(orders, self.batch_size, end, pad, blend))

    def share(self, stream: Stream, rows: np.ndarray, memory: int) -> Share:
        return Share(stream, [part.source._footprint for part in self.parts], rows, memory)

    def ids(self, rows: Rows) -> np.ndarray:
        """Record ids as users see them."""
        return np.where(rows.real, rows.ids + np.array([part.offset for part in self.parts])[rows.part], -1)

    def locate(self, rows: Rows, row: int) -> Location:
        return self.parts[rows.part[row]].locate(rows.ids[row])

    def seek(self, step: int, state: State | None) -> tuple[Stream, int]:
        """The stream and the position of a step, counted from a state."""
        start, step = self.resume(state), operator.index(step)
        steps = start.stream.steps(start.position)
        if not 0 <= step < (_MAX_POSITION // self.batch_size if steps is None else steps):
            count = "" if steps is None else f", and there are {steps:,}"
            raise OutOfRange(f"There is no step {step:,}: steps count from 0{count}.")
        return start.stream, start.stream.after(start.position, step)

    def state(self, start: Start, position: int) -> State:
        state: State = {"version": STATE_VERSION, "position": position, "seed": self.seed}
        known = [{"schedule": repr(part.schedule), "data": dict(part.data)} for part in self.parts]
        if start.stream.blend is None:
            return state | known[0]
        phase, cursors = start.stream.blend.phase(position), start.stream.cursors(position)
        sources = {name: {**saved, "share": 0, "data": dict(saved["data"])} for name, saved in start.absent.items()}
        for part, cursor, share, identity in zip(self.parts, cursors, phase.shares, known, strict=True):
            sources[str(part.name)] = {"cursor": cursor, "share": share, **identity}
        return state | {"mixture": {"origin": phase.start, "sources": dict(sorted(sources.items()))}}

    def resume(self, state: Any) -> Start:
        """Where a state points. None is the beginning."""
        if state is None:
            return self.beginning
        if (version := _get(state, "version", int)) != STATE_VERSION:
            if version > STATE_VERSION:
                raise Error(f"The state has version {version}, from a newer jaxshard. Upgrade jaxshard to restore it.")
            raise Error(f"The state is damaged: there is no version {version}.")
        position = _get(state, "position", int)
        if (seed := _get(state, "seed", int)) != self.seed:
            raise Error(f"The state has another seed: {seed}, where this loader has {self.seed}. Pass seed={seed}.")
        if "mixture" in state and self.mixture is None:
            raise Error("The state is from other data: a Mixture, where this loader has a single source.")
        if self.mixture is None:
            self._check(self.parts[0], state)
            return Start(self.beginning.stream, position)
        if "data" in state:
            raise Error("The state is from other data: a single source, where this loader has a Mixture.")
        return self._resume_mixture(self.mixture, _get(state, "mixture", Mapping), position)

    @staticmethod
    def _check(part: Part, saved: Any) -> None:
        data, schedule = _get(saved, "data", Mapping), _get(saved, "schedule", str)
        counts = _get(data, "records", int), _get(data, "blocks", int)
        if (*counts, _get(data, "digest", str)) != tuple(part.data.values()):
            ours = part.data["records"], part.data["blocks"]
            now = (
                "as many, but other content or another order of files"
                if ours == counts
                else "{:,} in {:,}".format(*ours)
            )
            raise Error(
                f"The state is from other data: {part.label} had {counts[0]:,} records in {counts[1]:,} blocks, and "
                f"now has {now}. Open the same files, or start a new run without the state."
            )
        if schedule != repr(part.schedule):
            raise Error(
                f"The state has another schedule for {part.label}: {schedule}, where this loader has "
                f"{part.schedule!r}. Pass that one as shuffle=."
            )

    def _resume_mixture(self, mixture: Mixture, state: Mapping[str, Any], position: int) -> Start:
        saved, origin = _get(state, "sources", Mapping), _get(state, "origin", int)
        if origin > position:
            raise Error("The state is damaged: its 'origin' is past its 'position'.")
        kinds = {"cursor": int, "share": int, "schedule": str, "data": Mapping}
        saved = {name: {key: _get(entry, key, kind) for key, kind in kinds.items()} for name, entry in saved.items()}
        if sum(entry["cursor"] for entry in saved.values()) != position:
            raise Error("The state is damaged: its cursors do not add up to its 'position'.")
        for part in self.parts:
            if part.name in saved:
                self._check(part, saved[part.name])
        shares = [shares for start, shares in mixture._curriculum if start <= position][-1]
        now = {name: share for name, share in zip(mixture._names, shares, strict=True) if share}
        before = {name: entry["share"] for name, entry in saved.items() if entry["share"]}
        if now != before:
            origin = position
            log.warning("At position %s the mixture changes from %s to %s.", f"{position:,}", _show(before), _show(now))
        cursors = [saved[name]["cursor"] if name in saved else 0 for name in mixture._names]
        stream = dataclasses.replace(self.beginning.stream, blend=Blend(mixture._curriculum, position, cursors, origin))
        return Start(stream, position, {name: entry for name, entry in saved.items() if name not in mixture._names})


def _show(shares: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {share / sum(shares.values()):.4g}" for name, share in shares.items())
