"""Gives back the pages of constants that lie in a mapped file."""

from __future__ import annotations

import contextlib
import mmap
from typing import Any

import numpy as np

from mlrt_ops.dtypes import Array


def release(array: Array) -> None:
    """They stop counting as this process's memory, and come back from the file if they are read."""
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if not isinstance(owner, mmap.mmap) or not hasattr(mmap, "MADV_DONTNEED"):
        return
    with memoryview(owner) as whole, contextlib.suppress(OSError, ValueError):
        if whole.readonly:  # Else the pages might hold changes that are nowhere else.
            origin = np.frombuffer(owner, np.uint8).ctypes.data
            low, high = (bound - origin for bound in np.lib.array_utils.byte_bounds(array))
            start = low - low % mmap.PAGESIZE
            owner.madvise(mmap.MADV_DONTNEED, start, high - start)
