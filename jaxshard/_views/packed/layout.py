"""Decides where each token of a block's documents goes. Released orders depend on these rules."""

import bisect
import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxshard._common.columns import allocate
from jaxshard._common.errors import Error
from jaxshard._common.integers import ranges
from jaxshard._views.packed.documents import Tokens
from jaxshard._views.view import View

_SLAB = 1 << 17  # Tokens that are marked at a time, so that what lies between stays in the processor's cache.
# For each way, the reason under which `Packed.skipped` counts what it leaves out.
OVERFLOWS = {
    "split": None,
    "drop": "documents longer than a row",
    "truncate": "ends of documents longer than a row",
    "error": None,
}


@dataclasses.dataclass(frozen=True)
class Layout:
    """The places of a block's *segments*, which are the pieces of documents, in the order of the rows."""

    rows: int
    length: int
    origins: np.ndarray  # Of each segment, among the documents' tokens laid end to end.
    places: np.ndarray  # Among the rows laid end to end.
    sizes: np.ndarray

    def pack(self, values: np.ndarray, dtype: np.dtype, padding: float) -> np.ndarray:
        """Returns the rows of one field, from its values laid end to end."""
        if np.array_equal(self.origins, self.places):
            if len(values) == self.rows * self.length and values.dtype == dtype and values.flags.writeable:
                return values.reshape(self.rows, self.length)
            out = allocate((self.rows * self.length,), dtype)
            out[: len(values)] = values
            out[len(values) :] = padding
        else:
            out = np.full(self.rows * self.length, padding, dtype)
            out[ranges(self.places, self.sizes)] = values[ranges(self.origins, self.sizes)]
        return out.reshape(self.rows, self.length)

    def documents(self, lengths: np.ndarray) -> np.ndarray:
        """Returns which of the documents, of these lengths, each segment is from."""
        return np.searchsorted(np.cumsum(lengths), self.origins, "right")

    def outline(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns each row's count of tokens, and a bit at each place where a segment or the padding starts."""
        row, start = np.divmod(self.places, self.length)
        used = np.bincount(row, self.sizes, self.rows).astype(np.int32)
        padded = np.flatnonzero(used < self.length)
        row = np.concatenate([row, padded])
        start = np.concatenate([start, used[padded]])
        bits = np.zeros((self.rows, -(-self.length // 8)), np.uint8)
        np.add.at(bits, (row, start >> 3), (128 >> (start & 7)).astype(np.uint8))
        return used, bits


def concat(lengths: np.ndarray, length: int) -> Layout:
    """Lays the documents end to end, and cuts them wherever a row ends."""
    total = int(lengths.sum())
    starts = np.union1d((np.cumsum(lengths) - lengths)[lengths > 0], np.arange(0, total, length))
    return Layout(-(-total // length), length, starts, starts, np.diff(starts, append=total))


def best_fit(lengths: np.ndarray, length: int) -> Layout:
    """Puts each piece, longest first, in the fullest row that has room. A document longer than a row is cut first."""
    counts = -(-lengths // length)
    within = ranges(np.zeros_like(counts), counts) * length  # Where each piece starts in its document.
    origins = np.repeat(np.cumsum(lengths) - lengths, counts) + within
    sizes = np.minimum(np.repeat(lengths, counts) - within, length)
    order = np.argsort(-sizes, kind="stable")
    rooms: list[tuple[int, int]] = []  # Ascending: the room that a row has left, and that row.
    places = []
    rows = 0
    for size in sizes[order].tolist():
        found = bisect.bisect_left(rooms, (size, 0))
        room, row = rooms.pop(found) if found < len(rooms) else (length, rows)
        rows = max(rows, row + 1)
        places.append((row + 1) * length - room)
        if room > size:
            bisect.insort(rooms, (room - size, row))
    by_place = np.argsort(places)
    order = order[by_place]
    return Layout(rows, length, origins[order], np.array(places, np.int64)[by_place], sizes[order])


MODES = {"concat": concat, "best_fit": best_fit}


def marks(used: np.ndarray, bits: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the `segment_ids` and `positions` of rows with this outline."""
    ids, positions = (allocate((len(used), length), np.dtype(np.int32)) for _ in range(2))
    # A span is a segment, or a row's padding. From here on, the arrays have one value for each span.
    places = np.flatnonzero(np.unpackbits(bits, 1, length).view(bool))
    row, start = np.divmod(places, length)
    spans = np.diff(places, append=len(used) * length)
    padding = start == used[row]
    numbers = np.where(padding, 0, np.arange(len(row)) - np.searchsorted(row, row) + 1).astype(np.int32)
    starts = np.where(padding, length, start).astype(np.int32)  # So padding's positions are negative, until clipped.

    steps = np.arange(length, dtype=np.int32)
    slab = max(_SLAB // length, 1)
    for first in range(0, len(used), slab):
        rows = slice(first, first + slab)
        ours = slice(*np.searchsorted(row, [first, first + slab]))
        ids[rows] = numbers[ours].repeat(spans[ours]).reshape(-1, length)
        np.subtract(steps, starts[ours].repeat(spans[ours]).reshape(-1, length), out=positions[rows])
        if padding[ours].any():
            np.maximum(positions[rows], 0, out=positions[rows])
    return ids, positions


def fitted(lengths: np.ndarray, length: int, overflow: str, source: View, ids: Sequence[int]) -> np.ndarray:
    """Returns how many tokens stay of each of these documents of the source."""
    if overflow == "error" and (lengths > length).any():
        row = int(np.argmax(lengths > length))
        raise Error(
            f"The document in {source.locate(ids[row])} has {lengths[row]:,} tokens, with any end token, but a "
            f"row holds {length:,}. Raise length, or pass overflow='drop', 'truncate' or 'split'."
        )
    if overflow == "drop":
        return np.where(lengths > length, 0, lengths)
    return np.minimum(lengths, length) if overflow == "truncate" else lengths


def shortened(tokens: Tokens, lengths: np.ndarray) -> Tokens:
    """Keeps so many tokens from the start of each document."""
    if np.array_equal(lengths, tokens.lengths):
        return tokens
    staying = ranges(np.cumsum(tokens.lengths) - tokens.lengths, lengths)
    return Tokens({field: values[staying] for field, values in tokens.values.items()}, lengths)
