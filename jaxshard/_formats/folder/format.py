"""Reading a folder's files. Each is a request of its own wherever it lies, so they are always read singly."""

import collections
import dataclasses
import json
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from jaxshard._columns import HOST, Columns, Form, objects
from jaxshard._digest import digest
from jaxshard._errors import StorageError, advise
from jaxshard._fetch.view import Costs
from jaxshard._formats.folder import index as indexing
from jaxshard._formats.folder import walk
from jaxshard._formats.folder.records import is_image
from jaxshard._formats.format import KEY, Contents, FilePin, FullFormat, Pin
from jaxshard._indexes import runner
from jaxshard._indexes.file import Index
from jaxshard._indexes.store import IndexStore, KeptIndex
from jaxshard._lru import LruCache
from jaxshard._storage.file import File, Meter, Unreadable
from jaxshard._storage.hub import Hub
from jaxshard._storage.listing import REMOTE_THREADS
from jaxshard._storage.stores import Stores
from jaxshard._threads import parallel

LABEL = "label"
_ENTRIES_HELD = 500_000  # About 128 MiB.


class Folder(FullFormat):
    """It takes the arguments of `js.FolderSource`. A block is a run of files, which a page of the index lists."""

    label = "FolderSource"
    plural = "records"

    # Set by `open`:
    classes: list[str]
    _class_stops: np.ndarray  # By class, the record after its last.
    _folder: File  # With the size and the version that its listing gives it.
    _index: KeptIndex
    _blocks: np.ndarray  # Of `indexing.BLOCK`.
    _first_records: np.ndarray  # By block.
    _page_offsets: np.ndarray  # By block.

    def __init__(self, field: str, suffixes: Sequence[str] | None, keys: bool) -> None:
        self._field = field
        self._suffixes = suffixes
        self._keys = keys
        self._pages: LruCache[int, list[Any]] = LruCache(_ENTRIES_HELD, len)
        self._pinned: Index | None = None  # A manifest's listing.
        self._is_copy = False  # Whether the files have other versions than that listing gives.

    def index(self, file: File) -> Index:
        return indexing.build(file, self._suffixes)

    def _list(self, folder: File, store: IndexStore) -> KeptIndex:
        remote = folder.store.remote
        task = indexing.task(folder, self._suffixes, store.portable)
        # Only listing it again tells whether a folder in an object store has changed.
        [index] = runner.run([task], None if remote else store, f"Listing {folder.name}", remote=remote)
        for warning in index.summary["warnings"]:
            advise(warning)
        return index

    def open(self, files: Sequence[File], root: str, store: IndexStore | None) -> Contents:
        assert store
        [folder] = files
        if self._pinned:
            self._index = KeptIndex.in_memory(self._pinned)
            self._is_copy = not folder.version
        else:
            self._index = self._list(folder, store)
        summary = self._index.summary
        self._blocks = blocks = np.frombuffer(self._index.table, indexing.BLOCK)
        self._folder = dataclasses.replace(folder, size=int(blocks["bytes"].sum()), version=summary["version"])
        self._first_records = np.cumsum(blocks["records"], dtype=np.int64) - blocks["records"]
        self._page_offsets = np.cumsum(blocks["page_size"], dtype=np.int64) - blocks["page_size"]
        self.classes = list(summary["classes"])
        self._class_stops = np.cumsum(list(summary["classes"].values()))

        notes = list(summary["warnings"])
        if self._field == "image" and not is_image(first := self._first_name()):
            notes.append(f"Files such as {first} are given as 'image'. Name them with field=.")
        forms = {self._field: HOST}
        if self.classes:
            forms[LABEL] = Form(np.dtype(np.int64))
        if self._keys:
            forms[KEY] = HOST
        return Contents(
            [self._folder],
            [None],
            [blocks["records"].astype(np.int64)],
            blocks["bytes"].astype(np.int64),
            summary["digest"],
            forms,
            cached=False,
            remote=folder.store.remote,
            skipped=collections.Counter(summary["skipped"]),
            notes=notes,
        )

    def _first_name(self) -> str:
        return str(self._pages.get(0, self._page)[0][0])

    def image_fields(self) -> dict[str, bool]:
        """Whether the field holds only images. The files' names tell that, and its own name does not."""
        names = [f"a.{suffix}" for suffix in self._suffixes] if self._suffixes else [self._first_name()]
        return {self._field: all(map(is_image, names))}

    def null_counts(self, contents: Contents, fields: Sequence[str]) -> dict[str, int]:
        return dict.fromkeys(fields, 0)

    def costs(self, contents: Contents, fields: Sequence[str]) -> Costs:
        records = contents.block_sizes[0]
        if self._field not in fields:
            return Costs(8 * records, 0 * records, 0 * records)
        return Costs(contents.block_bytes, contents.block_bytes, records)

    def _page_bytes(self, block: int) -> bytes:
        _, size, checksum, _ = self._blocks[block].tolist()
        data = self._index.page(int(self._page_offsets[block]), size, checksum)
        if data is None:
            raise self._folder.changed()
        return data

    def _page(self, block: int) -> list[Any]:
        """The name, size and version of each file."""
        return list(json.loads(self._page_bytes(block)))

    def _file(self, entry: list[Any]) -> File:
        name, size, version = entry
        file = File(self._folder.store, f"{self._folder.path}/{name}", size, "" if self._is_copy else version)
        is_unlisted = self._pinned and isinstance(file.store, Hub)  # The hub tells a file's link when it lists it.
        return file.as_it_is() if self._is_copy or is_unlisted else file

    def _file_bytes(self, entry: list[Any]) -> bytes:
        try:
            file = self._file(entry)
            return file.store.read(file, [0], [file.size], True)[0]
        except Unreadable:
            self._index.discard()  # It may have been written over before this listing was last trusted.
            raise

    def _all_bytes(self, entries: list[Any]) -> list[bytes]:
        if not self._folder.store.remote:
            return list(map(self._file_bytes, entries))
        meter = Meter()

        def fetch(entry: list[Any]) -> bytes:
            with meter:
                return self._file_bytes(entry)

        data = parallel(fetch, entries, REMOTE_THREADS)
        Meter.count(meter.bytes, meter.requests)
        return data

    def _columns(self, blocks: np.ndarray, ranks: np.ndarray, fields: Sequence[str]) -> Columns:
        entries = []
        if self._field in fields or KEY in fields:
            places = zip(blocks.tolist(), ranks.tolist(), strict=True)
            entries = [self._pages.get(block, self._page)[rank] for block, rank in places]
        columns = {}
        if self._field in fields:
            columns[self._field] = objects(self._all_bytes(entries), len(entries))
        if LABEL in fields:
            columns[LABEL] = np.searchsorted(self._class_stops, self._first_records[blocks] + ranks, "right")
        if KEY in fields:
            columns[KEY] = objects((name for name, _, _ in entries), len(entries))
        return columns

    def read(self, file: File, index: None, block: int, fields: Sequence[str]) -> Columns:
        count = int(self._blocks["records"][block])
        return self._columns(np.full(count, block), np.arange(count), fields)

    def read_scattered(
        self, contents: Contents, files: np.ndarray, blocks: np.ndarray, ranks: np.ndarray, fields: Sequence[str]
    ) -> Columns:
        return self._columns(blocks, ranks, fields)

    def locate(self, index: None, block: int, rank: int) -> tuple[int, str]:
        return int(self._first_records[block] + rank), self._pages.get(block, self._page)[rank][0]

    def pin(self) -> Pin:
        """It holds the whole listing."""
        pages = list(map(self._page_bytes, range(len(self._blocks))))
        entries = (entry for page in pages for entry in json.loads(page))
        # Opening takes the kept listing of a very large folder on trust.
        if not self._folder.store.remote and not walk.files_unchanged(self._folder.path, entries):
            self._index.discard()
            raise StorageError(f"A file in {self._folder.name} was changed after it was listed. Prepare it again.")
        summary = {key: self._index.summary[key] for key in ("version", "digest", "classes", "skipped", "warnings")}
        listing = {"summary": summary, "table": self._index.table, "body": b"".join(pages)}
        return {"field": self._field, "keys": self._keys, "listing": listing}

    def pin_file(self, contents: Contents, number: int) -> FilePin:
        """Another folder can have the same names and sizes, as clean and noisy sounds do, so two files are sampled."""
        first = self._pages.get(0, self._page)[0]
        last = self._pages.get(len(self._blocks) - 1, self._page)[-1]
        return FilePin(digest(contents.identity, self._file(first).samples(), self._file(last).samples()))

    @classmethod
    def from_pin(cls, pin: Pin, stores: Stores) -> Self:
        format = cls(pin["field"], None, pin["keys"])
        format._pinned = Index(**pin["listing"])
        format.classes = list(format._pinned.summary["classes"])
        return format
