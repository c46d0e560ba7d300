"""What all windows share: which records are neighbours, and the forms and the blocks that follow from that."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxshard._columns import Form, mask_name
from jaxshard._errors import Error, unknown
from jaxshard._fetch.view import Derived, View
from jaxshard._integers import ranges

ID_BYTES = 32  # What planning and gathering take for each offset of a record.
Offsets = dict[str, tuple[int, ...]]


class Windows(Derived):
    """A source with windows in some fields. `episodes` has the id at which each starts, then the count of records."""

    def __init__(self, source: View, offsets: Offsets, episodes: np.ndarray, identity: str, sizes: np.ndarray) -> None:
        super().__init__(source)
        self.offsets = offsets
        self.episodes = episodes
        self.label = f"{source.label}.windows"
        self.identity = identity
        self.block_sizes = sizes
        if source.forms:
            self.forms = {field: self._form(field, form) for field, form in source.forms.items()}
            self.forms |= {mask_name(field): Form(np.dtype(bool), (len(each),)) for field, each in offsets.items()}

    def _form(self, field: str, form: Form | None) -> Form | None:
        """A field's form here, from that in the source."""
        if field not in self.offsets or not form or form.on_host or form.shape is None:
            return form
        return dataclasses.replace(form, shape=(len(self.offsets[field]), *form.shape))

    def neighbours(self, ids: np.ndarray, offsets: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """By record and offset: the neighbour's id, and whether it is in the episode rather than its repeated edge."""
        after = np.searchsorted(self.episodes, ids, "right")
        wanted = ids[:, None] + np.array(offsets)
        found = np.clip(wanted, self.episodes[after - 1, None], self.episodes[after, None] - 1)
        return found, found == wanted

    def blocks_under(self, blocks: np.ndarray) -> list[tuple[View, np.ndarray]]:
        back, forward = reach(self.offsets)
        starts = self.block_starts[blocks]
        first = self.source.blocks_of(self.neighbours(starts, [-back])[0][:, 0])
        last = self.source.blocks_of(self.neighbours(starts + self.block_sizes[blocks] - 1, [forward])[0][:, 0])
        return [(self.source, ranges(first, last + 1 - first))]

    def with_fields(self, fields: Sequence[str]) -> View:
        windowed = {mask_name(field): field for field in self.offsets}
        stored = list(dict.fromkeys(windowed.get(field, field) for field in fields))
        offsets = {field: each for field, each in self.offsets.items() if field in stored}
        return type(self)(self.source.with_fields(stored), offsets, self.episodes, self.identity, self.block_sizes)

    def stored_forms(self) -> Mapping[str, Form | None]:
        return self.forms or {field: self._form(field, form) for field, form in self.source.stored_forms().items()}

    def lengths(self, field: str, ids: np.ndarray) -> np.ndarray | None:
        for name, offsets in self.offsets.items():
            if field in (name, mask_name(name)):
                return np.full(len(ids), len(offsets))
        return self.source.lengths(field, ids)

    def type_name(self, field: str) -> str:
        form = self.forms[field]
        if field in self.offsets and (not form or form.on_host or form.shape is None):
            return f"{len(self.offsets[field])} of {self.source.type_name(field)}"
        changed = field in self.offsets or field not in self.source.forms
        return str(form) if changed else self.source.type_name(field)


def reach(offsets: Offsets) -> tuple[int, int]:
    """How far the windows reach back, and forward."""
    every = {0}.union(*offsets.values())
    return -min(every), max(every)


def check_fields(known: Mapping[str, Any], fields: Sequence[str]) -> None:
    """Raises unless the source has each field, and the name of its mask is free."""
    for field in fields:
        if field not in known:
            raise Error(unknown("field in offsets:", field, known))
        if mask_name(field) in known:
            raise Error(f"The window of {field!r} adds the field {mask_name(field)!r}, but the source has one already.")
