"""`jaxshard inspect`: what each source holds."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxshard._cli import verify
from jaxshard._cli.counts import count
from jaxshard._cli.output import Result
from jaxshard._cli.target import Target
from jaxshard._common.arguments import show_size
from jaxshard._loader.job import Job
from jaxshard._views.footprint import Footprint
from jaxshard._views.view import View
from jaxshard.analysis._page import Table

Facts = dict[str, Any]  # What `--json` prints of one source.

_HUGE_BLOCK = 512 << 20
_ALL_SOUND = "Every record was read and decoded. Videos and bytes of unknown kinds are only read."


def inspect(target: Target, verifying: bool) -> Result:
    sources = [_facts(name, view) for name, view in target.views.items()]
    page: list[str | Table] = []
    for facts in sources:
        page += [_summary(facts), _fields(facts), *_how_counted(facts), *facts["notes"]]
    if not verifying:
        return Result({"sources": sources}, page)
    bad = verify.bad_records(target)
    page += bad or [_ALL_SOUND]
    return Result({"sources": sources, "bad": bad}, page, f"Found {len(bad):,} problems." if bad else None)


def _facts(name: str | None, view: View) -> Facts:
    footprint = Footprint(view)
    memory = [size for stored, used in footprint.used.items() for size in stored.costs.memory_bytes[used].tolist()]
    counts = count(view)
    return {
        "source": name,
        "kind": view.label,
        "files": len(view.origin.files),
        "file_bytes": sum(file.size for file in view.origin.files),
        "splits": dict(view.origin.splits),
        "records": view.records,
        "blocks": len(view.block_sizes),
        "block_records": _range(view.block_sizes),
        "block_bytes": _range(memory),
        "default_shuffle": _default_shuffle(view),
        "fields": {field: view.type_name(field) for field in view.specs},
        "nulls": {field: dataclasses.asdict(nulls) for field, nulls in counts.nulls.items()},
        "list_lengths": {field: dataclasses.asdict(lengths) for field, lengths in counts.lengths.items()},
        "sample": counts.sample and dataclasses.asdict(counts.sample),
        "notes": [*view.origin.notes, *counts.notes, *_block_notes(footprint)],
    }


def _block_notes(footprint: Footprint) -> Iterator[str]:
    view = footprint.view
    largest = int(footprint.block_bytes.max(initial=0))
    if largest > _HUGE_BLOCK:
        yield f"A block takes {show_size(largest)}, so few can be open at once and batches mix poorly."
    if not view.records:
        yield "There are no records."


def _default_shuffle(view: View) -> str | None:
    if not view.records:
        return None
    job = Job(view, shuffle=True, seed=0, batch_size=1, epochs=1, pad=False)
    return repr(job.parts[0].schedule)


def _range(values: Any) -> list[int]:
    """Returns the least, the median and the most."""
    return [int(pick(values)) for pick in (np.min, np.median, np.max)] if len(values) else []


def _summary(facts: Facts) -> Table:
    summary = [
        [facts["source"] or "source", facts["kind"]],
        ["files", f"{facts['files']:,} of {show_size(facts['file_bytes'])} in all"],
        ["records", f"{facts['records']:,}"],
        ["blocks", f"{facts['blocks']:,}"],
        ["records a block (least, median, most)", ", ".join(f"{n:,}" for n in facts["block_records"])],
        ["memory a block", ", ".join(map(show_size, facts["block_bytes"]))],
        ["shuffle=True gives", facts["default_shuffle"]],
    ]
    if facts["splits"]:
        summary.append(["files by split", ", ".join(f"{name} {n:,}" for name, n in facts["splits"].items())])
    return summary


def _fields(facts: Facts) -> Table:
    columns = {
        "type": facts["fields"],
        "nulls": {field: _nulls(**nulls) for field, nulls in facts["nulls"].items()},
        "list length (least, median, most)": {field: _lengths(**each) for field, each in facts["list_lengths"].items()},
    }
    columns = {heading: cells for heading, cells in columns.items() if cells}
    rows = [[field, *(cells.get(field, "") for cells in columns.values())] for field in facts["fields"]]
    return [["field", *columns], *rows]


def _nulls(count: int, among: int, exact: bool) -> str:
    share = count / among
    figure = f"{count:,}" if exact else f"{count:,} of {among:,} sampled"
    if not count:
        return figure
    return f"{figure} (under 0.1%)" if share < 0.001 else f"{figure} ({share:.1%})"


def _lengths(least: int, median: int, most: int, exact: bool) -> str:
    return f"{least:,}, {median:,}, {most:,}{'' if exact else ' sampled'}"


def _how_counted(facts: Facts) -> list[str]:
    exact = [each["exact"] for kind in ("nulls", "list_lengths") for each in facts[kind].values()]
    if all(exact):
        return ["These counts are exact."] if exact else []
    sample = facts["sample"]
    return [
        f"Figures marked 'sampled' are from {sample['records']:,} records in {sample['blocks']:,} of the "
        f"{facts['blocks']:,} blocks, spread evenly over the data.{' The others are exact.' if any(exact) else ''}"
    ]
