"""Python processes that start with the large libraries already imported, which saves each of them some seconds.

A server imports those libraries and jaxshard's loader, and forks once for each command. Each child is a real process
with its own environment, folder, JAX backend and exit. The children share a hash seed, and cannot tell if a library is
imported needlessly or too late: a test of such things needs `subprocess`.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import types
from pathlib import Path

LIBRARIES = ["jax", "grain", "orbax.checkpoint", "optax", "flax.nnx", "pyarrow.parquet", "pandas", "hypothesis"]
LIBRARIES += ["jaxshard._loader.loader", "jaxshard._formats.opening"]


class Python:
    """Runs what would follow `python` on a command line: a script, `-m module` or `-c code`, and its arguments."""

    def __init__(self):
        self._server = None

    def run(self, *arguments, cwd=None, env=None):
        return self.run_together([arguments], cwd=cwd, env=env)[0]

    def run_together(self, commands, *, cwd=None, env=None):
        """Gives a `CompletedProcess` for each command. `env` is added to the present environment."""
        with tempfile.TemporaryDirectory() as scratch:
            jobs = [
                {
                    "arguments": list(map(str, command)),
                    "cwd": str(cwd or os.getcwd()),
                    "env": os.environ | (env or {}),
                    "outputs": [f"{scratch}/{number}.out", f"{scratch}/{number}.err"],
                }
                for number, command in enumerate(commands)
            ]
            statuses = self._ask(jobs)
            return [
                subprocess.CompletedProcess(job["arguments"], status, *(Path(p).read_text() for p in job["outputs"]))
                for job, status in zip(jobs, statuses, strict=True)
            ]

    def _ask(self, jobs):
        if self._server is None:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self._server = subprocess.Popen([sys.executable, __file__], text=True, start_new_session=True, **pipes)
        try:
            print(json.dumps(jobs), file=self._server.stdin, flush=True)
            return json.loads(self._server.stdout.readline())
        except BaseException:  # Such as the test's timeout.
            self.close()
            raise

    def close(self):
        """Ends the server, and any children that still run."""
        if self._server is not None:
            with self._server as server, contextlib.suppress(ProcessLookupError):
                self._server = None
                os.killpg(server.pid, signal.SIGKILL)


def serve():
    """Returns in each child, with its job."""
    gc.disable()
    for name in LIBRARIES:
        importlib.import_module(name)
    gc.freeze()  # The children's collections then pass over the libraries' objects.
    gc.set_threshold(20_000)
    gc.enable()
    for line in sys.stdin:
        children = []
        for job in json.loads(line):
            if not (pid := os.fork()):
                return job
            children.append(pid)
        print(json.dumps([os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in children]), flush=True)
    sys.exit()


def become(arguments, cwd, env, outputs):
    import jax

    for descriptor, path in enumerate([os.devnull, *outputs]):
        with open(path, "w" if descriptor else "r") as file:
            os.dup2(file.fileno(), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    # JAX read these two when it was imported.
    jax.config.update("jax_platforms", env["JAX_PLATFORMS"])
    jax.config.update("jax_num_cpu_devices", int(env["JAX_NUM_CPU_DEVICES"]))

    first, *rest = arguments
    if first == "-c":
        sys.path[0] = cwd
        sys.argv = [first, *rest[1:]]
        sys.modules["__main__"] = main = types.ModuleType("__main__")
        exec(rest[0], vars(main))
    elif first == "-m":
        sys.path[0] = cwd
        sys.argv = rest
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(first)
        sys.argv = arguments
        runpy.run_path(first, run_name="__main__")


if __name__ == "__main__":
    become(**serve())
