"""Builds the index by which a compressed file is read out of order.

Its content is cut into *pieces*, each with a checksum. gzip is cut at its seek points, and some pieces keep their lead,
so that reading can start there. zstd with small frames is cut at those. Any other file is packed again as such zstd,
and that *copy* lies beside the index.

Index `pieces`, one for each compressed file.
- Table, by piece of about 256 KiB of content (16 KiB in a `scattered` tar): size, stored size, low half of its XXH3,
  page size (u32 each). The summary has the `codec`, the size `unpacked`, whether it is `cut`, and the name of any
  `copy`.
- Page: for a piece of gzip that reading may start at, a zstd frame of the deflate blocks to put before its bytes: a
  stored one with the 32 KiB before it, empty ones, and its own first bits.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import xxhash
import zstandard

from jaxshard._common.arguments import show_size
from jaxshard._common.digest import digest
from jaxshard._common.errors import Error, StorageError
from jaxshard._indexes.index import Index
from jaxshard._indexes.store import IndexStore, NewFile
from jaxshard._storage import compression, seek_points
from jaxshard._storage.file import File
from jaxshard._storage.seek_points import Point
from jaxshard._storage.stream import fetched_once, streamed

PIECE = np.dtype([(name, "<u4") for name in ("size", "stored", "checksum", "page_size")])
PIECE_BYTES = 256 << 10
FINE_BYTES = 16 << 10  # The pieces of a file whose blocks are scattered all over it.
_LARGEST_PIECE = 256 << 20
_KEPT_SHARE = 0.04  # The most that the table and the leads take, of the bytes that they index.
_LEVEL = 3  # Level 6 saves a further 7 to 14%, in three times the time.


class Reading(NamedTuple):
    """How a format reads a compressed file."""

    build: Callable[[File], Index]  # Indexes the content. The summary may say that blocks are `"scattered"` over it.
    seek_bytes: int  # Seek points are wanted at the multiples of this.
    max_unpacked: int | None
    allow_truncated: bool | None


def default_limit(file: File) -> int:
    """Returns the most that a file may unpack to, unless the user says otherwise."""
    return max(2**30, 200 * file.size)


def checksum(hash: xxhash.xxh3_64) -> int:
    return hash.intdigest() & 0xFFFFFFFF


def _crosses(start: int, stop: int, step: int) -> bool:
    """Tells whether a multiple of `step` lies in this range."""
    return -start % step < stop - start


class _InPlace:
    """Cuts the content, as it goes by, at the last point before each multiple of `PIECE_BYTES`."""

    def __init__(self, file: File, codec: str, points: Iterator[Point], seek_bytes: int) -> None:
        self._file = file
        self._codec = codec
        self._cuts = self._choose(points, seek_bytes)
        self._starts = [Point(0, 0)]  # Each has its page in place of its lead.
        self._last = Point(0, 0)  # Of all the points.
        self._next = next(self._cuts, None)
        self._checksums: list[int] = []
        self._hash = xxhash.xxh3_64()
        self._size = 0

    def _choose(self, points: Iterator[Point], seek_bytes: int) -> Iterator[Point]:
        compressor = zstandard.ZstdCompressor(_LEVEL, write_checksum=True)
        kept = PIECE.itemsize
        is_owed = False  # Whether a lead was too dear.
        for following in points:
            point, self._last = self._last, following
            between = point.content, following.content
            room = _KEPT_SHARE * point.offset - kept - PIECE.itemsize
            if room < 0 or not _crosses(*between, PIECE_BYTES):
                continue
            page = b""
            if point.lead and (is_owed or _crosses(*between, seek_bytes) or len(point.lead) < PIECE.itemsize):
                page = compressor.compress(point.lead)
                page = b"" if (is_owed := len(page) > room) else page
            kept += PIECE.itemsize + len(page)
            yield point._replace(lead=page)

    def add(self, data: bytes) -> None:
        view = memoryview(data)
        while self._next and (count := self._next.content - self._size) < len(view):
            self._hash.update(view[:count])
            self._checksums.append(checksum(self._hash))
            self._hash.reset()
            self._size, view = self._next.content, view[count:]
            self._starts.append(self._next)
            self._next = next(self._cuts, None)
        self._hash.update(view)
        self._size += len(view)

    def finish(self) -> Index | None:
        """Returns None if the points turned out to be too far apart."""
        sizes = np.diff([*(point.content for point in self._starts), self._size])
        stored = np.diff([*(point.offset for point in self._starts), self._file.size])
        if sizes.max() > _LARGEST_PIECE or stored.max() > seek_points.MOST_BETWEEN:
            return None
        if self._codec == "zstd" and self._last.content != self._size:
            return None
        pages = [point.lead for point in self._starts]
        columns = [sizes, stored, [*self._checksums, checksum(self._hash)], list(map(len, pages))]
        return Index({"codec": self._codec, "copy": None}, np.array(columns, "<u4").T.tobytes(), b"".join(pages))


class _Copy:
    """Packs the content again as it goes by, with a zstd frame for each piece."""

    def __init__(self, target: NewFile, piece_bytes: int) -> None:
        self._target = target
        self._piece_bytes = piece_bytes
        self._compressor = zstandard.ZstdCompressor(_LEVEL)
        self._rest = bytearray()
        self._table = bytearray()

    def add(self, data: bytes) -> None:
        self._rest += data
        while len(self._rest) > self._piece_bytes:
            self._pack()

    def _pack(self) -> None:
        piece = self._rest[: self._piece_bytes]
        del self._rest[: self._piece_bytes]
        self._target.write(frame := self._compressor.compress(piece))
        self._table += np.array((len(piece), len(frame), checksum(xxhash.xxh3_64(piece)), 0), PIECE).tobytes()

    def finish(self) -> Index:
        self._pack()
        table = bytes(self._table)
        self._target.publish(name := f"copy-{digest(table)}.v1.zst")
        return Index({"codec": "zstd", "copy": name}, table)


def _in_place(file: File, seek_bytes: int) -> _InPlace | None:
    if file.read(0, 2) == compression.GZIP:
        return _InPlace(file, "gzip", seek_points.gzip_points(file), seek_bytes)
    points = seek_points.zstd_points(file)
    first = next(points, None)
    return _InPlace(file, "zstd", itertools.chain([first], points), seek_bytes) if first else None


class _Unpacker:
    """Goes through a file's content, any number of times. After the first, it has the `size`, and knows of a `cut`."""

    def __init__(self, file: File, reading: Reading) -> None:
        self._file = file
        self._reading = reading
        self.size = 0
        self.cut = False

    def parts(self, add: Callable[[bytes], object] = id) -> Iterator[bytes]:
        file = self._file
        limit = self._reading.max_unpacked or default_limit(file)
        size = 0
        try:
            for data in compression.decompress(file, None):
                if (size := size + len(data)) > limit:
                    raise Error(f"{file.name} unpacks to more than {show_size(limit)}. Raise max_unpacked= for it.")
                add(data)
                yield data
        except compression.CutShort as error:
            if not self._reading.allow_truncated:
                raise compression.cut_short(file, size, self._reading.allow_truncated) from error
            self.cut = True
        self.size = size

    def index(self, add: Callable[[bytes], object] = id) -> Index:
        """Returns the format's index. All the content goes to `add`, once."""
        parts = self.parts(add)
        try:
            index = self._reading.build(streamed(self._file, parts, self.parts))
        except StorageError:
            raise
        except Error:
            _drain(parts)  # If the file is damaged, that is the cause, though only a later checksum may show it.
            raise
        _drain(parts)
        return dataclasses.replace(index, summary=index.summary | {"unpacked": self.size})


