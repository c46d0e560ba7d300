"""LeRobot's data sets. The oracle is the frame's number, which is drawn into its pictures and stored in its action."""

import json
import multiprocessing
import pickle
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxshard as js
from jaxshard._common import videos
from jaxshard._formats.lerobot import packets
from jaxshard._formats.lerobot import source as lerobot
from jaxshard._views import field_decode
from jaxshard._views.source import view_of
from robots import FPS, TASKS, TOP, WRIST, write_robot
from servers import Faulty
from support import ROOT, assert_same, column, encoded, job, state_after, take, write_files
from videos import drawn, encode, numbered_video, shown

LENGTHS = (20, 7, 1, 1, 26)
EPISODES = np.repeat(np.arange(5), LENGTHS)
STARTS = np.cumsum([0, *LENGTHS])
BOTH = {TOP: "video", WRIST: "video"}
FIRST_VIDEO = f"videos/{TOP}/chunk-000/file-000.mp4"


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(lerobot, "_BLOCK_BYTES", 600)


@pytest.fixture
def server(tmp_path):
    with Faulty(tmp_path) as server:
        yield server


def clipped(frame, offsets):
    """The frames of a window, and its mask."""
    episode = EPISODES[frame]
    found = np.clip(frame + np.array(offsets), STARTS[episode], STARTS[episode + 1] - 1)
    return found.tolist(), (found == frame + np.array(offsets)).tolist()


def numbers_in(batches, camera):
    """What a camera shows in the real rows. `column` would make Python's lists of all the pixels."""
    return shown(np.concatenate([batch[camera][batch["__mask__"]] for batch in batches]))


def rewrite(path, **columns):
    table = pq.read_table(path)
    pq.write_table(pa.table({name: columns.get(name, table[name]) for name in table.column_names}), path)


def describe(root, **changes):
    info = json.loads((root / "meta/info.json").read_text())
    (root / "meta/info.json").write_text(json.dumps(info | changes))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "codec"),
    [(2, "short av1"), (3, "short av1"), (3, "av1"), (2, "open h264"), (3, "open hevc"), (3, "mpeg4")],
)
def test_a_record_is_a_frame_with_its_pictures_and_its_task(tmp_path, version, codec):
    source = js.open(write_robot(tmp_path, LENGTHS, version, {TOP: "video", WRIST: "image"}, codec))
    assert isinstance(source, js.LeRobotSource) and (source.fps, source.episodes) == (FPS, [0, 1, 2, 3, 4])
    records = list(source)
    assert shown([record[TOP] for record in records]) == list(range(55))
    assert shown([record[WRIST] for record in records]) == list(range(1000, 1055))
    assert [record["action"].tolist() for record in records] == [[number, -number] for number in range(55)]
    assert [record["task"] for record in records] == [TASKS[episode % 2] for episode in EPISODES]
    assert (source[-1][TOP].dtype, source[-1][TOP].shape) == (np.uint8, (48, 64, 3))
    assert source.locate(22).file.endswith(".parquet") and source.locate(22).index == (2 if version == 2 else 22)


@pytest.mark.parametrize("version", ["2.1", "3.0"])
def test_what_lerobot_wrote_gives_what_lerobot_read(version):
    """The folders are from LeRobot 0.3.3 and 0.4.4, and each .npz has what that release's reader gave."""
    folder = ROOT / "tests/fixtures/lerobot"
    source = js.open(folder / version)
    records = list(source.windows({"action": range(3), TOP: [-3, 0]}))
    with np.load(folder / f"{version}.npz") as expected:
        for field in ("action", "timestamp", "index", "task", "next.done", "grid"):
            assert [np.asarray(record[field]).tolist() for record in records] == expected[field].tolist()
        for field in ("action", TOP):
            assert np.array_equal([~record[f"{field}_mask"] for record in records], expected[f"{field}_is_pad"])
            for name in ("mean", "std", "min", "max"):
                theirs = expected[f"{field}/{name}"].ravel() * (255 if field == TOP else 1)
                np.testing.assert_allclose(source.statistics[field][name], theirs, rtol=1e-5)
        for field in (TOP, WRIST):  # Colours are converted with other roundings on other processors.
            assert np.abs(np.array([record[field] for record in records], int) - expected[field]).max() <= 3


