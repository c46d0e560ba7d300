"""`source.join`."""

import json
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxshard as js
from jaxshard._views import join, matching
from jaxshard._views.source import view_of
from servers import Faulty
from support import assert_same, column, job, numbers, state_after, take, write_tar


def parquet(path, group=10, **columns):
    pq.write_table(pa.table(columns), path, row_group_size=group)
    return js.open(path)


@pytest.fixture
def downloads(tmp_path, cache):
    """As img2dataset leaves them: each shard's tar is nearly in its table's order, and lacks the failed downloads."""
    rng = np.random.default_rng(0)
    for shard in range(3):
        ids = np.arange(40) + 40 * shard
        arrived = [n for n in ids[np.argsort(ids + rng.normal(0, 3, 40))].tolist() if n % 5]
        write_tar(tmp_path / f"{shard:05d}.tar", [(f"{n:09d}.jpg", b"%d" % n) for n in arrived])
        embeddings = pa.FixedSizeListArray.from_arrays(np.repeat(ids, 4).astype(np.float32), 4)
        columns = {"key": [f"{n:09d}" for n in ids], "score": ids.astype(np.float32), "embedding": embeddings}
        parquet(tmp_path / f"{shard:05d}.parquet", **columns)
    return tmp_path


def open_downloads(folder, **options):
    images = js.TarSource(f"{folder}/{{00000..00002}}.tar", keys=True, **options)
    return images, js.ParquetSource(f"{folder}/{{00000..00002}}.parquet", **options)


@pytest.mark.slow
@pytest.mark.usefixtures("warm_workers")
def test_tars_get_their_tables_fields(downloads):
    images, table = open_downloads(downloads)
    joined = images.join(table, on="__key__", other_on="key")
    assert joined.block_sizes.tolist() == images.block_sizes.tolist()
    assert joined.locate(50) == images.locate(50)
    options = {"batch_size": 12, "shuffle": js.shuffle.Stratified(2), "epochs": 2}
    batches = job(joined, 3, **options)
    assert list(batches[0]) == ["jpg", "__key__", "score", "embedding", "__mask__"]
    assert column(batches, "jpg") == column(job(images, 1, **options), "jpg")
    assert column(batches, "embedding") == [[int(image)] * 4 for image in column(batches, "jpg")]
    assert batches[0]["score"].dtype == np.float32
    best = joined.filter(lambda record: record["score"] > 110, version=1, fields=["score"])
    assert sorted(best.column("jpg").astype(int)) == [111, 112, 113, 114, 116, 117, 118, 119]
    with Faulty(downloads) as server:
        images, table = open_downloads(server.url)
        assert_same(job(images.join(table, on="__key__", other_on="key"), 1, processes=2, **options), batches)


def test_matches_are_kept_and_serve_any_choice_of_fields(downloads):
    with Faulty(downloads) as server:
        read = []
        for fields in (None, ["key", "score"]):
            images, _ = open_downloads(server.url)
            table = js.ParquetSource(f"{server.url}/{{00000..00002}}.parquet", fields=fields)
            before = server.bytes
            read.append((repr(images.join(table, on="__key__", other_on="key")), server.bytes > before))
    assert read == [(read[0][0], True), (read[0][0], False)]


KINDS = {"int": lambda n: n - 50, "huge": lambda n: 2**63 + n, "str": "é{}".format, "bytes": lambda n: bytes(n)}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("ours", "theirs"), [(False, False), (True, False), (False, True), (True, True)])
def test_any_order_gives_what_a_dict_does(kind, ours, theirs, monkeypatch):
    """`ours` and `theirs` say which sides are decoded record by record."""
    monkeypatch.setattr(matching, "_TASK_RECORDS", 64)
    monkeypatch.setattr(matching, "_PAGE_RECORDS", 7)
    rng = np.random.default_rng(0)
    left = [{"k": KINDS[kind](n), "id": place} for place, n in enumerate(rng.integers(200, size=150).tolist())]
    right = [{"k": KINDS[kind](n), "y": n} for n in rng.permutation(200)[:140].tolist()]

    def source_of(records, decoded):
        columns = js.ArraySource({field: [record[field] for record in records] for field in records[0]})
        return js.open(records) if decoded else columns

    table = {record["k"]: record["y"] for record in right}
    expected = [record | {"y": table.get(record["k"])} for record in left]
    source, other = source_of(left, ours), source_of(right, theirs)
    filled = source.join(other, on="k", missing="none")
    assert list(filled) == [filled[n] for n in range(150)] == expected
    assert list(source.join(other, on="k", missing="skip")) == [each for each in expected if each["y"] is not None]
    lacking = [record["id"] for record in expected if record["y"] is None]
    with pytest.raises(js.Error, match=f"{len(lacking)} of 150 records have a key .* record {lacking[0]}. Pass"):
        source.join(other, on="k")


