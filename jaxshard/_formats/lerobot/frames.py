"""The view of a LeRobot data set's frames: the rows of its table, each with a picture from every camera.

The table and each camera are stored views of their own, so a plan holds and counts their blocks apart, and a window of
actions fetches no pictures.

Index `runs`, one for each run of blocks of a LeRobot data set's table.
- Table: lists of i64 that the summary names: for each run of frames that keep the rate, its first row, its episode, and
  the bits of its time in seconds (f64).
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxshard._common import videos
from jaxshard._common.columns import HOST, Columns, Spec, objects
from jaxshard._common.digest import digest
from jaxshard._common.errors import Error, StorageError
from jaxshard._common.integers import distinct, groups, ranges, run_starts
from jaxshard._common.lru import LruCache
from jaxshard._formats.lerobot.meta import EPISODE, Meta
from jaxshard._formats.lerobot.packets import Encoded, Video, pictures
from jaxshard._indexes.index import Index
from jaxshard._indexes.store import IndexStore
from jaxshard._storage.file import File
from jaxshard._transforms import pixels
from jaxshard._views import passes
from jaxshard._views.episodes import Recorded
from jaxshard._views.field_decode import Decoded, FieldDecode
from jaxshard._views.view import Costs, Need, Stored, View

TASK, TASK_INDEX, TIMESTAMP = "task", "task_index", "timestamp"
_VERSION = 1  # The layout of what is cached, and part of the identity.
_ON_THE_BEAT = 1e-4  # Seconds. LeRobot allows this much, on top of float32's rounding.
_NEAREST = 0.49  # Of the time between two frames.
_INDEX_BYTES = 64 << 20  # Of each camera's indexes that stay in memory.
_ROW_BYTES = 300  # For a frame's Python objects.
_PICTURE = Spec(np.dtype(np.uint8), None)  # Descriptions disagree on the order of the axes.


class Runs(NamedTuple):
    """The frames, as runs of rows that are of one episode and follow each other at the data set's rate."""

    starts: np.ndarray  # The id of each one's first frame, and then the count of frames.
    rows: np.ndarray  # That frame's id in the table.
    episodes: np.ndarray  # The place of its episode in `Meta.episodes`.
    seconds: np.ndarray  # That frame's time in its episode.

    def of(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each frame's run, and its place in that."""
        runs = self.starts.searchsorted(ids, "right") - 1
        return runs, ids - self.starts[runs]


def _find_runs(table: View, fps: float | None, blocks: range) -> Index:
    """Returns the runs in some blocks. A frame whose timestamp is off the beat is one by itself."""
    found = []
    for request in passes.requests(table, blocks):
        columns = request.fetch()
        for field, values in columns.items():
            if values.dtype.kind not in "iuf" or values.size != len(values):
                raise Error(
                    f"{field!r} must be one number in each row, but is not near {table.locate(request.ids[0])}."
                )
        episodes = columns[EPISODE].ravel().astype(np.int64)
        goes_on = episodes[1:] == episodes[:-1]
        seconds = np.zeros(len(episodes))
        if fps:
            seconds = np.nan_to_num(columns[TIMESTAMP].ravel().astype(float), nan=-1, posinf=-1, neginf=-1)
            beats = np.rint(seconds * fps)
            on_beat = np.abs(seconds - beats / fps) <= _ON_THE_BEAT + np.abs(seconds) * np.finfo(np.float32).eps
            seconds = np.where(on_beat, beats / fps, seconds)
            goes_on &= on_beat[1:] & on_beat[:-1] & (np.diff(beats) == 1)
        found.append(np.stack([request.ids, episodes, seconds.view(np.int64)])[:, np.append(True, ~goes_on)])
    rows, episodes, seconds = np.concatenate(found, axis=1)
    return passes.index_of([], rows=rows, episodes=episodes, seconds=seconds)


def runs_in(table: View, meta: Meta, chosen: np.ndarray, *, timed: bool) -> Runs:
    """Finds the chosen episodes' frames in a cached pass, and checks them against the list of episodes."""
    fps = meta.fps if timed else None
    narrow = table.narrowed([EPISODE, TIMESTAMP] if timed else [EPISODE])
    name = f"runs-{passes.name_of(narrow, _VERSION, fps)}"
    find = functools.partial(_find_runs, narrow, fps)
    indexes = passes.run(narrow, name, find, passes.store_of(table), "Finding the episodes in")
    rows, numbers, seconds = (passes.table(indexes, name) for name in ("rows", "episodes", "seconds"))
    counts = np.diff(rows, append=table.records)
    taken = np.isin(numbers, meta.episodes[chosen])
    if len(chosen) == len(meta.episodes) and not taken.all():
        run = np.argmin(taken)
        raise Error(
            f"{meta.name}/meta does not list episode {numbers[run]}, which starts at {table.locate(int(rows[run]))}. "
            "Finish recording the data set, or fetch it again."
        )
    episodes = meta.episodes.searchsorted(numbers[taken])
    lengths = np.bincount(episodes, counts[taken], len(meta.episodes))
    for place in chosen[lengths[chosen] != meta.lengths[chosen]][:1]:
        raise Error(
            f"Episode {meta.episodes[place]} of {meta.name} has {int(lengths[place]):,} frames in data/, but meta/ "
            f"gives it {meta.lengths[place]:,}. Fetch the data set again, or leave that one out with episodes=."
        )
    return Runs(np.append(0, np.cumsum(counts[taken])), rows[taken], episodes, seconds[taken].view(float))


class Footage(NamedTuple):
    """One camera's videos, and by episode where its pictures are. An episode that was not chosen has no file."""

    files: list[File]
    numbers: np.ndarray  # Of the file.
    starts: np.ndarray  # In seconds of that.
    stops: np.ndarray
    frame_bytes: np.ndarray  # The file's average.

    @classmethod
    def of(cls, meta: Meta, camera: str, chosen: np.ndarray) -> "Footage":
        by_episode, starts, stops = meta.footage(camera)
        paths, numbers = np.unique(by_episode, return_inverse=True)
        used = distinct(numbers[chosen])
        files = meta.files(paths[used].tolist())
        sizes = np.zeros(len(paths))
        sizes[used] = [file.size for file in files]
        frame_bytes = sizes / np.maximum(np.bincount(numbers, meta.lengths), 1)
        return cls(files, used.searchsorted(numbers), starts, stops, frame_bytes[numbers])


class Camera(Stored):
    """One camera's encoded frames, or in place of one the reason that it is missing. Local ones are read singly."""

    def __init__(self, footage: Footage, runs: Runs, block_sizes: np.ndarray, fps: float, store: IndexStore) -> None:
        episodes = runs.episodes[runs.of(np.cumsum(block_sizes) - block_sizes)[0]]
        size = np.ceil(block_sizes * footage.frame_bytes[episodes])
        remote = footage.files[0].store.remote
        super().__init__(
            block_sizes, Costs(size + _ROW_BYTES * block_sizes, size, 1), reads_blocks=remote, remote=remote
        )
        self.label = "Camera"
        self.identity = digest([file.size for file in footage.files], footage.starts.astype("<f8").tobytes())
        self.specs = {}
        self.data_bytes = int(size.sum())
        self.footage = footage
        self._runs = runs
        self._fps = fps
        self._store = store.for_files()
        self._videos: LruCache[int, Video] = LruCache(_INDEX_BYTES, _memory_bytes)

    def read_block(self, block: int) -> Columns:
        return self.read_records(self.block_starts[block] + np.arange(self.block_sizes[block]))

    def read_records(self, ids: np.ndarray) -> Columns:
        footage = self.footage
        runs, places = self._runs.of(ids)
        episodes = self._runs.episodes[runs]
        seconds = footage.starts[episodes] + self._runs.seconds[runs] + places / self._fps
        within = _NEAREST / self._fps
        # Beyond these lie the frames of other episodes.
        is_inside = (footage.starts[episodes] - within <= seconds) & (seconds < footage.stops[episodes] - within)
        frames = np.empty(len(ids), object)
        for number, ours in groups(footage.numbers[episodes]) if len(ids) else ():
            file = footage.files[number]
            video = self._videos.get(number, lambda number: Video(footage.files[number], self._store))
            found = zip(video.frames(seconds[ours], within), seconds[ours].tolist(), is_inside[ours], strict=True)
            frames[ours] = objects(
                frame if frame and inside else f"{file.name} has no frame of this episode at {time:.4f} seconds."
                for frame, time, inside in found
            )
        return {"frame": frames}


def _memory_bytes(video: Video) -> int:
    return video.memory_bytes


def _from_video(frames: Sequence[Encoded | str]) -> Decoded:
    for reason in (frame for frame in frames if isinstance(frame, str)):
        raise Error(reason)
    return pictures(frames)  # type: ignore[arg-type]


def _from_images(structs: Sequence[Any], *, depth: bool) -> Decoded:
    if None in structs:
        raise Error("The image is None.")
    decode: Callable[[bytes], np.ndarray] = pixels.values if depth else pixels.image
    return enumerate(decode(pixels.struct_bytes(each) if pixels.is_struct(each) else each) for each in structs)


def _block_sizes(table: View, runs: Runs, episodes: np.ndarray, frame_bytes: Any, block_bytes: int) -> np.ndarray:
    """Returns blocks that each lie in one of the table's. With videos, they are even pieces of an episode too."""
    jumps = np.flatnonzero(np.diff(runs.rows - runs.starts[:-1])) + 1  # Where episodes were left out.
    run = np.maximum(runs.rows.searchsorted(table.block_starts, "right") - 1, 0)
    edges = np.clip(runs.starts[run] + table.block_starts - runs.rows[run], runs.starts[run], runs.starts[run + 1])
    cuts = distinct(np.concatenate([runs.starts[[0, -1]], runs.starts[jumps], edges]))
    if frame_bytes is None:
        return np.diff(cuts)
    cuts = distinct(np.append(cuts, episodes))
    sizes = np.diff(cuts)
    video_bytes = sizes * frame_bytes[runs.episodes[runs.of(cuts[:-1])[0]]]
    pieces = np.clip(np.rint(video_bytes / block_bytes), 1, sizes).astype(np.int64)
    whole = np.repeat(np.arange(len(sizes)), pieces)  # What each piece is cut from.
    starts = cuts[whole] + ranges(np.zeros_like(pieces), pieces) * sizes[whole] // pieces[whole]
    return np.diff(starts, append=cuts[-1])


class Frames(Recorded):
    """The frames of some episodes, with these fields."""

    label = "LeRobotSource"

    def __init__(
        self,
        table: View,
        meta: Meta,
        chosen: np.ndarray,
        fields: Sequence[str],
        tasks: Mapping[int, str] | None,
        block_bytes: int,
    ) -> None:
        super().__init__(table)
        footage = {field: Footage.of(meta, field, chosen) for field in meta.videos if field in fields}
        self._runs = runs = runs_in(table, meta, chosen, timed=bool(footage))
        self.episodes = np.append(runs.starts[run_starts(runs.episodes)], runs.starts[-1])
        if not len(runs.rows):
            raise Error(f"The chosen episodes of {meta.name} have no frames.")
        frame_bytes = sum(each.frame_bytes for each in footage.values()) if footage else None
        self.block_sizes = _block_sizes(table, runs, self.episodes, frame_bytes, block_bytes)
        assert table.origin.indexes and table.data_bytes is not None
        store = table.origin.indexes
        self._cameras = {
            field: Camera(each, runs, self.block_sizes, meta.fps, store) for field, each in footage.items()
        }
        self._tasks = tasks
        self._decoders: dict[str, Any] = dict.fromkeys(footage, _from_video)
        for field in filter(table.specs.__contains__, meta.images):
            self._decoders[field] = functools.partial(_from_images, depth=field in meta.depths)
        self._depths = meta.depths
        if footage:
            videos.pyav()  # So that a missing extra is reported before any record is read.

        cameras = self._cameras.values()
        numbers = meta.episodes[chosen].astype("<i8").tobytes()
        self.identity = digest(table.identity, "lerobot", _VERSION, numbers, [each.identity for each in cameras])
        table_bytes = table.data_bytes * self.records // table.records
        self.data_bytes = table_bytes + sum(each.data_bytes or 0 for each in cameras)
        self.expansion = 1 + (table.expansion - 1) * table_bytes / max(self.data_bytes, 1)  # Videos stay encoded.
        self.origin = dataclasses.replace(
            table.origin,
            files=[*table.origin.files, *(file for each in footage.values() for file in each.files)],
            settings=digest(
                table.origin.settings, tasks, meta.fps, *(each.stops.tobytes() for each in footage.values())
            ),
            finer_blocks=None,
        )
        self._choose(fields)

    def _choose(self, fields: Sequence[str]) -> None:
        """Sets all that depends on the fields."""
        table = self.source
        self._cameras = {field: each for field, each in self._cameras.items() if field in fields}
        self._tasks = self._tasks if TASK in fields else None
        stored = [field for field in fields if field not in self._cameras and not (field == TASK and self._tasks)]
        self._stored = tuple(dict.fromkeys([*stored, *[TASK_INDEX] * bool(self._tasks)]))
        decoders = {field: each for field, each in self._decoders.items() if field in fields}
        self.specs = {field: table.specs.get(field, HOST) for field in fields}
        self.specs |= {field: None if field in self._depths else _PICTURE for field in decoders}
        self.decode = FieldDecode(decoders) if decoders else None
        self.record_bytes = table.record_bytes + sum(each.record_bytes for each in self._cameras.values())

    @property
    def _has_images(self) -> bool:
        """Whether the table holds pictures, so that it is the larger part."""
        return not self._decoders.keys().isdisjoint(self.source.specs)

    @property
    def separate_fields(self) -> Sequence[str]:
        return () if self._has_images else list(self._cameras)

    def _with(self, fields: Sequence[str]) -> "Frames":
        view = copy.copy(self)
        view._choose(fields)  # noqa: SLF001
        return view

    def with_fields(self, fields: Sequence[str]) -> View:
        """A table of numbers alone stays as it is, so that all the views share its blocks."""
        view = self._with(fields)
        if not self._has_images:
            return view
        return view.over(self.source.with_fields(view._stored or [EPISODE]))._with(fields)  # type: ignore[attr-defined, no-any-return]  # noqa: SLF001

    def need_of(self, ids: np.ndarray, fields: Sequence[str]) -> Need:
        return Need(self._with(fields), ids, np.zeros_like(ids), fields)

    def _rows(self, ids: np.ndarray) -> np.ndarray:
        runs, places = self._runs.of(ids)
        return np.asarray(self._runs.rows[runs] + places)

    def needs(self, ids: np.ndarray, epochs: np.ndarray) -> list[Need]:
        cameras = [Need(camera, ids, epochs) for camera in self._cameras.values()]
        return [Need(self.source, self._rows(ids), epochs, self._stored), *cameras]

    def make(self, ids: np.ndarray, needed: list[Columns]) -> Columns:
        made = needed[0] | {field: each["frame"] for field, each in zip(self._cameras, needed[1:], strict=True)}
        if self._tasks:
            made[TASK] = objects(map(self._tasks.get, made[TASK_INDEX].ravel().tolist()), len(ids))
            for row in np.flatnonzero(np.equal(made[TASK], None))[:1]:  # type: ignore[call-overload]
                raise StorageError(
                    f"meta/ lists no task {made[TASK_INDEX][row]}, which {self.locate(int(ids[row]))} has. "
                    f"Fetch the data set again, or leave {TASK!r} out of fields=."
                )
        return {field: made[field] for field in self.specs}

    def lengths(self, field: str, ids: np.ndarray) -> np.ndarray | None:
        is_stored = field in self._stored and field not in self._decoders
        return self.source.lengths(field, self._rows(ids)) if is_stored else None

    def type_name(self, field: str) -> str:
        if field in self._decoders:
            return "picture from video" if field in self._cameras else "picture"
        return self.source.type_name(field) if field in self._stored else "string"
