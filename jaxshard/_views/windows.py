"""Fields that hold the values of neighbouring records: the views behind `windows`."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxshard._common import arguments
from jaxshard._common.columns import Columns, Spec, fresh, mask_name, objects, records_of, stacked, take
from jaxshard._common.digest import digest
from jaxshard._common.errors import Error, MissingExtra, StorageError, unknown
from jaxshard._common.integers import distinct, ranges
from jaxshard._views.breaks import with_breaks
from jaxshard._views.episodes import episode_bounds, views_down_to_recorded
from jaxshard._views.fetch import Request
from jaxshard._views.field_decode import FieldDecode
from jaxshard._views.footprint import Footprint
from jaxshard._views.subset import Subset
from jaxshard._views.view import Derived, Need, Origin, View, check_fixed

ID_BYTES = 32  # What planning and gathering take for each offset of a record.
Offsets = dict[str, tuple[int, ...]]
_MOST_OFFSETS = 1 << 16  # In one window.
_FARTHEST = 2**31
_JOINED = 6  # Blocks that are read for each one that is read twice. It shapes released orders.
_VERSION = 1  # It is part of the identity.


def windows(view: View, offsets: Any, within: str | None, across_gaps: Any, across_files: Any) -> "Windows":
    """Checks the arguments of `Source.windows`, and returns its view."""
    check_fixed(view)
    offsets = _checked(offsets)
    if not isinstance(within, str | None):
        raise Error(f"within must be the name of the field that tells a record's episode, not {within!r:.60}.")
    for name, value in (("across_gaps", across_gaps), ("across_files", across_files)):
        if not isinstance(value, bool | None):
            raise Error(f"{name} must be True, False or None, not {value!r:.60}.")
    known = _known_fields(view)
    if known is not None:
        _check_windowed(known, list(offsets))
        if within is not None and within not in known:
            raise Error(unknown("field in within:", within, known))
    episodes = episode_bounds(view, within)
    identity = digest(view.identity, "windows", _VERSION, offsets, episodes.astype("<i8").tobytes())
    kind = OfColumns if view.specs and isinstance(view.decode, FieldDecode | None) else OfRecords
    # Breaks change only values. The identity and the blocks leave them out, as they do in released states.
    stretches = with_breaks(view, episodes, across_gaps, across_files) if any(reach(offsets)) else episodes
    origin = view.origin
    if len(stretches) > len(episodes):
        origin = dataclasses.replace(origin, settings=digest(origin.settings, stretches.astype("<i8").tobytes()))
    large = _separate_fields(view) if kind is OfColumns else ()
    costly = {field: each for field, each in offsets.items() if field in large or not large}
    return kind(view, offsets, stretches, identity, _block_sizes(view, costly, episodes), origin)


def _separate_fields(view: View) -> Sequence[str]:
    """Returns the large fields that have blocks of their own. A window of any other field never needs those."""
    above, recorded = views_down_to_recorded(view)
    return recorded.separate_fields if recorded and all(isinstance(each, Subset) for each in above) else ()


def _checked(offsets: Any) -> Offsets:
    example = "such as {'action': range(50), 'image': [-1, 0]}"
    if not isinstance(offsets, Mapping) or not offsets or not all(isinstance(field, str) for field in offsets):
        raise Error(f"offsets must be a dict of lists by field, {example}, not {offsets!r:.60}.")
    checked = {}
    for field in sorted(offsets):  # So that the order of a dict shapes neither the identity nor the records.
        given = arguments.listed(offsets[field])
        given = given.tolist() if hasattr(given, "tolist") else given
        if not isinstance(given, Sequence) or isinstance(given, str | bytes) or not given:
            raise Error(f"The offsets of {field!r} must be a list of whole numbers, {example}, not {given!r:.60}.")
        if given[_MOST_OFFSETS:]:
            raise Error(f"The window of {field!r} has more offsets than the limit of {_MOST_OFFSETS:,}.")
        name = f"An offset of {field!r}, which counts records and not seconds,"
        checked[field] = tuple(arguments.whole(name, offset, -_FARTHEST, _FARTHEST) for offset in given)
    return checked


def _known_fields(view: View) -> Mapping[str, Any] | None:
    """Returns the fields that the view states, or else those of its first record. None if neither tells."""
    if view.specs:
        return view.specs
    if view.records:
        with contextlib.suppress(Error):  # A bad first record is for the loader to name, or to mask.
            first = Request(view, np.arange(1)).records()[0]
            return first if isinstance(first, Mapping) else {}
    return None


def _check_windowed(known: Mapping[str, Any], fields: Sequence[str]) -> None:
    """Raises unless the source has each field, and the name of its mask is free."""
    for field in fields:
        if field not in known:
            raise Error(unknown("field in offsets:", field, known))
        if mask_name(field) in known:
            raise Error(f"The window of {field!r} adds the field {mask_name(field)!r}, but the source has one already.")


def _block_sizes(source: View, offsets: Offsets, episodes: np.ndarray) -> np.ndarray:
    """Returns the source's blocks, joined where windows cross from one to the next.

    Schedules read blocks in any order, so at a cut inside an episode, a stored block is read for both sides. Such cuts
    are made seldom. Each lies just far enough into a stored block that the records after it never reach the one before.
    """
    back, forward = reach(offsets)
    span = min(back + forward, int(np.diff(episodes).max()) - 1)
    if span <= 0:
        return source.block_sizes
    edges = source.block_starts[1:]
    after = np.searchsorted(episodes, edges, "right")
    cuts = [0, source.records]
    last_edge = 0
    blocks = 0  # Since that edge.
    for edge, start, stop in zip(edges.tolist(), episodes[after - 1].tolist(), episodes[after].tolist(), strict=True):
        blocks += 1
        if edge == start or (blocks >= _JOINED and edge - last_edge >= _JOINED * span):
            cuts.append(edge if edge == start else min(edge + back, stop))
            last_edge = edge
            blocks = 0
    return np.diff(distinct(np.array(cuts)))


def reach(offsets: Offsets) -> tuple[int, int]:
    """Returns how far the windows reach back, and forward."""
    every = {0}.union(*offsets.values())
    return -min(every), max(every)


class Windows(Derived):
    """A source with windows in some fields.

    `episodes` has the id at which each episode starts or goes on after a break, and then the count of records.
    """

    def __init__(
        self, source: View, offsets: Offsets, episodes: np.ndarray, identity: str, sizes: np.ndarray, origin: Origin
    ) -> None:
        super().__init__(source)
        self.origin = origin
        self.offsets = offsets
        self.episodes = episodes
        self.label = f"{source.label}.windows"
        self.identity = identity
        self.block_sizes = sizes
        if source.specs:
            self.specs = {field: self._spec(field, spec) for field, spec in source.specs.items()}
            self.specs |= {mask_name(field): Spec(np.dtype(bool), (len(each),)) for field, each in offsets.items()}

    def _spec(self, field: str, spec: Spec | None) -> Spec | None:
        """Returns a field's spec here, from that in the source."""
        if field not in self.offsets or not spec or spec.on_host or spec.shape is None:
            return spec
        return dataclasses.replace(spec, shape=(len(self.offsets[field]), *spec.shape))

    def neighbours(self, ids: np.ndarray, offsets: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Returns, by record and offset, the neighbour's id and whether it is in the episode, not a repeated edge."""
        after = np.searchsorted(self.episodes, ids, "right")
        wanted = ids[:, None] + np.array(offsets)
        found = np.clip(wanted, self.episodes[after - 1, None], self.episodes[after, None] - 1)
        return found, found == wanted

    def blocks_under(self, blocks: np.ndarray) -> list[tuple[View, np.ndarray]]:
        return [(self.source, self._blocks_reached(blocks, self.offsets))]

    def _blocks_reached(self, blocks: np.ndarray, offsets: Offsets) -> np.ndarray:
        """Returns the source's blocks that these offsets reach from some of the view's own."""
        back, forward = reach(offsets)
        starts = self.block_starts[blocks]
        first = self.source.blocks_of(self.neighbours(starts, [-back])[0][:, 0])
        last = self.source.blocks_of(self.neighbours(starts + self.block_sizes[blocks] - 1, [forward])[0][:, 0])
        return ranges(first, last + 1 - first)

    def with_fields(self, fields: Sequence[str]) -> View:
        windowed = {mask_name(field): field for field in self.offsets}
        stored = list(dict.fromkeys(windowed.get(field, field) for field in fields))
        offsets = {field: each for field, each in self.offsets.items() if field in stored}
        source = self.source.with_fields(stored)
        return type(self)(source, offsets, self.episodes, self.identity, self.block_sizes, self.origin)

    def stored_specs(self) -> Mapping[str, Spec | None]:
        return self.specs or {field: self._spec(field, spec) for field, spec in self.source.stored_specs().items()}

    def lengths(self, field: str, ids: np.ndarray) -> np.ndarray | None:
        for name, offsets in self.offsets.items():
            if field in (name, mask_name(name)):
                return np.full(len(ids), len(offsets))
        return self.source.lengths(field, ids)

    def type_name(self, field: str) -> str:
        spec = self.specs[field]
        if field in self.offsets and (not spec or spec.on_host or spec.shape is None):
            return f"{len(self.offsets[field])} of {self.source.type_name(field)}"
        return super().type_name(field)


class OfColumns(Windows):
    """Windows of stored fields, made by whole columns. It fetches only the fields that need each neighbour."""

    def __init__(self, source: View, offsets: Offsets, *others: Any) -> None:
        super().__init__(source, offsets, *others)
        decode = source.decode
        self._encoded = frozenset(decode.decoders if isinstance(decode, FieldDecode) else ())
        if isinstance(decode, FieldDecode):
            self.decode = dataclasses.replace(decode, windowed=decode.windowed | self._encoded.intersection(offsets))
        self._is_separate = bool(_separate_fields(source))
        self._reads_blocks = Footprint(source).reads_blocks
        # A row of a block or of an array costs less to take again than to look up.
        self._distinct = not self._reads_blocks and bool(source.origin.files)
        self._own = self._group(tuple(field for field in source.specs if field not in offsets), (0,))
        self._groups = [
            self._group(tuple(field for field in offsets if offsets[field] == each), each)
            for each in dict.fromkeys(offsets.values())
        ]
        self.record_bytes += sum(len(group.offsets) * (self._bytes(group) + ID_BYTES) for group in self._groups)

    def _group(self, fields: tuple[str, ...], offsets: tuple[int, ...]) -> "_Group":
        # Blocks are shared with every other view of the source, so they are read with all their fields.
        is_whole = not self._is_separate and (self._reads_blocks or not fields)
        return _Group(fields, offsets, self.source if is_whole else self.source.with_fields(fields))

    def blocks_under(self, blocks: np.ndarray) -> list[tuple[View, np.ndarray]]:
        if not self._is_separate:
            return super().blocks_under(blocks)
        return [(each.view, self._blocks_reached(blocks, {"": each.offsets})) for each in (self._own, *self._groups)]

    def _bytes(self, group: "_Group") -> float:
        """Estimates what one neighbour's values take."""
        specs = [self.source.specs[field] for field in group.fields]
        dense = [spec for spec in specs if spec and not spec.on_host and spec.shape is not None]
        if len(dense) < len(specs):
            return self.source.with_fields(group.fields).record_bytes
        return sum(spec.dtype.itemsize * int(np.prod(spec.shape or ())) for spec in dense)

    def needs(self, ids: np.ndarray, epochs: np.ndarray) -> list[Need]:
        needs = [Need(self._own.view, ids, epochs, self._own.fields)]
        for group in self._groups:
            wanted = self.neighbours(ids, group.offsets)[0].ravel()
            needs.append(group.view.need_of(distinct(wanted) if self._distinct else wanted, group.fields))
        return needs

    def make(self, ids: np.ndarray, needed: list[Columns]) -> Columns:
        made = dict(needed[0])
        for group, fetched in zip(self._groups, needed[1:], strict=True):
            found, inside = self.neighbours(ids, group.offsets)
            columns = {field: fetched[field] for field in group.fields}
            if self._distinct:
                columns = take(columns, np.unique(found.ravel(), return_inverse=True)[1])
            for field, values in columns.items():
                windows = values.reshape(*found.shape, *values.shape[1:])
                if field in self._encoded:
                    windows = objects(windows.tolist(), len(ids))
                elif values.dtype.kind == "O":
                    windows = objects((stacked(row, self.source.specs[field]) for row in windows.tolist()), len(ids))
                made[field] = windows
                made[mask_name(field)] = inside.copy()
        return {field: made[field] for field in self.specs}


@dataclasses.dataclass(frozen=True)
class _Group:
    """Fields that have the same offsets, and so are fetched together from `view`."""

    fields: tuple[str, ...]
    offsets: tuple[int, ...]
    view: View


class OfRecords(Windows):
    """Windows of fields that exist only once decoded. A row holds its neighbours' rows, by id, for `decode`."""

    def __init__(self, source: View, offsets: Offsets, *others: Any) -> None:
        super().__init__(source, offsets, *others)
        self._all_offsets = sorted({0}.union(*offsets.values()))
        self.record_bytes = len(self._all_offsets) * (source.record_bytes + ID_BYTES)
        self.decode = self._decode
        self._value_specs = source.stored_specs()

    def _others(self, ids: np.ndarray) -> np.ndarray:
        """Returns the neighbours of these records that are not among them."""
        return np.setdiff1d(self.neighbours(ids, self._all_offsets)[0], ids)

    def needs(self, ids: np.ndarray, epochs: np.ndarray) -> list[Need]:
        needs = [Need(self.source, ids, epochs)]
        if len(others := self._others(ids)):
            needs.append(Need(self.source, others, np.zeros_like(others)))
        return needs

    def make(self, ids: np.ndarray, needed: list[Columns]) -> Columns:
        rows: dict[int, dict[str, Any]] = {}
        for numbers, columns in zip([ids, self._others(ids)], needed, strict=False):
            rows.update(zip(numbers.tolist(), records_of(columns, len(numbers)), strict=True))
        found = self.neighbours(ids, self._all_offsets)[0].tolist()
        return {"id": ids, "rows": objects(({number: rows[number] for number in each} for each in found), len(ids))}

    def _decoded(self, number: int, row: dict[str, Any], fields: Sequence[str], *, own: bool) -> Any:
        """Decodes one of a window's records. Unless it is the row's `own`, an error says whose fault it is."""
        try:
            record = (self.source.decode or dict)(fresh(row))  # Other windows hold this row too.
            _check_windowed(record if isinstance(record, Mapping) else {}, fields)
        except (StorageError, MissingExtra, OSError):
            raise
        except Exception as error:
            if own:
                raise
            reason = str(error) if isinstance(error, Error) else repr(error)
            raise Error(f"its window holds {self.source.locate(number)}, which gave: {reason}") from error
        return record

    def _decode(self, row: dict[str, Any]) -> dict[str, Any]:
        own = row["id"]
        fields = list(self.offsets)
        records = {}
        for number, stored in row["rows"].items():
            records[number] = self._decoded(number, stored, fields, own=number == own)
        made = dict(records[own])
        for field, offsets in self.offsets.items():
            found, inside = self.neighbours(np.array([own]), offsets)
            values = [fresh(records[number][field]) for number in found[0].tolist()]
            made[field] = stacked(values, self._value_specs.get(field))
            made[mask_name(field)] = inside[0]
        return made
