"""An image's bytes and its header, before any pixel is decoded."""

import functools
import io
from collections.abc import Mapping
from typing import Any

from jaxshard._errors import Error, require

MAX_PIXELS = 150_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000")  # None of them runs a program.
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


@functools.cache
def library(name: str) -> Any:
    """A module of the `image` extra, imported on first use."""
    return require(name, "image", "Decoding and resizing images")


def is_struct(value: Any) -> bool:
    """Whether a value is a file as Hugging Face stores it: {"bytes": ..., "path": ...}."""
    return isinstance(value, Mapping) and "bytes" in value


def struct_bytes(struct: Mapping[str, Any]) -> Any:
    """The bytes in a Hugging Face struct. Its path is never opened."""
    if struct["bytes"] is None and struct.get("path"):
        raise Error(
            f"The image has the path {struct['path']!r} but no bytes, and paths in the data are never opened. "
            "Write the data with its images embedded, or read the file in a transform."
        )
    if struct["bytes"] is None:
        raise Error("The image has neither bytes nor a path.")
    return struct["bytes"]


def is_tiff(data: bytes) -> bool:
    return data[:4] in _TIFF_SIGNATURES


def check_size(width: int, height: int) -> None:
    """Refuses a header that claims more pixels than is safe to decode."""
    if height * width > MAX_PIXELS:
        raise Error(f"The image has {width:,} by {height:,} pixels; the limit is {MAX_PIXELS:,}.")


def opened(data: bytes) -> Any:
    """Pillow's image, of which only the header has been read."""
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
    check_size(*image.size)
    return image
