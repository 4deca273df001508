"""Searches for the order of steps, with repeats, that fits a budget at the least added cost."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from mlrt.ir.graph import Op
from mlrt.remat import eviction
from mlrt.remat.eviction import Policy
from mlrt.remat.steps import Buffer, Step, peak, profile

# The problem is NP-hard, and no one policy wins on chains, residual blocks and attention alike.
_POLICIES = (
    Policy(1, 1, False),
    Policy(1, 1, True),
    Policy(0.1, 0.5, True),
    Policy(0.02, 0.2, False),
)
_PRECISION = 32  # The search for the lowest peak ends within one part in this many.
_ROUNDS = 4
_TIGHTER = 0.7


class Search:
    """Orders leave out views, which cost nothing, and so are taken where they are needed."""

    def __init__(self, steps: Sequence[Step]) -> None:
        given = [step for step in steps if not step.is_view]
        hoisted = [step for step in _hoisted(steps) if not step.is_view]
        self.plain = min(given, hoisted, key=peak)
        self._floor = max(s.needs + sum(b.size for b in s.reads) for s in self.plain)

    def cheapest(self, budget: int) -> list[Step] | None:
        if peak(self.plain) <= budget:
            return self.plain
        if budget < self._floor:
            return None
        found = (eviction.within(self.plain, budget, policy) for policy in _POLICIES)
        return min((thrifty(order, budget) for order in found if order), key=cost, default=None)

    def lowest(self) -> list[Step]:
        best, low = self.plain, self._floor
        high, budget = peak(best), low
        while (high - low) * _PRECISION > high:
            found = (eviction.within(self.plain, budget, policy) for policy in _POLICIES[:2])
            if order := next(filter(None, found), None):
                best = _without_unread(order)
                high = peak(best)
            else:
                low = budget + 1
            budget = int((low * high) ** 0.5)
        return min(thrifty(best, high), self.cheapest(high) or best, key=cost)

    def nearest(self, budget: int) -> list[Step]:
        """For where `cheapest` fails. With much room, a policy may begin to drop buffers only once
        they are too far from what they were made of. So it can succeed with less."""
        lowest, tighter = self.lowest(), budget
        if (least := peak(lowest)) >= budget:
            return lowest
        found = None
        while not found and (tighter := int(tighter * _TIGHTER)) > least:
            found = self.cheapest(tighter)
        return thrifty(found or lowest, budget)


def cost(order: Sequence[Step]) -> int:
    return sum(step.ns for step in order)


def _hoisted(steps: Sequence[Step]) -> list[Step]:
    """Each step that helps to free as much as it takes runs as soon as it can."""
    step_of: dict[Op | None, Step] = {op: step for step in steps for op in step.ops}
    readers = Counter(buffer for step in steps if not step.is_view for buffer in step.reads)
    users: defaultdict[Step, list[Step]] = defaultdict(list)
    waits: Counter[Step] = Counter()
    for step in steps:
        for value in step.inputs:
            if value.op in step_of:
                users[step_of[value.op]].append(step)
                waits[step] += 1
    order: dict[Step, None] = {}

    def frees(step: Step) -> bool:
        return step.is_view or step.needs <= sum(b.size / readers[b] for b in step.reads)

    for first in steps:
        pending = [first]
        while pending:
            if (step := pending.pop()) in order:
                continue
            order[step] = None
            readers.subtract(() if step.is_view else step.reads)
            waits.subtract(users[step])
            pending += [u for u in users[step][::-1] if u.movable and not waits[u] and frees(u)]
    return list(order)


def _without_unread(order: Sequence[Step]) -> list[Step]:
    """A buffer that was dropped before any use has only moved."""
    read: set[Buffer] = set()
    ever = {buffer for step in order for buffer in step.reads}
    kept = []
    for step in reversed(order):
        if not step.repeatable or step.makes[0] in read or step.makes[0] not in ever:
            kept.append(step)
            read.difference_update(step.makes)
            read.update(step.reads)
    return kept[::-1]


def thrifty(order: Sequence[Step], budget: int) -> list[Step]:
    """Without the repeats that there turns out to be room to avoid, the dearest first."""
    kept = _without_unread(order)
    for _ in range(_ROUNDS):
        held = np.array(profile(kept))
        last_seen: dict[Buffer, int] = {}
        gaps = []
        for time, step in enumerate(kept):
            if step.repeatable and (buffer := step.makes[0]) in last_seen:
                gaps.append((step.ns / buffer.size, last_seen[buffer] + 1, time, buffer.size))
            last_seen.update(dict.fromkeys([*step.reads, *step.makes], time))
        needless = set()
        for _, start, end, size in sorted(gaps, reverse=True):
            if held[start:end].max(initial=0) + size <= budget:
                held[start:end] += size
                needless.add(end)
        if not needless:
            break
        kept = _without_unread([step for time, step in enumerate(kept) if time not in needless])
    return kept
