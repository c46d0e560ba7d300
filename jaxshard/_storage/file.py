"""A file at one version, the store that holds it, and views of it as Python's binary files."""

import dataclasses
import io
import re
import threading
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from jaxshard._common.digest import digest
from jaxshard._common.errors import StorageError

UNSAMPLED_TAIL = 10240  # `File.samples` keeps clear of so many bytes at the end, which in a tar may be padding.
_SCAN_BUFFER = 1 << 20
_SECRET = re.compile(r"(?<=://)[^/\s]*@|\?[^\s'\"]*=[^\s'\"]*")
_current = threading.local()


def redact(text: str) -> str:
    """Returns `text` without the user names, passwords and query strings of the URLs in it."""
    return _SECRET.sub("", text) if "://" in text else text


class Missing(StorageError):
    """There is no such file."""


class Unreadable(StorageError):
    """The store did not give the bytes, as opposed to giving bytes that make no sense."""


class Meter:
    """Counts the data that threads read while they are inside `with meter`."""

    def __init__(self) -> None:
        self.bytes = 0
        self.requests = 0
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        _current.__dict__.setdefault("meters", []).append(self)

    def __exit__(self, *_: object) -> None:
        _current.meters.pop()

    def add(self, size: int, requests: int) -> None:
        with self._lock:
            self.bytes += size
            self.requests += requests

    @staticmethod
    def count(size: int, requests: int) -> None:
        """Adds to the calling thread's innermost meter, if it has one."""
        if meters := getattr(_current, "meters", None):
            meters[-1].add(size, requests)


@dataclasses.dataclass(frozen=True, repr=False)
class File:
    """A file as it was when it was listed. Reading it fails once it has changed."""

    store: "Store"
    path: str  # It may hold credentials; messages use `name`.
    size: int
    version: str  # Empty where the store gives none.

    @property
    def name(self) -> str:
        return redact(self.path)

    @property
    def base_name(self) -> str:
        return self.name.rpartition("/")[2]

    @property
    def place(self) -> str:
        """Returns a digest of where the file is."""
        return digest(self.store.endpoint, self.path)

    @property
    def stamp(self) -> str:
        """Tells this version of the file from others in the same place."""
        return f"{self.size} {self.version}"

    def __repr__(self) -> str:
        return f"File({self.name!r})"

    def read(self, offset: int, size: int, *, keep: bool = False) -> bytes:
        """Returns up to `size` bytes; fewer only at the end of the file."""
        size = min(size, self.size - offset)
        return self.store.read(self, [offset], [size], keep)[0] if size > 0 else b""

    def reach(self, offset: int) -> int:
        """Returns `offset`, or the size if that is less. Content that is still being unpacked has no other size."""
        return self.store.reach(self, offset)

    def samples(self) -> str:
        """Returns a digest of a few places, by which an index recognises a copy of its file. Indexes store it."""
        if not self.size:
            return ""
        size = min(self.size, 1024)
        ends = [self.size * quarter // 4 for quarter in range(5)]
        ends[-1] -= UNSAMPLED_TAIL
        offsets = [max(end - size, 0) for end in ends]
        return digest(self.size, *self.store.read(self, offsets, [size] * 5, False))

    def as_it_is(self) -> "File":
        """Returns a file from a manifest as its store gives it now. A manifest gives a copy no version."""
        remedy = "Put it back as it was, or prepare a new manifest."
        try:
            now = self.store.stat(self.path)
        except Missing:
            now = None
        if now is None:
            raise Missing(f"{self.name} is in the manifest, but does not exist. {remedy}")
        if now.size != self.size:
            raise StorageError(f"{self.name} has {now.size:,} bytes, but the manifest says {self.size:,}. {remedy}")
        if self.version and now.version != self.version:
            raise StorageError(
                f"{self.name} was changed or replaced after the manifest was prepared: its version is {now.version}, "
                f"not {self.version}. {remedy} A copy in the same place must keep its time, as with `cp -p`."
            )
        return now

    def changed(self) -> StorageError:
        """Returns the error to raise once it is no longer this version."""
        return Unreadable(
            f"{self.name} was changed, replaced or removed after it was opened. Put it back, or open the data again."
        )


class Children(NamedTuple):
    folders: list[str]
    files: list[File]


class Store:
    """A disk or an object store: it finds files, and reads ranges of them."""

    remote: ClassVar[bool]
    gap: ClassVar[int]  # Ranges this close are cheaper to read as one.
    compressed = False  # Whether each read unpacks far more than a record.
    endpoint = ""

    def stat(self, path: str) -> File | None:
        """Returns the file, or None for a folder. Raises `Missing`."""
        raise NotImplementedError

    def glob(self, folder: str, pattern: str) -> Children:
        """Returns what matches below `folder`, which ends with a slash. `**` stands for any number of folders.

        Like `walk`, it raises if a folder cannot be listed.
        """
        raise NotImplementedError

    def walk(self, folder: str) -> list[File]:
        """Returns all the files below a folder, in any order."""
        raise NotImplementedError

    def read(self, file: File, offsets: Sequence[int], sizes: Sequence[int], keep: bool) -> list[bytes]:
        """Returns exactly these ranges of that version of the file. `keep` lets the disk cache, if any, hold them."""
        raise NotImplementedError

    def reach(self, file: File, offset: int) -> int:
        return min(offset, file.size)

    @property
    def reads_blocks(self) -> bool:
        """Whether a read costs so much that records are best read by the block."""
        return self.remote or self.compressed


def for_scanning(file: File, ahead: int = _SCAN_BUFFER) -> io.BufferedReader:
    """Opens a file to go through it once, past the disk cache."""
    return io.BufferedReader(_Raw(file, keep=False), ahead)


def for_blocks(file: File) -> io.BufferedReader:
    """Opens a file to read pieces of it, which may be cached on disk."""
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
