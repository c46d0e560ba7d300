"""Each suffix of a compressed file means the same to every format, which reads it or says to unpack it."""

import bz2
import gzip
import lzma
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxshard as js
from support import write_files, write_tar

pytestmark = pytest.mark.usefixtures("cache")
READ = {
    **dict.fromkeys(["gz", "gzip", "GZ"], gzip.compress),
    **dict.fromkeys(["zst", "zstd"], lambda data: pa.compress(data, "zstd", asbytes=True)),
    **dict.fromkeys(["zlib", "zz", "z", "deflate"], zlib.compress),
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "lz4": lambda data: pa.compress(data, "lz4", asbytes=True),
}
NOT_READ = ["snappy", "br", "zip", "7z"]


def content(tmp_path, kind):
    """The bytes of a plain file with one record."""
    path = tmp_path / f"plain.{kind}"
    if kind == "tar":
        write_tar(path, [("0.txt", b"text")])
    elif kind == "parquet":
        pq.write_table(pa.table({"x": [1]}), path)
    elif kind == "arrow":
        with pa.ipc.new_file(path, pa.schema([("x", pa.int64())])) as writer:
            writer.write(pa.table({"x": [1]}))
    elif kind == "npy":
        np.save(path, np.ones((1, 4), np.int32))
    else:
        path.write_bytes(b'{"x": 1}\n')
    return path.read_bytes()


@pytest.mark.parametrize("suffix", READ)
@pytest.mark.parametrize("kind", ["tar", "jsonl"])
def test_a_folder_gives_each_compressed_file_once(tmp_path, kind, suffix):
    plain = content(tmp_path, kind)
    packed = READ[suffix](plain)
    folder = write_files(
        tmp_path / "d", {f"a.{kind}": plain, f"a.{kind}.{suffix}": packed, f"b.{kind}.{suffix}": packed}
    )
    field, value = ("txt", b"text") if kind == "tar" else ("x", 1)
    assert [record[field] for record in js.open(folder)] == [value] * 2


@pytest.mark.parametrize(
    ("kind", "suffix"),
    [(kind, suffix) for kind in ("parquet", "arrow", "npy") for suffix in READ]
    + [(kind, suffix) for kind in ("tar", "jsonl", "tfrecord", "array_record") for suffix in NOT_READ],
)
def test_what_cannot_be_read_compressed_is_refused(tmp_path, kind, suffix):
    packed = READ.get(suffix, lambda data: data[::-1])(content(tmp_path, kind))
    folder = write_files(tmp_path / "d", {f"a.{kind}.{suffix}": packed})
    with pytest.raises(js.Error, match=rf"a\.{kind}\.{suffix} is .*compressed.* Unpack it"):
        js.open(folder)


@pytest.mark.parametrize("suffix", ["deflate", "zz", "7z"])
def test_none_is_left_out_in_silence(tmp_path, suffix):
    folder = write_files(tmp_path / "d", {"a.arrow": content(tmp_path, "arrow"), f"b.arrow.{suffix}": b"more"})
    with pytest.raises(js.Error, match="may be more of the data"):
        js.open(folder)


@pytest.mark.parametrize("suffix", READ)
def test_the_line_that_converts_csv_works(tmp_path, monkeypatch, suffix):
    monkeypatch.chdir(write_files(tmp_path, {f"a.csv.{suffix}": READ[suffix](b"x,y\n1,2\n")}))
    with pytest.raises(js.Error, match="is CSV") as refusal:
        js.open(f"a.csv.{suffix}")
    advice, _, line = str(refusal.value).partition("Convert it once: ")
    if "Unpack it first" in advice:
        write_files(tmp_path, {"a.csv": b"x,y\n1,2\n"})
    exec(line, {})
    assert js.open("a.parquet")[0] == {"x": 1, "y": 2}
