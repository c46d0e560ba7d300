"""Finds where the pages of a chunk lie, and which rows they hold: from the offset index, or else from their headers."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from jaxshard._formats.columnar import schema
from jaxshard._formats.parquet import thrift
from jaxshard._formats.parquet.footer import Footer
from jaxshard._formats.parquet.runs import RUN, Run, RunFile
from jaxshard._storage.file import File

MAX_HEADER = 16 << 20  # As in pyarrow. Statistics can make a header long.
MAX_OFFSET_INDEX = 64 << 20
_OLD_WRITERS_EXCESS = 100  # They left the dictionary's header out of a chunk's size.


@dataclasses.dataclass(frozen=True)
class ChunkPages:
    """A chunk's data pages. `offsets` and `first_rows` have one more entry, for the end."""

    start: int  # Of the chunk. Its dictionary, if it has one, lies between here and the first data page.
    offsets: np.ndarray
    first_rows: np.ndarray  # How many rows start before each page.
    starts_inside_row: np.ndarray
    dictionary_pages: int  # How many use the dictionary. Writers give it up once it is full, so they come first.
    codec: int

    @property
    def dictionary_size(self) -> int:
        return int(self.offsets[0]) - self.start

    def page_of(self, rows: np.ndarray) -> np.ndarray:
        """Returns the page in which each row starts. For the row after the last, that is the end."""
        return np.searchsorted(self.first_rows, rows, "right") - 1

    def splits_page(self, rows: np.ndarray) -> np.ndarray:
        """Returns whether the page in which each row starts holds some of the rows before it too."""
        pages = self.page_of(rows)
        return (self.first_rows[pages] < rows) | np.append(self.starts_inside_row, False)[pages]

    def runs(self, bounds: np.ndarray) -> np.ndarray:
        """Returns the run of each slice, given the rows at which slices start and the last one stops."""
        first = self.page_of(bounds[:-1])
        stop = self.page_of(bounds[1:]) + self.splits_page(bounds[1:])
        inside = self.starts_inside_row[first]
        runs = np.zeros(len(first), RUN)
        runs["start"] = self.offsets[first]
        runs["stop"] = self.offsets[stop]
        runs["dictionary_start"] = self.start
        runs["dictionary_stop"] = self.offsets[0]
        runs["rows"] = self.first_rows[stop] - self.first_rows[first] + inside
        runs["skip"] = bounds[:-1] - self.first_rows[first] + inside
        runs["codec"] = self.codec
        runs["uses_dictionary"] = first < self.dictionary_pages
        runs["starts_inside_row"] = inside
        return runs


def start_of(metadata: thrift.ColumnMetaData) -> int:
    """Returns the offset of a chunk's first page."""
    return min(offset for offset in (metadata.data_page_offset, metadata.dictionary_page_offset) if offset)


def offset_index_span(file: File, chunk: thrift.ColumnChunk) -> thrift.Span | None:
    """Returns where a chunk's offset index lies, or None if it has none, or the footer misplaces it."""
    start, size = chunk.offset_index_offset or 0, chunk.offset_index_length or 0
    return (start, start + size) if start > 0 and 0 < size <= min(MAX_OFFSET_INDEX, file.size - start) else None


def from_offset_index(data: bytes, metadata: thrift.ColumnMetaData, rows: int) -> ChunkPages:
    places = thrift.Reader(data).read(thrift.OffsetIndex).page_locations or []
    table = [(place.offset, place.compressed_page_size, place.first_row_index) for place in places]
    if not table or any(None in entry for entry in table):
        raise ValueError("its offset index is damaged")
    offsets, sizes, first_rows = np.array(table, np.int64).T
    start = start_of(metadata)
    offsets = np.append(offsets, start + metadata.total_compressed_size)
    first_rows = np.append(first_rows, rows)
    tiles_chunk = start <= offsets[0] and (sizes > 0).all() and (np.diff(offsets) == sizes).all()
    if not tiles_chunk or first_rows[0] != 0 or (first_rows[1:] < first_rows[:-1]).any():
        raise ValueError("its offset index does not agree with the footer")
    dictionary_pages = len(sizes) if start < offsets[0] else 0
    if metadata.encoding_stats:
        of_data = [each for each in metadata.encoding_stats if each.page_type != thrift.DICTIONARY_PAGE]
        counted = sum(each.count for each in of_data if each.encoding in thrift.DICTIONARY_ENCODINGS)
        dictionary_pages = min(max(counted, 0), dictionary_pages)
    return ChunkPages(start, offsets, first_rows, np.zeros(len(sizes), bool), dictionary_pages, metadata.codec)


