"""Records that lie end to end in their files, and differ in size: lines, or documents of tokens.

A block is the records that start in the same 2 MiB of a file. Its page in the index starts with their *bounds*: each
one's offset from the first, and then the end of the last.
"""

import functools
import itertools
import operator
import zlib
from collections.abc import Callable, Sequence

import numpy as np

from jaxshard._digest import digest
from jaxshard._indexes import runner
from jaxshard._indexes.file import Index
from jaxshard._indexes.store import IndexStore, KeptIndex
from jaxshard._indexes.task import IndexTask
from jaxshard._lru import LruCache
from jaxshard._storage import bulk
from jaxshard._storage.file import File
from jaxshard._storage.listing import REMOTE_THREADS
from jaxshard._threads import parallel

MAX_RECORD = 1 << 30  # Bytes.
# What a row of the table starts with. A format may add to it.
BLOCK = [("start", "<i8"), ("size", "<i8"), ("records", "<i8"), ("page_size", "<u4"), ("page_checksum", "<u4")]
_HELD_PAGE_BYTES = 128 << 20


def _build(index: Callable[[File], Index], file: File) -> Index:
    built = index(file)
    marks = {"place": file.place, "stamp": file.stamp, "samples": file.samples()}
    return Index(built.summary | marks, built.table, built.body)


def _fits(file: File, index: Index) -> bool:
    if file.version and index.summary["place"] == file.place:
        return bool(index.summary["stamp"] == file.stamp)
    return bool(index.summary["samples"] == file.samples())


def index_files(kind: str, index: Callable[[File], Index], files: Sequence[File], store: IndexStore) -> list[KeptIndex]:
    """Each file's kept index, with its `samples` in the summary. In an `index_dir`, it serves the file's copies too."""

    def task(file: File) -> IndexTask:
        name = digest(file.base_name, file.size, file.read(0, 4096)) if store.portable else file.place
        return IndexTask(
            f"{kind}-{name}", functools.partial(_build, index, file), functools.partial(_fits, file), file.name
        )

    remote = any(file.store.remote for file in files)
    tasks = parallel(task, files, REMOTE_THREADS if remote and store.portable else 1)
    return runner.run(tasks, store, f"Indexing {len(files):,} files", remote=remote)


def describe(starts: np.ndarray, stop: int, more: bytes = b"") -> tuple[tuple[int, ...], bytes]:
    """A block's row of the table, and its page, given its records' offsets in the file."""
    start = int(starts[0])
    page = (np.append(starts, stop) - start).astype("<u4").tobytes() + more
    return (start, stop - start, len(starts), len(page), zlib.crc32(page)), page


def read_ranges(
    files: Sequence[File], numbers: np.ndarray, offsets: np.ndarray, sizes: np.ndarray
) -> tuple[bytes | memoryview, np.ndarray]:
    """Ranges of the files with these numbers, joined in storage order, and where in that each one starts."""
    order = np.lexsort((offsets, numbers))
    numbers = numbers[order]
    offsets = offsets[order]
    sizes = sizes[order]
    places = np.empty(len(order), np.int64)
    places[order] = np.cumsum(sizes) - sizes

    new_file = np.diff(numbers, prepend=-1) != 0
    firsts = np.flatnonzero(new_file | (offsets != np.roll(offsets + sizes, 1)))  # Neighbours are read as one.
    sizes = np.add.reduceat(sizes, firsts)
    cuts = [*np.flatnonzero(new_file[firsts])[:: bulk.MOST_FILES].tolist(), len(firsts)]
    pieces = [
        bulk.read_joined(files, numbers[firsts[start:stop]], offsets[firsts[start:stop]], sizes[start:stop])
        for start, stop in itertools.pairwise(cuts)
    ]
    return pieces[0] if len(pieces) == 1 else b"".join(pieces), places


class Spans:
    """Where the records of all the files lie. Blocks count through all files."""

    def __init__(self, files: Sequence[File], indexes: Sequence[KeptIndex], row: np.dtype) -> None:
        """`files` are those that were indexed, and `row` is the type of their tables."""
        self._files = files
        self._indexes = indexes
        self.blocks = np.frombuffer(b"".join(index.table for index in indexes), row)
        counts = np.array([len(index.table) // row.itemsize for index in indexes])
        self.first_blocks = np.cumsum(counts) - counts  # By file.
        self.sizes_by_file = np.split(self.blocks["records"], self.first_blocks[1:])
        self._file_of = np.repeat(np.arange(len(counts)), counts)
        self._page_offsets = self._starts_in_file("page_size")
        self.first_records = self._starts_in_file("records")
        self._pages: LruCache[int, np.ndarray] = LruCache(_HELD_PAGE_BYTES, operator.attrgetter("nbytes"))

    def _starts_in_file(self, column: str) -> np.ndarray:
        starts = np.cumsum(self.blocks[column], dtype=np.int64) - self.blocks[column]
        return np.asarray(starts - starts[self.first_blocks[self._file_of]])

    def _read_page(self, block: int) -> np.ndarray:
        number = self._file_of[block]
        row = self.blocks[block]
        page = self._indexes[number].page(int(self._page_offsets[block]), int(row["page_size"]), row["page_checksum"])
        if page is None:
            raise self._files[number].changed()
        return np.frombuffer(page, "<u4")

    def page(self, block: int) -> np.ndarray:
        return self._pages.get(block, self._read_page)

    def bounds(self, block: int) -> list[int]:
        return list(self.page(block)[: self.blocks["records"][block] + 1].tolist())

    def find(self, files: np.ndarray, blocks: np.ndarray, ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The offset and the size of each record, given its file, its block there and its rank."""
        blocks = self.first_blocks[files] + blocks
        held = {block: self.page(block) for block in np.unique(blocks).tolist()}
        pages = list(map(held.__getitem__, blocks.tolist()))
        starts = np.fromiter(map(np.ndarray.item, pages, ranks.tolist()), np.int64, len(pages))
        stops = np.fromiter(map(np.ndarray.item, pages, (ranks + 1).tolist()), np.int64, len(pages))
        return self.blocks["start"][blocks] + starts, stops - starts
