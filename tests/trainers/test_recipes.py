"""What can be checked of the recipes in examples/trainers without the trainers."""

import importlib
import types
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

import jaxshard as js
from support import assert_same, host, state_after, take

EXAMPLES = Path(__file__).parents[2] / "examples"
END = 1
# Every token is unique, so it tells its document and its place.
DOCUMENTS = [list(range(10 * n, 10 * n + size)) for n, size in enumerate([3, 2, 5, 1, 4, 2, 6], 1)]


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.syspath_prepend(EXAMPLES / "trainers")
    return importlib.import_module


def packed(chats):
    """Returns rows, and the pairs of a token and the next that a loss should count. A chat's answer starts third."""
    records = [{"tokens": tokens, "loss_mask": [n >= 2 for n in range(len(tokens))]} for tokens in DOCUMENTS]
    aligned = ["loss_mask"] if chats else []
    rows = js.Packed(records, "tokens", length=8, mode="best_fit", aligned=aligned, end_token=END)
    assert len(rows) % 3  # So the last batch has filler.
    learned = [tokens[1:] if len(tokens) > 2 else [] for tokens in DOCUMENTS] if chats else DOCUMENTS
    return rows, sorted(pair for tokens in learned for pair in zip(tokens, [*tokens[1:], END], strict=False))


@pytest.mark.parametrize("chats", [False, True])
def test_tunix_counts_each_target_once_and_attends_within_documents(example, chats):
    rows, expected = packed(chats)
    pairs = []
    for batch in js.Loader(rows, batch_size=3):
        inputs = jax.device_get(jax.jit(example("for_tunix").model_inputs)(batch))
        tokens, counted = inputs["input_tokens"], inputs["input_mask"][:, 1:]
        pairs += zip(tokens[:, :-1][counted].tolist(), tokens[:, 1:][counted].tolist(), strict=True)
        assert inputs["attention_mask"].any(2).all()
        for row, column in np.argwhere((tokens > END) & batch["__mask__"][:, None]):
            token = tokens[row, column]
            assert tokens[row, inputs["attention_mask"][row, column]].tolist() == [*range(token // 10 * 10, token + 1)]
    assert sorted(pairs) == expected


@pytest.mark.parametrize("chats", [False, True])
def test_maxtext_counts_each_target_once(example, chats):
    rows, expected = packed(chats)
    pairs = []
    for batch in js.Loader(rows, batch_size=3):
        fields = example("for_maxtext").maxtext_fields("tokens", batch)
        assert {(value.dtype.name, value.shape) for value in fields.values()} == {("int32", (3, 8))}
        counted = fields["targets_segmentation"] != 0
        pairs += zip(fields["inputs"][counted].tolist(), fields["targets"][counted].tolist(), strict=True)
        assert (fields["targets_segmentation"] == fields["inputs_segmentation"])[counted].all()
    assert sorted(pairs) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dataset_type": "hf"}, "dataset_type=grain"),
        ({"enable_emergency_checkpoint": True}, "enable_emergency_checkpoint"),
        ({"global_batch_size_to_load": 16}, "drop rows"),
    ],
)
def test_maxtext_settings_that_would_spoil_a_resume_are_refused(example, change, message):
    flags = ["enable_emergency_checkpoint", "enable_multi_tier_checkpointing", "enable_rampup_batch_size"]
    good = {"dataset_type": "grain", "global_batch_size_to_load": 8, "global_batch_size_to_train_on": 8}
    good |= dict.fromkeys(flags, False)
    example("for_maxtext").check(types.SimpleNamespace(**good))
    with pytest.raises(ValueError, match=message):
        example("for_maxtext").check(types.SimpleNamespace(**good | change))


SUMS = [{"prompt": f"{n}+{n * n}=", "answer": str(n + n * n)} for n in range(40)]


@pytest.fixture
def prompts(example):
    def make(**options):
        tokenize = lambda text: list(text.encode())  # noqa: E731
        options |= {"length": 7, "pad_token": 0, "version": "bytes", "batch_size": 6, "shuffle": True}
        return example("rl_prompts").prompt_loader(js.open(SUMS), tokenize, **options)

    return make


def test_prompts_end_in_the_last_column_beside_their_answers(prompts):
    fitting = {record["prompt"]: record["answer"] for record in SUMS if len(record["prompt"]) <= 7}
    seen = {}
    for batch in prompts():
        assert batch["tokens_mask"][:, -1].all() and not batch["tokens"][~batch["tokens_mask"]].any()
        texts = [bytes(row.tolist()).lstrip(b"\0").decode() for row in batch["tokens"]]
        seen |= zip(texts, batch["answer"], strict=True)
    assert len(fitting) == 32 and len(seen) == 30 and seen.items() <= fitting.items()


def test_prompts_go_on_with_another_number_of_hosts(prompts):
    whole = take(prompts(epochs=2))
    state = state_after(prompts(epochs=2, sharding=host(1, 2)), 3)
    runs = [take(prompts(epochs=2, sharding=host(index, 3)), state=state) for index in range(3)]
    joined = [
        {name: np.concatenate([part[name] for part in parts]) for name in parts[0]} for parts in zip(*runs, strict=True)
    ]
    assert len(joined) == 7
    assert_same(joined, whole[3:])


@pytest.mark.slow
def test_a_padded_prompt_has_the_next_token_of_a_bare_one(example, prompts):
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()[:2]), ("data",)), jax.P("data"))
    batch = prompts(sharding=sharding).read(0)
    inputs = example("rl_prompts").rollout_inputs(batch, generations=2)
    model = example("transformer").Transformer(128, 7, nnx.Rngs(0))
    last_logits = nnx.jit(lambda model, *arrays: model(*arrays)[:, -1])
    padded = np.asarray(last_logits(model, inputs["tokens"], inputs["mask"], inputs["positions"]))
    assert not batch["tokens_mask"].all()
    for index, answer in enumerate(batch["answer"]):
        (prompt,) = (record["prompt"] for record in SUMS if record["answer"] == answer)
        tokens = np.array([list(prompt.encode())])
        bare = last_logits(model, tokens, np.ones_like(tokens), np.arange(tokens.size)[None])
        np.testing.assert_allclose(padded[2 * index : 2 * index + 2], np.repeat(bare, 2, 0), atol=1e-4)