def test_integers_match_by_value_whatever_their_type():
    signed = js.ArraySource({"k": np.array([-1, 3], np.int8)})
    unsigned = js.ArraySource({"k": np.array([2**64 - 1, 255, 3], np.uint64), "y": [0, 1, 2]})
    assert list(signed.join(unsigned, on="k", missing="skip")) == [{"k": 3, "y": 2}]


@pytest.mark.slow
def test_joins_stack_with_each_other_and_under_packed(tmp_path, cache):
    ids = np.arange(60)
    source = parquet(tmp_path / "a.parquet", id=ids, author=ids % 7)
    authors = parquet(tmp_path / "b.parquet", 2, author=range(6), city=[n % 2 for n in range(6)])
    cities = js.open([{"city": n, "size": 10 * n} for n in range(2)])
    tokens = parquet(tmp_path / "c.parquet", 7, id=ids[::-1], tokens=[[n, n] for n in ids[::-1]])
    kept = [n for n in range(60) if n % 7 < 6]
    with_cities = [
        source.join(authors, on="author", missing="skip").join(cities, on="city"),
        source.join(authors.join(cities, on="city"), on="author", missing="skip"),
    ]
    for joined in with_cities:
        assert list(joined) == [{"id": n, "author": n % 7, "city": n % 7 % 2, "size": n % 7 % 2 * 10} for n in kept]
    for left in (source.select(kept), *with_cities):
        packed = js.Packed(left.join(tokens, on="id"), "tokens", length=2)
        assert sorted(column(job(packed, 2, batch_size=4, shuffle=True), "tokens")) == [[n, n] for n in kept]
    keyed = packed.map(lambda row: row | {"id": row["tokens"][0]})
    assert source.join(keyed, on="id", missing="skip").column("id").tolist() == kept


def test_a_table_that_changes_is_joined_afresh(tmp_path, cache):
    source = parquet(tmp_path / "a.parquet", id=range(4))
    states = []
    for stamp, order in enumerate([[0, 1, 2, 3], [3, 1, 2, 0]]):
        table = pa.table({"id": order, "y": order})
        pq.write_table(table, tmp_path / "b.parquet", compression="none", use_dictionary=False)
        os.utime(tmp_path / "b.parquet", (stamp, stamp))  # The footer stays the same.
        loader = js.Loader(source.join(js.open(tmp_path / "b.parquet"), on="id"), batch_size=2)
        assert column(take(loader), "y") == [0, 1, 2, 3]
        states.append(state_after(loader, 1))
    with pytest.raises(js.Error, match="data"):
        take(loader, 1, states[0])
    assert (
        repr(numbers(5).join(numbers(5, 2), on="id", missing="none"))
        == "ArraySource.join(records=5, blocks=1, digest='44f892ac021bf70e')"
    )
    assert (
        repr(numbers(5).join(numbers(5, 2), on="id", missing="skip"))
        == "ArraySource.join.subset(records=3, blocks=1, digest='01dd8861f735f8c3')"
    )


@pytest.mark.parametrize("wrap", [lambda source: source, lambda source: source.map(dict)])
def test_a_key_that_changes_after_the_join_is_never_passed_over(wrap):
    keys = np.arange(4)
    joined = numbers(4).join(wrap(js.ArraySource({"id": keys, "y": range(4)})), on="id")
    keys[2:] = 3, 2
    with pytest.raises(js.Error, match="no longer has the key"):
        take(js.Loader(joined, batch_size=4, on_error="mask", max_masked=1))


