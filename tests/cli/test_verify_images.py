"""`inspect --verify` decodes the images and sounds of every format, and blames nothing else."""

import io
import json
import re
import wave

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import jaxshard as js
from jaxshard._cli.app import app
from support import encoded, write_files, write_tar

PIXELS = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype="u1")
PNG = encoded(PIXELS)
JPEG = encoded(PIXELS, "JPEG")
DEPTH = encoded(np.float32(PIXELS[:, :, 0] / 255), "TIFF")


def blamed(path, *options):
    """The record and the field of each problem."""
    done = CliRunner().invoke(app, ["inspect", str(path), "--verify", "--json", *options])
    bad = json.loads(done.stdout)["bad"]
    assert done.exit_code == bool(bad)
    return [re.search(r"record (\d+) .*The field '(.*?)'", problem).groups() for problem in bad]


def table(folder, **columns):
    pq.write_table(pa.table(columns), folder / "a.parquet")
    return folder / "a.parquet"


def struct(data, path=None):
    return {"bytes": data, "path": path}


@pytest.mark.parametrize(
    ("name", "sound", "broken", "place"),
    [
        ("image", struct(PNG), struct(b"<html>"), "image"),
        ("image", struct(PNG), struct(None, "cats/1.png"), "image"),
        ("photo", struct(JPEG, "a.jpg"), struct(b"<html>", "b.JPG"), "photo"),
        ("photo", struct(JPEG), struct(JPEG[:-200]), "photo"),
        ("depth", struct(DEPTH), struct(DEPTH[:-200]), "depth"),
        ("frames", [struct(PNG)], [struct(PNG), struct(PNG[:-200])], "frames[1]"),
        ("pair", {"left_image": PNG}, {"left_image": b""}, "pair.left_image"),
        ("jpg", JPEG, b"<html>", "jpg"),
    ],
    ids=range(8),
)
def test_a_broken_image_in_a_table_is_listed(tmp_path, name, sound, broken, place):
    assert blamed(table(tmp_path, **{name: [sound, broken, None, sound]})) == [("1", place)]


def wav():
    sound = io.BytesIO()
    with wave.open(sound, "wb") as writer:
        writer.setparams((1, 2, 8000, 0, "NONE", ""))
        writer.writeframes(bytes(64))
    return sound.getvalue()


def test_other_bytes_in_a_table_are_not_taken_for_images(tmp_path):
    audio = [struct(wav(), "a.wav"), struct(wav())]
    digests = [b"\xff\xd8\xff" + bytes(13)] * 2
    assert blamed(table(tmp_path, audio=audio, id=digests, image_hash=digests, image=["a.png", "b.png"])) == []


def test_a_depth_map_in_a_tar_is_sound(tmp_path):
    members = [("0.depth.tif", DEPTH), ("1.depth.tif", DEPTH[:-200]), ("2.depth.tif", DEPTH)]
    assert blamed(write_tar(tmp_path / "a.tar", members)) == [("1", "depth.tif")]


def test_a_config_is_checked_for_the_images_that_its_transforms_leave_encoded(tmp_path):
    table(tmp_path, image=[struct(PNG)] * 3, mask=[struct(PNG), struct(PNG), struct(PNG[:-200])])
    (tmp_path / "c.yaml").write_text("source: a.parquet\ntransforms: [{type: Decode, fields: image}]")
    assert blamed(tmp_path / "c.yaml") == [("2", "mask")]


def test_in_a_folder_the_files_names_tell_what_is_an_image(tmp_path):
    write_files(tmp_path / "sounds", {"no/0.wav": wav(), "yes/1.wav": wav()})
    assert blamed(tmp_path / "sounds") == []
    write_files(tmp_path / "photos", {"cat/0.png": PNG, "dog/1.png": b"<html>"})
    assert blamed(tmp_path / "photos", "--set", "field=photo") == [("1", "photo")]
    write_files(tmp_path / "both", {"a/0.png": PNG, "a/1.png": PNG[:-200], "a/2.wav": wav()})
    assert blamed(tmp_path / "both", "--set", "suffixes=png,wav") == [("1", "image")]


def test_a_manifest_is_checked_as_its_files_are(tmp_path):
    write_files(tmp_path / "sounds", {"no/0.wav": wav(), "yes/1.wav": wav()})
    js.prepare(tmp_path / "sounds", tmp_path / "sounds.jsmanifest")
    assert blamed(tmp_path / "sounds.jsmanifest") == []
    js.prepare(write_tar(tmp_path / "a.tar", [("0.cls", b"1"), ("1.cls", b"?")]), tmp_path / "tar.jsmanifest")
    assert blamed(tmp_path / "tar.jsmanifest") == [("1", "cls")]


@pytest.mark.parametrize(
    ("name", "sound", "broken", "place"),
    [
        ("audio", struct(wav()), struct(wav()[:-2]), "audio"),
        ("audio", struct(b"....ftypM4A ", "a.m4a"), struct(b"<html>", "b.mp3"), "audio"),
        ("clips", [wav()], [wav(), wav()[:-2]], "clips[1]"),
        ("wav", wav(), b"", "wav"),
    ],
    ids=range(4),
)
def test_a_broken_sound_in_a_table_is_listed(tmp_path, name, sound, broken, place):
    assert blamed(table(tmp_path, **{name: [sound, broken, None, sound]})) == [("1", place)]


def test_a_broken_sound_in_a_tar_or_a_folder_is_listed(tmp_path):
    files = {"0.wav": wav(), "1.wav": wav()[:-2], "2.wav": b"<html>"}
    assert blamed(write_tar(tmp_path / "a.tar", files.items())) == [("1", "wav"), ("2", "wav")]
    write_files(tmp_path / "sounds", files)
    assert blamed(tmp_path / "sounds") == [("1", "image"), ("2", "image")]
