"""Manifests, against the files opened directly. tests/formats/test_contract.py also runs its contract through one."""

import gzip
import io
import json
import os
import pickle
import shutil
import tarfile
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import jaxshard as js
import servers
from formats.test_contract import CASES, RECORDS, class_folders, largest_file, parquet, written
from jaxshard._indexes.index import IndexTask
from jaxshard._indexes.store import IndexStore
from jaxshard._storage.local import Disk
from jaxshard._views.source import view_of
from jaxshard.shuffle import Global, Stratified
from support import (
    assert_same,
    bpe,
    job,
    manuals_format,
    state_after,
    take,
    write_files,
    write_ivecs,
    write_parquet,
    write_tar,
    write_tars,
    write_tfds,
)


@pytest.fixture(params=CASES)
def data(request, tmp_path):
    (tmp_path / "job").mkdir()
    return written(CASES[request.param], tmp_path / "job/data")


def prepared(data):
    manifest = data.folder.parent / "data.manifest"
    js.prepare(data.folder, manifest, **data.case.options)
    return manifest


@pytest.fixture
def forbid_work(monkeypatch):
    """Once it is called, listing a folder or running an index task fails the test."""

    def forbid():
        run = IndexTask.run
        monkeypatch.setattr(Disk, "walk", lambda *_: pytest.fail("It listed a folder."))
        # ArrayRecord files have an index of their own, so none is kept.
        spared = ("array-record", "documents")  # The lengths of documents are noted as their blocks are read.
        monkeypatch.setattr(IndexTask, "run", lambda t: run(t) if t.name.startswith(spared) else pytest.fail(t.name))

    return forbid


def assert_same_records(source, expected):
    assert repr(source) == repr(expected)
    np.testing.assert_equal(list(source), list(expected))


@pytest.mark.slow
def test_it_opens_with_no_data_at_hand_and_has_the_same_state(data, forbid_work):
    direct = data.open()
    state = state_after(js.Loader(direct, **data.options(shuffle=True)), 3)
    manifest = prepared(data)
    forbid_work()
    away = data.folder.rename(data.folder.with_name("away"))
    source = js.open(manifest)
    assert (repr(source), source.block_sizes.tolist()) == (repr(direct), direct.block_sizes.tolist())
    assert (view_of(source).specs, view_of(source).data_bytes) == (view_of(direct).specs, view_of(direct).data_bytes)
    assert source.skipped == getattr(direct, "skipped", {})
    assert getattr(source, "classes", None) == getattr(direct, "classes", None)
    with pytest.raises(js.Error, match=r"/data/.*(does not exist|removed)"):
        source[0]

    away.rename(data.folder)
    assert state_after(js.Loader(source, **data.options(shuffle=True)), 3) == state
    assert [source.locate(n) for n in range(RECORDS)] == [direct.locate(n) for n in range(RECORDS)]


def test_data_and_manifest_move_together(data, tmp_path, forbid_work, cache):
    prepared(data)
    shutil.copytree(tmp_path / "job", tmp_path / "moved", copy_function=shutil.copy)
    shutil.rmtree(tmp_path / "job")
    forbid_work()
    source = js.open(tmp_path / "moved/data.manifest")
    assert data.ids(source) == list(range(RECORDS))
    assert source.locate(0).file.startswith(str(tmp_path / "moved/data"))


def test_they_move_to_an_object_store_and_back(data, tmp_path, s3):
    options, upload = s3
    prepared(data)
    expected = take(js.Loader(data.open(), **data.options(shuffle=Stratified(2))))
    url = upload(tmp_path / "job")
    remote = js.open(f"{url}/data.manifest", storage_options=options)
    assert remote.locate(0).file.startswith(url)
    direct = data.open(f"{url}/data", storage_options=options)
    assert view_of(remote).reads_blocks == view_of(direct).reads_blocks
    assert_same(job(remote, 2, **data.options(shuffle=Stratified(2))), expected)

    js.prepare(f"{url}/data", f"{url}/remote.manifest", storage_options=options, **data.case.options)
    manifest = view_of(remote).origin.files[0].store.stat(f"{url}/remote.manifest")
    (tmp_path / "job/remote.manifest").write_bytes(manifest.read(0, manifest.size))
    back = js.open(tmp_path / "job/remote.manifest")
    assert back.locate(0).file.startswith(str(tmp_path))
    assert_same(take(js.Loader(back, **data.options(shuffle=Stratified(2)))), expected)


