"""`IndexSampler` in a real grain.DataLoader."""

import itertools

import grain
import numpy as np
import pytest

import jaxshard as js
from jaxshard.shuffle import Buffer, Global, Sliding, Stratified
from support import host, numbers, write_parquet


def data_loader(source, sampler, shard=(0, 1), workers=0):
    options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    return grain.DataLoader(
        data_source=source, sampler=sampler, shard_options=host(*shard), worker_count=workers, read_options=options
    )


@pytest.mark.parametrize("schedule", [Global(), Stratified(4), Sliding(20), Buffer(9, 2)], ids=repr)
def test_shards_take_the_schedules_positions_in_turn(tmp_path, schedule):
    source = js.open(write_parquet(tmp_path, [90]))
    sampler = js.IndexSampler(source, shuffle=schedule, seed=4, num_epochs=2)
    expected = schedule.order(source.block_sizes, 4)(np.arange(180))
    for index in range(3):
        assert [record["id"] for record in data_loader(source, sampler, (index, 3))] == expected[index::3].tolist()


@pytest.mark.filterwarnings("ignore")  # Grain's workers leave pipes and shared memory to the garbage collector.
def test_workers_and_grains_checkpoints(tmp_path):
    source = js.open(write_parquet(tmp_path, [60]), fields=["id"])

    def run(seed=0, workers=2):
        return iter(
            data_loader(source, js.IndexSampler(source, shuffle=True, seed=seed, num_epochs=1), workers=workers)
        )

    records = run()
    first, state, rest = list(itertools.islice(records, 25)), records.get_state(), list(records)
    assert sorted(record["id"] for record in first + rest) == list(range(60))
    resumed = run()
    resumed.set_state(state)
    assert list(resumed) == rest
    with pytest.raises(ValueError, match="Sampler in checkpoint does not match"):
        run(seed=1).set_state(state)


def test_each_record_has_a_generator_of_its_own():
    samplers = [js.IndexSampler(numbers(5), shuffle=True, seed=seed, num_epochs=2) for seed in (0, 1)]
    assert len({sampler[n].rng.random() for sampler in samplers * 2 for n in range(10)}) == 20
    with pytest.raises(IndexError):
        samplers[0][10]
