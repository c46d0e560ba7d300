"""Index tasks and js.write on other processes: a real Dask cluster on loopback, and Python's own pool."""

import concurrent.futures
import json
import multiprocessing
import os
import signal
import subprocess
import sys

import cloudpickle
import pytest
import s3fs

import jaxshard as js
from support import bpe, write_parquet, write_tars

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")


@pytest.fixture(scope="module")
def dask(tmp_path_factory):
    """Every address is given, since Dask would otherwise look for its own by pointing a socket outside."""
    import distributed

    addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": None}
    sizes = {"n_workers": 2, "threads_per_worker": 1, "memory_limit": 0}
    folder = str(tmp_path_factory.mktemp("dask"))
    with (
        distributed.LocalCluster(**addresses, **sizes, local_directory=folder, silence_logs=50) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


def logged(log, kill_at=None):
    """A predicate that notes the records that workers give it. At `kill_at` it kills the worker, once."""
    client = os.getpid()

    def function(record):
        if os.getpid() != client:
            if record["id"] == kill_at and not os.path.exists(f"{log}.killed"):
                open(f"{log}.killed", "w").close()
                os.kill(os.getpid(), signal.SIGKILL)
            with open(log, "a") as file:
                print(record["id"], file=file)
        return record["id"] % 3 == 0

    return function


def calls(log):
    return list(map(int, log.read_text().split()))


def contents(url, options):
    client = s3fs.S3FileSystem(**options, skip_instance_cache=True)
    return {path.rpartition("/")[2]: data for path, data in client.cat(client.find(url)).items()}


def test_indexes_from_a_cluster_that_loses_a_worker_are_a_local_runs(tmp_path, s3, dask):
    options, upload = s3
    write_tars(tmp_path / "data/tars", [30, 0, 20, 5])
    write_parquet(tmp_path / "data/rows", [40, 60])
    url = upload(tmp_path / "data")
    kept = {}
    for name, executor in [("here", None), ("cluster", dask)]:
        common = {"index_dir": f"{url}/{name}", "storage_options": options, "executor": executor}
        assert len(js.open(f"{url}/tars", **common)) == 55
        rows = js.open(f"{url}/rows", block_bytes=100, **common)
        chosen = rows.filter(logged(tmp_path / "log", 55), version=1, fields=["id"])
        assert [record["id"] for record in cloudpickle.loads(cloudpickle.dumps(chosen))] == list(range(0, 100, 3))
        assert len(js.Packed(chosen, "text", length=1, end_token=False, tokenize=lambda text: [len(text)])) == 34
        kept[name] = contents(f"{url}/{name}", options)
    assert kept["cluster"] == kept["here"]
    assert {name.partition("-")[0] for name in kept["here"]} == {"tar", "footer", "slices", "filter", "packed"}
    assert (tmp_path / "log.killed").exists()
    assert set(calls(tmp_path / "log")) == set(range(100))


def test_a_write_on_a_cluster_that_loses_a_worker_is_a_local_runs(tmp_path, s3, dask):
    options, upload = s3
    url = upload(write_parquet(tmp_path / "data", [40, 60]), "s3://bucket/for-writing/rows").removesuffix("/rows")
    rows = js.open(f"{url}/rows", storage_options=options)
    chosen = logged(tmp_path / "log", 90)
    source = rows.map(lambda row: row | {"chosen": chosen(row)}, version=1)
    for name, executor in [("here", None), ("cluster", dask)]:
        js.write(source, f"{url}/{name}", shuffle=True, executor=executor, storage_options=options)
    assert contents(f"{url}/cluster", options) == contents(f"{url}/here", options)
    assert (tmp_path / "log.killed").exists()


@pytest.mark.slow
def test_failures_come_together_and_a_rerun_does_only_the_rest(tmp_path, dask):
    folder = write_tars(tmp_path / "tars", [3] * 5)
    whole = {name: (folder / name).read_bytes() for name in ("001.tar", "003.tar")}
    for name in whole:
        (folder / name).write_bytes(b"<html>" * 200)
    options = {"index_dir": tmp_path / "indexes", "executor": dask}
    with pytest.raises(
        js.Error, match=r"2 of 5 tasks failed.*\n- .*001\.tar is not a tar.*\n- .*003\.tar is not a tar"
    ):
        js.open(folder, **options)
    done = {path: path.stat().st_mtime_ns for path in (tmp_path / "indexes").glob("*.jsidx")}
    assert len(done) == 3
    for name, data in whole.items():
        (folder / name).write_bytes(data)
    assert len(js.open(folder, **options)) == 15
    assert done == {path: path.stat().st_mtime_ns for path in done}


@pytest.mark.slow
def test_the_command_takes_a_scheduler(tmp_path, dask):
    folder = write_tars(tmp_path / "tars", [3, 4])
    before = dask.cluster.scheduler.n_tasks
    command = [sys.executable, "-m", "jaxshard", "index", folder, "--index-dir", tmp_path / "indexes", "--scheduler"]
    done = subprocess.run([*command, dask.scheduler.address], capture_output=True, text=True)
    assert "7 records in 2 files" in done.stdout, done.stderr
    assert dask.cluster.scheduler.n_tasks > before


@pytest.mark.slow
@pytest.mark.usefixtures("warm_workers")
def test_a_pool_whose_worker_dies_loses_only_the_work_in_hand(tmp_path):
    folder = write_parquet(tmp_path / "rows", [100])

    def filtered():
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return js.open(folder, executor=pool).filter(logged(tmp_path / "log", 70), version=1)

    with pytest.raises(
        js.Error, match=r"3 of 10 tasks failed.*\n- .*records 70 to 79 of the ParquetSource: Its worker was lost"
    ):
        filtered()
    assert len(filtered()) == 34
    assert calls(tmp_path / "log") == list(range(100))


def test_workers_that_cannot_save_are_an_error(tmp_path):
    folder = write_tars(tmp_path / "tars", [3])
    (tmp_path / "file").touch()
    with concurrent.futures.ThreadPoolExecutor(1) as pool, pytest.raises(js.Error, match="every worker can write"):
        js.open(folder, index_dir=tmp_path / "file/indexes", executor=pool)
    with pytest.raises(js.Error, match="executor must be"):
        js.open(folder, executor="tcp://127.0.0.1:8786")


def test_a_manifest_from_a_cluster_is_a_local_runs(tmp_path, s3, dask):
    options, upload = s3
    write_tars(tmp_path / "data/tars", [30, 20, 5])
    url = upload(tmp_path / "data")
    pack = {"field": "bin", "length": 8, "tokenizer": "tokenizer.json"}
    bpe(["".join(map(chr, range(64)))], 0).save(str(tmp_path / "tokenizer.json"))
    config = tmp_path / "config.yaml"
    config.write_text(json.dumps({"source": {"path": f"{url}/tars", "pack": pack}, "storage_options": options}))
    client = s3fs.S3FileSystem(**options, skip_instance_cache=True)
    saved = []
    for executor in (None, dask):
        before = dask.cluster.scheduler.n_tasks
        assert len(js.prepare(config, f"{url}/out/m", executor=executor)) == 55
        assert (dask.cluster.scheduler.n_tasks > before) == bool(executor)
        saved.append(contents(f"{url}/out", options))
        client.rm(f"{url}/out", recursive=True)
    assert saved[0] == saved[1]


def test_a_failure_in_a_join_names_its_keys(tmp_path):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        source = js.open(write_parquet(tmp_path / "rows", [5]), index_dir=tmp_path / "indexes", executor=pool)
        with pytest.raises(js.Error, match=r"- partition 1 of 1 of the keys 'id' of the ParquetSource .*duplicate key"):
            source.join(source.select([1, 1]).map(lambda row: {"id": row["id"]}, version=1), on="id")
