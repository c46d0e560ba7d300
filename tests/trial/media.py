"""A record's video, sound and list of pictures, and whether a row of a batch holds just those."""

import numpy as np

from sounds import by_soundfile, tone
from trial.records import jpeg, red
from videos import numbered_video, shown

CLIP_FRAMES = 4
RATE = 16_000
_SOUNDS_A_SECOND = 25


def _frames(number):
    """The numbers that its video shows. Some videos are shorter than a clip."""
    return range(number % 20 * 10, number % 20 * 10 + 3 + number % 5)


def _tone(number, rate):
    return tone(rate // _SOUNDS_A_SECOND, rate, pitch=200 + number % 19 * 50)


def stored(number):
    rate = [8000, RATE, 22_050][number % 3]
    return {
        "video": numbered_video(len(_frames(number)), "short h264", first=_frames(number)[0]),
        "sound": by_soundfile(_tone(number, rate), rate, ["WAV", "FLAC"][number % 2]),
        "pictures": [jpeg(number), jpeg(number + 1)],
    }


def check_and_remove(row):
    number = int(row["id"])
    clip, frames = shown(row.pop("video")), _frames(number)
    wanted = range(clip[0], clip[0] + CLIP_FRAMES)
    assert clip[0] in frames[: max(len(frames) - CLIP_FRAMES, 0) + 1], f"The record {number} has the clip {clip}."
    assert clip == [min(frame, frames[-1]) for frame in wanted], f"The record {number} has the clip {clip}."
    assert row.pop("video_mask").tolist() == [frame in frames for frame in wanted]
    assert row.pop("sound_rate") == RATE
    np.testing.assert_allclose(row.pop("sound")[100:-100], _tone(number, RATE)[100:-100], atol=0.01)  # The ends ring.
    np.testing.assert_allclose(row.pop("pictures")[..., 0].mean((1, 2)), [red(number), red(number + 1)], atol=6)
