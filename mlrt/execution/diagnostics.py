"""Turns what the scheduler knows (tracebacks, suspended frames) into reports on the program."""

from __future__ import annotations

import contextlib
import traceback
from typing import Any

import attrs

from mlrt.errors import DeadlockError, Error, QueueClosedError, escape_controls
from mlrt.execution.line_tables import FramePosition, position_of
from mlrt.ir.kernel_errors import kernel_error
from mlrt_ops.core.kernel import Kernel
from mlrt_scheduler.call import Call, Deadlock
from mlrt_scheduler.futures import Frame, Signal, Stream
from mlrt_scheduler.pool import Job


@attrs.frozen
class Wait:
    """One stream that is waiting, in `CallStatistics.waits`.

    Attributes:
        function: The function that the stream runs.
        location: The source line or the model's node at which it waits.
        waiting_for: What it waits for, in words.
    """

    function: str
    location: str
    waiting_for: str

    def __str__(self) -> str:
        return escape_controls(f"@{self.function} ({self.location}) waits for {self.waiting_for}")


@attrs.frozen
class Blocked:
    """What one stream is waiting for, for deadlock detection and for statistics."""

    wait: Wait | None  # None for a stream that runs no op of the program.
    provider: Stream | None  # The stream that must provide what it waits for.
    at_compiler_op: bool  # Whether it waits for another stream of its own function.


def explain(error: BaseException) -> BaseException:
    """Return the error for a call to raise, given the exception that stopped it."""
    if isinstance(error, Deadlock):
        return DeadlockError(*error.args)
    if not isinstance(error, Exception):
        return error
    position = _failing_position(error)
    explained: BaseException = error
    if position is not None and isinstance(error, QueueClosedError):
        explained = QueueClosedError(f"{position.location}: {position.name}: {error}")
    elif position is not None and not isinstance(error, Error):
        explained = kernel_error(position.name, position.location, position.operands, error)
    elif not isinstance(error, Error):
        explained = Error(f"the call failed: {error!r}")
        explained.__cause__ = error
    _forget_tensors(error)
    return explained


def _forget_tensors(error: BaseException) -> None:
    """Keep the lines of the traceback, but not the buffers that its frames held."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        with contextlib.suppress(RuntimeError):  # It is still running.
            frame.clear()


def _failing_position(error: BaseException) -> FramePosition | None:
    """Return the innermost op of this call in the traceback.

    Generated frames beyond a kernel belong to another call, which that kernel made.
    """
    innermost = None
    for frame, line in traceback.walk_tb(error.__traceback__):
        innermost = position_of(frame, line) or innermost
        if innermost and innermost.op and isinstance(innermost.op.definition, Kernel):
            break
    return innermost


def _positions(stream: Stream) -> list[FramePosition]:
    """Return the op that each of the stream's generated frames is at, innermost first."""
    frames: list[Frame] = [stream.frame, *reversed(stream.callers)]
    live = (getattr(frame, "gi_frame", None) for frame in frames)
    running = stream.waiting is None
    return list(filter(None, (position_of(f, f.f_lineno, running) for f in live if f)))


def _describe_wait(stream: Stream, position: FramePosition, has_worker: bool | None) -> str:
    """Say what `stream` waits for. `has_worker` is None if it has not asked for a worker."""
    awaited, op = stream.waiting, position.op
    if awaited is None:
        if getattr(stream.frame, "gi_running", False) and has_worker is not False:
            return f"{position.name} to finish"
        return "a worker" if has_worker is False else "its turn"
    if isinstance(awaited, Signal):
        return awaited.description
    if op is None:
        return "its loop"
    if position.is_compiler_op:
        value_name = op.results[0].name if op.results else ""
        return f"the value of %{value_name}" if value_name else "earlier ops of its function"
    for value, operand in zip(op.operands, position.operands, strict=False):
        if operand is awaited:
            kind = "handle" if isinstance(awaited, Stream) else "future"
            return f"{kind} %{value.name}" if value.name else "another stream"
    return f"the iterations of {position.name}"


def _providers(positions: dict[Stream, list[FramePosition]]) -> dict[Any, Stream]:
    """Map each future or handle to the stream that has to fulfil it."""
    providers: dict[Any, Stream] = {}
    for stream, stack in positions.items():
        providers[stream] = stream
        for position in stack:
            providers.update(dict.fromkeys(position.promises, stream))
        if not stack and stream.waiting and (frame := getattr(stream.frame, "gi_frame", None)):
            # A frame of this package keeps its promises in a local with one of these names.
            local_values = frame.f_locals
            promises = local_values.get("promises", [local_values.get("promise")])
            providers.update(dict.fromkeys(promises, stream))
    providers.pop(None, None)
    return providers


def waits_of(call: Call) -> dict[Stream, Blocked]:
    """Return what each stream of `call` is waiting for."""
    positions = {stream: _positions(stream) for stream in call.streams.copy()}
    providers = _providers(positions)
    jobs = (job for job in call.activity.copy() if isinstance(job, Job))
    has_worker = {job.stream: call.pool.has_started(job) for job in jobs}
    blocked = {}
    for stream, stack in positions.items():
        wait = None
        if stack:
            waiting_for = _describe_wait(stream, stack[0], has_worker.get(stream))
            wait = Wait(stack[0].function, str(stack[0].location), waiting_for)
        at_compiler_op = bool(stack and stack[0].is_compiler_op and stream.waiting)
        blocked[stream] = Blocked(wait, providers.get(stream.waiting), at_compiler_op)
    return blocked
