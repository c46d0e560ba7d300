"""A file that is checked whenever it is read: pages of 4 KiB, each followed by its checksum.

Offsets and sizes are those of the content. The last page is always short, and may be empty, so that a file that is cut
between two pages is told from a whole one.
"""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from xxhash import xxh3_64_digest

_PAGE = 4096
_CHECKSUM = 8
_STORED_PAGE = _PAGE + _CHECKSUM
_PAGES_AT_ONCE = 1024


class Damaged(Exception):
    """The file is not what was written, or cannot be read at all."""


class Writer:
    """Writes such a file, which is whole only after `finish`. `size` counts the content so far."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._pages = 0
        self._rest = b""
        self.size = 0

    def write(self, data: bytes) -> None:
        self.size += len(data)
        view = memoryview(self._rest + data)
        whole = len(view) // _PAGE * _PAGE
        self._write_pages([view[offset : offset + _PAGE] for offset in range(0, whole, _PAGE)])
        self._rest = bytes(view[whole:])

    def finish(self) -> None:
        self._write_pages([memoryview(self._rest)])

    def _write_pages(self, pages: Sequence[memoryview]) -> None:
        stored: list[bytes | memoryview] = []
        for page in pages:
            stored += [page, xxh3_64_digest(page, self._pages)]  # Seeded with its number, a misplaced page fails too.
            self._pages += 1
        self._stream.write(b"".join(stored))


def size_of(path: str) -> int:
    """Raises `Damaged`."""
    with _opened(path) as descriptor:
        whole_pages = os.fstat(descriptor).st_size // _STORED_PAGE
        (last,) = _pages(descriptor, whole_pages, whole_pages + 1)
    return whole_pages * _PAGE + len(last)


def read(path: str, offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
    """Exactly these ranges. Raises `Damaged`."""
    with _opened(path) as descriptor:
        return [_range(descriptor, offset, size) for offset, size in zip(offsets, sizes, strict=True)]


@contextlib.contextmanager
def _opened(path: str) -> Iterator[int]:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            yield descriptor
        finally:
            os.close(descriptor)
    except OSError as error:
        raise Damaged(error.strerror) from error


def _range(descriptor: int, offset: int, size: int) -> bytes:
    if not size:
        return b""
    first, skip = divmod(offset, _PAGE)
    last, end = divmod(offset + size - 1, _PAGE)
    pages = _pages(descriptor, first, last + 1)
    pages[-1] = pages[-1][: end + 1]
    pages[0] = pages[0][skip:]
    return b"".join(pages)


def _pages(descriptor: int, first: int, stop: int) -> list[memoryview]:
    pages = []
    stored = memoryview(b"")
    for number in range(first, stop):
        if len(stored) < _STORED_PAGE:  # Also after a read that gave less than it was asked for.
            count = min(stop - number, _PAGES_AT_ONCE)
            stored = memoryview(os.pread(descriptor, count * _STORED_PAGE, number * _STORED_PAGE))
        page = stored[:_STORED_PAGE][:-_CHECKSUM]
        if xxh3_64_digest(page, number) != stored[len(page) : _STORED_PAGE]:
            raise Damaged(f"page {number:,} fails its checksum")
        pages.append(page)
        stored = stored[_STORED_PAGE:]
    return pages
