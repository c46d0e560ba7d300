"""Which rows of a global batch each host gets. `_loader/devices.py` works that out from a JAX sharding."""

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np

from jaxshard._errors import Error
from jaxshard._plan.stream import Stream

_SAMPLED_ROWS = 1 << 16
_SAMPLED_STEPS = 64


def equal_share(batch_size: int, index: int, count: int) -> np.ndarray:
    """The index-th of `count` equal ranges of rows."""
    check_divides(batch_size, count, "hosts")
    return np.arange(batch_size).reshape(count, -1)[index]


def check_divides(batch_size: int, count: int, what: str) -> None:
    if batch_size % count:
        below = batch_size - batch_size % count
        raise Error(
            f"batch_size={batch_size} is the global batch, and does not divide over {count} {what}. "
            f"Use {f'{below} or ' if below else ''}{below + count}."
        )


def union(batch_size: int, slices: Iterable[slice]) -> np.ndarray:
    """The rows, ascending, that any of a host's devices holds."""
    held = np.zeros(batch_size, bool)
    for rows in slices:
        held[rows] = True
    return np.flatnonzero(held)


def hosts_of_a_lane(stream: Stream, parts: Sequence[int], hosts: int) -> float:
    """How many hosts a lane of these parts comes to in the first steps, on average over the rows. 1 is the least."""
    size = stream.batch_size
    steps = min(max(_SAMPLED_ROWS // size, 2), _SAMPLED_STEPS)
    rows = dataclasses.replace(stream, end=None).rows(0, steps, np.arange(size))
    ours = np.isin(rows.part, parts)
    if not ours.any():
        return 1.0
    host = np.tile(np.arange(size) * hosts // size, steps)[ours]
    _, lane = np.unique((rows.part * 2**16 + rows.lane)[ours], return_inverse=True)  # Numbered over all parts.
    visits = np.unique(lane * hosts + host)  # Each pair of a lane and a host, once.
    hosts_by_lane = np.bincount(visits // hosts)
    return float(hosts_by_lane[lane].mean())
