"""A resume tokenizes little, an epoch tokenizes each document once, and neither changes a row."""

import json
import pickle
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxshard as js
from jaxshard._views.packed import counts, documents, pages
from jaxshard.shuffle import Stratified
from support import Notes, assert_same, bpe, compiled, host, job, state_after, take

LENGTH = 64


class Tokenize:
    """A token is a byte. It notes how many it has made."""

    def __init__(self):
        self.made = Notes()

    def __call__(self, text):
        self.made.append(len(text))
        return np.frombuffer(text.encode(), np.uint8)


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr("jaxshard._formats.jsonl.index.BLOCK_BYTES", 4096)


@pytest.fixture
def encoded(monkeypatch):
    """The texts that have gone through a Hugging Face tokenizer's batch call."""
    texts = []
    encodings = documents._encodings
    monkeypatch.setattr(documents, "_encodings", lambda *both: texts.extend(both[1]) or encodings(*both))
    return texts


def corpus(folder, size, count):
    """Returns the file, and its tokens without end tokens."""
    sizes = np.random.default_rng(0).integers(size // 2, size * 3 // 2, count).tolist()
    lines = [json.dumps({"text": (f"{n} " * size)[:size]}) + "\n" for n, size in enumerate(sizes)]
    (folder / "a.jsonl").write_text("".join(lines))
    return folder / "a.jsonl", sum(sizes)


def packed(path, tokenize, index_dir=None, **options):
    source = js.open(path, index_dir=index_dir)
    return js.Packed(source, "text", length=LENGTH, end_token=0, tokenize=tokenize, block_documents=1, **options)


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", [True, Stratified(16)])
def test_a_resume_tokenizes_a_few_batches(tmp_path, cache, shuffle):
    path, total = corpus(tmp_path, 64, 2000)
    options = {"batch_size": 32, "shuffle": shuffle}
    expected = js.Loader(packed(path, Tokenize(), keep_tokens=True), **options)
    state = state_after(js.Loader(packed(path, Tokenize()), **options), 9)
    loader = js.Loader(packed(path, tokenize := Tokenize()), **options)
    tokenize.made.clear()
    batches = take(loader, 1, state)
    assert sum(tokenize.made) < 7 * 32 * LENGTH < total / 8  # Two more batches may have been made meanwhile.
    assert_same(batches, [expected.read(9)])


@pytest.mark.slow
@pytest.mark.parametrize(("hosts", "shuffle", "most"), [(1, True, 1), (4, Stratified(4), 1.15)])
def test_all_hosts_together_tokenize_an_epoch_about_once(tmp_path, cache, hosts, shuffle, most):
    path, total = corpus(tmp_path, 200, 1000)
    rows = packed(path, tokenize := Tokenize())
    tokenize.made.clear()
    for number in range(hosts):
        take(js.Loader(rows, batch_size=32, shuffle=shuffle, sharding=host(number, hosts), remainder="drop"))
    assert 0.95 * total < sum(tokenize.made) <= most * total


def test_a_hugging_face_tokenizer_runs_again_only_where_its_tokens_may_be_stale(tmp_path, encoded):
    (tmp_path / "data").mkdir()
    path, _ = corpus(tmp_path / "data", 64, 300)
    encode = compiled(bpe(["0123456789 "], 3)).encode

    def tokenized_for_a_row(path):
        encoded.clear()
        rows = packed(path, encode, tmp_path / "indexes")
        assert len(encoded) == 16  # The counts are cached.
        encoded.clear()
        assert_same([rows[50]], [expected[50]])
        return len(encoded)

    expected = list(packed(path, encode, keep_tokens=True))
    packed(path, encode, tmp_path / "indexes")
    assert tokenized_for_a_row(path) == 0
    copy = shutil.copytree(path.parent, tmp_path / "copy", copy_function=shutil.copy)
    assert 0 < tokenized_for_a_row(copy) < 5
    for file in tmp_path.glob("indexes/kept-*"):
        file.write_bytes(file.read_bytes()[:-40] + b"?" * 40)
    assert 0 < tokenized_for_a_row(path) < 5


def test_hosts_share_the_kept_tokens_in_an_object_store(tmp_path, s3, encoded):
    options, upload = s3
    path, _ = corpus(tmp_path, 64, 150)
    url = upload(tmp_path)
    encode = compiled(bpe(["0123456789 "], 3)).encode
    expected = list(packed(path, encode, keep_tokens=True))
    for _ in range(2):
        encoded.clear()
        source = js.open(url, storage_options=options, index_dir=f"{url}-index")
        rows = js.Packed(source, "text", length=LENGTH, end_token=0, tokenize=encode, block_documents=1)
        assert_same(list(rows), expected)
    assert len(encoded) == 16


@pytest.mark.parametrize("lost", ["kept", "packed", ""])
def test_a_run_does_without_what_vanishes_from_the_cache(tmp_path, cache, encoded, lost):
    path, _ = corpus(tmp_path, 100, 200)
    encode = compiled(bpe(["0123456789 "], 3)).encode
    expected = list(packed(path, encode, keep_tokens=True))
    rows = packed(path, encode)
    assert [file.unlink() for file in cache.glob(f"indexes/{lost}*")]
    encoded.clear()
    assert_same([rows[7]], [expected[7]])
    assert len(encoded) < (4 if lost == "kept" else 50)
    assert_same(list(rows), expected)


def test_lengths_that_the_counts_lack_are_cached_as_blocks_are_read(tmp_path, cache, monkeypatch):
    path, _ = corpus(tmp_path, 100, 200)
    expected = list(packed(path, Tokenize(), keep_tokens=True))
    with monkeypatch.context() as patch:
        patch.setattr(pages, "body_of", lambda *_: b"")  # As 0.2.0 left them.
        packed(path, Tokenize())
    tokenized = []
    for _ in range(2):
        rows = packed(path, tokenize := Tokenize())
        tokenize.made.clear()
        assert_same([rows[100]], [expected[100]])
        tokenized.append(len(tokenize.made))
    assert tokenized[1] <= 2 < 20 < tokenized[0] < 50
    assert_same(list(rows), expected)


def test_no_piece_of_a_document_arrives_after_a_change_that_no_digest_shows(tmp_path, cache):
    path, _ = corpus(tmp_path, 200, 60)
    hidden = Notes([0])

    def tokenize(text):
        return [byte + hidden[0] * text.startswith("50 ") for byte in text.encode()]

    rows = packed(path, tokenize)
    with_piece = [row for row in range(len(rows)) if 50 in [each.record for each in rows.documents(row)]]
    assert len(with_piece) > 1
    hidden[0] = 1
    for row in reversed(with_piece):
        with pytest.raises(js.Error, match=r"line 51 .*tokenizer has changed"):
            rows[row]


def test_counts_that_every_start_must_make_again_are_told(tmp_path, cache, caplog):
    source = js.open(corpus(tmp_path, 100, 5)[0])
    for version in (1, None):
        js.Packed(source.map(dict, version=version), "text", length=LENGTH, end_token=0, tokenize=Tokenize())
        assert ("count of the tokens is not cached" in caplog.text) == (version is None)


def with_labels(size):
    return {"tokens": range(size, 2 * size), "labels": [-100 if n % 3 else size + n for n in range(size)]}


@pytest.mark.slow
@settings(max_examples=25)
@given(
    sizes=st.lists(st.integers(0, 20) | st.none(), min_size=1, max_size=30).filter(any),
    options=st.fixed_dictionaries(
        {
            "length": st.integers(1, 12),
            "mode": st.sampled_from(["concat", "best_fit"]),
            "overflow": st.sampled_from(["split", "drop", "truncate"]),
            "end_token": st.sampled_from([False, 70_000]),
        }
    ),
)
def test_rows_that_are_made_on_demand_equal_those_of_whole_blocks(tmp_path_factory, sizes, options):
    folder = tmp_path_factory.mktemp("on-demand")
    lines = [json.dumps({"size": size, "w": n / 2, "filling": "x" * 900}) + "\n" for n, size in enumerate(sizes)]
    (folder / "a.jsonl").write_text("".join(lines))
    options |= {"tokenize": with_labels, "aligned": ["w"], "on_error": "skip", "max_skipped": 1}
    on_demand, whole = (js.Packed(js.open(folder), "size", keep_tokens=keep, **options) for keep in (None, True))
    assert repr(on_demand) == repr(whole)
    assert_same(list(pickle.loads(pickle.dumps(on_demand))), list(whole))
    assert list(map(on_demand.documents, range(len(whole)))) == list(map(whole.documents, range(len(whole))))


@pytest.mark.parametrize("mode", ["concat", "best_fit"])
def test_rows_are_the_same_where_only_some_tokens_are_kept(tmp_path, cache, monkeypatch, encoded, mode):
    monkeypatch.setattr(counts, "KEPT_BYTES", 8000)
    path, _ = corpus(tmp_path, 100, 200)
    encode = compiled(bpe(["0123456789 "], 3)).encode
    expected = list(packed(path, encode, mode=mode, keep_tokens=True))
    rows = packed(path, encode, mode=mode)
    encoded.clear()
    assert_same(list(rows), expected)
    assert 0 < len(encoded) < 180


@pytest.mark.slow
@pytest.mark.parametrize("loading", [{"processes": 2}, {"memory": "300KB"}])
def test_workers_and_excerpts_give_the_same_rows(tmp_path, cache, loading):
    path, _ = corpus(tmp_path, 100, 400)
    expected = job(packed(path, Tokenize(), keep_tokens=True), 1, batch_size=16, shuffle=True)
    rows = packed(path, lambda text: list(text.encode()))
    assert_same(job(rows, 1, batch_size=16, shuffle=True, **loading), expected)
