"""What can be told of a run before it starts: that it cannot fit, or that it will mix badly or read too much."""

import numpy as np

from jaxshard._arguments import show_size
from jaxshard._errors import Error, advise
from jaxshard._loader.job import Job
from jaxshard._plan.share import Share
from jaxshard.shuffle import Block, Buffer, Sequential, Sliding, Stratified
from jaxshard.shuffle._stratified import BLOCKS_PER_LANE


def check_memory(job: Job, share: Share, processes: int) -> None:
    """`share` is a host's rows or, with `processes`, one worker's."""
    curriculum = share.stream.blend.curriculum if share.stream.blend else [(0, (1,))]
    sizes = {
        number: footprint.memory_bytes[share.open_blocks(number)]
        for number, footprint in enumerate(share.footprints)
        if footprint.cached and any(shares[number] for _, shares in curriculum)
    }
    allowed = f"memory allows {show_size(share.memory)}{f' for each of {processes} processes' if processes > 1 else ''}"
    for number in sizes:
        footprint, part = share.footprints[number], job.parts[number]
        if (largest := footprint.memory_bytes[footprint.used_blocks].max()) > share.memory:
            raise Error(
                f"A block (a row group, in Parquet) of {part.label} takes {show_size(largest)}, but {allowed}. "
                "Raise memory=, choose fewer fields, or write the files again with smaller row groups."
            )
    needed = sum(int(open_sizes.sum()) for open_sizes in sizes.values())
    if needed > share.memory:
        number = max(sizes, key=lambda number: sizes[number].sum())
        fitting = max(int(share.memory / len(sizes) / sizes[number].mean() / 2), 1)
        raise Error(
            f"{job.parts[number].schedule!r} keeps {sum(map(len, sizes.values())):,} blocks open on this host, which "
            f"take {show_size(needed)}, but {allowed}. Raise memory=, or use a schedule that needs less, such as "
            f"shuffle=js.shuffle.Stratified({min(1 << fitting.bit_length() - 1, 1024)}); "
            "js.analysis.recommend picks one."
        )


def advise_on_windows(job: Job) -> None:
    for part in job.parts:
        if isinstance(schedule := part.schedule, Block | Sliding | Buffer) and schedule.size * schedule.lanes < len(
            part.source
        ):
            block = int(np.median(part.source.block_sizes))
            if schedule.size * schedule.lanes < job.batch_size:
                advise(
                    f"The window of {schedule!r} is smaller than the batch of {job.batch_size:,}, so a batch holds "
                    "nearly the same records as with no window: only their order in it changes. Raise size or lanes."
                )
            elif schedule.size < block:
                advise(
                    f"The window of {schedule!r} is smaller than a block of {block:,} records, so records mix only "
                    "with their neighbours in storage, and each lane gives one block at a time. Raise size."
                )


def advise_on_lanes(job: Job, share: Share, readers: int) -> None:
    """`readers` counts the hosts with different rows, times their worker processes."""
    for part, order, footprint in zip(job.parts, share.stream.orders, share.footprints, strict=True):
        blocks, total = len(footprint.used_blocks), int(footprint.memory_bytes.sum())
        stratified = isinstance(part.schedule, Stratified)
        if stratified and not footprint.cached and job.batch_size > 4 * order.lanes and blocks > order.lanes:
            advise(
                f"With {part.schedule!r} a batch of {job.batch_size:,} draws from {order.lanes} blocks. The records of "
                f"{part.label} can be read singly, so js.shuffle.Global() would mix better at little cost."
            )
        if not footprint.cached or total < 64 << 20:
            continue
        if order.lanes < readers and isinstance(part.schedule, Stratified | Block | Sliding | Buffer | Sequential):
            advise(
                f"{part.schedule!r} has {order.lanes} lanes for {readers} hosts and processes, so each block of "
                f"{part.label} may be read {readers / order.lanes:.0f} times. Use at least {readers} lanes."
            )
        elif stratified and blocks < BLOCKS_PER_LANE * order.lanes and total > share.memory * readers:
            advise(
                f"{part.schedule!r} has {order.lanes} lanes for the {blocks:,} blocks of {part.label}, so many "
                f"blocks are read twice unless a cache holds them. About once needs {BLOCKS_PER_LANE} blocks to a lane."
            )
