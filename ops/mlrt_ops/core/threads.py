"""What a kernel sees of the intra-op thread pool, and how it notices cancellation.

The pool itself is `mlrt_ops.cpu.thread_pool.IntraOpPool`. Kernels depend only on this protocol.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any, Protocol

# One int64 that native code can poll. Once it is nonzero, native code stops at its next tile.
CancelFlag = ctypes.c_int64 * 1
NEVER_CANCELLED = CancelFlag()


class KernelCancelled(Exception):
    """The call was cancelled while one of its kernels was being planned or run."""


def check_cancelled(cancel_flag: Any) -> None:
    """Raise `KernelCancelled` if `cancel_flag`, a `CancelFlag`, is set."""
    if cancel_flag[0]:
        raise KernelCancelled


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
