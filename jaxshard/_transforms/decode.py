"""`js.Decode`: from the bytes in a record to values, by the fields' extensions or else by their content."""

import copy
import dataclasses
import functools
import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import grain
import numpy as np

from jaxshard._common import arguments
from jaxshard._common.codecs import NPY_SIGNATURE, Codec, integer, names_image, names_sound, npy, text
from jaxshard._common.columns import Columns, mask_name, objects, stacked
from jaxshard._common.errors import Error, MissingExtra, unknown
from jaxshard._transforms import pixels, sound_files, sounds
from jaxshard._transforms.calls import columnwise
from jaxshard._transforms.frames import has_item_mask
from jaxshard._transforms.pixels import Alpha, Decoding, is_struct, struct_bytes

_IMAGE_FIELD = re.compile(r"(^|[\W_])images?$", re.IGNORECASE)
_AUDIO_FIELD = re.compile(r"(^|[\W_])audios?$", re.IGNORECASE)
_SIGNATURE = re.compile(b"|".join([NPY_SIGNATURE, pixels.SIGNATURE.pattern, sound_files.SIGNATURE.pattern]), re.DOTALL)
_STRUCT_KEYS = {"bytes", "path"}
_CONTAINERS = bytes, dict, list  # The only values that may be a file, or hold some.


def _is_file(value: Any) -> bool:
    """Tells whether a value is bytes or a Hugging Face struct. Other dicts may have a count under "bytes"."""
    if isinstance(value, dict):
        return "bytes" in value and value.keys() <= _STRUCT_KEYS and isinstance(value["bytes"], bytes | None)
    return isinstance(value, bytes)


def _holds_files(value: Any) -> bool:
    """Tells whether a value is a file or a list of files. Only a list's first item that is not null is looked at."""
    while isinstance(value, list):
        value = next((item for item in value if item is not None), None)
    return _is_file(value)


def _each_file(value: Any, decode: Callable[[Any], Any]) -> Any:
    """Decodes a file, or each one in a list. Any other value is kept."""
    if isinstance(value, list):
        return [_each_file(item, decode) for item in value] if _holds_files(value) else value
    return decode(value) if _is_file(value) else value


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, list) and all(item is None for item in value))


def _bytes_of(file: Any) -> Any:
    return file if isinstance(file, bytes) else struct_bytes(file)


@dataclasses.dataclass(frozen=True)
class _Field:
    """How one field is decoded."""

    codec: Codec | None  # For its extension, if that is known.
    images: Codec
    is_named: bool  # By the user.
    holds_images: bool  # Whether the user or its name says so. Then a damaged image is an error, and not other bytes.
    holds_sounds: bool = False  # Whether its name says so.

    def decoded(self, record: Mapping[str, Any], field: str) -> dict[str, Any]:
        """Returns the field if decoding changes it and, if it holds sounds, that of their rate."""
        value = self._value(record, field)
        # No sound has the rate 0. But a field that the user did not name may hold paths in its other records.
        if sounds.rates_in(value) or (self.is_named and self.holds_sounds and _is_empty(value)):
            return sounds.as_fields(record, field, value)
        return {} if value is record[field] else {field: value}

    def _value(self, record: Mapping[str, Any], field: str) -> Any:
        """Returns the field's value, decoded. The frames of a window become one array if they have one shape."""
        value = record[field]
        if isinstance(value, bytes):
            return self._file(value)
        if isinstance(value, list) and has_item_mask(record, field):
            frames = [_each_file(frame, self._file) for frame in value]
            if sounds.rates_in(frames):
                return frames
            return stacked(frames) if self.codec or self.is_named or _holds_files(value) else value
        if self.is_named and is_struct(value):
            return self._file(value)
        takes_files = self.is_named or self.holds_images or self.holds_sounds or not self.codec
        return _each_file(value, self._file) if takes_files else value

    def _file(self, file: Any) -> Any:
        if not self.is_named and self._is_path_of_sound(file):
            return file
        codec = self.codec or self._by_content(file)
        return codec(_bytes_of(file)) if codec else file

    def _is_path_of_sound(self, file: Any) -> bool:
        """Tells whether this is a struct that only points to a sound, for a transform of the user's to read."""
        if isinstance(file, bytes) or file["bytes"] is not None:
            return False
        return self.holds_sounds or names_sound(str(file.get("path")))

    def _by_content(self, file: Any) -> Codec | None:
        """Returns the codec for a file whose field has no known extension, or None to leave it as it is."""
        if type(file) is bytes and not (self.is_named or self.holds_images or _SIGNATURE.match(file)):
            return None
        data, path = (file, None) if isinstance(file, bytes) else (file["bytes"], file.get("path"))
        if isinstance(data, bytes) and data.startswith(NPY_SIGNATURE):
            return npy
        if sound_files.is_sound(data):
            return sounds.decoded
        if isinstance(path, str) and names_sound(path):
            return sounds.codec(path)
        if self.is_named or self.holds_images or (isinstance(path, str) and names_image(path)):
            return self._surely_an_image
        return self.images if pixels.is_image(data) else None

    def _surely_an_image(self, data: bytes) -> np.ndarray:
        if not pixels.starts_as_image(data):
            raise Error(
                "Its name has no known extension, and its bytes are not an image or a sound in a known format; they "
                f"start {data[:12]!r}. To keep such bytes, name only the other fields, as in js.Decode(['cls'])."
            )
        return self.images(data)  # type: ignore[no-any-return]


