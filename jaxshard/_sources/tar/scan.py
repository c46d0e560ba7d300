"""The members of a ustar, GNU or PAX archive, from its headers alone."""

from collections.abc import Callable, Iterator

import numpy as np

from jaxshard._errors import Error
from jaxshard._threads import pause

UNIT = 512
MAX_EXTENSION = 1 << 20  # Bytes in a long name or a PAX header.
FILE, HARD_LINK, SYMLINK, FOLDER, OTHER = range(5)
_KINDS = {ord(flag): FILE for flag in "0\x007"} | {ord("1"): HARD_LINK, ord("2"): SYMLINK, ord("5"): FOLDER}
_KINDS |= {ord("D"): FOLDER} | {ord(flag): OTHER for flag in "346V"}
_EXTENSIONS, _WITHOUT_DATA = frozenset(b"LKxXg"), frozenset(b"123456")
_EMPTY = bytes(UNIT)
_LEAST_WINDOW, _MOST_WINDOW = 4 << 10, 1 << 20

# Kind, name, link target, where its first extension header starts, where its own header starts, size, header check.
Member = tuple[int, bytes, bytes, int, int, int, int]
# Index files hold checks, so these multipliers must never change.
_CHECK = np.arange(1, 41, 2, dtype=np.uint64) ** np.uint64(7) * np.uint64(0x9E3779B97F4A7C15)


