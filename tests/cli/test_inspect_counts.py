"""The nulls and list lengths that `inspect` shows, against counts in plain Python."""

import json
import statistics

import numpy as np
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxshard._formats.files import Files
from support import write_tar
from writers import WRITERS

RECORDS = 600
COLUMNS = {
    "id": list(range(RECORDS)),
    "score": [None if n % 7 == 0 else n / 2 for n in range(RECORDS)],
    "title": [None if n == 5 else f"row {n}" for n in range(RECORDS)],
    # Parquet's statistics count empty lists and null items as nulls too.
    "tags": [None if n % 50 == 0 else ["a", None, "b", "c", "d"][: n % 6] for n in range(RECORDS)],
    "pair": [[0.5, 1.5]] * RECORDS,
    "meta": [None if n % 10 == 0 else {"a": None if n % 3 else 1} for n in range(RECORDS)],
}
FILES = {f"{name}.parquet": write for name, write in WRITERS.items()} | {
    "no-statistics.parquet": lambda table, path: pq.write_table(table, path, write_statistics=False),
    "polars.arrow": lambda table, path: polars.from_arrow(table).write_ipc(path),
    "polars.jsonl": lambda table, path: polars.from_arrow(table).write_ndjson(path),
}


def facts_of(run, *arguments):
    return run("inspect", *arguments, "--json")["sources"][0]


def assert_counts(facts, columns):
    nulls = {}
    lengths = {}
    for field, values in columns.items():
        nulls[field] = {"count": values.count(None), "among": len(values), "exact": True}
        if found := [len(value) for value in values if isinstance(value, list)]:
            median = statistics.median_low(found)
            lengths[field] = {"least": min(found), "median": median, "most": max(found), "exact": True}
    assert (facts["nulls"], facts["list_lengths"], facts["sample"]) == (nulls, lengths, None)


@pytest.mark.parametrize("name", FILES)
def test_a_small_table_is_counted_exactly(run, tmp_path, name):
    FILES[name](pa.table(COLUMNS), tmp_path / name)
    assert_counts(facts_of(run, name), COLUMNS)


def test_the_table_for_people(run, tmp_path):
    pq.write_table(pa.table(COLUMNS), tmp_path / "a.parquet")
    lines = [" ".join(line.split()) for line in run("inspect", "a.parquet").splitlines()]
    assert "field type nulls list length (least, median, most)" in lines
    assert "tags list<element: string> 12 (2.0%) 0, 3, 5" in lines
    assert "These counts are exact." in lines


def test_flat_parquet_is_counted_from_its_footers(run, tmp_path, monkeypatch):
    flat = {field: COLUMNS[field] for field in ("id", "score", "title")}
    pq.write_table(pa.table(flat), tmp_path / "a.parquet", row_group_size=64)
    monkeypatch.setattr(Files, "read_block", lambda *_: pytest.fail("A block was read."))
    assert_counts(facts_of(run, "a.parquet"), flat)


def test_a_config_is_counted_as_its_records_are(run, tmp_path):
    pq.write_table(pa.table(COLUMNS), tmp_path / "a.parquet", row_group_size=64)
    pq.write_table(pa.table({"id": COLUMNS["id"], "extra": COLUMNS["tags"][::-1]}), tmp_path / "b.parquet")

    def facts(**source):
        (tmp_path / "c.yaml").write_text(json.dumps({"source": {"path": "a.parquet", **source}}))
        return facts_of(run, "c.yaml")

    assert_counts(facts(where=[["id", "<", 100]]), {field: values[:100] for field, values in COLUMNS.items()})
    assert_counts(facts(fill_null={"score": 0}), COLUMNS | {"score": [0] * RECORDS})
    assert_counts(facts(join={"source": "b.parquet", "on": "id"}), COLUMNS | {"extra": COLUMNS["tags"][::-1]})
    windows = facts(windows={"offsets": {"id": [-1, 0, 1]}})["list_lengths"]
    assert windows["id"] == {"least": 3, "median": 3, "most": 3, "exact": True}


def test_a_missing_member_of_a_tar_is_a_null(run, tmp_path):
    write_tar(tmp_path / "a.tar", [("0.cls", b"1"), ("0.txt", b"a"), ("1.cls", b"2"), ("2.cls", b"3")])
    assert_counts(facts_of(run, "a.tar"), {"cls": [1, 2, 3], "txt": ["a", None, None]})


def test_large_data_is_sampled_throughout_and_says_so(run, tmp_path, monkeypatch):
    tags = [None if n >= 15_000 else [0] * (1 + n // 5000) for n in range(20_000)]
    pq.write_table(pa.table({"id": np.arange(20_000), "tags": tags}), tmp_path / "a.parquet", row_group_size=100)
    monkeypatch.setattr("jaxshard.analysis._sample._RECORDS", 1000)
    facts = facts_of(run, "a.parquet")
    assert facts["nulls"]["id"] == {"count": 0, "among": 20_000, "exact": True}
    assert facts["sample"]["records"] == facts["nulls"]["tags"]["among"] <= 1000
    assert facts["nulls"]["tags"]["count"] / facts["sample"]["records"] == pytest.approx(0.25, abs=0.03)
    assert facts["list_lengths"]["tags"] == {"least": 1, "median": 2, "most": 3, "exact": False}
    assert "of the 200 blocks, spread evenly over the data. The others are exact." in run("inspect", "a.parquet")


def test_a_damaged_block_is_left_out_and_noted(run, tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"tags": COLUMNS["tags"]}), path, row_group_size=200)
    with path.open("r+b") as file:
        file.seek(pq.read_metadata(path).row_group(1).column(0).data_page_offset)
        file.write(b"\xff" * 30)
    facts = facts_of(run, path)
    assert facts["nulls"]["tags"] == {"count": 8, "among": 400, "exact": False}
    assert "200 records could not be read for counting. --verify tells why." in facts["notes"]
