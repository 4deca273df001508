"""Keeps locks and imports usable in the child of a fork, which has none of the other threads.

Shared state has three ways to survive a fork. If it is consistent at every moment, guard it with a
`new_lock`. Otherwise rebuild it in an `in_child` callback, or register its lock with `wait_for`, so
that any change to it ends before the fork goes ahead.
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

from mlrt_scheduler.frame_packages import MLRT_PACKAGES, package_of

Value = TypeVar("Value")

IMPORT_PATIENCE_S = 5.0  # How long a fork waits for an import, which might never end.
_log = logging.getLogger("mlrt")

_reset_in_child: set[weakref.ref[Any]] = set()
_held_across_fork: list[threading.RLock] = []
_child_callbacks: list[Callable[[], None]] = []
_forking_thread = threading.local()  # The locks that this thread took for its fork.
_timed_out_imports: set[str] = set()  # No later fork waits for these modules again.


def new_lock() -> threading.RLock:
    """Return a re-entrant lock that is free in a child, unless the thread that forked holds it."""
    lock = threading.RLock()
    _reset_in_child.add(weakref.ref(lock, _reset_in_child.discard))
    return lock


def wait_for(lock: threading.RLock) -> threading.RLock:
    """Make every fork wait until `lock` is free. Its holders must never run users' code."""
    _held_across_fork.append(lock)
    return lock


def in_child(callback: Callable[[], None]) -> Callable[[], None]:
    """Run `callback` in the child after every fork. This can be used as a decorator."""
    _child_callbacks.append(callback)
    return callback


class cached_property(functools.cached_property[Value]):
    """A fork-safe `functools.cached_property`, whose own lock in Python 3.11 is not."""

    def __init__(self, function: Callable[[Any], Value]) -> None:
        super().__init__(function)
        self.lock = new_lock()


def _imports_on_other_threads() -> dict[str, int]:
    """Return {module name: thread id} for the imports that other threads have not finished."""
    # No public interface tells this. The table is the same from Python 3.3 to 3.14.
    locks = importlib._bootstrap._module_locks.copy()  # type: ignore[attr-defined]
    owners = {name: lock.owner for name, ref in locks.items() if (lock := ref())}
    this_thread = threading.get_ident()
    return {name: thread for name, thread in owners.items() if thread not in (None, this_thread)}


def _is_importing_for_mlrt(thread: int) -> bool:
    """Whether `thread` is in an import that began under mlrt's code."""
    frame, is_importing = sys._current_frames().get(thread), False
    while frame is not None:
        is_importing |= frame.f_globals is vars(importlib._bootstrap)
        if is_importing and package_of(frame) in MLRT_PACKAGES:
            return True
        frame = frame.f_back
    return False


def _wait_for_imports() -> None:
    """Wait for the lazy imports that mlrt has begun on other threads.

    The child would inherit those modules half imported, with no thread left to finish them.
    """
    deadline = time.monotonic() + IMPORT_PATIENCE_S
    while unfinished := {
        name
        for name, thread in _imports_on_other_threads().items()
        if name not in _timed_out_imports and _is_importing_for_mlrt(thread)
    }:
        if time.monotonic() > deadline:
            _timed_out_imports.update(unfinished)
            _log.warning("forking while another thread imports %s", ", ".join(sorted(unfinished)))
        time.sleep(0.001)


def _before_fork() -> None:
    _forking_thread.locks = []
    _wait_for_imports()  # First, because an import may need one of the locks.
    for lock in _held_across_fork.copy():
        lock.acquire()
        _forking_thread.locks.append(lock)
    _wait_for_imports()  # Others may have begun meanwhile.


def _release_fork_locks() -> None:
    for lock in vars(_forking_thread).pop("locks", ()):
        lock.release()


def _after_in_child() -> None:
    _release_fork_locks()
    for name in _imports_on_other_threads():  # Forget them, so that the next import starts afresh.
        importlib._bootstrap._module_locks.pop(name, None)  # type: ignore[attr-defined]
        sys.modules.pop(name, None)
    for lock in filter(None, [ref() for ref in _reset_in_child.copy()]):
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()
    for callback in _child_callbacks:
        callback()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_release_fork_locks, after_in_child=_after_in_child
    )
