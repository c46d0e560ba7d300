"""The tokens of consecutive documents, laid end to end."""

from typing import NamedTuple

import numpy as np

from jaxshard._columns import Columns, values_of
from jaxshard._views.packed import batched
from jaxshard._views.packed.documents import Documents


class Tokens(NamedTuple):
    """Consecutive documents."""

    values: Columns  # By field of the rows, laid end to end.
    lengths: np.ndarray  # By document.


class _Flat(NamedTuple):
    """One field of them."""

    values: np.ndarray
    lengths: np.ndarray


def tokens_of(documents: Documents, start: int, columns: Columns) -> Tokens:
    """`columns` are of the records from `start` on. `tokenize` may change the values in them."""
    column = columns[documents.field]
    if documents.tokenize and not documents.aligned:
        encoded = batched.encode(documents.tokenize, column, documents.end_token)
        if encoded:
            return Tokens({documents.field: encoded[0]}, encoded[1])
    if documents.tokenize:
        found = _tokenized(documents, start, column)
    else:
        found = {documents.field: _stored(documents, start, documents.field, column)}
    for field in documents.aligned:
        found[field] = _stored(documents, start, field, columns[field])

    values = {field: flat.values for field, flat in found.items()}
    lengths = found[documents.token_field].lengths
    values[documents.token_field] = _as_int32(documents, start, found[documents.token_field])
    for field in documents.other_fields:
        _check_lengths(documents, start, field, found[field].lengths, lengths)
    tokens = Tokens(values, lengths)
    return tokens if documents.end_token is None else _ended(documents, tokens, documents.end_token)


def _end_to_end(arrays: list[np.ndarray]) -> _Flat:
    typed = [array for array in arrays if array.size]  # NumPy calls an empty list float64.
    values = np.concatenate(typed) if typed else np.empty(0, np.int32)
    return _Flat(values, np.array(list(map(len, arrays))))


def _tokenized(documents: Documents, start: int, column: np.ndarray) -> dict[str, _Flat]:
    """Each field that `tokenize` gives."""
    arrays: dict[str, list[np.ndarray]] = {field: [] for field in documents.keys or [documents.field]}
    for record, value in enumerate(values_of(column), start):
        for field, array in documents.arrays(record, value).items():
            arrays[field].append(array)
    return {field: _end_to_end(each) for field, each in arrays.items()}


def _stored(documents: Documents, start: int, field: str, column: np.ndarray) -> _Flat:
    """A field that holds its numbers already."""
    if column.dtype.kind != "O":
        documents.stored_array(start, field, column[0])  # In a dense column, checking one row checks all.
        return _Flat(column.reshape(-1), np.full(len(column), column.shape[1]))
    numbered = enumerate(column.tolist(), start)
    return _end_to_end([documents.stored_array(record, field, value) for record, value in numbered])


def _as_int32(documents: Documents, start: int, tokens: _Flat) -> np.ndarray:
    narrow = tokens.values.astype(np.int32, copy=False)
    if np.can_cast(tokens.values.dtype, np.int32) or np.array_equal(tokens.values, narrow):
        return narrow
    place = np.argmax(tokens.values != narrow)
    record = start + int(np.searchsorted(np.cumsum(tokens.lengths), place, "right"))
    problem = f"has the token {tokens.values[place]}, which does not fit int32"
    raise documents.error(record, documents.token_field, problem)


def _check_lengths(documents: Documents, start: int, field: str, lengths: np.ndarray, wanted: np.ndarray) -> None:
    differs = lengths != wanted
    if differs.any():
        row = int(differs.argmax())
        problem = f"has {lengths[row]:,} values for {wanted[row]:,} tokens; their lengths must be equal"
        raise documents.error(start + row, field, problem)


def _ended(documents: Documents, tokens: Tokens, end_token: int) -> Tokens:
    """Adds the end tokens. An aligned field repeats its last value under each."""
    values, lengths = tokens
    ends = np.cumsum(lengths)
    ended = {documents.token_field: np.insert(values[documents.token_field], ends, end_token)}
    for field in documents.other_fields:
        last = np.zeros(len(ends), values[field].dtype)
        last[lengths > 0] = values[field][ends[lengths > 0] - 1]
        ended[field] = np.insert(values[field], ends, last)
    return Tokens(ended, lengths + 1)
