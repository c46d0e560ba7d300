"""WebDataset tars. A file's `index`, as `read` gets it back, is the number of its first block in the catalog."""

import re
from collections.abc import Collection, Sequence
from typing import Any, Self

import numpy as np

from jaxshard._columns import HOST, Columns, objects
from jaxshard._digest import digest
from jaxshard._errors import Error, StorageError, advise
from jaxshard._fetch.view import Costs
from jaxshard._formats.format import KEY, Contents, FilePin, FullFormat, Pin
from jaxshard._formats.page_table import Page, PageTable
from jaxshard._formats.tar import index as indexing
from jaxshard._formats.tar import members
from jaxshard._formats.tar.catalog import Catalog, choose
from jaxshard._formats.tar.grouping import text
from jaxshard._indexes.by_file import index_files
from jaxshard._indexes.file import Index
from jaxshard._indexes.store import IndexStore, KeptIndex
from jaxshard._integers import groups
from jaxshard._lru import LruCache
from jaxshard._storage.file import File
from jaxshard._storage.kept import with_second_try
from jaxshard._storage.stores import Stores
from jaxshard._storage.unpacking import unpacked
from jaxshard._threads import cores, parallel


def _bytes_of(fields: Collection[str], summary: dict[str, Any]) -> int:
    """What the members with these fields take in a shard."""
    return sum(size for field, size in zip(summary["fields"], summary["field_bytes"], strict=True) if field in fields)


