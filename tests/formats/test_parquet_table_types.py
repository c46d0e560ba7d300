"""A table's metadata decides its columns, their types and its partitions' values. Its own library is the oracle."""

import datetime
import decimal
import json
import pickle
import random
import shutil
import uuid
from unittest import mock

import deltalake
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.transforms import BucketTransform, DayTransform
from pyiceberg.typedef import Record
from pyiceberg.types import DoubleType, LongType, StringType

import jaxshard as js
from jaxshard._common.digest import digest
from jaxshard._common.errors import Advice
from jaxshard._formats.columnar.schema import plain
from jaxshard._formats.parquet import slices
from jaxshard._views.source import view_of
from support import column, state_after, take

EPOCH = datetime.datetime(1970, 1, 1)
TEXTS = ["007", "7", "1e3", "false", "null", "2024-02-29", "a b+c", "%2F", "x=y/z", "é#?*", "_a", "."]


def moment(rng):
    return EPOCH + datetime.timedelta(microseconds=rng.randrange(-(10**16), 10**17))


DRAWS = {
    pa.bool_(): lambda rng: rng.random() < 0.5,
    pa.int32(): lambda rng: rng.randrange(-(2**31), 2**31),
    pa.int64(): lambda rng: rng.randrange(-(2**63), 2**63),
    pa.float32(): lambda rng: rng.choice([rng.uniform(-9, 9), 1.0, float("inf")]),
    pa.float64(): lambda rng: rng.gauss() * 10.0 ** rng.randrange(-20, 20),
    pa.decimal128(20, 8): lambda rng: decimal.Decimal(rng.randrange(10 ** rng.randrange(1, 20))).scaleb(-8),
    pa.date32(): lambda rng: moment(rng).date(),
    pa.timestamp("us"): moment,
    pa.timestamp("us", "UTC"): moment,
    pa.string(): lambda rng: rng.choice(TEXTS),
    pa.binary(): lambda rng: rng.randbytes(3),
}
DELTA_DRAWS = DRAWS | {pa.int8(): lambda rng: rng.randrange(-128, 128), pa.int16(): lambda rng: rng.randrange(999)}
ICEBERG_DRAWS = DRAWS | {
    pa.time64("us"): lambda rng: moment(rng).time(),
    pa.binary(2): lambda rng: rng.randbytes(2),
    pa.uuid(): lambda rng: rng.randbytes(16),
}
SEEDS = range(2)


def random_rows(rng, draws, count=4):
    """Returns an id, and a column of each type that has one null."""
    columns = {}
    for number, (kind, draw) in enumerate(draws.items()):
        values = [draw(rng) for _ in range(count)]
        values[rng.randrange(count)] = None
        columns[f"c{number}"] = pa.array(values, kind)
    return pa.table({"id": range(count), **columns})


def typed(records):
    """Returns the records by id. Each value has its type beside it, since False equals 0."""
    rows = [{name: v.item() if isinstance(v, np.generic) else v for name, v in each.items()} for each in records]
    return [[(name, type(v), v) for name, v in each.items()] for each in sorted(rows, key=lambda each: each["id"])]


def assert_same(source, expected):
    assert typed(source) == typed(expected.to_pylist())


def first_batch(source):
    return take(js.Loader(source, batch_size=1, shuffle=False), 1)[0]


def assert_same_by_every_way(folder, expected, rng):
    source = js.open(folder)
    assert_same(source, expected)
    assert_same(pickle.loads(pickle.dumps(source)), expected)
    assert_same(js.open(folder / "**/*.parquet"), expected)
    assert_same(js.open(folder / source.locate(0).file), expected.filter(pc.field("id") == source[0]["id"]))
    js.prepare(folder, folder.parent / "table.manifest")
    assert_same(js.open(folder.parent / "table.manifest"), expected)
    assert_same(js.write(source, folder.parent / "written"), expected)
    for name in rng.sample([field.name for field in expected.schema if field.type != pa.uuid()], 3):
        where = pc.field(name) == rng.choice(expected[name].drop_null())
        assert_same(js.open(folder, where=where), expected.filter(where))
    numbers = {name: expected[name].drop_null().to_numpy() for name in expected.column_names}
    numbers = {name: values for name, values in numbers.items() if values.dtype.kind in "bif"}
    batch = first_batch(js.open(folder, fields=numbers, fill_null={name: v[0].item() for name, v in numbers.items()}))
    assert {name: batch[name].dtype for name in numbers} == {name: v.dtype for name, v in numbers.items()}


