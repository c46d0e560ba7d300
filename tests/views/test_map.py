"""`source.map` and `source.column`."""

import logging

import grain
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxshard as js
from jaxshard._views.source import view_of
from servers import Faulty
from support import assert_same, column, job, numbers, state_after, take, write_parquet, write_tars, write_tfds


@pytest.fixture
def rows(tmp_path, cache):
    return js.open(write_parquet(tmp_path / "rows", [25, 35]))


def doubled(record):
    return {"id": record["id"], "twice": 2 * record["x"]}


def test_a_map_keeps_the_blocks_the_places_and_the_order(rows):
    mapped = rows.map(doubled)
    assert mapped.block_sizes.tolist() == rows.block_sizes.tolist()
    assert mapped.locate(30) == rows.locate(30)
    assert mapped[-1]["twice"].tolist() == [118] * 3
    options = {"batch_size": 6, "shuffle": js.shuffle.Stratified(2), "epochs": 2}
    assert_same(job(mapped, 3, **options), job(rows, 1, transforms=[doubled], **options))


def test_values_that_a_map_leaves_keep_their_types():
    source = js.ArraySource({"kept": np.arange(4, dtype=np.int8), "changed": np.arange(4, dtype=np.int8)})

    def change(record):
        record["changed"] += 0.5
        return record

    batch = js.Loader(source.map(change), batch_size=4).read(0)
    assert (batch["kept"].dtype, batch["changed"].tolist()) == (np.int8, [0.5, 1.5, 2.5, 3.5])


def test_a_function_may_change_its_record(tmp_path, cache):
    pq.write_table(pa.table({"tokens": [[n, n] for n in range(6)]}), tmp_path / "a.parquet", row_group_size=3)
    source = js.open(tmp_path / "a.parquet")

    def add_one(record):
        record["tokens"] += 1
        return record

    mapped = source.map(add_one)
    expected = [[n + 1] * 2 for n in range(6)]
    assert [record["tokens"].tolist() for record in [*mapped, *mapped]] == expected * 2
    assert column(take(js.Loader(mapped, batch_size=3, epochs=2)), "tokens") == expected * 2
    assert js.Packed(mapped, "tokens", length=2).column("tokens").tolist() == expected
    assert source[0]["tokens"].tolist() == [0, 0]


@pytest.mark.parametrize("make", [int, str, lambda n: np.full(2, n), lambda n: {"a": [n, {"b": n}]}])
def test_a_map_may_give_whatever_an_own_source_may(make):
    mapped = numbers(5).map(lambda record: make(record["id"]))
    own = [make(n) for n in range(5)]
    np.testing.assert_equal(list(mapped), own)
    assert_same(take(js.Loader(mapped, batch_size=2)), take(js.Loader(own, batch_size=2)))


def test_a_failing_map_is_a_bad_record(rows):
    def fragile(record):
        return {"id": record["id"], "share": 1 / (record["id"] - 31)}

    mapped = rows.map(fragile).map(dict)
    message = r"record 6 of .*001\.parquet.*map\(fragile\) raised ZeroDivisionError"
    for read in (lambda: mapped[31], lambda: take(js.Loader(mapped, batch_size=8)), lambda: mapped.column("id")):
        with pytest.raises(js.Error, match=message):
            read()
    batches = take(js.Loader(mapped, batch_size=8, on_error="mask", max_masked=0.5))
    assert column(batches) == [n for n in range(60) if n != 31]
    with pytest.raises(js.Error, match=r"record 0 .*returned None"):
        rows.map(lambda record: None)[0]


def test_a_file_that_a_map_cannot_open_is_never_masked(tmp_path):
    mapped = numbers(4).map(lambda record: (tmp_path / "absent").read_bytes() if record["id"] == 2 else record)
    with pytest.raises(js.Error, match=r"record 2.*FileNotFoundError"):
        take(js.Loader(mapped, batch_size=4, on_error="mask", max_masked=1))


