"""Notes the records that show all the ways in which a file's numbers may fail to make an array.

For each field, those are the first with a null, and the first of each of two shapes. A loader tries them at once.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from jaxshard._formats.jsonl.fields import Kinds

NULL = "null"
Firsts = dict[str, dict[str, int]]  # By field: the first record that has a `NULL`, or a shape such as "2,3".
_MOST_NULLS = 16  # Of a field. One would do, but a subset may lack it.
_NUMBERS = {"bool", "int", "long", "float", ""}


def _shape(value: Any) -> tuple[int, ...]:
    """Returns the lengths of some nested lists. It ends in -1 where those of one level differ."""
    if type(value) is not list:
        return ()
    inner = set(map(_shape, value)) if list in set(map(type, value)) else {()}
    return len(value), *(inner.pop() if len(inner) == 1 else [-1])


def _has_null(value: Any) -> bool:
    if type(value) is not list:
        return value is None
    return None in value or (list in set(map(type, value)) and any(map(_has_null, value)))


class Shapes:
    """Collects a file's `firsts`."""

    def __init__(self) -> None:
        self.firsts: Firsts = {}
        self._open: dict[str, bool] = {}  # The fields that may yet show more, and whether each has lists.
        self._watched: set[str] = set()

    def watch(self, field: str, kinds: Collection[str], first_record: int) -> None:
        """Takes a field's kinds, whenever they grow."""
        if not all(kind.rstrip("[]") in _NUMBERS for kind in kinds):
            self._open.pop(field, None)
            self.firsts.pop(field, None)
            return
        if field not in self._watched and first_record:  # The records so far lack it.
            self.firsts[field] = {NULL: 0}
        self._watched.add(field)
        self._open[field] = any(kind.endswith("[]") for kind in kinds)

    def add(self, records: Mapping[int, Mapping[str, Any]]) -> bool:
        """Looks at some records, by their numbers. Returns whether they show anything new."""
        is_new = False
        for field, has_lists in list(self._open.items()):
            values = [record.get(field) for record in records.values()]
            if not has_lists and None not in values:
                continue
            firsts = self.firsts.setdefault(field, {})
            before = len(firsts)
            for number, value in zip(records, values, strict=True):
                if NULL not in firsts and _has_null(value):
                    firsts[NULL] = number
                if type(value) is list and len(firsts.keys() - {NULL}) < 2:
                    firsts.setdefault(",".join(map(str, _shape(value))), number)
            is_new |= len(firsts) > before
            if NULL in firsts and len(firsts) > 2 * has_lists:
                del self._open[field]
        return is_new

    def may_be_null(self, field: str) -> bool:
        """Tells whether a null would be nothing new."""
        return field not in self._open or NULL in self.firsts.get(field, ())

    def lengths(self, field: str) -> list[int]:
        """Returns the one shape that a field's lists have had, or nothing if another would be nothing new."""
        shapes = [shape for shape in self.firsts.get(field, ()) if shape != NULL]
        return [int(length) for length in shapes[0].split(",") if length != "-1"] if len(shapes) == 1 else []


def _in_files(field: str, files: Iterable[tuple[Kinds, Firsts]]) -> Iterator[tuple[str, list[int]]]:
    for number, (kinds, firsts) in enumerate(files):
        for sign, record in (firsts.get(field, {}) if field in kinds else {NULL: 0} if kinds else {}).items():
            yield sign, [number, record]


def uneven_records(field: str, files: Sequence[tuple[Kinds, Firsts]], *, with_nulls: bool) -> list[list[int]]:
    """Returns the file and record of some files' first nulls in a field, and of its first two shapes, if several."""
    found: dict[str, list[int]] = {}
    nulls = []
    for sign, place in _in_files(field, files):
        if sign == NULL:
            nulls.append(place)
        else:
            found.setdefault(sign, place)
    is_even = len(found) < 2 and not any("-1" in shape for shape in found)
    return sorted(([] if is_even else list(found.values())[:2]) + (nulls[:_MOST_NULLS] if with_nulls else []))
