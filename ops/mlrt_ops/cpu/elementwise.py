"""Emits commands that evaluate a scalar expression, with their loops in memory order."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from mlrt_ops.core.dtypes import DType
from mlrt_ops.core.scalar_expr import Expr, Unsupported
from mlrt_ops.core.symbolic import is_symbolic, nominal, quotient, same
from mlrt_ops.cpu.commands import Access, Command, CommandList, Reach
from mlrt_ops.cpu.encoding import MAX_ARRAYS, WORD_BYTES
from mlrt_ops.cpu.microkernels import ROW_LANES, AccessMode, ElementwiseKernel
from mlrt_ops.lowering.flat_expr import FlatExpr, trace_function
from mlrt_ops.lowering.views import Sizes, View

_MIN_COLUMNS = 4  # Shorter rows would leave most SIMD lanes idle.
_SURELY_LONG = 8 * ROW_LANES  # A row of this nominal length fills a vector in all of its bucket.

# The cost model, for the reference machine. An op's weight is relative to a float32 addition.
_OP_WEIGHTS = {"literal": 0, "bits": 0, "div": 8, "sqrt": 10, "mul_q31": 8}
_OP_WEIGHTS |= {"row_sum": 8, "row_max": 5, "row_min": 5}
_REFERENCE_LANES = 8  # With fewer lanes, an op takes as long for fewer elements.
_NS_PER_OP = 0.017  # For one scalar op on one element.
_NS_PER_STRIDED_ELEMENT = 0.4  # Extra, for each operand that is not contiguous.
_NS_PER_ROW = 1.0  # The fixed cost of a row.
_NS_PER_ROW_REDUCTION = 10.0  # Extra, for each reduction along the row.
NS_PER_BYTE = 0.02


def compute(
    commands: CommandList, function: Callable[..., Expr], target: View, *operands: View
) -> View:
    """Writes `function` of the broadcast operands to `target`, and returns `target`.

    `function` has no reductions. It is cached by identity, so it must not be a fresh closure.
    """
    expr = trace_function(function, *(x.dtype for x in operands))
    inputs = [operands[position].broadcast(target.shape) for position in expr.positions]
    _emit(commands, expr, inputs, target)
    return target


def evaluate(
    commands: CommandList, expr: FlatExpr, inputs: Sequence[View], dtype: DType, shape: Sizes
) -> View:
    """Evaluates an expression with no reductions into a new buffer, in the inputs' memory order."""
    inputs = [x.broadcast(shape) for x in inputs]
    result = View.new(dtype, shape, _choose_order(inputs, shape))
    _emit(commands, expr, inputs, result.broadcast(shape))
    return result


def evaluate_rows(
    commands: CommandList, expr: FlatExpr, inputs: Sequence[View], dtype: DType, shape: Sizes
) -> View:
    """Evaluates an expression that reduces along the last axis. No input may have strided rows.

    `shape` is the result's, and ends in 1 if the result is itself a reduction.
    """
    lengths = [n for n in (shape[-1], *(x.shape[-1] for x in inputs if x.shape)) if n != 1]
    if any(length != lengths[0] for length in lengths):
        raise Unsupported("it reduces rows of another length than those of its result")
    space, last = (*shape[:-1], lengths[0] if lengths else 1), len(shape) - 1
    inputs = [x.broadcast(space) for x in inputs]
    order = [*(axis for axis in _choose_order(inputs, space) if axis != last), last]
    result = View.new(dtype, shape, order)
    target = result.broadcast(space).transpose(order)
    _emit(commands, expr, [x.transpose(order) for x in inputs], target)
    return result


def _choose_order(inputs: Sequence[View], space: Sizes) -> Sequence[int]:
    """The memory order for a result, from the inputs that are not broadcast.

    The order is that of the first temporary, or else one that all those inputs share, or C order.
    """
    full = [
        x
        for x in inputs
        if not any(
            same(step, 0) and not same(n, 1) for n, step in zip(space, x.strides, strict=True)
        )
    ]
    for x in full:
        if x.buffer.is_temporary:
            return x.order
    orders = [x.order for x in full]
    return orders[0] if orders and orders[1:] == orders[:-1] else range(len(space))


def _choose_loops(arrays: list[View]) -> list[View]:
    """Reshapes the arrays alike, so that the last axis is the best one to vectorise.

    The axes follow the memory order of the last array, the output, and are merged where possible.
    """
    output = arrays[-1]
    axes: list[list[int]] = []  # Each has a size, and then every array's stride.
    for axis in output.order:
        size, strides = output.shape[axis], [x.strides[axis] for x in arrays]
        if same(size, 1):
            continue
        if axes and all(map(same, axes[-1][1:], [stride * size for stride in strides])):
            axes[-1] = [axes[-1][0] * size, *strides]
        else:
            axes.append([size, *strides])
    axes = axes or [[1, *(x.dtype.itemsize for x in arrays)]]
    _choose_columns(axes, _producer_row_length(arrays))
    shape, *strides_by_array = zip(*axes, strict=True)
    return list(map(View.as_strided, arrays, [shape] * len(arrays), strides_by_array))


