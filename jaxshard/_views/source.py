"""What every source offers its users."""

import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, SupportsIndex

import numpy as np

from jaxshard._common import arguments
from jaxshard._common.choices import Remakeable, making_of, remakeable, remakeable_eager, set_making
from jaxshard._common.errors import Error, OutOfRange, advise
from jaxshard._common.notebook import Previewed
from jaxshard._views import subset
from jaxshard._views.column import column
from jaxshard._views.fetch import BlockCache, Request
from jaxshard._views.footprint import Footprint
from jaxshard._views.functions import Function, Mapped, filtered
from jaxshard._views.join import joined
from jaxshard._views.skipping import Skipped, SkippedRecord, allowed_share
from jaxshard._views.split import split
from jaxshard._views.user_source import Overridden, UserSource, already_fetched, is_inside
from jaxshard._views.view import Location, View
from jaxshard._views.weighted import weighted
from jaxshard._views.windows import windows

_RECENT_BYTES = 256 << 20  # Of the blocks that `source[i]` caches where no sampler plans for it.


class Source(Remakeable, Previewed):
    """A data set that is read in place. It is a Grain `RandomAccessDataSource`: picklable, and safe for threads.

    Example:
      >>> source = js.ArraySource({"x": [5, 6, 7]})
      >>> len(source), source[-1]
      (3, {'x': 7})
    """

    def __init__(self, view: View, cache: BlockCache | None = None) -> None:
        self._view = view
        self._block_cache = cache or BlockCache(_RECENT_BYTES)
        self._records_read = 0
        self._check_thrashing_at: float = 16  # Evictions.

    def __len__(self) -> int:
        return self._view.records

    def __repr__(self) -> str:
        # Grain compares this on restore, so it tells the data and not where the data is.
        view = self._view
        return f"{view.label}(records={len(self)}, blocks={len(view.block_sizes)}, digest={view.identity[:16]!r})"

    @property
    def block_sizes(self) -> np.ndarray:
        """Returns the number of records in each block, in storage order."""
        sizes = self._view.block_sizes.view()
        sizes.flags.writeable = False
        return sizes

    def __getitem__(self, record: SupportsIndex) -> Any:
        record = operator.index(record)
        record += self._view.records if -self._view.records <= record < 0 else 0
        if (row := already_fetched(self._view, record)) is not None:
            return self._view.decode(row) if self._view.decode else row
        return self._read_records(self._view, [record])[0]

    def __getitems__(self, ids: Sequence[int]) -> list[Any]:
        """Returns many stored records from one read, in the given order."""
        return self._read_records(self._view, ids)

    def _getitems(self, ids: Sequence[int]) -> list[Any]:
        """Serves Grain's batched read."""
        return self._read_records(view_of(self), ids)

    def __iter__(self) -> Iterator[Any]:
        view = view_of(self)
        pieces = (range(start, min(start + 256, view.records)) for start in range(0, view.records, 256))
        return (record for ids in pieces for record in self._read_records(view, ids))

    def _read_records(self, view: View, ids: Any) -> list[Any]:
        records = Request(view, _checked_ids(view, ids)).records(self._block_cache)
        self._records_read += len(records)
        if self._block_cache.evictions >= self._check_thrashing_at:
            self._advise_if_thrashing()
        return records

    def _advise_if_thrashing(self) -> None:
        evictions = self._block_cache.evictions
        needed = self._records_read * Footprint(self._view).block_count / max(len(self), 1)
        self._check_thrashing_at = 2 * evictions
        if evictions > 8 * needed + 8 and evictions <= self._records_read:
            self._check_thrashing_at = float("inf")
            advise(
                f"Reading {self._records_read:,} records by source[i] has loaded and dropped {evictions:,} blocks. "
                "Give the source itself to js.Loader, which plans its reads; or use, "
                "in a grain.DataLoader, js.IndexSampler with enough memory=."
            )

    def locate(self, record: SupportsIndex) -> Location:
        """Returns where a record is stored: its `file`, its `index` there and, in a tar, its `key`.

        Args:
          record: Its id, such as `Loader.records` gives.

        Example:
          >>> js.ArraySource({"x": [5, 6, 7]}).select([2]).locate(0).index
          2
        """
        return self._view.locate(int(_checked_ids(self._view, [operator.index(record)])[0]))

    @remakeable
    def select(self, ids: Sequence[int] | np.ndarray) -> "Source":
        """Returns the source of these records. It reads nothing, and shares this source's blocks.

        Args:
          ids: Their order and repeats are kept. Sorted ids keep the blocks together.

        Example:
          >>> list(js.ArraySource({"x": [5, 6, 7]}).select([2, 0]))
          [{'x': 7}, {'x': 5}]
        """
        view = view_of(self)
        return Source(subset.select(view, _checked_ids(view, ids)), self._block_cache)

    @remakeable
    def split(self, shares: Mapping[str, float], seed: int = 0) -> dict[str, "Source"]:
        """Returns disjoint sources that hold every record between them, each spread evenly over the whole.

        Args:
          shares: By name; they add up to 1.
          seed: With the shares and the count of records, it alone decides the split.

        Example:
          >>> parts = js.ArraySource({"x": range(10)}).split({"train": 0.8, "valid": 0.2})
          >>> len(parts["train"]), len(parts["valid"])
          (8, 2)
        """
        parts = split(view_of(self), shares, arguments.seed(seed))
        return {name: Source(part, self._block_cache) for name, part in parts.items()}

    @remakeable
    def map(self, function: Callable[[Any], Any], *, version: str | int | None = None) -> "Source":
        """Returns the source of what a function makes of each record. It runs whenever a record is read.

        Args:
          function: Pure and thread-safe, or a Grain `Map`. It may change its argument. Where it raises, the record is
            a bad one. A number that it leaves alone keeps its stored type; a computed one is an int64 or a float64,
            unless it is given a type, as by `np.float32(x)`.
          version: Change it when the function changes: another version is other data. Without one, no pass over the
            result is cached, such as that of `filter` or `js.Packed`.

        Example:
          >>> js.ArraySource({"x": [5, 6, 7]}).map(lambda record: {"y": 2 * record["x"]})[1]
          {'y': 12}
        """
        version = None if version is None else _version(version)
        return Source(Mapped(view_of(self), Function.of("map", function), version), self._block_cache)

    @remakeable_eager
    def filter(
        self,
        predicate: Callable[[Any], Any],
        *,
        version: str | int,
        fields: Iterable[str] | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        max_skipped: float = 0.01,
    ) -> "Sifted":
        """Returns the source of the records that pass. The first use reads the source once, and caches the answers.

        Args:
          predicate: A pure, thread-safe function from a record to true or false, or a Grain `Filter`.
          version: Change it when the predicate changes: another version is other data.
          fields: The only fields that the predicate gets, and that are read for it; by default all.
          on_error: `"skip"` leaves out the records that cannot be read, or on which the predicate raises. The result
            counts them in `skipped`, and lists them in `skipped_records()`.
          max_skipped: The share of the records that may be left out so. More is an error.

        Example:
          >>> list(js.ArraySource({"x": [5, 6, 7]}).filter(lambda record: record["x"] % 2, version=1))
          [{'x': 5}, {'x': 7}]
        """
        function, may_skip = Function.of("filter", predicate), allowed_share(on_error, max_skipped)
        view, skipped = filtered(view_of(self), function, _version(version), arguments.fields(fields), may_skip)
        return Sifted(view, skipped, self._block_cache)

    def column(self, field: str) -> np.ndarray:
        """Returns one field of all the records, read without the others where the format allows it.

        Args:
          field: Numbers of one shape give a dense array, rows first. Anything else gives an array of objects, as do
            nulls and a tar's bytes. After a `map`, whole records are read.

        Example:
          >>> js.ArraySource({"x": [5, 6, 7], "y": ["a", "b", "c"]}).column("x")
          array([5, 6, 7])
        """
        return column(view_of(self), _field("field", field))

    @remakeable
    def join(
        self, other: Any, *, on: str, other_on: str | None = None, missing: Literal["error", "skip", "none"] = "error"
    ) -> "Source":
        """Returns these records, each with the fields of the other source's record that has the same key.

        The first use reads the keys of both sources, and caches the matches.

        Args:
          other: Any source in which no key repeats. It is read about once if it lies in the same order as this one.
            Its keys that no record has are ignored.
          on: The field with the keys, which are integers, text or bytes. Several records may have one key.
          other_on: That field in `other`, if it has another name there. It is not added.
          missing: What becomes of a record whose key `other` lacks: an `"error"`, `"skip"` it, or give the other's
            fields as `"none"`, which then need a transform that fills them, or `ragged=`.

        Example:
          >>> scores = js.ArraySource({"name": ["b", "a"], "score": [0.5, 0.25]})
          >>> js.ArraySource({"key": ["a", "b"]}).join(scores, on="key", other_on="name")[0]
          {'key': 'a', 'score': 0.25}
        """
        on = _field("on", on)
        other_on = on if other_on is None else _field("other_on", other_on)
        arguments.choice("missing", missing, ("error", "skip", "none"))
        return Source(joined(view_of(self), view_of(other), on, other_on, missing), self._block_cache)

    @remakeable
    def windows(
        self,
        offsets: Mapping[str, Sequence[int]],
        *,
        within: str | None = None,
        across_gaps: bool | None = None,
        across_files: bool | None = None,
    ) -> "Source":
        """Returns the source in which these fields hold the values of neighbouring records, each with a `FIELD_mask`.

        A checkpoint is refused if the offsets or the episodes change, but restores under other `across_` arguments.
        Where windows cross blocks, a shuffled epoch reads about one block in 6 twice, and a lane holds up to 7.

        Args:
          offsets: By field, the neighbours' distances from the record. They become the field's first axis or, for
            values that are not numbers of one shape, a list. Lists of several lengths, or nulls, need `ragged=`.
          within: A field in which consecutive equal values are an episode. An offset that would leave its episode, or
            the source, repeats the edge, and the mask is false there.
          across_gaps: Whether a window steps over records that were left out, as by `filter`. By default it ends there,
            and it is an error if that parts half of all neighbours.
          across_files: Whether a window goes on into the next file. By default it does, unless a `frame_index` starts
            again. Without that field, an episode that goes on in another folder is an error.

        Example:
          >>> steps = js.ArraySource({"x": [5, 6, 7], "episode": [0, 0, 1]})
          >>> record = steps.windows({"x": [0, 1]}, within="episode")[1]
          >>> record["x"].tolist(), record["x_mask"].tolist()
          ([6, 6], [True, False])
        """
        return Source(windows(view_of(self), offsets, within, across_gaps, across_files), self._block_cache)

    @remakeable
    def weighted(self, weights: Sequence[float] | np.ndarray, *, length: int | None = None) -> "Source":
        """Returns the source whose every epoch is a new draw of these records, in proportion to their weights.

        In each epoch, a record comes the floor or the ceiling of its share, `length * weight / sum(weights)` times.
        Iterating gives the first draw, and the ids from `length` on are those of the later ones; in a mixture, each
        draw's ids are higher by the records of all its sources. A loader's seed picks the draw that it starts at, and
        seed 0 the first. A checkpoint is refused if the shares change. Each process holds about 20 bytes a record.

        Args:
          weights: One for each record. A record of weight 0 is never drawn.
          length: The records in an epoch; by default as many as this source has.

        Example:
          >>> [int(record["x"]) for record in js.ArraySource({"x": [5, 6, 7]}).weighted([2, 0, 1])]
          [5, 5, 7]
        """
        return Source(weighted(view_of(self), weights, length), self._block_cache)


