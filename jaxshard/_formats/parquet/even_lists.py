"""Reads lists of numbers that all have one length, as tokens and embeddings do, by a short cut to the same values.

Beside each value, Parquet stores two *levels*, which say whether it starts a row and whether it is null. pyarrow spends
more time on those than on the values. Where their bytes are exactly those of even lists without nulls, they are cut
off, and pyarrow is handed the values as a small file of one flat column. Anything else is read the plain way, which
also finds the right error.
"""

import contextlib
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from jaxshard._formats.parquet import thrift
from jaxshard._formats.parquet.fetched import joined
from jaxshard._formats.parquet.footer import Footer

_LEAST_LENGTH = 16  # The levels of shorter lists are packed across rows.
_LEAST_VALUES = 1 << 17  # In a chunk. With fewer, the Python here costs more than their levels do.
_HEADER_BYTES = 1 << 10
_CODECS = {"UNCOMPRESSED": 0, "SNAPPY": 1, "GZIP": 2, "BROTLI": 4, "ZSTD": 6}  # As in parquet.thrift.
_TYPES = {"INT32", "INT64", "FLOAT", "DOUBLE"}
_REQUIRED = 0

_HeaderAndBody = tuple[thrift.PageHeader, memoryview]


class _Uneven(Exception):
    """The pages are not as the short cut needs them."""


def _varint(number: int) -> bytes:
    """Encodes a number in groups of seven bits, the lowest first."""
    *lower, highest = (number >> shift & 0x7F for shift in range(0, number.bit_length(), 7))
    return bytes([*(group | 0x80 for group in lower), highest])


def _repeat(level: int, count: int) -> bytes:
    return _varint(2 * count) + bytes([level])


def _levels(values: int, length: int, deepest: int) -> list[bytes]:
    """Returns the repetition and definition levels of a page of whole rows, as Arrow and Java encode them."""
    rows, left_over = divmod(values, length)
    if left_over or not rows:
        raise _Uneven
    first_eight = b"\x03\xfe"  # One group of bits: a 0, which starts a row, and seven 1s.
    return [(first_eight + _repeat(1, length - 8)) * rows, _repeat(deepest, values)]


def _pages(data: memoryview, chunk: Any) -> Iterator[_HeaderAndBody]:
    while data:
        reader = thrift.Reader(bytes(data[:_HEADER_BYTES]))
        header = thrift.read_page_header(reader, chunk.total_uncompressed_size, chunk.num_values)
        stop = reader.position + header.compressed_page_size
        stored = data[reader.position : stop]
        if stop > len(data) or (header.crc is not None and header.crc % 2**32 != zlib.crc32(stored)):
            raise _Uneven
        yield header, stored
        data = data[stop:]


def _after(start: bytes, data: memoryview) -> memoryview:
    if bytes(data[: len(start)]) != start:
        raise _Uneven
    return data[len(start) :]


def _decompressed(stored: memoryview, size: int, codec: str) -> memoryview:
    """Returns exactly `size` bytes. With the other codecs, pyarrow does not tell whether they gave fewer."""
    if codec == "UNCOMPRESSED" and len(stored) == size:
        return stored
    if codec == "ZSTD" or (codec == "SNAPPY" and _after(_varint(size), stored)):
        return memoryview(pa.decompress(stored, size, codec)).cast("B")
    raise _Uneven


def _without_levels(header: thrift.PageHeader, stored: memoryview, levels: list[bytes], codec: str) -> _HeaderAndBody:
    """Cuts off a page's levels. Version 1 compresses them with the values, and version 2 puts them before."""
    details: Any = header.details
    size = header.uncompressed_page_size
    if header.type == thrift.DATA_PAGE:
        if not details.repetition_level_encoding == details.definition_level_encoding == thrift.RLE:
            raise _Uneven
        start = b"".join(len(each).to_bytes(4, "little") + each for each in levels)
        body = _after(start, _decompressed(stored, size, codec))
        is_compressed = False
    else:
        if [details.repetition_levels_byte_length, details.definition_levels_byte_length] != list(map(len, levels)):
            raise _Uneven
        start = b"".join(levels)
        body = _after(start, stored)
        is_compressed = details.is_compressed is not False
    flat = thrift.DataPageHeaderV2(
        num_values=header.num_values,
        num_nulls=0,
        num_rows=header.num_values,
        encoding=details.encoding,
        definition_levels_byte_length=0,
        repetition_levels_byte_length=0,
        is_compressed=is_compressed,
    )
    sizes = {"uncompressed_page_size": size - len(start), "compressed_page_size": len(body)}
    return thrift.PageHeader(type=thrift.DATA_PAGE_V2, data_page_header_v2=flat, **sizes), body


