"""Encoded images and arrays as uint8 RGB. JPEGs go to libjpeg-turbo through simplejpeg, and the rest to Pillow."""

from typing import Any

import numpy as np

from jaxshard._codecs import jpeg, stored, tiff
from jaxshard._codecs.opening import check_size, is_struct, library, opened, struct_bytes
from jaxshard._errors import Error, advise

_ENCODED = bytes, bytearray, memoryview
_DARK = 64  # A deep image whose brightest pixel comes out below this is probably not a picture.
_USE_RAW = "If it holds depths, labels or measurements, js.Decode(raw=[field]) gives the stored values."


def _eight_bits(values: np.ndarray) -> np.ndarray:
    """A deeper image's values as uint8. White is 65,535 for integers and, as in Pillow, 255 for floats."""
    is_float = values.dtype.kind == "f"
    white = 255 if is_float else 65535
    least, most = values.min().item(), values.max().item()
    brightest = most if is_float else most >> 8
    # Only 16 unsigned bits have a range that the format defines. For other types it is a guess, which may be wrong.
    guessed = values.dtype.kind != "u" or values.itemsize > 2
    in_range = least >= 0 and most <= white  # False for NaN.
    if guessed and (not in_range or (most > 0 and brightest <= 1)):
        raise Error(
            f"The image has {values.dtype.name} values from {least:g} to {most:g}, which 8-bit RGB would lose: "
            f"it takes 0 as black and {white:,} as white. {_USE_RAW}"
        )
    if most > 0 and brightest < _DARK:
        # The text is the same for each record, so that Python shows it once.
        advise(f"An image of {values.dtype.name} values is nearly black as RGB, where {white:,} is white. {_USE_RAW}")
    return (values if is_float else values.astype(np.uint16) >> 8).astype(np.uint8)


def _rgb(values: np.ndarray) -> np.ndarray:
    """Grey is repeated, and alpha is dropped."""
    values = values[:, :, None] if values.ndim == 2 else values
    colours = values[:, :, :3] if values.shape[2] >= 3 else values[:, :, :1]
    if colours.dtype != np.uint8:
        colours = _eight_bits(colours)
    return colours if colours.shape[2] == 3 else np.repeat(colours, 3, 2)


def _from_array(array: np.ndarray) -> np.ndarray:
    if array.dtype == np.uint8 and array.shape[2:] == (3,) and array.size:  # As an earlier transform leaves it.
        return array
    has_type = array.dtype.kind == "u" and array.itemsize <= 2
    has_shape = array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4)
    if not has_type or not has_shape or not array.size:
        raise Error(
            f"An image must be uint8 or uint16, height by width by channels, not {array.dtype}{list(array.shape)}."
        )
    return _rgb(array)


def _from_pillow(image: Any) -> np.ndarray:
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip these.
        return _rgb(np.asarray(image))
    if "transparency" in image.info:
        image = image.convert("RGBA")
    return np.array(image.convert("RGB"))


def _from_bytes(data: bytes) -> np.ndarray:
    """Decodes with Pillow, unless that would lose or misread a deep image's bits."""
    image = opened(data)
    if image.format == "TIFF":
        if tiff.bits(image) > 8 and image.mode != "CMYK":
            return _rgb(tiff.stored_values(data))
        return _from_pillow(tiff.unturned(image))
    if image.format == "PNG" and stored.png_bits(data) == 16:
        return _rgb(stored.values(data))
    if image.format == "PPM" and image.mode == "I":  # Pillow holds its 16 bits in 32.
        return _rgb(np.asarray(image).astype(np.uint16))
    return _from_pillow(image)


def _jpeg_size(data: Any) -> tuple[int, int] | None:
    """The height and width, if this is a JPEG that simplejpeg can turn into RGB."""
    if data[:2] != jpeg.START:
        return None
    try:
        height, width, colours, _ = library("simplejpeg").decode_jpeg_header(data)
    except (ValueError, KeyError):
        return None
    return None if colours in ("CMYK", "YCCK") else (height, width)


def _pillow_size(data: Any) -> tuple[int, int]:
    """The height and width."""
    image = opened(data)
    width, height = tiff.size(image) if image.format == "TIFF" else image.size
    return height, width


def _from_decoded(value: Any) -> np.ndarray:
    """Of an array, or an image of Pillow's."""
    if value is None:
        raise Error("The image is None.")
    return _from_pillow(value) if hasattr(value, "convert") else _from_array(np.asarray(value))


class Picture:
    """An image whose `size` is known, as its height and width, and whose pixels are decoded on request."""

    def __init__(self, value: Any) -> None:
        if type(value) not in (bytes, np.ndarray) and is_struct(value):
            value = struct_bytes(value)
        if isinstance(value, _ENCODED):
            self._value: Any = value
            jpeg_size = _jpeg_size(value)
            self._is_jpeg = jpeg_size is not None
            self.size = jpeg_size or _pillow_size(value)
            check_size(self.size[1], self.size[0])
        else:
            self._value = _from_decoded(value)
            self._is_jpeg = False
            self.size = self._value.shape[:2]

    def pixels(self, reduction: float = 1, bottom: int | None = None) -> tuple[np.ndarray, int]:
        """The pixels, and by how much they were made smaller: a JPEG by 2, 4 or 8, as far as `reduction` allows.

        Rows from `bottom` on may be left out.
        """
        if isinstance(self._value, np.ndarray):
            return self._value, 1
        if self._is_jpeg:
            factor = jpeg.factor_for(self.size, reduction)
            try:
                return jpeg.decode(self._value, self.size, factor, bottom or self.size[0]), factor
            except ValueError:  # That decoder refuses any blemish. Pillow tells the harmless ones from lost data.
                pass
        return _from_bytes(self._value), 1
