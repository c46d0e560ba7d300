"""WebDataset tars, and `js.TarSource`. A frame is one member, with its headers."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Self, Unpack

import numpy as np

from jaxshard._common import arguments
from jaxshard._common.choices import choose, remakeable
from jaxshard._common.columns import HOST, KEY, Columns, Spec, objects
from jaxshard._common.digest import digest
from jaxshard._common.errors import Error, unknown
from jaxshard._common.integers import distinct
from jaxshard._common.lru import LruCache
from jaxshard._formats.catalog import Catalog, Entries
from jaxshard._formats.copies import open_once
from jaxshard._formats.files import FileSource
from jaxshard._formats.format import Blocks, not_stored
from jaxshard._formats.framed import Framed, FramedShard, Frames, Slab, with_compression
from jaxshard._formats.tar import index, scan
from jaxshard._formats.tar.index import text
from jaxshard._formats.tar.scan import UNIT
from jaxshard._indexes.index import Index
from jaxshard._indexes.store import IndexStore
from jaxshard._native import byte_strings, reads
from jaxshard._storage.compression import SUFFIX, TAR_SUFFIX, is_compressed
from jaxshard._storage.file import File, Meter
from jaxshard._storage.listing import Paths, listing
from jaxshard._storage.scattered import for_kernel
from jaxshard._storage.stores import Network, PathLike, Stores
from jaxshard._views.view import Costs, Location

# A record's entry has three uint32s for each field: its header's offset in units, its size, and its lead and check, 16
# bits each. A field that the record lacks has `_ABSENT` for the first. After them comes the key, if that is a field.
_ABSENT = 2**32 - 1
_NO_MEMBER = b"\xff" * index.MEMBER.itemsize
_MEMBER = "member"
_NUMBERED = re.compile(r"((?:(?:image|img|frame|page)s?[._-]?)?)([0-9]{1,9})(\..+)")  # As "0.jpg" and "image_1.png".

Choices = dict[str, list[str]]  # For each field of a record, the members' fields that can supply it, best first.


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class TarShard(FramedShard):
    nested: bool = False  # Whether its records are the members of the tars inside it.

    @property
    def digest(self) -> str:
        return digest(self.index.summary["digest"], self.index.summary["samples"])

    def incomplete_patterns(self, choices: Choices) -> Iterator[tuple[int, list[str], np.ndarray]]:
        """Yields each pattern that lacks some fields: its number, those fields, and its records in each block."""
        summary = self.index.summary
        for number, pattern in enumerate(summary["patterns"]):
            has = {summary["fields"][field] for field in pattern}
            if absent := [name for name, options in choices.items() if has.isdisjoint(options)]:
                tallies = np.frombuffer(self.index.table, index.TALLY, offset=self.table.nbytes)
                ours = tallies[tallies["pattern"] == number]
                yield number, absent, np.bincount(ours["block"], ours["records"], len(self.table)).astype(np.int64)

    def members(self, block: int, choices: Choices, page: bytes | None = None) -> tuple[np.ndarray, bytes]:
        """Returns the three numbers for each of a block's records and fields, and its keys with NULs between them."""
        records, count, *_ = self.table[block].item()
        page = page or self.pages.read(block)
        fields = self.index.summary["fields"]
        found = np.frombuffer(page, index.MEMBER, count)
        of_record, of_field = found["record"], found["field"]
        places = np.zeros((len(choices), records), np.intp)  # In the page, counting from 1.
        for theirs, options in zip(places, choices.values(), strict=True):
            for option in reversed(options):
                if option in fields:
                    [ours] = (of_field == fields.index(option)).nonzero()
                    theirs.put(of_record[ours], ours + 1)
        numbers = np.frombuffer(_NO_MEMBER + page[: found.nbytes], "<u4").reshape(-1, 4)
        return numbers.take(places.T, 0)[:, :, 1:], page[found.nbytes :]  # A member's last twelve bytes.

    def bytes_of(self, fields: Collection[str]) -> int:
        """Returns the bytes that the members with these fields take."""
        summary = self.index.summary
        return sum(
            size for field, size in zip(summary["fields"], summary["field_bytes"], strict=True) if field in fields
        )


