"""Every source from a real S3 server."""

import logging
import pickle

import pyarrow.compute as pc
import pytest
import s3fs

import jaxshard as js
from jaxshard.shuffle import Stratified
from support import assert_same, job, state_after, take, write_array_records, write_parquet, write_tars, write_tfds

KINDS = {
    "tar": (lambda folder: write_tars(folder, [150, 0, 50], 30_000), {"keys": True}),
    "parquet": (lambda folder: write_parquet(folder / "day=1", [150, 0, 50]).parent, {"where": pc.field("id") != 7}),
    "array_record": (lambda folder: write_array_records(folder, [150, 0, 50]), {}),
    "tfds": (write_tfds, {"split": "train[10%:]"}),
}


@pytest.mark.usefixtures("warm_workers")
@pytest.mark.parametrize("kind", KINDS)
def test_a_run_saved_on_local_files_resumes_on_remote_ones(tmp_path, s3, kind):
    options, upload = s3
    write, reading = KINDS[kind]
    folder = write(tmp_path)
    local = js.open(folder, **reading)
    remote = js.open(upload(folder), storage_options=options, **reading)
    run = {"batch_size": 16, "shuffle": Stratified(2), "ragged": ["tokens"] * (kind == "tfds")}
    expected = take(js.Loader(local, **run))
    state = state_after(js.Loader(local, **run), 2)
    assert_same(job(remote, 2, state=state, **run), expected[2:])
    assert_same(take(js.Loader(remote, processes=1, **run)), expected)
    assert repr(pickle.loads(pickle.dumps(remote))) == repr(local)
    assert remote.locate(0).file.startswith("s3://bucket/")


def test_globs_ranges_and_an_index_in_the_store(tmp_path, s3, caplog):
    options, upload = s3
    caplog.set_level(logging.INFO, "jaxshard")
    url = upload(write_tars(tmp_path, [1, 2, 4]))
    assert len(js.open(f"{url}/*.tar", storage_options=options, index_dir=f"{url}-index")) == 7
    assert "Indexing" in caplog.text
    caplog.clear()
    source = js.open(f"{url}/{{001..002}}.tar", storage_options=options, index_dir=f"{url}-index")
    assert [int(record["cls"]) for record in source] == [1, 2, 3, 4, 5, 6]
    assert len(js.open(tmp_path, storage_options=options, index_dir=f"{url}-index")) == 7
    assert "Indexing" not in caplog.text


def test_an_object_that_is_replaced_during_a_run(tmp_path, s3):
    options, upload = s3
    url = upload(write_parquet(tmp_path, [20], width=3))
    source = js.open(url, storage_options=options)
    upload(write_parquet(tmp_path, [20], width=4), url)
    with pytest.raises(js.Error, match=r"000\.parquet was changed, replaced or removed"):
        take(js.Loader(source, batch_size=4))
    assert js.open(url, storage_options=options)[0]["x"].shape == (4,)


def test_refusals_name_the_url_and_no_credential(tmp_path, s3):
    options, upload = s3
    url = upload(write_tars(tmp_path, [1]))
    with pytest.raises(js.Error, match=f"No file matches.*{url}/001.tar"):
        js.open(f"{url}/001.tar", storage_options=options)
    with pytest.raises(js.Error, match=f"Access to {url}/000.tar was refused") as caught:
        js.open(f"{url}/000.tar", storage_options=options | {"secret": "the-wrong-secret"})
    assert "the-wrong-secret" not in str(caught.value)


def test_packed_keeps_its_counts_with_its_sources_credentials(tmp_path, s3):
    options, upload = s3
    url = upload(write_parquet(tmp_path / "rows", [20]))
    source = js.open(f"{url}/000.parquet", storage_options=options)
    js.Packed(source, "text", length=8, tokenize=lambda text: [1], index_dir=f"{url}/counts")
    assert s3fs.S3FileSystem(**options, skip_instance_cache=True).glob(f"{url}/counts/packed-*")
