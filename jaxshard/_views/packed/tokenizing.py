"""Calling a user's `tokenize`, and making sense of what it gives."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

TOKENS = "tokens"  # The key, in a dict that `tokenize` gives, and so the field in the rows.
Tokenize = Callable[[Any], Any]


def is_from_tokenizers(value: Any) -> bool:
    """Whether this is an object of Hugging Face's `tokenizers`, which is never imported here."""
    return type(value).__module__ == "tokenizers"


def ids_of(value: Any) -> Any:
    """The tokens of a Hugging Face `Encoding`, and any other value as it is."""
    if hasattr(type(value), "ids_dlpack"):  # From tokenizers 1.0 on, a list would cost more than tokenizing.
        return np.from_dlpack(value.ids_dlpack)
    return getattr(value, "ids", value)


def are_tokens(value: Any) -> bool:
    """Whether this is a flat list of integers, or an empty one."""
    if isinstance(value, str | Mapping):
        return False
    try:
        array = np.asarray(value)
    except ValueError:
        return False
    return array.ndim == 1 and (not array.size or array.dtype.kind in "iu")


def describe(value: Any) -> str:
    """What `tokenize` gave, for a message."""
    if isinstance(value, Mapping):
        return f"a {type(value).__name__} with the keys {list(value)}"
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)}"
    return "None" if value is None else f"the {type(value).__name__} {value!r:.60}"


def remedy(value: Any) -> str:
    """What to do about a value that `tokenize` should not have given."""
    if isinstance(value, Mapping) and "assistant_masks" in value:
        return "Where that is `out`, return {'tokens': out['input_ids'], 'loss_mask': out['assistant_masks']}."
    if isinstance(value, Mapping) and "input_ids" in value:
        return "Return only its 'input_ids', as in tokenize=lambda text: tokenizer(text)['input_ids']."
    if isinstance(value, str):
        return "Tokenize that text too: a chat template takes tokenize=True."
    if len(getattr(value, "shape", ())) > 1:
        return "Give one flat list: leave out return_tensors=."
    return f"It must give a list of integers, or a dict of {TOKENS!r} and lists of numbers that are as long."
