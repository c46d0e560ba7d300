"""The fields and their forms. JSON Lines states none, so a sample of each file's lines tells them.

A value's *kind* is its type, such as "int", or its numbers' type with a "[]" for each level of lists around them.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxshard._columns import HOST, Form
from jaxshard._errors import Error, advise, unknown

MAX_FIELDS = 4096
Kinds = dict[str, list[str]]  # By field, in the order in which they first appear.

# A "long" is an integer that float64 may not hold, and a "huge" one that int64 does not.
_DTYPES = [({"bool"}, np.bool_), ({"int", "long"}, np.int64), ({"int", "float"}, np.float64)]


def _integer_kind(least: int, most: int) -> str:
    if max(-least, most) <= 2**53:
        return "int"
    return "long" if least >= -(2**63) and most < 2**63 else "huge"


def _kinds(values: list[Any], brackets: str = "") -> set[str]:
    """Nulls and empty lists have none."""
    types = set(map(type, values)) - {type(None)}
    kinds = {kind.__name__ + brackets for kind in types - {int, list}}
    if int in types:
        integers = [value for value in values if type(value) is int]
        kinds.add(_integer_kind(min(integers), max(integers)) + brackets)
    if list in types:
        inside = itertools.chain.from_iterable(value for value in values if type(value) is list)
        kinds |= _kinds(list(inside), brackets + "[]")
    return kinds


def kinds_of(records: Iterable[Mapping[str, Any]]) -> Kinds:
    """It stops at one field past the limit."""
    columns: dict[str, list[Any]] = {}
    for record in records:
        for field, value in record.items():
            columns.setdefault(field, []).append(value)
    return {field: sorted(_kinds(values)) for field, values in itertools.islice(columns.items(), MAX_FIELDS + 1)}


def merged(by_file: Iterable[Kinds]) -> Kinds:
    found: dict[str, set[str]] = {}
    for kinds in by_file:
        for field, theirs in kinds.items():
            found.setdefault(field, set()).update(theirs)
    return {field: sorted(kinds) for field, kinds in found.items()}


def form_of(kinds: Sequence[str]) -> Form:
    """The one array type that holds all these values exactly. Where there is none, they stay as they are."""
    depths = {kind.count("[]") for kind in kinds}
    names = {kind.rstrip("[]") for kind in kinds}
    for held, dtype in _DTYPES:
        if len(depths) == 1 and names <= held:
            return Form(np.dtype(dtype), () if depths == {0} else None, sampled=True)
    return HOST


def type_name(kinds: Sequence[str]) -> str:
    """For `jaxshard inspect`."""
    form = form_of(kinds)
    return " or ".join(kinds) or "null" if form.on_host else str(form)


def late_key_remedy(key: str, known: Iterable[str]) -> str:
    fields = [*itertools.islice(known, 1), key]
    return f"A sample of the lines tells the fields. If others have this key, name it as in fields={fields}."


def choose(wanted: Sequence[str] | None, known: Kinds, *, saw_all: bool, place: str) -> Kinds:
    """The fields that the user asked for. One that the sample lacks is a slip, unless other lines may have it."""
    if wanted is None:
        if len(known) > MAX_FIELDS:
            raise Error(f"The lines of {place} have more than {MAX_FIELDS:,} different keys. Choose some with fields=.")
        return known
    unseen = [field for field in wanted if field not in known]
    can_tell = 0 < len(known) <= MAX_FIELDS  # The sample has some keys, and none was left out.
    for field in unseen if can_tell else ():
        if saw_all:
            raise Error(f"In {place}: {unknown('field', field, known)}")
        if len(unseen) == len(wanted):
            raise Error(f"In {place}: {unknown('field', field, known)} {late_key_remedy(field, known)}")
        advise(f"In a sample of the lines of {place}: {unknown('field', field, known)} It is None where it is absent.")
    return {field: known.get(field, []) for field in wanted}
