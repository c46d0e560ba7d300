"""Reads a LeRobot data set's `meta/` folder, which tells its fields, episodes, files, tasks and statistics.

Version 2 has a Parquet file and a video for each episode. Version 3 has many episodes in each, and says where.
"""

import contextlib
import dataclasses
import functools
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jaxshard._common.errors import Error, blame
from jaxshard._common.threads import parallel
from jaxshard._storage.file import File, Missing, for_blocks, redact
from jaxshard._storage.http import Http
from jaxshard._storage.listing import REMOTE_THREADS
from jaxshard._storage.second_try import with_second_try
from jaxshard._storage.stores import Stores

INFO = "meta/info.json"
EPISODE = "episode_index"
Statistics = dict[str, dict[str, np.ndarray]]

_VERSION = re.compile(r"v?([23])\.\d+")
_STATED_VERSION = re.compile(rb'"codebase_version"\s*:\s*"([\w.]+)"')
_MOST_INFO_BYTES = 1 << 20
_TEMPLATE = re.compile(r"([^{}]|\{\w+(:0?\d?d)?\})+")
_EPISODES = "meta/episodes/chunk-{:03d}/file-{:03d}.parquet"


def version_at(root: str, stores: Stores) -> str | None:
    """Returns the version of the LeRobot data set in a folder, or None if it holds none."""
    with contextlib.suppress(Missing):
        file = stores.store(root).stat(f"{root.rstrip('/')}/{INFO}")
        if file and (found := _STATED_VERSION.search(file.read(0, _MOST_INFO_BYTES))):
            return found[1].decode()
    return None


def _is_depth(feature: Mapping[str, Any]) -> bool:
    facts = {**(feature.get("video_info") or {}), **(feature.get("info") or {})}
    return bool(facts.get("is_depth_map") or facts.get("video.is_depth_map"))


