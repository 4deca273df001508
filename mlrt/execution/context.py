"""The context that generated code takes as `call`: what it needs of its runtime and its caller."""

from __future__ import annotations

import contextlib
import contextvars
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Protocol

import attrs
import numpy as np

from mlrt.execution.deadlock import diagnose
from mlrt.execution.item_buffer import ItemBuffer
from mlrt.execution.try_call_fallbacks import Fallbacks
from mlrt_ops.core.threads import CANCELLED, GIVE_WAY
from mlrt_ops.cpu.thread_pool import IntraOpPool
from mlrt_scheduler.call import Call
from mlrt_scheduler.data_queue import Queue
from mlrt_scheduler.futures import Frame
from mlrt_scheduler.policy import HEAVY_NS, GiveWay
from mlrt_scheduler.pool import Pool

if TYPE_CHECKING:
    from mlrt_ops.cpu.shared_passes import Participant

MAX_DEPTH = 250_000  # Of nested calls and streams.
FREE_THREADED = "free-threading" in sys.version

# Kernels run in copies of this context, in which NumPy does not warn of overflow or of 0/0.
QUIET = contextvars.Context()
QUIET.run(np.seterr, all="ignore")


class Context(Protocol):
    """The part of a call's context that inline forms and native regions use."""

    threads: IntraOpPool
    trace: Any  # The call's `Recording`, or None if it is not profiled.
    unknown_work_ns: float  # The work to assume for a kernel whose work depends on the data.
    stopped: bool  # Once it is true, the call writes to no variable.


@attrs.define
class InlineContext:
    """The context of a call that has no scheduler."""

    threads: IntraOpPool
    trace: Any = None
    unknown_work_ns: float = HEAVY_NS
    stopped: bool = False


class Services(Protocol):
    """The state that the calls of one runtime share. `Engine` implements it."""

    pool: Pool
    threads: IntraOpPool
    inline_context: InlineContext
    deadline_context: InlineContext  # For inline calls that have a timeout.
    fallbacks: Fallbacks
    choose: Callable[[int], int] | None  # Under `mlrt.testing`, picks the next ready stream.

    def find_queue(self, name: str, capacity: int | None) -> Queue: ...


class Sharer(Protocol):
    """A request of a batched function, which shares passes over weights with other requests."""

    def share(
        self, call: CallContext, participant: Participant, run_alone: Callable[[], Frame]
    ) -> Frame:
        """A frame that runs a part of a plan in lockstep with other calls', or by `run_alone`.

        `call` is the request's own, or an attempt of one of its `try_call`s.

        Raises:
            NativeFailure: The part failed.
        """


class CallContext(Call):
    """The context of a scheduled call."""

    __slots__ = (
        "services",
        "threads",
        "caller",
        "items",
        "children",
        "on_success",
        "sharers",
        "_runners",
        "_gate",
    )

    trace: Any
    unknown_work_ns: float = HEAVY_NS

    def __init__(self, services: Services) -> None:
        super().__init__(services.pool, QUIET, diagnose)
        self.services = services
        self.threads = services.threads.for_one_call()
        self.caller = QUIET  # The context that users' kernels see.
        self.items: ItemBuffer | None = None  # Where `mlrt.emit` puts them, if anyone reads them.
        self.children: set[CallContext] = set()  # The attempts of its `try_call`s.
        # Runs if the call is about to succeed, and may raise to fail it instead.
        self.on_success: Callable[[], None] | None = None
        self.sharers: list[Sharer] = []  # One for each batched function that it is running itself.
        if FREE_THREADED:
            self._runners: list[None] = []  # An item for each thread that is running its frames.
            self._gate = threading.RLock()
            self.diagnose = _diagnose_exclusively
        if services.choose is not None:
            self.explore(services.choose)

    def stop(self, error: BaseException | None, result: Any = None) -> None:
        if error is None and self.on_success is not None:
            self.on_success()
        super().stop(error, result)
        self.threads.cancel_flag[CANCELLED] = 1

    def ask_to_give_way(self, request: GiveWay) -> None:
        super().ask_to_give_way(request)
        flag = self.threads.cancel_flag
        flag.give_way, flag[GIVE_WAY] = self.pool.give_way, request

    def run_kernel(self, name: str, run: Callable[..., Any], *operands: Any) -> Any:
        """Run a user's plain kernel, in its caller's context."""
        return self.pool.run_kernel(self, name, self.caller.copy().run, run, *operands)

    @contextlib.contextmanager
    def lock_frames(self) -> Iterator[bool]:
        """Keep other threads out of the call's frames, and yield whether none is in them now.

        Without the GIL, looking at a frame that is being run can crash the interpreter.
        """
        if not FREE_THREADED:
            yield True
            return
        with self._gate:
            yield not self._runners

    def _run_frames(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Call `method`, and count this thread as being in the frames for `lock_frames`."""
        self._runners.append(None)
        try:
            with self._gate:  # Wait for a thread that is already looking.
                pass
            return method(self, *arguments)
        finally:
            self._runners.pop()

    if FREE_THREADED and not TYPE_CHECKING:

        def poll(self, compute=False):
            return self._run_frames(Call.poll, compute)

        def run_job(self, job):
            return self._run_frames(Call.run_job, job)

        def finish_and_resume(self, *arguments):
            return self._run_frames(Call.finish_and_resume, *arguments)


def _diagnose_exclusively(call: Any, certain: bool) -> Any:
    """Run `diagnose` as if it ran frames: two threads must not inspect one frame at once."""
    return call._run_frames(diagnose, certain)
