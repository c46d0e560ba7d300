"""What a tokenizer's pickle loses changes no tokens."""

import concurrent.futures
import pickle

import pytest

import jaxshard as js
from jaxshard._views.packed.hugging_face import PlainSpecials


class Pickling(concurrent.futures.Executor):
    """Runs a pickled copy of each task, as a worker process would."""

    def submit(self, function, *arguments):
        future = concurrent.futures.Future()
        future.set_result(function(*pickle.loads(pickle.dumps(arguments))))
        return future


class Forgetful:
    """Stands for a tokenizer of `tokenizers` 0.x, whose pickle lacks this setting."""

    encode_special_tokens = False

    def __reduce__(self):
        return Forgetful, ()

    def __call__(self, text):
        return [1, 2, 3, 4, 1] if self.encode_special_tokens and "<eos>" in text else [1, 5, 1]


def web(folder, plain_lines=0):
    (folder / "web.jsonl").write_text('{"text": "a"}\n' * plain_lines + '{"text": "a <eos> a"}\n' * 20)
    return js.open(folder / "web.jsonl", executor=Pickling())


def test_a_lost_setting_is_refused(tmp_path):
    tokenize = Forgetful()
    tokenize.encode_special_tokens = True
    with pytest.raises(js.Error, match="its pickle loses a setting"):
        js.Packed(web(tmp_path), "text", length=5, tokenize=tokenize, keep_tokens=True)
    assert js.Packed(web(tmp_path), "text", length=3, tokenize=Forgetful())[0]["text"].tolist() == [1, 5, 1]


def test_special_tokens_are_set_again_in_a_copy():
    tokenizers = [Forgetful(), Forgetful()]
    tokenizers[0].encode_special_tokens = True
    copies = tokenizers, PlainSpecials(tokenizers)
    for _ in range(2):
        copies = pickle.loads(pickle.dumps(copies))
        assert [each.encode_special_tokens for each in copies[0]] == [True, False]


@pytest.mark.parametrize("wrapped", [False, True])
def test_special_tokens_in_a_text_stay_text(tmp_path, wrapped):
    tokenizers = pytest.importorskip("tokenizers")
    if not hasattr(tokenizers.Tokenizer, "encode_special_tokens"):
        pytest.skip("Only tokenizers 0.x has this setting.")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1, "<": 2, "eos": 3, ">": 4}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<eos>"])
    tokenize = (lambda text: tokenizer.encode(text).ids) if wrapped else tokenizer.encode
    source = web(tmp_path, plain_lines=20)
    for as_text, expected in [(False, [1, 5, 1]), (True, [1, 2, 3, 4, 1])]:  # The first's tokens are cached.
        tokenizer.encode_special_tokens = as_text
        rows = js.Packed(source, "text", length=10, tokenize=tokenize, keep_tokens=True, end_token=False)
        assert rows.column("text").ravel().tolist() == [1] * 20 + expected * 20


def test_special_tokens_stay_text_in_a_loaders_workers():
    tokenizers = pytest.importorskip("tokenizers")
    if not hasattr(tokenizers.Tokenizer, "encode_special_tokens"):
        pytest.skip("Only tokenizers 0.x has this setting.")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "<": 1, "eos": 2, ">": 3}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<eos>"])
    tokenizer.encode_special_tokens = True
    source = js.ArraySource({"text": ["<eos>"]}).map(lambda record: {"ids": tokenizer.encode(record["text"]).ids})
    assert [list(batch["ids"][0]) for batch in js.Loader(source, batch_size=1, processes=1)] == [[1, 2, 3]]
