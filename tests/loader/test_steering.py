"""Skipping, adding data, restarting a source and a ramp: no record repeats, and none is lost."""

import dataclasses
import json
import random
import re
import shutil
from collections.abc import Callable

import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxshard as js
from jaxshard._views.mixture import sources_of
from jaxshard.shuffle import Block, Global, Sequential, Stratified, _keyed
from support import ROOT, assert_same, column, host, job, numbers, state_after, take, write_parquet

OLD, NEW, OTHER = numbers(100), numbers(53, 1000), numbers(31, 2000)
STAGED = {0: {"old": 5, "new": 1}, 30: {"old": 0, "new": 1}, 71: {"old": 2, "new": 3}}


def restored(loader, state, **options):
    """The state just after a restore, as it comes back from a file."""
    with iter(loader) as batches:
        batches.set_state(state, **options)
        return json.loads(json.dumps(batches.get_state()))


def remaining(sources, **options):
    return js.Loader(js.Mixture(sources, "remaining"), **{"batch_size": 10, "shuffle": True} | options)


@pytest.mark.slow
@pytest.mark.parametrize("remainder", ["pad", "drop"])
@pytest.mark.parametrize("kind", ["single", "curriculum", "by_source", "restored"])
def test_skipping_equals_calling_next(kind, remainder):
    sources = {"old": OLD, "new": NEW}
    source = {
        "single": OLD,
        "curriculum": js.Mixture(sources, STAGED),
        "by_source": js.Mixture(sources, STAGED, layout="by_source"),
        "restored": js.Mixture(sources, "remaining"),
    }[kind]
    options = {"shuffle": Stratified(2), "remainder": remainder, "threads": 1}
    start = state_after(js.Loader(OLD, batch_size=7, epochs=2, **options), 16) if kind == "restored" else None
    loader = js.Loader(source, batch_size=24, epochs=3 if start else 1, **options)
    expected = take(loader, state=start)
    for steps in [0, 2, len(expected) - 2, len(expected) - 1, 10**18]:
        with iter(loader) as batches:
            if start:
                batches.set_state(start)
            next(batches)
            batches.skip(steps)
            assert batches.get_state() == state_after(loader, min(1 + steps, len(expected)), start)
            assert_same(list(batches), expected[1 + steps :])


def test_skipping_reads_nothing(tmp_path):
    source = js.open(write_parquet(tmp_path, [100]))
    with iter(js.Loader(source, batch_size=10, epochs=None)) as batches:
        batches.skip(10**15 + 3)
        assert batches.stats().blocks_read == 0
        for steps, words in [(-1, "at least 0"), (1.0, "whole number"), (2**62, "last position")]:
            with pytest.raises(js.Error, match=words):
                batches.skip(steps)
        assert next(batches)["id"].tolist() == list(range(30, 40))
    with pytest.raises(js.Error, match="closed"):
        batches.skip(1)


@pytest.mark.parametrize("shuffle", [False, True, Stratified(4), Block(16, 2)])
def test_a_single_source_carries_on_in_its_own_order_inside_a_mixture(shuffle):
    options = {"batch_size": 1, "shuffle": shuffle, "seed": 5, "epochs": None}
    alone = js.Loader(OLD, **options)
    state, ids = state_after(alone, 37), column(take(alone, 37))
    for weights in [{"any": 3, "new": 1}, {"new": 1}, {"any": 1}, {"any": 1, "new": 1}]:
        sources = {name: {"any": OLD, "new": NEW}[name] for name in weights}
        loader = js.Loader(js.Mixture(sources, weights), **options)
        ids += column(take(loader, 40, state))
        state = json.loads(json.dumps(state_after(loader, 40, state)))
    assert [n for n in ids if n < 1000] == column(take(alone, 37 + 30 + 40 + 20))


