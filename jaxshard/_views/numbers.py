"""From the values of several records to one array, in the type that they were stored in."""

from typing import Any

import numpy as np

from jaxshard._columns import Form, as_column, is_numeric


def in_stored_type(array: np.ndarray, form: Form | None) -> np.ndarray:
    """Numbers in their field's type, which Python's have lost. If that would change any of them, they stay."""
    if form is None or form.on_host or array.dtype == form.dtype or array.dtype.kind not in "iuf":
        return array
    with np.errstate(all="ignore"):
        cast = array.astype(form.dtype)
        # A Python float has no width of its own, as in the loader.
        weak = array.dtype.kind == form.dtype.kind == "f"
        same = (
            np.isfinite(cast) == np.isfinite(array) if weak else (cast == array) & (cast.astype(array.dtype) == array)
        )
    return cast if same.all() else array


def stacked(values: list[Any], form: Form | None = None) -> Any:
    """An array if these are numbers of one shape, and otherwise the list. `form` is that of one, if it is known."""
    if (form and form.on_host) or as_column("", values[:1]).dtype.kind == "O":
        return values
    column = as_column("", values)
    return in_stored_type(column, form) if is_numeric(column.dtype) else values
