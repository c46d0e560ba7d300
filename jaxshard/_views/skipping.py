"""Leaves bad records out of a pass, as `on_error="skip"` asks: counted, bounded, and traceable to their places."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxshard._common import arguments
from jaxshard._common.errors import Error, StorageError, is_io, log
from jaxshard._indexes.index import Index
from jaxshard._indexes.store import CachedIndex
from jaxshard._views.view import Location, View

BROKEN = "records that cannot be read"
OFFER = " To leave such records out, pass on_error='skip'."
FIRST_TRIED = 1000  # If none of a source's first so many records is good, the program is wrong rather than the data.
_LEAST_RECORDS = 100  # `max_skipped` is a share of at least this many, so that a small source may have a bad one.


@dataclasses.dataclass(frozen=True)
class SkippedRecord:
    record: int  # Its id in the source that was packed or filtered.
    location: Location
    error: str


def allowed_share(on_error: Any, max_skipped: Any) -> float | None:
    """Checks a user's arguments, and returns the share of records that may be skipped, or None if they may not."""
    share = arguments.share("max_skipped", max_skipped)
    return share if arguments.choice("on_error", on_error, ("raise", "skip")) == "skip" else None


class Faults:
    """Takes the errors of bad records. Unless it `skips`, it raises them."""

    def __init__(self, skips: bool) -> None:
        self.skips = skips
        self.found: dict[int, tuple[str, str]] = {}  # By record: the reason that it is counted under, and the error.

    def add(self, record: int, reason: str, error: Error) -> None:
        if is_io(error):  # It could strike one host alone.
            raise error
        if not self.skips:
            raise Error(f"{error}{OFFER}") from error.__cause__
        self.found[record] = reason, str(error).removesuffix(OFFER)

    def decoded(self, view: View, record: int, row: dict[str, Any]) -> Any:
        """Returns the record that a fetched row decodes to, or None if it is broken."""
        try:
            return view.decode(row) if view.decode else row
        except (StorageError, OSError):
            raise
        except Exception as cause:
            reason = str(cause) if isinstance(cause, Error) else repr(cause)
            error = Error(f"Cannot decode {view.locate(record)}: {reason.rstrip('.')}.")
            error.__cause__ = cause
        self.add(record, BROKEN, error)
        return None

    def summary(self, view: View) -> dict[str, Any]:
        """Returns what the summary of a task's index says of them."""
        if not self.found:
            return {}
        counts = collections.Counter(reason for reason, _ in self.found.values())
        return {"bad": dict(sorted(counts.items())), "bad_blocks": np.unique(view.blocks_of([*self.found])).tolist()}

    def none_is_good(self) -> Error:
        """Returns the error for a source whose first records are all here."""
        return Error(
            f"None of the first {len(self.found):,} records is good, so they are not skipped. "
            f"The first: {self.found[min(self.found)][1]}"
        )


def serves(skips: bool, index: Index) -> bool:
    """Tells whether a cached index fits `on_error`. One with no bad record fits both, so a failed pass goes on."""
    return skips or "bad" not in index.summary


class Skipped:
    """What a pass over a view has left out. `find` tries a block's records again."""

    def __init__(self, view: View, indexes: Sequence[CachedIndex], find: Callable[[int], Faults]) -> None:
        self._view = view
        self._find = find
        self._blocks = [block for index in indexes for block in index.summary.get("bad_blocks", ())]
        counts = sum((collections.Counter(index.summary.get("bad")) for index in indexes), collections.Counter[str]())
        self.counts: Mapping[str, int] = dict(sorted(counts.items()))  # By reason.

    def __iter__(self) -> Iterator[SkippedRecord]:
        for block in self._blocks:
            for record, (_, error) in sorted(self._find(block).found.items()):
                yield SkippedRecord(record, self._view.locate(record), error)

    def check(self, share: float | None) -> None:
        """Raises if there are more than `allowed_share` allows, and otherwise logs them."""
        if not self.counts:
            return
        count, records = sum(self.counts.values()), self._view.records
        listed = "; ".join(f"{reason}: {count:,}" for reason, count in self.counts.items())
        if count == records or count > (share or 0) * max(records, _LEAST_RECORDS):
            first = "".join(f" The first: {each.error}" for each in [next(iter(self), None)] if each)
            if count == records:
                raise Error(f"No record of the source is good ({listed}).{first}")
            raise Error(
                f"Skipping {count:,} of the {records:,} records ({listed}) would pass max_skipped={share}. "
                f"Mend the data or raise that share.{first}"
            )
        log.warning("Skipped %s (%s). skipped_records() tells which.", f"{count:,} of the {records:,} records", listed)
