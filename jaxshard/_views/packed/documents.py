"""Reads a source's documents and makes arrays of tokens of them, with errors that name the record."""

import contextlib
import dataclasses
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxshard._common import codecs
from jaxshard._common.casts import exact_cast, first_changed
from jaxshard._common.columns import (
    Columns,
    allocate,
    check_fields,
    fresh,
    is_exact,
    objects,
    records_of,
    take,
    values_of,
)
from jaxshard._common.errors import Error, StorageError, is_io, unknown
from jaxshard._transforms import pixels
from jaxshard._views.fetch import Request
from jaxshard._views.packed.hugging_face import PlainSpecials, is_encode
from jaxshard._views.skipping import FIRST_TRIED, OFFER, Faults
from jaxshard._views.view import View

TOKENS = "tokens"  # The key, in a dict that `tokenize` gives, and so the field in the rows.
Tokenize = Callable[[Any], Any]
_FIRST = 16  # The documents that tell one tokenizer from another. It shapes the names of cached counts.
_SLAB = 128  # Documents at a time, so that their encodings stay in the processor's cache.
_SHORT = 100  # Characters.
NULL = "records with a null or missing field"
UNTOKENIZABLE = "records that cannot be tokenized"


class Read(NamedTuple):
    """Some documents, with the values that the source gives."""

    records: Sequence[int]
    columns: Columns

    def copy(self, rows: slice = slice(None)) -> "Read":
        """Returns a copy of some, which `tokenize` may change."""
        return Read(self.records[rows], take(self.columns, np.arange(len(self.records))[rows]))


