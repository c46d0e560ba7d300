"""Parquet files, and `js.ParquetSource`. A block is a row group, or a slice of one."""

import dataclasses
import functools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar, Unpack

import numpy as np
import pyarrow as pa

from jaxshard._common import arguments, choices
from jaxshard._common.columns import Columns
from jaxshard._common.digest import digest
from jaxshard._common.errors import Error, UnknownChoice, blame
from jaxshard._formats.catalog import Catalog, joined
from jaxshard._formats.choice import Choice, choose_files
from jaxshard._formats.columnar import json_columns, schema, values
from jaxshard._formats.columnar.fields import Fields, FileSchema, partitions_of
from jaxshard._formats.columnar.format import Columnar, ColumnarShard, Convert, FillNull, options_of
from jaxshard._formats.columnar.table import LiveFile, Table
from jaxshard._formats.files import FileSource, open_files
from jaxshard._formats.format import Blocks, not_stored, stored_as
from jaxshard._formats.parquet import auto_slices, expansion, slices, where
from jaxshard._formats.parquet.blocks import BLOCK, COSTS, WHOLE, FileBlocks
from jaxshard._formats.parquet.footer import Footer
from jaxshard._formats.parquet.footer_cache import FooterHandle, Footers, read_footers
from jaxshard._formats.parquet.page_cache import PageFinder
from jaxshard._formats.parquet.tables import live_listing
from jaxshard._indexes import runner
from jaxshard._indexes.store import CachedIndex, IndexStore
from jaxshard._storage.file import File
from jaxshard._storage.listing import REMOTE_THREADS, Paths, listing
from jaxshard._storage.stores import Network, PathLike, Stores
from jaxshard._views.view import Costs, Location

T = TypeVar("T")

# Beyond these, going through the statistics takes more than some seconds.
_MOST_FOOTERS = 4096
_MOST_CHUNKS = 500_000
# The choice of blocks is this, a size that the user gave, or `{"auto": size}`, maybe with `"least"`.
_ROW_GROUPS = "row groups"


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class ParquetShard(ColumnarShard):
    """A Parquet file. Its details are its partitions, and the number of its Delta or Iceberg table or else None."""

    handle: FooterHandle
    footers: Footers  # Of the files that were opened with it. `schema.number` is its place among them.
    blocks: FileBlocks
    costs: np.ndarray | None  # Of the fields that were chosen at opening, if they are known already.
    passing: where.Passing | None = None

    @property
    def digest(self) -> str:
        return digest(self.handle.digest, self.passing.digest if self.passing else "")

    @property
    def memory_bytes(self) -> int:
        return (112 << 10) + 8 * self.handle.size + self.blocks.memory_bytes  # A parsed footer is far larger.

    @property
    def stored_rows(self) -> np.ndarray:
        """The rows of each block, before `where`."""
        return np.asarray(self.blocks.table["rows"])

    def footer(self) -> Footer:
        return self.footers.whole(self.schema.number)

    def metadata(self) -> Mapping[bytes, bytes]:
        return self.footer().schema.metadata or {}

    def all_null(self, column: str) -> bool:
        return self.footer().all_null(column)

    def cut(self, index: CachedIndex, blocks: FileBlocks) -> Self:
        """Returns the shard in the blocks that an index of its slices gives."""
        return dataclasses.replace(self, index=index, blocks=blocks, sizes=blocks.table["rows"], costs=None)


def _tables_to_json(tables: Sequence[Table]) -> list[dict[str, Any]]:
    return list(map(Table.to_json, tables))


def _tables_from_json(stored: list[dict[str, Any]]) -> list[Table]:
    return list(map(Table.from_json, stored))


