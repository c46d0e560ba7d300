"""JSON Lines as people and their tools write it. Python's own `json` is the oracle."""

import bz2
import gzip
import json
import math
import os
import pickle
import shutil
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxshard as js
import servers
from jaxshard._formats.jsonl import blocks, index
from support import assert_same, column, job, take, write_files

RECORDS = [
    {"id": n, "text": f'é "{n}"\n\u2028\x85😀', "score": n / 4, "tokens": [n, 7], "messages": [{"role": "user"}] * n}
    for n in range(1, 9)
]


def dumped(records, end="\n", **options):
    return "".join(json.dumps(record, **options) + end for record in records).encode()


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else dumped(content))
    return path


@pytest.fixture
def opened(tmp_path):
    return lambda content, **options: js.JsonlSource(write(tmp_path / "a.jsonl", content), **options)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(index, "BLOCK_BYTES", 64)


@pytest.fixture
def server(tmp_path):
    with servers.Faulty(tmp_path) as running:
        yield running


SAVED = {
    "clean": dumped(RECORDS),
    "unescaped": dumped(RECORDS, ensure_ascii=False, separators=(",", ":")),
    "CRLF": dumped(RECORDS, "\r\n"),
    "CRLF twice over": dumped(RECORDS, "\r\r\n"),
    "BOM": b"\xef\xbb\xbf" + dumped(RECORDS),
    "BOM on a blank line": b"\xef\xbb\xbf\r\n" + dumped(RECORDS),
    "joined files with BOMs": b"".join(b"\xef\xbb\xbf" + dumped([record]) for record in RECORDS),
    "blank lines": b"\n\n" + dumped(RECORDS, "\n \t\r\n\n"),
    "indented": b"  " + dumped(RECORDS, " \n\t"),
    "no last newline": dumped(RECORDS)[:-1],
}


@pytest.mark.parametrize("name", SAVED)
def test_however_it_was_saved_the_records_are_the_same(opened, name):
    assert list(opened(SAVED[name])) == RECORDS


