"""Tokenizes a held block's documents only when a row that needs them is fetched, and then once.

Such a block has blanks in its rows, and a column that says what belongs in each row's blanks. That refers to nothing
but the row's own documents, so an excerpt of the block holds no others.
"""

import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxshard._common.columns import Columns, objects
from jaxshard._common.forks import renew_in_child
from jaxshard._views.packed.layout import Layout

PENDING = "__pending__"  # The column.
DOCUMENT_BYTES = 500  # About what Python takes for a document, besides its values.


class Held:
    """A document: first its stored row, and then its tokens by field."""

    __slots__ = ("checksum", "length", "record", "row", "tokens")

    def __init__(self, record: int, row: dict[str, Any], length: int, checksum: int) -> None:
        self.record = record
        self.row = row
        self.length = length
        self.checksum = checksum
        self.tokens: Columns | None = None


class Blanks:
    """A row's blanks. Each has its document, its start there, its start in the row, and its size."""

    __slots__ = ("_bytes", "pieces")

    def __init__(self, pieces: list[tuple[Held, int, int, int]], size: int) -> None:
        self.pieces = pieces
        self._bytes = size

    def __deepcopy__(self, _: Any) -> "Blanks":
        """Returns itself. Fetching copies a block's objects, but the documents must stay the block's."""
        return self

    def __sizeof__(self) -> int:
        return self._bytes


def column_of(
    layout: Layout, lengths: np.ndarray, is_blank: np.ndarray, held: Callable[[np.ndarray], tuple[list[Held], int]]
) -> np.ndarray:
    """Returns a block's `PENDING`, given which of its segments are blank.

    `held` gives some of its documents, and the memory that they will take.
    """
    column = np.full(layout.rows, None, object)
    if not is_blank.any():
        return column
    owners = layout.documents(lengths)[is_blank]
    wanted, which = np.unique(owners, return_inverse=True)
    documents, size = held(wanted)
    origins = layout.origins[is_blank] - (np.cumsum(lengths) - lengths)[owners]
    rows, starts = np.divmod(layout.places[is_blank], layout.length)
    numbers = (each.tolist() for each in (origins, starts, layout.sizes[is_blank]))
    pieces = list(zip(map(documents.__getitem__, which.tolist()), *numbers, strict=True))
    used, firsts = np.unique(rows, return_index=True)
    spans = itertools.pairwise([*firsts.tolist(), len(pieces)])
    column[used] = objects(Blanks(pieces[first:stop], size // len(used)) for first, stop in spans)
    return column


class Filling:
    """Fills blanks, on any thread. `tokenize` gives some documents their tokens, and gets each only once."""

    def __init__(self, tokenize: Callable[[Sequence[Held]], None]) -> None:
        self._tokenize = tokenize
        self._start()
        renew_in_child(self, Filling._start)

    def _start(self) -> None:
        self._taken: set[Held] = set()
        self._changed = threading.Condition()

    def __reduce__(self) -> tuple[Any, ...]:
        return Filling, (self._tokenize,)

    def fill(self, rows: Columns, column: np.ndarray) -> None:
        blanks = [(row, piece) for row, each in enumerate(column.tolist()) if each for piece in each.pieces]
        wanted: list[Held] = list(dict.fromkeys(piece[0] for _, piece in blanks))
        while wanted := [document for document in wanted if document.tokens is None]:
            self._tokenize_some(wanted)
        for row, (document, origin, start, size) in blanks:
            for field, values in document.tokens.items():
                rows[field][row, start : start + size] = values[origin : origin + size]

    def _tokenize_some(self, wanted: list[Held]) -> None:
        """Tokenizes those that no other thread is at. If others are at them all, it waits."""
        with self._changed:
            self._changed.wait_for(lambda: not self._taken.issuperset(wanted))
            ours = [document for document in wanted if document.tokens is None and document not in self._taken]
            self._taken.update(ours)
        try:
            if ours:
                self._tokenize(ours)
        finally:
            with self._changed:
                self._taken.difference_update(ours)
                self._changed.notify_all()
