"""Searches for the order of steps, with repeats, that fits a budget at the least added cost."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from mlrt.ir.graph import Op
from mlrt.remat import eviction
from mlrt.remat.eviction import Policy
from mlrt.remat.steps import Buffer, Step, memory_curve, peak_bytes

# The problem is NP-hard, and no one policy wins on chains, residual blocks and attention alike.
_POLICIES = (
    Policy(neighbour_weight=1, distance_exponent=1, keeps_checkpoints=False),
    Policy(neighbour_weight=1, distance_exponent=1, keeps_checkpoints=True),
    Policy(neighbour_weight=0.1, distance_exponent=0.5, keeps_checkpoints=True),
    Policy(neighbour_weight=0.02, distance_exponent=0.2, keeps_checkpoints=False),
)
_PRECISION = 32  # The search for the lowest peak ends within one part in this many.
_PRUNING_ROUNDS = 4  # Each round of removing repeats can make room to remove more.
_TIGHTENING_FACTOR = 0.7  # How `best_effort` lowers the budget between attempts.
_BISECTION_POLICIES = _POLICIES[:2]  # `lowest_peak` tries many budgets, so it uses only these.


class OrderSearch:
    """Searches the orders of one function's steps. `without_repeats` only reorders them.

    Orders leave out views: a view costs nothing, so `rewriting` takes it wherever it is needed.
    """

    def __init__(self, steps: Sequence[Step]) -> None:
        original = [step for step in steps if not step.is_view]
        hoisted = [step for step in _hoist_freeing_steps(steps) if not step.is_view]
        self.without_repeats = min(original, hoisted, key=peak_bytes)
        # No order can go below what one step reads and allocates.
        self._min_peak = max(
            step.allocated_bytes + sum(buffer.size for buffer in step.reads)
            for step in self.without_repeats
        )

    def cheapest_within(self, budget: int) -> list[Step] | None:
        """Return the quickest order that any policy finds within `budget`, or None."""
        if peak_bytes(self.without_repeats) <= budget:
            return self.without_repeats
        if budget < self._min_peak:
            return None
        orders = (eviction.find_order(self.without_repeats, budget, policy) for policy in _POLICIES)
        pruned = (_remove_needless_repeats(order, budget) for order in orders if order)
        return min(pruned, key=total_ns, default=None)

    def lowest_peak(self) -> list[Step]:
        """Return the order with the lowest peak, found by geometric bisection of the budget."""
        best, low = self.without_repeats, self._min_peak
        high, budget = peak_bytes(best), low
        while (high - low) * _PRECISION > high:
            orders = (
                eviction.find_order(self.without_repeats, budget, policy)
                for policy in _BISECTION_POLICIES
            )
            if order := next(filter(None, orders), None):
                best = _remove_unread_writes(order)
                high = peak_bytes(best)
            else:
                low = budget + 1
            budget = int((low * high) ** 0.5)
        return min(
            _remove_needless_repeats(best, high), self.cheapest_within(high) or best, key=total_ns
        )

    def best_effort(self, budget: int) -> list[Step]:
        """Return an order within `budget` if possible, or else the one with the lowest peak.

        This is for when `cheapest_within` has failed. With a generous budget, a policy may start to
        evict so late that the buffers are too far from their resident ancestors to recompute. So a
        tighter budget can succeed where a looser one failed.
        """
        lowest, tighter = self.lowest_peak(), budget
        if (lowest_bytes := peak_bytes(lowest)) >= budget:
            return lowest
        order = None
        while not order and (tighter := int(tighter * _TIGHTENING_FACTOR)) > lowest_bytes:
            order = self.cheapest_within(tighter)
        return _remove_needless_repeats(order or lowest, budget)


def total_ns(order: Sequence[Step]) -> int:
    return sum(step.ns for step in order)


def _hoist_freeing_steps(steps: Sequence[Step]) -> list[Step]:
    """Reorder the steps so that one which frees as much as it allocates runs as early as it can.

    A step is credited with an equal share of each buffer among that buffer's remaining readers.
    """
    step_of: dict[Op | None, Step] = {op: step for step in steps for op in step.ops}
    readers = Counter(buffer for step in steps if not step.is_view for buffer in step.reads)
    users: defaultdict[Step, list[Step]] = defaultdict(list)
    unmet_inputs: Counter[Step] = Counter()
    for step in steps:
        for value in step.inputs:
            if value.op in step_of:
                users[step_of[value.op]].append(step)
                unmet_inputs[step] += 1
    order: dict[Step, None] = {}

    def frees_memory(step: Step) -> bool:
        if step.is_view:
            return True
        return step.allocated_bytes <= sum(buffer.size / readers[buffer] for buffer in step.reads)

    for first in steps:
        pending = [first]
        while pending:
            if (step := pending.pop()) in order:
                continue
            order[step] = None
            readers.subtract(() if step.is_view else step.reads)
            unmet_inputs.subtract(users[step])
            pending += [
                user
                for user in users[step][::-1]
                if user.movable and not unmet_inputs[user] and frees_memory(user)
            ]
    return list(order)


def _remove_unread_writes(order: Sequence[Step]) -> list[Step]:
    """Remove each computation of a buffer that is evicted before it is read.

    The buffer is computed again later, so its step has in effect only moved.
    """
    read_later: set[Buffer] = set()
    ever_read = {buffer for step in order for buffer in step.reads}
    remaining = []
    for step in reversed(order):
        if not step.repeatable or step.writes[0] in read_later or step.writes[0] not in ever_read:
            remaining.append(step)
            read_later.difference_update(step.writes)
            read_later.update(step.reads)
    return remaining[::-1]


def _remove_needless_repeats(order: Sequence[Step], budget: int) -> list[Step]:
    """Remove the recomputations of buffers that `budget` has room to keep.

    The most expensive per byte are removed first.
    """
    pruned = _remove_unread_writes(order)
    for _ in range(_PRUNING_ROUNDS):
        curve = np.array(memory_curve(pruned))
        last_access: dict[Buffer, int] = {}
        gaps = []  # For each repeat: ns per byte, the times when the buffer is absent, its size.
        for time, step in enumerate(pruned):
            if step.repeatable and (buffer := step.writes[0]) in last_access:
                gaps.append((step.ns / buffer.size, last_access[buffer] + 1, time, buffer.size))
            last_access.update(dict.fromkeys([*step.reads, *step.writes], time))
        needless = set()
        for _, start, end, size in sorted(gaps, reverse=True):
            if curve[start:end].max(initial=0) + size <= budget:
                curve[start:end] += size
                needless.add(end)
        if not needless:
            break
        pruned = _remove_unread_writes(
            [step for time, step in enumerate(pruned) if time not in needless]
        )
    return pruned
