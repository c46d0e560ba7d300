"""Many records at once, taken apart by feature. An Example is read as a SequenceExample that has only its context.

A record is *regular* if it is laid out as protobuf itself writes it: each name once, each with a value. Other writers
may leave out an empty value, and Examples that were joined may repeat a name.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from jaxshard._columns import objects
from jaxshard._formats.tfrecord.messages import BytesList, MergedExamples, SequenceExample

PARTS = ("context", "feature_lists")
_BOUNDARY_NAME = b"\xff\xff"  # No feature has this name, since it is not UTF-8.
# It goes between two records, and adds that name, with no value, to each part. It has 16 bytes, as `Slab` needs.
BOUNDARY = MergedExamples(**{part: {"entries": {"key": [_BOUNDARY_NAME]}} for part in PARTS}).SerializeToString()


def regular(record: bytes) -> bytes | None:
    """The same record, laid out regularly. None if it is some other message, or none at all."""
    try:
        example = SequenceExample.FromString(record)
    except DecodeError:
        return None
    example.DiscardUnknownFields()
    written: bytes = example.SerializeToString()
    if len(written) != len(record) and len(written) != SequenceExample.FromString(record).ByteSize():
        return None  # Some of its fields were unknown.
    return written


def steps_of(feature_list: bytes) -> list[bytes]:
    """The Feature of each step."""
    return list(BytesList.FromString(feature_list).value[:])


class Part:
    """One of `PARTS`, of some records."""

    def __init__(self, entries: Any, keep_empty: bool) -> None:
        """`entries` has all the names in order, with a boundary between two records, and all the values."""
        names = entries.key[:]
        self._values = objects(entries.value[:], len(entries.value))
        # Names are numbered as they first appear. 0 is the boundary, and later also whatever is left out.
        self._numbers = dict(zip(dict.fromkeys([_BOUNDARY_NAME, *names]), itertools.count()))
        numbers = np.fromiter(map(self._numbers.__getitem__, names), np.int64, len(names))
        self._rows = np.cumsum(numbers == 0)[numbers != 0]  # By value.
        numbers = numbers[numbers != 0]
        assert len(numbers) == len(self._values)
        if not keep_empty:
            numbers[~self._values.astype(bool)] = 0
        numbers = numbers.astype(np.min_scalar_type(len(self._numbers)))  # NumPy radix-sorts short integers.
        self._order = np.argsort(numbers, kind="stable")  # The values by name. `_cuts` says where each name starts.
        self._cuts = np.append(0, np.cumsum(np.bincount(numbers, minlength=len(self._numbers))))

    def names(self) -> Iterator[str]:
        return (name.decode() for name in self._numbers if name != _BOUNDARY_NAME)

    def find(self, name: str) -> tuple[np.ndarray, list[bytes]]:
        """The rows that have a name, ascending, and the Feature or FeatureList of each."""
        number = self._numbers.get(name.encode())
        places = self._order[:0] if number is None else self._order[self._cuts[number] : self._cuts[number + 1]]
        return self._rows[places], self._values[places].tolist()


def parts_of(joined: bytes | memoryview, parts: Iterable[str] = PARTS) -> dict[str, Part]:
    """Of regular records, joined by `BOUNDARY`. As in TensorFlow, a Feature of no kind is as good as none."""
    merged = MergedExamples.FromString(joined)
    return {part: Part(getattr(merged, part).entries, keep_empty=part != "context") for part in parts}
