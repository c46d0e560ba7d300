"""A config's tokenizer. `make test` has the 1.x line of tokenizers, and `make test-lowest` the 0.x line."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxshard as js
from jaxshard._common.errors import Advice
from support import state_after, take

WORDS = ["[PAD]", "the", "cat", "sat", "down"]
# As transformers saves one after a call that truncates and pads.
TOKENIZER = {
    "version": "1.0",
    "truncation": {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0},
    "padding": {
        "strategy": {"Fixed": 3},
        "direction": "Right",
        "pad_to_multiple_of": None,
        "pad_id": 0,
        "pad_type_id": 0,
        "pad_token": "[PAD]",
    },
    "added_tokens": [],
    "normalizer": None,
    "pre_tokenizer": {"type": "Whitespace"},
    "post_processor": None,
    "decoder": None,
}


def write_config(folder, words=WORDS):
    model = {"type": "WordLevel", "vocab": {word: n for n, word in enumerate(words)}, "unk_token": "[PAD]"}
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER | {"model": model}))
    pq.write_table(pa.table({"text": ["the cat sat down", "cat", "sat down"]}), folder / "a.parquet")
    pack = "{field: text, length: 4, tokenizer: tokenizer.json}"
    (folder / "c.yaml").write_text(f"source: {{path: a.parquet, pack: {pack}}}\nbatch_size: 1")
    return folder / "c.yaml"


@pytest.mark.slow
@pytest.mark.usefixtures("warm_workers")
@pytest.mark.parametrize("processes", [0, 1])
def test_documents_are_neither_cut_nor_padded(tmp_path, processes):
    batches = take(js.Loader.from_config(write_config(tmp_path), processes=processes))
    assert [batch["text"][0].tolist() for batch in batches] == [[1, 2, 3, 4], [2, 3, 4, 0]]
    assert batches[1]["segment_ids"].tolist() == [[1, 2, 2, 0]]


def test_a_state_restores_with_the_same_vocabulary_only(tmp_path):
    config = write_config(tmp_path)
    state = state_after(js.Loader.from_config(config), 1)
    assert take(js.Loader.from_config(config), state=state)[0]["text"].tolist() == [[2, 3, 4, 0]]
    with pytest.raises(js.Error, match="other data"):
        take(js.Loader.from_config(write_config(tmp_path, sorted(WORDS))), state=state)


def with_special_tokens(folder, *names):
    """Their ids count from 5."""
    config = write_config(folder, [*WORDS, *names])
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [{"id": number, "content": name, "special": True, **flags} for number, name in enumerate(names, 5)]
    saved = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").write_text(json.dumps(saved | {"added_tokens": added}))
    return config


def test_a_fresh_run_gets_the_evident_end_token_and_an_older_one_goes_on_without(tmp_path, recwarn):
    def rows(config, state=None):
        return [batch["text"][0].tolist() for batch in take(js.Loader.from_config(config), state=state)]

    config = with_special_tokens(tmp_path, "<|im_end|>", "<|endoftext|>")
    expected = [[1, 2, 3, 4], [6, 2, 6, 3], [4, 6, 0, 0]]
    assert rows(config) == expected
    assert rows(config, state_after(js.Loader.from_config(config), 1)) == expected[1:]
    js.prepare(config, tmp_path / "a.manifest")
    assert [row["text"].tolist() for row in js.open(tmp_path / "a.manifest")] == expected
    (without := tmp_path / "d.yaml").write_text(config.read_text().replace("length: 4", "length: 4, end_token: false"))
    assert rows(config, state_after(js.Loader.from_config(without), 1)) == [[2, 3, 4, 0]]
    assert not [each for each in recwarn if "end token" in str(each.message)]


def test_a_config_with_no_evident_end_token_goes_on_and_is_told(tmp_path, recwarn):
    config = with_special_tokens(tmp_path, "<|endoftext|>", "</s>")
    with pytest.warns(Advice, match=r"has 5 for <\|endoftext\|>.*`end_token: false`"):
        rows = js.prepare(config, tmp_path / "a.manifest")
    config.write_text(config.read_text().replace("length: 4", "length: 4, end_token: false"))
    assert repr(js.Loader.from_config(config).source) == repr(js.open(tmp_path / "a.manifest")) == repr(rows)
    assert not [each for each in recwarn if "end token" in str(each.message)]


def test_a_file_that_is_no_tokenizer(tmp_path):
    config = write_config(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(js.Error, match=r"source\.pack: tokenizer needs a tokenizer\.json that tokenizers \d"):
        js.Loader.from_config(config)


def test_a_config_drops_long_documents_and_keeps_the_tokens(tmp_path, cache):
    config = write_config(tmp_path)
    keys = "length: 3, mode: best_fit, overflow: drop, block_documents: 1k, keep_tokens: true"
    config.write_text(config.read_text().replace("length: 4", keys))
    loader = js.Loader.from_config(config)
    assert [batch["text"].tolist() for batch in take(loader)] == [[[3, 4, 2]]]
    assert loader.source.skipped == {"documents longer than a row": 1}
    assert len(list(cache.glob("indexes/tokens-*"))) == 1
