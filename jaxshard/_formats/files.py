"""Files of one format as a view of stored records, and as a source."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from jaxshard._common import choices
from jaxshard._common.arguments import show_size
from jaxshard._common.columns import Columns, take
from jaxshard._common.errors import Error, StorageError, advise, blame, log, unknown
from jaxshard._common.machine import ram
from jaxshard._formats.catalog import Catalog
from jaxshard._formats.choice import Choice, choose_files
from jaxshard._formats.format import Blocks, FileFormat, Mismatch
from jaxshard._indexes.store import IndexStore
from jaxshard._storage.file import File
from jaxshard._storage.listing import Paths, listing
from jaxshard._storage.second_try import with_second_try
from jaxshard._storage.stores import PathLike, Stores
from jaxshard._views.source import Source
from jaxshard._views.view import BLOCK_BYTES, Costs, Location, Origin, Stored, View

T = TypeVar("T")
MOST_BLOCKS = 10_000_000  # Every process holds a few numbers for each.
_MOST_GROWTH = 128


class Files(Stored):
    """The blocks of a catalog that hold records. `costs_of` gives the catalog's costs for fewer fields."""

    def __init__(
        self,
        format: FileFormat[Any],
        catalog: Catalog[Any],
        blocks: Blocks,
        origin: Origin,
        costs_of: Callable[[Sequence[str]], Costs],
        fields: Sequence[str] | None = None,
    ) -> None:
        self.format = format
        self.catalog = catalog
        self.blocks = blocks
        self._costs_of = costs_of
        self._fields = list(blocks.specs if fields is None else fields)
        self._used = used = np.flatnonzero(catalog.sizes)  # Each block's number in the catalog.
        costs = blocks.costs if fields is None else costs_of(fields)
        costs = Costs(*(np.broadcast_to(cost, len(catalog.sizes))[used] for cost in costs))
        super().__init__(catalog.sizes[used], costs, reads_blocks=blocks.reads_blocks, remote=blocks.remote)
        self.all_open = catalog.all_open
        self.compressed = blocks.compressed
        self.label = format.label
        self.identity = blocks.identity
        self.specs = {field: blocks.specs[field] for field in self._fields}
        self.data_bytes = int(blocks.data_bytes[used].sum())
        self.expansion = blocks.expansion
        self.origin = origin
        self.decode = format.decoder(self._fields)

    def with_fields(self, fields: Sequence[str]) -> "Files":
        decodes_all = self.decode and self.format.decoder(fields) == self.decode
        if decodes_all or set(fields) == set(self._fields):
            return self
        return Files(self.format, self.catalog, self.blocks, self.origin, self._costs_of, fields)

    def narrowed(self, fields: Sequence[str]) -> View:
        for field in fields:
            if self.specs and field not in self.specs:
                raise Error(unknown("field", field, self.specs))
        return super().narrowed(fields)

    def type_name(self, field: str) -> str:
        return self.blocks.type_names.get(field) or super().type_name(field)

    def field_settings(self) -> list[str]:
        return [*super().field_settings(), *map(self.type_name, self.specs), *self.format.field_settings()]

    def _checked(self, read: Callable[[], T]) -> T:
        """Gives bytes that make no sense a second try, before the file or its index is blamed."""
        try:
            return with_second_try(read)
        except Mismatch as mismatch:
            block, row, offset = mismatch.args
            place = str(self.format.locate(self.catalog, block, row))
            self.catalog.find(block)[0].index.discard()
            raise StorageError(
                f"{place[0].upper()}{place[1:]}, at byte {offset:,}, no longer matches its index, so the file was "
                "changed or damaged. Fetch it again, or open the data again to index it afresh."
            ) from None

    def in_block(self, block: int, read: Callable[[Catalog[Any], int, Sequence[str]], T]) -> T:
        """Calls one of the format's ways to read a block, with the limit on its size, and errors that name it."""
        number = int(self._used[block])
        shard = self.catalog.shard_of[number]
        place = f"Block {number - self.catalog.first_blocks[shard]} of {self.catalog.files[shard].name}"
        if (size := self.costs.memory_bytes[block]) > ram() // 3:  # Decoding holds several copies at once.
            raise StorageError(
                f"{place} takes {show_size(size)}, over a third of this machine's RAM. "
                "Choose fewer fields, or write the data again in smaller blocks."
            )
        with blame(place, StorageError):
            return self._checked(lambda: read(self.catalog, number, self._fields))

    def read_block(self, block: int) -> Columns:
        return self.in_block(block, self.format.read_block)

    def _places(self, ids: Any) -> tuple[Any, Any]:
        """Returns each record's block in the catalog, and its row there."""
        blocks = self.blocks_of(ids)
        return self._used[blocks], ids - self.block_starts[blocks]

    def read_records(self, ids: np.ndarray) -> Columns:
        if not len(ids):  # Only a record tells what the columns are like.
            return take(self.read_records(np.zeros(1, np.int64)), ids) if self.records else {}
        return self._checked(lambda: self.format.read(self.catalog, *self._places(ids), self._fields))

    def lengths(self, field: str, ids: np.ndarray) -> np.ndarray | None:
        return self.format.lengths(self.catalog, *self._places(ids), field)

    def null_counts(self) -> dict[str, int]:
        """Returns the nulls of the fields for which the indexes tell them, unless files would have to be opened."""
        return {} if self.catalog.is_lazy else self.format.null_counts(self.catalog, self._fields)

    def class_names(self) -> Mapping[str, Sequence[Any]]:
        return self.format.class_names(self.catalog)

    def early_page(self, name: str, block: int) -> bytes:
        return self.format.early_page(self.catalog, name, int(self._used[block]))

    def uneven_records(self) -> list[int]:
        """Returns records that may not fit in an array with the others. If these do, the rest do too."""
        return sorted(set(self.format.uneven_records(self.catalog, self._fields)))

    def locate(self, record: int) -> Location:
        return self.format.locate(self.catalog, *map(int, self._places(record)))