def delta_scan(folder):
    return deltalake.DeltaTable(folder).to_pyarrow_dataset().to_table()


def new_iceberg(folder, schema):
    catalog = SqlCatalog("test", uri="sqlite:///:memory:", warehouse=folder.parent.as_uri())
    catalog.create_namespace("space")
    return catalog.create_table("space.table", schema, location=folder.as_uri())


def add_files(table, files):
    """Adds files as Spark's migrate does: without ids, and with partitions that only the manifest has."""
    with table.transaction() as change:
        change.set_properties({"schema.name-mapping.default": table.schema().name_mapping.model_dump_json()})
        with change.update_snapshot().fast_append() as append:
            for path, rows, partition in files:
                path.parent.mkdir(parents=True, exist_ok=True)
                pq.write_table(rows, path)
                file = DataFile.from_args(
                    content=DataFileContent.DATA,
                    file_path=str(path),
                    file_format=FileFormat.PARQUET,
                    partition=Record(*partition),
                    record_count=len(rows),
                    file_size_in_bytes=path.stat().st_size,
                )
                file.spec_id = table.spec().spec_id
                append.append_data_file(file)


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_deltas_random_partitions(tmp_path, seed):
    rng = random.Random(seed)
    rows = random_rows(rng, DELTA_DRAWS)
    names = rng.sample(rows.column_names[1:], len(DELTA_DRAWS))
    deltalake.write_deltalake(tmp_path / "table", rows, partition_by=names[: 7 if seed % 2 else None])
    assert_same_by_every_way(tmp_path / "table", delta_scan(tmp_path / "table"), rng)


def as_in_manifest(scalar):
    if scalar.is_valid and pa.types.is_temporal(scalar.type):
        return scalar.value
    return value.bytes if isinstance(value := scalar.as_py(), uuid.UUID) else value


def iceberg_scan(table):
    """pyiceberg makes a scalar of a partition's UUID, which pyarrow before 24 takes only as bytes."""
    scalar = pa.scalar
    with mock.patch("pyarrow.scalar", lambda v, **k: scalar(v.bytes if isinstance(v, uuid.UUID) else v, **k)):
        return table.scan().to_arrow()


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_icebergs_random_partitions_that_only_the_manifest_has(tmp_path, seed):
    rng = random.Random(seed)
    rows = random_rows(rng, ICEBERG_DRAWS)
    folder = tmp_path / "table"
    table = new_iceberg(folder, rows.schema)
    names = rng.sample(rows.column_names[1:], 7 if seed % 2 else len(ICEBERG_DRAWS))
    with table.update_spec() as spec:
        for name in names:
            spec.add_identity(name)
    paths = [folder / f"data/{names[0]}=wrong/stray={row}/part.parquet" for row in range(len(rows))]
    partitions = [[as_in_manifest(rows[name][row]) for name in names] for row in range(len(rows))]
    add_files(table, zip(paths, (rows[n : n + 1].drop_columns(names) for n in range(4)), partitions, strict=True))
    scanned = iceberg_scan(table).sort_by("id")  # pyiceberg's manifests round the doubles of c4.
    assert scanned.drop_columns("c4").to_pydict() == rows.drop_columns("c4").to_pydict()
    with table.update_schema() as schema:
        schema.rename_column(names[1], "renamed")
        schema.update_column("c1", LongType())
        schema.update_column("c3", DoubleType())
    assert_same_by_every_way(folder, iceberg_scan(table), rng)


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_icebergs_random_partitions_from_its_own_writer(tmp_path, seed):
    rng = random.Random(seed)
    rows = random_rows(rng, DRAWS)
    table = new_iceberg(tmp_path / "table", rows.schema)
    with table.update_spec() as spec:
        for name in rng.sample(rows.column_names[1:], 6):
            spec.add_identity(name)
    table.append(rows)
    assert_same(js.open(tmp_path / "table"), table.scan().to_arrow())


