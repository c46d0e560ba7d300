"""What an image transform moves alike: the frames of a stack, and the label maps that go with an image.

A *stack* is several images in one field: a list, a clip or a window. A *frame* is one of them. A *label map* is a field
in `masks=`, such as class numbers or depths.
"""

import fnmatch
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from jaxshard._common.columns import OnlyPadding, is_numeric, mask_name, stacked
from jaxshard._common.errors import Error, MissingExtra, unknown
from jaxshard._transforms import orientation, pixels
from jaxshard._transforms.orientation import Size
from jaxshard._transforms.pixels import is_struct, struct_bytes

Method = TypeVar("Method", bound=Callable[..., dict[str, Any]])
_MOST_CHANNELS = 4
_WILDCARD = re.compile(r"[*?[]")


def is_window(record: Mapping[str, Any], field: str) -> bool:
    """Tells whether a field holds frames. A mask alone does not show that: one of patches may match an image's rows."""
    return has_item_mask(record, field) and not _is_one_image(record[field])


def _is_one_image(value: Any) -> bool:
    """Tells whether this holds only numbers, as rows by columns, or as rows by columns by channels."""
    shape: list[int] = []
    while isinstance(value, list) and value:
        shape.append(len(value))
        value = value[0]
    if isinstance(value, bool | int | float):
        value = np.asarray(value)
    if not hasattr(value, "dtype") or not is_numeric(value.dtype):
        return False
    shape += value.shape
    return len(shape) < 3 or (len(shape) == 3 and shape[2] <= _MOST_CHANNELS)


def has_item_mask(record: Mapping[str, Any], field: str) -> bool:
    """Tells whether a field holds a list or an array, and its `FIELD_mask` one truth value for each item of that."""
    mask = record.get(mask_name(field))
    if not isinstance(mask, np.ndarray) or mask.dtype != bool or mask.ndim != 1 or not len(mask):
        return False
    value = record.get(field)
    if isinstance(value, list):
        return len(value) == len(mask)
    return getattr(value, "shape", ())[:1] == mask.shape


def is_pattern(field: str) -> bool:
    return bool(_WILDCARD.search(field))


def _natural(name: str) -> list[Any]:
    """Returns a key by which "2.jpg" comes before "10.jpg"."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"(\d+)", name))]


@functools.lru_cache(256)  # Most records have the same fields as the one before.
def _matches(pattern: str, fields: tuple[Any, ...]) -> list[str]:
    names = [field for field in fields if isinstance(field, str) and not is_pattern(field)]
    return sorted((name for name in names if fnmatch.fnmatchcase(name, pattern)), key=_natural)


def gathered(record: Mapping[str, Any], fields: Iterable[str]) -> Mapping[str, Any]:
    """Returns the record with a list for each pattern, under that name, in place of the fields that it matches."""
    for pattern in fields:
        if pattern not in record and is_pattern(pattern) and (names := _matches(pattern, tuple(record))):
            record = rest = dict(record)
            rest[pattern] = [value for value in map(rest.pop, names) if value is not None]
    return record


def _is_stack(value: Any) -> bool:
    """Tells whether a value is several images on its own evidence. Three axes may be one whose channels come first."""
    if type(value) is bytes:
        return False
    if isinstance(value, (list, tuple)):
        return not value or not _is_one_image(list(value))
    if isinstance(value, np.ndarray) and (value.dtype == object or type(value) is OnlyPadding):
        return value.ndim == 1
    return getattr(value, "ndim", 0) == 4


def _stacks_in(record: Mapping[str, Any], image: str, masks: Iterable[str]) -> dict[str, Any]:
    """Returns, by field, the stacks among an image and its label maps."""
    stacks = {image: record[image]} if is_window(record, image) or _is_stack(record.get(image)) else {}
    for field in masks:
        value = record.get(field)
        if is_window(record, field):
            stacks[field] = value
        elif image not in stacks:
            continue
        elif isinstance(value, list | tuple) and _is_stack(value):
            if len(value) != len(stacks[image]):
                raise Error(
                    f"The field {image!r} has {len(stacks[image])} images, but {field!r} has {len(value)} masks. "
                    "Give one mask for each image, or one for all."
                )
            stacks[field] = value
        elif getattr(value, "shape", ())[:1] == (len(stacks[image]),) and not _is_one_image(value):
            stacks[field] = value
    return stacks


def _frames(record: Mapping[str, Any], stacks: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields the record once for each frame, which takes its stack's place. A shorter window repeats its last."""
    for place in range(max(map(len, stacks.values()))):
        frames = {field: stack[min(place, len(stack) - 1)] for field, stack in stacks.items()}
        yield {**record, **frames}


