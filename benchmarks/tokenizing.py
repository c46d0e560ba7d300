"""What counting tokens costs beside the tokenizer's own batch call, and what keeping them saves.

python benchmarks/tokenizing.py --tokenizer tokenizer.json --dir SCRATCH

The text is the Python source of the installed packages, in documents of 50 lines.
"""

import argparse
import functools
import itertools
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import tokenizers

import jaxshard as js
from measuring import in_fresh_process, medians, print_table, seconds

LINES = 50
LENGTH = 2048
BATCH_OF_TEXTS = 1024


def texts() -> Iterator[str]:
    for path in sorted(Path(sysconfig.get_path("purelib")).rglob("*.py")):
        lines = path.read_text(errors="replace").splitlines(keepends=True)
        yield from ("".join(lines[start : start + LINES]) for start in range(0, len(lines), LINES))


def write_text(path: Path, megabytes: int) -> None:
    documents = []
    size = 0
    for text in itertools.cycle(texts()):
        documents.append(text)
        size += len(text.encode())
        if size >= megabytes * 10**6:
            break
    pq.write_table(pa.table({"text": documents}), path)


def load(path: str) -> Any:
    tokenizer = tokenizers.Tokenizer.from_file(path)
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def pack(data: str, tokenize: Any, index_dir: str, keep_tokens: bool = False) -> js.Packed:
    source = js.open(data, block_bytes="4MiB")
    options = {"tokenize": tokenize, "index_dir": index_dir, "keep_tokens": keep_tokens}
    return js.Packed(source, "text", length=LENGTH, end_token=0, **options)


def cpu_seconds(function: Callable[[], Any]) -> float:
    began = time.process_time()
    function()
    return time.process_time() - began


def counting(data: str, tokenizer_path: str, rounds: int) -> None:
    """Each run gets a new tokenizer, since one that has seen the text is faster."""
    documents = pq.read_table(data)["text"].to_pylist()

    def bare(tokenizer: Any, _: str) -> None:
        for start in range(0, len(documents), BATCH_OF_TEXTS):
            tokenizer.encode_batch(documents[start : start + BATCH_OF_TEXTS])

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
        "Counting": lambda tokenizer, folder: pack(data, tokenizer.encode, folder),
        "Counting and keeping": lambda tokenizer, folder: pack(data, tokenizer.encode, folder, keep_tokens=True),
    }
    js.open(data, block_bytes="4MiB")[0]
    found = medians({name: functools.partial(measure, run) for name, run in runs.items()}, rounds)
    least = next(iter(found.values()))
    rows = [[name, f"{taken:.2f}", f"{taken / least:.2f}"] for name, taken in found.items()]
    print_table(["", "CPU seconds", "Ratio"], *rows)


def resume(data: str, tokenizer_path: str, index_dir: str, keep_tokens: bool) -> list[float]:
    """Seconds from opening the files to the first batch after a restore; and for one `read`."""
    tokenizer = load(tokenizer_path)
    js.Loader([0], batch_size=1).read(0)  # Importing JAX and Grain is not the loader's time.
    began = time.perf_counter()
    loader = js.Loader(pack(data, tokenizer.encode, index_dir, keep_tokens), batch_size=64, shuffle=True, epochs=None)
    with iter(loader) as batches:
        batches.set_state(batches.get_state() | {"position": 64 * 1000})
        next(batches)
        first_batch = time.perf_counter() - began
    return [first_batch, seconds(lambda: loader.read(5000))]


def resuming(data: str, tokenizer_path: str) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for keep_tokens in (False, True):
            pack(data, load(tokenizer_path).encode, folder, keep_tokens)
            taken = in_fresh_process(resume, data, tokenizer_path, folder, keep_tokens)
            size = sum(path.stat().st_size for path in Path(folder).iterdir())
            rows.append([f"`keep_tokens={keep_tokens}`", *(f"{each:.2f}" for each in taken), f"{size / 1e6:.0f}"])
    print_table(["", "First batch of a resume, s", "`read`, s", "Indexes, MB"], *rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokenizer", required=True, help="a tokenizer.json, such as GPT-2's")
    parser.add_argument("--dir", required=True, type=Path, help="where the text is kept between runs")
    parser.add_argument("--megabytes", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["counting", "resuming"])
    arguments = parser.parse_args()
    data = arguments.dir / f"text-{arguments.megabytes}.parquet"
    if not data.exists():
        arguments.dir.mkdir(parents=True, exist_ok=True)
        write_text(data, arguments.megabytes)
    print(f"tokenizers {tokenizers.__version__}, {arguments.megabytes} MB of text\n")
    if arguments.only != "resuming":
        counting(str(data), arguments.tokenizer, arguments.rounds)
    if arguments.only != "counting":
        resuming(str(data), arguments.tokenizer)


if __name__ == "__main__":
    main()
