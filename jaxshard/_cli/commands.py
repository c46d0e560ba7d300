"""What each command does. `show` has a file of its own."""

import dataclasses
import time
from pathlib import Path
from typing import Any

import numpy as np

import jaxshard as js
from jaxshard import analysis
from jaxshard._arguments import show_size
from jaxshard._cli import verify
from jaxshard._cli.output import Result
from jaxshard._cli.show import show as show
from jaxshard._cli.target import Target
from jaxshard._errors import Error, require
from jaxshard._fetch.view import View
from jaxshard._loader import fused
from jaxshard._loader.collate import Collator
from jaxshard._loader.job import Job
from jaxshard._plan.footprint import Footprint
from jaxshard._progress import progress
from jaxshard._sources.source import view_of
from jaxshard._storage.file import redact
from jaxshard._transforms.calls import calls
from jaxshard.analysis._choice import comparison_table, rivals

_REMEDIES = {
    "reading": "More threads, faster storage, fewer fields or a cache_dir would help.",
    "transforms": "More cores would help, or --processes if the transforms hold the GIL.",
    "transfer": "Larger batches would help.",
}


def index(target: Target) -> Result:
    rows = [
        {
            "source": name,
            "files": len(view.origin.files),
            "records": view.records,
            "index_dir": view.origin.indexes and view.origin.indexes.name,
        }
        for name, view in target.views.items()
    ]
    lines = [
        f"{row['source'] or 'Ready'}: {row['records']:,} records in {row['files']:,} files."
        + (f" Indexes, where the format needs them, are in {row['index_dir']}." if row["index_dir"] else "")
        for row in rows
    ]
    return Result(rows, lines)


def _facts(name: str | None, view: View) -> dict[str, Any]:
    footprint = Footprint(view)
    memory = [size for stored, used in footprint.used.items() for size in stored.costs.memory_bytes[used].tolist()]
    sizes = view.block_sizes
    notes = list(view.origin.notes)
    if footprint.cached and max(memory) > 1 << 29:
        notes.append(f"A block takes {show_size(max(memory))}, so few can be open at once and batches mix poorly.")
    if footprint.cached and max(memory) > 64 << 20 and view.origin.finer_blocks:
        notes.append(f"Open the files with {view.origin.finer_blocks} to mix better in the same memory.")
    if not view.records:
        notes.append("There are no records.")
    return {
        "source": name,
        "kind": view.label,
        "files": len(view.origin.files),
        "file_bytes": sum(file.size for file in view.origin.files),
        "splits": dict(view.origin.splits),
        "records": view.records,
        "blocks": len(sizes),
        "block_records": [int(pick(sizes)) for pick in (np.min, np.median, np.max)] if len(sizes) else [],
        "block_bytes": [int(pick(memory)) for pick in (np.min, np.median, np.max)] if len(sizes) else [],
        "default_shuffle": repr(Job(view, True, 0, 1, 1, False).parts[0].schedule) if view.records else None,
        "fields": {field: view.type_name(field) for field in view.forms},
        "notes": notes,
    }


def inspect(target: Target, verifying: bool) -> Result:
    sources = [_facts(name, view) for name, view in target.views.items()]
    parts: list[Any] = []
    for facts in sources:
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
        parts += [summary, [["field", "type"], *facts["fields"].items()], *facts["notes"]]
    if not verifying:
        return Result({"sources": sources}, parts)
    bad = []
    arguments = target.arguments
    if len(target.source):
        transforms = arguments.get("transforms", ()) if target.is_config or target.format != "tar" else [js.Decode()]
        job = Job(target.source, False, arguments.get("seed", 0), 1, 1, False)
        shapes = {name: arguments[name] for name in ("nested", "buckets") if name in arguments}
        collator = Collator(job, calls("transforms", transforms), (), arguments.get("ragged", ()), False, **shapes)
        bad = verify.bad_records(collator, batched=target.is_config)
    parts += bad or ["Every record was read and decoded."]
    return Result({"sources": sources, "bad": bad}, parts, f"Found {len(bad):,} problems." if bad else None)


def _draw(path: Path, source: Any, schedules: list[Any], hosts: int, memory: Any, **common: Any) -> None:
    figure = require("matplotlib.figure", "plot", "--plot").Figure((4 * len(schedules), 9), layout="constrained")
    for schedule, axes in zip(schedules, figure.subplots(3, len(schedules), squeeze=False).T, strict=True):
        analysis.plot_order(source, schedule, ax=axes[0])
        analysis.plot_batches(source, schedule, ax=axes[1], **common)
        analysis.plot_cache(source, schedule, batch_size=common["batch_size"], hosts=hosts, memory=memory, ax=axes[2])
    try:
        figure.savefig(path, format=path.suffix[1:] or "png")
    except (OSError, ValueError) as error:
        raise Error(f"The plot cannot be saved as {path}: {error}") from error


