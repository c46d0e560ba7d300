"""Tars as people make them, against tarfile."""

import bz2
import concurrent.futures
import gzip
import io
import lzma
import os
import pickle
import re
import shutil
import subprocess
import tarfile

import grain
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxshard as js
from fuzz_tar import check, listed, tar_bytes
from support import column, take, write_tar, write_tars

FORMATS = [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]


def records(path, **options):
    return list(js.TarSource(path, keys=True, **options))


@pytest.mark.parametrize("format", FORMATS)
def test_keys_and_fields_follow_webdataset(tmp_path, format):
    deep = "d" * 90 + "/" + "é" * 40
    names = ["./0.A", "1.a", "0.seg.png", "v1.2/x.a", f"{deep}.a", "1.seg.PNG", "v1.2/x.seg.png", f"{deep}.seg.png"]
    path = write_tar(tmp_path / "a.tar", [(name, b"%d" % n) for n, name in enumerate(names)], format)
    assert records(path) == [
        {"__key__": "0", "a": b"0", "seg.png": b"2"},
        {"__key__": "1", "a": b"1", "seg.png": b"5"},
        {"__key__": "v1.2/x", "a": b"3", "seg.png": b"6"},
        {"__key__": deep, "a": b"4", "seg.png": b"7"},
    ]


def test_every_format_is_the_same_data(tmp_path):
    members = [(f"{n}-é.bin", bytes(n * 9000)) for n in range(40)]
    sources = [js.open(write_tar(tmp_path / f"{format}.tar", members, format)) for format in FORMATS]
    assert len({repr(source) for source in sources}) == 1
    assert len(sources[0].block_sizes) == 4


word = st.text("aB_ é数-", min_size=1, max_size=130).filter(lambda text: not text.startswith("__"))
members = st.dictionaries(
    st.tuples(st.sampled_from(["", "a.b/", "x/y/"]), st.sampled_from("012") | word, st.sampled_from(["a", "b.c"])),
    st.sampled_from([0, 1, 511, 512, 513, 70_000]),
    max_size=10,
)


@given(members, st.sampled_from(FORMATS[1:]))
def test_the_scanner_agrees_with_tarfile(tmp_path_factory, sizes, format):
    path = tmp_path_factory.mktemp("tar") / "a.tar"
    # Data that looks like a header must not be taken for one.
    decoy = tarfile.TarInfo("decoy.a").tobuf() * 140
    write_tar(path, [("{}{}.{}".format(*name), decoy[:size]) for name, size in sizes.items()], format)
    found = [{k: v for k, v in record.items() if v is not None} for record in records(path, missing="none")]
    assert found == listed(path.read_bytes())


@given(st.lists(st.lists(st.sampled_from(["a", ".a", "/", ".", "__", "x"]), min_size=1, max_size=5).map("".join)))
def test_odd_names_after_many_plain_ones(tmp_path_factory, names):
    """Past a shard's first members, and in windows of plain headers, indexing takes short cuts."""
    path = tmp_path_factory.mktemp("tar") / "a.tar"
    names = {re.sub(r"^(\./+)+", "", name): name for name in names}.values()
    write_tar(path, [(f"{n}.a", bytes(500)) for n in range(70)] + [(name, b"") for name in names])
    found = [{k: v for k, v in record.items() if v is not None} for record in records(path, missing="none")]
    assert found == listed(path.read_bytes())


@given(st.integers(0, 2), st.lists(st.tuples(st.integers(0, 12 * 512), st.integers(0, 255)), max_size=3), st.booleans())
def test_damage_gives_an_error_or_what_tarfile_gives(tmp_path_factory, format, edits, mend):
    data = bytearray(tar_bytes(format))
    for place, value in edits:
        data[place] = value
    check(bytes(data), tmp_path_factory.mktemp("tar"), mend)


@pytest.mark.parametrize("format", ["gnu", "oldgnu", "posix", "ustar", "v7"])
def test_the_real_tar_command(tmp_path, format, caplog):
    if b"GNU" not in subprocess.run(["tar", "--version"], capture_output=True).stdout:
        pytest.skip("GNU tar is not installed")
    folder = tmp_path / "in"
    (folder / "sub.d").mkdir(parents=True)
    long = "n" * (20 if format in ("v7", "ustar") else 200)
    for name in ["0.txt", f"sub.d/{long}.txt", "._0.txt", ".DS_Store", "README", "__meta__.json"]:
        (folder / name).write_text(name)
    os.link(folder / "0.txt", folder / "1.txt")
    os.symlink("../0.txt", folder / "sub.d/2.txt")
    os.symlink("README", folder / "3.txt")
    if format != "v7":
        os.mkfifo(folder / "pipe.txt")
    label = ["--label=a.volume"] if format in ("gnu", "posix") else []
    subprocess.run(["tar", "-cf", "../a.tar", f"--format={format}", "--sort=name", *label, "."], cwd=folder, check=True)
    source = js.open(tmp_path / "a.tar", keys=True)
    expected = {"0": "0.txt", "1": "0.txt", "3": "README", "sub.d/2": "0.txt", f"sub.d/{long}": f"sub.d/{long}.txt"}
    assert {record["__key__"]: record["txt"].decode() for record in source} == expected
    counts = {"folders": 2, "hidden files": 2, "metadata names": 1, "names with no extension": 1}
    assert source.skipped.items() >= counts.items()
    assert "Skipped hidden files: 2." in caplog.text


