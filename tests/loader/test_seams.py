"""A run with neither buckets nor image transforms stays out of the code for them."""

import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import jaxshard as js
from support import Noise, numbers, take, write_parquet

BUCKETS = ("_loader/buckets", "_loader/lengths.py", "_plan/bucketed.py", "_loader/groups.py", "_plan/grouped.py")
KERNEL = ("_loader/fused.py", "_loader/image_masks.py")


def files_entered(source, **options):
    """Returns the files whose functions are called, on any thread, in a run with a save and a restore."""
    files = set()

    def note(frame, event, _):
        if event == "call":
            files.add(Path(frame.f_code.co_filename).as_posix())

    before = sys.getprofile(), threading.getprofile()
    sys.setprofile(note)
    threading.setprofile(note)
    try:
        loader = js.Loader(source, batch_size=4, shuffle=True, **options)
        with iter(loader) as batches:
            next(batches)
            state = batches.get_state()
        assert len(take(loader, state=state)) == len(loader) - 1
    finally:
        sys.setprofile(before[0])
        threading.setprofile(before[1])
    return files


def among(files, names):
    return {name for name in names if any(f"jaxshard/{name}" in file for file in files)}


def test_a_plain_run_calls_nothing_of_buckets_or_the_kernel():
    js.Buckets("x", [1]), js.image.Resize("x", 8)  # That they are imported must not matter.
    files = files_entered(numbers(20), transforms=[Noise()], batch_transforms=[dict])
    assert among(files, ["_loader/reader.py", "_loader/probe.py"]) == {"_loader/reader.py", "_loader/probe.py"}
    assert not among(files, BUCKETS + KERNEL)


def test_buckets_and_image_transforms_each_enter_only_their_own_code():
    lists = js.ArraySource({"x": [[0] * (number % 5) for number in range(20)]})
    files = files_entered(lists, buckets=js.Buckets("x", [2, 4]))
    assert {"_loader/buckets", "_plan/bucketed.py"} <= among(files, BUCKETS)
    assert not among(files, KERNEL)

    files = files_entered(js.ArraySource({"x": np.zeros((20, 4, 4, 3), "u1")}), transforms=[js.image.Resize("x", 2)])
    assert among(files, BUCKETS + KERNEL) == set(KERNEL)


@pytest.mark.slow
def test_a_plain_run_does_not_import_them():
    script = (
        "import sys, jaxshard as js\n"
        "batches = iter(js.Loader(js.ArraySource({'x': range(8)}), batch_size=2, transforms=[dict]))\n"
        "next(batches), batches.set_state(batches.get_state()), list(batches)\n"
        "print(*(module.__file__ for name, module in list(sys.modules.items()) if name.startswith('jaxshard')))"
    )
    files = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert among(files, ["_loader/reader.py", *BUCKETS, *KERNEL]) == {"_loader/reader.py"}


@pytest.mark.slow
def test_a_worker_imports_neither_grain_nor_jax_for_a_plain_function(tmp_path):
    def imported(record):
        return {"imported": any(name in sys.modules for name in ("grain", "jax"))}

    source = js.open(write_parquet(tmp_path, [4]))
    (batch,) = take(js.Loader(source, batch_size=4, transforms=[imported], processes=1))
    assert not batch["imported"].any()
