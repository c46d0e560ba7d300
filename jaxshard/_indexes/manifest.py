"""The container of a manifest: JSON in which bytes and flat arrays may stand.

A manifest has these parts:
- Head, 32 bytes: `jaxshard-manifest\\n\\0\\0`; the version (u32); the XXH3 checksum of all that follows (u64), seeded
  with the version less 1.
- Each section: its size as stored and unpacked (u64 each); then its bytes, under zstd.

The first section is JSON. In it, `{"\\u0000section": 3, "dtype": "<i8"}` stands for another section, which is an array
of that type or, with no type, bytes.

- `pins`: for each set of files: its format and settled options; the places of its data and indexes; each file's name,
  size, version and digest; each block's records and costs; the fields; the identity; and maybe whether they
  are `compressed`, and their `expansion`.
- `recipe`: the views and the mixture, with a config's keys.
- `choices`: those of the recipe, as in a state. Each set of files has its own too. Version 1 has none.
- `bundles`: the summaries and tables of the passes that the recipe needs.
- `identity`, `digest`: that of the resulting source, which is checked at opening; that of all but the notes, by which a
  rerun knows its own work.
"""

import json
import struct
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from jaxshard._common.arguments import show_size
from jaxshard._common.errors import Error
from jaxshard._common.migrations import MANIFEST_VERSION, upgraded_manifest
from jaxshard._storage.file import File
from jaxshard._storage.second_try import with_second_try

MAX_BYTES = 16 << 30  # Unpacked. A million files take under 1 GiB.
_PIECE = 64 << 20  # A larger file is checked so many bytes at a time, before it is held whole.
_MAGIC = b"jaxshard-manifest\n\0\0"
_HEAD = struct.Struct("<20sIQ")  # Magic, version, and the checksum of all that follows.
_SIZES = struct.Struct("<QQ")  # Before each section: its bytes as stored, and unpacked.
_SECTION = "\0section"  # The key of a JSON object that stands for bytes or an array.


def encode(content: dict[str, Any]) -> bytes:
    """Returns a manifest's bytes, which are the same for the same content."""
    sections: list[bytes] = []

    def set_aside(value: bytes | np.ndarray) -> dict[str, Any]:
        dtype = None
        if isinstance(value, np.ndarray):
            dtype = "<f8" if value.dtype.kind == "f" else "<i8"
            value = value.astype(dtype).tobytes()
        if not isinstance(value, bytes):
            raise Error(f"A manifest cannot store the option {value!r}. Give it as a plain number, text or list.")
        sections.append(value)
        return {_SECTION: len(sections), "dtype": dtype}

    text = json.dumps(content, default=set_aside, separators=(",", ":")).encode()
    body = b"".join(map(_packed, [text, *sections]))
    return _HEAD.pack(_MAGIC, MANIFEST_VERSION, _checksum([body], MANIFEST_VERSION)) + body


def _checksum(body: Iterable[bytes | memoryview], version: int) -> int:
    """Returns the checksum of the body and the version, so that damage cannot make a manifest pass for an older one."""
    state = xxhash.xxh3_64(seed=max(version - 1, 0))
    for piece in body:
        state.update(piece)
    return state.intdigest()


def _packed(section: bytes) -> bytes:
    stored: bytes = pa.compress(section, "zstd", asbytes=True)
    return _SIZES.pack(len(stored), len(section)) + stored


def has_magic(file: File) -> bool:
    return file.read(0, len(_MAGIC)) == _MAGIC


def read(file: File) -> dict[str, Any]:
    def attempt() -> dict[str, Any]:
        if file.size > _PIECE:
            pieces = (file.read(start, _PIECE) for start in range(_HEAD.size, file.size, _PIECE))
            _checked_version(file.read(0, _HEAD.size), pieces, file.name)
        return decode(file.read(0, file.size), file.name)

    return with_second_try(attempt)


def _checked_version(head: bytes, body: Iterable[bytes | memoryview], name: str) -> int:
    """Returns a manifest's version, or raises if it is damaged or too new."""
    damaged = Error(f"The manifest {name} is damaged or cut short. Fetch it again, or prepare a new one.")
    if len(head) < _HEAD.size:
        raise damaged
    magic, version, checksum = _HEAD.unpack(head)
    if magic == _MAGIC and version > MANIFEST_VERSION:
        raise Error(f"The manifest {name} has version {version}, from a newer jaxshard. Upgrade jaxshard to read it.")
    if magic != _MAGIC or not version or checksum != _checksum(body, version):
        raise damaged
    return int(version)


def decode(data: bytes, name: str) -> dict[str, Any]:
    body = memoryview(data)[_HEAD.size :]
    version = _checked_version(data[: _HEAD.size], [body], name)
    sections = _sections(body, name)

    def put_back(value: dict[str, Any]) -> Any:
        if _SECTION not in value:
            return value
        section = sections[value[_SECTION]]
        return np.frombuffer(section, value["dtype"]) if value["dtype"] else section

    return upgraded_manifest(json.loads(sections[0], object_hook=put_back), version)


def _sections(body: memoryview, name: str) -> list[bytes]:
    sections = []
    total = 0
    while body:
        stored, size = _SIZES.unpack_from(body)
        total += size
        if total > MAX_BYTES:
            raise Error(f"The manifest {name} unpacks to more than the limit of {show_size(MAX_BYTES)}.")
        body = body[_SIZES.size :]
        sections.append(pa.decompress(body[:stored], size, "zstd", asbytes=True))
        body = body[stored:]
    return sections
