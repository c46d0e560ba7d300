"""Packed sources in a mixture: chats beside plain text, and shares in real tokens."""

import numpy as np
import pytest

import jaxshard as js
from support import assert_same, job, state_after, take


def chats(mask="loss_mask", kind=bool):
    def tokenize(number):
        return {"tokens": [number] * 5, mask: np.array([0, 0, 1, 1, 1], kind)}

    return js.Packed([{"chat": number} for number in range(1, 7)], "chat", length=8, tokenize=tokenize)


def text(**options):
    return js.Packed([{"ids": [100 + n] * 7} for n in range(5)], "ids", length=8, **options)


@pytest.mark.parametrize(("mask", "kind"), [("loss_mask", bool), ("assistant_masks", np.int32)])
def test_plain_text_gets_a_mask_of_ones_and_filler_none(mask, kind):
    mixture = js.Mixture({"chats": chats(mask, kind), "text": text(padding={"ids": 99}).select(range(5))})
    batches = take(js.Loader(mixture, batch_size=8, shuffle=True))
    tokens, masks, real = (np.concatenate([each[name] for each in batches]) for name in ("tokens", mask, "__mask__"))
    assert masks.dtype == kind
    assert masks[tokens >= 100].tolist() == [1] * 35
    assert masks[tokens < 99].sum() == 6 * 3
    assert (tokens[real] == 99).sum() == 5
    assert not masks[tokens == 99].any()
    assert not masks[~real].any()
    assert mixture[10][mask].tolist() == [1, 1, 1, 0, 0, 0, 0, 0]
    assert_same(job(mixture, 2, batch_size=8, shuffle=True), batches)


def test_chats_can_join_a_run_on_plain_text():
    alone = js.Loader(text(), batch_size=2, shuffle=True, epochs=None)
    mixed = js.Loader(
        js.Mixture({"chats": chats(), "text": text()}, {"chats": 1, "text": 1}), batch_size=4, shuffle=True
    )
    (batch,) = take(mixed, 1, state_after(alone, 1))
    assert sorted(row.tolist() for row in batch["tokens"] if row[0] >= 100) == sorted(alone.read(1)["ids"].tolist())


def test_examples_with_another_mask_get_none():
    with pytest.raises(js.Error, match="need the same fields"):
        js.Loader(js.Mixture({"a": chats(), "b": chats("completion_mask")}), batch_size=2)
    with pytest.raises(js.Error, match="need the same fields"):
        js.Loader(js.Mixture({"a": chats("is_image"), "b": text()}), batch_size=2)


def test_shares_are_told_in_real_tokens():
    mixture = js.Mixture({"chats": chats(), "text": text()}, source_field="source")
    counted = {"chats": 0, "text": 0}
    with iter(js.Loader(mixture, batch_size=11, shuffle=True, epochs=2)) as batches:
        for batch in batches:
            for name, segments in zip(batch["source"], batch["segment_ids"], strict=True):
                counted[name] += np.count_nonzero(segments)
            assert batches.stats().source_tokens == counted
    assert counted == {"chats": 60, "text": 70}
