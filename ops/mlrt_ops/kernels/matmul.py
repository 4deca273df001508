"""Matrix multiplication through NumPy's BLAS, in tiles where threads can share it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import axis_maps, dims, dtypes, type_rules
from mlrt_ops.core.attributes import Attributes
from mlrt_ops.core.axis_maps import AxisMap, KernelUse
from mlrt_ops.core.dims import Shape, ceil_div
from mlrt_ops.core.dtypes import F32, Array
from mlrt_ops.core.float16_expr import FLOAT16_DTYPES
from mlrt_ops.core.kernel import KernelKind, Tuned, define, example, tensor_rule
from mlrt_ops.core.threads import Threads, check_cancelled
from mlrt_ops.core.types import RuleError, TensorType
from mlrt_ops.core.work import Sweep, Work, traffic
from mlrt_ops.gradients import matmul as gradients
from mlrt_ops.host import blas
from mlrt_ops.lowering import matmul as lowering

_SPLIT_MULTIPLICATIONS = 1 << 24  # From this many, sharing a matmul among threads pays.
_SPLIT_ELEMENTS = 1 << 21  # Likewise for the elements of a matrix that multiplies a vector.
# The longest side of a tile. BLAS packs the operands of each tile anew, so tiles are large.
_TILE = 512
# The multiplications between checks for cancellation. Integers have no BLAS, and are far slower.
_STEP_MULTIPLICATIONS = 1 << 31
_STEP_INTEGER_MULTIPLICATIONS = 1 << 26
# NumPy takes about 2 ns to make a narrow number a float32: as long as so many passes over those.
WIDENING_PASSES = 16
_INTEGER_SLOWDOWN = 40  # Relative to float32.


def matmul(a: Array, b: Array) -> Any:
    """`np.matmul` on one BLAS thread, keeping the operands' dtype even if that is narrow."""
    if a.dtype.itemsize < 4 and dtypes.is_float(a.dtype) and a.dtype == b.dtype:
        return matmul(_widen(a), _widen(b)).astype(a.dtype)  # NumPy has no fast loop.
    if a.dtype != b.dtype and {a.dtype, b.dtype} - FLOAT16_DTYPES == {F32}:
        return matmul(_widen(a), _widen(b))
    if a.itemsize == 1 and a.dtype == b.dtype and dtypes.is_extension(a.dtype):
        return np.matmul(a, b).astype(a.dtype)  # NumPy widens integers of under a byte.
    if a.size + b.size < blas.THREADLESS_ELEMENTS:
        return np.matmul(a, b)
    with blas.one_thread:
        return np.matmul(a, b)


def _widen(x: Array) -> Array:
    """Converts to float32. The copy is in C order, so its layout never affects rounding."""
    return x if x.dtype == F32 else x.astype(F32, order="C")


