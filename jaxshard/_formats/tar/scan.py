"""Finds the members of a ustar, GNU or PAX archive, from its headers alone.

An archive is made of *units* of 512 bytes. A member is a header of one unit and then its data, padded to whole units.
*Extension* headers before it may give it a longer name, link or size than its own header can hold.
"""

import collections
import functools
import itertools
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import numpy as np

from jaxshard._common.errors import Error
from jaxshard._common.threads import pause
from jaxshard._storage.compression import TAR_SUFFIX, is_compressed
from jaxshard._storage.file import File
from jaxshard._storage.remote import PIECE

Size = TypeVar("Size", int, np.ndarray)

UNIT = 512
_MAX_EXTENSION = 1 << 20  # Bytes in a long name or a PAX header.
FILE, HARD_LINK, SYMLINK, FOLDER, OTHER = range(5)
# Where a header's fields lie.
_NAME = slice(0, 100)
_SIZE = slice(124, 136)
_CHECKSUM = slice(148, 156)
_FLAG = 156
_LINK = slice(157, 257)
_MAGIC = slice(257, 263)
_PREFIX = slice(345, 500)  # In ustar, the folders that do not fit in the name.
# What a header's flag says.
_KINDS = {ord(flag): FILE for flag in "0\x007"} | {ord("1"): HARD_LINK, ord("2"): SYMLINK, ord("5"): FOLDER}
_KINDS |= {ord("D"): FOLDER} | {ord(flag): OTHER for flag in "346V"}
_EXTENSIONS = frozenset(b"LKxXg")
_WITHOUT_DATA = frozenset(b"123456")
_EMPTY = bytes(UNIT)
_USUAL_SIZE = re.compile(rb"([0-7]{11})[\0 ]").match
_LEAST_READ = 4 << 10
_MOST_READ = 1 << 20

# Kind, name, link target, where its first extension header starts, where its own header starts, size, header check.
Member = tuple[int, bytes, bytes, int, int, int, int]
# Index files hold checks, so these multipliers must never change.
CHECK = np.arange(1, 41, 2, dtype=np.uint64) ** np.uint64(7) * np.uint64(0x9E3779B97F4A7C15)

_INNER = re.compile(
    rf"(?:\./+)*((?:.*/)?[^./][^/]*)(?:\.tar(?:\.\w+)?|{TAR_SUFFIX})".encode(), re.IGNORECASE | re.DOTALL
)


def extent(size: Size) -> Size:
    """Returns the bytes that a member of this size takes, with its header and its padding."""
    return UNIT + (size + UNIT - 1) // UNIT * UNIT