def _producer_row_length(arrays: Sequence[View]) -> int:
    """The row length that the largest array was written with, or 0 if none had useful rows."""
    row_length = largest = 0
    for x in arrays:
        if nominal(x.buffer.row_length) >= _MIN_COLUMNS and nominal(x.buffer.size) > largest:
            row_length, largest = x.buffer.row_length, nominal(x.buffer.size)
    return row_length


def _choose_columns(axes: list[list[int]], producer_row_length: int) -> None:
    """Splits the innermost of `axes`, or swaps it with the next, if that makes better rows."""
    length, *strides = axes[-1]
    rows = None if same(producer_row_length, 0) else quotient(length, producer_row_length)
    if rows is not None and not same(rows, 1):
        # With its producer's rows, the command can join that loop nest as an epilogue.
        outer = [rows, *(s * producer_row_length for s in strides)]
        axes[-1:] = outer, [producer_row_length, *strides]
    elif nominal(length) < _MIN_COLUMNS and len(axes) > 1 and nominal(axes[-2][0]) >= ROW_LANES:
        axes[-2], axes[-1] = axes[-1], axes[-2]


def _access_mode(x: View, lanes: int) -> AccessMode:
    """How a microkernel with `lanes` SIMD lanes loads or stores the rows of `x`."""
    stride = x.strides[-1]
    if lanes == 1:
        return "strided"  # One scalar microkernel then serves every layout.
    if not same(stride, 0):
        return "contiguous" if same(stride, x.dtype.itemsize) else "strided"
    return "invariant" if _is_one_element(x) else "per_row"


def _is_one_element(x: View) -> bool:
    return all(same(stride, 0) for stride in x.strides)


def _choose_lanes(columns: int) -> tuple[int, bool]:
    """The SIMD lanes for rows of `columns`, and whether a row may be shorter than a vector."""
    if not is_symbolic(columns):
        return min(ROW_LANES, 1 << (columns.bit_length() - 1)), False
    return ROW_LANES, nominal(columns) < _SURELY_LONG or columns < ROW_LANES


def _is_immediate(x: View) -> bool:
    """Whether `x` repeats one constant, which the command can hold itself."""
    is_scalar = x.is_known and _is_one_element(x) and x.as_strided((), ()).is_constant
    return is_scalar and x.buffer.size <= WORD_BYTES


def _encode_immediate(x: View) -> int:
    """The bits of a scalar constant, as one word of a command's parameters."""
    scalar = x.as_strided((), ()).value
    return int.from_bytes(scalar.tobytes().ljust(WORD_BYTES, b"\0"), "little", signed=True)


@functools.lru_cache(4096)
def _microkernel(
    expr: FlatExpr, modes: tuple[AccessMode, ...], lanes: int, short_rows: bool
) -> tuple[ElementwiseKernel, float]:
    """The microkernel, and the nanoseconds that its arithmetic takes for each element."""
    ops = sum(
        _OP_WEIGHTS.get(op, 1) * max(1, dtype.itemsize // 4) for op, _, dtype, _ in expr.nodes
    )
    ns = ops * _NS_PER_OP * max(1, _REFERENCE_LANES // lanes)
    return ElementwiseKernel(expr.nodes, modes, lanes, short_rows), ns


def _emit(commands: CommandList, expr: FlatExpr, inputs: Sequence[View], target: View) -> None:
    """Adds the command. There is an input for each input node, with the shape of `target`."""
    arrays, immediates = [], {}
    for position, x in enumerate(inputs):
        if _is_immediate(x):
            immediates[position] = _encode_immediate(x)
        else:
            arrays.append(x)
    arrays.append(target)
    if len(arrays) > MAX_ARRAYS:
        raise Unsupported(f"a native loop reads at most {MAX_ARRAYS - 1} tensors")
    if expr.reductions:
        lanes, short_rows = ROW_LANES, False  # A reduction always masks its tail.
    else:
        arrays = _choose_loops(arrays)
        lanes, short_rows = _choose_lanes(arrays[-1].shape[-1])
    rows, columns = arrays[-1].shape[:-1], arrays[-1].shape[-1]
    modes = [_access_mode(x, lanes) for x in arrays]
    for position in immediates:
        modes.insert(position, "immediate")
    microkernel, element_ns = _microkernel(expr, tuple(modes), lanes, short_rows)

    streamed = [x for x in arrays if not same(x.strides[-1], 0)]
    streamed_bytes = 0 if same(math.prod(rows), 1) else sum(x.dtype.itemsize for x in streamed)
    element_ns += streamed_bytes * NS_PER_BYTE
    element_ns += modes.count("strided") * _NS_PER_STRIDED_ELEMENT
    row_ns = columns * element_ns + (_NS_PER_ROW + _NS_PER_ROW_REDUCTION * expr.reductions)
    reach: Reach = "row" if expr.reductions else "element"
    commands.add(
        Command(
            microkernel,
            rows,
            columns,
            [Access(x, reach) for x in arrays],
            math.prod(rows) * row_ns,
            params=list(immediates.values()),
            splits_columns=not expr.reductions,
        )
    )
