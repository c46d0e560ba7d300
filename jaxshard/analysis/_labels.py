"""Gives each record the class by which mixing is judged: its label, or else its place in storage."""

import dataclasses
import datetime
import decimal
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxshard._common import arguments, codecs
from jaxshard._common.columns import Columns, check_fields, is_numeric, objects
from jaxshard._common.errors import Error
from jaxshard._common.integers import groups
from jaxshard._loader.job import Job
from jaxshard._plan.stream import Rows
from jaxshard._views.footprint import Footprint
from jaxshard._views.view import View
from jaxshard.analysis._sample import Sample, sample
from jaxshard.analysis._study import BlockSizes, places_of

Labels = int | Sequence[Any] | np.ndarray
Quantity = int | float | decimal.Decimal | datetime.date | datetime.timedelta

STRETCHES = 10
_RANGES = 10  # Of a number that is a measurement, and no class.
_MOSTLY_DISTINCT = 0.9
_LONGEST_LABEL = 1024
_PAIRS = 1 << 16


@dataclasses.dataclass(frozen=True)
class Classes:
    """Classes are numbered in the order of their labels."""

    of: Callable[[Job, Rows], np.ndarray]  # Returns the class of each row.
    shares: np.ndarray  # Of an epoch, by class.
    labels: Sequence[Any] | None = None  # By class. Stretches of storage have none.
    samples: Sequence[Sample] = ()  # By part, if a field was read. They hold its classes.

    @property
    def count(self) -> int:
        return len(self.shares)

    @property
    def estimated(self) -> bool:
        return not all(each.is_whole for each in self.samples)


def classes_of(job: Job, field: str | None, labels: Labels = STRETCHES, *, in_ranges: bool = False) -> Classes:
    """Returns a field's values, given labels, or equal stretches of storage. `in_ranges` is as in `numbered`."""
    if field is not None:
        return _by_field(job, field, in_ranges)
    records = sum(part.view.records for part in job.parts)
    spans = [(part.offset, part.offset + part.view.records) for part in job.parts]
    if np.ndim(labels) == 0:
        count = arguments.whole("labels", labels, 1, 2**20)
        bounds = np.ceil(np.arange(count + 1) * (records / count) - 1e-6).astype(np.int64)
        shares = _blended(job, lambda part: np.diff(bounds.clip(*spans[part])))
        return Classes(lambda job, rows: np.searchsorted(bounds[1:-1], places_of(job, rows), "right"), shares)
    if np.shape(labels) != (records,):
        raise Error(f"labels must be a count, or one label for each of the {records:,} records.")
    distinct, numbers = np.unique(np.asarray(labels), return_inverse=True)
    shares = _blended(job, lambda part: np.bincount(numbers[slice(*spans[part])], minlength=len(distinct)))
    return Classes(lambda job, rows: numbers[places_of(job, rows)], shares, distinct.tolist())


def _blended(job: Job, counts_in: Callable[[int], np.ndarray]) -> np.ndarray:
    """Returns the classes' shares of an epoch, from their counts in each part."""
    shares: Any = 0
    for part, drawn in enumerate(job.stream.cursors(job.epoch_length)):
        counts = counts_in(part)
        shares = shares + counts / counts.sum() * (drawn / job.epoch_length)
    return np.asarray(shares)