@pytest.mark.slow
@pytest.mark.usefixtures("warm_workers")
def test_workers_carry_on_in_that_order_too_and_skip():
    state = state_after(js.Loader(OLD, batch_size=10, shuffle=True), 6)
    sources = {"old": OLD, "new": NEW}
    expected = take(remaining(sources), state=state)
    with iter(remaining(sources, processes=1)) as batches:
        batches.set_state(state)
        first = next(batches)
        batches.skip(3)
        assert_same([first, *batches], [expected[0], *expected[4:]])


def test_the_same_data_under_two_names_needs_restart():
    first = js.Loader(OLD, batch_size=10, shuffle=True)
    state = state_after(first, 6)
    twice = remaining({"a": OLD, "b": OLD})
    for restart in ([], ["a", "b"]):
        with pytest.raises(js.Error, match=r"\['a', 'b'\] all look like its data.*restart=\['b'\]"):
            restored(twice, state, restart=restart)
    state = restored(twice, state, restart=["a"])
    records = np.concatenate([twice.records(step, state=state) for step in range(14)])
    assert sorted(records) == sorted([*range(100), *(100 + n for n in column(take(first)[6:]))])


def test_a_source_that_gained_files_is_refused_with_a_recipe_that_works(tmp_path):
    files = sorted(write_parquet(tmp_path, [40, 60, 35]).iterdir())
    first = js.Loader(js.open(files[:2]), batch_size=10, shuffle=Stratified(2))
    state = state_after(first, 7)
    with pytest.raises(js.Error, match=r"other data.*100 records.*135.*gained files") as caught:
        restored(js.Loader(js.open(files), batch_size=10, shuffle=Stratified(2)), state)
    recipe = re.search(r"js\.Mixture\(.*\)", str(caught.value))[0]
    mixture = eval(recipe, {"js": js, "old_files": js.open(files[:2]), "new_files": js.open(files[2:])})
    rest = job(mixture, 3, None, state, batch_size=6, shuffle=Stratified(2))
    assert sorted(column(take(first, 7)) + column(rest)) == list(range(135))