def test_the_stored_index_and_the_shuffled_order_stay_as_they_are(cache, small_blocks):
    folder = ROOT / "tests/fixtures/lerobot"
    source = js.open(folder / "3.0").windows({TOP: [-1, 0]})
    batches = take(js.Loader(source, batch_size=6, shuffle=js.shuffle.Stratified(2)))
    assert repr(source) == "LeRobotSource.windows(records=18, blocks=4, digest='c3cbaefcd07c9883')"
    assert column(batches, "index") == [17, 15, 14, 16, 7, 5, 6, 3, 1, 0, 4, 2, 13, 10, 8, 9, 12, 11]
    assert (folder / "video.jsidx").read_bytes() in [path.read_bytes() for path in cache.rglob("video-*.jsidx")]


def test_a_root_with_the_least_description_gives_its_frames_and_not_its_metadata(tmp_path):
    for folder in ("data/chunk-000", "meta/episodes/chunk-000"):
        (tmp_path / folder).mkdir(parents=True)
    steps = {"action": np.arange(12.0), "episode_index": np.repeat([0, 1, 2], 4), "task_index": [0] * 12}
    pq.write_table(pa.table(steps), tmp_path / "data/chunk-000/file-000.parquet")
    episodes = pa.table({"episode_index": [0, 1, 2], "length": [4] * 3})
    pq.write_table(episodes, tmp_path / "meta/episodes/chunk-000/file-000.parquet")
    (tmp_path / "meta/info.json").write_text('{"codebase_version": "v3.0"}')
    assert len(js.open(tmp_path)) == 12
    pq.write_table(pa.table({"task_index": [0], "task": ["pick"]}), tmp_path / "meta/tasks.parquet")
    assert js.open(tmp_path).column("action").tolist() == list(range(12)) and js.open(tmp_path)[3]["task"] == "pick"


@pytest.mark.parametrize("version", [2, 3])
def test_statistics_are_those_of_all_the_frames_in_the_records_units(tmp_path, version):
    source = js.open(write_robot(tmp_path, LENGTHS, version), episodes=[1])
    actions = js.open(tmp_path).column("action")
    for name in ("mean", "std", "min", "max"):
        np.testing.assert_allclose(source.statistics["action"][name], getattr(actions, name)(0), rtol=1e-6)
    assert source.statistics["action"]["count"] == 55 and source.statistics["action"]["std"].dtype == np.float32
    np.testing.assert_allclose([source.statistics[TOP][name] for name in ("mean", "std")], [[51] * 3, [102] * 3])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("view", "wrist"),
    [
        *((view, "video") for view in ("whole", "episodes", "select", "map", "twice")),
        ("whole", "image"),
        ("twice", "image"),
    ],
)
def test_windows_stay_within_episodes(tmp_path, small_blocks, view, wrist):
    write_robot(tmp_path, LENGTHS, cameras={TOP: "video", WRIST: wrist}, codec="open h264")
    frames = np.flatnonzero(EPISODES != 1) if view in ("episodes", "select") else np.arange(55)
    source = js.open(tmp_path, fields=[TOP, WRIST, "action"], episodes=[4, 0, 2, 3] if view == "episodes" else None)
    source = source.select(frames) if view == "select" else source.map(dict) if view == "map" else source
    actions, pictures = {"action": range(4)}, {TOP: [-5, -1, 0]}
    source = source.windows(pictures).windows(actions) if view == "twice" else source.windows(actions | pictures)
    batches = take(js.Loader(source, batch_size=8, shuffle=js.shuffle.Stratified(2)))
    others = (column(batches, name) for name in (f"{TOP}_mask", "action", "action_mask"))
    rows = zip(numbers_in(batches, WRIST), numbers_in(batches, TOP), *others, strict=True)
    seen = []
    for other, top, top_mask, action, action_mask in rows:
        seen.append(frame := other - 1000)
        assert (top, top_mask) == clipped(frame, pictures[TOP])
        assert ([each[0] for each in action], action_mask) == clipped(frame, actions["action"])
    assert sorted(seen) == frames.tolist()


