"""`js.Groups`: its arguments, and the grouping that gives each of a job's steps one key.

`keys.py` finds the records' keys, and `_plan/grouped.py` gives the order.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxshard._common import arguments
from jaxshard._common.digest import digest
from jaxshard._common.errors import Error, advise
from jaxshard._loader import by_record, keys
from jaxshard._loader.advice import MUCH_DATA
from jaxshard._loader.buckets import Buckets, lengths_of
from jaxshard._loader.grouping import Grouping, GroupingArgument, Padding, grouping_of
from jaxshard._loader.job import MAX_BATCH_SIZE, Job, Part
from jaxshard._plan.grouped import KEYLESS, GroupedStream, PartKeys
from jaxshard._views.functions import Function

SOURCE = "__source__"


class Groups(GroupingArgument):
    """For `Loader(buckets=)`: each step holds records of one key, which may have its own shapes and number of rows.

    All hosts get the same key in the same step. The first use reads each record's key, and caches these. In each epoch,
    a key's last step is filled up or dropped, as `remainder` says. `js.PerKey` gives a transform the key. A host holds
    blocks until their rare keys' turns, within `memory`.

    Unless keys are sources, planning looks through one or two million of them a second:

    - A round of up to 8,388,608 records is looked through before its first step, and a longer one as far as `skip` or
      `records` go. A restore needs only the keys near it.
    - If weights repeat or leave out records, `len` and the first step look through the rest of the run to count its
      steps. `epochs=None` avoids that.

    Args:
      by: A field of the source; a pure function of a record; `"__source__"`, for the names of a mixture's sources; or a
        `js.Buckets`, for its lengths and its padding. There may be 255 keys: numbers, text, or tuples of those.
      batch_sizes: The rows in a global batch, as a dict by key or a function of it. Other keys get the loader's.
      fields: The only fields that a function in `by` gets, and that are read for it; by default all.
      version: Needed with such a function. Change it when the function changes.

    Example:
      >>> source = js.ArraySource({"x": range(6), "kind": ["a", "b", "a", "a", "b", "a"]})
      >>> loader = js.Loader(source, batch_size=2, buckets=js.Groups("kind", batch_sizes={"a": 4}))
      >>> sorted(batch["x"].tolist() for batch in loader)
      [[0, 2, 3, 5], [1, 4]]
    """

    def __init__(
        self,
        by: str | Callable[[Any], Any] | Buckets,
        *,
        batch_sizes: Mapping[Any, int] | Callable[[Any], int] | None = None,
        fields: Iterable[str] | None = None,
        version: str | int | None = None,
    ) -> None:
        if not isinstance(by, str | Buckets) and not callable(by):
            raise Error(f"Groups' by must be a field's name, a function of a record or a js.Buckets, not {by!r}.")
        if callable(by) and not isinstance(version, str | int):
            raise Error("Groups caches what its function gives. Pass version=1, and change that with the function.")
        if not callable(by) and (fields is not None or version is not None):
            raise Error(f"Groups' fields and version are for a function in by=, which {by!r} is not.")
        if isinstance(by, Buckets) and by.window is not None:
            raise Error("Under Groups no step mixes lengths, so there is no window. Leave it out of Buckets.")
        if not isinstance(batch_sizes, Mapping | None) and not callable(batch_sizes):
            raise Error(f"Groups' batch_sizes must be a dict by key or a function of the key, not {batch_sizes!r}.")
        self.by = by
        self.batch_sizes = batch_sizes
        self.fields = None if fields is None else arguments.names("Groups' fields", fields)
        if self.fields == ():
            raise Error("Groups' fields is empty. Name those that the function needs, or leave it out to give it all.")
        self.version = version

    def _grouping(self) -> Grouping:
        return _Keying(self)

    def __repr__(self) -> str:
        options = f"batch_sizes={self.batch_sizes!r}, fields={self.fields}, version={self.version!r}"
        return f"Groups({self.by!r}, {options})"


def _source_keys(job: Job, by: Any) -> tuple[Any, ...] | None:
    """Returns each part's key, if `by` stands for a mixture's source."""
    if by == SOURCE and not job.mixture:
        raise Error(f"Groups({SOURCE!r}) gives each step one source of a js.Mixture, and this loader has a single one.")
    if not job.mixture or not isinstance(by, str) or by not in (SOURCE, *job.mixture.added_specs):
        return None
    names = [str(part.name) for part in job.parts]
    keys.check_count(names)
    return tuple(keys.as_key(job.mixture.added_values(name).get(by, name)) for name in names)


def _of_one_key(number: int, ids: np.ndarray, epochs: np.ndarray) -> np.ndarray:
    return np.full(len(ids), number, np.uint8)


def _as_one_key(number: int, part: Part) -> PartKeys:
    records = by_record.measured(part.view)[1].records
    counts = np.zeros(KEYLESS + 1, np.int64)
    counts[number] = records
    return PartKeys(functools.partial(_of_one_key, number), counts, {number: list(range(min(records, keys.EXAMPLES)))})


def _teller(groups: Groups, part: Part, masking: bool) -> keys.Teller:
    by = groups.by
    if isinstance(by, Buckets):
        return keys.ByLength(lengths_of(by, part, masking), by.lengths)
    _, view = by_record.measured(part.view)
    if isinstance(by, str):
        return keys.InField(view, part.label, (by,))
    function = Function(f"Groups({getattr(by, '__name__', type(by).__name__)})", by)
    return keys.ByFunction(view, part.label, groups.fields, function, str(groups.version))


def _sizes(groups: Groups, found: Sequence[Any], default: int) -> tuple[int, ...]:
    """Returns the rows in a step of each key."""
    if callable(given := groups.batch_sizes or {}):
        sizes = list(map(Function("Groups' batch_sizes", given), found))
    else:
        lengths = groups.by.lengths if isinstance(groups.by, Buckets) else ()  # They are keys even with no record.
        strange = [key for key in given if key not in found and key not in lengths]
        if strange and (unsized := [key for key in found if key not in given]):
            raise Error(
                f"Groups' batch_sizes has {strange}, which no record has for its key, and lacks {unsized}. If that is "
                "no misspelling, leave out the first or give sizes to the second."
            )
        sizes = [given.get(key, default) for key in found]
    pairs = zip(found, sizes, strict=True)
    return tuple(arguments.whole(f"The batch size of the key {key!r}", size, 1, MAX_BATCH_SIZE) for key, size in pairs)


class _Keying:
    """The `Grouping` behind a `Groups`. It leaves padding to its `Buckets`, if it has any."""

    has_filler = True

    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self._buckets = grouping_of(groups.by) if isinstance(groups.by, Buckets) else None
        self.fields = self._buckets.fields if self._buckets else ()

    def arrange(self, job: Job, masking: bool) -> None:
        groups = self._groups
        if found := _source_keys(job, groups.by):
            parts = [_as_one_key(number, part) for number, part in enumerate(job.parts)]
            identity = SOURCE
        else:
            tables = [keys.Keys(_teller(groups, part, masking), masking) for part in job.parts]
            found = keys.in_order(key for table in tables for key in table.found)
            draws = [by_record.measured(part.view)[0] for part in job.parts]
            parts = [table.numbered(found, weighted) for table, weighted in zip(tables, draws, strict=True)]
            identity = digest(*(table.identity for table in tables))
        job.stream = GroupedStream(
            **{field.name: getattr(job.stream, field.name) for field in dataclasses.fields(job.stream)},
            keys=found,
            sizes=_sizes(groups, found, job.batch_size),
            parts=parts,
            identity=identity,
            keyed_by_part=identity == SOURCE,
            epoch_length=job.epoch_length,
        )

    def advise(self, job: Job, readers: int) -> None:
        """Warns of keys that never fill a batch, and of too few bands to keep readers apart."""
        stream = job.stream.grouped
        assert stream
        if not stream.pad:
            stream.after(0, 1)  # It raises if there is no step at all.
            totals = stream.round_at(0).totals
            if lost := [key for key, n, size in zip(stream.keys, totals, stream.sizes, strict=True) if 0 < n < size]:
                advise(
                    f"The keys {lost} have less than a batch of records in an epoch, so remainder='drop' leaves them "
                    "out. Give them smaller batch_sizes, merge them with other keys, or pass remainder='pad'."
                )
        times = min(stream.lanes, readers) / stream.bands
        is_large = sum(part.footprint.block_bytes.sum() for part in job.parts) >= MUCH_DATA
        if times >= 2 and is_large and not stream.keyed_by_part:
            advise(
                f"Groups keeps {stream.bands} bands of rows apart for {readers} hosts and processes, so each block may "
                f"be read {times:.0f} times. Use fewer of those, fewer keys, or a cache_dir."
            )

    def check_fields(self, known: Mapping[str, Any]) -> None:
        if self._buckets:
            self._buckets.check_fields(known)

    def padding(self, key: Any) -> Padding | None:
        return self._buckets.padding(key) if self._buckets and key is not None else None
