"""Reads one field of all the records of a view.

Index `column`, one for each run of blocks.
- Table: the page's bounds and checksum.
- Page: the numbers, or a JSON list of the text.
"""

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxshard._common.columns import exact_column, in_stored_type, objects, types_inside, values_of
from jaxshard._common.errors import Error, unknown
from jaxshard._common.machine import default_threads
from jaxshard._common.threads import parallel
from jaxshard._indexes.index import Index
from jaxshard._indexes.store import CachedIndex
from jaxshard._views import passes
from jaxshard._views.fetch import Request
from jaxshard._views.view import View

_VERSION = 1  # The layout of what is cached.
_MOST_CACHED_BYTES = 64  # For each record. Labels, weights and keys are cached; a second copy of the data is not.


def column(view: View, field: str) -> np.ndarray:
    """Implements `Source.column`. The field is read in a pass, which caches small values."""
    view = view.narrowed([field])
    if not view.records:
        spec = view.specs.get(field)
        return np.empty((0, *spec.shape), spec.dtype) if spec and spec.shape is not None else objects([])
    reader = _Reader(view, field)
    if view.redrawn:  # Its first epoch, as iterating gives it.
        return reader.whole([reader.read(range(len(view.block_sizes)))])
    store = passes.store_of(view)
    name = f"column-{passes.name_of(view, _VERSION, field)}"
    indexes = passes.run(view, name, reader.build if store else reader.hold, store, f"Reading {field!r} in")
    tasks = zip(passes.task_blocks(view), indexes, strict=True)
    return reader.whole(parallel(lambda task: reader.piece(*task), tasks, default_threads()))


def read(request: Request, field: str) -> np.ndarray:
    """Returns the field of some records. If they had to be decoded, it holds objects."""
    view = request.view
    if not view.decode and field in view.specs:
        return request.fetch()[field]
    records = zip(request.ids.tolist(), request.each_record(), strict=True)
    return objects(only([field], record, view, number)[field] for number, record in records)


def only(fields: Sequence[str], record: Any, view: View, number: int) -> dict[str, Any]:
    """Returns these fields of a record, which must have them."""
    if not isinstance(record, Mapping):
        raise Error(f"{fields[0]!r} cannot be taken from {view.locate(number)}, which is no dict but {record!r:.60}.")
    for field in fields:
        if field not in record:
            raise Error(f"In {view.locate(number)}: {unknown('field', field, record)}")
    return {field: record[field] for field in fields}


class _Reader:
    """Reads each task's blocks, and holds the result until it is asked for, since not all can be cached."""

    def __init__(self, view: View, field: str) -> None:
        self._view = view
        self._field = field
        self._held: dict[range, _Piece] = {}

    def read(self, blocks: range) -> "_Piece":
        requests = passes.requests(self._view, blocks)
        return self._joined([_Piece.of(read(request, self._field)) for request in requests])

    def hold(self, blocks: range) -> Index:
        """Runs a task where nothing can be cached."""
        self._held[blocks] = self.read(blocks)
        return Index({})

    def build(self, blocks: range) -> Index:
        """Runs a task where small values are cached."""
        self._held[blocks] = piece = self.read(blocks)
        return _encode(piece)

    def piece(self, blocks: range, index: CachedIndex) -> "_Piece":
        """Returns what a task read: in this process, or in the one that cached it. Failing both, it is read again."""
        if blocks in self._held:
            return self._held.pop(blocks)
        return _decode(index) if index.summary else self.read(blocks)

    def whole(self, pieces: "Sequence[_Piece]") -> np.ndarray:
        """Returns the column. Lists of uneven lengths stay lists, even those of a piece in which they are even."""
        values, were_lists = self._joined(pieces)
        if were_lists:
            return self._in_stored_type(values)
        if _are_lists(values) and exact_column(values[:1].tolist()).dtype.kind != "O":
            return self._stacked(values)
        return values

    def _joined(self, pieces: "Sequence[_Piece]") -> "_Piece":
        """Joins pieces. The result depends neither on their cuts, nor on nulls in records that the view leaves out."""
        if len({(values.dtype, values.shape[1:], were_lists) for values, were_lists in pieces}) == 1:
            values = np.concatenate([piece.values for piece in pieces])
            if values.dtype.kind != "O":
                return _Piece(values, pieces[0].were_lists)
        else:
            values = objects(itertools.chain.from_iterable(piece.rows() for piece in pieces))
        return _Piece(self._stacked(values) if _are_numbers(values) else values)

    def _stacked(self, values: np.ndarray) -> np.ndarray:
        """Makes objects a dense array, if they are numbers of one shape that one type holds."""
        return self._in_stored_type(exact_column(values.tolist()))

    def _in_stored_type(self, values: np.ndarray) -> np.ndarray:
        return in_stored_type(values, self._view.stored_specs().get(self._field))


class _Piece(NamedTuple):
    """The field of consecutive records."""

    values: np.ndarray
    were_lists: bool = False  # Whether Python's lists were made dense, which takes a quarter of the memory.

    @classmethod
    def of(cls, values: np.ndarray) -> "_Piece":
        """Makes lists dense, but only if `rows` can give the very same back."""
        kinds = types_inside(values.tolist()) if _are_lists(values) else set()
        if kinds not in ({int}, {float}, {bool}):
            return cls(values)
        dense = exact_column(values.tolist())
        keeps_types = dense.dtype.kind != "O" and type(dense.item(0)) in kinds
        return cls(dense, were_lists=True) if keeps_types else cls(values)

    def rows(self) -> list[Any]:
        return self.values.tolist() if self.were_lists else values_of(self.values)


def _are_lists(values: np.ndarray) -> bool:
    return values.dtype.kind == "O" and set(map(type, values)) == {list}


def _are_numbers(values: np.ndarray) -> bool:
    return all(issubclass(kind, int | float | np.number | np.bool_ | np.ndarray) for kind in set(map(type, values)))


def _encode(piece: _Piece) -> Index:
    """Returns an index with nothing in it, unless the values are small numbers, text or bytes."""
    values = piece.values
    limit = _MOST_CACHED_BYTES * len(values)
    if values.dtype.kind in "biuf" and values.dtype.type.__module__ == "numpy" and values.nbytes <= limit:
        summary = {"type": values.dtype.str, "shape": values.shape, "lists": piece.were_lists}
        return passes.index_of([values.tobytes()], summary)
    kinds = set(map(type, values)) if values.dtype.kind == "O" else set()
    if kinds not in ({str}, {bytes}) or sum(map(len, values)) > limit:
        return Index({})
    texts = values.tolist() if kinds == {str} else [value.decode("latin-1") for value in values]
    page = json.dumps(texts, ensure_ascii=False, separators=(",", ":")).encode(errors="surrogatepass")
    return passes.index_of([page], {"type": kinds.pop().__name__})


def _decode(index: CachedIndex) -> _Piece:
    kind = index.summary["type"]
    page = passes.pages_of([index]).read(0)
    if kind not in ("str", "bytes"):
        return _Piece(np.frombuffer(page, kind).reshape(index.summary["shape"]), index.summary.get("lists", False))
    texts = json.loads(page.decode(errors="surrogatepass"))
    return _Piece(objects(texts if kind == "str" else (text.encode("latin-1") for text in texts)))
