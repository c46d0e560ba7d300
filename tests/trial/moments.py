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
    "building": (("IndexTask.run", "spill_run", "PartWriter.write"), 1000),
    "publishing": (("Draft.publish", "Remote.write", "Folder.put", "Folder.remove"), 40),
    "loading": (("Iterator.__next__",), 40),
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

    def arm(self, note):
        """Watches this thread and all later ones. `note` is called with the module and line, just before death."""
        calls = itertools.count(1)
        lines = itertools.count()
        doomed = []  # The thread that has made the call.

        def on_call(frame, *_):
            if not frame.f_code.co_filename.startswith(_TRACED):
                return None
            if frame.f_code.co_qualname in WORK[self.work][0] and next(calls) == self.call:
                doomed.append(threading.current_thread())
                while frame := frame.f_back:
                    frame.f_trace = on_line if frame.f_code.co_filename.startswith(_TRACED) else None
            return on_line if threading.current_thread() in doomed else None

        def on_line(frame, event, _):
            if event == "line" and next(lines) == self.lines:
                note(f"{frame.f_globals['__name__']}:{frame.f_lineno}")
                os.kill(os.getpid(), signal.SIGKILL)
            return on_line

        threading.settrace(on_call)
        sys.settrace(on_call)
