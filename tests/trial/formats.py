"""How the records are written in each format, and opened."""

import dataclasses
import io
import json
import lzma
import zlib
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from robots import TOP, write_robot
from support import tar_bytes, write_files
from tfrecords import example, frame, write_tfrecord
from trial import media
from trial.records import Lines, flaw, jpeg, record, tokens
from writers import write_megatron


def _ballast(number):
    """Text that is never read, and that puts enough between some records for gzip to have seek points."""
    return " ".join(map(str, np.random.default_rng(number).integers(1000, size=12_000 * (number % 8 == 0)).tolist()))


def _gzip(data):
    return (packer := zlib.compressobj(1, wbits=31, memLevel=4)).compress(data) + packer.flush()  # In small blocks.


def _tar(ids, ballast=False):
    members = []
    for number in ids:
        np.save(stream := io.BytesIO(), tokens(number))
        members += [(f"{number}.npy", stream.getvalue()), (f"{number}.jpg", jpeg(number))]
        members += [(f"{number}.txt", _ballast(number).encode())] if ballast else []
    return tar_bytes(members)


def _table(ids):
    return pa.Table.from_pylist([record(number) | {"jpg": jpeg(number)} for number in ids])


def _json(value):
    return json.dumps(value, default=np.ndarray.tolist).encode()


def _lines(ids):
    return b"".join(_json(record(number)) + b"\n" for number in ids)


def _text(ids):
    lines = []
    for number in ids:
        text = {"null": None, "no numbers": "?"}.get(flaw(number), " ".join(map(str, tokens(number))))
        lines.append(_json({"id": number, "text": text})[: -3 if flaw(number) == "broken" else None])
    return b"\n".join(lines) + b"\n"


def write_tar(stem, ids):
    stem.with_suffix(".tar").write_bytes(_tar(ids))


def write_gzip_tar(stem, ids):
    stem.with_suffix(".tar.gz").write_bytes(_gzip(_tar(ids, ballast=True)))


def write_xz_tar(stem, ids):
    stem.with_suffix(".tar.xz").write_bytes(lzma.compress(_tar(ids), preset=0))


def write_parquet(stem, ids):
    pq.write_table(_table(ids), stem.with_suffix(".parquet"), row_group_size=13)


def write_one_row_group(stem, ids):
    tiny_pages = {"data_page_size": 64, "write_batch_size": 8, "use_dictionary": False}
    pq.write_table(_table(ids), stem.with_suffix(".parquet"), **tiny_pages)


def write_media(stem, ids):
    table = pa.Table.from_pylist([record(number) | media.stored(number) for number in ids])
    pq.write_table(table, stem.with_suffix(".parquet"), row_group_size=13)


def write_arrow(stem, ids):
    table = _table(ids)
    with pa.ipc.new_file(stem.with_suffix(".arrow"), table.schema) as writer:
        writer.write_table(table, max_chunksize=17)


def write_jsonl(stem, ids):
    stem.with_suffix(".jsonl").write_bytes(_lines(ids))


def write_gzip_jsonl(stem, ids):
    lines = b"".join(_json(record(number) | {"ballast": _ballast(number)}) + b"\n" for number in ids)
    stem.with_suffix(".jsonl.gz").write_bytes(_gzip(lines))


def write_zstd_jsonl(stem, ids):
    lines = _lines(ids)
    frames = [pa.compress(lines[start : start + 500], "zstd", asbytes=True) for start in range(0, len(lines), 500)]
    stem.with_suffix(".jsonl.zst").write_bytes(b"".join(frames))


def write_json_array(stem, ids):
    stem.with_suffix(".json").write_bytes(_json(list(map(record, ids))))


def write_text(stem, ids):
    stem.with_suffix(".jsonl").write_bytes(_text(ids))


def write_xz_text(stem, ids):
    stem.with_suffix(".jsonl.xz").write_bytes(lzma.compress(_text(ids), preset=0))


