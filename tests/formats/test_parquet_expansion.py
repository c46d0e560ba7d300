"""`shuffle=True` plans by what Parquet takes once it is decoded, which dictionaries make far more than footers say."""

import json
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxshard as js
from jaxshard._common import choices
from jaxshard._formats.parquet import expansion
from jaxshard._views.source import view_of
from support import ROOT, column, state_after, take

pytestmark = pytest.mark.usefixtures("cache")
RELEASED = ROOT / "tests/fixtures/auto_slices"
GiB = 1 << 30


def repeated(folder, rows, files, values=200):
    """Links to one file, whose one row group has 16 columns of 8 bytes a row, with that many values each."""
    folder.mkdir()
    numbers = np.random.default_rng(0).integers(values, size=(16, rows))
    table = pa.table({f"c{n}": each for n, each in enumerate(numbers)})
    pq.write_table(table, folder / "000.parquet", rows, data_page_size=20_000)  # Old pyarrow would write one page.
    for number in range(1, files):
        os.link(folder / "000.parquet", folder / f"{number:03}.parquet")
    return folder


def schedule_of(source):
    return js.Loader(source, batch_size=8, shuffle=True).schedule


def as_before(monkeypatch):
    monkeypatch.setattr(expansion, "estimate", lambda *_: 1)


@pytest.mark.parametrize("kind", ["uint8", "int16", "int32", "float32", "int64", "float64"])
@pytest.mark.parametrize("as_lists", [False, True])
def test_the_estimate_is_what_numpy_holds(tmp_path, monkeypatch, kind, as_lists):
    monkeypatch.setattr(expansion, "LEAST_BYTES", 0)
    values = np.random.default_rng(0).integers(4, size=100_000).astype(kind)
    pq.write_table(pa.table({"x": list(values.reshape(-1, 100)) if as_lists else values}), tmp_path / "a.parquet")
    view = view_of(js.open(tmp_path / "a.parquet"))
    assert view.data_bytes * view.expansion == pytest.approx(values.nbytes, rel=0.01)


@pytest.mark.slow
def test_the_lanes_hold_what_was_planned(tmp_path):
    folder = repeated(tmp_path / "data", 1 << 16, 600, values=5000)  # Row groups of 8 MiB, and 2.2 MiB encoded.
    source = js.open(folder)
    assert view_of(source).costs.memory_bytes.tolist() == [2 * GiB // 256] * 600
    prepared = js.prepare(folder, tmp_path / "a.manifest")
    for each in (source, js.open(folder, fields=["c0"]), prepared, source.split({"a": 0.9, "b": 0.1})["a"]):
        assert schedule_of(each) == js.shuffle.Stratified(256, interleave=True)


@pytest.mark.slow
def test_data_that_fits_once_decoded_keeps_its_true_shuffle(tmp_path):
    assert schedule_of(js.open(repeated(tmp_path / "data", 1 << 16, 250))) == js.shuffle.Global()


@pytest.mark.slow
def test_row_groups_that_are_large_only_once_decoded_are_cut(tmp_path):
    folder = repeated(tmp_path / "data", 1 << 19, 40)  # Row groups of 64 MiB, and 8 MiB encoded.
    source = js.open(folder)
    lanes = schedule_of(source).lanes
    assert lanes == 256
    assert lanes * view_of(source).costs.memory_bytes.mean() <= 2 * GiB
    assert js.prepare(folder, tmp_path / "a.manifest").block_sizes.tolist() == source.block_sizes.tolist()
    assert js.open(tmp_path / "a.manifest")[300_000] == js.open(folder, block_bytes=None)[300_000]


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "files"), [(1 << 16, 270), (1 << 17, 135)], ids=["whole", "cut"])
def test_earlier_states_and_manifests_go_on_in_their_order(tmp_path, monkeypatch, rows, files):
    folder = repeated(tmp_path / "data", rows, files)
    run = {"batch_size": 2, "shuffle": True, "id_field": "id"}
    with monkeypatch.context() as patch:
        as_before(patch)
        before = js.Loader(js.open(folder, fields=["c0"]), **run)
        state, expected = json.loads(json.dumps(state_after(before, 1))), column(take(before, 3))[2:]
        js.prepare(folder, tmp_path / "a.manifest")
    now = js.Loader(js.open(folder, fields=["c0"]), **run)
    assert now.schedule != before.schedule
    assert column(take(now, 2, state)) == expected
    assert schedule_of(js.prepare(folder, tmp_path / "a.manifest")) == before.schedule


def test_least_only_decides_which_row_groups_get_the_released_cuts():
    def sizes(**choice):
        with choices.replaying({"parquet_blocks": [choice]}):
            return js.open(RELEASED / "pyarrow-even-pages.parquet").block_sizes.tolist()

    first, second = (pq.read_metadata(RELEASED / "pyarrow-even-pages.parquet").row_group(n) for n in range(2))
    released = json.loads((RELEASED / "cuts.json").read_text())["pyarrow-even-pages.parquet"]["4000"][0]
    assert sizes(auto=4000, least=first.total_byte_size) == released
    assert sizes(auto=4000, least=first.total_byte_size + 1)[:2] == [first.num_rows, 20]
    assert sizes(auto=4000, least=second.total_byte_size + 1) == [first.num_rows, second.num_rows]


@pytest.mark.parametrize("name", ["pyarrow-even-pages.parquet", "least.manifest"])
def test_a_stored_run_with_least_continues(name):
    expected = json.loads((RELEASED / "least.json").read_text())
    source = js.open(RELEASED / name)
    assert column(take(js.Loader(source, batch_size=4, shuffle=True), 3, expected["state"])) == expected["ids"]
    if name.endswith("manifest"):
        assert source.block_sizes.tolist() == expected["block_sizes"]
        assert view_of(source).expansion == expected["expansion"] > 1
