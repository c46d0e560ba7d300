"""Checks that a footer agrees with itself, before pyarrow's accessors see it.

pyarrow parses a footer safely, but `RowGroupMetaData.column` and `ColumnChunkMetaData.statistics` let C++ exceptions
through, which end the process. So what the first would throw on is found here, and the second is never called.

pyarrow ignores the type that a list states, whereas the Thrift library skips the list by it. If that type is damaged,
the library loses its place and would miss faults. It then lacks a field that pyarrow requires, or counts other rows.
"""

from collections.abc import Iterable
from typing import Any, ClassVar

from thrift.protocol.TBase import TFrozenBase
from thrift.Thrift import TType

from jaxshard._common.errors import Error
from jaxshard._formats.parquet import thrift

_BYTE_ARRAY = thrift.TYPES.index("BYTE_ARRAY")

# A chunk's physical type, the lengths of its two histograms of levels or 0, and whether it counts bytes of strings.
_Outline = tuple[int | None, int, int, bool]
_ENCRYPTED: _Outline = -1, -1, -1, False


class _Lean(thrift.Struct):
    """A struct that is only read. A footer has several for each chunk, so they are made without running Python."""

    __init__ = object.__init__


class _SizeStatistics(_Lean):
    FIELDS: ClassVar[thrift.Fields] = {
        1: ("unencoded_byte_array_data_bytes", TType.I64),
        2: ("repetition_level_histogram", [TType.I64]),
        3: ("definition_level_histogram", [TType.I64]),
    }


class _ColumnMetaData(_Lean):
    FIELDS: ClassVar[thrift.Fields] = {
        1: ("type", TType.I32),
        4: ("codec", TType.I32),
        9: ("data_page_offset", TType.I64),
        16: ("size_statistics", _SizeStatistics),
    }


class _ColumnChunk(thrift.Struct, TFrozenBase):
    """Keeps only an outline of its fields, or else garbage collection would be the main cost of the check.

    The library hands a frozen struct's fields to its constructor.
    """

    FIELDS: ClassVar[thrift.Fields] = {3: ("meta_data", _ColumnMetaData), 8: ("crypto_metadata", _Lean)}

    def __init__(self, meta_data: _ColumnMetaData | None = None, crypto_metadata: _Lean | None = None) -> None:
        if crypto_metadata is not None:
            outline = _ENCRYPTED
        elif meta_data is None or meta_data.codec is None or meta_data.data_page_offset is None:
            outline = None, 0, 0, False
        elif (sizes := meta_data.size_statistics) is None:
            outline = meta_data.type, 0, 0, False
        else:
            repetitions = len(sizes.repetition_level_histogram or ())
            definitions = len(sizes.definition_level_histogram or ())
            outline = meta_data.type, repetitions, definitions, sizes.unencoded_byte_array_data_bytes is not None
        object.__setattr__(self, "outline", outline)


class _RowGroup(_Lean):
    FIELDS: ClassVar[thrift.Fields] = {1: ("columns", [_ColumnChunk]), 3: ("num_rows", TType.I64)}


class _FileMetaData(_Lean):
    FIELDS: ClassVar[thrift.Fields] = {4: ("row_groups", [_RowGroup])}


def _damaged(name: str, evidence: str) -> str:
    return f"The footer of {name} is damaged: {evidence}. Fetch it or write it again."


def _fault(name: str, column: Any, outlines: Iterable[_Outline]) -> str | None:
    """Returns why a leaf with such chunks cannot be read, if it cannot."""
    for outline in outlines:
        if outline is _ENCRYPTED:
            return (
                f"The column {column.path!r} of {name} is encrypted, which jaxshard does not support. "
                "Leave it out with fields=."
            )
        kind, repetitions, definitions, counts_bytes = outline
        if kind is None:
            return _damaged(name, f"a row group does not describe {column.path!r}")
        if kind != thrift.TYPES.index(column.physical_type):
            return _damaged(name, f"the schema and a row group disagree about the type of {column.path!r}")
        if (
            (repetitions and repetitions != column.max_repetition_level + 1)
            or (definitions and definitions != column.max_definition_level + 1)
            or (counts_bytes and kind != _BYTE_ARRAY)
        ):
            return _damaged(name, f"the statistics of {column.path!r} do not fit the schema")
    return None


def _faults(name: str, data: bytes, metadata: Any) -> dict[int, str]:
    if not metadata.num_row_groups:  # fastparquet gives an empty list no type, which the Thrift library refuses.
        return {}
    leaves = metadata.num_columns
    groups = thrift.Reader(data).read(_FileMetaData).row_groups or ()
    if [group.num_rows for group in groups] != [metadata.row_group(n).num_rows for n in range(metadata.num_row_groups)]:
        raise Error(_damaged(name, "its row groups can be read in two ways"))
    by_group = []
    for number, group in enumerate(groups):
        if group.num_rows:  # The chunks of the others are never asked for.
            if (count := len(group.columns)) != leaves:
                raise Error(_damaged(name, f"row group {number} has {count:,} columns where the schema has {leaves:,}"))
            by_group.append([chunk.outline for chunk in group.columns])
    return {
        leaf: fault
        for leaf, outlines in enumerate(zip(*by_group, strict=True))
        if (fault := _fault(name, metadata.schema.column(leaf), dict.fromkeys(outlines)))
    }


def _check_rows(name: str, metadata: Any, faults: dict[int, str]) -> None:
    """Refuses a footer whose row groups do not have the file's rows.

    Some writers understate the file's total, as early parquet-rs does with 0. That passes if the chunks bear out the
    row groups: outside lists, a leaf has a value for each row.
    """
    groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
    rows = [group.num_rows for group in groups]
    if min(rows, default=0) < 0:
        raise Error(_damaged(name, f"row group {rows.index(min(rows))} has {min(rows):,} rows"))
    if sum(rows) == metadata.num_rows:
        return
    sound = [leaf for leaf in range(metadata.num_columns) if leaf not in faults]
    flat = [leaf for leaf in sound if not metadata.schema.column(leaf).max_repetition_level]

    def is_borne_out(group: Any) -> bool:
        if flat:
            return any(group.column(leaf).num_values == group.num_rows for leaf in flat)
        return not metadata.num_rows and all(group.column(leaf).num_values >= group.num_rows for leaf in sound)

    if metadata.num_rows > sum(rows) or not all(is_borne_out(group) for group in groups if group.num_rows):
        raise Error(_damaged(name, f"its row groups have {sum(rows):,} rows where the file has {metadata.num_rows:,}"))


def check(name: str, data: bytes, metadata: Any) -> dict[int, str]:
    """Refuses a whole footer that contradicts itself. `metadata` is pyarrow's parse of `data`.

    Returns, by leaf, the errors that concern only one. The other columns can be read, as they can with pyarrow.
    """
    faults = _faults(name, data, metadata)
    _check_rows(name, metadata, faults)
    return faults
