"""The base of Parquet and Arrow: settling their fields, and turning Arrow arrays into columns."""

import dataclasses
import functools
import json
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar

import numpy as np
import pyarrow as pa

from jaxshard._common import arguments
from jaxshard._common.columns import check_fields
from jaxshard._common.errors import Error, StorageError, blame
from jaxshard._formats.catalog import Catalog, Shard
from jaxshard._formats.columnar import json_columns, schema, values
from jaxshard._formats.columnar.fields import Field, Fields, FileSchema, field_of, partitions_of
from jaxshard._formats.files import by_field
from jaxshard._formats.format import Blocks, FileFormat, not_stored, stored_as
from jaxshard._views.view import Costs

T = TypeVar("T")
Convert = Callable[[pa.Array, pa.DataType, pa.Scalar | None], T]  # `values.column_of` or `values.arrow_of`.


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class ColumnarShard(Shard):
    schema: FileSchema

    def all_null(self, column: str) -> bool:
        """Returns whether a column holds only nulls."""
        raise NotImplementedError

    def metadata(self) -> Mapping[bytes, bytes]:
        """Reads what the writer has noted in the file's schema."""
        raise NotImplementedError


C = TypeVar("C", bound=ColumnarShard)
Types = Mapping[str, pa.DataType]
FillNull = Mapping[str, Any] | float


