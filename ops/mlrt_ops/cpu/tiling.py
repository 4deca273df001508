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
from mlrt_ops.cpu.caches import REFERENCE, CacheSizes
from mlrt_ops.cpu.encoding import SCRATCH_BYTES, UNLIMITED, Tiles
from mlrt_ops.cpu.microkernels import MAX_TILE_ROWS, ROW_LANES
from mlrt_ops.host.alignment import CACHE_LINE

# What counts as large when commands are fused, which is the same on every machine.
L1_BYTES = REFERENCE.l1_budget
L2_BYTES = REFERENCE.l2_budget
# Large weights are read once for each tile. To repay that, a tile needs many rows.
TALL_ROWS = 96  # The preferred number.
MIN_TALL_ROWS = 48  # The fewest.
# A task should be long enough to repay claiming it, and short enough to balance the threads.
TASK_NS = 30_000  # The preferred length.
MIN_TASK_NS = 2_500  # The shortest.
_TASKS_PER_WORKER = 4  # So that a slow worker delays the rest little.
_CONFLICT_STRIDE = 1024  # Rows that are a multiple of this apart compete for the same cache sets.
_MIN_ROW_MULTIPLES = 4  # With fewer register tiles than this, a matrix has too few rows to split.
_FEW_ROWS = 40  # With more, a product's arithmetic hides the reading of its weights.
_STREAMING_TILE_BYTES = 8 * L1_BYTES  # For a tile that need not stay in cache.
FLOAT_BYTES = 4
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
    caches: CacheSizes
    splits_columns: bool
    row_multiple: int
    column_multiple: int
    is_single_command: bool
    has_gemm: bool
    element_bytes: int  # The most that one command streams for each element of a tile.
    local_bytes: int  # Of one element of all the local buffers.
    local_buffers: tuple[LocalBuffer, ...]


class _Block(NamedTuple):
    rows: int
    columns: int


def choose_tiles(
    nest: NestTraits, rows: int, columns: int, ns: float, reused_bytes: int, *sizes: int
) -> tuple[int, ...]:
    """Returns the fields of `Tiles`, and then an offset and a row stride for each local buffer.

    `sizes` has the columns of each local buffer, and then one matrix's rows for each batched GEMM.
    `ns` is 0 if there is only one worker.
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
    if (tasks := wanted_tasks(ns, MIN_TASK_NS, nest.workers) if ns else 1) > 1:
        by_columns = reused_bytes > L1_BYTES or period < _MIN_ROW_MULTIPLES * multiple
        tile = _Block(height, width)
        height, width = _split(
            nest, _Block(period, columns), tile, ceil_div(tasks, periods), by_columns
        )
        if reused_bytes > L1_BYTES and _columns_suffice(period, columns, width, nest.workers):
            height = tile.rows
    # An elementwise row's last vector overlaps the one before, so no tile may be narrower.
    while width < columns and 0 < columns % width < ROW_LANES:
        width = min(columns, width + nest.column_multiple)
    placements: list[int] = []
    if local_count:
        height, placements = _fit_scratch(nest, height, width, sizes)
    row_tiles, column_tiles = ceil_div(period, height), ceil_div(columns, width)
    tiles, tiles_per_task = periods * row_tiles * column_tiles, 1  # A plan gives way between tasks.
    if ns:
        tiles_per_task = max(1, min(int(TASK_NS * tiles // ns), tiles // max(1, tasks)))
    width = width if nest.splits_columns else UNLIMITED
    tasks = ceil_div(tiles, tiles_per_task)
    return tasks, tiles, tiles_per_task, period, height, row_tiles, width, column_tiles, *placements


def _split(
    nest: NestTraits, matrix: _Block, tile: _Block, count: int, by_columns: bool
) -> tuple[int, int]:
    """Shrinks `tile` until `matrix` has `count` of them: first `by_columns`, and then by rows."""
    (height, width), row_tiles = tile, ceil_div(matrix.rows, tile.rows)
    if by_columns and nest.splits_columns and row_tiles * ceil_div(matrix.columns, width) < count:
        parts = _round_up(ceil_div(count, row_tiles), nest.workers)
        # Rounded up to whole panels, the tiles could be too few to share evenly.
        width = ceil_div(matrix.columns, parts) // nest.column_multiple * nest.column_multiple
        width = _balanced_size(matrix.columns, width, nest.column_multiple)
    if row_tiles < (parts := ceil_div(count, ceil_div(matrix.columns, width))):
        height = _balanced_size(matrix.rows, ceil_div(matrix.rows, parts), nest.row_multiple)
    return height, width


def _columns_suffice(rows: int, columns: int, width: int, workers: int) -> bool:
    """Whether a product with large weights is better left with too few tasks than split by rows.

    Threads that take different rows each read all the weights, which bound the time of few rows.
    """
    column_tiles = ceil_div(columns, width)
    return rows <= _FEW_ROWS and (column_tiles > 2 * workers or not column_tiles % workers)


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
    multiple, l1_bytes = nest.row_multiple, nest.caches.l1_budget
    has_large_weights = reused_bytes > l1_bytes
    if has_large_weights:
        rows = period if period <= TALL_ROWS + MIN_TALL_ROWS else TALL_ROWS
        width = nest.caches.l2_budget // (FLOAT_BYTES * rows)
    else:
        # A single elementwise command reads nothing twice, so it need not stay in cache.
        is_streaming = nest.is_single_command and multiple == 1
        elements = (_STREAMING_TILE_BYTES if is_streaming else l1_bytes) // nest.element_bytes
        width = elements // min(multiple, period)
    if nest.local_bytes:  # At least one row of a tile has to fit scratch memory.
        width = min(width, SCRATCH_BYTES // (2 * nest.local_bytes))
    width = _balanced_size(columns, width, nest.column_multiple) if nest.splits_columns else columns
    if not has_large_weights:
        rows = elements // width
    if nest.has_gemm and rows > MAX_TILE_ROWS - multiple:
        rows = MAX_TILE_ROWS - multiple
    return _balanced_size(period, rows, multiple), width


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
        assert height > 1, "`try_fuse` and `_fit_caches` leave room for one row"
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