@functools.lru_cache(256)  # Most records have the same fields as the one before.
def _fields_of(chosen: tuple[str, ...], named: bool, raw: tuple[str, ...], decoding: Decoding) -> Mapping[str, _Field]:
    """Returns how to decode each field. `raw` fields give an image's stored values."""
    images = functools.partial(pixels.image, decoding=decoding)
    fields = {}
    for field in chosen:
        name = str(field)
        holds_images = names_image(name) or bool(_IMAGE_FIELD.search(name))
        holds_sounds = names_sound(name) or (named and bool(_AUDIO_FIELD.search(name)))
        codec = sounds.codec(name) or pixels.codec(name, images)
        fields[field] = _Field(codec, images, named, holds_images, holds_sounds)
    return fields | {field: _Field(pixels.raw_codec(field, decoding.upright), images, True, True) for field in raw}


class Decode(grain.transforms.Map):
    """Decodes the fields that hold bytes, by their extensions. Nothing is ever unpickled.

    - cls, cls2, class, count, index, inx and id give an int; txt, text and transcript a str; json and jsn their value;
      npy an array; and npz a dict of arrays. A final .gz is unpacked first.
    - jpg, jpeg, png, webp, gif, bmp, tif, tiff, ppm, pgm, pbm, avif and jp2 give uint8 RGB.
    - wav, flac, mp3, ogg, oga and opus give float32 samples, with a second axis if there are several channels, and
      their rate in `FIELD_rate`. A file that is cut short, fails a checksum or has over 2 GiB of floats is an error.
      Changed bytes in WAV or MP3 may go unseen, and so may a cut in a file that states no length.
    - With no known extension, as in a folder's files and Hugging Face's structs, images, sounds and arrays are told
      by their content, and the rest stays bytes. A path in the data is never opened.
    - Each value of a list or a window is decoded. A window's become one array if they have one shape.

    Args:
        fields: The fields to decode; by default, all. Bytes that cannot be decoded are an error in a named field, and
            in one whose name ends in the word "image" or "images".
        raw: Image fields to decode to their stored values instead of RGB, such as depth maps and label maps. The array
            has the file's own type and channels, a palette image gives its indexes, and several pages give the first.
            AVIF, JPEG 2000 and colour PPM of more than 8 bits are refused, since their decoders rescale the values.
        upright: Whether to apply EXIF orientation, also to `raw` fields. False takes the pixels as they are stored.
        alpha: `"white"` puts a transparent image on white. `"drop"` ignores its alpha.

    Example:
        >>> source = [{"cls": b"7", "txt": b"a cat"}, {"cls": b"2", "txt": b"a dog"}]
        >>> [batch["cls"].tolist() for batch in js.Loader(source, batch_size=2, transforms=[js.Decode()])]
        [[7, 2]]
    """

    _left_out: frozenset[str] = frozenset()

    def __init__(
        self,
        fields: Iterable[str] | None = None,
        *,
        raw: Iterable[str] = (),
        upright: bool = True,
        alpha: Alpha = "white",
    ) -> None:
        self._decoding = Decoding(upright, alpha)
        self._decoding.check()
        self._fields = None if fields is None else arguments.names("fields", fields)
        self._raw = arguments.names("raw", raw)
        self._named = tuple(dict.fromkeys([*(self._fields or ()), *self._raw]))

    def __repr__(self) -> str:
        given = [] if self._fields is None else [str(list(self._fields))]
        if self._raw:
            given.append(f"raw={list(self._raw)}")
        defaults = pixels.DEFAULT._asdict()
        given += [f"{name}={value!r}" for name, value in self._decoding._asdict().items() if value != defaults[name]]
        return f"Decode({', '.join(given)})"

    def _chosen(self, fields: Iterable[str]) -> Mapping[str, _Field]:
        """Returns how to decode each of a record's fields that is chosen."""
        for field in self._named:
            if field not in fields and field not in self._left_out:
                raise Error(unknown("field", field, fields))
        chosen = tuple(fields) if self._fields is None else self._fields
        found = _fields_of(chosen, self._fields is not None, self._raw, self._decoding)
        return {field: how for field, how in found.items() if field not in self._left_out} if self._left_out else found

    def map(self, record: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a copy of the record with its fields decoded. An error names the field.

        Args:
            record: A dict of fields. Those that are already decoded are kept.

        Example:
            >>> js.Decode().map({"json": b'{"width": 3}', "bin": b"abc"})
            {'json': {'width': 3}, 'bin': b'abc'}
        """
        decoded = dict(record)
        chosen = self._chosen(record)
        try:
            for field, how in chosen.items():
                value = record[field]
                if how.codec and isinstance(value, bytes) and not how.holds_sounds:
                    decoded[field] = how.codec(value)
                elif isinstance(value, _CONTAINERS) or how.holds_sounds:
                    decoded |= how.decoded(record, field)
        except MissingExtra:
            raise
        except Exception as error:
            raise Error(f"The field {field!r} cannot be decoded: {error}") from error
        return decoded

    def __call__(self, record: Mapping[str, Any]) -> dict[str, Any]:
        return self.map(record)

    def _columnwise(self, fields: Iterable[str]) -> Callable[[Columns], Columns] | None:
        """Returns a way to decode whole columns, if they hold only integers and text, or JSON beside crops."""
        if type(self) is not Decode:  # A subclass may have a `map` of its own.
            return None
        try:
            chosen = self._chosen(fields)
        except Error:
            return None
        plain = (integer, text, json.loads) if self._left_out else (integer, text)
        for field, how in chosen.items():
            is_plain = how.codec in plain if how.codec else not (how.is_named or how.holds_images or how.holds_sounds)
            if not is_plain or (how.codec and mask_name(field) in fields):  # With a mask, it may hold windows.
                return None
        return self._map_columns

    def _map_columns(self, columns: Columns) -> Columns:
        decoded = dict(columns)
        for field, how in self._chosen(columns).items():
            values = columns[field].tolist() if columns[field].dtype.kind == "O" else []
            kinds = set(map(type, values))
            if _needs_map(how, values, kinds):
                raise Error(f"The field {field!r} may hold files or structs, which only `map` decodes.")
            if kinds == {bytes} and how.codec is integer:
                decoded[field] = np.fromiter(map(int, values), np.int64, len(values))
            elif bytes in kinds and (codec := how.codec):
                decoded[field] = objects(codec(value) if isinstance(value, bytes) else value for value in values)
        return decoded


def leaves_alone(decode: Decode, fields: Iterable[str]) -> bool:
    """Tells whether `decode` keeps these fields as they are, whatever they hold."""
    return decode._fields is not None and set(fields).isdisjoint(decode._named)  # noqa: SLF001


def without(decode: Decode, fields: Iterable[str]) -> Decode:
    """Returns what decodes the rest of a record, of which these fields are made elsewhere."""
    rest = copy.copy(decode)
    rest._left_out = frozenset(fields)  # noqa: SLF001
    return rest


def _needs_map(how: _Field, values: list[Any], kinds: set[type]) -> bool:
    """Tells whether a column may hold anything to decode but integers and text."""
    if how.codec:
        return how.is_named and not kinds <= {bytes, str, int, type(None)}
    if kinds == {bytes}:
        return any(map(_SIGNATURE.match, values))
    return not kinds <= {str, int, type(None)} and any(map(_holds_files, values))


columnwise.register(Decode, Decode._columnwise)  # noqa: SLF001, RUF100 (the class is this module's own)
