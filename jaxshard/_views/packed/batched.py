"""A short cut for a Hugging Face tokenizer's `encode`. Its batch call gives the same tokens, and lets threads run."""

from typing import Any

import numpy as np

from jaxshard._columns import allocate
from jaxshard._views.packed.tokenizing import Tokenize, ids_of, is_from_tokenizers

_SLAB = 128  # Documents at a time, so that their encodings stay in the processor's cache.


def encode(tokenize: Tokenize, texts: np.ndarray, end_token: int | None) -> tuple[np.ndarray, np.ndarray] | None:
    """The texts' tokens end to end as int32, and each one's count. None where each must be tokenized on its own."""
    tokenizer = getattr(tokenize, "__self__", None)
    if not is_from_tokenizers(tokenizer) or tokenize.__name__ != "encode" or set(map(type, texts)) != {str}:
        return None
    ending = np.array([] if end_token is None else [end_token], np.int32)
    slabs = []
    lengths: list[int] = []
    for start in range(0, len(texts), _SLAB):
        try:
            encodings = _encodings(tokenizer, texts[start : start + _SLAB].tolist())
        except Exception:  # Single calls will find the record that is to blame.
            return None
        pieces = [ending] * (2 * len(encodings))
        pieces[::2] = map(ids_of, encodings)
        slabs.append(np.concatenate(pieces, dtype=np.int32, casting="unsafe"))
        if slabs[-1].min(initial=0) < 0:  # The tokenizer's ids are uint32.
            return None
        lengths += map(len, encodings)
    tokens = np.concatenate(slabs, out=allocate((sum(map(len, slabs)),), np.dtype(np.int32)))
    return tokens, np.array(lengths) + len(ending)


def _encodings(tokenizer: Any, texts: list[str]) -> list[Any]:
    encodings = getattr(tokenizer, "encode_batch_fast", tokenizer.encode_batch)(texts)  # The former skips offsets.
    may_be_padded_to_longest = len(set(map(len, encodings))) == 1
    return list(map(tokenizer.encode, texts) if may_be_padded_to_longest else encodings)
