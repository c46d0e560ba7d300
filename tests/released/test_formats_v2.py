"""What users stored with release 0.2.0 must open in every later one, and continue in the same order.

fixtures/v2 is never made anew: a failure here means that users' resumed runs would get other batches, or build their
indexes again. Each run has a config, and a JSON file of its blocks, its order, its state after step 3 and the next four
batches. The data is archived, so that it is the same on any platform and its blocks of 2 MiB take no room.
"""

import contextlib
import dataclasses
import hashlib
import json
import operator
import re
import shutil
import tarfile

import numpy as np
import pytest

import jaxshard as js
from fixtures.v2.lines import Lines
from jaxshard._loader.loader import job_behind
from jaxshard._loader.state import resume
from jaxshard._storage.file import File
from jaxshard._views.source import view_of
from support import ROOT, host, state_after, take

V2 = ROOT / "tests/fixtures/v2"
RUNS = sorted(path.stem for path in V2.glob("*.yaml"))
runs = pytest.mark.parametrize("name", RUNS)


def tokenize(text):
    return {"tokens": list(text.encode()), "is_digit": [character.isdigit() for character in text]}


# What a config cannot say, made from the source that it names. The filter's index is named for its predicate's
# bytecode, which differs between releases of Python; an itemgetter has none.
IN_CODE = {
    "filter": lambda rows, root: rows.filter(operator.itemgetter("keep"), version=1, fields=["keep"]),
    "filter-pages": lambda rows, root: rows.filter(operator.itemgetter("keep"), version=1, fields=["keep"]),
    "map": lambda rows, root: rows.map(lambda record: {"twice": 2 * record["id"]}, version="a"),
    "own-format": lambda rows, root: js.open(root / "data/lines", format=Lines(7), index_dir=root / "indexes"),
    "packed-fields": lambda rows, root: js.Packed(rows, "text", length=24, mode="best_fit", tokenize=tokenize),
}


@contextlib.contextmanager
def unpacked(root):
    """The fixtures as they lay when they were made. Many indexes are named for their files' places and times."""
    shutil.copytree(V2, root, dirs_exist_ok=True)
    with tarfile.open(V2 / "data.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # From Python 3.11.4 on.
        archive.extractall(root)
    place = File.place.fget

    def first_place(file):
        return place(dataclasses.replace(file, path=file.path.replace(str(root), "/v2")))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(File, "place", property(first_place))
        yield root


@pytest.fixture(scope="module")
def _unpacked(tmp_path_factory):
    with unpacked(tmp_path_factory.mktemp("v2")) as root:
        yield root


@pytest.fixture
def v2(_unpacked):
    """It has no indexes until a test puts them there."""
    shutil.rmtree(_unpacked / "indexes", ignore_errors=True)
    return _unpacked


def open_run(root, name):
    loader = js.Loader.from_config(root / f"{name}.yaml")
    if name in IN_CODE:
        return js.Loader.from_config(root / f"{name}.yaml", source=IN_CODE[name](loader.source, root))
    return loader


def pinned(name):
    return json.loads((V2 / f"{name}.json").read_text())


def digest(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]


def plain(value):
    """As JSON. Of a long value, only the start and a digest."""
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, bytes):
        value = value.decode("latin-1")
    if isinstance(value, str | list) and len(value) > 64:
        return f"{value[:4]}... {digest(value)}"
    return list(map(plain, value)) if isinstance(value, list) else value


def cuts_and_order(loader, state):
    """Of the whole run that the state is from. A fresh one may have other defaults."""
    job = resume(job_behind(loader), state).job
    steps = job.stream.steps(0)
    ids = job.ids(job.stream.rows(0, steps, np.arange(job.batch_size))).reshape(steps, -1)
    found = {"steps": steps, "order": digest(ids.tolist())}
    if not job.mixture:
        found["block_sizes"] = job.source.block_sizes.tolist()
        found["data_bytes"] = view_of(job.source).data_bytes
    return found


def stored_indexes(root, without=()):
    shutil.copytree(V2 / "indexes", root / "indexes", ignore=shutil.ignore_patterns(*without))
    return index_files(root)


def index_files(root):
    """But for those of `where`, which are named for pyarrow's form of the expression.

    Nor does it list the lengths of documents, which are noted from tokens that the rows needed anyway.
    """
    paths = [path for path in root.glob("indexes/*.jsidx") if not path.name.startswith(("where-", "documents-"))]
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in paths}


def assert_goes_on(root, name, loader=None):
    expected = pinned(name)
    loader = loader or open_run(root, name)
    assert cuts_and_order(loader, expected["state"]) == expected["cuts_and_order"]
    assert list(map(plain, take(loader, 4, expected["state"]))) == expected["batches"]
    return loader


@pytest.mark.slow
@runs
def test_a_stored_run_continues_on_its_stored_indexes_and_builds_none(v2, name):
    stored = stored_indexes(v2)
    loader = open_run(v2, name)
    before = index_files(v2)
    assert before.items() >= stored.items()
    if name == "jsonl":  # Its indexes know the kinds of only some lines, so each gets one of the kinds of all.
        added = sorted(each.rpartition("-")[0] for each in before.keys() - stored.keys())
        assert added == ["jsonl-kinds", "jsonl-kinds", "pieces"]  # One file is compressed.
        stored = before
    assert before == stored or "choices" in json.dumps(state_after(loader, 0))  # Other defaults need other indexes.
    assert_goes_on(v2, name, loader)
    assert index_files(v2) == before


