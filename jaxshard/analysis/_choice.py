"""Schedules side by side, and the best one that fits."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from jaxshard import _arguments
from jaxshard._arguments import show_size
from jaxshard.analysis._best import best, rivals
from jaxshard.analysis._forecast import Forecast, forecast
from jaxshard.analysis._labels import Labels
from jaxshard.analysis._quality import Mixing, Quality, quality
from jaxshard.analysis._report import Report
from jaxshard.analysis._sampling import job_of
from jaxshard.shuffle import Schedule


def comparison_table(rows: list[tuple[Quality, Forecast]]) -> tuple[str, list[list[str]]]:
    """A caption, and a table with a line for each schedule."""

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
        # `True` becomes a schedule here, since the choice depends on `record_bytes`, which `quality` does not take.
        schedule = job_of(source, shuffle, batch_size, seed, record_bytes).shuffle
        costs = forecast(source, schedule, memory=memory, read_ahead=read_ahead, record_bytes=record_bytes, **common)
        mixing = quality(source, schedule, field=field, labels=labels, **common)
        rows.append((mixing, costs))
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
    schedule, mixes_well, advice = best(job, _arguments.whole("hosts", hosts), memory)
    if schedule is None:
        return Recommendation(None, False, advice, None, None)
    figures = compare(source, [schedule], batch_size=batch_size, hosts=hosts, memory=memory, record_bytes=record_bytes)
    [(mixing, costs)] = figures.rows
    if not costs.fits:  # As when the other side of a join lies in another order.
        advice = (
            f"{schedule!r} is the nearest, but a host would need {show_size(costs.peak_cache_bytes)} for its open "
            "blocks. Give it that memory, or write the records anew with js.write."
        )
    return Recommendation(schedule, mixes_well and costs.fits, advice, mixing, costs)
