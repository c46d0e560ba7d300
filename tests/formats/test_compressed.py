"""Compressed files are read in place, or from a copy in small frames: the same records, at about the same cost."""

import bz2
import concurrent.futures
import functools
import gzip
import json
import logging
import os
import pickle
import shutil
import subprocess
import tarfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import zstandard

import jaxshard as js
import tfrecords
from jaxshard._indexes import pieces
from jaxshard._storage import compression, seek_points, stream
from jaxshard._storage.file import Meter
from jaxshard._views.source import view_of
from jaxshard.shuffle import Global, Stratified
from servers import Faulty
from support import assert_same, host, job, state_after, take, tar_bytes, write_files

pytestmark = pytest.mark.slow
FIXTURE = Path(__file__).parents[1] / "fixtures/pieces"


@functools.cache
def texts(megabytes):
    prose = " ".join(map(str, (np.random.default_rng(0).zipf(1.1, 250_000 * megabytes) % 50_000).tolist()))
    return [prose[at : at + 2000] for at in range(0, megabytes * 1_000_000, 2000)]


@functools.cache
def lines(megabytes):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts(megabytes)).encode()


def members(megabytes):
    return [(f"{n}.{field}", text.encode()) for n, text in enumerate(texts(megabytes)[::2]) for field in "ab"]


def in_parts(pack, size):
    return lambda data: b"".join(pack(data[at : at + size]) for at in range(0, len(data), size))


def quick_gzip(data):
    return gzip.compress(data, 1)


def by_command(*command):
    if not shutil.which(command[0]):
        return lambda _: pytest.skip(f"no {command[0]}")
    return lambda data: subprocess.run(command, input=data, capture_output=True, check=True).stdout


FORMATS = {
    "a.jsonl": lambda: lines(5),
    "a.json": lambda: json.dumps([{"text": text} for text in texts(5)], indent=1).encode(),
    "a.tar": lambda: tar_bytes(members(5), tarfile.PAX_FORMAT),
    "a.tfrecord": lambda: b"".join(tfrecords.frame(tfrecords.example({"text": text.encode()})) for text in texts(5)),
}
IN_PLACE = {
    "gzip": by_command("gzip", "-1"),
    "members": in_parts(quick_gzip, 1_700_000),
    "bgzip": lambda data: in_parts(quick_gzip, 65_280)(data) + quick_gzip(b""),
    "small frames": in_parts(zstandard.compress, 100_000),
}
COPIED = {
    "zstd": zstandard.compress,
    "a large frame later": lambda data: zstandard.compress(data[:1000]) + zstandard.compress(data[1000:]),
}
PACKERS = IN_PLACE | COPIED


def size_of(folder, pattern):
    return sum(path.stat().st_size for path in folder.rglob(pattern) if path.is_file())


def both(folder, name, content, pack):
    write_files(folder, {f"plain/{name}": content, f"packed/{name}": pack(content)})
    return folder / "plain" / name, folder / "packed" / name


def epoch_bytes(source, **options):
    """Leaves out the read of the first block that tells a loader what decoded records are like."""
    batches = iter(js.Loader(source, **{"batch_size": 256, "shuffle": True} | options))
    for _ in batches:
        pass
    stats, view = batches.stats(), view_of(source)
    return stats.bytes_read - view.costs.read_bytes[0] * bool(view.decode)


@pytest.mark.parametrize(
    ("name", "packer"),
    [("a.jsonl", packer) for packer in PACKERS] + [(name, "gzip") for name in [*FORMATS][1:]] + [("a.tar", "zstd")],
)
def test_the_same_run_as_on_the_plain_file(tmp_path, cache, name, packer):
    plain, packed = both(tmp_path, name, FORMATS[name](), PACKERS[packer])
    source, expected = js.open(packed), js.open(plain)
    run = {"batch_size": 256, "shuffle": True}
    assert len(view_of(source).block_sizes) > 2
    assert_same(take(js.Loader(source, **run)), take(js.Loader(expected, **run)))
    assert state_after(js.Loader(source, **run), 2) == state_after(js.Loader(expected, **run), 2)
    last = len(source) - 1
    assert source[last] == expected[last]
    assert str(source.locate(last)) == str(expected.locate(last)).replace("plain/", "packed/")

    size = packed.stat().st_size
    assert size_of(cache, "pieces-*") < 0.045 * size
    copied = size_of(cache, "copy-*")
    assert copied == 0 if packer in IN_PLACE else 0.7 * size < copied < 1.3 * size
    read = epoch_bytes(source)
    assert 0.99 < read / (copied or size) < 1.5
    assert view_of(source).costs.read_bytes.sum() == pytest.approx(read, rel=0.1)


