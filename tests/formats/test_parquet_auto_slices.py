"""The slices of `block_bytes="auto"`, mostly with its thresholds scaled down, against pyarrow's reading."""

import json
import pickle
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import jaxshard as js
from jaxshard._common import choices
from jaxshard._formats.parquet import auto_slices, blocks, even_lists, footer_cache, page_cache, pages
from jaxshard._formats.parquet.blocks import BLOCK, FileBlocks
from jaxshard._formats.parquet.footer_cache import read_footers
from jaxshard._storage.local import DISK
from jaxshard._views.source import view_of
from jaxshard.shuffle import _default
from parquet_files import PUBLIC, documents, every_type, same
from servers import Faulty, Flip
from support import ROOT, column, job, spans, state_after, take
from writers import WRITERS, duckdb_connection

FIXTURES = ROOT / "tests/fixtures/slices"
RELEASED = ROOT / "tests/fixtures/auto_slices"
MiB = 1 << 20


def pinned(size, paths, **options):
    """Opens files as a state with this size of slices does."""
    with choices.replaying({"parquet_blocks": [{"auto": size}]}):
        return js.open(paths, **options)


@pytest.fixture
def any_cut(monkeypatch, cache):
    """Cuts wherever there is room, whatever that wastes."""
    monkeypatch.setattr(auto_slices, "_PAYOFF", 0)


@pytest.fixture
def small(monkeypatch, cache):
    """Makes 1 MB count as much data, whose slices have 40 kB."""
    monkeypatch.setattr(_default, "SMALL_BYTES", 10**6)
    monkeypatch.setattr(auto_slices, "LEAST_BYTES", 40_000)
    monkeypatch.setattr(auto_slices, "_LANES", 10**9)


