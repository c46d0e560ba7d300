"""Filler and bytes read under `js.Groups`, for 20 aspect ratios of uneven frequency, with default arguments.

python benchmarks/groups.py FOLDER [files | plans | seeking]

`files` runs the loader on Parquet. `plans` runs its planner and its cache's policy, with no files, on other sizes.
"""

import functools
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from grain.sharding import ShardOptions

import jaxshard as js
from jaxshard._common.columns import Columns, Spec
from jaxshard._loader.loader import job_behind
from jaxshard._loader.residency import Residency
from jaxshard._plan.stream import equal_share
from jaxshard.analysis._study import BlockSizes
from measuring import print_table, seconds

HOSTS = 8
BATCH = 256
SHARES = 1 / np.arange(1, 21) ** 1.5 / (1 / np.arange(1, 21) ** 1.5).sum()  # From 46% down to 0.5%.
RECORDS = 400_000
IMAGE_BYTES = 100_000
MEMORY = 32 << 30  # In `plans`. It is the default on a host with 128 GiB.
PLANS = [(100_000, 100), (400_000, 20), (400_000, 1000), (1_300_000, 100)]  # Records; in a block.


def ratios(count: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).choice(len(SHARES), count, p=SHARES).astype(np.int8)


def write(path: Path) -> None:
    """Writes images that are zeros so that the file is small, in row groups of 100."""
    path.parent.mkdir(parents=True, exist_ok=True)
    images = pa.array([bytes(IMAGE_BYTES)] * 100)
    schema = pa.schema({"image": pa.binary(), "ratio": pa.int8()})
    with pq.ParquetWriter(path, schema, use_dictionary=False, compression="zstd") as writer:
        for keys in ratios(RECORDS, 0).reshape(-1, 100):
            writer.write_table(pa.table([images, keys], schema=schema))


def files(folder: Path) -> None:
    if not (path := folder / "images.parquet").exists():
        write(path)
    source = js.open(path)
    found = []
    for groups in (None, js.Groups("ratio")):
        rows = read = 0
        for index in range(HOSTS):
            loader = js.Loader(
                source, batch_size=BATCH, shuffle=True, buckets=groups, sharding=ShardOptions(index, HOSTS)
            )
            with iter(loader) as batches:
                rows += sum(len(batch["ratio"]) for batch in batches)
                read += batches.stats().blocks_read
        found.append(
            ["`Groups`" if groups else "none", f"{1 - RECORDS / rows:.2%}", f"{read / len(source.block_sizes):.2f}"]
        )
    print_table([f"{RECORDS:,} records, {HOSTS} hosts, {loader.schedule!r}", "filler", "reads of a block"], *found)


class Images(BlockSizes):
    """Blocks of images with no files behind them. Only their ratios can be read."""

    def __init__(self, records: int, in_block: int) -> None:
        super().__init__([in_block] * (records // in_block), IMAGE_BYTES)
        self.specs = {"ratio": Spec(np.dtype(np.int8), ())}
        self._ratios = ratios(records, 1).reshape(-1, in_block)

    def read_block(self, block: int) -> Columns:
        return {"ratio": self._ratios[block]}


def followed(loader: js.Loader) -> tuple[float, float]:
    """The blocks that all hosts read in an epoch, and the most GiB that one holds."""
    job = job_behind(loader)
    read = peak = 0
    for index in range(HOSTS):
        plan = job.host_plan(job.stream, equal_share(BATCH, index, HOSTS), MEMORY)
        read_ahead = plan.read_ahead(16, 3 * 512 * 512)
        residency = Residency(plan, read_ahead)
        for chunk in plan.chunks(0, len(loader), read_ahead):
            change = residency.advance(chunk)
            read += len(change.fetched) + len(change.passing)
        peak = max(peak, residency.peak_bytes)
    return read, peak / 2**30


def plans(folder: Path) -> None:
    found = []
    for records, in_block in PLANS:
        source = Images(records, in_block)
        row = [f"{records:,} in blocks of {in_block}"]
        for groups in (None, js.Groups("ratio")):
            loader = js.Loader(source, batch_size=BATCH, shuffle=True, buckets=groups, memory=HOSTS * MEMORY)
            read, held = followed(loader)
            row += [f"{read / len(source.block_sizes):.2f}", f"{held:.1f}"]
        found.append([*row, f"{1 - records / len(loader) / BATCH:.2%}"])
    print_table(["images of 100 KB", "reads", "GiB held", "reads with `Groups`", "GiB held", "filler"], *found)


def seeking(folder: Path) -> None:
    source = Images(20_000_000, 1000)

    def loader() -> js.Loader:
        return js.Loader(source, batch_size=BATCH, shuffle=True, buckets=js.Groups("ratio"), memory=1 << 40)

    first, second = loader(), loader()
    batches = iter(first)
    batches.skip(len(first) // 2)
    state: dict[str, Any] = {}
    skipping = seconds(lambda: state.update(batches.get_state()))
    restoring = seconds(functools.partial(second.records, 0, state=state))
    print_table(
        [f"half-way through {source.records:,} records", ""],
        ["skipping there", f"{skipping:.2f} s"],
        ["restoring there, and planning a step", f"{restoring:.2f} s"],
        ["the state", f"{len(json.dumps(state)):,} bytes"],
    )


if __name__ == "__main__":
    measures = files, plans, seeking
    for measure in [each for each in measures if each.__name__ in sys.argv[2:]] or measures:
        measure(Path(sys.argv[1]))
