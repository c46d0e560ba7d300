"""Estimates the memory that columns take, with the Python objects in them."""

import itertools
import sys
from collections.abc import Collection
from typing import Any

import numpy as np

from jaxshard._common.columns import IMMUTABLE, Columns, Lists, objects

_SAMPLE = 256  # The objects that `memory_of` looks at, at each depth.
_DRAWS = (np.arange(_SAMPLE) + np.random.default_rng(0).random(_SAMPLE)) / _SAMPLE
_DEEPEST = 32  # An object can hold itself.
_ARRAY_HEADER = 112  # Bytes.


def _own_size(value: Any) -> int:
    return _ARRAY_HEADER + value.nbytes if isinstance(value, np.ndarray) else sys.getsizeof(value)


def _inside(value: Any) -> Collection[Any]:
    """Returns the objects that a container holds."""
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, np.ndarray):
        return value.ravel().tolist() if value.dtype.kind == "O" else ()
    return value if isinstance(value, list | tuple) else ()


def _sample(count: int) -> np.ndarray:
    """Returns some of `count` places. They are random, so that no period in the data can fool it."""
    return np.arange(count) if count <= _SAMPLE else (_DRAWS * count).astype(np.int64)


def _references(values: list[Any]) -> np.ndarray:
    """Counts how many other containers hold each of these distinct objects, the list itself aside."""
    counts = np.fromiter(map(sys.getrefcount, values), np.int64, len(values))
    return np.maximum(counts - next(map(sys.getrefcount, [object()])), 1)


def _size_of_objects(values: list[Any], chances: np.ndarray) -> float:
    """Returns the bytes that a sample stands for, given each object's chance to be in it. It overwrites `values`."""
    total = 0.0
    for _ in range(_DEEPEST):
        # An object that is in the sample twice counts once.
        places = {number: place for place, number in enumerate(map(id, values))}.values()
        if len(places) < len(values):
            chances = chances[list(places)]
            values[:] = map(values.__getitem__, places)
        if chances.min() < 1:  # An object that many rows share had that many chances.
            chances = 1 - (1 - chances) ** _references(values)
        flat = IMMUTABLE.issuperset(map(type, values))
        sizes = np.fromiter(map(sys.getsizeof if flat else _own_size, values), np.float64, len(values))
        total += (sizes / chances).sum()
        counts = [] if flat else [len(_inside(value)) for value in values]
        if not any(counts):
            break
        # Go one level down, to a sample of what these objects hold.
        picks = _sample(sum(counts))
        chances = np.repeat(chances, counts)[picks] * len(picks) / sum(counts)
        values[:] = objects(itertools.chain.from_iterable(map(_inside, values)), sum(counts))[picks].tolist()
    return total


def memory_of(columns: Columns) -> int:
    """Estimates how many bytes columns take. Objects are sampled, and shared ones count once, at any depth."""
    total = 0
    for column in columns.values():
        total += column.nbytes
        if column.dtype.kind == "O" and len(column) and not isinstance(column, Lists):
            picks = _sample(len(column))
            total += int(_size_of_objects(column[picks].tolist(), np.full(len(picks), len(picks) / len(column))))
    return total
