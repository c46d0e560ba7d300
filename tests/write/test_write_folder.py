"""js.write and its folder: parallelism, kills, other people's files, object stores and the command."""

import concurrent.futures
import contextlib
import errno
import io
import json
import multiprocessing
import os
import pickle
import shutil
import signal
import struct
import subprocess
import sys
import warnings

import duckdb
import numpy as np
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash

import jaxshard as js
from jaxshard._common import choices
from jaxshard._common.errors import Advice
from jaxshard._formats.parquet import auto_slices
from jaxshard._storage.file import Meter
from jaxshard._storage.stores import Stores
from jaxshard._write import claims, plan
from jaxshard._write.folder import Folder, new_claim
from support import numbers, room_for, write_files, write_parquet, write_tars
from write.orders import both_orders

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def source(tmp_path):
    return js.open(write_parquet(tmp_path / "in", [130, 70]))


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Stop(Exception):
    pass


class Inline(concurrent.futures.Executor):
    """Runs a pickled copy of each task, `times` times. It raises in place of the task numbered `stop_at`."""

    def __init__(self, stop_at=None, times=1, after=lambda: None):
        self.stop_at = stop_at
        self.times = times
        self.after = after
        self.tasks = 0

    def submit(self, function, *arguments):
        if self.tasks == self.stop_at:
            raise Stop
        self.tasks += 1
        for _ in range(self.times):
            call, *copies = pickle.loads(pickle.dumps([function, *arguments]))
            results = call(*copies)
            assert results == [None]  # What a task makes goes to the folder.
        self.after()
        future = concurrent.futures.Future()
        future.set_result(results)
        return future


class Serial(concurrent.futures.Executor):
    """Runs each task at once, on the caller's thread."""

    def submit(self, function, *arguments):
        future = concurrent.futures.Future()
        future.set_result(function(*arguments))
        return future


def count_tasks(source, folder, **options):
    js.write(source, folder, executor=(executor := Inline()), **options)
    return executor.tasks


def leave_unfinished(source, folder, stop_at, **options):
    with pytest.raises(Stop):
        js.write(source, folder, executor=Inline(stop_at), **options)
    return folder


def assert_does_not_open(folder):
    for paths in (folder, folder / "*", folder / "*.parquet", folder / "**/part-*"):
        with pytest.raises(js.Error, match=r"is unfinished.* write again"):
            js.open(paths)
    with pytest.raises(pa.ArrowInvalid):
        pq.read_table(folder)
    with pytest.raises(duckdb.Error):
        duckdb.read_parquet(f"{folder}/*.parquet").fetchall()
    with pytest.raises(polars.exceptions.PolarsError):
        polars.read_parquet(f"{folder}/*.parquet")


@pytest.mark.slow
@both_orders
def test_the_files_are_the_same_whatever_the_parallelism(source, tmp_path, shuffle):
    js.write(source, tmp_path / "default", shuffle=shuffle)
    expected = contents(tmp_path / "default")
    assert len(expected) > 5
    with concurrent.futures.ThreadPoolExecutor(7) as threads:
        ways = {"small": {"memory": 7000}, "many": {"executor": threads}, "twice": {"executor": Inline(times=2)}}
        for name, options in ways.items():
            js.write(source, tmp_path / name, shuffle=shuffle, **options)
            assert contents(tmp_path / name) == expected, name


@pytest.mark.slow
@pytest.mark.usefixtures("warm_workers")
def test_worker_processes_write_the_same_files(source, tmp_path):
    with concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as processes:
        js.write(source, tmp_path / "processes", shuffle=True, executor=processes)
    js.write(source, tmp_path / "threads", shuffle=True)
    assert contents(tmp_path / "processes") == contents(tmp_path / "threads")


def test_a_finished_folder_opens_anywhere(source, tmp_path):
    js.write(source, out := tmp_path / "out")
    assert len(js.open(out)) == len(js.open(out / "*")) == len(js.open(out, split="train")) == 200
    assert len(polars.read_parquet(out)) == len(duckdb.read_parquet(f"{out}/*.parquet").fetchall()) == 200


