"""Runs a short call on its caller's thread, with no scheduler.

Setting up a scheduled call takes some 75 µs once kernels have emptied the caches. A function with
an inline form first gets a light budget, which any thread can afford. If that is too little, a
blocking call gets a larger one, in a worker slot. Otherwise the call starts again, scheduled.
"""

from __future__ import annotations

from collections.abc import Sequence
from time import perf_counter
from typing import Any, Protocol

import attrs

from mlrt.errors import DeadlineError, escape_controls
from mlrt.eventlog.recording import Recording
from mlrt.execution import diagnostics
from mlrt.execution.context import QUIET, InlineContext, Services
from mlrt.execution.inline_form import InlineForm, NeedsScheduler
from mlrt.plan import thresholds
from mlrt_scheduler import interrupts

# After each inline attempt that wastes work, about so many times more calls skip the attempt.
_BACKOFF_FACTOR = 8
_MAX_SKIPPED_CALLS = 4096  # The limit of that growth, so that the attempt is still retried.


def deadline_error(function: str, timeout: float | None) -> DeadlineError:
    name = escape_controls(function)
    return DeadlineError(f"@{name} did not finish within its timeout of {timeout} s")


class _Backoff:
    """Skips an attempt for more and more calls, while it keeps wasting work."""

    __slots__ = ("skips", "penalty")

    def __init__(self) -> None:
        self.skips = 0  # How many of the next calls skip the attempt.
        self.penalty = 0  # `skips` after the next wasted attempt. Each success takes one off.

    def note(self, gave_up: NeedsScheduler) -> None:
        if gave_up.wasted:
            self.skips = self.penalty
            self.penalty = min(_MAX_SKIPPED_CALLS, (self.penalty + 1) * _BACKOFF_FACTOR)


class InlinePath(Protocol):
    """The way in which one exported function runs without the scheduler, if it can."""

    def try_run(
        self,
        form: InlineForm | None,
        services: Services,
        arguments: Sequence[Any],
        timeout: float | None,
        log: Recording | None,
        may_block: bool = True,
    ) -> list[Any] | None:
        """Return the results, or None if the call needs the scheduler. Raises the call's error."""


class InlineFormPath:
    """The inline path on the host. Races between threads only affect its backoff."""

    def __init__(self, name: str, light_budget_ns: float) -> None:
        self._name, self._light_budget_ns = name, light_budget_ns
        self._light, self._blocking = _Backoff(), _Backoff()

    def try_run(
        self,
        form: InlineForm | None,
        services: Services,
        arguments: Sequence[Any],
        timeout: float | None,
        log: Recording | None,
        may_block: bool = True,
    ) -> list[Any] | None:
        """The light attempt is written out here, since a tiny call would notice one more frame."""
        if form is None:
            return None
        context, budget_ns = services.inline_context, self._light_budget_ns
        if timeout is not None:
            if not timeout:
                return None
            context, deadline = services.deadline_context, perf_counter() + timeout
            if (limit_ns := timeout * thresholds.INLINE_NS_PER_TIMEOUT_S) < budget_ns:
                budget_ns = limit_ns
        if log is not None:
            context = attrs.evolve(context, trace=log)
            log.begin_inline(arguments)
        results, needed_ns, backoff = None, budget_ns, self._light
        try:
            if backoff.skips > 0:
                backoff.skips -= 1
            else:
                try:
                    results = QUIET.copy().run(form, context, budget_ns, *arguments) or []
                    if backoff.penalty > 0:
                        backoff.penalty -= 1
                except NeedsScheduler as gave_up:
                    needed_ns = max(needed_ns, gave_up.needed_ns)
                    backoff.note(gave_up)
            if results is None:
                budget_ns = thresholds.blocking_budget_ns(timeout)
                if not may_block or needed_ns >= budget_ns:
                    return None
                results = self._try_blocking(form, services, arguments, context, budget_ns)
            # An async caller's clock may not be this one, and its work is light.
            if timeout and may_block and results is not None and perf_counter() > deadline:
                raise deadline_error(self._name, timeout)
        except Exception as error:
            if log is not None:
                log.end(failed=True)
            explained = diagnostics.explain(error)
            raise explained from explained.__cause__
        return results

    @interrupts.protect  # The light attempt holds no slot, so it needs no such protection.
    def _try_blocking(
        self,
        form: InlineForm,
        services: Services,
        arguments: Sequence[Any],
        light_context: InlineContext,
        budget_ns: float,
    ) -> list[Any] | None:
        """Run `form` with the larger budget in a worker slot. Returns None if it cannot."""
        pool, backoff = services.pool, self._blocking
        if backoff.skips > 0:
            backoff.skips -= 1
            return None
        had_slot = pool.holds_slot()  # True when a user's kernel makes the call.
        if not had_slot and not pool.try_acquire_slot():
            return None
        try:
            threads = services.threads.for_one_call()
            interrupts.on_interrupt(lambda: threads.cancel_flag.__setitem__(0, 1))
            context = InlineContext(threads, light_context.trace, light_context.unknown_work_ns)
            if context.trace is not None:
                context.trace.begin_inline(arguments)
            results = QUIET.copy().run(form, context, budget_ns, *arguments) or []
        except NeedsScheduler as gave_up:
            backoff.note(gave_up)
            return None
        finally:
            if not had_slot:
                pool.release_slot()
        backoff.penalty = max(0, backoff.penalty - 1)
        return results
