"""Which of a folder's files are records, in what order, and of which class. torchvision's rules, for any suffix."""

import collections
import dataclasses
import re
from collections.abc import Iterable, Sequence

from jaxshard._errors import Error
from jaxshard._formats.folder.walk import Entry, Tree

_LITTER = re.compile(
    r"^\.|^(ehthumbs\.db|thumbs\.db|desktop\.ini|icon\r|_success|(readme|licen[cs]e)(\.(txt|md|rst))?)$"
    r"|(\.manifest|:zone\.identifier|_\$folder\$|~)$",
    re.IGNORECASE,
)
_IMAGES = ["jpg", "jpeg", "jpe", "jfif", "png", "webp", "gif", "bmp", "tif", "tiff", "ppm", "pgm", "pbm", "avif", "jp2"]
_SOUNDS = ["wav", "flac", "mp3", "ogg", "opus", "m4a", "aif", "aiff", "au", "sph"]
_MEDIA = dict.fromkeys(_IMAGES, "images") | dict.fromkeys(_SOUNDS, "sounds")
MEDIA_WEIGHT = 3  # So that images and sounds win over the captions and labels that lie beside them.


@dataclasses.dataclass
class Records:
    entries: list[Entry]  # Named from the root.
    classes: dict[str, int]  # The count of each one's records, which are consecutive. Empty for loose files.
    skipped: collections.Counter[str]  # By reason.
    warnings: list[str]


def _kind(name: str) -> str:
    _, dot, suffix = name.lower().rpartition(".")
    return _MEDIA.get(suffix, f".{suffix}") if dot else ""


def is_media(name: str) -> bool:
    """Whether the file is named as an image or a sound."""
    return name.rpartition(".")[2].lower() in _MEDIA


def is_image(name: str) -> bool:
    return _kind(name) == "images"


def _commonest_kind(names: Iterable[str]) -> str:
    counts = collections.Counter(map(_kind, names))
    for kind in counts.keys() & _MEDIA.values():
        counts[kind] *= MEDIA_WEIGHT
    return max(sorted(counts), key=counts.__getitem__, default="")


def _in_order(tree: Tree, skipped: collections.Counter[str]) -> list[Entry]:
    """By class, then by folder, then by name."""
    entries = []
    for folder in sorted(tree.files, key=lambda folder: (folder.partition("/")[0], folder.removesuffix("/"))):
        for name, size, version in sorted(tree.files[folder]):
            if _LITTER.search(name):
                skipped["hidden and system files"] += 1
            else:
                entries.append(Entry(folder + name, size, version))
    return entries


def _of_one_kind(entries: list[Entry], suffixes: Sequence[str] | None) -> tuple[list[Entry], list[Entry]]:
    """The files to take, and the others."""
    names = [entry.name.rpartition("/")[2] for entry in entries]
    if suffixes is None:
        kind = _commonest_kind(names)
        wanted = [_kind(name) == kind for name in names]
    else:
        wanted = [name.lower().endswith(tuple(suffixes)) for name in names]
    taken = [entry for entry, is_wanted in zip(entries, wanted, strict=True) if is_wanted]
    return taken, [entry for entry, is_wanted in zip(entries, wanted, strict=True) if not is_wanted]


def choose(tree: Tree, root: str, suffixes: Sequence[str] | None) -> Records:
    """`root` is for messages, and `suffixes` are in lower case."""
    skipped = collections.Counter({"hidden folders": tree.hidden_folders})
    warnings = []
    entries, others = _of_one_kind(_in_order(tree, skipped), suffixes)
    if not entries:
        found = f" ends in {' or '.join(suffixes)}; there is {others[0].name}" if suffixes and others else " is data"
        raise Error(f"No file in {root}{found}.")
    skipped["files of other kinds"] = len(others)
    if others and suffixes is None:
        warnings.append(
            f"Left out {len(others):,} files of {root}, such as {others[0].name}, that are not of the kind of "
            f"{entries[0].name}. Pass suffixes= to choose."
        )
    return _with_classes(Records(entries, {}, +skipped, warnings), tree, root)


def _with_classes(records: Records, tree: Tree, root: str) -> Records:
    """If some of the files are in folders, those are the classes, and the loose files are left out."""
    entries = records.entries
    counts = collections.Counter(entry.name.partition("/")[0] for entry in entries if "/" in entry.name)
    if not counts:
        return records
    loose = len(entries) - counts.total()  # They come first.
    if loose >= counts.total():
        raise Error(
            f"{root} has {loose:,} loose files, such as {entries[0].name}, and {counts.total():,} in class folders, "
            f"such as {entries[loose].name}. Move one or the other away, or open a folder that has only one."
        )
    skipped = records.skipped + collections.Counter({"files beside the class folders": loose})
    warnings = list(records.warnings)
    if loose:
        warnings.append(f"Left out {loose:,} files of {root} that are in no class folder, such as {entries[0].name}.")
    classes = {name: counts[name] for name in sorted({folder.partition("/")[0] for folder in tree.files if folder})}
    if empty := [name for name, count in classes.items() if not count]:
        warnings.append(
            f"{len(empty):,} class folders of {root} hold no records, such as {empty[0]!r}. They keep their numbers, "
            "which changes the labels after them; an object store, having no empty folders, would not keep them."
        )
    return Records(entries[loose:], classes, skipped, warnings)
