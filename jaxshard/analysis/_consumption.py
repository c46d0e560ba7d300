"""Counts what each source of a mixture will have given."""

import dataclasses
from typing import Any

from jaxshard._common import arguments
from jaxshard._common.errors import Error
from jaxshard._loader.state import resume
from jaxshard.analysis._page import Elements, Report


@dataclasses.dataclass(frozen=True, repr=False)
class Consumption(Report):
    position: int
    records: dict[str, int]
    epochs: dict[str, float]

    def _page(self) -> Elements:
        rows = [[name, f"{count:,}", f"{self.epochs[name]:.3f}"] for name, count in self.records.items()]
        return [f"Given by position {self.position:,}", [["source", "records", "epochs"], *rows]]


def consumption(loader: Any, steps: int | None = None, *, state: dict[str, Any] | None = None) -> Consumption:
    """Returns the records and epochs that each source has given after `steps` more steps, or at the run's end.

    Args:
      loader: A `js.Loader`. Nothing is read.
      steps: Needed if the loader never ends.
      state: If given, steps count from it.

    Example:
      >>> mixture = js.Mixture({"a": [1, 2], "b": [3, 4]}, {"a": 3, "b": 1})
      >>> js.analysis.consumption(js.Loader(mixture, batch_size=4), 1).epochs
      {'a': 1.5, 'b': 0.5}
    """
    from jaxshard._loader.loader import Loader, job_behind  # The rest of the lab needs no JAX.

    if not isinstance(loader, Loader):
        raise Error(f"consumption takes a js.Loader, not a {type(loader).__name__}.")
    start = resume(job_behind(loader), state)
    steps = start.stream.steps(start.position) if steps is None else arguments.whole("steps", steps, 0)
    if steps is None:
        raise Error("This loader never ends, so say after how many steps.")
    position = start.stream.after(start.position, steps)
    given = list(zip(start.job.parts, start.stream.cursors(position), strict=True))
    return Consumption(
        position,
        {part.name or "source": cursor for part, cursor in given},
        {part.name or "source": cursor / part.view.records for part, cursor in given},
    )