@pytest.mark.parametrize(
    "content",
    [
        lambda: lines(1)[:100_000].rpartition(b"\n")[0],
        lambda: b"".join(b'{"n": %d}\n' % n for n in range(30_000)),
        lambda: (json.dumps({"text": "a" * 20_000}) + "\n").encode() * 1000,
        lambda: (json.dumps({"text": np.random.default_rng(0).bytes(10_000).hex()}) + "\n").encode() * 1000,
    ],
    ids=["small", "short lines", "one letter", "windows that do not pack"],
)
def test_little_is_kept_of_any_gzip(tmp_path, cache, content):
    plain, packed = both(tmp_path, "a.jsonl", content(), gzip.compress)
    source = js.open(packed)
    assert size_of(cache, "*") < 1024 + 0.05 * packed.stat().st_size
    assert list(source) == list(js.open(plain))


@pytest.mark.parametrize("packer", ["members", "zstd"])
def test_with_a_shared_index_a_host_reads_its_share_and_keeps_nothing(tmp_path, cache, packer):
    data = PACKERS[packer](lines(9)[: 8 << 20].rpartition(b"\n")[0])
    write_files(tmp_path / "data", {f"{n}.json.gz": data for n in range(4)})
    with Faulty(tmp_path) as server:
        urls = f"{server.url}/data/{{0..3}}.json.gz"
        js.open(urls, index_dir=tmp_path / "indexes")
        assert server.bytes < 1.05 * 4 * len(data)  # One pass.
        server.bytes = 0
        source = js.open(urls, index_dir=f"{server.url}/indexes")
        epoch_bytes(source, shuffle=Stratified(8), sharding=host(0, 8))
        first_block = view_of(source).costs.read_bytes[0]  # Every host looks at the first record.
        assert 0.11 < (server.bytes - first_block) / (4 * len(data)) < 0.17
    assert not cache.exists()


def test_indexing_reads_a_local_gzip_file_once(tmp_path, cache, monkeypatch):
    _, packed = both(tmp_path, "a.jsonl", lines(5), quick_gzip)
    sizes, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda file, size, offset: sizes.append(size) or pread(file, size, offset))
    js.open(packed)
    assert 1 <= sum(sizes) / packed.stat().st_size < 1.1


@pytest.mark.usefixtures("warm_workers")
def test_a_copy_in_an_object_store_serves_all_hosts(tmp_path, cache, s3, caplog):
    options, upload = s3
    plain, packed = both(tmp_path, "a.jsonl", lines(5), zstandard.compress)
    url = upload(packed.parent)
    opened = functools.partial(js.open, url, storage_options=options, index_dir=f"{url}-indexes")
    opened()
    caplog.set_level(logging.INFO, "jaxshard")
    source = opened()
    assert "Indexing" not in caplog.text
    run = {"batch_size": 64, "shuffle": Stratified(2)}
    expected = take(js.Loader(js.open(plain, index_dir=tmp_path / "plain indexes"), **run))
    assert_same(job(source, 2, **run), expected)
    store = view_of(source).origin.indexes.stores.store(url)
    for file in store.walk(f"{url}-indexes/"):
        store.remove(file.path)
    assert_same(take(js.Loader(source, processes=1, **run)), expected)
    assert size_of(cache, "*") == 0


