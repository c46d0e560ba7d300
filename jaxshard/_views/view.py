"""The seam of views. Every source is a tree of `Derived` views, whose leaves are `Stored` records.

An *id* is a record's place in a view, and its *row in block* is its place in its block.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxshard._common.columns import Columns, Spec, check_fields
from jaxshard._common.digest import digest
from jaxshard._common.errors import Error
from jaxshard._common.integers import ranges

if TYPE_CHECKING:
    from jaxshard._indexes.store import IndexStore
    from jaxshard._storage.file import File
    from jaxshard._views.fetch import BlockCache

BLOCK_BYTES = 2 << 20  # The size of blocks where the files have none of their own. It shapes released orders.


@dataclasses.dataclass(frozen=True)
class Location:
    """Where a record is stored."""

    file: str | None
    index: int  # Its place in the file or, where there is none, in the source.
    key: str | None = None  # In a tar.
    source: str | None = None  # Its source's name in a mixture.

    def __str__(self) -> str:
        key = "" if self.key is None else f" (key {self.key!r})"
        file = f" of {self.file}" if self.file else ""
        source = "" if self.source is None else f" in source {self.source!r}"
        return f"record {self.index}{key}{file}{source}"


@dataclasses.dataclass(frozen=True)
class Origin:
    """Describes the files under a view, for the indexes that are built over it and for `jaxshard inspect`."""

    files: Sequence["File"] = ()
    indexes: "IndexStore | None" = None
    notes: Sequence[str] = ()
    cacheable: bool = False  # Whether a later run can tell that the data is the same, so passes may be cached.
    splits: Mapping[str, int] = dataclasses.field(default_factory=dict)  # The files that each has under the paths.
    settings: str = ""  # What shapes the records and is not in the identity. It names the indexes built over them.
    finer_blocks: str | None = None  # The argument that would give smaller blocks, if there is one.
    remote: bool = False  # Whether any file is remote.
    pinned: str | None = None  # Under a manifest: a digest that stands for all the files' versions, wherever they are.

    @property
    def versioned(self) -> bool:
        """Whether `stamps` would tell that a file had changed."""
        return bool(self.pinned) or all(file.version for file in self.files)

    def stamps(self, *, with_places: bool = False) -> list[str]:
        """Returns the files' versions, which go into the name of whatever is made from them."""
        if self.pinned:
            return [self.pinned]
        return [file.place + file.stamp if with_places else file.stamp for file in self.files]


class Packing(NamedTuple):
    """What is known of rows that `js.Packed` has made."""

    token_field: str
    padding: Mapping[str, float]  # By field, what it holds where there is no token.
    tokens_per_row: float  # On average, without the padding.
    has_examples: bool  # Whether its documents have values for each token, such as a loss mask.


class Need(NamedTuple):
    """Some records of a view, each with the epoch in which it is wanted."""

    view: "View"
    ids: np.ndarray
    epochs: np.ndarray
    fields: Sequence[str] | None = None  # The only ones that are wanted of a stored block. Others may come too.
    cache: "BlockCache | None" = None  # Serves it where the caller has no cache, as a pass has none.


class ColumnDecode:
    """A `decode` that can also take whole columns. That is a short cut: where it raises, each row is decoded alone."""

    def __call__(self, row: dict[str, Any]) -> Any:
        raise NotImplementedError

    def columns(self, rows: Columns, arrays: Collection[str] = ()) -> Columns:
        """Decodes all the rows. The fields in `arrays` end up in arrays, so their lists may come as arrays."""
        raise NotImplementedError


class InPlaceDecode:
    """A `decode` that can make a record's arrays in its row of a batch. That is a short cut, which saves a copy."""

    def __call__(self, stored: dict[str, Any], batch: Columns | None = None, row: int = 0) -> Any:
        """Returns the record, whose arrays may be that `row` of the `batch`'s columns."""
        raise NotImplementedError


