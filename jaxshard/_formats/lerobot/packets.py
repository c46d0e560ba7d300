"""Indexes an MP4 file's packets, reads those that some frames need by byte range, and decodes them apart from the file.

The index's summary has the codec's settings and the length of a tick. Its table has a `PACKET` for each, as stored.

Index `video`, one for each video of a LeRobot data set, and its place; built when it is first read.
- Table, by packet: offset, time in ticks (i64), size (u32), whether it is a key frame, and whether it is shown (u8).
  The summary has the codec, its settings and the tick.
"""

import contextlib
import functools
import io
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxshard._common import videos
from jaxshard._common.digest import digest
from jaxshard._common.errors import Error, StorageError
from jaxshard._common.forks import freed_in_child
from jaxshard._common.integers import distinct, ranges
from jaxshard._indexes.index import Index, IndexTask
from jaxshard._indexes.store import IndexStore
from jaxshard._storage.file import File, Meter
from jaxshard._storage.scattered import read_ranges

PACKET = np.dtype([("offset", "<i8"), ("time", "<i8"), ("size", "<u4"), ("key", "?"), ("shown", "?")])
_VERSION = 1  # The layout of what is cached.
_SETTINGS = ("width", "height", "colorspace", "color_range")  # Some codecs learn these from the container alone.
_GAP = 64 << 10  # Sound may lie between the packets of a remote file.
# Threads that want the same index wait for one to build it.
_LOCKS = [freed_in_child(threading.Lock()) for _ in range(256)]
_local = threading.local()


class Codec(NamedTuple):
    name: str
    extradata: bytes
    settings: tuple[int, ...]  # As in `_SETTINGS`.


class Encoded(NamedTuple):
    """One frame. Its own packet is the last, after all those from its key frame on, which its neighbours share."""

    codec: Codec
    file: str
    first: int  # The key frame's packet in the file.
    packets: tuple[bytes, ...]


class _Outline(io.RawIOBase):
    """An MP4 file with zeros in place of its packets, so that FFmpeg can list those without their being fetched."""

    def __init__(self, file: File) -> None:
        self._size = file.size
        self._offset = 0
        self._pieces: list[tuple[int, bytes]] = []
        if file.read(4, 4) != b"ftyp":
            raise Error("It is not an MP4 file.")
        for kind, start, stop in videos.boxes(file.read, file.size):
            if stop > file.size:
                raise Error(f"It is cut short: it has {file.size:,} bytes, and needs {stop:,}.")
            self._pieces.append((start, file.read(start, 16 if kind == b"mdat" else stop - start)))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._offset = offset + (0, self._offset, self._size)[whence]
        return self._offset

    def read(self, size: int = -1) -> bytes:
        data = bytearray(max(min(size, self._size - self._offset), 0))
        for start, piece in self._pieces:
            place = max(start - self._offset, 0)
            part = piece[max(self._offset - start, 0) :][: max(len(data) - place, 0)]
            data[place : place + len(part)] = part
        self._offset += len(data)
        return bytes(data)


def _index(file: File) -> Index:
    # A parser, or a look at the first frames, would find only zeros.
    with videos.video_stream(_Outline(file), fflags="+noparse+nofillin", probesize="32") as stream:
        rows = [(p.pos, p.pts, p.size, p.is_keyframe, not p.is_discard) for p in videos.packets_of(stream)]
        codec = stream.codec_context
        summary = {
            "codec": codec.name,
            "extradata": (codec.extradata or b"").hex(),
            "settings": [int(getattr(codec, name)) for name in _SETTINGS],
            "tick": float(stream.time_base),
        }
    return Index(summary, np.array(rows, PACKET).tobytes())


