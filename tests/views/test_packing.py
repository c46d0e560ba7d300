"""Packed rows hold every token once."""

import functools
import inspect
import io
import itertools
import pickle
import types

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import jaxshard as js
from jaxshard._views.packed.counts import _TRIAL_TEXT
from jaxshard.shuffle import Stratified
from support import Notes, assert_same, bpe, compiled, job, state_after, take, write_tar


def documents(lengths):
    """Tokens count up from 1, so each tells where it came from."""
    return np.split(np.arange(1, sum(lengths) + 1), np.cumsum(lengths)[:-1])


def parquet(path, group=1000, **columns):
    pq.write_table(pa.table(columns), path, row_group_size=group)
    return js.open(path)


def segments(packed, field="tokens"):
    found = []
    for row in packed:
        ids = row["segment_ids"]
        assert ids[ids > 0].tolist() == sorted(ids[: np.count_nonzero(ids)])
        assert not row[field][ids == 0].any()
        assert not row["positions"][ids == 0].any()
        for number in range(1, ids.max() + 1):
            assert row["positions"][ids == number].tolist() == list(range(np.sum(ids == number)))
            found.append(row[field][ids == number].tolist())
    return found


@given(st.lists(st.integers(0, 40), min_size=1, max_size=30), st.integers(1, 16), st.integers(1, 30))
def test_both_modes_match_a_model(tmp_path_factory, lengths, length, group):
    docs = [doc.tolist() for doc in documents(lengths)]
    tokens = pa.array(docs, pa.list_(pa.int64()))
    source = parquet(tmp_path_factory.mktemp("packing") / "a.parquet", group, tokens=tokens)
    pieces = []
    for start in range(0, len(docs), group):
        room = length
        for doc in docs[start : start + group]:
            while doc:
                pieces.append(doc[:room])
                doc, room = doc[room:], room - len(pieces[-1]) or length
    assert segments(js.Packed(source, "tokens", length=length, block_documents=1)) == pieces
    assert [token for piece in segments(js.Packed(source, "tokens", length=length)) for token in piece] == [
        *itertools.chain(*docs)
    ]
    whole = [doc[start : start + length] for doc in docs for start in range(0, len(doc), length)]
    assert sorted(segments(js.Packed(source, "tokens", length=length, mode="best_fit"))) == whole


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["concat", "best_fit"])
def test_padding_and_the_laws(tmp_path, mode):
    lengths = np.random.default_rng(0).geometric(1 / 90, 4000)
    packed = js.Packed(parquet(tmp_path / "a.parquet", tokens=documents(lengths)), "tokens", length=512, mode=mode)
    options = {"batch_size": 24, "shuffle": Stratified(4)}
    batches = job(packed, 1, **options)
    tokens = np.concatenate([batch["tokens"][batch["__mask__"]] for batch in batches])
    assert np.array_equal(np.sort(tokens[tokens > 0]), np.arange(1, lengths.sum() + 1))
    assert packed.padding_share == pytest.approx(np.mean(tokens == 0))
    assert packed.padding_share < 0.02
    state = state_after(js.Loader(packed, **options), 9)
    assert_same(job(pickle.loads(pickle.dumps(packed)), 3, state=state, **options), batches[9:])
    assert packed.locate(200).index == np.searchsorted(np.cumsum(lengths), packed[200]["tokens"][0])


def test_aligned_fields_and_the_end_token(tmp_path):
    columns = {"tokens": [[5, 6], [7, 8, 9]], "loss": [[False, True], [True, False, False]], "other": ["a", "b"]}
    source = parquet(tmp_path / "a.parquet", **columns)
    packed = js.Packed(source, "tokens", length=4, mode="concat", aligned=["loss"], end_token=1)
    batch = js.Loader(packed, batch_size=2, remainder="drop").read(0)
    assert {name: values.tolist() for name, values in batch.items()} == {
        "tokens": [[5, 6, 1, 7], [8, 9, 1, 0]],
        "segment_ids": [[1, 1, 1, 2], [1, 1, 1, 0]],
        "positions": [[0, 1, 2, 0], [0, 1, 2, 0]],
        "loss": [[False, True, True, True], [False, False, False, False]],
    }
    assert [values.dtype for values in batch.values()] == ["int32", "int32", "int32", "bool"]


