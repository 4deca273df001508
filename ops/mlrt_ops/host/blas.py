"""Keeps BLAS inside the compute budget: one thread while our kernels use it, as found otherwise."""

from __future__ import annotations

import threading
from typing import Any

THREADLESS_ELEMENTS = 8192  # No BLAS starts threads for operands this small.


def _controls(library: Any) -> tuple[Any, Any]:
    """The functions that read and set a library's number of threads."""
    # threadpoolctl 3.8 lets only one thread set OpenBLAS's, and ignores the others. Any of our
    # workers may be the first or the last user, and our lock keeps them from fighting.
    limit = getattr(library, "_real_set_num_threads", library.set_num_threads)
    return library.get_num_threads, limit


class _OneThread:
    def __init__(self) -> None:
        self._libraries: list[Any] | None = None
        self._saved: list[tuple[Any, int]] = []
        self._users: set[int] = set()
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            if self._libraries is None:
                import threadpoolctl

                found = threadpoolctl.ThreadpoolController().select(user_api="blas")
                self._libraries = list(map(_controls, found.lib_controllers))
            if not self._saved:
                self._saved = [(limit, count()) for count, limit in self._libraries]
            # Every user sets it, since OpenMP builds keep the limit per thread.
            for limit, threads in self._saved:
                if threads != 1:
                    limit(1)
            self._users.add(threading.get_ident())

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users.discard(threading.get_ident())
            if not self._users:
                self._restore()

    def _restore(self) -> None:
        for limit, threads in self._saved:
            if threads != 1:
                limit(threads)
        self._saved = []

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._users.clear()
        self._restore()


one_thread = _OneThread()