def forget_pages(monkeypatch):
    monkeypatch.setattr(page_cache, "_recent", page_cache.LruCache(MiB, len))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"write_page_index": True, "compression": "zstd", "write_page_checksum": True},
        {"data_page_version": "2.0", "dictionary_pagesize_limit": 200, "row_group_size": 80},
        {"use_deprecated_int96_timestamps": True, "data_page_size": MiB},
    ],
    ids=lambda options: "-".join(map(str, options.values()))[:30],
)
def test_every_type(tmp_path, any_cut, options):
    path = tmp_path / "a.parquet"
    pq.write_table(every_type(), path, **{"data_page_size": 64, "write_batch_size": 7} | options)
    source = pinned(5000, path)
    assert len(source.block_sizes) > 10
    expected = pq.read_table(path).to_pylist()
    for record in expected:
        record["tensor"] = np.reshape(record["tensor"], (2, 3))
    same(source, expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:no explicit representation of timezones")
@pytest.mark.parametrize("path", [*PUBLIC, *sorted(FIXTURES.glob("*.parquet"))], ids=lambda path: path.name)
def test_the_parquet_projects_files_and_pages_that_start_inside_a_row(any_cut, path):
    size = max(path.stat().st_size // 17, 1)
    try:
        expected = list(js.ParquetSource(path))  # formats/test_parquet.py holds this against pyarrow.
    except js.Error:
        with pytest.raises(js.Error, match=path.name):
            list(pinned(size, path))
        return
    same(pinned(size, path), expected)


def test_duckdbs_long_lists(tmp_path, any_cut):
    path = tmp_path / "a.parquet"
    with duckdb_connection() as connection:
        rows = "SELECT range(i, i + i % 700) AS tokens FROM range(3000) AS rows(i)"
        connection.execute(f"COPY ({rows}) TO '{path}' (DATA_PAGE_SIZE_LIMIT 300000)")
    source = pinned(500_000, path)
    assert len(source.block_sizes) > 5
    assert [record["tokens"].tolist() for record in source] == [list(range(i, i + i % 700)) for i in range(3000)]


@pytest.mark.parametrize("kind", [pa.list_(pa.int32()), pa.list_(pa.int32(), 128)], ids=["list", "fixed"])
def test_even_lists_take_the_short_cut_and_fixed_ones_need_no_counting(tmp_path, monkeypatch, kind):
    tokens = np.random.default_rng(0).integers(0, 100, (4000, 128), np.int32)
    lists = pa.FixedSizeListArray.from_arrays(tokens.ravel(), 128).cast(kind)
    pq.write_table(pa.table({"tokens": lists}), tmp_path / "a.parquet", data_page_size=10_000)
    if pa.types.is_fixed_size_list(kind):
        monkeypatch.setattr(pages, "_count_rows", lambda *_: pytest.fail("A page was decoded to count its rows."))
    results = []
    read = even_lists.read
    monkeypatch.setattr(even_lists, "_LEAST_VALUES", 1 << 15)
    monkeypatch.setattr(even_lists, "read", lambda *given: results.append(read(*given)) or results[-1])
    source = pinned(200_000, tmp_path / "a.parquet")
    np.testing.assert_array_equal(np.stack([record["tokens"] for record in source]), tokens)
    assert sum(result is not None for result in results) >= len(source.block_sizes) > 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("writer", "length"), [*((writer, 3000) for writer in WRITERS), ("pyarrow", 300), ("datasets", 300)]
)
def test_the_writers_defaults_waste_little_and_costs_tell_it(tmp_path, writer, length):
    rng = np.random.default_rng(0)
    rows = 40_000_000 // length
    sizes = rng.integers(length // 4, 3 * length // 4, rows).tolist()
    noise = rng.bytes(sum(sizes))
    texts = [noise[start:stop].hex() for start, stop in spans(sizes)]
    path = tmp_path / "a.parquet"
    WRITERS[writer](pa.table({"id": np.arange(rows), "text": texts}), path)
    source = pinned(auto_slices.LEAST_BYTES, path)
    assert len(source.block_sizes) == 1 if writer == "duckdb" else len(source.block_sizes) >= 3
    with iter(js.Loader(source, batch_size=1000)) as batches:
        assert column(batches, "text") == texts
        read = batches.stats().bytes_read
    assert read < 1.13 * path.stat().st_size
    assert view_of(source).costs.read_bytes.sum() == pytest.approx(read, rel=0.05)
    whole = view_of(js.open(path)).costs.memory_bytes.sum()
    assert view_of(source).costs.memory_bytes.sum() == pytest.approx(whole, rel=0.001)


def test_data_that_compresses_to_nearly_nothing_is_cut_all_the_same(tmp_path):
    table = pa.table({"id": np.random.default_rng(0).permutation(2000), "text": ["x" * 5000] * 2000})
    options = {"compression": "zstd", "use_dictionary": False, "write_statistics": False, "write_batch_size": 100}
    pq.write_table(table, tmp_path / "a.parquet", data_page_size=100_000, **options)
    assert pinned(10**6, tmp_path / "a.parquet").block_sizes.tolist() == [200] * 10


@pytest.mark.slow
def test_small_data_keeps_its_row_groups_and_identity(tmp_path, small):
    folder = documents(tmp_path / "data")
    one = folder / "0000.parquet"
    assert view_of(js.open(one)).state_data() == view_of(js.open(one, block_bytes=None)).state_data()
    assert js.open(folder, block_bytes=None).block_sizes.tolist() == [400] * 6
    assert js.open(folder).block_sizes.tolist() == [80] * 30
    assert js.open(folder, fields=["id"]).block_sizes.tolist() == [80] * 30
    for given, count in (("null", 6), ("auto", 30), ("50000", 24)):
        (tmp_path / "c.yaml").write_text(f"source: {{path: data, block_bytes: {given}}}\nbatch_size: 8")
        assert state_after(js.Loader.from_config(tmp_path / "c.yaml"), 0)["data"]["blocks"] == count


@pytest.mark.parametrize(("total", "lanes"), [(20 << 30, 256), (1 << 40, 1024), (10**15, 2048), (10**16, 1024)])
def test_slices_grow_with_the_data(total, lanes):
    files = [FileBlocks(np.array([(0, 0, 400, total // 400, -1)], BLOCK))] * 100  # Encoded, it is a quarter.
    size = auto_slices.default_size(files, 4)
    data = _default.Data(total, total // size)
    assert data.blocks <= 10_000_000
    assert _default.pick(data, [data]).lanes >= lanes


@pytest.mark.slow
@pytest.mark.parametrize("page_index", [False, True])
def test_opening_takes_one_more_request_a_file_and_pages_are_found_once(tmp_path, small, monkeypatch, page_index):
    folder = documents(tmp_path / "bucket", page_index)
    with Faulty(tmp_path) as server:
        url = server.place("http")[0] + "/{0000,1200}.parquet"

        def cost(action):
            before = server.requests, server.bytes
            return action(), server.requests - before[0], server.bytes - before[1]

        _, whole_requests, whole_bytes = cost(lambda: js.open(url, block_bytes=None, index_dir=tmp_path / "other"))
        source, requests, size = cost(lambda: js.open(url))
        assert source.block_sizes.tolist() == js.open(folder).block_sizes.tolist() == [80] * 30
        assert requests == whole_requests + 2
        assert size <= whole_bytes + 2 * (16 << 10)
        assert cost(lambda: js.open(url))[1] == whole_requests - 2
        assert source[1500]["id"] == 1500
        forget_pages(monkeypatch)  # As in another process.
        monkeypatch.setattr(pages, "from_headers", lambda *_: pytest.fail("The pages were walked again."))
        record, requests, size = cost(lambda: js.open(url)[1250])
        assert record["text"] == f"{1250:0500}"
        assert size < 50_000


@pytest.mark.slow
@pytest.mark.usefixtures("warm_workers")
def test_where_manifests_and_writes(tmp_path, small, monkeypatch):
    monkeypatch.setattr(footer_cache, "HELD_BYTES", 0)
    monkeypatch.setattr(footer_cache, "PART_BYTES", 1)
    folder = documents(tmp_path / "data")
    test = (pc.bit_wise_and(pc.field("id"), 3) != 0) & ((pc.field("id") < 500) | (pc.field("id") > 900))
    expected = pq.read_table(folder, filters=test).to_pylist()
    with monkeypatch.context() as patch:
        patch.setattr(page_cache, "_find", lambda *_: pytest.fail("Pages were found at opening."))
        source = js.open(folder, where=test)
        js.prepare(folder, tmp_path / "a.manifest", where=test)
    assert len(source.block_sizes) > 20
    same(pickle.loads(pickle.dumps(source)), expected)
    same(js.write(source, tmp_path / "written", shuffle=False), expected)
    monkeypatch.setattr(auto_slices, "LEAST_BYTES", 70_000)  # The default moves.
    prepared = js.open(tmp_path / "a.manifest")
    assert prepared.block_sizes.tolist() == source.block_sizes.tolist()
    same(prepared, expected)
    run = {"batch_size": 64, "shuffle": js.shuffle.Stratified(8), "ragged": ["tokens"]}
    assert column(job(prepared, 4, **run)) == column(take(js.Loader(source, processes=1, **run)))


def test_a_row_group_beyond_pyarrows_limit_needs_no_argument(tmp_path, small, monkeypatch):
    monkeypatch.setattr(blocks, "MAX_COLUMN", 100_000)
    folder = documents(tmp_path / "data")
    assert js.open(folder, where=pc.field("text") != "").column("id").tolist() == list(range(2400))


def test_a_damaged_offset_index_is_passed_over(tmp_path, small):
    folder = documents(tmp_path / "data", page_index=True)
    expected = pq.read_table(folder).to_pylist()
    data = bytearray((folder / "0000.parquet").read_bytes())
    footer = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    data[footer - 3000 : footer] = b"\xff" * 3000
    (folder / "0000.parquet").write_bytes(data)
    same(js.open(folder), expected)


@pytest.mark.parametrize("lasting", [False, True])
def test_an_offset_index_that_arrives_damaged_is_fetched_again(tmp_path, cache, lasting):
    (tmp_path / "bucket").mkdir()
    path = shutil.copy(RELEASED / "polars.parquet", tmp_path / "bucket")
    [(handle, _)] = read_footers([DISK.stat(str(path))], None, [None])
    flip = Flip(handle.parse().stored_group(0).columns[1].offset_index_offset)
    with Faulty(tmp_path) as server:
        url = server.place("http")[0] + "/polars.parquet"
        js.open(url)  # It caches the footer.
        first = server.requests
        server.fault = lambda number: flip if lasting or number <= first + 2 else None
        source = pinned(4000, url)
        assert server.requests == first + 3
        assert (source.block_sizes.tolist() == pinned(4000, path).block_sizes.tolist()) != lasting
        same(source, pq.read_table(path).to_pylist())


@pytest.mark.slow
def test_a_state_pins_the_blocks(tmp_path, small, monkeypatch):
    folder = documents(tmp_path / "data")
    run = {"batch_size": 8, "shuffle": js.shuffle.Stratified(4)}
    loaders = [js.Loader(js.open(folder, fields=["id"], block_bytes=each), **run) for each in ("auto", None, 50_000)]
    states = [state_after(loader, 3) for loader in loaders]
    assert states[0]["choices"] == {"parquet_blocks": [{"auto": 40_000}]}
    monkeypatch.setattr(auto_slices, "LEAST_BYTES", 70_000)
    moved = js.Loader(js.open(folder, fields=["id"]), **run)
    for loader, state in zip(loaders, states, strict=True):
        assert column(take(moved, 5, json.loads(json.dumps(state)))) == column(take(loader, 8))[24:]
    with pytest.raises(js.Error, match="other data"):
        take(loaders[1], 1, states[0])
    with pytest.raises(js.Error, match="newer jaxshard"):
        take(moved, 1, states[0] | {"choices": {"parquet_blocks": [{"auto": 40_000, "rule": 2}]}})


def test_the_released_cuts():
    """States and manifests store only the size, so fixtures/auto_slices is never made anew."""
    for name, by_size in json.loads((RELEASED / "cuts.json").read_text()).items():
        for size, expected in by_size.items():
            source = pinned(int(size), RELEASED / name)
            assert [source.block_sizes.tolist(), view_of(source).data_bytes] == expected
            same(source, pq.read_table(RELEASED / name).to_pylist())


def test_a_state_of_the_release_before_slices_were_the_default(small, monkeypatch):
    monkeypatch.setattr(_default, "SMALL_BYTES", 1000)
    monkeypatch.setattr(auto_slices, "LEAST_BYTES", 4000)
    source = js.open(RELEASED / "pyarrow-even-pages.parquet")
    assert len(source.block_sizes) > 10
    stored = json.loads((RELEASED / "state-0.2.0.json").read_text())
    assert column(take(js.Loader(source, batch_size=8, shuffle=True), 3, stored["state"])) == stored["next"]
