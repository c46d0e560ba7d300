"""Checks of the arguments that many public calls share, and sizes as people write them."""

import numbers
import re
from collections.abc import Iterable, Iterator, KeysView, ValuesView
from decimal import Decimal
from typing import Any

import numpy as np

from jaxshard._common.errors import Error, unknown

_SIZE = re.compile(r"(\d[\d_]*(?:\.\d+)?(?:e\+?\d{1,2})?)\s*(?:([kmgtp])(i?))?b?", re.IGNORECASE)


def whole(name: str, value: Any, least: int = 1, most: int = 2**63 - 1) -> int:
    """Returns `value` as a Python int, if it is an integer in range."""
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if is_integer and least <= int(value) <= most:
        return int(value)
    too_large = is_integer and int(value) > most
    bounds = f"from {least} to {most:,}" if too_large or most < 2**63 - 1 else f"of at least {least}"
    raise Error(f"{name} must be a whole number {bounds}, not {value!r}.")


def share(name: str, value: Any) -> float:
    """Returns `value` as a Python float, if it is a number from 0 to 1."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise Error(f"{name} must be a share from 0 to 1, not {value!r}.")
    return float(value)


def flag(name: str, value: Any) -> bool:
    """Returns a user's True or False. Nothing else passes for one."""
    if not isinstance(value, bool | np.bool_):
        raise Error(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def seed(value: Any) -> int:
    return whole("seed", value, 0, 2**64 - 1)


def listed(value: Any) -> Any:
    """Returns a list in place of a generator, a dict's view or another iterable with no length. Anything else stays.

    Call it first on an argument that stands for a list, since the caller's iterable may give its items only once.
    """
    has_no_length = isinstance(value, Iterable) and not hasattr(value, "__len__")
    if has_no_length or isinstance(value, Iterator | KeysView | ValuesView):
        return list(value)
    return value


def integers(name: str, values: Any) -> np.ndarray:
    """Returns `values` as an int64 array, if they are integers."""
    array = np.asarray(listed(values))
    if array.size and array.dtype.kind not in "iu":
        raise Error(f"{name} must be integers, not {array.dtype} values.")
    return array.astype(np.int64, copy=False)


def choice(name: str, value: Any, options: Iterable[str]) -> str:
    options = tuple(options)
    if value not in options:
        raise Error(unknown(f"value for {name}:", value, options))
    return str(value)


def names(name: str, value: str | Iterable[str]) -> tuple[str, ...]:
    """Returns one field name or several, without repeats. A set is sorted, since its order differs between hosts."""
    if isinstance(value, str):
        return (value,)
    items = list(value) if isinstance(value, Iterable) else None
    if items is None or not all(isinstance(item, str) for item in items):
        raise Error(f"{name} must be a list of field names, not {items or value!r}.")
    return tuple(sorted(items) if isinstance(value, set | frozenset) else dict.fromkeys(items))


def size(name: str, value: Any) -> int:
    """Returns a number of bytes from 2_000_000, 2e9, "2GB" (powers of 1,000) or "2 GiB" (powers of 1,024)."""
    if isinstance(value, str):
        match = _SIZE.fullmatch(value.strip())
        if not match:
            raise Error(f"{name} must be a size such as '2GB', '512 MiB' or 1000000, not {value!r}.")
        digits, prefix, binary = match.groups()
        power = " kmgtp".index((prefix or " ").lower())
        value = int(Decimal(digits) * (1024 if binary else 1000) ** power)
    elif isinstance(value, float) and np.isfinite(value):
        value = int(value)
    return whole(name, value)


def show_size(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:,.0f} bytes" if unit == "bytes" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:,.1f} TiB"


def fields(given: Iterable[str] | None) -> tuple[str, ...] | None:
    """Returns a source's `fields=`. None is all of them."""
    return None if given is None else names("fields", given)
