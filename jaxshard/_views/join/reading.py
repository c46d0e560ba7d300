"""What it takes to read the other side of a join: which of its blocks to keep, and when to advise."""

import numpy as np

from jaxshard._arguments import show_size
from jaxshard._errors import advise
from jaxshard._fetch.view import View
from jaxshard._integers import distinct
from jaxshard._plan.footprint import BlockSet, Footprint
from jaxshard._threads import default_memory

_MOST_SIDE_BYTES = 256 << 20
_SIDE_READERS = 32  # The threads of a pass, each with a block that it leaves and one that it enters.
_WORTH_KEEPING = 1.3  # Times the bytes of both sides, that reading a block again for every use would take.
_WASTEFUL = 2.0  # Likewise.
_SCATTERED = 8  # The uses of the other's blocks, over the blocks of both sides. In the same order, it is about 1.
_SMALL_BYTES = 64 << 20


def uses(spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The other's blocks that these spans cover, and how many cover each."""
    if not len(spans):
        return np.empty(0, np.int64), np.empty(0, np.int64)
    _, starts, stops = spans.T
    least = starts.min()
    steps = -np.bincount(stops - least)
    steps += np.bincount(starts - least, minlength=len(steps))
    counts = np.cumsum(steps)
    return least + np.flatnonzero(counts), counts[counts > 0]


class Reading:
    """The cost of reading the other side's blocks. `spans` are those of `Matches`."""

    def __init__(self, source: View, other: View, spans: np.ndarray) -> None:
        self._source = source
        self._other = other
        self._blocks, self._uses = uses(spans)
        stored, homes = Footprint(other).homes(self._blocks)
        self._cached = stored.cached and bool(len(homes))
        self._memory = int(stored.costs.memory_bytes[distinct(homes)].sum())
        self._largest = int(stored.costs.memory_bytes[homes].max(initial=0))

        # The bytes to read: of the source, and of the other if it keeps all of its blocks or none.
        ours = sum(int(each.costs.read_bytes[used].sum()) for each, used in Footprint(source).used.items())
        once = int(stored.costs.read_bytes[distinct(homes)].sum())
        at_every_use = float(stored.costs.read_bytes[homes].astype(float) @ self._uses)
        self._times_read = (ours + at_every_use) / max(ours + once, 1)  # If no block of the other is kept.

    def shared_blocks(self) -> BlockSet:
        """The blocks that are needed more than once, if keeping them saves enough reading."""
        if not self._cached or self._times_read < _WORTH_KEEPING:
            return {}
        return Footprint(self._other).under(self._blocks[self._uses > 1])

    def side_bytes(self) -> int:
        """The size of the cache for the other's blocks, in a pass over the join."""
        per_block = -(-int(self._uses.sum()) // max(len(self._source.block_sizes), 1))
        return min(_SIDE_READERS * per_block * self._largest, _MOST_SIDE_BYTES)

    def advise(self) -> None:
        """Warns if the other side is large, and would be read many times over."""
        if not self._cached or self._memory < _SMALL_BYTES or self._times_read < _WASTEFUL:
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
