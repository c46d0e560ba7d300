"""`windows` on robot episodes: records a second against a NumPy gather from memory, and the bytes that an epoch reads.

python benchmarks/windows.py DATA [speed | bytes]

The data sets are made in DATA on first use, and take 0.5 GiB.
"""

import argparse
import warnings
from pathlib import Path

import grain
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import jaxshard as js
from measuring import drain, medians, print_table, seconds

BATCH = 256
HORIZON = 50
FILES = 10


def steps(rng: np.random.Generator, count: int, first_episode: int) -> dict[str, pa.Array]:
    """Episodes of 200 to 600 steps, with LeRobot's columns."""
    lengths = rng.integers(200, 600, count // 200)
    episodes = first_episode + np.repeat(np.arange(len(lengths)), lengths)[:count]
    vectors = {name: rng.random(count * 14, np.float32) for name in ("observation.state", "action")}
    columns = {name: pa.FixedSizeListArray.from_arrays(values, 14) for name, values in vectors.items()}
    return columns | {"timestamp": pa.array(rng.random(count, np.float32)), "episode_index": pa.array(episodes)}


def make(folder: Path, records: int, group: int, image_bytes: int = 0) -> Path:
    """Many episodes a file, in row groups that ignore them."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(FILES):
        if not (path := folder / f"{number}.parquet").exists():
            rng = np.random.default_rng(number)
            columns = steps(rng, records // FILES, number * records)
            if image_bytes:  # Nothing decodes them here.
                images = [{"bytes": rng.bytes(image_bytes), "path": "frame.png"} for _ in range(records // FILES)]
                columns["image"] = pa.array(images)
            pq.write_table(pa.table(columns), folder / "_draft", row_group_size=group)
            (folder / "_draft").rename(path)
    return folder


def gather(table: pa.Table) -> float:
    """Records a second, with every column and each record's last neighbour at hand."""
    columns = {name: table[name].combine_chunks() for name in table.column_names}
    arrays = {
        n: c.values.to_numpy().reshape(-1, 14) if hasattr(c, "values") else c.to_numpy() for n, c in columns.items()
    }
    actions = arrays.pop("action")
    last = np.searchsorted(arrays["episode_index"], arrays["episode_index"], "right") - 1

    def batch(ids: np.ndarray) -> dict[str, np.ndarray]:
        wanted = ids[:, None] + np.arange(HORIZON)
        found = np.minimum(wanted, last[ids, None])
        return {name: array[ids] for name, array in arrays.items()} | {
            "action": actions[found],
            "mask": found == wanted,
        }

    order = np.random.default_rng(0).permutation(len(table))[: 1000 * BATCH].reshape(-1, BATCH)
    return order.size / seconds(lambda: drain(map(batch, order)))


def speed(folder: Path) -> None:
    windows = js.open(folder).windows({"action": range(HORIZON)}, within="episode_index")
    table = pq.read_table(folder)

    def epoch(**options: object) -> float:
        return len(windows) / seconds(lambda: drain(js.Loader(windows, batch_size=BATCH, **options)))

    contenders = {
        "NumPy gather from memory": lambda: gather(table),
        "Global()": lambda: epoch(shuffle=js.shuffle.Global()),
        "Stratified(2), a quarter in memory": lambda: epoch(shuffle=js.shuffle.Stratified(2), memory=table.nbytes // 4),
    }
    rates = medians(contenders, 3)
    rows = [[name, f"{rate:,.0f}", f"{rate / rates['NumPy gather from memory']:.2f}"] for name, rate in rates.items()]
    print_table(["Reader", "Records a second", "Over the gather"], *rows)


def bytes_read(source: object, hosts: int, memory: int) -> int:
    total = 0
    for host in range(hosts):
        shards = grain.sharding.ShardOptions(host, hosts)
        options = {"shuffle": js.shuffle.Stratified(8), "memory": memory // hosts, "sharding": shards}
        with iter(js.Loader(source, batch_size=BATCH, **options)) as batches:
            drain(batches)
            total += batches.stats().bytes_read
    return total


def reads(data_sets: dict[str, tuple[Path, dict[str, object]]]) -> None:
    rows = []
    for name, (folder, offsets) in data_sets.items():
        size = sum(path.stat().st_size for path in folder.glob("*.parquet"))
        source = js.open(folder)
        windows = source.windows(offsets, within="episode_index")
        for hosts in (1, 8):
            ratios = [bytes_read(each, hosts, size // 4) / size for each in (source, windows)]
            rows.append([name, str(hosts), *(f"{ratio:.2f}" for ratio in ratios)])
    print_table(["Data, 4 times all hosts' memory", "Hosts", "Read without windows", "With them"], *rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=["speed", "bytes"])
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "With Stratified")  # The data is small, and so are the lanes.
    numbers = make(arguments.data / "windows-numbers", 1_000_000, 1000)
    images = make(arguments.data / "windows-images", 100_000, 100, image_bytes=3000)
    if "speed" in arguments.parts:
        speed(make(arguments.data / "windows-few", 256_000, 1000))
    if "bytes" in arguments.parts:
        both = {"action": range(HORIZON), "image": [-1, 0]}
        reads({"Numbers": (numbers, {"action": range(HORIZON)}), "Numbers and images": (images, both)})


if __name__ == "__main__":
    main()
