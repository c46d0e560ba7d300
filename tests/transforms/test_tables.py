"""`Categories`, `Stack` and `Pad` on tables: their values, and that every way through the loader gives the same."""

import pickle

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxshard as js
from jaxshard._common.columns import Lists
from jaxshard._formats.columnar import values
from jaxshard._loader.collate import Collator
from jaxshard._native import hashes, library
from jaxshard._transforms import category_ids
from jaxshard.shuffle import Stratified
from support import assert_same, column, state_after, take

SWITCHES = pytest.mark.parametrize("switch", ["", "0"], ids=["kernel", "plain"])
WORDS = ["", "a", "é", "68fd1e64", "x" * 33, "a\0"]


def documented(value, buckets):
    """The formula of the manual."""
    if value is None:
        return 0
    data = (value % 2**64).to_bytes(8, "little") if isinstance(value, int) else value
    return 1 + xxhash.xxh64_intdigest(data.encode() if isinstance(data, str) else data) % (buckets - 1)


@SWITCHES
def test_hashed_ids_never_change(monkeypatch, switch):
    monkeypatch.setenv(library.SWITCH, switch)
    pinned = [
        ("", 812032012),
        ("68fd1e64", 71027442),
        ("Zürich", 1191067637),
        (b"abc", 921658246),
        ("a category of more than thirty-two bytes", 649009599),
        (0, 879620440),
        (-1, 1125528615),
        (9223372036854775808, 1855586875),
    ]
    assert xxhash.xxh64_intdigest(b"") == 0xEF46DB3751D8E999  # As in xxHash's own checks.
    ids = js.Categories("x", buckets=2**31)
    for value, expected in pinned:
        assert ids.map({"x": value})["x"] == expected == documented(value, 2**31)
        assert ids.map({"x": np.array([value] * 2)})["x"].tolist() == [expected] * 2


@SWITCHES
def test_strings_of_every_length_and_integers_of_every_width_follow_the_formula(monkeypatch, switch):
    monkeypatch.setenv(library.SWITCH, switch)
    rng, ids = np.random.default_rng(0), js.Categories("x", buckets=1009)
    strings = [rng.bytes(size) for size in range(200)] + [None]
    assert ids.map({"x": strings})["x"].tolist() == [documented(each, 1009) for each in strings]
    for dtype in ("i1", "u2", "i4", ">i8", "u8"):
        integers = np.frombuffer(rng.bytes(480), dtype).reshape(-1, 3)
        found = ids.map({"x": integers})["x"]
        assert (found.dtype, found.shape) == (np.int32, integers.shape)
        assert found.ravel().tolist() == [documented(each, 1009) for each in integers.ravel().tolist()]


@pytest.mark.skipif(library.why_not() is not None, reason="needs the kernel")
@pytest.mark.parametrize("offsets", [[-1, 2], [3, 2], [0, 5]])
def test_the_kernel_hashes_nothing_outside_its_bytes(offsets):
    with pytest.raises(ValueError, match="offsets"):
        hashes.xxh64(np.zeros(4, np.uint8), np.array(offsets))


def test_a_vocabulary_tells_apart_entries_with_one_hash(monkeypatch):
    monkeypatch.setenv(library.SWITCH, "0")
    monkeypatch.setattr(category_ids.xxhash, "xxh64_intdigest", len)
    ids = pickle.loads(pickle.dumps(js.Categories("x", vocabulary=["ab", b"cd", "e", "fg"])))
    words = ["fg", "zz", "ab", None, b"e", "cd", "long"]
    assert ids.map({"x": words})["x"].tolist() == [ids.map({"x": word})["x"] for word in words] == [4, 0, 1, 0, 3, 2, 0]


def table_of(start, stop, nulls):
    rng = np.random.default_rng(start)

    def some(choices, kind):
        return pa.array(
            [
                None if nulls and rng.random() < 0.2 else choices[n]
                for n in rng.integers(len(choices), size=stop - start)
            ],
            kind,
        )

    return pa.table(
        {
            "id": np.arange(start, stop),
            "word": some(WORDS, pa.string()),
            "city": some(WORDS, pa.large_string()).dictionary_encode(),
            "raw": some([b"\xff", b""], pa.binary()),
            "user": some([0, 7, 2**63, 2**64 - 1], pa.uint64()),
            "shop": some([-5, 3, 9], pa.int16()),
            "age": some([0.1, -2.5], pa.float32()),
            "visits": some([1, 300], pa.int16()),
            "seen": some([[], [1], [4, 5, 6, 7], list(range(600)), [2, None] if nulls else [2]], pa.list_(pa.int32())),
            "tags": some([[], ["a", None], ["é", "b", "a"]], pa.list_(pa.string())),
        }
    )


