"""Schedules side by side, and the best one that fits."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxshard import _arguments
from jaxshard._arguments import show_size
from jaxshard._integers import floor_power
from jaxshard._loader.job import Job
from jaxshard._loader.memory import HEADROOM, finer_blocks
from jaxshard._plan import by_source
from jaxshard._plan.footprint import cached_bytes, union
from jaxshard.analysis._forecast import Forecast, first_host, forecast
from jaxshard.analysis._quality import Labels, Mixing, Quality, quality
from jaxshard.analysis._report import Report
from jaxshard.analysis._sampling import job_of
from jaxshard.shuffle import Block, Buffer, Global, Schedule, Sliding, Stratified
from jaxshard.shuffle._stratified import BLOCKS_PER_LANE

_GOOD_LANES = 32  # From here on, a batch of class-sorted data is about as well mixed as by a true shuffle.
_MOST_LANES = 4096


def comparison_table(rows: list[tuple[Quality, Forecast]]) -> tuple[str, list[list[str]]]:
    def mixing_cells(mixing: Mixing) -> list[str]:
        return [f"{mixing.batch_distance:.3f}", f"{mixing.host_distance:.3f}", f"{mixing.blocks_per_batch:.1f}"]

    table = [["schedule", "batch distance", "host distance", "blocks a batch", "peak cache", "fits", "reads", "burst"]]
    table += [["true shuffle", *mixing_cells(mixing.true_shuffle), "", "", "", ""] for mixing, _ in rows[:1]]
    for mixing, costs in rows:
        cache = show_size(costs.peak_cache_bytes), "yes" if costs.fits else "no"
        reads = f"{costs.read_amplification:.2f}x", f"{costs.burstiness:.1f}"
        table.append([mixing.schedule, *mixing_cells(mixing), *cache, *reads])
    return "Lower distances mix better. The cache is one host's, and reads are all hosts' over reading once.", table


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison(Report):
    """A `Quality` and a `Forecast` for each schedule."""

    rows: list[tuple[Quality, Forecast]]

    def _table(self) -> tuple[str, list[list[str]]]:
        return comparison_table(self.rows)


@dataclasses.dataclass(frozen=True, repr=False)
class Recommendation(Report):
    """A schedule, a sentence of `advice` on it, and its figures."""

    schedule: Schedule | None  # None if nothing fits.
    mixes_well: bool
    advice: str
    quality: Quality | None
    forecast: Forecast | None

    def _table(self) -> tuple[str, list[list[str]]]:
        if self.quality and self.forecast:
            return self.advice, comparison_table([(self.quality, self.forecast)])[1]
        return self.advice, []


def _per_lane_by_source(job: Job, hosts: int) -> float:
    """Where rows are sorted by source, small sources crowd one host: the bytes a lane, if all hosts were like it."""
    if not job.mix or not job.stream.by_source:
        return 0
    block_bytes = [part.footprint.block_bytes.mean() if part.footprint.cached else 0 for part in job.parts]
    return hosts * max(float(by_source.by_host(block_bytes, shares, hosts).max()) for _, shares in job.mix.curriculum)


def _best(job: Job, hosts: int, memory: int | str | None) -> tuple[Schedule | None, bool, str]:
    memory = first_host(job, hosts, memory, 0, 1)[0].memory
    cached = [part.footprint for part in job.parts if part.footprint.cached]
    if not cached:
        return Global(), True, "Use Global(): these records can be read singly, so a true shuffle needs no cache."
    sizes = [footprint.block_bytes for footprint in cached]
    total = int(cached_bytes(union(footprint.used for footprint in cached)).sum())
    blocks = max(map(len, sizes))
    if total <= memory and (hosts == 1 or total <= 2**30):
        return Global(), True, f"Use Global(): all {show_size(total)} fit in each host's memory."

    per_lane = sum(float(each.mean()) for each in sizes)
    room = memory / max(per_lane, _per_lane_by_source(job, hosts)) / HEADROOM  # Lanes on one host.
    fitting = floor_power(max(room, 1) * hosts)
    good = min(_GOOD_LANES, floor_power(job.batch_size))
    # More lanes than this would split so many blocks that reading grows.
    lanes = min(fitting, max(floor_power(blocks / BLOCKS_PER_LANE), floor_power(2 * hosts - 1), good), _MOST_LANES)
    largest = max(int(each.max()) for each in sizes)
    if lanes >= good and max(largest, per_lane) <= memory:
        return Stratified(lanes), True, f"Use Stratified({lanes}): it mixes well within {show_size(memory)} a host."
    enough = memory / HEADROOM / max(good / hosts, 1) / len(sizes)
    records = max(int(enough / max(footprint.view.record_bytes for footprint in cached)), 1)
    coarsest = max(job.parts, key=lambda part: part.footprint.block_bytes.max(initial=0))
    problem = (
        f"The blocks (row groups, in Parquet) take up to {show_size(largest)}, which is too large to mix well in "
        f"{show_size(memory)}. Blocks of {show_size(enough)}, about {records:,} records, would do; so would "
        f"memory={show_size(max(per_lane * HEADROOM * max(good / hosts, 1), largest))}. "
        f"For smaller blocks, {finer_blocks(coarsest)}."
    )
    if max(largest, per_lane) > memory:
        return None, False, f"No schedule fits. {problem}"
    return Stratified(lanes), False, f"{problem} Until then, Stratified({lanes}) is the best that fits."


def rivals(job: Job, hosts: int, memory: int | str | None) -> list[Schedule]:
    """Each kind of shuffle, with about the same number of open blocks."""
    best = _best(job, hosts, memory)[0]
    block_sizes = job.parts[0].view.block_sizes
    lanes = getattr(best, "lanes", min(64, floor_power(len(block_sizes) / 4)))
    ways = min(hosts, lanes)
    size = min(int(np.median(block_sizes)) * lanes // ways, 2**31)
    return [Global(), Stratified(lanes), Block(size, ways, jitter=True), Sliding(size, ways), Buffer(size, ways)]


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
    """`quality` and `forecast` of several schedules in one table.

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
    if shuffles is None:
        shuffles = rivals(job_of(source, False, batch_size, seed, record_bytes), hosts, memory)
    common: dict[str, Any] = {"batch_size": batch_size, "hosts": hosts, "seed": seed}
    rows = []
    for shuffle in shuffles:
        job = job_of(source, shuffle, batch_size, seed, record_bytes)
        shuffle = job.shuffle
        costs = forecast(source, shuffle, memory=memory, read_ahead=read_ahead, record_bytes=record_bytes, **common)
        rows.append((quality(source, shuffle, field=field, labels=labels, **common), costs))
    return Comparison(rows)


def recommend(
    source: Any, *, batch_size: int, hosts: int = 1, memory: int | str | None = None, record_bytes: int = 1024
) -> Recommendation:
    """The best schedule that fits each host's `memory`, with its figures, or what would have to change.

    Args:
      source: A source, a mixture or a list of block sizes.
      batch_size, hosts, memory, record_bytes: As in `forecast`.

    Example:
      >>> js.analysis.recommend([1000] * 1000, batch_size=64, memory="100MB").schedule
      Stratified(lanes=32)
    """
    job = job_of(source, False, batch_size, 0, record_bytes)
    schedule, mixes_well, advice = _best(job, _arguments.whole("hosts", hosts), memory)
    if schedule is None:
        return Recommendation(None, False, advice, None, None)
    figures = compare(source, [schedule], batch_size=batch_size, hosts=hosts, memory=memory, record_bytes=record_bytes)
    return Recommendation(schedule, mixes_well, advice, *figures.rows[0])