@pytest.mark.parametrize("format", ["gnu", "posix"])
def test_sparse_members_and_loose_links_are_refused(tmp_path, format):
    if b"GNU" not in subprocess.run(["tar", "--version"], capture_output=True).stdout:
        pytest.skip("GNU tar is not installed")
    with open(tmp_path / "0.bin", "wb") as stream:
        stream.truncate(1 << 22)
    os.symlink("/etc/hostname", tmp_path / "1.bin")
    for name, words in [("0.bin", "sparse"), ("1.bin", "'1.bin'.*link.*--dereference")]:
        subprocess.run(["tar", "-cSf", f"{name}.tar", f"--format={format}", name], cwd=tmp_path, check=True)
        with pytest.raises(js.Error, match=words):
            js.open(tmp_path / f"{name}.tar")


def test_a_key_never_joins_two_shards(tmp_path):
    write_tar(tmp_path / "a.tar", [("0.x", b"a")])
    write_tar(tmp_path / "b.tar", [])
    write_tar(tmp_path / "c.tar", [("0.x", b"c")])
    source = js.open(tmp_path)
    assert list(source) == [{"x": b"a"}, {"x": b"c"}]
    assert (source.locate(1).file, source.locate(1).index, source.locate(1).key) == (f"{tmp_path}/c.tar", 0, "0")
    assert len(js.open(tmp_path / "b.tar")) == 0


@pytest.mark.parametrize("shuffle", [False, js.shuffle.Global(), js.shuffle.Stratified(1)], ids=repr)
def test_a_record_that_one_batch_wants_twice(tmp_path, shuffle):
    contents = [b"zero", b"", b"two" * 400]
    source = js.open(write_tar(tmp_path / "a.tar", [(f"{n}.bin", data) for n, data in enumerate(contents)]))
    wanted = [2, 2, 0, 1, 2, 1]
    (batch,) = js.Loader(source.select(wanted), batch_size=6, shuffle=shuffle)
    arrange = sorted if shuffle else list
    assert arrange(batch["bin"]) == arrange(contents[n] for n in wanted)


def arrow(codec):
    return lambda data: pa.compress(data, codec, asbytes=True)


@pytest.mark.slow
@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress, arrow("zstd"), arrow("lz4")])
def test_compressed_tars(tmp_path, cache, compress):
    plain = write_tar(tmp_path / "plain.tar", [(f"{n}.bin", os.urandom(3000)) for n in range(100)])
    packed = tmp_path / "packed.tar"
    packed.write_bytes(compress(plain.read_bytes()))
    assert records(packed) == records(plain)
    assert repr(js.open(packed)) == repr(js.open(plain))
    assert js.open(packed).locate(0).file == str(packed)
    shutil.rmtree(cache)
    with pytest.raises(js.Error, match=r"packed.tar unpacks to more than 9.8 KiB.*max_unpacked"):
        js.open(packed, max_unpacked="10kB")
    packed.write_bytes(packed.read_bytes()[:-2000])
    with pytest.raises(js.Error, match=r"packed\.tar is cut short"):
        js.open(packed)


def test_a_duplicate_field(tmp_path):
    with pytest.raises(js.Error, match=r"a\.tar has the member '7\.jpg' twice"):
        js.open(write_tar(tmp_path / "a.tar", [("7.jpg", b""), ("8.jpg", b""), ("7.JPG", b"")]))