def checks(data: bytes, offsets: np.ndarray) -> np.ndarray:
    """16 bits for the name, size and checksum in the header at each offset."""
    words = np.frombuffer(data, "<u8", len(data) // UNIT * 64).reshape(-1, 64)[offsets // UNIT, : len(_CHECK)]
    return words @ _CHECK >> np.uint64(48)


def _number(field: bytes) -> int:
    """A header's number, or -1 if it is none."""
    if field[0] == 0x80:
        return int.from_bytes(field[1:], "big")
    digits = field.partition(b"\0")[0].strip()
    return -1 if digits.strip(b"01234567") else int(digits or b"0", 8)


def _unsound(data: bytes, offsets: list[int]) -> list[int]:
    """The offsets whose headers fail their checksum."""
    headers = np.frombuffer(data, np.uint8, len(data) // UNIT * UNIT).reshape(-1, UNIT)[np.array(offsets, int) // UNIT]
    sums = headers.sum(1, dtype=np.int32) - headers[:, 148:156].sum(1, dtype=np.int32) + 256
    usual = ((sums[:, None] >> np.arange(15, -1, -3) & 7) + 48 == headers[:, 148:154]).all(1) & (headers[:, 154] == 0)
    return [
        offsets[row]
        for row in np.flatnonzero(~usual)
        # Some old writers add signed bytes.
        if _number(headers[row, 148:156].tobytes()) not in (sums[row], sums[row] - 256 * (headers[row] > 127).sum())
    ]


def is_tar(head: bytes) -> bool:
    return len(head) >= UNIT and not _unsound(head, [0])


def _pax(data: bytes) -> dict[bytes, bytes] | None:
    entries, at = {}, 0
    while at < len(data) and data[at]:
        length = data[at : at + 20].partition(b" ")[0]
        stop = at + int(length) if length.isdigit() else at
        key, equals, value = data[at + len(length) + 1 : stop].partition(b"=")
        if not equals or stop > len(data) or not value.endswith(b"\n"):
            return None
        entries[key], at = value[:-1], stop
    return entries


class Scan:
    """Iterate it for the members. Afterwards `cut` says where the archive ends too soon, if it does."""

    def __init__(self, name: str, size: int, read: Callable[[int, int], bytes], window: int | None = None) -> None:
        """With a `window`, the whole archive is read once, in pieces of that size; otherwise large members are not."""
        self._name, self._size, self._read, self._fixed = name, size, read, window
        self._start, self._data = 0, b""
        self.cut: str | None = None
        self.cut_member: bytes | None = None

    def bytes_at(self, offset: int, size: int) -> bytes:
        if self._start <= offset and offset + size <= self._start + len(self._data):
            return self._data[offset - self._start : offset - self._start + size]
        return self._read(offset, size)

    def _damaged(self, offset: int, why: str) -> Error:
        if not offset and "checksum" in why:
            return Error(f"{self._name} is not a tar file, or its start is damaged. Check it, or fetch it again.")
        return Error(f"{self._name} is damaged at byte {offset:,}: {why}. Fetch it again.")

    def _headers(self) -> Iterator[tuple[int, bytes, int]]:
        """Each sound header, with its offset and check. The caller moves `_next` past its data."""
        window = self._fixed or 64 << 10
        self._next = 0
        while self._next + UNIT <= self._size:
            pause()
            start, data = self._start, self._data = self._next, self._read(self._next, window)
            # Walk the window on trust, so that its headers can be verified together.
            offsets, at = [], 0
            while at + UNIT <= len(data) and not data.startswith(_EMPTY, at):
                offsets.append(at)
                size = 0 if data[at + 156] in _WITHOUT_DATA else _number(data[at + 124 : at + 136])
                at += UNIT + (max(size, 0) + UNIT - 1) // UNIT * UNIT
            if not offsets:
                return self._check_end(start)
            unsound = _unsound(data, offsets)[:1]
            for at, check in zip(offsets, checks(data, np.array(offsets)).tolist(), strict=True):
                if start + at != self._next:  # A PAX header gave another size.
                    break
                if at in unsound:
                    raise self._damaged(start + at, "a header fails its checksum")
                yield start + at, data[at : at + UNIT], check
            if not self._fixed:
                dense = self._next - start < len(offsets) * (32 << 10)
                window = min(2 * window, _MOST_WINDOW) if dense else _LEAST_WINDOW
        self.cut = self.cut or f"it ends after {self._size:,} bytes, without tar's end marker"

    def _check_end(self, offset: int) -> None:
        for start in range(offset, self._size, _MOST_WINDOW):
            pause()
            if self.bytes_at(start, min(_MOST_WINDOW, self._size - start)).strip(b"\0"):
                raise Error(
                    f"{self._name} has data after the end marker at byte {offset:,}, so it is damaged or is several "
                    "tars joined with cat. Fetch it again, or join them with tar --concatenate."
                )

    def _extension(self, flag: int, at: int, size: int) -> dict[bytes, bytes]:
        if size > MAX_EXTENSION:
            raise self._damaged(at, f"a long name or PAX header has {size:,} bytes; the limit is {MAX_EXTENSION:,}")
        data = self.bytes_at(at + UNIT, size)
        if flag in b"LK":
            return {b"path" if flag == ord("L") else b"linkpath": data}
        if (entries := _pax(data)) is None:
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
        extended: dict[bytes, bytes] = {}
        first = 0
        for at, header, check in self._headers():
            flag, size = header[156], _number(header[124:136])
            name, link = header[:100].partition(b"\0")[0], b""
            if header[345] and header[257:263] == b"ustar\0":
                name = header[345:500].partition(b"\0")[0] + b"/" + name
            if flag in b"12":
                link = header[157:257].partition(b"\0")[0]
            if extended and flag not in _EXTENSIONS:
                name = extended.get(b"path", name).partition(b"\0")[0]
                link = extended.get(b"linkpath", link).partition(b"\0")[0]
                if (digits := extended.get(b"size")) is not None:
                    size = int(digits) if digits.isdigit() and len(digits) < 20 else -1
            if size < 0:
                raise self._damaged(at, "a member's size is not a number")
            size = 0 if flag in _WITHOUT_DATA else size
            self._next = at + UNIT + (size + UNIT - 1) // UNIT * UNIT
            if self._next > self._size:
                self.cut, self.cut_member = f"it ends inside the member {name.decode(errors='replace')!r}", name
            elif flag in _EXTENSIONS:
                entries = self._extension(flag, at, size)
                if flag == ord("g") and entries:
                    raise self._damaged(at, "a global PAX header gives every member the same name or size")
                extended = entries | extended
            elif flag not in _KINDS:
                raise self._unsupported(name, at)
            else:
                kind = FOLDER if name.endswith(b"/") and not size else _KINDS[flag]
                yield kind, name, link, first, at, size, check
                first, extended = self._next, {}
        if extended and not self.cut:
            raise self._damaged(first, "a long name or PAX header has no member after it")
