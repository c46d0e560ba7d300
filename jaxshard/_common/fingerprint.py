"""Fingerprints of users' sources, formats and tokenizers, which tell whether what was made with it still serves.

States, manifests and the names of indexes store these values, so they must never change.
"""

import contextlib
import functools
import gc
import inspect
import pickle
import re
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxshard._common.digest import digest
from jaxshard._common.errors import Error

_TOKENIZER_DEPTH = 4
_MOST_LOADED = 4  # A function's cache with more entries holds words, not vocabularies.
_INTERNAL = re.compile(r"__\w+__$|_abc_impl$")


def vocabularies(tokenize: Any, *, caches: bool) -> list[Any]:
    """Returns each Hugging Face tokenizer that a function can reach, as bytes; with `caches`, also text it loaded."""
    return list(_vocabularies(tokenize, caches, _TOKENIZER_DEPTH))


def of_source(source: Any) -> list[str | bytes | int]:
    """Returns the fingerprint that a user's source states, in a list that is empty if it states none."""
    value = getattr(source, "fingerprint", None)
    if callable(value):
        try:
            inspect.signature(value).bind()
        except (TypeError, ValueError):  # It needs arguments, so it is about something else, such as molecules.
            return []
        value = value()
    return [value] if isinstance(value, str | bytes | int) else []


def of_format(format: Any, base: type) -> str:
    """Digests the settings of a user's format, and the source of all that its class adds to `base`, `js.Format`."""
    kinds = [kind for kind in type(format).__mro__ if kind not in base.__mro__]
    of_class = {name: _member(format, name) for kind in kinds for name in vars(kind) if not _INTERNAL.match(name)}
    with np.printoptions(threshold=sys.maxsize):
        settings = repr(getattr(format, "__dict__", "")) if type(format).__repr__ is object.__repr__ else repr(format)
        members = {name: _text_of(value) for name, value in of_class.items()}
    if " at 0x" in settings:
        raise Error(f"{type(format).__name__} holds an object with no stable repr. Give it a __repr__ of its settings.")
    return digest(type(format).__qualname__, format.version, settings, members)


def is_from_tokenizers(value: Any) -> bool:
    """Tells whether this is an object of Hugging Face's `tokenizers`, which is never imported here."""
    return type(value).__module__ == "tokenizers"


def _vocabularies(value: Any, caches: bool, depth: int) -> Iterator[Any]:
    value = getattr(value, "backend_tokenizer", value)
    if is_from_tokenizers(value):
        yield pickle.dumps(value, 5)  # It holds the whole tokenizer.json. It is only digested.
    elif depth:
        loaded = loaded_by(value) if caches else []
        yield from (each for each in loaded if isinstance(each, str | bytes))
        for other in [*_near(value), *loaded]:
            yield from _vocabularies(other, caches, depth - 1)


def _near(value: Any) -> list[Any]:
    """Returns the objects that a function or an object refers to."""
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


def loaded_by(value: Any) -> list[Any]:
    """Returns what a function under `functools.cache` holds. Only the garbage collector will tell."""
    if type(value) is not type(functools.cache(len)) or value.cache_info().currsize > _MOST_LOADED:
        return []
    held = [each for each in gc.get_referents(value) if each is not vars(value)]
    return [item for each in held for item in (each.values() if isinstance(each, dict) else [each])]


def _member(format: Any, name: str) -> Any:
    """Returns a class attribute or a slot. A property is not run, since it may load something."""
    member = inspect.getattr_static(format, name)
    return getattr(format, name, None) if inspect.ismemberdescriptor(member) else member


def _text_of(member: Any) -> str:
    if inspect.isroutine(member):
        with contextlib.suppress(OSError, TypeError):
            return inspect.getsource(member)
    text = repr(sorted(map(repr, member)) if isinstance(member, set | frozenset) else member)
    return "" if " at 0x" in text else text
