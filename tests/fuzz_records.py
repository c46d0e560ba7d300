"""Whatever the bytes, the kernel's routines for records keep to their memory, and give what the plain way gives.

python tests/fuzz_records.py SECONDS [SEED]

That builds the kernel with GCC's AddressSanitizer and UndefinedBehaviorSanitizer, and gives it damaged Examples, tars
and TFRecord files. native/test_records.py runs a few seeds without the sanitizers.
"""

import collections
import functools
import io
import os
import platform
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import jaxshard as js
import sanitized
from jaxshard._formats.tar import scan
from jaxshard._formats.tfrecord import examples, index
from jaxshard._native import byte_strings, reads
from jaxshard._native import examples as native
from jaxshard._storage.file import Meter
from tfrecords import entry, example, feature, field, varint, write_tfrecord

NAMES = ["a", "b", "ab", "é", "", "a much longer name than the others"]


def plainly():
    return mock.patch.dict(os.environ, JAXSHARD_KERNEL="0")


def exact(value):
    """Equal only where the types, the shapes and the bits are too."""
    if isinstance(value, dict):
        return [(name, exact(each)) for name, each in value.items()]
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, exact(value.tolist()) if value.dtype == object else value.tobytes()
    if isinstance(value, list):
        return list(map(exact, value))
    return type(value), np.float64(value).tobytes() if isinstance(value, float) else value


def choose(rng, options):
    return options[rng.integers(len(options))]


def draw_values(rng, kind, count):
    if kind == "bytes_list":
        return [rng.bytes(rng.integers(choose(rng, [3, 200]))) for _ in range(count)]
    if kind == "float_list":
        floats = np.frombuffer(rng.bytes(4 * count), "<f4")
        return np.where(np.isnan(floats), np.float32("nan"), floats)
    least = choose(rng, [0, 8, 45])  # Negative numbers take ten bytes, and the others one to nine.
    return (np.frombuffer(rng.bytes(8 * count), np.uint64) >> rng.integers(least, 64, count, np.uint64)).view(np.int64)


def draw_examples(rng, count):
    """Returns some fields, and regular records that suit them."""
    fields = [
        examples.Field(name, "context", choose(rng, examples.KINDS), choose(rng, [None, None, 1, 1, 3, 70]), 0, 0)
        for name in NAMES[: rng.integers(1, len(NAMES) + 1)]
    ]
    absence = choose(rng, [0, 0.3])

    def record():
        features = {}
        for each in map(fields.__getitem__, rng.permutation(len(fields))):
            if rng.random() >= absence:
                features[each.name] = draw_values(rng, each.kind, each.length or rng.integers(choose(rng, [3, 90])))
            elif rng.random() < 0.5:
                features[each.name] = None
        return example(features)

    return fields, [record() for _ in range(count)]


def damaged(data, rng):
    data = bytearray(data)
    for _ in range(rng.integers(1, 3)):
        at = rng.integers(min(len(data), choose(rng, [20, 1 << 30])) + 1)
        match rng.integers(5):
            case 0:
                del data[at : at + choose(rng, [1, 4, 1 << 30])]
            case 1:
                data[at:at] = rng.bytes(rng.integers(1, 4))
            case 2:
                data[at : at + 1] = [choose(rng, [0, 1, 2, 8, 10, 13, 18, 26, 127, 128, 255])]
            case 3:
                data[at : at + 11] = (b"\xff" * 11)[: len(data[at : at + 11])]
            case _:
                data[at : at + 1] = rng.bytes(1)
    return bytes(data)


def unusual(record, fields, rng):
    """Returns the record with damage, or with an entry whose outer lengths are right but whose inside is odd."""
    chosen = choose(rng, fields)
    number = examples.KINDS.index(chosen.kind) + 1
    value = feature(draw_values(rng, chosen.kind, chosen.length or 30))
    odd = [
        entry(chosen.name, value),
        entry(chosen.name, value + value),
        entry(chosen.name, damaged(value, rng)),
        entry(chosen.name, field(number, field(1, rng.bytes(rng.integers(150))))),
        entry(chosen.name, field(number, field(1, b"\x01\x00\x80\x7f" * (chosen.length or 1)))),  # Signalling NaNs.
        entry(chosen.name, field(number, b"\x08" + varint(7))),  # Not packed.
        entry(chosen.name, field(int(rng.integers(1, 5)), b"")),
        field(1, field(2, value) + field(1, chosen.name.encode())),
        field(1, field(1, chosen.name.encode())),
    ]
    if rng.random() < 0.4:
        return damaged(record, rng)
    twice = field(1, choose(rng, odd) + choose(rng, odd))
    return choose(rng, [field(1, choose(rng, odd)), field(1, choose(rng, odd)), twice, record + twice])


