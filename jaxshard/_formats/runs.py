"""A *run* is the records that a split of TFDS takes from one file: the first one's number, and their count."""

from collections.abc import Sequence

from jaxshard._errors import Error
from jaxshard._storage.file import File

Runs = Sequence[tuple[int, int]]  # By file.


def checked_runs(runs: Runs | None, files: Sequence[File], counts: Sequence[int]) -> Runs:
    """By default, all the records of each file, which has so many."""
    runs = runs or [(0, count) for count in counts]
    for file, count, (first, taken) in zip(files, counts, runs, strict=True):
        if first + taken > count:
            raise Error(f"{file.name} has {count:,} records, but its data set's description needs {first + taken:,}.")
    return runs
