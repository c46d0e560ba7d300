"""JSON Lines and arrays, and `js.JsonlSource`. A frame is a record, with the spaces and any comma after it."""

import dataclasses
import functools
import json
import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, Unpack

import numpy as np
import xxhash

from jaxshard._common import arguments
from jaxshard._common.choices import choose, remakeable
from jaxshard._common.columns import Columns, Spec
from jaxshard._common.digest import digest
from jaxshard._common.errors import Error
from jaxshard._common.lru import LruCache
from jaxshard._formats.catalog import Catalog
from jaxshard._formats.copies import open_once
from jaxshard._formats.files import FileSource
from jaxshard._formats.format import Blocks, Mismatch, not_stored, stored_as
from jaxshard._formats.framed import Framed, FramedShard, Frames, Slab
from jaxshard._formats.jsonl import arrays, counting, doubts, index, shapes
from jaxshard._formats.jsonl.decode import LINE, Decode
from jaxshard._formats.jsonl.fields import (
    Filler,
    Kinds,
    choose_kinds,
    merged,
    settle_filler,
    spec_of,
    type_name,
)
from jaxshard._indexes.index import Index
from jaxshard._indexes.runner import index_files
from jaxshard._indexes.store import IndexStore
from jaxshard._native import byte_strings
from jaxshard._storage import compression
from jaxshard._storage.file import File
from jaxshard._storage.listing import Paths, listing
from jaxshard._storage.stores import Network, PathLike, Stores
from jaxshard._views.view import Location

