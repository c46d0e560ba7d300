"""Everything at once: a format, a subset, packing, a mixture, a schedule, hosts, workers and resumes."""

import collections
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxshard as js
from jaxshard._views.footprint import Footprint
from jaxshard._views.source import as_source, view_of
from robots import TOP, write_robot
from support import (
    Noise,
    assert_same,
    column,
    host,
    job,
    manuals_format,
    schedules,
    state_after,
    write_array_records,
    write_ivecs,
    write_tar,
)
from trial import media, records, small
from trial.formats import FORMATS
from videos import shown

RECORDS = 90
OF_THE_TRIAL = ["gzip tar", "xz tar", "gzip JSON Lines", "zstd JSON Lines", "JSON array", "gzip TFRecord", "text"]


def tokens(number):
    return np.full(number % 7 + 1, number + 1)


class Mirrored(js.ParquetSource):
    def __getitem__(self, index):
        return {"npy": 100 - super().__getitem__(index)["npy"]}


def as_in_the_trial(name, folder):
    format = FORMATS[name]
    (folder / name).mkdir()
    format.write(folder / name / "a", range(15))
    format.write(folder / name / "b", range(15, 40))  # Their documents are twice as long as the others.
    with small.sizes():
        source = js.open(
            folder / name, **{"fields": ["tokens"]} if format.columns and not format.only else format.options
        )
    assert len(source.block_sizes) > 2
    if not format.only:
        assert list(map(summary, source)) == [summary(records.record(number)) for number in range(40)]
    return source


@pytest.fixture(scope="module")
def formats(tmp_path_factory):
    folder, members = tmp_path_factory.mktemp("data"), []
    for number in range(RECORDS):
        np.save(stream := io.BytesIO(), tokens(number))
        members.append((f"{number}.npy", stream.getvalue()))
    for start in range(0, RECORDS, 20):
        write_tar(folder / f"tar/{start:02d}.tar", members[start : start + 20])
    documents = [tokens(number) for number in range(RECORDS)]
    pq.write_table(pa.table({"npy": documents}), folder / "a.parquet", row_group_size=7)
    write_ivecs(folder / "ivecs/a.ivecs", documents[:31])
    write_ivecs(folder / "ivecs/b.ivecs", documents[31:])
    tiny_pages = {"data_page_size": 64, "write_batch_size": 4, "use_dictionary": False}
    pq.write_table(pa.table({"npy": documents}), folder / "one-group.parquet", **tiny_pages)
    slices = js.open(folder / "one-group.parquet", block_bytes=300)
    assert len(slices.block_sizes) > 3
    return {name: as_in_the_trial(name, folder) for name in OF_THE_TRIAL} | {
        "slices": slices,
        "lerobot": js.open(write_robot(folder / "robot", (40, 1, 19, 30), codec="short h264", more={"npy": tokens})),
        "format": js.open(folder / "ivecs", format=manuals_format()[1](block_records=8)),
        "wrapped": js.open([{"npy": document} for document in documents]),
        "subclass": Mirrored(folder / "a.parquet"),
        "tar": js.open(folder / "tar"),
        "parquet": js.open(folder / "a.parquet"),
        "array": js.ArraySource({"npy": documents}),
        "own": [{"npy": document} for document in documents],
        "array_record": js.open(write_array_records(folder / "records", [50, 40], record=lambda n: members[n][1])),
    }


def summary(record):
    """One number that tells a record's content, whatever its format."""
    value = next(record[name] for name in ("npy", "values", "record", "tokens", "text") if name in record)
    value = records.from_npy(value) if isinstance(value, bytes) else value
    pictures = np.sum(shown(record[TOP])) if TOP in record else 0
    return {"sum": int(np.dot(value, np.arange(1, len(value) + 1)) + 10_000 * pictures)}


def third(record):
    return summary(record)["sum"] % 3


def joined(source):
    keyed = source.map(lambda record: record | summary(record), version=1)
    sums = js.ArraySource({"sum": np.unique(keyed.column("sum"))[1:]}).map(lambda record: record | {"more": 0})
    return keyed.join(sums, on="sum", missing="skip")


