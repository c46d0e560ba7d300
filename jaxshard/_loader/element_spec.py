"""Tells the shapes, types and shardings of a loader's batches before there is one."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from jaxshard._common.columns import objects
from jaxshard._loader.collate import Specs
from jaxshard._loader.iterator import Settings
from jaxshard._loader.probe import first_specs


@dataclasses.dataclass(frozen=True)
class ShapeAndType:
    """What Grain takes for a spec, where JAX has none: for objects, and for sizes that vary."""

    shape: tuple[int | None, ...]
    dtype: np.dtype


def element_spec(settings: Settings, first_batch: Callable[[], dict[str, Any]]) -> Any:
    """Returns the tree of a batch's specs or, with a grouping, a dict of them by key.

    Only a call tells what `Loader.map` gives. It gets a real batch, except with a grouping, whose rare keys come late.
    """
    if settings.maps and not settings.collator.grouping:
        return _described(settings.mapped(first_batch()))
    specs = settings.specs or first_specs(settings.collator)
    stream = settings.collator.job.stream
    sizes = dict(zip(stream.grouped.keys, stream.grouped.sizes, strict=True)) if stream.grouped else {}
    by_key = {
        key: _described(settings.mapped(_blank(settings, each, sizes.get(key, stream.batch_size))))
        for key, each in specs.by_key.items()
    }
    return by_key or _described(_blank(settings, specs, stream.batch_size))


def _blank(settings: Settings, specs: Specs, size: int) -> dict[str, Any]:
    """Returns a global batch of so many rows of zeros, which has gone the way of a real one."""
    rows = len(settings.placement.rows) * size // settings.collator.job.batch_size
    batch = {
        field: objects([specs.blanks.get(field)] * rows, rows)
        if spec.on_host
        else np.zeros((rows, *(spec.shape or ())), spec.dtype)
        for field, spec in (specs.batches | settings.collator.own_specs).items()
    }
    if settings.placement.on_devices:
        batch = settings.placed(batch, specs, bool(jax.config.jax_enable_x64), str)
    return settings.nested(batch, specs)


def _described(batch: Any) -> Any:
    def describe(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array):
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding, weak_type=leaf.weak_type)
        array = np.asarray(leaf)
        kind = ShapeAndType if array.dtype.kind in "OSUmM" else jax.ShapeDtypeStruct
        return kind(array.shape, array.dtype)

    return jax.tree.map(describe, batch)


def merged(specs: Iterable[Any]) -> Any:
    """Returns one tree for several, with None for each size in which they differ."""

    def merge(*leaves: Any) -> Any:
        axes = zip(*(leaf.shape for leaf in leaves), strict=True)
        shape = tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in axes)
        return ShapeAndType(shape, leaves[0].dtype)

    return jax.tree.map(merge, *specs)