class Tar(FullFormat):
    """It takes the arguments of `js.TarSource`."""

    label = "TarSource"
    plural = "tars"
    suffix = re.compile(r"\.(tar(\.(gz|bz2|xz|zst|zstd|lz4))?|tgz|tbz2?|txz|tzst)$", re.IGNORECASE)

    # Set by `open`:
    _files: Sequence[File]
    _plain: list[File]  # Each shard, or its unpacked copy.
    _catalog: Catalog
    _pages: PageTable  # For reading single records.
    _located: LruCache[int, tuple[np.ndarray, np.ndarray, np.ndarray]]  # The last few pages that `locate` needed.

    def __init__(
        self,
        fields: Sequence[str] | None,
        keys: bool,
        missing: str,
        allow_truncated: bool,
        max_unpacked: int | None,
        nested: bool,
    ) -> None:
        self._fields = fields
        self._keys = keys or KEY in (fields or ())
        self._missing = missing
        self._allow_truncated = allow_truncated
        self._max_unpacked = max_unpacked
        self._nested = nested
        self._choices: dict[str, list[str]] | None = None  # As `choose` gives them, once they are settled.

    def _settle_fields(self, files: Sequence[File], indexes: Sequence[KeptIndex]) -> dict[str, list[str]]:
        choices = choose(self._fields, indexes)
        if self._fields is None and not self._nested and "tar" in choices:
            advise(
                f"{files[0].name} holds tars, and each is read as one record. Pass nested=True to read their "
                "members, or fields=['tar'] if that is meant."
            )
        return choices

    def index(self, file: File) -> Index:
        return indexing.build(file, self._max_unpacked, self._allow_truncated, self._nested)

    def _unpack_all(self, files: Sequence[File], indexes: Sequence[KeptIndex]) -> list[File]:
        """Each shard, or its unpacked copy."""
        plain = list(files)

        def unpack(shard: int) -> None:
            size = indexes[shard].summary["unpacked"]
            plain[shard] = unpacked(files[shard], self._max_unpacked, size, allow_truncated=self._allow_truncated)

        parallel(unpack, [n for n, each in enumerate(indexes) if each.summary["unpacked"] is not None], cores())
        return plain

    def _cuts(self, files: Sequence[File], indexes: Sequence[KeptIndex]) -> list[str]:
        """A note on each shard that is cut short, if that is allowed."""
        pairs = zip(files, indexes, strict=True)
        cuts = [f"{file.name} is cut short: {cut}." for file, each in pairs if (cut := each.summary["cut"])]
        if cuts and not self._allow_truncated:
            raise Error(f"{cuts[0]} Fetch it again, or pass allow_truncated=True to use its whole records.")
        return cuts

    def open(self, files: Sequence[File], root: str, store: IndexStore | None) -> Contents:
        assert store
        kind = "nested-tar" if self._nested else "tar"
        indexes = index_files(kind, self.index, files, store, self.plural, indexing.first_units)
        cuts = self._cuts(files, indexes)
        self._files = files
        self._plain = self._unpack_all(files, indexes)
        if self._choices is None:
            self._choices = self._settle_fields(files, indexes)
        self._catalog = catalog = Catalog(files, indexes, self._choices, skip=self._missing == "skip")
        if self._missing == "error" and catalog.lacking.any():
            raise catalog.lacking_error()
        key_width = max(each.summary["longest_key"] for each in indexes) if self._keys else 0
        self._pages = PageTable(catalog.sizes, len(catalog.choices), key_width, self.page_bytes)
        self._located = LruCache(8)
        return self._contents(cuts)

    def _contents(self, cuts: Sequence[str]) -> Contents:
        catalog = self._catalog
        remote = any(file.store.remote for file in self._plain)
        contents = Contents(
            self._files,
            catalog.first_blocks.tolist(),
            np.split(catalog.sizes, catalog.first_blocks[1:]),
            catalog.blocks["bytes"].astype(np.int64),
            catalog.identity,
            forms=dict.fromkeys([*catalog.choices, KEY] if self._keys else catalog.choices, HOST),
            cached=remote,
            remote=remote,
            notes=list(cuts),
        )
        for each in catalog.indexes:
            contents.skipped.update(each.summary["skipped"])
        lacking = int(catalog.lacking.sum())
        if lacking and self._missing == "skip":
            contents.skipped["records that lack a field"] = lacking
        elif lacking:
            contents.notes.append(f"{lacking:,} records lack a field, which is None in them.")
        contents.alarming = bool(cuts or contents.skipped.keys() - {"folders"})
        return contents

    def costs(self, contents: Contents, fields: Sequence[str]) -> Costs:
        catalog = self._catalog
        read = {option for name in fields for option in catalog.choices.get(name, ())}
        summaries = [each.summary for each in catalog.indexes]
        chosen = [_bytes_of(read, summary) for summary in summaries]
        shard_bytes = np.bincount(catalog.shard_of, contents.block_bytes, len(summaries))
        read_bytes = contents.block_bytes * (chosen / np.maximum(shard_bytes, 1))[catalog.shard_of]
        at_once = np.array([read.issuperset(summary["fields"]) for summary in summaries])[catalog.shard_of]
        if contents.remote:  # Small gaps are read through.
            bridged = contents.block_bytes - read_bytes <= self._plain[0].store.gap * catalog.sizes
            read_bytes = np.where(bridged, np.maximum(contents.block_bytes, read_bytes), read_bytes)
            at_once |= bridged
        return Costs(read_bytes, read_bytes, np.where(at_once, 1, catalog.sizes))

    def null_counts(self, contents: Contents, fields: Sequence[str]) -> dict[str, int]:
        return {field: self._catalog.absent[field] if self._missing == "none" else 0 for field in fields}

    def field_settings(self) -> list[str]:
        return [repr(self._choices)]

    def _page(self, block: int) -> Page:
        return self._catalog.page(block)[:2]

    def _columns(self, shards: np.ndarray, entries: np.ndarray, keys: np.ndarray, fields: Sequence[str]) -> Columns:
        names = [name for name in self._catalog.choices if name in fields]
        if len(names) < len(self._catalog.choices):
            entries = entries[:, [name in fields for name in self._catalog.choices]]
        shards = np.repeat(shards, len(names))
        try:
            # The bytes get a second try before the index is blamed.
            values = with_second_try(lambda: members.read(self._plain, shards, entries.reshape(-1, 3)))
        except members.Stale as stale:
            self._catalog.indexes[stale.shard].discard()
            raise StorageError(
                f"{self._files[stale.shard].name} no longer matches its index, so it was changed or damaged. "
                "Open the data again to index it afresh."
            ) from None
        columns = {name: values[column :: len(names)] for column, name in enumerate(names)}
        if KEY in fields:
            columns[KEY] = objects(text(b"\0".join(keys.tolist())).split("\0"), len(keys))
        return columns

    def read(self, file: File, index: int, block: int, fields: Sequence[str]) -> Columns:
        entries, keys = self._page(index + block)
        return self._columns(np.full(len(keys), self._catalog.shard_of[index + block]), entries, keys, fields)

    def read_scattered(
        self, contents: Contents, files: np.ndarray, blocks: np.ndarray, ranks: np.ndarray, fields: Sequence[str]
    ) -> Columns:
        blocks = self._catalog.first_blocks[files] + blocks
        entries, keys = self._pages.look_up(blocks, ranks, self._page) or self._look_up_by_block(blocks, ranks)
        return self._columns(files, entries, keys, fields)

    def _look_up_by_block(self, blocks: np.ndarray, ranks: np.ndarray) -> Page:
        """As `PageTable.look_up`, for more blocks than that can hold."""
        entries = np.empty((len(ranks), len(self._catalog.choices), 3), np.uint32)
        keys = np.empty(len(ranks), object)
        for block, rows in groups(blocks):
            block_entries, block_keys = self._page(block)
            entries[rows] = block_entries[ranks[rows]]
            keys[rows] = block_keys[ranks[rows]]
        return entries, keys

    def locate(self, index: int, block: int, rank: int) -> tuple[int, str]:
        _, keys, places = self._located.get(index + block, self._catalog.page)
        return int(self._catalog.first_records[index + block] + places[rank]), text(keys[rank])

    def pin(self) -> Pin:
        return {
            "choices": self._choices,
            "keys": self._keys,
            "missing": self._missing,
            "allow_truncated": self._allow_truncated,
            "max_unpacked": self._max_unpacked,
            "nested": self._nested,
        }

    def pin_file(self, contents: Contents, number: int) -> FilePin:
        summary = self._catalog.indexes[number].summary
        return FilePin(digest(summary["digest"], summary["samples"]))

    @classmethod
    def from_pin(cls, pin: Pin, stores: Stores) -> Self:
        format = cls(None, pin["keys"], pin["missing"], pin["allow_truncated"], pin["max_unpacked"], pin["nested"])
        format._choices = pin["choices"]
        return format