def _shape(a: Shape, b: Shape) -> Shape:
    if not a or not b:
        raise RuleError(f"cannot multiply shape {list(a)} by {list(b)}: one is a scalar")
    rows = b[-2] if len(b) > 1 else b[0]
    if dims.differ(a[-1], rows):
        raise RuleError(
            f"cannot multiply shape {list(a)} by {list(b)}: "
            f"the left has {a[-1]} columns but the right has {rows} rows"
        )
    return (*type_rules.broadcast(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def _dtype(a: dtypes.DType, b: dtypes.DType) -> dtypes.DType:
    type_rules.require_numeric(a, b)
    return a if a == b else np.matmul.resolve_dtypes((a, b, None))[-1]


def _work(operands: Sequence[TensorType], result: TensorType, attributes: Attributes) -> Work:
    # Only float32 runs at the full rate, and NumPy's integer matmul is a plain loop.
    slowdown = 1 if result.dtype == F32 else _INTEGER_SLOWDOWN if result.dtype.kind in "iub" else 2
    flops = result.size * operands[0].shape[-1] * 2 * slowdown
    widened = [TensorType(F32, x.shape) for x in operands if x.dtype in FLOAT16_DTYPES]
    return Work(flops, traffic(*operands, result, *widened * WIDENING_PASSES), "matrix")


def shared_matmul(threads: Threads, a: Array, b: Array) -> Any:
    """`a @ b` in tiles that idle workers can take, or None if it is too small for that."""
    if a.ndim < 2 or b.ndim < 1 or a.shape[-1] != b.shape[-2:][0]:
        return None
    if b.ndim == 1:
        large = a.size >= _SPLIT_ELEMENTS and a.ndim == 2
        return _tiled_matmul(threads, a, b[:, None]).reshape(-1) if large else None
    multiplications = max(a.size * b.shape[-1], b.size * a.shape[-2])
    return _tiled_matmul(threads, a, b) if multiplications >= _SPLIT_MULTIPLICATIONS else None


def _tune(constants: Sequence[Array | None]) -> Tuned:
    """`shared_matmul`. Constant 16-bit floats are widened for BLAS once, if it is ever called."""
    if not any(x is not None and x.dtype in FLOAT16_DTYPES for x in constants):
        return shared_matmul
    widened = functools.cache(lambda: [x if x is None else _widen(x) for x in constants])

    def run(threads: Threads, *operands: Array) -> Any:
        if not {x.dtype for x in operands} <= {F32, *FLOAT16_DTYPES}:
            return shared_matmul(threads, *operands)
        dtype = operands[0].dtype if operands[0].dtype == operands[1].dtype else F32
        pairs = zip(operands, widened(), strict=True)
        a, b = (_widen(x) if constant is None else constant for x, constant in pairs)
        result = shared_matmul(threads, a, b)
        return (matmul(a, b) if result is None else result).astype(dtype, copy=False)

    return run


def _split_range(size: int, parts: int) -> list[slice]:
    """Split `range(size)` into about `parts` slices, at multiples of 16 if they are long enough."""
    step = ceil_div(size, parts * 16) * 16 if size >= parts * 16 else ceil_div(size, parts)
    return [slice(start, start + step) for start in range(0, size, step)]


def _tiled_matmul(threads: Threads, a: Array, b: Array) -> Array:
    """Call BLAS for each tile of the result. The tiles depend only on the shapes."""
    shape: Any = _shape(a.shape, b.shape)
    result = np.empty(shape, _dtype(a.dtype, b.dtype))
    *stack, height, width = shape
    has_blas_dtype = result.dtype.itemsize >= 4 and not dtypes.is_extension(result.dtype)
    # A matrix times its own transpose is symmetric, so only the upper tiles are computed.
    is_symmetric = not stack and a.T.__array_interface__ == b.__array_interface__
    if stack and stack[0] > 1:
        a, b = (np.broadcast_to(x, (*stack, *x.shape[-2:])) for x in (a, b))
        parts = min(stack[0], 2 + result.size * a.shape[-1] // _SPLIT_MULTIPLICATIONS)
        tiles: list[Any] = [(part, part, part) for part in _split_range(stack[0], parts)]
    else:
        # Even a small result gets two tiles, so that two workers have one each.
        down, across = ceil_div(height, _TILE), ceil_div(width, _TILE)
        if down == across == 1 and not is_symmetric:
            down, across = (2, 1) if height >= width else (1, 2)
        tiles = [
            ((..., rows, slice(None)), (..., columns), (..., rows, columns))
            for rows in _split_range(height, down)
            for columns in _split_range(width, across)
            if not is_symmetric or rows.start <= columns.start
        ]

    def multiply(index: int) -> None:
        left, right, tile = tiles[index]
        if has_blas_dtype:
            with blas.one_thread:
                _matmul_in_steps(threads, a[left], b[right], result[tile])
        else:
            result[tile] = matmul(a[left], b[right])
        if is_symmetric and tile[1] != tile[2]:
            result.T[tile] = result[tile]

    threads.parallel_for(multiply, len(tiles))
    return result


def _matmul_in_steps(threads: Threads, a: Array, b: Array, out: Array) -> None:
    """`a @ b` into `out`, in parts along the reduction axis, so that cancellation is prompt."""
    limit = _STEP_MULTIPLICATIONS if out.dtype.kind in "fc" else _STEP_INTEGER_MULTIPLICATIONS
    step = max(_TILE // 2, limit // max(1, out.size))
    np.matmul(a[..., :step], b[..., :step, :], out=out)
    for start in range(step, a.shape[-1], step):
        check_cancelled(threads.cancel_flag)
        out += np.matmul(a[..., start : start + step], b[..., start : start + step, :])


def _prepare(a: TensorType, b: TensorType) -> Any:
    """NumPy's plain `matmul`, if the operands are too small for threads and need no widening."""
    size = a.size + b.size
    small = isinstance(size, int) and size < blas.THREADLESS_ELEMENTS
    return np.matmul if small and min(a.dtype.itemsize, b.dtype.itemsize) >= 4 else None


def matmul_axis_map(use: KernelUse) -> list[AxisMap]:
    """The maps of the first two operands. A vector's only axis is the reduction axis."""
    a, b = use.operands[:2]
    stack_rank = use.result.rank - (a.rank > 1) - (b.rank > 1)
    a_stack, b_stack = (axis_maps.right_aligned(x.rank - 2, stack_rank) for x in (a, b))
    return [
        [*a_stack, stack_rank, None] if a.rank > 1 else [None],
        [*b_stack, None, use.result.rank - 1] if b.rank > 1 else [None],
    ]


MATMUL = define(
    "np.matmul",
    kind=KernelKind.CONTRACTION,
    run=matmul,
    prepare=_prepare,
    type_rule=tensor_rule(_shape, _dtype),
    arity=(2, 2),
    work=_work,
    tune=_tune,
    axis_map=matmul_axis_map,
    sweep=Sweep.MATMUL,
    lowering=lowering.matmul,
    gradient=gradients.MATMUL,
    examples=[example((2, 3), (3, 4)), example((5, 1, 2, 3), (4, 3, 2)), example((3,), (2, 3, 4))],
)
