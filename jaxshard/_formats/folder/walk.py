"""Every file below a folder, and what will later tell that the folder is unchanged."""

import collections
import dataclasses
import os
import re
import time
from collections.abc import Iterable
from typing import NamedTuple

from jaxshard._errors import StorageError
from jaxshard._storage.file import Store
from jaxshard._storage.local_glob import cannot_list
from jaxshard._threads import pause

MAX_DEPTH = 64
_HIDDEN_FOLDER = re.compile(r"\..*|__MACOSX|__pycache__|@eaDir|lost\+found|\$RECYCLE\.BIN", re.DOTALL)
_CLOCK_TICK_NS = 2 * 10**9  # The coarsest that a file system has.


class Entry(NamedTuple):
    """A file. Its size and version are as in `File`."""

    name: str
    size: int
    version: str


@dataclasses.dataclass
class Tree:
    """Folders are named from the root, which is "", and each other's name ends with a slash."""

    files: dict[str, list[Entry]] = dataclasses.field(default_factory=lambda: collections.defaultdict(list))
    stamps: dict[str, int | None] = dataclasses.field(default_factory=dict)  # None where a change would not show.
    hidden_folders: int = 0


def is_hidden(folder: str) -> bool:
    return bool(_HIDDEN_FOLDER.fullmatch(folder))


def walk(store: Store, root: str) -> Tree:
    if store.remote:
        return _walk_remote(store, root)
    tree = Tree()
    _walk_local(tree, root, "", frozenset())
    return tree


def folders_unchanged(root: str, stamps: dict[str, int | None]) -> bool:
    try:
        return all(os.stat(f"{root}/{folder}").st_mtime_ns == stamp for folder, stamp in stamps.items())
    except OSError:
        return False


def files_unchanged(root: str, entries: Iterable[Entry]) -> bool:
    try:
        for name, size, version in entries:
            status = os.stat(f"{root}/{name}")
            if status.st_size != size or str(status.st_mtime_ns) != version:
                return False
    except OSError:
        return False
    return True


def _walk_remote(store: Store, root: str) -> Tree:
    tree = Tree()
    hidden = set()
    for file in store.walk(f"{root}/"):
        *folders, name = file.path[len(root) + 1 :].split("/")
        depth = next((depth for depth, folder in enumerate(folders) if is_hidden(folder)), None)
        if depth is None:
            tree.files["".join(f"{folder}/" for folder in folders)].append(Entry(name, file.size, file.version))
        else:
            hidden.add(tuple(folders[: depth + 1]))
    tree.hidden_folders = len(hidden)
    return tree


def _walk_local(tree: Tree, root: str, folder: str, above: frozenset[tuple[int, int]]) -> None:
    pause()
    path = f"{root}/{folder}"
    if len(above) > MAX_DEPTH:
        raise StorageError(f"{path} is past the limit of {MAX_DEPTH} nested folders.")
    try:
        status = os.stat(path)
        is_recent = time.time_ns() - status.st_mtime_ns < _CLOCK_TICK_NS
        if (inode := (status.st_dev, status.st_ino)) in above:  # A link back up.
            return
        with os.scandir(path) as found:
            children = list(found)
    except OSError as error:
        raise cannot_list(path, error) from error
    tree.stamps[folder] = None if is_recent else status.st_mtime_ns
    files = tree.files[folder]
    for child in children:
        if not child.is_dir():
            files.append(_entry(child))
        elif is_hidden(child.name):
            tree.hidden_folders += 1
        else:
            _walk_local(tree, root, f"{folder}{child.name}/", above | {inode})


def _entry(child: os.DirEntry[str]) -> Entry:
    if child.name.startswith("."):  # It will be skipped, and may be an editor's lock, which links to nothing.
        return Entry(child.name, 0, "")
    try:
        status = child.stat()
    except OSError as error:
        link = f" It is a link to {os.readlink(child.path)}." if child.is_symlink() else ""
        raise StorageError(f"{child.path} cannot be read: {error.strerror}.{link} Mend it or remove it.") from error
    if not child.is_file():
        raise StorageError(f"{child.path} is a pipe or a device, not a file. Move it out of the folder.")
    return Entry(child.name, status.st_size, str(status.st_mtime_ns))
