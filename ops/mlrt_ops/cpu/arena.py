"""The arena: one block of memory for a run's temporaries, which reuses dead buffers' space."""

from __future__ import annotations

import bisect
import contextlib
import functools
import tracemalloc
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from mlrt_ops.core.dims import ceil_div
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.symbolic import any_symbolic, maximum, nominal
from mlrt_ops.host.alignment import CACHE_LINE
from mlrt_ops.lowering.views import Buffer

LiveRanges: TypeAlias = dict[Buffer, tuple[int, int]]

OVERREAD_BYTES = 512  # A microkernel may read this far past the end of a temporary.

_WORTH_COMPACTING_BYTES = 1 << 22  # The quadratic placement is tried only above this arena size.
_MAX_COMPACTED_BUFFERS = 1000  # With more buffers, that placement is too slow.
# malloc is quick to give a smaller arena, and a larger one is too much to hold while idle.
_CACHED_SIZES = range(1 << 17, 1 << 26)
_GROWTH_DIVISOR = 8  # An arena that is outgrown gets this much room, since it may grow again.


def with_slack(size: int) -> int:
    """The bytes to allocate so that `size` of them can be aligned, and then overread."""
    return size + CACHE_LINE + OVERREAD_BYTES


def _round_to_cache_lines(size: int) -> int:
    return ceil_div(size, CACHE_LINE) * CACHE_LINE


