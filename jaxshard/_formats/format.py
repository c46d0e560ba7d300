"""The seam of formats: a frozen value that indexes a file and parses its bytes."""

import collections
import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, Protocol, Self, runtime_checkable

import numpy as np

from jaxshard._common.columns import Columns, Spec, merge, take
from jaxshard._common.errors import Error
from jaxshard._common.integers import groups
from jaxshard._formats.catalog import Catalog, S
from jaxshard._indexes.index import Index
from jaxshard._indexes.store import IndexStore
from jaxshard._storage.file import File
from jaxshard._views.view import Costs, Location


@dataclasses.dataclass(frozen=True)
class Blocks:
    """A format's description of a catalog's blocks. A manifest stores it, so that no file has to be opened."""

    identity: str  # Tells the data, and neither its place nor the chosen fields. States store it.
    specs: Mapping[str, Spec | None]  # Of all the fields.
    data_bytes: np.ndarray  # By block, uncompressed and with all fields.
    costs: Costs  # By block, of the fields that were asked about.
    reads_blocks: bool  # Whether whole blocks must be read, rather than single records.
    remote: bool
    type_names: Mapping[str, str] = dataclasses.field(default_factory=dict)  # For `jaxshard inspect`.
    skipped: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)  # By reason.
    notes: Sequence[str] = ()
    alarming: bool = False  # Whether what was skipped or noted is logged as a warning.
    settings: str = ""  # As in `Origin`.
    finer_blocks: str | None = None  # As in `Origin`.
    compressed: bool = False  # As in `Stored`.
    expansion: float = 1  # As in `View`.


class Mismatch(Exception):
    """A record's bytes are not those that were indexed. They are fetched once more, and then the index is dropped."""

    def __init__(self, block: int, row: int, offset: int) -> None:
        super().__init__(block, row, offset)


def not_stored(default: Any = None) -> Any:
    """Declares a format's field that only opening the files directly needs, so that a manifest leaves it out."""
    return dataclasses.field(default=default, metadata={"stored": None})


def stored_as(encode: Callable[[Any], Any], decode: Callable[[Any], Any], default: Any = None) -> Any:
    """Declares a format's field that a manifest stores in another form, since it is neither JSON nor bytes."""
    return dataclasses.field(default=default, metadata={"stored": (encode, decode)})


