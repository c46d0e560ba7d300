"""Refuses files of JSON that may not be what their user takes them for."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

from jaxshard._common.errors import Error
from jaxshard._formats.catalog import Catalog, Shard
from jaxshard._formats.jsonl.fields import Kinds
from jaxshard._storage.compression import decompress, is_compressed
from jaxshard._storage.file import File

_TWO_LINES = re.compile(rb"\}\s*\n\{")
_OBJECTS = re.compile(rb"(\xef\xbb\xbf)?\s*\[\s*\{")
_BY_PANDAS = re.compile(rb'\{"[^"]*":\{"0":')  # A column, as a dict by the row's number.
_HEAD = 1 << 18
_FILES_TRIED = 4


def is_array(shard: Shard) -> bool:
    return bool(shard.index.summary.get("array"))


def cut_of(shard: Shard) -> str:
    if is_array(shard):
        return f"{shard.file.name} is cut short: its array is not closed after {shard.sizes.sum():,} whole records."
    return f"{shard.file.name} is cut short: it ends in the middle of line {shard.index.summary['cut']:,}."


def refuse_cut(catalog: Catalog[Any]) -> None:
    for shard in catalog:
        if shard.index.summary["cut"]:
            raise Error(f"{cut_of(shard)} Fetch it again, or pass allow_truncated=True to use its whole records.")


def _largest(files: Sequence[File]) -> list[File]:
    return sorted(files, key=lambda file: -file.size)[:_FILES_TRIED]


def _head(file: File) -> bytes:
    head = file.read(0, _HEAD)
    if not is_compressed(head):
        return head
    return b"".join(itertools.islice(decompress(file, True), 64))[:_HEAD]


def refuse_passed_over(files: Sequence[File], catalog: Catalog[Any]) -> None:
    """Refuses to take a file such as user_info.json for a description if it looks like data. The largest are tried."""
    has_arrays = any(map(is_array, catalog))  # Beside lines, an array is what they were made from, or describes them.
    for file in _largest(files):
        head = _head(file)
        held = "an array" if has_arrays and _OBJECTS.match(head) else "lines" if _TWO_LINES.search(head) else None
        if held:
            raise Error(
                f"{file.name} is not named like the data beside it, but holds {held} of JSON too. "
                "Give a pattern that matches just the files to read."
            )


def refuse_single_objects(
    catalog: Catalog[Any], kinds: Sequence[Kinds], fields: Sequence[str] | None, sure: re.Pattern[str]
) -> None:
    """Refuses a .json file of one object that is a whole table, or a description. `sure` names are always lines."""
    singles = []
    keys: set[str] = set()
    for shard, own in zip(catalog, kinds, strict=True):
        if shard.sizes.sum() > 1 or is_array(shard):
            keys.update(own)
        elif shard.sizes.sum() == 1 and not sure.search(shard.file.base_name):
            singles.append((shard, own))
    if not singles:
        return
    for shard, own in singles:
        if keys and (own.keys().isdisjoint(fields) if fields else not own.keys() <= keys):
            raise Error(
                f"{shard.file.name} is one JSON object, whose keys are not those of the other files' records. "
                "Give a pattern that leaves it out or, if it is a record, name some of its keys in fields=."
            )
    tables = [shard.file for shard, own in singles if set(map(tuple, own.values())) == {("dict",)}]
    tables = [file for file in _largest(tables) if _BY_PANDAS.match(_head(file))]
    if tables or (len(catalog.files) == 1 and not fields):
        raise Error(
            f"{(tables or catalog.files)[0].name} is one JSON object. If it holds many records, write them one a line, "
            "as pandas does with orient='records', lines=True. If it is one record, let its name end in .jsonl."
        )
