"""Makes padding of the *filler* rows, which repeat real records to fill a last batch, so that no loss counts them.

Packed rows and the masks of windows are emptied as they are fetched, so that what transforms make of them is empty too.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from jaxshard._common.columns import Columns, mask_name
from jaxshard._loader.job import Job
from jaxshard._plan.stream import Rows
from jaxshard._views.packed.rows import MARKS
from jaxshard._views.view import Derived, View
from jaxshard._views.windows import Windows


def emptied(job: Job, part: int, fetched: Columns, where: np.ndarray) -> Columns:
    """Returns a part's fetched rows, with padding in those where `where` is true."""
    return _filled(fetched, where, _padding_of(job.parts[part].view)) if where.any() else fetched


def unmasked(columns: Columns, where: np.ndarray) -> Columns:
    """Returns a step's columns with no segment and no true mask in the rows where `where` is true.

    It leaves alone what only has such a name: an `attention_mask` that is all false would make a softmax NaN.
    """
    if not where.any():
        return columns
    fields = [
        mask_name(field) for field, column in columns.items() if _is_mask_of(column, columns.get(mask_name(field)))
    ]
    fields += ["segment_ids"] if columns.keys() >= set(MARKS) else []
    return _filled(columns, where, dict.fromkeys(fields, 0))


def _is_mask_of(column: np.ndarray, mask: np.ndarray | None) -> bool:
    """Tells whether a mask has a truth value for each item of a row, as those of `Pad`, `Buckets` and windows do."""
    return mask is not None and mask.dtype == bool and mask.ndim == 2 and mask.shape == column.shape[:2]


def padded(job: Job, columns: Columns, rows: Rows, blank: Sequence[int]) -> Columns:
    """Returns a step's columns with padding in the `blank` rows, whose zeros a loss could take for labels."""
    for part in set(rows.part[blank].tolist()):
        where = np.isin(np.arange(len(rows)), blank) & (rows.part == part)
        columns = emptied(job, part, columns, where)
    return columns


def _padding_of(view: View) -> dict[str, float]:
    """Returns, by field, what a row of padding holds, for the fields that have such a value."""
    padding = dict(view.packing.padding) if view.packing else {}
    while isinstance(view, Derived):
        padding |= dict.fromkeys(map(mask_name, view.offsets), 0.0) if isinstance(view, Windows) else {}
        view = view.source
    return padding


def _filled(columns: Columns, where: np.ndarray, values: Mapping[str, float]) -> Columns:
    filled = dict(columns)
    for field, value in values.items():
        if field in columns and columns[field].dtype.kind != "O":
            filled[field] = columns[field].copy()
            filled[field][where] = np.asarray(value).astype(columns[field].dtype)
    return filled
