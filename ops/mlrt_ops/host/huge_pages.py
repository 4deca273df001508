"""Allocates long-lived arrays side by side, in memory that Linux may back with huge pages.

A decoder streams all its weights for each token. With small pages, the CPU's prefetcher stops and
its TLB misses every 4 KB. NumPy asks for huge pages only within single arrays of 4 MB or more.
"""

from __future__ import annotations

import contextlib
import mmap
import weakref

import numpy as np

from mlrt_ops.core.dtypes import Array
from mlrt_ops.host.alignment import CACHE_LINE, bytes_to_cache_line

_MIN_BYTES = 1 << 17  # A model of smaller arrays fits in cache, and should not take a huge page.
_SLAB_BYTES = 1 << 25  # A slab is freed with its last array. Its unused pages take no memory.

# The slab that is being filled, and its free offset. A thread pops it while it takes a piece.
_open_slabs: list[tuple[weakref.ref[Array], int]] = []


def zeros(size: int) -> Array:
    """Returns `size` bytes of zeros that start on a cache line."""
    if size < _MIN_BYTES or not hasattr(mmap, "MADV_HUGEPAGE"):
        memory = np.zeros(size + CACHE_LINE, np.uint8)
        return memory[bytes_to_cache_line(memory) :][:size]
    if size > _SLAB_BYTES // 2:
        return _new_slab(size)
    slab, start = None, 0
    with contextlib.suppress(IndexError):
        reference, start = _open_slabs.pop()
        slab = reference()
    if slab is None or start + size > len(slab):
        slab, start = _new_slab(_SLAB_BYTES), 0
    _open_slabs.append((weakref.ref(slab), start + size + -size % CACHE_LINE))
    return slab[start : start + size]


def _new_slab(size: int) -> Array:
    try:
        mapping = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except OSError:
        raise MemoryError(f"cannot allocate {size:,} bytes") from None
    with contextlib.suppress(OSError):  # The kernel has no transparent huge pages.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8)