@dataclasses.dataclass(frozen=True)
class Documents:
    """A field of a source's records, and how it becomes tokens."""

    source: View
    field: str
    aligned: Sequence[str]  # Those that the source holds.
    end_token: int | None
    tokenize: Tokenize | None
    keys: Sequence[str] = ()  # Of the dicts that `tokenize` gives, if it gives dicts.
    plain_specials: PlainSpecials | None = None  # Those of `tokenize`. They go wherever it is pickled.
    whole: Sequence[str] = ()  # The aligned fields that have one number for a whole document.

    @property
    def token_field(self) -> str:
        """Returns where the rows have their tokens."""
        return TOKENS if self.keys else self.field

    @property
    def other_fields(self) -> list[str]:
        """Returns the aligned fields of the rows."""
        return [*(key for key in self.keys if key != TOKENS), *self.aligned]

    @property
    def by_token(self) -> list[str]:
        """Returns the aligned fields in which each token has a value of its own. They make the documents examples."""
        return [field for field in self.other_fields if field not in self.whole]

    def first(self, skips: bool) -> Read:
        """Reads the first few documents, if there are any. With `skips`, they are the first good ones."""
        if not self.source.records:
            return Read([], {})
        wanted = int(min(self.source.block_sizes[0], _FIRST))
        faults = Faults(skips)
        if not skips:
            return self.read(range(wanted), self.stored(range(wanted)), faults)
        good: list[Read] = []
        for ids in (range(wanted), range(wanted, min(self.source.records, FIRST_TRIED))):
            if ids and len(good) < wanted:
                read = self.read(ids, self.stored(ids), faults)
                for row in range(len(read.records)):
                    if len(good) < wanted and self._is_good(one := read.copy(slice(row, row + 1)), faults):
                        good.append(one)
        if not good:
            raise faults.none_is_good()
        columns = {field: objects(values_of(one.columns[field])[0] for one in good) for field in good[0].columns}
        return Read([one.records[0] for one in good], columns)

    def _is_good(self, one: Read, faults: Faults) -> bool:
        try:
            _flattened(self.learnt_from(one), one.copy())
        except Error as error:
            faults.add(one.records[0], UNTOKENIZABLE, error)
        return one.records[0] not in faults.found

    def learnt_from(self, first: Read) -> "Documents":
        """Learns from the first documents whether `tokenize` gives dicts, and which fields are one number."""
        given = self._first_dict(first) if self.tokenize and first.records else {}
        whole = [key for key, value in given.items() if key != TOKENS and _is_number(value)]
        for field in self.aligned:
            if (spec := self.source.specs.get(field)) and not spec.on_host:
                whole += [field] * (spec.shape == ())
            elif first.records:
                whole += [field] * _is_number(self.first_value(first, field))
        keys = (TOKENS, *sorted(given.keys() - {TOKENS})) if given else ()
        return dataclasses.replace(self, keys=keys, whole=whole)

    def first_value(self, first: Read, field: str) -> Any:
        return self.decoded(first.records[0], field, fresh(values_of(first.columns[field])[0]))

    def lacks_an_end(self, first: Read) -> bool:
        """Tells whether the documents are plain text that `tokenize` does not end with a token of its own."""
        if not self.tokenize or self.by_token or not first.records:
            return False
        if not isinstance(text := self.first_value(first, self.field), str):
            return False
        try:
            lasts = [self.arrays(0, each)[self.token_field][-1:].tolist() for each in ("", text[:_SHORT] or "a")]
        except Error:
            self.arrays(first.records[0], text)  # If it fails on a real document too, that is what to tell.
            return True
        return not lasts[0] or lasts[0] != lasts[1]

    def _first_dict(self, first: Read) -> Mapping[str, Any]:
        for record, stored in zip(first.records, values_of(first.columns[self.field]), strict=True):
            value = self.decoded(record, self.field, fresh(stored))
            if not are_tokens(value):
                given = self._call(record, value)
            elif len(value):
                given = self._try_on_tokens(record, value)
            else:
                continue
            if isinstance(given, Mapping) and TOKENS in given and all(isinstance(key, str) for key in given):
                return given
            break
        return {}

    def _try_on_tokens(self, record: int, value: Any) -> Any:
        """Tries `tokenize` on a list of integers. Such lists are packed as they are, unless it makes dicts of them."""
        try:
            given = self._call(record, fresh(value))
        except StorageError:
            raise
        except Error:  # It is a tokenizer of text.
            return None
        if isinstance(given, Mapping) and TOKENS in given:
            return given
        if are_tokens(ids := ids_of(given)) and not np.array_equal(ids, value):
            raise Error(
                f"The field {self.field!r} holds tokens already, but tokenize makes others of them in "
                f"{self.source.locate(record)}. To pack those, return {{{TOKENS!r}: those}}. To pack the field as it "
                "is, leave out tokenize."
            )
        return None

    def stored(self, ids: Sequence[int] | np.ndarray) -> Columns:
        """Fetches these records, and leaves any decoding to `read`."""
        return Request(self.source, np.asarray(ids)).rows(None, copy=bool(self.source.decode))

    def read(self, ids: Sequence[int], stored: Columns, faults: Faults) -> Read:
        """Returns the documents in fetched rows, but for those that are broken or null."""
        fields = self.field, *self.aligned
        if not self.source.decode:
            check_fields(fields, stored)
            if not any(value is None for field in fields for value in _objects_in(stored[field])):
                return Read(ids, {field: stored[field] for field in fields})
        found = {}
        for record, row in zip(ids, records_of(stored, len(ids)), strict=True):
            if (values := faults.decoded(self.source, record, row)) is None:
                continue
            known = values if isinstance(values, Mapping) else {}
            if (field := next((field for field in fields if known.get(field) is None), None)) is None:
                found[record] = values
            elif field in known:
                faults.add(record, NULL, self.error(record, field, "is null. fill_null= can give it a value"))
            else:
                faults.add(record, NULL, Error(f"In {self.source.locate(record)}: {unknown('field', field, known)}"))
        if not self.source.decode:  # Arrays keep their types.
            rows = np.flatnonzero(np.isin(ids, [*found]))
            return Read([*found], {field: stored[field][rows] for field in fields})
        return Read([*found], {field: objects(values[field] for values in found.values()) for field in fields})

    def decoded(self, record: int, field: str, value: Any) -> Any:
        """Decodes bytes by the field's extension or, for `tokenize`, as text."""
        if isinstance(value, bytes):
            try:
                value = (pixels.codec(field) or bytes)(value)
                if self.tokenize and field == self.field and isinstance(value, bytes):
                    value = codecs.text(value)
            except Exception as error:
                raise self._failure(record, field, error) from error
        return value

    def arrays(self, record: int, value: Any) -> Columns:
        """Returns what `tokenize` makes of one document, by field of the rows."""
        value = self.decoded(record, self.field, value)
        if not self.keys and are_tokens(value):
            return {self.field: np.asarray(value)}
        given = self._call(record, value)
        if not self.keys:
            return {self.field: self._given_array(record, None, given)}
        if not isinstance(given, Mapping) or given.keys() != set(self.keys):
            raise self._wrong_return(record, given, f"It must always give the keys {list(self.keys)}, as at first.")
        return {key: self._given_array(record, key, given[key]) for key in self.keys}

    def _call(self, record: int, value: Any) -> Any:
        assert self.tokenize
        try:
            return self.tokenize(value)
        except StorageError:
            raise
        except Exception as error:
            raise self._failure(record, self.field, error) from error

    def _given_array(self, record: int, key: str | None, given: Any) -> np.ndarray:
        """Checks what `tokenize` gave, under `key` if in a dict, and returns it as an array."""
        if isinstance(given, Mapping) and TOKENS in given and key is None:
            raise self._wrong_return(record, given, "Give a dict, with text for keys, for every document or for none.")
        if not isinstance(given, str | bytes | Mapping):
            with contextlib.suppress(ValueError, TypeError):
                array = np.array(ids_of(given))  # A copy, since the function may use its own again.
                array = array[None] if key in self.whole else array
                if _is_list_of(array, "iu" if key in (None, TOKENS) else "biuf"):
                    return array
        if key in self.whole:
            raise self._wrong_return(record, given, "It must be one number, as at first.", key)
        raise self._wrong_return(record, given, remedy(given), key)

    def _wrong_return(self, record: int, given: Any, remedy: str, key: str | None = None) -> Error:
        under = "" if key is None else f" under {key!r}"
        place = f"the field {self.field!r} of {self.source.locate(record)}"
        return Error(f"tokenize returned {describe(given)}{under} for {place}. {remedy}")

    def stored_array(self, record: int, field: str, value: Any) -> np.ndarray:
        """Returns a field's value that needs no tokenizing, as a flat array."""
        value = self.decoded(record, field, value)
        if isinstance(value, str | bytes):
            raise self.error(record, field, "is text, not integers. Pass tokenize=")
        try:
            array = np.asarray(value)
        except Exception as error:
            raise self._failure(record, field, error) from error
        if field in self.whole:
            if not _is_number(array):
                raise self.error(record, field, f"must be one number, as at first, not {describe(array)}")
            spec = self.source.stored_specs().get(field)  # Python's numbers have lost it, and JSON writes 1.0 as 1.
            cast = exact_cast(array[None], spec.dtype) if spec and not spec.on_host else None
            return array[None] if cast is None else cast
        if field == self.field and not _is_list_of(array, "iu"):
            problem = f"must be a list of integers, not {describe(array)}"
            raise self.error(record, field, f"{problem}. Pass tokenize=")
        if not _is_list_of(array, "biuf"):
            raise self.error(record, field, f"must be a list of numbers, not {describe(array)}")
        spec = self.source.specs.get(field)
        if spec and spec.on_host and not is_exact(value, array):
            raise self.error(record, field, f"has {value!r:.60}, whose values no one type holds. Give them one type")
        return array

    def error(self, record: int, field: str, problem: str) -> Error:
        """Returns the error for a field of a record. `problem` goes on from the field's name, as in "is null"."""
        if field in self.keys and field != self.field:
            return Error(f"The {field!r} that tokenize returned for {self.source.locate(record)} {problem}.")
        return Error(f"The field {field!r} of {self.source.locate(record)} {problem}.")

    def _failure(self, record: int, field: str, cause: Exception) -> Error:
        error = self.error(record, field, f"cannot be turned into tokens: {cause!r:.300}")
        return Error(f"{error}{OFFER}")


