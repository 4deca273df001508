"""Releases file-backed pages to the system, to lower the process's resident memory.

Their contents do not change: a page that is read again is loaded from its file.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mlrt_ops.core.dtypes import Array

# A page fault maps neighbouring pages too, but none that another page table covers.
_PAGE_TABLE_BYTES = 1 << 21
_STREAM_BYTES = 1 << 22
# An entry of /proc/self/smaps. A page that has been written to is anonymous, or else in swap.
_READ_ONLY_SEGMENT = re.compile(
    rb"^(?P<start>\w+)-(?P<end>\w+) r-.p (?P<path>.*)\n"
    rb"(?:[A-Z].*\n)*?Anonymous: +(?P<anonymous>\d+) kB\n"
    rb"(?:[A-Z].*\n)*?Swap: +(?P<swap>\d+) kB",
    re.MULTILINE,
)


def mapping_of(data: Array | memoryview) -> mmap.mmap | None:
    """The read-only mapping that `data` lies in, if any.

    A writable one does not count, since its pages might hold changes that are nowhere else.
    """
    owner: Any = data
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if not isinstance(owner, mmap.mmap):
        return None
    with memoryview(owner) as whole:
        return owner if whole.readonly else None


def release(data: Array | memoryview) -> None:
    """Releases the pages that reading `data` brings in, if it lies in a read-only mapping."""
    mapping = mapping_of(data)
    if mapping is None or not data.nbytes or not hasattr(mmap, "MADV_DONTNEED"):
        return
    origin = np.frombuffer(mapping, np.uint8).ctypes.data
    low, high = np.lib.array_utils.byte_bounds(np.asarray(data))
    start = max(0, low - low % _PAGE_TABLE_BYTES - origin)
    end = min(len(mapping), high + -high % _PAGE_TABLE_BYTES - origin)
    with contextlib.suppress(OSError):  # Locked pages cannot be released.
        mapping.madvise(mmap.MADV_DONTNEED, start, end - start)


def stream(buffers: Iterable[bytes | memoryview]) -> Iterator[bytes | memoryview]:
    """Yields the bytes of `buffers` in pieces, and releases each piece once it is consumed."""
    for buffer in buffers:
        if isinstance(buffer, bytes) or mapping_of(buffer) is None:
            yield buffer
            continue
        for start in range(0, len(buffer), _STREAM_BYTES):
            yield (piece := buffer[start : start + _STREAM_BYTES])
            release(piece)


def code_ranges(library: str) -> list[range]:
    """The address ranges of a loaded library's code and constants. Empty without /proc.

    These are its read-only segments, apart from any in which the loader has relocated something.
    """
    try:
        segments = _READ_ONLY_SEGMENT.finditer(Path("/proc/self/smaps").read_bytes())
    except OSError:
        return []
    return [
        range(int(segment["start"], 16), int(segment["end"], 16))
        for segment in segments
        if segment["path"].endswith(f"/{library}".encode())
        and segment["anonymous"] == segment["swap"] == b"0"
    ]


def release_code(addresses: range) -> None:
    """Releases a range from `code_ranges`. Its pages are as in the file, so nothing is lost."""
    start, length = ctypes.c_void_p(addresses.start), ctypes.c_size_t(len(addresses))
    ctypes.CDLL(None).madvise(start, length, mmap.MADV_DONTNEED)
