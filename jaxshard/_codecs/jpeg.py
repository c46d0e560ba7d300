"""Decoding no more of a JPEG than a crop needs, with libjpeg-turbo through simplejpeg.

A reduced size saves the arithmetic, but most of the time goes on Huffman codes, which must be read from the top. So
the decoder is also told that the image ends below the crop. The rows that it gives are those of a whole decoding.
"""

import numpy as np

from jaxshard._codecs.opening import library

START = b"\xff\xd8"
_MARGIN = 32  # Rows in the tallest row of blocks. Colours are interpolated from the next one.
_SEQUENTIAL_MARKERS = (0xC0, 0xC1)
_TABLE_MARKERS = (0xC4, 0xDB, 0xFE, *range(0xE0, 0xF0))
_SCAN_MARKER = 0xDA
# Only a first complaint is reported, so this one says that all rows were sound, and that the file is whole.
_PASSED_OVER = "extraneous bytes before marker 0xd9"


def _height_offset(data: bytes) -> int | None:
    """Where the height is stored, if the image is one scan from top to bottom, with no restart markers."""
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
    """How many times smaller to decode a JPEG of this height and width, as far as `reduction` allows."""
    most = min(reduction, stored[0] / 8, stored[1] / 8)
    for factor in (8, 4, 2):
        if factor <= most:
            return factor
    return 1


def decode(data: bytes, stored: tuple[int, int], factor: int, bottom: int) -> np.ndarray:
    """At least the rows above `bottom`, made smaller by `factor`. Raises ValueError at any blemish."""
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
