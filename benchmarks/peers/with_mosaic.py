"""Mosaic Streaming, on a copy in its own format."""

import functools

import streaming
from torch.utils.data import DataLoader

from peers.common import CORES, Job, epochs, for_torch, packed_batch, packed_records


def prepare(job: Job) -> None:
    with streaming.MDSWriter(out=str(job.prepared), columns={"record": "bytes"}) as writer:
        for record in packed_records(job):
            writer.write({"record": record})


def _batch(workload, samples: list[dict]) -> dict:
    return for_torch(packed_batch(workload, [sample["record"] for sample in samples]))


def batches(job: Job):
    streaming.base.util.clean_stale_shared_memory()
    size = job.workload.batch
    # With a short look-ahead, its reader waits for a thread that sleeps.
    ahead = None if job.workload.name == "tabular-parquet" else 1_000_000
    samples = streaming.StreamingDataset(local=str(job.prepared), shuffle=True, batch_size=size, predownload=ahead)
    collate = functools.partial(_batch, job.workload)
    return epochs(
        DataLoader(samples, size, num_workers=CORES, collate_fn=collate, drop_last=True, persistent_workers=True)
    )
