"""Runs blocking functions on trio's cache of threads, which needs no event loop."""

from __future__ import annotations

from typing import Any

from mlrt_scheduler.tasks import Task


def run(task: Task) -> Any:
    """Call the task's function on this thread, unless its call has stopped."""
    # A running thread cannot be stopped. So an interrupt only removes the task from the work that
    # the call waits for: the call ends, and the function runs on by itself.
    task.interrupt = lambda: task.call.activity.discard(task)
    return None if task.call.stopped else task.context.run(task.function)


class BlockingRunner:
    """Runs each task's blocking function on a thread of its own."""

    def start(self, task: Task) -> None:
        import trio

        def deliver(outcome: Any) -> None:
            task.finish(getattr(outcome, "value", None), getattr(outcome, "error", None))

        trio.lowlevel.start_thread_soon(lambda: run(task), deliver, "mlrt-blocking")
