"""Turns what the scheduler knows (tracebacks, suspended frames) into words about the program."""

from __future__ import annotations

import contextlib
import traceback
from typing import Any

import attrs

from mlrt.codegen.source import FramePosition, position_of
from mlrt.errors import DeadlockError, Error, QueueClosedError, printable
from mlrt.ir.failures import kernel_error
from mlrt_scheduler.call import Call, Deadlock
from mlrt_scheduler.futures import Frame, Signal, Stream
from mlrt_scheduler.pool import Job


@attrs.frozen
class Wait:
    """One stream that is waiting."""

    function: str
    location: str
    waiting_for: str

    def __str__(self) -> str:
        return printable(f"@{self.function} ({self.location}) waits for {self.waiting_for}")


@attrs.frozen
class Blocked:
    wait: Wait | None  # None for a stream that runs no op of the program.
    provider: Stream | None  # The stream that must provide what it waits for.
    added: bool  # It waits at an op that the compiler made.


def explain(error: BaseException) -> BaseException:
    """The error that a call raises, for the exception that stopped it."""
    if isinstance(error, Deadlock):
        return DeadlockError(*error.args)
    if not isinstance(error, Exception):
        return error
    # The first linked frame is the call's own; a later one belongs to a call that a kernel made.
    site = next(
        filter(None, (position_of(*at) for at in traceback.walk_tb(error.__traceback__))), None
    )
    explained: BaseException = error
    if site is not None and isinstance(error, QueueClosedError):
        explained = QueueClosedError(f"{site.location}: {site.name}: {error}")
    elif site is not None and not isinstance(error, Error):
        explained = kernel_error(site.name, site.location, site.operands, error)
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


def _sites(stream: Stream) -> list[FramePosition]:
    """The stream's linked frames, innermost first."""
    frames: list[Frame] = [stream.frame, *reversed(stream.callers)]
    live = (getattr(frame, "gi_frame", None) for frame in frames)
    running = stream.waiting is None
    return list(filter(None, (position_of(f, f.f_lineno, running) for f in live if f)))


def _wait(stream: Stream, site: FramePosition, seated: bool | None) -> Wait:
    """`seated` says whether the stream's job has a worker; None if it has no job."""
    awaited = stream.waiting
    if awaited is None:
        running = getattr(stream.frame, "gi_running", False)
        what = (
            f"{site.name} to finish" if running else "a worker" if seated is False else "its turn"
        )
        return Wait(site.function, str(site.location), what)
    if isinstance(awaited, Signal):
        return Wait(site.function, str(site.location), awaited.description)
    values = site.op.operands if site.op else ()
    name = next((v.name for v, x in zip(values, site.operands, strict=False) if x is awaited), None)
    if site.added:
        made = site.op.results[0].name if site.op and site.op.results else ""
        what = f"the value of %{made}" if made else "earlier ops of its function"
    elif name is None:
        what = "its loop" if site.op is None else f"the iterations of {site.name}"
    else:
        what = (
            f"{'handle' if isinstance(awaited, Stream) else 'future'} %{name}"
            if name
            else "another stream"
        )
    return Wait(site.function, str(site.location), what)


def waits_of(call: Call) -> dict[Stream, Blocked]:
    sites = {stream: _sites(stream) for stream in call.streams.copy()}
    holders: dict[Any, Stream] = {}
    for stream, own in sites.items():
        holders[stream] = stream
        for site in own:
            holders.update(dict.fromkeys(site.promises, stream))
        if not own and stream.waiting and (frame := getattr(stream.frame, "gi_frame", None)):
            held = frame.f_locals  # One of our own frames, which names its promises so.
            holders.update(dict.fromkeys(held.get("promises", [held.get("promise")]), stream))
    holders.pop(None, None)
    found = (job for job in call.activity.copy() if isinstance(job, Job))
    jobs = {job.stream: call.pool.has_started(job) for job in found}
    return {
        stream: Blocked(
            _wait(stream, own[0], jobs.get(stream)) if own else None,
            holders.get(stream.waiting),
            bool(own and own[0].added and stream.waiting),
        )
        for stream, own in sites.items()
    }
