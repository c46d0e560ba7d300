"""The sections of a state, which read and check their JSON and write it again. docs/formats.md gives the layout."""

import copy
import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jaxshard._common import migrations
from jaxshard._common.choices import StoredChoices, stored_settings, to_stored
from jaxshard._common.digest import digest
from jaxshard._common.errors import Error
from jaxshard._loader.job import MAX_POSITION, Part
from jaxshard._plan.mixture import LAYOUTS, SPREAD, EpochEnd, from_sizes
from jaxshard._plan.stream import Stream
from jaxshard._views.view import View

if TYPE_CHECKING:
    from jaxshard._plan.bucketed import BucketedStream
    from jaxshard._plan.grouped import GroupedStream

_MAX_SEED = 2**64 - 1
_BUCKETS_VERSION = 1
_GROUPS_VERSION = 1


def get(state: Any, key: str, kind: type, most: int = MAX_POSITION) -> Any:
    """Returns one value of a state, if it has the right type. A number must be from 0 to `most`."""
    value = state.get(key) if isinstance(state, Mapping) else None
    if not isinstance(value, kind) or isinstance(value, bool) or (isinstance(value, int) and value < 0):
        found = repr(value)[:80] if value is not None else "missing"
        raise Error(f"The state is damaged, or is not from a jaxshard iterator: its {key!r} is {found}.")
    if isinstance(value, int) and value > most:
        raise Error(f"The state is damaged: its {key!r} is {value}.")
    return value


def get_seed(state: Any) -> int:
    return int(get(state, "seed", int, _MAX_SEED))


@dataclasses.dataclass(frozen=True)
class SavedSource:
    """What a state says of one source: how far it has got, and what decides its order."""

    cursor: int
    share: int
    schedule: str
    data: Mapping[str, Any]
    seed: int | None = None  # Only if it began as a single source. Other seeds come from the sources' names.
    choices: StoredChoices = dataclasses.field(default_factory=dict)
    first_name: str | None = None  # As in `Part`.

    @classmethod
    def read(cls, entry: Any, cursor: int, share: int, seed: int | None = None) -> "SavedSource":
        data = get(entry, "data", Mapping)
        data = {key: get(data, key, kind) for key, kind in {"records": int, "blocks": int, "digest": str}.items()}
        if not data["records"]:
            raise Error("The state is damaged: its 'records' is 0.")
        choices = get(entry, "choices", Mapping) if "choices" in entry else {}
        if newer := choices.keys() - migrations.CHOICES_BEFORE_3.keys():
            raise Error(f"The state has the choice {min(newer)!r:.80}, from a newer jaxshard. Upgrade it to restore.")
        choices = {name: get(choices, name, list) for name in choices}
        first_name = get(entry, "first_name", str) if "first_name" in entry else None
        return cls(cursor, share, get(entry, "schedule", str), data, seed, choices, first_name)

    @classmethod
    def of(cls, part: Part, cursor: int, share: int, seed: int | None = None) -> "SavedSource":
        choices = to_stored(part.making.all_choices())
        return cls(cursor, share, repr(part.schedule), part.data, seed, choices, part.first_name)

    def order_to_json(self) -> dict[str, Any]:
        """Returns the keys that a single source's state has too."""
        entry = {"schedule": self.schedule, "data": dict(self.data)}
        return entry | ({"choices": copy.deepcopy(dict(self.choices))} if self.choices else {})

    def to_json(self) -> dict[str, Any]:
        entry = {"cursor": self.cursor, "share": self.share, **self.order_to_json()}
        optional = {"seed": self.seed, "first_name": self.first_name}
        return entry | {key: value for key, value in optional.items() if value is not None}

    def has_data_of(self, part: Part) -> bool:
        return migrations.is_same_data(self.data, part.data, lambda: part.view.state_data(bare=True))

    def has_data(self, view: View) -> bool:
        return migrations.is_same_data(self.data, view.state_data(), lambda: view.state_data(bare=True))

    def fits(self, part: Part) -> bool:
        """Returns whether `check` would pass."""
        return self.has_data_of(part) and self.schedule == repr(part.schedule)

    def check(self, part: Part) -> None:
        """Refuses a part whose data or schedule differs."""
        if not self.has_data_of(part):
            before = show_counts(self.data)
            now = "{records:,} in {blocks:,}".format_map(part.data)
            if before == show_counts(part.data):
                now = "as many, but other content or another order of files"
            raise Error(
                f"The state is from other data: {part.label} had {before}, and now has {now}. {self._remedy(part)}"
            )
        if self.schedule != repr(part.schedule):
            raise Error(
                f"The state has another schedule for {part.label}: {self.schedule}, where this loader has "
                f"{part.schedule!r}. Pass that one as shuffle=."
            )

    def _remedy(self, part: Part) -> str:
        """Returns what to do about changed data. If it has grown, a mixture can go on with the old and the new."""
        if settings := stored_settings(part.making, self.choices):
            return f"It began under other defaults. If the files are the same, pass {settings} where you make it."
        if part.name is None:
            remedy = "Open the same files, or start a new run without the state."
        else:
            remedy = f"Open the same files, or restore with restart=[{part.name!r}] to start that source afresh."
        if part.view.records <= self.data["records"]:
            return remedy
        others = "" if part.name is None else ", ..."
        return (
            f"{remedy} If it has only gained files, open the old and the new ones apart, and restore into "
            f"js.Mixture({{{part.name or 'old'!r}: old_files, 'new': new_files{others}}}, weights='remaining'). "
            "Then no record repeats, and they run out together."
        )


