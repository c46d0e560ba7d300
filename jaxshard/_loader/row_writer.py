"""Writing records into a batch's columns, one row at a time. Every record that a transform touches comes this way."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxshard._columns import Columns, Form, owned
from jaxshard._loader.forms import check_names, conform

_NO_RANGE = None, 0, 0


def empty(forms: Mapping[str, Form], count: int) -> Columns:
    """Columns of these forms, with `count` rows that are yet to be written."""
    return {field: np.empty((count, *(form.shape or ())), form.dtype) for field, form in forms.items()}


@functools.cache
def _safe_range(form: Form) -> tuple[Any, float, float]:
    """The type of Python number that a form surely holds, and the least and the most that it holds."""
    if form.shape != ():
        return _NO_RANGE
    if form.dtype.kind == "b":
        return bool, False, True
    if form.dtype.kind in "iu":
        return int, np.iinfo(form.dtype).min, np.iinfo(form.dtype).max
    if form.dtype in (np.float16, np.float32, np.float64):
        return float, float(np.finfo(form.dtype).min), float(np.finfo(form.dtype).max)
    return _NO_RANGE


class RowWriter:
    """Fills `columns`. Several threads may each write rows of their own."""

    def __init__(self, forms: Mapping[str, Form], count: int) -> None:
        self.columns = empty(forms, count)
        self._forms = forms
        self._fields = [(field, self.columns[field], form, *_safe_range(form)) for field, form in forms.items()]

    def write(self, row: int, record: Mapping[str, Any]) -> None:
        """Raises `FormMismatch` if the record has other fields, or a value that its column would change."""
        check_names(record, self._forms)
        for field, column, form, kind, least, most in self._fields:
            value = record[field]
            if type(value) is kind and least <= value <= most:  # `conform` would agree, at many times the cost.
                column[row] = value
            elif form.on_host:
                column[row] = owned(value)
            else:
                column[row] = conform(field, value, form)
