"""Sets schedules side by side, and picks the one that was measured to mix best among those that fit."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxshard._common.arguments import show_size
from jaxshard._common.integers import floor_power
from jaxshard._loader.advice import HEADROOM, finer_blocks
from jaxshard._loader.job import Job
from jaxshard._plan.mixture import by_host
from jaxshard._views.footprint import cached_bytes, union
from jaxshard.analysis._forecast import Forecast, first_host, forecast_of
from jaxshard.analysis._labels import Labels, classes_of
from jaxshard.analysis._page import Elements, Report, Table
from jaxshard.analysis._quality import Judge, Measured, Mixing, Quality, checked_cluster
from jaxshard.analysis._study import job_of, name_of
from jaxshard.shuffle import Block, Buffer, Global, Schedule, Sliding, Stratified
from jaxshard.shuffle._default import LEAST_LANES, MOST_LANES, SMALL_BYTES
from jaxshard.shuffle._order import MAX_BLOCK
from jaxshard.shuffle._stratified import BLOCKS_PER_LANE, LEAST_LANE_RECORDS

_ALIKE = 0.8  # Schedules mix alike if a batch of one is worth this share of the rows of the other's.
_LIKE_READS = 1.15  # Times the fewest, up to which reads count as no dearer.
_WRITE_SHUFFLED = "Written once with js.write(source, folder, shuffle=True), the data mixes well under any schedule."


@dataclasses.dataclass(frozen=True, eq=False)
class Trial:
    """Holds one schedule's job. Its mixing and its costs are worked out when they are first asked for."""

    trials: "Trials"
    job: Job

    @property
    def name(self) -> str:
        return name_of(self.job)

    @functools.cached_property
    def mixing(self) -> Measured:
        return self.trials.judge.measure(self.job)

    @functools.cached_property
    def costs(self) -> Forecast:
        return forecast_of(self.job, self.trials.judge.hosts, self.trials.memory, self.trials.read_ahead)

    @property
    def passes(self) -> tuple[bool, bool, bool]:
        """Returns whether it mixes well over a batch, over a device's rows, and between neighbours."""
        return self.mixing.batch.passed, self.mixing.device.passed, self.mixing.neighbours.passed

    @property
    def is_true_shuffle(self) -> bool:
        return self.mixing.ours is self.mixing.true


