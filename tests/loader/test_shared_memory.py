"""Workers' large arrays come through shared memory, which is never written under a batch, and never left behind."""

import gc
import mmap
import os
import signal
import sys

import jax
import ml_dtypes
import numpy as np
import psutil
import pytest

import jaxshard as js
from jaxshard._loader import shared_memory
from support import assert_same, column, eventually, numbers, take

OPTIONS = {"batch_size": 8, "shuffle": True}
STEPS = 3 * shared_memory.SLOTS


def pictures():
    def picture(record):  # Local, so that it travels by value and workers need not import this module.
        number = record["id"]
        return {
            **record,
            "image": np.full((150, 151), number % 251, np.uint8),
            "turned": np.arange(number, number + 9000).reshape(90, 100).T.astype(np.float32),
            "text": str(number),
        }

    return picture


def loader(**options):
    return js.Loader(numbers(8 * STEPS), transforms=[pictures()], **OPTIONS, **options)


def is_shared(array):
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(getattr(array, "obj", array), mmap.mmap)


def slots_open():
    links = (os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd"))
    return sum("jaxshard-batch" in link for link in links)


@pytest.mark.slow
def test_batches_that_are_kept_stay_whole():
    batches = take(loader(processes=3))
    assert_same(batches, take(loader()))
    assert is_shared(batches[0]["image"]) and not is_shared(batches[0]["id"])
    assert not is_shared(batches[-1]["image"])
    assert all(batch["image"].flags.writeable for batch in batches)


@pytest.mark.slow
def test_slots_are_used_again_but_not_under_a_view_or_a_device_array():
    expected = take(loader())
    kept = {}
    for step, batch in enumerate(loader(processes=2)):
        assert is_shared(batch["image"])
        assert_same([batch], [expected[step]])
        if step == 1:
            kept[step] = batch["image"][3:5]
        if step == 2:
            kept[step] = jax.device_put(batch["image"], may_alias=True)
            assert kept[step].unsafe_buffer_pointer() == batch["image"].ctypes.data
    np.testing.assert_array_equal(kept[1], expected[1]["image"][3:5])
    np.testing.assert_array_equal(kept[2], expected[2]["image"])


@pytest.mark.slow
def test_sharded_batches_that_are_kept_stay_whole():
    sharding = jax.NamedSharding(jax.make_mesh((4,), ("data",)), jax.P("data"))
    batches = [batch["image"] for batch in loader(processes=2, sharding=sharding)]
    np.testing.assert_array_equal(np.stack(batches), np.stack([batch["image"] for batch in take(loader())]))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_childs_batch_stays_whole():
    go, told = os.pipe()
    with iter(loader(processes=1)) as batches:
        image = next(batches)["image"]
        copy = image.copy()
        if not (child := os.fork()):
            os.read(go, 1)
            os._exit(int(image.tobytes() != copy.tobytes()))
        del image
        assert sum(1 for _ in batches) == STEPS - 1
    os.write(told, b"!")
    assert os.waitpid(child, 0)[1] == 0
    os.close(go)
    os.close(told)


def test_a_slot_grows_and_takes_any_numbers():
    slots = shared_memory.Slots()
    for width in (40_000, 90_000, 50_000):
        values = np.arange(3 * width).reshape(3, width).astype(ml_dtypes.bfloat16)
        slot = slots.take()
        shared_memory.write(slot, {"x": values[2:]}, 2, 3)
        sent = shared_memory.write(slot, {"x": values[:2]}, 0, 3)
        np.testing.assert_array_equal(slots.columns(slot, [sent["x"]])[0], values, strict=True)
    slots.close()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it looks in /proc")
@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="this Python's slots have no label to be found by")
def test_a_kill_leaves_nothing_behind():
    gc.collect()
    before, others = slots_open(), set(psutil.Process().children())
    with iter(loader(processes=2)) as batches:
        ids = column([next(batches)])
        assert slots_open() > before
        worker = (set(psutil.Process().children()) - others).pop()
        mapped = [each.path for each in psutil.Process().memory_maps() if "jaxshard-batch" in each.path]
        assert mapped and all(path.startswith("/memfd:") for path in mapped)
        worker.send_signal(signal.SIGKILL)
        with pytest.raises(js.Error, match="killed"):
            for batch in batches:
                ids += column([batch])
        ids += column(list(batches))
    assert ids == column(take(loader()))
    batch = None
    eventually(lambda: gc.collect() is None or slots_open() <= before, 10)
