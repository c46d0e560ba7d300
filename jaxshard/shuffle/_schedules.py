"""The schedules, as frozen values. A schedule's `repr` is stored in iterator states, so it must never change."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np

from jaxshard import _arguments
from jaxshard._errors import Error
from jaxshard.shuffle._block import BlockOrder
from jaxshard.shuffle._buffer import BufferOrder
from jaxshard.shuffle._order import MAX_BLOCK, GlobalOrder, Order, OwnOrder
from jaxshard.shuffle._sliding import SlidingOrder
from jaxshard.shuffle._stratified import StratifiedOrder
from jaxshard.shuffle._strip import StripOrder

Sizes = Sequence[int] | np.ndarray
OrderFunction = Callable[[Any], np.ndarray]
_LIMITS = {"size": MAX_BLOCK, "lanes": 2**16}


@runtime_checkable
class Schedule(Protocol):
    """Anything with this `order` method and a `repr` that is the same in every run."""

    def order(self, block_sizes: Sizes, seed: int = 0) -> OrderFunction:
        """A pure function from an array of positions, in any epoch, to record ids."""


@dataclasses.dataclass(frozen=True)
class _Value:
    def __post_init__(self) -> None:
        # NumPy scalars become Python ones, since they print differently.
        for name, value in vars(self).items():
            label = f"{type(self).__name__}'s {name}"
            if name not in _LIMITS and not isinstance(value, bool | np.bool_):
                raise Error(f"{label} must be True or False, not {value!r}.")
            plain = _arguments.whole(label, value, 1, _LIMITS[name]) if name in _LIMITS else bool(value)
            object.__setattr__(self, name, plain)


@dataclasses.dataclass(frozen=True)
class Sequential(_Value):
    """Storage order. With `lanes`, each lane reads its own contiguous, equal part, so hosts share no blocks."""

    lanes: int = 1

    def order(self, block_sizes: Sizes, seed: int = 0) -> OrderFunction:
        return StripOrder(block_sizes, seed, self.lanes, shuffle_blocks=False)


@dataclasses.dataclass(frozen=True)
class Global(_Value):
    """A true shuffle of each epoch. It needs records that can be read singly, or data that fits in memory."""

    def order(self, block_sizes: Sizes, seed: int = 0) -> OrderFunction:
        return GlobalOrder(block_sizes, seed)


@dataclasses.dataclass(frozen=True)
class Stratified(_Value):
    """Spreads every batch evenly over `lanes` parts of the data set, with one open block in each.

    `lanes` is a power of two. On tiny data it is lowered until a lane has 16 records.
    """

    lanes: int

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lanes & (self.lanes - 1):
            above = 1 << self.lanes.bit_length()
            raise Error(f"Stratified's lanes must be a power of two, not {self.lanes}. Try {above // 2} or {above}.")

    def order(self, block_sizes: Sizes, seed: int = 0) -> OrderFunction:
        return StratifiedOrder(block_sizes, seed, self.lanes)


@dataclasses.dataclass(frozen=True)
class Block(_Value):
    """Permutes the blocks, then shuffles each lane within windows of `size` records.

    With `jitter`, windows vary from 0.75 to 1.25 of `size`, so that the lanes do not all fetch at once.
    """

    size: int
    lanes: int = 1
    jitter: bool = False

    def order(self, block_sizes: Sizes, seed: int = 0) -> OrderFunction:
        return BlockOrder(block_sizes, seed, self.lanes, self.size, self.jitter)


@dataclasses.dataclass(frozen=True)
class Sliding(_Value):
    """Permutes the blocks, then scatters each block's records over about `size` places of its lane."""

    size: int
    lanes: int = 1

    def order(self, block_sizes: Sizes, seed: int = 0) -> OrderFunction:
        return SlidingOrder(block_sizes, seed, self.lanes, self.size, shuffle_blocks=True)


@dataclasses.dataclass(frozen=True)
class Buffer(_Value):
    """Each lane reads in order into a buffer of `size` records, emits a random one and refills its slot."""

    size: int
    lanes: int = 1
    shuffle_blocks: bool = True

    def order(self, block_sizes: Sizes, seed: int = 0) -> OrderFunction:
        return BufferOrder(block_sizes, seed, self.lanes, self.size, shuffle_blocks=self.shuffle_blocks)


def choose(shuffle: Any, stored_bytes: int | None, blocks: int) -> Schedule:
    """The schedule that a `shuffle=` argument stands for. `stored_bytes` is None for a user's own source."""
    if isinstance(shuffle, bool | np.bool_):
        if not shuffle:
            return Sequential()
        if stored_bytes is None or stored_bytes <= 2**30:
            return Global()
        fitting = min(max(2**31 * blocks // stored_bytes, 4), 1024)
        return Stratified(1 << (fitting.bit_length() - 1))
    if isinstance(shuffle, type) or not isinstance(shuffle, Schedule):
        raise Error(f"shuffle must be True, False or a schedule such as js.shuffle.Stratified(64), not {shuffle!r}.")
    if " at 0x" in repr(shuffle):
        raise Error(
            f"The repr of {shuffle!r} holds an address, so a saved state could not recognise it. "
            "Make it a dataclass, or give it a __repr__ that states its settings."
        )
    return shuffle


def order_of(schedule: Schedule, block_sizes: np.ndarray, seed: int) -> Order:
    function = schedule.order(block_sizes, seed=seed)
    if isinstance(function, Order) and np.array_equal(function.block_sizes, block_sizes):
        return function
    return OwnOrder(block_sizes, seed, function, repr(schedule))
