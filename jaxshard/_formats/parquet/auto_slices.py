"""Cuts row groups into slices for `block_bytes="auto"`: from the footer, and at most one more request for each file.

States and manifests pin what `default_size` and `default_least` pick, so those may change. What `task` gives for a file
and those two numbers decides a released order, and must never change. Other cuts need another kind of pinned value.

A cut wastes bytes, since the slices on either side both need the pages that it splits, and the dictionaries. So slices
end with pages of the largest leaf where those are cheap to find, and are made fewer where cuts would waste much.

Index `cuts`, one for each Parquet file, its place, the size of default slices, and any `least`.
- Table, by block: row group, first row, rows, bytes, number of its row group among those that are cut or -1 (i64). Then
  by block: share of the largest leaf (f32). Then by cut row group and leaf: split page, dictionary (i64), share of rows
  that use the dictionary (f32), is the largest (u8).
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxshard._common.errors import Error, blame
from jaxshard._formats.parquet import pages, slices, thrift
from jaxshard._formats.parquet.blocks import BLOCK, WHOLE, FileBlocks
from jaxshard._formats.parquet.fetched import Fetched
from jaxshard._formats.parquet.footer import Footer
from jaxshard._formats.parquet.footer_cache import FooterHandle
from jaxshard._formats.parquet.lazy_blocks import SHARED, LazyBlocks
from jaxshard._formats.parquet.page_cache import PageFinder
from jaxshard._indexes.index import Index, IndexTask
from jaxshard._indexes.store import CachedIndex
from jaxshard._storage.file import File
from jaxshard._storage.second_try import suspect, wants_fresh
from jaxshard.shuffle import _default

# `shuffle=True` gives blocks of this size 256 lanes in its least memory, and 20 GiB then has 13 blocks a lane.
LEAST_BYTES = 6 << 20
_LANES = 2048  # Slices grow only once this many fit in what `shuffle=True` holds.
_MOST_BLOCKS = 10_000_000

_PAYOFF = 8  # A row group has at least this many times the bytes that all its cuts waste.
_MOST_COMPRESSION = 16  # Data that shrinks more costs next to nothing to fetch, beside what decoding it costs.
_SMALL_PAGES = 32  # Where a slice has this many pages, it matters little that its ends split two.
_LOCATION_BYTES = 13  # About what an offset index takes for a page.
_HEADER_BYTES = 16 << 10


def may_cut(blocks: FileBlocks, size: int, least: int | None = None) -> np.ndarray:
    """Returns whether the footer gives each of a file's row groups `least` bytes, by default those of two slices."""
    return np.asarray((blocks.table["bytes"] >= (least or 2 * size)) & (blocks.table["rows"] > 1))


def _decoded_sizes(footer: Footer, group: int) -> list[int]:
    columns = map(footer.metadata.schema.column, range(footer.metadata.num_columns))
    stored = zip(columns, footer.stored_group(group).columns, strict=True)
    return [slices.decoded_size(chunk.meta_data, column.length) for column, chunk in stored]