class Sifted(Source):
    """A source that may have left out bad records of another. `skipped` counts them, by reason."""

    def __init__(self, view: View, skipped: Skipped, cache: BlockCache | None = None) -> None:
        super().__init__(view, cache)
        self._skipped = skipped
        self.skipped = dict(skipped.counts)

    def skipped_records(self) -> Iterator[SkippedRecord]:
        """Yields the records that `on_error="skip"` has left out. It reads their blocks again.

        Each has its id in the other source, as `record`; its `location`, as `locate` gives it; and its `error`.

        Example:
          >>> packed = js.Packed([{"tokens": [7]}, {"tokens": None}], "tokens", length=4, on_error="skip")
          >>> [each.record for each in packed.skipped_records()]
          [1]
        """
        return iter(self._skipped)


def _version(version: Any) -> str:
    if not isinstance(version, str | int):
        raise Error(f"version must be text or a whole number, not {version!r}.")
    return str(version)


def _field(argument: str, name: Any) -> str:
    if not isinstance(name, str):
        raise Error(f"{argument} must be the name of one field, not {name!r}.")
    return name


def _checked_ids(view: View, ids: Any) -> np.ndarray:
    ids = arguments.integers("Record ids", ids)
    if ids.ndim != 1:
        raise Error(f"Record ids must be a flat list, not an array of shape {ids.shape}.")
    if len(outside := ids[(ids < 0) | ((ids >= view.records) & (not view.redrawn))]):
        raise OutOfRange(f"There is no record {outside[0]}: the source has {view.records:,} records.")
    return ids


