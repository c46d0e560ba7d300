"""The values that an image file stores, such as depths, labels and palette indexes. Pillow would rescale some."""

from typing import Any

import numpy as np

from jaxshard._codecs import tiff
from jaxshard._codecs.opening import is_tiff, library, opened
from jaxshard._errors import Error

_PNG_BITS, _PNG_COLOUR_TYPE = 24, 25  # Offsets in the header.
_PNG_RGB = 2


def png_bits(data: bytes) -> int:
    """The bits in a channel of a PNG."""
    return data[_PNG_BITS]


def values(data: bytes) -> np.ndarray:
    """Rows by columns, and by channels if there are several, in the file's own type."""
    if is_tiff(data):
        return tiff.stored_values(data)
    image = opened(data)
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
    """Pillow's pixels, with 0 and 1 in place of Booleans."""
    array = np.array(image)
    return array.astype(np.uint8) if array.dtype == bool else array


def _png(image: Any, data: bytes) -> np.ndarray:
    bits = png_bits(data)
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
