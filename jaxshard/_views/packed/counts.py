"""The pass that counts the tokens, and what it caches. Its indexes hold a few blocks each.

The counts are needed, and are made again if they are lost. The documents' lengths and the tokens that are kept by
default only save work, so a run does without them. Lengths that the counts lack are cached as their blocks are read,
which serves a resume, since that starts in blocks that were open.
"""

import collections
import contextlib
import dataclasses
import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxshard._common import fingerprint
from jaxshard._common.columns import values_of
from jaxshard._common.digest import digest
from jaxshard._common.errors import Error
from jaxshard._common.lru import LruCache
from jaxshard._common.threads import parallel
from jaxshard._indexes.index import Body, Index, IndexTask
from jaxshard._indexes.store import CachedIndex, IndexStore, Pages
from jaxshard._storage.file import Meter
from jaxshard._storage.listing import REMOTE_THREADS
from jaxshard._views import passes, skipping
from jaxshard._views.packed import hugging_face, pages
from jaxshard._views.packed.documents import Documents, Read, Tokens, are_tokens, sample_tokens
from jaxshard._views.packed.packer import Counted, Packer

_TRIAL_TEXT = "The 12 Quick brown foxes' café,\n\tdef f(x):  return x**2  # 数据 😀 Данные"
_LONG_TRIAL = 2000  # Times that text, which shows truncation at up to some 50,000 tokens.
VERSION = 1
_OF_ENCODE = digest("", "builtin_function_or_method")  # It stands for a Hugging Face `encode` in stored names.
COUNT = np.dtype([("rows", "<i8"), ("tokens", "<i8"), ("checksum", "<i8")])
KEPT_BYTES = 4 << 30  # Of one source's tokens, by default.
_TASK_BYTES = 64 << 20  # Of documents, in a task that keeps all their tokens.
_LEAST_DOCUMENT_BYTES = 256  # A source of the user's does not tell its size.
_OPEN_KEPT = 4096  # Files.


@dataclasses.dataclass(frozen=True)
class Caching:
    """Where the counts are cached, and what tells one tokenizer's from another's."""

    store: IndexStore | None
    version: object  # The user's.
    function: str  # The digest of `tokenize`. It is empty if there is none, or if its vocabulary tells all.
    first: Read | None = None  # With a tokenizer, the first documents.
    outputs: str = ""  # The digest of `_outputs`.
    name: str = ""  # The tokenizer's part in the names of the counts. It is stored, so it must never change.
    check: str = ""  # A finer digest, which cached counts must match.


def caching_of(documents: Documents, first: Read, store: IndexStore | None, version: object, function: str) -> Caching:
    """Looks at a tokenizer that has run, and so has loaded what it loads lazily."""
    if documents.tokenize is None or not first.records:
        return Caching(store, version, function)
    vocabularies = fingerprint.vocabularies(documents.tokenize, caches=False)
    outputs = _outputs(documents, first)
    check = _for_check(documents, first) if store else ""
    return Caching(store, version, function, first, digest(*outputs), digest(*vocabularies, *outputs), check)


