"""New weights and new names during a run, and the ids that trace its rows."""

import json
import random
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxshard as js
from jaxshard._common.errors import Advice
from jaxshard.shuffle import Stratified
from support import Noise, assert_same, column, job, numbers, state_after, take, write_parquet

SOURCES = {"a": numbers(100), "b": numbers(53, 1000), "c": numbers(31, 2000)}
EVEN = {"a": 1, "b": 1, "c": 1}


def endless(mixture, **options):
    return js.Loader(mixture, **{"batch_size": 12, "shuffle": Stratified(2), "epochs": None} | options)


def stored(state):
    return json.loads(json.dumps(state))


def counts(batches):
    return np.bincount(np.array(column(batches)) // 1000, minlength=3)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_new_weights_hold_at_once_repeat_nothing_and_outlast_any_restore(seed):
    rng = random.Random(seed)
    weights = rng.choice([None, EVEN, {"a": 1, "b": 0, "c": 0}])
    mixture = js.Mixture(SOURCES, weights, layout=["spread", "by_source"][seed % 2])
    seen = []
    with iter(endless(mixture)) as batches:
        for _ in range(5):
            new = {name: rng.choice([0, 1, 3, rng.random()]) for name in "bc"} | {"a": 1}
            batches.reweight(new)
            states, stage = [], []
            for _ in range(4):
                states.append(stored(batches.get_state()))
                stage.append(next(batches))
            assert np.abs(counts(stage) - [48 * new[name] / sum(new.values()) for name in "abc"]).max() <= 4
            cut = rng.randrange(4)
            options = {"batch_size": 12, "shuffle": Stratified(2), "epochs": None}
            assert_same(job(mixture, rng.choice([2, 3]), 4 - cut, states[cut], **options), stage[cut:])
            seen += column(stage)
    for number, source in enumerate(SOURCES.values()):
        times = np.bincount([each % 1000 for each in seen if each // 1000 == number], minlength=len(source))
        assert times.max() - times.min() <= 1


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["spread", "by_source"])
def test_a_rare_source_keeps_its_share_when_the_weights_change_at_every_step(layout):
    rng = random.Random(0)
    with iter(endless(js.Mixture(SOURCES, layout=layout), batch_size=10, threads=1)) as batches:
        for _ in range(400):
            batches.reweight({"a": rng.uniform(40, 58), "b": 49, "c": 2})
            batches.skip(1)
        assert 55 <= batches.stats().source_records["c"] <= 105  # Of 4,000.


def test_weights_that_the_program_changes_win_and_so_does_a_curriculums_next_phase():
    staged = js.Mixture(SOURCES, {0: EVEN, 36: {"a": 0, "b": 0, "c": 1}})
    with iter(endless(staged)) as batches:
        next(batches)
        batches.reweight({"a": jnp.float32(0), "b": np.float32(2), "c": 0})
        state = batches.get_state()
        assert [counts([next(batches)]).tolist() for _ in range(3)] == [[0, 12, 0], [0, 12, 0], [0, 0, 12]]
        assert "reweights" not in batches.get_state()["mixture"]
    assert counts(take(endless(staged), 3, state)).tolist() == [0, 24, 12]
    assert counts(take(endless(js.Mixture(SOURCES, {"a": 1, "b": 0, "c": 0})), 1, state)).tolist() == [12, 0, 0]


def test_a_source_that_joins_in_the_last_step_gives_its_first_records():
    mixture = js.Mixture(SOURCES, {"a": 1, "b": 0, "c": 0}, length=26, layout="by_source")
    with iter(endless(mixture, epochs=1, shuffle=False, transforms=[Noise()])) as batches:
        batches.skip(2)
        batches.reweight({"a": 0, "b": 1, "c": 0})
        last = next(batches)
    assert sorted(last["id"][last["__mask__"]]) == [1000, 1001]


@pytest.mark.slow
def test_with_buckets_new_weights_begin_where_the_window_ends():
    sources = {name: [{"id": 1000 * n + i, "t": [1] * (1 + i % 8)} for i in range(200)] for n, name in enumerate("ab")}
    loader = endless(js.Mixture(sources), batch_size=4, buckets=js.Buckets("t", [4, 8], window=16))
    with iter(loader) as batches:
        seen = [next(batches)]
        batches.reweight({"a": 1, "b": 0})
        seen += [next(batches) for _ in range(4)]
        batches.reweight({"a": 0, "b": 1})
        states = []
        for _ in range(7):
            states.append(stored(batches.get_state()))
            seen.append(next(batches))
    assert [counts(seen[at : at + 4])[:2].tolist() for at in (0, 4, 8)] == [[8, 8], [16, 0], [0, 16]]
    assert len(set(column(seen))) == 48
    for cut, state in enumerate(states, 5):
        assert_same(take(loader, 12 - cut, state), seen[cut:])


def test_new_weights_do_not_read_the_open_blocks_again(tmp_path):
    sources = {name: js.open(write_parquet(tmp_path / name, [400], group=100)) for name in "ab"}
    with iter(endless(js.Mixture(sources), shuffle=Stratified(4), batch_size=16)) as batches:
        for step in range(10):
            next(batches)
            batches.reweight({"a": 1 + step, "b": 5})
        assert batches.stats().blocks_read < 2 * 8  # It would be 80.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "weights", "message"),
    [
        (SOURCES["a"], EVEN, "single source"),
        (js.Mixture(SOURCES, "remaining"), EVEN, "remaining"),
        (js.Mixture(SOURCES), {"a": 1}, "has no weight"),
        (js.Mixture(SOURCES), EVEN | {"a": float("nan")}, "finite number"),
        (js.Mixture(SOURCES), {0: EVEN}, "by source name"),
        (js.Mixture(SOURCES), [1, 1, 1], "by source name"),
    ],
)
def test_weights_that_are_refused_change_nothing(source, weights, message):
    with iter(endless(source)) as batches:
        with pytest.raises(js.Error, match=message):
            batches.reweight(weights)
        assert_same([next(batches)], take(endless(source), 1))


@pytest.mark.slow
@pytest.mark.parametrize("weights", [None, "remaining", {"a": 5, "b": 2, "c": 1}])
def test_renamed_sources_go_on_with_the_very_same_batches(weights):
    def named(names):
        by_name = {names.get(name, name): each for name, each in weights.items()} if type(weights) is dict else weights
        sources = {names.get(name, name): source for name, source in SOURCES.items()}
        return endless(js.Mixture(sources, by_name), epochs=2, transforms=[Noise()], id_field="record")

    expected = take(named({}))
    state = state_after(named({}), 3)
    for done, names in enumerate([{"a": "z"}, {"a": "z"}, {"a": "y", "c": "0"}, {}], 3):
        assert_same(take(named(names), state=state), expected[done:])
        state = stored(state_after(named(names), 1, state))
    assert state == state_after(named({}), 7)


def test_a_new_name_in_restart_reads_the_same_data_afresh_but_only_once():
    state = state_after(endless(js.Mixture({"a": SOURCES["a"]})), 2)
    with iter(endless(js.Mixture({"again": SOURCES["a"]}))) as batches:
        batches.set_state(state, restart=["again"])
        assert batches.stats().source_records == {"again": 0}
        next(batches)
        batches.set_state(batches.get_state(), restart=["again"])
        assert batches.stats().source_records == {"again": 12}


def test_a_source_goes_on_under_a_new_name_while_other_data_takes_its_old_one():
    before = endless(js.Mixture({"latest": SOURCES["a"]}))
    after = endless(js.Mixture({"older": SOURCES["a"], "latest": SOURCES["b"]}, {"older": 1, "latest": 1}))
    state, seen = state_after(before, 2), column(take(before, 2))
    for _ in range(2):  # The script is run again as it is.
        with iter(after) as batches:
            batches.set_state(state, restart=["latest"])
            seen += column([next(batches) for _ in range(4)])
            state = stored(batches.get_state())
    assert len(set(seen)) == len(seen) == 120


def test_a_new_source_that_is_known_only_by_its_length_is_not_taken_for_an_old_one():
    state = state_after(endless(js.Mixture({"old": [{"id": n} for n in range(50)]})), 2)
    with iter(endless(js.Mixture({"new": [{"id": -n} for n in range(50)]}))) as batches:
        with pytest.raises(js.Error, match="no fingerprint"):
            batches.set_state(state)
        batches.set_state(state, restart=["new"])
        assert batches.stats().source_records == {"new": 0}


def test_two_new_names_for_one_source_are_refused():
    state = state_after(endless(js.Mixture({"a": SOURCES["a"]})), 2)
    with pytest.raises(js.Error, match="which was which"):
        take(endless(js.Mixture({"x": SOURCES["a"], "y": SOURCES["a"]})), 1, state)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"transforms": [dict]}, {"processes": 2}], ids=["columns", "rows", "workers"])