def _costs(format: FileFormat[Any], catalog: Catalog[Any], fields: Sequence[str]) -> Costs:
    return format.describe(catalog, fields).costs


def _growth(files: Sequence[File]) -> int:
    """Returns the least power of two by which blocks must grow, so that the files have about `MOST_BLOCKS` at most."""
    times = math.ceil(sum(file.size for file in files) / (BLOCK_BYTES * MOST_BLOCKS))
    return min(1 << max(times - 1, 0).bit_length(), _MOST_GROWTH)


def open_files(format: FileFormat[Any], choice: Choice, store: IndexStore) -> Files:
    """Indexes the files, settles the format, and reports what was left out."""
    for warning in choice.warnings:
        advise(warning)
    if hasattr(format, "growth"):
        growth = choices.choose("growth", None, lambda: _growth(choice.files))
        format = dataclasses.replace(format, growth=growth)  # type: ignore[type-var]
    shards = format.open(choice.files, choice.details or [None] * len(choice.files), store)
    format = format.settle(Catalog.of(shards, store))
    catalog = Catalog.of(format.select(shards, store), store)
    blocks = format.describe(catalog, None)
    skipped = blocks.skipped.copy()
    skipped[f"files that are not {format.plural}"] = choice.others
    blocks = dataclasses.replace(blocks, skipped=+skipped)  # Without the reasons that count nothing.
    notes = [*choice.notes, *blocks.notes, *(f"Skipped {why}: {count:,}." for why, count in blocks.skipped.items())]
    if notes:
        report = log.warning if blocks.alarming or choice.notes else log.info
        report("Opened %s. %s", choice.files[0].name if choice.files else choice.root, " ".join(notes[:10]))
    origin = Origin(
        files=catalog.files,
        indexes=store,
        notes=[*choice.warnings, *notes],
        cacheable=True,
        splits=choice.splits,
        settings=blocks.settings,
        finer_blocks=blocks.finer_blocks,
        remote=any(file.store.remote for file in catalog.files),
    )
    return Files(format, catalog, blocks, origin, functools.partial(_costs, format, catalog))


def open_paths(
    format: FileFormat[Any], paths: Paths, split: str | None, index_dir: PathLike | None, stores: Stores
) -> Files:
    """Opens the format's files among those that the paths name."""
    return open_files(format, choose_files(format, listing(paths, stores), split), IndexStore(index_dir, stores))


def by_field(name: str, given: Mapping[str, Any] | None) -> dict[str, Any]:
    """Checks an argument that gives something for each of some fields."""
    if not isinstance(given, Mapping | None):
        raise Error(f"{name} must be a dict with fields for its keys, not {given!r}.")
    return dict(given or {})


class FileSource(Source):
    """A source whose records are read from files. `skipped` counts, by reason, what was left out."""

    def __init__(self, files: Files) -> None:
        super().__init__(files)
        self.skipped = dict(files.blocks.skipped)
        if (classes := getattr(files.format, "classes", None)) is not None:
            self.classes = classes
