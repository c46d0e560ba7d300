"""Finding the lines of a file, without parsing them. A record runs from its line's first sign to the next record's."""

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
    stop: int = 0


def _pieces(file: File) -> Iterator[tuple[int, np.ndarray]]:
    """The file in pieces of `BLOCK_BYTES`, each with its offset. A BOM is left out."""
    step = BLOCK_BYTES * (_REMOTE_BLOCKS if file.store.remote else 1)
    for offset in range(0, file.size, step):
        pause()
        data = file.read(offset, step)
        for start in range(0, len(data), BLOCK_BYTES):
            skip = len(codecs.BOM_UTF8) if offset + start == 0 and data.startswith(codecs.BOM_UTF8) else 0
            yield offset + start + skip, np.frombuffer(data, np.uint8)[start + skip : start + BLOCK_BYTES]


def _newlines(piece: np.ndarray) -> np.ndarray:
    """Their places. Searching bits for the few that are set takes a third of the time of searching bytes."""
    bits = np.packbits(piece == _NEWLINE)
    eights = np.flatnonzero(bits != 0)
    places = np.flatnonzero(np.unpackbits(bits[eights]).view(bool))
    return np.asarray(eights[places >> 3] * 8 + (places & 7))


def _first_signs(piece: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """From each start, the place of the first byte that is not a space; or the piece's end."""
    if not _IS_SPACE[piece[starts[starts < len(piece)]]].any():
        return starts
    signs = np.append(np.flatnonzero(~_IS_SPACE[piece]), len(piece))
    return signs[np.searchsorted(signs, starts)]


def blocks(file: File, name: str) -> Iterator[Block]:
    """The blocks that hold records. `name` is for messages, since `file` may be an unpacked copy."""
    block = None
    line = 1  # The one that the piece starts in.
    is_blank = True  # Whether that line has had only spaces so far.
    for offset, piece in _pieces(file):
        newlines = _newlines(piece)
        starts = np.append(0, newlines + 1)[0 if is_blank else 1 :]
        line += len(newlines)
        lines = np.arange(line - len(starts), line) + 1
        starts = _first_signs(piece, starts)
        is_blank = len(starts) > 0 and starts[-1] == len(piece)
        inside = np.flatnonzero(starts < len(piece))
        records = inside[piece[starts[inside]] != _NEWLINE]

        first = int(starts[records[0]]) if len(records) else len(piece)
        if block:
            block.hash.update(piece[:first].data)
            block.stop = offset + first
            if block.stop - block.starts[-1] > MAX_RECORD:
                raise Error(f"Line {block.lines[-1]:,} of {name} is past the limit of {show_size(MAX_RECORD)}.")
        if len(records):
            if block:
                yield block
            block = Block(offset + starts[records], lines[records], xxhash.xxh3_64(piece[first:].data))
            block.stop = offset + len(piece)
    if block:
        yield block
