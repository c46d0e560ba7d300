"""What the default makes of Parquet as its writers leave it. It needs the extra `dev`.

    python benchmarks/parquet_slices.py DATA [NAME ...]

Each data set is made in DATA on first use, and together they take 1.5 GB. The name `one-row-group` measures the memory
of reading one row group of 3 GB.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import jaxshard as js
from measuring import drain, in_fresh_process, peak_memory, print_table

BLOCK_BYTES = "4MiB"
BATCH = 1024
ONE_GROUP = "one-row-group"
WRITERS = ["datasets", "polars", "pyarrow", "duckdb"]
DATA_SETS = [f"{content}-{writer}" for content in ("text", "web", "tokens") for writer in WRITERS]
FILE_BYTES = 190 << 20  # Of values, before any encoding.


def lengths(rng: np.random.Generator, mean: int, total: int) -> np.ndarray:
    return np.maximum(rng.gamma(2, mean / 2, total // mean), 16).astype(np.int64)


def text(rng: np.random.Generator, size: int) -> pa.Table:
    """Documents of 4 KB on average, of made-up words as frequent as Zipf's law has them."""
    words = [bytes(rng.integers(97, 123, length, np.uint8)) for length in rng.integers(2, 10, 50_000)]
    corpus = b" ".join(words[word] for word in (rng.zipf(1.1, 4_000_000) % len(words)).tolist()).decode()
    sizes = lengths(rng, 4000, size)
    starts = rng.integers(0, len(corpus) - sizes.max(), len(sizes))
    documents = (corpus[start : start + length] for start, length in zip(starts, sizes, strict=True))
    kind = pa.string() if size < 2**31 else pa.large_string()
    return pa.table({"id": np.arange(len(sizes)), "text": pa.array(documents, kind)})


def web(rng: np.random.Generator, size: int) -> pa.Table:
    """Documents with narrow columns beside them, as crawls have."""
    table = text(rng, size)
    names = [rng.bytes(40).hex() for _ in range(len(table))]
    columns = {"url": names, "uuid": [name[:-47:-1] for name in names], "score": rng.random(len(table))}
    return pa.table({**dict(zip(table.column_names, table.columns, strict=True)), **columns})


