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
            task.finish(None, error)
        else:
            task.finish(value, None)
