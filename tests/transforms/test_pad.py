"""`js.Pad`, against NumPy's own padding."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxshard as js
from support import assert_same, job, take

LISTS = [list(range(1, n % 7 + 1)) for n in range(30)]


@pytest.fixture
def lists(tmp_path):
    table = pa.table({"id": range(30), "x": pa.array(LISTS, pa.list_(pa.int16()))})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=8)
    return js.open(tmp_path / "a.parquet")


@pytest.mark.parametrize(("length", "cut"), [(6, False), (9, False), (3, True)])
def test_it_pads_as_numpy_does_and_keeps_the_type(lists, length, cut):
    (batch,) = js.Loader(lists, batch_size=30, transforms=[js.Pad("x", length, value=-1, cut=cut)])
    expected = np.array([np.pad(np.int16(x), (0, 9), constant_values=-1)[:length] for x in LISTS])
    np.testing.assert_array_equal(batch["x"], expected, strict=True)
    np.testing.assert_array_equal(batch["x_mask"], expected != -1, strict=True)


@pytest.mark.parametrize("by_record", [[], [dict]])
@pytest.mark.parametrize(("length", "cut"), [(6, False), (9, False), (3, True)])
def test_on_the_left_it_pads_and_cuts_the_start(lists, length, cut, by_record):
    pad = js.Pad("x", length, value=-1, cut=cut, side="left")
    (batch,) = js.Loader(lists, batch_size=30, transforms=[pad, *by_record])
    expected = np.array([np.pad(np.int16(x), (9, 0), constant_values=-1)[-length:] for x in LISTS])
    np.testing.assert_array_equal(batch["x"], expected, strict=True)
    np.testing.assert_array_equal(batch["x_mask"], expected != -1, strict=True)


def test_columns_give_what_records_do(lists, monkeypatch):
    pad = js.Pad("x", 6)
    by_records = take(js.Loader(lists, batch_size=4, shuffle=True, transforms=[pad, dict]))
    calls = []
    monkeypatch.setattr(js.Pad, "_array", lambda *given, real=js.Pad._array: calls.append(1) or real(*given))
    monkeypatch.setattr(
        js.Pad, "_padded_rows", lambda *given, real=js.Pad._padded_rows: calls.append(2) or real(*given)
    )
    assert_same(job(lists, 1, batch_size=4, shuffle=True, transforms=[pad]), by_records)
    assert len(calls) < 15  # Only the first records go one by one.


def test_further_axes_python_lists_and_rows_of_one_length():
    frames = js.Pad("x", 3, value=-np.inf).map({"x": np.ones((2, 2), np.float16)})
    assert frames["x"].dtype == np.float16
    assert frames["x"].tolist() == [[1, 1], [1, 1], [-np.inf, -np.inf]]
    assert frames["x_mask"].tolist() == [True, True, False]
    (batch,) = js.Loader(js.ArraySource({"x": [[], [5]]}), batch_size=2, transforms=[js.Pad("x", 2)])
    np.testing.assert_array_equal(batch["x"], np.array([[0, 0], [5, 0]]), strict=True)
    (batch,) = js.Loader(js.ArraySource({"x": np.ones((2, 1), np.uint8)}), batch_size=2, transforms=[js.Pad("x", 2)])
    np.testing.assert_array_equal(batch["x"], np.uint8([[1, 0], [1, 0]]), strict=True)


def test_a_longer_value_names_its_record_or_is_masked(lists):
    with pytest.raises(js.Error, match=r"record 6 of .*a.parquet.*'x' has the length 6.*cut=True"):
        take(js.Loader(lists, batch_size=4, transforms=[js.Pad("x", 5)]))
    (batch,) = js.Loader(lists, batch_size=30, transforms=[js.Pad("x", 5)], on_error="mask")
    assert batch["__mask__"].tolist() == [len(x) < 6 for x in LISTS]
    assert not batch["x_mask"][~batch["__mask__"]].any()


@pytest.mark.parametrize(
    ("record", "value", "message"),
    [
        ({"x": np.uint16([1])}, -100, "uint16, which cannot hold the pad value -100"),
        ({"x": [1]}, 0.5, "cannot hold the pad value 0.5"),
        ({"x": [1]}, np.nan, "cannot hold the pad value nan"),
        ({"x": [1]}, 2**70, "cannot hold"),
        ({"x": np.float16([1])}, -1e9, "cannot hold"),
        ({"x": None}, 0, "has a null"),
        ({"x": [1, None]}, 0, "list or an array of numbers"),
        ({"x": "12"}, 0, "tokenize"),
        ({"x": 3}, 0, "list or an array"),
        ({"x": [[1], [1, 2]]}, 0, "first axis"),
        ({"x": [1], "x_mask": [True]}, 0, "already a field"),
    ],
)
def test_what_cannot_be_padded_is_refused(record, value, message):
    with pytest.raises(js.Error, match=message):
        js.Pad("x", 4, value=value).map(record)


def test_mistakes_show_at_construction(lists):
    for make, message in [
        (lambda: js.Pad(["x"], 4), "one field's name"),
        (lambda: js.Pad("x", 0), "length"),
        (lambda: js.Pad("x", 4, value="0"), "must be a number"),
        (lambda: js.Pad("x", 4, cut="no"), "True or False"),
        (lambda: js.Pad("x", 4, side="start"), "side"),
        (lambda: js.Loader(lists, batch_size=2, transforms=[js.Pad("X", 4)]), "Did you mean 'x'"),
        (lambda: js.Loader(lists, batch_size=2, batch_transforms=[js.Pad("x", 2)]), "Put it in transforms="),
    ]:
        with pytest.raises(js.Error, match=message):
            make()


@pytest.mark.parametrize("by_record", [[], [dict]])
@pytest.mark.parametrize("boxes", [[[], [[1.5, 2]], [], []], [[[1.5, 2]], [], [], []], [[], [], [1.5], []]])
def test_an_empty_list_takes_the_form_of_the_others(boxes, by_record):
    transforms = [js.Pad("boxes", 2, value=-1), *by_record]
    loader = js.Loader(js.ArraySource({"boxes": boxes}), batch_size=1, transforms=transforms, on_error="mask")
    item = max(boxes)[0]
    blank = np.full_like(item, -1).tolist()
    for given, batch in zip(boxes, loader, strict=True):
        assert batch["boxes"].tolist() == [[*given, blank, blank][:2]]
        assert (batch["boxes_mask"].sum(), batch["__mask__"].all()) == (len(given), True)


def test_lists_that_are_all_empty_are_padded():
    batch = js.Loader([{"x": []}] * 2, batch_size=2, transforms=[js.Pad("x", 2, value=7)]).read(0)
    assert batch["x"].tolist() == [[7, 7], [7, 7]]


def test_json_lists_of_floats_may_start_with_whole_numbers(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"x": [1, 2]}\n' * 199 + '{"x": [0.5]}\n')
    batches = list(js.Loader(js.open(tmp_path / "a.jsonl"), batch_size=100, transforms=[js.Pad("x", 2)]))
    assert [batch["x"].dtype for batch in batches] == [np.float64] * 2
    assert batches[1]["x"][-2:].tolist() == [[1, 2], [0.5, 0]]


def test_json_lists_of_floats_stay_floats_beside_other_transforms(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"x": [1, 2], "n": 1}\n' * 3 + '{"x": [0.5], "n": 2}\n')
    source, pad = js.open(tmp_path / "a.jsonl"), js.Pad("x", 2)
    for transforms in ([dict, pad], [pad, dict], [js.Stack(["n"], "m"), pad]):
        assert js.Loader(source, batch_size=4, transforms=transforms).read(0)["x"][2:].tolist() == [[1, 2], [0.5, 0]]
    for transforms in ([lambda record: {"x": [1]}, pad], [pad, lambda record: {"x": record["x"].astype(int)}]):
        assert js.Loader(source, batch_size=4, transforms=transforms).read(0)["x"].dtype == np.int64
