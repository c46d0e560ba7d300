"""Chooses which of a folder's files are records, in what order and of which class.

It follows torchvision's rules, for any suffix.
"""

import collections
import dataclasses
import itertools
import re
from collections.abc import Iterable, Sequence

from jaxshard._common.codecs import IMAGE_EXTENSIONS
from jaxshard._common.errors import Error
from jaxshard._formats import splits
from jaxshard._formats.folder import metadata
from jaxshard._formats.folder.tree import Tree
from jaxshard._storage.walk import Entry

_LITTER = re.compile(
    r"^\.|^(ehthumbs\.db|thumbs\.db|desktop\.ini|icon\r|_success|(readme|licen[cs]e)(\.(txt|md|rst))?)$"
    r"|(\.manifest|:zone\.identifier|_\$folder\$|~)$",
    re.IGNORECASE,
)
_SOUNDS = ["wav", "flac", "mp3", "ogg", "opus", "m4a", "aif", "aiff", "au", "sph"]
_MEDIA = dict.fromkeys([*IMAGE_EXTENSIONS, "jpe", "jfif"], "images") | dict.fromkeys(_SOUNDS, "sounds")
# Other suffixes that records may have. Those of one family are alike enough to be mixed in one data set.
_FAMILIES = {
    **{kind: kind for kind in _MEDIA.values()},
    **dict.fromkeys([".heic", ".heif", ".avif", ".jxl", ".jp2", ".gif", ".dng", ".exr", ".dcm"], "images"),
    **dict.fromkeys([".aac", ".wma", ".amr", ".caf", ".oga"], "sounds"),
    **dict.fromkeys([".mp4", ".avi", ".mkv", ".webm", ".mov", ".mpg", ".mpeg", ".m4v", ".flv", ".wmv"], "videos"),
    **dict.fromkeys([".npy", ".npz", ".pt", ".safetensors"], "arrays"),
}
LOOSE = "files beside the class folders"  # A reason to skip.
UNLISTED = "files that the metadata has no row for"
FEW = 10  # Up to so many stray files are a README's pictures or the like.
MEDIA_WEIGHT = 3  # So that images and sounds win over the captions and labels that lie beside them.


@dataclasses.dataclass
class Records:
    entries: list[Entry]  # Named from the root.
    classes: dict[str, int]  # The count of each one's records, which are consecutive. Empty for loose files.
    skipped: collections.Counter[str]  # By reason.
    notes: list[str]


def _kind(name: str) -> str:
    _, dot, suffix = name.lower().rpartition(".")
    return _MEDIA.get(suffix, f".{suffix}") if dot else ""


def is_media(name: str) -> bool:
    """Tells whether the file is named as an image or a sound."""
    return name.rpartition(".")[2].lower() in _MEDIA


def is_image(name: str) -> bool:
    return _kind(name) == "images"


def _commonest_kind(names: Iterable[str]) -> str:
    counts = collections.Counter(map(_kind, names))
    for kind in counts.keys() & _MEDIA.values():
        counts[kind] *= MEDIA_WEIGHT
    return max(sorted(counts), key=counts.__getitem__, default="")


def _in_order(tree: Tree, skipped: collections.Counter[str]) -> list[Entry]:
    """Returns the files by class, then by folder, then by name."""
    entries = []
    for folder in sorted(tree.files, key=lambda folder: (folder.partition("/")[0], folder.removesuffix("/"))):
        for name, size, version in sorted(tree.files[folder]):
            if _LITTER.search(name):
                skipped["hidden and system files"] += 1
            else:
                entries.append(Entry(folder + name, size, version))
    return entries


def _of_one_kind(entries: list[Entry], suffixes: Sequence[str] | None) -> tuple[list[Entry], list[Entry]]:
    """Returns the files to take, and the others."""
    names = [entry.name.rpartition("/")[2] for entry in entries]
    if suffixes is None:
        kind = _commonest_kind(names)
        wanted = [_kind(name) == kind for name in names]
    else:
        wanted = [name.lower().endswith(tuple(suffixes)) for name in names]
    return list(itertools.compress(entries, wanted)), list(itertools.compress(entries, (not each for each in wanted)))


def _stem(entry: Entry) -> str:
    return entry.name.rpartition(".")[0]


