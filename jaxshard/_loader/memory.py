"""Gives each loader its memory, and tells the user when a run's blocks do not fit in it."""

import dataclasses
import functools
import math
import threading
import weakref
from collections.abc import Mapping

import numpy as np

from jaxshard._common.arguments import show_size
from jaxshard._common.errors import Error, advise
from jaxshard._common.forks import freed_in_child
from jaxshard._common.integers import floor_power
from jaxshard._common.machine import default_memory, most_default_memory
from jaxshard._loader.advice import HEADROOM, MOST_LANES, finer_blocks
from jaxshard._loader.horizon import times_read
from jaxshard._loader.job import Job, Part
from jaxshard._loader.read_ahead import HostPlan
from jaxshard.shuffle import Global, Schedule, Sequential, Stratified
from jaxshard.shuffle._schedules import order_of

# About what a running loader's rows take, where memory does not limit them: so much, and more for each thread.
_READ_AHEAD = 160 << 20
_READ_AHEAD_BY_THREAD = 32 << 20
_LEAST_SHARE = 8  # A loader gets this fraction of the default even if others are using all of it, or its fair share.
_sharing: "weakref.WeakSet[Allowance]" = weakref.WeakSet()  # Those of the loaders that were given no `memory`.
_claims: "weakref.WeakKeyDictionary[object, tuple[Allowance, int]]" = weakref.WeakKeyDictionary()  # By pipeline.
_lock = freed_in_child(threading.RLock())  # The garbage collector can close a pipeline at any moment.


