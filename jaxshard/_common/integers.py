"""Arithmetic on integers, and arrays of them, that NumPy has no function for."""

from collections.abc import Iterator
from typing import Any

import numpy as np


def groups(labels: np.ndarray) -> Iterator[tuple[int, Any]]:
    """Yields each distinct label, ascending, with an index that picks out its places in `labels`, ascending.

    The index is an array or, where all labels are the same, `slice(None)`.
    """
    if not len(labels):
        return
    least = int(labels.min())
    most = int(labels.max())
    if least == most:
        yield least, slice(None)
        return
    small = (labels - least).astype(np.min_scalar_type(most - least))  # NumPy radix-sorts short integers.
    order = np.argsort(small, kind="stable")
    small = small[order]
    cuts = [0, *(np.flatnonzero(small[1:] != small[:-1]) + 1).tolist()]
    for start, stop, label in zip(cuts, [*cuts[1:], len(order)], small[cuts].tolist(), strict=True):
        yield least + label, order[start:stop]


def distinct(values: np.ndarray) -> np.ndarray:
    """Returns what `np.unique` does. Since NumPy 2.3 that hashes, and takes a second a million distinct values."""
    ordered = np.sort(values, axis=None)
    is_new = np.ones(len(ordered), bool)
    is_new[1:] = ordered[1:] != ordered[:-1]
    return ordered[is_new]


def run_starts(labels: np.ndarray) -> np.ndarray:
    """Returns where each run of equal labels starts. No label is negative."""
    return np.flatnonzero(np.diff(labels, prepend=-1))


def scaled(values: np.ndarray, numerator: int, denominator: int, plus: int = 0) -> np.ndarray:
    """Returns `(values * numerator + plus) // denominator`, exact even where the product overflows 64 bits.

    Floats give an estimate. What the estimate leaves over is small, so it comes out right although its terms overflow.
    """
    estimate = (values * (numerator / denominator)).astype(np.int64)
    return estimate + (values * numerator + plus - estimate * denominator) // denominator


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Returns the ranges [start, start + count), one after another."""
    return np.arange(counts.sum()) + np.repeat(starts - (np.cumsum(counts) - counts), counts)


def floor_power(number: float) -> int:
    """Returns the largest power of two that is at most `number`, or 1."""
    return 1 << max(int(number).bit_length() - 1, 0)


def sort_ids(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the ids in order, and the row of each. Sorting one array that holds both is faster than `argsort`."""
    bits = len(ids).bit_length()
    if int(ids.max()).bit_length() + bits > 63:
        return np.sort(ids), np.argsort(ids)
    both = np.sort((ids << bits) | np.arange(len(ids)))
    return both >> bits, both & ((1 << bits) - 1)


def firsts(numbers: np.ndarray) -> np.ndarray:
    """Returns the numbers without their repeats, in the order in which they first come."""
    return numbers[np.sort(np.unique(numbers, return_index=True)[1])]