class ArenaCache:
    """Keeps up to `capacity` arenas between runs, since the system is slow to give fresh pages."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._idle: list[Array] = []

    def take(self, size: int) -> Array:
        """Returns `size` uninitialised bytes, from a cached arena if one is large enough.

        The array is a view if and only if `give_back` may cache it.
        """
        # tracemalloc knows only what is allocated while it watches, and would miss a cached arena.
        if size not in _CACHED_SIZES or tracemalloc.is_tracing():
            return np.empty(size, np.uint8)
        with contextlib.suppress(IndexError):
            if len(cached := self._idle.pop()) >= size:
                return cached[:size]
            del cached  # Free the small arena before allocating the larger one.
            return np.empty(size + size // _GROWTH_DIVISOR, np.uint8)[:size]
        return np.empty(size, np.uint8)[:size]

    def give_back(self, arena: Array) -> None:
        """Caches an arena from `take` for a later run, if it is cacheable and there is room."""
        if arena.base is not None and len(self._idle) < self._capacity:
            self._idle.append(arena.base)


class BestFitAllocator:
    """Assigns offsets in a block that grows when no gap fits. Each is on a cache line."""

    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []  # Sorted (start, end) pairs, none adjacent.
        self._extents: dict[Buffer, tuple[int, int]] = {}

    def allocate(self, buffer: Buffer, size: int) -> int:
        """Returns the offset for `buffer`: in the smallest gap that fits, or else at the end."""
        size, gaps = _round_to_cache_lines(size), self._gaps
        fitting = [(end - start, i) for i, (start, end) in enumerate(gaps) if end - start >= size]
        if fitting:
            _, index = min(fitting)
            start, end = gaps[index]
            gaps[index : index + 1] = [(start + size, end)] if start + size < end else []
        else:
            ends_in_gap = gaps and gaps[-1][1] == self.size
            start = gaps.pop()[0] if ends_in_gap else self.size
            self.size = start + size
        self._extents[buffer] = start, start + size
        return start

    def free(self, buffer: Buffer) -> None:
        """Makes the space of `buffer` a gap. Does nothing if it was not allocated here."""
        start, end = self._extents.pop(buffer, (0, 0))
        if start == end:
            return
        gaps = self._gaps
        index = bisect.bisect(gaps, (start, end))
        if index < len(gaps) and gaps[index][0] == end:
            end = gaps.pop(index)[1]
        if index and gaps[index - 1][1] == start:
            index -= 1
            start = gaps.pop(index)[0]
        gaps.insert(index, (start, end))


class Placement(NamedTuple):
    """Each buffer's offset in an arena, and the arena's size."""

    offsets: dict[Buffer, int]
    size: int


def live_ranges(uses: Sequence[Iterable[Buffer]]) -> LiveRanges:
    """The first and the last time that each buffer is used. `uses` has the buffers by time."""
    ranges: LiveRanges = {}
    for time, buffers in enumerate(uses):
        for buffer in buffers:
            ranges[buffer] = (ranges[buffer][0] if buffer in ranges else time), time
    return ranges


def place(uses: Sequence[Iterable[Buffer]]) -> Placement:
    """Offsets at which no two live buffers overlap. `uses` has the buffers used at each time."""
    ranges = live_ranges(uses)
    placement = _place_nominal_sizes(uses, ranges)
    if any_symbolic(buffer.size for buffer in ranges):
        return _stack_in_order(placement.offsets, uses, ranges)
    return placement


def _nominal_bytes(buffer: Buffer) -> int:
    return _round_to_cache_lines(max(1, nominal(buffer.size)))


def _place_nominal_sizes(uses: Sequence[Iterable[Buffer]], ranges: LiveRanges) -> Placement:
    allocator, offsets = BestFitAllocator(), {}
    for time, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer not in offsets:
                offsets[buffer] = allocator.allocate(buffer, _nominal_bytes(buffer))
        for buffer in buffers:
            if ranges[buffer][1] == time:
                allocator.free(buffer)
    placement = Placement(offsets, allocator.size)
    if placement.size > _WORTH_COMPACTING_BYTES and len(offsets) <= _MAX_COMPACTED_BUFFERS:
        return min(placement, _place_largest_first(ranges), key=lambda p: p.size)
    return placement


def _place_largest_first(ranges: LiveRanges) -> Placement:
    """Places buffers greedily by size, which leaves fewer gaps but takes quadratic time."""
    offsets: dict[Buffer, int] = {}
    placed: list[tuple[int, int, int, int]] = []  # Sorted (start, end, first use, last use).
    for buffer in sorted(ranges, key=_nominal_bytes, reverse=True):
        (first, last), size, start = ranges[buffer], _nominal_bytes(buffer), 0
        for other_start, other_end, other_first, other_last in placed:
            if other_first <= last and first <= other_last:
                if start + size <= other_start:
                    break
                start = max(start, other_end)
        offsets[buffer] = start
        bisect.insort(placed, (start, start + size, first, last))
    return Placement(offsets, max(end for _, end, _, _ in placed))


def _stack_in_order(
    nominal_offsets: dict[Buffer, int], uses: Sequence[Iterable[Buffer]], ranges: LiveRanges
) -> Placement:
    """Places buffers of symbolic sizes, in the order that they have at `nominal_offsets`.

    A buffer starts after the end of each one that was ever its live neighbour below. By
    transitivity, no two live buffers then overlap, whatever their sizes.
    """
    below: dict[Buffer, list[Buffer]] = {}
    live: list[Buffer] = []  # By nominal offset.
    for time, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer not in below:
                index = bisect.bisect(
                    live, nominal_offsets[buffer], key=nominal_offsets.__getitem__
                )
                below[buffer] = live[max(0, index - 1) : index]
                if index < len(live):
                    below[live[index]].append(buffer)
                live.insert(index, buffer)
        for buffer in buffers:
            if ranges[buffer][1] == time:
                live.remove(buffer)
    offsets: dict[Buffer, int] = {}
    ends: dict[Buffer, int] = {}

    def highest_end(buffers: Iterable[Buffer]) -> int:
        distinct = {id(ends[buffer]): ends[buffer] for buffer in buffers}
        return functools.reduce(maximum, distinct.values()) if distinct else 0

    for buffer in sorted(below, key=nominal_offsets.__getitem__):
        offsets[buffer] = highest_end(below[buffer])
        ends[buffer] = offsets[buffer] + _round_to_cache_lines(buffer.size)
    covered = {buffer for neighbours in below.values() for buffer in neighbours}
    return Placement(offsets, highest_end(buffer for buffer in below if buffer not in covered))
