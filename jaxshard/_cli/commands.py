"""Lists the function behind each command. The short ones are here, and the others have files of their own."""

import jaxshard as js
from jaxshard._cli.bench import bench
from jaxshard._cli.inspection import inspect
from jaxshard._cli.output import Result
from jaxshard._cli.plan import plan
from jaxshard._cli.show import show
from jaxshard._cli.target import Target, make_job
from jaxshard._common.arguments import show_size
from jaxshard._storage import eviction
from jaxshard._storage.file import redact
from jaxshard._storage.folders import cache_folder
from jaxshard._views.source import view_of

__all__ = ["bench", "cache", "index", "inspect", "plan", "show", "write"]


def cache(clear: bool) -> Result:
    folder, bound = cache_folder(), eviction.bound()
    removed = eviction.clear(folder) if clear else 0
    kinds: dict[str, dict[str, int]] = {}
    for item in eviction.items(folder):
        kind = kinds.setdefault(item.kind, {"files": 0, "bytes": 0, "bytes_in_use": 0})
        kind["files"] += 1
        kind["bytes"] += item.size
        kind["bytes_in_use"] += item.size * item.in_use
    total = sum(kind["bytes"] for kind in kinds.values())
    lines = [f"Removed {show_size(removed)}."] if clear else []
    lines.append(f"{folder} holds {show_size(total)}. Its bound, JAXSHARD_CACHE_BYTES, is {show_size(bound)}.")
    for name, kind in sorted(kinds.items()):
        in_use = f", of which {show_size(kind['bytes_in_use'])} is in use" if kind["bytes_in_use"] else ""
        lines.append(f"{name.capitalize()}: {show_size(kind['bytes'])} in {kind['files']:,} files{in_use}.")
    data = {"folder": str(folder), "bound": bound, "bytes": total, "removed_bytes": removed, "kinds": kinds}
    return Result(data, lines)


def index(target: Target, manifest: str | None) -> Result:
    if "buckets" in target.arguments:  # A job reads their lengths. A loader might not fit in this machine's memory.
        make_job(target, shuffle=True, seed=0, batch_size=target.arguments.get("batch_size", 1), epochs=1, pad=True)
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
    if manifest:
        lines.append(f"Open {manifest} in place of the data.")
    return Result(rows, lines)


def write(target: Target, folder: str, shuffle: bool, seed: int) -> Result:
    means = {"memory": target.arguments.get("memory"), "executor": target.executor}
    written = view_of(js.write(target.source, folder, shuffle=shuffle, seed=seed, **means))
    files = written.origin.files
    size = sum(file.size for file in files)
    data = {"records": written.records, "files": len(files), "blocks": len(written.block_sizes), "file_bytes": size}
    summary = f"{redact(folder)} holds {written.records:,} records in {len(files):,} files of {show_size(size)} in all."
    return Result(data, [summary])
