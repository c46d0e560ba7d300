"""Learns each field's spec from the first record, so that it never depends on the batch or the host."""

import contextlib
import copy
import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxshard._common.columns import HOST, Columns, OnlyPadding, Spec, objects, owned, records_of, take
from jaxshard._common.errors import Error
from jaxshard._common.sizes import memory_of
from jaxshard._loader import trees
from jaxshard._loader.collate import BadRecord, Collator, Failed, Specs, as_fields
from jaxshard._loader.finish import batch_columns, batch_transformed
from jaxshard._loader.grouping import Examples
from jaxshard._loader.specs import RowWriter, blank, check_names, common_spec, conform_column, spec_of
from jaxshard._transforms.calls import types_given
from jaxshard._views.fetch import BlockCache, Request, first_rows
from jaxshard._views.view import View
from jaxshard._views.weighted import drawn_from

_MOST_TRIED = 64  # Records of a source.
_HELD_BYTES = 64 << 20  # Of blocks, since the first records of most keys lie in the same few.
_Row = tuple[int, dict[str, Any], Columns]  # As `first_rows` yields them.


def probe(collator: Collator) -> Specs:
    """Returns the job's specs, after trying them on the records that the indexes know to be uneven."""
    specs = first_specs(collator)
    for part in () if collator.masking or collator.by_key else collator.job.drawn_parts:
        view = collator.job.parts[part].view
        if ids := view.uneven_records()[:_MOST_TRIED]:
            rows = records_of(Request(view, np.array(ids)).fetch(), len(ids))
            for number, stored in zip(ids, rows, strict=True):
                collator.fill(RowWriter(specs.records, 1), 0, specs, part, stored, 0, number)
    return specs


def first_specs(collator: Collator) -> Specs:
    """Returns the job's specs. For a source that is never drawn, it checks what is declared and reads nothing."""
    if collator.by_key:
        return _specs_by_key(collator)
    found = {}
    for number, part in enumerate(collator.job.parts):
        declared = _declared(collator, part.view)
        if specs := _without_reading(collator, part.view, declared):
            found[part.name] = specs
        elif number in collator.job.drawn_parts:
            found[part.name] = _FirstRecords(collator, number, declared).specs(first_rows(part.view))
    return _job_specs(collator, found)


def _specs_by_key(collator: Collator) -> Specs:
    """Returns the specs under `Groups`, where each key's first records tell its own."""
    by_source: dict[Any, dict[str | None, Specs]] = {each.key: {} for each in collator.by_key}
    for keyed, number, rows in _first_records(collator):
        part = keyed.job.parts[number]
        declared = _declared(keyed, part.view)
        specs = _without_reading(keyed, part.view, declared) or _FirstRecords(keyed, number, declared).specs(rows)
        by_source[keyed.key][part.name] = specs
    by_key = {each.key: _job_specs(each, by_source[each.key]) for each in collator.by_key}
    (first_key, first), *others = by_key.items()
    for key, specs in others:
        if specs.batches.keys() != first.batches.keys() or specs.batch_tree != first.batch_tree:
            raise Error(
                f"The keys of Groups need the same fields, but {first_key!r} has {list(first.batches)} and {key!r} has "
                f"{list(specs.batches)}. Make them alike in a transform; their shapes may differ."
            )
    grouped = collator.job.stream.grouped
    assert grouped
    scaled = [(specs, size / grouped.batch_size) for specs, size in zip(by_key.values(), grouped.sizes, strict=True)]
    row_bytes = math.ceil(max(specs.row_bytes * scale for specs, scale in scaled))
    padded_bytes = math.ceil(max(specs.padded_bytes * scale for specs, scale in scaled))
    return dataclasses.replace(first, row_bytes=row_bytes, padded_bytes=padded_bytes, by_key=by_key)


