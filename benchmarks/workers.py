"""The parent's CPU for a batch of 64 images from worker processes, through shared memory and through the sockets.

python benchmarks/workers.py
"""

import itertools
import math
import time

import jax
import numpy as np

import jaxshard as js
from jaxshard._loader import shared_memory
from measuring import drain, medians, print_table

STEPS = 100


class Picture:
    """Stands for decoding. Without `shared`, it has its worker pickle every array."""

    def __init__(self, shared: bool) -> None:
        self.shared = shared

    def __call__(self, record: dict) -> dict:
        if not self.shared:
            shared_memory._LEAST_BYTES = math.inf
        return {"image": np.full((224, 224, 3), record["id"] % 256, np.uint8), "label": record["id"]}


def milliseconds(shared: bool, sharding: object) -> float:
    source = js.ArraySource({"id": np.arange(64 * (STEPS + 20))})
    loader = js.Loader(source, batch_size=64, transforms=[Picture(shared)], processes=2, sharding=sharding)
    with iter(loader) as batches:
        drain(itertools.islice(batches, 20))
        began = time.process_time()
        drain(batches)
        return 1000 * (time.process_time() - began) / STEPS


def main() -> None:
    rows = []
    for name, sharding in [("NumPy", None), ("On a device", jax.sharding.SingleDeviceSharding(jax.devices()[0]))]:
        ways = {shared: lambda shared=shared, to=sharding: milliseconds(shared, to) for shared in (True, False)}
        cost = medians(ways, 3)
        rows.append([name, f"{cost[True]:.2f}", f"{cost[False]:.2f}", f"{cost[True] / cost[False]:.2f}"])
    print_table(["Milliseconds a batch", "Shared memory", "Sockets", "Ratio"], *rows)


if __name__ == "__main__":
    main()
