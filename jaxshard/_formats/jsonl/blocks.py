"""Reads a file in pieces, and joins the records that are found in them into blocks.

A record runs from its first byte that is no space up to the next record. A block holds those that start in one piece.
"""

import codecs
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import xxhash

from jaxshard._common.arguments import show_size
from jaxshard._common.errors import Error
from jaxshard._common.threads import pause
from jaxshard._formats.framed import MAX_RECORD
from jaxshard._storage.file import File

_REMOTE_READ = 32 << 20

Pieces = Iterable[tuple[int, np.ndarray]]  # A file's bytes, each stretch with its offset.


class Found(NamedTuple):
    """The records that start in one piece."""

    offset: int
    piece: np.ndarray
    starts: np.ndarray  # In the piece.
    lines: np.ndarray  # Those that they start in, from 1.


@dataclasses.dataclass
class Block:
    starts: np.ndarray  # Of its records, in the file.
    lines: np.ndarray
    parts: list[memoryview]  # Its bytes. Only the last record goes on past the first part.
    stop: int

    def __len__(self) -> int:
        return len(self.starts)

    def text(self, first: int, stop: int) -> bytes | memoryview:
        """Returns the bytes of a range of its records."""
        start = self.starts[first] - self.starts[0]
        if stop < len(self):
            return self.parts[0][start : self.starts[stop] - self.starts[0]]
        return b"".join([self.parts[0][start:], *self.parts[1:]])

    def record(self, row: int) -> bytes:
        return bytes(self.text(row, row + 1))

    def without_last(self) -> "Block":
        stop = int(self.starts[-1])
        return Block(self.starts[:-1], self.lines[:-1], [self.parts[0][: stop - self.starts[0]]], stop)

    def checksum(self) -> int:
        hash = xxhash.xxh3_64()
        for part in self.parts:
            hash.update(part)
        return hash.intdigest()


def pieces(file: File, block_bytes: int) -> Pieces:
    """Yields the file in pieces of `block_bytes`. A BOM is left out."""
    step = block_bytes * max(_REMOTE_READ // block_bytes, 1) if file.store.remote else block_bytes
    for offset in itertools.count(0, step):
        if offset % _REMOTE_READ == 0:
            pause()
        if not (data := file.read(offset, step)):
            return
        for start in range(0, len(data), block_bytes):
            skip = len(codecs.BOM_UTF8) if offset + start == 0 and data.startswith(codecs.BOM_UTF8) else 0
            yield offset + start + skip, np.frombuffer(data, np.uint8)[start + skip : start + block_bytes]


def places(mask: np.ndarray) -> np.ndarray:
    """Returns where a mask is true. Searching bits for the few that are set takes half the time of searching bytes."""
    bits = np.packbits(mask, bitorder="little")
    eights = (bits != 0).nonzero()[0]
    bits = bits.take(eights)
    if not (bits & (bits - 1)).any():  # No two are within the same eight bytes.
        return np.asarray((eights << 3) + np.bitwise_count(bits - 1))
    found = np.unpackbits(bits, bitorder="little").view(bool).nonzero()[0]
    return np.asarray((eights[found >> 3] << 3) + (found & 7))


def joined(found: Iterable[Found], name: str) -> Iterator[Block]:
    """Yields the blocks that hold records. `name` is the file's, for messages."""
    block = None
    for offset, piece, starts, lines in found:
        first = int(starts[0]) if len(starts) else len(piece)
        if block:
            block.parts.append(piece[:first].data)
            block.stop = offset + first
            if block.stop - block.starts[-1] > MAX_RECORD:
                raise Error(
                    f"Line {block.lines[-1]:,} of {name} is past the limit of {show_size(MAX_RECORD)} for a record."
                )
        if len(starts):
            if block:
                yield block
            block = Block(offset + starts, lines, [piece[first:].data], offset + len(piece))
    if block:
        yield block
