"""A shard's index: its records cut into blocks, and where their members lie. docs/formats.md has the layout."""

import itertools
import zlib

import numpy as np

from jaxshard._digest import digest
from jaxshard._errors import Error
from jaxshard._formats.format import BLOCK_BYTES
from jaxshard._formats.tar import scan
from jaxshard._formats.tar.grouping import Grouping, Records
from jaxshard._formats.tar.scan import UNIT
from jaxshard._indexes.file import Index
from jaxshard._indexes.store import KeptIndex
from jaxshard._integers import run_starts
from jaxshard._storage.compression import is_compressed
from jaxshard._storage.file import File
from jaxshard._storage.unpacking import unpacked

MAX_SHARD = UNIT * 2**32
BLOCK = np.dtype([(name, "<u4") for name in ("records", "members", "page_size", "checksum")] + [("bytes", "<u8")])
# How many records of a block have a *pattern*, which is a set of fields.
TALLY = np.dtype([("block", "<u4"), ("pattern", "<u4"), ("records", "<u4")])
# `at` is the header's offset and `lead` the extension headers before it, both in units of 512 bytes.
MEMBER = np.dtype(
    [("record", "<u2"), ("field", "<u2"), ("at", "<u4"), ("size", "<u4"), ("check", "<u2"), ("lead", "<u2")]
)


class _Blocks:
    """A shard's records, cut by the members' sizes alone, so that every tar format gives the same order."""

    def __init__(self, records: Records) -> None:
        self._records = records
        self._bytes_before = np.append(0, np.cumsum(scan.extent(records.size)))[records.first_members]  # By record.
        self._first_records = np.append(run_starts(self._bytes_before[:-1] // BLOCK_BYTES), len(records.keys))
        self._block_of = np.repeat(np.arange(len(self._first_records) - 1), np.diff(self._first_records))  # By record.

    def members(self) -> np.ndarray:
        """Of MEMBER. A record goes by its rank in its block."""
        records = self._records
        members = np.empty(len(records.record), MEMBER)
        members["record"] = records.record - self._first_records[self._block_of[records.record]]
        members["field"] = records.field
        members["at"] = records.at // UNIT
        members["size"] = records.size
        members["check"] = records.check
        members["lead"] = _lead_units(records)
        return members

    def table_and_pages(self) -> tuple[np.ndarray, bytes]:
        """A row of BLOCK for each block; and for each a page, with its members and then its keys."""
        members = self.members()
        first_members = self._records.first_members
        table = np.empty(len(self._first_records) - 1, BLOCK)
        pages = []
        for number, (start, stop) in enumerate(itertools.pairwise(self._first_records)):
            ours = members[first_members[start] : first_members[stop]]
            page = ours.tobytes() + b"\0".join(self._records.keys[start:stop])
            size = self._bytes_before[stop] - self._bytes_before[start]
            table[number] = stop - start, len(ours), len(page), zlib.crc32(page), size
            pages.append(page)
        return table, b"".join(pages)

    def tallies(self, pattern_of: np.ndarray) -> np.ndarray:
        """Of TALLY, given each record's pattern."""
        pairs, counts = np.unique(self._block_of << 32 | pattern_of, return_counts=True)
        return np.rec.fromarrays([pairs >> 32, pairs & 0xFFFFFFFF, counts], dtype=TALLY)


def _lead_units(records: Records) -> np.ndarray:
    """A lead only lets neighbours be read as one range, so one that is too long for 16 bits is given as none."""
    units = records.lead // UNIT
    return np.where(units < 2**16, units, 0)


def _patterns(records: Records) -> tuple[list[list[int]], np.ndarray]:
    """The fields of each distinct pattern, and the number of each record's pattern."""
    fields = records.field.astype("<u2").tobytes()
    spans = itertools.pairwise((2 * records.first_members).tolist())
    numbers: dict[bytes, int] = {}
    pattern_of = [numbers.setdefault(fields[start:stop], len(numbers)) for start, stop in spans]
    return [np.frombuffer(pattern, "<u2").tolist() for pattern in numbers], np.array(pattern_of, np.int64)


def _group(plain: File, name: str, nested: bool) -> Grouping:
    """Errors give the shard's own `name`, since `plain` may be its unpacked copy."""
    if plain.size > MAX_SHARD:
        raise Error(f"{name} is past the limit of 2 TiB for one shard.")
    try:
        return Grouping(plain, nested)
    except Error as error:
        raise type(error)(str(error).replace(plain.name, name)) from None


def build(file: File, max_unpacked: int | None, allow_truncated: bool, nested: bool = False) -> Index:
    head = file.read(0, UNIT)
    compressed = is_compressed(head) and not scan.is_tar(head)
    plain = unpacked(file, max_unpacked, allow_truncated=allow_truncated) if compressed else file
    found = _group(plain, file.name, nested)
    records = found.whole_records()
    blocks = _Blocks(records)
    table, pages = blocks.table_and_pages()
    patterns, pattern_of = _patterns(records)

    shape = np.stack([records.record, records.field, records.size]).astype("<i8").tobytes()
    member_bytes = scan.extent(records.size) + _lead_units(records) * UNIT
    summary = {
        "unpacked": plain.size if compressed else None,
        "digest": digest(b"\0".join(records.keys), *found.fields, shape, *found.samples),
        "cut": found.scan.cut,
        "skipped": dict(found.skipped),
        "blocks": len(table),
        "fields": list(found.fields),
        "field_bytes": np.bincount(records.field, member_bytes, len(found.fields)).astype(int).tolist(),
        "patterns": patterns,
        "longest_key": max(map(len, records.keys), default=0),
    }
    return Index(summary, table.tobytes() + blocks.tallies(pattern_of).tobytes(), pages)


def first_units(file: File) -> bytes:
    """What a portable index is named for, as in the first release."""
    return file.read(0, 8 * UNIT)


def tables(index: KeptIndex) -> tuple[np.ndarray, np.ndarray]:
    """A shard's blocks, and its tallies."""
    blocks = np.frombuffer(index.table, BLOCK, index.summary["blocks"])
    return blocks, np.frombuffer(index.table, TALLY, offset=blocks.nbytes)
