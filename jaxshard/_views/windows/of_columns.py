"""Windows of a source whose fields are stored, which are made by whole columns."""

import dataclasses
from typing import Any

import numpy as np

from jaxshard._columns import Columns, mask_name, objects, take
from jaxshard._fetch.view import Need, View
from jaxshard._integers import distinct
from jaxshard._plan.footprint import Footprint
from jaxshard._views.numbers import stacked
from jaxshard._views.windows.view import ID_BYTES, Offsets, Windows


@dataclasses.dataclass(frozen=True)
class _Group:
    """Fields that have the same offsets, and so are fetched together from `view`."""

    fields: tuple[str, ...]
    offsets: tuple[int, ...]
    view: View


class OfColumns(Windows):
    """Of each neighbour, it fetches only the fields that have it in their windows."""

    def __init__(self, source: View, offsets: Offsets, *others: Any) -> None:
        super().__init__(source, offsets, *others)
        self._cached = Footprint(source).cached
        # A row of a block or of an array costs less to take again than to look up.
        self._distinct = not self._cached and bool(source.origin.files)
        self._own = self._group(tuple(field for field in source.forms if field not in offsets), (0,))
        self._groups = [
            self._group(tuple(field for field in offsets if offsets[field] == each), each)
            for each in dict.fromkeys(offsets.values())
        ]
        self.record_bytes += sum(len(group.offsets) * (self._bytes(group) + ID_BYTES) for group in self._groups)

    def _group(self, fields: tuple[str, ...], offsets: tuple[int, ...]) -> _Group:
        # Blocks are shared with every other view of the source, so they are read with all their fields.
        return _Group(fields, offsets, self.source if self._cached or not fields else self.source.with_fields(fields))

    def _bytes(self, group: _Group) -> float:
        """About what one neighbour's values take."""
        forms = [self.source.forms[field] for field in group.fields]
        dense = [form for form in forms if form and not form.on_host and form.shape is not None]
        if len(dense) < len(forms):
            return self.source.with_fields(group.fields).record_bytes
        return sum(form.dtype.itemsize * int(np.prod(form.shape or ())) for form in dense)

    def needs(self, ids: np.ndarray, epochs: np.ndarray) -> list[Need]:
        needs = [Need(self._own.view, ids, epochs, self._own.fields)]
        for group in self._groups:
            wanted = self.neighbours(ids, group.offsets)[0].ravel()
            needs.append(group.view.need_of(distinct(wanted) if self._distinct else wanted, group.fields))
        return needs

    def make(self, ids: np.ndarray, needed: list[Columns]) -> Columns:
        made = dict(needed[0])
        for group, fetched in zip(self._groups, needed[1:], strict=True):
            found, inside = self.neighbours(ids, group.offsets)
            columns = {field: fetched[field] for field in group.fields}
            if self._distinct:
                columns = take(columns, np.unique(found.ravel(), return_inverse=True)[1])
            for field, column in columns.items():
                windows = column.reshape(*found.shape, *column.shape[1:])
                if column.dtype.kind == "O":
                    windows = objects((stacked(row, self.source.forms[field]) for row in windows.tolist()), len(ids))
                made[field] = windows
                made[mask_name(field)] = inside.copy()
        return {field: made[field] for field in self.forms}
