"""Builds a file's index: where its records are, and the kinds of their values.

Index `jsonl`, one for each file.
- Table, by block: offset, size, records (i64), page size, page checksum (u32), first line (i64), XXH3 of its bytes
  (u64). The summary has the fields' types and, for numbers, the first records with a null and of two shapes.
- Page: each record's offset in the block, and the block's size. Then, for each record after a blank line, its row and
  the blank lines so far (u32 each). In an array, each record's line less the first's (u32), unless all share one. A
  compressed file's pages are found in its blocks, and not kept.

Index `jsonl-kinds`, one for each file whose `jsonl` index, of 0.2.0, knows the types of only some lines.
- No table: the summary has the types of all.
"""

import codecs
import dataclasses
import itertools
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from jaxshard._common.errors import Error
from jaxshard._formats import framed
from jaxshard._formats.jsonl import arrays, blocks, lines
from jaxshard._formats.jsonl.blocks import Block
from jaxshard._formats.jsonl.records import parse
from jaxshard._formats.jsonl.survey import Survey
from jaxshard._indexes.index import Index
from jaxshard._storage.file import File
from jaxshard._views.view import BLOCK_BYTES

BLOCK = np.dtype([*framed.BLOCK.descr, ("line", "<i8"), ("checksum", "<u8")])
_WIDE_STARTS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, b"\0{", b"{\0", b"\0[", b"[\0", b"\0\0\xfe\xff")
_JOIN = re.compile(rb"\}(,?)[ \t\r]*\n[ \t]*\{")
_TRIED_BYTES = 1 << 18
Watch = Callable[[Block, bool], None]  # Gets each block, and whether it is part of an array.
_TRIED_LINES = 1000  # They tell whether a file whose first line is broken is JSON Lines at all.


def build(file: File, growth: int = 1, watch: Watch = lambda block, is_array: None) -> Index:
    head = file.read(0, 4096)
    is_wide = head.startswith(_WIDE_STARTS)
    is_array = head.removeprefix(codecs.BOM_UTF8).lstrip(b" \t\r\n").startswith(b"[")
    if (is_wide or is_array) and _has_lines(file):  # Then it is only its first line that is bad.
        is_wide = is_array = False
    if is_wide:
        raise Error(
            f"{file.name} is in UTF-16 or UTF-32, as PowerShell's > writes, but JSON is UTF-8. "
            "Convert it: iconv -f UTF-16 -t UTF-8 IN > OUT"
        )
    indexed, summary = (_index_array if is_array else _index_lines)(file, file.name, BLOCK_BYTES * growth, watch)
    summary["sampled"] = int(np.array([row for row, _ in indexed], BLOCK)["records"].sum())  # All; in 0.2.0, some.
    summary["unpacked"] = None
    return framed.index_of(indexed, summary, BLOCK)


def _has_lines(file: File) -> bool:
    """Tells whether objects follow each other with no comma, as they do neither in an array nor in UTF-16."""
    joins = _JOIN.findall(file.read(0, _TRIED_BYTES))
    return joins.count(b"") > joins.count(b",") + 1


def line_of(entry: np.void, page: np.ndarray, row: int, *, is_array: bool) -> int:
    """Returns the line that a record starts in, given its block's entry in the table and its page."""
    lines_before = arrays.lines_before if is_array else lines.lines_before
    return int(entry["line"]) + lines_before(page[entry["records"] + 1 :], row)


@dataclasses.dataclass(frozen=True)
class FoundPages:
    """The pages of a compressed file. They are not kept, since those of short lines are a tenth of its size."""

    file: File
    table: np.ndarray
    is_array: bool

    def read(self, number: int, data: bytes | None = None) -> bytes:
        """Returns a block's page. `data` is the block, if that is at hand."""
        entry = self.table[number]
        data = data or self.file.read(int(entry["start"]), int(entry["bytes"]), keep=True)
        front = b"[" * self.is_array
        pieces = [(-len(front), np.frombuffer(front + data, np.uint8))]
        size = len(front) + len(data)
        found = arrays.Scanner(size).find(pieces) if self.is_array else lines.find(pieces, size)
        for block in blocks.joined(found, self.file.name):
            _, page = framed.block_of(
                block.starts, block.stop, (arrays if self.is_array else lines).stored_lines(block)
            )
            if zlib.crc32(page) == entry["page_checksum"]:
                return page
        raise self.file.changed()


