"""TFRecord shards of `tf.train.Example` or `SequenceExample`, whose features are the fields."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxshard._columns import Columns, check_fields
from jaxshard._fetch.view import Costs
from jaxshard._formats.columnar import values
from jaxshard._formats.format import Contents
from jaxshard._formats.tfrecord import examples
from jaxshard._formats.tfrecord.features import field_of
from jaxshard._formats.tfrecord.shards import Shards
from jaxshard._formats.tfrecord.slab import Slab
from jaxshard._indexes.store import IndexStore
from jaxshard._storage.file import File

_ROW_OBJECT = 120  # An array or a list, and the pointer to it.


class TfRecord(Shards):
    _surveyed = True

    def __init__(
        self,
        fields: Sequence[str] | None,
        fill_null: Mapping[str, Any],
        max_unpacked: int | None,
        allow_truncated: bool,
    ) -> None:
        super().__init__(max_unpacked, allow_truncated)
        self._chosen = fields
        self._fill_null = fill_null

    def open(self, files: Sequence[File], root: str, store: IndexStore | None) -> Contents:
        contents = super().open(files, root, store)
        summaries = [index.summary for index in self._indexes]
        surveys = [(file.name, summary["features"]) for file, summary in zip(files, summaries, strict=True)]
        # Sorted, since the order within a record is arbitrary.
        known = sorted({name for _, survey in surveys for part in survey.values() for name in part})
        records = int(self._sizes.sum())
        if records:
            check_fields([*(self._chosen or ()), *self._fill_null], dict.fromkeys(known))
        self._regular = all(summary["regular"] for summary in summaries)
        self._fields = {name: field_of(name, surveys, records) for name in self._chosen or known}
        fillers = {name: value for name, value in self._fill_null.items() if name in self._fields and value is not None}
        self._fields |= {name: self._fields[name].filled(value) for name, value in fillers.items()}
        notes = [
            f"{field.absent:,} records lack the feature {name!r}, which is None in them."
            for name, field in self._fields.items()
            if field.absent and name not in fillers
        ]
        return dataclasses.replace(
            contents,
            forms={name: values.form_of(field.type) for name, field in self._fields.items()},
            type_names={name: str(field.type) for name, field in self._fields.items()},
            notes=contents.notes + notes,
            settings=repr(sorted(fillers.items())) if fillers else "",
        )

    def costs(self, contents: Contents, fields: Sequence[str]) -> Costs:
        chosen = [self._fields[name] for name in fields]
        share = sum(field.memory for field in chosen) / max(contents.block_bytes.sum(), 1)
        per_row = sum(_ROW_OBJECT for field in chosen if field.length is None or field.part != "context")
        memory = contents.block_bytes * share + per_row * self._sizes
        return Costs(memory, contents.block_bytes, np.ones_like(self._sizes))

    def _columns(self, slab: Slab, fields: Sequence[str]) -> Columns:
        if self._regular:
            joined: bytes | memoryview = slab.joined(examples.BOUNDARY)
        else:
            joined = examples.BOUNDARY.join([examples.regular(record) or b"" for record in slab.records()])
        chosen = [self._fields[name] for name in fields]
        parts = examples.parts_of(joined, {field.part for field in chosen})
        return {field.name: field.column(parts[field.part], len(slab)) for field in chosen}
