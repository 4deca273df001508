"""Generates the microkernels that only move elements: transpose, interleave, pack and gather."""

from __future__ import annotations

from typing import NamedTuple

from llvmlite import ir

from mlrt_ops.core import dtypes
from mlrt_ops.cpu.encoding import GatherParams, PackParams
from mlrt_ops.cpu.failure import Status
from mlrt_ops.cpu.llvm import primitives
from mlrt_ops.cpu.llvm.builder import I32, I64, FunctionBuilder, Int, RecordPointer, Value
from mlrt_ops.cpu.llvm.microkernel_abi import MicrokernelModule
from mlrt_ops.cpu.microkernels import TRANSPOSE_BLOCK as BLOCK
from mlrt_ops.cpu.microkernels import GatherKernel, InterleaveKernel, PackKernel


def _transpose_registers(fn: FunctionBuilder, vectors: list[Value]) -> list[Value]:
    """Transposes a square whose rows are `vectors`."""

    def interleave(a: Value, b: Value, lanes: list[int]) -> Value:
        return fn.ir.shuffle_vector(a, b, ir.VectorType(I32, BLOCK)(lanes))

    # Each round swaps the off-diagonal quarters of squares twice as large as the last round's.
    for size in (1, 2, 4):
        low_lanes = [lane + (BLOCK - size if lane & size else 0) for lane in range(BLOCK)]
        high_lanes = [lane + size for lane in low_lanes]
        for first in (row for row in range(BLOCK) if not row & size):
            pair = vectors[first], vectors[first + size]
            vectors[first] = interleave(*pair, low_lanes)
            vectors[first + size] = interleave(*pair, high_lanes)
    return vectors


def generate_transpose() -> ir.Module:
    """The module of `TransposeKernel`, which transposes squares of `BLOCK` in registers."""
    module = MicrokernelModule(2)
    fn, (source, target), rows, columns = module.fn, module.arrays, module.rows, module.columns

    def source_at(row: Int, column: Int) -> Int:
        return source.start + row * 4 + column * source.column_stride

    vector = ir.VectorType(ir.FloatType(), BLOCK)
    with fn.ir.if_else(rows.min(columns) < BLOCK) as (small, large):
        with small, fn.range(0, rows) as row, fn.range(0, columns) as column:
            element = fn.load(source_at(row, column), I32)
            fn.store(target.row(row) + column * 4, element)
        with large, fn.range(0, columns, BLOCK) as left:
            column = left.min(columns - BLOCK)  # The last squares overlap their neighbours.
            with fn.range(0, rows, BLOCK) as top:
                row = top.min(rows - BLOCK)
                corner = source_at(row, column)
                square = [fn.load(corner + source.column_stride * i, vector) for i in range(BLOCK)]
                for i, line in enumerate(_transpose_registers(fn, square)):
                    fn.store(target.row(row + i) + column * 4, line)
    return module.finish()


