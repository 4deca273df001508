"""Simulates a function's steps within a budget, evicting buffers and recomputing them on demand.

This is dynamic tensor rematerialisation (Kirisame et al., 2021), except that future uses are known.
So the buffer to evict is the one with the least cost to recompute, relative to the bytes that it
frees and the time until its next use.

A buffer is *resident* (in memory), *evicted* (not in memory, but needed later by a step or to
recompute another evicted buffer), or neither. A buffer's *parents* are the buffers that its
producer reads. Invariant: the parents of an evicted buffer are all resident or evicted.

Time is the index of a step in the original order.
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

# An order with more repeats than this is thrashing, and is abandoned.
_MAX_REPEATS_PER_STEP = 4
_EXTRA_REPEATS = 2000  # Allowed on top of those, whatever the number of steps.
_MAX_ANCESTORS = 256  # A buffer that would take more steps than this to recompute is not evicted.
_SCORE_SLACK = 1.1  # A score may exceed its bound this much without being queued again.
_CHECKPOINT_DEPTH = 3  # How many generations of descendants may extend a checkpoint's life.
_MIN_FREED_FRACTION = 1 / 16  # An eviction is credited with at least this much of its buffer.
_CHECKPOINT_DISCOUNT = 2  # A checkpoint may never be needed, so its cost is divided by this.


@attrs.frozen
class Policy:
    """The parameters of the eviction heuristic."""

    # The weight of adjacent evicted buffers in a buffer's cost. They are recomputed together, so a
    # long chain of them needs much memory at once.
    neighbour_weight: float
    distance_exponent: float  # The power of the time until the next use.
    # Whether a small buffer outlives its last use, as a checkpoint to recompute larger ones from.
    keeps_checkpoints: bool


class _DoesNotFit(Exception):
    pass


@attrs.define(eq=False)
class _Cluster(UnionFindNode):
    """A connected set of evicted buffers, with the total time to recompute them.

    This is an approximation: a recomputed buffer takes away its cost, but does not split the set.
    """

    ns: int


def find_order(steps: Sequence[Step], budget: int, policy: Policy) -> list[Step] | None:
    """Return an order whose peak memory is within `budget`, or None if `policy` finds none."""
    try:
        return _Simulator(steps, budget, policy).run()
    except _DoesNotFit:
        return None


class _Simulator:
    """Simulates the steps under one policy. `run` returns their order, or raises `_DoesNotFit`."""

    def __init__(self, steps: Sequence[Step], budget: int, policy: Policy) -> None:
        self._steps, self._free_bytes, self._policy = steps, budget, policy
        self._order: list[Step] = []
        self._now = 0
        self._uses: defaultdict[Buffer, list[int]] = defaultdict(list)  # Times, latest first.
        for time in reversed(range(len(steps))):
            for buffer in steps[time].reads:
                self._uses[buffer].append(time)
        self._checkpoints = self._find_checkpoints() if policy.keeps_checkpoints else {}
        self._resident: set[Buffer] = set()
        self._evicted: dict[Buffer, _Cluster] = {}
        # The evicted buffers that each buffer is a parent of, and when the first of them is needed.
        self._dependents: defaultdict[Buffer, dict[Buffer, None]] = defaultdict(dict)
        self._dependents_due: dict[Buffer, int] = {}
        self._locks: Counter[Buffer] = Counter()  # A step in progress reads these, so they stay.
        # The candidates for eviction, as (lower bound of the score, ticket, buffer). An entry is
        # stale unless it has the buffer's latest ticket.
        self._heap: list[tuple[float, int, Buffer]] = []
        self._tickets: dict[Buffer, int] = {}
        self._counter = itertools.count()

    def run(self) -> list[Step]:
        expiring: defaultdict[int, list[Buffer]] = defaultdict(list)
        for buffer, time in self._checkpoints.items():
            expiring[time].append(buffer)
        for time, step in enumerate(self._steps):
            self._now = time
            self._run_with_ancestors(step)
            for buffer in step.reads:
                self._uses[buffer].pop()
            self._release([*step.reads, *step.writes, *expiring.pop(self._now, ())])
        return self._order

    def _find_checkpoints(self) -> dict[Buffer, int]:
        """Return the buffers that larger ones are computed from, with the last use of those."""
        last_use = {buffer: uses[0] for buffer, uses in self._uses.items()}
        steps = [step for step in self._steps if step.repeatable and step.writes[0] in last_use]
        pairs = [(parent, step.writes[0]) for step in steps for parent in step.reads]
        for _ in range(_CHECKPOINT_DEPTH):
            for parent, child in pairs:  # Parents first, so each round looks one step further.
                if child.size >= parent.size:
                    last_use[parent] = max(last_use[parent], last_use[child])
        checkpoints: dict[Buffer, int] = {}
        for parent, child in pairs:
            if child.size > parent.size:
                checkpoints[parent] = max(checkpoints.get(parent, 0), last_use[child])
        return checkpoints

    def _run_with_ancestors(self, step: Step) -> None:
        """Run `step`, after recomputing whichever of its operands are not resident."""
        stack = [(step, self._reads_missing_last(step))]
        while stack:
            current, unlocked_reads = stack[-1]
            while unlocked_reads and unlocked_reads[-1] in self._resident:
                self._locks[unlocked_reads.pop()] += 1
            if unlocked_reads:
                producer = unlocked_reads[-1].producer
                stack.append((producer, self._reads_missing_last(producer)))
                continue
            self._execute(current)
            stack.pop()
            if stack:
                self._finish_recomputing(current.writes[0])

    def _reads_missing_last(self, step: Step) -> list[Buffer]:
        """Return the reads as a stack with the missing ones on top, to be recomputed first.

        Locking the resident reads during that recomputation would only take up memory.
        """
        return sorted(step.reads, key=self._resident.__contains__, reverse=True)

    def _execute(self, step: Step) -> None:
        """Evict buffers until `step` fits, then append it to the order and unlock its reads."""
        if len(self._order) > (_MAX_REPEATS_PER_STEP + 1) * len(self._steps) + _EXTRA_REPEATS:
            raise _DoesNotFit
        needed_bytes = step.allocated_bytes
        while self._free_bytes < needed_bytes:
            self._evict(self._pick_victim())
        self._free_bytes -= needed_bytes - step.scratch
        self._resident.update(step.writes)
        self._locks.subtract(step.reads)
        self._order.append(step)

    def _finish_recomputing(self, buffer: Buffer) -> None:
        """Record that `buffer` is no longer evicted, so its parents need not stay for it."""
        self._evicted.pop(buffer).root().ns -= buffer.producer.ns
        for parent in buffer.producer.reads:
            del self._dependents[parent][buffer]
            if not self._dependents[parent]:
                del self._dependents_due[parent]
        self._release([*buffer.producer.reads, buffer])

    def _release(self, buffers: Iterable[Buffer]) -> None:
        """Free the unlocked buffers that nothing needs. The others become eviction candidates."""
        for buffer in buffers:
            if buffer not in self._resident or self._locks[buffer]:
                continue
            if self._is_needed(buffer) or self._checkpoints.get(buffer, 0) > self._now:
                self._push_candidate(buffer, 0.0)
            else:
                self._free(buffer)

    def _is_needed(self, buffer: Buffer) -> bool:
        return bool(self._uses[buffer]) or buffer in self._dependents_due

    def _next_use(self, buffer: Buffer) -> int:
        uses = self._uses[buffer]
        never = len(self._steps)
        return min(uses[-1] if uses else never, self._dependents_due.get(buffer, never))

    def _push_candidate(self, buffer: Buffer, score: float) -> None:
        ticket = self._tickets[buffer] = next(self._counter)
        heapq.heappush(self._heap, (score, ticket, buffer))

    def _free(self, buffer: Buffer) -> None:
        self._resident.remove(buffer)
        self._tickets.pop(buffer, None)
        self._free_bytes += buffer.size

    def _pick_victim(self) -> Buffer:
        """Return the candidate with about the lowest score. Scores are computed lazily."""
        while self._heap:
            bound, ticket, buffer = heapq.heappop(self._heap)
            if self._tickets.get(buffer) != ticket or self._locks[buffer]:
                continue
            score = self._score(buffer)
            if score <= bound * _SCORE_SLACK:
                return buffer
            if score < math.inf:
                self._push_candidate(buffer, score)
        raise _DoesNotFit

    def _score(self, buffer: Buffer) -> float:
        """Return the cost of evicting `buffer` over the benefit, or infinity if it must stay."""
        policy, producer = self._policy, buffer.producer
        if not self._is_needed(buffer):  # It is resident only as a checkpoint.
            wait = self._checkpoints[buffer] - self._now
            distance = max(1, wait) ** policy.distance_exponent
            return float(producer.ns / (_CHECKPOINT_DISCOUNT * buffer.size * distance))
        if not producer.repeatable:
            return math.inf
        due = self._next_use(buffer)
        ns, freed, ancestors = 0, buffer.size, {buffer}
        clusters = {self._evicted[dependent].root() for dependent in self._some_dependents(buffer)}
        pending = [buffer]
        while pending:
            step = pending.pop().producer
            ns += step.ns
            for parent in step.reads:
                if parent in ancestors:
                    continue
                ancestors.add(parent)
                uses, repeatable = self._uses[parent], parent.producer.repeatable
                if parent in self._evicted:
                    clusters.add(self._evicted[parent].root())
                elif parent in self._resident:
                    if parent not in self._dependents_due and (not uses or uses[0] < due):
                        freed -= parent.size  # The parent would have to stay resident instead.
                elif not repeatable or len(ancestors) > _MAX_ANCESTORS:
                    return math.inf
                else:
                    pending.append(parent)
        neighbour_ns = policy.neighbour_weight * sum(cluster.ns for cluster in clusters)
        # The floor keeps the score finite for an eviction that frees nothing by itself.
        benefit = (
            max(freed, buffer.size * _MIN_FREED_FRACTION)
            * max(1, due - self._now) ** policy.distance_exponent
        )
        return float((ns + neighbour_ns) / benefit)

    def _some_dependents(self, buffer: Buffer) -> Iterable[Buffer]:
        """Return a bounded number of the dependents, so that the search does not go quadratic."""
        return itertools.islice(self._dependents[buffer], _MAX_ANCESTORS)

    def _evict(self, buffer: Buffer) -> None:
        """Free `buffer`. If it is needed again, mark it and its freed ancestors as evicted."""
        self._free(buffer)
        if not self._is_needed(buffer):
            return
        due, cluster = self._next_use(buffer), _Cluster(0)
        neighbours = list(self._some_dependents(buffer))
        self._evicted[buffer] = cluster
        pending = [buffer]
        while pending:
            dependent = pending.pop()
            cluster.ns += dependent.producer.ns
            for parent in dependent.producer.reads:
                self._dependents[parent][dependent] = None
                self._dependents_due[parent] = min(due, self._dependents_due.get(parent, due))
                if parent in self._evicted:
                    neighbours.append(parent)
                elif parent not in self._resident:
                    self._evicted[parent] = cluster
                    pending.append(parent)
        for neighbour in neighbours:
            if (other := self._evicted[neighbour].root()) is not cluster:
                other.merged_into = cluster
                cluster.ns += other.ns
