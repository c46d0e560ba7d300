"""Image transforms. Each takes a field of encoded bytes or an array, and leaves uint8 RGB, rows by columns by 3.

- An image is turned upright by its EXIF or XMP orientation, and put on white where it is transparent. An array's
  second or fourth channel is alpha. Give `upright=` and `alpha=` to the first transform that gets the file.
- Grey, palette, CMYK and deeper images become 8-bit RGB. White is 65,535 for deeper integers and 255 for floats. One
  that would be clipped, or darker than a quarter of white, is an error unless it is all zeros.
- With bilinear, a JPEG is decoded at a half, a quarter or an eighth of its size where that has the pixels that the
  output needs. With bicubic it is decoded whole, so the pixels are Pillow's.
- A field may hold a list of images, a clip or a window, or be a pattern such as "*.jpg". An array with three axes is
  one image, unless it has over 4 along the last and a window's `FIELD_mask` beside it.
- A label map in `masks=` lies on the upright picture, and its file is turned by its own orientation. It keeps its type
  and any further axes, and changes no draws. Several images take one label map each, or one for all.
- The random draws never change. The last bit of a pixel may, with the version of a codec library.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import grain
import numpy as np

from jaxshard._common import arguments
from jaxshard._common.errors import Error, unknown
from jaxshard._transforms import resizing
from jaxshard._transforms.frames import each_frame, label_maps
from jaxshard._transforms.orientation import Box, Size
from jaxshard._transforms.pixels import Alpha, Decoding, Picture, library, turned
from jaxshard._transforms.resizing import Interpolation

__all__ = ["CenterCrop", "RandomFlip", "RandomResizedCrop", "Resize"]

_Size = int | tuple[int, int]
_Record = Mapping[str, Any]
_Crop: TypeAlias = "Resize | CenterCrop | RandomResizedCrop"
_MAX_SIDE = 1 << 15
_BOX_ATTEMPTS = 10


def _pair(size: Any) -> Size:
    """Returns a size as its height and width."""
    sides = size if isinstance(size, tuple | list) and len(size) == 2 else (size, size)
    name = "An image's size, or its height and width,"
    height, width = (arguments.whole(name, side, 1, _MAX_SIDE) for side in sides)
    return height, width


def _check_range(name: str, bounds: Any, most: float) -> None:
    if np.shape(bounds) != (2,) or not 0 < bounds[0] <= bounds[1] <= most:
        raise Error(f"{name} must be (least, most), above 0 and at most {most:g}, not {bounds!r}.")


def _opened(transform: "_Crop | RandomFlip", record: _Record) -> tuple[Picture, dict[str, np.ndarray]]:
    """Returns a transform's image, and its label maps."""
    if transform.field not in record:
        raise Error(unknown("field", transform.field, record))
    picture = Picture(record[transform.field], Decoding(transform.upright, transform.alpha))
    return picture, label_maps(record, transform.masks, picture.size, transform.upright)


def _cropped(crop: _Crop, record: _Record, rng: Any = None) -> dict[str, Any]:
    """Returns the image and its label maps, with the transform's box cut out and resized.

    The box is drawn on the upright picture but cut from the stored one, so that only the result need be turned.
    """
    picture, maps = _opened(crop, record)
    turn = picture.orientation
    box, size = crop._box_and_size(*picture.size, rng)  # noqa: SLF001
    top, _, height, _ = stored_box = turn.stored_box(box, picture.size)
    bicubic = crop.interpolation == "bicubic"  # It is chosen to match others' pixels, which come from the whole JPEG.
    pixels, factor = picture.pixels(1 if bicubic else resizing.reduction(box, size), bottom=math.ceil(top + height))
    region = resizing.region_of(stored_box, picture.stored_size, factor, crop.antialias)
    if maps:
        shown = box if crop.antialias else turn.upright_box(region.box, picture.stored_size)
        maps = {field: resizing.nearest(values, shown, size) for field, values in maps.items()}
    pixels = resizing.resized(pixels, region, turn.size(size), crop.antialias, bicubic)
    return {crop.field: turned(pixels, turn), **maps}


