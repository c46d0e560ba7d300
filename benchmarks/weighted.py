"""Class-balanced sampling of 1,000 long-tailed classes by `weighted`, against the plain source.

python benchmarks/weighted.py DATA [NAME ...]

The data sets are made in DATA on first use, and take 0.8 GiB.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import jaxshard as js
from measuring import drain, medians, print_table, seconds

CLASSES = 1000
BATCH = 1024
DATA_SETS = {  # Records, their floats, the records in a row group, and whether they are sorted by class.
    "wide": (400_000, 128, 1000, False),
    "wide-sorted": (400_000, 128, 1000, True),
    "narrow": (4_000_000, 8, 10_000, False),
    "narrow-sorted": (4_000_000, 8, 10_000, True),
}


def make(path: Path, records: int, floats: int, group: int, by_class: bool) -> None:
    """The commonest class has 256 times the records of the rarest."""
    rng = np.random.default_rng(0)
    chances = 256.0 ** -np.linspace(0, 1, CLASSES)
    labels = rng.choice(CLASSES, records, p=chances / chances.sum()).astype(np.int32)
    features = pa.FixedSizeListArray.from_arrays(rng.random(records * floats, np.float32), floats)
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.table({"label": np.sort(labels) if by_class else labels, "features": features})
    pq.write_table(table, path.with_name("_draft"), row_group_size=group)
    path.with_name("_draft").rename(path)


def measure(name: str, path: Path) -> list[str]:
    source = js.open(path)
    labels = pq.read_table(path, columns=["label"])["label"].to_numpy()
    sources = {"plain": source, "weighted": source.weighted(1 / np.bincount(labels)[labels])}
    options = {"batch_size": BATCH, "shuffle": js.shuffle.Stratified(8), "memory": path.stat().st_size // 4}
    reads = {}

    def rate(kind: str) -> float:
        """Over two epochs. Each round gets a new view, which has drawn nothing yet."""
        with iter(js.Loader(sources[kind], epochs=2, **options)) as batches:
            took = seconds(lambda: drain(batches))
            reads[kind] = batches.stats().bytes_read / path.stat().st_size / 2
        sources["weighted"] = source.weighted(1 / np.bincount(labels)[labels])
        return 2 * len(source) / took

    rates = medians({kind: lambda kind=kind: rate(kind) for kind in sources}, 3)
    speeds = [f"{rates['plain']:,.0f}", f"{rates['weighted']:,.0f}", f"{rates['weighted'] / rates['plain']:.2f}"]
    return [name, *speeds, f"{reads['plain']:.2f}", f"{reads['weighted']:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", default=list(DATA_SETS))
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "With Stratified")  # The data is small, and so are the lanes.
    rows = []
    for name in arguments.names:
        if not (path := arguments.data / f"weighted-{name}.parquet").exists():
            make(path, *DATA_SETS[name])
        rows.append(measure(name, path))
    print_table(["Data", "Plain, records/s", "Weighted", "Ratio", "Plain, read over the file", "Weighted"], *rows)


if __name__ == "__main__":
    main()
