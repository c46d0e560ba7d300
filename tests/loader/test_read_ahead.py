"""How much work is in flight: the size of tasks, the threads that gather, and the requests to an object store."""

import resource
import threading

import numpy as np
import pytest

import jaxshard as js
import servers
from jaxshard._loader import reader
from support import column, numbers, take, write_parquet, write_tars

PATIENCE = 30  # Seconds.


class Gate:
    """Lets the first callers pass, and holds the later ones until `wanted` are inside together."""

    def __init__(self, wanted, free):
        self.wanted = wanted
        self.free = free
        self.inside = 0
        self.filled = False
        self.lock = threading.Lock()
        self.opened = threading.Event()

    def before(self, function):
        def gated(*arguments):
            with self.lock:
                self.free -= 1
                self.inside += self.free < 0 and not self.opened.is_set()
                self.filled = self.inside >= self.wanted
                is_held = self.free < 0 and not self.filled
            if is_held:
                self.opened.wait(PATIENCE)
            if is_held or self.filled:
                self.opened.set()
            return function(*arguments)

        return gated


def plan_of(loader, memory):
    return loader._job.host_plan(loader._job.stream, np.arange(loader._job.batch_size), memory)


def tasks_by_step(monkeypatch, steps, **options):
    """The rows in each task, with batches of 64."""
    tasks = [[] for _ in range(steps)]
    real = reader._StepOfRecords._transform

    def transform(step, records, some):
        tasks[records.stored["id"][some.start] // 64].append(some.stop - some.start)
        real(step, records, some)

    with monkeypatch.context() as patch:
        patch.setattr(reader._StepOfRecords, "_transform", transform)
        take(js.Loader(numbers(64 * steps), batch_size=64, transforms=[dict], **options))
    return tasks


@pytest.mark.parametrize("threads", [1, 4, 16])
def test_tasks_keep_their_size_as_threads_are_added(monkeypatch, threads):
    tasks = tasks_by_step(monkeypatch, 40, threads=threads)
    assert tasks[16:24] == [[64]] * 8
    assert tasks[0] == tasks[-1] == [64 // threads] * threads  # No other step would keep the threads busy.


def test_threads_share_a_step_where_memory_holds_few(monkeypatch):
    assert min(map(len, tasks_by_step(monkeypatch, 40, threads=16, memory="8KiB"))) == 8


def test_every_thread_can_gather_at_once(monkeypatch):
    gate = Gate(wanted=16, free=0)
    real = reader.Batcher.steps
    gated = gate.before(real)  # The chunks pass by their place, since threads may reach the gate in any order.
    monkeypatch.setattr(reader.Batcher, "steps", lambda b, chunk: (real if chunk.position < 1280 else gated)(b, chunk))
    batches = take(js.Loader(numbers(64), batch_size=64, epochs=60, threads=16))
    assert gate.filled
    assert len(batches) == 60


@pytest.mark.parametrize("memory", [1 << 20, 64 << 20, 8 << 30])
def test_more_threads_get_more_chunks_and_not_smaller_ones(tmp_path, memory):
    plan = plan_of(js.Loader(js.open(write_tars(tmp_path, [200], 4000)), batch_size=2), memory)
    few, many = plan.read_ahead(4), plan.read_ahead(64)
    assert many.chunk_steps == few.chunk_steps
    assert many.working == 65 if memory > 1 << 30 else few.working <= many.working < 65
    assert many.working * many.chunk_steps * 2 * 4000 <= many.gathered_bytes <= memory / 8


@pytest.fixture
def many_lanes(tmp_path):
    write_parquet(tmp_path, [512 * 16], group=16)
    with servers.Faulty(tmp_path) as server:
        source = js.ParquetSource(f"{server.url}/000.parquet", fields=["id"], block_bytes=None)
        yield js.Loader(source, batch_size=512, shuffle=js.shuffle.Stratified(512), threads=2)


@pytest.mark.slow
def test_many_lanes_have_many_requests_in_flight(many_lanes, monkeypatch):
    gate = Gate(wanted=min(200, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4), free=64)
    monkeypatch.setattr(servers._Handler, "send_file", gate.before(servers._Handler.send_file))
    assert len(set(column(take(many_lanes, 1)))) == 512
    assert gate.filled


def test_requests_in_flight_keep_within_memory_and_open_files(many_lanes, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (4096, 4096))
    ample = plan_of(many_lanes, 1 << 30)
    assert ample.read_threads(2) == 256
    # The allocator keeps two blocks for each thread.
    tight = plan_of(many_lanes, 2 * ample.needed_bytes)
    assert 48 < tight.read_threads(2) <= 512 / 4
    monkeypatch.setattr(resource, "getrlimit", lambda _: (256, 4096))
    assert ample.read_threads(2) == 64