def sides(crop: _Crop) -> Size:
    """Returns a transform's `size` as a height and a width."""
    return crop._sides  # noqa: SLF001 (the classes are this module's own)


def _padded(array: np.ndarray, size: Size) -> np.ndarray:
    """Returns the array in the middle of zeros."""
    height, width = array.shape[:2]
    if (height, width) == size:
        return array
    top = (size[0] - height) // 2
    left = (size[1] - width) // 2
    out = np.zeros((*size, *array.shape[2:]), array.dtype)
    out[top : top + height, left : left + width] = array
    return out


@dataclasses.dataclass(frozen=True)
class _OfField:
    """Checks the arguments that the transforms share. They are declared by the subclasses, which set their order."""

    field: str

    def __post_init__(self) -> None:
        if not isinstance(self.field, str):
            raise Error(f"{type(self).__name__} takes the field's name first, as in 'jpg', not {self.field!r}.")
        for name in ("size", "scale", "ratio"):
            if hasattr(self, name):
                object.__setattr__(self, name, arguments.listed(getattr(self, name)))
        _pair(getattr(self, "size", 1))
        arguments.choice("interpolation", getattr(self, "interpolation", "bilinear"), ("bilinear", "bicubic"))
        masks = arguments.names("masks", getattr(self, "masks", ()))
        if self.field in masks:
            raise Error(f"masks names {self.field!r}, which is the image itself. Name only the fields that go with it.")
        object.__setattr__(self, "masks", masks)
        Decoding(getattr(self, "upright", True), getattr(self, "alpha", "white")).check()
        for name in ("simplejpeg", "cv2", "PIL.Image"):  # So that a missing one is reported before any record is read.
            library(name)

    @functools.cached_property
    def _sides(self) -> Size:
        return _pair(getattr(self, "size", 1))

    @property
    def _fixed_size(self) -> Size | None:
        """Returns the size of every result, or None if it depends on the picture."""
        return self._sides if hasattr(self, "size") else None


@dataclasses.dataclass(frozen=True)
class RandomResizedCrop(_OfField, grain.transforms.RandomMap):
    """Cuts a random box out of the image and resizes it. In a loader, the box depends on the seed, epoch and record.

    Args:
        field: The field that holds the image or images, or a pattern of fields.
        size: The result's (height, width), or one number for a square.
        scale: The least and the most of the image's area that the box covers.
        ratio: The least and the most of the box's width over its height.
        interpolation: `"bilinear"`, or `"bicubic"`, which CLIP's weights expect.
        antialias: Whether to smooth an image that shrinks, as Pillow does. False resizes as OpenCV does.
        masks: Fields that get the same crop, by nearest pixel and with their values kept, such as class numbers.
        upright: Whether to apply EXIF orientation. False takes the pixels as they are stored.
        alpha: `"white"` puts a transparent image on white. `"drop"` ignores its alpha.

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
    interpolation: Interpolation = "bilinear"
    antialias: bool = True
    masks: Iterable[str] = ()
    upright: bool = True
    alpha: Alpha = "white"

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_range("scale", self.scale, 1)
        _check_range("ratio", self.ratio, _MAX_SIDE)

    def _box(self, height: int, width: int, rng: np.random.Generator) -> tuple[int, int, int, int]:
        """Draws a box's top, left, height and width. Released crops depend on these draws, which the kernel repeats."""
        for _ in range(_BOX_ATTEMPTS):
            area_draw, ratio_draw, top_draw, left_draw = rng.random(4).tolist()
            area = height * width * (self.scale[0] + area_draw * (self.scale[1] - self.scale[0]))
            ratio = self.ratio[0] * (self.ratio[1] / self.ratio[0]) ** ratio_draw
            rows = round(math.sqrt(area / ratio))
            columns = round(math.sqrt(area * ratio))
            if 0 < rows <= height and 0 < columns <= width:
                return int(top_draw * (height - rows + 1)), int(left_draw * (width - columns + 1)), rows, columns
        # No draw fitted, so take the largest central box whose ratio is allowed.
        rows = min(height, max(round(width / self.ratio[0]), 1))
        columns = min(width, max(round(height * self.ratio[1]), 1))
        return (height - rows) // 2, (width - columns) // 2, rows, columns

    def _box_and_size(self, height: int, width: int, rng: np.random.Generator) -> tuple[Box, Size]:
        return self._box(height, width, rng), self._sides

    @each_frame
    def random_map(self, record: _Record, rng: np.random.Generator) -> dict[str, Any]:
        """Returns a copy of the record with its image cropped. The same generator state gives the same crop.

        Args:
            record: A dict that has the field.
            rng: Where the box is drawn from.

        Example:
            >>> record = {"image": np.zeros((48, 64, 3), np.uint8)}
            >>> js.image.RandomResizedCrop("image", 32).random_map(record, np.random.default_rng(0))["image"].shape
            (32, 32, 3)
        """
        return {**record, **_cropped(self, record, rng)}