def _by_field(job: Job, field: str, in_ranges: bool) -> Classes:
    if not isinstance(field, str):
        raise Error(f"A label must be the name of one field, not {field!r}.")
    if any(isinstance(part.view, BlockSizes) for part in job.parts):
        raise Error("Block sizes have no fields. Pass a source, or labels= instead of field=.")

    def keep(columns: Columns) -> Columns:
        check_fields([field], columns)
        return {field: label_values(field, columns[field])}

    samples = [sample(job, part, [field], keep) for part in job.parts]
    values = [each.columns[field] for each in samples]
    if len({each.dtype.kind for each in values}) > 1:
        values = [each.astype(object) for each in values]
    numbers, labels = numbered(np.concatenate(values), in_ranges)
    by_part = np.split(numbers, np.cumsum([each.records for each in samples])[:-1])
    samples = [dataclasses.replace(each, columns={field: ours}) for each, ours in zip(samples, by_part, strict=True)]
    filled = [_Filled(each, ours) for each, ours in zip(samples, by_part, strict=True)]

    def of(job: Job, rows: Rows) -> np.ndarray:
        out = np.empty(len(rows), np.int64)
        for part, where in groups(rows.part):
            out[where] = filled[part].classes(rows.ids[where] % job.parts[part].view.records)
        return out

    if names := class_names(job.parts[0].view).get(field) if len(job.parts) == 1 else None:
        labels = [named(label, names) for label in labels]
    return Classes(of, _blended(job, lambda part: filled[part].counts(len(labels))), labels, samples)


def label_values(field: str, column: np.ndarray) -> np.ndarray:
    """Returns a field's values as numbers if they all are, and otherwise as objects: quantities, nulls and text."""
    if column.ndim == 1 and is_numeric(column.dtype):
        return column if column.dtype.kind in "biuf" else column.real.astype(np.float64)
    decode = functools.cache(codecs.codec(field) or functools.partial(bytes.decode, errors="backslashreplace"))

    def plain(value: Any) -> Any:
        if (value.size if isinstance(value, np.ndarray) else _length(value)) > _LONGEST_LABEL:
            raise Error(f"The values of {field!r} are too long to be labels. Name the field that holds the class.")
        try:
            value = decode(value) if isinstance(value, bytes) else value
        except (ValueError, OSError, EOFError):  # A damaged label is a class of its own.
            return str(value)
        value = value.tolist() if hasattr(value, "tolist") else value
        return value if isinstance(value, Quantity | None) else str(value)

    values = list(map(plain, column))
    return np.array(values) if all(isinstance(value, int | float) for value in values) else objects(values)


def as_numbers(values: np.ndarray) -> np.ndarray | None:
    """Returns `label_values` as numbers, with times in seconds and NaN for a null; or None if any is text."""
    if values.dtype.kind != "O":
        return values
    if any(isinstance(value, str) for value in values):
        return None
    return np.fromiter(map(_number, values), np.float64, len(values))


def _number(value: Any) -> float:
    if value is None or value != value:  # As with pandas' null time.
        return math.nan
    if isinstance(value, datetime.datetime):
        return (
            86400.0 * value.toordinal() + 3600 * value.hour + 60 * value.minute + value.second + value.microsecond / 1e6
        )
    if isinstance(value, datetime.date):
        return 86400.0 * value.toordinal()
    return value.total_seconds() if isinstance(value, datetime.timedelta) else float(value)


def _length(value: Any) -> int:
    if isinstance(value, Mapping):
        return sum(map(_length, value.values()))
    return len(value) if isinstance(value, bytes | str | list) else 1


def numbered(values: np.ndarray, in_ranges: bool) -> tuple[np.ndarray, Sequence[Any]]:
    """Returns each value's class, and each class's label. With `in_ranges`, numbers that seldom repeat go in tenths."""
    if in_ranges and (quantities := as_numbers(values)) is not None and _are_measurements(quantities):
        return ranked(quantities)
    if values.dtype.kind == "O":
        texts = list(map(str, values))
        labels = sorted(set(texts), key=_numbers_first)
        number_of = {label: number for number, label in enumerate(labels)}
        return np.fromiter(map(number_of.__getitem__, texts), np.int64, len(texts)), labels
    distinct, numbers = np.unique(values, return_inverse=True)
    return numbers, distinct.tolist()


def _are_measurements(values: np.ndarray) -> bool:
    known = values[~np.isnan(values)]
    distinct = np.unique(known)
    has_fractions = values.dtype.kind == "f" and (distinct != np.floor(distinct)).sum() > _RANGES
    return bool(has_fractions or seldom_repeat(len(distinct), len(known)))


