"""`js.Loader`: its arguments, and the questions that it answers without iterating."""

import contextlib
import copy
import dataclasses
import functools
import inspect
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import grain
import numpy as np

from jaxshard._common import arguments
from jaxshard._common.errors import Endless, Error, unknown
from jaxshard._common.machine import default_threads
from jaxshard._common.notebook import Previewed
from jaxshard._common.threads import deferring_ctrl_c
from jaxshard._loader import advice
from jaxshard._loader.collate import Collator
from jaxshard._loader.devices import Placement
from jaxshard._loader.element_spec import element_spec, merged
from jaxshard._loader.iterator import Iterator, Pipeline, Settings
from jaxshard._loader.job import Job
from jaxshard._loader.memory import Allowance, check_memory
from jaxshard._loader.pinning import check_same_records
from jaxshard._loader.probe import fields_with_fractions
from jaxshard._loader.pushdown import push_down, with_stacked_types
from jaxshard._loader.specs import MASK
from jaxshard._loader.state import Start, State, seek
from jaxshard._loader.workers import divide
from jaxshard._storage.stores import PathLike
from jaxshard._transforms.calls import calls
from jaxshard._transforms.pad import check_pads
from jaxshard.shuffle import Schedule

if TYPE_CHECKING:
    from jaxshard._loader.buckets import Buckets
    from jaxshard._loader.groups import Groups