def options_of(
    fields: Iterable[str] | None, fill_null: FillNull | None, types: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Checks a source's arguments, and returns them as `Columnar` takes them."""
    named = {name: schema.named_type(name, given) for name, given in by_field("types", types).items()}
    options = {"chosen": arguments.fields(fields), "types": named}
    if isinstance(fill_null, numbers.Real) and not isinstance(fill_null, bool):
        return options | {"fill_null": {}, "fill_numbers": fill_null}
    if not isinstance(fill_null, Mapping | None):
        raise Error(f"fill_null must be one number, or a dict with fields for its keys, not {fill_null!r}.")
    return options | {"fill_null": dict(fill_null or {})}


def _holds_numbers(kind: pa.DataType) -> bool:
    """Tells whether a column has integers or floats, or arrays of them."""
    inner = schema.nesting(kind)[1]
    return (schema.is_number(kind) or schema.is_array(kind)) and not pa.types.is_boolean(inner)


def _is_class_label(feature: Any) -> bool:
    return isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and isinstance(feature.get("names"), list)


@dataclasses.dataclass(frozen=True)
class Columnar(FileFormat[C]):
    """The format has the user's `fields` (as `chosen`), `fill_null` and `types`, and what `settle` makes of them."""

    chosen: Sequence[str] | None = not_stored()
    fill_null: Mapping[str, Any] = not_stored()
    fill_numbers: Any = not_stored()  # Where `fill_null` is one number for all the columns of numbers.
    root: str = not_stored("")  # The folder that was given. The partitions below it are fields by default.
    types: Types = stored_as(schema.of_types, schema.types)
    fields: Types = stored_as(schema.of_types, schema.types)  # The chosen ones, once they are filled.
    columns: Types = stored_as(schema.of_types, schema.types)  # All that are read, in the files' order.
    declared: pa.Schema = stored_as(schema.of_schema, schema.schema)
    fillers: Mapping[str, pa.Scalar] = stored_as(schema.of_scalars, schema.scalars)
    conversions: Mapping[str, values.Conversion] | None = not_stored()  # By field. Only a loader asks for any.

    def settle(self, catalog: Catalog[C]) -> Self:
        """Settles the fields. A file without rows has no say in them, unless all are without."""
        files = [shard.schema for shard in catalog]
        voters = [shard.schema for shard in catalog if shard.sizes.any()] or files[:1]
        below_root = (name for file in catalog.files for name in partitions_of(file, self.root))
        found = Fields(files, voters, below_root, lambda n, name: catalog[n].all_null(name), self.types, self.fill_null)
        names = self.chosen or found.default
        if voters:
            check_fields([*names, *self.fill_null, *self.types], dict.fromkeys(found.known))
        fields = {name: found.type(name) for name in names if voters}
        fill_null = self.fill_null or {name: self.fill_numbers for name in fields if _holds_numbers(fields[name])}
        fillers = {
            name: values.filler(name, fields[name], json_columns.as_stored(value, found.declared(name, fields[name])))
            for name, value in fill_null.items()
            if name in fields and value is not None
        }
        fields |= {name: fill.type for name, fill in fillers.items() if pa.types.is_null(fields[name])}
        if catalog.sizes.any():
            self._ask_for_more(found)
        columns = {name: found.types[name] for name in found.known if name in found.types}
        declared = pa.schema([found.declared(name, kind) for name, kind in fields.items()])
        return dataclasses.replace(self, fields=fields, columns=columns, declared=declared, fillers=fillers)

    def _ask_for_more(self, found: Fields) -> None:
        """Asks for the types of any columns that are read without being fields."""

    def blocks_with(self, identity: str, data_bytes: np.ndarray, costs: Costs, **others: Any) -> Blocks:
        specs = {name: values.spec_of(kind) for name, kind in self.fields.items()}
        type_names = {name: str(kind) for name, kind in self.fields.items()}
        return Blocks(identity, specs, data_bytes, costs, type_names=type_names, **others)

    def fields_of(self, shard: C, names: Iterable[str]) -> list[Field]:
        """Returns how to get each of these fields from one file."""
        return [field_of(name, self.columns[name], shard.schema, converted=name in self.types) for name in names]

    @functools.cached_property
    def json_types(self) -> Types:
        return {field.name: field.type for field in self.declared if json_columns.is_marked(field)}

    @functools.cached_property
    def _numbers(self) -> Types:
        plain = self.fields.keys() - (self.conversions or {}).keys()
        return {name: self.fields[name] for name in plain if schema.is_number(self.fields[name])}

    def converted(
        self, convert: Convert[T], fields: Sequence[Field], stored: Mapping[str, pa.Array], count: int, where: str
    ) -> dict[str, T]:
        """Returns the fields of `count` rows, from their stored columns. `where` names those rows, for errors."""
        columns: dict[str, Any] = {}
        for field in fields:
            array = stored.get(field.name)
            if (
                convert is values.column_of
                and array
                and not array.null_count
                and array.type == self._numbers.get(field.name)
            ):
                columns[field.name] = values.numbers(array)  # The plain way would agree, at many times the cost.
                continue
            place = f"The column {field.name!r} in {where}"
            with blame(place, StorageError):
                try:
                    array = field.array(stored, count)
                    conversion = (self.conversions or {}).get(field.name)
                    column = (conversion.column if conversion else convert)(
                        array, self.fields[field.name], self.fillers.get(field.name)
                    )
                    if field.name in self.json_types and isinstance(column, np.ndarray):
                        column = json_columns.parsed(column, self.json_types[field.name])
                    columns[field.name] = column
                except pa.ArrowInvalid as error:
                    raise StorageError(
                        f"{place} does not fit {field.type}: {error}. Give it another in types=."
                    ) from error
        return columns

    def class_names(self, catalog: Catalog[C]) -> dict[str, list[Any]]:
        """Returns the names of the `ClassLabel`s that Hugging Face has noted in the first file."""
        metadata = catalog[int(catalog.shard_of[0])].metadata()
        try:
            features = json.loads(metadata[b"huggingface"])["info"]["features"]
            return {field: each["names"] for field, each in features.items() if _is_class_label(each)}
        except (KeyError, ValueError, TypeError, AttributeError):
            return {}

    def field_settings(self) -> list[str]:
        fillers = [f"{name}: {fill.as_py()!r}" for name, fill in sorted(self.fillers.items())]
        return fillers + [f"{name}: parsed" for name in sorted(self.json_types)]
