"""Releases file-backed pages to the system, to lower the process's resident memory.

Their contents do not change: a page that is read again is loaded from its file.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
from pathlib import Path
from typing import Any

import numpy as np

from mlrt_ops.core.dtypes import Array


def release(array: Array) -> None:
    """Releases the pages of `array`, if it lies in a file that is mapped read-only."""
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if not isinstance(owner, mmap.mmap) or not hasattr(mmap, "MADV_DONTNEED"):
        return
    with memoryview(owner) as mapping, contextlib.suppress(OSError, ValueError):
        if mapping.readonly:  # Else the pages might hold changes that are nowhere else.
            origin = np.frombuffer(owner, np.uint8).ctypes.data
            low, high = (bound - origin for bound in np.lib.array_utils.byte_bounds(array))
            start = low - low % mmap.PAGESIZE
            owner.madvise(mmap.MADV_DONTNEED, start, high - start)


def code_ranges(library: str) -> list[range]:
    """The address ranges of a loaded library's executable segments. Empty without /proc."""
    try:
        lines = Path("/proc/self/maps").read_bytes().splitlines()
    except OSError:
        return []
    rows = [line.split() for line in lines if line.endswith(f"/{library}".encode())]
    return [range(*(int(x, 16) for x in row[0].split(b"-"))) for row in rows if row[1] == b"r-xp"]


def release_code(addresses: range) -> None:
    """Releases a range from `code_ranges`. The loader never writes to code, so none is lost."""
    start, length = ctypes.c_void_p(addresses.start), ctypes.c_size_t(len(addresses))
    ctypes.CDLL(None).madvise(start, length, mmap.MADV_DONTNEED)
