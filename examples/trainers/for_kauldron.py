"""A Kauldron pipeline that is a loader, with the loader's state in Kauldron's checkpoints."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Self

import jax
import orbax.checkpoint as ocp
from etils import enp
from kauldron import kd

import jaxshard as js


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pipeline(kd.data.Pipeline):
    """For `train_ds` or `eval_ds`. `options` has the arguments of `js.Loader` other than `batch_size` and `seed`."""

    source: Any
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def loader(self) -> js.Loader:
        # It has no sharding, since Kauldron takes this host's rows and makes the global arrays itself.
        return js.Loader(self.source, batch_size=self.batch_size, seed=self.seed, **self.options)

    @functools.cached_property
    def element_spec(self) -> Any:
        return jax.tree.map(lambda spec: enp.ArraySpec(spec.shape, spec.dtype), self.loader.element_spec)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> "Iterator":
        return Iterator(source=self, batches=iter(self.loader))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Iterator(kd.data.iters.Iterator):
    """Saves one state for all hosts. Kauldron's own saves a file for each, which ties a run to their number."""

    batches: Any

    def __next__(self) -> Any:
        return next(self.batches)

    def __kd_ocp_handlers__(self) -> ocp.CheckpointHandler:
        return ocp.JsonCheckpointHandler()

    def __kd_ocp_save_args__(self) -> ocp.args.CheckpointArgs:
        return ocp.args.JsonSave(self.batches.get_state())

    def __kd_ocp_restore_args__(self) -> ocp.args.CheckpointArgs:
        return ocp.args.JsonRestore()

    def __kd_ocp_restore_post__(self, state: Any) -> Self:
        self.batches.set_state(state)
        return self