def test_a_changed_file_is_named_and_never_masked(data):
    manifest = prepared(data)
    path = largest_file(data.folder)
    os.utime(path, (1, 1))
    with pytest.raises(js.Error, match=f"{path.name} was changed"):
        take(js.Loader(js.open(manifest), **data.options(on_error="mask", max_masked=1)))


def test_a_copy_with_another_file_is_named(data, tmp_path):
    """The other files have the same names and, but for the compressed ones, the same sizes."""
    prepared(data)
    shutil.copytree(tmp_path / "job", tmp_path / "moved")
    path = largest_file(tmp_path / "moved/data")
    if data.case.write is class_folders:  # Only their sizes are known.
        path.write_bytes(b"short")
    else:
        shutil.copy(written(data.case, tmp_path / "other", first=150).folder / path.name, path)
    with pytest.raises(js.Error, match=f"{path.name} (is not the file|does not open as|has .* bytes)"):
        list(js.open(tmp_path / "moved/data.manifest"))


@pytest.mark.parametrize("link", ["folder", "manifest"])
def test_data_behind_a_link_does_not_pass_for_a_copy(tmp_path, link):
    js.prepare(write_tars(tmp_path / "job/tars", [3]), tmp_path / "job/m")
    (tmp_path / "link").symlink_to(tmp_path / "job", target_is_directory=True)
    (tmp_path / "m").symlink_to(tmp_path / "job/m")
    os.utime(tmp_path / "job/tars/000.tar", (1, 1))
    with pytest.raises(js.Error, match="was changed"):
        js.open(tmp_path / ("link/m" if link == "folder" else "m"))[0]


def test_a_link_to_a_manifest_finds_what_has_moved_with_it(tmp_path, forbid_work):
    js.prepare(write_tars(tmp_path / "job/tars", [3]), tmp_path / "job/m")
    (tmp_path / "latest").symlink_to((tmp_path / "job").rename(tmp_path / "moved") / "m")
    forbid_work()
    assert js.open(tmp_path / "latest")[2]["cls"] == b"2"


def test_a_folder_with_the_same_names_and_sizes_is_not_a_copy(tmp_path):
    for kind in ("clean", "noisy"):
        write_files(tmp_path / kind, {f"{n}.wav": f"{kind} {n}".encode() for n in range(3)})
    js.prepare(tmp_path / "clean", tmp_path / "clean/all.manifest")
    with pytest.raises(js.Error, match="noisy is not the file"):
        js.open(shutil.copy(tmp_path / "clean/all.manifest", tmp_path / "noisy"))[1]


