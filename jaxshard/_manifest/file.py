"""The container of a manifest: JSON in which bytes and flat arrays may stand. docs/formats.md gives the layout."""

import json
import struct
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from jaxshard._arguments import show_size
from jaxshard._errors import Error
from jaxshard._storage.file import File
from jaxshard._storage.kept import with_second_try

VERSION = 1
MAX_BYTES = 16 << 30  # Unpacked. A million files take under 1 GiB.
_MAGIC = b"jaxshard-manifest\n\0\0"
_HEAD = struct.Struct("<20sIQ")  # Magic, version, and the checksum of all that follows.
_SIZES = struct.Struct("<QQ")  # Before each section: its bytes as stored, and unpacked.
_SECTION = "\0section"  # The key of a JSON object that stands for bytes or an array.


def encode(content: dict[str, Any]) -> bytes:
    """The same content gives the same bytes."""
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
    return _HEAD.pack(_MAGIC, VERSION, xxhash.xxh3_64_intdigest(body)) + body


def _packed(section: bytes) -> bytes:
    stored: bytes = pa.compress(section, "zstd", asbytes=True)
    return _SIZES.pack(len(stored), len(section)) + stored


def has_magic(file: File) -> bool:
    return file.read(0, len(_MAGIC)) == _MAGIC


def read(file: File) -> dict[str, Any]:
    return with_second_try(lambda: decode(file.read(0, file.size), file.name))


def decode(data: bytes, name: str) -> dict[str, Any]:
    damaged = Error(f"The manifest {name} is damaged or cut short. Fetch it again, or prepare a new one.")
    if len(data) < _HEAD.size:
        raise damaged
    magic, version, checksum = _HEAD.unpack_from(data)
    body = memoryview(data)[_HEAD.size :]
    if magic == _MAGIC and version > VERSION:
        raise Error(f"The manifest {name} has version {version}, from a newer jaxshard. Upgrade jaxshard to read it.")
    if (magic, version, checksum) != (_MAGIC, VERSION, xxhash.xxh3_64_intdigest(body)):
        raise damaged
    sections = _sections(body, name)

    def put_back(value: dict[str, Any]) -> Any:
        if _SECTION not in value:
            return value
        section = sections[value[_SECTION]]
        return np.frombuffer(section, value["dtype"]) if value["dtype"] else section

    return dict(json.loads(sections[0], object_hook=put_back))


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
