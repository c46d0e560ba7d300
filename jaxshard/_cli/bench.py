"""`jaxshard bench`: a pipeline's throughput on this machine, and its bottleneck."""

import time
from typing import Any

import jaxshard as js
from jaxshard._arguments import show_size
from jaxshard._cli.output import Result
from jaxshard._cli.target import Target
from jaxshard._loader import fused
from jaxshard._progress import progress
from jaxshard._transforms.calls import calls

_REMEDIES = {
    "reading": "More threads, faster storage, fewer fields or a cache_dir would help.",
    "transforms": "More cores would help, or --processes if the transforms hold the GIL.",
    "transfer": "Larger batches would help.",
}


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