def test_hidden_partitions_are_not_fields(tmp_path):
    rows = pa.table({"id": [5], "at": [datetime.datetime(1970, 1, 3, 4)]})
    table = new_iceberg(tmp_path, rows.schema)
    with table.update_spec() as spec:
        spec.add_field("at", DayTransform(), "at_day")
        spec.add_field("id", BucketTransform(4), "id_bucket")
    path = tmp_path / "data/at_day=1970-01-03/id_bucket=3/part.parquet"
    add_files(table, [(path, rows, [2, 3])])
    for given in (tmp_path, tmp_path / "data", tmp_path / "data/*/*/*.parquet", path):
        assert_same(js.open(given), table.scan().to_arrow())
    with pytest.raises(js.Error, match="at_day"):
        js.open(tmp_path, fields=["at_day"])


def test_a_partition_that_was_dropped_does_not_come_back_from_its_folders(tmp_path):
    table = new_iceberg(tmp_path, pa.schema({"id": pa.int64(), "code": pa.string()}))
    with table.update_spec() as spec:
        spec.add_identity("code")
    table.append(pa.table({"id": [0], "code": ["7"]}))
    with table.update_spec() as spec:
        spec.remove_field("code")
    with table.update_schema() as schema:
        schema.delete_column("code")
    assert list(js.open(tmp_path)) == [{"id": 0}]


def test_columns_that_no_file_has_in_their_present_type(tmp_path):
    rows = pa.table({"id": pa.array([1], pa.int32()), "pair": [{"a": "x"}], "pairs": [[{"a": 1}]], "map": [None]})
    rows = rows.set_column(3, "map", pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int64())))
    table = new_iceberg(tmp_path, rows.schema)
    table.append(rows)
    with table.update_schema() as schema:
        schema.update_column("id", LongType())
        schema.add_column(("pair", "b"), LongType())
        schema.add_column(("pairs", "b"), StringType())
        schema.add_column("weight", DoubleType())
    assert_same(js.open(tmp_path), table.scan().to_arrow())
    batch = first_batch(js.open(tmp_path, fields=["id", "weight"], fill_null={"weight": 1}))
    assert (batch["id"].dtype, batch["weight"].dtype) == (np.int64, np.float64)


def nested_rows():
    """Returns rows with a struct in each place where one can be. No list of them is null, which pyiceberg loses."""
    pair = pa.struct({"a": pa.int64(), "b": pa.int64(), "x-y": pa.string()})
    pairs = [{"a": n, "b": -n, "x-y": f"{n}"} if n % 3 else None for n in range(4)]
    return pa.table(
        {
            "id": range(4),
            "pair": pa.array(pairs, pair),
            "pairs": pa.array([pairs, pairs[1:], [], pairs[:2]], pa.list_(pair)),
            "map": pa.array([[("k", each)] for each in pairs[:3]] + [[]], pa.map_(pa.string(), pair)),
            "deep": pa.array([{"in": each} for each in pairs], pa.struct({"in": pair})),
        }
    )


