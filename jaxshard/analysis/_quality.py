"""Measures how well a schedule mixes, beside a true shuffle."""

import dataclasses
import functools
from typing import Any

import numpy as np

from jaxshard._common import arguments
from jaxshard._common.integers import groups
from jaxshard._loader.job import Job
from jaxshard._plan.stream import Rows, check_divides
from jaxshard.analysis._distance import Check, RandomRows, distances, tallies
from jaxshard.analysis._labels import Classes, Labels, classes_of
from jaxshard.analysis._page import Elements, Report
from jaxshard.analysis._study import job_of, name_of, places_of, rows_of, sampled_steps
from jaxshard.shuffle import Global


@dataclasses.dataclass(frozen=True)
class Mixing:
    """A *distance* is the total variation between some rows' labels and the whole data set's: 0 is a perfect mix."""

    batch_distance: float
    tail_distance: float  # Over the batches in the epoch's last twentieth.
    host_distance: float
    device_distance: float
    labels_per_batch: float
    blocks_per_batch: float
    rank_correlation: float  # Between position and record id.
    entropy: float  # Mosaic Streaming's measure: the harmonic mean of the entropies of record and block jumps.


@dataclasses.dataclass(frozen=True, repr=False)
class Quality(Report, Mixing):
    """Holds the figures of `Mixing` for a schedule, and the same for a `true_shuffle`."""

    schedule: str
    true_shuffle: Mixing
    sampled: bool

    def _page(self) -> Elements:
        rows = [["", "this schedule", "true shuffle"]]
        for field in dataclasses.fields(Mixing):
            digits = 1 if "per" in field.name else 3
            figures = (f"{getattr(which, field.name):.{digits}f}" for which in (self, self.true_shuffle))
            rows.append([field.name.replace("_", " "), *figures])
        return [f"{self.schedule}, over {'a sample of ' if self.sampled else ''}one epoch", rows]


def _entropy(values: np.ndarray) -> float:
    """Returns the entropy, in bits, of the gaps between consecutive values."""
    shares = np.unique(np.abs(np.diff(values)), return_counts=True)[1] / max(len(values) - 1, 1)
    return abs(float((shares * np.log2(shares)).sum()))


def _distinct_per_batch(values: np.ndarray, batch_size: int) -> float:
    batches = values.reshape(-1, batch_size)
    return len(tallies(batches)[0]) / len(batches)


def _blocks_of(job: Job, rows: Rows) -> np.ndarray:
    """Returns a number for each row's stored block, which differs between the parts of a mixture."""
    blocks = np.empty(len(rows), np.int64)
    for number, where in groups(rows.part):
        _, homes = job.parts[number].footprint.homes_of_records(rows.ids[where])
        blocks[where] = homes * len(job.parts) + number
    return blocks