def _flat_pages(pages: list[_HeaderAndBody], chunk: Any, length: int, deepest: int) -> Iterator[bytes | memoryview]:
    """Yields the headers and bodies of the same pages, without levels."""
    values = 0
    for header, body in pages:
        if header.is_data:
            values += header.num_values
            levels = _levels(header.num_values, length, deepest)
            header, body = _without_levels(header, body, levels, chunk.compression)
        yield thrift.encode(header)
        yield body
    if values != chunk.num_values:
        raise _Uneven


def _flat_writer(pages: list[_HeaderAndBody], created_by: str) -> bytes | None:
    """Returns the writer that the flat file names.

    Arrow before 3.0 marked compressed pages of version 2 as uncompressed, and pyarrow makes up for that by the writer's
    name. So the name goes with such pages, and not with those of version 1, which are decompressed here.
    """
    types = {header.type for header, _ in pages if header.is_data}
    if len(types) > 1:
        raise _Uneven
    return created_by.encode() if thrift.DATA_PAGE_V2 in types else None


def _flat_file(pages: list[bytes | memoryview], chunk: Any, created_by: bytes | None) -> pa.Buffer:
    kind = thrift.TYPES.index(chunk.physical_type)
    size = sum(map(len, pages))
    column = thrift.bare_chunk(chunk.physical_type, _CODECS[chunk.compression], chunk.num_values, offset=4, size=size)
    metadata = thrift.FileMetaData(
        version=1,
        schema=[
            thrift.SchemaElement(name=b"schema", num_children=1),
            thrift.SchemaElement(type=kind, repetition_type=_REQUIRED, name=b"values"),
        ],
        num_rows=chunk.num_values,
        row_groups=[thrift.RowGroup(columns=[column], total_byte_size=size, num_rows=chunk.num_values)],
        created_by=created_by,
    )
    footer = thrift.encode(metadata)
    return joined([b"PAR1", *pages, footer, len(footer).to_bytes(4, "little"), b"PAR1"])


def may_suit(kind: pa.DataType, chunk: Any, rows: int) -> bool:
    """Returns whether the short cut may work, judged by a column's Arrow type and the metadata of its first chunk."""
    kind = getattr(kind, "storage_type", kind)
    if not (pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)):
        return False
    numbers = pa.types.is_integer(kind.value_type) or pa.types.is_floating(kind.value_type)
    known = chunk.physical_type in _TYPES and chunk.compression in _CODECS
    enough = chunk.num_values >= max(_LEAST_VALUES, _LEAST_LENGTH * rows)
    return bool(numbers and known and enough and rows and chunk.num_values % rows == 0)


def read(parts: Sequence[bytes | memoryview], footer: Footer, column: str, chunk: Any, rows: int) -> pa.Array | None:
    """Returns the lists in the pages of a column's only chunk, which lie in these parts; or None."""
    kind = footer.written_type(column)
    deepest = footer.metadata.schema.column(footer.leaves([column])[0]).max_definition_level  # That of a number.
    length = chunk.num_values // rows
    with contextlib.suppress(Exception):
        pages = [page for part in parts for page in _pages(memoryview(part), chunk)]
        writer = _flat_writer(pages, footer.metadata.created_by)
        file = _flat_file(list(_flat_pages(pages, chunk, length, deepest)), chunk, writer)
        table = pq.ParquetFile(pa.BufferReader(file), pre_buffer=False).reader.read_row_group(0, use_threads=False)
        (values,) = table.column(0).chunks
        # Unsigned and narrow integers are stored in signed and wider ones.
        values = values.cast(getattr(kind, "storage_type", kind).value_type, safe=False)
        if len(values) == chunk.num_values:
            return pa.FixedSizeListArray.from_arrays(values, length).cast(kind)
    return None
