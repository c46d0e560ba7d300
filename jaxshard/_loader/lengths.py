"""Finds each record's length, which every host must know without reading the record.

One pass over the data finds the lengths, and caches them as indexes.

Index `lengths`, one for each run of blocks.
- Table, by page of up to 16,384 records: records, page size, page checksum (u32 each).
- Page: each record's length (u32; hundredths of a second for durations; all ones for a bad record), under zlib.
"""

import contextlib
import dataclasses
import decimal
import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxshard._common.columns import values_of
from jaxshard._common.digest import digest
from jaxshard._common.errors import Error
from jaxshard._indexes.index import Index
from jaxshard._loader import by_record
from jaxshard._loader.job import Part
from jaxshard._transforms.pad import MAX_LENGTH
from jaxshard._views import passes
from jaxshard._views.fetch import Request
from jaxshard._views.view import View

VERSION = 1
_UNKNOWN = 2**32 - 1  # The length of a bad record. It goes in the last bucket.
_TICKS = 100  # In a second. Durations are cached in these, so that one pass serves every rate.


def _length_of(field: str, value: Any) -> int:
    value = by_record.decoded(field, value)
    if isinstance(value, list | tuple) or (hasattr(value, "ndim") and value.ndim):
        return len(value)
    if value is None:
        raise Error(f"the field {field!r} has a null. Use fill_null=, or leave such records out")
    raise Error(
        f"the field {field!r} holds {type(value).__name__}, not a list or an array. Lengths are needed before the "
        "loader's transforms run, so decode it in source.map(), or name a field that holds the length with by="
    )


def _stated_length(field: str, value: Any) -> int:
    """Returns the length that the field in `by=` holds."""
    value = by_record.decoded(field, value)
    if isinstance(value, bytes) and value.strip().isdigit():  # A tar's member.
        value = int(value)
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or not 0 <= int(value) <= MAX_LENGTH:
        raise Error(
            f"the field {field!r}, which by= names, must be a whole number from 0 on, not {repr(value)[:60]}. "
            "If it holds seconds, give Buckets the samples in one, such as rate=16_000"
        )
    return int(value)


def _stated_ticks(field: str, value: Any) -> int:
    """Returns the duration that the field in `by=` holds."""
    value = by_record.decoded(field, value)
    if isinstance(value, bytes | str):  # A tar's member.
        with contextlib.suppress(ValueError):
            value = float(value)
    is_number = isinstance(value, numbers.Real | decimal.Decimal) and not isinstance(value, bool)
    if not is_number or not 0 <= float(value) <= MAX_LENGTH // _TICKS:
        raise Error(f"the field {field!r}, which by= names, must be some seconds from 0 on, not {repr(value)[:60]}")
    return round(float(value) * _TICKS)


def _check_fields(fields: tuple[str, ...], known: Any, label: str) -> None:
    remedy = (
        "Lengths are needed before the loader's transforms run, so make the field in source.map(), or name one that "
        "holds the length with by=."
    )
    by_record.check_fields(fields, known, f"{label} in Buckets", remedy)


