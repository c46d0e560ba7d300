"""A pass over a view's records, as index tasks: parallel, with progress, kept, and shared by hosts."""

import functools
from collections.abc import Callable

from jaxshard._fetch.view import View
from jaxshard._indexes import runner
from jaxshard._indexes.file import Index
from jaxshard._indexes.store import IndexStore, KeptIndex
from jaxshard._indexes.task import IndexTask

_TASKS = 64  # Enough to share the work, and to lose little to a kill.
_MOST_BLOCKS_PER_TASK = 256


def store_of(view: View) -> IndexStore | None:
    """Where a pass over the view is kept. None if nothing would tell when it had gone stale."""
    return view.origin.indexes if view.origin.lasting else None


def versions(view: View, store: IndexStore | None) -> list[str]:
    """What must be in a pass's name besides the view's identity, which other content can share."""
    stamps = [] if store and store.portable else [file.place + file.stamp for file in view.origin.files]
    return [*stamps, *filter(None, [view.origin.settings])]


def run(
    view: View,
    name: str,
    build: Callable[[range], Index],
    store: IndexStore | None,
    title: str,
    fits: Callable[[Index], bool] = bool,
    most_blocks: int = _MOST_BLOCKS_PER_TASK,
) -> list[KeptIndex]:
    """Calls `build` on runs of the view's blocks, and gives the results in order. `title` is as in "Filtering"."""
    blocks = range(len(view.block_sizes))
    step = min(max(len(blocks) // _TASKS, 1), _MOST_BLOCKS_PER_TASK, most_blocks)
    tasks = [
        IndexTask(f"{name}-{start}", functools.partial(build, blocks[start : start + step]), fits)
        for start in blocks[::step]
    ]
    remote = any(file.store.remote for file in view.origin.files)
    return runner.run(tasks, store, f"{title} {len(blocks):,} blocks", remote=remote)
