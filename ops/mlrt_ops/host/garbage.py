"""Controls when garbage is collected, and when its memory goes back to the system.

Loading a model or making a native plan creates some hundred thousand objects. They would set off a
full collection, which holds the GIL for as long as the whole heap takes, and so stalls any event
loop. So both pause the collector. A plan's objects form no cycles, and are freed without it. After
a load, one collection of the youngest generation finds all the garbage.
"""

from __future__ import annotations

import ctypes
import gc
import os
import sys
import threading


def trim_heap() -> None:
    """Gives back the free pages in the middle of the C heap, which glibc would otherwise keep."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


class _CollectorPause:
    """A context that threads may share. The collector resumes when the last one leaves."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # A collection may close a frame that is inside.
        self._depth = 0
        self._was_enabled = False

    def __enter__(self) -> None:
        with self._lock:
            if not self._depth:
                self._was_enabled = gc.isenabled()
                gc.disable()
            self._depth += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            if self._depth == 1 and self._was_enabled:
                gc.enable()
            self._depth = max(0, self._depth - 1)

    def after_fork(self) -> None:
        """Resumes the collector in the child, which lacks the threads that would have."""
        if self._depth and self._was_enabled:
            gc.enable()
        self._lock, self._depth = threading.RLock(), 0


collector_paused = _CollectorPause()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=collector_paused.after_fork)
