"""Arrow IPC files and streams, and `js.ArrowSource`."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar, Unpack

import numpy as np
import pyarrow as pa

from jaxshard._common.choices import remakeable
from jaxshard._common.columns import Columns, merge, take
from jaxshard._common.digest import digest
from jaxshard._common.errors import Error, StorageError, blame
from jaxshard._common.integers import groups, ranges
from jaxshard._common.lru import LruCache
from jaxshard._formats.arrow import gather, index
from jaxshard._formats.arrow.gather import Buffers, InPlace, Whole, fetched
from jaxshard._formats.arrow.index import Node
from jaxshard._formats.arrow.layout import BatchCosts, Layout, Spans, bounds, holder
from jaxshard._formats.arrow.saved import choose_saved
from jaxshard._formats.catalog import Catalog
from jaxshard._formats.columnar import json_columns, schema, values
from jaxshard._formats.columnar.fields import FileSchema, partitions_of
from jaxshard._formats.columnar.format import Columnar, ColumnarShard, Convert, FillNull, options_of
from jaxshard._formats.files import FileSource, open_files
from jaxshard._formats.format import Blocks
from jaxshard._indexes.index import Index
from jaxshard._indexes.runner import index_files
from jaxshard._indexes.store import CachedIndex, IndexStore
from jaxshard._storage.file import File, Unreadable
from jaxshard._storage.listing import Paths, listing
from jaxshard._storage.second_try import suspect
from jaxshard._storage.stores import Network, PathLike, Stores
from jaxshard._views.view import Costs

T = TypeVar("T")
_MANIFEST_GROUP = 64  # Files.

_DICTIONARY_BYTES = 256 << 20  # Held of the dictionaries that must be read whole.


@dataclasses.dataclass(frozen=True)
class _Schema:
    """A file's schema, as written and in plain types. Files with equal schemas share one object."""

    written: pa.Schema
    plain: pa.Schema
    columns: dict[str, Node]

    @classmethod
    def of(cls, file: File, message: bytes, dictionary_ids: Sequence[int]) -> "_Schema":
        written = pa.ipc.read_schema(pa.py_buffer(message))
        if any(map(json_columns.has_json, written.types)):  # The index lacks the metadata that tells who wrote it.
            written = json_columns.marked(index.read_schema(file))
        plain = pa.schema([(field.name, schema.stored_type(field)) for field in written])
        return cls(written, plain, dict(zip(written.names, index.columns_of(written, dictionary_ids), strict=True)))


