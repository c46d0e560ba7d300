"""A folder whose files are the records, and `js.FolderSource`. The whole folder is one shard."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, Unpack

import numpy as np
import pyarrow as pa

from jaxshard._common import arguments, choices
from jaxshard._common.codecs import names_sound
from jaxshard._common.columns import HOST, KEY, Columns, Spec, objects
from jaxshard._common.digest import digest
from jaxshard._common.errors import Error, StorageError
from jaxshard._common.lru import LruCache
from jaxshard._common.threads import parallel
from jaxshard._formats.catalog import Catalog, Shard
from jaxshard._formats.choice import Choice
from jaxshard._formats.columnar import schema, values
from jaxshard._formats.files import FileSource, open_files
from jaxshard._formats.folder import index, metadata
from jaxshard._formats.folder.labels import Labels, find_split, labels_of
from jaxshard._formats.folder.records import FEW, LOOSE, UNLISTED, counts_by_folder, is_image
from jaxshard._formats.folder.tree import files_unchanged
from jaxshard._formats.format import Blocks, FileFormat, not_stored, stored_as
from jaxshard._indexes import runner
from jaxshard._indexes.index import Index
from jaxshard._indexes.store import CachedIndex, IndexStore
from jaxshard._storage.file import File, Meter, Missing, Unreadable
from jaxshard._storage.hub import Hub
from jaxshard._storage.listing import REMOTE_THREADS
from jaxshard._storage.stores import Network, PathLike, Stores, absolute
from jaxshard._views.view import Costs, Location

LABEL = "label"
_ENTRIES_HELD = 500_000  # About 128 MiB.
_SETTLED = ("version", "digest", "classes", "skipped")  # Of an index's summary.


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class FolderShard(Shard):
    """A whole folder, whose size and version come from its listing. A page lists the files of a block."""

    from_manifest: bool
    is_copy: bool  # Whether the files have other versions than a manifest's listing gives.
    recent: LruCache[int, list[Any]] = dataclasses.field(default_factory=lambda: LruCache(_ENTRIES_HELD, len))

    @property
    def digest(self) -> str:
        """Another folder can have the same names and sizes, as clean and noisy sounds do, so two files are sampled."""
        ends = self.entries(0)[0], self.entries(len(self.sizes) - 1)[-1]
        return digest(self.index.summary["digest"], *(self._file(entry).samples() for entry in ends))

    def entries(self, block: int) -> list[Any]:
        """Returns the name, size and version of each file in a block."""
        return self.recent.get(block, lambda _: list(json.loads(self.pages.read(block))))

    def counts(self) -> Mapping[str, int]:
        """Returns the records in each folder that has any. An older index has them only in its pages."""
        entries = (entry for block in range(len(self.sizes)) for entry in self.entries(block))
        return self.index.summary.get("counts") or counts_by_folder(name for name, _, _ in entries)

    def _file(self, entry: list[Any]) -> File:
        name, size, version = entry
        file = File(self.file.store, f"{self.file.path}/{name}", size, "" if self.is_copy else version)
        # The hub tells a file's link when it lists it.
        is_unlisted = self.from_manifest and isinstance(file.store, Hub)
        return file.as_it_is() if self.is_copy or is_unlisted else file

    def _file_bytes(self, entry: list[Any]) -> bytes:
        try:
            file = self._file(entry)
            return file.store.read(file, [0], [file.size], True)[0]
        except Unreadable:
            self.index.discard()  # It may have been written over before this listing was last trusted.
            raise

    def read(self, entries: list[Any]) -> list[bytes]:
        """Returns the bytes of these files."""
        if not self.file.store.remote:
            return list(map(self._file_bytes, entries))
        meter = Meter()

        def fetch(entry: list[Any]) -> bytes:
            with meter:
                return self._file_bytes(entry)

        data = parallel(fetch, entries, REMOTE_THREADS)
        Meter.count(meter.bytes, meter.requests)
        return data


@dataclasses.dataclass(frozen=True)
class Folder(FileFormat[FolderShard]):
    """The format has the options of `js.FolderSource`. Each file is a request of its own, so it is read singly."""

    field: str
    keys: bool
    suffixes: Sequence[str] | None = not_stored()
    split: str | None = not_stored()  # It is picked within the folder.
    given_classes: Sequence[str] | None = not_stored()
    wants_metadata: bool | None = not_stored()
    above: Sequence[File] = not_stored(())  # The metadata beside a split's folder.
    notes: Sequence[str] = not_stored(())
    rows: pa.Table | None = stored_as(schema.of_table, schema.table)  # The metadata, by record.
    labels: Sequence[Any] | None = None  # `Labels`, unless they are simply the listing's top folders.
    listing: Mapping[str, Any] | None = None  # The index's summary and, in a manifest, its table and body too.

    label = "FolderSource"
    plural = "records"
    is_folder = True

    @functools.cached_property
    def _labels(self) -> Labels:
        assert self.listing
        return Labels(*self.labels) if self.labels else _by_top_folder(self.listing["summary"]["classes"])

    @property
    def classes(self) -> list[str]:
        return list(self._labels.classes)

    @functools.cached_property
    def _runs(self) -> np.ndarray:
        return np.array(self._labels.runs, np.int64).T.copy()

    def _list(self, folder: File, store: IndexStore) -> CachedIndex:
        remote = folder.store.remote

        def listed(above: Sequence[File] | None) -> CachedIndex:
            task = index.listing_task(folder, self.suffixes, self.split, store.portable, above)
            # Only listing it again tells whether a folder in an object store has changed.
            return runner.run([task], None if remote else store, f"Listing {folder.name}", remote=remote)[0]

        if self.wants_metadata is False:
            return listed(None)
        found = listed(self.above)
        if found.summary.get("metadata") is not None:
            return found if choices.choose("folder_metadata", self.wants_metadata, lambda: True) else listed(None)
        if self.wants_metadata:
            raise Error(f"No {' or '.join(metadata.NAMES)} with a file_name column names files in {folder.name}.")
        return found

    def open(self, files: Sequence[File], details: Sequence[Any], store: IndexStore) -> list[FolderShard]:
        [folder] = files
        listed = CachedIndex.in_memory(Index(**self.listing)) if self.listing else self._list(folder, store)
        table = np.frombuffer(listed.table, index.BLOCK)
        shard = FolderShard(
            file=dataclasses.replace(folder, size=int(table["bytes"].sum()), version=listed.summary["version"]),
            sizes=table["records"],
            index=listed,
            table=table,
            from_manifest=bool(self.listing),
            is_copy=bool(self.listing) and not folder.version,
        )
        return [shard]

    def settle(self, catalog: Catalog[FolderShard]) -> Self:
        folder, summary = catalog[0].file, catalog[0].index.summary
        has_rows = summary.get("metadata") is not None
        given = self.given_classes or [] if has_rows else self.given_classes  # As in datasets, rows replace labels.
        labels = labels_of(folder, catalog[0].counts(), list(summary["classes"]), self.split, given)
        if (loose := summary["skipped"].get(LOOSE, 0)) > FEW and not self.given_classes:
            raise Error(
                f"{folder.name} has {loose:,} files that are in none of its folders, and so have no class. "
                "Move them into one or, to leave them out, name the class folders in classes=."
            )
        notes = list(summary.get("notes", ()))
        if empty := sorted(set(range(len(labels.classes))) - {label for _, label in labels.runs}):
            notes.append(f"{len(empty):,} classes hold no records here, such as {labels.classes[empty[0]]!r}.")
        return dataclasses.replace(
            self,
            notes=notes,
            rows=self._rows_of(catalog[0]) if has_rows else None,
            labels=None if labels == _by_top_folder(summary["classes"]) else list(labels),
            listing={"summary": {key: summary[key] for key in _SETTLED}},
        )

    def _rows_of(self, shard: FolderShard) -> pa.Table:
        folder, summary = shard.file, shard.index.summary
        names = [name for block in range(len(shard.sizes)) for name, _, _ in shard.entries(block)]
        if (unlisted := summary["skipped"].get(UNLISTED, 0)) > max(FEW, len(names)) and not self.wants_metadata:
            raise Error(
                f"The metadata of {folder.name} has {len(names):,} rows, and none for {unlisted:,} other files. "
                "Pass metadata=True to read just its rows, or metadata=False to read all the files without it."
            )
        files = [index.file_of(folder, entry) for entry in summary["metadata"]] or self.above
        rows = metadata.read(files, folder.path).in_order(names)
        ours = [self.field, *[LABEL] * bool(self.given_classes), *[KEY] * self.keys]
        for name, count in collections.Counter([*ours, *rows.column_names]).items():
            if count > 1:
                raise Error(
                    f"{files[0].name} has a column {name!r}, and another field has that name. Rename it, give the "
                    "files another name with field=, or pass metadata=False."
                )
        return rows

    @functools.cached_property
    def _types(self) -> dict[str, pa.DataType]:
        return {} if self.rows is None else metadata.types_of(self.rows)

    def for_manifest(self, catalog: Catalog[FolderShard]) -> Self:
        """Returns the format with the whole listing, which a manifest holds."""
        assert self.listing
        shard = catalog[0]
        pages = list(map(shard.pages.read, range(len(shard.sizes))))
        entries = (entry for page in pages for entry in json.loads(page))
        # Opening takes the cached listing of a very large folder on trust.
        if not shard.file.store.remote and not files_unchanged(shard.file.path, entries):
            shard.index.discard()
            raise StorageError(f"A file in {shard.file.name} was changed after it was listed. Prepare it again.")
        return dataclasses.replace(self, listing={**self.listing, "table": shard.index.table, "body": b"".join(pages)})

    def describe(self, catalog: Catalog[FolderShard], fields: Sequence[str] | None) -> Blocks:
        shard = catalog[0]
        summary = shard.index.summary
        notes = list(self.notes)
        if self.field == "image" and not is_image(first := shard.entries(0)[0][0]):
            notes.append(f"Files such as {first} are given as 'image'. Name them with field=.")
        specs = {self.field: HOST}
        if self.classes:
            specs[LABEL] = Spec(np.dtype(np.int64))
        specs |= {name: values.spec_of(kind) for name, kind in self._types.items()}
        if self.keys:
            specs[KEY] = HOST
        row_bytes = 0 if self.rows is None else self.rows.nbytes // int(catalog.sizes.sum()) * catalog.sizes
        data_bytes = shard.table["bytes"].astype(np.int64)
        reads_files = fields is None or self.field in fields
        return Blocks(
            summary["digest"],
            specs,
            data_bytes,
            Costs(data_bytes + row_bytes, data_bytes, catalog.sizes)
            if reads_files
            else Costs(8 * catalog.sizes + row_bytes),
            reads_blocks=False,
            remote=shard.file.store.remote,
            type_names={name: str(kind) for name, kind in self._types.items()},
            skipped=collections.Counter(summary["skipped"]),
            alarming=UNLISTED in summary["skipped"],
            notes=notes,
        )

    def read(
        self, catalog: Catalog[FolderShard], blocks: np.ndarray, rows: np.ndarray, fields: Sequence[str]
    ) -> Columns:
        shard = catalog[0]
        entries = []
        if self.field in fields or KEY in fields:
            entries = [shard.entries(block)[row] for block, row in zip(blocks.tolist(), rows.tolist(), strict=True)]
        columns = {}
        if self.field in fields:
            columns[self.field] = objects(shard.read(entries), len(entries))
        records = catalog.first_records[blocks] + rows
        if LABEL in fields and self._labels.classes:
            stops, labels = self._runs
            columns[LABEL] = labels[np.searchsorted(stops, records, "right")]
        for name, kind in self._types.items():
            if name in fields and self.rows is not None:
                columns[name] = values.column_of(self.rows[name].take(records).combine_chunks(), kind, None)
        if KEY in fields and self.keys:
            columns[KEY] = objects((name for name, _, _ in entries), len(entries))
        return columns

    def locate(self, catalog: Catalog[FolderShard], block: int, row: int) -> Location:
        return dataclasses.replace(super().locate(catalog, block, row), key=catalog[0].entries(block)[row][0])

    def field_settings(self) -> list[str]:
        """Returns a digest of the labels, which cached passes need since the identity is the listing's alone."""
        return [digest(json.dumps(self.labels))] if self.labels else []

    def null_counts(self, catalog: Catalog[FolderShard], fields: Sequence[str]) -> dict[str, int]:
        table = self.rows
        return {name: table[name].null_count if table is not None and name in self._types else 0 for name in fields}

    def class_names(self, catalog: Catalog[FolderShard]) -> dict[str, list[str]]:
        return {"label": self.classes}

    def media_fields(self, catalog: Catalog[FolderShard]) -> dict[str, str | None]:
        names = [f"a.{suffix}" for suffix in self.suffixes] if self.suffixes else [catalog[0].entries(0)[0][0]]
        return {
            self.field: "images" if all(map(is_image, names)) else "sounds" if all(map(names_sound, names)) else None
        }