def _refuse_rivals(entries: Sequence[Entry], others: Sequence[Entry], root: str) -> None:
    """Refuses to leave out files that may be more of the records, or the real ones. Sidecars and pictures are not."""
    ours = _FAMILIES.get(_kind(entries[0].name))
    by_family = collections.defaultdict(list)
    for entry in others:
        by_family[_FAMILIES.get(_kind(entry.name))].append(entry)
    for family, rivals in by_family.items():
        if family is None or (family == "arrays" and ours in _MEDIA.values()):
            continue
        if family == ours:
            stems = set(map(_stem, entries))
            folders = {_folder(entry) for entry in entries}
            more = [each for each in rivals if _stem(each) not in stems]
            rivals = more if len(more) > FEW else [each for each in more if _folder(each) in folders]
        elif len(rivals) <= max(FEW, len(entries) // FEW):
            continue
        if rivals:
            endings = sorted({"." + entry.name.rpartition(".")[2].lower() for entry in entries})
            raise Error(
                f"{root} has {len(entries):,} files such as {entries[0].name}, and {len(rivals):,} such as "
                f"{rivals[0].name}. Say which are the records, as with suffixes={endings}."
            )


def _folder(entry: Entry) -> str:
    return entry.name[: entry.name.rfind("/") + 1]


def counts_by_folder(names: Iterable[str]) -> dict[str, int]:
    return collections.Counter(name[: name.rfind("/") + 1] for name in names)


def _children(folders: Iterable[str]) -> dict[str, set[str]]:
    """Returns the names of the folders in each one that lies above these."""
    children = collections.defaultdict(set)
    for folder in folders:
        parts = folder.split("/")[:-1]
        for depth, part in enumerate(parts):
            children["".join(f"{above}/" for above in parts[:depth])].add(part)
    return children


def split_folders(folders: Iterable[str]) -> dict[str, str]:
    """Returns the split of each folder, at or above these, that lies beside a folder of another split."""
    children = _children(folders)
    found = ((parent, splits.of_folders(sorted(names))) for parent, names in children.items() if len(names) > 1)
    return {f"{parent}{name}/": split for parent, named in found for name, split in named.items()}


def _of_split(entries: list[Entry], root: str, split: str) -> list[Entry]:
    """Returns the files of a split whose folders lie at any depth, as `cat/train/`. With no splits, all are train."""
    folders = set(map(_folder, entries))
    named = split_folders(folders)
    if split == splits.ALL:  # Beside the splits, a folder of loose files is neither a split nor a class.
        tops = {folder for folder in named if folder.count("/") == 1}
        strays = {folder for folder in folders - tops if tops and folder.count("/") == 1}
        few = [entry for entry in entries if _folder(entry) in strays]
        return [entry for entry in entries if _folder(entry) not in strays] if len(few) <= FEW else entries
    chosen = splits.resolved(split, sorted(set(named.values())) or ["train"], root)
    for parent, names in () if named else sorted(_children(folders).items()):
        if name := splits.doubtful(names):
            raise Error(
                f"The folder {parent + name!r} of {root} could be a split or a class. Open the training data's own "
                "folder, which may be this whole one, and leave out split=."
            )
    words = {folder.split("/")[-2] for folder in named if named[folder] == chosen}
    return [entry for entry in entries if words.intersection(entry.name.split("/")[:-1])] if named else entries


def choose_records(tree: Tree, root: str, suffixes: Sequence[str] | None, split: str | None) -> Records:
    """Chooses the records among the files. `root` is for messages, and `suffixes` are in lower case."""
    skipped = collections.Counter({"hidden folders": tree.hidden_folders})
    notes = []
    entries, others = _of_one_kind(_in_order(tree, skipped), suffixes)
    if not entries:
        found = f" ends in {' or '.join(suffixes)}; there is {others[0].name}" if suffixes and others else " is data"
        raise Error(f"No file in {root}{found}.")
    skipped["files of other kinds"] = len(others)
    if others and suffixes is None:
        _refuse_rivals(entries, others, root)
        notes.append(f"Files such as {others[0].name} are not of the kind of {entries[0].name}; suffixes= chooses.")
    if split is not None:
        ours = _of_split(entries, root, split)
        skipped["files outside the split"] = len(entries) - len(ours)
        entries = ours
    return _with_classes(Records(entries, {}, +skipped, notes), tree, root)


def choose_by_rows(
    tree: Tree, root: str, suffixes: Sequence[str] | None, split: str | None, names: Sequence[str]
) -> Records:
    """Chooses the files that the metadata's rows name, once for each row, in the listing's order."""
    skipped = collections.Counter({"hidden folders": tree.hidden_folders})
    files = [entry for entry in _in_order(tree, skipped) if entry.name.rpartition("/")[2] not in metadata.NAMES]
    files = _of_one_kind(files, suffixes)[0] if suffixes else files
    rows = collections.Counter(name for name in names if not suffixes or name.lower().endswith(tuple(suffixes)))
    if absent := rows.keys() - {entry.name for entry in files}:
        raise Error(
            f"The metadata of {root} names {len(absent):,} files that are not in it, such as {min(absent)}. "
            + metadata.REMEDY
        )
    if split is not None:
        ours = _of_split(files, root, split)
        skipped["files outside the split"] = len(files) - len(ours)
        files = ours
    entries = [entry for entry in files for _ in range(rows[entry.name])]
    kinds = {_kind(entry.name) for entry in entries}
    others = [entry for entry in files if entry.name not in rows]
    skipped[UNLISTED] = sum(_kind(entry.name) in kinds for entry in others)
    skipped["files of other kinds"] = len(others) - skipped[UNLISTED]
    return Records(entries, {}, +skipped, [])


def _with_classes(records: Records, tree: Tree, root: str) -> Records:
    """Takes the top folders as classes, and leaves out the loose files, if any file is in a folder."""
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
    skipped = records.skipped + collections.Counter({LOOSE: loose})
    classes = {name: counts[name] for name in sorted({folder.partition("/")[0] for folder in tree.files if folder})}
    return Records(entries[loose:], classes, skipped, records.notes)
