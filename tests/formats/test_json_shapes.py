"""A null or an odd list that lies late in JSON is refused before the first batch, unless the program handles it."""

import json

import numpy as np
import pytest

import jaxshard as js

TOKENS = list(range(20))
# What most records have, and what one late record has in its place.
CASES = {
    "null": ({"x": 1}, {"x": None}),
    "absent": ({"x": 1.5}, {}),
    "length": ({"x": [1, 2]}, {"x": [1, 2, 3]}),
    "empty": ({"x": [1.5]}, {"x": []}),
    "element": ({"x": [1, 2]}, {"x": [1, None]}),
    "inner length": ({"x": [[1], [2]]}, {"x": [[1], [2, 3]]}),
    "tokens' length": ({"x": TOKENS}, {"x": TOKENS[1:]}),
    "null tokens": ({"x": TOKENS}, {"x": None}),
    "absent tokens": ({"x": TOKENS}, {}),
    "null token": ({"x": TOKENS}, {"x": [None, *TOKENS[1:]]}),
}


def write(path, usual, odd=None, place=700):
    records = [{"id": n, **(odd if n == place and odd is not None else usual)} for n in range(1000)]
    path.write_text(
        json.dumps(records) if path.suffix == ".json" else "".join(json.dumps(each) + "\n" for each in records)
    )
    return path


def first_ids(source, **options):
    with iter(js.Loader(source, batch_size=2, shuffle=False, **options)) as batches:
        return next(batches)["id"].tolist()


@pytest.mark.slow
@pytest.mark.parametrize(("suffix", "place"), [("jsonl", "line 701"), ("json", "record 700")])
@pytest.mark.parametrize("case", CASES)
def test_a_late_record_is_refused_at_the_start(tmp_path, case, suffix, place):
    path = write(tmp_path / f"a.{suffix}", *CASES[case])
    with pytest.raises(js.Error, match=rf"{place}.*a\.json.*'x'.*ragged="):
        first_ids(js.open(path))
    assert first_ids(js.open(path), ragged=["x"]) == [0, 1]


VIEWS = {
    "select": lambda source: source.select([3, 2, 1, 0, 699, 700, 5]),
    "filter": lambda source: source.filter(lambda record: record["id"] % 2 == 0, version=1),
    "map": lambda source: source.select(range(0, 701, 7)).map(dict),
    "join": lambda source: source.join(js.ArraySource({"id": range(2000), "y": range(2000)}), on="id"),
    "windows": lambda source: source.windows({"id": [0, 1]}),
    "weighted": lambda source: source.weighted(np.ones(len(source))),
}


@pytest.mark.parametrize("view", VIEWS)
def test_a_late_record_is_refused_at_the_start_behind_a_view(tmp_path, monkeypatch, view):
    monkeypatch.setattr("jaxshard._formats.jsonl.index.BLOCK_BYTES", 1024)
    source = VIEWS[view](js.open(write(tmp_path / "a.jsonl", *CASES["null"])))
    with pytest.raises(js.Error, match=r"line 701.*'x'"):
        js.Loader(source, batch_size=2).read(0)


def test_a_subset_that_lacks_the_first_null_is_refused_for_another_files(tmp_path):
    for name in "ab":
        write(tmp_path / f"{name}.jsonl", *CASES["null"])
    with pytest.raises(js.Error, match=r"line 701 .*b\.jsonl"):
        first_ids(js.open(tmp_path).select(np.delete(np.arange(2000), 700)))


@pytest.mark.parametrize("case", ["absent", "length"])
def test_a_later_file_that_is_even_in_itself(tmp_path, case):
    (folder := tmp_path / "data").mkdir()
    write(folder / "a.jsonl", CASES[case][0])
    (folder / "b.jsonl").write_text("")
    write(folder / "c.jsonl", CASES[case][1])
    js.prepare(folder, tmp_path / "a.manifest")
    for path in (folder, tmp_path / "a.manifest"):
        with pytest.raises(js.Error, match=r"line 1 .*c\.jsonl"):
            first_ids(js.open(path))


def test_programs_that_handle_a_null(tmp_path):
    path = write(tmp_path / "a.jsonl", *CASES["null"])
    source = js.open(path)
    for other in (js.open(path, fill_null={"x": 0}), js.open(path, fields=["id"]), source.select(np.arange(700))):
        assert first_ids(other) == [0, 1]
    assert first_ids(source.filter(lambda record: record["x"] is not None, version="1")) == [0, 1]
    assert first_ids(source.map(lambda record: {"id": record["id"]})) == [0, 1]
    assert first_ids(source, transforms=[lambda record: record | {"x": record["x"] or 0}]) == [0, 1]
    assert first_ids(source, on_error="mask") == [0, 1]
    with pytest.raises(js.Error, match="line 701"):
        first_ids(source, transforms=[dict])


def test_programs_that_handle_lengths(tmp_path):
    source = js.open(write(tmp_path / "a.jsonl", *CASES["length"]))
    assert first_ids(source, transforms=[js.Pad("x", 4)]) == [0, 1]
    assert js.Loader(js.Packed(source, "x", length=4), batch_size=1).read(0)["x"].tolist() == [[1, 2, 1, 2]]


def test_a_null_that_is_filled_does_not_hide_a_length(tmp_path):
    path = write(tmp_path / "a.jsonl", *CASES["element"])
    assert first_ids(js.open(path, fill_null={"x": 0})) == [0, 1]
    path.write_text(path.read_text() + '{"id": 0, "x": [1]}\n')
    with pytest.raises(js.Error, match="line 1001"):
        first_ids(js.open(path, fill_null={"x": 0}))


def test_a_cut_line_that_is_dropped_is_not_tried(tmp_path):
    first = write(tmp_path / "a.jsonl", {"x": 1})
    first.write_text(first.read_text() + '{"id": 1')
    assert first_ids(js.open(first, allow_truncated=True)) == [0, 1]
    write(tmp_path / "b.jsonl", *CASES["null"])
    with pytest.raises(js.Error, match=r"line 701.*b\.jsonl"):
        first_ids(js.open(tmp_path, allow_truncated=True))
