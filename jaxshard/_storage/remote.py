"""What all remote stores share: an fsspec client, retries, reads in pieces and the disk cache."""

import asyncio
import contextlib
import dataclasses
import glob
import itertools
import os
import random
from collections.abc import Callable, Collection, Coroutine, Mapping, Sequence
from typing import Any, TypeVar

from jaxshard._common.digest import digest
from jaxshard._common.errors import Error, StorageError, log, missing_extra
from jaxshard._common.threads import parallel, pause, result
from jaxshard._storage import second_try
from jaxshard._storage.client_errors import lacks_credentials, requested_wait, status_of
from jaxshard._storage.disk_cache import DiskCache
from jaxshard._storage.file import Children, File, Meter, Missing, Store, Unreadable, redact
from jaxshard._storage.routes import Route, Routes, split

T = TypeVar("T")
_Span = tuple[int, int]  # Start and stop.

PIECE = 16 << 20  # The most that one request asks for, so that a retry repeats little.
IN_FLIGHT = 8  # Requests of one block. The loader fetches many blocks at once.
_LONGEST_WAIT = 330  # Seconds, whatever a server asks. The hub counts requests in windows of 5 minutes.
_NOTABLE_WAIT = 10
_FIRST_CREDENTIAL_RETRIES = 2  # Until credentials have worked once, it is likelier that there are none.
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "hf": "hf"}
_VERSIONS = ("generation", "ETag", "etag", "blob_id", "xet_hash", "mtime", "last_modified", "LastModified", "created")


@dataclasses.dataclass(frozen=True)
class RetryPolicy:
    timeout: float
    retries: int


@dataclasses.dataclass(frozen=True)
class _Failure:
    """What matters of a client's error. The error itself may hold a signed URL, so it is never attached to ours."""

    reason: str
    status: int | None
    wait: float
    credentials: bool


