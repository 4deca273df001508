"""Loop nests: commands that are fused over the same rows, and go through them tile by tile.

Which commands are fused is decided for the nominal sizes. The tiles are chosen for each shape.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from mlrt_ops.core import symbolic
from mlrt_ops.core.symbolic import nominal, same
from mlrt_ops.cpu import caches, tiling
from mlrt_ops.cpu.commands import Access, Command
from mlrt_ops.cpu.encoding import SCRATCH_BYTES, Bands, Tiles
from mlrt_ops.cpu.microkernels import GemmKernel
from mlrt_ops.cpu.tiling import L1_BYTES, L2_BYTES, MIN_TALL_ROWS, MIN_TASK_NS, TALL_ROWS, TASK_NS
from mlrt_ops.host.alignment import CACHE_LINE
from mlrt_ops.lowering.views import Buffer

_MIN_ROWS = 6  # With small weights, one register tile is enough.
_MIN_PACKED_ROWS = MIN_TALL_ROWS // 3  # Enough for weights that are still in cache from packing.
_MAX_COMMANDS = 64  # Bounds the time for a tile, between checks for cancellation.
_MAX_PANEL_WIDTH = 64  # A GEMM rounds a scratch row's columns up to at most this.


class ScratchTile(NamedTuple):
    """Where one tile of a buffer is in a thread's scratch memory."""

    offset: int
    row_stride: int


def _scratch_row_bytes(command: Command) -> int:
    """A bound on one row of the command's output in scratch memory, with all its padding."""
    return (command.output.columns + _MAX_PANEL_WIDTH) * command.output.itemsize + 2 * CACHE_LINE


