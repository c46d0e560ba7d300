"""What an epoch will cost in cache and reads, for all hosts."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxshard._arguments import show_size
from jaxshard._loader.job import Job
from jaxshard._plan import by_source
from jaxshard._plan.host import HostPlan
from jaxshard.analysis._estimate import bytes_if_read_once, estimate, for_all_sources
from jaxshard.analysis._report import Report
from jaxshard.analysis._sampling import job_of, name_of
from jaxshard.analysis._trace import BLOCKS, BYTES, REQUESTS, Trace, first_host, plan_of, stretches, trace

_LIKE_HOSTS = 2  # To follow, where all do much the same.
_UNLIKE_HOSTS = 8  # Where each has sources of its own.


@dataclasses.dataclass(frozen=True, repr=False)
class Forecast(Report):
    """The peaks are one host's, and the other figures are for all hosts together."""

    schedule: str
    peak_cache_bytes: int
    peak_blocks: int
    blocks_read: int
    bytes_read: int
    requests: int
    read_amplification: float  # Bytes read, over those of reading each needed block once.
    burstiness: float  # The most that is fetched at one time after the start, over the average.
    fits: bool  # Whether `memory` holds the open blocks.
    sampled: bool

    def _table(self) -> tuple[str, list[list[str]]]:
        return f"{self.schedule}, {'estimated ' if self.sampled else ''}for one epoch", [
            ["", "forecast"],
            ["peak cache on a host", f"{show_size(self.peak_cache_bytes)} in {self.peak_blocks:,} blocks"],
            ["fits in memory", "yes" if self.fits else "no"],
            ["read by all hosts", f"{show_size(self.bytes_read)} in {self.requests:,} requests"],
            ["read amplification", f"{self.read_amplification:.2f}"],
            ["burstiness", f"{self.burstiness:.1f}"],
        ]


def _fullest_host(job: Job, hosts: int, memory: int) -> HostPlan:
    """The one with the most to keep open, where a batch's rows are sorted by source."""
    assert job.stream.blend
    whole = job.host_plan(job.stream, np.arange(job.batch_size), memory)
    open_bytes = [whole.open_bytes([part]).sum() for part in range(len(job.parts))]
    host = int(by_source.by_host(open_bytes, job.stream.blend.first_shares, hosts).argmax())
    return plan_of(job, host, hosts, memory)


def _burstiness(traces: Sequence[Trace]) -> float:
    bytes_by_step: dict[int, float] = collections.defaultdict(float)
    for each in traces:
        for step, costs in zip(each.steps[1:], each.costs[1:], strict=True):
            bytes_by_step[step] += costs[BYTES]
    series = np.array(list(bytes_by_step.values()))
    return float(series.max() / series.mean()) if series.any() else 1.0


def forecast(
    source: Any,
    shuffle: Any = True,
    *,
    batch_size: int,
    hosts: int = 1,
    memory: int | str | None = None,
    read_ahead: int | None = None,
    threads: int | None = None,
    record_bytes: int = 1024,
    seed: int = 0,
) -> Forecast:
    """The cache and the reads of a first epoch, with no disk cache. It reads nothing.

    Args:
      source: A source, a mixture or a list of block sizes.
      shuffle, batch_size, seed: As in `Loader`.
      hosts: Count worker processes as hosts.
      memory, threads: Each host's, as in `Loader`; by default this machine's.
      read_ahead: In steps; by default the loader's own.
      record_bytes: The size of a record, when `source` is a list of block sizes.

    Example:
      >>> js.analysis.forecast([100] * 64, js.shuffle.Global(), batch_size=64, hosts=4).read_amplification
      4.0
    """
    job = job_of(source, shuffle, batch_size, seed, record_bytes)
    steps = job.stream.steps(0) or 0
    first, ahead = first_host(job, hosts, memory, read_ahead, threads)
    can_follow_all = stretches(job, ahead, hosts)[0][1] == steps
    followed = hosts if can_follow_all else min(hosts, _UNLIKE_HOSTS if job.stream.by_source else _LIKE_HOSTS)
    spans = stretches(job, ahead, followed)
    length = spans[0][1]

    plans = [plan_of(job, (2 * n + 1) * hosts // (2 * followed), hosts, first.memory) for n in range(followed)]
    by_host = [[trace(plan, ahead, *span) for span in spans] for plan in plans]
    traces = [each for of_host in by_host for each in of_host]
    estimates = [estimate(job, of_host, length, first.memory) for of_host in by_host]
    costs = np.mean([each.costs for each in estimates], 0) * hosts
    misses_sources = job.stream.by_source and followed < hosts
    if misses_sources:
        costs *= for_all_sources(job, traces)
        plans.append(_fullest_host(job, hosts, first.memory))

    open_bytes = [plan.open_bytes(range(len(job.parts))) for plan in plans]
    fits = all(each.sum() <= first.memory for each in open_bytes)
    peak_bytes = max(each.peak_bytes for each in traces)
    peak_blocks = max(max(each.held) for each in traces)
    if length < steps or misses_sources or not fits:  # Then the traces may not show all that is held.
        held_bytes = [*open_bytes, *(each.kept_bytes for each in estimates)]
        peak_bytes = max(peak_bytes, *(int(each.sum()) for each in held_bytes))
        peak_blocks = max(peak_blocks, *map(len, held_bytes))

    once = bytes_if_read_once(job)
    return Forecast(
        schedule=name_of(job),
        peak_cache_bytes=peak_bytes,
        peak_blocks=peak_blocks,
        blocks_read=round(costs[BLOCKS]),
        bytes_read=round(costs[BYTES]),
        requests=round(costs[REQUESTS]),
        read_amplification=float(costs[BYTES] / once) if once else 1.0,
        burstiness=_burstiness(traces),
        fits=fits,
        sampled=followed < hosts or length < steps,
    )
