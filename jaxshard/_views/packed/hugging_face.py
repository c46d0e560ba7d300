"""Minds a Hugging Face tokenizer's settings: the truncation and padding that it saves, and what it does not save."""

import json
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any

from jaxshard._common.errors import Error
from jaxshard._common.fingerprint import is_from_tokenizers

_LIMITS = ("truncation", "padding")
_END = re.compile(r"end|eo[st]|</s>", re.IGNORECASE)
_ENDS_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")


def is_encode(tokenize: Any) -> bool:
    """Tells whether this is the `encode` method of a tokenizer from `tokenizers`."""
    return is_from_tokenizers(getattr(tokenize, "__self__", None)) and tokenize.__name__ == "encode"


def has_limits(tokenize: Any) -> bool:
    """Tells whether this is the `encode` of a tokenizer that truncates or pads."""
    return is_encode(tokenize) and bool(_limits(tokenize.__self__))


def without_limits(encode: Any) -> Callable[[Any], Any]:
    """Returns the `encode` of a copy of the tokenizer that neither truncates nor pads."""
    given = encode.__self__
    copy = sys.modules["tokenizers"].Tokenizer.from_str(_json(given))
    turn_off_limits(copy)
    if hasattr(copy, "compile"):
        copy = copy.compile()
    else:
        copy.encode_special_tokens = given.encode_special_tokens  # The JSON lacks it.
    return copy.encode  # type: ignore[no-any-return]


def turn_off_limits(tokenizer: Any) -> None:
    """Changes a tokenizer that is not yet compiled."""
    if hasattr(tokenizer, "compile"):  # From tokenizers 1.0 on.
        tokenizer.truncation = tokenizer.padding = None
    else:
        tokenizer.no_truncation()
        tokenizer.no_padding()


def refuse_limits(tokenizers: Iterable[Any]) -> None:
    """Raises if any of the tokenizers inside a user's function truncates or pads."""
    for tokenizer in tokenizers:
        if limits := _limits(tokenizer):
            is_old = hasattr(tokenizer, "no_padding")
            remedy = "call no_truncation() and no_padding()" if is_old else "set both to None before compile()"
            raise Error(
                f"tokenize uses a tokenizer that has {' and '.join(limits)} turned on, so text would be lost, or "
                f"padding packed as text. Pass its encode itself, or turn off truncation and padding: {remedy}."
            )


class PlainSpecials:
    """The tokenizers that take a special token's name in a text for text, which their pickles forget.

    A pickle holds each object once. So when this is pickled beside a function, it mends the function's own copies.
    """

    def __init__(self, tokenizers: Iterable[Any] = ()) -> None:
        self.tokenizers = [each for each in tokenizers if getattr(each, "encode_special_tokens", False)]

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.tokenizers = state["tokenizers"]
        for tokenizer in self.tokenizers:
            tokenizer.encode_special_tokens = True


def default_end_token(tokenize: Any) -> int | None:
    """Returns the one special token that ends a text, if this is the `encode` of a tokenizer that does not add it."""
    if not is_encode(tokenize):
        return None
    added = _added_tokens(tokenize.__self__)
    ends = [token["id"] for token in added if token.get("special") and token["content"] in _ENDS_OF_TEXT]
    return int(ends[0]) if len(ends) == 1 and list(tokenize("a").ids)[-1:] != ends else None


def end_tokens(tokenizers: Iterable[Any]) -> str:
    """Returns, for a message, those of the tokenizers' special tokens whose names suggest an end."""
    added = [token for each in tokenizers for token in _added_tokens(each)]
    found = [f"{token['id']} for {token['content']}" for token in added if _END.search(token["content"])]
    return f" Its tokenizer has {', '.join(found[:5])}." if found else ""


def library_version() -> str:
    return str(sys.modules["tokenizers"].__version__)


def _added_tokens(tokenizer: Any) -> list[dict[str, Any]]:
    return json.loads(_json(tokenizer)).get("added_tokens") or []


def _limits(tokenizer: Any) -> list[str]:
    if hasattr(tokenizer, "truncation"):
        return [name for name in _LIMITS if getattr(tokenizer, name)]
    settings = json.loads(_json(tokenizer))
    return [name for name in _LIMITS if settings.get(name)]


def _json(tokenizer: Any) -> str:
    """Returns a tokenizer's tokenizer.json. A compiled one gives it only for pickling."""
    return str(tokenizer.to_str() if hasattr(tokenizer, "to_str") else tokenizer.__reduce__()[1][0].decode())
