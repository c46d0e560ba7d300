"""`js.Buckets`: its arguments, and the grouping that sorts a job's steps by length and pads them.

`lengths.py` finds the records' lengths, and `_plan/bucketed.py` gives the order.
"""

import dataclasses
import functools
import itertools
import math
import numbers
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxshard._common import arguments
from jaxshard._common.columns import Columns, Spec, mask_name
from jaxshard._common.errors import Error, advise, unknown
from jaxshard._common.integers import floor_power
from jaxshard._loader.advice import MUCH_DATA
from jaxshard._loader.grouping import Blame, Examples, Grouping, GroupingArgument, Padding
from jaxshard._loader.job import Job, Part
from jaxshard._loader.lengths import Lengths
from jaxshard._loader.specs import SpecMismatch, TooNarrow, conform
from jaxshard._plan.bucketed import RECORDS_PER_BAND, BucketedRows, BucketedStream
from jaxshard._plan.stream import Rows
from jaxshard._transforms import pad

MAX_BUCKETS = 256
MAX_WINDOW = 2**24
_MUCH_PADDING = 1.3  # Times the size that steps would have if each held one bucket.

# The default window. It shapes released orders.
_WINDOW_BYTES = 2**31
_MOST_RECORDS = 2**19
_LEAST_STEPS = 32


class Buckets(GroupingArgument):
    """For `Loader(buckets=)`: each step holds records of like length, padded to the least length that holds them.

    All hosts get the same shape in the same step. The first use reads each record's length, and caches these.

    Args:
      fields: What to pad, after the loader's `transforms`. Each gains a `FIELD_mask`. A record is as long as the
        longest of them is in the source, before those transforms. They may shorten a value. One that outgrows its
        step is an error, even under `cut=True` or `on_error="mask"`.
      lengths: Ascending. A training step compiles once for each.
      by: A field of the source that holds each record's length, to be read in place of `fields`.
      rate: With it, `by` holds seconds, and this is the length of one, after the transforms. Durations are rounded,
        so 0.1 seconds are added to each, or 1.1 if all are whole.
      value: What to pad with, or a dict of that by field, where it is not 0.
      cut: Whether a value loses what lies past the last of `lengths`. Otherwise it is an error.
      window: The records that are sorted together, over all hosts. A larger one pads less, and holds more blocks.
        By default it is about 2 GiB of stored data, at most 524,288 records, and at least 32 steps.

    Example:
      >>> source = js.ArraySource({"x": [[1], [2, 2, 2], [3, 3], [4, 4, 4, 4]]})
      >>> for batch in js.Loader(source, batch_size=2, buckets=js.Buckets("x", [2, 4])):
      ...     print(batch["x"].tolist())
      [[1, 0], [3, 3]]
      [[2, 2, 2, 0], [4, 4, 4, 4]]
    """

    def __init__(
        self,
        fields: str | Iterable[str],
        lengths: Iterable[int],
        *,
        by: str | None = None,
        rate: float | None = None,
        value: float | Mapping[str, float] = 0,
        cut: bool = False,
        window: int | None = None,
    ) -> None:
        self.fields = arguments.names("Buckets' fields", fields)
        if not self.fields:
            raise Error("Buckets needs at least one field to pad.")
        for field in self.fields:
            pad.check_mask_is_free(field, self.fields)
        self.lengths = _checked_lengths(lengths)
        if not isinstance(by, str | None):
            raise Error(f"Buckets' by must be one field's name, not {by!r}.")
        self.by = by
        self.rate = None if rate is None else _checked_rate(rate, by)
        given = value if isinstance(value, Mapping) else dict.fromkeys(self.fields, value)
        for field in given.keys() - set(self.fields):
            raise Error(unknown("field in Buckets' value:", field, self.fields))
        self.value = {field: pad.checked_value("Buckets' value", given.get(field, 0)) for field in self.fields}
        self.cut = arguments.flag("Buckets' cut", cut)
        self.window = None if window is None else arguments.whole("Buckets' window", window, 1, MAX_WINDOW)

    def _grouping(self) -> Grouping:
        return _Bucketing(self)

    def __repr__(self) -> str:
        options = f"by={self.by!r}, rate={self.rate}, value={self.value}, cut={self.cut}, window={self.window}"
        return f"Buckets({list(self.fields)}, {list(self.lengths)}, {options})"


