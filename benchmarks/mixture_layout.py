"""How many hosts need each block of a mixture of 30 sources on 32 hosts, in each layout.

    python benchmarks/mixture_layout.py [BATCH_SIZE ...]

It follows the loader's plan through one epoch of Parquet files. The figures are counts, the same on any machine.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import jaxshard as js
from jaxshard._loader.job import Job
from measuring import print_table

HOSTS = 32
SOURCES = 30
BLOCKS = 333  # In a source, on average. It is no multiple of the lanes, so they split blocks, as in real data.
BLOCK_ROWS = 128
SHUFFLE = js.shuffle.Stratified(32)


def written(path: Path, blocks: int) -> Any:
    pq.write_table(pa.table({"id": np.arange(blocks * BLOCK_ROWS)}), path, row_group_size=BLOCK_ROWS)
    return js.open(path)


def hosts_of_a_block(source: Any, batch_size: int) -> str:
    """A host needs the blocks of its padding too."""
    job = Job(source, SHUFFLE, 0, batch_size, epochs=1, pad=True)
    steps = job.stream.steps(0) or 0
    rows = job.stream.rows(0, steps, np.arange(batch_size))
    blocks = (np.array([part.offset for part in job.parts])[rows.part] + rows.ids) // BLOCK_ROWS
    hosts = np.tile(np.arange(batch_size) * HOSTS // batch_size, steps)
    return f"{len(np.unique(blocks * HOSTS + hosts)) / len(np.unique(blocks)):.2f}"


def main(folder: Path, batch_sizes: list[int]) -> None:
    uneven = np.random.default_rng(0).permutation(1 / np.arange(1, SOURCES + 1))
    all_sizes = {
        "30 equal sources": np.full(SOURCES, BLOCKS),
        "30 sources of sizes 1/n": uneven / uneven.mean() * BLOCKS,
    }
    single = written(folder / "single.parquet", BLOCKS)
    rows = [["One source", f"{size:,}", hosts_of_a_block(single, size), ""] for size in batch_sizes]
    for number, (label, sizes) in enumerate(all_sizes.items()):
        sources = {f"{n:02}": written(folder / f"{number}-{n}.parquet", round(size)) for n, size in enumerate(sizes)}
        for size in batch_sizes:
            mixtures = [js.Mixture(sources, layout=layout) for layout in ("spread", "by_source")]
            rows.append([label, f"{size:,}", *(hosts_of_a_block(mixture, size) for mixture in mixtures)])
    print_table(["Hosts of a block", "Batch", '`"spread"`', '`"by_source"`'], *rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary), [int(size) for size in sys.argv[1:]] or [256, 512, 1024, 2048])