@dataclasses.dataclass(frozen=True)
class Parquet(Columnar[ParquetShard]):
    """The format has the options of `js.ParquetSource`, and the Delta or Iceberg tables that its files are in."""

    where: Any = stored_as(where.to_bytes, where.from_bytes)
    given_blocks: int | str | None = not_stored()  # The choice of blocks, if the user made it. It settles the next 3.
    block_bytes: int | None = None
    auto_bytes: int | None = None
    auto_least: int | None = None
    expansion: float = not_stored(1)  # Of the row groups whose sizes are the footers'.
    tables: Sequence[Table] = stored_as(_tables_to_json, _tables_from_json, ())

    label = "ParquetSource"
    plural = "Parquet"
    # A second suffix names the codec of the pages, as pandas's users write it. The file itself is not compressed.
    suffix = re.compile(r"\.(parquet|parq|pq)(-\d+-of-\d+|\.(gz|gzip|snappy|zst|zstd))?$", re.IGNORECASE)

    def open(self, files: Sequence[File], details: Sequence[Any], store: IndexStore) -> list[ParquetShard]:
        """Opens the files by their footers, which are all the index that they need."""
        tables = [None if table is None else self.tables[table] for _, table in details]
        is_settled = self.fields is not None  # Then few are opened, and a footer is quicker to fetch than its copy.
        footers = Footers()
        shards = []
        previous = columns = pa.schema([])  # Neighbours with the same schema share these objects.
        for number, (handle, data) in enumerate(read_footers(files, None if is_settled else store, tables)):
            footer = footers.add(handle, data)
            if not (written := json_columns.marked(footer.schema)).equals(previous, check_metadata=True):
                previous = written
                with blame(f"The schema of {handle.file.name}"):
                    columns = pa.schema([(field.name, schema.stored_type(field)) for field in written])
            with blame(f"The footer of {handle.file.name}"):
                blocks = FileBlocks.of_row_groups(footer)
            may_be_cut = self.given_blocks != _ROW_GROUPS and (
                self.given_blocks or auto_slices.may_cut(blocks, auto_slices.LEAST_BYTES).any()
            )
            shard = ParquetShard(
                file=handle.file,
                sizes=blocks.table["rows"],
                details=details[number],
                schema=FileSchema(number, handle.file.name, columns, handle.table, previous, details[number][0]),
                handle=handle,
                footers=footers,
                blocks=blocks,
                costs=None if may_be_cut or is_settled else blocks.costs(footer, self.chosen or columns.names),
            )
            shards.append(shard)
        return shards

    def settle(self, catalog: Catalog[ParquetShard]) -> Self:
        """Settles the fields, and how row groups are cut."""
        settled = super().settle(catalog)
        files = [shard.blocks for shard in catalog]
        settled = dataclasses.replace(settled, expansion=expansion.estimate(files, lambda n: catalog[n].footer()))

        def default() -> Any:
            if not (size := auto_slices.default_size(files, settled.expansion)):
                return _ROW_GROUPS
            least = auto_slices.default_least(files, size, settled.expansion)
            return {"auto": size, "least": least} if least else {"auto": size}

        match chosen := choices.choose("parquet_blocks", self.given_blocks, default):
            case int(size) if size > 0:
                return dataclasses.replace(settled, block_bytes=size)
            case {"auto": int(size), **others} if size > 0 and not others:
                return dataclasses.replace(settled, auto_bytes=size)
            case {"auto": int(size), "least": int(least), **others} if size > 0 and least > 0 and not others:
                return dataclasses.replace(settled, auto_bytes=size, auto_least=least)
        if chosen != _ROW_GROUPS:
            raise UnknownChoice(f"The stored choice of blocks, {chosen!r}, is damaged or from a newer jaxshard.")
        return settled

    def _ask_for_more(self, found: Fields) -> None:
        if self.where is not None:
            where.columns_of(self.where, found.known, found.type)

    @functools.cached_property
    def _where_columns(self) -> list[str]:
        return where.columns_of(self.where, list(self.columns), self.columns.__getitem__)

    def select(self, shards: list[ParquetShard], store: IndexStore) -> list[ParquetShard]:
        if not any(shard.sizes.any() for shard in shards):
            return shards
        if self.block_bytes:
            shards = _sliced(shards, self.block_bytes, store)
        if self.auto_bytes:
            shards = _sliced_lazily(shards, self.auto_bytes, self.auto_least, store.for_files())
        return shards if self.where is None else self._filtered(shards, store)

    def _filtered(self, shards: list[ParquetShard], store: IndexStore) -> list[ParquetShard]:
        names = self._where_columns
        tasks = [where.task(shard.handle, shard.blocks, self.where, self.fields_of(shard, names)) for shard in shards]
        indexes = runner.run(tasks, store, f"Filtering {len(tasks):,} Parquet files", remote=_any_remote(shards))
        found = map(where.Passing, (shard.file for shard in shards), indexes)
        return [
            dataclasses.replace(shard, passing=each, sizes=each.counts)
            for shard, each in zip(shards, found, strict=True)
        ]

    def describe(self, catalog: Catalog[ParquetShard], fields: Sequence[str] | None) -> Blocks:
        table = joined([shard.blocks.table for shard in catalog], BLOCK)
        identity: list[str | bytes] = [shard.handle.digest for shard in catalog]
        if (table["slice"] != WHOLE).any():  # What is cached by block, such as token counts, must not serve other cuts.
            identity.append(table["rows"].tobytes())
        identity += [shard.passing.digest for shard in catalog if shard.passing]
        sliced = [shard.index for shard in catalog if shard.blocks.runs is not None]
        notes = slices.notes(sliced, self.block_bytes) if sliced and self.block_bytes else []
        if self.auto_bytes and table["rows"].any():
            notes = [slices.summary_of(table, self.auto_bytes)]
        return self.blocks_with(
            digest(*identity),
            table["bytes"],
            self._costs(catalog, list(self.fields) if fields is None else fields),
            reads_blocks=True,
            remote=_any_remote(catalog),
            notes=notes,
            settings=", ".join(map(repr, sorted(self.types.items()))),
            finer_blocks=None if self.block_bytes or self.auto_bytes else 'block_bytes="4MiB"',
            expansion=self._expansion_of(table),
        )

    def _expansion_of(self, table: np.ndarray) -> float:
        """Returns the expansion of all these blocks. The sizes of slices, and all with `block_bytes`, are decoded."""
        encoded = 0 if self.block_bytes else int(table["bytes"][table["slice"] == WHOLE].sum())
        return 1 + (self.expansion - 1) * encoded / max(int(table["bytes"].sum()), 1)

    def _costs(self, catalog: Catalog[ParquetShard], fields: Sequence[str]) -> Costs:
        as_opened = set(fields) == set(self.fields)
        by_file = [
            shard.costs if as_opened and shard.costs is not None else shard.blocks.costs(shard.footer(), fields)
            for shard in catalog
        ]
        costs = joined(by_file, COSTS)
        return Costs(costs["memory"], costs["read"], costs["requests"])

    def read_block(self, catalog: Catalog[ParquetShard], block: int, fields: Sequence[str]) -> Columns:
        shard, number = catalog.find(block)
        rows = shard.passing.rows(number) if shard.passing else None
        return self._read_as(values.column_of, shard, number, rows, fields, one_unit=self.types)

    def read_arrow(
        self, catalog: Catalog[ParquetShard], block: int, fields: Sequence[str], *, rows: np.ndarray
    ) -> pa.Table:
        shard, number = catalog.find(block)
        rows = shard.passing.rows(number)[rows] if shard.passing else rows
        whole = np.array_equal(rows, np.arange(shard.stored_rows[number]))
        return pa.table(self._read_as(values.arrow_of, shard, number, None if whole else rows, fields, one_unit=fields))

    def _read_as(
        self,
        convert: Convert[T],
        shard: ParquetShard,
        block: int,
        rows: np.ndarray | None,
        fields: Sequence[str],
        one_unit: Collection[str],
    ) -> dict[str, T]:
        footer = shard.footers.with_group(shard.schema.number, int(shard.blocks.table["group"][block]))
        wanted = self.fields_of(shard, fields)
        names = [field.name for field in wanted if field.constant is None]
        stored = shard.blocks.read(footer, block, names, {*one_unit, *(each.name for each in wanted if each.converted)})
        count = int(shard.stored_rows[block])
        if rows is not None:
            stored = {name: array.take(rows) for name, array in stored.items()}
            count = len(rows)
        place = f"{shard.blocks.describe(block)} of {shard.schema.name}"
        return self.converted(convert, wanted, stored, count, place)

    def locate(self, catalog: Catalog[ParquetShard], block: int, row: int) -> Location:
        shard, number = catalog.find(block)
        stored_row = shard.passing.rows(number)[row] if shard.passing else row
        return Location(shard.file.name, int(shard.stored_rows[:number].sum() + stored_row))

    def null_counts(self, catalog: Catalog[ParquetShard], fields: Sequence[str]) -> dict[str, int]:
        """Returns the nulls by the footers' statistics, which know nothing of `where` and `fill_null`."""
        chunks = len(catalog.sizes) * len(fields)
        if self.where is not None or len(catalog.files) > _MOST_FOOTERS or chunks > _MOST_CHUNKS:
            return {}
        counts = {name: 0 for name in fields if name not in self.fillers}
        for shard in (shard for shard in catalog if shard.sizes.any()):
            footer = shard.footer()
            for field in self.fields_of(shard, list(counts)):
                if field.constant is not None:
                    counts[field.name] += 0 if field.constant.is_valid else int(shard.sizes.sum())
                elif (nulls := footer.null_count(field.name)) is not None:
                    counts[field.name] += nulls
                else:
                    del counts[field.name]
        return counts


