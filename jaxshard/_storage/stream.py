"""Files for a pass that goes through them from start to end: content that is still being unpacked, and a file that
two readers share."""

import collections
import dataclasses
import sys
from collections.abc import Callable, Iterator, Sequence

from jaxshard._common.lru import LruCache
from jaxshard._storage.file import File, Store

_BEHIND = 8 << 20  # What a cursor keeps of the bytes that it has passed.
_CHUNK = 8 << 20
_CHUNKS = 4


class _Cursor:
    def __init__(self, parts: Iterator[bytes]) -> None:
        self._parts = parts
        self._held: collections.deque[bytes] = collections.deque()
        self.start = self.stop = 0  # Of what is held.

    def advance(self, keep: int, stop: int) -> None:
        """Goes on to `stop`, or the end, and holds on to all from `keep` on."""
        while self.stop < stop and (part := next(self._parts, None)) is not None:
            self._held.append(part)
            self.stop += len(part)
            while self.start + len(self._held[0]) < min(keep, self.stop - _BEHIND):
                self.start += len(self._held.popleft())

    def read(self, offset: int, size: int) -> bytes:
        self.advance(offset, offset + size)
        found = []
        at = self.stop
        for part in reversed(self._held):
            if at <= offset:
                break
            at -= len(part)
            found.append(memoryview(part)[max(offset - at, 0) : max(offset + size - at, 0)])
        return b"".join(reversed(found))


class _Stream(Store):
    remote = False
    compressed = True
    gap = 0

    def __init__(self, parts: Iterator[bytes], again: Callable[[], Iterator[bytes]]) -> None:
        self._again = again
        self._first = self._second = _Cursor(parts)

    def reach(self, file: File, offset: int) -> int:
        self._first.advance(offset, offset)
        return min(offset, self._first.stop)

    def read(self, file: File, offsets: Sequence[int], sizes: Sequence[int], keep: bool) -> list[bytes]:
        return [self._cursor(offset).read(offset, size) for offset, size in zip(offsets, sizes, strict=True)]

    def _cursor(self, offset: int) -> _Cursor:
        if offset >= self._first.start:
            return self._first
        if offset < self._second.start:
            self._second = _Cursor(self._again())
        return self._second


def streamed(file: File, parts: Iterator[bytes], again: Callable[[], Iterator[bytes]]) -> File:
    """Returns the parts as a file with that one's name, whose size only `reach` tells.

    A read far behind the furthest, as in a tar of tars, takes a second pass through the parts, which `again` gives.
    """
    return dataclasses.replace(file, store=_Stream(parts, again), size=sys.maxsize)


class _Shared(Store):
    gap = 0

    def __init__(self, file: File) -> None:
        self.remote = file.store.remote  # type: ignore[misc]
        self._file = file
        self._chunks: LruCache[int, bytes] = LruCache(_CHUNKS)

    def read(self, file: File, offsets: Sequence[int], sizes: Sequence[int], keep: bool) -> list[bytes]:
        return list(map(self._range, offsets, sizes))

    def _range(self, offset: int, size: int) -> bytes:
        starts = range(offset - offset % _CHUNK, offset + size, _CHUNK)
        return b"".join(self._chunk(at)[max(offset - at, 0) : offset + size - at] for at in starts)

    def _chunk(self, start: int) -> memoryview:
        return memoryview(self._chunks.get(start, lambda _: self._file.read(start, _CHUNK)))


def fetched_once(file: File) -> File:
    """Returns the same file, for readers that keep close to each other. Each byte is read from its store once."""
    return dataclasses.replace(file, store=_Shared(file))
