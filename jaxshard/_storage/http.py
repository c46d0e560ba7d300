"""Web servers, and the ranged GET over aiohttp that the hub and GCS share with them.

fsspec's own `cat_file` would take a whole body for the range that was asked for, and never checks a version. URLs,
signed ones and redirects included, are sent as given, and only what a URL cannot hold is escaped.
"""

import asyncio
import contextlib
import dataclasses
import re
import urllib.parse
from collections.abc import AsyncIterator, Mapping
from typing import Any

from jaxshard._common.errors import Error, StorageError, advise
from jaxshard._storage.client_errors import Status
from jaxshard._storage.file import File, redact
from jaxshard._storage.remote import Remote
from jaxshard._storage.routes import Route, split

_MOST_REDIRECTS = 10
_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)-\d+|\*)/(\d+)")
_WEB_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*)?<(!doctype html|!--|html|head|body|title)", re.IGNORECASE)
_PAGE_NAME = re.compile(r"\.(x?html?|xml|svg)$", re.IGNORECASE)
_NOT_FOR_URLS = re.compile(r"[^A-Za-z0-9\-._~:/?@!$&'()*+,;=%]|%(?![0-9A-Fa-f]{2})")
# The options whose whole effect shows in a request's headers, so that obstore can repeat it.
_PLAIN_OPTIONS = {"headers", "auth", "cookies", "trust_env", "requote_redirect_url"}
# Any other header that the user gives may be a key, so it does not follow a redirect to another server.
_NO_SECRET = re.compile(r"range|accept(-.*)?|user-agent|referer", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Answer:
    """A successful response, whose body is yet to be read."""

    response: Any
    offset: int  # Where in the file its body starts.
    size: int | None  # Of the whole file.
    head: bytes = b""  # The start of its body, if that has been read.

    async def read(self, file: File, start: int, stop: int) -> bytes:
        """Returns that range of the file, even from a server that ignores Range."""
        if self.size not in (None, file.size):
            raise file.changed()
        if self.offset > start:
            raise OSError("the server sent another range")
        offset = self.offset + len(self.head)
        if stop <= offset:
            return self.head[start:stop]
        while offset < start:
            skipped = await self.response.content.readexactly(min(start - offset, 1 << 20))
            offset += len(skipped)
        return self.head[start:] + await self.response.content.readexactly(stop - offset)


def web_page_error() -> OSError:
    """Returns the error for a page that a proxy or a busy server sent with status 200. It is retried."""
    return OSError("the server sent a web page instead of the data")


async def _head_of_file(response: Any, url: str) -> bytes:
    """Reads the start of a reply that ignores Range, to tell that it is the file at all."""
    try:
        head: bytes = await response.content.readexactly(256)
    except asyncio.IncompleteReadError as short:
        head = short.partial
    if _WEB_PAGE.match(head) and not _PAGE_NAME.search(urllib.parse.urlsplit(url).path):
        raise web_page_error()
    return head


def stall_timeout(seconds: float) -> Any:
    """Limits connecting and each silence, but not the whole request, which may be long on a slow link."""
    import aiohttp

    return aiohttp.ClientTimeout(sock_connect=seconds, sock_read=seconds)


def _escaped(text: str) -> str:
    return _NOT_FOR_URLS.sub(lambda found: urllib.parse.quote(found[0], errors="surrogateescape"), text)


def _as_given(url: str) -> Any:
    """Escapes only what a URL cannot hold. aiohttp would also undo needless escapes, which a signature covers."""
    import yarl

    parts = urllib.parse.urlsplit(url)
    return yarl.URL.build(
        scheme=parts.scheme,
        authority=yarl.URL(url).raw_authority,
        path=_escaped(parts.path),
        query_string=_escaped(parts.query),
        encoded=True,
    )


def same_server(one: Any, other: Any) -> bool:
    import yarl

    first, second = yarl.URL(one), yarl.URL(other)
    return (first.scheme, first.host, first.port) == (second.scheme, second.host, second.port)


def request(session: Any, method: str, url: str, options: Mapping[str, Any]) -> Any:
    """Calls `session.request`, but sends URLs as they are given, and keys only to the server that `url` names."""
    target = _as_given(url)
    headers = dict(options.get("headers", {}))
    # aiohttp refuses an Authorization header for a host that .netrc names, so keys go on after that check.
    keys = {name: headers.pop(name) for name in list(headers) if not _NO_SECRET.fullmatch(name)}

    async def prepare(hop: Any, send: Any) -> Any:
        if _NOT_FOR_URLS.search(hop.url.raw_path_qs):  # A careless server's redirect.
            hop.url = _as_given(str(hop.url))
        if keys and same_server(hop.url, target):
            hop.headers.update(keys)
        return await send(hop)

    middlewares = [prepare, *options.get("middlewares", ())]
    return session.request(method, target, **{**options, "headers": headers, "middlewares": middlewares})


@contextlib.asynccontextmanager
async def get(session: Any, url: str, start: int, stop: int, options: Mapping[str, Any]) -> AsyncIterator[Answer]:
    """Asks for a range of the bytes as they are stored. `options` are aiohttp's. Raises `Status`."""
    headers = {**options.get("headers", {}), "Range": f"bytes={start}-{stop - 1}"}
    async with request(session, "GET", url, {**options, "headers": headers, "auto_decompress": False}) as response:
        span = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
        if response.status == 200 and not span:
            yield Answer(response, 0, response.content_length, await _head_of_file(response, url))
        elif response.status in (200, 206, 416) and span:
            yield Answer(response, int(span[1] or 0), int(span[2]))
        elif response.status < 300:
            raise OSError(f"HTTP {response.status} came without a usable Content-Range")
        else:
            raise Status(response.status, response.headers)


def _version(response: Any) -> str:
    return response.headers.get("ETag") or response.headers.get("Last-Modified", "")


async def _unlimited_session(**options: Any) -> Any:
    """Returns aiohttp's session, without its limit of 100 connections."""
    import aiohttp

    options["connector"] = options.get("connector") or aiohttp.TCPConnector(limit=0)
    return aiohttp.ClientSession(**options)


class Http(Remote):
    """A web server. It cannot list, and tells versions by ETag or Last-Modified."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._redirecting: set[str] = set()  # The servers that have redirected a request.

    def _settings(self) -> dict[str, Any]:
        session = {"trust_env": True, "requote_redirect_url": False, **self._options.get("client_kwargs", {})}
        session.pop("headers", None)
        return {"get_client": _unlimited_session, **self._options, "client_kwargs": session}

    async def _session(self) -> tuple[Any, dict[str, Any]]:
        """Returns aiohttp's session, and the options for each request."""
        fs = self.fs
        # `request` must see the session's own headers and middlewares, so they become each request's.
        given = self._options.get("client_kwargs", {})
        headers = {**dict(given.get("headers") or {}), **fs.kwargs.get("headers", {}), "Accept-Encoding": "identity"}
        options = {"middlewares": given.get("middlewares", ()), **fs.kwargs, "headers": headers}
        return await fs.set_session(), {**options, "timeout": stall_timeout(self._retry.timeout)}

    def stat(self, path: str) -> File:
        async def ask() -> tuple[File, int]:
            session, options = await self._session()
            # A signed URL allows GET alone, so there is no HEAD.
            async with get(session, path, 0, 1, options) as answer:
                if answer.response.history:
                    self._redirecting.add(split(path)[0])
                if answer.size is None:
                    raise StorageError(f"The server gives neither ranges nor a length for {redact(path)}. Download it.")
                if answer.response.status == 206:
                    await answer.response.read()
                return File(self, path, answer.size, _version(answer.response)), answer.response.status

        if "*" in redact(path) or redact(path).endswith("/"):
            raise Error(f"HTTP cannot list {redact(path)}. Name the files with a list or a range such as {{000..099}}.")
        file, status = self._retried(path, lambda: self._await(ask()))
        if status == 200 and file.size > 1:
            host = urllib.parse.urlsplit(file.name).netloc
            advise(f"{host} ignores Range, so each read downloads a file from its start. Use a server that does not.")
        return file

    def write(self, path: str, data: bytes) -> None:
        raise StorageError("HTTP is read-only.")

    def upload(self, path: str, local: str) -> None:
        self.write(path, b"")

    def resolve(self, url: str) -> str:
        """Follows redirects until they end or leave the server. No body is read.

        It names no range, so that a signed link is good for any.
        """

        async def ask() -> str:
            session, options = await self._session()
            link = url
            for _ in range(_MOST_REDIRECTS):
                async with request(session, "GET", link, {**options, "allow_redirects": False}) as response:
                    if response.status >= 400:
                        raise Status(response.status, response.headers)
                    if response.status < 300:
                        return link
                    link = urllib.parse.urljoin(link, response.headers.get("Location", ""))
                if not same_server(link, url):
                    return link
            raise OSError("the server redirects in a circle")

        return self._await(ask())

    def download(self, file: File, url: str, start: int, stop: int) -> bytes:
        """Makes one request for a range of `file`, which is served at `url`."""

        async def ask() -> bytes:
            session, options = await self._session()
            async with get(session, url, start, stop, options) as answer:
                if url == file.path and _version(answer.response) != file.version:
                    raise file.changed()
                data = await answer.read(file, start, stop)
                if url == file.path and self._address(file)[1]:
                    self._learn(file, self._route(answer.response))
                return data

        return self._await(ask())

    def _address(self, file: File) -> tuple[str, str]:
        """Gives no key where obstore would not send the URL as it is given, or would follow a redirect.

        It takes a query only as part of a server's address, so each signed URL would need connections of its own.
        """
        server, path = split(file.path)
        key = urllib.parse.unquote(path)
        as_given = "?" not in path and urllib.parse.quote(key, "/!$&'()*+,;=:@", errors="replace") == _escaped(path)
        return server, key if as_given and server not in self._redirecting else ""

    def _route(self, response: Any) -> Route | None:
        fs = self.fs
        is_plain = fs.get_client is _unlimited_session and {*fs.kwargs, *fs.client_kwargs} <= _PLAIN_OPTIONS
        if response.status != 206 or response.history or not is_plain:
            return None
        headers = frozenset(each for each in response.request_info.headers.items() if each[0] not in ("Host", "Range"))
        return Route("HTTPStore", str(response.url.origin()), self._retry.timeout, headers)

    def _fetch(self, file: File, start: int, stop: int) -> bytes:
        return self.download(file, file.path, start, stop)
