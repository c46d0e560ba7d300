"""Fetched bytes on a local disk, within a limit, shared by processes and hosts.

Room is reserved in a counter before an entry is written. A kill can only leave the counter too high, and it is set
right from the folder itself whenever it says that the cache is full. Where locks do not work, writers can lose each
other's additions, so each also counts the folder after every tenth of the limit that it has written.
"""

import contextlib
import fcntl
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from jaxshard._common.errors import StorageError, log
from jaxshard._storage.folders import Busy, TemporaryFile, is_idle, remove, remove_abandoned_temporary_files, temporary

_OUR_NAME = re.compile(r"(?P<entry>[0-9a-f]{32}\.entry)((\.[0-9a-f-]+)?\.part)?")  # Or its lock or temporary file.
_FOLDER = "jaxshard-cache-v1"
_SECTOR = 4096


def _on_disk(size: int) -> int:
    return -(-size // _SECTOR) * _SECTOR


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data, 1).to_bytes(4, "little")


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[BinaryIO]:
    """Opens a file, and holds its lock if the file system has locks."""
    with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0) as file:
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield file
        finally:
            with contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_UN)  # Closing would not do that while a forked child has the file open.


def entries(folder: Path) -> list[Path]:
    """Returns the entries of the cache in a folder."""
    return [path for path in (folder / _FOLDER).glob("*.entry") if _OUR_NAME.fullmatch(path.name)]


class DiskCache:
    """Entries by key: checksummed bytes (`get`, `put`), or whole files for readers that need a path (`file`)."""

    def __init__(self, folder: Path, limit: int) -> None:
        self.folder = folder / _FOLDER
        self.limit = limit
        self._warned = False
        self._written_since_count = 0

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}.entry"

    def get(self, key: str) -> bytes | None:
        try:
            with open(self._path(key), "rb", buffering=0) as stream:
                checksum = stream.read(4)
                data = stream.readall()
        except OSError:
            return None
        if checksum != _checksum(data):
            self.discard(key)
            return None
        self._touch(key)
        return data

    def put(self, key: str, data: bytes) -> None:
        """Caches the bytes if it can."""
        try:
            self._write(key, 4 + len(data), lambda: (_checksum(data), data), wait=False)
        except Busy:
            pass
        except OSError as error:
            if not self._warned:
                log.warning("The disk cache in %s cannot be written (%s), so nothing is cached.", self.folder, error)
            self._warned = True

    def discard(self, key: str) -> None:
        remove(self._path(key))

    def _touch(self, key: str) -> None:
        with contextlib.suppress(OSError):
            os.utime(self._path(key))

    def file(self, key: str, size: int, content: Callable[[], Iterable[bytes]]) -> Path | None:
        """Returns the entry's path, written first if need be, or None if there is no room. Its reader must check it."""
        if self._holds(key, size):
            self._touch(key)
            return self._path(key)
        try:
            return self._write(key, size, content, wait=True)
        except OSError as error:
            raise StorageError(
                f"A copy of a remote file cannot be written to the disk cache in {self.folder}: {error.strerror}. "
                "Make room there, lower cache_bytes, or pass another cache_dir."
            ) from error

    def _write(self, key: str, size: int, content: Callable[[], Iterable[bytes]], *, wait: bool) -> Path | None:
        with temporary(self._path(key), wait=wait) as entry:
            if not self._holds(key, size):  # Someone else may have written it meanwhile.
                if not self._reserve(entry, size):
                    return None
                entry.stream.writelines(content())
                entry.publish()
        return self._path(key)

    def _holds(self, key: str, size: int) -> bool:
        try:
            return self._path(key).stat().st_size == size
        except OSError:
            return False

    def _reserve(self, entry: TemporaryFile, size: int) -> bool:
        """Adds an entry to the counter, evicting others if need be. False if there is no room even then."""
        room = self.limit - _SECTOR - _on_disk(size)
        if room < 0:
            return False
        with _locked(self.folder / "usage") as counter:
            text = counter.read(20)
            used = int(text) if text.isdigit() else self.limit
            if used > room or self._written_since_count > self.limit // 10:
                used = self._evict(room, min(room, self.limit * 9 // 10))
                self._written_since_count = 0
            fits = used <= room
            if fits:
                used += _on_disk(size)
                self._written_since_count += _on_disk(size)
            os.pwrite(counter.fileno(), b"%020d" % used, 0)
            if fits:
                entry.stream.truncate(size)  # Later counts of the folder include the temporary file.
            return fits

    def _evict(self, room: int, target: int) -> int:
        """Counts the folder. If it holds more than `room`, removes the least recently used down to `target`."""
        remove_abandoned_temporary_files(self.folder)
        files = self._survey()
        used = sum(_on_disk(status.st_size) for status in files.values())
        if used <= room:
            return used
        for path in sorted(files, key=lambda path: files[path].st_mtime_ns):
            if used <= target:
                break
            in_use = path.suffix == ".part" and not is_idle(path)
            if not in_use and remove(path):
                used -= _on_disk(files[path].st_size)
        return used

    def _survey(self) -> dict[Path, os.stat_result]:
        """Returns our files in the folder."""
        # A temporary file may be published meanwhile. Listing twice, and looking for its entry last, finds it anyway.
        names = {*os.listdir(self.folder), *os.listdir(self.folder)}
        entries = {name: ours["entry"] for name in names if (ours := _OUR_NAME.fullmatch(name))}
        unfinished = [name for name, entry in entries.items() if name != entry]
        files = {}
        for name in [*unfinished, *set(entries.values())]:
            path = self.folder / name
            with contextlib.suppress(OSError):
                files[path] = path.stat()
        return files
