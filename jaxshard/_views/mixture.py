"""`js.Mixture`: several views and their shares. `_plan/mixture.py` interleaves them, and each is fetched alone."""

import dataclasses
import functools
import math
import numbers
import operator
from collections.abc import Mapping, Sequence
from typing import Any, Literal, SupportsIndex

import numpy as np

from jaxshard._common import arguments
from jaxshard._common.columns import HOST, Spec
from jaxshard._common.errors import Error, OutOfRange, unknown
from jaxshard._common.notebook import Previewed
from jaxshard._plan.mixture import LAYOUTS, Shares, from_sizes, shares_of, tempered
from jaxshard._views.packed.mixing import alike
from jaxshard._views.source import Source, as_source, cache_of, view_of
from jaxshard._views.view import Location, View

Weights = Mapping[str, float]


class Mixture(Previewed):
    """Named sources, interleaved in exact proportions. It goes into `Loader` in place of a source.

    Each source goes through its own epochs, and stays within two records of its share. Record ids count through
    the sources in the order given.

    Args:
      sources: By name. They may have different formats, and need the same fields after the transforms. Beside
        packed chats, packed plain text gets their name for the tokens, and a loss mask of ones.
      weights: By name; or `{position: weights}`, starting at 0, for a curriculum. By default, the sources' exact
        sizes, so that an epoch holds every record once. `"remaining"` is the same until a restore changes the sources;
        then it weighs each by what is left of its present epoch, so that they run out together. Weights are relative,
        may be 0, and are exact to 1 in 2⁴⁰.
      temperature: Instead of weights, makes them the sizes to the power of `1 / temperature`.
      length: The positions in one epoch of the mixture; by default, the records of all its sources.
      source_field: Adds a field of this name, with the name of each row's source. Transforms see it. It is text, so it
        stays on the host.
      source_id_field: Adds an int32 field of this name, with the place of each row's source in `sources`, from 0.
      layout: `"spread"` gives every host all the sources. `"by_source"` sorts a batch's rows by source, so that with
        many sources and hosts, a block is still read by about one host. By default a mixture of over 1 GiB that is
        read in lanes gets that.

    Example:
      >>> sources = {"low": js.ArraySource({"x": [0, 1]}), "high": js.ArraySource({"x": [8, 9]})}
      >>> mixture = js.Mixture(sources, {"low": 3, "high": 1})
      >>> sorted(js.Loader(mixture, batch_size=4).read(0)["x"].tolist())
      [0, 0, 1, 8]
    """

    def __init__(
        self,
        sources: Mapping[str, Any],
        weights: Weights | Mapping[int, Weights] | Literal["remaining"] | None = None,
        *,
        temperature: float | None = None,
        length: int | None = None,
        source_field: str | None = None,
        source_id_field: str | None = None,
        layout: Literal["spread", "by_source"] | None = None,
    ) -> None:
        _check_sources(sources)
        _check_fields(source_field, source_id_field)
        remaining = isinstance(weights, str) and weights == "remaining"
        if remaining and length is not None:
            raise Error("With weights='remaining', an epoch ends when the sources run out. Leave out length.")
        self._sources = {name: as_source(source) for name, source in sources.items()}
        sizes = {name: len(source) for name, source in self._sources.items()}
        given_length = length
        length = sum(sizes.values()) if length is None else arguments.whole("length", length)
        self._names = sorted(name for name in sizes if sizes[name])
        if not self._names:
            raise Error("Every source of the mixture is empty.")

        if temperature is not None and (weights is not None or not _is_weight(temperature) or not temperature):
            raise Error("Give a Mixture either weights, or a temperature above 0 to derive them from the sizes.")
        used_sizes = [sizes[name] for name in self._names]
        if weights is None or remaining:
            phases = [(0, tempered(used_sizes, temperature or 1))]
            curriculum = [(0, from_sizes(used_sizes, temperature or 1))]
        else:
            phases = self._phases(weights)
            curriculum = [(start, shares_of(each)) for start, each in phases]
        given = {name: view_of(source) for name, source in self._sources.items()}
        views = alike(given)
        self._readable = {
            name: source if views[name] is given[name] else Source(views[name], cache_of(source))
            for name, source in self._sources.items()
        }
        self._options = {"weights": weights, "temperature": temperature, "length": given_length}
        self._mixture = MixtureSpec(
            views=views,
            offsets=dict(zip(sizes, np.cumsum([0, *sizes.values()]).tolist(), strict=False)),
            names=self._names,
            curriculum=curriculum,
            remaining=remaining,
            length=length,
            length_is_given=given_length is not None,
            layout=None if layout is None else arguments.choice("layout", layout, LAYOUTS),
            source_field=source_field,
            source_id_field=source_id_field,
            weights=phases,
            temperature=(temperature or 1) if weights is None or remaining else None,
        )

    def _phases(self, phases: Any) -> list[tuple[int, list[float]]]:
        if not isinstance(phases, Mapping):
            raise Error(f"weights must be a dict by source name, or 'remaining', not {phases!r}.")
        if not phases or not all(isinstance(value, Mapping) for value in phases.values()):
            phases = {0: phases}
        starts = sorted(arguments.whole("A curriculum's position", start, 0) for start in phases)
        if starts[0]:
            raise Error(f"A curriculum needs weights for position 0, but its first are for {starts[0]:,}.")
        return [(start, self._checked(phases[start])) for start in starts]

    def _checked(self, weights: Weights) -> list[float]:
        for name, weight in weights.items():
            if name not in self._sources:
                raise Error(
                    f"The weights name a source that the mixture lacks. {unknown('source', name, self._sources)}"
                )
            if not _is_weight(weight):
                raise Error(f"The weight of {name!r} must be a finite number that is not negative, not {weight!r}.")
            if weight and name not in self._names:
                raise Error(f"The source {name!r} is empty, so its weight must be 0.")
        for name in self._sources.keys() - weights.keys():
            raise Error(f"The source {name!r} has no weight. Give it one; 0 leaves it unused.")
        if not any(weights.values()):
            raise Error("The weights are all zero. At least one source needs a weight above 0.")
        return [float(weights[name]) for name in self._names]

    def __len__(self) -> int:
        return self._mixture.length

    def __repr__(self) -> str:
        return f"Mixture({self._sources}, length={self._mixture.length})"

    def _find(self, record: SupportsIndex) -> tuple[str, int]:
        """Returns a record's source, and its id there. Only a source that is drawn anew has ids in later epochs."""
        views = self._mixture.views
        epoch, place = divmod(operator.index(record), sum(view.records for view in views.values()))
        for name, offset in self._mixture.offsets.items():
            if 0 <= place - offset < views[name].records and (epoch == 0 or (epoch > 0 and views[name].redrawn)):
                return name, epoch * views[name].records + place - offset
        raise OutOfRange(f"There is no record {record} in the mixture's sources.")

    def __getitem__(self, record: SupportsIndex) -> Any:
        """Returns the record with this id. It refuses where whoever reads by index would get the wrong proportions."""
        if not self._holds_each_record_once:
            raise Error(
                "A Mixture with weights or a length cannot be read by index, as Grain and js.write do, since that "
                "would ignore them. Give it to js.Loader, or use grain.MapDataset.mix on its sources. To look a "
                "record up by its id, use js.Mixture(sources)[id]."
            )
        name, inside = self._find(record)
        return self._readable[name][inside]

    @functools.cached_property
    def _holds_each_record_once(self) -> bool:
        mixture = self._mixture
        sizes = [mixture.views[name].records for name in mixture.names]
        by_size = from_sizes(sizes, 1), shares_of(sizes)
        return mixture.length == sum(sizes) and all(shares in by_size for _, shares in mixture.curriculum)

    def locate(self, record: SupportsIndex) -> Location:
        """Returns where a record is stored, with the name of its `source`.

        Args:
          record: Its id, such as `Loader.records` gives.

        Example:
          >>> js.Mixture({"a": [{"x": 0}], "b": [{"x": 1}]}).locate(1).source
          'b'
        """
        name, inside = self._find(record)
        return dataclasses.replace(self._sources[name].locate(inside), source=name)


