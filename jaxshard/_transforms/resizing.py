"""A box of a picture at a new size: bilinear or bicubic for its pixels, and by nearest pixel for its label maps.

A `Box` is in a file's pixels. A `Region` is where a box lies in the decoded ones, of which a JPEG may have fewer.
Both give edges, so pixel `i` reaches from `i` to `i + 1`, and its centre is at `i + 0.5`.
"""

import math
from typing import Literal, NamedTuple

import numpy as np

from jaxshard._transforms.orientation import Box, Size
from jaxshard._transforms.pixels import library

Interpolation = Literal["bilinear", "bicubic"]


class Region(NamedTuple):
    """A box in the decoded pixels."""

    factor: int  # The stored pixels along the side of a decoded one.
    top: float
    left: float
    bottom: float
    right: float

    @property
    def box(self) -> Box:
        """Returns the stored pixels that it covers."""
        factor, top, left, bottom, right = self
        return top * factor, left * factor, (bottom - top) * factor, (right - left) * factor


def reduction(box: Box, size: Size) -> float:
    """Returns how many times smaller the picture could be, and still have the pixels that the result needs."""
    return min(box[2] / size[0], box[3] / size[1])


def region_of(box: Box, stored: Size, factor: int, antialias: bool) -> Region:
    """Returns where a box lies once the picture has been decoded `factor` times smaller than it is stored."""
    top, left, height, width = box
    if factor == 1 and type(top) is int:  # A box of whole pixels is its own region.
        return Region(1, top, left, top + height, left + width)
    top, bottom = _edges(top, height, stored[0], factor, antialias)
    left, right = _edges(left, width, stored[1], factor, antialias)
    return Region(factor, top, left, bottom, right)


def _edges(start: float, length: float, side: int, factor: int, antialias: bool) -> tuple[float, float]:
    """Returns where the region starts and stops along one axis of `side` stored pixels."""
    decoded = -(-side // factor)
    stop = (start + length) / factor
    start /= factor
    if not antialias:  # OpenCV takes whole pixels only.
        start = min(round(start), decoded - 1)
        stop = max(round(stop), start + 1)
    return start, min(stop, decoded)


def resized(pixels: np.ndarray, region: Region, size: Size, antialias: bool, bicubic: bool = False) -> np.ndarray:
    """Returns the region of the pixels, at a new size. OpenCV resizes it or, with `antialias`, Pillow."""
    _, top, left, bottom, right = region
    y = int(top)
    x = int(left)
    pixels = pixels[y : math.ceil(bottom), x : math.ceil(right)]
    if not antialias:
        cv2 = library("cv2")
        return np.asarray(
            cv2.resize(pixels, size[::-1], interpolation=cv2.INTER_CUBIC if bicubic else cv2.INTER_LINEAR)
        )
    pillow = library("PIL.Image")
    inner = left - x, top - y, right - x, bottom - y
    kind = pillow.Resampling.BICUBIC if bicubic else pillow.Resampling.BILINEAR
    return np.array(pillow.fromarray(pixels).resize(size[::-1], kind, inner))


def nearest(values: np.ndarray, box: Box, size: Size) -> np.ndarray:
    """Returns the value under the centre of each pixel, when a box is brought to this size."""
    top, left, height, width = box
    # The last pixel of a reduced JPEG may reach past the stored ones.
    rows = values.take(_under_centres(top, height, size[0]), 0, mode="clip")
    return rows.take(_under_centres(left, width, size[1]), 1, mode="clip")


def _under_centres(start: float, length: float, count: int) -> np.ndarray:
    return (start + (np.arange(count) + 0.5) * length / count).astype(np.intp)
