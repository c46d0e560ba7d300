"""The two ways to cut files of tokens into records. Both say where a record lies, and make a column of records."""

from collections.abc import Sequence

import numpy as np

from jaxshard._columns import objects, pick
from jaxshard._digest import digest
from jaxshard._fetch.view import even_blocks
from jaxshard._formats.format import BLOCK_BYTES
from jaxshard._formats.spans import Spans
from jaxshard._formats.tokens import megatron
from jaxshard._indexes.store import KeptIndex
from jaxshard._storage.file import File

_ARRAY_OVERHEAD = 120  # What Python takes for a document besides its tokens.


class Rows:
    """Records of one length."""

    def __init__(self, files: Sequence[File], offsets: Sequence[int], dtype: np.dtype, length: int) -> None:
        self.shape = (length,)
        self._offsets = np.array(offsets, np.int64)
        self._row_bytes = length * dtype.itemsize
        self._block_size = max(BLOCK_BYTES // self._row_bytes, 1)
        rows, tails = np.divmod([file.size for file in files] - self._offsets, self._row_bytes)
        self.tail_tokens = int(tails.sum()) // dtype.itemsize
        self.sizes_by_file = [even_blocks(count, self._block_size) for count in rows.tolist()]
        self.block_bytes = self.memory_bytes = np.concatenate(self.sizes_by_file) * self._row_bytes
        self.identity = str(length)

    def place(self, file: int, block: int, rank: int) -> int:
        return block * self._block_size + rank

    def find(self, files: np.ndarray, blocks: np.ndarray, ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As in `Spans`."""
        offsets = self._offsets[files] + (blocks * self._block_size + ranks) * self._row_bytes
        return offsets, np.full(len(ranks), self._row_bytes)

    def column(self, tokens: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Copies of the records that start at these places."""
        return pick(tokens.reshape(-1, *self.shape), starts // self.shape[0])


class Documents:
    """Records of the lengths that the .idx files give."""

    shape = None
    tail_tokens = 0

    def __init__(self, files: Sequence[File], indexes: Sequence[KeptIndex], page_bytes: int) -> None:
        self._spans = spans = Spans(files, indexes, megatron.BLOCK, page_bytes)
        self.find = spans.find
        self.sizes_by_file = spans.sizes_by_file
        self.block_bytes = spans.blocks["size"]
        self.memory_bytes = self.block_bytes + _ARRAY_OVERHEAD * spans.blocks["records"]
        self.identity = digest(spans.blocks.tobytes())

    def place(self, file: int, block: int, rank: int) -> int:
        return int(self._spans.first_records[self._spans.first_blocks[file] + block]) + rank

    def column(self, tokens: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        pieces = map(tokens.copy().__getitem__, map(slice, starts.tolist(), (starts + lengths).tolist()))
        has_repeats = len(np.unique(starts)) < len(starts)  # A transform may change one of them in place.
        return objects(map(np.copy, pieces) if has_repeats else pieces, len(starts))
