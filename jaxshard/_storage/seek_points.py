"""The places from which gzip and zstd files can be read: finding them, and reading on from one.

In zstd they are the starts of frames. In gzip they are the starts of deflate blocks, which indexed_gzip finds. Such a
block may start inside a byte, and refer to the 32 KiB before it. So its point has a *lead*: deflate blocks of our own
that hold those 32 KiB, and end inside a byte just where it starts. The lead and the rest of the file are a stream that
any inflater reads.
"""

import contextlib
import io
import itertools
import struct
from collections.abc import Iterator
from typing import NamedTuple

import zstandard
from zlib_ng import zlib_ng

from jaxshard._common.threads import pause
from jaxshard._storage.compression import GZIP, zstd_frames
from jaxshard._storage.file import File

SMALL_FRAME = 2 << 20  # The most content of a zstd frame that is read in place.
MOST_BETWEEN = 16 << 20  # The most bytes of a file that are searched for the next point.
_SEARCHED = 2 << 20  # At a time, since the library holds a window for every point that it finds.
_WINDOW = 32 << 10
_INPUT = 128 << 10
_HEADER = GZIP + b"\x08" + bytes(7)
_TRAILER = 8
# The layout of what `export_index` writes, as the library's zran.h gives it. The windows follow.
_EXPORT_HEAD = struct.Struct("<31xI")  # It ends with the number of points.
# Offset, content before it, its bits in the byte before, whether it has a window.
_EXPORT_POINT = struct.Struct("<QQBB")
# Deflate blocks that hold nothing, as bits in the order of reading. One with the fixed codes has 10.
_EMPTY_EVEN = "010" + "0" * 7
# This one has 91. It declares codes of one bit for a zero byte, the end and one distance, and then ends.
_EMPTY_ODD = "001" + "0" * 10 + "0111" + "000000100" + "000" * 14 + "100" + "0" + "11111111" + "10101011" + "00" + "1"


class Point(NamedTuple):
    content: int  # The bytes of content before it.
    offset: int  # In the file.
    lead: bytes = b""


def _lead(window: bytes, byte: int, bits: int) -> bytes:
    """Returns the lead of a block that starts with the last `bits` of this byte."""
    stored = struct.pack("<BHH", 0, len(window), len(window) ^ 0xFFFF) + window
    filling = _EMPTY_ODD * (bits % 2)
    while (len(filling) + bits) % 8:
        filling += _EMPTY_EVEN
    value = int("0" + filling[::-1], 2) | byte >> (8 - bits) << len(filling)
    return stored + value.to_bytes((len(filling) + bits) // 8, "little")


def _window_size(lead: bytes) -> int:
    return int.from_bytes(lead[1:3], "little")


def _points_in(data: bytes, start: Point) -> Iterator[Point]:
    """Yields the points in some bytes of gzip that follow `start`. The last is where they end, and is no use."""
    import indexed_gzip

    front = _HEADER + start.lead if start.lead else b""
    data = front + data
    exported = io.BytesIO()
    options = {"spacing": 2 * _WINDOW, "readbuf_size": len(data) + _WINDOW, "buffer_size": 1, "skip_crc_check": True}
    with indexed_gzip.IndexedGzipFile(fileobj=io.BytesIO(data), **options) as stream:
        with contextlib.suppress(indexed_gzip.ZranError):  # As when the bytes end in a trailer. Damage shows elsewhere.
            stream.build_full_index()
        stream.export_index(fileobj=exported)
    exported.seek(0)
    (count,) = _EXPORT_HEAD.unpack(exported.read(_EXPORT_HEAD.size))
    for offset, content, bits, has_window in _EXPORT_POINT.iter_unpack(exported.read(count * _EXPORT_POINT.size)):
        lead = _lead(exported.read(_WINDOW * has_window), data[min(offset, len(data)) - 1], bits)
        if (content := content - _window_size(start.lead)) > 0:
            yield Point(start.content + content, start.offset + offset - len(front), lead)


def gzip_points(file: File) -> Iterator[Point]:
    """Yields points after the start, 64 KiB of content apart where the blocks allow. The last may be the end."""
    last = Point(0, 0)
    size = _SEARCHED
    while size <= MOST_BETWEEN:
        pause()
        start = last
        stop = start.offset + size
        for point in _points_in(file.read(start.offset, size), start):
            if point.content > last.content and (stop >= file.size or point.offset < stop - _TRAILER):
                yield (last := point)
        if stop >= file.size:
            return
        size = 2 * size if last is start else _SEARCHED


def zstd_points(file: File) -> Iterator[Point]:
    """Yields the end of each frame, for as long as they are small and sound."""
    context = zstandard.ZstdDecompressor()
    content = 0
    for stop, frame in zstd_frames(file, 2 * SMALL_FRAME):
        pause()
        try:
            size = len(context.stream_reader(frame).read(SMALL_FRAME + 1))
        except zstandard.ZstdError:
            return
        if size > SMALL_FRAME:
            return
        if size:
            yield Point(content := content + size, stop)


class Inflating:
    """Reads gzip from a point on, through any number of members. Without a lead, it reads from the start."""

    def __init__(self, lead: bytes, data: bytes) -> None:
        view = memoryview(data)
        self._input: Iterator[bytes | memoryview]
        self._input = itertools.chain([lead], (view[at : at + _INPUT] for at in range(0, len(view), _INPUT)))
        self._rest: bytes | memoryview = b""
        self._inflater = zlib_ng.decompressobj(-15 if lead else 31)
        self._trailer = _TRAILER if lead else 0  # What the inflater leaves unread of its member.
        self.read(_window_size(lead))

    def _next_member(self) -> None:
        rest = self._inflater.unused_data
        while not (start := rest[self._trailer :].lstrip(b"\0")) and (more := next(self._input, None)) is not None:
            rest = rest[: self._trailer] + more
        self._inflater, self._trailer, self._rest = zlib_ng.decompressobj(31), 0, start

    def read(self, size: int) -> bytes:
        """Returns fewer bytes only if there are no more."""
        parts = []
        while size:
            if self._inflater.eof:
                self._next_member()
            parts.append(self._inflater.decompress(self._rest, size))
            size -= len(parts[-1])
            self._rest = self._inflater.unconsumed_tail
            if size and not self._inflater.eof:
                if (more := next(self._input, None)) is None:
                    break
                self._rest = more
        return b"".join(parts)