class LoopNest:
    """Commands with the same number of rows. Add them with `try_fuse`, and then call `tile`."""

    tiles: Tiles  # `tile` sets it.

    def __init__(self, command: Command) -> None:
        self.commands = [command]
        self.rows, self.columns = command.row_count, command.columns
        self.splits_columns = command.splits_columns
        self.ns, self.reused_bytes = command.ns, command.reused_bytes
        self.depth = 0  # The length of the longest chain of loop nests that this one depends on.
        self._row_bytes = _scratch_row_bytes(command)
        self.scratch_tiles: dict[Buffer, ScratchTile] = {}
        self.producer: LoopNest | None = None  # A nest that runs inside this one: see `bands`.
        self.bands: Bands | None = None
        self.banded_image: Buffer | None = None  # What the two pass on. It is set in both.

    def keeps_in_scratch(self, buffer: Buffer) -> bool:
        return buffer in self.scratch_tiles or buffer is self.banded_image

    def take_producer(self, producer: LoopNest, bands: Bands, tasks: int) -> None:
        """Makes each task a band, which runs its part of `producer` first. Both are tiled."""
        self.producer, self.bands, self.tiles = producer, bands, self.tiles._replace(tasks=tasks)
        self.banded_image = producer.banded_image = producer.commands[-1].output.buffer
        self.ns += producer.ns

    def try_fuse(self, command: Command, fused_inputs: Sequence[Access], workers: int) -> bool:
        """Adds `command`, which reads `fused_inputs` row by row from this nest, if that pays."""
        if len(self.commands) >= _MAX_COMMANDS:
            return False
        row_bytes = self._row_bytes + _scratch_row_bytes(command)
        is_epilogue = (
            command.splits_columns
            and self.splits_columns
            and same(command.columns, self.columns)
            and all(x.reach == "element" for x in fused_inputs)
        )
        if not is_epilogue:
            # A row has to fit scratch memory for every shape, so this takes a guard.
            if (
                not self._suits_whole_rows(command, fused_inputs, workers)
                or row_bytes > SCRATCH_BYTES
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
        if command.joins_producer:
            return True
        rows = max(1, nominal(self.rows))
        has_large_weights = nominal(self.reused_bytes) + nominal(command.reused_bytes) > L2_BYTES
        min_rows = min(rows, MIN_TALL_ROWS if has_large_weights else _MIN_ROWS)
        if min_rows < MIN_TALL_ROWS:
            wanted_rows = min_rows
        elif any(map(_has_constant_weights, (*self.commands, command))):
            wanted_rows = TALL_ROWS
        else:  # Weights that the plan has just packed are still in cache.
            wanted_rows = _MIN_PACKED_ROWS
        row_bytes = sum(nominal(x.columns) * x.itemsize for x in (*fused_inputs, command.output))
        if min(wanted_rows, rows) * row_bytes > SCRATCH_BYTES:
            return False
        if rows < MIN_TALL_ROWS and any(_shares_columns(x, workers) for x in (self, command)):
            return False
        tasks = tiling.wanted_tasks(nominal(self.ns) + nominal(command.ns), TASK_NS, workers)
        return not self.splits_columns or rows // min_rows >= tasks

    def tile(self, local_buffers: Sequence[Buffer], workers: int) -> None:
        """Chooses the tiles and tasks, and moves `local_buffers` to scratch memory."""
        commands = self.commands
        writers = [command for command in commands if command.output.buffer in local_buffers]
        traits = tiling.NestTraits(
            workers=workers,
            caches=caches.host(),
            splits_columns=self.splits_columns,
            row_multiple=max(command.row_multiple for command in commands),
            column_multiple=math.lcm(*(command.column_multiple for command in commands)),
            is_single_command=len(commands) == 1,
            has_gemm=any(isinstance(command.microkernel, GemmKernel) for command in commands),
            element_bytes=max(tiling.FLOAT_BYTES, *map(_bytes_per_element, commands)),
            local_bytes=sum(writer.output.itemsize for writer in writers),
            local_buffers=self._describe_locals(writers),
        )
        matrix_rows = [
            command.rows[-1]
            for command in commands
            if command.is_contraction and _varies_by_row(command.weights)
        ]
        ns = self.ns if workers > 1 else 0  # It only sizes tasks. Without it, more nests are alike.
        sizes = (self.rows, self.columns, ns, self.reused_bytes)
        arguments = (traits, *sizes, *(writer.output.columns for writer in writers), *matrix_rows)
        key = (tiling.choose_tiles, *symbolic.key_of(arguments))
        numbers = symbolic.unpack(symbolic.defer(tiling.choose_tiles, *arguments, key=key))
        self.tiles, placements = (
            Tiles(*numbers[: len(Tiles._fields)]),
            numbers[len(Tiles._fields) :],
        )
        scratch_tiles = map(ScratchTile, placements[::2], placements[1::2])
        self.scratch_tiles = {
            writer.output.buffer: tile for writer, tile in zip(writers, scratch_tiles, strict=True)
        }

    def _describe_locals(self, writers: Sequence[Command]) -> tuple[tiling.LocalBuffer, ...]:
        """Describes the output of each of `writers`, which only this nest touches."""
        last_use = {x.buffer: i for i, command in enumerate(self.commands) for x in command.arrays}
        return tuple(
            tiling.LocalBuffer(
                itemsize=writer.output.itemsize,
                # Whole panels need no masked stores.
                column_multiple=getattr(writer.microkernel, "panel_width", 1),
                first_use=self.commands.index(writer),
                last_use=last_use[writer.output.buffer],
            )
            for writer in writers
        )


def _shares_columns(work: LoopNest | Command, workers: int) -> bool:
    """Whether workers would gain by each reading the weights of some columns, for a few rows."""
    has_large_weights = work.splits_columns and nominal(work.reused_bytes) > L1_BYTES
    return has_large_weights and tiling.wanted_tasks(nominal(work.ns), MIN_TASK_NS, workers) > 1


def _has_constant_weights(command: Command) -> bool:
    return command.is_contraction and command.weights.buffer.constant is not None


def _varies_by_row(x: Access) -> bool:
    return not all(same(stride, 0) for stride in x.row_strides)


def _bytes_per_element(command: Command) -> int:
    """The bytes that the command streams for each element of a tile."""
    return sum(
        x.itemsize for x in command.arrays if not same(x.column_stride, 0) and _varies_by_row(x)
    )
