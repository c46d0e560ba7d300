"""From a field's bytes to its value, by the field's extension. Nothing here unpickles."""

import codecs
import gzip
import io
import json
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxshard._codecs import npy, stored
from jaxshard._codecs.pixels import Picture
from jaxshard._errors import Error

MAX_UNPACKED = 1 << 30


def text(data: bytes) -> str:
    return data.removeprefix(codecs.BOM_UTF8).decode()  # As "utf-8-sig" does, but that codec is in Python.


def integer(data: bytes) -> int:
    return int(text(data))


def _npz(data: bytes) -> dict[str, np.ndarray]:
    with np.lib.npyio.NpzFile(io.BytesIO(data), allow_pickle=False) as archive:
        if archive.zip and sum(member.file_size for member in archive.zip.infolist()) > max(MAX_UNPACKED, len(data)):
            raise Error("It unpacks to more than the limit of 1 GiB.")
        return dict(archive)


def image(data: bytes) -> np.ndarray:
    return Picture(data).pixels()[0]


def _gunzip(data: bytes) -> bytes:
    with gzip.open(io.BytesIO(data)) as stream:
        pieces = []
        while piece := stream.read(1 << 20):
            pieces.append(piece)
            if len(pieces) << 20 > MAX_UNPACKED:
                raise Error("It unpacks to more than the limit of 1 GiB.")
    return b"".join(pieces)


_BY_EXTENSION: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(["cls", "cls2", "class", "count", "index", "inx", "id"], integer),
    **dict.fromkeys(["txt", "text", "transcript"], text),
    **dict.fromkeys(["json", "jsn"], json.loads),
    **dict.fromkeys(
        ["jpg", "jpeg", "png", "webp", "gif", "bmp", "tif", "tiff", "ppm", "pgm", "pbm", "avif", "jp2"], image
    ),
    "npy": npy.array,
    "npz": _npz,
}


def codec(field: str, images: Callable[[bytes], Any] = image) -> Callable[[bytes], Any] | None:
    """None for an extension that is not known. `images` is the codec for those of images."""
    stem, _, extension = field.lower().rpartition(".")
    if extension == "gz":
        inner = codec(stem, images) or bytes
        return lambda data: inner(_gunzip(data))
    known = _BY_EXTENSION.get(extension)
    return images if known is image else known


def raw_codec(field: str) -> Callable[[bytes], Any]:
    """As `codec`, but an image gives its stored values, and an extension that is not known stands for an image."""
    stem, _, extension = field.lower().rpartition(".")
    if extension == "gz":
        inner = raw_codec(stem)
        return lambda data: inner(_gunzip(data))
    return codec(field, stored.values) or stored.values
