"""`masks=`: a mask stays on its image, and keeps its values."""

import io

import numpy as np
import pytest
from PIL import Image

import jaxshard as js
from jaxshard import image
from support import assert_same, encoded, job, take, write_tar

LABELS = np.random.default_rng(0).integers(200, size=(37, 53), dtype=np.uint8)
GREY = np.zeros_like(LABELS)


def apply(transform, record, seed=0):
    if hasattr(transform, "random_map"):
        return transform.random_map(record, np.random.default_rng(seed))
    return transform.map(record)


def transforms(size, **options):
    return [
        image.RandomResizedCrop("x", size, **options),
        image.Resize("x", size, **options),
        image.CenterCrop("x", size, **options),
        image.CenterCrop("x", size, resize=max(size) + 7, **options),
    ]


def with_palette(labels):
    picture = Image.fromarray(labels)
    picture.putpalette(np.random.default_rng(1).bytes(768))
    return picture


def npy(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


@pytest.mark.parametrize("antialias", [False, True])
def test_a_mask_has_the_value_under_the_centre_of_each_pixel(antialias):
    """The image's colours and the mask's values both say where in the original they are from."""
    places = np.moveaxis(np.mgrid[:125, :119], 0, 2)
    ramps = np.dstack([2 * places, places[:, :, 0]]).astype(np.uint8)
    reduced = encoded(ramps, "JPEG", quality=100, subsampling=0)  # It is decoded at a half, a quarter or an eighth.
    for value in (ramps, reduced):
        for size in [(12, 14), (29, 25), (90, 110)]:
            for transform in transforms(size, antialias=antialias, masks=["places"]):
                for seed in range(4):
                    record = apply(transform, {"x": value, "places": places}, seed)
                    off = (record["x"][:, :, :2] / 2 - record["places"])[1:-1, 1:-1]
                    assert np.abs(off).max() <= (1 if value is ramps else 2), transform
                    # Where centres fall on the edges of pixels, all of them are half a pixel off.
                    assert np.abs(off.mean((0, 1))).max() <= (0.6 if value is ramps else 0.8), transform


def test_a_mask_is_resized_as_pillows_nearest_does():
    for size in [(16, 24), (64, 128), (37, 53)]:
        resized = image.Resize("x", size, masks="m").map({"x": GREY, "m": LABELS})["m"]
        np.testing.assert_array_equal(resized, Image.fromarray(LABELS).resize(size[::-1], Image.NEAREST))


@pytest.mark.parametrize(
    ("field", "value", "values"),
    [
        ("m.png", encoded(LABELS), LABELS),
        ("m.png", encoded(with_palette(LABELS)), LABELS),
        ("m.png", encoded(LABELS * np.uint16(300)), LABELS * np.uint16(300)),
        ("m.tif", encoded(LABELS / np.float32(7), "TIFF"), LABELS / np.float32(7)),
        ("m.npy", npy(LABELS - np.int64(2**40)), LABELS - np.int64(2**40)),
        ("m", {"bytes": encoded(with_palette(LABELS)), "path": None}, LABELS),
        ("m", with_palette(LABELS), LABELS),
        ("m", LABELS > 99, LABELS > 99),
        ("m", np.dstack([LABELS] * 7), np.dstack([LABELS] * 7)),
    ],
    ids=["grey", "palette", "16 bits", "floats", "npy", "struct", "Pillow's", "booleans", "7 channels"],
)
def test_a_mask_keeps_its_values_and_its_type(field, value, values):
    cropped = image.CenterCrop("x", (9, 11), masks=[field]).map({"x": GREY, field: value})[field]
    np.testing.assert_array_equal(cropped, values[14:23, 21:32], strict=True)
    for probability, expected in [(0, values), (1, values[:, ::-1])]:
        flipped = apply(image.RandomFlip("x", probability, masks=[field]), {"x": GREY, field: value})[field]
        np.testing.assert_array_equal(flipped, expected, strict=True)


def test_masks_change_no_draw_and_no_pixel():
    record = {"x": encoded(LABELS, "JPEG"), "m": LABELS}
    pairs = [*zip(transforms((8, 12)), transforms((8, 12), masks=["m"]), strict=True)]
    for plain, masked in [*pairs, (image.RandomFlip("x"), image.RandomFlip("x", masks=["m"]))]:
        for seed in range(6):
            np.testing.assert_array_equal(apply(masked, record, seed)["x"], apply(plain, record, seed)["x"])


def test_a_small_mask_is_padded_with_zeros():
    record = {"x": np.ones((3, 2), np.uint8), "m": np.full((3, 2), -5)}
    assert image.CenterCrop("x", (1, 5), masks=["m"]).map(record)["m"].tolist() == [[0, -5, -5, 0, 0]]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"m": LABELS[:, 1:]}, r"'m' has the shape \(37, 52\), but its image has 37 rows and 53 columns"),
        ({"m": encoded(LABELS.T)}, r"'m' has the shape \(53, 37\)"),
        ({"m": LABELS[None]}, "first two axes"),
        ({"m": 3}, r"the shape \(\)"),
        ({"m": None}, "'m' must be an encoded image or an array of numbers, not None"),
        ({"m": encoded(LABELS)[:-200]}, "'m' cannot be decoded.*truncated"),
        ({"mm": LABELS}, "Unknown field in masks: 'm'. Did you mean 'mm'"),
    ],
    ids=range(7),
)
def test_a_mask_that_does_not_fit_is_refused(record, message):
    for transform in [*transforms((8, 8), masks=["m"]), image.RandomFlip("x", 0, masks=["m"])]:
        with pytest.raises(js.Error, match=message):
            apply(transform, {"x": GREY, **record})


