"""The keys of one side of a join, as hashes of 96 bits. Of ten billion keys, two collide once in a billion joins."""

import dataclasses
import numbers
from typing import Any

import numpy as np
import xxhash

from jaxshard._errors import Error
from jaxshard._fetch.request import Request
from jaxshard._fetch.view import View
from jaxshard._views import column, passes

ENTRY = np.dtype([("high", "<u8"), ("low", "<u4"), ("rank", "<u4")])  # `rank` is a record's place in its run.
_ODD = np.uint64(0x9E3779B97F4A7C15)  # Multiplying by it spreads integers over the high bits, and keeps them distinct.


@dataclasses.dataclass(frozen=True)
class Keys:
    """The field that one side is joined on."""

    view: View  # Narrowed to the field.
    field: str

    def describe(self, record: int) -> str:
        """A record's key and place."""
        key = column.read(Request(self.view, np.array([record])), self.field).tolist()[0]
        return f"{key!r:.100} in {self.view.locate(record)}"

    def entries(self, blocks: range) -> tuple[np.ndarray, dict[str, int]]:
        """An entry for each record in a run of blocks; and for each kind of key among them, a record that has it."""
        ids = passes.ids_of(self.view, blocks)
        entries = np.empty(len(ids), ENTRY)
        entries["rank"] = np.arange(len(ids))
        kinds: dict[str, int] = {}
        for request in passes.requests(self.view, blocks):
            first = int(request.ids[0])
            keys = column.read(request, self.field)
            kind = self._kind(keys, first)
            kinds.setdefault(kind, first)
            some = entries[first - ids.start :][: len(keys)]
            some["high"], some["low"] = _of_integers(keys) if kind == "integers" else _of_texts(keys, kind)
        return entries, kinds

    def _kind(self, keys: np.ndarray, first: int) -> str:
        """The one kind of these keys."""
        if keys.dtype.kind in "iu" and keys.ndim == 1:
            return "integers"
        values = keys.tolist()
        types = set(map(type, values))
        if types in ({str}, {bytes}):
            return _kind_of(values[0]) or ""
        kinds = list(map(_kind_of, values))
        for record, (value, kind) in enumerate(zip(values, kinds, strict=True), first):
            if value is None:
                raise Error(
                    f"The key {self.field!r} is null in {self.view.locate(record)}. Leave such records out first, "
                    f"with filter(lambda record: record[{self.field!r}] is not None, version=1)."
                )
            if kind is None:
                raise Error(
                    f"The key {self.field!r} is {self.describe(record)}, but keys must be integers of 64 bits, text "
                    "or bytes. Convert them with map()."
                )
            if kind != kinds[0]:
                raise self.mixed_kinds(first, record)
        return kinds[0] or ""

    def mixed_kinds(self, one: int, another: int) -> Error:
        """For two records whose keys are of different kinds."""
        return Error(
            f"The key {self.field!r} is {self.describe(one)} but {self.describe(another)}. Give all keys one type."
        )


def _kind_of(key: Any) -> str | None:
    """ "text", "bytes" or "integers". None for what cannot be a key."""
    if isinstance(key, str | bytes):
        return "text" if isinstance(key, str) else "bytes"
    is_integer = isinstance(key, numbers.Integral) and not isinstance(key, bool)
    return "integers" if is_integer and -(2**63) <= int(key) < 2**64 else None


def _of_integers(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The high and the low bits of their hashes. The low ones tell a negative key from a large one."""
    if keys.dtype.kind == "O":  # Python's integers, which may be signed or not.
        bits = np.array([int(key) % 2**64 for key in keys], np.uint64)
    else:
        bits = keys.astype(np.uint64)
    return bits * _ODD, keys < 0


def _of_texts(keys: np.ndarray, kind: str) -> tuple[np.ndarray, np.ndarray]:
    """Likewise, for text or bytes."""
    data = [key.encode(errors="surrogatepass") for key in keys.tolist()] if kind == "text" else keys.tolist()
    hashes = np.frombuffer(b"".join(map(xxhash.xxh3_128_digest, data)), ENTRY)
    return hashes["high"], hashes["low"]
