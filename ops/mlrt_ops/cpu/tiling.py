"""Loop nests: commands that are fused over the same rows, and the tiles that they are cut into.

A *tile* is a block of rows and columns. It goes through all the commands of its loop nest while it
is in cache. A buffer that only one loop nest touches shrinks to a single tile, in the thread's
scratch memory. A *task* is a run of tiles that one thread takes. Tiling never splits a reduction
axis, so it changes no bit of any result.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from mlrt_ops.core.dims import ceil_div
from mlrt_ops.cpu.arena import CACHE_LINE, BestFitAllocator
from mlrt_ops.cpu.commands import Access, Command
from mlrt_ops.cpu.encoding import SCRATCH_BYTES
from mlrt_ops.cpu.microkernels import MAX_TILE_ROWS, ROW_LANES, GemmKernel
from mlrt_ops.lowering.views import Buffer

# What a tile may fill of each cache.
L1_BYTES = 24 << 10
L2_BYTES = 128 << 10
# Large weights are read once for each tile. To repay that, a tile needs many rows.
_TALL_ROWS = 96  # The preferred number.
_MIN_TALL_ROWS = 48  # The fewest.
_MIN_ROWS = 6  # With small weights, one register tile is enough.
# A task should be long enough to repay claiming it, and short enough to balance the threads.
_TASK_NS = 30_000  # The preferred length.
MIN_TASK_NS = 2_500  # The shortest.
_TASKS_PER_WORKER = 4  # So that a slow worker delays the rest little.
_MAX_COMMANDS = 64  # Bounds the time for a tile, between checks for cancellation.
_CONFLICT_STRIDE = 1024  # Rows that are a multiple of this apart compete for the same cache sets.
_MIN_PACKED_ROWS = _MIN_TALL_ROWS // 3  # Enough for weights that are still in cache from packing.
_MIN_ROW_MULTIPLES = 4  # With fewer register tiles than this, a matrix has too few rows to split.
_STREAMING_TILE_BYTES = 8 * L1_BYTES  # For a tile that need not stay in cache.
_MAX_PANEL_WIDTH = 64  # A GEMM rounds a scratch row's columns up to at most this.
_FLOAT_BYTES = 4


class ScratchTile(NamedTuple):
    """Where one tile of a buffer is in a thread's scratch memory."""

    offset: int
    row_stride: int


def _round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple


def _balanced_size(extent: int, target: int, multiple: int) -> int:
    """A block size near `target` that cuts `extent` into nearly equal blocks."""
    blocks = ceil_div(extent, max(target, multiple))
    return min(extent, _round_up(ceil_div(extent, blocks), multiple))


def _scratch_row_bytes(command: Command) -> int:
    """A bound on one row of the command's output in scratch memory, with all its padding."""
    padded_columns = _round_up(command.output.columns, _MAX_PANEL_WIDTH)
    return padded_columns * command.output.itemsize + 2 * CACHE_LINE


