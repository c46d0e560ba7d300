"""How well a schedule mixes, beside a true shuffle."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxshard import _arguments
from jaxshard._codecs import extensions
from jaxshard._columns import check_fields
from jaxshard._errors import Error
from jaxshard._fetch.request import Request
from jaxshard._fetch.view import View
from jaxshard._integers import groups
from jaxshard._loader.job import Job
from jaxshard._plan.placement import check_divides
from jaxshard._plan.stream import Rows
from jaxshard.analysis._report import Report
from jaxshard.analysis._sampling import BlockSizes, job_of, name_of, places_of, rows_of, sampled_steps
from jaxshard.shuffle import Global

Labels = int | Sequence[Any] | np.ndarray


@dataclasses.dataclass(frozen=True)
class Mixing:
    """A *distance* is the total variation between some rows' labels and the whole data set's: 0 is a perfect mix."""

    batch_distance: float
    tail_distance: float  # Of the batches in the epoch's last twentieth.
    host_distance: float
    device_distance: float
    labels_per_batch: float
    blocks_per_batch: float
    rank_correlation: float  # Between position and record id.
    entropy: float  # Mosaic Streaming's measure: the harmonic mean of the entropies of record and block jumps.


@dataclasses.dataclass(frozen=True, repr=False)
class Quality(Report, Mixing):
    """The figures of `Mixing` for a schedule, and the same for a `true_shuffle`."""

    schedule: str
    true_shuffle: Mixing
    sampled: bool

    def _table(self) -> tuple[str, list[list[str]]]:
        rows = [["", "this schedule", "true shuffle"]]
        for field in dataclasses.fields(Mixing):
            digits = 1 if "per" in field.name else 3
            figures = (f"{getattr(which, field.name):.{digits}f}" for which in (self, self.true_shuffle))
            rows.append([field.name.replace("_", " "), *figures])
        return f"{self.schedule}, over {'a sample of ' if self.sampled else ''}one epoch", rows


def _field_values(view: View, field: str, ids: np.ndarray) -> list[str]:
    view = view.narrowed([field])
    decode = extensions.codec(field) or bytes
    values = []
    for start in range(0, len(ids), 1 << 16):
        for record in Request(view, ids[start : start + (1 << 16)]).records():
            check_fields([field], record)
            values.append(str(decode(record[field]) if isinstance(record[field], bytes) else record[field]))
    return values


def labels_of(job: Job, ids: np.ndarray, field: str | None, labels: Labels) -> np.ndarray:
    """A class number for each record id."""
    records = sum(part.view.records for part in job.parts)
    if field is None and np.ndim(labels) == 0:
        return (ids * (_arguments.whole("labels", labels, 1, 2**20) / records)).astype(np.int64)
    if field is None:
        if np.shape(labels) != (records,):
            raise Error(f"labels must be a count, or one label for each of the {records:,} records.")
        return np.unique(np.asarray(labels)[ids], return_inverse=True)[1]
    distinct, places = np.unique(ids, return_inverse=True)
    values: list[str] = []
    for part in sorted(job.parts, key=lambda part: part.offset):
        if isinstance(part.view, BlockSizes):
            raise Error("Block sizes have no fields. Pass a source, or labels= instead of field=.")
        ours = distinct[(part.offset <= distinct) & (distinct < part.offset + part.view.records)]
        first = job.stream.first_draw * part.view.records if part.view.redrawn else 0  # It stands for later draws too.
        values += _field_values(part.view, field, first + ours - part.offset)
    return np.unique(values, return_inverse=True)[1][places]


def _runs(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The row, value and count of each distinct value in each row."""
    ordered = np.sort(rows, axis=1)
    starts = np.flatnonzero(np.diff(ordered, prepend=-1, axis=1))
    return starts // rows.shape[1], ordered.ravel()[starts], np.diff(starts, append=rows.size)


