"""Cuts a write into tasks. The cuts follow from the data alone, so neither cores nor memory shape the result.

The first plan rests on estimates. A task that finds its records far larger reports their sizes, and the write starts
again with a plan in which that portion is split.
"""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from jaxshard._common.digest import digest
from jaxshard._formats.columnar.fields import partitions_of
from jaxshard._formats.files import Files
from jaxshard._formats.folder.format import Folder
from jaxshard._formats.format import FileFormat
from jaxshard._formats.parquet.footer import UNFINISHED
from jaxshard._formats.parquet.format import Parquet
from jaxshard._views.footprint import Footprint
from jaxshard._views.view import View
from jaxshard._write import portions, tables
from jaxshard._write.portions import POSITION_BYTES, Sizes
from jaxshard.shuffle import _keyed

VERSION = 1
GROUP_BYTES = 4 << 20
LEAST_TASK_BYTES = 32 << 20
_MOST_TASK_BYTES = 1 << 30
# A shuffle moves a piece from each portion to each part. Tasks grow with the square root of the data, so that
# pieces stay this large.
PIECE_BYTES = 256 << 10
_SAMPLE = 64  # Records.
_SURVEYED_PLACES = 8  # Where decoded records are measured too, up to `_SAMPLE` of them in each.
_CLEARLY_LARGER = 1.25
TOLERANCE = 2  # A portion may take this many times the bytes that were planned for the largest.
_COPIES = 3  # A task holds its records this many times at the worst moment.
# The stored name of each field of `Plan`, in order.
_KEYS = ("job", "seed", "run_bounds", "part_bounds", "group_bytes", "task_memory")


@dataclasses.dataclass(frozen=True)
class Plan:
    """Says which records each portion has, and which positions each part holds."""

    job: str  # The digest of the `Job`.
    seed: int | None  # None keeps the order.
    portion_bounds: list[int]  # Record ids, from 0 to the count.
    part_bounds: list[int]  # Positions in the output, likewise.
    group_bytes: int
    task_memory: int

    @property
    def records(self) -> int:
        return self.portion_bounds[-1]

    @property
    def portions(self) -> range:
        return range(len(self.portion_bounds) - 1)

    @property
    def parts(self) -> range:
        return range(len(self.part_bounds) - 1)

    @property
    def portion_limit(self) -> float:
        """Returns the bytes above which a portion's records are measured instead of written."""
        return TOLERANCE * self.task_memory / _COPIES

    def ids(self, portion: int) -> np.ndarray:
        """Returns the ids of a portion's records."""
        return np.arange(self.portion_bounds[portion], self.portion_bounds[portion + 1])

    def rows(self, part: int) -> int:
        """Returns how many rows a part has."""
        return self.part_bounds[part + 1] - self.part_bounds[part]

    def positions(self, ids: np.ndarray) -> np.ndarray:
        """Returns these records' positions in the output. This order is released, and must not change."""
        return ids if self.seed is None else _keyed.permute(ids, self.records, _keyed.key("write", self.seed))

    def encode(self) -> bytes:
        """Returns the bytes that stand in for the first part until the write ends."""
        fields = dict(zip(_KEYS, dataclasses.astuple(self), strict=True))
        return UNFINISHED + json.dumps({"version": VERSION, **fields}).encode()

    @classmethod
    def decode(cls, data: bytes) -> "Plan":
        """Parses what `encode` gave, or raises ValueError."""
        fields = json.loads(data.removeprefix(UNFINISHED))
        if not isinstance(fields, dict) or fields.pop("version", None) != VERSION:
            raise ValueError("it is from a newer release of jaxshard")
        if fields.keys() != set(_KEYS):
            raise ValueError("it is damaged")
        return cls(*(fields[key] for key in _KEYS))


class Job(NamedTuple):
    """What a write is asked for. A `seed` of None keeps the order."""

    view: View
    seed: int | None
    sample: pa.Table
    digest: str
    bare_digest: str  # It leaves out the values that come from names. Folders of 0.2.0 hold it.

    @classmethod
    def of(cls, view: View, seed: int | None) -> "Job":
        sample = _sample_of(view)
        bare = _job_digest(view, sample, seed)
        named = _values_from_names(view)
        return cls(view, seed, sample, digest(bare, named) if any(named) else bare, bare)


def digest_with_wide_partitions(job: Job) -> str:
    """Returns the digest that release 0.2.0 gave a job, for which a Delta table's partitions of integers were int64."""
    in_tables = (table for format in _formats_under(job.view) if isinstance(format, Parquet) for table in format.tables)
    partitions = {name for table in in_tables for name in table.only_in_metadata}
    fields = [
        field.with_type(pa.int64()) if field.name in partitions and pa.types.is_integer(field.type) else field
        for field in job.sample.schema
    ]
    return _job_digest(job.view, pa.schema(fields).empty_table(), job.seed)


def _formats_under(view: View) -> list[FileFormat[Any]]:
    return [stored.format for stored in Footprint(view).used if isinstance(stored, Files)]


def _sample_of(view: View) -> pa.Table:
    """Reads a few records from all over the view or, if that would read many blocks, from its start."""
    count = min(view.records, _SAMPLE)
    step = 1 if Footprint(view).reads_blocks else view.records // count
    return tables.read(view, np.arange(count) * step)


