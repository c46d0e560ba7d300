"""`weights="remaining"`: the place at which a mixture's sources all finish an epoch, together."""

import dataclasses
from collections.abc import Mapping


@dataclasses.dataclass(frozen=True)
class RunOut:
    """After it, the shares are the sources' sizes, so that they run out together in every later epoch too."""

    position: int
    epochs: int  # The mixture's that are over by then.
    cursors: Mapping[str, int]  # By source.

    def present(self, position: int, sizes: Mapping[str, int]) -> "RunOut":
        """The first that is not before `position`."""
        length = sum(sizes[name] for name in self.cursors)
        later = max(-(-(position - self.position) // length), 0)
        cursors = {name: cursor + later * sizes[name] for name, cursor in self.cursors.items()}
        return RunOut(self.position + later * length, self.epochs + later, cursors)

    def end(self, epochs: int, length: int) -> int:
        """Where a run of so many epochs ends, which is never before this."""
        return self.position + max(epochs - self.epochs, 0) * length


def settle(position: int, cursors: Mapping[str, int], sizes: Mapping[str, int], before: RunOut | None) -> RunOut:
    """Where these sources run out from here. `before` is where some of them were about to.

    A cursor alone cannot tell a source that has finished the present epoch from one that has yet to begin it.
    """
    finals = {}
    for name, cursor in cursors.items():
        if before and name in before.cursors:
            finals[name] = before.cursors[name]
        else:
            finals[name] = max(-(-cursor // sizes[name]), 1) * sizes[name]
    left = sum(finals.values()) - sum(cursors.values())
    return RunOut(position + left, before.epochs if before else 1, finals)
