"""The sample that `inspect` counts in gives each record about the same chance."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest


def test_small_blocks_do_not_skew_the_share_of_nulls(run, tmp_path, monkeypatch):
    pq.write_table(pa.table({"tags": [[1]] * 18_000}), tmp_path / "a.parquet")
    nulls = pa.array([None] * 2000, pa.list_(pa.int64()))
    pq.write_table(pa.table({"tags": nulls}), tmp_path / "b.parquet", row_group_size=200)
    monkeypatch.setattr("jaxshard.analysis._sample._RECORDS", 2000)
    found = run("inspect", "*.parquet", "--json")["sources"][0]["nulls"]["tags"]
    assert not found["exact"] and found["count"] / found["among"] == pytest.approx(0.1, abs=0.01)
