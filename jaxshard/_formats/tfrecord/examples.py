"""Takes many records apart by feature at once. An Example is read as a SequenceExample that has only its context.

A record is *regular* if it is laid out as protobuf itself writes it: each name once, each with a value. Other writers
may leave out an empty value, and Examples that were joined may repeat a name.

Protobuf parses messages that are laid end to end as one: it merges their single fields, and joins their repeated ones.
So beside `SequenceExample` as TensorFlow defines it, there are other readings of the same bytes. One in which the
wrappers are single and the contents repeated turns many records into columns, in one call.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from jaxshard._common.columns import Columns, fresh, objects, values_of
from jaxshard._common.errors import Error
from jaxshard._formats.columnar import values
from jaxshard._native import examples as native

KINDS = ("bytes_list", "float_list", "int64_list")
_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {
    "bytes": _Field.TYPE_BYTES,
    "float": _Field.TYPE_FLOAT,
    "int64": _Field.TYPE_INT64,
    "string": _Field.TYPE_STRING,
}
_LISTS = ["BytesList bytes_list", "FloatList float_list", "Int64List int64_list"]
# Each message's fields, numbered from 1.
_MESSAGES = {
    "BytesList": ["repeated bytes value"],
    "FloatList": ["repeated float value"],
    "Int64List": ["repeated int64 value"],
    "Feature": [f"oneof {field}" for field in _LISTS],
    "FeatureList": ["repeated Feature feature"],
    "Features": ["repeated Features.FeatureEntry feature"],
    "FeatureLists": ["repeated FeatureLists.FeatureListEntry feature_list"],
    "SequenceExample": ["Features context", "FeatureLists feature_lists"],
    # Reads SequenceExamples as all the names in each part, and the value of each as bytes.
    "MergedEntries": ["repeated bytes key", "repeated bytes value"],
    "MergedPart": ["MergedEntries entries"],
    "MergedExamples": ["MergedPart context", "MergedPart feature_lists"],
    # Reads Features as each one's list, by kind.
    "FeaturesByKind": [f"repeated {field}" for field in _LISTS],
}

_ELEMENTS = {"bytes_list": pa.binary(), "float_list": pa.float32(), "int64_list": pa.int64()}
_DTYPES = {"float_list": np.float32, "int64_list": np.int64}


def _add_fields(message: Any, fields: list[str]) -> None:
    for number, text in enumerate(fields, 1):
        *marks, kind, name = text.split()
        label = _Field.LABEL_REPEATED if "repeated" in marks else _Field.LABEL_OPTIONAL
        field = message.field.add(name=name, number=number, label=label, type=_SCALARS.get(kind, _Field.TYPE_MESSAGE))
        if kind not in _SCALARS:
            field.type_name = f".{kind}"
        if "oneof" in marks:
            field.oneof_index = 0


def _pool() -> Any:
    """Returns a pool of our own, so that nothing clashes with TensorFlow's messages."""
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    messages = {name: file.message_type.add(name=name) for name in _MESSAGES}
    for name, fields in _MESSAGES.items():
        _add_fields(messages[name], fields)
    messages["Feature"].oneof_decl.add(name="kind")
    for name in ("Feature", "FeatureList"):
        entry = messages[f"{name}s"].nested_type.add(name=f"{name}Entry", options={"map_entry": True})
        _add_fields(entry, ["string key", f"{name} value"])
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


def _message(name: str) -> Any:
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(name))


_POOL = _pool()
BytesList = _message("BytesList")
SequenceExample = _message("SequenceExample")
Feature = _message("Feature")
MergedExamples = _message("MergedExamples")
FeaturesByKind = _message("FeaturesByKind")


PARTS = ("context", "feature_lists")
_BOUNDARY_NAME = b"\xff\xff"  # No feature has this name, since it is not UTF-8.
# It goes between two records, and adds that name, with no value, to each part. It has 16 bytes, as `Records` needs.
BOUNDARY = MergedExamples(**{part: {"entries": {"key": [_BOUNDARY_NAME]}} for part in PARTS}).SerializeToString()


def regular(record: bytes) -> bytes | None:
    """Returns the same record laid out regularly, or None if it is some other message or none at all."""
    try:
        example = SequenceExample.FromString(record)
    except DecodeError:
        return None
    example.DiscardUnknownFields()
    written: bytes = example.SerializeToString()
    if len(written) != len(record) and len(written) != SequenceExample.FromString(record).ByteSize():
        return None  # Some of its fields were unknown.
    return written


def check_name(name: str, file: str) -> None:
    """Refuses a feature's name that is itself a message. Lists of Examples parse as one Example with such names."""
    if not name or name[0] >= " ":  # A message's first few fields have tags that are control characters.
        return
    try:
        BytesList.FromString(name.encode())
    except DecodeError:
        return
    raise another_message(f"A record of {file}")


