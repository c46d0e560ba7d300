"""The layouts that compressors write, whole and damaged."""

import bz2
import gzip
import lzma
import shutil
import struct
import subprocess

import numpy as np
import pyarrow as pa
import pytest
import zstandard

import jaxshard as js
from jaxshard._storage import compression
from jaxshard._storage.local import DISK
from support import write_tar


@pytest.fixture
def plain(tmp_path, cache):
    rng = np.random.default_rng(0)
    return write_tar(tmp_path / "plain.tar", [(f"{n}.bin", rng.bytes(3000)) for n in range(100)])


def skippable(payload, number=0):
    return struct.pack("<II", 0x184D2A50 + number, len(payload)) + payload


@pytest.mark.parametrize("codec", ["zstd", "lz4"])
def test_skippable_frames(tmp_path, plain, codec):
    data = plain.read_bytes()
    first, second = (pa.compress(half, codec, asbytes=True) for half in (data[:100_000], data[100_000:]))
    packed = tmp_path / "packed.tar"
    packed.write_bytes(
        skippable(b"\n" * 10) + skippable(b"", 15) + first + skippable(b"size") + second + skippable(b"x")
    )
    assert list(js.open(packed)) == list(js.open(plain))


@pytest.mark.skipif(not shutil.which("pzstd"), reason="no pzstd")
def test_what_pzstd_writes(plain):
    subprocess.run(["pzstd", "--quiet", plain], check=True)
    assert list(js.open(f"{plain}.zst")) == list(js.open(plain))


@pytest.mark.parametrize(
    ("data", "words"), [(skippable(bytes(99))[:50], "cut short"), (skippable(b"") + b"no zstd here", "damaged")]
)
def test_a_skippable_frame_with_nothing_usable_after_it(tmp_path, cache, data, words):
    (tmp_path / "a.tar.zst").write_bytes(data)
    with pytest.raises(js.Error, match=rf"a\.tar\.zst is {words}"):
        js.open(tmp_path / "a.tar.zst")


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def lz4(data):
    return pa.compress(data, "lz4", asbytes=True)


PACKERS = {"gzip": gzip.compress, "bzip2": bz2.compress, "xz": lzma.compress}
FRAMES = {"zstd": zstandard.ZstdCompressor(write_checksum=True).compress, "lz4": lz4}
STREAMS = pytest.mark.parametrize("pack", PACKERS.values(), ids=PACKERS)
ANY_CODEC = pytest.mark.parametrize("pack", (PACKERS | FRAMES).values(), ids=PACKERS | FRAMES)
FIRST, SECOND = (b"".join(b'{"n": %d}\n' % n for n in numbers) for numbers in (range(9000), range(9000, 9050)))


def numbers_in(folder, data, **options):
    (path := folder / f"{len(list(folder.iterdir()))}.jsonl").write_bytes(data)
    return js.open(path, **options).column("n").tolist()


@pytest.mark.slow
@ANY_CODEC
def test_padding_and_stray_bytes_after_a_stream(tmp_path, caplog, pack):
    assert numbers_in(tmp_path, pack(FIRST) + bytes(40_000) + pack(SECOND) + bytes(4)) == list(range(9050))
    assert "stray" not in caplog.text
    assert numbers_in(tmp_path, pack(FIRST) + pack(SECOND) + b"left over") == list(range(9050))
    assert "Passed over 9 stray bytes" in caplog.text
    assert len(numbers_in(tmp_path, pack(SECOND) + b"\n")) == 50


@pytest.mark.parametrize("pack", FRAMES.values(), ids=FRAMES)
def test_a_later_frame_is_never_lost_in_silence(tmp_path, pack):
    first, second = pack(FIRST), pack(SECOND)
    for tail in (flip(second, 0), flip(second, 3), second[20:] + second, b"\n" + second):
        with pytest.raises(js.Error, match="is damaged"):
            numbers_in(tmp_path, first + tail)
    for tail in (second[:1], second[:5], second[:-1], skippable(b"note")[:3]):
        with pytest.raises(js.Error, match="is cut short"):
            numbers_in(tmp_path, first + tail)
    with pytest.raises(js.Error, match=r"is damaged|is cut short"):
        numbers_in(tmp_path, first[:100] + bytes(200_000))


@pytest.mark.parametrize("size", [0, 1, 300, 70_000, 300_000])
def test_the_end_of_any_frame_is_found(tmp_path, size):
    packers = [
        lz4,
        zstandard.compress,
        zstandard.ZstdCompressor(write_content_size=False, write_checksum=True).compress,
    ]
    for content in (bytes(size), np.random.default_rng(0).bytes(size), FIRST[:size]):
        for pack in packers:
            (tmp_path / "a").write_bytes(pack(content) * 2 + b"\n")
            assert b"".join(compression.decompress(DISK.stat(str(tmp_path / "a")), None)) == content * 2


def test_a_hole_in_lz4_is_no_padding(tmp_path):
    data = lz4(np.random.default_rng(0).bytes(300_000))
    with pytest.raises(js.Error, match="bytes after its compressed data ends"):
        numbers_in(tmp_path, data[:1000].ljust(len(data), b"\0"))


@STREAMS
def test_a_later_stream_is_never_lost_in_silence(tmp_path, pack):
    first, second = pack(FIRST), pack(SECOND)
    for place in (0, 1, len(second) // 2):
        wrong = bytearray(second)
        wrong[place] ^= 0x10
        with pytest.raises(js.Error, match=r"is damaged|is cut short"):
            numbers_in(tmp_path, first + wrong)
    with pytest.raises(js.Error, match="is damaged"):
        numbers_in(tmp_path, first + second[20:] + second)
    for tail in (bytes(20) + b"?" + second[21:], b"?" * 70_000):
        with pytest.raises(js.Error, match=f"bytes after its compressed data ends at byte {len(first):,}"):
            numbers_in(tmp_path, first + tail)
    with pytest.raises(js.Error, match="is cut short"):
        numbers_in(tmp_path, first + second[:1])
    assert numbers_in(tmp_path, first + second[:8], allow_truncated=True) == list(range(9000))


def long_window(content):
    """As `zstd --long=31` writes from a pipe, but it need not set aside such a window."""
    stream = zstandard.ZstdCompressor(write_checksum=True).compressobj()
    frame = bytearray(stream.compress(content) + stream.flush())
    frame[5] = (31 - 10) << 3
    assert zstandard.get_frame_parameters(frame).window_size == 2**31
    return bytes(frame)


@pytest.mark.parametrize("first", [long_window, zstandard.compress])
def test_zstd_with_a_long_window(tmp_path, first):
    data = first(FIRST) + skippable(b"note") + long_window(SECOND)
    assert numbers_in(tmp_path, data) == list(range(9050))
    with pytest.raises(js.Error, match="is cut short"):
        numbers_in(tmp_path, data[:-2])
    with pytest.raises(js.Error, match="is damaged"):
        numbers_in(tmp_path, data[:-1] + bytes([data[-1] ^ 1]))


def test_zstd_with_a_dictionary(tmp_path):
    dictionary = zstandard.train_dictionary(1000, FIRST.splitlines()[:500], k=50, d=8)
    with pytest.raises(js.Error, match="needs the dictionary"):
        numbers_in(tmp_path, zstandard.ZstdCompressor(dict_data=dictionary).compress(SECOND))
