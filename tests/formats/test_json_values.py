"""Random values in JSON Lines and arrays, from the real writers. Python's own `json` is the oracle."""

import json
import math

import pyarrow as pa
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jaxshard as js
from jaxshard._formats.jsonl import index, survey
from jaxshard._storage.listing import listing
from jaxshard._storage.stores import Stores
from jaxshard._views.source import view_of
from support import column, take

_EDGES = [sign * 2**bits + step for sign in (1, -1) for bits in (53, 63, 64) for step in (-1, 0, 1)]
_text = st.text(max_size=6) | st.text('"\\/,[]{}\n\u2028é😀', max_size=6) | st.just("long " * 60)
_scalars = st.none() | st.booleans() | st.integers(-9, 9) | st.sampled_from(_EDGES) | st.floats() | _text
_values = st.recursive(
    _scalars | st.just("\ud83d"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_text, inner, max_size=2),
    max_leaves=4,
)
_records = st.dictionaries(st.sampled_from(["a", "b", "é"]) | _text, _values, max_size=3)


def leaves(value, depth=0):
    """Yields what is no list, with the lists around it; and a None for each list."""
    if isinstance(value, list):
        yield None, depth + 1
        for each in value:
            yield from leaves(each, depth + 1)
    elif value is not None:
        yield value, depth


def expected_type(values):
    """The manual's table, worked out from the values themselves."""
    found = [leaf for value in values for leaf in leaves(value)]
    depths = {depth for leaf, depth in found if leaf is not None}
    if len(depths) != 1 or max(depth for _, depth in found) > max(depths):
        return "object"
    types = {type(leaf) for leaf, _ in found if leaf is not None}
    integers = [leaf for leaf, _ in found if type(leaf) is int]
    if types == {int} and all(-(2**63) <= each < 2**63 for each in integers):
        return "int64"
    if types in ({float}, {int, float}) and all(abs(each) <= 2**53 for each in integers):
        return "float64"
    return "bool" if types == {bool} else "object"


def assert_read_as_python_reads(path, is_array, block_bytes=1 << 20):
    text = path.read_bytes().decode()
    records = json.loads(text) if is_array else [json.loads(line) for line in text.split("\n") if line.strip()]
    fields = list(dict.fromkeys(key for record in records for key in record))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(index, "BLOCK_BYTES", block_bytes)
        patch.setattr(survey, "_FEW", 1)  # So that each record is parsed only if the quick check finds it new.
        source = js.open(path)
    assert repr(list(source)) == repr([{field: record.get(field) for field in fields} for record in records])
    types = {field: str(spec.dtype) for field, spec in view_of(source).specs.items()}
    assert types == {field: expected_type([record.get(field) for record in records]) for field in fields}


@pytest.mark.slow
@given(
    records=st.lists(_records, min_size=1, max_size=8),
    is_array=st.booleans(),
    indent=st.sampled_from([None, 2]),
    block_bytes=st.sampled_from([32, 1 << 20]),
)
@example([{"a": "long " * 60}, {"a": None}, {"a": 1}], False, None, 32)
def test_what_json_writes(tmp_path_factory, records, is_array, indent, block_bytes):
    path = tmp_path_factory.mktemp("json") / "a.jsonl"
    path.write_text(json.dumps(records, indent=indent) if is_array else "\n".join(map(json.dumps, records)))
    assert_read_as_python_reads(path, is_array, block_bytes)


KINDS = [None, True, 1, 2**53, -(2**53) - 1, 2**63, 0.5, "a", "long " * 60, {}, [], [1], [2**63], [0.5], [[1]], [[]]]
KINDS += [math.nan, [-math.inf]]


@pytest.mark.slow
@pytest.mark.parametrize("is_array", [False, True])
def test_every_kind_is_noticed_after_every_other(tmp_path, is_array):
    for number, first in enumerate(KINDS):
        usual = {f"x{place}": first for place in range(len(KINDS))}
        records = [usual, *(usual | {field: late} for field, late in zip(usual, KINDS, strict=True))]
        path = tmp_path / f"{number}.jsonl"
        path.write_text(json.dumps(records) if is_array else "\n".join(map(json.dumps, records)))
        assert_read_as_python_reads(path, is_array)


