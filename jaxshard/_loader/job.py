"""Gathers everything that decides the order. It needs neither JAX nor Grain."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxshard._common import arguments
from jaxshard._common.choices import Making, making_of
from jaxshard._common.errors import Error, unknown
from jaxshard._loader.read_ahead import HostPlan
from jaxshard._plan.mixture import BY_SOURCE, SPREAD, Blend
from jaxshard._plan.stream import Rows, Stream
from jaxshard._views.footprint import Footprint
from jaxshard._views.mixture import MixtureSpec, mixture_of, sources_of
from jaxshard._views.source import view_of
from jaxshard._views.user_source import with_small_blocks
from jaxshard._views.view import Location, View
from jaxshard._views.weighted import first_draw
from jaxshard.shuffle import Global, Schedule, Sequential, _keyed
from jaxshard.shuffle._default import SMALL_BYTES, Data, pick
from jaxshard.shuffle._order import Order
from jaxshard.shuffle._schedules import checked, order_of

MAX_POSITION = 2**62
MAX_BATCH_SIZE = 2**26


@dataclasses.dataclass(frozen=True)
class Part:
    """One source of a job."""

    name: str | None  # In a mixture.
    view: View
    footprint: Footprint
    schedule: Schedule
    is_default: bool  # Whether the schedule was picked for `shuffle=True`.
    seed: int
    offset: int  # What its record ids are raised by, as users see them.
    data: Mapping[str, Any]  # Its counts and digest, by which a state recognises it.
    making: Making  # Its choices are what else a state needs to get the same data under other defaults.
    first_name: str | None = None  # If it was renamed: the name that its seed and its place come from.
    with_ids: frozenset[str] = frozenset()  # The fields that its view makes ids of, in place of `js.Categories`.

    def locate(self, record: int) -> Location:
        return dataclasses.replace(self.view.locate(int(record)), source=self.name)

    @property
    def label(self) -> str:
        return "the data" if self.name is None else f"the source {self.name!r}"


class Pins(NamedTuple):
    """What a state has settled, of the things that the program left to a default."""

    schedules: Mapping[str | None, Schedule] = {}  # By the part's name.
    layout: str | None = None
    first_names: Mapping[str, str] = {}  # Of the parts that were renamed, by their present names.


_NO_PINS = Pins()


def _part(name: str | None, source: Any, footprint: Footprint, schedule: Schedule, **others: Any) -> Part:
    view = footprint.view
    if not isinstance(schedule, Global | Sequential):  # The others shuffle by blocks.
        small = with_small_blocks(view)
        footprint = footprint if small is view else Footprint(small)
    return Part(name, footprint.view, footprint, schedule, data=view.state_data(), making=making_of(source), **others)


def _shuffles_by_name(shuffle: Any, mixture: MixtureSpec) -> Mapping[str, Any]:
    if not isinstance(shuffle, Mapping):
        return dict.fromkeys(mixture.names, shuffle)
    for name in shuffle:
        if name not in mixture.views:
            raise Error(unknown("source in shuffle:", name, mixture.views))
    for name in mixture.names:
        if name not in shuffle:
            raise Error(f"shuffle has no schedule for the source {name!r}. Give it one; True picks it from the data.")
    return shuffle


def _parts(source: Any, mixture: MixtureSpec | None, shuffle: Any, seed: int, pins: Pins) -> list[Part]:
    sources: Mapping[Any, Any]
    if mixture:
        sources = {name: sources_of(source)[name] for name in mixture.names}
        shuffles: Mapping[Any, Any] = _shuffles_by_name(shuffle, mixture)
        views = [mixture.views[name] for name in mixture.names]
        shares = np.max([np.divide(shares, sum(shares)) for _, shares in mixture.curriculum], axis=0).tolist()
    else:
        if isinstance(shuffle, Mapping):
            raise Error("shuffle is a dict, which names the sources of a Mixture. Give one source one schedule.")
        sources, shuffles, views, shares = {None: source}, {None: shuffle}, [view_of(source)], [1]
        if not views[0].records:
            raise Error(f"The source is empty, so there is nothing to load: {source!r}. Check its paths and filters.")
    footprints = list(map(Footprint, views))
    data = [
        Data(each.view.data_bytes, each.block_count, share, each.view.expansion)
        for each, share in zip(footprints, shares, strict=True)
    ]
    parts = []
    for name, footprint, ours in zip(sources, footprints, data, strict=True):
        named = checked(shuffles[name])
        part = _part(
            name,
            sources[name],
            footprint,
            named or pins.schedules.get(name) or pick(ours, data),
            is_default=named is None,
            seed=seed if name is None else _keyed.key("source", seed, pins.first_names.get(name, name)),
            first_name=pins.first_names.get(name),
            offset=mixture.offsets[name] if mixture else 0,
        )
        parts.append(part)
    return parts


def _default_layout(parts: Sequence[Part], orders: Sequence[Order]) -> str:
    """Sorts a large mixture's rows by source, since hosts would otherwise share the blocks of most lanes."""
    laned = [part for part, order in zip(parts, orders, strict=True) if order.lanes > 1]
    return BY_SOURCE if len(parts) > 1 and sum(part.view.data_bytes or 0 for part in laned) > SMALL_BYTES else SPREAD