def _first_records(collator: Collator) -> Iterator[tuple[Collator, int, Iterable[_Row]]]:
    """Yields the first rows of each part that is drawn or, under `Groups`, of each key in each part."""
    grouped = collator.job.stream.grouped
    if not grouped:
        yield from ((collator, part, first_rows(collator.job.parts[part].view)) for part in collator.job.drawn_parts)
        return
    job = copy.copy(collator.job)  # A weighted part's examples are among the records that it draws from.
    job.parts = [dataclasses.replace(p, view=drawn_from(p.view)[1]) if p.view.redrawn else p for p in job.parts]
    cache = BlockCache(_HELD_BYTES)
    for number, (part, known) in enumerate(zip(job.parts, grouped.parts, strict=True)):
        for key, ids in sorted(known.examples.items(), key=lambda pair: pair[1]):
            # If a rare key has only bad records, those of other keys may still tell its specs.
            others = first_rows(part.view) if collator.masking and len(ids) == known.counts[key] else ()
            rows = itertools.chain(_rows(part.view, ids, cache), others)
            yield dataclasses.replace(collator.by_key[key], job=job), number, rows


def _rows(view: View, ids: list[int], cache: BlockCache) -> Iterator[_Row]:
    for number in ids:
        columns = Request(view, np.array([number])).fetch(cache)
        yield number, next(iter(records_of(columns, 1))), columns


def fields_with_fractions(collator: Collator) -> set[str]:
    """Returns the fields, by path, in which the first records have floats that are not whole. Those are not ids."""
    fields = set()
    for each, part, rows in _first_records(collator):
        for number, stored, _ in rows:
            with contextlib.suppress(BadRecord), each.blame(part, number):
                record = each.transformed(part, each.decoded(part, stored), 0, number)
                leaves = trees.leaves_by_path(record, collator.ragged)
                fields |= {field for field, value in leaves.items() if _has_fraction(value)}
    return fields


def _has_fraction(value: Any) -> bool:
    spec = spec_of(value, None)
    return bool(spec and spec.dtype.kind == "f" and (np.trunc(value) != value)[~np.isnan(value)].any())


def _job_specs(collator: Collator, by_source: Mapping[str | None, Specs]) -> Specs:
    """Returns the specs of a job, from those of its sources."""
    records = _in_common(collator, {name: specs.records for name, specs in by_source.items()})
    batches = _in_common(collator, {name: specs.batches for name, specs in by_source.items()})
    collator.check_fields({None: records | batches}, final=True)
    first = next(iter(by_source.values()))
    return dataclasses.replace(
        first,
        records=records,
        batches=batches,
        row_bytes=max(specs.row_bytes for specs in by_source.values()),
        reuses_buffers=any(specs.reuses_buffers for specs in by_source.values()),
        by_key={
            key: _job_specs(collator, {name: specs.by_key[key] for name, specs in by_source.items()})
            for key in first.by_key
        },
    )


def _in_common(collator: Collator, by_source: Mapping[str | None, Mapping[str, Spec]]) -> dict[str, Spec]:
    collator.check_fields(by_source, final=False)
    fields = next(iter(by_source.values()))
    return {field: common_spec(field, {name: specs[field] for name, specs in by_source.items()}) for field in fields}


def _declared(collator: Collator, view: View) -> dict[str, Spec | None]:
    """Returns the specs that a source states."""
    stated = {**view.stored_specs(), **collator.added_specs}
    declared = {field: HOST if field in collator.ragged else spec for field, spec in stated.items()}
    return trees.inner_specs(declared) if collator.nested or collator.padding else declared


def _without_reading(collator: Collator, view: View, declared: Mapping[str, Spec | None]) -> Specs | None:
    """Returns a source's specs, if it declares them all in full and its records go into batches as they are stored."""
    changed = collator.transforms or collator.batch_transforms or view.decode or collator.nested or collator.padding
    known = {field: spec for field, spec in declared.items() if spec and spec.shape is not None}
    if changed or collator.masking or len(known) < len(declared):
        return None
    return Specs(records=known, batches=known, blanks={}, row_bytes=0)


def _spec_of_value(collator: Collator, field: str, value: Any, stated: Spec | None) -> Spec | None:
    """Returns a field's spec, or None if this value does not tell."""
    if field in collator.whole_fields:
        return HOST
    if collator.nested and value is None and stated and stated.on_host:  # It may be a struct.
        return None
    return None if type(value) is OnlyPadding else spec_of(value, stated)


def _is_same(earlier: Mapping[str, Any], field: str, value: Any) -> bool:
    return field in earlier and earlier[field] is value


