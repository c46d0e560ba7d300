"""Google Cloud Storage.

gcsfs signs in, writes, and asks for the parts of a listing. Reads are our own requests on its session, since its reads
hide the response's headers and, before 2026.7, drop the generation.
"""

import re
import urllib.parse
from collections.abc import Mapping
from typing import Any

from jaxshard._storage import http
from jaxshard._storage.client_errors import Status, status_of
from jaxshard._storage.file import File, Unreadable
from jaxshard._storage.object_store import ListReply, ObjectStore
from jaxshard._storage.routes import Route, split

_UNPACKED_BY_US = re.compile(r"\.(tar|tgz|gz|gzip|jsonl?|jsonlines|ndjson)$", re.IGNORECASE)


class _NoResponse(Exception):
    """The connection failed or stalled."""


async def _leave_retries_to_us(request: Any, send: Any) -> Any:
    """Raises what gcsfs does not catch. It would try six times over half a minute, inside each of our tries."""
    import aiohttp

    try:
        response = await send(request)
        await response.read()
    except aiohttp.ClientError as error:
        raise _NoResponse(f"{type(error).__name__}: {error}") from None
    if response.status in (401, 408, 429) or response.status >= 500:
        raise Status(response.status, response.headers)
    return response


class Gcs(ObjectStore):
    """Each read names the generation that it expects."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._zonal: set[str] = set()  # The paths of objects in zonal buckets, which gcsfs reads over gRPC.

    def _settings(self) -> dict[str, Any]:
        import fsspec

        options = {**fsspec.config.conf.get("gs", {}), **fsspec.config.conf.get("gcs", {}), **self._options}
        session = dict(options.get("session_kwargs") or {})
        session["middlewares"] = [_leave_retries_to_us, *session.get("middlewares", ())]
        return {
            "requests_timeout": http.stall_timeout(self._retry.timeout),
            **self._options,
            "session_kwargs": session,
        }

    def _lacks_credentials(self, error: BaseException) -> bool:
        # gcsfs carries on anonymously if it finds no credentials, and GCS answers that, and an old token, with a 401.
        return super()._lacks_credentials(error) or status_of(error) == 401

    def _forget(self) -> None:
        self.fs.credentials.maybe_refresh()  # Here, a failure escapes gcsfs's retries.
        super()._forget()

    def _ask(self, bucket: str, prefix: str, delimiter: str, token: str | None) -> ListReply:
        fs = self.fs
        fs.credentials.maybe_refresh()
        query = {"prefix": prefix or None, "delimiter": delimiter or None, "pageToken": token}
        reply = fs.call("GET", "b/{}/o", bucket, json_out=True, **query)
        return ListReply(reply.get("prefixes", []), reply.get("items", []), reply.get("nextPageToken"))

    def _file(self, info: Mapping[str, Any]) -> File:
        file = super()._file(info)
        if info.get("storageClass") == "RAPID":
            self._zonal.add(file.path)
        return file

    def _url(self, fs: Any, file: File) -> str:
        query = {"generation": file.version} if file.version else {}
        if payer := _payer(fs):
            query["userProject"] = payer
        return f"{fs.url(file.path)}&{urllib.parse.urlencode(query)}"

    def _fetch(self, file: File, start: int, stop: int) -> bytes:
        if file.path in self._zonal:
            return super()._fetch(file, start, stop)
        fs = self.fs
        # Unless gzip is accepted, GCS unpacks an object that is stored with that encoding, and ignores the range.
        headers = {"Accept-Encoding": "gzip"}
        fs.credentials.apply(headers)  # It may block to refresh the token, so it stays off the event loop.
        options = {
            "headers": headers,
            "timeout": fs.requests_timeout,
            "middlewares": [each for each in fs.session_kwargs["middlewares"] if each is not _leave_retries_to_us],
        }

        async def ask() -> bytes:
            session = await fs._set_session()  # noqa: SLF001 (fsspec starts its coroutines' names with an underscore.)
            async with http.get(session, self._url(fs, file), start, stop, options) as answer:
                _check(file, answer.response.headers)
                return await answer.read(file, start, stop)

        data = self._await(ask())
        if not options["middlewares"] and fs.session_kwargs.keys() <= {"middlewares", "trust_env"}:
            self._learn(file, self._route(fs, file, headers))
        return data

    def _route(self, fs: Any, file: File, headers: Mapping[str, str]) -> Route:
        """Returns the route to a bucket in the XML API, which obstore speaks. The headers hold the token."""
        headers = {name.lower(): value for name, value in headers.items()}
        if payer := _payer(fs):
            headers["x-goog-user-project"] = payer
        url = f"{fs.base.removesuffix('/storage/v1/')}/{split(file.path)[0]}"
        return Route("GCSStore", url, self._retry.timeout, frozenset(headers.items()))

    def _address(self, file: File) -> tuple[str, str]:
        return ("", "") if file.path in self._zonal else super()._address(file)


def _payer(fs: Any) -> str | None:
    """Returns the project that pays for requests, if it is not the bucket's."""
    return fs.project if fs.requester_pays is True else fs.requester_pays or None


def _check(file: File, headers: Mapping[str, str]) -> None:
    if file.version and headers.get("X-Goog-Generation", file.version) != file.version:
        raise file.changed()
    encodings = headers.get("Content-Encoding"), headers.get("X-Goog-Stored-Content-Encoding")
    if "gzip" in encodings and not _UNPACKED_BY_US.search(file.path):
        raise Unreadable(
            f"{file.name} is stored with Content-Encoding: gzip, so it cannot be read out of order. "
            "Upload it again without gsutil's -z or -Z, or gcloud's --gzip-local."
        )
