"""Plays a function's steps within a budget, dropping buffers and making them again when needed.

This is dynamic tensor rematerialisation (Kirisame et al., 2021), but the future is known. So the
buffer to drop is the one whose return costs least for the bytes that it frees, and for how long.

A buffer is *resident*, *owed* (dropped, and needed later by a step or by another owed buffer), or
neither. What an owed buffer is made from is always resident or owed.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import attrs

from mlrt.ir.union_find import UnionFindNode
from mlrt.remat.steps import Buffer, Step

_REPEATS, _SPARE_REPEATS = 4, 2000  # For each step, and in all. More is thrashing.
_MOST_ANCESTORS = 256  # A buffer that would take more steps than this to make again is kept.
_SLACK = 1.1  # A score may grow this much without losing its place, which keeps the heap quiet.
_GENERATIONS = 3


@attrs.frozen
class Policy:
    # How much the owed neighbours count. They come back together, so long runs of them need room.
    crowding: float
    patience: float  # The power of the distance to the next use.
    keeps_seeds: bool  # Whether a small buffer outlives its last use, to remake larger ones.


class _DoesNotFit(Exception):
    pass


@attrs.define(eq=False)
class _Cluster(UnionFindNode):
    """Owed buffers that touch. One that comes back takes away its cost, but splits nothing."""

    ns: int


def within(steps: Sequence[Step], budget: int, policy: Policy) -> list[Step] | None:
    """An order that never holds more than `budget`, if this policy finds one."""
    try:
        return _Player(steps, budget, policy).play()
    except _DoesNotFit:
        return None


class _Player:
    def __init__(self, steps: Sequence[Step], budget: int, policy: Policy) -> None:
        self._steps, self._room, self._policy = steps, budget, policy
        self._order: list[Step] = []
        self._now = 0
        self._uses: defaultdict[Buffer, list[int]] = defaultdict(list)  # The next is the last.
        for time in reversed(range(len(steps))):
            for buffer in steps[time].reads:
                self._uses[buffer].append(time)
        self._seeds = self._find_seeds() if policy.keeps_seeds else {}
        self._resident: set[Buffer] = set()
        self._owed: dict[Buffer, _Cluster] = {}
        # The owed buffers that each is needed for, and the earliest time of them.
        self._heirs: defaultdict[Buffer, dict[Buffer, None]] = defaultdict(dict)
        self._due: dict[Buffer, int] = {}
        self._locks: Counter[Buffer] = Counter()
        # Lower bounds of the scores. Only a buffer's latest ticket counts.
        self._heap: list[tuple[float, int, Buffer]] = []
        self._tickets: dict[Buffer, int] = {}
        self._counter = itertools.count()

    def play(self) -> list[Step]:
        expiring: defaultdict[int, list[Buffer]] = defaultdict(list)
        for buffer, time in self._seeds.items():
            expiring[time].append(buffer)
        for time, step in enumerate(self._steps):
            self._now = time
            self._run_with_ancestors(step)
            for buffer in step.reads:
                self._uses[buffer].pop()
            self._settle([*step.reads, *step.makes, *expiring.pop(self._now, ())])
        return self._order

    def _find_seeds(self) -> dict[Buffer, int]:
        """For each buffer that larger ones are made from, the last use of those."""
        until = {buffer: uses[0] for buffer, uses in self._uses.items()}
        steps = [step for step in self._steps if step.repeatable and step.makes[0] in until]
        pairs = [(parent, step.makes[0]) for step in steps for parent in step.reads]
        for _ in range(_GENERATIONS):
            for parent, child in pairs:  # Parents first, so each round looks one step further.
                if child.size >= parent.size:
                    until[parent] = max(until[parent], until[child])
        seeds: dict[Buffer, int] = {}
        for parent, child in pairs:
            if child.size > parent.size:
                seeds[parent] = max(seeds.get(parent, 0), until[child])
        return seeds

    def _run_with_ancestors(self, step: Step) -> None:
        # What is missing comes first: to lock the rest meanwhile would only take room.
        stack = [(step, sorted(step.reads, key=self._resident.__contains__, reverse=True))]
        while stack:
            current, wanted = stack[-1]
            while wanted and wanted[-1] in self._resident:
                self._locks[wanted.pop()] += 1
            if wanted:
                maker = wanted[-1].maker
                stack.append(
                    (maker, sorted(maker.reads, key=self._resident.__contains__, reverse=True))
                )
                continue
            self._run(current)
            if stack.pop() and stack:
                self._repay(current.makes[0])

    def _run(self, step: Step) -> None:
        if len(self._order) > (_REPEATS + 1) * len(self._steps) + _SPARE_REPEATS:
            raise _DoesNotFit
        needs = step.needs
        while self._room < needs:
            self._drop(self._cheapest())
        self._room -= needs - step.scratch
        self._resident.update(step.makes)
        self._locks.subtract(step.reads)
        self._order.append(step)

    def _repay(self, buffer: Buffer) -> None:
        self._owed.pop(buffer).root().ns -= buffer.maker.ns
        for parent in buffer.maker.reads:
            del self._heirs[parent][buffer]
            if not self._heirs[parent]:
                del self._due[parent]
        self._settle([*buffer.maker.reads, buffer])

    def _settle(self, buffers: Iterable[Buffer]) -> None:
        """Free those that nothing needs, and let the others be dropped."""
        for buffer in buffers:
            if buffer not in self._resident or self._locks[buffer]:
                continue
            if self._is_needed(buffer) or self._seeds.get(buffer, 0) > self._now:
                self._offer(buffer, 0.0)
            else:
                self._free(buffer)

    def _is_needed(self, buffer: Buffer) -> bool:
        return bool(self._uses[buffer]) or buffer in self._due

    def _next_need(self, buffer: Buffer) -> int:
        uses = self._uses[buffer]
        never = len(self._steps)
        return min(uses[-1] if uses else never, self._due.get(buffer, never))

    def _offer(self, buffer: Buffer, score: float) -> None:
        ticket = self._tickets[buffer] = next(self._counter)
        heapq.heappush(self._heap, (score, ticket, buffer))

    def _free(self, buffer: Buffer) -> None:
        self._resident.remove(buffer)
        self._tickets.pop(buffer, None)
        self._room += buffer.size

    def _cheapest(self) -> Buffer:
        while self._heap:
            bound, ticket, buffer = heapq.heappop(self._heap)
            if self._tickets.get(buffer) != ticket or self._locks[buffer]:
                continue
            score = self._score(buffer)
            if score <= bound * _SLACK:
                return buffer
            if score < math.inf:
                self._offer(buffer, score)
        raise _DoesNotFit

    def _score(self, buffer: Buffer) -> float:
        policy, maker = self._policy, buffer.maker
        if not self._is_needed(buffer):
            wait = self._seeds[buffer] - self._now
            return float(maker.ns / (2 * buffer.size * max(1, wait) ** policy.patience))
        if not maker.repeatable:
            return math.inf
        due = self._next_need(buffer)
        ns, freed, found = 0, buffer.size, {buffer}
        clusters = {self._owed[heir].root() for heir in self._few_heirs(buffer)}
        pending = [buffer]
        while pending:
            step = pending.pop().maker
            ns += step.ns
            for parent in step.reads:
                if parent in found:
                    continue
                found.add(parent)
                uses, repeatable = self._uses[parent], parent.maker.repeatable
                if parent in self._owed:
                    clusters.add(self._owed[parent].root())
                elif parent in self._resident:
                    if parent not in self._due and (not uses or uses[0] < due):
                        freed -= parent.size  # It would have to stay in this one's place.
                elif not repeatable or len(found) > _MOST_ANCESTORS:
                    return math.inf
                else:
                    pending.append(parent)
        crowd = policy.crowding * sum(cluster.ns for cluster in clusters)
        worth = max(freed, buffer.size / 16) * max(1, due - self._now) ** policy.patience
        return float((ns + crowd) / worth)

    def _few_heirs(self, buffer: Buffer) -> Iterable[Buffer]:
        return itertools.islice(self._heirs[buffer], _MOST_ANCESTORS)

    def _drop(self, buffer: Buffer) -> None:
        self._free(buffer)
        if not self._is_needed(buffer):
            return
        due, cluster = self._next_need(buffer), _Cluster(0)
        neighbours = list(self._few_heirs(buffer))
        self._owed[buffer] = cluster
        pending = [buffer]
        while pending:
            heir = pending.pop()
            cluster.ns += heir.maker.ns
            for parent in heir.maker.reads:
                self._heirs[parent][heir] = None
                self._due[parent] = min(due, self._due.get(parent, due))
                if parent in self._owed:
                    neighbours.append(parent)
                elif parent not in self._resident:
                    self._owed[parent] = cluster
                    pending.append(parent)
        for neighbour in neighbours:
            if (other := self._owed[neighbour].root()) is not cluster:
                other.merged_into = cluster
                cluster.ns += other.ns
