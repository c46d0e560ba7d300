"""`layout="by_source"`: the same laws and shares, with each block on about one host."""

import os
import re
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxshard as js
from jaxshard._loader.job import Job
from jaxshard._plan.mixture import Blend
from jaxshard.analysis import _forecast
from jaxshard.shuffle import Global, Stratified
from support import Noise, assert_same, column, host, job, numbers, state_after, take, write_parquet

SOURCES = {"c": numbers(70, 2000), "a": numbers(150), "b": numbers(33, 1000)}


def test_the_order_is_pinned():
    mixture = js.Mixture(SOURCES, {"a": 5, "b": 3, "c": 4}, layout="by_source")
    loader = js.Loader(mixture, batch_size=10, shuffle=Stratified(2), seed=1)
    assert [loader.read(step)["id"].tolist() for step in (0, 1, 25)] == [
        [62, 43, 125, 105, 1006, 1028, 1025, 2026, 2012, 2039],
        [20, 17, 90, 75, 1013, 1009, 2022, 2049, 2048, 2050],
        [46, 29, 50, 134, 1007, 1029, 2028, 2006, 2043, 2067],
    ]
    sizes = (700_001, 200_003, 0, 50_021, 99_991)
    sources, cursors = Blend([(0, sizes)], layout="by_source").deal(10**12 + np.arange(8))
    assert sources.tolist() == [1, 0, 0, 4, 0, 0, 1, 0]
    assert cursors[:3].tolist() == [190476145125, 666657460458, 666657460459]


@settings(max_examples=40)
@given(st.lists(st.integers(0, 2**46) | st.integers(0, 30), min_size=1, max_size=30).filter(any), st.integers(0, 2**48))
def test_every_source_keeps_its_share(shares, position):
    blend, period = Blend([(0, tuple(shares))], layout="by_source"), sum(shares)
    counts = blend.phase(position).cursors_at(position).tolist()
    for place, (source, cursor) in enumerate(zip(*blend.deal(position + np.arange(200)), strict=True), position):
        assert all(abs(n * period - place * share) < 3 * period for n, share in zip(counts, shares, strict=True))
        assert cursor == counts[source]
        counts[source] += 1
    assert blend.phase(0).cursors_at(2 * period).tolist() == [2 * share for share in shares]


