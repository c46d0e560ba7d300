"""Warns if a run mixes or reads badly, or if its epochs or steps are not what the user would take them for.

`readers` is the number of processes that read different rows: such hosts, times their worker processes. `memory` is
what each of those has.
"""

import numpy as np

from jaxshard._common.errors import advise
from jaxshard._loader.job import Job, Part
from jaxshard._plan.mixture import BY_SOURCE, SPREAD, Blend
from jaxshard._plan.stream import Stream, hosts_of_a_lane
from jaxshard.shuffle import Block, Buffer, Sequential, Sliding, Stratified
from jaxshard.shuffle._default import LEAST_LANES
from jaxshard.shuffle._stratified import BLOCKS_PER_LANE

MOST_LANES = 1024
HEADROOM = 1.5  # Read-ahead needs memory beside the open blocks.
_CLEARLY_MORE = 4  # `shuffle=True` is suggested if a batch would draw from this many times the blocks.
MUCH_DATA = 64 << 20  # With less, reading it several times is not worth a warning.
_OTHER_PASSES = 0.1  # How far a source's passes may be from `epochs`, as a share, before the user is told.
_CLEARLY_FEWER = 1.5  # A layout is suggested if it divides the reads by this much.


def finer_blocks(part: Part) -> str:
    """Returns how to get smaller blocks, as the end of a sentence."""
    if argument := part.view.origin.finer_blocks:
        return f"open the files with {argument}"
    return "write the data again in small blocks, with js.write(source, folder) or `jaxshard write`"


def advise_on_mixing(job: Job) -> None:
    """Warns if a named schedule mixes clearly worse than the default. Of a mixture's sources, it names the first."""
    if messages := list(filter(None, (_poor_mixing(job, number) for number in job.drawn_parts))):
        advise(messages[0] + (f" The same goes for {len(messages) - 1} more sources." if messages[1:] else ""))


def _poor_mixing(job: Job, number: int) -> str | None:
    """Returns the warning for a part whose batches draw from too few blocks, or None."""
    part, order = job.parts[number], job.stream.orders[number]
    schedule = part.schedule
    if isinstance(schedule, Stratified) and not part.is_default:
        width = order.lanes  # The blocks that a batch draws from.
    elif isinstance(schedule, Block | Sliding | Buffer) and schedule.size * schedule.lanes < part.view.records:
        if problem := _small_window(job, part, schedule):
            return problem
        width = max(round(schedule.size * schedule.lanes / part.view.block_sizes.mean()), 1)
    else:
        return None
    enough = LEAST_LANES * job.stream.largest_share(number)
    if _CLEARLY_MORE * width > min(enough, job.batch_size):
        return None
    return (
        f"With {schedule!r} a batch of {job.batch_size:,} draws from {width:,} blocks of {part.label}. "
        "Unless the data is stored in a random order, shuffle=True mixes better."
    )


def _small_window(job: Job, part: Part, schedule: Block | Sliding | Buffer) -> str | None:
    """Returns the warning for a window that is too small to mix anything, or None."""
    if schedule.size * schedule.lanes < job.batch_size:
        return (
            f"The window of {schedule!r} is smaller than the batch of {job.batch_size:,}, so a batch holds "
            "nearly the same records as with no window: only their order in it changes. Raise size or lanes."
        )
    if schedule.size < (block := int(np.median(part.view.block_sizes))):
        return (
            f"The window of {schedule!r} is smaller than a block of {block:,} records, so records mix only "
            "with their neighbours in storage, and each lane gives one block at a time. Raise size."
        )
    return None