@dataclasses.dataclass(frozen=True)
class MixtureSpec:
    """What a `js.Mixture` holds, once its arguments are checked."""

    views: Mapping[str, View]  # In the order given, which numbers the records.
    offsets: Mapping[str, int]  # Each one's first record id.
    names: Sequence[str]  # Of those with records. Sorted, so that the order of a dict does not shape the stream.
    curriculum: Sequence[tuple[int, Shares]]  # From each position on, the shares of `names`.
    remaining: bool  # Whether a restore weighs the sources by what is left of them. Until then, by size.
    length: int
    length_is_given: bool
    layout: str | None  # None until a job has picked one.
    source_field: str | None
    source_id_field: str | None
    weights: Sequence[tuple[int, Sequence[float]]]  # Those that `curriculum` was made from.
    temperature: float | None  # None unless the weights come from the sizes.

    def sorted_by(self, first_names: Mapping[str, str]) -> "MixtureSpec":
        """Returns it with its sources in the order of the names that they first had, which keeps the stream."""
        order = sorted(range(len(self.names)), key=lambda n: first_names.get(self.names[n], self.names[n]))
        return dataclasses.replace(
            self,
            names=[self.names[n] for n in order],
            curriculum=[(start, tuple(shares[n] for n in order)) for start, shares in self.curriculum],
            weights=[(start, [weights[n] for n in order]) for start, weights in self.weights],
        )

    @property
    def added_specs(self) -> dict[str, Spec]:
        """Returns the specs of the fields that tell a row's source."""
        specs = {self.source_field: HOST, self.source_id_field: Spec(np.dtype(np.int32), ())}
        return {field: spec for field, spec in specs.items() if field}

    def added_values(self, name: str) -> dict[str, str | np.int32]:
        """Returns what those fields hold for a source."""
        values: dict[str, str | np.int32] = {}
        if self.source_field:
            values[self.source_field] = name
        if self.source_id_field:
            values[self.source_id_field] = np.int32(list(self.views).index(name))
        return values


