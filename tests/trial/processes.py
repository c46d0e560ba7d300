"""Real processes, forked from one that has imported the large libraries; what they report; and what they leave."""

import contextlib
import faulthandler
import gc
import json
import multiprocessing
import multiprocessing.connection
import os
import signal
import time
import warnings

import psutil

from trial import small
from trial.moments import arm

CONTEXT = multiprocessing.get_context("forkserver")
PRELOADED = ["trial.host", "jaxshard._loader.loader", "jaxshard._formats.opening"]
_LONGEST_SECONDS = 300  # Past this, a process counts as hung.


def _live(stem, cache, moments, function, arguments):
    gc.freeze()  # Collections then pass over the libraries' objects.
    os.setsid()  # Whatever it starts can then be found.
    os.environ.update(JAXSHARD_CACHE=cache, JAXSHARD_CACHE_BYTES="1KiB")  # Only what is in use then stays.
    with open(f"{stem}.log", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    faulthandler.dump_traceback_later(_LONGEST_SECONDS - 10)  # The log then shows where it hangs.
    warnings.filterwarnings("ignore", module="jaxshard|trial")  # Advice on such tiny data.

    with open(f"{stem}.jsonl", "ab", buffering=0) as reports, small.sizes():

        def report(**facts):
            reports.write(json.dumps(facts).encode() + b"\n")

        if moments:
            arm(moments, lambda place: report(killed_at=place))
        function(report, *arguments)


class Process:
    """Runs `function(report, *arguments)`, and dies at the first of `moments`, if it gets that far."""

    def __init__(self, folder, name, moments, function, *arguments):
        self._stem = folder / name
        self._stem.with_suffix(".jsonl").touch()
        CONTEXT.set_forkserver_preload(PRELOADED)
        self._process = CONTEXT.Process(
            target=_live, args=(self._stem, str(folder / "user-cache"), moments, function, arguments)
        )
        self._process.start()

    def reports(self):
        *whole, _ = self._stem.with_suffix(".jsonl").read_bytes().split(b"\n")
        return list(map(json.loads, whole))

    def killed_at(self):
        """The line at which it was killed, or None if it was not."""
        return next((facts["killed_at"] for facts in self.reports() if "killed_at" in facts), None)

    def check_success(self):
        status = self._process.exitcode
        log = self._stem.with_suffix(".log").read_text()
        assert status == 0, f"{self._stem.name} ended with {status}:\n{log[-6000:]}"

    def count_kill(self, kind, counts):
        """Tells whether it has died at its moment. If not, it must have succeeded."""
        place = self.killed_at()
        if not place or self._process.exitcode != -signal.SIGKILL:
            self.check_success()
            return False
        counts["kills"][kind] += 1
        counts["lines"][place] += 1
        counts["killed in"][".".join(place.partition(":")[0].split(".")[:2])] += 1
        return True

    def end(self):
        """Once it has been stopped, its children must go by themselves."""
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
    assert ended, f"{[process._stem.name for process in processes]} hang. Their logs show where."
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
