"""One contract for every format: the laws, here and on S3, with every schedule, every view and packing."""

import dataclasses
import gzip
import json
import pickle
import runpy
import shutil
import struct
import sys
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import jaxshard as js
from jaxshard.shuffle import Block, Buffer, Global, Sequential, Sliding, Stratified
from support import assert_same, column, job, state_after, take, tar_bytes, write_array_records, write_files, write_tar
from tfrecords import write_tfrecord

COUNTS = [23, 1, 24]  # Records in each file.
RECORDS = sum(COUNTS)
SCHEDULES = [False, Global(), Sequential(2), Stratified(2), Block(9, 2, True), Sliding(9, 2), Buffer(9, 2)]


def documents(first=100):
    """A record's first token tells its id."""
    return [[first + number, *range(2 + number % 3)] for number in range(RECORDS)]


def by_file(documents):
    stops = np.cumsum(COUNTS)
    return [(f"{n}", documents[stop - count : stop]) for n, (count, stop) in enumerate(zip(COUNTS, stops, strict=True))]


def text(tokens, padding=0):
    return json.dumps(tokens).encode() + b" " * padding


def members(documents):
    return [(f"{tokens[0]}.json", text(tokens)) for tokens in documents]


def table(documents):
    return pa.table({"tokens": documents, "other": np.zeros(len(documents))})


def tar(folder, documents):
    for name, ours in by_file(documents):
        write_tar(folder / f"{name}.tar", members(ours))


def nested_tar(folder, documents):
    for name, ours in by_file(documents):
        write_tar(folder / f"{name}.tar", [(f"{n}.tar", tar_bytes(members(ours[n : n + 9]))) for n in (0, 9, 18)])


def parquet(folder, documents):
    for name, ours in by_file(documents):
        pq.write_table(table(ours), folder / f"{name}.parquet", row_group_size=7)


def array_record(folder, documents):
    write_array_records(folder, COUNTS, record=lambda number: text(documents[number]))


def tfrecord(folder, documents):
    for name, ours in by_file(documents):
        write_tfrecord(folder / f"{name}.tfrecord", [{"tokens": tokens, "other": 0} for tokens in ours])


def arrow_stream(folder, documents):
    for name, ours in by_file(documents):
        with pa.ipc.new_stream(folder / f"{name}.arrow", table(ours).schema) as writer:
            writer.write_table(table(ours), 7)


def feather(folder, documents):
    for name, ours in by_file(documents):
        pyarrow.feather.write_feather(table(ours), folder / f"{name}.feather", chunksize=7)


def jsonl(folder, documents, suffix=".jsonl", pack=bytes):
    for name, ours in by_file(documents):
        (folder / f"{name}{suffix}").write_bytes(pack(b"\n".join(text({"tokens": each, "other": 0}) for each in ours)))


def megatron(folder, documents):
    for name, ours in by_file(documents):
        np.concatenate(ours).astype("<u2").tofile(folder / f"{name}.bin")
        lengths = np.array(list(map(len, ours)))
        head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(ours), len(ours) + 1)
        arrays = lengths.astype("<i4"), 2 * (np.cumsum(lengths) - lengths), np.arange(len(ours) + 1)
        (folder / f"{name}.idx").write_bytes(head + b"".join(each.tobytes() for each in arrays))


def token_rows(folder, documents):
    for name, ours in by_file(documents):
        np.save(folder / f"{name}.npy", np.concatenate([tokens[:3] for tokens in ours]))


def class_folders(folder, documents):
    for name, ours in by_file(documents):
        write_files(folder, {f"{name}/{tokens[0]}.wav": text(tokens, 100_000) for tokens in ours})


@dataclasses.dataclass
class Case:
    write: Callable
    field: str = "tokens"
    options: dict = dataclasses.field(default_factory=dict)
    width: int | None = None  # The tokens of each document that it keeps.