def check_examples(records, fields):
    """Whether the kernel parsed the records."""
    sizes = np.array(list(map(len, records)))
    ours = native.Records(np.frombuffer(b"".join(records), np.uint8).copy().data, np.cumsum(sizes) - sizes, sizes)
    checksums = index.checksums(records)
    assert ours.surely_have(checksums) or platform.machine() != "x86_64"
    checksums[-1] ^= 1
    assert not ours.surely_have(checksums)
    columns = examples.columns_by_kernel(ours, fields)
    regular = list(map(examples.regular, records))
    if columns is not None and None not in regular:  # Indexing refuses the others.
        part = examples.parts_of(examples.BOUNDARY.join(regular))["context"]
        assert exact(columns) == exact({each.name: each.column(part, len(records)) for each in fields})
    return columns is not None


def write_odd_tar(path, rng):
    """It has long names, links, members of every size, and records that lack a field."""
    names = []
    with tarfile.open(path, "w", format=choose(rng, [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])) as tar:
        for record in range(rng.integers(1, 40)):
            key = f"{record}{choose(rng, ['', '', 'é', 'x' * 120])}"
            for suffix in rng.permutation(["a", "b", "c"])[: choose(rng, [1, 3, 3])]:
                header = tarfile.TarInfo(f"{key}.{suffix}")
                if names and rng.random() < 0.1:
                    header.type, header.linkname = tarfile.LNKTYPE, choose(rng, names)
                    tar.addfile(header)
                else:
                    header.size = choose(rng, [0, 1, 1, 511, 512, 513, 3000, 20_000, 32_768, 32_769, 140_000])
                    tar.addfile(header, io.BytesIO(rng.bytes(header.size)))
                    names.append(header.name)


def outcome(source, ids):
    meter = Meter()
    try:
        with meter:
            return exact(source.__getitems__(ids)), meter.bytes
    except js.Error as error:
        return str(error)


def check_files(open_them, paths, rng):
    """Whether damage to one of the files, which keeps its time, was noticed."""
    # Each way has an index of its own, since one that does not match is discarded.
    ours, plain = (open_them(paths, index_dir=paths[0].parent / name) for name in ("ours", "plain"))
    ids = rng.integers(len(ours), size=rng.integers(1, 80)).tolist()
    for is_sound in (True, False):
        found = outcome(ours, ids)
        with plainly():
            assert found == outcome(plain, ids)
        if not is_sound:
            return isinstance(found, str)
        assert not isinstance(found, str), found
        path = choose(rng, paths)
        status, data = path.stat(), bytearray(path.read_bytes())
        for at in rng.integers(len(data), size=rng.integers(1, 20)):
            data[at - at % choose(rng, [1, 512])] ^= 1
        path.write_bytes(data[: choose(rng, [None, None, None, rng.integers(len(data))])])
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def check_wrong_places(path, rng):
    """An index may say anything. A header of zeros has the check 0."""
    path.write_bytes(bytes(300_000))
    files = [f"{path}\0{300_000} {path.stat().st_mtime_ns}"]
    entries = rng.integers([choose(rng, [400, 700, 2**32]), choose(rng, [600, 40_000]), 2**16], size=(30, 3))
    entries[:, 2] = entries[:, 2] >> choose(rng, [0, 14]) << 16
    if found := reads.members(files, np.zeros(30, int), entries, scan.CHECK):
        assert found[0].tolist() == list(map(bytes, entries[:, 1].tolist()))
    offsets, sizes = rng.integers(-choose(rng, [0, 0, 90_000]), choose(rng, [100_000, 200_000]), size=(2, 3))
    joined = reads.ranges(files, np.zeros(3, int), offsets, sizes)
    assert joined is None or (sizes.min() >= 0 and joined == bytes(sizes.sum()))
    data = rng.bytes(rng.integers(40))
    starts, sizes = rng.integers(25, size=(2, 3))
    assert byte_strings.cut(data, starts, sizes).tolist() == [data[a:][:n] for a, n in zip(starts, sizes, strict=True)]


def check_seed(seed):
    """Counts what the kernel did with some damaged Examples, and with some files."""
    rng = np.random.default_rng(seed)
    counts = collections.Counter()
    fields, records = draw_examples(rng, rng.integers(1, 5))
    assert check_examples(records, fields)
    for _ in range(60):
        wanted = [each for each in fields if rng.random() < 0.8]
        parsed = check_examples([*records[1:], unusual(records[0], fields, rng)], wanted)
        counts["Examples parsed" if parsed else "Examples refused"] += 1
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        paths = [folder / f"{number}.{'tar' if seed % 2 else 'tfrecord'}" for number in range(rng.integers(1, 4))]
        if seed % 2:
            for path in paths:
                write_odd_tar(path, rng)
            open_them = functools.partial(js.TarSource, keys=True, missing="none")
        else:
            for path, ours in zip(
                paths, np.split(np.array(draw_examples(rng, 12)[1], object), len(paths)), strict=True
            ):
                write_tfrecord(path, [*ours, {"path": path.name.encode()}])
            open_them = js.TfRecordSource
        counts["files noticed" if check_files(open_them, paths, rng) else "files read"] += 1
        check_wrong_places(folder / "zeros", rng)
    return counts


def fuzz(seconds, first):
    counts = sum(map(check_seed, sanitized.seeds(seconds, first)), collections.Counter())
    print(f"\nNo fault. {dict(counts)}")


if __name__ == "__main__":
    sanitized.start()
    fuzz(float(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0)