class Allowance:
    """A loader's memory: what the user gave, or else its share of the process's default.

    Loaders that have use for less than an equal share get what they can use, and the others divide the rest. A share
    is fixed when a pipeline starts, and leaves out what the running ones have claimed.
    """

    def __init__(self, given: int | None) -> None:
        self._given = given
        self._useful = 0
        self.warned = False  # Whether the user has been told that blocks do not fit.

    def register(self, plan: HostPlan, processes: int) -> None:
        """Lets the other loaders know how much this one's blocks could use, given the plan of one of its processes."""
        if self._given is None:
            self._useful = plan.useful_bytes * processes
            with _lock:
                _sharing.add(self)

    @property
    def most(self) -> int:
        """Returns the memory with no other loader or process to share it with."""
        return most_default_memory() if self._given is None else self._given

    def share(self) -> int:
        """Returns the memory for a pipeline that starts now."""
        if self._given is not None:
            return self._given
        with _lock:
            claims = list(_claims.values())
            idle = set(_sharing) - {self, *(allowance for allowance, _ in claims)}
        whole = default_memory()
        left = whole - sum(claimed for _, claimed in claims)
        wishes = sorted(allowance._useful for allowance in idle)  # noqa: SLF001
        for served, wish in enumerate(wishes):
            left -= min(wish, left // (len(wishes) - served + 1))
        return max(left, whole // max(_LEAST_SHARE, len(claims) + len(idle) + 1), 1)

    def claim(self, pipeline: object, memory: int, threads: int) -> None:
        """Notes that a pipeline runs with this share, until `release`."""
        if self._given is None:
            with _lock:
                _claims[pipeline] = (
                    self,
                    min(memory, self._useful + min(_READ_AHEAD + _READ_AHEAD_BY_THREAD * threads, memory // 4)),
                )

    @staticmethod
    def release(pipeline: object) -> None:
        with _lock:
            _claims.pop(pipeline, None)

    def advise_on_shortage(self, needed: int, memory: int) -> None:
        """Warns, once, that blocks have turned out not to fit."""
        if not self.warned:
            self.warned = True
            advise(
                f"The blocks in use on this host take {show_size(needed)}, and memory allows {show_size(memory)} for "
                "them and the read-ahead. The order stays the same, but blocks may be read "
                f"{max(math.ceil(needed / memory), 2)} times or more. "
                f"Raise memory= to {show_size(max(needed, memory) * HEADROOM)}, or choose fewer fields."
            )


def check_memory(job: Job, plan: HostPlan, processes: int, allowance: Allowance, threads: int = 1) -> None:
    """Warns if the blocks that a plan's rows need at once do not fit in its memory, and gives the cost.

    It refuses a schedule of the user's that would not fit even in `allowance.most`, but never `shuffle=True`, nor one
    over compressed files: release 0.2.0 read those by record, and its runs must go on. The plan is that of one of a
    host's `processes`. That is 0 while the host's rows are unknown, and then it only refuses.
    """
    if plan.fits:
        return
    parts = [number for number in job.drawn_parts if job.parts[number].footprint.reads_blocks]
    chosen = [number for number in parts if not _is_shuffled_by_default(job.parts[number])]
    chosen = [number for number in chosen if not _is_compressed(job.parts[number])]
    _check_chosen(job, plan, chosen, allowance.most // max(processes, 1), processes)
    if not processes or allowance.warned:
        return
    allowance.warned = True
    greediest = job.parts[max(parts, key=lambda number: plan.open_bytes([number]).sum())]
    needed = max(plan.needed_bytes, plan.largest_block)
    times = times_read(plan, threads)
    cost = f"each block is read about {times:,.0f} times" if times >= 1.5 else "some blocks are read again"
    if plan.largest_block > plan.memory:
        cost += f", and one of {show_size(plan.largest_block)} passes that limit while it is read"
    remedy = f"Raise memory= to {show_size(needed * HEADROOM * processes)}, or choose fewer fields."
    if greediest.view.shared_blocks:
        remedy = "Sort both sources of the join alike, or write it as one, with js.write(joined, folder)."
    elif _is_compressed(greediest) and isinstance(greediest.schedule, Global):
        remedy += " Or unpack the files on a local disk: a state fits them too. For a new run, pass shuffle=True."
    elif greediest.footprint.remote:
        remedy += " With a cache_dir, the repeated reads come from the disk."
    whose = f"The join in {greediest.label} needs" if greediest.view.shared_blocks else "The order needs"
    advise(
        f"{whose} {show_size(needed)} of blocks at once, but {_allowed(plan.memory, processes)}. "
        f"The order stays the same, and {cost}. {remedy}"
    )


def _is_shuffled_by_default(part: Part) -> bool:
    return part.is_default and not isinstance(part.schedule, Sequential)


def _is_compressed(part: Part) -> bool:
    return any(stored.compressed for stored in part.footprint.used)


def _allowed(memory: int, processes: int) -> str:
    return f"memory allows {show_size(memory)}" + (f" for each of {processes} processes" if processes > 1 else "")


def _check_chosen(job: Job, plan: HostPlan, parts: list[int], memory: int, processes: int) -> None:
    """Raises unless the open blocks of these parts, whose schedules the user chose, fit in `memory`."""
    allowed = _allowed(memory, processes)
    for number in parts:
        _check_largest_block(job.parts[number], memory, allowed)
    sizes = plan.open_bytes(parts)
    if sizes.sum() <= memory:
        return
    greediest = job.parts[max(parts, key=lambda number: plan.open_bytes([number]).sum())]
    rows = plan.rows if processes else np.arange(job.batch_size)
    fitting = _schedules_that_fit(job, parts, rows, memory)
    if not fitting and greediest.view.shared_blocks:  # No schedule would mend such a join.
        return
    whose = f"{greediest.schedule!r} keeps" if len(parts) == 1 else f"The schedules of {len(parts)} sources keep"
    raise Error(
        f"{whose} {len(sizes):,} blocks open on this host, which take {show_size(sizes.sum())}, but {allowed}. "
        f"Raise memory=, or {_remedy(job, greediest, fitting)}."
    )


def _check_largest_block(part: Part, memory: int, allowed: str) -> None:
    largest = part.footprint.block_bytes.max()
    if largest > memory:
        raise Error(
            f"A block (a row group, in Parquet) of {part.label} takes {show_size(largest)}, but {allowed}. "
            f"Raise memory=, choose fewer fields, or {finer_blocks(part)}. Files with smaller row groups do too."
        )


def _remedy(job: Job, greediest: Part, fitting: Mapping[str | None, Schedule] | None) -> str:
    """Returns how to need less memory, as the end of a sentence."""
    if fitting:
        remedy = f"pass shuffle={_as_argument(fitting)}, which fits. For more lanes, {finer_blocks(greediest)}"
    else:
        remedy = f"{finer_blocks(greediest)}: no schedule fits with these blocks"
    if sorting := job.stream.sorting:
        window = sorting.settings["window"]
        return f"lower Buckets(window=) from the {window:,} records that are open together; or {remedy}"
    return remedy


def _as_argument(schedules: Mapping[str | None, Schedule]) -> str:
    """Returns the value of `shuffle=` for these schedules, by source."""
    texts = {name: f"js.shuffle.{schedule!r}".replace("(lanes=", "(") for name, schedule in schedules.items()}
    if len(set(texts.values())) == 1:
        return next(iter(texts.values()))
    return "{" + ", ".join(f"{name!r}: {text}" for name, text in texts.items()) + "}"


def _schedules_that_fit(job: Job, parts: list[int], rows: np.ndarray, memory: int) -> dict[str | None, Schedule] | None:
    """Returns schedules that fit, by source, or None. It halves the lanes of the greediest source until all fit."""

    @functools.cache
    def open_bytes(number: int, lanes: int) -> int:
        part = job.parts[number]
        orders = list(job.stream.orders)
        orders[number] = order_of(Stratified(lanes), part.view.block_sizes, part.seed)
        plan = job.host_plan(dataclasses.replace(job.stream, orders=orders), rows, memory)
        return int(plan.open_bytes([number]).sum())

    def total() -> int:
        return sum(open_bytes(number, count) for number, count in lanes.items())

    lanes = {number: floor_power(min(job.parts[number].footprint.block_count, MOST_LANES)) for number in parts}
    while total() * HEADROOM > memory and (reducible := [number for number in parts if lanes[number] > 1]):
        lanes[max(reducible, key=lambda number: open_bytes(number, lanes[number]))] //= 2
    if total() > memory:
        return None
    if max(lanes.values()) <= 2 * min(lanes.values()):  # One schedule for all is nearly as good, and shorter.
        lanes = dict.fromkeys(lanes, min(lanes.values()))
    return {part.name: Stratified(lanes[n]) if n in lanes else part.schedule for n, part in enumerate(job.parts)}
