"""Recognises CSV and its kin, which are not read, and writes the line of Python that converts such a file."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from jaxshard._common.errors import Error
from jaxshard._storage.compression import SUFFIX, decompress, is_compressed
from jaxshard._storage.file import File

_SUFFIX = re.compile(rf"(\.([ct])sv|\.txt)?({SUFFIX})?$", re.IGNORECASE)
_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?\s*", re.IGNORECASE)
_HEAD = 1 << 16
_CRITEO = "[f'I{n}' for n in range(1, 14)] + [f'C{n}' for n in range(1, 27)]"
_CRITEO_ROW = re.compile(r"([01]\t)?(-?\d*\t){13}(([0-9a-f]{8})?\t){25}([0-9a-f]{8})?")


def _first_lines(file: File) -> str:
    head = file.read(0, _HEAD)
    if is_compressed(head) and not head.startswith(b"x^"):  # That may be zlib, but is likelier a column's name.
        head = b""
        for piece in decompress(file, True):
            if len(head := head + piece) >= _HEAD:
                break
    return (head if len(head) < _HEAD else head.rpartition(b"\n")[0]).decode("utf-8-sig", "replace")


def _rows(text: str, delimiter: str, quoted: bool) -> list[list[str]]:
    """Returns the rows, or none unless all have the same number of cells and that is several."""
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    rows: list[list[str]] = []
    try:
        rows.extend(filter(None, csv.reader(io.StringIO(text, ""), delimiter=delimiter, quoting=quoting, strict=True)))
    except csv.Error as error:
        if "end of data" not in str(error) or len(text) < _HEAD // 2:  # A long file's head may stop inside quotes.
            return []
    return rows if len(set(map(len, rows))) == 1 and len(rows[0]) > 1 else []


def _has_header(first: list[str]) -> bool:
    """Takes a row with no number for names, and also one that counts the columns, as pandas's may."""
    counted = [str(number) for number in range(len(first))]
    are_counted = first == ["", *counted[:-1]] or (first == counted and len(first) > 2)
    return are_counted or not any(map(_NUMBER.fullmatch, first))


def _criteo(source: str, target: str, has_label: bool) -> str:
    """Returns a line that streams, since a day is large, and states types, since 12e45678 would pass for a number."""
    label = "['label'] + " if has_label else ""
    return (
        f"from pyarrow import csv, parquet; names = {label}{_CRITEO}; "
        f"rows = csv.open_csv({source!r}, csv.ReadOptions(column_names=names, block_size=1 << 22), "
        "csv.ParseOptions(delimiter='\\t'), "
        "csv.ConvertOptions(column_types={name: 'string' if name[0] == 'C' else 'int64' for name in names})); "
        f"out = parquet.ParquetWriter({target!r}, rows.schema); list(map(out.write_batch, rows)); out.close()"
    )


def _pyarrow_unpacks(name: str) -> bool:
    try:
        pa.Codec.detect(name)
    except (TypeError, ValueError):
        return False
    return True


def refusal(files: Sequence[File]) -> Error | None:
    """Returns the error for the first file that is named as CSV; or for the largest, if its content is a table."""
    endings = ((file, _SUFFIX.search(file.base_name)) for file in files)
    named = next((file for file, ending in endings if ending and ending[2]), None)
    file = named or max(files, key=lambda file: file.size)
    ending = _SUFFIX.search(file.base_name)
    assert ending
    text = _first_lines(file)
    delimiters = ",;\t" if (ending[2] or "").lower() == "c" else "\t,"
    readings = [(each, quoted, _rows(text, each, quoted)) for quoted in (True, False) for each in delimiters]
    delimiter, quoted, rows = next((each for each in readings if each[2]), readings[0])
    if not named and (len(rows) < 2 or text.startswith(("{", "[")) or "\0" in text):
        return None
    target = f"{file.base_name[: ending.start()]}.parquet"
    why = f"{file.name} is CSV, which states no types and cannot be read from the middle."
    source = file.name
    if ending[3] and not _pyarrow_unpacks(source):
        source = source.removesuffix(ending[3])
        why += " Unpack it first."
    if rows and all(_CRITEO_ROW.fullmatch(delimiter.join(row)) for row in rows):
        line = _criteo(source, target, has_label=len(rows[0]) == 40)
        return Error(f"{why} It has Criteo's columns. Convert it once: {line}")
    has_header = _has_header(rows[0] if rows else text.splitlines()[:1])
    guess = "to hold the columns' names" if has_header else "to be data, with no header"
    quotes = "newlines_in_values=True" if quoted else "quote_char=False"
    return Error(
        f"{why} Its first row seems {guess}; if not, set autogenerate_column_names={has_header}. Convert it once: "
        f"from pyarrow import csv, parquet; parquet.write_table(csv.read_csv({source!r}, "
        f"csv.ReadOptions(autogenerate_column_names={not has_header}), "
        f"csv.ParseOptions(delimiter={delimiter!r}, {quotes})), {target!r}, row_group_size=10_000)"
    )