class _FirstRecords:
    """Transforms a part's first records until each field has had a value that tells its spec.

    One record is usually enough. A null or an empty list tells nothing, and neither does a bad record.
    """

    def __init__(self, collator: Collator, part: int, declared: Mapping[str, Spec | None]) -> None:
        self._collator = collator
        self._part = part
        self._view = collator.job.parts[part].view
        self._declared = declared
        self._found: dict[str, Spec | None] = {}
        self._first: Mapping[str, Any] | None = None  # The first good record, flattened.
        self._examples: Examples = {}  # For the fields of a grouping.
        # Once a record is nested: the first good record, with its nulls filled from later ones, and its tree.
        self._filled: Any = None
        self._tree: trees.Tree = None

    def specs(self, rows: Iterable[_Row]) -> Specs:
        errors = []
        for number, stored, columns in rows:
            try:
                with self._collator.blame(self._part, number):
                    record = self._learn(number, stored, columns)
                    if self._knows_all():
                        return self._specs_from(record)
            except BadRecord as error:
                errors.append(error)
        if self._first is None or self._knows_all():  # Then it is the bad records that stood in the way.
            raise errors[0]
        self._settle_the_rest(self._first)
        with self._collator.blame(self._part, 0):
            return self._specs_from(self._first)

    def _knows_all(self) -> bool:
        return None not in self._found.values() and all(each is not None for each in self._examples.values())

    def _specs_from(self, record: Mapping[str, Any]) -> Specs:
        specs = {field: spec or HOST for field, spec in self._found.items()}
        return _for_each_length(self._collator, {**record, **self._examples}, specs, self._tree)

    def _learn(self, number: int, stored: dict[str, Any], columns: Columns) -> Mapping[str, Any]:
        """Notes the specs that one record tells, and gives a flat record to try the batch transforms on."""
        collator = self._collator
        record = collator.decoded(self._part, stored)
        decoded = dict(record) if isinstance(record, Mapping) else {}
        if collator.nested:
            decoded = trees.leaves_by_path(decoded, collator.whole_fields)
        record, types = self._transformed(record, number)
        if collator.padding:
            self._examples = collator.padding.examples(record, self._examples)
        if is_nested := self._is_nested(record):
            record = self._flattened(record)
        elif self._first is None:
            self._first = record
        assert self._first is not None

        for field in self._first:
            if self._found.get(field) is not None:
                continue
            value = record.get(field)
            # A value that the transforms left alone keeps its stored type, which a Python scalar has lost.
            stated = self._declared.get(field) if _is_same(decoded, field, value) else None
            if not self._view.specs and _is_same(stored, field, value) and columns[field].dtype.kind != "O":
                stated = Spec(columns[field].dtype, columns[field].shape[1:])
            elif field in types and not _is_same(decoded, field, value):
                stated = Spec(types[field], None)
            self._found[field] = _spec_of_value(collator, field, value, stated)
        return self._first if is_nested else record

    def _transformed(self, record: Any, number: int) -> tuple[Mapping[str, Any], dict[str, np.dtype]]:
        """Transforms a record, and returns the types that its values may not tell, as the transforms state them.

        On the way, it checks that no image is cropped or flipped without its masks.
        """
        collator = self._collator
        types = {  # A list of floats in JSON may hold only whole numbers.
            field: spec.dtype
            for field, spec in self._declared.items()
            if spec and spec.dtype.kind == "f" and type(as_fields(record).get(field)) is list
        }
        for place, call in enumerate(collator.transforms):
            if collator.has_image_transforms:
                from jaxshard._loader.image_masks import check_record  # It imports Grain, as workers need not.

                check_record(collator.transforms, place, record)
            before = {field: as_fields(record).get(field) for field in types}
            record = collator.applied([place], self._part, record, 0, number)
            kept = {field: types[field] for field, value in before.items() if _is_same(as_fields(record), field, value)}
            given = kept | dict(types_given(call.transform, types))
            types = {field: dtype for field, dtype in given.items() if dtype is not None}
        return as_fields(record), types

    def _is_nested(self, record: Mapping[str, Any]) -> bool:
        if self._collator.nested is not None:
            return self._collator.nested
        whole = self._collator.whole_fields
        unknown = [value for field, value in record.items() if field not in whole and not self._found.get(field)]
        return self._tree is not None or any(map(trees.holds_arrays, unknown))

    def _flattened(self, record: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a nested record's leaves. The tree grows if the record has a branch where earlier ones had a null."""
        whole = self._collator.whole_fields
        if not self._collator.nested:
            self._filled = self._filled or owned(self._first)
            known = trees.filled(self._filled, record, depth=1)
            whole += tuple(str(field) for field, value in known.items() if not trees.holds_arrays(value))
        leaves = trees.leaves_by_path(record, whole)
        self._filled = trees.filled(self._filled, owned(record))
        self._tree = trees.outline(self._filled, whole)
        self._first = first = trees.flattened(self._tree, self._filled)
        self._found = {field: self._found.get(field) for field in first}
        return first | leaves

    def _settle_the_rest(self, first: Mapping[str, Any]) -> None:
        """Leaves on the host the fields whose spec no record told, unless they are declared as numbers."""
        for field in [field for field, spec in self._found.items() if spec is None]:
            if type(first[field]) is OnlyPadding:
                self._found[field] = spec_of(first[field], None)
            elif not (self._declared.get(field) or HOST).on_host:
                raise Error(
                    f"The field {field!r} has nulls or uneven lists in {self._view.locate(0)} and the records after "
                    f"it, so it cannot be an array. Use fill_null=, or pass ragged=[{field!r}]."
                )


def _for_each_length(collator: Collator, record: Mapping[str, Any], specs: dict[str, Spec], tree: trees.Tree) -> Specs:
    """Returns the specs that follow from one record's, for each length that steps are padded to."""
    if not collator.padding:
        return _with_batch_specs(collator, record, specs, tree)
    by_key = {}
    for key, samples in collator.padding.samples(record):
        padded = {field: Spec(array.dtype, array.shape) for field, array in samples.items()}
        tree_with_masks = tree and tree | {field: field for field in samples}
        by_key[key] = _with_batch_specs(collator, {**record, **samples}, specs | padded, tree_with_masks)
    return dataclasses.replace(by_key[key], records=specs, record_tree=tree, by_key=by_key)


def _batch_transformed(collator: Collator, row: Columns, tree: trees.Tree) -> tuple[Any, trees.Tree]:
    """Returns what the batch transforms make of a copy of one row, and the tree to give them their columns by.

    A flat record gets a tree too if they return something other than columns, which may then be nested ones.
    """
    try:
        return batch_transformed(collator, take(row, np.arange(1)), 1, tree), tree
    except Failed as failure:
        if tree is not None or collator.nested is not None or failure.__cause__:
            raise
    return _batch_transformed(collator, row, {field: str(field) for field in row})


def _with_batch_specs(collator: Collator, record: Mapping[str, Any], specs: dict[str, Spec], tree: trees.Tree) -> Specs:
    """Learns the specs of a batch by running the batch transforms on one row. They may make a ragged field dense."""
    row_bytes = memory_of({field: objects([value]) for field, value in record.items()})
    dense_bytes = sum(spec.dtype.itemsize * math.prod(spec.shape or ()) for spec in specs.values())
    batches = specs
    batch_tree = tree
    reuses_buffers = False
    if collator.batch_transforms:
        check_names(record, specs)
        row = {field: conform_column(field, objects([record[field]]), spec) for field, spec in specs.items()}
        # Twice, to see whether the transforms write each result into the same memory.
        again, tree = _batch_transformed(collator, row, tree)
        batch_tree = None if tree is None else trees.outline(again)
        again = batch_columns(again, batch_tree)
        result = batch_columns(batch_transformed(collator, row, 1, tree), batch_tree)
        reuses_buffers = any(np.may_share_memory(a, b) for a, b in zip(result.values(), again.values(), strict=False))
        batches = {}
        for field, column in result.items():
            stays = column.dtype.kind == "O" and (field in collator.ragged or column is row.get(field))
            batches[field] = HOST if stays else spec_of(column[0], None) or HOST
        record = {field: column[0] for field, column in result.items()}
    blanks = {field: blank(value) for field, value in record.items()}
    padded_bytes = dense_bytes if collator.transforms or collator.padding else 0
    return Specs(specs, batches, blanks, row_bytes, reuses_buffers, padded_bytes, tree, batch_tree)