def write_tokens(stem, ids):
    write_megatron(stem, [[tokens(number).tolist()] for number in ids], "int32")


def write_examples(stem, ids):
    write_tfrecord(stem.with_suffix(".tfrecord"), [{"tokens": tokens(number), "jpg": jpeg(number)} for number in ids])


def write_gzip_examples(stem, ids):
    examples = [{"tokens": tokens(number), "jpg": jpeg(number), "txt": _ballast(number).encode()} for number in ids]
    stem.with_suffix(".tfrecord.gz").write_bytes(_gzip(b"".join(frame(example(each)) for each in examples)))


def write_array_record(stem, ids):
    from array_record.python.array_record_module import ArrayRecordWriter

    writer = ArrayRecordWriter(str(stem.with_suffix(".array_record")), "group_size:1")
    for number in ids:
        writer.write(tokens(number).astype("<i8").tobytes())
    writer.close()


def write_class_folder(stem, ids):
    write_files(stem, {f"{number:05d}.jpg": jpeg(number) for number in ids})


def write_lines(stem, ids):
    stem.with_suffix(".lines").write_text("".join(" ".join(map(str, tokens(number))) + "\n" for number in ids))


def write_lerobot(folder, ids, lengths):
    """The camera shows each record's place in `ids`."""
    columns = {name: lambda place, name=name: record(ids[place])[name] for name in record(0)}
    write_robot(folder, lengths, codec="short h264", more=columns)


def write_scores(path, ids):
    """The other side of a join. It lacks some of the keys."""
    ids = np.array([number for number in ids if has_score(number)])
    pq.write_table(pa.table({"key": ids, "score": 3 * ids}), path, row_group_size=40)


def has_score(number):
    return number % 11 != 4


@dataclasses.dataclass(frozen=True)
class Format:
    write: Callable  # One file, or one class of a folder; or all of a LeRobot data set.
    options: dict = dataclasses.field(default_factory=dict)  # Of `js.open`.
    pictures: bool = False
    columns: bool = False  # Whether the stored fields are `record`'s, so that views need no `parse` under them.
    holds: Callable = lambda number: True  # Of the ids that were written, those that the source has.
    only: tuple = ()  # The kinds of batch that need this format, if it serves no others.


FORMATS = {
    "tar": Format(write_tar, pictures=True),
    "gzip tar": Format(write_gzip_tar, {"fields": ["npy", "jpg"]}, pictures=True),
    "xz tar": Format(write_xz_tar, pictures=True),
    "Parquet": Format(write_parquet, pictures=True, columns=True),
    "sliced Parquet": Format(write_one_row_group, {"block_bytes": 4000}, pictures=True, columns=True),
    "Parquet with where": Format(
        write_parquet,
        {"where": pc.bit_wise_and(pc.field("id"), 7) != 3},
        pictures=True,
        columns=True,
        holds=lambda number: number % 8 != 3,
    ),
    "Arrow": Format(write_arrow, pictures=True, columns=True),
    "JSON Lines": Format(write_jsonl, columns=True),
    "gzip JSON Lines": Format(write_gzip_jsonl, columns=True),
    "zstd JSON Lines": Format(write_zstd_jsonl, columns=True),
    "JSON array": Format(write_json_array, columns=True),
    "text": Format(write_text, columns=True, only=("text", "chats")),
    "xz text": Format(write_xz_text, columns=True, only=("text", "chats")),
    "media": Format(write_media, columns=True, only=("media",)),
    "LeRobot": Format(write_lerobot, {"fields": [*record(0), TOP]}, columns=True, only=("frames",)),
    "tokens": Format(write_tokens),
    "TFRecord": Format(write_examples, pictures=True),
    "gzip TFRecord": Format(write_gzip_examples, {"fields": ["tokens", "jpg"]}, pictures=True),
    "ArrayRecord": Format(write_array_record),
    "folder": Format(write_class_folder, {"field": "jpg", "keys": True}, pictures=True),
    "own format": Format(write_lines, {"format": Lines()}),
}
