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
    """Sends the profile events of one run to `callback`."""

    def __init__(self, callback: Callback) -> None:
        self.has_missed_events = False  # Another profiler had the hook for some of the run.
        self._callback = callback
        # During `run`: the profile function to set with our events on (True), and off (False).
        self._profile_functions: dict[bool, Callback | None] = {}

    def run(self, function: Callable[[], Any]) -> Any:
        """Call `function`. A profiler that is written in Python goes on getting its events."""
        previous: Any = sys.getprofile()
        # Before Python 3.12 cProfile sets a C function, which only its `enable` can set again.
        is_cprofile = any(base.__module__ == "_lsprof" for base in type(previous).__mro__)
        if not is_cprofile and _is_taken_by_c_code(previous):
            self.has_missed_events = True
            return function()
        chained, callback = None if is_cprofile else previous, self._callback

        def call_both(frame: FrameType, event: str, argument: Any) -> None:
            chained(frame, event, argument)  # type: ignore[misc]
            callback(frame, event, argument)

        self._profile_functions = {True: callback if chained is None else call_both, False: chained}
        try:
            sys.setprofile(self._profile_functions[True])
            return function()
        finally:
            # The traced code may have started or stopped a profiler of its own.
            installed, ours = sys.getprofile(), self._profile_functions[True]
            self._profile_functions = {}
            self.has_missed_events = installed is not ours
            if installed is ours or installed is None:
                if is_cprofile:
                    previous.enable()
                else:
                    sys.setprofile(previous)

    def call_with_events(
        self, enabled: bool, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Within `run`, call `function` with events on or off. They slow Python code a lot."""
        if (
            not self._profile_functions
            or sys.getprofile() is not self._profile_functions[not enabled]
        ):
            return function(*args, **kwargs)
        try:
            sys.setprofile(self._profile_functions[enabled])
            return function(*args, **kwargs)
        finally:
            if sys.getprofile() is self._profile_functions[enabled]:
                sys.setprofile(self._profile_functions[not enabled])


def _is_taken_by_c_code(profiler: Any) -> bool:
    """Whether a profiler in C has the hook. Python code can neither call it nor set it again."""
    if profiler is not None:
        return not callable(profiler)
    yappi = sys.modules.get("yappi")  # It leaves nothing for `sys.getprofile` to show.
    return yappi is not None and bool(yappi.is_running())