@pytest.mark.slow
def test_chats_and_text_are_mapped_packed_and_mixed_in_worker_processes(tmp_path, cache):
    chats = [[{"role": "user", "content": f"q{n}"}, {"role": "bot", "content": "a" * n}] for n in range(12)]
    pq.write_table(pa.table({"messages": chats}), tmp_path / "chat.parquet", row_group_size=12)
    texts = ["".join(f"<{turn['role']}>{turn['content']}" for turn in chat) for chat in chats]
    templated = js.open(tmp_path / "chat.parquet").map(
        lambda record: {"text": "".join(f"<{turn['role']}>{turn['content']}" for turn in record["messages"])}, version=1
    )
    packed = js.Packed(templated, "text", length=16, end_token=False, tokenize=lambda text: list(text.encode()))
    assert packed.column("text").astype(np.uint8).tobytes().rstrip(b"\0").decode() == "".join(texts)
    mixture = js.Mixture(
        {
            "chat": packed.map(lambda row: {"input": row["text"]}),
            "tar": js.open(write_tars(tmp_path / "tars", [9])).map(
                lambda record: {"input": np.full(16, int(record["cls"]), np.int32)}
            ),
        }
    )
    loader = js.Loader(mixture, batch_size=4, shuffle=True, processes=2)
    ids = [n for step in range(len(loader)) for n in loader.records(step).tolist() if n >= 0]
    assert column(take(loader), "input") == [mixture[n]["input"].tolist() for n in ids]


def test_another_version_is_other_data(rows):
    state = state_after(js.Loader(rows.map(doubled, version=1), batch_size=10), 2)
    assert column(take(js.Loader(rows.map(doubled, version=1), batch_size=10), 1, state)) == list(range(20, 30))
    for other in (rows, rows.map(doubled), rows.map(doubled, version=2)):
        with pytest.raises(js.Error, match="data"):
            take(js.Loader(other, batch_size=10), 1, state)
    assert repr(numbers(3).map(dict)) == "ArraySource.map(records=3, blocks=1, digest='2a9ac700c48ae85f')"
    assert repr(numbers(3).map(dict, version="v1")) == "ArraySource.map(records=3, blocks=1, digest='c3ebaf9303f30637')"


def test_a_map_without_a_version_is_never_served_a_kept_pass(rows, caplog):
    offset = [0]
    shifted = rows.map(lambda record: {"n": record["id"] + offset[0], "tokens": [1] * (1 + offset[0])})
    for offset[0] in (0, 7):
        expected = list(range(offset[0], offset[0] + 60))
        assert shifted.column("n").tolist() == expected
        assert len(shifted.filter(lambda record: record["n"] < 10, version=1)) == 10 - offset[0]
        assert len(shifted.join(numbers(10), on="n", other_on="id", missing="skip")) == 10 - offset[0]
        assert len(rows.join(shifted, on="id", other_on="n", missing="skip")) == 60 - offset[0]
        assert len(js.Packed(shifted.map(dict, version=1), "tokens", length=1, version=1)) == 60 * (1 + offset[0])
    assert "The filter is not cached" in caplog.text


def test_passes_over_a_map_tell_functions_and_fields_apart(tmp_path, rows):
    for fields in (["id"], ["id", "x"]):
        for repeats in (1, 3):
            source = js.open(tmp_path / "rows", fields=fields)
            mapped = source.map(lambda record, repeats=repeats: {"tokens": [1] * repeats * len(record)}, version=1)
            assert len(js.Packed(mapped, "tokens", length=1)) == 60 * repeats * len(fields)


def test_a_map_states_no_lengths(rows, monkeypatch):
    monkeypatch.setattr(view_of(rows), "lengths", lambda field, ids: np.full(len(ids), 3))
    ids = np.arange(2)
    assert view_of(rows.filter(bool, version=1)).lengths("x", ids).tolist() == [3, 3]
    assert view_of(rows.map(lambda record: {"x": [1]}).select([4, 5])).lengths("x", ids) is None


