"""Tells whether this process can run native code. Importing this does not import llvmlite."""

from __future__ import annotations

from mlrt_ops.cpu import llvm

_reason: str | None = None


def unavailable_reason() -> str | None:
    """Why native code cannot be loaded, or None if it can.

    This function imports llvmlite and loads the driver, so call it only before assembling a plan.
    It asks the system on each call, because a process may give up the right to executable memory
    after it has started. Once there is a reason, the same one is always returned.
    """
    global _reason
    with llvm.COMPILING:
        if _reason is None:
            try:
                from mlrt_ops.cpu.llvm import library

                library.check_support()
            except OSError as error:
                _reason = str(error)
        return _reason
