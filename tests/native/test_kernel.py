"""The compiled kernel for JPEGs: against Pillow, against the Python way, and its vector form against its plain one."""

import io
import itertools
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import simplejpeg
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import jaxshard as js
from fuzz_jpeg import KINDS, check_seed, cropped, stored_size
from jaxshard import image
from jaxshard._loader import fused
from jaxshard._loader.collate import Collator
from jaxshard._native import jpeg
from jaxshard._transforms import pixels, resizing
from jaxshard._transforms.calls import calls, generator
from jaxshard._transforms.orientation import Orientation
from jaxshard._transforms.resizing import Region
from support import assert_same, encoded, job, take, write_tar


@pytest.fixture(autouse=True)
def _needs_the_kernel(monkeypatch):
    monkeypatch.delenv("JAXSHARD_KERNEL", raising=False)
    if reason := jpeg.why_not():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture
def made(monkeypatch):
    """The files that the kernel has cropped."""
    files = []
    real = jpeg.Crops.run

    def run(crops, some, **options):
        done = real(crops, some, **options)
        files.extend(itertools.compress(crops.files[some], done))
        return done

    monkeypatch.setattr(jpeg.Crops, "run", run)
    return files


@pytest.fixture
def filled(monkeypatch):
    """The numbers of the records that went through Python one by one."""
    numbers = []
    real = Collator.fill
    monkeypatch.setattr(Collator, "fill", lambda *arguments: (numbers.append(arguments[-1]), real(*arguments)))
    return numbers


def noise(seed, height, width, mode="RGB", format="JPEG", **options):
    """Noise shows a shift by a fraction of a pixel, which a smooth picture would hide."""
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    return encoded(Image.fromarray(pixels).convert(mode), format, **options)


def photos(count):
    kinds = list(KINDS.values())
    sides = np.random.default_rng(count).integers(40, 280, (count, 2)).tolist()
    return [noise(n, *sides[n], kinds[n % len(kinds)][0], **kinds[n % len(kinds)][1]) for n in range(count)]


def tar_of(folder, files):
    members = [member for n, file in enumerate(files) for member in [(f"{n}.jpg", file), (f"{n}.cls", b"%d" % n)]]
    return js.open(write_tar(folder / "a.tar", members))


