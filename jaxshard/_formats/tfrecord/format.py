"""TFRecord files as records of bytes, or of `tf.train.Example`s whose features are fields; `js.TfRecordSource`."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, Unpack

import google_crc32c
import numpy as np
import pyarrow as pa

from jaxshard._common import arguments
from jaxshard._common.choices import remakeable
from jaxshard._common.columns import HOST, Columns, Spec, check_fields
from jaxshard._common.digest import digest
from jaxshard._formats.array_record import taken_from
from jaxshard._formats.catalog import Catalog, Entries
from jaxshard._formats.columnar import schema, values
from jaxshard._formats.copies import open_once
from jaxshard._formats.files import FileSource, by_field
from jaxshard._formats.format import Blocks, not_stored, stored_as
from jaxshard._formats.framed import Framed, FramedShard, Frames, Slab
from jaxshard._formats.tfrecord import examples, index
from jaxshard._formats.tfrecord.examples import Field, field_of
from jaxshard._indexes.index import Index
from jaxshard._indexes.store import IndexStore
from jaxshard._native import byte_strings, library
from jaxshard._native import examples as native
from jaxshard._storage.compression import SUFFIX
from jaxshard._storage.file import File
from jaxshard._storage.listing import Paths, listing
from jaxshard._storage.stores import Network, PathLike, Stores
from jaxshard._views.view import Location

_RESTART = 0x641F6454  # The four bytes that take a CRC-32C's state from 0 to where it starts.
_SHARD = r"-\d+-of-\d+"
_ROW_OBJECT = 120  # An array or a list, and the pointer to it.


class Records:
    """One or more frames end to end, which are checked and parsed in one call each rather than one a record.

    Between two records lie 16 bytes: the first one's checksum and the second one's length. The index has both, so those
    bytes of `data` are free to be written over. `sizes` are those of the records.
    """

    def __init__(self, data: bytes | memoryview, sizes: np.ndarray) -> None:
        self._data = data
        self._sizes = sizes
        self._stops = np.cumsum(sizes + index.OVERHEAD) - 4
        self.in_kernel = None if library.why_not() else native.Records(data, self._stops - sizes, sizes)

    def __len__(self) -> int:
        return len(self._sizes)

    def values(self) -> np.ndarray:
        return byte_strings.cut(self._data, self._stops - self._sizes, self._sizes)

    def joined(self, between: bytes | np.ndarray) -> memoryview:
        """Returns the records with 16 bytes between each two: the same for all, or a row for each."""
        self._data = memoryview(bytearray(self._data) if memoryview(self._data).readonly else self._data)
        gaps = np.ndarray(len(self._data) - index.OVERHEAD + 1, f"V{index.OVERHEAD}", self._data, strides=[1])
        gaps[self._stops[:-1]] = np.frombuffer(between, gaps.dtype)
        return self._data[index.HEAD : -4]

    def first_wrong(self, checksums: np.ndarray) -> int | None:
        """Returns the first record that does not have its checksum.

        A CRC that is fed its own state comes to 0, and zeros leave it there. So if every record is right, the bytes
        after each can bring the state back to the start, and the CRC of all is that of the last.
        """
        if self.in_kernel and self.in_kernel.surely_have(checksums):
            return None
        plain = index.unmasked(checksums)
        between = np.zeros((len(self) - 1, 4), "<u4")
        between[:, 0] = ~plain[:-1]
        between[:, 3] = _RESTART
        if google_crc32c.value(self.joined(between)) == plain[-1]:
            return None
        return int(np.flatnonzero(index.checksums(self.values().tolist()) != checksums)[0])


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class TfRecordShard(FramedShard):
    """A TFRecord file. Its details, if any, are the first record that a split of TFDS takes, and their count."""

    skips: np.ndarray | None = None  # By block, the records before those.

    @property
    def digest(self) -> str:
        return str(self.index.summary["digest"])

    @property
    def page_sizes(self) -> np.ndarray:
        return np.asarray(self.table["records"] * index.RECORD.itemsize)

    @functools.cached_property
    def _starts(self) -> np.ndarray:
        return np.asarray(np.cumsum(self.table["bytes"], dtype=np.int64) - self.table["bytes"])

    def entries(self, block: int, page: bytes) -> Entries:
        """Returns each record's offset in its block, its size and its checksum."""
        records = np.frombuffer(page, "<u4").reshape(-1, 2)
        extents = records[:, 0] + index.OVERHEAD
        entries = np.empty((len(records), 3), np.uint32)
        entries[:, 0] = extents.cumsum() - extents
        entries[:, 1], entries[:, 2] = records.T
        skip = 0 if self.skips is None else self.skips[block]
        return Entries(int(self._starts[block]), entries[skip:][: self.sizes[block]])

    def selected(self) -> Self:
        counts = self.sizes.astype(np.int64)
        first, taken = taken_from(self.file, int(counts.sum()), self.details)
        before = np.cumsum(counts) - counts
        skips = np.clip(first - before, 0, counts)
        return dataclasses.replace(self, skips=skips, sizes=np.clip(first + taken - before, 0, counts) - skips)


