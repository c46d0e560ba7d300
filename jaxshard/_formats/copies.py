"""Reads a file once when it lies beside its own unpacked copy, as `zstd -d` and `gunzip -k` leave it.

Index `content`, one for each file that is named as another's copy.
- No table: the summary has a digest of its unpacked bytes.
"""

import collections
import dataclasses
import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import xxhash

from jaxshard._common import choices
from jaxshard._common.errors import Error, StorageError, log
from jaxshard._common.threads import pause
from jaxshard._formats.choice import choose_files
from jaxshard._formats.files import Files, open_files
from jaxshard._formats.format import FileFormat
from jaxshard._indexes.index import Index
from jaxshard._indexes.pieces import default_limit
from jaxshard._indexes.runner import index_files
from jaxshard._indexes.store import IndexStore
from jaxshard._storage.compression import SUFFIX, TAR_SUFFIX, decompress, is_compressed
from jaxshard._storage.file import File
from jaxshard._storage.listing import Listing
from jaxshard._storage.remote import PIECE

_PACKED = re.compile(rf"{SUFFIX}$", re.IGNORECASE)
_PACKED_TAR = re.compile(rf"{TAR_SUFFIX}$", re.IGNORECASE)


def reads_copies_once() -> bool:
    """Tells whether to leave out copies, as all but older runs do. Ask only where there are some."""
    return bool(choices.choose("copies", None, lambda: "once") == "once")


def open_once(format: FileFormat[Any], found: Listing, split: str | None, store: IndexStore) -> Files:
    """Opens the files of that format and split, with one of each set of copies."""
    choice = choose_files(format, found, split)
    by_name: dict[str, dict[str, File]] = collections.defaultdict(dict)
    for file in choice.files:
        by_name[_unpacked_path(file)][file.path] = file
    alike = [sorted(group.values(), key=_is_packed) for group in by_name.values() if len(group) > 1]
    if alike and reads_copies_once():
        spare = _spare_copies(alike, found, store)
        choice = dataclasses.replace(choice, files=[file for file in choice.files if file.path not in spare])
    return open_files(format, choice, store)


def _unpacked_path(file: File) -> str:
    return _PACKED.sub("", _PACKED_TAR.sub(".tar", file.path))


def _is_packed(file: File) -> bool:
    return _unpacked_path(file) != file.path


def _spare_copies(alike: Sequence[Sequence[File]], found: Listing, store: IndexStore) -> set[str]:
    """Returns the paths of the files whose content is that of the first in their group."""
    files = [file for group in alike for file in group]
    limit = max(file.size for file in files)
    indexes = index_files("content", functools.partial(_content, limit), files, store, "files that may be copies")
    content = {file.path: index.summary["content"] for file, index in zip(files, indexes, strict=True)}
    typed = set(found.typed)
    spare = set()
    for first, *others in alike:
        for other in others:
            if content[other.path] is not None and content[other.path] == content[first.path]:
                log.info("Left out %s, which holds the same as %s.", other.name, first.name)
                spare.add(other.path)
            elif not {first.name, other.name} <= typed:
                raise Error(
                    f"{first.name} and {other.name} are named as copies, but their contents differ, as when one was "
                    "edited or is cut short. Match one kind with a pattern or, to read both, list each file."
                )
    return spare


def _pieces(file: File) -> Iterator[bytes]:
    head = file.read(0, 16)
    if _is_packed(file) and is_compressed(head):
        yield from decompress(file, None)
        return
    for offset in range(0, file.size, PIECE):
        pause()
        yield file.read(offset, PIECE)


def _content(limit: int, file: File) -> Index:
    """Digests a file's unpacked bytes. There is no digest if it is damaged, or far larger than `limit` and itself."""
    hash = xxhash.xxh3_128()
    room = max(limit, default_limit(file))
    try:
        for piece in _pieces(file):
            hash.update(piece)
            if (room := room - len(piece)) < 0:
                return Index({"content": None})
    except StorageError:
        raise
    except Error:
        return Index({"content": None})
    return Index({"content": hash.hexdigest()})