def _checked_lengths(given: Iterable[int]) -> tuple[int, ...]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise Error(f"Buckets' lengths must be a list such as [128, 256, 512], not {given!r}.")
    first = itertools.islice(given, MAX_BUCKETS + 1)
    lengths = tuple(arguments.whole("Each of Buckets' lengths", length, 1, pad.MAX_LENGTH) for length in first)
    if not 1 <= len(lengths) <= MAX_BUCKETS:
        raise Error(f"Buckets needs from 1 to {MAX_BUCKETS} lengths. A training step compiles once for each.")
    for shorter, longer in itertools.pairwise(lengths):
        if shorter >= longer:
            raise Error(f"Buckets' lengths must ascend, but {longer:,} comes after {shorter:,}.")
    return lengths


def _checked_rate(rate: Any, by: str | None) -> float:
    if not isinstance(rate, numbers.Real) or isinstance(rate, bool) or not 0 < float(rate) < math.inf:
        raise Error(f"Buckets' rate must be the samples or frames in a second, such as 16_000, not {rate!r}.")
    if by is None:
        raise Error("Buckets' rate turns seconds into lengths. Name the field that holds the seconds with by=.")
    return float(rate)


def _default_window(job: Job) -> int:
    """Returns the records in a sort window. Like `shuffle=True`, it ignores the chosen fields and the files' place."""
    views = [part.view for part in job.parts]
    fitting = [_WINDOW_BYTES * view.records // view.data_bytes for view in views if view.data_bytes]
    window = min([_MOST_RECORDS, *fitting])
    window = max(window, _LEAST_STEPS * job.batch_size)
    return min(window, MAX_WINDOW)


def lengths_of(buckets: Buckets, part: Part, masking: bool) -> Lengths:
    """Returns what tells the buckets of a part's records."""
    stated = buckets.by is not None
    fields = buckets.fields if buckets.by is None else (buckets.by,)
    return Lengths(part, fields, buckets.lengths, stated=stated, rate=buckets.rate, cut=buckets.cut, masking=masking)


@dataclasses.dataclass
class _Measured:
    """A part's lengths, found on first use. A part with no weight needs them only if `reweight` gives it one."""

    buckets: Buckets
    part: Part
    masking: bool

    @functools.cached_property
    def lengths(self) -> Lengths:
        return lengths_of(self.buckets, self.part, self.masking)

    def __call__(self, ids: np.ndarray, epochs: np.ndarray) -> np.ndarray:
        return self.lengths(ids, epochs)


def put_in_buckets(job: Job, buckets: Buckets, masking: bool) -> None:
    """Replaces the job's stream. With `masking`, a record whose length cannot be told is not an error yet."""
    if buckets.window is not None and buckets.window < job.batch_size:
        raise Error(
            f"Buckets' window counts records, and {buckets.window:,} is less than a batch of {job.batch_size:,}. "
            f"Use {_LEAST_STEPS * job.batch_size:,} or more, or leave it out."
        )
    tables = [_Measured(buckets, part, masking) for part in job.parts]
    job.stream = BucketedStream(
        **{field.name: getattr(job.stream, field.name) for field in dataclasses.fields(job.stream)},
        lengths=buckets.lengths,
        buckets_of=tables,
        identity=[tables[part].lengths.identity for part in job.drawn_parts],
        window=buckets.window or _default_window(job),
        epoch_length=job.epoch_length,
    )


class _Bucketing:
    """The `Grouping` behind a `Buckets`, and its `Padding`: for steps of any length, or of just one."""

    has_filler = False

    def __init__(self, buckets: Buckets, length: int | None = None) -> None:
        self._buckets = buckets
        self._length = length
        self.fields = buckets.fields

    def arrange(self, job: Job, masking: bool) -> None:
        put_in_buckets(job, self._buckets, masking)

    def advise(self, job: Job, readers: int) -> None:
        """Warns if the sort windows are too small to keep readers apart, or to keep lengths apart."""
        stream = job.stream.sorting
        assert stream
        lanes = min(stream.lanes, readers)
        if stream.bands < lanes and sum(part.footprint.block_bytes.sum() for part in job.parts) >= MUCH_DATA:
            needed = RECORDS_PER_BAND * floor_power(2 * lanes - 1) + job.batch_size
            fits = needed <= job.epoch_length
            remedy = f"Pass Buckets(window={needed})" if fits else "Use fewer of those, or a cache_dir"
            advise(
                f"Buckets sorts {stream.bands} bands of rows for {readers} hosts and processes, so each block may "
                f"be read {lanes / stream.bands:.0f} times. {remedy}."
            )
        window = stream.window_at(0)
        excess = window.rows.length.sum(dtype=np.int64) / window.least_size
        remedies = [f"raise Buckets(window=) above {stream.window:,}"] if stream.window < job.epoch_length else []
        if stream.bands > 1:
            remedies.append(
                "if the data is stored in order of length, pass shuffle=js.shuffle.Global() or write it shuffled"
            )
        if excess > _MUCH_PADDING and remedies:
            advise(
                f"The first {window.steps:,} steps mix buckets, which makes them {excess:.1f} times as large as they "
                f"could be. To pad less, {'; or, '.join(remedies)}."
            )

    def check_fields(self, known: Mapping[str, Any]) -> None:
        for field in self.fields:
            if field not in known:
                raise Error(unknown("field in Buckets:", field, known))
            pad.check_mask_is_free(field, known)

    def padding(self, key: Any) -> Padding:
        return _Bucketing(self._buckets, key)

    def examples(self, record: Mapping[str, Any], known: Examples) -> Examples:
        self.check_fields(record)
        found = dict(known)
        for field in self.fields:
            if found.get(field) is None:
                array = _sequence(field, record[field])
                has_type = len(array) or isinstance(record[field], np.ndarray)  # An empty list has none.
                found[field] = array.copy() if has_type else None
        return found

    def samples(self, examples: Examples) -> Iterator[tuple[int, Columns]]:
        for length in [self._length] if self._length else self._buckets.lengths:
            padded: Columns = {}
            for field, value in self._buckets.value.items():
                example = examples[field]
                array = np.empty(0, type(value)) if example is None else example[:length]
                try:
                    fill = pad.filler(field, value, array.dtype)
                except Error as error:
                    raise Error(f"Buckets cannot pad: {error}. Give it another value=.") from None
                rows, masks = pad.padded_rows([array], (length, *array.shape[1:]), fill)
                padded |= {field: rows[0], mask_name(field): masks[0]}
            yield length, padded

    def length_of(self, rows: Rows) -> int:
        if self._length:
            return self._length
        assert isinstance(rows, BucketedRows)
        return int(rows.length[0])

    def shaped(self, columns: Columns, specs: Mapping[str, Spec], bad: Container[int], blame: Blame) -> Columns:
        padded = dict(columns)
        for field in self.fields:
            spec = specs[field]
            assert spec.shape
            arrays = [np.empty((0, *spec.shape[1:]), spec.dtype)] * len(columns[field])
            for row, value in enumerate(columns[field].tolist()):
                try:
                    if row not in bad:
                        arrays[row] = _fitted(self._buckets, field, value, spec)
                except SpecMismatch:
                    with blame(row):
                        raise
            fill = pad.filler(field, self._buckets.value[field], spec.dtype)
            padded[field], padded[mask_name(field)] = pad.padded_rows(arrays, spec.shape, fill)
        return padded


class Outgrown(TooNarrow):
    """A value that is longer than its step. Masking it would drop the longest records, and bias the run."""


def _sequence(field: str, value: Any) -> np.ndarray:
    try:
        return pad.sequence(field, value)
    except Error as error:
        raise SpecMismatch(str(error)) from None


def _fitted(buckets: Buckets, field: str, value: Any, spec: Spec) -> np.ndarray:
    """Returns a value as an array that fits this spec, cut if need be but not padded. Raises `SpecMismatch`."""
    assert spec.shape
    length = spec.shape[0]
    inner = spec.shape[1:]
    array = value if type(value) is np.ndarray and value.dtype == spec.dtype and value.ndim else _sequence(field, value)
    if not len(array):
        return np.empty((0, *inner), spec.dtype)
    if array.shape[1:] != inner:
        raise SpecMismatch(
            f"the field {field!r} has the shape {array.shape}, but {inner} after its first axis in the first record. "
            "Only the first axis can vary"
        )
    if array.dtype != spec.dtype:
        array = conform(field, value, Spec(spec.dtype, array.shape))
    if len(array) <= length:
        return array
    if length < buckets.lengths[-1] and buckets.rate:
        raise Outgrown(
            f"the field {field!r} has the length {len(array):,}, but its step has {length:,}, which would hold the "
            f"seconds in {buckets.by!r} at rate={buckets.rate:g}. Give Buckets the rate that the field has after the "
            "transforms, or put the duration right in source.map()"
        )
    if length < buckets.lengths[-1]:
        measured = "it" if buckets.by is None else repr(buckets.by)
        raise Outgrown(
            f"the field {field!r} has the length {len(array):,}, but its step has {length:,}, since {measured} was no "
            "more than that in the source. If a transform makes it longer, do that in source.map(), or name a field "
            "that holds the most it can become with Buckets(by=). If a map has changed, give it a new version="
        )
    if not buckets.cut:
        raise Outgrown(
            f"the field {field!r} has the length {len(array):,}, but the last of Buckets' lengths is {length:,}. "
            "Add a length that holds it, pass cut=True, or leave such records out with source.filter()"
        )
    return array[:length]
