"""Counts each field's nulls and list lengths, for `jaxshard inspect`.

They come from the indexes where those tell, and otherwise from the records: all of them if that is quick, or a sample.
"""

import collections
import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxshard._common.arguments import show_size
from jaxshard._common.columns import Columns, objects, records_of
from jaxshard._common.errors import Error
from jaxshard._common.progress import progress
from jaxshard._formats.files import Files
from jaxshard._views.fetch import BlockCache, Request
from jaxshard._views.footprint import Footprint, cached_bytes
from jaxshard._views.packed.rows import PackedRows
from jaxshard._views.view import View
from jaxshard.analysis._sample import MOST_BYTES, fair_ids, read_pieces, spread

_SIZED_BLOCKS = 64


@dataclasses.dataclass(frozen=True)
class Nulls:
    count: int
    among: int  # Records.
    exact: bool


@dataclasses.dataclass(frozen=True)
class Lengths:
    """Holds the lengths of a field's lists, or of its arrays along their first axis. Nulls have none."""

    least: int
    median: int  # Of two, the lower.
    most: int
    exact: bool


@dataclasses.dataclass(frozen=True)
class SampleSize:
    records: int
    blocks: int


@dataclasses.dataclass
class Counts:
    """A field is left out where nothing is known of it."""

    nulls: dict[str, Nulls] = dataclasses.field(default_factory=dict)
    lengths: dict[str, Lengths] = dataclasses.field(default_factory=dict)
    sample: SampleSize | None = None
    notes: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class _Tally:
    """Holds the counts in some of the records."""

    records: int = 0  # That could be read.
    nulls: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    lengths: dict[str, collections.Counter[int]] = dataclasses.field(default_factory=dict)


def count(view: View) -> Counts:
    """Counts in the records' values, so what `fill_null` fills is no null. A missing member or key is one."""
    counts = Counts()
    if not view.records or any(isinstance(stored, PackedRows) for stored in Footprint(view).used):
        return counts  # Packed rows are all of one length, and making them is slow.
    known = view.null_counts() if isinstance(view, Files) else {}
    counts.nulls = {field: Nulls(nulls, view.records, exact=True) for field, nulls in known.items()}
    if fields := [field for field in view.specs if field not in known or _may_hold_lists(view, field)]:
        _count_by_reading(view.with_fields(fields), fields, counts)
    return counts


def _may_hold_lists(view: View, field: str) -> bool:
    spec = view.specs[field]
    return spec is None or spec.shape != () or "list" in view.type_name(field).partition("<")[0]


def _count_by_reading(view: View, fields: Sequence[str], counts: Counts) -> None:
    block_bytes = _block_bytes(view)
    if block_bytes > MOST_BYTES:
        remedy = f" Open the files with {view.origin.finer_blocks}." if view.origin.finer_blocks else ""
        counts.notes.append(f"No record was counted, since reading one takes {show_size(block_bytes)}.{remedy}")
        return
    footprint = Footprint(view)
    pieces = fair_ids(footprint)
    with progress("Counting", len(pieces)) as advance:

        def tally(piece: np.ndarray, cache: BlockCache | None) -> _Tally:
            found = _tally(view, fields, piece, cache)
            advance(1)
            return found

        tallies = read_pieces(footprint, tally, pieces)

    records = sum(each.records for each in tallies)
    exact = records == view.records
    if unread := sum(map(len, pieces)) - records:
        counts.notes.append(f"{unread:,} records could not be read for counting. --verify tells why.")
    if not records:
        return
    counts.sample = None if exact else SampleSize(records, sum(bool(each.records) for each in tallies))
    for field in fields:
        counts.nulls.setdefault(field, Nulls(sum(each.nulls[field] for each in tallies), records, exact))
        lengths: collections.Counter[int] = collections.Counter()
        for each in tallies:
            lengths.update(each.lengths.get(field))
        if lengths:
            median = statistics.median_low(lengths.elements())
            counts.lengths[field] = Lengths(min(lengths), median, max(lengths), exact)


def _block_bytes(view: View) -> int:
    """Returns the most memory that the stored blocks under one of the view's take, or 0 if records are read singly."""
    blocks = view.blocks_of(spread(view.records, _SIZED_BLOCKS))
    return max(int(cached_bytes(Footprint(view).under(block)).sum()) for block in blocks[:, None])


def _tally(view: View, fields: Sequence[str], ids: np.ndarray, cache: BlockCache | None) -> _Tally:
    try:
        columns = Request(view, ids).fetch(cache)
    except Error:
        return _Tally()
    if view.decode:
        columns = _decoded(view, fields, records_of(columns, len(ids)))
    tally = _Tally(len(columns[fields[0]]))
    for field in fields:
        column = columns[field]
        if column.ndim > 1:
            tally.lengths[field] = collections.Counter({column.shape[1]: len(column)})
        elif column.dtype.kind == "O":
            values = column.tolist()
            tally.nulls[field] = sum(value is None for value in values)
            tally.lengths[field] = collections.Counter(len(value) for value in values if _is_list(value))
    return tally


def _is_list(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _decoded(view: View, fields: Sequence[str], rows: Sequence[dict[str, Any]]) -> Columns:
    """Returns the decoded columns, without the rows that cannot be decoded."""
    assert view.decode
    records = []
    for row in rows:
        try:
            record = view.decode(row)
        except Exception:  # They are reported as unread.
            continue
        records.append(record if isinstance(record, Mapping) else dict.fromkeys(fields, record))
    return {field: objects((record.get(field) for record in records), len(records)) for field in fields}
