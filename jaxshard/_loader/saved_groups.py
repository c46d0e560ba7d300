"""The section of a state that is under the key "groups". docs/formats.md gives its layout."""

import dataclasses
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from jaxshard._common.digest import digest
from jaxshard._common.errors import Error
from jaxshard._loader.saved import SavedMixture, get
from jaxshard._plan.stream import Stream

if TYPE_CHECKING:
    from jaxshard._plan.grouped import GroupedStream

_VERSION = 1
_KINDS = {"bands": int, "page": int, "digests": Mapping, "start": Mapping}  # The other fields are lists.


@dataclasses.dataclass(frozen=True)
class SavedGroups:
    """The plain state at a round's start, and how far the round has got. Its fields are stored by name.

    Inside a round, a loader may go on if it has the same records and keys, with any batch sizes. At its start, any may.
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
        if version > _VERSION:
            raise Error(f"The state's groups have version {version}, from a newer jaxshard. Upgrade it to restore.")
        names = [field.name for field in dataclasses.fields(cls)][1:]
        saved = cls(position, *(get(state, name, _KINDS.get(name, list)) for name in names))
        if get(state, "checksum", str) != saved._checksum:
            raise Error("The state is damaged: its 'groups' do not agree with their 'checksum'.")
        return saved

    @property
    def _checksum(self) -> str:
        values = vars(self) | {"start": get(self.start, "position", int), "digests": dict(self.digests)}
        return digest(json.dumps(values, sort_keys=True, default=repr))[:16]

    def to_json(self) -> dict[str, Any]:
        stored = {name: value for name, value in vars(self).items() if name != "position"}
        return {"version": _VERSION, **stored, "checksum": self._checksum}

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
            mixture = dataclasses.replace(mixture, position=self.position, origin=self.position, sources=sources)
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
            raise _refusal("this loader has no Groups")
        if has_new_source or not self.has_records_of(grouped):
            raise _refusal("the mixture's sources, weights, layout or length have changed")
        if not has_our_keys:
            raise _refusal("the records' keys have changed")
        before = self.before if digests["steps"] == self.digests["steps"] else self.delivered
        return grouped.restored(self.bands, self.delivered, before, self.cuts, self.page, self.tally)


def _refusal(difference: str) -> Error:
    return Error(
        f"The state is from the middle of an epoch under Groups, and {difference}, so going on would lose some records "
        "and repeat others. Restore it with the old settings. To change them, use a state from an epoch's end."
    )
