"""From an encoded image to its pixels: as uint8 RGB, or as the values that the file stores.

JPEGs go to libjpeg-turbo through simplejpeg, and the rest to Pillow. Pillow misreads some TIFFs that have more than
8 bits, and rescales some depths, labels and palette indexes, so those take other ways.
"""

import functools
import io
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxshard._common import arguments, codecs
from jaxshard._common.codecs import Codec
from jaxshard._common.errors import Error, MissingExtra, require
from jaxshard._transforms import orientation
from jaxshard._transforms.orientation import AS_STORED, Orientation

MAX_PIXELS = 150_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000")  # None of them runs a program.
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
START = b"\xff\xd8"
_MARGIN = 32  # Rows in the tallest row of blocks. Colours are interpolated from the next one.
_SEQUENTIAL_MARKERS = (0xC0, 0xC1)
_TABLE_MARKERS = (0xC4, 0xDB, 0xFE, *range(0xE0, 0xF0))
_SCAN_MARKER = 0xDA
# Only a first complaint is reported, so this one says that all rows were sound, and that the file is whole.
_PASSED_OVER = "extraneous bytes before marker 0xd9"
_BITS, _EXTRA_SAMPLES = 258, 338  # TIFF tags.
_PREMULTIPLIED = (1,)  # As extra samples.
_MAX_VALUES = 4 * MAX_PIXELS
_PNG_BITS, _PNG_COLOUR_TYPE = 24, 25  # Offsets in the header.
_PNG_RGB = 2
_PNG_METADATA = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")
_ENCODED = bytes, bytearray, memoryview
_DARK = 64  # A deep image whose brightest pixel comes out below this is probably not a picture.
_USE_RAW = "js.Decode(raw=[field]) gives the stored values, to use as depths or labels, or to scale in a transform."
SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|II[*+]\0|MM\0[*+]|BM....\0\0\0\0|P[1-6f]\s+[\d#]"
    rb"|....ftypavi[fs]|\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    re.DOTALL,
)

Alpha = Literal["white", "drop"]


class Decoding(NamedTuple):
    """The user's choices of how a file becomes pixels."""

    upright: bool = True
    alpha: Alpha = "white"

    def check(self) -> None:
        arguments.flag("upright", self.upright)
        arguments.choice("alpha", self.alpha, ("white", "drop"))


DEFAULT = Decoding()


@functools.cache
def library(name: str) -> Any:
    """Returns a module of the `image` extra, imported on first use."""
    return require(name, "image", "Decoding and resizing images")


def is_struct(value: Any) -> bool:
    """Tells whether a value is a file as Hugging Face stores it: {"bytes": ..., "path": ...}."""
    return isinstance(value, Mapping) and "bytes" in value


def struct_bytes(struct: Mapping[str, Any]) -> Any:
    """Returns the bytes in a Hugging Face struct. Its path is never opened."""
    if struct["bytes"] is None and struct.get("path"):
        raise Error(
            f"The file has the path {struct['path']!r} but no bytes, and paths in the data are never opened. "
            "Write the data with its files embedded, or read the file in a transform."
        )
    if struct["bytes"] is None:
        raise Error("The file has neither bytes nor a path.")
    return struct["bytes"]


def is_tiff(data: bytes) -> bool:
    return data[:4] in _TIFF_SIGNATURES


def starts_as_image(value: Any) -> bool:
    """Tells whether a value is bytes with the signature of a known format."""
    return isinstance(value, bytes) and bool(SIGNATURE.match(value))


def is_image(value: Any) -> bool:
    """Tells whether a value is bytes with an image's whole header. A hash may have a mere signature by chance."""
    if not starts_as_image(value):
        return False
    try:
        return bool(_jpeg_size(value) or opened(value))
    except MissingExtra:
        raise
    except (Error, OSError, ValueError):
        return False


def _check_size(width: int, height: int) -> None:
    """Refuses a header that claims more pixels than is safe to decode."""
    if height * width > MAX_PIXELS:
        raise Error(f"The image has {width:,} by {height:,} pixels; the limit is {MAX_PIXELS:,}.")


def opened(data: bytes) -> Any:
    """Returns Pillow's image, of which only the header has been read."""
    pillow = library("PIL.Image")
    pillow.init()
    try:
        image = pillow.open(io.BytesIO(data), formats=[name for name in _FORMATS if name in pillow.OPEN])
    except pillow.DecompressionBombError:
        raise Error(f"The image has more than the limit of {MAX_PIXELS:,} pixels.") from None
    except pillow.UnidentifiedImageError:
        if is_tiff(data):
            raise Error(
                "The TIFF is damaged, or has a type or a number of channels that cannot become RGB. "
                "js.Decode(raw=[field]) gives the stored values of a sound one."
            ) from None
        raise Error(f"The bytes are not an image in a known format; they start {bytes(data[:8])!r}.") from None
    _check_size(*image.size)
    return image


