"""Generates the GEMM microkernel, for matmul, convolution and reductions across rows.

A *register tile* of C, a few rows of one panel's width, stays in SIMD registers while the reduction
axis k goes by in index order. The loops, from the outside in:

    for each block of k                  its part of a panel of B stays in the L1 cache
      for each band of rows              all the rows, for a contraction
        for each panel of columns
          for each register tile of the band
            for each run of the block, and each step of k in the run

Rows of A are read through a table of their addresses, so they need not be evenly spaced. See
`encoding.GemmParams` for the parameters, and `microkernels.GemmMode` for what is computed.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from llvmlite import ir

from mlrt_ops.cpu.encoding import GemmBlock, GemmParams, GemmRun, RowAddresses, size_in_bytes
from mlrt_ops.cpu.llvm import narrow_math, primitives
from mlrt_ops.cpu.llvm.builder import (
    I32,
    I64,
    Index,
    Int,
    IntVariable,
    RecordPointer,
    Value,
    Variable,
)
from mlrt_ops.cpu.llvm.epilogue import Epilogue
from mlrt_ops.cpu.llvm.microkernel_abi import MicrokernelModule
from mlrt_ops.cpu.microkernels import MAX_TILE_ROWS, GemmKernel
from mlrt_ops.host.alignment import CACHE_LINE

_STEP_BYTES = 4  # One step of k in a contraction: a float32, or a pair of int16.
_IDENTITIES = {"max": -math.inf, "min": math.inf}


class _PanelBlock(NamedTuple):
    """What the register tiles of one panel of columns and one block of k have in common."""

    first_run: Int  # The address of the block's first `GemmRun`,
    end_run: Int  # and the address after its last.
    a_offset: Int  # Added to the address of each row of A.
    b: Int
    c: Int  # The address of the panel's first column, in row 0.
    columns: Int  # Fewer than the panel's width in the last panel.
    resumes: Value  # Whether C holds the partial results of earlier blocks.
    completes: Value  # Whether this is the last block.
    column: Int  # The panel's first.


def generate(kernel: GemmKernel) -> ir.Module:
    return _Generator(kernel).generate()


class Rows:
    """Finds the rows of A and C. They are evenly spaced, but for an indirect kernel or a `walk`."""

    def __init__(
        self, module: MicrokernelModule, kernel: GemmKernel, walk: RecordPointer | None
    ) -> None:
        self._a, self._c, self._is_indirect = module.arrays[0], module.arrays[-1], kernel.indirect
        self._table = None if walk is None or kernel.indirect else _emit_row_table(module, walk)

    def of_a(self, row: Int) -> Int:
        """The address of a row of A."""
        if self._is_indirect:
            return RecordPointer(RowAddresses, self._a.row(row)).a
        return self._a.row(row) if self._table is None else self._table.word(row)

    def offset_in_c(self, row: Int) -> Int:
        """What to add to the start of the array C, for a row's first column in this tile."""
        if self._is_indirect:  # C is the table again, moved along by the tile's first column.
            return RecordPointer(RowAddresses, self._a.row(row)).c - self._a.start
        return row * self._c.row_stride


def _emit_row_table(module: MicrokernelModule, params: RecordPointer) -> Int:
    """Fills a table on the stack with the address of each row of A, and returns its address."""
    fn, rows, a = module.fn, module.rows, module.arrays[0]
    table = fn.stack_words(MAX_TILE_ROWS)
    pixels, lines, images = params.pixels, params.lines, params.images
    pixel_stride, line_stride = params.pixel_stride, params.line_stride
    image_stride = params.image_stride
    with fn.ir.if_else(pixels.equals(0)) as (evenly_spaced, walked):
        with evenly_spaced, fn.range(0, rows) as row:
            table.set_word(row, a.row(row))
        with walked:
            filled = IntVariable(fn, 0)
            with fn.endless_loop() as after_loop:  # Each trip fills in one line of an image.
                row = module.first_row + filled.current
                line = row // pixels
                pixel = row - line * pixels
                address = a.start + line % lines * line_stride
                address = address + line // lines % images * image_stride + pixel * pixel_stride
                first, count = filled.current, (pixels - pixel).min(rows - filled.current)
                with fn.range(0, count) as index:
                    table.set_word(first + index, address + index * pixel_stride)
                filled.assign(first + count)
                fn.break_if(filled.current.equals(rows), after_loop)
    return table


