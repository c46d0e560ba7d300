"""`js.PerKey`, which gives each key of `js.Groups` a transform of its own."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxshard._common.errors import Error
from jaxshard._transforms.calls import Call, call_of


@dataclasses.dataclass(frozen=True)
class PerKey:
    """For `transforms` or `batch_transforms` under `js.Groups`: each key gets its own transform, and so its own shapes.

    Args:
      transforms: A dict from key to transform, or a function that makes a key's transform. It is called at the start.

    Example:
      >>> source = js.ArraySource({"x": [[1], [2, 2, 2], [3, 3]], "width": [2, 4, 2]})
      >>> pad = js.PerKey(lambda width: js.Pad("x", width))
      >>> loader = js.Loader(source, batch_size=2, transforms=[pad], buckets=js.Groups("width"))
      >>> {width: spec["x"].shape for width, spec in loader.element_spec.items()}
      {2: (2, 2), 4: (2, 4)}
    """

    transforms: Mapping[Any, Any] | Callable[[Any], Any]

    def __post_init__(self) -> None:
        if not isinstance(self.transforms, Mapping) and not callable(self.transforms):
            raise Error(f"PerKey takes a dict of transforms by key, or a function of the key, not {self.transforms!r}.")

    def __call__(self, record: Any) -> Any:
        raise Error("PerKey needs keys. Put it directly in the transforms of a loader with buckets=js.Groups(...).")


def for_key(calls: Sequence[Call], key: Any) -> tuple[Call, ...]:
    """Returns the calls that the records of one key get."""
    return tuple(_resolved(call, key) if isinstance(call.transform, PerKey) else call for call in calls)


def _resolved(call: Call, key: Any) -> Call:
    given = call.transform.transforms
    if isinstance(given, Mapping) and key not in given:
        raise Error(f"{call.name} has no transform for the key {key!r}, only for {list(given)}.")
    try:
        transform = given[key] if isinstance(given, Mapping) else given(key)
    except Exception as error:
        raise Error(
            f"{call.name} cannot make a transform of the key {key!r}: {type(error).__name__}: {error}"
        ) from error
    return call_of(f"{call.name} for the key {key!r}", transform)
