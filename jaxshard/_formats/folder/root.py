"""The folder to read: the one that was given, or its split's."""

from collections.abc import Sequence
from typing import Any

from jaxshard._errors import Error, advise, unknown
from jaxshard._formats import splits
from jaxshard._formats.folder.walk import is_hidden
from jaxshard._storage.file import File, Missing
from jaxshard._storage.stores import Stores, absolute


def find(given: Any, stores: Stores) -> File:
    """The folder as a `File`, whose size and version only its listing can tell."""
    if isinstance(given, list | tuple):
        if len(given) != 1:
            raise Error("A FolderSource reads one folder. To read several, put their sources in a js.Mixture.")
        [given] = given
    path = absolute(given).rstrip("/")
    store = stores.store(path)
    folder = File(store, path, 0, "")
    try:
        if store.stat(path):
            raise Error(f"{folder.name} is a file. A FolderSource needs the folder that holds the class folders.")
    except Missing as error:
        raise Missing(f"No folder matches: {error}") from None
    return folder


def _subfolders(folder: File) -> list[str]:
    names = (path.rstrip("/").rpartition("/")[2] for path in folder.store.glob(f"{folder.path}/", "*").folders)
    return sorted(name for name in names if not is_hidden(name))


def _child(folder: File, name: str) -> File:
    return File(folder.store, f"{folder.path}/{name}", 0, "")


def of_split(folder: File, split: str) -> File:
    """Where no folder is named as a split, all the files are train."""
    splits.check(split)
    names = _subfolders(folder)
    stated = {name: splits.stated(name) for name in names if splits.stated(name)}
    usual = splits.stated(split)
    if not stated and usual == "train":
        return folder
    if len(stated) == 1 and len(names) > 1:  # CIFAR-100 has a class named train.
        raise Error(
            f"The folder {next(iter(stated))!r} of {folder.name} could be a split or a class. If it is a split, open "
            "that folder itself; either way, leave out split=."
        )
    alike = [split] if stated and split in names else [name for name in stated if stated[name] == (usual or split)]
    if len(alike) != 1:
        raise Error(f"In {folder.name}: {unknown('split', split, stated or ['train'])}")
    return _child(folder, alike[0])


def check_classes(root: File, folder: File, classes: Sequence[str]) -> None:
    """Catches labels that would silently mean something else. `folder` is `root` or a split of it."""
    named = [name for name in classes if splits.stated(name)]
    if classes and len(named) == len(classes):
        raise Error(
            f"The folders of {folder.name} are splits, not classes. Say which split= to open: {', '.join(named)}."
        )
    if len(named) > 1:
        advise(f"The folders {', '.join(named)} of {folder.name} are read as classes. If they are splits, pass split=.")
    if not classes or folder is root:
        return
    for name in _subfolders(root):
        train = _child(root, name)
        if splits.stated(name) == "train" and train.path != folder.path:
            theirs = _subfolders(train)
            if theirs and (differing := sorted(set(theirs) ^ set(classes))):
                advise(
                    f"Only one of {folder.name} and {train.name} has the class {differing[0]!r}, so the same label "
                    "may stand for different classes. Compare their `classes`."
                )
