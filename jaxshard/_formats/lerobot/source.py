"""`js.LeRobotSource`: it checks the arguments, and opens the table that the view of frames is made from."""

from collections.abc import Iterable, Mapping
from typing import Any, Unpack

import numpy as np

from jaxshard._common import arguments, choices
from jaxshard._common.columns import check_fields
from jaxshard._common.errors import Error, UnknownChoice
from jaxshard._common.integers import distinct
from jaxshard._formats.choice import Choice
from jaxshard._formats.columnar.format import options_of
from jaxshard._formats.files import open_files
from jaxshard._formats.lerobot.frames import TASK, TASK_INDEX, TIMESTAMP, Frames
from jaxshard._formats.lerobot.meta import EPISODE, Meta, Statistics
from jaxshard._formats.parquet.format import Parquet
from jaxshard._indexes.store import IndexStore
from jaxshard._storage.listing import absolute_paths
from jaxshard._storage.stores import Network, PathLike, Stores
from jaxshard._views.source import Source

# Of all the cameras together. Neighbouring frames are much alike, so many small blocks mix best.
_BLOCK_BYTES = 1 << 20


def _chosen(meta: Meta, episodes: Iterable[int] | None) -> np.ndarray:
    """Returns the places of the user's episodes in `meta.episodes`."""
    if episodes is None:
        return np.arange(len(meta.episodes))
    numbers = arguments.integers("episodes", sorted(episodes) if isinstance(episodes, set | frozenset) else episodes)
    if numbers.ndim != 1 or not len(numbers) or len(distinct(numbers)) < len(numbers):
        raise Error(f"episodes must be a list of different numbers, such as range(40), not {episodes!r:.60}.")
    for number in np.setdiff1d(numbers, meta.episodes)[:1]:
        raise Error(f"{meta.name} has no episode {number}. Its own run from {meta.episodes[0]} to {meta.episodes[-1]}.")
    return meta.episodes.searchsorted(np.sort(numbers))


class LeRobotSource(Source):
    """A LeRobot data set of version 2 or 3. A record is a frame: its columns, its cameras' pictures, and its `"task"`.

    A picture is uint8 RGB, rows by columns by 3, whether it is stored in a video or an image. A depth image keeps its
    stored values, and a depth video is refused. Videos are read by byte range. A record gets the frame that is nearest
    to its `timestamp`, and is a bad one if none is within half a frame's time. `windows` stays within episodes.

    Args:
      root: The path or URL of the folder that holds `meta/` and `data/`.
      fields: The columns and cameras to read, and `"task"`; by default all. The cameras shape the shuffled order.
      episodes: The numbers of the episodes to take; by default all. They come in the order in which they are stored.
      index_dir: Where indexes are cached; by default the user's cache folder.
      storage_options, network: For object storage, as in `js.open`.

    Attributes:
      episodes: The numbers of its episodes, ascending.
      fps: Frames a second.

    Example:
      >>> source = js.LeRobotSource("data/robot", episodes=[0, 2])
      >>> len(source), source[0]["observation.images.top"].shape, source[0]["task"]
      (30, (48, 64, 3), 'pick')
    """

    @choices.remakeable
    def __init__(
        self,
        root: PathLike,
        *,
        fields: Iterable[str] | None = None,
        episodes: Iterable[int] | None = None,
        index_dir: PathLike | None = None,
        storage_options: Mapping[str, Any] | None = None,
        **network: Unpack[Network],
    ) -> None:
        if len(roots := absolute_paths(root)) != 1:
            raise Error("A LeRobot source has one root. Open each data set, and give them to js.Mixture.")
        stores = Stores(storage_options, network)
        self._meta = meta = Meta(roots[0].rstrip("/"), stores)
        chosen = _chosen(meta, episodes)
        fields = arguments.fields(fields)
        wants_tasks = TASK not in meta.features and (fields is None or TASK in fields)
        tasks = meta.tasks() if wants_tasks else None
        made = [*meta.videos, *[TASK] * bool(tasks)]
        if fields and meta.features:
            check_fields(fields, dict.fromkeys([*meta.features, *made]))
        cameras = [field for field in meta.videos if fields is None or field in fields]
        for field in filter(meta.depths.__contains__, cameras):
            raise Error(f"{field!r} of {meta.name} is a depth video, which is not read. Name the others in fields=.")

        needed = [EPISODE, *[TIMESTAMP] * bool(cameras), *[TASK_INDEX] * bool(tasks)]
        columns = fields and [*(field for field in fields if field not in made), *needed]
        files = meta.tables(chosen)
        choice = Choice(files, details=[[{}, None]] * len(files))  # No partitions, and no Delta table.
        format = Parquet(**options_of(columns, None, None), root=meta.name)
        table = open_files(format, choice, IndexStore(index_dir, stores))
        check_fields(needed, table.specs)

        block_bytes = choices.choose("lerobot_blocks", None, lambda: _BLOCK_BYTES)
        if not isinstance(block_bytes, int) or block_bytes < 1:
            raise UnknownChoice(f"The stored choice of blocks, {block_bytes!r}, is damaged or from a newer jaxshard.")
        fields = fields or tuple(dict.fromkeys([*table.specs, *made]))
        super().__init__(Frames(table, meta, chosen, fields, tasks, block_bytes))
        self.episodes: list[int] = meta.episodes[chosen].tolist()
        self.fps = meta.fps

    @property
    def statistics(self) -> Statistics:
        """The whole data set's `"mean"`, `"std"`, `"min"`, `"max"` and any others, by field, whatever `episodes` is.

        They are float32, and fit the records as they are: a camera's have a value from 0 to 255 for each channel.
        """
        return self._meta.statistics
