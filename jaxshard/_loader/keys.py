"""Finds each record's key for `js.Groups`, which every host must know without reading the record.

One pass over the data finds the keys, and caches them as indexes.

Index `groups`, one for each run of blocks.
- Table: as for `lengths`. The summary has its `keys`, and the `counts` and first `examples` of each.
- Page: each record's place in `keys` (u8; 255 for a bad record), under zlib.
"""

import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from jaxshard._common.digest import digest
from jaxshard._common.errors import Error
from jaxshard._common.integers import groups
from jaxshard._indexes.index import Index
from jaxshard._loader import by_record
from jaxshard._loader.lengths import Lengths
from jaxshard._plan.grouped import KEYLESS, PartKeys
from jaxshard._views import passes
from jaxshard._views.fetch import Request
from jaxshard._views.functions import Function
from jaxshard._views.view import View
from jaxshard._views.weighted import Weighted

VERSION = 1
EXAMPLES = 16  # The first records of each key, whose ids are kept so that they can tell its specs.
_REMEDY = "Keys are needed before the loader's transforms run, so make the field in source.map(), or give a function."


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    return value.decode() if isinstance(value, bytes) else value


def as_key(value: Any) -> Any:
    """Returns a value as a key: a number, text, or a tuple of those."""
    key = _plain(value)
    if isinstance(key, list | tuple):
        key = tuple(map(_plain, key))
    if not all(isinstance(each, int | float | str) and each == each for each in _items(key)):
        raise Error(f"a key must be a number, text or a tuple of those, not {value!r:.60}")
    return key