def test_a_named_field_cuts_windows_besides_the_episodes(tmp_path):
    write_robot(tmp_path, (4, 4), cameras={}, more={"phase": lambda number: int(number >= 2)})
    source = js.open(tmp_path, fields=["phase", "index"]).windows({"index": [1]}, within="phase")
    assert source.column("index").ravel().tolist() == [1, 1, 3, 3, 5, 6, 7, 7]


def test_only_the_frames_that_are_asked_for_are_decoded(tmp_path, monkeypatch):
    source = js.open(write_robot(tmp_path, (40,), cameras=BOTH))
    frames, decoded = [], videos.decoded
    monkeypatch.setattr(videos, "decoded", lambda *given: (frames.append(each) or each for each in decoded(*given)))
    chunks = source.select(range(40)).windows({"action": range(30), TOP: [-1, 0]})
    assert chunks.column("action").shape == (40, 30, 2) and not frames
    assert shown(chunks[5][TOP]) == [4, 5] and len(frames) == 2 + 2  # Every second frame is a key frame.
    assert shown(chunks[6][TOP]) == [5, 6] and len(frames) == 4 + 3 + 1


def test_a_window_is_stacked_in_the_batch_unless_a_transform_sees_it(tmp_path, monkeypatch):
    write_robot(tmp_path, (4,), cameras={TOP: "video", WRIST: "image"}, codec="short h264")
    source = js.open(tmp_path).windows({TOP: [-1, 0], WRIST: [0, 1]})
    stacks, stacked = [], field_decode._stacked
    monkeypatch.setattr(field_decode, "_stacked", lambda *given: stacks.append(stacked(*given)) or stacks[-1])
    for options, count in [({}, 4), ({"transforms": dict}, 0), ({"ragged": [TOP, WRIST]}, 0)]:
        batch = js.Loader(source, batch_size=4, **options).read(0)
        for field in (TOP, WRIST):
            assert sum(np.shares_memory(each, batch[field]) for each in stacks) == count
            assert np.array_equal(list(batch[field]), [record[field] for record in source])


def test_pictures_of_two_sizes_in_a_window_are_a_bad_record(tmp_path):
    line = lambda number: {"bytes": encoded(drawn(0, (1 if number == 3 else 48, 64))), "path": None}  # noqa: E731
    write_robot(tmp_path, (4,), cameras={WRIST: "image"}, more={WRIST: line})
    loader = js.Loader(js.open(tmp_path).windows({WRIST: [0, 1]}), batch_size=4, on_error="mask", max_masked=1)
    assert loader.read(0)["__mask__"].tolist() == [True, True, False, False]


@pytest.mark.parametrize("version", [2, 3])
def test_what_is_not_chosen_need_not_be_there(tmp_path, version):
    write_robot(tmp_path, LENGTHS, version, BOTH)
    for path in [*tmp_path.glob("data/chunk-000/*"), *tmp_path.glob("videos/**/chunk-000/**/*.mp4")]:
        path.unlink()
    for path in tmp_path.glob(f"videos/**/{WRIST}/**/*.mp4"):
        path.unlink()
    source = js.open(tmp_path, episodes=[4], fields=["task", TOP])
    assert list(source[0]) == ["task", TOP] and shown([record[TOP] for record in source]) == list(range(29, 55))
    with pytest.raises(js.Error, match=r"wrist.*episodes= and fields="):
        js.open(tmp_path, episodes=[4])
    with pytest.raises(js.Error, match="episodes="):
        js.open(tmp_path, fields=["action"])


