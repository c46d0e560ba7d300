"""No library: a shuffled loop over `os.pread` or pyarrow, with no hosts and no state."""

import itertools
import os
import random
import tarfile

import numpy as np
import pyarrow.parquet as pq

from peers.common import Job, ahead, arrays, shuffled_ids, tar_batch

GROUPS_MIXED = 4


def prepare(job: Job) -> None:
    """By record: its file, where its payload starts, its size, and where its label starts."""
    rows = []
    for number, path in enumerate(job.files if job.workload.payload else []):
        with tarfile.open(path) as tar:
            members = tar.getmembers()
        pairs = zip(members[::2], members[1::2], strict=True)
        rows += [(number, payload.offset_data, payload.size, label.offset_data) for payload, label in pairs]
    np.save(job.prepared / "offsets.npy", rows)


def _from_tars(job: Job):
    offsets = np.load(job.prepared / "offsets.npy")
    descriptors = [os.open(path, os.O_RDONLY) for path in job.files]

    def batch(ids: np.ndarray) -> dict:
        payloads, labels = [], []
        for file, start, size, label in offsets[ids].tolist():
            data = os.pread(descriptors[file], label + 3 - start, start)
            payloads.append(data[:size])
            labels.append(data[-3:])
        return tar_batch(job.workload, payloads, labels)

    return (ahead if job.workload.has_images else map)(batch, shuffled_ids(job.workload))


def _from_parquet(job: Job):
    """A few row groups at a time, with their rows permuted."""
    footers = {path: pq.read_metadata(path) for path in job.files}
    groups = [(path, number) for path, footer in footers.items() for number in range(footer.num_row_groups)]

    def windows():
        while True:
            random.shuffle(groups)
            yield from (groups[start : start + GROUPS_MIXED] for start in range(0, len(groups), GROUPS_MIXED))

    def mixed(window: list) -> dict:
        files = ((pq.ParquetFile(path, metadata=footers[path]), number) for path, number in window)
        parts = [arrays(file.read_row_group(number, use_threads=False)) for file, number in files]
        order = np.random.default_rng().permutation(sum(len(part["cls"]) for part in parts))
        return {name: np.concatenate([part[name] for part in parts]).take(order, 0) for name in parts[0]}

    size = job.workload.batch
    for columns in ahead(mixed, windows()):
        for start, stop in itertools.pairwise(range(0, len(columns["cls"]) + 1, size)):
            yield {name: column[start:stop] for name, column in columns.items()}


def batches(job: Job):
    return _from_tars(job) if job.workload.payload else _from_parquet(job)
