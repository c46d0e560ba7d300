"""What counting tokens costs, how much a resume and an epoch tokenize, and how often a file is read.

python benchmarks/tokenizing.py --tokenizer tokenizer.json --dir SCRATCH

The text is the Python source of the installed packages, in documents of 50 lines.
"""

import argparse
import contextlib
import functools
import gzip
import itertools
import json
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import grain
import pyarrow as pa
import pyarrow.parquet as pq
import tokenizers

import jaxshard as js
from jaxshard._storage import local, remote
from jaxshard._views.packed import counts, documents
from manifest import server
from measuring import drain, medians, print_table

LINES = 50
LENGTH = 2048
END = 50256
BATCH = 64
HOSTS = 4
BATCH_OF_TEXTS = 1024


def texts() -> Iterator[str]:
    for path in sorted(Path(sysconfig.get_path("purelib")).rglob("*.py")):
        lines = path.read_text(errors="replace").splitlines(keepends=True)
        yield from ("".join(lines[start : start + LINES]) for start in range(0, len(lines), LINES))


def write_text(path: Path, megabytes: int) -> None:
    """As Parquet, and beside that as JSON Lines, plain and gzipped."""
    found = []
    size = 0
    for text in itertools.cycle(texts()):
        found.append(text)
        size += len(text.encode())
        if size >= megabytes * 10**6:
            break
    lines = "".join(json.dumps({"text": text}) + "\n" for text in found).encode()
    path.with_suffix(".jsonl").write_bytes(lines)
    path.with_suffix(".jsonl.gz").write_bytes(gzip.compress(lines, 1))
    pq.write_table(pa.table({"text": found}), path)


def load(path: str) -> Any:
    tokenizer = tokenizers.Tokenizer.from_file(path)
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def pack(data: str, tokenize: Any, index_dir: str, keep_tokens: bool | None = None) -> js.Packed:
    source = js.open(data, block_bytes="256KiB")
    options = {"tokenize": tokenize, "index_dir": index_dir, "keep_tokens": keep_tokens}
    return js.Packed(source, "text", length=LENGTH, end_token=END, **options)


def cpu_seconds(function: Callable[[], Any]) -> float:
    began = time.process_time()
    function()
    return time.process_time() - began


def counting(data: str, tokenizer_path: str, rounds: int) -> None:
    """Each run gets a new tokenizer, since one that has seen the text is faster."""
    in_memory = pq.read_table(data)["text"].to_pylist()

    def bare(tokenizer: Any, _: str) -> None:
        for start in range(0, len(in_memory), BATCH_OF_TEXTS):
            tokenizer.encode_batch(in_memory[start : start + BATCH_OF_TEXTS])

    def read_and_bare(tokenizer: Any, _: str) -> None:
        for batch in pq.ParquetFile(data).iter_batches(BATCH_OF_TEXTS):
            tokenizer.encode_batch(batch["text"].to_pylist())

    def measure(run: Callable[[Any, str], Any]) -> float:
        tokenizer = load(tokenizer_path)
        with tempfile.TemporaryDirectory() as folder:
            return cpu_seconds(lambda: run(tokenizer, folder))

    runs: dict[str, Callable[[Any, str], Any]] = {
        "`encode_batch`, on text in memory": bare,
        "`encode_batch`, on text read by pyarrow": read_and_bare,
        "Counting": lambda tokenizer, folder: pack(data, tokenizer.encode, folder, keep_tokens=False),
        "Counting and keeping": lambda tokenizer, folder: pack(data, tokenizer.encode, folder),
    }
    js.open(data, block_bytes="256KiB")[0]
    found = medians({name: functools.partial(measure, run) for name, run in runs.items()}, rounds)
    least = next(iter(found.values()))
    rows = [[name, f"{taken:.2f}", f"{taken / least:.2f}"] for name, taken in found.items()]
    print_table(["", "CPU seconds", "Ratio"], *rows)


@contextlib.contextmanager
def noting_tokens() -> Iterator[list[int]]:
    """Gives a list of how many tokens each call of a tokenizer has made."""
    made: list[int] = []
    flattened = documents._flattened

    def noted(*arguments: Any) -> Any:
        tokens = flattened(*arguments)
        made.append(int(tokens.lengths.sum()))
        return tokens

    with mock.patch.object(documents, "_flattened", noted):
        yield made


