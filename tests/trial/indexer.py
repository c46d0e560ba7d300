"""The processes that prepare data: an indexer, and a Dask worker."""

import asyncio
import contextlib

import distributed

from trial import job


def index(report, round, site, scheduler):
    """Making the loader builds all its indexes, counts its tokens, and writes what is to be written."""
    with distributed.Client(scheduler, set_as_default=False) if scheduler else contextlib.nullcontext() as client:
        len(job.loader(round, site, client))


def work_for_dask(report, scheduler, folder):
    async def work():
        addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "dashboard": False}
        options = {"nthreads": 1, "memory_limit": 0, "local_directory": str(folder)}
        async with distributed.Worker(scheduler, **addresses, **options) as worker:
            await worker.finished()

    asyncio.run(work())