@pytest.mark.parametrize("packer", ["gzip", "zstd"])
def test_what_a_read_only_index_dir_lacks_goes_to_the_cache_folder(tmp_path, cache, packer, monkeypatch):
    plain, packed = both(tmp_path, "a.jsonl", lines(5), PACKERS[packer])
    js.open(packed, index_dir=tmp_path / "indexes")
    for path in (tmp_path / "indexes").glob("[pc]*"):
        path.unlink()
    with Faulty(tmp_path) as server:
        js.open(packed, index_dir=f"{server.url}/indexes")
        monkeypatch.setattr(pieces, "build", None)
        assert list(js.open(packed, index_dir=f"{server.url}/indexes")) == list(js.open(plain))


def test_a_tar_in_no_order_is_not_unpacked_for_each_block(tmp_path, cache):
    rng = np.random.default_rng(0)
    unsorted = [(f"{n}.{field}", rng.bytes(100_000)) for n in range(100) for field in "ab"]
    rng.shuffle(unsorted)
    plain, packed = both(tmp_path, "a.tar", tar_bytes(unsorted), lambda data: gzip.compress(data, 0))
    source = js.open(packed)
    read = epoch_bytes(source, batch_size=10)
    assert read < 1.3 * packed.stat().st_size
    assert view_of(source).costs.read_bytes.sum() == pytest.approx(read, rel=0.3)
    assert list(source) == list(js.open(plain))


