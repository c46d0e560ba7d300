"""Finding the lines of a file, without parsing them.

A record runs from the first byte of its line that is not a space, up to the next record.
"""

import codecs
import dataclasses
from collections.abc import Iterator

import numpy as np
import xxhash

from jaxshard._arguments import show_size
from jaxshard._errors import Error
from jaxshard._formats.format import BLOCK_BYTES
from jaxshard._formats.spans import MAX_RECORD
from jaxshard._storage.file import File
from jaxshard._threads import pause

_NEWLINE = ord("\n")
_IS_SPACE = np.isin(np.arange(256), list(b" \t\r"))
_REMOTE_BLOCKS = 16  # Read at once.


@dataclasses.dataclass
class Block:
    starts: np.ndarray  # Of its records, in the file.
    lines: np.ndarray  # Their numbers, from 1.
    hash: xxhash.xxh3_64
    stop: int


def _pieces(file: File) -> Iterator[tuple[int, np.ndarray]]:
    """The file in pieces of `BLOCK_BYTES`, each with its offset. A BOM is left out."""
    step = BLOCK_BYTES * (_REMOTE_BLOCKS if file.store.remote else 1)
    for offset in range(0, file.size, step):
        if offset % (BLOCK_BYTES * _REMOTE_BLOCKS) == 0:
            pause()
        data = file.read(offset, step)
        for start in range(0, len(data), BLOCK_BYTES):
            skip = len(codecs.BOM_UTF8) if offset + start == 0 and data.startswith(codecs.BOM_UTF8) else 0
            yield offset + start + skip, np.frombuffer(data, np.uint8)[start + skip : start + BLOCK_BYTES]


def _newlines(piece: np.ndarray, scratch: np.ndarray) -> np.ndarray:
    """Their places. Searching bits for the few that are set takes half the time of searching bytes."""
    bits = np.packbits(np.equal(piece, _NEWLINE, out=scratch[: len(piece)]), bitorder="little")
    eights = (bits != 0).nonzero()[0]
    bits = bits.take(eights)
    if not (bits & (bits - 1)).any():  # No two are within the same eight bytes.
        return np.asarray((eights << 3) + np.bitwise_count(bits - 1))
    places = np.unpackbits(bits, bitorder="little").nonzero()[0]
    return np.asarray((eights[places >> 3] << 3) + (places & 7))


def _records(piece: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
    """Given where lines start: where records do, which lines those are, and whether the last line is blank so far."""
    if not len(starts) or (starts[-1] < len(piece) and piece.take(starts).min() > ord(" ")):
        return starts, np.arange(len(starts)), False
    if _IS_SPACE[piece[starts[starts < len(piece)]]].any():
        not_spaces = np.append(np.flatnonzero(~_IS_SPACE[piece]), len(piece))
        starts = not_spaces[np.searchsorted(not_spaces, starts)]
    inside = np.flatnonzero(starts < len(piece))
    lines = inside[piece[starts[inside]] != _NEWLINE]
    return starts[lines], lines, bool(starts[-1] == len(piece))


def blocks(file: File, name: str) -> Iterator[Block]:
    """The blocks that hold records. `name` is for messages, since `file` may be an unpacked copy."""
    block = None
    line = 1  # The one that the piece starts in.
    is_blank = True  # Whether that line has had only spaces so far.
    scratch = np.empty(BLOCK_BYTES, bool)  # Fresh memory for each piece can cost more than all the rest.
    for offset, piece in _pieces(file):
        newlines = _newlines(piece, scratch)
        first_line = line if is_blank else line + 1
        line += len(newlines)
        starts, lines, is_blank = _records(piece, np.append(0, newlines + 1) if is_blank else newlines + 1)

        first = int(starts[0]) if len(starts) else len(piece)
        if block:
            block.hash.update(piece[:first].data)
            block.stop = offset + first
            if block.stop - block.starts[-1] > MAX_RECORD:
                raise Error(f"Line {block.lines[-1]:,} of {name} is past the limit of {show_size(MAX_RECORD)}.")
        if len(starts):
            if block:
                yield block
            block = Block(offset + starts, first_line + lines, xxhash.xxh3_64(piece[first:].data), offset + len(piece))
    if block:
        yield block