@dataclasses.dataclass(frozen=True)
class _Measurer:
    """The task of the pass: from some blocks to an index of their records' lengths.

    It reads no record whose lengths the view knows already.
    """

    view: View
    label: str
    fields: tuple[str, ...]
    stated: bool  # Whether the one field holds the length itself.
    masking: bool
    timed: bool = False  # Whether it holds seconds instead. The lengths are then in ticks.

    def _record_length(self, record: Mapping[str, Any]) -> int:
        _check_fields(self.fields, record, self.label)
        measure = _stated_ticks if self.timed else _stated_length if self.stated else _length_of
        return max(measure(field, record[field]) for field in self.fields)

    def _column_lengths(self, column: np.ndarray) -> np.ndarray | None:
        """Returns a whole column's lengths at once, or None if any value may be bad and must be looked at alone."""
        if self.timed:
            sound = column.dtype.kind in "iuf" and column.ndim == 1
            ticks = np.rint(column.astype(np.float64) * _TICKS) if sound else np.array(-1)
            return ticks if ticks.min() >= 0 and ticks.max() <= MAX_LENGTH // _TICKS * _TICKS else None
        if self.stated:
            sound = column.dtype.kind in "iu" and column.ndim == 1 and column.min() >= 0 and column.max() <= MAX_LENGTH
            return column if sound else None
        if column.ndim > 1:
            return np.full(len(column), column.shape[1])
        values = values_of(column)
        sound = all(type(value) is list or (type(value) is np.ndarray and value.ndim) for value in values)
        return np.fromiter(map(len, values), np.int64, len(values)) if sound else None

    def _request_lengths(self, request: Request) -> np.ndarray:
        """Returns some records' lengths, in the cheapest way that works: from the view, by columns, or one by one."""
        ids = request.ids
        at_hand = [None if self.stated else self.view.lengths(field, ids) for field in self.fields]
        if all(lengths is not None for lengths in at_hand):
            return np.array(at_hand).max(0)
        columns = request.fetch()
        if not self.view.decode and columns.keys() >= set(self.fields):
            found = [self._column_lengths(columns[field]) for field in self.fields]
            if all(lengths is not None for lengths in found):
                return np.asarray(np.max(np.array(found), 0))
        told = by_record.of_each_record(self.view, ids, columns, self._record_length, "length", self.masking)
        return np.array([_UNKNOWN if length is None else length for length in told])

    def __call__(self, blocks: range) -> Index:
        lengths = np.concatenate(list(map(self._request_lengths, passes.requests(self.view, blocks)))).astype("<u4")
        known = np.where(lengths == _UNKNOWN, 0, lengths)
        summary = {
            "longest": int(known.max()),
            "longest_record": int(self.view.block_starts[blocks[0]] + known.argmax()),
            "bad": int((lengths == _UNKNOWN).sum()),
        }
        if self.timed:
            summary["fractions"] = int(np.count_nonzero(known % _TICKS))
        return by_record.index_of(lengths, summary)


class Lengths:
    """Gives the buckets of one part's records. Making it runs the pass, unless that is cached.

    `limits` are the buckets' lengths, and `stated` is whether the one field holds the length itself. With a
    `rate`, it holds seconds.
    """

    def __init__(
        self,
        part: Part,
        fields: tuple[str, ...],
        limits: tuple[int, ...],
        *,
        stated: bool,
        rate: float | None,
        cut: bool,
        masking: bool,
    ) -> None:
        self._weighted, view = by_record.measured(part.view)
        if view.specs:
            _check_fields(fields, view.specs, part.label)
        measurer = _Measurer(view.narrowed(fields), part.label, fields, stated, masking, timed=rate is not None)
        store = passes.store_of(measurer.view)
        name = passes.name_of(measurer.view, VERSION, "seconds" if rate else stated, masking, *fields)
        indexes = passes.run(measurer.view, f"lengths-{name}", measurer, store, "Reading the lengths in")
        self._limits = limits
        self.view = measurer.view
        self.buckets = by_record.ByRecord(indexes, store, self._buckets_in, f"lengths in {part.label}")  # Of `view`.
        summaries = [index.summary for index in indexes]
        self.identity = digest(*(summary["checksum"] for summary in summaries))
        if sum(summary["bad"] for summary in summaries) == view.records:
            # Then the fault is not the records'. The same pass without masking names it.
            for index in indexes:
                index.discard()
            dataclasses.replace(measurer, masking=False)(range(1))
        longest, record = max((summary["longest"], summary["longest_record"]) for summary in summaries)
        found = f"has the length {longest:,}"
        if rate:
            # Durations are rounded, and a codec pads its last frame. Whole seconds may have lost nearly one more.
            spare = _TICKS // 10 + (0 if any(summary["fractions"] for summary in summaries) else _TICKS)
            self._limits = tuple(math.floor(limit * _TICKS / rate) - spare for limit in limits)
            self.identity = digest(self.identity, rate)
            most = math.ceil((longest + spare) * rate / _TICKS)
            found = f"lasts {longest / _TICKS:g} seconds, and may have the length {most:,} if that is rounded"
        if longest > self._limits[-1] and not cut:
            place = dataclasses.replace(view.locate(record), source=part.name)
            raise Error(
                f"The last of Buckets' lengths is {limits[-1]:,}, but {place} {found}. "
                "Add a length that holds it, pass cut=True, or leave such records out with source.filter()."
            )

    def _buckets_in(self, index: int, page: bytes) -> np.ndarray:
        return np.searchsorted(self._limits[:-1], np.frombuffer(page, "<u4")).astype(np.uint8)

    def __call__(self, ids: np.ndarray, epochs: np.ndarray) -> np.ndarray:
        return by_record.look_up(self.buckets, self._weighted, ids, epochs)
