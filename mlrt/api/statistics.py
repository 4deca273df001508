"""A snapshot of a runtime, for people and for monitoring."""

from __future__ import annotations

from collections.abc import Iterator
from time import perf_counter

import attrs

from mlrt.errors import escape_controls
from mlrt.execution.context import CallContext
from mlrt.execution.diagnostics import Wait, waits_of
from mlrt.execution.try_call_fallbacks import FallbackStatistics
from mlrt.runtime.engine import Engine, Request
from mlrt_scheduler.futures import Signal


@attrs.frozen
class CallStatistics:
    """One live call, in `RuntimeStatistics.calls`.

    Attributes:
        function: The name of the function that was called.
        age_s: The seconds since the call was made.
        queued: Whether it still waits for a place among the calls in flight.
        waits: What each of its streams waits for, leaving out waits that the compiler added.
        priority: Its priority, from `with_options`.
    """

    function: str
    age_s: float
    queued: bool
    waits: tuple[Wait, ...]
    priority: int = 0


@attrs.frozen
class RuntimeStatistics:
    """A snapshot from `Runtime.statistics`. Printing it gives a line for each call and each wait.

    Attributes:
        workers: How many threads may compute at once.
        busy_workers: How many are computing.
        calls_in_flight: How many calls are running.
        calls_queued: How many calls wait for a place among those.
        calls: All those calls, the oldest first.
        fallbacks: How often each `mlrt.try_call` has fallen back, since the runtime was opened.
        shed: How many calls it has refused since then, because they would have been late.
        queue_time_s: How long the calls that have ended waited in all: for a place in flight, for
            a batch to start, and for workers. Streams that wait at the same time each count.

    Example:
        >>> import trio
        >>> async def main():
        ...     async with mlrt.open_runtime(2) as runtime:
        ...         print(runtime.statistics())
        >>> trio.run(main)
        0 of 2 workers busy, 0 calls in flight, 0 queued
    """

    workers: int
    busy_workers: int
    calls_in_flight: int
    calls_queued: int
    calls: tuple[CallStatistics, ...]
    fallbacks: tuple[FallbackStatistics, ...]
    shed: int = 0
    queue_time_s: float = 0.0

    def __str__(self) -> str:
        lines = [
            f"{self.busy_workers} of {self.workers} workers busy, "
            f"{self.calls_in_flight} calls in flight, {self.calls_queued} queued"
            + (f", {self.shed} shed" if self.shed else "")
        ]
        for call in self.calls:
            lines.append(escape_controls(f"call of @{call.function}, {call.age_s:.3f} s old"))
            lines += [f"  {wait}" for wait in call.waits]
        for fallback in self.fallbacks:
            event = f"try_call at {fallback.location} fell back {fallback.count} times"
            lines.append(escape_controls(f"{event}: {fallback.cause}"))
        return "\n".join(lines)


def statistics_of(engine: Engine) -> RuntimeStatistics:
    calls = tuple(map(_call_statistics, engine.calls.copy()))
    queued = sum(call.queued for call in calls)
    pool, fallbacks = engine.pool, engine.fallbacks.statistics()
    shed = engine.shedder.count if engine.shedder else 0
    return RuntimeStatistics(
        pool.size, pool.busy, len(calls) - queued, queued, calls, fallbacks, shed, engine.queued_s
    )


def _call_statistics(call: Request) -> CallStatistics:
    name, location = call.entry.name, str(call.entry.signature.location)

    def waits(context: CallContext) -> Iterator[Wait]:
        """Yield the waits of the call, or of a nested call such as a `try_call`'s attempt."""
        with context.lock_frames() as is_still:
            blocked_streams = waits_of(context) if is_still else {}
        if not is_still:
            yield Wait(name, location, "its kernels to finish")
        for stream, blocked in blocked_streams.items():
            awaited = stream.waiting
            if blocked.at_compiler_op:
                continue
            if blocked.wait is not None:
                yield blocked.wait
            elif isinstance(awaited, Signal):  # An input, or admission: no op is waiting yet.
                yield Wait(name, location, awaited.description)
        for child in context.children.copy():
            yield from waits(child)

    queued = call.permit is not None and not call.permit.signal.done
    age_s = perf_counter() - call.began
    return CallStatistics(name, age_s, queued, tuple(waits(call)), -call.urgency.rank)