def _drain(parts: Iterator[bytes]) -> None:
    for _ in parts:
        pass


def index_content(file: File, reading: Reading) -> Index:
    """Returns the format's index of a compressed file, and keeps nothing."""
    return _Unpacker(fetched_once(file), reading).index()


def build(file: File, reading: Reading, store: IndexStore) -> tuple[Index, Index]:
    """Returns the format's index of a compressed file and that of its pieces, from one pass. Any copy is saved."""
    file = fetched_once(file)
    content = _Unpacker(file, reading)
    with contextlib.ExitStack() as stack:

        def copy(piece_bytes: int) -> _Copy:
            return _Copy(stack.enter_context(store.new_file(f"A copy of {file.name}")), piece_bytes)

        cutter = _in_place(file, reading.seek_bytes) or copy(PIECE_BYTES)
        index = content.index(cutter.add)
        is_scattered = index.summary.get("scattered", False)
        if is_scattered or (pieces := cutter.finish()) is None:
            stack.close()
            cutter = copy(FINE_BYTES if is_scattered else PIECE_BYTES)
            _drain(content.parts(cutter.add))
            pieces = cutter.finish()
    summary = pieces.summary | {"unpacked": content.size, "cut": content.cut, "scattered": is_scattered}
    return index, dataclasses.replace(pieces, summary=summary)
