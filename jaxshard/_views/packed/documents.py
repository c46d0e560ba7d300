"""The documents of a source: reading them, and making arrays of each, with errors that name its record."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxshard._codecs import extensions
from jaxshard._columns import Columns, fresh, objects, values_of
from jaxshard._errors import Error, StorageError, advise, unknown
from jaxshard._fetch.request import Request
from jaxshard._fetch.view import View
from jaxshard._views.numbers import is_exact
from jaxshard._views.packed import tokenizing
from jaxshard._views.packed.tokenizing import TOKENS, Tokenize

_FIRST = 16  # The documents that tell one tokenizer from another. It shapes the names of kept counts.


@dataclasses.dataclass(frozen=True)
class Documents:
    """A field of a source's records, and how it becomes tokens."""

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

    def decoded(self, record: int, field: str, value: Any) -> Any:
        """Bytes are decoded by the field's extension or, for `tokenize`, as text."""
        if value is None:
            raise self.error(record, field, "is null. Leave such records out, or use fill_null=")
        if isinstance(value, bytes):
            try:
                value = (extensions.codec(field) or bytes)(value)
                if self.tokenize and field == self.field and isinstance(value, bytes):
                    value = extensions.text(value)
            except Exception as error:
                raise self._failure(record, field, error) from error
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
            raise self._failure(record, self.field, error) from error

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

    def stored_array(self, record: int, field: str, value: Any) -> np.ndarray:
        """A field's value that needs no tokenizing, as a flat array."""
        value = self.decoded(record, field, value)
        if isinstance(value, str | bytes):
            raise self.error(record, field, "is text, not integers. Pass tokenize=")
        try:
            array = np.asarray(value)
        except Exception as error:
            raise self._failure(record, field, error) from error
        if field == self.field and not _is_list_of(array, "iu"):
            problem = f"must be a list of integers, not {tokenizing.describe(array)}"
            raise self.error(record, field, f"{problem}. Pass tokenize=")
        if not _is_list_of(array, "biuf"):
            raise self.error(record, field, f"must be a list of numbers, not {tokenizing.describe(array)}")
        form = self.source.forms.get(field)
        if form and form.sampled and not is_exact(value, array):
            raise self.error(record, field, f"has {value!r:.60}, whose values no one type holds. Give them one type")
        return array

    def error(self, record: int, field: str, problem: str) -> Error:
        """`problem` goes on from the field's name, as in "is null"."""
        if field in self.keys and field != self.field:
            return Error(f"The {field!r} that tokenize returned for {self.source.locate(record)} {problem}.")
        return Error(f"The field {field!r} of {self.source.locate(record)} {problem}.")

    def _failure(self, record: int, field: str, cause: Exception) -> Error:
        return self.error(record, field, f"cannot be turned into tokens: {cause!r}")


def _check_fields(fields: Sequence[str], record: Any) -> None:
    known = record if isinstance(record, Mapping) else ()
    for field in fields:
        if field not in known:
            raise Error(unknown("field", field, known))


def _is_list_of(array: np.ndarray, kinds: str) -> bool:
    """Whether an array is flat, and empty or of one of NumPy's kinds."""
    return array.ndim == 1 and (not array.size or array.dtype.kind in kinds)
