"""From an encoded video to some of its frames, which are numbered in the order in which they are shown.

The plain way decodes the whole video. Where a container gives each frame's time, a short cut decodes only the packets
from a key frame to the wanted ones.
"""

import io
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxshard._common import videos
from jaxshard._common.errors import Error
from jaxshard._transforms.orientation import AS_STORED, Orientation

Pick = Callable[[int], np.ndarray]  # From a video's count of frames to the numbers of those to take, ascending.

_TIMED_CONTAINERS = ("mov", "matroska")
_ONE_FRAME_A_PACKET = {"h264", "hevc", "av1", "vp8", "vp9", "mpeg4", "mjpeg", "prores", "ffv1"}
_VP8_SHOWN = 0x10  # In a packet's first byte.
_EBML = b"\x1a\x45\xdf\xa3"


def clip(data: bytes, pick: Pick) -> tuple[np.ndarray, np.ndarray]:
    """Returns the picked frames, upright, and whether each exists. The last frame stands in for those beyond it."""
    if (stated := _stated_size(data)) > len(data):
        raise Error(f"The video is cut short: it has {len(data):,} bytes, and needs {stated:,}.")
    return _from_key_frames(data, pick) or _from_the_start(data, pick)


def _stated_size(data: bytes) -> int:
    """Returns how long an MP4, Matroska or AVI file says that it is. FFmpeg takes a cut for the end of the video."""
    if data[4:8] == b"ftyp":
        found = videos.boxes(lambda start, size: data[start : start + size], len(data))
        return max((stop for kind, _, stop in found if kind in (b"mdat", b"moov", b"moof")), default=0)
    if data.startswith(b"RIFF"):
        size = int.from_bytes(data[4:8], "little")
        return 0 if size == 2**32 - 1 else size + 8
    return _ebml_end(data, _ebml_end(data, 0)) if data.startswith(_EBML) else 0


def _ebml_end(data: bytes, start: int) -> int:
    """Returns the end of one of Matroska's outermost elements, or 0 if it was streamed and does not say."""
    width = 9 - int.from_bytes(data[start + 4 : start + 5]).bit_length()
    unknown = (1 << 7 * width) - 1
    size = int.from_bytes(data[start + 4 : start + 4 + width]) & unknown
    return 0 if size == unknown else start + 4 + width + size


def _from_the_start(data: bytes, pick: Pick) -> tuple[np.ndarray, np.ndarray]:
    """Decodes the video once to count its frames, and again as far as the last wanted one."""
    with videos.video_stream(io.BytesIO(data)) as stream:
        count = sum(1 for _ in videos.decoded(stream.codec_context, videos.packets_of(stream)))
    if not count:
        raise Error("The video has no frames.")
    numbers = pick(count)
    with videos.video_stream(io.BytesIO(data)) as stream:
        frames = enumerate(videos.decoded(stream.codec_context, videos.packets_of(stream)))
        return _stacked(frames, np.minimum(numbers, count - 1)), numbers < count


def _from_key_frames(data: bytes, pick: Pick) -> tuple[np.ndarray, np.ndarray] | None:
    """Takes the short cut. Returns None where the packets do not tell the frames, or anything is amiss."""
    with videos.video_stream(io.BytesIO(data)) as stream:
        codec = stream.codec_context
        name = codec.codec.canonical_name
        if not stream.container.format.name.startswith(_TIMED_CONTAINERS) or name not in _ONE_FRAME_A_PACKET:
            return None
        packets = list(videos.packets_of(stream))
        times = np.array([packet.pts for packet in packets])
        if times.dtype.kind != "i" or not packets[0].is_keyframe:
            return None
        # An edit list hides the frames that lie before a cut, which the later ones still need.
        hidden = [each.is_discard or (name == "vp8" and not memoryview(each)[0] & _VP8_SHOWN) for each in packets]
        shown = np.flatnonzero(np.logical_not(hidden))
        shown = shown[np.argsort(times[shown], kind="stable")]
        if not len(shown) or times[shown[0]] < times[0] or not np.diff(times[shown]).all():
            return None
        numbers = pick(len(shown))
        wanted = shown[np.minimum(numbers, len(shown) - 1)]
        keys = np.flatnonzero([packet.is_keyframe for packet in packets])
        frames = _wanted_frames(codec, packets, wanted, videos.first_needed(times, keys, wanted))
        try:
            return _stacked(((frame.pts, frame) for frame in frames), times[wanted]), numbers < len(shown)
        except (Error, videos.pyav().FFmpegError):
            return None


def _wanted_frames(codec: Any, packets: list[Any], wanted: np.ndarray, starts: np.ndarray) -> Iterator[Any]:
    """Yields the frames of the wanted packets, among others. `starts` has the first packet that each needs."""
    runs: list[list[int]] = []
    for start, last in sorted(zip(starts.tolist(), wanted.tolist(), strict=True)):
        if runs and start <= runs[-1][1]:
            runs[-1][1] = max(runs[-1][1], last)
        else:
            runs.append([max(start, 0), last])
    needed = set(wanted.tolist())

    def fed(first: int, last: int) -> Iterator[Any]:
        for number in range(first, last + 1):
            if codec.name == "h264":  # Its packets say for sure whether others refer to them.
                codec.skip_frame = "DEFAULT" if number in needed else "NONREF"
            yield packets[number]

    for first, last in runs:
        yield from videos.decoded(codec, fed(first, last))


def _stacked(frames: Iterator[tuple[int, Any]], marks: np.ndarray) -> np.ndarray:
    """Returns the frames that have these ascending marks, with the size and the orientation of the first."""
    done = 0
    for mark, frame in frames:
        if mark != marks[done]:
            continue
        if not done:
            turn = _orientation(frame)
            size = frame.height, frame.width
            out = np.empty((len(marks), *turn.size(size), 3), np.uint8)
        stop = int(marks.searchsorted(mark, "right"))
        out[done:stop] = turn.upright(videos.rgb(frame, *size))
        if (done := stop) == len(marks):
            return out
    raise Error("The video is damaged: one of its frames does not decode.")


def _orientation(frame: Any) -> Orientation:
    """Returns the quarter turn or the mirroring that is nearest to a frame's display matrix."""
    # `frame.side_data` would tie the frame into a cycle, which holds its pixels until the garbage is collected.
    matrix = videos.pyav().sidedata.sidedata.SideDataContainer(frame).get("DISPLAYMATRIX")
    if matrix is None:
        return AS_STORED
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()  # It takes (x, y) to (ax + cy, bx + dy).
    return Orientation(True, b < 0, c < 0) if abs(b) > abs(a) else Orientation(False, d < 0, a < 0)
