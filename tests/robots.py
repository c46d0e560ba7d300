"""Writes LeRobot data sets in which every value tells its frame's number. The layouts are those of LeRobot's writer."""

import itertools
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from support import encoded, write_files
from videos import drawn, numbered_video

TOP, WRIST = "observation.images.top", "observation.images.wrist"
FIRST = {TOP: 0, WRIST: 1000}  # The number that each camera shows in the first frame.
TASKS = ["pick", "place"]
FPS = 30


def _lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def _statistics(ids):
    actions = np.stack([ids, -ids], 1)
    action = {name: getattr(actions, name)(0).tolist() for name in ("min", "max", "mean", "std")}
    camera = {name: [[[value]]] * 3 for name, value in {"min": 0, "max": 1, "mean": 0.2, "std": 0.4}.items()}
    return {"action": action | {"count": [len(ids)]}, TOP: camera | {"count": [len(ids)]}}


def _table(ids, episode, cameras, more):
    frames = ids - ids[0]
    columns = {
        camera: [{"bytes": encoded(drawn(FIRST[camera] + number)), "path": "frame.png"} for number in ids]
        for camera, kind in cameras.items()
        if kind == "image"
    }
    columns |= {
        "action": pa.FixedSizeListArray.from_arrays(np.stack([ids, -ids], 1).astype(np.float32).ravel(), 2),
        "timestamp": (frames / FPS).astype(np.float32),
        "frame_index": frames,
        "episode_index": np.full(len(ids), episode),
        "index": ids,
        "task_index": np.full(len(ids), episode % 2),
    }
    return pa.table(columns | {name: list(map(make, ids.tolist())) for name, make in more.items()})


def write_robot(root, lengths=(20, 7, 10), version=3, cameras=None, codec="short av1", per_file=2, more=None):
    """`cameras` says of each "video" or "image". `more` has functions of a frame's number, for other columns."""
    cameras = {TOP: "video"} if cameras is None else cameras
    bounds = np.cumsum([0, *lengths]).tolist()
    ids = list(itertools.starmap(np.arange, itertools.pairwise(bounds)))
    tables = [_table(each, episode, cameras, more or {}) for episode, each in enumerate(ids)]
    features = {name: {"dtype": "float32"} for name in tables[0].column_names}
    features |= {camera: {"dtype": kind, "shape": [48, 64, 3]} for camera, kind in cameras.items()}
    info = {"fps": FPS, "features": features, "chunks_size": 2, "total_episodes": len(lengths)}
    episodes = [{"episode_index": n, "tasks": [TASKS[n % 2]], "length": length} for n, length in enumerate(lengths)]
    videos = [camera for camera, kind in cameras.items() if kind == "video"]
    files = {}
    if version == 2:
        per_file = 1
        info["codebase_version"] = "v2.1"
        info["data_path"] = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
        info["video_path"] = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
        files["meta/episodes.jsonl"] = _lines(episodes)
        files["meta/tasks.jsonl"] = _lines({"task_index": n, "task": task} for n, task in enumerate(TASKS))
        by_episode = ({"episode_index": n, "stats": _statistics(each)} for n, each in enumerate(ids))
        files["meta/episodes_stats.jsonl"] = _lines(by_episode)
    else:
        info["codebase_version"] = "v3.0"
        info["data_path"] = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
        info["video_path"] = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
        files["meta/stats.json"] = json.dumps(_statistics(np.concatenate(ids))).encode()
        files["meta/tasks.parquet"] = _parquet([pa.table({"task_index": [0, 1], "__index_level_0__": TASKS})])

    for number, first in enumerate(range(0, len(lengths), per_file)):
        stop = min(first + per_file, len(lengths))
        place = {"chunk_index": number // 2, "file_index": number % 2}
        names = place | {"episode_chunk": number // 2, "episode_index": number}
        files[info["data_path"].format(**names)] = _parquet(tables[first:stop])
        for camera in videos:
            video = numbered_video(bounds[stop] - bounds[first], codec, first=FIRST[camera] + bounds[first])
            files[info["video_path"].format(video_key=camera, **names)] = video
        for n in range(first, stop) if version == 3 else ():
            start, end = ((bounds[each] - bounds[first]) / FPS for each in (n, n + 1))
            episodes[n] |= {f"data/{name}": value for name, value in place.items()}
            for name, value in (place | {"from_timestamp": start, "to_timestamp": end}).items():
                episodes[n] |= {f"videos/{camera}/{name}": value for camera in videos}
        if version == 3:
            path = "meta/episodes/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet".format(**place)
            files[path] = _parquet([pa.Table.from_pylist(episodes[first:stop])])
    write_files(root, files | {"meta/info.json": json.dumps(info).encode()})
    return root


def _parquet(tables):
    """A row group for each."""
    with pq.ParquetWriter(sink := pa.BufferOutputStream(), tables[0].schema) as writer:
        for table in tables:
            writer.write_table(table)
    return sink.getvalue().to_pybytes()