def test_grains_transforms_are_taken_and_wrong_arguments_named():
    class Half(grain.transforms.Map):
        def map(self, record):
            return record["id"] / 2

    class Big(grain.transforms.Filter):
        def filter(self, record):
            return record > 1

    class Noisy(grain.transforms.RandomMap):
        def random_map(self, record, rng):
            return rng.random()

    assert list(numbers(5).map(Half()).filter(Big(), version=1)) == [1.5, 2]
    for function, message in [(Half, "instance"), (Noisy(), "random"), ("id", "takes a function")]:
        with pytest.raises(js.Error, match=message):
            numbers(5).map(function)
    with pytest.raises(js.Error, match="version must be"):
        numbers(5).map(dict, version=1.5)


def test_all_views_work_on_records_that_are_decoded(tmp_path, cache):
    source = js.TfdsSource(write_tfds(tmp_path), split="test")
    records = list(source)
    ids = source.column("id")
    assert (ids.dtype, ids.tolist()) == (np.int32, [record["id"] for record in records])
    assert source.column("image").shape == (12, 6, 6, 3)
    squares = js.ArraySource({"id": np.arange(100), "square": np.arange(100, dtype=np.float32) ** 2})
    stacked = source.join(squares, on="id").filter(lambda record: record["label"], version=1, fields=["label"])
    assert list(stacked.map(lambda record: (record["square"], record["image"].max()))) == [
        (n**2, n) for n in ids.tolist() if n % 3
    ]
    assert squares.join(source, on="id", missing="skip").column("label").tolist() == [n % 3 for n in range(60, 72)]


COLUMNS = {
    "number": np.arange(30, dtype=np.float32),
    "text": [f"é\0{n}" for n in range(30)],
    "bytes": [bytes([n, 255, 0]) for n in range(30)],
    "nulls": [None if n == 20 else n for n in range(30)],
    "uneven": [[n] * (n // 7) for n in range(30)],
    "struct": [{"a": n} for n in range(30)],
    "wide": pa.FixedSizeListArray.from_arrays(np.arange(3000), 100),
}


@pytest.mark.slow
@pytest.mark.parametrize("field", COLUMNS)
def test_a_column_has_every_value_whether_or_not_it_is_kept(field, tmp_path, cache):
    table = pa.table(COLUMNS)
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=7)
    source = js.open(tmp_path / "a.parquet")
    for each in (source, source, source.map(dict)):
        values = each.column(field)
        assert values.flags.writeable
        assert values.dtype.hasobject == (field not in ("number", "wide"))
        np.testing.assert_equal(values.tolist(), table[field].to_pylist())
    assert source.column("number").dtype == np.float32
    assert source.select([]).column("wide").shape == (0, 100)


def test_a_column_reads_nothing_else_and_only_once(tmp_path, cache, caplog):
    pq.write_table(
        pa.table({"label": np.arange(40), "image": [np.random.default_rng(n).bytes(50_000) for n in range(40)]}),
        tmp_path / "a.parquet",
        row_group_size=10,
    )
    with Faulty(tmp_path) as server, caplog.at_level(logging.INFO):
        source = js.open(f"{server.url}/a.parquet")
        before = server.bytes
        assert source.column("label").tolist() == list(range(40))
        assert 0 < server.bytes - before < 2000
        before = server.bytes
        assert source.column("label").tolist() == list(range(40))
        assert server.bytes == before
    assert caplog.text.count("Reading 'label'") == 1


def test_columns_of_tars_subsets_and_own_sources(tmp_path, cache):
    tars = js.open(write_tars(tmp_path, [4, 5]))
    assert tars.select([8, 1, 1]).column("cls").astype(int).tolist() == [8, 1, 1]
    own = js.open([{"y": 0}] * 1024 + [{"y": 0.5}, {"z": 1}])
    assert own.select(range(1025)).column("y").tolist() == [0] * 1024 + [0.5]
    for source, field, message in [(own, "y", "record 1025.*'y'"), (tars, "cl", "'cls'"), (tars, ["cls"], "one field")]:
        with pytest.raises(js.Error, match=message):
            source.column(field)
