"""The first half of a round: preparing the data, while indexers and Dask's workers are killed."""

import asyncio
import itertools
import logging

from trial import job, processes
from trial.moments import Moment
from trial.processes import Process

_DASK_WORKERS = 2
# Every address is given, since Dask would otherwise look for its own by pointing a socket outside.
_LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


def prepare(round, site, folder, counts):
    rng = round.rng("indexing")
    most_calls = 2 + len(round.views) + 4 * bool(round.written)
    works = rng.choices(["building", "publishing"], k=round.kills)
    lives = [[Moment.draw(rng, work, most_calls)] for work in works]  # For each process, its moments.
    if round.dask:
        _on_dask(round, site, folder, lives, counts)
        return
    if round.written or round.manifest or rng.random() < 0.5:  # Otherwise the hosts race to build what is left.
        lives.append([])
    for number, moments in enumerate(lives):
        with processes.group() as group:
            group.append(indexer := Process(folder, f"indexer-{number}", moments, _index, round, site))
            processes.first_to_end(group)
        if not indexer.count_kill("indexers", counts):
            return


def _index(report, round, site, executor=None):
    """Making the loader builds all its indexes, counts its tokens, and writes what is to be written."""
    if round.manifest:
        job.prepare_manifests(round, site, executor)
    len(job.loader(round, site, executor))


def _on_dask(round, site, folder, lives, counts):
    """One client must get through, while each worker that is killed is replaced."""
    import dask
    import distributed

    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    lives = enumerate(itertools.chain(lives, itertools.repeat([])))
    with (
        # By default, Dask blames a task that three workers have died on.
        dask.config.set({"distributed.scheduler.allowed-failures": 100, "temporary-directory": str(folder)}),
        distributed.LocalCluster(**_LOOPBACK, n_workers=0) as cluster,
        processes.group() as group,
    ):

        def start(name, moments, function, *arguments):
            group.append(Process(folder, name, moments, function, cluster.scheduler_address, *arguments))
            return group[-1]

        def start_worker():
            number, moments = next(lives)
            return start(f"dask-{number}", moments, _work_for_dask, folder)

        client = start("client", [], _index_on_dask, round, site)
        running = {client, *(start_worker() for _ in range(_DASK_WORKERS))}
        while (ended := processes.first_to_end(running)) is not client:
            assert ended.count_kill("Dask workers", counts), "A Dask worker has left."
            running = running - {ended} | {start_worker()}
        client.check_success()


def _index_on_dask(report, scheduler, round, site):
    import distributed

    with distributed.Client(scheduler, set_as_default=False) as client:
        _index(report, round, site, client)


def _work_for_dask(report, scheduler, folder):
    import distributed

    async def work():
        options = {"nthreads": 1, "memory_limit": 0, "local_directory": str(folder), "dashboard": False}
        async with distributed.Worker(scheduler, **_LOOPBACK, **options) as worker:
            await worker.finished()

    asyncio.run(work())
