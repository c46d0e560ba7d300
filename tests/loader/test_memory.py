"""`memory` changes how fast batches come and how often blocks are read, and never the batches."""

import gc
import re
import threading
import time
import warnings
import weakref

import numpy as np
import pytest

import jaxshard as js
from jaxshard._loader import memory, reader
from jaxshard.shuffle import Block, Buffer, Global, Stratified
from support import Noise, assert_same, column, host, job, state_after, take, write_parquet

pytestmark = pytest.mark.filterwarnings("ignore:With Stratified")
ROW = 4 * 500 + 8  # Bytes.
TOTAL = 4096 * ROW


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """32 blocks."""
    return js.open(write_parquet(tmp_path_factory.mktemp("wide"), [4096], 128, width=500), fields=["id", "x"])


@pytest.fixture
def default_memory(monkeypatch):
    """Sets this process's share of the default, and forgets the loaders of other tests."""
    monkeypatch.setattr(memory, "_sharing", weakref.WeakSet())
    monkeypatch.setattr(memory, "_claims", weakref.WeakKeyDictionary())
    return lambda size: monkeypatch.setattr(memory, "default_memory", lambda: size)


def run(source, **options):
    """Returns the batches, the statistics and the warnings of a run."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "With Stratified")
        with iter(js.Loader(source, **options)) as batches:
            return list(batches), batches.stats(), [str(each.message) for each in caught]


@pytest.mark.slow
@pytest.mark.parametrize(("share", "most_reads"), [(2, 5), (4, 10)])
def test_the_default_shuffle_runs_in_too_little_memory_at_the_cost_that_it_names(source, share, most_reads):
    options = {"batch_size": 16, "shuffle": True, "threads": 2}
    expected, _, told = run(source, **options)
    assert not told
    batches, stats, [warning] = run(source, memory=TOTAL // share, **options)
    assert_same(batches, expected)
    assert stats.peak_cache_bytes <= TOTAL // share
    assert stats.blocks_read <= most_reads * 32
    named = int(re.search(r"order stays the same, and each block is read about (\d+) times", warning)[1])
    assert stats.blocks_read / 32 == pytest.approx(named, rel=0.35)
    forecast = js.analysis.forecast(source, batch_size=16, memory=TOTAL // share, threads=2)
    assert not forecast.fits
    assert forecast.blocks_read == pytest.approx(stats.blocks_read, rel=0.35)


@pytest.mark.slow
def test_a_block_that_is_larger_than_memory_is_no_reason_to_refuse_the_default_shuffle(source):
    loader = js.Loader(source, batch_size=8, shuffle=True, memory="100kB")
    with pytest.warns(UserWarning, match="passes that limit while it is read"):
        batches = take(loader, 3)
    assert column(batches) == np.concatenate([loader.records(step) for step in range(3)]).tolist()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The order needs")
@pytest.mark.parametrize("shuffle", [Stratified(16), Global(), Block(1500), Buffer(900)], ids=repr)
def test_excerpts_give_the_batches_of_whole_blocks(source, default_memory, shuffle):
    mixture = js.Mixture({"all": source, "some": source.select(range(3, 4000, 7))})
    options = {"batch_size": 60, "shuffle": shuffle, "epochs": 2, "transforms": [Noise()]}
    state = state_after(js.Loader(mixture, **options), 50)
    expected = job(mixture, 1, state=state, **options)
    default_memory(TOTAL // 5)  # A schedule that the whole default would hold is not refused for a share of it.
    assert_same(job(mixture, 2, state=state, **options), expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The order needs")
def test_the_sampler_holds_excerpts_too(source, monkeypatch):
    reads, load = [], type(source._view).read_block
    source = js.open([file.name for file in source._view.origin.files], fields=["id", "x"])
    monkeypatch.setattr(source._block_cache, "_recent", type(source._block_cache._recent)(0))
    monkeypatch.setattr(type(source._view), "read_block", lambda *given: (reads.append(1), load(*given))[1])
    sampler = js.IndexSampler(source, shuffle=True, num_epochs=1, memory=TOTAL // 2)
    keys = [sampler[index].record_key for index in range(0, 4096, 1000)]  # These are seeks.
    assert not reads
    assert [source[sampler[index].record_key]["id"] for index in range(4096)][::1000] == keys
    assert 32 < len(reads) <= 4 * 32
    del sampler
    gc.collect()
    assert not source._block_cache._excerpts


class Runs(js.Format):
    """Each byte of the file stands for a record of a thousand such bytes, except in the first block."""

    suffixes = (".runs",)

    def index(self, file):
        return {"block_sizes": [256] * (file.seek(0, 2) // 256)}

    def read(self, file, index, block, fields):
        file.seek(256 * block)
        values = np.frombuffer(file.read(256), np.uint8)
        return {"id": 256 * block + np.arange(256), "x": [bytes([value]) * (1000 if block else 1) for value in values]}


@pytest.mark.slow
def test_blocks_count_by_what_they_take_once_read(tmp_path):
    (tmp_path / "a.runs").write_bytes(bytes(range(256)) * 32)
    source = js.open(tmp_path, format=Runs())
    options = {"batch_size": 32, "shuffle": True, "threads": 2}
    batches, stats, [warning] = run(source, memory="4MB", **options)
    assert_same(batches, run(source, **options)[0])
    assert re.search(r"The blocks in use on this host take [78]\.\d MiB", warning)
    assert stats.peak_cache_bytes <= 4_000_000
    assert stats.blocks_read <= 6 * 32


@pytest.mark.slow
def test_blocks_that_outgrow_memory_in_mid_run_are_not_read_for_every_step(source):
    scattered = source.select(np.concatenate([np.arange(3000), np.random.default_rng(0).permutation(4096)[:2000]]))
    batches, stats, [warning] = run(scattered, batch_size=40, memory=TOTAL // 3, threads=2)
    assert column(batches) == [record["id"] for record in scattered]
    assert "The blocks in use" in warning
    assert stats.blocks_read < 50 * 20 / 3  # Each of the last 50 steps needs over 20 blocks.


@pytest.mark.slow
def test_a_scattered_selection_whose_steps_fit_but_whose_blocks_do_not(source):
    ids = np.random.default_rng(0).permutation(4096)[:1200]
    batches, stats, [warning] = run(source.select(ids), batch_size=4, memory=TOTAL // 3, threads=2)
    assert column(batches) == ids.tolist()
    assert "The blocks in use on this host take 7.8 MiB" in warning
    assert stats.blocks_read < 300  # A cache of recent blocks would miss for two rows in three.


def idle(counter):
    """Returns the count once the loader's threads have stopped raising it."""
    count = None
    while count != (count := counter()):
        time.sleep(0.15)
    return count


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["transforms", "batch_transforms"])
def test_steps_are_made_only_as_far_ahead_as_they_fit(kind):
    """The first records are small, so only what is made later can tell."""
    made = []

    def grow(k):
        made.append(size := 10 if k < 400 else 100_000)
        return bytes(size)

    function = {
        "transforms": lambda r: {"x": grow(r["k"])},
        "batch_transforms": lambda c: {"x": list(map(grow, c["k"]))},
    }
    options = {"batch_size": 4, "memory": "32MB", "threads": 2, kind: [function[kind]]}
    with iter(js.Loader(js.ArraySource({"k": np.arange(20_000)}), **options)) as batches:
        taken = sum(len(value) for _ in range(101) for value in next(batches)["x"])
        assert 400_000 <= idle(lambda: sum(made)) - taken <= 8_000_000


