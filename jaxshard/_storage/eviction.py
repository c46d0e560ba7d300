"""Keeps the user's cache folder within its bound, by removing what was used longest ago and can be made again.

Each process lists the files that it uses there in a *ledger* of its own, which it keeps locked while it lives. So the
ledgers tell which files are ours to remove, when each was last used, and which are in use now. Those in use stay, even
beyond the bound. Where a lock fails to protect one, its reader makes it again.

A line of a ledger has a time in nanoseconds, a space, and the name of a file in `indexes`. The time is `_USERS` for a
file that was used through an `index_dir`, which makes it the user's.
"""

import contextlib
import dataclasses
import fcntl
import os
import re
import secrets
import shutil
import stat
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from jaxshard._common import arguments
from jaxshard._common.errors import StorageError, log
from jaxshard._common.forks import freed_in_child
from jaxshard._storage import disk_cache
from jaxshard._storage.folders import cache_folder, remove, remove_abandoned_temporary_files

INDEXES = "indexes"
_LEDGERS = "jaxshard-ledgers-v1"
_LINE = re.compile(r"^(\d+) ([\w-]+\.v\d+\.(?:jsidx|zst))$", re.MULTILINE)
# What release 0.2.0 left in `unpacked`. Without the suffix, it might be a user's data that is named by its content.
_UNPACKED = re.compile(r"[0-9a-f]{32}/[0-9a-f]{32}\.pages")
_USERS = 2**63 - 1
_USUAL_BOUND = 50 << 30
_UNLOCKED_SECONDS = 24 * 3600  # Where there are no locks, a ledger counts as in use for so long after its last line.
_MOST_LEDGERS = 64
_MERGED = ".merged.ledger"
_lock = freed_in_child(threading.Lock())


class Item(NamedTuple):
    """A file of ours in the cache folder."""

    used: int  # When it last was, in nanoseconds.
    path: Path
    kind: str
    size: int
    in_use: bool = False


