"""A digest of a user's `js.Format`: its code and its settings. Indexes and manifests store it."""

import contextlib
import inspect
import re
import sys
from typing import Any

import numpy as np

from jaxshard._digest import digest
from jaxshard._errors import Error
from jaxshard._formats.format import Format

_INTERNAL = re.compile(r"__\w+__$|_abc_impl$")


def signature_of(format: Format) -> str:
    """Tells a format from another, and from an edited one, for the names of its indexes."""
    kinds = [kind for kind in type(format).__mro__ if kind not in Format.__mro__]
    of_class = {name: _member(format, name) for kind in kinds for name in vars(kind) if not _INTERNAL.match(name)}
    with np.printoptions(threshold=sys.maxsize):
        settings = repr(getattr(format, "__dict__", "")) if type(format).__repr__ is object.__repr__ else repr(format)
        members = {name: _text_of(value) for name, value in of_class.items()}
    if " at 0x" in settings:
        raise Error(f"{type(format).__name__} holds an object with no stable repr. Give it a __repr__ of its settings.")
    return digest(type(format).__qualname__, format.version, settings, members)


def _member(format: Format, name: str) -> Any:
    """A class attribute or a slot. A property is not run, since it may load something."""
    member = inspect.getattr_static(format, name)
    return getattr(format, name, None) if inspect.ismemberdescriptor(member) else member


def _text_of(member: Any) -> str:
    if inspect.isroutine(member):
        with contextlib.suppress(OSError, TypeError):
            return inspect.getsource(member)
    text = repr(sorted(map(repr, member)) if isinstance(member, set | frozenset) else member)
    return "" if " at 0x" in text else text
