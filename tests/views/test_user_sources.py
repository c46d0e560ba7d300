"""Sources of the user's own, and subclasses of ours."""

import hashlib
import tracemalloc

import grain
import numpy as np
import pytest

import jaxshard as js
from jaxshard.shuffle import Stratified
from support import column, job, state_after, take, write_parquet


class Counting:
    calls = 0

    def __init__(self, records, fingerprint=None):
        self.records = records
        self.fingerprint = fingerprint

    def __len__(self):
        return self.records

    def __getitem__(self, index):
        Counting.calls += 1
        return {"id": index, "tokens": [index % 100] * 3}


def test_a_fingerprint_tells_data_of_the_same_length_apart():
    state = state_after(js.Loader(Counting(50, "monday"), batch_size=5), 2)
    assert column(take(js.Loader(Counting(50, lambda: "monday"), batch_size=5), 1, state)) == [10, 11, 12, 13, 14]
    for other in ("tuesday", None):
        with pytest.raises(js.Error, match="other content"):
            take(js.Loader(Counting(50, other), batch_size=5), 1, state)


def released_digest(*parts):
    data = b"".join(len(part).to_bytes(8, "little") + part for part in parts)
    return hashlib.blake2b(data, digest_size=16).hexdigest()


@pytest.mark.slow
@pytest.mark.parametrize("fingerprint", [None, "monday"])
@pytest.mark.parametrize("schedule", [js.shuffle.Global(), Stratified(4)], ids=repr)
@pytest.mark.parametrize("records", [3000, 200_000_001])
def test_a_state_of_version_1_knows_a_source_by_blocks_of_1024(records, schedule, fingerprint):
    sizes = np.diff(np.arange(0, records, 1024), append=records).astype("<i8")
    digest = released_digest(released_digest(b"own").encode(), sizes.tobytes())
    data = {"records": records, "blocks": len(sizes), "digest": digest}
    state = {"version": 1, "position": 2000, "seed": 0, "schedule": repr(schedule), "data": data}
    loader = js.Loader(Counting(records, fingerprint), batch_size=8, shuffle=schedule)
    assert sorted(column(take(loader, 1, state))) == sorted(schedule.order(sizes, 0)(np.arange(2000, 2008)))
    assert (state_after(loader, 0, state) == state | {"version": 3}) == (fingerprint is None)


def test_counts_are_kept_only_under_a_fingerprint(cache):
    def calls(fingerprint):
        before = Counting.calls
        assert len(js.Packed(Counting(300, fingerprint), "tokens", length=9)) == 100
        return Counting.calls - before

    assert [calls(each) for each in (None, None, "monday", "monday", "tuesday")] == [300, 300, 300, 0, 300]


@pytest.mark.slow
def test_a_trillion_records_take_no_memory():
    js.Loader(Counting(1), batch_size=1)
    tracemalloc.start()
    try:
        loader = js.Loader(js.open(Counting(10**12)).split({"a": 0.5, "b": 0.5})["a"], batch_size=4, shuffle=True)
        whole = js.Loader(Counting(10**12), batch_size=4, shuffle=True)
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()
    assert len(loader) == 10**12 // 8
    assert column(take(whole, 1, state_after(whole, 1))) == whole.records(1).tolist()
    with pytest.raises(js.Error, match="the limit is"):
        js.Loader(Counting(2**62 + 1), batch_size=4)


def test_open_gives_an_own_source_the_views():
    source = js.open(Counting(10))
    assert [record["id"] for record in source.select([7, 2])] == [7, 2]
    assert sorted(record["id"] for part in source.split({"a": 0.3, "b": 0.7}).values() for record in part) == [
        *range(10)
    ]
    assert js.open(source) is source
    with pytest.raises(js.Error, match="takes no options"):
        js.open(Counting(10), fields=["id"])


class Doubled(js.ParquetSource):
    def __getitem__(self, index):
        record = super().__getitem__(index)
        return {"id": 2 * record["id"], "x": record["x"]}


