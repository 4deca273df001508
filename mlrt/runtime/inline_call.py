"""Runs a short call on its caller's thread, with no scheduler.

Setting up a scheduled call takes some 75 µs once kernels have emptied the caches. A function with
an inline form first gets a light budget, which any thread can afford. If that is too little, a
blocking call gets a larger one, in a worker slot. Otherwise the call starts again, scheduled.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from mlrt.eventlog.recording import Recording
from mlrt.execution.context import QUIET, InlineContext, Services
from mlrt.execution.inline import InlineForm, NeedsScheduler
from mlrt.plan import thresholds
from mlrt_scheduler import interrupts
from mlrt_scheduler.policy import HEAVY_NS

_BACKOFF_FACTOR, _MAX_SKIPPED_CALLS = 8, 4096


class _Backoff:
    """Skips an attempt for more and more calls, while it keeps wasting work."""

    __slots__ = ("skips", "penalty")

    def __init__(self) -> None:
        self.skips = 0
        self.penalty = 0  # The skips after the next waste. Each success takes one off.

    def note_waste(self) -> None:
        self.skips = self.penalty
        self.penalty = min(_MAX_SKIPPED_CALLS, (self.penalty + 1) * _BACKOFF_FACTOR)


class InlinePath:
    """The inline path of one exported function. Races between threads only affect its backoff."""

    def __init__(self, light_budget_ns: int) -> None:
        self._light_budget_ns = light_budget_ns
        self._light, self._blocking = _Backoff(), _Backoff()

    def try_run(
        self,
        form: InlineForm,
        services: Services,
        arguments: Sequence[Any],
        timeout: float | None,
        log: Recording | None,
        may_block: bool,
    ) -> list[Any] | None:
        """The results, or None if the call needs the scheduler."""
        context, budget_ns, limit_ns = services.inline_context, self._light_budget_ns, math.inf
        if timeout is not None or log is not None:
            # Under a deadline, work of unknown size has to be cancellable.
            context = InlineContext(
                services.threads, log, HEAVY_NS if timeout is None else math.inf
            )
            limit_ns = thresholds.inline_limit_ns(timeout)
            budget_ns = int(min(budget_ns, limit_ns))
        needed_ns, backoff = 0.0, self._light
        if backoff.skips > 0:
            backoff.skips -= 1
        else:
            try:
                if log is not None:
                    log.begin_inline(arguments)
                results = QUIET.copy().run(form, context, budget_ns, *arguments) or []
            except NeedsScheduler as gave_up:
                needed_ns = gave_up.needed_ns
                if gave_up.wasted:
                    backoff.note_waste()
            else:
                if backoff.penalty > 0:
                    backoff.penalty -= 1
                return results
        limit_ns = min(limit_ns, thresholds.BLOCKING_BUDGET_NS)
        if not may_block or max(needed_ns, budget_ns) >= limit_ns:
            return None
        return self._try_blocking(form, services, arguments, context, int(limit_ns), log)

    @interrupts.protect  # Light work holds nothing, and so is spared the cost of this.
    def _try_blocking(
        self,
        form: InlineForm,
        services: Services,
        arguments: Sequence[Any],
        light_context: InlineContext,
        budget_ns: int,
        log: Recording | None,
    ) -> list[Any] | None:
        pool, backoff = services.pool, self._blocking
        if backoff.skips > 0:
            backoff.skips -= 1
            return None
        had_slot = pool.holds_slot()  # As it has when a user's kernel makes the call.
        if not had_slot and not pool.try_acquire_slot():
            return None
        try:
            threads = services.threads.for_one_call()
            interrupts.on_interrupt(lambda: threads.cancel_flag.__setitem__(0, 1))
            context = InlineContext(threads, log, light_context.unknown_work_ns)
            if log is not None:
                log.begin_inline(arguments)
            results = QUIET.copy().run(form, context, budget_ns, *arguments) or []
        except NeedsScheduler as gave_up:
            if gave_up.wasted:
                backoff.note_waste()
            return None
        finally:
            if not had_slot:
                pool.release_slot()
        backoff.penalty = max(0, backoff.penalty - 1)
        return results