def test_other_fields_are_not_read(tmp_path):
    source = parquet(tmp_path / "a.parquet", tokens=[[1, 2]] * 100, wide=[np.random.bytes(9999) for _ in range(100)])
    with iter(js.Loader(js.Packed(source, "tokens", length=4), batch_size=50)) as batches:
        next(batches)
        assert 0 < batches.stats().bytes_read < 1000


def test_npy_fields_of_tars_and_subsets(tmp_path):
    def npy(tokens):
        stream = io.BytesIO()
        np.save(stream, tokens.astype(np.uint16))
        return stream.getvalue()

    source = js.open(write_tar(tmp_path / "a.tar", [(f"{n}.npy", npy(d)) for n, d in enumerate(documents([3, 1, 2]))]))
    assert segments(js.Packed(source, "npy", length=8), "npy") == [[1, 2, 3], [4], [5, 6]]
    assert segments(js.Packed(source.select([2, 0]), "npy", length=8), "npy") == [[5, 6], [1, 2, 3]]


def test_a_real_tokenizer_is_counted_once_and_is_part_of_the_fingerprint(tmp_path, cache):
    texts = inspect.getsource(inspect).split("\n\n")
    source, tokenizer, calls = parquet(tmp_path / "a.parquet", 50, text=texts), compiled(bpe(texts, 50)), Notes()

    def tokenize(text):
        calls.append(text)
        return tokenizer.encode(text).ids

    packed = js.Packed(source, "text", length=64, end_token=False, tokenize=tokenize)
    assert tokenizer.decode([token for piece in segments(packed, "text") for token in piece]) == "".join(texts)
    state = state_after(js.Loader(packed, batch_size=4), 3)
    calls.clear()
    assert repr(js.Packed(source, "text", length=64, end_token=False, tokenize=tokenize)) == repr(packed)
    assert len(calls) < 25
    same = js.Packed(source, "text", length=64, end_token=False, tokenize=tokenizer.encode)
    assert_same(take(js.Loader(same, batch_size=4), 1, state), take(js.Loader(packed, batch_size=4), 1, state))
    other = js.Packed(source, "text", length=64, end_token=False, tokenize=compiled(bpe(texts, 51)).encode)
    with pytest.raises(js.Error, match="other data"):
        take(js.Loader(other, batch_size=4), 1, state)


def test_a_tokenizer_that_differs_only_late_in_the_data_is_caught(tmp_path, cache):
    source = parquet(tmp_path / "a.parquet", text=["a"] * 99 + ["z"])
    js.Packed(source, "text", length=4, tokenize=late(7))
    stale = js.Packed(source, "text", length=4, tokenize=late(8))
    with pytest.raises(js.Error, match="tokenizer has changed"):
        stale[24]
    assert js.Packed(source, "text", length=4, tokenize=late(8))[24]["text"][3] == 8


@pytest.mark.parametrize(
    ("columns", "options", "words"),
    [
        ({"tokens": [[0.5]]}, {}, r"'tokens' of record 0 of .*a\.parquet must be a list of integers"),
        ({"tokens": [1, 2]}, {}, "list of integers"),
        ({"tokens": ["text"]}, {}, "tokenize="),
        ({"tokens": [[1], None]}, {}, "record 1.*null"),
        ({"tokens": [[1], [2, None]]}, {}, "record 1.*integers"),
        ({"tokens": [[1], [2**31]]}, {}, "record 1.*does not fit int32"),
        ({"tokens": [[1], [2, 3]], "m": [[1], [1]]}, {"aligned": ["m"]}, "'m' of record 1.*1 values for 2 tokens"),
        ({"token": [[1]]}, {}, "Did you mean 'token'"),
        ({"tokens": [[1]]}, {"mode": "bestfit"}, "Did you mean 'best_fit'"),
    ],
)
def test_bad_input(tmp_path, columns, options, words):
    with pytest.raises(js.Error, match=words):
        js.Packed(parquet(tmp_path / "a.parquet", **columns), "tokens", length=4, **options)


