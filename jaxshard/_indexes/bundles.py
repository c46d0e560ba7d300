"""A *bundle* is one index that holds the summaries and tables of all the indexes of a pass.

Passes over a manifest's files have one, so that a host opens one index instead of thousands.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

from jaxshard._digest import digest
from jaxshard._indexes.file import VERSION, Body, Index
from jaxshard._indexes.store import IndexStore, KeptIndex
from jaxshard._indexes.task import IndexTask


@dataclasses.dataclass
class _UnopenedBody:
    """The `Body` of an index whose own file has not been needed yet."""

    store: IndexStore
    task: IndexTask

    @functools.cached_property
    def _body(self) -> bytes | Body:
        index = self.store.load(self.task)
        return index.body if index else b""

    def __len__(self) -> int:
        return len(self._body)

    def __getitem__(self, span: slice) -> bytes:
        return self._body[span]


class _Member(KeptIndex):
    """If it is stale, so is its bundle."""

    def __init__(self, store: IndexStore, task: IndexTask, index: Index, bundle: str) -> None:
        super().__init__(store, task, index)
        self._bundle = bundle

    def discard(self) -> None:
        assert self._store and self._store.bundles is not None
        if self._store.bundles.pop(self._bundle, None):
            self._store.discard(_task(self._bundle, []))
        super().discard()


def _bundle(indexes: Sequence[KeptIndex]) -> Index:
    summary = {"summaries": [each.summary for each in indexes], "table_sizes": [len(each.table) for each in indexes]}
    return Index(summary, b"".join(each.table for each in indexes))


def _task(name: str, indexes: Sequence[KeptIndex]) -> IndexTask:
    return IndexTask(name, functools.partial(_bundle, indexes))


def _unbundled(bundle: Index, tasks: Sequence[IndexTask], store: IndexStore) -> list[Index]:
    bounds = itertools.pairwise([0, *itertools.accumulate(bundle.summary["table_sizes"])])
    return [
        Index(summary, bundle.table[start:stop], _UnopenedBody(store, task))
        for task, summary, (start, stop) in zip(tasks, bundle.summary["summaries"], bounds, strict=True)
    ]


def open_or_run(tasks: Sequence[IndexTask], store: IndexStore, run: Callable[[], list[KeptIndex]]) -> list[KeptIndex]:
    """The tasks' indexes, from their bundle. If there is none that serves, `run` gives them, and they are bundled."""
    assert store.bundles is not None
    # A manifest holds bundles by name, outside any index file, so the name must tell the version.
    name = f"bundle-{digest(VERSION, *(task.name for task in tasks))}"
    bundle = store.bundles.get(name) or store.load(_task(name, []))
    indexes = _unbundled(bundle, tasks, store) if bundle else []
    if not bundle or not all(task.fits(index) for task, index in zip(tasks, indexes, strict=True)):
        built = run()
        bundle = store.build(_task(name, built), again=True)
        indexes = [Index(each.summary, each.table, each.body) for each in built]
    store.bundles[name] = bundle
    return [_Member(store, task, index, name) for task, index in zip(tasks, indexes, strict=True)]
