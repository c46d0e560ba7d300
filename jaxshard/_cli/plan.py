"""`jaxshard plan`: the schedules side by side, as a table and as a picture."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jaxshard import analysis
from jaxshard._cli.figure_file import FigureFile
from jaxshard._cli.output import Result
from jaxshard._cli.target import Target
from jaxshard._loader.job import Job
from jaxshard._progress import progress
from jaxshard.analysis._best import rivals
from jaxshard.analysis._choice import comparison_table
from jaxshard.analysis._plots import draw_batches
from jaxshard.analysis._sampling import job_of

_PANEL_INCHES = 4, 3


def plan(target: Target, hosts: int, label: str | None, plot: str | None) -> Result:
    file = None if plot is None else FigureFile(plot)
    source = target.source
    batch_size = target.need("batch_size")
    setup = {"batch_size": batch_size, "hosts": hosts, "memory": target.arguments.get("memory")}
    best = analysis.recommend(source, **setup)
    job = job_of(source, target.arguments.get("shuffle", True), batch_size, seed=0)
    candidates = [*rivals(job, hosts, setup["memory"]), job.shuffle, best.schedule]
    schedules = list({repr(schedule): schedule for schedule in candidates if schedule}.values())
    rows = []
    with progress("Planning", len(schedules)) as advance:
        for schedule in schedules:
            rows += analysis.compare(source, [schedule], field=label, **setup).rows
            advance(1)
    if file:
        _draw(file, source, [job_of(source, schedule, batch_size, seed=0) for schedule in schedules], label, setup)
    notes = [note for view in target.views.values() for note in view.origin.notes]
    data = {
        "notes": notes,
        "schedules": [{"quality": dataclasses.asdict(q), "forecast": dataclasses.asdict(f)} for q, f in rows],
        "recommended": best.schedule and repr(best.schedule),
        "mixes_well": best.mixes_well,
        "advice": best.advice,
    }
    caption, table = comparison_table(rows)
    return Result(data, [*notes, table, caption, best.advice])


def _draw(file: FigureFile, source: Any, jobs: Sequence[Job], label: str | None, setup: dict[str, Any]) -> None:
    """A column for each schedule: its order, its batches and, unless records are read singly, its cache."""
    holds_blocks = any(part.footprint.cached for part in jobs[0].parts)
    row_count = 3 if holds_blocks else 2
    width, height = _PANEL_INCHES
    figure = file.new_figure(figsize=(width * len(jobs) + 2, height * row_count), layout="constrained")
    orders, batches, *caches = figure.subplots(row_count, len(jobs), sharey="row", squeeze=False)
    for job, ax in zip(jobs, orders, strict=True):
        analysis.plot_order(source, job.shuffle, ax=ax)
    for ax in draw_batches(jobs, batches, label):
        ax.set_title("")
    for row in caches:
        for job, ax in zip(jobs, row, strict=True):
            analysis.plot_cache(source, job.shuffle, ax=ax, **setup)
            ax.set_title("")
            ax.set_ylabel("blocks held on one host")
            ax.get_legend().remove()
        row[0].set_ylim(0, 1.05 * max(1, *(ax.dataLim.ymax for ax in row)))
    for ax in figure.axes:
        if not ax.get_subplotspec().is_first_col():
            ax.set_ylabel("")
    file.save(figure)
