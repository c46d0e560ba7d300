"""Runs the kernel's routines for tables on random shapes, ids and offsets, under AddressSanitizer.

python tests/fuzz_tables.py SECONDS [SEED]
"""

import contextlib
import itertools
import sys

import numpy as np
import xxhash

import sanitized
from jaxshard._common import columns
from jaxshard._native import hashes
from jaxshard._views.gather import RowMajor, gather


def gather_once(rng):
    sizes = rng.choice([1, 3, 127, 128, 129, 400], rng.integers(1, 6))
    widths = rng.choice([1, 2, 3, 8, 130, *[4] * 12], rng.integers(1, 20))
    whole = {str(n): rng.integers(256, size=(sizes.sum(), width), dtype=np.uint8) for n, width in enumerate(widths)}
    starts = np.cumsum(sizes) - sizes
    blocks = [
        RowMajor.of({name: whole[name][a : a + n].copy() for name in whole}) for a, n in zip(starts, sizes, strict=True)
    ]
    ids = rng.integers(sizes.sum(), size=rng.choice([1, 128, 300]))
    for name, column in gather(blocks, starts, ids, [name for name in whole if rng.random() < 0.9]).items():
        assert np.array_equal(column, whole[name][ids])
    ids[rng.integers(len(ids))] = rng.choice([-1, sizes.sum(), 2**62])
    with contextlib.suppress(IndexError):
        gather(blocks, starts, ids)
        raise AssertionError("A row that no block has was gathered.")


def hash_once(rng):
    data = rng.integers(256, size=rng.integers(300), dtype=np.uint8)
    offsets = np.sort(rng.integers(len(data) + 1, size=rng.integers(1, 9)))
    expected = [xxhash.xxh64_intdigest(data[start:stop]) for start, stop in itertools.pairwise(offsets)]
    assert hashes.xxh64(data, offsets).tolist() == expected
    offsets[rng.integers(len(offsets))] = rng.choice([-1, len(data) + 1, 2**63 - 1, -(2**63)])
    with contextlib.suppress(ValueError):
        hashes.xxh64(data, offsets)


if __name__ == "__main__":
    sanitized.start()
    columns._POOLED_BYTES = sys.maxsize  # So that each array has guards of its own.
    rounds = 0
    for seed in sanitized.seeds(float(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0):
        gather_once(np.random.default_rng(seed))
        hash_once(np.random.default_rng(seed))
        rounds += 1
    print(f"\nNo fault in {rounds:,} rounds.")