def _choices(names: Sequence[str] | None, known: Sequence[str]) -> Choices:
    if names is None:
        return {field: [field] for field in known if field != KEY}
    choices = {}
    for name in (name for name in names if name != KEY):
        first = name.split(";")[0]
        options = name.lower().split(";")
        if known and not set(options) & set(known):
            raise Error(unknown("field", name, known))
        if first in choices:
            raise Error(f"fields names {first!r} twice.")
        choices[first] = options
    return choices


def _keys(padded: np.ndarray) -> np.ndarray:
    """Returns a column of the keys in these rows, each of which ends with at least one NUL."""
    letters = np.ascontiguousarray(padded).view(np.uint8)
    kept = np.ones(letters.shape, bool)  # Each key, and one NUL.
    np.not_equal(letters[:, :-1], 0, out=kept[:, 1:])
    return objects(text(letters[kept].tobytes()).split("\0"), len(letters))


def _read_at_once(catalog: Catalog[TarShard], blocks: np.ndarray, members: np.ndarray) -> np.ndarray | None:
    """Reads and checks members in one call of the kernel. Returns None where the plain way must do it."""
    numbers = catalog.shard_of[blocks]
    if catalog.files[numbers[0]].store.remote:
        return None
    files = for_kernel([shard.plain for shard in catalog.shards(distinct(numbers).tolist())])
    if not files or not (found := reads.members(files, numbers, members, scan.CHECK)):
        return None
    values, size, requests = found
    Meter.count(size, requests)
    return values