def _without_frames(stack: Sequence[Any], size: Size | None) -> Any:
    """Returns what becomes of a stack that is empty, or all padding. It gets a full one's axes, if those are known."""
    return np.zeros((len(stack), *size, 3), np.uint8) if size else stack


def each_frame(method: Method) -> Method:
    """Lets an image transform take stacks. Every frame gets the same random draws, and so the same crop or flip."""

    @functools.wraps(method)
    def transform(self: Any, record: Mapping[str, Any], *arguments: Any, **named: Any) -> dict[str, Any]:
        record = gathered(record, (*self.masks, self.field))  # Label maps first, since "*.png" matches "0.seg.png".
        stacks = _stacks_in(record, self.field, self.masks)
        if not stacks:
            return method(self, record, *arguments, **named)
        if (images := stacks.get(self.field)) is not None and (not len(images) or type(images) is OnlyPadding):
            return {**record, self.field: _without_frames(images, self._fixed_size)}
        # The only further argument that a transform may have is its random generator.
        states = [(rng.bit_generator, rng.bit_generator.state) for rng in (*arguments, *named.values())]
        results: list[dict[str, Any]] = []
        for frame in _frames(record, stacks):
            for generator, state in states:
                generator.state = state
            try:
                results.append(method(self, frame, *arguments, **named))
            except MissingExtra:
                raise
            except (Error, OSError) as error:  # Pillow raises the latter for a file that is cut short.
                raise Error(f"In item {len(results)} of {self.field!r}: {error}") from error
        made = results[0]
        for field, stack in stacks.items():
            made[field] = stacked([result[field] for result in results[: len(stack)]])
        return made

    return cast(Method, transform)


def label_maps(record: Mapping[str, Any], fields: Iterable[str], size: Size, upright: bool) -> dict[str, np.ndarray]:
    """Returns each field's stored values, as `js.Decode(raw=fields)` gives them. They must have the image's size."""
    maps = {}
    for field in fields:
        if field not in record:
            raise Error(unknown("field in masks:", field, record))
        values = _label_map(field, record[field], upright)
        if values.shape[:2] != size:
            remedy = "If an earlier transform resized the image, name the mask in its masks= too."
            if upright and values.shape[:2] == size[::-1]:
                remedy = "If the mask was drawn on the stored pixels, before EXIF's orientation, pass upright=False."
            raise Error(
                f"The mask {field!r} has the shape {values.shape}, but its image has {size[0]} rows and {size[1]} "
                f"columns. A mask needs those as its first two axes. {remedy}"
            )
        maps[field] = values
    return maps


def _label_map(field: str, value: Any, upright: bool) -> np.ndarray:
    """Returns a label map as an array of numbers, decoded if need be."""
    try:
        if is_struct(value):
            value = struct_bytes(value)
        if isinstance(value, bytes | bytearray | memoryview):
            value = pixels.raw_codec(field, upright)(bytes(value))
        elif upright and hasattr(value, "getexif"):  # Pillow's image.
            value = pixels.turned(np.asarray(value), orientation.of_pillow(value))
        array = np.asarray(value)
    except MissingExtra:
        raise
    except Exception as error:
        raise Error(f"The mask {field!r} cannot be decoded: {error}") from error
    if not is_numeric(array.dtype):
        raise Error(f"The mask {field!r} must be an encoded image or an array of numbers, not {repr(value)[:60]}.")
    return array
