"""Orbax arguments for a loader's iterator. They keep one file for all hosts, so any number of hosts can restore it.

    manager.save(step, args=ocp.args.Composite(data=js.checkpoint.Save(batches)))
    manager.restore(step, args=ocp.args.Composite(data=js.checkpoint.Restore(batches)))

For Orbax's v1 API, pass the iterator itself as a checkpointable.
"""

import dataclasses
import json
from collections.abc import Iterable
from typing import Any

import orbax.checkpoint as ocp

from jaxshard._common.errors import Error
from jaxshard._loader.state import STATE_FILE, read_state_file
from jaxshard._loader.steering import restart_names

__all__ = ["Restore", "Save"]


# By folder, the states that wait to be written. They are not in the handler, since Orbax may finalize with another.
# A host that is not primary never writes them, and cannot tell that it is not, so only the latest are kept.
_unwritten: dict[str, str] = {}
_MOST_UNWRITTEN = 1024  # Far more than can be under way, since a checkpointer waits for its last save.


class _Handler(ocp.AsyncCheckpointHandler):
    """Orbax does not tell a handler which hosts are primary, but calls `finalize` on just those, before it commits."""

    def save(self, directory: Any, args: "Save") -> None:
        _unwritten.pop(str(directory), None)  # A save that is tried again counts as the latest.
        _unwritten[str(directory)] = json.dumps(args.iterator.get_state(), indent=1)
        for folder in list(_unwritten)[:-_MOST_UNWRITTEN]:
            _unwritten.pop(folder, None)

    async def async_save(self, directory: Any, args: "Save") -> None:
        """Only takes the state, so there is no commit to wait for. Orbax finalizes in the background."""
        self.save(directory, args)

    def finalize(self, directory: Any) -> None:
        (directory / STATE_FILE).write_text(_unwritten.pop(str(directory)))

    def restore(self, directory: Any, args: "Restore | None" = None) -> Any:
        state = read_state_file(directory)
        if args is None or args.iterator is None:
            return state
        if args.restart:
            args.iterator.set_state(state, restart=args.restart)
        else:
            args.iterator.set_state(state)
        return args.iterator

    def metadata(self, directory: Any) -> None:
        return None

    @classmethod
    def typestr(cls) -> str:
        return "jaxshard.checkpoint"  # Checkpoints store this name.


def _check_iterator(iterator: Any) -> None:
    if not hasattr(iterator, "get_state"):
        raise Error(f"A checkpoint holds an iterator, not a {type(iterator).__name__}. Pass the iter(loader) in use.")


@ocp.args.register_with_handler(_Handler, for_save=True)
@dataclasses.dataclass
class Save(ocp.args.CheckpointArgs):
    """Saves the place that the iterator has when `save` is called, however far it goes on during the write.

    Orbax's `primary_host` writes one file for all hosts. With `primary_host=None`, or a manager for each host, every
    host's folder gets it.

    The managers in `orbax.checkpoint.experimental.emergency` take the iterator as follows:

    - `checkpoint_manager`: as `dataset=Save(batches)`, into `persistent_non_replicated_directory`, and only at its
      persistent steps. To go on from a later local step, restore the last state and `skip` the steps in between.
    - `replicator_checkpoint_manager`: as `dataset=Save(batches)`, into `persistent_directory`.
    - `p2p.checkpoint_manager`: only as Grain's `data_iter=grain.checkpoint.CheckpointSave(batches)`, which needs the
      same number of hosts to restore.

    Args:
        iterator: The `iter(loader)` in use.

    Example:
        >>> import os
        >>> import orbax.checkpoint as ocp
        >>> batches = iter(js.Loader(js.ArraySource({"x": np.arange(8)}), batch_size=2))
        >>> with ocp.CheckpointManager(os.path.abspath("saved")) as manager:
        ...     manager.save(0, args=ocp.args.Composite(data=js.checkpoint.Save(batches)))
        True
    """

    iterator: Any

    def __post_init__(self) -> None:
        _check_iterator(self.iterator)


@ocp.args.register_with_handler(_Handler, for_restore=True)
@dataclasses.dataclass
class Restore(ocp.args.CheckpointArgs):
    """Moves an iterator to the saved place, on any number of hosts and without replaying anything.

    Args:
        iterator: The `iter(loader)` to restore in place. Without one, Orbax returns the saved state.
        restart: Sources of a `Mixture` that start afresh if their data or schedule has changed, as in `set_state`.
            Orbax's v1 API has no such argument: there, give `jaxshard_state.json` from the checkpoint to `set_state`.

    Example:
        >>> import os
        >>> import orbax.checkpoint as ocp
        >>> batches = iter(js.Loader(js.ArraySource({"x": np.arange(8)}), batch_size=2))
        >>> with ocp.CheckpointManager(os.path.abspath("restored")) as manager:
        ...     _ = manager.save(0, args=ocp.args.Composite(data=js.checkpoint.Save(batches)))
        ...     manager.wait_until_finished()
        ...     first = next(batches)
        ...     _ = manager.restore(0, args=ocp.args.Composite(data=js.checkpoint.Restore(batches)))
        >>> first["x"].tolist(), next(batches)["x"].tolist()
        ([0, 1], [0, 1])
        >>> batches.close()
    """

    iterator: Any = None
    restart: Iterable[str] = dataclasses.field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        self.restart = restart_names(self.restart)
        if self.iterator is not None:
            _check_iterator(self.iterator)
        elif self.restart:
            raise Error("restart needs an iterator to restore. Pass iter(loader) too, or give restart to set_state.")