@pytest.mark.slow
@runs
def test_a_stored_run_continues_on_new_indexes_and_writes_the_same_state(v2, name):
    state = pinned(name)["state"]
    again = state_after(assert_goes_on(v2, name), 0, state)
    if name.startswith("packed-"):  # What these give is now stored too.
        assert again.pop("choices").keys() <= {"pack_mode", "pack_overflow", "pack_block_documents"}
    if "block_bytes" in (V2 / f"{name}.yaml").read_text():
        sliced = again["mixture"]["sources"]["slices"] if "mixture" in again else again
        assert sliced.pop("choices") == {"parquet_blocks": [3000]}
    assert without_versions(again) == without_versions(state)
    assert set(index_files(v2)) >= set(pinned(name)["indexes"])


def without_versions(state):
    return re.sub(r'"version": \d', "", json.dumps(state, sort_keys=True))


@pytest.mark.parametrize("name", sorted(path.stem for path in V2.glob("manifests/*.manifest")))
def test_a_stored_run_continues_from_its_stored_manifest(v2, name):
    """The manifests were prepared beside the configs, so here they have moved with their data."""
    manifest = shutil.copy(V2 / f"manifests/{name}.manifest", v2)
    source = js.open(manifest, **{"format": Lines(7)} if name == "own-format" else {})
    loader = js.Loader.from_config(v2 / f"{name}.yaml", source=source)
    expected = pinned(name)
    assert cuts_and_order(loader, expected["state"]) == expected["cuts_and_order"]
    assert list(map(plain, take(loader, 4, expected["state"]))) == expected["batches"]


def test_every_stored_index_belongs_to_a_run():
    stored = {path.name for path in (V2 / "indexes").iterdir()}
    assert stored == {index for name in RUNS for index in pinned(name)["indexes"]}
    kinds = (
        "arrow column custom episodes examples filter folder join jsonl keys lengths megatron megatron-head nested-tar "
        "packed pairs slices tar tfrecord tokens"
    )
    assert {re.split("-[0-9a-f]{32}", name)[0] for name in stored} == set(kinds.split())


@pytest.mark.parametrize("stopped_after", ["pairs", "keys", "one side's keys"])
@pytest.mark.parametrize("name", ["join", "join-integers"])
def test_a_join_that_was_stopped_goes_on_from_its_stored_passes(v2, name, stopped_after):
    """With one side's keys, stored hashes must match new ones."""
    keys = next(index for index in pinned(name)["indexes"] if index.startswith("keys-"))
    one_side = f"{keys.rpartition('-')[0]}-*"
    missing = {"pairs": [], "keys": ["pairs-*"], "one side's keys": ["pairs-*", one_side]}[stopped_after]
    before = stored_indexes(v2, without=["join-*", *missing])
    assert_goes_on(v2, name)
    assert index_files(v2).items() > before.items()


def samplers_order(root):
    """By host: the records and the draws of two workers, over two epochs."""
    source = js.open(root / "data/rows.parquet")
    options = {"shuffle": js.shuffle.Stratified(4), "seed": 5, "num_epochs": 2, "batch_size": 12, "worker_count": 2}
    found = []
    for number in range(3):
        sampler = js.IndexSampler(source, shard_options=host(number, 3), **options)
        rows = [sampler[index] for index in range(number, len(sampler), 3)]
        keys = [int(row.record_key) for row in rows]
        found.append({"repr": repr(sampler), "records": keys, "draws": digest([row.rng.random() for row in rows])})
    return found


def test_the_samplers_order_on_each_host(v2):
    """Grain's checkpoints hold the sampler's repr, and refuse another."""
    assert samplers_order(v2) == pinned("sampler")


def rows_to_write(root):
    return js.open(root / "data/rows.parquet", fields=["id", "text"])


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_shuffled_write_has_the_same_order(v2, tmp_path):
    written = js.write(rows_to_write(v2), tmp_path, shuffle=True, seed=7)
    assert [record["id"] for record in written] == pinned("write")["ids"]


def test_a_stored_folder_opens_as_it_did_and_is_not_written_again(v2):
    before = files_of(v2 / "written")
    written = js.write(rows_to_write(v2), v2 / "written", shuffle=True, seed=7)
    assert [record["id"] for record in written] == pinned("write")["ids"]
    assert repr(written) == pinned("write")["repr"]
    assert files_of(v2 / "written") == before


def test_a_stored_write_that_was_stopped_is_finished_by_its_plan_and_from_its_spills(v2, tmp_path, monkeypatch):
    folder = shutil.copytree(v2 / "unfinished", tmp_path / "out")
    monkeypatch.delattr("jaxshard._write.tasks.encode_spill")  # It would be needed to spill a run again.
    written = js.write(rows_to_write(v2), folder, shuffle=True, seed=7)
    assert list(written) == list(js.open(v2 / "written"))
    assert files_of(folder).keys() == files_of(v2 / "written").keys()