def default_size(files: Sequence[FileBlocks], expansion: float) -> int | None:
    """Returns the size of slices for the files with these row groups, or None if those are best left whole."""
    encoded = sum(int(blocks.table["bytes"].sum()) for blocks in files)
    total = int(encoded * expansion)
    least = default_least(files, LEAST_BYTES, expansion)
    if _default.is_small(encoded, total) or not any(may_cut(blocks, LEAST_BYTES, least).any() for blocks in files):
        return None
    return max(LEAST_BYTES, _default.held_bytes(total) // _LANES, total // _MOST_BLOCKS)


def default_least(files: Sequence[FileBlocks], size: int, expansion: float) -> int | None:
    """Returns the `least` for `may_cut`, if some row groups have room for two slices only once they are decoded."""
    least = max(int(2 * size / expansion), 1)
    return least if any((may_cut(each, size, least) != may_cut(each, size)).any() for each in files) else None


class _Leaf(NamedTuple):
    """What the footer tells of a chunk."""

    chunk: thrift.ColumnChunk
    decoded: int
    data_pages: int
    dictionary_pages: int  # The data pages that use the dictionary.
    dictionary: int  # Its stored bytes.

    @classmethod
    def of(cls, chunk: thrift.ColumnChunk, decoded: int) -> "_Leaf":
        """Counts the pages by the writer's statistics, or by the offset index's length. With neither, there is one."""
        metadata = chunk.meta_data
        dictionary = min(max(metadata.data_page_offset - pages.start_of(metadata), 0), metadata.total_compressed_size)
        if counts := [each for each in metadata.encoding_stats or () if each.page_type != thrift.DICTIONARY_PAGE]:
            count = max(sum(each.count for each in counts), 1)
            users = sum(each.count for each in counts if each.encoding in thrift.DICTIONARY_ENCODINGS)
        else:
            count = max((chunk.offset_index_length or 0) // _LOCATION_BYTES, 1)
            users = count if dictionary else 0
        return cls(chunk, decoded, count, min(max(users, 0), count), dictionary)

    @property
    def stored(self) -> int:
        return max(int(self.chunk.meta_data.total_compressed_size), 1)

    def of_one_page(self, size: int) -> int:
        """Returns a page's part of `size` bytes. The last of several pages is taken to be half full."""
        return min(2 * size // (2 * self.data_pages - 1), size)

    def waste(self, is_aligned: bool) -> tuple[int, int]:
        """Returns the stored and the decoded bytes that a cut wastes, on average."""
        users = self.data_pages if self.dictionary_pages == self.data_pages else max(self.dictionary_pages - 1, 0)
        stored = self.dictionary * users // self.data_pages
        decoded = stored * self.chunk.meta_data.total_uncompressed_size // self.stored
        if is_aligned:
            return stored, decoded
        return stored + self.of_one_page(self.stored - self.dictionary), decoded + self.of_one_page(self.decoded)


class _PageEnds(NamedTuple):
    """The rows at which a leaf's pages start and the last one stops, and a measure of its bytes before each."""

    rows: np.ndarray
    before: np.ndarray
    are_even: bool  # Whether all pages but the last have as many rows. Other leaves' pages may then end with them.


class _Group:
    """A row group that may be cut."""

    def __init__(self, footer: Footer, number: int, size: int) -> None:
        self.number = number
        self.rows = footer.rows(number)
        self.leaves = list(map(_Leaf.of, footer.stored_group(number).columns, _decoded_sizes(footer, number)))
        self.largest = max(self.leaves, key=lambda leaf: leaf.decoded)
        self.decoded = sum(leaf.decoded for leaf in self.leaves)
        self._most_slices = min(self.decoded // size, self.rows)

    @property
    def wants_page_ends(self) -> bool:
        """Whether it is worth a request to learn where the largest leaf's pages end."""
        return self._most_slices > 1 and 1 < self.largest.data_pages < _SMALL_PAGES * self._most_slices

    def aligned(self, ends: _PageEnds | None) -> list[bool]:
        """Returns whether cuts at these ends leave each leaf's pages whole."""
        if ends is None:
            return [False] * len(self.leaves)
        count = self.largest.data_pages
        return [leaf is self.largest or (ends.are_even and leaf.data_pages == count) for leaf in self.leaves]

    def cut(self, ends: _PageEnds | None) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rows at which slices start and the last one stops, and each one's share of the largest leaf."""
        wastes = list(map(_Leaf.waste, self.leaves, self.aligned(ends)))
        stored_waste, decoded_waste = (max(_PAYOFF * sum(each), 1) for each in zip(*wastes, strict=True))
        stored = max(sum(leaf.stored for leaf in self.leaves), self.decoded // _MOST_COMPRESSION)
        paying = min(stored // stored_waste, self.decoded // decoded_waste)
        count = max(min(self._most_slices, 1 + paying), 1)
        if ends is None:
            bounds = np.array([self.rows * place // count for place in range(count + 1)])
            return bounds, np.diff(bounds) / self.rows
        total = int(ends.before[-1])
        doubled = [2 * total * place // count for place in range(1, count)]
        nearest = np.searchsorted(ends.before[:-1] + ends.before[1:], np.array(doubled, np.int64))
        bounds, first = np.unique(ends.rows[[0, *nearest]], return_index=True)
        before = ends.before[[0, *nearest]][first][bounds < self.rows]
        return np.append(bounds[bounds < self.rows], self.rows), np.diff(before, append=total) / max(total, 1)


@contextlib.contextmanager
def _unless_damaged(file: File) -> Iterator[None]:
    """Passes over metadata that makes no sense. pyarrow reads such files, since it never looks at an offset index."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception:
        if file.store.remote and not wants_fresh():  # Damage on the way would give this host other cuts than the rest.
            suspect(lambda: None)
            raise


def _ends_by_offset_index(footer: Footer, groups: Sequence[_Group]) -> dict[int, _PageEnds]:
    """Returns page ends by row group. Writers put all offset indexes together, so one request gets them."""
    spans = {group: span for group in groups if (span := pages.offset_index_span(footer.file, group.largest.chunk))}
    start = min((start for start, _ in spans.values()), default=0)
    stop = max((stop for _, stop in spans.values()), default=0)
    if not 0 < stop - start <= pages.MAX_OFFSET_INDEX:
        return {}
    source = Fetched(footer.file, [(start, stop)])
    found = {}
    for group, span in spans.items():
        with _unless_damaged(footer.file):
            leaf = group.largest
            theirs = pages.from_offset_index(bytes(source.between(*span)), leaf.chunk.meta_data, group.rows)
            before = slices.Chunk(theirs, leaf.chunk.meta_data, leaf.decoded).bytes_before(theirs.first_rows)[1]
            found[group.number] = _PageEnds(theirs.first_rows, before, are_even=False)
    return found


def _ends_by_sample(footer: Footer, groups: Sequence[_Group]) -> dict[int, _PageEnds]:
    """Returns page ends for the row groups whose count of pages suggests that each has as many rows as the first.

    pyarrow ends a page only after a batch of rows, so with rows of a kilobyte or more all its pages are alike. A wrong
    guess costs only bytes, since the true pages are found before a slice is read.
    """
    metadata = groups[0].largest.chunk.meta_data
    data = footer.file.read(max(metadata.data_page_offset, 0), _HEADER_BYTES)
    page_rows = left_over = 0
    with _unless_damaged(footer.file):
        header = thrift.read_page_header(thrift.Reader(data), metadata.total_uncompressed_size, metadata.num_values)
        page_rows, left_over = divmod(header.num_values * header.is_data * groups[0].rows, metadata.num_values)
    found = {}
    for group in groups if page_rows and not left_over else ():
        if -(-group.rows // page_rows) == group.largest.data_pages:
            rows = np.append(np.arange(0, group.rows, page_rows), group.rows)
            found[group.number] = _PageEnds(rows, rows, are_even=True)
    return found


def _page_ends(footer: Footer, groups: Sequence[_Group]) -> dict[int, _PageEnds]:
    wanting = [group for group in groups if group.wants_page_ends]
    if any(group.largest.chunk.offset_index_length for group in wanting):
        return _ends_by_offset_index(footer, wanting)
    return _ends_by_sample(footer, wanting) if wanting else {}


def _shared(group: _Group, ends: _PageEnds | None) -> np.ndarray:
    """Returns what each leaf's slices share."""
    rows = [
        (
            0 if is_aligned else leaf.of_one_page(leaf.stored - leaf.dictionary),
            leaf.dictionary,
            leaf.dictionary_pages / leaf.data_pages,
            leaf is group.largest,
        )
        for leaf, is_aligned in zip(group.leaves, group.aligned(ends), strict=True)
    ]
    return np.array(rows, SHARED)


def _build(handle: FooterHandle, size: int, least: int | None) -> Index:
    footer = handle.parse()
    shared: list[bytes] = []
    with blame(f"The footer of {handle.file.name}"):
        whole = FileBlocks.of_row_groups(footer)
        tables = list(whole.table[:, None])
        shares = [np.ones(1)] * len(tables)
        groups = [_Group(footer, number, size) for number in np.flatnonzero(may_cut(whole, size, least)).tolist()]
        page_ends = _page_ends(footer, groups)
        for group in groups:
            bounds, of_largest = group.cut(page_ends.get(group.number))
            if len(bounds) > 2:
                table = tables[group.number] = np.zeros(len(of_largest), BLOCK)
                table["group"] = group.number
                table["first_row"] = bounds[:-1]
                table["rows"] = np.diff(bounds)
                others = (group.decoded - group.largest.decoded) * (table["rows"] / group.rows)
                table["bytes"] = group.largest.decoded * of_largest + others
                table["slice"] = len(shared)
                shares[group.number] = of_largest
                shared.append(_shared(group, page_ends.get(group.number)).tobytes())
    summary = {"stamp": handle.file.stamp, "blocks": sum(map(len, tables)), "leaves": footer.metadata.num_columns}
    pieces = [*(table.tobytes() for table in tables), np.concatenate(shares).astype("<f4").tobytes(), *shared]
    return Index(summary, b"".join(pieces))


def task(handle: FooterHandle, size: int, least: int | None) -> IndexTask:
    return handle.task("cuts", [size, least] if least else [size], functools.partial(_build, handle, size, least))


def blocks_of(index: CachedIndex, finder: PageFinder) -> FileBlocks:
    table = np.frombuffer(index.table, BLOCK, index.summary["blocks"])
    if (table["slice"] == WHOLE).all():
        return FileBlocks(table)
    shares = np.frombuffer(index.table, "<f4", len(table), table.nbytes)
    shared = np.frombuffer(index.table, SHARED, offset=table.nbytes + shares.nbytes)
    return LazyBlocks(table, shares=shares, shared=shared.reshape(-1, index.summary["leaves"]), finder=finder)
