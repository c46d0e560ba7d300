"""`weighted`: its counts against exact fractions, its statistics, and the ids that name its draws."""

import json
import math
import pickle
import tracemalloc
from fractions import Fraction

import grain
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxshard as js
from jaxshard._cli.show import show
from jaxshard._loader.permuted import _Permuted
from jaxshard.shuffle import Block, Global, Stratified
from support import Noise, assert_same, column, host, job, numbers, schedules, state_after, take, write_parquet


class InBlocks(list):
    def __init__(self, sizes):
        super().__init__({"id": number} for number in range(sum(sizes)))
        self.block_sizes = sizes


def draws(weighted, epochs):
    """By epoch, the drawn records' own ids."""
    loader = js.Loader(weighted, batch_size=len(weighted) * epochs, epochs=epochs, threads=1)
    return loader.read(0)["id"].reshape(epochs, -1)


def counts(drawn, records):
    return np.stack([np.bincount(epoch, minlength=records) for epoch in drawn])


@pytest.mark.slow
@settings(max_examples=30)
@given(st.data())
def test_each_record_comes_the_floor_or_the_ceiling_of_its_share(data):
    sizes = data.draw(st.lists(st.integers(1, 9), min_size=1, max_size=9))
    weight = st.sampled_from([0, 1, 1, 0.1, 3, 1e-300, 1e300]) | st.floats(0, 50)
    weights = data.draw(st.lists(weight, min_size=sum(sizes), max_size=sum(sizes)).filter(any))
    length = data.draw(st.none() | st.integers(1, 150))
    weighted = pickle.loads(pickle.dumps(js.open(InBlocks(sizes)).weighted(weights, length=length)))
    assert len(weighted) == (length or len(weights))
    assert weighted.block_sizes.min() > 0
    batches = take(js.Loader(weighted, batch_size=len(weighted), epochs=3, shuffle=data.draw(schedules), threads=1))
    found = counts([batch["id"] for batch in batches], len(weights))
    total = sum(map(Fraction, weights))
    for record, each in enumerate(weights):
        share = Fraction(each) * len(weighted) / total
        assert math.floor(share) <= found[:, record].min() <= found[:, record].max() <= math.ceil(share)


@pytest.mark.slow
@pytest.mark.parametrize("length", [7, 300])
def test_the_draw_is_unbiased_even_in_blocks_whose_share_is_below_one_record(tmp_path, length):
    weights = np.random.default_rng(0).random(200) * np.repeat([1, 0.01, 0.003, 2, 0.01], 40)
    shares = weights / weights.sum() * length
    epochs = 400
    weighted = js.open(write_parquet(tmp_path, [200])).weighted(weights, length=length)
    found = counts(draws(weighted, epochs), 200)
    for group in (1, 10, 40):  # Records, blocks, and runs of blocks.
        errors = (found.mean(0) - shares).reshape(-1, group).sum(1)
        variances = (shares % 1 * (1 - shares % 1)).reshape(-1, group).sum(1)  # Of independent draws.
        assert (np.abs(errors) < 4 * np.sqrt(variances / epochs) + 2 / epochs).all()


