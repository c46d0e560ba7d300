"""What S3 and GCS share: folders are listed by the prefixes of keys, one reply at a time."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxshard._storage.file import File
from jaxshard._storage.remote import Remote
from jaxshard._storage.walk import WILDCARD, Entry, FolderListing, Walker


class ListReply(NamedTuple):
    """The answer to one request for a listing. Its keys do not include the bucket."""

    folders: Sequence[str]
    objects: Sequence[Mapping[str, Any]]  # Each has a `name`, a `size` and whatever tells its version.
    next_token: str | None


class ObjectStore(Walker, Remote):
    """A store that lists a part at a time. Each part has its own retries, so a long listing outlasts a flaky store."""

    def _ask(self, bucket: str, prefix: str, delimiter: str, token: str | None) -> ListReply:
        """Makes one request for the keys that start with `prefix`. With a delimiter, deeper ones come as folders."""
        raise NotImplementedError

    def list_folder(self, path: str, part: str | None) -> FolderListing:
        return self._list(path, WILDCARD.split(part or "")[0], delimiter="/").matching(part)

    def _files_below(self, top: str) -> list[File | str]:
        return self._files_in(self._list(top, "", delimiter=""))  # One flat listing takes far fewer requests.

    def _list(self, path: str, start: str, delimiter: str) -> FolderListing:
        """Lists what a folder holds under the names that begin with `start`."""
        bucket, _, key = path.partition("://")[2].partition("/")
        key = f"{key.rstrip('/')}/" if key else ""
        folder = FolderListing(f"{self._protocol}://{bucket}/{key}", [], [], [])
        token = None
        while True:
            reply = self._retried(path, functools.partial(self._ask, bucket, key + start, delimiter, token))
            folder.folders.extend(name[len(key) : -1] for name in reply.folders)
            for info in reply.objects:
                if not info["name"].endswith("/"):  # Consoles mark a folder with an object of its name.
                    file = self._file({**info, "name": f"{bucket}/{info['name']}"})
                    folder.files.append(Entry(info["name"][len(key) :], file.size, file.version))
            if not (token := reply.next_token):
                return folder
