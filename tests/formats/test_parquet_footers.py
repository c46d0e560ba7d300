"""Damaged footers give an error that names the file, and odd ones that pyarrow reads are read."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pyarrow.parquet.encryption as encryption
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import fuzz_parquet
import jaxshard as js
from jaxshard._formats.parquet import footer_cache, thrift
from jaxshard._views.source import view_of
from parquet_files import PUBLIC, same

SAMPLES = list(fuzz_parquet.footer_samples())
IDS = pa.table({"id": np.arange(60)})
LISTS = pa.table({"ids": [[n, n] for n in range(60)]})
TOTAL = b"\x16\x78\x19\x2c"  # The file's 60 rows, and the start of a list of two row groups.


def written(table, **options):
    stream = io.BytesIO()
    pq.write_table(table, stream, **{"row_group_size": 30, "store_schema": False} | options)
    return stream.getvalue()


def edited(folder, data, old, new, count=1):
    """Writes the file with other bytes in its footer."""
    start = fuzz_parquet.footer_start(data)
    assert old in data[start:-8]
    footer = data[start:-8].replace(old, new, count)
    path = folder / "a.parquet"
    path.write_bytes(data[:start] + footer + len(footer).to_bytes(4, "little") + b"PAR1")
    return path


def with_rows(folder, data, rows, total=60):
    """Writes the file with another count of rows in its first row group, and another total."""
    footer = data[fuzz_parquet.footer_start(data) :]
    group = thrift.Reader(footer, thrift.footer_layout(footer).groups[0][0]).read(thrift.RowGroup)
    old, new = (thrift.encode(thrift.RowGroup(total_byte_size=group.total_byte_size, num_rows=n)) for n in (30, rows))
    path = edited(folder, data, old[1:-1], new[1:-1])
    return edited(folder, path.read_bytes(), TOTAL, bytes([TOTAL[0], 2 * total]) + TOTAL[2:])


@pytest.mark.parametrize("table", [IDS, LISTS], ids=["flat", "lists"])
@pytest.mark.parametrize("rows", [-31, 0, 14, 31, 62])
def test_a_row_group_with_the_wrong_count_of_rows(tmp_path, table, rows):
    with pytest.raises(js.Error, match=r"footer of .*a\.parquet is damaged: .* rows"):
        js.open(with_rows(tmp_path, written(table), rows))


def test_a_total_with_more_rows_than_the_row_groups(tmp_path):
    with pytest.raises(js.Error, match="its row groups have 60 rows where the file has 62"):
        js.open(with_rows(tmp_path, written(IDS), 30, total=62))


@pytest.mark.parametrize(("table", "total"), [(IDS, 0), (IDS, 30), (LISTS, 0)])
def test_an_understated_total_passes_if_the_chunks_agree(tmp_path, table, total):
    path = with_rows(tmp_path, written(table), 30, total)
    same(js.open(path), table.to_pylist())
    with pytest.raises(js.Error, match="is damaged"):
        js.open(with_rows(tmp_path, written(table), 61, total))


@pytest.mark.parametrize("held", [True, False])
@pytest.mark.parametrize(
    ("new", "evidence"),
    [
        (b"\x15\x04\x25\x00\x18\x02id", "statistics of 'id' do not fit"),  # It is required.
        (b"\x15\x02\x25\x02\x18\x02id", "disagree about the type of 'id'"),  # It has 32 bits.
    ],
)
def test_a_column_that_contradicts_the_schema_fails_alone(tmp_path, monkeypatch, new, evidence, held):
    if not held:
        monkeypatch.setattr(footer_cache, "HELD_BYTES", 0)
        monkeypatch.setattr(footer_cache, "PART_BYTES", 1)
    table = IDS.append_column("other", IDS["id"])
    path = edited(tmp_path, written(table, row_group_size=10), b"\x15\x04\x25\x02\x18\x02id", new)
    with pytest.raises(js.Error, match=rf"a\.parquet is damaged: .*{evidence}"):
        js.open(path)
    others = js.open(path, fields=["other"])
    if "statistics" in evidence and int(pa.__version__.partition(".")[0]) < 26:  # It checks the columns not read too.
        with pytest.raises(js.Error, match=r"Row group 0 of .*a\.parquet cannot be read.*histogram"):
            others[0]
    else:
        same(others, table.select(["other"]).to_pylist())


def test_bounds_that_pyarrow_cannot_decode_do_no_harm(tmp_path):
    """Some writers shorten the bounds of long values of a fixed size."""
    table = pa.table({"hash": pa.array([b"abcdefgh", None], pa.binary(8))})
    source = js.open(edited(tmp_path, written(table), b"\x08abcdefgh", b"\x02ab", count=-1))
    assert view_of(source).null_counts() == {"hash": 1}
    same(source, table.to_pylist())


def test_empty_lists_without_a_type(tmp_path):
    """fastparquet writes them so."""
    path = edited(tmp_path, written(IDS), b"\x29\x06\x19\x26", b"\x29\x00\x19\x26", count=-1)
    same(js.open(path), pq.read_table(path).to_pylist())


def test_an_encrypted_column_under_a_plain_footer(tmp_path):
    class Client(encryption.KmsClient):
        def wrap_key(self, key, name):
            return key.hex()

    config = encryption.EncryptionConfiguration("footer", column_keys={"key": ["secret"]}, plaintext_footer=True)
    factory = encryption.CryptoFactory(lambda _: Client())
    properties = factory.file_encryption_properties(encryption.KmsConnectionConfig(), config)
    pq.write_table(IDS.append_column("secret", IDS["id"]), tmp_path / "a.parquet", encryption_properties=properties)
    with pytest.raises(js.Error, match=r"'secret' of .*a\.parquet is encrypted.*fields="):
        js.open(tmp_path)
    same(js.open(tmp_path, fields=["id"]), IDS.to_pylist())


@pytest.mark.slow
@pytest.mark.parametrize("path", [path for path in PUBLIC if "incorrect" not in path.stem], ids=lambda path: path.stem)
def test_counts_of_nulls_in_the_parquet_projects_files(path):
    table = pq.read_table(path)
    for name, nulls in view_of(js.open(path)).null_counts().items():
        assert nulls == table[name].null_count


@pytest.mark.slow
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(range(len(SAMPLES))), st.sampled_from([None, 1]), st.data())
def test_a_flipped_bit_loses_no_row_and_never_ends_the_process(tmp_path, sample, block_bytes, data):
    damaged = bytearray(SAMPLES[sample])
    at = data.draw(st.sampled_from(range(fuzz_parquet.footer_start(damaged), len(damaged) - 4)))
    damaged[at] ^= 1 << data.draw(st.integers(0, 7))
    found = fuzz_parquet.check_footer(bytes(damaged), tmp_path, block_bytes)
    assert found is None or len(found) == 12


@pytest.mark.parametrize("table", [IDS, IDS.append_column("other", IDS["id"])], ids=["last", "first"])
@pytest.mark.parametrize(
    "start",
    [b"\x19\x35\x00\x06\x10", b"\x19\x18\x02id", b"\x19\x2c\x15\x04"],
    ids=["encodings", "path", "encoding_stats"],
)
def test_a_list_of_the_wrong_type_hides_no_fault(tmp_path, table, start):
    """With the column made required, its statistics would end the process."""
    data = edited(
        tmp_path, written(table, row_group_size=60), b"\x25\x02\x18\x02id", b"\x25\x00\x18\x02id"
    ).read_bytes()
    for kind in range(1, 14):
        with pytest.raises(js.Error, match=r"footer of .*a\.parquet"):
            js.open(edited(tmp_path, data, start, bytes([start[0], start[1] & 0xF0 | kind]) + start[2:]))
