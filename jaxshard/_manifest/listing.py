"""A manifest's list of files. It stays a few arrays, however many there are, and makes each `File` on demand."""

import json
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxshard._formats.format import FilePin, Pin
from jaxshard._storage.file import File
from jaxshard._storage.stores import Stores


def _joined(texts: Iterable[str]) -> bytes:
    return "".join(f"{text}\0" for text in texts).encode(errors="surrogateescape")


class _Texts:
    """What `_joined` was given."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._ends = np.flatnonzero(np.frombuffer(data, np.uint8) == 0)

    def __getitem__(self, number: int) -> str:
        start = self._ends[number - 1] + 1 if number else 0
        return self._data[start : self._ends[number]].decode(errors="surrogateescape")


def short_digest(pin: FilePin) -> bytes:
    """64 bits, which are plenty to tell one file from what took its place."""
    return bytes.fromhex(pin.digest.ljust(16, "0")[:16])


def common_folder(files: Sequence[File]) -> str:
    """It is empty if the files are on different servers or buckets."""
    folder = os.path.commonprefix([file.path for file in files]).rpartition("/")[0]  # noqa: RUF071
    return "" if folder.endswith(":/") else folder


def pin_listing(files: Sequence[File], pins: Sequence[FilePin], root: str) -> Pin:
    return {
        "names": _joined(file.path.removeprefix(root) for file in files),
        "versions": _joined(file.version for file in files),
        "sizes": np.array([file.size for file in files], np.int64),
        "digests": b"".join(map(short_digest, pins)),
        "details": _joined(json.dumps(pin.details, separators=(",", ":")) for pin in pins),
    }


class PinnedListing(Sequence[File]):
    """The files under `root`. Those of a copy have no version, since copying gives each a new one."""

    def __init__(self, pin: Pin, root: str, is_copy: bool, stores: Stores) -> None:
        self._root = root
        self._stores = stores
        self._names = _Texts(pin["names"])
        self._versions = None if is_copy else _Texts(pin["versions"])
        self._sizes = pin["sizes"]
        self._digests = pin["digests"]
        self._details = _Texts(pin["details"])

    def __len__(self) -> int:
        return len(self._sizes)

    def __getitem__(self, number: Any) -> Any:
        number = range(len(self))[number]
        path = self._root + self._names[number]
        version = self._versions[number] if self._versions else ""
        return File(self._stores.store(path), path, int(self._sizes[number]), version)

    def digest(self, number: int) -> bytes:
        return bytes(self._digests[8 * number : 8 * number + 8])

    def details(self, number: int) -> Any:
        return json.loads(self._details[number])
