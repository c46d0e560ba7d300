"""ArrayRecord and TFDS data sets, written by their own libraries and held against their own readers."""

import gc
import io
import pickle
import resource
import shutil
import sys
import tempfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxshard as js
from jaxshard._formats import array_record
from jaxshard.shuffle import Stratified
from servers import Faulty
from support import assert_same, column, job, take, write_array_records, write_tfds


@pytest.mark.parametrize("options", ["group_size:1", "group_size:1,uncompressed", "group_size:64"])
def test_array_records(tmp_path, options):
    from grain.sources import ArrayRecordDataSource

    rng = np.random.default_rng(0)
    write_array_records(tmp_path, [300, 0, 45], options, lambda i: rng.bytes(i * 97))
    theirs = ArrayRecordDataSource([str(tmp_path / f"00{n}.array_record") for n in (0, 2)])
    expected, source = [theirs[n] for n in range(345)], pickle.loads(pickle.dumps(js.open(tmp_path)))
    assert [record["record"] for record in source] == expected
    assert len(source.block_sizes) > 2
    assert (source.locate(301).file, source.locate(301).index) == (f"{tmp_path}/002.array_record", 1)
    loader = js.Loader(source, batch_size=345, shuffle=Stratified(4))
    assert column(take(loader), "record") == [expected[n] for n in loader.records(0)]


def test_missing_cut_and_damaged_array_records(tmp_path):
    path = (
        write_array_records(tmp_path, [100], "group_size:1,uncompressed", lambda i: b"<%04d>" % i * 20)
        / "000.array_record"
    )
    good = path.read_bytes()
    with pytest.raises(js.Error, match="No file matches"):
        js.ArrayRecordSource([path, tmp_path / "001.array_record"])
    for data in (b"", good[:1000], good[:-1], good[:-65536]):
        path.write_bytes(data)
        with pytest.raises(js.Error, match=r"000\.array_record is cut short"):
            js.open(path)
    path.write_bytes(good.replace(b"<0070>", b"<0071>", 1))
    with pytest.raises(js.Error, match=r"Record 70 of .*000\.array_record is damaged"):
        take(js.Loader(js.open(path), batch_size=8))


def test_other_content_is_other_data(tmp_path):
    first = js.open(write_array_records(tmp_path / "a", [9]))
    assert repr(js.open(shutil.copytree(tmp_path / "a", tmp_path / "b"))) == repr(first)
    assert repr(js.open(write_array_records(tmp_path / "c", [9], record=lambda i: b"%d" % (8 - i)))) != repr(first)


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    return write_tfds(tmp_path_factory.mktemp("tfds"))


@pytest.mark.parametrize("split", ["train", "train[:10%]", "train[25%:75%]", "test+train[3:5]", "all"])
def test_tfds_gives_what_its_own_reader_gives(prepared, split):
    import tensorflow_datasets as tfds

    theirs = tfds.builder_from_directory(prepared).as_data_source(split=split)
    source = pickle.loads(pickle.dumps(js.TfdsSource(prepared, split=split)))
    np.testing.assert_equal(list(source), [theirs[n] for n in range(len(theirs))])
    assert "tensorflow" not in sys.modules


@pytest.mark.slow
@pytest.mark.usefixtures("warm_workers")
def test_tfds_in_a_loader(prepared):
    from PIL import Image

    source = js.TfdsSource("squares", data_dir=prepared.parent.parent, split="train")
    options = {"batch_size": 8, "shuffle": Stratified(2), "ragged": ["tokens"]}
    batches = job(source, 2, **options)
    assert sorted(column(batches)) == list(range(60))
    assert (batches[0]["image"].shape, batches[0]["id"].dtype) == ((8, 6, 6, 3), np.int32)
    assert batches[0]["image"][:, 0, 0, 0].tolist() == batches[0]["id"].tolist()
    assert_same(take(js.Loader(js.open(prepared, split="train"), processes=1, **options)), batches)
    encoded = js.open(prepared, split="train", skip_decoding=["image"])[0]["image"]
    np.testing.assert_array_equal(Image.open(io.BytesIO(encoded)), source[0]["image"])


def test_tfds_mistakes(prepared, tmp_path):
    with pytest.raises(js.Error, match=r"no split 'valid'.*'test', 'train'"):
        js.TfdsSource(prepared, split="valid")
    with pytest.raises(js.Error, match="which split"):
        js.open(prepared)
    with pytest.raises(js.Error, match="Nothing is downloaded"):
        js.TfdsSource("mnist", data_dir=tmp_path, split="train")
    folder = shutil.copytree(prepared, tmp_path / "1.0.0")
    next(folder.glob("*train*00001-of*")).unlink()
    with pytest.raises(js.Error, match="lacks its file"):
        js.TfdsSource(folder, split="train")


def test_many_files_are_opened_once_each_if_descriptors_allow(tmp_path, monkeypatch):
    def opens():
        loader = js.Loader(js.open(tmp_path), batch_size=50, shuffle=True, threads=1)
        opened.clear()
        for record in loader.records(0).tolist() + list(range(0, 300, 2)) * 2:
            assert loader.source[record]["record"] == b"%d" % record
        return len(opened)

    write_array_records(tmp_path, [2] * 150)
    opened, reader = [], array_record._reader
    monkeypatch.setattr(array_record, "_reader", lambda path: (opened.append(path), reader(path))[1])
    assert opens() == 150
    monkeypatch.setattr(resource, "getrlimit", lambda _: (200, 200))
    with pytest.warns(UserWarning, match="of 150 ArrayRecord files can stay open.*ulimit -Hn"):
        assert opens() > 300


def test_the_soft_limit_on_descriptors_is_raised(tmp_path, recwarn):
    write_array_records(tmp_path, [1] * 150)
    gc.collect()  # Earlier tests' sources hold their files until then.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, hard))
        assert len(js.open(tmp_path)) == 150
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] >= 300
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert not recwarn


def test_a_temporary_folder_that_cannot_be_written(prepared, tmp_path, monkeypatch):
    write_array_records(tmp_path, [2])
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "000.array_record"))
    with Faulty(tmp_path) as server:
        for path, options in [(f"{server.url}/000.array_record", {}), (prepared, {"split": "train"})]:
            with pytest.raises(js.Error, match="temporary file cannot be written"):
                js.open(path, **options)


@pytest.mark.slow
@given(
    st.lists(st.binary(max_size=20) | st.sampled_from([65_535, 65_536, 140_000]).map(bytes), min_size=1, max_size=12),
    st.sampled_from([1, 2, 5]),
    st.sampled_from(["uncompressed", "zstd", "brotli", "snappy", "zstd,transpose", "zstd,pad_to_block_boundary"]),
    st.randoms(),
)
def test_any_records_are_what_its_own_reader_gives(tmp_path_factory, records, group, options, random):
    from array_record.python.array_record_module import ArrayRecordReader

    folder = tmp_path_factory.mktemp("records")
    write_array_records(folder, [len(records)], f"group_size:{group},{options}", records.__getitem__)
    ids = random.choices(range(len(records)), k=8)
    theirs = ArrayRecordReader(str(folder / "000.array_record")).read(ids)
    source = js.open(folder)
    assert [source[n]["record"] for n in ids] == theirs
    assert source.column("record").tolist() == records