class Remote(Store):
    """A subclass must list in its own way unless its client's `glob` and `find` raise when a listing fails."""

    remote = True
    gap = 8 << 10

    def __init__(self, protocol: str, options: Mapping[str, Any], retry: RetryPolicy, cache: DiskCache | None) -> None:
        self._protocol = protocol
        self._options = dict(options)
        self._retry = retry
        self.cache = cache
        self.endpoint = str(options.get("endpoint_url") or options.get("client_kwargs", {}).get("endpoint_url", ""))
        self._client: tuple[int, Any] | None = None  # With the id of the process that made it.
        self._renewed = False  # Whether a client has been given up, so that fsspec must not hand it out again.
        self._has_worked = False  # Whether any request has.
        self._routes = Routes()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_client": None}

    def _settings(self) -> dict[str, Any]:
        """Returns the arguments of the fsspec file system."""
        return self._options

    @property
    def fs(self) -> Any:
        """Returns the fsspec file system, made on first use."""
        import fsspec

        client = self._client
        if client is None or client[0] != os.getpid():  # A client's event loop does not survive a fork.
            try:
                settings = {**self._settings(), "skip_instance_cache": True} if self._renewed else self._settings()
                self._client = client = os.getpid(), fsspec.filesystem(self._protocol, **settings)
            except (ImportError, ValueError, TypeError) as error:
                if lacks_credentials(error):
                    raise
                if isinstance(error, ImportError) and self._protocol in _EXTRAS:
                    raise missing_extra(_EXTRAS[self._protocol], f"Reading {self._protocol}:// URLs") from None
                raise Error(f"{self._protocol}:// URLs cannot be opened: {self._describe(error)}") from None
        return client[1]

    def _renew(self, fs: Any) -> None:
        """Gives up a client, unless another thread has. Clients look for credentials once; a new one looks again."""
        self._renewed = True
        if (client := self._client) and client[1] is fs:
            self._client = None

    def _lacks_credentials(self, error: BaseException) -> bool:
        return lacks_credentials(error)

    def _describe(self, error: BaseException) -> str:
        """Returns an error's text, without anything from the options that may be a secret."""
        text = redact(f"{type(error).__name__}: {error}".removeprefix("Status: ").removesuffix(": "))
        values = list(self._options.values())
        while values:
            value = values.pop()
            if isinstance(value, Mapping):
                values += value.values()
            elif isinstance(value, str) and len(value) >= 6 and value != self.endpoint:
                text = text.replace(value, "***")
        return text

    def _await(self, coroutine: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(coroutine, self.fs.loop)
        try:
            return result(future)
        finally:
            future.cancel()

    def _retried(self, path: str, action: Callable[[], T], file: File | None = None, *, writing: bool = False) -> T:
        """Runs a request about `path` until it works or is hopeless. `file` is the version that it expects, if any."""
        for attempt in itertools.count():
            fs = None
            try:
                fs = self.fs
                value = action()
                self._has_worked = True
                return value
            except Error:
                raise
            except Exception as error:
                wait = min(requested_wait(error), _LONGEST_WAIT)
                failure = _Failure(self._describe(error), status_of(error), wait, self._lacks_credentials(error))
            name = redact(path)
            if failure.credentials:
                self._renew(fs)
            if final := self._final_error(name, failure, attempt, file):
                raise _write_error(name, failure) if writing else final
            if failure.wait >= _NOTABLE_WAIT:
                log.warning("The server of %s gave %s, and asks us to wait %.0f seconds.", name, failure.reason, wait)
            log.info("Trying %s again after %s", name, failure.reason)
            # SystemRandom leaves the user's own `random` stream alone.
            jitter = random.SystemRandom().uniform(0.5, 1)
            backoff = min(0.05 * 2**attempt, 10) * jitter
            pause(max(backoff, failure.wait))
        raise AssertionError

    def _final_error(self, name: str, failure: _Failure, attempt: int, file: File | None) -> Error | None:
        """Returns the error to raise, or None if another try is due."""
        status = failure.status
        refusal = f"Access to {name} was refused ({failure.reason}). Check the credentials in storage_options."
        if failure.credentials:
            retries = self._retry.retries if self._has_worked else min(self._retry.retries, _FIRST_CREDENTIAL_RETRIES)
            return Unreadable(refusal) if attempt >= retries else None
        if file and status in (412, 416):
            return file.changed()
        if status == 404:
            return Missing(f"{name} does not exist (HTTP 404){'; it was removed or replaced' if file else ''}.")
        if status in (401, 403):
            return Unreadable(refusal)
        if status and status < 500 and status not in (408, 429):
            return Unreadable(f"{name} cannot be read: {failure.reason}")
        if attempt >= self._retry.retries:
            return Unreadable(
                f"{name} cannot be read; the last of {attempt + 1} tries gave {failure.reason}. "
                "Ask for the batch again to carry on, or raise retries= or timeout=."
            )
        return None

    def _file(self, info: Mapping[str, Any]) -> File:
        version = next((str(info[key]) for key in _VERSIONS if info.get(key)), "")
        return File(self, f"{self._protocol}://{info['name']}", int(info["size"]), version)

    def _forget(self) -> None:
        """Readies the client to ask the store itself. Clients cache listings for ever."""
        self.fs.invalidate_cache()

    def _uncached(self, path: str, method: str, **options: Any) -> Any:
        def ask() -> Any:
            self._forget()
            return getattr(self.fs, method)(path, **options)

        return self._retried(path, ask)

    def _children(self, infos: Collection[Mapping[str, Any]]) -> Children:
        folders = [f"{self._protocol}://{info['name']}" for info in infos if info["type"] == "directory"]
        files = [self._file(info) for info in infos if info["type"] == "file" and not info["name"].endswith("/")]
        return Children(folders, files)

    def stat(self, path: str) -> File | None:
        return self._file_or_folder(path, self._uncached(path, "info"))

    def _file_or_folder(self, path: str, info: Mapping[str, Any]) -> File | None:
        return self._file(info) if info["type"] == "file" and not path.endswith("/") else None

    def glob(self, folder: str, pattern: str) -> Children:
        return self._children(self._uncached(glob.escape(folder) + pattern, "glob", detail=True).values())

    def walk(self, folder: str) -> list[File]:
        return self._children(self._uncached(folder, "find", detail=True).values()).files

    def write(self, path: str, data: bytes) -> None:
        self._retried(path, lambda: self.fs.pipe_file(path, data), writing=True)

    def upload(self, path: str, local: str) -> None:
        """Writes a file that may not fit in memory."""
        self._retried(path, lambda: self.fs.put_file(local, path), writing=True)

    def remove(self, path: str) -> None:
        def ask() -> None:
            with contextlib.suppress(FileNotFoundError):
                self.fs.rm_file(path)

        self._retried(path, ask, writing=True)

    def make_folder(self, path: str) -> None:
        """Makes a folder and its parents. Object stores have no folders."""

    def _fetch(self, file: File, start: int, stop: int) -> bytes:
        """Makes one try at one range. It raises if the file is no longer that version."""
        data = self.fs.cat_file(file.path, start=start, end=stop)
        self.fs.invalidate_cache()
        if self._file(self.fs.info(file.path)).stamp != file.stamp:
            raise file.changed()
        return data

    def _address(self, file: File) -> tuple[str, str]:
        """Returns a file's bucket or server, and its key there."""
        return split(file.path)

    def _learn(self, file: File, route: Route | None) -> None:
        """Has later reads from the file's bucket or server go by obstore, the way that `_fetch` has just gone."""
        self._routes.learn(self._address(file)[0], route)

    def read(self, file: File, offsets: Sequence[int], sizes: Sequence[int], keep: bool) -> list[bytes]:
        spans_by_range = [_spans(offset, size) for offset, size in zip(offsets, sizes, strict=True)]
        spans = list(itertools.chain.from_iterable(spans_by_range))
        cache = self.cache if keep and file.version else None
        fresh = second_try.wants_fresh()
        meter = Meter()  # The threads that fetch have none of the caller's.
        pieces = iter(parallel(lambda span: self._piece(file, span, cache, fresh, meter), spans, IN_FLIGHT))
        second_try.suspect(lambda: _discard(cache, file, spans))
        Meter.count(meter.bytes, meter.requests)
        return [b"".join(itertools.islice(pieces, len(ours))) for ours in spans_by_range]

    def _piece(self, file: File, span: _Span, cache: DiskCache | None, fresh: bool, meter: Meter) -> bytes:
        """Reads a piece from the cache, unless it must be `fresh`, or from the store. Each try counts as a request."""
        if cache and not fresh and (data := cache.get(_key(file, span))) is not None:
            return data
        start, stop = span

        def fetch() -> bytes:
            meter.add(size=0, requests=1)
            data = self._fetch(file, start, stop)
            if len(data) != stop - start:
                raise OSError(f"{len(data):,} bytes arrived instead of {stop - start:,}")
            return data

        data = self._routes.read(*self._address(file), file, span, meter) or self._retried(file.path, fetch, file)
        meter.add(size=len(data), requests=0)
        if cache:
            cache.put(_key(file, span), data)
        return data


def _key(file: File, span: _Span) -> str:
    """Returns the key of a piece in the disk cache."""
    return digest(file.place, file.stamp, *span)


def _discard(cache: DiskCache | None, file: File, spans: Sequence[_Span]) -> None:
    if cache:
        for span in spans:
            cache.discard(_key(file, span))


def _write_error(name: str, failure: _Failure) -> Error:
    return StorageError(
        f"{name} cannot be written: {failure.reason}. Check that the bucket exists and has room, and that the "
        "credentials in storage_options may write to it."
    )


def _spans(offset: int, size: int) -> list[_Span]:
    """Returns the pieces in which a range is asked for."""
    stop = offset + size
    return [(start, min(start + PIECE, stop)) for start in range(offset, stop, PIECE)]
