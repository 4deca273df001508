"""The routines that only move elements: transposing, and gathering rows by index."""

from __future__ import annotations

from llvmlite import ir

from mlrt_ops.core.dtypes import I64 as INDEX
from mlrt_ops.cpu.failure import Status
from mlrt_ops.cpu.llvm import primitives
from mlrt_ops.cpu.llvm.builder import I32, I64, FunctionBuilder, Int, Value
from mlrt_ops.cpu.llvm.microkernel_abi import Frame, report
from mlrt_ops.cpu.microkernels import Gather, Transpose

_SIDE = 8


def _transposed(code: FunctionBuilder, vectors: list[Value]) -> list[Value]:
    def mix(a: Value, b: Value, lanes: list[int]) -> Value:
        return code.ir.shuffle_vector(a, b, ir.VectorType(I32, _SIDE)(lanes))

    # Each round swaps the corners of squares twice as large as the last.
    for size in (1, 2, 4):
        low = [at + (_SIDE - size if at & size else 0) for at in range(_SIDE)]
        for first in (at for at in range(_SIDE) if not at & size):
            pair = vectors[first], vectors[first + size]
            vectors[first] = mix(*pair, low)
            vectors[first + size] = mix(*pair, [lane + size for lane in low])
    return vectors


def transpose(routine: Transpose) -> ir.Module:
    frame = Frame(2)
    code, (source, target) = frame.code, frame.starts
    across, down = frame.column_strides[0], frame.row_strides[1]
    vector = ir.VectorType(ir.FloatType(), _SIDE)
    with code.ir.if_else(frame.rows.min(frame.columns) < _SIDE) as (small, large):
        with small, code.range(0, frame.rows) as row, code.range(0, frame.columns) as column:
            element = code.load(source + row * 4 + column * across, I32)
            code.store(target + row * down + column * 4, element)
        with large, code.range(0, frame.columns, _SIDE) as left:
            column = left.min(frame.columns - _SIDE)  # The last squares overlap their neighbours.
            with code.range(0, frame.rows, _SIDE) as top:
                row = top.min(frame.rows - _SIDE)
                corner = source + row * 4 + column * across
                square = [code.load(corner + across * at, vector) for at in range(_SIDE)]
                for at, line in enumerate(_transposed(code, square)):
                    code.store(target + (row + at) * down + column * 4, line)
    return frame.finish()


def gather(routine: Gather) -> ir.Module:
    frame = Frame(3)
    code, (size, stride, length) = frame.code, map(frame.own.word, range(3))
    with code.range(0, frame.rows) as row:
        table, pick, target = (
            start + row * step for start, step in zip(frame.starts, frame.row_strides, strict=True)
        )
        given = primitives.load(code, pick, routine.index, None)
        if routine.index.itemsize < 8:
            given = primitives.convert(code, given, routine.index, INDEX)
        index = Int(code, given)
        if routine.index.kind == "i":
            index = code.choose(index < 0, index + size, index)
        with code.ir.if_then(code.ir.icmp_unsigned(">=", index.value, size.value), likely=False):
            report(code, frame.failed, Status.INDEX_OUT_OF_RANGE)
            code.ir.ret_void()
        if routine.itemsize:
            code.store(target, code.load(table + index * stride, ir.IntType(8 * routine.itemsize)))
        else:
            code.call("memcpy", I64, target.value, (table + index * stride).value, length.value)
    return frame.finish()
