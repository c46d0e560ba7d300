"""Finds the compiled kernel, and decides whether it is used. A routine runs without the GIL, unless it says otherwise.

Each of the other modules here calls the routines of the C file that has its name.
"""

import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any

from jaxshard._common.errors import Error
from jaxshard._native import build

SWITCH = "JAXSHARD_KERNEL"  # 0 turns the kernel off, and 1 insists on it.
_REMEDY = f"It needs {build.NEEDS}. With those, install jaxshard again or, in a clone, run `make kernel`."


@functools.cache
def _loaded() -> ctypes.CDLL | str:
    """Returns the library, or the reason why there is none."""
    path = build.FOLDER / build.library_name()
    try:
        return ctypes.CDLL(str(path)) if path.exists() else "it has not been built"
    except OSError as error:
        return str(error)


def load() -> ctypes.CDLL:
    """Returns the library, or raises OSError with the reason."""
    if isinstance(loaded := _loaded(), str):
        raise OSError(loaded)
    return loaded


@functools.cache
def _found(name: str, prototype: Any) -> Any:
    # The library's own attribute would be shared: one thread could call it before another had set its types.
    return prototype((name, load()))


def routine(name: str, result: Any, *arguments: Any, holds_gil: bool = False) -> Callable[..., Any]:
    """Declares a routine by its C types. The library is loaded at the first call."""
    prototype = (ctypes.PYFUNCTYPE if holds_gil else ctypes.CFUNCTYPE)(result, *arguments)
    return lambda *values: _found(name, prototype)(*values)


def why_not(check: Callable[[], object] = load) -> str | None:
    """Says why the kernel is not in use, and how to get it. None if it is. `check` tries the part that is meant."""
    switch = os.environ.get(SWITCH, "")
    if switch not in ("", "0", "1"):
        raise Error(f"{SWITCH} must be 0, to do without the compiled kernel, or 1, to insist on it; not {switch!r}.")
    if switch == "0":
        return f"{SWITCH}=0 turns the kernel off. Unset it to use the kernel."
    try:
        check()
    except OSError as error:
        reason = f"The kernel cannot be loaded: {error}. {_REMEDY}"
        if switch == "1":
            raise Error(f"{SWITCH}=1 insists on the compiled kernel. {reason}") from None
        return reason
    return None
