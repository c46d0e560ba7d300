"""`windows`, against a loop over the records."""

import io
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxshard as js
from jaxshard._formats.files import Files
from jaxshard.shuffle import Global, Stratified
from servers import Faulty
from support import assert_same, column, encoded, host, job, numbers, schedules, state_after, take, write_tar

EPISODES = np.repeat([4, 2, 4, 7, 9, 3], [1, 13, 6, 41, 2, 17])  # One number comes back, as another episode.
RECORDS = len(EPISODES)


def window(episodes, record, offsets):
    """The neighbours' ids and the mask, by walking from the record until its episode ends."""
    ids = []
    for offset in offsets:
        place, step = record, 1 if offset > 0 else -1
        while place != record + offset and 0 <= place + step < len(episodes):
            if episodes[place + step] != episodes[record]:
                break
            place += step
        ids.append(place)
    return ids, [place == record + offset for place, offset in zip(ids, offsets, strict=True)]


def expected(records, offsets, within, across_gaps=True):
    episodes = [record[within] if within else 0 for record in records]
    if not across_gaps:
        gaps = np.cumsum(np.diff([record["id"] for record in records], prepend=0) != 1)
        episodes = list(zip(episodes, gaps.tolist(), strict=True))
    out = [dict(record) for record in records]
    for number, record in enumerate(out):
        for field, each in offsets.items():
            ids, record[f"{field}_mask"] = window(episodes, number, each)
            record[field] = [records[neighbour][field] for neighbour in ids]
    return out


def plain(value):
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    value = value.tolist() if isinstance(value, np.ndarray) else value
    return list(map(plain, value)) if isinstance(value, list) else value


def row(number):
    return {
        "id": number,
        "episode": int(EPISODES[number]),
        "task": f"task {EPISODES[number]}",
        "action": [number, -number],
        "ragged": [number] * (1 if number < 30 else number % 3),
        "maybe": None if number % 25 == 24 else number,
        "image": {"bytes": b"%d" % number, "path": None},
    }


