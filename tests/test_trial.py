"""One small round of `make trial`, so that it goes on working."""

import json
import re

import pytest

import jaxshard as js
from jaxshard._indexes import pieces
from support import ROOT
from trial import moments, small
from trial.formats import FORMATS

# In a process of its own, since the server that a round forks from lives as long as its parent.
PLAY = """
import collections, json, pathlib, sys
from trial.play import play
from trial.rounds import Round, draw

shuffle = draw(seed=0, number=0, minio=False).shuffle
round = Round(0, ["tar"], shuffle, ["filter"], place="faulty HTTP", manifest=True, kills=1, processes=[0])
play(round, pathlib.Path(sys.argv[1]), None, counts := collections.defaultdict(collections.Counter))
print(json.dumps(counts))
"""


def test_a_round_with_faults_and_kills(tmp_path, warm_python):
    done = warm_python.run("-c", PLAY, tmp_path, cwd=ROOT / "tests")
    assert done.returncode == 0, done.stderr
    counts = json.loads(done.stdout)
    assert counts["kills"] == {"indexers": 1, "hosts": 1}
    assert counts["remote faults"]
    assert counts["compared"]["restores"]
    assert counts["compared"]["hosts' batches"] >= counts["compared"]["global batches"] == 14


def test_every_moment_begins_at_a_function_that_exists():
    """Otherwise no process would ever be killed there."""
    defined = set()
    for path in (ROOT / "jaxshard").rglob("*.py"):
        for statement in re.split(r"\n(?=class |def )", path.read_text()):
            owner, *methods = re.findall(r"^(?:class|def|    def) (\w+)", statement, re.MULTILINE) or [None]
            defined |= {owner, *(f"{owner}.{method}" for method in methods)}
    assert {name for names, _ in moments.WORK.values() for name in names} <= defined


@pytest.mark.parametrize("name", [name for name in FORMATS if name.startswith(("gzip", "zstd", "xz"))])
def test_compressed_files_have_several_pieces(name, tmp_path, monkeypatch):
    built, build = [], pieces.build
    monkeypatch.setattr(pieces, "build", lambda *arguments: built.append(build(*arguments)) or built[-1])
    FORMATS[name].write(tmp_path / "a", range(60))
    with small.sizes():
        js.open(tmp_path)
    ((_, index),) = built
    assert len(index.table) > 2 * pieces.PIECE.itemsize
    assert bool(index.summary["copy"]) == name.startswith("xz")
    assert bool(index.body) == name.startswith("gzip")  # The leads.
