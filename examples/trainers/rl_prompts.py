"""Prompts for reinforcement learning, padded on the left so that every row's answer starts in the same column."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxshard as js


def prompt_loader(
    source: Any, tokenize: Callable[[str], Sequence[int]], *, length: int, pad_token: int, version: str, **options: Any
) -> js.Loader:
    """Loads records of "prompt" and "answer". Change `version` with the tokenizer; `options` are those of `js.Loader`.

    A prompt that does not fit is left out, since a cut one is another question. "answer" stays on the host, for the
    reward. Every batch is full, so that each rollout counts.
    """
    fitting = source.filter(
        lambda record: 0 < len(tokenize(record["prompt"])) <= length, version=f"{version}, {length}", fields=["prompt"]
    )

    def tokenized(record: dict[str, Any]) -> dict[str, Any]:
        return {"tokens": np.asarray(tokenize(record["prompt"]), np.int32), "answer": record["answer"]}

    transforms = [tokenized, js.Pad("tokens", length, value=pad_token, side="left")]
    return js.Loader(fitting, transforms=transforms, ragged=["answer"], remainder="drop", **options)


def rollout_inputs(batch: dict[str, Any], generations: int) -> dict[str, jax.Array]:
    """Each prompt `generations` times in a row, as GRPO needs. Row `i` is prompt `i // generations`."""
    tokens, mask = (jnp.repeat(batch[field], generations, axis=0) for field in ("tokens", "tokens_mask"))
    return {"tokens": tokens, "mask": mask, "positions": jnp.maximum(mask.cumsum(1) - 1, 0)}
