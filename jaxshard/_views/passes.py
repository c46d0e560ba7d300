"""A pass over a view's records, as index tasks: parallel, with progress, kept, and shared by hosts."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxshard._digest import digest
from jaxshard._errors import log
from jaxshard._fetch.request import Request
from jaxshard._fetch.view import View
from jaxshard._indexes import runner
from jaxshard._indexes.file import Index
from jaxshard._indexes.store import IndexStore, KeptIndex
from jaxshard._indexes.task import IndexTask
from jaxshard._storage.stores import Stores
from jaxshard._threads import pause

_TASKS = 64  # Enough to share the work, and to lose little to a kill.
_MOST_BLOCKS_PER_TASK = 256
_REQUEST_RECORDS = 4096
_REQUEST_BYTES = 8 << 20


def store_of(view: View) -> IndexStore | None:
    """Where a pass over the view is kept. None if nothing would tell when it had gone stale."""
    if not view.origin.lasting or not view.origin.versioned:
        return None
    return view.origin.indexes or IndexStore(None, Stores())


def warn_unless_lasting(view: View, kind: str) -> None:
    """For a pass over files that users expect to be kept."""
    if view.origin.files and not view.origin.lasting:
        log.warning(
            "The %s is not kept, so every run makes it again. It would be if each map() under it had a version, and "
            "each other source were files or had a fingerprint.",
            kind,
        )


def name_of(view: View, *settings: Any) -> str:
    """The name of a pass whose result is not checked against the data again.

    It serves these versions of the files, in these places: only reading a copy could tell that it is one.
    """
    sizes = view.block_sizes.astype("<i8").tobytes()
    return digest(view.identity, sizes, digest(*versions(view, None)), digest(*view.field_settings()), *settings)


def versions(view: View, store: IndexStore | None) -> list[str]:
    """What must be in a pass's name besides the view's identity, which other content can share."""
    serves_any_copy = store and store.portable and not view.origin.pinned  # A manifest's stamp serves its copies too.
    stamps = [] if serves_any_copy else view.origin.stamps(with_places=True)
    return [*stamps, *filter(None, [view.origin.settings])]


def runs_of(view: View, most_blocks: int = _MOST_BLOCKS_PER_TASK) -> list[range]:
    """The blocks of each task."""
    blocks = range(len(view.block_sizes))
    step = max(min(len(blocks) // _TASKS, most_blocks, _MOST_BLOCKS_PER_TASK), 1)
    return [blocks[start : start + step] for start in blocks[::step]]


def ids_of(view: View, blocks: range) -> range:
    """The records of a run of blocks."""
    return range(view.block_starts[blocks[0]], view.block_starts[blocks[-1]] + view.block_sizes[blocks[-1]])


def requests(view: View, blocks: range) -> Iterator[Request]:
    """The records of a run of blocks, in order: a block at a time, or several if they are small."""
    enough = min(_REQUEST_RECORDS, _REQUEST_BYTES / max(view.record_bytes, 1))
    start = int(view.block_starts[blocks[0]])
    stop = start
    for block in blocks:
        stop += int(view.block_sizes[block])
        if stop - start >= enough or block == blocks[-1]:
            pause()
            yield Request(view, np.arange(start, stop))
            start = stop


def _subject(view: View, blocks: range) -> str:
    ids = ids_of(view, blocks)
    return f"the records {ids[0]:,} to {ids[-1]:,} of the {view.label}"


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
    view.check_fixed()
    runs = runs_of(view, most_blocks)
    tasks = [
        IndexTask(f"{name}-{blocks.start}", functools.partial(build, blocks), fits, _subject(view, blocks))
        for blocks in runs
    ]
    return runner.run(tasks, store, f"{title} {len(view.block_sizes):,} blocks", remote=view.origin.remote)