def view_of(source: Any) -> View:
    """Returns the view behind any source. It is the one door from the public classes to the layers below them."""
    if isinstance(source, View):
        return source
    if isinstance(source, Source):
        view = source._view  # noqa: SLF001
        kind = type(source)
        if (kind.__getitem__ is Source.__getitem__ and kind.__len__ is Source.__len__) or is_inside(source):
            return view
        if len(source) == view.records and kind.__getitem__ is Source.__getitem__:
            return view
        return Overridden(view, source) if len(source) <= view.records else UserSource(source, base=view)
    if isinstance(source, str | os.PathLike):
        raise Error("A source is needed, not a path. Open it first: js.open(path).")
    if isinstance(source, Mapping):
        raise Error("A source is needed, not a dict. Use js.ArraySource for columns, or js.Mixture for sources.")
    if not hasattr(source, "__len__") or not hasattr(source, "__getitem__"):
        raise Error(f"A source needs __len__ and __getitem__, which {type(source).__name__} lacks.")
    return UserSource(source)


def cache_of(source: Any) -> BlockCache | None:
    """Returns the cache that serves `source[i]`, if that is ours."""
    return source._block_cache if isinstance(source, Source) else None  # noqa: SLF001


def as_source(source: Any) -> Source:
    if isinstance(source, Source):
        return source
    ours = Source(view_of(source))
    set_making(ours, making_of(source))
    return ours
