"""Finds the Python package that a stack frame's code belongs to."""

from __future__ import annotations

from types import FrameType

MLRT_PACKAGES = {"mlrt", "mlrt_ops", "mlrt_scheduler"}


def package_of(frame: FrameType) -> str:
    """Return the top-level package of the module that `frame` is running."""
    return str(frame.f_globals.get("__name__")).partition(".")[0]
