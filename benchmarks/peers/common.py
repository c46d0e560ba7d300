"""What the drivers share."""

import collections
import dataclasses
import itertools
import math
import os
import random
import tarfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from workloads import SIDE, TOKENS, Workload

CORES = len(os.sched_getaffinity(0))


@dataclasses.dataclass(frozen=True)
class Job:
    workload: Workload
    files: list[str]
    prepared: Path
    variant: str


def augmented(jpeg: bytes) -> np.ndarray:
    """The usual random crop and flip through OpenCV, which is half as fast again as Pillow."""
    import cv2

    cv2.setNumThreads(0)
    pixels = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR_RGB)
    height, width, _ = pixels.shape
    while True:
        area = random.uniform(0.08, 1) * height * width
        ratio = (4 / 3) ** random.uniform(-1, 1)
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if rows <= height and columns <= width:
            break
    top, left = random.randint(0, height - rows), random.randint(0, width - columns)
    crop = cv2.resize(pixels[top : top + rows, left : left + columns], (SIDE, SIDE))
    return cv2.flip(crop, 1) if random.random() < 0.5 else crop


def tar_batch(workload: Workload, payloads: Iterable[bytes], labels: Iterable[Any]) -> dict[str, Any]:
    values = np.stack(list(map(augmented, payloads))) if workload.has_images else list(payloads)
    return {workload.payload: values, "cls": np.array(list(map(int, labels)))}


def arrays(table: Any) -> dict[str, np.ndarray]:
    """A table from the Parquet workloads."""
    columns = {}
    for name, column in zip(table.column_names, table.combine_chunks().columns, strict=True):
        values = column.chunk(0) if hasattr(column, "chunk") else column
        columns[name] = values.flatten().to_numpy().reshape(-1, TOKENS) if name == "tokens" else values.to_numpy()
    return columns


def table_batch(workload: Workload, table: Any) -> dict[str, Any]:
    if workload.payload:
        return tar_batch(workload, table[workload.payload].to_pylist(), table["cls"].to_pylist())
    return arrays(table)


def tables(job: Job) -> Iterator[Any]:
    """Each file as an Arrow table, for converting."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    for path in job.files:
        if not job.workload.payload:
            yield pq.read_table(path)
            continue
        with tarfile.open(path) as tar:
            values = [tar.extractfile(member).read() for member in tar]
        yield pa.table({job.workload.payload: values[::2], "cls": list(map(int, values[1::2]))})


def packed_records(job: Job) -> Iterator[bytes]:
    """Each record as the bytes that are quickest to parse: its label in 4 bytes, and then the rest."""
    for table in tables(job):
        if job.workload.payload:
            pairs = zip(table["cls"].to_pylist(), table[job.workload.payload].to_pylist(), strict=True)
            yield from (label.to_bytes(4, "little") + payload for label, payload in pairs)
        else:
            columns = arrays(table)
            columns["cls"] = columns["cls"].astype(np.int32)
            yield from map(bytes, np.column_stack([column.view(np.int32) for column in columns.values()]))


def packed_batch(workload: Workload, records: list[bytes]) -> dict[str, Any]:
    """The batch of some of `packed_records`. A table's columns stay in one array."""
    if workload.payload:
        labels = (int.from_bytes(record[:4], "little") for record in records)
        return tar_batch(workload, (record[4:] for record in records), labels)
    rows = np.frombuffer(bytearray().join(records), np.int32).reshape(len(records), -1)
    return {"cls": rows[:, 0], "values": rows[:, 1:]}


def shuffled_ids(workload: Workload) -> Iterator[np.ndarray]:
    """A true shuffle, batch by batch, without end."""
    for epoch in itertools.count():
        order = np.random.default_rng(epoch).permutation(workload.records)
        yield from order[: len(order) - len(order) % workload.batch].reshape(-1, workload.batch)


def ahead(function: Callable[[Any], Any], items: Iterable[Any], threads: int = CORES) -> Iterator[Any]:
    """`map` on threads, a little ahead of its consumer."""
    waiting = collections.deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            waiting.append(pool.submit(function, item))
            if len(waiting) > 2 * threads:
                yield waiting.popleft().result()


def for_torch(batch: dict[str, Any]) -> dict[str, Any]:
    """Images leave a worker faster as a tensor, in shared memory; small arrays are faster pickled."""
    import torch

    return batch | {"jpg": torch.from_numpy(batch["jpg"])} if "jpg" in batch else batch


def epochs(loader: Iterable[Any]) -> Iterator[Any]:
    return itertools.chain.from_iterable(itertools.repeat(loader))