def test_the_id_field_names_each_rows_record_after_a_skip_and_new_weights(options):
    mixture = js.Mixture(SOURCES)
    stored_ids = np.array([mixture[record]["id"] for record in range(len(mixture))])
    sharding = {"id": NamedSharding(jax.sharding.Mesh(np.array(jax.devices()[:2]), ("data",)), P("data"))}
    with iter(endless(mixture, epochs=1, id_field="record", sharding=sharding, **options)) as batches:
        batches.skip(9)
        batches.reweight({"a": 1, "b": 2, "c": 5})
        rest = list(batches)
    records, real = column(rest, "record"), np.concatenate([batch["__mask__"] for batch in rest])
    assert rest[0]["record"].dtype == np.int32
    assert stored_ids[records].tolist() == column(rest)
    assert np.concatenate([batch["record"] for batch in rest])[~real].tolist() == [-1] * 8


class Huge:
    def __len__(self):
        return 2**40

    def __getitem__(self, record):
        return {"text": str(record)}


def test_ids_past_32_bits_come_in_two_columns():
    device = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    batch = js.Loader(Huge(), batch_size=4, id_field="id", sharding=device).read(2**37 + 2**29)
    assert np.asarray(batch["id"]).view(np.int64)[:, 0].tolist() == list(map(int, batch["text"]))


