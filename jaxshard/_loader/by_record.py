"""Keeps a number for each record in the pages of a cached pass, and looks it up. Lengths and keys are kept so."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxshard._common.columns import Columns, records_of
from jaxshard._common.errors import Error, StorageError, is_io, unknown
from jaxshard._common.integers import groups
from jaxshard._common.lru import LruCache
from jaxshard._common.threads import Stopped, parallel
from jaxshard._indexes.index import Index
from jaxshard._indexes.store import CachedIndex, IndexStore, Pages
from jaxshard._loader.collate import as_fields
from jaxshard._transforms import pixels
from jaxshard._views import passes
from jaxshard._views.view import View
from jaxshard._views.weighted import Weighted, drawn_from

_PAGE_RECORDS = 1 << 14
_PAGE = np.dtype([("records", "<u4"), ("size", "<u4"), ("checksum", "<u4")])
_HELD_BYTES = 64 << 20  # For the latest pages, at one byte a record.


class NoSuchField(Error):
    """A field that the source lacks. It is a mistake in the arguments, so it is never masked as a bad record."""


def check_fields(fields: Sequence[str], known: Any, where: str, remedy: str) -> None:
    for field in fields:
        if field not in known:
            raise NoSuchField(f"{unknown(f'field of {where}:', field, known)} {remedy}")


def decoded(field: str, value: Any) -> Any:
    """Returns a value, decoded if it is a tar's member whose name tells how."""
    codec = pixels.codec(field) if isinstance(value, bytes) else None
    return codec(value) if codec else value


def of_each_record(
    view: View, ids: np.ndarray, columns: Columns, tell: Callable[[Mapping[str, Any]], Any], what: str, masking: bool
) -> list[Any]:
    """Returns what `tell` makes of each fetched record. With `masking`, that is None for a bad one."""
    found: list[Any] = []
    for number, stored in zip(ids.tolist(), records_of(columns, len(ids)), strict=True):
        try:
            found.append(tell(as_fields(view.decode(stored) if view.decode else stored)))
        except (NoSuchField, Stopped):
            raise
        except Exception as error:
            if is_io(error) or not masking:
                reason = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
                message = f"Cannot tell the {what} of {view.locate(number)}: {reason.rstrip('.')}."
                raise (StorageError if is_io(error) else Error)(message) from error
            found.append(None)
    return found


def index_of(values: np.ndarray, summary: dict[str, Any]) -> Index:
    """Returns the index that keeps these values, one for each record of a task."""
    pieces = np.split(values, range(_PAGE_RECORDS, len(values), _PAGE_RECORDS))
    pages = [zlib.compress(piece.tobytes()) for piece in pieces]
    table = [(len(piece), len(page), zlib.crc32(page)) for piece, page in zip(pieces, pages, strict=True)]
    summary = summary | {"checksum": zlib.crc32(values.tobytes())}
    return Index(summary, np.array(table, _PAGE).tobytes(), b"".join(pages))


class ByRecord:
    """Gives a byte for each record id. `convert` makes those of an index's number and one of its pages."""

    def __init__(
        self,
        indexes: Sequence[CachedIndex],
        store: IndexStore | None,
        convert: Callable[[int, bytes], np.ndarray],
        what: str,
    ) -> None:
        self._convert = convert
        self._what = what
        self._threads = passes.threads_for(store)
        self._held: LruCache[int, np.ndarray] = LruCache(_HELD_BYTES, len)
        tables = [np.frombuffer(index.table, _PAGE) for index in indexes]
        sizes, checksums, records = ([table[key] for table in tables] for key in ("size", "checksum", "records"))
        self._pages = Pages(indexes, sizes, checksums, self._changed)
        self._starts = np.cumsum(np.concatenate([[0], *records]), dtype=np.int64)[:-1]  # Each page's first record.
        self._index_ends = np.cumsum(list(map(len, tables)))  # In pages.

    def _changed(self) -> StorageError:
        return StorageError(f"The {self._what} have changed since the loader was made. Make it anew.")

    def _read(self, page: int) -> np.ndarray:
        return self._convert(int(self._index_ends.searchsorted(page, "right")), zlib.decompress(self._pages.read(page)))

    def __call__(self, ids: np.ndarray) -> np.ndarray:
        found = np.empty(len(ids), np.uint8)

        def look_up(group: tuple[int, Any]) -> None:
            page, where = group
            found[where] = self._held.get(page, self._read)[ids[where] - self._starts[page]]

        parallel(look_up, groups(np.searchsorted(self._starts, ids, "right") - 1), self._threads)
        return found


def measured(view: View) -> tuple[Weighted | None, View]:
    """Returns the records that a pass goes over: a view's own, or those that it draws from, with what draws them."""
    return drawn_from(view) if view.redrawn else (None, view)


def look_up(table: ByRecord, weighted: Weighted | None, ids: np.ndarray, epochs: np.ndarray) -> np.ndarray:
    """Returns the bytes of a part's records, given what `measured` made of its view."""
    return table(weighted.needs(ids, epochs)[0].ids if weighted else ids)
