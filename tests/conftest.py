import contextlib
import gc
import importlib.metadata
import itertools
import json
import os
import shutil
import sys

import hypothesis
import pytest

os.environ.update(
    JAX_PLATFORMS=os.environ.get("JAX_PLATFORMS", "cpu"),
    JAX_NUM_CPU_DEVICES="4",
    JAX_DISABLE_MOST_OPTIMIZATIONS="1",  # The tests' models take longer to compile than to train.
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
    GCSFS_NO_TELEMETRY="1",  # Its telemetry asks Google's metadata address what machine this is.
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
    HF_HUB_DISABLE_TELEMETRY="1",
    NO_ALBUMENTATIONS_UPDATE="1",
    MPLBACKEND="Agg",
    OPENBLAS_NUM_THREADS="1",  # Its threads spin, and the other cores have tests of their own.
)
for name in ("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"):  # Each overrides NO_GCE_CHECK.
    os.environ.pop(name, None)
if importlib.metadata.version("jaxlib").startswith(("0.8.", "0.9.", "0.10.")):  # Later ones abort at this flag.
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")  # It halves the time to compile.
sys.modules["rfc3987_syntax"] = None  # jsonschema, and so nbformat, takes seconds to import this if it is there.

hypothesis.settings.register_profile("full", max_examples=80, deadline=None, derandomize=True, database=None)
hypothesis.settings.register_profile("quick", hypothesis.settings.get_profile("full"), max_examples=10)
hypothesis.settings.load_profile("full")

SLOW_FIXTURES = {"s3", "warm_python"}  # Each takes seconds to start.


def pytest_itemcollected(item):
    if SLOW_FIXTURES.intersection(item.fixturenames):
        item.add_marker("slow")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # Importing makes millions of objects, and hardly any garbage.
    try:
        return (yield)
    finally:
        gc.freeze()  # Later collections then pass over the objects of all the libraries that the tests import.
        gc.set_threshold(20_000)
        gc.enable()


@pytest.fixture(autouse=True, scope="module")
def _freeze_what_outlives_a_file():
    """Above all the libraries that a test imports, or each full collection would go through them."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _collect_under_the_tests_own_filters(request):
    """Some libraries leave files to the collector, whose warnings must not fail a later test."""
    yield
    if request.node.get_closest_marker("filterwarnings"):
        gc.collect()


@pytest.fixture(autouse=True, scope="session")
def _keep_out_of_the_users_cache(tmp_path_factory):
    os.environ["JAXSHARD_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache folder."""
    monkeypatch.setenv("JAXSHARD_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def warm_python():
    """Runs commands in processes that need not import JAX, Grain and Orbax again."""
    import warm

    with contextlib.closing(warm.Python()) as python:
        yield python


@pytest.fixture
def warm_workers(monkeypatch):
    """Has the loader, Grain and pools fork their workers from a server, for a test of what those make."""
    import forked

    started = []

    def start(*arguments):
        started.append(worker := forked.Worker(*arguments))
        return worker, worker.connection

    monkeypatch.setattr("jaxshard._loader.workers._start_worker", start)
    monkeypatch.setattr("multiprocessing.get_context", forked.context)
    yield
    for worker in started:
        worker.kill()


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """Calls the `jaxshard` command in `tmp_path`, checks its exit status, and returns what it printed."""
    from jaxshard._cli import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("warnings.showwarning", None)  # So that it is put back.

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["jaxshard", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        out, err = capsys.readouterr()
        assert (ending.value.code or 0) == status, err
        return json.loads(out) if "--json" in arguments else out + err

    return run


@pytest.fixture
def waits(monkeypatch):
    """The seconds that would have passed before each retry of a request."""
    seconds = []
    monkeypatch.setattr("jaxshard._storage.remote.pause", seconds.append)
    return seconds


@pytest.fixture
def netrc(tmp_path, monkeypatch):
    """A .netrc with an entry for loopback."""
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password word\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """A real S3 server: its storage options, and a function that uploads a folder and gives its URL."""
    import s3fs

    import servers

    if not shutil.which("minio"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "no minio; `make test` installs it if micromamba is there"
        )
    with servers.minio(tmp_path_factory.mktemp("minio")) as options:
        client, numbers = s3fs.S3FileSystem(**options, skip_instance_cache=True), itertools.count()
        client.mkdir("bucket")

        def upload(folder, url=None):
            url = url or f"s3://bucket/{next(numbers)}"
            client.pipe({f"{url}/{f.relative_to(folder)}": f.read_bytes() for f in folder.rglob("*") if f.is_file()})
            return url

        yield options, upload