class View:
    """Records in blocks: the facts about them, and the questions that can be asked without reading them.

    `Derived` forwards every fact by itself. It must say how each question reaches its source, or importing fails.
    """

    label: str  # It names the view in `repr`.
    identity: str  # It tells the data, and neither its place nor the chosen fields.
    bare_identity: str | None = None  # The identity less users' fingerprints, if it has any. Older states hold it.
    block_sizes: np.ndarray
    specs: Mapping[str, Spec | None]  # By field, None where unknown. Empty if the fields are unknown too.
    data_bytes: int | None  # Uncompressed, of all fields, if known. It decides what `shuffle=True` picks.
    expansion: float = 1  # How many times `data_bytes` its blocks take once they are decoded. It decides that too.
    record_bytes: float  # About what one record takes once it is made.
    origin: Origin = Origin()
    redrawn: bool = False  # Whether each epoch has other records. Ids then count on through the epochs.
    # Turns one fetched row into the record. It is for work that is slow, or can fail a record at a time.
    decode: Callable[[dict[str, Any]], Any] | None = None
    # The stored blocks that so many of its own blocks need that a plan should hold them, while memory allows.
    shared_blocks: Mapping["Stored", np.ndarray] = {}
    # Whether making a record costs far more than gathering it, so that none should be made before it is wanted.
    slow_to_make: bool = False
    packing: Packing | None = None

    def with_fields(self, fields: Sequence[str]) -> "View":
        """Returns the same records, at the cost of reading only these fields if the format allows it."""
        return self

    def narrowed(self, fields: Sequence[str]) -> "View":
        """Checks a user's names, and returns `with_fields` of them. Where the fields are not known, all are read."""
        if not self.specs:
            return self
        check_fields(fields, self.specs)
        return self.with_fields(fields)

    def unchanged_from(self) -> "Stored | None":
        """Returns the stored view whose records these are, if no view on the way changes their values."""
        return self if isinstance(self, Stored) else None

    def rebuilt_on(self, stored: "Stored") -> "View":
        """Returns the same view, with another in place of the one that `unchanged_from` gives."""
        return stored

    def need_of(self, ids: np.ndarray, fields: Sequence[str]) -> Need:
        """Says where to fetch only these fields of some records, from the blocks that the view itself uses."""
        return Need(self, ids, np.broadcast_to(np.int64(0), len(ids)), fields)

    def lengths(self, field: str, ids: np.ndarray) -> np.ndarray | None:
        """Returns how many values a field has in each record, or None if only reading them would tell."""
        return None

    def locate(self, record: int) -> Location:
        """Returns where a record is stored."""
        return Location(None, record)

    def uneven_records(self) -> list[int]:
        """Returns a few records that the indexes know to have nulls among their numbers, or unlike shapes."""
        return []

    def stored_specs(self) -> Mapping[str, Spec | None]:
        """Returns `specs` or, over a `map`, those of the numbers that it leaves alone. That may take a read."""
        return self.specs

    def type_name(self, field: str) -> str:
        """Returns a field's type as `jaxshard inspect` shows it."""
        spec = self.specs[field]
        if spec is None:
            return "object"
        return "bytes" if spec.on_host else str(spec)

    def field_settings(self) -> list[str]:
        """Lists the chosen fields and what else shapes their values. The identity omits this; cached passes need it."""
        return [f"{field!r}: {spec}" for field, spec in self.specs.items()]

    def state_data(self, *, bare: bool = False) -> dict[str, Any]:
        """Returns what a state recognises the data by. With `bare`, it is what older states hold."""
        identity = (bare and self.bare_identity) or self.identity
        sizes = self.block_sizes.astype("<i8").tobytes()
        return {"records": self.records, "blocks": len(self.block_sizes), "digest": digest(identity, sizes)}

    @functools.cached_property
    def records(self) -> int:
        return int(self.block_sizes.sum())

    @functools.cached_property
    def block_starts(self) -> np.ndarray:
        return np.cumsum(self.block_sizes) - self.block_sizes

    def blocks_of(self, ids: Any) -> Any:
        return np.searchsorted(self.block_starts, ids, "right") - 1