def in_python(function, *arguments, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXSHARD_KERNEL", "0")
        return function(*arguments, **options)


def assert_near(ours, theirs):
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    assert np.abs(ours.astype(int) - theirs).max() <= 1


def assert_as_in_python(loader):
    batches = take(loader)
    for batch, plain in zip(batches, in_python(take, loader), strict=True):
        assert list(batch) == list(plain)
        for field in batch:
            for ours, theirs in zip(batch[field], plain[field], strict=True):
                (assert_near if np.ndim(ours) == 3 else np.testing.assert_equal)(ours, theirs)
    return batches


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_window_has_the_pixels_of_a_whole_decoding(kind):
    mode, options = KINDS[kind]
    rng = np.random.default_rng(0)
    for height, width in [(1, 1), (3, 5), (16, 17), *rng.integers(64, 200, (4, 2)).tolist()]:
        file = noise(0, height, width, mode, **options)
        assert stored_size(file) == (height, width)
        for factor in (1, 2, 4, 8) if height >= 64 else (1,):
            least = {"min_height": -(-height // factor), "min_width": -(-width // factor)} if factor > 1 else {}
            whole = simplejpeg.decode_jpeg(file, **least)
            for _ in range(25):
                (top, bottom), (left, right) = (sorted(rng.choice(n + 1, 2, replace=False)) for n in whole.shape[:2])
                ours = cropped(file, Region(factor, top, left, bottom, right), (bottom - top, right - left))
                np.testing.assert_array_equal(ours, whole[top:bottom, left:right])


def test_resizing_is_pillows_and_the_same_with_any_instructions():
    file = noise(0, 150, 170)
    whole = Image.open(io.BytesIO(file))
    rng = np.random.default_rng(0)
    for _ in range(60):
        size = rng.integers(1, rng.choice([9, 180]), 2).tolist()
        window = Region(1, *rng.random(2), 150 - rng.random(), 170 - rng.random())
        box = window.left, window.top, window.right, window.bottom
        assert_near(cropped(file, window, size, True), np.asarray(whole.resize(size[::-1], Image.BILINEAR, box)))
        for antialias in (False, True):
            ours = cropped(file, window, size, antialias)
            np.testing.assert_array_equal(cropped(file, window, size, antialias, portable=True), ours)
            turn = Orientation(*rng.random(3) < 0.5)
            np.testing.assert_array_equal(cropped(file, window, turn.size(size), antialias, turn), turn.upright(ours))


def test_a_window_outside_the_picture_is_not_taken():
    file = noise(0, 20, 30)
    edges = [(0, 0, 21, 30), (0, 0, 20, 30.5), (-1, 0, 5, 5), (5, 5, 5, 9), (0, float("nan"), 5, 5)]
    assert [cropped(file, Region(1, *each), (2, 2)) for each in edges] == [None] * len(edges)


def header(height, width, turn):
    """A JPEG that claims this size and orientation. Its pixels are not there."""
    exif = Image.Exif()
    exif[274] = turn
    file = noise(0, 1, 1, exif=exif)
    at = file.index(b"\xff\xc0") + 5
    return file[:at] + height.to_bytes(2) + width.to_bytes(2) + file[at + 4 :]


def plan_in_python(crop, flip, file, rng_at):
    """What the transforms themselves ask of the decoder and the resizer, and how they turn what those give."""
    asked = {}

    def resized(_, region, size, antialias, bicubic=False):
        asked.update(factor=region.factor, edges=list(region[1:]), antialias=antialias)
        return np.zeros((1, 1, 3), np.uint8)

    def turned(array, turn):
        asked.update(turn=list(turn))
        return array

    real = type(crop)._box_and_size

    def box_and_size(self, *arguments):
        box, size = real(self, *arguments)
        asked.update(size=list(size))
        return box, size

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pixels, "_decode_jpeg", lambda *_: None)
        patch.setattr(resizing, "resized", resized)
        patch.setattr(image, "turned", turned)
        patch.setattr(image, "_padded", lambda array, _: array)
        patch.setattr(type(crop), "_box_and_size", box_and_size)
        try:
            crop.random_map({"x": file}, rng_at(0)) if hasattr(crop, "random_map") else crop.map({"x": file})
        except js.Error:
            return None
    if type(crop) is image.CenterCrop and tuple(asked["size"]) != image.sides(crop):
        return None
    asked["turn"][2] ^= bool(flip.random_map({"x": np.array([[0, 1]], np.uint8)}, rng_at(1))["x"][0, 0, 0])
    return asked


def bounds(least, most):
    return st.lists(st.floats(least, most) | st.just(1), min_size=2, max_size=2).map(sorted)


SIDES = st.integers(1, 40) | st.integers(1, 600)
SIZES = SIDES | st.tuples(SIDES, SIDES)
OPTIONS = {"field": st.just("x"), "size": SIZES, "antialias": st.booleans(), "upright": st.booleans()}
CROPS = {
    "usual": st.builds(image.RandomResizedCrop, **OPTIONS),
    "random": st.builds(image.RandomResizedCrop, scale=bounds(1e-4, 1), ratio=bounds(0.01, 100), **OPTIONS),
    "centre": st.builds(image.CenterCrop, resize=st.none() | st.integers(600, 900), **OPTIONS),
    "resize": st.builds(image.Resize, **OPTIONS),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", CROPS)
@settings(max_examples=25, derandomize=True, deadline=None)
@given(data=st.data(), key=st.integers(0, 2**64 - 1), first=st.integers(0, 3), probability=st.floats(0, 1))
def test_the_kernel_draws_what_the_transforms_do(kind, data, key, first, probability):
    """Long, thin pictures make a random box take several attempts, and often fall back on the middle."""
    crop, flip = data.draw(CROPS[kind]), image.RandomFlip("x", probability)
    rng = np.random.default_rng(key)
    sides = np.exp(rng.uniform(0, np.log([[14_000]] * 12 + [[8]] * 4), (16, 2))).astype(int)
    sides[:8, 1] = np.maximum(sides[:8, 0] * rng.uniform(0.2, 4, 8), 1)
    files = [header(*each, int(rng.integers(1, 9))) for each in sides.tolist()]
    epochs, numbers = (rng.integers(2**63, size=(2, 16)) >> rng.integers(63, size=(2, 16))).tolist()
    (fusable,) = fused.crops_in(calls("transforms", [dict] * first + [crop, flip]))
    rows = jpeg.Crops(fusable.recipe, files, key, epochs, numbers).rows
    for row, file, epoch, number in zip(rows, files, epochs, numbers, strict=True):
        ours = {name: row[name].tolist() for name in ("factor", "edges", "size", "antialias", "turn")}
        theirs = plan_in_python(crop, flip, file, lambda place: generator(key, epoch, number, first + place))  # noqa: B023
        assert (ours if row["size"].any() else None) == theirs


def test_every_attempt_at_a_box_is_drawn_alike():
    crop = image.RandomResizedCrop("x", 400)
    (fusable,) = fused.crops_in(calls("transforms", [crop]))
    rows = jpeg.Crops(fusable.recipe, [header(100, 400, 1)] * 500, 7, [3] * 500, range(500)).rows
    attempts = set()
    for number, edges in enumerate(rows["edges"].tolist()):
        top, left, height, width = crop._box(100, 400, rng := generator(7, 3, number, 0))
        assert edges == [top, left, top + height, left + width]
        is_middle = (top, left, height, width) == (0, 133, 100, 133)
        attempts.add("none fits" if is_middle else int(rng.bit_generator.state["state"]["counter"][0]))
    assert attempts == {*range(1, 11), "none fits"}


def test_bounds_of_another_precision_are_left_to_python():
    assert not fused.crops_in(calls("transforms", [image.RandomResizedCrop("x", 8, scale=np.float32([0.1, 1]))]))


@pytest.mark.slow
@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize(
    "crop",
    [
        lambda **options: image.RandomResizedCrop("jpg", (20, 27), **options),
        lambda **options: image.RandomResizedCrop("jpg", 96, **options),
        lambda **options: image.CenterCrop("jpg", 21, resize=24, **options),
        lambda **options: image.CenterCrop("jpg", (40, 33), **options),
        lambda **options: image.Resize("jpg", (9, 50), **options),
    ],
    ids=["random, smaller", "random, larger", "centre, resized", "centre", "resize"],
)
def test_the_loader_fuses_a_crop_and_its_flip(tmp_path, made, crop, antialias):
    files = photos(24)
    transforms = [crop(antialias=antialias), image.RandomFlip("jpg"), js.Decode()]
    loader = js.Loader(tar_of(tmp_path, files), batch_size=8, shuffle=True, epochs=2, transforms=transforms)
    assert_as_in_python(loader)
    assert sorted(made) == sorted(files * 2)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"antialias": False}, {"upright": False}], ids=str)
