"""Lists of images, clips, and patterns of fields: each image comes out as it would alone."""

import io

import datasets
import numpy as np
import pytest
from PIL import Image

import jaxshard as js
from jaxshard import image
from servers import Faulty
from support import assert_same, encoded, job, state_after, take, write_tar
from videos import numbered_video

COUNTS = 0, 2, 1, 0, 4, 3, 4, 1


def picture(seed, height=30, width=40):
    return np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)


def pictures(record, count):
    return [picture((record, n), 30 + 7 * n) for n in range(count)]


def apply(transform, record, seed=0):
    if hasattr(transform, "random_map"):
        return transform.random_map(record, np.random.default_rng(seed))
    return transform.map(record)


def small(pixels):
    return np.asarray(Image.fromarray(pixels).resize((12, 8), Image.BILINEAR))


def assert_padded(batch, field, counts, length):
    assert (batch[field].dtype, batch[field].shape) == (np.uint8, (len(counts), length, 8, 12, 3))
    assert batch[f"{field}_mask"].tolist() == [[n < count for n in range(length)] for count in counts]
    for record, count in enumerate(counts):
        for ours, original in zip(batch[field][record], pictures(record, count), strict=False):
            np.testing.assert_array_equal(ours, small(original))
        assert not batch[field][record, count:].any()


@pytest.fixture(scope="module")
def lists(tmp_path_factory):
    path = tmp_path_factory.mktemp("lists") / "a.parquet"
    rows = [list(map(Image.fromarray, pictures(record, count))) for record, count in enumerate(COUNTS)]
    features = datasets.Features({"images": [datasets.Image()]})
    datasets.Dataset.from_dict({"images": rows}, features).to_parquet(path, batch_size=3)
    return path


@pytest.mark.parametrize("first", [[], [js.Decode()], [js.Decode(["images"])]])
def test_hugging_faces_lists_are_resized_and_padded(lists, first):
    transforms = [*first, image.Resize("images", (8, 12)), js.Pad("images", 4)]
    batch = js.Loader(js.open(lists), batch_size=8, transforms=transforms).read(0)
    assert list(batch) == ["images", "images_mask", "__mask__"][: len(batch)]
    assert_padded(batch, "images", COUNTS, 4)


def test_an_empty_list_goes_through_any_order_of_transforms(lists):
    crop, flip, pad = image.CenterCrop("images", 8), image.RandomFlip("images", 1), js.Pad("images", 4)
    resize = image.Resize("images", (8, 8))
    for transforms in ([flip, image.Resize("images", 9), crop, pad], [resize, flip, pad], [crop, pad, flip, resize]):
        batch = js.Loader(js.open(lists), batch_size=8, transforms=transforms).read(0)
        assert batch["images"].any((2, 3, 4)).sum(1).tolist() == list(COUNTS)
        assert (batch["images"].dtype, batch["images"].shape) == (np.uint8, (8, 4, 8, 8, 3))
    batch = js.Loader([{"images": []}, {"images": [picture(0)]}], batch_size=2, transforms=[pad, crop]).read(0)
    assert batch["images"].any((2, 3, 4)).sum(1).tolist() == [0, 1]


@pytest.mark.parametrize("first", [[], [js.Decode()]])
def test_a_pattern_takes_a_tars_members_in_natural_order(tmp_path, first):
    counts = 2, 12, 0, 11
    members = [(f"{record}.txt", b"a") for record in range(4)]
    for record, count in enumerate(counts):
        members += [(f"{record}.{n}.png", encoded(each)) for n, each in enumerate(pictures(record, count))]
    source = js.open(write_tar(tmp_path / "a.tar", sorted(members, key=lambda member: member[0])))
    transforms = [*first, image.Resize("*.png", (8, 12)), image.RandomFlip("*.png", 0), js.Pad("*.png", 12)]
    batch = js.Loader(source, batch_size=4, transforms=transforms).read(0)
    assert batch.keys() - {"__mask__"} == {"txt", "*.png", "*.png_mask"}
    assert_padded(batch, "*.png", counts, 12)
    with pytest.raises(js.Error, match=r"Unknown field '\*.jpg'"):
        js.Loader(source, batch_size=4, transforms=[image.Resize("*.jpg", 8)]).read(0)


