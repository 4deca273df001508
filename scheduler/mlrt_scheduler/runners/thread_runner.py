"""Runs blocking functions on trio's cache of threads, which needs no event loop."""

from __future__ import annotations

from typing import Any

from mlrt_scheduler.tasks import Task


class ThreadRunner:
    def start(self, task: Task) -> None:
        import trio

        def work() -> Any:
            # A thread cannot be cancelled, so the call abandons it and ends without it.
            task.interrupt = lambda: task.call.activity.discard(task)
            return None if task.call.stopped else task.context.run(task.function)

        def deliver(outcome: Any) -> None:
            task.finish(getattr(outcome, "value", None), getattr(outcome, "error", None))

        trio.lowlevel.start_thread_soon(work, deliver, "mlrt-blocking")
