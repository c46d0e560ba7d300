"""TFRecord shards of `tf.train.Example` or `SequenceExample`, whose features are the fields."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa

from jaxshard._columns import Columns, check_fields
from jaxshard._fetch.view import Costs
from jaxshard._formats.columnar import ipc, values
from jaxshard._formats.format import Contents, Pin
from jaxshard._formats.tfrecord import examples
from jaxshard._formats.tfrecord.features import Field, field_of
from jaxshard._formats.tfrecord.shards import Shards
from jaxshard._formats.tfrecord.slab import Slab
from jaxshard._indexes.store import IndexStore
from jaxshard._storage.file import File
from jaxshard._storage.stores import Stores

_ROW_OBJECT = 120  # An array or a list, and the pointer to it.


class TfRecord(Shards):
    """It takes the arguments of `js.TfRecordSource`."""

    _surveyed = True

    # Set by `open`:
    _regular: bool  # Whether all the records are; see `examples.py`.
    _fillers: dict[str, pa.Scalar]  # By field.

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
        self._fields: dict[str, Field] = {}

    def _settle_fields(self, files: Sequence[File]) -> dict[str, Field]:
        """Fillers follow the rules of Parquet's `fill_null`."""
        surveys = [(file.name, index.summary["features"]) for file, index in zip(files, self._indexes, strict=True)]
        # Sorted, since the order within a record is arbitrary.
        known = sorted({name for _, survey in surveys for part in survey.values() for name in part})
        records = int(self._sizes.sum())
        if records:
            check_fields([*(self._chosen or ()), *self._fill_null], dict.fromkeys(known))
        fields = {name: field_of(name, surveys, records) for name in self._chosen or known}
        self._fill_null = {
            name: value for name, value in self._fill_null.items() if name in fields and value is not None
        }
        self._fillers = {name: values.filler(name, fields[name].type, value) for name, value in self._fill_null.items()}
        return _filled(fields, self._fillers)

    def open(self, files: Sequence[File], root: str, store: IndexStore | None) -> Contents:
        contents = super().open(files, root, store)
        self._regular = all(index.summary["regular"] for index in self._indexes)
        self._fields = self._fields or self._settle_fields(files)
        notes = [
            f"{field.absent:,} records lack the feature {name!r}, which is None in them."
            for name, field in self._fields.items()
            if field.absent and name not in self._fillers
        ]
        return dataclasses.replace(
            contents,
            forms={name: values.form_of(field.type) for name, field in self._fields.items()},
            type_names={name: str(field.type) for name, field in self._fields.items()},
            notes=contents.notes + notes,
            settings=repr(sorted(self._fill_null.items())) if self._fill_null else "",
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

    def pin(self) -> Pin:
        return {
            "fields": [
                [each.name, each.part, each.kind, each.length, each.absent, each.memory]
                for each in self._fields.values()
            ],
            "fillers": ipc.of_scalars(self._fillers),
            "max_unpacked": self._max_unpacked,
            "allow_truncated": self._allow_truncated,
        }

    @classmethod
    def from_pin(cls, pin: Pin, stores: Stores) -> Self:
        format = cls(None, {}, pin["max_unpacked"], pin["allow_truncated"])
        format._fillers = ipc.scalars(pin["fillers"])
        format._fields = _filled({name: Field(name, *rest) for name, *rest in pin["fields"]}, format._fillers)
        return format


def _filled(fields: dict[str, Field], fillers: Mapping[str, pa.Scalar]) -> dict[str, Field]:
    return fields | {name: fields[name].filled(scalar) for name, scalar in fillers.items()}
