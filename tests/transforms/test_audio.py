"""Sounds: `js.Decode` gives all of each or raises, `Resample` brings them to one rate, and rates are never mixed."""

import gzip
import io
import os
import struct
import wave

import av
import datasets
import numpy as np
import pyarrow as pa
import pytest

import jaxshard as js
from jaxshard._transforms import sound_files, sounds
from jaxshard.audio import Resample
from servers import Faulty
from sounds import Pipe, by_ffmpeg, by_soundfile, tone
from support import assert_same, descriptors, job, state_after, take, write_files, write_tar

TONE = tone(20_000, 16_000)
WRITERS = {
    "wav": lambda x: by_soundfile(x, 16_000),
    "float.wav": lambda x: by_soundfile(x, 16_000, "WAVEX", "FLOAT"),
    "rf64.wav": lambda x: by_soundfile(x, 16_000, "RF64"),
    "rifx.wav": lambda x: by_soundfile(x, 16_000, endian="BIG"),
    "flac": lambda x: by_soundfile(x, 16_000, "FLAC"),
    "mp3": lambda x: by_soundfile(x, 16_000, "MP3"),
    "ogg": lambda x: by_soundfile(x, 16_000, "OGG"),
    "opus": lambda x: by_soundfile(x, 16_000, "OGG", "OPUS"),
    "ffmpeg.wav": lambda x: by_ffmpeg(x, 16_000, "wav", "pcm_s24le"),
    "ffmpeg.flac": lambda x: by_ffmpeg(x, 16_000, "flac", "flac"),
    "ffmpeg.mp3": lambda x: by_ffmpeg(x, 16_000, "mp3", "libmp3lame", b="48000"),
    "ffmpeg.opus": lambda x: by_ffmpeg(x, 16_000, "ogg", "libopus"),
}
FILES = {name: write(TONE) for name, write in WRITERS.items()}


def assert_close(ours, expected, error=0.03):
    assert (ours.dtype, ours.shape) == (np.float32, expected.shape)
    assert np.sqrt(np.mean((ours - expected) ** 2)) < error


def decoded(file):
    return js.Decode().map({"wav": file})["wav"]


def struct_of(file, path=None):
    return {"bytes": file, "path": path}


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_decoded_by_its_extension_or_its_content(name):
    file = FILES[name]
    packed = gzip.compress(file)
    start = -len(TONE) if name == "ffmpeg.mp3" else 0  # What PyAV 19 writes begins with 529 samples more.
    for field, value in [(name, file), (f"{name}.gz", packed), ("x", file), ("x", struct_of(file)), ("image", file)]:
        for decode in (js.Decode(), js.Decode([field])):
            record = decode.map({field: value})
            assert list(record) == [field, f"{field}_rate"] and record[f"{field}_rate"] == 16_000
            assert_close(record[field][start:], TONE)
    stereo = np.stack([TONE, tone(20_000, 16_000, 300)], 1)
    assert_close(decoded(WRITERS[name](stereo))[start:], stereo)


def test_integers_are_scaled_exactly_and_a_sound_may_be_empty():
    for values in (np.array([-32768, -1, 0, 1, 32767], "<i2"), np.zeros(0, "<i2")):
        with wave.open(file := io.BytesIO(), "wb") as sound:
            sound.setparams((1, 2, 8000, 0, "NONE", ""))
            sound.writeframes(values.tobytes())
        np.testing.assert_array_equal(decoded(file.getvalue()), values / np.float32(32768), strict=True)
        assert Resample("x", 16_000).map({"x": file.getvalue()})["x"].shape == (2 * len(values),)


