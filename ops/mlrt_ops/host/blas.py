"""Limits BLAS to one thread while mlrt's kernels use it, so that it stays within their workers.

Use `with one_thread:` around a call into BLAS. When the last user leaves, each library's own limit
is restored.
"""

from __future__ import annotations

import threading
from typing import Any

THREADLESS_ELEMENTS = 8192  # No BLAS starts threads for operands this small.


def _thread_controls(library: Any) -> tuple[Any, Any]:
    """The functions that read and set a library's number of threads."""
    # threadpoolctl 3.8 lets only one thread set OpenBLAS's, and ignores the others. Any of our
    # workers may be the first or the last user, and our lock keeps them from fighting.
    set_threads = getattr(library, "_real_set_num_threads", library.set_num_threads)
    return library.get_num_threads, set_threads


class _SingleThreadLimit:
    """A context manager that limits BLAS to one thread while any thread is inside it."""

    def __init__(self) -> None:
        self._libraries: list[Any] | None = None  # Found on first use, which is slow.
        self._saved: list[tuple[Any, int]] = []  # Each library's setter, and its own limit.
        self._users: set[int] = set()
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            if self._libraries is None:
                import threadpoolctl

                controller = threadpoolctl.ThreadpoolController().select(user_api="blas")
                self._libraries = list(map(_thread_controls, controller.lib_controllers))
            if not self._saved:
                self._saved = [(set_threads, get()) for get, set_threads in self._libraries]
            # Every user sets the limit, since OpenMP builds keep the limit per thread.
            for set_threads, threads in self._saved:
                if threads != 1:
                    set_threads(1)
            self._users.add(threading.get_ident())

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users.discard(threading.get_ident())
            if not self._users:
                self._restore()

    def _restore(self) -> None:
        for set_threads, threads in self._saved:
            if threads != 1:
                set_threads(threads)
        self._saved = []

    def after_fork(self) -> None:
        """Resets a child process: forgets the users, whose threads do not exist there."""
        self._lock = threading.Lock()
        self._users.clear()
        self._restore()


one_thread = _SingleThreadLimit()
