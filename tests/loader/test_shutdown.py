"""Threads and worker processes: they give the same batches, fail loudly and end promptly."""

import gc
import itertools
import os
import resource
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest

import jaxshard as js
from jaxshard._common.threads import deferring_ctrl_c
from jaxshard.shuffle import Stratified
from support import (
    Noise,
    assert_same,
    column,
    descriptors,
    eventually,
    job,
    numbers,
    state_after,
    take,
    without_grains_warning,
    write_parquet,
)


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("jaxshard")]


def workers(parent=None):
    return [child for child in psutil.Process(parent).children() if "import serve" in " ".join(child.cmdline())]


@pytest.mark.slow
@pytest.mark.parametrize("processes", [0, 2])
def test_breaking_out_of_a_loop_leaves_nothing(tmp_path, processes):
    gc.collect()
    loader = js.Loader(js.open(write_parquet(tmp_path, [100])), batch_size=4, epochs=None, processes=processes)
    gc.disable()
    try:
        for _ in loader:
            assert our_threads()
            assert len(workers()) == processes
            break
        assert (our_threads(), workers()) == ([], [])
    finally:
        gc.enable()


def test_a_closed_iterator_keeps_its_state_and_refuses_to_go_on():
    batches = iter(js.Loader(numbers(100), batch_size=4))
    next(batches)
    batches.close()
    batches.close()
    assert batches.get_state()["position"] == 4
    with pytest.raises(js.Error, match="closed"):
        next(batches)


SCRIPT = """
import signal, sys, time
import jaxshard as js

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job begins with it ignored.

def slow(record):
    if record["id"] >= 4:
        time.sleep(1000)
    return record

source = js.ArraySource({"id": list(range(1000))})
batches = iter(js.Loader(source, batch_size=4, transforms=[slow], threads=2, processes=int(sys.argv[1])))
next(batches)
try:
    print("ready", flush=True)
    sys.stdin.readline()
    if sys.argv[2] != "exit":
        next(batches)
except KeyboardInterrupt:
    print(batches.get_state()["position"])
"""


@pytest.mark.slow
@pytest.mark.parametrize(("processes", "ending"), [(0, "exit"), (0, "ctrl-c"), (2, "exit"), (2, "ctrl-c"), (2, "kill")])
def test_a_program_ends_quietly_while_transforms_are_stuck(processes, ending):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, "-c", SCRIPT, str(processes), ending]
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as child:
        assert child.stdout.readline() == "ready\n"
        left = workers(child.pid)
        print(file=child.stdin, flush=True)
        if ending != "exit":
            time.sleep(0.3)
            os.killpg(child.pid, signal.SIGINT) if ending == "ctrl-c" else child.kill()
        out, err = child.communicate(timeout=60)
    err = without_grains_warning(err)
    assert (out, err) == ("4\n" if ending == "ctrl-c" else "", "")
    assert child.returncode == (-9 if ending == "kill" else 0)
    assert len(left) == processes
    eventually(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in left))


@pytest.mark.slow
def test_processes_give_the_same_batches_and_states_with_no_extra_reads(tmp_path):
    source = js.open(write_parquet(tmp_path, [2000]))
    options = {"batch_size": 48, "shuffle": Stratified(4), "transforms": [Noise(), lambda r: r | {"pid": 0}]}
    runs = []
    for processes in (0, 2):
        with iter(js.Loader(source, processes=processes, **options)) as batches:
            runs.append(([(batch, batches.get_state()) for batch in batches], batches.stats().blocks_read))
    expected, states = zip(*runs[0][0], strict=True)
    assert_same([batch for batch, _ in runs[1][0]], expected)
    assert [state for _, state in runs[1][0]] == list(states)
    assert 200 <= runs[1][1] <= runs[0][1] + 2
    assert_same(job(source, 1, state=states[30], processes=5, **options), expected[31:])


def misbehaving(how):
    """Made inside a function, so that it travels by value as a script's own would."""

    def transform(record):
        class Local(Exception):
            lock = threading.Lock()

        if record["id"] == 9:
            if how == "raise":
                raise Local(threading.Lock())
            if how == "exit":
                sys.exit(0)
            if how == "vanish":
                os._exit(0)
            if how == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
        return record | {"thing": threading.Lock() if record["id"] == 9 else "text"}

    return transform


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("raise", "record 9.*Local"),
        ("exit", "record 9.*SystemExit"),
        ("unpicklable", "record 9.*'thing' cannot be pickled"),
        ("vanish", "exited with status 0"),
        ("kill", "killed by signal 9"),
    ],
)
def test_a_worker_that_misbehaves_gives_an_error_and_no_gap(how, words):
    shared, seen = set(os.listdir("/dev/shm")) if os.path.isdir("/dev/shm") else None, []
    with iter(js.Loader(numbers(40), batch_size=4, processes=2, transforms=[misbehaving(how)])) as batches:
        with pytest.raises(js.Error, match=words):
            seen.extend(batches)
        assert column(seen) == list(range(batches.get_state()["position"]))
        assert len(seen) <= 2
    assert workers() == []
    assert shared is None or not [name for name in set(os.listdir("/dev/shm")) - shared if name.startswith("psm")]


