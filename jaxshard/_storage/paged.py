"""Object stores that list a page at a time. Each page has its own retries, so a long listing outlasts a flaky store."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxshard._storage import wildcards
from jaxshard._storage.file import Children, File
from jaxshard._storage.remote import Remote


class Page(NamedTuple):
    """Its keys do not include the bucket."""

    folders: Sequence[str]
    objects: Sequence[Mapping[str, Any]]  # Each has a `name`, a `size` and whatever tells its version.
    next_token: str | None


class Paged(Remote):
    def _page(self, bucket: str, prefix: str, delimiter: str, token: str | None) -> Page:
        """One request for the keys that start with `prefix`. With a delimiter, deeper ones come as folders."""
        raise NotImplementedError

    def glob(self, folder: str, pattern: str) -> Children:
        return wildcards.glob(folder, pattern, functools.partial(self._list, delimiter="/"), self.walk)

    def walk(self, folder: str) -> list[File]:
        return self._list(folder, "", delimiter="").files

    def _list(self, folder: str, start: str, delimiter: str) -> Children:
        """What is in a folder under a name that begins with `start`."""
        bucket, _, key = folder.partition("://")[2].partition("/")
        prefix = f"{key.rstrip('/')}/{start}" if key else start
        children = Children([], [])
        token = None
        while True:
            page = self._retried(folder, functools.partial(self._page, bucket, prefix, delimiter, token))
            children.folders.extend(f"{self._protocol}://{bucket}/{name}" for name in page.folders)
            for info in page.objects:
                if not info["name"].endswith("/"):  # Consoles mark a folder with an object of its name.
                    children.files.append(self._file({**info, "name": f"{bucket}/{info['name']}"}))
            if not (token := page.next_token):
                return children
