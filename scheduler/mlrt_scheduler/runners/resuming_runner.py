"""Runs a blocking function on a thread, which then resumes the stream that waited for it.

Handing the stream back to its owner would take a thread's wake-up, and so would the stream's next
task. Here a chain of tasks with only light work between them runs on one thread, and the owner
sleeps until the call ends or is cancelled.
"""

from __future__ import annotations

import functools
from threading import get_ident
from time import perf_counter
from typing import cast

from mlrt_scheduler.call import Call, Guest
from mlrt_scheduler.runners import blocking_runner
from mlrt_scheduler.tasks import Task

# Before a task, its thread resumes other streams for this long, which waking the owner would take.
_MAX_DELAY_S = 50e-6


class ResumingRunner:
    """Runs the tasks of a `Call`, as `BlockingRunner` does."""

    def start(self, task: Task) -> None:
        call = cast(Call, task.call)
        guest = call.guests.get(get_ident())
        if guest is not None and guest.next_task is None:
            guest.next_task, guest.leaves_at = task, perf_counter() + _MAX_DELAY_S
            return
        import trio

        # The thread gets no name, which would take two system calls.
        serve = functools.partial(_serve, call, [task])
        trio.lowlevel.start_thread_soon(serve, lambda _: call.job_finished())


def _serve(call: Call, first: list[Task]) -> None:
    """Run a chain of tasks. The first is in a list, so that its tensors are freed after it."""
    task: Task | None = first.pop()
    while task is not None:
        value, error, guest = None, None, Guest()
        try:
            value = blocking_runner.run(task)
        except BaseException as raised:
            error = raised
        call.finish_and_resume(guest, task, value, error)
        if (task := guest.next_task) is not None and (call.ready or call.needs_cycle_check):
            call.notify()
