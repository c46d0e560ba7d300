"""Windows in transforms. A *frame* is one of a window's values."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import numpy as np

from jaxshard._errors import Error
from jaxshard._views.numbers import stacked
from jaxshard._views.windows import mask_name

Method = TypeVar("Method", bound=Callable[..., dict[str, Any]])


def is_window(record: Mapping[str, Any], field: str) -> bool:
    """Whether a field holds a list or an array, and its `FIELD_mask` one truth value for each item of that."""
    mask = record.get(mask_name(field))
    if not isinstance(mask, np.ndarray) or mask.dtype != bool or mask.ndim != 1 or not len(mask):
        return False
    value = record.get(field)
    return len(value) == len(mask) if isinstance(value, list) else getattr(value, "shape", ())[:1] == mask.shape


def _check_is_one_image(record: Mapping[str, Any], field: str) -> None:
    value = record.get(field)
    if isinstance(value, list) and value and isinstance(value[0], bytes | Mapping):
        raise Error(
            f"The field {field!r} holds a list of images. They are taken as a window's frames only if the record has "
            f"its mask too, as {mask_name(field)!r}. Keep the mask, or rename it with the field."
        )


def each_frame(method: Method) -> Method:
    """Lets an image transform take windows. Every frame gets the same random draws, and so the same crop or flip."""

    @functools.wraps(method)
    def transform(self: Any, record: Mapping[str, Any], *arguments: Any, **named: Any) -> dict[str, Any]:
        fields = self.field, *getattr(self, "masks", ())
        windows = {field: record[field] for field in fields if is_window(record, field)}
        if self.field not in windows:
            _check_is_one_image(record, self.field)
        if not windows:
            return method(self, record, *arguments, **named)
        states = [(rng.bit_generator, rng.bit_generator.state) for rng in (*arguments, *named.values())]
        results = []
        for place in range(max(map(len, windows.values()))):
            for generator, state in states:
                generator.state = state
            frames = {field: window[min(place, len(window) - 1)] for field, window in windows.items()}
            results.append(method(self, {**record, **frames}, *arguments, **named))
        return results[0] | {
            field: stacked([result[field] for result in results[: len(window)]]) for field, window in windows.items()
        }

    return cast(Method, transform)
