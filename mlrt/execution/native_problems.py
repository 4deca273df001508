"""Tells the user when native code gives way to NumPy: by a warning, or in strict mode an error."""

from __future__ import annotations

import logging

from mlrt.errors import KernelError
from mlrt.ir.graph import Location
from mlrt_ops.cpu.availability import unavailable_reason

_MAX_WARNINGS = 20  # The most distinct warnings for one module.
_log = logging.getLogger("mlrt")
_warned_unavailable = False


class NativeProblems:
    """Reports the problems of one module's native regions, and warns of each only once."""

    def __init__(self, strict: bool) -> None:
        self._strict = strict
        self._warnings: set[str] = set()

    def is_available(self, location: Location) -> bool:
        """Whether native code can be loaded. If not, this warns once, or raises in strict mode."""
        global _warned_unavailable
        if (reason := unavailable_reason()) is None:
            return True
        if self._strict:
            self.report(location, f"cannot be loaded: {reason}")
        if not _warned_unavailable:
            _warned_unavailable = True
            _log.warning("native code is off, so kernels run in NumPy, more slowly: %s", reason)
        return False

    def report(self, location: Location, problem: str, cause: Exception | None = None) -> None:
        """Raise `KernelError` in strict mode, and otherwise warn."""
        if self._strict:
            raise KernelError(f"{location}: native code {problem} (MLRT_NATIVE=strict)") from cause
        self.warn(location, f"{problem}; NumPy runs in its place, more slowly")

    def warn(self, location: Location, problem: str) -> None:
        if problem not in self._warnings and len(self._warnings) < _MAX_WARNINGS:
            self._warnings.add(problem)
            _log.warning("%s: native code %s", location, problem)
