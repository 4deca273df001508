"""Emits products with a constant matrix that stays narrow: 16-bit floats, bytes or 4-bit codes.

Each is one command with one packed copy of its weights, whatever the number of rows. Weights come
as (columns of the product, k).
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import attrs
import numpy as np

from mlrt_ops.core.dims import ceil_div
from mlrt_ops.core.dtypes import F32, I32, DType
from mlrt_ops.core.float16_expr import FLOAT16_DTYPES
from mlrt_ops.core.quantized_weights import QuantizedWeights
from mlrt_ops.core.scalar_expr import Expr, Unsupported
from mlrt_ops.core.symbolic import pin, same
from mlrt_ops.cpu import gemm, int16_sums, microkernels, narrow_packing
from mlrt_ops.cpu.commands import Access, Command, CommandList
from mlrt_ops.cpu.copy import contiguous, copy_to_new
from mlrt_ops.cpu.elementwise import compute
from mlrt_ops.cpu.encoding import NarrowGemmParams, RoundBlocksParams
from mlrt_ops.cpu.microkernels import (
    ROW_LANES,
    GemmMode,
    NarrowGemmKernel,
    RoundBlocksKernel,
    VectorUnit,
    WeightFormat,
)
from mlrt_ops.cpu.narrow_packing import I8, SIGN_BIT, U8, Panels
from mlrt_ops.host import mapped_pages
from mlrt_ops.lowering.views import View

I16 = np.dtype(np.int16)
_MAX_TILE_ROWS = 8
_MAX_PANEL_WIDTH = 64
_CHAINS = 8  # A single row hides the latency of an FMA with a panel of this many vectors.
_MAX_EXTRA_STEPS = 0.3  # With a larger share of them, sums in int16 would not pay.
_RECENT_STEPS = 32  # How far back to look for rows that have been rounded already.
_MAX_ROUNDED_BLOCK = 1 << 15  # The sums of a longer block could overflow an int32.

# The cost model, for the reference machine. Work is counted in vector multiply-adds.
_WIDENING_WORK = {16: 1, 8: 3, 4: 3}  # To convert one vector of weights, by their bits.
_INTEGER_STEP_WORK = {"vnni": 1, "sdot": 1, "pmadd": 1.3, "portable": 3}
_SCALING_WORK = 3  # For the integer sums of one block.
_NS_PER_ROUNDED_ELEMENT = 0.25


def float16_matmul(commands: CommandList, a: View, weights: View) -> View:
    """Multiplies float32 rows by float16 or bfloat16 weights."""
    kernel = choose_microkernel("widening_gemm", WeightFormat(16, weights.dtype), weights.shape[0])
    panels = narrow_packing.pack_floats(weights, kernel)
    return _emit(commands, kernel, _with_dense_rows(commands, a), panels, weights.shape[0])


def quantized_matmul(
    commands: CommandList, a: View, weights: QuantizedWeights[View], round_input: bool
) -> View:
    """Multiplies float32 rows by quantized weights: in integers if the rows may be rounded."""
    if not all(x.is_constant for x in (weights.codes, weights.scale, weights.zero)):
        raise Unsupported("native code needs quantized weights to be constants")
    if weights.scale.dtype not in (F32, *FLOAT16_DTYPES):
        raise Unsupported(f"native code takes no scales of {weights.scale.dtype}")
    columns, depth, size = weights.codes.shape[0], pin(a.shape[-1]), weights.block_size
    bits, a = max(4, weights.bits), _with_dense_rows(commands, a)
    zero_dtype, zero_point = _describe_zero_points(weights)
    format = WeightFormat(bits, None, weights.scale.dtype, zero_dtype)
    if not round_input:
        kernel = choose_microkernel("widening_gemm", format, columns)
    elif size & (size - 1) or not ROW_LANES <= size <= _MAX_ROUNDED_BLOCK:
        raise Unsupported(f"native code does not round its input in blocks of {size}")
    else:
        kernel = choose_microkernel("block_gemm", format, columns, size)
        a = _round_blocks(commands, a, depth, size, -zero_point if zero_dtype is None else -1)
    panels = narrow_packing.pack_quantized(weights, depth, kernel)
    return _emit(commands, kernel, a, panels, columns, zero_point)


def _describe_zero_points(weights: QuantizedWeights[View]) -> tuple[DType | None, int]:
    """The dtype in which blocks hold their zero points, or else None and the one that all have."""
    zero, codes = weights.zero, weights.codes
    if zero.dtype != codes.dtype:
        return F32, 0
    if zero.size > 1:
        return U8, 0
    return None, int(zero.value.item()) + (SIGN_BIT if codes.dtype == I8 else 0)


def _round_blocks(
    commands: CommandList, a: View, depth: int, block_size: int, sum_factor: int
) -> View:
    kernel = RoundBlocksKernel(block_size)
    rows, row_bytes = a.shape[:-1], ceil_div(depth, block_size) * kernel.record_bytes
    order = _row_order(a)
    rounded = View.new(U8, (*rows, row_bytes), order)
    source, target = a.transpose(order), rounded.transpose(order)
    command = Command(
        kernel,
        target.shape[:-1],
        row_bytes,
        [Access(source, "row"), Access(target, "row")],
        math.prod(rows) * (depth * _NS_PER_ROUNDED_ELEMENT),
        RoundBlocksParams(depth=depth, sum_factor=sum_factor),
        splits_columns=False,
    )
    if (earlier := _find_equal(commands, command)) is not None:
        return View(earlier.output.buffer, 0, U8, rounded.shape, rounded.strides)
    commands.add(command)
    return rounded


def _find_equal(commands: CommandList, command: Command) -> Command | None:
    """A recent command that does the same to the same input, as for queries, keys and values."""
    (source,) = command.inputs
    for step in reversed(commands.steps[-_RECENT_STEPS:]):
        if not isinstance(step, Command) or step.output.buffer is source.buffer:
            break
        is_alike = step.microkernel == command.microkernel and step.params == command.params
        if not is_alike or (x := step.inputs[0]).buffer is not source.buffer:
            continue
        if source.has_same_rows(command.rows, x, step.rows):
            return step
    return None


def byte_matmul(commands: CommandList, x: View, x_zero: View, weights: View, zero: View) -> View:
    """The exact int32 product of `x - x_zero` and `weights - zero`.

    `x_zero` is the same along k, and `zero` is a constant with one element or one for each column.
    """
    kernel = choose_byte_microkernel(weights)
    overread = weights.shape[1] % int16_sums.DEPTH != 0
    if x.dtype != kernel.input_dtype:
        x = convert_input(commands, x, x_zero, View.new(kernel.input_dtype, x.shape, _row_order(x)))
    elif x.has_strided_rows or (overread and not x.buffer.is_temporary):
        x = copy_to_new(commands, x)
    x.buffer.overread |= overread  # The weights there are zero.
    return byte_product(commands, kernel, x, x_zero, weights, zero)


def convert_input(commands: CommandList, x: View, zero_point: View, target: View) -> View:
    """Writes the bytes `x` to `target`, which has a microkernel's `input_dtype`.

    As int16 they lose their zero point. As bytes of the other signedness, it moves with them.
    """
    if target.dtype == I16:
        return widen_to_int16(commands, x, zero_point, target)
    return compute(commands, _to_unsigned if target.dtype == U8 else _to_signed, target, x)


def byte_product(
    commands: CommandList,
    kernel: NarrowGemmKernel,
    a: View,
    x_zero: View,
    weights: View,
    zero: View,
    run_offsets: Sequence[int] = (),
) -> View:
    """`byte_matmul` of rows that are as from `convert_input`. With `run_offsets`, they are windows.

    The microkernel multiplies the bytes as they are. The weights' zero points are taken out by the
    sums of the rows, and `x_zero` by those of the columns: from the start, if it is a constant.
    """

    def multiply(kernel: NarrowGemmKernel, b: View, offsets: View | None = None) -> View:
        panels = narrow_packing.pack_bytes(b, kernel, len(run_offsets) or 1)
        return _emit(commands, kernel, a, panels, b.shape[0], 0, offsets, run_offsets)

    corrections: list[View] = []
    offsets = None
    if (zero.value.astype(I32) + _shift(zero.dtype, I8)).any():
        ones = View.of(np.int8(1)).broadcast((1, *weights.shape[1:]))
        corrections += multiply(choose_microkernel(kernel.mode, kernel.weights, 1), ones), zero
    if a.dtype != I16 and x_zero.is_constant and same(x_zero.size, 1):
        if factor := -(x_zero.value.item() + _shift(x_zero.dtype, a.dtype)):
            offsets = narrow_packing.column_sums(weights, zero, factor, kernel.panel_width)
    elif a.dtype != I16:
        corrections += x_zero, narrow_packing.column_sums(weights, zero)
    sums = multiply(kernel, weights, offsets)
    if not corrections:
        return sums
    subtract = _subtract_signed_products if a.dtype == I8 else _subtract_products
    corrected = View.new(I32, sums.shape, _row_order(sums))
    return compute(commands, subtract, corrected, sums, *corrections)


def choose_byte_microkernel(weights: View) -> NarrowGemmKernel:
    """Without VNNI, it sums in int16 if few of the weights are too large for that."""
    columns = weights.shape[0]
    if microkernels.vector_unit().integer_dot == "pmadd":
        kernel = choose_microkernel("split_int8_gemm", WeightFormat(8), columns)
        share = int16_sums.overflowing_share(weights.value, kernel.panel_width)
        mapped_pages.release(weights.value)
        if share <= _MAX_EXTRA_STEPS:
            return kernel
    return choose_microkernel("int8_gemm", WeightFormat(8), columns)


def widen_to_int16(commands: CommandList, x: View, zero_point: View, target: View) -> View:
    """Writes `x - zero_point` to `target`, as the A operand of a GEMM of int16 pairs."""
    target.buffer.overread = True  # By half a pair, whose weight is zero.
    return compute(commands, _subtract_as_int16, target, x, zero_point)


def _subtract_as_int16(x: Expr, zero_point: Expr) -> Expr:
    return x.cast(I16) - zero_point.cast(I16)


def _shift(source: DType, target: DType) -> int:
    """What is added to a byte and to its zero point, to change their signedness."""
    return 0 if source == target else SIGN_BIT if target == U8 else -SIGN_BIT


def _to_unsigned(x: Expr) -> Expr:
    return x if x.dtype != I8 else x.cast(U8).apply("xor", SIGN_BIT)


def _to_signed(x: Expr) -> Expr:
    return x if x.dtype != U8 else x.apply("xor", SIGN_BIT).cast(I8)


def _subtract_products(
    sums: Expr, *factors: Expr, as_input: Callable[[Expr], Expr] = _to_unsigned
) -> Expr:
    """Subtracts products of a factor for each row and one for each column, as they are packed."""
    for of_row, of_column in zip(factors[::2], factors[1::2], strict=True):
        sums = sums - as_input(of_row).cast(I32) * _to_signed(of_column).cast(I32)
    return sums


_subtract_signed_products = functools.partial(_subtract_products, as_input=_to_signed)


def _with_dense_rows(commands: CommandList, a: View) -> View:
    return contiguous(commands, a) if a.has_strided_rows else a


def _row_order(a: View) -> list[int]:
    """The axes with the rows in their memory order, and then the last axis."""
    last = len(a.shape) - 1
    return [*(axis for axis in a.order if axis != last), last]


def choose_microkernel(
    mode: GemmMode, weights: WeightFormat, columns: int, block_size: int = 0
) -> NarrowGemmKernel:
    return _microkernel_for(microkernels.vector_unit(), mode, weights, columns, block_size)


@functools.lru_cache(1024)
def _microkernel_for(
    unit: VectorUnit, mode: GemmMode, weights: WeightFormat, columns: int, block_size: int
) -> NarrowGemmKernel:
    """The microkernel with the widest panel that adds little padding, and the tallest tile."""

    def fit(most: int) -> int:
        """The most vectors, down to 2, that would leave under an eighth of the panels empty."""
        while most > 2 and -columns % (most * unit.lanes) > max(columns // 8, unit.lanes):
            most //= 2
        return most

    panel_vectors = tile_vectors = fit(unit.registers // 8)
    sums_in_int32 = mode in ("int8_gemm", "split_int8_gemm")
    if sums_in_int32 and columns <= unit.lanes:
        panel_vectors = tile_vectors = 1
    if mode == "widening_gemm":
        panel_vectors = max(tile_vectors, fit(min(_CHAINS, _MAX_PANEL_WIDTH // unit.lanes)))
    # Registers hold the tile, a step of B, an element of A, and what the arithmetic needs besides.
    accumulates = mode == "widening_gemm" or unit.integer_dot in ("vnni", "sdot")
    spare = 1 + (mode == "block_gemm") + (not accumulates)
    if mode == "split_int8_gemm":
        spare = tile_vectors + 4  # It holds two steps at once.
    rows = min(_MAX_TILE_ROWS, (unit.registers - spare - tile_vectors) // tile_vectors)
    return NarrowGemmKernel(
        mode=mode,
        dtype=I32 if sums_in_int32 else F32,
        tile_rows=rows,
        tile_vectors=tile_vectors,
        lanes=unit.lanes,
        weights=weights,
        unit=unit,
        panel_vectors=panel_vectors,
        block_size=block_size,
    )


def _emit(
    commands: CommandList,
    kernel: NarrowGemmKernel,
    a: View,
    panels: Panels,
    columns: int,
    zero_point: int = 0,
    offsets: View | None = None,
    run_offsets: Sequence[int] = (),
) -> View:
    """Adds the product's command, and returns its result. `a` is what the microkernel reads."""
    kernel = attrs.evolve(kernel, windowed=bool(run_offsets), has_offsets=offsets is not None)
    order, b = list(range(len(a.shape))) if kernel.windowed else _row_order(a), panels.view
    result = View.new(kernel.dtype, (*a.shape[:-1], columns), order)
    c = result.transpose(order)
    rows = c.shape[:-1]
    a_access = Access(a.transpose(order), "any" if kernel.windowed else "row")
    a_access.follows_columns = False
    params = list(NarrowGemmParams(panels.steps, panels.block_steps, zero_point))
    if kernel.windowed:
        a_access.row_strides, walk = gemm.plan_row_walk(a, [0] * len(rows), c)
        params += *gemm.encode_walk(walk), *run_offsets
    b_strides = (*[0] * len(rows), b.strides[0] // kernel.panel_width)
    constants = [b.as_strided(c.shape, b_strides)]
    if offsets is not None:
        constants.append(offsets.broadcast(c.shape))
    row_work, weight_work = _work_per_vector(kernel, panels)
    vector_ns = b.shape[0] * kernel.panel_vectors * gemm.NS_PER_FMA
    weights_ns = weight_work * vector_ns + b.buffer.size * gemm.NS_PER_WEIGHT_BYTE
    commands.add(
        Command(
            kernel,
            rows,
            columns,
            [a_access, *(Access(x, "any") for x in constants), Access(c, "element")],
            math.prod(rows) * (row_work * vector_ns) + weights_ns,
            params,
            row_multiple=kernel.tile_rows,
            column_multiple=math.lcm(kernel.panel_width, ROW_LANES),
            reused_bytes=b.buffer.size,
        )
    )
    return result


def _work_per_vector(kernel: NarrowGemmKernel, panels: Panels) -> tuple[float, float]:
    """The work for one vector of columns: for each row, and once for all rows."""
    steps = panels.steps
    if kernel.mode == "widening_gemm":
        return steps, steps * _WIDENING_WORK[kernel.weights.bits]
    scaling = (steps // panels.block_steps if kernel.dtype == F32 else 1) * _SCALING_WORK
    return steps * _INTEGER_STEP_WORK[kernel.unit.integer_dot] + scaling, 0
