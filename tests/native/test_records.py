"""The kernel's routines for records, held against the plain way. Each test fails if the kernel is not used."""

import collections
import gzip
import os
import sys

import numpy as np
import pytest

import jaxshard as js
from fuzz_records import check_seed, exact, plainly
from jaxshard._formats import framed
from jaxshard._formats.tfrecord import examples
from jaxshard._native import byte_strings, library, reads
from jaxshard._storage.local import Disk
from servers import Faulty
from support import assert_same, take, write_files, write_tar, write_tars
from tfrecords import entry, field, write_tfrecord, write_tfrecords

pytestmark = pytest.mark.skipif(bool(library.why_not()), reason="The kernel is not in use.")


def write_lines(folder):
    return write_files(
        folder, {f"{n}.jsonl": b"".join(b'{"id": %d}\n' % i for i in range(n, 60, 20)) for n in range(20)}
    )


def write_tokens(folder):
    for number in range(20):
        np.save(folder / f"{number}.npy", np.arange(24).reshape(3, 8) + number)
    return folder


WRITERS = {
    "tar": lambda folder: write_tars(folder, [3] * 20),
    "large members": lambda folder: write_tars(folder, [3] * 20, payload=40_000),
    "tfrecord": lambda folder: write_tfrecords(folder, [3] * 20),
    "jsonl": write_lines,
    "tokens": write_tokens,
}
IDS = [*range(59, 0, -2), 6, 7, 7]


@pytest.fixture(params=WRITERS.values(), ids=WRITERS)
def folder(request, tmp_path):
    return request.param(tmp_path)


def opened(folder, place=None):
    paths = [f"{place}{path.name}" if place else path for path in sorted(folder.iterdir())]
    return js.open(paths, format="tokens" if (folder / "0.npy").exists() else None)


def test_scattered_records_are_read_by_the_kernel(folder, monkeypatch):
    with plainly():
        expected = opened(folder).__getitems__(IDS)
    source = opened(folder)  # The pages of its indexes have yet to be read too.
    monkeypatch.setattr(Disk, "read", lambda *_: pytest.fail("Python read a record."))
    monkeypatch.setattr(examples, "parts_of", lambda *_: pytest.fail("Protobuf parsed a record."))
    assert exact(source.__getitems__(IDS)) == exact(expected)


@pytest.mark.slow
@pytest.mark.parametrize("change", ["touched", "cut", "removed"])
def test_a_file_that_has_changed_is_named_and_none_stays_open(folder, change):
    source = opened(folder)
    source.__getitems__(IDS)
    path = sorted(folder.iterdir())[11]
    status = path.stat()
    if change == "removed":
        path.unlink()
    else:
        os.truncate(path, status.st_size - (change == "cut"))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns + (change == "touched")))
    before = len(os.listdir("/dev/fd"))
    with pytest.raises(js.Error, match=f"{path.name} was changed"):
        source.__getitems__(IDS)
    assert len(os.listdir("/dev/fd")) <= before


def test_a_damaged_page_among_many_is_built_again(tmp_path):
    tars = write_tars(tmp_path / "tars", [2] * 70)
    js.open(tars, index_dir=tmp_path / "index")
    for path in sorted(path for path in (tmp_path / "index").rglob("*") if path.is_file())[::9]:
        path.write_bytes(path.read_bytes().replace(b"\x0000", b"\x0099"))  # A record's key.
    records = js.open(tars, index_dir=tmp_path / "index", keys=True).__getitems__(range(140))
    assert [record["__key__"] for record in records] == [f"{number:06d}" for number in range(140)]


@pytest.mark.slow
def test_a_remote_block_is_read_as_it_is_without_merging(folder, monkeypatch):
    def run():
        source = opened(folder, f"{server.url}/")
        server.log.clear()
        server.bytes = 0
        return exact(source.__getitems__(IDS)), sorted(server.log), server.bytes

    with Faulty(folder) as server:
        with monkeypatch.context() as patch, plainly():
            patch.setattr(framed, "_in_one_request", lambda *_: None)
            expected = run()
        monkeypatch.setattr(framed, "read_slabs", lambda *_: pytest.fail("The frames were merged."))
        assert run() == expected


def test_the_same_reads_are_counted(tmp_path):
    loader = js.Loader(js.open(write_tars(tmp_path, [200, 9], payload=900)), batch_size=50, shuffle=True, threads=1)

    def run():
        with iter(loader) as batches:
            return list(batches), batches.stats()

    take(loader)
    batches, stats = run()
    with plainly():
        expected, plain = run()
    assert_same(batches, expected)
    assert (stats.bytes_read, stats.requests) == (plain.bytes_read, plain.requests)


def test_a_file_with_any_name_and_time_is_read_by_the_kernel(tmp_path, monkeypatch):
    os.utime(write_tar(tmp_path / "é 1.tar", [("é.a", b""), ("é.b", b"x")]), ns=(0, 0))
    source = js.open(tmp_path, keys=True)
    source.__getitems__([0])
    monkeypatch.setattr(framed, "read_slabs", lambda *_: pytest.fail("It took the plain way."))
    assert source[0] == {"a": b"", "b": b"x", "__key__": "é"}


def test_examples_of_a_compressed_file_are_parsed_by_the_kernel(tmp_path, monkeypatch):
    path = write_tfrecord(tmp_path / "a.tfrecord", [{"x": [n, -n], "y": b"%d" % n} for n in range(5)])
    path.write_bytes(gzip.compress(path.read_bytes()))
    source = js.open(path)
    monkeypatch.setattr(examples, "parts_of", lambda *_: pytest.fail("Protobuf parsed a record."))
    assert exact(list(source)) == exact([{"x": np.array([n, -n]), "y": b"%d" % n} for n in range(5)])


def test_protobuf_has_the_last_word_on_an_unusual_record(tmp_path):
    not_packed = field(1, entry("x", field(3, b"\x08\x05\x08\x06")))  # It is as long as a regular record.
    source = js.open(write_tfrecord(tmp_path / "a.tfrecord", [{"x": [1, 2]}, not_packed]))
    assert [record["x"].tolist() for record in source] == [[1, 2], [5, 6]]


def test_made_bytes_are_held_by_their_column_alone():
    data, spans = b"abcdef" * 99, (np.array([0, 7]), np.array([300, 2]))
    ours = byte_strings.cut(data, *spans)
    with plainly():
        plain = byte_strings.cut(data, *spans)
    assert ours.tolist() == [data[:300], b"bc"] and hash(ours[0]) == hash(data[:300])
    assert list(map(sys.getrefcount, ours)) == list(map(sys.getrefcount, plain))


def test_bytes_that_memory_cannot_hold_are_an_error():
    with pytest.raises(MemoryError):
        byte_strings.blank(np.array([5, 2**62]))


@pytest.mark.parametrize("sizes", [[4_000_000, -3_999_990], [8, -9], [2**62] * 4])
def test_ranges_that_would_overrun_their_memory_are_left_to_python(tmp_path, sizes):
    (path := tmp_path / "zeros").write_bytes(bytes(1 << 22))
    files, zeros = [f"{path}\0{1 << 22} {path.stat().st_mtime_ns}"], np.zeros(len(sizes), np.int64)
    assert reads.ranges(files, zeros, zeros, zeros + 5) == bytes(5 * len(sizes))
    assert reads.ranges(files, zeros, zeros, np.array(sizes)) is None


@pytest.mark.slow
def test_some_seeds_of_the_fuzzer():
    counts = sum(map(check_seed, range(12)), collections.Counter())
    assert min(counts[name] for name in ("Examples parsed", "Examples refused", "files noticed")) > 3
