"""A file's index: where its lines are, and what a sample of them holds. docs/formats.md has the layout."""

import codecs
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxshard._errors import Error
from jaxshard._formats import spans
from jaxshard._formats.jsonl import fields, scan
from jaxshard._formats.jsonl.parsing import parse
from jaxshard._indexes.file import Index
from jaxshard._storage.compression import is_compressed
from jaxshard._storage.file import File
from jaxshard._storage.unpacking import unpacked

BLOCK = np.dtype([*spans.BLOCK, ("line", "<i8"), ("checksum", "<u8")])
# The sample is a file's first lines, up to both limits; the first line of each block; and the last line.
_HEAD_LINES = 1000
_HEAD_BYTES = 1 << 20
_MOST_SAMPLED_BLOCKS = 1000


class _Line(NamedTuple):
    number: int
    start: int
    stop: int


def _refuse_other_json(name: str, head: bytes) -> None:
    """What the first bytes give away, before a large file is read."""
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, b"\0{", b"{\0", b"\0\0\xfe\xff")):
        raise Error(
            f"{name} is in UTF-16 or UTF-32, as PowerShell's > writes, but JSON Lines is UTF-8. "
            "Convert it: iconv -f UTF-16 -t UTF-8 IN > OUT.jsonl"
        )
    if head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"["):
        raise Error(
            f"{name} starts with a JSON array, but JSON Lines has one object a line. "
            "If the file is one array of objects, convert it: jq -c '.[]' IN > OUT.jsonl"
        )


def _not_lines(name: str, number: int, line: bytes, error: Error) -> Error:
    start = f"{name} is not JSON Lines. Most of its lines cannot be read; in line {number:,}, {error}."
    if "UTF-8" in str(error):
        return Error(f"{start} If it is text in another encoding, convert it: iconv -f CP1252 -t UTF-8 IN > OUT.jsonl")
    if line.startswith(b"{"):
        return Error(f"{start} If its objects are indented, or share lines, convert it: jq -c . IN > OUT.jsonl")
    return Error(f'{start} Each line must be one object, such as {{"text": "..."}}.')


def _lines(block: scan.Block, first: int, count: int = 1) -> Iterator[_Line]:
    bounds = [*block.starts[first : first + count + 1].tolist(), block.stop]
    return map(_Line, block.lines[first : first + count].tolist(), bounds, bounds[1:])


def _survey(file: File, name: str, head: list[_Line], others: list[_Line]) -> dict[str, Any]:
    """What the sample tells. A file of something else is refused, but a few broken lines are only bad records."""
    offsets = [head[0].start, *(line.start for line in others)]
    sizes = [head[-1].stop - head[0].start, *(line.stop - line.start for line in others)]
    joined, *texts = file.store.read(file, offsets, sizes, False)
    texts = [*(joined[line.start - offsets[0] : line.stop - offsets[0]] for line in head), *texts]
    records = []
    errors = {}
    for line, text in zip([*head, *others], texts, strict=True):
        try:
            records.append(parse(text))
        except Error as error:
            errors[line.number] = error
    if head[0].number in errors and len(errors) > len(records):
        raise _not_lines(name, head[0].number, texts[0], errors[head[0].number])
    last = (others or head)[-1].number
    is_cut = last in errors and not texts[-1].endswith(b"\n")
    return {"kinds": fields.kinds_of(records), "sampled": len(texts), "cut": last if is_cut else None}


def _blank_lines(block: scan.Block) -> bytes:
    """For each record after a blank line: its rank, and the blank lines in the block before it."""
    if block.lines[-1] - block.lines[0] < len(block.lines):
        return b""
    blanks = block.lines - block.lines[0] - np.arange(len(block.lines))
    ranks = np.flatnonzero(np.diff(blanks, prepend=0))
    return np.stack([ranks, blanks[ranks]], 1).astype("<u4").tobytes()


def line_of(row: np.void, page: np.ndarray, rank: int) -> int:
    """A record's line number, given its block's row of the table and its page."""
    ranks, blanks = page[row["records"] + 1 :].reshape(-1, 2).T
    return int(row["line"]) + rank + int(blanks[ranks <= rank].max(initial=0))


def build(max_unpacked: int | None, file: File) -> Index:
    start = file.read(0, 4096)
    compressed = is_compressed(start)
    plain = unpacked(file, max_unpacked, allow_truncated=None) if compressed else file
    _refuse_other_json(file.name, plain.read(0, 4096) if compressed else start)

    rows = []
    pages = []
    head: list[_Line] = []
    others: list[_Line] = []
    for block in scan.blocks(plain, file.name):
        row, page = spans.describe(block.starts, block.stop, _blank_lines(block))
        rows.append((*row, block.lines[0], block.hash.intdigest()))
        pages.append(page)
        if head:
            others += _lines(block, 0)
        else:
            head += _lines(block, 0, min(_HEAD_LINES, int(np.searchsorted(block.starts, row[0] + _HEAD_BYTES))))

    summary: dict[str, Any] = {"kinds": {}, "sampled": 0, "cut": None}
    if head:
        others = others[:: len(others) // _MOST_SAMPLED_BLOCKS + 1]
        (last,) = _lines(block, len(block.starts) - 1)
        if last != (others or head)[-1]:
            others.append(last)
        summary = _survey(plain, file.name, head, others)
    summary["unpacked"] = plain.size if compressed else None
    return Index(summary, np.array(rows, BLOCK).tobytes(), b"".join(pages))