class _Group:
    """Files that were opened together. Rows and blocks count through all of them, so one gather serves them all."""

    def __init__(
        self, files: Sequence[File], indexes: Sequence[CachedIndex], partitions: Sequence[Any], growth: int
    ) -> None:
        tables = []
        distinct: dict[tuple[bytes, tuple[int, ...]], _Schema] = {}
        self.schemas = []
        for file, cached in zip(files, indexes, strict=True):
            found, message = index.parts(cached)
            key = message, tuple(cached.summary["dictionary_ids"])
            if key not in distinct:
                with blame(f"The schema of {file.name}"):
                    distinct[key] = _Schema.of(file, *key)
            tables.append(found)
            self.schemas.append(distinct[key])
        self.layout = Layout(files, tables)
        self.sizes = [self.layout.block_sizes(number, growth) for number in range(len(files))]
        self.first_blocks = bounds(list(map(len, self.sizes)))  # By file.
        self.block_bounds = bounds(np.concatenate(self.sizes))  # By block, its first row.
        # For each file, the first with its schema and its partitions. The rows of all those are read together.
        firsts: dict[object, int] = {}
        keys = zip(map(id, self.schemas), (frozenset(each.items()) for each in partitions), strict=True)
        self.alike = np.array([firsts.setdefault(key, number) for number, key in enumerate(keys)])

    def data_bytes(self) -> np.ndarray:
        """Returns the bytes of each block."""
        layout = self.layout
        return self._by_block(np.diff(layout.sizes_before[layout.buffer_bounds[layout.array_bounds]]))

    def _by_block(self, by_batch: np.ndarray) -> np.ndarray:
        """Shares each batch's figure evenly among its rows."""
        used = self.layout.rows > 0
        before = np.append(0, np.cumsum(by_batch[used]))
        return np.diff(np.interp(self.block_bounds, bounds(self.layout.rows[used]), before)).astype(np.int64)

    def columns(self, file: int, fields: Sequence[str]) -> list[Node]:
        columns = self.schemas[file].columns
        return [columns[name] for name in fields if name in columns]

    def costs(self, fields: Sequence[str]) -> Costs:
        layout = self.layout
        batch_costs = BatchCosts(layout)
        costs = np.zeros((3, len(layout.rows)))
        used = np.flatnonzero(layout.rows)
        for file, places in groups(self.alike[layout.file_of_batch[used]]):
            costs[:, used[places]] = batch_costs.of(used[places], self.columns(file, fields))
        memory, read, buffers = costs
        first_batches = holder(layout.row_bounds, self.block_bounds[:-1])
        is_slice = np.diff(self.block_bounds) < layout.rows[first_batches]  # Then each buffer is a request.
        return Costs(self._by_block(memory), self._by_block(read), np.where(is_slice, buffers[first_batches], 1))

    def _dictionary_buffer(self, held: LruCache[tuple[str, int], bytes], buffer: int) -> bytes:
        file = int(holder(self.layout.file_buffer_bounds, buffer))
        key = self.layout.files[file].path, int(buffer - self.layout.file_buffer_bounds[file])
        suspect(lambda: held.discard(key))
        return held.get(key, lambda _: fetched(self.layout, np.array([buffer]))(buffer))

    def gatherer(self, spans: Spans, columns: Sequence[Node], dictionaries: LruCache[Any, bytes]) -> gather.Gatherer:
        """Returns a gatherer for the spans of one block, or of any local files that are not compressed."""
        layout = self.layout
        file = layout.file_of_batch[spans.batches[0]]
        in_place = InPlace(layout)
        if not layout.compressed[file] and not layout.files[file].store.remote:
            return gather.Gatherer(layout, in_place, in_place)
        buffers: Buffers = in_place
        batches = np.unique(spans.batches)
        if layout.compressed[file] or layout.rows[batches].sum() == spans.counts.sum():  # One round of requests.
            numbers = [node.number for column in columns for node in column.walk()]
            arrays = np.add.outer(layout.array_bounds[batches], np.array(numbers, np.int64)).ravel()
            numbered = map(np.arange, layout.buffer_bounds[arrays], layout.buffer_bounds[arrays + 1])
            buffers = Whole(fetched(layout, np.concatenate([np.empty(0, np.int64), *numbered])))
        return gather.Gatherer(layout, buffers, Whole(functools.partial(self._dictionary_buffer, dictionaries)))


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class ArrowShard(ColumnarShard):
    """An Arrow file. Its details are its partitions, and `schema.number` is its place in its group."""

    group: _Group

    @property
    def digest(self) -> str:
        return str(self.index.summary["digest"])

    @property
    def memory_bytes(self) -> int:
        return 4 * len(self.index.table)  # With its share of the group's layout.

    @property
    def first_row(self) -> int:
        return self.group.layout.first_row(self.schema.number)

    @property
    def reads_blocks(self) -> bool:
        return self.file.store.remote or self.group.layout.compressed[self.schema.number]

    def metadata(self) -> Mapping[bytes, bytes]:
        return index.read_schema(self.file).metadata or {}

    def all_null(self, column: str) -> bool:
        layout = self.group.layout
        number = self.schema.number
        batches = np.arange(*layout.batch_bounds[number : number + 2])
        first_arrays = layout.array_bounds[batches[layout.rows[batches] > 0]]
        arrays = first_arrays + self.group.schemas[number].columns[column].number
        return bool((layout.arrays["nulls"][arrays] == layout.arrays["length"][arrays]).all())


