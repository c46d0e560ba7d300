"""Reads the table that Hugging Face's convention lays beside files: a row for each record, with its `file_name`."""

import collections
import csv
import io
import json
import posixpath
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from jaxshard._common.digest import digest
from jaxshard._common.errors import Error
from jaxshard._formats.columnar import schema
from jaxshard._storage.file import File

NAMES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
REMEDY = "Mend it, or pass metadata=False to read the files alone."
_COLUMN = "file_name"
_PATHS = re.compile(r"(.*_)?file_names?")  # The columns whose files datasets loads.
_JSON_KEY = re.compile(rb'["_]file_names?"\s*:')
_HEAD = 1 << 20


def describes_files(file: File) -> bool:
    """Tells whether a file is such a table. Many others have these names, but lack the column."""
    if file.base_name not in NAMES:
        return False
    if file.base_name.endswith(".jsonl"):
        return bool(_JSON_KEY.search(file.read(0, _HEAD)))
    if file.base_name.endswith(".csv"):
        return any(map(_PATHS.fullmatch, _header(file.read(0, _HEAD))))
    from pyarrow import parquet

    try:
        return any(map(_PATHS.fullmatch, parquet.read_schema(pa.BufferReader(file.read(0, file.size))).names))
    except (pa.ArrowException, OSError) as error:
        raise Error(f"{file.name} cannot be read: {error}. {REMEDY}") from error


def _header(data: bytes) -> list[str]:
    return next(csv.reader(data[: 1 << 16].decode("utf-8-sig", "replace").splitlines()[:1]), [])


def _with_file_name(table: pa.Table, file: File) -> pa.Table:
    """Returns the table with a lone column of paths, such as `image_file_name`, as its `file_name`."""
    columns = list(filter(_PATHS.fullmatch, table.column_names))
    if not columns or _COLUMN in columns:
        return table
    if len(columns) > 1 or columns[0].endswith("s"):
        raise Error(
            f"{file.name} names several files for each row, in {' and '.join(columns)}, but a folder's record has one. "
            "Open that table itself, and read its files in a map; or pass metadata=False to read the files alone."
        )
    return table.rename_columns({columns[0]: _COLUMN})


def _from_csv(data: bytes) -> pa.Table:
    """Parses CSV. Numbers and Booleans are inferred, and dates stay text."""
    import pyarrow.csv

    def read(texts: Iterable[str]) -> pa.Table:
        parsing = pyarrow.csv.ParseOptions(newlines_in_values=True)
        paths = filter(_PATHS.fullmatch, _header(data))
        types = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys([*paths, *texts], pa.string()))
        return pyarrow.csv.read_csv(pa.BufferReader(data), parse_options=parsing, convert_options=types)

    table = read([])
    dates = [field.name for field in table.schema if pa.types.is_temporal(field.type)]
    return read(dates) if dates else table


def _in_written_order(kind: pa.DataType, values: Iterable[Any]) -> pa.DataType:
    """Returns the values' type with the keys of objects as they first come. pyarrow before 24 sorts them."""
    if pa.types.is_list(kind):
        return pa.list_(_in_written_order(kind.value_type, (item for value in values for item in value or ())))
    if not pa.types.is_struct(kind):
        return kind
    objects = list(filter(None, values))
    keys = {key: None for each in objects for key in each}
    return pa.struct({key: _in_written_order(kind[key].type, (each.get(key) for each in objects)) for key in keys})


def _parsed(name: str, data: bytes) -> pa.Table:
    if name.endswith(".csv"):
        return _from_csv(data)
    if name.endswith(".jsonl"):
        rows = [json.loads(line) for line in io.BytesIO(data) if line.strip()]
        return pa.Table.from_struct_array(pa.array(rows, _in_written_order(pa.infer_type(rows), rows)))
    from pyarrow import parquet

    return parquet.ParquetFile(pa.BufferReader(data)).read()


class Metadata(NamedTuple):
    names: list[str]  # Each row's file, from the folder.
    table: pa.Table  # The other columns.
    digest: str

    def in_order(self, names: Iterable[str]) -> pa.Table:
        """Returns the rows of these records. A file that has several rows is named once for each."""
        rows: dict[str, collections.deque[int]] = collections.defaultdict(collections.deque)
        for row, name in enumerate(self.names):
            rows[name].append(row)
        return self.table.take(pa.array([rows[name].popleft() for name in names], pa.int64())).combine_chunks()


def read(files: Sequence[File], folder: str) -> Metadata:
    """Reads the tables as one. One that lies above the folder, as for all its splits, gives the folder's rows alone."""
    names: list[str] = []
    tables = []
    digests = []
    homes = [file.path.rpartition("/")[0] for file in files]
    if len(set(homes)) < len(homes):
        first, second, *_ = (file for file, home in zip(files, homes, strict=True) if homes.count(home) > 1)
        raise Error(f"Both {first.name} and {second.name} describe the files. Keep one, or pass metadata=False.")
    for file, home in zip(files, homes, strict=True):
        data = file.read(0, file.size)
        try:
            table = _parsed(file.base_name, data)
        except (pa.ArrowException, OSError, ValueError, TypeError, OverflowError) as error:
            raise Error(f"{file.name} cannot be read as a table: {error}. {REMEDY}") from error
        table = _with_file_name(table, file)
        given: list[Any] = table[_COLUMN].to_pylist() if _COLUMN in table.column_names else [None]
        if (row := next((row for row, name in enumerate(given) if not isinstance(name, str)), None)) is not None:
            raise Error(f"Row {row:,} of {file.name} has no {_COLUMN}. {REMEDY}")
        is_above = len(home) < len(folder)
        start = "" if is_above else home[len(folder) + 1 :]
        inside = f"{folder[len(home) + 1 :]}/" if is_above else ""
        paths = [posixpath.normpath(posixpath.join(start, name.replace("\\", "/"))) for name in given]
        rows = [row for row, path in enumerate(paths) if path.startswith(inside)]
        names += [paths[row].removeprefix(inside) for row in rows]
        tables.append(table.take(pa.array(rows, pa.int64())))
        digests.append(digest(data))
    try:
        table = pa.concat_tables(tables, promote_options="permissive").drop_columns(_COLUMN)
    except pa.ArrowException as error:
        raise Error(f"{files[0].name} and the tables like it disagree: {error}. {REMEDY}") from error
    return Metadata(names, table, digest(*digests))


def types_of(table: pa.Table) -> dict[str, pa.DataType]:
    return {field.name: schema.stored_type(field) for field in table.schema}
