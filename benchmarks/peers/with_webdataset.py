"""webdataset, under PyTorch's DataLoader."""

import functools

import webdataset as wds

from peers.common import CORES, Job, epochs, for_torch, tar_batch


def _batch(workload, samples: list[dict]) -> dict:
    payloads = (sample[workload.payload] for sample in samples)
    return for_torch(tar_batch(workload, payloads, (sample["cls"] for sample in samples)))


def batches(job: Job):
    workload = job.workload
    samples = wds.WebDataset(job.files, shardshuffle=len(job.files), empty_check=False).repeat()
    samples = samples.shuffle(workload.buffer, initial=workload.buffer)
    made = samples.batched(workload.batch, functools.partial(_batch, workload))
    return epochs(wds.WebLoader(made, batch_size=None, num_workers=min(CORES, len(job.files)), collate_fn=dict))
