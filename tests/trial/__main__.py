"""Plays rounds until there have been enough kills, and reports the counts. Run it in tests/: python -m trial"""

import argparse
import collections
import contextlib
import itertools
import pkgutil
import shutil
import tempfile
import time
import warnings
from pathlib import Path

import psutil

import conftest  # noqa: F401  It keeps the cloud clients off the network, so it comes first.
import jaxshard
import servers
from jaxshard._common.errors import Advice
from trial import processes, rounds, sites
from trial.play import play

_PRELOADED = tuple(f"jaxshard._{name}." for name in ("formats", "loader", "storage", "transforms", "views", "write"))


def cpu_seconds():
    """Of this process and those under it, living or ended. It misses workers that outlived their hosts."""
    return sum(sum(each.cpu_times()[:4]) for each in [psutil.Process(), *psutil.Process().children(recursive=True)])


def report(counts):
    lines = counts.pop("lines", ())
    print(f"\n{counts['kills'].total()} kills, at {len(lines)} different lines. Nothing differed or was left running.")
    for heading in dict.fromkeys(["kills", "killed in", "remote faults", "compared", *counts]):
        print(f"{heading:>14}: " + ", ".join(f"{count:,} {name}" for name, count in counts[heading].most_common()))


@contextlib.contextmanager
def minio_if_installed():
    if not shutil.which("minio"):
        print("There is no minio, so no round uses it.")
        yield None
        return
    with tempfile.TemporaryDirectory() as folder, servers.minio(Path(folder)) as options:
        sites.s3_client(options).mkdir("bucket")
        yield options


def main():
    parser = argparse.ArgumentParser(prog="make trial ARGS=", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kills", type=int, default=300, help="stop after the round that reaches so many")
    parser.add_argument("--first", type=int, default=0, help="the round to start at")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", Advice)
    processes.PRELOADED += ["distributed", "s3fs", "gcsfs", "obstore", "av", "indexed_gzip", "PIL.JpegImagePlugin"]
    modules = pkgutil.walk_packages(jaxshard.__path__, "jaxshard.")
    processes.PRELOADED += [module.name for module in modules if module.name.startswith(_PRELOADED)]
    counts = collections.defaultdict(collections.Counter)
    began = time.monotonic()
    with minio_if_installed() as minio:
        for number in itertools.count(arguments.first):
            round = rounds.draw(arguments.seed, number, minio=bool(minio))
            choices = "; ".join(", ".join(names) for names in round.choices().values() if names)
            kills = counts["kills"].total()
            spent = f"{time.monotonic() - began:4.0f} s, {cpu_seconds():4.0f} s of CPU"
            print(f"{spent}, {kills:3} kills. Round {number}: {choices}", flush=True)
            folder = Path(tempfile.mkdtemp(prefix="jaxshard-trial-"))
            try:
                play(round, folder, minio, counts)
            except Exception as error:
                again = f"make trial ARGS='--seed {arguments.seed} --first {number} --kills 0'"
                error.add_note(f"{round}\nIts files and logs are in {folder}. To play it again: {again}")
                raise
            shutil.rmtree(folder)
            counts["compared"]["rounds"] += 1
            if counts["kills"].total() >= arguments.kills:
                break
        print(f"{cpu_seconds():.0f} s of CPU in all.")
    report(counts)


if __name__ == "__main__":
    main()
