"""Keeps locks and imports usable in the child of a fork, which has none of the other threads.

State that is never half changed needs only a `new_lock`. Other state is either rebuilt by an
`in_child` callback, or finished before the fork goes ahead: see `wait_for`.
"""

from __future__ import annotations

import functools
import importlib._bootstrap
import logging
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from mlrt_scheduler.packages import MLRT_PACKAGES, package_of

Value = TypeVar("Value")

IMPORT_PATIENCE_S = 5.0
_log = logging.getLogger("mlrt")

_renewed: set[weakref.ref[Any]] = set()
_awaited: list[threading.RLock] = []
_callbacks: list[Callable[[], None]] = []
_held = threading.local()  # The locks that this thread took for its fork.
_endless_imports: set[str] = set()


def new_lock() -> threading.RLock:
    """A re-entrant lock that is free in a child, unless the thread that forked holds it."""
    lock = threading.RLock()
    _renewed.add(weakref.ref(lock, _renewed.discard))
    return lock


def wait_for(lock: threading.RLock) -> threading.RLock:
    """Make every fork wait until `lock` is free. Its holders must never run users' code."""
    _awaited.append(lock)
    return lock


def in_child(callback: Callable[[], None]) -> Callable[[], None]:
    _callbacks.append(callback)
    return callback


class cached_property(functools.cached_property[Value]):
    """In Python 3.11, the standard one holds a plain lock while it computes."""

    def __init__(self, function: Callable[[Any], Value]) -> None:
        super().__init__(function)
        self.lock = new_lock()


def _imports_elsewhere() -> dict[str, int]:
    """The modules that other threads are halfway through importing, with those threads' ids."""
    # No public interface tells this. The table is the same from Python 3.3 to 3.14.
    locks = importlib._bootstrap._module_locks.copy()  # type: ignore[attr-defined]
    owners = {name: lock.owner for name, ref in locks.items() if (lock := ref())}
    return {name: x for name, x in owners.items() if x not in (None, threading.get_ident())}


def _imports_for_mlrt(thread: int) -> bool:
    """Whether that thread is in an import that began under mlrt's code."""
    frame, is_importing = sys._current_frames().get(thread), False
    while frame is not None:
        is_importing |= frame.f_globals is vars(importlib._bootstrap)
        if is_importing and package_of(frame) in MLRT_PACKAGES:
            return True
        frame = frame.f_back
    return False


def _wait_for_imports() -> None:
    """Waits for the lazy imports that mlrt has begun on other threads.

    The child would inherit those modules half imported, with no thread left to finish them.
    """
    deadline = time.monotonic() + IMPORT_PATIENCE_S
    while unfinished := {
        name
        for name, thread in _imports_elsewhere().items()
        if name not in _endless_imports and _imports_for_mlrt(thread)
    }:
        if time.monotonic() > deadline:
            _endless_imports.update(unfinished)
            _log.warning("forking while another thread imports %s", ", ".join(sorted(unfinished)))
        time.sleep(0.001)


def _before() -> None:
    _held.locks = []
    _wait_for_imports()  # One of them may need a lock.
    for lock in _awaited.copy():
        lock.acquire()
        _held.locks.append(lock)
    _wait_for_imports()  # Those that have begun since.


def _release() -> None:
    for lock in vars(_held).pop("locks", ()):
        lock.release()


def _after_in_child() -> None:
    _release()
    for name in _imports_elsewhere():  # As after an import that failed, the next starts afresh.
        importlib._bootstrap._module_locks.pop(name, None)  # type: ignore[attr-defined]
        sys.modules.pop(name, None)
    for lock in filter(None, [ref() for ref in _renewed.copy()]):
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()
    for callback in _callbacks:
        callback()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_release, after_in_child=_after_in_child)
