"""`jaxshard bench` measures a pipeline's throughput on this machine, and names its bottleneck."""

import dataclasses
import time
from typing import Any

import jaxshard as js
from jaxshard._cli.output import Result
from jaxshard._cli.target import Target
from jaxshard._common.arguments import show_size
from jaxshard._common.progress import progress
from jaxshard._loader import fused
from jaxshard._transforms.calls import calls

_REMEDIES = {
    "reading": "More threads, faster storage, fewer fields or a cache_dir would help.",
    "transforms": "More cores would help, or --processes if the transforms hold the GIL.",
    "transfer": "Larger batches would help.",
}
# By stage, the name of the statistic that counts the time spent waiting on it.
_WAITS = {"reading": "read_wait_seconds", "transforms": "transform_wait_seconds", "transfer": "transfer_wait_seconds"}
_ALL_IN_MEMORY = "The blocks were all in memory, so that is gathering rows. More threads or fewer fields would help."
_PROGRESS_SECONDS = 0.2  # Between reports, which would otherwise slow the loader.


@dataclasses.dataclass(frozen=True)
class _Timing:
    """Holds what was measured. All but the first two figures leave out the first batch."""

    first_batch_seconds: float
    peak_cache_bytes: int
    seconds: float
    steps: int
    records: int
    bytes_read: int
    wait_seconds: dict[str, float]  # By stage.


def bench(target: Target, seconds: float) -> Result:
    arguments: dict[str, Any] = {"batch_size": 256} | target.arguments | {"epochs": None}
    if not target.is_config:  # Without a config, nothing says that lists are of one length.
        ragged = [field for field, spec in target.views[None].specs.items() if not spec or spec.shape is None]
        arguments = {"shuffle": True, "ragged": ragged} | arguments
    loader = js.Loader(**arguments)
    timing = _measure(loader, seconds)

    records = timing.records
    bottleneck = max(timing.wait_seconds, key=timing.wait_seconds.__getitem__)
    remedy = _ALL_IN_MEMORY if bottleneck == "reading" and not timing.bytes_read else _REMEDIES[bottleneck]
    data: dict[str, Any] = {
        "schedule": repr(loader.schedule),
        "records_per_second": records / timing.seconds,
        "steps_per_second": timing.steps / timing.seconds,
        "bytes_per_second": timing.bytes_read / timing.seconds,
        "first_batch_seconds": timing.first_batch_seconds,
        "peak_cache_bytes": timing.peak_cache_bytes,
        "wait_seconds": timing.wait_seconds,
        "bottleneck": bottleneck,
    }
    table = [
        ["schedule", data["schedule"]],
        ["records a second", f"{data['records_per_second']:,.0f}"],
        ["steps a second", f"{data['steps_per_second']:,.1f}"],
        ["read a second", show_size(data["bytes_per_second"])],
        ["first batch", f"{timing.first_batch_seconds:.2f} s"],
        ["peak cache", show_size(timing.peak_cache_bytes)],
        *([f"waiting on {stage}", f"{wait / timing.seconds:.0%}"] for stage, wait in timing.wait_seconds.items()),
    ]
    page = [table, f"The bottleneck is {bottleneck}. {remedy}"]
    if decoder := fused.status(calls("transforms", arguments.get("transforms", ()))):
        data["jpeg_decoder"] = decoder
        page.append(f"JPEGs are cropped by {decoder}")
    if records > len(target.source):
        page.append("The run passed the first epoch, so caches may flatter it.")
    return Result(data, page)


def _measure(loader: Any, seconds: float) -> _Timing:
    with iter(loader) as batches, progress("Measuring", seconds) as advance:
        asked = time.perf_counter()
        next(batches)
        before = batches.stats()
        position = batches.get_state()["position"]
        start = time.perf_counter()
        steps = 0
        reported = 0.0
        while (elapsed := time.perf_counter() - start) < seconds or not steps:
            next(batches)
            steps += 1
            if elapsed > reported + _PROGRESS_SECONDS:
                advance(elapsed - reported)
                reported = elapsed
        after = batches.stats()
        records = batches.get_state()["position"] - position
    return _Timing(
        first_batch_seconds=start - asked,
        peak_cache_bytes=after.peak_cache_bytes,
        seconds=elapsed,
        steps=steps,
        records=records,
        bytes_read=after.bytes_read - before.bytes_read,
        wait_seconds={stage: getattr(after, name) - getattr(before, name) for stage, name in _WAITS.items()},
    )
