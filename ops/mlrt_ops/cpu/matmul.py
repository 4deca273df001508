"""Emits matrix multiplication: chooses between GEMM, GEMV and BLAS, and lays out the operands."""

from __future__ import annotations

import math
from typing import Any

import attrs

from mlrt_ops.core.dtypes import F32, I32
from mlrt_ops.core.float16_expr import FLOAT16_DTYPES, LOADS, STORAGE_DTYPE
from mlrt_ops.core.scalar_expr import Unsupported
from mlrt_ops.core.symbolic import any_symbolic, decide, nominal, quotient, same
from mlrt_ops.core.type_rules import broadcast
from mlrt_ops.cpu import gemm, narrow_matmul, packing
from mlrt_ops.cpu.commands import CommandList
from mlrt_ops.cpu.copy import contiguous
from mlrt_ops.cpu.elementwise import compute
from mlrt_ops.cpu.gemm import MAX_GEMV_COLUMNS, ReductionAxis
from mlrt_ops.cpu.microkernels import GemmKernel
from mlrt_ops.cpu.narrow_matmul import I16, widen_to_int16
from mlrt_ops.lowering.emitter_protocol import ZeroPoints
from mlrt_ops.lowering.views import View

# BLAS packs block by block as it goes, where we pack a whole operand first. That pays only if the
# copy stays in cache, or each of its elements is used many times, and never for a huge matmul.
_MAX_CACHED_ELEMENTS = 1 << 16  # A packed copy up to this size stays in cache.
_MIN_USES = 24  # Of each element, to repay a larger copy.
_MAX_MULTIPLIES = 1 << 30  # A larger matmul is left to BLAS.
_MAX_TINY_WEIGHTS = 1 << 14  # No more are worth packing once for one row, and again for several.
_FEW_ROWS = 4  # For so few rows of A, packing a variable B takes longer than multiplying.
_MIN_GEMV_DEPTH = 8  # A shorter reduction axis would not fill a SIMD vector.


def float_matmul(commands: CommandList, a: View, b: View) -> View:
    """Emits a matmul of float32 or 16-bit floats, into float32.

    Raises `Unsupported` for other dtypes, or where BLAS is faster.
    """
    for dtype in (a.dtype, b.dtype):
        if dtype != F32 and dtype not in FLOAT16_DTYPES:
            runner = "BLAS" if dtype.kind in "fc" else "NumPy"
            raise Unsupported(f"native matmul has no {dtype} microkernel, so {runner} runs it")
    if b.dtype != F32 and (weights := _as_weights(a, b)) is not None:
        return narrow_matmul.float16_matmul(commands, widen(commands, a), weights)
    if a.dtype != F32 and (weights := _as_weights(_swapped(b), _swapped(a))) is not None:
        return _swapped(
            narrow_matmul.float16_matmul(commands, widen(commands, _swapped(b)), weights)
        )
    are_matrices = len(a.shape) == len(b.shape) == 2
    if (
        are_matrices
        and not b.is_constant
        and (
            commands.single_kernel or decide(_suits_blas, *a.shape, b.shape[1], a.has_strided_rows)
        )
    ):
        raise Unsupported("its right matrix is not a constant, and BLAS packs that faster")
    # A constant B is widened as it is packed.
    return _multiply(commands, widen(commands, a), b if b.is_constant else widen(commands, b), None)


def widen(commands: CommandList, x: View) -> View:
    """Floats as float32."""
    if x.dtype == F32:
        return x
    wide = View.new(F32, x.shape, x.order)
    return compute(commands, LOADS[x.dtype], wide, x.reinterpret(STORAGE_DTYPE))


def _swapped(x: View) -> View:
    return x.transpose([*range(len(x.shape) - 2), -1, -2])


def _as_weights(a: View, b: View) -> View | None:
    """`b` as (columns, k), if it is one constant matrix that has enough columns to stay narrow."""
    if not b.is_constant or len(b.shape) > len(a.shape) or math.prod(b.shape[:-2]) > 1:
        return None
    weights = b.as_strided(b.shape[:-3:-1], b.strides[:-3:-1])
    return weights if weights.shape[0] > MAX_GEMV_COLUMNS else None


def integer_matmul(commands: CommandList, x: View, weights: View, zero_points: ZeroPoints) -> View:
    """Emits a matmul of bytes into int32, after subtracting the zero points."""
    require_bytes(x, weights)
    x_zero, zero = zero_points
    is_same_along_k = all(map(_is_one, (*x_zero.shape[-1:], *zero.shape[:-1])))
    if is_same_along_k and zero.is_constant and (matrix := _as_weights(x, weights)) is not None:
        zero = zero.as_strided(zero.shape[-1:], zero.strides[-1:])
        return narrow_matmul.byte_matmul(commands, x, x_zero, matrix, zero)
    centred = widen_to_int16(commands, x, zero_points.x, View.new(I16, x.shape))
    return _multiply(commands, centred, weights, zero_points.weights)