def test_timestamps_find_their_frames_despite_float32_and_at_uneven_times(tmp_path):
    write_robot(tmp_path, (6,), version=2)
    table, video = next(tmp_path.glob("data/*/*")), next(tmp_path.glob("videos/*/*/*"))
    pictures = [drawn(number) for number in range(8)]
    late = 9000 * FPS + np.arange(8)  # Here float32 is a millisecond coarse.
    video.write_bytes(encode(pictures, times=late))
    rewrite(table, timestamp=(late[2:] / FPS).astype(np.float32))
    assert shown([record[TOP] for record in js.open(tmp_path)]) == [2, 3, 4, 5, 6, 7]
    milliseconds = np.array([0, 10, 22, 60, 71, 150, 160, 175])
    video.write_bytes(encode(pictures, times=milliseconds, fps=1000))
    rewrite(table, timestamp=(milliseconds[[0, 1, 2, 4, 6, 7]] / 1000).astype(np.float32))
    assert shown([record[TOP] for record in js.open(tmp_path)]) == [0, 1, 2, 4, 6, 7]


def test_a_frame_that_its_video_lacks_is_a_bad_record_and_never_another_episodes(tmp_path):
    write_robot(tmp_path, (5, 5), codec="h264")
    (tmp_path / FIRST_VIDEO).write_bytes(numbered_video(8))
    ends = {f"videos/{TOP}/from_timestamp": [0, 4 / FPS], f"videos/{TOP}/to_timestamp": [4 / FPS, 9 / FPS]}
    rewrite(tmp_path / "meta/episodes/chunk-000/file-000.parquet", **ends)
    batches = take(js.Loader(js.open(tmp_path), batch_size=10, on_error="mask", max_masked=1))
    assert column(batches, "index") == [0, 1, 2, 3, 5, 6, 7, 8] and numbers_in(batches, TOP) == list(range(8))
    with pytest.raises(js.Error, match=r"record 4 of .*parquet.*file-000.mp4 has no frame of this episode at 0.1333"):
        js.open(tmp_path)[4]


@pytest.mark.parametrize("codec", ["short av1", "h264"])
def test_damaged_packets_spoil_only_the_records_that_need_them(tmp_path, codec):
    path = write_robot(tmp_path, (30,), codec=codec) / FIRST_VIDEO
    data = path.read_bytes()
    end = data.index(b"moov") - 4
    path.write_bytes(data[: end - 40] + b"\xff" * 40 + data[end:])
    batches = take(js.Loader(js.open(tmp_path), batch_size=6, shuffle=True, on_error="mask", max_masked=1))
    assert 24 <= len(column(batches, "index")) < 30 and numbers_in(batches, TOP) == column(batches, "index")


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda data: data[:-100], "cut short"),
        (lambda data: b"ffconcat version 1.0\nfile file-001.mp4\n", "not an MP4"),
        (lambda data: data.replace(b"moov", b"junk"), "damaged"),
    ],
)
def test_a_video_that_does_not_open_is_named_and_never_masked(tmp_path, spoil, reason):
    path = write_robot(tmp_path) / FIRST_VIDEO
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(js.Error, match=rf"file-000.mp4 cannot be read.*{reason}.*episodes="):
        take(js.Loader(js.open(tmp_path), batch_size=4, on_error="mask", max_masked=1))


