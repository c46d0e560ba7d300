"""A shard's index: its members grouped into records, and its records into blocks. docs/formats.md has the layout."""

import array
import collections
import itertools
import posixpath
import re
import zlib

import numpy as np

from jaxshard._digest import digest
from jaxshard._errors import Error
from jaxshard._formats.format import BLOCK_BYTES
from jaxshard._formats.tar import scan
from jaxshard._formats.tar.nested import NestedScan
from jaxshard._formats.tar.scan import UNIT, Scan
from jaxshard._indexes.file import Index
from jaxshard._indexes.store import KeptIndex
from jaxshard._storage.file import File
from jaxshard._storage.remote import PIECE
from jaxshard._storage.unpacking import is_compressed, unpacked

MAX_FIELDS = 4096
MAX_MEMBER = 2**32 - 1
MAX_SHARD = UNIT * 2**32
BLOCK = np.dtype([(name, "<u4") for name in ("records", "members", "page_size", "checksum")] + [("bytes", "<u8")])
# How many records of a block have a *pattern*, which is a set of fields.
TALLY = np.dtype([("block", "<u4"), ("pattern", "<u4"), ("records", "<u4")])
# `at` is the header's offset and `lead` the extension headers before it, both in units of 512 bytes.
MEMBER = np.dtype(
    [("record", "<u2"), ("field", "<u2"), ("at", "<u4"), ("size", "<u4"), ("check", "<u2"), ("lead", "<u2")]
)
_META = re.compile(rb"__[^/]*__(\.|/|$)")
_LEADING_DOTS = re.compile(rb"^(\./+)+")


