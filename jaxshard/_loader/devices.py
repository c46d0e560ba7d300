"""Works out from `sharding=` which rows this host needs, and makes global arrays of them."""

import itertools
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import grain
import jax
import numpy as np
from jax._src import xla_bridge  # No public function tells whether JAX has started without starting it.

from jaxshard._common.columns import Columns
from jaxshard._common.errors import Error, unknown
from jaxshard._loader import agreement, trees
from jaxshard._loader.bundle import Bundle
from jaxshard._loader.narrowing import Narrower
from jaxshard._loader.specs import MASK
from jaxshard._plan.stream import check_divides, equal_share, rows_in_step, union

_loader_numbers = itertools.count()
_had_started = _forked_after_jax_started = False


def _before_fork() -> None:
    global _had_started
    _had_started = xla_bridge.backends_are_initialized()


def _in_child() -> None:
    global _forked_after_jax_started
    _forked_after_jax_started = _had_started


os.register_at_fork(before=_before_fork, after_in_child=_in_child)


def _trimmed(sharding: Any, axes: int) -> Any:
    """Returns the sharding for a field with so many axes, so that one serves fields of any number of them."""
    if isinstance(sharding, jax.sharding.NamedSharding) and len(sharding.spec) > axes:
        spec = jax.sharding.PartitionSpec(*tuple(sharding.spec)[:axes])
        return jax.sharding.NamedSharding(sharding.mesh, spec, memory_kind=sharding.memory_kind)
    return sharding


