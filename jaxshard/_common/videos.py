"""What clips and LeRobot's cameras share: opening a video with PyAV, and turning its frames into pixels.

A *packet* is one frame as it is encoded. Packets are stored in the order of decoding, which with B-frames is not the
order of showing. A *key* frame can be decoded alone.
"""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxshard._common.errors import Error, require

EXTENSIONS = {"mp4", "m4v", "mov", "mkv", "webm", "avi", "flv", "mpg", "mpeg", "wmv", "ogv"}
MAX_PIXELS = 150_000_000
DECODING = {"max_pixels": str(MAX_PIXELS)}
# FFmpeg would follow a playlist to other files and URLs. So it gets only these containers, and no protocol.
_OPENING = {"format_whitelist": "mov,matroska,avi,flv,mpeg,mpegts,asf,ogg,gif", "protocol_whitelist": "none"}
_local = threading.local()


@functools.cache
def pyav() -> Any:
    """Returns PyAV, imported on first use."""
    return require("av", "video", "Decoding video")


@contextlib.contextmanager
def ffmpeg_errors() -> Iterator[None]:
    """Blames the bytes for FFmpeg's errors. Their types, such as `PermissionError`, would blame this machine."""
    try:
        yield
    except pyav().FFmpegError as error:
        raise Error(f"The video is damaged, or is none that FFmpeg reads in place: {error.strerror}.") from None


@contextlib.contextmanager
def video_stream(file: Any, **options: str) -> Iterator[Any]:
    """Opens a binary file, and gives its first stream of video, which decodes on the calling thread alone."""
    av = pyav()
    # Before version 19, PyAV refuses a title that is not UTF-8, unless it is told otherwise.
    lenient = {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}
    with (
        ffmpeg_errors(),
        av.open(file, "r", options=DECODING, container_options=_OPENING | options, **lenient) as opened,
    ):
        covers = av.stream.Disposition.attached_pic
        stream = next((each for each in opened.streams.video if not each.disposition & covers), None)
        if stream is None or stream.codec_context is None:
            raise Error("The file holds no video, or none in a codec that FFmpeg knows.")
        stream.codec_context.thread_count = 1
        stream.codec_context.options = dict(DECODING)
        yield stream


def packets_of(stream: Any) -> Iterator[Any]:
    """Yields the stream's packets, less the empty one that ends them."""
    return (packet for packet in stream.container.demux(stream) if packet.size)


def boxes(read: Callable[[int, int], bytes], size: int) -> Iterator[tuple[bytes, int, int]]:
    """Yields the type, the start and the stated end of each outermost box of an MP4 file."""
    start = 0
    while start + 8 <= size:
        head = read(start, 16)
        length = int.from_bytes(head[:4])
        length = {0: size - start, 1: int.from_bytes(head[8:])}.get(length, length)
        if length < 8:
            return
        yield head[4:8], start, start + length
        start += length


def first_needed(times: np.ndarray, keys: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Returns the packet at which decoding starts for each wanted one, or -1. `keys` are the key frames' packets.

    A frame that is stored after a key frame but shown before it, as in an open GOP, needs the key frame before that.
    """
    place = np.searchsorted(keys, wanted, "right") - 1
    keys = np.append(keys, -1)
    place -= (place >= 0) & (times[keys[place]] > times[wanted])
    return np.asarray(keys[place])


def decoded(codec: Any, packets: Any) -> Iterator[Any]:
    """Yields the frames of some packets that start with a key frame, and then readies the codec for others."""
    for packet in itertools.chain(packets, [None]):
        for frame in codec.decode(packet):
            if frame.is_corrupt:  # The decoder has made up some of its pixels.
                raise Error("The video is damaged: one of its frames does not decode in full.")
            yield frame
    codec.flush_buffers()


def rgb(frame: Any, height: int | None = None, width: int | None = None) -> np.ndarray:
    """Returns a frame's pixels as uint8 RGB, whose rows may not be contiguous."""
    if not hasattr(_local, "reformatter"):  # PyAV's own may have threads, which a forked child would wait for.
        _local.reformatter = pyav().video.reformatter.VideoReformatter()
    return np.asarray(_local.reformatter.reformat(frame, width, height, "rgb24", threads=1).to_ndarray())
