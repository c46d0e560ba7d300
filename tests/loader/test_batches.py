"""Transforms, the specs of fields, and bad records."""

import dataclasses
import gzip
import io
import logging
import pickle
import time

import grain
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxshard as js
from support import Noise, assert_same, column, job, numbers, take, write_parquet, write_tar, write_tars


def saved(save, *arrays, **named):
    stream = io.BytesIO()
    save(stream, *arrays, **named)
    return stream.getvalue()


def parquet(folder, group=2, **columns):
    pq.write_table(pa.table(columns), folder / "a.parquet", row_group_size=group)
    return js.open(folder)


def test_decode_goes_by_extension():
    record = {
        "cls": b" 7\n",
        "txt": "\ufeffcafé".encode(),
        "meta.JSON": b'\xef\xbb\xbf{"a": [1]}',
        "npy": saved(np.save, np.eye(2, dtype=np.float16)),
        "npz": saved(np.savez, a=np.arange(3)),
        "txt.gz": gzip.compress(b"inside"),
        "bin.gz": gzip.compress(b"\0\1"),
        "pkl": pickle.dumps(1),
        "index": 5,
        "__key__": "k",
    }
    expected = {"cls": 7, "txt": "café", "meta.JSON": {"a": [1]}, "npy": np.eye(2), "npz": {"a": np.arange(3)}}
    np.testing.assert_equal(js.Decode()(record), record | expected | {"txt.gz": "inside", "bin.gz": b"\0\1"})
    assert js.Decode(["cls"])(record) == record | {"cls": 7}


@pytest.mark.parametrize("field", ["npy", "npz"])
def test_decode_never_unpickles(field):
    data = saved(np.save if field == "npy" else np.savez, np.array([{}], object))
    with pytest.raises(js.Error, match=f"{field}.*allow_pickle=False"):
        js.Decode()({field: data})


def test_labels_as_people_save_them(tmp_path):
    texts = [b"1", b"2\n", b"3\r\n", b"\xef\xbb\xbf4", b" -5 "]
    source = js.open(write_tar(tmp_path / "a.tar", [(f"{n}.cls", text) for n, text in enumerate(texts)]))
    assert column(take(js.Loader(source, batch_size=5, transforms=[js.Decode()])), "cls") == [1, 2, 3, 4, -5]


class Double(grain.transforms.Map):
    def map(self, record):
        return {**record, "id": 2 * record["id"]}


class Second(grain.transforms.RandomMap):
    def random_map(self, record, rng):
        return {**record, "second": rng.random()}


def test_the_generator_is_keyed_by_seed_epoch_record_and_place():
    def draws(seed, shuffle):
        loader = js.Loader(
            numbers(8), batch_size=8, epochs=2, seed=seed, shuffle=shuffle, transforms=[Noise(), Double(), Second()]
        )
        return np.array([[b[f][np.argsort(b["id"])] for f in ("noise", "second")] for b in take(loader)])

    assert (draws(0, False) == draws(0, True)).all()
    assert len(np.unique([draws(0, False), draws(1, False)])) == 64


def test_batch_transforms_see_columns(tmp_path):
    def widen(batch):
        assert batch["x"].shape[1:] == (3,)
        return {"id": batch["id"], "sum": batch["x"].sum(1), "size": [len(text) for text in batch["text"]]}

    source = js.open(write_parquet(tmp_path, [11]))
    batches = job(source, 2, batch_size=4, batch_transforms=[widen])
    assert column(batches, "sum") == [3.0 * n for n in range(11)]
    assert batches[0]["size"].dtype == np.int64
    assert_same(batches, job(source, 1, batch_size=4, batch_transforms=[widen]))
    with pytest.raises(js.Error, match="rows that it was given"):
        take(js.Loader(source, batch_size=4, batch_transforms=[lambda batch: {"id": batch["id"][:1]}]))


@pytest.mark.parametrize("kind", ["transforms", "batch_transforms", None])
def test_work_in_place_does_not_spoil_the_next_epoch(tmp_path, kind):
    def spoil(record):
        record["x"] += 1
        return record

    source, seen = js.open(write_parquet(tmp_path, [8])), []
    with iter(js.Loader(source, batch_size=4, epochs=40, shuffle=True, **({kind: [spoil]} if kind else {}))) as batches:
        for batch in batches:
            seen += ((batch if kind else spoil(batch))["x"][:, 0] - batch["id"]).tolist()
    assert set(seen) == {1}


def test_a_fields_form_never_depends_on_the_batch(tmp_path):
    source = parquet(tmp_path, tokens=[[1, 2], [3, 4], [5], [6]], data=[b"a\0", b"b\0", b"", b"c"])
    batches = take(js.Loader(source, batch_size=2, ragged=["tokens"]))
    assert [(b["tokens"].dtype, b["tokens"].shape) for b in batches] == [(object, (2,))] * 2
    assert [row.tolist() for row in column(batches, "tokens")] == [[1, 2], [3, 4], [5], [6]]
    assert column(batches, "data") == [b"a\0", b"b\0", b"", b"c"]
    with iter(js.Loader(source, batch_size=2)) as batches:
        assert next(batches)["tokens"].shape == (2, 2)
        with pytest.raises(js.Error, match=r"record 2 of .*a.parquet.*shape \(1,\).*ragged=\['tokens'\]"):
            next(batches)