def test_a_stale_listing_is_not_pinned(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxshard._formats.folder.index.MOST_FILES_CHECKED", 0)
    monkeypatch.setattr("jaxshard._formats.folder.index.folders_unchanged", lambda *_: True)  # However new they are.
    write_files(tmp_path / "sounds", {f"{n}.wav": b"old" for n in range(3)})
    js.prepare(tmp_path / "sounds", tmp_path / "old")
    (tmp_path / "sounds/1.wav").write_bytes(b"newer")
    with pytest.raises(js.Error, match="Prepare it again"):
        js.prepare(tmp_path / "sounds", tmp_path / "new")
    assert js.prepare(tmp_path / "sounds", tmp_path / "new")[1]["image"] == b"newer"


def test_an_edited_copy_gets_indexes_of_its_own(tmp_path):
    """The edit keeps the size, and lies where no sample of the file does."""
    lines = b'{"label": 3}\n' * 20_000
    write_files(tmp_path, {"v1/a.jsonl": lines, "v2/a.jsonl": lines[:13_000] + lines[13_000:].replace(b"3", b"7", 1)})
    for name in ("v1", "v2"):
        js.prepare(tmp_path / name, tmp_path / f"{name}.manifest")
    for name in ("v1", "v2"):
        assert view_of(js.open(tmp_path / f"{name}.manifest")).identity == view_of(js.open(tmp_path / name)).identity


def test_counts_do_not_outlast_an_edit_that_keeps_the_identity(tmp_path):
    def rows(source):
        words = source.map(lambda record: {"text": record["txt"].decode()}, version=1)
        return list(
            js.Packed(words, "text", length=8, end_token=False, tokenize=lambda text: list(map(len, text.split())))
        )

    path = tmp_path / "a.tar"
    for version, text in enumerate([b"a b c", b"abcde"]):
        write_tar(path, [(f"{n}.txt", text if n >= 300 else b"a b c") for n in range(400)])
        os.utime(path, (version, version))
        np.testing.assert_equal(rows(js.prepare(path, tmp_path / f"m{version}")), rows(js.open(path)))


def test_a_file_that_is_named_like_a_draft_is_left_alone(tmp_path):
    (tmp_path / "m.part").write_text("mine")
    js.prepare(write_tars(tmp_path / "tars", [3]), tmp_path / "m")
    assert sorted(path.name for path in tmp_path.iterdir()) == [".jaxshard-indexes", "m", "m.part", "tars"]


def test_it_moves_to_an_object_store_though_its_first_file_has_no_rows(tmp_path, s3):
    options, upload = s3
    rows = pa.table({"id": range(6)})
    (tmp_path / "job").mkdir()
    pq.write_table(rows[:0], tmp_path / "job/0.parquet")
    pq.write_table(rows, tmp_path / "job/1.parquet")
    js.prepare(tmp_path / "job", tmp_path / "job/all.manifest", where=pc.field("id") > 3)
    assert list(js.open(f"{upload(tmp_path / 'job')}/all.manifest", storage_options=options)) == [{"id": 4}, {"id": 5}]


def test_where_is_not_worked_out_again_for_columns_that_are_not_fields(tmp_path, forbid_work):
    (tmp_path / "rows").mkdir()
    for n in range(20):  # More than preparing samples.
        pq.write_table(pa.table({"score": [0, 1], "id": [-1, n]}), tmp_path / f"rows/{n:02}.parquet")
    js.prepare(tmp_path / "rows", tmp_path / "m", fields=["id"], where=(pc.field("score") > 0) & (pc.field("id") > 0))
    forbid_work()
    assert [row["id"] for row in js.open(tmp_path / "m")] == list(range(1, 20))


def test_a_manifest_that_moves_alone_finds_its_data_and_indexes(tmp_path, forbid_work):
    js.prepare(write_tars(tmp_path / "job/tars", [3, 4]), tmp_path / "job/m")
    (tmp_path / "elsewhere").mkdir()
    forbid_work()
    assert js.open(shutil.copy(tmp_path / "job/m", tmp_path / "elsewhere"))[6]["cls"] == b"6"


def test_indexes_that_were_left_behind_are_built_in_the_cache(tmp_path, cache):
    js.prepare(write_tars(tmp_path / "job", [3, 4]), tmp_path / "job/m")
    shutil.rmtree(tmp_path / "job/.jaxshard-indexes")
    moved = (tmp_path / "job").rename(tmp_path / "moved")
    assert js.open(moved / "m")[6]["cls"] == b"6"
    assert sorted(path.name for path in tmp_path.rglob("*indexes")) == ["indexes"]


def test_it_freezes_a_growing_folder_and_is_never_replaced(tmp_path):
    folder = write_tars(tmp_path / "tars", [3, 4])
    manifest = folder / "first.manifest"
    js.prepare(folder, manifest)
    before = manifest.read_bytes()
    assert len(js.prepare(folder, manifest)) == 7
    with pytest.raises(js.Error, match="pins other files or settings"):
        js.prepare(folder, manifest, fields=["cls"])
    shutil.copy(folder / "000.tar", folder / "002.tar")
    with pytest.raises(js.Error, match="pins other files or settings"):
        js.prepare(folder, manifest)
    assert manifest.read_bytes() == before
    assert len(js.open(manifest)) == 7
    assert len(js.prepare(folder, folder / "second.manifest")) == len(js.open(folder)) == 10


def test_every_damage_is_refused(tmp_path):
    manifest = tmp_path / "m.manifest"
    js.prepare(write_tars(tmp_path / "tars", [3]), manifest)
    whole = manifest.read_bytes()
    places = [*range(40), *range(40, len(whole), 23)]
    for damaged in [*(whole[:n] for n in places), *(servers.Flip(n).apply(whole) for n in places), whole + b"\n"]:
        manifest.write_bytes(damaged)
        with pytest.raises(js.Error, match=r"m\.manifest (is damaged|has version .* newer)"):
            js.open(manifest)


def test_a_large_manifest_is_checked_before_it_is_held(tmp_path, monkeypatch):
    manifest = tmp_path / "m.manifest"
    js.prepare(write_tars(tmp_path / "tars", [3]), manifest)
    monkeypatch.setattr("jaxshard._indexes.manifest._PIECE", 100)
    assert len(js.open(manifest)) == 3
    monkeypatch.setattr("jaxshard._indexes.manifest._PIECE", 1 << 20)
    os.truncate(manifest, 32 << 20)
    tracemalloc.start()
    try:
        with pytest.raises(js.Error, match=r"m\.manifest is damaged"):
            js.open(manifest)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_mistakes(tmp_path):
    folder = write_tars(tmp_path / "tars", [3])
    manifest = tmp_path / "m"
    source = js.prepare(folder, manifest)
    write_files(tmp_path, {"notes": b"mine", "lines/a.json": b'{"a": 1}\n{"a": 2}\n'})
    for arguments, message in [
        ((folder, tmp_path / "notes"), "exists, and is not a manifest"),
        ((folder, folder), "exists, and is not a manifest"),
        ((folder, tmp_path / "m.parquet"), "would be taken for data"),
        ((folder, "http://user:secret@127.0.0.1/m"), "URL of http://127.0.0.1/m holds a password"),
        ((tmp_path / "lines", tmp_path / "lines/train.json"), "would be taken for data"),
        ((manifest, tmp_path / "again"), "cannot be prepared from another"),
        ((source, tmp_path / "again"), "not a source"),
    ]:
        with pytest.raises(js.Error, match=message):
            js.prepare(*arguments)
    assert (tmp_path / "notes").read_text() == "mine"
    with pytest.raises(js.Error, match=r"'fields'.*give those to js\.prepare"):
        js.open(manifest, fields=["cls"])
    with pytest.raises(js.Error, match="Leave format= out"):
        js.open(manifest, format=manuals_format()[1]())
    with pytest.raises(js.Error, match="holds a password"):
        js.prepare(folder, tmp_path / "again", index_dir="http://user:secret@127.0.0.1/indexes")


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["http", "s3", "gs", "hf"])
def test_opening_asks_for_nothing_but_the_manifest(tmp_path, protocol, cache):
    write_parquet(tmp_path / "bucket", [5] * 12)
    with servers.Faulty(tmp_path) as server:
        url, options = server.place(protocol)
        paths = f"{url}/{{000..011}}.parquet"
        js.prepare(paths, tmp_path / "here/m", storage_options=options)
        server.log.clear()
        source = js.open(tmp_path / "here/m", storage_options=options)
        assert not server.log
        assert source[7]["id"] == 7
        assert {
            unquote(name) for path in server.log for name in path.split("?")[0].split("/") if "parquet" in name
        } == {"001.parquet"}
        (tmp_path / "bucket/002.parquet").write_bytes((tmp_path / "bucket/003.parquet").read_bytes())
        with pytest.raises(js.Error, match=r"002\.parquet"):
            js.open(tmp_path / "here/m", storage_options=options)[12]