@pytest.mark.slow
@pytest.mark.parametrize("has_ids", [True, False])
def test_icebergs_nested_fields_are_known_by_their_ids(tmp_path, monkeypatch, has_ids):
    monkeypatch.setattr(slices, "PAYOFF", 0)
    folder, rows = tmp_path / "table", nested_rows()
    table = new_iceberg(folder, rows.schema)
    table.append(rows) if has_ids else add_files(table, [(folder / "data/part.parquet", rows, [])])
    assert_same(js.open(folder), rows)
    structs = [("pair",), ("pairs", "element"), ("map", "value"), ("deep", "in")]
    with table.update_schema() as schema:
        for path in structs:
            schema.rename_column((*path, "a"), "c")
            schema.delete_column((*path, "b"))
    with table.update_schema() as schema:
        schema.rename_column("deep.in", "inner")
        schema.add_column(("pair", "b" if has_ids else "d"), LongType())  # It is not the one that was dropped.
    expected = table.scan().to_arrow()
    assert expected["deep"][1].as_py() == {"inner": {"c": 1, "x-y": "1"}}
    js.prepare(folder, tmp_path / "a.manifest")
    for source in (js.open(folder), js.open(folder, block_bytes=1), js.open(tmp_path / "a.manifest")):
        assert_same(source, expected)
    assert_same(js.write(js.open(folder), tmp_path / "written"), expected)
    assert js.open(folder, where=pc.field("pair", "c") == 2).column("id").tolist() == [2]


@pytest.mark.parametrize("has_ids", [True, False])
def test_deltas_nested_fields_are_known_by_their_physical_names(tmp_path, has_ids):
    rows = nested_rows()
    deltalake.write_deltalake(tmp_path, rows, configuration={"delta.columnMapping.mode": "name"})
    if not has_ids:
        stored = pq.read_table(*tmp_path.glob("**/*.parquet"))
        rewrite_delta_file(tmp_path, stored.cast(pa.schema({each.name: plain(each.type) for each in stored.schema})))
    assert_same(js.open(tmp_path), rows)
    log = tmp_path / f"_delta_log/{0:020}.json"
    log.write_text(log.read_text().replace(r"\"name\":\"a\"", r"\"name\":\"c\""))  # As RENAME COLUMN does.
    assert js.open(tmp_path)[1]["pair"] == {"c": 1, "b": -1, "x-y": "1"}
    query = deltalake.QueryBuilder().register("t", deltalake.DeltaTable(tmp_path)).execute("select * from t")
    assert_same(js.open(tmp_path), pa.table(query.read_all()))


def test_a_folder_that_release_0_2_0_wrote_from_partitions_of_int32(tmp_path):
    rows = pa.table({"id": [0, 1], "part": pa.array([5, 6], pa.int32())})
    deltalake.write_deltalake(tmp_path / "table", rows, partition_by=["part"])
    source = js.open(tmp_path / "table")
    js.write(js.open(tmp_path / "table", types={"part": "int64"}), tmp_path / "out")
    with pytest.raises(js.Error, match=r"use js\.open for what an earlier write left"):
        js.write(source, tmp_path / "out")
    view = view_of(source)
    job = digest(view.identity, 2, None, ["id: int64", "part: int64"], [], *view.origin.stamps())
    next((tmp_path / "out").glob("_jaxshard-v1-*")).rename(tmp_path / f"out/_jaxshard-v1-{job}")
    assert_same(js.write(source, tmp_path / "out"), rows)


def rewrite_delta_file(folder, rows, **options):
    """Replaces the only file of a table by one that another writer could have left."""
    (path,) = folder.glob("**/*.parquet")
    pq.write_table(rows, path, **options)
    log = folder / f"_delta_log/{0:020}.json"
    actions = list(map(json.loads, log.read_text().splitlines()))
    next(action["add"] for action in actions if "add" in action)["size"] = path.stat().st_size
    log.write_text("\n".join(map(json.dumps, actions)))


