"""A `File` as one of Python's binary files, for code that expects those."""

import io
from typing import Any

from jaxshard._storage.file import File

_SCAN_BUFFER = 1 << 20


def for_scanning(file: File) -> io.BufferedReader:
    """For going through a file once. It reads far ahead, and passes the disk cache by."""
    return io.BufferedReader(_Raw(file, keep=False), _SCAN_BUFFER)


def for_blocks(file: File) -> io.BufferedReader:
    """For reading pieces of a file, which the disk cache may keep."""
    return _Buffered(_Raw(file, keep=True))


class _Raw(io.RawIOBase):
    def __init__(self, file: File, keep: bool) -> None:
        self.file = file
        self._keep = keep
        self._offset = 0
        self.name = file.name

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._offset = offset + (0, self._offset, self.file.size)[whence]
        return self._offset

    def readall(self) -> bytes:
        return self.read(max(self.file.size - self._offset, 0)) or b""

    def readinto(self, buffer: Any) -> int:
        data = self.file.read(self._offset, len(buffer), keep=self._keep)
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)


class _Buffered(io.BufferedReader):
    """A large read is one request. A plain `BufferedReader` fetches its tail apart."""

    def read(self, size: int | None = -1) -> bytes:
        if size is None or size <= io.DEFAULT_BUFFER_SIZE:
            return super().read(size)
        self.seek(start := self.tell())
        data = self.raw.file.read(start, size, keep=True)  # type: ignore[attr-defined]
        self.seek(start + len(data))
        return bytes(data)
