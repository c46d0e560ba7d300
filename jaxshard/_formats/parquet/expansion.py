"""Estimates how many times the footers' sizes some files take once they are decoded.

A footer gives a row group's bytes uncompressed but still encoded, and a dictionary can put 8 bytes in a few bits. The
estimate shapes a fresh run's order, so it counts all the columns, and nothing that depends on the machine.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxshard._common.errors import blame
from jaxshard._formats.parquet.blocks import FileBlocks
from jaxshard._formats.parquet.footer import Footer

LEAST_BYTES = 16 << 20  # Less is not worth a look: it would take an expansion of 128 to matter.
_SAMPLED_FILES = 16
_WIDTHS = {"BOOLEAN": 1, "INT_8": 1, "UINT_8": 1, "INT_16": 2, "UINT_16": 2, "INT32": 4, "FLOAT": 4}
_WORD = 8  # A wider number, or a pointer to a string that rows share.


def _width(leaf: Any) -> int:
    if leaf.physical_type == "FIXED_LEN_BYTE_ARRAY":
        return int(leaf.length)
    return _WIDTHS.get(leaf.converted_type) or _WIDTHS.get(leaf.physical_type, _WORD)


def _decoded_bytes(footer: Footer, group: int) -> int:
    metadata = footer.metadata
    chunks = metadata.row_group(group)
    total = 0
    for leaf in set(range(metadata.num_columns)) - footer.faults.keys():
        chunk = chunks.column(leaf)
        total += max(chunk.num_values * _width(metadata.schema.column(leaf)), chunk.total_uncompressed_size)
    return total


def estimate(files: Sequence[FileBlocks], footer_of: Callable[[int], Footer]) -> float:
    """Returns the expansion, which is at least 1, by the largest row groups of a sample of the files."""
    sizes = [blocks.table["bytes"].clip(0) * (blocks.table["rows"] > 0) for blocks in files]
    ends = np.cumsum([each.sum() for each in sizes])
    if not files or ends[-1] < LEAST_BYTES:
        return 1
    # The sample is even in bytes, so that many small files do not outvote a large one.
    places = (np.arange(_SAMPLED_FILES) + 0.5) / _SAMPLED_FILES * ends[-1]
    numbers, counts = np.unique(np.searchsorted(ends, places), return_counts=True)
    total = 0.0
    for number, count in zip(numbers.tolist(), counts.tolist(), strict=True):
        group = int(np.argmax(sizes[number]))
        footer = footer_of(number)
        with blame(f"The footer of {footer.file.name}"):
            total += count * _decoded_bytes(footer, group) / int(sizes[number][group])
    return max(round(total / _SAMPLED_FILES, 2), 1)