def test_the_kernel_turns_photos_as_python_does(tmp_path, made, options):
    files = []
    for number in range(32):
        exif = Image.Exif()
        exif[274] = 1 + number % 8
        files.append(noise(number, 61 + 7 * number, 203, exif=exif))
    source = tar_of(tmp_path, files)
    for crop in [
        image.RandomResizedCrop("jpg", (20, 27), **options),
        image.CenterCrop("jpg", (21, 13), resize=24, **options),
    ]:
        assert_as_in_python(js.Loader(source, batch_size=16, transforms=[crop, image.RandomFlip("jpg")]))
    assert sorted(made) == sorted(files * 2)


def in_a_tar(folder, files):
    return tar_of(folder, files), "jpg"


def in_structs(folder, files):
    structs = [{"bytes": file, "path": f"{n}.jpg"} for n, file in enumerate(files)]
    table = pa.table({"image": structs, "label": range(len(files)), "caption": ["a cat"] * len(files)})
    pq.write_table(table, folder / "a.parquet")
    return js.open(folder / "a.parquet"), "image"


def in_folders(folder, files):
    for n, file in enumerate(files):
        (folder / "classes" / f"class{n % 2}").mkdir(parents=True, exist_ok=True)
        (folder / "classes" / f"class{n % 2}" / f"{n}.jpg").write_bytes(file)
    source = js.open(folder / "classes")
    return source, next(field for field, value in source[0].items() if isinstance(value, bytes))


