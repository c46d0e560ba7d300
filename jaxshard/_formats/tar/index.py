"""Builds a tar's index: its records cut into blocks, and where their members lie.

Members are grouped into records by WebDataset's rule: a name is `KEY.FIELD`, cut at the base name's first dot.

Index `tar`, one for each shard.
- Table, by block: records, members, page size, page checksum (u32 each), bytes (u64). Then tallies of block, set of
  fields and records (u32 each).
- Page, by member: record, field (u16), header offset in units of 512 bytes, size (u32), header check, units of
  extension headers (u16). Then the keys, joined by NUL.

Index `nested-tar`, one for each tar of tars.
- Table: as for `tar`, with offsets in the outer tar.
- Page: as for `tar`.
"""

import array
import collections
import itertools
import posixpath
import re
import zlib
from typing import NamedTuple

import numpy as np

from jaxshard._common.digest import digest
from jaxshard._common.errors import Error
from jaxshard._common.integers import distinct, run_starts
from jaxshard._formats.tar import scan
from jaxshard._formats.tar.scan import UNIT, NestedScan, Scan
from jaxshard._indexes.index import Index
from jaxshard._storage.file import File
from jaxshard._storage.remote import PIECE
from jaxshard._views.view import BLOCK_BYTES

MAX_FIELDS = 4096
_MOST_BLOCK_RECORDS = 2**16  # A member has 16 bits for its row.
MAX_MEMBER = 2**32 - 1
# The columns of `Grouping.rows`. `_AT` is the header's offset, and `_LEAD` the bytes of extension headers before it.
_COLUMNS = _RECORD, _FIELD, _AT, _SIZE, _CHECK, _LEAD = range(6)
_LOST = 0, -1, 0, 0  # From `_AT` on, for a link whose file may lie beyond a cut.
_SAMPLED_MEMBERS = 8  # It shapes identities.
_LONGEST_CHAIN = 40  # Of links to links.
_META = re.compile(rb"__[^/]*__(\.|/|$)")
_LEADING_DOTS = re.compile(rb"^(\./+)+")

SEEK_BYTES = 1 << 20  # Between the seek points of gzip. Blocks may start anywhere, so it is less than one.
_MOST_VISITS = 3  # The blocks that have members in such a stretch of the shard, on average, unless they are scattered.
MAX_SHARD = UNIT * 2**32
BLOCK = np.dtype([(name, "<u4") for name in ("records", "members", "page_size", "page_checksum")] + [("bytes", "<u8")])
# How many records of a block have a *pattern*, which is a set of fields.
TALLY = np.dtype([("block", "<u4"), ("pattern", "<u4"), ("records", "<u4")])
# `at` is the header's offset and `lead` the extension headers before it, both in units of 512 bytes.
MEMBER = np.dtype(
    [("record", "<u2"), ("field", "<u2"), ("at", "<u4"), ("size", "<u4"), ("check", "<u2"), ("lead", "<u2")]
)


def build(file: File, nested: bool = False, growth: int = 1) -> Index:
    found = Grouping(file, nested)
    if file.reach(MAX_SHARD + 1) > MAX_SHARD:
        raise Error(f"{file.name} is past the limit of 2 TiB for one shard.")
    records = found.whole_records()
    blocks = _Blocks(records, BLOCK_BYTES * growth)
    table, pages = blocks.table_and_pages()
    patterns, pattern_of = _patterns(records)

    shape = np.stack([records.record, records.field, records.size]).astype("<i8").tobytes()
    member_bytes = scan.extent(records.size) + _lead_units(records) * UNIT
    summary = {
        "unpacked": None,
        "digest": digest(b"\0".join(records.keys), *found.fields, shape, *found.samples),
        "cut": found.scan.cut,
        "skipped": dict(found.skipped),
        "blocks": len(table),
        "fields": list(found.fields),
        "field_bytes": np.bincount(records.field, member_bytes, len(found.fields)).astype(int).tolist(),
        "patterns": patterns,
        "longest_key": max(map(len, records.keys), default=0),
    }
    if blocks.are_scattered():
        summary["scattered"] = True
    return Index(summary, table.tobytes() + blocks.tallies(pattern_of).tobytes(), pages)


def first_units(file: File) -> bytes:
    """Returns the bytes that a portable index is named for. They stay the same, so that stored indexes are found."""
    return file.read(0, 8 * UNIT)