def tokens(rng: np.random.Generator, size: int) -> pa.Table:
    offsets = np.append(0, np.cumsum(lengths(rng, 1000, size // 4))).astype(np.int32)
    values = rng.choice((rng.zipf(1.1, 1_000_000) % 50_000).astype(np.int32), offsets[-1])
    return pa.table({"input_ids": pa.ListArray.from_arrays(offsets, values)})


def images(rng: np.random.Generator, size: int) -> pa.Table:
    """Bytes that, like a JPEG's, do not compress. They are never decoded."""
    pictures = [
        {"bytes": rng.bytes(length), "path": f"{n}.jpg"} for n, length in enumerate(lengths(rng, 110_000, size))
    ]
    return pa.table({"image": pictures, "label": rng.integers(0, 1000, len(pictures))})


def write(table: pa.Table, path: Path, writer: str) -> None:
    if writer == "datasets":
        os.environ["HF_HUB_OFFLINE"] = "1"
        import datasets

        rows = datasets.Dataset(table)
        rows = rows.cast_column("image", datasets.Image(decode=False)) if "image" in table.column_names else rows
        rows.to_parquet(path)
    elif writer == "polars":
        import polars

        polars.from_arrow(table).write_parquet(path)
    elif writer == "duckdb":
        import duckdb

        with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
            connection.from_arrow(table).write_parquet(str(path))
    else:
        pq.write_table(table, path)


def make_one_row_group(folder: str) -> None:
    if not (path := Path(folder, "0.parquet")).exists():
        path.parent.mkdir(exist_ok=True)
        write(text(np.random.default_rng(0), 3 * 10**9), path.with_name("_draft"), "pyarrow")
        path.with_name("_draft").rename(path)


def quarter_of_the_bytes(document: str) -> np.ndarray:
    """Stands in for a tokenizer, which would take most of the time."""
    return np.frombuffer(document.encode(), np.uint8)[::4]


def one_row_group(folder: str, packed: bool) -> list[str]:
    before = peak_memory()
    began = time.perf_counter()
    source: Any = js.open(folder, fields=["text"], block_bytes=BLOCK_BYTES)
    source = (
        js.Packed(source, "text", length=2048, end_token=False, tokenize=quarter_of_the_bytes) if packed else source
    )
    drain(js.Loader(source, batch_size=256, shuffle=js.shuffle.Stratified(32), memory="512MiB"))
    return ["packed" if packed else "loaded", f"{time.perf_counter() - began:.0f}", f"{peak_memory() - before:,.0f}"]


def linked(path: Path, folder: Path, size: int) -> Path:
    """Makes a data set of about `size` bytes of values that takes the room of one file."""
    folder.mkdir()
    for number in range(size // FILE_BYTES):
        os.link(path, folder / f"{number:05}.parquet")
    return folder


def read_in_order(source: Any) -> tuple[float, int]:
    """Returns the CPU seconds and the bytes of an epoch with no shuffle."""
    began = time.process_time()
    ragged = ["input_ids"] if "input_ids" in source[0] else []
    with iter(js.Loader(source, batch_size=BATCH, ragged=ragged)) as batches:
        drain(batches)
        return time.process_time() - began, batches.stats().bytes_read


def by_default(data: str, name: str) -> list[str]:
    """Reads 1.5 GiB in slices and whole, and forecasts 20 GiB and 1 TiB."""
    content, writer = name.split("-")
    if not (path := Path(data, f"{name}.parquet")).exists():
        generate = {"text": text, "web": web, "tokens": tokens, "images": images}[content]
        write(generate(np.random.default_rng(0), FILE_BYTES), Path(data, "_draft"), writer)
        Path(data, "_draft").rename(path)
    with tempfile.TemporaryDirectory(dir=data) as scratch:
        # Token ids are stored in half their size, so it takes more of them to pass 1 GiB.
        some = linked(path, Path(scratch, "some"), (3 << 30) // (1 if content == "tokens" else 2))
        sliced = js.open(some)
        first = read_in_order(sliced)
        whole, again = read_in_order(js.open(some, block_bytes=None)), read_in_order(sliced)
        size = FILE_BYTES * len(list(some.iterdir())) / len(sliced.block_sizes)
        row = [name, f"{size / 2**20:.0f}", f"{first[1] / whole[1]:.2f}; {again[1] / whole[1]:.2f}"]
        row.append(f"{again[0] / whole[0]:.2f}")
        for total, hosts in ((20 << 30, 8), (1 << 40, 128)):
            folder = linked(path, Path(scratch, str(total)), total)
            source = js.open(folder)
            options = {"batch_size": 4096, "shuffle": True, "memory": "64GiB"}
            forecast = js.analysis.forecast(source, hosts=hosts, **options)
            # The forecast counts against one read of every block, which itself reads the shared pages twice.
            reads = forecast.read_amplification * again[1] / whole[1]
            row.append(f"{js.Loader(source, **options).schedule.lanes:,}; {reads:.2f}")
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_args()
    indexes = tempfile.TemporaryDirectory()  # An empty one, so that indexing is timed.
    os.environ["JAXSHARD_CACHE"] = indexes.name
    Path(arguments.data).mkdir(parents=True, exist_ok=True)
    names = arguments.names or DATA_SETS
    if rows := [in_fresh_process(by_default, arguments.data, name) for name in names if name != ONE_GROUP]:
        forecasts = ["20 GiB: lanes; reads by 8 hosts", "1 TiB: lanes; reads by 128 hosts"]
        print_table(["Data", "Block, MiB", "Reads: first epoch; later", "CPU", *forecasts], *rows)
    if ONE_GROUP in names:
        folder = f"{arguments.data}/{ONE_GROUP}"
        in_fresh_process(make_one_row_group, folder)
        rows = [in_fresh_process(one_row_group, folder, packed) for packed in (False, True)]
        print_table(["One row group of 3 GB", "Seconds", "Growth of the process, MiB"], *rows)


if __name__ == "__main__":
    main()
