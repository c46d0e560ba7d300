"""Cuts row groups into slices of a given `block_bytes`, by an index of all their pages.

This decides a released order, so what it gives for a file must never change. Bytes are counted twice: as they are
stored, which is what reading costs, and as they are decoded, which is what takes time and memory. A cut wastes some of
both, since the slices on either side need the pages that it splits, and the dictionaries.

Index `slices`, one for each Parquet file, its place, and `block_bytes`.
- Table, by block: row group, first row, rows, bytes, number of the slice or -1 (i64). Then by slice and leaf column:
  start and stop of its pages and of the dictionary, rows in those pages, rows to skip (i64), share of the column's
  bytes (f32), codec, needs the dictionary, starts inside a row (u8).
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxshard._common.arguments import show_size
from jaxshard._common.errors import blame
from jaxshard._common.threads import parallel
from jaxshard._formats.parquet import thrift
from jaxshard._formats.parquet.blocks import BLOCK, WHOLE, FileBlocks
from jaxshard._formats.parquet.footer import Footer
from jaxshard._formats.parquet.footer_cache import FooterHandle
from jaxshard._formats.parquet.pages import ChunkPages, find_pages
from jaxshard._formats.parquet.runs import RUN
from jaxshard._indexes.index import Index, IndexTask
from jaxshard._indexes.store import CachedIndex

PAYOFF = 6  # A slice has at least this many times the bytes that its cut wastes.
_WIDTHS = {0: 1, 1: 4, 2: 8, 3: 12, 4: 4, 5: 8}  # By the numbers of the physical types in parquet.thrift.


def decoded_size(metadata: thrift.ColumnMetaData, fixed_length: int) -> int:
    """Returns the bytes of a chunk's values at their full width, or of its uncompressed pages if those are more."""
    width = _WIDTHS.get(metadata.type, max(fixed_length, 0))
    return int(max(metadata.num_values * width, metadata.total_uncompressed_size, 1))


def _proportion(amount: np.ndarray | int, part: np.ndarray | int, whole: np.ndarray | int) -> np.ndarray:
    """Returns about `amount * part // whole`, without overflow. Each step is rounded alike on every machine."""
    return (np.asarray(amount, np.float64) * (np.asarray(part, np.float64) / np.maximum(whole, 1))).astype(np.int64)


class Chunk:
    """A chunk's bytes by page. Each array of bytes has a row for those stored, and a row for those decoded."""

    def __init__(self, pages: ChunkPages, metadata: thrift.ColumnMetaData, decoded: int) -> None:
        self.pages = pages
        self.decoded = decoded
        self._rows = rows = np.diff(pages.first_rows)
        stored = np.diff(pages.offsets)
        # A dictionary holds the values of the rows that use it.
        users = rows * (np.arange(len(rows)) < pages.dictionary_pages)
        shares = stored + _proportion(pages.dictionary_size, users, users.sum())
        is_flat_number = metadata.type in _WIDTHS and metadata.num_values == rows.sum()
        weights = rows if is_flat_number else shares
        self._held = np.stack([shares, _proportion(decoded, weights, weights.sum())])
        self._before = np.cumsum(self._held, 1) - self._held
        self.page_bytes = np.stack([stored, self._held[1]])
        unpacked = _proportion(pages.dictionary_size, metadata.total_uncompressed_size, metadata.total_compressed_size)
        self.dictionary_bytes = np.array([[pages.dictionary_size], [unpacked]])

    def bytes_before(self, rows: np.ndarray) -> np.ndarray:
        page = np.minimum(self.pages.page_of(rows), len(self._rows) - 1)
        partial = _proportion(self._held[:, page], rows - self.pages.first_rows[page], self._rows[page])
        return self._before[:, page] + partial

    def waste(self, rows: np.ndarray) -> np.ndarray:
        """Returns the bytes that a cut before each of these rows wastes."""
        page = self.pages.page_of(rows)
        split = self.page_bytes[:, page] * self.pages.splits_page(rows)
        return split + self.dictionary_bytes * (page < self.pages.dictionary_pages)


class Cuts(NamedTuple):
    rows: np.ndarray  # Where each slice starts, and the last one stops.
    decoded: np.ndarray  # Bytes, by leaf and slice.


def may_cut(decoded: int, block_bytes: int) -> bool:
    """Returns whether a row group has room for one slice and half of another."""
    return 2 * decoded >= 3 * block_bytes


def cut(chunks: Sequence[Chunk], block_bytes: int) -> Cuts:
    """Cuts a row group on pages of its largest leaf. A slice ends on the first that makes it large enough, and pays."""
    largest = max(chunks, key=lambda chunk: chunk.decoded)
    rows = np.unique(largest.pages.first_rows)
    before = np.sum([chunk.bytes_before(rows) for chunk in chunks], axis=0).T.tolist()
    wastes = np.sum([chunk.waste(rows[:-1]) for chunk in chunks], axis=0).T.tolist()

    def is_enough(start: int, stop: int, waste: list[int], times: int) -> bool:
        stored, decoded = (times * (late - early) for early, late in zip(before[start], before[stop], strict=True))
        return stored >= PAYOFF * waste[0] and decoded >= max(PAYOFF * waste[1], block_bytes)

    chosen = [0]
    end = len(rows) - 1
    for place in range(1, end):
        # The last slice may be half the size.
        if is_enough(chosen[-1], place, wastes[place], 1) and is_enough(place, end, wastes[place], 2):
            chosen.append(place)
    rows = rows[[*chosen, end]]
    return Cuts(rows, np.array([np.diff(chunk.bytes_before(rows)[1]) for chunk in chunks]))


_REMOTE_GROUPS = 8  # Walked at once, since each page header of a chunk must wait for the one before.
_GROWN = 2  # A block of this many times `block_bytes` is explained in a note.

