"""The views that a user's function of each record makes: `map` and `filter`."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxshard._common.by_value import digest_function
from jaxshard._common.columns import HOST, Spec, records_of
from jaxshard._common.digest import digest
from jaxshard._common.errors import Error, MissingExtra, StorageError
from jaxshard._common.threads import pause
from jaxshard._indexes.index import Index
from jaxshard._views import passes
from jaxshard._views.column import only
from jaxshard._views.fetch import first_rows
from jaxshard._views.skipping import FIRST_TRIED, Faults, Skipped, serves
from jaxshard._views.subset import Subset, index_of, passed, tested
from jaxshard._views.user_source import checked_record
from jaxshard._views.view import Derived, View

_PYTHONS_OWN = {np.dtype(bool), np.dtype(np.int64), np.dtype(np.float64), HOST.dtype}
_Noted = dict[str, tuple[Any, Spec]]  # By field, its value and its spec. A struct's value is noted likewise.
_RECORDS_PER_PAUSE = 256
_FAILING = "records on which the predicate fails"


@dataclasses.dataclass(frozen=True)
class Function:
    """A user's function of one record. Calling this calls that, and names it in any error."""

    name: str  # For messages.
    call: Callable[[Any], Any]

    @classmethod
    def of(cls, method: str, given: Any) -> "Function":
        """Wraps a function, or one of Grain's transforms, whose method has the name of ours."""
        name = f"{method}({getattr(given, '__name__', type(given).__name__)})"
        if isinstance(given, type) and hasattr(given, method):
            raise Error(f"{name} was given a class. Pass an instance: {given.__name__}().")
        if hasattr(given, "random_map"):
            raise Error(f"{name} is random, but a record must be the same in every read. Put it in transforms=.")
        if not callable(call := getattr(given, method, given)):
            raise Error(f"{method} takes a function of one record, not {given!r:.60}.")
        return cls(name, call)

    @functools.cached_property
    def digest(self) -> str | None:
        """Returns the digest of the function and of what it refers to. If it has none, that is said once."""
        digested = digest_function(self.call)
        passes.warn_unless_digested(self.name, digested)
        return digested.digest

    def __call__(self, record: Any) -> Any:
        try:
            return self.call(record)
        except (StorageError, MissingExtra):
            raise
        except Exception as error:
            raise self.failure(error) from error

    def failure(self, error: Exception) -> Error:
        """Returns the error to raise for an exception of the function's."""
        return Error(f"{self.name} raised {type(error).__name__}: {error}")


class Mapped(Derived):
    """The view behind `map`. Its function runs in `decode`, so that a record can fail on its own."""

    def __init__(self, source: View, function: Function, version: str | None) -> None:
        super().__init__(source)
        self._function = function
        self._version = version
        self.label = f"{source.label}.map"
        self.identity = digest(source.identity, "map", *([] if version is None else [version]))
        self.specs = {}
        self.decode = self._decode
        if version is None or not source.origin.cacheable or function.digest is None:
            self.origin = dataclasses.replace(source.origin, cacheable=False)
        else:
            settings = digest(source.origin.settings, function.digest, *source.field_settings())
            self.origin = dataclasses.replace(source.origin, settings=settings)

    def over(self, source: View) -> "Mapped":
        """Returns the same function, of another source's records."""
        return Mapped(source, self._function, self._version)

    def stored_specs(self) -> Mapping[str, Spec | None]:
        return self._passed_on

    @functools.cached_property
    def _passed_on(self) -> dict[str, Spec]:
        """Finds which values the function leaves alone. As with the loader's transforms, the first record tells."""
        specs = self.source.stored_specs()
        if not any(map(_is_lost_in_python, specs.values())):
            return {}
        for _, row, _ in first_rows(self.source):
            try:
                record = self._given(row)
                noted = _noted(record, specs)
                return _still_in(self._made(record), noted)
            except (StorageError, MissingExtra):
                raise
            except Exception:  # A bad record is for whoever reads it to name, or to mask.
                continue
        return {}

    def _given(self, row: dict[str, Any]) -> Any:
        """Returns the source's record, which the function is given."""
        return self.source.decode(row) if self.source.decode else dict(row)

    def _made(self, record: Any) -> Any:
        """Applies the function to a record."""
        if (result := self._function(record)) is None:
            raise Error(
                f"{self._function.name} returned None. It must return the record; to leave records out, use filter()"
            )
        return result

    def _decode(self, row: dict[str, Any]) -> Any:
        return checked_record(self._made(self._given(row)))


