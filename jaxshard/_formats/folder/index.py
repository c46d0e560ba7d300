"""A folder's listing as an index.

Which files are records, in what order and of which class follows torchvision's rules, for any suffix.

Index `folder`, one for each local folder, `suffixes`, any metadata table, and a `split` that is picked within it.
- Table, by block: records, page size, page checksum (u32 each), bytes (u64). The summary has the classes, and each
  folder's records and time.
- Page: a line of JSON: each file's path, size and time.
"""

import collections
import dataclasses
import functools
import itertools
import json
import os
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxshard._common.codecs import IMAGE_EXTENSIONS
from jaxshard._common.digest import digest
from jaxshard._common.errors import Error, StorageError
from jaxshard._common.integers import run_starts
from jaxshard._formats import splits
from jaxshard._formats.folder import metadata
from jaxshard._indexes.index import Index, IndexTask
from jaxshard._storage.file import File, Store
from jaxshard._storage.local import DISK
from jaxshard._storage.walk import Entry
from jaxshard._views.view import BLOCK_BYTES

MAX_DEPTH = 64
_HIDDEN_FOLDER = re.compile(r"\..*|__MACOSX|__pycache__|@eaDir|lost\+found|\$RECYCLE\.BIN", re.DOTALL)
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
BLOCK = np.dtype([("records", "<u4"), ("page_size", "<u4"), ("page_checksum", "<u4"), ("bytes", "<u8")])
_FILE_BYTES = 2 << 10  # What a file counts for besides its size, so that a block has 1,024 at most. It shapes orders.
_MOST_OTHER_NAMES = 10_000
MOST_FILES_CHECKED = 200_000  # At each opening. Of more, each is checked when it is read.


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


def _by_rows(tree: Tree, root: str, suffixes: Sequence[str] | None, split: str | None, names: Sequence[str]) -> Records:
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


def listing_task(
    folder: File, suffixes: Sequence[str] | None, split: str | None, portable: bool, above: Sequence[File] | None = ()
) -> IndexTask:
    """Returns the task that lists a folder. `above` are the metadata files above it, or None to use no metadata."""
    # Hosts that share an `index_dir` may each have a copy of the folder in the same place, with times of its own.
    copy = os.stat(folder.path).st_mtime_ns if portable and not folder.store.remote else ""
    tables = ["no metadata"] if above is None else [f"{file.base_name} {file.stamp}" for file in above]
    name = f"folder-{digest(folder.place, suffixes, copy, *([split] if split else []), *tables)}"
    task = functools.partial(build, folder, suffixes, split, above)
    return IndexTask(name, task, functools.partial(_fits, folder), folder.name)


def _tables_fit(folder: File, summary: Mapping[str, Any]) -> bool:
    if "tables" in summary:
        return files_unchanged(folder.path, summary["tables"])
    # An older listing did not look for metadata.
    folders = summary["stamps"]
    return not any(os.path.exists(f"{folder.path}/{each}{name}") for each in folders for name in metadata.NAMES)


def _fits(folder: File, index: Index) -> bool:
    """Checks an index. Folders' times show files added, removed and renamed; one written over needs its own look."""
    # An older listing only warned of the files that it left out, which may now be refused.
    if index.summary.get("warnings") or not folders_unchanged(folder.path, index.summary["stamps"]):
        return False
    if not _tables_fit(folder, index.summary):
        return False
    blocks = np.frombuffer(index.table, BLOCK)
    if blocks["records"].sum() > MOST_FILES_CHECKED:
        return True
    body = index.body[0 : len(index.body)]
    if digest(body) != index.summary["version"]:
        return False
    entries = (entry for page in body.splitlines() for entry in json.loads(page))
    return files_unchanged(folder.path, entries)


def _blocks_and_pages(entries: Sequence[Entry], sizes: np.ndarray) -> tuple[np.ndarray, bytes]:
    """Returns a row of BLOCK for each block; and for each a page, which is a line of JSON with its entries."""
    offsets = np.cumsum(sizes + _FILE_BYTES) - (sizes + _FILE_BYTES)
    starts = run_starts(offsets // BLOCK_BYTES).tolist()
    pages = []
    blocks = np.empty(len(starts), BLOCK)
    for number, (start, stop) in enumerate(itertools.pairwise([*starts, len(entries)])):
        page = json.dumps(entries[start:stop], separators=(",", ":")).encode() + b"\n"
        blocks[number] = stop - start, len(page), zlib.crc32(page), sizes[start:stop].sum()
        pages.append(page)
    return blocks, b"".join(pages)


def file_of(folder: File, entry: Sequence[Any]) -> File:
    name, size, version = entry
    return File(folder.store, f"{folder.path}/{name}", size, version)


def build(folder: File, suffixes: Sequence[str] | None, split: str | None, above: Sequence[File] | None) -> Index:
    tree = walk(folder.store, folder.path)
    places = ((path, entry) for path, files in tree.files.items() for entry in files if entry.name in metadata.NAMES)
    tables = sorted(Entry(path + name, size, version) for path, (name, size, version) in places)
    used = [] if above is None else [entry for entry in tables if metadata.describes_files(file_of(folder, entry))]
    # A table above the folder counts only if the folder has none.
    files = [file_of(folder, entry) for entry in used] or above
    rows = metadata.read(files, folder.path) if files else None
    chosen = _by_rows(tree, folder.name, suffixes, split, rows.names) if rows and rows.names else None
    if not chosen or not chosen.entries:
        chosen, rows = choose_records(tree, folder.name, suffixes, split), None
    entries = chosen.entries
    sizes = np.array([entry.size for entry in entries], "<i8")
    blocks, body = _blocks_and_pages(entries, sizes)

    names = [entry.name for files in tree.files.values() for entry in files if not entry.name.startswith(".")]
    others = sorted(itertools.filterfalse(is_media, names))
    extras = [rows.digest] if rows else list(chosen.classes)
    summary = {
        "stamps": tree.stamps,
        "version": digest(body),
        "digest": digest("\0".join(entry.name for entry in entries), sizes.tobytes(), *extras),
        "tables": tables,  # All that are named as metadata.
        "metadata": used if rows else None,  # Those that gave the records. It is empty if one above did.
        "classes": chosen.classes,
        "skipped": dict(chosen.skipped),
        "counts": counts_by_folder(entry.name for entry in entries),
        "notes": chosen.notes,
        "media": len(names) - len(others),  # By these two, `js.open` tells the format.
        "other_names": others if len(others) <= _MOST_OTHER_NAMES else None,
    }
    return Index(summary, blocks.tobytes(), body)
