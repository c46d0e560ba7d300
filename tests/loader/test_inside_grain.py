"""A loader stays itself under `map`, tells its batches' specs, and says what to use in place of Grain's workers."""

import grain
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from orbax.checkpoint import v1

import jaxshard as js
from support import host, numbers


def loader_of(**options):
    return js.Loader(numbers(50), **{"batch_size": 4, "shuffle": True} | options)


def ids(batches):
    return [np.asarray(batch).tolist() for batch in batches]


class Doubled(grain.transforms.Map):
    def map(self, ids):
        return 2 * ids


def test_a_mapped_loader_keeps_its_state_and_methods():
    plain = loader_of()
    mapped = plain.map(lambda batch: batch["id"]).apply([Doubled()])
    expected = [(2 * batch["id"]).tolist() for batch in plain]
    assert ids(mapped) == expected
    assert (len(mapped), mapped.read(3).tolist()) == (13, expected[3])
    with iter(mapped) as batches, iter(plain) as others:
        next(batches), batches.skip(2), others.skip(3)
        assert batches.get_state() == others.get_state()
        assert batches.stats().wait_seconds > 0
        assert ids(batches) == expected[3:]


def test_after_an_error_in_map_the_same_batch_comes_again():
    errors = [StopIteration(), KeyError("x")]

    def fragile(batch):
        if errors:
            raise errors.pop()
        return batch["id"]

    with iter(loader_of().map(fragile)) as batches:
        with pytest.raises(KeyError):
            next(batches)
        with pytest.raises(js.Error, match="StopIteration"):
            next(batches)
        assert ids(batches) == ids(batch["id"] for batch in loader_of())


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [js.Loader.map, grain.IterDataset.map], ids=["ours", "as 0.2.0 saved it"])
def test_a_mapped_loaders_checkpoint_restores_on_other_hosts(tmp_path, wrap):
    def only_ids(batch):
        return batch["id"]

    batches = iter(wrap(loader_of(sharding=host(0, 2)), only_ids))
    next(batches)
    v1.save_checkpointables(tmp_path / "saved", {"data": batches})
    batches.close()
    for file in tmp_path.glob("saved/data/process_0-of-1.json"):
        file.rename(file.with_name("process_0-of-2.json"))
    with iter(loader_of().map(only_ids)) as batches:
        v1.load_checkpointables(tmp_path / "saved", {"data": batches})
        assert next(batches).tolist() == loader_of().records(1).tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrap",
    [
        lambda loader: grain.experimental.ThreadPrefetchIterDataset(loader, prefetch_buffer_size=5),
        lambda loader: grain.experimental.device_put(loader, jax.devices()[0]),
        lambda loader: loader.map_with_index(lambda _, batch: batch),
    ],
    ids=["threads", "device_put", "map_with_index"],
)
def test_grains_own_wrappers_resume_at_the_batch_that_comes_next(tmp_path, wrap):
    before, after = iter(wrap(loader_of())), iter(wrap(loader_of()))
    next(before), next(before)
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(0, args=ocp.args.Composite(data=js.checkpoint.Save(before)))
        manager.wait_until_finished()
        manager.restore(0, args=ocp.args.Composite(data=js.checkpoint.Restore(after)))
    assert ids(batch["id"] for batch in after) == ids(batch["id"] for batch in loader_of())[2:]
    before.close(), after.close()


def test_grains_workers_and_elastic_iterator_point_to_processes():
    loader = loader_of()
    with pytest.raises(js.Error, match="processes="):
        loader.map(dict).mp_prefetch(grain.MultiprocessingOptions(num_workers=2))
    with pytest.raises(js.Error, match="processes="):
        grain.experimental.ElasticIterator(loader.filter(bool), 4, host(0, 2))
    assert loader.mp_prefetch(grain.MultiprocessingOptions(num_workers=0)) is loader


def described(tree):
    return jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype, getattr(leaf, "sharding", None)), tree)


def on_devices():
    return NamedSharding(jax.sharding.Mesh(np.array(jax.devices()[:2]), ("data",)), P("data"))


RECORDS = [{"x": np.full(3, n, np.float64), "y": n, "pair": {"a": np.ones(2)}, "name": str(n)} for n in range(10)]


@pytest.mark.slow
@pytest.mark.parametrize("sharding", [lambda: None, lambda: host(1, 2), on_devices], ids=["none", "host", "devices"])
@pytest.mark.parametrize(
    "options",
    [{}, {"epochs": None, "id_field": "id"}, {"batch_transforms": [lambda rows: {"z": rows["x"][:, :2]}]}],
    ids=["plain", "ids", "batch_transforms"],
)
def test_the_element_spec_is_that_of_the_batches(sharding, options):
    loader = js.Loader(RECORDS, batch_size=4, sharding=sharding(), **options)
    assert described(loader.element_spec) == described(loader.read(2))
    assert described(grain.experimental.get_element_spec(loader)) == described(loader.read(2))
    mapped = loader.map(lambda batch: (next(iter(batch.values())).sum(),))
    assert described(mapped.element_spec) == described(mapped.read(2))


@pytest.mark.slow
@pytest.mark.parametrize("sharding", [lambda: None, on_devices], ids=["none", "devices"])
def test_a_step_that_was_compiled_from_the_spec_takes_every_batch(sharding):
    loader = js.Loader(js.ArraySource({"id": np.arange(50, dtype=np.int32)}), batch_size=4, sharding=sharding())
    step = jax.jit(lambda batch: (batch["id"] * batch["__mask__"]).sum()).lower(loader.element_spec).compile()
    assert sum(map(step, loader)) == sum(range(50))


def test_buckets_have_a_spec_for_each_length():
    source = [{"tokens": np.ones(n, np.int32)} for n in (1, 2, 7, 8)]
    loader = js.Loader(source, batch_size=2, buckets=js.Buckets("tokens", [4, 8]))
    assert {key: spec["tokens"].shape for key, spec in loader.element_spec.items()} == {4: (2, 4), 8: (2, 8)}
    assert grain.experimental.get_element_spec(loader)["tokens"].shape == (2, None)
