"""Workers that are forked from a server with the large libraries already imported, which saves each a second or more.

Each is a real process that is sent its work as pickles. They share a hash seed and the server's `jax.config`, and are
not the loader's own children: a test of how workers start and end, or of what they import, must do without them.
"""

import fcntl
import gc
import multiprocessing
import os
from multiprocessing.connection import Connection

from jaxshard._loader import workers

CONTEXT = multiprocessing.get_context("forkserver")
LIBRARIES = [
    "grain",
    "hypothesis",
    "pandas",
    "pyarrow.parquet",
    "pytest",
    "jaxshard._formats.opening",
    workers.__name__,
]


def context(_method):
    """Stands for `multiprocessing.get_context`."""
    CONTEXT.set_forkserver_preload(LIBRARIES)
    return CONTEXT


def _serve(environment, connection, slots):
    gc.freeze()
    os.environ.clear()
    os.environ.update(environment)
    # The parent names each slot by its own descriptor. The server's pipes are closed, so that it ends with the tests.
    above = max([connection.fileno(), *slots, *(slot.fileno() for slot in slots.values())]) + 1
    ours, *copies = (fcntl.fcntl(each.fileno(), fcntl.F_DUPFD, above) for each in [connection, *slots.values()])
    os.closerange(3, ours)
    for copy, descriptor in zip(copies, slots, strict=True):
        os.dup2(copy, descriptor)
    workers.serve(str(ours), str(os.getppid()))


class Worker:
    """As much of a `Popen` as the loader uses."""

    def __init__(self, environment, descriptors):
        self.connection, theirs = multiprocessing.Pipe()
        slots = {descriptor: Connection(os.dup(descriptor)) for descriptor in descriptors}  # These can be sent.
        self._process = context("forkserver").Process(target=_serve, args=(environment, theirs, slots))
        self._process.start()
        self.kill = self._process.kill
        for each in [theirs, *slots.values()]:
            each.close()

    def poll(self):
        return self._process.exitcode

    def wait(self, seconds=None):
        self._process.join(seconds)
        return self.poll()
