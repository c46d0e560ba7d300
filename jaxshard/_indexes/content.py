"""A compressed file's content, as a file that can be read out of order. Each piece is checked whenever it is read."""

import bisect
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import xxhash
import zstandard

from jaxshard._common.errors import StorageError, log
from jaxshard._indexes.index import Body, Index, SavedBody
from jaxshard._indexes.pieces import PIECE, checksum
from jaxshard._indexes.store import CachedIndex, IndexStore
from jaxshard._storage.compression import INFLATE_ERROR
from jaxshard._storage.file import File, Meter, Missing, Store, Unreadable
from jaxshard._storage.second_try import with_second_try
from jaxshard._storage.seek_points import Inflating

_REPAIRS = 3  # Another process may have made the same repair, with a result that is gone again.


class _Layout(NamedTuple):
    """Where each piece starts, and then where the last ends."""

    content: np.ndarray
    stored: np.ndarray
    pages: np.ndarray
    restarts: np.ndarray  # By piece, the one from which it must be read.

    @staticmethod
    @functools.lru_cache(256)
    def of(table: bytes, codec: str) -> "_Layout":
        rows = np.frombuffer(table, PIECE)
        sums = [np.append(0, rows[name].cumsum(dtype=np.int64)) for name in ("size", "stored", "page_size")]
        is_start = (rows["page_size"] > 0) | (codec == "zstd")
        return _Layout(sums[0], sums[1], sums[2], np.maximum.accumulate(np.arange(len(rows)) * is_start))

    def pieces_of(self, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the first piece of each range of the content, and the one after its last."""
        edges = self.content[:-1]
        return edges.searchsorted(starts, "right") - 1, edges.searchsorted(stops, "left")


class _Wrong(Exception):
    """A piece is not what was indexed. The argument is where it is stored."""


class _Lost(Exception):
    """A page of the index cannot be read."""


class _Version(NamedTuple):
    """One result of indexing. A repair replaces it as a whole, under threads that are reading."""

    codec: str
    table: bytes
    body: bytes | Body
    copy: str | None
    stored: File | None  # The file or its copy, unless that is gone.


class Content(Store):
    """The store of one file's content. An index or a copy that is damaged or gone is made again."""

    remote = False
    compressed = True
    gap = 8 << 10

    def __init__(self, packed: File, index: CachedIndex, store: IndexStore) -> None:
        self._packed = packed
        self._index = index
        self._store = store
        self._version = self._version_of(index.current)
        self.remote = store.remote if index.summary["copy"] else packed.store.remote  # type: ignore[misc]
        self.is_scattered = bool(index.summary["scattered"])

    def _version_of(self, index: Index) -> _Version:
        copy = index.summary["copy"]
        stored = self._store.find_file(copy) if copy else self._packed
        return _Version(index.summary["codec"], index.table, index.body, copy, stored)

    def file(self) -> File:
        return dataclasses.replace(self._packed, store=self, size=self._index.summary["unpacked"])

    @property
    def memory_bytes(self) -> int:
        return len(self._version.table)

    def stored_bytes(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Returns what reading each of these ranges fetches."""
        layout = _Layout.of(self._version.table, self._version.codec)
        firsts, lasts = layout.pieces_of(starts, stops)
        return np.asarray(layout.stored[lasts] - layout.stored[layout.restarts[firsts]])

    def read(self, file: File, offsets: Sequence[int], sizes: Sequence[int], keep: bool) -> list[bytes]:
        for repairs in itertools.count():
            version = self._version
            try:
                return with_second_try(functools.partial(_ranges, version, offsets, sizes, keep))
            except (_Lost, _Wrong, Missing, Unreadable) as error:
                is_ours = version.copy or isinstance(error, _Lost)
                if isinstance(error, StorageError) and (not is_ours or self._is_still_there(version)):
                    raise
                if not is_ours or repairs == _REPAIRS:
                    self._index.discard()
                    raise StorageError(
                        f"{file.name} no longer matches its index, {error}, so it was changed or damaged. "
                        "Fetch it again, or open the data again to index it afresh."
                    ) from None
                self._repair(version, file.size, is_damaged=isinstance(error, _Wrong))
        raise AssertionError

    def _is_still_there(self, version: _Version) -> bool:
        """Tells a store that fails from a copy that was removed or replaced."""
        return _stamp(self._store.find_file(str(version.copy), sure=True)) == _stamp(version.stored)

    def _repair(self, failed: _Version, size: int, is_damaged: bool) -> None:
        """Takes up what another thread or process has made since, or else indexes the file again."""

        def is_newer(index: Index) -> bool:
            found = self._version_of(index)
            return found.stored is not None and _stamps(found) != _stamps(failed)

        if self._version is not failed:
            return
        if is_damaged:
            log.warning("The copy of %s is damaged, so it is made again.", self._packed.name)
        with Meter():
            index = self._index.renewed(is_newer)
        if index.summary["unpacked"] != size:
            raise self._packed.changed()
        self._version = self._version_of(index)


def _stamp(file: File | None) -> str | None:
    return file.stamp if file else None


def _stamps(version: _Version) -> tuple[str | None, ...]:
    return _stamp(version.stored), version.body.file.stamp if isinstance(version.body, SavedBody) else None


def _ranges(version: _Version, offsets: Sequence[int], sizes: Sequence[int], keep: bool) -> list[bytes]:
    layout = _Layout.of(version.table, version.codec)
    firsts, stops = layout.pieces_of(np.array(offsets), np.add(offsets, sizes))
    by_range = list(map(range, firsts.tolist(), stops.tolist()))
    found = dict(_pieces(version, layout, sorted(set().union(*by_range)), keep))

    def part(piece: int, offset: int, size: int) -> memoryview:
        start = offset - layout.content.item(piece)
        return memoryview(found[piece])[max(start, 0) : start + size]

    wanted = zip(by_range, offsets, sizes, strict=True)
    return [b"".join(part(piece, offset, size) for piece in pieces) for pieces, offset, size in wanted]


def _pieces(version: _Version, layout: _Layout, wanted: list[int], keep: bool) -> Iterator[tuple[int, bytes]]:
    """Yields these pieces. Each run of them that is unpacked in one go is fetched as one range."""
    runs: list[list[int]] = []  # A start and a stop.
    for piece, restart in zip(wanted, layout.restarts[wanted].tolist(), strict=True):
        if not runs or restart > runs[-1][1]:
            runs.append([restart, restart])
        runs[-1][1] = piece + 1
    if (stored := version.stored) is None:
        raise _Lost("whose copy is gone")
    if stored.size != layout.stored[-1]:
        raise _Wrong("in its size")
    starts, stops = layout.stored[np.array(runs, np.int64).reshape(-1, 2).T]
    fetched = stored.store.read(stored, starts.tolist(), (stops - starts).tolist(), keep)
    rows = np.frombuffer(version.table, PIECE)
    context = zstandard.ZstdDecompressor()
    for (first, stop), data in zip(runs, fetched, strict=True):
        piece = first
        with contextlib.suppress(INFLATE_ERROR, zstandard.ZstdError):
            if version.codec == "gzip":
                read = Inflating(_lead(version, layout, first, context), data).read
            else:
                read = context.stream_reader(data, read_across_frames=True).read
            for size, _, expected, _ in rows[first:stop].tolist():
                if checksum(xxhash.xxh3_64(content := read(size))) != expected:
                    break
                if wanted[bisect.bisect_left(wanted, piece)] == piece:
                    yield piece, content
                piece += 1
        if piece < stop:
            raise _Wrong(f"from byte {layout.stored[piece]:,} on")


def _lead(version: _Version, layout: _Layout, piece: int, context: zstandard.ZstdDecompressor) -> bytes:
    start, stop = layout.pages[piece : piece + 2].tolist()
    if start == stop:
        return b""
    with contextlib.suppress(zstandard.ZstdError):
        frame = context.decompressobj()
        lead = frame.decompress(version.body[start:stop])
        if frame.eof:
            return lead
    raise _Lost("whose seek points cannot be read")
