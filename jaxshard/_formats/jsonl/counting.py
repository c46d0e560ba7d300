"""Hands a file's blocks to `_views/packed/early.py` as they are indexed, and stores the pages that it makes."""

import contextlib
import contextvars
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jaxshard._common.digest import digest
from jaxshard._common.errors import Error
from jaxshard._common.lru import LruCache
from jaxshard._formats.catalog import Catalog
from jaxshard._formats.jsonl import arrays
from jaxshard._formats.jsonl.blocks import Block
from jaxshard._formats.jsonl.records import parse
from jaxshard._indexes.index import Body, Index, IndexTask
from jaxshard._indexes.store import IndexStore
from jaxshard._storage.file import File, Meter
from jaxshard._views.packed import counts, pages
from jaxshard._views.packed.early import Early

Wanted = Callable[[], Early | None]  # It is called only if a file has to be indexed, since it may load a tokenizer.
_RUN = 32  # The blocks in one index.
_UNPACKED = 3  # About how many times its size a compressed file of text holds.
_MOST_FOR_A_WORKER = 1 << 30  # Bytes. An executor counts a larger file sooner in a pass of its own, on many workers.
_wanted: contextvars.ContextVar[Sequence[Wanted]] = contextvars.ContextVar("jaxshard_early", default=())


@contextlib.contextmanager
def wanting(wanted: Sequence[Wanted]) -> Iterator[None]:
    """Has the JSON files that are indexed inside it counted too."""
    token = _wanted.set(wanted)
    try:
        yield
    finally:
        _wanted.reset(token)


@dataclasses.dataclass(frozen=True)
class Counting:
    """What is to be counted in some files. It goes with their index tasks."""

    wanted: Sequence[Wanted]
    store: IndexStore
    file_bytes: int  # Of all the files.

    @classmethod
    def of(cls, files: Sequence[File], store: IndexStore) -> "Counting | None":
        is_slower = store.executor is not None and any(file.size > _MOST_FOR_A_WORKER for file in files)
        wanted = () if is_slower else _wanted.get()
        return cls(wanted, store, sum(file.size for file in files)) if wanted else None

    @contextlib.contextmanager
    def watching(self, file: File) -> Iterator[Callable[[Block, bool], None]]:
        """Gives the function to call with each of a file's blocks, and whether it is part of an array."""
        share = counts.KEPT_BYTES / max(self.file_bytes * (_UNPACKED if file.store.compressed else 1), 1)
        early = {each.name(): each for make in self.wanted if (each := make())}
        writers = [_Writer(each, name, self.store, share) for name, each in early.items()]

        def watch(block: Block, is_array: bool) -> None:
            for writer in writers:
                writer.add(block, is_array)

        yield watch
        for writer in writers:
            writer.save()


class _Writer:
    """Counts one file. `share` is how many bytes of tokens may be kept for each byte of it."""

    def __init__(self, early: Early, name: str, store: IndexStore, share: float) -> None:
        self._early = early
        self._name = name
        self._store = store
        self._share = share
        self._keys: list[bytes] = []
        self._pages: list[bytes] = []
        self._is_cached = False

    def add(self, block: Block, is_array: bool) -> None:
        start = int(block.starts[0])
        self._keys.append(_key(start, block.checksum()))
        if len(self._keys) == 1:
            self._is_cached = self._store.load(_task(self._name, self._keys[0])) is not None
        if not self._is_cached:
            records = _records(block, is_array, self._early.field)
            self._pages.append(self._early.page(records, int(self._share * (block.stop - start))) if records else b"")
        if len(self._keys) == _RUN:
            self.save()

    def save(self) -> None:
        if self._pages:
            self._store.build(_task(self._name, self._keys[0], pages.body_of(self._pages, self._keys)), again=True)
        self._keys, self._pages = [], []


def _records(block: Block, is_array: bool, field: str) -> list[dict[str, Any] | None]:
    """Returns the records, with None for a broken one; or nothing, if it depends on `fields=` which are broken."""
    data = b"".join(block.parts)
    bounds = [*(block.starts - block.starts[0]).tolist(), len(data)]
    records: list[dict[str, Any] | None] = []
    for start, stop in itertools.pairwise(bounds):
        text = arrays.bare(data[start:stop]) if is_array else data[start:stop]
        try:
            records.append(parse(text))
        except Error:
            with contextlib.suppress(Error):
                parse(text, (field,))
                return []
            records.append(None)
    return records


def _key(start: int, checksum: int) -> bytes:
    """A page serves whichever block has these bytes in this place."""
    return b"%d %d" % (start, checksum)


def _task(name: str, first_key: bytes, body: bytes = b"") -> IndexTask:
    return IndexTask(f"{name}-{digest(first_key)}", functools.partial(Index, {}, b"", body))


def page_of(catalog: Catalog[Any], name: str, block: int) -> bytes:
    """Returns a block's page of the early counts with this name, or an empty one."""
    shard, number = catalog.find(block)
    first, ours = (
        _key(int(row["start"]), int(row["checksum"])) for row in shard.table[[number // _RUN * _RUN, number]]
    )

    def load(key: tuple[str, bytes]) -> bytes | Body:
        with Meter():
            index = catalog.store.load(_task(*key))
        return index.body if index else b""

    recent: LruCache[tuple[str, bytes], bytes | Body] = catalog.shared("early", lambda: LruCache(64))
    return pages.page_in(recent.get((name, first), load), number % _RUN, ours)
