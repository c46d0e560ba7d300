"""Runs a fuzzing script with the kernel built under GCC's AddressSanitizer and UndefinedBehaviorSanitizer."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from jaxshard._native import build


def start():
    """Runs the script again and exits, since the sanitizer must be loaded first; or returns, if this is that run."""
    if "SANITIZED_KERNEL" in os.environ:
        build.library_name = lambda: os.environ["SANITIZED_KERNEL"]
        return
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    with tempfile.TemporaryDirectory() as folder:
        kernel = Path(folder, "kernel.so")
        sanitizers = "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"
        build.compile_to(kernel, "-shared", "-fPIC", "-g", *sanitizers)
        environment = {
            "SANITIZED_KERNEL": str(kernel),
            "LD_PRELOAD": runtime,
            "PYTHONMALLOC": "malloc",  # So that each file has an allocation, and guards, of its own.
            "ASAN_OPTIONS": "detect_leaks=0",  # Python never frees much of its own memory.
        }
        sys.exit(subprocess.run([sys.executable, *sys.argv], env=os.environ | environment).returncode)


def seeds(seconds, seed):
    """Yields seeds from this one on, for so many seconds of CPU, and shows the one that is being tried."""
    end = time.process_time() + seconds
    while time.process_time() < end:
        print(f"seed {seed}", end="\r", flush=True)
        yield seed
        seed += 1