@pytest.mark.parametrize("name", FILES)
def test_a_file_that_is_cut_anywhere_is_refused(name, capfd):
    file = FILES[name]
    starts = [at for at in range(len(file)) if file.startswith((b"OggS", b"\xff\xf3", b"\xff\xf8"), at)]
    opened = descriptors()
    for stop in {*range(0, 60, 3), *starts[:40], *range(60, len(file), len(file) // 20), len(file) - 1}:
        with pytest.raises(js.Error, match=r"'wav' cannot be decoded: The (?!.*Error)"):
            decoded(file[:stop])
    assert descriptors() <= opened
    assert not capfd.readouterr().err


@pytest.mark.parametrize("name", ["flac", "mp3", "ffmpeg.mp3", "ogg", "opus"])
def test_a_file_with_a_hole_is_refused(name):
    file = FILES[name]
    for at in (len(file) // 2, len(file) - 700):
        for hole in (b"", bytes(601)):
            with pytest.raises(js.Error, match=r"damaged|cut short"):
                decoded(file[:at] + hole + file[at + 601 :])


def test_files_that_do_not_state_their_length_are_read_to_their_end(monkeypatch):
    monkeypatch.setattr(sounds, "_PIECE_VALUES", 3000)
    assert_close(decoded(by_ffmpeg(TONE, 16_000, "wav", "pcm_s16le", Pipe)), TONE)
    assert_close(decoded(flac := by_ffmpeg(TONE, 16_000, "flac", "flac", Pipe)), TONE)
    with pytest.raises(js.Error, match="damaged or cut short"):
        decoded(flac[:-100])
    monkeypatch.setattr(sounds, "MAX_VALUES", 10_000)
    with pytest.raises(js.Error, match="the limit is 10,000"):
        decoded(flac)


@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (22_050, 2), (44_100, 1), (48_000, 2)])
def test_an_mp3_is_read_to_its_end_whatever_its_header_counts(rate, channels):
    loud = np.random.default_rng(0).normal(0, 0.1, (rate, channels)).astype(np.float32).squeeze()
    loud[rate // 8 :] = 0  # So that the size of the first frame makes the file seem short.
    file = by_ffmpeg(loud, rate, "mp3", "libmp3lame", Pipe, flags="+qscale", global_quality="236")
    with av.open(io.BytesIO(file)) as container:
        expected = np.concatenate([frame.to_ndarray() for frame in container.decode(audio=0)], 1).T.squeeze()
    for tail in (b"", b"TAG" + b"a" * 125, b"APETAGEX" + b"\xff" * 30, bytes(20)):
        assert_close(decoded(file + tail), expected[529:], 1e-4)  # That many are the decoder's own delay.
    with pytest.raises(js.Error, match="cut short"):
        decoded(file[:-1])
    counted = by_ffmpeg(loud, rate, "mp3", "libmp3lame")
    assert len(decoded(counted + b"TAG" + bytes(125) + counted)) >= 2 * rate


def test_what_would_lose_samples_or_take_all_memory_is_refused():
    wav, flac = FILES["wav"], FILES["flac"]
    for file, problem in [
        (FILES["ogg"] * 2, "several streams"),
        (FILES["mp3"] + by_soundfile(TONE, 8000, "MP3"), "changes its rate"),
        (wav[:4] + struct.pack("<I", 36) + wav[8:40] + bytes(4) + wav[44:], "not finished"),
        (wav[:24] + struct.pack("<I", 2**30) + wav[28:], "states a rate of 1,073,741,824"),
        (flac[:21] + bytes([flac[21] | 15]) + flac[22:], "the limit is 536,870,912"),
        (flac[:22] + (10**8).to_bytes(4) + flac[26:], "20,000 of its 100,000,000 samples"),
        (b"<html>", "not WAV, FLAC, MP3"),
    ]:
        with pytest.raises(js.Error, match=problem):
            decoded(file)
    with pytest.raises(js.Error, match="the limit is"):
        Resample("x", 48_000).map({"x": wav[:24] + struct.pack("<I", 1) + wav[28:]})


def test_what_is_no_sound_stays_as_it_is():
    header = FILES["mp3"][:4]
    hashes = [header + os.urandom(28), header + bytes(2000), b"ID3\4" + bytes(28), b"OggS\0\2" + bytes(40)]
    m4a = struct_of(by_ffmpeg(TONE, 16_000, "mp4", "aac"), "a.m4a")
    for record in [*({"x": each} for each in hashes), {"audio": m4a}, {"audio": None}, {"audio": "a.wav"}]:
        assert js.Decode().map(record) == record
    with pytest.raises(js.Error, match="not an image or a sound"):
        js.Decode(["audio"]).map({"audio": m4a})
    with pytest.raises(js.Error, match="not WAV"):
        js.Decode().map({"x": struct_of(b"", "a.wav")})
    with pytest.raises(js.Error, match="'wav_rate', but that field already holds 5"):
        js.Decode().map({"wav": FILES["wav"], "wav_rate": 5})


def test_no_damage_gets_past_the_checks_as_another_error():
    rng = np.random.default_rng(0)
    for file in FILES.values():
        for _ in range(100):
            data = bytearray(file[: rng.choice([len(file), rng.integers(100)])])
            for at in rng.integers(100, size=3):
                data[at : at + 1] = rng.bytes(1)
            sound_files.is_sound(bytes(data))
            try:
                assert sound_files.whole(bytes(data))
            except js.Error:
                continue


@pytest.mark.parametrize("rate", [8000, 16_000, 22_050, 44_100])
def test_resampling_keeps_a_tone_and_removes_what_the_new_rate_cannot_hold(rate):
    samples = tone(rate, rate) + (tone(rate, rate, 9000) / 2 if rate > 18_000 else 0)
    file = by_soundfile(samples, rate, subtype="FLOAT")
    records = [
        {"x": file},
        js.Decode().map({"x": struct_of(file)}),
        {"x": {"array": samples.tolist(), "sampling_rate": rate, "path": "a.wav"}},
        {"x": (samples * 32768).astype(np.int16), "x_rate": np.int32(rate)},
    ]
    for record in map(Resample("x", 16_000).map, records):
        assert record["x_rate"] == 16_000 and len(record["x"]) == 16_000
        assert_close(record["x"][200:-200], tone(16_000, 16_000)[200:-200], 1e-4)


def test_channels_are_averaged_repeated_or_kept():
    left, right = tone(800, 8000), tone(800, 8000, 300)
    both = np.stack([left, right], 1)

    def made(samples, channels):
        return Resample("x", 4000, channels=channels).map({"x": samples, "x_rate": 8000})["x"]

    assert_close(made(both, 1), (made(left, 1) + made(right, 1)) / 2, 1e-6)
    assert_close(made(both, 2), np.stack([made(left, 1), made(right, 1)], 1), 1e-6)
    for mono in (left, left[:, None]):
        assert_close(made(mono, 2), np.stack([made(left, 1)] * 2, 1), 1e-6)
    for samples, problem in [(both, "2 channels, not 1 or 3"), (both.T, "Transpose"), (np.arange(9), "not int64")]:
        with pytest.raises(js.Error, match=problem):
            made(samples, 3)


def test_resample_refuses_what_it_would_have_to_guess():
    for record, problem in [
        ({"x": TONE}, "Put that in the field 'x_rate'"),
        ({"x": None}, "is None"),
        ({"x": TONE[:9], "x_rate": 1}, "differ more than 1,000 times"),
        ({"y": TONE}, "Unknown field 'x'"),
        ({"x": struct_of(None, "a.wav")}, "paths in the data are never opened"),
        (js.Pad("x", 20_001).map({"x": TONE, "x_rate": 8000}), "before js.Pad"),
    ]:
        with pytest.raises(js.Error, match=problem):
            Resample("x", 16_000).map(record)
    for arguments in [(16_000, "x"), ("x", 0), ("x", 0.5)]:
        with pytest.raises(js.Error, match="Resample"):
            Resample(*arguments)


def hugging_face(path, values, feature):
    """`datasets` needs PyTorch to encode a sound, but not to store one that is a file already."""
    features = datasets.Features({"clips": feature})
    table = pa.table({"clips": values}, features.arrow_schema)
    datasets.Dataset(table).to_parquet(path, batch_size=3)
    return js.open(path)


def test_a_list_of_sounds_may_be_empty_or_have_several_rates(tmp_path):
    slow, fast = (struct_of(by_soundfile(tone(rate // 10, rate), rate), "a.wav") for rate in (8000, 24_000))
    source = hugging_face(tmp_path / "a.parquet", [[], [slow, fast], [fast]], [datasets.Audio()])
    assert js.Decode().map(source[1])["clips_rate"] == [8000, 24_000]
    for first in ([], [js.Decode()]):
        transforms = [*first, Resample("clips", 16_000), js.Pad("clips", 2)]
        batch = js.Loader(source, batch_size=3, transforms=transforms).read(0)
        assert batch["clips_mask"].sum(1).tolist() == [0, 2, 1] and batch["clips_rate"].tolist() == [16_000] * 3
        assert_close(batch["clips"][batch["clips_mask"]], np.stack([tone(1600, 16_000)] * 3))
    assert js.Decode().map(Resample("audios", 8000).map({"audios": []}))["audios_rate"] == 8000
    records = [{"audios": each} for each in ([], [slow, None, slow], None)]
    batch = js.Loader(records, batch_size=3, transforms=[js.Decode(["audios"])], ragged=["audios"]).read(0)
    assert batch["audios_rate"].tolist() == [0, 8000, 0]
    with pytest.raises(js.Error, match=r"Add js.audio.Resample\('audios'"):
        take(js.Loader([{"audios": [slow, fast]}], batch_size=1, transforms=[js.Decode()], ragged=["audios"]))


@pytest.mark.parametrize("field", ["audios", "audio", "wav"])
def test_paths_stay_as_they_are_and_get_no_rate(field):
    for values in (["a.wav", None], [[], ["a.wav"], None], [None, struct_of(None, "a.wav")]):
        records = [{field: value} for value in values]
        assert list(map(js.Decode().map, records)) == records
        batch = js.Loader(records, batch_size=len(values), transforms=[js.Decode()], ragged=[field]).read(0)
        assert batch.keys() - {"__mask__"} == {field} and batch[field].tolist() == values
    with pytest.raises(js.Error, match="paths in the data are never opened"):
        js.Decode([field]).map({field: struct_of(None, "a.wav")})


@pytest.mark.parametrize("field", ["audios", "wav", "clips"])
def test_a_record_without_a_sound_has_the_rate_0(field):
    records = [{field: value} for value in ([FILES["wav"]], [], None)]
    options = {"batch_size": 3, "transforms": [js.Decode()], "ragged": [field], "on_error": "mask"}
    assert js.Loader(records, **options).read(0)[f"{field}_rate"].tolist() == [16_000, 0, 0]
    with pytest.raises(js.Error, match=f"record 2.*sets '{field}_rate' to 0"):
        js.Loader(records[::-1], **options).read(0)


def test_rates_are_never_mixed_in_silence():
    records = [{"wav": by_soundfile(TONE[:100], rate), "n": 100} for rate in (16_000, 16_000, 16_000, 8000)]
    for options in ({}, {"on_error": "mask"}, {"buckets": js.Buckets("wav", [999], by="n")}, {"ragged": ["wav"]}):
        with pytest.raises(js.Error, match=r"record 3.*is 8000, but 16000.*js.audio.Resample\('wav', 16000\)"):
            take(js.Loader(records, batch_size=1, transforms=[js.Decode()], **options))
    with pytest.raises(js.Error, match="is 8000, but 16000"):
        take(js.Loader(js.open(records).map(js.Decode()), batch_size=1))
    mixture = js.Mixture({"a": js.open(records[:3]), "b": js.open(records[3:])})
    with pytest.raises(js.Error, match=r"16000 in 'a', 8000 in 'b'. Add js.audio.Resample"):
        take(js.Loader(mixture, batch_size=2, transforms=[js.Decode()]), 1)
    batch = js.Loader(records, batch_size=4, transforms=[js.Decode()], ragged=["wav_rate"]).read(0)
    assert batch["wav_rate"].tolist() == [16_000, 16_000, 16_000, 8000]


def mixed_files():
    kinds = [("WAV", 8000, 1), ("FLAC", 44_100, 2), ("MP3", 22_050, 1), ("OGG", 16_000, 2)] * 2
    return [
        by_soundfile(np.stack([tone(rate // 5, rate, 200 + 50 * n)] * channels, 1), rate, format)
        for n, (format, rate, channels) in enumerate(kinds)
    ]


@pytest.mark.parametrize("kind", ["tar", "folder", "parquet"])
def test_mixed_files_become_one_batch_and_a_broken_one_is_masked(tmp_path, kind):
    files = mixed_files()
    files[4] = files[4][:-10]
    if kind == "tar":
        source = js.open(write_tar(tmp_path / "a.tar", [(f"{n}.clips", file) for n, file in enumerate(files)]))
    elif kind == "folder":
        write_files(tmp_path, {f"{n}.{['wav', 'flac', 'mp3', 'ogg'][n % 4]}": file for n, file in enumerate(files)})
        source = js.open(tmp_path, field="clips")
    else:
        source = hugging_face(tmp_path / "a.parquet", list(map(struct_of, files)), datasets.Audio())
    for first in ([], [js.Decode()]):
        options = {"batch_size": 8, "transforms": [*first, Resample("clips", 16_000)]}
        with pytest.raises(js.Error, match=r"Cannot load .*4.*'clips'.*WAV file is cut short"):
            js.Loader(source, **options).read(0)
        batch = js.Loader(source, on_error="mask", **options).read(0)
        assert np.flatnonzero(~batch["__mask__"]).tolist() == [4]
        for n in np.flatnonzero(batch["__mask__"]):
            assert_close(batch["clips"][n], tone(3200, 16_000, 200 + 50 * n))


@pytest.mark.slow
@pytest.mark.usefixtures("warm_workers")
def test_sounds_are_the_same_on_any_hosts_and_workers_and_after_a_restore(tmp_path):
    write_tar(tmp_path / "a.tar", [(f"{n}.wav", file) for n, file in enumerate(mixed_files())])
    transforms = (
        "[Decode, {type: Resample, field: wav, rate: 8000, channels: 2}, {type: Pad, field: wav, length: 1700}]"
    )
    config = tmp_path / "c.yaml"
    config.write_text(f"source: a.tar\nbatch_size: 4\nshuffle: true\nepochs: 2\ntransforms: {transforms}")
    batches = take(loader := js.Loader.from_config(config))
    assert batches[0]["wav"].shape == (4, 1700, 2)
    assert_same(take(js.Loader.from_config(config, processes=2)), batches)
    transforms = [Resample("wav", 8000, channels=2), js.Pad("wav", 1700)]
    options = {"batch_size": 4, "shuffle": True, "epochs": 2, "transforms": transforms}
    with Faulty(tmp_path) as server:
        remote = js.open(f"{server.url}/a.tar")
        assert_same(job(remote, 2, state=state_after(loader, 1), **options), batches[1:])