@dataclasses.dataclass
class Meta:
    """The folder of one data set. Making it reads the description and the list of episodes."""

    root: str
    stores: Stores

    def __post_init__(self) -> None:
        self.name = redact(self.root)
        self._store = self.stores.store(self.root)
        if not (file := self._optional(INFO)):
            raise Error(f"{self.name} has no {INFO}, so it is not the root of a LeRobot data set.")
        with blame(file.name):
            self._info = info = with_second_try(lambda: json.loads(file.read(0, file.size)))
            if not (version := _VERSION.fullmatch(str(info.get("codebase_version")))):
                raise Error(
                    f"{file.name} has the version {info.get('codebase_version')!r}, and jaxshard reads 2 and 3. "
                    "Convert it with LeRobot, or read its numbers alone with js.ParquetSource."
                )
            self._is_v3 = version[1] == "3"
            self.fps = info.get("fps")
            self.features: dict[str, Any] = info.get("features") or {}
            self.videos = [name for name, each in self.features.items() if each["dtype"] == "video"]
            self.images = [name for name, each in self.features.items() if each["dtype"] == "image"]
            self.depths = [name for name in [*self.videos, *self.images] if _is_depth(self.features[name])]
            if self.videos and not 0 < self.fps < math.inf:
                raise ValueError(f"fps is {self.fps!r}")
        with self._blame("list of episodes"):
            episodes = self._episodes_v3() if self._is_v3 else pa.Table.from_pylist(self._lines("meta/episodes.jsonl"))
            if not episodes.num_rows:
                raise Error(f"{self.name} lists no episodes in meta/. Finish recording it, or fetch it again.")
            self._episodes = episodes.sort_by(EPISODE)
            self.episodes = self._column(EPISODE, np.int64)  # Ascending. Every array by episode is in this order.
            self.lengths = self._column("length", np.int64)
            if not np.diff(self.episodes).all():
                raise ValueError("an episode is listed twice")

    def _blame(self, what: str) -> Any:
        return blame(f"The {what} in {self.name}/meta")

    def _column(self, name: str, dtype: Any) -> np.ndarray:
        return np.array(self._episodes[name].to_pylist(), dtype)

    def _file(self, path: str) -> File:
        if ".." in path.split("/"):
            raise Error(f"{self.name}/{INFO} names {path!r}, which lies outside the data set and is never opened.")
        if file := self._store.stat(f"{self.root}/{path}"):
            return file
        raise Missing(f"{self.name}/{path} is not a file.")

    def _optional(self, path: str) -> File | None:
        with contextlib.suppress(Missing):
            return self._file(path)
        return None

    def files(self, paths: Sequence[str]) -> list[File]:
        """Returns the files at these paths from the root."""
        try:
            return parallel(self._file, paths, REMOTE_THREADS if self._store.remote else 1)
        except Missing as error:
            raise Missing(f"{error} Fetch it, or choose what is there with episodes= and fields=.") from None

    def _lines(self, path: str) -> list[Any]:
        file = self._file(path)
        return with_second_try(
            lambda: [json.loads(line) for line in file.read(0, file.size).splitlines() if line.strip()]
        )

    def _episodes_v3(self) -> pa.Table:
        tables = []
        for file in self._episode_files():
            parquet = pq.ParquetFile(for_blocks(file))
            names = [name for name in parquet.schema_arrow.names if not name.startswith(("stats/", "tasks"))]
            tables.append(parquet.read(names, use_threads=False))
            if sum(map(len, tables)) == self._info.get("total_episodes"):
                break
        if (listed := sum(map(len, tables))) < (total := self._info.get("total_episodes", 0)):
            raise Error(f"{self.name}/meta/episodes lists {listed:,} of {total:,} episodes. Fetch the rest of it.")
        return pa.concat_tables(tables, promote_options="permissive") if tables else pa.table({})

    def _episode_files(self) -> Iterator[File]:
        """Yields the files by counting, since HTTP cannot list."""
        chunk = number = 0
        while (file := self._optional(_EPISODES.format(chunk, number))) or number:
            chunk, number = (chunk, number + 1) if file else (chunk + 1, 0)
            yield from filter(None, [file])

    def _paths(self, key: str, columns: str, **more: str) -> list[str]:
        """Fills in one of the description's patterns for each episode. `columns` starts the names of its numbers."""
        if not _TEMPLATE.fullmatch(pattern := self._info[key]):
            raise ValueError(f"{key} is {pattern!r}")
        if self._is_v3:
            chunks, files = (self._column(f"{columns}/{name}_index", np.int64).tolist() for name in ("chunk", "file"))
            return [pattern.format(chunk_index=c, file_index=f, **more) for c, f in zip(chunks, files, strict=True)]
        size = self._info["chunks_size"]
        return [pattern.format(episode_chunk=n // size, episode_index=n, **more) for n in self.episodes.tolist()]

    def tables(self, chosen: np.ndarray) -> list[File]:
        """Returns Parquet files that hold these episodes, which are places in `episodes`."""
        if self._is_v3 and not isinstance(self._store, Http):  # LeRobot lists them too, whatever the episodes say.
            found = self._store.glob(f"{self.root}/data/", "*/*.parquet").files
            if found := [file for file in found if not file.base_name.startswith(".")]:
                return sorted(found, key=lambda file: file.path)
        with self._blame("place of the frames"):
            paths = self._paths("data_path", "data")
        return self.files(sorted(set(paths)) if self._is_v3 else [paths[place] for place in chosen])

    def footage(self, camera: str) -> tuple[list[str], np.ndarray, np.ndarray]:
        """Returns, by episode, the path of its video, and the seconds at which it starts and stops there."""
        with self._blame(f"place of {camera!r}"):
            paths = self._paths("video_path", f"videos/{camera}", video_key=camera)
            if not self._is_v3:
                return paths, np.zeros(len(paths)), np.full(len(paths), np.inf)
            starts, stops = (self._column(f"videos/{camera}/{end}_timestamp", float) for end in ("from", "to"))
            return paths, starts, stops

    def tasks(self) -> dict[int, str] | None:
        """Returns each task's text by its number, or None if there is no list of them."""
        if not (file := self._optional(path := "meta/tasks.parquet" if self._is_v3 else "meta/tasks.jsonl")):
            return None
        with self._blame("list of tasks"):
            rows = pq.ParquetFile(for_blocks(file)).read().to_pylist() if self._is_v3 else self._lines(path)
            # pandas gives the column of texts this name, if its index had none.
            return {row["task_index"]: row["task" if "task" in row else "__index_level_0__"] for row in rows}

    @functools.cached_property
    def statistics(self) -> Statistics:
        """Each field's statistics. Those of a camera are brought to the shape and the scale of its pixels."""
        with self._blame("statistics"):
            if not self._is_v3 and self._optional("meta/episodes_stats.jsonl"):
                by_episode = [line["stats"] for line in self._lines("meta/episodes_stats.jsonl")]
                fields = dict.fromkeys(field for each in by_episode for field in each)
                found = {field: _pooled([each[field] for each in by_episode if field in each]) for field in fields}
            else:
                file = self._file("meta/stats.json")
                found = json.loads(file.read(0, file.size))
            return {
                field: {name: self._as_in_records(field, name, np.array(value)) for name, value in values.items()}
                for field, values in found.items()
            }

    def _as_in_records(self, field: str, name: str, value: np.ndarray) -> np.ndarray:
        if name == "count":
            return value.reshape(()).astype(np.int64)
        if field in self.videos or field in self.images:
            value = value.ravel() * (1 if field in self.depths else 255)
        return value.astype(np.float32)


def _pooled(episodes: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Returns the statistics of all the frames, from those of each episode."""
    least, most, means, spreads, counts = (
        np.array([each[name] for each in episodes], float) for name in ("min", "max", "mean", "std", "count")
    )
    mean = np.average(means, 0, counts.ravel())
    variance = np.average(spreads**2 + (means - mean) ** 2, 0, counts.ravel())
    return {"min": least.min(0), "max": most.max(0), "mean": mean, "std": np.sqrt(variance), "count": counts.sum()}
