"""Whatever the bytes, the kernel keeps to its memory, takes no file that Python refuses, and turns each one alike.

python tests/fuzz_jpeg.py SECONDS [SEED]

That builds the kernel with GCC's AddressSanitizer and UndefinedBehaviorSanitizer, and gives it damaged JPEGs. To watch
the inside of libjpeg-turbo as well, build that with -fsanitize=address, and name it in CPPFLAGS and LDFLAGS.
native/test_kernel.py runs a few seeds without the sanitizers.
"""

import io
import re
import struct
import sys

import numpy as np
import simplejpeg
from PIL import Image

import sanitized
from jaxshard._native import jpeg
from jaxshard._transforms import orientation, resizing
from jaxshard._transforms.pixels import Decoding, Picture, factor_for

KINDS = {
    "4:2:0": ("RGB", {}),
    "4:2:2": ("RGB", {"subsampling": 1}),
    "4:4:4": ("RGB", {"subsampling": 0}),
    "RGB": ("RGB", {"keep_rgb": True}),
    "grey": ("L", {}),
    "progressive": ("RGB", {"progressive": True}),
    "restarts": ("RGB", {"restart_marker_blocks": 3}),
    "markers in a comment": ("RGB", {"comment": b"\xff\xc0\xff\xda\xff\xd9"}),
}
MOST_PIXELS = 1 << 20  # Larger pictures only take longer.


def segment(payload):
    return b"\xff\xe1" + (len(payload) + 2).to_bytes(2) + payload


def exif(rng):
    """A directory of a few entries, most of which are an orientation of some type."""
    order, name = [("<", b"II"), (">", b"MM")][rng.integers(2)]
    entries = []
    for _ in range(rng.integers(4)):
        kind, format = [(3, "H2x"), (4, "I"), (8, "h2x"), (9, "i"), (5, "I")][rng.integers(5)]
        entries.append(struct.pack(f"{order}HHI{format}", rng.choice([274, 274, 271]), kind, 1, rng.integers(10)))
    return segment(b"Exif\0\0" + name + struct.pack(f"{order}HIH", 42, 8, len(entries)) + b"".join(entries))


def xmp(rng):
    tags = [b"tiff:Orientation" + [b'="', b">", b"="][rng.integers(3)] + b"%c" % rng.integers(46, 60) for _ in range(2)]
    return segment(b"http://ns.adobe.com/xap/1.0/\0" + b" ".join(tags))


def sound_file(rng):
    mode, options = list(KINDS.values())[rng.integers(len(KINDS))]
    sides = rng.integers(1, rng.choice([20, 200], 2))
    pixels = rng.integers(256, size=(*sides, 3), dtype=np.uint8)
    quality = int(rng.integers(1, 80))
    if rng.random() < 0.1:  # Pillow cannot write this sampling.
        stream = io.BytesIO(simplejpeg.encode_jpeg(pixels, quality, colorsubsampling="440"))
    else:
        Image.fromarray(pixels).convert(mode).save(stream := io.BytesIO(), "JPEG", quality=quality, **options)
    tags = [[exif, xmp][rng.integers(2)](rng) for _ in range(rng.integers(4))]
    return b"".join([b"\xff\xd8", *tags, stream.getvalue()[2:]])


def damaged(file, rng):
    """Half of the changes fall just after a marker, where the sizes, the sampling and the tables are."""
    data = bytearray(file)
    markers = [found.start() for found in re.finditer(rb"\xff[^\x00]", file)]
    for _ in range(rng.integers(4)):
        at = int(
            rng.choice(markers) + rng.integers(rng.choice([20, 60])) if rng.random() < 0.5 else rng.integers(len(file))
        )
        match rng.integers(7):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + rng.integers(1, 300)]
            case 2:
                data[at:at] = bytes([0xFF, rng.integers(0xC0, 0x100)])
            case 3:
                data[at:at] = file[rng.choice(markers) :][: rng.integers(300)]
            case 4:
                data[at : at + 1] = [rng.choice([0, 1, 2, 3, 0x11, 0x12, 0x21, 0x22, 0x41, 0xFF])]
            case _:
                data[at : at + 1] = rng.bytes(1)
    return bytes(data)


