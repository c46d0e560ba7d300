"""JPEGs in class folders against the same in tars, and the time to open a million files.

python benchmarks/folders.py DATA

The files are made in DATA on first use: 0.6 GiB of JPEGs, and a million empty files.
"""

import argparse
import io
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np

import jaxshard as js
from make_data import jpegs
from measuring import drain, medians, print_table, seconds

CLASSES = 20
IMAGES = 200  # In a class.


def make_images(folder: Path) -> None:
    pictures = jpegs(np.random.default_rng(0), IMAGES)
    (folder / "tars").mkdir(parents=True)
    for label in range(CLASSES):
        (folder / f"classes/{label:02d}").mkdir(parents=True)
        with tarfile.open(folder / f"tars/{label:02d}.tar", "w") as tar:
            for number, picture in enumerate(pictures):
                name = f"{label:02d}/{number:03d}.jpg"
                (folder / "classes" / name).write_bytes(picture)
                tar.add(folder / "classes" / name, name)
                member = tarfile.TarInfo(name.replace(".jpg", ".cls"))
                member.size = 2
                tar.addfile(member, io.BytesIO(b"%02d" % label))


def make_million(folder: Path) -> None:
    for label in range(1000):
        (folder / f"n{label:08d}").mkdir(parents=True)
        for number in range(1000):
            (folder / f"n{label:08d}/n{label:08d}_{number}.JPEG").touch()
    time.sleep(2)  # The listing of a folder that has only just changed is not trusted.


def images_per_second(source: object, *more: object) -> float:
    transforms = [js.image.RandomResizedCrop("jpg", 224), js.image.RandomFlip("jpg"), *more]
    loader = js.Loader(source, batch_size=64, shuffle=True, transforms=transforms)
    return CLASSES * IMAGES / seconds(lambda: drain(loader))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    for name, make in [("images", make_images), ("million", make_million)]:
        if not (data / name).exists():
            make(data / name)

    contenders = {
        "folders": lambda: images_per_second(js.FolderSource(data / "images/classes", field="jpg")),
        "tars": lambda: images_per_second(js.TarSource(data / "images/tars"), js.Decode(["cls"])),
    }
    speeds = medians(contenders, 5)
    ratio = speeds["folders"] / speeds["tars"]
    print_table(["Images a second", *speeds, "Ratio"], ["", *(f"{n:,.0f}" for n in speeds.values()), f"{ratio:.2f}"])

    with tempfile.TemporaryDirectory() as indexes:
        times = [seconds(lambda: js.open(data / "million", index_dir=indexes, format="folder")) for _ in range(2)]
        times.append(seconds(lambda: js.open(data / "million", index_dir=indexes)))
    heading = ["Seconds to open a million files", "First", "Again", "Again, without format="]
    print_table(heading, ["", *(f"{each:.2f}" for each in times)])


if __name__ == "__main__":
    main()
