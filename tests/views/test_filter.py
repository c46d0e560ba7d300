"""`source.filter`."""

import collections
import datetime
import functools
import operator
import os
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxshard as js
from jaxshard._indexes.store import Pages
from jaxshard._views import subset
from servers import Faulty
from support import Notes, assert_same, column, job, numbers, state_after, take, write_parquet, write_tar, write_tars

calls = Notes()


def is_wanted(record):
    calls.append(record)
    return record["id"] % 3 == 0 and not 10 <= record["id"] < 25


WANTED = [n for n in range(60) if n % 3 == 0 and not 10 <= n < 25]


@pytest.fixture
def folder(tmp_path, cache):
    calls.clear()
    return write_parquet(tmp_path / "rows", [25, 35])


def ids(source):
    return [record["id"] for record in source]


def test_blocks_are_kept_and_empty_ones_vanish(folder):
    source = js.open(folder)
    kept = source.filter(is_wanted, version=1, fields=["id"])
    assert ids(kept) == WANTED
    assert kept.block_sizes.tolist() == [4, 3, 3, 4, 1]
    assert kept.locate(4) == source.locate(27)
    assert list(kept[0]) == ["id", "x", "text"]
    assert sorted(calls, key=operator.itemgetter("id")) == [{"id": n} for n in range(60)]
    options = {"batch_size": 6, "shuffle": js.shuffle.Stratified(2), "epochs": 2}
    assert_same(job(kept, 3, **options), job(source.select(WANTED), 1, **options))


def test_a_filter_runs_once_for_each_version_and_is_other_data_under_another(folder):
    def loader(version):
        return js.Loader(js.open(folder).filter(is_wanted, version=version), batch_size=5)

    state = state_after(loader("a"), 1)
    assert column(take(loader("a"), None, state)) == WANTED[5:]
    assert len(calls) == 60
    with pytest.raises(js.Error, match="data"):
        take(loader("b"), 1, state)
    assert len(calls) == 120
    assert (
        repr(numbers(60).filter(is_wanted, version=1))
        == "ArraySource.subset(records=15, blocks=1, digest='29369fc34f2b0278')"
    )


def test_hosts_that_race_share_one_pass(folder):
    barrier = threading.Barrier(4)

    def slowly(record):
        time.sleep(0.001)
        return is_wanted(record)

    def host(_):
        source = js.open(folder)
        barrier.wait()
        return ids(source.filter(slowly, version=1))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(host, range(4))) == [WANTED] * 4
    assert len(calls) == 60


def test_a_pass_that_was_stopped_carries_on(folder):
    broken = Notes([True])

    def fragile(record):
        return is_wanted(record) if record["id"] != 59 or not broken else 1 / 0

    with pytest.raises(js.Error, match=r"record 34 of .*001\.parquet: filter\(fragile\) raised ZeroDivisionError"):
        js.open(folder).filter(fragile, version=1)
    broken.clear()
    calls.clear()
    assert ids(js.open(folder).filter(fragile, version=1)) == WANTED
    assert len(calls) == 5


def test_functions_that_share_a_version_are_told_apart(folder):
    class Below:
        def __init__(self, limit):
            self.limit = limit

        def __call__(self, record):
            return record["id"] < self.limit

    def below(limit, record):
        return record["id"] < limit

    def among(chosen):
        return lambda record: record["id"] in chosen

    source = js.open(folder).select(range(10))
    for make in (Below, lambda n: functools.partial(below, n), lambda n: among(set(range(n)))):
        assert [len(source.filter(make(limit), version=1)) for limit in (3, 5)] == [3, 5]
    assert len(source.filter(lambda record: record["id"] < 2, version=1)) == 2
    assert len(source.filter(lambda record: record["id"] > 2, version=1)) == 7
    assert [len(source.filter(operator.itemgetter(field), version=1)) for field in ("id", "text")] == [9, 10]


