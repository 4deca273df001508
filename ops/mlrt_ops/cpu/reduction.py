"""Emits reductions, one axis at a time.

An axis that is contiguous is reduced *along* rows, by an elementwise microkernel. Any other is
reduced *across* rows by the GEMM microkernel, with SIMD lanes along a contiguous axis that is kept.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence

from mlrt_ops.core.dtypes import F32, F64, DType
from mlrt_ops.core.scalar_expr import Expr, Unsupported
from mlrt_ops.core.symbolic import is_symbolic, nominal, quotient, same
from mlrt_ops.cpu import gemm
from mlrt_ops.cpu.commands import CommandList
from mlrt_ops.cpu.copy import contiguous, copy
from mlrt_ops.cpu.elementwise import compute, evaluate_rows
from mlrt_ops.lowering.emitter_protocol import ReduceOp
from mlrt_ops.lowering.flat_expr import FlatExpr, trace_function
from mlrt_ops.lowering.views import Sizes, View, coalesce_axes

_MAX_UNROLLED = 4  # An axis this short is reduced by an elementwise function of its slices.
# Unrolling a symbolic axis takes a family of plans for each length, which less would not repay.
_MIN_ELEMENTS_TO_SPECIALIZE = 1 << 14
_CHUNK = 256  # A long axis is summed in chunks, since one running sum would lose too many digits.
# An expression with fewer nodes does too little to repay a copy of its strided rows.
_MIN_NODES_TO_COPY = 12


def _fold_with(combine: Callable[[Expr, Expr], Expr]) -> Callable[..., Expr]:
    return lambda *operands: functools.reduce(combine, operands)


# These are made once, because expressions are cached by their functions' identity.
_COMBINE_OPERANDS = {
    "sum": _fold_with(Expr.__add__),
    "max": _fold_with(Expr.maximum),
    "min": _fold_with(Expr.minimum),
}
_REDUCE_ROW: dict[ReduceOp, Callable[[Expr], Expr]] = {
    "sum": lambda x: x.apply("row_sum"),
    "max": lambda x: x.apply("row_max"),
    "min": lambda x: x.apply("row_min"),
}


def evaluate_fused(
    commands: CommandList, expr: FlatExpr, inputs: Sequence[View], dtype: DType, shape: Sizes
) -> View:
    """Evaluates a scalar expression that has reductions along the last axis, such as a softmax."""
    if any(x.has_strided_rows for x in inputs):
        if len(expr.nodes) < _MIN_NODES_TO_COPY:  # `reduce` is then faster.
            raise Unsupported("the axis that it reduces is not contiguous")
        inputs = [_with_contiguous_rows(commands, x) for x in inputs]
    return evaluate_rows(commands, expr, inputs, dtype, shape)


def _with_contiguous_rows(commands: CommandList, x: View) -> View:
    """Returns `x`, or a copy of it if its rows are strided.

    Strided rows are slow to read in several passes, and broadcast ones have no length.
    """
    return contiguous(commands, x) if x.has_strided_rows else x


def reduce(commands: CommandList, op: ReduceOp, x: View, axes: Collection[int]) -> View:
    """Reduces and drops `axes`."""
    if x.dtype not in (F32, F64):
        raise Unsupported(f"native reductions have no {x.dtype} microkernel")
    kept_axes = [axis for axis in range(len(x.shape)) if axis not in axes]
    x = x.transpose([*kept_axes, *(axis for axis in x.order if axis in axes)])
    split = len(kept_axes)
    reduced = coalesce_axes(x.shape[split:], x.strides[split:])
    if not kept_axes and len(reduced) == 1:
        (size, stride), row_length = reduced[0], x.buffer.row_length
        rows = quotient(size, row_length) if nominal(row_length) > _MAX_UNROLLED else None
        if rows is not None and not same(rows, 1):
            # Reducing each of the producer's rows first can be fused into its loop nest.
            reduced = [(rows, stride * row_length), (row_length, stride)]
    x = x.as_strided(
        (*x.shape[:split], *(size for size, _ in reduced)),
        (*x.strides[:split], *(stride for _, stride in reduced)),
    )
    for _ in reduced:
        x = _reduce_last_axis(commands, op, x)
    return x


def _reduce_last_axis(commands: CommandList, op: ReduceOp, x: View) -> View:
    """Reduces and drops the last axis, by the method that suits its length and its stride."""
    length, itemsize = x.shape[-1], x.dtype.itemsize
    may_unroll = not is_symbolic(length) or nominal(x.size) >= _MIN_ELEMENTS_TO_SPECIALIZE
    if may_unroll and length <= _MAX_UNROLLED:
        return _combine(commands, op, x, [x.index(-1, index) for index in range(length)])
    lane_axes = [
        axis
        for axis, size in enumerate(x.shape[:-1])
        if same(x.strides[axis], itemsize) and not same(size, 1)
    ]
    if same(x.strides[-1], itemsize) or not lane_axes:
        expr, rows = trace_function(_REDUCE_ROW[op], x.dtype), _with_contiguous_rows(commands, x)
        return evaluate_rows(commands, expr, [rows], x.dtype, (*x.shape[:-1], 1)).index(-1, 0)
    if nominal(length) > 2 * _CHUNK and length > nominal(length) // _CHUNK:
        return _reduce_in_chunks(commands, op, x, lane_axes[0])
    return _reduce_across_rows(commands, op, x, lane_axes[0])


def _combine(commands: CommandList, op: ReduceOp, x: View, partials: Sequence[View]) -> View:
    """Combines partial reductions of the last axis of `x`, keeping its memory order."""
    first = x.index(-1, 0)
    result = View.new(x.dtype, first.shape, first.order)
    return compute(commands, _COMBINE_OPERANDS[op], result, *partials)


def _reduce_in_chunks(commands: CommandList, op: ReduceOp, x: View, lane_axis: int) -> View:
    """Reduces the last axis in chunks of about `_CHUNK`, and then those partial results."""
    length, stride = x.shape[-1], x.strides[-1]
    count = nominal(length) // _CHUNK  # The size varies and not the count, so the commands do not.
    size = length // count
    chunks = x.as_strided(
        (*x.shape[:-1], count - 1, size), (*x.strides[:-1], stride * size, stride)
    )
    last_chunk = x.narrow(-1, (count - 1) * size, length - (count - 1) * size)
    partials = [
        _reduce_last_axis(commands, op, _reduce_across_rows(commands, op, chunks, lane_axis)),
        _reduce_across_rows(commands, op, last_chunk, lane_axis),
    ]
    return _combine(commands, op, x, partials)


def _reduce_across_rows(commands: CommandList, op: ReduceOp, x: View, lane_axis: int) -> View:
    """Reduces the last axis, with SIMD lanes along the contiguous `lane_axis`."""
    microkernel = gemm.choose_microkernel(op, x.shape[lane_axis], x.dtype)
    if x.buffer.is_temporary:  # Only a temporary has slack after its end.
        x.buffer.overread |= quotient(x.shape[lane_axis], microkernel.panel_width) is None
    elif x.shape[lane_axis] % microkernel.panel_width:
        temporary = copy(commands, x, View.new(x.dtype, x.shape, x.order))
        return _reduce_last_axis(commands, op, temporary)
    first = x.index(-1, 0)
    order = [*(axis for axis in first.order if axis != lane_axis), lane_axis]
    result = View.new(x.dtype, first.shape, order)
    k = gemm.ReductionAxis([0], x.shape[-1], x.strides[-1])
    gemm.emit(commands, microkernel, first.transpose(order), k, None, result.transpose(order))
    return result
