"""`Packed` on chat examples: dicts from `tokenize`, overflow, sparse subsets, tracing and kept tokens."""

import collections
import inspect
import json
import pickle
import re
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxshard as js
from jaxshard._common.errors import Advice
from jaxshard._formats.files import Files
from jaxshard._views.packed.documents import _encodings
from jaxshard.shuffle import Stratified
from support import Notes, assert_same, bpe, compiled, job, state_after, take, write_tar


def parquet(path, group=1000, **columns):
    pq.write_table(pa.table(columns), path, row_group_size=group)
    return js.open(path)


def chats(count):
    return [
        [{"role": "user", "content": f"say {n}"}, {"role": "assistant", "content": str(n) * (1 + n % 7)}]
        for n in range(count)
    ]


def chat(messages):
    tokens = [byte for message in messages for byte in message["content"].encode()]
    mask = [message["role"] == "assistant" for message in messages for _ in message["content"].encode()]
    return {"tokens": tokens, "loss_mask": mask}


class Counted:
    def __init__(self, function):
        self.function = function
        self.calls = Notes()

    def __call__(self, value):
        self.calls.append(value)
        return self.function(value)


@pytest.fixture
def reads(monkeypatch):
    """The numbers of the stored blocks that have been read."""
    found = []
    read_block = Files.read_block
    monkeypatch.setattr(Files, "read_block", lambda files, block: found.append(block) or read_block(files, block))
    return found


def pieces(packed, *fields):
    """By record, the values of each of its pieces, found through `documents`."""
    found = collections.defaultdict(list)
    for number, row in enumerate(packed):
        segment_ids = np.zeros_like(row["segment_ids"])
        for segment, document in enumerate(packed.documents(number), 1):
            segment_ids[document.start : document.stop] = segment
            found[document.record].append([row[field][document.start : document.stop].tolist() for field in fields])
        assert np.array_equal(segment_ids, row["segment_ids"])
    return found