def _distances(labels: np.ndarray, size: int, overall: np.ndarray) -> np.ndarray:
    group, label, count = _runs(labels.reshape(-1, size))
    return np.bincount(group, np.maximum(count / size - overall[label], 0))


def _entropy(values: np.ndarray) -> float:
    """Bits in the distances between consecutive values."""
    shares = np.unique(np.abs(np.diff(values)), return_counts=True)[1] / max(len(values) - 1, 1)
    return abs(float((shares * np.log2(shares)).sum()))


def _mixing(
    job: Job, steps: np.ndarray, rows: Rows, ids: np.ndarray, labels: np.ndarray, overall: np.ndarray, *ways: int
) -> Mixing:
    size = job.batch_size
    blocks = np.empty(len(rows), np.int64)
    for number, where in groups(rows.part):
        _, homes = job.parts[number].footprint.homes_of_records(rows.ids[where])
        blocks[where] = homes * len(job.parts) + number
    by_batch = _distances(labels, size, overall)
    positions = (steps[:, None] * size + np.arange(size)).ravel()
    of_records = _entropy(ids)
    of_blocks = _entropy(blocks)
    by_host, by_device = (float(_distances(labels, size // count, overall).mean()) for count in ways)
    distinct_labels, distinct_blocks = (len(_runs(values.reshape(-1, size))[0]) for values in (labels, blocks))
    return Mixing(
        batch_distance=float(by_batch.mean()),
        tail_distance=float(by_batch[steps >= 0.95 * steps[-1]].mean()),
        host_distance=by_host,
        device_distance=by_device,
        labels_per_batch=distinct_labels / len(steps),
        blocks_per_batch=distinct_blocks / len(steps),
        rank_correlation=float(np.corrcoef(positions, ids)[0, 1]) if np.ptp(ids) else 0.0,
        entropy=2 * of_records * of_blocks / (of_records + of_blocks or 1),
    )


def quality(
    source: Any,
    shuffle: Any = True,
    *,
    batch_size: int,
    field: str | None = None,
    labels: Labels = 10,
    hosts: int = 1,
    devices: int | None = None,
    seed: int = 0,
) -> Quality:
    """How well one epoch is mixed, its tail included. The report has each figure for a true shuffle too.

    Args:
      source: A source, a mixture or a list of block sizes.
      shuffle, batch_size, seed: As in `Loader`.
      field: The field whose values are the labels. It is read.
      labels: Without a field, a label for each record, or the number of equal stretches of storage that stand in.
      hosts, devices: They share each batch equally. Devices count over all hosts; by default there is one for each.

    Example:
      >>> js.analysis.quality([100] * 64, js.shuffle.Stratified(16), batch_size=32).blocks_per_batch < 17
      True
    """
    job = job_of(source, shuffle, batch_size, seed)
    ways = _arguments.whole("hosts", hosts), _arguments.whole("devices", hosts if devices is None else devices)
    for count, what in zip(ways, ("hosts", "devices"), strict=True):
        check_divides(job.batch_size, count, what)
    jobs = job, job_of(source, Global(), batch_size, seed)
    steps = sampled_steps(job)
    rows = [rows_of(each, steps) for each in jobs]
    ids = np.stack([places_of(job, each) for each in rows])
    classes = labels_of(job, ids.ravel(), field, labels).reshape(2, -1)
    overall = np.bincount(classes[1], minlength=classes.max() + 1) / classes.shape[1]
    if field is None and np.ndim(labels) == 0 and not job.mix:  # These shares are known without a sample.
        overall = np.full(labels, 1 / min(labels, job.epoch_length))  # type: ignore[type-var,operator,arg-type]
    ours, true = (_mixing(job, steps, rows[n], ids[n], classes[n], overall, *ways) for n in range(2))
    sampled = len(steps) < job.epoch_length // job.batch_size
    return Quality(**vars(ours), schedule=name_of(job), true_shuffle=true, sampled=sampled)
