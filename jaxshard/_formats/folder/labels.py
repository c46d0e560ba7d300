"""Finds a folder's splits and classes, so that a class has the same label in every split."""

import itertools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from jaxshard._common.errors import Error, StorageError
from jaxshard._formats import splits
from jaxshard._formats.folder.records import split_folders
from jaxshard._formats.folder.tree import is_hidden
from jaxshard._formats.splits import ALL
from jaxshard._storage.file import File
from jaxshard._storage.local import DISK

# Folders that are named for what kind of file they hold.
_CONTAINER = re.compile(
    r"(jpeg|jpg|png|raw)?_?(images?|imgs?)|photos|pictures|frames|audios?|wavs?|sounds|clips|videos?|data|files"
    r"|unknown|unlabell?ed",
    re.IGNORECASE,
)
_ANNOTATIONS = re.compile(r".*(masks?|labels?|annotations?|segmentations?(class|object)?)|depths?|gt", re.IGNORECASE)

Counts = Mapping[str, int]  # The records in each folder that has any, in order. Folders are named as in `Tree`.


class Labels(NamedTuple):
    classes: list[str]  # Empty where the records have no label.
    runs: list[list[int]]  # For each run of records with one label: the record after its last, and the label.


def _subfolders(folder: File) -> list[str]:
    names = (path.rstrip("/").rpartition("/")[2] for path in folder.store.glob(f"{folder.path}/", "*").folders)
    return sorted(name for name in names if not is_hidden(name))


def _siblings(parent: File) -> list[str]:
    """Returns the folders beside a split. The user did not give `parent`, so a dead link or a socket in it is fine."""
    return _subfolders(parent) if parent.store.remote else sorted(DISK.list_folder(f"{parent.path}/", "*").folders)


def _child(folder: File, name: str) -> File:
    return File(folder.store, f"{folder.path}/{name}", 0, "")


def find_split(root: File, split: str | None) -> tuple[File, str | None]:
    """Returns the folder that holds a split, and the split that is still to be picked from what lies in it."""
    if split is None:
        return root, None
    splits.check(split)
    names = _subfolders(root)
    stated = {name: splits.of_folder(name) for name in names if splits.stated(name)}
    named = splits.of_folders(names) or stated
    if not named or (split == ALL and ALL not in {*named.values(), *names}):
        return root, split
    if len(named) == 1 and len(names) > 1:  # CIFAR-100 has a class named train.
        raise Error(
            f"The folder {next(iter(named))!r} of {root.name} could be a split or a class. If it is a split, open "
            "that folder itself; either way, leave out split=."
        )
    if split in names:
        return _child(root, split), None
    usual = splits.resolved(split, sorted(set(named.values())), root.name)
    alike = [name for name in named if named[name] == usual]
    alike = [name for name in alike if name in stated] or alike
    if len(alike) > 1:
        raise Error(f"In {root.name}, the split {split!r} could be {' or '.join(alike)}. Give one of these as split=.")
    return _child(root, alike[0]), None


def labels_of(
    folder: File, counts: Counts, tops: Sequence[str], split: str | None, given: Sequence[str] | None
) -> Labels:
    """Labels a folder's records.

    Args:
      tops: The folders at its top, with or without records.
      split: The one that its listing has picked, if any.
      given: The classes that the user named.
    """
    in_splits = [] if given and _tops(counts) <= set(given) else _splits_at_top(counts)
    if split is None:
        _refuse_splits(folder, counts, in_splits, given or ())
    elif len(_tops(counts)) == 1 and not in_splits and _lies_in_a_split(counts):
        raise Error(f"The splits of {folder.name} lie in its folder {min(_tops(counts))!r}. Open that folder.")
    if given is not None and not given:
        return Labels([], [])
    class_of = {path: [*path.split("/"), ""][bool(in_splits)] for path in counts}
    if given is not None:
        classes = list(given)
    elif in_splits:
        classes = _classes_of_splits(folder, counts)
    else:
        classes = _classes_beside_splits(folder, _own_classes(folder, _tops(counts), tops))
    return Labels(classes, _runs(folder, counts, class_of, classes) if classes else [])


def _tops(paths: Iterable[str]) -> set[str]:
    return {path.partition("/")[0] for path in paths if path}


def _lies_in_a_split(counts: Counts) -> bool:
    return all(any(map(splits.hinted, path.split("/")[1:])) for path in counts)


def _splits_at_top(counts: Counts) -> list[str]:
    """Returns the top folders, if they are splits. One `train` among others is a class, unless it holds folders."""
    tops = sorted(_tops(counts))
    stated = [name for name in tops if splits.stated(name)]
    holds_classes = any(f"{name}/" not in counts and len(_tops(_below(counts, name))) > 1 for name in stated)
    return tops if splits.of_folders(tops) or len(stated) == len(tops) or holds_classes else []