def in_a_mixture(folder, files):
    (folder / "b").mkdir()
    sources = {"a": tar_of(folder, files[:6]), "b": tar_of(folder / "b", files[6:])}
    return js.Mixture(sources, source_field="from"), "jpg"


@pytest.mark.parametrize("stored", [in_a_tar, in_structs, in_folders, in_a_mixture])
@pytest.mark.parametrize("options", [{}, {"nested": True, "remainder": "pad", "on_error": "mask"}], ids=["", "nested"])
def test_the_usual_pipelines_make_no_records(tmp_path, made, filled, stored, options):
    """But of the file that the kernel does not take."""
    files = photos(12)
    files[3] = noise(0, 50, 60, "CMYK")
    source, field = stored(tmp_path, files)
    crop, flip = image.RandomResizedCrop(field, 16), image.RandomFlip(field)
    pipelines = [[crop, flip, js.Decode()], [image.CenterCrop(field, 8, resize=9), js.Decode([field])]]
    if field == "jpg":
        pipelines += [[js.Decode(["cls"]), crop, flip], [image.Resize(field, (8, 9)), js.Decode(["cls"])]]
    for transforms in pipelines:
        loader = js.Loader(source, batch_size=8 if options else 6, shuffle=True, transforms=transforms, **options)
        made.clear(), filled.clear()
        batches = take(loader)
        assert set(made) == set(files) - {files[3]}
        assert len(set(filled)) == 1
        # The same pixels, when a function of one's own makes the loader go record by record.
        by_records = js.Loader(
            source, batch_size=len(batches[0][field]), shuffle=True, transforms=[*transforms, dict], **options
        )
        assert_same(take(by_records), batches)
        assert len(set(filled)) > 1
    assert_as_in_python(loader)


@pytest.mark.parametrize("nested", [None, True])
def test_captions_and_json_go_by_columns_too(tmp_path, filled, nested):
    members = []
    for n, file in enumerate(photos(4)):
        members += [(f"{n}.jpg", file), (f"{n}.txt", b"cat %d" % n), (f"{n}.json", b'{"url": "u", "score": %d.5}' % n)]
        members += [(f"{n}.ids.json", b"[%s]" % b",".join([b"7"] * (n + 1)))]
    source = js.open(write_tar(tmp_path / "a.tar", members))
    transforms = [image.RandomResizedCrop("jpg", 8), js.Decode(), js.Pad("ids.json", 4)]
    loader = js.Loader(source, batch_size=4, transforms=transforms, nested=nested)
    (batch,) = take(loader)
    assert not filled
    (plain,) = in_python(take, loader)
    assert_near(batch.pop("jpg"), plain.pop("jpg"))
    assert repr(batch) == repr(plain)


def test_a_bad_label_names_its_record(tmp_path):
    members = [each for n, file in enumerate(photos(4)) for each in [(f"{n}.jpg", file), (f"{n}.cls", b"17x7"[n:][:1])]]
    source = js.open(write_tar(tmp_path / "a.tar", members))
    options = {"batch_size": 4, "transforms": [image.RandomResizedCrop("jpg", 8), js.Decode()], "threads": 1}
    (batch,) = assert_as_in_python(js.Loader(source, on_error="mask", **options))
    assert batch["__mask__"].tolist() == [True, True, False, True]
    with pytest.raises(js.Error, match=r"key '2'.*'cls' cannot be decoded"):
        take(js.Loader(source, **options))


