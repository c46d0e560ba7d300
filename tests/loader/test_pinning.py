"""A restore takes from the state what the program left to a default, and refuses what it set otherwise."""

import concurrent.futures
import json
import pickle

import grain
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxshard as js
from jaxshard._common import migrations
from jaxshard._common.choices import choose, remakeable
from jaxshard._common.columns import Spec
from jaxshard._views.source import Source
from jaxshard._views.view import Costs, Stored, even_blocks
from jaxshard.shuffle import Block, Buffer, Global, Sequential, Sliding, Stratified
from support import assert_same, column, job, state_after, take


class Numbers(Stored):
    """It claims to be large, so that `shuffle=True` gives it lanes."""

    label = identity = "Numbers"
    data_bytes = 4 << 30

    def __init__(self, first, block):
        super().__init__(even_blocks(2000, block), Costs(), reads_blocks=False)
        self.specs = {"id": Spec(np.dtype(np.int64))}
        self._first = first

    def read_records(self, ids):
        return {"id": self._first + ids}


class Cut(Source):
    default = 50

    @remakeable
    def __init__(self, first=0, block=None):
        super().__init__(Numbers(first, choose("block", block, lambda: Cut.default)))


class Doubled(Cut):
    def __init__(self):
        super().__init__()
        self.factor = 2

    def __getitem__(self, record):
        return {"id": self.factor * super().__getitem__(record)["id"]}


@pytest.fixture(autouse=True)
def _a_choice(monkeypatch):
    monkeypatch.setitem(migrations.CHOICES_BEFORE_3, "block", 100)