TRANSFORMS = [
    js.Categories(["word", "raw", "user", "tags"], buckets={"word": 50, "raw": 9, "user": 2**31, "tags": 100}),
    js.Categories(["city", "shop"], vocabulary={"city": ["é", "unseen", ""], "shop": [9, -5]}),
    js.Stack(["word", "city", "raw", "user", "shop"], "ids"),
    js.Stack(["age", "visits"], "dense"),
    js.Pad("seen", 3, value=-1, cut=True),
    js.Pad("tags", 4),
]
FILL = {"word": "a", "age": 1.5, "visits": 2, "seen": 8, "tags": ["z"]}


def expected_of(row):
    row = {name: FILL.get(name) if value is None else value for name, value in row.items()}
    seen = [] if row["seen"] == 8 else [8 if each is None else each for each in row["seen"]][:3]
    return {
        "ids": [
            documented(row["word"], 50),
            {"é": 1, "": 3}.get(row["city"], 0),
            documented(row["raw"], 9),
            documented(row["user"], 2**31),
            {9: 1, -5: 2}.get(row["shop"], 0),
        ],
        "dense": [row["age"], row["visits"]],
        "seen": seen + [-1] * (3 - len(seen)),
        "seen_mask": [place < len(seen) for place in range(3)],
        "tags": [documented(tag, 100) for tag in row["tags"]] + [0] * (4 - len(row["tags"])),
    }


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    """The same rows in each layout, and as Python's values."""
    parts = [table_of(0, 300, nulls=False), table_of(300, 400, nulls=True)]
    writers = {
        "parquet": lambda table, path: pq.write_table(table, path, row_group_size=70),
        "pq": lambda table, path: pq.write_table(table, path, use_dictionary=False, store_schema=False),
        "arrow": lambda table, path: pyarrow.feather.write_feather(table, path, "uncompressed", chunksize=90),
        "feather": lambda table, path: pyarrow.feather.write_feather(table, path, "zstd"),
    }
    sources = {}
    for suffix, write in writers.items():
        folder = tmp_path_factory.mktemp(suffix)
        for number, table in enumerate(parts):
            write(table, str(folder / f"{number}.{suffix}"))
        sources[suffix] = js.open(folder, fill_null=FILL)
    return sources, [row for table in parts for row in table.to_pylist()]


def check(batches, rows):
    for name in expected_of(rows[0]):
        assert column(batches, name) == [expected_of(rows[number])[name] for number in column(batches)], name
    assert {batch[name].dtype for batch in batches for name in ("ids", "seen", "tags")} == {np.dtype(np.int32)}


@pytest.mark.slow
@SWITCHES
@pytest.mark.parametrize("layout", ["parquet", "pq", "arrow", "feather"])
def test_no_value_or_row_of_a_table_becomes_an_object(tables, monkeypatch, layout, switch):
    monkeypatch.setenv(library.SWITCH, switch)
    sources, rows = tables
    source = sources[layout]
    mixture = js.Mixture({"a": source.select(range(0, 400, 2)), "b": source.split({"b": 0.5, "c": 0.5})["b"]})
    made, tolist = [], Lists.tolist
    monkeypatch.setattr(Lists, "tolist", lambda self: made.append(len(self)) or tolist(self))
    monkeypatch.setattr(values, "objects", lambda *_: pytest.fail("A block made objects."))
    monkeypatch.setattr(values, "_objects", lambda *_: pytest.fail("A block made objects."))
    monkeypatch.setattr(Collator, "fill", lambda *_: pytest.fail("A step went record by record."))
    for each in (source, mixture):
        batches = take(js.Loader(each, batch_size=300, shuffle=True, transforms=TRANSFORMS))
        check(batches, rows)
        assert batches[0]["dense"].dtype == np.float32
    assert max(made) < 100  # Only the first records, which tell the specs.


def same(record):
    return record


