"""Defers Ctrl-C while the main thread is in a critical section.

Python runs signal handlers on the main thread, between almost any two lines, and a handler that
raises would leave locks held and waiters unwoken. So, as trio does, protected code replaces the
handlers with wrappers. A wrapper runs its handler at once, but keeps any exception until the
protected code returns. Users' code and long waits opt out, through `unprotected`, and built-in
kernels through `allow_in`.

The handlers are put back after each section, since `trio.run` and `asyncio.run` install their own
only in place of Python's default.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` adds 1 µs to each call, for its enums.
import ctypes
import functools
import sys
import threading
from collections.abc import Callable
from threading import get_ident
from types import FrameType
from typing import Any, ParamSpec, TypeAlias, TypeVar

from mlrt_scheduler import forks

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
_Handler: TypeAlias = Callable[[int, FrameType | None], object]

# The signals that programs use to stop or time out work. Looking at all 64 would slow each call.
_NAMES = "INT BREAK TERM HUP QUIT ABRT ALRM VTALRM PROF XCPU USR1 USR2"
_SIGNALS = [number for name in _NAMES.split() if (number := getattr(_signal, f"SIG{name}", None))]

if sys.platform != "win32":
    _libc = ctypes.PyDLL(None)  # Unlike CDLL, it keeps the GIL.
    _Action = ctypes.c_int64 * 32  # Room for any system's `struct sigaction`.


class _Section:
    """One stay of the main thread in protected code."""

    error: BaseException | None = None  # The first that a handler raised.
    cancel: Callable[[], object] | None = None


class _Wrapper:
    def __init__(self, handler: _Handler) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        section = _current
        try:
            unprotected(self.handler, number, frame)  # It may make a call of its own.
        except BaseException as error:
            if section is None:
                raise
            if section.error is None:
                section.error = error
                if section.cancel is not None:
                    section.cancel()
            if _is_allowed(frame):
                raise


_main = threading.main_thread().ident
_current: _Section | None = None
_allowed: dict[str, str] = {}


def allow_in(package: str, library: str) -> None:
    """Let exceptions strike at once in `package`, and in `library` when `package` has called it.

    That suits code that holds nothing, and that may loop for long. The section still raises too.
    """
    _allowed[f"{package}."] = library


def _is_allowed(frame: FrameType | None) -> bool:
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if module.partition(".")[0] not in _allowed.values():
            return module.startswith(tuple(_allowed))
        frame = frame.f_back
    return False


def protect(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Make `function` run to its end, and only then raise what a signal handler raised."""

    @functools.wraps(function)
    def protected(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        global _current
        if _current is not None or get_ident() != _main:
            return function(*args, **kwargs)
        section = _Section()
        wrappers: dict[int, _Wrapper] = {}
        try:
            _wrap_handlers(wrappers)
            _current = section
            return function(*args, **kwargs)
        finally:
            try:
                _restore_handlers(wrappers)
            finally:
                _current = None
            if section.error is not None:
                try:
                    raise section.error from None
                finally:
                    del section  # Its error's traceback holds this frame, which would be a cycle.

    return protected


def unprotected(function: Callable[..., Result], *args: Any) -> Result:
    """Call `function` from protected code, letting signal handlers raise inside it."""
    global _current
    if _current is None or get_ident() != _main:
        return function(*args)
    section, _current = _current, None
    try:
        return function(*args)
    finally:
        _current = section


def on_interrupt(cancel: Callable[[], object]) -> None:
    """Have `cancel` cut the current section short, as soon as an exception is deferred.

    It is called from a signal handler, so it must take no lock.
    """
    if (section := _current) is not None and get_ident() == _main:
        section.cancel = cancel
        if section.error is not None:
            cancel()


def is_pending() -> bool:
    """Whether this thread has an exception deferred."""
    return (section := _current) is not None and section.error is not None and get_ident() == _main


def _replace_handler(number: int, handler: _Handler) -> None:
    """Changes Python's handler alone.

    `signal` also resets the system's action, which would undo `signal.siginterrupt`, and drop a
    handler in C that passes the signal on, such as that of `faulthandler.register`.
    """
    if sys.platform == "win32":
        _signal.signal(number, handler)
        return
    _libc.sigaction(number, None, action := _Action())
    try:
        _signal.signal(number, handler)
    finally:
        _libc.sigaction(number, action, None)


def _wrap_handlers(wrappers: dict[int, _Wrapper]) -> None:
    global _main
    for number in _SIGNALS:
        if callable(handler := _signal.getsignal(number)) and type(handler) is not _Wrapper:
            wrappers[number] = wrapper = _Wrapper(handler)
            try:
                _replace_handler(number, wrapper)
            except ValueError:  # In an embedded Python, `threading` may name the wrong thread.
                _main = None


def _restore_handlers(wrappers: dict[int, _Wrapper]) -> None:
    for number, wrapper in wrappers.items():
        if _signal.getsignal(number) is wrapper:  # A kernel may have set a handler of its own.
            _replace_handler(number, wrapper.handler)


@forks.in_child
def _adopt_main_thread() -> None:
    """The thread that forks is the child's main thread. Another's section did not come along."""
    global _main, _current
    if get_ident() != _main:
        _main, _current = get_ident(), None
        for number in _SIGNALS:
            if isinstance(wrapper := _signal.getsignal(number), _Wrapper):
                _replace_handler(number, wrapper.handler)
