"""Where a manifest's data and indexes are. They may have stayed where they were, or have moved with it."""

import functools
import posixpath
import re
from typing import NamedTuple

from jaxshard._digest import digest
from jaxshard._errors import Error
from jaxshard._indexes.file import Index
from jaxshard._indexes.store import IndexStore
from jaxshard._indexes.task import IndexTask
from jaxshard._storage.file import Missing, redact
from jaxshard._storage.folders import cache_folder
from jaxshard._storage.stores import Stores

INDEX_FOLDER = ".jaxshard-indexes"  # Beside the manifest, unless index_dir is given. Listings pass over it.
_HOST_AND_PATH = re.compile(r"([^/]+://[^/]*)?(.*)", re.DOTALL)
_MARK = IndexTask("manifest", functools.partial(Index, {}))  # An empty index, by which a folder of them is found.


def _split(path: str) -> tuple[str, str]:
    """A URL's protocol and host or bucket, which a local path lacks, and the rest."""
    match = _HOST_AND_PATH.fullmatch(path)
    assert match
    return match[1] or "", match[2] or "/"


def folder_of(manifest: str) -> str:
    return redact(manifest).rpartition("/")[0]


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

    def beside(self, manifest: str) -> str | None:
        """Where the folder would be if it had moved with the manifest. None if that is where it was."""
        if self.relative is None:
            return None
        host, path = _split(folder_of(manifest))
        folder = host + posixpath.normpath(posixpath.join(path, self.relative)).rstrip("/")
        return None if folder == self.absolute else folder


def _endpoint(folder: str, stores: Stores) -> str:
    return digest(stores.store(folder).endpoint)


def check_no_secret(path: str) -> None:
    if redact(path) != path:
        raise Error(
            f"The URL of {redact(path)} holds a password or a signature, which a manifest must not store. "
            "Give the plain URL, and the credentials in storage_options."
        )


def find_data(place: Place, first_file: str, manifest: str, stores: Stores) -> tuple[str, bool]:
    """The data's folder, and whether it is a copy. `first_file` is a path from that folder."""
    if (folder := place.beside(manifest)) is not None:
        try:
            stores.store(folder).stat(folder + first_file)
        except Missing:
            pass
        else:
            return folder, True
    return place.absolute, _endpoint(place.absolute, stores) != place.endpoint


def mark_indexes(folder: str, stores: Stores) -> None:
    IndexStore(folder, stores).build(_MARK)


def find_indexes(place: Place, manifest: str, stores: Stores) -> str:
    """The folder of indexes. If it was left behind, they are built again, as needed, in the user's cache."""
    moved = place.beside(manifest)
    if moved is None and place.relative is not None:
        return place.absolute
    for folder in filter(None, [moved, place.absolute]):
        if IndexStore(folder, stores).load(_MARK):
            return folder
    return str(cache_folder() / "indexes")
