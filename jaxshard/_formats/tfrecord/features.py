"""Features as fields. Each has one type, which all the records of the source decide together."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from jaxshard._columns import fresh, objects, values_of
from jaxshard._errors import Error
from jaxshard._formats.columnar import values
from jaxshard._formats.tfrecord.examples import PARTS, Part, steps_of
from jaxshard._formats.tfrecord.messages import Feature

_ELEMENTS = {"bytes_list": pa.binary(), "float_list": pa.float32(), "int64_list": pa.int64()}
_DTYPES = {"float_list": np.float32, "int64_list": np.int64}


@dataclasses.dataclass(frozen=True)
class Field:
    name: str
    part: str  # One of `PARTS`.
    kind: str
    length: int | None  # The count of values, if it is the same in every record, or every step, that has the feature.
    absent: int  # The records that lack it.
    memory: int  # Its bytes, over all records.
    filler: Any = None

    @property
    def type(self) -> pa.DataType:
        kind = _ELEMENTS[self.kind]
        if self.length != 1:
            kind = pa.list_(kind, self.length if self.length and self.kind in _DTYPES else -1)
        return kind if self.part == "context" else pa.list_(kind)

    def filled(self, scalar: pa.Scalar) -> "Field":
        """With this value for the records that lack it."""
        return dataclasses.replace(self, filler=values_of(values.column_of(pa.nulls(1), self.type, scalar))[0])

    def _values(self, feature: bytes) -> Any:
        found = getattr(Feature.FromString(feature), self.kind).value
        return np.asarray(found, _DTYPES[self.kind]) if self.kind in _DTYPES else found[:]

    def _present(self, features: list[bytes]) -> np.ndarray:
        if self.length == 1:
            joined = self._values(b"".join(features))
            return joined if self.kind in _DTYPES else objects(joined, len(joined))
        if self.length and self.kind in _DTYPES:
            return np.asarray(self._values(b"".join(features)).reshape(len(features), self.length))
        return objects(map(self._values, features), len(features))

    def _steps(self, feature_list: bytes) -> Any:
        steps = self._present(steps_of(feature_list))
        return steps.tolist() if steps.dtype.kind == "O" else steps

    def column(self, part: Part, count: int) -> np.ndarray:
        rows, found = part.find(self.name)
        present = self._present(found) if self.part == "context" else objects(map(self._steps, found), len(found))
        if len(rows) == count:
            return present
        if self.filler is not None and present.dtype.kind != "O":
            column = np.full((count, *present.shape[1:]), self.filler, present.dtype)
            column[rows] = present
        else:
            column = objects((fresh(self.filler) for _ in range(count)), count)
            column[rows] = objects(values_of(present), len(rows))
        return column


def field_of(name: str, surveys: Sequence[tuple[str, Mapping[str, Any]]], records: int) -> Field:
    """From each file's name and its `Survey.features`."""
    found = [(file, part, survey[part][name]) for file, survey in surveys for part in PARTS if name in survey[part]]
    tallies = [tally for _, _, tally in found]
    parts = {part: file for file, part, tally in found if tally["records"]}
    if len(parts) > 1:
        raise Error(
            f"{name!r} is a feature in {parts['context']}, and a feature list in {parts['feature_lists']}. "
            "Leave it out with fields=, or write the two with different names."
        )
    places: dict[str, str] = {}
    for file, _, tally in found:
        for kind, record in tally["kinds"].items():
            if record is not None:  # An empty list has no say.
                places.setdefault(kind, f"{kind} in record {record:,} of {file}")
    if len(places) > 1:
        first, second = list(places.values())[:2]
        raise Error(
            f"The feature {name!r} has {first}, but {second}. Leave it out with fields=, or write it with one type."
        )
    lengths = {tally[end] for tally in tallies if tally["least"] is not None for end in ("least", "most")}
    return Field(
        name,
        part=next(iter(parts), "context"),
        kind=min(places or [kind for tally in tallies for kind in tally["kinds"]], default="bytes_list"),
        length=lengths.pop() if len(lengths) == 1 else None,
        absent=records - sum(tally["records"] for tally in tallies),
        memory=sum(tally["bytes"] for tally in tallies),
    )
