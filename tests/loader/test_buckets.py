"""`js.Buckets`: against the same loader without them, and against the records as they were written."""

import io
import json

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxshard as js
import servers
from jaxshard._cli import main
from jaxshard._views.source import Source, view_of
from jaxshard._views.view import Derived
from jaxshard.shuffle import Block, Global, Stratified
from support import Noise, assert_same, column, host, job, schedules, state_after, take, write_tar
from writers import write_megatron

LENGTHS = [3, 6, 12]


def tokens(number):
    return np.arange(number, number + (number * number + number // 3) % 13, dtype=np.int32)


def write(path, ids, group=9):
    lists = pa.array([tokens(n) for n in ids], pa.list_(pa.int32()))
    pq.write_table(pa.table({"id": ids, "x": lists, "n": [len(x) for x in lists]}), path, row_group_size=group)
    return js.open(path)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write(tmp_path_factory.mktemp("data") / "a.parquet", range(203))


def order(loader, state=None, steps=None):
    return [loader.records(step, state=state).tolist() for step in range(len(loader) if steps is None else steps)]


def assert_padded(batches, lengths=LENGTHS, value=0):
    for batch in batches:
        rows = [tokens(number) for number in batch["id"].tolist()]
        length = min(length for length in lengths if length >= max(map(len, rows)))
        expected = np.array([np.pad(row, (0, length - len(row)), constant_values=value) for row in rows])
        np.testing.assert_array_equal(batch["x"], expected, strict=True)
        real = np.asarray(batch.get("__mask__", [True] * len(rows)))
        masks = np.array([[place < len(row) for place in range(length)] for row in rows])
        assert batch["x_mask"].tolist() == (masks & real[:, None]).tolist()


@pytest.mark.slow
@settings(max_examples=12)
@given(st.data())
def test_the_laws(source, data):
    draw = data.draw
    source = by_id = source.select(range(draw(st.sampled_from([5, 24, 59, 97]))))
    if draw(st.booleans()):
        own = [{"id": n, "x": tokens(n), "n": 0} for n in range(300, 331)]
        by_id = js.Mixture({"a": source, "b": own})
        source = js.Mixture({"a": source, "b": own}, {0: {"a": 2, "b": 1}, 50: {"a": 1, "b": 3}})
    options = {
        "batch_size": 12,
        "shuffle": draw(schedules),
        "seed": draw(st.integers(0, 9)),
        "epochs": draw(st.integers(1, 3)),
        "remainder": draw(st.sampled_from(["pad", "drop"])),
        "transforms": draw(st.sampled_from([[], [Noise()]])),
        "threads": 1,
    }
    plain = js.Loader(source, ragged=["x"], **options)
    options["buckets"] = js.Buckets("x", LENGTHS, value=-1, window=draw(st.sampled_from([None, 12, 50, 90])))
    loader = js.Loader(source, **options)
    expected = take(loader)
    assert_padded(expected, value=-1)
    assert len(loader) == len(plain) == len(expected)
    ours, theirs = ([n for step in order(each) for n in step if n >= 0] for each in (loader, plain))
    assert column(expected) == [by_id[n]["id"] for n in ours]
    for edge in range(0, len(theirs) + len(source), len(source)):
        before = -(-edge // 12) * 12  # A step across an epoch's end is as it is without buckets.
        assert sorted(ours[:before]) == sorted(theirs[:before])
        assert sorted(ours[: edge // 12 * 12]) == sorted(theirs[: edge // 12 * 12])

    batches, state = [], None
    for stop in [draw(st.integers(0, len(loader))), len(loader)]:
        steps = stop - len(batches)
        batches += job(source, draw(st.sampled_from([1, 2, 3])), steps, state, **options)
        state = json.loads(json.dumps(state_after(loader, steps, state)))
    assert_same(batches, expected)


def test_the_order_and_the_state_are_pinned():
    source = js.ArraySource({"x": [[0] * len(tokens(n)) for n in range(130)]})
    loader = js.Loader(
        source, batch_size=4, shuffle=Stratified(2), epochs=2, buckets=js.Buckets("x", LENGTHS, window=40)
    )
    assert [order(loader)[step] for step in (0, 1, 7, 8, 32, 33)] == [
        [47, 55, 77, 74],
        [32, 64, 103, 111],
        [10, 54, 102, 127],
        [62, 20, 97, 69],
        [40, 36, 78, 123],
        [61, 22, 128, 66],
    ]
    assert state_after(loader, 10) == {
        "version": 3,
        "position": 40,
        "seed": 0,
        "buckets": {
            "version": 1,
            "batch_size": 4,
            "lengths": [3, 6, 12],
            "window": 40,
            "origin": 0,
            "steps_left": 6,
            "delivered": "b8b0612b99cbbf7a",
            "start": {
                "version": 3,
                "position": 32,
                "seed": 0,
                "schedule": "Stratified(lanes=2)",
                "data": {"records": 130, "blocks": 1, "digest": "c115e0758bd675aaae09c83c8840d10b"},
            },
        },
    }
    # With more lanes than groups, and the default window.
    source = js.ArraySource({"x": np.zeros((600_000, 0)), "n": np.arange(600_000) ** 2 % 13})
    loader = js.Loader(source, batch_size=64, shuffle=Stratified(128), buckets=js.Buckets("x", LENGTHS, by="n"))
    assert loader.records(1000)[:6].tolist() == [4501, 152552, 375404, 227497, 341312, 192156]


def test_without_a_shuffle_like_records_stay_in_storage_order():
    source = js.ArraySource({"x": [[0] * n for n in (1, 9, 9, 1, 5, 1, 1, 5)]})
    assert order(js.Loader(source, batch_size=2, buckets=js.Buckets("x", LENGTHS))) == [[0, 3], [1, 2], [5, 6], [4, 7]]


@pytest.mark.slow
@pytest.mark.usefixtures("warm_workers")
def test_workers_devices_read_and_batch_transforms(source):
    def every_other(rows):
        return {"id": rows["id"], "half": {"x": rows["x"][:, ::2], "mask": rows["x_mask"][:, ::2]}}

    options = {"batch_size": 8, "shuffle": Stratified(4), "buckets": js.Buckets("x", LENGTHS, window=64)}
    expected = take(js.Loader(source, **options))
    assert {batch["x"].shape[1] for batch in expected} == set(LENGTHS)
    assert_same([js.Loader(source, **options).read(11)], expected[11:12])
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), ("data",)), jax.P("data"))
    loader = js.Loader(source, processes=2, sharding=sharding, nested=True, batch_transforms=[every_other], **options)
    for batch, plain in zip(
        take(loader, state=state_after(js.Loader(source, **options), 3)), expected[3:], strict=True
    ):
        assert batch["half"]["x"].sharding == sharding
        np.testing.assert_array_equal(batch["half"]["x"], plain["x"][:, ::2])
        np.testing.assert_array_equal(batch["half"]["mask"], plain["x_mask"][:, ::2])


@pytest.fixture(scope="module")
def log_normal(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "a.parquet"
    lengths = np.clip(np.random.default_rng(0).lognormal(3, 0.55, 40_000), 1, 128).astype(np.int32)
    lists = pa.ListArray.from_arrays(np.append(0, lengths.cumsum()), np.ones(lengths.sum(), np.int8))
    pq.write_table(pa.table({"x": lists}), path, row_group_size=250)
    return js.open(path)


@pytest.mark.slow
def test_eight_hosts_pad_little_and_read_no_more_than_without_buckets(log_normal):
    def run(**options):
        blocks, masks = 0, []
        for index in range(8):
            loader = js.Loader(log_normal, batch_size=256, shuffle=Stratified(16), sharding=host(index, 8), **options)
            with iter(loader) as batches:
                masks += [batch.get("x_mask") for batch in batches]
                blocks += batches.stats().blocks_read
        return blocks, masks

    blocks, masks = run(buckets=js.Buckets("x", [12, 17, 23, 30, 40, 54, 78, 128], window=20_000))
    assert 1 - sum(mask.sum() for mask in masks) / sum(mask.size for mask in masks) < 0.2
    assert blocks <= run(ragged=["x"])[0] < 1.3 * 160


@pytest.mark.slow
def test_a_window_holds_its_blocks_and_no_more(log_normal):
    options = {"batch_size": 64, "shuffle": Block(500, 2), "threads": 1}
    buckets = js.Buckets("x", [12, 23, 40, 128], window=4000)
    size = view_of(log_normal).costs.memory_bytes.mean()
    with iter(js.Loader(log_normal, buckets=buckets, **options)) as batches:
        assert sum(1 for _ in batches) == 625
        assert batches.stats().blocks_read == 160
        assert 15 * size < batches.stats().peak_cache_bytes < 55 * size
    with pytest.raises(js.Error, match=r"lower Buckets\(window=\) from the 4,000"):
        iter(js.Loader(log_normal, buckets=buckets, memory=int(10 * size), **options))


def test_data_in_order_of_length_earns_advice():
    source = js.ArraySource({"x": [[0] * (1 + n // 50) for n in range(600)]})
    with pytest.warns(UserWarning, match="steps mix buckets.*in order of length"):
        iter(js.Loader(source, batch_size=8, shuffle=Stratified(8), buckets=js.Buckets("x", LENGTHS)))


def test_more_or_fewer_epochs_go_on_from_any_state(source):
    def loader(epochs):
        return js.Loader(source, batch_size=8, shuffle=True, epochs=epochs, buckets=js.Buckets("x", LENGTHS, window=80))

    middle = state_after(loader(1), 21)
    assert order(loader(3), middle, 50) == order(loader(3))[21:71]
    later = take(loader(2), state=state_after(loader(1), 26))
    assert sorted(column(later)) == list(range(203))
    assert_padded(later)
    far = state_after(loader(2), 30)
    assert take(loader(1), state=far) == []
    assert state_after(loader(1), 0, far) == far


@pytest.mark.slow
def test_a_state_is_refused_where_records_would_be_lost(source):
    def loader(batch_size=8, lengths=LENGTHS, window=80, data=source):
        buckets = lengths and js.Buckets("x", lengths, window=window)
        return js.Loader(
            data, batch_size=batch_size, shuffle=True, epochs=2, buckets=buckets, ragged=[] if lengths else "x"
        )

    middle = state_after(loader(), 3)
    for other, state, message in [
        (loader(batch_size=4), middle, "had batch_size=8 where this loader has 4.* the 5 steps to the window's end"),
        (loader(lengths=[2, 12]), middle, r"had lengths=\[3, 6, 12\]"),
        (loader(window=160), middle, "had window=80"),
        (loader(lengths=None), middle, "this loader has no buckets"),
        (loader(data=source.select(range(200))), middle, "other data"),
        (loader(), middle | {"buckets": middle["buckets"] | {"version": 2}}, "newer jaxshard"),
        (loader(), middle | {"version": 4}, "newer jaxshard"),
        (loader(), middle | {"position": 0} | {"buckets": middle["buckets"] | {"origin": 8}}, "damaged"),
        (loader(), middle | {"buckets": 3}, "damaged"),
        (loader(), middle | {"position": "24"}, "damaged"),
    ]:
        with pytest.raises(js.Error, match=message):
            iter(other).set_state(state)

    # Between windows, anything may change.
    for old, steps, new in [
        (loader(), 3 + 5, loader(batch_size=5, lengths=[4, 12], window=200)),
        (loader(), 3 + 5, loader(lengths=None)),
        (loader(lengths=None), 3, loader(batch_size=6)),
    ]:
        state = state_after(old, steps)
        later = take(new, 2, state) + take(new, state=state_after(new, 2, state))
        assert_same(later, take(new, state=state))
        assert sorted(column(take(old, steps) + later)) == sorted([*range(203)] * 2)


@pytest.mark.parametrize("layout", ["spread", "by_source"])
def test_data_is_added_between_windows(source, layout):
    def loader(*names):
        parts = {
            name: source.select(range(start, start + 61)) for name, start in zip(names, (0, 61, 122), strict=False)
        }
        mixture = js.Mixture(parts, "remaining", layout=layout)
        return js.Loader(mixture, batch_size=8, shuffle=True, buckets=js.Buckets("x", LENGTHS, window=64))

    old, new = loader("a", "b"), loader("a", "b", "c")
    with iter(old) as batches:
        batches.skip(2)
        with pytest.raises(js.Error, match="the mixture's sources"):
            iter(new).set_state(batches.get_state())
        batches.skip(batches.get_state()["buckets"]["steps_left"])
        state = batches.get_state()
    seen = take(old, state["position"] // 8) + take(new, 3, state) + take(new, state=state_after(new, 3, state))
    assert sorted(column(seen)) == list(range(183))
    assert_padded(seen)


def test_a_source_does_not_start_afresh_inside_a_window():
    """The other data has the same lengths, so the same ids would count as delivered."""

    def loader(value):
        mixture = js.Mixture({"a": js.ArraySource({"x": np.full((16, 3), value)})})
        return js.Loader(mixture, batch_size=4, buckets=js.Buckets("x", LENGTHS))

    with pytest.raises(js.Error, match="the mixture's sources"):
        iter(loader(2)).set_state(state_after(loader(1), 1), restart=["a"])


def test_views_have_buckets_too(source):
    weighted = source.map(dict, version=1).weighted(np.arange(203) % 3, length=120)
    options = {"batch_size": 8, "shuffle": Stratified(2), "epochs": 3}
    batches = job(weighted, 2, buckets=js.Buckets("x", LENGTHS), **options)
    assert_padded(batches)
    assert {batch["x"].shape[1] for batch in batches[30:]} == set(LENGTHS)
    assert sorted(column(batches)) == sorted(column(take(js.Loader(weighted, ragged="x", **options))))


def test_a_map_may_follow_the_weights(source):
    def halved(record):
        return {"id": record["id"], "y": record["x"][::2]}

    weights = np.arange(203) % 3
    options = {"batch_size": 8, "shuffle": Stratified(2), "seed": 5, "epochs": 2, "buckets": js.Buckets("y", LENGTHS)}
    expected = take(js.Loader(source.map(halved).weighted(weights, length=120), **options))
    assert_same(take(js.Loader(source.weighted(weights, length=120).map(halved).map(dict), **options)), expected)


@pytest.mark.slow
def test_lengths_are_read_once_and_damage_is_repaired(tmp_path, cache):
    class Counted:
        fingerprint = "a"
        reads = 0

        def __len__(self):
            return 40_000

        def __getitem__(self, number):
            self.reads += 1
            return {"id": number, "x": [0] * (number % 13)}

        block_sizes = (40_000,)

    source = Counted()
    expected = order(js.Loader(source, batch_size=500, shuffle=Global(), buckets=js.Buckets("x", LENGTHS)))
    assert sum(len({int(np.searchsorted(LENGTHS, n % 13)) for n in step}) > 1 for step in expected) <= 2
    js.Loader(source, batch_size=8, buckets=js.Buckets("x", [5, 20])).records(0)
    assert source.reads == 40_000
    (cached,) = cache.glob("indexes/lengths-*")
    assert cached.name == "lengths-6835fad5d5f2413d49cd44ed730d8adc-0.v1.jsidx"
    cached.write_bytes(cached.read_bytes()[:-3] + b"bad")
    assert order(js.Loader(source, batch_size=500, shuffle=Global(), buckets=js.Buckets("x", LENGTHS))) == expected


def test_megatrons_lengths_serve_buckets_and_packing_with_no_token_read(tmp_path, cache):
    write_megatron(tmp_path / "a", [[tokens(n).tolist()] for n in range(60)])
    written = js.ArraySource({"tokens": [tokens(n) for n in range(60)]})
    options = {"batch_size": 8, "shuffle": Global(), "buckets": js.Buckets("tokens", LENGTHS)}
    with servers.Faulty(tmp_path) as server:
        source = js.TokenSource(f"{server.url}/a")
        server.log.clear()
        loader = js.Loader(source, **options)
        assert order(loader) == order(js.Loader(written, **options))
        with pytest.raises(js.Error, match=r"lengths is 6, but record \d+ of .*a.bin has the length 12"):
            js.Loader(source, batch_size=8, buckets=js.Buckets("tokens", [3, 6]))
        for sparse in (None, 20):
            packed = js.Packed(source.select(range(50)), "tokens", length=16, block_documents=sparse)
            assert len(packed) == -(-sum(len(tokens(n)) for n in range(50)) // 16)
        assert not server.log
        assert column(take(loader), "tokens") == column(take(js.Loader(written, **options)), "tokens")
        assert server.log


def test_a_view_may_know_only_some_lengths(source, cache):
    class Knowing(Derived):
        def lengths(self, field, ids):
            return np.array([len(tokens(number)) for number in ids.tolist()]) if ids.max() < 100 else None

    options = {"batch_size": 8, "shuffle": True, "buckets": js.Buckets("x", LENGTHS)}
    assert order(js.Loader(Source(Knowing(view_of(source))), **options)) == order(js.Loader(source, **options))


def test_a_stored_length_serves_fields_that_transforms_make(source):
    def decode(record):
        return {"id": record["id"], "x": tokens(record["id"]), "frames": np.ones((record["n"] // 2, 2), np.float32)}

    buckets = js.Buckets(["x", "frames"], LENGTHS, by="n", value={"frames": -1})
    batches = take(js.Loader(source, batch_size=8, shuffle=True, transforms=[decode], buckets=buckets))
    assert_padded(batches)
    for batch in batches:
        assert batch["frames_mask"].sum(1).tolist() == (batch["x_mask"].sum(1) // 2).tolist()
        np.testing.assert_array_equal(batch["frames"][..., 1], np.where(batch["frames_mask"], 1, -1))


def test_a_tars_arrays_and_python_lists(tmp_path):
    members = []
    for number in range(20):
        np.save(stream := io.BytesIO(), tokens(number))
        members += [(f"{number}.npy", stream.getvalue()), (f"{number}.len", b"%d\n" % len(tokens(number)))]
    tar = js.open(write_tar(tmp_path / "a.tar", members))
    lists = [{"npy": tokens(number).tolist()} for number in range(20)]  # The first is empty.
    runs = [
        take(js.Loader(data, batch_size=4, transforms=[js.Decode()], buckets=js.Buckets("npy", LENGTHS, by=by)))
        for data, by in [(tar, None), (tar, "len"), (lists, None)]
    ]
    assert [run[0]["npy"].dtype for run in runs] == [np.int32, np.int32, np.int64]
    first, *others = ([batch["npy"].tolist() for batch in run] for run in runs)
    assert others == [first, first]


def test_what_is_too_long_is_an_error_unless_it_is_cut(source):
    with pytest.raises(js.Error, match=r"lengths is 6, but record \d+ of .*a.parquet has the length 12.*cut=True"):
        js.Loader(source, batch_size=8, buckets=js.Buckets("x", [3, 6]))
    for batch in js.Loader(source, batch_size=8, buckets=js.Buckets("x", [3, 6], cut=True)):
        kept = [row[mask].tolist() for row, mask in zip(batch["x"], batch["x_mask"], strict=True)]
        rows = zip(batch["id"].tolist(), batch["__mask__"].tolist(), strict=True)
        assert kept == [tokens(number)[:6].tolist() if real else [] for number, real in rows]
    doubled = {"transforms": [lambda record: record | {"x": record["x"].repeat(2)}], "on_error": "mask"}
    with pytest.raises(js.Error, match=r"record \d+ of .*but its step has \d+.*If a transform makes it longer"):
        take(js.Loader(source, batch_size=8, buckets=js.Buckets("x", LENGTHS, cut=True), **doubled))


def test_a_bad_record_is_named_or_masked():
    records = [{"id": n, "x": tokens(n)} for n in range(20)]
    records[0]["x"] = records[7]["x"] = None
    records[9]["x"] = np.ones((2, 2), np.int32)
    with pytest.raises(js.Error, match="length of record 0: the field 'x' has a null"):
        js.Loader(records, batch_size=4, buckets=js.Buckets("x", LENGTHS))
    batches = take(js.Loader(records, batch_size=4, buckets=js.Buckets("x", LENGTHS), on_error="mask"))
    assert sorted(column(batches)) == sorted(set(range(20)) - {0, 7, 9})
    assert not any(batch["x_mask"][~batch["__mask__"]].any() for batch in batches)
    with pytest.raises(js.Error, match=r"holds bytes, not a list.*source.map\(\).*by="):
        js.Loader([{"x": b"RIFF"}], batch_size=1, buckets=js.Buckets("x", LENGTHS), on_error="mask")


def test_mistakes_show_at_construction(source):
    def loader(*arguments, data=source, ragged=(), **options):
        return js.Loader(data, batch_size=8, ragged=ragged, buckets=js.Buckets(*arguments, **options))

    for make, message in [
        (lambda: loader("X", LENGTHS), "Did you mean 'x'"),
        (lambda: loader("X", LENGTHS, data=[{"x": [1]}]), "Did you mean 'x'"),
        (lambda: loader("x", LENGTHS, by="N"), "Did you mean 'n'"),
        (lambda: loader("x", LENGTHS, by="s", data=[{"x": [1], "s": 0.5}]), "whole number"),
        (lambda: loader("id", LENGTHS), "'id' holds int"),
        (lambda: loader([], LENGTHS), "at least one field"),
        (lambda: loader("x", 12), "must be a list"),
        (lambda: loader("x", [6, 3]), "3 comes after 6"),
        (lambda: loader("x", [0, 12]), "whole number"),
        (lambda: loader("x", range(1, 10**12)), "1 to 256 lengths"),
        (lambda: loader("x", LENGTHS, value={"y": 1}), "field in Buckets' value"),
        (lambda: loader("x", LENGTHS, window=4), "counts records"),
        (lambda: loader("x", LENGTHS, ragged=["x"]), "Choose one"),
        (lambda: loader("x", LENGTHS, data=js.ArraySource({"x": [[1]], "x_mask": [1]})), "already a field"),
        (lambda: loader("x", LENGTHS, value=0.5).read(0), "cannot hold the pad value 0.5"),
        (lambda: js.Loader(source, batch_size=8, buckets=LENGTHS), "buckets must be"),
    ]:
        with pytest.raises(js.Error, match=message):
            make()


def test_a_config_and_the_command(tmp_path, capsys, monkeypatch):
    def run(command, *options):
        monkeypatch.setattr("sys.argv", ["jaxshard", command, str(tmp_path / "run.yaml"), "--json", *options])
        with pytest.raises(SystemExit) as stopped:
            main()
        assert not stopped.value.code
        return json.loads(capsys.readouterr().out)

    write(tmp_path / "a.parquet", range(40))
    (tmp_path / "run.yaml").write_text(
        "source: a.parquet\nbatch_size: 4\nshuffle: true\nnested: true\n"
        "buckets: {fields: x, lengths: [3, 6, 12], by: n, value: -1, window: 20}"
    )
    loader = js.Loader.from_config(tmp_path / "run.yaml")
    assert_padded(take(loader), value=-1)
    assert [row["record"] for row in run("show", "--step", "3")["records"]] == loader.records(3).tolist()
    assert run("inspect", "--verify")["bad"] == []
    (tmp_path / "pad.yaml").write_text(
        "source: a.parquet\nbatch_size: 4\ntransforms: {type: pad, field: x, length: 12, value: -1}"
    )
    assert_padded(take(js.Loader.from_config(tmp_path / "pad.yaml")), [12], value=-1)


SAMPLES = [*range(900, 5000, 37), 1001, 2001, 2049]


def spoken(record):
    return {"audio": np.ones(SAMPLES[record["id"]], np.int8)}


@pytest.mark.parametrize(
    "stored",
    [
        lambda n: np.float32(round(n / 1000, 2)),
        lambda n: n // 100 / 10,  # Cut off, not rounded.
        lambda n: n // 1000,
        lambda n: f"{n / 1000:.1f}",
    ],
)
def test_rounded_durations_hold_their_samples(tmp_path, stored):
    table = {"id": range(len(SAMPLES)), "seconds": list(map(stored, SAMPLES)), "clip": [b""] * len(SAMPLES)}
    pq.write_table(pa.table(table), tmp_path / "a.parquet")
    lengths = [1000, 2000, 3000, 4000, 5100]
    buckets = js.Buckets("audio", lengths, by="seconds", rate=1000)
    batches = take(js.Loader(js.open(tmp_path / "a.parquet"), batch_size=1, transforms=[spoken], buckets=buckets))
    found = sorted((int(batch["audio"].sum()), batch["audio"].shape[1]) for batch in batches)
    assert [samples for samples, _ in found] == sorted(SAMPLES)
    spare = 1100 if isinstance(stored(0), int) else 150
    assert all(length <= min(n for n in lengths if n >= min(samples + spare, 5100)) for samples, length in found)


def test_durations_that_cannot_work_are_refused():
    def loader(seconds=2.05, lengths=(500, 3000), **options):
        records = [{"id": 0, "seconds": 0.25}, {"id": 1, "seconds": seconds}]
        buckets = js.Buckets("audio", lengths, **{"by": "seconds", "rate": 1000} | options)
        return js.Loader(records, batch_size=1, transforms=[spoken], buckets=buckets)

    for make, message in [
        (lambda: loader(rate=None), "If it holds seconds.*rate="),
        (lambda: loader(rate=0), "samples or frames in a second"),
        (lambda: loader(by=None), "with by="),
        (lambda: loader(float("nan")), "record 1.*some seconds from 0 on, not nan"),
        (lambda: loader(3.0), r"lasts 3 seconds, and may have the length 3,100.*cut=True"),
        (lambda: take(loader()), "has the length 900, but its step has 500.*rate=1000"),
    ]:
        with pytest.raises(js.Error, match=message):
            make()
    assert len(take(loader(3.0, [1000, 3000], cut=True))) == 2


def test_a_source_with_no_weight_is_measured_once_it_gets_one():
    sources = {name: [{"id": n, "x": tokens(n)} for n in ids] for name, ids in [("a", range(9)), ("b", range(9, 21))]}
    loader = js.Loader(
        js.Mixture(sources, {"a": 1, "b": 0}), batch_size=4, epochs=None, buckets=js.Buckets("x", LENGTHS)
    )
    with iter(loader) as batches:
        batches.reweight({"a": 0, "b": 1})
        assert min(column([next(batches)])) >= 9
