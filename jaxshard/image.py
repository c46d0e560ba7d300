"""Image transforms. Each takes a field of encoded bytes or an array, and leaves uint8 RGB, rows by columns by 3.

A JPEG is decoded at a half, a quarter or an eighth of its size where that still has the pixels that the output needs.
Pixels are taken as stored: EXIF orientation is not applied. Alpha is dropped. Resizing is bilinear; `antialias=True`
makes it Pillow's, which is slower.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import grain
import numpy as np

from jaxshard import _arguments
from jaxshard._codecs.opening import library
from jaxshard._codecs.pixels import Picture
from jaxshard._errors import Error, unknown
from jaxshard._transforms.frames import each_frame

__all__ = ["CenterCrop", "RandomFlip", "RandomResizedCrop", "Resize"]

_Size = int | tuple[int, int]
_Record = Mapping[str, Any]
_MAX_SIDE = 1 << 15


def _pair(size: Any) -> tuple[int, int]:
    sides = size if isinstance(size, tuple | list) and len(size) == 2 else (size, size)
    height, width = (_arguments.whole("An image's size, or its height and width,", n, 1, _MAX_SIDE) for n in sides)
    return height, width


def _check_range(name: str, bounds: Any, most: float) -> None:
    if np.shape(bounds) != (2,) or not 0 < bounds[0] <= bounds[1] <= most:
        raise Error(f"{name} must be (least, most), above 0 and at most {most:g}, not {bounds!r}.")


def _picture(record: _Record, field: str) -> Picture:
    if field not in record:
        raise Error(unknown("field", field, record))
    return Picture(record[field])


def _resized(picture: Picture, box: tuple[float, ...], size: tuple[int, int], antialias: bool) -> np.ndarray:
    """The box (top, left, height, width) of a picture, at a new size."""
    top, left, height, width = box
    reduction = min(height / size[0], width / size[1])
    pixels, factor = picture.pixels(reduction, math.ceil(top + height))
    top, left, bottom, right = (edge / factor for edge in (top, left, top + height, left + width))
    if not antialias:  # OpenCV takes whole pixels only.
        y = min(round(top), len(pixels) - 1)
        x = min(round(left), pixels.shape[1] - 1)
        pixels = pixels[y : max(round(bottom), y + 1), x : max(round(right), x + 1)]
        return np.asarray(library("cv2").resize(pixels, size[::-1]))
    y, x = int(top), int(left)
    pixels = pixels[y : math.ceil(bottom), x : math.ceil(right)]
    pillow = library("PIL.Image")
    inner = left - x, top - y, min(right - x, pixels.shape[1]), min(bottom - y, pixels.shape[0])
    return np.array(pillow.fromarray(pixels).resize(size[::-1], pillow.Resampling.BILINEAR, inner))


@dataclasses.dataclass(frozen=True)
class _OfField:
    field: str

    def __post_init__(self) -> None:
        if not isinstance(self.field, str):
            raise Error(f"{type(self).__name__} takes the field's name first, as in 'jpg', not {self.field!r}.")
        for name in ("size", "scale", "ratio"):
            if hasattr(self, name):
                object.__setattr__(self, name, _arguments.listed(getattr(self, name)))
        _pair(getattr(self, "size", 1))
        for name in ("simplejpeg", "cv2", "PIL.Image"):
            library(name)


@dataclasses.dataclass(frozen=True)
class RandomResizedCrop(_OfField, grain.transforms.RandomMap):
    """Cuts a random box out of the image and resizes it. In a loader, the box depends on the seed, epoch and record.

    Args:
        field: The field that holds the image.
        size: The result's (height, width), or one number for a square.
        scale: The least and the most of the image's area that the box covers.
        ratio: The least and the most of the box's width over its height.
        antialias: Whether to resize as Pillow does, which is slower.

    Example:
        >>> source = js.ArraySource({"image": np.zeros((2, 48, 64, 3), np.uint8)})
        >>> loader = js.Loader(source, batch_size=2, transforms=[js.image.RandomResizedCrop("image", 32)])
        >>> [batch["image"].shape for batch in loader]
        [(2, 32, 32, 3)]
    """

    size: _Size
    _: dataclasses.KW_ONLY
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    antialias: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_range("scale", self.scale, 1)
        _check_range("ratio", self.ratio, _MAX_SIDE)

    def _box(self, height: int, width: int, rng: np.random.Generator) -> tuple[int, int, int, int]:
        for _ in range(10):
            area_draw, ratio_draw, y, x = rng.random(4).tolist()
            area = height * width * (self.scale[0] + area_draw * (self.scale[1] - self.scale[0]))
            ratio = self.ratio[0] * (self.ratio[1] / self.ratio[0]) ** ratio_draw
            h = round(math.sqrt(area / ratio))
            w = round(math.sqrt(area * ratio))
            if 0 < h <= height and 0 < w <= width:
                return int(y * (height - h + 1)), int(x * (width - w + 1)), h, w
        # No draw fitted, so take the largest central box whose ratio is allowed.
        h = min(height, max(round(width / self.ratio[0]), 1))
        w = min(width, max(round(height * self.ratio[1]), 1))
        return (height - h) // 2, (width - w) // 2, h, w

    @each_frame
    def random_map(self, record: _Record, rng: np.random.Generator) -> dict[str, Any]:
        """A copy of the record with its image cropped. The same generator state gives the same crop.

        Args:
            record: A dict that has the field.
            rng: Where the box is drawn from.

        Example:
            >>> record = {"image": np.zeros((48, 64, 3), np.uint8)}
            >>> js.image.RandomResizedCrop("image", 32).random_map(record, np.random.default_rng(0))["image"].shape
            (32, 32, 3)
        """
        picture = _picture(record, self.field)
        box = self._box(picture.height, picture.width, rng)
        return {**record, self.field: _resized(picture, box, _pair(self.size), self.antialias)}


@dataclasses.dataclass(frozen=True)
class Resize(_OfField, grain.transforms.Map):
    """Resizes the whole image, cutting nothing off.

    Args:
        field: The field that holds the image.
        size: The result's (height, width); or one number for the shorter side, which keeps the proportions.
        antialias: Whether to resize as Pillow does, which is slower.

    Example:
        >>> source = js.ArraySource({"image": np.zeros((2, 48, 64, 3), np.uint8)})
        >>> loader = js.Loader(source, batch_size=2, transforms=[js.image.Resize("image", (16, 20))])
        >>> [batch["image"].shape for batch in loader]
        [(2, 16, 20, 3)]
    """

    size: _Size
    _: dataclasses.KW_ONLY
    antialias: bool = False

    @each_frame
    def map(self, record: _Record) -> dict[str, Any]:
        """A copy of the record with its image resized.

        Args:
            record: A dict that has the field.

        Example:
            >>> js.image.Resize("image", 24).map({"image": np.zeros((48, 64), np.uint8)})["image"].shape
            (24, 32, 3)
        """
        picture = _picture(record, self.field)
        size = _pair(self.size)
        sides = picture.height, picture.width
        if not isinstance(self.size, tuple | list):
            size = _pair([self.size * side // min(sides) for side in sides])
        return {**record, self.field: _resized(picture, (0, 0, *sides), size, self.antialias)}


@dataclasses.dataclass(frozen=True)
class CenterCrop(_OfField, grain.transforms.Map):
    """Cuts out the middle of the image, with black around one that is too small.

    Args:
        field: The field that holds the image.
        size: The result's (height, width), or one number for a square.
        resize: First brings the shorter side to this length, in the same step, as evaluation on ImageNet does.
        antialias: Whether to resize as Pillow does, which is slower.

    Example:
        >>> source = js.ArraySource({"image": np.zeros((2, 375, 500, 3), np.uint8)})
        >>> loader = js.Loader(source, batch_size=2, transforms=[js.image.CenterCrop("image", 224, resize=256)])
        >>> [batch["image"].shape for batch in loader]
        [(2, 224, 224, 3)]
    """

    size: _Size
    _: dataclasses.KW_ONLY
    resize: int | None = None
    antialias: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.resize is not None:
            _arguments.whole("resize", self.resize, max(_pair(self.size)), _MAX_SIDE)

    @each_frame
    def map(self, record: _Record) -> dict[str, Any]:
        """A copy of the record with its image cropped.

        Args:
            record: A dict that has the field.

        Example:
            >>> record = {"image": np.arange(16, dtype=np.uint8).reshape(4, 4)}
            >>> js.image.CenterCrop("image", 2).map(record)["image"][:, :, 0].tolist()
            [[5, 6], [9, 10]]
        """
        picture = _picture(record, self.field)
        height, width = _pair(self.size)
        if self.resize is not None:
            h, w = (side * min(picture.height, picture.width) / self.resize for side in (height, width))
            box = (picture.height - h) / 2, (picture.width - w) / 2, h, w
            return {**record, self.field: _resized(picture, box, (height, width), self.antialias)}
        h, w = min(height, picture.height), min(width, picture.width)
        top, left = (picture.height - h) // 2, (picture.width - w) // 2  # The crop's corner in the picture.
        y, x = (height - h) // 2, (width - w) // 2  # Its corner in the result.
        pixels, _ = picture.pixels(1, top + h)
        out = np.zeros((height, width, 3), np.uint8)
        out[y : y + h, x : x + w] = pixels[top : top + h, left : left + w]
        return {**record, self.field: out}


@dataclasses.dataclass(frozen=True)
class RandomFlip(_OfField, grain.transforms.RandomMap):
    """Swaps left and right at random. In a loader, the choice depends on the seed, epoch and record.

    Args:
        field: The field that holds the image.
        probability: The chance of a swap, from 0 to 1.

    Example:
        >>> source = js.ArraySource({"image": np.zeros((2, 8, 8, 3), np.uint8)})
        >>> loader = js.Loader(source, batch_size=2, transforms=[js.image.RandomFlip("image")])
        >>> [batch["image"].shape for batch in loader]
        [(2, 8, 8, 3)]
    """

    probability: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.probability, int | float) or not 0 <= self.probability <= 1:
            raise Error(f"probability must be from 0 to 1, not {self.probability!r}.")

    @each_frame
    def random_map(self, record: _Record, rng: np.random.Generator) -> dict[str, Any]:
        """A copy of the record with its image decoded, and perhaps flipped.

        Args:
            record: A dict that has the field.
            rng: Where the choice is drawn from.

        Example:
            >>> record = {"image": np.array([[1, 2, 3]], np.uint8)}
            >>> js.image.RandomFlip("image", 1).random_map(record, np.random.default_rng(0))["image"][0, :, 0].tolist()
            [3, 2, 1]
        """
        pixels, _ = _picture(record, self.field).pixels()
        if rng.random() < self.probability:
            pixels = library("cv2").flip(pixels, 1)
        return {**record, self.field: pixels}
