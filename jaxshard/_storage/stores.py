"""How a source reaches its files: the options that every file source takes, and the store for each URL."""

import math
import os
import re
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict, cast

from jaxshard._common import arguments, executors
from jaxshard._common.errors import Error, unknown
from jaxshard._common.forks import freed_in_child
from jaxshard._storage.azure import Azure
from jaxshard._storage.disk_cache import DiskCache
from jaxshard._storage.file import Store, redact
from jaxshard._storage.folders import cache_folder
from jaxshard._storage.gcs import Gcs
from jaxshard._storage.generic import Generic
from jaxshard._storage.http import Http
from jaxshard._storage.hub import Hub
from jaxshard._storage.local import DISK
from jaxshard._storage.remote import Remote, RetryPolicy
from jaxshard._storage.s3 import S3

PathLike = str | os.PathLike[str]
_URL = re.compile(r"([a-zA-Z][\w+.-]+)(::[\w:]+)?://")
_CLIENTS: dict[str, type[Remote]] = {"http": Http, "https": Http, "s3": S3, "s3a": S3, "gs": Gcs, "gcs": Gcs, "hf": Hub}
_BY_HOST: dict[str, type[Generic]] = {"az": Azure, "abfs": Azure, "abfss": Azure}
_stores_lock = freed_in_child(threading.Lock())


class RemoteOptions(TypedDict, total=False):
    """The options for files in an object store; docs/object-storage.md describes them."""

    cache_dir: PathLike | None
    cache_bytes: int | str
    timeout: float
    retries: int


class Network(RemoteOptions, total=False):
    """Those, and the executor or Dask client that builds a source's indexes. Every file source takes them."""

    executor: Any


def network_among(options: Mapping[str, Any]) -> Network:
    return cast(Network, {name: options[name] for name in Network.__annotations__ if name in options})


def is_url(path: str) -> bool:
    return bool(_URL.match(path))


def absolute(path: Any) -> str:
    """Returns a URL as it is, and a local path in full, so that a change of working folder does not lose it."""
    if not isinstance(path, str | os.PathLike):
        raise Error(f"A path must be text or a Path, not {type(path).__name__}.")
    text = os.fspath(path).removeprefix("file://")
    if not text or "\0" in text:
        raise Error(f"{redact(text)!r} is not a path.")
    return text if is_url(text) else os.path.abspath(os.path.expanduser(text))


class Stores:
    """The stores of one source, which share its options and its disk cache."""

    def __init__(self, storage_options: Mapping[str, Any] | None = None, network: Network | None = None) -> None:
        network = network or {}
        for name in network.keys() - Network.__annotations__.keys():
            raise Error(unknown("option", name, Network.__annotations__))
        if not isinstance(storage_options, Mapping | None):
            raise Error(f"storage_options must be a dict, not {type(storage_options).__name__}.")
        timeout = network.get("timeout", 30)
        if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
            raise Error(f"timeout must be a number of seconds above 0, not {timeout!r}.")
        self.executor = network.get("executor")
        executors.check(self.executor)
        self._options = dict(storage_options or {})
        retries = arguments.whole("retries", network.get("retries", 8), 0, 1000)
        self._retry = RetryPolicy(timeout, retries)
        self._limit = arguments.size("cache_bytes", network.get("cache_bytes", "50GiB"))
        self._cache = None
        if (folder := network.get("cache_dir")) is not None:
            folder = absolute(folder)
            if is_url(folder):
                raise Error(f"cache_dir must be a local folder, not {redact(folder)}.")
            self._cache = DiskCache(Path(folder), self._limit)
        self._stores: dict[tuple[str, str], Remote] = {}  # By protocol and, where a client serves only one, host.

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "executor": None}

    def copies(self) -> DiskCache:
        """Returns the cache for a format that must be copied to be read."""
        return self._cache or DiskCache(cache_folder(), self._limit)

    def store(self, path: str) -> Store:
        if not (url := _URL.match(path)):
            return DISK
        if url[2]:
            raise Error(f"{redact(path)} is a chained URL. Give the plain URL, and cache_dir= for a cache.")
        protocol = url[1].lower()
        host = "" if protocol in _CLIENTS else path[url.end() :].partition("/")[0]
        with _stores_lock:
            if (protocol, host) not in self._stores:
                self._stores[protocol, host] = self._new_store(protocol, host)
            return self._stores[protocol, host]

    def _new_store(self, protocol: str, host: str) -> Remote:
        by_host = _BY_HOST.get(protocol, Generic)
        client = _CLIENTS.get(protocol, by_host)
        (first_protocol, _), first = next(iter(self._stores.items()), ((protocol, host), None))
        # One store's credentials are not for another's server.
        is_alike = first is None or (type(first) is client and (client is not Generic or first_protocol == protocol))
        options = self._options if is_alike else {}
        if protocol in _CLIENTS:
            return _CLIENTS[protocol](protocol, options, self._retry, self._cache)
        return by_host(protocol, host, options, self._retry, self._cache)