class Counts:
    """Holds what the pass found. Making one runs the pass, unless it is cached."""

    def __init__(self, packer: Packer, settings: str, caching: Caching) -> None:
        """`settings` is a digest of the source and the packing."""
        self._packer = packer
        self._store = caching.store
        self.indexes, self._beside = _run(packer, settings, caching)
        self.entries = np.frombuffer(b"".join(index.table for index in self.indexes), COUNT)  # By block.
        self._first_blocks = np.cumsum([0, *(len(index.table) // COUNT.itemsize for index in self.indexes)])
        self._kept: LruCache[int, bytes | Body] = LruCache(_OPEN_KEPT)  # By index.
        listed = [np.array(index.summary.get("pages", ()), np.int64).reshape(-1, 2) for index in self.indexes]
        sizes = [each[:, 0] for each in listed]
        self._pages = Pages(self.indexes, sizes, [each[:, 1] for each in listed], _LostTokens)
        self.page_sizes = np.concatenate([np.empty(0, np.int64), *sizes])  # By block, with `keep_tokens=True`.
        # The summaries that tell which fields are labels. Older counts do not, so the first block stands in for them.
        self._of_labels = [index.summary for index in self.indexes if "copies" in index.summary]
        has_integers = any(self.dtype(field).kind in "iu" for field in packer.documents.other_fields)
        if has_integers and len(self._of_labels) < len(self.indexes):
            self._of_labels.append(packer.count(0, room=0).notes)

    def tally(self, name: str) -> int:
        """Counts the documents "shortened" or "split", or the tokens "lost" or "kept". Older counts may tell none."""
        return sum(index.summary.get(name, 0) for index in self.indexes)

    def is_all_zero(self, field: str) -> bool:
        """Tells whether an aligned field is zero under every token."""
        return all(field in index.summary.get("all_zero", ()) for index in self.indexes)

    def holds_ignored(self, field: str) -> bool:
        """Tells whether an aligned field has the label that losses ignore, anywhere."""
        return any(field in summary["with_ignored"] for summary in self._of_labels)

    def copies_tokens(self, field: str) -> bool:
        """Tells whether an aligned field equals the tokens everywhere."""
        return all(field in summary["copies"] for summary in self._of_labels)

    def dtype(self, field: str) -> np.dtype:
        """Returns the type of an aligned field."""
        dtypes = sorted({dtype for index in self.indexes for dtype in index.summary["dtypes"][field]}) or ["<i4"]
        if len(dtypes) > 1:
            names = ", ".join(str(np.dtype(dtype)) for dtype in dtypes)
            raise Error(f"The aligned field {field!r} has several types: {names}. Give it one.")
        return np.dtype(dtypes[0])

    def cached_tokens(self, block: int) -> Tokens | None:
        """Serves `keep_tokens=True`. Returns None if the tokens were lost, and tokenizing again gave others."""
        try:
            return pages.decode(self._pages.read(block), self._packer.fields)
        except _LostTokens:
            return None

    def documents(self, block: int) -> tuple[np.ndarray, np.ndarray] | None:
        """Returns the length and the checksum of each of a block's documents, if those are at hand."""
        if not self._packer.makes_on_demand:
            return None
        page = self._page(block, lambda index: self.indexes[index].body)
        page = page or pages.page_in(self._load("documents", block), 0, self.entries[block].tobytes())
        return pages.documents_in(page) if page else None

    def note_documents(self, block: int, tokens: Tokens) -> None:
        """Caches what `documents` lacked, from all of a block's tokens, which match its count."""
        if self._store:
            page = pages.of_documents(tokens.lengths, pages.checksums(tokens, self._packer.fields))
            body = pages.body_of([page], [self.entries[block].tobytes()])
            with Meter():
                self._store.build(_side_task("documents", self._beside, block, body), again=True)

    def kept(self, block: int) -> Tokens | None:
        """Returns the tokens that were kept by default, if any are at hand. The other documents have none there."""
        page = self._page(block, lambda index: self._kept.get(index, self._open_kept))
        return pages.decode(page, self._packer.fields) if page else None

    def _open_kept(self, index: int) -> bytes | Body:
        has_some = _keeps(self._packer) and self.indexes[index].summary.get("kept")
        return self._load("kept", int(self._first_blocks[index])) if has_some else b""

    def _load(self, kind: str, first_block: int) -> bytes | Body:
        with Meter():
            found = self._store and self._store.load(_side_task(kind, self._beside, first_block))
        return found.body if found else b""

    def _page(self, block: int, body_of: Callable[[int], bytes | Body]) -> bytes:
        index = int(self._first_blocks.searchsorted(block, "right")) - 1
        return pages.page_in(body_of(index), int(block - self._first_blocks[index]), self.entries[block].tobytes())

    def discard(self) -> None:
        """Removes the cached indexes, so that the next run counts afresh."""
        parallel(CachedIndex.discard, self.indexes, REMOTE_THREADS)


class _LostTokens(Exception):
    """A block's cached tokens are damaged, and tokenizing again gave others."""


def _run(packer: Packer, settings: str, caching: Caching) -> tuple[list[CachedIndex], str]:
    """Runs the pass. Returns its indexes, and the name of what is cached beside them."""
    store = caching.store
    documents = packer.documents
    source = documents.source
    versions = passes.versions(source, store)
    versions += [] if caching.version is None else [f"version {caching.version}"]
    name = digest(settings, documents.field, *documents.aligned, caching.name, *versions)
    # Kept tokens are never held against the documents again, so their names cover more of what could change.
    code = digest(caching.function or _OF_ENCODE) if documents.tokenize else digest()
    changes = [code, *source.origin.stamps(), *source.field_settings()]
    fits = functools.partial(_fits, caching.check, caching.function, packer.skips)
    if packer.keep_tokens:
        block_bytes = source.block_sizes.max(initial=1) * max(source.record_bytes, _LEAST_DOCUMENT_BYTES)
        most_blocks = max(int(_TASK_BYTES // block_bytes), 1)
        name = f"tokens-{digest(VERSION, name, most_blocks, *changes)}"
        return passes.run(source, name, _Task(packer, caching), store, "Keeping the tokens of", fits, most_blocks), ""
    beside = digest(VERSION, name, caching.check, hugging_face.library_version() if packer.may_keep else "", *changes)
    task = _Task(packer, caching, beside if store and _keeps(packer) else "")
    return passes.run(source, f"packed-{name}", task, store, "Counting the tokens in", fits), beside


def _keeps(packer: Packer) -> bool:
    """Tells whether tokens are kept by default."""
    return packer.keep_tokens is None and packer.may_keep and packer.documents.source.origin.versioned


def _fits(tokenizer: str, function: str, skips: bool, index: Index) -> bool:
    """Tells whether a cached index is this tokenizer's.

    Older counts lack these digests. They still serve, since each block is held against its count as it is read.
    """
    summary = index.summary
    is_same = summary.get("tokenizer", tokenizer) == tokenizer and summary.get("function", function) == function
    return bool(is_same) and skipping.serves(skips, index)


def _side_task(kind: str, name: str, first_block: int, body: bytes = b"") -> IndexTask:
    return IndexTask(f"{kind}-{name}-{first_block}", functools.partial(Index, {}, b"", body))


@dataclasses.dataclass
class _Task:
    """Counts some blocks. A pickled copy first checks that its tokenizer still gives what the user's gave."""

    packer: Packer
    caching: Caching
    kept_name: str = ""
    is_checked: bool = True

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "is_checked": False}

    def __call__(self, blocks: range) -> Index:
        """Returns the index of these blocks, which `pages.py` describes."""
        packer, caching = self.packer, self.caching
        if not self.is_checked and caching.first:
            if digest(*_outputs(packer.documents, caching.first)) != caching.outputs:
                raise Error(
                    "tokenize gives other tokens in a worker process than here, so it is random, or its pickle loses a "
                    "setting. Make and set up the tokenizer inside the function, under functools.cache."
                )
            self.is_checked = True
        room = KEPT_BYTES // len(packer.documents.source.block_sizes) if self.kept_name else 0
        counted = [packer.count(block, room) for block in blocks]
        table = np.array([each.entry for each in counted], COUNT)
        entries = [entry.tobytes() for entry in table]
        summary = _summary(counted) | {"tokenizer": caching.check, "function": caching.function}
        body = b""
        if packer.keep_tokens:
            summary["pages"] = [[len(each.page), zlib.crc32(each.page)] for each in counted]
            body = b"".join(each.page for each in counted)
        elif packer.makes_on_demand:
            body = pages.body_of([each.page for each in counted], entries)
        if caching.store and summary.get("kept"):
            kept = pages.body_of([each.kept for each in counted], entries)
            caching.store.build(_side_task("kept", self.kept_name, blocks.start, kept), again=True)
        return Index(summary, table.tobytes(), body)


def _summary(counted: Sequence[Counted]) -> dict[str, Any]:
    """Returns the notes of several blocks as one."""
    notes = [each.notes for each in counted]
    summary: dict[str, Any] = {
        "dtypes": {field: sorted({t for each in notes for t in each["dtypes"][field]}) for field in notes[0]["dtypes"]},
        "with_ignored": sorted({field for each in notes for field in each["with_ignored"]}),
    }
    for key in ("all_zero", "copies"):
        summary[key] = sorted(set.intersection(*(set(each[key]) for each in notes)))
    for key in ("shortened", "lost", "split", "kept"):
        summary[key] = sum(each.get(key, 0) for each in notes)
    if bad := sum((collections.Counter(each.get("bad")) for each in notes), collections.Counter[str]()):
        summary |= {"bad": dict(bad), "bad_blocks": [block for each in notes for block in each.get("bad_blocks", ())]}
    return summary


def _outputs(documents: Documents, first: Read) -> list[Any]:
    """Returns what the tokenizer makes of a trial text and of the first documents. Cached counts are named by it."""
    parts = [array.tolist() for array in _trial(documents, first, _TRIAL_TEXT)]
    values = sample_tokens(documents, first).values
    others = [(key, values[key].dtype.name, values[key].tolist()) for key in documents.keys]
    return [*parts, values[documents.token_field].astype("<i4").tobytes(), *others]


def _for_check(documents: Documents, first: Read) -> str:
    parts = [array.astype("<i8").tobytes() for array in _trial(documents, first, _TRIAL_TEXT * _LONG_TRIAL)]
    if documents.plain_specials and documents.plain_specials.tokenizers:
        parts.append(b"plain specials")
    return digest(*parts, *fingerprint.vocabularies(documents.tokenize, caches=True))


def _trial(documents: Documents, first: Read, text: str) -> list[np.ndarray]:
    """Returns what the tokenizer makes of this text, if it takes text."""
    value = values_of(first.columns[documents.field])[0]
    if isinstance(value, str | bytes) or are_tokens(value):
        with contextlib.suppress(Exception):
            return list(documents.arrays(0, text).values())
    return []
