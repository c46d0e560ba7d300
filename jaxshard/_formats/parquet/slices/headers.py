"""Page headers, the offset index and the metadata of chunks, as parquet.thrift defines them."""

from typing import ClassVar

from thrift.Thrift import TType

from jaxshard._formats.parquet.thrift import Fields, Reader, Struct

TYPES = ["BOOLEAN", "INT32", "INT64", "INT96", "FLOAT", "DOUBLE", "BYTE_ARRAY", "FIXED_LEN_BYTE_ARRAY"]

DATA_PAGE = 0
DICTIONARY_PAGE = 2
DATA_PAGE_V2 = 3

PLAIN = 0
PLAIN_DICTIONARY = 2
RLE = 3
RLE_DICTIONARY = 8
DICTIONARY_ENCODINGS = (PLAIN_DICTIONARY, RLE_DICTIONARY)


class DataPageHeader(Struct):
    FIELDS: ClassVar[Fields] = {
        1: ("num_values", TType.I32),
        2: ("encoding", TType.I32),
        3: ("definition_level_encoding", TType.I32),
        4: ("repetition_level_encoding", TType.I32),
    }


class DataPageHeaderV2(Struct):
    FIELDS: ClassVar[Fields] = {
        1: ("num_values", TType.I32),
        2: ("num_nulls", TType.I32),
        3: ("num_rows", TType.I32),
        4: ("encoding", TType.I32),
        5: ("definition_levels_byte_length", TType.I32),
        6: ("repetition_levels_byte_length", TType.I32),
        7: ("is_compressed", TType.BOOL),
    }


class DictionaryPageHeader(Struct):
    FIELDS: ClassVar[Fields] = {1: ("num_values", TType.I32), 2: ("encoding", TType.I32)}


class PageHeader(Struct):
    FIELDS: ClassVar[Fields] = {
        1: ("type", TType.I32),
        2: ("uncompressed_page_size", TType.I32),
        3: ("compressed_page_size", TType.I32),
        4: ("crc", TType.I32),
        5: ("data_page_header", DataPageHeader),
        7: ("dictionary_page_header", DictionaryPageHeader),
        8: ("data_page_header_v2", DataPageHeaderV2),
    }

    @property
    def is_data(self) -> bool:
        return self.type in (DATA_PAGE, DATA_PAGE_V2)

    @property
    def details(self) -> Struct | None:
        """The header for its type of page."""
        by_type = {
            DATA_PAGE: self.data_page_header,
            DICTIONARY_PAGE: self.dictionary_page_header,
            DATA_PAGE_V2: self.data_page_header_v2,
        }
        return by_type.get(self.type)

    @property
    def num_values(self) -> int:
        return int(self.details.num_values) if self.details else 0

    @property
    def uses_dictionary(self) -> bool:
        return bool(self.is_data and self.details and self.details.encoding in DICTIONARY_ENCODINGS)


class PageLocation(Struct):
    FIELDS: ClassVar[Fields] = {
        1: ("offset", TType.I64),
        2: ("compressed_page_size", TType.I32),
        3: ("first_row_index", TType.I64),
    }


class OffsetIndex(Struct):
    FIELDS: ClassVar[Fields] = {1: ("page_locations", [PageLocation])}


class PageEncodingStats(Struct):
    FIELDS: ClassVar[Fields] = {1: ("page_type", TType.I32), 2: ("encoding", TType.I32), 3: ("count", TType.I32)}


class ColumnMetaData(Struct):
    FIELDS: ClassVar[Fields] = {
        1: ("type", TType.I32),
        2: ("encodings", [TType.I32]),
        3: ("path_in_schema", [TType.STRING]),
        4: ("codec", TType.I32),
        5: ("num_values", TType.I64),
        6: ("total_uncompressed_size", TType.I64),
        7: ("total_compressed_size", TType.I64),
        9: ("data_page_offset", TType.I64),
        11: ("dictionary_page_offset", TType.I64),
        13: ("encoding_stats", [PageEncodingStats]),
    }


class ColumnChunk(Struct):
    FIELDS: ClassVar[Fields] = {
        2: ("file_offset", TType.I64),
        3: ("meta_data", ColumnMetaData),
        4: ("offset_index_offset", TType.I64),
        5: ("offset_index_length", TType.I32),
    }


class RowGroup(Struct):
    FIELDS: ClassVar[Fields] = {
        1: ("columns", [ColumnChunk]),
        2: ("total_byte_size", TType.I64),
        3: ("num_rows", TType.I64),
    }


class SchemaElement(Struct):
    FIELDS: ClassVar[Fields] = {
        1: ("type", TType.I32),
        3: ("repetition_type", TType.I32),
        4: ("name", TType.STRING),
        5: ("num_children", TType.I32),
    }


class FileMetaData(Struct):
    FIELDS: ClassVar[Fields] = {
        1: ("version", TType.I32),
        2: ("schema", [SchemaElement]),
        3: ("num_rows", TType.I64),
        4: ("row_groups", [RowGroup]),
    }


def bare_chunk(physical_type: str, codec: int, values: int, offset: int, size: int) -> ColumnChunk:
    """The least metadata with which pyarrow reads some pages."""
    metadata = ColumnMetaData(
        type=TYPES.index(physical_type),
        encodings=[],
        path_in_schema=[],
        codec=codec,
        num_values=values,
        total_uncompressed_size=size,
        total_compressed_size=size,
        data_page_offset=offset,
    )
    return ColumnChunk(file_offset=0, meta_data=metadata)


def read_page_header(reader: Reader, chunk_bytes: int, chunk_values: int) -> PageHeader:
    """The next header. It must claim no more than the footer gives its whole chunk, uncompressed."""
    header = reader.read(PageHeader)
    sizes = header.compressed_page_size, header.uncompressed_page_size
    lacks_count = header.is_data and (header.details is None or header.details.num_values is None)
    if header.type is None or None in sizes or lacks_count or min(*sizes, header.num_values) < 0:
        raise ValueError("a page header is damaged")
    if header.uncompressed_page_size > chunk_bytes or (header.is_data and header.num_values > chunk_values):
        raise ValueError("a page header claims more than its whole column has")
    return header