@pytest.mark.parametrize("protocol", ["s3", "gs", "hf"])
def test_a_remote_folder_of_sounds_is_read_and_checked(tmp_path, protocol):
    write_files(tmp_path / "bucket/sounds", {f"{n}.wav": b"old %d" % n for n in range(3)})
    with servers.Faulty(tmp_path) as server:
        url, options = server.place(protocol)
        assert js.prepare(f"{url}/sounds", tmp_path / "m", storage_options=options)[1]["image"] == b"old 1"
        (tmp_path / "bucket/sounds/1.wav").write_bytes(b"new 1")
        with pytest.raises(js.Error, match=r"1\.wav .*(changed|replaced)"):
            js.open(tmp_path / "m", storage_options=options)[1]


def test_no_credentials_are_stored(tmp_path):
    write_parquet(tmp_path / "bucket", [5])
    with servers.Faulty(tmp_path) as server, pytest.raises(js.Error, match="a signature") as error:
        js.prepare(f"{server.url}/bucket/000.parquet?signature=secret", tmp_path / "m")
    assert "secret" not in str(error.value)
    assert not (tmp_path / "m").exists()


def test_parquet_keeps_what_was_settled_from_all_its_files(tmp_path, forbid_work):
    """Each file alone would give other fields and types."""
    for year, columns in [
        ("2024", {"id": pa.array(range(2000), pa.int16()), "late": pa.nulls(2000)}),
        ("2025", {"id": pa.array(range(2000, 4000), pa.int64()), "late": np.arange(2000.0), "more": ["a"] * 2000}),
    ]:
        (tmp_path / f"job/rows/year={year}").mkdir(parents=True)
        pq.write_table(pa.table(columns), tmp_path / f"job/rows/year={year}/0.parquet", data_page_size=1)
    options = {
        "where": (pc.field("id") < 3) | ((pc.field("year") == 2025) & (pc.field("id") > 3990)),
        "fill_null": {"late": -1, "more": "none"},
        "types": {"late": "float32"},
        "block_bytes": 4096,
    }
    direct = js.open(tmp_path / "job/rows", **options)
    expected = take(js.Loader(direct, batch_size=4, shuffle=Global()))
    js.prepare(tmp_path / "job/rows", tmp_path / "job/m", **options)
    shutil.copytree(tmp_path / "job", tmp_path / "year=1999")
    for folder in ("year=1999", "job"):
        source = js.open(tmp_path / folder / "m")
        assert source[0] == {"id": 0, "late": -1.0, "more": "none", "year": 2024}
        assert_same(take(js.Loader(source, batch_size=4, shuffle=Global())), expected)
        forbid_work()  # Only a copy is filtered again.


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_links_do_not_make_a_tar_pass_for_a_compressed_one(tmp_path, mode):
    with tarfile.open(tmp_path / "a.tar", mode) as tar:
        file, link = tarfile.TarInfo("0.jpg"), tarfile.TarInfo("1.jpg")
        file.size, link.type, link.linkname = 100_000, tarfile.LNKTYPE, file.name
        tar.addfile(file, io.BytesIO(bytes(file.size)))
        tar.addfile(link)
    js.prepare(tmp_path / "a.tar", tmp_path / "a.manifest")
    for name in ("a.tar", "a.manifest"):
        view = view_of(js.open(tmp_path / name))
        assert view.reads_blocks == view.compressed == (mode == "w:gz")


