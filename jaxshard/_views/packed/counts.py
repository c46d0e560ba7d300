"""The pass that counts the tokens and, if asked, keeps them. Its indexes hold a few blocks each."""

import functools
from typing import NamedTuple

import numpy as np

from jaxshard._columns import Columns
from jaxshard._digest import digest
from jaxshard._errors import Error
from jaxshard._indexes.file import Index
from jaxshard._indexes.store import IndexStore, KeptIndex
from jaxshard._storage.listing import REMOTE_THREADS
from jaxshard._threads import parallel
from jaxshard._views import passes
from jaxshard._views.packed import digests, pages
from jaxshard._views.packed.packer import COUNT, Packer
from jaxshard._views.packed.tokens import Tokens

_TASK_BYTES = 64 << 20  # Of documents, in a task that keeps their tokens.
_LEAST_DOCUMENT_BYTES = 256  # A source of the user's does not tell its size.


class _Page(NamedTuple):
    """Where a block's kept tokens lie."""

    kept: KeptIndex
    offset: int
    size: int
    checksum: int


def _fits(tokenizer: str, index: Index) -> bool:
    """Whether a kept index is this tokenizer's. Those that the first release kept do not tell."""
    return bool(index.summary.get("tokenizer", tokenizer) == tokenizer)


def _run(packer: Packer, first: Columns, settings: str, version: object, store: IndexStore | None) -> list[KeptIndex]:
    """`settings` is a digest of the source and the packing, and `version` is the user's."""
    documents = packer.documents
    source = documents.source
    versions = passes.versions(source, store)
    versions += [] if version is None else [f"version {version}"]
    name = digest(settings, documents.field, *documents.aligned, digests.for_name(documents, first), *versions)
    tokenizer = digests.for_check(documents, first) if store else ""
    count = functools.partial(packer.count, tokenizer=tokenizer)
    fits = functools.partial(_fits, tokenizer)
    if not packer.keep_tokens:
        return passes.run(source, f"packed-{name}", count, store, "Counting the tokens in", fits)
    block_bytes = source.block_sizes.max(initial=1) * max(source.record_bytes, _LEAST_DOCUMENT_BYTES)
    most_blocks = max(int(_TASK_BYTES // block_bytes), 1)
    # Kept tokens are never held against the documents again, so their name covers more of what could change.
    stamps = source.origin.stamps()
    name = digest(pages.VERSION, name, most_blocks, digests.of_code(documents), *stamps, *source.field_settings())
    return passes.run(source, f"tokens-{name}", count, store, "Keeping the tokens of", fits, most_blocks)


class Counts:
    """What the pass found. Making one runs it, unless it is kept. With a tokenizer, `first` has the first documents."""

    def __init__(
        self, packer: Packer, first: Columns, settings: str, version: object, store: IndexStore | None
    ) -> None:
        self._fields = packer.fields
        self._indexes = _run(packer, first, settings, version, store)
        self.entries = np.frombuffer(b"".join(index.table for index in self._indexes), COUNT)  # By block.
        self.pages: list[_Page] = []  # By block, if the tokens are kept.
        for index in self._indexes:
            offset = 0
            for size, checksum in index.summary.get("pages", ()):
                self.pages.append(_Page(index, offset, size, checksum))
                offset += size

    def tally(self, name: str) -> int:
        """How many documents are "shortened" or "split". Counts that the first release kept do not tell."""
        return sum(index.summary.get(name, 0) for index in self._indexes)

    def is_all_zero(self, field: str) -> bool:
        """Whether an aligned field is zero under every token."""
        return all(field in index.summary.get("all_zero", ()) for index in self._indexes)

    def dtype(self, field: str) -> np.dtype:
        """Of an aligned field."""
        dtypes = sorted({dtype for index in self._indexes for dtype in index.summary["dtypes"][field]}) or ["<i4"]
        if len(dtypes) > 1:
            names = ", ".join(str(np.dtype(dtype)) for dtype in dtypes)
            raise Error(f"The aligned field {field!r} has several types: {names}. Give it one.")
        return np.dtype(dtypes[0])

    def kept_tokens(self, block: int) -> Tokens | None:
        """None if they were lost, and tokenizing again gave others."""
        index, *place = self.pages[block]
        page = index.page(*place)
        return None if page is None else pages.decode(page, self._fields)

    def discard(self) -> None:
        """Removes the kept indexes, so that the next run counts afresh."""
        parallel(KeptIndex.discard, self._indexes, REMOTE_THREADS)
