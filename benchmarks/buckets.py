"""Padding, bytes read and speed under `js.Buckets`, on log-normal lengths: python benchmarks/buckets.py FOLDER"""

import functools
import io
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from grain.sharding import ShardOptions

import jaxshard as js
from measuring import drain, medians, print_table, seconds

RECORDS = 400_000
GROUP = 250
BATCH = 256
HOSTS = 8
LONGEST = 1536
LENGTHS = [192, 256, 336, 432, 560, 736, 1024, LONGEST]
CLIPS = 4000
SAMPLES = [16_000 * second for second in (2, 3, 4, 5, 6, 8, 11, 16)]


def log_normal(count: int, median: int, longest: int) -> np.ndarray:
    return np.clip(np.random.default_rng(0).lognormal(np.log(median), 0.55, count), 1, longest).astype(np.int32)


def write(folder: Path) -> None:
    import soundfile

    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(1)
    lengths = log_normal(RECORDS, 300, LONGEST)
    tokens = pa.ListArray.from_arrays(np.append(0, lengths.cumsum()), rng.integers(256, size=lengths.sum(), dtype="u1"))
    pq.write_table(pa.table({"tokens": tokens}), folder / "text.parquet", row_group_size=GROUP)
    counts = log_normal(CLIPS, 56_000, SAMPLES[-1])
    clips = []
    for count in counts:
        soundfile.write(file := io.BytesIO(), rng.integers(-99, 99, count, np.int16), 16_000, format="FLAC")
        clips.append(file.getvalue())
    pq.write_table(pa.table({"flac": clips, "samples": counts}), folder / "speech.parquet", row_group_size=100)


def on_all_hosts(source: Any, **options: Any) -> tuple[float, int]:
    """The share of padding in an epoch, and the bytes that all hosts read."""
    real = places = read = 0
    for index in range(HOSTS):
        with iter(js.Loader(source, batch_size=BATCH, sharding=ShardOptions(index, HOSTS), **options)) as batches:
            for batch in batches:
                real += np.count_nonzero(batch["tokens_mask"][batch["__mask__"]])
                places += batch["tokens_mask"].size
            read += batches.stats().bytes_read
    return 1 - real / places, read


def padding(folder: Path) -> None:
    source = js.open(folder / "text.parquet")
    stored = (folder / "text.parquet").stat().st_size
    shuffle = js.shuffle.Stratified(64)
    rows = []
    for name, options in {
        "`Pad` to the longest": {"transforms": [js.Pad("tokens", LONGEST)]},
        "8 buckets": {"buckets": js.Buckets("tokens", LENGTHS)},
        "8 buckets, a window of 256 steps": {"buckets": js.Buckets("tokens", LENGTHS, window=256 * BATCH)},
        "8 buckets, a window of 32 steps": {"buckets": js.Buckets("tokens", LENGTHS, window=32 * BATCH)},
    }.items():
        share, read = on_all_hosts(source, shuffle=shuffle, **options)
        rows.append([name, f"{share:.1%}", f"{read / stored:.2f}"])
    print_table([f"{HOSTS} hosts", "padding", "bytes read, over the file's"], *rows)


def speed(folder: Path) -> None:
    source = js.open(folder / "text.parquet").select(range(RECORDS // 8))
    pad = js.Pad("tokens", LONGEST)

    def rate(**options: Any) -> float:
        loader = js.Loader(source, batch_size=BATCH, shuffle=js.shuffle.Stratified(64), **options)
        return len(source) / seconds(lambda: drain(loader))

    contenders = {
        "ragged, with no padding": functools.partial(rate, ragged=["tokens"]),
        "`Pad` on columns": functools.partial(rate, transforms=[pad]),
        "`Pad` on records": functools.partial(rate, transforms=[pad, dict]),
        "8 buckets": functools.partial(rate, buckets=js.Buckets("tokens", LENGTHS)),
    }
    print_table(["one host", "records a second"], *([name, f"{n:,.0f}"] for name, n in medians(contenders, 1).items()))


def passes(folder: Path) -> None:
    import soundfile

    def with_length(record: dict[str, Any]) -> dict[str, Any]:
        return {**record, "samples": soundfile.info(io.BytesIO(record["flac"])).frames}

    def decode(record: dict[str, Any]) -> dict[str, Any]:
        return {"audio": soundfile.read(io.BytesIO(record["flac"]), dtype="float32")[0]}

    def first_use(source: Any, by: str | None) -> float:
        buckets = js.Buckets("audio", SAMPLES, by=by)
        return seconds(lambda: js.Loader(source, batch_size=16, transforms=[decode] if by else [], buckets=buckets))

    with tempfile.TemporaryDirectory() as indexes:
        source = js.open(folder / "speech.parquet", index_dir=indexes)
        ways = {
            "a stored column": first_use(source, "samples"),
            "a map that reads headers": first_use(source.map(with_length, version=1), "samples"),
            "a map that decodes": first_use(source.map(decode, version=2), None),
            "kept": first_use(source.map(decode, version=2), None),
        }
    print_table([f"lengths of {CLIPS:,} clips from", "seconds"], *([name, f"{n:.2f}"] for name, n in ways.items()))


if __name__ == "__main__":
    data = Path(sys.argv[1])
    if not (data / "speech.parquet").exists():
        write(data)
    for measure in (padding, speed, passes):
        if measure.__name__ in sys.argv[2:] or not sys.argv[2:]:
            measure(data)