def _below(counts: Counts, top: str) -> list[str]:
    return [path.removeprefix(f"{top}/") for path in counts if path.startswith(f"{top}/")]


def _refuse_splits(folder: File, counts: Counts, in_splits: Sequence[str], given: Collection[str]) -> None:
    if in_splits:
        raise Error(
            f"The folders of {folder.name} are splits, not classes. Say which split= to open: "
            f"{', '.join(in_splits[:20])}; or {ALL!r}. If they are classes after all, name them in classes=."
        )
    deeper = [path for path in split_folders(counts) if path.count("/") > 1 or path[:-1] not in given]
    if deeper:
        raise Error(
            f"{folder.name} holds several splits, in folders such as {deeper[0]} and {deeper[1]}. "
            f"Choose one with split=, or pass split={ALL!r} to read them all as one."
        )


def _own_classes(folder: File, filled: Collection[str], tops: Sequence[str]) -> list[str]:
    """Returns the top folders, or nothing if they are no classes. `filled` are those that hold records."""
    containers = [name for name in filled if _CONTAINER.fullmatch(name)]
    if len(filled) == 1 and containers:
        return []
    if containers and len(containers) < len(filled) and all(map(_is_no_class, filled)):
        raise Error(
            f"The folders {', '.join(sorted(filled))} of {folder.name} seem to hold files and their annotations, not "
            "classes. Open each alone, with keys=True to join them. If they are classes, name them in classes=."
        )
    return list(tops)


def _is_no_class(name: str) -> bool:
    return bool(_CONTAINER.fullmatch(name) or _ANNOTATIONS.fullmatch(name))


def _joined(by_split: Mapping[str, Collection[str]]) -> list[str]:
    """Returns train's classes, and then those that other splits add. So no other split can change train's labels."""
    trains = [name for name in by_split if splits.of_folder(name) == "train"]
    first = sorted(by_split[min(trains, key=len)]) if trains else []
    related = [classes for classes in by_split.values() if not first or set(classes) & set(first)]
    return first + sorted(set().union(*related) - set(first))


def _classes_in(split: File) -> list[str]:
    names = _subfolders(split)
    return [] if all(map(_is_no_class, names)) else names


def _classes_of_splits(root: File, counts: Counts) -> list[str]:
    """Returns the classes of a folder whose splits are read as one."""
    labelled = [top for top in sorted(_tops(counts)) if _tops(_below(counts, top))]
    by_split = {top: _classes_in(_child(root, top)) for top in labelled}
    classes = _joined(by_split)
    others = [names for names in by_split.values() if len(names) > 1]  # Their classes may all be new.
    return classes + sorted(set().union(*others) - set(classes))


def _classes_beside_splits(folder: File, own: list[str]) -> list[str]:
    """Returns the classes of a folder that may be one split among its siblings, whether or not `split=` found it."""
    above, _, name = folder.path.rpartition("/")
    split = splits.of_folder(name)
    if not own or split in ("", "train") or above.endswith(":/"):
        return own
    parent = File(folder.store, above, 0, "")
    try:
        siblings = [other for other in _siblings(parent) if other != name and splits.are_alike(name, other)]
        by_split = {other: _classes_in(_child(parent, other)) for other in siblings}
    except StorageError as error:
        raise StorageError(
            f"{folder.name} is a split, which takes its labels from the splits beside it. {error} "
            "Or name the classes in classes=."
        ) from error
    classes = _joined(by_split | {name: own})
    if set(own) <= set(classes):
        return classes
    if len(own) == 1:  # As in `test/test`, it only holds the files.
        return []
    raise Error(
        f"{folder.name} has classes such as {own[0]!r}, and none of them is among those of the training split beside "
        f"it, such as {classes[0]!r}. Say what each label stands for with classes=."
    )


def _runs(folder: File, counts: Counts, class_of: Mapping[str, str], classes: Sequence[str]) -> list[list[int]]:
    numbers = {name: number for number, name in enumerate(classes)}
    runs = []
    stop = 0
    for name, group in itertools.groupby(counts, class_of.__getitem__):
        paths = list(group)
        if name not in numbers:
            raise Error(
                f"The files in {folder.name}/{paths[0]} are in none of the classes, such as {classes[0]!r}. "
                "Name every class in classes=, or pass classes=[] for records with no label."
            )
        stop += sum(map(counts.__getitem__, paths))
        runs.append([stop, numbers[name]])
    return runs
