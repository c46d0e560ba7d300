"""What `Packed` does with no tuning arguments, and how runs from before those defaults go on."""

import json
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxshard as js
from jaxshard._common.errors import Advice
from support import ROOT, bpe, compiled, take


def parquet(path, group=1000, **columns):
    pq.write_table(pa.table(columns), path, row_group_size=group)
    return js.open(path)


def chat(number):
    return {"tokens": [number] * 4 + [100 + number] * 3, "loss_mask": [False] * 4 + [True] * 3}


def chats(**options):
    return js.Packed([{"chat": number} for number in range(1, 21)], "chat", tokenize=chat, **options)


def test_chats_stay_whole_and_an_overlong_one_is_refused():
    rows = chats(length=16)
    found = [row["tokens"][row["segment_ids"] == segment].tolist() for row in rows for segment in (1, 2)]
    assert sorted(found) == [chat(number)["tokens"] for number in range(1, 21)]
    with pytest.raises(js.Error, match=r"record 0 has 7 tokens.*'drop', 'truncate' or 'split'"):
        chats(length=6)
    assert sum(row["loss_mask"].sum() for row in chats(length=6, overflow="split")) == 60


@pytest.mark.parametrize("keep_tokens", [False, True])
@pytest.mark.parametrize(
    ("labels", "options", "expected"),
    [
        ([[-100, -100, 7], [-100, 9]], {}, [-100, -100, 7, 2, -100, 9, 2, -100]),
        ([[-100, 6, -100], [8, 9]], {}, [-100, 6, -100, -100, 8, 9, 2, -100]),
        ([[5, 6, 7], [8, 9]], {}, [5, 6, 7, 2, 8, 9, 2, -100]),
        ([[6, 7, -100], [9, 2]], {}, [6, 7, -100, -100, 9, 2, -100, -100]),  # Shifted.
        ([[-100, 1, 7], [0, 3]], {}, [-100, 1, 7, -100, 0, 3, -100, -100]),  # Classes.
        ([[-1, -1, 7], [-1, -1]], {"padding": {"labels": -1}}, [-1, -1, 7, 2, -1, -1, -1, -1]),
        ([[0, 0, 1], [0, 1]], {}, [0, 0, 1, 1, 0, 1, 1, 0]),  # A mask.
        ([[-100, 6, 7], [8, 9]], {"length": 3, "overflow": "truncate"}, [-100, 6, 7, 8, 9, 2]),
    ],
)
def test_labels_under_end_tokens_and_padding(tmp_path, labels, options, expected, keep_tokens):
    source = parquet(tmp_path / "a.parquet", ids=[[5, 6, 7], [8, 9]], labels=labels)
    options = {"length": 8, "end_token": 2, "keep_tokens": keep_tokens} | options
    assert js.Packed(source, "ids", aligned=["labels"], **options).column("labels").ravel().tolist() == expected


def test_one_ignored_label_anywhere_decides_the_padding_of_every_block(tmp_path):
    source = parquet(tmp_path / "a.parquet", 1, ids=[[5], [6], []], y=[[5], [-100], []])
    packed = js.Packed(source, "ids", length=3, aligned=["y"], end_token=2, block_documents=1, keep_tokens=True)
    assert packed.column("y").tolist() == [[5, 2, -100], [-100] * 3, [-100] * 3]


def test_padding_is_given_by_field_and_cached_columns_follow_it(tmp_path, cache):
    source = parquet(tmp_path / "a.parquet", ids=[[5]], weight=[[2.0]], mask=[[True]])

    def packed(padding):
        return js.Packed(source, "ids", length=2, aligned=["weight", "mask"], padding=padding)

    assert [packed({"ids": pad}).column("ids").tolist() for pad in (0, 7)] == [[[5, 0]], [[5, 7]]]
    assert packed({"weight": 0.5})[0]["weight"].tolist() == [2, 0.5]
    for padding, words in [
        (0, "dict of numbers"),
        ({"id": 0}, "Did you mean 'ids'"),
        ({"segment_ids": 1}, "field in padding"),
        ({"ids": "0"}, "must be a number"),
        ({"ids": 0.5}, "int32, which cannot hold"),
        ({"mask": -100}, "bool, which cannot hold"),
    ]:
        with pytest.raises(js.Error, match=words):
            packed(padding)
    config = {"path": "a.parquet", "pack": {"field": "ids", "length": 2, "padding": {"ids": 7}}}
    (tmp_path / "a.yaml").write_text(json.dumps({"source": config, "batch_size": 1}))
    assert js.Loader.from_config(tmp_path / "a.yaml").read(0)["ids"].tolist() == [[5, 7]]


def test_overflow_that_takes_more_than_a_few_percent_is_told():
    def advice(long, size, overflow):
        documents = [{"t": [1] * 10}] * (100 - long) + [{"t": [1] * size}] * long
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", Advice)
            js.Packed(documents, "t", length=10, overflow=overflow)
        return " ".join(str(each.message) for each in caught)

    assert not advice(2, 11, "drop")
    assert "10 documents, which is 10% of them, and takes 1% of all tokens" in advice(10, 11, "truncate")
    assert "1% of them, and takes 50% of all tokens" in advice(1, 990, "drop")