VIEWS = {
    "map": lambda source: source.map(lambda record: record | {"mapped": True}),
    "filter": lambda source: source.filter(lambda record: summary(record)["sum"] % 3, version=1),
    "join": joined,
}


def draw_source(draw, formats):
    source = formats[name := draw(st.sampled_from(list(formats)))]
    subset = draw(st.sampled_from(["all"] if name == "own" else ["all", "split", "select"]))
    if name not in ("own", "text"):
        for view in draw(st.lists(st.sampled_from(list(VIEWS)), max_size=2, unique=True)):
            source = VIEWS[view](source)
    if subset == "split":
        source = source.split({"a": 0.6, "b": 0.4}, draw(st.integers(0, 3)))["a"]
    if subset == "select":
        source = source.select([*draw(st.lists(st.integers(0, len(source) - 1), max_size=50)), 0])
    if name == "text":
        tokenize = draw(st.sampled_from([records.tokenize, records.tokenize_chat]))
        options = {"on_error": "skip", "max_skipped": 1, "keep_tokens": draw(st.sampled_from([False, None]))}
        source = js.Packed(source, "text", length=17, tokenize=tokenize, end_token=1, **options)
    elif name != "array_record" and (mode := draw(st.sampled_from([None, "concat", "best_fit"]))):
        options = draw(st.sampled_from([{}, {"overflow": "truncate", "block_documents": 20, "keep_tokens": True}]))
        field = next(field for field in ("values", "npy", "tokens") if field in source[0])
        source = js.Packed(source, field, length=draw(st.integers(3, 12)), mode=mode, **options)
    extra = draw(st.sampled_from([None, None, "windows", "weighted"])) if name != "own" else None
    if extra == "weighted":
        source = source.weighted(1 + np.arange(len(source)) % 3)
    if extra == "windows" and isinstance(source, js.Packed):
        source = source.windows({"positions": [-1, 0, 2]})
    elif extra == "windows" and name == "lerobot":
        source = source.windows({TOP: [-1, 0], "action": range(3)}, across_gaps=False)
    return source


def renamed(by_name, name):
    return {name: by_name["a"], "b": by_name["b"]} if isinstance(by_name, dict) else by_name


def can_be_recognised(source):
    """A source of one's own with no fingerprint cannot, so its renaming is refused."""
    return all(stored.identity != stored.bare_identity for stored in Footprint(view_of(as_source(source))).used)


def reweighted(loader, state, weights):
    with iter(loader) as batches:
        batches.set_state(state)
        batches.reweight(weights)
        return batches.get_state()


