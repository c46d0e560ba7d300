import ast
import contextlib
import gc
import io
import threading
import types
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest

import jaxshard as js
from jaxshard._common import codecs
from jaxshard._formats.tokens import headers


@contextlib.contextmanager
def another_thread_parsing():
    """A callback of the garbage collector, such as JAX's, is where threads can change places in `ast`."""
    main, thresholds, turns = threading.current_thread(), gc.get_threshold(), list(range(200))

    def let_another_parse(*_):
        if threading.current_thread() is main and turns:
            turns.pop()
            (other := threading.Thread(target=ast.parse, args=["1"])).start()
            other.join()

    gc.callbacks.append(let_another_parse)
    gc.set_threshold(1)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(let_another_parse)


def saved(save, array):
    save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.mark.parametrize("extension", ["npy", "npz"])
def test_an_array_is_decoded_though_another_thread_parses_in_the_middle_of_its_header(extension):
    for width in (1000, 1001):
        data = saved(np.save if extension == "npy" else np.savez, np.zeros((3, width), np.uint8))
        with another_thread_parsing():
            decoded = codecs.codec(extension)(data)
        assert (decoded if extension == "npy" else decoded["arr_0"]).shape == (3, width)


def test_a_file_of_tokens_is_indexed_though_another_thread_parses_in_the_middle_of_its_header():
    for width in (1000, 1001):
        data = saved(np.save, np.zeros((3, width), "<u2"))
        file = types.SimpleNamespace(name="tokens.npy", size=len(data))
        with another_thread_parsing():
            header = headers.parse(file, data[: headers.HEAD])
        assert header == ("<u2", len(data) - 6 * width, width)


@pytest.mark.parametrize("writer", [pa.ipc.new_file, pa.ipc.new_stream])
def test_an_arrow_file_is_indexed_without_ast(tmp_path, cache, writer):
    table = pa.table({"x": range(5)})
    with writer(tmp_path / "a.arrow", table.schema) as file:
        file.write(table)
    js.open(tmp_path / "a.arrow", index_dir=tmp_path / "first")[0]  # Imports may parse.
    with mock.patch("ast.parse", wraps=ast.parse) as parse:
        assert js.open(tmp_path / "a.arrow")[4] == {"x": 4}
    parse.assert_not_called()
