"""A folder's listing as an index.

Index `folder`, one for each local folder, `suffixes`, any metadata table, and a `split` that is picked within it.
- Table, by block: records, page size, page checksum (u32 each), bytes (u64). The summary has the classes, and each
  folder's records and time.
- Page: a line of JSON: each file's path, size and time.
"""

import functools
import itertools
import json
import os
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxshard._common.digest import digest
from jaxshard._common.integers import run_starts
from jaxshard._formats.folder import metadata
from jaxshard._formats.folder.records import choose_by_rows, choose_records, counts_by_folder, is_media
from jaxshard._formats.folder.tree import files_unchanged, folders_unchanged, walk
from jaxshard._indexes.index import Index, IndexTask
from jaxshard._storage.file import File
from jaxshard._storage.walk import Entry
from jaxshard._views.view import BLOCK_BYTES

BLOCK = np.dtype([("records", "<u4"), ("page_size", "<u4"), ("page_checksum", "<u4"), ("bytes", "<u8")])
_FILE_BYTES = 2 << 10  # What a file counts for besides its size, so that a block has 1,024 at most. It shapes orders.
_MOST_OTHER_NAMES = 10_000
MOST_FILES_CHECKED = 200_000  # At each opening. Of more, each is checked when it is read.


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
    chosen = choose_by_rows(tree, folder.name, suffixes, split, rows.names) if rows and rows.names else None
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
