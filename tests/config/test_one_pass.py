"""A config's JSON is counted in the pass that indexes it, with the same result as in a pass of its own."""

import gzip
import json

import numpy as np
import pytest

import jaxshard as js
from jaxshard._storage.file import UNSAMPLED_TAIL
from jaxshard._storage.local import Disk
from jaxshard._views.packed import counts
from support import assert_same, bpe, compiled
from views.test_packing_workers import Pickling

SUBSET = {"subset": {"shares": {"a": 0.8, "b": 0.2}, "take": "a"}}
BAD = [b'{"text": "ab', b'{"text": null}', b'{"text": 5}', b"{}"]


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr("jaxshard._formats.jsonl.index.BLOCK_BYTES", 16384)
    monkeypatch.setattr("jaxshard._formats.jsonl.counting._RUN", 4)


@pytest.fixture
def read_bytes(monkeypatch):
    """The sizes of the reads of data files."""
    sizes = []
    read = Disk.read

    def noted(store, file, offsets, wanted, keep):
        sizes.extend(wanted if "/data/" in file.path else ())
        return read(store, file, offsets, wanted, keep)

    monkeypatch.setattr(Disk, "read", noted)
    monkeypatch.setattr("jaxshard._storage.scattered.for_kernel", lambda _: None)
    return sizes


def write(folder, suffix="jsonl", bad=(), source=None, **pack):
    random = np.random.default_rng(0)
    (folder / "data").mkdir(exist_ok=True)
    for name in "ab":
        texts = [random.bytes(size).hex() for size in random.integers(0, 300, 300)]
        lines = [json.dumps({"text": text, "ids": [len(text)] * (len(text) % 7)}).encode() for text in texts]
        lines[90:90] = bad
        data = b"[%b]" % b",\n".join(lines) if suffix == "json" else b"\n".join([*lines, b""])
        (folder / f"data/{name}.{suffix}").write_bytes(gzip.compress(data, 1) if suffix.endswith("gz") else data)
    bpe(["0123456789abcdef"], 9).save(str(folder / "tokenizer.json"))
    pack = {"field": "text", "length": 256, "end_token": 99, "tokenizer": "tokenizer.json"} | pack
    source = {"path": "data", "pack": {key: value for key, value in pack.items() if value is not None}} | (source or {})
    (folder / "run.yaml").write_text(json.dumps({"source": source, "batch_size": 4}))
    return folder / "run.yaml"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("room", "options"),
    [
        (1 << 30, {}),
        (0, {"suffix": "json", "overflow": "truncate", "end_token": False}),
        (100_000, {"source": SUBSET, "overflow": "drop", "mode": "best_fit", "block_documents": 100}),
        (1 << 30, {"bad": BAD, "on_error": "skip", "max_skipped": 0.1}),
        (1 << 30, {"field": "ids", "tokenizer": None}),
    ],
)
def test_one_pass_gives_what_two_give(tmp_path, cache, monkeypatch, read_bytes, room, options):
    monkeypatch.setattr(counts, "KEPT_BYTES", room)
    monkeypatch.setattr("jaxshard._formats.jsonl.index._TRIED_BYTES", 1024)
    config = write(tmp_path, **options)
    size = sum(path.stat().st_size for path in tmp_path.glob("data/*"))
    once = js.prepare(config, tmp_path / "run.manifest")
    assert sum(each for each in read_bytes if each > UNSAMPLED_TAIL) < 1.3 * size  # Opening reads the first block too.
    js.open(tmp_path / "data")
    read_bytes.clear()
    twice = js.Loader.from_config(config).source
    assert sum(read_bytes) > 0.7 * size
    assert (repr(once), once.skipped) == (repr(twice), twice.skipped)
    assert list(once.skipped_records()) == list(twice.skipped_records())
    assert_same(list(once), list(twice))


@pytest.mark.slow
def test_compressed_files_on_an_executor(tmp_path, cache, monkeypatch):
    config = write(tmp_path, "jsonl.gz")
    with monkeypatch.context() as patch:
        patch.delattr("jaxshard._views.packed.packer.Packer._to_count")
        once = js.prepare(config, tmp_path / "run.manifest", executor=Pickling())
    with monkeypatch.context() as patch:  # The tokens were kept too.
        patch.delattr("jaxshard._views.packed.packer.Packer.tokens")
        once = list(once)
    encode = compiled(bpe(["0123456789abcdef"], 9)).encode
    assert_same(
        list(once), list(js.Packed(js.open(tmp_path / "data"), "text", length=256, end_token=99, tokenize=encode))
    )


def test_early_counts_hide_no_error_and_serve_no_other_values(tmp_path, cache):
    with pytest.raises(js.Error, match=r"line 91 of .*a\.jsonl is null"):
        js.Loader.from_config(write(tmp_path, bad=BAD[1:2]))
    config = write(tmp_path, bad=BAD[1:2], source={"fill_null": {"text": "a"}}, on_error="skip")
    assert not js.Loader.from_config(config).source.skipped
    with pytest.raises(js.Error, match=r"line \d+ .*a row holds 256"):
        js.Loader.from_config(write(tmp_path, overflow="error"))
