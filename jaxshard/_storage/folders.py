"""The user's cache folder, and writing a file in a folder that processes and hosts share.

Each writer fills a temporary file of its own and renames it into place, so readers see whole files whatever the locks
do. A lock only saves work: it may bind one node (Lustre's localflock, NFS's nolock, most of FUSE), or be absent.
"""

import contextlib
import fcntl
import functools
import itertools
import os
import re
import secrets
import socket
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from jaxshard._common.digest import digest
from jaxshard._common.errors import StorageError
from jaxshard._common.threads import pause

_TEMPORARY_NAME = re.compile(r".+\.(?P<host>[0-9a-f]{8})-(?P<pid>\d{1,9})-[0-9a-f]{16}\.part")
_ABANDONED_SECONDS = 3600  # Without a write, for a temporary file whose writer is on another host.


def cache_folder() -> Path:
    import platformdirs

    try:
        folder = os.environ.get("JAXSHARD_CACHE") or platformdirs.user_cache_dir("jaxshard")
    except RuntimeError as error:
        raise StorageError("This user has no home, and so no cache folder. Set JAXSHARD_CACHE to one.") from error
    return Path(os.path.abspath(os.path.expanduser(folder)))


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """Gives a temporary folder, in which a full or unwritable disk gives a `StorageError`."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder)
    except OSError as error:
        raise StorageError(f"A temporary file cannot be written: {error}. Free some space, or set TMPDIR.") from error


class Busy(Exception):
    """Someone else is writing that file."""


class TemporaryFile:
    """One writer's copy of a file. Readers see nothing until `publish`."""

    def __init__(self, target: Path) -> None:
        self.target = target
        self.path = target.with_name(f"{target.name}.{_host()}-{os.getpid()}-{secrets.token_hex(8)}.part")
        self._stream: BinaryIO | None = None

    @property
    def stream(self) -> BinaryIO:
        """Opens the file on first use, so that a long preparation does not make it look abandoned."""
        if self._stream is None:
            self._stream = self.path.open("xb")
        return self._stream

    def publish(self) -> None:
        self.stream.close()  # NFS sends the data, and reports a full disk, only now.
        os.replace(self.path, self.target)
        self._stream = None

    def discard(self) -> None:
        """Removes what has not been published."""
        if self._stream is not None:
            with contextlib.suppress(OSError):  # A full disk refuses the buffered bytes once more.
                self._stream.close()
            remove(self.path)
            self._stream = None


@contextlib.contextmanager
def temporary(target: Path, *, wait: bool = True) -> Iterator[TemporaryFile]:
    """Gives a temporary file for `target`, once no other writer is known to be at it. Without `wait`, raises `Busy`."""
    target.parent.mkdir(parents=True, exist_ok=True)
    _tidy_once(target.parent)
    with _lock(target.with_name(target.name + ".part"), wait):
        held = TemporaryFile(target)
        try:
            yield held
        finally:
            held.discard()


@contextlib.contextmanager
def unnamed(folder: Path) -> Iterator[TemporaryFile]:
    """Gives a temporary file whose `target` is not known yet, and so takes no lock."""
    folder.mkdir(parents=True, exist_ok=True)
    _tidy_once(folder)
    held = TemporaryFile(folder / "new")
    try:
        yield held
    finally:
        held.discard()


@contextlib.contextmanager
def _lock(path: Path, wait: bool) -> Iterator[None]:
    """Holds a lock file, as far as the file system has locks. One that a killed writer left is taken over."""
    for tries in itertools.count():
        with open(path, "ab") as stream:  # NFS locks only what is open for writing.
            try:
                fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if not os.path.samestat(os.fstat(stream.fileno()), os.stat(path)):
                    continue
            except FileNotFoundError:  # Its holder finished between our opening and our locking.
                continue
            except BlockingIOError:
                if not wait:
                    raise Busy from None
                pause(min(0.02 + 0.002 * tries, 1))  # Ever more seldom, since many threads may wait for one.
                continue
            except OSError:  # There are no locks here, so writers may repeat each other's work.
                pass
            try:
                yield
            finally:
                remove(path)
            return


def remove(path: Path) -> bool:
    """Removes a file of ours, and tells whether it is gone."""
    try:
        path.unlink(missing_ok=True)
    except OSError:
        return False
    return True


def remove_abandoned_temporary_files(folder: Path) -> None:
    """Removes what killed writers left. A mistake here can fail a writer, but never spoils a file."""
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):
            if (writer := _TEMPORARY_NAME.fullmatch(name)) is None:
                continue
            dead = writer["host"] == _host() and not _is_running(int(writer["pid"]))
            if dead or is_idle(folder / name):
                remove(folder / name)


_tidy_once = functools.lru_cache(maxsize=64)(remove_abandoned_temporary_files)


def is_idle(path: Path) -> bool:
    """Tells whether a file has gone unwritten for longer than any live writer leaves it."""
    try:
        return time.time() - path.stat().st_mtime > _ABANDONED_SECONDS
    except OSError:
        return False


@functools.cache
def _host() -> str:
    """Returns a mark shared by processes that can see each other's ids. Containers may share just a host name."""
    marks = [socket.gethostname()]
    with contextlib.suppress(OSError):
        marks.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        marks.append(os.readlink("/proc/self/ns/pid"))
    return digest(*marks)[:8]


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)  # Sends nothing.
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True
