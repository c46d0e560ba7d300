"""Keeps a forked child from waiting on the locks of the parent's other threads, which do not exist there.

A fork also waits for a pool's ending threads, since JAX takes its locks in them after `join` has returned.
"""

import functools
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_renewals: "weakref.WeakKeyDictionary[Any, Callable[[Any], None]]" = weakref.WeakKeyDictionary()
_MOST_WAIT = 10.0  # Seconds.
_MOST_ENDING = 256
_ending: set[int] = set()  # The system's ids of threads that have done their work, and may not be gone yet.
_forking = threading.RLock()


def renew_in_child(owner: T, renew: Callable[[T], None]) -> None:
    """Has each forked child call `renew(owner)` before it goes on, for as long as `owner` lives."""
    _renewals[owner] = renew


def freed_in_child(lock: T) -> T:
    """Returns the lock, which is free in each forked child. What it guards must be usable at any moment."""
    renew_in_child(lock, type(lock)._at_fork_reinit)  # type: ignore[attr-defined]  # noqa: SLF001  # As `logging` does.
    return lock


def _forget_ended() -> None:
    _ending.difference_update([each for each in list(_ending) if not os.path.exists(f"/proc/self/task/{each}")])


def end_thread() -> None:
    """Has forks wait until the calling thread is gone, where the system shows that, as Linux does.

    The destructors of its thread-local C++ values run without the GIL, even after `join` has returned, and JAX's take
    locks that every garbage collection needs.
    """
    with _forking:
        if len(_ending) >= _MOST_ENDING:
            _forget_ended()
        _ending.add(threading.get_native_id())


def _wait_for_ending_threads() -> None:
    _forking.acquire()  # Until the fork is made, no other thread starts to end.
    deadline = time.monotonic() + _MOST_WAIT
    _forget_ended()
    while _ending - {threading.get_native_id()} and time.monotonic() < deadline:
        time.sleep(0.001)
        _forget_ended()


def _free_cached_properties() -> None:
    """Renews the lock that Python 3.11 has for each `cached_property`, which all instances share."""
    for name, module in list(sys.modules.items()):
        if name.startswith("jaxshard.") and module is not None:
            classes = [each for each in vars(module).values() if isinstance(each, type) and each.__module__ == name]
            for member in [member for each in classes for member in vars(each).values()]:
                if isinstance(member, functools.cached_property):
                    vars(member)["lock"] = threading.RLock()


def _renew_all() -> None:
    for owner, renew in list(_renewals.items()):
        renew(owner)
    if sys.version_info < (3, 12):
        _free_cached_properties()


freed_in_child(_forking)
os.register_at_fork(before=_wait_for_ending_threads, after_in_parent=_forking.release, after_in_child=_renew_all)