def _is_one(size: int) -> bool:
    return same(size, 1)


def require_bytes(*operands: View) -> None:
    for x in operands:
        if x.dtype.kind not in "iu" or x.dtype.itemsize > 1:
            raise Unsupported(f"native integer kernels take int8 or uint8, not {x.dtype}")


def _suits_blas(rows: int, depth: int, columns: int, copies_a: bool) -> bool:
    """Whether BLAS would multiply these matrices faster than packing them and running a GEMM."""
    copied = depth * columns if columns > MAX_GEMV_COLUMNS else 0
    if copies_a:
        copied += rows * depth
    multiplies = rows * depth * columns
    packing_is_slow = copied > _MAX_CACHED_ELEMENTS and multiplies < _MIN_USES * copied
    return multiplies > _MAX_MULTIPLIES or packing_is_slow


def _multiply(commands: CommandList, a: View, b: View, b_zero: View | None) -> View:
    """Multiplies stacks of matrices. If `b` has a zero point, `a` is from `widen_to_int16`."""
    batch: Any = broadcast(a.shape[:-2], b.shape[:-2])
    (rows, depth), columns, rank = a.shape[-2:], b.shape[-1], len(batch) + 2
    missing = rank - len(b.shape)
    b = b.as_strided((1,) * missing + b.shape, (0,) * missing + b.strides)
    if b_zero is None or len(b_zero.shape) <= 2:
        b = _undo_broadcast(b, len(batch))
    if a.has_strided_rows:
        a = contiguous(commands, _undo_broadcast(a, len(a.shape) - 1))
    a = a.broadcast((*batch, rows, depth))
    order = list(range(rank))
    if all(same(size, 1) for size in b.shape[:-2]) and not a.is_known:
        # All rows share one B, so they can be taken in the order that they have in memory.
        order[:-1] = [axis for axis in a.order if axis != rank - 1]
    a = a.transpose(order)

    k = ReductionAxis([0], depth, a.dtype.itemsize)
    if b_zero is None:
        microkernel = _choose_float_microkernel(a, b)
        if b.is_constant and b.size <= _MAX_TINY_WEIGHTS and same(math.prod(a.shape[:-1]), 1):
            microkernel = attrs.evolve(microkernel, tile_rows=1)  # It compiles four times faster.
    else:
        microkernel, k = gemm.choose_microkernel("int16_gemm", columns), k.in_int16_pairs()
    if microkernel.unpacked_b:
        panels = packing.view_as_panels(b, microkernel.panel_width)
    else:
        panels = packing.pack(commands, b, b_zero, len(batch), k, microkernel)
    result = View.new(F32 if b_zero is None else I32, (*batch, rows, columns), order)
    gemm.emit(commands, microkernel, a, k, panels, result.transpose(order))
    return result


def _choose_float_microkernel(a: View, b: View) -> GemmKernel:
    """Chooses between the GEMV and GEMM microkernels.

    For a few rows of A, it prefers a microkernel that can read a variable B without packing.
    """
    depth, columns = b.shape[-2:]
    avoid_packing = not b.is_constant and _has_few_rows(a, b)
    has_contiguous_columns = same(b.strides[-2], F32.itemsize) and nominal(depth) >= _MIN_GEMV_DEPTH
    if columns <= MAX_GEMV_COLUMNS or (avoid_packing and has_contiguous_columns):
        return gemm.choose_microkernel("gemv", columns)
    microkernel = gemm.choose_microkernel("gemm", columns)
    has_whole_panels = quotient(columns, microkernel.panel_width) is not None
    if avoid_packing and same(b.strides[-1], F32.itemsize) and has_whole_panels:
        return attrs.evolve(microkernel, unpacked_b=True)
    return microkernel


def _has_few_rows(a: View, b: View) -> bool:
    """Whether each matrix of B meets so few rows of A that packing it would not pay."""
    rows, matrices = math.prod(a.shape[:-1]), math.prod(b.shape[:-2])
    rows_of_each = quotient(rows, matrices)
    if any_symbolic([rows_of_each]) and nominal(b.size) <= _MAX_CACHED_ELEMENTS:
        return False  # Packing so little costs less than another family of plans would.
    return rows <= _FEW_ROWS * matrices


def _undo_broadcast(x: View, axes: int) -> View:
    """Shrinks any broadcast axis among the first `axes` to 1, so that a matrix is copied once."""
    leading = zip(x.shape[:axes], x.strides, strict=False)
    sizes = [1 if same(stride, 0) else size for size, stride in leading]
    return x.as_strided((*sizes, *x.shape[axes:]), x.strides)