def test_a_tar_of_large_tars_takes_two_passes_at_most(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(stream, "_BEHIND", 100_000)
    inner = tar_bytes(members(1))
    plain, packed = both(tmp_path, "a.tar", tar_bytes([(f"{n}.tar", inner) for n in range(5)]), quick_gzip)
    passes = []
    decompress = compression.decompress
    monkeypatch.setattr(compression, "decompress", lambda *given: passes.append(1) or decompress(*given))
    assert list(js.open(packed, nested=True, keys=True)) == list(js.open(plain, keys=True))
    assert len(passes) == 2


def test_gzip_with_no_seek_points_is_packed_again(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(seek_points, "MOST_BETWEEN", 10_000)
    plain, packed = both(tmp_path, "a.jsonl", lines(1), quick_gzip)
    assert list(js.open(packed)) == list(js.open(plain))
    assert size_of(cache, "copy-*")


@pytest.mark.parametrize("text", [b'\xef\xbb\xbf\n {"n": 0}\r\n\n \n{"n": 1}', b' [\n{"n": 0} ,\n\n\n{"n": 1}\n]\n'])
def test_line_numbers_with_no_pages_kept(tmp_path, cache, text):
    source = js.open(both(tmp_path, "a.json", text, quick_gzip)[1])
    assert list(source) == [{"n": 0}, {"n": 1}]
    assert [source.locate(n).line for n in (0, 1)] == [2, 5]


@pytest.mark.parametrize("through", ["files", "manifest"])
def test_a_true_shuffle_goes_on_where_the_blocks_do_not_fit(tmp_path, cache, through):
    plain, packed = both(tmp_path, "a.jsonl", lines(9), quick_gzip)
    if through == "manifest":
        js.prepare(packed, packed := tmp_path / "a.manifest")
    expected, source = js.open(plain), js.open(packed)
    run = {"batch_size": 64, "shuffle": Global()}
    state = state_after(js.Loader(expected, **run), 3)
    with pytest.warns(UserWarning, match="The order stays the same, and .* a state fits them too"):
        batches = take(js.Loader(source, memory="6MiB", **run), 5, state)
    assert_same(batches, take(js.Loader(expected, **run), 5, state))


def test_one_record_costs_one_block(tmp_path, cache):
    _, packed = both(tmp_path, "a.jsonl", lines(9), quick_gzip)
    source = js.open(packed)
    with (meter := Meter()):
        assert source[2500] == {"text": texts(9)[2500]}
    assert meter.requests == 1
    assert meter.bytes < 0.3 * packed.stat().st_size


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


DAMAGE = {
    "a bit": lambda path: path.write_bytes(flip(path.read_bytes(), path.stat().st_size - 100)),
    "a cut": lambda path: path.write_bytes(path.read_bytes()[:-100]),
    "gone": Path.unlink,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("when", ["before opening", "during a run"])
@pytest.mark.parametrize(("packer", "kept"), [("gzip", "pieces-*"), ("zstd", "copy-*")])
def test_what_is_kept_is_made_again_once(tmp_path, cache, monkeypatch, damage, when, packer, kept):
    _, packed = both(tmp_path, "a.jsonl", lines(3), PACKERS[packer])
    source = pickle.loads(pickle.dumps(js.open(packed)))
    (path,) = cache.rglob(kept)
    good = path.read_bytes()
    DAMAGE[damage](path)
    builds = []
    build = pieces.build
    monkeypatch.setattr(pieces, "build", lambda *given: builds.append(1) or build(*given))
    source = js.open(packed) if when == "before opening" else source
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        found = list(threads.map(source.__getitem__, range(0, 1500, 100)))
    assert found == [{"text": text} for text in texts(3)[::100]]
    assert (path.read_bytes(), len(builds)) == (good, 1)


@pytest.mark.parametrize("packer", ["gzip", "small frames"])
def test_a_file_that_rots_or_changes_never_gives_wrong_bytes(tmp_path, cache, packer):
    _, packed = both(tmp_path, "a.tar", tar_bytes(members(3)), PACKERS[packer])
    source = js.open(packed)
    good, status = packed.read_bytes(), packed.stat()
    for at in np.random.default_rng(0).integers(100, len(good) - 100, 3).tolist():
        packed.write_bytes(flip(good, at))
        os.utime(packed, ns=(status.st_atime_ns, status.st_mtime_ns))
        with pytest.raises(js.Error, match=r"a\.tar.*damaged"):
            list(pickle.loads(pickle.dumps(source)))
    packed.write_bytes(good)
    with pytest.raises(js.Error, match=r"a\.tar was changed"):
        list(source)


def test_a_copy_is_not_made_again_from_a_file_that_has_changed(tmp_path, cache):
    _, packed = both(tmp_path, "a.jsonl", b'{"n": 1}\n', bz2.compress)
    source = js.open(packed)
    shutil.rmtree(cache)
    packed.write_bytes(bz2.compress(b'{"n": 22}\n'))
    with pytest.raises(js.Error, match=r"a\.jsonl was changed"):
        source[0]


def test_damage_is_blamed_on_the_file_and_not_on_its_format(tmp_path, cache):
    data = gzip.compress(tar_bytes(members(1)), 0)
    write_files(tmp_path, {"a.tar.gz": flip(data, 20)})
    with pytest.raises(js.Error, match="is damaged and cannot be unpacked"):
        js.open(tmp_path / "a.tar.gz")


def test_a_cut_file_is_refused_even_with_its_indexes_at_hand(tmp_path, cache):
    packer = zlib.compressobj(1, zlib.DEFLATED, 31)
    write_files(tmp_path, {"a.jsonl.gz": packer.compress(lines(3)) + packer.flush(zlib.Z_SYNC_FLUSH)})
    assert [each["text"] for each in js.open(tmp_path / "a.jsonl.gz", allow_truncated=True)] == texts(3)
    with pytest.raises(js.Error, match="is cut short"):
        js.open(tmp_path / "a.jsonl.gz")


def stored_records():
    """What each file of the fixture holds."""
    return [{"n": n, "text": f"{n % 7} " * 1000} for n in range(2500)]


def test_the_stored_layout(tmp_path, cache, monkeypatch):
    root = shutil.copytree(FIXTURE, tmp_path / "fixture")
    monkeypatch.setattr(pieces, "build", None)
    assert list(js.open(root / "data", index_dir=root / "indexes")) == stored_records() * 2


def test_a_manifest_its_indexes_and_a_state_of_0_2_0(tmp_path, cache):
    root = shutil.copytree(FIXTURE, tmp_path / "fixture")
    source = js.open(root / "0.2.0.manifest")
    assert view_of(source).reads_blocks
    saved = json.loads((root / "0.2.0.json").read_text())
    for each in (source, js.open(root / "data", index_dir=root / "indexes-0.2.0")):
        batches = take(js.Loader(each, batch_size=8, shuffle=True), 2, saved["state"])
        assert [batch["n"].tolist() for batch in batches] == saved["next"]
        assert list(each) == stored_records() * 2
