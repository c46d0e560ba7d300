"""Documents that are longer than a row."""

import numpy as np

from jaxshard._errors import Error
from jaxshard._fetch.view import View
from jaxshard._integers import ranges
from jaxshard._views.packed.tokens import Tokens

# For each way, the reason under which `Packed.skipped` counts what it leaves out.
OVERFLOWS = {
    "split": None,
    "drop": "documents longer than a row",
    "truncate": "ends of documents longer than a row",
    "error": None,
}


def fitted(lengths: np.ndarray, length: int, overflow: str, source: View, start: int) -> np.ndarray:
    """How many tokens stay of each of the source's documents from `start` on."""
    if overflow == "error" and (lengths > length).any():
        row = int(np.argmax(lengths > length))
        raise Error(
            f"The document in {source.locate(start + row)} has {lengths[row]:,} tokens, with any end token, but a "
            f"row holds {length:,}. Raise length, or pass overflow='drop' or 'truncate'."
        )
    if overflow == "drop":
        return np.where(lengths > length, 0, lengths)
    return np.minimum(lengths, length) if overflow == "truncate" else lengths


def shortened(tokens: Tokens, lengths: np.ndarray) -> Tokens:
    """So many tokens from the start of each document."""
    if np.array_equal(lengths, tokens.lengths):
        return tokens
    staying = ranges(np.cumsum(tokens.lengths) - tokens.lengths, lengths)
    return Tokens({field: values[staying] for field, values in tokens.values.items()}, lengths)
