"""Nested batches, against `jax.tree.map`."""

import collections
import json

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxshard as js
from support import Noise, host, take, write_tar

Pose = collections.namedtuple("Pose", ["position", "open"])


def record(n):
    return {
        "image": {"base": np.full((2, 4), n, np.uint8), "wrist": np.full(3, n / 2, np.float32)},
        "pair": (n, {"deep": [n, -n]}),
        "pose": Pose(np.full(2, n, np.int16), n % 2 == 0),
        "none": {},
    }


RECORDS = [record(n) for n in range(10)]


def stacked(records):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *records, is_leaf=lambda value: isinstance(value, list))


def assert_same_tree(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), found, expected)


def sharding(*axes):
    return NamedSharding(Mesh(np.array(jax.devices()).reshape(2, 2), ("data", "model")), P(*axes))


@pytest.mark.parametrize("by_columns", [False, True])
def test_each_leaf_is_stacked_to_the_last_padded_batch(by_columns):
    source = js.ArraySource({"all": RECORDS}) if by_columns else [{"all": each} for each in RECORDS]
    loader = js.Loader(source, batch_size=4, nested=True)
    for step, (batch, ids) in enumerate(zip(loader, [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 9, 9]], strict=True)):
        expected = {"all": stacked([RECORDS[n] for n in ids]), "__mask__": loader.records(step) >= 0}
        assert_same_tree(batch, expected)
        assert_same_tree(loader.read(step), expected)


@pytest.mark.slow
@pytest.mark.usefixtures("warm_workers")
@pytest.mark.parametrize("nested", [True, None])
def test_hosts_and_workers_give_the_same_trees(nested):
    made = collections.namedtuple("Made", ["noise", "pair"])  # Workers cannot import it.
    transforms = [Noise(), lambda r: {"image": r["image"], "made": made(r["noise"], r["pair"])}]
    source = [{name: each[name] for name in ("image", "pair")} for each in RECORDS]
    options = {"batch_size": 4, "shuffle": True, "nested": nested, "transforms": transforms}
    expected = take(js.Loader(source, **options))
    assert_same_tree(take(js.Loader(source, processes=2, **options)), expected)
    hosts = [take(js.Loader(source, sharding=host(n, 2), **options)) for n in range(2)]
    assert_same_tree(jax.tree.map(lambda *rows: np.concatenate(rows), *hosts), expected)


def test_a_prefix_gives_each_leaf_its_sharding():
    data, both = sharding("data"), sharding("data", None, "model")
    prefix = {"image": {"base": both, "wrist": None}, "pair": (data, sharding()), "pose": data}
    batch = js.Loader(RECORDS, batch_size=4, nested=True, sharding=prefix).read(0)
    assert batch["image"]["base"].sharding == both
    assert type(batch["image"]["wrist"]) is np.ndarray
    assert batch["pair"][0].sharding == batch["pose"].position.sharding == batch["pose"].open.sharding == data
    assert batch["pair"][1]["deep"].is_fully_replicated
    assert batch.pop("__mask__").all()
    jax.tree.map(np.testing.assert_array_equal, batch, stacked(RECORDS[:4]))
    everywhere = js.Loader(RECORDS, batch_size=4, nested=True, sharding=data).read(0)
    assert {leaf.sharding for leaf in jax.tree.leaves(everywhere)} == {data}


def test_a_prefix_that_does_not_match_is_refused():
    data = sharding("data")
    good = {"image": data, "pair": data, "pose": data}
    for wrong, message in [
        ({"image": {"bass": data, "wrist": data}}, "'image/bass'. Did you mean 'image/base'"),
        ({"image": {"base": data}}, "no entry for the field 'image/wrist'"),
        ({"pair": (data,)}, "a tuple of 1 for the field 'pair', but the batch has a tuple of 2"),
        ({"pose": Pose({"x": data}, data)}, "'pose/position', but the batch has one leaf"),
        ({"image": sharding("data", "model")}, r"'image/wrist' has the shape \(4, 3\)"),
    ]:
        with pytest.raises(js.Error, match=message):
            js.Loader(RECORDS, batch_size=4, nested=True, sharding=good | wrong).read(0)
    with pytest.raises(js.Error, match="but nested=False"):
        js.Loader(RECORDS, batch_size=4, nested=False, sharding={"image": {"base": data}})
    with pytest.raises(js.Error, match=r"has one leaf there.*pass nested=True"):
        js.Loader([{"json": {"x": 1}}] * 4, batch_size=4, sharding={"json": {"x": data}}).read(0)


