"""Compressed JSON Lines against the plain file: what is kept, what one host of eight reads, and the CPU time.

python benchmarks/compressed.py DATA [--before TREE] [--megabytes 64] [CODEC ...]

The data is made in DATA on first use, by each codec's own command. TREE is a checkout of another release, whose times
are then given too. It needs Linux, which counts the bytes that a process reads.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import grain
import numpy as np

import jaxshard as js
from measuring import drain, in_fresh_process, print_table

SUFFIXES = {"gzip": ".gz", "zstd": ".zst", "xz": ".xz", "bzip2": ".bz2"}
HOSTS = 8
BATCH = 256


def corpus(data: Path, megabytes: int, codec: str | None) -> Path:
    """Pages of about 2 KB. Their words are made up and drawn afresh, so they pack about as well as C4's."""
    plain = data / f"pages-{megabytes}.jsonl"
    if not plain.exists():
        rng = np.random.default_rng(0)
        words = np.array([bytes(rng.integers(97, 123, n, np.uint8)).decode() for n in rng.integers(2, 10, 50_000)], "O")
        with open(data / "draft", "w") as draft:
            while draft.tell() < megabytes << 20:
                text = " ".join(words[rng.zipf(1.2, int(rng.gamma(2, 175)) + 1) % len(words)])
                print(json.dumps({"text": text, "timestamp": "2019-04-25T12:57:54Z"}), file=draft)
        (data / "draft").rename(plain)
    path = Path(f"{plain}{SUFFIXES[codec]}") if codec else plain
    if not path.exists():
        subprocess.run([str(codec), "-kq", plain], check=True)
    return path


def cpu(work: Callable[[], Any]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def bytes_read() -> int:
    return int(Path("/proc/self/io").read_text().split()[1])


def measure(path: str) -> dict[str, float]:
    def epoch(**options: Any) -> None:
        drain(js.Loader(js.open(path), batch_size=BATCH, shuffle=js.shuffle.Stratified(HOSTS), **options))

    with tempfile.TemporaryDirectory(dir=Path(path).parent) as cache:
        os.environ["JAXSHARD_CACHE"] = cache
        (small := Path(cache, "small.jsonl")).write_text('{"text": "imports are not timed"}\n')
        drain(js.Loader(js.open(small), batch_size=1))
        found = {"index": cpu(lambda: js.open(path)), "epoch": min(cpu(epoch) for _ in range(3))}
        found["kept"] = sum(file.stat().st_size for file in Path(cache).rglob("*") if file.is_file())
        before = bytes_read()
        epoch(sharding=grain.sharding.ShardOptions(0, HOSTS))
        found["host"] = bytes_read() - before
        source = js.open(path)
        places = range(0, len(source), len(source) // 16)
        found["record"] = cpu(lambda: [source[place] for place in places]) / len(places)
    return found


def measure_in(tree: str, path: Path) -> Any:
    os.environ["PYTHONPATH"] = tree
    return in_fresh_process(measure, str(path))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("codecs", nargs="*", default=list(SUFFIXES))
    parser.add_argument("--before", type=os.path.abspath)
    parser.add_argument("--megabytes", type=int, default=64)
    arguments = parser.parse_intermixed_args()
    data = arguments.data.absolute()
    data.mkdir(parents=True, exist_ok=True)
    trees = {"": str(Path(js.__file__).parents[1])} | ({", before": arguments.before} if arguments.before else {})
    os.chdir(data)  # Or the working folder's package would be imported.
    plain = measure_in(trees[""], corpus(data, arguments.megabytes, None))
    rows = []
    for codec in arguments.codecs:
        path = corpus(data, arguments.megabytes, codec)
        for name, tree in trees.items():
            found = measure_in(tree, path)
            shares = [f"{found[key] / path.stat().st_size:.3f}" for key in ("kept", "host")]
            times = [f"{found[key] / plain[key]:.1f}" for key in ("index", "epoch")]
            rows.append([codec + name, *shares, *times, f"{found['record'] * 1000:.1f}"])
    heading = ["Kept / file", f"Read by 1 host of {HOSTS} / file", "CPU of indexing / plain", "CPU of an epoch / plain"]
    print_table(["Codec", *heading, "One record, ms"], *rows)
    print(f"The plain file takes {plain['index']:.2f} s of CPU to index, and {plain['epoch']:.2f} s an epoch.")


if __name__ == "__main__":
    main()
