"""Clips. The oracle is the number that is drawn into each frame."""

import io
import json

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxshard as js
from jaxshard._common import videos
from jaxshard._transforms import clips
from servers import Faulty
from support import assert_same, job, state_after, take, write_files, write_tar
from videos import drawn, encode, numbered_video, shown

COUNT = 41
TIMES = tuple(100 + np.cumsum(np.random.default_rng(0).choice([1, 1, 2, 9], COUNT)))
TIMED = [
    *((codec, "mp4") for codec in ("h264", "open h264", "open hevc", "av1", "vp9", "mpeg4")),
    *((codec, "matroska") for codec in ("open h264", "open hevc")),
    *((codec, "webm") for codec in ("vp8", "vp9", "av1")),
    ("open h264", "mov"),
]


class At:
    """A generator that starts a clip at one of so many places."""

    def __init__(self, start, places):
        self.random = lambda: (start + 0.5) / places


def even(data, frames):
    return js.video.EvenClip("v", frames).map({"v": data})["v"]


def check_every_start(data, numbers):
    assert shown(even(data, len(numbers))) == numbers
    for frames, stride in [(1, 1), (3, 7)]:
        places = len(numbers) - (frames - 1) * stride
        for start in range(places):
            clip = js.video.RandomClip("v", frames, stride=stride).random_map({"v": data}, At(start, places))
            assert shown(clip["v"]) == numbers[start::stride][:frames] and clip["v_mask"].all()


@pytest.fixture
def no_plain_way(monkeypatch):
    monkeypatch.setattr(clips, "_from_the_start", None)


def remuxed(data, container, skip=0, shift=0, **options):
    """The packets from `skip` on, each `shift` frames earlier."""
    with av.open(io.BytesIO(data)) as source, av.open(file := io.BytesIO(), "w", container, options=options) as out:
        stream = out.add_stream_from_template(source.streams.video[0])
        for packet in [each for each in source.demux() if each.size][skip:]:
            ticks = int(shift / 30 / packet.time_base)
            packet.pts, packet.dts, packet.stream = packet.pts - ticks, packet.dts - ticks, stream
            out.mux(packet)
    return file.getvalue()


