"""NVIDIA DALI, on the CPU alone."""

import subprocess
import sys
from pathlib import Path

import numpy as np
from nvidia.dali import fn, pipeline_def

from peers.common import CORES, Job
from workloads import SIDE


def _indexes(job: Job) -> list[str]:
    return [str(job.prepared / f"{number}.idx") for number in range(len(job.files))]


def prepare(job: Job) -> None:
    for path, index in zip(job.files, _indexes(job), strict=True):
        subprocess.run([Path(sys.executable).with_name("wds2idx"), path, index], check=True)


def batches(job: Job):
    workload = job.workload

    @pipeline_def(batch_size=workload.batch, num_threads=CORES if workload.has_images else 1, device_id=None)
    def graph():
        payload, label = fn.readers.webdataset(
            paths=job.files,
            index_paths=_indexes(job),
            ext=[workload.payload, "cls"],
            random_shuffle=True,
            initial_fill=workload.buffer,
        )
        if workload.has_images:
            payload = fn.decoders.image_random_crop(payload, device="cpu", random_area=[0.08, 1])
            payload = fn.resize(payload, size=[SIDE, SIDE], antialias=False)
            payload = fn.flip(payload, horizontal=fn.random.coin_flip())
        return payload, label

    pipeline = graph()
    pipeline.build()
    while True:
        payloads, digits = (each.as_array() for each in pipeline.run())
        yield {workload.payload: payloads, "cls": (digits - ord("0")) @ np.array([100, 10, 1])}