class Job:
    """A source or a mixture, a schedule and a seed, as one `stream` of steps."""

    def __init__(
        self,
        source: Any,
        shuffle: Any,
        seed: int,
        batch_size: int,
        epochs: int | None,
        pad: bool,
        pins: Pins = _NO_PINS,
    ) -> None:
        self.source = source
        self._options = shuffle, seed, batch_size, epochs, pad
        self._arrangements: list[Callable[[Job], None]] = []
        self.seed = arguments.seed(seed)
        self.batch_size = arguments.whole("batch_size", batch_size, 1, MAX_BATCH_SIZE)
        mixture = mixture_of(source)
        self.mixture = mixture = mixture and mixture.sorted_by(pins.first_names)
        self.parts = _parts(source, mixture, shuffle, self.seed, pins)
        self.epoch_length = mixture.length if mixture else self.parts[0].view.records
        end = None
        if epochs is not None:
            end = arguments.whole("epochs", epochs, 1, MAX_POSITION // self.epoch_length) * self.epoch_length
        orders = [order_of(part.schedule, part.view.block_sizes, part.seed) for part in self.parts]
        self.layout = (mixture and mixture.layout) or pins.layout or _default_layout(self.parts, orders)
        blend = Blend(mixture.curriculum, layout=self.layout) if mixture else None
        redrawn = [number for number, part in enumerate(self.parts) if part.view.redrawn]
        self.stream = Stream(orders, self.batch_size, end, pad, blend, redrawn, first_draw(self.seed))

    def arrange(self, change: Callable[["Job"], None]) -> None:
        """Lets a grouping replace the stream, or the transforms the views: here and in whatever `again` returns."""
        self._arrangements.append(change)
        change(self)

    def again(self, source: Any, pins: Pins) -> "Job":
        """Returns the job that the same arguments give for another source, with these in place of the defaults."""
        job = Job(source, *self._options, pins)
        for change in self._arrangements:
            job.arrange(change)
        return job

    def __getstate__(self) -> dict[str, Any]:
        """Workers need only the views."""
        return {**vars(self), "source": None, "_options": None, "_arrangements": []}

    @functools.cached_property
    def drawn_parts(self) -> list[int]:
        """Returns the parts whose weight is ever above 0."""
        return [part for part in range(len(self.parts)) if self.stream.largest_share(part)]

    @property
    def shuffle(self) -> Any:
        """Returns the schedule in use or, where sources have different ones, a dict of them by name."""
        schedules = {part.name: part.schedule for part in self.parts}
        return schedules if len(set(map(repr, schedules.values()))) > 1 else self.parts[0].schedule

    def host_plan(self, stream: Stream, rows: np.ndarray, memory: int) -> HostPlan:
        return HostPlan(stream, [part.footprint for part in self.parts], rows, memory)

    def ids(self, rows: Rows) -> np.ndarray:
        """Returns record ids as users see them. A weighted source's next epoch comes after all sources' ids."""
        offsets = np.array([part.offset for part in self.parts])
        sizes = np.array([part.view.records for part in self.parts])
        epochs, ids = np.divmod(rows.ids, sizes[rows.part])
        return np.where(rows.real, epochs * sizes.sum() + offsets[rows.part] + ids, -1)

    def locate(self, rows: Rows, row: int) -> Location:
        return self.parts[rows.part[row]].locate(rows.ids[row])
