"""A short cut: ranged reads through obstore, which signs, sends and receives without the GIL.

A store's own client reads first, and what it sent becomes the route of later reads from that bucket or server. So
endpoints, regions and credentials are found in one way only, and obstore never looks for any. Whatever goes wrong on a
route, the store's own client repeats the read and judges the fault: obstore's errors have no headers, so they hide
`Retry-After`, and their text can hold a token.

obstore follows any redirect, with tokens and keys, and has no option against it. It can be kept to a host and its
subdomains, but not to a port. So it gets a secret only for a cloud's own host, where all of those have one owner.
"""

import ctypes
import dataclasses
import datetime
import email.utils
import functools
import os
import re
import sys
import threading
import time
import urllib.parse
import urllib.request
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from jaxshard._common.errors import log
from jaxshard._common.threads import ThreadPool, pause
from jaxshard._storage.file import File, Meter

Kind = Literal["S3Store", "GCSStore", "AzureStore", "HTTPStore"]

_LIFE = 60  # Seconds until a route is learnt again. Clients renew credentials some minutes before they expire.
_LONGEST_REST = 300
_LARGE = 128 << 10
_UNREACHABLE_KEY = re.compile(r"(^|/)\.{0,2}(/|$)|[\x00-\x1f\x7f]")  # obstore trims or refuses these.
# obstore cannot speak to a proxy of this kind, so a request to any host but the route's own fails before it is sent.
_NO_OTHER_HOST = "socks5://other-hosts.invalid"
# Not all of amazonaws.com: its customers' own machines have names there too.
_CLOUD = re.compile(
    r"https://([\w.-]+\.)?("
    r"s3(-accelerate|-accesspoint)?(-fips)?(\.dualstack)?([.-][a-z]+(-[a-z]+)+-\d+)?(\.vpce)?\.amazonaws\.com(\.cn)?"
    r"|r2\.cloudflarestorage\.com|googleapis\.com|blob\.core\.(windows\.net|usgovcloudapi\.net|chinacloudapi\.cn)"
    r")(:443)?(/|$)"
)
# The headers and credentials that send no secret. A key that signs is not sent, and its signature fits one read only.
_HARMLESS = {
    *("accept", "accept-encoding", "user-agent", "x-amz-request-payer", "x-goog-user-project"),
    *("access_key_id", "secret_access_key", "access_key"),
}
_forked = False


@dataclasses.dataclass(frozen=True, repr=False)
class Route:
    """All that obstore needs to read from one bucket or server. Routes that are equal share their connections."""

    kind: Kind
    url: str  # The bucket's, or the server's.
    timeout: float
    headers: frozenset[tuple[str, str]] = frozenset()
    credentials: frozenset[tuple[str, str | None]] = frozenset()  # As obstore's providers give them, if any.
    signer: str = ""  # The region in S3, and the account in Azure.
    verify: bool | str = True  # Or a file of the only certificates to trust.


def base_of(url: str, key: str) -> str | None:
    """Returns what stands before an object's key in the URL that a client asked for, or None if it is not its end."""
    address = url.partition("?")[0]
    base = address.rsplit("/", key.count("/") + 1)[0]
    return base if urllib.parse.unquote(address[len(base) + 1 :]) == key else None


def split(path: str) -> tuple[str, str]:
    """Returns a URL's bucket or server, and the rest."""
    place, _, key = path.partition("://")[2].partition("/")
    return place, key


@dataclasses.dataclass
class _State:
    route: Route
    usable: bool
    renew_at: float = 0
    client: Any = None
    failing_since: float | None = None
    resting_until: float = 0


class Routes:
    """The routes of one store, by bucket or server. It pickles as empty."""

    def __init__(self) -> None:
        self._states: dict[str, _State] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Routes, ()

    def learn(self, place: str, route: Route | None) -> None:
        """Notes how the store's own client has just read from a place. None where obstore cannot do the same."""
        if route is None or _forked:
            return
        state = self._states.get(place)
        if state is None or state.route != route:
            state = _State(route, usable=not _has_proxy(route.url) and not _may_leak(route))
        state.renew_at = time.monotonic() + _LIFE
        self._states[place] = state

    def read(self, place: str, key: str, file: File, span: tuple[int, int], meter: Meter) -> bytes | None:
        """Returns a range of that version of the file, or None if the store's own client must read it."""
        state = self._states.get(place)
        now = time.monotonic()
        if not state or not state.usable or _forked or now < state.resting_until or _UNREACHABLE_KEY.search(key):
            return None
        if now > state.renew_at:
            state.renew_at = now + _LIFE  # The other threads carry on meanwhile.
            return None
        meter.add(size=0, requests=1)
        try:
            state.client = state.client or _client(state.route)
            data = _interruptible(state.client, state.route.kind, key, file, span)
        except Exception as error:
            log.info("Reading %s again after %s in obstore.", file.name, type(error).__name__)
        else:
            state.failing_since = None
            return data
        # A route rests for as long as it has been failing, so one that cannot work costs little.
        now = time.monotonic()
        state.failing_since = since = state.failing_since or now
        state.resting_until = now + min(now - since, _LONGEST_REST)
        pause()
        return None