def test_only_the_end_of_a_series_may_be_missing(tmp_path):
    def opened(*records, **options):
        members = [(f"{key}.{field}", b"x") for key, fields in enumerate(records) for field in fields.split()]
        return js.open(write_tar(tmp_path / f"{len(list(tmp_path.iterdir()))}.tar", members), **options)

    assert opened("img_1.png", "img_1.png img_2.png")[0] == {"img_1.png": b"x", "img_2.png": None}
    for records, options, problem in [
        (["0.jpg", "0.jpg 1.jpg 2.jpg", "0.jpg 2.jpg"], {}, "1 of 3 .* '2' .* no '1.jpg'"),
        (["0.jpg txt", "0.jpg 1.jpg txt", "0.jpg"], {}, "1 of 3 .* '2' .* no 'txt'"),
        (["s1.tif s2.tif", "s1.tif"], {}, "no 's2.tif'"),
        (["256.jpg 512.jpg", "256.jpg"], {}, "no '512.jpg'"),
        (["0.jpg 1.jpg", "0.jpg"], {"fields": ["0.jpg", "1.jpg"]}, "no '1.jpg'"),
    ]:
        with pytest.raises(js.Error, match=problem):
            opened(*records, **options)


@pytest.mark.parametrize(
    "transform", [image.RandomResizedCrop("x", 8), image.RandomFlip("x"), image.CenterCrop("x", 8, resize=9)]
)
def test_every_image_gets_the_draws_that_it_would_get_alone(transform):
    clip = np.stack([picture(n) for n in range(3)])
    grey = list(clip[..., 0])
    files = list(map(encoded, pictures(0, 3)))
    for stack in (clip, list(clip), tuple(clip), grey, files, list(map(Image.fromarray, clip))):
        for seed in range(4):
            record = apply(transform, {"x": stack}, seed)
            assert list(record) == ["x"]
            for ours, frame in zip(record["x"], stack, strict=True):
                np.testing.assert_array_equal(ours, apply(transform, {"x": frame}, seed)["x"], strict=True)


@pytest.mark.parametrize("clip", [js.video.RandomClip("x", 6), js.video.EvenClip("x", 6)])
def test_a_videos_clip_shares_a_crop_and_keeps_its_mask(clip):
    taken = apply(clip, {"x": numbered_video(4)})
    crop = image.RandomResizedCrop("x", 8, interpolation="bicubic")
    record = apply(crop, taken)
    np.testing.assert_array_equal(record["x"], [apply(crop, {"x": frame})["x"] for frame in taken["x"]])
    assert record["x_mask"].sum() == 4


def test_masks_go_with_their_images():
    clip = np.stack([picture(n) for n in range(3)])
    flip = image.RandomFlip("x", 1, masks=["m"])
    for masks in (clip[..., 0], list(clip[..., 0]), list(map(encoded, clip[..., 0]))):
        np.testing.assert_array_equal(apply(flip, {"x": clip, "m": masks})["m"], clip[:, :, ::-1, 0])
    np.testing.assert_array_equal(apply(flip, {"x": clip, "m": clip[0]})["m"], clip[0, :, ::-1])
    with pytest.raises(js.Error, match="3 images, but 'm' has 2 masks"):
        apply(flip, {"x": clip, "m": list(clip[:2])})
    members = {f"{n}.{kind}": encoded(clip[n, ..., c]) for n in range(3) for c, kind in enumerate(["png", "seg.png"])}
    record = apply(image.RandomFlip("*.png", 1, masks=["*.seg.png"]), members)
    np.testing.assert_array_equal(record["*.png"][..., 0], clip[:, :, ::-1, 0])
    np.testing.assert_array_equal(record["*.seg.png"], clip[:, :, ::-1, 1])


