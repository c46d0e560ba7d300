"""A disk that is full or cannot be written gives a js.Error, or a warning where the run can do without it."""

import bz2
import errno
import gzip
import os
import shutil

import pytest

import jaxshard as js
from servers import Faulty
from support import room_for, write_array_records, write_parquet, write_tars


@pytest.fixture
def packed(tmp_path):
    path = tmp_path / "a.tar.bz2"
    path.write_bytes(bz2.compress((write_tars(tmp_path, [50], 2000) / "000.tar").read_bytes()))
    return path


@pytest.mark.parametrize("share", [0.999, 0.01], ids=["at the end", "at the start"])
@pytest.mark.parametrize("when", ["opening", "reading"])
def test_a_copy_onto_a_full_disk(packed, cache, share, when):
    expected = list(js.open(packed))
    (copy,) = cache.glob("indexes/copy-*")
    size = copy.stat().st_size
    source = js.open(packed)
    shutil.rmtree(cache / "indexes") if when == "opening" else copy.unlink()
    words = rf"copy of .*a\.tar\.bz2 cannot be written in .*{os.strerror(errno.EFBIG)}.*JAXSHARD_CACHE"
    with pytest.raises(js.Error, match=words), room_for(int(size * share)):
        js.open(packed) if when == "opening" else source[0]
    assert not [*cache.glob("indexes/copy-*"), *cache.glob("indexes/*.part")]
    assert list(source) == expected


def test_only_a_copy_needs_a_folder(packed, monkeypatch):
    monkeypatch.setenv("JAXSHARD_CACHE", str(packed / "cache"))
    with pytest.raises(js.Error, match=r"cannot be written in .*JAXSHARD_CACHE"):
        js.open(packed)
    packed.write_bytes(gzip.compress(bz2.decompress(packed.read_bytes())))
    assert len(list(js.open(packed))) == 50


@pytest.mark.parametrize("room", [0, 10, 1000])
def test_a_full_disk_cache(tmp_path, cache, caplog, room):
    write_array_records(tmp_path, [5])
    expected = list(js.open(write_parquet(tmp_path, [500], group=500) / "000.parquet"))
    with Faulty(tmp_path) as server:
        blocks = js.open(f"{server.url}/000.parquet", cache_dir=tmp_path / "blocks")
        copies = js.open(f"{server.url}/000.array_record", cache_dir=tmp_path / "copies")
        with room_for(room):
            assert [record["text"] for record in blocks] == [record["text"] for record in expected]
            with pytest.raises(js.Error, match=rf"{tmp_path}/copies.*{os.strerror(errno.EFBIG)}.*cache_dir"):
                copies[0]
        assert "nothing is cached" in caplog.text
        assert not list(tmp_path.rglob("*.part"))
        assert copies[0] == {"record": b"0"}


def test_a_disk_cache_that_cannot_be_made(tmp_path):
    write_array_records(tmp_path, [5])
    with Faulty(tmp_path) as server, pytest.raises(js.Error, match="another cache_dir"):
        js.open(f"{server.url}/000.array_record", cache_dir=os.devnull)[0]
