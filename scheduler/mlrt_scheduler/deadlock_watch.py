"""Finds a cycle of waits in a call whose other streams still wait for something outside.

A call in which nothing at all can happen is found at once, by `Call.poll`. This rarer kind takes
a search of every stream, so the home makes one only now and then, and only after streams moved.
"""

from __future__ import annotations

import math
from time import perf_counter

from mlrt_scheduler.call import Call, Deadlock
from mlrt_scheduler.pool import Job

_PATIENCE_S = 0.1
_SHARE = 0.05  # The most of the home's time that searches may take.


class Watch:
    def __init__(self, call: Call) -> None:
        self._call = call
        self._due = math.inf
        self._patience = _PATIENCE_S

    def due(self, now: float) -> float:
        """For a home that is about to wait: when, on its clock, to ask again at the latest."""
        call = self._call
        if call.moved and not call.stopped:
            self._due = min(self._due, now + self._patience)
        if now >= self._due:
            self._due, call.moved = math.inf, False
            self._search()
        return self._due

    def _search(self) -> None:
        call = self._call
        # A job that is running will move streams again, and then ring.
        if any(isinstance(each, Job) for each in call.activity.copy()) or call.ready:
            return
        began = perf_counter()
        if report := call.diagnose(call, False):
            call.stop(Deadlock(report))
        self._patience = max(_PATIENCE_S, (perf_counter() - began) / _SHARE)