def generate_interleave(kernel: InterleaveKernel) -> ir.Module:
    """The module of an `InterleaveKernel`, which shuffles `BLOCK` rows at a time."""
    module = MicrokernelModule(2)
    fn, (source, target), rows, count = module.fn, module.arrays, module.rows, kernel.columns

    def move(row: Int, height: int) -> None:
        """Loads each column's part of `height` rows, and stores those rows."""
        size, vector = height * count, ir.VectorType(ir.FloatType(), height)
        result = ir.VectorType(ir.FloatType(), size)(None)
        for column in range(count):
            part = fn.load(source.start + row * 4 + source.column_stride * column, vector)
            spread = fn.shuffle(part, [i // count for i in range(size)])
            lanes = [i + size * (i % count == column) for i in range(size)]
            result = fn.ir.shuffle_vector(result, spread, ir.VectorType(I32, size)(lanes))
        fn.store(target.start + row * (4 * count), result)

    whole = rows - rows % BLOCK
    with fn.range(0, whole, BLOCK) as row:
        move(row, BLOCK)
    with fn.range(whole, rows) as row:
        move(row, 1)
    return module.finish()


def generate_pack(kernel: PackKernel) -> ir.Module:
    """The module of a `PackKernel`. Each row is a matrix, and its columns start at a panel."""
    module = MicrokernelModule(2)
    fn, (source, target), width = module.fn, module.arrays, kernel.panel_width
    params = RecordPointer(PackParams, module.params)
    depth, k_stride = params.depth, params.k_stride
    with fn.range(0, module.rows) as row, fn.range(0, module.columns, width) as column:
        panel = _Panel(
            source=source.row(row) + column * source.column_stride,
            target=target.row(row) + column * target.column_stride,
            columns=(module.columns - column).min(width),
            column_stride=source.column_stride,
        )
        if kernel.contiguous == "columns":
            _pack_rows(fn, panel, width, depth, k_stride)
        elif kernel.contiguous == "k" and width % BLOCK == 0:
            with fn.ir.if_else(depth < BLOCK) as (shallow, deep):
                with shallow:
                    _pack_elements(fn, panel, width, depth, k_stride)
                with deep:
                    _pack_transposed(fn, panel, width, depth)
        else:
            _pack_elements(fn, panel, width, depth, k_stride)
    return module.finish()


class _Panel(NamedTuple):
    """Where the columns of one panel come from, and where they go."""

    source: Int
    target: Int
    columns: Int  # Those that exist. The rest are padding.
    column_stride: Int  # Of the source.


def _pack_rows(fn: FunctionBuilder, panel: _Panel, width: int, depth: Int, k_stride: Int) -> None:
    vector = ir.VectorType(ir.FloatType(), width)
    with fn.ir.if_else(panel.columns.equals(width)) as (full, partial):
        for branch in (full, partial):
            with branch:
                mask = fn.mask_below(panel.columns, width) if branch is partial else None
                with fn.range(0, depth) as k:
                    line = fn.load(panel.source + k * k_stride, vector, mask)
                    fn.store(panel.target + k * (4 * width), line)


def _pack_transposed(fn: FunctionBuilder, panel: _Panel, width: int, depth: Int) -> None:
    vector = ir.VectorType(ir.FloatType(), BLOCK)
    with fn.range(0, width, BLOCK) as left:
        # Columns past the last repeat it, so that no load faults, and are then cleared.
        columns = [(left + i).min(panel.columns - 1) for i in range(BLOCK)]
        starts = [panel.source + column * panel.column_stride for column in columns]
        exists = fn.mask_below(panel.columns - left, BLOCK)
        with fn.range(0, depth, BLOCK) as top:
            k = top.min(depth - BLOCK)  # The last square overlaps the one before.
            square = [fn.load(start + k * 4, vector) for start in starts]
            for i, line in enumerate(_transpose_registers(fn, square)):
                address = panel.target + ((k + i) * width + left) * 4
                fn.store(address, fn.ir.select(exists, line, vector(None)))


def _pack_elements(
    fn: FunctionBuilder, panel: _Panel, width: int, depth: Int, k_stride: Int
) -> None:
    with fn.range(0, depth) as k:
        line = panel.target + k * (4 * width)
        fn.store(line, ir.VectorType(ir.FloatType(), width)(None))
        with fn.range(0, panel.columns) as column:
            element = fn.load(panel.source + k * k_stride + column * panel.column_stride, I32)
            fn.store(line + column * 4, element)


def generate_gather(kernel: GatherKernel) -> ir.Module:
    """The module of a `GatherKernel`. Its arrays are the table, the indices and the result."""
    module = MicrokernelModule(3)
    fn, params = module.fn, RecordPointer(GatherParams, module.params)
    table_rows, table_stride, row_bytes = params.table_rows, params.table_stride, params.row_bytes
    with fn.range(0, module.rows) as row:
        table, index_address, target = (array.row(row) for array in module.arrays)
        loaded = primitives.load(fn, index_address, kernel.index_dtype, None)
        if kernel.index_dtype.itemsize < 8:
            loaded = primitives.convert(fn, loaded, kernel.index_dtype, dtypes.I64)
        index = Int(fn, loaded)
        if kernel.index_dtype.kind == "i":
            index = fn.select(index < 0, index + table_rows, index)
        # As unsigned, an index that is still negative is too large.
        with fn.ir.if_then(fn.ir.icmp_unsigned(">=", index.value, table_rows.value), likely=False):
            module.fail(Status.INDEX_OUT_OF_RANGE)
            fn.ir.ret_void()
        source = table + index * table_stride
        if kernel.itemsize:
            fn.store(target, fn.load(source, ir.IntType(8 * kernel.itemsize)))
        else:
            fn.call("memcpy", I64, target.value, source.value, row_bytes.value)
    return module.finish()
