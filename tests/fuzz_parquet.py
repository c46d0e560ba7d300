"""Any pages and footers give a js.Error or the rows of pyarrow. The tests run `check`; so does a fuzzer:

pip install atheris && python tests/fuzz_parquet.py -max_total_time=300
"""

import io
import itertools
import logging
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import jaxshard as js

_numbers = itertools.count()
_EVEN_SCHEMA = pa.schema({"tokens": pa.list_(pa.int32())})


def samples():
    """Files of many small pages, with and without an offset index, in both versions of pages."""
    rows = range(48)
    table = pa.table(
        {
            "id": rows,
            "text": [f"{n:040}" for n in rows],
            "turns": [[{"n": n, "role": "ab"[turn % 2]} for turn in range(n % 4)] for n in rows],
        }
    )
    for index, version in itertools.product([False, True], ["1.0", "2.0"]):
        stream = io.BytesIO()
        pq.write_table(
            table,
            stream,
            write_page_index=index,
            data_page_version=version,
            data_page_size=1,
            write_batch_size=8,
            compression="none",
            use_dictionary=["turns.list.element.role"],
            write_statistics=False,
            store_schema=False,
        )
        yield stream.getvalue()


def even_samples():
    """Files of lists that all have one length, which have a short cut of their own."""
    table = pa.table({"tokens": [[n * place % 50 for place in range(16)] for n in range(24)]}, _EVEN_SCHEMA)
    for version, compression in itertools.product(["1.0", "2.0"], ["none", "snappy"]):
        stream = io.BytesIO()
        options = {"data_page_version": version, "compression": compression, "use_dictionary": compression == "none"}
        pq.write_table(table, stream, data_page_size=1, write_batch_size=128, write_statistics=False, **options)
        yield stream.getvalue()


def footer_samples():
    """Files of two row groups, whose footers have statistics, with and without Arrow's schema."""
    table = pq.read_table(io.BytesIO(next(samples())))[:12]
    for store_schema in (False, True):
        stream = io.BytesIO()
        pq.write_table(table, stream, row_group_size=6, store_schema=store_schema, write_page_index=store_schema)
        yield stream.getvalue()


def footer_start(data):
    return len(data) - 8 - int.from_bytes(data[-8:-4], "little")


def check_footer(data, folder, block_bytes):
    """The records of a file whose footer may be damaged, or None if it was refused. No row may go missing."""
    from jaxshard._views.source import view_of  # Not at the top, so that the fuzzer can instrument it.

    path = Path(folder, f"{next(_numbers)}.parquet")
    path.write_bytes(data)
    try:
        source = js.ParquetSource(path, block_bytes=block_bytes)
        view_of(source).null_counts()
        found = list(source)
    except js.Error as error:
        assert path.name in str(error)
        return None
    finally:
        path.unlink()
    assert len(found) >= pq.read_metadata(io.BytesIO(data)).num_rows
    return found


def check(data, folder, block_bytes=1):
    """The records, or None if the file was refused."""
    path = Path(folder, f"{next(_numbers)}.parquet")
    path.write_bytes(data)
    try:
        found = list(js.ParquetSource(path, block_bytes=block_bytes))
    except js.Error as error:
        assert path.name in str(error)
        return None
    finally:
        path.unlink()
    try:
        table = pq.ParquetFile(io.BytesIO(data)).read(use_threads=False)
        expected = table.to_pylist()
    except (pa.ArrowException, OSError, ValueError, OverflowError):
        return found
    if table.schema == _SCHEMA:  # Other types have forms of their own.
        assert found == expected
    elif table.schema == _EVEN_SCHEMA:
        assert [np.asarray(each["tokens"]).tolist() for each in found] == [each["tokens"] for each in expected]
    return found


_SCHEMA = pq.read_schema(io.BytesIO(next(samples())))

if __name__ == "__main__":
    import atheris

    logging.disable()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["JAXSHARD_CACHE"] = os.devnull  # Indexes stay in memory.
        Path(scratch, "corpus").mkdir()
        # Each is a file, the span of it that is fuzzed (its pages or its footer), and how it is cut into blocks.
        spans = [(file, 0, footer_start(file)) for file in [*samples(), *even_samples()]]
        footers = [*footer_samples(), *itertools.islice(samples(), 1, 3), next(even_samples())]
        spans += [(file, footer_start(file), len(file) - 8) for file in footers]
        cases = [(*span, block_bytes) for span in spans for block_bytes in (1, None, "auto")]
        for number, (file, start, stop, _) in enumerate(cases):
            Path(scratch, "corpus", str(number)).write_bytes(bytes([number]) + file[start:stop])
        with atheris.instrument_imports(include=["jaxshard"]):
            from jaxshard._formats.parquet import auto_slices, even_lists, slices

            js.ParquetSource  # noqa: B018
        # These small files then take the ways of large ones.
        slices.PAYOFF = auto_slices._PAYOFF = even_lists._LEAST_VALUES = auto_slices._default.SMALL_BYTES = 0
        auto_slices._default.held_bytes = lambda _: 0
        auto_slices.LEAST_BYTES = 200

        def one(data):
            file, start, stop, block_bytes = cases[sum(data[:1]) % len(cases)]
            changed = file[:start] + data[1 : stop - start + 1].ljust(stop - start, b"\0") + file[stop:]
            (check_footer if start else check)(changed, scratch, block_bytes)

        atheris.Setup([*sys.argv, "-timeout=10", f"{scratch}/corpus"], one)
        atheris.Fuzz()
