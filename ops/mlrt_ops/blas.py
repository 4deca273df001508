"""Keeps BLAS inside the compute budget: one thread while our kernels use it, as found otherwise."""

from __future__ import annotations

import os
import threading
from typing import Any

THREADLESS_ELEMENTS = 8192  # No BLAS starts threads for operands this small.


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
                self._libraries = found.lib_controllers
            if not self._saved:
                self._saved = [(library, library.num_threads) for library in self._libraries]
            # Every user sets it, since OpenMP builds keep the limit per thread.
            for library, threads in self._saved:
                if threads != 1:
                    library.set_num_threads(1)
            self._users.add(threading.get_ident())

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users.discard(threading.get_ident())
            if not self._users:
                self._restore()

    def _restore(self) -> None:
        for library, threads in self._saved:
            if threads != 1:
                library.set_num_threads(threads)
        self._saved = []

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._users.clear()
        self._restore()


one_thread = _OneThread()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=one_thread.after_fork)