def advice_of(*arguments, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        js.Packed(*arguments, **options)
    return " ".join(str(warning.message) for warning in caught)


@pytest.mark.parametrize("keep_tokens", [False, True])
@pytest.mark.parametrize("kind", ["parquet", "tar", "list"])
def test_messages_give_rows_with_a_loss_mask(tmp_path, kind, keep_tokens):
    conversations = chats(60)
    if kind == "parquet":
        source, field = parquet(tmp_path / "a.parquet", 25, messages=conversations), "messages"
    elif kind == "tar":
        members = [(f"{n}.json", json.dumps(each).encode()) for n, each in enumerate(conversations)]
        source, field = js.open(write_tar(tmp_path / "a.tar", members)), "json"
    else:
        source, field = [{"messages": each} for each in conversations], "messages"
    packed = js.Packed(source, field, length=40, mode="best_fit", tokenize=chat, end_token=1, keep_tokens=keep_tokens)
    assert {name: values.dtype.name for name, values in packed[0].items()} == {
        "tokens": "int32",
        "segment_ids": "int32",
        "positions": "int32",
        "loss_mask": "bool",
    }
    expected = [chat(each) for each in conversations]
    assert pieces(packed, "tokens", "loss_mask") == {
        n: [[[*each["tokens"], 1], [*each["loss_mask"], True]]] for n, each in enumerate(expected)
    }


@pytest.mark.parametrize("keep_tokens", [False, True])
def test_a_tokenizer_may_change_its_argument_and_reuse_its_result(tmp_path, keep_tokens):
    buffer = np.zeros(2, np.int64)

    def tokenize(messages):
        messages.append(messages[0])
        buffer[:] = len(messages), int(messages[0]["content"][4:])
        return buffer

    source = parquet(tmp_path / "a.parquet", messages=chats(3))
    row = js.Packed(source, "messages", length=6, tokenize=tokenize, keep_tokens=keep_tokens)[0]
    assert row["messages"].tolist() == [3, 0, 3, 1, 3, 2]


def test_lists_of_integers_are_tokenized_only_into_dicts():
    source = js.ArraySource({"ids": [[], [5, 6], [7]], "weight": [[], [0.5, 0.25], [1.0]]})
    row = js.Packed(source, "ids", length=3, aligned=["weight"], tokenize=lambda v: {"tokens": v[::-1], "old": v})[0]
    assert [row[field].tolist() for field in ("tokens", "old", "weight")] == [[6, 5, 7], [5, 6, 7], [0.5, 0.25, 1]]
    for tokenize in (list, str.encode):
        assert js.Packed(source, "ids", length=3, tokenize=tokenize)[0]["ids"].tolist() == [5, 6, 7]
    with pytest.raises(js.Error, match="holds tokens already, but tokenize makes others of them in record 1"):
        js.Packed(source, "ids", length=3, tokenize=lambda values: values[::-1])


@pytest.mark.parametrize(
    ("tokenize", "words"),
    [
        (
            lambda _: collections.UserDict(input_ids=[1], attention_mask=[1]),
            r"returned a UserDict with the keys \['input_ids', 'attention_mask'\].*tokenizer\(text\)\['input_ids'\]",
        ),
        (lambda _: {"input_ids": [1], "assistant_masks": [1]}, r"'loss_mask': out\['assistant_masks'\]"),
        (lambda text: text, r"returned the str 'a' for the field 'text' of record 0 of .*a\.parquet.*tokenize=True"),
        (lambda _: None, "returned None for"),
        (lambda _: 3, "returned the int 3"),
        (lambda text: [text], r"returned the list \['a'\].*list of integers"),
        (lambda _: ([1], [1, 2]), "returned the tuple"),
        (lambda _: np.ones((1, 2), int), r"returned int64\[1, 2\].*return_tensors"),
        (lambda _: {"tokens": [0.5]}, "under 'tokens'"),
        (lambda text: {"tokens": [1], "w": [2] if text == "a" else 2}, "the int 2 under 'w'"),
        (lambda text: {"tokens": [1], "w": 2 if text == "a" else [2]}, "under 'w'.*record 1.*one number"),
        (lambda _: {"tokens": [1], "mask": [1, 1]}, "'mask' that tokenize returned for record 0.*2 values for 1"),
        (lambda _: {"tokens": [2**31]}, "does not fit int32"),
        (lambda _: {"tokens": [1], "positions": [1]}, "must differ"),
        (lambda text: {"tokens": [1], text: [1]}, "record 1.*always give the keys"),
        (lambda text: {"tokens": [1]} if text == "b" else [1], "record 1.*every document or for none"),
        (lambda text: [1 // (text == "a")], "record 1.*ZeroDivisionError"),
    ],
)
def test_a_wrong_return_value_is_named(tmp_path, tokenize, words):
    with pytest.raises(js.Error, match=words):
        js.Packed(parquet(tmp_path / "a.parquet", text=["a", "b"]), "text", length=4, tokenize=tokenize, end_token=0)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"overflow": "trunc"}, "Did you mean 'truncate'"),
        ({"block_documents": 0}, "block_documents"),
        ({"keep_tokens": "folder"}, "index_dir="),
        ({"aligned": ["loss_mask"]}, "needs no aligned="),
        ({"tokenize": None}, "Pass tokenize="),
        ({"overflow": "error"}, r"record 3 of .*a\.parquet has 9 tokens.*holds 8"),
    ],
)
def test_bad_arguments(tmp_path, options, words):
    with pytest.raises(js.Error, match=words):
        js.Packed(parquet(tmp_path / "a.parquet", m=chats(9)), "m", length=8, **{"tokenize": chat} | options)


