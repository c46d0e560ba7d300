"""One small round of `make trial`, so that it goes on working."""

import json

from support import ROOT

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