def test_a_number_after_long_texts_is_noticed(tmp_path):
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"x": x}) for x in [*["long " * 60] * 99, 1, None]))
    source = js.open(tmp_path / "a.jsonl", fill_null={"x": 0})  # It must have one of the field's kinds.
    assert column(take(js.Loader(source, batch_size=101)), "x")[-2:] == [1, 0]


LATE_TOKENS = (
    "[] [-7] [null] null [123456789] [9007199254740993] [9223372036854775808] [1.0] [1e2] [NaN] [true] [[1]] [[]]"
)
LATE_TOKENS += ' ["1"] "[]" 1 {} [{}] [01] [1,] [-]'


@pytest.mark.parametrize("late", LATE_TOKENS.split())
def test_long_lists_of_integers_are_judged_by_their_bytes_as_by_their_values(tmp_path, monkeypatch, late):
    def found():
        try:
            return index.build(listing(path, Stores(None, {})).named[0][0]).summary
        except js.Error as error:
            return str(error)

    monkeypatch.setattr(survey, "_FEW", 1)
    path = tmp_path / "a.json"
    usual = json.dumps({"x": list(range(50_000, 50_020))})
    for shift in range(8):
        path.write_text(f'[{usual}, {usual}, {{"x": {late.replace("[", "[" + " " * shift, 1)}}}, {usual}]')
        with monkeypatch.context() as patch:
            patch.setattr(survey, "_LONG_LIST", 100)
            expected = found()
        assert found() == expected


def test_lists_of_tokens_are_not_decoded_for_the_index(tmp_path, monkeypatch):
    records = [{"x": None if n % 7 == 0 else list(range(n, n + 20))} for n in range(200)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    answers = []
    judge = survey._are_token_lists
    monkeypatch.setattr(survey, "_are_token_lists", lambda *given: answers.append(judge(*given)) or answers[-1])
    assert_read_as_python_reads(tmp_path / "a.jsonl", is_array=False)
    assert set(answers) == {True}


def test_records_that_hold_nothing_new_are_not_parsed(tmp_path, monkeypatch):
    records = [
        {"é": "long " * 60, "n": n, "turns": [{"a": n}], "point": [n, math.nan], "tag": "a"} for n in range(5000)
    ]
    records[3000]["n"] = 0.25
    parsed = []
    monkeypatch.setattr(survey, "parse", lambda text: parsed.append(text) or json.loads(text))
    for name, text in [("a.json", json.dumps(records, indent=1)), ("a.jsonl", "\n".join(map(json.dumps, records)))]:
        parsed.clear()
        (tmp_path / name).write_text(text)
        assert js.open(tmp_path / name).column("n")[3000] == 0.25
        assert 2 <= len(parsed) <= 64


_integers = st.integers(-(2**63), 2**63 - 1) | st.integers(-9, 9)
_COLUMNS = [
    (pa.bool_(), st.booleans()),
    (pa.int64(), _integers),
    (pa.float64(), st.floats()),
    (pa.string(), _text),
    (pa.list_(pa.int32()), st.lists(st.integers(0, 70_000), max_size=3)),
    (pa.list_(pa.list_(pa.float64())), st.lists(st.lists(st.floats(-9, 9), max_size=2), max_size=2)),
    (pa.list_(pa.struct({"role": pa.string()})), st.lists(st.fixed_dictionaries({"role": _text}), max_size=2)),
]


@st.composite
def tables(draw):
    rows = draw(st.integers(1, 6))
    columns = draw(st.dictionaries(st.text('ab/é" ', min_size=1, max_size=3), st.sampled_from(_COLUMNS), min_size=1))
    return pa.table(
        {
            name: pa.array(draw(st.lists(values | st.none(), min_size=rows, max_size=rows)), type)
            for name, (type, values) in columns.items()
        }
    )


@pytest.mark.slow
@pytest.mark.parametrize("writer", ["pandas", "datasets"])
@given(table=tables(), is_array=st.booleans(), escapes=st.booleans(), indent=st.sampled_from([0, 2]))
@settings(max_examples=40, deadline=None)
def test_what_pandas_and_datasets_write(tmp_path_factory, writer, table, is_array, escapes, indent):
    import datasets

    path = tmp_path_factory.mktemp(writer) / "a.jsonl"
    data = table.to_pandas() if writer == "pandas" else datasets.Dataset(table)
    data.to_json(path, orient="records", lines=not is_array, force_ascii=escapes, indent=indent * is_array)
    assert_read_as_python_reads(path, is_array)