def test_an_id_field_must_be_new():
    with pytest.raises(js.Error, match="already a field"):
        js.Loader(numbers(4), batch_size=2, id_field="id")
    with pytest.raises(js.Error, match="already a field"):
        js.Loader(numbers(4), batch_size=2, id_field="x", batch_transforms=[lambda rows: {"x": rows["id"]}]).read(0)


def test_counting_steps_from_zero_warns_once_the_run_has_left_them():
    loader = endless(js.Mixture(SOURCES))
    with iter(loader) as batches, warnings.catch_warnings(action="error"):
        batches.set_state(state_after(loader, 3))
        loader.records(3)
        batches.skip(1)
        loader.records(0, state=batches.get_state())
        with pytest.warns(Advice, match="id_field="):
            loader.records(3)
    other = endless(js.Mixture(SOURCES, EVEN))
    take(other, 1, state_after(loader, 3))
    with pytest.warns(Advice, match="id_field="):
        other.read(3)


def test_epochs_of_a_weighted_mixture_are_told_in_passes():
    sources = {"big": numbers(900), "small": numbers(10)}
    with pytest.warns(
        Advice, match=r"epochs=1 ends after 910 records, which is 81.9 passes over 'small', 10.1% of 'big'"
    ):
        js.Loader(js.Mixture(sources, {"big": 1, "small": 9}), batch_size=10)
    sources["big"] = numbers(20_000)
    with pytest.warns(Advice, match="1,000 passes over 'small', 50% of 'big'"):
        js.Loader(js.Mixture(sources, {"big": 1, "small": 1}), batch_size=10)
    with pytest.warns(Advice, match="3 passes over 'small', 99.9% of 'big'"):
        js.Loader(js.Mixture(sources, {"big": 666, "small": 1}), batch_size=10)
    sources["big"] = numbers(900)
    with warnings.catch_warnings(action="error"):
        js.Loader(js.Mixture(sources, {"big": 1, "small": 9}, length=910), batch_size=10)
        js.Loader(js.Mixture(sources, {"big": 1, "small": 9}), batch_size=10, epochs=None)
        js.Loader(js.Mixture(sources, {"big": 90, "small": 1}), batch_size=10)