CASES = {
    "tar": Case(tar, "json"),
    "nested tar": Case(nested_tar, "json", {"nested": True}),
    "parquet": Case(parquet),
    "array record": Case(array_record, "record"),
    "tfrecord": Case(tfrecord),
    "arrow stream": Case(arrow_stream),
    "feather": Case(feather),
    "jsonl": Case(jsonl),
    "gzipped json": Case(lambda folder, documents: jsonl(folder, documents, ".json.gz", gzip.compress)),
    "megatron": Case(megatron),
    "token rows": Case(token_rows, options={"length": 3}, width=3),
    "folder": Case(class_folders, "image"),
}


def tokens_of(value):
    return json.loads(value) if isinstance(value, bytes) else list(value)


@dataclasses.dataclass
class Data:
    case: Case
    folder: object

    def open(self, path=None, **options):
        return js.open(path or self.folder, **self.case.options, **options)

    @property
    def documents(self):
        return [tokens[: self.case.width] for tokens in documents()]

    @property
    def with_id(self):
        field = self.case.field  # The function travels by value, so that workers need not import this module.
        return lambda row: {"id": (json.loads(row[field]) if isinstance(row[field], bytes) else row[field])[0] - 100}

    def ids(self, records):
        return [int(self.with_id(record)["id"]) for record in records]

    def options(self, **more):
        with_id = self.with_id
        noise = type("Noise", (), {"random_map": lambda _, row, rng: {"id": int(row["id"]), "noise": rng.random()}})
        return {"batch_size": 6, "transforms": [with_id, noise()], "threads": 2, **more}


def written(case, folder, first=100):
    folder.mkdir()
    case.write(folder, documents(first))
    return Data(case, folder)


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    root = tmp_path_factory.mktemp("formats")
    return {name: written(case, root / name.replace(" ", "-")) for name, case in CASES.items()}


@pytest.fixture(params=CASES)
def data(request, everything):
    return everything[request.param]


@pytest.fixture(params=["here", pytest.param("on S3", marks=pytest.mark.slow), "from a manifest"])
def source(request, data, tmp_path):
    if request.param == "here":
        return data.open()
    if request.param == "from a manifest":
        return js.prepare(data.folder, tmp_path / "data.manifest", **data.case.options)
    options, upload = request.getfixturevalue("s3")
    return data.open(upload(data.folder), storage_options=options)


def test_records_are_in_storage_order_and_can_be_traced(data, source):
    assert [tokens_of(record[data.case.field]) for record in source] == data.documents
    assert len(source.block_sizes) > 1
    chosen = [47, 0, 23, 23, 5]
    assert data.ids(pickle.loads(pickle.dumps(source)).__getitems__(chosen)) == chosen
    place = source.locate(26)
    name = place.key if data.case.write is class_folders else place.file.rpartition("/")[2]
    assert name.lstrip("0").startswith("2")
    assert place.index == (26 if data.case.write is class_folders else 2)


@pytest.mark.slow
def test_every_schedule_gives_every_record_once_on_any_hosts_and_after_a_move(request, data, source):
    """A store or a manifest cannot tell schedules apart, beyond scattered reads and reads of whole blocks."""
    schedules = SCHEDULES if request.node.callspec.params["source"] == "here" else [Global(), Stratified(2)]
    for seed, schedule in enumerate(schedules):
        options = data.options(shuffle=schedule, seed=seed, epochs=2)
        expected = take(js.Loader(data.open(), **options))
        ids = column(expected)
        assert sorted(ids[:RECORDS]) == sorted(ids[RECORDS:]) == list(range(RECORDS))
        assert schedule in (False, Sequential(2)) or ids[:RECORDS] != ids[RECORDS:]
        state = json.loads(json.dumps(state_after(js.Loader(data.open(), **options), 5)))
        assert_same(job(source, 2 + seed % 2, state=state, **options), expected[5:])