class Tokens(NamedTuple):
    """The tokens of some documents."""

    values: Columns  # By field of the rows, laid end to end.
    lengths: np.ndarray  # By document.


def tokens_of(documents: Documents, ids: Sequence[int], stored: Columns, faults: Faults) -> Tokens:
    """Returns the tokens of fetched rows, whose values `tokenize` may change. A bad document has none."""
    read = documents.read(ids, stored, faults)
    if faults.skips:
        slabs = (slice(start, start + _SLAB) for start in range(0, len(read.records), _SLAB))
        tokens = _joined(documents, [each for rows in slabs for each in _good_ones(documents, read, rows, faults)])
    else:
        tokens = _flattened(documents, read)
    values, lengths = _finished(documents, tokens)
    if len(lengths) == len(ids):
        return Tokens(values, lengths)
    with_bad = np.zeros(len(ids), np.int64)
    with_bad[~np.isin(ids, [*faults.found])] = lengths
    return Tokens(values, with_bad)


def sample_tokens(documents: Documents, first: Read) -> Tokens:
    """Returns the tokens of the first documents, which stay as they are."""
    return _finished(documents, _flattened(documents, first.copy()))


def _good_ones(documents: Documents, read: Read, rows: slice, faults: Faults) -> list[Tokens]:
    """Returns `_flattened` of some documents. If one of them is to be skipped, each is tried alone."""
    places = range(len(read.records))[rows]
    try:
        return [_flattened(documents, read.copy(rows))]
    except Error as error:
        if len(places) == 1 or is_io(error):
            faults.add(read.records[places[0]], UNTOKENIZABLE, error)
            return []
    return [each for row in places for each in _good_ones(documents, read, slice(row, row + 1), faults)]


