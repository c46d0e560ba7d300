"""Fetches and parses a Parquet file's footer."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jaxshard._common.errors import Error, blame
from jaxshard._formats.columnar import schema
from jaxshard._formats.columnar.table import Table
from jaxshard._formats.parquet import footer_check, thrift
from jaxshard._formats.parquet.fetched import Fetched
from jaxshard._storage.compression import is_compressed
from jaxshard._storage.file import File

MAX_FOOTER = 256 << 20
# What the first file of a folder starts with until `js.write` has finished it. It is stored, so it must never change.
UNFINISHED = b"This folder is unfinished: jaxshard is writing it, or was stopped.\n"
_FILE_BYTES = 4 << 10  # Nested values of this mean size are images or the like, which seldom repeat.


def fetch_footer(file: File) -> bytes:
    """Returns the footer and the eight bytes after it."""
    tail = file.read(max(file.size - (64 << 10), 0), 64 << 10)
    if tail.endswith(b"PARE"):
        raise Error(f"{file.name} is encrypted, which jaxshard does not support.")
    size = int.from_bytes(tail[-8:-4], "little") + 8
    if not tail.endswith(b"PAR1") or size > file.size:
        if file.read(0, len(UNFINISHED)) == UNFINISHED:
            raise Error(
                f"The folder of {file.name} is unfinished: js.write is at work on it, or was stopped. "
                "Wait for it, or run the same write again to carry on."
            )
        if is_compressed(file.read(0, 8)):
            raise Error(f"{file.name} is compressed as a whole, and Parquet is read in place. Unpack it.")
        raise Error(f"{file.name} is cut short or is not a Parquet file. Fetch it again, or leave it out.")
    if size > MAX_FOOTER:
        raise Error(f"The footer of {file.name} has {size:,} bytes; the limit is {MAX_FOOTER:,}. Write smaller files.")
    return (file.read(file.size - size, size - len(tail)) + tail)[-size:]


class Footer:
    """A parsed footer. It may list only some of the file's row groups, from `first_group` on.

    A column has one or more *leaves*, which are Parquet's own flat columns. A *chunk* is a leaf's part of a row group.
    In a `table`, columns go by their present names, and those that were dropped are left out.

    A whole footer is checked, unless it comes with the `faults` that an earlier check of the same bytes found.
    """

    def __init__(
        self, file: File, data: bytes, table: Table | None, faults: dict[int, str] | None = None, first_group: int = 0
    ) -> None:
        self.file = file
        self.size = len(data)
        self._data = data
        self._first_group = first_group
        self._table = table
        self._types: dict[str, pa.DataType] = {}
        self._leaves: dict[str, list[int]] = {}
        self.with_int96: set[str] = set()
        with blame(f"The footer of {file.name}"):
            self.metadata = pq.read_metadata(pa.BufferReader(data))
            opened = pq.ParquetFile(
                Fetched(file), metadata=self.metadata, pre_buffer=False, coerce_int96_timestamp_unit="us"
            )
            self._written = opened.schema_arrow
            names = {field.name: table.column_name(field) for field in self._written} if table else {}
            for leaf, path in enumerate(opened.reader.column_paths):
                if (name := names.get(path[0], path[0])) is not None:
                    self._leaves.setdefault(name, []).append(leaf)
                    if self.metadata.schema.column(leaf).physical_type == "INT96":
                        self.with_int96.add(name)
            if table:
                kept = [field for field in self._written if names[field.name] is not None]
                self._written = pa.schema(field.with_name(names[field.name]) for field in kept)
            self.faults = footer_check.check(file.name, data, self.metadata) if faults is None else faults

    @functools.cached_property
    def schema(self) -> pa.Schema:
        """The columns as `updated` gives them."""
        fields = self._written
        for number, field in enumerate(fields) if self._table else ():
            if self._outdated(field.name):
                fields = fields.set(number, field.with_type(self.updated(field.name, pa.nulls(0, field.type)).type))
        return fields

    def _outdated(self, column: str) -> bool:
        if not self._table or column in self.numbers or column not in self._table.types:
            return False
        return self._table.is_outdated(self.written_type(column), self._table.types[column], [column])

    def updated(self, column: str, array: pa.Array) -> pa.Array:
        """Returns a column's values with the fields that its table now has in its structs."""
        if not self._table or not self._outdated(column):
            return array
        return self._table.updated(array, self.written_type(column), self._table.types[column], [column])

    @functools.cached_property
    def head(self) -> bytes:
        """The footer's bytes up to the row groups."""
        return thrift.footer_head(self._data)

    @functools.cached_property
    def _group_spans(self) -> list[thrift.Span]:
        return thrift.footer_layout(self._data).groups

    def stored_group(self, group: int) -> thrift.RowGroup:
        """Returns a row group's metadata as it is stored, with the fields that pyarrow does not show."""
        return thrift.Reader(self._data, self._group_spans[self.place_of(group)][0]).read(thrift.RowGroup)

    def place_of(self, group: int) -> int:
        """Returns a row group's number among those that this footer lists."""
        return group - self._first_group

    def _row_group(self, group: int) -> Any:
        return self.metadata.row_group(self.place_of(group))

    def rows(self, group: int) -> int:
        return int(self._row_group(group).num_rows)

    def type(self, column: str) -> pa.DataType:
        """Returns a column's plain type."""
        if column not in self._types:
            self._types[column] = schema.plain(self.written_type(column))
        return self._types[column]

    @functools.cached_property
    def numbers(self) -> frozenset[str]:
        """The columns that hold one number a row. A wide table has many, and they need none of the others' care."""
        return frozenset(field.name for field in self._written if schema.is_number(field.type))

    @functools.cached_property
    def number_leaves(self) -> frozenset[int]:
        return frozenset(
            leaves[0] for name, leaves in self._leaves.items() if name in self.numbers and len(leaves) == 1
        )

    def written_type(self, column: str) -> pa.DataType:
        return self._written.field(self._written.get_all_field_indices(column)[0]).type

    def values_per_row(self, leaf: int) -> int | None:
        """Returns how many values a leaf has in a row without nulls, if all the lists around it have a fixed size."""
        name = next((name for name, leaves in self._leaves.items() if leaves == [leaf]), None)
        if name is None:
            return None
        lengths, inner = schema.nesting(self.type(name))
        return None if None in lengths or schema.child_fields(inner) else math.prod(filter(None, lengths))

    def leaves(self, columns: Sequence[str]) -> list[int]:
        """Returns these columns' leaves. Refuses those whose metadata pyarrow must not be asked for."""
        leaves = [leaf for name in columns for leaf in self._leaves.get(name, ())]
        if self.faults and (faulty := self.faults.keys() & leaves):
            raise Error(self.faults[min(faulty)])
        return leaves

    def chunks(self, group: int, columns: Sequence[str]) -> list[Any]:
        """Returns the metadata of each of these columns' leaves in a row group that has rows."""
        return list(map(self._row_group(group).column, self.leaves(columns)))

    def spans(self, group: int, columns: Sequence[str]) -> list[thrift.Span]:
        """Returns the parts of the file that hold these columns."""
        spans = []
        for chunk in self.chunks(group, columns):
            data, dictionary = chunk.data_page_offset, chunk.dictionary_page_offset
            start = min(data, dictionary) if data and dictionary else data or dictionary or 0
            spans.append((start, start + chunk.total_compressed_size))
        return spans

    def dictionary_leaves(self, group: int, column: str) -> list[int]:
        """Returns the leaves to read as dictionaries, so that a string that many rows share is not copied for each."""
        kind = self.type(column)
        found = []
        for leaf, leaf_type in zip(self.leaves([column]), schema.leaf_types(kind), strict=False):
            if schema.is_text(leaf_type):
                chunk = self._row_group(group).column(leaf)
                encodings = " ".join(chunk.encodings)
                files = not schema.is_text(kind) and chunk.total_uncompressed_size > _FILE_BYTES * chunk.num_values
                if "DICTIONARY" in encodings and "DELTA" not in encodings and not files:
                    found.append(leaf)
        return found

    @functools.cached_property
    def _nulls(self) -> np.ndarray:
        """The nulls by row group and leaf, or -1 where the statistics do not tell. The footer must be whole."""
        nulls = np.zeros((self.metadata.num_row_groups, self.metadata.num_columns), np.int64)
        with blame(f"The footer of {self.file.name}"):
            for group in filter(self.rows, range(len(nulls))):
                nulls[group] = [chunk.null_count for chunk in self.stored_group(group).columns]
        return nulls

    def all_null(self, column: str) -> bool:
        if column not in self._leaves:
            return True
        if pa.types.is_nested(self.type(column)):
            return False
        rows = list(map(self.rows, range(self.metadata.num_row_groups)))
        return all(nulls == rows for nulls in self._nulls[:, self._leaves[column]].T.tolist())

    def null_count(self, column: str) -> int | None:
        """Returns the number of rows in which a column is null, if the statistics tell."""
        is_nested = pa.types.is_nested(schema.storage(self.type(column)))
        total = 0
        for by_leaf in self._nulls[:, self._leaves[column]].tolist():
            least = min((nulls for nulls in by_leaf if nulls >= 0), default=None)
            if least is None or (least and is_nested):  # A leaf also counts empty lists, and nulls inside.
                return None
            total += least
        return total
