"""The kernel's routines for tables, at their edges."""

import numpy as np
import pytest
import xxhash

from fuzz_tables import gather_once, hash_once
from jaxshard._native import hashes, library

pytestmark = pytest.mark.skipif(bool(library.why_not()), reason="The kernel is not in use.")


@pytest.mark.parametrize("offsets", [[], [0]])
def test_no_strings_have_no_hashes(offsets):
    assert hashes.xxh64(np.zeros(0, np.uint8), np.array(offsets, np.int64)).tolist() == []


def test_another_threads_first_call_leaves_a_routine_its_types(monkeypatch):
    data, offsets = np.arange(40, dtype=np.uint8), np.array([0, 40])
    hashes.xxh64(data, offsets)
    # A thread that has missed the attribute stores a new one, which would cut each address to 32 bits.
    monkeypatch.setattr(library.load(), "jaxshard_hashes", library.load()["jaxshard_hashes"])
    assert hashes.xxh64(data, offsets).tolist() == [xxhash.xxh64_intdigest(data)]


def test_some_seeds_of_the_fuzzer():
    for seed in range(10):
        gather_once(np.random.default_rng(seed))
        hash_once(np.random.default_rng(seed))
