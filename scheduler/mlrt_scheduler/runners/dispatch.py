"""Picks the runner for a task."""

from __future__ import annotations

from mlrt_scheduler.futures import Signal
from mlrt_scheduler.runners import background
from mlrt_scheduler.runners.blocking_runner import BlockingRunner
from mlrt_scheduler.tasks import RunnerKind, Task


def start_task(task: Task, kind: RunnerKind) -> Signal:
    """Start `task`, and return its signal.

    A coroutine runs on the owner's event loop if that is of this `kind`, or else in the background.
    """
    if kind == "thread":
        return task.start(BlockingRunner())
    runner = None
    if (loops := task.call.event_loops) is not None:
        runner = loops.trio if kind == "trio" else loops.asyncio
    return task.start(runner or background.runner(kind))