class _PlacedHeader(NamedTuple):
    start: int
    stop: int
    header: thrift.PageHeader


def _walk(file: File, metadata: thrift.ColumnMetaData) -> Iterator[_PlacedHeader]:
    """Yields a chunk's pages, up to the one with its last value."""
    offset = window_start = start_of(metadata)
    end = min(offset + metadata.total_compressed_size + _OLD_WRITERS_EXCESS, file.size)
    least = usual = 16 << 10 if file.store.remote else 1 << 10
    window = b""  # It may hold several headers, or too little of one.
    values = 0
    while values < metadata.num_values:
        reader = thrift.Reader(window, offset - window_start, longest=MAX_HEADER)
        try:
            header = thrift.read_page_header(reader, metadata.total_uncompressed_size, metadata.num_values - values)
        except EOFError:
            held = max(window_start + len(window) - offset, 0)
            if held >= min(MAX_HEADER, end - offset):
                raise ValueError("a page header is cut short or damaged") from None
            window_start = offset
            window = file.read(offset, min(max(8 * held, least), MAX_HEADER, end - offset))
            continue
        stop = window_start + reader.position + header.compressed_page_size
        if stop > end:
            raise ValueError("a page ends outside its column")
        yield _PlacedHeader(offset, stop, header)
        values += header.num_values if header.is_data else 0
        # Among large pages, a window serves only one header.
        header_size = stop - offset - header.compressed_page_size
        least = usual if stop - offset < usual or not header.is_data else min(2 * header_size + 256, usual)
        offset = stop


def _is_one_value(row: pa.Array) -> bool:
    """Returns whether no list in a row of one leaf has a second element."""
    while len(row) == 1 and schema.child_fields(row.type):
        row = schema.children(row)[0]
    return len(row) == 1


def _count_rows(footer: Footer, leaf: int, codec: int, dictionary: bytes, page: _PlacedHeader) -> tuple[int, bool]:
    """Returns how many rows start in a page of a list, and whether it starts inside one. Only reading it tells.

    It is decoded after a made-up start of a row, to which its first values then belong, or not.
    """
    data = footer.file.read(page.start, page.stop - page.start)
    values = page.header.num_values
    run = Run(dictionary if page.header.uses_dictionary else b"", data, values, codec, starts_inside_row=True)
    rows = RunFile(footer, {leaf: run}, values + 1).read(dictionaries=[leaf])[leaf]
    return len(rows) - 1, not _is_one_value(rows[:1])


def from_headers(footer: Footer, leaf: int, metadata: thrift.ColumnMetaData, rows: int) -> ChunkPages:
    pages = [page for page in _walk(footer.file, metadata) if page.header.is_data and page.header.num_values]
    if not pages:
        raise ValueError("it has no values")
    start = start_of(metadata)
    if len(pages) == 1:
        counts = [(rows, False)]
    elif metadata.num_values == rows:
        counts = [(page.header.num_values, False) for page in pages]
    elif (length := footer.values_per_row(leaf)) and metadata.num_values == rows * length:
        starts = np.cumsum([0, *(page.header.num_values for page in pages)])
        counts = list(zip(np.diff(-(-starts // length)).tolist(), (starts[:-1] % length > 0).tolist(), strict=True))
    else:
        dictionary = footer.file.read(start, pages[0].start - start)
        counts = [_count_rows(footer, leaf, metadata.codec, dictionary, page) for page in pages]
    first_rows = np.cumsum([0, *(count for count, _ in counts)])
    inside = np.array([inside for _, inside in counts])
    if first_rows[-1] != rows or inside[0]:
        raise ValueError(f"its pages hold {first_rows[-1]:,} whole rows where the footer says {rows:,}")
    offsets = np.array([*(page.start for page in pages), pages[-1].stop])
    dictionary_pages = max((count for count, page in enumerate(pages, 1) if page.header.uses_dictionary), default=0)
    return ChunkPages(start, offsets, first_rows, inside, dictionary_pages, metadata.codec)


def find_pages(footer: Footer, leaf: int, chunk: thrift.ColumnChunk, rows: int) -> ChunkPages:
    """Finds the pages of a chunk whose row group has this many rows."""
    start = start_of(chunk.meta_data)
    if not 0 < start < start + chunk.meta_data.total_compressed_size <= footer.file.size:
        raise ValueError("the footer places it outside the file")
    if not chunk.offset_index_offset or not chunk.offset_index_length:
        return from_headers(footer, leaf, chunk.meta_data, rows)
    if (span := offset_index_span(footer.file, chunk)) is None:
        raise ValueError("the footer misplaces its offset index")
    return from_offset_index(footer.file.read(span[0], span[1] - span[0]), chunk.meta_data, rows)
