"""Small data sets whose records tell their own ids, and a job of pretended hosts."""

import collections
import contextlib
import functools
import io
import itertools
import os
import re
import resource
import socket
import tarfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from hypothesis import strategies as st

import jaxshard as js
from jaxshard.shuffle import Block, Buffer, Global, Sequential, Sliding, Stratified

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"

_lanes, _size = st.integers(1, 7), st.integers(1, 90)
schedules = st.one_of(
    st.just(Global()),
    st.builds(Sequential, _lanes),
    st.builds(Stratified, st.sampled_from([1, 2, 4, 16]), st.booleans()),
    st.builds(Block, _size, _lanes, st.booleans()),
    st.builds(Sliding, _size, _lanes),
    st.builds(Buffer, _size, _lanes, st.booleans()),
)


def tar_bytes(members, format=tarfile.USTAR_FORMAT):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w", format=format) as tar:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return stream.getvalue()


def write_tar(path, members, format=tarfile.USTAR_FORMAT):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(tar_bytes(members, format))
    return path


def write_files(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def spans(counts):
    return itertools.pairwise([0, *itertools.accumulate(counts)])


@functools.lru_cache(64)
def _numbered_tar(start, stop, payload):
    return tar_bytes(
        member
        for i in range(start, stop)
        for member in ((f"{i:06d}.cls", b"%d" % i), (f"{i:06d}.bin", i.to_bytes(payload, "little")))
    )


def write_tars(folder, counts, payload=8):
    tars = {f"{shard:03d}.tar": _numbered_tar(*span, payload) for shard, span in enumerate(spans(counts))}
    return write_files(folder, tars)


def write_parquet(folder, counts, group=10, width=3):
    folder.mkdir(parents=True, exist_ok=True)
    for number, (start, stop) in enumerate(spans(counts)):
        ids = np.arange(start, stop)
        vectors = pa.FixedSizeListArray.from_arrays(np.repeat(ids, width).astype(np.float32), width)
        table = pa.table({"id": ids, "x": vectors, "text": pa.array([f"row {i}" for i in ids], pa.string())})
        pq.write_table(table, folder / f"{number:03d}.parquet", row_group_size=group)
    return folder


def write_array_records(folder, counts, options="group_size:1", record=lambda i: b"%d" % i):
    from array_record.python.array_record_module import ArrayRecordWriter

    folder.mkdir(parents=True, exist_ok=True)
    for number, (start, stop) in enumerate(spans(counts)):
        writer = ArrayRecordWriter(str(folder / f"{number:03d}.array_record"), options)
        for i in range(start, stop):
            writer.write(record(i))
        writer.close()
    return folder


def manuals_format():
    """The source text of the manual's own format, and the class that it defines."""
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)[1]
    exec(code, names := {})
    return code, names["Ivecs"]


def write_ivecs(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.concatenate([[], *([len(row), *row] for row in rows)]).astype("<i4").tofile(path)
    return path


def host(index, count):
    from grain.sharding import ShardOptions

    return ShardOptions(index, count)


def take(loader, steps=None, state=None):
    with iter(loader) as batches:
        if state is not None:
            batches.set_state(state)
        return list(itertools.islice(batches, steps))


def state_after(loader, steps, state=None):
    with iter(loader) as batches:
        if state is not None:
            batches.set_state(state)
        for _ in range(steps):
            next(batches)
        return batches.get_state()


def job(source, hosts, steps=None, state=None, **options):
    """The global batches of a job. It fails unless all hosts take the same number of steps."""
    runs = [take(js.Loader(source, sharding=host(i, hosts), **options), steps, state) for i in range(hosts)]
    return [
        {name: np.concatenate([part[name] for part in parts]) for name in parts[0]} for parts in zip(*runs, strict=True)
    ]


def column(batches, name="id"):
    """A field's values in the rows that are not masked."""
    return [value for batch in batches for value in batch[name][batch.get("__mask__", ...)].tolist()]


def same_bits(a, b):
    return not a.dtype.hasobject and a.shape == b.shape and a.tobytes() == b.tobytes()


def assert_same(left, right):
    assert len(left) == len(right)
    for a, b in zip(left, right, strict=True):
        assert list(a) == list(b)
        for name in a:
            assert a[name].dtype == b[name].dtype
            if not same_bits(a[name], b[name]):  # Comparing lists takes NumPy some microseconds for each number.
                np.testing.assert_equal(a[name].tolist(), b[name].tolist())


def numbers(count, start=0):
    return js.ArraySource({"id": np.arange(start, start + count)})


class Noise:
    """A random augmentation. It has the method of Grain's RandomMap, and spares worker processes Grain's import."""

    def random_map(self, record, rng):
        return {**record, "noise": rng.random()}


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextlib.contextmanager
def room_for(size):
    """Keeps every file from growing past this size."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def encoded(pixels, format="PNG", **options):
    from PIL import Image

    stream = io.BytesIO()
    (Image.fromarray(pixels) if isinstance(pixels, np.ndarray) else pixels).save(stream, format, **options)
    return stream.getvalue()


def write_tfds(data_dir):
    """Gives the folder of the data set "squares"."""
    import tensorflow_datasets as tfds

    class Squares(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "id": np.int32,
                "image": tfds.features.Image(shape=(6, 6, 3)),
                "label": tfds.features.ClassLabel(num_classes=3),
                "text": tfds.features.Text(),
                "tokens": tfds.features.Sequence(np.int64),
            }
            return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

        def _split_generators(self, manager):
            return {"train": self._generate_examples(range(60)), "test": self._generate_examples(range(60, 72))}

        def _generate_examples(self, ids):
            for n in ids:
                image = encoded(np.full((6, 6, 3), n, np.uint8))
                yield n, {"id": n, "image": image, "label": n % 3, "text": f"é{n}", "tokens": [n] * (n % 4 + 1)}

    builder = Squares(data_dir=data_dir, file_format="array_record")
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False, num_shards=3))
    return Path(builder.data_dir)


def without_grains_warning(text):
    """Importing Grain beside JAX 0.8 prints it."""
    return re.sub(r"WARNING:absl:Grain .* requires jaxlib .*\n", "", text)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def bpe(texts, merges, end=False):
    """A Hugging Face tokenizer of the texts' characters and their commonest pairs."""
    import tokenizers

    text = "".join(texts)
    pairs = [pair for pair, _ in collections.Counter(itertools.pairwise(text)).most_common(merges)]
    vocabulary = {token: number for number, token in enumerate([*sorted(set(text)), *map("".join, pairs)])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, pairs))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    if end:
        tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizer


def compiled(tokenizer):
    """Before tokenizers 1.0, a tokenizer encodes as it is."""
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


class Notes(list):
    """A list that a function can note its calls in. It pickles as empty, so it is no part of the function's digest."""

    def __reduce_ex__(self, protocol):
        return Notes, ()


def restored_ids(loader, state, steps):
    """The ids of the steps after a state, among the records that the run began with."""
    from jaxshard._loader.loader import job_behind  # It imports JAX, which a worker of a test need not.
    from jaxshard._loader.state import resume

    start = resume(job_behind(loader), state)
    rows = start.stream.rows(start.position, steps, np.arange(start.job.batch_size))
    return np.where(rows.real, start.job.ids(rows), -1).reshape(steps, -1).tolist()


def descriptors():
    """The open ones, each with its file. A count would not do: what earlier tests left may close at any time."""
    found = set()
    for number in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            found.add((number, os.fstat(number).st_ino))
    return found
