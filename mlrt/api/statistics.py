"""A snapshot of a runtime, for people and for monitoring."""

from __future__ import annotations

from collections.abc import Iterator
from time import perf_counter

import attrs

from mlrt.errors import printable
from mlrt.execution.context import CallContext
from mlrt.execution.diagnostics import Wait, waits_of
from mlrt.execution.fallbacks import FallbackStatistics
from mlrt.runtime.engine import Engine, Request
from mlrt_scheduler.futures import Signal


@attrs.frozen
class CallStatistics:
    function: str
    age_s: float
    queued: bool  # It waits for a place among the calls in flight.
    waits: tuple[Wait, ...]  # One for each stream, but for waits that the compiler added.


@attrs.frozen
class RuntimeStatistics:
    workers: int
    busy_workers: int
    calls_in_flight: int
    calls_queued: int
    calls: tuple[CallStatistics, ...]
    fallbacks: tuple[FallbackStatistics, ...]  # Totals since the runtime was opened.

    def __str__(self) -> str:
        lines = [
            f"{self.busy_workers} of {self.workers} workers busy, "
            f"{self.calls_in_flight} calls in flight, {self.calls_queued} queued"
        ]
        for call in self.calls:
            lines.append(printable(f"call of @{call.function}, {call.age_s:.3f} s old"))
            lines += [f"  {wait}" for wait in call.waits]
        lines += [
            printable(f"try_call at {each.location} fell back {each.count} times: {each.cause}")
            for each in self.fallbacks
        ]
        return "\n".join(lines)


def statistics_of(engine: Engine) -> RuntimeStatistics:
    calls = tuple(map(_of_call, engine.calls.copy()))
    queued = sum(call.queued for call in calls)
    pool, fallbacks = engine.pool, engine.fallbacks.statistics()
    return RuntimeStatistics(pool.size, pool.busy, len(calls) - queued, queued, calls, fallbacks)


def _of_call(call: Request) -> CallStatistics:
    name, place = call.entry.name, str(call.entry.signature.location)

    def waits(part: CallContext) -> Iterator[Wait]:
        with part.held_still() as still:
            found = waits_of(part) if still else {}
        if not still:
            yield Wait(name, place, "its kernels to finish")
        for stream, blocked in found.items():
            awaited = stream.waiting
            if blocked.at_compiler_op:
                continue
            if blocked.wait is not None:
                yield blocked.wait
            elif isinstance(awaited, Signal):  # An input, or admission: no op is waiting yet.
                yield Wait(name, place, awaited.description)
        for child in part.children.copy():
            yield from waits(child)

    queued = call.permit is not None and not call.permit.signal.done
    return CallStatistics(name, perf_counter() - call.began, queued, tuple(waits(call)))
