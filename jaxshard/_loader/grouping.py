"""The seam for `Loader(buckets=)`. A *grouping* gives each step one *key*, which decides the shapes of its batch.

It plugs into the planner by replacing the job's `Stream` with a subclass. For `js.Buckets` the key is a length. For
`js.Groups` each key has a `Collator` of its own.
"""

import abc
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from jaxshard._common.columns import Columns, Spec
from jaxshard._common.errors import Error
from jaxshard._loader.job import Job
from jaxshard._plan.stream import Rows

Examples = Mapping[str, np.ndarray | None]  # By field, a value that tells its type. It is None until one has.
Blame = Callable[[int], AbstractContextManager[None]]  # Lays an error on a row, and swallows it if that may be masked.


class Grouping(Protocol):
    """What the loader asks of a grouping."""

    fields: tuple[str, ...]  # They stay one object a row until `Padding.shaped` makes arrays of them.
    has_filler: bool  # Whether steps may have filler rows before the run's last.

    def arrange(self, job: Job, masking: bool) -> None:
        """Replaces the job's stream with one that has a `sorting`, or is `grouped`."""

    def advise(self, job: Job, readers: int) -> None:
        """Warns of settings that cost more than the user can see."""

    def check_fields(self, known: Mapping[str, Any]) -> None:
        """Refuses records with these fields, if it cannot shape them."""

    def padding(self, key: Any) -> "Padding | None":
        """Returns what pads the steps of one key of a `Groups`, or with None those of a `Buckets`."""


class Padding(Protocol):
    """Brings a grouping's fields to the length of their step."""

    def examples(self, record: Mapping[str, Any], known: Examples) -> Examples:
        """Returns `known`, with what one more record tells of its fields."""

    def samples(self, examples: Examples) -> Iterator[tuple[int, Columns]]:
        """Yields each length, with one row's values as `shaped` would make them. They tell that length's specs."""

    def length_of(self, rows: Rows) -> int:
        """Returns the length of one step's rows."""

    def shaped(self, columns: Columns, specs: Mapping[str, Spec], bad: Container[int], blame: Blame) -> Columns:
        """Returns one step's columns in the specs of its length. It leaves the `bad` rows empty."""


class GroupingArgument(abc.ABC):
    """The base of what users give as `buckets=`. It keeps the grouping's methods out of their sight."""

    @abc.abstractmethod
    def _grouping(self) -> Grouping: ...


def grouping_of(buckets: Any) -> Grouping | None:
    """Returns the grouping that a `buckets=` argument stands for."""
    if not isinstance(buckets, GroupingArgument | None):
        raise Error(f"buckets must be js.Buckets(fields, lengths), js.Groups(by) or None, not {buckets!r}.")
    return buckets._grouping() if buckets else None  # noqa: SLF001
