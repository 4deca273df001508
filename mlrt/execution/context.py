"""A scheduler call, with what linked code needs from its runtime and its caller."""

from __future__ import annotations

import contextlib
import contextvars
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from mlrt.execution.deadlock import diagnose
from mlrt.execution.fallbacks import Fallbacks
from mlrt_ops.cpu.thread_pool import IntraOpPool
from mlrt_scheduler.call import Call
from mlrt_scheduler.pool import Pool
from mlrt_scheduler.queues import Queue

MAX_DEPTH = 250_000  # Of nested calls and streams.
FREE_THREADED = "free-threading" in sys.version

# Kernels run in copies of this. Overflow gives infinity and 0/0 gives NaN, with no warning.
QUIET = contextvars.Context()
QUIET.run(np.seterr, all="ignore")


class Services(Protocol):
    pool: Pool
    threads: IntraOpPool
    fallbacks: Fallbacks
    choose: Callable[[int], int] | None

    def find_queue(self, name: str, capacity: int | None) -> Queue: ...


class CallContext(Call):
    __slots__ = ("services", "threads", "caller", "children", "_movers", "_gate")

    def __init__(self, services: Services) -> None:
        super().__init__(services.pool, QUIET, diagnose)
        self.services = services
        self.threads = services.threads.for_one_call()
        self.caller = QUIET  # The context that users' kernels see.
        self.children: set[CallContext] = set()  # The attempts of its `try_call`s.
        if FREE_THREADED:
            self._movers: list[None] = []
            self._gate = threading.RLock()
            self.diagnose = _diagnose_alone
        if services.choose is not None:
            self.explore(services.choose)

    def stop(self, error: BaseException | None, result: Any = None) -> None:
        super().stop(error, result)
        self.threads.cancel_flag[0] = 1

    def run_kernel(self, name: str, run: Callable[..., Any], *operands: Any) -> Any:
        """Run a user's plain kernel, in its caller's context."""
        return self.pool.run_kernel(self, name, self.caller.copy().run, run, *operands)

    @contextlib.contextmanager
    def held_still(self) -> Iterator[bool]:
        """Whether another thread may look at its frames, until the block ends.

        Without the GIL, looking at a frame that is being run can crash the interpreter.
        """
        if not FREE_THREADED:
            yield True
            return
        with self._gate:
            yield not self._movers

    def _move(self, method: Callable[..., Any], argument: Any) -> Any:
        self._movers.append(None)
        try:
            with self._gate:  # Whoever looks now will see a mover, and one who began must finish.
                pass
            return method(self, argument)
        finally:
            self._movers.pop()

    if FREE_THREADED and not TYPE_CHECKING:

        def poll(self, compute=False):
            return self._move(Call.poll, compute)

        def run_job(self, job):
            return self._move(Call.run_job, job)


def _diagnose_alone(call: Any, certain: bool) -> Any:
    """Two threads must not even look at one frame together."""
    return call._move(diagnose, certain)