@pytest.mark.parametrize("by_columns", [False, True])
def test_by_default_what_holds_arrays_is_a_tree(by_columns):
    records = [
        {
            "image": each["image"],
            "pose": each["pose"],
            "json": {"boxes": [[n]] * n, str(n): None} if n else None,
            "chat": [{"role": "user", "ids": np.arange(n)}],
            "size": (n, n),
        }
        for n, each in enumerate(RECORDS[:4])
    ]
    source = js.ArraySource({field: [each[field] for each in records] for field in records[0] if field != "pose"})
    source = source if by_columns else records
    fields = ["image"] if by_columns else ["image", "pose"]
    batch = js.Loader(source, batch_size=4, sharding=sharding("data")).read(0)
    for field in fields:
        assert {leaf.sharding for leaf in jax.tree.leaves(batch[field])} == {sharding("data")}
        assert_same_tree(jax.tree.map(np.asarray, batch[field]), stacked([each[field] for each in records]))
    assert batch["json"].tolist() == [each["json"] for each in records]
    assert (batch["chat"].dtype, batch["size"].shape) == (object, (4, 2))

    assert js.Loader(source, batch_size=4, ragged=["image/wrist"]).read(0)["image"]["wrist"].dtype == object
    for options in ({"nested": False}, {"ragged": ["image"]}):
        whole = js.Loader(source, batch_size=4, **options).read(0)["image"]
        assert [list(each) for each in whole] == [["base", "wrist"]] * 4


def test_by_default_parquet_structs_stay_whole(tmp_path):
    rows = [{"boxes": [[0.5] * 4] * n, "class": n or None} for n in (1, 0, 3)] + [None]
    pq.write_table(pa.table({"objects": rows}), tmp_path / "a.parquet")
    for transforms in ([], [dict], [lambda record: record | {"made": {"x": np.ones(2)}}]):
        loader = js.Loader(js.open(tmp_path), batch_size=4, transforms=transforms, sharding=sharding("data"))
        assert loader.read(0)["objects"].tolist() == rows


def test_by_default_pairs_late_trees_and_the_results_of_batch_transforms_are_nested():
    pairs = [(np.full(3, n), n) for n in range(2)]
    assert_same_tree(js.Loader(pairs, batch_size=2).read(0)["record"], stacked(pairs))
    late = [{"a": None, "n": 0}, {"a": {"x": np.ones(2)}, "n": 1}]
    batch = js.Loader(late, batch_size=2, on_error="mask").read(0)
    assert (batch["a"]["x"].tolist(), batch["__mask__"].tolist()) == ([[0, 0], [1, 1]], [False, True])

    def made(transform):
        return js.Loader(js.ArraySource({"x": [1, 2]}), batch_size=2, batch_transforms=[transform]).read(0)["a"]

    assert_same_tree(made(lambda rows: {"a": (rows["x"], rows)}), (np.array([1, 2]), {"x": np.array([1, 2])}))
    assert made(lambda rows: {"a": tuple(map(str, rows["x"]))}).tolist() == ["1", "2"]


@pytest.mark.parametrize("transforms", [[], [dict]])
def test_parquet_structs_keep_their_types(tmp_path, transforms):
    inner = pa.struct({"speed": pa.float32(), "joints": pa.list_(pa.uint8())})
    kind = pa.struct({"arm": inner, "step": pa.int16(), "task": pa.string()})
    rows = [{"arm": {"speed": n / 10, "joints": [n, 255]}, "step": n, "task": f"t{n}"} for n in range(6)]
    rows[0] = None  # It tells nothing of the tree.
    rows[4]["step"] = None
    pq.write_table(pa.table({"state": pa.array(rows, kind)}), tmp_path / "a.parquet", row_group_size=2)
    options = {"batch_size": 3, "nested": True, "transforms": transforms}
    source = js.open(tmp_path / "a.parquet")
    (batch,) = js.Loader(source.select([1, 2, 3]), remainder="drop", **options)
    arm = {"speed": np.float32([0.1, 0.2, 0.3]), "joints": np.uint8([[1, 255], [2, 255], [3, 255]])}
    task = np.array(["t1", "t2", "t3"], object)
    assert_same_tree(batch, {"state": {"arm": arm, "step": np.int16([1, 2, 3]), "task": task}})

    first, second = js.Loader(source, on_error="mask", **options)
    assert [first["__mask__"].tolist(), second["__mask__"].tolist()] == [[False, True, True], [True, False, True]]
    assert_same_tree(second["state"]["arm"]["joints"], np.uint8([[3, 255], [0, 0], [5, 255]]))
    assert second["state"]["task"].tolist() == ["t3", "", "t5"]
    with pytest.raises(js.Error, match=r"record 4 of .*'state/step' has a null"):
        js.Loader(source, **options).read(1)


