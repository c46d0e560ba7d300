"""States of version 3 and manifests of version 2 must open in every later release, and continue in the same order.

fixtures/v3 is never made anew. It has the data and the configs of fixtures/v2, and a few configs of its own. Each run
was started with defaults that no release has, and is restored by a program that leaves all to the defaults.
"""

import json
import shutil

import pytest

import jaxshard as js
from fixtures.v2.lines import Lines
from released.test_formats_v2 import cuts_and_order, plain, unpacked, without_versions
from support import ROOT, Noise, numbers, state_after, take

V3 = ROOT / "tests/fixtures/v3"
RUNS = json.loads((V3 / "runs.json").read_text())
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def v3(tmp_path_factory):
    with unpacked(tmp_path_factory.mktemp("v3")) as root:
        yield shutil.copytree(V3, root, dirs_exist_ok=True)


def source_of(root, name, *, manifest):
    if name == "own-format":
        path = root / (f"{name}.manifest" if manifest else "data/lines")
        return js.open(path, format=Lines(7), index_dir=root / "indexes")
    return js.open(root / f"{name}.manifest") if manifest else js.Loader.from_config(root / f"{name}.yaml").source


@pytest.mark.parametrize("manifest", [False, True], ids=["files", "manifest"])
@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_continues_and_writes_the_same_state(v3, name, manifest):
    expected = RUNS[name]
    state = expected["state"]
    loader = js.Loader.from_config(v3 / f"{name}.yaml", source=source_of(v3, name, manifest=manifest), shuffle=True)
    assert cuts_and_order(loader, state) == expected["cuts_and_order"]
    assert list(map(plain, take(loader, 2, state))) == expected["batches"]
    assert without_versions(state_after(loader, 0, state)) == without_versions(state)


def test_the_fixture_has_the_new_versions_and_choices():
    assert {run["state"]["version"] for run in RUNS.values()} == {3}
    assert {"growth", "parquet_blocks", "pack_mode"} <= {
        name for run in RUNS.values() for name in run["state"].get("choices", ())
    }


def steered(first_name):
    sources = {first_name: numbers(100), "b": numbers(53, 1000), "c": numbers(31, 2000)}
    return js.Loader(js.Mixture(sources), batch_size=12, shuffle=True, epochs=2, transforms=[Noise()])


def test_a_run_with_new_weights_and_a_renamed_source_continues():
    expected = json.loads((V3 / "steered.json").read_text())
    mixture = expected["state"]["mixture"]
    assert mixture["reweights"] and mixture["sources"]["z"]["first_name"] == "a"
    assert list(map(plain, take(steered("z"), 4, expected["state"]))) == expected["batches"]
    assert without_versions(state_after(steered("z"), 0, expected["state"])) == without_versions(expected["state"])