@pytest.mark.slow
@settings(max_examples=40)
@given(
    lengths=st.lists(st.integers(0, 12), min_size=1, max_size=20),
    length=st.integers(1, 8),
    group=st.integers(1, 8),
    options=st.fixed_dictionaries(
        {
            "mode": st.sampled_from(["concat", "best_fit"]),
            "overflow": st.sampled_from(["split", "drop", "truncate"]),
            "end_token": st.sampled_from([None, 70_000]),
            "block_documents": st.sampled_from([None, 1, 7]),
            "keep_tokens": st.booleans(),
        }
    ),
)
def test_overflow_and_tracing_match_a_model(tmp_path_factory, lengths, length, group, options):
    documents = [[100 * n + place for place in range(size)] for n, size in enumerate(lengths)]
    columns = {
        "tokens": pa.array(documents, pa.list_(pa.int64())),
        "minus": pa.array([[-token - 200 for token in each] for each in documents], pa.list_(pa.int16())),
    }
    source = parquet(tmp_path_factory.mktemp("overflow") / "a.parquet", group, **columns)
    packed = js.Packed(source, "tokens", length=length, aligned=["minus"], **options)

    expected = {}
    too_long = 0
    for number, document in enumerate(documents):
        pairs = [(token, -token - 200) for token in document]
        if options["end_token"]:
            pairs.append((70_000, -document[-1] - 200 if document else 0))
        if len(pairs) > length and options["overflow"] != "split":
            too_long += 1
            pairs = pairs[:length] if options["overflow"] == "truncate" else []
        if pairs:
            expected[number] = pairs
    found = pieces(packed, "tokens", "minus")
    assert {n: [pair for each in found[n] for pair in zip(*each, strict=True)] for n in sorted(found)} == expected
    assert list(packed.skipped.values()) == [too_long] * bool(too_long)
    if options["mode"] == "best_fit" and options["overflow"] != "split":
        assert all(len(each) == 1 for each in found.values())


def test_splitting_an_example_with_aligned_fields_warns_at_every_opening(tmp_path):
    source = parquet(tmp_path / "a.parquet", tokens=[[1, 2, 3], [4, 5, 6, 7]], mask=[[0, 0, 1], [0, 0, 1, 1]])
    options = {"length": 4, "aligned": ["mask"], "mode": "best_fit", "overflow": "split"}
    assert not advice_of(source, "tokens", **options)
    for _ in range(2):  # The second example just fills a row, and leaves its end token alone.
        assert re.search(r"^1 documents .* pass overflow='drop'", advice_of(source, "tokens", **options, end_token=9))
    assert "split" not in advice_of(source, "tokens", **options | {"overflow": "drop"}, end_token=9)
    assert not advice_of(source, "tokens", length=4)
    assert advice_of(source, "tokens", **options | {"mode": "concat", "overflow": "drop"}).endswith(
        "pass mode='best_fit'."
    )


def test_a_loss_mask_that_is_never_set_is_refused():
    source = [{"messages": each[:1]} for each in chats(3)]
    with pytest.raises(js.Error, match="'loss_mask' that tokenize returns is zero"):
        js.Packed(source, "messages", length=99, tokenize=chat)
    other = advice_of(source, "messages", length=99, tokenize=lambda _: {"tokens": [1], "is_image": [False]})
    assert "'is_image' that tokenize returns is zero" in other
    assert not advice_of([*source, {"messages": chats(1)[0]}], "messages", length=99, tokenize=chat)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["concat", "best_fit"])
def test_a_sparse_split_is_packed_densely(tmp_path, mode):
    lengths = np.random.default_rng(0).geometric(1 / 9, 100_000)
    tokens = pa.ListArray.from_arrays(np.append(0, np.cumsum(lengths)), np.arange(1, lengths.sum() + 1))
    valid = parquet(tmp_path / "a.parquet", 1500, tokens=tokens).split({"train": 0.999, "valid": 0.001})["valid"]
    with pytest.warns(Advice, match="Leave out block_documents="):
        sparse = js.Packed(valid, "tokens", length=64, mode=mode, block_documents=1)
    dense = js.Packed(valid, "tokens", length=64, mode=mode)
    assert not advice_of(valid, "tokens", length=64, mode=mode)
    assert sparse.padding_share > 0.7
    assert dense.padding_share < 0.05
    found = [np.concatenate([row["tokens"] for row in packed]) for packed in (sparse, dense)]
    assert np.array_equal(*(np.sort(each[each > 0]) for each in found))


def test_documents_give_their_files_and_read_no_block(tmp_path, reads):
    texts = [f"text {n}" for n in range(300)]
    parquet(tmp_path / "a.parquet", 50, text=texts[:100])
    parquet(tmp_path / "b.parquet", 50, text=texts[100:])
    subset = js.open(tmp_path).select(range(1, 300, 2))
    packed = js.Packed(subset, "text", length=32, mode="best_fit", end_token=False, tokenize=lambda t: list(t.encode()))
    loader = js.Loader(packed, batch_size=32, shuffle=True)
    batch = loader.read(0)
    reads.clear()
    for row, record in zip(batch["text"], loader.records(0), strict=True):
        for document in packed.documents(record):
            number = document.index + 100 * document.file.endswith("b.parquet")
            assert bytes(row[document.start : document.stop].tolist()).decode() == texts[number]
            assert number == 2 * document.record + 1
    assert not reads
    with pytest.raises(IndexError, match="no row -1"):
        packed.documents(-1)


