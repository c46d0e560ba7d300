"""Any bytes give a js.Error or the records that tarfile finds. formats/test_tar.py runs `check`; so does a fuzzer:

pip install atheris && python tests/fuzz_tar.py -max_total_time=300

The fuzzer also compresses its tars, puts them inside others, and damages compressed bytes.
"""

import bz2
import contextlib
import functools
import gzip
import io
import itertools
import logging
import lzma
import os
import posixpath
import random
import re
import sys
import tarfile
import tempfile
import zlib
from pathlib import Path

import pyarrow as pa
import zstandard

import jaxshard as js

_numbers = itertools.count()


def _by_arrow(codec, data):
    return pa.input_stream(pa.py_buffer(data), compression=codec).read()


# By their first bytes: how to compress, and how to decompress any number of streams.
CODECS = {
    b"\x1f\x8b": (functools.partial(gzip.compress, mtime=0), gzip.decompress),
    b"BZh": (functools.partial(bz2.compress, compresslevel=1), bz2.decompress),
    b"\xfd7zXZ\0": (functools.partial(lzma.compress, preset=0), lzma.decompress),
    b"\x28\xb5\x2f\xfd": (zstandard.compress, functools.partial(_by_arrow, "zstd")),
    b"\x04\x22\x4d\x18": (functools.partial(pa.compress, asbytes=True), functools.partial(_by_arrow, "lz4")),
}


def tar_bytes(format):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w", format=format) as tar:
        for name in ["0.a", "0.b", "f" * 80 + "/" + "é" * 30 + ".a", "1.a"]:
            info = tarfile.TarInfo(name)
            info.size = 300
            tar.addfile(info, io.BytesIO(name.encode().ljust(300, b"!")))
    return stream.getvalue()


def with_links():
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as tar:
        for name, kind, link in [("d/0.a", b"0", ""), ("1.a", b"1", "d/0.a"), ("d/2.a", b"2", "../1.a")]:
            info = tarfile.TarInfo(name)
            info.type, info.linkname, info.size = kind, link, 0 if link else 3
            tar.addfile(info, io.BytesIO(b"abc"))
    return stream.getvalue()[: 6 * 512]


def listed(data):
    """WebDataset's rules over tarfile."""
    records = {}
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:", encoding="utf-8") as tar:
        for member in tar:
            name = re.sub(r"^(\./+)+", "", member.name)
            stem, _, field = posixpath.basename(name).partition(".")
            if (member.isfile() or member.islnk() or member.issym()) and stem and field:
                key = name[: -len(field) - 1]
                if not re.match(r"__[^/]*__(\.|/|$)", name):
                    records.setdefault(key, {"__key__": key})[field.lower()] = tar.extractfile(member).read()
    return list(records.values())


def _mended(data):
    """With every checksum made right, so that damage gets past that test."""
    data = bytearray(data)
    for at in range(0, len(data) - 511, 512):
        if data[at + 257 : at + 262] == b"ustar":
            data[at + 148 : at + 156] = b" " * 8
            data[at + 148 : at + 155] = b"%06o\0" % sum(data[at : at + 512])
    return bytes(data)


def records_of(data, folder, nested=False, **options):
    """What jaxshard reads, or None if it refuses the file."""
    path = Path(folder, f"{next(_numbers)}.tar")
    path.write_bytes(data)
    try:
        source = js.TarSource(path, keys=True, missing="none", nested=nested, max_unpacked="16MiB", **options)
        return [{field: value for field, value in record.items() if value is not None} for record in source]
    except js.Error:
        return None
    finally:
        path.unlink()


def check_compressed(data, folder, magic):
    """Whatever is read from damaged streams must be in what the codec's own library makes of them."""
    if (found := records_of(data, folder)) is None:
        return
    try:
        content = CODECS[magic][1](data)
    except (OSError, EOFError, lzma.LZMAError, zlib.error):  # jaxshard passes over stray bytes at the end.
        return
    assert found == records_of(content, folder)


def check_cut(data, cut, folder):
    """What is left of a file that is cut short has only values that the whole has."""
    left = records_of(data[:cut], folder, allow_truncated=True)
    if left is not None and (whole := records_of(data, folder)) is not None:
        by_key = {record["__key__"]: record for record in whole}
        assert all(record.items() <= by_key[record["__key__"]].items() for record in left)


def check_nested(data, folder):
    """A tar inside another gives at least the values that it gives alone."""
    header = tarfile.TarInfo("inner.tar")
    header.size = len(data)
    inside = records_of(header.tobuf() + data + bytes(-len(data) % 512 + 1024), folder, nested=True)
    if inside is not None and (alone := records_of(data, folder)) is not None:
        ours, theirs = (
            {each[field] for each in found for field in each.keys() - {"__key__"}} for found in (inside, alone)
        )
        assert ours >= theirs