def test_a_bad_item_is_named_and_channels_that_come_first_are_no_stack():
    resize = image.Resize("x", 8)
    for bad in (None, b"<html>", encoded(picture(0))[:-200]):
        with pytest.raises(js.Error, match="In item 1 of 'x'"):
            resize.map({"x": [encoded(picture(0)), bad]})
    for array in (picture(0).transpose(2, 0, 1), picture(0).transpose(2, 0, 1)[None]):
        with pytest.raises(js.Error, match="height by width by channels"):
            resize.map({"x": array})


@pytest.mark.slow
@pytest.mark.usefixtures("warm_workers")
def test_lists_are_the_same_on_any_hosts_and_workers_and_after_a_restore(lists):
    transforms = [image.RandomResizedCrop("images", 8), image.RandomFlip("images"), js.Pad("images", 4)]
    options = {"batch_size": 4, "shuffle": True, "epochs": 2, "transforms": transforms}
    loader = js.Loader(js.open(lists), **options)
    batches = take(loader)
    with Faulty(lists.parent) as server:
        remote = js.open(f"{server.url}/{lists.name}")
        assert_same(job(remote, 2, state=state_after(loader, 1), **options), batches[1:])
    assert_same(take(js.Loader(js.open(lists), processes=1, **options)), batches)


def as_clip_does(file, side):
    """The steps of the processors that CLIP's weights come with."""
    whole = Image.open(io.BytesIO(file))
    width, height = (int(side * each / min(whole.size)) for each in whole.size)
    top, left = (height - side) // 2, (width - side) // 2
    return np.asarray(whole.resize((width, height), Image.BICUBIC).crop((left, top, left + side, top + side)))


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_bicubic_gives_the_very_pixels_of_clips_preprocessing(format):
    files = [encoded(picture(0, *size), format) for size in [(375, 500), (333, 97), (20, 27), (32, 32), (301, 290)]]
    at_once = [image.CenterCrop("x", 32, resize=32, interpolation="bicubic")]
    for transforms in (at_once, [image.Resize("x", 32, interpolation="bicubic"), image.CenterCrop("x", 32)]):
        batch = js.Loader(js.ArraySource({"x": files}), batch_size=5, transforms=transforms).read(0)
        np.testing.assert_array_equal(batch["x"], [as_clip_does(file, 32) for file in files])


def test_a_bicubic_crop_is_pillows_or_opencvs_and_has_the_bilinear_ones_box():
    import cv2

    file = encoded(picture(0, 200, 260), "JPEG")
    whole = Image.open(io.BytesIO(file))
    for seed in range(6):
        top, left, height, width = image.RandomResizedCrop("x", 16)._box(200, 260, np.random.default_rng(seed))
        box = whole.crop((left, top, left + width, top + height))
        by_opencv = cv2.resize(np.asarray(box), (20, 16), interpolation=cv2.INTER_CUBIC)
        for antialias, expected in [(True, box.resize((20, 16), Image.BICUBIC)), (False, by_opencv)]:
            crop = image.RandomResizedCrop("x", (16, 20), interpolation="bicubic", antialias=antialias)
            np.testing.assert_array_equal(apply(crop, {"x": file}, seed)["x"], expected)
    with pytest.raises(js.Error, match=r"interpolation.*'bicubic'"):
        image.Resize("x", 8, interpolation="cubic")


def test_a_pattern_and_bicubic_in_a_config(tmp_path):
    files = [encoded(picture(n), "JPEG") for n in range(2)]
    write_tar(tmp_path / "a.tar", [(f"a.{n}.jpg", file) for n, file in enumerate(files)])
    crop = "{type: CenterCrop, field: '*.jpg', size: 8, resize: 8, interpolation: bicubic}"
    (tmp_path / "c.yaml").write_text(f"source: a.tar\nbatch_size: 1\ntransforms: [{crop}]")
    batch = js.Loader.from_config(tmp_path / "c.yaml").read(0)
    np.testing.assert_array_equal(batch["*.jpg"][0], [as_clip_does(file, 8) for file in files])