@pytest.mark.slow
def test_every_view(data, source):
    field = data.case.field
    with_id = data.with_id
    assert list(map(tokens_of, source.column(field))) == data.documents
    odd = source.filter(lambda record: with_id(record)["id"] % 2, version=1, fields=[field])
    assert data.ids(odd) == list(range(1, RECORDS, 2))
    assert sorted(id for part in source.split({"a": 0.5, "b": 0.5}).values() for id in data.ids(part)) == list(
        range(RECORDS)
    )
    assert sorted(data.ids(source.weighted([0, 2] * (RECORDS // 2)))) == sorted(2 * data.ids(odd))

    numbered = source.map(lambda record: {"id": int(with_id(record)["id"])}, version=1)
    squares = js.ArraySource({"id": np.arange(RECORDS)[::-1], "square": np.arange(RECORDS)[::-1] ** 2})
    batches = job(numbered.join(squares, on="id"), 2, batch_size=6, shuffle=Stratified(2))
    assert column(batches, "square") == [id**2 for id in column(batches)]
    assert sorted(column(batches)) == list(range(RECORDS))

    window = source.windows({field: [-1, 0, 1]})[23]
    assert list(map(tokens_of, window[field])) == data.documents[22:25]


@pytest.mark.slow
def test_packing(data, source):
    tokenize = None if data.case.field == "tokens" else json.loads
    packed = js.Packed(source, data.case.field, length=16, mode="best_fit", end_token=False, tokenize=tokenize)
    batches = job(packed, 2, batch_size=4, shuffle=Stratified(2))
    tokens = np.array(column(batches, data.case.field))[np.array(column(batches, "segment_ids")) > 0]
    assert sorted(tokens) == sorted(token for each in data.documents for token in each)


@pytest.mark.slow
def test_worker_processes_read_a_mixture_of_them_all(everything):
    mixture = js.Mixture(
        {name: data.open().map(data.with_id) for name, data in everything.items()}, dict.fromkeys(CASES, 1)
    )
    options = {"batch_size": 24, "shuffle": True, "transforms": [lambda record: {"id": int(record["id"])}]}
    batches = take(js.Loader(mixture, processes=1, **options))
    assert sorted(column(batches)) == sorted(list(range(RECORDS)) * len(CASES))
    assert_same(batches, take(js.Loader(mixture, **options)))


def test_a_state_from_other_data_is_refused(data, tmp_path):
    state = state_after(js.Loader(data.open(), **data.options()), 1)
    other = written(data.case, tmp_path / "other", first=200)
    with pytest.raises(js.Error, match="other data"):
        take(js.Loader(other.open(), **data.options()), 1, state)


def largest_file(folder):
    return max((path for path in sorted(folder.rglob("*.*")) if path.suffix != ".idx"), key=lambda p: p.stat().st_size)


def test_a_file_that_is_cut_is_named(data, tmp_path):
    path = largest_file(shutil.copytree(data.folder, tmp_path / "copy"))
    opened = data.open(tmp_path / "copy")
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 5 | 1])
    with pytest.raises(js.Error, match=path.name):
        list(opened)
    if data.case.write is not class_folders:  # There only a decoder can tell.
        with pytest.raises(js.Error, match=path.name):
            list(data.open(tmp_path / "copy"))


def test_configs_and_commands(data, tmp_path, monkeypatch, capsys):
    config = tmp_path / "config.yaml"
    config.write_text(json.dumps({"source": {"path": str(data.folder), **data.case.options}, "batch_size": 6}))
    loader = js.Loader.from_config(config, transforms=data.options()["transforms"])
    assert column(take(loader)) == list(range(RECORDS))

    settings = [f"--set={name}={value}" for name, value in data.case.options.items()]
    monkeypatch.setattr(sys, "argv", ["jaxshard", "inspect", str(data.folder), "--json", *settings])
    monkeypatch.setattr("warnings.showwarning", None)  # The command sets it.
    with pytest.raises(SystemExit) as status:
        runpy.run_module("jaxshard", run_name="__main__")
    assert not status.value.code
    assert json.loads(capsys.readouterr().out)["sources"][0]["records"] == RECORDS


def test_written_as_parquet(data, tmp_path):
    written = js.write(data.open(), tmp_path / "out")
    assert [tokens_of(record[data.case.field]) for record in written] == data.documents
