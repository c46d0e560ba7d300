"""A function of each record: the view behind `map`."""

import dataclasses
from typing import Any

import numpy as np

from jaxshard._digest import digest
from jaxshard._errors import Error
from jaxshard._fetch.view import Derived, View
from jaxshard._formats.own import checked_record
from jaxshard._views.functions import Function


class Mapped(Derived):
    """Its rows are its source's. The function runs in `decode`, so that a record can fail on its own."""

    def __init__(self, source: View, function: Function, version: str | None) -> None:
        super().__init__(source)
        self._function = function
        self.label = f"{source.label}.map"
        self.identity = digest(source.identity, "map", *([] if version is None else [version]))
        self.forms = {}
        self.decode = self._decode
        if version is None:
            self.origin = dataclasses.replace(source.origin, lasting=False)
        else:
            settings = digest(source.origin.settings, function.mark(), *source.field_settings())
            self.origin = dataclasses.replace(source.origin, settings=settings)

    def blocks_under(self, blocks: np.ndarray) -> list[tuple[View, np.ndarray]]:
        return [(self.source, blocks)]

    def _decode(self, row: dict[str, Any]) -> Any:
        # The loader compares a record with its row, to keep the stored types of the values that are still there.
        record = self.source.decode(row) if self.source.decode else dict(row)
        if (result := self._function(record)) is None:
            raise Error(
                f"{self._function.name} returned None. It must return the record; to leave records out, use filter()"
            )
        return checked_record(result)