ROWS = [row(number) for number in range(RECORDS)]
FIELDS = ["episode", "task", "action", "ragged", "maybe", "image"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("episodes")
    table = pa.Table.from_pylist(ROWS)
    table = table.set_column(3, "action", table["action"].cast(pa.list_(pa.float32(), 2)))
    (folder / "parquet").mkdir()
    for start in range(0, RECORDS, 25):
        pq.write_table(table[start : start + 25], folder / f"parquet/{start:02d}.parquet", row_group_size=4)
        members = [
            (f"{number:02d}.{field}", b"%d" % value)
            for number in range(start, min(start + 25, RECORDS))
            for field, value in [("id", number), ("cls", 2 * number), ("episode.txt", EPISODES[number])]
        ]
        write_tar(folder / f"tar/{start:02d}.tar", members)
    return folder


@pytest.fixture(scope="module")
def sources(folder):
    arrays = js.ArraySource({field: [each[field] for each in ROWS] for field in ROWS[0]})
    return {"parquet": js.open(folder / "parquet"), "arrays": arrays, "own": js.open(ROWS)}


@pytest.mark.slow
@settings(max_examples=25)
@given(st.data())
def test_windows_hold_the_neighbours_in_the_episode(sources, data):
    draw = data.draw
    source = sources[draw(st.sampled_from(list(sources)))]
    chosen = draw(st.sampled_from([None, list(range(3, 70, 2)), [50, 51, 52, 3, 4, 4, 79, 30]]))
    records = ROWS if chosen is None else [ROWS[number] for number in chosen]
    lists = st.lists(st.integers(-9, 9) | st.sampled_from([-100, 30]), min_size=1, max_size=4)
    offsets = draw(st.dictionaries(st.sampled_from(FIELDS), lists, min_size=1, max_size=3))
    within = draw(st.sampled_from([None, "episode", "task"]))
    across = draw(st.booleans())
    windows = (source if chosen is None else source.select(chosen)).windows(offsets, within=within, across_gaps=across)
    want = expected(records, offsets, within, across)
    assert plain(list(pickle.loads(pickle.dumps(windows)))) == want
    assert plain(windows[-1]) == want[-1]
    assert windows.locate(5) == source.locate(records[5]["id"])
    assert plain(list(windows.select([7, 0, 7]))) == [want[7], want[0], want[7]]

    options = {"batch_size": 6, "shuffle": draw(schedules), "ragged": ["ragged", "maybe"], "threads": 1}
    batches = job(windows, 2, **options)
    loader = js.Loader(windows, **options)
    ids = [n for step in range(len(loader)) for n in loader.records(step).tolist() if n >= 0]
    assert sorted(ids) == list(range(len(want)))
    for field in want[0]:
        assert plain(column(batches, field)) == [want[number][field] for number in ids]


def test_windows_keep_types_and_stack(sources):
    windows = sources["parquet"].windows({"action": range(5)}, within="episode").windows({"id": [-1, 0]})
    batch = js.Loader(windows, batch_size=4, ragged=["ragged", "maybe"]).read(0)
    assert (batch["action"].dtype, batch["action"].shape) == (np.float32, (4, 5, 2))
    assert (batch["action_mask"].dtype, batch["action_mask"].shape) == (bool, (4, 5))
    assert plain(list(windows)) == expected(expected(ROWS, {"action": range(5)}, "episode"), {"id": [-1, 0]}, None)


@pytest.mark.parametrize("kind", ["parquet", "arrays", "own"])
def test_a_change_to_one_value_reaches_no_other(sources, kind):
    windows = sources[kind].windows({"image": [-1, 0, 0]})
    records = windows.__getitems__([0, 1, 1])
    records[1]["image"][1]["path"] = "changed"
    assert sum(frame["path"] == "changed" for record in [*records, windows[1]] for frame in record["image"]) == 1


def test_tars_local_and_remote(folder, cache):
    offsets = {"cls": [-2, 0, 7]}
    options = {"batch_size": 8, "shuffle": Stratified(2), "transforms": [js.Decode()]}
    local = job(js.open(folder / "tar").windows(offsets, within="episode.txt"), 1, **options)
    for number, values, mask in zip(*(column(local, field) for field in ("id", "cls", "cls_mask")), strict=True):
        ids, inside = window(EPISODES, number, offsets["cls"])
        assert (values, mask) == ([2 * neighbour for neighbour in ids], inside)
    assert local[0]["cls"].dtype == np.int64
    with Faulty(folder) as server:
        remote = js.open([f"{server.url}/tar/{start:02d}.tar" for start in range(0, RECORDS, 25)])
        assert_same(job(remote.windows(offsets, within="episode.txt"), 2, **options), local)


def test_a_member_of_a_tar_is_read_once_for_all_windows_and_only_if_needed(folder, monkeypatch):
    windows = js.open(folder / "tar").windows({"cls": range(20)})
    read, counts = Files.read_records, {}

    def counting(self, ids):
        counts.update({field: counts.get(field, 0) + len(ids) for field in self.specs})
        return read(self, ids)

    monkeypatch.setattr(Files, "read_records", counting)
    windows.__getitems__(range(10))
    assert counts == {"id": 10, "episode.txt": 10, "cls": 29}


def test_the_episodes_are_found_from_one_field_and_kept(folder, cache, monkeypatch):
    source, read, fields = js.open(folder / "parquet"), Files.read_block, []
    monkeypatch.setattr(Files, "read_block", lambda self, block: fields.append(list(self.specs)) or read(self, block))
    source.windows({"action": [0, 1]}, within="episode")
    assert fields == [["episode"]] * len(source.block_sizes)
    js.open(folder / "parquet").windows({"id": [-3]}, within="episode")
    assert len(fields) == len(source.block_sizes)


@pytest.mark.slow
def test_many_blocks_to_a_task_and_a_rewritten_file(tmp_path):
    for lengths in ([70, 1, 129, 100], [3, 200, 97]):
        episodes = np.repeat(np.arange(len(lengths)), lengths)
        pq.write_table(pa.table({"id": np.arange(300), "e": episodes}), tmp_path / "a.parquet", row_group_size=2)
        windows = js.open(tmp_path).windows({"id": [-400, 400]}, within="e")
        assert [record["id"].tolist() for record in windows] == [
            window(episodes, n, [-400, 400])[0] for n in range(300)
        ]


@pytest.mark.slow
def test_blocks_are_read_about_once_and_shared(tmp_path):
    ids = np.arange(24_000)
    table = pa.table({"id": ids, "episode": ids // 173, "other": ids})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=50)
    source = js.open(tmp_path)
    windows = source.windows({"id": range(10), "other": [-1, 0]}, within="episode")
    for hosts in (1, 4):
        read = 0
        for number in range(hosts):
            options = {"shuffle": Stratified(4), "memory": table.nbytes // 6 // hosts, "sharding": host(number, hosts)}
            with iter(js.Loader(windows, batch_size=400, **options)) as batches:
                list(batches)
                read += batches.stats().blocks_read
        assert 480 < read <= 480 * 1.3
    both = js.Mixture({"a": windows, "b": source.windows({"id": range(10), "other": [0, 1]})})
    with iter(js.Loader(both, batch_size=4000, shuffle=Global())) as batches:
        list(batches)
        assert batches.stats().blocks_read == 480


@pytest.mark.slow
@pytest.mark.usefixtures("warm_workers")
def test_workers_mixtures_and_resuming(sources):
    offsets = {"action": [0, 1, 2], "image": [-1, 0]}
    parts = {name: sources[name].windows(offsets, within="episode") for name in ("parquet", "own")}
    options = {"batch_size": 8, "shuffle": Stratified(2), "ragged": ["ragged", "maybe", "action"]}
    mixture = js.Mixture(parts)
    whole = job(mixture, 1, **options)
    state = state_after(js.Loader(mixture, **options), 5)
    assert_same(job(mixture, 1, None, state, processes=2, **options), whole[5:])
    other = js.Mixture(parts | {"own": sources["own"].windows(offsets)})
    with pytest.raises(js.Error, match="own"):
        take(js.Loader(other, **options), 1, state)


def test_writing_and_packing(sources, tmp_path):
    offsets = {"action": [0, 1], "ragged": [-1, 0], "image": [-1, 0], "maybe": [1]}
    written = js.write(sources["parquet"].windows(offsets, within="episode"), tmp_path / "out")
    assert plain(list(written)) == expected(ROWS, offsets, "episode")
    packed = js.Packed(sources["parquet"].windows({"id": [0, 1]}), "id", length=2)
    assert [record["id"].tolist() for record in packed] == [[n, min(n + 1, RECORDS - 1)] for n in range(RECORDS)]
    pairs = packed.windows({"id": [0, 1]})
    assert pairs[23]["id"].tolist() == [[23, 24], [24, 25]]


def frames(count):
    """Pictures of one pattern, each shifted by its number."""
    pattern = np.random.default_rng(0).integers(0, 200, (12, 16, 3), np.uint8)
    return [pattern + number for number in range(count)]


@pytest.mark.parametrize("decode", [[], [js.Decode(["camera"])]])
def test_the_images_of_a_window_are_cropped_and_flipped_alike(tmp_path, decode):
    structs = [{"bytes": encoded(frame), "path": "frame.png"} for frame in frames(16)]
    pq.write_table(pa.table({"camera": structs, "id": range(16)}), tmp_path / "a.parquet", row_group_size=5)
    source = js.open(tmp_path)
    augment = [*decode, js.image.RandomResizedCrop("camera", 8), js.image.RandomFlip("camera")]
    windows = js.Loader(source.windows({"camera": [-1, 0]}), batch_size=16, transforms=augment).read(0)["camera"]
    singles = js.Loader(source, batch_size=16, transforms=augment).read(0)["camera"]
    assert (windows.dtype, windows.shape) == (np.uint8, (16, 2, 8, 8, 3))
    np.testing.assert_array_equal(windows[:, 1], singles)
    np.testing.assert_allclose(windows[1:, 0] + 1.0, singles[1:], atol=1)  # Resizing rounds.
    assert (windows[1:, 1] - windows[1:, 0].astype(float)).mean() > 0.9


def test_decode_stacks_a_window_and_leaves_other_lists():
    np.save(stream := io.BytesIO(), np.arange(3))
    source = js.ArraySource({"png": list(map(encoded, frames(3))), "npy": [stream.getvalue()] * 3, "txt": [b"a"] * 3})
    record = js.Decode()(source.windows(dict.fromkeys(["png", "npy", "txt"], (0, 1)))[1])
    np.testing.assert_array_equal(record["png"], np.stack(frames(3)[1:]))
    assert (record["npy"].shape, record["txt"]) == ((2, 3), ["a", "a"])
    assert js.Decode()({"txt": [b"a"]}) == {"txt": [b"a"]}
    segmented = {"png": frames(1)[0], "png_mask": np.ones((12, 16), bool)}
    flipped = js.image.RandomFlip("png", 1).random_map(segmented, np.random.default_rng(0))
    np.testing.assert_array_equal(flipped["png"], frames(1)[0][:, ::-1])


@pytest.mark.parametrize("shape", [(12, 16), (12, 16, 1), (12, 16, 3), (12, 16, 4)])
def test_an_image_beside_a_mask_of_patches_is_no_window(shape):
    rng = np.random.default_rng(0)
    plain = {"image": rng.integers(0, 256, shape, np.uint8), "depth": rng.random((12, 16))}
    patches = np.arange(12) % 4 > 0
    resize = js.image.Resize("image", (5, 7), masks=["depth"])
    beside = resize.map(plain | {"image_mask": patches, "depth_mask": patches})
    for field, expected in resize.map(plain).items():
        np.testing.assert_array_equal(beside[field], expected, strict=True)
    window = resize.map({**plain, "image": np.stack([plain["image"]] * 12), "image_mask": patches})
    np.testing.assert_array_equal(window["image"], np.stack([beside["image"]] * 12), strict=True)


class Broken:
    def __len__(self):
        return 9

    def __getitem__(self, number):
        return {"x": 1 // (number - 4)}


def test_a_bad_neighbour_is_named_and_can_be_masked():
    windows = js.open(Broken()).windows({"x": [0, 1]})
    with pytest.raises(js.Error, match=r"record 3.*holds record 4.*ZeroDivisionError"):
        take(js.Loader(windows, batch_size=9))
    (batch,) = take(js.Loader(windows, batch_size=9, on_error="mask"))
    assert np.flatnonzero(~batch["__mask__"]).tolist() == [3, 4]


@pytest.mark.parametrize("kind", ["parquet", "own"])
@pytest.mark.parametrize(
    ("offsets", "within", "message"),
    [
        ({"acton": [0]}, None, "Did you mean 'action'"),
        ({"action": [0]}, "episod", "within: 'episod'"),
        ({"action": [0]}, ["episode"], "within must be the name"),
        ({"action": [0]}, "maybe", "'maybe' is null or NaN in record 24"),
        ({"action": [0, 0.1]}, None, "'action'.*not seconds.*0.1"),
        ({"action": [2**70]}, None, "offset of 'action'"),
        ({"action": range(10**30)}, None, "limit of 65,536"),
        ({"action": []}, None, "offsets of 'action'"),
        ({"action": 50}, None, "offsets of 'action'.*not 50"),
        ({}, None, "must be a dict"),
        (["action"], None, "must be a dict"),
    ],
)
def test_bad_arguments(sources, kind, offsets, within, message):
    with pytest.raises(js.Error, match=message):
        sources[kind].windows(offsets, within=within)


def test_a_mask_never_replaces_a_field_and_an_empty_source_stays_empty():
    with pytest.raises(js.Error, match="'x_mask', but the source has one"):
        js.ArraySource({"x": [1], "x_mask": [1]}).windows({"x": [0]})
    assert list(numbers(3).select([]).windows({"id": np.arange(2)}, within="id")) == []


def test_the_blocks_and_the_identity_never_change():
    ids = np.arange(20_000)
    source = js.ArraySource({"id": ids, "episode": np.searchsorted([2048, 9000], ids, "right")})
    windows = source.windows({"id": [-3, 5], "episode": [0]}, within="episode")
    assert windows.block_sizes.tolist() == [2048, 6147, 6144, 5661]
    assert repr(windows) == repr(source.windows({"episode": range(1), "id": (-3, 5)}, within="episode"))
    assert repr(windows) == "ArraySource.windows(records=20000, blocks=4, digest='c9b0981bebab1436')"
    assert source.windows({"id": [0]}).block_sizes.tolist() == source.block_sizes.tolist()