@pytest.mark.slow
@pytest.mark.usefixtures("warm_workers")
def test_a_subclass_is_honoured_everywhere_and_its_reads_are_planned(tmp_path):
    source = Doubled(write_parquet(tmp_path, [200]))
    assert [record["id"] for record in source] == list(range(0, 400, 2))
    assert source.select([5])[0]["id"] == source._getitems([5])[0]["id"] == js.Mixture({"a": source})[5]["id"] == 10
    loader = js.Loader(source, batch_size=20, shuffle=Stratified(4))
    expected = [2 * record for step in range(10) for record in loader.records(step)]
    assert column(job(source, 2, batch_size=20, shuffle=Stratified(4))) == expected
    assert column(take(js.Loader(source, batch_size=20, shuffle=Stratified(4), processes=1))) == expected
    fresh = Doubled(tmp_path)
    with iter(js.Loader(fresh, batch_size=20, shuffle=Stratified(4))) as batches:
        assert column(batches) == expected
        assert batches.stats().blocks_read == 20
    assert not fresh._block_cache._recent


def test_a_subclass_keeps_the_stored_type_of_what_it_leaves_alone():
    class Labelled(js.ArraySource):
        def __getitem__(self, index):
            return super().__getitem__(index) | {"label": 1}

    batch = js.Loader(Labelled({"x": np.arange(4, dtype=np.float32)}), batch_size=4).read(0)
    assert (batch["x"].dtype, batch["label"].tolist()) == (np.float32, [1] * 4)


def test_a_subclass_may_have_other_records_than_its_base():
    class Differences(js.ArraySource):
        def __len__(self):
            return super().__len__() - 1

        def __getitem__(self, index):
            return {"id": super().__getitem__(index + 1)["x"] - super().__getitem__(index)["x"]}

    source = Differences({"x": np.arange(6) ** 2})
    assert column(take(js.Loader(source, batch_size=2))) == [record["id"] for record in source] == [1, 3, 5, 7, 9]


