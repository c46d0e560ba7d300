"""Lance, on a copy in its own format, with a true shuffle by `take`."""

import lance
import pyarrow as pa

from peers.common import Job, ahead, shuffled_ids, table_batch, tables
from workloads import TOKENS


def prepare(job: Job) -> None:
    table = pa.concat_tables(tables(job))
    if "tokens" in table.column_names:  # Lists of one size are read with one request a row.
        table = table.set_column(1, "tokens", table["tokens"].cast(pa.list_(pa.int32(), TOKENS)))
    lance.write_dataset(table, job.prepared)


def batches(job: Job):
    rows = lance.dataset(job.prepared)
    return ahead(lambda ids: table_batch(job.workload, rows.take(sorted(ids.tolist()))), shuffled_ids(job.workload))