@dataclasses.dataclass(frozen=True)
class Tar(Framed[TarShard]):
    """The format has the options of `js.TarSource`, and the choice of members that `settle` makes from `fields`."""

    keys: bool
    missing: str
    nested: bool | None  # None until the files have told.
    allow_truncated: bool = False
    max_unpacked: int | None = None
    fields: Sequence[str] | None = not_stored()
    choices: Choices = dataclasses.field(default_factory=dict)
    growth: int = 1

    label = "TarSource"
    plural = "tars"
    suffix = re.compile(rf"(\.tar({SUFFIX})?|{TAR_SUFFIX})$", re.IGNORECASE)
    fields_are_files = True
    block_row = index.BLOCK
    shard_type = TarShard
    slab_bytes = 2 << 20
    seek_bytes = index.SEEK_BYTES

    def specs(self, catalog: Catalog[TarShard]) -> Mapping[str, Spec | None]:
        return dict.fromkeys([*self.choices, KEY] if self.keys else self.choices, HOST)

    def index(self, file: File) -> Index:
        return index.build(file, bool(self.nested), self.growth)

    def is_compressed(self, file: File) -> bool:
        return is_compressed(head := file.read(0, UNIT)) and not scan.is_tar(head)

    def open(self, files: Sequence[File], details: Sequence[Any], store: IndexStore) -> list[TarShard]:
        name = self.grown("nested-tar" if self.nested else "tar")
        shards = self.shards_of(files, details, name, store, "tars", index.first_units)
        if self.nested is None and choose("nested_tars", None, lambda: _hold_tars(shards, self.fields)):
            return dataclasses.replace(self, nested=True).open(files, details, store)
        return [dataclasses.replace(shard, nested=True) for shard in shards] if self.nested else shards

    def settle(self, catalog: Catalog[TarShard]) -> Self:
        known = dict.fromkeys(field for shard in catalog for field in shard.index.summary["fields"])
        choices = _choices(self.fields, list(known))
        if self.missing == "error":
            _refuse_incomplete(catalog, choices, _series(choices) if self.fields is None else [])
        return dataclasses.replace(self, choices=choices, nested=catalog[0].nested)

    def select(self, shards: list[TarShard], store: IndexStore) -> list[TarShard]:
        if self.missing != "skip":
            return shards
        return [dataclasses.replace(shard, sizes=shard.sizes - _incomplete(shard, self.choices)) for shard in shards]

    def describe(self, catalog: Catalog[TarShard], fields: Sequence[str] | None) -> Blocks:
        identity = []
        incomplete = 0
        skipped: collections.Counter[str] = collections.Counter()
        for shard in catalog:
            identity.append(shard.index.summary["digest"])
            skipped.update(shard.index.summary["skipped"])
            for pattern, _, records in shard.incomplete_patterns(self.choices):
                identity += [pattern] if self.missing == "skip" else []
                incomplete += int(records.sum())
        blocks = self.blocks_with(catalog, digest(*identity))
        notes = list(blocks.notes)
        if incomplete and self.missing == "skip":
            skipped["records that lack a field"] = incomplete
        elif incomplete:
            notes.append(f"{incomplete:,} records lack a field, which is None in them.")
        alarming = blocks.alarming or bool(skipped.keys() - {"folders"})
        costs = self._costs(catalog, blocks, self.choices if fields is None else fields)
        return dataclasses.replace(blocks, costs=costs, skipped=skipped, notes=notes, alarming=alarming)

    def _costs(self, catalog: Catalog[TarShard], blocks: Blocks, fields: Iterable[str]) -> Costs:
        read = {option for name in fields for option in self.choices.get(name, ())}
        chosen = [shard.bytes_of(read) for shard in catalog]
        shard_bytes = np.bincount(catalog.shard_of, blocks.data_bytes, len(chosen))
        read_bytes = blocks.data_bytes * (chosen / np.maximum(shard_bytes, 1))[catalog.shard_of]
        at_once = np.array([read.issuperset(shard.index.summary["fields"]) for shard in catalog])[catalog.shard_of]
        if blocks.remote:  # Small gaps are read through.
            bridged = blocks.data_bytes - read_bytes <= catalog[0].plain.store.gap * catalog.sizes
            read_bytes = np.where(bridged, np.maximum(blocks.data_bytes, read_bytes), read_bytes)
            at_once |= bridged
        return with_compression(catalog, Costs(read_bytes, read_bytes, np.where(at_once, 1, catalog.sizes)))

    def _selected(self, members: np.ndarray) -> np.ndarray:
        """Returns the places of a block's records among all that it holds."""
        if self.missing == "skip":
            return np.flatnonzero((members[:, :, 0] != _ABSENT).all(1))
        return np.arange(len(members))

    def _entries(self, shard: TarShard, block: int, page: bytes) -> Entries:
        members, keys = shard.members(block, self.choices, page)
        entries = members.reshape(len(members), 3 * len(self.choices))
        if self.keys:
            # With room to spare, since a page that is wider than all before it makes the catalog drop those.
            padded = np.array(keys.split(b"\0"), f"S{shard.index.summary['longest_key'] // 8 * 8 + 8}")
            entries = np.hstack([entries, padded.view(np.uint32).reshape(len(members), -1)])
        return Entries(0, entries[self._selected(members)] if self.missing == "skip" else entries)

    def read(self, catalog: Catalog[TarShard], blocks: np.ndarray, rows: np.ndarray, fields: Sequence[str]) -> Columns:
        entries = catalog.look_up(blocks, rows, self._entries).values
        chosen = {name: 3 * place for place, name in enumerate(self.choices) if name in fields}
        columns = {}
        if chosen:
            members = np.concatenate([entries[:, first : first + 3] for first in chosen.values()])
            records = (np.concatenate([each] * len(chosen)) for each in (blocks, rows))
            values = self._values(catalog, members, *records)
            columns = dict(zip(chosen, values.reshape(len(chosen), -1), strict=True))
        if KEY in fields:
            columns[KEY] = _keys(entries[:, 3 * len(self.choices) :])
        return columns

    def _values(
        self, catalog: Catalog[TarShard], members: np.ndarray, blocks: np.ndarray, rows: np.ndarray
    ) -> np.ndarray:
        """Returns each member's data, or None for one that is absent. `blocks` and `rows` give its record."""
        if not (present := members[:, 0] != _ABSENT).all():
            values = np.full(len(members), None, object)
            if present.any():
                values[present] = self._values(catalog, members[present], blocks[present], rows[present])
            return values
        if (at_once := _read_at_once(catalog, blocks, members)) is not None:
            return at_once
        members = members.astype(np.int64)
        leads = (members[:, 2] >> 16) * UNIT
        frames = Frames(blocks, rows, members[:, 0] * UNIT - leads, leads + scan.extent(members[:, 1]), members)
        return self.read_frames(catalog, frames, [_MEMBER], gaps=True)[_MEMBER]

    def parse(self, catalog: Catalog[TarShard], slab: Slab, fields: Sequence[str]) -> Columns:
        _, sizes, marks = slab.frames.entries.T
        headers = slab.starts + (marks >> 16) * UNIT
        if (wrong := scan.checks(slab.data, headers) != marks & 0xFFFF).any():
            raise slab.frames.mismatch(np.flatnonzero(wrong)[headers[wrong].argmin()])
        return {_MEMBER: byte_strings.cut(slab.data, headers + UNIT, sizes)}

    def locate(self, catalog: Catalog[TarShard], block: int, row: int) -> Location:
        shard, number = catalog.find(block)

        def places_and_keys(_: int) -> tuple[np.ndarray, list[bytes]]:
            members, keys = shard.members(number, self.choices)
            return self._selected(members), keys.split(b"\0")

        recent: LruCache[int, tuple[np.ndarray, list[bytes]]] = catalog.shared("located", lambda: LruCache(8))
        places, keys = recent.get(block, places_and_keys)
        place = int(places[row])
        return Location(shard.file.name, int(shard.table["records"][:number].sum()) + place, text(keys[place]))

    def null_counts(self, catalog: Catalog[TarShard], fields: Sequence[str]) -> dict[str, int]:
        nulls: collections.Counter[str] = collections.Counter()
        for shard in () if self.missing == "skip" else catalog:
            for _, absent, records in shard.incomplete_patterns(self.choices):
                nulls.update(dict.fromkeys(absent, int(records.sum())))
        return {field: nulls[field] for field in fields}

    def field_settings(self) -> list[str]:
        return [repr(self.choices)]