class FileFormat(Generic[S]):
    """A kind of file. Each subclass is a frozen dataclass of options, and a manifest stores its fields by their names.

    Opening runs `open`, `settle`, `select` and `describe`. Through a manifest, the format is settled and described
    already, and `open` and `select` run on a few files at a time, when they are first read.
    """

    label: str  # The source's name in `repr`, which Grain's checkpoints store.
    plural: str  # As in "files that are not tars".
    suffix: re.Pattern[str]  # Finds the names of its files.
    # A format that cuts its own blocks, of `BLOCK_BYTES`, has this as a field. It multiplies their size in vast data.
    growth: int
    is_folder = False  # Whether its one shard is a folder, whose files are the records.
    fields_are_files = False  # Whether each field holds a file's bytes, and is named by its extension.

    def index(self, file: File) -> Index:
        """Finds what reading a file will need. The result is cached, and an executor may run this."""
        raise NotImplementedError

    def open(self, files: Sequence[File], details: Sequence[Any], store: IndexStore) -> list[S]:
        """Returns each file's shard, from its cached index or a new one. `details` are as in `Shard`."""
        raise NotImplementedError

    def settle(self, catalog: Catalog[S]) -> Self:
        """Returns the format with what all the files together decide, such as the fields and their types."""
        return self

    def select(self, shards: list[S], store: IndexStore) -> list[S]:
        """Returns the shards with only the records, and in the blocks, that the settled options ask for."""
        return shards

    def describe(self, catalog: Catalog[S], fields: Sequence[str] | None) -> Blocks:
        """Describes the blocks, with the costs of reading these fields, or all."""
        raise NotImplementedError

    def read(self, catalog: Catalog[S], blocks: np.ndarray, rows: np.ndarray, fields: Sequence[str]) -> Columns:
        """Returns copies of any records, in the given order. A format defines this, `read_block`, or both."""
        by_block = groups(blocks)
        pieces = [(ours, take(self.read_block(catalog, block, fields), rows[ours])) for block, ours in by_block]
        return merge(pieces, len(rows))

    def read_block(self, catalog: Catalog[S], block: int, fields: Sequence[str]) -> Columns:
        """Returns all the records of one block."""
        rows = np.arange(catalog.sizes[block])
        return self.read(catalog, np.full_like(rows, block), rows, fields)

    def locate(self, catalog: Catalog[S], block: int, row: int) -> Location:
        """Returns a record's place in its file."""
        return Location(catalog.files[catalog.shard_of[block]].name, int(catalog.first_records[block] + row))

    # The rest is optional.

    def decoder(self, fields: Sequence[str]) -> Callable[[dict[str, Any]], Any] | None:
        """Returns what turns a row of `read` into a record, where that is slow or can fail a record at a time."""
        return None

    def field_settings(self) -> list[str]:
        """Returns the options that shape values, other than the fields' names and types. They name cached passes."""
        return []

    def lengths(self, catalog: Catalog[S], blocks: np.ndarray, rows: np.ndarray, field: str) -> np.ndarray | None:
        """Returns how many values a field has in each of these records, if the indexes tell."""
        return None

    def null_counts(self, catalog: Catalog[S], fields: Sequence[str]) -> dict[str, int]:
        """Returns the nulls of those fields for which the indexes tell them exactly, and quickly."""
        return {}

    def uneven_records(self, catalog: Catalog[S], fields: Sequence[str]) -> list[int]:
        """Returns a few records that the indexes know to have nulls among these fields' numbers, or unlike shapes."""
        return []

    def media_fields(self, catalog: Catalog[S]) -> dict[str, str | None]:
        """Returns, for fields whose names do not tell, whether they hold "images", "sounds" or other files."""
        return {}

    def class_names(self, catalog: Catalog[S]) -> Mapping[str, Sequence[Any]]:
        """Returns, by field, the names that the files give to its classes."""
        return {}

    def early_page(self, catalog: Catalog[S], name: str, block: int) -> bytes:
        """Returns what was counted of a block in the pass that indexed it, if anything."""
        return b""

    def for_manifest(self, catalog: Catalog[S]) -> Self:
        """Returns the format with what only a manifest needs, if that is too costly for `settle`."""
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out cached properties."""
        return {field.name: getattr(self, field.name) for field in _fields(self)}


@runtime_checkable
class ArrowFormat(Protocol):
    """A format that can also give its records as Arrow tables, in which `js.write` keeps their types."""

    @property
    def fillers(self) -> Mapping[str, Any]:
        """`fill_null`, as Arrow's scalars."""

    @property
    def declared(self) -> Any:
        """The schema of the fields, as far as the files agree on it."""

    def read_arrow(self, catalog: Catalog[Any], block: int, fields: Sequence[str], *, rows: np.ndarray) -> Any:
        """Returns some records of a block, with the values that `read` gives, in each field's one type."""


def _fields(format: Any) -> tuple[dataclasses.Field[Any], ...]:
    return dataclasses.fields(format)


def _converters(format: Any, way: int) -> dict[str, Callable[[Any], Any]]:
    pairs = {field.name: field.metadata.get("stored", (lambda value: value,) * 2) for field in _fields(format)}
    return {name: pair[way] for name, pair in pairs.items() if pair}


def to_stored(format: FileFormat[Any]) -> dict[str, Any]:
    """Returns the format's fields as a manifest stores them."""
    values = {name: (getattr(format, name), encode) for name, encode in _converters(format, 0).items()}
    return {name: None if value is None else encode(value) for name, (value, encode) in values.items()}


def from_stored(kind: type[FileFormat[Any]], stored: Mapping[str, Any]) -> FileFormat[Any]:
    """Undoes `to_stored`. A field that was added after the manifest was prepared has its default."""
    decoders = _converters(kind, 1)
    if newer := stored.keys() - decoders.keys():
        raise Error(f"Its files have the option {min(newer)!r}, from a newer jaxshard. Upgrade jaxshard to read them.")
    return kind(**{name: None if value is None else decoders[name](value) for name, value in stored.items()})