@pytest.mark.slow
def test_chunks_of_long_records_among_short_ones_are_short(tmp_path, monkeypatch):
    (tmp_path / "a.jsonl").write_text('{"t": "short"}\n' * 150_000 + ('{"t": "' + "x" * 100_000 + '"}\n') * 300)
    sizes, lock, steps = [], threading.Lock(), reader.Batcher._steps

    def measured(batcher, chunk, fetched):
        with lock:
            sizes.append(
                sum(len(str(value)) for _, _, columns in fetched for each in columns.values() for value in each)
            )
        return steps(batcher, chunk, fetched)

    monkeypatch.setattr(reader.Batcher, "_steps", measured)
    with iter(js.Loader(js.open(tmp_path), batch_size=4, memory="16MB", threads=2)) as batches:
        batches.skip(149_000 // 4)
        assert sum(len(text) for batch in batches for text in batch["t"]) == 5 * 1000 + 300 * 100_000
    assert max(sizes) < 4_000_000


def shares(*loaders):
    return [loader._settings.memory.share() for loader in loaders]


def test_loaders_share_the_default_by_what_they_can_use(source, default_memory):
    default_memory(whole := 3 * TOTAL)
    options = {"batch_size": 8, "shuffle": True, "sharding": host(0, 1)}
    first = js.Loader(source, **options)
    assert shares(first) == [whole]
    given = js.Loader(source, memory=10 * TOTAL, **options)
    second = js.Loader(source, **options)
    assert shares(first, second, given) == [pytest.approx(2 * TOTAL, rel=0.02)] * 2 + [10 * TOTAL]
    with pytest.warns(UserWarning, match="The order needs"):
        others = [js.Loader(source, **options) for _ in range(4)]
    assert shares(first, second, *others) == [pytest.approx(whole / 6, abs=5)] * 6
    del others, second
    gc.collect()
    with iter(first) as batches:
        next(batches)
        assert shares(js.Loader(source, **options))[0] < 2 * TOTAL  # The running one has claimed its read-ahead too.
    assert shares(first) == [whole]


@pytest.mark.parametrize("lanes", [1, 4, 16])
def test_the_blocks_to_cache_are_those_that_lanes_have_begun_and_not_finished(lanes):
    sizes = np.random.default_rng(lanes).integers(1, 90, 14)
    order = Stratified(lanes).order(sizes, seed=3)
    positions = np.arange(order.records) + order.records
    blocks = np.searchsorted(np.cumsum(sizes), order(positions), "right")
    _, lane, place = order.deal(positions)
    ours = np.arange(lanes)[::2]
    for reached in range(order.records // lanes):
        is_ours = np.isin(lane, ours)
        expected = set(blocks[is_ours & (place <= reached)]) & set(blocks[is_ours & (place >= reached)])
        cached = set(order.blocks_to_cache(order.records + reached * lanes, ours))
        assert cached == expected


def test_many_places_are_found_as_few_are():
    sizes = np.random.default_rng(0).choice([1, 2, 3, 700], 300)
    strip = Stratified(8).order(sizes).strip(0)
    assert (
        strip.pieces(np.arange(sizes.sum())).tolist()
        == np.arange(len(strip.blocks)).repeat(np.diff(strip.bounds)).tolist()
    )


@pytest.mark.slow
@pytest.mark.usefixtures("warm_workers")
def test_worker_processes_hold_excerpts_too(source):
    options = {"batch_size": 64, "shuffle": True, "sharding": host(0, 1)}
    batches, stats, [warning] = run(source, memory=TOTAL // 2, processes=2, **options)
    assert_same(batches, run(source, **options)[0])
    assert "for each of 2 processes" in warning
    assert stats.peak_cache_bytes <= TOTAL // 2