def test_sparks_int96_times_have_the_tables_zone(tmp_path):
    times = pa.array([datetime.datetime(2024, 2, 29, 1, 2, 3, 4), None], pa.timestamp("us", "UTC"))
    times = pa.concat_arrays([times, pa.array([datetime.datetime(9999, 12, 31)], times.type)])
    rows = pa.table({"id": [0, 1, 2], "at": times, "pair": pa.StructArray.from_arrays([times], ["at"])})
    deltalake.write_deltalake(tmp_path, rows)
    rewrite_delta_file(tmp_path, rows, use_deprecated_int96_timestamps=True, store_schema=False)
    assert_same(js.open(tmp_path), rows)
    assert len(js.open(tmp_path, where=pc.field("at") == times[0])) == 1


def test_deltas_log_outranks_a_files_own_partition_column(tmp_path):
    deltalake.write_deltalake(tmp_path, pa.table({"id": [0], "part": [1]}), partition_by=["part"])
    rewrite_delta_file(tmp_path, pa.table({"id": [0], "part": [2]}))
    assert list(js.open(tmp_path)) == [{"id": 0, "part": 1}]


def test_a_file_that_cannot_have_the_tables_type_is_refused(tmp_path):
    deltalake.write_deltalake(tmp_path, pa.table({"id": [0]}))
    rewrite_delta_file(tmp_path, pa.table({"id": [[0]]}))
    with pytest.raises(js.Error, match="but int64 by the metadata of the Delta table"):
        js.open(tmp_path)


def test_folders_above_tables_are_partitions_unless_a_column_has_that_name(tmp_path):
    for year in (1, 2):
        rows = pa.table({"id": [year], "flag": [False]})
        deltalake.write_deltalake(tmp_path / f"year={year}/flag=7", rows, partition_by=["flag"])
    assert typed(js.open(tmp_path)) == typed([{"id": n, "flag": False, "year": n} for n in (1, 2)])


def test_a_table_that_is_named_as_a_partition_and_a_run_that_began_on_its_dead_files(tmp_path):
    folder = tmp_path / "version=1"
    for start in (0, 4):
        deltalake.write_deltalake(folder, pa.table({"id": range(start, start + 4)}), mode="overwrite")
    assert_same(js.open(folder), delta_scan(folder))
    raw = js.Loader(js.open(folder, raw_files=True), batch_size=2, shuffle=True)
    state = state_after(raw, 1) | {"version": 1}
    assert "choices" not in state  # So it is what 0.2.0 stored.
    with pytest.warns(Advice, match="began on the raw files"):
        rest = take(js.Loader(js.open(folder), batch_size=2, shuffle=True), state=state)
    assert column(rest) == column(take(raw))[2:]


@pytest.mark.slow
def test_types_cast_a_partitions_value_and_restore_a_run_that_compared_its_text(tmp_path):
    days = [datetime.date(2024, 2, 27 + n % 3) for n in range(12)]
    rows = pa.table({"id": range(12), "day": days, "flag": [False] * 12})
    deltalake.write_deltalake(tmp_path / "table", rows, partition_by=["day", "flag"])
    assert js.open(tmp_path / "table", types={"flag": "float32"})[0]["flag"] == np.float32(0)
    with pytest.raises(js.Error, match="partition flag=False cannot be read as date32"):
        js.open(tmp_path / "table", types={"flag": "date32"})

    # 0.2.0 read the partitions as those of a plain folder.
    shutil.copytree(tmp_path / "table", tmp_path / "plain", ignore=shutil.ignore_patterns("_delta_log"))
    by_text = pc.field("day") > "2024-02-27"
    plain = js.Loader(js.open(tmp_path / "plain", where=by_text), batch_size=2, shuffle=True)
    with pytest.raises(js.Error, match=r"day is date32.*types="):
        js.open(tmp_path / "table", where=by_text)
    for options in ({"where": by_text, "types": {"day": "string"}}, {"where": pc.field("day") > days[0]}):
        loader = js.Loader(js.open(tmp_path / "table", **options), batch_size=2, shuffle=True)
        assert column(take(loader, state=state_after(plain, 1))) == column(take(plain))[2:]