def text(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


def _plain(name: bytes) -> bytes:
    return _LEADING_DOTS.sub(b"", name)


def _split(name: bytes) -> tuple[bytes, bytes] | str:
    """A member's key and extension, or the reason why it is no part of a record."""
    base = name.rfind(b"/") + 1
    dot = name.find(b".", base)
    if dot == base:
        return "hidden files"
    if name.startswith(b"__") and _META.match(name):
        return "metadata names"
    if dot < 0 or dot == len(name) - 1:
        return "names with no extension"
    return name[:dot], name[dot + 1 :]


class _Members:
    """The members of a shard that belong to records, as columns."""

    def __init__(self, file: File, nested: bool) -> None:
        self._file = file
        self.keys: dict[bytes, int] = {}
        self.fields: dict[str, int] = {}
        self.skipped: collections.Counter[str] = collections.Counter()
        self.content: list[bytes] = []  # The start of the first few members.
        window = PIECE if file.store.remote else None
        self.scan = NestedScan(file, self.skipped) if nested else Scan(file.name, file.size, file.read, window)
        rows = array.array("q")
        keys = self.keys
        sampling = True
        extensions: dict[bytes, int] = {}
        self._others: dict[bytes, tuple[int, ...]] = {}  # Skipped files, which a link may point to.
        self._links: dict[bytes, bytes] = {}
        for kind, name, link, first, at, size, check in self.scan:
            key, _, extension = name.partition(b".")
            # Most members are files with an extension that was seen before, and no other dot.
            if extension in extensions and not (kind or sampling) and key[-1:] not in b"/" and key[:2] != b"__":
                rows.fromlist([keys.setdefault(key, len(keys)), extensions[extension], at, size, check, at - first])
                continue
            if name.startswith(b"./"):
                name = _plain(name)
            parts = _split(name) if kind < scan.FOLDER else "folders" if kind == scan.FOLDER else "special files"
            if kind in (scan.HARD_LINK, scan.SYMLINK):
                folder = posixpath.dirname(name) if kind == scan.SYMLINK else b""
                self._links[name] = posixpath.normpath(posixpath.join(folder, link))
                size = -len(self._links)
            if isinstance(parts, str):
                self.skipped[parts] += 1
                if kind == scan.FILE:
                    self._others[name] = at, size, check, 0
                continue
            key, extension = parts
            if (field := extensions.get(extension)) is None:
                field = extensions[extension] = self._field(extension)
            if sampling and size >= 0:
                self.content.append(self.scan.bytes_at(at + UNIT, min(size, UNIT)))
                sampling = len(self.content) < 8
            rows.fromlist([keys.setdefault(key, len(keys)), field, at, size, check, at - first])
        self.rows = np.array(rows, np.int64).reshape(-1, 6)
        self.rows = self.rows[np.argsort(self.rows[:, 0] * MAX_FIELDS + self.rows[:, 1], kind="stable")]
        self._check()
        self._follow_links()

    def _field(self, extension: bytes) -> int:
        field = self.fields.setdefault(text(extension).lower(), len(self.fields))
        if field >= MAX_FIELDS:
            raise Error(
                f"{self._file.name} has more than {MAX_FIELDS:,} different fields, such as {text(extension)!r}. "
                "A field starts at the first dot of a base name, so keys must not hold dots."
            )
        return field

    def _member(self, row: int | np.integer) -> str:
        record, field = self.rows[row, :2]
        return repr(f"{text(list(self.keys)[record])}.{list(self.fields)[field]}")

    def _check(self) -> None:
        for row in np.flatnonzero((self.rows[1:, :2] == self.rows[:-1, :2]).all(1)):
            raise Error(
                f"{self._file.name} has the member {self._member(row)} twice (fields ignore case), so its record "
                "is ambiguous. Pack the tar again with one of them."
            )
        for row in np.flatnonzero(self.rows[:, 3] > MAX_MEMBER):
            raise Error(f"The member {self._member(row)} of {self._file.name} is past the limit of 4 GiB.")

    def _follow_links(self) -> None:
        """Gives each link the data of the file that it leads to."""
        names = list(self._links)
        codes = self.rows[:, 0] * MAX_FIELDS + self.rows[:, 1]
        for row in np.flatnonzero(self.rows[:, 3] < 0):
            target = names[-self.rows[row, 3] - 1]
            for _ in range(40):
                target = self._links.get(target, target)
            found = self._others.get(target)
            parts = _split(target)
            if not isinstance(parts, str) and target not in self._links:
                code = self.keys.get(parts[0], -1) * MAX_FIELDS + self.fields.get(text(parts[1]).lower(), -(2**62))
                place = np.searchsorted(codes, code)
                found = tuple(self.rows[place, 2:]) if code in codes[place : place + 1] else None
            if found is None and not self.scan.cut:
                raise Error(
                    f"The member {self._member(row)} of {self._file.name} is a link to {text(target)!r}, which is not "
                    "a file in that tar. Pack it again with tar --dereference."
                )
            self.rows[row, 2:] = found or (0, -1, 0, 0)

    def whole_records(self) -> np.ndarray:
        """By record, whether it is whole. A cut spoils its own record, and those at the end that lack a field."""
        whole = np.ones(len(self.keys), bool)
        if self.scan.cut and self.keys:
            record = self.rows[:, 0]
            field = self.rows[:, 1]
            usual = np.bincount(record, np.isin(field, field[record == 0]))
            whole[np.flatnonzero(usual == usual[0])[-1] + 1 :] = False
            whole[record[self.rows[:, 3] < 0]] = False
            parts = _split(_plain(self.scan.cut_member or b""))
            if not isinstance(parts, str) and parts[0] in self.keys:
                whole[self.keys[parts[0]]] = False
            if not whole.all():
                self.skipped["records cut short"] = int((~whole).sum())
        return whole


def build(file: File, max_unpacked: int | None, allow_truncated: bool, nested: bool = False) -> Index:
    head = file.read(0, UNIT)
    compressed = is_compressed(head) and not scan.is_tar(head)
    plain = unpacked(file, max_unpacked, allow_truncated=allow_truncated) if compressed else file
    if plain.size > MAX_SHARD:
        raise Error(f"{file.name} is past the limit of 2 TiB for one shard.")
    try:
        found = _Members(plain, nested)
    except Error as error:
        raise type(error)(str(error).replace(plain.name, file.name)) from None
    whole = found.whole_records()
    keys = [key for key, kept in zip(found.keys, whole.tolist(), strict=True) if kept]
    record, field, at, size, check, lead = found.rows[whole[found.rows[:, 0]]].T
    record = (np.cumsum(whole) - 1)[record]

    # Blocks depend on the members' sizes alone, so that every tar format gives the same order.
    extent = UNIT + (size + UNIT - 1) // UNIT * UNIT
    first_member = np.searchsorted(record, np.arange(len(keys) + 1))
    bounds = np.concatenate([[0], np.cumsum(extent)])[first_member]
    starts = np.append(np.flatnonzero(np.diff(bounds[:-1] // BLOCK_BYTES, prepend=-1)), len(keys))
    block = np.repeat(np.arange(len(starts) - 1), np.diff(starts))

    members = np.empty(len(record), MEMBER)
    lead = np.where(lead // UNIT < 2**16, lead // UNIT, 0)
    columns = record - starts[block[record]], field, at // UNIT, size, check, lead
    for name, values in zip(MEMBER.names or (), columns, strict=True):
        members[name] = values
    pages = []
    blocks = np.empty(len(starts) - 1, BLOCK)
    for number, (start, stop) in enumerate(itertools.pairwise(starts)):
        ours = members[first_member[start] : first_member[stop]]
        pages.append(page := ours.tobytes() + b"\0".join(keys[start:stop]))
        blocks[number] = stop - start, len(ours), len(page), zlib.crc32(page), bounds[stop] - bounds[start]

    packed = field.astype("<u2").tobytes()
    patterns: dict[bytes, int] = {}
    cuts = (2 * first_member).tolist()
    pattern = [patterns.setdefault(packed[a:b], len(patterns)) for a, b in itertools.pairwise(cuts)]
    pairs, counts = np.unique(block << 32 | np.array(pattern, np.int64), return_counts=True)
    tallies = np.rec.fromarrays([pairs >> 32, pairs & 0xFFFFFFFF, counts], dtype=TALLY)
    shape = np.stack([record, field, size]).astype("<i8").tobytes()
    summary = {
        "unpacked": plain.size if compressed else None,
        "digest": digest(b"\0".join(keys), *found.fields, shape, *found.content),
        "cut": found.scan.cut,
        "skipped": dict(found.skipped),
        "blocks": len(blocks),
        "fields": list(found.fields),
        "field_bytes": np.bincount(field, extent + lead * UNIT, len(found.fields)).astype(int).tolist(),
        "patterns": [np.frombuffer(fields, "<u2").tolist() for fields in patterns],
        "longest_key": max(map(len, keys), default=0),
    }
    return Index(summary, blocks.tobytes() + tallies.tobytes(), b"".join(pages))


def first_units(file: File) -> bytes:
    """What a portable index is named for, as in the first release."""
    return file.read(0, 8 * UNIT)


def tables(index: KeptIndex) -> tuple[np.ndarray, np.ndarray]:
    blocks = np.frombuffer(index.table, BLOCK, index.summary["blocks"])
    return blocks, np.frombuffer(index.table, TALLY, offset=blocks.nbytes)
