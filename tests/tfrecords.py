"""A TFRecord writer that needs no TensorFlow, and shares no code with the reader."""

import itertools
import json
import struct

import google_crc32c
import numpy as np


def varint(number):
    number %= 2**64
    groups = [number >> shift & 127 for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([group | 128 for group in groups[:-1]] + groups[-1:])


def field(number, content):
    return varint(number << 3 | 2) + varint(len(content)) + content


def feature(value):
    """Of bytes, a number, a list of either, or an array. None has no kind, and an empty list holds integers."""
    if value is None:
        return b""
    values = value if isinstance(value, list | np.ndarray) else [value]
    if len(values) and isinstance(values[0], bytes):
        return field(1, b"".join(field(1, each) for each in values))
    if len(values) and np.asarray(values).dtype.kind == "f":
        return field(2, field(1, np.asarray(values, "<f4").tobytes()))
    return field(3, field(1, b"".join(varint(int(each)) for each in values)) if len(values) else b"")


def entry(name, value):
    return field(1, field(1, name.encode()) + field(2, value))


def example(features, feature_lists=None):
    """An Example from a dict of values or, with a dict of lists of them, a SequenceExample."""
    record = field(1, b"".join(entry(name, feature(value)) for name, value in features.items()))
    if feature_lists is None:
        return record
    lists = {name: b"".join(field(1, feature(step)) for step in steps) for name, steps in feature_lists.items()}
    return record + field(2, b"".join(itertools.starmap(entry, lists.items())))


def _with_checksum(data):
    crc = google_crc32c.value(data)
    return data + struct.pack("<I", (crc // 2**15 + crc % 2**15 * 2**17 + 0xA282EAD8) % 2**32)


def frame(record):
    return _with_checksum(struct.pack("<Q", len(record))) + _with_checksum(record)


def write_tfrecord(path, records):
    """Each record is bytes, or a dict for `example`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"".join(frame(each if isinstance(each, bytes) else example(each)) for each in records))
    return path


def write_tfrecords(folder, counts, record=lambda n: {"id": n, "label": n % 3, "tokens": [n] * (n % 4 + 1)}):
    """Shards whose records tell their own ids."""
    for shard, (start, stop) in enumerate(itertools.pairwise([0, *itertools.accumulate(counts)])):
        write_tfrecord(folder / f"train.tfrecord-{shard:05d}-of-{len(counts):05d}", map(record, range(start, stop)))
    return folder


def as_tfrecord(prepared, folder):
    """A copy of a TFDS data set that was prepared as ArrayRecord. TFDS's own TFRecord writer needs TensorFlow."""
    from array_record.python.array_record_module import ArrayRecordReader

    folder.mkdir(parents=True)
    for path in prepared.iterdir():
        if ".array_record-" in path.name:
            records = ArrayRecordReader(str(path)).read_all()
            write_tfrecord(folder / path.name.replace(".array_record", ".tfrecord"), records)
        elif path.name == "dataset_info.json":
            (folder / path.name).write_text(json.dumps(json.loads(path.read_text()) | {"fileFormat": "tfrecord"}))
        else:
            (folder / path.name).write_bytes(path.read_bytes())
    return folder
