"""FlatBuffers tables, in which Arrow keeps its metadata. pyarrow does not tell where a batch's buffers lie."""

import struct

import numpy as np
from numpy.typing import DTypeLike


class Table:
    """Fields go by their number in Arrow's Message.fbs, Schema.fbs and File.fbs. Without `at`, it is the root."""

    def __init__(self, data: bytes, at: int | None = None) -> None:
        self._data = data
        self._at = self._follow(0) if at is None else at
        fields = self._at - self._number("i", self._at)
        self._offsets = struct.unpack_from(f"<{self._number('H', fields) // 2 - 2}H", data, fields + 4)

    def _number(self, code: str, at: int) -> int:
        return int(struct.unpack_from(f"<{code}", self._data, at)[0])

    def _follow(self, at: int) -> int:
        return at + self._number("I", at)

    def _place(self, field: int) -> int | None:
        return self._at + self._offsets[field] if field < len(self._offsets) and self._offsets[field] else None

    def _vector(self, field: int) -> tuple[int, int]:
        """Its length, and where its elements start."""
        if (place := self._place(field)) is None:
            return 0, 0
        return self._number("I", self._follow(place)), self._follow(place) + 4

    def number(self, field: int, code: str) -> int:
        """`code` is the struct module's. An absent number is 0."""
        place = self._place(field)
        return 0 if place is None else self._number(code, place)

    def has(self, field: int) -> bool:
        return self._place(field) is not None

    def table(self, field: int) -> "Table":
        if (place := self._place(field)) is None:
            raise ValueError("a part of its metadata is missing")
        return Table(self._data, self._follow(place))

    def tables(self, field: int) -> list["Table"]:
        count, start = self._vector(field)
        return [Table(self._data, self._follow(start + 4 * number)) for number in range(count)]

    def array(self, field: int, dtype: DTypeLike) -> np.ndarray:
        return np.frombuffer(self._data, dtype, *self._vector(field))