def test_a_kept_filter_serves_no_other_data(tmp_path, cache):
    def passing(source, **options):
        return source.filter(lambda record: sum(record.values()) > 0, version=1, **options).column("id").tolist()

    path = tmp_path / "a.parquet"
    options = {"index_dir": tmp_path / "indexes", "fields": ["id", "y"]}
    for stamp, (values, expected) in enumerate([([9, -9, None, -9], [0]), ([-9, 9, None, -9], [1])]):
        pq.write_table(pa.table({"id": range(4), "y": values}), path, compression="none", use_dictionary=False)
        os.utime(path, (stamp, stamp))  # The footer stays the same.
        assert passing(js.open(path, fill_null={"y": -9}, **options)) == expected
    assert passing(js.open(path, fill_null={"y": 9}, **options)) == [1, 2]
    assert passing(js.open(path, fields=["id"])) == [1, 2, 3]
    source = js.open(path, fill_null={"y": -9})
    assert [passing(source, fields=[field]) for field in ("id", "y")] == [[1, 2, 3], [1]]
    assert [passing(source.select(chosen)) for chosen in ([0, 1], [1, 2], [2, 3])] == [[1], [1], []]

    tar = write_tar(tmp_path / "a.tar", [("0.a", b"1"), ("1.b", b"1"), ("2.c", b"1")])
    for choice, expected in [("a;b", "1"), ("a;c", "2")]:
        source = js.TarSource(tar, fields=[choice], keys=True, missing="none")
        assert source.filter(operator.itemgetter("a"), version=1).column("__key__").tolist() == ["0", expected]


def test_an_own_source_is_filtered_again_unless_it_has_a_fingerprint(cache):
    class Known(list):
        fingerprint = "one"

    for kind, passes in [(list, 2), (Known, 1)]:
        calls.clear()
        for _ in range(2):
            own = js.open(kind({"id": n, "more": 0} for n in range(60)))
            assert ids(own.filter(is_wanted, version=1, fields=["id"])) == WANTED
        assert calls == [{"id": n} for n in range(60)] * passes


