"""Video transforms. Each takes a field of encoded bytes, and leaves uint8 RGB: frames by rows by columns by 3."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import grain
import numpy as np

from jaxshard._common import arguments, videos
from jaxshard._common.columns import check_fields, mask_name
from jaxshard._common.errors import Error
from jaxshard._transforms.clips import Pick, clip
from jaxshard._transforms.pixels import is_struct

__all__ = ["EvenClip", "RandomClip"]

_MOST_FRAMES = 1 << 16
_MOST_STRIDE = 1 << 31


@dataclasses.dataclass(frozen=True)
class _Clip:
    field: str
    frames: int

    def __post_init__(self) -> None:
        if not isinstance(self.field, str):
            raise Error(f"{type(self).__name__} takes the field's name first, as in 'mp4', not {self.field!r}.")
        arguments.whole("frames", self.frames, 1, _MOST_FRAMES)
        videos.pyav()  # So that a missing extra is reported before any record is read.

    def _with_clip(self, record: Mapping[str, Any], pick: Pick) -> dict[str, Any]:
        field, mask = self.field, mask_name(self.field)
        check_fields([field], record)
        if mask in record:
            raise Error(f"A clip of {field!r} adds {mask!r}, which is already a field. Rename or drop that one.")
        data = record[field]["bytes"] if is_struct(record[field]) else record[field]
        if not isinstance(data, bytes | bytearray | memoryview):
            raise Error(
                f"The field {field!r} must hold a video's bytes, not {record[field]!r:.60}. Paths in the data are "
                "never opened: embed the videos, or open their folder."
            )
        frames, exist = clip(bytes(data), pick)
        return {**record, field: frames, mask: exist}


@dataclasses.dataclass(frozen=True)
class RandomClip(_Clip, grain.transforms.RandomMap):
    """Takes a run of frames from a random place in the video. In a loader, that depends on the seed, epoch and record.

    The field becomes uint8 RGB, frames by rows by columns by 3, upright. Frames are counted as a player shows them,
    whatever their rate. A video that is too short repeats its last frame, and `FIELD_mask` is false there. In MP4, MOV,
    WebM and MKV, decoding starts at the nearest key frame; older containers such as AVI are decoded whole. A playlist
    is a bad record, since no path or URL in the data is ever opened.

    Args:
        field: The field that holds the video.
        frames: How many to take.
        stride: The distance between two of them, in frames. A video that is too short for it is taken from its start.

    Example:
        >>> clips = [js.video.RandomClip("mp4", 8, stride=2), js.image.RandomResizedCrop("mp4", 32)]
        >>> js.Loader(js.open("data/videos.tar"), batch_size=2, transforms=clips).read(0)["mp4"].shape
        (2, 8, 32, 32, 3)
    """

    _: dataclasses.KW_ONLY
    stride: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        arguments.whole("stride", self.stride, 1, _MOST_STRIDE)

    def random_map(self, record: Mapping[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        """Returns a copy of the record with a clip in its video's place, and with the clip's mask.

        Args:
            record: A dict that has the field.
            rng: Where the start is drawn from.

        Example:
            >>> record = js.open("data/videos.tar")[0]
            >>> js.video.RandomClip("mp4", 4).random_map(record, np.random.default_rng(0))["mp4"].shape
            (4, 48, 64, 3)
        """
        draw = rng.random()
        steps = np.arange(self.frames) * self.stride
        return self._with_clip(record, lambda count: int(draw * max(count - steps[-1], 1)) + steps)


@dataclasses.dataclass(frozen=True)
class EvenClip(_Clip, grain.transforms.Map):
    """Takes evenly spaced frames, from the video's first to its last. One frame alone is the middle one.

    The result and its mask are as in `RandomClip`.

    Args:
        field: The field that holds the video.
        frames: How many to take. Of a video that has fewer, each is taken once.

    Example:
        >>> clips = [js.video.EvenClip("mp4", 4)]
        >>> js.Loader(js.open("data/videos.tar"), batch_size=2, transforms=clips).read(0)["mp4"].shape
        (2, 4, 48, 64, 3)
    """

    def _numbers(self, count: int) -> np.ndarray:
        gaps = self.frames - 1
        if not gaps:
            return np.array([(count - 1) // 2])
        return (np.arange(self.frames) * max(count - 1, gaps) + gaps // 2) // gaps

    def map(self, record: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a copy of the record with a clip in its video's place, and with the clip's mask.

        Args:
            record: A dict that has the field.

        Example:
            >>> int(js.video.EvenClip("mp4", 32).map(js.open("data/videos.tar")[0])["mp4_mask"].sum())
            30
        """
        return self._with_clip(record, self._numbers)
