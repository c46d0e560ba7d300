"""Trees that deal a mixture's places to its sources. Any place is reached without the ones before it."""

import functools
import heapq
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxshard._integers import scaled
from jaxshard._plan.shares import Shares


class Fork(NamedTuple):
    """Of every `total` places, `share` go to `left`, as evenly as can be. A branch ends in a source's number."""

    share: int
    total: int
    left: "Fork | int"
    right: "Fork | int"


@functools.lru_cache(maxsize=16)
def huffman(shares: Shares) -> Fork | int:
    """The tree that joins the smallest shares first, which keeps each source within two places of its share.

    Each fork is off by half a place at most, and a fork's error shrinks with each fork below it.
    """
    heap: list[tuple[int, int, Fork | int]] = [(share, source, source) for source, share in enumerate(shares) if share]
    heapq.heapify(heap)
    while len(heap) > 1:
        share, tie, light = heapq.heappop(heap)
        other, _, heavy = heapq.heappop(heap)
        heapq.heappush(heap, (share + other, tie, Fork(share, share + other, light, heavy)))
    return heap[0][2]


@functools.lru_cache(maxsize=16)
def in_order(shares: Shares) -> Fork | int:
    """Each fork halves a run of neighbouring sources, so the sources up to any one keep their share together too."""

    def halve(sources: list[int]) -> Fork | int:
        if len(sources) == 1:
            return sources[0]
        *sums, total = itertools.accumulate(shares[source] for source in sources)
        last = min(range(len(sums)), key=lambda number: abs(2 * sums[number] - total))
        return Fork(sums[last], total, halve(sources[: last + 1]), halve(sources[last + 1 :]))

    return halve([source for source, share in enumerate(shares) if share])


def add_counts(node: Fork | int, place: int, found: np.ndarray) -> None:
    """Adds to `found` how many places before this one each source has."""
    if isinstance(node, int):
        found[node] += place
    else:
        left = (place * node.share + node.total // 2) // node.total
        add_counts(node.left, left, found)
        add_counts(node.right, place - left, found)


def deal(tree: Fork | int, places: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """For each source: its number, an index of its `places`, and how many earlier places it has at each."""
    branches = [(tree, np.arange(len(places)), places)]
    while branches:
        node, where, turns = branches.pop()
        if isinstance(node, int):
            yield node, where, turns
        elif len(where):
            left = scaled(turns, node.share, node.total, node.total // 2)
            is_left = scaled(turns + 1, node.share, node.total, node.total // 2) > left
            branches.append((node.left, where[is_left], left[is_left]))
            branches.append((node.right, where[~is_left], (turns - left)[~is_left]))
