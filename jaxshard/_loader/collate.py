"""How stored rows become a batch: transforms, forms and masks. Nothing here starts a thread."""

import contextlib
import copy
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxshard._columns import Columns, Form, is_numeric, objects, owned, take
from jaxshard._errors import Error, MissingExtra, StorageError, unknown
from jaxshard._loader import forms as fitting
from jaxshard._loader.forms import MASK, FormMismatch, TooNarrow
from jaxshard._loader.fused import Begun
from jaxshard._loader.job import Job
from jaxshard._plan.stream import Rows
from jaxshard._threads import Stopped
from jaxshard._transforms.calls import Call, columnwise, generator
from jaxshard.shuffle import _keyed

_one_at_a_time = threading.Lock()


class BadRecord(Error):
    """One record cannot be decoded, transformed or batched. `on_error="mask"` masks these, and nothing else."""

    maskable = True


class _Unmaskable(BadRecord):
    maskable = False


class _Failed(Exception):
    """What went wrong with a record, before it is known which. The cause is the user's own exception."""


@dataclasses.dataclass(frozen=True)
class Forms:
    """What the first record says of the fields, before the batch transforms and after them."""

    records: dict[str, Form]
    batches: dict[str, Form]
    blanks: dict[str, Any]
    row_bytes: int
    reuses_buffers: bool = False  # Whether the batch transforms write each result into the same memory.


def _is_io(error: BaseException | None) -> bool:
    """Whether an error lies with this machine rather than with the record."""
    while error is not None:
        if isinstance(error, StorageError | MissingExtra | MemoryError | ImportError | ConnectionError | TimeoutError):
            return True
        if isinstance(error, OSError) and (error.errno or isinstance(error, FileNotFoundError | PermissionError)):
            return True
        error = error.__cause__
    return False


def _run(name: str, function: Any, *arguments: Any) -> Any:
    try:
        result = function(*arguments)
    except (Stopped, KeyboardInterrupt):
        raise
    except BaseException as error:
        reason = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        raise _Failed(f"{name} failed: {reason}") from error
    if result is None:
        raise _Failed(f"{name} returned None. It must return the record; to leave records out, use select()")
    return result


def _rows_in(column: Any) -> int | None:
    sized = isinstance(column, list | tuple) or (hasattr(column, "ndim") and column.ndim)
    return len(column) if sized else None


def _column(values: Any) -> np.ndarray:
    if isinstance(values, list | tuple):
        return objects(values)
    array = np.asarray(values)
    return array if is_numeric(array.dtype) or (array.dtype.kind, array.ndim) == ("O", 1) else objects(array.tolist())


def _own_column(column: np.ndarray, given: Columns) -> np.ndarray:
    """A batch transform's column, copied unless it lies in what the transform was given."""
    if column.dtype.kind == "O":
        return column if any(column is ours for ours in given.values()) else objects(map(owned, column), len(column))
    return column if any(np.may_share_memory(column, ours) for ours in given.values()) else column.copy()