def _items(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def in_order(keys: Any) -> tuple[Any, ...]:
    """Returns the distinct keys in the order that numbers them. Released orders depend on it."""
    distinct = dict.fromkeys(keys)
    check_count(list(distinct))
    return tuple(sorted(distinct, key=lambda key: [(isinstance(each, str), each) for each in _items(key)]))


def check_count(keys: Sequence[Any]) -> None:
    if len(keys) > KEYLESS:
        raise Error(
            f"Groups takes at most {KEYLESS} keys, but there are more, such as {', '.join(map(repr, keys[:4]))}. A "
            "training step compiles once for each shape, so give by= a function that rounds them to a few."
        )


class Teller(Protocol):
    """One way to tell keys."""

    @property
    def view(self) -> View:
        """Returns the records, with only the fields that it needs."""

    @property
    def settings(self) -> tuple[Any, ...] | None:
        """Returns what decides the keys besides the records, or None if that cannot be digested."""

    def __call__(self, request: Request, masking: bool) -> np.ndarray | list[Any]:
        """Returns the records' keys. With `masking`, a bad record has None."""


@dataclasses.dataclass(frozen=True)
class _OfFields:
    source: View
    label: str
    fields: tuple[str, ...] | None  # None is all.

    @functools.cached_property
    def view(self) -> View:
        if self.source.specs:
            self._check(self.source.specs)
        return self.source.narrowed(self.fields) if self.fields else self.source

    def _check(self, known: Mapping[str, Any]) -> None:
        by_record.check_fields(self.fields or (), known, f"{self.label} in Groups", _REMEDY)


class InField(_OfFields):
    """The one field holds the key."""

    @property
    def settings(self) -> tuple[Any, ...]:
        return "field", self.fields

    def _key(self, record: Mapping[str, Any]) -> Any:
        self._check(record)
        (field,) = self.fields or ()
        return as_key(by_record.decoded(field, record[field]))

    def __call__(self, request: Request, masking: bool) -> np.ndarray | list[Any]:
        columns = request.fetch()
        (field,) = self.fields or ()
        column = None if self.view.decode else columns.get(field)
        if column is not None and column.dtype.kind in "biu" and column.ndim == 1:
            return column
        return by_record.of_each_record(self.view, request.ids, columns, self._key, "key", masking)


@dataclasses.dataclass(frozen=True)
class ByFunction(_OfFields):
    """A user's function of the fields gives the key."""

    function: Function
    version: str

    @property
    def settings(self) -> tuple[Any, ...] | None:
        code = self.function.digest if passes.store_of(self.view) else None
        return ("function", self.fields, self.version, code) if code else None

    def _key(self, record: Mapping[str, Any]) -> Any:
        self._check(record)
        return as_key(self.function({field: record[field] for field in self.fields or record}))

    def __call__(self, request: Request, masking: bool) -> list[Any]:
        return by_record.of_each_record(self.view, request.ids, request.fetch(), self._key, "key", masking)


@dataclasses.dataclass(frozen=True)
class ByLength:
    """The key is the length of the record's bucket. No record is read."""

    lengths: Lengths
    limits: tuple[int, ...]

    @property
    def view(self) -> View:
        return self.lengths.view

    @property
    def settings(self) -> tuple[Any, ...]:
        return "length", self.lengths.identity, self.limits

    def __call__(self, request: Request, masking: bool) -> np.ndarray:
        return np.asarray(np.array(self.limits)[self.lengths.buckets(request.ids)])


def _index(teller: Teller, masking: bool, blocks: range) -> Index:
    """The task of the pass. Its pages number the keys that its own records have."""
    numbers: dict[Any, int] = {}
    pieces = []
    for request in passes.requests(teller.view, blocks):
        told = teller(request, masking)
        places: Any = slice(None)
        if isinstance(told, np.ndarray):
            distinct, places = np.unique(told, return_inverse=True)
            told = distinct.tolist()
        numbered = [KEYLESS if key is None else numbers.setdefault(key, len(numbers)) for key in told]
        check_count(list(numbers))
        pieces.append(np.array(numbered, np.uint8)[places])
    found = in_order(numbers)
    renumbering = np.full(KEYLESS + 1, KEYLESS, np.uint8)
    renumbering[[numbers[key] for key in found]] = range(len(found))
    values = renumbering[np.concatenate(pieces)]
    ids = np.arange(len(values)) + passes.ids_of(teller.view, blocks).start
    of_key = [ids[where] for number, where in groups(values) if number != KEYLESS]
    summary = {
        "keys": list(found),
        "counts": list(map(len, of_key)),
        "examples": [each[:EXAMPLES].tolist() for each in of_key],
        "bad": int((values == KEYLESS).sum()),
    }
    return by_record.index_of(values, summary)


class Keys:
    """The keys of one part's records. Making it runs the pass, unless that is cached."""

    def __init__(self, teller: Teller, masking: bool) -> None:
        view = teller.view
        settings = teller.settings
        self._label = view.label
        self._store = passes.store_of(view) if settings else None
        name = passes.name_of(view, VERSION, masking, settings)
        task = functools.partial(_index, teller, masking)
        self._indexes = passes.run(view, f"groups-{name}", task, self._store, "Reading the keys in")
        summaries = [index.summary for index in self._indexes]
        self._keys_by_index = [list(map(as_key, summary["keys"])) for summary in summaries]
        self.found = [key for keys in self._keys_by_index for key in keys]
        self.identity = digest(*(json.dumps([summary["keys"], summary["checksum"]]) for summary in summaries))
        if not self.found:  # Then the fault is not the records'. The same pass without masking names it.
            for index in self._indexes:
                index.discard()
            _index(teller, False, range(1))

    def numbered(self, keys: Sequence[Any], weighted: Weighted | None) -> PartKeys:
        """Returns what the planner needs, given the keys of all parts. `weighted` draws from these records."""
        numbers = {key: number for number, key in enumerate(keys)}
        counts = np.zeros(KEYLESS + 1, np.int64)
        examples: dict[int, list[int]] = {}
        renumbering = np.full((len(self._indexes), KEYLESS + 1), KEYLESS, np.uint8)
        for index, its_keys, table in zip(self._indexes, self._keys_by_index, renumbering, strict=True):
            ours = [numbers[key] for key in its_keys]
            table[: len(ours)] = ours
            counts[[*ours, KEYLESS]] += [*index.summary["counts"], index.summary["bad"]]
            for number, ids in zip(ours, index.summary["examples"], strict=True):
                examples[number] = [*examples.get(number, ()), *ids][:EXAMPLES]
        convert = functools.partial(_renumbered, renumbering)
        by_id = by_record.ByRecord(self._indexes, self._store, convert, f"keys in {self._label}")
        return PartKeys(functools.partial(by_record.look_up, by_id, weighted), counts, examples)


def _renumbered(renumbering: np.ndarray, index: int, page: bytes) -> np.ndarray:
    return np.asarray(renumbering[index][np.frombuffer(page, np.uint8)])