def _may_leak(route: Route) -> bool:
    """Tells whether a redirect could take a secret to someone else, on another port or a subdomain."""
    names = {name.lower() for name, value in route.headers | route.credentials if value}
    return not names <= _HARMLESS and not _CLOUD.match(route.url)


def _has_proxy(url: str) -> bool:
    """Tells whether the environment names a proxy. Through one, obstore could not be kept to one host."""
    parts = urllib.parse.urlsplit(url)
    return parts.scheme in urllib.request.getproxies() and not urllib.request.proxy_bypass(parts.hostname or "")


@functools.lru_cache(64)
def _client(route: Route) -> Any:
    """Makes obstore's client. It gets a provider even if it signs nothing, or it could ask a metadata address."""
    from obstore import store

    timeout = datetime.timedelta(seconds=route.timeout)
    options: dict[str, Any] = {
        "allow_http": route.url.startswith("http:"),
        "allow_invalid_certificates": not route.verify,
        "connect_timeout": timeout,
        "read_timeout": timeout,
        "timeout": "1day",  # A slow link is no stall.
        "pool_idle_timeout": "15s",
        "default_headers": dict(route.headers),
        "proxy_url": _NO_OTHER_HOST,
        "proxy_excludes": urllib.parse.urlsplit(route.url).hostname,
    }
    if isinstance(route.verify, str):
        options |= {"root_certificate": Path(route.verify).read_text(), "disable_system_certificates": True}
    common: dict[str, Any] = {"client_options": options, "retry_config": {"max_retries": 0}}
    if route.kind == "HTTPStore":
        return store.HTTPStore(route.url, **common)
    credentials = {**dict(route.credentials), "expires_at": None}
    common |= {"credential_provider": lambda: credentials, "skip_signature": not route.credentials}
    server, _, bucket = route.url.rpartition("/")
    if route.kind == "GCSStore":
        return store.GCSStore(bucket, base_url=server, **common)
    if route.kind == "AzureStore":
        return store.AzureStore(bucket, endpoint=server, account_name=route.signer, use_emulator=False, **common)
    # Of obstore's names for the endpoint, this one wins over the environment's.
    common |= {"aws_endpoint_url_s3": route.url, "virtual_hosted_style_request": True, "s3_express": False}
    return store.S3Store("in-the-url", region=route.signer, request_payer=False, **common)


def _interruptible(*arguments: Any) -> bytes:
    """Calls `_get`. obstore does not return for a signal, so the main thread waits for another to call it."""
    if threading.current_thread() is not threading.main_thread():
        return _get(*arguments)
    pool = ThreadPool("request", 1)
    try:
        return pool.submit(_get, *arguments).result()
    finally:
        pool.stop()


def _get(client: Any, kind: Kind, key: str, file: File, span: tuple[int, int]) -> bytes:
    options: dict[str, Any] = {"range": span}
    if file.version and kind != "HTTPStore":  # If-Match never holds for a web server's weak ETag.
        options["version" if kind == "GCSStore" else "if_match"] = file.version
    response = client.get(key, options=options)  # It checks that the range is the one that was asked for.
    meta = response.meta
    if meta["size"] != file.size or _version(kind, meta).strip('"') != file.version.strip('"'):
        raise file.changed()
    if kind in ("GCSStore", "AzureStore") and response.attributes.get("Content-Encoding") == "gzip":
        raise OSError("the store's own client has a rule for encoded objects")
    body = response.bytes()
    if len(body) != span[1] - span[0]:
        raise OSError("the body is not the range")
    if len(body) < _LARGE:
        return bytes(body.to_bytes())
    import pyarrow as pa

    return bytes(pa.BufferReader(body).read())  # This copy is made without the GIL.


def _version(kind: Kind, meta: Mapping[str, Any]) -> str:
    """Returns the version in a response, as `File` has it."""
    if kind == "GCSStore":
        return meta["version"] or ""
    if kind == "HTTPStore" and not meta["e_tag"] and meta["last_modified"].timestamp():
        return email.utils.formatdate(meta["last_modified"].timestamp(), usegmt=True)
    return meta["e_tag"] or ""


def _after_fork() -> None:
    """obstore's threads are not in a forked child, and it cannot start others. Even freeing a client could hang."""
    global _forked
    _forked = "obstore" in sys.modules
    if _forked:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(_client))


os.register_at_fork(after_in_child=_after_fork)