def advise_on_passes(job: Job) -> None:
    """Warns if a mixture's weights make `epochs` mean something else for a source, and no `length` was chosen."""
    mixture, end = job.mixture, job.stream.end
    if mixture is None or end is None or mixture.length_is_given or mixture.temperature == 1:
        return
    epochs = end // mixture.length
    cursors = job.stream.cursors(end)
    passes = {job.parts[part].name: cursors[part] / job.parts[part].view.records for part in job.drawn_parts}
    if any(abs(each / epochs - 1) > _OTHER_PASSES for each in passes.values()):
        ranked = sorted(passes.items(), key=lambda pair: -pair[1])
        shown = ranked if len(ranked) <= 6 else ranked[:3] + ranked[-3:]
        told = [f"{_show_passes(count)} {name!r}" for name, count in shown]
        advise(
            f"With these weights, epochs={epochs} ends after {end:,} records, which is {', '.join(told)}. To choose "
            "where the run ends, give the Mixture a length=, or pass epochs=None and count the steps yourself."
        )


def _show_passes(count: float) -> str:
    rounded = float(f"{count:.3g}")
    if rounded < 1:
        return f"{100 * rounded:g}% of"
    return "one pass over" if rounded == 1 else f"{rounded:,g} passes over"


class Detour:
    """Knows whether a loader's iterator has left the steps of a fresh run, which `records` and `read` count."""

    def __init__(self) -> None:
        self._taken = self._told = False

    def note(self) -> None:
        self._taken = True

    def advise(self) -> None:
        if self._taken and not self._told:
            self._told = True
            advise(
                "This counts the steps of a fresh run, but the loader's iterator has skipped some, or has other "
                "weights or had another batch size. To trace its batches, pass state=, or make it with id_field=."
            )


def _advise_on_layout(job: Job, readers: int) -> None:
    """Warns if a mixture would be read clearly fewer times under `layout="by_source"`."""
    if job.mixture is None or job.mixture.layout != SPREAD or readers == 1:
        return
    orders = job.stream.orders
    laned = [part for part in job.drawn_parts if job.parts[part].footprint.reads_blocks and orders[part].lanes > 1]
    if sum(job.parts[part].footprint.block_bytes.sum() for part in laned) < MUCH_DATA:
        return
    spread = Stream(orders, job.batch_size, None, blend=Blend(job.mixture.curriculum))
    by_source = Stream(orders, job.batch_size, None, blend=Blend(job.mixture.curriculum, layout=BY_SOURCE))
    now = hosts_of_a_lane(spread, laned, readers)
    then = hosts_of_a_lane(by_source, laned, readers)
    if now >= _CLEARLY_FEWER * then:
        advise(
            f"Each block of this mixture is read by about {now:.1f} of the {readers} hosts and processes. "
            f"With js.Mixture(..., layout='by_source'), which gives each of them fewer sources, it is {then:.1f}."
        )


def _readers_of(job: Job, part: int, readers: int) -> int:
    """Returns how many of the readers get rows of a part."""
    if job.mixture is None or not job.stream.by_source:
        return readers
    return max(readers * shares[part] // sum(shares) for _, shares in job.mixture.curriculum) or 1


def advise_on_reading(job: Job, memory: int, all_readers: int) -> None:
    """Warns if blocks will be read several times, because there are too few lanes or too many."""
    _advise_on_layout(job, all_readers)
    for number, (part, order) in enumerate(zip(job.parts, job.stream.orders, strict=True)):
        readers = _readers_of(job, number, all_readers)
        blocks = part.footprint.block_count
        total = int(part.footprint.block_bytes.sum())
        if total < MUCH_DATA:
            continue
        needed = readers * (2 if order.interleaved else 1)  # Lanes that take turns go to a reader in pairs.
        if order.lanes < needed and isinstance(part.schedule, Stratified | Block | Sliding | Buffer | Sequential):
            advise(
                f"{part.schedule!r} has {order.lanes} lanes for {readers} hosts and processes, so each block of "
                f"{part.label} may be read {needed / order.lanes:.0f} times. Use at least {needed} lanes."
            )
        elif (
            isinstance(part.schedule, Stratified)
            and not part.is_default
            and blocks < BLOCKS_PER_LANE * order.lanes
            and total > memory * readers
        ):
            advise(
                f"{part.schedule!r} has {order.lanes} lanes for the {blocks:,} blocks of {part.label}, so many "
                f"blocks are read twice unless a cache holds them. About once needs {BLOCKS_PER_LANE} blocks to a lane."
            )
