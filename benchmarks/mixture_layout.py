"""How many hosts read each block of a mixture of 30 sources on 32 hosts, in each layout.

    python benchmarks/mixture_layout.py [BATCH_SIZE ...]

Every host's loader runs through one epoch of Parquet files. The figures are counts, so they are the same on any machine.
"""

import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from grain.sharding import ShardOptions
from measuring import drain, print_table

import jaxshard as js

HOSTS = 32
SOURCES = 30
BLOCKS = 320  # In a source, on average.
BLOCK_ROWS = 128
SHUFFLE = js.shuffle.Stratified(32)


def written(path: Path, blocks: int) -> Any:
    pq.write_table(pa.table({"id": np.arange(blocks * BLOCK_ROWS)}), path, row_group_size=BLOCK_ROWS)
    return js.open(path)


def reads(source: Any, batch_size: int) -> str:
    """Of each block, with the lab's forecast of them."""
    read = 0
    for host in range(HOSTS):
        loader = js.Loader(source, batch_size=batch_size, shuffle=SHUFFLE, sharding=ShardOptions(host, HOSTS))
        with iter(loader) as batches:
            drain(batches)
            read += batches.stats().blocks_read
    forecast = js.analysis.forecast(source, SHUFFLE, batch_size=batch_size, hosts=HOSTS)
    blocks = len(source) / BLOCK_ROWS
    return f"{read / blocks:.2f} ({forecast.blocks_read / blocks:.2f})"


def main(folder: Path, batch_sizes: list[int]) -> None:
    uneven = np.random.default_rng(0).permutation(1 / np.arange(1, SOURCES + 1))
    all_sizes = {"30 equal sources": np.full(SOURCES, BLOCKS), "30 sources of sizes 1/n": uneven / uneven.mean() * BLOCKS}
    single = written(folder / "single.parquet", BLOCKS)
    rows = [["One source", f"{size:,}", reads(single, size), ""] for size in batch_sizes]
    for number, (label, sizes) in enumerate(all_sizes.items()):
        sources = {f"{n:02}": written(folder / f"{number}-{n}.parquet", round(size)) for n, size in enumerate(sizes)}
        for size in batch_sizes:
            mixtures = [js.Mixture(sources, layout=layout) for layout in ("spread", "by_source")]
            rows.append([label, f"{size:,}", *(reads(mixture, size) for mixture in mixtures)])
    print_table(["Reads of each block (forecast)", "Batch", '`"spread"`', '`"by_source"`'], *rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # The loader's advice on these settings.
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary), [int(size) for size in sys.argv[1:]] or [512, 1024, 2048])
