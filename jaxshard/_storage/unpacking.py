"""Compressed files, unpacked once into the cache folder, since they cannot be read out of order."""

import contextlib
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from jaxshard._arguments import show_size
from jaxshard._digest import digest
from jaxshard._errors import Error, StorageError, log
from jaxshard._progress import progress
from jaxshard._storage import checksummed
from jaxshard._storage.checksummed import Damaged
from jaxshard._storage.compression import decompress
from jaxshard._storage.file import File, Meter, Store
from jaxshard._storage.folders import Draft, cache_folder, draft, remove, remove_abandoned_drafts
from jaxshard._storage.kept import with_second_try

T = TypeVar("T")

_COPY_NAME = re.compile(r"[0-9a-f]{32}(\.pages|\.part)?")  # Without `.pages`, a copy or a draft with no checksums.


def unpacked(file: File, limit: int | None, size: int | None = None, *, allow_truncated: bool | None = False) -> File:
    """The unpacked copy, which has `size` bytes if that is known. A cut file gives what can be unpacked of it.

    Only its store can read it. The disk holds checksums among the content, so its path is one that cannot be opened.
    """
    copy = _Copy(file, limit or max(2**30, 200 * file.size), allow_truncated)
    return copy.open(size)


class _Copy(Store):
    """One file's unpacked copy. Each read is checked, and a copy that is damaged or gone is made again."""

    remote = False
    gap = 0

    def __init__(self, packed: File, limit: int, allow_truncated: bool | None) -> None:
        self._packed = packed
        self._limit = limit
        self._allow_truncated = allow_truncated
        self._folder = cache_folder() / "unpacked" / packed.place
        self._path = str(self._folder / self._name(bool(allow_truncated)))

    def _name(self, allow_truncated: bool) -> str:
        return f"{digest(self._packed.stamp, allow_truncated)}.pages"

    def open(self, size: int | None) -> File:
        def measure() -> int:
            found = checksummed.size_of(self._path)
            if size not in (None, found):
                raise Damaged(f"it has {found:,} bytes instead of {size:,}")
            return found

        remove_abandoned_drafts(self._folder)
        return File(self, f"{self._path}#content", self._with_repair(measure, size), self._packed.stamp)

    def read(self, file: File, offsets: Sequence[int], sizes: Sequence[int], keep: bool) -> list[bytes]:
        data = self._with_repair(lambda: checksummed.read(self._path, offsets, sizes), file.size)
        Meter.count(sum(sizes), len(sizes))
        return data

    def _with_repair(self, action: Callable[[], T], size: int | None) -> T:
        """Runs `action` on the copy. If it fails, unpacks the file, which must give `size` bytes, and tries again."""
        with contextlib.suppress(Damaged):
            return action()
        try:
            with draft(Path(self._path)) as held:
                try:
                    return action()  # Someone else may have unpacked it while we waited.
                except Damaged as damage:
                    self._make_room(damage)
                with_second_try(lambda: self._unpack(held, size))
            return action()
        except (OSError, Damaged) as error:
            reason = getattr(error, "strerror", error)
            raise StorageError(
                f"{self._packed.name} cannot be unpacked into {self._folder}: {reason}. "
                "Make room there, or point JAXSHARD_CACHE at another folder."
            ) from error

    def _make_room(self, damage: Damaged) -> None:
        """Removes the damaged copy, and those of the file's other versions."""
        if not isinstance(damage.__cause__, FileNotFoundError):
            log.warning("The unpacked copy of %s is damaged (%s), so it is made again.", self._packed.name, damage)
            remove(Path(self._path))
        for path in self._folder.iterdir():
            if _COPY_NAME.fullmatch(path.name) and path.name not in (self._name(False), self._name(True)):
                remove(path)

    def _unpack(self, held: Draft, size: int | None) -> None:
        packed = self._packed
        held.discard()  # What an earlier try wrote.
        writer = checksummed.Writer(held.stream)
        with progress(f"Unpacking {packed.base_name}", packed.size) as advance:
            for data in decompress(packed, self._allow_truncated, advance):
                if writer.size + len(data) > self._limit:
                    limit = show_size(self._limit)
                    raise Error(f"{packed.name} unpacks to more than {limit}. Raise max_unpacked= for it.")
                writer.write(data)
        if size not in (None, writer.size):
            raise packed.changed()
        writer.finish()
        held.publish()