@pytest.mark.slow
def test_kept_tokens_are_made_once_in_all_and_change_nothing(tmp_path, cache, reads):
    source = parquet(tmp_path / "a.parquet", 10, messages=chats(1300))
    options = {"length": 48, "mode": "best_fit", "overflow": "drop"}
    plain = js.Packed(source, "messages", tokenize=Counted(chat), **options)
    loading = {"batch_size": 64, "shuffle": Stratified(4)}
    batches = job(plain, 1, **loading)
    mask, last = plain[7]["loss_mask"].tolist(), plain.documents(len(plain) - 1)

    tokenize = Counted(chat)
    kept = js.Packed(source, "messages", tokenize=tokenize, keep_tokens=True, **options)
    opening = 1 + 10  # It looks at the first document, and at the first block.
    assert len(tokenize.calls) == 1300 + opening  # The sample's counts are cached.
    reads.clear()
    again = js.Packed(source, "messages", tokenize=tokenize, keep_tokens=True, **options)
    assert repr(again) == repr(plain)
    assert_same(job(again, 1, **loading), batches)
    assert js.write(again, tmp_path / "rows")[7]["loss_mask"].tolist() == mask
    assert again.documents(len(plain) - 1) == last
    assert len(tokenize.calls) == 1300 + 2 * opening
    assert len(reads) < 5

    state = state_after(js.Loader(plain, **loading), 2)
    assert_same(job(pickle.loads(pickle.dumps(kept)), 2, state=state, **loading), batches[2:])


def test_kept_tokens_in_an_object_store(tmp_path, s3):
    options, upload = s3
    local = parquet(tmp_path / "a.parquet", 10, messages=chats(40))
    url = upload(tmp_path)
    source = js.open(url, storage_options=options, index_dir=f"{url}-index")
    js.Packed(source, "messages", length=32, tokenize=Counted(chat), keep_tokens=True)
    tokenize = Counted(chat)
    kept = js.Packed(source, "messages", length=32, tokenize=tokenize, keep_tokens=True)
    assert_same(list(kept), list(js.Packed(local, "messages", length=32, tokenize=chat)))
    assert len(tokenize.calls) == 1 + 10


@pytest.mark.parametrize("damage", ["flipped", "removed"])
def test_damaged_kept_tokens_are_made_again_or_refused(tmp_path, cache, damage):
    source = parquet(tmp_path / "a.parquet", text=["a"] * 99 + ["z"])
    last = Notes([7])

    def opened_and_damaged():
        packed = js.Packed(source, "text", length=4, tokenize=lambda t: last if t == "z" else [1], keep_tokens=True)
        (path,) = cache.glob("indexes/tokens-*")
        data = path.read_bytes()
        path.unlink() if damage == "removed" else path.write_bytes(data[:-9] + b"?" + data[-8:])
        return packed

    assert opened_and_damaged()[24]["text"].tolist() == [1, 1, 1, 7]
    stale = opened_and_damaged()
    last[0] = 8
    with pytest.raises(js.Error, match="tokenizer has changed"):
        stale[24]


def test_kept_tokens_follow_an_edit_of_the_function_or_of_the_file(tmp_path, cache):
    """Each differs only in a document that nothing looks at beforehand."""

    def last_token(text, tokenize):
        if text:
            write_tar(tmp_path / "a.tar", [(f"{n}.txt", b"a" if n < 39 else text) for n in range(40)])
        source = js.open(tmp_path / "a.tar", index_dir=tmp_path / "indexes")
        return js.Packed(source, "txt", length=40, tokenize=tokenize, keep_tokens=True)[0]["txt"][-1]

    assert last_token(b"y", lambda text: [{"y": 2, "z": 3}.get(text, 1)]) == 2
    assert last_token(b"z", lambda text: [{"y": 2, "z": 3}.get(text, 1)]) == 3
    assert last_token(None, lambda text: [{"y": 2, "z": 4}.get(text, 1)]) == 4
    for number in (5, 6):
        assert last_token(None, lambda text, number=number: [number if text == "z" else 1]) == number


