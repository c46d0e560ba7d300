"""The schedules, as frozen values. A schedule's `repr` is stored in iterator states, so it must never change."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np

from jaxshard._common import arguments
from jaxshard._common.errors import Error
from jaxshard.shuffle._order import MAX_BLOCK, GlobalOrder, Order, UserOrder
from jaxshard.shuffle._stratified import StratifiedOrder
from jaxshard.shuffle._strip import StripOrder
from jaxshard.shuffle._windowed import BlockOrder, BufferOrder, SlidingOrder

Sizes = Sequence[int] | np.ndarray
OrderFunction = Callable[[Any], np.ndarray]
_OPTION = re.compile(r"(\w+)=(True|False|[0-9]{1,20})")
_LIMITS = {"size": MAX_BLOCK, "lanes": 2**16}


@runtime_checkable
class Schedule(Protocol):
    """The protocol for `shuffle=`: anything with this `order` method and a `repr` that is the same in every run.

    Example:
        >>> class Backwards:
        ...     def __repr__(self):
        ...         return "Backwards()"
        ...
        ...     def order(self, block_sizes, seed=0):
        ...         records = sum(block_sizes)
        ...         return lambda positions: records - 1 - positions % records
        >>> loader = js.Loader(js.ArraySource({"x": np.arange(4)}), batch_size=4, shuffle=Backwards())
        >>> [batch["x"].tolist() for batch in loader]
        [[3, 2, 1, 0]]
    """

    def order(self, block_sizes: Sizes, seed: int = 0) -> OrderFunction:
        """Returns a pure function from an array of positions, in any epoch, to record ids. An epoch has each id once.

        Args:
            block_sizes: The number of records in each block.
            seed: Chooses the order.

        Example:
            >>> order = js.shuffle.Global().order([2, 3], seed=1)
            >>> sorted(order(np.arange(5)).tolist())
            [0, 1, 2, 3, 4]
        """


@dataclasses.dataclass(frozen=True)
class _Value:
    """The base of the schedules, which checks their fields: those in `_LIMITS` are counts, and the rest are flags."""

    def __post_init__(self) -> None:
        # NumPy scalars become Python ones, since they print differently.
        for name, value in vars(self).items():
            label = f"{type(self).__name__}'s {name}"
            plain = arguments.whole(label, value, 1, _LIMITS[name]) if name in _LIMITS else arguments.flag(label, value)
            object.__setattr__(self, name, plain)

    def order(self, block_sizes: Sizes, seed: int = 0) -> OrderFunction:
        """Returns the pure function from an array of positions, in any epoch, to record ids. See `Schedule.order`."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Sequential(_Value):
    """Storage order, the same in every epoch.

    Args:
        lanes: The number of sub-streams that take turns. Each reads its own contiguous, equal part, so hosts share
            no blocks.

    Example:
        >>> js.shuffle.Sequential(lanes=2).order([4, 4, 4])(np.arange(12)).tolist()
        [0, 6, 1, 7, 2, 8, 3, 9, 4, 10, 5, 11]
    """

    lanes: int = 1

    def order(self, block_sizes: Sizes, seed: int = 0) -> OrderFunction:
        return StripOrder(block_sizes, seed, self.lanes, shuffle_blocks=False)


@dataclasses.dataclass(frozen=True)
class Global(_Value):
    """A true shuffle of each epoch. It needs records that can be read singly, or data that fits in memory.

    Example:
        >>> js.shuffle.Global().order([4, 4, 4])(np.arange(12)).tolist()
        [0, 2, 9, 8, 6, 4, 7, 10, 11, 3, 5, 1]
    """

    def order(self, block_sizes: Sizes, seed: int = 0) -> OrderFunction:
        return GlobalOrder(block_sizes, seed)


@dataclasses.dataclass(frozen=True)
class Stratified(_Value):
    """Spreads every batch evenly over `lanes` parts of the data set, with one open block in each.

    Args:
        lanes: A power of two. On tiny data it is lowered until a lane has 16 records.
        interleave: Whether pairs of lanes take turns in a batch, so that neighbouring rows are from different blocks,
            as mixup with a neighbour needs. Hosts then share no blocks only while each has two lanes.

    Example:
        >>> order = js.shuffle.Stratified(4).order([100] * 4)
        >>> sorted((order(np.arange(4)) // 100).tolist())  # The blocks of the first four records.
        [0, 1, 2, 3]
    """

    lanes: int
    interleave: bool = False

    def __repr__(self) -> str:
        return f"Stratified(lanes={self.lanes}{', interleave=True' if self.interleave else ''})"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lanes & (self.lanes - 1):
            above = 1 << self.lanes.bit_length()
            raise Error(f"Stratified's lanes must be a power of two, not {self.lanes}. Try {above // 2} or {above}.")

    def order(self, block_sizes: Sizes, seed: int = 0) -> OrderFunction:
        return StratifiedOrder(block_sizes, seed, self.lanes, self.interleave)