def test_a_narrower_view_is_planned_with_its_own_costs(tmp_path):
    folder = write_parquet(tmp_path / "rows", [500, 500], group=100, width=64)
    direct, pinned = (view_of(each).narrowed(["id"]) for each in (js.open(folder), js.prepare(folder, tmp_path / "m")))
    np.testing.assert_allclose(pinned.costs.memory_bytes, direct.costs.memory_bytes, rtol=0.1)


def test_a_format_of_your_own_is_given_again(tmp_path):
    _, ivecs = manuals_format()
    path = write_ivecs(tmp_path / "a.ivecs", [[1, 2], [3, 4]])
    js.prepare(path, tmp_path / "m", format=ivecs())
    assert_same_records(js.open(tmp_path / "m", format=ivecs()), js.open(path, format=ivecs()))
    with pytest.raises(js.Error, match=r"Pass format=Ivecs\(\.\.\.\)"):
        js.open(tmp_path / "m")
    with pytest.raises(js.Error, match="code or settings differ"):
        js.open(tmp_path / "m", format=type("Ivecs", (ivecs,), {"version": "other"})())


@pytest.mark.slow
def test_a_slice_of_a_tfds_split(tmp_path):
    options = {"split": "train[15:50]", "skip_decoding": ["image"]}
    folder = write_tfds(tmp_path / "tfds")
    source = js.prepare(folder, tmp_path / "m", **options)
    assert_same_records(pickle.loads(pickle.dumps(source)), js.open(folder, **options))