def test_bad_names_of_masks():
    with pytest.raises(js.Error, match="the image itself"):
        image.RandomFlip("x", masks=["m", "x"])
    with pytest.raises(js.Error, match="masks must be a list of field names"):
        image.Resize("x", 8, masks=True)


@pytest.mark.slow
@pytest.mark.usefixtures("warm_workers")
def test_masks_in_a_loader(tmp_path):
    members = []
    for n in range(12):
        labels = np.roll(LABELS, n)
        members += [
            (f"{n}.png", encoded(labels)),
            (f"{n}.seg.png", encoded(with_palette(labels[: 36 if n == 7 else 37]))),
        ]
    source = js.open(write_tar(tmp_path / "a.tar", members))
    steps = [image.CenterCrop("png", 20, masks=["seg.png"]), image.RandomFlip("png", masks=["seg.png"]), js.Decode()]
    options = {"batch_size": 6, "transforms": steps}
    with pytest.raises(js.Error, match=r"key '7'.*The mask 'seg.png' has the shape \(36, 53\)"):
        take(js.Loader(source, **options))
    batches = job(source, 1, on_error="mask", **options)
    for batch in batches:
        np.testing.assert_array_equal(batch["seg.png"], batch["png"][..., 0], strict=True)
    unflipped = [np.array_equal(batches[0]["seg.png"][n], np.roll(LABELS, n)[8:28, 16:36]) for n in range(6)]
    assert set(unflipped) == {False, True}
    assert_same(job(source, 3, on_error="mask", **options), batches)
    assert_same(job(source, 1, on_error="mask", processes=1, **options), batches)


def test_masks_in_a_config(tmp_path):
    write_tar(tmp_path / "a.tar", [("0.png", encoded(GREY)), ("0.seg.png", encoded(LABELS))])
    flip = "{type: RandomFlip, field: png, probability: 1, masks: [seg.png]}"
    (tmp_path / "run.yaml").write_text(f"version: 1\nsource: a.tar\nbatch_size: 1\ntransforms: [{flip}]")
    np.testing.assert_array_equal(js.Loader.from_config(tmp_path / "run.yaml").read(0)["seg.png"][0], LABELS[:, ::-1])


@pytest.mark.parametrize("bare", [image.RandomFlip("x"), image.CenterCrop("x", 8), image.RandomResizedCrop("x", 8)])
def test_a_crop_or_flip_that_leaves_a_mask_behind_is_refused(bare):
    source = [{"x": GREY, "m": LABELS, "y": GREY}]
    masked = image.CenterCrop("x", 20, masks=["m"])
    for steps, place in [([masked, bare], 1), ([bare, js.Decode(), masked], 0)]:
        with pytest.raises(js.Error, match=rf"transforms\[{place}\] .* 'x' without 'm'.*Give it masks=\['m'\]"):
            js.Loader(source, batch_size=1, transforms=steps)
    for steps in ([bare, dict, masked], [masked, dict, bare]):
        with pytest.raises(js.Error, match="without 'm'"):
            take(js.Loader(source, batch_size=1, transforms=steps, on_error="mask"))


def test_a_transform_between_may_make_the_mask_or_use_it_up():
    crop = image.CenterCrop("x", 8)
    flip = image.RandomFlip("x", 1, masks=["m"])
    (batch,) = js.Loader([{"x": GREY}], batch_size=1, transforms=[crop, lambda r: r | {"m": r["x"][..., 0]}, flip])
    np.testing.assert_array_equal(batch["m"], batch["x"][..., 0])
    steps = [flip, lambda r: {"x": r["x"], "sum": r["m"].sum()}, crop]
    (batch,) = js.Loader([{"x": GREY, "m": LABELS}], batch_size=1, transforms=steps)
    assert batch["sum"].tolist() == [LABELS.sum()]


def test_a_mask_may_keep_its_size_and_another_image_needs_none():
    steps = [image.CenterCrop("x", 20, masks=["m"]), image.Resize("x", 10), image.RandomFlip("y")]
    (batch,) = take(js.Loader([{"x": GREY, "m": LABELS, "y": GREY}], batch_size=1, transforms=steps))
    assert (batch["x"].shape, batch["m"].shape) == ((1, 10, 10, 3), (1, 20, 20))
