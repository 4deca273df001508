"""Gives each buffer a place in one block of memory, which later buffers use again."""

from __future__ import annotations

import bisect
import contextlib
import tracemalloc
from collections.abc import Iterable, Sequence

import numpy as np

from mlrt_ops.core.dtypes import Array
from mlrt_ops.lowering.views import Buffer

LINE = 64
SLACK = 512  # Routines may read this far past the end of a buffer.


_WORTH_PACKING, _MOST_PACKED = 1 << 22, 1000
_KEPT_BYTES = range(1 << 17, 1 << 26)  # Less comes quickly from malloc, and more is not hoarded.


def to_line(memory: Array) -> int:
    """The bytes from the start of `memory` to its first whole cache line."""
    return int(-memory.__array_interface__["data"][0] % LINE)


class ArenaCache:
    """Keeps up to `count` arenas between runs, since the system is slow to give fresh pages."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._idle: list[Array] = []

    def take(self, size: int) -> Array:
        # tracemalloc knows only what is allocated while it watches, and would miss a kept arena.
        if size not in _KEPT_BYTES or tracemalloc.is_tracing():
            return np.empty(size, np.uint8)
        with contextlib.suppress(IndexError):
            if len(kept := self._idle.pop()) >= size:
                return kept[:size]
            del kept
        return np.empty(size, np.uint8)[:size]

    def give_back(self, arena: Array) -> None:
        if arena.base is not None and len(self._idle) < self._count:
            self._idle.append(arena.base)


class Allocator:
    """Best fit, and at the end of the block if nothing fits."""

    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []  # As (start, end), in order.
        self._taken: dict[Buffer, tuple[int, int]] = {}

    def take(self, buffer: Buffer, size: int) -> int:
        size = -(-size // LINE) * LINE
        gaps = self._gaps
        fitting = [(end - start, at) for at, (start, end) in enumerate(gaps) if end - start >= size]
        if fitting:
            at = min(fitting)[1]
            start, end = gaps[at]
            gaps[at : at + 1] = [(start + size, end)] if start + size < end else []
        else:
            start = gaps.pop()[0] if gaps and gaps[-1][1] == self.size else self.size
            self.size = start + size
        self._taken[buffer] = start, start + size
        return start

    def release(self, buffer: Buffer) -> None:
        start, end = self._taken.pop(buffer, (0, 0))
        if start == end:
            return
        gaps = self._gaps
        at = bisect.bisect(gaps, (start, end))
        if at < len(gaps) and gaps[at][0] == end:
            end = gaps.pop(at)[1]
        if at and gaps[at - 1][1] == start:
            at -= 1
            start = gaps.pop(at)[0]
        gaps.insert(at, (start, end))


def lifetimes(moments: Sequence[Iterable[Buffer]]) -> dict[Buffer, tuple[int, int]]:
    """The first moment that touches each buffer, and the last."""
    lives: dict[Buffer, tuple[int, int]] = {}
    for time, buffers in enumerate(moments):
        for buffer in buffers:
            lives[buffer] = lives.get(buffer, (time,))[0], time
    return lives


def place(moments: Sequence[Iterable[Buffer]]) -> tuple[dict[Buffer, int], int]:
    """The buffers' offsets and the block's size, given those that each moment touches."""
    lives = lifetimes(moments)
    allocator, offsets = Allocator(), {}
    for time, buffers in enumerate(moments):
        for buffer in buffers:
            if buffer not in offsets:
                offsets[buffer] = allocator.take(buffer, buffer.size)
        for buffer in buffers:
            if lives[buffer][1] == time:
                allocator.release(buffer)
    found = [(offsets, allocator.size)]
    if allocator.size > _WORTH_PACKING and len(offsets) <= _MOST_PACKED:
        found.append(_largest_first(lives))
    return min(found, key=lambda each: each[1])


def _largest_first(lives: dict[Buffer, tuple[int, int]]) -> tuple[dict[Buffer, int], int]:
    """It leaves fewer gaps, but takes quadratic time."""
    offsets: dict[Buffer, int] = {}
    taken: list[tuple[int, int, int, int]] = []  # A start and an end in memory, and then in time.
    for buffer in sorted(lives, key=lambda buffer: -buffer.size):
        (born, dies), size, start = lives[buffer], -(-buffer.size // LINE) * LINE, 0
        for low, high, since, until in taken:
            if since <= dies and born <= until:
                if start + size <= low:
                    break
                start = max(start, high)
        offsets[buffer] = start
        bisect.insort(taken, (start, start + size, born, dies))
    return offsets, max(high for _, high, _, _ in taken)
