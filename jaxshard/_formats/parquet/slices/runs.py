"""Decoding runs of pages. pyarrow reads only whole row groups, so it is handed them as a small file with one."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from jaxshard._formats.parquet import thrift
from jaxshard._formats.parquet.footer import Footer, batch_rows, one_array
from jaxshard._formats.parquet.slices import headers

# By their numbers in parquet.thrift. Where Hadoop's LZ4 is due, pyarrow takes the raw form too.
_CODECS = {1: "snappy", 2: "gzip", 4: "brotli", 5: "lz4_raw", 6: "zstd", 7: "lz4_raw"}


class Run(NamedTuple):
    dictionary: bytes  # The page, if the run needs it.
    pages: bytes
    values: int  # Nulls and empty lists included.
    codec: int
    starts_inside_row: bool


def _levels(level: int, highest: int) -> bytes:
    """One level in a version 1 page: the length of what follows, and a repeat of one."""
    repeat = b"\x02" + level.to_bytes(-(-highest.bit_length() // 8), "little")
    return len(repeat).to_bytes(4, "little") + repeat


def _has_entries(dictionary: bytes) -> bool:
    return bool(dictionary and thrift.Reader(dictionary).read(headers.PageHeader).num_values)


def _row_start(column: Any, run: Run) -> bytes:
    """A made-up page that starts a row with one value, since pyarrow refuses a run that starts inside a row."""
    if _has_entries(run.dictionary):
        encoding = headers.RLE_DICTIONARY
        value = b"\x01\x02\x00"  # Indices of one bit, and a repeat of one 0.
    else:
        encoding = headers.PLAIN
        value = b"\x01\0\0\0\0" if column.physical_type == "BYTE_ARRAY" else bytes(max(column.length, 12))
    deepest = column.max_definition_level
    body = _levels(0, column.max_repetition_level) + _levels(deepest, deepest) + value
    stored = pa.compress(body, _CODECS[run.codec], asbytes=True) if run.codec else body
    details = headers.DataPageHeader(
        num_values=1, encoding=encoding, definition_level_encoding=headers.RLE, repetition_level_encoding=headers.RLE
    )
    header = headers.PageHeader(
        type=headers.DATA_PAGE,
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
        # Those of other leaves are never read.
        chunks = [headers.bare_chunk("BOOLEAN", 0, 0, 0, 0)] * footer.metadata.num_columns
        pieces = [b"PAR1"]
        offset = len(pieces[0])
        for leaf, run in runs.items():
            column = footer.metadata.schema.column(leaf)
            pages = [run.dictionary, _row_start(column, run) if run.starts_inside_row else b"", run.pages]
            size = sum(map(len, pages))
            values = run.values + run.starts_inside_row
            chunks[leaf] = headers.bare_chunk(column.physical_type, run.codec, values, offset, size)
            pieces += pages
            offset += size
        group = headers.RowGroup(columns=chunks, total_byte_size=offset, num_rows=most_rows)
        tail = thrift.encode_tail(footer.metadata.created_by)
        self._data = b"".join([*pieces, thrift.join_footer(footer.head, 1, thrift.encode(group), tail)])

    def read(self, dictionaries: Collection[int], int96_unit: str = "ns") -> dict[int, pa.Array]:
        """By leaf, the rows of its run, in the leaf's column but without that column's other leaves.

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
        arrays = {}
        for leaf, run in self._runs.items():
            rows = self._most_rows if leaf in shared else batch_rows(self._most_rows, run.values)
            batches = reader.iter_batches(rows, [0], [leaf], use_threads=False)
            arrays[leaf] = one_array(pa.Table.from_batches(batches).column(0))
        return arrays
