"""Learning each field's form from the first record, so that it never depends on the batch or the host."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxshard._columns import HOST, Form, memory_of, objects, owned, take
from jaxshard._errors import Error
from jaxshard._fetch.request import first_rows
from jaxshard._fetch.view import View
from jaxshard._loader import forms as fitting
from jaxshard._loader import trees
from jaxshard._loader.buckets import padding
from jaxshard._loader.collate import BadRecord, Collator, Forms
from jaxshard._transforms.padding import OnlyPadding


def probe(collator: Collator) -> Forms:
    found = {
        part.name: _of_part(collator, number)
        for number, part in enumerate(collator.job.parts)
        if number in collator.job.drawn_parts or _declared(collator, part.view)[1]
    }
    return _shared(collator, found)


def _shared(collator: Collator, found: Mapping[str | None, Forms]) -> Forms:
    """The forms of a job, from those of its sources."""
    stages = []
    for stage in ("records", "batches"):
        by_name = {name: getattr(forms, stage) for name, forms in found.items()}
        collator.check_fields(by_name, final=False)
        fields = next(iter(by_name.values()))
        stages.append({f: fitting.shared(f, {name: forms[f] for name, forms in by_name.items()}) for f in fields})
    collator.check_fields({None: stages[0] | stages[1]}, final=True)
    first = next(iter(found.values()))
    return dataclasses.replace(
        first,
        records=stages[0],
        batches=stages[1],
        row_bytes=max(forms.row_bytes for forms in found.values()),
        reuses_buffers=any(forms.reuses_buffers for forms in found.values()),
        by_length={
            length: _shared(collator, {name: forms.by_length[length] for name, forms in found.items()})
            for length in first.by_length
        },
    )


def _declared(collator: Collator, view: View) -> tuple[dict[str, Form | None], Forms | None]:
    """The forms that a source states, and the whole answer if these settle it."""
    stated = {**view.stored_forms(), **collator.added_forms}
    declared = {field: HOST if field in collator.ragged else form for field, form in stated.items()}
    known = {field: form for field, form in declared.items() if form and form.shape is not None}
    plain = not (collator.transforms or collator.batch_transforms or collator.masking or view.decode)
    if collator.nested or collator.buckets:  # Only a record tells these.
        return trees.inner_forms(declared), None
    return declared, Forms(known, known, {}, 0) if plain and len(known) == len(declared) else None


def _form_of(collator: Collator, field: str, value: Any, stated: Form | None) -> Form | None:
    """None if this value does not tell."""
    if field in collator.kept_whole:
        return HOST
    if collator.nested and value is None and stated and stated.on_host:  # It may be a struct.
        return None
    return None if type(value) is OnlyPadding else fitting.form_of(value, stated)


def _of_part(collator: Collator, part: int) -> Forms:
    view = collator.job.parts[part].view
    declared, settled = _declared(collator, view)
    if settled:
        return settled

    forms: dict[str, Form | None] = {}
    first: Mapping[str, Any] | None = None
    sample: Any = None  # With `nested=True`: the first record, with its nulls filled from later ones.
    tree = None
    padded: dict[str, np.ndarray | None] = {}  # With buckets: a value of each field to pad.
    errors = []
    for number, stored, columns in first_rows(view):  # Those that are bad or null tell nothing.
        try:
            with collator.blame(part, number):
                record = collator.decoded(part, stored)
                before = dict(record) if isinstance(record, Mapping) else {}
                before = trees.leaves_by_path(before, collator.kept_whole) if collator.nested else before
                record = collator.transformed(part, record, 0, number)
                padded = padding.typed_values(collator.buckets, record, padded)
                if collator.nested:
                    leaves = trees.leaves_by_path(record, collator.kept_whole)
                    sample = trees.filled(sample, owned(record))
                    tree = trees.outline(sample, collator.kept_whole)
                    first = trees.flattened(tree, sample)
                    record = first | leaves
                    forms = {field: forms.get(field) for field in first}
                first = record if first is None else first
                for field in first:
                    if forms.get(field) is None:
                        value = record.get(field)
                        # A value that the transforms left alone keeps its stored type, which a Python scalar has lost.
                        stated = declared.get(field) if before.get(field, before) is value else None
                        if not view.forms and stored.get(field, stored) is value and columns[field].dtype.kind != "O":
                            stated = Form(columns[field].dtype, columns[field].shape[1:])
                        forms[field] = _form_of(collator, field, value, stated)
                if None not in forms.values() and padding.all_typed(padded):
                    return _padded(collator, {**(first if collator.nested else record), **padded}, forms, tree)
        except BadRecord as error:
            errors.append(error)
    if first is None or (None not in forms.values() and padding.all_typed(padded)):
        raise errors[0]
    for field, form in forms.items():
        if form is None and type(first[field]) is OnlyPadding:
            forms[field] = fitting.form_of(first[field], None)
        elif form is None and not (declared.get(field) or HOST).on_host:
            raise Error(
                f"The field {field!r} has nulls or uneven lists in {view.locate(0)} and the records after it, so it "
                f"cannot be an array. Use fill_null=, or pass ragged=[{field!r}]."
            )
    with collator.blame(part, 0):
        return _padded(collator, {**first, **padded}, forms, tree)


def _padded(collator: Collator, record: Mapping[str, Any], found: Mapping[str, Form | None], tree: trees.Tree) -> Forms:
    """The forms that follow from one record's, at each of the buckets' lengths."""
    forms = {field: form or HOST for field, form in found.items()}
    if not collator.buckets:
        return _batched(collator, record, forms, tree)
    by_length = {}
    for length in collator.buckets.lengths:
        samples = padding.samples(collator.buckets, record, length)
        padded = {field: Form(array.dtype, array.shape) for field, array in samples.items()}
        longer = tree and tree | {field: field for field in samples}
        by_length[length] = _batched(collator, {**record, **samples}, forms | padded, longer)
    return dataclasses.replace(by_length[length], records=forms, record_tree=tree, by_length=by_length)


def _batched(collator: Collator, record: Mapping[str, Any], forms: dict[str, Form], tree: trees.Tree) -> Forms:
    """Runs the batch transforms on one row. A ragged field that they make dense is dense."""
    row_bytes = memory_of({field: objects([value]) for field, value in record.items()})
    dense_bytes = sum(form.dtype.itemsize * math.prod(form.shape or ()) for form in forms.values())
    batches = forms
    batch_tree = tree
    reuses_buffers = False
    if collator.batch_transforms:
        fitting.check_names(record, forms)
        row = {field: fitting.conform_column(field, objects([record[field]]), form) for field, form in forms.items()}
        again = collator.batch_transformed(take(row, np.arange(1)), 1, tree)
        batch_tree = trees.outline(again) if collator.nested else None
        again = collator.batch_columns(again, batch_tree)
        result = collator.batch_columns(collator.batch_transformed(row, 1, tree), batch_tree)
        reuses_buffers = any(np.may_share_memory(a, b) for a, b in zip(result.values(), again.values(), strict=False))
        batches = {}
        for field, column in result.items():
            stays = column.dtype.kind == "O" and (field in collator.ragged or column is row.get(field))
            batches[field] = HOST if stays else fitting.form_of(column[0], None) or HOST
        record = {field: column[0] for field, column in result.items()}
    blanks = {field: fitting.blank(value) for field, value in record.items()}
    padded_bytes = dense_bytes if collator.transforms or collator.buckets else 0
    return Forms(forms, batches, blanks, row_bytes, reuses_buffers, padded_bytes, tree, batch_tree)
