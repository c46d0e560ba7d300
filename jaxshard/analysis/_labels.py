"""The classes by which mixing is judged: a field's values, given labels, or equal stretches of storage."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxshard import _arguments
from jaxshard._codecs import extensions
from jaxshard._columns import check_fields
from jaxshard._errors import Error
from jaxshard._fetch.request import Request
from jaxshard._fetch.view import View
from jaxshard._loader.job import Job
from jaxshard.analysis._sampling import BlockSizes

Labels = int | Sequence[Any] | np.ndarray

_READ_AT_ONCE = 1 << 16


@dataclasses.dataclass(frozen=True)
class Classes:
    """Those of some records, numbered in the order of their labels."""

    numbers: np.ndarray  # By record.
    count: int
    labels: Sequence[Any] | None = None  # By class. Stretches of storage have none.


def classes_of(job: Job, ids: np.ndarray, field: str | None, labels: Labels) -> Classes:
    """`field` and `labels` are as in `quality`."""
    records = sum(part.view.records for part in job.parts)
    if field is not None:
        return _by_field(job, ids, field)
    if np.ndim(labels) == 0:
        count = _arguments.whole("labels", labels, 1, 2**20)
        return Classes((ids * (count / records)).astype(np.int64), count)
    if np.shape(labels) != (records,):
        raise Error(f"labels must be a count, or one label for each of the {records:,} records.")
    distinct, numbers = np.unique(np.asarray(labels)[ids], return_inverse=True)
    return Classes(numbers, len(distinct), distinct.tolist())


def _by_field(job: Job, ids: np.ndarray, field: str) -> Classes:
    distinct_ids, places = np.unique(ids, return_inverse=True)
    values: list[str] = []
    for part in sorted(job.parts, key=lambda part: part.offset):
        if isinstance(part.view, BlockSizes):
            raise Error("Block sizes have no fields. Pass a source, or labels= instead of field=.")
        ours = distinct_ids[(part.offset <= distinct_ids) & (distinct_ids < part.offset + part.view.records)]
        first = job.stream.first_draw * part.view.records if part.view.redrawn else 0  # It stands for later draws too.
        values += _field_values(part.view, field, first + ours - part.offset)
    labels = sorted(set(values), key=_numbers_first)
    number_of = {label: number for number, label in enumerate(labels)}
    return Classes(np.array([number_of[value] for value in values])[places], len(labels), labels)


def _numbers_first(label: str) -> tuple[float, str]:
    """So that 2 comes before 10."""
    try:
        number = float(label)
    except ValueError:
        return math.inf, label
    return math.inf if math.isnan(number) else number, label


def _field_values(view: View, field: str, ids: np.ndarray) -> list[str]:
    view = view.narrowed([field])
    decode = extensions.codec(field) or bytes
    values = []
    for start in range(0, len(ids), _READ_AT_ONCE):
        for record in Request(view, ids[start : start + _READ_AT_ONCE]).records():
            check_fields([field], record)
            values.append(str(decode(record[field]) if isinstance(record[field], bytes) else record[field]))
    return values