@dataclasses.dataclass(frozen=True)
class Resize(_OfField, grain.transforms.Map):
    """Resizes the whole image, cutting nothing off.

    Args:
        field: The field that holds the image or images, or a pattern of fields.
        size: The result's (height, width); or one number for the shorter side, which keeps the proportions.
        interpolation: `"bilinear"`, or `"bicubic"`, which CLIP's weights expect.
        antialias: Whether to smooth an image that shrinks, as Pillow does. False resizes as OpenCV does.
        masks: Fields that get the same size, by nearest pixel and with their values kept, such as class numbers.
        upright: Whether to apply EXIF orientation. False takes the pixels as they are stored.
        alpha: `"white"` puts a transparent image on white. `"drop"` ignores its alpha.

    Example:
        >>> source = js.ArraySource({"image": np.zeros((2, 48, 64, 3), np.uint8)})
        >>> loader = js.Loader(source, batch_size=2, transforms=[js.image.Resize("image", (16, 20))])
        >>> [batch["image"].shape for batch in loader]
        [(2, 16, 20, 3)]
    """

    size: _Size
    _: dataclasses.KW_ONLY
    interpolation: Interpolation = "bilinear"
    antialias: bool = True
    masks: Iterable[str] = ()
    upright: bool = True
    alpha: Alpha = "white"

    @property
    def _fixed_size(self) -> Size | None:
        return self._sides if isinstance(self.size, tuple | list) else None

    def _box_and_size(self, height: int, width: int, rng: None) -> tuple[Box, Size]:
        size = self._fixed_size or _pair([self._sides[0] * side // min(height, width) for side in (height, width)])
        return (0, 0, height, width), size

    @each_frame
    def map(self, record: _Record) -> dict[str, Any]:
        """Returns a copy of the record with its image resized.

        Args:
            record: A dict that has the field.

        Example:
            >>> js.image.Resize("image", 24).map({"image": np.zeros((48, 64), np.uint8)})["image"].shape
            (24, 32, 3)
        """
        return {**record, **_cropped(self, record)}


@dataclasses.dataclass(frozen=True)
class CenterCrop(_OfField, grain.transforms.Map):
    """Cuts out the middle of the image, with black around one that is too small, and zeros around label maps.

    Args:
        field: The field that holds the image or images, or a pattern of fields.
        size: The result's (height, width), or one number for a square.
        resize: First brings the shorter side to this length, as evaluation on ImageNet does. With bicubic, it rounds
            as the CLIP processor in transformers does; torchvision's crop may lie a pixel further on.
        interpolation: `"bilinear"`, or `"bicubic"`, which CLIP's weights expect.
        antialias: Whether to smooth an image that shrinks, as Pillow does. False resizes as OpenCV does.
        masks: Fields that get the same crop, by nearest pixel and with their values kept, such as class numbers.
        upright: Whether to apply EXIF orientation. False takes the pixels as they are stored.
        alpha: `"white"` puts a transparent image on white. `"drop"` ignores its alpha.

    Example:
        >>> source = js.ArraySource({"image": np.zeros((2, 375, 500, 3), np.uint8)})
        >>> loader = js.Loader(source, batch_size=2, transforms=[js.image.CenterCrop("image", 224, resize=256)])
        >>> [batch["image"].shape for batch in loader]
        [(2, 224, 224, 3)]
    """

    size: _Size
    _: dataclasses.KW_ONLY
    resize: int | None = None
    interpolation: Interpolation = "bilinear"
    antialias: bool = True
    masks: Iterable[str] = ()
    upright: bool = True
    alpha: Alpha = "white"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.resize is not None:
            arguments.whole("resize", self.resize, max(_pair(self.size)), _MAX_SIDE)

    def _box_and_size(self, height: int, width: int, rng: None) -> tuple[Box, Size]:
        if self.resize is None:
            size = min(self._sides[0], height), min(self._sides[1], width)
            return ((height - size[0]) // 2, (width - size[1]) // 2, *size), size
        rows, columns = (side * min(height, width) / self.resize for side in self._sides)
        return ((height - rows) / 2, (width - columns) / 2, rows, columns), self._sides

    @functools.cached_property
    def _steps(self) -> tuple[_Crop, ...]:
        """Returns the crops to make in turn. CLIP's pixels come from two, which round the size and the corner."""
        if self.resize is None or self.interpolation == "bilinear":
            return (self,)
        shared = {name: getattr(self, name) for name in ("interpolation", "antialias", "masks", "upright", "alpha")}
        return Resize(self.field, self.resize, **shared), CenterCrop(self.field, self.size, masks=self.masks)

    @each_frame
    def map(self, record: _Record) -> dict[str, Any]:
        """Returns a copy of the record with its image cropped.

        Args:
            record: A dict that has the field.

        Example:
            >>> record = {"image": np.arange(16, dtype=np.uint8).reshape(4, 4)}
            >>> js.image.CenterCrop("image", 2).map(record)["image"][:, :, 0].tolist()
            [[5, 6], [9, 10]]
        """
        cropped = record
        for step in self._steps:
            cropped = _cropped(step, cropped)
        return {**record, **{field: _padded(array, self._sides) for field, array in cropped.items()}}


@dataclasses.dataclass(frozen=True)
class RandomFlip(_OfField, grain.transforms.RandomMap):
    """Swaps left and right at random. In a loader, the choice depends on the seed, epoch and record.

    Args:
        field: The field that holds the image or images, or a pattern of fields.
        probability: The chance of a swap, from 0 to 1.
        masks: Fields that are swapped whenever the image is, with their values kept, such as class numbers.
        upright: Whether to apply EXIF orientation. False takes the pixels as they are stored.
        alpha: `"white"` puts a transparent image on white. `"drop"` ignores its alpha.

    Example:
        >>> source = js.ArraySource({"image": np.zeros((2, 8, 8, 3), np.uint8)})
        >>> loader = js.Loader(source, batch_size=2, transforms=[js.image.RandomFlip("image")])
        >>> [batch["image"].shape for batch in loader]
        [(2, 8, 8, 3)]
    """

    probability: float = 0.5
    _: dataclasses.KW_ONLY
    masks: Iterable[str] = ()
    upright: bool = True
    alpha: Alpha = "white"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.probability, int | float) or not 0 <= self.probability <= 1:
            raise Error(f"probability must be from 0 to 1, not {self.probability!r}.")

    @each_frame
    def random_map(self, record: _Record, rng: np.random.Generator) -> dict[str, Any]:
        """Returns a copy of the record with its image decoded, and perhaps flipped.

        Args:
            record: A dict that has the field.
            rng: Where the choice is drawn from.

        Example:
            >>> record = {"image": np.array([[1, 2, 3]], np.uint8)}
            >>> js.image.RandomFlip("image", 1).random_map(record, np.random.default_rng(0))["image"][0, :, 0].tolist()
            [3, 2, 1]
        """
        picture, maps = _opened(self, record)
        pixels = picture.upright()
        if rng.random() < self.probability:
            pixels = library("cv2").flip(pixels, 1)
            maps = {field: values[:, ::-1].copy() for field, values in maps.items()}
        return {**record, self.field: pixels, **maps}
