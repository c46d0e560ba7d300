"""Reads as much of a source as takes a few seconds: some fields of many records, or all of a few records."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from jaxshard._common.columns import Columns, objects
from jaxshard._common.errors import Error
from jaxshard._common.integers import distinct, floor_power, ranges
from jaxshard._common.threads import parallel
from jaxshard._loader.job import Job, Part
from jaxshard._plan.stream import Rows
from jaxshard._transforms.pixels import is_struct
from jaxshard._views.fetch import BlockCache, Request
from jaxshard._views.footprint import BlockSet, Footprint, cached_bytes, union
from jaxshard._views.view import Stored, View
from jaxshard.shuffle import Global

T = TypeVar("T")
Record = dict[str, Any]

READ_BYTES = 256 << 20
_UNPACKED = 4  # A sample's blocks may take this many times its bytes once they are read, one after another.
MOST_BYTES = 1 << 30  # Of a block that is read only to show or count records.
_RECORDS = 1 << 21
_SINGLE_READS = 1 << 17
_REMOTE_SINGLE_READS = 1 << 10
_BLOCKS = 4096
_REMOTE_BLOCKS = 256  # Also where files have to be opened for them.
_FEWEST_BLOCKS = 4
_ENOUGH_BLOCKS = 64  # Fewer records are taken from each block, rather than reading fewer blocks than this.
_OF_A_BLOCK = 256  # Records, unless a lane gives a batch so many that they would repeat.
_RUNS = 16  # Of consecutive records, in a block that is not taken whole.
_PLACES = 256  # From which `fair_ids` takes records.
_SECONDS = 4  # For records that are made one at a time, as by a user's own code.
_TIMED_RECORDS = 8
_PIECES = 64
_THREADS = 4
_REMOTE_THREADS = 32


@dataclasses.dataclass(frozen=True)
class Sample:
    """Holds some fields of some records, from blocks that are spread over a view, in storage order."""

    view: View
    blocks: np.ndarray  # Ascending.
    counts: np.ndarray  # The records that were taken from each.
    columns: Columns

    @property
    def records(self) -> int:
        return int(self.counts.sum())

    @property
    def is_whole(self) -> bool:
        return self.records == self.view.records

    def __str__(self) -> str:
        if self.is_whole:
            files = len(self.view.origin.files)
            return f"all {self.records:,} records{f' of {files:,} files' if files > 1 else ''}"
        blocks = f"{len(self.blocks):,} of the {len(self.view.block_sizes):,} blocks"
        return f"{self.records:,} records from {blocks}, spread over all the data"


def spread(total: int, count: int) -> np.ndarray:
    """Returns one number from each of `count` equal stretches of `range(total)`, at a random place against periods."""
    bounds = np.linspace(0, total, min(count, total) + 1).astype(np.int64)
    return np.random.default_rng(0).integers(bounds[:-1], bounds[1:])


def evenly(total: int, most: int) -> list[int]:
    """Returns at most that many evenly spaced numbers of `range(total)`, with the first and the last."""
    return list(np.linspace(0, total - 1, min(total, most)).round().astype(int).tolist())


def sample(
    job: Job,
    part: Part,
    fields: Sequence[str] | None,
    keep: Callable[[Columns], Columns],
    read_bytes: int = READ_BYTES,
) -> Sample:
    """Reads these fields, or all, of a part's records, or of as many as is quick. `keep` cuts each piece down."""
    view = part.view if fields is None else part.view.narrowed(fields)
    first = job.stream.first_draw * view.records if view.redrawn else 0  # That draw stands for the later ones too.
    footprint = Footprint(view)
    most_blocks, most_records = _limits(footprint, read_bytes // len(job.parts), len(job.parts))
    from_a_lane = 1 if part.schedule == Global() else job.batch_size // getattr(part.schedule, "lanes", 1)
    of_a_block = min(max(_OF_A_BLOCK, 4 * from_a_lane), most_records // _ENOUGH_BLOCKS)
    blocks = np.arange(len(view.block_sizes))
    if view.records > most_records:
        most_blocks = min(most_blocks, int(most_records / min(of_a_block, view.records / len(blocks))))
    if len(blocks) > most_blocks:
        blocks = distinct(view.blocks_of(spread(view.records, most_blocks)))
    sizes = view.block_sizes[blocks]
    counts = sizes if sizes.sum() <= most_records else np.minimum(sizes, max(most_records // len(blocks), of_a_block))

    def read(piece: np.ndarray, cache: BlockCache | None) -> tuple[int, Columns]:
        ids = first + np.concatenate([_ids_in(view, blocks[place], counts[place]) for place in piece.tolist()])
        return len(ids), keep(_columns(Request(view, ids), fields, cache))

    found = read_pieces(footprint, read, np.array_split(np.arange(len(blocks)), min(len(blocks), _PIECES)))
    names = dict.fromkeys(name for _, columns in found for name in columns)
    joined = {name: _joined([each.get(name, np.full(count, None)) for count, each in found]) for name in names}
    return Sample(view, blocks, counts, joined)


def fair_ids(footprint: Footprint) -> list[np.ndarray]:
    """Returns, block by block, all of a view's ids if they are quick to read. Otherwise each has about the same chance.

    `sample` takes as many from a small block as from a large one, which would skew a count.
    """
    view = footprint.view
    most_blocks, most_records = _limits(footprint, READ_BYTES, 2)  # Half as many, as Python counts each value.
    blocks, counts = np.arange(len(view.block_sizes)), view.block_sizes
    if len(blocks) > most_blocks or view.records > most_records:
        most_places = most_blocks if len(blocks) > most_blocks else _PLACES
        places = spread(view.records, min(most_places, _PLACES, most_records))
        blocks, hits = np.unique(view.blocks_of(places), return_counts=True)
        counts = np.minimum(view.block_sizes[blocks], hits * (most_records // len(places)))
    return [_ids_in(view, block, count) for block, count in zip(blocks.tolist(), counts.tolist(), strict=True)]


def read_pieces(
    footprint: Footprint, read: Callable[[np.ndarray, BlockCache | None], T], pieces: Sequence[np.ndarray]
) -> list[T]:
    """Calls `read` on each piece of a sample, in as many threads as help and as its blocks leave room for."""
    cache = None if isinstance(footprint.view, Stored) else BlockCache(READ_BYTES)  # Its blocks may share stored ones.
    threads = _REMOTE_THREADS if footprint.remote else _THREADS if footprint.reads_blocks else 1
    threads = int(np.clip(_UNPACKED * READ_BYTES // footprint.block_bytes.max(initial=1), 1, threads))
    return parallel(lambda piece: read(piece, cache), pieces, threads)


def _limits(footprint: Footprint, read_bytes: int, parts: int) -> tuple[int, int]:
    """Returns how many blocks, and how many records, are quick to read for one of a job's `parts`."""
    view = footprint.view
    blocks, records = float(len(view.block_sizes)), _RECORDS / parts
    if footprint.reads_blocks:
        under = [footprint.under(block) for block in view.blocks_of(spread(view.records, 16))[:, None]]
        blocks = min(
            (_REMOTE_BLOCKS if footprint.remote else _BLOCKS) / parts, read_bytes / np.mean([*map(_cost, under)])
        )
    if not footprint.all_open:
        blocks = min(blocks, _REMOTE_BLOCKS / parts)
    for stored in footprint.used:
        if not stored.reads_blocks:
            records = min(records, read_bytes / max(stored.record_bytes, 1))
            if stored.costs.requests.any():
                records = min(records, (_REMOTE_SINGLE_READS if stored.remote else _SINGLE_READS) / parts)
    if view.decode:
        records = min(records, _SINGLE_READS / parts, floor_power(_SECONDS / parts / _seconds_a_record(view)))
    return max(int(blocks), _FEWEST_BLOCKS), max(int(records), _ENOUGH_BLOCKS)


def _cost(blocks: BlockSet) -> float:
    read = sum(int(stored.costs.read_bytes[numbers].sum()) for stored, numbers in blocks.items() if stored.reads_blocks)
    return float(max(read, cached_bytes(blocks).sum() / _UNPACKED, 1))


def _seconds_a_record(view: View) -> float:
    """Returns how long `decode` takes, which only trying can tell."""
    times = []
    with contextlib.suppress(Error):  # What a bad record means is for the sample's reader to say.
        for _ in Request(view, np.arange(min(view.records, _TIMED_RECORDS + 1))).each_record():
            times.append(time.perf_counter())
    return max(float(np.median(np.diff(times))) if times[1:] else 0, 1e-9)


def _ids_in(view: View, block: int, count: int) -> np.ndarray:
    """Returns `count` of a block's ids, in runs that are spread over it."""
    size, start = view.block_sizes[block], view.block_starts[block]
    if count == size:
        return np.arange(start, start + size)
    taken = np.arange(_RUNS + 1) * count // _RUNS
    passed = np.sort(np.random.default_rng(int(block)).integers(size - count + 1, size=_RUNS))
    return ranges(start + taken[:-1] + passed, np.diff(taken))


def _columns(request: Request, fields: Sequence[str] | None, cache: BlockCache | None) -> Columns:
    """Returns a request's records by field. A field that none of them has is left out."""
    if not request.view.decode:
        return request.fetch(cache)
    records = []
    for record in map(as_record, request.each_record(cache)):
        # Holding only what is wanted keeps decoded images out of memory. The rest of the names serve an error.
        records.append({name: value if fields is None or name in fields else None for name, value in record.items()})
    names = dict.fromkeys(name for record in records for name in record)
    return {name: objects((record.get(name) for record in records), len(records)) for name in names}


def _joined(pieces: Sequence[np.ndarray]) -> np.ndarray:
    if any(piece.dtype.kind == "O" for piece in pieces):
        return np.concatenate([piece.astype(object) for piece in pieces])
    return np.concatenate(pieces)


def as_record(value: Any) -> Record:
    """Returns a record as a dict, which one of a user's own need not be."""
    if isinstance(value, tuple):
        value = dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if isinstance(value, Mapping) and not (is_struct(value) and value.keys() == {"bytes", "path"}):
        return {str(name): each for name, each in value.items()}
    return {"record": value}


def affordable(requests: Sequence[Request], most_bytes: int) -> int:
    """Returns how many of the requests, from the first, need blocks that are quick to read."""
    blocks: BlockSet = {}
    limit = MOST_BYTES
    for count, request in enumerate(requests):
        blocks = union([blocks, *({stored: np.sort(numbers)} for stored, numbers in request.blocks)])
        if (size := int(cached_bytes(blocks).sum())) > limit:
            return count
        limit = max(most_bytes, size)
    return len(requests)


def rows_to_show(job: Job, most: int) -> tuple[np.ndarray, Rows]:
    """Returns evenly spaced rows of the first batch, as many as are quick to read, and what they hold."""
    rows = job.stream.rows(0, 1, np.arange(job.batch_size))
    real = np.flatnonzero(rows.real)
    count = min(most, len(real))
    while count:
        shown = real[evenly(len(real), count)]
        requests = [Request(job.parts[rows.part[n]].view, rows.ids[[n]], rows.epoch[[n]]) for n in shown]
        if (fitting := affordable(requests, READ_BYTES)) == count:
            return shown, rows[shown]
        count = fitting
    return real[:0], rows[:0]
