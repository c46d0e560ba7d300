"""Two ways to get ranges of buffers: in place, or from whole buffers, as compression needs."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
import pyarrow as pa

from jaxshard._formats.arrow.catalog import Catalog, bounds, holder
from jaxshard._formats.arrow.index import CODECS
from jaxshard._storage.scattered import read_ranges

_NEAR = 1024  # On a disk, reading through a gap of this many bytes costs less than one more read.


class Buffers(Protocol):
    def read(self, buffers: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> tuple[bytes | memoryview, np.ndarray]:
        """Bytes that hold these ranges of these buffers, and where each range starts in them."""


class InPlace:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def read(self, buffers: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> tuple[bytes | memoryview, np.ndarray]:
        catalog = self._catalog
        files = holder(catalog.file_buffer_bounds, buffers)
        gap = catalog.files[files[0]].store.gap
        if sizes.max() < _NEAR // 8:  # Larger values would then cost too much to copy out from among the gaps.
            gap = max(gap, _NEAR)
        return read_ranges(catalog.files, files, catalog.buffers["offset"][buffers] + starts, sizes, gap)


class Whole:
    """`content` gives a buffer, unpacked."""

    def __init__(self, content: Callable[[int], bytes]) -> None:
        self._content = content

    def read(self, buffers: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> tuple[bytes | memoryview, np.ndarray]:
        distinct, which = np.unique(buffers, return_inverse=True)
        contents = list(map(self._content, distinct.tolist()))
        return b"".join(contents), bounds(list(map(len, contents)))[which] + starts


def fetched(catalog: Catalog, buffers: np.ndarray) -> Callable[[int], bytes]:
    """Reads these buffers at once, and gives the function that unpacks one."""
    stored = catalog.buffers["stored"][buffers]
    files = holder(catalog.file_buffer_bounds, buffers)
    gap = max([_NEAR, *(catalog.files[file].store.gap for file in files[:1])])
    data, starts = read_ranges(catalog.files, files, catalog.buffers["offset"][buffers], stored, gap)
    spans = dict(zip(buffers.tolist(), np.stack([starts, starts + stored], 1).tolist(), strict=True))

    def content(buffer: int) -> bytes:
        start, stop = spans[buffer]
        packed = memoryview(data)[start:stop]
        if codec := CODECS[catalog.buffers["codec"][buffer]]:
            return _unpacked(packed, codec, int(catalog.buffers["size"][buffer]))
        return bytes(packed)

    return content


def _unpacked(packed: memoryview, codec: str, size: int) -> bytes:
    # As a stream, since `pa.decompress` would fill up what falls short of `size` with whatever is in memory.
    content: bytes = pa.input_stream(pa.py_buffer(packed), compression=codec).read(size + 1)
    if len(content) != size:
        raise ValueError("a compressed buffer has a wrong size")
    return content