class Loader(grain.IterDataset, Previewed):
    """Global batches that depend on the data, the seed and the position, and on nothing else.

    Args:
      source: One of jaxshard's sources, a `Mixture`, or anything with `__len__` and `__getitem__`.
      batch_size: The rows in a global batch, over all hosts.
      shuffle: True picks a schedule from the data; or give one from `js.shuffle`. For a `Mixture`, it may be a dict
        of these by source.
      seed: Chooses the order, and the numbers that random transforms draw.
      epochs: How many times to go through the data. None repeats for ever.
      remainder: `"pad"` fills the last batch with real records and adds `"__mask__"`; `"drop"` leaves it out.
      transforms: Applied to each record in turn: functions, or Grain's `Map` and `RandomMap`.
      batch_transforms: Applied after those, to some rows as a dict of columns. They must treat each row on its own.
      ragged: Fields that stay on the host, one object a row.
      sharding: A JAX sharding, or a dict of them by field, gives global arrays. `grain.sharding.ShardOptions` gives
        that range of rows as NumPy, and None gives this JAX process's.
      threads: How many read and transform on this host; by default the cores that this process may use, up to 32.
      processes: Worker processes, for transforms that hold the GIL.
      memory: The most that this host's blocks and read-ahead may take, such as `"8GiB"`. By default, all the loaders
        of all the job's processes on a node share a quarter of its RAM.
      on_error: `"mask"` turns a record that cannot be decoded or transformed into a masked row of zeros.
      max_masked: The share of this host's rows that may be masked so; past it, the loader raises.
      nested: Whether dicts and tuples inside a record are pytrees, each leaf of which is stacked and sharded; by
        default, those that hold arrays. `sharding` may then be a prefix of the batch, and `ragged` may name paths
        such as `"meta/boxes"`.
      buckets: A `js.Buckets`, to put records of like length in one step; or a `js.Groups`, for one key in each.
      id_field: Adds an int32 field of this name with each row's record id, for `source.locate`, and -1 for filler.
        Past 2**31 records, or with a `weighted` source, it has two columns, which `np.asarray(ids).view(np.int64)`
        joins.

    Example:
      >>> loader = js.Loader(js.ArraySource({"x": range(5)}), batch_size=2, remainder="drop")
      >>> [batch["x"].tolist() for batch in loader]
      [[0, 1], [2, 3]]
    """

    def __init__(
        self,
        source: Any,
        *,
        batch_size: int,
        shuffle: bool | Schedule | Mapping[str, bool | Schedule] = False,
        seed: int = 0,
        epochs: int | None = 1,
        remainder: Literal["pad", "drop"] = "pad",
        transforms: Iterable[Any] = (),
        batch_transforms: Iterable[Any] = (),
        ragged: Iterable[str] = (),
        sharding: Any = None,
        threads: int | None = None,
        processes: int = 0,
        memory: int | str | None = None,
        on_error: Literal["raise", "mask"] = "raise",
        max_masked: float = 0.25,
        nested: bool | None = None,
        buckets: "Buckets | Groups | None" = None,
        id_field: str | None = None,
    ) -> None:
        super().__init__()
        self._source = source
        threads = default_threads() if threads is None else arguments.whole("threads", threads, 1, 1024)
        processes = arguments.whole("processes", processes, 0, 1024)
        allowance = Allowance(None if memory is None else arguments.size("memory", memory))
        max_masked = arguments.share("max_masked", max_masked)
        if not isinstance(id_field, str | None) or id_field in ("", MASK):
            raise Error(f"id_field must be a name for the new field, not {id_field!r}.")
        pad = arguments.choice("remainder", remainder, ("pad", "drop")) == "pad"
        self._job = Job(source, shuffle, seed, batch_size, epochs, pad)
        collator = Collator(
            self._job,
            transforms=with_stacked_types(calls("transforms", transforms), self._job.parts),
            batch_transforms=calls("batch_transforms", batch_transforms),
            ragged=arguments.names("ragged", ragged),
            masking=arguments.choice("on_error", on_error, ("raise", "mask")) == "mask",
            nested=None if nested is None else arguments.flag("nested", nested),
            buckets=buckets,
            id_field=id_field,
        )
        collator.check_early()
        check_pads(collator.transforms, collator.batch_transforms, [part.view.specs for part in self._job.parts])
        if collator.has_image_transforms:
            from jaxshard._loader.image_masks import check_masks

            check_masks(collator.transforms)
        measured = functools.partial(fields_with_fractions, collator)
        placement = Placement(sharding, self._job.batch_size, collator.nested, measured, collator.own_specs)
        if collator.grouping:
            self._job.arrange(functools.partial(collator.grouping.arrange, masking=collator.masking))
        self._job.arrange(functools.partial(push_down, transforms=collator.transforms))
        self._settings = Settings(collator, placement, threads, processes, allowance, max_masked)
        self._checked = False
        self._detour = advice.Detour()
        collator.check_keys()
        collator.check_random_maps()
        if placement.rows_are_known:
            self._check_for_this_host()
        else:  # Whatever rows this host gets, it needs at least the blocks of one.
            check_memory(self._job, self._job.host_plan(self._job.stream, np.arange(1), allowance.most), 0, allowance)
        advice.advise_on_mixing(self._job)
        advice.advise_on_passes(self._job)

    @classmethod
    def from_config(cls, path: PathLike, **overrides: Any) -> "Loader":
        """Returns the loader that a YAML file describes.

        Args:
          path: Where the config is. The paths in it count from its folder.
          **overrides: Arguments of `Loader`, such as `sharding`. They win over the file's.

        Example:
          >>> _ = open("run.yaml", "w").write("version: 1\\nsource: {path: data/records}\\nbatch_size: 4")
          >>> js.Loader.from_config("run.yaml", batch_size=2).records(0)
          array([0, 1])
        """
        from jaxshard._config.build import loader_arguments

        known = inspect.signature(Loader).parameters
        for name in overrides.keys() - known.keys():
            raise Error(unknown("argument of Loader:", name, known))
        if "batch_size" not in (given := loader_arguments(path, overrides)):
            raise Error(f"{path} has no batch_size. Set it there, or pass batch_size=.")
        return cls(**given)

    def _check_for_this_host(self) -> None:
        """Makes the checks and gives the advice that need this host's rows: once, as soon as those are known."""
        if self._checked:
            return
        job = self._job
        if grouped := job.stream.grouped:
            for key, size in zip(grouped.keys, grouped.sizes, strict=True):
                self._settings.placement.check_size(size, f"batch_sizes[{key!r}]")
        host = self._settings.assignment(job.stream, position=0, steps=None)
        workers = divide(host, self._settings.processes or 1)
        worker = workers[0]  # It has the most rows.
        readers = job.batch_size // len(host.rows) * len(workers)
        plan = job.host_plan(job.stream, worker.rows, worker.memory)
        check_memory(job, plan, len(workers), self._settings.memory, worker.threads)
        self._settings.memory.register(plan, len(workers))
        advice.advise_on_reading(job, worker.memory, readers)
        if grouping := self._settings.collator.grouping:
            grouping.advise(job, readers)
        self._checked = True

    def __iter__(self) -> Iterator:
        self._check_for_this_host()
        return Iterator(self._settings, self._detour.note)

    def map(self, transform: Any) -> "Loader":
        """Returns the same loader, with a function applied to each finished batch, in the thread that asks for it.

        Its iterator has the same state and methods, so it resumes on any number of hosts.

        Args:
          transform: A function or a Grain `Map`. It gets global arrays if there is a `sharding`, and may return
            anything. For work on rows, `transforms` and `batch_transforms` are faster, since they run ahead.

        Example:
          >>> loader = js.Loader(js.ArraySource({"x": range(4)}), batch_size=2).map(lambda batch: batch["x"] + 1)
          >>> loader.read(1)
          array([3, 4])
        """
        function = transform.map if isinstance(transform, grain.transforms.Map) else transform
        if not callable(function):
            raise Error(f"Loader.map takes a function or a Grain Map, not {transform!r}.")
        mapped = copy.copy(self)
        maps = *self._settings.maps, function
        mapped._settings = dataclasses.replace(self._settings, maps=maps)  # noqa: SLF001
        return mapped

    def mp_prefetch(self, options: Any = None, *_: Any, **__: Any) -> "Loader":
        """Refuses Grain's workers, since `processes` does their work. With none, it returns the loader."""
        if options is None or options.num_workers:
            self.set_slice(slice(None))
        return self

    def set_slice(self, sl: slice, sequential_slice: bool = False) -> None:
        """Refuses to be divided, as Grain's `mp_prefetch` and `ElasticIterator` would have it."""
        raise Error(
            "A js.Loader needs neither mp_prefetch nor ElasticIterator, and cannot be sliced for them. It batches, "
            "divides rows among hosts and resumes on any number of them itself. For workers, pass processes=."
        )

    @property
    def element_spec(self) -> Any:
        """Returns a batch's tree with a `jax.ShapeDtypeStruct` for each array, so that a step can be compiled first.

        They have their shardings. A field of objects has just a `shape` and a `dtype`. With `buckets`, it is a dict of
        such trees by key. It reads the first record at most, of each key, or, after `map`, the first batch.

        Example:
          >>> js.Loader(js.ArraySource({"x": np.ones((8, 3), np.float32)}), batch_size=2).element_spec["x"]
          ShapeDtypeStruct(shape=(2, 3), dtype=float32)
        """
        return element_spec(self._settings, functools.partial(self._read, Start(self._job, self._job.stream)))

    @property
    def _element_spec(self) -> Any:
        """Returns what `grain.experimental.get_element_spec` gives, which is one tree with None for varying sizes."""
        return merged(self.element_spec.values()) if self._settings.collator.grouping else self.element_spec

    def __len__(self) -> int:
        """Returns the number of steps, which is the same on every host."""
        if (steps := self._job.stream.steps(0)) is None:
            raise Endless("A loader with epochs=None has no length.")
        return steps

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"Loader({self._source!r}, batch_size={self._job.batch_size}, shuffle={self.schedule!r})"

    @property
    def source(self) -> Any:
        """Returns the source or mixture, whose `locate` traces the ids that `records` gives."""
        return self._source

    @property
    def schedule(self) -> Any:
        """Returns the schedule in use. Where a mixture's sources got different ones, a dict of them by name."""
        return self._job.shuffle

    def _seek(self, step: int, state: State | None) -> Start:
        if state is None:
            self._detour.advise()
        return seek(self._job, step, state)

    def records(self, step: int, *, state: State | None = None) -> np.ndarray:
        """Returns the record ids of a global batch, with -1 for padding. It reads no records.

        Args:
          step: From 0.
          state: If given, steps count from it.

        Example:
          >>> js.Loader(js.ArraySource({"x": range(5)}), batch_size=2).records(2)
          array([ 4, -1])
        """
        start = self._seek(step, state)
        check_same_records(self._job, start.job, "so its ids would name other records of `loader.source`")
        return start.job.ids(start.stream.rows(start.position, 1, np.arange(start.job.batch_size)))

    def read(self, step: int, *, state: State | None = None) -> Any:
        """Returns one step's batch, as the iterator would give it on this host. It reads only the blocks of that step.

        Args:
          step: From 0.
          state: If given, steps count from it.

        Example:
          >>> js.Loader(js.ArraySource({"x": range(5)}), batch_size=2).read(1)["x"]
          array([2, 3])
        """
        return self._settings.mapped(self._read(self._seek(step, state)))

    def _read(self, start: Start) -> dict[str, Any]:
        settings = self._settings.for_job(start.job)
        assignment = settings.assignment(start.stream, start.position, steps=1)
        with contextlib.ExitStack() as stack:
            with deferring_ctrl_c():
                pipeline = stack.enter_context(contextlib.closing(Pipeline(settings, assignment, processes=0)))
            made = pipeline.next()
        made.log_masked()
        return made.batch


def job_behind(loader: Loader) -> Job:
    """Returns a loader's job, so that the lab can plan its run without reading."""
    return loader._job  # noqa: SLF001


def settings_behind(loader: Loader) -> Settings:
    """Returns a loader's checked arguments, so that a notebook can show a few of its rows."""
    return loader._settings  # noqa: SLF001