def check(data, folder, mend):
    data = _mended(data) if mend else data
    if (found := records_of(data, folder)) is None:
        return None
    try:
        with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as tar:
            headers = [data[member.offset_data - 512 : member.offset_data] for member in tar]
        if any(header[345] and header[257:263] != b"ustar\0" for header in headers):
            return found  # tarfile takes these bytes for a prefix of the name, though GNU tar keeps times there.
        expected = listed(data)
    except (tarfile.TarError, KeyError, RecursionError):
        expected = []
    # tarfile stops, often silently, at a header whose unused numbers are spoilt. Up to there the two must agree.
    for ours, theirs in zip(found[: len(expected)], expected, strict=True):
        assert ours.items() >= theirs.items()
    with contextlib.suppress(tarfile.TarError, KeyError, RecursionError), tarfile.open(fileobj=io.BytesIO(data)) as tar:
        tar.getmembers()
        assert found == expected or data[tar.offset :].strip(b"\0")
    return found


if __name__ == "__main__":
    import atheris

    logging.disable()
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "corpus").mkdir()
        # An input's last three bytes choose the codec, the way, and the options.
        plain, compressed, in_streams, nested, after_seek_points, cut_short = ways = range(6)
        tars = [with_links(), *(tar_bytes(format)[: 14 * 512] for format in range(3))]
        corpus = [tar + bytes([255, way, 129]) for tar in tars for way in (plain, nested, cut_short)]
        corpus.append(tar_bytes(0)[: 4 * 512] + bytes(1024) + bytes([0, plain, 3]))
        for codec, (compress, _) in enumerate(CODECS.values()):
            streams = compress(tar_bytes(1)[:700]) + compress(tar_bytes(1)[700:])
            corpus += [streams + bytes([codec, way, 0]) for way in (compressed, after_seek_points)]
            corpus += [tars[3] + bytes([codec, way, 221]) for way in (in_streams, cut_short)]
        # pzstd puts frames that hold no data between the others, and `zstd --long=31` asks for a huge window.
        long = zstandard.ZstdCompressor(compression_params=zstandard.ZstdCompressionParameters(window_log=28))
        writer = long.compressobj()
        streams = (
            writer.compress(with_links()) + writer.flush() + b"\x50\x2a\x4d\x18\1\0\0\0!" + zstandard.compress(b"")
        )
        corpus.append(streams + bytes([3, compressed, 0]))
        for number, data in enumerate(corpus):
            Path(scratch, "corpus", str(number)).write_bytes(data)
        with atheris.instrument_imports(include=["jaxshard"]):
            js.TarSource  # noqa: B018
        usual = b"".join(tarfile.TarInfo(f"p{n}.a").tobuf() for n in range(8))  # After these, short cuts apply.
        header = tarfile.TarInfo("large.a")
        header.size = 600 * 512  # Over one piece.
        large = header.tobuf() + random.Random(0).randbytes(header.size)
        fronts = {magic: compress(large) for magic, (compress, _) in CODECS.items() if magic[:1] in b"\x1f\x28"}

        def one(data):
            codec, way, options = data[-3:].rjust(3, b"\0")
            magic, (compress, _) = list(CODECS.items())[codec % len(CODECS)]
            way, share = way % len(ways), options >> 2
            tar = usual * (options >> 1 & 1) + data[:-3]
            tar = _mended(tar) if options & 1 else tar
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                os.environ["JAXSHARD_CACHE"] = folder  # Some codecs leave a copy there.
                if way in (compressed, after_seek_points):
                    front = fronts.get(magic, b"") * (way == after_seek_points)
                    check_compressed(front + magic + data[len(magic) : -3], folder, magic)
                elif tar.startswith(tuple(CODECS)) or tar[1:4] == b"\x2a\x4d\x18":  # It may itself be compressed.
                    records_of(tar, folder)
                elif way == cut_short:
                    whole = compress(tar) if codec < 128 else tar
                    check_cut(whole, len(whole) * share // 63, folder)
                elif way == in_streams:
                    cut = len(tar) * share // 63
                    assert records_of(compress(tar[:cut]) + compress(tar[cut:]), folder) == records_of(tar, folder)
                elif way == nested:
                    check_nested(tar, folder)
                else:
                    check(tar, folder, mend=False)

        atheris.Setup([*sys.argv, "-timeout=20", f"{scratch}/corpus"], one)
        atheris.Fuzz()
