"""The documents of a source, as tokens laid end to end."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxshard._codecs import extensions
from jaxshard._columns import Columns, fresh, objects, values_of
from jaxshard._errors import Error, StorageError, advise, unknown
from jaxshard._fetch.request import Request
from jaxshard._fetch.view import View
from jaxshard._views.numbers import is_exact
from jaxshard._views.packed import batched, tokenizing
from jaxshard._views.packed.tokenizing import TOKENS, Tokenize

_FIRST = 16  # The documents that tell one tokenizer from another. It shapes the names of kept counts.


class Tokens(NamedTuple):
    """Consecutive documents."""

    values: Columns  # By field of the rows, laid end to end.
    lengths: np.ndarray  # By document.


@dataclasses.dataclass(frozen=True)
class Documents:
    source: View
    field: str
    aligned: Sequence[str]  # Those that the source holds.
    end_token: int | None
    tokenize: Tokenize | None
    keys: Sequence[str] = ()  # Of the dicts that `tokenize` gives, if it gives dicts.

    @property
    def token_field(self) -> str:
        """Where the rows have their tokens."""
        return TOKENS if self.keys else self.field

    @property
    def other_fields(self) -> list[str]:
        """The aligned fields of the rows."""
        return [*(key for key in self.keys if key != TOKENS), *self.aligned]

    def first_columns(self) -> Columns:
        """Of the first few documents, if there are any."""
        return self.columns(0, min(int(self.source.block_sizes[0]), _FIRST)) if self.source.records else {}

    def with_keys(self, first: Columns) -> "Documents":
        """Learns from the first documents whether `tokenize` gives dicts."""
        for record, stored in enumerate(values_of(first[self.field]) if first else ()):
            value = self.decoded(record, self.field, fresh(stored))
            if not tokenizing.are_tokens(value):
                given = self._call(record, value)
            elif len(value):
                given = self._try_on_tokens(record, value)
            else:
                continue
            if isinstance(given, Mapping) and TOKENS in given and all(isinstance(key, str) for key in given):
                return dataclasses.replace(self, keys=(TOKENS, *sorted(given.keys() - {TOKENS})))
            break
        return self

    def _try_on_tokens(self, record: int, value: Any) -> Any:
        """Lists of integers are packed as they are, unless `tokenize` makes dicts of them."""
        try:
            given = self._call(record, value)
        except Error as error:
            outcome = f"fails with {error.__cause__!r}"
        else:
            if isinstance(given, Mapping) and TOKENS in given:
                return given
            outcome = f"gives {tokenizing.describe(given)}"
        advise(
            f"The field {self.field!r} holds tokens already, so tokenize is not applied to them. To have it applied, "
            f"return a dict of {TOKENS!r}. For {self.source.locate(record)} it {outcome}."
        )
        return None

    def columns(self, start: int, stop: int) -> Columns:
        """The records [start, stop), as the source has them."""
        request = Request(self.source, np.arange(start, stop))
        fields = self.field, *self.aligned
        if not self.source.decode:
            columns = request.fetch()
            _check_fields(fields, columns)
            return columns
        records = request.records()
        for record in records:
            _check_fields(fields, record)
        return {field: objects(record[field] for record in records) for field in fields}

    def read(self, start: int, stop: int) -> Tokens:
        return self.tokens(start, self.columns(start, stop))

    def tokens(self, start: int, columns: Columns) -> Tokens:
        """`columns` are of the records from `start` on. `tokenize` may change the values in them."""
        column = columns[self.field]
        if self.tokenize and not self.aligned and (encoded := batched.encode(self.tokenize, column, self.end_token)):
            return Tokens({self.field: encoded[0]}, encoded[1])
        found = self._tokenized(start, column) if self.tokenize else {self.field: self._flat(start, self.field, column)}
        found |= {field: self._flat(start, field, columns[field]) for field in self.aligned}
        values = {field: flat for field, (flat, _) in found.items()}
        lengths = found[self.token_field][1]
        values[self.token_field] = self._as_int32(start, values[self.token_field], lengths)
        for field in self.other_fields:
            theirs = found[field][1]
            for row in np.flatnonzero(theirs != lengths).tolist():
                problem = f"has {theirs[row]:,} values for {lengths[row]:,} tokens; their lengths must be equal"
                raise self._error(start + row, field, problem)
        return Tokens(values, lengths) if self.end_token is None else self._ended(values, lengths)

    def decoded(self, record: int, field: str, value: Any) -> Any:
        """Bytes are decoded by the field's extension or, for `tokenize`, as text."""
        if value is None:
            raise self._error(record, field, "is null. Leave such records out, or use fill_null=")
        if isinstance(value, bytes):
            with self._blame(record, field):
                value = (extensions.codec(field) or bytes)(value)
                if self.tokenize and field == self.field and isinstance(value, bytes):
                    value = extensions.text(value)
        return value

    def arrays(self, record: int, value: Any) -> Columns:
        """What `tokenize` makes of one document, by field of the rows."""
        value = self.decoded(record, self.field, value)
        if not self.keys and tokenizing.are_tokens(value):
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
            raise self._error(record, self.field, f"cannot be turned into tokens: {error!r}") from error

    def _given_array(self, record: int, key: str | None, given: Any) -> np.ndarray:
        """`key` is that under which `tokenize` gave the value, if any."""
        if isinstance(given, Mapping) and TOKENS in given and key is None:
            raise self._wrong_return(record, given, "Give a dict, with text for keys, for every document or for none.")
        if not isinstance(given, str | bytes | Mapping):
            with contextlib.suppress(ValueError, TypeError):
                array = np.array(tokenizing.ids_of(given))  # A copy, since the function may use its own again.
                if _is_list_of(array, "iu" if key in (None, TOKENS) else "biuf"):
                    return array
        raise self._wrong_return(record, given, tokenizing.remedy(given), key)

    def _wrong_return(self, record: int, given: Any, remedy: str, key: str | None = None) -> Error:
        under = "" if key is None else f" under {key!r}"
        place = f"the field {self.field!r} of {self.source.locate(record)}"
        return Error(f"tokenize returned {tokenizing.describe(given)}{under} for {place}. {remedy}")

    def _tokenized(self, start: int, column: np.ndarray) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """As `_flat`, for each field that `tokenize` gives."""
        arrays: dict[str, list[np.ndarray]] = {field: [] for field in self.keys or [self.field]}
        for record, value in enumerate(values_of(column), start):
            for field, array in self.arrays(record, value).items():
                arrays[field].append(array)
        return {field: _end_to_end(each) for field, each in arrays.items()}

    def _stored_array(self, record: int, field: str, value: Any) -> np.ndarray:
        value = self.decoded(record, field, value)
        if isinstance(value, str | bytes):
            raise self._error(record, field, "is text, not integers. Pass tokenize=")
        try:
            array = np.asarray(value)
        except Exception as error:
            raise self._error(record, field, f"cannot be turned into tokens: {error!r}") from error
        if not _is_list_of(array, "iu" if field == self.field else "biuf"):
            wanted = "integers" if field == self.field else "numbers"
            problem = f"must be a list of {wanted}, not {array.dtype}{list(array.shape)}"
            raise self._error(record, field, problem + (". Pass tokenize=" if field == self.field else ""))
        if (form := self.source.forms.get(field)) and form.sampled and not is_exact(value, array):
            raise self._error(record, field, f"has {value!r:.60}, whose values no one type holds. Give them one type")
        return array

    def _flat(self, start: int, field: str, column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A column's values laid end to end, and how many each document has."""
        if column.dtype.kind != "O":
            self._stored_array(start, field, column[0])
            return column.reshape(-1), np.full(len(column), column.shape[1])
        numbered = enumerate(column.tolist(), start)
        return _end_to_end([self._stored_array(record, field, value) for record, value in numbered])

    def _as_int32(self, start: int, tokens: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        narrow = tokens.astype(np.int32, copy=False)
        if not np.can_cast(tokens.dtype, np.int32):
            for place in np.flatnonzero(tokens != narrow):
                record = start + int(np.searchsorted(np.cumsum(lengths), place, "right"))
                raise self._error(record, self.token_field, f"has the token {tokens[place]}, which does not fit int32")
        return narrow

    def _ended(self, values: Columns, lengths: np.ndarray) -> Tokens:
        """Adds the end tokens. An aligned field repeats its last value under each."""
        ends = np.cumsum(lengths)
        ended = {self.token_field: np.insert(values[self.token_field], ends, self.end_token or 0)}
        for field in self.other_fields:
            last = np.zeros(len(ends), values[field].dtype)
            last[lengths > 0] = values[field][ends[lengths > 0] - 1]
            ended[field] = np.insert(values[field], ends, last)
        return Tokens(ended, lengths + 1)

    def _error(self, record: int, field: str, problem: str) -> Error:
        if field in self.keys and field != self.field:
            return Error(f"The {field!r} that tokenize returned for {self.source.locate(record)} {problem}.")
        return Error(f"The field {field!r} of {self.source.locate(record)} {problem}.")

    @contextlib.contextmanager
    def _blame(self, record: int, field: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise self._error(record, field, f"cannot be turned into tokens: {error!r}") from error


def _check_fields(fields: Sequence[str], record: Any) -> None:
    known = record if isinstance(record, Mapping) else ()
    for field in fields:
        if field not in known:
            raise Error(unknown("field", field, known))


def _is_list_of(array: np.ndarray, kinds: str) -> bool:
    return array.ndim == 1 and (not array.size or array.dtype.kind in kinds)


def _end_to_end(arrays: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    flat = np.concatenate([array for array in arrays if array.size] or [np.empty(0, np.int32)])
    return flat, np.array(list(map(len, arrays)))