@pytest.mark.parametrize("transforms", [[], [dict]])
def test_stored_types_survive(tmp_path, transforms):
    kinds = ["bool", "int8", "uint16", "int32", "uint64", "float16", "float32", "float64"]
    source = parquet(tmp_path, **{kind: np.arange(4).astype(kind) for kind in kinds})
    batch = js.Loader(source, batch_size=4, transforms=transforms).read(0)
    assert [batch[kind].dtype for kind in kinds] == kinds


def test_nulls_where_an_array_is_needed(tmp_path):
    source = parquet(tmp_path, n=[2**53 + 1, 1, None, 3])
    with pytest.raises(js.Error, match=r"record 2 of .*a.parquet.*null.*fill_null"):
        take(js.Loader(source, batch_size=2))
    assert column(take(js.Loader(source, batch_size=2, ragged=["n"])), "n") == [2**53 + 1, 1, None, 3]
    assert column(take(js.Loader(js.open(tmp_path, fill_null={"n": -1}), batch_size=2)), "n") == [2**53 + 1, 1, -1, 3]


@pytest.mark.parametrize(
    ("first", "later"), [(1, 1.5), (1, 2**70), (np.uint8(1), 300), (1, "a"), (True, 2), (np.float32(1), 1e300)]
)
def test_nothing_is_retyped_silently(first, later):
    loader = js.Loader(numbers(4), batch_size=4, transforms=[lambda r: {"v": later if r["id"] == 2 else first}])
    with pytest.raises(js.Error, match=r"record 2.*'v'"):
        take(loader)


@pytest.mark.parametrize("first", [[2**63 + 1, 5], [2**63 + 1, 2**63 + 1]])
def test_lists_of_hashes_are_not_rounded(first):
    rows = [first, [2**63 + 3, 7]]
    (batch,) = js.Loader([{"hashes": row} for row in rows], batch_size=2)
    assert batch["hashes"].dtype == np.uint64
    assert batch["hashes"].tolist() == rows


def test_hashes_in_a_struct_are_not_rounded(tmp_path):
    hashes = [2**63 + 1, 5, 2**63 + 3, 7]
    structs = pa.array([{"hash": value} for value in hashes], pa.struct({"hash": pa.uint64()}))
    pq.write_table(pa.table({"meta": structs}), tmp_path / "a.parquet")
    (batch,) = js.Loader(js.open(tmp_path), batch_size=4, nested=True)
    assert batch["meta"]["hash"].tolist() == hashes


@pytest.mark.parametrize("first", [[1, 2], [0.5, 1.5]])
def test_a_list_that_no_type_holds_is_refused(first):
    with pytest.raises(js.Error, match=r"record 1: the field 'x' has .*, whose values no one type holds"):
        take(js.Loader([{"x": first}, {"x": [2**53 + 1, 1.0]}], batch_size=2, on_error="mask"))


@pytest.mark.parametrize("kind", [ValueError, StopIteration, SystemExit])
@pytest.mark.parametrize("argument", ["transforms", "batch_transforms"])
def test_a_transforms_error_names_the_record_and_the_state_stays(tmp_path, kind, argument):
    broken = [True]

    def fragile(record):
        if broken and np.any(record["cls"] == 13):
            raise kind("oh")
        return record

    source = js.open(write_tars(tmp_path, [10, 10]))
    options = {"transforms": [js.Decode()]}
    options[argument] = [*options.get(argument, []), fragile]
    with iter(js.Loader(source, batch_size=4, **options)) as batches:
        seen = [next(batches) for _ in range(3)]
        for _ in range(2):
            with pytest.raises(js.Error, match=r"record 3 \(key '000013'\) of .*001.tar.*fragile.*oh") as caught:
                next(batches)
            assert isinstance(caught.value.__cause__, kind)
            assert batches.get_state()["position"] == 12
        broken.clear()
        assert column([*seen, *batches], "cls") == list(range(20))


def spoilt_tar(folder, bad, count=40):
    members = [
        member
        for n in range(count)
        for member in ((f"{n}.cls", b"?" if n in bad else b"%d" % (n + 1)), (f"{n}.txt", b"text"))
    ]
    return js.open(write_tar(folder / "a.tar", members))


@pytest.mark.slow
@pytest.mark.usefixtures("warm_workers")
@pytest.mark.parametrize("processes", [0, 2])
def test_bad_records_become_masked_rows_of_zeros(tmp_path, caplog, processes):
    source = spoilt_tar(tmp_path, {0, 5, 6, 7, 39})
    options = {"batch_size": 8, "transforms": [js.Decode()], "on_error": "mask", "epochs": None}
    with caplog.at_level(logging.WARNING), iter(js.Loader(source, processes=processes, **options)) as batches:
        seen = [next(batches) for _ in range(5)]
        assert batches.stats().masked_records == 5
    assert seen[0]["cls"].tolist() == [0, 2, 3, 4, 5, 0, 0, 0]
    assert seen[0]["txt"].tolist() == ["", *["text"] * 4, "", "", ""]
    assert column(seen, "cls") == [2, 3, 4, 5, *range(9, 40)]
    assert len(caplog.records) == 5
    assert f"(key '39') of {tmp_path}/a.tar" in caplog.text
    assert_same(job(source, 4, 5, **options), seen)