class _Generator:
    """Emits the loops of one `GemmKernel`, as the module's docstring lays them out."""

    def __init__(self, kernel: GemmKernel) -> None:
        self._module = MicrokernelModule(3 + Epilogue.ARRAYS * kernel.has_epilogue)
        self._fn, self._kernel = self._module.fn, kernel
        _, self._b, *_, self._c = self._module.arrays
        self._epilogue = Epilogue(self._module) if kernel.has_epilogue else None
        self._params = params = RecordPointer(GemmParams, (self._epilogue or self._module).params)
        self._scalar = primitives.element_type(kernel.dtype)
        self._vector = ir.VectorType(self._scalar, kernel.lanes)
        vector_bytes = kernel.lanes * kernel.dtype.itemsize
        self._vector_offsets = [index * vector_bytes for index in range(kernel.tile_vectors)]
        self._reads_b = kernel.mode not in ("sum", "max", "min")
        self._panel_row_bytes = kernel.panel_width * _STEP_BYTES
        has_dense_a = kernel.is_contraction and not kernel.strided_a
        self._a_k_stride: Index = _STEP_BYTES if has_dense_a else params.a_k_stride
        self._b_k_stride: Index = params.b_k_stride if kernel.unpacked_b else self._panel_row_bytes
        # Unrolled, the int16 mode would need more registers than there are.
        self._unroll, self._prefetches = (1, 1) if kernel.mode == "int16_gemm" else (4, 2)
        self._prefetch_address = IntVariable(self._fn, 0)  # In the panel after the current one.

    def generate(self) -> ir.Module:
        fn, kernel, b = self._fn, self._kernel, self._b
        rows, columns, width = self._module.rows, self._module.columns, kernel.panel_width
        self._rows = Rows(self._module, kernel, self._params)
        cursor, steps_done = IntVariable(fn, self._params.end), IntVariable(fn, 0)
        self._prefetch_stride = self._choose_prefetch_stride()
        # Without a contraction there is little to read twice, so A is read in memory order.
        band_rows = rows if kernel.is_contraction else kernel.tile_rows
        with fn.range(0, self._params.blocks) as block_index:
            block = RecordPointer(GemmBlock, cursor.current)
            first_run, steps = block.end, block.steps
            block_b = b.start + steps_done.current * self._b_k_stride
            end_run = first_run + block.runs * size_in_bytes(GemmRun)
            with fn.range(0, rows, band_rows) as band_start, fn.range(0, columns, width) as column:
                band_end = (band_start + band_rows).min(rows)
                panel_b, is_last = (
                    block_b + column * b.column_stride,
                    columns < column + (width + 1),
                )
                next_block = block_b + steps * self._b_k_stride
                next_panel = panel_b + b.column_stride * width
                self._prefetch_address.assign(fn.select(is_last, next_block, next_panel))
                panel = _PanelBlock(
                    first_run=first_run,
                    end_run=end_run,
                    b=panel_b,
                    a_offset=self._group_of(column) * self._params.a_group_stride,
                    columns=(columns - column).min(width),
                    c=self._c.start + column * kernel.dtype.itemsize,
                    resumes=steps_done.current > 0,
                    completes=self._params.blocks.equals(block_index + 1),
                    column=column,
                )
                self._emit_band(band_start, band_end, panel)
            cursor.assign(end_run)
            steps_done.assign(steps_done.current + steps)
        return self._module.finish()

    def _group_of(self, column: Int) -> Int:
        return column // self._params.group_columns if self._kernel.is_contraction else column

    def _choose_prefetch_stride(self) -> Int:
        """Spreads the prefetching of the next panel over all the register tiles of this one.

        The next panel's first register tile then never waits for memory.
        """
        tile_rows = self._kernel.tile_rows
        register_tiles = (self._module.rows + (tile_rows - 1)) // tile_rows
        bytes_per_prefetch = self._panel_row_bytes * self._unroll // self._prefetches
        return (Int(self._fn, I64(bytes_per_prefetch)) // register_tiles).min(CACHE_LINE) + 1

    def _emit_band(self, band_start: Int, band_end: Int, panel: _PanelBlock) -> None:
        """Emits the register tiles of a band, with a few lower variants for the last rows."""
        fn, full_height = self._fn, self._kernel.tile_rows
        lower_heights = (1, 2, 4) if self._kernel.is_outer_product else (1,)
        heights = [*(height for height in lower_heights if height < full_height), full_height]
        with fn.range(band_start, band_end, full_height) as top:
            count = (self._module.rows - top).min(full_height)
            for lower, height in zip([0, *heights], heights, strict=False):
                with fn.ir.if_then(fn.ir.and_(count > lower, count < height + 1)):
                    # Rows past the last repeat it, which spares a variant for every height.
                    rows = [top + (i if i <= lower else (count - 1).min(i)) for i in range(height)]
                    self._emit_register_tile(rows, panel)

    def _emit_register_tile(self, rows: Sequence[Int], panel: _PanelBlock) -> None:
        """Emits one register tile: starts its accumulators, runs one block of k, and stores C."""
        fn, kernel = self._fn, self._kernel
        a_rows = [self._rows.of_a(row) + panel.a_offset for row in rows]
        identity = fn.splat(self._scalar(_IDENTITIES.get(kernel.mode, 0.0)), kernel.lanes)
        accumulators = [[Variable(fn, identity) for _ in self._vector_offsets] for _ in rows]

        def outputs(masked: bool) -> Iterator[tuple[Variable, Int, Value]]:
            """Each accumulator, with its address in C and the mask of its columns that exist."""
            masks = [
                fn.mask_below(panel.columns - index * kernel.lanes, kernel.lanes)
                if masked
                else None
                for index in range(kernel.tile_vectors)
            ]
            for row, vectors in zip(rows, accumulators, strict=True):
                start = panel.c + self._rows.offset_in_c(row)
                for total, offset, mask in zip(vectors, self._vector_offsets, masks, strict=True):
                    yield total, start + offset, mask

        is_gemv = kernel.mode == "gemv"
        if not is_gemv and not kernel.blockwise:
            with fn.ir.if_then(panel.resumes):
                for total, address, mask in outputs(masked=True):
                    total.set(fn.load(address, self._vector, mask))
        b = IntVariable(fn, panel.b)
        emit_run = self._emit_gemv_run if is_gemv else self._emit_run
        with fn.range(panel.first_run, panel.end_run, size_in_bytes(GemmRun)) as run:
            emit_run(RecordPointer(GemmRun, run), a_rows, b, accumulators)
        if kernel.blockwise:
            with fn.ir.if_then(panel.resumes):  # For a GEMV, the mask has just the first lane.
                for total, address, mask in outputs(masked=True):
                    total.set(fn.ir.fadd(total.get(), fn.load(address, self._vector, mask)))
        if is_gemv:
            for total, address, _ in outputs(masked=False):
                fn.store(address, fn.reduce_lanes(total.get(), fn.ir.fadd))
            return
        if self._epilogue is not None:
            with fn.ir.if_then(panel.completes):
                self._epilogue.emit(accumulators, rows, panel.column)
        with fn.ir.if_else(panel.columns.equals(kernel.panel_width)) as (full, partial):
            for branch in (full, partial):  # Masked stores are slow, so a full panel has none.
                with branch:
                    for total, address, mask in outputs(masked=branch is partial):
                        fn.store(address, total.get(), mask)

    def _emit_run(
        self,
        run: RecordPointer,
        a_rows: Sequence[Int],
        b: IntVariable,
        accumulators: Sequence[Sequence[Variable]],
    ) -> None:
        """Accumulates one run of k, with SIMD lanes along the columns, and advances `b`."""
        fn = self._fn
        a_offset, length = IntVariable(fn, run.offset), run.length

        def emit_steps(count: int) -> None:
            offset, b_row = a_offset.current, b.current
            for step in range(count):
                b_vectors = [
                    fn.load(b_row + vector_offset, self._vector) if self._reads_b else None
                    for vector_offset in self._vector_offsets
                ]
                b_row = b_row + self._b_k_stride
                for a_row, totals in zip(a_rows, accumulators, strict=True):
                    a_vectors = self._load_a(a_row, offset, step)
                    for total, x, weights in zip(totals, a_vectors, b_vectors, strict=True):
                        total.set(self._accumulate(x, weights, total.get()))
            a_offset.assign(offset + self._a_k_stride * count)
            b.assign(b_row)

        if not self._kernel.is_outer_product or self._kernel.strided_a:
            with fn.range(0, length):
                emit_steps(1)
            return
        end = a_offset.current + length * _STEP_BYTES
        with fn.while_loop(lambda: a_offset.current < end - _STEP_BYTES * (self._unroll - 1)):
            if not self._kernel.unpacked_b:
                self._emit_prefetches()
            emit_steps(self._unroll)
        if self._unroll > 1:
            with fn.while_loop(lambda: a_offset.current < end):
                emit_steps(1)

    def _emit_prefetches(self) -> None:
        fn, address = self._fn, self._prefetch_address
        for _ in range(self._prefetches):
            fn.prefetch(address.current)
            address.assign(address.current + self._prefetch_stride)

    def _load_a(self, row: Int, offset: Int, step: int) -> list[Value]:
        """What a row of A contributes to each vector of its register row, in one step of k."""
        fn = self._fn
        if not self._kernel.is_outer_product:
            return [
                fn.load_indexed(row, offset, start, self._vector) for start in self._vector_offsets
            ]
        element = fn.load_indexed(row, offset, _STEP_BYTES * step, self._scalar)
        return [fn.splat(element, self._kernel.lanes)] * self._kernel.tile_vectors

    def _accumulate(self, x: Value, weights: Value, total: Value) -> Value:
        """Returns `total` after one step of k, as the microkernel's mode defines it."""
        fn, mode = self._fn, self._kernel.mode
        if mode == "int16_gemm":
            return self._accumulate_int16(x, weights, total)
        if self._reads_b:
            return fn.intrinsic("fmuladd", x, weights, total)
        if mode == "sum":
            return fn.ir.fadd(total, x)
        return primitives.extreme(fn, total, x, is_max=mode == "max")

    def _accumulate_int16(self, x: Value, weights: Value, total: Value) -> Value:
        """Adds the dot product of each lane's int16 pairs to its int32 total, as `pmaddwd` does.

        All three are typed as float32 vectors, so that the rest of the microkernel is shared.
        """
        fn, words = self._fn, ir.VectorType(I32, self._kernel.lanes)
        sums = narrow_math.dot_int16_pairs(fn, x, weights, "portable")
        sums = fn.ir.add(fn.ir.bitcast(total, words), sums)
        # Without the fence, LLVM reassociates the additions and runs out of registers.
        return fn.intrinsic("arithmetic.fence", fn.ir.bitcast(sums, total.type))

    def _emit_gemv_run(
        self,
        run: RecordPointer,
        a_rows: Sequence[Int],
        b: IntVariable,
        accumulators: Sequence[Sequence[Variable]],
    ) -> None:
        """Accumulates one run of k, with SIMD lanes along k, and advances `b`."""
        fn, lanes = self._fn, self._kernel.lanes
        offset, length = run.offset, run.length

        def emit_vector(step: Int, mask: Value) -> None:
            weights = fn.load(b.current + step * _STEP_BYTES, self._vector, mask)
            for (total,), a_row in zip(accumulators, a_rows, strict=True):
                x = fn.load(a_row + (offset + step * _STEP_BYTES), self._vector, mask)
                total.set(fn.intrinsic("fmuladd", x, weights, total.get()))

        tail_start = length - length % lanes
        with fn.range(0, tail_start, lanes) as step:
            emit_vector(step, None)
        with fn.ir.if_then(tail_start < length):
            emit_vector(tail_start, fn.mask_below(length - tail_start, lanes))
        b.assign(b.current + length * _STEP_BYTES)