@dataclasses.dataclass(frozen=True)
class Block(_Value):
    """Permutes the blocks, then shuffles each lane within fixed buffers of `size` records.

    Args:
        size: The records in a buffer. A lane holds one buffer's blocks, and reads ahead for the next.
        lanes: The number of sub-streams that take turns. Hosts that read different lanes share few blocks.
        jitter: Whether buffers vary from 0.75 to 1.25 of `size`, so that the lanes do not all fetch at once.

    Example:
        >>> js.shuffle.Block(8).order([4, 4, 4])(np.arange(12)).tolist()
        [4, 0, 3, 7, 2, 5, 6, 1, 10, 9, 8, 11]
    """

    size: int
    lanes: int = 1
    jitter: bool = False

    def order(self, block_sizes: Sizes, seed: int = 0) -> OrderFunction:
        return BlockOrder(block_sizes, seed, self.lanes, self.size, self.jitter)


@dataclasses.dataclass(frozen=True)
class Sliding(_Value):
    """Permutes the blocks, then scatters each block's records over about `size` places of its lane.

    Args:
        size: How far a block's records spread. A lane holds the blocks within that many places.
        lanes: The number of sub-streams that take turns. Hosts that read different lanes share few blocks.

    Example:
        >>> js.shuffle.Sliding(8).order([4, 4, 4])(np.arange(12)).tolist()
        [7, 6, 3, 5, 2, 4, 0, 9, 1, 8, 11, 10]
    """

    size: int
    lanes: int = 1

    def order(self, block_sizes: Sizes, seed: int = 0) -> OrderFunction:
        return SlidingOrder(block_sizes, seed, self.lanes, self.size, shuffle_blocks=True)


@dataclasses.dataclass(frozen=True)
class Buffer(_Value):
    """Each lane reads in order into a buffer of `size` records, emits a random one and refills its slot.

    The buffer is worked out from the position, so a checkpoint does not hold it.

    Args:
        size: The slots in each lane's buffer. A record may wait long, so blocks of several times that are held.
        lanes: The number of sub-streams that take turns. Hosts that read different lanes share few blocks.
        shuffle_blocks: Whether the blocks are permuted first.

    Example:
        >>> js.shuffle.Buffer(4, shuffle_blocks=False).order([4, 4, 4])(np.arange(12)).tolist()
        [1, 2, 3, 5, 0, 4, 7, 6, 11, 10, 8, 9]
    """

    size: int
    lanes: int = 1
    shuffle_blocks: bool = True

    def order(self, block_sizes: Sizes, seed: int = 0) -> OrderFunction:
        return BufferOrder(block_sizes, seed, self.lanes, self.size, shuffle_blocks=self.shuffle_blocks)


def checked(shuffle: Any) -> Schedule | None:
    """Returns the schedule that a `shuffle=` argument names, or None if it leaves that to `_default.py`."""
    if isinstance(shuffle, bool | np.bool_):
        return None if shuffle else Sequential()
    if isinstance(shuffle, type) or not isinstance(shuffle, Schedule):
        raise Error(f"shuffle must be True, False or a schedule such as js.shuffle.Stratified(64), not {shuffle!r}.")
    if " at 0x" in repr(shuffle):
        raise Error(
            f"The repr of {shuffle!r} holds an address, so a saved state could not recognise it. "
            "Make it a dataclass, or give it a __repr__ that states its settings."
        )
    return shuffle


def from_repr(text: str) -> Schedule | None:
    """Returns the built-in schedule that has this `repr`, if there is one. Nothing is evaluated."""
    kinds: dict[str, Any] = {kind.__name__: kind for kind in (Sequential, Global, Stratified, Block, Sliding, Buffer)}
    name, _, rest = text.partition("(")
    flags = {"True": True, "False": False}
    options = {key: flags[value] if value in flags else int(value) for key, value in _OPTION.findall(rest)}
    with contextlib.suppress(KeyError, TypeError, Error):
        schedule: Schedule = kinds[name](**options)
        return schedule if repr(schedule) == text else None
    return None


def order_of(schedule: Schedule, block_sizes: np.ndarray, seed: int) -> Order:
    """Returns a schedule's order as an `Order` for the planner, even if a user's schedule gives a plain function."""
    function = schedule.order(block_sizes, seed=seed)
    if isinstance(function, Order) and np.array_equal(function.block_sizes, block_sizes):
        return function
    return UserOrder(block_sizes, seed, function, repr(schedule))
