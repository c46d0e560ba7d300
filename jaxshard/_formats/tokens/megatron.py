"""Finds and indexes Megatron's pairs of files: tokens in a .bin, and their type and documents in an .idx.

After its head, an .idx has each sequence's length (int32), each sequence's offset in the .bin (int64), and the number
of each document's first sequence (int64), with the count of sequences last. A document may be several sequences.
fairseq's .idx, from which Megatron's descends, has no documents and no count of them. There each sequence is one.

Index `megatron`, one for each `.idx`.
- Table, by block: offset, size, documents (i64), page size, page checksum (u32).
- Page: each document's offset in the block, and the block's size (u32).
"""

import dataclasses
import itertools
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxshard._common.arguments import listed, show_size
from jaxshard._common.errors import Error
from jaxshard._common.integers import run_starts
from jaxshard._common.threads import parallel, pause
from jaxshard._formats import framed
from jaxshard._formats.tokens import leftovers
from jaxshard._formats.tokens.headers import check_size
from jaxshard._indexes.index import Index
from jaxshard._storage.file import File, Missing
from jaxshard._storage.listing import REMOTE_THREADS, Listed, Listing, Paths, absolute_paths, expand_braces, listing
from jaxshard._storage.stores import Stores
from jaxshard._views.view import BLOCK_BYTES