@pytest.mark.slow
@settings(max_examples=25)
@given(st.data())
def test_every_way_gives_the_same_values(tables, data):
    sources, rows = tables
    draw = data.draw
    source = draw(st.sampled_from(list(sources.values())))
    source = draw(st.sampled_from([source, source.map(same), js.Mixture({"a": source, "b": source.map(same)})]))
    transforms = list(TRANSFORMS)
    if draw(st.booleans()):
        transforms.insert(draw(st.integers(0, len(transforms))), same)
    options = {
        "shuffle": draw(st.sampled_from([False, True, Stratified(2, interleave=True)])),
        "seed": draw(st.integers(0, 9)),
    }
    check(take(js.Loader(source, batch_size=64, transforms=transforms, **options), 2), rows)


@pytest.mark.slow
@pytest.mark.usefixtures("warm_workers")
@pytest.mark.filterwarnings("ignore:The order needs", "ignore:The blocks in use")
def test_workers_restores_and_little_memory_change_nothing(tables):
    sources, rows = tables
    options = {"batch_size": 100, "shuffle": True, "transforms": TRANSFORMS}
    loader = js.Loader(sources["parquet"], **options)
    check(batches := take(loader), rows)
    assert_same(take(js.Loader(sources["parquet"], processes=1, **options)), batches)
    assert_same(take(js.Loader(sources["parquet"], memory="100KiB", **options)), batches)
    plain = js.Loader(sources["parquet"], batch_size=100, shuffle=True, ragged=["seen", "user", "shop"])
    assert_same(take(loader, state=state_after(plain, 1)), batches[1:])
    assert sources["parquet"][0]["word"] == rows[0]["word"]


@pytest.mark.parametrize(("narrow", "wide", "value"), [("int16", "int64", 2**40), ("float32", "float64", 0.1)])
def test_padded_lists_have_the_type_that_holds_every_files_values(tmp_path, narrow, wide, value):
    for name, dtype, row in [("a", narrow, [1]), ("b", wide, [value, 2])]:
        pq.write_table(pa.table({"x": pa.array([row], pa.list_(getattr(pa, dtype)()))}), tmp_path / f"{name}.parquet")
    batches = take(js.Loader(js.open(tmp_path), batch_size=1, transforms=[js.Pad("x", 2, value=value)]))
    assert column(batches, "x") == [[1, value], [value, 2]]
    assert {batch["x"].dtype for batch in batches} == {np.dtype(wide)}


def test_an_integer_in_json_is_not_rounded_where_the_matrix_takes_its_fields_name(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"a": 0.5}\n{"a": 16777217}\n')
    with pytest.raises(js.Error, match=r"line 2 of .*16777217, which float32 cannot hold"):
        take(js.Loader(js.open(tmp_path), batch_size=2, transforms=[js.Stack(["a"], "a", dtype="float32")]))


def test_other_sources_and_batch_transforms():
    records = [{"c": "a", "d": 5, "x": 1.5}, {"c": None, "d": -1, "x": 2}]
    steps = [js.Categories(["c", "d"], buckets=99), js.Stack(["d", "c"], "ids")]
    arrays = js.ArraySource({name: [record[name] for record in records] for name in records[0]})
    for source, argument in [(records, "transforms"), (arrays, "transforms"), (arrays, "batch_transforms")]:
        batch = js.Loader(source, batch_size=2, **{argument: steps}).read(0)
        assert batch["ids"].tolist() == [[documented(5, 99), documented("a", 99)], [documented(-1, 99), 0]]
        assert batch["ids"].dtype == np.int32 and batch.keys() == {"ids", "x", "__mask__"}


def test_a_field_is_converted_again_by_a_second_transform(tables):
    sources, rows = tables
    twice = [js.Categories("city", buckets=50), js.Categories("city", buckets=7)]
    batch = js.Loader(sources["parquet"].select(range(50)), batch_size=50, transforms=twice, ragged=["seen"]).read(0)
    assert batch["city"].tolist() == [documented(documented(row["city"], 50), 7) for row in rows[:50]]


