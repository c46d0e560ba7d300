"""Lists the files below a folder, and tells later whether they have changed."""

import collections
import dataclasses
import os
import re
from collections.abc import Iterable

from jaxshard._common.errors import StorageError
from jaxshard._storage.file import Store
from jaxshard._storage.local import DISK
from jaxshard._storage.walk import Entry

MAX_DEPTH = 64
_HIDDEN_FOLDER = re.compile(r"\..*|__MACOSX|__pycache__|@eaDir|lost\+found|\$RECYCLE\.BIN", re.DOTALL)


@dataclasses.dataclass
class Tree:
    """The files below a root, by folder. The root is named "", and any other folder by its path and a slash."""

    files: dict[str, list[Entry]] = dataclasses.field(default_factory=lambda: collections.defaultdict(list))
    stamps: dict[str, int | None] = dataclasses.field(default_factory=dict)  # None where a change would not show.
    hidden_folders: int = 0


def is_hidden(folder: str) -> bool:
    return bool(_HIDDEN_FOLDER.fullmatch(folder))


def walk(store: Store, root: str) -> Tree:
    """Lists every file below a folder, with what will later tell that the folder is unchanged."""
    return _remote_tree(store, root) if store.remote else _local_tree(root)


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


def _remote_tree(store: Store, root: str) -> Tree:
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


def _local_tree(root: str) -> Tree:
    tree = Tree()
    for folder in DISK.descend(f"{root}/", is_hidden):
        name = folder.path[len(root) + 1 :]
        if name.count("/") > MAX_DEPTH:
            raise StorageError(f"{folder.path} is past the limit of {MAX_DEPTH} nested folders.")
        for other in folder.others:
            if not other.startswith("."):  # That is skipped, and may be an editor's lock, which links to nothing.
                raise _not_a_file(folder.path + other)
        tree.stamps[name] = folder.stamp
        tree.files[name] = folder.files + [Entry(other, 0, "") for other in folder.others]
        tree.hidden_folders += sum(map(is_hidden, folder.folders))
    return tree


def _not_a_file(path: str) -> StorageError:
    try:
        os.stat(path)
    except OSError as error:
        link = f" It is a link to {os.readlink(path)}." if os.path.islink(path) else ""
        return StorageError(f"{path} cannot be read: {error.strerror}.{link} Mend it or remove it.")
    return StorageError(f"{path} is a pipe or a device, not a file. Move it out of the folder.")
