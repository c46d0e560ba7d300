"""Reads which files hold the data from the folders that Hugging Face's datasets saves or caches."""

import collections
import dataclasses
import json
import re
from collections.abc import Sequence
from typing import Any

from jaxshard._common.errors import Error, blame, log
from jaxshard._formats.choice import Choice, choose_files, repeats
from jaxshard._formats.copies import reads_copies_once
from jaxshard._formats.format import FileFormat
from jaxshard._formats.splits import ALL, Splits, refuse_mixed, resolved, usual_name
from jaxshard._storage.file import File
from jaxshard._storage.listing import Listing

_STATE = "state.json"
_DICT = "dataset_dict.json"
_INFO = "dataset_info.json"
_MAX_JSON = 64 << 20
_DERIVED = re.compile(r"cache-[0-9a-f]{16}.*\.arrow$")  # What `map`, `filter` and `shuffle` leave beside the data.
_CACHED_SHARD = re.compile(r".+?-(\w+(?:\.\w+)*)(?:-\d{5}-of-\d{5})?\.arrow$")


def _folder(file: File) -> str:
    return file.name.rpartition("/")[0]


def _json(file: File) -> dict[str, Any]:
    if file.size > _MAX_JSON:
        raise Error(f"{file.name} is past the limit of 64 MiB. Name the Arrow files themselves, as in '*.arrow'.")
    with blame(file.name):
        content = json.loads(file.read(0, file.size))
    return content if isinstance(content, dict) else {}


class _Folders:
    """Collects the files that the folders' own descriptions name, and those that the user does, in order."""

    def __init__(self, found: Listing) -> None:
        self._files = {file.name: file for file, in_folder in found.named if in_folder}
        self.described: set[str] = set()  # Folders.
        self.files: list[tuple[str, File]] = []  # Each with its split.
        named = [file for file, in_folder in found.named if not in_folder]
        groups = Splits(named, found).groups
        split_of = {file.name: split or "train" for split, files in groups.items() for file in files}
        for file, in_folder in found.named:
            folder = _folder(file)
            if not in_folder:
                self.files.append((split_of[file.name], file))
            elif file.base_name == _DICT:
                self._add_dict(file)
            elif file.base_name == _STATE and f"{folder.rpartition('/')[0]}/{_DICT}" not in self._files:
                if "_data_files" in (state := _json(file)):
                    self._add_dataset(file, state, None)
            elif file.base_name == _INFO and f"{folder}/{_STATE}" not in self._files:
                self._add_cache(file)

    def _listed(self, by: File, name: str) -> File:
        if (file := self._files.get(f"{_folder(by)}/{name}")) is None:
            raise Error(f"{by.name} needs {name} beside it, which is missing. Fetch or save the data set again.")
        return file

    def _add_dict(self, file: File) -> None:
        self.described.add(_folder(file))
        with blame(file.name):
            for split in _json(file)["splits"]:
                state = self._listed(file, f"{split}/{_STATE}")
                self._add_dataset(state, _json(state), split)

    def _add_dataset(self, file: File, state: dict[str, Any], split: str | None) -> None:
        if state.get("_indices_data_files"):
            raise Error(f"{file.name} keeps its order in a file apart. Load it with datasets, and save it again.")
        self.described.add(_folder(file))
        # `_split` stays "train" in both halves of `train_test_split`, so a folder's name is the surer sign.
        split = split or usual_name(_folder(file).rpartition("/")[2]) or str(state.get("_split") or "train")
        with blame(file.name):
            self.files += [(split, self._listed(file, entry["filename"])) for entry in state["_data_files"]]

    def _add_cache(self, info: File) -> None:
        """Adds a cached data set, whose files are named DATASET-SPLIT.arrow, or that with a shard's number."""
        description = _json(info)
        names = description.get("splits")
        beside = [file for file in self._files.values() if _folder(file) == _folder(info)]
        matches = [(_CACHED_SHARD.match(file.base_name), file) for file in beside if not _DERIVED.match(file.base_name)]
        shards = [(match[1], file) for match, file in matches if match]
        if isinstance(names, dict) and shards and all(split in names for split, _ in shards):
            self.described.add(_folder(info))
            self.files += shards


def _derived(files: Sequence[File]) -> set[str]:
    """Returns the names of what `map` and the like have left beside another of these files, which is not read."""
    with_data = {_folder(file) for file in files if not _DERIVED.match(file.base_name)}
    derived = {file.name for file in files if _DERIVED.match(file.base_name) and _folder(file) in with_data}
    if not derived or not reads_copies_once():
        return set()
    log.info("Left out %s files that datasets made from the others, such as %s.", f"{len(derived):,}", min(derived))
    return derived


def _refuse_strays(format: FileFormat[Any], found: Listing, folders: _Folders) -> None:
    """Refuses Arrow files outside the data sets' folders, since no description tells whether they count."""
    listed = {file.name for _, file in folders.files}
    inside = tuple(f"{folder}/" for folder in folders.described)
    names = [file.name for file, _ in found.named if format.suffix.search(file.base_name)]
    if strays := [name for name in names if name not in listed and not name.startswith(inside)]:
        raise Error(
            f"{found.given} holds saved data sets, and {len(strays):,} Arrow files outside them, such as {strays[0]}. "
            "Give the data sets' own folders, and any other files that are to be read."
        )


def choose_saved(format: FileFormat[Any], found: Listing, split: str | None) -> Choice:
    """Does as `choose_files`, but a folder of datasets gives the files and the splits that it describes."""
    folders = _Folders(found)
    if not folders.described:
        derived = _derived([file for file, _ in found.named if format.suffix.search(file.base_name)])
        named = [each for each in found.named if each.file.name not in derived]
        return choose_files(format, dataclasses.replace(found, named=named), split)
    if not folders.files:
        raise Error(f"The data set in {found.given} lists no Arrow files, so it has no records.")
    _refuse_strays(format, found, folders)

    groups = collections.defaultdict(list)
    for name, file in folders.files:
        groups[name].append(file)
    files = [file for _, file in folders.files]
    if split is None:
        refuse_mixed(found, groups)
    elif split != ALL or ALL in groups:
        files = groups[resolved(split, list(groups), found.given)]
    counts = {name: len(group) for name, group in groups.items()}
    derived = _derived(files)
    files = [file for file in files if file.name not in derived]
    return Choice(files, found.root, 0, counts, repeats(found, files))