@pytest.mark.usefixtures("warm_workers")
@settings(max_examples=min(settings().max_examples, 50))
@given(st.data())
def test_the_laws(formats, data):
    draw = data.draw
    sources = {name: draw_source(draw, formats) for name in "ab"[: draw(st.integers(1, 2))]}
    source = sources["a"]
    if len(sources) == 2:
        weights = {"a": draw(st.integers(1, 4)), "b": draw(st.integers(0, 4))}
        layout = draw(st.sampled_from(["spread", "by_source"]))
        weights = draw(st.sampled_from([weights, weights, "remaining"]))
        source = js.Mixture(sources, weights, layout=layout)
    memory = draw(st.sampled_from([None] * 5 + ["2KiB"]))  # Only `shuffle=True` goes on with too little.
    shuffles = st.just(True) if memory else schedules
    options = {
        "batch_size": 12,
        "shuffle": {name: draw(shuffles) for name in sources} if len(sources) == 2 else draw(shuffles),
        "seed": draw(st.integers(0, 2**64 - 1)),
        "epochs": draw(st.integers(1, 2)),
        "transforms": [summary, Noise()],
        "id_field": "id",
    }
    if by := draw(st.sampled_from([None, None, third, "__source__" if len(sources) == 2 else third])):
        sizes = draw(st.sampled_from([None, lambda key: 6 if key in (0, "a", "z") else 18]))
        options["buckets"] = js.Groups(by, batch_sizes=sizes, version=1 if by is third else None)
    loader = js.Loader(source, threads=1, **options)
    expected = job(source, 1, threads=1, **options)
    assert by is not third or all(len(set(batch["sum"][batch["__mask__"]] % 3)) == 1 for batch in expected)
    ids = np.concatenate([loader.records(step) for step in range(len(loader))])
    given_ids = np.concatenate([batch["id"] for batch in expected])
    np.testing.assert_array_equal(given_ids if given_ids.ndim == 1 else given_ids.view(np.int64)[:, 0], ids)
    ids = ids[ids >= 0].tolist()
    assert len(ids) == options["epochs"] * len(source)
    by_id = js.Mixture(sources) if len(sources) == 2 else source  # One with weights has no fixed order to index.
    assert column(expected, "sum") == [summary(by_id[record])["sum"] for record in ids]
    total = sum(map(len, sources.values()))  # A weighted source's ids count on through its epochs.
    counts, start = collections.Counter(record % total for record in ids), 0
    for part in sources.values():
        assert np.ptp([counts[start + record] for record in range(len(part))]) <= (len(sources) == 2)
        start += len(part)

    batches, state, stops = [], None, sorted(draw(st.lists(st.integers(0, len(loader)), max_size=2)))
    new_weights = None
    if len(sources) == 2 and weights != "remaining" and stops and not by and draw(st.booleans()):
        new_weights = {"a": draw(st.integers(0, 4)), "b": draw(st.integers(1, 4))}
        with iter(loader) as unbroken:
            unbroken.skip(stops[0])
            unbroken.reweight(new_weights)
            expected[stops[0] :] = unbroken
    shuffle = options["shuffle"]
    for stop in [*stops, len(loader)]:
        if state and len(sources) == 2:
            name = draw(st.sampled_from("az"))
            name = name if can_be_recognised(sources["a"]) else "a"
            source = js.Mixture(renamed(sources, name), renamed(weights, name), layout=layout)
            options["shuffle"] = renamed(shuffle, name)
        processes = draw(st.sampled_from([0] * 17 + [2]))
        hosts, steps = 1 if processes else draw(st.sampled_from([1, 2, 3, 6])), stop - len(batches)
        machine = {"threads": draw(st.integers(1, 4)), "processes": processes, "memory": memory}
        batches += job(source, hosts, steps, state, **machine, **options)
        last_host = js.Loader(source, sharding=host(hosts - 1, hosts), **options).map(len)
        state = state_after(last_host, steps, state)
        if new_weights:
            state, new_weights = reweighted(last_host, state, new_weights), None
        state = json.loads(json.dumps(state))
    assert_same(batches, expected)


def test_the_laws_hold_through_the_transforms_of_media_and_tables(tmp_path):
    FORMATS["media"].write(tmp_path / "a", range(20))
    clip, sound = js.video.RandomClip("video", media.CLIP_FRAMES), js.audio.Resample("sound", media.RATE)
    table = js.Categories("episode", vocabulary=[2, 0]), js.Stack(["episode", "x"], "dense")
    left = js.Pad("tokens", records.LONGEST, side="left")
    transforms = [clip, sound, js.image.RandomResizedCrop("pictures", 16), *table, left]
    source, options = js.open(tmp_path), {"batch_size": 6, "shuffle": True, "transforms": transforms}
    expected = job(source, 1, threads=1, **options)
    assert sorted(column(expected)) == list(range(20))
    for batch in expected:
        for place in np.flatnonzero(batch["__mask__"]):
            number = int(batch["id"][place])
            media.check_and_remove(row := {name: values[place] for name, values in batch.items()})
            assert row["dense"].tolist() == [[2, 0, 1][number // 9], number / 2]
            assert (
                row["tokens"].tolist() == ([0] * records.LONGEST + records.tokens(number).tolist())[-records.LONGEST :]
            )
    state = state_after(js.Loader(source, **options), 1)
    assert_same(job(source, 3, None, state, threads=2, **options), expected[1:])
