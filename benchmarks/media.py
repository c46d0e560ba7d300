"""The CPU that the loader takes for sounds and for lists of images, beside a bare loop over the same libraries.

python benchmarks/media.py
"""

import io
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile
import soxr
from PIL import Image

import jaxshard as js

RECORDS = 96
RATE = 16_000
MOST_SECONDS = 12
MOST_IMAGES = 4
SOUNDS = [("WAV", 16_000, 1), ("FLAC", 16_000, 1), ("FLAC", 44_100, 2), ("MP3", 48_000, 1), ("OGG", 44_100, 2)]
rng = np.random.default_rng(0)


def sound(format: str, rate: int, channels: int) -> dict:
    count = int(rng.uniform(2, MOST_SECONDS) * rate)
    samples = np.sin(np.arange(count) / 9)[:, None] / 4 + rng.normal(0, 0.02, (count, channels))
    soundfile.write(file := io.BytesIO(), samples, rate, format=format)
    return {"bytes": file.getvalue(), "path": None}


def photo() -> dict:
    coarse = Image.fromarray(rng.integers(256, size=(90, 120, 3), dtype=np.uint8))
    coarse.resize((640, 480), Image.Resampling.BICUBIC).save(file := io.BytesIO(), "JPEG", quality=85)
    return {"bytes": file.getvalue(), "path": None}


def bare_sound(value: dict) -> np.ndarray:
    samples, rate = soundfile.read(io.BytesIO(value["bytes"]), dtype="float32")
    samples = samples if samples.ndim == 1 else (samples[:, 0] + samples[:, 1]) / 2
    samples = samples if rate == RATE else soxr.resample(samples, rate, RATE)
    return np.pad(samples, (0, MOST_SECONDS * RATE - len(samples)))


def bare_images(kind: int) -> Callable[[list], np.ndarray]:
    def made(values: list) -> np.ndarray:
        out = np.zeros((MOST_IMAGES, 224, 224, 3), np.uint8)
        for place, value in enumerate(values):
            out[place] = Image.open(io.BytesIO(value["bytes"])).resize((298, 224), kind).crop((37, 0, 261, 224))
        return out

    return made


def compare(name: str, values: list, bare: Callable, transforms: list) -> None:
    """Prints the least of three turns each, in milliseconds of CPU a record."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "a.parquet")
        pq.write_table(pa.table({"x": values * (RECORDS // len(values))}), path, row_group_size=32)
        loader = js.Loader(js.open(path, index_dir=folder), batch_size=16, shuffle=True, transforms=transforms)

        def loop() -> None:
            for batch in pq.ParquetFile(path).iter_batches(16):
                np.stack(list(map(bare, batch["x"].to_pylist())))

        times = []
        for run in [loop, lambda: sum(1 for _ in loader)] * 3:
            start = time.process_time()
            run()
            times.append((time.process_time() - start) * 1000 / RECORDS)
    theirs, ours = min(times[::2]), min(times[1::2])
    print(f"{name:32} bare {theirs:6.2f}  jaxshard {ours:6.2f}  ratio {ours / theirs:.2f}", flush=True)


def main() -> None:
    for kind in SOUNDS:
        transforms = [js.audio.Resample("x", RATE), js.Pad("x", MOST_SECONDS * RATE)]
        compare("{}, {} Hz, {} channels".format(*kind), [sound(*kind) for _ in range(8)], bare_sound, transforms)
    lists = [[photo() for _ in range(1 + n % MOST_IMAGES)] for n in range(8)]
    for name in ("bilinear", "bicubic"):
        transforms = [js.image.CenterCrop("x", 224, resize=224, interpolation=name), js.Pad("x", MOST_IMAGES)]
        compare(f"Lists of JPEGs, {name}", lists, bare_images(Image.Resampling[name.upper()]), transforms)


if __name__ == "__main__":
    main()