class Epoch:
    """Holds the classes of a job's rows in some steps of its first epoch."""

    def __init__(self, job: Job, steps: np.ndarray, classes: Classes) -> None:
        self.job = job
        self.steps = steps
        self._shares = classes.shares
        self.classes = classes.of(job, rows_of(job, steps))
        self.distances = functools.cache(functools.partial(distances, self.classes, shares=classes.shares))

    @property
    def same_neighbours(self) -> float:
        """Returns the share of the rows that have the class of the row before."""
        return float((self.classes[1:] == self.classes[:-1]).sum() / max(len(self.classes) - 1, 1))

    def mixing(self, hosts: int, devices: int) -> Mixing:
        job, steps, size = self.job, self.steps, self.job.batch_size
        rows = rows_of(job, steps)
        ids = places_of(job, rows)
        blocks = _blocks_of(job, rows)
        positions = (steps[:, None] * size + np.arange(size)).ravel()
        record_bits = _entropy(ids)
        block_bits = _entropy(blocks)
        return Mixing(
            batch_distance=float(self.distances(size).mean()),
            tail_distance=float(self.distances(size)[steps >= 0.95 * steps[-1]].mean()),
            host_distance=float(self.distances(size // hosts).mean()),
            device_distance=float(self.distances(size // devices).mean()),
            labels_per_batch=_distinct_per_batch(self.classes, size),
            blocks_per_batch=_distinct_per_batch(blocks, size),
            rank_correlation=float(np.corrcoef(positions, ids)[0, 1]) if np.ptp(ids) else 0.0,
            entropy=2 * record_bits * block_bits / (record_bits + block_bits or 1),
        )


class Judge:
    """Measures the schedules of one source by the same classes. All the lab's verdicts and pictures come from here."""

    def __init__(self, job: Job, classes: Classes, hosts: int = 1, devices: int | None = None) -> None:
        self.hosts, self.devices = checked_cluster(job.batch_size, hosts, devices)
        self.classes = classes
        self.random = RandomRows(classes.shares)
        self._true_job = job_of(job.source, Global(), job.batch_size, job.seed)
        self._true_epochs: dict[bytes, Epoch] = {}
        self.true_mixing = functools.cache(functools.partial(Epoch.mixing, hosts=self.hosts, devices=self.devices))

    def measure(self, job: Job) -> "Measured":
        steps = sampled_steps(job)
        if steps.tobytes() not in self._true_epochs:
            self._true_epochs[steps.tobytes()] = Epoch(self._true_job, steps, self.classes)
        true = self._true_epochs[steps.tobytes()]
        is_true = all(part.schedule == Global() for part in job.parts)
        return Measured(self, true if is_true else Epoch(job, steps, self.classes), true)


def checked_cluster(batch_size: int, hosts: int, devices: int | None) -> tuple[int, int]:
    hosts = arguments.whole("hosts", hosts)
    devices = hosts if devices is None else arguments.whole("devices", devices)
    check_divides(batch_size, hosts, "hosts")
    check_divides(batch_size, devices, "devices")
    return hosts, devices


@dataclasses.dataclass(frozen=True)
class Measured:
    """Holds an epoch of a schedule, and the same steps of a true shuffle."""

    judge: Judge
    ours: Epoch
    true: Epoch

    @property
    def sampled(self) -> bool:
        job = self.ours.job
        return len(self.ours.steps) < job.epoch_length // job.batch_size or self.judge.classes.estimated

    @functools.cached_property
    def batch(self) -> Check:
        return self._over(self.ours.job.batch_size)

    @functools.cached_property
    def device(self) -> Check:
        return self._over(self.ours.job.batch_size // self.judge.devices)

    @functools.cached_property
    def neighbours(self) -> Check:
        true = self.true.same_neighbours
        limit = self.judge.random.neighbour_limit(len(self.ours.classes) - 1)
        return Check(self.ours.same_neighbours, true, _above(true, limit, margin=(1 - true) / 10))

    def _over(self, rows: int) -> Check:
        ours, true = self.ours.distances(rows), float(self.true.distances(rows).mean())
        limit = self.judge.random.limit(rows, len(ours))
        return Check(float(ours.mean()), true, _above(true, limit, margin=limit - self.judge.random.distance(rows)))

    @functools.cached_property
    def worth(self) -> int:
        """Returns how many random rows are as even as a batch. More than a batch's count as that many."""
        return self.judge.random.worth(self.batch.figure, self.ours.job.batch_size)

    @functools.cached_property
    def quality(self) -> Quality:
        true = self.judge.true_mixing(self.true)
        ours = true if self.ours is self.true else self.ours.mixing(self.judge.hosts, self.judge.devices)
        return Quality(**vars(ours), schedule=name_of(self.ours.job), true_shuffle=true, sampled=self.sampled)


def _above(true: float, limit: float, margin: float) -> float:
    """Returns a limit that a true shuffle meets. It may not meet the usual one, as where a mixture's weights change."""
    return limit if true <= limit else true + margin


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
    """Measures how well one epoch is mixed, its tail included. The report has each figure for a true shuffle too.

    Args:
      source: A source, a mixture or a list of block sizes.
      shuffle, batch_size, seed: As in `Loader`.
      field: The field whose values are the labels. It is read or, in a large source, sampled.
      labels: Without a field, a label for each record, or the number of equal stretches of storage that stand in.
      hosts, devices: They share each batch equally. Devices count over all hosts; by default there is one for each.

    Example:
      >>> js.analysis.quality([100] * 64, js.shuffle.Stratified(16), batch_size=32).blocks_per_batch < 17
      True
    """
    job = job_of(source, shuffle, batch_size, seed)
    hosts, devices = checked_cluster(job.batch_size, hosts, devices)
    return Judge(job, classes_of(job, field, labels), hosts, devices).measure(job).quality