def _any_remote(shards: Iterable[ParquetShard]) -> bool:
    return any(shard.file.store.remote for shard in shards)


def _sliced(shards: list[ParquetShard], block_bytes: int, store: IndexStore) -> list[ParquetShard]:
    """Cuts the row groups of the files that have rows."""
    with_rows = [shard for shard in shards if shard.sizes.any()]
    tasks = [slices.task(shard.handle, block_bytes) for shard in with_rows]
    indexes = runner.run(tasks, store, f"Finding the pages of {len(tasks):,} Parquet files", remote=_any_remote(shards))
    cut = {shard: shard.cut(index, slices.blocks_of(index)) for shard, index in zip(with_rows, indexes, strict=True)}
    return [cut.get(shard, shard) for shard in shards]


def _sliced_lazily(shards: list[ParquetShard], size: int, least: int | None, store: IndexStore) -> list[ParquetShard]:
    """Cuts the row groups that are large enough, without finding their pages."""
    large = [shard for shard in shards if auto_slices.may_cut(shard.blocks, size, least).any()]
    tasks = [auto_slices.task(shard.handle, size, least) for shard in large]
    title = f"Cutting the row groups of {len(tasks):,} Parquet files"
    remote = _any_remote(large)
    indexes = runner.run(tasks, store, title, remote=remote, threads=REMOTE_THREADS if remote else 1)
    cut = {
        shard: shard.cut(index, auto_slices.blocks_of(index, PageFinder(shard.handle, store)))
        for shard, index in zip(large, indexes, strict=True)
    }
    return [cut.get(shard, shard) for shard in shards]


