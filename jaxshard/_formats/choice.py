"""Chooses which of the listed files to read. Where a file may or may not be meant as data, the paths are refused."""

import collections
import dataclasses
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxshard._common.errors import Error, log
from jaxshard._formats.format import FileFormat
from jaxshard._formats.splits import ALL, Splits, refuse_mixed
from jaxshard._storage import compression
from jaxshard._storage.file import File
from jaxshard._storage.listing import Listing

_DESCRIPTION = re.compile(
    r"^(readme|licen[cs]e|copying|notice|citation|changelog|(md5|sha\d*)(sums?)?$)|\.(idx|index|manifest)$|\$folder\$$"
    r"|(^|[_.-])(infos?|dict|features|state|stats|sizes|index|meta|metadata|manifest|config|schema)\.\w+$",
    re.IGNORECASE,
)
_BOOKKEEPING = re.compile(r"/snapshot/snapshot-\d+$|/schema/schema-\d+$|/manifest/[^/]*$")  # Paimon's.
_UNNAMED_SHARD = re.compile(r"[^.]*\d[^.]*")  # As Hive's `000000_0`.
# What follows a format's suffix on a compressed file; and on an unfinished download, a second one, or a piece.
COMPRESSED = re.compile(rf"{compression.ANY_SUFFIX}$", re.IGNORECASE)
_PARTIAL = re.compile(r"\.(part(ial)?[-_]?\w{0,3}|crdownload|download|incomplete|aria2|tmp|\d+|a[a-z])$", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Choice:
    files: Sequence[File]
    root: str = ""  # The folder that was given.
    others: int = 0  # Files of other kinds.
    splits: Mapping[str, int] = dataclasses.field(default_factory=dict)  # How many files each has, read or not.
    warnings: Sequence[str] = ()
    notes: Sequence[str] = ()  # On files that cannot be data.
    details: Sequence[Any] = ()  # For each file, as in `Shard`.


def choose_files(format: FileFormat[Any], found: Listing, split: str | None) -> Choice:
    """Returns the files of that format and split. With no split, the files must be of one."""
    files, others = found.pick(format.suffix, format.plural.removesuffix("s"))
    splits = Splits(files, found)
    takes_all = split is None or (split == ALL and ALL not in splits.groups)
    if split is None:
        refuse_mixed(found, splits.groups)
    elif not takes_all:
        files = splits.pick(split)
    ours = splits.of(files[0]) or "train"
    _refuse_doubtful(format, found, files, others, lambda file: takes_all or (splits.of(file) or "train") == ours)
    named = {name or "no split": len(group) for name, group in splits.groups.items()} if any(splits.groups) else {}
    return Choice(files, found.root, len(others), named, repeats(found, files))


def repeats(found: Listing, files: Sequence[File]) -> list[str]:
    """Returns a warning if the user gave a path twice. Paths that merely overlap are refused."""
    if len({file.path for file in files}) == len(files):
        return []
    name = collections.Counter(file.name for file in files).most_common(1)[0][0]
    if not found.has_repeats:
        raise Error(
            f"Several of the paths lead to {name}, so each epoch would repeat its records. Give paths that do not "
            "overlap. To see some data more often, give it a weight in a js.Mixture."
        )
    return [f"{name} is listed more than once, so each epoch repeats its records."]


def _refuse_doubtful(
    format: FileFormat[Any], found: Listing, files: Sequence[File], others: Sequence[File], is_ours: Callable[..., bool]
) -> None:
    """Refuses to leave out what looks like more of the data. `others` lack the suffix; `is_ours` tells the split."""
    listed = {file.path for file, in_folder in found.named if not in_folder or format.suffix.search(file.base_name)}
    listed |= {file.path for file in files}
    endings = {file.base_name.rpartition(".")[2] for file in files}
    example = "*" + os.path.splitext(files[0].base_name)[1]
    hidden = [file for file in found.hidden if file.base_name.rpartition(".")[2] in endings]
    doubts = [
        (
            [file for file in others if _may_be_data(format, file, listed)],
            f"are not named as {format.plural}, but may be more of the data, or unfinished downloads",
            f"Give a pattern that matches just the files to read, such as '**/{example}'.",
        ),
        (
            [file for file in hidden if _only_its_name_hides(file, found)],
            "start with _, as both data and writers' leftovers may",
            f"To read them, add a pattern such as '**/_{example}'. To leave them out, give '**/[!_]{example}'.",
        ),
        (
            [file for folder in found.folders for file in _data_in(format, folder)],
            "lie in folders that the pattern matches beside its files",
            "To read them, give the folder above, or add theirs. To leave them out, give a narrower pattern.",
        ),
    ]
    for candidates, reason, remedy in doubts:
        doubtful = [file for file in candidates if file.size and file.path not in listed and is_ours(file)]
        if names := [file.name for file in doubtful if not _DESCRIPTION.search(file.base_name)]:
            raise Error(f"In {found.given}, {len(names):,} files such as {names[0]} {reason}. {remedy}")
    if hidden:
        log.info("Passed over %s hidden files, such as %s.", f"{len(hidden):,}", hidden[0].name)


def _may_be_data(format: FileFormat[Any], file: File, listed: set[str]) -> bool:
    """Tells whether a file that lacks the format's suffix is named like a shard all the same."""
    name = file.base_name
    if packed := COMPRESSED.search(name):
        is_unpacked_too = file.path.removesuffix(packed[0]) in listed
        return not is_unpacked_too and bool(format.suffix.search(name[: packed.start()]))
    if partial := _PARTIAL.search(name):
        return bool(format.suffix.search(name[: partial.start()]))
    is_converted = f"{file.path}.parquet" in listed  # As Criteo's `day_0` is.
    return bool(_UNNAMED_SHARD.fullmatch(name)) and not is_converted and not _BOOKKEEPING.search(file.name)


def _only_its_name_hides(file: File, found: Listing) -> bool:
    """Tells whether only a leading _ hides a file, as it may a video's id. A hidden folder or a dot is always meant."""
    return file.base_name.startswith("_") and not re.search(r"/[._][^/=]*/", file.name[len(found.root) :])


def _data_in(format: FileFormat[Any], folder: File) -> list[File]:
    files = folder.store.walk(folder.path)
    visible = [file for file in files if not re.search(r"/[._][^/=]*(/|$)", file.path[len(folder.path) :])]
    return sorted((file for file in visible if format.suffix.search(file.base_name)), key=lambda file: file.path)
