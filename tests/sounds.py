"""Sound files from real writers. Each holds a tone, so that its samples are known without a decoder."""

import io

import av
import numpy as np
import soundfile


def tone(count, rate, pitch=440):
    return (np.sin(2 * np.pi * pitch * np.arange(count) / rate) / 2).astype(np.float32)


def by_soundfile(samples, rate, format="WAV", subtype=None, endian=None):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, endian, format)
    return file.getvalue()


class Pipe(io.BytesIO):
    """A writer cannot go back in it, to put the length in the header."""

    def seekable(self):
        return False


def by_ffmpeg(samples, rate, format, codec, file=io.BytesIO, **options):
    layout = "mono" if samples.ndim == 1 else "stereo"
    with av.open(file := file(), "w", format=format) as container:
        stream = container.add_stream(codec, rate=rate, layout=layout, options=options)
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(np.atleast_2d(samples.T)), "fltp", layout)
        frame.rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()