def _is_tar(field: str) -> bool:
    return field.rpartition(".")[2] == "tar"


def _hold_tars(shards: Sequence[TarShard], fields: Sequence[str] | None) -> bool:
    """Tells whether each shard is mostly tars that are in no record with other members, and are not asked for."""
    if any(_is_tar(option) for name in fields or () for option in name.lower().split(";")):
        return False

    def holds_tars(shard: TarShard) -> bool:
        known = shard.index.summary["fields"]
        tars = list(filter(_is_tar, known))
        patterns = ({_is_tar(known[field]) for field in pattern} for pattern in shard.index.summary["patterns"])
        return 2 * shard.bytes_of(tars) > shard.bytes_of(known) and all(len(kinds) == 1 for kinds in patterns)

    filled = [shard for shard in shards if len(shard.sizes)]
    return bool(filled) and all(map(holds_tars, filled))


def _series(fields: Iterable[str]) -> list[list[str]]:
    """Returns each list of fields that are numbered from 0 or 1, in order. Records differ in how many they have."""
    found = collections.defaultdict(list)
    for match in filter(None, map(_NUMBERED.fullmatch, fields)):
        found[match[1], match[3]].append((int(match[2]), match[0]))
    return [[field for _, field in sorted(numbered)] for numbered in found.values() if min(numbered)[0] <= 1]


def _lacking(absent: Sequence[str], series: Sequence[list[str]]) -> list[str]:
    """Returns the absent fields, but for those past the end of a record's series. A gap would shift the rest."""
    past = {field for fields in series for field in itertools.takewhile(set(absent).__contains__, reversed(fields))}
    return [field for field in absent if field not in past]