def seldom_repeat(distinct: int, values: int) -> bool:
    return distinct > max(_MOSTLY_DISTINCT * values, _RANGES)


def ranked(values: np.ndarray) -> tuple[np.ndarray, Sequence[str]]:
    """Returns the tenth that each number is in by size, and the names of those ranges."""
    starts = np.unique(np.sort(values)[np.arange(_RANGES) * len(values) // _RANGES])
    return np.searchsorted(starts, values, "right") - 1, [f"from {start:.4g}" for start in starts.astype(float)]


def _numbers_first(label: str) -> tuple[float, str]:
    """Returns a sort key by which 2 comes before 10, and numbers before text."""
    try:
        number = float(label)
    except ValueError:
        return math.inf, label
    return math.inf if math.isnan(number) else number, label


class _Filled:
    """Tells every record's class from a sample. A block that was not read has those of one that was, its *donor*.

    Where neighbours in the sample resemble each other, as in sorted data, the donor is one of the two nearest.
    Otherwise it is any: the nearest would make each stratum look too uniform, and so flatter `Stratified`.
    """

    def __init__(self, found: Sample, numbers: np.ndarray) -> None:
        self._found = found
        self._numbers = numbers
        self._starts = np.cumsum(found.counts) - found.counts
        rng = np.random.default_rng(0)
        count = len(found.view.block_sizes)
        if self._neighbours_resemble(rng):
            between = np.interp(np.arange(count), found.blocks, np.arange(len(found.blocks)))
            self._donors = (between + rng.random(count)).astype(np.int64).clip(max=len(found.blocks) - 1)
        else:
            self._donors = rng.integers(len(found.blocks), size=count)
        self._donors[found.blocks] = np.arange(len(found.blocks))
        self._shifts = rng.integers(found.counts[self._donors])
        self._shifts[found.blocks] = 0

    def _neighbours_resemble(self, rng: np.random.Generator) -> bool:
        """Tells whether records of neighbouring blocks share a class more nearly as those of one block do than any."""

        def drawn(places: np.ndarray) -> np.ndarray:
            return np.asarray(self._numbers[self._starts[places] + rng.integers(self._found.counts[places])])

        if (count := len(self._found.blocks)) < 2:
            return False
        places = rng.integers(count - 1, size=_PAIRS)
        ours = drawn(places)
        same, near, far = (np.mean(ours == drawn(each)) for each in (places, places + 1, rng.permutation(places)))
        return bool(near - far > (same - far) / 2)

    def classes(self, ids: np.ndarray) -> np.ndarray:
        if self._found.is_whole:
            return np.asarray(self._numbers[ids])
        view = self._found.view
        blocks = view.blocks_of(ids)
        donors = self._donors[blocks]
        rows = (ids - view.block_starts[blocks] + self._shifts[blocks]) % self._found.counts[donors]
        return np.asarray(self._numbers[self._starts[donors] + rows])

    def counts(self, classes: int) -> np.ndarray:
        """Returns the records of each class."""
        stands_for = np.bincount(self._donors, self._found.view.block_sizes) / self._found.counts
        return np.bincount(self._numbers, stands_for.repeat(self._found.counts), classes)


def named(value: Any, names: Sequence[str]) -> Any:
    """Returns a label with its class's name, if it has one."""
    is_known = isinstance(value, int | np.integer) and 0 <= value < len(names)
    return f"{names[value]} ({value})" if is_known and names[value] != str(value) else value


def class_names(view: View) -> dict[str, Sequence[str]]:
    """Returns, by field, the names that the files give to classes: in a folder, TFDS, or Hugging Face's metadata."""
    used = Footprint(view).used if view.records and view.origin.files else ()
    found = {field: names for stored in used for field, names in stored.class_names().items()}
    # After a `map`, no field is known, and a number may stand for another class.
    return {field: list(map(str, names)) for field, names in found.items() if names and field in view.specs}