@pytest.mark.parametrize("shuffle", [False, {"a": Stratified(8), "b": Global(), "c": Stratified(2)}])
def test_the_laws_hold(shuffle):
    mixture = js.Mixture(SOURCES, layout="by_source")
    options = {"batch_size": 24, "shuffle": shuffle, "epochs": 2, "transforms": [Noise()], "threads": 1}
    batches = job(mixture, 1, **options)
    assert sorted(column(batches)) == sorted([*range(150), *range(1000, 1033), *range(2000, 2070)] * 2)
    assert all((np.diff(batch["id"] // 1000) >= 0).all() for batch in batches)
    assert_same(job(mixture, 8, **options), batches)
    for step in (9, len(batches) - 1):
        state = state_after(js.Loader(mixture, **options), step)
        assert (state["version"], state["mixture"]["layout"]) == (3, "by_source")
        assert_same(job(mixture, 3, None, state, **options), batches[step:])


@pytest.mark.slow
@pytest.mark.usefixtures("warm_workers")
def test_packed_sources_on_hosts_and_workers_that_get_none_of_one(tmp_path):
    pq.write_table(pa.table({"t": [[n] * 3 for n in range(1, 201)]}), tmp_path / "t.parquet", row_group_size=20)
    rows = js.Packed(js.open(tmp_path / "t.parquet"), "t", length=6)
    staged = {0: {"a": 1, "b": 1, "c": 0}, 50: {"a": 0, "b": 1, "c": 3}}
    mixture = js.Mixture(dict.fromkeys("abc", rows), staged, layout="by_source")
    options = {"batch_size": 32, "shuffle": {"a": Stratified(2), "b": Global(), "c": False}}
    expected = job(mixture, 1, **options)
    assert_same(job(mixture, 4, **options), expected)
    assert_same(job(mixture, 1, processes=2, **options), expected)


def test_a_run_may_change_its_layout(caplog):
    def loader(weights, layout):
        return js.Loader(js.Mixture(SOURCES, weights, layout=layout), batch_size=10, shuffle=True)

    state = state_after(loader(None, "spread"), 7)
    with pytest.raises(js.Error, match=r"another layout: 'spread'.*weights='remaining'"):
        take(loader(None, "by_source"), state=state)
    ids = column(take(loader(None, "spread"), 7) + take(loader("remaining", "by_source"), state=state))
    assert sorted(ids) == [*range(150), *range(1000, 1033), *range(2000, 2070)]
    assert "At position 70 the layout changes from 'spread' to 'by_source'" in caplog.text
    with pytest.raises(js.Error, match="Did you mean 'by_source'"):
        loader(None, "source")


def planned(mixture, lanes, batch_size, steps):
    """The records of the first steps, by step and row."""
    plan = Job(mixture, Stratified(lanes), 0, batch_size, None, pad=True)
    return plan.ids(plan.stream.rows(0, steps, np.arange(batch_size))).reshape(steps, -1)


@pytest.mark.slow
@pytest.mark.parametrize("weights", [np.ones(30), np.random.default_rng(0).permutation(1 / np.arange(1, 31))])
def test_a_block_of_30_sources_goes_to_about_one_of_32_hosts(weights):
    class Blocks(list):
        block_sizes = (128,) * 333

    sources = dict.fromkeys([f"{n:02}" for n in range(30)], Blocks(range(128 * 333)))

    def hosts_of_a_block(layout):
        records = planned(js.Mixture(sources, dict(zip(sources, weights, strict=True)), layout=layout), 32, 1024, 150)
        shares = np.array([np.bincount(batch // (128 * 333), minlength=30) for batch in records])
        assert np.abs(shares - 1024 * weights / weights.sum()).max() < 2.5
        return len(np.unique(records // 128 * 32 + np.arange(1024) // 32)) / len(np.unique(records // 128))

    assert hosts_of_a_block("by_source") < 1.3 < 2 < hosts_of_a_block("spread")


def test_the_forecast_allows_for_hosts_that_it_does_not_follow(tmp_path, monkeypatch):
    """Those are the even ones. The first has two sources, whose blocks are small, and so more of them."""
    sizes = {"a": (1_600, 20), "b": (1_600, 20), "c": (48_000, 200)}
    sources = {name: js.open(write_parquet(tmp_path / name, [size], group)) for name, (size, group) in sizes.items()}
    mixture = js.Mixture(sources, layout="by_source")
    blocks = np.concatenate([np.arange(size) // group + 1000 * n for n, (size, group) in enumerate(sizes.values())])
    visits = np.unique(blocks[planned(mixture, 16, 2048, 25)] * 16 + np.arange(2048) // 128)

    monkeypatch.setattr(_forecast, "_WHOLE_COST", 1)
    monkeypatch.setattr(_forecast, "_STRETCH_COST", 1)
    forecast = js.analysis.forecast(mixture, Stratified(16), batch_size=2048, hosts=16, read_ahead=0)
    assert forecast.sampled
    assert forecast.peak_blocks >= 32
    assert forecast.blocks_read == pytest.approx(len(visits), rel=0.25)


def test_the_advice_names_the_layout(tmp_path):
    pq.write_table(pa.table({"x": np.arange(2**18)}), tmp_path / "0.parquet", row_group_size=2**12)
    for number in range(1, 32):
        os.link(tmp_path / "0.parquet", tmp_path / f"{number}.parquet")
    sources = dict.fromkeys("abcdefg", js.open(tmp_path))

    def told(lanes, hosts, **options):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            js.Loader(
                js.Mixture(sources, **options), batch_size=1024, shuffle=Stratified(lanes), sharding=host(0, hosts)
            )
        return " ".join(str(each.message) for each in caught)

    assert re.search(r"about 2\.\d of the 32 hosts.*layout='by_source'.*it is 1\.[0-4]", told(32, 32, layout="spread"))
    assert "layout" not in told(32, 1, layout="spread") + told(128, 2, layout="spread") + told(
        32, 32, layout="by_source"
    )
    assert "Use at least 32 lanes" in told(8, 32, layout="spread")
    assert "Use at least" not in told(8, 32, layout="by_source")


def test_the_memory_check_covers_later_weights(tmp_path):
    for name, floats in [("narrow", 1), ("wide", 1000)]:
        values = pa.FixedSizeListArray.from_arrays(np.zeros(1280 * floats), floats)
        pq.write_table(pa.table({"x": values}), tmp_path / f"{name}.parquet", row_group_size=10)
    sources = {name: js.open(tmp_path / f"{name}.parquet") for name in ("narrow", "wide")}
    options = {"batch_size": 256, "shuffle": Stratified(32), "sharding": host(0, 4), "memory": "500KB", "ragged": "x"}
    first = {"narrow": 1, "wide": 1}  # The first host has none of the wide rows.
    with warnings.catch_warnings(action="ignore"):
        js.Loader(js.Mixture(sources, first, layout="by_source"), **options)
        later = js.Mixture(sources, {0: first, 1000: {"narrow": 0, "wide": 1}}, layout="by_source")
        with pytest.raises(js.Error, match=r"blocks open on this host.*pass shuffle="):
            js.Loader(later, **options)