@dataclasses.dataclass(frozen=True)
class Arrow(Columnar[ArrowShard]):
    """The format has the options of `js.ArrowSource`."""

    allow_truncated: bool = False
    growth: int = 1

    label = "ArrowSource"
    plural = "Arrow"
    suffix = re.compile(r"\.(arrows?|feather|ipc)(-\d+-of-\d+)?$", re.IGNORECASE)

    def index(self, file: File) -> Index:
        return index.build(file)

    def open(self, files: Sequence[File], details: Sequence[Any], store: IndexStore) -> list[ArrowShard]:
        indexes = index_files("arrow", self.index, files, store, "Arrow files")
        if self.fields is None:
            return self._shards(files, indexes, details)
        # Under a manifest, each shard that stays open holds its whole group in memory.
        spans = [slice(start, start + _MANIFEST_GROUP) for start in range(0, len(files), _MANIFEST_GROUP)]
        return [shard for span in spans for shard in self._shards(files[span], indexes[span], details[span])]

    def _shards(
        self, files: Sequence[File], indexes: Sequence[CachedIndex], details: Sequence[Any]
    ) -> list[ArrowShard]:
        group = _Group(files, indexes, details, self.growth)
        return [
            ArrowShard(
                file=file,
                sizes=group.sizes[number],
                details=details[number],
                index=indexes[number],
                schema=FileSchema(number, file.name, each.plain, None, each.written, details[number]),
                group=group,
            )
            for number, (file, each) in enumerate(zip(files, group.schemas, strict=True))
        ]

    def settle(self, catalog: Catalog[ArrowShard]) -> Self:
        settled = super().settle(catalog)
        group = catalog[0].group
        for file in np.unique(group.alike).tolist():
            for name, column in group.schemas[file].columns.items():
                if name in settled.fields and not gather.is_readable(column):
                    raise Error(
                        f"The column {name!r} of {catalog.files[file].name} holds {column.type}, and unions and "
                        "run-end encoding are not read. Leave it out with fields=, or write it in a plain type."
                    )
        return settled

    def describe(self, catalog: Catalog[ArrowShard], fields: Sequence[str] | None) -> Blocks:
        """Describes the blocks of shards that are all of one group."""
        group = catalog[0].group
        ours = ranges(group.first_blocks[[shard.schema.number for shard in catalog]], catalog.counts)
        unfinished = [shard.file.name for shard in catalog if not shard.index.summary["ended"]]
        if unfinished and not self.allow_truncated:
            raise Error(
                f"{unfinished[0]} has no end mark, so its writer may not have finished it. "
                "Write or fetch it again, or pass allow_truncated=True to read the rows that it has."
            )
        return self.blocks_with(
            digest(*(shard.digest for shard in catalog)),
            group.data_bytes()[ours],
            Costs(*(cost[ours] for cost in group.costs(list(self.fields) if fields is None else fields))),
            reads_blocks=any(shard.reads_blocks for shard in catalog),
            remote=any(file.store.remote for file in catalog.files),
            notes=[f"{name} has no end mark." for name in unfinished],
            settings=", ".join([*self.field_settings(), *map(repr, sorted(self.types.items()))]),
        )

    def _read_spans(
        self, catalog: Catalog[ArrowShard], convert: Convert[T], shard: ArrowShard, spans: Spans, fields: Sequence[str]
    ) -> dict[str, T]:
        """Reads from a shard, and from those of its group that are like it. An error names the first."""
        group, file = shard.group, shard.schema.number
        place = group.layout.describe(spans)
        dictionaries: LruCache[Any, bytes] = catalog.shared("dictionaries", lambda: LruCache(_DICTIONARY_BYTES, len))
        gatherer = group.gatherer(spans, group.columns(file, fields), dictionaries)
        wanted = self.fields_of(shard, fields)
        stored = {}
        for name in (field.name for field in wanted if field.constant is None):
            with blame(f"The column {name!r} in {place}", StorageError):
                stored[name] = gatherer.array(group.schemas[file].columns[name], spans)
        return self.converted(convert, wanted, stored, int(spans.counts.sum()), place)

    def read_block(self, catalog: Catalog[ArrowShard], block: int, fields: Sequence[str]) -> Columns:
        shard, _ = catalog.find(block)
        rows = shard.first_row + catalog.first_records[block] + np.arange(catalog.sizes[block])
        return self._read_spans(catalog, values.column_of, shard, shard.group.layout.spans_of(rows), fields)

    def read_arrow(
        self, catalog: Catalog[ArrowShard], block: int, fields: Sequence[str], *, rows: np.ndarray
    ) -> pa.Table:
        shard, _ = catalog.find(block)
        rows = shard.first_row + catalog.first_records[block] + rows
        wanted = np.arange(rows.min(), rows.max() + 1) if shard.file.store.remote else np.unique(rows)
        table = pa.table(self._read_spans(catalog, values.arrow_of, shard, shard.group.layout.spans_of(wanted), fields))
        return table if np.array_equal(rows, wanted) else table.take(np.searchsorted(wanted, rows))

    def read(
        self, catalog: Catalog[ArrowShard], blocks: np.ndarray, rows: np.ndarray, fields: Sequence[str]
    ) -> Columns:
        shards, which = catalog.shards_of(blocks)
        # As when a manifest's data has moved from an object store, and only some of its files are compressed.
        if any(shard.reads_blocks for shard in shards):
            return super().read(catalog, blocks, rows, fields)
        rows = np.array([shard.first_row for shard in shards])[which] + catalog.first_records[blocks] + rows
        firsts: dict[object, int] = {}
        alike = [
            firsts.setdefault((each.group, each.group.alike[each.schema.number]), n) for n, each in enumerate(shards)
        ]
        pieces = []
        for first, ours in groups(np.array(alike)[which]):
            distinct, places = np.unique(rows[ours], return_inverse=True)
            spans = shards[first].group.layout.spans_of(distinct)
            read = functools.partial(self._read_spans, catalog, values.column_of, shards[first], fields=fields)
            try:
                pieces.append((ours, take(read(spans), places)))
            except Unreadable:
                raise
            except StorageError:
                _find_damage(read, spans)
                raise
        return merge(pieces, len(rows))


