"""Makes one step's batch from its rows: a grouping shapes them, the batch transforms run, and bad rows are masked."""

import contextlib
import copy
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxshard._common.columns import Columns, is_numeric, objects, owned, take
from jaxshard._common.errors import Error
from jaxshard._common.forks import freed_in_child
from jaxshard._loader import filler, trees
from jaxshard._loader.collate import BadRecord, Collator, Failed, Specs, call_user
from jaxshard._loader.specs import MASK, SpecMismatch, check_names, conform_column, empty
from jaxshard._plan.stream import Rows

_one_at_a_time = freed_in_child(threading.Lock())


def _rows_in(column: Any) -> int | None:
    sized = isinstance(column, list | tuple) or (hasattr(column, "ndim") and column.ndim)
    return len(column) if sized else None


def _column(values: Any) -> np.ndarray:
    if isinstance(values, list | tuple):
        return objects(values)
    array = np.asarray(values)
    return array if is_numeric(array.dtype) or (array.dtype.kind, array.ndim) == ("O", 1) else objects(array.tolist())


def _own_column(column: np.ndarray, given: Columns) -> np.ndarray:
    """Returns a batch transform's column, copied unless it lies in what the transform was given."""
    if column.dtype.kind == "O":
        return column if any(column is ours for ours in given.values()) else objects(map(owned, column), len(column))
    return column if any(np.may_share_memory(column, ours) for ours in given.values()) else column.copy()


def batch_transformed(collator: Collator, columns: Columns, count: int, tree: trees.Tree) -> Any:
    """Returns what the batch transforms make of some columns, which `tree` nests if it is not None."""
    result: Any = dict(columns) if tree is None else trees.built(tree, columns)
    for call in collator.batch_transforms:
        result = call_user(call.name, call.function, result)
        problem = f"{call.name} must return a dict of columns, each with the {count} rows that it was given"
        if not isinstance(result, Mapping):
            raise Failed(problem)
        for field, column in (result if tree is None else trees.leaves_by_path(result)).items():
            if _rows_in(column) != count:
                hint = " For a dict of dicts, pass nested=True" if isinstance(column, Mapping) else ""
                raise Failed(f"{problem}, and {field!r} is not one.{hint}")
    return result


def batch_columns(result: Any, tree: trees.Tree) -> Columns:
    """Returns the columns in what `batch_transformed` gave."""
    flat = result if tree is None else trees.flattened(tree, result)
    return {field: _column(column) for field, column in flat.items()}


def _batched(collator: Collator, columns: Columns, count: int, specs: Specs) -> Columns:
    with _one_at_a_time if specs.reuses_buffers else contextlib.nullcontext():
        result = batch_columns(batch_transformed(collator, columns, count, specs.record_tree), specs.batch_tree)
        result = {field: _own_column(column, columns) for field, column in result.items()}
    check_names(result, specs.batches)
    return {field: conform_column(field, result[field], spec) for field, spec in specs.batches.items()}


def excuses(collator: Collator, rows: Rows, row: int, error: BaseException) -> bool:
    """Tells whether a row that failed is left blank. One that only fills a batch is, since it may be all padding."""
    return collator.masks(error) or (isinstance(error, BadRecord) and not rows.real[row])


@contextlib.contextmanager
def _masking(collator: Collator, rows: Rows, row: int, failures: dict[int, BadRecord]) -> Iterator[None]:
    """Blames a row for what goes wrong, and adds it to `failures` if it may be masked."""
    try:
        with collator.blame(rows.part[row], rows.ids[row]):
            yield
    except BadRecord as error:
        if not excuses(collator, rows, row, error):
            raise
        failures[row] = error


def finish(collator: Collator, columns: Columns, rows: Rows, failures: dict[int, BadRecord], specs: Specs) -> Columns:
    """Returns one step's batch, from its rows. Rows that fail here are added to `failures`."""
    for row in rows.keyless_rows:
        with _masking(collator, rows, row, failures):
            raise Failed("its key cannot be told. Without on_error='mask', Groups says why")
    if padding := collator.padding:
        specs = specs.by_key[padding.length_of(rows)]
        columns = padding.shaped(columns, specs.records, failures, lambda row: _masking(collator, rows, row, failures))
    if collator.batch_transforms or failures:
        given = filler.unmasked(columns, ~rows.real)
        columns = _without_failures(collator, given, rows, failures, specs)
        columns = filler.padded(collator.job, columns, rows, list(failures))
    columns = filler.unmasked(columns, ~rows.real) | collator.id_column(rows)
    if collator.has_mask:
        columns[MASK] = rows.real.copy()
        columns[MASK][list(failures)] = False
    return columns


def _without_failures(
    collator: Collator, columns: Columns, rows: Rows, failures: dict[int, BadRecord], specs: Specs
) -> Columns:
    """Runs the batch transforms on the good rows, and leaves blanks in the others."""

    def attempt(where: np.ndarray) -> Columns:
        # Each attempt gets copies, since a transform may work in place before it fails.
        return _batched(collator, take(columns, where), len(where), specs)

    good = np.delete(np.arange(len(rows)), list(failures))
    try:
        pieces = [(good, attempt(good))] if len(good) else []
    except (Failed, SpecMismatch) as failure:
        pieces = []
        known = len(failures)
        for row in good.tolist():
            with _masking(collator, rows, row, failures):
                pieces.append((np.array([row]), attempt(np.array([row]))))
        if len(failures) == known:
            raise Error(
                f"The batch transforms work on each row alone but not on {len(good)} rows together: {failure}. "
                "They must treat each row on its own."
            ) from failure.__cause__
    if not failures:
        return pieces[0][1]
    out = empty(specs.batches, len(rows))
    for field, column in out.items():
        on_host = column.dtype.kind == "O"
        column[list(failures)] = objects(copy.copy(specs.blanks[field]) for _ in failures) if on_host else 0
        for where, piece in pieces:
            column[where] = piece[field]
    return out
