"""For `inspect --verify`: which values of a record are encoded, and whether they decode."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxshard._common import codecs
from jaxshard._common.codecs import Codec
from jaxshard._common.errors import Error, MissingExtra
from jaxshard._transforms import pixels, sound_files, sounds
from jaxshard._transforms.calls import Call
from jaxshard._transforms.pixels import Picture, is_struct, is_tiff, opened, starts_as_image, struct_bytes

_IMAGE_WORDS = ("image", "images", "img")


def with_checks(transforms: Sequence[Call], known: Mapping[str, str | None], *, from_config: bool) -> tuple[Call, ...]:
    """Returns a config's transforms, then a check of the images and sounds that they leave encoded.

    Without a config, the only transform is the `Decode` that stands for a tar's extensions. A check takes its place.
    """
    is_tar = transforms and not from_config
    check: Callable[[Any], Any] = _check_by_extension if is_tar else functools.partial(_check_media, known=known)
    before = transforms if from_config else ()
    return (*before, Call("the check", check, check, random=False))


def _check_media(record: Any, known: Mapping[str, str | None]) -> Any:
    """Gives the record back if every image and sound in it decodes, in lists and structs too. An error names the field.

    Bytes are an image if their field's name ends in an image's extension or in "image". A Hugging Face struct, which
    may also hold video, is one if its field's name, its path or its first bytes say so. A sound is told by its field's
    extension, its path or its first bytes. `known` tells, in place of their names, whether some fields hold only
    "images" or "sounds"; where one holds other files, the first bytes decide.
    """
    by_name = {field: value for field, value in record.items() if field not in known} if known else record
    found = list(_media(by_name, "", None))
    for field, kind in known.items():
        value = record.get(field)
        named = _decode_image if kind == "images" or starts_as_image(value) else None
        found += _media(value, field, named or (sounds.decoded if kind == "sounds" else None))
    for place, codec, value in found:
        _check(place, codec, value)
    return record


def _check_by_extension(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """Gives a tar's record back if each field decodes as its extension says. An error names the field."""
    for field, value in record.items():
        if isinstance(value, bytes) and (codec := sounds.codec(field) or codecs.codec(field, images=_decode_image)):
            _check(field, codec, value)
    return record


def _check(field: str, codec: Callable[[Any], Any], value: Any) -> None:
    """Decodes a value only to see whether that fails."""
    try:
        codec(struct_bytes(value) if is_struct(value) else value)
    except MissingExtra:
        raise
    except Exception as error:
        raise Error(f"The field {field!r} cannot be decoded: {error}") from error


def _decode_image(data: bytes) -> None:
    """Decodes an image in any way that suits it. A depth map is sound, though it cannot become RGB."""
    if is_tiff(data):
        pixels.values(data)
    elif data.startswith(pixels.START):
        Picture(data).pixels()
    else:
        opened(data).load()


@functools.lru_cache(1024)
def _by_name(name: str) -> Codec | None:
    """Returns the check that a field's name calls for."""
    last_word = re.split(r"[\W_]", name.lower())[-1]
    return _decode_image if last_word in _IMAGE_WORDS or codecs.names_image(last_word) else sounds.codec(name)


def _by_content(data: bytes | None) -> Codec | None:
    return sounds.decoded if sound_files.is_sound(data) else None


def _of_struct(struct: Mapping[str, Any]) -> Codec | None:
    path = str(struct.get("path"))
    return _decode_image if codecs.names_image(path) or starts_as_image(struct["bytes"]) else sounds.codec(path)


def _media(value: Any, place: str, named: Codec | None) -> Iterator[tuple[str, Codec, Any]]:
    """Yields each image and sound, after its place, such as "frames[2]", and its check. `named` is its name's check."""
    if isinstance(value, bytes):
        if codec := _by_content(value) or named:
            yield place, codec, value
    elif is_struct(value) and isinstance(value["bytes"], bytes | None):
        if codec := _by_content(value["bytes"]) or named or _of_struct(value):
            yield place, codec, value
    elif isinstance(value, Mapping):
        for name, item in value.items():
            yield from _media(item, f"{place}.{name}" if place else str(name), _by_name(str(name)))
    elif isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object and value.ndim):
        for number, item in enumerate(value):
            yield from _media(item, f"{place}[{number}]", named)