PROGRAMS = {
    "plain": Cut,
    "subclass": Doubled,
    "select": lambda: Cut().select(n for n in range(2000) if n % 3),
    "split and map": lambda: Cut().split({"a": 0.5, "b": 0.5})["b"].map(dict, version=1),
    "filter": lambda: Cut().filter(lambda record: record["id"] % 3, version=1),
    "filters of a loop": lambda: js.Mixture(
        {str(n): Cut().filter(lambda record: record["id"] % 3 == n, version=n) for n in range(2)}  # noqa: B023
    ),
    "weighted": lambda: Cut().weighted(np.arange(2000) % 3),
    "join": lambda: (
        Cut(block=20).map(dict).join(Cut().map(lambda record: {"key": record["id"]}), on="id", other_on="key")
    ),
    "packed": lambda: js.Packed(Cut().map(lambda record: {"t": [record["id"]] * 2}), "t", length=7),
    "mixture": lambda: js.Mixture({"a": Cut(), "b": Cut(5000).select(range(900))}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_run_goes_on_in_its_order_after_a_default_has_moved(monkeypatch, name):
    options = {"batch_size": 12, "shuffle": True, "seed": 3}
    loader = js.Loader(PROGRAMS[name](), **options)
    expected = take(loader, 9)
    state = json.loads(json.dumps(state_after(loader, 4)))

    monkeypatch.setattr(Cut, "default", 30)
    monkeypatch.setattr("jaxshard._loader.job.pick", lambda *_: Stratified(2))
    loader = js.Loader(PROGRAMS[name](), **options)
    fresh = state_after(loader, 0)
    assert fresh != state_after(loader, 0, state) | {"position": 0}
    assert_same(job(PROGRAMS[name](), 3, 5, state, **options), expected[4:])
    assert_same([loader.read(1, state=state)], [expected[5]])
    assert_same(take(loader, 3, state_after(loader, 2, state)), expected[6:])
    with iter(loader) as batches:  # And back to today's defaults.
        batches.set_state(state)
        batches.set_state(fresh)
        assert_same([next(batches)], take(loader, 1))


@pytest.mark.parametrize("version", [1, 2])
def test_an_older_state_has_the_defaults_of_its_day(version):
    old = js.Loader(Cut(block=100), batch_size=10, shuffle=Stratified(8))
    state = state_after(old, 3) | {"version": version}
    assert "choices" not in state
    assert_same(take(js.Loader(Cut(), batch_size=10, shuffle=True), 5, state), take(old, 8)[3:])


def test_a_mixture_keeps_its_layout_unless_the_program_gives_another():
    def loader(**options):
        return js.Loader(
            js.Mixture({"a": Cut(), "b": Cut(5000)}, {"a": 1, "b": 2}, **options), batch_size=9, shuffle=True
        )

    state = state_after(loader(layout="spread"), 3)
    assert state_after(loader(), 0)["mixture"]["layout"] == "by_source"
    assert_same(take(loader(), 4, state), take(loader(layout="spread"), 7)[3:])
    assert state_after(loader(layout="by_source"), 0, state)["mixture"]["layout"] == "by_source"


def test_a_single_sources_choices_follow_it_into_a_mixture():
    old = js.Loader(Cut(block=70), batch_size=10, shuffle=Stratified(8))
    mixture = js.Mixture({"old": Cut(), "new": Cut(5000).select(range(500))}, "remaining")
    rest = column(take(js.Loader(mixture, batch_size=10, shuffle=True), state=state_after(old, 3)))
    assert sorted(column(take(old, 3)) + rest) == [*range(2000), *range(5000, 5500)]


@pytest.mark.parametrize(
    "schedule", [Global(), Stratified(4), Stratified(4, True), Block(200, 2, True), Sliding(300), Buffer(200, 2, False)]
)
def test_shuffle_true_takes_any_built_in_shuffle(schedule):
    named = js.Loader(Cut(), batch_size=10, shuffle=schedule)
    assert_same(take(js.Loader(Cut(), batch_size=10, shuffle=True), 3, state_after(named, 2)), take(named, 5)[2:])


def test_what_the_program_sets_otherwise_is_refused():
    state = state_after(js.Loader(Cut(block=70), batch_size=10, shuffle=Stratified(4)), 1)
    for source, shuffle, changes, message in [
        (Cut(block=50), True, {}, "other data"),
        (pickle.loads(pickle.dumps(Cut())), True, {}, "other data"),
        (Cut(), Stratified(8), {}, "another schedule"),
        (Cut(), False, {}, "another schedule"),
        (Cut(), True, {"schedule": repr(Sequential())}, "another schedule"),
        (Cut(), True, {"schedule": "Stratified(lanes=3)"}, "another schedule"),
        (Cut(), True, {"schedule": "Mine()"}, "another schedule"),
        (Cut(), True, {"choices": {"colour": [1]}}, "newer jaxshard"),
        (Cut(), True, {"choices": {"block": 70}}, "damaged"),
    ]:
        with pytest.raises(js.Error, match=message):
            take(js.Loader(source, batch_size=10, shuffle=shuffle), 1, state | changes)


def test_a_pickled_source_still_tells_its_choices():
    source = Cut().select(range(100))
    states = [state_after(js.Loader(each, batch_size=4), 1) for each in (source, pickle.loads(pickle.dumps(source)))]
    assert states[0] == states[1] and states[0]["choices"] == {"block": [50]}


@pytest.mark.slow
@pytest.mark.usefixtures("warm_workers")
def test_workers_read_the_source_as_it_was_made_again():
    old = js.Loader(Cut(block=70), batch_size=10, shuffle=Stratified(4))
    new = js.Loader(Cut(), batch_size=10, shuffle=True, processes=2)
    assert_same(take(new, 3, state_after(old, 2)), take(old, 5)[2:])


class Head:
    def __init__(self, source):
        self.parts = {"only": source}

    def __len__(self):
        return 100

    def __getitem__(self, record):
        return self.parts["only"][record]


def chats(**options):
    masked = {"t": [[n] * (5 + n % 3) for n in range(600)], "loss_mask": [[1] * (5 + n % 3) for n in range(600)]}
    return js.Packed(js.ArraySource(masked), "t", length=8, aligned=["loss_mask"], **options)


CANNOT_FOLLOW = {
    "wrapper": Head,
    "Grain's slice": lambda rows: grain.MapDataset.source(rows)[:100],
    "opened wrapper": lambda rows: js.open(Head(rows)).select(range(50)),
    "wrapper in a mixture": lambda rows: js.Mixture({"a": Head(rows), "b": Head(rows)}),
    "weights from the length": lambda rows: js.Mixture({"a": rows, "b": rows}, weights={"a": len(rows), "b": 50}),
    "ids from the length": lambda rows: rows.select(range(len(rows) - 5)),
    "pickled": lambda rows: pickle.loads(pickle.dumps(rows)),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxshard._common.errors.Advice")
@pytest.mark.parametrize("name", CANNOT_FOLLOW)
def test_a_program_that_cannot_follow_is_told_the_old_settings(name):
    old = js.Loader(CANNOT_FOLLOW[name](chats(mode="concat", overflow="split")), batch_size=4, shuffle=True)
    state = state_after(old, 3)
    with pytest.raises(js.Error, match="ass mode='concat', overflow='split' where you make"):
        take(js.Loader(CANNOT_FOLLOW[name](chats()), batch_size=4, shuffle=True), 1, state)
    assert_same(take(old, 2, state), take(old, 5)[3:])


def test_a_wrapper_goes_on_where_only_the_blocks_inside_it_have_moved(monkeypatch):
    loader = js.Loader(Head(Cut()), batch_size=4, shuffle=True)
    state = state_after(loader, 3)
    monkeypatch.setattr(Cut, "default", 30)
    assert_same(take(js.Loader(Head(Cut()), batch_size=4, shuffle=True), 2, state), take(loader, 5)[3:])


@pytest.mark.filterwarnings("ignore::jaxshard._common.errors.Advice")
def test_ids_are_given_only_where_they_name_the_same_rows(monkeypatch):
    state = state_after(js.Loader(chats(mode="concat", overflow="split"), batch_size=4), 3)
    with pytest.raises(js.Error, match=r"would name other records of `loader\.source`\. Pass mode='concat'"):
        js.Loader(chats(), batch_size=4).records(0, state=state)
    loader = js.Loader(Cut(), batch_size=4, shuffle=True)
    state = state_after(loader, 3)
    monkeypatch.setattr(Cut, "default", 30)
    assert (js.Loader(Cut(), batch_size=4, shuffle=True).records(0, state=state) == loader.records(3)).all()


def test_a_restore_does_without_an_executor_that_is_closed(tmp_path):
    pq.write_table(pa.table({"t": [[n] * 3 for n in range(60)], "loss_mask": [[1] * 3] * 60}), tmp_path / "a.parquet")

    def loader(indexes, **options):
        with concurrent.futures.ThreadPoolExecutor(1) as executor:
            rows = js.open(tmp_path / "a.parquet", executor=executor, index_dir=tmp_path / indexes)
            return js.Loader(js.Packed(rows, "t", length=6, aligned=["loss_mask"], **options), batch_size=2)

    old = loader("old", mode="concat", overflow="split")
    assert_same(take(loader("new"), 2, state_after(old, 3)), take(old, 5)[3:])