def _by_top_folder(counts: Mapping[str, int]) -> Labels:
    stops = itertools.accumulate(counts.values())
    runs = [[stop, label] for label, (stop, count) in enumerate(zip(stops, counts.values(), strict=True)) if count]
    return Labels(list(counts), runs)


def _class_names(given: Any) -> list[str]:
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str | set | frozenset) else [None]
    if not all(isinstance(name, str) for name in names):
        raise Error(f"classes must be a list of folders' names, in the order of their labels, not {given!r:.80}.")
    if len(set(names)) < len(names):
        raise Error(f"classes names {collections.Counter(names).most_common(1)[0][0]!r} twice.")
    return names  # type: ignore[return-value]


def _find(given: Any, stores: Stores) -> File:
    """Returns the folder as a `File`, whose size and version only its listing can tell."""
    if isinstance(given, list | tuple):
        if len(given) != 1:
            raise Error("A FolderSource reads one folder. To read several, put their sources in a js.Mixture.")
        [given] = given
    path = absolute(given).rstrip("/")
    store = stores.store(path)
    folder = File(store, path, 0, "")
    try:
        if store.stat(path):
            raise Error(f"{folder.name} is a file. A FolderSource needs the folder that holds the class folders.")
    except Missing as error:
        raise Missing(f"No folder matches: {error}") from None
    return folder


