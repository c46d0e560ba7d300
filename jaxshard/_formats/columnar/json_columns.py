"""Parses the values that Hugging Face's datasets stores as JSON, as it does for tool calls and other uneven data.

Other writers' readers give a JSON column as text, and so do we. A field's metadata therefore marks those to be parsed.
"""

import contextlib
import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from jaxshard._common.columns import objects
from jaxshard._common.errors import Error
from jaxshard._formats.columnar import schema

_MARK = b"jaxshard.parse_json"  # `js.write` stores it, so it never changes.
_DECODER = json.JSONDecoder(strict=False, parse_constant=lambda name: None if name == "NaN" else float(name))
# A string; a comma that ends an object; or a number that may have zeros in front, or lack any of its digits.
_LENIENT = re.compile(
    r'"(?:[^"\\]|\\.)*"?|-Infinity|,(?=\s*\})|(-[0-9]*|[0-9]+)(\.[0-9]*)?([eE][-+]?[0-9]*)?', re.DOTALL
)


def has_json(kind: pa.DataType) -> bool:
    return any(isinstance(leaf, pa.JsonType) for leaf in schema.leaf_types(kind))


def _stays_text(feature: Any) -> bool:
    """Tells whether a feature of datasets has a `Json(decode=False)` in it."""
    if not isinstance(feature, dict):
        return False
    is_undecoded = feature.get("_type") == "Json" and feature.get("decode") is False
    return is_undecoded or any(map(_stays_text, feature.values()))


def marked(written: pa.Schema) -> pa.Schema:
    """Returns a file's schema without its metadata, and with a mark on each field that datasets would parse."""
    about = (written.metadata or {}).get(b"huggingface")
    written = written.remove_metadata()
    if about is None:
        return written
    for number, field in enumerate(written):
        if has_json(field.type) and not _stays_text(
            json.loads(about).get("info", {}).get("features", {}).get(field.name)
        ):
            written = written.set(number, field.with_metadata({**(field.metadata or {}), _MARK: b""}))
    return written


def is_marked(field: pa.Field) -> bool:
    return _MARK in (field.metadata or {})


def _with_json(kind: pa.DataType, other: pa.DataType) -> pa.DataType:
    """Returns a plain type with JSON wherever `other` has it."""
    if isinstance(other, pa.JsonType):
        return pa.json_() if kind == pa.string() else kind
    if pa.types.is_struct(kind) and pa.types.is_struct(other):
        theirs = {field.name: field.type for field in other}
        return pa.struct({field.name: _with_json(field.type, theirs.get(field.name, pa.null())) for field in kind})
    if schema.is_list(kind) and schema.is_list(other) and not pa.types.is_map(kind):
        return pa.list_(_with_json(kind.value_type, other.value_type), getattr(kind, "list_size", -1))
    return kind


def settled(name: str, kind: pa.DataType, schemas: Iterable[pa.Schema]) -> pa.Field | None:
    """Returns the marked field for a column of type `kind` that the files want parsed, or None if they do not."""
    fields = [written.field(name) for written in schemas if written.get_field_index(name) >= 0]
    if not any(map(is_marked, fields)):
        return None
    for field in filter(is_marked, fields):
        kind = _with_json(kind, field.type)
    for field in fields:
        plain = schema.plain(field.type)
        if _with_json(plain, kind) != _with_json(plain, field.type):
            raise Error(
                f"The column {name!r} holds JSON in some files where others hold text. "
                "To read all as text, give it a type with strings in types=. Or leave it out with fields=."
            )
    return pa.field(name, kind, metadata={_MARK: b""})


def _strict(token: re.Match[str]) -> str:
    whole, fraction, exponent = token.groups()
    if whole is None:
        return "" if token[0] == "," else token[0]
    number = ("-" if whole.startswith("-") else "") + (whole.lstrip("-0") or "0")
    if fraction is None and exponent is None:
        return number
    return f"{number}{fraction or '.'}0{exponent if exponent and exponent[-1].isdigit() else ''}"


def _loads(text: str) -> Any:
    """Parses as datasets does, which stores a string unquoted if its lenient parser takes it. Other text stays text."""
    try:
        try:
            return _DECODER.decode(text)
        except json.JSONDecodeError:
            return _DECODER.decode(_LENIENT.sub(_strict, text))
    except (ValueError, RecursionError):
        return text


def _dumps(value: Any) -> str:
    """Returns a value as JSON. As in datasets, a string that is JSON already stands for what it spells."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            json.loads(value)
            return value
    return json.dumps(value)


def _at_json(function: Callable[[Any], Any], value: Any, kind: pa.DataType) -> Any:
    """Returns a value with `function` applied wherever its type has JSON."""
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        return function(value)
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {field.name: _at_json(function, value.get(field.name), field.type) for field in kind}
    if isinstance(value, list) and schema.is_list(kind) and not pa.types.is_map(kind):
        return [_at_json(function, element, kind.value_type) for element in value]
    return value


def parsed(column: Sequence[Any] | np.ndarray, kind: pa.DataType) -> np.ndarray:
    """Returns a column with Python's values in place of each text of JSON."""
    return objects((_at_json(_loads, value, kind) for value in column), len(column))


def as_stored(value: Any, field: pa.Field) -> Any:
    """Returns a value of `fill_null` as the files would hold it in this field."""
    try:
        return _at_json(_dumps, value, field.type) if is_marked(field) else value
    except (TypeError, ValueError) as error:
        raise Error(f"fill_null gives {value!r} for {field.name!r}, which holds JSON: {error}.") from error
