"""Event loops on daemon threads, for async kernels whose caller has no loop of their kind."""

from __future__ import annotations

import logging
import queue
import threading

from mlrt_scheduler import forks
from mlrt_scheduler.pool import start_detached
from mlrt_scheduler.tasks import Runner

_runners: dict[str, Runner] = {}
_thread_ids: set[int | None] = set()
_lock = forks.new_lock()
_log = logging.getLogger("mlrt")


def runner(library: str) -> Runner:
    """Return the runner of the "trio" or "asyncio" background loop, starting it on first use."""
    with _lock:
        if library not in _runners:
            started: queue.SimpleQueue[Runner] = queue.SimpleQueue()
            serve = _serve_trio if library == "trio" else _serve_asyncio
            thread = threading.Thread(
                target=serve, args=(started,), name=f"mlrt-{library}", daemon=True
            )
            start_detached(thread)
            _thread_ids.add(thread.ident)
            _runners[library] = started.get()
        return _runners[library]


def on_background_loop() -> bool:
    """Whether the current thread runs a background loop, and so must never block on a call."""
    return threading.get_ident() in _thread_ids


def _serve_trio(started: queue.SimpleQueue[Runner]) -> None:
    import trio

    from mlrt_scheduler.runners.trio_runner import SharedTrioRunner

    runners: list[SharedTrioRunner] = []

    async def serve() -> None:
        runners.append(SharedTrioRunner(trio.lowlevel.current_trio_token()))
        started.put(runners[0])
        await trio.sleep_forever()

    try:
        trio.run(serve)
    except Exception as crash:  # As after `trio.sleep` of a float32.
        with _lock:  # The next kernel starts a new loop.
            del _runners["trio"]
            _thread_ids.discard(threading.get_ident())
        runners[0].fail_all(RuntimeError(f"a kernel crashed trio's loop: {crash!r}"))


def _serve_asyncio(started: queue.SimpleQueue[Runner]) -> None:
    import asyncio

    from mlrt_scheduler.runners.asyncio_runner import AsyncioRunner

    loop = asyncio.new_event_loop()
    started.put(AsyncioRunner(loop))
    while True:  # Every caller shares this loop, so nothing that one kernel does may end it.
        try:
            loop.run_forever()
        except BaseException as error:  # asyncio lets SystemExit out of any task or callback.
            _log.warning("%r escaped from an asyncio task or callback that a kernel began", error)


# A forked child keeps its parent's loops alive, so that their finalizers never touch descriptors
# that the parent still uses.
_parent_runners: list[Runner] = []


@forks.in_child
def _forget_loops() -> None:
    _parent_runners.extend(_runners.values())
    _runners.clear()
    _thread_ids.clear()
