"""Emits sum and max pooling over NHWC images, with SIMD lanes along the channels."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from mlrt_ops.core.dtypes import F32, F64, I32, DType
from mlrt_ops.core.scalar_expr import Expr, Unsupported
from mlrt_ops.core.sliding_window import Axis, window_sizes
from mlrt_ops.core.symbolic import decide, quotient, same
from mlrt_ops.cpu import gemm, nhwc
from mlrt_ops.cpu.commands import CommandList
from mlrt_ops.cpu.elementwise import compute
from mlrt_ops.lowering.emitter_protocol import ReduceOp
from mlrt_ops.lowering.views import Sizes, View


def _to_float32(x: Expr) -> Expr:
    return x.cast(F32)


def _cast_from_float32(dtype: DType) -> Callable[[Expr], Expr]:
    return lambda x: x.cast(I32).cast(dtype)


# The integers whose maximum is taken in float32, which holds them exactly.
_FROM_FLOAT32 = {
    dtype: _cast_from_float32(dtype) for dtype in map(np.dtype, ["int8", "uint8", "int16"])
}


def pool(
    commands: CommandList, op: ReduceOp, x: View, window: Sequence[Axis], shape: Sizes
) -> View:
    """Emits sum or max pooling. The maximum of small integers is taken in float32."""
    if op != "max" or x.dtype not in _FROM_FLOAT32:
        return _pool_floats(commands, op, x, window, shape)
    if decide(_has_empty_window, tuple(window), *x.shape):
        # Such a window's maximum would be minus infinity, which no integer can hold.
        raise Unsupported("one of its windows lies wholly in the padding")
    floats = compute(commands, _to_float32, View.new(F32, x.shape, x.order), x)
    pooled = _pool_floats(commands, op, floats, window, shape)
    return compute(commands, _FROM_FLOAT32[x.dtype], View.new(x.dtype, shape, pooled.order), pooled)


def _has_empty_window(window: Sequence[Axis], *shape: int) -> bool:
    return not all(sizes.all() for sizes in window_sizes(shape, window, count_padding=False))


def _pool_floats(
    commands: CommandList, op: ReduceOp, x: View, window: Sequence[Axis], shape: Sizes
) -> View:
    if x.dtype not in (F32, F64):
        raise Unsupported(f"native {op} pooling has no {x.dtype} microkernel")
    if commands.single_kernel and not same(x.strides[1], x.dtype.itemsize):
        raise Unsupported("NumPy pools it in less time than a conversion to NHWC takes")
    channels = shape[1]
    microkernel = gemm.choose_microkernel(op, channels, x.dtype)
    identity = -math.inf if op == "max" else 0
    overread = quotient(channels, microkernel.panel_width) is None
    image = nhwc.prepare_input(commands, nhwc.channels_last(x), window, identity, overread)
    origins, result = nhwc.window_origins(image, window, shape), nhwc.new_image(x.dtype, shape)
    k = nhwc.window_reduction(image, window, None)
    return nhwc.channels_first(gemm.emit(commands, microkernel, origins, k, None, result))