@pytest.mark.slow
def test_passes_over_it_are_found_in_one_index(tmp_path, forbid_work):
    js.prepare(write_parquet(tmp_path / "job/rows", [200, 200]), tmp_path / "job/m")

    def packed(source):
        odd = source.filter(lambda row: row["id"] % 2, version=1)
        return js.Packed(odd, "text", length=16, end_token=False, tokenize=lambda text: list(text.encode()))

    expected = packed(js.open(tmp_path / "job/rows"))
    rows = list(expected)
    packed(js.open(tmp_path / "job/m"))
    moved = (tmp_path / "job").rename(tmp_path / "moved")
    for path in moved.glob(".jaxshard-indexes/*/packed-*"):
        path.unlink()
    forbid_work()
    source = packed(js.open(moved / "m"))
    assert repr(source) == repr(expected)
    np.testing.assert_equal(list(source), rows)


def test_a_config_is_pinned_with_its_views_and_its_tokenizer(tmp_path, forbid_work):
    texts = [f"line {n} " * (n % 5 + 1) for n in range(60)]
    (tmp_path / "web.jsonl.gz").write_bytes(gzip.compress("\n".join(json.dumps({"text": t}) for t in texts).encode()))
    write_parquet(tmp_path / "rows", [30, 30])
    pq.write_table(pa.table({"id": range(0, 60, 2), "score": [1.0] * 30}), tmp_path / "scores.parquet")
    bpe([*texts, "row"], 5).save(str(tmp_path / "tokenizer.json"))
    pack = {"field": "text", "length": 16, "tokenizer": "tokenizer.json"}
    join = {"source": "scores.parquet", "on": "id", "missing": "skip"}
    subset = {"shares": {"a": 0.8, "b": 0.2}, "take": "a"}
    sources = {
        "web": {"path": "web.jsonl.gz", "pack": pack},
        "rows": {"path": "rows", "join": join, "subset": subset, "pack": pack},
    }
    curriculum = {0: {"web": 1, "rows": 1}, 16: {"web": 3, "rows": 1}}
    loading = {"batch_size": 4, "shuffle": True}
    config = tmp_path / "direct.yaml"
    config.write_text(json.dumps({"mixture": {"sources": sources, "curriculum": curriculum}, **loading}))
    expected = take(js.Loader.from_config(config))
    state = state_after(js.Loader.from_config(config), 2)

    assert isinstance(js.prepare(config, tmp_path / "mix.manifest"), js.Mixture)
    (tmp_path / "tokenizer.json").unlink()
    for path in tmp_path.glob(".jaxshard-indexes/*/*"):
        if path.name.startswith(("bundle", "packed")):
            path.unlink()
    forbid_work()
    config.write_text(json.dumps({"source": "mix.manifest", **loading}))
    assert_same(take(js.Loader.from_config(config), state=state), expected[2:])
    for wrong in (
        {"source": {"path": "mix.manifest", "subset": subset}},
        {"mixture": {"sources": {"a": "mix.manifest"}}},
    ):
        config.write_text(json.dumps(wrong | loading))
        with pytest.raises(js.Error, match="its manifest pins a mixture"):
            js.Loader.from_config(config)