def test_json_objects_and_ragged_paths(tmp_path):
    objects = [{"size": {"w": n, "h": 0.5}, "boxes": [[n]] * n, "extra": {str(n): n}} for n in range(1, 4)]
    source = js.open(
        write_tar(tmp_path / "a.tar", [(f"{n}.json", json.dumps(o).encode()) for n, o in enumerate(objects)])
    )
    options = {"batch_size": 3, "nested": True, "transforms": [js.Decode()]}
    (batch,) = js.Loader(source, ragged=["json/boxes", "json/extra"], **options)
    assert_same_tree(batch["json"]["size"], {"w": np.array([1, 2, 3]), "h": np.full(3, 0.5)})
    for name in ("boxes", "extra"):
        assert batch["json"][name].tolist() == [each[name] for each in objects]
    with pytest.raises(js.Error, match=r"record 1 .*'json/extra' has the keys \['2'\], but the keys \['1'\]"):
        take(js.Loader(source, ragged=["json/boxes"], **options))
    with pytest.raises(js.Error, match=r"'json/boxes' has the shape \(2, 1\).*ragged=\['json/boxes'\]"):
        take(js.Loader(source, ragged=["json/extra"], **options))
    with pytest.raises(js.Error, match="Did you mean 'json/boxes'"):
        take(js.Loader(source, ragged=["json/box"], **options))


def test_batch_transforms_take_and_give_trees():
    def regroup(rows):
        if (rows["pair"][0] == 2).any():
            raise ValueError("two")
        return {"inputs": (rows["image"]["base"], {"open": rows["pose"].open}), "label": rows["pair"][0] * 2}

    batch = js.Loader(RECORDS, batch_size=4, nested=True, batch_transforms=[regroup], on_error="mask").read(0)
    base = np.uint8([0, 1, 0, 3])[:, None, None] * np.ones((2, 4), np.uint8)
    inputs = base, {"open": np.array([True, False, False, False])}
    assert_same_tree(batch, {"inputs": inputs, "label": np.array([0, 2, 0, 6]), "__mask__": np.arange(4) != 2})
    with pytest.raises(js.Error, match="'a/b' is not one"):
        js.Loader(RECORDS, batch_size=4, nested=True, batch_transforms=[lambda rows: {"a": {"b": 1}}]).read(0)
    with pytest.raises(js.Error, match="pass nested=True"):
        js.Loader([1, 2], batch_size=2, nested=False, batch_transforms=[lambda rows: {"a": rows}]).read(0)


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({"pair": (1,)}, "'pair' has a tuple of 1, but a tuple of 2"),
        ({"pose": (1, 2)}, r"'pose' has a tuple of 2, but Pose\(position, open\)"),
        ({"image": None}, "'image' has a null"),
        ({"pair": (0.5, {"deep": [1, 2]})}, "'pair/0' has float64 values"),
        ({"pair": (1, {"deep": {"er": 1}})}, "'pair/1/deep' has {'er': 1}"),
        ({"more": 1}, "it has the fields"),
    ],
)
def test_an_error_names_the_record_and_the_path(odd, message):
    with pytest.raises(js.Error, match=f"record 1: .*{message}"):
        take(js.Loader([record(0), record(1) | odd], batch_size=2, nested=True))


def test_mixtures_share_one_tree():
    narrow, wide = [{"a": {"x": np.int8(1)}}], [{"a": {"x": 1000}}]
    mixture = js.Mixture({"n": narrow, "w": wide}, source_field="from")
    (batch,) = js.Loader(mixture, batch_size=2, nested=True)
    assert dict(zip(batch["from"], batch["a"]["x"].tolist(), strict=True)) == {"n": 1, "w": 1000}
    with pytest.raises(js.Error, match=r"'n' has \['a/x'\] and 'o' has \['a/y'\]"):
        take(js.Loader(js.Mixture({"n": narrow, "o": [{"a": {"y": 1}}]}), batch_size=2, nested=True))


def test_ambiguous_paths_and_endless_nesting_are_refused():
    with pytest.raises(js.Error, match="Two leaves have the path 'a/b'"):
        take(js.Loader([{"a/b": 1, "a": {"b": 2}}], batch_size=1, nested=True))
    loop = {}
    loop["again"] = loop
    with pytest.raises(js.Error, match="more than 32 deep"):
        take(js.Loader([1], batch_size=1, nested=True, transforms=[lambda _: loop]))