Obstacle = tuple[int, str, str]  # The bytes, the leaf's path, and "pages" or "dictionaries".


def _runs(chunk: Chunk, bounds: np.ndarray, decoded: np.ndarray) -> np.ndarray:
    """Returns one leaf's run for each slice."""
    runs = chunk.pages.runs(bounds)
    runs["share"] = decoded / chunk.decoded
    return runs


def _obstacle(footer: Footer, chunks: Sequence[Chunk]) -> Obstacle:
    """Returns the largest page or dictionary."""
    found = []
    for leaf, chunk in enumerate(chunks):
        path = footer.metadata.schema.column(leaf).path
        found.append((int(chunk.page_bytes[1].max()), path, "pages"))
        found.append((int(chunk.dictionary_bytes[1, 0]), path, "dictionaries"))
    return max(found)


def _cut_group(
    footer: Footer, number: int, group: thrift.RowGroup, block_bytes: int
) -> tuple[np.ndarray, np.ndarray, Obstacle | None]:
    """Returns a row group's blocks; their runs by slice and leaf, if it is cut; and what made them grow, if any."""
    rows = footer.rows(number)
    columns = [footer.metadata.schema.column(leaf) for leaf in range(footer.metadata.num_columns)]
    stored = list(zip(columns, group.columns, strict=True)) if rows else []
    sizes = [decoded_size(chunk.meta_data, column.length) for column, chunk in stored]
    whole = np.array([(number, 0, rows, sum(sizes), WHOLE)], BLOCK)
    no_runs = np.zeros((0, len(columns)), RUN)
    if not may_cut(sum(sizes), block_bytes):
        return whole, no_runs, None
    chunks = []
    for leaf, (column, chunk) in enumerate(stored):
        with blame(f"The column {column.path!r} in row group {number} of {footer.file.name}"):
            chunks.append(Chunk(find_pages(footer, leaf, chunk, rows), chunk.meta_data, sizes[leaf]))
    bounds, decoded = cut(chunks, block_bytes)
    obstacle = _obstacle(footer, chunks) if decoded.sum(0).max() > _GROWN * block_bytes else None
    if len(bounds) == 2:
        return whole, no_runs, obstacle
    blocks = np.zeros(len(bounds) - 1, BLOCK)
    blocks["group"] = number
    blocks["first_row"] = bounds[:-1]
    blocks["rows"] = np.diff(bounds)
    blocks["bytes"] = decoded.sum(0)
    runs = [_runs(chunk, bounds, each) for chunk, each in zip(chunks, decoded, strict=True)]
    return blocks, np.stack(runs, 1), obstacle


def _build(handle: FooterHandle, block_bytes: int) -> Index:
    footer = handle.parse()

    def cut_group(number: int) -> tuple[np.ndarray, np.ndarray, Obstacle | None]:
        with blame(f"Row group {number} of {handle.file.name}"):
            return _cut_group(footer, number, footer.stored_group(number), block_bytes)

    groups = parallel(
        cut_group, range(footer.metadata.num_row_groups), _REMOTE_GROUPS if handle.file.store.remote else 1
    )
    blocks = np.concatenate([np.zeros(0, BLOCK), *(blocks for blocks, _, _ in groups)])
    is_slice = blocks["slice"] != WHOLE
    blocks["slice"][is_slice] = np.arange(is_slice.sum())
    summary: dict[str, Any] = {
        "stamp": handle.file.stamp,
        "blocks": len(blocks),
        "leaves": footer.metadata.num_columns,
        "obstacle": max((obstacle for _, _, obstacle in groups if obstacle), default=None),
    }
    return Index(summary, blocks.tobytes() + b"".join(runs.tobytes() for _, runs, _ in groups))


def task(handle: FooterHandle, block_bytes: int) -> IndexTask:
    return handle.task("slices", [block_bytes], functools.partial(_build, handle, block_bytes))


def blocks_of(index: CachedIndex) -> FileBlocks:
    table = np.frombuffer(index.table, BLOCK, index.summary["blocks"])
    runs = np.frombuffer(index.table[table.nbytes :], RUN)
    return FileBlocks(table, runs.reshape(-1, max(index.summary["leaves"], 1)))


def summary_of(blocks: np.ndarray, block_bytes: int) -> str:
    """Says how many of the row groups of these blocks are cut, and how large the blocks are."""
    blocks = blocks[blocks["rows"] > 0]
    starts = blocks[blocks["first_row"] == 0]
    cut_groups = (starts["slice"] != WHOLE).sum()
    return (
        f"With block_bytes of {show_size(block_bytes)}, {cut_groups:,} of {len(starts):,} row groups are cut. "
        f"The {len(blocks):,} blocks have {show_size(np.median(blocks['bytes']))} at the median, and "
        f"{show_size(blocks['bytes'].max())} at most."
    )


def notes(indexes: Sequence[CachedIndex], block_bytes: int) -> list[str]:
    """Says what blocks the files have, and why they are larger than was asked, if they are."""
    blocks = np.concatenate([blocks_of(index).table for index in indexes])
    sizes = blocks["bytes"]
    lines = [summary_of(blocks, block_bytes)]
    if obstacles := [tuple(index.summary["obstacle"]) for index in indexes if index.summary["obstacle"]]:
        size, path, what = max(obstacles)
        lines.append(
            f"{(sizes > _GROWN * block_bytes).sum():,} blocks are much larger than block_bytes. A slice is made of "
            f"whole pages, and has at least {PAYOFF} times the bytes of the pages and dictionaries that it shares "
            f"with the next. The largest are the {what} of {path!r}, of up to {show_size(size)}. For smaller blocks, "
            "write the files again with smaller pages or row groups."
        )
    return lines