@pytest.mark.parametrize(
    ("transform", "reason"),
    [
        (js.Stack(["big"], "x", dtype="float32"), "16777217, which float32 cannot hold"),
        (js.Stack(["big"], "x", dtype="int8"), "which int8 cannot hold"),
        (js.Stack(["huge"], "x", dtype="float32"), "which float32 cannot hold"),
        (js.Stack(["huge"], "x", dtype="int32"), "which int32 cannot hold"),
        (js.Stack(["big", "null"], "x"), "'null' has a null"),
        (js.Pad("list", 2), "has the length 3"),
    ],
    ids=repr,
)
def test_a_value_that_would_change_names_its_record_or_is_masked(tmp_path, transform, reason):
    columns = {"big": 2**24 + 1, "huge": 1e300, "null": None}
    table = {name: [1] * 7 + [value] for name, value in columns.items()} | {"list": [[1]] * 7 + [[1, 2, 3]]}
    pq.write_table(pa.table(table), tmp_path / "a.parquet")
    source = js.open(tmp_path, fields=getattr(transform, "fields", ["list"]))
    with pytest.raises(js.Error, match=rf"record 7 of .*a\.parquet.*{reason}"):
        take(js.Loader(source, batch_size=8, transforms=[transform]))
    (batch,) = take(js.Loader(source, batch_size=8, transforms=[transform], on_error="mask"))
    assert batch["__mask__"].tolist() == [True] * 7 + [False]


def test_a_named_dtype_rounds_floats_and_arrays_get_a_new_last_axis():
    a = np.random.default_rng(0).random((300, 2))
    stacked = js.Stack(["a", "b"], "a", dtype="bfloat16").map({"a": a, "b": np.ones((300, 2), bool)})
    assert stacked.keys() == {"a"} and stacked["a"].shape == (300, 2, 2)
    assert (stacked["a"][..., 0] == a.astype("bfloat16")).all() and (stacked["a"][..., 1] == 1).all()


@pytest.mark.parametrize(
    ("attempt", "reason"),
    [
        (lambda: js.Categories("a"), "either buckets= or vocabulary= for 'a'"),
        (lambda: js.Categories("a", buckets=3, vocabulary=["x"]), "not both"),
        (lambda: js.Categories("a", buckets=1), "at least 2|from 2"),
        (lambda: js.Categories("a", buckets={"b": 3}), "'b'"),
        (lambda: js.Categories("a", vocabulary={"x", "y"}), "fixed order"),
        (lambda: js.Categories("a", vocabulary=["x", b"x"]), "more than once"),
        (lambda: js.Categories("a", vocabulary=["x", 1]), "all integers"),
        (lambda: js.Categories("a", vocabulary=[1]).map({"a": "1"}), "'a'.*holds text"),
        (lambda: js.Categories("a", buckets=3).map({"a": 1.0}), "'a'.*1.0 is not"),
        (lambda: js.Categories("a", buckets=3).map({"a": np.array([True])}), "True is not"),
        (lambda: js.Categories("a", buckets=3).map({"a": 2**64}), "64-bit"),
        (lambda: js.Categories("a", buckets=3).map({"b": 1}), "'a'"),
        (lambda: js.Stack([], "x"), "one or more"),
        (lambda: js.Stack(["a", "b", "b"], "x"), "'b' more than once"),
        (lambda: js.Stack(["a"], "x", dtype="str"), "type of numbers"),
        (lambda: js.Stack(["a"], "x").map({"a": 1, "x": 2}), "already a field"),
        (lambda: js.Stack(["a"], "x").map({"a": "1"}), "js.Categories"),
        (lambda: js.Stack(["a", "b"], "x").map({"a": 1, "b": [2]}), "shape"),
        (lambda: js.Stack(["a", "b"], "x").map({"a": 2**60 + 1, "b": 0.5}), "float64 cannot hold"),
    ],
)
def test_mistakes_are_explained(attempt, reason):
    with pytest.raises(js.Error, match=reason):
        attempt()


@pytest.mark.parametrize("write", [pq.write_table, pyarrow.feather.write_feather])
def test_one_number_fills_all_the_columns_of_numbers(tmp_path, write):
    columns = {"i": [1, None], "f": [0.5, None], "l": [[1], [None]], "b": [True, None], "t": ["a", None]}
    write(pa.table(columns), path := str(tmp_path / ("a.parquet" if write is pq.write_table else "a.arrow")))
    record = js.open(path, fill_null=-1)[1]
    assert record | {"l": record["l"].tolist()} == {"i": -1, "f": -1.0, "l": [-1], "b": None, "t": None}
    assert js.open(path, fields=["f"], fill_null=0.25)[1] == {"f": 0.25}
    with pytest.raises(js.Error, match=r"0\.25 for 'i'"):
        js.open(path, fill_null=0.25)
    with pytest.raises(js.Error, match="one number, or a dict"):
        js.open(path, fill_null="0")
