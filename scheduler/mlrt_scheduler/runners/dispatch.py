"""Starts a task on the runner of its kind."""

from mlrt_scheduler.futures import Signal
from mlrt_scheduler.tasks import RunnerKind, Task


def start_task(task: Task, kind: RunnerKind) -> Signal:
    return task.start(kind)