def whole(file, upright):
    """The kernel's plan for all of a file, at a size of 1 by 1."""
    recipe = jpeg.Recipe(jpeg.Kind.WHOLE, size=(1, 1), antialias=True, upright=upright, most_pixels=MOST_PIXELS)
    return jpeg.Crops(recipe, [file], 0, [0], [0])


def stored_size(file):
    """The height and width that the kernel finds, or zeros."""
    (row,) = whole(file, False).rows
    return tuple(int(edge * row["factor"]) for edge in row["edges"][2:])


def cropped(file, region, size, antialias=False, turn=orientation.AS_STORED, portable=False):
    """Any region of a file at any size, or None if the kernel does not take it."""
    crops = whole(file, False)
    for name, value in {"factor": region[0], "edges": region[1:], "size": size, "antialias": antialias}.items():
        crops.rows[name] = value
    crops.rows["turn"] = turn
    return crops.arrays(portable=portable)[0]


def any_recipe(rng):
    """A crop of any kind. Its box may be far too large for a picture, or far too thin."""
    size = tuple(rng.integers(1, 50, 2).tolist())
    return jpeg.Recipe(
        kind=int(rng.choice(list(jpeg.Kind))),
        size=size,
        shorter_side=int(rng.choice([0, max(size), max(size) + rng.integers(30)])),
        antialias=rng.random() < 0.5,
        upright=True,
        scale=tuple(np.sort(rng.random(2) ** 4)),
        ratio=tuple(np.sort(2 ** rng.uniform(-8, 8, 2))),
        flip_probability=0.5,
        most_pixels=MOST_PIXELS,
    )


def check(file, rng, is_sound):
    """Whether the kernel took the file."""
    height, width = stored_size(file)
    if not height:
        return False
    assert tuple(whole(file, True).rows["turn"][0]) == orientation.of_jpeg(file)
    planned = jpeg.Crops(any_recipe(rng), [file], int(rng.integers(2**63)), [0], [0])
    np.testing.assert_equal(planned.arrays(), planned.arrays(portable=True))
    top, bottom = np.sort(rng.choice(4 * height + 1, 2, replace=False)) / 4
    left, right = np.sort(rng.choice(4 * width + 1, 2, replace=False)) / 4
    box = top, left, bottom - top, right - left
    size = tuple(rng.integers(1, rng.choice([6, 70], 2)).tolist())
    antialias, *steps = (rng.random(4) < 0.5).tolist()
    turn = orientation.Orientation(*steps)
    reduction = resizing.reduction(box, size)
    region = resizing.region_of(box, (height, width), factor_for((height, width), reduction), antialias)
    vector, portable = (cropped(file, region, turn.size(size), antialias, turn, each) for each in (False, True))
    np.testing.assert_array_equal(vector, portable)
    if vector is not None:
        picture = Picture(file, Decoding(upright=False))
        assert picture.size == (height, width)
        pixels, factor = picture.pixels(reduction, int(np.ceil(bottom)))  # It must not raise.
        if is_sound:  # Decoders make different things of damage.
            plain = resizing.resized(pixels, region, size, antialias).astype(int)
            assert factor == region.factor
            assert np.abs(turn.upright(plain) - vector).max() <= 2
    return vector is not None


def check_seed(seed):
    """Whether the kernel took each of some damaged copies of one file."""
    rng = np.random.default_rng(seed)
    file = sound_file(rng)
    assert check(file, rng, is_sound=True)
    return [check(copy, rng, copy == file) for copy in [damaged(file, rng) for _ in range(20)]]


def fuzz(seconds, first):
    taken = [each for seed in sanitized.seeds(seconds, first) for each in check_seed(seed)]
    print(f"\nNo fault in {len(taken):,} files, of which the kernel took {sum(taken):,}.")


if __name__ == "__main__":
    sanitized.start()
    fuzz(float(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0)
