"""A source's records with another's fields: the view behind `join`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxshard._columns import Columns, Form, merge, objects, records_of
from jaxshard._digest import digest
from jaxshard._errors import Error, StorageError
from jaxshard._fetch.cache import BlockCache
from jaxshard._fetch.view import Derived, Location, Need, Origin, View
from jaxshard._integers import ranges
from jaxshard._plan.footprint import union
from jaxshard._views.join.matching import NO_MATCH, Matches
from jaxshard._views.join.reading import Reading, uses

# Where a side has `decode`, its rows go whole into one of these columns, since their names could clash.
_OURS = "__jaxshard_ours__"
_THEIRS = "__jaxshard_theirs__"
_NO_KEY = object()  # It equals no key.
_STALE = (
    "A record no longer has the key that it had when the sources were joined. So the data has changed, or a function "
    "of map() is not pure, or has changed and kept its version."
)


def clash(fields: Sequence[str]) -> Error:
    """For fields that both sides have."""
    return Error(
        f"Both sources of the join have the fields {list(fields)}. Leave them out of one with fields=, or rename "
        "them with map()."
    )


class Joined(Derived):
    """It has its source's blocks. Each record's key is compared with its match's again as it is read."""

    def __init__(
        self, source: View, other: View, on: str, other_on: str, added: Sequence[str], matches: Matches, skips: bool
    ) -> None:
        """`added` are the other's fields but for its key. With `skips`, a subset hides the records with no match."""
        super().__init__(source)
        self._other = other
        self._on = on
        self._other_on = other_on
        self._added = added
        self._matches = matches
        self._skips = skips
        self._reads_other = bool(added) or not other.forms
        self._spans = np.asfortranarray(matches.spans if self._reads_other else matches.spans[:0])
        self.label = f"{source.label}.join"
        self.identity = digest(source.identity, "join", other.identity, matches.digest)
        if source.forms and other.forms:
            self.forms = {**source.forms, **{field: other.forms[field] for field in added}}
        else:
            self.forms = {}
        self.decode = self._decode if source.decode or other.decode else None
        self.record_bytes = source.record_bytes + other.record_bytes
        known_bytes = [view.data_bytes for view in (source, other) if view.data_bytes is not None]
        self.data_bytes = sum(known_bytes) if known_bytes else None

        self.reading = Reading(source, other, self._spans)
        self.shared_blocks = union(map(dict, [source.shared_blocks, other.shared_blocks, self.reading.shared_blocks()]))
        self.side_cache = BlockCache(self.reading.side_bytes())

        self.origin = _origin(source, other, int(matches.missing.sum()), skips)

    def needs(self, ids: np.ndarray, epochs: np.ndarray) -> list[Need]:
        needs = [Need(self.source, ids, epochs)]
        if self._reads_other:
            matches = self._matches.ids(ids)
            if (found := matches != NO_MATCH).any():
                needs.append(Need(self._other, matches[found], epochs[found]))
        return needs

    def home_blocks(self, blocks: np.ndarray) -> tuple[View, np.ndarray]:
        return self.source, blocks

    def blocks_under(self, blocks: np.ndarray) -> list[tuple[View, np.ndarray]]:
        owners = self._spans[:, 0]
        starts = owners.searchsorted(blocks, "left")
        spans = self._spans[ranges(starts, owners.searchsorted(blocks, "right") - starts)]
        under = [(self.source, blocks)]
        if len(spans):
            under.append((self._other, uses(spans)[0]))
        return under

    def make(self, ids: np.ndarray, needed: list[Columns]) -> Columns:
        ours = {_OURS: _rows(needed[0])} if self.source.decode else needed[0]
        if len(needed) == 1:
            return ours | self._nones(len(ids))
        theirs = {_THEIRS: _rows(needed[1])} if self._other.decode else needed[1]
        is_complete = len(next(iter(theirs.values()))) == len(ids)
        found: Any = slice(None) if is_complete else self._matches.ids(ids) != NO_MATCH
        if not self._other.decode:
            keys = theirs[self._other_on]
            theirs = {field: theirs[field] for field in self._added}
            if self.source.decode:
                theirs[_THEIRS] = keys
            elif not np.array_equal(ours[self._on][found], keys):
                raise StorageError(_STALE)
        if not is_complete:
            theirs = merge([(found, theirs), (~found, self._nones(len(ids) - int(found.sum())))], len(ids))
        return ours | theirs

    def _nones(self, count: int) -> Columns:
        """In place of the other's columns. If only the source decodes, `_THEIRS` holds the other's key."""
        names = [] if self._other.decode else list(self._added)
        if self.decode:
            names.append(_THEIRS)
        return {name: np.full(count, None, object) for name in names}

    def _decode(self, row: dict[str, Any]) -> Any:
        row = dict(row)
        theirs = row.pop(_THEIRS)
        ours = self.source.decode(row.pop(_OURS)) if self.source.decode else row
        if not self._other.decode:
            key = theirs
            added = row
        elif theirs is None:
            key = None
            added = dict.fromkeys(self._added)
        else:
            added = dict(self._other.decode(theirs))
            key = added.pop(self._other_on, _NO_KEY)
        if key is not None and ours.get(self._on) != key:
            raise StorageError(_STALE)
        if clashes := [field for field in added if field in ours]:
            raise clash(clashes)
        return {**ours, **added}

    def with_fields(self, fields: Sequence[str]) -> View:
        if not self.forms:
            return self
        added = [field for field in self._added if field in fields]
        ours = [field for field in fields if field not in added]
        if added and self._on not in ours:  # The keys are compared again.
            ours.append(self._on)
        source = self.source.with_fields(ours)
        other = self._other.with_fields([*added, self._other_on])
        return Joined(source, other, self._on, self._other_on, added, self._matches, self._skips)

    def stored_forms(self) -> Mapping[str, Form | None]:
        added = {field: form for field, form in self._other.stored_forms().items() if field in self._added}
        return {**self.source.stored_forms(), **added}

    def need_of(self, ids: np.ndarray, fields: Sequence[str]) -> Need:
        added = set(self._added).intersection(fields)
        if not added:
            return self.source.need_of(ids, fields)
        if len(added) == len(fields) and NO_MATCH not in (matches := self._matches.ids(ids)):
            return self._other.need_of(matches, fields)
        return super().need_of(ids, fields)

    def lengths(self, field: str, ids: np.ndarray) -> np.ndarray | None:
        if field not in self._added:
            return self.source.lengths(field, ids)
        matches = self._matches.ids(ids)
        return None if NO_MATCH in matches else self._other.lengths(field, matches)

    def locate(self, record: int) -> Location:
        return self.source.locate(record)

    def type_name(self, field: str) -> str:
        return (self._other if field in self._added else self.source).type_name(field)

    def field_settings(self) -> list[str]:
        return [*super().field_settings(), self._other_on, *self._other.field_settings()]