def test_a_subclass_of_another_length_keeps_its_identity_blocks_and_types(tmp_path):
    class First(js.ParquetSource):
        def __len__(self):
            return 25

    class Twice(js.ParquetSource):
        def __len__(self):
            return 80

        def __getitem__(self, index):
            return super().__getitem__(index // 2)

    files = write_parquet(tmp_path / "a", [40]), write_parquet(tmp_path / "b", [40], width=4)
    with iter(js.Loader(First(files[0]), batch_size=5, shuffle=Stratified(2))) as batches:
        assert (sorted(column(batches)), batches.stats().blocks_read) == (list(range(25)), 3)
    assert column(take(js.Loader(Twice(files[0]), batch_size=8))) == [n // 2 for n in range(80)]
    for kind in (First, Twice):
        state = state_after(js.Loader(kind(files[0]), batch_size=5), 1)
        with pytest.raises(js.Error, match="other content"):
            take(js.Loader(kind(files[1]), batch_size=5), 1, state)


def test_a_subclass_builds_on_its_own_stored_records():
    class Pairs(js.ArraySource):
        def __init__(self, columns):
            super().__init__(columns)
            self.total = sum(record["id"] for record in self)
            self.mirror = self.select([3, 2, 1, 0])

        def __getitem__(self, index):
            return {"id": self.total + 10 * self.mirror[index]["id"] + 100 * self.select([index])[0]["id"]}

    source = Pairs({"id": range(4)})
    assert [source[0]["id"], *column(take(js.Loader(source, batch_size=2)))] == [36, 36, 126, 216, 306]


def test_a_state_from_before_a_fingerprint_goes_on(tmp_path):
    class Molecules(Counting):
        def __init__(self, records):
            self.records = records

        def fingerprint(self, smiles):
            return smiles

    marked = type("Doubled", (Doubled,), {"fingerprint": "morgan"})
    write_parquet(tmp_path, [30])
    for before, after in [
        (Counting(30), Molecules(30)),
        (Doubled(tmp_path), marked(tmp_path)),
        [js.Packed(Counting(30, fingerprint), "tokens", length=3) for fingerprint in (None, "morgan")],
    ]:
        assert len(take(js.Loader(after, batch_size=5), state=state_after(js.Loader(before, batch_size=5), 2))) == 4
    assert repr(js.IndexSampler(Counting(30, "morgan"))) != repr(js.IndexSampler(Counting(30, "other")))


def drawn(number, rng):
    return {"id": number, "draw": rng.random()}


RANDOM = grain.MapDataset.range(6).random_map(drawn, seed=0)


@pytest.mark.parametrize(
    "dataset",
    [
        RANDOM,
        grain.MapDataset.source([4, 5, 6, 7]).seed(1).random_map(drawn).map(dict)[1:],
        grain.MapDataset.concatenate([RANDOM[:2], RANDOM[3:]]).repeat(2),
    ],
    ids=["plain", "sliced", "joined"],
)
def test_a_random_map_draws_as_in_grains_own_epochs(dataset):
    expected = [dataset[index] for index in range(3 * len(dataset))]
    batches = take(js.Loader(dataset, batch_size=len(dataset), epochs=3))
    assert column(batches) == [record["id"] for record in expected[: len(dataset)]] * 3
    assert column(batches, "draw") == [record["draw"] for record in expected]
    mixed = take(js.Loader(js.Mixture({"a": dataset}), batch_size=1, epochs=3, shuffle=True))
    assert sorted(column(mixed, "draw")) == sorted(column(batches, "draw"))
    assert len(set(column(batches, "draw"))) == len(expected)


def test_a_random_map_that_cannot_draw_anew_is_refused():
    tokens = grain.MapDataset.range(6).random_map(lambda _, rng: {"tokens": rng.integers(9, size=3)}, seed=0)
    for source, options in [
        (RANDOM.shuffle(0), {}),
        (grain.MapDataset.mix([RANDOM, RANDOM]), {}),
        (js.Packed(tokens, "tokens", length=3), {}),
        (js.open(RANDOM).windows({"draw": [0, 1]}), {}),
        (js.open(RANDOM).join(js.ArraySource({"id": range(6), "x": range(6)}), on="id"), {}),
        (tokens, {"buckets": js.Buckets("tokens", [3])}),
    ]:
        for once in (source, js.Mixture({"a": source})):
            assert len(take(js.Loader(once, batch_size=2, **options))) == len(source) // 2
            with pytest.raises(js.Error, match="would draw the same in every epoch"):
                js.Loader(once, batch_size=2, epochs=2, **options)
    first, second = js.Loader(grain.MapDataset.source(RANDOM.shuffle(0)), batch_size=6, epochs=2)
    assert first["draw"].tolist() == second["draw"].tolist()


def test_a_run_that_repeated_its_draws_goes_on_in_its_order():
    """As release 0.2.0 stored it, with the records that it gave next."""
    state = {
        "version": 1,
        "position": 8,
        "seed": 0,
        "schedule": "Global()",
        "data": {"records": 6, "blocks": 1, "digest": "7f3bf09c6ee5413a2e66e6294582ba1e"},
    }
    (batch,) = take(js.Loader(RANDOM, batch_size=4, epochs=2, shuffle=True), state=state)
    assert batch["id"].tolist() == [2, 5, 0, 3]
    assert batch["draw"].tolist() == [RANDOM[6 + number]["draw"] for number in batch["id"].tolist()]


def test_a_mixture_is_read_by_index_only_if_that_keeps_its_proportions():
    sources = {"a": js.ArraySource({"id": [0]}), "b": js.ArraySource({"id": [1, 2]})}
    for options in ({}, {"weights": {"a": 1, "b": 2}}, {"weights": "remaining"}, {"temperature": 1}):
        assert [record["id"] for record in grain.MapDataset.source(js.Mixture(sources, **options))] == [0, 1, 2]
    curriculum = {0: {"a": 1, "b": 2}, 5: {"a": 1, "b": 1}}
    for options in ({"weights": {"a": 9, "b": 1}}, {"weights": curriculum}, {"temperature": 2}, {"length": 2}):
        with pytest.raises(js.Error, match="cannot be read by index"):
            grain.MapDataset.source(js.Mixture(sources, **options))[0]
