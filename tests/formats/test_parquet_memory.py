"""What blocks are said to take, against what the allocators handed out for them."""

import datetime
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import jaxshard as js
from jaxshard._common.sizes import memory_of
from jaxshard._formats.parquet import where
from jaxshard._views.source import view_of
from writers import WRITERS

ROWS = 4000
PROMPT = "You are a helpful assistant. " * 140
COLUMNS = {
    "chat": lambda n: [{"role": "system", "content": PROMPT}, {"role": "user", "content": f"question {n}"}],
    "mostly null": lambda n: None if n % 4 else f"{n:1000}",
    "categories": lambda n: f"{n % 400:2000}",
    "shared and not": lambda n: PROMPT if n % 2 else f"{n:300}",
    "struct": lambda n: {"a": n, "b": {"c": n / 2, "d": [n] * 20}},
    "ragged": lambda n: [n] * (n % 3),
    "times": lambda n: datetime.datetime(2024, 1, 1) + datetime.timedelta(seconds=n),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_a_blocks_memory_is_known(tmp_path, name):
    rows = list(map(COLUMNS[name], range(ROWS)))
    pq.write_table(pa.table({"v": rows}), tmp_path / "a.parquet")
    stored = view_of(js.open(tmp_path))
    stored.read_block(0)  # Whatever is imported on first use must not count.
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        columns = stored.read_block(0)
        taken = tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes() - before
    finally:
        tracemalloc.stop()
    assert 0.7 < memory_of(columns) / taken < 1.4
    assert 0.7 < stored.costs.memory_bytes[0] / taken < 2.5


@pytest.mark.parametrize("writer", WRITERS)
def test_chats_share_their_prompt(tmp_path, writer):
    chats = list(map(COLUMNS["chat"], range(300)))
    WRITERS[writer](pa.table({"messages": chats}), tmp_path / "a.parquet")
    source = js.open(tmp_path)
    assert [record["messages"] for record in source] == chats
    chunks = pq.read_metadata(tmp_path / "a.parquet").to_dict()["row_groups"][0]["columns"]
    (encodings,) = [chunk["encodings"] for chunk in chunks if chunk["path_in_schema"].endswith("content")]
    if "DICTIONARY" in " ".join(encodings):
        assert source[0]["messages"][0]["content"] is source[299]["messages"][0]["content"]
    else:
        assert view_of(source).costs.memory_bytes[0] > 300 * len(PROMPT)


def test_limits_apply_before_anything_is_read(tmp_path, monkeypatch):
    table = pa.table({"v": [{"a": 0}] * 50_000, "blob": pa.array([bytes(400)] * 50_000, pa.binary(400))})
    (tmp_path / "day=1").mkdir()
    pq.write_table(table, tmp_path / "day=1/a.parquet")
    assert (tmp_path / "day=1/a.parquet").stat().st_size < 20_000
    for field, memory in [("v", "5MB"), ("blob", "10MB"), ("day", "100kB")]:
        with pytest.raises(js.Error, match="but memory allows"):
            js.Loader(js.open(tmp_path, fields=[field]), batch_size=4, memory=memory)
    monkeypatch.setattr(where, "ram", lambda: 30_000_000)
    with pytest.raises(js.Error, match=r"a\.parquet, over a third of this machine's RAM"):
        js.open(tmp_path, fields=["day"], where=pc.field("blob").is_valid())


def test_where_never_copies_a_shared_string_for_all_rows(tmp_path, monkeypatch):
    texts = pa.DictionaryArray.from_arrays(np.arange(ROWS, dtype=np.int32) % 7 // 6, [PROMPT, "other"])
    pq.write_table(pa.table({"id": np.arange(ROWS), "text": texts}), tmp_path / "a.parquet", store_schema=False)
    monkeypatch.setattr(where, "_BATCH_BYTES", 500_000)
    sizes = []
    comparable = where._comparable
    monkeypatch.setattr(where, "_comparable", lambda *given: sizes.append((out := comparable(*given)).nbytes) or out)
    source = js.open(tmp_path, fields=["id"], where=pc.utf8_length(pc.field("text")) == 5)
    assert [record["id"] for record in source] == list(range(6, ROWS, 7))
    assert max(sizes) < 600_000