def test_damaged_pages_of_every_pass_are_made_again(downloads, cache):
    images, table = open_downloads(downloads)
    expected = images.join(table, on="__key__", other_on="key").column("embedding")
    for path in (cache / "indexes").iterdir():
        if path.name.startswith(("keys", "pairs", "join")):
            data = path.read_bytes()
            path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    joined = images.join(table, on="__key__", other_on="key")
    np.testing.assert_equal([record["embedding"] for record in joined], expected)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A source, its table in the same order with other blocks, and that table in a random order."""
    folder = tmp_path_factory.mktemp("wide")
    rng = np.random.default_rng(0)
    ids = np.arange(4000)
    payload = pa.FixedSizeListArray.from_arrays(rng.random(4000 * 20), 20)
    parquet(folder / "source.parquet", 100, id=ids, x=payload)
    parquet(folder / "same.parquet", 250, id=ids, y=ids, z=payload)
    parquet(folder / "random.parquet", 100, id=(shuffled := rng.permutation(ids)), y=shuffled, z=payload)
    return folder


def stats(source, **options):
    with iter(js.Loader(source, batch_size=50, threads=1, **options)) as batches:
        everything = list(batches)
        assert column(everything, "y") == column(everything, "id")
        assert sorted(column(everything)) == list(range(4000))
        return batches.stats()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:With Stratified")
def test_in_the_same_order_each_block_is_read_once_and_few_are_held(wide):
    joined = js.open(wide / "source.parquet").join(js.open(wide / "same.parquet"), on="id")
    in_order = stats(joined)
    assert in_order.blocks_read == 40 + 16
    assert in_order.peak_cache_bytes < 4000 * 40 * 8 * 0.6
    assert stats(joined, memory=200_000).blocks_read == 40 + 16
    assert stats(joined, shuffle=js.shuffle.Stratified(2)).blocks_read <= 40 + 16 + 2
    with pytest.raises(js.Error, match=r"keeps 56 blocks open.*Stratified"):
        stats(joined, shuffle=js.shuffle.Global(), memory=800_000)
    with pytest.warns(UserWarning, match="order stays the same"):
        assert stats(joined, shuffle=True, memory=800_000).blocks_read <= 6 * 56


@pytest.mark.slow
def test_a_pass_over_a_join_reads_a_large_block_once(wide, cache):
    with Faulty(wide) as server:
        joined = js.open(f"{server.url}/source.parquet").join(js.open(f"{server.url}/same.parquet"), on="id")
        before = server.bytes
        assert len(joined.map(dict).filter(lambda record: record["y"] == record["id"], version=1)) == 4000
        size = sum((wide / name).stat().st_size for name in ("source.parquet", "same.parquet"))
        assert server.bytes - before <= size


def test_in_another_order_it_is_right_in_any_memory_and_advises(wide, monkeypatch):
    monkeypatch.setattr(join, "_SMALL_BYTES", 0)
    source = js.open(wide / "source.parquet")
    with pytest.warns(UserWarning, match="lies in another order"):
        joined = source.join(js.open(wide / "random.parquet"), on="id")
    assert stats(joined).blocks_read == 80
    with pytest.warns(UserWarning, match=r"The join in the data needs .* read about \d+ times. Sort both"):
        batches = iter(js.Loader(joined, batch_size=50, memory=300_000))
    with batches:
        assert next(batches)["y"].tolist() == list(range(50))
        assert batches.stats().peak_cache_bytes <= 300_000


def test_blocks_that_are_too_large_to_hold_get_advice(wide, tmp_path, monkeypatch):
    monkeypatch.setattr(join, "_SMALL_BYTES", 0)
    table = parquet(tmp_path / "a.parquet", 2000, **pq.read_table(wide / "same.parquet").to_pydict())
    js.open(wide / "source.parquet").join(table, on="id")
    monkeypatch.setattr(join, "default_memory", lambda: 100_000)
    with pytest.warns(UserWarning, match="larger blocks.*block_bytes"):
        js.open(wide / "source.parquet").join(table, on="id")


def test_records_with_no_match_are_written_with_nulls(tmp_path):
    late = js.ArraySource({"id": [998, 999], "y": np.array([1, 2], np.float32)})
    written = js.write(numbers(1000).join(late, on="id", missing="none"), tmp_path / "out")
    assert written.column("y").tolist() == [None] * 998 + [1, 2]


def test_lengths_come_from_the_side_that_has_the_field(monkeypatch):
    other = js.ArraySource({"id": [2, 1], "y": [[0] * 2, [0]]})
    monkeypatch.setattr(view_of(other), "lengths", lambda field, ids: 2 - ids)
    joined = view_of(numbers(3).join(other, on="id", missing="none"))
    assert joined.lengths("y", np.array([1, 2])).tolist() == [1, 2]
    assert joined.lengths("y", np.array([0, 1])) is joined.lengths("id", np.array([1])) is None


def test_empty_sides(caplog):
    table = js.ArraySource({"id": [7], "y": [1]})
    assert list(numbers(3).select([]).join(table, on="id")) == []
    assert list(numbers(1).join(table.select([]), on="id", missing="none")) == [{"id": 0, "y": None}]
    assert list(numbers(3).join(table, on="id", missing="skip")) == []
    assert "3 of 3 records have a key that the other source lacks" in caplog.text


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"id": [0, 1, 2, 1]}, {}, "duplicate key: 'id' is 1 in record 1, and again in record 3"),
        ({"id": [0, 1, 2, 9, 9]}, {}, "duplicate key: 'id' is 9"),
        ({"id": [0, None, 2]}, {}, "'id' is null in record 1"),
        ({"id": [0.0, 1.0]}, {}, "is 0.0 in record 0, but keys must be integers"),
        ({"id": [0, "1"]}, {}, "is 0 in record 0 but '1' in record 1"),
        ({"id": [0] + ["1"] * 9000}, {}, "one type"),
        ({"id": ["0", "1"]}, {}, "holds integers, such as 0 .* holds text, such as '0'"),
        ({"key": [0], "id": [0]}, {"other_on": "key"}, r"Both sources .* \['id'\]"),
        ({"key": [0]}, {}, "Unknown field for other_on: 'id'"),
        ({"key": [0]}, {"on": "__key__"}, "for on: '__key__'.*keys=True"),
        ({"id": [0]}, {"on": ["id"]}, "on must be the name of one field"),
        ({"id": [0]}, {"missing": "drop"}, "missing"),
    ],
)
def test_wrong_keys_and_fields_are_named(columns, options, message):
    other = js.ArraySource(columns)
    for each in (other, other.map(dict)):
        with pytest.raises(js.Error, match=message):
            numbers(3).join(each, **{"on": "id"} | options)


def test_later_records_are_checked_where_the_fields_are_not_known():
    with pytest.raises(js.Error, match="Only dicts can be joined, but record 0 is 5"):
        numbers(1).join([5], on="id")
    joined = numbers(2).join([{"k": 0}, {"k": 1, "id": 9}], on="id", other_on="k")
    with pytest.raises(js.Error, match=r"record 1: Both sources .* \['id'\]"):
        joined[1]


def test_a_config_joins_and_the_commands_see_through_it(downloads, warm_python):
    (downloads / "train.yaml").write_text(
        """
        source:
          path: "*.tar"
          keys: true
          join: {source: {path: "*.parquet", fields: [key, score]}, on: __key__, other_on: key}
        batch_size: 96
        """
    )
    batch = js.Loader.from_config(downloads / "train.yaml").read(0)
    assert batch["score"].tolist() == batch["jpg"].astype(int).tolist()

    def run(*arguments):
        done = warm_python.run("-m", "jaxshard", *arguments, "train.yaml", "--json", cwd=downloads, env={})
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    assert run("inspect")["sources"][0]["fields"] == {"jpg": "bytes", "__key__": "bytes", "score": "float"}
    assert [record["key"] for record in run("show", "--step", "0")["records"]] == batch["__key__"].tolist()
    assert run("plan")["recommended"]
