"""Borrows a thread's profile hook, and gives it back to the profiler that had it.

That hook is the only one that reports calls of C functions in Python 3.11. Debuggers and coverage
tools use another.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeAlias

Callback: TypeAlias = Callable[[FrameType, str, Any], None]


class ProfileHook:
    def __init__(self, callback: Callback) -> None:
        self.has_missed_events = False
        self._callback = callback
        # While it has the hook: what it sets there to get events, and to get none.
        self._states: dict[bool, Callback | None] = {}

    def run(self, function: Callable[[], Any]) -> Any:
        """Call `function`. A profiler that is written in Python goes on getting its events."""
        previous: Any = sys.getprofile()
        # Before Python 3.12 cProfile sets a C function, which only its `enable` can set again.
        is_cprofile = any(base.__module__ == "_lsprof" for base in type(previous).__mro__)
        if not is_cprofile and _is_taken_by_c_code(previous):
            self.has_missed_events = True
            return function()
        chained, callback = None if is_cprofile else previous, self._callback

        def both(frame: FrameType, event: str, argument: Any) -> None:
            chained(frame, event, argument)  # type: ignore[misc]
            callback(frame, event, argument)

        self._states = {True: callback if chained is None else both, False: chained}
        try:
            sys.setprofile(self._states[True])
            return function()
        finally:
            # The traced code may have started or stopped a profiler of its own.
            now, ours, self._states = sys.getprofile(), self._states[True], {}
            self.has_missed_events = now is not ours
            if now is ours or now is None:
                previous.enable() if is_cprofile else sys.setprofile(previous)

    def switched(self, on: bool, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Within `run`, call `function` with events on or off. They slow Python code a lot."""
        if not self._states or sys.getprofile() is not self._states[not on]:
            return function(*args, **kwargs)
        try:
            sys.setprofile(self._states[on])
            return function(*args, **kwargs)
        finally:
            if sys.getprofile() is self._states[on]:
                sys.setprofile(self._states[not on])


def _is_taken_by_c_code(profiler: Any) -> bool:
    """Python code could neither call such a profiler nor set it again."""
    if profiler is not None:
        return not callable(profiler)
    yappi = sys.modules.get("yappi")  # It leaves nothing for `sys.getprofile` to show.
    return yappi is not None and bool(yappi.is_running())
