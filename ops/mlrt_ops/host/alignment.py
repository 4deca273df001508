"""Aligns memory to the CPU's cache lines."""

from __future__ import annotations

from mlrt_ops.core.dtypes import Array

CACHE_LINE = 64


def bytes_to_cache_line(memory: Array) -> int:
    """The distance from the start of `memory` to its first whole cache line."""
    return int(-memory.__array_interface__["data"][0] % CACHE_LINE)
