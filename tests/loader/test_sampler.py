"""`IndexSampler` in a real grain.DataLoader."""

import gc
import itertools
import json
import pickle
import warnings

import grain
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxshard as js
from jaxshard._common.errors import Advice
from jaxshard.shuffle import Buffer, Global, Sliding, Stratified
from servers import Faulty
from support import host, numbers, schedules, take, write_parquet, write_tars


def data_loader(source, sampler, shard=(0, 1), workers=0):
    options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    return grain.DataLoader(
        data_source=source, sampler=sampler, shard_options=host(*shard), worker_count=workers, read_options=options
    )


@pytest.mark.parametrize("schedule", [Global(), Stratified(4), Sliding(20), Buffer(9, 2)], ids=repr)
def test_shards_take_the_schedules_positions_in_turn(tmp_path, schedule):
    source = js.open(write_parquet(tmp_path, [90]))
    sampler = js.IndexSampler(source, shuffle=schedule, seed=4, num_epochs=2)
    expected = schedule.order(source.block_sizes, 4)(np.arange(180))
    for index in range(3):
        assert [record["id"] for record in data_loader(source, sampler, (index, 3))] == expected[index::3].tolist()


@pytest.mark.slow
@pytest.mark.usefixtures("warm_workers")
@pytest.mark.filterwarnings("ignore")  # Grain's workers leave pipes and shared memory to the garbage collector.
def test_workers_and_grains_checkpoints(tmp_path):
    source = js.open(write_parquet(tmp_path, [60]), fields=["id"])

    def run(seed=0, workers=2):
        return iter(
            data_loader(source, js.IndexSampler(source, shuffle=True, seed=seed, num_epochs=1), workers=workers)
        )

    records = run()
    first, state, rest = list(itertools.islice(records, 25)), records.get_state(), list(records)
    assert sorted(record["id"] for record in first + rest) == list(range(60))
    resumed = run()
    resumed.set_state(state)
    assert list(resumed) == rest
    with pytest.raises(ValueError, match="Sampler in checkpoint does not match"):
        run(seed=1).set_state(state)


def test_each_record_has_a_generator_of_its_own():
    samplers = [js.IndexSampler(numbers(5), shuffle=True, seed=seed, num_epochs=2) for seed in (0, 1)]
    assert len({sampler[n].rng.random() for sampler in samplers * 2 for n in range(10)}) == 20
    with pytest.raises(IndexError):
        samplers[0][10]


