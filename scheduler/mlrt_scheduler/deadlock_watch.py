"""Finds a cycle of waits in a call whose other streams still wait for something outside.

`Call.poll` notices at once when nothing at all can happen in a call. This rarer kind of deadlock
takes a search of every stream, so the owner searches only now and then, and only after streams ran.
"""

from __future__ import annotations

import math
from time import perf_counter

from mlrt_scheduler.call import Call, Deadlock, Guest
from mlrt_scheduler.pool import Job

_MIN_DELAY_S = 0.1  # Most waits end sooner, and then no search is needed.
_MAX_TIME_SHARE = 0.05  # The most of the owner's time that searches may take.


class DeadlockWatch:
    """Decides when to search a call for a cycle of waits. Only the call's owner uses it."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._next_search = math.inf
        self._delay_s = _MIN_DELAY_S

    def check(self, now: float) -> float:
        """Search if a search is due. The owner calls this before it sleeps.

        Returns the latest time at which to check again, on the same clock as `now`.
        """
        call = self._call
        if call.needs_cycle_check and not call.stopped:
            self._next_search = min(self._next_search, now + self._delay_s)
        if now >= self._next_search:
            self._next_search, call.needs_cycle_check = math.inf, False
            self._search()
        return self._next_search

    def _search(self) -> None:
        call = self._call
        # A job, a guest or a ready stream will run, and so ask for another check.
        if any(isinstance(work, Job | Guest) for work in call.activity.copy()) or call.ready:
            return
        began = perf_counter()
        if report := call.diagnose(call, False):  # False: a deadlock is only suspected.
            call.stop(Deadlock(report))
        self._delay_s = max(_MIN_DELAY_S, (perf_counter() - began) / _MAX_TIME_SHARE)
