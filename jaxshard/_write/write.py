"""`js.write`."""

from collections.abc import Mapping
from typing import Any, Unpack

from jaxshard import _arguments, _executors
from jaxshard._errors import Error
from jaxshard._sources.files.parquet import ParquetSource
from jaxshard._sources.mixture import mix_of
from jaxshard._sources.source import view_of
from jaxshard._storage.stores import PathLike, RemoteOptions, Stores
from jaxshard._threads import default_memory
from jaxshard._write.folder import Folder
from jaxshard._write.steps import Write


def write(
    source: Any,
    folder: PathLike,
    *,
    shuffle: bool = False,
    seed: int = 0,
    executor: Any = None,
    memory: int | str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **network: Unpack[RemoteOptions],
) -> ParquetSource:
    """Writes a source as Parquet with small row groups and a page index, and opens the result.

    The files are the same for any executor and memory. After a kill, the same call carries on; until it ends, the
    folder does not open. Nothing is overwritten that this write did not make.

    Args:
      source: Any source whose records are dicts, but not a `Mixture`.
      folder: A new or empty folder, or the URL of one.
      shuffle: Writes the records in a random order. That takes two passes, and room for one more copy meanwhile.
      seed: With the count of records, it alone decides that order.
      executor: A `concurrent.futures.Executor` or a Dask client whose workers can reach the source and the folder;
        by default, threads.
      memory: Bounds the records that those default threads hold; by default a quarter of the RAM.
      storage_options, network: For a folder in object storage, as in `js.open`.

    Example:
      >>> shuffled = js.write(js.ArraySource({"x": range(5)}), "shuffled", shuffle=True)
      >>> [record["x"] for record in shuffled]
      [0, 1, 2, 4, 3]
    """
    if mix_of(source):
        raise Error(
            "A Mixture cannot be written, since its records depend on the loader's shuffle and epoch. "
            "Write each of its sources, and mix those."
        )
    view = view_of(source)
    if not view.records:
        raise Error(f"The source is empty, so there is nothing to write: {source!r}. Check its paths and filters.")
    if not isinstance(shuffle, bool):
        raise Error(f"shuffle must be True or False, not {shuffle!r}. Schedules are for js.Loader.")
    _executors.check(executor)
    seed = _arguments.seed(seed)
    memory = default_memory() if memory is None else _arguments.size("memory", memory)
    target = Folder(folder, Stores(storage_options, {**network}))

    Write(view, target, seed if shuffle else None, executor, memory).run()
    written = ParquetSource(target.path, storage_options=storage_options, **network)
    if len(written) != view.records:
        raise Error(
            f"{target.name} holds {len(written):,} records instead of {view.records:,}, so it was changed after it "
            "was written. Remove it, and write again."
        )
    return written
