"""Generates the microkernel that rounds blocks of a float32 row to int8, each with its scale."""

from __future__ import annotations

from llvmlite import ir

from mlrt_ops.core.quantized_weights import MAX_ROUNDED, MIN_BLOCK_MAGNITUDE
from mlrt_ops.cpu.encoding import RoundBlocksParams
from mlrt_ops.cpu.llvm.builder import I8, I32, FunctionBuilder, Int, RecordPointer, Value, Variable
from mlrt_ops.cpu.llvm.microkernel_abi import MicrokernelModule
from mlrt_ops.cpu.llvm.narrow_math import FLOAT, filled
from mlrt_ops.cpu.microkernels import ROW_LANES, RoundBlocksKernel

_FLOATS, _WORDS = ir.VectorType(FLOAT, ROW_LANES), ir.VectorType(I32, ROW_LANES)
_ROUNDING_BIAS = 3 * 2.0**22  # Adding it leaves the nearest integer in a float32's low bits.


def generate(kernel: RoundBlocksKernel) -> ir.Module:
    """The module of a `RoundBlocksKernel`. A short last block is padded with zeros."""
    module = MicrokernelModule(2)
    fn, (source, target), size = module.fn, module.arrays, kernel.block_size
    params = RecordPointer(RoundBlocksParams, module.params).load_all()
    whole_blocks, remainder = params.depth // size, params.depth % size
    factor = fn.ir.trunc(params.sum_factor.value, I32)
    with fn.range(0, module.rows) as row:

        def emit_block(block: Int, length: Int | None) -> None:
            start = source.row(row) + block * (4 * size)
            record = target.row(row) + block * kernel.record_bytes
            scale, total = _round_block(fn, start, record, size, length)
            fn.store(record + size, scale)
            fn.store(record + (size + 4), fn.ir.mul(total, factor))

        with fn.range(0, whole_blocks) as block:
            emit_block(block, None)
        with fn.ir.if_then(remainder > 0):
            emit_block(whole_blocks, remainder)
    return module.finish()


def _round_block(
    fn: FunctionBuilder, source: Int, target: Int, size: int, length: Int | None
) -> tuple[Value, Value]:
    """Writes one block's integers, and returns their scale and sum. `length` is None if whole."""
    builder = fn.ir

    def load(first: Int) -> Value:
        mask = None if length is None else fn.mask_below(length - first, ROW_LANES)
        return fn.load(source + first * 4, _FLOATS, mask)

    def larger(a: Value, b: Value) -> Value:
        return fn.intrinsic("smax", a, b)

    # Magnitudes are compared as integers, so a NaN wins and reaches the result through the scale.
    largest = Variable(fn, builder.bitcast(filled(_FLOATS, MIN_BLOCK_MAGNITUDE), _WORDS))
    with fn.range(0, size, ROW_LANES) as first:
        magnitudes = builder.and_(builder.bitcast(load(first), _WORDS), filled(_WORDS, 2**31 - 1))
        largest.set(larger(largest.get(), magnitudes))
    limit = builder.bitcast(fn.reduce_lanes(largest.get(), larger), FLOAT)
    inverse = fn.splat(builder.fdiv(FLOAT(MAX_ROUNDED), limit), ROW_LANES)
    bias, total = filled(_FLOATS, _ROUNDING_BIAS), Variable(fn, _WORDS(None))
    with fn.range(0, size, ROW_LANES) as first:
        biased = builder.fadd(builder.fmul(load(first), inverse), bias)
        integers = builder.sub(builder.bitcast(biased, _WORDS), builder.bitcast(bias, _WORDS))
        fn.store(target + first, builder.trunc(integers, ir.VectorType(I8, ROW_LANES)))
        total.set(builder.add(total.get(), integers))
    return builder.fdiv(limit, FLOAT(MAX_ROUNDED)), fn.reduce_lanes(total.get(), builder.add)