_MAGIC = b"MMIDIDX\0\0"
_HEAD = struct.Struct("<9sQBQQ")  # Magic, version, the type's code, and the counts of sequences and of bounds.
_FAIRSEQ_HEAD = struct.Struct("<9sQBQ")
_TYPES = {1: "|u1", 2: "|i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}  # 6 and 7 are floats.
_AT_ONCE = 1 << 20  # Sequences or documents. An .idx can have gigabytes.


def listing_by_prefix(paths: Paths | Listing, stores: Stores) -> Listing:
    """Lists the paths, which may name one of Megatron's pairs by what its two names start with."""
    paths = listed(paths)
    if isinstance(paths, Listing):
        return listing(paths, stores)
    names = absolute_paths(paths)

    def relisted(others: list[str]) -> Listing:
        return listing(set(others) if isinstance(paths, set | frozenset) else others, stores)

    as_prefixes = [name if name.endswith((".bin", ".npy", ".idx")) else f"{name}.bin" for name in names]
    try:
        found = listing(paths, stores)
    except Missing as missing:
        try:
            found = relisted(as_prefixes)
        except Missing:
            raise missing from None
    if prefixes := leftovers.cached_prefixes(found):
        expanded = [path.rstrip("/") for name in names for path in expand_braces(name)]
        if prefixes.intersection(expanded):
            found = relisted([f"{path}.bin" if path in prefixes else path for path in expanded])
        elif all(leftovers.is_cache(file) for file, _ in found.named):
            found = relisted(as_prefixes)
    return leftovers.without_caches(found)


def _beside(file: File, suffix: str) -> File | None:
    try:
        return file.store.stat(file.path[:-4] + suffix)
    except Missing:
        return None


def find_pairs(paths: Paths | Listing, stores: Stores) -> tuple[Listing, dict[str, File]]:
    """Returns the listing with each pair as its .bin, however it was named; and the listed .idx files, by path."""
    found = listing_by_prefix(paths, stores)
    listed_files = {file.path: file for file, _ in found.named}
    named = []
    for file, in_folder in found.named:
        if not file.path.endswith(".idx"):
            named.append(Listed(file, in_folder))
        elif f"{file.path[:-4]}.bin" in listed_files:
            continue
        elif file.read(0, len(_MAGIC)) != _MAGIC and in_folder:  # It is some other program's.
            named.append(Listed(file, in_folder))
        elif tokens := _beside(file, ".bin"):
            named.append(Listed(tokens, in_folder))
        else:
            raise Missing(f"{file.name} has no .bin of the same name beside it, which would hold its tokens.")
    indexes = {path: file for path, file in listed_files.items() if path.endswith(".idx")}
    return dataclasses.replace(found, named=named), indexes


def partners(files: Sequence[File], known: Mapping[str, File]) -> list[File | None]:
    """Returns each file's .idx, if it has one."""

    def partner(file: File) -> File | None:
        if not file.path.endswith(".bin"):
            return None
        return known.get(f"{file.path[:-4]}.idx") or _beside(file, ".idx")

    return parallel(partner, files, REMOTE_THREADS if any(file.store.remote for file in files) else 1)


class _Idx(NamedTuple):
    """Reads an .idx whose head is known."""

    file: File
    dtype: np.dtype
    sequences: int
    bounds: int  # One more than the documents.
    is_fairseq: bool = False

    def _numbers(self, offset: int, dtype: str, start: int, stop: int) -> np.ndarray:
        size = np.dtype(dtype).itemsize
        head = _FAIRSEQ_HEAD if self.is_fairseq else _HEAD
        data = self.file.read(head.size + offset + start * size, (stop - start) * size)
        return np.frombuffer(data, dtype).astype(np.int64)

    def extents(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns where these sequences start and stop in the .bin."""
        starts = self._numbers(4 * self.sequences, "<i8", start, stop)
        return starts, starts + self._numbers(0, "<i4", start, stop) * self.dtype.itemsize

    def firsts(self, start: int, stop: int) -> np.ndarray:
        """Returns the first sequence of each of these documents."""
        if self.is_fairseq:
            return np.arange(start, min(stop, self.bounds))
        return self._numbers(12 * self.sequences, "<i8", start, min(stop, self.bounds))

    def damaged(self, place: str) -> Error:
        return Error(f"{self.file.name} is damaged: {place}. Fetch it or write it again.")


def _as_fairseq(file: File, head: bytes) -> _Idx | None:
    """Returns the .idx if it is fairseq's. Megatron's has that size only when cut short, and another first offset."""
    if len(head) < _FAIRSEQ_HEAD.size:
        return None
    _, version, code, sequences = _FAIRSEQ_HEAD.unpack_from(head)
    if version != 1 or code not in _TYPES or file.size != _FAIRSEQ_HEAD.size + 12 * sequences:
        return None
    idx = _Idx(file, np.dtype(_TYPES[code]), sequences, sequences + 1, is_fairseq=True)
    return None if sequences and idx.extents(0, 1)[0][0] else idx


def _open(file: File, head: bytes) -> _Idx:
    if idx := _as_fairseq(file, head):
        return idx
    if len(head) < _HEAD.size:
        raise Error(f"{file.name} is cut short: it ends at byte {file.size}, inside its head. Fetch it again.")
    _, version, code, sequences, bounds = _HEAD.unpack(head)
    if version != 1 or code not in _TYPES:
        raise Error(f"{file.name} has version {version} and type code {code}. Only integers in version 1 are read.")
    size = _HEAD.size + 12 * sequences + 8 * bounds
    if sequences and file.size == size + sequences:
        raise Error(f"{file.name} is multimodal: it gives each sequence a mode. Only text tokens are read.")
    check_size(file, size, "its head")
    return _Idx(file, np.dtype(_TYPES[code]), sequences, bounds)


def _document_bounds(idx: _Idx) -> Iterator[np.ndarray]:
    """Yields where each document starts in the .bin, and then where the last stops. It checks the whole .idx."""
    if idx.firsts(0, 1).tolist() != [0] or idx.firsts(idx.bounds - 1, idx.bounds)[0] != idx.sequences:
        raise Error(
            f"The documents of {idx.file.name} do not cover its sequences, as when end_document() was not called. "
            "Write it again, or pass length= to read the tokens as rows."
        )
    first = 0  # The first sequence that has not been read.
    offsets = np.zeros(1, np.int64)  # Of those that were read last, and of the next.
    for start in range(0, idx.bounds, _AT_ONCE):
        wanted = idx.firsts(max(start - 1, 0), start + _AT_ONCE)
        if (wrong := (np.diff(wanted, prepend=0) < 0) | (wanted > idx.sequences)).any():
            raise idx.damaged(f"document {max(start - 1, 0) + wrong.argmax():,} is out of order")
        wanted = wanted[1:] if start else wanted
        while len(wanted):
            pause()
            if wanted[0] > first:
                starts, stops = idx.extents(first, min(first + _AT_ONCE, idx.sequences))
                offsets = np.append(offsets[-1], stops)
                if (wrong := (starts != offsets[:-1]) | (stops < starts)).any():
                    raise idx.damaged(f"sequence {first + wrong.argmax():,} does not start where the one before stops")
                first += len(starts)
            count = np.searchsorted(wanted, first, "right")
            yield offsets[wanted[:count] - first - 1]
            wanted = wanted[count:]


def _blocks(idx: _Idx, block_bytes: int) -> Iterator[framed.IndexedBlock]:
    """Yields each block of documents, as `framed.block_of` gives it."""
    pending = np.empty(0, np.int64)  # The bounds from the start of a block that may go on.
    for bounds in _document_bounds(idx):
        pending = np.append(pending, bounds)
        if (np.diff(pending) > framed.MAX_RECORD).any():
            raise Error(
                f"{idx.file.name} has a document past the limit of {show_size(framed.MAX_RECORD)}. "
                "Pass length= to read the tokens as rows."
            )
        cuts = run_starts(pending[:-1] // block_bytes).tolist()
        for start, stop in itertools.pairwise(cuts):
            yield framed.block_of(pending[start:stop], int(pending[stop]))
        pending = pending[max(cuts, default=0) :]
    if len(pending) > 1:
        yield framed.block_of(pending[:-1], int(pending[-1]))


def index(documents: bool, growth: int, file: File) -> Index:
    """Indexes the .bin's type and size and, if asked for, its documents. Another program's .idx states no type."""
    head = file.read(0, _HEAD.size)
    if not _MAGIC.startswith(head[: len(_MAGIC)]):
        return Index({"dtype": None})
    idx = _open(file, head)
    size = int(idx.extents(idx.sequences - 1, idx.sequences)[1][0]) if idx.sequences else 0
    return framed.index_of(
        list(_blocks(idx, BLOCK_BYTES * growth)) if documents else [], {"dtype": idx.dtype.str, "size": size}
    )
