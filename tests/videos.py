"""Videos whose frames show their own numbers, as twelve black or white tiles."""

import functools
import io
import os
from fractions import Fraction

import numpy as np

os.environ.setdefault("SVT_LOG", "1")  # The AV1 encoder would print its settings.

CODECS = {
    "h264": ("libx264", {"x264-params": "keyint=12:bframes=3:b-adapt=0:scenecut=0"}),
    "open h264": ("libx264", {"x264-params": "keyint=12:bframes=4:b-adapt=0:scenecut=0:open-gop=1"}),
    "short h264": ("libx264", {"g": "2", "preset": "ultrafast"}),
    "refreshed h264": ("libx264", {"x264-params": "keyint=12:bframes=0:intra-refresh=1"}),
    "open hevc": ("libx265", {"x265-params": "keyint=12:bframes=4:b-adapt=0:open-gop=1:log-level=none:pools=none"}),
    "av1": ("libsvtav1", {"g": "12", "preset": "12", "svtav1-params": "lp=1"}),
    "short av1": ("libsvtav1", {"g": "2", "preset": "12", "svtav1-params": "lp=1"}),
    "vp8": ("libvpx", {"g": "12"}),
    "vp9": ("libvpx-vp9", {"g": "12", "cpu-used": "8"}),
    "mpeg4": ("mpeg4", {"g": "12", "bf": "2"}),
    "mpeg2": ("mpeg2video", {"g": "12", "bf": "2"}),
}


def drawn(number, size=(48, 64)):
    """The picture of a number below 4,096."""
    bits = (number >> np.arange(12) & 1).reshape(3, 4).astype(np.uint8) * 255
    rows, columns = np.arange(size[0]) * 3 // size[0], np.arange(size[1]) * 4 // size[1]
    return np.repeat(bits[rows][:, columns, None], 3, 2)


def shown(pictures):
    """The number in a picture, or nested lists of those in several."""
    pictures = np.asarray(pictures)
    height, width = pictures.shape[-3:-1]
    tiles = pictures[..., 1][..., np.arange(1, 6, 2) * height // 6, :][..., np.arange(1, 8, 2) * width // 8]
    assert ((tiles < 64) | (tiles > 192)).all()
    return ((tiles.reshape(*tiles.shape[:-2], 12) > 128) @ (1 << np.arange(12))).tolist()


def encode(pictures, codec="h264", container="mp4", *, times=None, fps=30, turn=None, **options):
    """`times` are in frames of 1 / `fps` seconds. `turn` is degrees anticlockwise, and then whether to mirror."""
    import av

    name, settings = CODECS[codec]
    with av.open(file := io.BytesIO(), "w", format=container, options=options) as out:
        stream = out.add_stream(name, fps, settings)
        stream.height, stream.width = pictures[0].shape[:2]
        stream.codec_context.thread_count = 1
        if turn:
            stream.set_display_rotation(*turn)
        for picture, time in zip(pictures, range(len(pictures)) if times is None else times, strict=True):
            frame = av.VideoFrame.from_ndarray(picture, "rgb24")
            frame.pts, frame.time_base = int(time), Fraction(1, fps)
            out.mux(stream.encode(frame))
        out.mux(stream.encode())
    return file.getvalue()


@functools.cache
def numbered_video(count, codec="h264", container="mp4", *, first=0, size=(48, 64), **options):
    return encode([drawn(first + number, size) for number in range(count)], codec, container, **options)
