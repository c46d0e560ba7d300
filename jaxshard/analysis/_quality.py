"""How well a schedule mixes, beside a true shuffle."""

import dataclasses
from typing import Any

import numpy as np

from jaxshard import _arguments
from jaxshard._integers import groups
from jaxshard._loader.job import Job
from jaxshard._plan.placement import check_divides
from jaxshard._plan.stream import Rows
from jaxshard.analysis._labels import Labels, classes_of
from jaxshard.analysis._report import Report
from jaxshard.analysis._sampling import job_of, name_of, places_of, rows_of, sampled_steps
from jaxshard.shuffle import Global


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


def _runs(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The row, value and count of each distinct value in each row."""
    ordered = np.sort(rows, axis=1)
    starts = np.flatnonzero(np.diff(ordered, prepend=-1, axis=1))
    return starts // rows.shape[1], ordered.ravel()[starts], np.diff(starts, append=rows.size)


def _distances(labels: np.ndarray, size: int, overall: np.ndarray) -> np.ndarray:
    """The distance of each group of `size` consecutive rows."""
    group, label, count = _runs(labels.reshape(-1, size))
    return np.bincount(group, np.maximum(count / size - overall[label], 0))


def _entropy(values: np.ndarray) -> float:
    """Bits in the distances between consecutive values."""
    shares = np.unique(np.abs(np.diff(values)), return_counts=True)[1] / max(len(values) - 1, 1)
    return abs(float((shares * np.log2(shares)).sum()))


def _distinct_per_batch(values: np.ndarray, batch_size: int) -> float:
    batches = values.reshape(-1, batch_size)
    return len(_runs(batches)[0]) / len(batches)


def _blocks_of(job: Job, rows: Rows) -> np.ndarray:
    """A number for each row's stored block, which differs between the parts of a mixture."""
    blocks = np.empty(len(rows), np.int64)
    for number, where in groups(rows.part):
        _, homes = job.parts[number].footprint.homes_of_records(rows.ids[where])
        blocks[where] = homes * len(job.parts) + number
    return blocks


def _mixing(
    job: Job, steps: np.ndarray, rows: Rows, labels: np.ndarray, overall: np.ndarray, hosts: int, devices: int
) -> Mixing:
    """`rows` are those of `steps`, and `labels` are theirs. `overall` is each label's share of the data."""
    size = job.batch_size
    ids = places_of(job, rows)
    blocks = _blocks_of(job, rows)
    by_batch = _distances(labels, size, overall)
    positions = (steps[:, None] * size + np.arange(size)).ravel()
    of_records = _entropy(ids)
    of_blocks = _entropy(blocks)
    return Mixing(
        batch_distance=float(by_batch.mean()),
        tail_distance=float(by_batch[steps >= 0.95 * steps[-1]].mean()),
        host_distance=float(_distances(labels, size // hosts, overall).mean()),
        device_distance=float(_distances(labels, size // devices, overall).mean()),
        labels_per_batch=_distinct_per_batch(labels, size),
        blocks_per_batch=_distinct_per_batch(blocks, size),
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
    hosts = _arguments.whole("hosts", hosts)
    devices = hosts if devices is None else _arguments.whole("devices", devices)
    check_divides(job.batch_size, hosts, "hosts")
    check_divides(job.batch_size, devices, "devices")

    steps = sampled_steps(job)
    our_rows = rows_of(job, steps)
    true_rows = rows_of(job_of(source, Global(), batch_size, seed), steps)
    classes = classes_of(job, np.concatenate([places_of(job, our_rows), places_of(job, true_rows)]), field, labels)
    our_labels, true_labels = np.split(classes.numbers, 2)
    if classes.labels is None and not job.mix:  # These shares are known without a sample.
        overall = np.full(classes.count, 1 / min(classes.count, job.epoch_length))
    else:
        overall = np.bincount(true_labels, minlength=classes.count) / len(true_labels)

    ours = _mixing(job, steps, our_rows, our_labels, overall, hosts, devices)
    true = _mixing(job, steps, true_rows, true_labels, overall, hosts, devices)
    sampled = len(steps) < job.epoch_length // job.batch_size
    return Quality(**vars(ours), schedule=name_of(job), true_shuffle=true, sampled=sampled)
