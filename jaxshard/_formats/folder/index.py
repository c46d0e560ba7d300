"""A folder's listing as an index. docs/formats.md has the layout."""

import functools
import itertools
import json
import os
import zlib
from collections.abc import Sequence

import numpy as np

from jaxshard._digest import digest
from jaxshard._formats.folder import records, walk
from jaxshard._formats.format import BLOCK_BYTES
from jaxshard._indexes.file import Index
from jaxshard._indexes.task import IndexTask
from jaxshard._integers import run_starts
from jaxshard._storage.file import File

BLOCK = np.dtype([("records", "<u4"), ("page_size", "<u4"), ("checksum", "<u4"), ("bytes", "<u8")])
_FILE_BYTES = 2 << 10  # What a file counts for besides its size, so that a block has 1,024 at most. It shapes orders.
_MOST_OTHER_NAMES = 10_000
MOST_FILES_CHECKED = 200_000  # At each opening. Of more, each is checked when it is read.


def task(folder: File, suffixes: Sequence[str] | None, portable: bool) -> IndexTask:
    """Hosts that share an `index_dir` may each have a copy of the folder in the same place, with times of its own."""
    copy = os.stat(folder.path).st_mtime_ns if portable and not folder.store.remote else ""
    name = f"folder-{digest(folder.place, suffixes, copy)}"
    return IndexTask(name, functools.partial(build, folder, suffixes), functools.partial(_fits, folder), folder.name)


def _fits(folder: File, index: Index) -> bool:
    """A folder's time tells of files added, removed and renamed. One that was written over takes a look of its own."""
    if not walk.folders_unchanged(folder.path, index.summary["stamps"]):
        return False
    blocks = np.frombuffer(index.table, BLOCK)
    if blocks["records"].sum() > MOST_FILES_CHECKED:
        return True
    body = index.body[0 : len(index.body)]
    if digest(body) != index.summary["version"]:
        return False
    entries = (entry for page in body.splitlines() for entry in json.loads(page))
    return walk.files_unchanged(folder.path, entries)


def _blocks_and_pages(entries: Sequence[walk.Entry], sizes: np.ndarray) -> tuple[np.ndarray, bytes]:
    """A row of BLOCK for each block; and for each a page, which is a line of JSON with its entries."""
    offsets = np.cumsum(sizes + _FILE_BYTES) - (sizes + _FILE_BYTES)
    starts = run_starts(offsets // BLOCK_BYTES).tolist()
    pages = []
    blocks = np.empty(len(starts), BLOCK)
    for number, (start, stop) in enumerate(itertools.pairwise([*starts, len(entries)])):
        page = json.dumps(entries[start:stop], separators=(",", ":")).encode() + b"\n"
        blocks[number] = stop - start, len(page), zlib.crc32(page), sizes[start:stop].sum()
        pages.append(page)
    return blocks, b"".join(pages)


def build(folder: File, suffixes: Sequence[str] | None) -> Index:
    tree = walk.walk(folder.store, folder.path)
    chosen = records.choose(tree, folder.name, suffixes)
    entries = chosen.entries
    sizes = np.array([entry.size for entry in entries], "<i8")
    blocks, body = _blocks_and_pages(entries, sizes)

    names = [entry.name for files in tree.files.values() for entry in files if not entry.name.startswith(".")]
    others = sorted(itertools.filterfalse(records.is_media, names))
    summary = {
        "stamps": tree.stamps,
        "version": digest(body),
        "digest": digest("\0".join(entry.name for entry in entries), sizes.tobytes(), *chosen.classes),
        "classes": chosen.classes,
        "skipped": dict(chosen.skipped),
        "warnings": chosen.warnings,
        "media": len(names) - len(others),  # By these two, `js.open` tells the format.
        "other_names": others if len(others) <= _MOST_OTHER_NAMES else None,
    }
    return Index(summary, blocks.tobytes(), body)