def show_counts(data: Mapping[str, Any]) -> str:
    return "{records:,} records in {blocks:,} blocks".format_map(data)


@dataclasses.dataclass(frozen=True)
class Reweight:
    """One call of `reweight`. Its fields are stored by name, and its shares are those above 0, by source."""

    position: int
    shares: Mapping[str, int]
    replaces: Mapping[str, int]  # The program's own there. A restore into others takes those instead.

    @classmethod
    def read(cls, entry: Any) -> "Reweight":
        shares, replaces = (get(entry, key, Mapping) for key in ("shares", "replaces"))
        if not shares or not all(get(shares, name, int) for name in shares):
            raise Error("The state is damaged: its 'reweights' have no shares, or one of 0.")
        return cls(get(entry, "position", int), dict(shares), dict(replaces))


@dataclasses.dataclass(frozen=True)
class SavedMixture:
    """What a state says of a mixture."""

    position: int
    origin: int  # Where the present shares began.
    sources: Mapping[str, SavedSource]  # One that was removed stays, with no share.
    layout: str = SPREAD
    retired: int = 0  # The positions that sources had given before they were restarted.
    remaining: EpochEnd | None = None  # Where `weights="remaining"` has the sources finish their epochs.
    rounded: bool = False  # Whether it began before weights were exact, and so may have `migrations.rounded_shares`.
    reweights: Sequence[Reweight] = ()  # The one that is in force, and any that waits for a sort window's end.

    @classmethod
    def read(cls, state: Mapping[str, Any], position: int) -> "SavedMixture":
        sources = {}
        for name, entry in get(state, "sources", Mapping).items():
            cursor = get(entry, "cursor", int)
            seed = get_seed(entry) if "seed" in entry else None
            sources[name] = SavedSource.read(entry, cursor, get(entry, "share", int), seed)
        saved = cls(
            position,
            get(state, "origin", int),
            sources,
            layout=get(state, "layout", str) if "layout" in state else SPREAD,
            retired=get(state, "retired", int) if "retired" in state else 0,
            remaining=_read_epoch_end(state["remaining"]) if "remaining" in state else None,
            rounded=state.get("rounded") is True,
            reweights=tuple(map(Reweight.read, get(state, "reweights", list) if "reweights" in state else ())),
        )
        saved._check()
        return saved

    def _check(self) -> None:
        """Refuses values that are each possible, but contradict each other."""
        if self.origin > self.position:
            raise Error("The state is damaged: its 'origin' is past its 'position'.")
        if sum(source.cursor for source in self.sources.values()) + self.retired != self.position:
            raise Error("The state is damaged: its cursors do not add up to its 'position'.")
        if self.layout not in LAYOUTS:
            raise Error(f"The state is damaged: its 'layout' is {self.layout[:80]!r}.")
        if self.remaining and not self._leads_to(self.remaining):
            raise Error("The state is damaged: its 'remaining' does not agree with its cursors.")

    def _leads_to(self, epoch_end: EpochEnd) -> bool:
        """Returns whether the cursors can reach those of an epoch's end just as the position reaches its position."""
        if not self.shares or not self.shares.keys() <= epoch_end.cursors.keys() <= self.sources.keys():
            return False
        coming = epoch_end.next_from(self.position, self.sizes)
        left = [cursor - self.sources[name].cursor for name, cursor in coming.cursors.items()]
        return min(left) >= 0 and self.position + sum(left) == coming.position

    def to_json(self) -> dict[str, Any]:
        sources = {name: self.sources[name].to_json() for name in sorted(self.sources)}
        state: dict[str, Any] = {"origin": self.origin, "sources": sources}
        if self.layout != SPREAD:
            state["layout"] = self.layout
        if self.rounded:
            state["rounded"] = True
        if self.retired:
            state["retired"] = self.retired
        if self.remaining:
            state["remaining"] = dataclasses.asdict(self.remaining)
        if self.reweights:
            state["reweights"] = list(map(dataclasses.asdict, self.reweights))
        return state

    def renamed(self, names: Mapping[str, str]) -> "SavedMixture":
        """Returns it with new names for these sources, each of which keeps the name that it first had."""

        def by_new_name(values: Mapping[str, Any]) -> dict[str, Any]:
            return {names.get(name, name): value for name, value in values.items()}

        sources = dict(self.sources)
        for old, new in names.items():
            first = old if sources[old].first_name is None else sources[old].first_name
            sources[old] = dataclasses.replace(sources[old], first_name=None if first == new else first)
        end = self.remaining
        return dataclasses.replace(
            self,
            sources=by_new_name(sources),
            remaining=end and dataclasses.replace(end, cursors=by_new_name(end.cursors)),
            reweights=[Reweight(r.position, by_new_name(r.shares), by_new_name(r.replaces)) for r in self.reweights],
        )

    @property
    def shares(self) -> dict[str, int]:
        """Returns, by name, the shares that are above 0."""
        return {name: source.share for name, source in sorted(self.sources.items()) if source.share}

    @property
    def sizes(self) -> dict[str, int]:
        return {name: source.data["records"] for name, source in self.sources.items()}

    @property
    def epoch_end(self) -> EpochEnd | None:
        """Returns where the sources finish an epoch together, or None if they do not.

        They do under `weights="remaining"`, and in a run that has been weighed by size from its beginning.
        """
        if self.remaining:
            return self.remaining
        all_sizes = self.sizes
        sizes = {name: all_sizes[name] for name in self.shares}
        first = EpochEnd(sum(sizes.values()), 1, sizes)
        by_size = self.origin == 0 and tuple(self.shares.values()) == from_sizes(list(sizes.values()), 1)
        return first if by_size and self._leads_to(first) else None


