"""Gives packed plain text the fields of the chats that it is mixed with."""

from collections.abc import Mapping

import numpy as np

from jaxshard._common.columns import Columns, Spec
from jaxshard._views.view import Derived, View

LOSS_MASKS = ("loss_mask", "assistant_mask", "assistant_masks", "completion_mask")


def alike(views: Mapping[str, View]) -> dict[str, View]:
    """Returns a mixture's views. Plain text is changed only where that gives it just the fields of the chats."""
    chats = next((view for view in views.values() if view.packing and view.specs.keys() & set(LOSS_MASKS)), None)
    found = dict(views)
    for name, view in views.items():
        if chats and view.specs and view.packing and not view.packing.has_examples:
            masked = _AllMasked(view, chats)
            if masked.specs.keys() == chats.specs.keys() != view.specs.keys():
                found[name] = masked
    return found


class _AllMasked(Derived):
    """Rows whose every token counts in the loss. They are the same data to a state, so chats can join a run."""

    def __init__(self, text: View, chats: View) -> None:
        assert text.packing and chats.packing
        super().__init__(text)
        self._names = {text.packing.token_field: chats.packing.token_field}
        self._masks: dict[str, Spec] = {
            field: Spec(spec.dtype, marks.shape)
            for field, spec in chats.specs.items()
            if field in LOSS_MASKS and field not in text.specs and spec and (marks := text.specs["segment_ids"])
        }
        self.specs = {self._names.get(field, field): spec for field, spec in text.specs.items()} | self._masks
        padding = {self._names.get(field, field): value for field, value in text.packing.padding.items()}
        padding |= dict.fromkeys(self._masks, 0)
        self.packing = text.packing._replace(token_field=chats.packing.token_field, padding=padding)

    def make(self, ids: np.ndarray, needed: list[Columns]) -> Columns:
        rows = {self._names.get(field, field): column for field, column in needed[0].items()}
        return rows | {field: (rows["segment_ids"] > 0).astype(spec.dtype) for field, spec in self._masks.items()}
