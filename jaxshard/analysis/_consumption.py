"""What each source of a mixture will have given."""

import dataclasses
from typing import Any

from jaxshard import _arguments
from jaxshard._errors import Error
from jaxshard.analysis._report import Report


@dataclasses.dataclass(frozen=True, repr=False)
class Consumption(Report):
    position: int
    records: dict[str, int]
    epochs: dict[str, float]

    def _table(self) -> tuple[str, list[list[str]]]:
        rows = [[name, f"{count:,}", f"{self.epochs[name]:.3f}"] for name, count in self.records.items()]
        return f"Given by position {self.position:,}", [["source", "records", "epochs"], *rows]


def consumption(loader: Any, steps: int | None = None, *, state: dict[str, Any] | None = None) -> Consumption:
    """The records and epochs that each source has given after `steps` more steps; by default, at the run's end."""
    if not hasattr(loader, "_job"):
        raise Error(f"consumption takes a js.Loader, not a {type(loader).__name__}.")
    start = loader._job.resume(state)
    steps = start.stream.steps(start.position) if steps is None else _arguments.whole("steps", steps, 0)
    if steps is None:
        raise Error("This loader never ends, so say after how many steps.")
    position = start.stream.after(start.position, steps)
    given = list(zip(loader._job.parts, start.stream.cursors(position), strict=True))
    return Consumption(
        position,
        {part.name or "source": cursor for part, cursor in given},
        {part.name or "source": cursor / len(part.source) for part, cursor in given},
    )