@pytest.mark.slow
def test_a_shuffle_takes_two_passes_in_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxshard._write.plan.LEAST_TASK_BYTES", 1 << 20)
    monkeypatch.setattr("jaxshard._write.plan.GROUP_BYTES", 1 << 18)
    memory = 4 << 20
    rng = np.random.default_rng(0)
    table = pa.table({"x": [rng.bytes(10_000) for _ in range(10 * memory // 10_000)]})
    pq.write_table(table, tmp_path / "in.parquet", row_group_size=25)
    source = js.open(tmp_path / "in.parquet")
    del table
    held = []
    put = Folder.put
    before = pa.total_allocated_bytes()

    def measured_put(*arguments, **options):
        held.append(pa.total_allocated_bytes() - before)
        put(*arguments, **options)

    monkeypatch.setattr(Folder, "put", measured_put)
    meter = Meter()
    with meter:  # It counts this thread alone, which is all that this memory allows.
        js.write(source, tmp_path / "out", shuffle=True, memory=memory)
    assert memory / 8 < max(held) < memory
    assert 2 < meter.bytes / (10 * memory) < 2.3  # The rest is the footers and the spills' schemas.


def test_no_step_leaves_a_folder_that_opens(source, tmp_path):
    seen = []

    def look():
        try:
            seen.append(len(pq.read_table(tmp_path / "out")))
        except pa.ArrowInvalid:
            seen.append(None)

    js.write(source, tmp_path / "out", shuffle=True, executor=Inline(after=look))
    assert seen == [None] * (len(seen) - 1) + [200]


KILLED = """
import concurrent.futures, os, signal, sys
import jaxshard as js
from jaxshard._write import plan

plan.LEAST_TASK_BYTES, plan.PIECE_BYTES, plan.GROUP_BYTES = 1000, 100, 400

def kill_as_a_file_is_published(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith(sys.argv[1]):
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill_as_a_file_is_published)
js.write(js.open("in"), "out", shuffle=True, executor=concurrent.futures.ThreadPoolExecutor(1))
"""


@pytest.mark.slow
def test_it_carries_on_after_kills(source, tmp_path):
    out = tmp_path / "out"
    for last_file in ("4.spill", "part-00005.parquet"):
        done = subprocess.run([sys.executable, "-c", KILLED, last_file], cwd=tmp_path)
        assert done.returncode == -signal.SIGKILL
        assert list(out.rglob("*.draft"))
        assert_does_not_open(out)
    finished = {path: path.stat().st_mtime_ns for path in sorted(out.glob("*.parquet"))[1:]}
    assert len(finished) == 4
    tasks = count_tasks(source, out, shuffle=True)
    assert tasks == len(list(out.glob("*.parquet"))) - len(finished)
    assert finished == {path: path.stat().st_mtime_ns for path in finished}
    js.write(source, tmp_path / "whole", shuffle=True)
    assert contents(out) == contents(tmp_path / "whole")
    assert not [path for path in out.iterdir() if path.is_dir()]
    assert count_tasks(source, out, shuffle=True) == 0


@pytest.mark.slow
@both_orders
def test_a_rerun_does_only_what_is_missing(source, tmp_path, shuffle):
    total = count_tasks(source, tmp_path / "whole", shuffle=shuffle)
    for stop_at in (0, 2, total - 1):
        out = leave_unfinished(source, tmp_path / str(stop_at), stop_at, shuffle=shuffle)
        assert_does_not_open(out)
        assert count_tasks(source, out, shuffle=shuffle) == total - stop_at
        assert contents(out) == contents(tmp_path / "whole")


class Fingerprinted(list):
    fingerprint = "v1"


def test_only_a_source_with_a_fingerprint_carries_on(tmp_path, caplog):
    old, new = ([{"x": sign * n} for n in range(300)] for sign in (1, -1))
    total = count_tasks(old, tmp_path / "whole")
    assert list(js.write(new, leave_unfinished(old, tmp_path / "plain", total - 2))) == new
    assert "from the start" in caplog.text
    with pytest.raises(js.Error, match="already holds files"):
        js.write(old, tmp_path / "plain")
    assert count_tasks(Fingerprinted(old), leave_unfinished(Fingerprinted(old), tmp_path / "marked", total - 2)) == 2


@pytest.mark.parametrize("finished", [False, True], ids=["unfinished", "finished"])
def test_another_write_is_left_alone(source, tmp_path, finished):
    out = leave_unfinished(source, tmp_path / "out", 3, shuffle=True)
    if finished:
        js.write(source, out, shuffle=True)
    before = contents(out)
    others = [
        (source, {"seed": 1}),
        (source, {"shuffle": False}),
        (source.select(np.arange(200)[::-1]), {}),
        (js.open(tmp_path / "in", fields=["id"]), {}),
        (js.open(tmp_path / "in", types={"id": "int32"}), {}),
        (js.open(tmp_path / "in", fill_null={"id": 0}), {}),
        (js.open(shutil.copytree(tmp_path / "in", tmp_path / "copy", copy_function=shutil.copy)), {}),
    ]
    for other, options in others:
        with pytest.raises(js.Error, match="already holds files" if finished else "unfinished write of other"):
            js.write(other, out, **{"shuffle": True} | options)
    assert contents(out) == before


@pytest.mark.slow
@pytest.mark.parametrize("finished", [False, True], ids=["unfinished", "finished"])
@pytest.mark.parametrize("moved", ["slices", "packing"])
def test_a_folder_from_before_a_default_moved_is_known(tmp_path, monkeypatch, moved, finished):
    warnings.simplefilter("ignore", Advice)  # The older packing splits documents.
    monkeypatch.setattr(auto_slices, "default_size", lambda *_: 1000)
    monkeypatch.setattr(auto_slices, "LEAST_BYTES", 1000)
    monkeypatch.setattr(auto_slices, "_PAYOFF", 0)
    table = pa.table({"tokens": [[n] * 5 for n in range(200)], "loss_mask": [[1] * 5] * 200})
    pages = {"data_page_size": 100, "write_batch_size": 20, "use_dictionary": False, "write_page_index": True}
    pq.write_table(table, tmp_path / "in.parquet", row_group_size=100, **pages)

    def opened():
        if moved == "slices":
            return js.open(tmp_path / "in.parquet")
        return js.Packed(js.open(tmp_path / "in.parquet", block_bytes=None), "tokens", length=8, aligned=["loss_mask"])

    with choices.replaying({}):
        older = opened()
    assert choices.choices_of(opened()) != choices.choices_of(older)
    js.write(older, tmp_path / "whole")
    js.write(opened(), tmp_path / "today")
    assert contents(tmp_path / "today").keys() != contents(tmp_path / "whole").keys()
    out = leave_unfinished(older, tmp_path / "out", 1)
    if finished:
        js.write(older, out)
    with pytest.raises(js.Error, match="already holds files" if finished else "unfinished write of other"):
        js.write(opened(), out, shuffle=True)
    assert len(js.write(opened(), out)) == len(older)
    assert contents(out) == contents(tmp_path / "whole")


@pytest.mark.parametrize("view", [lambda source: source, lambda source: source.map(dict, version=1)])
@pytest.mark.parametrize("finished", [False, True], ids=["unfinished", "finished"])
def test_a_renamed_partition_is_another_write(tmp_path, view, finished):
    for label in (1, 2):
        write_parquet(tmp_path / f"in/label={label}", [3])
    out = leave_unfinished(view(js.open(tmp_path / "in")), tmp_path / "out", 0)
    if finished:
        assert js.write(view(js.open(tmp_path / "in")), out).column("label").tolist() == [1, 1, 1, 2, 2, 2]
    (tmp_path / "in/label=1").rename(tmp_path / "in/label=0")
    with pytest.raises(js.Error, match="already holds files" if finished else "unfinished write of other"):
        js.write(view(js.open(tmp_path / "in")), out)


def test_other_labels_for_class_folders_are_another_write(tmp_path):
    write_files(tmp_path / "in", {"cat/a.jpg": b"a", "dog/b.jpg": b"b"})
    for _ in range(2):
        assert js.write(js.FolderSource(tmp_path / "in"), tmp_path / "out").column("label").tolist() == [0, 1]
    with pytest.raises(js.Error, match="already holds files"):
        js.write(js.FolderSource(tmp_path / "in", classes=["dog", "cat"]), tmp_path / "out")


def test_a_folder_whose_digest_lacks_its_partitions_is_known(tmp_path, monkeypatch):
    write_parquet(tmp_path / "in/label=1", [3])
    with monkeypatch.context() as patch:
        patch.setattr(plan, "_values_from_names", lambda _: [])
        leave_unfinished(js.open(tmp_path / "in"), tmp_path / "out", 0)
    for _ in range(2):
        assert js.write(js.open(tmp_path / "in"), tmp_path / "out").column("label").tolist() == [1, 1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("marked", [False, True], ids=["alike", "told apart"])
@pytest.mark.parametrize("place", ["disk", "disk without locks", "object store"])
def test_two_writes_never_mix(tmp_path, monkeypatch, request, place, marked):
    """The second write begins at each step of the first in turn, and ends before the first goes on."""
    top, options = str(tmp_path), {}
    if place == "object store":
        credentials, upload = request.getfixturevalue("s3")
        top, options = upload(write_parquet(tmp_path / "in", [1])), {"storage_options": credentials}
    elif place == "disk without locks":
        monkeypatch.setattr(claims, "_locked", lambda _: contextlib.nullcontext())
    sources = [Fingerprinted({"x": sign * n} for n in range(1, 61)) for sign in (1, -1)]
    sources[1].fingerprint = "v2"
    sources = sources if marked else list(map(list, sources))
    put = Folder._put
    winners = set()
    for step in (0, 1, 5) if place == "object store" else range(12):
        outcomes = {}
        steps = iter(range(100))

        def attempt(number, step=step, outcomes=outcomes):
            outcomes[number] = None
            with contextlib.suppress(js.Error):
                written = js.write(sources[number], f"{top}/out{step}", executor=Serial(), **options)
                outcomes[number] = list(written)

        def put_between(*arguments, step=step, steps=steps, outcomes=outcomes, attempt=attempt):
            if 1 not in outcomes and next(steps) == step:
                attempt(1)
            put(*arguments)
            if 1 not in outcomes and next(steps) == step:
                attempt(1)

        monkeypatch.setattr(Folder, "_put", put_between)
        attempt(0)
        ((winner, records),) = [(number, records) for number, records in outcomes.items() if records]
        assert records == sources[winner]
        winners.add(winner)
    assert winners == ({0} if place == "disk" else {0, 1} if marked else {1})


def test_a_file_that_arrives_after_a_takeover_stops_both_writes(tmp_path):
    first, second = (Folder(tmp_path, Stores()) for _ in range(2))
    first.create()
    first.put(claim := new_claim("a" * 32), [])
    first.claim = claim
    with contextlib.ExitStack() as stack:

        def slow_upload():
            stack.enter_context(claims.claimed(second, "a" * 32, lambda _: None))
            yield b"late"

        with pytest.raises(js.Error, match="ran at the same time"):
            first.put("part-00001.parquet", slow_upload())
        with pytest.raises(js.Error, match="ran at the same time"):
            second.put("part-00000.parquet", [b"whole"])
    assert contents(tmp_path) == {"part-00001.parquet": b"late"}


VIEWS = {
    "windows": lambda source, other: source.windows({"id": [0, 1]}),
    "weighted": lambda source, other: source.weighted([1, 1]),
    "join": lambda source, other: source.join(other, on="id"),
    "joined": lambda source, other: other.join(source, on="id"),
}


@pytest.mark.parametrize("view", VIEWS)
def test_another_filler_under_a_view_is_another_write(tmp_path, view):
    pq.write_table(pa.table({"id": [0, 1], "x": [5, None]}), tmp_path / "a.parquet")
    other = js.open(tmp_path / "a.parquet", fields=["id"])

    def write(filler):
        source = js.open(tmp_path / "a.parquet", fill_null={"x": filler})
        return js.write(VIEWS[view](source, other), tmp_path / "out").column("x").tolist()

    assert write(0) == write(0) == [5, 0]
    with pytest.raises(js.Error, match="already holds files"):
        write(7)


def test_another_filler_under_packed_rows_is_another_write_and_another_pass(tmp_path):
    pq.write_table(pa.table({"tokens": [[1, 2], [3, None]]}), tmp_path / "a.parquet")

    def rows(filler):
        return js.Packed(js.open(tmp_path / "a.parquet", fill_null={"tokens": filler}), "tokens", length=4)

    assert [rows(filler).column("tokens").tolist() for filler in (0, 7)] == [[[1, 2, 3, 0]], [[1, 2, 3, 7]]]
    js.write(rows(0), tmp_path / "out")
    with pytest.raises(js.Error, match="already holds files"):
        js.write(rows(7), tmp_path / "out")


@pytest.mark.parametrize("name", ["notes.txt", "part-00000.parquet", "part-00003.parquet", "_jaxshard-work/mine"])
@pytest.mark.parametrize("begun", [False, True], ids=["new", "begun"])
def test_a_users_file_is_never_overwritten(tmp_path, name, begun):
    out = leave_unfinished(numbers(300), tmp_path / "out", 1) if begun else tmp_path / "out"
    (out / name).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"id": np.arange(41)}), out / name)
    before = contents(out)
    with pytest.raises(js.Error, match=r"already holds files|not written by js\.write"):
        js.write(numbers(300), out)
    assert contents(out) == before


def test_places_that_cannot_be_written(source, tmp_path):
    places = {"in": "already holds files", "in/000.parquet": "is a file", "in/000.parquet/out": "Not a directory"}
    for place, words in places.items():
        with pytest.raises(js.Error, match=words):
            js.write(source, tmp_path / place)
    with pytest.raises(js.Error, match="cannot be written to"):
        js.write(source, "http://127.0.0.1:9/out")


def test_the_record_count_is_checked(source, tmp_path):
    out = leave_unfinished(source, tmp_path / "out", 4)
    second = out / "part-00001.parquet"
    whole = second.read_bytes()

    def shorten():
        if second.exists():
            table = pq.read_table(pa.BufferReader(whole))
            pq.write_table(table.slice(1).replace_schema_metadata({"jaxshard.write": "1"}), second)

    with pytest.raises(js.Error, match=r"part-00001\.parquet has \d+ records instead of \d+\. Move it out"):
        js.write(source, out, executor=Inline(after=shorten))
    second.unlink()
    with pytest.raises(js.Error, match=r"part-00001\.parquet was written, but is not in"):
        js.write(source, out, executor=Inline(after=lambda: second.unlink(missing_ok=True)))
    assert_does_not_open(out)
    assert len(js.write(source, out)) == 200
    second.unlink()
    with pytest.raises(js.Error, match="records instead of 200"):
        js.write(source, out)


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["flipped", "emptied", "swapped"])
def test_a_damaged_spill_is_never_used(source, tmp_path, damage):
    out = leave_unfinished(source, tmp_path / "out", 3, shuffle=True)
    spill = out / "_jaxshard-work/1.spill"
    data = bytearray(spill.read_bytes())
    data[-20] ^= 1
    spill.write_bytes({"flipped": data, "emptied": b"", "swapped": spill.with_stem("0").read_bytes()}[damage])
    with pytest.raises(js.Error, match="records once" if damage == "swapped" else r"1\.spill is damaged\. Remove it"):
        js.write(source, out, shuffle=True)
    assert_does_not_open(out)
    if damage != "swapped":
        spill.unlink()
        assert sorted(record["id"] for record in js.write(source, out, shuffle=True)) == list(range(200))


@pytest.mark.parametrize("room", [10, 1000])
def test_a_full_disk(source, tmp_path, room):
    words = rf"out cannot be written: {os.strerror(errno.EFBIG)}\. Free some space"
    with pytest.raises(js.Error, match=words), room_for(room):
        js.write(source, tmp_path / "out", shuffle=True, memory=7000)
    assert not list(tmp_path.rglob("*.draft"))
    assert len(js.write(source, tmp_path / "out", shuffle=True)) == 200


def test_what_is_stored_is_pinned(tmp_path):
    """As the docstring of `_write/folder.py` describes it."""
    source = Fingerprinted({"x": n} for n in range(100))
    out = leave_unfinished(source, tmp_path / "out", 1, shuffle=True, seed=7)
    job = "886acf28526cad82f289ff6313e3f7ac"
    stored = (
        "This folder is unfinished: jaxshard is writing it, or was stopped.\n"
        f'{{"version": 1, "job": "{job}", "seed": 7, "run_bounds": [0, 41, 82, 100], '
        '"part_bounds": [0, 33, 66, 100], "group_bytes": 400, "task_memory": 2952}'
    )
    assert (out / "part-00000.parquet").read_text() == stored
    spill = (out / "_jaxshard-work/0.spill").read_bytes()
    pieces = []
    for offset, size, checksum in struct.iter_unpack("<3Q", spill[: 4 * 24]):
        assert xxhash.xxh3_64_intdigest(spill[offset : offset + size]) == checksum
        pieces.append(pa.ipc.open_stream(spill[offset : offset + size]).read_all())
    assert [set(piece["position"].to_numpy() // 33.3) for piece in pieces] == [set(), {0}, {1}, {2}]

    (out / "part-00000.parquet").write_text(stored.replace('"version": 1', '"version": 2'))
    with pytest.raises(js.Error, match="newer release"):
        js.write(source, out, shuffle=True, seed=7)
    (out / "part-00000.parquet").write_text(stored)
    written = js.write(source, out, shuffle=True, seed=7)
    assert all(written[row["position"]]["x"] == row["x"] for row in pa.concat_tables(pieces).to_pylist())
    assert sorted(os.listdir(out)) == [f"_jaxshard-v1-{job}", *(f"part-0000{n}.parquet" for n in range(3))]
    assert pq.read_metadata(out / "part-00000.parquet").metadata[b"jaxshard.write"] == b"1"


def test_an_object_store(source, tmp_path, s3, monkeypatch):
    import s3fs

    monkeypatch.setattr("jaxshard._write.plan.LEAST_TASK_BYTES", 6000)
    options, upload = s3
    client = s3fs.S3FileSystem(**options, skip_instance_cache=True, use_listings_cache=False)
    theirs = upload(tmp_path / "in")
    remote = js.open(theirs, storage_options=options)
    url = f"{theirs}-out"
    settings = {"shuffle": True, "storage_options": options}
    total = count_tasks(source, tmp_path / "local", shuffle=True)
    leave_unfinished(remote, url, total - 2, **settings)
    for paths in (url, f"{url}/*.parquet"):
        with pytest.raises(js.Error, match="is unfinished"):
            js.open(paths, storage_options=options)
    assert len(js.write(remote, f"{url}/", **settings)) == 200
    found = {path.rpartition("/")[2]: data for path, data in client.cat(client.find(url)).items() if data}
    assert found == {name: data for name, data in contents(tmp_path / "local").items() if data}
    with pytest.raises(js.Error, match="already holds files"):
        js.write(source, theirs, **settings)
    with pytest.raises(js.Error, match=r"s3://no-bucket/out/.* cannot be written.* bucket exists"):
        js.write(source, "s3://no-bucket/out", **settings)


@pytest.mark.slow
def test_another_file_system(source, tmp_path):
    written = js.write(source, f"local://{tmp_path}/out", shuffle=True)
    assert sorted(record["id"] for record in written) == list(range(200))
    assert not list(tmp_path.rglob("*.spill"))


def test_a_terminal_shows_progress(source, tmp_path, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "300")
    monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
    js.write(source, tmp_path / "out", shuffle=True)
    assert all(words in screen.getvalue() for words in ("Reading 200 records", "Writing", "100%"))


def test_the_command(run, tmp_path):
    write_tars(tmp_path / "tars", [30, 40])
    arguments = ["write", "tars/*.tar", "--to", "out", "--shuffle", "--seed", 3, "--fields", "cls,__key__"]
    assert run(*arguments, "--json")["records"] == 70
    assert "out holds 70 records" in run(*arguments)
    expected = js.write(js.open("tars", fields=["cls"], keys=True), "expected", shuffle=True, seed=3)
    assert list(js.open("out")) == list(expected)
    assert "already holds files" in run("write", "tars", "--to", "out", status=1)
    assert "Pass memory=" in run("write", "tars", "--to", "new", "--memory", "10", status=1)


def test_the_command_writes_a_configs_source_in_order(run, source, tmp_path):
    config = {"version": 1, "source": {"path": "in", "fields": ["id"]}, "batch_size": 4, "shuffle": True}
    (tmp_path / "run.yaml").write_text(json.dumps(config))
    run("write", "run.yaml", "--to", "out")
    assert list(js.open("out")) == [{"id": n} for n in range(200)]


def uneven(kind, folder):
    """Returns 400 records, of which 20 that no sample finds are far larger than their files say; and their texts."""
    texts = ["x" * 2000 if 380 <= n < 400 else "y" for n in range(400)]
    pq.write_table(pa.table({"id": range(400), "text": texts}), folder / "in.parquet", row_group_size=20)
    if kind == "dictionary":
        return js.open(folder / "in.parquet"), texts
    source = js.open(folder / "in.parquet", fields=["id"])
    return source.map(lambda record: {**record, "text": "x" * 2000 if record["id"] >= 380 else "y"}, version=1), texts


@pytest.mark.slow
@both_orders
@pytest.mark.parametrize("kind", ["map", "dictionary"])
def test_files_are_cut_by_what_records_really_take(tmp_path, monkeypatch, kind, shuffle):
    source, texts = uneven(kind, tmp_path)
    written = js.write(source, tmp_path / "out", shuffle=shuffle)
    records = [(record["id"], record["text"]) for record in written]
    assert (sorted(records) if shuffle else records) == list(enumerate(texts))
    assert max(pq.read_table(path).nbytes for path in (tmp_path / "out").glob("*.parquet")) < 20 * 2000 / 2
    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        js.write(source, tmp_path / "many", shuffle=shuffle, executor=threads)
    assert contents(tmp_path / "many") == contents(tmp_path / "out")
    put = Folder.put
    for fatal_plan in (1, 2):  # It is stopped a few files after the first plan, and after the second.
        names = []

        def put_some(folder, name, *given, names=names, fatal_plan=fatal_plan, **options):
            if names.count("part-00000.parquet") == fatal_plan and "part-00000.parquet" not in names[-2:]:
                raise Stop
            names.append(name)
            put(folder, name, *given, **options)

        with monkeypatch.context() as patch, pytest.raises(Stop):
            patch.setattr(Folder, "put", put_some)
            js.write(source, tmp_path / f"{fatal_plan}", shuffle=shuffle, memory=30_000)
        js.write(source, tmp_path / f"{fatal_plan}", shuffle=shuffle)
        assert contents(tmp_path / f"{fatal_plan}") == contents(tmp_path / "out")