class LoopNest:
    """Commands with the same number of rows. Add them with `try_fuse`, and then call `tile`."""

    def __init__(self, command: Command) -> None:
        self.commands = [command]
        self.rows, self.columns = command.row_count, command.columns
        self.splits_columns = command.splits_columns
        self.ns, self.reused_bytes = command.ns, command.reused_bytes
        self.depth = 0  # The length of the longest chain of loop nests that this one depends on.
        self._row_bytes = _scratch_row_bytes(command)
        # `tile` sets the rest. See `encoding.LoopNestRecord`.
        self.period = self.tile_rows = self.tile_columns = self.tiles_per_task = self.tasks = 0
        self.scratch_tiles: dict[Buffer, ScratchTile] = {}
        self.scratch_bytes = 0

    @property
    def row_tiles(self) -> int:
        """The number of tiles down one period."""
        return ceil_div(self.period, self.tile_rows)

    @property
    def column_tiles(self) -> int:
        return ceil_div(self.columns, self.tile_columns)

    @property
    def tiles(self) -> int:
        return self.rows // self.period * self.row_tiles * self.column_tiles

    def try_fuse(self, command: Command, fused_inputs: Sequence[Access], workers: int) -> bool:
        """Adds `command`, which reads `fused_inputs` row by row from this nest, if that pays."""
        if len(self.commands) >= _MAX_COMMANDS:
            return False
        row_bytes = self._row_bytes + _scratch_row_bytes(command)
        is_epilogue = (
            command.splits_columns
            and self.splits_columns
            and command.columns == self.columns
            and all(x.reach == "element" for x in fused_inputs)
        )
        if not is_epilogue:
            if row_bytes > SCRATCH_BYTES or not self._suits_whole_rows(
                command, fused_inputs, workers
            ):
                return False
            self.splits_columns = False
        self.commands.append(command)
        self.ns += command.ns
        self.reused_bytes += command.reused_bytes
        self._row_bytes = row_bytes
        return True

    def _suits_whole_rows(
        self, command: Command, fused_inputs: Sequence[Access], workers: int
    ) -> bool:
        """Whether tiles of whole rows could be tall enough, and many enough, with `command`."""
        has_large_weights = self.reused_bytes + command.reused_bytes > L2_BYTES
        min_rows = min(self.rows, _MIN_TALL_ROWS if has_large_weights else _MIN_ROWS)
        if min_rows < _MIN_TALL_ROWS:
            wanted_rows = min_rows
        elif any(c.reused_bytes and _has_constant_weights(c) for c in (*self.commands, command)):
            wanted_rows = _TALL_ROWS
        else:  # Weights that the plan has just packed are still in cache.
            wanted_rows = _MIN_PACKED_ROWS
        live_row_bytes = sum(x.columns * x.itemsize for x in (*fused_inputs, command.output))
        if min(wanted_rows, self.rows) * live_row_bytes > SCRATCH_BYTES:
            return False
        wanted_tasks = _wanted_tasks(self.ns + command.ns, _TASK_NS, workers)
        return not self.splits_columns or self.rows // min_rows >= wanted_tasks

    def tile(self, local_buffers: Sequence[Buffer], workers: int) -> None:
        """Chooses the tiles and tasks, and moves `local_buffers` to scratch memory."""
        row_multiple = max(command.row_multiple for command in self.commands)
        column_multiple = math.lcm(*(command.column_multiple for command in self.commands))
        wanted_tasks = _wanted_tasks(self.ns, MIN_TASK_NS, workers)
        self._choose_period(row_multiple)
        self._fit_caches(local_buffers, row_multiple, column_multiple)
        if wanted_tasks > 1 and self.tiles < wanted_tasks:
            self._split_for_workers(wanted_tasks, workers, row_multiple, column_multiple)
        # An elementwise row's last vector overlaps the one before, so no tile may be narrower.
        while self.tile_columns < self.columns and 0 < self.columns % self.tile_columns < ROW_LANES:
            self.tile_columns += column_multiple
        self.tile_columns = min(self.tile_columns, self.columns)
        if local_buffers:
            self._fit_scratch(local_buffers, row_multiple)
        tiles = self.tiles
        tiles_in_task_time = int(_TASK_NS * tiles // max(1, self.ns))
        self.tiles_per_task = max(1, min(tiles_in_task_time, tiles // max(1, wanted_tasks)))
        self.tasks = ceil_div(tiles, self.tiles_per_task)

    def _choose_period(self, row_multiple: int) -> None:
        """Keeps a tile within one matrix of a batched GEMM, so that it reads one set of weights."""
        matrix_rows = [
            command.rows[-1]
            for command in self.commands
            if command.reused_bytes and any(command.weights.row_strides)
        ]
        self.period = min(
            [n for n in matrix_rows if n >= _MIN_ROW_MULTIPLES * row_multiple], default=self.rows
        )

    def _fit_caches(
        self, local_buffers: Sequence[Buffer], row_multiple: int, column_multiple: int
    ) -> None:
        """Sizes a tile for the L2 cache if the weights overflow L1, and otherwise for L1."""
        commands, columns = self.commands, self.columns

        def narrow(target: int) -> int:
            if not self.splits_columns:
                return columns
            return _balanced_size(columns, target, column_multiple)

        local_bytes = sum(c.output.itemsize for c in commands if c.output.buffer in local_buffers)
        if local_bytes:  # At least one row of a tile has to fit scratch memory.
            columns = narrow(SCRATCH_BYTES // (2 * local_bytes))
        if self.reused_bytes > L1_BYTES:
            rows = self.period if self.period <= _TALL_ROWS + _MIN_TALL_ROWS else _TALL_ROWS
            columns = narrow(L2_BYTES // (_FLOAT_BYTES * rows))
        else:
            # A single elementwise command reads nothing twice, so it need not stay in cache.
            is_streaming = len(commands) == 1 and row_multiple == 1
            budget = _STREAMING_TILE_BYTES if is_streaming else L1_BYTES
            element_bytes = max(_FLOAT_BYTES, *map(_bytes_per_element, commands))
            columns = narrow(budget // (element_bytes * min(row_multiple, self.period)))
            rows = max(row_multiple, budget // (columns * element_bytes))
        if any(isinstance(command.microkernel, GemmKernel) for command in commands):
            rows = min(rows, MAX_TILE_ROWS - row_multiple)
        self.tile_rows, self.tile_columns = _balanced_size(self.period, rows, row_multiple), columns

    def _split_for_workers(
        self, wanted_tasks: int, workers: int, row_multiple: int, column_multiple: int
    ) -> None:
        """Makes more tiles: by columns if weights are large or rows are few, then by rows."""
        periods = self.rows // self.period
        prefers_columns = (
            self.reused_bytes > L1_BYTES or self.period < _MIN_ROW_MULTIPLES * row_multiple
        )
        if self.splits_columns and prefers_columns:
            parts = _round_up(ceil_div(wanted_tasks, periods * self.row_tiles), workers)
            target = ceil_div(self.columns, parts)
            self.tile_columns = _balanced_size(self.columns, target, column_multiple)
        if self.tiles < wanted_tasks:
            parts = ceil_div(wanted_tasks, periods * self.column_tiles)
            self.tile_rows = _balanced_size(self.period, ceil_div(self.period, parts), row_multiple)

    def _fit_scratch(self, local_buffers: Sequence[Buffer], row_multiple: int) -> None:
        """Takes rows off the tile until the local buffers fit scratch memory."""
        self._place_in_scratch(local_buffers)
        while self.scratch_bytes > SCRATCH_BYTES:
            assert self.tile_rows > 1, "`try_fuse` and `_fit_caches` leave room for one row"
            rows = min(self.tile_rows - 1, self.tile_rows * SCRATCH_BYTES // self.scratch_bytes)
            self.tile_rows = rows - rows % row_multiple if rows >= row_multiple else max(1, rows)
            self._place_in_scratch(local_buffers)

    def _place_in_scratch(self, local_buffers: Sequence[Buffer]) -> None:
        """Assigns a scratch tile to each local buffer, reusing the space of dead ones."""
        last_user = {x.buffer: command for command in self.commands for x in command.inputs}
        allocator, self.scratch_tiles = BestFitAllocator(), {}
        for command in self.commands:
            if (buffer := command.output.buffer) in local_buffers:
                row_stride = self._scratch_row_stride(command)
                offset = allocator.allocate(buffer, row_stride * self.tile_rows)
                self.scratch_tiles[buffer] = ScratchTile(offset, row_stride)
            for x in command.arrays:
                if x.buffer in self.scratch_tiles and last_user.get(x.buffer, command) is command:
                    allocator.free(x.buffer)
        self.scratch_bytes = allocator.size

    def _scratch_row_stride(self, command: Command) -> int:
        """The bytes between rows of the command's output in scratch memory."""
        columns = command.output.columns
        if self.splits_columns:
            columns = min(columns, self.tile_columns)
        if isinstance(command.microkernel, GemmKernel):  # Whole panels need no masked stores.
            columns = _round_up(columns, command.microkernel.panel_width)
        stride = columns * command.output.itemsize
        return stride if stride % _CONFLICT_STRIDE else stride + CACHE_LINE


def _has_constant_weights(command: Command) -> bool:
    return command.weights.buffer.constant is not None


def _bytes_per_element(command: Command) -> int:
    """The bytes that the command streams for each element of a tile."""
    return sum(x.itemsize for x in command.arrays if x.column_stride and any(x.row_strides))


def _wanted_tasks(ns: float, task_ns: int, workers: int) -> int:
    """The number of tasks to cut `ns` of work into, so that each takes at least `task_ns`."""
    return min(workers * _TASKS_PER_WORKER, int(ns // task_ns)) if workers > 1 else 1
