"""`Source.join`: a source's records with another's fields, and what it takes to read that other side."""

import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxshard._common.arguments import show_size
from jaxshard._common.columns import KEY, Columns, Spec, merge, objects, records_of
from jaxshard._common.digest import digest
from jaxshard._common.errors import Error, StorageError, advise, log, unknown
from jaxshard._common.integers import distinct, ranges
from jaxshard._common.machine import default_memory
from jaxshard._views import passes
from jaxshard._views.fetch import BlockCache, Request
from jaxshard._views.footprint import BlockSet, Footprint, union
from jaxshard._views.matching import NO_MATCH, Keys, Matches, match
from jaxshard._views.subset import passing
from jaxshard._views.view import Derived, Need, Origin, View, check_fixed

_MOST_SIDE_BYTES = 256 << 20
_SIDE_READERS = 32  # The threads of a pass, each with a block that it leaves and one that it enters.
_WORTH_HOLDING = 1.3  # Times the bytes of both sides, that reading a block again for every use would take.
_WASTEFUL = 2.0  # Likewise.
_SCATTERED = 8  # The uses of the other's blocks, over the blocks of both sides. In the same order, it is about 1.
_SMALL_BYTES = 64 << 20
# Where a side has `decode`, its rows go whole into one of these columns, since their names could clash.
_OURS = "__jaxshard_ours__"
_THEIRS = "__jaxshard_theirs__"
_NO_KEY = object()  # It equals no key.
_STALE = (
    "A record no longer has the key that it had when the sources were joined. So the data has changed, or a function "
    "of map() is not pure, or has changed and kept its version."
)


def joined(source: View, other: View, on: str, other_on: str, missing: str) -> View:
    """Checks the arguments of `Source.join`, and returns its view."""
    check_fixed(source)
    check_fixed(other)
    ours = _fields(source, "on", on)
    added = [field for field in _fields(other, "other_on", other_on) if field != other_on]
    if clashes := [field for field in added if field in ours]:
        raise clash(clashes)
    keys = Keys(source.narrowed([on]), on)
    matches = match(keys, Keys(other.narrowed([other_on]), other_on))
    if missing == "error" and matches.missing.any():
        raise _unmatched(source, keys, matches)
    view = Joined(source, other, on, other_on, added, matches, skips=missing == "skip")
    view.reading.advise()
    passes.warn_unless_cacheable(view, "join")
    lacking = int(matches.missing.sum())
    if not lacking:
        return view
    log.log(logging.WARNING if lacking == source.records else logging.INFO, "%s", view.origin.notes[-1])
    if missing == "none":
        return view
    return passing(view, functools.partial(_have_a_match, source, matches), matches.name, matches.store, "matched")


def _fields(view: View, argument: str, key: str) -> list[str]:
    """Returns a side's fields, among which its key must be. Where they are not known, they are its first record's."""
    if not view.specs and not view.records:
        return [key]
    fields = view.specs or Request(view, np.arange(1)).records()[0]
    if not isinstance(fields, Mapping):
        raise Error(f"Only dicts can be joined, but {view.locate(0)} is {fields!r:.60}. Make them with map().")
    if key not in fields:
        hint = " A tar's records have their keys if it is opened with keys=True." if key == KEY else ""
        raise Error(unknown(f"field for {argument}:", key, fields) + hint)
    return list(fields)


def clash(fields: Sequence[str]) -> Error:
    """Returns the error for fields that both sides have."""
    return Error(
        f"Both sources of the join have the fields {list(fields)}. Leave them out of one with fields=, or rename "
        "them with map()."
    )


def _unmatched(source: View, keys: Keys, matches: Matches) -> Error:
    block = int(np.flatnonzero(matches.missing)[0])
    ids = source.block_starts[block] + np.arange(source.block_sizes[block])
    first = int(ids[matches.ids(ids) == NO_MATCH][0])
    return Error(
        f"{int(matches.missing.sum()):,} of {source.records:,} records have a key that the other source lacks. "
        f"The first is {keys.describe(first)}. Pass missing='skip' to leave them out, "
        "or missing='none' to give the other's fields as None."
    )


def _have_a_match(source: View, matches: Matches, blocks: range) -> np.ndarray:
    ids = passes.ids_of(source, blocks)
    return np.asarray(matches.ids(np.arange(ids.start, ids.stop)) != NO_MATCH)


class Joined(Derived):
    """A join, in its source's blocks. Each record's key is compared with its match's again as it is read."""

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
        self._reads_other = bool(added) or not other.specs
        self._spans = np.asfortranarray(matches.spans if self._reads_other else matches.spans[:0])
        self.label = f"{source.label}.join"
        self.identity = digest(source.identity, "join", other.identity, matches.digest)
        known = source.specs and other.specs
        self.specs = {**source.specs, **{field: other.specs[field] for field in added}} if known else {}
        self.decode = self._decode if source.decode or other.decode else None
        self.record_bytes = source.record_bytes + other.record_bytes
        known_bytes = [view.data_bytes for view in (source, other) if view.data_bytes is not None]
        self.data_bytes = sum(known_bytes) if known_bytes else None
        decoded = sum((view.data_bytes or 0) * view.expansion for view in (source, other))
        self.expansion = decoded / self.data_bytes if self.data_bytes else 1

        self.reading = Reading(source, other, self._spans)
        self.shared_blocks = union(map(dict, [source.shared_blocks, other.shared_blocks, self.reading.shared_blocks()]))
        self._side_cache = BlockCache(self.reading.side_bytes())

        self.origin = _origin(source, other, int(matches.missing.sum()), skips)

    def needs(self, ids: np.ndarray, epochs: np.ndarray) -> list[Need]:
        needs = [Need(self.source, ids, epochs)]
        if self._reads_other:
            matches = self._matches.ids(ids)
            if (found := matches != NO_MATCH).any():
                needs.append(Need(self._other, matches[found], epochs[found], cache=self._side_cache))
        return needs

    def home_blocks(self, blocks: np.ndarray) -> tuple[View, np.ndarray]:
        return self.source, blocks  # Asking `needs` would read the matches.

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
        """Returns stand-ins for the other's columns. If only the source decodes, `_THEIRS` holds the other's key."""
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
        if not self.specs:
            return self
        added = [field for field in self._added if field in fields]
        ours = [field for field in fields if field not in added]
        if added and self._on not in ours:  # The keys are compared again.
            ours.append(self._on)
        source = self.source.with_fields(ours)
        other = self._other.with_fields([*added, self._other_on])
        return Joined(source, other, self._on, self._other_on, added, self._matches, self._skips)

    def stored_specs(self) -> Mapping[str, Spec | None]:
        added = {field: spec for field, spec in self._other.stored_specs().items() if field in self._added}
        return {**self.source.stored_specs(), **added}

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

    def type_name(self, field: str) -> str:
        return (self._other if field in self._added else self.source).type_name(field)

    def field_settings(self) -> list[str]:
        return [*super().field_settings(), self._other_on, *self._other.field_settings()]


