"""Kernels generated with LLVM for this machine's CPU. Importing any submodule loads llvmlite."""

from __future__ import annotations

import logging
import threading

# Held for every use of LLVM, which is not thread-safe, and which a fork must not catch halfway.
COMPILING = threading.RLock()

_log = logging.getLogger("mlrt")
_unavailable = False


def is_available() -> bool:
    """Whether this process can load native code. The first time that it cannot, this logs why.

    It asks the system each time, because a process may give up the right after it has started.
    """
    global _unavailable
    with COMPILING:
        if not _unavailable:
            try:
                from mlrt_ops.cpu.llvm import library

                library.check_support()
            except OSError as error:
                _unavailable = True
                _log.warning("native code is off, so kernels run in NumPy, more slowly: %s", error)
        return not _unavailable
