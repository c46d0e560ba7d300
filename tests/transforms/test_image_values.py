"""Images that are not 8-bit photographs. Other libraries write the files; the oracle is what they were given."""

import gzip
import io
import zlib

import cv2
import numpy as np
import png
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tifffile
from PIL import Image, ImageOps

import jaxshard as js
from support import encoded, take, write_tar

pytestmark = pytest.mark.filterwarnings("error::jaxshard._common.errors.Advice")


def noise(dtype, *channels, most=None):
    """Five rows by seven columns, over the type's whole range."""
    rng = np.random.default_rng(0)
    shape = (5, 7, *channels)
    if np.dtype(dtype).kind == "f":
        return rng.normal(size=shape).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, most or np.iinfo(dtype).max, shape, dtype, endpoint=True)


def by_tifffile(values, planar=False, **options):
    file = io.BytesIO()
    photometric = "rgb" if values.shape[2:] in [(3,), (4,)] else "minisblack"
    if values.ndim == 3:
        options["planarconfig"] = "separate" if planar else "contig"
    tifffile.imwrite(file, np.moveaxis(values, 2, 0) if planar else values, **{"photometric": photometric} | options)
    return file.getvalue()


def by_pypng(values, **options):
    file = io.BytesIO()
    height, width = values.shape[:2]
    png.Writer(width, height, **options).write(file, values.reshape(height, -1).tolist())
    return file.getvalue()


def by_opencv(values, extension):
    return cv2.imencode(extension, values[:, :, ::-1] if values.ndim == 3 else values)[1].tobytes()


def with_chunk(file, kind, body):
    """Adds a chunk to a PNG, after its pixels."""
    return file[:-12] + len(body).to_bytes(4) + kind + body + zlib.crc32(kind + body).to_bytes(4) + file[-12:]


def raw(value, field="depth"):
    return js.Decode(raw=[field]).map({field: value})[field]


def rgb(data):
    return js.Decode().map({"tif": data})["tif"]


def grey(levels):
    return np.stack([levels] * 3, 2).astype(np.uint8)


def assert_equal(ours, expected):
    np.testing.assert_array_equal(ours, expected, strict=True)


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"])
def test_raw_tiffs_of_every_type_and_layout(dtype):
    for byteorder in "<>":
        for compression in (None, "zlib", "lzw"):
            options = {"byteorder": byteorder, "compression": compression}
            assert_equal(raw(by_tifffile(noise(dtype), **options)), noise(dtype))
            for channels, planar in [(3, False), (3, True), (13, False)]:
                values = noise(dtype, channels)
                assert_equal(raw(by_tifffile(values, planar, **options)), values)


@pytest.mark.parametrize("bits", [1, 2, 4, 8, 16])
def test_raw_pngs_of_every_depth(bits):
    dtype = "u2" if bits == 16 else "u1"
    values = noise(dtype, most=2**bits - 1)
    assert_equal(raw(by_pypng(values, greyscale=True, bitdepth=bits)), values)
    assert_equal(raw(by_pypng(values, greyscale=True, bitdepth=bits, transparent=0, interlace=True)), values)
    if bits <= 8:
        palette = [(255 - n, n, 7) for n in range(2**bits)]
        assert_equal(raw(by_pypng(values, palette=palette, bitdepth=bits)), values)
    if bits >= 8:
        for channels, options in [
            (2, {"greyscale": True, "alpha": True}),
            (3, {"greyscale": False}),
            (3, {"greyscale": False, "transparent": (0, 0, 0)}),
            (4, {"greyscale": False, "alpha": True}),
        ]:
            values = noise(dtype, channels)
            assert_equal(raw(by_pypng(values, bitdepth=bits, **options)), values)