def _joined(documents: Documents, pieces: list[Tokens]) -> Tokens:
    if len(pieces) == 1:
        return pieces[0]
    fields = documents.token_field, *documents.other_fields
    values = {field: _end_to_end([each.values[field] for each in pieces]).values for field in fields}
    return Tokens(values, np.concatenate([np.empty(0, np.int64), *(each.lengths for each in pieces)]))


def _flattened(documents: Documents, read: Read) -> Tokens:
    """Returns the documents' tokens as they are until `_finished`."""
    records, columns = read
    column = columns[documents.field]
    if not documents.tokenize:
        found = {documents.field: _stored(documents, records, documents.field, column)}
    elif encoded := encode(documents.tokenize, column):
        found = {documents.field: encoded}
    else:
        found = _tokenized(documents, records, column)
    for field in documents.aligned:
        found[field] = _stored(documents, records, field, columns[field])

    values = {field: flat.values for field, flat in found.items()}
    lengths = found[documents.token_field].lengths
    values[documents.token_field] = _as_int32(documents, records, found[documents.token_field])
    for field in documents.by_token:
        _check_lengths(documents, records, field, found[field].lengths, lengths)
    return Tokens(values, lengths)


def _finished(documents: Documents, tokens: Tokens) -> Tokens:
    """Adds any end tokens, and repeats a document's own numbers under all its tokens."""
    values, lengths = tokens if documents.end_token is None else _ended(documents, tokens, documents.end_token)
    return Tokens(values | {field: tokens.values[field].repeat(lengths) for field in documents.whole}, lengths)


class _Flat(NamedTuple):
    """One field of some documents, laid end to end."""

    values: np.ndarray
    lengths: np.ndarray


def _tokenized(documents: Documents, records: Sequence[int], column: np.ndarray) -> dict[str, _Flat]:
    """Returns each field that `tokenize` gives."""
    arrays: dict[str, list[np.ndarray]] = {field: [] for field in documents.keys or [documents.field]}
    for record, value in zip(records, values_of(column), strict=True):
        for field, array in documents.arrays(record, value).items():
            arrays[field].append(array)
    return {field: _end_to_end(each) for field, each in arrays.items()}


def _stored(documents: Documents, records: Sequence[int], field: str, column: np.ndarray) -> _Flat:
    """Flattens a field that holds its numbers already."""
    if column.dtype.kind != "O":
        size = len(documents.stored_array(records[0], field, column[0]))  # In a dense column, one row tells of all.
        return _Flat(column.reshape(-1), np.full(len(column), size))
    numbered = zip(records, column.tolist(), strict=True)
    return _end_to_end([documents.stored_array(record, field, value) for record, value in numbered])


def _end_to_end(arrays: list[np.ndarray]) -> _Flat:
    typed = [array for array in arrays if array.size]  # NumPy calls an empty list float64.
    values = np.concatenate(typed) if typed else np.empty(0, np.int32)
    return _Flat(values, np.array(list(map(len, arrays))))


def _as_int32(documents: Documents, records: Sequence[int], tokens: _Flat) -> np.ndarray:
    int32 = np.dtype(np.int32)
    if (narrow := exact_cast(tokens.values, int32)) is not None:
        return narrow
    (place,) = first_changed(tokens.values, int32)
    record = records[int(np.searchsorted(np.cumsum(tokens.lengths), place, "right"))]
    problem = f"has the token {tokens.values[place]}, which does not fit int32"
    raise documents.error(record, documents.token_field, problem)


def _check_lengths(
    documents: Documents, records: Sequence[int], field: str, lengths: np.ndarray, wanted: np.ndarray
) -> None:
    differs = lengths != wanted
    if differs.any():
        row = int(differs.argmax())
        problem = f"has {lengths[row]:,} values for {wanted[row]:,} tokens; their lengths must be equal"
        raise documents.error(records[row], field, problem)