def _read_epoch_end(state: Any) -> EpochEnd:
    cursors = get(state, "cursors", Mapping)
    cursors = {name: get(cursors, name, int) for name in cursors}
    return EpochEnd(get(state, "position", int), get(state, "epochs", int), cursors)


@dataclasses.dataclass(frozen=True)
class SavedBuckets:
    """The section of a state that is under the key "buckets". Its fields are stored by name.

    Inside a sort window, the records that were delivered are not those before the position. So this holds the plain
    state at the window's start, and a digest of the records that the window has delivered. A loader may continue from
    it if its own window has delivered the same. Between windows, any loader may.
    """

    batch_size: int
    lengths: list[int]
    window: int
    origin: int  # As in `BucketedStream`.
    steps_left: int  # To the window's end.
    delivered: str  # The digest.
    start: Mapping[str, Any]  # The plain state at the window's start.

    @classmethod
    def at(cls, sorting: "BucketedStream", position: int, start: Mapping[str, Any]) -> "SavedBuckets":
        first, steps = sorting.bounds(position)
        return cls(
            **sorting.settings,
            origin=sorting.origin,
            steps_left=steps - (position - first) // sorting.batch_size,
            delivered=sorting.delivered(position),
            start=start,
        )

    @classmethod
    def read(cls, state: Mapping[str, Any], position: int) -> "SavedBuckets":
        version = get(state, "version", int)
        if version > _BUCKETS_VERSION:
            raise Error(f"The state's buckets have version {version}, from a newer jaxshard. Upgrade it to restore.")
        kinds = {"lengths": list, "delivered": str, "start": Mapping}
        saved = cls(*(get(state, field.name, kinds.get(field.name, int)) for field in dataclasses.fields(cls)))
        if not version or not saved.origin <= get(saved.start, "position", int) <= position:
            raise Error("The state is damaged: its 'buckets' do not agree with its 'position'.")
        return saved

    def to_json(self) -> dict[str, Any]:
        return {"version": _BUCKETS_VERSION, **vars(self)}

    def check_inside_window(self, stream: Stream, position: int, has_new_source: bool) -> None:
        """Refuses to go on where a record would be lost or repeated."""
        if has_new_source or not stream.sorting or not self._is_reached_by(stream.sorting, position):
            raise Error(
                f"The state is from the middle of a window of buckets, and {self._difference(stream)}, so going on "
                "would lose some records and repeat others. Restore it with the old settings. To change them, first "
                f"take or skip() the {self.steps_left:,} steps to the window's end, and get the state there."
            )

    def _is_reached_by(self, sorting: "BucketedStream", position: int) -> bool:
        """Returns whether the sort window starts where the saved one did, and has delivered the same records."""
        first, _ = sorting.bounds(position)
        return first == self.start["position"] and sorting.delivered(position) == self.delivered

    def _difference(self, stream: Stream) -> str:
        """Returns what has changed, for the error message."""
        if not stream.sorting:
            return "this loader has no buckets"
        for name, value in stream.sorting.settings.items():
            if getattr(self, name) != value:
                return f"had {name}={getattr(self, name)} where this loader has {value}"
        mixture = "the mixture's sources, weights, layout or length, or " if stream.blend else ""
        return f"{mixture}the records' lengths have changed"