def checks(data: bytes | memoryview, offsets: np.ndarray) -> np.ndarray:
    """Returns a 16-bit hash of the name, size and checksum in the header at each offset."""
    words = np.frombuffer(data, "<u8", len(data) // UNIT * 64).reshape(-1, 64)[offsets // UNIT, : len(CHECK)]
    return words @ CHECK >> np.uint64(48)


def _number(field: bytes) -> int:
    """Parses a header's number, or returns -1 if it is none."""
    if field[0] == 0x80:
        return int.from_bytes(field[1:], "big")
    digits = field.partition(b"\0")[0].strip()
    return -1 if digits.strip(b"01234567") else int(digits or b"0", 8)


def _units(data: bytes) -> np.ndarray:
    return np.frombuffer(data, np.uint8, len(data) // UNIT * UNIT).reshape(-1, UNIT)


def _walk(data: bytes) -> tuple[list[int], list[int]]:
    """Returns the units that hold headers, and the sizes that those state, all taken on trust."""
    found = []
    sizes = []
    at = 0
    last = len(data) - UNIT
    size_start = _SIZE.start
    while at <= last:
        if usual := _USUAL_SIZE(data, at + size_start):
            size = int(usual[1], 8)
        elif data.startswith(_EMPTY, at):
            break
        else:
            size = min(_number(data[at + size_start : at + _SIZE.stop]), 1 << 62)
        found.append(at // UNIT)
        sizes.append(size)
        # `extent`, written out, since this runs for every member.
        at += UNIT if size < 0 or data[at + _FLAG] in _WITHOUT_DATA else (size + 2 * UNIT - 1) & -UNIT
    return found, sizes


def _unsound(headers: np.ndarray) -> Iterator[int]:
    """Yields the rows that fail their checksum."""
    stated = headers[:, _CHECKSUM]
    sums = headers.reshape(-1, 2, 256).sum(2, dtype=np.uint16).sum(1, dtype=np.int32)  # Half a header fits in 16 bits.
    sums += 8 * ord(" ") - stated.sum(1, dtype=np.int32)  # The checksum itself counts as spaces.
    # Nearly all writers state it as six octal digits and a NUL.
    digits = (sums[:, None] >> np.arange(15, -1, -3) & 7) + ord("0")
    usual = (digits == stated[:, :6]).all(1) & (stated[:, 6] == 0)
    for row in np.flatnonzero(~usual).tolist():
        signed = sums[row] - 256 * (headers[row] > 127).sum()  # Some old writers add signed bytes.
        if _number(stated[row].tobytes()) not in (sums[row], signed):
            yield row


def is_tar(head: bytes) -> bool:
    """Returns whether the bytes start with a sound header."""
    return len(head) >= UNIT and not list(_unsound(_units(head)[:1]))


def _plain_names(headers: np.ndarray, sizes: np.ndarray) -> list[bytes] | None:
    """Returns the names, if these are all ordinary files that their own headers describe in full."""
    if (headers[:, _FLAG] != ord("0")).any() or headers[:, _PREFIX.start].any() or sizes.min() < 0:
        return None
    names: list[bytes] = headers[:, _NAME].view("S100").ravel().tolist()
    joined = b"\0".join([*names, b""])
    return names if joined.count(0) == len(names) and b"/\0" not in joined else None


def _pax(data: bytes) -> dict[bytes, bytes] | None:
    """Returns the entries of a PAX header, each a line of `LENGTH KEY=VALUE`, or None if they are damaged."""
    entries = {}
    at = 0
    while at < len(data) and data[at]:
        length = data[at : at + 20].partition(b" ")[0]
        stop = at + int(length) if length.isdigit() else at
        key, equals, value = data[at + len(length) + 1 : stop].partition(b"=")
        if not equals or stop > len(data) or not value.endswith(b"\n"):
            return None
        entries[key] = value[:-1]
        at = stop
    return entries


def _described(header: bytes, size: int, extended: dict[bytes, bytes]) -> tuple[bytes, bytes, int]:
    """Returns a member's name, link and size. Its extension headers win, and a size that is no number is negative."""
    name = header[_NAME].partition(b"\0")[0]
    link = b""
    if header[_PREFIX.start] and header[_MAGIC] == b"ustar\0":
        name = header[_PREFIX].partition(b"\0")[0] + b"/" + name
    if header[_FLAG] in b"12":
        link = header[_LINK].partition(b"\0")[0]
    if extended and header[_FLAG] not in _EXTENSIONS:
        name = extended.get(b"path", name).partition(b"\0")[0]
        link = extended.get(b"linkpath", link).partition(b"\0")[0]
        if (digits := extended.get(b"size")) is not None:
            size = int(digits) if digits.isdigit() and len(digits) < 20 else -1
    return name, link, size


class Scan:
    """Iterates over an archive's members. Afterwards `cut` says where the archive ends too soon, if it does."""

    def __init__(
        self, name: str, reach: Callable[[int], int], read: Callable[[int, int], bytes], read_bytes: int | None = None
    ) -> None:
        """With `read_bytes`, all of it is read once in pieces of that size. Otherwise large members are skipped."""
        self._name = name
        self._reach = reach  # As in `File`.
        self._read = read
        self._fixed_read = read_bytes
        self._data = b""  # The bytes that were read last, and where they start.
        self._start = 0
        self._next = 0  # Where the next header starts.
        self._first = 0  # Where the coming member's extension headers start, and what they have said.
        self._extended: dict[bytes, bytes] = {}
        self.cut: str | None = None
        self.cut_member: bytes | None = None

    def _has(self, size: int) -> bool:
        return self._reach(size) == size

    def bytes_at(self, offset: int, size: int) -> bytes:
        """Returns bytes of the archive, from the last read if that has them."""
        if self._start <= offset and offset + size <= self._start + len(self._data):
            return self._data[offset - self._start : offset - self._start + size]
        return self._read(offset, size)

    def _damaged(self, offset: int, why: str) -> Error:
        if not offset and "checksum" in why:
            return Error(f"{self._name} is not a tar file, or its start is damaged. Check it, or fetch it again.")
        return Error(f"{self._name} is damaged at byte {offset:,}: {why}. Fetch it again.")

    def _headers(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]]:
        """Yields the offsets, bytes, sizes and checks of each read's headers. The caller moves `_next` past them."""
        read_bytes = self._fixed_read or 64 << 10
        while self._has(self._next + UNIT):
            pause()
            self._start = start = self._next
            self._data = data = self._read(start, read_bytes)
            found, sizes = _walk(data)
            if not found:
                return self._check_end(start)
            headers = _units(data)[found]
            # Only what comes before a bad header is sound. That one is judged when the next read starts with it.
            sound = next(_unsound(headers), len(found))
            if not sound:
                raise self._damaged(start, "a header fails its checksum")
            offsets = np.array(found[:sound]) * UNIT
            yield start + offsets, headers[:sound], np.array(sizes[:sound]), checks(data, offsets)
            if not self._fixed_read:  # Small members are read through, and large ones stepped over.
                dense = self._next - start < len(offsets) * (32 << 10)
                read_bytes = min(2 * read_bytes, _MOST_READ) if dense else _LEAST_READ
        self.cut = self.cut or f"it ends after {self._reach(self._next + UNIT):,} bytes, without tar's end marker"

    def _check_end(self, offset: int) -> None:
        for start in itertools.count(offset, _MOST_READ):
            pause()
            if (stop := self._reach(start + _MOST_READ)) <= start:
                return
            if self.bytes_at(start, stop - start).strip(b"\0"):
                raise Error(
                    f"{self._name} has data after the end marker at byte {offset:,}, so it is damaged or is several "
                    "tars joined with cat. Fetch it again, or join them with tar --concatenate."
                )

    def _extension(self, flag: int, at: int, size: int) -> dict[bytes, bytes]:
        """Returns what an extension header says of the next member's path, link and size."""
        if size > _MAX_EXTENSION:
            raise self._damaged(at, f"a long name or PAX header has {size:,} bytes; the limit is {_MAX_EXTENSION:,}")
        data = self.bytes_at(at + UNIT, size)
        if flag in b"LK":
            return {b"path" if flag == ord("L") else b"linkpath": data}
        if (entries := _pax(data)) is None or b"\0" in entries.get(b"path", b"") + entries.get(b"linkpath", b""):
            raise self._damaged(at, "a PAX header cannot be parsed")
        if any(key.startswith((b"GNU.sparse.", b"GNU.volume.filename")) for key in entries):
            raise self._unsupported(entries.get(b"GNU.sparse.name", b""), at)
        return {key: entries[key] for key in (b"path", b"linkpath", b"size") if key in entries}

    def _unsupported(self, name: bytes, at: int) -> Error:
        return Error(
            f"The member {name.decode(errors='replace')!r} at byte {at:,} of {self._name} is sparse, continues another "
            "volume or is of an unknown kind. Pack the tar again, without --sparse or --multi-volume."
        )

    def __iter__(self) -> Iterator[Member]:
        return itertools.chain.from_iterable(self._members_by_read())

    def _members_by_read(self) -> Iterator[Iterable[Member]]:
        """Yields the members of each read: all at once if they are ordinary files, and otherwise one by one."""
        for offsets, headers, sizes, marks in self._headers():
            at = offsets.tolist()
            size = sizes.tolist()
            check = marks.tolist()
            end = at[-1] + extent(size[-1])
            if self._first == at[0] and self._has(end) and (names := _plain_names(headers, sizes)):
                self._first = self._next = end
                yield zip(itertools.repeat(FILE), names, itertools.repeat(b""), at, at, size, check)
            else:
                yield self._members(zip(at, size, check, strict=True))
        if self._extended and not self.cut:
            raise self._damaged(self._first, "a long name or PAX header has no member after it")

    def _members(self, headers: Iterable[tuple[int, int, int]]) -> Iterator[Member]:
        """Yields members from the offset, the stated size and the check of each header in the last read."""
        for at, size, check in headers:
            if at != self._next:  # A PAX header gave another size.
                return
            header = self._data[at - self._start : at - self._start + UNIT]
            flag = header[_FLAG]
            name, link, size = _described(header, size, self._extended)
            if size < 0:
                raise self._damaged(at, "a member's size is not a number")
            size = 0 if flag in _WITHOUT_DATA else size
            self._next = at + extent(size)
            if not self._has(self._next):
                self.cut = f"it ends inside the member {name.decode(errors='replace')!r}"
                self.cut_member = name
            elif flag in _EXTENSIONS:
                entries = self._extension(flag, at, size)
                if flag == ord("g") and entries:
                    raise self._damaged(at, "a global PAX header gives every member the same name or size")
                self._extended = entries | self._extended
            elif flag not in _KINDS:
                raise self._unsupported(name, at)
            else:
                kind = FOLDER if name.endswith(b"/") and not size else _KINDS[flag]
                yield kind, name, link, self._first, at, size, check
                self._first = self._next
                self._extended = {}


class NestedScan(Scan):
    """Scans a tar of tars, as ImageNet ships. Inner members start on the outer tar's units, so they are read in place.

    They are named as if each inner tar had been unpacked into a folder of its own name.
    """

    def __init__(self, file: File, skipped: collections.Counter[str]) -> None:
        super().__init__(file.name, file.reach, file.read)
        self._file = file
        self._skipped = skipped

    def __iter__(self) -> Iterator[Member]:
        has_tars = False
        for kind, name, _, _, at, size, _ in super().__iter__():
            if kind == FILE and (inner := _INNER.fullmatch(name)):
                has_tars = True
                yield from self._inner_members(name, inner[1], at + UNIT, size)
            else:
                self._skipped["folders" if kind == FOLDER else "members beside the inner tars"] += 1
        if not has_tars and not self.cut:
            raise Error(f"{self._file.name} holds no tars. Open it without nested=True.")

    def _inner_members(self, tar: bytes, folder: bytes, start: int, size: int) -> Iterator[Member]:
        place = f"{tar.decode(errors='replace')!r} in {self._file.name}"

        def read(offset: int, count: int) -> bytes:
            return self._file.read(start + offset, min(count, size - offset))

        head = read(0, UNIT)
        if is_compressed(head) and not is_tar(head):
            raise Error(
                f"{place} is compressed, so it cannot be read in place. Unpack the outer tar, and open its tars."
            )
        inner = Scan(place, functools.partial(min, size), read, PIECE if self._file.store.remote else None)
        for kind, name, link, first, at, length, check in inner:
            link = _inside(folder, link) if kind == HARD_LINK else link
            yield kind, _inside(folder, name), link, start + first, start + at, length, check
        if inner.cut and not self.cut:
            self.cut = f"in the inner tar {tar.decode(errors='replace')!r}, {inner.cut}"
            self.cut_member = inner.cut_member and _inside(folder, inner.cut_member)


def _inside(folder: bytes, name: bytes) -> bytes:
    return folder + posixpath.normpath(b"/" + name.lstrip(b"/"))
