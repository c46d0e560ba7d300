"""Real processes, forked from one that has imported the large libraries; what they report; and what they leave."""

import contextlib
import json
import multiprocessing
import multiprocessing.connection
import os
import signal
import time
import warnings

import psutil

import warm

CONTEXT = multiprocessing.get_context("forkserver")
_PRELOADED = [*warm.LIBRARIES, "distributed", "s3fs", "gcsfs", "PIL.Image", "trial.host", "trial.indexer"]
_LONGEST_SECONDS = 300  # Past this, a process counts as hung.


def _live(stem, cache, moment, function, arguments):
    os.setsid()  # Whatever it starts can then be found.
    os.environ["JAXSHARD_CACHE"] = cache
    with open(f"{stem}.log", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    warnings.filterwarnings("ignore", module="jaxshard|trial")  # Advice on such tiny data.

    with open(f"{stem}.jsonl", "ab", buffering=0) as reports:

        def report(**facts):
            reports.write(json.dumps(facts).encode() + b"\n")

        if moment:
            moment.arm(lambda place: report(killed_at=place))
        function(report, *arguments)


class Process:
    """Runs `function(report, *arguments)`, and dies at `moment` if it gets that far."""

    def __init__(self, folder, name, moment, function, *arguments):
        self._stem = folder / name
        self.moment = moment
        self._stem.with_suffix(".jsonl").touch()
        CONTEXT.set_forkserver_preload(_PRELOADED)
        self._process = CONTEXT.Process(
            target=_live, args=(self._stem, str(folder / "user-cache"), moment, function, arguments)
        )
        self._process.start()

    @property
    def status(self):
        return self._process.exitcode

    def reports(self):
        *whole, _ = self._stem.with_suffix(".jsonl").read_bytes().split(b"\n")
        return list(map(json.loads, whole))

    def killed_at(self):
        """The line at which it was killed, or None if it was not."""
        places = [facts["killed_at"] for facts in self.reports() if "killed_at" in facts]
        return places[0] if places and self.status == -signal.SIGKILL else None

    def check_success(self):
        log = self._stem.with_suffix(".log")
        assert self.status == 0, f"{self._stem.name} ended with {self.status}:\n{log.read_text()[-6000:]}"

    def end(self):
        """Stops it, if need be, and then its children must go by themselves."""
        self._process.kill()
        self._process.join()
        deadline = time.monotonic() + 60
        while (orphans := _session(self._process.pid)) and time.monotonic() < deadline:
            time.sleep(0.05)
        for orphan in orphans:
            os.kill(orphan, signal.SIGKILL)
        assert not orphans, f"{self._stem.name} has left {len(orphans)} processes behind."


def _session(leader):
    members = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getsid(pid) == leader and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                members.append(pid)
    return members


def first_to_end(processes):
    by_sentinel = {process._process.sentinel: process for process in processes}
    ended = multiprocessing.connection.wait(by_sentinel, _LONGEST_SECONDS)
    assert ended, f"{[process._stem.name for process in processes]} hang."
    by_sentinel[ended[0]]._process.join()
    return by_sentinel[ended[0]]


@contextlib.contextmanager
def group():
    """A list to put processes in. They all end with it."""
    processes = []
    try:
        yield processes
    finally:
        for process in processes:
            process._process.kill()
        for process in processes:
            process.end()
