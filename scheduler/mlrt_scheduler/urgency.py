"""The order in which calls get a worker slot, a place in flight, or a place in a batch.

The highest priority goes first, then the earliest deadline, and then the oldest call. That alone
would starve the rest under a flood of urgent calls. So time in which the oldest waiter is passed
over earns a *fair turn*: a short period in which the oldest go first, whatever their urgency.

Nothing here takes a lock or reads a clock.
"""

from __future__ import annotations

import heapq
import itertools
import math
from typing import Any, Generic, NamedTuple, TypeVar

ItemT = TypeVar("ItemT")

FAIR_SHARE = 0.1  # Of the time, for calls that would otherwise starve.
FAIR_TURN_S = 0.02  # So an urgent call meets a fair turn only after 0.18 s of solid urgent work.
_MAX_OVERRUN_S = 0.2  # A turn that runs long puts the next one off, but by no more than 2 s.
_MAX_STALE_ENTRIES = 64  # A heap is rebuilt once it has this many more stale entries than live.


class Urgency(NamedTuple):
    """How soon a call should run. Of two, the lesser is the more urgent."""

    rank: int  # The call's priority, negated.
    deadline: float  # By `time.perf_counter`. Infinite if it has none.


ROUTINE = Urgency(0, math.inf)


class UrgencyQueue(Generic[ItemT]):
    """A queue in order of urgency, with fair turns.

    Attributes:
        items: What is queued, in order of arrival.
        is_fair_turn: Whether the oldest item goes first, as of the last `advance`.
    """

    def __init__(self) -> None:
        # Both heaps hold an item in a one-item list. That is emptied when the item leaves, so that
        # a stale entry keeps nothing alive.
        self.items: dict[ItemT, list[ItemT]] = {}
        self._by_urgency: list[tuple[Urgency, float, int, list[ItemT]]] = []
        self._by_age: list[tuple[float, int, list[ItemT]]] = []
        self._arrivals = itertools.count()
        self.is_fair_turn = False
        self._is_passing_over = False  # Whether the last item to be taken overtook the oldest.
        self._owed_s = self._now_s = 0.0

    def push(self, item: ItemT, seniority: float, urgency: Urgency = ROUTINE) -> None:
        """Queue `item`. The least `seniority` is the oldest, and ties go in order of arrival."""
        self.items[item] = box = [item]
        by_age = (seniority, next(self._arrivals), box)
        heapq.heappush(self._by_age, by_age)
        heapq.heappush(self._by_urgency, (urgency, *by_age))

    def first(self) -> ItemT:
        """Return the item that should go next. The queue must not be empty."""
        return (self._by_age if self.is_fair_turn else self._by_urgency)[0][-1][0]

    @property
    def top_urgency(self) -> Urgency:
        """That of the most urgent item. The queue must not be empty."""
        return self._by_urgency[0][0]

    def take(self, item: ItemT) -> None:
        """Remove `item` because its turn has come."""
        self._is_passing_over = self.items[item] is not self._by_age[0][-1]
        self.remove(item)

    def remove(self, item: ItemT) -> None:
        self.items.pop(item).clear()
        if self.items:
            self._drop_stale_entries(self._by_urgency)
            self._drop_stale_entries(self._by_age)
        else:
            self._by_urgency.clear()
            self._by_age.clear()
            self._is_passing_over = False

    def advance(self, now_s: float) -> None:
        """Move the clock forward, which may begin or end a fair turn. Call it before any change."""
        elapsed_s, self._now_s, owed_s = now_s - self._now_s, now_s, self._owed_s
        if self._is_passing_over:
            owed_s = min(FAIR_TURN_S, owed_s + elapsed_s * FAIR_SHARE / (1 - FAIR_SHARE))
        elif owed_s > 0:
            owed_s = max(owed_s - elapsed_s, -_MAX_OVERRUN_S if self.is_fair_turn else 0)
        self._owed_s = owed_s
        self.is_fair_turn = owed_s > 0 if self.is_fair_turn else owed_s >= FAIR_TURN_S

    def _drop_stale_entries(self, heap: list[Any]) -> None:
        """Leave a live entry on top of `heap`, and bound the stale ones below it."""
        if len(heap) > 2 * len(self.items) + _MAX_STALE_ENTRIES:
            heap[:] = sorted(entry for entry in heap if entry[-1])  # A sorted list is a heap.
        while not heap[0][-1]:
            heapq.heappop(heap)
