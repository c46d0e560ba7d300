"""`weights="remaining"`: the place at which a mixture's sources all finish an epoch, together."""

import dataclasses
from collections.abc import Mapping


@dataclasses.dataclass(frozen=True)
class EpochEnd:
    """A place where all sources finish an epoch at once.

    After it, the shares are the sources' sizes, so that they finish every later epoch together too. States store these
    fields by name.
    """

    position: int
    epochs: int  # How many of the mixture's epochs are over by then.
    cursors: Mapping[str, int]  # By source.

    def next_from(self, position: int, sizes: Mapping[str, int]) -> "EpochEnd":
        """This end or a later epoch's: the first that is not before `position`."""
        length = sum(sizes[name] for name in self.cursors)
        later = max(-(-(position - self.position) // length), 0)
        cursors = {name: cursor + later * sizes[name] for name, cursor in self.cursors.items()}
        return EpochEnd(self.position + later * length, self.epochs + later, cursors)

    def end_of_run(self, epochs: int, length: int) -> int:
        """Where a run of so many epochs ends, which is never before this."""
        return self.position + max(epochs - self.epochs, 0) * length


def settle(position: int, cursors: Mapping[str, int], sizes: Mapping[str, int], before: EpochEnd | None) -> EpochEnd:
    """Where these sources will finish their present epochs. `before` is where some of them were going to.

    `before` is needed because a cursor alone cannot tell a source that has finished the present epoch from one that has
    yet to begin it.
    """
    finals = {}
    for name, cursor in cursors.items():
        if before and name in before.cursors:
            finals[name] = before.cursors[name]
        else:
            finals[name] = max(-(-cursor // sizes[name]), 1) * sizes[name]
    left = sum(finals.values()) - sum(cursors.values())
    return EpochEnd(position + left, before.epochs if before else 1, finals)
