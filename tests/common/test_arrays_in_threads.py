import ast
import gc
import io
import threading

import numpy as np
import pytest

from jaxshard._common import codecs


@pytest.mark.parametrize("extension", ["npy", "npz"])
def test_an_array_is_decoded_though_another_thread_parses_in_the_middle_of_its_header(extension):
    """A callback of the garbage collector, such as JAX's, is where threads can change places there."""
    arrays = [np.zeros((3, 1000 + number), np.uint8) for number in range(2)]
    files = [io.BytesIO() for _ in arrays]
    for file, array in zip(files, arrays, strict=True):
        (np.save if extension == "npy" else np.savez)(file, array)
    main, thresholds, turns = threading.current_thread(), gc.get_threshold(), []

    def let_another_parse(*_):
        if threading.current_thread() is main and turns:
            turns.pop()
            (other := threading.Thread(target=ast.parse, args=["1"])).start()
            other.join()

    gc.callbacks.append(let_another_parse)
    gc.set_threshold(1)
    try:
        for file, array in zip(files, arrays, strict=True):
            turns[:] = range(200)
            decoded = codecs.codec(extension)(file.getvalue())
            assert (decoded if extension == "npy" else decoded["arr_0"]).shape == array.shape
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(let_another_parse)
