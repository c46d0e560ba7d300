"""The kinds of transform that users pass, and the random generator that each record gets."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from jaxshard._common.columns import Columns
from jaxshard._common.errors import Error

_local = threading.local()


@dataclasses.dataclass(frozen=True)
class Call:
    """One of the user's transforms, and how to call it."""

    name: str
    transform: Any  # The user's own object.
    function: Callable[..., Any]
    random: bool  # Whether `function` also takes a generator.


def calls(argument: str, transforms: Any) -> tuple[Call, ...]:
    """Checks what the user gave as `argument`, which is one transform or several."""
    if isinstance(transforms, str) or not isinstance(transforms, Iterable):
        transforms = [transforms]
    return tuple(call_of(f"{argument}[{place}]", transform) for place, transform in enumerate(transforms))


def call_of(place: str, transform: Any) -> Call:
    name = f"{place} ({getattr(transform, '__name__', type(transform).__name__)})"
    if isinstance(transform, type) and transform is not dict:
        raise Error(f"{name} is a class. Pass an instance: {transform.__name__}().")
    if hasattr(transform, "filter") or hasattr(transform, "flat_map"):
        raise Error(
            f"{name} is a Filter or a FlatMap, which changes the number of records and would put hosts out of step. "
            "Choose records beforehand with source.select() or ParquetSource(where=), or use on_error='mask'."
        )
    if hasattr(transform, "random_map"):
        if place.startswith("batch"):
            raise Error(f"{name} is random, and which rows it saw would depend on the hosts. Put it in transforms=.")
        return Call(name, transform, transform.random_map, random=True)
    function = getattr(transform, "map", transform)
    if not callable(function):
        raise Error(f"{name} must be a function, a grain.transforms.Map or a grain.transforms.RandomMap.")
    return Call(name, transform, function, random=False)


def check_record(record: Any) -> None:
    if not isinstance(record, Mapping):
        raise Error(f"the record must be a dict of fields, not {type(record).__name__}")


@functools.singledispatch
def columnwise(transform: Any, fields: Iterable[str]) -> Callable[[Columns], Columns] | None:
    """Returns a function that does to whole columns what `transform` does to each record with these fields, or None.

    It is only a short cut: where it raises, the transform itself has the last word.
    """
    return None


@functools.singledispatch
def types_given(transform: Any, types: Mapping[str, np.dtype]) -> Mapping[str, np.dtype | None]:
    """Returns the types of the fields that a transform makes, from those that are known of the fields that it gets.

    A field that is left out has the type of its values. None stands for a new type that only the values can tell.
    """
    return {}


def generator(key: int, epoch: int, record: int, place: int) -> np.random.Generator:
    """Returns the calling thread's generator, at the start of these coordinates' stream. A new one costs far more."""
    try:
        rng = _local.generator
    except AttributeError:
        rng = _local.generator = np.random.Generator(np.random.Philox(key=0))
    rng.bit_generator.state = {
        "bit_generator": "Philox",
        "state": {"counter": (0, 0, record, epoch), "key": (key, place)},
        "buffer": (0, 0, 0, 0),
        "buffer_pos": 4,
        "has_uint32": 0,
        "uinteger": 0,
    }
    return rng