_PACKED = rf"({compression.SUFFIX})?$"
_SIDECAR = r"(.*[_.-])?(infos?|dict|features|state|stats|sizes|index|meta|metadata|manifest|config)\.json$"
SURE_SUFFIX = re.compile(rf"\.(jsonl|jsonlines|ndjson){_PACKED}", re.IGNORECASE)  # `.json` may be anything.
_JSON = re.compile(rf"\.json{_PACKED}", re.IGNORECASE)
_SUFFIX = re.compile(rf"{SURE_SUFFIX.pattern}|^(?!{_SIDECAR}).*\.json{_PACKED}", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class LineLocation(Location):
    line: int = 0  # From 1, and with blank lines, as editors count.

    def __str__(self) -> str:
        return super().__str__().replace(f"record {self.index}", f"line {self.line}", 1)


@dataclasses.dataclass(frozen=True)
class ElementLocation(Location):
    line: int = 0  # The one that it starts in.

    def __str__(self) -> str:
        return super().__str__().replace(f"record {self.index}", f"record {self.index} (line {self.line})", 1)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class JsonlShard(FramedShard):
    @property
    def digest(self) -> str:
        return digest(self.index.table)

    @functools.cached_property
    def pages(self) -> Any:
        if self.plain.store.compressed:
            return index.FoundPages(self.plain, self.table, doubts.is_array(self))
        return super().pages


def _fillers_to_json(fillers: Mapping[str, Filler]) -> dict[str, Any]:
    return {field: [json.dumps(fill.value), fill.depth] for field, fill in fillers.items()}


def _fillers_from_json(stored: Mapping[str, Any]) -> dict[str, Filler]:
    return {field: Filler(json.loads(value), depth) for field, (value, depth) in stored.items()}


@dataclasses.dataclass(frozen=True)
class Jsonl(Framed[JsonlShard]):
    """The format has the options of `js.JsonlSource`. Stored rows are lines or elements, which `decoder` parses."""

    fields: Sequence[str] | None
    max_unpacked: int | None = None
    cut_line: str | None = None  # Whether a line that a cut has spoilt is "dropped" or "kept". None refuses its file.
    fill_null: Mapping[str, Any] | float = not_stored()
    suffix: re.Pattern[str] = not_stored(_SUFFIX)
    given: str = not_stored("")  # The paths, for messages.
    passed_over: Sequence[File] = not_stored(())  # The .json files that are taken for descriptions of the data.
    counts_too: counting.Counting | None = not_stored()  # Only while the files are indexed.
    # `settle` finds the rest.
    kinds: Kinds = dataclasses.field(default_factory=dict)  # Of the chosen fields.
    fillers: Mapping[str, Filler] = stored_as(_fillers_to_json, _fillers_from_json)
    uneven: Mapping[str, Sequence[Sequence[int]]] = dataclasses.field(default_factory=dict)  # See `uneven_records`.
    growth: int = 1

    label = "JsonlSource"
    plural = "JSON Lines"
    index_name = "jsonl"
    block_row = index.BLOCK
    shard_type = JsonlShard
    slab_bytes = 1 << 21
    row_overhead = 41
    finds_pages = True

    @property
    def allow_truncated(self) -> bool | None:  # type: ignore[override]
        return True if self.cut_line else None

    def specs(self, catalog: Catalog[JsonlShard]) -> Mapping[str, Spec | None]:
        return {field: spec_of(kinds) for field, kinds in self.kinds.items()}

    def is_compressed(self, file: File) -> bool:
        return compression.is_compressed(file.read(0, 8))

    def open(self, files: Sequence[File], details: Sequence[Any], store: IndexStore) -> list[JsonlShard]:
        indexing = dataclasses.replace(self, counts_too=counting.Counting.of(files, store))
        return Framed.open(indexing, files, details, store)

    def index(self, file: File) -> Index:
        if self.counts_too is None:
            return index.build(file, self.growth)
        with self.counts_too.watching(file) as watch:
            return index.build(file, self.growth, watch)

    def early_page(self, catalog: Catalog[JsonlShard], name: str, block: int) -> bytes:
        return b"" if self.fillers else counting.page_of(catalog, name, block)

    def settle(self, catalog: Catalog[JsonlShard]) -> Self:
        if not self.cut_line:
            doubts.refuse_cut(catalog)
        doubts.refuse_passed_over(self.passed_over, catalog)
        summaries = self._summaries(catalog)
        by_file = [summary["kinds"] for summary in summaries]
        doubts.refuse_single_objects(catalog, by_file, self.fields, SURE_SUFFIX)
        fill_null = self.fill_null
        optional = fill_null if isinstance(fill_null, Mapping) else ()
        kinds = choose_kinds(self.fields, merged(by_file), optional=optional, place=self.given)
        if not isinstance(fill_null, Mapping):
            fill_null = {field: fill_null for field in kinds if spec_of(kinds[field]).dtype.kind in "if"}
        fillers = {}
        for field, value in fill_null.items():
            if field in kinds and value is not None:
                fillers[field], kinds[field] = settle_filler(field, value, kinds[field])
        files = [(summary["kinds"], summary.get("firsts", {})) for summary in summaries]
        uneven = {}
        for field, ours in kinds.items():
            if not (spec := spec_of(ours)).on_host:  # A null list is filled with one that may have another length.
                with_nulls = field not in fillers or spec.shape is None
                if places := shapes.uneven_records(field, files, with_nulls=with_nulls):
                    uneven[field] = places
        return dataclasses.replace(self, kinds=kinds, fillers=fillers, uneven=uneven)

    def _summaries(self, catalog: Catalog[JsonlShard]) -> list[Mapping[str, Any]]:
        """An index of 0.2.0 may have the kinds of only some lines. It stays, and a small one beside it has them all."""
        partial = [shard for shard in catalog if shard.index.summary["sampled"] < shard.sizes.sum()]
        surveys = index_files("jsonl-kinds", self._summary, [shard.file for shard in partial], catalog.store)
        whole = dict(zip(partial, surveys, strict=True))
        return [whole.get(shard, shard.index).summary for shard in catalog]

    def _summary(self, file: File) -> Index:
        return Index(self._blamed_index(file).summary)

    def select(self, shards: list[JsonlShard], store: IndexStore) -> list[JsonlShard]:
        return list(map(_without_cut_line, shards)) if self.cut_line == "dropped" else shards

    def describe(self, catalog: Catalog[JsonlShard], fields: Sequence[str] | None) -> Blocks:
        return self.blocks_with(
            catalog,
            digest("jsonl", catalog.table()["checksum"].tobytes()),
            type_names={field: type_name(kinds) for field, kinds in self.kinds.items()},
            notes=[doubts.cut_of(shard) for shard in catalog if shard.index.summary["cut"]],
            settings=repr(sorted(self.fillers.items())) if self.fillers else "",
        )

    def read_block(self, catalog: Catalog[JsonlShard], block: int, fields: Sequence[str]) -> Columns:
        """Reads a whole block, and holds it against its checksum."""
        shard, number = catalog.find(block)
        entry = shard.table[number]
        start = int(entry["start"])
        data = shard.plain.read(start, int(entry["bytes"]), keep=True)
        if xxhash.xxh3_64_intdigest(data) != int(entry["checksum"]):
            raise Mismatch(block, 0, start)
        page = shard.pages.read(number, data) if shard.plain.store.compressed else shard.pages.read(number)
        rows = np.arange(catalog.sizes[block])
        bounds = np.frombuffer(page, "<u4", len(rows) + 1).astype(np.int64)
        frames = Frames(np.full_like(rows, block), rows, start + bounds[:-1], np.diff(bounds), rows)
        return self.parse(catalog, Slab(frames, data, bounds[:-1], [shard]), fields)

    def parse(self, catalog: Catalog[JsonlShard], slab: Slab, fields: Sequence[str]) -> Columns:
        frames = slab.frames
        lines = byte_strings.cut(slab.data, slab.starts, frames.sizes)
        # An index that was built on a copy may not fit, and a record that it cut wrongly must not be masked.
        is_doubtful = np.frombuffer(slab.data, np.uint8)[slab.starts + frames.sizes - 1] != ord("\n")
        if any(map(doubts.is_array, slab.shards)):
            shards, which = catalog.shards_of(frames.blocks)
            in_array = np.array(list(map(doubts.is_array, shards)))[which]
            ends = np.array([shard.table[-1]["start"] + shard.table[-1]["bytes"] for shard in shards])[which]
            are_last = (frames.offsets + frames.sizes == ends).tolist()
            for frame in np.flatnonzero(in_array).tolist():
                if (element := arrays.element(lines[frame], is_last=are_last[frame])) is None:
                    raise frames.mismatch(frame)
                lines[frame] = element
            is_doubtful &= ~in_array
        for frame in np.flatnonzero(is_doubtful).tolist():
            is_last = frames.offsets[frame] + frames.sizes[frame] == catalog.find(frames.blocks[frame])[0].plain.size
            if not is_last and not lines[frame].rstrip(b" \t\r").endswith(b"\n"):
                raise frames.mismatch(frame)
        return {LINE: lines}

    def locate(self, catalog: Catalog[JsonlShard], block: int, row: int) -> Location:
        shard, number = catalog.find(block)
        recent: LruCache[int, bytes] = catalog.shared("located", lambda: LruCache(8))
        page = recent.get(block, lambda _: shard.pages.read(number))
        is_array = doubts.is_array(shard)
        line = index.line_of(shard.table[number], np.frombuffer(page, "<u4"), row, is_array=is_array)
        location = ElementLocation if is_array else LineLocation
        return location(shard.file.name, int(catalog.first_records[block] + row), line=line)

    def uneven_records(self, catalog: Catalog[JsonlShard], fields: Sequence[str]) -> list[int]:
        """Returns the ids of the records in `uneven`, which has by field each one's file and its number there."""
        places = [place for field in fields for place in self.uneven.get(field, ())]
        if not places:
            return []
        starts = np.append(0, np.cumsum(catalog.sizes))[catalog.first_blocks]
        return [int(starts[file]) + record for file, record in places]

    def decoder(self, fields: Sequence[str]) -> Decode:
        """Unless some fields were chosen, a record keeps all its keys, even those that a manifest of 0.2.0 lacks."""
        only = self.fields is not None or set(fields) != set(self.kinds)
        return Decode({field: self.kinds.get(field, []) for field in fields}, self.fillers, only=only)

    def field_settings(self) -> list[str]:
        return ["every key" if self.fields is None else "chosen keys"]


def _without_cut_line(shard: JsonlShard) -> JsonlShard:
    if not shard.index.summary["cut"] or doubts.is_array(shard):  # An array's index has only its whole records.
        return shard
    return dataclasses.replace(shard, sizes=np.append(shard.sizes[:-1], shard.sizes[-1] - 1))


class JsonlSource(FileSource):
    """JSON Lines, or files that are one JSON array, plain or compressed. A record is a line's object, or an element.

    Each file is indexed once, and all its records tell the fields and their types. A field that a record lacks is None.
    A broken line is a bad record, which `on_error="mask"` masks out.

    - A folder gives its `.jsonl`, `.ndjson` and `.jsonlines` files or, if it has none, its `.json` files, without
      descriptions such as `dataset_info.json`. A `.json` file that is one object is one record among others like it.
    - Blank lines, CRLF, a BOM and a comma after an array's last element are accepted. Only a line feed ends a line.
    - `NaN`, `Infinity`, half of a surrogate pair, vast integers and a repeated key are read as Python reads them.
    - `Pad` and `Packed` stop at a list that mixes Booleans and numbers.
    - Indexing is several times slower if a file has over 256 keys, or a key with a quote, a backslash or a control
      character.

    Args:
      paths: A path, URL, folder, glob or brace range, or a list of them.
      split: Takes the files whose names or folders say `"train"`, `"validation"` or `"test"`, as on the hub; or
        `"all"`. Without it, files of several splits are refused.
      fields: The keys to read; by default all.
      fill_null: By field, the value for a null, or for a record that lacks the key. It must have the field's
        type, or settles it if there are only nulls. One number fills all the fields of numbers, and their lists.
      index_dir: Where indexes are cached; by default the user's cache folder. It may be a URL.
      allow_truncated: Accepts the whole records of a file that is cut short.
      max_unpacked: The most that a compressed file may unpack to; by default 200 times its size, or 1 GiB if more.
      storage_options, network: For object storage, as in `js.open`.

    Attributes:
      skipped: Counts, by reason, the files that were left out.

    Example:
      >>> _ = open("notes.jsonl", "w").write('{"text": "a", "stars": 5}\\n{"text": "b"}\\n')
      >>> list(js.JsonlSource("notes.jsonl"))
      [{'text': 'a', 'stars': 5}, {'text': 'b', 'stars': None}]
    """

    @remakeable
    def __init__(
        self,
        paths: Paths,
        *,
        split: str | None = None,
        fields: Iterable[str] | None = None,
        fill_null: Mapping[str, Any] | float | None = None,
        index_dir: PathLike | None = None,
        allow_truncated: bool = False,
        max_unpacked: int | str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        **network: Unpack[Network],
    ) -> None:
        if isinstance(fill_null, bool) or not isinstance(fill_null, Mapping | numbers.Real | None):
            raise Error(f"fill_null must be one number, or a dict with fields for its keys, not {fill_null!r}.")
        limit = None if max_unpacked is None else arguments.size("max_unpacked", max_unpacked)
        names = arguments.fields(fields)
        stores = Stores(storage_options, network)
        found = listing(paths, stores)
        in_folders = [file for file, in_folder in found.named if in_folder]
        suffix = SURE_SUFFIX if any(SURE_SUFFIX.search(file.base_name) for file in in_folders) else _SUFFIX
        named = {file.path for file, in_folder in found.named if not in_folder}
        unread = [file for file in in_folders if not suffix.search(file.base_name) and file.path not in named]
        format = Jsonl(
            fields=names,
            max_unpacked=limit,
            cut_line=choose("cut_line", None, lambda: "dropped") if allow_truncated else None,
            fill_null={} if fill_null is None else fill_null,
            suffix=suffix,
            given=found.given,
            passed_over=[file for file in unread if _JSON.search(file.base_name)],
        )
        super().__init__(open_once(format, found, split, IndexStore(index_dir, stores)))
