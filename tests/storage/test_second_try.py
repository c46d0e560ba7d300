"""Bytes that arrive corrupt, or rot in the disk cache, are fetched once more before the user's file is blamed."""

import gzip

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import jaxshard as js
from jaxshard._storage.second_try import suspect, with_second_try
from jaxshard._storage.stores import Stores
from servers import Faulty, Flip
from support import write_array_records, write_tars


@pytest.fixture
def server(tmp_path, cache):
    with Faulty(tmp_path) as server:
        yield server


def parquet(folder):
    pq.write_table(pa.table({"id": range(1000)}), folder / "000.parquet", write_page_checksum=True)
    return folder / "000.parquet", 500


def tar(folder):
    return write_tars(folder, [20]) / "000.tar", 1024


def array_record(folder):
    path = (
        write_array_records(folder, [20], "group_size:1,uncompressed", lambda i: b"record %d." % i) / "000.array_record"
    )
    return path, path.read_bytes().index(b"record 7.")


FORMATS = [parquet, tar, array_record]


def remote(server, path, cached=True, **options):
    return js.open(f"{server.url}/{path.name}", cache_dir=path.parent / "disk" if cached else None, **options)


def once(server, fault, skip=0):
    server.requests = 0
    server.fault = lambda number: fault if number == skip + 1 else None


@pytest.mark.parametrize("write", FORMATS)
def test_one_corrupt_response_fails_nothing_and_is_not_kept(tmp_path, server, write):
    path, at = write(tmp_path)
    expected = list(js.open(path))
    source = remote(server, path)
    once(server, Flip(at))
    assert list(source) == expected
    assert server.requests == 2
    source = remote(server, path)
    server.requests = 0
    assert list(source) == expected
    assert server.requests == 0


@pytest.mark.parametrize("write", FORMATS)
def test_a_corrupt_response_with_no_cache_dir(tmp_path, server, write):
    path, at = write(tmp_path)
    source = remote(server, path, cached=False)
    once(server, Flip(at))
    assert list(source) == list(js.open(path))


@pytest.mark.parametrize("write", FORMATS)
def test_the_file_is_blamed_after_two_fetches_and_neither_is_kept(tmp_path, server, write):
    path, at = write(tmp_path)
    source = remote(server, path)
    server.requests = 0
    server.fault = lambda _: Flip(at)
    with pytest.raises(js.Error, match=path.name):
        list(source)
    assert server.requests == 2
    server.fault = lambda _: None
    assert list(source) == list(js.open(path))


@pytest.mark.parametrize("at", [-1, -8], ids=["magic", "length"])
def test_a_corrupt_footer_is_not_kept_as_an_index(tmp_path, server, at):
    path, _ = parquet(tmp_path)
    once(server, Flip(at), skip=1)  # The first request asks for the size.
    assert list(remote(server, path)) == list(js.open(path))


def test_a_corrupt_response_while_filtering(tmp_path, server):
    path, at = parquet(tmp_path)
    remote(server, path)
    once(server, Flip(at), skip=1)
    assert len(remote(server, path, where=pc.field("id") < 300)) == 300


@pytest.mark.parametrize("when", ["indexing", "reading"])
def test_a_corrupt_response_of_a_compressed_file(tmp_path, server, cache, when):
    plain, _ = tar(tmp_path)
    packed = tmp_path / "000.tar.gz"
    packed.write_bytes(gzip.compress(plain.read_bytes()))
    source = remote(server, packed) if when == "reading" else None
    server.requests = 0
    server.fault = lambda number: Flip(100) if number <= (1 if source else 3) else None
    assert list(source or remote(server, packed)) == list(js.open(plain))
    assert source is None or server.requests == 2


def test_a_corrupt_table_of_chunks(tmp_path, server):
    path, _ = array_record(tmp_path)
    server.fault = lambda number: Flip(-(64 << 10) + 50) if number <= 4 else None
    assert repr(remote(server, path)) == repr(js.open(path))


@pytest.mark.parametrize("damage", ["flip", "cut"])
def test_a_copy_of_an_array_record_that_rots(tmp_path, server, damage):
    path, at = array_record(tmp_path)
    expected = list(remote(server, path))
    (copy,) = [entry for entry in tmp_path.glob("disk/*/*.entry") if entry.read_bytes() == path.read_bytes()]
    copy.write_bytes(Flip(at).apply(path.read_bytes()) if damage == "flip" else path.read_bytes()[:at])
    assert list(remote(server, path)) == expected
    assert copy.read_bytes() == path.read_bytes()


def test_an_outage_drops_nothing_and_gets_no_second_try(tmp_path, server):
    path, _ = tar(tmp_path)
    url = f"{server.url}/{path.name}"
    file = Stores(None, {"cache_dir": tmp_path / "disk", "retries": 0}).store(url).stat(url)
    server.requests = 0
    server.fault = lambda number: 503 if number > 1 else None
    with pytest.raises(js.Error, match="503"):
        with_second_try(lambda: file.read(0, 10, keep=True) + file.read(10, 10, keep=True))
    assert server.requests == 3  # The second range by obstore, and then by aiohttp.
    assert len(list(tmp_path.glob("disk/*/*.entry"))) == 1


@pytest.mark.parametrize("failing", ["inner", "outer"])
def test_tries_within_tries_come_to_two(failing):
    events = []

    def inner():
        events.append("read")
        suspect(lambda: events.append("drop"))
        if failing == "inner":
            raise ValueError

    def outer():
        with_second_try(inner)
        raise ValueError

    with pytest.raises(ValueError):
        with_second_try(outer)
    assert events == ["read", "drop"] * 2


def test_a_corrupt_page_of_a_remote_index_is_fetched_again(tmp_path, server):
    path, _ = tar(tmp_path)
    expected = list(js.open(path, index_dir=tmp_path / "indexes"))
    source = remote(server, path, index_dir=f"{server.url}/indexes")
    once(server, Flip(-5))
    assert list(source) == expected
    assert server.requests == 3  # The page twice, and the block: the tar is not scanned again.