@pytest.mark.slow
@pytest.mark.usefixtures("warm_workers")
def test_worker_processes_read_it(tmp_path):
    source = js.prepare(write_tars(tmp_path / "tars", [9, 11]), tmp_path / "m")
    options = {"batch_size": 4, "shuffle": True}
    assert_same(take(js.Loader(source, processes=1, **options)), take(js.Loader(js.open(tmp_path / "tars"), **options)))


def test_a_true_shuffle_is_not_advised_over_more_files_than_stay_open(tmp_path, monkeypatch):
    js.prepare(write_tars(tmp_path / "tars", [4] * 6), tmp_path / "m")
    for most, schedule in [(6, "Global"), (5, "Stratified")]:
        monkeypatch.setattr("jaxshard._formats.manifest.OPEN_BYTES", most << 14)
        source = js.open(tmp_path / "m")
        assert type(js.analysis.recommend(source, batch_size=4).schedule).__name__ == schedule


def test_threads_open_different_files_at_once(tmp_path, monkeypatch):
    source = js.prepare(write_tars(tmp_path / "tars", [4, 4]), tmp_path / "m")
    both, load = threading.Barrier(2, timeout=20), IndexStore.load
    monkeypatch.setattr(IndexStore, "load", lambda *given: (both.wait(), load(*given))[1])
    with ThreadPoolExecutor(2) as pool:
        assert [record["cls"] for record in pool.map(source.__getitem__, [1, 5])] == [b"1", b"5"]


@pytest.mark.slow
def test_more_files_than_stay_open_are_read_all_the_same(data, monkeypatch):
    monkeypatch.setattr("jaxshard._formats.manifest.OPEN_BYTES", 1)
    monkeypatch.setattr("jaxshard._formats.catalog.PAGE_BYTES", 100)
    options = data.options(shuffle=Global())
    assert_same(take(js.Loader(js.open(prepared(data)), **options)), take(js.Loader(data.open(), **options)))


@pytest.mark.slow
def test_the_blocks_of_vast_data_grow_and_an_older_run_keeps_its_own(data, monkeypatch):
    options = data.options(shuffle=Stratified(2))
    before = data.open()
    expected = take(js.Loader(before, **options))
    state = state_after(js.Loader(before, **options), 2)
    monkeypatch.setattr("jaxshard._formats.files.MOST_BLOCKS", 0.01)
    grown = data.open()
    pinned = js.open(prepared(data))
    assert pinned.block_sizes.tolist() == grown.block_sizes.tolist()
    has_own_blocks = data.case.write in (parquet, class_folders)
    assert len(grown.block_sizes) == (len(before.block_sizes) if has_own_blocks else len(view_of(grown).origin.files))
    assert data.ids(grown) == data.ids(pinned) == list(range(RECORDS))
    assert [grown.locate(n) for n in range(RECORDS)] == [before.locate(n) for n in range(RECORDS)]
    assert_same(take(js.Loader(grown, **options), state=state), expected[2:])


@pytest.mark.slow
def test_a_grown_block_of_a_tar_has_no_more_rows_than_its_index_can_count(tmp_path, monkeypatch):
    write_tar(tmp_path / "a.tar", [(f"{n}.cls", b"") for n in range(70_000)])
    assert len(js.open(tmp_path).block_sizes) == 18
    monkeypatch.setattr("jaxshard._formats.files.MOST_BLOCKS", 0.1)
    source = js.open(tmp_path, keys=True)
    assert source.block_sizes.tolist() == [65_536, 4464]
    assert [source[n]["__key__"] for n in (0, 65_535, 65_536, 69_999)] == ["0", "65535", "65536", "69999"]


def test_preparing_again_keeps_the_choices_of_the_manifest(tmp_path, monkeypatch):
    folder = write_tars(tmp_path / "tars", [60], payload=100_000)
    first = js.prepare(folder, tmp_path / "m")
    monkeypatch.setattr("jaxshard._formats.files.MOST_BLOCKS", 1)
    assert len(js.open(folder).block_sizes) == 1 < len(first.block_sizes)
    assert repr(js.prepare(folder, tmp_path / "m")) == repr(first)