def text(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


class Records(NamedTuple):
    """Holds a shard's records. The arrays from `record` on are by member, and are the columns of `Grouping.rows`."""

    keys: list[bytes]
    first_members: np.ndarray  # Of each record, and then the count of members.
    record: np.ndarray
    field: np.ndarray
    at: np.ndarray
    size: np.ndarray
    check: np.ndarray
    lead: np.ndarray


class Grouping:
    """Scans a shard. `rows` then has a row for each member that belongs to a record, by record and then by field."""

    def __init__(self, file: File, nested: bool) -> None:
        self._file = file
        self.keys: dict[bytes, int] = {}  # Records and fields are numbered as they first appear.
        self.fields: dict[str, int] = {}
        self.skipped: collections.Counter[str] = collections.Counter()
        self.samples: list[bytes] = []  # The start of the first few members.
        self._skipped_files: dict[bytes, tuple[int, ...]] = {}  # A link may point to one. Its row, from `_AT` on.
        self._links: dict[bytes, bytes] = {}  # The name that each points to.
        window = PIECE if file.store.remote else None
        self.scan = NestedScan(file, self.skipped) if nested else Scan(file.name, file.reach, file.read, window)
        rows = self._scan_rows()
        self.rows = rows[np.argsort(_codes(rows), kind="stable")]
        self._check()
        self._follow_links()

    def _scan_rows(self) -> np.ndarray:
        """Returns the rows in the shard's order. Until it is followed, the nth link has the size -n."""
        rows = array.array("q")
        keys = self.keys
        extensions: dict[bytes, int] = {}  # The field of each that has been seen.
        sampling = True
        for kind, name, link, first, at, size, check in self.scan:
            key, _, extension = name.partition(b".")
            # Most members are files with an extension that was seen before, and no other dot.
            if extension in extensions and not (kind or sampling) and key[-1:] not in b"/" and key[:2] != b"__":
                rows.fromlist([keys.setdefault(key, len(keys)), extensions[extension], at, size, check, at - first])
                continue
            name = _without_leading_dots(name)
            if kind in (scan.HARD_LINK, scan.SYMLINK):
                folder = posixpath.dirname(name) if kind == scan.SYMLINK else b""
                self._links[name] = posixpath.normpath(posixpath.join(folder, link))
                size = -len(self._links)
            if isinstance(parts := _split(name, kind), str):
                self.skipped[parts] += 1
                if kind == scan.FILE:
                    self._skipped_files[name] = at, size, check, 0
                continue
            key, extension = parts
            if extension not in extensions:
                extensions[extension] = self._field(extension)
            if sampling and size >= 0:
                self.samples.append(self.scan.bytes_at(at + UNIT, min(size, UNIT)))
                sampling = len(self.samples) < _SAMPLED_MEMBERS
            rows.fromlist([keys.setdefault(key, len(keys)), extensions[extension], at, size, check, at - first])
        return np.array(rows, np.int64).reshape(-1, len(_COLUMNS))

    def _field(self, extension: bytes) -> int:
        field = self.fields.setdefault(text(extension).lower(), len(self.fields))
        if field >= MAX_FIELDS:
            raise Error(
                f"{self._file.name} has more than {MAX_FIELDS:,} different fields, such as {text(extension)!r}. "
                "A field starts at the first dot of a base name, so keys must not hold dots."
            )
        return field

    def _member(self, row: int | np.integer) -> str:
        """Returns a member's name, for messages."""
        key = list(self.keys)[self.rows[row, _RECORD]]
        field = list(self.fields)[self.rows[row, _FIELD]]
        return repr(f"{text(key)}.{field}")

    def _check(self) -> None:
        if len(repeated := np.flatnonzero(np.diff(_codes(self.rows)) == 0)):
            raise Error(
                f"{self._file.name} has the member {self._member(repeated[0])} twice (fields ignore case), so its "
                "record is ambiguous. Pack the tar again with one of them."
            )
        if len(huge := np.flatnonzero(self.rows[:, _SIZE] > MAX_MEMBER)):
            member = self._member(huge[0])
            remedy = " To read the members of the tars inside, pass nested=True." if member.endswith(".tar'") else ""
            raise Error(f"The member {member} of {self._file.name} is past the limit of 4 GiB.{remedy}")

    def _follow_links(self) -> None:
        """Gives each link the data of the file that it leads to."""
        names = list(self._links)
        codes = _codes(self.rows)
        for row in np.flatnonzero(self.rows[:, _SIZE] < 0):
            target = names[-self.rows[row, _SIZE] - 1]
            for _ in range(_LONGEST_CHAIN):
                target = self._links.get(target, target)
            found = self._find_file(target, codes)
            if found is None and not self.scan.cut:
                raise Error(
                    f"The member {self._member(row)} of {self._file.name} is a link to {text(target)!r}, which is not "
                    "a file in that tar. Pack it again with tar --dereference."
                )
            self.rows[row, _AT:] = found or _LOST

    def _find_file(self, name: bytes, codes: np.ndarray) -> tuple[int, ...] | None:
        """Returns a file's row from `_AT` on, even if it belongs to no record, or None if the shard lacks it."""
        parts = _split(name)
        if isinstance(parts, str) or name in self._links:
            return self._skipped_files.get(name)
        key, extension = parts
        field = text(extension).lower()
        if key not in self.keys or field not in self.fields:
            return None
        code = self.keys[key] * MAX_FIELDS + self.fields[field]
        row = np.searchsorted(codes, code)
        return tuple(self.rows[row, _AT:]) if row < len(codes) and codes[row] == code else None

    def _are_whole(self) -> np.ndarray:
        """Tells which records are whole. A cut spoils its own, and the last ones if they lack a field of the first."""
        whole = np.ones(len(self.keys), bool)
        if not self.scan.cut or not self.keys:
            return whole
        record = self.rows[:, _RECORD]
        field = self.rows[:, _FIELD]
        usual_fields = np.bincount(record, np.isin(field, field[record == 0]))
        last_complete = np.flatnonzero(usual_fields == usual_fields[0])[-1]
        whole[last_complete + 1 :] = False
        whole[record[self.rows[:, _SIZE] < 0]] = False  # They have lost links.
        parts = _split(_without_leading_dots(self.scan.cut_member or b""))
        if not isinstance(parts, str) and parts[0] in self.keys:
            whole[self.keys[parts[0]]] = False
        return whole

    def whole_records(self) -> Records:
        """Returns the records that no cut has spoilt. The others are counted in `skipped`."""
        whole = self._are_whole()
        if not whole.all():
            self.skipped["records cut short"] = int((~whole).sum())
        keys = list(itertools.compress(self.keys, whole.tolist()))
        record, *others = self.rows[whole[self.rows[:, _RECORD]]].T
        record = (np.cumsum(whole) - 1)[record]
        return Records(keys, np.searchsorted(record, np.arange(len(keys) + 1)), record, *others)


def _without_leading_dots(name: bytes) -> bytes:
    return _LEADING_DOTS.sub(b"", name) if name.startswith(b"./") else name


def _split(name: bytes, kind: int = scan.FILE) -> tuple[bytes, bytes] | str:
    """Returns a member's key and extension, or the reason why it is no part of a record."""
    if kind >= scan.FOLDER:
        return "folders" if kind == scan.FOLDER else "special files"
    base = name.rfind(b"/") + 1
    dot = name.find(b".", base)
    if dot == base:
        return "hidden files"
    if name.startswith(b"__") and _META.match(name):
        return "metadata names"
    if dot < 0 or dot == len(name) - 1:
        return "names with no extension"
    return name[:dot], name[dot + 1 :]


def _codes(rows: np.ndarray) -> np.ndarray:
    """Returns one number for each row's record and field."""
    return rows[:, _RECORD] * MAX_FIELDS + rows[:, _FIELD]


class _Blocks:
    """Cuts a shard's records by the members' sizes alone, so that every tar format gives the same order."""

    def __init__(self, records: Records, block_bytes: int) -> None:
        self._records = records
        self._bytes_before = np.append(0, np.cumsum(scan.extent(records.size)))[records.first_members]  # By record.
        bounds = [*run_starts(self._bytes_before[:-1] // block_bytes).tolist(), len(records.keys)]
        firsts = [first for span in itertools.pairwise(bounds) for first in range(*span, _MOST_BLOCK_RECORDS)]
        self._first_records = np.array([*firsts, len(records.keys)])
        self._block_of = np.repeat(np.arange(len(self._first_records) - 1), np.diff(self._first_records))  # By record.

    def members(self) -> np.ndarray:
        """Returns a row of MEMBER for each member. A record goes by its row in its block."""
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
        """Returns a row of BLOCK for each block; and for each a page, with its members and then its keys."""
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

    def are_scattered(self) -> bool:
        """Tells whether blocks have members all over the shard, as when `tar` takes a folder's files unsorted."""
        stretches = self._records.at // SEEK_BYTES
        visits = distinct(self._block_of[self._records.record] << 32 | stretches)
        return len(visits) > _MOST_VISITS * len(distinct(stretches))

    def tallies(self, pattern_of: np.ndarray) -> np.ndarray:
        """Returns the rows of TALLY, given each record's pattern."""
        pairs, counts = np.unique(self._block_of << 32 | pattern_of, return_counts=True)
        return np.rec.fromarrays([pairs >> 32, pairs & 0xFFFFFFFF, counts], dtype=TALLY)


def _lead_units(records: Records) -> np.ndarray:
    """A lead only lets neighbours be read as one range, so one that is too long for 16 bits is given as none."""
    units = records.lead // UNIT
    return np.where(units < 2**16, units, 0)


def _patterns(records: Records) -> tuple[list[list[int]], np.ndarray]:
    """Returns the fields of each distinct pattern, and the number of each record's pattern."""
    fields = records.field.astype("<u2").tobytes()
    spans = itertools.pairwise((2 * records.first_members).tolist())
    numbers: dict[bytes, int] = {}
    pattern_of = [numbers.setdefault(fields[start:stop], len(numbers)) for start, stop in spans]
    return [np.frombuffer(pattern, "<u2").tolist() for pattern in numbers], np.array(pattern_of, np.int64)
