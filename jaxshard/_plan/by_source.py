"""A mixture's `layout="by_source"`, in which a batch's rows are sorted by source, and then by seat.

Hosts keep to their lanes only while each source starts on nearly the same row at every step. So the sources take turns
by a tree that holds every run of neighbours to its share. `draws` and `counts` are as in `interleave.py`.
"""

from collections.abc import Sequence

import numpy as np

from jaxshard._plan import forks
from jaxshard._plan.shares import Shares
from jaxshard.shuffle._order import Order

_DRIFT = 2  # The rows by which a lane strays from its place, from step to step.


def draws(shares: Shares, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    periods, places = np.divmod(places, sum(shares))
    sources, earlier = np.empty((2, len(places)), np.int64)
    for source, where, turns in forks.deal(forks.in_order(shares), places):
        sources[where] = source
        earlier[where] = periods[where] * shares[source] + turns
    return sources, earlier


def counts(shares: Shares, place: int) -> np.ndarray:
    found = np.zeros(len(shares), np.int64)
    forks.add_counts(forks.in_order(shares), place, found)
    return found


def lanes_on(rows: np.ndarray, batch_size: int, shares: Shares, part: int, order: Order) -> np.ndarray:
    """The lanes of one source that come to the given rows, ascending."""
    if not shares[part]:
        return np.arange(0)
    source_start = sum(shares[:part]) / sum(shares) * batch_size
    lane_rows = shares[part] / sum(shares) * batch_size / order.lanes
    starts = source_start + order.seats * lane_rows
    first = np.floor(starts) - _DRIFT
    stop = np.ceil(starts + lane_rows) + _DRIFT
    return np.flatnonzero(np.searchsorted(rows, stop) > np.searchsorted(rows, first))


def by_host(amounts: Sequence[float], shares: Shares, hosts: int) -> np.ndarray:
    """What falls to each host, when each source's amount lies evenly on that source's rows."""
    source_bounds = np.cumsum([0, *shares]) / sum(shares)
    totals = np.cumsum([0, *(amount if share else 0 for amount, share in zip(amounts, shares, strict=True))])
    return np.diff(np.interp(np.linspace(0, 1, hosts + 1), source_bounds, totals))