class Derived(View):
    """A view of another. It says which records its own need, and how they are made; all else forwards to its source.

    A subclass overrides `needs` to renumber the records, overrides `make` or sets `decode` to change their values, and
    sets the facts that it changes. Questions about values reach the source only while those are unchanged.
    """

    def __init__(self, source: View) -> None:
        self.source = source

    def needs(self, ids: np.ndarray, epochs: np.ndarray) -> list[Need]:
        """Returns the records that these are made from. The first need has one for each id, and tells where it lies."""
        return [Need(self.source, ids, epochs)]

    def make(self, ids: np.ndarray, needed: list[Columns]) -> Columns:
        """Makes these records from the rows of each need."""
        return needed[0]

    def blocks_under(self, blocks: np.ndarray) -> list[tuple[View, np.ndarray]]:
        """Returns the blocks of other views that these need: by default, those of their first and last records."""
        if self._keeps_blocks:
            return [(self.source, blocks)]
        firsts = self.block_starts[blocks]
        ids = np.concatenate([firsts, firsts + self.block_sizes[blocks] - 1])
        return [(need.view, need.view.blocks_of(need.ids)) for need in self.needs(ids, np.zeros_like(ids))]

    def home_blocks(self, blocks: np.ndarray) -> tuple[View, np.ndarray]:
        """Returns the block of the first need in which each of these starts. Override it only to be faster."""
        if self._keeps_blocks:
            return self.source, blocks
        home = self._home(self.block_starts[blocks])
        return home.view, home.view.blocks_of(home.ids)

    def over(self, source: View) -> "Derived":
        """Returns the same view of another source, which has the same records with other fields."""
        if source is self.source:
            return self
        view = copy.copy(self)
        view.source = source
        return view

    def _home(self, ids: np.ndarray) -> Need:
        return self.needs(ids, np.zeros(len(ids), np.int64))[0]

    @property
    def _keeps_blocks(self) -> bool:
        """Whether its ids and blocks are the source's."""
        return type(self).needs is Derived.needs and self.block_sizes is self.source.block_sizes

    @property
    def _keeps_values(self) -> bool:
        """Whether each of its records is one of the source's, unchanged."""
        source = self.source
        return type(self).make is Derived.make and self.decode == source.decode and self.specs == source.specs

    @property
    def _changes_nothing(self) -> bool:
        return self._keeps_blocks and self._keeps_values and self.identity == self.source.identity

    @functools.cached_property
    def bare_identity(self) -> str | None:  # type: ignore[override]
        return self.source.bare_identity if self.identity == self.source.identity else None

    def with_fields(self, fields: Sequence[str]) -> View:
        return self.over(self.source.with_fields(fields)) if self._keeps_values else self

    def narrowed(self, fields: Sequence[str]) -> View:
        return self.over(self.source.narrowed(fields)) if self._keeps_values else super().narrowed(fields)

    def unchanged_from(self) -> "Stored | None":
        return self.source.unchanged_from() if self._keeps_values else None

    def rebuilt_on(self, stored: "Stored") -> View:
        return self.over(self.source.rebuilt_on(stored))

    def need_of(self, ids: np.ndarray, fields: Sequence[str]) -> Need:
        return self.source.need_of(self._home(ids).ids, fields) if self._keeps_values else super().need_of(ids, fields)

    def lengths(self, field: str, ids: np.ndarray) -> np.ndarray | None:
        return self.source.lengths(field, self._home(ids).ids) if self._keeps_values else None

    def locate(self, record: int) -> Location:
        home = self._home(np.array([record]))
        return home.view.locate(int(home.ids[0]))

    def uneven_records(self) -> list[int]:
        """Returns the first record that is made from each of the source's, if any is."""
        theirs = self.source.uneven_records()
        if self._keeps_blocks or not theirs:
            return theirs
        view, firsts = self.home_blocks(np.arange(len(self.block_sizes)))
        lasts = np.maximum(firsts, np.append(firsts[1:], len(view.block_sizes)))  # A block may reach the next one's.
        wanted = np.sort(view.blocks_of(theirs))
        blocks = np.flatnonzero(wanted.searchsorted(firsts) < wanted.searchsorted(lasts, "right"))
        ids = ranges(self.block_starts[blocks], self.block_sizes[blocks])
        homes = self._home(ids).ids if len(ids) else ids
        is_uneven = np.isin(homes, theirs)
        return sorted(ids[is_uneven][np.unique(homes[is_uneven], return_index=True)[1]].tolist())

    def stored_specs(self) -> Mapping[str, Spec | None]:
        return self.source.stored_specs() if self._keeps_values else self.specs

    def type_name(self, field: str) -> str:
        is_same = field in self.source.specs and self.specs[field] == self.source.specs[field]
        return self.source.type_name(field) if is_same else super().type_name(field)

    def field_settings(self) -> list[str]:
        return [*([] if self._changes_nothing else super().field_settings()), *self.source.field_settings()]

    def state_data(self, *, bare: bool = False) -> dict[str, Any]:
        return self.source.state_data(bare=bare) if self._changes_nothing else super().state_data(bare=bare)