def _rows(columns: Columns) -> np.ndarray:
    """Turns columns into one column of dicts."""
    return objects(records_of(columns, len(next(iter(columns.values())))))


def _origin(source: View, other: View, lacking: int, skips: bool) -> Origin:
    """Returns the origin of both sides together. If `lacking` records have no match, the last note says so."""
    notes = [*source.origin.notes, *other.origin.notes]
    if lacking:
        fate = "They are skipped" if skips else "Its fields are None in them"
        notes.append(f"{lacking:,} of {source.records:,} records have a key that the other source lacks. {fate}.")
    return dataclasses.replace(
        source.origin,
        files=[*source.origin.files, *other.origin.files],
        indexes=source.origin.indexes or other.origin.indexes,
        notes=notes,
        cacheable=source.origin.cacheable and other.origin.cacheable,
        settings=digest(source.origin.settings, other.origin.settings),
        finer_blocks=source.origin.finer_blocks or other.origin.finer_blocks,
        remote=source.origin.remote or other.origin.remote,
        pinned=_pinned(source.origin, other.origin),
    )


def _pinned(*origins: Origin) -> str | None:
    """Returns what stands for the versions of both sides' files, if a manifest pins either."""
    if not any(origin.pinned for origin in origins) or not all(origin.versioned for origin in origins):
        return None
    return digest(*(stamp for origin in origins for stamp in origin.stamps(with_places=True)))


class Reading:
    """The cost of reading the other side's blocks. `spans` are those of `Matches`."""

    def __init__(self, source: View, other: View, spans: np.ndarray) -> None:
        self._source = source
        self._other = other
        self._blocks, self._uses = uses(spans)
        stored, homes = Footprint(other).homes(self._blocks)
        self._reads_blocks = stored.reads_blocks and bool(len(homes))
        self._memory = int(stored.costs.memory_bytes[distinct(homes)].sum())
        self._largest = int(stored.costs.memory_bytes[homes].max(initial=0))

        # The bytes to read: of the source, and of the other if it holds all of its blocks or none.
        ours = sum(int(each.costs.read_bytes[used].sum()) for each, used in Footprint(source).used.items())
        once = int(stored.costs.read_bytes[distinct(homes)].sum())
        at_every_use = float(stored.costs.read_bytes[homes].astype(float) @ self._uses)
        self._times_read = (ours + at_every_use) / max(ours + once, 1)  # If no block of the other is held.

    def shared_blocks(self) -> BlockSet:
        """Returns the blocks that are needed more than once, if holding them saves enough reading."""
        if not self._reads_blocks or self._times_read < _WORTH_HOLDING:
            return {}
        return Footprint(self._other).under(self._blocks[self._uses > 1])

    def side_bytes(self) -> int:
        """Returns the size of the cache for the other's blocks, in a pass over the join."""
        per_block = -(-int(self._uses.sum()) // max(len(self._source.block_sizes), 1))
        return min(_SIDE_READERS * per_block * self._largest, _MOST_SIDE_BYTES)

    def advise(self) -> None:
        """Warns if the other side is large, and would be read many times over."""
        if not self._reads_blocks or self._memory < _SMALL_BYTES or self._times_read < _WASTEFUL:
            return
        cost = (
            f"Unless its {show_size(self._memory)} fit in each host's memory, "
            f"the join reads up to {self._times_read:,.0f} times the bytes."
        )
        rewrite = "write the join as one source, with js.write(joined, folder)"
        if self._uses.sum() > _SCATTERED * (len(self._source.block_sizes) + len(self._blocks)):
            advise(f"The other source of the join lies in another order. {cost} Sort both alike, or {rewrite}.")
        elif self._memory > default_memory():
            finer = self._other.origin.finer_blocks
            remedy = f"Open it with {finer} or less, or {rewrite}" if finer else rewrite.capitalize()
            advise(f"The other source of the join has larger blocks, which a shuffle comes back to. {cost} {remedy}.")


def uses(spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the other's blocks that these spans cover, and how many cover each."""
    if not len(spans):
        return np.empty(0, np.int64), np.empty(0, np.int64)
    _, starts, stops = spans.T
    least = starts.min()
    steps = -np.bincount(stops - least)
    steps += np.bincount(starts - least, minlength=len(steps))
    counts = np.cumsum(steps)
    return least + np.flatnonzero(counts), counts[counts > 0]
