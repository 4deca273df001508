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
_SIGNAL_NAMES = "INT BREAK TERM HUP QUIT ABRT ALRM VTALRM PROF XCPU USR1 USR2"
_SIGNALS = [
    number for name in _SIGNAL_NAMES.split() if (number := getattr(_signal, f"SIG{name}", None))
]

# The longest sleep. If another thread receives an OS signal, Python handles it only when the
# main thread wakes.
MAX_SLEEP_S = 0.2

if sys.platform != "win32":
    _libc = ctypes.PyDLL(None)  # Unlike CDLL, it keeps the GIL.
    _Action = ctypes.c_int64 * 32  # Room for any system's `struct sigaction`.


class _Section:
    """The state of a protected section: an outermost call of protected code on the main thread."""

    error: BaseException | None = None  # The first exception that a handler raised.
    cancel: Callable[[], object] | None = None  # See `on_interrupt`.


class _DeferringHandler:
    """A signal handler that runs the user's `handler`, and defers what that raises."""

    def __init__(self, handler: _Handler) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        section = _current_section
        try:
            unprotected(self.handler, number, frame)  # The handler may call a program itself.
        except BaseException as error:
            if section is None:
                raise
            if section.error is None:
                section.error = error
                if section.cancel is not None:
                    section.cancel()
            if _is_interruptible(frame):
                raise


_main_thread = threading.main_thread().ident
_current_section: _Section | None = None
_interruptible: dict[str, str] = {}  # From `allow_in`: each package's prefix, and its library.


def allow_in(package: str, library: str) -> None:
    """Let handlers raise at once inside `package`, and inside `library` when `package` called it.

    This suits code that holds no lock and may loop for long. The protected section still raises
    the exception when it ends.
    """
    _interruptible[f"{package}."] = library


def _is_interruptible(frame: FrameType | None) -> bool:
    """Whether `allow_in` covers `frame`. Library frames defer to the nearest other caller."""
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if module.partition(".")[0] not in _interruptible.values():
            return module.startswith(tuple(_interruptible))
        frame = frame.f_back
    return False


def protect(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Make `function` run to its end, and only then raise what a signal handler raised."""

    @functools.wraps(function)
    def protected(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        global _current_section
        if _current_section is not None or get_ident() != _main_thread:
            return function(*args, **kwargs)
        section = _Section()
        wrappers: dict[int, _DeferringHandler] = {}
        try:
            _wrap_handlers(wrappers)
            _current_section = section
            return function(*args, **kwargs)
        finally:
            try:
                _restore_handlers(wrappers)
            finally:
                _current_section = None
            if section.error is not None:
                try:
                    raise section.error from None
                finally:
                    del section  # The error's traceback holds this frame, making a cycle.

    return protected


def unprotected(function: Callable[..., Result], *args: Any) -> Result:
    """Call `function` from protected code, letting signal handlers raise inside it."""
    global _current_section
    if _current_section is None or get_ident() != _main_thread:
        return function(*args)
    section, _current_section = _current_section, None
    try:
        return function(*args)
    finally:
        _current_section = section


def on_interrupt(cancel: Callable[[], object]) -> None:
    """Have `cancel` cut the current section short, as soon as an exception is deferred.

    `cancel` is called from a signal handler, so it must take no lock.
    """
    if (section := _current_section) is not None and get_ident() == _main_thread:
        section.cancel = cancel
        if section.error is not None:
            cancel()


def is_pending() -> bool:
    """Whether this thread has an exception deferred."""
    return (
        (section := _current_section) is not None
        and section.error is not None
        and get_ident() == _main_thread
    )


def _replace_handler(number: int, handler: _Handler) -> None:
    """Change Python's handler of a signal, and leave the operating system's action as it is.

    `signal.signal` also resets the system's action, which would undo `signal.siginterrupt`, and
    drop a handler in C that passes the signal on, such as that of `faulthandler.register`.
    """
    if sys.platform == "win32":
        _signal.signal(number, handler)
        return
    _libc.sigaction(number, None, action := _Action())
    try:
        _signal.signal(number, handler)
    finally:
        _libc.sigaction(number, action, None)


def _wrap_handlers(wrappers: dict[int, _DeferringHandler]) -> None:
    """Wrap each Python handler. `wrappers` is filled step by step, since a handler may raise."""
    global _main_thread
    for number in _SIGNALS:
        if (
            callable(handler := _signal.getsignal(number))
            and type(handler) is not _DeferringHandler
        ):
            wrappers[number] = wrapper = _DeferringHandler(handler)
            try:
                _replace_handler(number, wrapper)
            except ValueError:  # In an embedded Python, `threading` may name the wrong thread.
                _main_thread = None


def _restore_handlers(wrappers: dict[int, _DeferringHandler]) -> None:
    for number, wrapper in wrappers.items():
        if _signal.getsignal(number) is wrapper:  # A kernel may have set a handler of its own.
            _replace_handler(number, wrapper.handler)


@forks.in_child
def _adopt_main_thread() -> None:
    """Make the thread that forked the main thread, and drop the old main thread's section."""
    global _main_thread, _current_section
    if get_ident() != _main_thread:
        _main_thread, _current_section = get_ident(), None
        for number in _SIGNALS:
            if isinstance(wrapper := _signal.getsignal(number), _DeferringHandler):
                _replace_handler(number, wrapper.handler)