def test_raw_images_from_opencv_and_pillow():
    for extension, values in [
        (".png", noise("u2", 3)),  # As KITTI's optical flow.
        (".tif", noise("u2", 3)),
        (".tif", noise("f4")),
        (".pgm", noise("u2")),
        (".ppm", noise("u1", 3)),
        (".pfm", noise("f4")),
        (".bmp", noise("u1")),
    ]:
        assert_equal(raw(by_opencv(values, extension)), values)
    labels = noise("u1", most=20)
    mask = Image.fromarray(labels)
    mask.putpalette(np.random.default_rng(1).integers(256, size=768, dtype="u1").tobytes())
    for format in ("PNG", "TIFF", "GIF", "BMP"):
        assert_equal(raw(encoded(mask, format, optimize=False)), labels)
    assert_equal(raw(encoded(labels > 9, "TIFF", compression="group4")), (labels > 9).astype("u1"))


def test_raw_netpbm_values_are_not_stretched():
    for maximum, dtype in [(20, "u1"), (254, "u1"), (1023, "u2"), (65534, "u2")]:
        values = noise(dtype, most=maximum)
        assert_equal(raw(b"P5 7 5 %d\n" % maximum + values.astype(f">{dtype}").tobytes()), values)
    assert raw(b"P2 3 1 9\n0 4 9\n").tolist() == [[0, 4, 9]]
    assert raw(b"P1 3 1\n0 1 1\n").tolist() == [[0, 1, 1]]