@dataclasses.dataclass(frozen=True)
class Collator:
    """Makes batches of a job's rows: by whole columns where that gives the same, and otherwise record by record."""

    job: Job
    transforms: Sequence[Call]
    batch_transforms: Sequence[Call]
    ragged: Sequence[str]
    masking: bool

    @property
    def has_mask(self) -> bool:
        return self.masking or (self.job.stream.pad and self.job.stream.end is not None)

    @property
    def source_field(self) -> str | None:
        return self.job.mix.source_field if self.job.mix else None

    @functools.cached_property
    def keys(self) -> list[int]:
        return [_keyed.key("transforms", part.seed) for part in self.job.parts]

    @functools.cached_property
    def column_steps(self) -> list[Callable[[Columns], Columns]] | None:
        """The transforms, if all can work on whole columns, so that no record need become a dict."""
        views = [part.view for part in self.job.parts]
        if any(view.decode for view in views):
            return None
        steps = [[columnwise(call.transform, view.forms) for call in self.transforms] for view in views]
        return [step for step in steps[0] if step] if all(map(all, steps)) else None

    def masks(self, error: BaseException) -> bool:
        return self.masking and isinstance(error, BadRecord) and error.maskable

    def check_early(self) -> None:
        """What can be told without reading."""
        declared = {part.name: part.view.forms for part in self.job.parts}
        if not self.transforms and all(declared.values()):
            self.check_fields(declared, final=not self.batch_transforms)

    def check_fields(self, fields: Mapping[str | None, Mapping[str, Any]], final: bool) -> None:
        (name, first), *others = fields.items()
        for other, theirs in others:
            if theirs.keys() != first.keys():
                raise Error(
                    f"The sources of a mixture need the same fields, but {name!r} has {list(first)} and {other!r} has "
                    f"{list(theirs)}. Choose the same with fields=, or rename them in a transform."
                )
        if MASK in first:
            raise Error(f"A field is named {MASK!r}, which is the loader's own. Rename it, or leave it out.")
        for field in self.ragged if final else ():
            if field not in first and field != self.source_field:
                raise Error(unknown("field in ragged:", field, first))

    @contextlib.contextmanager
    def blame(self, part: int, record: int) -> Iterator[None]:
        try:
            yield
        except (_Failed, FormMismatch) as failure:
            cause = failure.__cause__
            message = f"Cannot load {self.job.parts[part].locate(record)}: {str(failure).rstrip('.')}."
            fatal = _is_io(cause) or not isinstance(cause, Exception | None)
            kind = _Unmaskable if isinstance(failure, TooNarrow) else BadRecord
            raise (StorageError if fatal else kind)(message) from cause

    def decoded(self, part: int, stored: dict[str, Any]) -> Any:
        decode = self.job.parts[part].view.decode
        record = _run("reading it", decode, stored) if decode else stored
        if field := self.source_field:
            record = record if isinstance(record, Mapping) else {"record": record}
            if field in record:
                raise Error(f"source_field={field!r} is already a field of {self.job.parts[part].label}.")
            return {**record, field: self.job.parts[part].name}
        return record

    def applied(self, places: Iterable[int], part: int, record: Any, epoch: int, number: int) -> Any:
        """The record after the transforms at these places."""
        for place in places:
            call = self.transforms[place]
            if call.random:
                record = _run(call.name, call.function, record, generator(self.keys[part], epoch, number, place))
            else:
                record = _run(call.name, call.function, record)
        return record

    def transformed(self, part: int, record: Any, epoch: int, number: int) -> Mapping[str, Any]:
        places: Iterable[int] = range(len(self.transforms))
        if isinstance(record, Begun):
            record, places = record.resumed()
        record = self.applied(places, part, record, epoch, number)
        return record if type(record) is dict or isinstance(record, Mapping) else {"record": record}

    def fill(self, out: Columns, row: int, forms: Forms, part: int, stored: Any, epoch: int, number: int) -> None:
        """Transforms one record into a row of `out`. Raises `BadRecord`."""
        try:
            record = stored if isinstance(stored, Begun) else self.decoded(part, stored)
            record = self.transformed(part, record, epoch, number)
            fitting.check_names(record, forms.records)
            for field, form in forms.records.items():
                value = record[field]
                out[field][row] = owned(value) if form.on_host else fitting.conform(field, value, form)
        except (_Failed, FormMismatch):
            with self.blame(part, number):
                raise

    def columns(self, part: int, stored: Columns, count: int, forms: Forms) -> Columns:
        """What `fill` would make of these rows. Where this raises, `fill` finds the record and the reason."""
        if field := self.source_field:
            stored = {**stored, field: np.full(count, self.job.parts[part].name, object)}
        for step in self.column_steps or ():
            stored = step(stored)
        return {field: fitting.conform_column(field, stored[field], form) for field, form in forms.records.items()}

    def batch_transformed(self, columns: Columns, count: int) -> Columns:
        result: Any = dict(columns)
        for call in self.batch_transforms:
            result = _run(call.name, call.function, result)
            if not isinstance(result, Mapping) or any(_rows_in(column) != count for column in result.values()):
                raise _Failed(
                    f"{call.name} must return a dict of columns, each with the {count} rows that it was given"
                )
        return {field: _column(column) for field, column in result.items()}

    def _batched(self, columns: Columns, count: int, forms: Forms) -> Columns:
        with _one_at_a_time if forms.reuses_buffers else contextlib.nullcontext():
            result = self.batch_transformed(columns, count)
            result = {field: _own_column(column, columns) for field, column in result.items()}
        fitting.check_names(result, forms.batches)
        return {field: fitting.conform_column(field, result[field], form) for field, form in forms.batches.items()}

    def finish(self, columns: Columns, rows: Rows, failures: dict[int, BadRecord], forms: Forms) -> Columns:
        """One step's batch, from its rows. Rows that fail here are added to `failures`."""
        if self.batch_transforms or failures:
            columns = self._without_failures(columns, rows, failures, forms)
        if self.has_mask:
            columns[MASK] = rows.real.copy()
            columns[MASK][list(failures)] = False
        return columns

    def _without_failures(self, columns: Columns, rows: Rows, failures: dict[int, BadRecord], forms: Forms) -> Columns:
        def attempt(where: np.ndarray) -> Columns:
            # Each attempt gets copies, since a transform may work in place before it fails.
            return self._batched(take(columns, where), len(where), forms)

        good = np.delete(np.arange(len(rows)), list(failures))
        try:
            pieces = [(good, attempt(good))] if len(good) else []
        except (_Failed, FormMismatch) as failure:
            pieces = []
            known = len(failures)
            for row in good.tolist():
                try:
                    with self.blame(rows.part[row], rows.ids[row]):
                        pieces.append((np.array([row]), attempt(np.array([row]))))
                except BadRecord as error:
                    if not self.masks(error):
                        raise
                    failures[row] = error
            if len(failures) == known:
                raise Error(
                    f"The batch transforms work on each row alone but not on {len(good)} rows together: {failure}. "
                    "They must treat each row on its own."
                ) from failure.__cause__
        if not failures:
            return pieces[0][1]
        out = empty(forms.batches, len(rows))
        for field, column in out.items():
            on_host = column.dtype.kind == "O"
            column[list(failures)] = objects(copy.copy(forms.blanks[field]) for _ in failures) if on_host else 0
            for where, piece in pieces:
                column[where] = piece[field]
        return out


def empty(forms: Mapping[str, Form], count: int) -> Columns:
    return {field: np.empty((count, *(form.shape or ())), form.dtype) for field, form in forms.items()}
