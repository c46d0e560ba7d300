"""Decodes a field's bytes by the field's extension. Nothing here unpickles, and the caller supplies the image codec."""

import functools
import gzip
import io
import json
import math
from codecs import BOM_UTF8
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from jaxshard._common.errors import Error

Codec = Callable[[bytes], Any]
P = ParamSpec("P")
T = TypeVar("T")

_MAX_UNPACKED = 1 << 30
_TOO_LARGE = "It unpacks to more than the limit of 1 GiB."
_PIECE_BYTES = 1 << 20
NPY_SIGNATURE = b"\x93NUMPY"
_NPY_VERSION_1 = NPY_SIGNATURE + b"\x01\x00"  # Then come two bytes with the length of the rest of the header.
_NPY_PREFIX_BYTES = len(_NPY_VERSION_1) + 2


def text(data: bytes) -> str:
    """Decodes UTF-8, and drops any byte order mark."""
    return data.removeprefix(BOM_UTF8).decode()  # As "utf-8-sig" does, but that codec is in Python.


def integer(data: bytes) -> int:
    """Parses decimal digits."""
    return int(text(data))


def despite_other_threads(decode: Callable[P, T]) -> Callable[P, T]:
    """Marks a function that has NumPy parse an .npy header, so that it is called again if another thread disturbs it.

    NumPy parses with `ast`. In Python 3.11.7, for one, that fails if another thread parses meanwhile.
    """

    @functools.wraps(decode)
    def until_undisturbed(*args: P.args, **options: P.kwargs) -> T:
        while True:
            try:
                return decode(*args, **options)
            except SystemError as error:
                if not str(error).startswith("AST constructor recursion depth mismatch"):
                    raise

    return until_undisturbed


@functools.lru_cache(1024)
def _npy_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Returns the shape, whether the order is Fortran's, and the dtype. This takes longer than a small array's data."""
    return np.lib.format.read_array_header_1_0(io.BytesIO(header[len(_NPY_VERSION_1) :]))


@despite_other_threads
def npy(data: bytes) -> np.ndarray:
    """Returns the array in an .npy file. All but a whole file of plain numbers is left to NumPy, to read or refuse."""
    if data.startswith(_NPY_VERSION_1):
        start = _NPY_PREFIX_BYTES + int.from_bytes(data[len(_NPY_VERSION_1) : _NPY_PREFIX_BYTES], "little")
        shape, fortran_order, dtype = _npy_header(data[:start])
        if dtype.kind in "biufc" and 0 < math.prod(shape) * dtype.itemsize == len(data) - start:
            values = np.frombuffer(data, dtype, offset=start).copy()
            return values.reshape(shape, order="F" if fortran_order else "C")
    return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)


@despite_other_threads
def _npz(data: bytes) -> dict[str, np.ndarray]:
    with np.lib.npyio.NpzFile(io.BytesIO(data), allow_pickle=False) as archive:
        members = archive.zip.infolist() if archive.zip else []
        if sum(member.file_size for member in members) > max(_MAX_UNPACKED, len(data)):
            raise Error(_TOO_LARGE)
        return dict(archive)


def _gunzip(data: bytes) -> bytes:
    with gzip.open(io.BytesIO(data)) as stream:
        pieces = []
        while piece := stream.read(_PIECE_BYTES):
            pieces.append(piece)
            if len(pieces) * _PIECE_BYTES > _MAX_UNPACKED:
                raise Error(_TOO_LARGE)
    return b"".join(pieces)


IMAGE_EXTENSIONS = {"jpg", "jpeg", "png", "webp", "gif", "bmp", "tif", "tiff", "ppm", "pgm", "pbm", "avif", "jp2"}
_SOUND_EXTENSIONS = {"wav", "flac", "mp3", "ogg", "oga", "opus"}
_BY_EXTENSION: dict[str, Codec] = {
    **dict.fromkeys(["cls", "cls2", "class", "count", "index", "inx", "id"], integer),
    **dict.fromkeys(["txt", "text", "transcript"], text),
    **dict.fromkeys(["json", "jsn"], json.loads),
    "npy": npy,
    "npz": _npz,
}


def names_image(name: str) -> bool:
    """Tells whether the name of a field or a file ends in an image's extension."""
    return name.lower().rpartition(".")[2] in IMAGE_EXTENSIONS


def names_sound(name: str) -> bool:
    """Tells whether the name of a field or a file ends in the extension of a sound that can be decoded."""
    return name.lower().removesuffix(".gz").rpartition(".")[2] in _SOUND_EXTENSIONS


def codec(field: str, images: Codec | None = None, unknown: Codec | None = None) -> Codec | None:
    """Returns the function that decodes a field's bytes. A final .gz is unpacked first.

    Args:
        field: The field's name, which is an extension or ends in one.
        images: The codec for an image's extension. Without one, an image is not decoded.
        unknown: The codec for an extension that is not known.
    """
    stem, _, extension = field.lower().rpartition(".")
    if extension == "gz":
        inner = codec(stem, images, unknown) or bytes
        return lambda data: inner(_gunzip(data))
    return images if extension in IMAGE_EXTENSIONS else _BY_EXTENSION.get(extension, unknown)
