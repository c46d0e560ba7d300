"""The Hugging Face hub. It limits how often it is asked, so each folder is listed and each file resolved only once.

A file's reads then go straight to the hub's CDN, without the token, until the link expires.
"""

import dataclasses
import fnmatch
import threading
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from jaxshard._common.lru import LruCache
from jaxshard._storage.client_errors import Status
from jaxshard._storage.file import Children, File, Missing, redact
from jaxshard._storage.http import Http, same_server
from jaxshard._storage.remote import Remote

V = TypeVar("V")

_LISTINGS_CACHED = 64
_LINKS_CACHED = 16384


@dataclasses.dataclass
class _Once(Generic[V]):
    """A value that is made once, however many threads ask for it."""

    value: V | None = None
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)

    def get(self, make: Callable[[], V], stale: V | None = None) -> V:
        with self.lock:
            if self.value is None or self.value is stale:
                self.value = make()
            return self.value


def _is_repository(location: Any) -> bool:
    """Tells a repository from a bucket, which has no commits, and is read like any other file system."""
    return hasattr(location, "repo_id")


async def _without_credentials(request: Any, send: Any) -> Any:
    request.headers.popall("Authorization", None)  # A default entry in .netrc would clash with the link's signature.
    return await send(request)


class Hub(Remote):
    """Lists with the hub's file system, and downloads over HTTP from the commit that was current at opening."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.endpoint = str(self._options.get("endpoint", ""))
        self._commits: dict[tuple[str, str, str], str] = {}
        self._urls: dict[str, str] = {}  # By path, the file's URL on the hub, at its commit.
        self._listings: LruCache[str, _Once[dict[str, Any]]] = LruCache(_LISTINGS_CACHED)
        self._links: LruCache[str, _Once[str]] = LruCache(_LINKS_CACHED)  # Where those URLs lead.
        self._hub: Http | None = None
        self._cdn = Http("https", {"middlewares": [_without_credentials]}, self._retry, None)

    def _settings(self) -> dict[str, Any]:
        return {**self._options, "skip_instance_cache": True}  # So that it remembers nothing from before this opening.

    def _locate(self, path: str) -> Any:
        """Returns the repository, revision and path in it. The client asks the hub once for each revision."""
        return self._retried(path, lambda: self.fs.resolve_path(path))

    def _listing(self, path: str, folder: str) -> dict[str, Any]:
        """Returns what a repository's folder holds, by name. Messages call it `path`."""

        def ask() -> dict[str, Any]:
            infos = self.fs.ls(folder, detail=True, refresh=True)
            return {info["name"].rpartition("/")[2]: info for info in infos if info["name"] != folder}

        return self._retried(path, lambda: self._listings.get(folder, lambda _: _Once()).get(ask))

    def stat(self, path: str) -> File | None:
        location = self._locate(path)
        if not _is_repository(location):
            return super().stat(path)
        if not location.path_in_repo:
            return None
        folder, _, name = location.unresolve().rpartition("/")
        info = self._listing(path, folder).get(name)
        if info is None:
            raise Missing(f"{redact(path)} does not exist.")
        return self._file(info) if info["type"] == "file" and not path.endswith("/") else None

    def glob(self, folder: str, pattern: str) -> Children:
        if "/" in pattern or "**" in pattern or not _is_repository(location := self._locate(folder)):
            return super().glob(folder, pattern)
        listing = self._listing(folder, location.unresolve())
        matches = [info for name, info in listing.items() if fnmatch.fnmatchcase(name, pattern)]
        return self._children(matches)

    def _uncached(self, path: str, method: str, **options: Any) -> Any:
        if not _is_repository(self._locate(path)):
            return super()._uncached(path, method, **options)
        # Clearing the client's cache would also make it ask again whether the repository exists.
        return self._retried(path, lambda: getattr(self.fs, method)(path, refresh=True, **options))

    def write(self, path: str, data: bytes) -> None:
        super().write(path, data)
        self._listings = LruCache(_LISTINGS_CACHED)

    def upload(self, path: str, local: str) -> None:
        super().upload(path, local)
        self._listings = LruCache(_LISTINGS_CACHED)

    def _commit(self, path: str, location: Any) -> str:
        from huggingface_hub import HfApi

        repo = location.repo_id, location.repo_type, location.revision
        if repo not in self._commits:
            api = HfApi(self.fs.endpoint, token=self.fs.token)
            options = {"repo_type": location.repo_type, "revision": location.revision}
            self._commits[repo] = self._retried(path, lambda: api.repo_info(location.repo_id, **options)).sha
        return self._commits[repo]

    def _file(self, info: Mapping[str, Any]) -> File:
        from huggingface_hub import hf_hub_url

        file = super()._file(info)
        location = self._locate(file.path)
        if _is_repository(location):
            self._urls[file.path] = hf_hub_url(
                location.repo_id,
                location.path_in_repo,
                repo_type=location.repo_type,
                revision=self._commit(file.path, location),
                endpoint=self.fs.endpoint,
            )
        return file

    def _fetch(self, file: File, start: int, stop: int) -> bytes:
        from huggingface_hub.utils import build_hf_headers

        if (url := self._urls.get(file.path)) is None:
            return super()._fetch(file, start, stop)
        if self._hub is None:
            self._hub = Http("https", {"headers": build_hf_headers(token=self.fs.token)}, self._retry, None)
        hub = self._hub

        def download(link: str) -> bytes:
            return (hub if same_server(link, url) else self._cdn).download(file, link, start, stop)

        resolved = self._links.get(url, lambda _: _Once())
        link = resolved.get(lambda: hub.resolve(url))
        try:
            return download(link)
        except Status as error:
            may_have_expired = error.status in (400, 401, 403, 404, 410) and not same_server(link, url)
            if not may_have_expired:
                raise
        return download(resolved.get(lambda: hub.resolve(url), stale=link))
