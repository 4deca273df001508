"""Runs the `mlrt.batch_function` op, and chooses the requests whose rows are joined into one call.

A batch starts at once if its queue has none running. Otherwise it starts when it is full or its
oldest request has waited `max_delay`. But no batch starts while every worker has one: it would only
wait in the pool, where it could not grow.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

from mlrt.batching import padding, policy
from mlrt.batching.batch_queue import BatchQueue, Member, take_turn
from mlrt.batching.batcher import Batcher
from mlrt.batching.join_split import Request
from mlrt.batching.pass_queue import run_sharing
from mlrt.execution.context import CallContext
from mlrt_scheduler.futures import Frame

_LOOKAHEAD = 8  # A batch is chosen from at most this many batches' worth of the first requests.


def batch_function(
    call: CallContext,
    depth: int,
    operands: list[Any],
    callee: Callable[..., Frame],
    *,
    batcher: Batcher,
) -> Frame:
    """Run an `mlrt.batch_function` op, as a scheduler frame, and return the request's results.

    `operands` are the callee's, and then the fills for padding.
    """
    request = batcher.layout.request(operands) if batcher.layout else None
    frame = functools.partial(callee, call, depth, *operands[: batcher.parameter_count])
    if request is not None and batcher.spare_rows(request.rows):
        frame = functools.partial(_run_as_batch, call, batcher, callee, request)
    with batcher.lock:
        batcher.requests += 1
    # A kernel that calls a program holds a worker slot, which a batch might have to wait for.
    if batcher.shares_passes and not call.runs_in_kernel_slot:
        frame = functools.partial(run_sharing, call, batcher, frame)
        if request is None or request.rows >= batcher.max_rows:
            return (yield frame())
    elif request is None or request.rows >= batcher.max_rows or call.runs_in_kernel_slot:
        with batcher.lock:
            batcher.batches += 1
        return (yield frame())

    def run_alone() -> Frame:
        return (yield frame())

    return (yield from take_turn(_RequestQueue, batcher, callee, Member(call, request), run_alone))


def _run_as_batch(
    call: CallContext, batcher: Batcher, callee: Callable[..., Frame], request: Request
) -> Frame:
    (results,) = yield batcher.run_batch(call, callee, [request])
    return results


class _RequestQueue(BatchQueue[Request]):
    """A queue whose subject is the linked callee."""

    def _next_batch(
        self, now: float, waiting: Collection[Member[Request]], running: int
    ) -> Sequence[Member[Request]] | float:
        """Choose a full batch or, if a request is overdue, the first request's batch."""
        batcher, oldest, most_urgent = self._batcher, next(iter(self._waiting)), self._by_urgency[0]
        due = min(oldest.due, most_urgent.due)
        if not policy.has_room_to_join(running, self._workers, batcher.waits_outside):
            return math.inf
        equal_lengths_only = batcher.padding_checker.failed
        mergeable: dict[Hashable, dict[Request, Member[Request]]] = {}
        for member in itertools.islice(waiting, _LOOKAHEAD * batcher.max_rows):
            key = member.work.merge_key, member.work.lengths if equal_lengths_only else None
            mergeable.setdefault(key, {})[member.work] = member
        for members in mergeable.values():
            is_full = sum(request.rows for request in members) >= batcher.max_rows
            if policy.joins_now(is_full, due <= now, running):
                return [members[x] for x in padding.choose_batch(list(members), batcher.max_rows)]
        return due

    def _begin(self, members: Sequence[Member[Request]]) -> bool:
        if len(members) == 1 and self._batcher.shares_passes:
            return False  # It finds company, and is counted, at its first pass over weights.
        self._batcher.batches += 1
        return True

    def _run(self, call: CallContext, works: Sequence[Request]) -> Frame:
        return self._batcher.run_batch(call, self._subject, works)
