"""Telling tokenizers apart before the counting pass: by their vocabularies, and by what they do to some text."""

import contextlib
import functools
import gc
import inspect
import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxshard._columns import Columns, fresh, objects
from jaxshard._digest import digest
from jaxshard._views.functions import Function
from jaxshard._views.packed.documents import Documents
from jaxshard._views.packed.tokenizing import are_tokens, is_from_tokenizers
from jaxshard._views.packed.tokens import tokens_of

_TRIAL_TEXT = "The 12 Quick brown foxes' café,\n\tdef f(x):  return x**2  # 数据 😀 Данные"
_LONG_TRIAL = 2000  # Times that text, which shows truncation at up to some 50,000 tokens.
_DEPTH = 4
_MOST_LOADED = 4  # A function's cache with more entries holds words, not vocabularies.


def for_name(documents: Documents, first: Columns) -> str:
    """The digest that names kept counts, so it must never change. `first` holds the first documents."""
    if documents.tokenize is None or not first:
        return ""
    parts = list(_vocabularies(documents.tokenize, _DEPTH, caches=False))
    parts += [array.tolist() for array in _trial(documents, first, _TRIAL_TEXT)]
    copies = {field: objects(map(fresh, column)) for field, column in first.items()}
    values = tokens_of(documents, 0, copies).values
    others = [(key, values[key].dtype.name, values[key].tolist()) for key in documents.keys]
    return digest(*parts, values[documents.token_field].astype("<i4").tobytes(), *others)


def for_check(documents: Documents, first: Columns) -> str:
    """A finer digest, which kept counts must match.

    It looks at a tokenizer that has run, and so has loaded what it loads lazily.
    """
    if documents.tokenize is None or not first:
        return ""
    parts = [array.astype("<i8").tobytes() for array in _trial(documents, first, _TRIAL_TEXT * _LONG_TRIAL)]
    return digest(*parts, *_vocabularies(documents.tokenize, _DEPTH, caches=True))


def of_code(documents: Documents) -> str:
    """A digest of the code and constants of `tokenize` and of the functions near it, and of any chat template."""
    return digest(*_code(documents.tokenize, _DEPTH))


def _trial(documents: Documents, first: Columns, text: str) -> list[np.ndarray]:
    """What the tokenizer makes of this text, if it takes text."""
    value = first[documents.field][0]
    if isinstance(value, str | bytes) or are_tokens(value):
        with contextlib.suppress(Exception):
            return list(documents.arrays(0, text).values())
    return []


def _code(value: Any, depth: int) -> Iterator[Any]:
    if hasattr(value, "backend_tokenizer"):
        yield getattr(value, "chat_template", None)
    elif depth:
        if callable(value) and not hasattr(getattr(value, "__self__", None), "backend_tokenizer"):
            yield Function("tokenize", value).code_digest()
        for other in _near(value):
            yield from _code(other, depth - 1)


def _vocabularies(value: Any, depth: int, *, caches: bool) -> Iterator[Any]:
    """The Hugging Face tokenizers that a function can reach, as bytes; and text that it loads through a cache."""
    value = getattr(value, "backend_tokenizer", value)
    if is_from_tokenizers(value):
        yield pickle.dumps(value, 5)  # It holds the whole tokenizer.json. It is only digested.
    elif depth:
        loaded = _loaded(value) if caches else []
        yield from (each for each in loaded if isinstance(each, str | bytes))
        for other in [*_near(value), *loaded]:
            yield from _vocabularies(other, depth - 1, caches=caches)


def _near(value: Any) -> list[Any]:
    """The objects that a function or an object refers to."""
    near: list[Any] = [value.__self__] if hasattr(value, "__self__") else []
    if inspect.isfunction(value):
        names = inspect.getclosurevars(value)
        near += [*names.nonlocals.values(), *(names.globals[name] for name in sorted(names.globals))]
        near += value.__defaults__ or ()
    elif isinstance(value, functools.partial):
        near += [value.func, *value.args, *value.keywords.values()]
    elif not inspect.ismodule(value) and not inspect.isclass(value):
        near += getattr(value, "__dict__", {}).values()
    return near


def _loaded(value: Any) -> list[Any]:
    """What a function under `functools.cache` holds. Only the garbage collector will tell."""
    if type(value) is not type(functools.cache(len)) or value.cache_info().currsize > _MOST_LOADED:
        return []
    held = [each for each in gc.get_referents(value) if each is not vars(value)]
    return [item for each in held for item in (each.values() if isinstance(each, dict) else [each])]
