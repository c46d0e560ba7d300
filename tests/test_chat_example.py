"""The chat example's perplexities are those of its held-out answers, each taken alone."""

import json
import re

import numpy as np
import pytest

import jaxshard as js
from support import ROOT

LENGTH = 48


@pytest.mark.slow
def test_the_held_out_perplexity_is_exact_for_each_source(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    import jax
    from flax import nnx

    import chat

    paths = chat.write_data(tmp_path)
    for path in paths:
        path.write_text("".join(path.read_text().splitlines(keepends=True)[:150]))
    tokenizer = chat.compiled(chat.small_tokenizer(paths))
    model = chat.run(paths, tokenizer, LENGTH, epochs=1)
    reported = re.findall(r"perplexity ([\d.]+) on (\d+) held-out", capsys.readouterr().out)

    sums, docs = (float(perplexity) for perplexity, _ in reported)
    assert sums < docs < tokenizer.get_vocab_size()
    rows = 15
    alone = nnx.jit(lambda model, *inputs: jax.nn.log_softmax(model(*inputs)))
    for path, (perplexity, count) in zip(paths, reported, strict=True):
        lines = js.ArraySource({"line": path.read_text().splitlines()})
        tokens = np.zeros((rows, LENGTH), np.int32)
        answers = []
        for row, record in enumerate(lines.split({"train": 0.9, "held out": 0.1})["held out"]):
            question, answer = (message["content"] for message in json.loads(record["line"])["messages"])
            texts = ["<|im_start|>user\n", f"{question}<|im_end|>", "\n", "<|im_start|>assistant\n"]
            prompt = [token for text in texts for token in tokenizer.encode(text).ids]
            whole = prompt + tokenizer.encode(f"{answer}<|im_end|>").ids
            if len(whole) < LENGTH:  # A line break follows.
                tokens[row, : len(whole)] = whole
                answers += [(row, place - 1, whole[place]) for place in range(len(prompt), len(whole))]
        chances = np.asarray(alone(model, tokens, np.ones_like(tokens), np.arange(LENGTH)[None]))
        assert int(count) == len(answers)
        assert float(perplexity) == pytest.approx(np.exp(-np.mean([chances[each] for each in answers])), rel=1e-3)