@pytest.mark.parametrize("size", [0, 100, 512, 515, 1024, 2048, 2300, 2563, 3072, 4096, 6144])
def test_a_cut_tar(tmp_path, size):
    whole = write_tars(tmp_path, [3]) / "000.tar"
    cut = tmp_path / "cut.tar"
    cut.write_bytes(whole.read_bytes()[:size])
    with pytest.raises(js.Error, match=r"cut\.tar is cut short.*allow_truncated"):
        js.open(cut)
    assert records([whole, cut], allow_truncated=True, missing="skip")[3:] == records(whole)[: size // 2048]


def test_files_that_are_not_whole_tars(tmp_path):
    whole = (write_tars(tmp_path, [3]) / "000.tar").read_bytes()
    huge = tarfile.TarInfo("././@LongLink")
    huge.type, huge.size = tarfile.GNUTYPE_LONGNAME, 1 << 21
    for number, (data, words) in enumerate(
        [
            (b"<html>" * 999, "not a tar"),
            (whole + whole, "joined with cat"),
            (whole[:2048] + bytes(512) + whole[2560:], "data after the end marker"),
            (whole[:2050] + b"?" + whole[2051:], "damaged at byte 2,048"),
            (huge.tobuf() + bytes(1 << 22), "the limit is"),
        ]
    ):
        (tmp_path / f"{number}.tar").write_bytes(data)
        with pytest.raises(js.Error, match=f"{number}.tar.*{words}"):
            js.open(tmp_path / f"{number}.tar")


def test_records_that_lack_a_field(tmp_path):
    names = ["0.jpg", "0.cls", "1.png", "1.cls", "2.jpg", "3.png", "3.jpg", "3.cls"]
    path = write_tar(tmp_path / "a.tar", [(name, name.encode()) for name in names])
    fields = ["jpg;png", "cls"]
    with pytest.raises(js.Error, match=r"1 of 4 records lack a field.*'2' in .*a\.tar.*no 'cls'"):
        js.open(path, fields=fields)
    skipping = js.open(path, fields=fields, missing="skip")
    assert [record["jpg"] for record in skipping] == [b"0.jpg", b"1.png", b"3.jpg"]
    assert (skipping.skipped, skipping.locate(2).index) == ({"records that lack a field": 1}, 3)
    lenient = js.open(path, fields=fields, missing="none")
    assert column(take(js.Loader(lenient, batch_size=2)), "cls") == [b"0.cls", b"1.cls", None, b"3.cls"]
    with pytest.raises(js.Error, match=r"Unknown field 'jpeg'\. Did you mean 'jpg'"):
        js.open(path, fields=["jpeg"])


def test_a_tar_is_a_grain_source_that_threads_can_share(tmp_path):
    source = js.open(write_tars(tmp_path, [300, 200], payload=20_000))
    assert isinstance(source, grain.sources.RandomAccessDataSource)
    assert source.block_sizes.tolist() == [96, 95, 95, 14, 96, 95, 9]
    copy = pickle.loads(pickle.dumps(source))
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        found = list(pool.map(copy.__getitem__, range(499, -1, -1)))
    assert found == [{"cls": b"%d" % n, "bin": n.to_bytes(20_000, "little")} for n in range(499, -1, -1)]
    assert [record["cls"] for record in source.__getitems__([7, 400, 7])] == [b"7", b"400", b"7"]
    assert grain.MapDataset.source(source)[3]["cls"] == b"3"
    assert repr(copy) == repr(source)
    with pytest.raises(IndexError):
        source[500]


def test_the_paths_that_people_type(tmp_path, monkeypatch):
    folder = write_tars(tmp_path / "my [data] {a,b}", [1, 2, 4])
    (folder / "._000.tar").write_bytes(b"resource fork")
    (folder / "notes.txt").write_text("notes")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(folder))
    for paths in [folder, f"file://{folder}/", ".", "~", "*.tar", "{000..002}.tar", "00{0,1,2}.tar", folder.glob("0*")]:
        assert len(js.open(paths)) == 7
    assert len(js.open(f"{folder}/00[01].tar")) == 3
    assert js.open(["002.tar", "000.tar"])[0]["cls"] == b"3"
    for paths in ["*.tgz", "{000..003}.tar", [], "absent"]:
        with pytest.raises(js.Error, match="No file matches"):
            js.open(paths)
    with pytest.raises(js.Error, match="Did you mean 'fields'"):
        js.open(folder, field=["cls"])
    with pytest.raises(js.Error, match="Pass format= as 'tar'"):
        js.open("notes.txt")


def test_base_256_sizes_and_pax_sizes(tmp_path):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w", format=tarfile.PAX_FORMAT, pax_headers={"comment": "c"}) as tar:
        info = tarfile.TarInfo("0.a")
        info.size, info.pax_headers = 3, {"size": "3"}
        tar.addfile(info, io.BytesIO(b"abc"))
    data = bytearray(stream.getvalue())
    for size in (b"0" * 11 + b"\0", b"\x80" + (3).to_bytes(11, "big")):
        data[2048 + 124 : 2048 + 136] = size
        assert check(bytes(data), tmp_path, mend=True) == [{"a": b"abc", "__key__": "0"}]


def test_a_nul_in_a_pax_name_is_damage(tmp_path):
    (tmp_path / "a.tar").write_bytes(tar_bytes(tarfile.PAX_FORMAT).replace(b"path=fff", b"path=f\0f"))
    with pytest.raises(js.Error, match="PAX header cannot be parsed"):
        js.open(tmp_path / "a.tar")