@pytest.mark.slow
@pytest.mark.parametrize(("codec", "container"), TIMED)
def test_every_frame_is_found_from_a_key_frame_at_a_variable_rate_and_a_late_start(codec, container, no_plain_way):
    check_every_start(numbered_video(COUNT, codec, container, times=TIMES), list(range(COUNT)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("codec", "container"), [("mpeg4", "avi"), ("mpeg2", "mpeg"), ("h264", "mpegts"), ("refreshed h264", "mp4")]
)
def test_every_frame_is_found_where_the_packets_do_not_tell(codec, container):
    check_every_start(numbered_video(COUNT, codec, container), list(range(COUNT)))


@pytest.mark.slow
@pytest.mark.parametrize("cut", [5, 17])
def test_an_edit_list_hides_the_frames_before_its_cut(cut, no_plain_way):
    check_every_start(remuxed(numbered_video(COUNT, "open h264"), "mp4", shift=cut), list(range(cut, COUNT)))


def test_a_fragmented_file(no_plain_way):
    data = numbered_video(COUNT, movflags="frag_keyframe+empty_moov")
    assert shown(even(data, 5)) == [0, 10, 20, 30, 40]


@pytest.mark.parametrize("codec", ["open h264", "open hevc"])
def test_frames_that_lost_their_references_in_a_cut_are_not_counted(codec):
    whole = numbered_video(COUNT, codec)
    with av.open(io.BytesIO(whole)) as opened:
        second_key = [number for number, packet in enumerate(opened.demux()) if packet.is_keyframe][1]
    assert second_key < 12  # So some frames are stored after it, and shown before.
    assert shown(even(remuxed(whole, "matroska", skip=second_key), COUNT - 12)) == list(range(12, COUNT))


@pytest.mark.parametrize("codec", ["open h264", "open hevc", "av1"])
def test_the_short_cut_gives_the_pixels_of_the_plain_way_from_fewer_frames(codec, monkeypatch):
    noise = np.random.default_rng(0).integers(256, size=(54, 200, 3), dtype=np.uint8)
    data = encode([noise[:, number : number + 70].copy() for number in range(60)], codec)
    numbers = np.array([11, 12, 57])
    with av.open(io.BytesIO(data)) as opened:
        expected = np.stack([frame.to_ndarray(format="rgb24") for frame in opened.decode()])[numbers]
    assert np.array_equal(clips._from_the_start(data, lambda _: numbers)[0], expected)
    frames, decoded = [], videos.decoded
    monkeypatch.setattr(videos, "decoded", lambda *given: (frames.append(each) or each for each in decoded(*given)))
    assert np.array_equal(clips.clip(data, lambda _: numbers)[0], expected)
    assert 3 <= len(frames) <= (18 if "h264" in codec else 26)


@pytest.mark.parametrize("container", ["mp4", "mov", "matroska"])
@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("quarters", range(4))
def test_frames_are_turned_upright(quarters, mirrored, container):
    upright = [drawn(number) for number in (1, 2, 1234)]
    stored = [np.rot90(each[:, ::-1] if mirrored else each, -quarters).copy() for each in upright]
    clip = even(encode(stored, "h264", container, turn=(90 * quarters, mirrored)), 2)
    assert clip.shape == (2, 48, 64, 3) and clip.dtype == np.uint8 and shown(clip) == [1, 1234]


@pytest.mark.parametrize("kind", [("h264", "mp4"), ("mpeg4", "avi")])
def test_a_short_video_repeats_its_last_frame_under_a_mask(kind):
    record = {"v": numbered_video(5, *kind), "other": 1}
    clip = js.video.RandomClip("v", 4, stride=3).random_map(record, np.random.default_rng(0))
    assert (shown(clip["v"]), clip["v_mask"].tolist(), clip["other"]) == ([0, 3, 4, 4], [True, True, False, False], 1)
    clip = js.video.EvenClip("v", 7).map(record)
    assert (shown(clip["v"]), clip["v_mask"].tolist()) == ([0, 1, 2, 3, 4, 4, 4], [True] * 5 + [False] * 2)


def test_even_clips_span_the_video():
    data = numbered_video(COUNT)
    assert [shown(even(data, frames)) for frames in (1, 2, 4)] == [[20], [0, 40], [0, 13, 27, 40]]


def damaged():
    sound = {kind: numbered_video(COUNT, "mpeg4", kind) for kind in ("mp4", "matroska", "avi")}
    sound["index first"] = numbered_video(COUNT, movflags="frag_keyframe+empty_moov")
    yield from (data[: len(data) * 3 // 4] for data in sound.values())
    data = numbered_video(COUNT)
    start, stop = data.index(b"mdat") + 4, data.index(b"moov") - 4
    yield data[:start] + bytes(stop - start) + data[stop:]
    with av.open(file := io.BytesIO(), "w", "matroska") as out:
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 800), np.int16), "s16", "mono")
        frame.sample_rate = 8000
        out.mux(out.add_stream("pcm_s16le", 8000).encode(frame))
    yield from [file.getvalue(), b"", b"no video at all" * 99, None, {"bytes": None, "path": "a.mp4"}, "a.mp4"]


def test_a_broken_video_is_a_bad_record():
    values = [numbered_video(COUNT), *damaged()]
    source, clip = [{"v": value} for value in values], js.video.EvenClip("v", 2)
    [batch] = take(js.Loader(source, batch_size=len(values), transforms=clip, on_error="mask", max_masked=1))
    assert batch["__mask__"].tolist() == [True] + [False] * (len(values) - 1)
    with pytest.raises(js.Error, match=r"record 1.*cut short"):
        take(js.Loader(source, batch_size=2, transforms=clip))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [("open h264", "mp4"), ("av1", "webm"), ("mpeg4", "avi")])
def test_random_damage_gives_a_clip_or_our_error(kind):
    rng = np.random.default_rng(0)
    errors = 0
    for _ in range(80):
        data = np.frombuffer(numbered_video(COUNT, *kind), np.uint8).copy()
        data[rng.integers(len(data), size=12)] = rng.integers(256, size=12)
        try:
            assert len(even(data.tobytes(), 3)) == 3
        except js.Error as error:
            errors += 1
            assert error.__cause__ is None
    assert errors