class Trials:
    """Tries schedules on one job's source, for a cluster whose hosts each have `memory`."""

    def __init__(self, job: Job, judge: Judge, memory: int | str | None, read_ahead: int | None = None) -> None:
        self.job = job
        self.judge = judge
        self.memory = first_host(job, judge.hosts, memory, 0, 1)[0].memory
        self.read_ahead = read_ahead
        self._trials: dict[str, Trial] = {}
        footprints = [part.footprint for part in job.parts]
        # The memory of each block, for each source and each side of a join. A lane holds one block of each.
        self._sizes = [
            cached_bytes({stored: used})
            for each in footprints
            for stored, used in each.used.items()
            if stored.reads_blocks
        ]
        self._lane_bytes = sum(float(each.mean()) for each in self._sizes)
        self.is_small = cached_bytes(union(each.used for each in footprints)).sum() <= SMALL_BYTES

    def of(self, shuffle: Any) -> Trial:
        job = job_of(self.job.source, shuffle, self.job.batch_size, self.job.seed)
        return self._trials.setdefault(repr(job.shuffle), Trial(self, job))

    def _stratified(self, lanes: int) -> Trial:
        """Returns the trial of so many lanes. They are interleaved, unless hosts would then share them."""
        return self.of(Stratified(lanes, interleave=lanes >= 2 * self.judge.hosts))

    @functools.cached_property
    def _most_useful_lanes(self) -> int:
        """Returns the most lanes worth trying. With far more than blocks, all are open, as under a true shuffle."""
        blocks = max(len(part.view.block_sizes) for part in self.job.parts)
        records = max(part.view.records for part in self.job.parts)
        return floor_power(
            max(min(max(2 * blocks - 1, 2 * self.judge.hosts), records / LEAST_LANE_RECORDS, MOST_LANES), 1)
        )

    @functools.cached_property
    def _most_lanes(self) -> int:
        """Returns the most lanes that leave each host room to read ahead."""
        job, hosts, lane_bytes = self.job, self.judge.hosts, self._lane_bytes
        if job.mixture and job.stream.by_source:  # Then small sources may crowd one host.
            means = [part.footprint.block_bytes.mean() if part.footprint.reads_blocks else 0 for part in job.parts]
            crowded = max(float(by_host(means, shares, hosts).max()) for _, shares in job.mixture.curriculum)
            lane_bytes = max(lane_bytes, hosts * crowded)
        room = max(self.memory / max(lane_bytes, 1) / HEADROOM, 1)
        return min(floor_power(room * hosts), self._most_useful_lanes)

    @functools.cached_property
    def _lanes_read_once(self) -> int:
        """Returns the most lanes that fit, and split so few blocks between them that each is read about once."""
        blocks = max(len(part.view.block_sizes) for part in self.job.parts)
        return min(floor_power(max(blocks / BLOCKS_PER_LANE, 2 * self.judge.hosts)), self._most_lanes)

    def candidates(self) -> list[Trial]:
        """Returns a true shuffle, and `Stratified` with the most lanes that fit, and with some fewer."""
        if not self._sizes and self._is_feasible(true := self.of(Global())):
            return [true, self._stratified(min(LEAST_LANES, self._most_lanes))]  # It costs no more than any other.
        most = self._most_lanes
        lanes = sorted({most, max(most // 4, 1), max(most // 16, 1), self._lanes_read_once}, reverse=True)
        if most < self._most_useful_lanes and not self._stratified(most).mixing.batch.passed:
            lanes.insert(0, 2 * most)  # They may just fit, with little room to read ahead.
        return [self.of(Global()), *map(self._stratified, lanes)]

    def others(self, lanes: int | None = None) -> list[Trial]:
        """Returns the schedules of other loaders, each with about as many open blocks as there are `lanes`."""
        lanes = lanes or self._lanes_read_once
        windows = min(self.judge.hosts, lanes)  # They have a lane for each host, and each lane a window of this size.
        size = min(int(np.median(self.job.parts[0].view.block_sizes)) * lanes // windows, MAX_BLOCK)
        return [*map(self.of, [Block(size, windows, jitter=True), Sliding(size, windows), Buffer(size, windows)])]

    def one_of_each_kind(self) -> list[Trial]:
        return [self.of(Global()), self._stratified(self._lanes_read_once), *self.others()]

    def _is_feasible(self, trial: Trial) -> bool:
        """Tells whether its blocks fit, and whether the files that it reads at once stay open under a manifest."""
        if trial.is_true_shuffle and not self._sizes:
            return all(part.footprint.all_open for part in self.job.parts)
        return trial.costs.fits

    def best(self, trials: Sequence[Trial]) -> Trial | None:
        """Returns the one that mixes best among those that fit. Of several that mix alike, it is the cheapest."""
        if not (left := list(filter(self._is_feasible, trials))):
            return None
        left = [trial for trial in left if trial.mixing.batch.passed] or left
        # To be more even than a true shuffle is no gain.
        top = min(max(trial.mixing.worth for trial in left), self.of(Global()).mixing.worth)
        left = [trial for trial in left if trial.mixing.worth >= _ALIKE * top]

        def merit(trial: Trial) -> tuple[bool, int]:
            return trial.is_true_shuffle and (self.is_small or self.judge.hosts == 1), sum(trial.passes)

        left = [trial for trial in left if merit(trial) == max(map(merit, left))]
        fewest_reads = min(trial.costs.read_amplification for trial in left)
        left = [trial for trial in left if trial.costs.read_amplification <= _LIKE_READS * fewest_reads]
        # More lanes allow for more classes than were seen.
        return max(left, key=lambda trial: max(order.lanes for order in trial.job.stream.orders))

    def what_would_help(self, fitting: Trial | None) -> str:
        """Says what must change for `Stratified` to mix well, where the best that is `fitting` does not."""
        fewest = self._most_lanes * (2 if fitting else 1)
        ladder = (1 << power for power in range(fewest.bit_length() - 1, self._most_useful_lanes.bit_length()))
        lanes = next((each for each in ladder if self._stratified(each).mixing.batch.passed), None)
        if lanes is None or not self._sizes:
            return _WRITE_SHUFFLED
        lanes_a_host = max(lanes / self.judge.hosts, 1)
        largest = max(int(each.max()) for each in self._sizes)
        small_enough = self.memory / HEADROOM / lanes_a_host / len(self._sizes)
        memory_enough = max(self._lane_bytes * HEADROOM * lanes_a_host, largest)
        records = max(int(small_enough / max(*(part.view.record_bytes for part in self.job.parts), 1)), 1)
        coarsest = max(self.job.parts, key=lambda part: part.footprint.block_bytes.max(initial=0))
        if memory_enough <= self.memory:  # As when the other side of a join lies in another order.
            needed = show_size(self._stratified(lanes).costs.peak_cache_bytes)
            return f"With {lanes:,} lanes, a host needs {needed} for its open blocks. {_WRITE_SHUFFLED}"
        return (
            f"The blocks (row groups, in Parquet) take up to {show_size(largest)}, which is too large to mix well in "
            f"{show_size(self.memory)}. Blocks of {show_size(small_enough)}, about {records:,} records, would do; so "
            f"would memory={show_size(memory_enough)}. For smaller blocks, {finer_blocks(coarsest)}."
        )


def _table(rows: list[tuple[Quality, Forecast]]) -> Table:
    def mixing_cells(mixing: Mixing) -> list[str]:
        return [f"{mixing.batch_distance:.3f}", f"{mixing.host_distance:.3f}", f"{mixing.blocks_per_batch:.1f}"]

    table = [["schedule", "batch distance", "host distance", "blocks a batch", "peak cache", "fits", "reads", "burst"]]
    table += [["true shuffle", *mixing_cells(mixing.true_shuffle), "", "", "", ""] for mixing, _ in rows[:1]]
    for mixing, costs in rows:
        cache = show_size(costs.peak_cache_bytes), "yes" if costs.fits else "no"
        reads = f"{costs.read_amplification:.2f}x", f"{costs.burstiness:.1f}"
        table.append([mixing.schedule, *mixing_cells(mixing), *cache, *reads])
    return table


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison(Report):
    """Holds a `Quality` and a `Forecast` for each schedule."""

    rows: list[tuple[Quality, Forecast]]

    def _page(self) -> Elements:
        caption = "Lower distances mix better. The cache is one host's, and reads are all hosts' over reading once."
        return [caption, _table(self.rows)]


@dataclasses.dataclass(frozen=True, repr=False)
class Recommendation(Report):
    """Holds a schedule, a sentence of `advice` on it, and its figures."""

    schedule: Schedule | None  # None if nothing fits.
    mixes_well: bool
    advice: str
    quality: Quality | None
    forecast: Forecast | None

    def _page(self) -> Elements:
        return [self.advice, *([_table([(self.quality, self.forecast)])] if self.quality and self.forecast else [])]


def compare(
    source: Any,
    shuffles: Iterable[Any] | None = None,
    *,
    batch_size: int,
    hosts: int = 1,
    memory: int | str | None = None,
    read_ahead: int | None = None,
    field: str | None = None,
    labels: Labels = 10,
    record_bytes: int = 1024,
    seed: int = 0,
) -> Comparison:
    """Returns the `quality` and the `forecast` of several schedules in one table.

    Args:
      source: A source, a mixture or a list of block sizes.
      shuffles: By default, one of each kind.
      batch_size, hosts, memory, read_ahead, record_bytes, seed: As in `forecast`.
      field, labels: As in `quality`.

    Example:
      >>> table = js.analysis.compare([100] * 64, [False, js.shuffle.Stratified(16)], batch_size=32)
      >>> [round(mixing.blocks_per_batch) for mixing, costs in table.rows]
      [1, 16]
    """
    job = job_of(source, False, batch_size, seed, record_bytes)
    checked_cluster(job.batch_size, hosts, None)
    trials = Trials(job, Judge(job, classes_of(job, field, labels), hosts), memory, read_ahead)
    chosen = trials.one_of_each_kind() if shuffles is None else map(trials.of, shuffles)
    return Comparison([(trial.mixing.quality, trial.costs) for trial in chosen])


def recommend(
    source: Any, *, batch_size: int, hosts: int = 1, memory: int | str | None = None, record_bytes: int = 1024
) -> Recommendation:
    """Returns the schedule that mixes best in each host's `memory`, or says what would have to change.

    It reads nothing, so ten equal stretches of storage stand in for the classes. `js.explore` takes a label.

    Args:
      source: A source, a mixture or a list of block sizes.
      batch_size, hosts, memory, record_bytes: As in `forecast`.

    Example:
      >>> js.analysis.recommend([1000] * 1000, batch_size=64, memory="100MB").schedule
      Stratified(lanes=64, interleave=True)
    """
    job = job_of(source, True, batch_size, 0, record_bytes)
    trials = Trials(job, Judge(job, classes_of(job, None), hosts), memory)
    best = trials.best(trials.candidates())
    if best is None:
        return Recommendation(None, False, f"No schedule fits. {trials.what_would_help(None)}", None, None)
    within = f"within {show_size(trials.memory)} a host"
    if best.mixing.batch.passed:
        advice = f"Use {best.name}: it mixes well {within}, if the data is sorted into ten classes."
    else:
        advice = f"{trials.what_would_help(best)} Until then, {best.name} mixes best {within}."
    return Recommendation(best.job.shuffle, best.mixing.batch.passed, advice, best.mixing.quality, best.costs)