def test_a_crop_of_another_shape_names_its_record(tmp_path):
    source = tar_of(tmp_path, [noise(0, 20, 30), noise(1, 40, 60), noise(2, 30, 20)])
    with pytest.raises(js.Error, match=r"key '2'.*has the shape \(15, 10, 3\)"):
        take(js.Loader(source, batch_size=3, transforms=[image.Resize("jpg", 10)], threads=1))


class Reusing:
    """A user's transform that gives the same dict and array for every record."""

    def __init__(self):
        self.record = {"number": np.zeros(1)}

    def __call__(self, record):
        self.record["number"][0] = int(record["cls"])
        self.record["a"] = record["jpg"]
        self.record["b"] = {"bytes": record["jpg"], "path": None}
        return self.record


class Jitter:
    def random_map(self, record, rng):
        return {**record, "draw": rng.random()}


class Inverted(image.Resize):
    def map(self, record):
        return {**record, "jpg": 255 - super().map(record)["jpg"]}


FLIP = image.RandomFlip("jpg")
RANDOM = image.RandomResizedCrop("jpg", 16)
VIEWS = [
    image.RandomResizedCrop("a", 8),
    image.RandomResizedCrop("b", 12),
    image.RandomFlip("b"),
    image.RandomFlip("a"),
]


@pytest.mark.parametrize(
    ("transforms", "crops"),
    [
        ([Jitter(), RANDOM, FLIP, Jitter()], 1),
        ([js.Decode(["cls"]), RANDOM, js.Decode(), FLIP], 1),
        ([RANDOM, FLIP, FLIP], 1),
        ([image.Resize("jpg", 30), image.CenterCrop("jpg", 24), FLIP], 1),
        ([Reusing(), *VIEWS], 2),
        ([FLIP, RANDOM], 0),
        ([js.Decode(), RANDOM], 0),
        ([Inverted("jpg", (8, 8))], 0),
        ([image.CenterCrop("jpg", 300)], 0),
        (
            [
                lambda record: {**record, "m": record["jpg"]},
                image.Resize("jpg", (8, 8), masks=["m"]),
                lambda r: {"x": r["jpg"]},
            ],
            0,
        ),
    ],
    ids=range(10),
)
def test_other_lists_of_transforms_give_what_python_does(tmp_path, made, transforms, crops):
    assert_as_in_python(js.Loader(tar_of(tmp_path, photos(8)), batch_size=8, transforms=transforms, threads=1))
    assert len(made) == 8 * crops


def test_a_later_transform_may_keep_its_array(tmp_path, made):
    kept = []

    def keep(record):
        kept.append((record["jpg"], record["jpg"].copy()))
        return {"jpg": 255 - record["jpg"]}

    take(js.Loader(tar_of(tmp_path, photos(4)), batch_size=4, transforms=[RANDOM, keep]))
    assert len(made) == 4
    assert all(np.array_equal(array, copy) for array, copy in kept)


def test_sources_of_ones_own_mixtures_and_ragged_fields(tmp_path, made):
    files = photos(8)
    own = [{"jpg": file, "cls": b"7"} for file in files]
    mixture = js.Mixture({"own": own, "tar": tar_of(tmp_path, files)}, source_field="from")
    assert_as_in_python(js.Loader(mixture, batch_size=8, transforms=[image.Resize("jpg", 20), FLIP], ragged=["jpg"]))
    assert len(made) == 16
    assert [record["jpg"] for record in own] == files