def _given_blocks(block_bytes: int | str | None) -> int | str | None:
    if block_bytes is None:
        return _ROW_GROUPS
    return None if block_bytes == "auto" else arguments.size("block_bytes", block_bytes)


def _with_details(choice: Choice, in_tables: Mapping[str, LiveFile]) -> tuple[Choice, list[Table]]:
    """Returns the choice without the files of no bytes that Spark and Hive leave, and the tables that it is from."""
    empty = [file.name for file in choice.files if not file.size]
    notes = [f"Skipped files of no bytes: {len(empty):,}, such as {empty[0]}."] if empty else []
    files = [file for file in choice.files if file.size]
    tables = {id(live.table): live.table for live in in_tables.values()}
    numbers = {key: number for number, key in enumerate(tables)}

    def details(file: File) -> list[Any]:
        if live := in_tables.get(file.path):
            return [live.partitions, numbers[id(live.table)]]
        return [partitions_of(file), None]

    return dataclasses.replace(choice, files=files, notes=notes, details=list(map(details, files))), [*tables.values()]


class ParquetSource(FileSource):
    """Parquet files. A record is `{column: value}`: a null is None, and a list of numbers a NumPy array.

    `types`, `where` and `fill_null` apply in that order.

    Args:
      paths: A path, URL, folder, glob or brace range, or a list of them. In a Delta or Iceberg table, only
        the live files are read, and its metadata gives the columns, their types and the partitions' values.
      split: Takes the files whose names or folders say `"train"`, `"validation"` or `"test"`, as on the hub; or
        `"all"`. Without it, files of several splits are refused.
      fields: The columns to read; by default all, with the Hive partitions (`year=2024/`) below the given folder.
        A partition is an integer if its values are distinct integers, so `types={"zip": "string"}` keeps zeros.
      fill_null: By column, the value that stands in for a null, or for the column in a file that lacks it, where it
        may be None. In a list of numbers, a number fills null elements, and a null list becomes empty or, if its size
        is fixed, full. One number stands in for the nulls of all the columns of integers or floats, and their lists.
      where: A pyarrow expression. Only the rows that pass are records; they are found once, and indexed. A file is
        filtered again if it is rewritten, copied or moved, or if its server gives no version.
      block_bytes: By default, the row groups of data over 1 GiB are read in slices where that pays, since those shuffle
        far better in the same memory. None keeps row groups whole. A size such as `"1MiB"` cuts data of any size,
        after finding all its pages, and in the same places in every release. Such a slice grows until it has 6 times
        the bytes of the pages and dictionaries that it shares with the next. Blocks shape the shuffled order.
      raw_files: Reads the files of a Delta, Iceberg, Hudi or Paimon table as plain Parquet, deleted rows included.
      types: By column or partition, the type to read it as: pyarrow's, NumPy's, or a name such as `"float32"`.
        For a list or a tensor it may be the elements'. Floats are rounded; an integer or a time must fit.
      index_dir: Where indexes and remote files' footers are cached; by default the user's cache folder.
      storage_options, network: For object storage, as in `js.open`.

    Example:
      >>> js.ParquetSource("data/clicks", fields=["label", "count"], fill_null={"count": 0})[0]
      {'label': 0, 'count': 0}
    """

    @choices.remakeable
    def __init__(
        self,
        paths: Paths,
        *,
        split: str | None = None,
        fields: Iterable[str] | None = None,
        fill_null: FillNull | None = None,
        where: Any = None,
        block_bytes: int | str | None = "auto",
        raw_files: bool = False,
        types: Mapping[str, Any] | None = None,
        index_dir: PathLike | None = None,
        storage_options: Mapping[str, Any] | None = None,
        **network: Unpack[Network],
    ) -> None:
        if not isinstance(raw_files, bool):
            raise Error(f"raw_files must be True or False, not {raw_files!r}.")
        format = Parquet(**options_of(fields, fill_null, types), where=where, given_blocks=_given_blocks(block_bytes))
        stores = Stores(storage_options, network)
        live = live_listing(listing(paths, stores), raw_files)
        choice, tables = _with_details(choose_files(format, live.listing, split), live.in_tables)
        format = dataclasses.replace(format, root=choice.root, tables=tables)
        super().__init__(open_files(format, choice, IndexStore(index_dir, stores)))
