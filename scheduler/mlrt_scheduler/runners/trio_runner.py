"""Runs coroutines on a trio loop."""

from __future__ import annotations

import attrs
import trio

from mlrt_scheduler.tasks import Task


@attrs.define(unsafe_hash=True)
class TrioRunner:
    """Starts each task as a system task. It needs no nursery: the call's owner waits for it."""

    _token: trio.lowlevel.TrioToken  # Runners for one loop are equal.

    def start(self, task: Task) -> None:
        self._token.run_sync_soon(self._spawn, task)

    def _spawn(self, task: Task) -> None:
        trio.lowlevel.spawn_system_task(
            self._run, task, name=task.signal.description, context=task.context
        )

    async def _run(self, task: Task) -> None:
        value = None
        try:
            with trio.CancelScope() as scope:
                task.interrupt = lambda: self._token.run_sync_soon(scope.cancel)
                if not task.call.stopped:
                    value = await task.function()
        except BaseException as error:
            self._finish(task, None, error)
        else:
            self._finish(task, value, None)

    def _finish(self, task: Task, value: object, error: BaseException | None) -> None:
        task.finish(value, error)


class SharedTrioRunner(TrioRunner):
    """The runner of a loop that no caller owns. If it crashes, its tasks have to be told."""

    def __init__(self, token: trio.lowlevel.TrioToken) -> None:
        super().__init__(token)
        self._unfinished: set[Task] = set()

    def start(self, task: Task) -> None:
        self._unfinished.add(task)
        try:
            super().start(task)
        except Exception:  # The loop has gone.
            if self._claim(task):
                raise

    def fail_all(self, error: BaseException) -> None:
        for task in self._unfinished.copy():
            self._finish(task, None, error)

    def _finish(self, task: Task, value: object, error: BaseException | None) -> None:
        if self._claim(task):
            task.finish(value, error)

    def _claim(self, task: Task) -> bool:
        """Whether this is the first to report the task's end."""
        try:
            self._unfinished.remove(task)
        except KeyError:
            return False
        return True
