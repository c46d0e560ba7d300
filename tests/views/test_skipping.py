"""`on_error="skip"` in `Packed` and `filter`."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxshard as js
from support import Notes, assert_same, bpe, compiled, job

BAD = {
    "cut": b'{"text": "abc',
    "no JSON": b"<html>",
    "no object": b"17",
    "like an array": b"[INFO] done",
    "like UTF-16": b"\xff\xfe\0",
    "not UTF-8": b'{"text": "\xff\xfe"}',
    "null": b'{"text": null}',
    "missing": b'{"body": "abc"}',
    "number": b'{"text": 5}',
    "half a pair": b'{"text": "\\ud800"}',
}
GOOD = [json.dumps({"text": f"text {n} " * (1 + n % 5)}).encode() for n in range(300)]


def write(path, lines):
    path.write_bytes(b"".join(line + b"\n" for line in lines))
    return js.open(path)


def to_bytes(text):
    return list(text.encode())


def pack(source, tokenize=to_bytes, **options):
    return js.Packed(source, "text", length=32, end_token=0, tokenize=tokenize, **options)


def is_long(record):
    return len(record["text"].encode()) > 20


@pytest.mark.slow
@pytest.mark.parametrize("place", [0, 200])
@pytest.mark.parametrize("kind", BAD)
def test_a_bad_line_is_named_or_left_out(tmp_path, cache, kind, place):
    clean = write(tmp_path / "clean.jsonl", GOOD)
    source = write(tmp_path / "a.jsonl", [*GOOD[:place], BAD[kind], *GOOD[place:]])
    encode = compiled(bpe(["text 0123456789"], 4)).encode
    for make in (pack, lambda *a, **k: pack(*a, encode, **k), lambda s, **k: s.filter(is_long, version=1, **k)):
        for _ in range(2):  # The second time, the pass that skipped it is cached.
            with pytest.raises(js.Error, match=rf"line {place + 1} of .*a\.jsonl.*on_error='skip'"):
                make(source)
            made = make(source, on_error="skip")
        assert [record["text"] if type(record["text"]) is str else list(record["text"]) for record in made] == [
            record["text"] if type(record["text"]) is str else list(record["text"]) for record in make(clean)
        ]
        assert list(made.skipped.values()) == [1]
        (bad,) = made.skipped_records()
        assert (bad.record, bad.location.line, bad.location.file) == (place, place + 1, str(tmp_path / "a.jsonl"))
        assert f"line {place + 1}" in bad.error


@pytest.mark.slow
def test_they_are_counted_by_reason_and_the_same_on_all_hosts(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("jaxshard._formats.jsonl.index.BLOCK_BYTES", 512)
    lines = [*GOOD[:100], *[BAD["cut"]] * 90, *GOOD[100:], *BAD.values()]  # Some blocks have no good line.
    write(tmp_path / "a.jsonl", lines)

    def rows(name, **options):
        return pack(js.open(tmp_path / "a.jsonl", index_dir=tmp_path / name), on_error="skip", **options)

    with pytest.raises(
        js.Error, match=r"Skipping 100 of the 400 records .* would pass max_skipped=0.01.*The first: .*line 101"
    ):
        rows("one")
    one, other = rows("one", max_skipped=0.25), rows("other", max_skipped=0.25, keep_tokens=True)
    assert one.skipped == {
        "records that cannot be read": 96,
        "records that cannot be tokenized": 2,
        "records with a null or missing field": 2,
    }
    assert "Skipped 100 of the 400 records (records that cannot be read: 96;" in caplog.text
    assert [each.record for each in one.skipped_records()] == [*range(100, 190), *range(390, 400)]
    assert list(one.skipped_records()) == list(other.skipped_records())
    assert repr(one) == repr(other)
    assert_same(job(one, 3, batch_size=12, shuffle=True), job(other, 1, batch_size=12, shuffle=True))
    traced = {each.record for row in range(len(one)) for each in one.documents(row)}
    assert traced == {*range(100), *range(190, 390)}


def test_a_wrong_program_skips_nothing(tmp_path):
    source = write(tmp_path / "a.jsonl", GOOD * 10)
    options = {"on_error": "skip", "max_skipped": 1}
    calls = Notes()
    with pytest.raises(js.Error, match="Did you mean 'text'"):
        js.Packed(source, "txt", length=8, end_token=0, tokenize=to_bytes, **options)
    with pytest.raises(js.Error, match=r"None of the first 1,000 records.*Did you mean 'txt'"):
        pack(source.map(lambda record: {"txt": record["text"]}), **options)
    with pytest.raises(js.Error, match=r"None of the first 1,000 records.*line 1 .*AttributeError"):
        pack(source, lambda text: text.ids, **options)
    with pytest.raises(js.Error, match=r"None of the first .*KeyError"):
        source.filter(lambda record: calls.append(1) or record["txt"], version=1, **options)
    assert len(calls) < 1100
    with pytest.raises(js.Error, match=r"No record of the source is good \(.*: 5\).*KeyError"):
        source.select(range(5)).filter(lambda record: record["txt"], version=1, **options)
    for wrong, words in [({"on_error": "mask"}, "'raise', 'skip'"), ({"max_skipped": 5}, "share from 0 to 1")]:
        with pytest.raises(js.Error, match=words):
            pack(source, **wrong)


@pytest.mark.parametrize("error", [MemoryError, TimeoutError, FileNotFoundError])
def test_a_fault_of_the_machine_is_never_skipped(tmp_path, error):
    def fails(value):
        if "text 99" in str(value):
            raise error
        return [1]

    source = write(tmp_path / "a.jsonl", GOOD)
    with pytest.raises(js.Error, match=error.__name__):
        pack(source, fails, on_error="skip")
    with pytest.raises(js.Error, match=error.__name__):
        source.filter(fails, version=1, on_error="skip")


def test_a_pass_that_a_bad_line_stopped_goes_on(tmp_path, cache, monkeypatch):
    monkeypatch.setattr("jaxshard._formats.jsonl.index.BLOCK_BYTES", 2048)
    source = write(tmp_path / "a.jsonl", [*GOOD, BAD["null"]])
    calls = Notes()

    def tokenize(text):
        return calls.append(1) or to_bytes(text)

    with pytest.raises(js.Error, match="line 301"):
        pack(source, tokenize)
    calls.clear()
    pack(source, tokenize, on_error="skip")
    assert len(calls) < 120


def test_stored_tokens_with_nulls_and_wrong_masks(tmp_path):
    columns = {"ids": [None, [1, 2], [3, None], [4], [5], []], "m": [[True], [False, True], [True] * 2, [], [True], []]}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    config = {"field": "ids", "length": 6, "aligned": ["m"], "end_token": 9, "on_error": "skip", "max_skipped": 0.03}
    (tmp_path / "a.yaml").write_text(json.dumps({"source": {"path": "a.parquet", "pack": config}, "batch_size": 1}))
    packed = js.prepare(tmp_path / "a.yaml", tmp_path / "a.manifest")
    assert [(row["ids"].tolist(), row["m"].tolist()) for row in packed] == [([1, 2, 9, 5, 9, 9], [0, 1, 1, 1, 1, 0])]
    assert [each.record for each in packed.skipped_records()] == [0, 2, 3]


def test_a_tokenizer_that_changes_its_argument_gets_it_unchanged_when_it_is_tried_again():
    def tokenize(messages):
        return [messages.pop()["n"], len(messages)]

    source = [{"m": [{"n": n}] * 2} for n in range(1, 21)] + [{"m": [{}]}]
    packed = js.Packed(source, "m", length=40, tokenize=tokenize, on_error="skip", keep_tokens=True)
    assert packed[0]["m"].tolist() == [token for n in range(1, 21) for token in (n, 1)]
