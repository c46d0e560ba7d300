"""A Parquet file's footer, and reading a row group through it."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from jaxshard._formats.columnar import nested, schema
from jaxshard._formats.columnar.table import Table
from jaxshard._formats.files import blame
from jaxshard._formats.parquet import even_lists, int96, thrift
from jaxshard._formats.parquet.fetched import Fetched
from jaxshard._storage.file import File

_BATCH_VALUES = 1 << 18
# pyarrow decodes into up to twice the room that it needs, and keeps that. So a long column of numbers is decoded alone
# and copied, which costs little while it is in the processor's cache.
_ROWS_ALONE = 1 << 15
_FILE_BYTES = 4 << 10  # Nested values of this mean size are images or the like, which seldom repeat.

Decode = Callable[[Sequence[str], str], dict[str, pa.Array]]  # From columns, and the unit for INT96.


def batch_rows(rows: int, values: int) -> int:
    """How many rows to decode at once. Long lists decode a third faster in pieces that fit the processor's cache."""
    return -(-rows * _BATCH_VALUES // values) if values > max(8 * rows, 2 * _BATCH_VALUES) else rows


def one_array(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


class Footer:
    """Parsed. It may list only some of the file's row groups, from `first_group` on.

    A column has one or more *leaves*, which are Parquet's own flat columns. A *chunk* is a leaf's part of a row group.
    In a `table`, columns go by their present names, and those that were dropped are left out.
    """

    def __init__(self, file: File, data: bytes, table: Table | None, first_group: int = 0) -> None:
        self.file = file
        self.size = len(data)
        self._data = data
        self._first_group = first_group
        self._types: dict[str, pa.DataType] = {}
        self._leaves: dict[str, list[int]] = {}
        self._with_int96: set[str] = set()
        with blame(f"The footer of {file.name}"):
            self.metadata = pq.read_metadata(pa.BufferReader(data))
            opened = pq.ParquetFile(
                Fetched(file), metadata=self.metadata, pre_buffer=False, coerce_int96_timestamp_unit="us"
            )
            self.schema = opened.schema_arrow
            names = {field.name: table.column_name(field) for field in self.schema} if table else {}
            for leaf, path in enumerate(opened.reader.column_paths):
                if (name := names.get(path[0], path[0])) is not None:
                    self._leaves.setdefault(name, []).append(leaf)
                    if self.metadata.schema.column(leaf).physical_type == "INT96":
                        self._with_int96.add(name)
            if table:
                kept = [field for field in self.schema if names[field.name] is not None]
                self.schema = pa.schema(field.with_name(names[field.name]) for field in kept)

    @functools.cached_property
    def head(self) -> bytes:
        """Its bytes up to the row groups."""
        return thrift.footer_head(self._data)

    def _row_group(self, group: int) -> Any:
        return self.metadata.row_group(group - self._first_group)

    def rows(self, group: int) -> int:
        return max(int(self._row_group(group).num_rows), 0)

    def type(self, column: str) -> pa.DataType:
        """Its plain type."""
        if column not in self._types:
            self._types[column] = schema.plain(self._written_type(column))
        return self._types[column]

    def _written_type(self, column: str) -> pa.DataType:
        return self.schema.field(self.schema.get_all_field_indices(column)[0]).type

    def leaves(self, columns: Sequence[str]) -> list[int]:
        return [leaf for name in columns for leaf in self._leaves.get(name, ())]

    def chunks(self, group: int, columns: Sequence[str]) -> list[Any]:
        """The metadata of each of their leaves in a row group."""
        return list(map(self._row_group(group).column, self.leaves(columns)))

    def spans(self, group: int, columns: Sequence[str]) -> list[thrift.Span]:
        """The parts of the file that hold these columns."""
        spans = []
        for chunk in self.chunks(group, columns):
            start = min((at for at in (chunk.data_page_offset, chunk.dictionary_page_offset) if at), default=0)
            spans.append((start, start + chunk.total_compressed_size))
        return spans

    def dictionary_leaves(self, group: int, column: str) -> list[int]:
        """Those to read as dictionaries, since a string that many rows share would otherwise be copied for each."""
        kind = self.type(column)
        found = []
        for leaf, leaf_type in zip(self._leaves[column], nested.leaf_types(kind), strict=False):
            if schema.is_text(leaf_type):
                chunk = self._row_group(group).column(leaf)
                encodings = " ".join(chunk.encodings)
                files = not schema.is_text(kind) and chunk.total_uncompressed_size > _FILE_BYTES * chunk.num_values
                if "DICTIONARY" in encodings and "DELTA" not in encodings and not files:
                    found.append(leaf)
        return found

    def all_null(self, column: str) -> bool:
        if column not in self._leaves:
            return True
        groups = range(self.metadata.num_row_groups)
        return not pa.types.is_nested(self.type(column)) and all(
            not chunk.num_values or (chunk.statistics and chunk.statistics.null_count == chunk.num_values)
            for group in groups
            for chunk in self.chunks(group, [column])
        )

    def null_count(self, column: str) -> int | None:
        """The rows in which a column is null, if the statistics tell."""
        is_nested = pa.types.is_nested(nested.storage(self.type(column)))
        total = 0
        for group in filter(self.rows, range(self.metadata.num_row_groups)):
            by_leaf = [chunk.statistics for chunk in self.chunks(group, [column])]
            least = min((each.null_count for each in by_leaf if each and each.has_null_count), default=None)
            if least is None or (least and is_nested):  # A leaf also counts empty lists, and nulls inside.
                return None
            total += least
        return total

    def with_exact_times(
        self, decode: Decode, columns: Sequence[str], one_unit: Collection[str]
    ) -> dict[str, pa.Array]:
        """Decodes the columns, and those with INT96 times once more, as `int96.exact` needs."""
        arrays = decode(columns, "ns") if columns else {}
        if times := [name for name in columns if name in self._with_int96]:
            for name, coarse in decode(times, "ms").items():
                arrays[name] = int96.exact(arrays[name], coarse, name in one_unit)
        return arrays

    def read(self, group: int, columns: Sequence[str], one_unit: Collection[str]) -> dict[str, pa.Array]:
        """Some columns of a row group."""
        source = Fetched(self.file, self.spans(group, columns))
        return self.with_exact_times(functools.partial(self._decode, source, group), columns, one_unit)

    def _even_lists(self, source: Fetched, group: int, column: str) -> pa.Array | None:
        kind = self._written_type(column)
        chunk, *others = self.chunks(group, [column])
        rows = self.rows(group)
        if others or not even_lists.may_suit(kind, chunk, rows):
            return None
        ((start, stop),) = self.spans(group, [column])
        if not 0 < start < stop <= self.file.size:
            return None
        deepest = self.metadata.schema.column(self._leaves[column][0]).max_definition_level
        return even_lists.read(source.between(start, stop), kind, chunk, rows, deepest)

    def _nested_alone(self, source: Fetched, reader: Any, group: int, column: str) -> pa.Array | None:
        """A nested column, as even lists or in batches of rows. None if neither would be faster."""
        if (lists := self._even_lists(source, group, column)) is not None:
            return lists
        rows = self.rows(group)
        step = batch_rows(rows, max(chunk.num_values for chunk in self.chunks(group, [column])))
        if step >= rows:
            return None
        batches = reader.iter_batches(step, [group - self._first_group], self._leaves[column], use_threads=False)
        return one_array(pa.Table.from_batches(batches).column(0))

    def _decode(self, source: Fetched, group: int, columns: Sequence[str], int96_unit: str) -> dict[str, pa.Array]:
        """Each column that has a faster way of its own, and then the rest together."""
        dictionaries = {name: self.dictionary_leaves(group, name) for name in columns}
        # A reader of its own, since one that threads share crashes.
        reader = pq.ParquetFile(
            source,
            metadata=self.metadata,
            pre_buffer=False,
            read_dictionary=[leaf for leaves in dictionaries.values() for leaf in leaves] or None,
            coerce_int96_timestamp_unit=int96_unit,
            page_checksum_verification=True,
        ).reader
        listed = group - self._first_group
        rows = self.rows(group)
        arrays = {}
        for name in columns:
            if nested.child_fields(self.type(name)) and not dictionaries[name]:
                if (array := self._nested_alone(source, reader, group, name)) is not None:
                    arrays[name] = array
            elif schema.is_number(self.type(name)) and rows >= _ROWS_ALONE:
                table = reader.read_row_group(listed, column_indices=self._leaves[name], use_threads=False)
                arrays[name] = pa.concat_arrays(table.column(0).chunks)
        if rest := [name for name in columns if name not in arrays]:
            table = reader.read_row_group(listed, column_indices=self.leaves(rest), use_threads=False)
            arrays.update(zip(rest, map(one_array, table.columns), strict=True))
        for array in arrays.values():
            if len(array) != rows:
                raise ValueError(f"it holds {len(array):,} rows where the footer says {rows:,}")
        return arrays