def test_raw_refuses_what_it_cannot_give_exactly():
    for data in (by_opencv(noise("u2", 3), ".ppm"), encoded(noise("u2"), "JPEG2000")):
        with pytest.raises(js.Error, match=r"'depth'.*rescales.*PNG or TIFF"):
            raw(data)
    whole = [by_tifffile(noise("f4"), compression=name) for name in (None, "zlib", "lzw")]
    whole += [by_opencv(noise("u2", 3), ".png"), by_opencv(noise("u2"), ".png"), by_opencv(noise("f4"), ".tif")]
    for data in [b"<html>", *(data[: len(data) // 2] for data in whole), *(data[:-30] for data in whole[:5])]:
        with pytest.raises(js.Error, match="'depth' cannot be decoded"):
            raw(data)


@pytest.mark.parametrize(("shape", "limit"), [((20_000, 20_000), "150,000,000"), ((4000, 4000, 50), "600,000,000")])
def test_a_huge_raw_tiff_is_refused_before_it_is_decoded(shape, limit):
    file = io.BytesIO(by_tifffile(noise("u1", *shape[2:])))
    with tifffile.TiffFile(file) as tiff:
        for tag, side in zip(["ImageLength", "ImageWidth", "RowsPerStrip"], [*shape[:2], shape[0]], strict=True):
            tiff.pages[0].tags[tag].overwrite(side)
    with pytest.raises(js.Error, match=f"limit is {limit}"):
        raw(file.getvalue())


def test_which_fields_are_raw():
    depth = noise("u2")
    array = io.BytesIO()
    np.save(array, depth)
    record = {"cls": b"3", "a.png": encoded(depth), "b.png.gz": gzip.compress(encoded(depth)), "npy": array.getvalue()}
    names = ["a.png", "b.png.gz", "npy"]
    for fields, label in [(None, 3), ([], b"3"), (["cls", "a.png"], 3)]:
        decoded = js.Decode(fields, raw=names).map(record)
        assert decoded["cls"] == label
        for name in names:
            assert_equal(decoded[name], depth)
    with pytest.raises(js.Error, match=r"Did you mean 'depth\.png'"):
        js.Decode(raw=["depth"]).map({"depth.png": b""})
    assert repr(js.Decode(["cls"], raw="png")) == "Decode(['cls'], raw=['png'])"


def test_raw_in_a_config(tmp_path):
    depths = np.arange(4 * 35, dtype=np.float32).reshape(4, 5, 7) / 8
    members = [(f"{n}.depth.tif", by_tifffile(depth)) for n, depth in enumerate(depths)]
    write_tar(tmp_path / "a.tar", members)
    (tmp_path / "c.yaml").write_text("source: a.tar\nbatch_size: 4\ntransforms: [{type: Decode, raw: depth.tif}]")
    assert_equal(take(js.Loader.from_config(tmp_path / "c.yaml"))[0]["depth.tif"], depths)


@pytest.mark.parametrize(
    "values",
    [
        np.float32([[0, 0.25, 1]]),
        np.float32([[0, 100, 3000]]),
        np.float32([[-40, 100, 200]]),
        np.float32([[np.nan, 100, 200]]),
        np.float64([[0, 100, 200]]),
        np.int32([[0, 1, 255]]),
        np.int32([[0, 100, 70_000]]),
        np.uint32([[0, 40_000, 2**32 - 1]]),
        np.int16([[-1000, 0, 30_000]]),
    ],
    ids=str,
)
def test_values_that_rgb_would_lose_are_an_error(values):
    data = by_tifffile(values)
    with pytest.raises(js.Error, match=r"'tif'.*raw="):
        rgb(data)
    with pytest.raises(js.Error, match="raw="):
        js.image.Resize("x", 2).map({"x": data})


def test_an_image_that_would_come_out_nearly_black_is_an_error():
    depth = noise("u2", most=10_000)
    flow = noise("u2", 3, most=255)
    for value in [
        by_opencv(depth, ".png"),
        by_opencv(depth // 1000, ".pgm"),
        by_tifffile(depth),
        by_tifffile(np.float32(depth / 1000)),
        by_opencv(flow, ".png"),
        np.dstack([flow, np.full((5, 7), 65535, "u2")]),
        depth,
        Image.fromarray(depth),
    ]:
        with pytest.raises(js.Error, match=r"nearly black.*raw="):
            js.image.CenterCrop("x", (5, 7)).map({"x": value})


def test_deep_pictures_are_scaled_without_complaint():
    levels = noise("u2")
    colours = noise("u2", 3)
    for data, expected in [
        (by_tifffile(levels.astype("i4"), byteorder=">", compression="zlib"), grey(levels // 256)),
        (encoded(np.float32(levels // 256), "TIFF"), grey(levels // 256)),
        (by_tifffile(colours, planar=True), (colours // 256).astype("u1")),
        (by_opencv(colours, ".png"), (colours // 256).astype("u1")),
        (by_tifffile(np.zeros((5, 7), "f4")), grey(levels * 0)),
    ]:
        assert_equal(rgb(data), expected)
    data = by_pypng(colours[:, :, :2], greyscale=True, alpha=True, bitdepth=16)
    assert_equal(js.Decode(alpha="drop").map({"png": data})["png"], grey(colours[:, :, 0] // 256))


def test_transparent_images_are_put_on_white():
    rgba = noise("u1", 4)
    deep = rgba.astype("u2") * 257
    palette = Image.fromarray(noise("u1", most=3))
    palette.putpalette(bytes(range(12)))
    keyed = noise("u2", 3)
    mark = np.dstack([np.full((5, 7, 3), 2570, "u2"), deep[:, :, 3]])  # Dark, but not as it comes out.
    premultiplied = np.dstack([deep[:, :, :3] * (deep[:, :, 3:] / 65535), deep[:, :, 3]]).astype("u2")
    hole = np.arange(35).reshape(5, 7) > 0
    for value, colours, opacity in [
        *((encoded(rgba, name, lossless=True), rgba[:, :, :3], rgba[:, :, 3]) for name in ("PNG", "WEBP", "TIFF")),
        *((each, rgba[:, :, :3], rgba[:, :, 3]) for each in (rgba, deep, Image.fromarray(rgba), by_tifffile(deep))),
        (by_tifffile(premultiplied, extrasamples=["assocalpha"]), rgba[:, :, :3], rgba[:, :, 3]),
        (by_tifffile(deep, extrasamples=["unspecified"]), rgba[:, :, :3], np.full((5, 7), 255)),
        (by_tifffile(rgba, extrasamples=["unspecified"]), rgba[:, :, :3], np.full((5, 7), 255)),
        (by_pypng(mark, greyscale=False, alpha=True, bitdepth=16), mark[:, :, :3] // 257, rgba[:, :, 3]),
        (encoded(rgba[:, :, 2:]), grey(rgba[:, :, 2]), rgba[:, :, 3]),
        (by_pypng(deep[:, :, 2:], greyscale=True, alpha=True, bitdepth=16), grey(rgba[:, :, 2]), rgba[:, :, 3]),
        *(
            (encoded(palette, name, transparency=2), np.array(palette.convert("RGB")), 255 * (np.array(palette) != 2))
            for name in ("PNG", "GIF")
        ),
        (by_pypng(keyed, greyscale=False, bitdepth=16, transparent=keyed[0, 0].tolist()), keyed >> 8, 255 * hole),
        (by_pypng(keyed[..., 0], bitdepth=16, transparent=int(keyed[0, 0, 0])), grey(keyed[..., 0] >> 8), 255 * hole),
    ]:
        share = opacity[:, :, None] / 255
        ours = js.image.CenterCrop("x", (5, 7)).map({"x": value})["x"]
        assert ours.dtype == np.uint8
        np.testing.assert_allclose(ours, share * colours + (1 - share) * 255, atol=1)
    assert_equal(rgb(encoded(rgba)), js.image.RandomFlip("x", 0).random_map({"x": rgba}, np.random.default_rng(0))["x"])
    for value in (encoded(rgba), by_tifffile(deep), rgba):
        assert_equal(js.image.Resize("x", (5, 7), alpha="drop").map({"x": value})["x"], rgba[:, :, :3])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_each_format_is_turned_upright_unless_told_not_to(orientation):
    pixels = noise("u1", 3)
    exif = Image.Exif()
    exif[274] = orientation
    upright = np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(encoded(pixels, "PNG", exif=exif)))))
    middle = upright[1:4, 2:5] if orientation < 5 else upright[2:5, 1:4]
    tag = [(274, "H", 1, orientation)]
    xmp = b'<rdf:Description tiff:Orientation="%d"/>' % orientation
    for data in (
        by_tifffile(pixels, extratags=tag),
        by_tifffile(pixels, extratags=tag, compression="lzw"),
        by_tifffile(pixels.astype("u2") * 257, extratags=tag),
        by_tifffile(pixels, extratags=[(700, "B", len(xmp), xmp)]),
        encoded(pixels, "TIFF", exif=exif),
        encoded(pixels, "PNG", exif=exif),
        encoded(pixels, "WEBP", exif=exif, lossless=True),
        with_chunk(encoded(pixels), b"eXIf", exif.tobytes()[6:]),
        with_chunk(by_opencv(pixels.astype("u2") * 257, ".png"), b"eXIf", exif.tobytes()[6:]),
    ):
        assert_equal(rgb(data), upright)
        assert_equal(raw(data).astype("u1"), upright)
        assert_equal(js.image.CenterCrop("x", 3).map({"x": data})["x"], middle)
        assert_equal(js.Decode(upright=False).map({"tif": data})["tif"], pixels)
        assert_equal(js.Decode(raw="x", upright=False).map({"x": data})["x"].astype("u1"), pixels)
        assert_equal(js.image.CenterCrop("x", (3, 5), upright=False).map({"x": data})["x"], pixels[1:4, 1:6])
    for name in ("PNG", "TIFF"):
        opened = Image.open(io.BytesIO(encoded(pixels, name, exif=exif)))
        assert_equal(js.image.CenterCrop("x", 3).map({"x": opened})["x"], middle)


def test_structs_are_decoded(tmp_path):
    photos = np.stack([noise("u1", 3), 255 - noise("u1", 3)])
    depths = np.stack([noise("u2"), noise("u2") // 2])
    images = [{"bytes": encoded(photo), "path": None} for photo in photos]
    columns = {"image": images, "frames": [images, images[::-1]], "other": images}
    columns["depth"] = [{"bytes": encoded(depth), "path": "d.png"} for depth in depths]
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    source = js.open(tmp_path / "a.parquet")
    (batch,) = take(js.Loader(source, batch_size=2, transforms=[js.Decode(["image"])]))
    assert_equal(batch["image"], photos)
    assert batch["other"].tolist() == images
    decoded = js.Decode(["frames"], raw=["depth"]).map(source[1])
    assert_equal(np.stack(decoded["frames"]), photos[::-1])
    assert_equal(decoded["depth"], depths[1])
    (batch,) = take(js.Loader(source, batch_size=2, transforms=[js.Decode(raw=["depth"])]))
    assert_equal(batch["other"], photos)
    assert_equal(batch["frames"], np.stack([photos, photos[::-1]]))
    assert_equal(batch["depth"], depths)
    assert js.Decode(["image"]).map({"image": None}) == {"image": None}


def test_images_as_the_datasets_library_writes_them(tmp_path):
    import datasets

    values = {"photo": noise("u1", 3), "depth": noise("f4"), "ids": noise("i4"), "millimetres": noise("u2")}
    features = datasets.Features({name: datasets.Image() for name in values})
    table = datasets.Dataset.from_dict({name: [Image.fromarray(array)] for name, array in values.items()}, features)
    table.to_parquet(tmp_path / "a.parquet")
    decode = js.Decode(["photo"], raw=["depth", "ids", "millimetres"])
    decoded = decode(js.open(tmp_path / "a.parquet")[0])
    for name, array in values.items():
        assert_equal(decoded[name], array)


def test_a_struct_without_bytes_names_its_path():
    with pytest.raises(js.Error, match="but no bytes"):
        js.Decode().map({"x": {"bytes": None, "path": "cats/1.jpg"}})
    for transform in (js.Decode(["x"]), js.Decode(raw=["x"]), js.image.Resize("x", 4)):
        with pytest.raises(js.Error, match=r"the path 'cats/1\.jpg' but no bytes.*embedded"):
            transform.map({"x": {"bytes": None, "path": "cats/1.jpg"}})
        with pytest.raises(js.Error, match="neither bytes nor a path"):
            transform.map({"x": {"bytes": None, "path": None}})


@pytest.mark.parametrize("field", ["image", "photo"])
def test_a_folders_files_are_decoded_by_their_content(tmp_path, field):
    pixels = noise("u1", 3)
    (tmp_path / "cat").mkdir()
    for extension in ("png", "bmp", "tiff", "ppm", "jp2"):
        Image.fromarray(pixels).save(tmp_path / "cat" / f"0.{extension}")
    (batch,) = js.Loader(js.FolderSource(tmp_path, field=field), batch_size=5, transforms=[js.Decode()])
    assert_equal(batch[field], np.stack([pixels] * 5))
    np.save(file := io.BytesIO(), pixels)
    assert_equal(js.Decode().map({field: file.getvalue()})[field], pixels)


def test_what_is_no_image_stays_as_it_is():
    record = {
        "hash": b"\xff\xd8\xff" + bytes(range(13)),
        "note": b"GIF8 is a signature",
        "audio": {"bytes": b"....ftypM4A ", "path": "a.m4a"},
        "size": {"bytes": 1234, "path": "a.jpg"},
        "messages": [{"role": "user"}],
        "image_id": b"7",
    }
    assert js.Decode().map(record) == record
    source = js.ArraySource({field: [value] * 2 for field, value in record.items()})
    (batch,) = js.Loader(source, batch_size=2, transforms=[js.Decode()])
    assert {field: batch[field][1] for field in record} == record


def test_bytes_that_are_said_to_be_an_image_must_be_one():
    for decode, field in [(js.Decode(), "image"), (js.Decode(), "left_image"), (js.Decode(["pkl"]), "pkl")]:
        with pytest.raises(js.Error, match=f"'{field}' cannot be decoded.*<html>.*name only the other fields"):
            decode.map({field: b"<html>"})


def test_the_other_ways_in_a_config(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    write_tar(tmp_path / "a.tar", [("0.png", encoded(noise("u1", 4), exif=exif))])
    for kind in ("Decode", "RandomFlip, field: png, probability: 0"):
        config = f"source: a.tar\nbatch_size: 1\ntransforms: [{{type: {kind}, upright: false, alpha: drop}}]"
        (tmp_path / "c.yaml").write_text(config)
        assert_equal(js.Loader.from_config(tmp_path / "c.yaml").read(0)["png"][0], noise("u1", 4)[:, :, :3])
