"""The first half of a round: preparing the data, while indexers and Dask's workers are killed."""

import contextlib
import itertools

import dask
import distributed

from trial import indexer, processes
from trial.moments import Moment
from trial.processes import Process

_DASK_WORKERS = 2


def prepare(round, site, folder, count_kill):
    rng = round.rng("indexing")
    most_calls = 2 + len(round.views) + 4 * bool(round.written)
    works = ["building", "publishing"]
    moments = [Moment.draw(rng, rng.choice(works), most_calls) for _ in range(round.indexer_kills)]
    if round.dask:
        _on_dask(round, site, folder, moments, count_kill)
        return
    if round.written or rng.random() < 0.5:  # Otherwise the hosts race to build what is left.
        moments.append(None)
    for number, moment in enumerate(moments):
        with processes.group() as group:
            group.append(Process(folder, f"indexer-{number}", moment, indexer.index, round, site, None))
            process = processes.first_to_end(group)
        if not process.killed_at():
            process.check_success()
            return
        count_kill("indexers", process.killed_at())


@contextlib.contextmanager
def _scheduler(folder):
    """Every address is given, since Dask would otherwise look for its own by pointing a socket outside."""
    addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        # By default, Dask blames a task that three workers have died on.
        dask.config.set({"distributed.scheduler.allowed-failures": 100, "temporary-directory": str(folder)}),
        distributed.LocalCluster(**addresses, n_workers=0, silence_logs=50) as cluster,
    ):
        yield cluster.scheduler_address


def _on_dask(round, site, folder, moments, count_kill):
    """One client must get through, while each worker that is killed is replaced."""
    lives = enumerate(itertools.chain(moments, itertools.repeat(None)))
    with _scheduler(folder) as address, processes.group() as group:

        def add_worker():
            number, moment = next(lives)
            group.append(Process(folder, f"dask-{number}", moment, indexer.work_for_dask, address, folder))
            return group[-1]

        group.append(client := Process(folder, "client", None, indexer.index, round, site, address))
        running = {client, *(add_worker() for _ in range(_DASK_WORKERS))}
        while (ended := processes.first_to_end(running)) is not client:
            if not ended.killed_at():
                ended.check_success()
            count_kill("Dask workers", ended.killed_at())
            running = running - {ended} | {add_worker()}
        client.check_success()