@pytest.mark.slow
def test_filters_and_subsets_stack_across_pages(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(subset, "_PAGE_RECORDS", 11)
    source = js.open(write_parquet(tmp_path, [150, 250], group=70))
    rng = np.random.default_rng(0)
    for seed in range(6):
        stacked = source
        expected = list(range(400))
        for step in rng.permutation(["filter", "filter", "select", "split", "map"]):
            if step == "filter":
                chosen = set(np.flatnonzero((rng.random(400) < 0.8) & (np.arange(400) // 40 != seed)).tolist())
                stacked = stacked.filter(lambda record, chosen=chosen: record["id"] in chosen, version=seed)
                expected = [n for n in expected if n in chosen]
            elif step == "map":
                stacked = stacked.map(dict)
            else:
                places = np.sort(rng.integers(len(expected), size=200))
                if step == "split":
                    places = numbers(len(expected)).split({"a": 0.7, "b": 0.3})["a"].column("id")
                stacked = stacked.select(places) if step == "select" else stacked.split({"a": 0.7, "b": 0.3})["a"]
                expected = [expected[place] for place in places]
        assert ids(stacked) == expected
        shuffled = take(js.Loader(stacked, batch_size=4, shuffle=js.shuffle.Stratified(4), threads=1))
        assert sorted(column(shuffled)) == expected


def is_odd(record):
    return record["id"] % 2


def test_opening_and_planning_read_no_answers_and_a_copy_holds_none(tmp_path, cache, monkeypatch):
    pq.write_table(pa.table({"id": np.arange(200_000)}), tmp_path / "a.parquet", row_group_size=100_000)
    source = js.open(tmp_path / "a.parquet")
    read = collections.Counter()
    plain_read = Pages.read
    monkeypatch.setattr(Pages, "read", lambda *place: read.update([place]) or plain_read(*place))
    odd = source.filter(is_odd, version=1)
    loader = js.Loader(odd.split({"a": 0.5, "b": 0.5})["a"], batch_size=8)
    assert (len(loader), len(read)) == (6250, 0)
    assert (odd[99_999]["id"], odd[99_998]["id"], read.total()) == (199_999, 199_997, 1)
    assert len(pickle.dumps(odd)) - len(pickle.dumps(source)) < 200_000 / 8 / 4


def test_a_damaged_page_is_made_again(folder, cache):
    js.open(folder).filter(is_wanted, version=1)
    for path in (cache / "indexes").glob("filter-*"):
        data = path.read_bytes()
        path.write_bytes(data[:-1] + bytes([data[-1] ^ 0x80]))
    assert ids(js.open(folder).filter(is_wanted, version=1)) == WANTED


@pytest.mark.slow
@pytest.mark.usefixtures("warm_workers")
def test_remote_tars_are_filtered_for_worker_processes(tmp_path, cache):
    write_tars(tmp_path, [20, 20])
    with Faulty(tmp_path) as server:
        source = js.open(f"{server.url}/{{000..001}}.tar")
        late = source.filter(lambda record: int(record["cls"]) > 24, version=1, fields=["cls"])
        batches = take(js.Loader(late, batch_size=4, processes=2))
    assert column(batches, "cls") == [b"%d" % n for n in range(25, 40)]


def test_packed_rows_are_filtered_and_filtered_documents_packed():
    documents = js.ArraySource({"tokens": [[n] * n for n in range(1, 7)]})
    short = js.Packed(documents.filter(lambda record: len(record["tokens"]) % 2, version=1), "tokens", length=3)
    assert short.column("tokens").tolist() == [[1, 3, 3], [3, 5, 5], [5, 5, 5]]
    whole = short.filter(lambda row: row["segment_ids"].max() == 1, version=1, fields=["segment_ids"])
    assert whole.column("tokens").tolist() == [[5, 5, 5]]


def test_writing_a_filter_keeps_parquets_types(tmp_path, cache):
    days = pa.array([datetime.datetime(2020, 1, n + 1) for n in range(6)], pa.timestamp("ms"))
    table = pa.table({"id": pa.array([0, 1, 2, 3, 4, 5], pa.int8()), "day": days})
    pq.write_table(table, tmp_path / "a.parquet")
    js.write(js.open(tmp_path / "a.parquet").filter(is_odd, version=1), tmp_path / "out")
    assert pq.read_table(tmp_path / "out").equals(table.take([1, 3, 5]))


def test_nothing_passing_gives_an_empty_source(folder):
    empty = js.open(folder).filter(lambda record: False, version=1)
    assert list(empty) == list(empty.filter(is_odd, version=1)) == list(empty.map(dict)) == []
    with pytest.raises(js.Error, match=r"empty.*filters"):
        js.Loader(empty, batch_size=1)


@pytest.mark.parametrize(
    ("predicate", "options", "message"),
    [
        (is_odd, {"fields": ["ids"]}, "Unknown field 'ids'. Did you mean 'id'"),
        (is_odd, {"fields": []}, "fields is empty"),
        (is_odd, {"fields": ["text"]}, r"record 0 .*KeyError: 'id'. It was given the fields \['text'\]"),
        (is_odd, {"version": None}, "version must be"),
        (lambda record: record["x"] > 0, {}, "record 0 .*ambiguous"),
        ("id > 3", {}, "takes a function"),
    ],
)
def test_wrong_arguments_are_named(folder, predicate, options, message):
    with pytest.raises(js.Error, match=message):
        js.open(folder).filter(predicate, **{"version": 1} | options)


@pytest.mark.parametrize("shared", [False, True])
def test_a_renamed_partition_is_filtered_again(tmp_path, shared):
    for year in (1, 2):
        (tmp_path / f"data/year={year}").mkdir(parents=True)
        pq.write_table(pa.table({"id": [year]}), tmp_path / f"data/year={year}/a.parquet")

    def early():
        source = js.open(tmp_path / "data", index_dir=tmp_path / "indexes" if shared else None)
        return [record["id"] for record in source.filter(lambda record: record["year"] < 3, version=1)]

    assert early() == [1, 2]
    (tmp_path / "data/year=2").rename(tmp_path / "data/year=4")
    assert early() == [1]
