"""`js.Groups`: against the same loader without them, and against the records as they were written."""

import collections
import io
import itertools
import json
import math

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import jaxshard as js
from jaxshard._common.errors import Advice
from jaxshard._loader import fused
from jaxshard._loader import keys as keys_pass
from jaxshard._loader.loader import job_behind
from jaxshard._loader.state import resume
from jaxshard._native import jpeg
from jaxshard._plan import grouped
from jaxshard.shuffle import Stratified
from support import Noise, assert_same, column, host, job, numbers, schedules, state_after, take, write_tar

pytestmark = pytest.mark.filterwarnings("ignore:With these weights")


def width(number):
    """A record's key. They are uneven, and 7 is rare."""
    return 7 if number % 41 == 5 else (2, 3, 2, 5, 2, 3)[(number * number + number // 7) % 6]


def record(number):
    return {"id": number, "width": width(number), "x": list(range(number, number + width(number)))}


def write(path, ids, group=9):
    pq.write_table(pa.Table.from_pylist(list(map(record, ids))), path, row_group_size=group)
    return js.open(path)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write(tmp_path_factory.mktemp("data") / "a.parquet", range(203))


def stored(state):
    return json.loads(json.dumps(state))


def order(loader, steps=None, state=None):
    """What `loader.records` gives for many steps, which it would take long to ask one by one."""
    start = resume(job_behind(loader), state)
    rows = start.stream.rows(start.position, steps or len(loader), np.arange(start.job.batch_size))
    ids = start.job.ids(rows)
    return [ids[rows.step == step].tolist() for step in range(steps or len(loader))] if start.stream.grouped else [ids]


def skipped(loader, steps, state=None):
    with iter(loader) as batches:
        if state:
            batches.set_state(state)
        batches.skip(steps)
        return stored(batches.get_state())


def real(steps):
    return [number for step in steps for number in step if number >= 0]


@pytest.mark.slow
@settings(max_examples=12)
@given(st.data())
def test_the_laws(source, data):
    draw = data.draw
    source = source.select(range(draw(st.sampled_from([5, 24, 59, 203]))))
    own = list(map(record, range(300, 331)))
    kind = draw(st.sampled_from(["single", "single", "weighted", "by size", "curriculum"]))
    if kind == "weighted":
        source = source.weighted([n % 3 for n in range(len(source))], length=70)
    elif kind != "single":
        weights = {0: {"a": 2, "b": 1}, 50: {"a": 1, "b": 3}} if kind == "curriculum" else None
        source = js.Mixture({"a": source, "b": own}, weights, layout=draw(st.sampled_from(["spread", "by_source"])))
    options = {
        "batch_size": 12,
        "shuffle": draw(schedules),
        "seed": draw(st.integers(0, 9)),
        "epochs": draw(st.integers(1, 3)),
        "transforms": draw(st.sampled_from([[], [Noise()]])),
        "threads": 1,
    }
    plain = take(js.Loader(source, ragged=["x"], **options | {"batch_size": 1}))
    sizes = draw(st.sampled_from([{}, {2: 24, 3: 6, 5: 12, 7: 6}]))
    options["buckets"] = js.Groups("width", batch_sizes=sizes)
    loader = js.Loader(source, **options)
    expected = take(loader)
    assert len(loader) == len(expected)
    for batch in expected:
        (key,) = set(batch["width"].tolist())
        assert batch["x"].tolist() == [record(number)["x"] for number in batch["id"].tolist()]
        assert batch["x"].shape == (sizes.get(key, 12), key)

    def rows(batches):
        return list(zip(*(column(batches, field) for field in batches[0].keys() & {"id", "noise"}), strict=True))

    ours, theirs = rows(expected), rows(plain)
    assert len(ours) == len(theirs)
    cuts = sorted({*range(0, len(ours) + 1, len(source)), *([50] if kind == "curriculum" and len(ours) > 50 else [])})
    steps = 0
    for start, stop in itertools.pairwise(cuts):
        assert sorted(ours[start:stop]) == sorted(theirs[start:stop])
        counts = collections.Counter(column(plain[start:stop], "width"))
        steps += sum(math.ceil(count / sizes.get(key, 12)) for key, count in counts.items())
    assert len(expected) == steps

    cut = draw(st.integers(0, len(expected)))
    state = stored(state_after(loader, cut))
    assert state == skipped(js.Loader(source, **options), cut)
    assert state["position"] == len(column(expected[:cut]))
    assert_same(job(source, draw(st.sampled_from([1, 2, 3, 6])), state=state, **options), expected[cut:])
    if cut < len(expected):
        assert_same([loader.read(cut), loader.read(0, state=state)], [expected[cut]] * 2)
        assert (loader.records(cut) >= 0).tolist() == expected[cut]["__mask__"].tolist()


@pytest.fixture
def short_pages(monkeypatch):
    monkeypatch.setattr(grouped, "_LEAST_PAGE", 256)


def many(count=3000, in_order=False):
    keys = np.array(list(map(width, range(count))))
    return js.ArraySource({"id": np.arange(count), "width": np.sort(keys) if in_order else keys})


def test_unshuffled_keys_keep_their_storage_order_and_rare_ones_are_spread():
    loader = js.Loader(many(), batch_size=10, buckets=js.Groups("width"))
    steps = order(loader)
    for key in (2, 3, 5, 7):
        places = [place for place, step in enumerate(steps) if width(step[0]) == key]
        ids = [number for number in range(3000) if width(number) == key]
        assert [number for place in places for number in steps[place]] == ids + [-1] * (-len(ids) % 10)
        assert np.diff([0, *places, len(steps)]).max() <= 2 * len(steps) / len(places)


@pytest.mark.slow
@pytest.mark.parametrize("in_order", [False, True])
@pytest.mark.parametrize(("remainder", "longest"), [("pad", 100), ("pad", 3000), ("drop", 100)])
def test_a_restore_gives_the_same_steps_and_any_batch_size_the_same_records(
    short_pages, monkeypatch, in_order, remainder, longest
):
    monkeypatch.setattr(grouped, "_LONGEST_COUNTED", longest)
    source = many(in_order=in_order)
    keys = source.column("width")

    def loader(size, epochs=2):
        options = {"shuffle": Stratified(16), "epochs": epochs, "remainder": remainder}
        return js.Loader(source, batch_size=size, buckets=js.Groups("width"), **options)

    whole = order(loader(40))
    assert all(len(set(keys[real([step])])) == 1 for step in whole)
    half = len(whole) // 2
    assert half == sum(n // 40 if remainder == "drop" else math.ceil(n / 40) for n in np.bincount(keys))
    assert len(set(real(whole[:half]))) == len(real(whole[:half]))
    assert whole[:half] != whole[half:]
    for cut in (1, 30, half - 1, half, half + 45):
        state = skipped(loader(40), cut)
        assert order(loader(40, None), len(whole) - cut, state) == whole[cut:]
    if remainder == "pad":
        state = skipped(loader(40), 30)
        seen = whole[:30] + order(loader(28), 20, state)
        state = skipped(loader(28), 20, state)
        assert order(loader(28), 5, state) == order(loader(28), 25, skipped(loader(40), 30))[20:]
        seen += [batch["id"][batch["__mask__"]].tolist() for batch in take(loader(90, 1), state=state)]
        assert sorted(real(seen)) == list(range(3000))


def test_a_restore_looks_only_at_the_records_near_it(short_pages, monkeypatch):
    options = {"batch_size": 16, "shuffle": Stratified(8), "epochs": 10**9, "buckets": js.Groups("width")}
    loader = js.Loader(many(60_000), **options)
    assert len(loader) == 10**9 * sum(math.ceil(n / 16) for n in np.bincount(loader.source.column("width")))
    state = skipped(loader, len(loader) // 2 + 2000)
    expected = order(loader, 5, state)
    assert len(json.dumps(state)) < 1300
    looked = []
    look = grouped.GroupedStream.keys_and_lanes
    monkeypatch.setattr(grouped.GroupedStream, "keys_and_lanes", lambda self, at: looked.extend(at) or look(self, at))
    assert order(js.Loader(loader.source, **options), 5, state) == expected
    assert 0 < len(set(looked)) < 15_000


def test_a_restore_counts_only_the_rounds_that_are_left(monkeypatch):
    def loader():
        mixture = js.Mixture({"a": many(70), "b": many(30)}, {"a": 1, "b": 2}, length=50)
        return js.Loader(mixture, batch_size=4, epochs=10, buckets=js.Groups("width"))

    state = skipped(loader(), len(loader()) - 1)
    counted = []
    count = grouped._Tally.counted
    monkeypatch.setattr(grouped._Tally, "counted", lambda self: counted.append(self._start) or count(self))
    assert len(take(loader(), state=state)) == 1
    assert counted == [450]


def test_long_epochs_of_given_weights_are_counted_a_round_at_a_time(monkeypatch):
    monkeypatch.setattr(grouped, "_LONGEST_COUNTED", 400)
    mixture = js.Mixture({"a": many(700), "b": many(300)}, {"a": 1, "b": 2})
    plain = real(order(js.Loader(mixture, batch_size=1, shuffle=True)))
    loader = js.Loader(mixture, batch_size=20, shuffle=True, buckets=js.Groups("width"))
    steps = order(loader)
    assert all(sorted(real(steps)[at : at + 334]) == sorted(plain[at : at + 334]) for at in (0, 334, 668))
    assert order(loader, 20, skipped(loader, 25)) == steps[25:45]


def test_states_that_would_lose_records_are_refused(source):
    def loader(by="width", data=source, **options):
        groups = by and js.Groups(by, **({"version": 1} if callable(by) else {}))
        return js.Loader(data, batch_size=8, shuffle=True, epochs=2, buckets=groups, ragged=["x"], **options)

    inside, between = skipped(loader(), 3), skipped(loader(), len(loader()) // 2)
    changed = loader(lambda record: 2 if record["id"] == 1 else record["width"])
    assert width(1) != 2
    for other, message in [(changed, "keys have changed"), (loader(None), "has no Groups"), (loader(seed=1), "seed")]:
        with pytest.raises(js.Error, match=message):
            take(other, 1, inside)
    assert take(loader(lambda record: record["width"]), 1, inside)
    for other in (changed, loader(None)):
        assert sorted(column(take(other, state=between))) == list(range(203))
    for key, value in [("delivered", [24, 0, 0, 1]), ("tally", ["x"]), ("bands", 0), ("page", None)]:
        with pytest.raises(js.Error, match="damaged"):
            take(loader(), 1, inside | {"groups": inside["groups"] | {key: value}})
    mixtures = [js.Mixture({"a": source, "b": source}, {"a": 1, "b": weight}) for weight in (1, 2)]
    with pytest.raises(js.Error, match="weights"):
        take(loader(data=mixtures[1]), 1, skipped(loader(data=mixtures[0]), 3))

    before = take(loader(None), 5)
    after = take(loader(), state=state_after(loader(None), 5))
    assert sorted(column(before + after)[:203]) == sorted(column(before + after)[203:]) == list(range(203))


def test_a_run_keeps_its_bands_when_the_default_moves(monkeypatch):
    def loader():
        return js.Loader(many(), batch_size=32, shuffle=Stratified(16), epochs=2, buckets=js.Groups("width"))

    steps = order(loader())
    states = {cut: skipped(loader(), cut) for cut in (7, len(steps) // 2)}
    monkeypatch.setattr(grouped, "_LEAST_BANDS", 2)
    assert order(loader(), 3) != steps[:3]
    assert all(order(loader(), 3, state) == steps[cut : cut + 3] for cut, state in states.items())


SOURCES = {"a": numbers(300), "b": numbers(53, 1000), "c": numbers(31, 2000)}


def by_source(weights, sources=SOURCES, **options):
    options = {"batch_size": 8, "shuffle": Stratified(2), "epochs": None, "threads": 1} | options
    groups = js.Groups("__source__", batch_sizes={"b": 4})
    return js.Loader(js.Mixture(sources, weights, length=10_000), buckets=groups, **options)


def assert_no_source_skips(ids):
    for number, each in enumerate(SOURCES.values()):
        times = np.bincount([n % 1000 for n in ids if n // 1000 == number], minlength=len(each))
        assert times.max() - times.min() <= 1


def test_steps_of_one_source_keep_the_weights_and_take_new_ones_at_once():
    even = {"a": 1, "b": 1, "c": 0}
    with iter(by_source(even)) as batches:
        first = list(itertools.islice(batches, 30))
        assert batches.stats().source_records == {"a": 80, "b": 80, "c": 0}
        state = stored(batches.get_state())
        batches.reweight({"a": 0, "b": 1, "c": 4})
        second = list(itertools.islice(batches, 9))
        later = stored(batches.get_state())
        second += itertools.islice(batches, 21)
    shapes = {(*set(batch["id"] // 1000), len(batch["id"])) for batch in first + second}
    assert shapes == {(0, 8), (1, 4), (2, 8)}
    assert np.bincount(np.array(column(second)) // 1000).tolist() == [0, 40, 160]
    assert_no_source_skips(column(first + second))
    assert_same(take(by_source(even), 21, later), second[9:])
    assert_same(take(by_source({"a": 0, "b": 1, "c": 4}), 30, state), second)
    renamed = {"z": SOURCES["a"], "b": SOURCES["b"], "c": SOURCES["c"]}
    assert_same(take(by_source({"z": 1, "b": 1, "c": 0}, renamed), 9, state), take(by_source(even), 9, state))


@pytest.mark.slow
def test_a_rare_source_keeps_its_share_when_the_weights_change_at_every_step():
    with iter(by_source(None)) as batches:
        for step in range(300):
            batches.reweight({"a": 90 + step % 2, "b": 0, "c": 10})
            batches.skip(1)
        assert 15 <= batches.stats().source_records["c"] / 8 <= 45


def test_a_mixtures_own_fields_name_its_sources():
    mixture = js.Mixture(SOURCES, source_field="name", source_id_field="number")
    for by, keys in [("name", ["a", "b", "c"]), ("number", [0, 1, 2])]:
        loader = js.Loader(mixture, batch_size=16, shuffle=True, buckets=js.Groups(by))
        batches = take(loader)
        assert list(loader.element_spec) == keys
        assert all(len(set(batch[by].tolist())) == 1 for batch in batches)
        assert sorted(column(batches)) == [number for each in SOURCES.values() for number in each.column("id")]


@pytest.mark.slow
@pytest.mark.parametrize("buckets", [js.Buckets("x", [3, 7], window=16), js.Groups("width", batch_sizes={2: 6})])
def test_new_names_new_weights_and_ids_hold_together(buckets):
    class Known(list):
        fingerprint = "known"  # Without one, a source cannot be told to be the same under a new name.

    lists = [Known(map(record, range(first, first + count))) for first, count in [(0, 23), (1000, 17)]]

    def loader(names):
        mixture = js.Mixture(dict(zip(names, lists, strict=True)), dict(zip(names, [1, 0], strict=True)))
        ragged = ["x"] if isinstance(buckets, js.Groups) else []
        return js.Loader(mixture, batch_size=4, shuffle=True, epochs=3, buckets=buckets, ragged=ragged, id_field="n")

    with iter(loader("ab")) as batches:
        next(batches)
        batches.reweight({"a": 1, "b": 3})  # It waits, so the state must carry it.
        state = stored(batches.get_state())
        expected = column(list(batches))
    rest = take(loader("zb"), state=state)
    assert column(rest) == expected
    assert set(range(1000, 1017)) <= set(expected)
    by_id = js.Mixture({"z": lists[0], "b": lists[1]})
    assert [by_id[number]["id"] for number in column(rest, "n")] == expected


def test_sources_as_keys_that_are_weighed_by_what_remains_resume_exactly():
    mixture = js.Mixture({"a": list(map(record, range(15))), "b": list(map(record, range(1000, 1021)))}, "remaining")
    groups = js.Groups("__source__", batch_sizes={"a": 6, "b": 18})
    loader = js.Loader(mixture, batch_size=12, shuffle=True, epochs=2, buckets=groups, ragged=["x"], threads=1)
    expected = take(loader)
    for steps in range(len(expected)):
        assert column(take(loader, state=state_after(loader, steps))) == column(expected[steps:])


def test_with_other_keys_new_weights_wait_for_the_epochs_end():
    mixture = js.Mixture({"a": list(map(record, range(30))), "b": list(map(record, range(1000, 1030)))})
    with iter(js.Loader(mixture, batch_size=4, epochs=2, buckets=js.Groups("width"))) as batches:
        seen = [next(batches)]
        batches.reweight({"a": 0, "b": 1})
        seen += itertools.islice(batches, 22)
        with pytest.raises(js.Error, match="the run ends there"):
            batches.reweight({"a": 1, "b": 0})
        ids = column([*seen, *batches])
    assert sorted(ids[:60]) == [*range(30), *range(1000, 1030)]
    assert sorted(ids[60:]) == sorted([*range(1000, 1030)] * 2)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"processes": 3}], ids=["threads", "workers"])
def test_lengths_for_keys_give_a_budget_of_tokens_on_devices(source, options):
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()[:2]), ("data",)), jax.P("data"))
    groups = js.Groups(js.Buckets("x", [2, 4, 8192, 9000], value=-1), batch_sizes=lambda n: max(32 // n, 4))
    loader = js.Loader(source, batch_size=8, shuffle=Stratified(4), buckets=groups, sharding=sharding, **options)
    batches = take(loader)
    specs = {length: (spec["x"].shape, spec["__mask__"].shape) for length, spec in loader.element_spec.items()}
    assert specs == {2: ((16, 2), (16,)), 4: ((8, 4), (8,)), 8192: ((4, 8192), (4,))}
    assert {batch["x"].shape for batch in batches} == {shape for shape, _ in specs.values()}
    assert all(batch["x"].sharding == sharding for batch in batches)
    batches = jax.tree.map(np.asarray, batches)
    assert sorted(column(batches)) == list(range(203))
    assert [np.where(batch["__mask__"], batch["id"], -1).tolist() for batch in batches] == order(loader)
    for batch in batches:
        length = batch["x"].shape[1]
        assert {{2: 2, 3: 4, 5: 8192, 7: 8192}[each] for each in batch["width"].tolist()} == {length}
        assert batch["x"].tolist() == [(record(n)["x"] + [-1] * length)[:length] for n in batch["id"].tolist()]
        assert batch["x_mask"].sum(1).tolist() == (batch["width"] * batch["__mask__"]).tolist()


def test_packed_rows_are_grouped_by_a_function_of_them(source):
    packed = js.Packed(source, length=16, field="x")
    groups = js.Groups(lambda row: row["segment_ids"].max(), version=1)
    batches = take(js.Loader(packed, batch_size=4, shuffle=True, buckets=groups))
    assert all(len({row.max() for row in batch["segment_ids"][batch["__mask__"]]}) == 1 for batch in batches)
    assert sorted(column(batches, "x")) == sorted(row["x"].tolist() for row in packed)


SIZES = [(16, 32), (24, 24), (32, 16)]


def nearest(record):
    meta = json.loads(record["json"])
    return min(SIZES, key=lambda size: abs(math.log(size[1] / size[0] * meta["height"] / meta["width"])))


@pytest.mark.slow
@pytest.mark.usefixtures("warm_workers")
def test_aspect_buckets_of_jpegs_go_through_the_kernel(tmp_path, monkeypatch):
    members = []
    for number in range(30):
        height, across = [(40, 90), (50, 50), (64, 60), (90, 41)][number % 4]
        Image.new("RGB", (across, height), (8 * number,) * 3).save(file := io.BytesIO(), "JPEG")
        meta = json.dumps({"width": across, "height": height}).encode()
        members += [(f"{number}.jpg", file.getvalue()), (f"{number}.json", meta), (f"{number}.cls", b"%d" % number)]
    source = js.open(write_tar(tmp_path / "a.tar", members))
    ran = []
    run = fused.PlannedCrops.run
    monkeypatch.setattr(fused.PlannedCrops, "run", lambda self, some: ran.append(some) or run(self, some))
    crop = js.PerKey(lambda size: js.image.RandomResizedCrop("jpg", size))
    options = {"batch_size": 4, "shuffle": True, "transforms": [crop, js.image.RandomFlip("jpg"), js.Decode("cls")]}
    options["buckets"] = js.Groups(nearest, fields=["json"], version=1)
    batches = take(js.Loader(source, **options))
    assert bool(ran) == (jpeg.why_not() is None)
    assert sorted(column(batches, "cls")) == list(range(30))
    for batch in batches:
        assert {SIZES[(0, 1, 1, 2)[number % 4]] for number in batch["cls"]} == {batch["jpg"].shape[1:3]}
        assert np.abs(batch["jpg"].mean((1, 2, 3)) - 8 * batch["cls"]).max() < 2
    assert_same(job(source, 2, processes=2, **options), batches)


def test_the_pass_is_cached_by_its_function_and_version(tmp_path, monkeypatch):
    source = write(tmp_path / "a.parquet", range(40))
    reads = []
    tell = keys_pass.ByFunction.__call__
    monkeypatch.setattr(keys_pass.ByFunction, "__call__", lambda *given: reads.append(1) or tell(*given))

    def keys(function, version=1):
        reads.clear()
        groups = js.Groups(function, fields=["width"], version=version)
        return list(js.Loader(source, batch_size=4, ragged=["x"], buckets=groups).element_spec), bool(reads)

    def parity(record):
        return "odd" if record["width"] % 2 else "even", len(record)

    assert keys(parity) == ([("even", 1), ("odd", 1)], True)
    assert keys(parity) == ([("even", 1), ("odd", 1)], False)
    assert keys(parity, 2)[1]
    assert keys(lambda record: record["width"] > 2) == ([False, True], True)


def test_bad_records_are_masked_even_if_they_have_no_key_or_are_a_keys_only_one():
    records = [{"id": n, "k": {3: None, 4: "rare"}.get(n, "ab"[n % 3 // 2])} for n in range(20)]

    def checked(record):
        assert record["id"] not in (4, 9)
        return {"id": record["id"]}

    options = {"batch_size": 4, "transforms": [checked], "buckets": js.Groups("k")}
    with pytest.raises(js.Error, match=r"Cannot tell the key of record 3: a key must be .* not None"):
        js.Loader(records, **options)
    with iter(js.Loader(records, on_error="mask", **options)) as batches:
        assert sorted(column(list(batches))) == sorted(set(range(20)) - {3, 4, 9})
        assert batches.stats().masked_records == 3


def test_an_endless_run_masks_its_filler_and_dropping_warns_of_keys_that_never_come(source):
    options = {"batch_size": 8, "shuffle": True, "epochs": None, "buckets": js.Groups("width")}
    ids = column(take(js.Loader(source, **options), 60))
    assert sorted(ids[:203]) == sorted(ids[203:406]) == list(range(203))
    with pytest.warns(Advice, match=r"The keys \[7\] have less than a batch"):
        assert "__mask__" not in take(js.Loader(source, remainder="drop", **options), 1)[0]
    with pytest.raises(js.Error, match="leaves no step"):
        take(js.Loader(source, remainder="drop", **options | {"batch_size": 200}), 1)


def test_mistakes_are_refused_at_the_start(source):
    def loader(by="width", data=source, options=(), **arguments):
        return js.Loader(data, **{"batch_size": 8, "buckets": js.Groups(by, **arguments), **dict(options)})

    devices = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()[:2]), ("data",)), jax.P("data"))
    extra = js.PerKey(lambda key: lambda record: {"id": 0} if key == 2 else {"other": 0})
    for make, message in [
        (lambda: loader("Width", options={"on_error": "mask"}), "Did you mean 'width'"),
        (lambda: loader(3), "a field's name, a function"),
        (lambda: loader(len), "version=1"),
        (lambda: loader(version=1), "for a function"),
        (lambda: loader(lambda record: record["y"], version=1, options={"on_error": "mask"}), "record 0.*KeyError"),
        (lambda: loader("id", numbers(300)), "at most 255 keys"),
        (lambda: loader("k", [{"k": math.nan}]), "not nan"),
        (lambda: loader("__source__"), "single one"),
        (lambda: loader(js.Buckets("x", [8], window=64)), "no window"),
        (lambda: loader(batch_sizes={"2": 4}), r"has \['2'\], which no record has.*lacks \[2, 3, 5, 7\]"),
        (lambda: loader(batch_sizes={2: 0}), "batch size of the key 2"),
        (lambda: loader(batch_sizes={5: 6}, options={"sharding": host(0, 4)}), r"batch_sizes\[5\]=6 .* 4 hosts"),
        (lambda: loader(batch_sizes={5: 3}, options={"sharding": devices}), r"batch_sizes\[5\]=3 .* 2 devices"),
        (lambda: loader(options={"transforms": [js.PerKey({2: dict})]}), "no transform for the key 3"),
        (lambda: loader(options={"transforms": [extra], "buckets": None}), "needs keys"),
        (lambda: loader(options={"transforms": [extra]}).element_spec, "need the same fields"),
        (lambda: take(loader(lambda record: record["width"] % 2, version=1)), "'x' has the shape"),
    ]:
        with pytest.raises(js.Error, match=message):
            make()


@pytest.mark.slow
@pytest.mark.parametrize("memory", [None, "40KB"])
def test_hosts_read_their_own_blocks_about_once_or_go_on_with_too_little_memory(tmp_path, memory, recwarn):
    source = write(tmp_path / "a.parquet", range(12_000), group=25)
    shuffle = Stratified(8)
    options = {"batch_size": 64, "shuffle": shuffle, "buckets": js.Groups("width", batch_sizes={2: 128}), "threads": 1}
    whole = js.Loader(source, **options)
    blocks = 0
    for index in range(1 if memory else 4):
        with iter(js.Loader(source, sharding=host(index, 4), memory=memory, **options)) as batches:
            ours = [np.where(batch["__mask__"], batch["id"], -1).tolist() for batch in batches]
            blocks += batches.stats().blocks_read
        assert ours == [np.split(np.array(step), 4)[index].tolist() for step in order(whole)]
    assert memory or blocks < 1.15 * 480


@pytest.mark.slow
def test_configs_the_command_and_the_notebook(tmp_path, run):
    source = write(tmp_path / "a.parquet", range(60))
    head = "version: 1\nsource: {path: a.parquet}\nbatch_size: 4\nshuffle: true\n"
    buckets = js.Buckets("x", [3, 8])
    for text, groups in [
        ("groups: {by: width, batch_sizes: {2: 8, 3: 2}}", js.Groups("width", batch_sizes={2: 8, 3: 2})),
        (
            "buckets: {fields: x, lengths: [3, 8]}\ngroups: {batch_sizes: {3: 9}}",
            js.Groups(buckets, batch_sizes={3: 9}),
        ),
    ]:
        (config := tmp_path / "run.yaml").write_text(head + text)
        loader = js.Loader(source, batch_size=4, shuffle=True, buckets=groups)
        assert_same(take(js.Loader.from_config(config)), take(loader))
        run("inspect", config, "--verify")
        shown = run("show", config, "--step", "2", "--json")["records"]
        assert [each["record"] for each in shown] == loader.records(2).tolist()
        assert str(list(loader.read(0)["x"].shape)) in loader._repr_html_()
    config.write_text(head + "groups: {batch_sizes: {3: 9}}")
    with pytest.raises(js.Error, match="Give either `by`"):
        js.Loader.from_config(config)