def _slices(sharding: Any, size: int, name: str | None = None) -> list[slice]:
    """Returns the range of a global batch's rows that each of this host's devices holds."""
    sharding = _trimmed(sharding, 1)
    devices = len(sharding.device_set)
    check_divides(size, devices // sharding.shard_shape((devices,))[0], "devices on the data axis", name)
    return [index[0] for index in sharding.addressable_devices_indices_map((size,)).values()]


class _Layout(NamedTuple):
    """How a field of some shape becomes a global array."""

    sharding: Any  # None if it stays on the host.
    shape: tuple[int, ...]  # The global one.
    local_rows: dict[int, slice]  # By a device's first global row, where its rows are in this host's batch.

    def array(self, column: np.ndarray) -> Any:
        def shard(index: tuple[slice, ...]) -> np.ndarray:
            rows, *other_axes = index
            return column[self.local_rows[rows.start or 0], *other_axes]

        return jax.make_array_from_callback(self.shape, self.sharding, shard)


class _Transfer(NamedTuple):
    """How batches of some shapes reach the devices."""

    layouts: dict[str, _Layout]  # Without the fields that stay on the host.
    bundles: list[Bundle]


def _bundles(columns: Columns, arrays: Mapping[str, Any], layouts: Mapping[str, _Layout]) -> list[Bundle]:
    """Returns the bundles that can be made of fields whose rows are divided alike."""
    alike: dict[Any, dict[str, Any]] = {}
    for field, array in arrays.items():
        alike.setdefault(_trimmed(array.sharding, 1), {})[field] = array
    found = (Bundle.of(columns, each, layouts[next(iter(each))].local_rows) for each in alike.values())
    return [bundle for bundle in found if bundle]


class Placement:
    """A checked `sharding=`. Its `rows` are those of the global batch that this host loads.

    `measured` returns the fields whose floats are known not to be ids. It reads, so it is asked only in case of doubt.
    """

    def __init__(
        self,
        sharding: Any,
        batch_size: int,
        nested: bool | None = None,
        measured: Callable[[], Collection[str]] = set,
        own_fields: Collection[str] = (MASK,),
    ) -> None:
        self._own_fields = own_fields  # The loader adds these, so a dict of shardings need not name them.
        self._sharding = sharding
        self._by_field = sharding if isinstance(sharding, Mapping) else None  # Until `spread_over` gives it by leaf.
        self._narrower = Narrower(measured)
        self._batch_size = batch_size
        self._transfers: dict[object, _Transfer] = {}  # By the shapes of a batch, which differ between buckets.
        given = sharding.values() if isinstance(sharding, Mapping) else [sharding]
        if isinstance(sharding, Mapping) and any(map(trees.is_branch, given)):
            if nested is False:
                raise Error("sharding is nested, but nested=False. Leave that out, or give one sharding a field.")
            given = list(trees.leaves(sharding))
        self._shardings = [each for each in given if isinstance(each, jax.sharding.Sharding)]
        self._rows: np.ndarray | None = None
        if isinstance(sharding, grain.sharding.ShardOptions):
            self._rows = equal_share(batch_size, sharding.shard_index, sharding.shard_count)
        elif self._shardings and all(each is None or each in self._shardings for each in given):
            self._rows = union(batch_size, [rows for each in self._shardings for rows in _slices(each, batch_size)])
            if not len(self._rows):
                raise Error("The sharding has no device on this host, so this host has no rows to load.")
        elif sharding is not None:
            raise Error(
                "sharding must be a JAX sharding such as NamedSharding(mesh, P('data')), a dict of them by field, "
                f"grain.sharding.ShardOptions or None, not {sharding!r}."
            )
        self._number = next(_loader_numbers) if self._spans_all_hosts() else None

    def _spans_all_hosts(self) -> bool:
        """Tells whether every JAX process must be running this loader."""
        if not self._shardings:
            return self._sharding is None
        spanned = {device.process_index for sharding in self._shardings for device in sharding.device_set}
        return len(spanned) == jax.process_count()

    def check_size(self, size: int, name: str) -> None:
        """Refuses another size of a global batch, if it cannot be divided as `batch_size` is."""
        for sharding in self._shardings:
            _slices(sharding, size, name)
        if not self._shardings:
            check_divides(size, self._batch_size // len(self.rows), "hosts", name)

    @property
    def on_devices(self) -> bool:
        return bool(self._shardings)

    @property
    def rows_are_known(self) -> bool:
        """Returns whether the rows can be told without starting JAX, which the user may yet want to initialise."""
        return self._rows is not None or jax.distributed.is_initialized()

    @property
    def rows(self) -> np.ndarray:
        if self._rows is None:
            return equal_share(self._batch_size, jax.process_index(), jax.process_count())
        return self._rows

    def check_agreement(self, facts: Mapping[str, Any], check_wanted: Callable[[], None]) -> None:
        """Raises if the hosts differ in any of these facts. `check_wanted` raises to end the wait for them."""
        if self._number is not None and jax.process_count() > 1:
            agreement.check_agreement(self._number, facts, check_wanted)

    def _sharding_of(self, field: str) -> Any:
        if self._by_field is None:
            return self._sharding
        if field in self._own_fields and field not in self._by_field:
            return self._shardings[0]
        if field not in self._by_field:
            raise Error(f"sharding has no entry for the field {field!r}. Give it one, or None to keep it on the host.")
        return self._by_field[field]

    def spread_over(self, tree: trees.Tree) -> None:
        """Gives each leaf of a batch the sharding that `sharding=` has for it or for a branch above it."""
        if self._by_field is not None and self._by_field is self._sharding:
            self._by_field = trees.spread("sharding", self._sharding, tree | {MASK: MASK})

    def _layout(self, field: str, local_shape: tuple[int, ...]) -> _Layout:
        size = local_shape[0] * self._batch_size // len(self.rows)  # Under `Groups`, each key has its own.
        shape = size, *local_shape[1:]
        sharding = _trimmed(self._sharding_of(field), len(shape))
        if sharding is None:
            return _Layout(None, shape, {})
        try:
            sharding.shard_shape(shape)
        except Exception as error:
            raise Error(f"The field {field!r} has the shape {shape}, which does not divide: {error}") from error
        local_rows = {}
        ours = rows_in_step(self.rows, self._batch_size, size)
        for rows in _slices(sharding, size):
            start, stop, _ = rows.indices(size)
            local_rows[start] = slice(*np.searchsorted(ours, [start, stop]).tolist())
        return _Layout(sharding, shape, local_rows)

    def arrays(self, batch: dict[str, Any], x64: bool, locate: Callable[[int], object]) -> dict[str, Any]:
        """Returns the batch with its numbers on the devices. `x64` is JAX's setting in the consumer's thread."""
        if _forked_after_jax_started:
            raise Error(
                "A loader with a JAX sharding cannot run in a forked process, since JAX's devices do not survive a "
                "fork. Start the process with multiprocessing's 'spawn' method, or make a loader with no sharding."
            )
        if self._by_field is not None:
            for field in self._by_field.keys() - batch.keys() - {MASK}:
                raise Error(unknown("field in sharding:", field, batch))
        shapes = tuple((field, column.shape, column.dtype) for field, column in batch.items()), x64
        transfer = self._transfers.get(shapes) or _Transfer(self._layouts(batch), [])
        columns = {field: batch[field] for field in transfer.layouts}
        columns = columns if x64 else self._narrower.narrowed(columns, locate)
        sent: dict[str, Any] = {}
        # The transfer is meant, as `jax.device_put`'s is, but JAX's guard takes it for an implicit one.
        with jax.enable_x64(x64), jax.transfer_guard_host_to_device("allow"):
            for bundle in transfer.bundles:
                sent |= bundle.arrays(columns)
            sent |= {field: each.array(columns[field]) for field, each in transfer.layouts.items() if field not in sent}
        if shapes not in self._transfers:  # The first batch of its shapes has gone a field at a time.
            self._transfers[shapes] = transfer._replace(bundles=_bundles(columns, sent, transfer.layouts))
        return batch | sent

    def _layouts(self, batch: Columns) -> dict[str, _Layout]:
        layouts = {field: self._layout(field, each.shape) for field, each in batch.items() if each.dtype.kind != "O"}
        return {field: layout for field, layout in layouts.items() if layout.sharding is not None}
