"""Reads a slice of a row group. Each leaf's *run*, the consecutive pages that hold the slice's rows, is read alone.

pyarrow reads only whole row groups, so it is handed the runs as a small file with one. They are then trimmed to the
slice, and each column's leaves are put together again.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jaxshard._formats.columnar import schema
from jaxshard._formats.parquet import even_lists, int96, thrift
from jaxshard._formats.parquet.fetched import Fetched, joined
from jaxshard._formats.parquet.footer import Footer
from jaxshard._formats.parquet.row_groups import batch_rows, one_array

# By their numbers in parquet.thrift. Where Hadoop's LZ4 is due, pyarrow takes the raw form too.
_CODECS = {1: "snappy", 2: "gzip", 4: "brotli", 5: "lz4_raw", 6: "zstd", 7: "lz4_raw"}
_HEADER_BYTES = 1 << 10  # Few page headers have more.

Bytes = bytes | memoryview


class Run(NamedTuple):
    dictionary: Bytes  # The page, if the run needs it.
    pages: Bytes
    values: int  # Nulls and empty lists included.
    codec: int
    starts_inside_row: bool


def _one_level(level: int, highest: int) -> bytes:
    """Encodes one level for a version 1 page: the length of what follows, and a repeat of one."""
    repeat = b"\x02" + level.to_bytes(-(-highest.bit_length() // 8), "little")
    return len(repeat).to_bytes(4, "little") + repeat


def _first_header(pages: Bytes, read: Callable[[thrift.Reader], thrift.PageHeader]) -> tuple[thrift.PageHeader, int]:
    """Returns the header that some pages start with, and its size. Copying all of them would hold the GIL."""
    with contextlib.suppress(EOFError):
        return read(reader := thrift.Reader(bytes(pages[:_HEADER_BYTES]), longest=len(pages))), reader.position
    return read(reader := thrift.Reader(bytes(pages))), reader.position


def _has_entries(dictionary: Bytes) -> bool:
    return bool(dictionary and _first_header(dictionary, lambda reader: reader.read(thrift.PageHeader))[0].num_values)


def _row_start(column: Any, run: Run) -> bytes:
    """Makes up a page that starts a row with one value, since pyarrow refuses a run that starts inside a row."""
    if _has_entries(run.dictionary):
        encoding = thrift.RLE_DICTIONARY
        value = b"\x01\x02\x00"  # Indices of one bit, and a repeat of one 0.
    else:
        encoding = thrift.PLAIN
        value = b"\x01\0\0\0\0" if column.physical_type == "BYTE_ARRAY" else bytes(max(column.length, 12))
    deepest = column.max_definition_level
    body = _one_level(0, column.max_repetition_level) + _one_level(deepest, deepest) + value
    stored = pa.compress(body, _CODECS[run.codec], asbytes=True) if run.codec else body
    details = thrift.DataPageHeader(
        num_values=1, encoding=encoding, definition_level_encoding=thrift.RLE, repetition_level_encoding=thrift.RLE
    )
    header = thrift.PageHeader(
        type=thrift.DATA_PAGE,
        uncompressed_page_size=len(body),
        compressed_page_size=len(stored),
        data_page_header=details,
    )
    return thrift.encode(header) + stored


class RunFile:
    """The runs of some leaves, as a file with the original's schema.

    It lacks the Arrow schema that some writers add, by which a list may have a fixed size, as a partial row does not.
    """

    def __init__(self, footer: Footer, runs: Mapping[int, Run], most_rows: int) -> None:
        self._runs = runs
        self._most_rows = most_rows
        self._numbers = footer.number_leaves
        # Those of other leaves are never read.
        chunks = [thrift.bare_chunk("BOOLEAN", 0, 0, 0, 0)] * footer.metadata.num_columns
        pieces: list[Bytes] = [b"PAR1"]
        offset = len(pieces[0])
        for leaf, run in runs.items():
            column = footer.metadata.schema.column(leaf)
            pages = [run.dictionary, _row_start(column, run) if run.starts_inside_row else b"", run.pages]
            size = sum(map(len, pages))
            values = run.values + run.starts_inside_row
            chunks[leaf] = thrift.bare_chunk(column.physical_type, run.codec, values, offset, size)
            pieces += pages
            offset += size
        group = thrift.RowGroup(columns=chunks, total_byte_size=offset, num_rows=most_rows)
        tail = thrift.encode_tail(footer.metadata.created_by)
        self._data = joined([*pieces, thrift.join_footer(footer.head, 1, thrift.encode(group), tail)])

    def read(self, dictionaries: Collection[int], int96_unit: str = "ns") -> dict[int, pa.Array]:
        """Returns the rows of each leaf's run, in the leaf's column but without that column's other leaves.

        If a run starts inside a row, its first row is made up. Its last row may be cut short.
        """
        shared = [leaf for leaf in dictionaries if leaf in self._runs and _has_entries(self._runs[leaf].dictionary)]
        reader = pq.ParquetFile(
            pa.BufferReader(self._data),
            pre_buffer=False,
            read_dictionary=shared or None,
            coerce_int96_timestamp_unit=int96_unit,
            page_checksum_verification=True,
        ).reader
        arrays: dict[int, pa.Array] = {}
        alike: dict[int, list[int]] = {}  # The plain numbers, by their count. Those of one count are read in one call.
        for leaf, run in self._runs.items():
            if leaf in self._numbers:
                alike.setdefault(run.values, []).append(leaf)
                continue
            rows = self._most_rows if leaf in shared else batch_rows(self._most_rows, run.values)
            batches = reader.iter_batches(rows, [0], [leaf], use_threads=False)
            arrays[leaf] = one_array(pa.Table.from_batches(batches).column(0))
        for leaves in alike.values():
            table = pa.Table.from_batches(reader.iter_batches(self._most_rows, [0], leaves, use_threads=False))
            arrays.update(zip(leaves, map(one_array, table.columns), strict=True))
        return arrays


# Where a run lies. The index of slices stores this.
RUN = np.dtype(
    [
        ("start", "<i8"),
        ("stop", "<i8"),
        ("dictionary_start", "<i8"),
        ("dictionary_stop", "<i8"),
        ("rows", "<i8"),  # That it decodes to, partial ones included.
        ("skip", "<i8"),  # Of those, the rows before the slice.
        ("share", "<f4"),  # The slice's, of the chunk's decoded bytes.
        ("codec", "u1"),
        ("uses_dictionary", "?"),
        ("starts_inside_row", "?"),
    ]
)


def slice_spans(runs: np.ndarray) -> list[thrift.Span]:
    """Returns the parts of the file that these runs need."""
    dictionaries = runs[runs["uses_dictionary"]][["dictionary_start", "dictionary_stop"]]
    return [*runs[["start", "stop"]].tolist(), *dictionaries.tolist()]


def _headers(pages: Bytes, chunk_bytes: int, chunk_values: int) -> list[thrift.PageHeader]:
    """Returns the headers of some whole pages, checked before pyarrow allocates what they claim."""
    found = []
    offset = 0
    checked = functools.partial(thrift.read_page_header, chunk_bytes=chunk_bytes, chunk_values=chunk_values)
    while offset < len(pages):
        header, size = _first_header(memoryview(pages)[offset:], checked)
        found.append(header)
        offset += size + header.compressed_page_size
    if offset != len(pages):
        raise ValueError("a page's header and the index of pages disagree about its size")
    return found


def _load(source: Fetched, run: np.void, chunk_bytes: int, chunk_values: int) -> Run:
    pages = source.between(int(run["start"]), int(run["stop"]))
    found = _headers(pages, chunk_bytes, chunk_values)
    dictionary: Bytes = b""
    if any(header.uses_dictionary for header in found):
        dictionary = source.between(int(run["dictionary_start"]), int(run["dictionary_stop"]))
        _headers(dictionary, chunk_bytes, chunk_values)
    values = sum(header.num_values for header in found if header.is_data)
    return Run(dictionary, pages, values, int(run["codec"]), bool(run["starts_inside_row"]))


def _trimmed(array: pa.Array, run: np.void, rows: int) -> pa.Array:
    if len(array) != run["rows"]:
        raise ValueError(f"some pages hold {len(array):,} rows where the index of pages says {run['rows']:,}")
    # A copy, or else the block would keep the other rows in memory.
    return array if len(array) == rows else pa.concat_arrays([array.slice(int(run["skip"]), rows)])


def _assembled(kind: pa.DataType, leaves: Sequence[pa.Array]) -> pa.Array:
    """Builds a column of the plain type `kind` from one array for each leaf, typed as by Parquet alone."""
    first = leaves[0]
    if len(leaves) == 1 and (first.type == kind or schema.plain(first.type) == kind):
        return first
    if pa.types.is_timestamp(kind):  # The unit of INT96 is the reader's choice.
        return first.cast(pa.timestamp(first.type.unit, kind.tz))
    if not schema.child_fields(kind):
        return first.cast(kind)
    inside = [schema.children(leaf)[0] for leaf in leaves]
    children = []
    for field in schema.child_fields(kind):
        count = len(schema.leaf_types(field.type))
        children.append(_assembled(field.type, inside[:count]))
        del inside[:count]
    return schema.nest_like(first, children, kind)


class _PartOfChunk(NamedTuple):
    """Stands for a chunk's metadata, where only a run of it is at hand."""

    num_values: int
    total_uncompressed_size: int
    compression: str
    physical_type: str