def test_what_does_not_add_up_is_refused(tmp_path):
    root = write_robot(tmp_path / "whole", version=2)

    def refused(message, change=lambda root: None, **options):
        change(copy := shutil.copytree(root, tmp_path / str(len(list(tmp_path.iterdir())))))
        with pytest.raises(js.Error, match=message):
            js.open(copy, **options)[0]

    first = "data/chunk-000/episode_000000.parquet"
    features = json.loads((root / "meta/info.json").read_text())["features"]
    depth = {TOP: {"dtype": "video", "info": {"is_depth_map": True}}}
    refused("has no episode 3", episodes=[0, 3])
    refused("different numbers", episodes=[1, 1])
    refused("different numbers", episodes=2)
    refused("different numbers", episodes=[])
    refused(f"Did you mean '{TOP}'", fields=["observation.image.top"])
    refused("has the version 'v4.0'", lambda root: describe(root, codebase_version="v4.0"))
    refused("fps is 0", lambda root: describe(root, fps=0))
    refused("outside the data set", lambda root: describe(root, video_path=f"../whole/{FIRST_VIDEO}"))
    refused("video_path is", lambda root: describe(root, video_path="{video_key.upper}"))
    refused("depth video", lambda root: describe(root, features=features | depth))
    refused("does not list episode 9", lambda root: rewrite(root / first, episode_index=[0] * 19 + [9]))
    refused("Episode 0 .* has 19 frames", lambda root: rewrite(root / first, episode_index=[0] * 19 + [1]))
    refused("one number in each row", lambda root: rewrite(root / first, episode_index=[0] * 19 + [None]))
    refused("no task 7", lambda root: rewrite(root / first, task_index=[7] * 20))
    refused("list of episodes", lambda root: (root / "meta/episodes.jsonl").write_text("{"))
    (write_robot(tmp_path / "v3") / "meta/episodes/chunk-000/file-001.parquet").unlink()
    with pytest.raises(js.Error, match="lists 2 of 3 episodes"):
        js.open(tmp_path / "v3")
    with pytest.raises(js.Error, match="not the root"):
        js.LeRobotSource(root / "data")
    with pytest.raises(js.Error, match="manifest cannot hold a LeRobot"):
        js.prepare(root, tmp_path / "a.manifest")


def test_a_depth_image_keeps_its_values(tmp_path):
    depth = lambda number: {"bytes": encoded(np.full((4, 5), 300 * number, np.uint16)), "path": None}  # noqa: E731
    write_robot(tmp_path, (3,), cameras={}, more={"depth": depth})
    describe(tmp_path, features={"depth": {"dtype": "image", "info": {"is_depth_map": True}}})
    assert js.Loader(js.open(tmp_path), batch_size=3).read(0)["depth"][:, 0, 0].tolist() == [0, 300, 600]


@pytest.mark.slow
@pytest.mark.parametrize("cameras", [{TOP: "video"}, {WRIST: "image"}], ids=["video", "image"])
def test_a_run_that_opened_the_root_of_version_2_as_parquet_goes_on(tmp_path, small_blocks, cameras):
    root = write_robot(tmp_path / "robot", LENGTHS, 2, cameras, "short h264")

    def loader(source):
        chunks = source.windows({"action": range(3)}, within="episode_index")
        return js.Loader(chunks, batch_size=11, shuffle=js.shuffle.Stratified(2), ragged=cameras.keys() - {TOP})

    plain = loader(js.open(root, format="parquet"))
    expected, state = take(plain), state_after(plain, 1)
    assert "choices" not in state  # So it is what 0.2.0 stored.
    assert_same(take(loader(js.open(root)), state=state), expected[1:])
    assert state_after(loader(js.open(root)), 1, state) == state_after(plain, 2)
    with pytest.raises(js.Error, match="other data"):
        take(loader(js.LeRobotSource(root)), state=state)

    manifest = js.prepare(root, tmp_path / "a.manifest", format="parquet")
    assert repr(js.prepare(root, tmp_path / "a.manifest")) == repr(manifest)
    assert isinstance(js.open(root, fill_null=0), js.ParquetSource)