def limited():
    import tokenizers

    tokenizer = bpe(["ab"], 0)
    if hasattr(tokenizer, "enable_padding"):
        tokenizer.enable_truncation(4)
        tokenizer.enable_padding(length=4)
    else:
        tokenizer.truncation = tokenizers.Truncation(4)
        tokenizer.padding = tokenizers.Padding(length=4)
    return compiled(tokenizer)


def texts():
    return js.ArraySource({"text": ["b" * 9, "b", "ab" * 3] * 4})


def test_a_tokenizers_saved_truncation_and_padding_lose_no_text():
    tokenizer = limited()
    rows = js.Packed(texts(), "text", length=4, end_token=False, tokenize=tokenizer.encode)
    assert rows.column("text").ravel().tolist() == ([1] * 10 + [0, 1] * 3) * 4
    assert len(tokenizer.encode("b" * 9).ids) == 4
    with pytest.raises(js.Error, match="has truncation and padding turned on"):
        js.Packed(texts(), "text", length=4, tokenize=lambda text: [n for c in text for n in tokenizer.encode(c).ids])


def test_text_needs_an_end_token_unless_the_user_or_the_tokenizer_settles_it():
    def packed(tokenize, **options):
        return js.Packed([{"text": "ab"}, {"text": b"c"}], "text", length=6, tokenize=tokenize, **options)

    for start in ([], [1]):
        with pytest.raises(js.Error, match=r"no end token.*end_token=False"):
            packed(lambda text, start=start: [*start, *text.encode()])
    assert packed(lambda text: [*text.encode()], end_token=False)[0]["text"].tolist() == [97, 98, 99, 0, 0, 0]
    assert packed(lambda text: [*text.encode(), 2])[0]["text"].tolist() == [97, 98, 2, 99, 2, 0]
    assert len(packed(lambda text: {"tokens": [*text.encode()], "loss_mask": [True] * len(text)})) == 1


@pytest.mark.parametrize("keep_tokens", [None, True])
@pytest.mark.parametrize("kind", ["parquet", "jsonl", "list", "tokenize"])
def test_a_documents_own_number_lies_under_all_its_tokens(tmp_path, kind, keep_tokens):
    records = [{"text": "abc", "w": 2}, {"text": "", "w": 3}, {"text": "defg", "w": 0.5}]
    options = {"aligned": ["w"], "tokenize": lambda text: [*text.encode()]}
    source, field = records, "text"
    if kind == "parquet":
        source = parquet(tmp_path / "a.parquet", text=["abc", "", "defg"], w=np.float32([2, 3, 0.5]))
    elif kind == "jsonl":  # The first file has only integers.
        for name, some in {"a": records[:2], "b": records[2:]}.items():
            (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in some))
        source = js.open(tmp_path / "*.jsonl")
    elif kind == "tokenize":
        source, field = [{"all": each} for each in records], "all"
        options = {"tokenize": lambda each: {"tokens": [*each["text"].encode()], "w": float(each["w"])}}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*split between rows")
        packed = js.Packed(source, field, length=5, end_token=1, keep_tokens=keep_tokens, block_documents=1, **options)
    assert [row["w"].tolist() for row in packed] == [[2, 2, 2, 2, 3], [0.5] * 5]
    assert packed[0]["w"].dtype == (np.float32 if kind == "parquet" else np.float64)
    assert js.Packed([{"t": [7] * 3, "w": -100}], "t", length=2, aligned=["w"]).column("w").tolist() == [
        [-100] * 2,
        [-100, 0],
    ]


def old_sources():
    # Row n has the tokens [n, n], in groups of 5. It is stored, since its digest covers the version of its writer.
    sparse = js.open(ROOT / "tests/fixtures/packing/a.parquet").select(range(1, 60, 4))
    return {
        "chats": lambda: chats(length=5, overflow="split"),
        "short chats": lambda: chats(length=9),
        "sparse": lambda: js.Packed(sparse, "tokens", length=5),
        "limits": lambda: js.Packed(texts(), "text", length=5, end_token=False, tokenize=limited().encode),
    }


# Release 0.2.0's digest, rows and blocks, and its third batch of 2 with seed 0.
OLD_RUNS = {
    "chats": ("0f8d63dabf328feb8ba805ccab8cdf07", 28, 1, [[11, 11, 11, 11, 111], [111, 111, 12, 12, 12]]),
    "short chats": (
        "4eeb7cc98fc615372fefbcf9d6180009",
        16,
        1,
        [[108, 108, 9, 9, 9, 9, 109, 109, 109], [6, 6, 6, 106, 106, 106, 7, 7, 7]],
    ),
    "sparse": ("8c0c530e9aa71d4e7b1e32163724a8ab", 12, 12, [[33, 33, 0, 0, 0], [21, 21, 0, 0, 0]]),
    "limits": ("bf33fc02847a689c01b28eaee490d97a", 10, 1, [[0, 0, 0, 1, 0], [0, 1, 0, 1, 1]]),
}


@pytest.mark.parametrize("name", OLD_RUNS)
def test_a_run_from_before_these_defaults_goes_on_in_its_order(name):
    digest, records, blocks, expected = OLD_RUNS[name]
    data = {"records": records, "blocks": blocks, "digest": digest}
    state = {"version": 1, "position": 4, "seed": 0, "schedule": "Global()", "data": data}
    loader = js.Loader(old_sources()[name](), batch_size=2, shuffle=True)
    (batch,) = take(loader, 1, state)
    assert np.asarray(batch.get("tokens", batch.get("text"))).tolist() == expected
