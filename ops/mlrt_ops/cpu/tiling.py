"""Cuts a loop nest into tiles and tasks. This runs for every new shape, on plain numbers.

A *tile* is a block of rows and columns. It goes through all the commands of its loop nest while it
is in cache. A buffer that only one loop nest touches shrinks to a single tile, in the thread's
scratch memory. A *task* is a run of tiles that one thread takes. Tiling never splits a reduction
axis, so it changes no bit of any result.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mlrt_ops.core.dims import ceil_div
from mlrt_ops.cpu.arena import CACHE_LINE
from mlrt_ops.cpu.encoding import SCRATCH_BYTES, UNLIMITED, Tiles
from mlrt_ops.cpu.microkernels import MAX_TILE_ROWS, ROW_LANES

# What a tile may fill of each cache.
L1_BYTES = 24 << 10
L2_BYTES = 128 << 10
# Large weights are read once for each tile. To repay that, a tile needs many rows.
TALL_ROWS = 96  # The preferred number.
MIN_TALL_ROWS = 48  # The fewest.
# A task should be long enough to repay claiming it, and short enough to balance the threads.
TASK_NS = 30_000  # The preferred length.
MIN_TASK_NS = 2_500  # The shortest.
_TASKS_PER_WORKER = 4  # So that a slow worker delays the rest little.
_CONFLICT_STRIDE = 1024  # Rows that are a multiple of this apart compete for the same cache sets.
_MIN_ROW_MULTIPLES = 4  # With fewer register tiles than this, a matrix has too few rows to split.
_STREAMING_TILE_BYTES = 8 * L1_BYTES  # For a tile that need not stay in cache.
_FLOAT_BYTES = 4
_NO_TILES = Tiles(0, 0, 1, 1, 1, 1, 1, 1)


class LocalBuffer(NamedTuple):
    """A buffer that only one loop nest touches. Its uses are positions among the commands."""

    itemsize: int
    column_multiple: int  # Its writer rounds a row's columns up to this.
    first_use: int
    last_use: int


class NestTraits(NamedTuple):
    """What tiling needs to know of a loop nest, besides its sizes."""

    workers: int
    splits_columns: bool
    row_multiple: int
    column_multiple: int
    is_single_command: bool
    has_gemm: bool
    element_bytes: int  # The most that one command streams for each element of a tile.
    local_buffers: tuple[LocalBuffer, ...]


def choose_tiles(
    nest: NestTraits, rows: int, columns: int, ns: float, reused_bytes: int, *sizes: int
) -> tuple[int, ...]:
    """Returns the fields of `Tiles`, and then an offset and a row stride for each local buffer.

    `sizes` has the columns of each local buffer, and then one matrix's rows for each batched GEMM.
    """
    local_count, multiple = len(nest.local_buffers), nest.row_multiple
    if not rows or not columns:
        return _NO_TILES + (0, 0) * local_count
    # A tile stays within one matrix of a batched GEMM, so that it reads one set of weights.
    period = rows
    for matrix_rows in sizes[local_count:]:
        if _MIN_ROW_MULTIPLES * multiple <= matrix_rows < period:
            period = matrix_rows
    periods = rows // period
    height, width = _fit_caches(nest, period, columns, reused_bytes)
    tasks = wanted_tasks(ns, MIN_TASK_NS, nest.workers)
    if tasks > 1 and periods * ceil_div(period, height) * ceil_div(columns, width) < tasks:
        # Make more tiles: by columns if weights are large or rows are few, then by rows.
        prefers_columns = reused_bytes > L1_BYTES or period < _MIN_ROW_MULTIPLES * multiple
        if nest.splits_columns and prefers_columns:
            parts = _round_up(ceil_div(tasks, periods * ceil_div(period, height)), nest.workers)
            width = _balanced_size(columns, ceil_div(columns, parts), nest.column_multiple)
        parts = ceil_div(tasks, periods * ceil_div(columns, width))
        if ceil_div(period, height) < parts:
            height = _balanced_size(period, ceil_div(period, parts), multiple)
    # An elementwise row's last vector overlaps the one before, so no tile may be narrower.
    while width < columns and 0 < columns % width < ROW_LANES:
        width += nest.column_multiple
    width = min(width, columns)
    placements: list[int] = []
    if local_count:
        height, placements = _fit_scratch(nest, height, width, sizes)
    row_tiles, column_tiles = ceil_div(period, height), ceil_div(columns, width)
    tiles = periods * row_tiles * column_tiles
    tiles_per_task = max(1, min(int(TASK_NS * tiles // max(1, ns)), tiles // max(1, tasks)))
    return (
        *(ceil_div(tiles, tiles_per_task), tiles, tiles_per_task, period, height, row_tiles),
        *(width if nest.splits_columns else UNLIMITED, column_tiles),
        *placements,
    )


def wanted_tasks(ns: float, task_ns: int, workers: int) -> int:
    """The number of tasks to cut `ns` of work into, so that each takes at least `task_ns`."""
    return min(workers * _TASKS_PER_WORKER, int(ns // task_ns)) if workers > 1 else 1


def _round_up(number: int, multiple: int) -> int:
    return number + -number % multiple


def _balanced_size(extent: int, target: int, multiple: int) -> int:
    """A block size near `target` that cuts `extent` into nearly equal blocks."""
    if extent <= target or extent <= multiple:
        return extent
    blocks = ceil_div(extent, max(target, multiple))
    return min(extent, _round_up(ceil_div(extent, blocks), multiple))


def _fit_caches(nest: NestTraits, period: int, columns: int, reused_bytes: int) -> tuple[int, int]:
    """A tile's rows and columns: for the L2 cache if the weights overflow L1, and else for L1."""
    multiple = nest.row_multiple
    if reused_bytes > L1_BYTES:
        rows = period if period <= TALL_ROWS + MIN_TALL_ROWS else TALL_ROWS
        width = _narrow(nest, columns, L2_BYTES // (_FLOAT_BYTES * rows))
    else:
        # A single elementwise command reads nothing twice, so it need not stay in cache.
        is_streaming = nest.is_single_command and multiple == 1
        budget = _STREAMING_TILE_BYTES if is_streaming else L1_BYTES
        elements = budget // max(_FLOAT_BYTES, nest.element_bytes)
        width = _narrow(nest, columns, elements // min(multiple, period))
        rows = max(multiple, elements // width)
    if nest.has_gemm:
        rows = min(rows, MAX_TILE_ROWS - multiple)
    return _balanced_size(period, rows, multiple), width


def _narrow(nest: NestTraits, columns: int, target: int) -> int:
    """A tile's columns: about `target`, and so few that one row fits scratch memory."""
    if not nest.splits_columns:
        return columns
    if nest.local_buffers:
        local_bytes = sum([buffer.itemsize for buffer in nest.local_buffers])
        target = min(target, SCRATCH_BYTES // (2 * local_bytes))
    return _balanced_size(columns, target, nest.column_multiple)


def _fit_scratch(
    nest: NestTraits, height: int, width: int, columns: Sequence[int]
) -> tuple[int, list[int]]:
    """Takes rows off a tile until its local buffers, which have `columns`, fit scratch memory.

    Returns the tile's rows, and an offset and a row stride for each buffer.
    """
    strides = []
    for buffer, count in zip(nest.local_buffers, columns, strict=False):
        count = min(count, width) if nest.splits_columns else count
        stride = _round_up(count, buffer.column_multiple) * buffer.itemsize
        strides.append(stride if stride % _CONFLICT_STRIDE else stride + CACHE_LINE)
    while True:
        placements, size = _place(nest.local_buffers, strides, height)
        if size <= SCRATCH_BYTES:
            return height, placements
        assert height > 1, "`try_fuse` and `_narrow` leave room for one row"
        rows, multiple = min(height - 1, height * SCRATCH_BYTES // size), nest.row_multiple
        height = rows - rows % multiple if rows >= multiple else max(1, rows)


def _place(
    buffers: Sequence[LocalBuffer], strides: Sequence[int], rows: int
) -> tuple[list[int], int]:
    """Gives each buffer the first space that is free. Returns the placements, and the size."""
    placements: list[int] = []
    taken: list[tuple[int, int, int]] = []  # Sorted (start, end, last use).
    total = 0
    for buffer, stride in zip(buffers, strides, strict=True):
        start, size = 0, _round_up(stride * rows, CACHE_LINE)
        for other_start, other_end, last_use in taken:
            if last_use >= buffer.first_use:
                if start + size <= other_start:
                    break
                start = other_end
        taken.append((start, start + size, buffer.last_use))
        taken.sort()
        placements += start, stride
        total = max(total, start + size)
    return placements, total
