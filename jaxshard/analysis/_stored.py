"""Tells whether data is already shuffled as it is stored, by whether any field that is cheap to read shows an order."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxshard._common import codecs
from jaxshard._common.columns import KEY, Columns, is_numeric, objects
from jaxshard._loader.job import Job, Part
from jaxshard._transforms.pixels import is_struct
from jaxshard._views.view import View
from jaxshard.analysis._distance import RandomRows, distances
from jaxshard.analysis._labels import Classes, Quantity, as_numbers, label_values, numbered, ranked
from jaxshard.analysis._sample import READ_BYTES, Sample, sample

_FEWEST_RECORDS = 32
_TESTED_RECORDS = 1 << 18
_LEAST_RUN = 256  # Records. A run is a batch if that is more, and shorter where there would be too few of them.
_FEWEST_RUNS = 8
_MOST_FIELDS = 8  # Of numbers, and again of other values.
_MOST_NUMBERS = 1 << 14  # Distinct ones that are taken as classes, and not by their size.
_SHORT_TEXT = 64
_WHOLE_RECORD_BYTES = READ_BYTES // 4
_MOST_NAMED = 3


@dataclasses.dataclass(frozen=True)
class StoredOrder:
    shuffled: bool | None  # None if nothing that was read can tell.
    explanation: str


def stored_order(job: Job, label: str | None, classes: Classes) -> StoredOrder:
    """Judges by the label, whose `classes` are given, or else by what is cheap to read."""
    by_part = []
    for number, part in enumerate(job.parts):
        samples = [classes.samples[number]] if label else _cheap_samples(job, part)
        by_part.append(_judged(samples, job.batch_size, label))
    if not job.mixture:
        return by_part[0]
    verdicts = {each.shuffled for each in by_part}
    shuffled = False if False in verdicts else None if None in verdicts else True
    telling = [(part, each) for part, each in zip(job.parts, by_part, strict=True) if each.shuffled is shuffled]
    sentences = [f"Source {part.name!r}: {each.explanation}" for part, each in telling[:_MOST_NAMED]]
    if more := len(telling) - len(sentences):
        sentences.append(f"The same goes for {more:,} more.")
    return StoredOrder(shuffled, " ".join(sentences))


def _cheap_samples(job: Job, part: Part) -> list[Sample]:
    """Samples the numbers, which are cheap, in many records; and the other values, for their sizes, in fewer."""
    view = part.view
    if not view.specs:
        return [sample(job, part, None, _traits, _WHOLE_RECORD_BYTES)] if view.decode else []
    numbers = [field for field in view.specs if _is_number(view, field)]
    others = [field for field, spec in view.specs.items() if spec is None or spec.on_host or spec.shape is None]
    others = [field for field in others if field not in numbers and field != KEY]
    wanted = [(numbers[:_MOST_FIELDS], READ_BYTES), (others[:_MOST_FIELDS], _WHOLE_RECORD_BYTES)]
    return [sample(job, part, fields, _traits, size) for fields, size in wanted if fields]


def _is_number(view: View, field: str) -> bool:
    spec = view.specs[field]
    return codecs.codec(field) is codecs.integer or bool(spec and is_numeric(spec.dtype) and spec.shape == ())


def _traits(columns: Columns) -> Columns:
    """Returns each field's numbers or short texts, or else its values' sizes, under what the report calls them."""
    traits = {}
    for field, column in columns.items():
        if column.ndim > 1 or all(value is None for value in column):
            continue
        if column.dtype.kind != "O" or codecs.codec(field) is codecs.integer or all(map(_is_scalar, column)):
            traits[repr(field)] = label_values(field, column)
        else:
            traits[f"the size of {field!r}"] = np.fromiter(map(_size, column), np.int64, len(column))
            if any(isinstance(value, str) for value in column):  # Its start may tell a language or a site.
                traits[repr(field)] = objects(str(value)[:_SHORT_TEXT] for value in column)
    return traits


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Quantity | np.number | np.bool_ | np.datetime64 | None)


def _size(value: Any) -> int:
    if is_struct(value):
        return _size(value["bytes"])
    if isinstance(value, Mapping):
        return sum(map(_size, value.values()))
    return int(value.size) if isinstance(value, np.ndarray) else len(value) if hasattr(value, "__len__") else 0


def _judged(samples: Sequence[Sample], batch_size: int, label: str | None) -> StoredOrder:
    ordered, looked_at, counters = [], [], []
    for found in samples:
        names = []
        for name, values in found.columns.items():
            if not label and _counts_rows(values):
                counters.append(name)
                continue
            name = repr(name) if label else name
            # Classes are numbered in their labels' order, so ranges show a drift among very many of them.
            ways = [each for each in ([values, ranked(values)[0]] if label else _ways_to_class(values)) if np.ptp(each)]
            if ways and found.records >= _FEWEST_RECORDS:
                names.append(name)
                if order := next(filter(None, (_order_in(each, batch_size) for each in ways)), None):
                    ordered.append(f"{name} {order}")
        if names:
            looked_at.append(f"{with_and(names)} in {found}")
    aside = f" Left aside as a mere row number: {with_and(counters)}." if counters else ""
    if not looked_at:
        few = samples and max(each.records for each in samples) < _FEWEST_RECORDS
        reason = "There are too few records." if few else "Nothing that is cheap to read differs between the records."
        return StoredOrder(None, reason + aside)
    scope = f"It was judged by {'; and by '.join(looked_at)}.{aside}"
    if ordered:
        more = f" So do {len(ordered) - _MOST_NAMED} more." if ordered[_MOST_NAMED:] else ""
        return StoredOrder(False, f"In storage order, {with_and(ordered[:_MOST_NAMED])}.{more} {scope}")
    return StoredOrder(True, f"Neighbours in storage are no more alike than any records. {scope}")


def with_and(items: Sequence[str]) -> str:
    """Returns one or more items as in "a, b and c"."""
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def _counts_rows(values: np.ndarray) -> bool:
    """Tells whether numbers go up by one, as an id does that may have been given after a shuffle."""
    if values.dtype.kind not in "iu" or len(values) < _FEWEST_RECORDS:
        return False
    return bool(np.mean(np.diff(values) == 1) > 0.5 and (values[1:] > values[:-1]).all())


def _ways_to_class(values: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the classes of some values: numbers by their size, and any values that repeat by what they are."""
    if (quantities := as_numbers(values)) is not None:
        yield ranked(quantities)[0]
    numbers, labels = numbered(values, in_ranges=False)
    if len(labels) <= min(len(values) // 2, _MOST_NUMBERS):
        yield numbers


def _order_in(classes: np.ndarray, batch_size: int) -> str | None:
    """Says how some classes, in storage order, differ from a shuffle of them; or returns None if they do not."""
    shares = np.bincount(classes) / len(classes)
    size = min(max(batch_size, _LEAST_RUN), len(classes) // _FEWEST_RUNS)
    runs = classes[: len(classes) // size * size].reshape(-1, size)
    classes = runs[:: -(-runs.size // _TESTED_RECORDS)].ravel()
    shuffled = np.random.default_rng(0).permutation(classes)
    is_uneven = distances(classes, size, shares).mean() > RandomRows(shares).limit(size, len(classes) // size)
    if is_uneven or _far_more(_equal_neighbours(classes), _equal_neighbours(shuffled)):
        return "is sorted" if (np.diff(classes) >= 0).all() or (np.diff(classes) <= 0).all() else "comes in clumps"
    return "repeats in a pattern" if _far_more(_repeated_pairs(classes), _repeated_pairs(shuffled)) else None


def _equal_neighbours(classes: np.ndarray) -> int:
    return int((classes[1:] == classes[:-1]).sum())


def _repeated_pairs(classes: np.ndarray) -> int:
    """Counts the ways to pick two places at which the same class is followed by the same class."""
    counts = np.unique(classes[:-1] * (classes.max() + 1) + classes[1:], return_counts=True)[1]
    return int((counts * (counts - 1) // 2).sum())


def _far_more(count: int, by_chance: int) -> bool:
    return count > 1.5 * by_chance + 6 * math.sqrt(by_chance) + 12