def _rows(columns: Columns) -> np.ndarray:
    """Columns as one column of dicts."""
    return objects(records_of(columns, len(next(iter(columns.values())))))


def _origin(source: View, other: View, lacking: int, skips: bool) -> Origin:
    """Of both sides together. If `lacking` records have no match, the last note says so."""
    notes = [*source.origin.notes, *other.origin.notes]
    if lacking:
        fate = "They are skipped" if skips else "Its fields are None in them"
        notes.append(f"{lacking:,} of {source.records:,} records have a key that the other source lacks. {fate}.")
    return dataclasses.replace(
        source.origin,
        files=[*source.origin.files, *other.origin.files],
        indexes=source.origin.indexes or other.origin.indexes,
        notes=notes,
        lasting=source.origin.lasting and other.origin.lasting,
        settings=digest(source.origin.settings, other.origin.settings),
        finer_blocks=source.origin.finer_blocks or other.origin.finer_blocks,
        remote=source.origin.remote or other.origin.remote,
        pinned=_pinned(source.origin, other.origin),
    )


def _pinned(*origins: Origin) -> str | None:
    """What stands for the versions of both sides' files, if a manifest pins either."""
    if not any(origin.pinned for origin in origins) or not all(origin.versioned for origin in origins):
        return None
    return digest(*(stamp for origin in origins for stamp in origin.stamps(with_places=True)))
