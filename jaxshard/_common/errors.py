"""Errors and warnings. Users catch `Error`; the subclasses exist for Python's protocols and for the loader."""

import contextlib
import difflib
import importlib
import inspect
import logging
import warnings
from collections.abc import Iterable, Iterator
from types import ModuleType

from jaxshard._common.text import printable


def _escape(record: logging.LogRecord) -> bool:
    """Makes a message printable. Names of files and fields come from the data, and may hold escape codes."""
    message = record.getMessage()
    if not message.isprintable():
        record.msg = printable(message)
        record.args = ()
    return True


log = logging.getLogger("jaxshard")
log.addFilter(_escape)


class Error(Exception):
    """The base of every error that jaxshard raises on purpose. Its message says what, where and what to do.

    Args:
        *args: The message, as for any exception.

    Example:
        >>> try:
        ...     js.shuffle.Stratified(100)
        ... except js.Error as error:
        ...     print(error)
        Stratified's lanes must be a power of two, not 100. Try 64 or 128.
    """

    def __str__(self) -> str:
        return "\n".join(map(printable, super().__str__().split("\n")))


class OutOfRange(Error, IndexError):
    """A record id, position or step that does not exist."""


class UnknownChoice(Error):
    """A state or a manifest pins a default to a value that this release does not know."""


class Endless(Error, TypeError):
    """`len` of something that never ends. `list` and progress bars expect a TypeError."""


class StorageError(Error):
    """Bytes could not be read. Never masked, since it can strike one replica alone."""


class MissingExtra(Error):
    """An optional dependency is not installed. Never masked."""


class Advice(UserWarning):
    """The run is correct, but shuffles worse or reads more than its owner probably expects."""


def is_io(error: BaseException | None) -> bool:
    """Returns whether an error lies with this machine rather than with the record."""
    while error is not None:
        if isinstance(error, StorageError | MissingExtra | MemoryError | ImportError | ConnectionError | TimeoutError):
            return True
        if isinstance(error, OSError) and (error.errno or isinstance(error, FileNotFoundError | PermissionError)):
            return True
        error = error.__cause__
    return False


def advise(message: str) -> None:
    """Warns, pointing at the user's line."""
    level = 1
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("jaxshard."):
        level += 1
        frame = frame.f_back
    warnings.warn(printable(message), Advice, stacklevel=level)


def unknown(kind: str, name: object, known: Iterable[object]) -> str:
    """Returns the message for a misspelt name, with the nearest right one."""
    names = [str(k) for k in known]
    by_lower = {n.lower(): n for n in names}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower, n=1, cutoff=0.5)
    hint = f" Did you mean {by_lower[nearest[0]]!r}?" if nearest else ""
    listed = ", ".join(map(repr, names[:20]))
    if len(names) > 20:
        listed += f" and {len(names) - 20:,} more"
    return f"Unknown {kind} {name!r}.{hint} The choices are: {listed or 'none'}."


def missing_extra(extra: str, purpose: str) -> Error:
    return MissingExtra(
        f"{purpose} needs jaxshard's {extra!r} extra. Run: pip install 'jaxshard[{extra}]' "
        f"(or, in a clone: pip install '.[{extra}]')."
    )


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports a module that an extra brings."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise missing_extra(extra, purpose) from error


@contextlib.contextmanager
def blame(what: str, kind: type[Error] = Error) -> Iterator[None]:
    """Puts the place on the errors of a format, or of the library behind it."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        reason = f"{type(error).__name__}: {str(error).strip().rstrip('.')}"
        remedy = (
            "Write it again without that" if isinstance(error, NotImplementedError) else "Fetch it or write it again"
        )
        raise kind(f"{what} cannot be read: {reason}. {remedy}.") from error