def _ends(file: File, block: Block) -> bool:
    return file.reach(block.stop + 1) == block.stop


def _indexed(block: Block, stored_lines: bytes) -> framed.IndexedBlock:
    row, page = framed.block_of(block.starts, block.stop, stored_lines)
    return (*row, block.lines[0], block.checksum()), page


def _index_lines(
    file: File, name: str, block_bytes: int, watch: Watch
) -> tuple[list[framed.IndexedBlock], dict[str, Any]]:
    """Indexes JSON Lines. A file of something else is refused, but a few broken lines are only bad records."""

    def scan() -> Iterator[Block]:
        return blocks.joined(lines.find(blocks.pieces(file, block_bytes), block_bytes), name)

    survey = Survey(is_array=False)
    indexed: list[framed.IndexedBlock] = []
    cut = None
    for block in scan():
        for row, error, is_object in survey.add(block):
            if not indexed and row == 0 and _are_mostly_broken(scan()):
                raise _not_lines(name, int(block.lines[0]), block.record(0), error)
            is_last = row == len(block) - 1 and _ends(file, block)
            if is_last and not is_object and not block.record(row).endswith(b"\n"):
                cut = int(block.lines[row])
        indexed.append(_indexed(block, lines.stored_lines(block)))
        watch(block, False)
    return indexed, {"kinds": survey.kinds, "firsts": survey.shapes.firsts, "cut": cut}


def _are_mostly_broken(found: Iterable[Block]) -> bool:
    lead = 0
    for text in itertools.islice((block.record(row) for block in found for row in range(len(block))), _TRIED_LINES):
        try:
            parse(text)
            lead -= 1
        except Error:
            lead += 1
    return lead > 0


def _not_lines(name: str, number: int, line: bytes, error: Error) -> Error:
    start = f"{name} is not JSON Lines. Most of its lines cannot be read; in line {number:,}, {error}."
    if "UTF-8" in str(error):
        return Error(f"{start} If it is text in another encoding, convert it: iconv -f CP1252 -t UTF-8 IN > OUT.jsonl")
    if line.startswith(b"{"):
        return Error(
            f"{start} If its objects are indented, or share lines, convert it: jq -c . IN > OUT.jsonl. "
            "If it is one object with the records under a key: jq -c '.KEY[]' IN > OUT.jsonl"
        )
    return Error(f'{start} Each line must be one object, such as {{"text": "..."}}.')


def _index_array(
    file: File, name: str, block_bytes: int, watch: Watch
) -> tuple[list[framed.IndexedBlock], dict[str, Any]]:
    """Indexes an array. It refuses a broken element: a lost quote joins records, which one mask would hide together."""
    scanner = arrays.Scanner(block_bytes)
    survey = Survey(is_array=True)
    indexed = []
    records = 0
    for block in blocks.joined(scanner.find(blocks.pieces(file, block_bytes)), name):
        is_cut = _ends(file, block) and arrays.is_unfinished(arrays.bare(block.record(len(block) - 1)))
        if not (whole := block.without_last() if is_cut else block):
            break
        for row, error, is_object in survey.add(whole):
            if not is_object:
                raise Error(
                    f"Record {records + row} of {name} starts in line {whole.lines[row]:,}, at byte "
                    f"{whole.starts[row]:,}, and {error}. Each element must be one object. Mend it or remove it."
                )
        indexed.append(_indexed(whole, arrays.stored_lines(whole)))
        watch(whole, True)
        records += len(whole)
    if scanner.extra is not None:
        raise Error(
            f"{name} goes on after its JSON array, at byte {scanner.extra:,}. "
            "If it holds several arrays of objects, convert it: jq -c '.[]' IN > OUT.jsonl"
        )
    cut = None if scanner.is_closed else scanner.line
    return indexed, {"kinds": survey.kinds, "firsts": survey.shapes.firsts, "cut": cut, "array": True}