def refuses(before, after):
    state = state_after(js.Loader(before, batch_size=1), 1)
    with pytest.raises(js.Error, match="other data"):
        take(js.Loader(after, batch_size=1), 1, state)
    return take(js.Loader(after, batch_size=64))


def test_a_tokenizer_that_only_truncates_differently_is_refused(tmp_path, cache):
    source = parquet(tmp_path / "a.parquet", 10, text=["a"] * 40 + ["b" * 30_000])
    packed = [
        js.Packed(source, "text", length=99, end_token=False, tokenize=lambda t, n=n: list(t.encode())[:n])
        for n in (8192, 16384)
    ]
    assert sum(batch["segment_ids"][batch["__mask__"]].astype(bool).sum() for batch in refuses(*packed)) == 40 + 16384


@pytest.mark.parametrize("way", ["cache", "bounded cache", "attribute"])
def test_a_tokenizer_that_is_loaded_on_first_use_is_told_apart(tmp_path, cache, way):
    source = parquet(tmp_path / "a.parquet", 10, text=["a"] * 40 + ["zq"])

    def lazy(last):
        def load():
            return compiled(bpe([last * 99, _TRIAL_TEXT, "azq"], 1))

        def through_attribute(text):
            holder.tokenizer = holder.tokenizer or load()
            return holder.tokenizer.encode(text)

        holder = types.SimpleNamespace(tokenizer=None)
        cached = functools.lru_cache(None if way == "cache" else 1)(load)
        tokenize = through_attribute if way == "attribute" else lambda text: cached().encode(text)
        return js.Packed(source, "text", length=4, end_token=False, tokenize=tokenize)

    refuses(lazy("zq"), lazy("qz"))


def late(token):
    """It differs only in a document that nothing looks at beforehand, and in nothing that a digest sees."""
    hidden = Notes([token])
    return lambda text: [hidden[0] if text == "z" else 1]


def test_a_version_has_the_tokens_counted_again(tmp_path, cache):
    source = parquet(tmp_path / "a.parquet", 10, text=["a"] * 99 + ["z"])
    first, same, other = (
        js.Packed(source, "text", length=5, tokenize=late(token), version=version)
        for version, token in enumerate([7, 7, 8])
    )
    assert repr(first) == repr(same)
    assert refuses(first, other)[0]["text"][19, 4] == 8


def test_stale_counts_in_an_object_store_are_dropped(tmp_path, s3):
    options, upload = s3
    parquet(tmp_path / "a.parquet", 10, text=["a"] * 99 + ["z"])
    url = upload(tmp_path)
    source = js.open(url, storage_options=options, index_dir=f"{url}-index")
    js.Packed(source, "text", length=5, tokenize=late(7))
    with pytest.raises(js.Error, match="tokenizer has changed"):
        js.Packed(source, "text", length=5, tokenize=late(8))[19]
    assert js.Packed(source, "text", length=5, tokenize=late(8))[19]["text"][4] == 8


def test_kept_counts_do_not_outlive_a_change_of_types(tmp_path):
    pq.write_table(pa.table({"tokens": [[1, 2]], "w": [[0.5, 1.5]]}), path := tmp_path / "a.parquet")
    for chosen, dtype in [(None, np.float64), ({"w": "float32"}, np.float32)]:
        assert js.Packed(js.open(path, types=chosen), "tokens", length=2, aligned=["w"])[0]["w"].dtype == dtype


def test_tokenize_gets_an_encoded_image_as_pixels():
    data = io.BytesIO()
    Image.new("RGB", (2, 1), (7, 7, 7)).save(data, "PNG")
    packed = js.Packed(js.ArraySource({"png": [data.getvalue()]}), "png", length=2, tokenize=lambda rgb: rgb[0, :, 0])
    assert packed[0]["png"].tolist() == [7, 7]