@pytest.mark.slow
def test_the_same_iterator_carries_on_after_a_worker_is_killed():
    with iter(js.Loader(numbers(100_000), batch_size=10, processes=2)) as batches:
        seen = [next(batches)]
        workers()[0].kill()
        with pytest.raises(js.Error, match="killed"):
            seen.extend(batches)
        seen.append(next(batches))
    assert column(seen) == list(range(10 * len(seen)))


@pytest.mark.slow
def test_workers_outlive_a_schedulers_signals_from_their_first_moment():
    def blocked(record):
        return record | {"blocked": len(signal.pthread_sigmask(signal.SIG_BLOCK, []))}

    seen = []
    with iter(js.Loader(numbers(40), batch_size=2, processes=1, transforms=[blocked])) as batches:
        batches.start_prefetch()
        [worker] = workers()
        for _ in range(20):
            for notice in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
                worker.send_signal(notice)
            seen.append(next(batches))
    assert column(seen) == list(range(40))
    assert set(column(seen, "blocked")) == {len(signal.pthread_sigmask(signal.SIG_BLOCK, []))} == {0}


def interrupt_after(patch, owner, name, calls, interrupt):
    """Calls `interrupt` just after the main thread's so-manieth call of `owner.name`."""
    original = getattr(owner, name)
    made = itertools.count(1)

    def interrupted(*arguments, **options):
        result = original(*arguments, **options)
        if threading.current_thread() is threading.main_thread() and next(made) == calls:
            interrupt()
        return result

    patch.setattr(owner, name, interrupted)


@pytest.fixture
def ctrl_c():
    """Sends SIGINT, which has Python's usual handler even in a background job."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


@pytest.mark.slow
@pytest.mark.parametrize("call", ["__next__", "start_prefetch", "read"])
@pytest.mark.parametrize(
    ("processes", "owner", "name", "calls"),
    [
        (0, threading.Thread, "start", 1),
        (2, subprocess.Popen, "_execute_child", 1),
        (2, subprocess.Popen, "_execute_child", 2),
        (2, threading.Thread, "start", 2),
    ],
)
def test_ctrl_c_during_the_start_leaves_nothing(ctrl_c, monkeypatch, call, processes, owner, name, calls):
    if call == "read":  # It has no workers, and one thread to start.
        owner, name, calls = threading.Thread, "start", 1
    gc.collect()
    loader = js.Loader(numbers(1000), batch_size=4, epochs=None, processes=processes)
    with iter(loader) as batches:
        interrupt_after(monkeypatch, owner, name, calls, ctrl_c)
        with pytest.raises(KeyboardInterrupt):
            loader.read(0) if call == "read" else getattr(batches, call)()
        eventually(lambda: (our_threads(), workers()) == ([], []), 10)
        assert batches.get_state()["position"] == 0
        assert processes or next(batches)["id"].tolist() == [0, 1, 2, 3]


@pytest.mark.slow
def test_ctrl_c_during_the_close_leaves_nothing(ctrl_c, monkeypatch):
    gc.collect()
    batches = iter(js.Loader(numbers(1000), batch_size=4, processes=2))
    batches.start_prefetch()
    interrupt_after(monkeypatch, subprocess.Popen, "kill", 1, ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        batches.close()
    eventually(lambda: (our_threads(), workers()) == ([], []), 10)


def test_a_second_ctrl_c_is_not_held_back(ctrl_c):
    reached = []
    with pytest.raises(KeyboardInterrupt), deferring_ctrl_c():
        for press in range(2):
            ctrl_c()
            reached.append(press)
    assert reached == [0]


@pytest.mark.slow
@pytest.mark.parametrize("spare", [0, 5, 13, 16, 19])
def test_too_few_descriptors_are_an_error_that_leaves_no_worker(spare):
    source = js.ArraySource({"x": np.zeros((16, 1 << 17), np.uint8)})  # Its batches come through shared memory.
    gc.collect()
    opened = descriptors()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with iter(js.Loader(source, batch_size=2, processes=2)) as batches:
        free = [os.open(os.devnull, os.O_RDONLY) for _ in range(spare + 1)]
        for descriptor in free:
            os.close(descriptor)
        resource.setrlimit(resource.RLIMIT_NOFILE, (free[-1], limits[1]))
        try:
            with pytest.raises(js.Error, match=f"only {free[-1]:,} open.*ulimit -n"):
                list(batches)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        assert workers() == []
        assert spare > 13 or descriptors() <= opened


def test_a_transform_that_cannot_be_pickled():
    lock = threading.Lock()
    loader = js.Loader(numbers(8), batch_size=4, transforms=[lambda record: lock and record], processes=1)
    with pytest.raises(js.Error, match="picklable"):
        take(loader)
    assert state_after(loader, 0)["position"] == 0