@pytest.mark.parametrize(("suffix", "format"), [("mp4", "jsonl"), ("mp4", "parquet"), ("png", "parquet")])
def test_a_run_that_opened_a_folders_table_alone_goes_on(tmp_path, suffix, format):
    rows = [{"file_name": f"{number}.{suffix}", "number": number} for number in range(6)]
    write_files(folder := tmp_path / "media", {row["file_name"]: b"." for row in rows})
    if format == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), folder / "metadata.parquet")
    else:
        (folder / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    plain = js.Loader(js.open(folder, format=format), batch_size=2, shuffle=True)
    state = state_after(plain, 1)
    for _ in range(2):  # The second time, the listing is cached.
        source = js.open(folder)
        assert isinstance(source, js.FolderSource)
        assert_same(take(js.Loader(source, batch_size=2, shuffle=True), state=state), take(plain)[1:])


def test_a_state_knows_the_episodes_and_the_videos_but_not_their_place(tmp_path, monkeypatch, small_blocks):
    root = write_robot(tmp_path / "a", LENGTHS)

    def loader(root, episodes=(0, 4)):
        return js.Loader(js.open(root, episodes=episodes), batch_size=4, shuffle=js.shuffle.Stratified(2))

    expected, state = take(loader(root))[3:], state_after(loader(root), 3)
    monkeypatch.setattr(lerobot, "_BLOCK_BYTES", 1 << 20)  # The default moves, and the state pins it.
    assert_same(take(loader(shutil.copytree(root, tmp_path / "b")), state=state), expected)
    for other in (loader(root, [0, 1, 2, 3]), loader(write_robot(tmp_path / "c", LENGTHS, codec="h264"))):
        with pytest.raises(js.Error, match="data"):
            take(other, state=state)


@pytest.mark.slow
@pytest.mark.usefixtures("warm_workers")
@pytest.mark.parametrize("version", [2, 3])
def test_batches_are_the_same_over_a_faulty_server_on_any_hosts_and_workers(tmp_path, server, small_blocks, version):
    write_robot(tmp_path / "robot-1.0", LENGTHS, version, BOTH, "open h264")
    offsets = {"action": range(9), TOP: [-1, 0]}
    local, remote = (js.open(root).windows(offsets) for root in (tmp_path / "robot-1.0", f"{server.url}/robot-1.0"))
    options = {"batch_size": 6, "shuffle": js.shuffle.Stratified(4), "epochs": 2}
    expected = job(local, 1, threads=1, **options)
    assert sorted(column(expected, "index")) == sorted([*range(55)] * 2)
    server.fault = lambda number: None if number % 7 else 503
    state = state_after(js.Loader(local, **options), 7)
    rest = job(remote, 1, None, state, processes=2 * (version == 3), **options)
    assert_same(job(remote, 3, 7, threads=3, **options) + rest, expected)


def noisy_robot(root):
    """Its video is large beside its table and its index."""
    write_robot(root, (60, 60, 60), codec="h264", per_file=3)
    noise = np.random.default_rng(0).integers(256, size=(180, 96, 128, 3), dtype=np.uint8)
    (root / FIRST_VIDEO).write_bytes(encode(list(noise), "short h264"))
    return (root / FIRST_VIDEO).stat().st_size


@pytest.mark.slow
def test_videos_are_read_by_range_about_once_and_are_counted_and_cached(tmp_path, server, monkeypatch):
    size = noisy_robot(tmp_path / "robot")
    monkeypatch.setattr(lerobot, "_BLOCK_BYTES", size // 36)
    source = js.open(f"{server.url}/robot/", cache_dir=tmp_path / "copies")
    server.bytes = 0
    assert np.array_equal(source[100][TOP], js.open(tmp_path / "robot")[100][TOP]) and server.bytes < size / 10

    offsets = {"action": range(50), TOP: [-1, 0]}
    options = {"batch_size": 10, "shuffle": js.shuffle.Stratified(2)}
    loader = js.Loader(js.open(f"{server.url}/robot").windows(offsets), **options)
    server.bytes = 0
    with iter(loader) as batches:
        assert len(list(batches)) == 18
        assert size <= batches.stats().bytes_read == server.bytes < 1.5 * size
    for _ in range(2):
        server.log.clear()
        take(js.Loader(source.windows(offsets), **options))
    assert not server.log


@pytest.mark.slow
def test_the_hub_and_a_bucket_show_the_root(tmp_path, server, s3):
    s3_options, upload = s3
    upload(write_robot(tmp_path / "bucket"), "s3://bucket/robot")
    for url, options in [server.place("hf"), ("s3://bucket/robot", s3_options)]:
        assert shown(js.open(url, storage_options=options)[-1][TOP]) == 36


def test_an_index_has_the_packets_that_a_whole_read_finds_and_is_built_once(tmp_path, monkeypatch):
    import av

    path = write_robot(tmp_path, (30,)) / FIRST_VIDEO
    for options in ({}, {"movflags": "frag_keyframe+empty_moov"}):
        path.write_bytes(numbered_video(30, "open hevc", **options))
        with av.open(path) as opened:
            expected = [(p.pos, p.pts, p.size, p.is_keyframe, True) for p in opened.demux() if p.size]
        [file] = js.open(tmp_path)._view.origin.files[1:]
        assert np.frombuffer(packets._index(file).table, packets.PACKET).tolist() == expected
    picture = js.open(tmp_path)[9][TOP]
    monkeypatch.setattr(packets, "_index", lambda file: pytest.fail("It was built again."))
    assert np.array_equal(js.open(tmp_path)[9][TOP], picture)


def _number_in(source, record, answer):
    answer.put(shown(source[record][TOP]))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_source_that_is_in_use_can_be_pickled_and_forked(tmp_path):
    source = js.open(write_robot(tmp_path))
    assert shown(source[3][TOP]) == 3 and shown(pickle.loads(pickle.dumps(source))[30][TOP]) == 30
    context = multiprocessing.get_context("fork")
    child = context.Process(target=_number_in, args=(source, 31, answer := context.Queue()), daemon=True)
    child.start()
    assert answer.get(timeout=60) == 31
    child.join()


@pytest.mark.slow
def test_other_views_and_writing_get_the_pictures(tmp_path):
    source = js.open(write_robot(tmp_path / "robot"))
    placing = source.filter(lambda record: record["task"] == "place", version=1, fields=["task"])
    assert shown([record[TOP] for record in placing.windows({TOP: [1]})]) == [[min(n + 1, 26)] for n in range(20, 27)]
    joined = source.join(js.ArraySource({"index": range(37), "score": range(37)}), on="index")
    assert shown(joined.windows({TOP: [-1]})[20][TOP]) == [20]
    assert shown(js.write(placing, tmp_path / "written").column(TOP)) == list(range(20, 27))
    mixed = take(js.Loader(js.Mixture({"a": source, "b": placing.weighted(range(7))}), batch_size=4, shuffle=True))
    assert numbers_in(mixed, TOP) == column(mixed, "index")


@pytest.mark.slow
def test_a_config_and_the_command(tmp_path, run):
    write_robot(tmp_path / "robot")
    windows = f"{{offsets: {{action: {{stop: 3}}, {TOP}: [-1, 0]}}}}"
    config = f"source: {{path: robot, episodes: {{start: 1, stop: 3}}, windows: {windows}}}\nbatch_size: 2"
    write_files(tmp_path, {"a.yaml": config.encode()})
    assert shown(js.Loader.from_config(tmp_path / "a.yaml").read(0)[TOP]) == [[20, 20], [20, 21]]
    [facts] = run("inspect", "robot", "--verify", "--json")["sources"]
    assert (facts["records"], facts["files"], facts["fields"][TOP]) == (37, 4, "picture from video")
    assert [record["index"] for record in run("show", "a.yaml", "--step", "1", "--json")["records"]] == [22, 23]


def test_the_tables_dictionaries_do_not_count_against_the_videos(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxshard._formats.parquet.expansion.estimate", lambda *_: 10)
    root = write_robot(tmp_path / "robot")
    view, table = view_of(js.open(root)), view_of(js.open(root / "data"))
    video_bytes = view.data_bytes - table.data_bytes
    assert video_bytes > 0
    assert view.data_bytes * view.expansion == pytest.approx(10 * table.data_bytes + video_bytes)
