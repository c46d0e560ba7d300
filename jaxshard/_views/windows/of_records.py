"""Windows of a source whose fields exist only once a record is decoded."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxshard._columns import Columns, fresh, mask_name, objects, records_of
from jaxshard._errors import Error, MissingExtra, StorageError
from jaxshard._fetch.view import Need, View
from jaxshard._views.numbers import stacked
from jaxshard._views.windows.view import ID_BYTES, Offsets, Windows, check_fields


class OfRecords(Windows):
    """A row holds its neighbours' rows, by id, and `decode` makes the windows of them."""

    def __init__(self, source: View, offsets: Offsets, *others: Any) -> None:
        super().__init__(source, offsets, *others)
        self._all_offsets = sorted({0}.union(*offsets.values()))
        self.record_bytes = len(self._all_offsets) * (source.record_bytes + ID_BYTES)
        self.decode = self._decode
        self._value_forms = source.stored_forms()

    def _others(self, ids: np.ndarray) -> np.ndarray:
        """The neighbours of these records that are not among them."""
        return np.setdiff1d(self.neighbours(ids, self._all_offsets)[0], ids)

    def needs(self, ids: np.ndarray, epochs: np.ndarray) -> list[Need]:
        needs = [Need(self.source, ids, epochs)]
        if len(others := self._others(ids)):
            needs.append(Need(self.source, others, np.zeros_like(others)))
        return needs

    def make(self, ids: np.ndarray, needed: list[Columns]) -> Columns:
        rows: dict[int, dict[str, Any]] = {}
        for numbers, columns in zip([ids, self._others(ids)], needed, strict=False):
            rows.update(zip(numbers.tolist(), records_of(columns, len(numbers)), strict=True))
        found = self.neighbours(ids, self._all_offsets)[0].tolist()
        return {"id": ids, "rows": objects(({number: rows[number] for number in each} for each in found), len(ids))}

    def _decoded(self, number: int, row: dict[str, Any], fields: Sequence[str], *, own: bool) -> Any:
        """One of a window's records. Unless it is the row's `own`, an error says whose fault it is."""
        try:
            record = (self.source.decode or dict)(fresh(row))  # Other windows hold this row too.
            check_fields(record if isinstance(record, Mapping) else {}, fields)
        except (StorageError, MissingExtra, OSError):
            raise
        except Exception as error:
            if own:
                raise
            reason = str(error) if isinstance(error, Error) else repr(error)
            raise Error(f"its window holds {self.source.locate(number)}, which gave: {reason}") from error
        return record

    def _decode(self, row: dict[str, Any]) -> dict[str, Any]:
        own = row["id"]
        fields = list(self.offsets)
        records = {}
        for number, stored in row["rows"].items():
            records[number] = self._decoded(number, stored, fields, own=number == own)
        made = dict(records[own])
        for field, offsets in self.offsets.items():
            found, inside = self.neighbours(np.array([own]), offsets)
            values = [fresh(records[number][field]) for number in found[0].tolist()]
            made[field] = stacked(values, self._value_forms.get(field))
            made[mask_name(field)] = inside[0]
        return made