@pytest.mark.parametrize("sizes", [[1000] * 2, [1] * 2000], ids=["blocks", "single records"])
@pytest.mark.parametrize("period", [2, 10])
def test_labels_that_repeat_do_not_alias(sizes, period):
    drawn = draws(js.open(InBlocks(sizes)).weighted(np.ones(2000), length=2000 // period), 10)
    each = 2000 / period**2
    assert np.abs(counts(drawn % period, period) - each).max() < 4.5 * math.sqrt(each)
    found = counts(drawn, 2000)
    for left, right in [
        (found[:, 1:], found[:, :-1]),
        (found[:, period:], found[:, :-period]),
        (found[1:], found[:-1]),
    ]:
        assert abs(np.corrcoef(left.ravel(), right.ravel())[0, 1]) < 0.04


@pytest.mark.parametrize("shuffle", [False, Global(), Stratified(4), Block(100)])
def test_repeats_are_spread_and_augmented_apart(shuffle):
    weighted = numbers(100).weighted(np.arange(100) % 2 + 1, length=3000)
    (batch,) = take(js.Loader(weighted, batch_size=3000, shuffle=shuffle, transforms=[Noise()]))
    assert len(set(batch["noise"].tolist())) == 3000
    order = np.concatenate([b["id"] for b in take(js.Loader(weighted, batch_size=100, shuffle=shuffle))])
    assert counts(order.reshape(2, -1), 100).min() >= 2


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return js.open(write_parquet(tmp_path_factory.mktemp("rows"), [40, 50], group=7))


@pytest.fixture(scope="module")
def weighted(source):
    return source.weighted(np.random.default_rng(1).random(90) ** 3, length=30)


@pytest.mark.slow
@pytest.mark.usefixtures("warm_workers")
@pytest.mark.parametrize("mixed", [False, True])
def test_ids_name_the_record_that_was_drawn(source, weighted, mixed):
    data = js.Mixture({"b": source.select(range(5)), "w": weighted, "a": source.select([8])}) if mixed else weighted
    options = {"batch_size": 8, "shuffle": Stratified(2), "epochs": 4, "transforms": [Noise()]}
    loader = js.Loader(data, **options)
    batches = job(data, 1, **options)
    ids = [n for step in range(len(loader)) for n in loader.records(step).tolist() if n >= 0]
    assert [data[n]["id"] for n in ids] == column(batches)
    places = [(place.file, place.index) for place in map(data.locate, ids)]
    assert places == [(place.file, place.index) for place in map(source.locate, column(batches))]
    assert len(set(column(batches))) > 36
    assert_same([loader.read(11)], batches[11:12])
    assert_same(job(data, 4, None, state_after(loader, 6), **options), batches[6:])
    if mixed:
        assert_same(job(data, 1, processes=2, **options), batches)
        for missing in (-1, 36, 71):
            with pytest.raises(js.Error, match="no record"):
                data.locate(missing)


def test_the_sampler_show_and_errors_name_the_record_that_was_drawn(source, weighted):
    options = {"batch_size": 10, "shuffle": Global()}
    drawn = column(take(js.Loader(weighted, epochs=3, **options)))
    sampler = js.IndexSampler(weighted, num_epochs=3, shard_options=host(0, 1), **options)
    assert [record["id"] for record in grain.DataLoader(data_source=weighted, sampler=sampler)] == drawn

    class Target:
        arguments = options | {"epochs": 3}
        is_config = True
        need = arguments.get

    Target.source = weighted
    shown = show(Target, 7, None, False).data["records"]
    assert [record["index"] for record in shown] == [source.locate(n).index for n in drawn[70:80]]

    late = next(n for n in drawn[30:] if n not in drawn[:30])
    with pytest.raises(js.Error) as raised:
        take(js.Loader(weighted, epochs=3, transforms=[lambda record: 1 // (record["id"] - late)], **options))
    assert f"Cannot load {source.locate(late)}:" in str(raised.value)


def test_other_weights_are_other_data(source):
    state = json.loads(json.dumps(state_after(js.Loader(source.weighted([1] * 90), batch_size=9), 2)))
    assert column(take(js.Loader(source.weighted([0.3] * 90), batch_size=9), 1, state)) == list(range(18, 27))
    with pytest.raises(js.Error, match="data"):
        take(js.Loader(source.weighted([1] * 88 + [0.5, 1.5]), batch_size=9), 1, state)


def test_views_under_it_and_the_lab(source, weighted, tmp_path):
    packed = js.Packed(js.ArraySource({"t": np.arange(12).reshape(4, 3)}), "t", length=4)
    assert [row["t"][0] for row in packed.weighted([0, 2, 1])] == [4, 4, 8]
    windows = source.select(range(10, 14)).windows({"id": [0, 1]})
    assert [row["id"].tolist() for row in windows.weighted([1, 0, 0, 1], length=2)] == [[10, 11], [13, 13]]
    assert [row["id"] for row in js.write(weighted, tmp_path / "out")] == [row["id"] for row in weighted]
    mixture = js.Mixture({"w": weighted, "s": source}, {"w": 9, "s": 1})
    assert js.analysis.compare(mixture, [Global()], batch_size=10, field="id").rows[0][1].blocks_read <= 14


@pytest.mark.parametrize(
    "use",
    [
        lambda weighted: js.Packed(weighted, "x", length=4),
        lambda weighted: weighted.windows({"id": [0, 1]}),
        lambda weighted: weighted.split({"a": 0.5, "b": 0.5}),
        lambda weighted: weighted.select([0]),
        lambda weighted: weighted.weighted([1] * 30),
    ],
)
def test_what_would_freeze_a_draw_is_refused(weighted, use):
    with pytest.raises(js.Error, match="other records in each epoch"):
        use(weighted)


def test_blocks_are_read_about_once(tmp_path):
    table = pa.table({"id": np.arange(20_000)})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=50)
    weighted = js.open(tmp_path).weighted(np.random.default_rng(0).pareto(2, 20_000))
    with iter(js.Loader(weighted, batch_size=500, shuffle=Stratified(4), memory=table.nbytes // 8)) as batches:
        list(batches)
        assert 400 <= batches.stats().blocks_read <= 400 * 1.2


def test_permuted_blocks_give_each_epochs_draw(tmp_path, monkeypatch):
    pq.write_table(pa.table({"id": np.arange(30_000)}), tmp_path / "a.parquet", row_group_size=5000)
    weighted = js.open(tmp_path).weighted(np.random.default_rng(0).random(30_000))
    read, taken = _Permuted.read_block, []
    monkeypatch.setattr(_Permuted, "read_block", lambda self, block: taken.append(block) or read(self, block))
    loader = js.Loader(weighted, batch_size=7000, shuffle=Stratified(4), epochs=2, remainder="drop")
    ids = np.concatenate([loader.records(step) for step in range(len(loader))])
    assert column(take(loader)) == [record["id"] for record in weighted.__getitems__(ids)]
    assert taken


@pytest.mark.parametrize(
    ("weights", "length", "message"),
    [
        ([1, -2, -3], None, "record 1 is -2"),
        ([1, 1, math.nan], None, "record 2 is nan"),
        ([math.inf, 1, 1], None, "record 0 is inf"),
        (np.ma.masked_array([1, 1, 1], [0, 1, 0]), None, "record 1 is nan"),
        ([1, None, 1], None, "record 1 must be a number"),
        ([1, "2", 1], None, "record 1 must be a number"),
        ([1, [2, 3], 1], None, "record 1 must be a number"),
        ([1, 1j, 1], None, "record 1 must be a number"),
        ([0, 0, 0], None, "None of the 3 weights"),
        ([1, 1], None, "2 numbers, but the source has 3"),
        (np.ones((3, 1)), None, r"shape \(3, 1\)"),
        ({0: 1, 1: 1, 2: 1}, None, "not dict"),
        ("weight", None, "not str"),
        ([1, 1, 1], 0, "length"),
        ([1, 1, 1], 10**12, "length"),
    ],
)
def test_bad_arguments(weights, length, message):
    with pytest.raises(js.Error, match=message):
        numbers(3).weighted(weights, length=length)


def test_weights_as_users_hold_them():
    kinds = [
        (2, 0, 1),
        iter([2, 0, 1]),
        np.float16([2, 0, 1]),
        pa.array([2, 0, 1]),
        [Fraction(2, 7), 0, Fraction(1, 7)],
    ]
    assert {repr(numbers(3).weighted(weights)) for weights in kinds} == {repr(numbers(3).weighted([2, 0, 1]))}
    assert [row["id"] for row in numbers(3).weighted([True, False, True], length=2)] == [0, 2]


def test_the_draw_the_blocks_and_the_identity_never_change():
    weighted = js.open(InBlocks([3, 1, 1, 1, 4, 2, 5])).weighted(np.arange(17) % 5 + 0.1, length=11)
    assert draws(weighted, 3).tolist() == [
        [1, 2, 3, 4, 6, 8, 9, 12, 13, 14, 15],
        [2, 3, 4, 6, 7, 8, 9, 12, 13, 14, 14],
        [1, 3, 4, 4, 6, 8, 9, 11, 13, 14, 14],
    ]
    assert weighted.block_sizes.tolist() == [2, 5, 4]
    assert repr(weighted) == "InBlocks.weighted(records=11, blocks=3, digest='21fe29bf015f3ad8')"
    assert [row["id"] for row in numbers(2).weighted([1, 2], length=6)] == [0, 1, 0, 1, 1, 1]


def test_the_loaders_seed_picks_the_draws():
    weighted = numbers(200).weighted(np.ones(200), length=20)
    loaders = [js.Loader(weighted, batch_size=20, epochs=3, seed=seed, threads=1) for seed in (0, 1, 2, 2**64 - 1)]
    epochs = [frozenset(batch["id"].tolist()) for loader in loaders for batch in take(loader)]
    assert len(set(epochs)) == 12
    assert max(len(one & other) for one in epochs for other in epochs if one is not other) <= 8
    assert epochs[0] == {record["id"] for record in weighted}
    assert [loader.records(0)[0] // 20 for loader in loaders] == [0, 1_296_111, 495_070, 801_040]


@pytest.mark.parametrize("shuffle", [Global(), Stratified(4)])
def test_every_way_of_reading_has_the_seeds_draws(tmp_path, shuffle):
    pq.write_table(pa.table({"id": np.arange(20_000)}), tmp_path / "a.parquet", row_group_size=5000)
    weighted = js.open(tmp_path).weighted(np.random.default_rng(0).random(20_000), length=18_000)
    options = {"batch_size": 9000, "shuffle": shuffle, "seed": 7}
    loader = js.Loader(weighted, epochs=2, **options)
    drawn = column(take(loader))
    ids = np.concatenate([loader.records(step) for step in range(4)])
    assert [record["id"] for record in weighted.__getitems__(ids)] == drawn
    sampler = js.IndexSampler(weighted, num_epochs=2, shard_options=host(0, 1), **options)
    assert [weighted[sampler[index].record_key]["id"] for index in (0, 35_999)] == [drawn[0], drawn[-1]]
    distinct = (len(set(drawn[:9000])) + len(set(drawn[9000:18_000]))) / 2
    assert js.analysis.quality(weighted, field="id", **options).labels_per_batch == distinct


@pytest.mark.parametrize("length", [1, 7, 60, 1001])
def test_a_long_epoch_has_the_draws_of_one_that_is_held(monkeypatch, length):
    rng = np.random.default_rng(length)
    source = js.open(InBlocks([1, 9, 3, 3, 20, 2]))
    weights = rng.random(38) ** 6 * (np.arange(38) // 3 != 4)
    held = draws(source.weighted(weights, length=length), 4)
    monkeypatch.setattr("jaxshard._views.weighted._FEW_SLOTS", 0)
    monkeypatch.setattr("jaxshard._views.weighted._MOST_REPEATS", 0)
    np.testing.assert_array_equal(draws(source.weighted(weights, length=length), 4), held)


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_long_epoch_of_few_records_takes_little_memory(shuffle):
    tracemalloc.start()
    try:
        weighted = numbers(9).weighted([1] * 8 + [0], length=2**26)
        (batch,) = take(js.Loader(weighted, batch_size=256, shuffle=shuffle), 1)
        assert tracemalloc.get_traced_memory()[1] < 50 << 20
    finally:
        tracemalloc.stop()
    assert set(batch["id"].tolist()) == set(range(8))