def test_a_playlist_in_a_record_opens_nothing(tmp_path, monkeypatch):
    write_files(tmp_path, {"ours.ts": numbered_video(5, "h264", "mpegts")})
    monkeypatch.chdir(tmp_path)
    with Faulty(tmp_path) as server:
        lists = ["ffconcat version 1.0\nfile ours.ts\n"]
        for place in (tmp_path / "ours.ts", f"{server.url}/ours.ts"):
            lists.append(f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{place}\n#EXT-X-ENDLIST\n")
        with av.open(io.BytesIO(lists[0].encode())) as followed:  # Left to itself, FFmpeg does open the file.
            assert len(list(followed.decode())) == 5
        for text in lists:
            with pytest.raises(js.Error, match="none that FFmpeg reads in place"):
                even(text.encode(), 2)
        assert not server.log


def test_arguments_and_fields_are_checked():
    data = numbered_video(5)
    for wrong, message in [
        (lambda: js.video.EvenClip(8, "mp4"), "field's name first"),
        (lambda: js.video.EvenClip("v", 0), "frames"),
        (lambda: js.video.RandomClip("v", 2, stride=0.5), "stride"),
        (lambda: js.video.EvenClip("mp3", 2).map({"mp4": data}), "Did you mean 'mp4'"),
        (lambda: js.video.EvenClip("v", 2).map({"v": data, "v_mask": 1}), "already a field"),
    ]:
        with pytest.raises(js.Error, match=message):
            wrong()


def six_videos():
    return [numbered_video(20, first=100 * number) for number in range(6)]


def test_tars_folders_and_parquet_give_the_same_clips(tmp_path):
    files = {f"{number}.mp4": data for number, data in enumerate(six_videos())}
    write_tar(tmp_path / "a.tar", files.items())
    write_files(tmp_path / "classes/walk", files)
    rows = "".join(json.dumps({"file_name": name, "caption": name}) + "\n" for name in files)
    write_files(tmp_path / "captioned", files | {"metadata.jsonl": rows.encode()})
    structs = [{"bytes": data, "path": name} for name, data in files.items()]
    pq.write_table(pa.table({"mp4": list(files.values())}), tmp_path / "bytes.parquet")
    pq.write_table(pa.table({"mp4": structs}), tmp_path / "structs.parquet")
    sources = [js.open(tmp_path / name) for name in ("a.tar", "bytes.parquet", "structs.parquet")]
    for source in [*sources, *(js.open(tmp_path / name, field="mp4") for name in ("classes", "captioned"))]:
        transforms = [js.Decode(), js.video.EvenClip("mp4", 2)]
        assert shown(js.Loader(source, batch_size=6, transforms=transforms).read(0)["mp4"]) == [
            [first, first + 19] for first in range(0, 600, 100)
        ]


def test_a_config_takes_clips_with_one_crop_for_all_their_frames(tmp_path):
    write_tar(tmp_path / "a.tar", [("0.mp4", encode([drawn(1365)] * 9))])
    clip, crop = (
        "{type: RandomClip, field: mp4, frames: 3, stride: 2}",
        "{type: RandomResizedCrop, field: mp4, size: 8}",
    )
    (tmp_path / "a.yaml").write_text(f"source: a.tar\nbatch_size: 1\ntransforms: [{clip}, {crop}]")
    [frames] = js.Loader.from_config(tmp_path / "a.yaml").read(0)["mp4"]
    assert frames.shape == (3, 8, 8, 3) and np.ptp(frames, axis=0).max() < 16 < np.ptp(frames)


@pytest.mark.slow
@pytest.mark.usefixtures("warm_workers")
def test_clips_are_the_same_on_any_hosts_and_workers_and_after_a_resume(tmp_path):
    source = js.open(write_tar(tmp_path / "a.tar", [(f"{n}.mp4", data) for n, data in enumerate(six_videos())]))
    options = {"batch_size": 2, "shuffle": True, "epochs": 4, "transforms": js.video.RandomClip("mp4", 3, stride=2)}
    expected = job(source, 1, threads=1, **options)
    assert len({numbers[0] for batch in expected for numbers in shown(batch["mp4"])}) > 12
    state = state_after(js.Loader(source, **options), 5)
    assert_same(job(source, 2, 5, threads=3, **options) + job(source, 1, None, state, processes=2, **options), expected)
