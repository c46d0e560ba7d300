"""Grain alone, on a copy in ArrayRecord."""

import functools

import grain
from array_record.python.array_record_module import ArrayRecordWriter

from peers.common import CORES, Job, packed_batch, packed_records


def prepare(job: Job) -> None:
    writer = ArrayRecordWriter(str(job.prepared / "all.array_record"), "group_size:1,uncompressed")
    for record in packed_records(job):
        writer.write(record)
    writer.close()


def batches(job: Job):
    workload = job.workload
    source = grain.sources.ArrayRecordDataSource(str(job.prepared / "all.array_record"))
    records = grain.MapDataset.source(source).shuffle(seed=0).repeat()
    made = records.batch(workload.batch, batch_fn=functools.partial(packed_batch, workload))
    threads = CORES if workload.has_images else 0
    made = made.to_iter_dataset(grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads))
    if workload.name in ("small-tar", "tabular-parquet"):
        made = made.mp_prefetch(grain.MultiprocessingOptions(CORES, per_worker_buffer_size=2))
    return iter(made)