def _ended(documents: Documents, tokens: Tokens, end_token: int) -> Tokens:
    """Adds the end tokens. An aligned field repeats its last value there, until `labels.py` mends it."""
    values, lengths = tokens
    ends = np.cumsum(lengths)
    ended = {documents.token_field: np.insert(values[documents.token_field], ends, end_token)}
    for field in documents.by_token:
        last = np.zeros(len(ends), values[field].dtype)
        last[lengths > 0] = values[field][ends[lengths > 0] - 1]
        ended[field] = np.insert(values[field], ends, last)
    return Tokens(ended, lengths + 1)


def encode(tokenize: Tokenize, texts: np.ndarray) -> _Flat | None:
    """Returns the texts' tokens as int32, or None if each must be tokenized alone.

    It is a short cut for a Hugging Face tokenizer's `encode`, whose batch call gives the same tokens and frees the GIL.
    """
    tokenizer = getattr(tokenize, "__self__", None)
    if not is_encode(tokenize) or set(map(type, values_of(texts))) != {str}:
        return None
    slabs = []
    lengths: list[int] = []
    for start in range(0, len(texts), _SLAB):
        try:
            encodings = _encodings(tokenizer, texts[start : start + _SLAB].tolist())
        except Exception:  # Single calls will find the record that is to blame.
            return None
        slabs.append(np.concatenate(list(map(ids_of, encodings)), dtype=np.int32, casting="unsafe"))
        if slabs[-1].min(initial=0) < 0:  # The tokenizer's ids are uint32.
            return None
        lengths += map(len, encodings)
    return _Flat(np.concatenate(slabs, out=allocate((sum(map(len, slabs)),), np.dtype(np.int32))), np.array(lengths))


def _encodings(tokenizer: Any, texts: list[str]) -> list[Any]:
    encodings = getattr(tokenizer, "encode_batch_fast", tokenizer.encode_batch)(texts)  # The former skips offsets.
    may_be_padded_to_longest = len(set(map(len, encodings))) == 1
    return list(map(tokenizer.encode, texts) if may_be_padded_to_longest else encodings)


def ids_of(value: Any) -> Any:
    """Returns the tokens of a Hugging Face `Encoding`, and any other value as it is."""
    if hasattr(type(value), "ids_dlpack"):  # From tokenizers 1.0 on, a list would cost more than tokenizing.
        return np.from_dlpack(value.ids_dlpack)
    return getattr(value, "ids", value)


def are_tokens(value: Any) -> bool:
    """Tells whether this is a flat list of integers, or an empty one."""
    if isinstance(value, str | Mapping):
        return False
    try:
        return _is_list_of(np.asarray(value), "iu")
    except ValueError:
        return False


def _is_number(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return not value.ndim and value.dtype.kind in "biuf"
    return isinstance(value, numbers.Real | np.bool_)


def _objects_in(column: np.ndarray) -> list[Any]:
    """Returns the values of a column that can hold a null."""
    return column.tolist() if isinstance(column, np.ndarray) and column.dtype.kind == "O" else []


def _is_list_of(array: np.ndarray, kinds: str) -> bool:
    """Tells whether an array is flat, and empty or of one of NumPy's kinds."""
    return array.ndim == 1 and (not array.size or array.dtype.kind in kinds)


def describe(value: Any) -> str:
    """Describes what `tokenize` gave, for a message."""
    if isinstance(value, Mapping):
        return f"a {type(value).__name__} with the keys {list(value)}"
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)}"
    return "None" if value is None else f"the {type(value).__name__} {value!r:.60}"


def remedy(value: Any) -> str:
    """Says what to do about a value that `tokenize` should not have given."""
    if isinstance(value, Mapping) and "assistant_masks" in value:
        return "Where that is `out`, return {'tokens': out['input_ids'], 'loss_mask': out['assistant_masks']}."
    if isinstance(value, Mapping) and "input_ids" in value:
        return "Return only its 'input_ids', as in tokenize=lambda text: tokenizer(text)['input_ids']."
    if isinstance(value, str):
        return "Tokenize that text too: a chat template takes tokenize=True."
    if len(getattr(value, "shape", ())) > 1:
        return "Give one flat list: leave out return_tensors=."
    return f"It must give a list of integers, or a dict of {TOKENS!r} and of numbers, or lists of them as long."
