"""Several views and their shares. `_plan/blend.py` interleaves them, and each is fetched on its own."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from jaxshard._columns import HOST, Form
from jaxshard._fetch.view import View
from jaxshard._plan.shares import Shares


@dataclasses.dataclass(frozen=True)
class Mix:
    """What a `js.Mixture` holds, once its arguments are checked."""

    views: Mapping[str, View]  # In the order given, which numbers the records.
    offsets: Mapping[str, int]  # Each one's first record id.
    names: Sequence[str]  # Of those with records. Sorted, so that the order of a dict does not shape the stream.
    curriculum: Sequence[tuple[int, Shares]]  # From each position on, the shares of `names`.
    remaining: bool  # Whether a restore weighs the sources by what is left of them. Until then, by size.
    length: int
    layout: str
    source_field: str | None
    source_id_field: str | None
    rounded_sizes: Shares | None  # Where the weights are the sizes: the inexact shares that a state may have for them.

    @property
    def added_forms(self) -> dict[str, Form]:
        """Of the fields that tell a row's source."""
        forms = {self.source_field: HOST, self.source_id_field: Form(np.dtype(np.int32), ())}
        return {field: form for field, form in forms.items() if field}

    def added_values(self, name: str) -> dict[str, str | np.int32]:
        """What those fields hold for a source."""
        values: dict[str, str | np.int32] = {}
        if self.source_field:
            values[self.source_field] = name
        if self.source_id_field:
            values[self.source_id_field] = np.int32(list(self.views).index(name))
        return values