class _Forwarded:
    """Reads a fact from a view's source. Whatever the view or its class sets takes precedence."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, view: Derived | None, kind: type) -> Any:
        return self if view is None else getattr(view.source, self._name)


for _fact in View.__annotations__.keys() - vars(Derived).keys():
    setattr(Derived, _fact, _Forwarded(_fact))
_unforwarded = vars(View).keys() - vars(Derived).keys() - {"records", "block_starts", "blocks_of"}
assert all(name.startswith("_") for name in _unforwarded), f"Derived must forward {_unforwarded}."


class Costs(NamedTuple):
    """What each block takes, as arrays by block or as one figure for all."""

    memory_bytes: Any = 0
    read_bytes: Any = 0
    requests: Any = 0


class Stored(View):
    """Records as they are stored. They are read in whole blocks, which are held, or else singly."""

    all_open = True  # Whether all its files stay open. If not, even single records are best read a few files at a time.
    compressed = False  # Whether blocks are read whole because their files are compressed.
    is_located = True  # Whether `locate` gives a record's own place, and not that of one that it was made from.

    def __init__(self, block_sizes: np.ndarray, costs: Costs, *, reads_blocks: bool, remote: bool = False) -> None:
        self.block_sizes = block_sizes.astype(np.int64, copy=False)
        self.costs = Costs(*(np.broadcast_to(np.asarray(cost, np.int64), len(block_sizes)) for cost in costs))
        self.reads_blocks = reads_blocks
        self.remote = remote
        self.record_bytes = float(self.costs.memory_bytes.sum() / max(self.records, 1))

    def read_block(self, block: int) -> Columns:
        raise NotImplementedError

    def read_records(self, ids: np.ndarray) -> Columns:
        """Returns copies of any records, in the given order."""
        raise NotImplementedError

    def class_names(self) -> Mapping[str, Sequence[Any]]:
        """Returns, by field, the names that the files give to its classes."""
        return {}

    def early_page(self, name: str, block: int) -> bytes:
        """Returns what was counted of a block while its file was indexed, if anything. See `packed/early.py`."""
        return b""


class Block(NamedTuple):
    """A stored block. All views of the same stored records name it alike, and so share it."""

    stored: Stored
    number: int

    def load(self) -> Columns:
        return self.stored.read_block(self.number)

    @property
    def memory_bytes(self) -> int:
        return int(self.stored.costs.memory_bytes[self.number])


def even_blocks(records: int, size: int) -> np.ndarray:
    """Returns the sizes of blocks of `size` records, with a shorter last one."""
    return np.diff(np.arange(0, records, size), append=records)


def check_fixed(view: View) -> None:
    """Raises if each epoch has other records. Call it before anything that assumes that they stay the same."""
    if view.redrawn:
        raise Error(
            "A weighted source has other records in each epoch, so it cannot be selected from, split, filtered, "
            "joined, windowed, packed or weighted again. Do that first, and call weighted() on the result."
        )
