"""What a kernel sees of the intra-op thread pool, and how it notices cancellation.

The pool itself is `mlrt_ops.cpu.thread_pool.IntraOpPool`. Kernels depend only on this protocol.
"""

from __future__ import annotations

import ctypes
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

CANCELLED, GIVE_WAY = 0, 1  # The words of a `CancelFlag`.


class CancelFlag(ctypes.c_int64 * 2):  # type: ignore[misc]
    """The two words by which a call stops its kernels, and which native code can poll.

    Once `CANCELLED` is nonzero, native code stops at its next tile. While `GIVE_WAY` is nonzero, a
    kernel should call `give_way` when it conveniently can. While it is positive, a more urgent call
    is waiting for the worker, and native code stops after its current task to do so.
    """

    give_way: Callable[[], None]  # Blocks while that call has the worker. Set with `GIVE_WAY`.


NEVER_CANCELLED = CancelFlag()

_GIL_RELEASE_PERIOD_S = 0.001  # A release takes about a twentieth of this.
_gil_released_at = 0.0


class KernelCancelled(Exception):
    """The call was cancelled while one of its kernels was being planned or run."""


def check_cancelled(cancel_flag: Any) -> None:
    """Raise `KernelCancelled` if `cancel_flag`, a `CancelFlag`, is set. It may first give way."""
    if cancel_flag[GIVE_WAY]:
        cancel_flag.give_way()
    if cancel_flag[CANCELLED]:
        raise KernelCancelled


def planning_checkpoint(cancel_flag: Any = NEVER_CANCELLED) -> None:
    """`check_cancelled` for long work in Python. It also lets other threads have the GIL.

    Python takes the GIL from a thread only after another has waited 5 ms for it, and an event loop
    has to take it several times to run one task.
    """
    global _gil_released_at
    check_cancelled(cancel_flag)
    if time.perf_counter() > _gil_released_at + _GIL_RELEASE_PERIOD_S:
        if threading.active_count() > 1:
            time.sleep(1e-6)
        _gil_released_at = time.perf_counter()


class Threads(Protocol):
    """An intra-op pool, which spreads the tasks of one kernel over idle workers."""

    @property
    def size(self) -> int:
        """The number of workers. A kernel's result must not depend on it."""

    @property
    def cancel_flag(self) -> Any:
        """The `CancelFlag` of the call that the kernel belongs to."""

    def parallel_for(self, task: Callable[[int], None], count: int, /) -> None:
        """Call `task(0)` to `task(count - 1)` in any order, and wait for them.

        Tasks should release the GIL. Raises the first error of a task, or `KernelCancelled`.
        """