def _incomplete(shard: TarShard, choices: Choices, series: Sequence[list[str]] = ()) -> Any:
    """Returns how many records of each block lack a field, or 0 if none does."""
    return sum(records for _, absent, records in shard.incomplete_patterns(choices) if _lacking(absent, series))


def _refuse_incomplete(catalog: Catalog[TarShard], choices: Choices, series: Sequence[list[str]]) -> None:
    counts = [(shard, _incomplete(shard, choices, series)) for shard in catalog]
    counts = [(shard, by_block) for shard, by_block in counts if isinstance(by_block, np.ndarray)]
    if not counts:
        return
    shard, by_block = counts[0]
    members, keys = shard.members(int(np.flatnonzero(by_block)[0]), choices)
    lacking = (_lacking(list(itertools.compress(choices, each)), series) for each in members[:, :, 0] == _ABSENT)
    row, field = next((row, fields[0]) for row, fields in enumerate(lacking) if fields)
    key = text(keys.split(b"\0")[row])
    raise Error(
        f"{sum(each.sum() for _, each in counts):,} of {catalog.sizes.sum():,} records lack a field. The first is "
        f"{key!r} in {shard.file.name}, which has no {field!r}. Pass missing='skip' to leave them out, "
        "missing='none' to give the field as None, or fields= to choose others ('jpg;png' takes either)."
    )


class TarSource(FileSource):
    """WebDataset tars. A record is `{field: bytes}`, from the members that share a key. Each tar is indexed once.

    ustar, GNU and PAX archives work, and links are followed within the archive. Sparse members and multi-volume
    archives are refused. Folders, devices, hidden files, `__meta__` and names with no extension are skipped.

    Args:
      paths: A path, URL, folder, glob or brace range, or a list of them.
      split: Takes the files whose names or folders say `"train"`, `"validation"` or `"test"`, as on the hub; or
        `"all"`. Without it, files of several splits are refused.
      fields: The fields to read; by default all. `"jpg;png"` takes the first present, under the first name.
      keys: Adds each record's key as `"__key__"`.
      index_dir: Where indexes are cached; by default the user's cache folder. It may be a URL.
      missing: What becomes of a record that lacks a field: an `"error"`, `"skip"` it, or give the field as `"none"`.
        Without `fields`, it is no error to have fewer of `0.jpg`, `1.jpg` and so on than others; the rest are None.
      allow_truncated: Accepts the whole records of a shard that is cut short.
      max_unpacked: The most that a compressed shard may unpack to; by default 200 times its size, or 1 GiB if more.
      nested: Whether to read the members of the tars inside each tar, as ImageNet ships; by default, where the shards
        hold little but tars. A key then starts with its tar's name, and the outer tar's other members are skipped.
        The inner tars must not be compressed, and tars inside those stay bytes. `fields=["tar"]` implies False.
      storage_options, network: For object storage, as in `js.open`.

    Attributes:
      skipped: Counts, by reason, the members and records that were left out.

    Example:
      >>> js.TarSource("data/train-*.tar", fields=["cls"], keys=True)[1]
      {'cls': b'1', '__key__': '1'}
    """

    @remakeable
    def __init__(
        self,
        paths: Paths,
        *,
        split: str | None = None,
        fields: Iterable[str] | None = None,
        keys: bool = False,
        index_dir: PathLike | None = None,
        missing: Literal["error", "skip", "none"] = "error",
        allow_truncated: bool = False,
        max_unpacked: int | str | None = None,
        nested: bool | None = None,
        storage_options: Mapping[str, Any] | None = None,
        **network: Unpack[Network],
    ) -> None:
        names = arguments.fields(fields)
        format = Tar(
            fields=names,
            keys=bool(keys) or KEY in (names or ()),
            missing=arguments.choice("missing", missing, ("error", "skip", "none")),
            nested=None if nested is None else bool(nested),
            allow_truncated=bool(allow_truncated),
            max_unpacked=None if max_unpacked is None else arguments.size("max_unpacked", max_unpacked),
        )
        stores = Stores(storage_options, network)
        super().__init__(open_once(format, listing(paths, stores), split, IndexStore(index_dir, stores)))
