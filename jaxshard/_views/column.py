"""One field of all the records of a view."""

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxshard._columns import objects, values_of
from jaxshard._errors import Error, unknown
from jaxshard._fetch.request import Request
from jaxshard._fetch.view import View
from jaxshard._indexes.file import Index
from jaxshard._indexes.store import KeptIndex
from jaxshard._threads import default_threads, parallel
from jaxshard._views import pages, passes
from jaxshard._views.numbers import exact_column, in_stored_type

_VERSION = 1  # Of what is kept.
_MOST_KEPT_BYTES = 64  # For each record. Labels, weights and keys are kept; a second copy of the data is not.


def only(fields: Sequence[str], record: Any, view: View, number: int) -> dict[str, Any]:
    """These fields of a record, which must have them."""
    if not isinstance(record, Mapping):
        raise Error(f"{fields[0]!r} cannot be taken from {view.locate(number)}, which is no dict but {record!r:.60}.")
    for field in fields:
        if field not in record:
            raise Error(f"In {view.locate(number)}: {unknown('field', field, record)}")
    return {field: record[field] for field in fields}


def read(request: Request, field: str) -> np.ndarray:
    """The field of some records. If they had to be decoded, it holds objects."""
    view = request.view
    if not view.decode and field in view.forms:
        return request.fetch()[field]
    records = zip(request.ids.tolist(), request.each_record(), strict=True)
    return objects(only([field], record, view, number)[field] for number, record in records)


def column(view: View, field: str) -> np.ndarray:
    view = view.narrowed([field])
    if not view.records:
        form = view.forms.get(field)
        return np.empty((0, *form.shape), form.dtype) if form and form.shape is not None else objects([])
    reader = _Reader(view, field)
    if view.redrawn:  # Its first epoch, as iterating gives it.
        return reader.with_lists_stacked(reader.read(range(len(view.block_sizes))))
    store = passes.store_of(view)
    name = f"column-{passes.name_of(view, _VERSION, field)}"
    indexes = passes.run(view, name, reader.build if store else reader.hold, store, f"Reading {field!r} in")
    runs = zip(passes.runs_of(view), indexes, strict=True)
    pieces = parallel(lambda run: reader.values(*run), runs, default_threads())
    return reader.with_lists_stacked(reader.joined(pieces))


class _Reader:
    """Reads runs of blocks, and remembers each until it is asked for, since not all can be kept."""

    def __init__(self, view: View, field: str) -> None:
        self._view = view
        self._field = field
        self._held: dict[range, np.ndarray] = {}

    def read(self, blocks: range) -> np.ndarray:
        pieces = [read(request, self._field) for request in passes.requests(self._view, blocks)]
        return self.joined(pieces)

    def joined(self, pieces: Sequence[np.ndarray]) -> np.ndarray:
        """The result depends neither on where the pieces were cut, nor on nulls in records that the view leaves out."""
        if len({(piece.dtype, piece.shape[1:]) for piece in pieces}) == 1:
            values = np.concatenate(pieces)
        else:
            values = objects(itertools.chain.from_iterable(map(values_of, pieces)))
        return self._stacked(values) if values.dtype.kind == "O" and _are_numbers(values) else values

    def with_lists_stacked(self, values: np.ndarray) -> np.ndarray:
        """For the whole column. Lists of uneven lengths stay lists, even in a piece in which they are even."""
        if values.dtype.kind != "O" or set(map(type, values)) != {list}:
            return values
        stacked = self._stacked(values) if exact_column(values[:1].tolist()).dtype.kind != "O" else values
        return values if stacked.dtype.kind == "O" else stacked

    def _stacked(self, values: np.ndarray) -> np.ndarray:
        return in_stored_type(exact_column(values.tolist()), self._view.stored_forms().get(self._field))

    def hold(self, blocks: range) -> Index:
        self._held[blocks] = self.read(blocks)
        return Index({})

    def build(self, blocks: range) -> Index:
        self._held[blocks] = values = self.read(blocks)
        return _encode(values)

    def values(self, blocks: range, index: KeptIndex) -> np.ndarray:
        if blocks in self._held:
            return self._held.pop(blocks)
        return _decode(index) if index.summary else self.read(blocks)


def _are_numbers(values: np.ndarray) -> bool:
    return all(issubclass(kind, int | float | np.number | np.bool_ | np.ndarray) for kind in set(map(type, values)))


def _encode(values: np.ndarray) -> Index:
    """An index with nothing in it, unless the values are small numbers, text or bytes."""
    limit = _MOST_KEPT_BYTES * len(values)
    if values.dtype.kind in "biuf" and values.dtype.type.__module__ == "numpy" and values.nbytes <= limit:
        return pages.index_of([values.tobytes()], {"type": values.dtype.str, "shape": values.shape})
    kinds = set(map(type, values)) if values.dtype.kind == "O" else set()
    if kinds not in ({str}, {bytes}) or sum(map(len, values)) > limit:
        return Index({})
    texts = values.tolist() if kinds == {str} else [value.decode("latin-1") for value in values]
    page = json.dumps(texts, ensure_ascii=False, separators=(",", ":")).encode(errors="surrogatepass")
    return pages.index_of([page], {"type": kinds.pop().__name__})


def _decode(index: KeptIndex) -> np.ndarray:
    kind = index.summary["type"]
    page = pages.read(index, 0)
    if kind not in ("str", "bytes"):
        return np.frombuffer(page, kind).reshape(index.summary["shape"])
    texts = json.loads(page.decode(errors="surrogatepass"))
    return objects(texts if kind == "str" else (text.encode("latin-1") for text in texts))