def _find_damage(read: Callable[[Spans], object], spans: Spans) -> None:
    """Raises the error of the first span that has one, by halving."""
    half = len(spans.counts) // 2
    if not half:
        return
    for part in (spans.where(slice(half)), spans.where(slice(half, None))):
        try:
            read(part)
        except StorageError:
            _find_damage(read, part)
            raise


class ArrowSource(FileSource):
    """Arrow IPC files (Feather) and streams, or a folder of Hugging Face's datasets. Values are as from Parquet.

    Local files that are not compressed are read by record, so that any shuffle is cheap. Others are read by block.

    Args:
      paths: A path, URL, folder, glob or brace range, or a list of them. A folder gives its `.arrow`, `.arrows`,
        `.feather` and `.ipc` files or, if `save_to_disk` wrote it, those that it lists, in that order.
      split: A split of such a folder; otherwise, takes the files whose names or folders say so, as on the hub.
        `"all"` takes every split. Without it, files of several splits are refused. One saved `Dataset` is the split
        that its folder is named for, or else the one that was saved.
      fields, fill_null, types: As in `ParquetSource`. Unions and run-end encoding must be left out.
      allow_truncated: Accepts a stream that stops between two record batches, with no end mark.
      index_dir: Where indexes are cached; by default the user's cache folder. It may be a URL.
      storage_options, network: For object storage, as in `js.open`.

    Example:
      >>> import pyarrow.feather
      >>> pyarrow.feather.write_feather(pyarrow.table({"label": [4, None], "text": ["a", "b"]}), "rows.arrow")
      >>> js.ArrowSource("rows.arrow", fill_null={"label": 0})[1]
      {'label': 0, 'text': 'b'}
    """

    @remakeable
    def __init__(
        self,
        paths: Paths,
        *,
        split: str | None = None,
        fields: Iterable[str] | None = None,
        fill_null: FillNull | None = None,
        types: Mapping[str, Any] | None = None,
        allow_truncated: bool = False,
        index_dir: PathLike | None = None,
        storage_options: Mapping[str, Any] | None = None,
        **network: Unpack[Network],
    ) -> None:
        format = Arrow(allow_truncated=bool(allow_truncated), **options_of(fields, fill_null, types))
        stores = Stores(storage_options, network)
        choice = choose_saved(format, listing(paths, stores), split)
        choice = dataclasses.replace(choice, details=list(map(partitions_of, choice.files)))
        format = dataclasses.replace(format, root=choice.root)
        super().__init__(open_files(format, choice, IndexStore(index_dir, stores)))