def test_masking_with_batch_transforms(tmp_path):
    def shift(batch):
        if (batch["cls"] == 3).any():
            raise ValueError
        return {"cls": batch["cls"] + 100}

    options = {"batch_size": 4, "transforms": [js.Decode()], "batch_transforms": [shift], "on_error": "mask"}
    for hosts in (1, 4):
        batch = job(spoilt_tar(tmp_path, {1}), hosts, 1, **options)[0]
        assert (batch["cls"].tolist(), batch["__mask__"].tolist()) == ([101, 0, 0, 104], [True, False, False, True])


def test_too_many_masked_rows_and_io_errors_raise(tmp_path):
    source = spoilt_tar(tmp_path, range(1, 200, 2), 200)
    options = {"batch_size": 8, "on_error": "mask"}
    with pytest.raises(js.Error, match=r"passes max_masked=0\.25"):
        take(js.Loader(source, transforms=[js.Decode()], **options))
    assert len(column(take(js.Loader(source, transforms=[js.Decode()], max_masked=0.5, **options)), "cls")) == 100

    def side_file(record):
        return record if record["cls"] == b"1" else (tmp_path / "absent").read_bytes()

    with pytest.raises(js.Error, match="FileNotFoundError"):
        take(js.Loader(source, transforms=[side_file], max_masked=1, **options))
    (tmp_path / "a.tar").unlink()
    with pytest.raises(js.Error, match=r"a\.tar was changed"):
        take(js.Loader(source, max_masked=1, **options))


def test_stats_say_what_the_loop_waited_on(tmp_path, monkeypatch):
    def slowly(function):
        return lambda *arguments: (time.sleep(0.05), function(*arguments))[1]

    def waits(**options):
        with iter(js.Loader(source, batch_size=10, threads=1, **options)) as batches:
            list(batches)
            stats = batches.stats()
        parts = stats.read_wait_seconds, stats.transform_wait_seconds, stats.transfer_wait_seconds
        assert sum(parts) == pytest.approx(stats.wait_seconds)
        with pytest.raises(dataclasses.FrozenInstanceError):
            stats.requests = 0
        return np.argmax(parts)

    source = js.open(write_parquet(tmp_path, [100]))
    assert waits(batch_transforms=[slowly(dict)]) == 1
    monkeypatch.setattr(source._view, "read_block", slowly(source._view.read_block))
    assert waits() == 0


def edges_of(dtype):
    """Python's numbers at the ends of a type's range, and just beyond them."""
    if dtype is np.bool_:
        return [False, True], [2]
    if np.issubdtype(dtype, np.integer):
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
        return [least, most], [least - 1, most + 1, 0.5]
    most = float(np.finfo(dtype).max)
    return [-most, most, 0.1, -0.0, 1e-50, np.inf, np.nan], [] if dtype is np.float64 else [-2 * most, 2 * most]


@pytest.mark.parametrize(
    "dtype", [np.bool_, np.int8, np.uint8, np.int64, np.uint64, np.float16, np.float32, np.float64]
)
def test_a_transforms_numbers_take_the_fields_type_up_to_its_limits(dtype):
    def batch_of(values):
        def put(record):
            return {"x": values[record["id"] - 1] if record["id"] else record["x"]}

        count = len(values) + 1
        source = js.ArraySource({"id": np.arange(count), "x": np.zeros(count, dtype)})
        return js.Loader(source, batch_size=count, transforms=[put]).read(0)["x"][1:]

    held, beyond = edges_of(dtype)
    assert batch_of(held).tobytes() == np.array(held, dtype).tobytes()
    for value in beyond:
        with pytest.raises(js.Error, match=r"record 1: the field 'x' has"):
            batch_of([value])


NPY_ARRAYS = [
    np.arange(6, dtype=">i2").reshape(2, 3),
    np.asfortranarray(np.arange(24.0).reshape(2, 3, 4)),
    np.array(1j),
    np.array([True, False]),
    np.empty((0, 3)),
    np.array(["text"]),
    np.zeros(2, [("a", "i4")]),
]


@pytest.mark.parametrize("array", NPY_ARRAYS, ids=lambda array: f"{array.dtype}{array.shape}")
def test_an_npy_decodes_as_numpy_loads_it(array):
    data = saved(np.save, array)
    for file in (data, data, data + b"more"):
        decoded = js.Decode().map({"npy": file})["npy"]
        expected = np.load(io.BytesIO(file))
        np.testing.assert_array_equal(decoded, expected, strict=True)
        assert decoded.flags.writeable and decoded.flags.f_contiguous == expected.flags.f_contiguous
    for length in (9, 40, len(data) - 1):
        with pytest.raises(js.Error, match="'npy' cannot be decoded"):
            js.Decode().map({"npy": data[:length]})