class Video:
    """A video file with its index, which is built when the file is first read, and cached."""

    def __init__(self, file: File, store: IndexStore) -> None:
        task = IndexTask(f"video-{digest(_VERSION, file.place, file.stamp)}", functools.partial(_index, file))
        try:
            with Meter(), _LOCKS[hash(file.path) % len(_LOCKS)]:  # Indexing is not counted as reading the data.
                index = (store.load(task) or store.build(task)) if file.version else task.run()
        except Error as error:
            if type(error) is not Error:
                raise
            raise StorageError(
                f"{file.name} cannot be read. {error} Fetch it again, or leave its episodes out with episodes=."
            ) from None
        summary = index.summary
        self._file = file
        self._codec = Codec(summary["codec"], bytes.fromhex(summary["extradata"]), tuple(summary["settings"]))
        self._packets = packets = np.frombuffer(index.table, PACKET)
        self._keys = np.flatnonzero(packets["key"])
        shown = np.flatnonzero(packets["shown"])
        self._shown = shown[np.argsort(packets["time"][shown], kind="stable")]
        self._seconds = packets["time"][self._shown] * summary["tick"]
        self.memory_bytes = (1 << 10) + 2 * packets.nbytes

    def _nearest(self, seconds: np.ndarray, within: float) -> np.ndarray:
        """Returns the packet of the frame that is shown nearest to each time, or -1."""
        if not len(self._shown):
            return np.full(len(seconds), -1)
        after = np.minimum(self._seconds.searchsorted(seconds), len(self._shown) - 1)
        before = np.maximum(after - 1, 0)
        nearest = np.where(seconds - self._seconds[before] <= self._seconds[after] - seconds, before, after)
        return np.where(np.abs(self._seconds[nearest] - seconds) <= within, self._shown[nearest], -1)

    def frames(self, seconds: np.ndarray, within: float) -> list[Encoded | None]:
        """Reads the frames at these times, with one request for neighbours. It gives None where there is none."""
        file = self._file
        lasts = self._nearest(seconds, within)
        firsts = (
            videos.first_needed(self._packets["time"], self._keys, lasts)
            if len(self._keys)
            else np.full_like(lasts, -1)
        )
        found = firsts >= 0
        numbers = distinct(ranges(firsts[found], (lasts + 1 - firsts)[found]))
        offsets, sizes = (self._packets[name][numbers].astype(np.int64) for name in ("offset", "size"))
        if (offsets + sizes > file.size).any():
            raise StorageError(f"{file.name} is damaged: it lists frames that lie beyond its end. Fetch it again.")
        data, starts = read_ranges([file], np.zeros_like(numbers), offsets, sizes, _GAP if file.store.remote else 0)
        packets = tuple(bytes(data[a : a + size]) for a, size in zip(starts.tolist(), sizes.tolist(), strict=True))
        name = file.name
        return [
            Encoded(self._codec, name, first, packets[place : place + last + 1 - first]) if first >= 0 else None
            for first, last, place in zip(
                firsts.tolist(), lasts.tolist(), numbers.searchsorted(firsts).tolist(), strict=True
            )
        ]


@contextlib.contextmanager
def _decoder(codec: Codec) -> Iterator[Any]:
    """Lends a decoder. Each thread keeps its last for AV1, which starts slowly and remembers nothing once flushed.

    H.264's would keep the parameter sets that it has met, so that a picture might depend on what was decoded before.
    """
    kept, decoder = vars(_local).pop("kept", (None, None))
    yield (decoder := decoder if kept == codec else _new_decoder(codec))
    if decoder.codec.canonical_name == "av1":
        _local.kept = codec, decoder


def _new_decoder(codec: Codec) -> Any:
    decoder = videos.pyav().CodecContext.create(codec.name, "r")
    decoder.thread_count = 1
    decoder.options = dict(videos.DECODING)
    decoder.extradata = codec.extradata or None
    for name, value in zip(_SETTINGS, codec.settings, strict=True):
        setattr(decoder, name, value)
    return decoder


def _numbered(packets: Sequence[bytes]) -> Iterator[Any]:
    """Yields PyAV's packets, each with its place from 1 on for its time, by which its frame is known."""
    for place, data in enumerate(packets, 1):
        packet = videos.pyav().Packet(len(data))  # Decoders read past the end, and only this way leaves room.
        packet.update(data)
        packet.pts = place
        yield packet


def _pixels(run: Sequence[Encoded]) -> Iterator[tuple[int, np.ndarray]]:
    """Decodes frames that have one key frame. Yields each distinct one's count of packets, and its pixels."""
    codec, file, first, packets = max(run, key=lambda frame: len(frame.packets))
    wanted = {len(frame.packets) for frame in run}
    try:
        with videos.ffmpeg_errors(), _decoder(codec) as decoder:
            for decoded in videos.decoded(decoder, _numbered(packets)):
                if decoded.pts in wanted:
                    wanted.remove(decoded.pts)
                    yield decoded.pts, videos.rgb(decoded)
        if wanted:
            raise Error("The video is damaged: one of its frames does not decode.")
    except Error as error:
        raise type(error)(f"In {file}, from packet {first:,} on: {error}") from error.__cause__


def pictures(frames: Sequence[Encoded]) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each frame's place and its pixels. Frames that have the same key frame share the work."""
    runs: dict[tuple[str, int], list[int]] = {}
    for place, frame in enumerate(frames):
        runs.setdefault((frame.file, frame.first), []).append(place)
    for places in runs.values():
        for count, pixels in _pixels([frames[place] for place in places]):
            yield from ((place, pixels) for place in places if len(frames[place].packets) == count)
