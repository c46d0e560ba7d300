"""The protobuf messages: `SequenceExample` as TensorFlow defines it, and other readings of the same bytes.

Protobuf parses messages that are laid end to end as one: it merges their single fields, and joins their repeated ones.
So a reading in which the wrappers are single and the contents repeated turns many records into columns, in one call.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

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
    # Of SequenceExamples: all the names in each part, and the value of each as bytes.
    "MergedEntries": ["repeated bytes key", "repeated bytes value"],
    "MergedPart": ["MergedEntries entries"],
    "MergedExamples": ["MergedPart context", "MergedPart feature_lists"],
    # Of Features: each one's list, by kind.
    "Lists": [f"repeated {field}" for field in _LISTS],
}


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
    """A pool of our own, so that nothing clashes with TensorFlow's messages."""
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
Lists = _message("Lists")
