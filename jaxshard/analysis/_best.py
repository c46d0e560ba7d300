"""The best schedule for a job and a memory, by arithmetic on block sizes, and the rivals to set beside it."""

from typing import NamedTuple

import numpy as np

from jaxshard._arguments import show_size
from jaxshard._loader.job import Job
from jaxshard._loader.memory import HEADROOM, MOST_LANES, finer_blocks, floor_power
from jaxshard._plan import by_source
from jaxshard._plan.footprint import cached_bytes, union
from jaxshard.analysis._trace import first_host
from jaxshard.shuffle import Block, Buffer, Global, Schedule, Sliding, Stratified
from jaxshard.shuffle._stratified import BLOCKS_PER_LANE

_GOOD_LANES = 32  # From here on, a batch of class-sorted data is about as well mixed as by a true shuffle.
_MOST_LANES = 4096
_SMALL_BYTES = 1 << 30  # So little that every host may read it all.


class Pick(NamedTuple):
    schedule: Schedule | None  # None if nothing fits.
    mixes_well: bool
    advice: str


def _per_lane_by_source(job: Job, hosts: int) -> float:
    """Where rows are sorted by source, small sources crowd one host: the bytes a lane, if all hosts were like it."""
    if not job.mix or not job.stream.by_source:
        return 0
    block_bytes = [part.footprint.block_bytes.mean() if part.footprint.cached else 0 for part in job.parts]
    return hosts * max(float(by_source.by_host(block_bytes, shares, hosts).max()) for _, shares in job.mix.curriculum)


def best(job: Job, hosts: int, memory: int | str | None) -> Pick:
    """A true shuffle where that is cheap, and otherwise `Stratified` with the lanes that `memory` allows."""
    memory = first_host(job, hosts, memory, 0, 1)[0].memory
    cached = [part.footprint for part in job.parts if part.footprint.cached]
    if not cached and not all(part.footprint.all_open for part in job.parts):
        lanes = max(MOST_LANES, floor_power(2 * hosts - 1))
        return Pick(Stratified(lanes), True, f"Use Stratified({lanes}): a manifest holds only so many files open.")
    if not cached:
        return Pick(Global(), True, "Use Global(): these records can be read singly, so a true shuffle needs no cache.")
    # The memory of each block, for each source and each side of a join. A lane holds one block of each.
    sizes = [cached_bytes({stored: used}) for each in cached for stored, used in each.used.items() if stored.cached]
    total = int(cached_bytes(union(footprint.used for footprint in cached)).sum())
    blocks = max(map(len, sizes))
    if total <= memory and (hosts == 1 or total <= _SMALL_BYTES):
        return Pick(Global(), True, f"Use Global(): all {show_size(total)} fit in each host's memory.")

    per_lane = sum(float(each.mean()) for each in sizes)
    room = memory / max(per_lane, _per_lane_by_source(job, hosts)) / HEADROOM  # Lanes on one host.
    fitting = floor_power(max(room, 1) * hosts)
    good = min(_GOOD_LANES, floor_power(job.batch_size))
    cheap = floor_power(blocks / BLOCKS_PER_LANE)  # More lanes would split so many blocks that reading grows.
    one_for_each_host = floor_power(2 * hosts - 1)
    lanes = min(fitting, max(cheap, one_for_each_host, good), _MOST_LANES)
    largest = max(int(each.max()) for each in sizes)
    if lanes >= good and max(largest, per_lane) <= memory:
        return Pick(
            Stratified(lanes), True, f"Use Stratified({lanes}): it mixes well within {show_size(memory)} a host."
        )
    good_lanes_a_host = max(good / hosts, 1)
    small_enough = memory / HEADROOM / good_lanes_a_host / len(sizes)
    memory_enough = max(per_lane * HEADROOM * good_lanes_a_host, largest)
    records = max(int(small_enough / max(footprint.view.record_bytes for footprint in cached)), 1)
    coarsest = max(job.parts, key=lambda part: part.footprint.block_bytes.max(initial=0))
    problem = (
        f"The blocks (row groups, in Parquet) take up to {show_size(largest)}, which is too large to mix well in "
        f"{show_size(memory)}. Blocks of {show_size(small_enough)}, about {records:,} records, would do; so would "
        f"memory={show_size(memory_enough)}. For smaller blocks, {finer_blocks(coarsest)}."
    )
    if max(largest, per_lane) > memory:
        return Pick(None, False, f"No schedule fits. {problem}")
    return Pick(Stratified(lanes), False, f"{problem} Until then, Stratified({lanes}) is the best that fits.")


def rivals(job: Job, hosts: int, memory: int | str | None) -> list[Schedule]:
    """Each kind of shuffle, with about the same number of open blocks."""
    schedule = best(job, hosts, memory).schedule
    block_sizes = job.parts[0].view.block_sizes
    lanes = getattr(schedule, "lanes", min(64, floor_power(len(block_sizes) / 4)))
    windows = min(hosts, lanes)  # The other schedules have a lane for each host, and each lane a window of this size.
    size = min(int(np.median(block_sizes)) * lanes // windows, 2**31)
    windowed: list[Schedule] = [Block(size, windows, jitter=True), Sliding(size, windows), Buffer(size, windows)]
    return [Global(), Stratified(lanes), *windowed]