@given(
    lines=st.lists(st.tuples(st.text(" \t\r", max_size=12), st.none() | st.integers(0, 30)), max_size=25),
    end=st.sampled_from(["", "\n"]),
    block_bytes=st.sampled_from([8, 9, 16, 50]),
)
def test_lines_are_found_wherever_blocks_end(tmp_path_factory, lines, end, block_bytes):
    texts = [space + ("" if size is None else json.dumps({"x": "x" * size})) + space for space, size in lines]
    path = write(tmp_path_factory.mktemp("lines") / "a.jsonl", ("\n".join(texts) + end).encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(index, "BLOCK_BYTES", block_bytes)
        source = js.JsonlSource(path)
    expected = [(number, json.loads(text)) for number, text in enumerate(texts, 1) if text.strip()]
    assert [(source.locate(n).line, record) for n, record in enumerate(source)] == expected
    assert [source.locate(n).index for n in range(len(source))] == list(range(len(expected)))


def test_the_real_writers(tmp_path):
    import datasets
    import duckdb
    import polars

    table = pa.Table.from_pylist(RECORDS)
    table.to_pandas().to_json(tmp_path / "pandas.json.gz", orient="records", lines=True)
    polars.from_arrow(table).write_ndjson(tmp_path / "polars.ndjson")
    duckdb.sql(f"COPY (SELECT * FROM \"table\") TO '{tmp_path}/duckdb.json.zst'")
    datasets.Dataset(table).to_json(tmp_path / "datasets.jsonl")
    for name in ("pandas.json.gz", "polars.ndjson", "duckdb.json.zst", "datasets.jsonl"):
        assert list(js.JsonlSource(tmp_path / name)) == RECORDS, name


@pytest.mark.parametrize("fields", [None, ["x"]])
@pytest.mark.parametrize(
    "value",
    [
        "NaN",
        "-Infinity",
        "1e999",
        "-0.0",
        "1.0",
        "0.1",
        "5e-324",
        str(2**64 + 1),
        str(-(10**40)),
        r'"\ud83d"',
        r'"\u0000"',
    ],
)
def test_values_are_those_of_pythons_json(opened, value, fields):
    line = f'{{"x": 0, "x": [{value}]}}'
    assert repr(opened(line.encode(), fields=fields)[0]) == repr(json.loads(line))


def test_odd_keys_can_be_chosen(opened):
    record = {key: number for number, key in enumerate(['a"\\\n', "", "\ud83d", "é", "line", "__class__"])}
    for key, number in record.items():
        assert opened([record, {key: number}], fields=[key]).__getitems__([0, 1]) == [{key: number}] * 2


FORMS = [
    ([1, 2], "int64"),
    ([1, 2.5], "float64"),
    ([2**62 + 1, 2], "int64"),
    ([True, False], "bool"),
    ([[1, 2], [3, 4]], "int64"),
    ([[[1], [2]], [[3], [math.inf]]], "float64"),
    ([2**53 + 1, 0.5], "object"),
    ([1, 2**63], "object"),
    ([1, True], "object"),
    ([1, "1"], "object"),
    ([1, [1]], "object"),
    ([1, []], "object"),
    ([[1], [[None]]], "object"),
    ([None, None], "object"),
    ([[], [{"role": "user"}]], "object"),
    ([["a"], ["b"]], "object"),
    ([{"a": 1}, {"b": [2]}], "object"),
]


@pytest.mark.parametrize(("values", "dtype"), FORMS)
def test_a_fields_type_holds_its_values_in_all_files_on_every_host(tmp_path, values, dtype):
    for number, value in enumerate(values):
        write(tmp_path / f"{number}.jsonl", [{"x": value}])
    source = js.JsonlSource(tmp_path)
    (whole,) = take(js.Loader(source, batch_size=2))
    assert (whole["x"].dtype, whole["x"].tolist()) == (dtype, values)
    assert_same(job(source, 2, batch_size=2), [whole])


def test_keys_that_some_lines_lack_are_none(opened):
    source = opened([{"a": "x"}, {"n": 2, "a": "y"}, {}])
    assert [list(record.items()) for record in source] == [
        [("a", "x"), ("n", None)],
        [("a", "y"), ("n", 2)],
        [("a", None), ("n", None)],
    ]
    with pytest.raises(js.Error, match=r"line 1 of .*'n' has a null.*ragged=\['n'\]"):
        take(js.Loader(source, batch_size=3))
    assert take(js.Loader(source, batch_size=3, ragged=["n"]))[0]["n"].tolist() == [None, 2, None]


@pytest.mark.slow
@given(
    st.lists(
        st.sampled_from([0, -(2**63), 2**63, 0.5, math.nan, True, None, "a", [1], [0.5], {}]), min_size=1, max_size=4
    )
)
@settings(max_examples=40)
def test_decoding_whole_columns_gives_what_decoding_records_does(tmp_path_factory, values):
    source = js.JsonlSource(write(tmp_path_factory.mktemp("columns") / "a.jsonl", [{"x": value} for value in values]))

    def outcome(**options):
        try:
            return repr(take(js.Loader(source, batch_size=len(values), **options)))
        except js.Error as error:
            return str(error)

    for ragged in ([], ["x"]):
        assert outcome(ragged=ragged) == outcome(ragged=ragged, transforms=[dict])


def test_sound_lines_are_decoded_as_columns(opened, monkeypatch):
    loader = js.Loader(opened(RECORDS).select([3, 1]), batch_size=2)
    monkeypatch.delattr("jaxshard._loader.collate.Collator.fill")
    assert column(take(loader)) == [4, 2]


def late(**values):
    """Only its line 1,101 has these values."""
    return [{"n": n} | (values if n == 1100 else {}) for n in range(1200)]


def test_a_key_that_one_late_line_has_is_a_field(opened):
    source = opened(late(extra="x"))
    assert source.__getitems__([0, 1100]) == [{"n": 0, "extra": None}, {"n": 1100, "extra": "x"}]
    extras = [None] * 1100 + ["x"] + [None] * 99
    assert source.column("extra").tolist() == extras
    assert len(source.filter(lambda record: record["extra"], version=1, fields=["extra"])) == 1
    for fields in (None, ["extra"], ["n", "extra"]):
        assert column(take(js.Loader(opened(late(extra="x"), fields=fields), batch_size=600)), "extra") == extras
    assert column(take(js.Loader(opened(late(extra="x"), fields=["n"]), batch_size=600)), "n") == list(range(1200))
    assert opened(late(extra=7), fill_null={"extra": 0}).column("extra").tolist() == [0] * 1100 + [7] + [0] * 99


def test_a_key_that_no_line_has_is_refused_unless_it_may_be_absent(opened):
    with pytest.raises(js.Error, match=r"Unknown field 'extre'.*fill_null=\{'extre': None\}"):
        opened(late(extra={"extre": 1}), fields=["n", "extre"])
    with pytest.raises(js.Error, match=r"Unknown field 'extre'. Did you mean 'extra'"):
        opened(late(extra=1), fill_null={"extre": 0})
    assert opened(late(), fields=["n", "extra"], fill_null={"extra": None})[1100] == {"n": 1100, "extra": None}


@pytest.mark.parametrize(("value", "dtype"), [(0.5, "float64"), (2**62 + 1, "int64"), (2**63, "object")])
def test_one_late_number_settles_the_type_of_every_batch(opened, value, dtype):
    batches = take(js.Loader(opened(late(n=value)), batch_size=600))
    assert [batch["n"].dtype for batch in batches] == [dtype] * 2
    assert column(batches, "n") == [*range(1100), value, *range(1101, 1200)]


def test_the_values_beside_an_unreadable_one_count(opened):
    source = opened(b'{"n": 1}\n{"n": 0.5, "other": "\xff"}\n', fields=["n"])
    assert column(take(js.Loader(source, batch_size=2)), "n") == [1, 0.5]


def test_an_index_that_knows_only_some_lines_kinds_stays_and_is_completed_once(tmp_path, monkeypatch):
    path = write(tmp_path / "a.jsonl", late(n=0.5, extra="x"))
    build = index.build

    def as_first_released(*arguments):
        built = build(*arguments)
        built.summary.update(kinds={"n": ["int"]}, sampled=1001)
        return built

    monkeypatch.setattr(index, "build", as_first_released)
    js.JsonlSource(path, index_dir=tmp_path / "indexes")
    (completion,) = tmp_path.glob("indexes/jsonl-kinds-*")
    completion.unlink()
    stored = {each: each.read_bytes() for each in tmp_path.glob("indexes/*.jsidx")}
    for builder in (build, None):
        monkeypatch.setattr(index, "build", builder)
        (batch,) = take(js.Loader(js.JsonlSource(path, index_dir=tmp_path / "indexes"), batch_size=1200))
        assert (batch["n"][1100], batch["extra"][1100]) == (0.5, "x")
    assert [each.read_bytes() for each in stored] == list(stored.values())


def test_kept_passes_tell_the_options_apart(tmp_path):
    path = write(tmp_path / "a.jsonl", late(n=None, extra="x"))
    for fields, count in [(None, 1200), (["n"], 0)]:
        assert len(js.JsonlSource(path, fields=fields).filter(lambda record: "extra" in record, version=1)) == count
    for value in (-1, -2):
        assert js.JsonlSource(path, fill_null={"n": value}).column("n")[1100] == value


FILLED = [
    ([1, None], np.int32(0), [1, 0], "int64"),
    ([1, None], 2.0, [1, 2], "int64"),
    ([0.5, None], 1, [0.5, 1.0], "float64"),
    ([True, None], False, [True, False], "bool"),
    ([None, None], 0.5, [0.5, 0.5], "float64"),
    (["a", None], "", ["a", ""], "object"),
    ([[{"a": 1}], None], [], [[{"a": 1}], []], "object"),
    ([[1, None], [None, 2]], 9, [[1, 9], [9, 2]], "int64"),
    ([[[1], [None]], [[2], [3]]], 9, [[[1], [9]], [[2], [3]]], "int64"),
    ([[1, 2], None], np.array([3, 4]), [[1, 2], [3, 4]], "int64"),
]


@pytest.mark.parametrize(("values", "filler", "expected", "dtype"), FILLED)
def test_fill_null(opened, values, filler, expected, dtype):
    source = opened([{"x": value} for value in values], fill_null={"x": filler})
    assert repr([record["x"] for record in source]) == repr(expected)
    (batch,) = take(js.Loader(source, batch_size=2))
    assert (batch["x"].dtype, batch["x"].tolist()) == (dtype, expected)


def test_one_number_fills_all_the_fields_of_numbers(opened, tmp_path):
    records = [{"n": 1, "p": 0.5, "ids": [1, None], "ok": True, "text": "a", "none": None}, {}]
    source = opened(records, fill_null=np.int32(0))
    filled = [records[0] | {"ids": [1, 0]}, dict.fromkeys(records[0]) | {"n": 0, "p": 0.0, "ids": []}]
    assert repr(list(source)) == repr(filled)
    assert list(js.prepare(tmp_path / "a.jsonl", tmp_path / "a.manifest", fill_null=0)) == filled
    assert opened(records, fields=["p"], fill_null=0.25).column("p").tolist() == [0.5, 0.25]
    with pytest.raises(js.Error, match=r"0\.25 for 'n', which holds int64"):
        opened(records, fill_null=0.25)
    for wrong in (True, "", [0]):
        with pytest.raises(js.Error, match="one number, or a dict"):
            opened(records, fill_null=wrong)


def test_fillers_stand_in_for_absent_keys_and_are_never_shared(opened):
    source = opened([{"x": [1], "y": ["a"]}, {}], fill_null={"x": 0, "y": ["b"]})
    source[1]["y"].append("c")
    assert source[1] == {"x": [], "y": ["b"]}


@pytest.mark.parametrize(
    ("value", "filler"),
    [(1, 0.5), (1, math.nan), (1, "1"), (1, [1]), (0.5, 2**53 + 1), ("a", 0), ("a", b""), (True, 2)],
)
def test_a_filler_of_another_type_is_refused(opened, value, filler):
    with pytest.raises(js.Error, match=r"fill_null gives .* for 'x'"):
        opened([{"x": value}], fill_null={"x": filler})


def test_fields_are_in_the_order_in_which_they_first_appear(opened):
    records = [{"text": "x" * 1000} | ({"late": "x"} if 2000 < n < 3000 else {}) for n in range(4500)]
    assert list(opened([*records, {"last": "x"}])[0]) == ["text", "late", "last"]


def test_a_misspelt_field_is_refused(opened):
    for records, fields in [(RECORDS, ["id", "txet"]), ([{"text": ""}] * 1200, ["txet"])]:
        with pytest.raises(js.Error, match=r"Unknown field 'txet'. Did you mean 'text'"):
            opened(records, fields=fields)


BROKEN = {
    b'{"id": 3, "text": "cut': r"not JSON \(Unterminated string starting at column 19",
    b'{"id": 3}{"id": 4}': r"not JSON \(Extra data at column 10",
    b'{"id": 3, "text": "caf\xe9"}': r"not UTF-8 \(at byte 23",
    b"[3]": "an array, not an object",
    b"null": "null, not an object",
    b"\0\0\0": "not JSON",
    b'{"id": %s}' % (b"1" * 5000): "more digits",
    b'{"id": %s}' % (b"[" * 100 + b"]" * 100): "limit of 100 levels",
    b'{"id": %s}' % (b"[" * 10**5): "limit of 100 levels",
}


@pytest.mark.parametrize("line", BROKEN, ids=range(len(BROKEN)))
def test_a_broken_line_is_one_bad_record(opened, line):
    source = opened(b'{"id": 0}\n\n{"id": 1}\n' + line + b'\n{"id": 2}\n')
    for read in (lambda: source[2], lambda: take(js.Loader(source, batch_size=2))):
        with pytest.raises(js.Error, match=rf"line 4 of \S*a\.jsonl: .*{BROKEN[line]}"):
            read()
    assert column(take(js.Loader(source, batch_size=4, on_error="mask"))) == [0, 1, 2]


def test_a_broken_first_line_is_masked_too(opened):
    source = opened(b'd": 0}\n{"id": 1}\n{"id": 2}\n{"id": 3}\n')
    assert column(take(js.Loader(source, batch_size=4, on_error="mask"))) == [1, 2, 3]


def test_nesting_up_to_the_limit_is_batched(opened):
    record = json.loads('{"x": %s, "y": "[[["}' % ("[" * 98 + "{}" + "]" * 98))
    assert column(take(js.Loader(opened([record]), batch_size=1)), "x") == [record["x"]]


NOT_LINES = {
    "indented objects": (dumped(RECORDS, indent=2), r"indented.*jq -c \. "),
    "no newlines": (dumped(RECORDS, "\r"), r"share lines.*jq -c \. "),
    "PowerShell": (dumped(RECORDS, "\r\n").decode().encode("utf-16"), "UTF-16.*iconv"),
    "Latin-1": ('{"a": "é"}\n'.encode("latin-1") * 3, "not UTF-8.*iconv"),
    "CSV": (b"a,b\n1,2\n", "Each line must be one object"),
    "cut gzip": (gzip.compress(dumped(RECORDS))[:-30], r"cut short, after [\d,]+ bytes of content\. Fetch it again\.$"),
    "damaged gzip": (gzip.compress(dumped(RECORDS))[:-8] + bytes(8), "is damaged"),
}


@pytest.mark.parametrize("name", NOT_LINES)
def test_other_files_are_refused_with_the_remedy(opened, name):
    content, words = NOT_LINES[name]
    with pytest.raises(js.Error, match=rf"a\.jsonl .*{words}"):
        opened(content)


@pytest.mark.parametrize("count", [1, 2, len(RECORDS)])
def test_a_file_that_is_cut_in_a_line(tmp_path, count):
    path = write(tmp_path / "a.jsonl", dumped(RECORDS[:count]) + b'{"id": 1')
    with pytest.raises(js.Error, match=rf"a\.jsonl is cut short.*line {count + 1}.*allow_truncated"):
        js.open(path)
    assert list(js.open(path, allow_truncated=True)) == list(js.open(write(tmp_path / "b.jsonl", RECORDS[:count])))
    assert len(list(js.prepare(path, tmp_path / "m", allow_truncated=True))) == count
    with servers.Faulty(tmp_path) as server:
        assert len(list(js.open(f"{server.url}/a.jsonl", allow_truncated=True))) == count


def test_a_compressed_file_that_is_cut_gives_its_whole_lines_if_asked(tmp_path):
    packed = gzip.compress(dumped([{"n": n} for n in range(5000)]))[:-3000]
    whole = zlib.decompressobj(31).decompress(packed).count(b"}")
    source = js.open(write(tmp_path / "a.jsonl.gz", packed), allow_truncated=True)
    assert source.column("n").tolist() == list(range(whole))


def test_a_json_file_of_one_object(tmp_path):
    (tmp_path / "frames").mkdir()
    for name in "ab":
        pa.table({"id": [1, 2]}).to_pandas().to_json(tmp_path / f"frames/{name}.json")
    wrapped = write(tmp_path / "wrapped.json", [{"data": [{"id": 1}, {"id": 2}]}])
    for path, options in [(tmp_path / "frames", {}), (tmp_path / "frames/a.json", {"fields": ["id"]}), (wrapped, {})]:
        with pytest.raises(js.Error, match=r"\.json is one JSON object.*lines=True"):
            js.open(path, **options)
    assert len(js.open(wrapped, fields=["data"])) == 1

    folder = write_files(tmp_path / "each", {"0.json": b'{"id": 0}', "1.json": b'{"id": 1}'})
    assert js.open(folder).column("id").tolist() == [0, 1]
    write_files(folder, {"2.json": b'{"id": 2}\n{"id": 3}'})
    assert js.open(folder).column("id").tolist() == [0, 1, 2, 3]
    write_files(folder, {"vocab.json": b'{"id": 7, "the": 8}'})
    with pytest.raises(js.Error, match=r"vocab\.json is one JSON object, whose keys"):
        js.open(folder)


def test_the_limits(opened, small_blocks, monkeypatch):
    with pytest.raises(js.Error, match=r"unpacks to more than 100 bytes. Raise max_unpacked"):
        opened(gzip.compress(dumped(RECORDS)), max_unpacked=100)
    wide = [{str(key): key for key in range(5000)}]
    with pytest.raises(js.Error, match=r"more than 4,096 different keys. Choose some with fields="):
        opened(wide)
    assert opened(wide, fields=["4999"])[0] == {"4999": 4999}
    monkeypatch.setattr(blocks, "MAX_RECORD", 500)
    with pytest.raises(js.Error, match=r"Line 3 of \S*a\.jsonl is past the limit"):
        opened([{}, {}, {"x": "x" * 600}, {}])


def test_a_field_that_a_file_of_too_many_keys_may_have_gets_no_type_from_the_others(tmp_path):
    write(tmp_path / "a.jsonl", [{"x": 2}])
    write(tmp_path / "b.jsonl", [dict.fromkeys(map(str, range(5000))) | {"x": True}])
    assert repr(column(take(js.Loader(js.open(tmp_path, fields=["x"]), batch_size=2)), "x")) == "[2, True]"


def test_a_folders_descriptions_are_not_data(tmp_path):
    write(tmp_path / "c4-train.00000-of-00002.json.gz", gzip.compress(dumped(RECORDS[:5])))
    write(tmp_path / "c4-train.00001-of-00002.json", b"")
    write(tmp_path / "c4-validation.00000-of-00001.json", RECORDS[5:])
    for name in ("dataset_info.json", "meta.json", "state.json"):
        write(tmp_path / name, [{"id": -1}])
    source = js.JsonlSource(tmp_path, split="train")
    assert (list(source), source.skipped) == (RECORDS[:5], {"files that are not JSON Lines": 3})
    write(tmp_path / "sure.jsonl", RECORDS[:2])
    with pytest.raises(js.Error, match=r"c4-\S* is not named like the data beside it, but holds lines"):
        js.JsonlSource(tmp_path)
    assert list(js.JsonlSource(tmp_path / "*.jsonl")) == RECORDS[:2]


def test_data_that_is_named_as_a_description_is_not_lost_silently(tmp_path):
    write(tmp_path / "reviews.json", RECORDS[:2])
    path = write(tmp_path / "user_info.json", RECORDS[2:])
    with pytest.raises(js.Error, match=r"user_info\.json is not named like the data beside it"):
        js.open(tmp_path)
    assert list(js.open(path)) == RECORDS[2:]
    assert list(js.open([tmp_path, path])) == list(js.open(tmp_path / "*.json")) == RECORDS


def test_small_files_that_differ_only_at_their_ends_share_no_index(tmp_path):
    for name, last in [("one", 1234), ("two", 1.25)]:
        path = write(tmp_path / name / "a.jsonl", [*[{"x": 0}] * 900, {"x": last}])
        source = js.JsonlSource(path, index_dir=tmp_path / "indexes")
        assert column(take(js.Loader(source, batch_size=901)), "x")[-1] == last


def test_identity_is_the_content_alone(tmp_path):
    content = dumped({"id": n, "text": "x" * (n % 1000)} for n in range(9000))
    plain = js.JsonlSource(write(tmp_path / "a.jsonl", content))
    assert plain.block_sizes.tolist() == [4010, 3990, 1000]
    assert repr(plain) == "JsonlSource(records=9000, blocks=3, digest='08db8231559ada4f')"
    for name, packed in [
        ("b.json.gz", gzip.compress(content, 1)),
        ("c.zst", pa.compress(content, "zstd", asbytes=True)),
    ]:
        assert repr(js.JsonlSource(write(tmp_path / name, packed), fields=["id"])) == repr(plain)
    edited = content.replace(b'"id": 5432', b'"id": 5433')
    assert repr(js.JsonlSource(write(tmp_path / "d.jsonl", edited))) != repr(plain)


def test_an_index_serves_copies_and_notices_edits(tmp_path, caplog):
    path = write(tmp_path / "one/a.jsonl", RECORDS)
    js.JsonlSource(path, index_dir=tmp_path / "indexes")
    caplog.set_level("INFO", "jaxshard")
    copy = shutil.copytree(tmp_path / "one", tmp_path / "two")
    assert list(js.JsonlSource(copy, index_dir=tmp_path / "indexes")) == RECORDS
    assert "Indexing" not in caplog.text
    source = js.JsonlSource(path)
    os.utime(write(path, RECORDS[::-1]), (1, 1))
    with pytest.raises(js.Error, match="was changed"):
        source[0]
    assert list(js.JsonlSource(path)) == RECORDS[::-1]


def test_lines_that_moved_in_a_copy_are_never_masked(tmp_path):
    records = [{"id": n} for n in range(9000)]
    js.JsonlSource(write(tmp_path / "one/a.jsonl", records), index_dir=tmp_path / "indexes")
    records[500], records[1500] = records[1500], records[500]  # No sample of the bytes sees these.
    path = write(tmp_path / "two/a.jsonl", records)
    stale = js.JsonlSource(path, index_dir=tmp_path / "indexes")
    with pytest.raises(js.Error, match=r"Line 501 of \S*a\.jsonl, at byte [\d,]+, no longer matches its index"):
        take(js.Loader(stale, batch_size=9000, on_error="mask"))
    assert js.JsonlSource(path, index_dir=tmp_path / "indexes")[1000] == {"id": 1000}


def test_records_come_from_many_files_in_any_order(tmp_path, small_blocks):
    for number in range(20):
        content = dumped({"id": n} for n in range(10 * number, 10 * number + 10))
        write(
            tmp_path / f"{number:02d}.jsonl{'.bz2' * (number == 18)}",
            bz2.compress(content) if number == 18 else content,
        )
    source = pickle.loads(pickle.dumps(js.JsonlSource(tmp_path)))
    ids = np.random.default_rng(0).integers(0, 200, 300).tolist()
    assert source.__getitems__(ids) == [{"id": n} for n in ids]


def test_a_byte_that_arrives_wrong_is_fetched_again_and_never_masked(tmp_path, server):
    write(tmp_path / "a.jsonl", RECORDS)
    source = js.JsonlSource(f"{server.url}/a.jsonl", fields=["id"])
    loader = js.Loader(source, batch_size=8, on_error="mask")
    first = server.requests
    server.fault = lambda number: servers.Flip(20) if number <= first + 1 else None
    assert source[0] == {"id": 1}
    server.fault = lambda number: servers.Flip(20)
    with pytest.raises(js.Error, match=r"Line 1 of \S*a\.jsonl, at byte 0, no longer matches its index"):
        take(loader)


def test_gcs_objects_that_are_stored_with_gzip_encoding(tmp_path, server):
    write(tmp_path / "bucket/a.jsonl", gzip.compress(dumped(RECORDS)))
    server.metadata["a.jsonl"] = {"contentEncoding": "gzip"}
    url, options = server.place("gs")
    assert list(js.JsonlSource(url, storage_options=options)) == RECORDS


def test_packing_parses_only_its_field(opened):
    source = opened(b'{"text": "ab"}\n{"text": "c", "other": "\xff"}\n{"text": "d", "other": 1}\n')
    rows = js.Packed(source, "text", length=4, end_token=False, tokenize=lambda text: list(text.encode()))
    assert rows[0]["text"].tolist() == list(b"abcd")


def test_writing_it_as_parquet(opened, tmp_path):
    written = js.write(opened(RECORDS), tmp_path / "out")
    assert [record | {"tokens": record["tokens"].tolist()} for record in written] == RECORDS


def test_integers_in_a_field_of_floats_are_written_as_floats(opened, tmp_path):
    written = js.write(opened([{"x": 1, "y": [0, 0.5]}, {"x": 0.5, "y": [1, 2]}]), tmp_path / "out")
    assert repr([(record["x"], record["y"].tolist()) for record in written]) == "[(1.0, [0.0, 0.5]), (0.5, [1.0, 2.0])]"


def test_a_window_does_not_round_a_late_fraction(opened):
    windows = opened(late(n=0.5)).windows({"n": [0, 1]})
    assert windows[1099]["n"].tolist() == [1099, 0.5]
    assert column(take(js.Loader(windows, batch_size=600)), "n")[1099] == [1099, 0.5]


CHANGED_BY_NUMPY = [
    (2, True),
    (0.5, False),
    (True, 1),
    ([2, 3], [2, True]),
    ([2, 3], [False, True]),
    ([True, False], [1, 0]),
    ([[0.5], [1]], [[0.5], [True]]),
    ([0.5, 1], [0.5, 2**53 + 1]),
    ([2, 3], [2.0, 2**53 + 1]),
]


@pytest.mark.parametrize(("usual", "odd"), CHANGED_BY_NUMPY, ids=repr)
def test_a_late_value_of_another_kind_is_never_retyped(opened, usual, odd):
    source = opened([{"x": odd if n == 1100 else usual} for n in range(1200)]).select([0, 1100])
    assert repr(source[1]["x"]) == repr(odd)
    for options in [{"batch_size": 1}, {"batch_size": 2}, {"batch_size": 2, "transforms": [dict]}]:
        assert repr(column(take(js.Loader(source, **options)), "x")) == repr([usual, odd])
    assert repr(js.Loader(source, batch_size=2, ragged=["x"]).read(0)["x"].tolist()) == repr([usual, odd])
    assert repr(source.column("x").tolist()) == repr([usual, odd])
    assert repr(source.windows({"x": [0, 1]}, across_gaps=True)[0]["x"]) == repr([usual, odd])


def test_a_late_boolean_among_tokens_is_neither_padded_nor_packed_as_one(opened):
    source = opened([{"x": [5, True if n == 1100 else 1]} for n in range(1200)]).select([0, 1100])
    for use in [
        lambda: js.Loader(source, batch_size=2, transforms=[js.Pad("x", 4)]).read(0),
        lambda: js.Loader(source, batch_size=2, buckets=js.Buckets("x", [4])).read(0),
        lambda: js.Packed(source, "x", length=4),
    ]:
        with pytest.raises(js.Error, match=r"line 1101 of .*\[5, True\], whose values no one type holds"):
            use()


def test_a_column_of_lists_is_dense_if_they_are_numbers_of_one_shape(opened, small_blocks):
    records = [{"even": [[n], [n / 2]], "uneven": [n] * (n // 15), "words": ["a", "b"]} for n in range(20)]
    source = opened(records)
    even = np.array([record["even"] for record in records])
    for _ in range(2):  # The second time, it has been kept.
        np.testing.assert_array_equal(source.column("even"), even, strict=True)
        for field in ("uneven", "words"):
            assert repr(source.column(field).tolist()) == repr([record[field] for record in records])
            assert source.column(field).shape == (20,)


LISTS = {
    "integers": lambda n: [n, -n],
    "floats": lambda n: [[n / 4], [0.5]],
    "integers, then floats": lambda n: [n, n if n < 15 else 0.5],
    "booleans": lambda n: [n % 2 == 0, True],
    "uneven": lambda n: [n / 2] * (n // 8),
    "null": lambda n: None if n == 17 else [n, n],
    "text": lambda n: [str(n)],
}


@pytest.mark.parametrize("kind", LISTS)
def test_a_column_of_lists_has_the_form_and_the_values_that_parquet_gives(opened, small_blocks, tmp_path, kind):
    lists = list(map(LISTS[kind], range(20)))
    pq.write_table(pa.table({"x": lists}), tmp_path / "same.parquet", row_group_size=4)
    expected = js.open(tmp_path / "same.parquet").column("x")
    source = opened([{"x": value} for value in lists])
    for view in (source, source, source.map(dict)):  # The second time, it has been kept.
        found = view.column("x")
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert repr(found.tolist()) == repr(lists if found.dtype == object else expected.tolist())


def test_integers_that_only_a_float_has_the_range_for_stay_integers_in_a_column(opened, small_blocks):
    lists = [[-1, 2**63]] * 10 + [[0]]
    assert repr(opened([{"x": value} for value in lists]).column("x").tolist()) == repr(lists)
