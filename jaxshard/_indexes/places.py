"""Where a manifest's data and indexes are. They may have stayed where they were, or have moved with it.

Index `manifest`, one for each folder of a manifest's indexes.
- No table: it marks the folder.
"""

import contextlib
import functools
import os
import posixpath
import re
from typing import NamedTuple

from jaxshard._common.digest import digest
from jaxshard._common.errors import Error, StorageError
from jaxshard._indexes.index import Index, IndexTask
from jaxshard._indexes.store import IndexStore
from jaxshard._storage.file import redact
from jaxshard._storage.listing import Paths, absolute_paths
from jaxshard._storage.stores import Stores, is_url

_INDEX_FOLDER = ".jaxshard-indexes"  # Listings pass over it.
_HOST_AND_PATH = re.compile(r"([^/]+://[^/]*)?(.*)", re.DOTALL)
_MARK = IndexTask("manifest", functools.partial(Index, {}))  # An empty index, by which a folder of them is found.


def _split(path: str) -> tuple[str, str]:
    """Returns a URL's protocol and host or bucket, which a local path lacks, and the rest."""
    match = _HOST_AND_PATH.fullmatch(path)
    assert match
    return match[1] or "", match[2] or "/"


def folder_of(manifest: str) -> str:
    return redact(manifest).rpartition("/")[0]


def default_index_dir(manifest: str, paths: Paths, data_dir: str | None = None) -> str:
    """Returns a folder beside the manifest, for the data at `paths` alone.

    Within one `index_dir`, an edited copy of a file can pass for it. A manifest would pin that mistake for good.
    """
    patterns = absolute_paths(paths)
    start = re.split(r"[*?\[{]", os.path.commonprefix(patterns))[0]  # noqa: RUF071
    data = start if [start] == patterns else start.rpartition("/")[0]  # It stays the same as files are added.
    return f"{folder_of(manifest)}/{_INDEX_FOLDER}/{digest(redact(data).rstrip('/'), data_dir)[:16]}"


class Place(NamedTuple):
    """A folder, as a manifest stores it. Neither path ends in a slash."""

    absolute: str
    relative: str | None  # From the manifest's folder, if they are on the same disk, server or bucket.
    endpoint: str  # A digest. The same URL at another endpoint is another place.

    @classmethod
    def of(cls, folder: str, manifest: str, stores: Stores) -> "Place":
        check_no_secret(folder)
        host, path = _split(folder)
        our_host, our_path = _split(folder_of(manifest))
        relative = posixpath.relpath(path, our_path) if host == our_host and path.startswith("/") else None
        return cls(folder, relative, _endpoint(folder, stores))

    def new_places(self, manifest: str) -> list[str]:
        """Returns where the folder would be if it had moved with the manifest, or with the target of a link to it."""
        if self.relative is None:
            return []
        folders = []
        for name in dict.fromkeys([manifest, _without_links(manifest)]):
            host, path = _split(folder_of(name))
            folder = host + posixpath.normpath(posixpath.join(path, self.relative)).rstrip("/")
            if _without_links(folder) == _without_links(self.absolute):
                break
            folders.append(folder)
        return folders


def _without_links(path: str) -> str:
    return path if is_url(path) else os.path.realpath(path or "/")


def _endpoint(folder: str, stores: Stores) -> str:
    return digest(stores.store(folder).endpoint)


def check_no_secret(path: str) -> None:
    if redact(path) != path:
        raise Error(
            f"The URL of {redact(path)} holds a password or a signature, which a manifest must not store. "
            "Give the plain URL, and the credentials in storage_options."
        )


def find_data(place: Place, first_file: str, manifest: str, stores: Stores) -> tuple[str, bool]:
    """Returns the data's folder, and whether it is a copy. `first_file` is a path from that folder."""
    for folder in place.new_places(manifest):
        with contextlib.suppress(StorageError):  # A bucket that may not be listed refuses, where a file is missing.
            stores.store(folder).stat(folder + first_file)
            return folder, True
    return place.absolute, _endpoint(place.absolute, stores) != place.endpoint


def mark_indexes(folder: str, stores: Stores) -> None:
    IndexStore(folder, stores).build(_MARK)


def find_indexes(place: Place, manifest: str, stores: Stores) -> str | None:
    """Returns the folder of indexes, or None if it was left behind. They are then built again in the user's cache."""
    moved = place.new_places(manifest)
    if not moved and place.relative is not None:
        return place.absolute
    for folder in [*moved, place.absolute]:
        if IndexStore(folder, stores).load(_MARK):
            return folder
    return None