def _is_lost_in_python(spec: Spec | None) -> bool:
    """Tells whether a record's values do not tell this spec. Outside structs, lists of numbers are arrays, which do."""
    if spec and spec.inner:
        return any(inner.inner or inner.dtype not in _PYTHONS_OWN for inner in spec.inner.values())
    return spec is not None and spec.shape == () and spec.dtype not in _PYTHONS_OWN


def _noted(record: Any, specs: Mapping[str, Spec | None]) -> _Noted:
    """Returns a record's Python numbers and lists of them, before a function can change it in place."""
    if not isinstance(record, Mapping):
        return {}
    noted: _Noted = {}
    for field, spec in specs.items():
        value = record.get(field)
        if spec and spec.inner:
            noted[field] = _noted(value, spec.inner), spec
        elif spec and not spec.on_host and isinstance(value, int | float | list):
            noted[field] = value, Spec(spec.dtype, None if isinstance(value, list) else ())
    return noted


def _still_in(record: Any, noted: _Noted) -> dict[str, Spec]:
    """Returns the specs of the values that a record still has, each under its own name."""
    if not isinstance(record, Mapping):
        return {}
    specs = {}
    for field, (value, spec) in noted.items():
        if spec.inner and (inner := _still_in(record.get(field), value)):
            specs[field] = Spec(HOST.dtype, inner=inner)
        elif record.get(field) is value:
            specs[field] = spec
    return specs


def filtered(
    view: View, predicate: Function, version: str, fields: Sequence[str] | None, may_skip: float | None
) -> tuple[Subset, Skipped]:
    """Returns the records for which a user's predicate is true. It sees only `fields`, if they are given."""
    if fields is not None and not fields:
        raise Error("fields is empty. Name those that the predicate needs, or leave it out to give it all.")
    read = view if fields is None else view.narrowed(fields)
    passes.warn_unless_cacheable(view, "filter")
    store = passes.store_of(view)
    code = predicate.digest if store else None  # It keeps apart two functions that have one version, as in a loop.
    store = store if code else None
    test = _Test(read, predicate, fields, skips=may_skip is not None)
    name = passes.name_of(read, version, code, fields)
    indexes = tested(view, test.task, name, store, functools.partial(serves, test.skips))
    skipped = Skipped(view, indexes, test.faults)
    skipped.check(may_skip)
    return passed(view, indexes, store, digest("filter", version)), skipped


@dataclasses.dataclass(frozen=True)
class _Test:
    view: View
    predicate: Function
    fields: Sequence[str] | None
    skips: bool

    def task(self, blocks: range) -> Index:
        faults = Faults(self.skips)
        answers = self._answers(blocks, faults)
        return index_of(self.view, blocks, answers, faults.summary(self.view))

    def faults(self, block: int) -> Faults:
        self._answers(range(block, block + 1), faults := Faults(skips=True))
        return faults

    def _answers(self, blocks: range, faults: Faults) -> np.ndarray:
        view, fields = self.view, self.fields
        answers = bytearray()
        has_other_fields = fields is not None and (view.decode or view.specs.keys() != set(fields))
        for request in passes.requests(view, blocks):
            columns = request.rows(None, copy=True)
            for start in range(0, len(request.ids), _RECORDS_PER_PAUSE):
                pause()
                some = slice(start, start + _RECORDS_PER_PAUSE)
                ids = request.ids[some].tolist()
                rows = records_of({name: column[some] for name, column in columns.items()}, len(ids))
                for number, row in zip(ids, rows, strict=True):
                    record = faults.decoded(view, number, row) if view.decode else row
                    answers.append(record is not None and self._passes(record, number, has_other_fields, faults))
                if len(faults.found) == ids[-1] + 1 >= FIRST_TRIED:
                    raise faults.none_is_good()
        return np.frombuffer(answers, bool)

    def _passes(self, record: Any, number: int, has_other_fields: Any, faults: Faults) -> bool:
        try:
            record = only(self.fields or (), record, self.view, number) if has_other_fields else record
            try:
                return bool(self.predicate.call(record))
            except Exception as error:
                given = "" if self.fields is None else f" It was given the fields {list(self.fields)}."
                failure = self.predicate.failure(error)
                raise Error(f"Cannot filter {self.view.locate(number)}: {failure}.{given}") from error
        except Error as error:
            faults.add(number, _FAILING, error)
            return False
