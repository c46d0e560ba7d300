"""LeRobot's videos and clips beside bare PyAV: python benchmarks/video.py FOLDER [cpu] [http] [clips]

The data set has one camera of 640 by 480 in AV1, encoded as LeRobot does it, in files that are links to one of 17 MiB.
A sample is two frames and 50 actions.
"""

import functools
import http.server
import io
import json
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Any
from unittest import mock

import av
import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from grain.sharding import ShardOptions

import jaxshard as js
from measuring import drain, medians, print_table

CAMERA = "observation.images.top"
VIDEO = f"videos/{CAMERA}/chunk-000/file-000.mp4"
FILES, EPISODES, LENGTH, FPS = 64, 2, 600, 30  # Episodes in a file, and frames in an episode.
BATCH = 16
OFFSETS = {CAMERA: [-1, 0], "action": range(50)}


def encode(file: Any, codec: str, options: dict[str, str], frames: int, height: int, width: int) -> None:
    """A camera pans over a scene with detail at several scales."""
    rng = np.random.default_rng(0)
    layers = (rng.normal(size=(height // n, (width + frames) // n, 3)) * n**0.5 for n in (3, 12, 48))
    scene = np.clip(128 + 6 * sum(cv2.resize(each, (width + frames, height)) for each in layers), 0, 255)
    with av.open(file, "w", format="mp4") as video:
        stream = video.add_stream(codec, FPS, options, width=width, height=height)
        for frame in range(frames):
            video.mux(stream.encode(av.VideoFrame.from_ndarray(scene[:, frame : frame + width].astype(np.uint8))))
        video.mux(stream.encode())


def write(root: Path) -> None:
    os.environ["SVT_LOG"] = "1"
    for folder in ("data/chunk-000", "meta/episodes/chunk-000", Path(VIDEO).parent):
        (root / folder).mkdir(parents=True, exist_ok=True)
    encode(episode := io.BytesIO(), "libsvtav1", {"g": "2", "crf": "30", "preset": "12"}, LENGTH, 480, 640)
    with av.open(root / VIDEO, "w", options={"movflags": "faststart"}) as video:
        for number in range(EPISODES):
            with av.open(io.BytesIO(episode.getvalue())) as part:
                if not number:
                    stream = video.add_stream_from_template(part.streams.video[0], opaque=True)
                for packet in filter(lambda packet: packet.size, part.demux()):
                    packet.pts = packet.dts = packet.pts + int(Fraction(number * LENGTH, FPS) / packet.time_base)
                    packet.stream = stream
                    video.mux(packet)
    for number in range(1, FILES):
        os.link(root / VIDEO, root / VIDEO.replace("file-000", f"file-{number:03d}"))
    numbers, frames = np.divmod(np.arange(FILES * EPISODES * LENGTH), LENGTH)
    actions = pa.FixedSizeListArray.from_arrays(np.random.default_rng(0).random(14 * len(frames), np.float32), 14)
    table = {"action": actions, "timestamp": np.float32(frames / FPS), "frame_index": frames, "episode_index": numbers}
    pq.write_table(pa.table(table), root / "data/chunk-000/file-000.parquet", row_group_size=LENGTH)
    numbers = np.arange(FILES * EPISODES)
    files, places = np.divmod(numbers, EPISODES)
    episodes = {"episode_index": numbers, "length": np.full_like(numbers, LENGTH)}
    episodes |= dict.fromkeys(("data/chunk_index", "data/file_index", f"videos/{CAMERA}/chunk_index"), 0 * numbers)
    where = {"file_index": files, "from_timestamp": places * LENGTH / FPS, "to_timestamp": (places + 1) * LENGTH / FPS}
    episodes |= {f"videos/{CAMERA}/{name}": values for name, values in where.items()}
    pq.write_table(pa.table(episodes), root / "meta/episodes/chunk-000/file-000.parquet")
    info = {"codebase_version": "v3.0", "fps": FPS, "features": {CAMERA: {"dtype": "video"}}}
    info["data_path"] = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
    info["video_path"] = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
    (root / "meta/info.json").write_text(json.dumps(info))


def cpu_seconds(work: Callable[[], Any]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def cpu(root: Path) -> None:
    """Both make the same batches of one file's epoch. They take turns step by step, so that drift hits both alike."""
    source = js.open(root, episodes=range(EPISODES)).windows(OFFSETS)
    loader = js.Loader(source, batch_size=BATCH, shuffle=True)
    steps = [loader.records(step).tolist() for step in range(len(loader))]
    container = av.open(root / VIDEO)
    stream = container.streams.video[0]
    stream.codec_context.thread_count = 1
    tick = int(1 / stream.time_base / FPS)

    def bare(frames: list[int]) -> np.ndarray:
        batch = np.empty((BATCH, 2, 480, 640, 3), np.uint8)
        for row, frame in zip(batch, frames, strict=True):
            first = frame - bool(frame % LENGTH)
            container.seek(first * tick, stream=stream)
            for decoded in container.decode(stream):
                if decoded.pts >= first * tick:
                    places = slice(None) if first == frame else decoded.pts // tick - first
                    row[places] = decoded.to_ndarray(format="rgb24", threads=1)
                if decoded.pts == frame * tick:
                    break
        return batch

    assert np.array_equal(bare(steps[0]), loader.read(0)[CAMERA])
    theirs = 0.0
    began = time.process_time()
    for frames, _ in zip(steps, loader, strict=True):
        start = time.thread_time()
        bare(frames)
        theirs += time.thread_time() - start
    ours = time.process_time() - began - theirs  # On all its threads, from its start.
    report("two frames of AV1", {"bare PyAV, with its container open": theirs, "jaxshard": ours}, len(source))


def report(title: str, seconds: dict[str, float], samples: int) -> None:
    base = next(iter(seconds.values()))
    rows = ([name, f"{1000 * each / samples:.2f}", f"{each / base:.2f}"] for name, each in seconds.items())
    print_table([title, "CPU, ms a sample", "ratio"], *rows)


class Ranges(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: Any

    def do_GET(self) -> None:
        path = self.server.root / self.path[1:]
        data = b""
        self.send_response(206 if path.is_file() else 404)
        if path.is_file():
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            with open(path, "rb") as file:
                data = os.pread(file.fileno(), last + 1 - first, first)
            self.send_header("Content-Range", f"bytes {first}-{first + len(data) - 1}/{path.stat().st_size}")
            self.send_header("ETag", '"1"')
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.server.sent.append(len(data))
        self.wfile.write(data)

    def log_message(self, *_: Any) -> None:
        pass


def over_http(root: Path) -> None:
    """The server counts all that it sends, from the opening on, with nothing cached. Packets are not decoded.

    Data under 1 GiB gets a true shuffle, for which each host reads it all.
    """
    pixels = np.zeros((2, 1, 1, 3), np.uint8)
    no_pixels = mock.patch("jaxshard._formats.lerobot.frames.pictures", lambda _: enumerate(pixels))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Ranges) as server, no_pixels:
        server.root = root
        threading.Thread(target=server.serve_forever, daemon=True).start()
        rows = []
        for files, hosts in [(4, 1), (4, 4), (FILES, 1), (FILES, 4)]:
            server.sent = []
            url, size = f"http://127.0.0.1:{server.server_port}", files * (root / VIDEO).stat().st_size
            for host in range(hosts):
                with tempfile.TemporaryDirectory() as indexes:
                    source = js.open(url, episodes=range(files * EPISODES), index_dir=indexes).windows(OFFSETS)
                    drain(js.Loader(source, batch_size=64, shuffle=True, sharding=ShardOptions(host, hosts)))
            rows.append([f"{size >> 20:,} MiB", str(hosts), f"{sum(server.sent) / size:.2f}", f"{len(server.sent):,}"])
        server.shutdown()
    print_table(["a shuffled epoch over HTTP", "hosts", "bytes, over the videos'", "requests"], *rows)


def clips(root: Path) -> None:
    """From ten seconds of H.264 at 340 by 256, with a key frame every two."""
    encode(file := io.BytesIO(), "libx264", {"g": "60", "preset": "veryfast"}, 300, 256, 340)
    starts = [int(draw * 240) for draw in np.random.default_rng(0).random(20)]

    def bare() -> None:
        for start in starts:
            with av.open(io.BytesIO(file.getvalue())) as container:
                stream = container.streams.video[0]
                stream.codec_context.thread_count = 1
                tick = int(1 / stream.time_base / FPS)
                container.seek(start * tick, stream=stream)
                wanted = range(start * tick, (start + 64) * tick, 4 * tick)
                frames = (frame for frame in container.decode(stream) if frame.pts in wanted)
                np.stack([next(frames).to_ndarray(format="rgb24", threads=1) for _ in wanted])

    def ours() -> None:
        rng = np.random.default_rng(0)
        for _ in starts:
            js.video.RandomClip("mp4", 16, stride=4).random_map({"mp4": file.getvalue()}, rng)

    ways = {"bare PyAV, which seeks": bare, "`RandomClip`": ours}
    found = medians({name: functools.partial(cpu_seconds, way) for name, way in ways.items()}, 5)
    report("16 frames, 4 apart", found, len(starts))


if __name__ == "__main__":
    data = Path(sys.argv[1])
    if not (data / "meta/info.json").exists():
        write(data)
    for name, measure in {"cpu": cpu, "http": over_http, "clips": clips}.items():
        if name in sys.argv[2:] or not sys.argv[2:]:
            measure(data)
