"""What a join reads, and how `map`, `filter`, `column` and `join` keep up with many records.

python benchmarks/views.py DATA [reads] [passes] [loading]

The data is made in DATA on first use, and takes 0.5 GB.
"""

import argparse
import io
import os
import tarfile
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from grain.sharding import ShardOptions

import jaxshard as js
from measuring import drain, in_fresh_process, medians, peak_memory, print_table, seconds

SHARDS = 4
DOWNLOADS = 5000  # In a shard. A tenth of them fail.
ROWS = 4_000_000


def make_downloads(folder: Path) -> None:
    """Tars of 12 kB images that are nearly in the order of their rows, and three tables of their embeddings."""
    rng = np.random.default_rng(0)
    for name in ("tars", "small", "large", "random"):
        (folder / name).mkdir(parents=True)
    tables = []
    for shard in range(SHARDS):
        keys = np.array([f"{shard:05d}{n:04d}" for n in range(DOWNLOADS)])
        arrivals = keys[np.argsort(np.arange(DOWNLOADS) + rng.exponential(30, DOWNLOADS))]
        with tarfile.open(folder / f"tars/{shard:05d}.tar", "w") as tar:
            for key in arrivals[rng.random(DOWNLOADS) > 0.1]:
                member = tarfile.TarInfo(f"{key}.jpg")
                member.size = 12_000
                tar.addfile(member, io.BytesIO(rng.bytes(member.size)))
        embeddings = pa.FixedSizeListArray.from_arrays(rng.random(DOWNLOADS * 512, np.float32), 512)
        tables.append(pa.table({"key": keys, "score": rng.random(DOWNLOADS), "embedding": embeddings}))
        pq.write_table(tables[-1], folder / f"small/{shard:05d}.parquet", row_group_size=100)
        pq.write_table(tables[-1], folder / f"large/{shard:05d}.parquet")
    mixed = pa.concat_tables(tables).take(rng.permutation(SHARDS * DOWNLOADS))
    pq.write_table(mixed, folder / "random/0.parquet", row_group_size=1000)


def make_rows(folder: Path) -> None:
    folder.mkdir(parents=True)
    rng = np.random.default_rng(0)
    for name in ("x", "y"):
        table = pa.table({"id": np.arange(ROWS), name: rng.random(ROWS, np.float32)})
        pq.write_table(table, folder / f"{name}.parquet", row_group_size=100_000)


def bytes_read(source, hosts: int = 1, **options) -> tuple[int, int]:
    """By all hosts; and the most that one holds."""
    total = held = 0
    for host in range(hosts):
        with iter(js.Loader(source, batch_size=256, sharding=ShardOptions(host, hosts), **options)) as batches:
            drain(batches)
            total += batches.stats().bytes_read
            held = max(held, batches.stats().peak_cache_bytes)
    return total, held


def reads(data: Path) -> None:
    """An epoch's bytes, over those of reading each side once; and the most of the table that a host holds."""
    images = js.TarSource(data / "downloads/tars", keys=True)
    tables = {
        "Row groups of 100": js.open(data / "downloads/small"),
        "A row group a shard": js.open(data / "downloads/large"),
        'That with `block_bytes="1MiB"`': js.open(data / "downloads/large", block_bytes="1MiB"),
        "A random order": js.open(data / "downloads/random"),
    }
    shuffle = js.shuffle.Stratified(4)
    runs = {
        "No shuffle": {},
        "`Stratified(4)`": {"shuffle": shuffle},
        "That on 4 hosts": {"shuffle": shuffle, "hosts": 4},
        "That in half the table's memory": {"shuffle": shuffle, "hosts": 4, "memory": "22MB"},
    }
    image_bytes = bytes_read(images)[0]
    rows = []
    for name, table in tables.items():
        once = image_bytes + bytes_read(table)[0]
        joined = images.join(table, on="__key__", other_on="key")
        found = [bytes_read(joined, **options) for options in runs.values()]
        rows.append([name, *(f"{total / once:.2f}, {held / 1e6:.0f} MB" for total, held in found)])
    print_table(["The table has", *runs], *rows)


def one_pass(folder: str, name: str, cache: str) -> tuple[float, float]:
    """The seconds, and the MiB by which the process grows."""
    os.environ["JAXSHARD_CACHE"] = cache
    paths = [f"{folder}/{field}.parquet" for field in "xy"]
    source, other = map(js.open, paths)
    calls = {
        "`filter`": lambda: source.filter(lambda record: record["x"] > 0.5, version=1, fields=["x"]),
        "`column`": lambda: source.column("x"),
        "`join`": lambda: source.join(other, on="id"),
        "pyarrow's join, in memory": lambda: pq.read_table(paths[0]).join(pq.read_table(paths[1]), "id"),
    }
    before = peak_memory()
    return seconds(calls[name]), peak_memory() - before


def passes(data: Path) -> None:
    rows = []
    for name in ("`filter`", "`column`", "`join`", "pyarrow's join, in memory"):
        with tempfile.TemporaryDirectory(dir=data) as cache:
            uses = [in_fresh_process(one_pass, str(data / "rows"), name, cache) for _ in range(2)]
            kept = sum(path.stat().st_size for path in Path(cache).rglob("*.jsidx")) / ROWS
        rows.append([name, *(f"{took:.2f} s, {growth:.0f} MiB" for took, growth in uses), f"{kept:.2f}"])
    print_table([f"Of {ROWS:,} records", "First use", "Later use", "Bytes kept for each"], *rows)


def loading(data: Path) -> None:
    source, other = (js.open(data / f"rows/{field}.parquet") for field in "xy")
    sources = {
        "None": source,
        "`filter`": source.filter(lambda record: record["x"] > 0.5, version=1, fields=["x"]),
        "`join`": source.join(other, on="id"),
        "`map`": source.select(range(200_000)).map(dict),
    }

    def rate(each) -> float:
        loader = js.Loader(each, batch_size=4096, shuffle=js.shuffle.Stratified(4))
        return len(each) / seconds(lambda: drain(loader))

    rates = medians({name: lambda each=each: rate(each) for name, each in sources.items()}, rounds=3)
    rows = [[name, f"{each:,.0f}", f"{each / rates['None']:.3f}"] for name, each in rates.items()]
    print_table(["View", "Records a second", "Over the plain source"], *rows)


def main() -> None:
    parts = {part.__name__: part for part in (reads, passes, loading)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)  # Advice, on the settings that are measured for being poor.
    for name, make in [("downloads", make_downloads), ("rows", make_rows)]:
        if not (arguments.data / name).exists():
            make(arguments.data / name)
    for name in arguments.parts:
        parts[name](arguments.data)


if __name__ == "__main__":
    main()
