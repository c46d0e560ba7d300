"""The robot example learns, and a run that stops and resumes ends where an unbroken one does."""

import re
import shutil

import pytest

import jaxshard as js
from support import ROOT


@pytest.mark.slow
def test_the_policy_learns_and_resumes_exactly(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    import robot_policy

    monkeypatch.setattr(robot_policy, "EPISODES", 50)
    robot_policy.record(tmp_path / "unbroken/data")
    shutil.copytree(tmp_path / "unbroken", tmp_path / "resumed")
    robot_policy.train(tmp_path / "unbroken", stop=None)
    unbroken = capsys.readouterr().out.splitlines()[-1]
    for stop in (20, None):
        robot_policy.train(tmp_path / "resumed", stop)
    resumed = capsys.readouterr().out
    assert "resumed after step 20" in resumed and resumed.splitlines()[-1] == unbroken

    error, moves = re.fullmatch(r"held-out error: ([\d.]+) over (\d+) moves", unbroken).groups()
    held_out = js.open(tmp_path / "resumed/data", episodes=range(10))
    chunks, statistics = held_out.windows({"action": range(8)}), held_out.statistics["action"]
    targets = (chunks.column("action")[chunks.column("action_mask")] - statistics["mean"]) / statistics["std"]
    assert len(targets) == int(moves) and float(error) < 0.5 * (targets**2).mean()  # The error of guessing the mean.