def _job_digest(view: View, sample: pa.Table, seed: int | None) -> str:
    """Returns a digest that tells writes apart. It adds the fields and file versions, which an identity leaves out."""
    fields = [f"{field.name}: {field.type}" for field in sample.schema]
    versions = view.origin.stamps()
    versions += filter(None, [view.origin.settings])
    return digest(view.identity, view.records, seed, fields, _fillers(view), *versions)


def _values_from_names(view: View) -> list[Any]:
    """Returns each file's partitions, and the labels of class folders. They can change while no file does."""
    named: list[Any] = [] if view.origin.pinned else list(map(partitions_of, view.origin.files))
    return named + [json.dumps(format.labels) for format in _formats_under(view) if isinstance(format, Folder)]


def _fillers(view: View) -> list[tuple[str, str]]:
    """Returns the `fill_null=` of each Parquet or Arrow source under the view. Other formats' are in the origin."""
    formats = filter(None, map(tables.arrow_format_of, Footprint(view).used))
    return [(name, str(fill)) for format in formats for name, fill in sorted(format.fillers.items())]


def make_plan(view: View, sample: pa.Table, seed: int | None, job: str) -> Plan:
    """Cuts the view into portions and parts of about equal bytes."""
    footprint = Footprint(view)
    stored, homes = footprint.homes(np.arange(len(view.block_sizes)))
    # By block. The costs know how records differ from place to place, and the sample what they decode to.
    stored_bytes = stored.costs.memory_bytes[homes] / stored.block_sizes[homes]
    record_bytes = np.maximum(stored_bytes, sample.nbytes / len(sample))
    planned = view.block_sizes @ record_bytes
    if view.decode and planned > LEAST_TASK_BYTES:
        record_bytes *= _growth(view, record_bytes)
    edges = np.append(view.block_starts, view.records).astype(float)
    bytes_before = np.append(0, np.cumsum(view.block_sizes * (record_bytes + POSITION_BYTES)))
    total = bytes_before[-1]
    portion_bounds = _portion_bounds(edges, bytes_before, _task_bytes(total), whole_blocks=footprint.reads_blocks)
    largest_portion = np.diff(np.interp(portion_bounds, edges, bytes_before)).max()
    return _with_parts(job, seed, portion_bounds, total, max(largest_portion, footprint.block_bytes.max(initial=0)))


def _growth(view: View, record_bytes: np.ndarray) -> float:
    """Returns how many times these bytes, by block, records take once decoded, judged from places all over the view."""
    count = int(np.clip(LEAST_TASK_BYTES / _SURVEYED_PLACES / max(record_bytes.max(), 1), 1, _SAMPLE))
    starts = [view.records * (2 * place + 1) // (2 * _SURVEYED_PLACES) for place in range(_SURVEYED_PLACES)]
    runs = [np.arange(start, min(start + count, view.records)) for start in starts]
    expected = (record_bytes[view.blocks_of(np.concatenate(runs))] + POSITION_BYTES).sum()
    growth = float(sum(portions.measure(view, ids) for ids in runs) / expected)
    return growth if growth > _CLEARLY_LARGER else 1


def _task_bytes(total: float) -> float:
    return min(max(math.sqrt(total * PIECE_BYTES), LEAST_TASK_BYTES), _MOST_TASK_BYTES)


def _with_parts(job: str, seed: int | None, portion_bounds: list[int], total: float, largest: float) -> Plan:
    """Returns the plan for these portions, which take `total` bytes in all and at most `largest` each."""
    part_bounds = portion_bounds
    if seed is not None:
        records = portion_bounds[-1]
        parts = min(math.ceil(total / _task_bytes(total)), records)
        part_bounds = [records * part // parts for part in range(parts + 1)]
    largest = max(largest, total / (len(part_bounds) - 1))
    return Plan(job, seed, portion_bounds, part_bounds, GROUP_BYTES, int(_COPIES * largest))


def refined(plan: Plan, measured: Mapping[int, Sizes]) -> Plan:
    """Returns the plan with these portions split by their measured sizes. No bound is lost, so refining ends."""
    largest = plan.task_memory / _COPIES
    total = sum(sum(sizes.bytes) for sizes in measured.values()) + largest * (len(plan.portions) - len(measured))
    bounds = set(plan.portion_bounds)
    for portion, sizes in measured.items():
        start = plan.portion_bounds[portion]
        edges = np.array([start, *sizes.stops], float) - start
        bytes_before = np.cumsum([0, *sizes.bytes])
        inner = _portion_bounds(edges, bytes_before, _task_bytes(total), whole_blocks=False)
        bounds.update(start + int(bound) for bound in inner)
        largest = max(largest, np.diff(np.interp(inner, edges, bytes_before)).max())
    return _with_parts(plan.job, plan.seed, sorted(bounds), total, largest)


def _portion_bounds(edges: np.ndarray, bytes_before: np.ndarray, task_bytes: float, *, whole_blocks: bool) -> list[int]:
    """Returns the ids that bound the portions. `edges` bound the blocks; `bytes_before` has the bytes up to each."""
    bounds = [0]
    while (start := bounds[-1]) < edges[-1]:
        start_bytes = np.interp(start, edges, bytes_before)
        reach = np.interp(start_bytes + task_bytes, bytes_before, edges)  # The id at which the task is full.
        if whole_blocks:
            next_edge, edge_past_reach = np.searchsorted(edges, [start, reach], "right")
            reach = edges[max(next_edge, edge_past_reach - 1)]
        bounds.append(max(int(reach), start + 1))
    return bounds
