"""A shuffled `save_to_disk` folder, against datasets' own map-style shuffle of it.

python benchmarks/arrow_files.py DATA [NAME ...]

Each data set is made in DATA on first use, and takes about 400 MiB.
"""

import argparse
import itertools
import os
from collections.abc import Iterable
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"

import datasets
import grain
import numpy as np
import pyarrow as pa

import jaxshard as js
from measuring import drain, medians, print_table, seconds
from parquet_slices import images, text, tokens
from write import table

BYTES = 400 << 20
BATCH = 256
SAMPLE_BYTES = 100 << 20  # About what each turn reads, and at most this many records:
SAMPLE_RECORDS = 50_000
DATA_SETS = {"text": text, "tokens": tokens, "images": images, "table": table}


def make(folder: Path, name: str) -> None:
    if not folder.exists():
        datasets.Dataset(DATA_SETS[name](np.random.default_rng(0), BYTES), fingerprint="given").save_to_disk(folder)


def rate(batches: Iterable[object], steps: int) -> float:
    """Records a second, with the time to the first batch."""
    return steps * BATCH / seconds(lambda: drain(itertools.islice(batches, steps)))


def measure(folder: Path, name: str) -> list[str]:
    source = js.ArrowSource(folder)
    shuffled = datasets.load_from_disk(folder).shuffle(seed=0, keep_in_memory=True)
    steps = min(len(source) * SAMPLE_BYTES // BYTES, SAMPLE_RECORDS) // BATCH
    ragged = [field.name for field in shuffled.data.schema if pa.types.is_list(field.type)]

    def ours() -> float:
        options = {"shuffle": js.shuffle.Global(), "sharding": grain.sharding.NoSharding(), "ragged": ragged}
        loader = js.Loader(source, batch_size=BATCH, **options)
        return len(source) / seconds(lambda: drain(loader))  # A whole epoch, so that no read-ahead goes uncounted.

    def theirs(format: str | None) -> float:
        return rate(shuffled.with_format(format).iter(BATCH), steps)

    rates = medians({"ours": ours, "numpy": lambda: theirs("numpy"), "python": lambda: theirs(None)}, 3)
    best = max(rates["numpy"], rates["python"])
    return [name, f"{rates['ours']:,.0f}", f"{best:,.0f}", f"{rates['ours'] / best:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", default=list(DATA_SETS))
    arguments = parser.parse_args()
    rows = []
    for name in arguments.names:
        make(folder := arguments.data / f"arrow-{name}", name)
        rows.append(measure(folder, name))
    print_table(["Records a second", "jaxshard", "datasets", "Ratio"], *rows)


if __name__ == "__main__":
    main()
