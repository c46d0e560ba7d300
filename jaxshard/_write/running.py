"""Running a write's tasks, on local threads or on the user's executor."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor

from jaxshard import _executors
from jaxshard._progress import progress
from jaxshard._threads import parallel


def run(
    task: Callable[[int], None], numbers: Sequence[int], title: str, workers: Executor | int, name: Callable[[int], str]
) -> None:
    """Calls `task` with each number. `workers` may be a count of threads, and `name` gives the file that it leaves."""
    if not numbers:
        return
    with progress(title, len(numbers)) as advance:

        def run_here(number: int) -> None:
            task(number)
            advance(1)

        if isinstance(workers, int):
            parallel(run_here, numbers, workers)
        else:
            _executors.run(task, numbers, workers, advance, name)