def _even_lists(footer: Footer, group: int, column: str, run: Run, rows: int) -> pa.Array | None:
    """Returns the `rows` rows of a run of a column with one leaf, if they are lists of one length."""
    kind = footer.written_type(column)
    (chunk,) = footer.chunks(group, [column])
    part = _PartOfChunk(run.values, chunk.total_uncompressed_size, chunk.compression, chunk.physical_type)
    if run.starts_inside_row or not even_lists.may_suit(kind, part, rows):
        return None
    return even_lists.read([run.dictionary, run.pages], footer, column, part, rows)


def read_slice(
    footer: Footer, group: int, runs: np.ndarray, rows: int, columns: Sequence[str], one_unit: Collection[str]
) -> dict[str, pa.Array]:
    """Reads some columns of a slice of `rows` rows. `runs` has an entry for each leaf of the file."""
    leaves = footer.leaves(columns)
    source = Fetched(footer.file, slice_spans(runs[leaves]))
    loaded = {
        leaf: _load(source, runs[leaf], chunk.total_uncompressed_size, chunk.num_values)
        for leaf, chunk in zip(leaves, footer.chunks(group, columns), strict=True)
    }

    def decode(names: Sequence[str], int96_unit: str) -> dict[str, pa.Array]:
        wanted = footer.leaves(names)
        # With room for one row more, a run that has too many shows it.
        file = RunFile(footer, {leaf: loaded[leaf] for leaf in wanted}, int(runs["rows"][wanted].max()) + 1)
        others = [name for name in names if name not in footer.numbers]
        arrays = file.read([leaf for name in others for leaf in footer.dictionary_leaves(group, name)], int96_unit)
        arrays = {leaf: _trimmed(array, runs[leaf], rows) for leaf, array in arrays.items()}
        return {name: _assembled(footer.type(name), [arrays[leaf] for leaf in footer.leaves([name])]) for name in names}

    lists = {}
    for name in itertools.filterfalse(footer.numbers.__contains__, columns):
        leaf, *others = footer.leaves([name])
        array = None if others else _even_lists(footer, group, name, loaded[leaf], int(runs[leaf]["rows"]))
        if array is not None:
            lists[name] = _trimmed(array, runs[leaf], rows)
    rest = [name for name in columns if name not in lists]
    return lists | int96.with_exact_times(decode, rest, footer.with_int96, one_unit)
