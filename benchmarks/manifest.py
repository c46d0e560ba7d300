"""Opening many files with a manifest and without one, and reading through one.

    python benchmarks/manifest.py DATA [FILES]

It writes FILES small Parquet files under DATA (100,000 by default), and ten times as many hard links to them.
"""

import contextlib
import io
import json
import multiprocessing
import os
import socket
import sys
import tarfile
import time
import urllib.request
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from aiohttp import web

import jaxshard as js
from jaxshard.shuffle import Global, Stratified
from measuring import drain, in_fresh_process, medians, peak_memory, print_table, seconds

warnings.simplefilter("ignore")
PACK = {"field": "tokens", "length": 512}


def write_parquet(folder: Path, count: int) -> None:
    """Each file has two row groups of ten documents."""
    rng = np.random.default_rng(0)
    for number in range(count):
        path = folder / f"{number // 1000:03d}/part-{number:06d}.parquet"
        path.parent.mkdir(parents=True, exist_ok=True)
        tokens = [rng.integers(50_000, size=size, dtype=np.int32) for size in rng.integers(10, 100, 20)]
        pq.write_table(pa.table({"id": np.arange(20) + 20 * number, "tokens": tokens}), path, row_group_size=10)


def link_ten_times(folder: Path, links: Path) -> None:
    for path in folder.rglob("*.parquet"):
        for copy in range(10):
            link = links / str(copy) / path.relative_to(folder)
            link.parent.mkdir(parents=True, exist_ok=True)
            os.link(path, link)


def write_tars(folder: Path, count: int, records: int) -> None:
    folder.mkdir(parents=True)
    for number in range(count):
        with tarfile.open(folder / f"{number}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
            for record in range(records):
                member = tarfile.TarInfo(f"{number}-{record}.bin")
                member.size = 1024
                tar.addfile(member, io.BytesIO(os.urandom(1024)))


def serve(data: Path, listener: socket.socket) -> None:
    """Gives the files, and at /requests the count of those for them since its last call."""
    requests = 0

    async def file(request: web.Request) -> web.StreamResponse:
        nonlocal requests
        requests += 1
        return web.FileResponse(data / request.match_info["path"])

    async def count(_: web.Request) -> web.Response:
        nonlocal requests
        before, requests = requests, 0
        return web.json_response(before)

    app = web.Application()
    app.add_routes([web.get("/requests", count), web.get("/{path:.*}", file)])
    web.run_app(app, sock=listener, print=None, access_log=None)


@contextlib.contextmanager
def server(data: Path) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = multiprocessing.get_context("fork").Process(target=serve, args=(data, listener), daemon=True)
        process.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        process.kill()


def prepare_once(source: str, manifest: str) -> list[float]:
    return [seconds(lambda: js.prepare(source, manifest)), peak_memory()]


def open_once(path: str, index_dir: str | None, pack: bool) -> list[float]:
    """Seconds, and the MiB of the whole process. Imports are not timed."""
    js.open, js.Packed  # noqa: B018
    began = time.perf_counter()
    source = js.open(path, index_dir=index_dir)
    if pack:
        js.Packed(source, **PACK)
    return [time.perf_counter() - began, peak_memory()]


def opening(data: Path, url: str, name: str, folder: str, *, pack: bool, rounds: int) -> list[str]:
    """The server gives the same folder, so there the data has moved with its manifest."""
    manifest = data / f"{name}.manifest"
    source = data / folder
    if pack:
        source = data / f"{name}.yaml"
        source.write_text(json.dumps({"source": {"path": folder, "pack": PACK}}))
    manifest.unlink(missing_ok=True)
    took, memory = in_fresh_process(prepare_once, str(source), str(manifest))
    ways = [(str(data / folder), str(data / ".jaxshard-indexes"), pack), (str(manifest), None, False)]
    in_fresh_process(open_once, *ways[0])  # It builds its own indexes.
    runs = [[in_fresh_process(open_once, *way) for way in ways] for _ in range(rounds)]
    without, through = np.median(runs, axis=0)
    in_fresh_process(open_once, f"{url}/{manifest.name}", None, False)
    with urllib.request.urlopen(f"{url}/requests") as response:
        requests = json.load(response)
    return [
        name,
        f"{took:.0f} s, {memory:,.0f} MiB",
        f"{manifest.stat().st_size / 2**20:.1f} MiB",
        f"{without[0]:.1f} s, {without[1]:,.0f} MiB",
        f"{through[0]:.3f} s, {through[1]:,.0f} MiB",
        f"{through[0] / without[0]:.4f}",
        str(requests),
    ]


def reading(data: Path, folder: str, shuffle: object) -> list[str]:
    """A first epoch, so that the manifest's source opens each file on the way."""
    manifest = data / f"{folder.replace('/', '-')}.manifest"
    records = len(js.prepare(data / folder, manifest))

    def rate(path: Path) -> float:
        source = js.open(path, index_dir=data / ".jaxshard-indexes")
        ragged = ["tokens"] if "parquet" in folder else []
        return records / seconds(lambda: drain(js.Loader(source, batch_size=256, shuffle=shuffle, ragged=ragged)))

    rates = medians({"direct": lambda: rate(data / folder), "manifest": lambda: rate(manifest)}, 3)
    return [folder, repr(shuffle), f"{rates['direct']:,.0f}", f"{rates['manifest'] / rates['direct']:.2f}"]


def main(data: Path, count: int) -> None:
    if not data.exists():
        write_parquet(data / "parquet", count)
        link_ten_times(data / "parquet", data / "links")
        write_tars(data / "16-tars", 16, 16_000)
        write_tars(data / "512-tars", 512, 500)
    with server(data) as url:
        print_table(
            ["files", "preparing", "manifest", "opening without", "opening with", "ratio of times", "requests"],
            opening(data, url, f"{count}", "parquet", pack=False, rounds=3),
            opening(data, url, f"{count}-packed", "parquet", pack=True, rounds=3),
            opening(data, url, f"{10 * count}", "links", pack=False, rounds=1),
        )
    print_table(
        ["files", "schedule", "records a second without", "with, over without"],
        reading(data, "parquet/000", Stratified(32)),
        *(reading(data, tars, shuffle) for tars in ("16-tars", "512-tars") for shuffle in (Stratified(32), Global())),
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), int(sys.argv[2]) if len(sys.argv) > 2 else 100_000)