@dataclasses.dataclass(frozen=True)
class RawTfRecord(Framed[TfRecordShard]):
    """The format gives each record's bytes, as TFDS needs them."""

    max_unpacked: int | None = None
    allow_truncated: bool = False
    growth: int = 1

    label = "TfRecordSource"
    plural = "TFRecords"
    suffix = re.compile(
        rf"\.(tfr|tfrecs?|tf_?records?|records?)({_SHARD}|-\d+|{SUFFIX})*$|^[^.]*{_SHARD}({SUFFIX})?$", re.IGNORECASE
    )
    index_name = "tfrecord"
    block_row = index.BLOCK
    shard_type = TfRecordShard
    row_overhead = 32

    @property
    def slab_bytes(self) -> int:  # type: ignore[override]
        """Each slab costs the kernel a fixed time under the GIL, whereas protobuf holds it for a whole slab."""
        return 16 << 20 if self._suits_kernel and not library.why_not() else 1 << 20

    @property
    def _suits_kernel(self) -> bool:
        return True

    def specs(self, catalog: Catalog[TfRecordShard]) -> Mapping[str, Spec | None]:
        return {"record": HOST}

    def index(self, file: File) -> Index:
        return index.build(file, surveyed=False, growth=self.growth)

    def is_compressed(self, file: File) -> bool:
        return index.is_packed(file)

    def select(self, shards: list[TfRecordShard], store: IndexStore) -> list[TfRecordShard]:
        return [shard.selected() if shard.details else shard for shard in shards]

    def describe(self, catalog: Catalog[TfRecordShard], fields: Sequence[str] | None) -> Blocks:
        table = catalog.table()
        taken = [number for shard in catalog for number in shard.details or ()]
        identity = digest(*(shard.digest for shard in catalog), *taken)
        return self.blocks_with(catalog, identity, table["bytes"] * catalog.sizes // table["records"])

    def frames(self, catalog: Catalog[TfRecordShard], blocks: np.ndarray, rows: np.ndarray) -> Frames:
        starts, entries = catalog.look_up(blocks, rows, TfRecordShard.entries)
        offsets, sizes = entries[:, :2].astype(np.int64).T
        return Frames(blocks, rows, starts + offsets, sizes + index.OVERHEAD, entries[:, 2])

    def _checked(self, slab: Slab) -> Records:
        records = Records(slab.data, slab.frames.sizes - index.OVERHEAD)
        if (wrong := records.first_wrong(slab.frames.entries)) is not None:
            raise slab.frames.mismatch(wrong)
        return records

    def parse(self, catalog: Catalog[TfRecordShard], slab: Slab, fields: Sequence[str]) -> Columns:
        return {"record": self._checked(slab).values()}

    def locate(self, catalog: Catalog[TfRecordShard], block: int, row: int) -> Location:
        shard, _ = catalog.find(block)
        first = shard.details[0] if shard.details else 0
        return Location(shard.file.name, int(first + catalog.first_records[block] + row))


def _fields_to_json(fields: Sequence[Field]) -> list[Any]:
    return [[each.name, each.part, each.kind, each.length, each.absent, each.memory] for each in fields]


def _fields_from_json(stored: list[Any]) -> list[Field]:
    return [Field(*each) for each in stored]


@dataclasses.dataclass(frozen=True)
class TfRecord(RawTfRecord):
    """The format has the options of `js.TfRecordSource`, and the fields and fillers that `settle` makes of them."""

    chosen: Sequence[str] | None = not_stored()
    fill_null: Mapping[str, Any] = not_stored()
    fields: Sequence[Field] = stored_as(_fields_to_json, _fields_from_json)
    fillers: Mapping[str, pa.Scalar] = stored_as(schema.of_scalars, schema.scalars)

    index_name = "examples"

    @property
    def _suits_kernel(self) -> bool:
        return all(field.part == "context" for field in self.fields)

    @functools.cached_property
    def _by_name(self) -> dict[str, Field]:
        fillers = self.fillers
        return {each.name: each.filled(fillers[each.name]) if each.name in fillers else each for each in self.fields}

    def specs(self, catalog: Catalog[TfRecordShard]) -> Mapping[str, Spec | None]:
        return {field.name: values.spec_of(field.type) for field in self.fields}

    def index(self, file: File) -> Index:
        return index.build(file, surveyed=True, growth=self.growth)

    def settle(self, catalog: Catalog[TfRecordShard]) -> Self:
        """Settles the fields, and their fillers by the rules of Parquet's `fill_null`."""
        surveys = [(shard.file.name, shard.index.summary["features"]) for shard in catalog]
        for file, survey in surveys:  # An older index has not been checked.
            for name in itertools.chain.from_iterable(survey.values()):
                examples.check_name(name, file)
        # Sorted, since the order within a record is arbitrary.
        known = sorted({name for _, survey in surveys for part in survey.values() for name in part})
        if records := int(catalog.sizes.sum()):
            check_fields([*(self.chosen or ()), *self.fill_null], dict.fromkeys(known))
        fields = {name: field_of(name, surveys, records) for name in self.chosen or known}
        fill_null = {name: value for name, value in self.fill_null.items() if name in fields and value is not None}
        fillers = {name: values.filler(name, fields[name].type, value) for name, value in fill_null.items()}
        return dataclasses.replace(self, fields=list(fields.values()), fill_null=fill_null, fillers=fillers)

    def describe(self, catalog: Catalog[TfRecordShard], fields: Sequence[str] | None) -> Blocks:
        blocks = super().describe(catalog, fields)
        chosen = [field for field in self.fields if fields is None or field.name in fields]
        share = sum(field.memory for field in chosen) / max(blocks.data_bytes.sum(), 1)
        per_row = sum(_ROW_OBJECT for field in chosen if field.length is None or field.part != "context")
        notes = [
            f"{field.absent:,} records lack the feature {field.name!r}, which is None in them."
            for field in self.fields
            if field.absent and field.name not in self.fillers
        ]
        return dataclasses.replace(
            blocks,
            costs=blocks.costs._replace(memory_bytes=blocks.data_bytes * share + per_row * catalog.sizes),
            type_names={field.name: str(field.type) for field in self.fields},
            notes=[*blocks.notes, *notes],
            settings=repr(sorted(self.fill_null.items())) if self.fill_null else "",
        )

    def parse(self, catalog: Catalog[TfRecordShard], slab: Slab, fields: Sequence[str]) -> Columns:
        records = self._checked(slab)
        chosen = [self._by_name[name] for name in fields]
        if records.in_kernel and (columns := examples.columns_by_kernel(records.in_kernel, chosen)) is not None:
            return columns
        if all(shard.index.summary["regular"] for shard in slab.shards):
            whole: bytes | memoryview = records.joined(examples.BOUNDARY)
        else:
            whole = examples.BOUNDARY.join([examples.regular(record) or b"" for record in records.values()])
        parts = examples.parts_of(whole, {field.part for field in chosen})
        return {field.name: field.column(parts[field.part], len(records)) for field in chosen}


class TfRecordSource(FileSource):
    """TFRecord shards of `tf.train.Example`, read without TensorFlow. Each is indexed once, and every read is checked.

    A record is `{feature: value}`. A feature gives a number or `bytes` if it has exactly one value in every record of
    the source that has it. Otherwise it gives, in all records, an array of numbers or a list of `bytes`. It is None in
    a record that lacks it. In a `SequenceExample`, a feature list gives such a value for each step: as one array
    with the steps first, if every step has the same count of numbers, and otherwise as a list.

    - A folder gives its files that end in `.tfrecord`, `.tfrecords`, `.tfrec`, `.tfr` or `.record`, perhaps before a
      shard's number or `.gz`, and those named like `train-00000-of-01024`. An empty file has no records.
    - A feature that holds integers in one record and floats in another is refused, unless `fields` leaves it out.
    - Examples are parsed without the GIL. Feature lists and unusual encodings go through protobuf, which holds it.

    Args:
      paths: A path, URL, folder, glob or brace range, or a list of them.
      split: Takes the files whose names or folders say `"train"`, `"validation"` or `"test"`, as on the hub; or
        `"all"`. Without it, files of several splits are refused.
      fields: The features to give; by default all, sorted by name. A record is still read whole.
      fill_null: By feature, the value for a record that lacks it.
      index_dir: Where indexes are cached; by default the user's cache folder. It may be a URL.
      allow_truncated: Accepts the whole records of a shard that is cut short.
      max_unpacked: The most that a compressed shard may unpack to; by default 200 times its size, or 1 GiB if more.
      storage_options, network: For object storage, as in `js.open`.

    Example:
      >>> js.TfRecordSource("data/examples", split="train", fields=["label", "tokens"])[2]
      {'label': 2, 'tokens': array([2, 2, 2])}
    """

    @remakeable
    def __init__(
        self,
        paths: Paths,
        *,
        split: str | None = None,
        fields: Iterable[str] | None = None,
        fill_null: Mapping[str, Any] | None = None,
        index_dir: PathLike | None = None,
        allow_truncated: bool = False,
        max_unpacked: int | str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        **network: Unpack[Network],
    ) -> None:
        format = TfRecord(
            max_unpacked=None if max_unpacked is None else arguments.size("max_unpacked", max_unpacked),
            allow_truncated=bool(allow_truncated),
            chosen=arguments.fields(fields),
            fill_null=by_field("fill_null", fill_null),
        )
        stores = Stores(storage_options, network)
        super().__init__(open_once(format, listing(paths, stores), split, IndexStore(index_dir, stores)))
