"""Picks the schedules for `shuffle=True`, from the data alone. A state pins them, so these rules may change."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxshard._common.integers import floor_power
from jaxshard.shuffle._schedules import Global, Schedule, Stratified

SMALL_BYTES = 1 << 30  # So little that every host may read it all, for a true shuffle.
_LEAST_HELD = 2 << 30
_SCALE = 128 << 20
LEAST_LANES = 64  # With these, class-sorted data trains as well as under a true shuffle.
MOST_LANES = 4096
_LEAST_LANES_OF_A_SOURCE = 4  # In a mixture.


class Data(NamedTuple):
    """What is known of one source."""

    size: int | None  # In bytes, uncompressed and with all fields. None for a user's own source.
    blocks: int
    share: float = 1  # The most that it gets of a mixture's positions.
    expansion: float = 1  # How many times its size it takes once it is decoded.

    @property
    def decoded(self) -> int:
        return int((self.size or 0) * self.expansion)


def is_small(size: int, decoded: int) -> bool:
    """Tells whether every host may read all of some data, and hold it."""
    return size <= SMALL_BYTES and decoded <= _LEAST_HELD


def held_bytes(size: int) -> int:
    """Returns what the open blocks of all hosts may take. It grows with the data, as the clusters that read it do."""
    return max(math.isqrt(size * _SCALE), _LEAST_HELD)


def pick(source: Data, sources: Sequence[Data]) -> Schedule:
    """Returns the schedule for one of a job's sources. They share the memory, and so the lanes, by weight."""
    drawn = [each for each in sources if each.share]
    decoded = sum(each.decoded for each in drawn)
    held = held_bytes(decoded) * source.share
    if source.size is None or is_small(sum(each.size or 0 for each in drawn), decoded):
        return Global()
    if source.size <= SMALL_BYTES * source.share and source.decoded <= held:
        return Global()
    least = max(LEAST_LANES * source.share, _LEAST_LANES_OF_A_SOURCE)
    lanes = max(min(held * source.blocks / source.decoded, MOST_LANES * source.share), least)
    # The nearest power of two, so that blocks a little over a round size do not halve the lanes.
    return Stratified(floor_power(lanes * math.sqrt(2)), interleave=True)