def another_message(record: str) -> Error:
    return Error(
        f"{record} is neither a tf.train.Example nor a SequenceExample. Copy such records into ArrayRecord files, "
        "and parse them in a transform."
    )


def steps_of(feature_list: bytes) -> list[bytes]:
    """Returns the Feature of each step."""
    return list(BytesList.FromString(feature_list).value[:])


class Part:
    """Holds one of `PARTS` for some records."""

    def __init__(self, entries: Any, keep_empty: bool) -> None:
        """`entries` has all the names in order, with a boundary between two records, and all the values."""
        names = entries.key[:]
        self._values = objects(entries.value[:], len(entries.value))
        # Names are numbered as they first appear. 0 is the boundary, and later also whatever is left out.
        self._numbers = dict(zip(dict.fromkeys([_BOUNDARY_NAME, *names]), itertools.count()))
        numbers = np.fromiter(map(self._numbers.__getitem__, names), np.int64, len(names))
        self._rows = np.cumsum(numbers == 0)[numbers != 0]  # By value.
        numbers = numbers[numbers != 0]
        assert len(numbers) == len(self._values)
        if not keep_empty:
            numbers[~self._values.astype(bool)] = 0
        numbers = numbers.astype(np.min_scalar_type(len(self._numbers)))  # NumPy radix-sorts short integers.
        self._order = np.argsort(numbers, kind="stable")  # The values by name. `_cuts` says where each name starts.
        self._cuts = np.append(0, np.cumsum(np.bincount(numbers, minlength=len(self._numbers))))

    def names(self) -> Iterator[str]:
        return (name.decode() for name in self._numbers if name != _BOUNDARY_NAME)

    def find(self, name: str) -> tuple[np.ndarray, list[bytes]]:
        """Returns the rows that have a name, ascending, and the Feature or FeatureList of each."""
        number = self._numbers.get(name.encode())
        places = self._order[:0] if number is None else self._order[self._cuts[number] : self._cuts[number + 1]]
        return self._rows[places], self._values[places].tolist()


def parts_of(joined: bytes | memoryview, parts: Iterable[str] = PARTS) -> dict[str, Part]:
    """Parses regular records that are joined by `BOUNDARY`. As in TensorFlow, a Feature of no kind counts as absent."""
    merged = MergedExamples.FromString(joined)
    return {part: Part(getattr(merged, part).entries, keep_empty=part != "context") for part in parts}


@dataclasses.dataclass(frozen=True)
class Field:
    """Reads a feature as a field. It has one type, which all the records of the source decide together."""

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
        """Returns a copy that gives this value to the records that lack the feature."""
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
        return present if len(rows) == count else self._spread(present, rows, count)

    def column_of_lists(self, lists: native.FeatureValues) -> np.ndarray | None:
        """Returns the column from what the kernel has parsed, or None if that does not have this field's length."""
        if self.length is not None and lists.present and lists.length != self.length:
            return None
        if self.length == 1:
            present = lists.values
        elif self.length and self.kind in _DTYPES:
            present = lists.values.reshape(-1, self.length)
        else:
            stops = np.cumsum(lists.counts[lists.counts >= 0]).tolist()
            joined = lists.values if self.kind in _DTYPES else lists.values.tolist()
            present = objects(map(joined.__getitem__, map(slice, [0, *stops], stops)), len(stops))
        count = len(lists.counts)
        return present if len(present) == count else self._spread(present, np.flatnonzero(lists.counts >= 0), count)

    def _spread(self, present: np.ndarray, rows: np.ndarray, count: int) -> np.ndarray:
        """Returns a column that has these values in these rows, and the filler in the others."""
        if self.filler is not None and present.dtype.kind != "O":
            column = np.full((count, *present.shape[1:]), self.filler, present.dtype)
            column[rows] = present
        else:
            column = objects((fresh(self.filler) for _ in range(count)), count)
            column[rows] = objects(values_of(present), len(rows))
        return column


def columns_by_kernel(records: native.Records, fields: Sequence[Field]) -> Columns | None:
    """Parses the fields without the GIL. Returns None for feature lists and unusual records, which protobuf parses."""
    if any(field.part != "context" for field in fields):
        return None
    found = records.features({field.name: KINDS.index(field.kind) + 1 for field in fields})
    if found is None:
        return None
    columns = {}
    for field in fields:
        if (column := field.column_of_lists(found[field.name])) is None:
            return None
        columns[field.name] = column
    return columns


def field_of(name: str, surveys: Sequence[tuple[str, Mapping[str, Any]]], records: int) -> Field:
    """Settles a feature's type from each file's name and its `Survey.features`."""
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
