"""The seam of work that is done once and kept."""

import dataclasses
from collections.abc import Callable

from jaxshard._indexes.file import Index
from jaxshard._storage.kept import with_second_try


@dataclasses.dataclass(frozen=True)
class IndexTask:
    """A pure function of one file or one run of blocks, with a name. Both functions can be pickled."""

    name: str
    build: Callable[[], Index]
    fits: Callable[[Index], bool] = bool  # Whether a kept index still serves. By default, any of that name does.
    subject: str = "a task"  # For messages: the file, or the run of blocks.

    def run(self) -> Index:
        return with_second_try(self.build)