def resume(data: str, tokenize: Any, shuffle: Any) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        pack(data, tokenize, folder)
        with noting_tokens() as made:
            began = time.process_time()
            rows = pack(data, tokenize, folder)
            with iter(js.Loader(rows, batch_size=BATCH, shuffle=shuffle, epochs=None)) as batches:
                batches.set_state(batches.get_state() | {"position": BATCH * 1000})
                next(batches)
                first_batch, taken = sum(made), time.process_time() - began
            made.clear()
            for host in range(HOSTS):
                sharding = grain.sharding.ShardOptions(host, HOSTS)
                drain(js.Loader(rows, batch_size=BATCH, shuffle=shuffle, sharding=sharding))
    corpus = len(rows) * LENGTH * (1 - rows.padding_share)
    return [f"{first_batch / BATCH / LENGTH:.2f}", f"{taken:.2f}", f"{sum(made) / corpus:.2f}"]


def resuming(data: str, tokenizer_path: str) -> None:
    """A corpus whose tokens are too many to keep is read in lanes. Here it is one that has no room for any."""
    tokenizer = load(tokenizer_path)
    js.Loader([0], batch_size=1).read(0)  # Importing JAX is not the loader's time.
    rows = [
        ["`tokenizer.encode`", *resume(data, tokenizer.encode, True)],
        ["A function around it", *resume(data, lambda text: tokenizer.encode(text), True)],
    ]
    with mock.patch.object(counts, "KEPT_BYTES", 0):
        lanes = js.shuffle.Stratified(8, interleave=True)
        rows.append(["No tokens kept, in lanes", *resume(data, tokenizer.encode, lanes)])
        rows.append(["No tokens kept, a true shuffle", *resume(data, tokenizer.encode, True)])
    heading = ["Tokenized for a resume's first batch, over its tokens", "Its CPU seconds"]
    print_table(["", *heading, f"Tokenized by {HOSTS} hosts in an epoch, over the corpus"], *rows)


@contextlib.contextmanager
def noting_reads(path: str) -> Iterator[list[int]]:
    """Gives a list of the sizes of what is read of one file."""
    sizes: list[int] = []

    def noting(read: Any) -> Any:
        def noted(store: Any, file: Any, offsets: Any, wanted: Any, keep: bool) -> Any:
            sizes.extend(wanted if file.path == path else ())
            return read(store, file, offsets, wanted, keep)

        return noted

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch("jaxshard._storage.scattered.for_kernel", return_value=None))
        for kind in (local.Disk, remote.Remote):
            stack.enter_context(mock.patch.object(kind, "read", noting(kind.read)))
        yield sizes


def reading(data: Path, tokenizer_path: str) -> None:
    """The first use of a file, with nothing cached."""
    encode = load(tokenizer_path).encode
    options = {"field": "text", "length": LENGTH, "end_token": END}

    def by_code(path: str, folder: str) -> None:
        js.Packed(js.open(path, index_dir=folder), tokenize=encode, **options)

    def by_config(path: str, folder: str) -> None:
        source = {"path": path, "pack": options | {"tokenizer": str(Path(tokenizer_path).resolve())}}
        Path(folder, "run.yaml").write_text(json.dumps({"source": source}))
        js.prepare(f"{folder}/run.yaml", f"{folder}/run.manifest")

    def times_read(make: Callable[[str, str], None], root: str, file: Path) -> str:
        with tempfile.TemporaryDirectory() as folder, noting_reads(f"{root}/{file.name}") as sizes:
            make(f"{root}/{file.name}", folder)
        return f"{sum(sizes) / file.stat().st_size:.2f}"

    with server(data.parent) as url:
        rows = [
            [
                f"`{suffix}`, {place}",
                *(times_read(make, root, data.with_suffix(suffix)) for make in (by_code, by_config)),
            ]
            for suffix in (".jsonl", ".jsonl.gz")
            for place, root in [("local", str(data.parent.resolve())), ("remote", url)]
        ]
    print_table(["Bytes read over the file's size", "`Packed(js.open(path))`", "A config or `js.prepare`"], *rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokenizer", required=True, help="a tokenizer.json, such as GPT-2's")
    parser.add_argument("--dir", required=True, type=Path, help="where the text is kept between runs")
    parser.add_argument("--megabytes", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["counting", "resuming", "reading"])
    arguments = parser.parse_args()
    data = arguments.dir / f"text-{arguments.megabytes}.parquet"
    if not data.exists() or not data.with_suffix(".jsonl").exists():
        arguments.dir.mkdir(parents=True, exist_ok=True)
        write_text(data, arguments.megabytes)
    print(f"tokenizers {tokenizers.__version__}, {arguments.megabytes} MB of text\n")
    if arguments.only in (None, "counting"):
        counting(str(data), arguments.tokenizer, arguments.rounds)
    if arguments.only in (None, "resuming"):
        resuming(str(data), arguments.tokenizer)
    if arguments.only in (None, "reading"):
        reading(data, arguments.tokenizer)


if __name__ == "__main__":
    main()