def _height_offset(data: bytes) -> int | None:
    """Returns where the height is stored, if the image is one scan from top to bottom, with no restart markers."""
    at = 2
    frame = None
    while at + 10 <= len(data) and data[at] == 0xFF:
        marker = data[at + 1]
        if marker == _SCAN_MARKER:
            return frame + 5 if frame and data[at + 4] == data[frame + 9] else None  # It has all the components.
        if marker in _SEQUENTIAL_MARKERS:
            frame = at
        elif marker not in _TABLE_MARKERS:
            return None
        at += 2 + (data[at + 2] << 8 | data[at + 3])
    return None


def factor_for(stored: tuple[int, int], reduction: float) -> int:
    """Returns how many times smaller to decode a JPEG of this height and width, as far as `reduction` allows."""
    most = min(reduction, stored[0] / 8, stored[1] / 8)
    for factor in (8, 4, 2):
        if factor <= most:
            return factor
    return 1


def _decode_jpeg(data: bytes, stored: tuple[int, int], factor: int, bottom: int) -> np.ndarray:
    """Decodes at least the rows above `bottom`, made smaller by `factor`. Raises ValueError at any blemish.

    A reduced size saves the arithmetic, but most of the time goes on Huffman codes, which must be read from the top. So
    the decoder is also told that the image ends below the crop. The rows that it gives are those of a whole decoding.
    """
    height, width = stored
    rows = (-(-bottom // _MARGIN) + 1) * _MARGIN
    offset = _height_offset(data) if rows < height else None
    if offset:
        height = rows
        view = memoryview(data)
        data = b"".join([view[:offset], rows.to_bytes(2), view[offset + 2 :]])
    pixels = np.empty((-(-height // factor), -(-width // factor), 3), np.uint8)
    least = {"min_height": len(pixels), "min_width": pixels.shape[1]} if factor > 1 else {}
    try:
        library("simplejpeg").decode_jpeg(data, buffer=pixels, **least)
    except ValueError as error:
        if not offset or _PASSED_OVER not in str(error):
            raise
    return pixels


def turned(array: np.ndarray, turn: Orientation) -> np.ndarray:
    """Returns stored pixels upright, and contiguous if that changes them."""
    if turn == AS_STORED:
        return array
    if array.dtype != np.uint8 or array.shape[2:] != (3,):
        return np.ascontiguousarray(turn.upright(array))
    cv2 = library("cv2")  # NumPy would move each pixel's three bytes on their own.
    array = cv2.transpose(array) if turn.transposes else array
    if turn.flips_rows or turn.flips_columns:
        array = cv2.flip(array, -1 if turn.flips_rows and turn.flips_columns else int(turn.flips_columns))
    return array


def _tiff_values(data: bytes) -> tuple[np.ndarray, Orientation]:
    """Returns the first page as stored, and its orientation."""
    library("imagecodecs")  # tifffile needs it for LZW and other compressions.
    with library("tifffile").TiffFile(io.BytesIO(data)) as file:
        if not file.pages:
            raise Error("The TIFF has no pages, so it is damaged or cut short.")
        page = file.pages[0]
        _check_size(page.imagewidth, page.imagelength)
        if page.size > _MAX_VALUES:
            raise Error(f"The image has {page.size:,} values; the limit is {_MAX_VALUES:,}.")
        if page.dtype is None or not page.size:
            raise Error("The TIFF is damaged: its header gives no pixels of a known type.")
        for offset, length in zip(page.dataoffsets, page.databytecounts, strict=True):
            if offset + length > len(data):
                raise Error(f"The TIFF is truncated: it has {len(data):,} bytes, and needs {offset + length:,}.")
        values = page.asarray(maxworkers=1)
        turn = orientation.of_tags(page.tags.valueof(orientation.TAG), page.tags.valueof(orientation.XMP_TAG))
    if page.axes.startswith("S"):  # Each channel is stored as a plane of its own.
        values = np.moveaxis(values, 0, -1)
    return values.astype(np.uint8) if values.dtype == bool else values, turn


def values(data: bytes, upright: bool = True) -> np.ndarray:
    """Returns the stored values: rows by columns, and by channels if there are several, in the file's own type."""
    if is_tiff(data):
        array, turn = _tiff_values(data)
    else:
        image = opened(data)
        array = _values(image, data)
        turn = _orientation(image, data)
    return turned(array, turn) if upright else array


def _orientation(image: Any, data: bytes) -> Orientation:
    """Returns the orientation of any file but a TIFF."""
    if data.startswith(START):
        return orientation.of_jpeg(data)
    is_deep_png = image.format == "PNG" and data[_PNG_BITS] == 16 and image.mode in ("RGB", "RGBA")
    if is_deep_png and not any(chunk in data for chunk in _PNG_METADATA):  # Pillow would decode it again, to look.
        return AS_STORED
    return orientation.of_pillow(image)


def _values(image: Any, data: bytes) -> np.ndarray:
    if image.format == "PNG":
        return _png(image, data)
    if image.format == "PPM":
        return _netpbm(image)
    if image.format in ("AVIF", "JPEG2000"):
        raise _rescaled(f"an image in {image.format}")
    return _array(image)


def _rescaled(kind: str) -> Error:
    return Error(
        f"The stored values of {kind} cannot be read, since its decoder rescales them. "
        "Store it as PNG or TIFF, or decode it in a transform."
    )


def _array(image: Any) -> np.ndarray:
    """Returns Pillow's pixels, with 0 and 1 in place of Booleans."""
    array = np.array(image)
    return array.astype(np.uint8) if array.dtype == bool else array


def _png(image: Any, data: bytes) -> np.ndarray:
    bits = data[_PNG_BITS]
    if image.mode == "L":  # Pillow stretches 2 and 4 bits to 8.
        return _array(image) // (255 // (2**bits - 1))
    if bits == 16 and image.mode in ("RGB", "RGBA"):  # Pillow keeps only the upper 8 bits.
        array = library("imagecodecs").png_decode(data)
        # This decoder adds a channel if the file names a transparent colour.
        return array[:, :, :3] if data[_PNG_COLOUR_TYPE] == _PNG_RGB else array
    return _array(image)


def _netpbm(image: Any) -> np.ndarray:
    if image.mode == "F":
        return _array(image)
    if image.mode == "1":  # The file stores black as 1.
        return 1 - _array(image)
    # Pillow stretches the header's maximum to that of the type, and keeps it only among its decoder's arguments.
    dtype = np.uint16 if image.mode == "I" else np.uint8
    white = np.iinfo(dtype).max
    arguments = image.tile[0].args
    maximum = white if isinstance(arguments, str) else arguments[-1]
    if maximum > white:
        raise _rescaled("a colour PPM of more than 8 bits")
    return np.rint(_array(image) * (maximum / white)).astype(dtype)


def _white(values: np.ndarray) -> int:
    """Returns the value of white: 65,535 for integers other than uint8 and, as in Pillow, 255 for floats."""
    return 255 if values.dtype.kind == "f" or values.dtype == np.uint8 else 65535


def _eight_bits(values: np.ndarray) -> np.ndarray:
    """Returns a deeper image's values as uint8, or raises if that would leave no picture."""
    is_float = values.dtype.kind == "f"
    white = _white(values)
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
        raise Error(
            f"The image has {values.dtype.name} values up to {most:g}, so it would be nearly black as RGB, where "
            f"{white:,} is white. {_USE_RAW}"
        )
    return (values if is_float else values.astype(np.uint16) >> 8).astype(np.uint8)


def _rgb(values: np.ndarray, alpha: Alpha, premultiplied: bool = False) -> np.ndarray:
    """Returns uint8 RGB. Grey is repeated, and a second or a fourth channel is alpha."""
    values = values[:, :, None] if values.ndim == 2 else values
    channels = 3 if values.shape[2] >= 3 else 1
    has_alpha = alpha == "white" and values.shape[2] > channels
    is_transparent = has_alpha and bool(values[:, :, channels].min() < _white(values))
    values = values[:, :, : channels + is_transparent]
    if values.dtype != np.uint8:
        values = _eight_bits(values)
    if is_transparent and not premultiplied:
        return _on_white(library("PIL.Image").fromarray(values))
    if is_transparent:
        opacity = values[:, :, channels:]
        values = np.minimum(values[:, :, :channels], opacity) + (255 - opacity)
    return values if channels == 3 else np.repeat(values, 3, 2)


def _on_white(image: Any) -> np.ndarray:
    image = image.convert("RGBA")
    ground = library("PIL.Image").new("RGB", image.size, "white")
    ground.paste(image, mask=image)
    return np.array(ground)


def _from_array(array: np.ndarray, alpha: Alpha) -> np.ndarray:
    if array.dtype == np.uint8 and array.shape[2:] == (3,) and array.size:  # As an earlier transform leaves it.
        return array
    has_type = array.dtype.kind == "u" and array.itemsize <= 2
    has_shape = array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4)
    if not has_type or not has_shape or not array.size:
        raise Error(
            f"An image must be uint8 or uint16, height by width by channels, not {array.dtype}{list(array.shape)}."
        )
    return _rgb(array, alpha)


def _from_pillow(image: Any, alpha: Alpha) -> np.ndarray:
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip these.
        return _rgb(np.asarray(image), alpha)
    if alpha == "white" and image.has_transparency_data:
        return _on_white(image)
    if "transparency" in image.info:
        image = image.convert("RGBA")
    return np.array(image.convert("RGB"))


def _from_bytes(data: bytes, alpha: Alpha) -> tuple[np.ndarray, Orientation]:
    """Returns the stored pixels and their orientation. Pillow decodes them, unless it would misread a deep image."""
    image = opened(data)
    if image.format == "TIFF":
        if max(image.tag_v2.get(_BITS, (1,))) <= 8 or image.mode == "CMYK":
            turn = orientation.of_pillow(image)
            return turned(_from_pillow(image, alpha), turn.inverse()), turn  # Pillow turns it upright as it loads it.
        array, turn = _tiff_values(data)
        premultiplied = image.tag_v2.get(_EXTRA_SAMPLES, ())[:1] == _PREMULTIPLIED
        return _rgb(array, alpha if image.has_transparency_data else "drop", premultiplied), turn  # It may be infrared.
    if image.format == "PNG" and data[_PNG_BITS] == 16:
        pixels = _rgb(_with_colour_key(_png(image, data), image.info.get("transparency")), alpha)
    elif image.format == "PPM" and image.mode == "I":  # Pillow holds its 16 bits in 32.
        pixels = _rgb(np.asarray(image).astype(np.uint16), alpha)
    else:
        pixels = _from_pillow(image, alpha)
    return pixels, _orientation(image, data)


def _with_colour_key(array: np.ndarray, transparent: Any) -> np.ndarray:
    """Adds alpha to a 16-bit PNG that names a transparent colour."""
    if transparent is None:
        return array
    opaque = (np.atleast_3d(array) != transparent).any(2)
    return np.dstack([array, opaque * np.uint16(65535)])


def _jpeg_size(data: Any) -> tuple[int, int] | None:
    """Returns the height and width, if this is a JPEG that simplejpeg can turn into RGB."""
    if data[:2] != START:
        return None
    try:
        height, width, colours, _ = library("simplejpeg").decode_jpeg_header(data)
    except (ValueError, KeyError):
        return None
    return None if colours in ("CMYK", "YCCK") else (height, width)


def _from_decoded(value: Any, alpha: Alpha) -> tuple[np.ndarray, Orientation]:
    """Returns the RGB pixels and the orientation of an array, or of an image of Pillow's."""
    if value is None:
        raise Error("The image is None.")
    if not hasattr(value, "convert"):
        return _from_array(np.asarray(value), alpha), AS_STORED
    return _from_pillow(value, alpha), orientation.of_pillow(value)


class Picture:
    """An image whose upright `size` is known, as its height and width. A JPEG is decoded only on request."""

    def __init__(self, value: Any, decoding: Decoding = DEFAULT) -> None:
        if type(value) not in (bytes, np.ndarray) and is_struct(value):
            value = struct_bytes(value)
        self._alpha = decoding.alpha
        self._value: Any = bytes(value) if isinstance(value, _ENCODED) else value
        if not isinstance(self._value, bytes):
            self._value, turn = _from_decoded(value, self._alpha)
            self.stored_size = self._value.shape[:2]
        elif jpeg_size := _jpeg_size(self._value):
            _check_size(jpeg_size[1], jpeg_size[0])
            turn = orientation.of_jpeg(self._value)
            self.stored_size = jpeg_size
        else:
            self._value, turn = _from_bytes(self._value, self._alpha)
            self.stored_size = self._value.shape[:2]
        self.orientation = turn if decoding.upright else AS_STORED
        self.size = self.orientation.size(self.stored_size)

    def pixels(self, reduction: float = 1, bottom: int | None = None) -> tuple[np.ndarray, int]:
        """Returns the pixels as stored, and by how much they were reduced: a JPEG by 2, 4 or 8, if `reduction` allows.

        Rows from `bottom` on may be left out.
        """
        if isinstance(self._value, np.ndarray):
            return self._value, 1
        factor = factor_for(self.stored_size, reduction)
        try:
            return _decode_jpeg(self._value, self.stored_size, factor, bottom or self.stored_size[0]), factor
        except ValueError:  # That decoder refuses any blemish. Pillow tells the harmless ones from lost data.
            pass
        return _from_bytes(self._value, self._alpha)[0], 1

    def upright(self) -> np.ndarray:
        """Returns all the pixels, upright."""
        return turned(self.pixels()[0], self.orientation)


def image(data: bytes, decoding: Decoding = DEFAULT) -> np.ndarray:
    """Decodes an image to uint8 RGB."""
    return Picture(data, decoding).upright()


def codec(field: str, images: Codec = image) -> Codec | None:
    """Returns the function that decodes a field's bytes, or None if its extension is not known."""
    return codecs.codec(field, images)


def raw_codec(field: str, upright: bool) -> Codec:
    """Returns a codec that gives an image's stored values, and takes an unknown extension for an image's."""
    read = functools.partial(values, upright=upright)
    return codecs.codec(field, read, read) or read