def test_tokens_that_cannot_outlast_the_run_are_kept_in_memory_with_a_warning(tmp_path, cache):
    tokenize = Counted(chat)
    with pytest.warns(Advice, match="kept in memory, for this run only"):
        packed = js.Packed(
            [{"m": each} for each in chats(5)], "m", length=8, mode="concat", tokenize=tokenize, keep_tokens=True
        )
    tokenize.calls.clear()
    assert packed[0]["tokens"].tolist() == list(b"say 00sa")
    assert not tokenize.calls


def test_kept_tokens_follow_fill_null(tmp_path, cache):
    parquet(tmp_path / "a.parquet", text=["a"] * 39 + [None])
    for fill in "yz":
        source = js.open(tmp_path / "a.parquet", fill_null={"text": fill})
        packed = js.Packed(source, "text", length=40, end_token=False, tokenize=lambda t: [ord(t)], keep_tokens=True)
        assert packed[0]["text"][-1] == ord(fill)


def test_another_mask_is_other_data(tmp_path):
    source = parquet(tmp_path / "a.parquet", messages=chats(30))
    state = state_after(js.Loader(js.Packed(source, "messages", length=32, tokenize=chat), batch_size=1), 1)
    other = js.Packed(
        source, "messages", length=32, tokenize=lambda m: chat([each | {"role": "assistant"} for each in m])
    )
    with pytest.raises(js.Error, match="other data"):
        take(js.Loader(other, batch_size=1), 1, state)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("end_token", [False, 0])
def test_the_batch_call_gives_what_single_calls_give(monkeypatch, padded, end_token):
    import tokenizers

    texts = ["", *inspect.getsource(inspect).splitlines()[:300]]
    tokenizer = bpe(texts, 50)
    if padded and hasattr(tokenizer, "enable_padding"):
        tokenizer.enable_padding()
    elif padded:
        tokenizer.padding = tokenizers.Padding()
    tokenizer = compiled(tokenizer)
    source = js.ArraySource({"text": texts})
    plain = compiled(bpe(texts, 50))
    single = js.Packed(source, "text", length=64, end_token=end_token, tokenize=lambda t: plain.encode(t).ids)
    encoded = Counted(_encodings)
    monkeypatch.setattr(
        "jaxshard._views.packed.documents._encodings", lambda *both: encoded.calls.append(1) or encoded.function(*both)
    )
    together = js.Packed(source, "text", length=64, end_token=end_token, tokenize=tokenizer.encode)
    assert encoded.calls
    assert repr(together) == repr(single)
    assert_same(list(together), list(single))


def test_the_new_identities_and_rows_are_pinned():
    source = js.ArraySource({"text": [f"{n}" * (n % 5) for n in range(40)]}).select([9, 3, 21, 14, 2, 38, 37, 1])

    def packed(**options):
        def tokenize(text):
            return {"tokens": list(text.encode()), "even": [int(digit) % 2 == 0 for digit in text]}

        return js.Packed(
            source, "text", length=6, mode="best_fit", tokenize=tokenize, end_token=0, block_documents=1, **options
        )

    digests = [repr(packed(overflow=overflow))[-18:-2] for overflow in ("split", "drop", "truncate")]
    assert digests == ["c06258adc7a9bf7e", "8d90d73544ce3ce5", "7ead2588e60a739a"]
    rows = packed(overflow="truncate")
    expected = [[14], [38], [9], [37], [3, 1], [21, 2]]
    assert [[document.index for document in rows.documents(row)] for row in range(len(rows))] == expected


def test_joined_blocks_are_pinned():
    class Blocks(list):
        block_sizes = (1, 2, 1, 5, 1, 1, 3)

    packed = js.Packed(Blocks({"tokens": [n]} for n in range(14)), "tokens", length=9, block_documents=4)
    assert [len(packed.documents(row)) for row in range(len(packed))] == [4, 5, 5]
    assert repr(packed) == "Packed(records=3, blocks=3, digest='0f9508d751023d7d')"
