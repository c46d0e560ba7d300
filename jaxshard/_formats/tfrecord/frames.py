"""The frames of a TFRecord file. Each is a length (u64), its checksum, a record, and the record's checksum (u32)."""

import functools
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import google_crc32c
import numpy as np

from jaxshard._arguments import show_size
from jaxshard._errors import Error
from jaxshard._storage.file import File
from jaxshard._storage.remote import PIECE
from jaxshard._threads import pause

HEAD = 12
OVERHEAD = HEAD + 4
MAX_RECORD = 1 << 30
_SHIFT = 0xA282EAD8
_LOCAL_PIECE = 1 << 20
_HEAD = struct.Struct("<QI")


def checksums(records: Sequence[bytes]) -> np.ndarray:
    """CRC-32C, rotated and shifted as TFRecord stores it."""
    plain = np.fromiter(map(google_crc32c.value, records), np.uint32, len(records))
    return (plain >> 15 | plain << 17) + np.uint32(_SHIFT)


def unmasked(stored: np.ndarray) -> np.ndarray:
    """The plain CRC-32C of each of these `checksums`."""
    rotated = stored - np.uint32(_SHIFT)
    return rotated << 15 | rotated >> 17


@functools.lru_cache(1 << 16)
def _length_checksum(length: int) -> int:
    plain = google_crc32c.value(length.to_bytes(8, "little"))
    return ((plain >> 15 | plain << 17) + _SHIFT) % 2**32


def starts_with_frame(head: bytes) -> bool:
    if len(head) < HEAD:
        return False
    length, checksum = _HEAD.unpack_from(head)
    return bool(checksum == _length_checksum(length))


class Run(NamedTuple):
    """Consecutive records, whose checksums are right."""

    first: int
    records: list[bytes]
    checksums: np.ndarray


class Scan:
    """A file's records, from start to end. Afterwards, `cut` says where the file stops short, if it does."""

    def __init__(self, file: File, name: str) -> None:
        self._file = file
        self._name = name
        self.cut: str | None = None

    def __iter__(self) -> Iterator[Run]:
        file = self._file
        piece = PIECE if file.store.remote else _LOCAL_PIECE
        data = b""
        offset = 0  # Of `data` in the file.
        count = 0
        needed = OVERHEAD  # The least that the next frame takes.
        while offset + needed <= file.size:
            pause()
            data += file.read(offset + len(data), max(piece, needed - len(data)))
            run, used, needed = self._run(data, offset, count)
            yield run
            data = data[used:]
            offset += used
            count += len(run.records)
        if offset < file.size:
            self.cut = f"record {count:,}, at byte {offset:,}, lacks {offset + needed - file.size:,} bytes or more"

    def _run(self, data: bytes, offset: int, first: int) -> tuple[Run, int, int]:
        """The whole frames in `data`, the bytes that they take, and the least that the next one does."""
        records: list[bytes] = []
        stored = []
        at = 0
        needed = OVERHEAD
        while at + HEAD <= len(data):
            length, checksum = _HEAD.unpack_from(data, at)
            if checksum != _length_checksum(length):
                raise self._damaged(first + len(records), offset + at, "its length")
            if length > MAX_RECORD:
                raise Error(
                    f"Record {first + len(records):,} of {self._name} has {show_size(length)}; the limit is 1 GiB. "
                    "Write it as several records."
                )
            stop = at + HEAD + length
            if stop + 4 > len(data):
                needed += length
                break
            records.append(data[at + HEAD : stop])
            stored.append(data[stop : stop + 4])
            at = stop + 4
        found = checksums(records)
        for wrong in np.flatnonzero(found != np.frombuffer(b"".join(stored), "<u4")).tolist():
            start = offset + sum(map(len, records[:wrong])) + wrong * OVERHEAD
            raise self._damaged(first + wrong, start, "its content")
        return Run(first, records, found), at, needed

    def _damaged(self, record: int, offset: int, part: str) -> Error:
        if not offset and part == "its length":
            return Error(
                f"{self._name} is not a TFRecord file, or its first bytes are damaged. Check the paths and format=."
            )
        return Error(
            f"Record {record:,} of {self._name}, at byte {offset:,}, is damaged: {part} fails its checksum. "
            "Fetch the file again."
        )