@dataclasses.dataclass(frozen=True)
class SavedGroups:
    """The section of a state that is under the key "groups". Its fields are stored by name.

    It holds the plain state at a round's start, and how far the round has got. Inside a round, a loader may go on if it
    has the same records and keys, with any batch sizes. At its start, any may.
    """

    position: int  # It is stored outside the section.
    bands: int
    digests: Mapping[str, str]
    sources: list[str]  # By key, if the keys are a mixture's sources.
    # As in `Progress`. The lists are empty at the round's start.
    delivered: list[int]
    before: list[int]
    cuts: list[int]
    page: int
    tally: list[int]
    start: Mapping[str, Any]

    @classmethod
    def at(cls, stream: "GroupedStream", position: int, start: Mapping[str, Any], names: list[str]) -> "SavedGroups":
        is_inside = position > start["position"]
        progress = stream.round_at(position).progress(position) if is_inside else ([], [], [], 0, [])
        sources = names if stream.keyed_by_part else []
        return cls(position, stream.bands, stream.digests(position), sources, *progress, start)

    @classmethod
    def read(cls, state: Mapping[str, Any], position: int) -> "SavedGroups":
        version = get(state, "version", int)
        if version > _GROUPS_VERSION:
            raise Error(f"The state's groups have version {version}, from a newer jaxshard. Upgrade it to restore.")
        kinds = {"bands": int, "page": int, "digests": Mapping, "start": Mapping}  # The other fields are lists.
        names = [field.name for field in dataclasses.fields(cls)][1:]
        saved = cls(position, *(get(state, name, kinds.get(name, list)) for name in names))
        if get(state, "checksum", str) != saved._checksum:
            raise Error("The state is damaged: its 'groups' do not agree with their 'checksum'.")
        return saved

    @property
    def _checksum(self) -> str:
        values = vars(self) | {"start": get(self.start, "position", int), "digests": dict(self.digests)}
        return digest(json.dumps(values, sort_keys=True, default=repr))[:16]

    def to_json(self) -> dict[str, Any]:
        stored = {name: value for name, value in vars(self).items() if name != "position"}
        return {"version": _GROUPS_VERSION, **stored, "checksum": self._checksum}

    @property
    def _mixture(self) -> SavedMixture:
        return SavedMixture.read(get(self.start, "mixture", Mapping), self.start["position"])

    def as_plain(self) -> dict[str, Any]:
        """Returns the plain state at its own position, which there is if the keys are a mixture's sources."""
        mixture = self._mixture
        if self.delivered:
            given = dict(zip(self.sources, self.delivered, strict=True))
            sources = {
                name: dataclasses.replace(source, cursor=source.cursor + given.get(name, 0))
                for name, source in mixture.sources.items()
            }
            end = mixture.epoch_end  # With another origin, only `remaining` can tell where the sources finish together.
            mixture = dataclasses.replace(
                mixture, position=self.position, origin=self.position, sources=sources, remaining=end
            )
        return {**self.start, "position": self.position, "mixture": mixture.to_json()}

    def has_shares_of(self, stream: Stream) -> bool:
        """Tells whether a mixture has, at this position, the weights that the round began with."""
        assert stream.blend
        sources = self._mixture.sources
        return stream.blend.phase(self.position).shares == tuple(sources[name].share for name in self.sources)

    def has_records_of(self, stream: Stream) -> bool:
        """Tells whether a stream has the same records in the round."""
        assert stream.grouped
        return stream.grouped.digests(self.start["position"])["records"] == self.digests["records"]

    def resumed(self, stream: Stream, has_new_source: bool) -> Stream:
        """Returns a stream that starts with the round, as it goes on from here, unless records would be lost."""
        grouped = stream.grouped
        digests = grouped.digests(self.start["position"]) if grouped else {}
        has_our_keys = digests.get("keys") == self.digests["keys"]
        if not self.delivered:
            return dataclasses.replace(grouped, pinned_bands=self.bands) if grouped and has_our_keys else stream
        if not grouped:
            raise _inside_round("this loader has no Groups")
        if has_new_source or not self.has_records_of(grouped):
            raise _inside_round("the mixture's sources, weights, layout or length have changed")
        if not has_our_keys:
            raise _inside_round("the records' keys have changed")
        before = self.before if digests["steps"] == self.digests["steps"] else self.delivered
        return grouped.restored(self.bands, self.delivered, before, self.cuts, self.page, self.tally)


def _inside_round(difference: str) -> Error:
    return Error(
        f"The state is from the middle of an epoch under Groups, and {difference}, so going on would lose some records "
        "and repeat others. Restore it with the old settings. To change them, use a state from an epoch's end."
    )