@pytest.mark.slow
@pytest.mark.usefixtures("warm_workers")
def test_a_rows_pixels_depend_on_no_neighbour_thread_or_host(tmp_path, made):
    files = photos(24)
    files[2] = noise(0, 50, 60, format="PNG")
    files[5] = noise(0, 50, 60, "CMYK")
    files[6] = files[6][:-30]
    source = tar_of(tmp_path, files)
    options = {"batch_size": 12, "transforms": [RANDOM, FLIP, js.Decode()], "on_error": "mask"}
    batches = assert_as_in_python(js.Loader(source, threads=1, **options))
    assert set(files) - set(made) == {files[2], files[5], files[6]}
    assert_same(job(source, 3, threads=4, **options), batches)
    assert_same(job(source, 1, processes=1, **options), batches)
    assert_same([js.Loader(source, **options).read(1)], batches[1:])
    # Otherwise the above would hold even if some rows went the other way.
    assert (in_python(job, source, 1, **options)[1]["jpg"] != batches[1]["jpg"]).any((1, 2, 3)).sum() > 9


def outcome(loader):
    try:
        return loader.read(0)["jpg"].tolist()
    except js.Error as error:
        return str(error)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["4:2:0", "progressive", "restarts"])
def test_a_bad_file_gets_pythons_answer(made, kind):
    """The crop is far above the end of the file."""
    file = noise(0, 400, 40, **KINDS[kind][1])
    huge = bytearray(file)
    frame = file.index(b"\xff\xc2" if kind == "progressive" else b"\xff\xc0")
    huge[frame + 5 : frame + 9] = b"\xea\x60" * 2
    cut = [file[:length] for length in (2, 3, 100, len(file) // 2, len(file) - 40, len(file) - 2, len(file) - 1)]
    others = [bytes(huge), file[:-400] + b"\xff\xd8" + file[-400:], file[:20] + b"junk" + file[20:], b"", None]
    for bad in [*cut, *others]:
        loader = js.Loader([{"jpg": file}, {"jpg": bad}], batch_size=2, transforms=[image.CenterCrop("jpg", 8)])
        assert outcome(loader) == in_python(outcome, loader)
        assert bad not in cut[:5] or "Cannot load" in outcome(loader)
    assert set(made) == {file}


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")  # Of damaged EXIF data.
def test_damaged_files():
    taken = [was_taken for seed in range(25) for was_taken in check_seed(seed)]
    assert 0.2 < np.mean(taken) < 0.8


def test_an_error_before_the_crop_names_its_record(tmp_path, made):
    def choosy(record):
        return {**record, "cls": 1 // (int(record["cls"]) % 4 - 2)}

    source = tar_of(tmp_path, photos(8))
    options = {"batch_size": 8, "transforms": [choosy, RANDOM], "threads": 1}
    (batch,) = assert_as_in_python(js.Loader(source, on_error="mask", **options))
    assert (np.flatnonzero(~batch["__mask__"]).tolist(), len(made)) == ([2, 6], 6)
    with pytest.raises(js.Error, match=r"key '2'.*choosy.*ZeroDivisionError"):
        take(js.Loader(source, **options))


def test_a_lack_of_memory_is_raised_and_not_masked(tmp_path, monkeypatch):
    monkeypatch.setattr(jpeg.Crops, "run", lambda *_, **__: bytearray(2**62))
    with pytest.raises(MemoryError):
        take(js.Loader(tar_of(tmp_path, photos(2)), batch_size=2, transforms=[RANDOM], on_error="mask"))


@pytest.mark.parametrize("field", ["images", "*.jpg"])
def test_the_kernel_takes_a_list_of_jpegs_whole_or_not_at_all(made, field):
    files = photos(9)
    lists = [files[:3], [], files[3:4], [files[4], noise(0, 50, 50, format="PNG")], files[5:]]
    if field == "images":
        records = [{"images": [{"bytes": file, "path": None} for file in each]} for each in lists]
    else:
        records = [{f"{n}.jpg": each[n] if n < len(each) else None for n in range(4)} for each in lists]
    transforms = [image.RandomResizedCrop(field, 24), image.RandomFlip(field), js.Pad(field, 4)]
    loader = js.Loader(records, batch_size=5, epochs=2, transforms=transforms)
    for batch, plain in zip(take(loader), in_python(take, loader), strict=True):
        assert list(batch) == list(plain)
        assert_near(batch[field], plain[field])
    assert set(made) == set(files) - {files[4]}
