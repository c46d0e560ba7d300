"""The orders and the states of `js.Groups`, as they were first stored. The fixture is never made again."""

import hashlib
import json

import numpy as np
import pytest

import jaxshard as js
from jaxshard.shuffle import Block, Global, Stratified
from support import ROOT, numbers

pytestmark = pytest.mark.filterwarnings("ignore:.*(mixes better|Raise size)")


def keyed(count):
    ids = np.arange(count)
    return js.ArraySource({"k": np.minimum((ids * ids + ids // 7) % 23 % 6, (ids * 7) % 9).astype(np.int8)})


def named(record):
    return "ab"[record["k"] % 2], int(record["k"]) // 4


def loader(source, groups=None, **options):
    defaults = {"batch_size": 48, "shuffle": Stratified(32, interleave=True), "seed": 3, "epochs": 2}
    return js.Loader(source, buckets=groups or js.Groups("k", batch_sizes={0: 96, 3: 20}), **defaults | options)


def mixture():
    return js.Mixture({"a": keyed(900), "b": keyed(211)}, {0: {"a": 1, "b": 2}, 700: {"a": 5, "b": 1}})


RUNS = {
    "lanes": lambda: loader(keyed(5003)),
    "global": lambda: loader(keyed(1009), js.Groups(named, version=1), shuffle=Global(), remainder="drop"),
    "six lanes": lambda: loader(keyed(1009), shuffle=Block(64, 6)),
    "two pages": lambda: loader(keyed(100_003), batch_size=4096, groups=js.Groups("k")),
    "long": lambda: loader(keyed(2**23 + 5), batch_size=64, groups=js.Groups("k"), epochs=1),
    "weighted": lambda: loader(keyed(500).weighted(np.arange(500) % 4, length=900)),
    "mixture": lambda: loader(mixture(), epochs=None),
    "sources": lambda: loader(mixture(), js.Groups("__source__", batch_sizes={"b": 16}), epochs=None),
    "lengths": lambda: loader(
        numbers(700).map(lambda record: {"x": [0] * (record["id"] % 11)}), js.Groups(js.Buckets("x", [2, 5, 10]))
    ),
}
CUT = 17


def digests(loader, steps, state=None):
    return [hashlib.md5(loader.records(step, state=state).astype("<i8")).hexdigest()[:8] for step in steps]


def observed(loader):
    steps = digests(loader, range(CUT + 13))
    with iter(loader) as batches:
        batches.skip(CUT)
        return {"steps": steps, "state": batches.get_state()}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name == "long")) for name in RUNS])
def test_the_order_and_the_state_are_as_they_were(name):
    pinned = json.loads((ROOT / "tests/fixtures/groups/v1.json").read_text())[name]
    loader = RUNS[name]()
    found = observed(loader)
    assert found["steps"] == pinned["steps"]
    assert found["state"]["groups"] | {"start": None} == pinned["state"]["groups"] | {"start": None}
    assert digests(loader, (0, 12), pinned["state"]) == pinned["steps"][CUT::12]
