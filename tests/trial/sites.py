"""Where a run finds its files and keeps what it makes: on disk, in MinIO, or behind a server that fails."""

import contextlib
import dataclasses
import random
import threading

import servers
from support import spans
from trial.formats import FORMATS, write_scores

_PROTOCOLS = {"faulty HTTP": "http", "faulty S3": "s3", "faulty GCS": "gs"}
_FAULTY_SHARE = 0.05  # Of all requests.
_FAULTS = {429: "HTTP 429", 500: "HTTP 500", 503: "HTTP 503", "reset": "resets"}
_DOWNLOAD_FAULTS = {"cut": "cut bodies", "less": "short bodies", "stall": "stalls"}


@dataclasses.dataclass(frozen=True)
class Site:
    paths: list  # For each source, what `js.open` is given.
    scores: str
    outputs: str
    network: dict


def write_data(round, folder):
    for source, name in enumerate(round.formats):
        (folder / f"source-{source}").mkdir(parents=True)
        if name == "LeRobot":
            FORMATS[name].write(folder / f"source-{source}", round.ids(source), round.files)
            continue
        for file, (start, stop) in enumerate(spans(round.files)):
            FORMATS[name].write(folder / f"source-{source}/{file:03d}", round.ids(source)[start:stop])
    ids = [number for source in range(len(round.formats)) for number in round.ids(source)]
    write_scores(folder / "scores.parquet", ids)


def site(round, root, outputs, network):
    paths = [f"{root}/source-{source}" for source in range(len(round.formats))]
    return Site(paths, f"{root}/scores.parquet", str(outputs), network)


@contextlib.contextmanager
def calm(round, data, outputs):
    """On disk; or, since js.write cuts its files elsewhere when it reads by block, behind a server that never fails."""
    if round.place == "local" or not round.written:
        yield site(round, data, outputs, {})
        return
    with servers.Faulty(data.parent) as server:
        url, options = server.place("s3")
        yield site(round, url, outputs, {"storage_options": options})


@contextlib.contextmanager
def troubled(round, data, folder, minio, counts):
    """The site that the round has drawn, with a copy of `data` or a server in front of it."""
    network = {}
    if round.cache_bytes:
        network |= {"cache_dir": folder / "disk-cache", "cache_bytes": round.cache_bytes}
    if "MinIO" in (round.place, round.outputs):
        network["storage_options"] = minio
    bucket = f"s3://bucket/{round.seed}"
    outputs = f"{bucket}/outputs" if round.outputs == "MinIO" else folder / "outputs"
    if round.place == "local":
        yield site(round, data, outputs, network)
    elif round.place == "MinIO":
        files = [path for path in data.rglob("*") if path.is_file()]
        s3_client(minio).pipe({f"{bucket}/data/{path.relative_to(data)}": path.read_bytes() for path in files})
        yield site(round, f"{bucket}/data", outputs, network)
    else:
        with servers.Faulty(data.parent) as server:
            _make_faulty(server, round.seed, counts)
            url, options = server.place(_PROTOCOLS[round.place])
            remote = site(round, url, outputs, network | {"storage_options": options, "timeout": 0.5})
            yield _by_name(remote, data) if round.place == "faulty HTTP" else remote


def s3_client(minio):
    import s3fs

    return s3fs.S3FileSystem(**minio, skip_instance_cache=True, use_listings_cache=False)


def _by_name(remote, data):
    """HTTP cannot list."""
    names = [sorted(path.name for path in (data / url.rpartition("/")[2]).iterdir()) for url in remote.paths]
    paths = [[f"{url}/{name}" for name in ours] for url, ours in zip(remote.paths, names, strict=True)]
    return dataclasses.replace(remote, paths=paths)


def _make_faulty(server, seed, counts):
    """Any request may be refused or reset. Only a download has a body to spoil."""
    rng = random.Random(seed)
    request_in_hand = threading.local()

    def intercept(request):
        is_download = request.command == "GET" and "Range" in request.headers
        faults = _FAULTS | _DOWNLOAD_FAULTS if is_download else _FAULTS
        fault = rng.choice(list(faults)) if rng.random() < _FAULTY_SHARE else None
        if fault:
            counts["remote faults"][faults[fault]] += 1
        request_in_hand.fault = fault
        if fault in _FAULTS:
            return fault if fault == "reset" else (fault,)
        return None

    server.intercept = intercept
    server.fault = lambda _: request_in_hand.fault