@pytest.mark.parametrize(
    ("given", "epochs", "old_times", "new_times"),
    [(0, 2, 2, 2), (60, 1, 1, 1), (100, 1, 1, 1), (100, 2, 2, 2), (160, 3, 3, 2), (260, 1, 3, 1)],
)
def test_where_a_run_with_remaining_weights_ends(given, epochs, old_times, new_times):
    first = js.Loader(OLD, batch_size=10, shuffle=True, epochs=None)
    state = state_after(first, given // 10)
    loader = remaining({"old": OLD, "new": NEW}, epochs=epochs)
    rest = column(take(loader, state=state))
    expected = [*range(100)] * old_times + [*range(1000, 1053)] * new_times
    assert sorted(column(take(first, given // 10)) + rest) == sorted(expected)
    assert js.analysis.consumption(loader, state=state).position == len(expected)
    assert len(loader) == len(take(loader)) == -(-153 * epochs // 10)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["spread", "by_source"])
def test_remaining_weights_survive_a_restore_at_every_step(layout, caplog):
    start = state_after(js.Loader(OLD, batch_size=10, shuffle=Stratified(4), epochs=2), 13)
    mixture = js.Mixture({"old": OLD, "new": NEW, "other": OTHER}, "remaining", layout=layout)
    options = {"batch_size": 24, "shuffle": Stratified(4), "epochs": 4, "threads": 1}
    loader = js.Loader(mixture, **options)
    expected, state = take(loader, state=start), restored(loader, start)
    caplog.clear()
    for step, batch in enumerate(expected):
        assert_same(job(mixture, 1 + step % 3, 1, state, **options), [batch])
        state = json.loads(json.dumps(state_after(loader, 1, state)))
    assert take(loader, state=state) == []
    assert not caplog.records


def test_remaining_weights_are_the_sizes_until_something_changes():
    sources = {"old": OLD, "new": NEW}
    by_size = js.Loader(js.Mixture(sources), batch_size=10, shuffle=True, epochs=2)
    loader = remaining(sources, epochs=2)
    state = state_after(by_size, 4)
    assert_same(take(loader, state=state), take(by_size)[4:])
    assert state_after(loader, 3, state) == state_after(loader, 7) == state_after(by_size, 7)


def test_a_small_source_that_has_not_begun_the_present_epoch_is_not_left_out():
    sources = {"old": OLD, "tiny": numbers(1, 3000)}
    state = state_after(remaining(sources, batch_size=103, epochs=2), 1)
    assert state["mixture"]["sources"]["tiny"]["cursor"] == 1
    given = js.analysis.consumption(remaining(sources | {"new": NEW}, epochs=2), state=state).records
    assert given == {"old": 200, "tiny": 2, "new": 53}


def test_remaining_weights_are_exact_for_large_sources():
    sizes = {"a": 10**10 + 39, "b": 7 * 10**8 + 1, "c": 3}
    with iter(js.Loader(range(sizes["a"]), batch_size=1000, shuffle=True)) as batches:
        batches.skip(1_234_567)
        state = batches.get_state()
    for layout in ("spread", "by_source"):
        mixture = js.Mixture({name: range(size) for name, size in sizes.items()}, "remaining", layout=layout)
        loader = js.Loader(mixture, batch_size=1000, shuffle=True)
        assert js.analysis.consumption(loader, state=state).records == sizes


@dataclasses.dataclass
class Modelled:
    """A source, with the order that it has on its own."""

    source: js.ArraySource
    order: Callable
    given: int = 0


class Model:
    """What a run should give, kept by counting records one at a time."""

    def __init__(self, generator):
        self.generator = generator
        self.seed = generator.randrange(2**64)
        self.schedule = generator.choice([Sequential(), Global(), Stratified(2), Block(8, 3)])
        self.sources = {}
        self.made = 0
        self.owed = None  # By source, the records left of the present epoch, while the sources keep in step.
        self.epoch = 1

    def new_data(self, name, seed=None):
        self.made += 1
        source = numbers(self.generator.choice([1, 2, 13, 37, 41]), 1000 * self.made)
        seed = _keyed.key("source", self.seed, name) if seed is None else seed
        self.sources[name] = Modelled(source, self.schedule.order(source.block_sizes, seed))
        if self.owed:
            self.owed.pop(name, None)

    def weigh_by_remaining(self, names):
        if self.owed is None:
            self.owed, self.epoch = {}, 1
        for name in set(names) - set(self.owed):
            size, given = len(self.sources[name].source), self.sources[name].given
            self.owed[name] = -given % size if given else size
        self.owed = {name: self.owed[name] for name in names}

    def check(self, names, ids):
        """A batch holds the next records of each source, and none of the next epoch while a source is owed any."""
        counts = {}
        for name in names:
            ours = self.sources[name]
            found = [n % 1000 for n in ids if n // 1000 == ours.source[0]["id"] // 1000]
            assert sorted(found) == sorted(ours.order(ours.given + np.arange(len(found))))
            ours.given += len(found)
            counts[name] = len(found)
        assert sum(counts.values()) == len(ids)
        if self.owed is not None:
            self.owed = {name: self.owed[name] - counts[name] for name in names}
            while sum(self.owed.values()) < 0:
                assert max(self.owed.values()) <= 0
                self.owed = {name: left + len(self.sources[name].source) for name, left in self.owed.items()}
                self.epoch += 1
            assert min(self.owed.values()) >= 0

    def follow(self, names, loader, steps, state):
        """Checks some steps, and gives the state after them."""
        by_id = js.Mixture(sources_of(loader.source)) if isinstance(loader.source, js.Mixture) else loader.source
        for step in range(steps):
            self.check(names, [by_id[record]["id"] for record in loader.records(step, state=state)])
        with iter(loader) as batches:
            if state:
                batches.set_state(state)
            batches.skip(steps)
            return json.loads(json.dumps(batches.get_state()))

    def totals(self, epochs):
        later = max(epochs - self.epoch, 0)
        return {n: self.sources[n].given + left + later * len(self.sources[n].source) for n, left in self.owed.items()}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(14))
def test_any_sequence_of_changes_follows_a_naive_model(seed):
    generator = random.Random(seed)
    model = Model(generator)
    options = {"shuffle": model.schedule, "seed": model.seed, "threads": 1}
    model.new_data("a", model.seed)
    model.weigh_by_remaining("a")
    single, steps = js.Loader(model.sources["a"].source, batch_size=5, epochs=None, **options), generator.randrange(12)
    state, names, layout = model.follow("a", single, steps, None), ["a"], "spread"

    for run in range(7):
        if generator.random() < 0.6:
            names = generator.sample("abcd", generator.randint(1, 4))
            names = names if run or "a" in names else [*names, "a"]
        if generator.random() < 0.2:
            layout = generator.choice(["spread", "by_source"])
        restart = [name for name in names if run and generator.random() < 0.25]
        for name in names:
            if name not in model.sources or (name in restart and generator.random() < 0.6):
                model.new_data(name)
        if len(names) > 1 and state["position"] and generator.random() < 0.3:
            weights = {name: generator.randint(1, 5) for name in names}
            model.owed = None
        else:
            weights = "remaining"
            model.weigh_by_remaining(names)
        mixture = js.Mixture({name: model.sources[name].source for name in names}, weights, layout=layout)
        options["batch_size"] = generator.choice([2, 6, 14])
        loader = js.Loader(mixture, epochs=None, **options)
        state = restored(loader, state, restart=restart)
        assert restored(loader, state, restart=restart) == state
        if model.owed is not None:
            epochs = model.epoch + generator.randrange(3)
            ending = js.Loader(mixture, epochs=epochs, **options)
            assert js.analysis.consumption(ending, state=state).records == model.totals(epochs)
        state = model.follow(names, loader, generator.randrange(7), state)


def test_restart_through_orbax_and_a_script_that_is_preempted_again(tmp_path, caplog):
    documents = js.ArraySource({"t": [np.full(5, n) for n in range(1, 65)]})

    def loader(web):
        sources = {"web": js.Packed(web, "t", length=10), "code": js.Packed(documents, "t", length=10)}
        mixture = js.Mixture(sources, {"web": 1, "code": 1}, source_field="from")
        return js.Loader(mixture, batch_size=4, shuffle=True, epochs=None)

    def run(web, **restart):
        with iter(loader(web)) as batches, ocp.CheckpointManager(tmp_path) as manager:
            if done := manager.latest_step() or 0:
                manager.restore(done, args=ocp.args.Composite(data=js.checkpoint.Restore(batches, **restart)))
            given = [next(batches) for _ in range(4)]
            manager.save(done + 4, args=ocp.args.Composite(data=js.checkpoint.Save(batches)))
        return given

    def firsts(batches, name):
        return [
            row[0] for row, source in zip(column(batches, "t"), column(batches, "from"), strict=True) if source == name
        ]

    before = run(documents)
    cleaned = documents.select(range(48))
    with pytest.raises(js.Error, match=r"other data: the source 'web'.*restart=\['web'\]"):
        run(cleaned)
    after = run(cleaned, restart=["web"]) + run(cleaned, restart=["web"]) + run(cleaned)
    assert firsts(after, "web") == firsts(take(loader(cleaned), 12), "web")
    assert sorted(firsts(after, "web")) == list(range(1, 48, 2))
    assert sorted(firsts(before + after, "code")) == list(range(1, 64, 2))
    assert caplog.text.count("At position 16 the source 'web' starts afresh") == 1
    assert caplog.text.count("can be taken out of restart") == 1


def test_a_longer_row_restarts_a_single_sources_run_at_its_position():
    documents = js.ArraySource({"t": [np.full(4, n) for n in range(1, 41)]})
    state = state_after(js.Loader(js.Packed(documents, "t", length=4), batch_size=5), 3)
    longer = js.Loader(js.Mixture({"web": js.Packed(documents, "t", length=8)}, "remaining"), batch_size=5)
    with pytest.raises(js.Error, match=r"no source of this Mixture holds.*restart=\['web'\]"):
        restored(longer, state)
    state = restored(longer, state, restart=["web"])
    assert state["position"] == 15
    assert_same(take(longer, state=state), take(longer))


@pytest.mark.parametrize(
    ("source", "options", "restart", "words"),
    [
        (OLD, {}, ["old"], "has a single source"),
        (js.Mixture({"old": OLD}), {}, ["odl"], "Did you mean 'old'"),
        (js.Mixture({"old": OLD}), {}, [0], "list of the names"),
        (js.Mixture({"old": OLD}), {}, True, "list of the names"),
        (js.Mixture({"old": OLD}), {"seed": 1}, ["old"], "another seed"),
        (js.Mixture({"old": OLD, "new": NEW}), {"shuffle": True}, ["new"], "another schedule for the source 'old'"),
        (js.Mixture({"old": OTHER, "new": NEW}), {}, ["new"], "no source of this Mixture holds"),
    ],
)
def test_a_refused_restart_changes_nothing(source, options, restart, words):
    state = state_after(js.Loader(OLD, batch_size=10), 3)
    with iter(js.Loader(source, batch_size=10, **options)) as batches:
        with pytest.raises(js.Error, match=words):
            batches.set_state(state, restart=restart)
        assert batches.get_state()["position"] == 0


def test_a_config_has_the_new_keys(tmp_path):
    write_parquet(tmp_path / "old", [30])
    write_parquet(tmp_path / "new", [12])
    mixture = {"sources": {"old": "old", "new": "new"}, "weights": "remaining", "layout": "by_source"}
    config = {"version": 1, "mixture": mixture | {"source_id_field": "n"}, "batch_size": 32}
    (tmp_path / "run.yaml").write_text(json.dumps(config))
    state = state_after(js.Loader(js.open(tmp_path / "old"), batch_size=10), 1)
    (batch,) = take(js.Loader.from_config(tmp_path / "run.yaml"), state=state)
    assert batch["id"].tolist() == [*range(12), *range(10, 30)]
    assert batch["n"].tolist() == [1] * 12 + [0] * 20


def test_bad_arguments():
    with pytest.raises(js.Error, match="restart needs an iterator"):
        js.checkpoint.Restore(restart=["old"])
    with pytest.raises(js.Error, match="Leave out length"):
        js.Mixture({"old": OLD}, "remaining", length=5)
    with pytest.raises(js.Error, match="either weights, or a temperature"):
        js.Mixture({"old": OLD}, "remaining", temperature=2)
    with pytest.raises(js.Error, match="or 'remaining', not 'rest'"):
        js.Mixture({"old": OLD}, "rest")


RAMP = re.search(r"^def ramp.*?\n\n\n", (ROOT / "docs/steering.md").read_text(), re.DOTALL | re.MULTILINE)[0]


def test_the_manuals_ramp_with_buckets():
    exec(RAMP.replace('["position"]', '["buckets"]["start"]["position"]'), names := {"js": js})
    source = js.ArraySource({"id": np.arange(100), "x": [[0] * (n % 7) for n in range(100)]})

    def run(state=None):
        buckets = js.Buckets("x", [5, 6], window=30)
        steps = names["ramp"](source, [(6, 10), (10, np.inf)], state, shuffle=True, buckets=buckets)
        return [(batch, batches.get_state()) for batch, batches in steps]

    batches, states = zip(*run(), strict=True)
    assert [len(batch["id"]) for batch in batches[:5]] == [6, 6, 6, 6, 10]
    assert sorted(column(batches)) == list(range(100))
    for step in (2, 3, 4):
        assert_same([batch for batch, _ in run(states[step])], batches[step + 1 :])


@pytest.mark.parametrize("source", [OLD, js.Mixture({"old": OLD, "new": NEW})])
def test_the_manuals_ramp_gives_each_record_once_an_epoch(source):
    exec(RAMP, names := {"js": js})

    def run(state=None, index=0, hosts=1):
        options = {"shuffle": Stratified(4), "epochs": 2, "sharding": host(index, hosts), "threads": 1}
        steps = names["ramp"](source, [(6, 20), (14, 75), (48, np.inf)], state, **options)
        return [(batch, batches.get_state()) for batch, batches in steps]

    batches, states = zip(*run(), strict=True)
    assert [len(batch["id"]) for batch in batches[:9]] == [6] * 4 + [14] * 4 + [48]
    assert sorted(column(batches)) == sorted([source[n]["id"] for n in range(len(source))] * 2)
    for step in (2, 3, 7, len(states) - 1):
        halves = zip(run(states[step], 0, 2), run(states[step], 1, 2), strict=True)
        assert column([batch for half in halves for batch, _ in half]) == column(batches[step + 1 :])


V2 = ROOT / "tests/fixtures/v2"


def steered():
    mixture = js.Mixture({"old": OLD, "new": NEW, "other": OTHER}, "remaining", layout="by_source")
    return js.Loader(mixture, batch_size=12, shuffle=Stratified(2), seed=3, epochs=3)


def steered_state():
    """It uses every key of version 2."""
    options = {"batch_size": 12, "shuffle": Stratified(2), "seed": 3, "epochs": 3}
    state = state_after(js.Loader(OLD, **options), 11)
    state = state_after(remaining({"old": OLD, "new": numbers(40, 1000)}, **options), 2, state)
    return state_after(steered(), 9, restored(steered(), state, restart=["new"]))


def test_a_stored_state_of_version_2_is_written_and_continued_as_it_was():
    """fixtures/v2 is never made anew. Its batches pass the place where the sources run out."""
    stored = json.loads((V2 / "steered-state.json").read_text())
    assert steered_state() == stored | {"version": 3}
    expected = list(map(json.loads, (V2 / "steered.jsonl").read_text().splitlines()))
    assert [column([batch]) for batch in take(steered(), state=stored)] == expected


def test_a_stored_state_of_version_1_is_carried_into_a_mixture(tmp_path):
    v1 = shutil.copytree(ROOT / "tests/fixtures/v1", tmp_path / "v1")
    stored = json.loads((v1 / "checkpoints/parquet/data/jaxshard_state.json").read_text())
    mixture = js.Mixture({"rows": js.Loader.from_config(v1 / "parquet.yaml").source})
    loader = js.Loader.from_config(v1 / "parquet.yaml", source=mixture)
    state = restored(loader, stored)
    assert (stored["version"], state["version"]) == (1, 3)
    assert_same(take(loader, 4, state), take(js.Loader.from_config(v1 / "parquet.yaml"), 4, stored))


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("layout", "other"),
        ("layout", None),
        ("retired", 0),
        ("remaining", []),
        ("remaining.position", 1),
        ("remaining.epochs", -1),
        ("remaining.cursors", {}),
        ("remaining.cursors.gone", 1),
        ("remaining.cursors.old", 199),
        ("sources.old.seed", 2**64),
        ("sources.old.data.records", 0),
        ("sources.old", "text"),
    ],
)
def test_a_damaged_state_of_version_2_is_refused(path, value):
    state = json.loads((V2 / "steered-state.json").read_text())
    *steps, key = path.split(".")
    inner = state["mixture"]
    for step in steps:
        inner = inner[step]
    inner[key] = value
    with pytest.raises(js.Error, match="damaged"):
        restored(steered(), state)