def mixture_of(source: Any) -> MixtureSpec | None:
    """Returns what is behind a mixture, and None for any other source."""
    if not isinstance(source, Mixture):
        return None
    if type(source).__getitem__ is not Mixture.__getitem__:
        raise Error(
            f"The loader reads each source, and would never call {type(source).__name__}.__getitem__. "
            "Do that work in transforms=, or in a map() of each source."
        )
    return source._mixture  # noqa: SLF001


def sources_of(mixture: Mixture) -> Mapping[str, Source]:
    return mixture._sources  # noqa: SLF001


def with_sources(mixture: Mixture, sources: Mapping[str, Source]) -> Mixture:
    """Returns the same mixture of these sources, which have the same names and may have other lengths."""
    spec, options = mixture._mixture, mixture._options  # noqa: SLF001
    fields = {"source_field": spec.source_field, "source_id_field": spec.source_id_field}
    return Mixture(sources, **options, **fields, layout=spec.layout)  # type: ignore[arg-type]


def _check_sources(sources: Any) -> None:
    if not isinstance(sources, Mapping) or not sources or not all(isinstance(name, str) for name in sources):
        raise Error("A Mixture takes a dict of one or more sources by name, such as {'web': a, 'code': b}.")
    if any(isinstance(source, Mixture) for source in sources.values()):
        raise Error("A Mixture cannot hold another. List all the sources in one, and multiply the weights.")


def _check_fields(source_field: Any, source_id_field: Any) -> None:
    if not isinstance(source_field, str | None):
        raise Error(f"source_field must be a name for the new field, not {source_field!r}.")
    if not isinstance(source_id_field, str | None) or source_id_field == "":
        raise Error(f"source_id_field must be a name for the new field, not {source_id_field!r}.")
    if source_id_field and source_id_field == source_field:
        raise Error(f"source_field and source_id_field are both {source_field!r}. Give each field a name of its own.")


def _is_weight(value: Any) -> bool:
    return isinstance(value, numbers.Real) and 0 <= float(value) < math.inf
