"""When a process dies: so many lines after it has called some function of jaxshard so many times.

The SIGKILL comes from a trace function in the process itself. So it is certainly at work, and the kill can fall
between any two lines, such as just before or after a rename, which a clock would almost never hit.
"""

import dataclasses
import itertools
import os
import signal
import sys
import threading
from pathlib import Path

import orbax.checkpoint

import jaxshard

_TRACED = tuple(f"{Path(package.__file__).parent}/" for package in (jaxshard, orbax.checkpoint))

# What a process may be doing: the functions that begin it, and the most lines that may follow.
WORK = {
    "building": (("IndexTask.run", "spill_portion", "PartWriter.write"), 1000),
    "publishing": (("TemporaryFile.publish", "Remote.write", "Folder.put", "Folder.remove"), 40),
    "loading": (("Iterator.__next__",), 40),
    "reading": (("Content.read", "Excerpts._read", "Filling.fill"), 200),
    "evicting": (("_evict",), 100),
    "caching": (("DiskCache._write",), 80),
    "saving": (("_Handler.save", "_Handler.finalize"), 400),
}


@dataclasses.dataclass(frozen=True)
class Moment:
    work: str
    call: int  # From 1.
    lines: int

    @classmethod
    def draw(cls, rng, work, most_calls):
        return cls(work, rng.randint(1, most_calls), int(WORK[work][1] * rng.random() ** 2))


def arm(moments, note):
    """Kills this process at the first of the moments. `note` is called with the module and line, just before that."""
    calls = {moment: itertools.count(1) for moment in moments}
    lines = {}  # For each thread that has made a moment's call, a countdown.

    def on_call(frame, *_):
        if not frame.f_code.co_filename.startswith(_TRACED):
            return None
        thread = threading.current_thread()
        for moment in moments:
            # Later calls count too, since a thread may end before its countdown does.
            if frame.f_code.co_qualname in WORK[moment.work][0] and next(calls[moment]) >= moment.call:
                lines.setdefault(thread, itertools.count(moment.lines, -1))
                _trace_callers(frame, on_line)
        return on_line if thread in lines else None

    def on_line(frame, event, _):
        countdown = lines.get(threading.current_thread())  # A generator may have moved to another thread.
        if event == "line" and countdown and next(countdown) == 0:
            note(f"{frame.f_globals['__name__']}:{frame.f_lineno}")
            os.kill(os.getpid(), signal.SIGKILL)
        return on_line

    threading.settrace(on_call)
    sys.settrace(on_call)


def _trace_callers(frame, on_line):
    while frame := frame.f_back:
        if frame.f_code.co_filename.startswith(_TRACED):
            frame.f_trace = on_line