def _metadata_in(root: File) -> list[File]:
    files = []
    for name in metadata.NAMES:
        with contextlib.suppress(Missing):
            files.append(root.store.stat(f"{root.path}/{name}"))
    return [file for file in files if file and metadata.describes_files(file)]


class FolderSource(FileSource):
    """A folder of class folders, in which a record is `{field: bytes, "label": int}`; or of loose, unlabelled files.

    - Hidden files, `Thumbs.db`, `desktop.ini`, `__MACOSX`, a README, and up to ten files beside the class folders are
      skipped.
    - A lone folder named `images`, `audio`, `unknown` or the like is no class, so its records have no label. Nor is a
      split's only folder, if the training split lacks it.
    - An empty class folder keeps its number. Object stores have no empty folders, so pass `classes` if copies must
      agree.
    - Past 200,000 files, an overwritten one is noticed only when it is read. That is an error, and the next opening
      lists the folder again. A checkpoint recognises the data by its files' names and sizes.

    Args:
      root: The folder's path or URL. A local one is listed once, and again when it changes.
      field: The name that a file's bytes get.
      split: Takes the folders under `root` that are named `"train"`, `"validation"`, `"test"` or the like; or `"all"`.
      classes: The class folders' names, in the order of their labels. With `[]`, records have no label.
      suffixes: The endings of the files to take; by default, those of the commonest kind, such as all images.
        Images and sounds count three times in that. Where other files may be the records, it must be given.
      keys: Adds each file's path from the folder as `"__key__"`.
      metadata: Whether the records are the rows of a `metadata.jsonl`, `.csv` or `.parquet`, each with its fields and
        the file that its `file_name` names. By default they are, if there is such a table.
        - Each `file_name` is a path from its table's folder. One column such as `image_file_name` may take its place.
        - Records are in the order of their files, and have no `label` from folders unless `classes` is given.
        - A file gives a record for each of its rows, and is skipped if it has none. A row with no file is refused.
        - Every process holds the whole table in memory.
      index_dir: Where the listing is cached; by default the user's cache folder.
      storage_options, network: For object storage, as in `js.open`.

    Attributes:
      classes: A label is a place in this list. By default it has the class folders' names, sorted as in torchvision.
        For a split, those of the training split beside it come first, so that the labels agree.
      skipped: Counts, by reason, the files that were left out.

    Example:
      >>> source = js.FolderSource("data/pets", split="train")
      >>> source.classes, source[-1]["label"]
      (['cat', 'dog'], 1)
    """

    @choices.remakeable
    def __init__(
        self,
        root: PathLike,
        *,
        field: str = "image",
        split: str | None = None,
        classes: Iterable[str] | None = None,
        suffixes: Iterable[str] | None = None,
        keys: bool = False,
        metadata: bool | None = None,
        index_dir: PathLike | None = None,
        storage_options: Mapping[str, Any] | None = None,
        **network: Unpack[Network],
    ) -> None:
        if not isinstance(field, str) or field in ("", LABEL, KEY):
            raise Error(f"field must be a name other than {LABEL!r} and {KEY!r}, not {field!r}.")
        if suffixes is not None:
            suffixes = sorted({suffix.lower().lstrip("*") for suffix in arguments.names("suffixes", suffixes)})
        stores = Stores(storage_options, network)
        top = _find(root, stores)
        folder, split = find_split(top, split)
        names = None if classes is None else _class_names(classes)
        wants_metadata = None if metadata is None else bool(metadata)
        above = _metadata_in(top) if folder != top and wants_metadata is not False else []
        format = Folder(field, bool(keys), suffixes, split, names, wants_metadata, above)
        super().__init__(open_files(format, Choice([folder]), IndexStore(index_dir, stores)))
