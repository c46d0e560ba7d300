"""Rows to hosts."""

from collections.abc import Iterable

import numpy as np

from jaxshard._errors import Error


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