def plan(target: Target, hosts: int, label: str | None, plot: str | None) -> Result:
    if plot and Path(plot).exists():
        raise Error(f"{plot} exists. Give --plot a new name, or remove that file.")
    source = target.source
    batch_size = target.need("batch_size")
    memory = target.arguments.get("memory")
    common = {"batch_size": batch_size, "hosts": hosts, "memory": memory}
    best = analysis.recommend(source, **common)
    job = Job(source, target.arguments.get("shuffle", True), 0, batch_size, 1, True)
    chosen = [job.shuffle, *([best.schedule] if best.schedule else [])]
    schedules = list({repr(schedule): schedule for schedule in [*rivals(job, hosts, memory), *chosen]}.values())
    rows = []
    with progress("Planning", len(schedules)) as advance:
        for schedule in schedules:
            rows += analysis.compare(source, [schedule], field=label, **common).rows
            advance(1)
    if plot:
        _draw(Path(plot), source, schedules, hosts, memory, batch_size=batch_size, field=label)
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


def bench(target: Target, seconds: float) -> Result:
    arguments: dict[str, Any] = {"batch_size": 256} | target.arguments | {"epochs": None}
    if not target.is_config:  # Without a config, nothing says that lists are of one length.
        ragged = [field for field, form in target.views[None].forms.items() if not form or form.shape is None]
        arguments = {"shuffle": True, "ragged": ragged} | arguments
    loader = js.Loader(**arguments)
    with iter(loader) as batches, progress("Measuring", seconds) as advance:
        began = time.perf_counter()
        next(batches)
        before = batches.stats()
        start = time.perf_counter()
        steps = 0
        shown = 0.0
        while (elapsed := time.perf_counter() - start) < seconds or not steps:
            next(batches)
            steps += 1
            if elapsed > shown + 0.2:
                advance(elapsed - shown)
                shown = elapsed
        stats = batches.stats()
    waits = {
        name: getattr(stats, f"{kind}_wait_seconds") - getattr(before, f"{kind}_wait_seconds")
        for name, kind in zip(_REMEDIES, ("read", "transform", "transfer"), strict=True)
    }
    records = steps * arguments["batch_size"]
    bottleneck = max(waits, key=waits.__getitem__)
    remedy = _REMEDIES[bottleneck]
    if bottleneck == "reading" and stats.bytes_read == before.bytes_read:
        remedy = "The blocks were all in memory, so that is gathering rows. More threads or fewer fields would help."
    data: dict[str, Any] = {
        "schedule": repr(loader.schedule),
        "records_per_second": records / elapsed,
        "steps_per_second": steps / elapsed,
        "bytes_per_second": (stats.bytes_read - before.bytes_read) / elapsed,
        "first_batch_seconds": start - began,
        "peak_cache_bytes": stats.peak_cache_bytes,
        "wait_seconds": waits,
        "bottleneck": bottleneck,
    }
    table = [
        ["schedule", data["schedule"]],
        ["records a second", f"{records / elapsed:,.0f}"],
        ["steps a second", f"{steps / elapsed:,.1f}"],
        ["read a second", show_size(data["bytes_per_second"])],
        ["first batch", f"{start - began:.2f} s"],
        ["peak cache", show_size(stats.peak_cache_bytes)],
        *([f"waiting on {name}", f"{wait / elapsed:.0%}"] for name, wait in waits.items()),
    ]
    parts = [table, f"The bottleneck is {bottleneck}. {remedy}"]
    if decoder := fused.status(calls("transforms", arguments.get("transforms", ()))):
        data["jpeg_decoder"] = decoder
        parts.append(f"JPEGs are cropped by {decoder}")
    if records > len(target.source):
        parts.append("The run passed the first epoch, so caches may flatter it.")
    return Result(data, parts)


def write(target: Target, folder: str, shuffle: bool, seed: int) -> Result:
    means = {"memory": target.arguments.get("memory"), "executor": target.executor}
    written = view_of(js.write(target.source, folder, shuffle=shuffle, seed=seed, **means))
    files = written.origin.files
    size = sum(file.size for file in files)
    data = {"records": written.records, "files": len(files), "blocks": len(written.block_sizes), "file_bytes": size}
    summary = f"{redact(folder)} holds {written.records:,} records in {len(files):,} files of {show_size(size)} in all."
    return Result(data, [summary])
