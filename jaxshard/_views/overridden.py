"""The records of a user's subclass of a source that has a `__getitem__`, or a shorter `__len__`, of its own.

Reading is planned as for the plain source. Each row is then left where `super().__getitem__` finds it.
"""

import dataclasses
import inspect
import threading
from typing import Any

import numpy as np

from jaxshard._columns import Columns
from jaxshard._digest import digest
from jaxshard._fetch.view import Derived, View
from jaxshard._formats.own import checked_record, fingerprint_of

_ID = "__jaxshard_id__"
_fetched = threading.local()


def _key(view: View, record: int) -> str:
    return f"{id(view)} {record}"


def already_fetched(view: View, record: int) -> dict[str, Any] | None:
    """The record's row, once, if the calling thread is in the middle of making that record."""
    return vars(_fetched).pop(_key(view, record), None)


def is_inside(source: Any) -> bool:
    """Whether the caller is within the subclass's `__init__` or `__getitem__`, which build on the stored records."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        code = frame.f_code
        is_method = code.co_name in ("__init__", "__getitem__") and code.co_argcount
        if is_method and frame.f_locals.get(code.co_varnames[0]) is source:
            return True
    return False


class Overridden(Derived):
    """`plain` is the view of the stored records, and `source` the user's object, whose `__getitem__` is `decode`."""

    def __init__(self, plain: View, source: Any) -> None:
        super().__init__(plain)
        self._users_source = source
        if len(source) < plain.records:
            sizes = np.clip(len(source) - plain.block_starts, 0, plain.block_sizes)
            self.block_sizes = sizes[sizes > 0]
        self.forms = {}
        self.decode = self._decode
        fingerprint = fingerprint_of(source)
        if fingerprint:
            self.identity = digest(plain.identity, *fingerprint)
            self.bare_identity = plain.identity
        self.origin = dataclasses.replace(plain.origin, lasting=plain.origin.lasting and bool(fingerprint))

    def state_data(self, *, bare: bool = False) -> dict[str, Any]:
        if bare:
            return self.source.state_data(bare=True) | {"records": self.records}
        return super().state_data()

    def make(self, ids: np.ndarray, needed: list[Columns]) -> Columns:
        return {**needed[0], _ID: ids}

    def _decode(self, row: dict[str, Any]) -> Any:
        row = dict(row)
        record = row.pop(_ID)
        vars(_fetched)[_key(self.source, record)] = row
        try:
            return checked_record(self._users_source[record])
        finally:
            already_fetched(self.source, record)
