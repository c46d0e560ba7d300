"""Shuffled TFRecord shards of 1 KiB records, against tf.data with a shuffle buffer and parsing.

python benchmarks/tfrecord_files.py DATA TENSORFLOW_ENV/bin/python [NAME ...]

TensorFlow writes each data set in DATA on first use. Each takes about 200 MiB.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from measuring import drain, medians, print_table, seconds

RECORDS = 200_000
SHARDS = 16
BATCH = 256
BUFFER = 10_000
# Beside a label, each has one feature: its kind, its count of values, and how to draw them.
DATA_SETS = {
    "bytes": ("bytes_list", 1, lambda rng: [rng.bytes(1000)]),
    "floats": ("float_list", 250, lambda rng: rng.random(250).tolist()),
    "tokens": ("int64_list", 400, lambda rng: rng.integers(0, 50_000, 400).tolist()),
}


def make(tf, folder: Path, name: str) -> None:
    kind, _, draw = DATA_SETS[name]
    rng = np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    for shard in range(SHARDS):
        if not (path := folder / f"train-{shard:05d}-of-{SHARDS:05d}").exists():
            with tf.io.TFRecordWriter(str(folder / "_draft")) as writer:
                for number in range(RECORDS // SHARDS):
                    features = {"x": {kind: {"value": draw(rng)}}, "label": {"int64_list": {"value": [number % 1000]}}}
                    writer.write(tf.train.Example(features={"feature": features}).SerializeToString())
            (folder / "_draft").rename(path)


def serve_tensorflow(folder: Path, name: str) -> None:
    """In TensorFlow's environment: for each line of input, a count of parallel reads, prints an epoch's seconds."""
    import tensorflow as tf

    make(tf, folder, name)
    kind, count, _ = DATA_SETS[name]
    dtype = {"bytes_list": tf.string, "float_list": tf.float32, "int64_list": tf.int64}[kind]
    features = {"x": tf.io.FixedLenFeature([count], dtype), "label": tf.io.FixedLenFeature([], tf.int64)}
    paths = sorted(map(str, folder.glob("train-*")))
    for line in sys.stdin:
        records = tf.data.TFRecordDataset(paths, buffer_size=1 << 20, num_parallel_reads=int(line) or None)
        batches = records.shuffle(BUFFER).batch(BATCH)  # Parsing whole batches is by far its faster way.
        parsed = batches.map(lambda batch: tf.io.parse_example(batch, features), tf.data.AUTOTUNE)
        epoch = parsed.prefetch(tf.data.AUTOTUNE).as_numpy_iterator
        print(seconds(lambda epoch=epoch: drain(epoch())), flush=True)


def measure(folder: Path, name: str, python: str) -> list[str]:
    import grain

    import jaxshard as js

    command = [python, __file__, str(folder), "-", name]
    quiet = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3", "NO_GCE_CHECK": "true"}
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=quiet) as peer,
        tempfile.TemporaryDirectory() as index_dir,
    ):

        def theirs(reads: int) -> float:
            print(reads, file=peer.stdin, flush=True)
            return float(peer.stdout.readline())

        def ours() -> None:
            source = js.TfRecordSource(folder, index_dir=index_dir)
            drain(js.Loader(source, batch_size=BATCH, shuffle=True, sharding=grain.sharding.NoSharding()))

        theirs(0)  # It makes the data, and warms up.
        open_source = js.TfRecordSource  # Imports it.
        indexing = seconds(lambda: open_source(folder, index_dir=index_dir))
        ours()
        took = medians({"ours": lambda: seconds(ours), "one": lambda: theirs(0), "two": lambda: theirs(2)}, 3)
    best = min(took["one"], took["two"])
    rates = [f"{RECORDS / each:,.0f}" for each in (took["ours"], best, indexing)]
    return [name, *rates[:2], f"{best / took['ours']:.2f}", rates[2]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("python", help="The Python of an environment that has TensorFlow.")
    parser.add_argument("names", nargs="*", default=list(DATA_SETS))
    arguments = parser.parse_args()
    if arguments.python == "-":
        serve_tensorflow(arguments.data, *arguments.names)
        return
    rows = [measure(arguments.data / f"tfrecord-{name}", name, arguments.python) for name in arguments.names]
    print_table(["Records a second", "jaxshard", "tf.data", "Ratio", "Indexing"], *rows)


if __name__ == "__main__":
    main()