def batched(source, shard, workers=0, *, batch_size, memory=None, **order):
    sampler = js.IndexSampler(
        source, batch_size=batch_size, shard_options=host(*shard), worker_count=workers, memory=memory, **order
    )
    operations = [grain.transforms.Batch(batch_size // shard[1])]
    return grain.DataLoader(
        data_source=source, sampler=sampler, operations=operations, shard_options=host(*shard), worker_count=workers
    )


def loaders_ids(source, shard, *, num_epochs, **options):
    return ids(take(js.Loader(source, sharding=host(*shard), epochs=num_epochs, remainder="drop", **options)))


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return js.open(write_parquet(tmp_path_factory.mktemp("table"), [70, 33], group=7), fields=["id"])


@pytest.mark.slow
@settings(max_examples=25)
@given(schedules, st.sampled_from([1, 2, 3, 6]), st.integers(1, 5), st.integers(1, 3), st.booleans())
def test_each_host_gets_the_loaders_rows(table, schedule, hosts, rows, epochs, split):
    source = table.split({"a": 0.7, "b": 0.3})["a"] if split else table
    options = {"batch_size": 6 * rows, "shuffle": schedule, "seed": rows, "num_epochs": epochs}
    for index in {0, hosts - 1}:
        assert ids(batched(source, (index, hosts), **options)) == loaders_ids(source, (index, hosts), **options)


@pytest.mark.slow
@pytest.mark.usefixtures("warm_workers")
@pytest.mark.filterwarnings("ignore")  # Grain's workers leave pipes and shared memory to the garbage collector.
def test_workers_give_the_loaders_rows_and_resume_even_in_an_incomplete_turn(table):
    options = {"batch_size": 14, "shuffle": Stratified(4), "num_epochs": 1}
    expected = loaders_ids(table, (1, 2), **options)
    assert len(expected) == 7
    batches = iter(batched(table, (1, 2), 2, **options))
    first, state = ids(itertools.islice(batches, 5)), batches.get_state()
    assert first + ids(batches) == expected
    resumed = iter(batched(table, (1, 2), 2, **options))
    resumed.set_state(state)
    assert ids(resumed) == expected[5:]


@pytest.mark.parametrize(("shard", "batch_size"), [((0, 4), 12), ((0, 1), 12), ((1, 2), 12), ((0, 2), 24)])
def test_a_restore_on_other_hosts_is_refused(table, shard, batch_size):
    batches = iter(batched(table, (0, 2), batch_size=12, shuffle=True))
    next(batches)
    with pytest.raises(ValueError, match="Sampler in checkpoint does not match"):
        iter(batched(table, shard, batch_size=batch_size, shuffle=True)).set_state(batches.get_state())


def unbatched(shard):
    source = js.ArraySource({"id": np.arange(24)})
    return iter(data_loader(source, js.IndexSampler(source, shuffle=Global(), num_epochs=1), shard))


@pytest.mark.parametrize("saved", [(0, 1), (1, 4)])
def test_without_batch_size_a_restore_on_other_hosts_is_refused_too(saved):
    records = unbatched(saved)
    next(records)
    state = records.get_state()
    for shard in {(0, 1), (0, 4), (1, 2), (1, 4)} - {saved}:
        with pytest.raises(ValueError, match=f"(?s)host={saved[0]} of {saved[1]}.*host={shard[0]} of {shard[1]}"):
            unbatched(shard).set_state(state)
    resumed = unbatched(saved)
    resumed.set_state(state)
    assert list(resumed) == list(records)


def test_a_checkpoint_that_does_not_name_its_host_goes_on():
    """As release 0.2.0 stored it, with the records that it gave next."""
    data = "{'records': 24, 'blocks': 1, 'digest': '950c3f8b00dbbdcc089d355c62e17671'}"
    state = {
        "version": 2,
        "last_seen_indices": {"0": 5},
        "last_worker_index": -1,
        "worker_count": 0,
        "sampler": f"IndexSampler({data}, shuffle=Global(), seed=0)",
        "data_source": "ArraySource(records=24, blocks=1, digest='868c2f4a1e9bf3cd')",
    }
    records = unbatched((1, 4))
    records.set_state(json.dumps(state).encode())
    assert [record["id"] for record in records] == [14, 19, 20, 8]


def test_a_random_map_draws_as_in_grains_own_epochs():
    source = grain.MapDataset.source([0, 1, 2]).random_map(lambda n, rng: (n, rng.random()), seed=0)
    assert list(data_loader(source, js.IndexSampler(source, num_epochs=3))) == list(source.repeat(3))
    for frozen in (source.shuffle(0), js.open(source)):
        with pytest.raises(js.Error, match="would draw the same in every epoch"):
            js.IndexSampler(frozen)


@pytest.fixture
def small_cache(monkeypatch):
    """`source[i]` keeps one block of its own accord, as it does when blocks are huge."""
    monkeypatch.setattr("jaxshard._views.source._RECENT_BYTES", 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "schedule"),
    [("tar", Stratified(4)), *(("parquet", s) for s in [Stratified(4), Sliding(100, 2), Buffer(50, 2), Global()])],
    ids=repr,
)
def test_an_epoch_reads_about_what_the_loader_reads(tmp_path, small_cache, format, schedule):
    if format == "parquet":
        write_parquet(tmp_path, [400, 400], group=25, width=200)
    else:
        write_tars(tmp_path, [25] * 32, payload=800)
    with Faulty(tmp_path) as server:
        source = js.open([f"{server.url}/{path.name}" for path in sorted(tmp_path.iterdir())])

        def bytes_read(batches):
            before = server.bytes
            assert sum(1 for _ in batches) == 25
            return server.bytes - before

        options = {"batch_size": 32, "shuffle": schedule}
        ours = bytes_read(js.Loader(source, sharding=host(1, 2), **options))
        assert 0 < bytes_read(batched(source, (1, 2), num_epochs=1, **options)) <= 1.3 * ours
        whole = bytes_read(js.Loader(source, **options))
        sampler = js.IndexSampler(source, shuffle=schedule, num_epochs=1)
        operations = [grain.transforms.Batch(32)]
        plain = grain.DataLoader(data_source=source, sampler=sampler, operations=operations, shard_options=host(0, 1))
        assert 0 < bytes_read(plain) <= 1.3 * whole


@pytest.mark.slow
def test_only_the_open_blocks_are_held_and_only_while_the_sampler_lives(tmp_path, small_cache):
    source = js.open(write_parquet(tmp_path, [4000], group=50))
    source, sampler = pickle.loads(pickle.dumps((source, js.IndexSampler(source, shuffle=Stratified(4), num_epochs=1))))
    loaded, held = source._block_cache._loads, []
    for index in range(4000):
        source[sampler[index].record_key]
        held.append(len(loaded))
    assert 4 <= max(held) <= 12
    assert source._block_cache.evictions == 0
    del sampler
    gc.collect()
    assert not loaded


def test_open_blocks_that_cannot_fit_are_named_up_front(tmp_path, monkeypatch):
    source = js.open(write_parquet(tmp_path, [4000], group=50, width=100))
    with pytest.raises(js.Error, match=r"Global\(\) keeps 80 blocks open.*Raise memory="):
        js.IndexSampler(source, shuffle=Global(), memory="200kB")
    monkeypatch.setattr("jaxshard._loader.memory.default_memory", lambda: 200_000)
    monkeypatch.setattr("jaxshard._loader.memory.most_default_memory", lambda: 200_000)
    with pytest.warns(Advice, match="keeps 80 blocks open"):
        assert len(js.IndexSampler(source, shuffle=Global(), num_epochs=1)) == 4000


@pytest.mark.slow
def test_random_access_that_thrashes_warns_once_and_reading_in_order_does_not(tmp_path, small_cache):
    write_parquet(tmp_path, [2000], group=50)
    for order, count in [(range(2000), 0), (np.random.default_rng(0).permutation(2000)[:400], 1)]:
        source = js.open(tmp_path)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert [source[index]["id"] for index in order] == list(order)
        assert ["js.IndexSampler" in str(each.message) for each in caught] == [True] * count


def test_mistakes_in_sharing_are_named(table):
    with pytest.raises(js.Error, match="needs batch_size"):
        js.IndexSampler(table, shard_options=host(0, 2))
    with pytest.raises(js.Error, match="does not divide over 5 hosts"):
        js.IndexSampler(table, batch_size=12, shard_options=host(0, 5))
    for options in ({"shard_options": host(0, 2)}, {"worker_count": 2}):
        with pytest.raises(js.Error, match="same shard_options and worker_count"):
            data_loader(table, js.IndexSampler(table, num_epochs=1, batch_size=12, **options))
    with pytest.raises(js.Error, match="same shard_options and worker_count"):
        data_loader(table, js.IndexSampler(table, num_epochs=1, batch_size=12), (0, 2))


def test_workers_that_it_is_not_told_of_share_the_default_memory(tmp_path, small_cache, monkeypatch):
    monkeypatch.setattr("jaxshard._loader.memory.default_memory", lambda: 2_000_000)
    monkeypatch.setattr("jaxshard._sampler.cores", lambda: 8)
    source = js.open(write_parquet(tmp_path, [4000], group=50, width=100), fields=["x"])
    source, sampler = pickle.loads(pickle.dumps((source, js.IndexSampler(source, shuffle=Global()))))
    for index in range(200):
        source[sampler[index].record_key]
        assert len(source._block_cache._loads) * 50 * 400 <= 250_000