def bound() -> int:
    """Returns `JAXSHARD_CACHE_BYTES` or, by default, 50 GiB or a quarter of the disk if that is less."""
    if given := os.environ.get("JAXSHARD_CACHE_BYTES"):
        return arguments.size("JAXSHARD_CACHE_BYTES", given)
    with contextlib.suppress(OSError):
        return min(_USUAL_BOUND, shutil.disk_usage(cache_folder()).total // 4 or _USUAL_BOUND)
    return _USUAL_BOUND


@dataclasses.dataclass
class _Ledger:
    """This process's ledger. A forked child shares it."""

    folder: Path
    descriptor: int
    times: dict[str, int] = dataclasses.field(default_factory=dict)
    room: int = 0  # What may be written before the folder is counted again.

    def add(self, times: dict[str, int]) -> None:
        os.write(self.descriptor, "".join(f"{when} {name}\n" for name, when in times.items()).encode())
        self.times.update(times)


_ours: _Ledger | None = None


def _new_ledger(folder: Path) -> _Ledger:
    """Makes a ledger, which gets its name only once it is locked."""
    (folder / _LEDGERS).mkdir(exist_ok=True)
    path = folder / _LEDGERS / secrets.token_hex(16)
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    path.rename(path.with_suffix(".ledger"))
    return _Ledger(folder, descriptor)


def _our_ledger(folder: Path) -> _Ledger:
    global _ours
    with contextlib.suppress(OSError):
        if _ours and _ours.folder == folder and os.fstat(_ours.descriptor).st_nlink:
            return _ours
    old, _ours = _ours, _new_ledger(folder)
    if old:
        os.close(old.descriptor)
        if old.folder == folder:  # Someone has removed it.
            _ours.add(old.times)
    if len(os.listdir(folder / _LEDGERS)) > _MOST_LEDGERS:
        _merge_ledgers(folder)
    return _ours


def use(folder: Path, name: str, written: int = 0) -> None:
    """Notes that this process uses a file among the cache folder's indexes. What it has `written` may evict others."""
    with _lock, contextlib.suppress(OSError):  # The folder may be read-only.
        ledger = _our_ledger(folder)
        if name not in ledger.times:
            ledger.add({name: time.time_ns()})
        if written:
            ledger.room -= written
            if ledger.room < 0:
                ledger.room = (limit := bound()) // 20
                _evict(folder, limit - ledger.room, ledger)


def cache_with(indexes: str) -> Path | None:
    """Returns the cache folder, if this is its folder of indexes."""
    with contextlib.suppress(StorageError):  # There may be no cache folder.
        if os.path.realpath(indexes) == os.path.realpath(cache_folder() / INDEXES):
            return cache_folder()
    return None


def give_to_user(folder: Path, name: str) -> None:
    """Notes that a file among the cache folder's indexes is in an `index_dir` too, so that it is never removed."""
    with _lock, contextlib.suppress(OSError):
        if (ledger := _our_ledger(folder)).times.get(name) != _USERS:
            ledger.add({name: _USERS})


def _ledgers(folder: Path) -> Iterator[tuple[Path, dict[str, int], bool]]:
    """Yields each ledger's path, the times in it, and whether its process lives."""
    for path in (folder / _LEDGERS).glob("*.ledger"):
        with contextlib.suppress(OSError), path.open(errors="replace") as stream:
            try:
                fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
                is_live = False
            except OSError as error:
                is_live = isinstance(error, BlockingIOError) or time.time() - path.stat().st_mtime < _UNLOCKED_SECONDS
            yield path, {name: int(when) for when, name in _LINE.findall(stream.read())}, is_live


def _latest(times: dict[str, int], more: dict[str, int]) -> None:
    times.update({name: max(when, times.get(name, 0)) for name, when in more.items()})


def _last_use(times: dict[str, int]) -> int:
    return max(set(times.values()) - {_USERS}, default=0)


def _of_earlier_run(folder: Path, ours: _Ledger) -> set[str]:
    """Returns the files of the ended process that this one most looks like a rerun of, if they share any.

    A run opens its files one by one. If they pass the bound, its first write would evict those that it opens next.
    """
    ended = [times for path, times, is_live in _ledgers(folder) if not (is_live or path.name.endswith(_MERGED))]
    alike = [times for times in ended if times.keys() & ours.times]
    return set(max(alike, key=lambda times: (len(times.keys() & ours.times), _last_use(times)), default=()))


def _merge_ledgers(folder: Path) -> None:
    """Replaces the older ledgers of ended processes by one, without the files that are gone. Two may do so at once."""
    ended = [(path, times) for path, times, is_live in _ledgers(folder) if not is_live]
    ended.sort(key=lambda ledger: _last_use(ledger[1]), reverse=True)
    del ended[: _MOST_LEDGERS // 2]
    if len(ended) < 2:
        return
    times: dict[str, int] = {}
    for _, more in ended:
        _latest(times, more)
    present = set(os.listdir(folder / INDEXES))
    path = folder / _LEDGERS / secrets.token_hex(16)
    path.write_text("".join(f"{when} {name}\n" for name, when in times.items() if name in present))
    path.rename(path.with_suffix(_MERGED))
    for path, _ in ended:
        remove(path)


def _item(path: Path, kind: str, used: int | None = None, in_use: bool = False) -> list[Item]:
    try:
        status = path.lstat()
    except OSError:
        return []
    is_ours = stat.S_ISREG(status.st_mode) and used != _USERS  # A link is the user's doing.
    return [Item(used or status.st_mtime_ns, path, kind, status.st_size, in_use)] if is_ours else []


def _bounded(folder: Path) -> list[Item]:
    times: dict[str, int] = {}
    in_use: set[str] = set()
    for _, more, is_live in _ledgers(folder):
        _latest(times, more)
        in_use.update(more if is_live else ())
    items = []
    for name, when in times.items():
        kind = "copies in small frames" if name.endswith(".zst") else "indexes"
        items += _item(folder / INDEXES / name, kind, when, name in in_use)
    for path in folder.glob("unpacked/*/*"):
        if _UNPACKED.fullmatch(f"{path.parent.name}/{path.name}"):
            items += _item(path, "unpacked copies of older releases")
    return items


def items(folder: Path) -> list[Item]:
    """Returns all our files. The copies of remote ArrayRecord files have a bound of their own, `cache_bytes`."""
    copies = [item for path in disk_cache.entries(folder) for item in _item(path, "copies of remote files")]
    return _bounded(folder) + copies


def _remove(item: Item) -> bool:
    if item.in_use or not remove(item.path):
        return False
    if item.path.parent.parent.name == "unpacked":
        remove_abandoned_temporary_files(item.path.parent)
        with contextlib.suppress(OSError):
            item.path.parent.rmdir()
    return True


def _evict(folder: Path, target: int, ours: _Ledger) -> None:
    found = sorted(_bounded(folder))
    total = before = sum(item.size for item in found)
    spared = _of_earlier_run(folder, ours) if total > target else ()
    for item in found:
        if total > target and item.path.name not in spared and _remove(item):
            total -= item.size
    if total < before:
        log.info("Removed %s from %s, to keep it within its bound.", arguments.show_size(before - total), folder)


def clear(folder: Path) -> int:
    """Removes all our files that are not in use, and returns their bytes."""
    removed = sum(item.size for item in items(folder) if _remove(item))
    remove_abandoned_temporary_files(folder / INDEXES)
    return removed
